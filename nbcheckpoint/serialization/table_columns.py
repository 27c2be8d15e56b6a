"""Access to the named text columns of data frames and of lists of records."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import repeat
from typing import Any, NamedTuple

from nbcheckpoint.serialization.pickle_names import list_type_keys


class _TableReader(NamedTuple):
    """Functions that return a table's column names, and the values of a column by its index."""

    list_names: Callable[[Any], list[Any]]
    read_column: Callable[[Any, int], list[Any]]


def _list_record_keys(records: Any) -> list[Any]:
    return list(records[0]) if records and type(records[0]) is dict else []


def _read_record_column(records: Any, index: int) -> list[Any]:
    key = _list_record_keys(records)[index]
    return [record.get(key) for record in records if type(record) is dict]


_SERIES_READER = _TableReader(lambda series: [series.name], lambda series, _: series.to_list())
_READERS = {
    "pandas.DataFrame": _TableReader(
        lambda frame: frame.columns.tolist(), lambda frame, index: frame.iloc[:, index].to_list()
    ),
    "polars.DataFrame": _TableReader(
        lambda frame: frame.columns, lambda frame, index: frame.to_series(index).to_list()
    ),
    "pyarrow._Tabular": _TableReader(
        lambda table: table.column_names, lambda table, index: table.column(index).to_pylist()
    ),
    "pandas.Series": _SERIES_READER,
    "polars.Series": _SERIES_READER,
    "builtins.list": _TableReader(_list_record_keys, _read_record_column),
}


def iter_column_strings(
    value: Any, is_selected: Callable[[str], bool]
) -> Iterator[tuple[str, str]]:
    """Yield each string, after its column's name, from the columns whose name `is_selected`.

    Yield nothing unless `value` is a table or a series of exactly a library's class.
    """
    if reader := _find_reader(type(value)):
        for index, name in enumerate(reader.list_names(value)):
            if type(name) is str and is_selected(name):
                items = reader.read_column(value, index)
                yield from zip(repeat(name), (item for item in items if type(item) is str))


def _search_reader(cls: type) -> _TableReader | None:
    """Return the reader for `cls`, unless that is a subclass from another package."""
    keys = list(list_type_keys(cls))
    package = keys[0].partition(".")[0]
    return next(filter(None, (_READERS.get(key) for key in keys if key.startswith(package))), None)


_find_reader: Callable[[type], _TableReader | None] = lru_cache(maxsize=4096)(_search_reader)
