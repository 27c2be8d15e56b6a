"""Observes the reads of the date in libraries, and reports those that can reach the user's code.

A read is followed outwards through the stack, until a frame discards it or the user's code gets it.
"""

import dis
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import date, datetime
from functools import partial
from types import FrameType
from typing import Any

from nbcheckpoint._cpython import get_frame, override_class_methods
from nbcheckpoint.serialization.clock import DATE_FUNCTIONS, is_date_read
from nbcheckpoint.serialization.scopes import is_user_module
from nbcheckpoint.tracking.hooks import (
    STEP_INVOCATION_MODULE,
    Hook,
    HookedCall,
    is_tracking,
    resume_tracking,
    suspend_tracking,
)
lazy from nbcheckpoint.serialization import date_flow

# The audit event for a date that a result may depend on. Its argument says whether it has a zone.
DATE_EVENT = "nbcheckpoint.date"

_MAX_CURRENT_TIME_AGE = 60  # seconds; a Unix time this recent is assumed to come from `time.time`
_MAX_INTERFACE_DEPTH = 3  # frames; a timestamp that is stored further down is the library's own
_LOAD_ATTR_OPCODE = dis.opmap["LOAD_ATTR"]
_DATEUTIL_MODULE = "dateutil.parser._parser"
# These pass the result of a function on to the user's code, which is not on their stack.
_EXECUTOR_PREFIXES = (
    *("concurrent.futures.", "multiprocessing.", "asyncio.events", "joblib.externals."),
    STEP_INVOCATION_MODULE,
)


class _ObservedMethod:
    """A descriptor that reports each lookup of a class method, and returns the original method."""

    def __init__(self, method: Any, observer: Callable[[FrameType, type], None]) -> None:
        self.__wrapped__ = method
        self._observer = observer

    def __get__(self, instance: Any, owner: type) -> Any:
        frame = get_frame(0).f_back  # A native thread has none.
        # The static analysis of the user's code finds its own reads.
        if frame and is_tracking() and not (_is_user_frame(frame) and _is_at_attribute(frame)):
            with suspend_tracking():
                _observe_read(self._observer, frame, owner)
        return self.__wrapped__.__get__(instance, owner)


def _observe_read(observer: Callable[..., None], *arguments: Any) -> None:
    """Call `observer`. If it fails to analyze a read, count that read as kept."""
    try:
        observer(*arguments)
    except Exception:
        with resume_tracking():
            sys.audit(DATE_EVENT, False)


def observe_date_methods() -> AbstractContextManager[None]:
    """Return a context manager in which the methods of `datetime` raise `DATE_EVENT`."""
    return override_class_methods(_METHODS)


def _handle_clock_method(frame: FrameType, cls: type, *, is_utc: bool = False) -> None:
    if frame.f_globals.get("__name__") == _DATEUTIL_MODULE and frame.f_code.co_name == "parse":
        return  # `_handle_parsed_date` knows whether it uses the date.
    is_zoned = is_utc or (
        _is_at_attribute(frame)
        and len(date_flow.find_call(frame.f_code, frame.f_lasti).operands) > 2
    )
    _report_read(frame, is_timestamp=issubclass(cls, datetime), is_zoned=is_zoned)


def _handle_conversion_method(frame: FrameType, cls: type) -> None:
    if _is_user_frame(frame):
        return
    if is_date_read(date_flow.find_call(frame.f_code, frame.f_lasti)) or any(
        map(_is_current_time, frame.f_locals.values())
    ):
        _handle_clock_method(frame, cls)


def _handle_time_function(time_index: int, is_zoned: bool, call: HookedCall) -> None:
    """Report `call` if its argument at `time_index` is missing or the current time."""
    [value] = call.arguments[time_index : time_index + 1] or [None]
    if (value is None or _is_current_time(value)) and not _is_user_frame(call.caller):
        _report_read(call.caller, is_timestamp=True, is_zoned=is_zoned)


def _handle_parsed_date(call: HookedCall) -> None:
    """Report a text from which dateutil has parsed an incomplete date."""
    _, fields, default = call.arguments
    if None in (fields.year, fields.month, fields.day):
        day = date(default.year, default.month, default.day)
        if day == date.today():
            _report_read(call.caller, is_timestamp=False, is_zoned=False)


def _report_read(caller: FrameType, *, is_timestamp: bool, is_zoned: bool) -> None:
    """Raise `DATE_EVENT` if the date that the instruction of `caller` produces is kept."""
    use = date_flow.DateUse.TIMESTAMP if is_timestamp else date_flow.DateUse.CALENDAR
    if _is_kept(caller, date_flow.DateFlow(use)):
        with resume_tracking():
            sys.audit(DATE_EVENT, is_zoned)


def _is_kept(reader: FrameType, flow: date_flow.DateFlow) -> bool:
    """Return whether `flow`, which the current instruction of `reader` has, ends in a result."""
    library_frames = []
    receiver: FrameType | None = reader
    while receiver and not _is_user_frame(receiver):
        module = str(receiver.f_globals.get("__name__"))
        if module.startswith(_EXECUTOR_PREFIXES):
            break
        if not module.startswith("nbcheckpoint."):
            library_frames.append((module, receiver))
        receiver = receiver.f_back
    if not receiver:
        return False
    callee_names = DATE_FUNCTIONS  # A native callee has no frame, and so no known name.
    for index, (module, frame) in enumerate(library_frames):
        code = frame.f_code
        is_internal = len(library_frames) - index > _MAX_INTERFACE_DEPTH
        flow = date_flow.trace_date(module, code, frame.f_lasti, flow, is_internal)
        if not flow.use:
            return False
        callee_names = DATE_FUNCTIONS & {code.co_name}
    if not _is_user_frame(receiver):
        return flow.is_returned
    code = receiver.f_code
    is_analyzed = not callee_names.isdisjoint(code.co_names)
    return not is_analyzed and date_flow.is_date_kept(code, receiver.f_lasti, flow)


def _is_user_frame(frame: FrameType) -> bool:
    return is_user_module(frame.f_globals.get("__name__"))


def _is_at_attribute(frame: FrameType) -> bool:
    return frame.f_code.co_code[frame.f_lasti] == _LOAD_ATTR_OPCODE


def _is_current_time(value: Any) -> bool:
    is_number = type(value) is float or type(value) is int
    return is_number and (now := time.time()) - _MAX_CURRENT_TIME_AGE < value <= now


_METHODS: dict[tuple[type, str], _ObservedMethod] = {
    (cls, name): _ObservedMethod(vars(cls)[name], observer)
    for cls, name, observer in (
        (date, "today", _handle_clock_method),
        (datetime, "now", _handle_clock_method),
        (datetime, "utcnow", partial(_handle_clock_method, is_utc=True)),
        (date, "fromtimestamp", _handle_conversion_method),
        (datetime, "fromtimestamp", _handle_conversion_method),
        (datetime, "utcfromtimestamp", _handle_conversion_method),
    )
}
DATE_HOOKS = (
    *(
        Hook("time", name, partial(_observe_read, observer))
        for name in ("localtime", "gmtime", "ctime", "asctime", "strftime")
        for observer in [partial(_handle_time_function, int(name == "strftime"), name == "gmtime")]
    ),
    Hook(_DATEUTIL_MODULE, "parser._build_naive", partial(_observe_read, _handle_parsed_date)),
)
