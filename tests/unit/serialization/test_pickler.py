"""Pickled values are restored exactly, with their aliases and without their secrets."""

import copyreg
import io
import pickle
import sys
from types import ModuleType

import numpy as np
import pandas as pd
import polars as pl
import pytest
from tblib.pickling_support import pickle_exception

from nbcheckpoint.errors import ReasonCode, UnsupportedObjectError
from nbcheckpoint.serialization.pickler import (
    PicklerOptions,
    PortablePickler,
    dump_variables,
    find_pickled_objects,
)
from nbcheckpoint.serialization.scopes import UNBOUND
from nbcheckpoint.serialization.secrets import SecretRegistry
from tests.unit.serialization.samples import (
    SECRET,
    build_graph,
    compute_fingerprint,
    dump_value,
    load_value,
    round_trip,
)


@pytest.mark.parametrize("rows", [slice(5), slice(1, 11), slice(-5, None), slice(0)])
def test_frame_slice_keeps_its_fingerprint(rows):
    columns = {"text": ["a", None, "ccc"] * 99, "flag": [True, False, None] * 99}
    pandas_frame = pd.DataFrame(columns).convert_dtypes(dtype_backend="pyarrow")
    polars_frame = pl.DataFrame(columns)
    for frame in (pandas_frame, pandas_frame.dropna(), polars_frame, polars_frame.drop_nulls()):
        assert compute_fingerprint(round_trip(frame[rows])) == compute_fingerprint(frame[rows])


def test_exception_ignores_the_reducers_that_dask_registers(monkeypatch):
    error = KeyError("k")
    error.__cause__ = ValueError(n for n in ())
    expected = compute_fingerprint(error)
    monkeypatch.setitem(copyreg.dispatch_table, KeyError, pickle_exception)
    assert compute_fingerprint(error) == compute_fingerprint(round_trip(error)) == expected


def test_views_still_share_memory():
    array = np.zeros(4)
    restored, view = round_trip([array, array[2:]])
    view[0] = 1
    assert restored.tolist() == [0, 0, 1, 0]


def test_node_table_objects_are_pickled_by_index():
    first, second = ["first"], ["second"]
    pickler = dump_value([second, first], node_table=[first, first, second])
    assert load_value(pickler, node_table="abc") == ["c", "a"]


def test_unbound_is_pickled_through_reconstructors():
    data = b"".join(dump_value(UNBOUND).chunks)
    assert b"nbcheckpoint.serialization.reconstructors" in data
    assert pickle.loads(data) is UNBOUND


def test_secret_in_text_or_bytes_is_replaced_and_revealed():
    secrets = SecretRegistry({"api_key": SECRET})
    value = [f"Bearer {SECRET}", SECRET.encode()]
    pickler = dump_value(value, secrets)
    assert SECRET.encode() not in b"".join(pickler.chunks)
    assert load_value(pickler, reveal_secrets=secrets.reveal_secrets) == value


@pytest.mark.parametrize("length", [1, 9000])
def test_secret_in_an_array_is_refused(length):
    with pytest.raises(UnsupportedObjectError) as raised:
        dump_value(np.array([SECRET] * length), SecretRegistry({"api_key": SECRET}))
    assert raised.value.reason.code is ReasonCode.HOLDS_SECRET


def test_unpicklable_variable_does_not_block_the_others():
    values = {"number": 1, "generator": (n for n in ()), "text": "a"}
    pickler, failures = dump_variables(values, PicklerOptions({}, set()), SecretRegistry({}))
    assert load_value(pickler) == {"number": 1, "text": "a"}
    assert list(failures) == ["generator"]
    assert "generator" in failures["generator"].message


@pytest.mark.parametrize("node_count", [3, 1000], ids=["reference counts", "memo copy"])
def test_pickled_objects_are_found(node_count):
    nodes = [[n] for n in range(node_count)]
    candidates = [["pickled"], ["absent"]]
    graph = build_graph(nodes)
    pickler = dump_value([nodes[1], candidates[0]])
    assert find_pickled_objects(pickler, [graph], candidates) == [[[1]], [["pickled"]]]


def round_trip_portably(value):
    file = io.BytesIO()
    PortablePickler(file).dump(value)
    assert b"nbcheckpoint.serialization" not in file.getvalue()
    return pickle.loads(file.getvalue())


def test_annotations_are_not_evaluated():
    namespace = {"__name__": "__main__"}
    exec("def double(value: Undefined): return value * 2", namespace)
    restored = round_trip_portably(namespace["double"])
    assert restored(2) == 4
    restored.__annotate__.__globals__["Undefined"] = int
    assert restored.__annotations__ == {"value": int}


def test_exception_with_its_own_parameters_is_restored():
    class RowError(Exception):
        def __init__(self, row, column):
            super().__init__(f"row {row}")
            self.column = column

    restored = round_trip_portably(RowError(1, "price"))
    assert (restored.args, restored.column) == (("row 1",), "price")


def test_library_function_under_another_name_is_saved_by_reference(monkeypatch):
    library = ModuleType("library")
    monkeypatch.setitem(sys.modules, "library", library)
    source = "import functools\nclass Center: pass\ncenter = functools.wraps(Center)(lambda: 1)"
    exec(source, vars(library))
    assert round_trip(library.center) is library.center
