"""Preserves the memory that pandas objects share with arrays and tensors.

A block is normally saved as a copy, because copy-on-write hides what frames share with each other.
A block that overlaps an *external* array, which is one that no pandas object manages, is saved as
a view instead. So is an external array on the memory of an input frame. An array in a variable is
external even if the run does not read it, since it shows whether a later write copies its block.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
from pandas import DataFrame, Index, Series
from pandas._libs.internals import Block
from pandas.api.extensions import ExtensionArray
from pandas.arrays import ArrowExtensionArray

from nbcheckpoint.serialization import reconstructors, shared_memory
from nbcheckpoint.serialization.adapter import ArrayCopy, Patch
from nbcheckpoint.serialization.adapters.pandas import FrameRecord, describe_if_comparable
from nbcheckpoint.serialization.mutations import Mutation
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.reconstruction.numpy import Array, find_root_array, get_address
from nbcheckpoint.serialization.reconstruction.pandas import (
    BlockMemory,
    get_buffers,
    get_row,
    is_arrow_backed,
    list_block_memory,
)
from nbcheckpoint.serialization.reduced import Reduced

type _Reducer = Callable[[Any], Any]


def _defer_call(function: Callable[..., Any], *arguments: Any) -> Reduced:
    """Return an object that is loaded as the result of `function(*arguments)`."""
    return Reduced((function, arguments))


class _InputBlock(NamedTuple):
    """A `block` that an input had before the run, and the call that loads its frame's `memory`."""

    memory: Reduced
    block: BlockMemory

    @property
    def first_column(self) -> int:
        """The index in the frame of the block's first column."""
        return int(next(iter(self.block.placement)))

    def has_references(self, references: Any) -> bool:
        """Return whether `references` are those of the block, or of a part that replaced it."""
        blocks = self.memory.reduction[1][0]._mgr.blocks
        return self.block.references is references or any(b.refs is references for b in blocks)


class FrameInputs:
    """The frames and the external arrays in the input `graphs`, to which a pickle can link.

    Args:
        variables: The values of the notebook's variables.
        mutations: The mutations that the run made to those frames.

    Attributes:
        external_arrays: The memory of the arrays and tensors in `graphs`, and of the arrays among
            `variables` that are on the memory of those frames.
        copied_identities: The blocks that hold the data of a patch, and so must be saved as copies.
        sibling_references: The copy-on-write references that two blocks of one patch have, by id.
    """

    def __init__(
        self,
        graphs: Sequence[ObjectGraph],
        variables: Iterable[Any],
        mutations: Iterable[Mutation] = (),
    ) -> None:
        memory_views = [pair for graph in graphs for pair in graph.memory_views]
        self.external_arrays = [view for _, view in memory_views]
        self.copied_identities: set[int] = set()
        self.sibling_references: set[int] = set()
        self._external_index = shared_memory.MemoryOwnerIndex(memory_views)
        self._changes = {
            id(mutation.node): _FrameChange(mutation.node, *mutation.memory_records)
            for mutation in mutations
            if mutation.memory_records
        }
        self._memory_calls: dict[int, Reduced] = {}
        self._blocks = list(self._iterate_blocks(graphs))
        self._blocks_by_values = {id(entry.block.values): entry for entry in self._blocks}
        self._index = shared_memory.MemoryOwnerIndex(
            [
                ((entry, attribute), buffer)
                for entry in self._blocks
                for attribute, buffer in get_buffers(entry.block.values).items()
            ]
        )
        self.external_arrays += _select_views(variables, [entry.block for entry in self._blocks])

    def extend_patches(self, patches: list[Patch]) -> list[Patch]:
        """Return `patches`, and after that of each frame one that returns it to its own memory."""
        extended = []
        for patch in patches:
            extended.append(patch)
            function, frame, arguments = patch
            if function is not reconstructors.fill_pandas_frame or id(frame) not in self._changes:
                continue
            change = self._changes[id(frame)]
            if not (change.old_columns or change.written_columns):
                continue
            self.copied_identities.update(
                id(block)
                for block, memory in zip(
                    arguments[0]._mgr.blocks, list_block_memory(frame), strict=True
                )
                if not change.old_columns.keys().isdisjoint(memory.placement)
            )
            counts = Counter(id(block.refs) for block in frame._mgr.blocks)
            self.sibling_references.update(key for key, count in counts.items() if count > 1)
            arguments = (
                self._memory_calls[id(frame)],
                change.old_columns,
                change.written_columns,
                change.dropped_columns,
            )
            extended.append((reconstructors.reuse_frame_memory, frame, arguments))
        return extended

    def find_owner(self, array: Array) -> shared_memory.OwnedMemory | None:
        """Return what loads the input's memory of which `array` is a view, and that memory."""
        if not (owned_memory := self._index.find_owner(array.view())):
            return None
        (entry, attribute), memory = owned_memory
        columns: int | list[int] = entry.first_column
        if memory.ndim == 2:
            columns = list(map(int, entry.block.placement))
            # A view of one column does not depend on which other columns its block has.
            steps = shared_memory.compute_index_steps(array, memory)
            if steps and not any(row_step for row_step, _ in steps[1:]):
                columns, memory = columns[steps[0][0]], memory[steps[0][0]]
        return _defer_call(reconstructors.get_frame_array, entry.memory, columns, attribute), memory

    def find_block(self, values: Any) -> _InputBlock | None:
        """Return the block of an input in whose memory the array `values` is, if there is one."""
        for buffer in get_buffers(values).values():
            if owned_memory := self._index.find_owner(buffer.view()):
                entry: _InputBlock = owned_memory[0][0]
                return entry
        return self._blocks_by_values.get(id(values))

    def is_unprotected_view(self, block: Any) -> bool:
        """Return whether `block` is on the memory of an input, which does not know that it is."""
        entry = self.find_block(block.values)
        return entry is not None and not entry.has_references(block.refs)

    def has_buffer_among(self, identities: set[int]) -> bool:
        """Return whether one of the arrays with `identities` holds the elements of a block."""
        buffers = (get_buffers(entry.block.values).values() for entry in self._blocks)
        return not identities.isdisjoint(map(id, chain.from_iterable(buffers)))

    def is_view_of_external(self, values: Any) -> bool:
        """Return whether `values` is a view of an external array that may be written."""
        buffers = get_buffers(values).values()
        owners = filter(None, (self._external_index.find_owner(array.view()) for array in buffers))
        return any(memory.flags.writeable for _, memory in owners)

    def _iterate_blocks(self, graphs: Sequence[ObjectGraph]) -> Iterator[_InputBlock]:
        """Yield each block whose contents a hit can reproduce."""
        for frame, record in (pair for graph in graphs for pair in graph.memory_records):
            if id(frame) in self._memory_calls:
                continue
            change = self._changes.get(id(frame))
            writes = change.split_written_columns() if change else ([], [])
            memory = _defer_call(reconstructors.LiveFrameMemory, frame, *writes)
            self._memory_calls[id(frame)] = memory
            for block in record.blocks:
                if len(block.placement) and not (change and change.is_unknown(block)):
                    yield _InputBlock(memory, block)


def _select_views(variables: Iterable[Any], blocks: Iterable[BlockMemory]) -> list[Array]:
    """Return the external arrays in `variables` that share an allocation with one of `blocks`."""
    arrays = [array for value in variables for array in _list_external_arrays(value)]
    if not arrays:
        return []
    buffers = (array for block in blocks for array in get_buffers(block.values).values())
    root_identities = {id(find_root_array(buffer)) for buffer in buffers}
    return [array for array in arrays if id(find_root_array(array)) in root_identities]


def _list_external_arrays(value: Any) -> list[Array]:
    """Return the buffers of `value` if it is an array, or a frame on the `values` of another."""
    cls = type(value)
    if cls is Series or cls is DataFrame:
        buffers = (get_buffers(block.values).values() for block in value._mgr.blocks)
        return [array for array in chain.from_iterable(buffers) if not array.flags.writeable]
    is_array = cls is np.ndarray or issubclass(cls, ExtensionArray)
    return list(get_buffers(value).values()) if is_array else []


def find_linked_inputs(
    graphs: Mapping[str, ObjectGraph],
    variables: list[Any],
    visited_arrays: list[Array],
    reducer: BlockReducer | None,
) -> set[str]:
    """Return the names of the input `graphs` whose memory a pickle uses, through pandas.

    Args:
        variables: The values of the notebook's variables.
        visited_arrays: The arrays in the pickle.
        reducer: The reducer of its blocks, if it has any.
    """
    arrays: list[Any] = visited_arrays
    block_values = []
    if reducer:
        externals = [view for graph in graphs.values() for _, view in graph.memory_views]
        records = [record for graph in graphs.values() for _, record in graph.memory_records]
        externals += _select_views(variables, (b for record in records for b in record.blocks))
        blocks = reducer.find_shared_blocks([*visited_arrays, *externals], None)
        block_values = list(map(_get_values, blocks))
        arrays = [*arrays, *block_values, *reducer.arrow_arrays]
    # An array that owns its memory can be part of a frame only as that very object.
    views = [array for array in arrays if getattr(array, "base", array) is not None]
    identities = set(map(id, arrays))
    names = set()
    for name, graph in graphs.items():
        if graph.memory_records or (block_values and graph.memory_views):
            inputs = FrameInputs([graph], ())
            if (
                inputs.has_buffer_among(identities)
                or any(map(inputs.find_block, views))
                or any(map(inputs.is_view_of_external, block_values))
                or (reducer and any(map(inputs.is_unprotected_view, reducer.blocks)))
            ):
                names.add(name)
    return names


def _get_values(owner: Any) -> Any:
    """Return the array of the block or index `owner`."""
    return owner._values if isinstance(owner, Index) else owner.values


class _FrameChange:
    """What a run did to the memory of `frame`, between the records `previous` and `current`.

    The attributes are the parameters of `reconstructors.reuse_frame_memory`.
    """

    def __init__(self, frame: Any, previous: FrameRecord, current: FrameRecord) -> None:
        self.old_columns: dict[int, int] = {}
        self.written_columns: list[int] = []
        self.dropped_columns: dict[int, Any] = {}
        self._frame = frame
        self._previous = previous
        self._unknown_columns: set[int] = set()
        new_columns = {
            _get_location(block.values, row): column
            for block in current.blocks
            for row, column in enumerate(block.placement)
        }
        for block in previous.blocks:
            for row, column in enumerate(block.placement):
                location = _get_location(block.values, row)
                new_column = new_columns.get(location) if location else None
                description = previous.descriptions[column]
                if new_column is not None:
                    self.old_columns[new_column] = column
                    if description is None or description != current.descriptions[new_column]:
                        self.written_columns.append(column)
                elif description is None:
                    self._unknown_columns.add(column)
                elif description != describe_if_comparable(values := get_row(block.values, row)):
                    self.written_columns.append(column)
                    self.dropped_columns[column] = values.copy()

    def is_unknown(self, block: BlockMemory) -> bool:
        """Return whether the run may have written to the earlier `block` without being detected."""
        return not self._unknown_columns.isdisjoint(block.placement)

    def split_written_columns(self) -> tuple[list[int], list[int]]:
        """Return the `written_columns` and the `forced_columns` of `LiveFrameMemory`."""
        own_identities = set(map(id, self._frame._mgr.blocks))
        shared_columns = {
            column
            for block, sharers in zip(self._previous.blocks, self._previous.sharers, strict=True)
            if any(
                (other := ref()) is not None and id(other) not in own_identities for ref in sharers
            )
            for column in block.placement
        }
        written = self.written_columns
        return (
            [column for column in written if column not in shared_columns],
            [column for column in written if column in shared_columns],
        )


def _get_location(values: Any, row: int) -> tuple[Any, ...] | None:
    """Return a key that is equal for views of one column, or None if its type is unknown."""
    if is_arrow_backed(values):
        return (id(values),)
    locations = [
        (get_address(array) + row * array.strides[0], array.strides[-1], array.shape[-1])
        for array in get_buffers(values).values()
    ]
    return (type(values), _DtypeKey(values.dtype), *locations) if locations else None


@dataclass(frozen=True)
class _DtypeKey:
    """A `dtype` as part of a key. The hash of a categorical one would read all its categories."""

    dtype: Any = field(hash=False)


class BlockReducer:
    """The reducer of pandas' blocks for one pass of a pickler.

    Args:
        inputs: The inputs that the loader will be given.
        shared_identities: What `find_shared_blocks` returned after an earlier pass.

    Attributes:
        blocks: The blocks that were pickled.
        arrow_arrays: The Arrow-backed extension arrays that were pickled.
    """

    def __init__(self, inputs: FrameInputs | None, shared_identities: frozenset[int]) -> None:
        self._inputs = inputs
        self._shared_identities = shared_identities
        self.blocks: list[Any] = []
        self._indexes: list[Any] = []  # those that were made from a block
        self.arrow_arrays: list[Any] = []
        self._references: dict[int, Reduced] = {}  # by the identity of the live references

    def wrap_reducer(self, cls: type, reducer: _Reducer | None) -> _Reducer | None:
        """Return the reducer for instances of `cls`, which falls back on `reducer`."""
        if issubclass(cls, Block):
            return self._reduce_block
        if issubclass(cls, Index):
            return lambda obj: self._reduce_index(obj, reducer)
        if issubclass(cls, ArrowExtensionArray):
            return lambda obj: self._reduce_arrow_array(obj, reducer)
        return reducer

    def find_shared_blocks(
        self, visited_arrays: list[Array], inputs: FrameInputs | None
    ) -> list[Any]:
        """Return the pickled blocks that overlap `visited_arrays` or the arrays of `inputs`.

        The result also has the indexes whose existence makes a write copy such memory.
        """
        externals = [*visited_arrays, *(inputs.external_arrays if inputs else ())]
        owners = [block for block in self.blocks for _ in get_buffers(block.values)]
        buffers = [array for block in self.blocks for array in get_buffers(block.values).values()]
        arrow_identities = set(map(id, self.arrow_arrays))
        shared = [block for block in self.blocks if id(block.values) in arrow_identities]
        for indexes in shared_memory.find_overlapping_groups([*buffers, *externals]):
            members = [owners[index] for index in indexes if index < len(owners)]
            # Blocks with different references see each other's writes, as an external array does.
            if len(members) < len(indexes) or len({id(block.refs) for block in members}) > 1:
                shared += members
        # A write copies a whole block, so a frame also matters if it shares only its other columns.
        root_identities = {id(find_root_array(array)) for array in externals}
        shared += [
            block
            for block, buffer in zip(owners, buffers, strict=True)
            if id(find_root_array(buffer)) in root_identities
        ]
        if inputs:
            shared += filter(inputs.is_unprotected_view, self.blocks)
        shared_references = {id(block.refs) for block in shared}
        shared += [
            index
            for index in self._indexes
            for buffer in get_buffers(index._values).values()
            if id(find_root_array(buffer)) in root_identities
            or id(index._references) in shared_references
        ]
        copied_identities = inputs.copied_identities if inputs else set()
        return [block for block in shared if id(block) not in copied_identities]

    def _reduce_block(self, block: Any) -> tuple[Any, ...]:
        self.blocks.append(block)
        constructor, (values, placement, ndim) = block.__reduce__()
        arguments: tuple[Any, ...]
        if id(block) in self._shared_identities:
            arguments = (
                type(block),
                values,
                placement,
                ndim,
                self._get_references(block.refs, values),
            )
            return reconstructors.create_shared_block, arguments
        is_array = "" in get_buffers(values)
        arguments = ArrayCopy(values) if is_array else values.copy(), placement, ndim
        inputs = self._inputs
        if (
            inputs
            and id(block) in inputs.copied_identities
            and id(block.refs) in inputs.sibling_references
        ):
            references = self._get_references(block.refs, values)
            return reconstructors.create_shared_block, (type(block), *arguments, references)
        return constructor, arguments

    def _reduce_index(self, index: Any, reducer: _Reducer | None) -> Any:
        live_references = vars(index).get("_references")
        sharers = live_references.referenced_blocks if live_references else ()
        if any(isinstance(reference(), Block) for reference in sharers):
            self._indexes.append(index)
            if id(index) in self._shared_identities:
                references = self._get_references(live_references, index._values)
                function, arguments, *_ = index.copy(deep=True).__reduce__()
                duplicate = Reduced((function, arguments, {"_references": references}))
                return methodcaller("view"), (duplicate,)  # A view adds itself to `references`.
        return reducer(index) if reducer else NotImplemented

    def _get_references(self, references: Any, values: Any) -> Reduced:
        """Return the call that loads the copy-on-write `references` of the array `values`."""
        if id(references) not in self._references:
            entry = self._inputs and self._inputs.find_block(values)
            arguments: tuple[Any, ...] = None, 0
            if entry and entry.has_references(references):
                arguments = entry.memory, entry.first_column
            self._references[id(references)] = _defer_call(
                reconstructors.get_block_references, *arguments
            )
        return self._references[id(references)]

    def _reduce_arrow_array(self, array: Any, reducer: _Reducer | None) -> Any:
        """Reduce `array`, which is shared only if it is the very object that a block has."""
        self.arrow_arrays.append(array)
        if entry := self._inputs and self._inputs.find_block(array):
            return reconstructors.get_frame_array, (entry.memory, entry.first_column, "")
        return reducer(array) if reducer else NotImplemented
