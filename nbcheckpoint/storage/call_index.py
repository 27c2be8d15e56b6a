"""The in-memory index of the calls in the packs of one step version.

Most manifest fields are the same for many calls, so they are stored once, as a *context*. A call's
record has the digest of its arguments as its key, and refers to its context by id. Its payload is
the call's files, or for a large result the name and digest of a nested checkpoint.
"""

import hashlib
import hmac
import json
import math
import os
import struct
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

from nbcheckpoint.background import register_fork_reset
from nbcheckpoint.errors import DamagedError, UntrustedError
from nbcheckpoint.storage.checkpoint import (
    DIRECTORY_NAME_PATTERN,
    Checkpoint,
    LoadError,
    StoredResult,
)
from nbcheckpoint.storage.checksums import ProgressCallback
from nbcheckpoint.storage.filesystem import list_directory, walk_files, write_atomic
from nbcheckpoint.storage.limits import COUNTERSIGNATURES_LIMIT, FileLimitError, read_metadata
from nbcheckpoint.storage.manifest import (
    MANIFEST_FILENAME,
    MAX_PLAUSIBLE_SECONDS,
    STORED_FIELD_NAMES,
    CheckpointKind,
    Manifest,
)
from nbcheckpoint.storage.marks import CHECKPOINT_ID_LENGTH
from nbcheckpoint.storage.pack import (
    NULL_ID,
    PACK_SUFFIX,
    SIGNATURE_BYTES,
    PackReader,
    PackRecord,
    append_to_pack,
    get_payload,
    parse_record,
    sign_body,
)
from nbcheckpoint.storage.signing import Signer

CALLS_DIRECTORY = "calls"
_COUNTERSIGNATURES_SUFFIX = ".vouched"
_FILE_LENGTH = struct.Struct("<I")


class CallContext(NamedTuple):
    """The manifest fields that many calls have in common."""

    manifest: Manifest
    filenames: list[str]  # in a payload, in order; empty if the payload names a nested checkpoint

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Build a context from its stored `fields`.

        Raises:
            ValueError, LookupError, TypeError, AttributeError: `fields` is malformed.
        """
        if unknown_names := fields.keys() - STORED_FIELD_NAMES:
            raise ValueError(f"unknown context fields: {sorted(unknown_names)}")
        filenames = fields["files"]
        files = dict.fromkeys(filenames, (0, ""))
        call_fields = {"key": "call", "kind": CheckpointKind.CALL, "files": files}
        return cls(Manifest.from_json(fields | call_fields), filenames)

    def to_json(self) -> dict[str, Any]:
        """Return the shared fields under their stored names. The id depends on their order."""
        manifest = self.manifest
        return {
            "name": manifest.name,
            "version": manifest.version,
            "used": manifest.untracked_resources,
            "inputs": manifest.inputs,
            "ignored": manifest.ignored_inputs,
            "stamps": manifest.stat_signatures,
            "state": manifest.state,
            "files": self.filenames,
        }


class CallTotals(NamedTuple):
    """Sums over the calls of one step version."""

    call_count: int
    seconds: float
    dollars: float
    size: int  # of all files, in bytes


class CallIndex:
    """The calls of the step version in `version_directory`. `refresh` reads them."""

    def __init__(self, version_directory: str) -> None:
        self.directory = os.path.join(version_directory, CALLS_DIRECTORY)
        # The newest record, by key and context id. A key's dict only grows; a tombstone replaces
        # it with a new dict.
        self.records: dict[bytes, dict[bytes, PackRecord]] = {}
        self.tombstones: dict[bytes, PackRecord] = {}  # the newest, by key
        self.lock = threading.RLock()
        self._readers: dict[str, PackReader] = {}
        self._context_records: dict[bytes, PackRecord] = {}
        self._contexts: dict[bytes, CallContext] = {}
        self._totals: CallTotals | None = None
        self._countersignatures: set[bytes] = set()

    def refresh(self) -> None:
        """Read the records that other processes and machines have added."""
        with self.lock:
            for name in list_directory(self.directory):
                if name.endswith(PACK_SUFFIX) and name not in self._readers:
                    self._readers[name] = PackReader(os.path.join(self.directory, name))
            for reader in self._readers.values():
                with suppress(OSError):
                    for record in reader.read_new_records():
                        self._add_record(record)

    def append_records(self, pack_name: str, encoded_records: Sequence[bytes]) -> None:
        """Append `encoded_records` to the pack `pack_name`, and add them to the index."""
        path = f"{self.directory}{os.sep}{pack_name}"
        data = b"".join(encoded_records)
        with self.lock:
            offset = append_to_pack(path, data) - len(data)
            reader = self._readers.get(pack_name)
            if reader and reader.offset == offset:
                reader.offset += len(data)
            for encoded_record in encoded_records:
                self._add_record(parse_record(path, offset, encoded_record))
                offset += len(encoded_record)

    def get_latest_time(self, key: bytes) -> float:
        """Return the Unix time of the last record or tombstone for `key`, or 0 if there is none."""
        times = [record.created_at for record in list(self.records.get(key, {}).values())]
        return max(map(_sanitize_metric, [self.get_tombstone_time(key), *times]))

    def get_tombstone_time(self, key: bytes) -> float:
        """Return the Unix time of the last tombstone for `key`, or 0 if there is none."""
        return self.tombstones[key].created_at if key in self.tombstones else 0.0

    def has_context(self, context_id: bytes) -> bool:
        """Return whether the context `context_id` is stored and intact."""
        try:
            self.get_context(context_id)
        except DamagedError:
            return False
        return True

    def get_context(self, context_id: bytes) -> CallContext:
        """Return the context `context_id`. It is trusted only if a verified record refers to it.

        Raises:
            DamagedError: The context is missing or corrupt.
        """
        if context_id not in self._contexts:
            record = self._context_records.get(context_id)
            text = record.read_unverified_payload() if record else b""
            if compute_context_id(text) != context_id:
                raise DamagedError("a call's context is missing")
            try:
                self._contexts[context_id] = CallContext.from_json(json.loads(text))
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                raise DamagedError("a call's context is malformed") from error
        return self._contexts[context_id]

    def read_payload(self, record: PackRecord, signers: list[Signer]) -> bytes:
        """Return the verified payload of `record`.

        Raises:
            DamagedError: The record is corrupt.
            UntrustedError: None of `signers` has signed or countersigned it.
        """
        body, signature = record.read_signed()
        for signer in signers:
            if signer.key_id.encode() == record.signer_key_id:
                if hmac.compare_digest(sign_body(body, signer), signature):
                    return get_payload(body)
                raise DamagedError("a record's signature is wrong")
        own_signatures = {sign_body(body, signer) for signer in signers}
        if own_signatures.isdisjoint(self._countersignatures):
            self._countersignatures = self._read_countersignatures()
        if own_signatures.isdisjoint(self._countersignatures):
            raise UntrustedError("someone else signed it")
        return get_payload(body)

    def open_call(self, version: Checkpoint, record: PackRecord, payload: bytes) -> StoredResult:
        """Return the result of the call `record` of `version`, given its verified `payload`.

        Raises:
            DamagedError: The context or the payload is malformed.
        """
        context = self.get_context(record.context_id)
        if context.filenames:
            return _PackedCall(version, context.manifest, _split_files(context.filenames, payload))
        directory_name, _, manifest_digest = payload.decode().partition(" ")
        if not DIRECTORY_NAME_PATTERN.fullmatch(directory_name):
            raise DamagedError("a record is malformed")
        return _NestedCall(os.path.join(self.directory, directory_name), manifest_digest, version)

    def describe_call(
        self, version: Checkpoint, context: CallContext, load_error: LoadError | None = None
    ) -> StoredResult:
        """Return a call of `version` with the manifest of `context` and no data, to compare inputs.

        Args:
            load_error: Why the call's record is not trusted, unless it was verified.
        """
        return _PackedCall(version, context.manifest, {}, load_error)

    def iter_records(self) -> Iterator[PackRecord]:
        """Refresh the index, and return an iterator over the records of all current calls."""
        self.refresh()
        # The lists are copies, because other threads may add records during the iteration.
        return (
            record
            for by_context in list(self.records.values())
            for record in list(by_context.values())
        )

    def count_gaps(self) -> int:
        """Return the number of unreadable byte ranges that were skipped in the packs."""
        return sum(reader.gap_count for reader in self._readers.values())

    def countersign(self, records: Sequence[PackRecord], signer: Signer) -> None:
        """Make `records`, which someone else signed, trusted wherever `signer` is."""
        signatures = {sign_body(record.read_signed()[0], signer) for record in records}
        path = Path(self.directory, signer.key_id + _COUNTERSIGNATURES_SUFFIX)
        write_atomic(path, b"".join(sorted(signatures | self._read_countersignatures())))

    def compute_totals(self) -> CallTotals:
        """Refresh the index, and return the sums over all current calls."""
        self.refresh()
        with self.lock:
            if not self._totals:
                records = [
                    record for by_context in self.records.values() for record in by_context.values()
                ]
                self._totals = CallTotals(
                    len(records),
                    sum(_sanitize_metric(record.seconds) for record in records),
                    sum(_sanitize_metric(record.dollars) for record in records),
                    sum(_get_stat_signature(path)[0] for path in walk_files(self.directory)),
                )
            return self._totals

    def _add_record(self, record: PackRecord) -> None:
        key, context_id, created_at = record[:3]
        self._totals = None
        if key == NULL_ID:
            self._context_records[context_id] = record
        elif context_id == NULL_ID:  # A tombstone: the earlier calls of this key are withdrawn.
            if created_at >= self.get_tombstone_time(key):
                self.tombstones[key] = record
            self.records[key] = {
                other_id: other
                for other_id, other in self.records.get(key, {}).items()
                if other.created_at > created_at
            }
        elif not self.tombstones or created_at > self.get_tombstone_time(key):
            by_context = self.records.setdefault(key, {})
            previous = by_context.get(context_id)
            # The time of a corrupt record is arbitrary, so it must not hide an intact one.
            if not previous or previous.created_at <= created_at or not previous.is_intact():
                by_context[context_id] = record

    def _read_countersignatures(self) -> set[bytes]:
        contents = []
        for name in list_directory(self.directory):
            if name.endswith(_COUNTERSIGNATURES_SUFFIX):
                with suppress(FileLimitError):  # The calls that it signed are untrusted.
                    path = Path(self.directory, name)
                    contents.append(read_metadata(path, COUNTERSIGNATURES_LIMIT))
        return {
            data[offset : offset + SIGNATURE_BYTES]
            for data in contents
            for offset in range(0, len(data), SIGNATURE_BYTES)
        }


def get_call_index(version: Checkpoint) -> CallIndex:
    """Return this process's index of the step `version`.

    A version that was removed and then downloaded again gets a new index.
    """
    manifest_path = os.path.join(version.directory, MANIFEST_FILENAME)
    return _get_cached_index(version.directory, *_get_stat_signature(manifest_path))


@lru_cache(maxsize=256)
def _get_cached_index(version_directory: str, *stat_signature: int) -> CallIndex:
    return CallIndex(version_directory)


register_fork_reset(_get_cached_index.cache_clear)  # An index's lock may be held during a fork.


def compute_context_id(text: bytes) -> bytes:
    """Return the id of the context whose JSON is `text`."""
    return hashlib.sha256(text).digest()[:16]


def join_files(contents: Sequence[bytes]) -> bytes:
    """Return the payload for the files `contents`: each but the last follows its length."""
    prefixed = (_FILE_LENGTH.pack(len(content)) + content for content in contents[:-1])
    return b"".join([*prefixed, contents[-1]])


def _split_files(filenames: list[str], payload: bytes) -> dict[str, bytes]:
    files = {}
    for name in filenames[:-1]:
        end = _FILE_LENGTH.size + _FILE_LENGTH.unpack_from(payload)[0]
        files[name] = payload[_FILE_LENGTH.size : end]
        payload = payload[end:]
    files[filenames[-1]] = payload
    return files


class _PackedCall(StoredResult):
    """A call of the step `version` whose `files` came from a record's payload."""

    def __init__(
        self,
        version: Checkpoint,
        manifest: Manifest,
        files: dict[str, bytes],
        load_error: LoadError | None = None,
    ) -> None:
        self.id = version.id
        self.series = version.series
        self.code_digest = version.code_digest
        self._version = version
        self._manifest = manifest
        self._files = files
        self._load_error = load_error

    @property
    def path(self) -> Path:
        return self._version.path

    @property
    def manifest(self) -> Manifest:
        return self._manifest

    @property
    def load_error(self) -> LoadError | None:
        return self._load_error

    @property
    def format_version(self) -> int:
        return self._version.format_version

    def read_file_chunks(self, name: str) -> list[bytes]:
        return [self._files[name]]

    def read_arrays(self, indexes: Iterable[int], progress: ProgressCallback | None) -> list[Any]:
        self._get_array_layouts(indexes)  # A packed call has no arrays, so any index raises.
        return []

    def verify(self) -> None:
        """Do nothing, because the payload was verified when it was read."""


class _NestedCall(Checkpoint):
    """A large result, whose manifest is authenticated by the digest in the call's record."""

    def __init__(self, directory: str, expected_digest: str, version: Checkpoint) -> None:
        checkpoint_id = directory[-CHECKPOINT_ID_LENGTH:]
        super().__init__(
            directory, checkpoint_id, version.code_digest, version.series, version.marks, []
        )
        self._expected_digest = expected_digest

    @cached_property
    def load_error(self) -> LoadError | None:
        if isinstance(self._signed_manifest, Exception):
            return self._signed_manifest
        if self.manifest_digest != self._expected_digest:
            return DamagedError("it was replaced")
        return None


def _sanitize_metric(value: float) -> float:
    """Return `value` from an unauthenticated record, or 0 if it is out of range."""
    return value if math.isfinite(value) and 0 <= value < MAX_PLAUSIBLE_SECONDS else 0.0


def _get_stat_signature(path: str) -> tuple[int, ...]:
    """Return the size, inode and modification time of `path`; only a size of 0 after an error."""
    try:
        stat_result = os.stat(path)
    except OSError:
        return (0,)
    return stat_result.st_size, stat_result.st_ino, stat_result.st_mtime_ns
