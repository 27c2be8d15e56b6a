"""Adapters for polars: frames are keyed by content, and lazy frames by plan and scanned files."""

import builtins
import pickle
import re
import threading
from collections.abc import Iterator
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import polars as pl

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization import reconstructors
from nbcheckpoint.serialization.adapter import (
    Adapter,
    ArrayCopy,
    DependencyKind,
    DependencyRef,
    DescribedValueAdapter,
    HashingFile,
    ObjectDescription,
    Patch,
)
from nbcheckpoint.serialization.bytecode import analyze_code
from nbcheckpoint.serialization.scopes import NOTEBOOK_SCOPE, UNBOUND
from nbcheckpoint.storage.checksums import run_in_parallel

_LARGE_ROW_COUNT = 1 << 16
# A slice of this size is converted and hashed within the CPU cache.
_VALUES_PER_SLICE = 1 << 19
_MIN_ROWS_PER_SLICE = 4096
_MIN_DIRECT_ROWS = 20_000  # From this length, a numeric column is hashed from its own memory.
_NUMERIC_DTYPES = {
    *(pl.Int8, pl.Int16, pl.Int32, pl.Int64, pl.UInt8, pl.UInt16, pl.UInt32, pl.UInt64),
    *(pl.Float32, pl.Float64, pl.Date, pl.Datetime, pl.Duration),
}
_NOTEBOOK_MARKER = NOTEBOOK_SCOPE.encode()  # in a plan that has a function of the notebook

_pickle_lock = threading.RLock()


class PolarsFrameAdapter(Adapter):
    """An adapter for `DataFrame` and `Series`. It saves large numeric columns without a copy."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        frame = obj.to_frame() if isinstance(obj, pl.Series) else obj.clone()
        schema = repr(frame.schema)
        frame.columns = [*map(str, range(frame.width))]  # polars reads some names as patterns.
        object_columns = [column for column in frame.get_columns() if column.dtype == pl.Object]
        row_count = frame.height
        if object_columns:
            frame = frame.drop(column.name for column in object_columns)
        rows_per_slice = max(_MIN_ROWS_PER_SLICE, _VALUES_PER_SLICE // max(1, frame.width))
        null_row = _cast_categoricals(frame.clear(1))
        jobs = [partial(_hash_rows, rows, null_row) for rows in frame.iter_slices(rows_per_slice)]
        digests = run_in_parallel(jobs, None)
        objects = [column.to_list() for column in object_columns]
        return ObjectDescription((type(obj), schema, row_count, digests, objects))

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        return reconstructors.fill_polars_frame, obj, (obj.clone(),)

    def reduce_object(self, obj: Any) -> Any:
        if type(obj) not in (pl.DataFrame, pl.Series) or len(vars(obj)) != 1:
            return NotImplemented
        if type(obj) is pl.Series:
            return _reduce_series(obj)
        # The constructor would generate a name for an unnamed column.
        if obj.height >= _LARGE_ROW_COUNT and obj.width and all(obj.columns):
            return pl.DataFrame, (obj.get_columns(),)
        return NotImplemented


def _reduce_series(series: Any) -> Any:
    may_be_pattern = series.name.startswith(("^", "*"))
    if len(series) < _LARGE_ROW_COUNT or may_be_pattern:
        return NotImplemented
    if series.dtype in (pl.String, pl.Binary):  # polars would copy the whole column three times.
        length = _LARGE_ROW_COUNT - 1
        slices = [series.slice(start, length) for start in range(0, len(series), length)]
        return reconstructors.concatenate_polars_series, (slices, series.flags)
    if series.null_count() or series.dtype.base_type() not in _NUMERIC_DTYPES:
        return NotImplemented
    array = ArrayCopy(series.to_physical().to_numpy())
    return reconstructors.create_polars_series, (series.name, array, series.dtype, series.flags)


def _hash_rows(rows: Any, null_row: Any) -> bytes:
    """Return the digest of the frame `rows`, without the arbitrary bytes behind null values.

    `null_row` is one row of nulls with the same schema.
    """
    rows = _cast_categoricals(rows)
    sink = HashingFile()
    other_columns = []
    frames = []
    for column in rows.get_columns():
        if has_nulls := bool(column.null_count()):
            sink.write(b"null %b:" % column.name.encode())
            sink.write(column.is_null().to_numpy())
            column = column.drop_nulls()
        if len(column) >= _MIN_DIRECT_ROWS and column.dtype.base_type() in _NUMERIC_DTYPES:
            sink.write(column.to_physical().to_numpy())
        elif has_nulls:
            frames.append(column.to_frame())
        else:
            other_columns.append(column.name)
    if other_columns:
        frames.append(rows if len(other_columns) == rows.width else rows[other_columns])
    for frame in frames:
        # Appending a null makes polars write a new validity bitmap for every column.
        nulls = null_row if frame.width == null_row.width else null_row[frame.columns]
        padded = frame.vstack(nulls).rechunk()
        padded.write_ipc_stream(sink, compat_level=pl.CompatLevel.oldest())
    return sink.digest()


def _cast_categoricals(frame: Any) -> Any:
    """Cast the categorical columns of `frame` to strings, since codes differ between processes."""
    if pl.Categorical not in frame.dtypes:
        return frame
    return frame.with_columns(pl.col(pl.Categorical).cast(pl.String))


class PlanAdapter(Adapter):
    """An adapter for expressions and plans, which polars pickles with copies of their functions."""

    def reduce_object(self, obj: Any) -> Any:
        if _NOTEBOOK_MARKER in obj.__getstate__():
            _GlobalsDetector(HashingFile()).dump(_list_python_objects(obj))
        return NotImplemented


class _GlobalsDetector(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that rejects a function whose copy would no longer use the notebook's variables."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is FunctionType and obj.__globals__.get("__name__") == NOTEBOOK_SCOPE:
            analysis = analyze_code(obj.__code__)
            for name in sorted(
                analysis.possible_assignments.union(path[0] for path in analysis.reads)
            ):
                value = obj.__globals__.get(name, vars(builtins).get(name))
                if not (type(value) is ModuleType or value is getattr(builtins, name, UNBOUND)):
                    raise UnsupportedObjectError(f"a function in a polars expression uses `{name}`")
        return super().reducer_override(obj)


def _list_python_objects(plan: Any) -> list[Any]:
    """Return the callables in the expression or lazy frame `plan`, which no API lists.

    polars passes each one to `pickle.dumps`, and to cloudpickle if that fails.
    """
    objects = []
    thread_id = threading.get_ident()

    def record_object(obj: Any, *arguments: Any, **keywords: Any) -> bytes:
        if threading.get_ident() == thread_id:
            objects.append(obj)
        return dump_bytes(obj, *arguments, **keywords)

    with _pickle_lock:
        dump_bytes, pickle.dumps = pickle.dumps, record_object
        try:
            plan.__getstate__()
        finally:
            pickle.dumps = dump_bytes
    return objects


class LazyFrameAdapter(PlanAdapter):
    """An adapter that keys a `LazyFrame` by its serialized plan and the files that it scans."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        plan = obj.serialize()
        dependencies: list[Any] = [
            DependencyRef(DependencyKind.FILE, path) for path in _iterate_scanned_paths(plan)
        ]
        if _NOTEBOOK_MARKER in plan:  # The plan may have only the name of a function.
            dependencies += [
                item for item in _list_python_objects(obj) if _is_named_in_notebook(item)
            ]
        return ObjectDescription((plan, dependencies))


def _is_named_in_notebook(obj: Any) -> bool:
    """Return whether `obj` is a function that pickle finds by its name in the notebook."""
    return type(obj) is FunctionType and obj.__globals__.get(obj.__qualname__) is obj


def _iterate_scanned_paths(plan: bytes) -> Iterator[str]:
    """Yield the sources of the MessagePack `plan`, which no API lists. Each has the key `inner`."""
    for match in re.finditer(rb"(?s)\xa5inner(?:([\xa0-\xbf])|\xd9(.)|\xda(..))", plan):
        length = match[1][0] - 0xA0 if match[1] else int.from_bytes(match[2] or match[3])
        yield plan[match.end() : match.end() + length].decode(errors="replace")


ADAPTERS: dict[str, Adapter] = {
    "polars.DataFrame": PolarsFrameAdapter(),
    "polars.Series": PolarsFrameAdapter(),
    "polars.Expr": PlanAdapter(),
    "polars.LazyFrame": LazyFrameAdapter(),
    "polars.DataType": DescribedValueAdapter(repr),
}
