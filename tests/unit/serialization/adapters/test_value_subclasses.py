"""The user's objects inside scalars, and the attributes of their subclasses of scalar types."""

import datetime as dt
import uuid
from fractions import Fraction
from pathlib import PurePosixPath

import numpy as np
import pandas as pd
import pytest

from tests.unit.serialization.samples import (
    build_graph,
    compute_fingerprint,
    repeat_mutations,
    round_trip,
)


class Zone(dt.tzinfo):
    def utcoffset(self, _):
        return dt.timedelta(hours=1)


class Record(np.void):
    pass


class Ratio(Fraction):
    pass


class SlottedRatio(Fraction):
    __slots__ = ("unit",)


class Location(PurePosixPath):
    pass


class Identifier(uuid.UUID):
    pass


class Measurement(np.float64):
    pass


ZONE = Zone()
MOMENT = dt.datetime(2020, 1, 1, tzinfo=ZONE)
HOLDERS = {
    "datetime": MOMENT,
    "time": dt.time(1, tzinfo=ZONE),
    "list": [1, MOMENT],
    "mixed list": [[], MOMENT],
    "dict key": {MOMENT: 1},
    "slice": slice(MOMENT),
    "object array": np.array([MOMENT]),
    "object column": pd.DataFrame({"a": pd.Series([MOMENT], dtype=object)}),
    "dtype metadata": np.dtype("f8", metadata={"zone": ZONE}),
    "field metadata": np.dtype([("a", np.dtype("f8", metadata={"zone": ZONE}))]),
    "missing value": np.dtypes.StringDType(na_object=ZONE),
}
SUBCLASS_FACTORIES = {
    "tzinfo": Zone,
    "Fraction": lambda: Ratio(1, 2),
    "slots": lambda: SlottedRatio(1, 2),
    "path": lambda: Location("a"),
    "UUID": lambda: Identifier(int=1),
    "NumPy scalar": lambda: Measurement(1),
}


def set_unit(value, unit):
    object.__setattr__(value, "unit", unit)
    return value


@pytest.mark.parametrize("value", HOLDERS.values(), ids=HOLDERS)
def test_users_object_inside_a_scalar_is_a_node(value):
    graph = build_graph(value)
    assert graph.unreadable_reason is None
    assert graph.get_node_index(ZONE) is not None
    assert graph.get_node_index(Zone.utcoffset) is not None


def test_users_record_class_of_a_dtype_is_a_node():
    assert build_graph(np.dtype((Record, [("a", "f8")]))).get_node_index(Record) is not None


def test_datetime_with_a_librarys_time_zone_has_no_nodes():
    assert build_graph(dt.datetime(2020, 1, 1, tzinfo=dt.UTC)).nodes == []


@pytest.mark.parametrize("create", SUBCLASS_FACTORIES.values(), ids=SUBCLASS_FACTORIES)
def test_attribute_of_a_scalar_subclass_is_keyed_saved_and_patched(create):
    original, target = set_unit(create(), "m"), set_unit(create(), "m")
    assert compute_fingerprint(original) == compute_fingerprint(target)
    assert compute_fingerprint(original) != compute_fingerprint(set_unit(create(), "s"))
    restored = round_trip(original)
    assert (type(restored), restored.unit) == (type(original), "m")
    repeat_mutations(lambda value: set_unit(value, "s"), original, target)
    assert target.unit == "s"
