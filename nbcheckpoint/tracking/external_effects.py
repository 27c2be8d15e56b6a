"""Detects effects outside the process that repeating code would repeat: requests and writes."""

from collections.abc import Callable, Iterable
from enum import StrEnum
from typing import Any

from nbcheckpoint.serialization.adapter import make_portable_path
from nbcheckpoint.tracking.hooks import Hook, HookedCall
from nbcheckpoint.tracking.process import NETWORK_RESOURCE, SUBPROCESS_RESOURCE

# The classes of sqlite3, psycopg2 and pyodbc are immutable, so they cannot be hooked.
_COMMIT_METHODS = (
    ("sqlalchemy.engine.base", "Connection._commit_impl"),
    ("psycopg.connection", "Connection.commit"),
    ("psycopg.connection_async", "AsyncConnection.commit"),
    ("psycopg.transaction", "BaseTransaction._commit_gen"),
    ("pymysql.connections", "Connection.commit"),
)


class ExternalEffect(StrEnum):
    """A kind of effect outside the process. Its value is shown in the status line."""

    REQUEST = "a request"
    COMMIT = "a database commit"
    SUBPROCESS = "a subprocess"


_RESOURCE_EFFECTS = {
    NETWORK_RESOURCE: ExternalEffect.REQUEST,
    SUBPROCESS_RESOURCE: ExternalEffect.SUBPROCESS,
}


class ExternalEffectTracker:
    """Reports the external effects of one run, whose paths `normalize_path` normalizes.

    Attributes:
        listener: Called before each effect, on the thread that causes it.
        has_committed: Whether a hooked driver has committed a transaction.
        mapped_paths: The files that NumPy has mapped into memory for writing.
    """

    def __init__(self, normalize_path: Callable[[str], str]) -> None:
        self.listener: Callable[[ExternalEffect], None] | None = None
        self.has_committed = False
        self.mapped_paths: set[str] = set()
        self._normalize_path = normalize_path

    def create_hooks(self) -> list[Hook]:
        """Return the hooks for commits and for memory maps."""
        return [
            *(Hook(*method, self._handle_commit) for method in _COMMIT_METHODS),
            Hook("numpy", "memmap.__new__", self._handle_memory_map, is_after=True),
        ]

    def record_resource_use(self, resource: str) -> None:
        """Report the effect, if any, of using the untracked `resource`."""
        if self.listener and resource in _RESOURCE_EFFECTS:
            self.listener(_RESOURCE_EFFECTS[resource])

    def record_memory_maps(self, values: Iterable[Any]) -> None:
        """Add to `mapped_paths` the file of each of `values` that is a writable `numpy.memmap`."""
        for value in values:
            is_map = type(value).__name__ == "memmap" and type(value).__module__ == "numpy"
            if is_map and value.mode in ("r+", "w+") and value.filename:
                self.mapped_paths.add(self._normalize_path(make_portable_path(str(value.filename))))

    def _handle_commit(self, _: HookedCall) -> None:
        self.has_committed = True
        if self.listener:
            self.listener(ExternalEffect.COMMIT)

    def _handle_memory_map(self, call: HookedCall) -> None:
        self.record_memory_maps([call.result])
