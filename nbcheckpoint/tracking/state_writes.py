"""Finds in a library function's bytecode the state, outside its own frame, that it configures."""

import dis
import re
from enum import Enum, auto
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import CodeType
from typing import NamedTuple

SETTER_PATTERN = re.compile(
    r"_?((un)?set|(un|de)?register|(de)?activate|enable|disable|configure|use|add|switch)"
    r"([_A-Z]\w*)?|set[a-z]+"
)
# A function that only clears a container says nothing about its purpose.
MUTATING_METHODS = frozenset(
    {"append", "extend", "insert", "add", "update", "setdefault", "pop", "remove", "set"}
)
# These fill a queue, whose items a hit must not send again, unless the function is named a setter.
_QUEUE_METHODS = ("append", "extend")
# These remove or look up an item, so their arguments are no settings.
_LOOKUP_METHODS = ("pop", "setdefault")
_STORING_NAMES = MUTATING_METHODS.difference(_QUEUE_METHODS, _LOOKUP_METHODS) | {"setattr"}
_WRITING_NAMES = MUTATING_METHODS | _STORING_NAMES
_INITIALIZER_NAMES = ("__init__", "__new__", "__post_init__", "__setstate__")
_OPERATOR_PATTERN = re.compile(r"__(set|del)(attr|item)__")
_STORE_ATTR, _STORE_DEREF, _DELETE_SUBSCR, *_OTHER_STORES = _WRITE_OPCODES = [
    dis.opmap[name]
    for name in ("STORE_ATTR", "STORE_DEREF", "DELETE_SUBSCR", "STORE_GLOBAL", "STORE_SUBSCR")
]
_OTHER_OPCODES = bytes(set(range(256)).difference(_WRITE_OPCODES))
# `STORE_ATTR` on the first parameter, which may be loaded together with another variable.
_RECEIVER_STORE_PATTERN = re.compile(
    rb"(?:\x%02x\0|\x%02x[%s])\x%02x"
    % (
        dis.opmap["LOAD_FAST_BORROW"],
        dis.opmap["LOAD_FAST_BORROW_LOAD_FAST_BORROW"],
        re.escape(bytes(range(0, 256, 16))),
        _STORE_ATTR,
    )
)
_CACHE_OPCODE = dis.opmap["CACHE"]
_NO_RESULT_PREFIXES = ("POP_", "STORE_", "DELETE_", "JUMP", "NO", "RESUME", "MAKE_CELL", "COPY_")
_SUBSCRIPT_OPERATOR = [name for name, _ in dis._nb_ops].index("NB_SUBSCR")  # type: ignore[attr-defined]
_RETURN_VALUE_OPCODE = dis.opmap["RETURN_VALUE"]
_NONE_INSTRUCTION = (lambda: None).__code__.co_code[-4:-2]
_MAX_STACK_UNDERFLOW = 8


class Root(Enum):
    """The kind of variable through which a function reaches some state."""

    GLOBAL = auto()
    CLOSURE = auto()
    RECEIVER = auto()  # `self` or `cls`
    IMPORT = auto()  # The first name is a module that the function imports.


class StatePath(NamedTuple):
    """The variable and the attributes, `names`, that lead from `root` to some state.

    Attributes:
        is_assigned: The function rebinds the last name, as opposed to mutating its value.
        is_partial: Items or calls follow `names`, so the state is somewhere inside their value.
    """

    root: Root
    names: tuple[str, ...]
    is_assigned: bool = False
    is_partial: bool = False


class ConfiguredState(NamedTuple):
    """The `paths` that a function writes. `is_explicit`: its name or an argument shows that."""

    paths: set[StatePath]
    is_explicit: bool


class _Method(NamedTuple):
    owner: StatePath
    name: str


class _Argument(Enum):
    """The stack item for one of the function's arguments, unchanged."""

    VALUE = auto()


type _StackItem = StatePath | _Method | _Argument | None

_MODULE_PATH = StatePath(Root.GLOBAL, ("__dict__",))  # the function's own module
_MODULE_LOOKUP = [StatePath(Root.GLOBAL, ("sys", "modules")), StatePath(Root.GLOBAL, ("__name__",))]


def is_named_like_setter(code: CodeType) -> bool:
    """Return whether `code`, or the class that it initializes, has the name of a setter."""
    *owners, name = code.co_qualname.split(".")
    if owners and name in ("__init__", "__enter__"):
        name = owners[-1]
    return bool(SETTER_PATTERN.fullmatch(name) or _OPERATOR_PATTERN.fullmatch(name))


def has_result(code: CodeType) -> bool:
    """Return whether `code` can return anything but None."""
    return_count = code.co_code[::2].count(_RETURN_VALUE_OPCODE)
    return return_count > code.co_code.count(_NONE_INSTRUCTION + bytes([_RETURN_VALUE_OPCODE]))


def may_write_state(code: CodeType) -> bool:
    """Return False if `find_configured_state(code)` would find no path. This is much faster."""
    instructions, names = code.co_code, code.co_names
    opcodes = instructions[::2].translate(None, _OTHER_OPCODES)
    if not opcodes and _WRITING_NAMES.isdisjoint(names):
        return bool(SETTER_PATTERN.fullmatch(code.co_name))
    if is_named_like_setter(code):
        return True
    has_receiver = _has_receiver(code)
    attribute_count = opcodes.count(_STORE_ATTR)
    if has_receiver and code.co_name in _INITIALIZER_NAMES:
        attribute_count -= len(_RECEIVER_STORE_PATTERN.findall(instructions))
    has_store = bool(
        attribute_count
        or (code.co_freevars and _STORE_DEREF in opcodes)
        or any(map(opcodes.__contains__, _OTHER_STORES))
        or not _STORING_NAMES.isdisjoint(names)
    )
    if has_store and _count_parameters(code) > has_receiver:
        return True
    has_removal = _DELETE_SUBSCR in opcodes or any(map(names.__contains__, _LOOKUP_METHODS))
    return (has_store or has_removal) and not has_result(code)


def _has_receiver(code: CodeType) -> bool:
    return bool(code.co_argcount) and code.co_varnames[0] in ("self", "cls")


def _count_parameters(code: CodeType) -> int:
    variadic_count = (code.co_flags & (CO_VARARGS | CO_VARKEYWORDS)).bit_count()
    return code.co_argcount + code.co_kwonlyargcount + variadic_count


def find_configured_state(code: CodeType) -> ConfiguredState:
    """Return what the function `code` writes, if it is a setter.

    A setter has no result, is named like one, or stores an argument unchanged. Any other function
    computes a result, and writes only to its caches and counters.
    """
    interpreter = _WriteInterpreter(code)
    interpreter.run_instructions()
    is_explicit = interpreter.stores_argument or is_named_like_setter(code)
    is_setter = is_explicit or not has_result(code)
    return ConfiguredState(interpreter.paths if is_setter else set(), is_explicit)


def find_all_writes(code: CodeType) -> set[StatePath]:
    """Return what the function `code` writes, whether or not it is a setter."""
    interpreter = _WriteInterpreter(code)
    interpreter.run_instructions()
    return interpreter.paths


class _WriteInterpreter:
    """Executes `code` in a straight line, with a `StatePath` in place of each shared value."""

    def __init__(self, code: CodeType) -> None:
        self.paths: set[StatePath] = set()
        self.stores_argument = False
        self._code = code
        self._is_named_like_setter = is_named_like_setter(code)
        self._stack: list[_StackItem] = []
        self._variables: dict[int, _StackItem] = dict.fromkeys(
            range(_count_parameters(code)), _Argument.VALUE
        )
        if _has_receiver(code):
            is_new = code.co_name in _INITIALIZER_NAMES
            self._variables[0] = None if is_new else StatePath(Root.RECEIVER, ())
        first_index = len({*code.co_varnames, *code.co_cellvars})
        self._free_paths = {
            index: StatePath(Root.CLOSURE, (name,))
            for index, name in enumerate(code.co_freevars, first_index)
            if name != "__class__"
        }

    def run_instructions(self) -> None:
        """Fill `paths` and `stores_argument`."""
        instructions = self._code.co_code
        prefix = 0
        for opcode, low_byte in zip(instructions[::2], instructions[1::2], strict=True):
            if opcode == dis.EXTENDED_ARG:
                prefix = (prefix | low_byte) << 8
            elif opcode != _CACHE_OPCODE:
                if len(self._stack) < _MAX_STACK_UNDERFLOW:  # Branches unbalance the stack.
                    self._stack[:0] = [None] * _MAX_STACK_UNDERFLOW
                self._run_instruction(opcode, prefix | low_byte)
                prefix = 0

    def _run_instruction(self, opcode: int, argument: int) -> None:
        stack, names = self._stack, self._code.co_names
        match opname := dis.opname[opcode]:
            case "LOAD_FAST_BORROW" | "LOAD_FAST" | "LOAD_FAST_CHECK":
                stack.append(self._variables.get(argument))
            case "LOAD_GLOBAL":
                stack.append(StatePath(Root.GLOBAL, (names[argument >> 1],)))
                if argument & 1:
                    stack.append(None)
            case "LOAD_ATTR":
                owner, name = stack.pop(), names[argument >> 1]
                if argument & 1:
                    stack += _Method(owner, name) if type(owner) is StatePath else None, None
                else:
                    stack.append(_select_attribute(owner, name))
            case "CALL" | "CALL_KW" | "CALL_FUNCTION_EX":
                start = dis.stack_effect(opcode, argument) - 1
                function, *arguments = stack[start:]
                stack[start:] = [self._call_function(function, arguments)]
            case "STORE_FAST":
                self._store_variable(argument)
            case "LOAD_FAST_BORROW_LOAD_FAST_BORROW" | "LOAD_FAST_LOAD_FAST":
                stack += map(self._variables.get, divmod(argument, 16))
            case "STORE_FAST_LOAD_FAST":
                self._store_variable(argument >> 4)
                stack.append(self._variables.get(argument & 15))
            case "IMPORT_NAME":
                stack[-2:] = [StatePath(Root.IMPORT, (names[argument >> 2],))]
            case "IMPORT_FROM":
                stack.append(_select_attribute(stack[-1], names[argument]))
            case "LOAD_DEREF":
                stack.append(self._free_paths.get(argument) or self._variables.get(argument))
            case "STORE_DEREF" if path := self._free_paths.get(argument):
                self._record_write(path._replace(is_assigned=True), stack.pop())
            case "STORE_GLOBAL":
                self._record_write(StatePath(Root.GLOBAL, (names[argument],), True), stack.pop())
            case "STORE_ATTR":
                target = _select_attribute(stack.pop(), names[argument])
                target = target and target._replace(is_assigned=not target.is_partial)
                self._record_write(target, stack.pop())
            case "STORE_SUBSCR":
                self._record_write(stack[-2], stack[-3])
                del stack[-3:]
            case "DELETE_SUBSCR":
                self._record_write(stack[-2], None)
                del stack[-2:]
            case "BINARY_OP" if argument == _SUBSCRIPT_OPERATOR:
                is_own_module = stack[-2:] == _MODULE_LOOKUP
                stack[-2:] = [_MODULE_PATH if is_own_module else _select_part(stack[-2])]
            case _:
                effect = dis.stack_effect(opcode, argument, jump=False)
                if effect < 0:
                    del stack[effect:]
                stack += [None] * effect
                if effect <= 0 and not opname.startswith(_NO_RESULT_PREFIXES):
                    stack[-1:] = [None]

    def _store_variable(self, index: int) -> None:
        """Pop a value. A parameter that is normalized, as in `x = int(x)`, stays an argument."""
        value = self._stack.pop()
        is_default = type(value) is StatePath and not value.is_partial
        if is_default or self._variables.get(index) is not _Argument.VALUE:
            self._variables[index] = value

    def _call_function(self, function: _StackItem, arguments: list[_StackItem]) -> _StackItem:
        """Record the write if `function` mutates its owner, and return the result of the call."""
        if self._is_named_like_setter:  # It may let another function do the writing.
            for argument in arguments:
                if type(argument) is StatePath and argument.names:
                    self._record_write(_select_part(argument), None)
        if function == StatePath(Root.GLOBAL, ("globals",)):
            return _MODULE_PATH
        if type(function) is not _Method:
            is_setattr = function == StatePath(Root.GLOBAL, ("setattr",))
            if is_setattr and len(arguments) > 1:
                self._record_write(arguments[1], arguments[-1])
            return _select_part(function)
        is_queue = function.name in _QUEUE_METHODS and not self._is_named_like_setter
        if function.name in MUTATING_METHODS and not is_queue:
            is_lookup = function.name in _LOOKUP_METHODS
            self._record_write(function.owner, None if is_lookup else arguments[-1])
        return _select_part(function.owner)

    def _record_write(self, target: _StackItem, value: _StackItem) -> None:
        if type(target) is StatePath:
            self.paths.add(target)
            self.stores_argument |= value is _Argument.VALUE


def _select_attribute(owner: _StackItem, name: str) -> StatePath | None:
    if type(owner) is not StatePath:
        return None
    return owner if owner.is_partial else StatePath(owner.root, (*owner.names, name))


def _select_part(owner: _StackItem) -> StatePath | None:
    return StatePath(owner.root, owner.names, False, True) if type(owner) is StatePath else None
