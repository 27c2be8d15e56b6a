"""Static analysis of what code does with the current date and time.

A read of the clock in the user's code is recognized by its name, which libraries share. Its value
is then followed through the bytecode. The code depends on the date, unless each path ends in a log
call, a time of day, or the difference between two reads.
"""

import math
import re
from collections.abc import Iterable
from enum import Flag, auto
from functools import lru_cache
from types import CodeType

from nbcheckpoint.serialization.operations import (
    Operation,
    Variable,
    find_operation,
    get_string,
    iter_operations,
)

# These return the current date, whichever class or module they belong to.
DATE_FUNCTIONS = frozenset({"now", "utcnow", "today", "yesterday", "tomorrow"})
# These use the current time if they have only this number of arguments.
_DEFAULT_TIME_FUNCTIONS = {"localtime": 0, "gmtime": 0, "ctime": 0, "asctime": 0, "strftime": 1}
_EPOCH_FUNCTIONS = frozenset({"time", "time_ns"})
_CLOCK_NAMES = DATE_FUNCTIONS.union(_DEFAULT_TIME_FUNCTIONS, _EPOCH_FUNCTIONS)
_SECONDS_PER_DAY = 86_400
_DAY_CONSTANT_PATTERN = re.compile(r"(?i)(\w+_)?(day|week)(_(s|sec|secs|seconds))?")
_UTC_FUNCTIONS = frozenset({"utcnow", "gmtime", "utcfromtimestamp", "datetime64"})
_FORMATTING_FUNCTIONS = frozenset({"str", "repr", "format", "join", "strftime"})
_FORMATTING_OPNAMES = frozenset(
    {"FORMAT_SIMPLE", "FORMAT_WITH_SPEC", "CONVERT_VALUE", "BUILD_STRING", "BUILD_TUPLE"}
)

# A function or class that converts to a date, such as `fromtimestamp`, `Timestamp` or `date_range`.
_DATE_TYPE_PATTERN = re.compile(r"(?i)\b(\w*timestamp|(to_)?date\w*|dt|period\w*|(local|gm|c)time)")
# A parser takes what such a text omits from the current date.
_RELATIVE_DATE_PATTERN = re.compile(
    r"(?i)now|today|yesterday|tomorrow|\d\d?:\d\d(:\d\d)? ?([ap]m)?|\w+ \w+ ago|(last|next) \w+"
)
_SQL_QUERY_PATTERN = re.compile(r"(?i)\b(select|where)\b")
_SQL_DATE_PATTERN = re.compile(
    r"(?i)\bcurrent_(date|timestamp)\b|\b(now|today|getdate|curdate)\(|'now'"
)
_TIME_OF_DAY_PATTERN = re.compile(r"([^%]*%[-_]?[HIMSfpXTR])+[^%]*")
_LOG_FUNCTION_PATTERN = re.compile(
    r"_?(p?print|log)(_\w+)?|debug|info|warn(ing)?|error|exception|critical"
    r"|set_(description|postfix)(_str)?"
)
_LOG_STREAM_PATTERN = re.compile(r"(?i)stdout|stderr|tqdm|p?bar|(\w+_)?log_?(f|file)?")


class ClockUse(Flag):
    """What code does with the clock."""

    READ = auto()  # It reads the date or the time, for any purpose.
    DURATION = auto()  # It subtracts one read from another.
    DATE = auto()  # Its results may depend on the date.
    UTC = auto()  # That date may be in another time zone than the local one.


_NO_USE = ClockUse(0)


@lru_cache(maxsize=4096)
def mentions_clock(code: CodeType) -> bool:
    """Return False if neither `code` nor the code nested in it can read the clock."""
    return not _CLOCK_NAMES.isdisjoint(code.co_names) or any(
        mentions_clock(constant)
        if type(constant) is CodeType
        else type(constant) is str and (_is_relative_date(constant) or is_date_query(constant))
        for constant in code.co_consts
    )


@lru_cache(maxsize=256)
def analyze_clock_use(codes: frozenset[CodeType]) -> ClockUse:
    """Return the use of the clock by `codes`, which may share variables and attributes."""
    if not any(map(mentions_clock, codes)):
        return _NO_USE
    return _ClockAnalysis(codes).classify_reads()


def classify_result(code: CodeType, offset: int) -> ClockUse:
    """Return the use that `code` makes of the time that its instruction at `offset` produces."""
    analysis = _ClockAnalysis([code])
    return analysis.classify_value(find_operation(analysis.operations, code, offset), set())


def list_read_offsets(code: CodeType) -> list[int]:
    """Return the offsets of the instructions of `code` that get a date from the module `time`."""
    reads = _ClockAnalysis([code]).reads if mentions_clock(code) else ()
    return [
        read.offset
        for read in reads
        if read.code is code and (not read.is_call or read.function_name in _DEFAULT_TIME_FUNCTIONS)
    ]


class _ClockAnalysis:
    """Follows the value of each read of the clock in `codes` to its uses."""

    def __init__(self, codes: Iterable[CodeType]) -> None:
        self.operations = [operation for code in codes for operation in iter_operations(code)]
        self._epoch_variables: set[Variable] = set()
        for operation in self.operations:
            is_store = operation.opname.startswith("STORE_") and operation.name
            if is_store and operation.operands and _is_epoch_read(operation.operands[0]):
                self._epoch_variables.add(operation.variable)
        self._day_counts = set(filter(self._is_day_count, self.operations))
        self.reads = self._day_counts.union(filter(is_date_read, self.operations))
        self._timestamp_variables = {
            read.consumer.variable
            for read in self.reads
            if read.consumer and read.consumer.opname.startswith("STORE_")
        }

    def classify_reads(self) -> ClockUse:
        """Return the union of the uses of all reads."""
        use = _NO_USE
        for operation in self.operations:
            if operation in self.reads:
                read_use = self.classify_value(operation, set())
                is_zoned = operation.function_name in DATE_FUNCTIONS and len(operation.operands) > 2
                if ClockUse.DATE in read_use and (
                    is_zoned
                    or operation.function_name in _UTC_FUNCTIONS
                    or operation in self._day_counts
                ):
                    use |= ClockUse.UTC
                use |= ClockUse.READ | read_use
            elif _is_epoch_read(operation):
                use |= ClockUse.READ
            elif _is_function_reference(operation):
                use |= ClockUse.READ | ClockUse.DATE
            elif operation.opname == "LOAD_CONST" and is_date_query(operation.value):
                use |= ClockUse.READ | ClockUse.DATE | ClockUse.UTC
        return use

    def classify_value(self, producer: Operation, visited: set[Variable]) -> ClockUse:
        """Return the use of the result of `producer`, apart from the `visited` variables."""
        consumer = producer.consumer
        if is_time_of_day(producer):
            return _NO_USE
        if consumer is None:
            return ClockUse.DATE
        is_first_operand = consumer.operands[0] is producer
        if consumer.opname.startswith("STORE_") and consumer.name and is_first_operand:
            return self._classify_variable(consumer, visited)
        if consumer.operator == "-" and all(map(self._is_timestamp, consumer.operands)):
            return ClockUse.DURATION
        if not is_first_operand and is_log_call(consumer):
            return _NO_USE
        is_derived = consumer.is_call or consumer.operator == "[]" or consumer.opname == "LOAD_ATTR"
        if (
            (is_derived and is_first_operand)
            or consumer.opname in _FORMATTING_OPNAMES
            or consumer.operator in ("+", "%")
            or consumer.function_name in _FORMATTING_FUNCTIONS
        ):
            return self.classify_value(consumer, visited)
        return ClockUse.DATE

    def _classify_variable(self, store: Operation, visited: set[Variable]) -> ClockUse:
        """Return the use of the value that `store` assigns, and add its variable to `visited`."""
        if store.variable in visited:
            return _NO_USE
        visited.add(store.variable)
        use = _NO_USE
        for operation in self.operations:
            if operation.opname.startswith("LOAD_") and operation.variable == store.variable:
                use |= self.classify_value(operation, visited)
                if ClockUse.DATE in use:
                    return use
        # A global or an attribute outlives the code, so it is a result unless it times the code.
        is_local = store.opname == "STORE_FAST"
        return use if is_local or ClockUse.DURATION in use else ClockUse.DATE

    def _is_day_count(self, operation: Operation) -> bool:
        """Return whether `operation` combines the Unix time with a number of days in seconds."""
        if not (operation.operator or operation.opname == "COMPARE_OP"):
            return False
        return any(map(self._depends_on_epoch, operation.operands)) and any(
            _get_constant_factor(operand) % _SECONDS_PER_DAY == 0 for operand in operation.operands
        )

    def _depends_on_epoch(self, operation: Operation) -> bool:
        """Return whether `operation` is arithmetic on the Unix time, other than a duration."""
        if operation.operator or operation.function_name in ("int", "round"):
            count = sum(map(self._depends_on_epoch, operation.operands))
            return count == 1 if operation.operator == "-" else count > 0
        is_load = operation.opname.startswith("LOAD_")
        return _is_epoch_read(operation) or (
            is_load and operation.variable in self._epoch_variables
        )

    def _is_timestamp(self, operation: Operation) -> bool:
        return operation in self.reads or operation.variable in self._timestamp_variables


def is_date_read(operation: Operation) -> bool:
    """Return whether `operation` is a call that returns the current date, in any type."""
    name, arguments = operation.function_name, operation.operands[2:]
    if not name or name in DATE_FUNCTIONS:
        return bool(name)
    if _DEFAULT_TIME_FUNCTIONS.get(name) == len(arguments):
        return _is_from_time_module(operation.operands[0])
    return bool(name == "parse" or _DATE_TYPE_PATTERN.fullmatch(name)) and any(
        _is_epoch_time(argument) or _is_relative_date(get_string(argument))
        for argument in arguments
    )


def _get_constant_factor(operation: Operation) -> float:
    """Return the product of the nonzero constants that `operation` multiplies, or else 1."""
    if operation.operator == "*":
        return math.prod(map(_get_constant_factor, operation.operands))
    if _DAY_CONSTANT_PATTERN.fullmatch(operation.name):
        return _SECONDS_PER_DAY
    is_constant = operation.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
    return operation.value or 1 if is_constant and type(operation.value) in (int, float) else 1


def _is_relative_date(text: str) -> bool:
    """Return whether `text` denotes a date only in relation to the current one."""
    return bool(_RELATIVE_DATE_PATTERN.fullmatch(text))


def _is_epoch_time(operation: Operation) -> bool:
    """Return whether `operation` is `time.time()`, or arithmetic on its result."""
    is_arithmetic = operation.operator or operation.function_name in ("int", "round")
    return _is_epoch_read(operation) or (
        bool(is_arithmetic) and any(map(_is_epoch_time, operation.operands))
    )


def _is_epoch_read(operation: Operation) -> bool:
    """Return whether `operation` is the call `time.time()`, or its equivalent."""
    is_candidate = operation.function_name in _EPOCH_FUNCTIONS and len(operation.operands) == 2
    return is_candidate and _is_from_time_module(operation.operands[0])


def _is_from_time_module(function: Operation) -> bool:
    """Return False if `function` loads a method that only shares a name with one in `time`."""
    return function.opname != "LOAD_ATTR" or function.owner_name.lstrip("_") == "time"


def _is_function_reference(operation: Operation) -> bool:
    """Return whether `operation` loads a function such as `datetime.now` without calling it."""
    call = operation.consumer
    return (
        operation.name in DATE_FUNCTIONS
        and bool(_DATE_TYPE_PATTERN.fullmatch(operation.owner_name))
        and not (call and call.is_call and call.operands[0] is operation)
    )


def is_time_of_day(operation: Operation) -> bool:
    """Return whether `operation` formats a time, and leaves out its date."""
    if operation.opname != "FORMAT_WITH_SPEC" and operation.function_name != "strftime":
        return False
    return any(map(_TIME_OF_DAY_PATTERN.fullmatch, map(get_string, operation.operands)))


def is_log_call(operation: Operation) -> bool:
    """Return whether `operation` is a call, with an unused result, that prints or logs."""
    if not (operation.consumer and operation.consumer.opname == "POP_TOP"):
        return False
    if operation.function_name == "write":
        return bool(_LOG_STREAM_PATTERN.fullmatch(operation.operands[0].owner_name))
    return bool(_LOG_FUNCTION_PATTERN.fullmatch(operation.function_name))


def is_date_query(constant: object) -> bool:
    """Return whether `constant` is an SQL query that uses the current date."""
    return type(constant) is str and bool(
        _SQL_QUERY_PATTERN.search(constant) and _SQL_DATE_PATTERN.search(constant)
    )
