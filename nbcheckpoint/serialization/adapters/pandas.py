"""Adapters for pandas, whose fingerprints are independent of the block layout.

`frame_memory` pickles their blocks.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from nbcheckpoint.serialization import reconstructors
from nbcheckpoint.serialization.adapter import (
    Adapter,
    ByValue,
    CacheAttributesAdapter,
    DescribedValueAdapter,
    ObjectDescription,
    Patch,
    RecordedState,
    ScalarAdapter,
    ValueAdapter,
)
from nbcheckpoint.serialization.adapters.numpy import describe_elements
from nbcheckpoint.serialization.omitted_attributes import get_subclass_attributes
from nbcheckpoint.serialization.reconstruction.pandas import (
    FrameMemory,
    get_buffers,
    is_arrow_backed,
    list_block_memory,
)
from nbcheckpoint.serialization.scopes import is_library_module


@dataclass(slots=True, eq=False)
class FrameRecord:
    """The memory of a data frame or series at the time of its description.

    Attributes:
        sharers: For each of `blocks`, weak references to the blocks that shared its memory, if
            there was more than one.
        descriptions: The result of `describe_if_comparable` for each column.
    """

    blocks: FrameMemory
    sharers: list[list[Any]]
    descriptions: list[Any]

    def list_buffers(self) -> list[Any]:
        """Return the NumPy arrays that hold the elements."""
        return [array for block in self.blocks for array in get_buffers(block.values).values()]


class PandasFrameAdapter(Adapter):
    """An adapter for `DataFrame` and `Series`."""

    saves_omitted_attributes = False  # `_get_user_attributes` selects them.

    def describe_object(self, obj: Any) -> ObjectDescription:
        columns = self._describe_data(obj)
        data = (columns, [ByValue(axis) for axis in obj.axes])
        metadata = [getattr(obj, name, None) for name in obj._metadata]
        attributes = (metadata, dict(obj.attrs), _get_user_attributes(obj))
        state = (type(obj), data, attributes, obj.flags.allows_duplicate_labels)
        return ObjectDescription(RecordedState(state, self._record_memory(obj, columns)))

    def get_change_detector(self) -> Adapter:
        return _BlockwiseFrameAdapter()

    def reduce_object(self, obj: Any) -> Any:
        if user_attributes := _get_user_attributes(obj):
            return object.__new__, (type(obj),), obj.__getstate__() | user_attributes
        return NotImplemented

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        state = (obj.copy(deep=False), _get_user_attributes(obj))
        return reconstructors.fill_pandas_frame, obj, state

    def make_restore_patch(self, obj: Any, arguments_changed: bool = False) -> Patch:
        # A deep `copy` would merge blocks, and so change which writes a view of the frame sees.
        duplicate = obj.copy(deep=False)
        axes = duplicate._mgr.axes
        duplicate._mgr = obj._mgr.apply("copy", deep=True)
        duplicate._mgr.axes = axes
        return reconstructors.fill_pandas_frame, obj, (duplicate, _get_user_attributes(obj))

    def list_buffers(self, obj: Any) -> list[Any]:
        return [block.values for block in obj._mgr.blocks if type(block.values) is np.ndarray]

    def should_copy_at_loop_entry(self, is_variable: bool) -> bool:
        return is_variable  # Loops often write to the frame whose rows they iterate over.

    def _describe_data(self, obj: Any) -> list[Any]:
        columns = obj._iter_column_arrays() if obj.ndim == 2 else [obj._values]
        return [_describe_column(column) for column in columns]

    def _record_memory(self, obj: Any, columns: list[Any]) -> FrameRecord | None:
        """Return the record of `obj`, whose `columns` have just been described."""
        blocks = list_block_memory(obj)
        descriptions = columns.copy()
        sharers = []
        for block in blocks:
            references = block.references
            sharers.append(list(references.referenced_blocks) if references.has_reference() else [])
            if not _is_comparable(block.values):
                for column in block.placement:
                    descriptions[column] = None
        return FrameRecord(blocks, sharers, descriptions)


class _BlockwiseFrameAdapter(PandasFrameAdapter):
    """An adapter that hashes whole blocks, which is ten times as fast for a row-major frame."""

    def _describe_data(self, obj: Any) -> list[Any]:
        return [
            (describe_elements(block.mgr_locs.as_array), _describe_column(block.values))
            for block in obj._mgr.blocks
        ]

    def _record_memory(self, obj: Any, columns: list[Any]) -> None:
        return None


def _get_user_attributes(frame: Any) -> dict[str, Any]:
    cls: Any = type(frame)
    private_names = get_subclass_attributes(cls).difference(cls._metadata, cls._internal_names)
    return {
        name: value
        for name, value in vars(frame).items()
        if not name.startswith("_") or name in private_names
    }


def describe_if_comparable(values: Any) -> Any:
    """Return a value that changes with the elements of the column `values`, or else None."""
    return _describe_column(values) if _is_comparable(values) else None


def _is_comparable(values: Any) -> bool:
    """Return whether the description of `values` consists of digests and immutable objects."""
    if type(values) is np.ndarray:
        return not values.dtype.hasobject
    buffers = get_buffers(values).values()
    return is_arrow_backed(values) or (bool(buffers) and all(map(_is_comparable, buffers)))


def _describe_column(values: Any) -> Any:
    """Return the dtype and a description of the NumPy or extension array `values`."""
    if type(values) is np.ndarray:
        return values.dtype, describe_elements(values)
    if is_arrow_backed(values):
        return values.dtype, ByValue(values._pa_array)
    if isinstance(values, pd.Categorical):
        return values.dtype, _describe_column(values.codes)
    if hasattr(values, "_mask"):
        valid_data = values._data[~values._mask]  # Masked elements are arbitrary.
        return values.dtype, _describe_column(values._mask), _describe_column(valid_data)
    if isinstance(values, pd.arrays.IntervalArray):
        left_bounds = _describe_column(values.left._values)
        return values.dtype, left_bounds, _describe_column(values.right._values)
    if hasattr(values, "_ndarray"):
        return values.dtype, _describe_column(values._ndarray)
    return values.dtype, ByValue(values.copy())


class IndexAdapter(Adapter):
    """An adapter for `Index`, of which only the names are mutable."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        data: Any
        if isinstance(obj, pd.MultiIndex):
            data = (list(map(ByValue, obj.levels)), list(map(describe_elements, obj.codes)))
        else:
            data = obj._range if isinstance(obj, pd.RangeIndex) else _describe_column(obj._values)
        frequency = getattr(obj, "freqstr", None)
        if frequency not in (None, "B") and hasattr(obj.freq, "holidays"):
            frequency = obj.freq  # `freqstr` omits holidays and business hours.
        return ObjectDescription(list(obj.names), (type(obj), data, frequency))

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        if arguments_changed:
            return super().make_patch(obj, arguments_changed)
        return setattr, obj, ("names", list(obj.names))

    def reduce_object(self, obj: Any) -> Any:
        # A loaded index is not among the references of a block, so it must not share its memory.
        sharers = obj._references.referenced_blocks if obj._references else ()
        if all(isinstance(reference(), pd.Index | None) for reference in sharers):
            return super().reduce_object(obj)
        return obj.copy(deep=True).__reduce__()


class SeriesManagerAdapter(Adapter):
    """An adapter that saves the data of a series as a block, for `frame_memory`."""

    def reduce_object(self, obj: Any) -> Any:
        return type(obj), (obj.blocks[0], obj.axes[0])


def _describe_dtype(dtype: Any) -> Any:
    """Return the `repr` of `dtype`, or its parameters if one is an object of the user's."""
    parameters = [getattr(dtype, name, None) for name in dtype._metadata]
    if all(is_library_module(type(parameter).__module__) for parameter in parameters):
        return repr(dtype)
    return parameters


class _NanCall:
    """An object that is pickled as `float("nan")`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return float, ("nan",)


class StringDtypeAdapter(DescribedValueAdapter):
    """An adapter that keeps a frame's labels from causing the second pass of `nan_identity`."""

    def reduce_object(self, obj: Any) -> Any:
        if type(obj) is pd.StringDtype and obj.na_value is np.nan:
            return pd.StringDtype, (obj.storage, _NanCall())  # It replaces any NaN by `np.nan`.
        return NotImplemented


def _describe_time(value: Any) -> Any:
    return *value.__reduce__()[1], getattr(value, "fold", 0)


_CACHING_TYPES = ("ExtensionArray", "GroupBy", "BaseGrouper", "Grouping")
_IMMUTABLE_TYPES = ("Period", "Interval", "NAType", "NaTType", "BaseOffset")

ADAPTERS: dict[str, Adapter] = {
    **{f"pandas.{name}": CacheAttributesAdapter("_cache") for name in _CACHING_TYPES},
    **{f"pandas.{name}": ValueAdapter() for name in _IMMUTABLE_TYPES},
    "pandas.NDFrame": PandasFrameAdapter(),
    "pandas.Index": IndexAdapter(),
    "pandas.SingleBlockManager": SeriesManagerAdapter(),
    "pandas.CategoricalDtype": DescribedValueAdapter(
        lambda dtype: (dtype.ordered, ByValue(dtype.categories))
    ),
    "pandas.StringDtype": StringDtypeAdapter(repr),
    "pandas.ExtensionDtype": DescribedValueAdapter(_describe_dtype),
    "pandas.Timestamp": ScalarAdapter(_describe_time),
    "pandas.Timedelta": ScalarAdapter(_describe_time),
}
