"""Transfers checkpoint files, step calls and journals in both directions.

A checkpoint's files are transferred in segments, and verified before an upload and after a
download. A step's calls are packs, which grow and are transferred in blocks, and a nested
checkpoint for each large result. Segments and blocks that the destination has are skipped. Each
machine uploads its own copy of a journal.
"""

import hashlib
import itertools
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from nbcheckpoint.errors import DamagedError, NewerFormatError
from nbcheckpoint.remote import keys
from nbcheckpoint.remote.backends.base import Backend, Listing
from nbcheckpoint.remote.connection import RemoteSession
from nbcheckpoint.remote.metadata_cache import SyncFlag
from nbcheckpoint.remote.timeouts import get_download_timeout
from nbcheckpoint.remote.warning_queue import add_warning
from nbcheckpoint.storage.call_index import CALLS_DIRECTORY
from nbcheckpoint.storage.call_store import get_pack_name
from nbcheckpoint.storage.checkpoint import DIRECTORY_NAME_PATTERN, Checkpoint
from nbcheckpoint.storage.checksums import (
    Algorithm,
    BytesLike,
    FileEntry,
    FileTable,
    read_verified,
    write_with_checksum,
)
from nbcheckpoint.storage.filesystem import list_directory, read_range, write_atomic
from nbcheckpoint.storage.garbage_collection import record_added_size
from nbcheckpoint.storage.journal import (
    JournalEntry,
    encode_entry,
    get_journal_filename,
    parse_entries,
)
from nbcheckpoint.storage.limits import (
    MANIFEST_LIMIT,
    METADATA_LIMIT,
    FileLimitError,
    check_content,
    read_limited,
)
from nbcheckpoint.storage.manifest import MANIFEST_FILENAME, decode_manifest
from nbcheckpoint.storage.marks import CALLERS_NAME
from nbcheckpoint.storage.store import Store
from nbcheckpoint.storage.writer import check_free_space

# Receives the length of each segment that has been transferred.
type _ByteCounter = Callable[[int], None]
# Transfers one file.
type _FileTransfer = Callable[[_ByteCounter, Backend], None]

_MISSING_DATA_MESSAGE = "some of its data is missing from the remote"


# Checkpoint files


def upload_files(
    session: RemoteSession,
    directory: Path,
    files: FileTable,
    prefix: str,
    listing: Listing,
    workspace: Path,
) -> int:
    """Upload the segments of `files` that the remote lacks, and return their size in bytes.

    Args:
        session: The session for the requests.
        directory: The local directory that contains the files.
        files: The size and checksum of each file, by its name.
        prefix: The key prefix of the segments.
        listing: The objects under `prefix`. Each uploaded segment is added to it.
        workspace: The caller's workspace, which is touched to show that it is in use.

    Raises:
        DamagedError: A local file does not match its entry in `files`.
    """
    missing_files = _select_missing_files(files, listing)
    transfers = [
        partial(_upload_file, directory, name, entry, prefix, listing)
        for name, entry in missing_files.items()
    ]
    return _run_transfers(session, transfers, missing_files.values(), workspace)


def download_files(
    session: RemoteSession,
    manifest_data: bytes,
    prefix: str,
    destination: Path,
    local_checkpoints: Iterable[Checkpoint],
) -> int:
    """Create a checkpoint directory atomically, and return the number of bytes downloaded.

    Args:
        session: The session for the requests.
        manifest_data: The checkpoint's encoded manifest.
        prefix: The key prefix of its segments.
        destination: The directory to create.
        local_checkpoints: Checkpoints whose files are linked, not downloaded, if they are equal.

    Raises:
        DamagedError: The manifest is malformed, or a segment is missing or corrupt.
    """
    manifest = decode_manifest(manifest_data).manifest
    files = {name: (size, checksum) for name, (size, checksum) in manifest.files.items()}
    # An empty file has no segments, so it never counts as missing, but it must be created too.
    empty_files = {name: entry for name, entry in files.items() if entry[0] == 0}
    distinct_files = _select_missing_files(files, {}) | empty_files
    local_copies = {
        (size, checksum): Path(checkpoint.directory, name)
        for checkpoint in local_checkpoints
        for name, (size, checksum) in checkpoint.summary.files.items()
    }
    remote_files = {
        name: entry for name, entry in distinct_files.items() if entry not in local_copies
    }
    if _select_missing_files(remote_files, session.list_objects(prefix)):
        raise DamagedError(_MISSING_DATA_MESSAGE)
    with session.cache.create_workspace() as workspace:
        check_free_space(session.cache.store, sum(size for size, _ in files.values()))
        for directory in {(workspace / name).parent for name in files}:
            directory.mkdir(exist_ok=True)
        transfers = [
            partial(_link_or_download, prefix, workspace / name, entry, local_copies.get(entry))
            for name, entry in distinct_files.items()
        ]
        byte_count = _run_transfers(session, transfers, distinct_files.values(), workspace)
        names_by_entry = {entry: name for name, entry in distinct_files.items()}
        for name in files.keys() - distinct_files.keys():
            link_or_copy(workspace / names_by_entry[files[name]], workspace / name)
        write_atomic(workspace / MANIFEST_FILENAME, manifest_data)
        _install_checkpoint(workspace, destination)
    record_added_size(session.cache.store, byte_count)
    return byte_count


def download_file(prefix: str, path: Path, entry: FileEntry, backend: Backend) -> None:
    """Download the file that `entry` describes from the segments under `prefix` to `path`."""
    _link_or_download(prefix, path, entry, None, lambda _: None, backend)


def _select_missing_files(files: FileTable, listing: Listing) -> dict[str, FileEntry]:
    """Return one of `files` for each distinct content whose segments are not all in `listing`."""
    names_by_entry = {(size, checksum): name for name, (size, checksum) in files.items()}
    return {
        name: entry
        for entry, name in names_by_entry.items()
        if not keys.has_all_segments(entry, listing)
    }


def link_or_copy(source: Path, destination: Path) -> None:
    """Hard-link `source` as `destination`, or copy it if the file system has no hard links."""
    try:
        os.link(source, destination)
    except OSError:
        shutil.copyfile(source, destination)


def _run_transfers(
    session: RemoteSession,
    transfers: Sequence[_FileTransfer],
    entries: Iterable[FileEntry],
    workspace: Path,
) -> int:
    """Run `transfers`, report progress against the sizes in `entries`, and return the bytes."""
    total_size = sum(size for size, _ in entries)
    segment_sizes: list[int] = []

    def report_progress(finished_fraction: float) -> None:
        os.utime(workspace)  # Otherwise another process would delete it as abandoned.
        if session.progress and total_size:
            session.progress(1.0 if finished_fraction == 1 else sum(segment_sizes) / total_size)

    jobs = [partial(transfer, segment_sizes.append) for transfer in transfers]
    session.run_jobs(jobs, report_progress)
    return sum(segment_sizes)


def _upload_file(
    directory: Path,
    name: str,
    entry: FileEntry,
    prefix: str,
    listing: Listing,
    count_bytes: _ByteCounter,
    backend: Backend,
) -> None:
    # Other uploads trust a segment by its name, so verify the whole file before sending any.
    size, _ = entry
    first_segment = bytearray(min(size, keys.SEGMENT_BYTES))
    read_verified(str(directory), name, entry, first_segment)
    for index, (segment_name, length) in enumerate(keys.iter_segments(entry)):
        if listing.get(segment_name) != length:
            offset = index * keys.SEGMENT_BYTES
            data = read_range(directory / name, offset, length) if offset else first_segment
            backend.put_object(f"{prefix}/{segment_name}", data)
            listing[segment_name] = length
            count_bytes(length)


def _link_or_download(
    prefix: str,
    path: Path,
    entry: FileEntry,
    local_copy: Path | None,
    count_bytes: _ByteCounter,
    backend: Backend,
) -> None:
    """Create `path` from `local_copy` if that matches `entry`, or else from the remote."""
    if local_copy:
        with suppress(OSError, DamagedError):
            link_or_copy(local_copy, path)
            read_verified(str(path.parent), path.name, entry)
            return
        path.unlink(missing_ok=True)

    def download_segments() -> Iterator[BytesLike]:
        for segment_name, length in keys.iter_segments(entry):
            data = backend.get_object(f"{prefix}/{segment_name}", length)
            if data is None or len(data) != length:
                raise DamagedError(_MISSING_DATA_MESSAGE)
            count_bytes(length)
            yield data

    _, checksum = entry
    algorithm: Algorithm = "xxh3" if checksum.startswith("xxh3:") else "sha256"
    if write_with_checksum(str(path), download_segments(), algorithm) != entry:
        # While objects with these names exist, no machine would upload intact ones.
        for segment_name, _ in keys.iter_segments(entry):
            backend.delete_object(f"{prefix}/{segment_name}")
        raise DamagedError(f"{path.name} does not match its checksum")


def _install_checkpoint(workspace: Path, destination: Path) -> None:
    """Rename `workspace` to `destination`, unless another process created the checkpoint first."""
    manifest_path = destination / MANIFEST_FILENAME
    if not manifest_path.exists():
        shutil.rmtree(destination, ignore_errors=True)  # The remains of an interrupted removal.
    try:
        workspace.rename(destination)
    except OSError:
        if not manifest_path.exists():
            raise


# Step calls


def compute_change_token(step: Checkpoint) -> str:
    """Return a digest that changes whenever `step` gains pack data or a nested checkpoint."""
    contents = (_get_pack_sizes(step), _list_nested_checkpoints(step))
    return hashlib.sha256(repr(contents).encode()).hexdigest()[:32]


def upload_calls(session: RemoteSession, step: Checkpoint, workspace: Path) -> int:
    """Upload the calls of `step` that the remote lacks, and return their size in bytes.

    Nested checkpoints are uploaded before the pack records that reference them. `workspace` is
    touched to show that it is in use.
    """
    prefix = keys.get_calls_prefix(step.series, step.directory_name)
    calls_directory = _get_calls_directory(step)
    pack_sizes = _get_pack_sizes(step)
    listing = session.list_objects(prefix)
    remote_names = keys.match_names(keys.MANIFEST_PATTERN, listing)
    byte_count = 0
    for name in sorted(set(_list_nested_checkpoints(step)) - remote_names):
        # The other calls can still be uploaded.
        with suppress(DamagedError, NewerFormatError, FileLimitError):
            directory = calls_directory / name
            manifest_data = read_limited(directory / MANIFEST_FILENAME, MANIFEST_LIMIT)
            files = decode_manifest(manifest_data).manifest.files
            byte_count += upload_files(session, directory, files, prefix, listing, workspace)
            session.write_objects({f"{prefix}/{name}.json": manifest_data})
    jobs = [
        partial(_upload_block, calls_directory / pack_name, offset, f"{prefix}/{pack_name}.{index}")
        for pack_name, size in pack_sizes.items()
        for index, offset in enumerate(range(0, size, keys.BLOCK_BYTES))
        if listing.get(f"{pack_name}.{index}", 0) < min(keys.BLOCK_BYTES, size - offset)
    ]
    return byte_count + sum(session.run_jobs(jobs))


def download_calls(session: RemoteSession, step: Checkpoint, *, include_nested: bool) -> int:
    """Extend the packs of `step` to their length in the remote, and return the bytes added.

    With `include_nested`, first download each nested checkpoint that is missing locally.
    """
    prefix = keys.get_calls_prefix(step.series, step.directory_name)
    calls_directory = _get_calls_directory(step)
    pack_sizes = _get_pack_sizes(step)
    listing = session.list_objects(prefix)
    if _has_evicted_block(step, listing, pack_sizes):
        _invalidate_versions_with_tombstones(session, step.series)
    if listing:
        calls_directory.mkdir(exist_ok=True)
    byte_count = 0
    if include_nested:
        remote_names = keys.match_names(keys.MANIFEST_PATTERN, listing)
        for name in sorted(remote_names - set(_list_nested_checkpoints(step))):
            byte_count += download_nested_checkpoint(session, step, name)
    jobs = [
        partial(_extend_pack, calls_directory / name, pack_sizes.get(name, 0), prefix, listing)
        for name in keys.match_names(keys.BLOCK_PATTERN, listing)
    ]
    return byte_count + sum(session.run_jobs(jobs))


def download_nested_checkpoint(
    session: RemoteSession, step: Checkpoint, name: str, *, use_timeout: bool = False
) -> int:
    """Download the nested checkpoint `name` of `step`, and return the number of bytes.

    With `use_timeout`, the download fails once recomputing the call would be better.

    Raises:
        DamagedError: The checkpoint is missing from the remote, or is corrupt.
    """
    prefix = keys.get_calls_prefix(step.series, step.directory_name)
    manifest_data = None
    if DIRECTORY_NAME_PATTERN.fullmatch(name):
        (manifest_data,) = session.read_objects([f"{prefix}/{name}.json"])
    if not manifest_data:
        raise DamagedError("it is missing from the remote")
    calls_directory = _get_calls_directory(step)
    calls_directory.mkdir(exist_ok=True)
    try:
        if use_timeout:
            timeout = get_download_timeout(decode_manifest(manifest_data).manifest)
            session = replace(session, deadline=time.monotonic() + timeout)
        return download_files(session, manifest_data, prefix, calls_directory / name, ())
    except DamagedError:
        # Once the manifest is deleted, a machine that has the checkpoint uploads it again.
        session.delete_objects(prefix, [f"{name}.json"])
        raise


def delete_calls(session: RemoteSession, series: str, step_name: str) -> None:
    """Delete from the remote the calls of the step version `step_name` in `series`."""
    prefix = keys.get_calls_prefix(series, step_name)
    patterns = (keys.MANIFEST_PATTERN, keys.BLOCK_PATTERN, keys.SEGMENT_PATTERN)
    names = [
        name
        for name in session.list_objects(prefix)
        if any(pattern.fullmatch(name) for pattern in patterns)
    ]
    session.delete_objects(prefix, names)


def _has_evicted_block(step: Checkpoint, listing: Listing, pack_sizes: dict[str, int]) -> bool:
    """Return whether `listing` has an empty block that may have had data that `step` lacks."""
    empty_names = (name for name, size in listing.items() if not size)
    for name in filter(keys.BLOCK_PATTERN.fullmatch, empty_names):
        pack_name, _, index = name.rpartition(".")
        is_local = pack_sizes.get(pack_name, 0) >= (int(index) + 1) * keys.BLOCK_BYTES
        if not is_local and pack_name != get_pack_name(step):
            return True
    return False


def _invalidate_versions_with_tombstones(session: RemoteSession, series: str) -> None:
    """Invalidate each version of `series` that has had a call invalidated, whichever call it is."""
    marks = session.cache.view.read_marks(series)
    if version_ids := marks.get_hidden_ids(CALLERS_NAME) - marks.invalidated_ids:
        marks.invalidate(sorted(version_ids), [], [])


def _upload_block(pack_path: Path, offset: int, key: str, backend: Backend) -> int:
    data = read_range(pack_path, offset, keys.BLOCK_BYTES)
    backend.put_object(key, data)
    return len(data)


def _extend_pack(
    pack_path: Path, initial_size: int, prefix: str, listing: Listing, backend: Backend
) -> int:
    """Download the bytes of a pack that follow `initial_size`, and return their number.

    Each byte is written at its own offset, not appended, so two processes can do this concurrently.
    """
    size = initial_size
    for index in itertools.count(initial_size // keys.BLOCK_BYTES):
        block_name = f"{pack_path.name}.{index}"
        local_length = size - index * keys.BLOCK_BYTES  # negative if the previous block was short
        if local_length < 0 or listing.get(block_name, 0) <= local_length:
            break
        block = backend.get_object(f"{prefix}/{block_name}", keys.BLOCK_BYTES) or b""
        pack_path.touch()
        with open(pack_path, "r+b") as file:
            file.seek(size)
            size += file.write(block[local_length:])
    return size - initial_size


def _get_calls_directory(step: Checkpoint) -> Path:
    return step.path / CALLS_DIRECTORY


def _get_pack_sizes(step: Checkpoint) -> dict[str, int]:
    directory = _get_calls_directory(step)
    names = sorted(keys.match_names(keys.PACK_PATTERN, list_directory(directory)))
    return {name: os.path.getsize(directory / name) for name in names}


def _list_nested_checkpoints(step: Checkpoint) -> list[str]:
    directory = _get_calls_directory(step)
    names = filter(DIRECTORY_NAME_PATTERN.fullmatch, sorted(list_directory(directory)))
    return [name for name in names if (directory / name / MANIFEST_FILENAME).exists()]


# Journals


def upload_journals(session: RemoteSession, *, force: bool = False) -> None:
    """Upload the journals that have changed, or all with `force`.

    This machine's copy of a journal that no longer exists, as after a rename, is deleted.
    """
    cache = session.cache
    state = cache.get_journal_state()
    change_tokens = _get_journal_change_tokens(cache.store)
    for filename, change_token in change_tokens.items():
        if force or state.read_flag(filename, SyncFlag.CHANGE_TOKEN) != change_token:
            with suppress(FileLimitError):  # Reading the journal locally warns of it.
                path = cache.store.get_user_path("notebooks", filename)
                key = f"{keys.JOURNALS_PREFIX}/{filename}/{cache.get_machine_id()}"
                session.write_objects({key: read_limited(path, METADATA_LIMIT)})
            state.set_flag(filename, SyncFlag.CHANGE_TOKEN, change_token)
    for filename in state.list_flagged(SyncFlag.CHANGE_TOKEN) - change_tokens.keys():
        session.delete_objects(f"{keys.JOURNALS_PREFIX}/{filename}", [cache.get_machine_id()])
        state.clear_flags(filename, SyncFlag.CHANGE_TOKEN)


def download_journals(session: RemoteSession, notebook: str | None) -> None:
    """Download the other machines' journals of `notebook`, or of all notebooks if it is `None`.

    The entries are merged into one file for each notebook, separate from the local journal.
    """
    cache = session.cache
    if notebook is None:
        listed_names = list(session.list_objects(keys.JOURNALS_PREFIX))
    else:
        filename = get_journal_filename(notebook)
        machine_ids = session.list_objects(f"{keys.JOURNALS_PREFIX}/{filename}")
        listed_names = [f"{filename}/{machine_id}" for machine_id in machine_ids]
    copy_names = [
        name
        for name in sorted(listed_names)
        if keys.JOURNAL_COPY_PATTERN.fullmatch(name) and not name.endswith(cache.get_machine_id())
    ]
    copies = session.read_objects(f"{keys.JOURNALS_PREFIX}/{name}" for name in copy_names)
    entries_by_filename: dict[str, set[JournalEntry]] = {}
    for copy_name, data in zip(copy_names, copies, strict=True):
        filename = copy_name.partition("/")[0]
        try:
            check_content(f"{keys.JOURNALS_PREFIX}/{copy_name}", data or b"", METADATA_LIMIT)
        except FileLimitError as error:
            add_warning(copy_name, f"in the remote, {error}, so that journal is ignored.")
            continue
        # Journals are not signed, and an entry's series becomes part of a local path.
        entries_by_filename.setdefault(filename, set()).update(
            entry
            for entry in parse_entries(data or b"")
            if keys.SERIES_PATTERN.fullmatch(entry.series)
            and get_journal_filename(entry.notebook) == filename
        )
    for filename, entries in entries_by_filename.items():
        path = cache.store.ensure_user_directory("remote", "notebooks") / filename
        write_atomic(path, b"".join(map(encode_entry, sorted(entries))))


def _get_journal_change_tokens(store: Store) -> dict[str, str]:
    """Return the size and modification time of each journal of `store`, by its file name."""
    directory = store.get_user_path("notebooks")
    change_tokens = {}
    for filename in keys.match_names(keys.JOURNAL_PATTERN, list_directory(directory)):
        stat_result = (directory / filename).stat()
        change_tokens[filename] = f"{stat_result.st_size} {stat_result.st_mtime_ns}"
    return change_tokens
