"""The memory that a pandas frame shares with the iterator of a loop over its rows.

Such an iterator reads the frame's arrays, so it sees what the body writes to later rows, until
the frame replaces an array. A replay recreates the iterator from the frame at the loop's entry.
The frame of the snapshot must then share the same parts of its memory with that iterator.
"""

from collections.abc import Iterable
from types import BuiltinMethodType
from typing import Any, NamedTuple

lazy import numpy as np

from nbcheckpoint._cpython import list_native_fields
lazy from nbcheckpoint.serialization.reconstruction.numpy import get_address


class SharedMemory(NamedTuple):
    """The use of the arrays that `frame` had at a loop's entry. It is pickled as a plain tuple.

    Attributes:
        links: For each block of `frame` that uses one: the block's index, the array's index, and
            the first row of the array that it uses.
        detached_arrays: By index, a copy of each array that no block uses as a whole.
    """

    frame: Any
    links: list[tuple[int, int, int]]
    detached_arrays: dict[int, Any]


def list_block_arrays(value: Any) -> list[Any]:
    """Return the arrays of the pandas frame or series `value`; an empty list for other values."""
    is_frame = any(base.__module__ == "pandas.core.generic" for base in type(value).__mro__)
    return [block.values for block in value._mgr.blocks] if is_frame else []


def find_shared_memory(frame: Any, entry_arrays: list[Any]) -> SharedMemory:
    """Return how `frame` uses `entry_arrays`, which were its arrays at the loop's entry."""
    links = []
    detached_indexes = set(range(len(entry_arrays)))
    for block_index, array in enumerate(list_block_arrays(frame)):
        for array_index, entry_array in enumerate(entry_arrays):
            if (row := _find_first_row(array, entry_array)) is not None:
                links.append((block_index, array_index, row))
                if array.shape == entry_array.shape:
                    detached_indexes.discard(array_index)
    detached_arrays = {index: entry_arrays[index].copy() for index in sorted(detached_indexes)}
    return SharedMemory(frame, links, detached_arrays)


def restore_shared_memory(memory: SharedMemory, entry_arrays: list[Any]) -> None:
    """Give the new `entry_arrays` the contents and the links that `memory` records."""
    frame, links, detached_arrays = memory
    for index, contents in detached_arrays.items():
        entry_arrays[index][:] = contents
    for block_index, array_index, row in links:
        block = frame._mgr.blocks[block_index]
        array = entry_arrays[array_index]
        if array.shape != block.values.shape:
            array = array[row : row + len(block.values)]
        array[:] = block.values
        block.values = array


def reads_arrays(iterator: Any, arrays: Iterable[Any]) -> bool:
    """Return whether the built-in `iterator` takes its items from the memory of `arrays`."""
    numpy_arrays = [array for array in arrays if type(array) is np.ndarray]
    worklist = [iterator] if numpy_arrays else []
    for obj in worklist:
        cls = type(obj)
        if cls is np.ndarray and any(np.may_share_memory(obj, array) for array in numpy_arrays):
            return True
        if cls in (enumerate, zip, map, filter, reversed):
            worklist += obj.__reduce__()[1]
        elif cls is BuiltinMethodType or cls.__name__ == "iterator":
            worklist += list_native_fields(obj)
    return False


def _find_first_row(array: Any, entry_array: Any) -> int | None:
    """Return the row of `entry_array` at which its view `array` starts; None if it is no view."""
    if array is entry_array:
        return 0
    # Arrays of dates and durations wrap a NumPy array.
    view, base = (getattr(values, "_ndarray", values) for values in (array, entry_array))
    if type(view) is not np.ndarray or type(base) is not np.ndarray or not view.size:
        return None
    if view.dtype != base.dtype or view.shape[1:] != base.shape[1:]:
        return None
    for row in range(len(base) - len(view) + 1):
        candidate = base[row : row + len(view)]
        if get_address(candidate) == get_address(view) and (
            candidate.strides[len(view) == 1 :] == view.strides[len(view) == 1 :]
        ):
            return row
    return None
