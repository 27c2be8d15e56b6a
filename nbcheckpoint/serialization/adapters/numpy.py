"""Adapters for NumPy arrays, scalars, dtypes and random number generators."""

import math
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np
import xxhash

from nbcheckpoint._cpython import list_native_fields
from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization import reconstructors
from nbcheckpoint.serialization.adapter import (
    MAX_COPIED_MAP_BYTES,
    Adapter,
    ArrayCopy,
    DependencyKind,
    DependencyRef,
    DescribedValueAdapter,
    ObjectDescription,
    Patch,
    RandomGeneratorAdapter,
    ScalarAdapter,
    ValueAdapter,
    make_portable_path,
)
from nbcheckpoint.serialization.reconstruction.numpy import (
    Array,
    has_views_by_address,
    is_extension_dtype,
    view_as_ndarray,
)
from nbcheckpoint.serialization.scopes import is_library_module
from nbcheckpoint.storage.checksums import run_in_parallel

# Indexed by whether an array is writeable, and then by whether it is hashed in Fortran order.
_FLAG_SUFFIXES = ((b"r-", b"rF"), (b"w-", b"wF"))
_TEMPORARY_MASK_ATTRIBUTES = frozenset({"_sharedmask", "_isfield"})
_CHUNK_BYTES = 1 << 18  # fits in the CPU cache
_BYTES_PER_THREAD = 8 << 20
_hash_bytes: Callable[[Any], bytes] = xxhash.xxh3_128_digest


class ArrayAdapter(Adapter):
    """An adapter for `ndarray` and its subclasses. `shared_memory` pickles plain arrays."""

    def describe_object(self, obj: Array) -> ObjectDescription:
        array = view_as_ndarray(obj)
        subclass_state = type(obj) is not np.ndarray and (type(obj), self._get_attributes(obj))
        state = (describe_elements(array), subclass_state, obj.flags.writeable)
        return ObjectDescription(state, (array.dtype, array.shape))

    def compute_digests(self, obj: Array) -> tuple[bytes, bytes] | None:
        if type(obj) is not np.ndarray or obj.dtype.kind not in "biufc" or obj.dtype.metadata:
            return None
        if is_extension_dtype(obj.dtype):
            return None
        flags = obj.flags
        is_small = flags.c_contiguous and obj.nbytes < _CHUNK_BYTES
        digest, is_fortran = (_hash_bytes(obj), False) if is_small else describe_elements(obj)
        state_digest = digest + _FLAG_SUFFIXES[flags.writeable][is_fortran]
        return state_digest, _hash_dtype_and_shape(obj.dtype, obj.shape)

    def reduce_object(self, obj: Array) -> Any:
        if type(obj) is np.ndarray:
            return NotImplemented
        arguments = (view_as_ndarray(obj), type(obj), self._get_attributes(obj))
        return reconstructors.create_array_subclass, arguments

    def make_patch(self, obj: Array, arguments_changed: bool) -> Patch:
        if _find_file_map(obj) is not None:
            raise UnsupportedObjectError("a hit never writes to a memory-mapped file")
        return self.make_snapshot_patch(obj, arguments_changed)

    def make_snapshot_patch(self, obj: Array, arguments_changed: bool) -> Patch:
        if arguments_changed:
            raise UnsupportedObjectError("an array's shape or dtype cannot be changed in place")
        if obj.nbytes > MAX_COPIED_MAP_BYTES and _find_file_map(obj) is not None:
            raise UnsupportedObjectError("its memory-mapped file is too large to copy")
        state = (ArrayCopy(view_as_ndarray(obj)), self._get_attributes(obj), obj.flags.writeable)
        return reconstructors.fill_array, obj, state

    def get_memory_view(self, obj: Array) -> Array | None:
        return view_as_ndarray(obj) if has_views_by_address(obj.dtype) else None

    def _get_attributes(self, obj: Any) -> dict[str, Any]:
        """Return the instance attributes that are part of the state of `obj`."""
        return dict(getattr(obj, "__dict__", {}))


class MaskedArrayAdapter(ArrayAdapter):
    """An adapter for `numpy.ma.MaskedArray`."""

    def reduce_object(self, obj: Array) -> Any:
        return NotImplemented if obj is np.ma.masked else super().reduce_object(obj)

    def _get_attributes(self, obj: Any) -> dict[str, Any]:
        # The default fill value is cached on first access. Only a subclass has further state.
        fill_value = None if obj is np.ma.masked else obj.fill_value
        attributes = {name: getattr(obj, name) for name in ("_mask", "_hardmask", "_baseclass")}
        if type(obj) is not np.ma.MaskedArray and obj is not np.ma.masked:
            names = sorted(vars(obj).keys() - _TEMPORARY_MASK_ATTRIBUTES)
            attributes |= {name: vars(obj)[name] for name in names}
        return attributes | {"_fill_value": None if fill_value is None else np.array(fill_value)}


class MemoryMapAdapter(ArrayAdapter):
    """An adapter that keys a read-only `memmap` by its file, which a hit maps again."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        if obj.mode != "r" or _find_file_map(obj) is None:
            return super().describe_object(obj)
        path, *layout = _get_file_layout(obj)
        return ObjectDescription((path, layout, DependencyRef(DependencyKind.FILE, path)))

    def reduce_object(self, obj: Any) -> Any:
        if _find_file_map(obj) is None:
            return super().reduce_object(obj)
        mode = "r" if obj.mode == "r" else "r+"
        return reconstructors.open_memory_map, (mode, *_get_file_layout(obj))

    def get_memory_view(self, obj: Array) -> Array | None:
        return None

    def _get_attributes(self, obj: Any) -> dict[str, Any]:
        return {}


def _find_file_map(array: Any) -> Any:
    """Return the `memmap` that `array` is a view of, or None if there is none or it is a copy."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array if getattr(array, "mode", None) in ("r", "r+", "w+") else None


def _get_file_layout(array: Any) -> tuple[Any, ...]:
    """Return the path, byte offset, shape, strides and dtype of the memory-mapped `array`."""
    file_map = _find_file_map(array)
    offset = file_map.offset + array.ctypes.data - file_map.ctypes.data
    path = make_portable_path(str(file_map.filename))
    return path, offset, array.shape, array.strides, array.dtype


class RandomStateAdapter(RandomGeneratorAdapter):
    """An adapter for `RandomState`. The global one is a separate input, and saved by reference."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        if obj is np.random.mtrand._rand:
            return ObjectDescription("global")
        if type(obj) is np.random.RandomState and obj._bit_generator.seed_seq is not None:
            # `set_state` keeps the system's entropy there, which no later draw depends on.
            return ObjectDescription(obj.get_state(legacy=False))
        return super().describe_object(obj)

    def reduce_object(self, obj: Any) -> Any:
        if obj is np.random.mtrand._rand:
            return getattr, (sys.modules["numpy.random.mtrand"], "_rand")
        return NotImplemented


class UfuncAdapter(ValueAdapter):
    """An adapter that keys a result of `frompyfunc` by its function, which no attribute exposes."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        if obj.__name__.endswith(" (vectorized)"):
            return ObjectDescription((obj.nin, obj.nout, list_native_fields(obj)))
        return super().describe_object(obj)


class DtypeAdapter(ValueAdapter):
    """An adapter that describes a dtype as a string, and its metadata."""

    def describe_object(self, obj: np.dtype[Any]) -> ObjectDescription:
        if obj.kind not in "VT" and not obj.metadata and not is_extension_dtype(obj):
            return ObjectDescription(obj.str)
        text = _format_dtype(obj, obj.isalignedstruct, id(obj.type))
        return ObjectDescription((text, dict(obj.metadata or {}), *_list_held_objects(obj)))


def _list_held_objects(dtype: np.dtype[Any]) -> list[Any]:
    """Return the objects in `dtype` and in its fields that its `repr` does not fully describe."""
    if dtype.kind == "T":
        missing_value = getattr(dtype, "na_object", None)
        return [] if is_library_module(type(missing_value).__module__) else [missing_value]
    held_objects: list[Any] = [] if is_library_module(dtype.type.__module__) else [dtype.type]
    for field_dtype, *_ in (dtype.fields or {}).values():
        if field_dtype.base.metadata:
            held_objects.append(dict(field_dtype.base.metadata))
        held_objects += _list_held_objects(field_dtype.base)
    return held_objects


@lru_cache(maxsize=256)
def _format_dtype(dtype: np.dtype[Any], *_cache_key: Any) -> str:
    """Return `repr(dtype)`, which is slower than hashing a megabyte.

    `_cache_key` holds the properties of `dtype` that equality ignores.
    """
    return repr(dtype)


@lru_cache(maxsize=4096)
def _hash_dtype_and_shape(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    return _hash_bytes(f"{dtype.str}{shape}".encode())


def describe_elements(array: Array) -> Any:
    """Return the digest of all elements of `array`, and whether they are in Fortran order.

    For an array of objects, return the elements themselves.
    """
    if array.dtype.hasobject:
        names = array.dtype.names
        if names:
            return [describe_elements(array[name]) for name in names]
        return array.ravel().tolist()
    is_fortran = array.flags.f_contiguous and not array.flags.c_contiguous
    return _hash_in_parallel(array.T if is_fortran else array), is_fortran


def _hash_in_parallel(array: Array) -> bytes:
    """Return the digest of `array` in C order, which several threads compute if it is large."""
    if array.nbytes < 2 * _BYTES_PER_THREAD or not array.ndim:
        return _hash_elements(array)
    if len(array) == 1:
        return _hash_in_parallel(array.reshape(array.shape[1:]))
    shards = np.array_split(array, min(len(array), array.nbytes // _BYTES_PER_THREAD))
    digests = run_in_parallel([partial(_hash_elements, shard) for shard in shards], None)
    return _hash_bytes(b"".join(digests))


def _hash_elements(array: Array) -> bytes:
    hasher = xxhash.xxh3_128()
    mask = _get_padding_mask(array.dtype)
    if array.flags.c_contiguous and mask is None:
        hasher.update(array.reshape(-1).view(np.uint8).data if array.nbytes else b"")
    else:
        for chunk in _iterate_chunks(array):
            hasher.update((chunk if mask is None else chunk & mask[: len(chunk)]).data)
    return hasher.digest()


def _iterate_chunks(array: Array) -> Iterator[Array]:
    """Yield the bytes of `array` in C order, in chunks of at most `_CHUNK_BYTES` or one element."""
    length = max(1, _CHUNK_BYTES // max(1, array.itemsize))
    chunks: Any
    if array.flags.c_contiguous:
        elements = array.reshape(-1)
        chunks = (elements[start : start + length] for start in range(0, array.size, length))
    else:
        flags: Any = ["external_loop", "buffered", "zerosize_ok"]
        chunks = np.nditer(array, flags, buffersize=length, order="C")
    return (np.ascontiguousarray(chunk).view(np.uint8) for chunk in chunks if chunk.nbytes)


@lru_cache(maxsize=64)
def _get_padding_mask(dtype: np.dtype[Any]) -> Array | None:
    """Return a mask that clears the arbitrary padding in a chunk, or None if `dtype` has none."""
    if not dtype.fields:
        return None
    element_mask = _compute_element_mask(dtype)
    if element_mask.all():
        return None
    return np.tile(element_mask, max(1, _CHUNK_BYTES // dtype.itemsize))


def _compute_element_mask(dtype: np.dtype[Any]) -> Array:
    """Return 255 for each byte of an element of `dtype` that holds data, and 0 for padding."""
    if dtype.subdtype:
        return np.tile(_compute_element_mask(dtype.base), math.prod(dtype.shape))
    mask = np.full(dtype.itemsize, 0 if dtype.fields else 255, np.uint8)
    for field_dtype, offset, *_ in (dtype.fields or {}).values():
        mask[offset : offset + field_dtype.itemsize] |= _compute_element_mask(field_dtype)
    return mask


_GENERIC_SCALAR_ADAPTER = ScalarAdapter(lambda scalar: (scalar.dtype.str, scalar.tobytes()))

ADAPTERS: dict[str, Adapter] = {
    "numpy.ndarray": ArrayAdapter(),
    "numpy.MaskedArray": MaskedArrayAdapter(),
    "numpy.memmap": MemoryMapAdapter(),
    "numpy.dtype": DtypeAdapter(),
    "numpy.number": ScalarAdapter(b"".__add__),  # This is several times as fast as `tobytes`.
    "numpy.timedelta64": _GENERIC_SCALAR_ADAPTER,
    "numpy.generic": _GENERIC_SCALAR_ADAPTER,
    "numpy.void": DescribedValueAdapter(
        lambda scalar: (scalar.dtype, describe_elements(np.asarray(scalar)))
    ),
    "numpy.ufunc": UfuncAdapter(),
    "numpy.BitGenerator": RandomGeneratorAdapter(),
    "numpy.RandomState": RandomStateAdapter(),
}
