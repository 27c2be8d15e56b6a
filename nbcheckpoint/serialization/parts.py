"""The part of a value that an expression such as `config["a"].lr` selects.

A *selector* is the text of one operation: an attribute's name, `["key"]`, `("key")` after `get` or
`__contains__`, or `<name>` for a closure variable. Selecting never runs the user's code. It stops
at an operation that could use the rest of the object: a method, a property or `__missing__`.
"""

import inspect
import json
import re
import sys
from collections import OrderedDict, defaultdict, namedtuple
from collections.abc import Iterable
from functools import lru_cache
from types import FunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

from nbcheckpoint._cpython import has_instance_dict
from nbcheckpoint.serialization.containers import ATOMIC_TYPES, get_accessor, has_exact_type
from nbcheckpoint.serialization.reconstruction.definitions import get_cell_contents
from nbcheckpoint.serialization.scopes import format_variable_name, is_library_module
from nbcheckpoint.serialization.selectors import Selectors

# Selects a function without those closure variables that have selectors of their own.
FUNCTION_SELECTOR = "<>"

_KEYED_METHODS = ("get", "__contains__")
_MAPPING_METHODS = ("__getitem__", "__getattribute__", *_KEYED_METHODS)
_TABLE_CLASSES = {"pandas": ("DataFrame", "Series"), "polars": ("DataFrame",)}
_FIELD_DESCRIPTOR_TYPES = (MemberDescriptorType, type(vars(namedtuple("Row", "field"))["field"]))
_QUOTED_TEXT = r'"(?:[^"\\]|\\.)*"'
_SELECTOR_PATTERN = re.compile(
    rf"\.([^.\[(]+)|(\[\[(?:{_QUOTED_TEXT}|, )*\]\]|[\[(](?:{_QUOTED_TEXT}|-?\d+)[\])])"
)
# The part for a key that the object lacks.
MISSING = sentinel("MISSING")
# The result of an operation that may depend on the rest of the object.
_UNSUPPORTED = sentinel("_UNSUPPORTED")


class Part(NamedTuple):
    """The `value` that `selectors` lead to.

    Attributes:
        parents: The objects that the selectors were applied to, outermost first.
        is_extracted: Whether a table created `value` for this selection.
    """

    selectors: Selectors
    value: Any
    parents: list[Any]
    is_extracted: bool = False


def select_part(root: Any, selectors: Selectors) -> Part:
    """Return the part of `root` for the longest prefix of `selectors` that is safe to apply."""
    value = root
    parents: list[Any] = []
    is_extracted = False
    index = 0
    while index < len(selectors) and not has_exact_type(value, ATOMIC_TYPES):
        operation, key, length = _parse_operation(selectors[index : index + 2])
        is_table = _is_table(type(value))
        if is_table:
            child = _select_from_table(value, operation, key)
        elif type(value) is FunctionType:
            child = _select_from_closure(value, selectors[index])
        elif operation == "getattr":
            child = _select_attribute(value, key)
        else:
            child = _select_from_mapping(value, operation, key)
        if child is _UNSUPPORTED:
            break
        parents.append(value)
        value = child
        is_extracted = is_table
        index += length
    return Part(selectors[:index], value, parents, is_extracted)


def select_parts(root: Any, paths: Iterable[Selectors]) -> list[Part]:
    """Return the parts of `root` that cover all `paths`; none if one needs the whole of `root`."""
    parts: list[Part] = []
    for path in sorted(paths):  # The paths that extend a part's selectors follow each other.
        if parts and path[: len(parts[-1].selectors)] == parts[-1].selectors:
            continue
        part = select_part(root, path)
        if not part.selectors:
            return []
        while parts and parts[-1].selectors[: len(part.selectors)] == part.selectors:
            parts.pop()
        parts.append(part)
    return parts


@lru_cache(maxsize=1024)
def make_part_name(variable_name: str, selectors: Selectors) -> str:
    """Return the name of a part, such as `config ["a"].lr` for the `selectors` `["a"]` and `lr`."""
    texts = (text if text[0] in "[(" else f".{text}" for text in selectors)
    return f"{variable_name} {''.join(texts)}"


@lru_cache(maxsize=1024)
def split_part_name(part_name: str) -> tuple[str, Selectors]:
    """Return the variable name and the selectors in `part_name`."""
    variable_name, _, text = part_name.partition(" ")
    return variable_name, tuple(name or key for name, key in _SELECTOR_PATTERN.findall(text))


def make_closure_selector(name: str) -> str:
    """Return the selector of the closure variable `name` of a function."""
    return f"<{name}>"


def format_part_name(part_name: str) -> str:
    """Return the expression that reads `part_name`; empty if the part is a function itself."""
    variable_name, _, text = part_name.partition(" ")
    if text.startswith(".<"):
        return text[2:].replace(">", "", 1)
    return format_variable_name(variable_name) + text


def is_part_name(name: str) -> bool:
    """Return whether `name` is that of a part, and not of a variable."""
    return " [" in name or " ." in name


@lru_cache(maxsize=1024)
def _parse_operation(selectors: Selectors) -> tuple[str, Any, int]:
    """Return the method and the key that `selectors` start with, and their selector count."""
    first = selectors[0]
    if first[0] == "[":
        return "__getitem__", json.loads(first[1:-1]), 1
    if first in _KEYED_METHODS and selectors[-1][0] == "(":
        return first, json.loads(selectors[-1][1:-1]), 2
    return "getattr", first, 1


def _is_table(cls: type) -> bool:
    package = str(cls.__module__).partition(".")[0]
    names = _TABLE_CLASSES.get(package, ())
    return cls.__name__ in names and cls is getattr(sys.modules.get(package), cls.__name__, None)


def _select_from_table(table: Any, operation: str, key: Any) -> Any:
    """Return a column or an element of `table`, which carries its own index and dtype."""
    if operation == "getattr":
        is_row_label = key == "name" and type(table).__name__ == "Series"
        is_attribute = key.startswith("_") or hasattr(type(table), key) or key in vars(table)
        if is_attribute and not is_row_label:
            return _UNSUPPORTED
    elif operation in vars(table):
        return _UNSUPPORTED
    try:
        if operation == "get":
            return table.get(key, MISSING)
        return getattr(table, key) if operation == "getattr" else getattr(table, operation)(key)
    except KeyError:
        return MISSING
    except Exception:  # The user's code gets the same error, whose message may list the columns.
        return _UNSUPPORTED


def _select_from_closure(function: FunctionType, selector: str) -> Any:
    if selector == FUNCTION_SELECTOR:
        return function
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if selector == make_closure_selector(name):
            return next(iter(get_cell_contents(cell)), MISSING)
    return _UNSUPPORTED


def _select_from_mapping(mapping: Any, operation: str, key: Any) -> Any:
    cls = type(mapping)
    if cls is not dict and not _is_plain_mapping(mapping):
        return _UNSUPPORTED
    if type(key) is list:
        return _UNSUPPORTED
    if operation == "__contains__":
        return key in mapping
    value = mapping.get(key, MISSING)
    is_computed = value is MISSING and operation == "__getitem__" and hasattr(cls, "__missing__")
    return _UNSUPPORTED if is_computed else value


def _is_plain_mapping(mapping: Any) -> bool:
    """Return whether `mapping` is a dict or a frozendict whose lookups are the built-in ones."""
    cls = type(mapping)
    if not issubclass(cls, dict | frozendict):
        return False
    own_bases = [base for base in cls.__mro__ if base.__module__ != "builtins"]
    namespaces = [vars(base) for base in own_bases if base not in (OrderedDict, defaultdict)]
    if has_instance_dict(cls) and not any("__getattribute__" in names for names in namespaces):
        namespaces.append(vars(mapping))
    return not any(name in names for names in namespaces for name in _MAPPING_METHODS)


def _select_attribute(obj: Any, name: str) -> Any:
    """Return the attribute `name` if `obj` stores it, and no code of its class computes it."""
    cls = type(obj)
    if name.startswith("__") or name[0] == "(":
        return _UNSUPPORTED
    if cls is type:  # A class that serves as a namespace.
        value = vars(obj).get(name, _UNSUPPORTED)
        is_plain = not is_library_module(obj.__module__) and not hasattr(type(value), "__get__")
        return value if is_plain else _UNSUPPORTED
    # The fingerprint of such an object covers its attributes, so that their mutations are seen.
    if not (cls is SimpleNamespace or _has_plain_attributes(cls)):
        return _UNSUPPORTED
    descriptor: Any = next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)
    if has_exact_type(descriptor, _FIELD_DESCRIPTOR_TYPES):
        try:
            return descriptor.__get__(obj)
        except AttributeError:
            return _UNSUPPORTED
    if inspect.isdatadescriptor(descriptor) or not has_instance_dict(cls):
        return _UNSUPPORTED
    return vars(obj).get(name, _UNSUPPORTED)


def _has_plain_attributes(cls: type) -> bool:
    accessor = get_accessor(cls)
    return bool(accessor and accessor.has_identity) and not issubclass(cls, dict)
