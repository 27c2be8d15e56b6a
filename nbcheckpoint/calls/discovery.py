"""A quick, bounded search for the user's functions, and for large values, that code can reach.

The search hashes nothing and may be incomplete. A function that it misses is not cached.
"""

import dis
import inspect
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import filterfalse, islice
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from nbcheckpoint._cpython import list_native_fields
from nbcheckpoint.instrumentation.ast_utils import INTERNAL_NAME_PREFIX
from nbcheckpoint.resume.resources import estimate_save_seconds
from nbcheckpoint.serialization.adapter import HandleAdapter
from nbcheckpoint.serialization.adapters.registry import get_adapter
from nbcheckpoint.serialization.containers import ATOMIC_TYPES, has_exact_type
from nbcheckpoint.serialization.scopes import (
    Namespace,
    is_dunder,
    is_library_module,
    is_local_module,
    is_user_module,
)

_MAX_VISITED_OBJECTS = 3000  # apart from the user's definitions
_MAX_CONTAINER_ITEMS = 50
_CONTAINER_TYPES = (list, tuple, set, frozenset, dict)
_GENERATOR_FLAGS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE
# Code without any of these instructions neither calls nor loops nor waits.
_WORK_OPCODES = frozenset(
    dis.opmap[name] for name in ("CALL", "CALL_KW", "CALL_FUNCTION_EX", "JUMP_BACKWARD", "SEND")
)
# Code that names one of these would see the frames of the interception.
_STACK_INSPECTION_NAMES = frozenset({"_getframe", "currentframe", "f_back"})


def is_user_namespace(namespace: Namespace) -> bool:
    """Return whether `namespace` is the globals of the notebook or of a local module.

    A function that was sent to a worker by value has a copy of the notebook's globals.
    """
    return is_user_module(namespace.get("__name__"))


def can_intercept(code: CodeType) -> bool:
    """Return whether `code` is that of a function whose calls may be worth caching."""
    return (
        bool(code.co_flags & inspect.CO_OPTIMIZED)
        and not code.co_flags & _GENERATOR_FLAGS
        and (not is_dunder(code.co_name) or code.co_name == "__call__")
        and not code.co_name.startswith("<generic")
        and not _WORK_OPCODES.isdisjoint(code.co_code[::2])
        and _STACK_INSPECTION_NAMES.isdisjoint(code.co_names)
        and not any(map(_is_injected_name, (*code.co_names, *code.co_varnames, *code.co_freevars)))
    )


def is_in_user_function(frame: FrameType | None) -> bool:
    """Return whether `frame` or one of its callers runs a function that could be intercepted."""
    while frame and not (is_user_namespace(frame.f_globals) and can_intercept(frame.f_code)):
        frame = frame.f_back
    return frame is not None


def list_named_values(code: CodeType, namespace: Namespace) -> list[Any]:
    """Return the values that `code` names in `namespace`, and in the local modules that it uses."""
    names = list_names(code)
    values = [namespace[name] for name in names if name in namespace]
    values += filter(is_local_module, map(sys.modules.get, names))
    module_ids = set()
    for value in values:  # The list grows, so that submodules are searched too.
        if is_local_module(value) and id(value) not in module_ids:
            module_ids.add(id(value))
            variables = vars(value)
            values += [variables[name] for name in names if name in variables]
    return values


def find_user_functions(roots: Iterable[Any]) -> list[FunctionType]:
    """Return the functions of the notebook and of local modules that `roots` can reach."""
    return [
        obj
        for obj in iter_reachable_objects(roots)
        if type(obj) is FunctionType and is_user_namespace(obj.__globals__)
    ]


def estimate_hash_seconds(roots: Iterable[Any]) -> float:
    """Return a rough estimate of the time that a fingerprint of all that `roots` reach takes."""
    return estimate_save_seconds(iter_reachable_objects(roots))


def iter_reachable_objects(roots: Iterable[Any]) -> Iterator[Any]:
    """Yield `roots` and the nearest objects that they hold, or that their code names."""
    visited: dict[int, Any] = {}
    queue = deque(roots)
    remaining_count = _MAX_VISITED_OBJECTS
    while queue:
        obj = queue.popleft()
        cls = type(obj)
        is_empty = has_exact_type(obj, _CONTAINER_TYPES) and not obj
        if is_empty or has_exact_type(obj, ATOMIC_TYPES) or id(obj) in visited:
            continue
        visited[id(obj)] = obj
        yield obj
        if cls is FunctionType:
            queue.extendleft(_list_function_values(obj))
        elif issubclass(cls, type):
            if not is_library_module(vars(obj).get("__module__", "builtins")):
                queue.extendleft((*vars(obj).values(), *obj.__bases__))
        elif remaining_count:
            remaining_count -= 1
            queue += _list_held_objects(obj)


def _list_function_values(function: FunctionType) -> list[Any]:
    values = [function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function)]
    if is_user_namespace(function.__globals__):
        values += list_named_values(function.__code__, function.__globals__)
    return values


def _list_held_objects(obj: Any) -> list[Any]:
    cls = type(obj)
    if has_exact_type(obj, _CONTAINER_TYPES):
        return list(islice(obj.values() if cls is dict else obj, _MAX_CONTAINER_ITEMS))
    if issubclass(cls, ModuleType | FrameType) or isinstance(get_adapter(cls), HandleAdapter):
        return []
    if hasattr(cls, "shape") and is_library_module(cls.__module__):  # Its own size covers them.
        return []
    fields = list_native_fields(obj)
    return [*fields[:_MAX_CONTAINER_ITEMS], cls]


def _is_injected_name(name: str) -> bool:
    return name.startswith(INTERNAL_NAME_PREFIX)


@lru_cache(maxsize=4096)
def list_names(code: CodeType) -> tuple[str, ...]:
    """Return the global, attribute and module names in `code` and in the code nested in it."""
    names = dict.fromkeys(filterfalse(_is_injected_name, code.co_names))
    for constant in code.co_consts:
        if type(constant) is CodeType:
            names |= dict.fromkeys(list_names(constant))
    return tuple(names)
