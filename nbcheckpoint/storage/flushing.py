"""The background work after a write: its fsync, the removals that wait for that, and retention.

One thread flushes checkpoints and packs, in order. Retention has a second thread, because a pass
takes longer as the store grows and must not delay a flush.
"""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path

from nbcheckpoint.background import (
    ThreadPool,
    register_exit_handler,
    register_fork_reset,
    start_timer,
)
from nbcheckpoint.storage import filesystem
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.garbage_collection import enforce_limits_if_due, record_added_size
from nbcheckpoint.storage.store import Store

_PACK_FLUSH_DELAY_SECONDS = 1.0


class _FlushState:
    """The unfinished work of this process. A forked child starts without any."""

    def __init__(self) -> None:
        self.futures: list[Future[None]] = []  # until `take_flush_errors` sees that they are done
        # The files of each write that is not known to be durable, by its manifest's or pack's path.
        self.unflushed_paths: dict[Path, list[Path]] = {}
        # The store and added size of each pack whose flush is not scheduled yet, by its path.
        self.grown_packs: dict[str, tuple[Store, int]] = {}
        self.grown_packs_lock = threading.Lock()


_flush_pool = ThreadPool("flush", 1)
_retention_pool = ThreadPool("retention", 1)
_state = _FlushState()


@register_fork_reset
def _reset_state() -> None:
    global _state
    _state = _FlushState()


def schedule_flush(
    store: Store,
    paths: list[Path],
    size: int,
    *,
    is_frequent_write: bool,
    replaces: Sequence[Checkpoint] = (),
    optional_paths: Sequence[Path] = (),
) -> None:
    """Fsync the new files `paths` in the background, and then enforce the limits of `store`.

    Args:
        paths: The files of one checkpoint with the manifest last, or one pack.
        size: The number of bytes that were added to `store`.
        is_frequent_write: Passed to `enforce_limits_if_due`.
        replaces: Checkpoints to remove after the flush, if the last of `paths` still exists.
        optional_paths: Further files to fsync if they exist.
    """

    def flush_and_replace() -> None:
        _state.unflushed_paths[paths[-1]] = [*paths, *filter(os.path.exists, optional_paths)]
        _flush_pending_paths()
        if paths[-1].exists():
            for checkpoint in replaces:
                store.remove_checkpoint(checkpoint)

    def enforce_limits() -> None:
        wait([flush_future])
        enforce_limits_if_due(store, is_frequent_write=is_frequent_write)

    record_added_size(store, size)
    flush_future = _flush_pool.submit(flush_and_replace)
    _state.futures.append(flush_future)
    _retention_pool.submit(enforce_limits)


def record_pack_growth(store: Store, pack_path: str, size: int) -> None:
    """Flush `pack_path`, which grew by `size` bytes, within a second: once for all its appends."""
    with _state.grown_packs_lock:
        grown_packs = _state.grown_packs
        if not grown_packs:
            start_timer("packs", _PACK_FLUSH_DELAY_SECONDS, flush_grown_packs)
        _, earlier_size = grown_packs.get(pack_path, (store, 0))
        grown_packs[pack_path] = store, earlier_size + size


@register_exit_handler
def flush_grown_packs() -> None:
    """Schedule the flush of all grown packs now, without waiting for the timer."""
    with _state.grown_packs_lock:
        grown_packs = _state.grown_packs
        _state.grown_packs = {}
    for pack_path, (store, size) in grown_packs.items():
        schedule_flush(store, [Path(pack_path)], size, is_frequent_write=True)


def run_after_flush(action: Callable[[], object]) -> None:
    """Call `action` in the background after all scheduled flushes, unless one of them fails."""

    def flush_and_run() -> None:
        _flush_pending_paths()
        action()

    _state.futures.append(_flush_pool.submit(flush_and_run))


def is_flushed() -> bool:
    """Return whether all scheduled flushes have ended, successfully or not."""
    return all(future.done() for future in list(_state.futures))


def has_failed_flush() -> bool:
    """Return whether some write could not be made durable. Call `wait_until_flushed` first."""
    return bool(_state.unflushed_paths)


def take_flush_errors() -> list[BaseException]:
    """Return the errors of the flushes and actions that have ended since the last call."""
    finished = [future for future in list(_state.futures) if future.done()]
    for future in finished:
        _state.futures.remove(future)
    return [error for future in finished if (error := future.exception())]


def wait_until_flushed() -> None:
    """Block until all scheduled flushes and actions have ended."""
    _flush_pool.submit(lambda: None).result()


def wait_until_limits_enforced() -> None:
    """Block until the flushes and retention passes that `schedule_flush` started have ended."""
    _retention_pool.submit(lambda: None).result()


def _flush_pending_paths() -> None:
    """Fsync all unflushed writes. One that fails is retried, and blocks removals until it works."""
    for key, paths in list(_state.unflushed_paths.items()):
        with suppress(FileNotFoundError):  # The checkpoint has already been removed.
            filesystem.fsync_paths(*paths)
        del _state.unflushed_paths[key]
