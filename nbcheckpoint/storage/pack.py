"""Packs: append-only files of small signed records.

Each record starts with a magic number. A reader skips a torn or corrupt record by searching for
the next magic number, so no other record is lost.
"""

import hmac
import os
import struct
from collections.abc import Iterator
from functools import cache
from typing import BinaryIO, NamedTuple

import xxhash

from nbcheckpoint.errors import DamagedError
from nbcheckpoint.storage.filesystem import O_BINARY, read_range
from nbcheckpoint.storage.signing import Signer

PACK_SUFFIX = ".pack"
# As a key, it marks a record that defines a context. As a context id, it marks a tombstone.
NULL_ID = bytes(16)
SIGNATURE_BYTES = 16

_MAGIC = b"\xf0NB1"
# magic, record size, key, context id, created_at, seconds, dollars, the signer's key id
_HEADER = struct.Struct("<4sI16s16sddd16s")
_CHECKSUM_BYTES = 8
_TRAILER_BYTES = SIGNATURE_BYTES + _CHECKSUM_BYTES
_MIN_RECORD_BYTES = _HEADER.size + _TRAILER_BYTES
# A record up to this size stays in memory once it is listed, which saves a read for each hit.
_MAX_INLINE_BYTES = 256
_READ_AHEAD_BYTES = 1 << 13
_SEARCH_BLOCK_BYTES = 1 << 16


class PackRecord(NamedTuple):
    """The header of a record. It is unauthenticated until the record's signature is verified."""

    key: bytes
    context_id: bytes
    created_at: float
    seconds: float
    dollars: float
    signer_key_id: bytes
    location: bytes | tuple[str, int, int]  # all its bytes; or its pack's path, offset and size

    def read_signed(self) -> tuple[bytes, bytes]:
        """Return the signed body, which is the header and the payload, and the signature.

        Raises:
            DamagedError: The pack cannot be read, or the record does not match its checksum.
        """
        data = self.location
        if not isinstance(data, bytes):  # An inline record was checked when it was listed.
            try:
                data = read_range(*data)
            except OSError as error:
                raise DamagedError("a pack cannot be read") from error
            if data[8:40] != self.key + self.context_id or not _has_valid_checksum(data):
                raise DamagedError("a record does not match its checksum")
        return data[:-_TRAILER_BYTES], data[-_TRAILER_BYTES:-_CHECKSUM_BYTES]

    def read_unverified_payload(self) -> bytes:
        """Return the payload without verifying the signature; raise as `read_signed` does."""
        return get_payload(self.read_signed()[0])

    def is_intact(self) -> bool:
        """Return whether the record can be read and matches its checksum."""
        if isinstance(self.location, bytes):
            return _has_valid_checksum(self.location)
        try:
            self.read_signed()
        except DamagedError:
            return False
        return True


def get_payload(body: bytes) -> bytes:
    """Return the payload of a record's signed `body`."""
    return body[_HEADER.size :]


def sign_body(body: bytes, signer: Signer) -> bytes:
    """Return the truncated HMAC of a record's `body` by `signer`."""
    authenticator = _get_initial_hmac(signer.secret).copy()
    authenticator.update(body)
    return authenticator.digest()[:SIGNATURE_BYTES]


def encode_record(
    key: bytes,
    context_id: bytes,
    metrics: tuple[float, float, float],
    payload: bytes,
    signer: Signer,
) -> bytes:
    """Return a record of `payload` under `key` and `context_id`, signed by `signer`.

    Args:
        metrics: The record's `created_at`, `seconds` and `dollars`.
    """
    size = _MIN_RECORD_BYTES + len(payload)
    body = _HEADER.pack(_MAGIC, size, key, context_id, *metrics, signer.key_id.encode()) + payload
    signed_body = body + sign_body(body, signer)
    return signed_body + xxhash.xxh3_64_digest(signed_body)


def parse_record(path: str, offset: int, data: bytes) -> PackRecord:
    """Return the record at `offset` of the pack `path`, given its first bytes as `data`."""
    header = _HEADER.unpack_from(data)
    size = header[1]
    location = data[:size] if size <= _MAX_INLINE_BYTES else (path, offset, size)
    return tuple.__new__(PackRecord, (*header[2:], location))  # faster than the constructor


def append_to_pack(path: str, data: bytes) -> int:
    """Append the records `data` to the pack `path`; return the offset of their end.

    A single write keeps them from being interleaved with the records of other processes.
    """
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | O_BINARY, 0o600)
    try:
        while data:  # A write is partial only on a full disk, and then the next one raises.
            data = data[os.write(descriptor, data) :]
        return os.lseek(descriptor, 0, os.SEEK_CUR)
    finally:
        os.close(descriptor)


class PackReader:
    """An incremental reader of the pack at `path`."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.offset = 0  # the end of the last record that was read
        self.gap_count = 0  # unreadable byte ranges before `offset`
        self._file_size = 0

    def read_new_records(self) -> Iterator[PackRecord]:
        """Yield the records after `offset`, and advance it."""
        previous_size = self._file_size
        self._file_size = os.path.getsize(self.path)
        if self._file_size in (previous_size, self.offset):
            return
        with open(self.path, "rb") as file:
            start = self.offset
            buffer_offset = 0
            buffer = b""
            while start + _MIN_RECORD_BYTES <= self._file_size:
                if start + _MAX_INLINE_BYTES > buffer_offset + len(buffer):
                    buffer_offset = file.seek(start)
                    buffer = file.read(_READ_AHEAD_BYTES)
                data = buffer[start - buffer_offset : start - buffer_offset + _MAX_INLINE_BYTES]
                end = start + int.from_bytes(data[4:8], "little")
                if (
                    data[:4] != _MAGIC
                    or not start + _MIN_RECORD_BYTES <= end <= self._file_size
                    or len(data) < _MIN_RECORD_BYTES
                ):
                    start = _find_magic(file, start + 1)
                    continue
                record = parse_record(self.path, start, data)
                # A large record is listed without being read if another record starts at its end.
                is_large = end - start > _MAX_INLINE_BYTES
                if (is_large and _has_magic_at(file, end)) or record.is_intact():
                    if start != self.offset:
                        self.gap_count += 1
                    self.offset = start = end
                    yield record
                else:
                    start = _find_magic(file, start + 1)


@cache
def _get_initial_hmac(secret: bytes) -> hmac.HMAC:
    return hmac.new(secret, digestmod="sha256")


def _has_valid_checksum(data: bytes) -> bool:
    return xxhash.xxh3_64_digest(data[:-_CHECKSUM_BYTES]) == data[-_CHECKSUM_BYTES:]


def _has_magic_at(file: BinaryIO, offset: int) -> bool:
    file.seek(offset)
    return file.read(len(_MAGIC)) == _MAGIC


def _find_magic(file: BinaryIO, offset: int) -> int:
    """Return the position of the first magic number from `offset` on, or the end of `file`."""
    while True:
        file.seek(offset)
        block = file.read(_SEARCH_BLOCK_BYTES)
        if (index := block.find(_MAGIC)) >= 0:
            return offset + index
        if len(block) < _SEARCH_BLOCK_BYTES:
            return offset + len(block)
        offset += len(block) - len(_MAGIC)
