"""Distinguishes a library's settings from its caches, by the functions that assign to them."""

import dis
import sys
from collections.abc import Iterator, Mapping
from enum import Flag, auto
from functools import lru_cache
from itertools import compress, pairwise, repeat
from operator import is_
from types import CodeType, FunctionType
from typing import Any

from nbcheckpoint.serialization.scopes import is_library_module
from nbcheckpoint.tracking.state_writes import MUTATING_METHODS, SETTER_PATTERN

_STORE_OPNAMES = frozenset({"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_ATTR"})
_STORE_GLOBAL_OPCODE = dis.opmap["STORE_GLOBAL"]


class WriterKind(Flag):
    """The kinds of function that assign to a global or an attribute, or change its contents."""

    SETTER = auto()  # Its name says that it configures, or it stores its argument in an object.
    PUBLIC = auto()  # It is any other public function that is not a `MEMOIZER`.
    MEMOIZER = auto()  # It has two of: a test of the old value, a result, and no parameter.
    COUNTER = auto()  # It increments a global to number an instance, or its own result.


@lru_cache(maxsize=1024)
def find_writers(module_name: str, name: str) -> WriterKind:
    """Return the kinds of function in the module `module_name` that change the variable `name`."""
    kinds = WriterKind(0)
    if (
        is_library_module(module_name)
        and module_name.partition(".")[0] not in sys.stdlib_module_names
    ):
        for code, is_property_setter in _iter_functions(
            vars(sys.modules[module_name]), module_name
        ):
            if name in code.co_names:
                kinds |= _classify_function(code, name, is_property_setter=is_property_setter)
    return kinds


def has_counter(variables: Mapping[str, Any], module_name: str) -> bool:
    """Return whether the module `module_name`, with these `variables`, issues serial numbers."""
    names = set(compress(variables, map(is_, map(type, variables.values()), repeat(int))))
    return bool(names) and any(
        WriterKind.COUNTER in _classify_function(code, name, is_property_setter=False)
        for code, _ in _iter_functions(variables, module_name)
        for name in names.intersection(code.co_names)
        if _STORE_GLOBAL_OPCODE in code.co_code[::2]
    )


def _iter_functions(fields: Any, module_name: str) -> Iterator[tuple[CodeType, bool]]:
    """Yield the code of the functions and methods in `fields`, and whether it sets a property."""
    for value in list(fields.values()):
        cls = type(value)
        if cls is property:
            for function in (value.fget, value.fset):
                if type(function) is FunctionType:
                    yield function.__code__, function is value.fset
        elif cls in (classmethod, staticmethod):
            yield from _iter_functions({"": value.__func__}, module_name)
        elif cls is FunctionType:
            yield value.__code__, False
            yield from _iter_functions({"": vars(value).get("__wrapped__")}, module_name)
        elif issubclass(cls, type) and "__name__" in fields and value.__module__ == module_name:
            yield from _iter_functions(vars(value), module_name)


def _classify_function(code: CodeType, name: str, *, is_property_setter: bool) -> WriterKind:
    """Return the kind of writer of `name` that `code` is, or no kind if it does not change it."""
    read_lines, assigning_lines, mutating_lines, counting_lines = set(), set(), set(), set()
    parameters = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]) - {
        "self",
        "cls",
    }
    has_result = assigns_argument = assigns_setting = increments_global = False
    instructions = list(dis.get_instructions(code))
    for index, (previous, instruction) in enumerate(pairwise(instructions)):
        opname, line = instruction.opname, instruction.line_number
        if opname in ("STORE_GLOBAL", "STORE_ATTR") and instruction.argval == name:
            assigning_lines.add(line)
            increments_global |= opname == "STORE_GLOBAL" and previous.argrepr in ("+=", "+")
            assigns_argument |= (
                "LOAD_FAST" in previous.opname
                and previous.argval in parameters
                and opname == "STORE_GLOBAL"
            )
            source = instructions[index - 1]
            assigns_setting |= (  # as in `_state.locale = locale`
                (opname, previous.opname) == ("STORE_ATTR", "LOAD_GLOBAL")
                and "LOAD_FAST" in source.opname
                and source.argval in parameters
                and not code.co_name.startswith("_")
            )
        elif opname in ("LOAD_GLOBAL", "LOAD_ATTR") and instruction.argval == name:
            read_lines.add(line)
        elif opname in _STORE_OPNAMES or (
            # In `other.extend(name)`, the method precedes `name`, which is only read.
            opname == "LOAD_ATTR" and instruction.argval in MUTATING_METHODS and line in read_lines
        ):
            mutating_lines.add(line)
        elif instruction.argrepr == "+=":
            counting_lines.add(line)
        elif opname == "RETURN_VALUE":
            has_result |= "CONST" not in previous.opname or previous.argrepr != "None"
    written_lines = assigning_lines | (read_lines & mutating_lines)
    issues_number = code.co_name == "__init__" or (has_result and len(parameters) <= 1)
    if increments_global and issues_number:
        return WriterKind.COUNTER | WriterKind.PUBLIC
    if not written_lines or code.co_name == "__init__":
        return WriterKind(0)
    if is_property_setter or assigns_setting or SETTER_PATTERN.fullmatch(code.co_name):
        return WriterKind.SETTER
    is_tested = bool(read_lines - written_lines) or "setdefault" in code.co_names
    is_memoizer = is_tested + has_result + (not parameters) >= 2
    if is_memoizer and not assigns_argument and written_lines.isdisjoint(counting_lines):
        return WriterKind.MEMOIZER
    return WriterKind(0) if code.co_name.startswith("_") else WriterKind.PUBLIC
