"""Enforcing a store's limits, and removing the files that killed processes leave behind.

A retention pass reads the whole store, so a *size log* decides when one is due. Its first line
has the result of the last pass, and each later save appends a line with its size.

Only files whose names match the store's own patterns are ever removed.
"""

import logging
import os
import re
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nbcheckpoint.errors import NewerFormatError, summarize_error
from nbcheckpoint.formatting import format_count, format_duration, format_list, format_size
from nbcheckpoint.storage.adoption import ADOPTIONS_DIRECTORY
from nbcheckpoint.storage.autosaves import AUTOSAVE_SERIES, get_checkpoint_address, remove_autosaves
from nbcheckpoint.storage.call_index import CALLS_DIRECTORY
from nbcheckpoint.storage.checkpoint import DIRECTORY_NAME_PATTERN, Checkpoint
from nbcheckpoint.storage.drafts import delete_abandoned_draft, is_abandoned
from nbcheckpoint.storage.filesystem import (
    SAFE_NAME_PATTERN,
    TEMPORARY_NAME_PATTERN,
    is_older_than,
    list_directory,
    walk_files,
)
from nbcheckpoint.storage.index_files import INDEXES_DIRECTORY
from nbcheckpoint.storage.journal import JOURNAL_FILENAME_PATTERN, JournalEntry, compact_journal
from nbcheckpoint.storage.limits import read_metadata
from nbcheckpoint.storage.manifest import CheckpointKind
from nbcheckpoint.storage.marks import CHECKPOINT_ID_LENGTH, MarkSuffix
from nbcheckpoint.storage.processes import is_named_process_alive
from nbcheckpoint.storage.retention import (
    Removal,
    RetentionLimits,
    RetentionPlan,
    get_journal_ids,
)
from nbcheckpoint.storage.run_state import RunFiles, RunFileSuffix
from nbcheckpoint.storage.store import Store

# A younger file may belong to a write in progress.
_GRACE_PERIOD_SECONDS = 3600
_EMPTY_SERIES_MAX_AGE_SECONDS = 24 * 3600
_CACHE_MAX_AGE_SECONDS = 30 * 24 * 3600
# A mark on a checkpoint, or a file of a run.
_OWNED_FILE_PATTERN = re.compile(
    rf"(?P<owner_id>[0-9a-f]{{10}})\.({'|'.join((*MarkSuffix, *RunFileSuffix))})"
)
_CACHED_DIGEST_PATTERN = re.compile(r"[0-9_]+-[0-9a-f]{12}")

_SIZE_LOG_FILENAME = "ledger"
_MAX_SIZE_LOG_LINES = 1000
_MAX_PASS_INTERVAL_SECONDS = 24 * 3600
# Passes over more versions than this are rate-limited, to about 1% of the time.
_SMALL_STORE_VERSION_COUNT = 200
_PASS_INTERVAL_SECONDS_PER_VERSION = 0.01

_scanned_roots: set[Path] = set()  # the stores in which this process has started a pass
_retention_messages: deque[str] = deque(maxlen=20)


class _SizeLog(NamedTuple):
    """The content of a size log. Sizes are in bytes."""

    scanned_at: float = 0  # the Unix time of the last pass
    version_count: float = 0
    scanned_size: float = 0
    added_size: float = 0  # since the last pass
    save_count: int = 0


# Automatic retention


def record_added_size(store: Store, size: int) -> None:
    """Append a save of `size` bytes to the size log of `store`."""
    with suppress(OSError), open(store.get_user_path(_SIZE_LOG_FILENAME), "ab") as file:
        file.write(b"\n%d" % size)


def enforce_limits_if_due(store: Store, *, is_frequent_write: bool) -> None:
    """Run a retention pass over `store` if one is due. Errors become retention messages.

    Args:
        is_frequent_write: The caller is one of many writes, such as snapshots or calls, so passes
            are rate-limited even in a small store.
    """
    path = store.get_user_path(_SIZE_LOG_FILENAME)
    log = _read_size_log(path)
    if not _is_pass_due(store, log, is_frequent_write):
        if log.save_count > _MAX_SIZE_LOG_LINES:
            _write_size_log(path, log)
        return
    _scanned_roots.add(store.root)
    try:
        plan = _enforce_limits(store)
    except Exception as error:  # Nothing waits for the result of this thread.
        _add_retention_message(f"old versions could not be removed ({summarize_error(error)})")
        return
    latest_log = _read_size_log(path)  # The pass may have missed the saves made during it.
    new_log = _SizeLog(
        scanned_at=time.time(),
        version_count=len(plan.versions),
        scanned_size=plan.usage.total_size,
        added_size=max(0, latest_log.added_size - log.added_size),
        save_count=latest_log.save_count - log.save_count,
    )
    _write_size_log(path, new_log)


def take_retention_messages() -> list[str]:
    """Return and clear the status messages of the retention passes since the last call."""
    return [_retention_messages.popleft() for _ in range(len(_retention_messages))]


def _is_pass_due(store: Store, log: _SizeLog, is_frequent_write: bool) -> bool:
    settings = store.settings
    elapsed_seconds = abs(time.time() - log.scanned_at)
    is_over_size = log.scanned_size + log.added_size > settings.max_size
    may_exceed_limits = is_over_size or settings.max_age is not None
    if elapsed_seconds > _MAX_PASS_INTERVAL_SECONDS:
        return True
    if not log.save_count:  # The last pass included this save.
        return False
    if log.version_count <= _SMALL_STORE_VERSION_COUNT and not is_frequent_write:
        return may_exceed_limits or store.root not in _scanned_roots
    if is_over_size and log.added_size > settings.max_size / 20:
        return True
    version_count = max(log.version_count, _SMALL_STORE_VERSION_COUNT)
    min_interval = _PASS_INTERVAL_SECONDS_PER_VERSION * version_count
    return may_exceed_limits and elapsed_seconds > min_interval


def _enforce_limits(store: Store) -> RetentionPlan:
    plan = RetentionPlan(store)
    is_over_size = plan.usage.total_size > store.settings.max_size
    candidates = (version for version in plan.versions if not plan.get_retention_reason(version))
    plan.add_removals(plan.select_excess(candidates, RetentionLimits.from_store(store)))
    plan = plan.confirm_removals()
    if removals := plan.execute():
        _add_retention_message(_format_removals(store, removals, is_over_size))
    remove_orphaned_files(plan)
    return plan


def _format_removals(store: Store, removals: list[Removal], is_over_size: bool) -> str:
    names = format_list(dict.fromkeys(removal.version.summary.name for removal in removals))
    count = format_count(len(removals), "old version")
    freed = format_size(sum(removal.freed_size for removal in removals))
    if is_over_size:
        reason = f"to keep the store under {format_size(store.settings.max_size)}"
    else:
        reason = f"unused for over {format_duration(store.settings.max_age or 0)}"
    return f"removed {count} of {names} ({freed}), {reason}"


def _add_retention_message(message: str) -> None:
    _retention_messages.append(message)
    logging.getLogger("nbcheckpoint").info("%s", message)


def _read_size_log(path: Path) -> _SizeLog:
    """Parse the log at `path`. A missing or torn one has a time of 0, so that a pass is due."""
    try:
        header, *lines = read_metadata(path).split(b"\n")
        sizes = list(map(float, lines))
        scanned_at, version_count, scanned_size = (
            map(float, header.split()) if header else (0, 0, 0)
        )
        return _SizeLog(scanned_at, version_count, scanned_size, sum(sizes), len(sizes))
    except OSError, ValueError:
        return _SizeLog()


def _write_size_log(path: Path, log: _SizeLog) -> None:
    """Overwrite `path` in place, because a new file could make a deletion of the store fail."""
    text = f"{log.scanned_at} {log.version_count} {log.scanned_size}"
    if log.save_count > 0:
        text += f"\n{log.added_size}"
    with suppress(OSError), open(path, "r+") as file:
        file.truncate()
        file.write(text)


# Orphaned files


def remove_orphaned_files(plan: RetentionPlan, *, dry_run: bool = False) -> int:
    """Remove abandoned drafts, unused marks and temporary files from the user's directory.

    Args:
        plan: A scan of the store.
        dry_run: Only compute the size.

    Returns:
        The freed size in bytes.
    """
    freed_size = _remove_orphaned_shards(plan, dry_run)
    for path in _find_orphan_candidates(plan):
        # Another process may be removing the same path, or a virus scanner may have locked it.
        with suppress(OSError):
            size = path.lstat().st_size
            remove_path: Callable[[Path], None] = Path.unlink
            if path.is_dir() and DIRECTORY_NAME_PATTERN.fullmatch(path.name):
                if not is_abandoned(path):
                    continue
                size = _measure_unshared_files(path)
                remove_path = delete_abandoned_draft
            elif path.is_dir() and path.suffix == f".{RunFileSuffix.FILE_COPIES}":
                size = _measure_unshared_files(path)
                remove_path = shutil.rmtree
            elif path.is_dir():
                size = 0
                remove_path = Path.rmdir
            if not dry_run:
                remove_path(path)
            freed_size += size
    if not dry_run:
        _remove_stale_start_checkpoints(plan)
        _compact_journals(plan)
    return freed_size


def _remove_orphaned_shards(plan: RetentionPlan, dry_run: bool) -> int:
    """Remove the shards of kernels that were killed during an autosave; return their size."""
    autosave_versions = plan.versions_by_series.get(AUTOSAVE_SERIES, ())
    if any(isinstance(version.load_error, NewerFormatError) for version in autosave_versions):
        return 0  # It is unknown which shards such an index requires.
    # A live kernel may be about to write the index that requires a shard.
    shards = [
        shard
        for shard in plan.list_unreferenced_shards()
        if is_named_process_alive(shard.summary.writer_process) is False
        or is_older_than(shard.directory, _GRACE_PERIOD_SECONDS)
    ]
    if shards and not dry_run:
        with suppress(OSError):  # An index that cannot be read now may require them.
            remove_autosaves(plan.store, [], [*map(get_checkpoint_address, shards)])
    return sum(
        plan.usage.release_checkpoint(shard) for shard in shards if dry_run or not shard.is_present
    )


def _find_orphan_candidates(plan: RetentionPlan) -> Iterator[Path]:
    """Yield orphaned files, empty series, and checkpoint directories that may be abandoned."""
    store = plan.store
    checkpoints_directory = store.get_user_path("checkpoints")
    for series in list_directory(checkpoints_directory):
        versions = plan.versions_by_series.get(series, [])
        yield from _find_candidates_in_series(os.path.join(checkpoints_directory, series), versions)
        if not versions or len(versions[0].marks.paths) > len(versions):
            yield from _find_obsolete_invalidations(store, series)
        for version in versions:
            if version.kind is CheckpointKind.STEP and store.is_owned(version):
                calls_directory = os.path.join(version.directory, CALLS_DIRECTORY)
                yield from _find_candidates_in_series(calls_directory, [])
    for name in ("notebooks", ADOPTIONS_DIRECTORY, "digests", INDEXES_DIRECTORY, ""):
        directory = store.get_user_path(name)
        yield from _find_old_files(directory, TEMPORARY_NAME_PATTERN, _GRACE_PERIOD_SECONDS)
    yield from _find_old_files(
        store.get_user_path("digests"), _CACHED_DIGEST_PATTERN, _CACHE_MAX_AGE_SECONDS
    )
    yield from _find_old_files(
        store.get_user_path(INDEXES_DIRECTORY), SAFE_NAME_PATTERN, _CACHE_MAX_AGE_SECONDS
    )


def _find_candidates_in_series(directory: str, versions: list[Checkpoint]) -> Iterator[Path]:
    version_names = {version.directory_name for version in versions}
    other_names = set(list_directory(directory)) - version_names
    if not other_names:
        if (
            not versions
            and SAFE_NAME_PATTERN.match(os.path.basename(directory))
            and os.path.isdir(directory)
            and is_older_than(directory, _EMPTY_SERIES_MAX_AGE_SECONDS)
        ):
            yield Path(directory)
        return
    owner_ids = {name[-CHECKPOINT_ID_LENGTH:] for name in (*version_names, *other_names)}
    owner_ids |= {version.summary.run_id for version in versions}
    for name in other_names:
        path = os.path.join(directory, name)
        if DIRECTORY_NAME_PATTERN.fullmatch(name) and os.path.isdir(path):
            yield Path(path)
        elif (match := _OWNED_FILE_PATTERN.fullmatch(name)) and match["owner_id"] not in owner_ids:
            # Its checkpoint, or its run's first snapshot, may be about to appear.
            run_files = RunFiles(Path(directory), match["owner_id"])
            if is_older_than(path, _GRACE_PERIOD_SECONDS) and not run_files.is_running:
                yield Path(path)
        elif TEMPORARY_NAME_PATTERN.fullmatch(name) and is_older_than(path, _GRACE_PERIOD_SECONDS):
            yield Path(path)


def _find_obsolete_invalidations(store: Store, series: str) -> list[Path]:
    if store.has_had_remote:  # An invalidation may cover a copy in the remote, so it is permanent.
        return []
    marks = store.read_marks(series)
    directory_names = filter(DIRECTORY_NAME_PATTERN.fullmatch, marks.paths)
    present_ids = {name[-CHECKPOINT_ID_LENGTH:] for name in directory_names}
    paths = map(Path, marks.list_obsolete_invalidations(present_ids))
    return [path for path in paths if path.is_relative_to(store.get_user_path())]


def _find_old_files(directory: Path, pattern: re.Pattern[str], min_age: float) -> Iterator[Path]:
    for name in filter(pattern.fullmatch, list_directory(directory)):
        path = os.path.join(directory, name)
        if is_older_than(path, min_age) and os.path.isfile(path):
            yield Path(path)


def _measure_unshared_files(directory: Path) -> int:
    stat_results = map(os.lstat, walk_files(directory))
    return sum(stat_result.st_size for stat_result in stat_results if stat_result.st_nlink < 2)


def _remove_stale_start_checkpoints(plan: RetentionPlan) -> None:
    """Remove the `START` checkpoints of runs that were killed before their first snapshot."""
    for version in plan.versions:
        if (
            version.kind is CheckpointKind.START
            and is_older_than(version.directory, _GRACE_PERIOD_SECONDS)
            and not version.run_files.is_running
        ):
            plan.store.remove_checkpoint(version)


def make_journal_filter(versions: Iterable[Checkpoint]) -> Callable[[JournalEntry], bool]:
    """Return a predicate for the journal entries that a store with these `versions` needs."""
    present_ids = {entry_id for version in versions for entry_id in get_journal_ids(version)}
    # Recent entries are kept, because an entry is written before its checkpoint's manifest.
    cutoff_time = time.time() - _GRACE_PERIOD_SECONDS
    return lambda entry: entry.id in present_ids or entry.time > cutoff_time


def _compact_journals(plan: RetentionPlan) -> None:
    should_keep = make_journal_filter(plan.versions)
    directory = plan.store.get_user_path("notebooks")
    for name in filter(JOURNAL_FILENAME_PATTERN.fullmatch, list_directory(directory)):
        compact_journal(directory / name, should_keep)
