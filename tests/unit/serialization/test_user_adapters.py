"""`register_adapter` makes a type readable and savable."""

import ctypes

import pytest

from nbcheckpoint import CheckpointError, register_adapter
from nbcheckpoint.errors import UnsupportedObjectError
from tests.unit.serialization.samples import build_graph, compute_fingerprint, round_trip


@pytest.fixture
def native_class():
    class Native:
        def __init__(self, number):
            self.pointer = ctypes.pointer(ctypes.c_int(number))
            self.tags = []

    return Native


def test_save_and_restore_apply_to_a_class_that_was_seen_before(native_class):
    assert build_graph(native_class(1)).unreadable_reason
    register_adapter(
        native_class, save=lambda obj: obj.pointer[0], restore=lambda number: ["restored", number]
    )
    first, equal, other = (compute_fingerprint(native_class(number)) for number in (1, 1, 2))
    assert first == equal != other
    assert round_trip(native_class(3)) == ["restored", 3]


def test_nested_change_of_a_fingerprint_cannot_be_patched(native_class):
    register_adapter(native_class, fingerprint=lambda obj: obj.tags)
    value = type("Subclass", (native_class,), {})(1)
    graph = build_graph(value)
    assert (graph.unreadable_reason, graph.find_mutations()) == (None, [])
    value.tags.append("changed")
    with pytest.raises(UnsupportedObjectError, match="registered adapter"):
        _ = [mutation.make_patch() for mutation in graph.find_mutations()]


@pytest.mark.parametrize(
    ("cls", "functions", "message"),
    [
        (1, {"fingerprint": repr}, "cls must be a class, got 1"),
        (dict, {"fingerprint": repr}, "builtins.dict is fixed"),
        (ctypes.c_int, {"fingerprint": "value"}, "fingerprint must be a function"),
        (ctypes.c_int, {"save": repr}, "both save and restore"),
        (ctypes.c_int, {}, "Pass fingerprint"),
    ],
)
def test_invalid_arguments_are_rejected(cls, functions, message):
    with pytest.raises(CheckpointError, match=message):
        register_adapter(cls, **functions)
