"""Every use of CPython's implementation details and of private attributes in its library.

`tests/unit/test_cpython.py` checks each assumption, so a Python release that breaks one fails
there first. The exceptions are private classes that another module subclasses, hooks or adapts,
such as `pickle._Unpickler`. The tests of that module cover them.
"""

import _abc  # type: ignore[import-not-found]
import _random
import _signal  # type: ignore[import-not-found]
import copyreg
import gc
import os
import sys
import threading
import warnings
import weakref
from _thread import _make_thread_handle  # type: ignore[attr-defined]
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import InitVar
from functools import cache, partial
from itertools import batched, compress, repeat
from operator import call, setitem
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    LazyImportType,
    SimpleNamespace,
)
from typing import Any, ClassVar
lazy import concurrent.futures.thread
lazy import ctypes
lazy import logging
lazy import random

lazy import numpy as np

from nbcheckpoint.errors import UnsupportedObjectError

type SignalHandler = Callable[[int, FrameType | None], object] | int | None
type CacheEntry = tuple[tuple[Any, ...], dict[str, Any], Any]  # arguments, keywords and result

# These are aliases, because a wrapper would add a frame, a reference and a call for each item.
get_frame = sys._getframe
_get_reference_count = sys.getrefcount
_get_referents = gc.get_referents
_is_immortal = sys._is_immortal

# The wrappers in `signal` try to convert each handler to an enum, which costs more than a step's
# cache hit.
get_signal_handler: Callable[[int], SignalHandler] = _signal.getsignal
set_signal_handler: Callable[[int, SignalHandler], SignalHandler] = _signal.signal

_IMMUTABLE_TYPE_FLAG = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_HEAP_TYPE_FLAG = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_MERSENNE_TWISTER_BYTES = 624 * 4 + 4  # the key and the position
_PROMOTION_THRESHOLD = 50_000  # new objects, or their items
_MAX_PROMOTION_COUNT = 32  # between two full collections

_MAX_NEWER_OBJECTS = 200  # that other threads may create between an instruction and its event

_CODE_DESCRIPTOR = vars(FunctionType)["__code__"]
# Returns the code that a function runs, whatever `override_code_attribute` makes it report.
get_running_code: Callable[[FunctionType], CodeType] = _CODE_DESCRIPTOR.__get__

_WORD_BYTES = 8
_HEADER_WORDS = 2  # of each object

_code_overrides: list[property] = []
_method_override_count = 0
_environment_cache: tuple[dict[Any, Any], dict[str, str]] = ({}, {})


# Reference counts


def count_item_references(items: Iterable[object]) -> list[int]:
    """Return the reference count of each of `items`.

    No item passes through a Python frame, which may either own or borrow its reference.
    """
    return list(map(_get_reference_count, items))


# What `count_item_references` returns for an item that only its container refers to.
[UNSHARED_ITEM_REFERENCE_COUNT] = count_item_references([object()])


def is_instance_dict_shared(obj: object) -> bool:
    """Return whether anything but `obj` refers to its `__dict__`."""
    return _get_reference_count(obj.__dict__) > _UNSHARED_DICT_REFERENCE_COUNT


_UNSHARED_DICT_REFERENCE_COUNT = (lambda obj: _get_reference_count(obj.__dict__))(SimpleNamespace())


def _count_viewed_dict_references(view: object) -> int:
    return _get_reference_count(get_viewed_dict(view))


def is_viewed_dict_shared(view: object) -> bool:
    """Return whether anything but `view` refers to its dict. The caller's variables count too."""
    return _count_viewed_dict_references(view) > _count_viewed_dict_references({}.keys())


# Objects that only the garbage collector can reach


def get_viewed_dict(view: object) -> dict[Any, Any]:
    """Return the dict behind `view`, which is a result of `keys`, `values` or `items`."""
    viewed_dict: dict[Any, Any] = _get_referents(view)[0]
    return viewed_dict


def list_viewed_mappings(views: Iterable[object]) -> list[Any]:
    """Return the mapping behind each of `views`, which are dict views or mapping proxies."""
    return _get_referents(*views)


def get_iterated_dict(iterator: object) -> dict[Any, Any] | frozendict[Any, Any] | None:
    """Return the dict that `iterator` iterates over, or None if `iterator` is exhausted."""
    referents = _get_referents(iterator)
    return next((obj for obj in referents if isinstance(obj, dict | frozendict)), None)


def get_repeated_item(iterator: object) -> Any:
    """Return the item that the `itertools.repeat` `iterator` yields, even if it is exhausted."""
    return _get_referents(iterator)[1]


def get_cycle_state(iterator: object) -> tuple[Iterator[Any] | None, list[Any]]:
    """Return the source of the `itertools.cycle` `iterator`, and the items taken from it so far.

    The source is None once it is exhausted.
    """
    _cls, *source, saved_items = _get_referents(iterator)
    return (source[0] if source else None), saved_items


def has_pending_rows(cursor: object) -> bool:
    """Return whether the `sqlite3` `cursor` has an active statement, with rows left to fetch."""
    return any(type(obj).__name__ == "Statement" for obj in _get_referents(cursor))


def get_lru_cache_contents(function: Any) -> list[Any]:
    """Return the cached keys and results of `function`, which `lru_cache` has wrapped.

    The last item is the dict that indexes them.
    """
    if not function.cache_info().currsize:
        return []
    attributes = vars(function)
    return [
        obj
        for obj in _get_referents(function)
        if obj is not attributes
        and obj is not function.__wrapped__
        and not isinstance(obj, type)
        and type(obj) is not object  # the marker between positional and keyword arguments
    ]


@cache
def _get_keyword_marker() -> object:
    """Return the object that separates positional from keyword arguments in an `lru_cache` key."""
    function: Any = cache(dict)
    function(name=None)
    [(marker, _, _)] = get_lru_cache_contents(function)[-1]
    return marker


def list_lru_cache_entries(function: Any) -> list[CacheEntry]:
    """Return each call in the cache of the `lru_cache` wrapper `function`, oldest first."""
    parameters = function.cache_parameters()
    contents = _get_referents(function)
    pairs: Iterable[tuple[Any, Any]]
    if parameters["maxsize"] is None:
        pairs = next((obj.copy().items() for obj in contents if type(obj) is dict), ())
    else:  # Each entry is listed as its key, its result and the type of its link.
        end = 1 + 3 * function.cache_info().currsize
        pairs = zip(contents[1:end:3], contents[2:end:3], strict=False)
    entries: list[CacheEntry] = []
    marker_identity = id(_get_keyword_marker())
    for key, result in pairs:
        items = key if type(key) is tuple else (key,)
        if object not in map(type, items) and not parameters["typed"]:
            entries.append((items, {}, result))
            continue
        marker_index = [*map(id, items), marker_identity].index(marker_identity)
        if parameters["typed"]:  # The key ends with the type of each argument.
            if marker_index == len(items):
                marker_index = end = len(items) // 2
            else:
                end = marker_index + 1 + (len(items) - 2 * marker_index - 1) // 3 * 2
            items = items[:end]
        keywords = dict(batched(items[marker_index + 1 :], 2, strict=True))
        entries.append((items[:marker_index], keywords, result))
    return entries


@contextmanager
def replace_result(function: FunctionType, result: Any) -> Iterator[Callable[[Any], None]]:
    """Make each call of `function` within the block return `result`, without running its code.

    Yield a function that sets another result.
    """
    code, defaults = get_running_code(function), function.__kwdefaults__
    stub = get_running_code(lambda *_arguments, _result=None, **_keywords: _result)  # type: ignore[arg-type]
    try:
        function.__kwdefaults__ = stub_defaults = {"_result": result}
        function.__code__ = stub.replace(co_freevars=code.co_freevars)
        yield lambda result: stub_defaults.update(_result=result)
    finally:
        function.__code__, function.__kwdefaults__ = code, defaults


def mark_thread_finished(thread: Any) -> None:
    """Put the `Thread` `thread`, which was never started, into the state after its `join`."""
    thread._os_thread_handle = _make_thread_handle(threading.get_ident())
    thread._os_thread_handle._set_done()
    thread._started.set()


def list_field_values(owners: Iterable[object]) -> list[Any]:
    """Return the values in `owners`: namespaces of modules and classes, or objects with slots.

    This is several times as fast as comparing dicts. The result may also have keys and types.
    """
    return _get_referents(*owners)


def get_wrapped_objects(wrapper: object) -> list[Any]:
    """Return the objects that `wrapper` refers to, directly or through a bound method.

    For example, a `csv` writer exposes no file, but holds the file's `write` method.
    """
    return [getattr(obj, "__self__", obj) for obj in _get_referents(wrapper)]


def list_native_fields(obj: object) -> list[Any]:
    """Return the objects that the native `obj` holds, including those that no attribute exposes.

    These include the function of a `numpy.frompyfunc` result, and the cached value of a type alias.
    """
    return _get_referents(obj)


def get_cached_annotations(function: FunctionType) -> dict[str, Any] | None:
    """Return the evaluated or assigned annotations of `function`, or None if there are none."""
    if function.__annotate__ is None:
        return function.__annotations__ or None
    # No attribute exposes the cache. It is the only referent that is none of these other dicts.
    builtins = function.__builtins__  # type: ignore[attr-defined, unused-ignore]
    other_dicts = function.__globals__, builtins, vars(function), function.__kwdefaults__
    for referent in _get_referents(function):
        if isinstance(referent, dict) and not any(referent is other for other in other_dicts):
            return referent
    return None


def get_evaluated_attributes(obj: object, evaluators: Mapping[str, FunctionType]) -> dict[str, Any]:
    """Return the lazy attributes that the type alias or type parameter `obj` has evaluated.

    Args:
        evaluators: The function that computes each lazy attribute, by the attribute's name.
    """
    referents = _get_referents(obj)
    attributes = {}
    for name, evaluator in evaluators.items():
        # The collector visits the cache after an alias's evaluator and before a parameter's.
        index = next(index for index, referent in enumerate(referents) if referent is evaluator)
        if name == "value":
            values = referents[index + 1 : index + 2]
        else:
            is_other_field = referents[index - 1] in evaluators.values() or index < 3
            values = [] if is_other_field else [referents[index - 1]]
        if values:
            attributes[name] = values[0]
    return attributes


def parse_lazy_import(proxy: object) -> tuple[str, tuple[str, ...], bool]:
    """Return the module and attributes of a `lazy import` proxy, and whether it is a `from` import.

    A proxy has no public attributes, and its `repr` is ambiguous. It refers either to a parent
    proxy and an attribute name, or to a module name and, for `from`, the tuple of imported names.
    """
    referents = {type(obj): obj for obj in _get_referents(proxy)}
    if LazyImportType not in referents:
        return referents[str], (), bool(referents.get(tuple))
    module, attributes, is_from_import = parse_lazy_import(referents[LazyImportType])
    return module, (*attributes, referents[str]), is_from_import


_promotion_count = 0  # since the last full collection
_full_collection_count = 0  # at the last promotion


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the cyclic collector, which creating many containers would trigger repeatedly."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            promote_new_objects(gc.get_count()[0])
            gc.enable()


def promote_new_objects(item_count: int) -> None:
    """Move new objects to the oldest generation, if a collection would visit `item_count` items.

    A promotion also moves the user's garbage, and resets the counts that trigger collections. Their
    number is limited, since a loop with one in each iteration would never free a reference cycle.
    """
    global _promotion_count, _full_collection_count
    if item_count <= _PROMOTION_THRESHOLD:
        return
    if (collection_count := gc.get_stats()[-1]["collections"]) != _full_collection_count:
        _promotion_count, _full_collection_count = 0, collection_count
    if _promotion_count < _MAX_PROMOTION_COUNT and not gc.get_freeze_count():
        _promotion_count += 1
        gc.freeze()
        gc.unfreeze()


# The code of functions


def find_new_function(code: CodeType) -> FunctionType | None:
    """Return the function with `code` that the calling thread has just created.

    Only the interpreter's stack refers to it, but it is among the collector's newest objects.
    """
    for generation in (0, 1):
        for obj in gc.get_objects(generation)[:-_MAX_NEWER_OBJECTS:-1]:
            if type(obj) is FunctionType and get_running_code(obj) is code:
                return obj
    return None


def get_function_version(function: FunctionType) -> int:
    """Return the number by which specialized calls recognize `function` and its current code."""
    version: int = ctypes.pythonapi._PyFunction_GetVersionForCurrentState(
        ctypes.py_object(function)
    )
    return version


def restore_function_code(function: FunctionType, code: CodeType, version: int) -> None:
    """Give `function` the `code` again that it had with `version`.

    An assignment alone discards the version for good, which makes each later call slower.
    """
    function.__code__ = code
    ctypes.pythonapi._PyFunction_SetVersion(ctypes.py_object(function), ctypes.c_uint32(version))


@contextmanager
def override_code_attribute(get_code: Callable[[FunctionType], CodeType]) -> Iterator[None]:
    """Make `function.__code__` return `get_code(function)` within the block, for all functions.

    Calls and assignments are not affected. Blocks may overlap if they pass the same `get_code`.
    """
    attributes = list_viewed_mappings([vars(FunctionType)])[0]
    descriptor = property(get_code, _CODE_DESCRIPTOR.__set__)
    _code_overrides.append(descriptor)
    try:
        attributes["__code__"] = descriptor
        sys._clear_internal_caches()
        yield
    finally:
        _code_overrides.remove(descriptor)
        attributes["__code__"] = _code_overrides[-1] if _code_overrides else _CODE_DESCRIPTOR
        sys._clear_internal_caches()  # The cache of type attributes borrows its references.


@contextmanager
def override_class_methods(descriptors: Mapping[tuple[type, str], Any]) -> Iterator[None]:
    """Put `descriptors`, by immutable class and name, in place of class methods within the block.

    Each descriptor has the original as `__wrapped__`. Blocks may overlap if they pass the same
    `descriptors`. The interpreter never specializes the lookup of a built-in class method.
    """
    global _method_override_count

    def update_classes() -> None:
        for (cls, name), descriptor in descriptors.items():
            attributes = list_viewed_mappings([vars(cls)])[0]
            attributes[name] = descriptor if _method_override_count else descriptor.__wrapped__
        sys._clear_internal_caches()

    _method_override_count += 1
    try:
        update_classes()
        yield
    finally:
        _method_override_count -= 1
        update_classes()


# The layout of classes


def is_mutable_heap_type(cls: type) -> bool:
    """Return whether `cls` has the flags of a Python class, as few extension types do."""
    return cls.__flags__ & (_HEAP_TYPE_FLAG | _IMMUTABLE_TYPE_FLAG) == _HEAP_TYPE_FLAG


def is_python_class(cls: type) -> bool:
    """Return whether a `class` statement created `cls`, so that it adds no native fields."""
    namespace = vars(cls)
    if not is_mutable_heap_type(cls) or type(namespace.get("__new__")) is BuiltinFunctionType:
        return False
    if "__dict__" in namespace or "__slots__" in namespace or "__weakref__" in namespace:
        return True
    return cls.__base__ is not None and has_same_instance_size(cls, cls.__base__)


def has_same_instance_size(cls: type, base: type) -> bool:
    """Return whether `cls` adds no native field to its base class `base`."""
    return cls.__basicsize__ == base.__basicsize__


def has_instance_dict(cls: type) -> bool:
    """Return whether instances of `cls` have a `__dict__`."""
    return bool(cls.__dictoffset__)


def get_slot_names(cls: type) -> list[str]:
    """Return the mangled names of the slots of `cls` and its bases."""
    return copyreg._slotnames(cls) or []  # type: ignore[attr-defined]


def get_enum_member_map(cls: type) -> dict[str, Any]:
    """Return the members of the enum `cls` by name, or an empty dict while it is being created."""
    return getattr(cls, "_member_map_", {})


def list_registered_classes(abstract_class: type) -> list[type]:
    """Return the live classes that were passed to `abstract_class.register`."""
    return [cls for reference in _abc._get_dump(abstract_class)[0] if (cls := reference())]


def list_active_patches() -> list[Any]:
    """Return the patchers of `unittest.mock` on which `start` but not `stop` has been called."""
    mock = sys.modules.get("unittest.mock")
    return list(getattr(getattr(mock, "_patch", None), "_active_patches", ()))


class _PatcherRegistry:
    """The patchers of `unittest.mock`, which itself lists none that a `with` block has entered."""

    def __init__(self) -> None:
        self._references: list[weakref.ref[Any]] = []
        self._other_reference_count = -1  # to their class, apart from those of its instances

    def list_instances(self, cls: type) -> list[Any]:
        """Return the instances of `cls`. The heap is searched only if there may be a new one."""
        patchers = [patcher for reference in self._references if (patcher := reference())]
        if _get_reference_count(cls) - len(patchers) != self._other_reference_count:
            patchers = [obj for obj in gc.get_referrers(cls) if type(obj) is cls]
            self._references = list(map(weakref.ref, patchers))
            self._other_reference_count = _get_reference_count(cls) - len(patchers)
        return patchers


_patchers = _PatcherRegistry()


def list_applied_patches() -> list[tuple[Any, str]]:
    """Return the object and the name of each attribute that `unittest.mock` is replacing."""
    cls = getattr(sys.modules.get("unittest.mock"), "_patch", None)
    patchers = _patchers.list_instances(cls) if cls else []
    states = [vars(patcher).copy() for patcher in patchers]  # Another thread may be stopping one.
    return [
        (state["target"], state["attribute"])
        for state in states
        if state.get("is_started") and "target" in state
    ]


def get_warning_log() -> list[Any] | None:
    """Return the list of the innermost `catch_warnings(record=True)` block, if there is one."""
    module: Any = warnings
    log: list[Any] | None = getattr(module._showwarnmsg_impl, "__self__", None)
    return log if type(log) is list else module._get_context().log


def get_warning_filters() -> list[Any]:
    """Return the warnings filters of the current context."""
    return list(warnings._get_filters())  # type: ignore[attr-defined]


def get_field_marker(field: Any) -> object:
    """Return `InitVar` or `ClassVar` if the dataclass `field` is annotated as one, else None."""
    return {"_FIELD_INITVAR": InitVar, "_FIELD_CLASSVAR": ClassVar}.get(field._field_type.name)


# Threads, executors and futures


def get_thread_frames() -> dict[int, FrameType]:
    """Return the innermost frame of each thread, by thread identifier."""
    return sys._current_frames()


def get_thread_target(thread: object) -> Callable[..., Any] | None:
    """Return the `target` that `thread` was created with, or None if it has none."""
    return getattr(thread, "_target", None)


def are_thread_pools_closed() -> bool:
    """Return whether Python is exiting, so that no `ThreadPoolExecutor` accepts a task."""
    return concurrent.futures.thread._shutdown


def is_executor_shut_down(executor: object) -> bool:
    """Return whether `shutdown` has been called on the thread or process pool `executor`."""
    return bool(
        getattr(executor, "_shutdown", False) or getattr(executor, "_shutdown_thread", False)
    )


def is_process_pool_closed(pool: Any) -> bool:
    """Return whether the `multiprocessing` `pool` has been closed or terminated."""
    return bool(pool._state != "RUN")


def get_semaphore_value(semaphore: Any) -> int:
    """Return the counter of the `threading`, `asyncio` or `multiprocessing` `semaphore`."""
    if not (native := getattr(semaphore, "_semlock", None)):
        return int(semaphore._value)
    # macOS reports only whether the counter is zero.
    return int(not native._is_zero() if sys.platform == "darwin" else native._get_value())


def list_finalizers() -> list[Any]:
    """Return the `weakref.finalize` objects that are alive."""
    return list(weakref.finalize._registry)  # type: ignore[attr-defined]


def get_future_state(future: Any) -> tuple[str, Any, BaseException | None]:
    """Return the state name, the result and the exception of the `concurrent.futures` `future`."""
    return future._state, future._result, future._exception


def set_future_state(future: Any, state: str, result: Any, error: BaseException | None) -> None:
    """Give the new `future` the `state`, `result` and `error` from `get_future_state`."""
    future._state = state
    future._result = result
    future._exception = error


# Paths


def get_path_info_path(info: Any) -> str:
    """Return the path that `info`, which is the `info` attribute of a `Path`, describes."""
    path: str = info._path
    return path


# Process-wide state


def get_environment_snapshot() -> dict[str, str]:
    """Return `os.environ` as a dict, which the caller must not modify.

    The result is the same object until a variable changes, which avoids decoding them again.
    """
    global _environment_cache
    encoded = getattr(os.environ, "_data", os.environ)  # A test may have replaced it by a dict.
    if encoded != _environment_cache[0]:
        _environment_cache = (dict(encoded), dict(os.environ))
    return _environment_cache[1]


def get_logging_handlers() -> list[logging.Handler]:
    """Return every live logging handler, including those that are attached to no logger."""
    handlers = (reference() for reference in logging._handlerList)  # type: ignore[attr-defined]
    return [handler for handler in handlers if handler is not None]


def read_python_rng_memory() -> tuple[bytes, float | None]:
    """Return the raw state of the global generator of `random`, and the spare value of `gauss`."""
    generator: Any = random._inst
    header_size = object.__basicsize__
    state_size = _random.Random.__basicsize__ - header_size
    return ctypes.string_at(id(generator) + header_size, state_size), generator.gauss_next


def read_numpy_rng_memory(bit_generator: Any) -> bytes:
    """Return the raw state of `bit_generator`, which must be a `numpy.random.MT19937`."""
    return ctypes.string_at(bit_generator.ctypes.state_address, _MERSENNE_TWISTER_BYTES)


# Audit hooks

_AUDIT_PROBE_EVENT = "nbcheckpoint.probe"
_INTERPRETER_WORDS = 1 << 13  # at the start of `PyInterpreterState`, which is three times as long


class RemovableAuditHook:
    """An audit hook that costs nothing between `remove` and the next `install`.

    While the interpreter has a list of hooks, even an empty one, each `id` call raises an event,
    which slows `copy.deepcopy` by half. No API deletes that list. The caller must hold a lock.
    """

    def __init__(self, hook: Callable[[str, tuple[Any, ...]], None]) -> None:
        self._hook = hook
        self._is_installed = False

    def install(self) -> None:
        """Add the hook, unless it is installed."""
        if not self._is_installed:
            sys.addaudithook(self._hook)
            self._is_installed = True

    def remove(self) -> None:
        """Remove the hook, unless the interpreter has another one or an unknown layout."""
        if not (self._is_installed and HAS_KNOWN_LAYOUTS and (address := _locate_audit_hooks())):
            return
        hooks = ctypes.py_object[list[object]].from_address(address).value
        if all(hook is self._hook for hook in hooks):
            self._is_installed = False  # First, so that an interrupt cannot lose later events.
            _replace_words(address, [id(hooks)], [0])
            _release_references([id(hooks)])


@cache
def _locate_audit_hooks() -> int | None:
    """Return the address of the interpreter's pointer to its list of audit hooks, if it is found.

    The collector does not report that list, but does report the iterator that calls the hooks.
    """
    hook_lists = []

    def find_hook_list(event: str, _arguments: object) -> None:
        if event == _AUDIT_PROBE_EVENT:
            iterator_type: type = type(iter([]))
            iterators = (obj for obj in gc.get_objects(0) if type(obj) is iterator_type)
            for items in _get_referents(*iterators):
                if type(items) is list and items and items[-1] is find_hook_list:
                    hook_lists.append(items)

    sys.addaudithook(find_hook_list)
    with pause_garbage_collection():
        sys.audit(_AUDIT_PROBE_EVENT)
    if not hook_lists:
        return None
    hook_lists[0].remove(find_hook_list)
    get_interpreter = ctypes.PYFUNCTYPE(ctypes.c_void_p)(
        ("PyInterpreterState_Get", ctypes.pythonapi)
    )
    address: int = get_interpreter()
    words = _read_words(address, _INTERPRETER_WORDS)
    if words.count(id(hook_lists[0])) != 1:
        return None
    return address + words.index(id(hook_lists[0])) * _WORD_BYTES


# The items of a list, as addresses
#
# These need `HAS_KNOWN_LAYOUTS`, and a list that no other thread changes.

_TYPE_OFFSET = 8  # of `ob_type` in any object
_ITEMS_OFFSET = 24  # of `ob_item` in a list


def view_item_addresses(items: Sequence[Any]) -> Any:
    """Return an array on the item pointers of the nonempty list `items`, until it is changed."""
    return _view_items(items, "i8")


def read_type_addresses(items: Sequence[Any], start: int, stop: int) -> Any:
    """Return an array with the address of the type of each of `items[start:stop]`."""
    return _read_header_words(view_item_addresses(items)[start:stop], _TYPE_OFFSET)


def read_reference_words(items: Sequence[Any]) -> Any:
    """Return an array with a value for each of `items` that changes with its reference count."""
    return _read_header_words(view_item_addresses(items), 0)


def take_items(items: Sequence[Any], indexes: Any) -> list[Any]:
    """Return the items of the list `items` at the array `indexes`, without touching the others."""
    selected: list[Any] = _view_items(items, "O").take(indexes).tolist()
    return selected


def _read_header_words(addresses: Any, offset: int) -> Any:
    """Return the word at `offset` bytes in each of the live objects at `addresses`."""
    start = int(addresses.min())
    word_indexes = (addresses - start) >> 3
    # No variable may have this array, since a debugger that prints it would read unmapped memory.
    return _view_memory(start + offset, int(word_indexes.max()) + 1, "i8").take(word_indexes)


def _view_items(items: Sequence[Any], type_code: str) -> Any:
    if type(items) is not list or not items:
        raise ValueError(f"items must be a nonempty list, got a {type(items).__name__}")
    [address] = _read_words(id(items) + _ITEMS_OFFSET, 1)
    return _view_memory(address, len(items), type_code, owner=items)


def _view_memory(address: int, length: int, type_code: str, owner: object = None) -> Any:
    """Return a read-only array of `length` items at `address`, which keeps `owner` alive."""
    interface = {
        "version": 3,
        "data": (address, True),
        "shape": (length,),
        "typestr": np.dtype(type_code).str,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


# The hash tables of sets
#
# These need `HAS_KNOWN_LAYOUTS`. A slot is a pointer and a hash. A deleted one has the hash -1.

# The words after the header: used and deleted slots, used slots, mask, table, hash and finger.
# The built-in table of a small set follows them.
_SET_WORD_COUNT = 6
_FILL_WORD, _MASK_WORD, _TABLE_WORD, _FINGER_WORD = 0, 2, 3, 5
_SET_HEADER_BYTES = _SET_WORD_COUNT * _WORD_BYTES
_SLOT_BYTES = 2 * _WORD_BYTES
DELETED_SLOT_HASH = -1


class SetTables:
    """A copy of the hash tables of `sets`, which must be distinct sets or frozensets.

    Attributes:
        slots: An array with a row for each slot of each table.
        slot_counts: An array with the length of each table.
        fingers: An array with the slot at which `pop` starts in each table.

    Raises:
        UnsupportedObjectError: Another thread is changing one of `sets`.
    """

    def __init__(self, sets: Sequence[Any]) -> None:
        identities = list(map(id, sets))
        if len(set(identities)) != len(sets) or not {set, frozenset}.issuperset(map(type, sets)):
            raise ValueError("sets must be distinct instances of set or frozenset")
        self._sets = sets  # This keeps the addresses valid.
        self._addresses = np.array(identities, np.int64) + _HEADER_WORDS * _WORD_BYTES
        self._header_views = _view_spans(self._addresses, _SET_HEADER_BYTES)
        self._headers = b"".join(self._header_views)
        self._words = np.frombuffer(self._headers, np.int64).reshape(-1, _SET_WORD_COUNT)
        self.slot_counts = self._words[:, _MASK_WORD] + 1
        self.fingers = self._words[:, _FINGER_WORD]
        table_views = _view_spans(self._words[:, _TABLE_WORD], self.slot_counts * _SLOT_BYTES)
        self._read_tables = partial(b"".join, table_views)
        if not (copies := list(self._iterate_tables())):
            raise UnsupportedObjectError("another thread is changing a set")
        self._tables = copies[0]
        self.slots = np.frombuffer(self._tables, np.int64).reshape(-1, 2)

    def replace_slots(self, slots: Any, slot_counts: Any, fingers: Any) -> None:
        """Give the sets other tables, as one atomic operation, unless one of them has changed.

        Each table in `slots` must have the pointer of each member once, and NULL in deleted slots.
        """
        api = ctypes.pythonapi
        allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("PyMem_Malloc", api))
        free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyMem_Free", api))
        dummy_address = ctypes.c_void_p.in_dll(api, "_PySet_Dummy").value
        slots[slots[:, 1] == DELETED_SLOT_HASH, 0] = dummy_address
        offsets = slot_counts.cumsum() - slot_counts
        words = self._words.copy()
        words[:, _FILL_WORD] = np.add.reduceat(slots[:, 0] != 0, offsets, dtype=np.int64)
        words[:, _MASK_WORD], words[:, _FINGER_WORD] = slot_counts - 1, fingers
        sizes = slot_counts * _SLOT_BYTES
        is_resized = slot_counts != self.slot_counts
        unused_addresses = list(map(allocate, sizes[is_resized].tolist()))
        if None in unused_addresses:
            raise MemoryError
        words[is_resized, _TABLE_WORD] = unused_addresses
        header_sizes = np.full(len(words), _SET_HEADER_BYTES)
        targets = [*_view_spans(words[:, _TABLE_WORD], sizes), *self._header_views]
        sources = [*_split_buffer(slots, sizes), *_split_buffer(words, header_sizes)]
        write: Callable[..., None] = setitem
        writes = map(write, targets, repeat(slice(None)), sources)
        is_unchanged = map(self._tables.__eq__, self._iterate_tables())
        if list(map(list, compress([writes], is_unchanged))):
            old_addresses = self._words[:, _TABLE_WORD]
            is_allocated = old_addresses != self._addresses + _SET_HEADER_BYTES
            unused_addresses = old_addresses[is_resized & is_allocated].tolist()
        for address in unused_addresses:
            free(address)

    def _iterate_tables(self) -> Iterator[bytes]:
        """Return an iterator over one copy of the live tables, or none if a header has changed.

        It runs no bytecode between the comparison and the copy, and so keeps the GIL.
        """
        is_unchanged = map(self._headers.__eq__, map(b"".join, [self._header_views]))
        return map(call, compress([self._read_tables], is_unchanged))


def _view_spans(addresses: Any, sizes: Any) -> list[memoryview]:
    """Return a writeable view of `sizes` bytes at each of the array `addresses`."""
    return _slice_buffer((ctypes.c_char * sys.maxsize).from_address(0), addresses, sizes)


def _split_buffer(buffer: Any, sizes: Any) -> list[memoryview]:
    return _slice_buffer(buffer, sizes.cumsum() - sizes, sizes)


def _slice_buffer(buffer: Any, offsets: Any, sizes: Any) -> list[memoryview]:
    spans = map(slice, offsets.tolist(), (offsets + sizes).tolist(), strict=True)
    return list(map(memoryview(buffer).cast("B").__getitem__, spans))


# The fields of native iterators and generators, which no API exposes
#
# A pointer that is read is never dereferenced: it is looked up among the objects that the collector
# reports. An unexpected layout therefore raises an error, and a write starts with such a read.

# A number or NULL as an `int`, a reference as a tuple of one object, or a C array as a list.
type NativeField = int | tuple[Any] | list[int]

HAS_KNOWN_LAYOUTS = (
    sys.version_info[:2] == (3, 15)
    and object.__basicsize__ == 16  # 64 bits, and not free-threaded
    and sys.byteorder == "little"
)
_TEE_BUFFER_TYPE = "itertools._tee_dataobject"
# One letter for each word after the header. O is a reference or NULL, T a tuple of iterators that
# may contain NULL, n a number, i a 32-bit number, A an array of numbers, B a pointer to a group
# that may have been freed, and - a word that belongs to the process.
NATIVE_LAYOUTS = {
    "itertools.accumulate": "OOOO-",
    "itertools.batched": "Onn",
    "itertools.chain": "OO",
    "itertools.combinations": "OAOnn",
    "itertools.combinations_with_replacement": "OAOnn",
    "itertools.compress": "OO",
    "itertools.count": "nOO",
    "itertools.cycle": "OOn",
    "itertools.dropwhile": "OOn",
    "itertools.filterfalse": "OO",
    "itertools.groupby": "OOOOOB-",
    "itertools._grouper": "OO",
    "itertools.islice": "Onnnn",
    "itertools.pairwise": "OOO",
    "itertools.permutations": "OAAOnn",
    "itertools.product": "OAOn",
    "itertools.repeat": "On",
    "itertools.starmap": "OO",
    "itertools.takewhile": "OOn",
    "itertools.zip_longest": "nnTOO",
    "itertools._tee": "Oi--",
    _TEE_BUFFER_TYPE: "OnO" + "O" * 57,
    "_csv.reader": "O-------n",
    "builtins.enumerate": "nOOO-",
    "builtins.range_iterator": "nnn",
    **{
        f"builtins.{prefix}iterator": "nO"
        for prefix in ("list_", "list_reverse", "tuple_", "str_", "str_ascii_", "bytes_")
    },
}

# Indexes among the words of a generator, which end with its variables and its value stack.
_EXCEPTION_WORD = 5
_STATUS_WORD = 8
_FUNCTION_WORD = 11
_INSTRUCTION_WORD = 16
_STACK_POINTER_WORD = 17
_VARIABLES_WORD = 19
_FRAME_STATE_SHIFT = 24  # bits
_LAST_SUSPENDED_STATE = 2  # FRAME_SUSPENDED_YIELD_FROM
_UNCOUNTED_TAG = 1  # marks a reference in a frame that is NULL, borrowed or immortal
_INTEGER_TAG = 3

# Indexes among the words of a `TextIOWrapper`.
_NEWLINE_WORD = 8
_DECODED_TEXT_WORD = 15


def get_layout_key(cls: type) -> str:
    """Return the key that `cls` has, or would have, in `NATIVE_LAYOUTS`."""
    return f"{cls.__module__}.{cls.__name__}"


def read_iterator_fields(iterator: object) -> list[NativeField]:
    """Return the state of `iterator`, whose type is in `NATIVE_LAYOUTS`."""
    layout, words = _read_layout(iterator)
    referents = _index_referents(iterator)
    array_lengths = _list_array_lengths(iterator, words, referents)
    fields: list[NativeField] = []
    for kind, word in zip(layout, words, strict=True):
        match kind:
            case "O":
                fields.append(_resolve_pointer(word, referents))
            case "T":
                fields.append((_copy_sparse_tuple(referents[word]),))
                fields[1] = fields[1] and fields[0]  # The number of active iterators.
            case "B":
                holders = gc.get_referrers(iterator) if word else []
                groups = (obj for obj in holders if type(obj).__name__ == "_grouper")
                fields.append(next(((group,) for group in groups if id(group) == word), 0))
            case "A":
                fields.append(_read_words(word, array_lengths.pop(0)))
            case _:
                fields.append({"n": word, "i": word & 0xFFFFFFFF}.get(kind, 0))
    return fields


def write_iterator_fields(iterator: object, fields: list[NativeField]) -> None:
    """Give `iterator` the `fields` that `read_iterator_fields` returned for one of its type."""
    address = id(iterator) + _HEADER_WORDS * _WORD_BYTES
    old_words = _read_words(address, len(NATIVE_LAYOUTS[get_layout_key(type(iterator))]))
    layout, words = _read_layout(iterator)
    old_fields = read_iterator_fields(iterator)
    if _measure_arrays(old_fields) != _measure_arrays(fields):
        raise UnsupportedObjectError(f"this {type(iterator).__name__} has other dimensions")
    released = [word for kind, word in zip(layout, words, strict=True) if kind in "OT" and word]
    for index, (kind, field) in enumerate(zip(layout, fields, strict=True)):
        if isinstance(field, list):
            _replace_words(words[index], _read_words(words[index], len(field)), field)
        elif isinstance(field, tuple) and kind == "B":
            words[index] = id(field[0])
        elif isinstance(field, tuple):
            words[index] = _add_reference((*field[0],) if kind == "T" else field[0])
        elif kind != "-":
            words[index] = field
    _replace_words(address, old_words, words)
    _release_references(released)


def get_generator_function(generator: Any) -> FunctionType:
    """Return the function that created the unfinished `generator`."""
    pointer = _read_words(id(generator), _VARIABLES_WORD)[_FUNCTION_WORD] & ~_UNCOUNTED_TAG
    function = _index_referents(generator).get(pointer)
    if type(function) is not FunctionType or function.__code__ is not generator.gi_code:
        raise UnsupportedObjectError("the function of a generator has been replaced")
    return function


def read_generator_fields(generator: Any) -> list[NativeField]:
    """Return the position, the variables and the value stack of the unfinished `generator`."""
    words = _read_generator_words(generator)
    referents = _index_referents(generator)
    frame_state = words[_STATUS_WORD] >> _FRAME_STATE_SHIFT & 0xFF
    offset = words[_INSTRUCTION_WORD] - id(generator.gi_code)
    slots = [
        word
        if word == _UNCOUNTED_TAG or word & _INTEGER_TAG == _INTEGER_TAG
        else _resolve_pointer(word & ~_UNCOUNTED_TAG, referents)
        for word in words[_VARIABLES_WORD:]
    ]
    exception = _resolve_pointer(words[_EXCEPTION_WORD], referents)
    return [(_get_code_signature(generator.gi_code),), frame_state, offset, exception, *slots]


def write_generator_fields(generator: Any, fields: list[Any]) -> None:
    """Give the unfinished `generator` the `fields` of one with the same bytecode.

    If `fields` is empty, finish `generator` without running its `finally` blocks.
    """
    words = _read_generator_words(generator)
    old_words = words[_EXCEPTION_WORD:]
    read_generator_fields(generator)
    words[_STATUS_WORD] &= ~(0xFF << _FRAME_STATE_SHIFT)  # It now counts as not started.
    released = []
    if fields:
        (signature,), frame_state, offset, exception, *slots = fields
        if signature != _get_code_signature(generator.gi_code):
            raise UnsupportedObjectError(f"the generator `{generator.__name__}` has other code now")
        references = [words[_EXCEPTION_WORD], *words[_VARIABLES_WORD:]]
        released = [word for word in references if word and not word & _UNCOUNTED_TAG]
        words[_STATUS_WORD] |= frame_state << _FRAME_STATE_SHIFT
        words[_INSTRUCTION_WORD] = id(generator.gi_code) + offset
        words[_EXCEPTION_WORD] = exception and _add_reference(exception[0])
        words[_VARIABLES_WORD:] = [
            _add_reference(slot[0]) | _is_immortal(slot[0]) if type(slot) is tuple else slot
            for slot in slots
        ]
        words[_STACK_POINTER_WORD] = id(generator) + len(words) * _WORD_BYTES
    address = id(generator) + _EXCEPTION_WORD * _WORD_BYTES
    _replace_words(address, old_words, words[_EXCEPTION_WORD:])
    _release_references(released)
    if not fields:
        generator.close()


def read_text_buffer(file: object) -> tuple[str | None, int]:
    """Return the `newline` of the text `file`, and its count of decoded but unread characters."""
    words = _read_words(id(file), _DECODED_TEXT_WORD + 2)
    referents = {0: None, **_index_referents(file)}
    text = referents[words[_DECODED_TEXT_WORD]]
    return referents[words[_NEWLINE_WORD]], len(text) - words[-1] if text else 0


def _read_layout(iterator: object) -> tuple[str, list[int]]:
    """Return the layout and the words of `iterator`. Unused words of a `tee` buffer are 0."""
    key = get_layout_key(type(iterator))
    layout = NATIVE_LAYOUTS[key]
    if type(iterator).__basicsize__ != (_HEADER_WORDS + len(layout)) * _WORD_BYTES:
        raise UnsupportedObjectError(f"the layout of {key} is unknown")
    words = _read_words(id(iterator) + _HEADER_WORDS * _WORD_BYTES, len(layout))
    if key == _TEE_BUFFER_TYPE:
        used_count = 3 + (words[1] & 0xFFFFFFFF)
        words[used_count:] = [0] * (len(words) - used_count)
    return layout, words


def _read_generator_words(generator: Any) -> list[int]:
    """Return the words of `generator` up to the top of its stack, all from the same instant."""
    code = generator.gi_code
    variable_count = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    words = _read_words(id(generator), _VARIABLES_WORD + variable_count + code.co_stacksize)
    if words[_STATUS_WORD] >> _FRAME_STATE_SHIFT & 0xFF > _LAST_SUSPENDED_STATE:
        raise UnsupportedObjectError("a generator is running")
    get_generator_function(generator)
    word_count = (words[_STACK_POINTER_WORD] - id(generator)) // _WORD_BYTES
    if not _VARIABLES_WORD + variable_count <= word_count <= len(words):
        raise UnsupportedObjectError("a generator has an unknown layout")
    return words[:word_count]


def _get_code_signature(code: CodeType) -> tuple[Any, ...]:
    """Return a value that is equal for code objects whose frames have the same layout."""
    names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    bytecode = code.co_code, code.co_exceptiontable
    return sys.version_info[:2], bytecode, code.co_stacksize, " ".join(names)


def _list_array_lengths(iterator: object, words: list[int], referents: dict[int, Any]) -> list[int]:
    match type(iterator).__name__:
        case "product":
            return [len(referents[words[0]])]
        case "permutations":
            return [len(referents[words[0]]), words[4]]
        case "combinations" | "combinations_with_replacement":
            return [words[3]]
    return []


def _measure_arrays(fields: list[NativeField]) -> list[int]:
    return [len(field) for field in fields if isinstance(field, list)]


def _copy_sparse_tuple(iterators: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return a copy of `iterators` with an empty iterator in place of each NULL."""
    referents = {0: iter(()), **_index_referents(iterators)}
    words = _read_words(id(iterators) + tuple.__basicsize__, len(iterators))
    return tuple(referents[word] for word in words)


def _index_referents(obj: object) -> dict[int, Any]:
    return {id(referent): referent for referent in _get_referents(obj)}


def _resolve_pointer(pointer: int, referents: dict[int, Any]) -> NativeField:
    if pointer and pointer not in referents:
        raise UnsupportedObjectError("an iterator has an unknown layout")
    return pointer and (referents[pointer],)


def _read_words(address: int, count: int) -> list[int]:
    if not HAS_KNOWN_LAYOUTS:
        raise UnsupportedObjectError("this build of Python has iterators of an unknown layout")
    return memoryview(ctypes.string_at(address, count * _WORD_BYTES)).cast("Q").tolist()


def _replace_words(address: int, old_words: list[int], new_words: list[int]) -> None:
    """Write `new_words` at `address` if it still has `old_words`, as one atomic operation.

    Raises:
        UnsupportedObjectError: Another thread, or a finalizer, has changed the memory.
    """
    old, new = (
        b"".join(word.to_bytes(_WORD_BYTES, "little") for word in words)
        for words in (old_words, new_words)
    )
    source, target = ((ctypes.c_char * len(data)).from_address(address) for data in (old, new))
    # These iterators run no bytecode between the comparison and the write, and so keep the GIL.
    is_unchanged = map(old.__eq__, map(bytes, [source]))
    if not list(map(setattr, compress([target], is_unchanged), ["raw"], [new], strict=False)):
        raise UnsupportedObjectError("another thread is using an iterator")


def _add_reference(obj: object) -> int:
    """Increment the reference count of `obj`, and return its address."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(obj))
    return id(obj)


def _release_references(pointers: list[int]) -> None:
    for pointer in pointers:
        ctypes.pythonapi.Py_DecRef(ctypes.c_void_p(pointer))
