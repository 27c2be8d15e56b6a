"""Detects the use of fsspec's `memory://` files, which a new process does not have."""

from collections.abc import Callable

from nbcheckpoint.errors import Reason, ReasonCode
from nbcheckpoint.tracking.hooks import Hook

_REASON = Reason(ReasonCode.UNREADABLE_INPUT, "it uses `memory://` files, which cannot be saved")
_METHOD_NAMES = ("_open", "cat_file", "cp_file", "exists", "info", "ls", "mkdir", "rm")


def create_memory_filesystem_hooks(mark_uncacheable: Callable[[Reason], None]) -> list[Hook]:
    """Return hooks that call `mark_uncacheable` when code accesses such a file."""
    return [
        Hook(
            "fsspec.implementations.memory",
            f"MemoryFileSystem.{name}",
            lambda _: mark_uncacheable(_REASON),
        )
        for name in _METHOD_NAMES
    ]
