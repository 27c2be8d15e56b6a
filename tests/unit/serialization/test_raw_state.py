"""The raw state of a library's object is keyed, saved and patched, whatever its pickle omits."""

import sqlite3
import sys
import threading
from contextlib import closing
from importlib import import_module
from types import ModuleType

import httpx
import pytest
import sqlalchemy

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization.adapter import apply_patches
from nbcheckpoint.serialization.mutations import Mutation
from nbcheckpoint.serialization.object_graph import build_node_table
from tests.unit.serialization.samples import (
    build_graph,
    compute_fingerprint,
    dump_value,
    load_value,
    repeat_mutations,
    round_trip,
)

LIBRARY_SOURCE = '''
import csv, io, os, threading, time, uuid

__version__ = "1"
FAST, EXACT = object(), object()
INSTANCES = {}
BACKENDS = {"cpu": []}


class Omitting:
    """Its pickle has only `data`."""

    def __init__(self, data=None, **attributes):
        self.data = data
        vars(self).update(attributes)

    def __getstate__(self):
        return {"data": self.data}


class Meter:
    __slots__ = ("_count", "_history")

    def __init__(self):
        self._count = 0
        self._history = []

    def add(self):
        self._count += 1
        self._history.append(self._count)

    def __reduce__(self):
        return Meter, ()


class ResettingMeter(Meter):
    def __reduce__(self):
        return ResettingMeter, (), True

    def __setstate__(self, state):
        self.__init__()


class LockedMeter(Meter):
    def __init__(self):
        super().__init__()
        self._lock = threading.Lock()

    def __reduce__(self):
        return LockedMeter, ()


class DerivedMeter(Meter):
    pass


class TwoWay:
    def __init__(self, items):
        self._forward = dict(items)
        self._backward = {value: key for key, value in items.items()}
        self._inverse = None

    @property
    def inverse(self):
        if self._inverse is None:
            self._inverse = TwoWay({})
            self._inverse._forward, self._inverse._backward = self._backward, self._forward
        return self._inverse

    def add(self, key, value):
        self._forward[key] = value
        self._backward[value] = key

    def __reduce__(self):
        return TwoWay, (dict(self._forward),)


class Copying(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, Copying(value) if isinstance(value, dict) else value)


class CopyingWithState(Copying):
    def __setstate__(self, state):
        vars(self).update(state)


class Namespace(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Hiding(dict):
    __dict__ = property(dict.copy)

    def __getstate__(self):
        return None


class Summary(Omitting):
    def __init__(self, data):
        self.__setstate__({"data": data})

    def __setstate__(self, state):
        self.data = state["data"]
        self._total = self._hash = None
        self._cache = {}

    def get_total(self):
        if self._total is None:
            self._total = sum(self.data)
        return self._total

    def get_item(self, index):
        return self._cache.setdefault(index, self.data[index])

    def __hash__(self):
        if self._hash is None:
            self._hash = hash(repr(self.data))
        return self._hash


class AddressIndex:
    def __init__(self, items):
        self.items = items
        self._indexes = {id(item): index for index, item in enumerate(items)}

    def __reduce__(self):
        return AddressIndex, (self.items,)


class HashTable:
    def __init__(self, keys):
        self._buckets = [[], [], []]
        for key in keys:
            self._buckets[hash(key) % 3].append(key)

    def __contains__(self, key):
        return key in self._buckets[hash(key) % 3]

    def __reduce__(self):
        return HashTable, ([key for bucket in self._buckets for key in bucket],)


class Reader(Omitting):
    def __init__(self):
        self.__setstate__({"data": None})

    def __setstate__(self, state):
        self.data = state["data"]
        self._pid = os.getpid()
        self._backend = BACKENDS["cpu"]
        self._mode = FAST
        self._is_open = False
        self._buffer = io.StringIO()
        self._writer = csv.writer(self._buffer)

    def open(self):
        self._handle = threading.Lock()
        self._is_open = True


class Session(Omitting):
    def __init__(self, start_offset):
        super().__init__(_key=uuid.uuid4().hex, _start_time=time.time() + start_offset)


class Interned:
    def __reduce__(self):
        return get_instance, (self.name,)


def get_instance(name):
    instance = INSTANCES.setdefault(name, Interned())
    instance.name = name
    return instance


class Sum:
    __slots__ = ("terms",)

    def __new__(cls, terms, simplify=True):
        instance = super().__new__(cls)
        instance.terms = tuple(dict.fromkeys(terms)) if simplify else terms
        return instance

    def __getnewargs__(self):
        return (self.terms,)

    def __getstate__(self):
        return None

    def __eq__(self, other):
        return self.terms == other.terms

    def __hash__(self):
        return hash(self.terms)


class Parent:
    def __init__(self, child):
        self.child = child
        child._parent = self
        self.size = len(child.data)

    def __getstate__(self):
        return self.child

    __setstate__ = __init__


class LinkedList:
    def __init__(self, items):
        self._head = None
        for item in reversed(items):
            self._head = [item, self._head]

    def list_items(self):
        items, link = [], self._head
        while link:
            item, link = link
            items.append(item)
        return items

    def __reduce__(self):
        return LinkedList, (self.list_items(),)


class Group:
    def __init__(self):
        self.element_type = type("Element", (), {"group": self})

    def __reduce__(self):
        return Group, ()


class RecordType(type):
    def __new__(metaclass, name, bases, body):
        fields = [key for key, value in body.items() if value is ...]
        body = {key: value for key, value in body.items() if key not in fields}
        return super().__new__(metaclass, name, bases, body | {"__slots__": tuple(fields)})
'''


@pytest.fixture
def library(monkeypatch):
    """Return a module without a file, which counts as a library."""
    module = ModuleType("raw_state_library")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(LIBRARY_SOURCE, vars(module))
    return module


@pytest.mark.parametrize("name", ["Meter", "ResettingMeter", "LockedMeter"])
def test_omitted_state_is_keyed_saved_and_patched(library, name):
    cls = getattr(library, name)
    original, target = cls(), cls()
    history = target._history
    fingerprint = compute_fingerprint(original)
    assert compute_fingerprint(target) == fingerprint
    repeat_mutations(cls.add, original, target)
    assert (target._count, history) == (1, [1])
    assert target._history is history
    assert compute_fingerprint(target) == compute_fingerprint(original) != fingerprint
    restored, history = round_trip((original, original._history))
    assert compute_fingerprint(restored) == compute_fingerprint(original)
    assert restored._history is history


def test_subclass_that_is_pickled_as_its_base_keeps_its_class(library):
    assert type(round_trip(library.DerivedMeter())) is library.DerivedMeter


def test_view_stays_linked_to_its_owner(library):
    original = library.TwoWay({"a": 1})
    mapping, inverse = round_trip((original, original.inverse))
    mapping.add("b", 2)
    assert inverse._forward == {1: "a", 2: "b"}
    assert mapping.inverse is inverse


def test_view_of_an_input_is_linked_to_the_live_input(library):
    original, target = library.TwoWay({"a": 1}), library.TwoWay({"a": 1})
    node_table = build_node_table(build_graph(original))
    pickler = dump_value(original.inverse, node_table=node_table)
    load_value(pickler, build_node_table(build_graph(target))).add(2, "b")
    assert target._forward == {"a": 1, "b": 2}


@pytest.mark.parametrize("name", ["Copying", "CopyingWithState"])
def test_item_that_unpickling_would_copy_keeps_its_identity(library, name):
    original = getattr(library, name)()
    original["train"] = {"rate": 1}
    config, train = round_trip((original, original["train"]))
    assert config["train"] is train
    repeat_mutations(lambda config: config.update(seed=0), original, config)
    assert config == {"train": {"rate": 1}, "seed": 0}
    assert config["train"] is train


def test_dict_that_is_its_own_attributes_stays_so(library):
    restored = round_trip(library.Namespace(rate=1))
    restored.seed = 0
    assert restored == {"rate": 1, "seed": 0}


def test_attributes_behind_a_dict_property_are_saved_and_patched(library):
    original = library.Hiding(rate=1)
    original._default = 0
    restored = round_trip(original)
    assert (restored, restored._default) == ({"rate": 1}, 0)
    repeat_mutations(lambda mapping: setattr(mapping, "_default", 2), original, restored)
    assert restored._default == 2


def test_caches_do_not_make_equal_objects_differ(library):
    summary = library.Summary([1, 2])
    graph = build_graph(summary)
    assert (summary.get_total(), summary.get_item(0)) == (3, 1)
    hash(summary)
    assert compute_fingerprint(summary) == graph.fingerprint
    assert graph.find_mutations() == []
    assert round_trip(summary)._hash is None


def test_patch_discards_outdated_caches(library):
    original, target = library.Summary([1, 2]), library.Summary([1, 2])
    assert (target.get_total(), target.get_item(0)) == (3, 1)
    graph = build_graph(original)
    repeat_mutations(lambda summary: summary.data.insert(0, 4), original, target)
    pickler = dump_value(graph.make_cache_patches(), node_table=build_node_table(graph))
    apply_patches(load_value(pickler, build_node_table(build_graph(target))))
    assert (target.get_total(), target.get_item(0)) == (7, 4)


def test_index_of_addresses_is_rebuilt_and_not_keyed(library):
    original = library.AddressIndex([[1], [2]])
    restored = round_trip(original)
    assert restored._indexes == {id(restored.items[0]): 0, id(restored.items[1]): 1}
    assert compute_fingerprint(restored) == compute_fingerprint(original)


def test_hash_table_is_rebuilt_for_other_hashes(library):
    library.hash = len
    pickler = dump_value(library.HashTable(["a", "bb"]))
    library.hash = lambda key: len(key) + 1
    assert "bb" in load_value(pickler)


def test_handles_are_left_to_the_library(library, monkeypatch):
    original = library.Reader()
    original.open()
    pickler = dump_value(original)
    monkeypatch.setattr(library, "os", type("Process", (), {"getpid": lambda: 7}))
    restored = load_value(pickler)
    assert (restored._pid, restored._is_open) == (7, False)
    restored._writer.writerow([1])
    assert restored._buffer.getvalue() == "1\r\n"


def test_omitted_tokens_and_clock_readings_are_not_keyed(library):
    assert compute_fingerprint(library.Session(0)) == compute_fingerprint(library.Session(60))


@pytest.mark.parametrize("driver", ["sqlite3", "duckdb"])
def test_omitted_in_memory_database_is_keyed_and_not_dropped(library, driver):
    with closing(import_module(driver).connect(":memory:")) as connection:
        backend = library.Omitting(_connection=connection)
        fingerprint = compute_fingerprint(backend)
        connection.execute("create table items as select 1 as size")
        assert compute_fingerprint(backend) != fingerprint
        with pytest.raises(Exception, match="a database connection cannot be serialized"):
            dump_value(backend)


def test_omitted_connection_to_a_file_is_keyed_and_left_to_the_library(library, tmp_path):
    with closing(sqlite3.connect(tmp_path / "data.db")) as connection:
        backend = library.Omitting(1, _connection=connection)
        assert any(path.endswith("data.db") for path in build_graph(backend).file_paths)
        assert vars(round_trip(backend)) == {"data": 1}


def test_objects_of_the_library_are_not_copied(library):
    original = library.Reader()
    fingerprint = compute_fingerprint(original)
    original._mode = library.EXACT
    assert compute_fingerprint(original) != fingerprint
    restored = round_trip(original)
    assert restored._mode is library.EXACT
    assert restored._backend is library.BACKENDS["cpu"]


def test_interned_object_is_not_overwritten(library):
    instance = library.get_instance("meter")
    pickler = dump_value(instance)
    instance.scale = 2
    assert load_value(pickler) is instance
    assert instance.scale == 2


def test_value_that_its_constructor_would_simplify_is_kept(library):
    term = library.Sum(("x",))
    assert round_trip(library.Sum((term, term), simplify=False)).terms == (term, term)


def test_parent_is_rebuilt_from_a_complete_child(library):
    child = round_trip(library.Parent(library.Omitting([1, 2])).child)
    assert child._parent.size == 2
    assert child._parent.child is child


def test_other_version_of_the_library_rebuilds_the_object_itself(library):
    meter = library.ResettingMeter()
    meter.add()
    pickler = dump_value(meter)
    library.__version__ = "2"
    assert load_value(pickler)._count == 0


def test_omitted_generator_can_be_neither_keyed_nor_saved(library):
    stream = library.Omitting(_items=(item for item in "ab"))
    assert "generator" in build_graph(stream).unreadable_reason.message
    with pytest.raises(Exception, match="a generator cannot be saved"):
        dump_value(stream)


def test_omitted_credential_is_not_stored(library):
    assert b"plain words" not in b"".join(
        dump_value(library.Omitting(_password="plain words")).chunks
    )


@pytest.mark.parametrize(
    "attributes",
    [
        {"_token": "plain words"},
        {"_auth": ("user", "plain words")},
        {"_headers": {"Accept": "text/csv", "Authorization": "plain words"}},
    ],
    ids=str,
)
def test_omitted_text_under_an_ambiguous_name_is_not_stored(library, attributes):
    assert b"plain words" not in b"".join(dump_value(library.Omitting(**attributes)).chunks)


def test_omitted_data_under_an_ambiguous_name_is_stored(library):
    attributes = {"_key": len, "_tokens": ["a"], "_vocabulary": {"password": 7}}
    assert vars(round_trip(library.Omitting(**attributes))) == attributes | {"data": None}


@pytest.mark.parametrize(
    ("name", "value", "is_stored"),
    [("arg_key", "where", True), ("arg_key", "q8Zr2LmX0v", False), ("api_key", "where", False)],
)
def test_omitted_key_is_stored_only_if_it_is_a_lookup_key(library, name, value, is_stored):
    assert hasattr(round_trip(library.Omitting(**{name: value})), name) is is_stored


def test_patch_does_not_store_an_omitted_credential(library):
    account = library.Omitting(_password="plain words")
    with pytest.raises(UnsupportedObjectError, match="holds a credential"):
        Mutation(account, arguments_changed=True).make_patch()
    patch = Mutation(account).make_patch()
    assert b"plain words" not in b"".join(dump_value(patch, node_table=[account]).chunks)


def test_restored_httpx_response_has_the_same_fingerprint():
    response = httpx.Response(200, text="a", extensions={"network_stream": threading.Lock()})
    assert compute_fingerprint(round_trip(response)) == compute_fingerprint(response)


def test_sqlalchemy_table_can_be_loaded():
    table = sqlalchemy.Table("sales", sqlalchemy.MetaData(), sqlalchemy.Column("amount"))
    assert str(round_trip(table).select()) == str(table.select())


def test_omitted_dict_with_a_late_lock_is_left_to_the_library(library):
    values = dict.fromkeys(range(50)) | {"lock": threading.Lock()}
    assert vars(round_trip(library.Omitting(1, _values=values))) == {"data": 1}


def test_chain_that_is_too_deep_is_left_to_the_library(library):
    items = list(range(100_000))
    assert round_trip(library.LinkedList(items)).list_items() == items


def test_generated_class_stays_that_of_its_owner(library):
    original = library.Group()
    element, group = round_trip((original.element_type(), original))
    assert type(element) is group.element_type
    assert element.group is group


def test_class_keeps_the_slots_that_its_metaclass_derived(library):
    cls = library.RecordType("Point", (), {"__module__": "__main__", "x": ...})
    point = round_trip(cls)()
    point.x = 1
    assert (point.x, type(type(point))) == (1, library.RecordType)
