"""Logs a run's writes, and truncates appended files to the size that they had at a snapshot."""

import builtins
import io
import os
import shutil
import stat
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization.scopes import Namespace
from nbcheckpoint.storage.filesystem import (
    format_timestamp,
    fsync_paths,
    get_unique_time,
    make_safe_name,
)
from nbcheckpoint.tracking.files.digests import (
    FileDigests,
    GlobPattern,
    compute_names_digest,
    hash_file_range,
)
from nbcheckpoint.tracking.inputs import InputKey, InputKind

# The size of a path that does not exist, and of one that is not a regular file.
ABSENT_SIZE = -1
NON_FILE_SIZE = -2


class WriteLogEntry(NamedTuple):
    """The first write to `path` after a snapshot. It is stored as a JSON list.

    Attributes:
        size_before: The result of `get_file_size` before the write.
        was_inspected: The run had read the file, or tested for it.
    """

    path: str
    is_append: bool
    size_before: int
    was_inspected: bool


class AppendedBytes(NamedTuple):
    """A write log entry for `byte_count` bytes that are about to be appended to `path`."""

    path: str
    byte_count: int  # negative for bytes that a resume has removed


class PendingWrite(NamedTuple):
    """A write to `path` that is about to happen.

    Attributes:
        log_index: The index of its `WriteLogEntry`, if this is the first rewrite since the snapshot
            of an existing file that the run has inspected. Otherwise None.
        source: For a rename, the old path.
    """

    path: str
    log_index: int | None
    source: str | None


class FilePrefix(NamedTuple):
    """The `size` and `digest` of a growing file at a snapshot. It is stored as a JSON list."""

    size: int
    digest: str


class TruncationPlan(NamedTuple):
    """The size to truncate each file to, and the paths that need a rollback but cannot have it."""

    sizes: dict[str, int]
    skipped_paths: list[str]


class _PrefixHash(NamedTuple):
    hasher: xxhash.xxh3_128
    hashed_size: int


class WriteLog:
    """Tracks the writes of a run, and logs the first to each path after a snapshot in advance.

    Attributes:
        append_entry: Stores an entry. Nothing is logged while it is None.
        listener: Receives each write, except those to a database.
        entry_count: The number of entries in the log.
        counted_paths: The paths that have been passed to `record_appended_bytes`.
    """

    def __init__(self, digests: FileDigests) -> None:
        self.append_entry: Callable[[Any], None] | None = None
        self.listener: Callable[[PendingWrite], None] | None = None
        self.entry_count = 0
        self.counted_paths: set[str] = set()
        self._digests = digests
        self._prefix_hashes: dict[str, _PrefixHash] = {}
        self._logged_since_snapshot: set[tuple[str, bool]] = set()  # path, is_append

    def list_appended_paths(self) -> list[str]:
        """Return the paths whose latest write was an append."""
        return list(self._prefix_hashes)

    def record_write(
        self,
        path: str,
        *,
        is_append: bool,
        was_inspected: bool = False,
        is_database: bool = False,
        source: str | None = None,
    ) -> None:
        """Record that `path` is about to be written. See `WriteLogEntry` and `PendingWrite`."""
        log_index = None
        if not is_append:
            self._prefix_hashes.pop(path, None)
        elif path not in self._prefix_hashes:
            self._prefix_hashes[path] = _PrefixHash(xxhash.xxh3_128(), 0)
        if self.append_entry and (path, is_append) not in self._logged_since_snapshot:
            self._logged_since_snapshot.add((path, is_append))
            size = get_file_size(self._digests.get_absolute_path(path))
            self.append_entry(WriteLogEntry(path, is_append, size, was_inspected))
            if was_inspected and size >= 0 and not is_append:
                log_index = self.entry_count
            self.entry_count += 1
        if self.listener and not is_database:
            self.listener(PendingWrite(path, log_index, source))

    def record_appended_bytes(self, path: str, byte_count: int) -> None:
        """Log that `byte_count` bytes are about to be appended to `path`, if that is tracked."""
        if path not in self._prefix_hashes:
            return
        is_new = path not in self.counted_paths
        self.counted_paths.add(path)
        if self.append_entry and (byte_count or is_new):
            self.append_entry(AppendedBytes(path, byte_count))
            self.entry_count += 1

    def record_snapshot(self, open_paths: Iterable[str]) -> dict[str, FilePrefix]:
        """Return the current prefix of each appended file and of each of `open_paths`."""
        for path in open_paths:
            self._prefix_hashes.setdefault(path, _PrefixHash(xxhash.xxh3_128(), 0))
        prefixes = {}
        for path, (hasher, hashed_size) in list(self._prefix_hashes.items()):
            absolute_path = self._digests.get_absolute_path(path)
            if (size := get_file_size(absolute_path)) >= hashed_size:
                hash_file_range(hasher, absolute_path, hashed_size, size)
                self._prefix_hashes[path] = _PrefixHash(hasher, size)
                prefixes[path] = FilePrefix(size, hasher.hexdigest())
        self._logged_since_snapshot.clear()
        return prefixes


def plan_truncation(
    digests: FileDigests,
    prefixes: Mapping[str, FilePrefix],
    later_writes: Sequence[WriteLogEntry],
    end_time: float,
    open_paths: Collection[str],
) -> TruncationPlan:
    """Decide how to roll files back to a snapshot.

    A file is truncated if only this run has appended to it. It is deleted if the run created it
    and inspects it.

    Args:
        prefixes: What `WriteLog.record_snapshot` returned for the snapshot.
        later_writes: The log entries after the snapshot.
        end_time: When the run was last alive. A later change was made by something else.
        open_paths: The files that were open for writing at the snapshot.

    Raises:
        UnsupportedObjectError: A file that the run needs no longer has the snapshot's prefix.
    """
    targets = {entry.path: FilePrefix(entry.size_before, "") for entry in reversed(later_writes)}
    targets |= prefixes
    inspected_paths = {entry.path for entry in later_writes if entry.was_inspected}
    overwritten_paths = {entry.path for entry in later_writes if not entry.is_append}
    plan = TruncationPlan({}, [])
    for path, (target_size, digest) in targets.items():
        absolute_path = digests.get_absolute_path(path)
        size = get_file_size(absolute_path)
        is_inspected = path in inspected_paths
        can_truncate = path not in overwritten_paths or (
            target_size == ABSENT_SIZE and is_inspected
        )
        has_grown = size > max(target_size, ABSENT_SIZE)
        is_intact = size == target_size or (
            has_grown and os.path.getmtime(absolute_path) <= end_time
        )
        if is_intact and digest:
            hasher = xxhash.xxh3_128()
            hash_file_range(hasher, absolute_path, 0, target_size)
            is_intact = hasher.hexdigest() == digest
        if can_truncate and is_intact:
            plan.sizes[path] = target_size
        elif path in open_paths or (can_truncate and size < target_size):
            raise UnsupportedObjectError(f"{path} is not as the run left it")
        elif (size >= 0 and can_truncate) or (is_inspected and size != NON_FILE_SIZE):
            plan.skipped_paths.append(path)
    return plan


def truncate_with_backup(absolute_path: str, size: int, backup_directory: Path) -> None:
    """Truncate a file to `size`, or delete it if `size` is `ABSENT_SIZE`.

    The removed bytes are durably stored in `backup_directory` first.
    """
    if get_file_size(absolute_path) <= size:
        return
    back_up_tail(absolute_path, max(0, size), backup_directory)
    if size == ABSENT_SIZE:
        os.remove(absolute_path)
    else:
        os.truncate(absolute_path, size)


def back_up_tail(absolute_path: str, offset: int, backup_directory: Path) -> None:
    """Durably store the bytes of a file from `offset` on in `backup_directory`."""
    name = make_safe_name(os.path.basename(absolute_path))
    backup_path = backup_directory / f"{format_timestamp(get_unique_time())}-{name}"
    with open(absolute_path, "rb") as file, open(backup_path, "xb") as backup:
        shutil.copymode(absolute_path, backup_path)
        file.seek(offset)
        shutil.copyfileobj(file, backup)
    fsync_paths(backup_path)


@contextmanager
def prevent_truncation(
    namespace: Namespace, paths: Collection[str], may_truncate: Callable[[], bool]
) -> Iterator[None]:
    """Make `open(path, "w")` keep the contents of each of `paths`, within the block.

    Args:
        namespace: The notebook's variables, which may have their own `open`.
        may_truncate: Returns whether another file may be truncated. If not, `open` raises
            `UnsupportedObjectError`.
    """
    is_active = True  # A module that is imported within the block may keep the patched `open`.

    def open_descriptor(path: Any, flags: int) -> int:
        if is_active and os.fspath(path) in paths:
            flags &= ~(os.O_TRUNC | os.O_EXCL)
        elif is_active and flags & os.O_TRUNC and not may_truncate():
            raise UnsupportedObjectError(f"it would now write {path}")
        return os.open(path, flags, 0o666)

    try:
        with ExitStack() as exit_stack:
            for variables in (vars(builtins), vars(io), namespace):
                if "open" in variables:
                    exit_stack.callback(variables.__setitem__, "open", variables["open"])
                    variables["open"] = partial(variables["open"], opener=open_descriptor)
            yield
    finally:
        is_active = False


def compute_earlier_listing_digest(
    digests: FileDigests, key: InputKey, sizes_before: Mapping[str, int]
) -> str:
    """Return the digest that a `LISTING` or `GLOB` input had before some writes.

    Args:
        sizes_before: For each written path, the result of `get_file_size` before the write.
    """
    pattern = GlobPattern.from_key(key) if key.kind is InputKind.GLOB else None
    if pattern:
        names = {os.path.normpath(path): path for path in digests.list_matches(pattern)}
    else:
        entries = digests.list_entries(key.name) or ()
        names = {os.path.normpath(os.path.join(key.name, name)): name for name in entries}
    for path, size in sizes_before.items():
        if size == ABSENT_SIZE:
            names.pop(path, None)
        elif path in names:
            continue
        elif pattern:
            if Path(path).match(pattern.text):
                names[path] = path
        elif (os.path.dirname(path) or ".") == key.name:
            name = os.path.basename(path)
            names[path] = f"{name}/" if size == NON_FILE_SIZE else name
    return compute_names_digest(names.values())


def get_file_size(absolute_path: str) -> int:
    """Return the size of a regular file, or else `ABSENT_SIZE` or `NON_FILE_SIZE`."""
    try:
        stat_result = os.stat(absolute_path)
    except OSError, ValueError:
        return ABSENT_SIZE
    return stat_result.st_size if stat.S_ISREG(stat_result.st_mode) else NON_FILE_SIZE
