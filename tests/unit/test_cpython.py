"""One test for each assumption about CPython's implementation."""

import abc
import asyncio
import collections
import concurrent.futures.thread
import csv
import dis
import functools
import gc
import io
import itertools
import logging
import multiprocessing.pool
import os
import random
import signal
import sqlite3
import subprocess
import sys
import threading
import warnings
import weakref
from array import array
from contextlib import closing
from dataclasses import InitVar, dataclass
from enum import Enum
from types import MappingProxyType, SimpleNamespace
from typing import ClassVar
from unittest import mock

import numpy as np
import pytest

from nbcheckpoint import _cpython

START_METHOD = "fork" if hasattr(os, "fork") else "spawn"


def test_reference_count_identifies_unshared_items():
    shared = []
    counts = _cpython.count_item_references([[], shared])
    assert [count - _cpython.UNSHARED_ITEM_REFERENCE_COUNT for count in counts] == [0, 1]


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("lazy import absent as value", ("absent", (), False)),
        ("lazy import absent.child as value", ("absent.child", ("child",), False)),
        ("lazy from absent import child as value", ("absent", ("child",), True)),
    ],
)
def test_lazy_import_proxy_refers_to_its_target(statement, expected):
    namespace = {"__name__": "__main__"}
    exec(statement, namespace)
    assert _cpython.parse_lazy_import(namespace["value"]) == expected


@pytest.mark.parametrize("cls", [dict, collections.OrderedDict])
@pytest.mark.parametrize("method_name", ["keys", "values", "items"])
def test_view_refers_only_to_its_dict(cls, method_name):
    mapping = cls(a=1)
    view = getattr(mapping, method_name)()
    assert list(map(id, _cpython.list_viewed_mappings([view]))) == [id(mapping)]
    assert id(_cpython.get_viewed_dict(view)) == id(mapping)
    assert _cpython.is_viewed_dict_shared(view)
    del mapping
    assert not _cpython.is_viewed_dict_shared(view)


def test_iterator_refers_to_its_dict_until_exhausted():
    mapping = {"a": {}}
    iterator = iter(mapping.items())
    next(iterator)
    assert _cpython.get_iterated_dict(iterator) is mapping
    list(iterator)
    assert _cpython.get_iterated_dict(iterator) is None
    frozen_mapping = frozendict(a=1)
    assert _cpython.get_iterated_dict(iter(frozen_mapping)) is frozen_mapping


def test_mapping_proxy_refers_only_to_its_mapping():
    mapping = {"a": []}
    (viewed,) = _cpython.list_viewed_mappings([MappingProxyType(mapping)])
    assert viewed is mapping


def test_exhausted_repeat_refers_to_its_item():
    item = []
    assert _cpython.get_repeated_item(itertools.repeat(item, 0)) is item


def test_cycle_refers_to_its_source_until_that_is_exhausted():
    source = iter("ab")
    iterator = itertools.cycle(source)
    next(iterator)
    assert _cpython.get_cycle_state(iterator) == (source, ["a"])
    list(itertools.islice(iterator, 2))
    assert _cpython.get_cycle_state(iterator) == (None, ["a", "b"])


def test_vectorized_function_refers_to_its_python_function():
    def double(value):
        return 2 * value

    assert double in _cpython.list_native_fields(np.frompyfunc(double, 1, 1))


def test_annotation_cache_is_empty_until_annotations_are_read():
    def function(x: int, *, y=1): ...

    assert _cpython.get_cached_annotations(function) is None
    assert function.__annotations__ is _cpython.get_cached_annotations(function)


def test_type_alias_refers_to_its_value_once_evaluated():
    type Table = list[int]
    evaluators = {"value": Table.evaluate_value}
    assert _cpython.get_evaluated_attributes(Table, evaluators) == {}
    value = Table.__value__
    assert _cpython.get_evaluated_attributes(Table, evaluators) == {"value": value}
    assert value in _cpython.list_native_fields(Table)


@pytest.mark.parametrize("names", [(), ("bound",), ("default",), ("bound", "default")])
def test_type_parameter_refers_to_its_evaluated_attributes(names):
    type Box[T: int = bool] = list[T]
    (parameter,) = Box.__type_params__
    evaluators = {"bound": parameter.evaluate_bound, "default": parameter.evaluate_default}
    expected = {name: getattr(parameter, f"__{name}__") for name in names}
    assert _cpython.get_evaluated_attributes(parameter, evaluators) == expected


def test_cursor_holds_a_statement_until_all_rows_are_fetched():
    with closing(sqlite3.connect(":memory:")) as connection:
        cursor = connection.execute("SELECT 1 UNION SELECT 2")
        assert _cpython.has_pending_rows(cursor)
        cursor.fetchall()
        assert not _cpython.has_pending_rows(cursor)


@pytest.mark.parametrize("maxsize", [None, 8])
def test_lru_cache_refers_to_its_results(maxsize):
    function = functools.lru_cache(maxsize)(lambda key: [key])
    assert _cpython.get_lru_cache_contents(function) == []
    result = function("a")
    contents = _cpython.get_lru_cache_contents(function)
    assert any(obj is result for obj in [*contents, *gc.get_referents(*contents)])
    assert function.__wrapped__ not in contents


def test_csv_writer_refers_to_its_file():
    file = io.StringIO()
    assert file in _cpython.get_wrapped_objects(csv.writer(file))


def test_paused_collector_promotes_many_new_objects():
    gc.collect()  # Earlier tests may have reached the limit of promotions.
    with _cpython.pause_garbage_collection():
        assert not gc.isenabled()
        containers = [[] for _ in range(60_000)]
    assert gc.isenabled()
    assert gc.get_freeze_count() == 0
    assert id(containers[-1]) in set(map(id, gc.get_objects(generation=2)))


def test_repeated_promotions_do_not_prevent_collections():
    class Cycle:
        def __init__(self):
            self.cycle = self

    live_cycles = weakref.WeakSet()
    for _ in range(300):
        live_cycles.update(Cycle() for _ in range(100))
        _cpython.promote_new_objects(60_000)
    assert len(live_cycles) < 15_000


def test_nested_pause_leaves_the_collector_disabled():
    with _cpython.pause_garbage_collection():
        with _cpython.pause_garbage_collection():
            pass
        assert not gc.isenabled()


class WithDict:
    pass


class WithSlots:
    __slots__ = ("__private", "public")


class DerivedWithDict(WithDict):
    pass


class DerivedList(list):
    pass


@pytest.mark.parametrize("cls", [WithDict, WithSlots, DerivedWithDict, DerivedList])
def test_class_statement_creates_a_mutable_heap_type(cls):
    assert _cpython.is_mutable_heap_type(cls)
    assert _cpython.is_python_class(cls)


@pytest.mark.parametrize("cls", [object, list, collections.deque, functools.partial, np.ndarray])
def test_native_class_is_static_or_immutable(cls):
    assert not _cpython.is_mutable_heap_type(cls)
    assert not _cpython.is_python_class(cls)


def test_mutable_native_class_is_not_a_python_class():
    native_class = os.stat_result
    assert _cpython.is_mutable_heap_type(native_class)
    assert not _cpython.is_python_class(native_class)


def test_dict_offset_indicates_an_instance_dict():
    classes = [WithDict, DerivedList, WithSlots, list]
    assert list(map(_cpython.has_instance_dict, classes)) == [True, True, False, False]


def test_slot_names_are_mangled():
    assert _cpython.get_slot_names(WithSlots) == ["_WithSlots__private", "public"]
    assert _cpython.get_slot_names(WithDict) == []


def test_instance_size_reveals_native_fields():
    assert _cpython.has_same_instance_size(ValueError, BaseException)
    assert not _cpython.has_same_instance_size(OSError, BaseException)


def test_enum_member_map_includes_aliases():
    color = Enum("Color", {"RED": 1, "CRIMSON": 1})
    assert _cpython.get_enum_member_map(color) == {"RED": color.RED, "CRIMSON": color.RED}


def test_dataclass_field_records_its_marker():
    @dataclass
    class Model:
        rate: float
        seed: InitVar[int]
        count: ClassVar[int]

    markers = list(map(_cpython.get_field_marker, Model.__dataclass_fields__.values()))
    assert markers == [None, InitVar, ClassVar]


def test_frames_are_accessible():
    frame = _cpython.get_frame(0)
    assert frame.f_code is test_frames_are_accessible.__code__
    assert _cpython.get_thread_frames()[threading.get_ident()].f_back is frame


def test_thread_keeps_its_target():
    assert _cpython.get_thread_target(threading.Thread(target=print)) is print
    assert _cpython.get_thread_target(threading.Thread()) is None


@pytest.mark.parametrize(
    "create_executor",
    [
        concurrent.futures.ThreadPoolExecutor,
        # Without a task it starts no worker, and with `fork` no resource tracker either.
        lambda: concurrent.futures.ProcessPoolExecutor(
            1, multiprocessing.get_context(START_METHOD)
        ),
    ],
    ids=["threads", "processes"],
)
def test_executor_records_its_shutdown(create_executor):
    with create_executor() as executor:
        assert not _cpython.is_executor_shut_down(executor)
    assert _cpython.is_executor_shut_down(executor)


@pytest.mark.parametrize("module", [threading, asyncio, multiprocessing])
def test_semaphore_has_a_counter(module):
    assert [_cpython.get_semaphore_value(module.Semaphore(value)) for value in (0, 1)] == [0, 1]


def test_finalizer_is_listed_until_it_is_called():
    finalizer = weakref.finalize(os, int)
    assert finalizer in _cpython.list_finalizers()
    finalizer()
    assert finalizer not in _cpython.list_finalizers()


def test_multiprocessing_pool_records_its_closing():
    with multiprocessing.pool.ThreadPool(1) as pool:
        assert not _cpython.is_process_pool_closed(pool)
        pool.close()
        assert _cpython.is_process_pool_closed(pool)


def test_future_state_can_be_copied():
    succeeded, failed, *copies = (concurrent.futures.Future() for _ in range(4))
    error = ValueError()
    succeeded.set_result(1)
    failed.set_exception(error)
    for original, copy in zip((succeeded, failed), copies, strict=True):
        _cpython.set_future_state(copy, *_cpython.get_future_state(original))
    assert (copies[0].result(timeout=0), copies[1].exception(timeout=0)) == (1, error)


def test_path_info_keeps_its_path(tmp_path):
    assert _cpython.get_path_info_path(tmp_path.info) == str(tmp_path)


def test_shutdown_flag_closes_thread_pools(monkeypatch):
    assert _cpython.are_thread_pools_closed() is False
    monkeypatch.setattr(concurrent.futures.thread, "_shutdown", True)
    assert _cpython.are_thread_pools_closed()
    with pytest.raises(RuntimeError):
        concurrent.futures.ThreadPoolExecutor().submit(int)


def test_raw_signal_functions_share_state_with_the_signal_module():
    def handler(signal_number, frame):
        pass

    previous_handler = _cpython.set_signal_handler(signal.SIGINT, handler)
    try:
        assert _cpython.get_signal_handler(signal.SIGINT) is handler
        assert signal.getsignal(signal.SIGINT) is handler
    finally:
        _cpython.set_signal_handler(signal.SIGINT, previous_handler)


def test_environment_snapshot_is_reused_until_a_variable_changes(monkeypatch):
    snapshot = _cpython.get_environment_snapshot()
    assert _cpython.get_environment_snapshot() is snapshot
    monkeypatch.setenv("SNAPSHOT_TEST", "é")
    assert _cpython.get_environment_snapshot() == snapshot | {"SNAPSHOT_TEST": "é"}
    assert "SNAPSHOT_TEST" not in snapshot


def test_unattached_logging_handler_is_listed():
    handler = logging.StreamHandler()
    assert handler in _cpython.get_logging_handlers()


def test_python_rng_memory_is_the_position_the_key_and_the_spare_value():
    for _ in range(2):  # Each second draw leaves a spare value.
        random.gauss()
        _, (*key, position), expected_spare_value = random.getstate()
        memory, spare_value = _cpython.read_python_rng_memory()
        assert memory.startswith(array("I", [position, *key]).tobytes())
        assert spare_value == expected_spare_value


def test_numpy_rng_memory_is_the_key_and_the_position():
    bit_generator = np.random.MT19937(1)
    bit_generator.random_raw(3)
    state = bit_generator.state["state"]
    expected = array("I", [*state["key"], state["pos"]]).tobytes()
    assert _cpython.read_numpy_rng_memory(bit_generator) == expected


def test_new_function_is_found_by_its_code():
    gc.collect()  # A collection between the two would reorder them.
    functions = [lambda: None for _ in range(2)]
    assert _cpython.find_new_function(functions[0].__code__) is functions[1]


def test_code_attribute_can_be_overridden_and_restored():
    def read_code(function):
        return function.__code__

    def get_one():
        return 1

    own_code, other_code = get_one.__code__, read_code.__code__
    for _ in range(100):  # The interpreter specializes a warm attribute load.
        assert read_code(get_one) is own_code
    with _cpython.override_code_attribute(lambda _: other_code):
        reported = {read_code(get_one) for _ in range(100)}, _cpython.get_running_code(get_one)
    assert reported == ({other_code}, own_code)
    assert (read_code(get_one), get_one()) == (own_code, 1)


def test_calls_are_specialized_after_the_code_is_restored():
    def get_one():
        return 1

    def call_often():
        total = 0
        for _ in range(1000):
            total += get_one()
        return total

    code, version = get_one.__code__, _cpython.get_function_version(get_one)
    get_one.__code__ = (lambda: 2).__code__
    assert _cpython.get_function_version(get_one) != version
    _cpython.restore_function_code(get_one, code, version)
    assert (call_often(), _cpython.get_function_version(get_one)) == (1000, version)
    instructions = dis.get_instructions(call_often, adaptive=True)
    assert "CALL_PY_EXACT_ARGS" in [instruction.opname for instruction in instructions]


@pytest.mark.parametrize("max_size", [None, 4])
def test_lru_cache_entries_can_be_listed_and_added(max_size):
    function = functools.lru_cache(max_size)(lambda *arguments, **keywords: [max_size])
    function(1), function((1, 2))
    with _cpython.replace_result(function.__wrapped__, "replaced"):
        function("a", level=2)
    assert _cpython.list_lru_cache_entries(function) == [
        ((1,), {}, [max_size]),
        (((1, 2),), {}, [max_size]),
        (("a",), {"level": 2}, "replaced"),
    ]
    assert len(_cpython.get_lru_cache_contents(function)[-1]) == 3
    assert function("b") == [max_size]


@pytest.mark.parametrize("is_typed", [False, True])
def test_lru_cache_entries_can_have_a_bare_object_as_an_argument(is_typed):
    function = functools.lru_cache(typed=is_typed)(lambda *arguments, **keywords: 0)
    missing = object()
    calls = [((missing,), {}), ((missing, 1), {}), ((missing,), {"default": missing})]
    for arguments, keywords in calls:
        function(*arguments, **keywords)
    assert _cpython.list_lru_cache_entries(function) == [(*call, 0) for call in calls]


def test_thread_can_be_marked_as_finished():
    thread = threading.Thread()
    _cpython.mark_thread_finished(thread)
    thread.join()
    assert not thread.is_alive()


def test_field_values_include_those_of_namespaces_and_slots():
    class Record:
        __slots__ = ("field",)
        attribute = 1.5

    record = Record()
    record.field = 2.5
    namespaces = [vars(csv), *_cpython.list_viewed_mappings([vars(Record)])]
    values = _cpython.list_field_values([*namespaces, record])
    assert {id(csv.Sniffer), id(Record.attribute), id(record.field)} <= set(map(id, values))


def test_list_items_are_read_as_addresses():
    items = [None, "", [], float("2.5"), int]
    reference_counts = _cpython.count_item_references(items)
    assert _cpython.view_item_addresses(items).tolist() == list(map(id, items))
    assert _cpython.read_type_addresses(items, 1, 9).tolist() == [
        id(cls) for cls in (str, list, float, type)
    ]
    assert list(map(id, _cpython.take_items(items, np.array([3, 2])))) == [
        id(items[3]),
        id(items[2]),
    ]
    assert _cpython.count_item_references(items)[2] == reference_counts[2]
    words = _cpython.read_reference_words(items)
    items.append(items[2])
    assert (_cpython.read_reference_words(items)[:4] != words[:4]).tolist() == [0, 0, 1, 0]
    with pytest.raises(ValueError, match="nonempty list"):
        _cpython.view_item_addresses(tuple(items))


AUDIT_HOOK_PROGRAM = """
import ctypes, sys
from nbcheckpoint import _cpython

events = []
hook = _cpython.RemovableAuditHook(lambda name, values: name == "test" and events.append(*values))
for index in range(3):
    hook.install()
    hook.install()
    sys.audit("test", index)
    hook.remove()
    sys.audit("test", "removed")
print(ctypes.c_void_p.from_address(_cpython._locate_audit_hooks()).value)
sys.addaudithook(lambda name, values: name == "test" and events.append("other"))
hook.install()
hook.remove()
sys.audit("test", "kept")
print(*events)
"""


def test_audit_hook_is_removed_unless_there_is_another():
    output = subprocess.check_output([sys.executable, "-c", AUDIT_HOOK_PROGRAM], text=True)
    assert output.splitlines() == ["None", "0 1 2 other kept"]


def test_registered_classes_of_an_abstract_class_are_listed():
    abstract_class = abc.ABCMeta("Shape", (), {})
    abstract_class.register(slice)
    assert _cpython.list_registered_classes(abstract_class) == [slice]


def test_patch_is_applied_only_inside_its_block():
    for attribute in ("first", "second"):  # The number of patchers is the same for both.
        target = SimpleNamespace(first=1, second=2)
        with mock.patch.object(target, attribute):
            assert (target, attribute) in _cpython.list_applied_patches()
        assert (target, attribute) not in _cpython.list_applied_patches()


def test_warning_log_and_filters_are_those_of_the_innermost_block():
    with warnings.catch_warnings(record=True, action="always") as log:
        assert _cpython.get_warning_log() is log
        assert _cpython.get_warning_filters()[0] == ("always", None, Warning, None, 0)
    assert _cpython.get_warning_log() is not log


def test_started_patch_is_active_until_it_is_stopped():
    patcher = mock.patch.object(csv, "QUOTE_ALL", 9)
    patcher.start()
    assert patcher in _cpython.list_active_patches()
    patcher.stop()
    assert patcher not in _cpython.list_active_patches()


def test_instance_dict_is_shared_once_a_variable_refers_to_it():
    instance = type("Record", (), {})()
    instance.size = 1
    assert not _cpython.is_instance_dict_shared(instance)
    attributes = vars(instance)
    assert _cpython.is_instance_dict_shared(instance) and attributes == {"size": 1}
