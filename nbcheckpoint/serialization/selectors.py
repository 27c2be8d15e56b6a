"""Finds in bytecode the attributes and constant keys that an expression selects from a variable.

`parts` defines the text of each selector, and decides for a live value which of them apply.
"""

import json
from dis import Instruction, hasjump
from typing import Any

type Selectors = tuple[str, ...]

_CONSTANT_OPNAMES = {"LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"}
_VARIABLE_OPNAMES = {"LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME"}
_CONTAINER_OPNAMES = {"BUILD_LIST", "BUILD_MAP", "BUILD_SET", "BUILD_TUPLE"}
_MAX_KEY_INTEGER = 1 << 64


def read_selectors(instructions: list[Instruction], load_index: int) -> Selectors:
    """Return the selectors that are applied to the value that is loaded at `load_index`."""
    selectors, end = _read_chain(instructions, load_index + 1)
    if instructions[end].opname == "CONTAINS_OP" and not _is_jump_target(instructions, load_index):
        previous = instructions[load_index - 1]
        if _is_key(previous):
            return *selectors, "__contains__", _format_key(previous.argval, "()")
    return selectors


def _read_chain(instructions: list[Instruction], index: int) -> tuple[Selectors, int]:
    """Return the consecutive selectors from `index` on, and the index that follows them."""
    selectors: list[str] = []
    while True:
        instruction = instructions[index]
        if instruction.opname == "LOAD_ATTR":
            selectors.append(instruction.argval)
            index += 1
            if instruction.argval == "get" and (call := _read_get_call(instructions, index)):
                selectors.append(_format_key(call[0], "()"))
                index = call[1]
        elif subscript := _read_subscript(instructions, index):
            selectors.append(_format_key(subscript[0], "[]"))
            index = subscript[1]
        else:
            return tuple(selectors), index


def _read_subscript(instructions: list[Instruction], start: int) -> tuple[Any, int] | None:
    """Return the constant key or list of keys of a subscript at `start`, and the next index."""
    end = start
    while _is_key(instructions[end]):
        end += 1
    key: Any = [instruction.argval for instruction in instructions[start:end]]
    if (instructions[end].opname, instructions[end].arg) == ("BUILD_LIST", len(key)):
        end += 1
        is_tuple = instructions[end].opname == "LOAD_CONST" and not key
        if is_tuple and instructions[end + 1].opname == "LIST_EXTEND":
            key = instructions[end].argval
            end += 2
        if type(key) not in (list, tuple) or not all(type(item) is str for item in key):
            return None
    elif len(key) == 1:
        (key,) = key
    else:
        return None
    is_subscript = (instructions[end].opname, instructions[end].argrepr) == ("BINARY_OP", "[]")
    return (key, end + 1) if is_subscript else None


def _read_get_call(instructions: list[Instruction], index: int) -> tuple[Any, int] | None:
    """Return the constant key in the arguments of `get` at `index`, and the next index."""
    if instructions[index].opname == "PUSH_NULL":
        index += 1
    key = instructions[index]
    if not _is_key(key):
        return None
    index += 1
    argument_count = 1
    default = instructions[index]
    is_empty = default.opname in _CONTAINER_OPNAMES and not default.arg
    # The lowest bit of the operand of `LOAD_GLOBAL` marks a function that is about to be called.
    is_callee = default.opname == "LOAD_GLOBAL" and (default.arg or 0) & 1
    if is_empty or (default.opname in _CONSTANT_OPNAMES | _VARIABLE_OPNAMES and not is_callee):
        argument_count = 2
        index += 1
    is_call = (instructions[index].opname, instructions[index].arg) == ("CALL", argument_count)
    return (key.argval, index + 1) if is_call else None


def _is_key(instruction: Instruction) -> bool:
    value = instruction.argval
    return instruction.opname in _CONSTANT_OPNAMES and (
        type(value) is str or (type(value) is int and abs(value) < _MAX_KEY_INTEGER)
    )


def _is_jump_target(instructions: list[Instruction], index: int) -> bool:
    """Return whether control can reach `index` other than from the instruction before it."""
    start, end = instructions[index - 1].offset, instructions[index].offset
    return any(other.opcode in hasjump and start < other.argval <= end for other in instructions)


def _format_key(key: Any, brackets: str) -> str:
    return brackets[0] + json.dumps(key, ensure_ascii=False) + brackets[1]
