"""Plain containers are read and filled exactly, and small trees are recognized."""

import sys
import threading
from collections import Counter, OrderedDict, defaultdict, namedtuple

import pytest

from nbcheckpoint.serialization.containers import (
    copy_contents,
    find_json_containers,
    flatten_tree,
    get_accessor,
)
from tests.unit.serialization.samples import Slotted, compute_fingerprint


@pytest.mark.parametrize(
    ("target", "source"),
    [
        ([0], [1, 2]),
        ({0}, {1, 2}),
        ({"a": 0}, {"b": 1}),
        (OrderedDict(a=0), OrderedDict(b=1, a=2)),
        (defaultdict(int), defaultdict(list, a=[1])),
        (Counter("a"), Counter("bb")),
        (Slotted(a=0), Slotted(b=1)),
    ],
)
def test_copy_contents_makes_containers_equal(target, source):
    assert copy_contents(target, source)
    assert compute_fingerprint(target) == compute_fingerprint(source)


@pytest.mark.parametrize(
    ("target", "source"), [((0,), (1,)), ([0], {1}), (bytearray(), bytearray(1))]
)
def test_copy_contents_rejects_other_values(target, source):
    assert not copy_contents(target, source)
    assert target != source


def test_dict_is_read_atomically_while_another_thread_writes():
    cache = {}
    stop_event = threading.Event()

    def write_repeatedly():
        while not stop_event.is_set():
            cache.setdefault("key", "value")
            cache.clear()

    switch_interval = sys.getswitchinterval()
    writer = threading.Thread(target=write_repeatedly)
    sys.setswitchinterval(1e-6)
    writer.start()
    try:
        for _ in range(20_000):
            assert get_accessor(dict).read_items(cache) in ([], ["key", "value"])
    finally:
        stop_event.set()
        writer.join()
        sys.setswitchinterval(switch_interval)


def test_flatten_tree_returns_tokens_and_mutable_containers():
    value = {"a": ([1],)}
    assert flatten_tree(value) == ([("{", 1), "a", ("(", 1), ("[", 1), 1], [value, [1]])


@pytest.mark.parametrize("value", [[set()], list(range(1000)), Slotted()])
def test_flatten_tree_rejects_other_values(value):
    assert flatten_tree(value) is None


def test_flatten_tree_rejects_an_instance_of_an_unhashable_class():
    metaclass = type("Metaclass", (type,), {"__hash__": None})
    assert flatten_tree([metaclass("Unhashable", (), {})()]) is None


def test_json_containers_are_listed():
    value = {"a": [1, 2.5, None, True, "é"]}
    assert find_json_containers(value) == [value, value["a"]]
    assert find_json_containers("text") == []


@pytest.mark.parametrize(
    "value",
    [(1,), {1: 2}, float("nan"), 2**63, b"a", "\ud83d\ude00", "x" * 10_001, [[]] * 199],
    ids=["tuple", "integer key", "nan", "large integer", "bytes", "surrogates", "long", "many"],
)
def test_values_that_json_would_change_or_that_are_large_are_rejected(value):
    assert find_json_containers(value) is None


def test_named_tuple_may_occur_at_several_depths():
    point = namedtuple("Point", "x")(1)
    changed = point._replace(x=2)
    assert compute_fingerprint([point, [point]]) != compute_fingerprint([point, [changed]])


def test_much_text_is_not_stored_as_json():
    assert find_json_containers(["x" * 1000] * 30) is not None
    assert find_json_containers(["x" * 1000] * 40) is None
