"""Links each instruction of a code object to those that produce its operands."""

import dis
from collections.abc import Iterable, Iterator
from types import CodeType

from nbcheckpoint.serialization.bytecode import list_instructions

# The code object of a local variable, or else whether it is an attribute; and its name.
type Variable = tuple[CodeType | bool, str]

_SINGLE_OPERAND_OPNAMES = frozenset(
    {"LOAD_ATTR", "LOAD_SPECIAL", "UNPACK_SEQUENCE", "UNPACK_EX", "GET_ITER", "RETURN_VALUE"}
)
_NO_RESULT_PREFIXES = ("STORE_", "DELETE_", "POP_", "RETURN_", "JUMP_", "RESUME", "END_FOR")
_NO_RESULT_SUFFIXES = ("_APPEND", "_EXTEND", "_ADD", "_UPDATE", "_MERGE")
_UNCONDITIONAL_PREFIXES = ("JUMP_", "RETURN_VALUE", "RAISE_", "RERAISE")


class Operation:
    """An instruction of `code`, with those that produce its `operands` and consume its result.

    Attributes:
        alternatives: The operations that produce the same stack item on paths that join this one.
    """

    def __init__(self, code: CodeType, instruction: dis.Instruction) -> None:
        self.code = code
        self.offset = instruction.offset
        self.opname = instruction.opname
        self.value = instruction.argval
        self.operator = instruction.argrepr if self.opname == "BINARY_OP" else ""
        self.operands: list[Operation] = []
        self.alternatives: list[Operation] = []
        self.consumer: Operation | None = None
        is_named = instruction.opcode not in dis.hasconst and type(self.value) is str
        self.name: str = self.value if is_named else ""

    @property
    def is_call(self) -> bool:
        """Whether this is a call, whose first two operands are the function and `self` or NULL."""
        return self.opname in ("CALL", "CALL_KW") and len(self.operands) >= 2

    @property
    def function_name(self) -> str:
        """The last name in the expression that is called, or "" if this is no call."""
        return self.operands[0].name if self.is_call else ""

    @property
    def owner_name(self) -> str:
        """The name before the dot if this loads an attribute, or else ""."""
        return self.operands[0].name if self.opname == "LOAD_ATTR" and self.operands else ""

    @property
    def variable(self) -> Variable:
        """The namespace and the name of the variable or attribute that this loads or stores."""
        if "FAST" in self.opname:
            return self.code, self.name
        return self.opname.endswith("ATTR"), self.name


def iter_operations(code: CodeType) -> Iterator[Operation]:
    """Yield the operations of `code` and of its nested code, linked by simulating the stack.

    A value on a path that joins another gets no consumer.
    """
    stack: list[Operation] = []
    stacks_at_targets: dict[int, list[Operation]] = {}
    joining_stacks: list[tuple[int, list[Operation]]] = []  # each with the offset of its target
    for instruction in list_instructions(code):
        for offset in sorted(stacks_at_targets):
            if offset <= instruction.offset:
                stack_at_target = stacks_at_targets.pop(offset)
                stack = stack or stack_at_target
        for offset, joining_stack in joining_stacks:
            if offset <= instruction.offset:
                stack = stack or joining_stack.copy()
                for item, other in zip(stack, joining_stack, strict=False):
                    if item is not other:
                        item.alternatives.append(other)
        joining_stacks = [entry for entry in joining_stacks if entry[0] > instruction.offset]
        operation = Operation(code, instruction)
        opname = operation.opname
        effect = dis.stack_effect(dis.opmap[opname], instruction.arg, jump=False)
        pop_count = _count_operands(operation, effect)
        split_index = max(0, len(stack) - pop_count)
        operation.operands = stack[split_index:]
        stack[split_index:] = [operation] * (pop_count + effect)
        for operand in operation.operands:
            operand.consumer = operation
        if opname.startswith(("POP_JUMP", "JUMP_FORWARD")):
            joining_stacks.append((operation.value, stack.copy()))
        if opname.startswith("POP_JUMP"):
            stacks_at_targets[operation.value] = stack.copy()
        elif opname.startswith(_UNCONDITIONAL_PREFIXES):
            stack = []
        yield operation
        if type(operation.value) is CodeType:
            yield from iter_operations(operation.value)


def _count_operands(operation: Operation, stack_effect: int) -> int:
    """Return the number of stack items that `operation`, which has `stack_effect`, uses."""
    opname = operation.opname
    if opname in ("COPY", "SWAP"):
        return int(operation.value)
    if opname in _SINGLE_OPERAND_OPNAMES:
        return 1
    if opname == "LOAD_GLOBAL":
        return 0
    has_result = not (
        opname.startswith(_NO_RESULT_PREFIXES) or opname.endswith(_NO_RESULT_SUFFIXES)
    )
    return max(0, has_result - stack_effect)


def find_operation(operations: Iterable[Operation], code: CodeType, offset: int) -> Operation:
    """Return the last of the `operations` of `code` that starts at or before `offset`."""
    return [item for item in operations if item.code is code and item.offset <= offset][-1]


def get_string(operation: Operation) -> str:
    """Return the string constant that `operation` loads, or ""."""
    is_string = operation.opname == "LOAD_CONST" and type(operation.value) is str
    return operation.value if is_string else ""
