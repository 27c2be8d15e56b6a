"""Finds the variables to which a cell has assigned a credential, as in `k = config["api_key"]`.

The cell's source is the only evidence if the original is in a module or a file, or was deleted.
"""

import ast
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

_LOOKUP_FUNCTION_PATTERN = re.compile(r"get(env|_secret)?|pop")


class _Assignment(NamedTuple):
    """The item of `variable` at the keys and indexes `path` was read from `source_name`."""

    variable: str
    path: tuple[Any, ...]
    source_name: str


def iter_assigned_strings(
    sources: Iterable[str], namespace: Mapping[str, Any]
) -> Iterator[tuple[str, str]]:
    """Yield each string in `namespace` that one of the cells `sources` has copied from a name.

    Yields:
        The variable, attribute, key or function that the cell read, and the string.
    """
    for source in sources:
        for variable, path, source_name in _list_assignments(source):
            value: Any = namespace.get(variable)
            for key in path:
                if type(value) in (list, tuple) and type(key) is int:
                    value = value[key] if 0 <= key < len(value) else None
                else:
                    value = value.get(key) if type(value) is dict else None
            if type(value) is str:
                yield source_name, value


@lru_cache(maxsize=4096)
def _list_assignments(source: str) -> list[_Assignment]:
    """Return the assignments in the cell `source` whose right side reads a name."""
    try:
        with warnings.catch_warnings(action="ignore"):  # The shell has shown them.
            tree = ast.parse(source)
    except SyntaxError, ValueError, RecursionError:
        return []
    assignments = []
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Name(name), *_], value) | ast.AnnAssign(ast.Name(name), _, value):
                assignments += [
                    _Assignment(name, path, source_name)
                    for path, source_name in _iter_source_names(value, ())
                ]
    return assignments


def _iter_source_names(
    node: ast.expr | None, path: tuple[Any, ...]
) -> Iterator[tuple[tuple[Any, ...], str]]:
    """Yield the path of each item of the expression `node` at `path`, and the name it reads."""
    match node:
        case ast.List(items) | ast.Tuple(items):
            for index, item in enumerate(items):
                yield from _iter_source_names(item, (*path, index))
        case ast.Dict(keys, values):
            for key, value in zip(keys, values, strict=True):
                if isinstance(key, ast.Constant):
                    yield from _iter_source_names(value, (*path, key.value))
        case ast.BoolOp(values=operands):
            for operand in operands:
                yield from _iter_source_names(operand, path)
        case ast.Call(ast.Attribute(owner, "strip")):
            yield from _iter_source_names(owner, path)
        case ast.Call(
            ast.Name(function) | ast.Attribute(attr=function), [ast.Constant(str(name)), *_]
        ) if _LOOKUP_FUNCTION_PATTERN.fullmatch(function):
            yield path, name
        case (
            ast.Name(name)
            | ast.Attribute(attr=name)
            | ast.Subscript(slice=ast.Constant(str(name)))
            | ast.Call(ast.Name(name) | ast.Attribute(attr=name))
        ):
            yield path, name
