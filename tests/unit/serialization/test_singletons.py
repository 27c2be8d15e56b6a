"""An instance that a library holds in a module or class attribute keeps its identity."""

import sys
from types import ModuleType

import pytest
lazy from matplotlib.path import Path

from nbcheckpoint.errors import UnsupportedObjectError
from tests.unit.serialization.samples import dump_value, load_value, round_trip

SOURCE = """
class Registry:
    def __init__(self, size=1):
        self.size, self.entries, self._cache = size, [], {}
default = Registry()
Registry.shared = Registry(2)
"""


@pytest.fixture
def library(monkeypatch):
    module = ModuleType("singleton_library")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(SOURCE, vars(module))
    return module


def test_only_the_instances_of_the_library_keep_their_identity(library):
    originals = [library.default, library.Registry.shared, library.Registry(3)]
    default, shared, other = round_trip(originals)
    assert default is library.default
    assert shared is library.Registry.shared
    assert other is not originals[2]
    assert other.size == 3


def test_singleton_that_is_created_on_demand_is_restored(library):
    pickler = dump_value(library.Registry.shared)
    library.Registry.shared = None
    restored = load_value(pickler)
    assert restored is library.Registry.shared
    assert restored.size == 2


@pytest.mark.parametrize("attributes", [{"size": 5}, {"entries": [1]}])
def test_singleton_in_another_state_is_not_loaded(library, attributes):
    pickler = dump_value(library.default)
    library.default._cache["key"] = 1
    assert load_value(pickler) is library.default
    vars(library.default).update(attributes)
    with pytest.raises(UnsupportedObjectError, match="another state"):
        load_value(pickler)


@pytest.mark.parametrize(("saved_count", "live_count"), [(100, 1), (1, 100)])
def test_shared_rectangle_keeps_the_resolution_of_bars(monkeypatch, saved_count, live_count):
    path = Path.unit_rectangle()
    monkeypatch.setattr(path, "_interpolation_steps", saved_count)
    pickler = dump_value(path)
    path._interpolation_steps = live_count
    assert load_value(pickler) is path
    assert path._interpolation_steps == 100
