import builtins
import io
import os
from pathlib import Path

import pytest

from nbcheckpoint.serialization import scopes
from tests.unit.resume.harness import run_cell

# `interfere` stands for another process: it writes to a descriptor that the run did not open.
APPEND_LOOP = """
    for n in range(3):
        with open("log", "a") as file:
            file.write(f"{n} ")
        interfere(n)
"""


@pytest.mark.parametrize(
    ("foreign_text", "expected"), [(b"", "0 1 2 "), (b"other ", "0 1 other 1 2 ")]
)
def test_only_a_tail_that_the_run_wrote_is_truncated(notebook, monkeypatch, foreign_text, expected):
    monkeypatch.setattr(scopes, "_MANAGED_BUILTINS", scopes._MANAGED_BUILTINS | {"interfere"})
    descriptor = os.open("log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def append_and_fail(n):
        if n == 1:
            os.write(descriptor, foreign_text)
            raise ValueError

    monkeypatch.setattr(builtins, "interfere", append_and_fail, raising=False)
    assert run_cell(notebook, APPEND_LOOP, every_items=1).error
    os.close(descriptor)
    monkeypatch.setattr(builtins, "interfere", abs)
    outcome = run_cell(notebook, APPEND_LOOP, every_items=1)
    assert (Path("log").read_text(), "files" in outcome.warnings) == (expected, bool(foreign_text))
    assert (type(builtins.open), builtins.open) == (type(len), io.open)
