"""NumPy arrays stored as Zarr v3 arrays of raw or Zstandard-compressed chunks.

Each chunk is one contiguous range of the array's memory, so it is written and read without a
copy. This module describes plain dtypes itself, because importing zarr takes longer than most
saves, and asks zarr about the others. Import it lazily, because it imports NumPy.
"""

import base64
import itertools
import json
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Literal, NamedTuple
lazy from compression import zstd

import numpy as np
from numpy.typing import NDArray
lazy from zarr.dtype import parse_dtype

from nbcheckpoint.errors import DamagedError
from nbcheckpoint.storage.checksums import BytesLike, FileTable, read_verified
from nbcheckpoint.storage.manifest import ArrayLayout

CHUNK_BYTES = 16 * 1024 * 1024
_MAX_AXIS_COUNT = 64

# NumPy requests huge pages for allocations from this size up.
_HUGE_PAGE_THRESHOLD_BYTES = 4 << 20
# Smaller arrays share blocks of this size. An array that stays alive keeps its whole block alive.
_SHARED_BLOCK_BYTES = 32 << 20
_MIN_ARRAY_COUNT_FOR_SHARED_BLOCKS = 32
_ALIGNMENT_BYTES = 64

_CODEC_NAME = "zstd"
_COMPRESSION_LEVEL = -1
# The shortest Zstandard block has 4 bytes, and a block expands to at most 128 KiB.
_MAX_COMPRESSION_RATIO = 32768
_MIN_COMPRESSED_ARRAY_BYTES = 2 << 20
# The decompressor cannot write into a buffer. Output of this size is copied from the CPU cache.
_DECOMPRESSION_BLOCK_BYTES = 64 * 1024


class ArrayChunk(NamedTuple):
    """The part of an array that is stored in one file."""

    filename: str  # relative to the checkpoint's directory
    view: NDArray[Any]
    padded_size: int  # in bytes, before compression


class _CompressionTrial(NamedTuple):
    """A test of how well evenly spaced samples of an array compress."""

    sample_count: int
    sample_bytes: int
    min_ratio: int


class _ZarrType(NamedTuple):
    """The JSON values with which Zarr's metadata describes a dtype."""

    data_type: object
    fill_value: object


# The first trial rejects most arrays at almost no cost.
_COMPRESSION_TRIALS = (_CompressionTrial(2, 1024, 8), _CompressionTrial(61, 2048, 100))


def choose_layout(array: NDArray[Any], path: str) -> ArrayLayout:
    """Return the chunk shape and codec with which `array` is stored in the directory `path`."""
    order: Literal["C", "F"] = (
        "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    )
    source = _view_in_memory_order(array, order)
    reversed_chunk_shape = []
    max_length = max(1, CHUNK_BYTES // source.itemsize)
    for length in reversed(source.shape):
        # Zarr pads the last chunk of an axis, so divide the axis evenly.
        reversed_chunk_shape.append(math.ceil(length / math.ceil(length / max_length)))
        max_length = max_length // length if length <= max_length else 1
    layout = ArrayLayout(
        path=path,
        dtype=array.dtype.str,
        shape=array.shape,
        order=order,
        chunk=reversed_chunk_shape[::-1],
    )
    if _should_compress(source):
        layout["codec"] = _CODEC_NAME
    return layout


def validate_layout(layout: ArrayLayout, files: FileTable) -> list[str]:
    """Return the chunk file names of an untrusted `layout`.

    Raises:
        DamagedError: `layout` is malformed, or needs more memory than its `files` can fill.
    """
    try:
        dtype = np.dtype(layout["dtype"])
        chunk_shape = layout["chunk"]
        shape = layout["shape"][:: -1 if layout["order"] == "F" else 1] or [1]
        item_size = dtype.itemsize
        if _has_byte_axis(layout):
            shape = [*shape, item_size]
            item_size = 1
        split_axis = next(
            (axis for axis, length in enumerate(chunk_shape) if length != 1), len(chunk_shape)
        )
        is_valid = (
            dtype.str == layout["dtype"]
            and not dtype.hasobject
            and layout["order"] in ("C", "F")
            and layout.get("codec", _CODEC_NAME) == _CODEC_NAME
            and all(type(length) is int and length > 0 for length in (*shape, *chunk_shape))
            and len(shape) <= _MAX_AXIS_COUNT
            # Each chunk must be one contiguous range of memory.
            and list(chunk_shape[split_axis + 1 :]) == list(shape[split_axis + 1 :])
            and math.prod(_count_chunks(shape, chunk_shape)) <= len(files)
        )
        if is_valid:
            padded_size = math.prod(chunk_shape) * item_size
            filenames = [filename for filename, _ in _iter_chunk_grid(shape, layout)]
            file_sizes = {files[filename][0] for filename in filenames}
            if "codec" in layout and padded_size <= min(file_sizes) * _MAX_COMPRESSION_RATIO:
                return filenames
            if file_sizes == {padded_size}:
                return filenames
    except LookupError, TypeError, ValueError, SyntaxError:
        pass
    raise DamagedError(f"{layout['path']} is not the array that its manifest describes")


def allocate_arrays(layouts: list[ArrayLayout]) -> list[NDArray[Any]]:
    """Return an uninitialized array for each of `layouts`.

    If many arrays are small, they share large blocks, because only those get huge pages.
    """
    sizes = [math.prod(layout["shape"]) * np.dtype(layout["dtype"]).itemsize for layout in layouts]
    small_count = sum(size < _HUGE_PAGE_THRESHOLD_BYTES for size in sizes)
    should_share = small_count >= _MIN_ARRAY_COUNT_FOR_SHARED_BLOCKS
    arrays = []
    block = np.empty(0, np.uint8)
    offset = 0
    for layout, size in zip(layouts, sizes, strict=True):
        if not should_share or size >= _HUGE_PAGE_THRESHOLD_BYTES:
            arrays.append(np.empty(layout["shape"], layout["dtype"], layout["order"]))
            continue
        if offset + size > block.size:
            block = np.empty(_SHARED_BLOCK_BYTES, np.uint8)
            offset = 0
        arrays.append(
            np.ndarray(layout["shape"], layout["dtype"], block, offset, None, layout["order"])
        )
        offset += size + -size % _ALIGNMENT_BYTES
    return arrays


def iter_chunks(array: NDArray[Any], layout: ArrayLayout) -> Iterator[ArrayChunk]:
    """Yield the chunks into which `layout` divides `array`."""
    source = _view_in_memory_order(array, layout["order"])
    if _has_byte_axis(layout):
        source = source[..., np.newaxis].view(np.uint8)
    chunk_shape = layout["chunk"]
    padded_size = math.prod(chunk_shape) * source.itemsize
    for filename, grid_index in _iter_chunk_grid(source.shape, layout):
        slices = (
            slice(index * length, (index + 1) * length)
            for index, length in zip(grid_index, chunk_shape, strict=True)
        )
        yield ArrayChunk(filename, source[tuple(slices)], padded_size)


def encode_chunk(chunk: ArrayChunk, layout: ArrayLayout) -> list[BytesLike]:
    """Return the parts of the file of `chunk`: padded, and compressed if `layout` has a codec."""
    padding = bytes(chunk.padded_size - chunk.view.nbytes)
    parts: list[BytesLike] = [_get_buffer(chunk.view), padding]
    return [_compress_parts(parts)] if "codec" in layout else parts


def read_chunk(directory: str, files: FileTable, chunk: ArrayChunk, layout: ArrayLayout) -> None:
    """Fill `chunk.view` from its file in `directory`, which is verified against `files`."""
    entry = files[chunk.filename]
    if "codec" in layout:
        compressed = bytearray(entry[0])
        read_verified(directory, chunk.filename, entry, compressed)
        _decompress_into(chunk.filename, compressed, _get_buffer(chunk.view))
    else:
        read_verified(directory, chunk.filename, entry, _get_buffer(chunk.view))


def encode_metadata(array: NDArray[Any], layout: ArrayLayout) -> bytes:
    """Return the `zarr.json` that describes `array` as stored with `layout`."""
    source = _view_in_memory_order(array, layout["order"])
    data_type, fill_value = _get_zarr_type(array.dtype)
    endian = "big" if source.dtype.str[0] == ">" else "little"
    codecs: list[object] = [{"name": "bytes", "configuration": {"endian": endian}}]
    if layout["order"] == "F":
        axes = list(range(source.ndim))[::-1]
        codecs.insert(0, {"name": "transpose", "configuration": {"order": axes}})
    if "codec" in layout:
        options = {"level": _COMPRESSION_LEVEL, "checksum": False}
        codecs.append({"name": _CODEC_NAME, "configuration": options})
    grid = {"chunk_shape": _to_zarr_axis_order(layout["chunk"], layout)}
    return json.dumps(
        {
            "zarr_format": 3,
            "node_type": "array",
            "shape": _to_zarr_axis_order(source.shape, layout),
            "data_type": data_type,
            "chunk_grid": {"name": "regular", "configuration": grid},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": fill_value,
            "codecs": codecs,
        }
    ).encode()


def _should_compress(array: NDArray[Any]) -> bool:
    """Return whether compressing `array`, whose first axis is its slowest, costs no extra time.

    That holds only for very high ratios: zeros, sparse values, long runs. Data that shrinks
    tenfold takes several times as long to compress as to write. The sample positions are fixed,
    so that equal arrays get equal chunks.
    """
    if array.nbytes < _MIN_COMPRESSED_ARRAY_BYTES:
        return False
    items = array.reshape(-1) if array.flags.c_contiguous else array.flat
    for sample_count, sample_bytes, min_ratio in _COMPRESSION_TRIALS:
        item_count = max(1, sample_bytes // array.itemsize)
        starts = (
            array.size * (2 * index + 1) // (2 * sample_count) for index in range(sample_count)
        )
        samples = [items[start : start + item_count].tobytes() for start in starts]
        if len(_compress_parts(samples)) * min_ratio > sum(map(len, samples)):
            return False
    return True


def _compress_parts(parts: Sequence[BytesLike]) -> bytes:
    """Return the concatenated `parts` as one Zstandard frame."""
    nonempty_parts = [part for part in parts if len(part)]
    data = nonempty_parts[0] if len(nonempty_parts) == 1 else b"".join(nonempty_parts)
    return zstd.compress(data, _COMPRESSION_LEVEL)


def _decompress_into(filename: str, compressed: BytesLike, buffer: memoryview) -> None:
    """Fill `buffer` from the start of the frame `compressed`. The padding is not decompressed."""
    decompressor = zstd.ZstdDecompressor()
    try:
        while buffer and not decompressor.eof:
            block_size = min(len(buffer), _DECOMPRESSION_BLOCK_BYTES)
            block = decompressor.decompress(compressed, block_size)
            if not block:
                break
            compressed = b""  # The decompressor keeps the input that it has not consumed.
            buffer[: len(block)] = block
            buffer = buffer[len(block) :]
    except zstd.ZstdError as error:
        raise DamagedError(f"{filename} cannot be decompressed") from error
    if buffer:
        raise DamagedError(f"{filename} has the wrong size")


def _get_buffer(view: NDArray[Any]) -> memoryview:
    """Return the bytes of `view`: its own memory if that is contiguous, otherwise a copy."""
    return np.ascontiguousarray(view).reshape(-1).view(np.uint8).data


def _iter_chunk_grid(
    shape: Sequence[int], layout: ArrayLayout
) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield the file name and grid index of each chunk of an array of `shape` in memory order."""
    for grid_index in itertools.product(*map(range, _count_chunks(shape, layout["chunk"]))):
        chunk_key = ".".join(map(str, _to_zarr_axis_order(grid_index, layout)))
        yield f"{layout['path']}/c.{chunk_key}", grid_index


def _count_chunks(shape: Sequence[int], chunk_shape: Sequence[int]) -> list[int]:
    """Return the number of chunks along each axis."""
    return [-(-length // step) for length, step in zip(shape, chunk_shape, strict=True)]


def _view_in_memory_order(array: NDArray[Any], order: str) -> NDArray[Any]:
    """Return `array` with its slowest axis first. Elements that may have padding become opaque."""
    array = np.atleast_1d(array.T if order == "F" else array)
    return array if _is_plain_dtype(array.dtype) else array.view(f"V{array.itemsize}")


def _has_byte_axis(layout: ArrayLayout) -> bool:
    """Return whether each element is stored as an axis of bytes, as formats 1 to 3 stored some."""
    return len(layout["chunk"]) > max(1, len(layout["shape"]))


def _to_zarr_axis_order(values: Sequence[int], layout: ArrayLayout) -> list[int]:
    """Reorder `values`, one for each axis, from memory order to the array's own axis order."""
    return list(values)[:: -1 if layout["order"] == "F" else 1]


def _is_plain_dtype(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufcmMSU" and dtype.char not in "gG"


def _has_padding(dtype: np.dtype[Any]) -> bool:
    """Return whether the structured `dtype` has bytes between its fields, which zarr removes."""
    return sum(dtype[name].itemsize for name in dtype.names or ()) != dtype.itemsize


@cache
def _get_zarr_type(dtype: np.dtype[Any]) -> _ZarrType:
    """Return Zarr's description of `dtype`, or that of opaque bytes if it has no exact one."""
    if dtype.kind in "mM":
        unit, scale = np.datetime_data(dtype)
        name = f"numpy.{dtype.type.__name__}"
        return _ZarrType({"name": name, "configuration": {"unit": unit, "scale_factor": scale}}, 0)
    configuration = {"length_bytes": dtype.itemsize}
    if dtype.kind in "SU":
        name = "null_terminated_bytes" if dtype.kind == "S" else "fixed_length_utf32"
        return _ZarrType({"name": name, "configuration": configuration}, "")
    if _is_plain_dtype(dtype):
        return _ZarrType(dtype.name, {"b": False, "c": [0, 0]}.get(dtype.kind, 0))
    # zarr would swap the bytes of other fields as it reads them, which a pickle does not expect.
    if dtype.names and dtype == dtype.newbyteorder("<") and not _has_padding(dtype):
        with suppress(ValueError, TypeError), warnings.catch_warnings(action="ignore"):
            zarr_dtype = parse_dtype(dtype, zarr_format=3)
            if zarr_dtype.to_native_dtype() == dtype:  # A field may have padding too.
                fill_value = zarr_dtype.to_json_scalar(zarr_dtype.default_scalar(), zarr_format=3)
                return _ZarrType(zarr_dtype.to_json(zarr_format=3), fill_value)
    zero = base64.b64encode(bytes(dtype.itemsize)).decode()
    return _ZarrType({"name": "raw_bytes", "configuration": configuration}, zero)
