"""Adapters for functions and classes."""

import enum
import json
from operator import attrgetter

import pytest

import nbcheckpoint
from nbcheckpoint.serialization import reconstructors
from nbcheckpoint.serialization.adapter import apply_patches
from nbcheckpoint.serialization.adapters.definitions import reduce_public_object
from nbcheckpoint.serialization.adapters.registry import get_adapter
from tests.unit.serialization.samples import build_graph, compute_fingerprint


def create_adder(offset):
    return lambda x: x + offset


def test_function_is_keyed_by_its_closure():
    first, same, other = (compute_fingerprint(create_adder(offset)) for offset in (1, 1, 2))
    assert first == same != other


def test_library_function_depends_on_its_package():
    assert build_graph([json.dumps]).package_modules == {"json"}


def test_enum_patch_restores_class_and_member_attributes():
    class Level(enum.Enum):
        LOW = 1

    Level.LOW.label = "low"
    patch = get_adapter(type(Level)).make_restore_patch(Level)
    Level.LOW.label = Level.LOW.extra = Level.limit = 2
    apply_patches([patch])
    assert Level.LOW.label == "low"
    assert not hasattr(Level.LOW, "extra")
    assert not hasattr(Level, "limit")


@pytest.mark.parametrize("name", ["save", "Pipeline.run", "CheckpointError", "errors.DamagedError"])
def test_own_object_is_pickled_by_its_public_name(name):
    obj = attrgetter(name)(nbcheckpoint)
    assert reduce_public_object(obj) == (reconstructors.get_public_object, (name,))


@pytest.mark.parametrize("obj", [json.load, reconstructors.fill_list, apply_patches])
def test_other_objects_have_no_public_name(obj):
    assert reduce_public_object(obj) is None
