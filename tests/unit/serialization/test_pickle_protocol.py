"""Objects that the default pickle protocol would restore incorrectly."""

import itertools
import re
import sys
import types
from collections import deque

import pytest

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization.pickle_protocol import get_builtin_base, reduce_object
from tests.unit.serialization.samples import Pair, compute_fingerprint, round_trip


class DoublingDict(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value * 2)


class Centimeters(int):
    def __new__(cls, meters):
        return super().__new__(cls, meters * 100)


class Window(deque):
    __slots__ = ("title",)


class PlainList(list):
    pass


def test_subclass_methods_do_not_convert_content_again():
    mapping = DoublingDict()
    mapping["a"] = 1
    restored = round_trip([mapping, Centimeters(1)])
    assert restored == [{"a": 2}, 100]
    assert list(map(type, restored)) == [DoublingDict, Centimeters]


def test_subclass_keeps_its_options_and_slots():
    window = Window([1, 2], maxlen=2)
    window.title = "recent"
    restored = round_trip(window)
    assert (list(restored), restored.maxlen, restored.title) == ([1, 2], 2, "recent")


@pytest.mark.parametrize("cls", [PlainList, Pair, dict])
def test_classes_that_pickle_restores_correctly_have_no_builtin_base(cls):
    assert get_builtin_base(cls) is None


def test_reduction_has_its_items_in_lists():
    reduction = reduce_object(PlainList([1, 2]))
    assert (reduction.list_items, reduction.dict_items) == ([1, 2], None)


def test_endless_items_are_refused():
    class Endless(list):
        def __reduce__(self):
            return list, (), None, itertools.count()

    with pytest.raises(UnsupportedObjectError, match="unbounded number of items"):
        reduce_object(Endless())


PROXY_LIBRARY = """
class Proxy:
    def __init__(self, target): self.target = target
    def __getattribute__(self, name): return getattr(object.__getattribute__(self, 'target'), name)
"""


def test_proxy_of_a_pattern_is_saved_as_the_pattern(monkeypatch):
    monkeypatch.setitem(sys.modules, "proxies", library := types.ModuleType("proxies"))
    exec(PROXY_LIBRARY, vars(library))
    first, second = (library.Proxy(re.compile(text)) for text in "ab")
    assert round_trip([first]) == [re.compile("a")]
    assert compute_fingerprint(first) != compute_fingerprint(second)
