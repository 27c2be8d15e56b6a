import argparse
import collections
import dataclasses
import functools
import types

import pandas as pd
import polars as pl
import pydantic
import pytest

from nbcheckpoint.serialization.bytecode import analyze_code
from nbcheckpoint.serialization.parts import (
    format_part_name,
    make_part_name,
    select_parts,
    split_part_name,
)


@dataclasses.dataclass(slots=True)
class Slotted:
    rate: int = 1


class Validated(pydantic.BaseModel):
    rate: int = 1


class Computed:
    shared = 1

    def __init__(self):
        vars(self).update(rate=1, shadowed=1)

    shadowed = property(lambda self: self.rate)
    cached = functools.cached_property(lambda self: self.rate)

    def __getattr__(self, name):
        raise AssertionError("selection ran the user's code")


class Intercepting:
    def __getattribute__(self, name):
        raise AssertionError("selection ran the user's code")


class Aliasing(dict):
    def __getitem__(self, key):
        raise AssertionError("selection ran the user's code")


class Frame(pd.DataFrame):
    pass


NESTED = {"a": {"b": 1, "c": 2}, 0: 1, 'odd "key".[': 1}
COLUMNS = {"a": [1], "b": [2], "c": [3], "sum": [4]}


@pytest.mark.parametrize(
    ("value", "code", "expected"),
    [
        (NESTED, "x['a']['b'].real, x[0], x['absent']", 'x["a"]["b"] x["absent"] x[0]'),
        (NESTED, "x['a']['b'], x['a'].items()", 'x["a"]'),
        (NESTED, "x.get('a', {}).get('b')", 'x.get("a").get("b")'),
        (NESTED, "'b' not in x['a']", 'x["a"].__contains__("b")'),
        (NESTED, """x['odd "key".[']""", r'x["odd \"key\".["]'),
        (NESTED, "x[0], x.keys()", ""),
        (NESTED, "x[0] += 1", ""),
        (NESTED, "x['a']['b'] = 1", 'x["a"]'),
        (NESTED, "x[0, 'a']", ""),
        (NESTED, "x.get('a' + y)", ""),
        (frozendict(a=1), "x['a']", 'x["a"]'),
        (collections.OrderedDict(a=1), "x['a']", 'x["a"]'),
        (collections.defaultdict(list, a=1), "x['a'], x.get('b')", 'x["a"] x.get("b")'),
        (collections.defaultdict(list), "x['a']", ""),
        (Aliasing(a=1), "x['a']", ""),
        ([1], "x[0]", ""),
        (argparse.Namespace(rate=1), "x.rate", "x.rate"),
        (types.SimpleNamespace(rate=1), "x.rate", "x.rate"),
        (collections.namedtuple("Row", "rate size")(1, 2), "x.rate", "x.rate"),
        (Slotted(), "x.rate", "x.rate"),
        (Validated(), "x.rate", "x.rate"),
        (Computed, "x.shared", "x.shared"),
        (Computed(), "x.rate", "x.rate"),
        *((Computed(), f"x.{name}", "") for name in ("shadowed", "cached", "absent", "__dict__")),
        ({"a": Intercepting()}, "x['a'].rate", 'x["a"]'),
        (pd.DataFrame(COLUMNS), "x['a'].sum(), x.b", 'x["a"] x.b'),
        (pd.DataFrame(COLUMNS), "x[['a', 'b']]", 'x[["a", "b"]]'),
        (pd.DataFrame(COLUMNS), "x[['a', 'b', 'c']]", 'x[["a", "b", "c"]]'),
        (pd.DataFrame(COLUMNS), "x.sum", ""),
        (pd.DataFrame(COLUMNS), "x[x.a > 0]", ""),
        (pd.Series({"a": 1}), "x['a'], x.name", 'x["a"] x.name'),
        (Frame(COLUMNS), "x['a']", ""),
        (pl.DataFrame(COLUMNS), "x['a']", 'x["a"]'),
    ],
    ids=lambda parameter: parameter if type(parameter) is str else type(parameter).__name__,
)
def test_selected_parts(value, code, expected):
    reads = analyze_code(compile(code, "<test>", "exec"), is_top_level=True).reads
    parts = select_parts(value, [path[1:] for path in reads if path[0] == "x"])
    names = [make_part_name("x", part.selectors) for part in parts]
    assert " ".join(map(format_part_name, names)) == expected
    assert list(map(split_part_name, names)) == [("x", part.selectors) for part in parts]
