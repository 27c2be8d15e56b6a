"""Writing a checkpoint: the data files first, then the journal entry, and the manifest last."""

import errno
import os
import secrets
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any, override

from nbcheckpoint.formatting import format_size
from nbcheckpoint.storage.change_log import ChangeLog, is_logged_file, list_stored_files
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.checksums import (
    SECTION_BYTES,
    Algorithm,
    BytesLike,
    DeduplicatingWriter,
    FileEntry,
    FileTable,
    ProgressCallback,
    compute_checksum,
    run_in_parallel,
    split_sections,
)
from nbcheckpoint.storage.drafts import create_draft
from nbcheckpoint.storage.filesystem import format_timestamp, get_unique_time
from nbcheckpoint.storage.flushing import schedule_flush
from nbcheckpoint.storage.journal import get_journal_filename
from nbcheckpoint.storage.limits import MANIFEST_LIMIT, check_content
from nbcheckpoint.storage.manifest import (
    CheckpointKind,
    Manifest,
    encode_manifest,
)
from nbcheckpoint.storage.marks import CHECKPOINT_ID_LENGTH, Marks
from nbcheckpoint.storage.signing import ensure_signer
from nbcheckpoint.storage.store import Store
lazy from nbcheckpoint.storage import arrays

# A write must leave this multiple of its size free on the disk, within the two bounds.
_RESERVE_FACTOR = 10
MIN_FREE_BYTES = 10**7
_MAX_RESERVE_BYTES = 10**9
_MAX_LINK_SOURCE_COUNT = 4

type _FileJobs = dict[str, Callable[[], FileEntry]]  # functions that each write a file, by name


@dataclass
class CheckpointData:
    """The data of a checkpoint that has not been written yet."""

    files: dict[str, Sequence[BytesLike]] = field(default_factory=dict)  # parts, by file name
    arrays: list[Any] = field(default_factory=list)  # NumPy arrays

    @property
    def files_size(self) -> int:
        """The size of `files` in bytes."""
        return sum(len(part) for parts in self.files.values() for part in parts)

    @property
    def size(self) -> int:
        """The total size in bytes, before compression."""
        arrays_size: int = sum(array.nbytes for array in self.arrays)
        return self.files_size + arrays_size


@dataclass
class Destination:
    """Where a checkpoint is written, and which notebook and cell it is journaled for."""

    store: Store
    series: str
    code_digest: str
    notebook: str
    cell_id: str = ""
    subdirectory: str = ""  # of the series, for the large results of a step


class _IncrementalWriter(DeduplicatingWriter):
    """A writer that only writes arrays' chunks, and collects the other files in `logged_files`."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.logged_files: dict[str, bytes] = {}

    @override
    def write_file(self, name: str, parts: Sequence[BytesLike], algorithm: Algorithm) -> FileEntry:
        if not is_logged_file(name):
            return super().write_file(name, parts, algorithm)
        content = self.logged_files[name] = b"".join(parts)
        return len(content), compute_checksum([content], algorithm)


def write_checkpoint(
    destination: Destination,
    manifest: Manifest,
    data: CheckpointData,
    replaces: Sequence[Checkpoint] = (),
    progress: ProgressCallback | None = None,
    link_source: Checkpoint | None = None,
    change_log: ChangeLog | None = None,
) -> Checkpoint:
    """Write `data` to `destination` as a new checkpoint, and return it.

    On return the checkpoint survives the death of this process. It is flushed in the background.

    Args:
        manifest: Its `created_at`, `files`, `sections` and `arrays` are filled in.
        replaces: Checkpoints to remove once the new one is durable.
        progress: Receives the fraction that has been written.
        link_source: The checkpoint to share identical files with; by default, the newest
            versions of the series.
        change_log: If it is given, the checkpoint is an incremental snapshot in this log.

    Raises:
        OSError: A write failed, too little disk space would be left, or the manifest would
            exceed its limit. No checkpoint appears.
    """
    store = destination.store
    series = destination.series
    signer = ensure_signer()
    parent = store.ensure_user_directory("checkpoints", series) / destination.subdirectory
    check_free_space(store, data.size)
    manifest.created_at = name_time = get_unique_time()
    if store.has_had_remote:  # The name must sort after those from other machines' clocks.
        name_time = store.listener.get_cached_view(store).read_marks(series).get_next_time()
    checkpoint_id = secrets.token_hex(CHECKPOINT_ID_LENGTH // 2)
    directory_name = f"{format_timestamp(name_time)}-{destination.code_digest[:16]}-{checkpoint_id}"
    directory = parent / directory_name
    with create_draft(directory) as commit_manifest:
        find_sources = partial(_find_link_sources, destination, link_source, manifest.kind)
        writer_class = _IncrementalWriter if change_log else DeduplicatingWriter
        file_writer = writer_class(str(directory), store.user_prefix, find_sources)
        _write_data(file_writer, manifest, data, progress)
        encoded_manifest = encode_manifest(manifest, signer)
        check_content("its manifest", encoded_manifest, MANIFEST_LIMIT)
        if manifest.kind.is_journaled:
            store.record_use(destination.notebook, series, checkpoint_id, destination.cell_id)
        added_size = manifest.data_size + len(encoded_manifest)
        if change_log and isinstance(file_writer, _IncrementalWriter):
            files = file_writer.logged_files
            encoded_manifest, added_size = change_log.write_snapshot(
                directory, files, encoded_manifest
            )
            added_size += manifest.data_size - sum(map(len, files.values()))
        commit_manifest(encoded_manifest)
    if change_log:
        change_log.commit()
    # The journal is flushed too: without its entry, `restore` would not find the checkpoint.
    journal_path = store.get_user_path("notebooks", get_journal_filename(destination.notebook))
    is_frequent_write = not manifest.kind.is_journaled
    schedule_flush(
        store,
        [directory / name for name in list_stored_files(manifest, is_incremental=bool(change_log))],
        added_size,
        is_frequent_write=is_frequent_write,
        replaces=replaces,
        optional_paths=[journal_path],
    )
    if manifest.kind is not CheckpointKind.START:
        store.listener.on_checkpoint_committed(store, series, is_urgent=not is_frequent_write)
    marks = Marks({}, lambda: parent)
    return Checkpoint(
        str(directory), checkpoint_id, destination.code_digest, series, marks, [signer]
    )


def check_free_space(store: Store, size: int) -> None:
    """Raise `OSError` if writing `size` bytes to `store` would leave less than its reserve."""
    reserve = max(MIN_FREE_BYTES, min(_RESERVE_FACTOR * size, _MAX_RESERVE_BYTES))
    if shutil.disk_usage(store.root).free - size < reserve:
        message = f"less than {format_size(reserve)} would be left on the disk"
        raise OSError(errno.ENOSPC, message)


def _find_link_sources(
    destination: Destination, link_source: Checkpoint | None, kind: CheckpointKind
) -> list[tuple[str, FileTable]]:
    """Return the directory and files of each checkpoint that may have identical files."""
    if link_source:
        return [(link_source.directory, link_source.summary.files)]
    if not kind.has_versions:
        return []
    versions = destination.store.iter_versions(destination.series)
    sources = islice(
        (version for version in versions if version.summary.files), _MAX_LINK_SOURCE_COUNT
    )
    return [(source.directory, source.summary.files) for source in sources]


def _write_data(
    file_writer: DeduplicatingWriter,
    manifest: Manifest,
    data: CheckpointData,
    progress: ProgressCallback | None,
) -> None:
    """Write the files and arrays of `data`, and list them in `manifest`."""
    file_jobs: _FileJobs = {}
    section_jobs: dict[str, list[Callable[[], str]]] = {}
    for name, parts in data.files.items():
        if sum(map(len, parts)) <= SECTION_BYTES:
            manifest.files[name] = file_writer.write_file(name, parts, "sha256")
        else:
            file_jobs[name] = partial(file_writer.write_file, name, parts, "xxh3")
            section_jobs[name] = [
                partial(compute_checksum, section, "sha256") for section in split_sections(parts)
            ]
    for index, array in enumerate(data.arrays):
        file_jobs |= _prepare_array(file_writer, manifest, f"{index}.zarr", array)
    jobs: list[Callable[[], Any]] = [*chain(file_jobs.values(), *section_jobs.values())]
    results = iter(run_in_parallel(jobs, progress))
    manifest.files.update(zip(file_jobs, results, strict=False))
    manifest.sections = {
        name: [*islice(results, len(checksum_jobs))] for name, checksum_jobs in section_jobs.items()
    }


def _prepare_array(
    file_writer: DeduplicatingWriter, manifest: Manifest, path: str, array: Any
) -> _FileJobs:
    """Create the directory `path`, add `array` to `manifest`, and return a job for each file."""
    layout = arrays.choose_layout(array, path)

    def write_chunk(chunk: arrays.ArrayChunk) -> FileEntry:
        return file_writer.write_file(chunk.filename, arrays.encode_chunk(chunk, layout), "xxh3")

    manifest.arrays.append(layout)
    os.mkdir(os.path.join(file_writer.directory, path))
    metadata_name = f"{path}/zarr.json"
    metadata = arrays.encode_metadata(array, layout)
    jobs: _FileJobs = {
        metadata_name: partial(file_writer.write_file, metadata_name, [metadata], "sha256")
    }
    for chunk in arrays.iter_chunks(array, layout):
        jobs[chunk.filename] = partial(write_chunk, chunk)
    return jobs
