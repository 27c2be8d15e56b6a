"""Detection of NumPy arrays that share memory, and pickling that preserves the sharing."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, combinations
from operator import mul
from pickle import PickleBuffer
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from nbcheckpoint.serialization import reconstructors
from nbcheckpoint.serialization.adapter import MIN_OUT_OF_BAND_BYTES, ArrayCopy, OutOfBandArray
from nbcheckpoint.serialization.identity_index import get_identity
from nbcheckpoint.serialization.reconstruction.device_memory import (
    StorageMirror,
    find_memory_owner,
)
from nbcheckpoint.serialization.reconstruction.numpy import (
    Array,
    create_array_at,
    find_root_array,
    get_address,
    get_byte_span,
    has_views_by_address,
    is_extension_dtype,
    view_as_ndarray,
)

type LayoutKey = tuple[int, tuple[int, ...], tuple[int, ...], np.dtype[Any]]
type OwnedMemory = tuple[Any, Array]  # an array or tensor, and an array on its memory

# A larger group of arrays with overlapping bounds is assumed to share elements, without a test.
_MAX_PAIRWISE_GROUP_SIZE = 16
_MAX_OVERLAP_TEST_WORK = 1000  # `max_work` of `numpy.shares_memory`
# An array whose memory spans more than this multiple of its size is restored without the gaps.
_MAX_SPAN_RATIO = 4
_DEVICE_ALIGNMENT_BYTES = 16  # the size of the largest element
_END_OF_ADDRESS_SPACE = 1 << 64
_VIEW_TYPES: Any = (np.ndarray, memoryview)


def get_layout_key(array: Array) -> LayoutKey:
    """Return a key that is equal for arrays that interpret the same memory as `array` does."""
    return get_address(array), array.shape, array.strides, array.dtype


def find_overlapping_groups(arrays: Sequence[Array]) -> Iterator[list[int]]:
    """Yield each group of two or more `arrays` that share memory, as sorted indexes.

    Adjacent parts of one device storage also form a group, because cuDNN and fused optimizers
    require their parameters to stay in one block.
    """
    if len(set(map(_get_allocation_id, arrays)) - {None}) == len(arrays):
        return
    spans = sorted((*byte_bounds(array), index) for index, array in enumerate(arrays) if array.size)
    group: list[int] = []
    group_end = 0
    for low, high, index in [*spans, (_END_OF_ADDRESS_SPACE, 0, 0)]:
        is_adjacent = low == group_end and _share_device_storage(arrays[group[0]], arrays[index])
        if low >= group_end and not is_adjacent:
            if len(group) > _MAX_PAIRWISE_GROUP_SIZE or any(
                _may_share_memory(arrays[first], arrays[second])
                for first, second in combinations(group, 2)
            ):
                yield sorted(group)
            group = []
        group.append(index)
        group_end = max(group_end, high)


class _DeviceBlock:
    """Bytes of a mirror, which are loaded as a tensor on its device."""

    def __init__(self, data: Array, device: str) -> None:
        self._arguments = ArrayCopy(data), device

    def __reduce__(self) -> tuple[Any, ...]:
        return reconstructors.create_device_memory, self._arguments


def get_backing_memory(members: Sequence[Array]) -> OwnedMemory:
    """Return an object to pickle that spans the memory of all `members`, and an array on it."""
    bounds = [byte_bounds(member) for member in members]
    low = min(start for start, _ in bounds)
    high = max(end for _, end in bounds)
    if isinstance(mirror := find_memory_owner(members[0]), StorageMirror):
        start, end = (address - get_address(mirror.memory) for address in (low, high))
        data = mirror.memory[start - start % _DEVICE_ALIGNMENT_BYTES : end]
        return _DeviceBlock(data, mirror.device), data
    root = view_as_ndarray(find_root_array(members[0]))
    if root.dtype.hasobject:  # Its bytes are pointers.
        spanning = (member for member in members if get_layout_key(member) == get_layout_key(root))
        owner = next(spanning, root)
        return owner, owner
    for member, span in zip(members, bounds, strict=True):
        if span == (low, high) and member.flags.forc and member.flags.writeable:
            return member, member
    lowest = next(member for member, span in zip(members, bounds, strict=True) if span[0] == low)
    data = create_array_at(lowest, low, (high - low,), (1,), np.dtype(np.uint8), is_writeable=True)
    return data, data


class MemoryOwnerIndex:
    """An index by address of the arrays and tensors in `memory_views`."""

    def __init__(self, memory_views: list[OwnedMemory]) -> None:
        spans = (
            (*byte_bounds(memory), owner, memory) for owner, memory in memory_views if memory.size
        )
        self._spans = sorted(spans, key=lambda span: span[:2])
        self._starts = [span[0] for span in self._spans]
        self._running_max_ends = list(accumulate((span[1] for span in self._spans), max))

    def find_owner(self, array: Array) -> OwnedMemory | None:
        """Return an indexed object of which `array` is a view, with its memory, or else None."""
        if array.base is None or not array.size or not self._spans:
            return None
        low, high = byte_bounds(array)
        for index in range(bisect_right(self._starts, low) - 1, -1, -1):
            if self._running_max_ends[index] < high:
                break
            _, end, owner, memory = self._spans[index]
            if end >= high and (memory.flags.forc or compute_index_steps(array, memory)):
                return owner, memory
        return None


def has_view_of(arrays: list[Array], memory_views: list[OwnedMemory]) -> bool:
    """Return whether one of `arrays` is a view of an array or tensor in `memory_views`."""
    views = [array for array in arrays if array.base is not None]
    if not views:
        return False
    view_allocations = set(map(_get_allocation_id, views))
    owner_allocations = {_get_allocation_id(memory) for _, memory in memory_views}
    are_all_known = None not in view_allocations and None not in owner_allocations
    if are_all_known and view_allocations.isdisjoint(owner_allocations):
        return False
    return any(map(MemoryOwnerIndex(memory_views).find_owner, views))


@dataclass(slots=True)
class ArrayReducer:
    """A reducer of arrays to views of other arrays, to in-band data or to out-of-band buffers.

    Attributes:
        owner_index: The live arrays and tensors that the loader will be given.
        backing_arrays: The memory that spans each overlapping group, by its members' layout keys.
        is_inline: Whether large arrays stay in the pickle stream too.
        visited_arrays: Receives each array that is not a view of a live object.
        linked_arrays: Receives each array that is one.
        find_frame_owner: Like `owner_index.find_owner`, for the memory of live data frames.
    """

    owner_index: MemoryOwnerIndex | None
    backing_arrays: dict[LayoutKey, OwnedMemory]
    is_inline: bool
    visited_arrays: list[Array]
    linked_arrays: list[Array] = field(default_factory=list)
    find_frame_owner: Callable[[Array], OwnedMemory | None] | None = None

    def reduce_array(self, array: Array) -> Any:
        """Return the `__reduce__` value of `array`, or `NotImplemented` for NumPy's own."""
        if not has_views_by_address(array.dtype):
            return NotImplemented
        if owned_memory := self._find_live_owner(array):
            self.linked_arrays.append(array)
            return _reduce_view(array, *owned_memory)
        self.visited_arrays.append(array)
        if self.backing_arrays and (backing := self.backing_arrays.get(get_layout_key(array))):
            if backing[0] is not array:
                return _reduce_view(array, *backing)
            if array.dtype.hasobject:
                return _reduce_viewed_objects(array)
        if array.dtype.hasobject:
            return NotImplemented
        flags = array.flags
        if not flags.forc:
            return _reduce_strided_array(array)
        if not flags.writeable:
            return reconstructors.make_read_only, (ArrayCopy(array),)
        return self._reduce_content(array)

    def reduce_copy(self, array_copy: ArrayCopy) -> Any:
        """Return the `__reduce__` value of an independent copy of `array_copy.array`."""
        return self._reduce_content(array_copy.array)

    def _find_live_owner(self, array: Array) -> OwnedMemory | None:
        """Return the live array, tensor or data frame of which `array` is a view, if any."""
        owned_memory = self.owner_index.find_owner(array) if self.owner_index else None
        is_sufficient = owned_memory and owned_memory[1].flags.writeable >= array.flags.writeable
        if is_sufficient or not self.find_frame_owner:
            return owned_memory
        return self.find_frame_owner(array) or owned_memory

    def _reduce_content(self, array: Any) -> Any:
        """Return a `__reduce__` value that loads `array` as writeable, with its own memory."""
        dtype = array.dtype
        flags = array.flags
        if array.nbytes >= MIN_OUT_OF_BAND_BYTES and not dtype.hasobject and not self.is_inline:
            return _reduce_out_of_band_array(array)
        if is_extension_dtype(dtype):  # It does not support the buffer protocol.
            return np.ndarray.view, (array.view(f"V{dtype.itemsize}").copy(order="A"), dtype)
        if not flags.writeable:
            return array.copy(order="A").__reduce_ex__(5)
        if flags.c_contiguous and dtype.kind in "biufc" and dtype.isnative and array.size:
            # NumPy's own reconstructor runs Python code for each array.
            return np.ndarray, (array.shape, dtype, PickleBuffer(array))
        return array.__reduce_ex__(5)


def _reduce_out_of_band_array(array: Array) -> tuple[Any, ...]:
    """Return a `__reduce__` value that rebuilds `array` from what the store or zarr reads."""
    if not array.ndim:  # A stored array has at least one axis.
        return np.ndarray.reshape, (ArrayCopy(array.reshape(1)), ())
    dtype = array.dtype
    marker = OutOfBandArray()
    marker.array = array
    if is_extension_dtype(dtype) or dtype.char in "gG":  # Zarr has no such types.
        marker.array = array.view(f"V{dtype.itemsize}")
    buffer = PickleBuffer(marker)
    if marker.array.dtype.kind == "V":  # The store may have only the size of an element.
        return np.ndarray.view, (buffer, dtype)
    if dtype.metadata or not dtype.isnative:  # zarr returns neither property.
        return np.asarray, (buffer, dtype)
    return np.asarray, (buffer,)


def _reduce_viewed_objects(array: Array) -> tuple[Any, ...]:
    """Return a `__reduce__` value that fills `array` in place, since an element may hold a view."""
    order = "F" if array.flags.f_contiguous else "C"
    return np.empty, (array.shape, array.dtype, order), ArrayCopy(array), None, None, np.copyto


def _reduce_strided_array(array: Array) -> tuple[Any, ...]:
    """Return a `__reduce__` value that preserves the strides of the non-contiguous `array`."""
    strides = array.strides
    order = sorted(range(array.ndim), key=lambda axis: -abs(strides[axis]))
    distinct = array[tuple(slice(None if stride else 1) for stride in strides)]
    elements = distinct.transpose(order)
    axes = tuple(map(order.index, range(array.ndim)))
    if get_byte_span(array.shape, strides, array.itemsize) > _MAX_SPAN_RATIO * array.nbytes:
        steps = [*accumulate(elements.shape[::-1], mul, initial=array.itemsize)][-2::-1]
        strides = tuple(steps[axis] if strides[index] else 0 for index, axis in enumerate(axes))
    layout = (axes, array.shape, strides, array.flags.writeable)
    return reconstructors.create_strided_array, (ArrayCopy(elements), *layout)


def _reduce_view(array: Array, owner: Any, memory: Array) -> tuple[Any, ...]:
    """Return the `__reduce__` value of `array` as a view of `owner`, whose data is `memory`."""
    offset = get_address(array) - get_address(memory)
    layout = (offset, array.shape, array.strides, array.dtype, array.flags.writeable)
    index_steps = compute_index_steps(array, memory)
    return reconstructors.create_array_view, (owner, memory.strides, index_steps, *layout)


def _get_allocation_id(array: Any) -> int | None:
    """Return the identity of the exclusive owner of the memory of `array`, or None if unknown."""
    while isinstance(array, _VIEW_TYPES):
        base = array.obj if type(array) is memoryview else array.base
        if base is None:
            return get_identity(array) if array.flags.owndata else None
        array = base
    return get_identity(array) if type(array) in (bytes, bytearray) else None


def compute_index_steps(array: Array, memory: Array) -> list[list[int]] | None:
    """Return the start of the view `array` and its step on each axis, as indexes of `memory`.

    Return None if `array` is not a slice of `memory`.
    """
    if array.itemsize != memory.itemsize:
        return None
    axes = [axis for axis in range(memory.ndim) if memory.shape[axis] > 1 and memory.strides[axis]]
    axes.sort(key=lambda axis: -abs(memory.strides[axis]))
    byte_steps = [
        stride if length > 1 else 0
        for stride, length in zip(array.strides, array.shape, strict=True)
    ]
    index_steps = []
    for byte_count in (get_address(array) - get_address(memory), *byte_steps):
        indexes = [0] * memory.ndim
        for axis in axes:
            indexes[axis] = int(byte_count / memory.strides[axis])
            byte_count -= indexes[axis] * memory.strides[axis]
        if byte_count:
            return None
        index_steps.append(indexes)
    start, *steps = index_steps
    for axis, length in enumerate(memory.shape):
        extents = [step[axis] * (count - 1) for step, count in zip(steps, array.shape, strict=True)]
        lowest = start[axis] + sum(extent for extent in extents if extent < 0)
        highest = start[axis] + sum(extent for extent in extents if extent > 0)
        if lowest < 0 or highest >= length:
            return None
    return index_steps


def _share_device_storage(first: Array, second: Array) -> bool:
    owner = find_memory_owner(first)
    return isinstance(owner, StorageMirror) and owner is find_memory_owner(second)


def _may_share_memory(first: Array, second: Array) -> bool:
    if _share_device_storage(first, second):
        return True
    try:
        return bool(np.shares_memory(first, second, max_work=_MAX_OVERLAP_TEST_WORK))
    except np.exceptions.TooHardError:
        return True
