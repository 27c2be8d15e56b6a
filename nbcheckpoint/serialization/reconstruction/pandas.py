"""Reconstructors for pandas objects that share memory with arrays, tensors or live inputs.

pandas copies a block before a write if its `refs` list another live block. Blocks on the same
memory must therefore also share their `refs`, or they would see each other's writes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pandas._libs.internals import BlockPlacement, BlockValuesRefs
from pandas._libs.lib import maybe_indices_to_slice

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization.pickle_names import reconstructor
from nbcheckpoint.serialization.reconstruction.numpy import Array, find_root_array

# The attributes in which extension arrays keep their elements.
_BUFFER_ATTRIBUTES = ("_ndarray", "_data", "_mask")


@dataclass(slots=True)
class BlockMemory:
    """The `values` and the copy-on-write `references` of a block, which this does not keep alive.

    Attributes:
        placement: The indexes of its columns in the frame. A series has the single column 0.
    """

    values: Any
    references: Any
    placement: Any


type FrameMemory = list[BlockMemory]

_SERIES_PLACEMENT = BlockPlacement(slice(0, 1))


def list_block_memory(frame: Any) -> FrameMemory:
    """Return the memory of each block of the data frame or series `frame`."""
    is_series = frame.ndim == 1
    return [
        BlockMemory(block.values, block.refs, _SERIES_PLACEMENT if is_series else block.mgr_locs)
        for block in frame._mgr.blocks
    ]


def get_buffers(values: Any) -> dict[str, Array]:
    """Return the NumPy arrays that hold the elements of `values`, by the name of the attribute.

    The name is empty if `values` is such an array itself.
    """
    if type(values) is np.ndarray:
        return {"": values}
    if is_arrow_backed(values):
        return {}
    attributes = {name: getattr(values, name, None) for name in _BUFFER_ATTRIBUTES}
    return {name: array for name, array in attributes.items() if type(array) is np.ndarray}


def is_arrow_backed(values: Any) -> bool:
    """Return whether a write to the extension array `values` replaces its immutable buffers."""
    return hasattr(values, "_pa_array")


def get_row(values: Any, row: int) -> Any:
    """Return the column that is at the index `row` of the `values` of a block."""
    return values if values.ndim == 1 else values[row]


def locate_columns(memory: FrameMemory) -> dict[int, tuple[BlockMemory, int]]:
    """Return the block of each column of `memory` and its row in that block, by column index."""
    return {column: (block, row) for block in memory for row, column in enumerate(block.placement)}


@reconstructor
class LiveFrameMemory:
    """The memory of the input `frame` before it is patched.

    Args:
        written_columns: The columns that the run wrote because no other frame shared them. If one
            does now, the write and all views go to a copy, as they would in pandas.
        forced_columns: The columns that the run wrote although another frame shared them.
    """

    def __init__(self, frame: Any, written_columns: list[int], forced_columns: list[int]) -> None:
        blocks = list_block_memory(frame)
        self._locations = locate_columns(blocks)
        for index, column in enumerate((*written_columns, *forced_columns)):
            block, _ = self._locations[column]
            is_protected = index < len(written_columns) and block.references.has_reference()
            if is_protected or not all(map(_can_write, get_buffers(block.values).values())):
                block.values = block.values.copy()
                block.references = BlockValuesRefs()

    def get_column(self, column: int) -> Any:
        """Return the one-dimensional array of `column`."""
        block, row = self._locations[column]
        return get_row(block.values, row)

    def select_columns(self, columns: Sequence[int]) -> BlockMemory | None:
        """Return a view of `columns`, or None if they are not a slice of one block."""
        blocks, rows = zip(*map(self._locations.__getitem__, columns), strict=True)
        block: BlockMemory = blocks[0]
        if any(other is not block for other in blocks):
            return None
        if rows == tuple(range(len(block.placement))):
            return block
        selection = maybe_indices_to_slice(np.array(rows, np.intp), len(block.placement))
        if type(selection) is not slice:
            return None
        return BlockMemory(block.values[selection], block.references, block.placement[selection])


def _can_write(buffer: Array) -> bool:
    """Return whether a hit may write to `buffer`, which it must not if that would change a file."""
    return bool(buffer.flags.writeable) and not isinstance(find_root_array(buffer), np.memmap)


@reconstructor
def get_frame_array(memory: LiveFrameMemory, columns: int | list[int], attribute: str) -> Any:
    """Return the array of one or of several `columns` of `memory`, or that array's `attribute`.

    Raises:
        UnsupportedObjectError: `columns` are no longer part of one array.
    """
    if isinstance(columns, int):
        values = memory.get_column(columns)
    elif block := memory.select_columns(columns):
        values = block.values
    else:
        raise UnsupportedObjectError("an input data frame is laid out differently in memory")
    return getattr(values, attribute) if attribute else values


@reconstructor
def get_block_references(memory: LiveFrameMemory | None, column: int) -> Any:
    """Return the copy-on-write references of `column` of `memory`, or new ones if it is None."""
    block = memory and memory.select_columns([column])
    return block.references if block else BlockValuesRefs()


@reconstructor
def create_shared_block(cls: Any, values: Any, placement: Any, ndim: int, references: Any) -> Any:
    """Create a block of class `cls` on `values`, and add it to the copy-on-write `references`."""
    return cls(values, BlockPlacement(placement), ndim, references)


@reconstructor
def reuse_frame_memory(
    frame: Any,
    memory: LiveFrameMemory,
    old_columns: dict[int, int],
    written_columns: list[int],
    dropped_columns: dict[int, Any],
) -> None:
    """Repeat a run's writes to `memory`, and move the patched `frame` back to that memory.

    Args:
        old_columns: The column of `memory` that each column of `frame` still used after the run.
        written_columns: The columns of `memory` that the run wrote.
        dropped_columns: The data of those among them that `frame` no longer used.
    """
    blocks = list_block_memory(frame)
    locations = locate_columns(blocks)
    new_columns = {old_column: column for column, old_column in old_columns.items()}
    for old_column in written_columns:
        if old_column in dropped_columns:
            saved = dropped_columns[old_column]
        else:
            block, row = locations[new_columns[old_column]]
            saved = get_row(block.values, row)
        _copy_elements(memory.get_column(old_column), saved)

    selections = [
        memory.select_columns([old_columns[column] for column in block.placement])
        if len(block.placement) and old_columns.keys() >= set(block.placement)
        else None
        for block in blocks
    ]
    # The parts of a divided block share their references only if another frame does too.
    references = [
        selection.references if selection and _has_live_block(selection.references) else None
        for selection in selections
    ]
    manager = frame._mgr
    new_blocks = [
        type(block)(selection.values, block.mgr_locs, block.ndim, refs) if selection else block
        for block, selection, refs in zip(manager.blocks, selections, references, strict=True)
    ]
    frame._mgr = type(manager).from_blocks(new_blocks, manager.axes)


def _has_live_block(references: Any) -> bool:
    return any(reference() is not None for reference in references.referenced_blocks)


def _copy_elements(target: Any, saved: Any) -> None:
    if is_arrow_backed(target):
        target._pa_array = saved._pa_array
    for attribute, buffer in get_buffers(target).items():
        np.copyto(buffer, get_buffers(saved)[attribute])
