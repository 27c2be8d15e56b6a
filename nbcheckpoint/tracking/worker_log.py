"""Carries the events of worker processes to the tracking process, through temporary files."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from nbcheckpoint.background import register_fork_reset

# Cached to avoid a system call for each file that is opened.
_process_id = os.getpid()


@register_fork_reset
def _update_process_id() -> None:
    global _process_id
    _process_id = os.getpid()


class WorkerEventLog:
    """A directory with one log file for each worker. On Windows, shared appends could collide.

    Attributes:
        directory: The path of the log directory, or "" while there is none.
        has_had_workers: The directory has been created.
        untracked_worker: The description of a worker that was used and cannot report its events.
    """

    def __init__(self, directory: str = "") -> None:
        """Create a log that this process owns or, given a `directory`, write to another's."""
        self.directory = directory
        self.has_had_workers = False
        self.untracked_worker: str | None = None
        self._owner_process_id = None if directory else _process_id
        self._read_offsets: dict[str, int] = {}
        self._written_events: set[tuple[Any, ...]] = set()
        self._handlers: dict[str, Callable[..., None]] = {}
        self.report_untracked_worker = self.forward_to_parent(self._set_untracked_worker)

    @property
    def is_in_worker(self) -> bool:
        """Whether the current process is a worker, which does not own this log."""
        return _process_id != self._owner_process_id

    def ensure_directory(self) -> None:
        """Create the log directory. Call this before a worker starts or receives a task."""
        if not self.directory:
            self.directory = tempfile.mkdtemp(prefix="nbcheckpoint-")
            self.has_had_workers = True

    def forward_to_parent[**Parameters](
        self, handler: Callable[Parameters, None]
    ) -> Callable[Parameters, None]:
        """Return a function that calls `handler` in the process that owns this log.

        A worker's calls are logged, and `read_events` repeats them. The handler's name must be
        unique in this log, and its arguments must be positional JSON scalars.
        """

        def forward(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> None:
            if _process_id == self._owner_process_id:
                handler(*arguments, **keywords)
            else:
                self._write_event((handler.__name__, *arguments))

        self._handlers[handler.__name__] = handler
        return forward

    def read_events(self) -> None:
        """Call the handler of each complete event that workers have logged since the last read."""
        if not self.directory:
            return
        for filename in os.listdir(self.directory):
            offset = self._read_offsets.get(filename, 0)
            with open(os.path.join(self.directory, filename), "rb") as file:
                file.seek(offset)
                complete_lines, newline, _ = file.read().rpartition(b"\n")
            self._read_offsets[filename] = offset + len(complete_lines) + len(newline)
            for handler_name, *arguments in map(json.loads, complete_lines.splitlines()):
                self._handlers[handler_name](*arguments)

    def close(self) -> None:
        """Delete the log directory."""
        if self.directory:
            shutil.rmtree(self.directory, ignore_errors=True)
        self.directory = ""
        self._read_offsets = {}

    def _set_untracked_worker(self, description: str) -> None:
        self.untracked_worker = description

    def _write_event(self, event: tuple[Any, ...]) -> None:
        if event in self._written_events or not self.directory:
            return
        self._written_events.add(event)
        path = os.path.join(self.directory, str(_process_id))
        # The directory is gone if the worker has outlived the run.
        with suppress(OSError), open(path, "ab") as file:
            file.write(json.dumps(event).encode() + b"\n")
