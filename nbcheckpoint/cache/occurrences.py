"""The occurrence indexes that the current cell or script has used for equal calls of its steps.

A *sequence* is the equal calls of one step. The stored result for each index of a sequence is used
at most once in a cell's execution or a script's run.
"""

import os
import shutil
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from nbcheckpoint.background import register_fork_lock
from nbcheckpoint.storage.filesystem import list_directory

_WORKER_PREFIX = "worker "

_lock = threading.Lock()
register_fork_lock(_lock)


def format_occurrence(sequence: str, index: int) -> str:
    """Return the label of `index` in `sequence`, which snapshots and enclosing calls store."""
    return f"{sequence}-{index}"


class OccurrenceRegistry:
    """The claimed indexes of each sequence.

    A worker process claims an index by creating a file in a directory that all workers of its
    parent share. The parent removes that directory when it restarts the numbering.
    """

    def __init__(self) -> None:
        self._labels: set[str] = set()
        self._search_starts: dict[str, int] = {}  # by sequence; all lower indexes are claimed

    def claim_index(self, sequence: str, min_index: int = 0) -> int:
        """Claim and return the lowest free index of `sequence` that is at least `min_index`."""
        with _lock:
            start = self._search_starts.get(sequence, 0)
            if start and not self.is_claimed(format_occurrence(sequence, start - 1)):
                start = 0  # This is a worker, and its parent has started another cell.
            index = max(start, min_index)
            while not self._try_claim(format_occurrence(sequence, index)):
                index += 1
            if min_index <= start:
                self._search_starts[sequence] = index + 1
            return index

    def claim_label(self, label: str) -> bool:
        """Claim the occurrence `label`, and return whether it was free."""
        with _lock:
            return self._try_claim(label)

    def release_index(self, sequence: str, index: int) -> None:
        """Free `index` of `sequence`, whose call has no stored result."""
        label = format_occurrence(sequence, index)
        with _lock:
            self._labels.discard(label)
            self._search_starts[sequence] = min(index, self._search_starts.get(sequence, 0))
            if parent_id := _get_parent_id():
                with suppress(OSError):
                    (_get_claims_directory(parent_id) / label).unlink()

    def claim_labels(self, labels: Iterable[str]) -> None:
        """Claim the occurrences `labels`, which restored work had used."""
        with _lock:
            for label in labels:
                if label.startswith(_WORKER_PREFIX):
                    _claim_for_workers(os.getpid(), label.removeprefix(_WORKER_PREFIX))
                else:
                    self._try_claim(label)

    def is_claimed(self, label: str) -> bool:
        """Return whether this process, or another worker of its parent, has claimed `label`."""
        if label in self._labels:
            return True
        parent_id = _get_parent_id()
        return bool(parent_id) and os.path.exists(_get_claims_directory(parent_id) / label)

    def list_labels(self) -> list[str]:
        """Return the labels of the occurrences that this process and its workers have claimed."""
        worker_labels = list_directory(_get_claims_directory(os.getpid()))
        return [*self._labels, *(_WORKER_PREFIX + label for label in worker_labels)]

    def _try_claim(self, label: str) -> bool:
        if label in self._labels:
            return False
        if parent_id := _get_parent_id():
            return _claim_for_workers(parent_id, label)
        self._labels.add(label)
        return True


_registry = OccurrenceRegistry()


def get_occurrence_registry() -> OccurrenceRegistry:
    """Return the registry of the running cell or script."""
    return _registry


def restart_numbering() -> None:
    """Number equal calls from zero again. Calls in progress keep their registry."""
    global _registry
    _registry = OccurrenceRegistry()
    remove_worker_claims()


def remove_worker_claims() -> None:
    """Remove the claims of the workers of this process."""
    if os.access(directory := _get_claims_directory(os.getpid()), os.F_OK):
        shutil.rmtree(directory, ignore_errors=True)


def _claim_for_workers(parent_id: int, label: str) -> bool:
    """Claim `label` among the workers of the process `parent_id`; return whether it was free."""
    directory = _get_claims_directory(parent_id)
    directory.mkdir(mode=0o700, exist_ok=True)
    try:
        (directory / label).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _get_parent_id() -> int:
    """Return the id of the process whose worker this process is, or 0 if it is not a worker."""
    module = sys.modules.get("multiprocessing.process")
    parent = module.parent_process() if module else None
    return parent.pid if parent else 0


def _get_claims_directory(parent_id: int) -> Path:
    # `tempfile.gettempdir` would cache its result before the user's code can set `TMPDIR`.
    temporary_directory = os.environ.get("TMPDIR") or os.environ.get("TEMP") or "/tmp"
    return Path(temporary_directory, f"nbcheckpoint-calls-{parent_id}")
