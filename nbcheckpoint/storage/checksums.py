"""Reading and writing files with checksums, and hard-linking files whose content is identical."""

import hashlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Literal, Protocol

import xxhash

from nbcheckpoint.background import ThreadPool
from nbcheckpoint.errors import DamagedError
from nbcheckpoint.storage.filesystem import read_range

type Algorithm = Literal["sha256", "xxh3"]
type BytesLike = bytes | bytearray | memoryview
type ProgressCallback = Callable[[float], None]  # receives the completed fraction
type FileEntry = tuple[int, str]  # size in bytes, and checksum as `ALGORITHM:HEX`
type FileTable = Mapping[str, FileEntry]  # by path relative to the checkpoint's directory


class _Hasher(Protocol):
    """The methods that the hash objects of hashlib and xxhash have in common."""

    def update(self, data: BytesLike, /) -> None: ...

    def hexdigest(self) -> str: ...


# A longer file has a SHA-256 for each section of this size, so that threads can share the work.
SECTION_BYTES = 2 << 20
# Small enough that a block is still in the CPU cache for its second pass (hash, then write).
_BLOCK_BYTES = 512 * 1024
_THREAD_COUNT = min(8, os.cpu_count() or 1)
_HASHER_FACTORIES: dict[str, Callable[[], _Hasher]] = {
    "sha256": hashlib.sha256,
    "xxh3": xxhash.xxh3_128,
}
_FIRST_PROGRESS_DELAY_SECONDS = 1.0
_PROGRESS_INTERVAL_SECONDS = 0.5
MIN_SHARED_BYTES = 64 * 1024  # A smaller file is never hard-linked.
_MAX_RECENT_PATHS = 50_000

# By checksum: the file that this process last wrote or read, in any series.
_recent_paths: dict[str, str] = {}


def _create_hasher(algorithm: str) -> _Hasher:
    """Return a new hash object for `algorithm`; raise `KeyError` if that is unknown."""
    return _HASHER_FACTORIES[algorithm]()


def compute_checksum(parts: Iterable[BytesLike], algorithm: Algorithm) -> str:
    """Return the checksum of the concatenated `parts`, as `ALGORITHM:HEX`."""
    hasher = _create_hasher(algorithm)
    for part in parts:
        hasher.update(part)
    return f"{algorithm}:{hasher.hexdigest()}"


def write_with_checksum(path: str, parts: Iterable[BytesLike], algorithm: Algorithm) -> FileEntry:
    """Create the file `path` from `parts`; return its size and its checksum by `algorithm`."""
    hasher = _create_hasher(algorithm)
    size = _write_new_file(path, parts, hasher.update)
    return size, f"{algorithm}:{hasher.hexdigest()}"


def _write_new_file(
    path: str, parts: Iterable[BytesLike], on_block: Callable[[memoryview], None] | None = None
) -> int:
    """Create the file `path`, which must not exist, from `parts`; return its size.

    Args:
        on_block: Called with each block before it is written.
    """
    with open(path, "xb", buffering=0) as file:
        for part in parts:
            for block in _iter_blocks(part):
                if on_block:
                    on_block(block)
                while block:
                    block = block[file.write(block) :]
        return file.tell()


def _has_content(path: str, parts: Iterable[BytesLike]) -> bool:
    """Return whether the file `path` consists of exactly the concatenated `parts`."""
    buffer = bytearray()
    with open(path, "rb") as file:
        for block in (block for part in parts for block in _iter_blocks(part)):
            if len(buffer) != len(block):
                buffer = bytearray(len(block))
            if file.readinto(buffer) != len(block) or buffer != block:
                return False
        return not file.read(1)


def read_verified(directory: str, name: str, expected: FileEntry, buffer: BytesLike = b"") -> None:
    """Verify the whole file `name` in `directory`, and fill `buffer` with its first bytes.

    Raises:
        DamagedError: The file cannot be read, or its size or checksum is not `expected`.
    """
    size, checksum = expected
    algorithm, _, digest = checksum.partition(":")
    try:
        hasher = _create_hasher(algorithm)
        with open(os.path.join(directory, name), "rb") as file:
            if os.fstat(file.fileno()).st_size != size:
                raise DamagedError(f"{name} has the wrong size")
            for block in _iter_blocks(buffer):
                file.readinto(block)
                hasher.update(block)
            while data := file.read(min(_BLOCK_BYTES, size - file.tell())):
                hasher.update(data)
    except (OSError, KeyError) as error:
        raise DamagedError(f"{name} cannot be read") from error
    if hasher.hexdigest() != digest:
        raise DamagedError(f"{name} does not match its checksum")


def split_sections(parts: Iterable[BytesLike]) -> list[list[memoryview]]:
    """Regroup `parts`, without copying, into sections of `SECTION_BYTES`; the last may be less."""
    sections: list[list[memoryview]] = []
    free_bytes = 0
    for part in parts:
        remaining = memoryview(part)
        while remaining:
            if not free_bytes:
                sections.append([])
                free_bytes = SECTION_BYTES
            head = remaining[:free_bytes]
            sections[-1].append(head)
            remaining = remaining[free_bytes:]
            free_bytes -= len(head)
    return sections


def read_sections(directory: str, name: str, checksums: list[str]) -> Iterator[bytes]:
    """Yield each section of the file `name` in `directory`. Threads read a few sections ahead.

    Raises:
        DamagedError: A section cannot be read, or does not match its item of `checksums`.
    """

    def read_section(index: int) -> bytes:
        try:
            data = read_range(os.path.join(directory, name), index * SECTION_BYTES, SECTION_BYTES)
        except OSError as error:
            raise DamagedError(f"{name} cannot be read") from error
        if compute_checksum([data], "sha256") != checksums[index]:
            raise DamagedError(f"{name} does not match its checksum")
        return data

    with ThreadPool("checksum", _THREAD_COUNT) as pool:
        yield from pool.map(read_section, range(len(checksums)), buffersize=2 * _THREAD_COUNT)


def run_in_parallel[T](
    jobs: Sequence[Callable[[], T]], progress: ProgressCallback | None
) -> list[T]:
    """Run `jobs` on several threads, and return their results in order.

    No job is still running when this returns or raises. Only the calling thread calls `progress`.
    """
    if len(jobs) < 2:
        return [job() for job in jobs]
    results: dict[int, T] = {}
    worklist = list(enumerate(jobs))[::-1]

    def run_jobs(report_progress: ProgressCallback | None = None) -> None:
        try:
            while True:
                try:
                    index, job = worklist.pop()
                except IndexError:
                    return
                results[index] = job()
                if report_progress:
                    report_progress(len(results) / len(jobs))
        finally:
            worklist.clear()  # After an error, the other threads start no further job.

    with ThreadPool("checksum", _THREAD_COUNT) as pool:
        futures = [pool.submit(run_jobs) for _ in range(min(_THREAD_COUNT, len(jobs)) - 1)]
        run_jobs(progress)
    for future in futures:
        future.result()
    return [results[index] for index in range(len(jobs))]


def throttle_progress(callback: ProgressCallback) -> ProgressCallback:
    """Wrap `callback` so that it is first called after a second, and then twice a second."""
    next_report_time = time.monotonic() + _FIRST_PROGRESS_DELAY_SECONDS

    def report_progress(fraction: float) -> None:
        nonlocal next_report_time
        if time.monotonic() >= next_report_time:
            next_report_time = time.monotonic() + _PROGRESS_INTERVAL_SECONDS
            callback(fraction)

    return report_progress


def _iter_blocks(data: BytesLike) -> Iterator[memoryview]:
    view = memoryview(data)
    return (view[offset : offset + _BLOCK_BYTES] for offset in range(0, len(view), _BLOCK_BYTES))


# Deduplication


def record_link_candidates(directory: str, files: FileTable) -> None:
    """Offer the large `files` of the checkpoint in `directory` as link sources to later writes."""
    if len(_recent_paths) > _MAX_RECENT_PATHS:
        _recent_paths.clear()
    _recent_paths.update(_index_by_checksum(directory, files))


class DeduplicatingWriter:
    """A writer of one checkpoint's files, which links to an identical file where it knows one.

    Args:
        directory: The directory of the new checkpoint.
        link_prefix: Only files whose path starts with this are linked to.
        find_sources: Returns the directory and files of checkpoints that may have identical
            files. It is called only when a file is large enough to be shared.
    """

    def __init__(
        self,
        directory: str,
        link_prefix: str,
        find_sources: Callable[[], Iterable[tuple[str, FileTable]]],
    ) -> None:
        self.directory = directory
        self._link_prefix = link_prefix
        self._find_sources = find_sources

    def write_file(self, name: str, parts: Sequence[BytesLike], algorithm: Algorithm) -> FileEntry:
        """Create the file `name` from `parts`; return its size and its checksum by `algorithm`."""
        path = os.path.join(self.directory, name)
        size = sum(map(len, parts))
        if size < MIN_SHARED_BYTES:
            return write_with_checksum(path, parts, algorithm)
        checksum = compute_checksum(parts, algorithm)
        candidates = dict.fromkeys(
            paths.get(checksum, "") for paths in (_recent_paths, self._source_paths)
        )
        sources = (source for source in candidates if source.startswith(self._link_prefix))
        if not any(_try_link(source, path, parts) for source in sources):
            _write_new_file(path, parts)
        record_link_candidates(self.directory, {name: (size, checksum)})
        return size, checksum

    @cached_property
    def _source_paths(self) -> dict[str, str]:
        paths: dict[str, str] = {}
        for directory, files in self._find_sources():
            paths |= _index_by_checksum(directory, files)
        return paths


def _try_link(source: str, path: str, parts: Sequence[BytesLike]) -> bool:
    """Link `path` to `source` if its content is `parts`; return whether that succeeded.

    The bytes are compared, because `source` may have been corrupted since it was checksummed.
    """
    with suppress(OSError):  # `source` may be deleted, or the file system may have no hard links.
        if not os.path.islink(source):
            os.link(source, path)
            if _has_content(path, parts):
                return True
    with suppress(FileNotFoundError):
        os.remove(path)
    return False


def _index_by_checksum(directory: str, files: FileTable) -> dict[str, str]:
    return {
        checksum: f"{directory}{os.sep}{name}"
        for name, (size, checksum) in files.items()
        if size >= MIN_SHARED_BYTES
    }
