"""Binary deltas between two versions of a set of files.

A delta lists the *hunks* of each changed file, and then has their new bytes as one Zstandard frame.
The bytes that the hunks replace are the frame's dictionary, so moved data costs almost nothing.
"""

import json
import struct
from collections.abc import Iterator, Mapping
from compression import zstd
from itertools import batched
from typing import NamedTuple

from nbcheckpoint.errors import DamagedError
from nbcheckpoint.storage.limits import FileLimit, FileLimitError, check_content

MAX_TOTAL_BYTES = 512 << 20  # of all files of one version, which are held in memory
MAX_DELTA_BYTES = 600_000_000  # for incompressible files of that size, and a header
_HEADER_LIMIT = FileLimit(64 << 20, 5_000_000)
_HEADER_SIZE = struct.Struct("<I")
_DICTIONARY_PADDING = bytes(8)  # Zstandard rejects a shorter dictionary.
_MAX_WINDOW_LOG = 30
_MIN_LONG_RANGE_BYTES = 128 << 10  # from which matches are also searched at a long distance
_MAX_SLOW_COMPRESSION_BYTES = 16 << 20

_COMPARED_BLOCK_BYTES = 64 << 10
# A shorter anchor would match a similar item of a list, and misalign all that follows.
_MIN_ANCHOR_BYTES = 512
_MAX_ANCHOR_BYTES = 64 << 10
_MAX_ANCHOR_SHIFT_BYTES = 256 << 10  # beyond what the difference of the sizes explains


class _Hunk(NamedTuple):
    """A range of the old version of a file, and the range of the new one that replaces it."""

    old_start: int
    old_end: int
    new_start: int
    new_end: int


def encode_delta(old_files: Mapping[str, bytes], new_files: Mapping[str, bytes]) -> bytes:
    """Return the delta with which `apply_delta` turns `old_files` into `new_files`."""
    header: dict[str, list[int] | None] = dict.fromkeys(old_files.keys() - new_files.keys())
    removed = [memoryview(old_files[name]) for name in header]
    inserted = []
    for name, new in new_files.items():
        if (old := old_files.get(name)) == new:
            continue
        old = old or b""
        numbers = header[name] = []
        for old_start, old_end, new_start, new_end in _find_hunks(old, new):
            numbers += old_start, old_end - old_start, new_end - new_start
            removed.append(memoryview(old)[old_start:old_end])
            inserted.append(memoryview(new)[new_start:new_end])
    encoded_header = json.dumps(header, separators=(",", ":")).encode()
    frame = _compress_parts(inserted, b"".join([_DICTIONARY_PADDING, *removed]))
    return b"".join([_HEADER_SIZE.pack(len(encoded_header)), encoded_header, *frame])


def apply_delta(
    files: dict[str, bytearray], delta: bytes, max_bytes: int = MAX_TOTAL_BYTES
) -> None:
    """Change `files` in place as `delta` describes. The caller must verify the result.

    Raises:
        DamagedError: `delta` is malformed, was made for other files, or would make them longer
            than `max_bytes` in total.
    """
    try:
        header_end = _HEADER_SIZE.size + _HEADER_SIZE.unpack_from(delta)[0]
        encoded_header = delta[_HEADER_SIZE.size : header_end]
        check_content("the header", encoded_header, _HEADER_LIMIT)
        header = json.loads(encoded_header)
        removed = []
        hunks = []
        for name, numbers in header.items():
            if numbers is None:
                removed.append(files.pop(name))
                continue
            content = files.setdefault(name, bytearray())
            previous_end = 0
            for offset, removed_size, inserted_size in batched(numbers, 3, strict=True):
                # Overlapping hunks could copy a file any number of times.
                if offset < previous_end or removed_size < 0 or inserted_size < 0:
                    raise ValueError("the hunks overlap")
                previous_end = offset + removed_size
                removed.append(content[offset : offset + removed_size])
                hunks.append((content, offset, removed_size, inserted_size))
        dictionary = zstd.ZstdDict(b"".join([_DICTIONARY_PADDING, *removed]), is_raw=True)
        options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _MAX_WINDOW_LOG}
        decompressor = zstd.ZstdDecompressor(dictionary.as_prefix, options)
        total_inserted_size = sum(inserted_size for *_, inserted_size in hunks)
        if total_inserted_size > max_bytes:
            raise DamagedError("its changes have the wrong size")
        inserted = memoryview(decompressor.decompress(delta[header_end:], total_inserted_size + 1))
        end = len(inserted)
        for content, offset, removed_size, inserted_size in reversed(hunks):
            content[offset : offset + removed_size] = inserted[end - inserted_size : end]
            end -= inserted_size
        if end or sum(map(len, files.values())) > max_bytes:
            raise DamagedError("its changes have the wrong size")
    except (
        FileLimitError,
        struct.error,
        zstd.ZstdError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        raise DamagedError("its changes cannot be read") from error


def _compress_parts(parts: list[memoryview], dictionary: bytes) -> list[bytes]:
    """Return the pieces of a frame with the concatenated `parts`, which follow `dictionary`."""
    parameter = zstd.CompressionParameter
    size = sum(map(len, parts))
    window_size = size + len(dictionary)
    options: dict[int, int] = {parameter.compression_level: 3}
    if size > _MAX_SLOW_COMPRESSION_BYTES and len(dictionary) < _MIN_LONG_RANGE_BYTES:
        options = {parameter.compression_level: -10}
    elif window_size >= _MIN_LONG_RANGE_BYTES:
        options = {
            parameter.compression_level: 1,
            parameter.enable_long_distance_matching: 1,
            parameter.ldm_min_match: 32,
            parameter.window_log: min(window_size.bit_length(), _MAX_WINDOW_LOG),
        }
    prefix = zstd.ZstdDict(dictionary, is_raw=True).as_prefix
    compressor = zstd.ZstdCompressor(options=options, zstd_dict=prefix)
    compressor.set_pledged_input_size(size)
    return [*map(compressor.compress, parts), compressor.flush()]


def _find_hunks(old: bytes, new: bytes) -> Iterator[_Hunk]:
    """Yield, in order, hunks outside of which `old` and `new` are equal."""
    worklist = [_Hunk(0, len(old), 0, len(new))]
    while worklist:
        hunk = _trim_hunk(old, new, worklist.pop())
        if anchor := _find_anchor(old, new, hunk):
            worklist.append(hunk._replace(old_start=anchor.old_end, new_start=anchor.new_end))
            worklist.append(hunk._replace(old_end=anchor.old_start, new_end=anchor.new_start))
        elif hunk.old_start < hunk.old_end or hunk.new_start < hunk.new_end:
            yield hunk


def _trim_hunk(old: bytes, new: bytes, hunk: _Hunk) -> _Hunk:
    """Return `hunk` without the bytes at its start and end that `old` and `new` have in common."""
    old_start, old_end, new_start, new_end = hunk
    old_view = memoryview(old)
    # Comparing blocks of decreasing size keeps the work in C.
    block_size = _COMPARED_BLOCK_BYTES
    while size := min(block_size, old_end - old_start, new_end - new_start):
        if new.startswith(old_view[old_start : old_start + size], new_start):
            old_start += size
            new_start += size
        else:
            block_size = size // 2
    block_size = _COMPARED_BLOCK_BYTES
    while size := min(block_size, old_end - old_start, new_end - new_start):
        if new.startswith(old_view[old_end - size : old_end], new_end - size):
            old_end -= size
            new_end -= size
        else:
            block_size = size // 2
    return _Hunk(old_start, old_end, new_start, new_end)


def _find_anchor(old: bytes, new: bytes, hunk: _Hunk) -> _Hunk | None:
    """Return ranges inside `hunk` in which `old` and `new` are equal, if a few searches succeed."""
    old_size = hunk.old_end - hunk.old_start
    new_size = hunk.new_end - hunk.new_start
    growth = new_size - old_size
    size = min(old_size // 4, new_size // 4, _MAX_ANCHOR_BYTES)
    while size >= _MIN_ANCHOR_BYTES:
        for eighths in (3, 1, 5):
            offset = old_size * eighths // 8
            anchor = old[hunk.old_start + offset : hunk.old_start + offset + size]
            # The narrow range comes first, since repetitive data also matches at a wrong offset.
            for margin in (0, _MAX_ANCHOR_SHIFT_BYTES):
                low = max(0, offset + min(0, growth) - margin)
                high = min(new_size, offset + max(0, growth) + margin + size)
                new_start = new.find(anchor, hunk.new_start + low, hunk.new_start + high)
                if new_start >= 0:
                    old_start = hunk.old_start + offset
                    return _Hunk(old_start, old_start + size, new_start, new_start + size)
        size //= 8
    return None
