import os
import platform

import pytest

from nbcheckpoint.storage.processes import (
    get_process_name,
    is_named_process_alive,
    is_process_alive,
)

UNUSED_PID = 999_999_999  # above the limit of every kernel


def test_local_processes_are_checked():
    machine_id = get_process_name().partition("-")[0]
    assert is_named_process_alive(get_process_name()) is True
    assert is_named_process_alive(f"{machine_id}-{UNUSED_PID}") is False
    assert is_process_alive(platform.node(), os.getpid()) is True
    assert is_process_alive(platform.node(), UNUSED_PID) is False


@pytest.mark.parametrize("name", ["", "malformed", f"{'e' * 12}-{os.getpid()}"], ids=[*"123"])
def test_other_processes_are_unknown(name):
    assert is_named_process_alive(name) is None
