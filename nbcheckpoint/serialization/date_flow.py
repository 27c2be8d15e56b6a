"""Follows a date that one instruction of a library's function produces to that function's effects.

The analysis ignores the order of statements, and assumes that an unknown call passes its arguments
on to its result. It therefore errs towards reporting a flow.
"""

import inspect
import re
from collections.abc import Iterator
from enum import IntEnum
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

from nbcheckpoint.serialization.clock import (
    DATE_FUNCTIONS,
    ClockUse,
    classify_result,
    is_date_read,
    is_log_call,
    is_time_of_day,
)
from nbcheckpoint.serialization.operations import (
    Operation,
    Variable,
    find_operation,
    get_string,
    iter_operations,
)

# The code of these modules and functions uses the date for another purpose than its result.
_EXEMPT_MODULE_PATTERN = re.compile(
    r"(^|[._])(log(s|ger|gers|ging|uru)?|warnings|progress\w*|o?auth(entication|\d)?|sign(ers?|ing)"
    r"|cookie\w*|credentials?|tokens?|retry|retries|ssl|telemetry)($|[._])"
    r"|^(importlib|IPython|ipykernel|ipywidgets|jupyter_client|tqdm|rich|urllib3|zipfile|xlsxwriter"
    r"|openpyxl\.(packaging|writer)|matplotlib\.backends|statsmodels\.iolib|pandas\.io\.stata"
    r"|http\.server)\b"
)
_EXEMPT_FUNCTION_PATTERN = re.compile(r"(^|_)(log|warn|auth|credentials?|cookies?)($|_)")
# These record when they wrote a file.
_WRITER_PATTERN = re.compile(r"(^|_)(save|write|dump|export|serialize|cache)")
# A time under such a name measures or limits the library's own work, or names its log.
_TIMING_NAME_PATTERN = re.compile(
    r"(?i)(^|_)(start(ed)?|begin|end(ed)?|completed?|finish(ed)?|last|t0|tic|heartbeat)($|_)"
)
_TIMESTAMP_NAME_PATTERN = re.compile(
    rf"{_TIMING_NAME_PATTERN.pattern}|_(time|at)$|timestamp|creat|modif|updated"
)
_BOOKKEEPING_NAME_PATTERN = re.compile(r"(?i)expir|deadline|timeout|elapsed|(^|_)log(ging|dir|_|$)")
_CALENDAR_ATTRIBUTE_PATTERN = re.compile(
    r"(tm_)?(year|mon(th)?|[mwy]?days?)|date|(iso)?weekday|isocalendar|toordinal"
)
_TIME_ATTRIBUTES = frozenset(
    {"tzinfo", "tzname", "utcoffset", "dst", "tm_isdst", "tm_gmtoff", "tm_zone", "time", "hour"}
    | {"minute", "second", "microsecond", "tm_hour", "tm_min", "tm_sec"}
)
_DATE_FORMAT_PATTERN = re.compile(r"([^%]*%-?[aAbBdejmyYFDUVWx])+[^%]*")
_MUTATING_SUFFIXES = ("_APPEND", "_EXTEND", "_ADD", "_UPDATE", "_MERGE")


class DateUse(IntEnum):
    """How a value depends on the clock."""

    NONE = 0
    TIMESTAMP = 1  # It is, or contains, the time of the read.
    CALENDAR = 2  # It was computed from the date.


class DateFlow(NamedTuple):
    """The `use` of the date in what a call returns, or stores in one of its arguments."""

    use: DateUse
    is_returned: bool = True
    is_stored: bool = False


_NO_FLOW = DateFlow(DateUse.NONE, is_returned=False)


@lru_cache(maxsize=4096)
def trace_date(
    module: str, code: CodeType, offset: int, flow: DateFlow, is_internal: bool = False
) -> DateFlow:
    """Return the flow out of `code`, of `module`, whose instruction at `offset` has `flow`.

    Args:
        is_internal: `code` is far below the user's call, so its timestamps are not a result.
    """
    if _EXEMPT_MODULE_PATTERN.search(module) or _EXEMPT_FUNCTION_PATTERN.search(code.co_name):
        return _NO_FLOW
    result = _FlowAnalysis(code, offset, flow, is_internal).compute_flow()
    if result.use is DateUse.TIMESTAMP and _WRITER_PATTERN.search(code.co_name):
        return _NO_FLOW
    return result


@lru_cache(maxsize=4096)
def is_date_kept(code: CodeType, offset: int, flow: DateFlow) -> bool:
    """Return whether the user's `code` keeps the date of its call at `offset`, which has `flow`."""
    if flow.is_stored:
        return True
    consumer = find_operation(iter_operations(code), code, offset).consumer
    if consumer and consumer.opname == "POP_TOP":
        return False
    return flow.use is DateUse.CALENDAR or ClockUse.DATE in classify_result(code, offset)


@lru_cache(maxsize=4096)
def find_call(code: CodeType, offset: int) -> Operation:
    """Return the call of the method that `code` loads at `offset`, or else the operation there."""
    operation = find_operation(list(iter_operations(code)), code, offset)
    consumer = operation.consumer
    is_called = consumer and consumer.is_call and consumer.operands[0] is operation
    return consumer if consumer and is_called and operation.opname == "LOAD_ATTR" else operation


class _FlowAnalysis:
    """Marks the operations and variables of `code` that depend on its instruction at `offset`."""

    def __init__(self, code: CodeType, offset: int, flow: DateFlow, is_internal: bool) -> None:
        self._timing_pattern = _TIMESTAMP_NAME_PATTERN if is_internal else _TIMING_NAME_PATTERN
        self._operations = list(iter_operations(code))
        self._uses: dict[Operation | Variable, DateUse] = {}
        self._returned_use = self._stored_use = DateUse.NONE
        variadic_flags = code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        count = code.co_argcount + code.co_kwonlyargcount + variadic_flags.bit_count()
        self._parameters = code.co_varnames[:count]
        self._time_variables = {
            operation.variable
            for operation in self._operations
            if operation.opname.startswith("STORE_") and operation.operands
            if operation.operands[0].function_name in DATE_FUNCTIONS
        }
        source = find_operation(self._operations, code, offset)
        self._uses[source] = flow.use
        # A native constructor, such as pydantic's, stores the result of a callback.
        is_initializer = code.co_name == "__init__" and any(
            operand.name == "self" for operand in source.operands[2:]
        )
        if flow.is_stored or is_initializer:
            for operand in source.operands:
                self._store_in(operand, flow.use)

    def compute_flow(self) -> DateFlow:
        """Return what leaves the function."""
        earlier_uses = None
        while earlier_uses != self._uses:
            earlier_uses = self._uses.copy()
            for operation in self._operations:
                self._visit(operation)
        use = max(self._returned_use, self._stored_use)
        return DateFlow(use, bool(self._returned_use), bool(self._stored_use))

    def _visit(self, operation: Operation) -> None:
        opname, operands = operation.opname, operation.operands
        if opname.startswith("LOAD_") and not operands:
            self._mark(operation, self._uses.get(operation.variable, DateUse.NONE))
            return
        use = self._get_operand_use(operation)
        if not use:
            return
        if opname in ("RETURN_VALUE", "YIELD_VALUE", "GET_ITER") or (
            opname in ("POP_JUMP_IF_TRUE", "POP_JUMP_IF_FALSE") and use is DateUse.CALENDAR
        ):
            self._returned_use = max(self._returned_use, use)
        elif opname in ("STORE_ATTR", "STORE_SUBSCR"):
            self._store_in(operands[min(1, len(operands) - 1)], use)
        elif opname.startswith("STORE_"):
            self._mark(operation.variable, use)
        elif opname.endswith(_MUTATING_SUFFIXES):  # The container is not among the operands.
            self._returned_use = max(self._returned_use, use)
        elif operation.is_call and operation.consumer and operation.consumer.opname == "POP_TOP":
            has_receiver = operands[0].opname == "LOAD_ATTR" and operands[0].name != "__setattr__"
            for owner in operands[:1] if has_receiver else operands[2:3]:
                self._store_in(owner, use)
            if operation.function_name == "write" and use is DateUse.CALENDAR:
                self._stored_use = use
        self._mark(operation, use)

    def _get_operand_use(self, operation: Operation) -> DateUse:
        """Return how the result of `operation` depends on the date through its operands."""
        use = DateUse.NONE
        for operand, label in _iter_labeled_operands(operation):
            operand_use = max(self._uses.get(item, DateUse.NONE) for item in _list_sources(operand))
            is_timing = operand_use is DateUse.TIMESTAMP and self._timing_pattern.search(label)
            if operand_use and not (is_timing or _BOOKKEEPING_NAME_PATTERN.search(label)):
                use = max(use, operand_use)
        if not use or is_time_of_day(operation) or is_log_call(operation):
            return DateUse.NONE
        if operation.opname == "LOAD_ATTR":
            if operation.name in _TIME_ATTRIBUTES:
                return DateUse.NONE
            is_calendar = bool(_CALENDAR_ATTRIBUTE_PATTERN.fullmatch(operation.name))
        elif operation.operator == "-" and use is DateUse.TIMESTAMP:
            return DateUse.NONE if self._is_duration(operation) else DateUse.CALENDAR
        elif operation.opname == "IS_OP":
            return DateUse.NONE
        else:
            texts = list(map(get_string, operation.operands))
            is_arithmetic = operation.operator not in ("", "[]", "%") and not any(texts)
            is_formatted = any(map(_DATE_FORMAT_PATTERN.fullmatch, texts))
            is_calendar = is_arithmetic or is_formatted or operation.opname == "COMPARE_OP"
        return DateUse.CALENDAR if is_calendar else use

    def _is_duration(self, subtraction: Operation) -> bool:
        """Return whether `subtraction` is the difference between two times of the same run."""
        if subtraction.consumer and subtraction.consumer.name == "days":
            return False
        return all(
            self._uses.get(operand)
            or is_date_read(operand)
            or operand.variable in self._time_variables
            or (operand.name != "start" and _TIMING_NAME_PATTERN.search(operand.name))
            or (operand.name == "start" and operand.name not in self._parameters)
            for operand in subtraction.operands
        )

    def _store_in(self, owner: Operation, use: DateUse) -> None:
        """Record that the date is stored in the variables from which `owner` is computed."""
        for operand in owner.operands:
            self._store_in(operand, use)
        if owner.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
            if owner.name in self._parameters or owner.name in owner.code.co_freevars:
                self._stored_use = max(self._stored_use, use)
            else:
                self._mark(owner.variable, use)
                for alias in self._iter_assigned_parts(owner.variable):
                    if alias in self._parameters:
                        self._stored_use = max(self._stored_use, use)

    def _iter_assigned_parts(self, variable: Variable) -> Iterator[str]:
        """Yield each variable of which `variable` is assigned an attribute or an item."""
        for operation in self._operations:
            if operation.opname.startswith("STORE_") and operation.variable == variable:
                while operation.operands and not operation.operands[0].is_call:
                    operation = operation.operands[0]
                yield operation.name

    def _mark(self, key: Operation | Variable, use: DateUse) -> None:
        if use > self._uses.get(key, DateUse.NONE):
            self._uses[key] = use


def _list_sources(operand: Operation) -> list[Operation]:
    """Return `operand` and the operations that may have produced its value instead."""
    sources = [operand]
    for source in sources:
        sources += (item for item in source.alternatives if item not in sources)
    return sources


def _iter_labeled_operands(operation: Operation) -> Iterator[tuple[Operation, str]]:
    """Pair each operand of `operation` with the attribute, key or keyword that receives it."""
    operands = operation.operands
    labels = [""] * len(operands)
    if operation.opname == "STORE_ATTR":
        operands, labels = operands[:1], [operation.name]
    elif operation.opname == "STORE_SUBSCR" and len(operands) == 3:
        labels = [get_string(operands[2]), "", ""]
    elif operation.opname in ("BUILD_MAP", "MAP_ADD"):
        labels = ["", *map(get_string, operands)]
    elif operation.opname == "CALL_KW" and operands and type(operands[-1].value) is tuple:
        keywords = operands[-1].value
        labels[len(operands) - len(keywords) - 1 : -1] = keywords
    return zip(operands, labels, strict=False)
