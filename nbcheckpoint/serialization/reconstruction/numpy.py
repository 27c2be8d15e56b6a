"""Reconstructors for NumPy arrays, their subclasses, and views of other arrays or tensors."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization.pickle_names import reconstructor
lazy from nbcheckpoint.serialization.reconstruction.torch import get_memory_layout

type Array = NDArray[Any]


def get_address(array: Array) -> int:
    """Return the memory address of the first element of `array`."""
    return int(array.__array_interface__["data"][0])


def find_root_array(array: Array) -> Array:
    """Return the last array in the chain of bases of `array`."""
    root = owner = array
    while (owner := getattr(owner, "base", None)) is not None:  # type: ignore[assignment]
        if isinstance(owner, np.ndarray):
            root = owner
    return root


def has_views_by_address(dtype: np.dtype[Any]) -> bool:
    """Return whether NumPy can create a view of an array of `dtype` at a given address."""
    return dtype.kind != "T"


def is_extension_dtype(dtype: np.dtype[Any]) -> bool:
    """Return whether another library defines `dtype`, so that `dtype.str` does not identify it."""
    return dtype.isbuiltin == 2


def view_as_ndarray(array: Array) -> Array:
    """Return `array`, or a plain `ndarray` on its memory if it is an instance of a subclass."""
    return array if type(array) is np.ndarray else np.ndarray.view(array, np.ndarray)


@reconstructor
def fill_array(target: Array, saved: Array, attributes: dict[str, Any], is_writeable: bool) -> None:
    """Copy the elements of `saved` into `target`, and set its `attributes` and writeable flag."""
    destination = view_as_ndarray(target)
    if not destination.flags.writeable:  # It was changed through another array on its memory.
        destination = destination.view()
        try:
            destination.flags.writeable = True
        except ValueError:
            return
    np.copyto(destination, saved)
    if target.flags.writeable != is_writeable:
        target.flags.writeable = is_writeable
    if attributes:
        target.__dict__.update(attributes)


@reconstructor
def make_read_only(array: Array) -> Array:
    """Clear the writeable flag of `array`, and return `array`."""
    array.flags.writeable = False
    return array


def get_byte_span(shape: tuple[int, ...], strides: tuple[int, ...], item_size: int) -> int:
    """Return the number of bytes from the lowest to the highest element of a non-empty array."""
    axes = zip(shape, strides, strict=True)
    return item_size + sum(abs(stride) * (length - 1) for length, stride in axes)


@reconstructor
def create_strided_array(
    elements: Array,
    axes: tuple[int, ...],
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    is_writeable: bool,
) -> Array:
    """Create an array with `shape` and `strides` from `elements.transpose(axes)`, broadcast."""
    array = source = elements.transpose(axes)
    if (source.shape, source.strides) != (shape, strides):
        memory = np.zeros(get_byte_span(shape, strides, source.itemsize), np.uint8)
        steps = zip(shape, strides, strict=True)
        offset = sum(-stride * (length - 1) for length, stride in steps if stride < 0)
        np.copyto(np.ndarray(source.shape, source.dtype, memory, offset, strides), source)
        array = np.ndarray(shape, source.dtype, memory, offset, strides)
    array.flags.writeable = is_writeable
    return array


@reconstructor
def create_array_subclass(array: Array, cls: Any, attributes: dict[str, Any]) -> Any:
    """Create a view of `array` with the class `cls` and the instance `attributes`."""
    instance = array.view(cls)
    if attributes:
        instance.__dict__.update(attributes)
    return instance


@reconstructor
def open_memory_map(mode: Any, path: str, offset: int, shape: Any, strides: Any, dtype: Any) -> Any:
    """Map the file at `path`, and return the `memmap` that starts at the byte `offset` in it."""
    file_map = np.memmap(path, np.uint8, mode)
    array = np.ndarray.__new__(np.memmap, shape, dtype, file_map, offset, strides)
    array.__dict__.update(file_map.__dict__)
    return array


@reconstructor
def create_array_view(
    owner: Any,
    owner_strides: tuple[int, ...],
    index_steps: list[list[int]] | None,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: np.dtype[Any],
    is_writeable: bool,
) -> Array:
    """Create a view of the array or tensor `owner`, `offset` bytes from its first element.

    Args:
        owner_strides: The strides that `owner` had when the view was saved.
        index_steps: `offset` and `strides` as indexes of `owner`, which apply if its strides have
            changed. None if the view is not a slice.

    Raises:
        UnsupportedObjectError: The strides of `owner` have changed, and `index_steps` is None.
    """
    memory = view_as_ndarray(owner) if isinstance(owner, np.ndarray) else get_memory_layout(owner)
    axes = zip(memory.shape, memory.strides, owner_strides, strict=True)
    if any(length > 1 and stride != saved_stride for length, stride, saved_stride in axes):
        if index_steps is None:
            raise UnsupportedObjectError("an input array is laid out differently in memory")
        offset, *steps = (int(np.dot(indexes, memory.strides)) for indexes in index_steps)
        strides = tuple(steps)
    address = get_address(memory) + offset
    return create_array_at(memory, address, shape, strides, dtype, is_writeable)


def create_array_at(
    memory: Array,
    address: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: np.dtype[Any],
    is_writeable: bool,
) -> Array:
    """Create an array that starts at `address`, and keeps the array `memory` alive."""
    if memory.dtype.hasobject:  # It has no view as bytes.
        root = view_as_ndarray(find_root_array(memory)).ravel(order="K")
        array = np.ndarray(shape, dtype, root, address - get_address(root), strides)
        array.flags.writeable = is_writeable and root.flags.writeable
        return array
    low, high = byte_bounds(memory)
    if memory.flags.forc and memory.dtype.kind not in "mM" and address + 1 < high:
        extents = [stride * (length - 1) for stride, length in zip(strides, shape, strict=True)]
        lowest = address + sum(extent for extent in extents if extent < 0)
        highest = address + sum(extent for extent in extents if extent > 0)
        if low <= lowest and highest + dtype.itemsize <= high:
            # The base of this array is `memory` or its owner, as that of a slice would be.
            array = np.ndarray(shape, dtype, memory, address - low, strides)
            array.flags.writeable = is_writeable and memory.flags.writeable
            return array
    first_element = np.atleast_1d(memory)[tuple(slice(0, 1) for _ in range(max(1, memory.ndim)))]
    first_bytes = first_element.reshape(1).view(np.uint8)
    start_byte = as_strided(first_bytes, (2,), (address - get_address(memory),))[1:]
    element_bytes = as_strided(
        start_byte, (*shape, dtype.itemsize), (*strides, 1), writeable=is_writeable
    )
    return element_bytes.view(dtype)[..., 0]
