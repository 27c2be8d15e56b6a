"""Polling for a condition that another process or thread makes true."""

import time
from collections.abc import Callable


def wait_until(condition: Callable[[], object], timeout: float = 30) -> None:
    """Poll `condition` until it returns a true value, and fail after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} s"
        time.sleep(0.05)
