"""Finds the user's function behind a callable, and creates instrumented copies of functions."""

import sys
from collections.abc import Mapping
from functools import Placeholder, partial
from inspect import getattr_static
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from nbcheckpoint.instrumentation.functions import InstrumentedFunction, instrument_function
from nbcheckpoint.serialization.scopes import NOTEBOOK_SCOPE, Namespace, Scopes, is_local_module
from nbcheckpoint.tracking.files.argument_source import monitor_calls

_MAX_WRAPPER_DEPTH = 8


class Callee(NamedTuple):
    """A call of the Python `function` with `args` and `kwargs`."""

    function: Any  # a `FunctionType`, which a type checker would take for a method
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def resolve_callee(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callee | None:
    """Return the call that `target(*args, **kwargs)` makes first; None if it runs native code."""
    for _ in range(_MAX_WRAPPER_DEPTH):
        cls = type(target)
        if cls is FunctionType:
            return Callee(target, args, kwargs)
        if cls is MethodType:
            target, args = target.__func__, (target.__self__, *args)
        elif cls is partial and not any(argument is Placeholder for argument in target.args):
            target, args, kwargs = target.func, target.args + args, target.keywords | kwargs
        elif type(method := _get_call_method(cls)) is FunctionType:
            target, args = method, (target, *args)
        else:
            break
    return None


def find_instrumented_form(function: FunctionType, scopes: Scopes) -> InstrumentedFunction | None:
    """Return the instrumented code of `function` if it is the user's, or a wrapper of the user's.

    A library's wrapper qualifies only if all that it does is to enter context managers.
    """
    inner = function
    for _ in range(_MAX_WRAPPER_DEPTH):
        if is_user_namespace(inner.__globals__, scopes):
            module_name = str(function.__globals__.get("__name__"))
            if scopes.get_namespace(module_name) is not function.__globals__:
                return None
            code = function.__code__
            is_wrapper = inner is not function
            return instrument_function(code, code.co_filename, module_name, is_wrapper=is_wrapper)
        wrapped = getattr_static(inner, "__wrapped__", None)
        if type(wrapped) is not FunctionType:
            break
        inner = wrapped
    return None


def is_user_namespace(namespace: Namespace, scopes: Scopes) -> bool:
    """Return whether `namespace` holds the globals of the notebook or of a local module."""
    name = namespace.get("__name__")
    if name == NOTEBOOK_SCOPE:
        return namespace is scopes.notebook
    return type(name) is str and is_local_module(sys.modules.get(name))


def copy_function(
    function: FunctionType, code: CodeType, extra_cells: Mapping[str, CellType]
) -> FunctionType:
    """Return a function like `function` that runs `code`, whose new cells are `extra_cells`."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    cells |= extra_cells
    monitor_calls([code])
    closure = tuple(cells[name] for name in code.co_freevars)
    copy = FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, closure
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    copy.__qualname__ = function.__qualname__
    return copy


def _get_call_method(cls: type) -> Any:
    """Return the `__call__` of the instances of `cls`, without running a descriptor."""
    return next((vars(base)["__call__"] for base in cls.__mro__ if "__call__" in vars(base)), None)
