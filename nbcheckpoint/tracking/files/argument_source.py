"""Reports the paths that user code passes to a library, on every system.

`sys.monitoring` reports each call in the user's functions with its first argument. The other
arguments are computed again from the call's source, as far as that has no side effect. A call site
is switched off as soon as it calls no library or passes no path, so other code keeps its speed.
"""

import ast
import linecache
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from os import access as unhooked_access
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
)
from typing import Any

from nbcheckpoint._cpython import get_frame
from nbcheckpoint.serialization.pickle_names import PACKAGE_NAME
from nbcheckpoint.serialization.scopes import get_library_directories, is_library_module
from nbcheckpoint.tracking.call_events import observe_call_sites
from nbcheckpoint.tracking.hooks import is_tracking, suspend_tracking

# The audit event for a path that is about to be passed to a library. It has one argument.
PATH_ARGUMENT_EVENT = "nbcheckpoint.path"

# The `open` audit event covers the standard library, and IPython's magics have their own hooks.
_OBSERVED_PACKAGES = (sys.stdlib_module_names - {"ctypes"}) | {PACKAGE_NAME, "IPython", "tqdm"}
_PATH_PATTERN = re.compile(r"(?!\w+://)[^\0\n]{1,1000}")
_FILE_NAME_PATTERN = re.compile(r"\.[A-Za-z]\w{0,9}$|[/\\][\w*-]*$")
_SCALAR_TYPES = (str, bytes, int, float)
_PURE_NODE_TYPES = (
    *(ast.Name, ast.Constant, ast.JoinedStr, ast.FormattedValue, ast.BinOp),
    *(ast.expr_context, ast.operator),
)
_JOIN_FUNCTIONS = ("os.path.join", "path.join", "osp.join", "join", "Path", "pathlib.Path")

# Expressions whose values, joined as a path, are one argument of a call.
type _PathExpression = list[CodeType]


def monitor_calls(objects: Iterable[object]) -> None:
    """Raise `PATH_ARGUMENT_EVENT` from now on in the user's functions and code among `objects`."""
    for obj in objects:
        code = obj.__code__ if type(obj) is FunctionType else obj
        if type(code) is not CodeType or code.co_filename.startswith(get_library_directories()):
            continue
        if observe_call_sites(code, _handle_call):
            monitor_calls(code.co_consts)


def report_path_arguments(callee: Any, arguments: Iterable[Any]) -> None:
    """Raise `PATH_ARGUMENT_EVENT` for the `arguments` of a call that is made indirectly."""
    if _is_unobserved_callee(callee):
        _report_paths(_select_paths(arguments))


def _handle_call(code: CodeType, offset: int, callee: Any, first_argument: Any) -> object:
    """Report the paths of the call at `offset` in `code`, or disable its event if it has none."""
    # The calls of a `with` statement have the source position of its expression.
    is_implicit = type(callee) is FunctionType and callee.__name__ in ("__enter__", "__exit__")
    if is_implicit or not _is_unobserved_callee(callee):
        return sys.monitoring.DISABLE
    paths = _select_paths([first_argument])
    expressions = _compile_arguments(code, offset)
    if len(expressions) > len(paths):
        paths += _select_paths(_evaluate_arguments(expressions, get_frame(1)))
    _report_paths(paths)
    return None if paths else sys.monitoring.DISABLE


def _report_paths(paths: list[str]) -> None:
    if is_tracking():
        for path in dict.fromkeys(paths):
            sys.audit(PATH_ARGUMENT_EVENT, path)


def _is_unobserved_callee(callee: Any) -> bool:
    """Return whether `callee` belongs to a library that may open a file without an audit event."""
    if type(callee) is MethodType:
        callee = callee.__func__
    cls = type(callee)
    if cls is MethodDescriptorType:
        callee = callee.__objclass__
    elif cls is BuiltinFunctionType and callee.__module__ is None:  # a bound native method
        owner = callee.__self__
        callee = owner if issubclass(type(owner), type) else type(owner)
    elif not issubclass(cls, FunctionType | BuiltinFunctionType | type):
        callee = cls
    module = callee.__module__
    return is_library_module(module) and module.partition(".")[0] not in _OBSERVED_PACKAGES


def _select_paths(values: Iterable[Any]) -> list[str]:
    """Return those of `values` that exist as paths, or that are formed like one."""
    paths = []
    for value in values:
        is_path_object = issubclass(type(value), PurePath)
        if is_path_object or type(value) is str or type(value) is bytes:
            with suppress(ValueError):  # It cannot be encoded as a path.
                path = os.fsdecode(value)
                if _PATH_PATTERN.fullmatch(path) and (
                    is_path_object
                    or _FILE_NAME_PATTERN.search(path)
                    or unhooked_access(path, os.F_OK)
                ):
                    paths.append(path)
    return paths


@lru_cache(maxsize=4096)
def _compile_arguments(code: CodeType, offset: int) -> list[_PathExpression]:
    """Return the side-effect-free part of each argument of the call at `offset` in `code`."""
    first_line, last_line, start, end = next(islice(code.co_positions(), offset // 2, None))
    if not first_line or start is None:
        return []
    with suspend_tracking():
        source_lines = linecache.getlines(code.co_filename)[first_line - 1 : last_line]
    lines = [line.encode(errors="replace") for line in source_lines]  # Columns count bytes.
    try:
        lines[-1] = lines[-1][:end]
        call = ast.parse(b"".join(lines)[start:], mode="eval").body
    except IndexError, SyntaxError, ValueError:  # The source is missing, or has been edited.
        return []
    if not isinstance(call, ast.Call):
        return []
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    return [
        [compile(ast.Expression(part), "<argument>", "eval") for part in _split_path(argument)]
        for argument in arguments
    ]


def _split_path(node: ast.expr) -> list[ast.expr]:
    """Return side-effect-free expressions that give the path `node` when joined, if there are."""
    if all(isinstance(child, _PURE_NODE_TYPES) for child in ast.walk(node)):
        return [node]
    if not isinstance(node, ast.Call):
        return []
    if ast.unparse(node.func) in (*_JOIN_FUNCTIONS, "str", "os.fspath"):
        parts = list(map(_split_path, node.args))
        return [part for group in parts for part in group] if all(parts) else []
    if isinstance(node.func, ast.Attribute) and node.func.attr in ("encode", "as_posix"):
        return _split_path(node.func.value)
    return []


def _evaluate_arguments(expressions: list[_PathExpression], frame: FrameType) -> Iterator[Any]:
    """Yield the value of each of `expressions` whose variables in `frame` are scalars or paths."""
    scopes = frame.f_locals, frame.f_globals
    for parts in filter(None, expressions):
        variables = {
            name: next((scope[name] for scope in scopes if name in scope), None)
            for part in parts
            for name in part.co_names
        }
        if all(map(_is_scalar, variables.values())):
            # Unlike `eval`, a function raises no `exec` audit event.
            with suppress(TypeError, ValueError, ArithmeticError):  # It is not a path.
                yield os.path.join(*(FunctionType(part, variables)() for part in parts))


def _is_scalar(value: object) -> bool:
    cls = type(value)
    return any(cls is scalar_type for scalar_type in _SCALAR_TYPES) or issubclass(cls, PurePath)
