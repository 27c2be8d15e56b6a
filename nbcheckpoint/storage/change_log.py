"""Incremental snapshots, whose files are deltas in an append-only log.

Each incremental snapshot has its own directory, with hard links to the run's log and to a base
manifest. Its `manifest.json` has the length of its part of the log, and a delta from that base. So
it can be listed, copied and deleted like any checkpoint, and no other snapshot depends on it.
"""

import base64
import json
import os
import struct
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nbcheckpoint.errors import DamagedError
from nbcheckpoint.formatting import format_size
from nbcheckpoint.storage.filesystem import write_atomic
from nbcheckpoint.storage.limits import MANIFEST_LIMIT, FileLimitError, check_content, read_limited
from nbcheckpoint.storage.manifest import (
    FORMAT_VERSION,
    MANIFEST_FILENAME,
    Manifest,
    decode_manifest,
)
lazy from nbcheckpoint.storage import deltas

LOG_FILENAME = "changes.log"
BASE_MANIFEST_FILENAME = "manifest.base"
_POINTER_PREFIX = b'{"log":'
_RECORD_SIZE = struct.Struct("<I")

# A run writes this much in plain files, which other tools can read, before it starts a log.
_MAX_PLAIN_BYTES = 32 << 10
_TYPICAL_MANIFEST_BYTES = 3000
# A new log replaces one that is this much larger than twice the snapshot's files.
_MIN_COMPACTED_BYTES = 64 << 10
# The base is replaced when the squared size of a delta exceeds this multiple of its own size. That
# minimizes the total for a manifest in which each snapshot changes about half as many new bytes.
_BASE_REPLACEMENT_FACTOR = 256
# After this many deltas in a row that saved less than half, plain snapshots are cheaper.
_MAX_INEFFECTIVE_DELTA_COUNT = 2
_MAX_PLAIN_SNAPSHOT_COUNT = 64  # before a log is tried again


class _LogState(NamedTuple):
    """The last incremental snapshot that was written."""

    directory: Path
    files: Mapping[str, bytes]
    log_size: int
    base_manifest: bytes


class ChangeLog:
    """The writer of one run's incremental snapshots. It keeps the last one's files in memory.

    For each snapshot, call `should_use`; if that is true, `write_snapshot` and then `commit`.
    """

    def __init__(self) -> None:
        self._state: _LogState | None = None
        self._pending_state: _LogState | None = None
        self._remaining_plain_bytes = _MAX_PLAIN_BYTES
        self._remaining_plain_count = 0
        self._next_plain_count = 4
        self._ineffective_count = 0

    def should_use(self, size: int) -> bool:
        """Return whether the next snapshot, with `size` bytes outside arrays, is incremental."""
        self._remaining_plain_bytes -= size + _TYPICAL_MANIFEST_BYTES
        self._remaining_plain_count -= 1
        if (
            self._remaining_plain_bytes < 0
            and self._remaining_plain_count < 0
            and size <= deltas.MAX_TOTAL_BYTES
        ):
            return True
        self.release()
        return False

    def write_snapshot(
        self, directory: Path, files: Mapping[str, bytes], manifest: bytes
    ) -> tuple[bytes, int]:
        """Store `files` and the encoded `manifest` for the new snapshot in `directory`.

        Returns:
            The content of its `manifest.json`, and the number of bytes that were written.
        """
        previous = self._state
        size = sum(map(len, files.values()))
        if previous and previous.log_size > 2 * size + _MIN_COMPACTED_BYTES:
            previous = None
        old_files: Mapping[str, bytes] = {}
        log_size = 0
        if previous and _link_file(previous.directory, directory, LOG_FILENAME, previous.log_size):
            old_files = previous.files
            log_size = previous.log_size
        record = deltas.encode_delta(old_files, files)
        with open(directory / LOG_FILENAME, "ab") as log:
            written_size = log.write(_RECORD_SIZE.pack(len(record))) + log.write(record)
        log_size += written_size
        if previous:
            growth = max(0, size - sum(map(len, previous.files.values())))
            self._record_effectiveness(
                bool(old_files) and len(record) - growth < (size + len(manifest)) / 2
            )

        base = previous.base_manifest if previous else b""
        delta = _encode_manifest_delta(base, manifest)
        if (
            not previous
            or len(delta) ** 2 > _BASE_REPLACEMENT_FACTOR * len(base)
            or not _link_file(previous.directory, directory, BASE_MANIFEST_FILENAME, len(base))
        ):
            base = manifest
            delta = _encode_manifest_delta(base, manifest)
            written_size += (directory / BASE_MANIFEST_FILENAME).write_bytes(base)
        fields = {
            "log": log_size,
            "format": FORMAT_VERSION,
            "delta": base64.z85encode(delta).decode(),
        }
        pointer = json.dumps(fields, separators=(",", ":")).encode()
        self._pending_state = _LogState(directory, files, log_size, base)
        return pointer, written_size + len(pointer)

    def commit(self) -> None:
        """Base the next snapshot on the one just written, whose manifest is now in place."""
        self._state = self._pending_state

    def release(self) -> None:
        """Free the last snapshot's files. A later snapshot starts a new log."""
        self._state = self._pending_state = None

    def _record_effectiveness(self, is_effective: bool) -> None:
        self._ineffective_count = 0 if is_effective else self._ineffective_count + 1
        if self._ineffective_count >= _MAX_INEFFECTIVE_DELTA_COUNT:
            self._ineffective_count = 0
            self._remaining_plain_count = self._next_plain_count
            self._next_plain_count = min(2 * self._next_plain_count, _MAX_PLAIN_SNAPSHOT_COUNT)


def is_logged_file(name: str) -> bool:
    """Return whether an incremental snapshot has the file `name` in its log: all but chunks."""
    return ".zarr/c." not in name


def is_manifest_delta(data: bytes) -> bool:
    """Return whether `data` is the `manifest.json` of an incremental snapshot."""
    return data.startswith(_POINTER_PREFIX)


def list_stored_files(manifest: Manifest, *, is_incremental: bool) -> list[str]:
    """Return the names of the files on disk of a checkpoint with `manifest`, that one last."""
    if not is_incremental:
        return [*manifest.files, MANIFEST_FILENAME]
    chunk_names = (name for name in manifest.files if not is_logged_file(name))
    return [*chunk_names, LOG_FILENAME, BASE_MANIFEST_FILENAME, MANIFEST_FILENAME]


def expand_manifest(directory: str | Path, data: bytes) -> tuple[bytes, int | None]:
    """Return the manifest of the checkpoint in `directory`, whose `manifest.json` has `data`.

    The second result is the length of its part of the log; None unless it is incremental.

    Raises:
        DamagedError: The checkpoint is incremental, and its manifest cannot be reconstructed.
    """
    if not is_manifest_delta(data):
        return data, None
    try:
        check_content(os.path.join(directory, MANIFEST_FILENAME), data, MANIFEST_LIMIT)
        fields = json.loads(data)
        if fields["format"] > FORMAT_VERSION:  # Decoding `data` reports that.
            return data, None
        delta = base64.z85decode(fields["delta"])
        log_size = int(fields["log"])
        files = {
            "": bytearray(read_limited(Path(directory, BASE_MANIFEST_FILENAME), MANIFEST_LIMIT))
        }
    except FileLimitError as error:
        raise DamagedError(str(error)) from error
    except (OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise DamagedError("its manifest cannot be read") from error
    deltas.apply_delta(files, delta, MANIFEST_LIMIT.max_bytes)
    return bytes(files.get("", b"")), log_size


def read_manifest_data(directory: Path) -> bytes:
    """Return the encoded manifest of the checkpoint in `directory`, as a plain one stores it."""
    return expand_manifest(directory, read_limited(directory / MANIFEST_FILENAME, MANIFEST_LIMIT))[
        0
    ]


def expand_directory(directory: Path) -> None:
    """Make the private copy of a snapshot in `directory` a plain checkpoint, if it is not one.

    Raises:
        DamagedError: Its manifest or its log is corrupt. The caller must verify the files.
    """
    manifest_path = directory / MANIFEST_FILENAME
    data, log_size = expand_manifest(directory, read_limited(manifest_path, MANIFEST_LIMIT))
    if log_size is None:
        return
    files = replay_log(directory, log_size)
    for name in files.keys() & decode_manifest(data).manifest.files.keys():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(files[name])
    write_atomic(manifest_path, data)


def replay_log(directory: str | Path, log_size: int) -> dict[str, bytearray]:
    """Return the unverified files that the first `log_size` bytes of the log in `directory` make.

    Raises:
        DamagedError: The log is missing, truncated or malformed.
    """
    files: dict[str, bytearray] = {}
    try:
        with open(_get_regular_path(directory, LOG_FILENAME), "rb") as log:
            if os.fstat(log.fileno()).st_size < log_size:
                raise DamagedError(f"{LOG_FILENAME} has the wrong size")
            while log.tell() < log_size:
                (record_size,) = _RECORD_SIZE.unpack(log.read(_RECORD_SIZE.size))
                if log.tell() + record_size > log_size:
                    raise DamagedError(f"{LOG_FILENAME} has a record of the wrong size")
                if record_size > deltas.MAX_DELTA_BYTES:
                    limit = format_size(deltas.MAX_DELTA_BYTES)
                    path = Path(directory, LOG_FILENAME)
                    raise DamagedError(f"{path} has a record above the limit of {limit}")
                deltas.apply_delta(files, log.read(record_size))
    except (OSError, struct.error) as error:
        raise DamagedError(f"{LOG_FILENAME} cannot be read") from error
    return files


def _get_regular_path(directory: str | Path, name: str) -> Path:
    """Return the path `name` in `directory`, unless it is a pipe, which would block a read."""
    path = Path(directory, name)
    if path.is_fifo():
        raise DamagedError(f"{name} is not a regular file")
    return path


def _encode_manifest_delta(base: bytes, manifest: bytes) -> bytes:
    return deltas.encode_delta({"": base}, {"": manifest})


def _link_file(source_directory: Path, directory: Path, name: str, expected_size: int) -> bool:
    """Link the file `name` into `directory` if it has `expected_size`; return whether it did."""
    with suppress(OSError):  # It may be deleted, or the file system may have no hard links.
        source = source_directory / name
        if not source.is_symlink() and source.stat().st_size == expected_size:
            os.link(source, directory / name)
            return True
    return False
