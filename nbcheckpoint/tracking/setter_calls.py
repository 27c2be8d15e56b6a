"""Records what the user's calls assign in any library, at any depth, without polling the library.

The first call of each function is observed. A function whose bytecode configures shared state
stays observed, and when the user's code calls it, that state is compared before and after the
call. What a library assigns while it computes, or is imported, is therefore never recorded.
"""

import dis
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto
from inspect import CO_OPTIMIZED, CO_VARARGS
from itertools import filterfalse, islice
from types import CodeType, FrameType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from nbcheckpoint.serialization.scopes import UNBOUND, Namespace, is_library_module
from nbcheckpoint.tracking.assignment_log import FieldsCopy, assignment_log
from nbcheckpoint.tracking.call_events import (
    MODULE_LOAD_CODE,
    CallObserver,
    observe_call_ends,
    observe_calls,
    observe_first_calls,
)
from nbcheckpoint.tracking.import_draws import record_import_end, record_import_start
from nbcheckpoint.tracking.library_baselines import (
    KERNEL_PACKAGES,
    Slot,
    get_baseline,
    is_importing_library,
    is_internal_field,
    list_bound_packages,
    read_fields,
    read_slot,
    watch_imports,
)
from nbcheckpoint.tracking.package_usage import package_graph
from nbcheckpoint.tracking.shared_objects import shared_objects
from nbcheckpoint.tracking.state_writes import (
    SETTER_PATTERN,
    ConfiguredState,
    Root,
    StatePath,
    find_all_writes,
    find_configured_state,
    has_result,
    is_named_like_setter,
    may_write_state,
)

# Their state is that of the running process, or is tracked by value in another way.
_UNOBSERVED_PREFIXES = tuple(
    f"{name}."
    for name in (
        *KERNEL_PACKAGES,
        *("asyncio", "concurrent", "multiprocessing", "threading", "weakref", "_weakrefset"),
        *("importlib", "_frozen_importlib", "linecache", "os", "random", "logging", "enum"),
        *("warnings", "_py_warnings", "typing", "pandas._config", "sklearn._config"),
        *("polars.config", "numpy._core", "matplotlib._pylab_helpers", "matplotlib.pyplot"),
        *("matplotlib.style", "matplotlib.backend_bases", "matplotlib_inline", "seaborn.rcmod"),
        "torch._utils",  # It keeps each pending seed of a device together with a stack trace.
    )
)
_UNOBSERVED_SLOTS = frozenset(
    {
        Slot("matplotlib", ("rcParams",)),
        Slot("matplotlib.colors", ("_colors_full_map",)),
        Slot("joblib.parallel", ("_backend",)),  # It selects only where work runs.
    }
)
# Native functions write these dicts, so they are compared whenever the fields are read.
_NATIVE_REGISTRIES = (Slot("sqlite3", ("adapters",)), Slot("sqlite3", ("converters",)))
_TRANSPARENT_MODULES = ("contextlib", "nbcheckpoint.tracking.hooks")
_STORE_GLOBAL_OPCODE = dis.opmap["STORE_GLOBAL"]
_IMPORT_OPCODE = dis.opmap["IMPORT_NAME"]
_NESTING_TYPES = (dict, list, set, tuple, SimpleNamespace, threading.local, ContextVar)
_MAX_CALL_DEPTH = 5  # of the library's frames, from the user's call to the setter
_MAX_OWNER_COUNT = 100  # of the objects inside the state that one write names
_MAX_FIELD_COUNT = 5000
# After so many calls, polling the state of a setter is cheaper than comparing it for each call.
_MAX_USER_CALL_COUNT = 200
# Unless it is named like a setter, a function that is called this often is part of a computation.
_MAX_CALL_COUNT = 2000
# Observing this many calls costs as much as analyzing the function, outside and during an import.
_ANALYSIS_CALL_COUNT = 25
_IMPORT_ANALYSIS_CALL_COUNT = 200


@dataclass(slots=True, eq=False)
class _Candidate:
    """A function that may be a setter. Holding its `code` keeps the id of that unique.

    Attributes:
        state: What it configures. That is analyzed only if the user calls it, or it runs often.
        writes_only_self: It is a method that runs often, and writes only to its instance.
    """

    code: CodeType
    state: ConfiguredState | None = None
    writes_only_self: bool = False
    call_count: int = 0
    import_call_count: int = 0
    user_call_count: int = 0

    def analyze_code(self) -> ConfiguredState:
        """Return `state`, which is computed on first use. It omits what is named like a cache."""
        if not self.state:
            paths, is_explicit = find_configured_state(self.code)
            self.state = ConfiguredState(set(filterfalse(_is_cache_path, paths)), is_explicit)
        return self.state


class _SetterObserver:
    """Finds the setters among the functions that start, and compares their state around calls."""

    def __init__(self, exit_stack: ExitStack) -> None:
        self._exit_stack = exit_stack
        self._candidates: dict[int, _Candidate] = {}  # by the id of the code
        self._copies: dict[FrameType, list[FieldsCopy]] = {}  # for each running call

    def handle_start(self, code: CodeType, frame: FrameType) -> bool:
        """Handle a call of `code` in `frame`. Return whether later calls must be reported too."""
        candidate = self._candidates.get(id(code))
        if candidate is None:
            if not _may_be_setter(code, frame):
                return False
            candidate = self._candidates[id(code)] = _Candidate(code)
        if is_importing_library():  # It may yet create the singleton that a method writes to.
            candidate.import_call_count += 1
            is_frequent = candidate.import_call_count >= _IMPORT_ANALYSIS_CALL_COUNT
            return not is_frequent or bool(candidate.analyze_code().paths)
        candidate.call_count += 1
        if candidate.writes_only_self and not shared_objects.find_slot(frame.f_locals["self"]):
            return True
        entry_code = _find_entry_code(code, frame)
        if not entry_code and candidate.call_count % _ANALYSIS_CALL_COUNT:
            return True
        state = candidate.analyze_code()
        if not state.paths:
            return False
        is_user_call = entry_code is code or (
            entry_code and _is_nested_setter(entry_code, state, frame)
        )
        if is_user_call and (copies := list(_copy_state(state.paths, frame))):
            return self._record_user_call(candidate, frame, copies)
        if candidate.call_count >= _MAX_CALL_COUNT:
            if not (candidate.user_call_count or is_named_like_setter(code)):
                return False
            roots = {path.root for path in state.paths}
            candidate.writes_only_self = roots == {Root.RECEIVER} and code.co_varnames[0] == "self"
        return _has_shared_path(state.paths, code, frame)

    def _record_user_call(
        self, setter: _Candidate, frame: FrameType, copies: list[FieldsCopy]
    ) -> bool:
        """Arrange to compare `copies` after the call in `frame`. Return whether to observe more."""
        setter.user_call_count += 1
        if setter.user_call_count > _MAX_USER_CALL_COUNT:
            for copy in copies:
                assignment_log.add_polled_copy(copy)
            return False
        if setter.user_call_count == 1:
            self._exit_stack.callback(observe_call_ends(setter.code, self._handle_end))
        self._copies[frame] = copies
        return True

    def _handle_end(self, frame: FrameType) -> None:
        for copy in self._copies.pop(frame, ()):
            assignment_log.add_changes(copy)


class _ModuleKind(Enum):
    USER = auto()
    LIBRARY = auto()
    TRANSPARENT = auto()  # It only forwards calls.
    UNOBSERVED = auto()


def _get_module_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


class _ModuleKinds(dict[Any, _ModuleKind]):
    """The kind of each module by its name, which is determined on first use."""

    def __missing__(self, module_name: Any) -> _ModuleKind:
        if type(module_name) is not str or module_name not in sys.modules:
            return _ModuleKind.UNOBSERVED
        if module_name in _TRANSPARENT_MODULES:
            kind = _ModuleKind.TRANSPARENT
        elif f"{module_name}.".startswith(_UNOBSERVED_PREFIXES):
            kind = _ModuleKind.UNOBSERVED
        else:
            kind = _ModuleKind.LIBRARY if is_library_module(module_name) else _ModuleKind.USER
        self[module_name] = kind
        return kind


_module_kinds = _ModuleKinds()


def _is_cache_path(path: StatePath) -> bool:
    """Return whether `path` leads through an attribute that is named like a cache."""
    names = path.names[int(path.root is Root.IMPORT) : -1 if path.is_assigned else None]
    return any(is_internal_field(name) and name != "__dict__" for name in names)


def _may_be_setter(code: CodeType, frame: FrameType) -> bool:
    """Record the first call of `code` in `frame`, and return False if it cannot be a setter."""
    if not code.co_flags & CO_OPTIMIZED:
        return False
    module_name, variables = _get_module_name(frame), frame.f_globals
    if _module_kinds[module_name] is not _ModuleKind.LIBRARY:
        return False
    opcodes = code.co_code[::2]
    calling_package = _get_module_name(frame.f_back or frame).partition(".")[0]
    imported_names = code.co_names if _IMPORT_OPCODE in opcodes else ()
    package_graph.record_call(calling_package, module_name.partition(".")[0], imported_names)
    if _STORE_GLOBAL_OPCODE in opcodes:  # It may create a singleton on first use.
        named_values: Iterator[Any] = map(variables.get, code.co_names)
        classes = [value for value in named_values if issubclass(type(value), type)]
        shared_objects.record_assigning_module(module_name, classes)
        if _is_getter(variables.get(code.co_name)):
            for path in find_all_writes(code):
                if path.is_assigned and variables.get(path.names[0], UNBOUND) is None:
                    assignment_log.initializers[Slot(module_name, path.names)] = code.co_name
    return may_write_state(code)


def _has_shared_path(paths: set[StatePath], code: CodeType, frame: FrameType) -> bool:
    """Return whether some call of `code`, which runs in `frame`, may write one of `paths`."""
    variables = frame.f_globals
    for path in paths:
        if path.root is Root.RECEIVER:
            class_name = code.co_qualname.rpartition(".")[0]
            is_shared = code.co_varnames[0] == "cls" or shared_objects.has_instance(
                _get_module_name(frame), class_name
            )
        elif path.root is Root.CLOSURE:
            is_shared = _find_function_name(code, variables) is not None
        elif path.root is Root.GLOBAL and path.is_partial:
            value = variables.get(path.names[0])
            is_shared = _is_getter(value) or _can_hold_state(value)
        else:
            is_shared = True
        if is_shared:
            return True
    return False


def _is_getter(value: Any) -> bool:
    """Return whether `value` is a function that needs no argument."""
    if type(value) is not FunctionType:
        return False
    code = value.__code__
    return code.co_argcount == len(value.__defaults__ or ()) and not code.co_flags & CO_VARARGS


def _find_function_name(code: CodeType, variables: Namespace) -> str | None:
    """Return the name of the function among the globals `variables` that has `code`."""
    for name, value in variables.copy().items():
        if type(value) is FunctionType and value.__code__ is code:
            return name
    return None


def _find_entry_code(code: CodeType, frame: FrameType) -> CodeType | None:
    """Return the function through which the user's code has reached `code`, which runs in `frame`.

    That is `code` itself, or a nearby caller that has no result, is named like a setter or passes
    its own argument to one. Return None for any other call.
    """
    callers: list[FrameType] = []
    caller = frame.f_back
    while caller:
        kind = _module_kinds[caller.f_globals.get("__name__")]
        if kind is _ModuleKind.LIBRARY:
            callers.append(caller)
            if len(callers) == _MAX_CALL_DEPTH:
                return None
        elif kind is _ModuleKind.UNOBSERVED:
            return None
        elif kind is _ModuleKind.USER:
            codes = (caller.f_code for caller in reversed(callers))
            entry_code = next(filterfalse(_is_wrapper, codes), code)
            if _is_callback(entry_code, caller.f_code):
                return None
            is_entry = entry_code is code or _can_configure(entry_code)
            return entry_code if is_entry or _has_forwarded_argument(frame, entry_code) else None
        caller = caller.f_back
    return None


def _is_callback(code: CodeType, user_code: CodeType) -> bool:
    """Return whether the interpreter may have called `code` by itself while `user_code` ran.

    It does so for finalizers, and for the handlers of signals and of `os.fork`.
    """
    name = code.co_name
    if name in user_code.co_names or is_named_like_setter(code):
        return False
    is_private = name.startswith("_") and (name == "__del__" or not name.endswith("__"))
    return is_private or "fork" in user_code.co_names


def _is_wrapper(code: CodeType) -> bool:
    return bool(code.co_flags & CO_VARARGS and code.co_freevars)


def _can_configure(code: CodeType) -> bool:
    is_procedure = not (code.co_name.startswith("__") or has_result(code))
    return is_procedure or is_named_like_setter(code)


def _has_forwarded_argument(frame: FrameType, entry_code: CodeType) -> bool:
    """Return whether `entry_code` has passed its own argument to a setter function in `frame`."""
    caller = frame.f_back
    is_setter_function = SETTER_PATTERN.fullmatch(frame.f_code.co_qualname)
    if not (is_setter_function and caller and caller.f_code is entry_code):
        return False
    return not set(map(id, _list_arguments(caller))).isdisjoint(map(id, _list_arguments(frame)))


def _list_arguments(frame: FrameType) -> list[Any]:
    """Return the values of the named parameters in `frame`, except the receiver and None."""
    code = frame.f_code
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    values = [frame.f_locals.get(name) for name in names if name not in ("self", "cls")]
    return [value for value in values if value is not None]


def _is_nested_setter(entry_code: CodeType, state: ConfiguredState, frame: FrameType) -> bool:
    """Return whether the function in `frame` writes `state` on behalf of `entry_code`."""
    if not (state.is_explicit or is_named_like_setter(entry_code)):
        return False
    # A nested call without arguments initializes something on first use.
    return bool(_list_arguments(frame)) or is_named_like_setter(frame.f_code)


def _copy_state(paths: set[StatePath], frame: FrameType) -> Iterator[FieldsCopy]:
    """Yield copies of the objects that the function in `frame` writes through `paths`."""
    for path in paths:
        with suppress(KeyError):  # An attribute is computed, or does not exist yet.
            owner, slot = _find_root(path, frame)
            start, end = int(path.root is Root.IMPORT), -1 if path.is_assigned else None
            for name in path.names[start:end]:
                owner, slot = _find_attribute(owner, slot, name)
            if slot in _UNOBSERVED_SLOTS or _module_kinds[slot.module] is not _ModuleKind.LIBRARY:
                continue
            if path.is_assigned and not _is_data_descriptor(owner, path.names[-1]):
                yield FieldsCopy(owner, slot, read_fields(owner), path.names[-1])
            elif _is_getter(owner):
                yield from _copy_named_globals(owner)
            elif not path.is_partial or _can_hold_state(owner):
                yield from islice(_copy_tree(owner, slot, set()), _MAX_OWNER_COUNT)


def _find_root(path: StatePath, frame: FrameType) -> tuple[Any, Slot]:
    """Return the object that has the first name of `path`, and its location.

    Raises:
        KeyError: It does not belong to a library.
    """
    module_name = _get_module_name(frame)
    if path.root is Root.GLOBAL:
        return sys.modules[module_name], Slot(module_name, ())
    if path.root is Root.IMPORT:
        relative_name = f"{frame.f_globals.get('__package__')}.{path.names[0]}".rstrip(".")
        name = relative_name if relative_name in sys.modules else path.names[0]
        return sys.modules[name], Slot(name, ())
    if path.root is Root.CLOSURE:
        name = _find_function_name(frame.f_code, frame.f_globals) or ""
        return frame.f_globals[name], Slot(module_name, (name,))
    receiver = frame.f_locals[frame.f_code.co_varnames[0]]
    if issubclass(type(receiver), type):
        name = "" if path.is_assigned and len(path.names) == 1 else "".join(path.names[:1])
        receiver = next((cls for cls in receiver.__mro__ if name in vars(cls)), receiver)
    elif not shared_objects.find_slot(receiver):
        shared_objects.search_assigning_modules(type(receiver))
    if slot := _locate_object(receiver):
        return receiver, slot
    raise KeyError(path)


def _find_attribute(owner: Any, slot: Slot, name: str) -> tuple[Any, Slot]:
    """Return the attribute `name` of `owner`, which is at `slot`, and its own location.

    Raises:
        KeyError: Neither `owner` nor its class stores it.
    """
    fields = read_fields(owner)
    if name not in fields:
        cls = owner if issubclass(type(owner), type) else type(owner)
        base = next((base for base in cls.__mro__ if name in vars(base)), None)
        if base and (base_slot := _locate_object(base)):
            fields, slot = read_fields(base), base_slot
    if name == "__dict__":
        return owner, slot
    value = fields[name]
    return value, _locate_object(value) or Slot(slot.module, (*slot.path, name))


def _locate_object(obj: Any) -> Slot | None:
    """Return the location of `obj` if it is a library's module, class or shared instance."""
    if issubclass(type(obj), ModuleType):
        slot = Slot(str(read_fields(obj).get("__name__")), ())
    elif issubclass(type(obj), type):
        slot = Slot(obj.__module__, tuple(obj.__qualname__.split(".")))
    else:
        return shared_objects.find_slot(obj)
    with suppress(KeyError):
        if is_library_module(slot.module) and read_slot(slot) is obj:
            return slot
    return None


def _is_data_descriptor(owner: Any, name: str) -> bool:
    """Return whether assigning the attribute `name` of `owner` runs a property's code."""
    return any(type(vars(cls).get(name)) is property for cls in type(owner).__mro__)


def _copy_named_globals(getter: FunctionType) -> Iterator[FieldsCopy]:
    """Yield copies of the dicts and the objects, among its globals, that `getter` may return."""
    module_name = str(getter.__globals__.get("__name__"))
    for name in getter.__code__.co_names:
        value = getter.__globals__.get(name)
        if _can_hold_state(value) and type(value) is not list and not is_internal_field(name):
            slot = _locate_object(value) or Slot(module_name, (name,))
            yield from islice(_copy_tree(value, slot, set()), _MAX_OWNER_COUNT)


def _can_hold_state(value: Any) -> bool:
    return issubclass(type(value), _NESTING_TYPES) or bool(shared_objects.find_slot(value))


def _copy_tree(owner: Any, slot: Slot, visited_ids: set[int]) -> Iterator[FieldsCopy]:
    """Yield copies of `owner`, which is at `slot`, and of the containers and objects inside it."""
    fields = read_fields(owner)
    visited_ids.add(id(owner))
    if len(fields) > _MAX_FIELD_COUNT or slot in _UNOBSERVED_SLOTS:
        return
    yield FieldsCopy(owner, slot, fields)
    if issubclass(type(owner), (list, set, ContextVar, ModuleType)):
        return
    if len(fields) > _MAX_OWNER_COUNT:  # It is a table, whose entries are replaced as a whole.
        return
    for key, value in fields.items():
        has_key = type(key) is int or (type(key) is str and not is_internal_field(key))
        if has_key and id(value) not in visited_ids and _can_hold_state(value):
            yield from _copy_tree(value, Slot(slot.module, (*slot.path, key)), visited_ids)


def _poll_native_registries(module_name: str) -> None:
    for slot in _NATIVE_REGISTRIES:
        if slot.module == module_name and module_name in sys.modules:
            registry = read_slot(slot)
            assignment_log.add_polled_copy(FieldsCopy(registry, slot, read_fields(registry)))


def _handle_import_start(variables: Mapping[str, Any]) -> None:
    _module_kinds.pop(variables["spec"].name, None)  # It may come from another directory now.
    record_import_start(variables)


def _handle_import_end(variables: Mapping[str, Any]) -> None:
    record_import_end(variables)
    _poll_native_registries(variables["spec"].name)


_exit_stacks: list[ExitStack] = []  # at most one, while libraries are watched


def watch_libraries(namespace: Namespace) -> Callable[[], None]:
    """Observe the imports of libraries and the calls of their setters, unless that is under way.

    Args:
        namespace: The user's variables. The packages that it refers to get a baseline now.

    Returns:
        A function that stops observing.
    """
    if not _exit_stacks:
        exit_stack = ExitStack()
        _exit_stacks.append(exit_stack)
        exit_stack.callback(_exit_stacks.clear)
        observer = CallObserver(_handle_import_start, _handle_import_end)
        exit_stack.callback(observe_calls({MODULE_LOAD_CODE: observer}))
        exit_stack.callback(watch_imports())
        for slot in _NATIVE_REGISTRIES:
            _poll_native_registries(slot.module)
        exit_stack.callback(observe_first_calls(_SetterObserver(exit_stack).handle_start))
    for package in list_bound_packages(namespace):
        get_baseline(package)
    return _exit_stacks[0].close
