"""Type aliases and type parameters survive pickling without being evaluated."""

from typing import TypeVar

from nbcheckpoint.serialization.type_expressions import get_cached_values
from tests.unit.serialization.samples import round_trip


def test_alias_stays_lazy_and_keeps_its_parameters():
    item_type = int
    type Table[Key: str] = dict[Key, item_type]
    restored = round_trip(Table)
    assert get_cached_values(Table) == get_cached_values(restored) == {}
    [parameter] = restored.__type_params__
    assert (restored.__value__, parameter.__bound__) == (dict[parameter, int], str)


def test_evaluated_alias_keeps_its_cached_value():
    item_type = int
    type Item = item_type
    assert Item.__value__ is int
    item_type = str
    assert round_trip(Item).__value__ is int


def test_eager_type_variable_keeps_its_options():
    restored = round_trip(TypeVar("T", int, str, default=int))
    assert (restored.__constraints__, restored.__default__) == ((int, str), int)
    assert restored.__module__ == __name__
