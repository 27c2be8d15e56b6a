"""Observes the files that a run writes, to distinguish its writes from another process's."""

import io
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakSet

from nbcheckpoint.resume.snapshot_history import SnapshotHistory
from nbcheckpoint.tracking.files.digests import FileDigests
from nbcheckpoint.tracking.files.rollback import PendingWrite, TruncationPlan, get_file_size
from nbcheckpoint.tracking.hooks import Hook, HookedCall, suspend_tracking
from nbcheckpoint.tracking.tracker import DependencyTracker
lazy from nbcheckpoint.resume.rewrites import RewrittenFiles

_OPEN_FUNCTIONS = (
    ("builtins", "open"),
    ("io", "open"),
    ("IPython.core.interactiveshell", "io_open"),  # called by the `open` of a notebook
)


class WriteObserver:
    """Logs the size of each append of a run, and the start and the end of each rewrite.

    Args:
        get_tracker: Returns the tracker of the run, which has its write log.
        history: The run's snapshots.
    """

    def __init__(
        self, get_tracker: Callable[[], DependencyTracker], history: SnapshotHistory
    ) -> None:
        self._get_tracker = get_tracker
        self._history = history
        self._rewrites: RewrittenFiles | None = None
        self._files = WeakSet[io.FileIO]()
        self._process_id = os.getpid()

    def create_hooks(self) -> list[Hook]:
        """Return the hooks that observe the opening of files."""
        return [Hook(*function, self._handle_open, is_after=True) for function in _OPEN_FUNCTIONS]

    def record_write(self, write: PendingWrite) -> None:
        """Record `write`, and copy its file first if a resume would need that."""
        history = self._history
        if not history.latest:
            return
        if not self._rewrites and (write.log_index is not None or history.resume_point):
            self._rewrites = RewrittenFiles(history.run_files, self._get_tracker().resolver)
        if self._rewrites:
            self._rewrites.record_write(write, history.list_snapshots)

    def close(self) -> None:
        """Stop observing the files that are still open."""
        self._rewrites = None
        for file in list(self._files):
            vars(file).pop("write", None)
            vars(file).pop("close", None)

    def _handle_open(self, call: HookedCall) -> None:
        buffered_file = getattr(call.result, "buffer", call.result)
        file = getattr(buffered_file, "raw", buffered_file)
        if type(file) is not io.FileIO or file.mode == "rb" or isinstance(file.name, int):
            return
        if file in self._files:
            return
        path = self._get_tracker().normalize_path(os.fsdecode(file.name))
        # A buffered file looks `write` and `close` up on its raw file for each call.
        if "a" in file.mode:
            self._files.add(file)
            self._record_bytes(path, 0)
            vars(file)["write"] = partial(self._write_bytes, path, file.write)
        if self._rewrites and self._rewrites.is_copied(path):
            self._files.add(file)
            vars(file)["close"] = partial(self._close_file, path, file)

    def _close_file(self, path: str, file: io.FileIO) -> None:
        vars(file).pop("close", None)
        file.close()
        if self._rewrites and os.getpid() == self._process_id:
            with suspend_tracking():
                self._rewrites.record_close(path)

    def _write_bytes(self, path: str, write: Callable[[Any], int], data: Any) -> int:
        self._record_bytes(path, memoryview(data).nbytes)
        return write(data)

    def _record_bytes(self, path: str, byte_count: int) -> None:
        # Bytes that are not logged only prevent a truncation.
        if os.getpid() == self._process_id:
            with suspend_tracking(), suppress(OSError):
                self._get_tracker().record_appended_bytes(path, byte_count)


def exclude_shared_files(
    plan: TruncationPlan, digests: FileDigests, byte_counts: Mapping[str, int]
) -> None:
    """Make `plan` skip each file that has grown by more than the run's own `byte_counts`."""
    for path in sorted(plan.sizes.keys() & byte_counts.keys()):
        size = get_file_size(digests.get_absolute_path(path))
        if size - max(0, plan.sizes[path]) > byte_counts[path]:
            del plan.sizes[path]
            plan.skipped_paths.append(path)
