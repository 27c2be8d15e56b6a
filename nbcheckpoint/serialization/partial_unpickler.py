"""An unpickler that continues after an object fails to load, and finds what refers to that object.

The C unpickler cannot continue after an exception, so this extends the slower Python one.
"""

import pickle
import pickletools
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from nbcheckpoint.errors import summarize_error
from nbcheckpoint.serialization.containers import ATOMIC_TYPES

type _OpcodeHandler = Callable[[Any], None]

# These leave their first operand on the stack. Any other opcode pushes a new object, or nothing.
_IN_PLACE_OPNAMES = {"APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD"}
_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}


def _guard_handler(code: int, handler: _OpcodeHandler) -> _OpcodeHandler:
    """Return a handler for the opcode `code` that calls `handler` through `_run_opcode`."""
    return lambda unpickler: unpickler._run_opcode(_OPCODES[code], partial(handler, unpickler))


class PartialUnpickler(pickle._Unpickler):
    """An unpickler that replaces each object that fails to load by a placeholder.

    A value that `find_failures` lists is incomplete, and must not be used.
    """

    dispatch: ClassVar[dict[int, _OpcodeHandler]] = {
        code: _guard_handler(code, handler) for code, handler in pickle._Unpickler.dispatch.items()
    }
    stack: list[Any]
    metastack: list[list[Any]]  # the stack below each MARK
    pop_mark: Callable[[], list[Any]]

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._history: list[list[Any]] = []  # each opcode's operands; this keeps their IDs valid
        self._referrers: defaultdict[int, list[Any]] = defaultdict(list)  # by ID of the referent
        self._errors: list[tuple[Any, str]] = []  # each incomplete object, and the cause

    def find_failures(self, values: dict[str, Any]) -> dict[str, str]:
        """Return the first error for each of `values` that reaches an object that failed."""
        causes: dict[int, str] = {}
        for failed_object, cause in self._errors:
            worklist = [failed_object]
            for obj in worklist:
                if id(obj) not in causes:
                    causes[id(obj)] = cause
                    worklist += self._referrers[id(obj)]
        return {name: causes[id(value)] for name, value in values.items() if id(value) in causes}

    def _run_opcode(self, opcode: pickletools.OpcodeInfo, run_handler: Callable[[], None]) -> None:
        """Call `run_handler`, and record that its result depends on the operands of `opcode`."""
        if pickletools.markobject in opcode.stack_before:
            stack, marked_items = self.metastack[-1], self.stack
            start = len(stack) - opcode.stack_before.index(pickletools.markobject)
        else:
            stack, marked_items = self.stack, []
            start = max(len(stack) - len(opcode.stack_before), 0)
        operands = stack[start:] + marked_items
        if (
            opcode.name == "POP"
        ):  # It discards the result of a call that set the state of an object.
            operands += self._history[-1]
        self._history.append(operands)
        try:
            if opcode.name == "BUILD":
                _check_state(*operands)
            run_handler()
        except Exception as error:
            if not opcode.stack_after:  # STOP ends the load with an exception.
                raise
            if self.stack is not stack:
                self.pop_mark()
            stack[start:] = [operands[0] if opcode.name in _IN_PLACE_OPNAMES else object()]
            self._errors.append((stack[-1], summarize_error(error)))
        if self.stack and type(self.stack[-1]) not in ATOMIC_TYPES:
            for operand in operands:
                self._referrers[id(operand)].append(self.stack[-1])


def _check_state(obj: Any, state: Any) -> None:
    """Reject a `state` that `obj` cannot take, as the C unpickler does even if it is falsy."""
    attributes = state[0] if isinstance(state, tuple) and len(state) == 2 else state
    if not hasattr(obj, "__setstate__") and not isinstance(attributes, dict | None):
        raise pickle.UnpicklingError(f"{type(obj).__qualname__} cannot take its stored state")
