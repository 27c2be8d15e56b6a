"""Time and recursion limits for calls into user code, such as `__getstate__`.

All time limits share one SIGALRM timer, so they can nest. They have no effect on Windows, outside
the main thread, or while the user's own `ITIMER_REAL` timer runs.
"""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from types import FrameType

from nbcheckpoint._cpython import SignalHandler, get_frame, set_signal_handler
from nbcheckpoint.background import is_main_thread, register_fork_reset
from nbcheckpoint.errors import ReasonCode, UnsupportedObjectError

USER_CODE_TIMEOUT: float = 10  # seconds

_SAMPLE_INTERVAL_SECONDS = 1.0  # between two inspections of the stack
_IMPORT_POLL_INTERVAL_SECONDS = 0.01  # while an expired limit waits for an import to finish
_MIN_TIMER_DELAY_SECONDS = 1e-6  # A delay of 0 would stop the timer.
# Beyond this depth, the recursion of the C pickler can overflow the stack.
_MAX_RECURSION_DEPTH = 4000


@dataclass(eq=False, slots=True)
class _Alarm:
    """A callback that interrupts the main thread, and receives the interrupted frame."""

    deadline: float  # on the monotonic clock
    callback: Callable[[FrameType | None], None]
    interval: float  # seconds until it fires again


class _AlarmStack:
    """The alarms of the enclosing blocks, outermost first. The timer is set to the earliest."""

    def __init__(self) -> None:
        self._alarms: list[_Alarm] = []
        self._previous_handler: SignalHandler = None

    @property
    def is_available(self) -> bool:
        """Whether the current thread can use the timer."""
        if not hasattr(signal, "setitimer") or not is_main_thread():
            return False
        return bool(self._alarms) or not any(signal.getitimer(signal.ITIMER_REAL))

    def push(self, alarm: _Alarm) -> None:
        """Activate `alarm`, if the timer is available."""
        if not self.is_available:
            return
        if not self._alarms:
            self._previous_handler = set_signal_handler(signal.SIGALRM, self._handle_signal)
        self._alarms.append(alarm)
        self._update_timer()

    def pop(self, alarm: _Alarm) -> None:
        """Deactivate `alarm`, and any inner alarm whose own `pop` an exception has skipped."""
        if alarm in self._alarms:
            del self._alarms[self._alarms.index(alarm) :]
            self._update_timer()

    def clear(self) -> None:
        """Deactivate all alarms."""
        if self._alarms:
            self.pop(self._alarms[0])

    def _update_timer(self) -> None:
        if self._alarms:
            delay = min(alarm.deadline for alarm in self._alarms) - time.monotonic()
            signal.setitimer(signal.ITIMER_REAL, max(delay, _MIN_TIMER_DELAY_SECONDS))
        else:
            signal.setitimer(signal.ITIMER_REAL, 0)
            # The previous handler is None if it was not installed from Python.
            set_signal_handler(signal.SIGALRM, self._previous_handler or int(signal.SIG_DFL))

    def _handle_signal(self, _signal_number: int, frame: FrameType | None) -> None:
        if not self._alarms:
            return
        alarm = min(self._alarms, key=attrgetter("deadline"))
        now = time.monotonic()
        if now < alarm.deadline:  # The signal was for an alarm that has been popped since.
            self._update_timer()
            return
        alarm.deadline = now + alarm.interval
        self._update_timer()
        alarm.callback(frame)


class _RecursionCap:
    """The interpreter's recursion limit, lowered while any block on any thread requires it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._thread_ids: list[int] = []  # one for each active block
        self._original_limit: int | None = None

    def acquire(self) -> None:
        """Lower the limit to `_MAX_RECURSION_DEPTH` until the matching `release`."""
        with self._lock:
            limit = sys.getrecursionlimit()
            if limit > _MAX_RECURSION_DEPTH:
                sys.setrecursionlimit(_MAX_RECURSION_DEPTH)
                self._original_limit = limit
            self._thread_ids.append(threading.get_ident())

    def release(self) -> None:
        """Restore the limit, unless another block is active."""
        with self._lock:
            self._thread_ids.remove(threading.get_ident())
            self._restore_if_unused()

    def reset_after_fork(self) -> None:
        """Release the blocks of the threads that do not exist in a forked child."""
        self._lock = threading.RLock()
        current_id = threading.get_ident()
        self._thread_ids = [thread_id for thread_id in self._thread_ids if thread_id == current_id]
        self._restore_if_unused()

    def _restore_if_unused(self) -> None:
        if self._thread_ids or self._original_limit is None:
            return
        if sys.getrecursionlimit() == _MAX_RECURSION_DEPTH:  # Otherwise the user has set it since.
            sys.setrecursionlimit(self._original_limit)
        self._original_limit = None


_alarm_stack = _AlarmStack()
_recursion_cap = _RecursionCap()
register_fork_reset(_alarm_stack.clear)
register_fork_reset(_recursion_cap.reset_after_fork)


def is_timer_available() -> bool:
    """Return whether the time limits of this module have an effect on the current thread."""
    return _alarm_stack.is_available


@contextmanager
def raise_after(seconds: float, error_class: type[BaseException]) -> Iterator[None]:
    """Raise `error_class` inside the block if it is still running after `seconds`.

    An import in progress finishes first. If its first import is interrupted, an extension module
    such as NumPy cannot be imported again in this process.
    """

    def raise_error(frame: FrameType | None) -> None:
        if not _is_importing(frame):
            # Pop it now, because the exception may interrupt the block's own cleanup.
            _alarm_stack.pop(alarm)
            raise error_class

    alarm = _Alarm(time.monotonic() + seconds, raise_error, _IMPORT_POLL_INTERVAL_SECONDS)
    try:
        _alarm_stack.push(alarm)
        yield
    finally:
        _alarm_stack.pop(alarm)


@contextmanager
def limit_time_and_recursion(is_library: Callable[[object], bool]) -> Iterator[None]:
    """Protect the process from an object whose pickling never returns or recurses without end.

    The block as a whole, and library code, may take any time.

    Args:
        is_library: Returns whether the module with the given `__name__` is not user code.

    Raises:
        UnsupportedObjectError: One call into user code took over `USER_CODE_TIMEOUT` seconds.
    """
    caller_frame = get_frame(2)  # Frame 1 is the context manager's `__enter__`.
    sampled_frame: FrameType | None = None
    elapsed = 0.0

    def sample_stack(frame: FrameType | None) -> None:
        nonlocal sampled_frame, elapsed
        outermost_user_frame = None
        while frame and frame is not caller_frame:
            if not is_library(frame.f_globals.get("__name__")):
                outermost_user_frame = frame
            frame = frame.f_back
        if outermost_user_frame is None:
            return
        is_same_call = outermost_user_frame is sampled_frame
        elapsed = elapsed + _SAMPLE_INTERVAL_SECONDS if is_same_call else 0.0
        sampled_frame = outermost_user_frame
        if elapsed >= USER_CODE_TIMEOUT:
            raise UnsupportedObjectError(
                f"{sampled_frame.f_code.co_qualname} did not end in {USER_CODE_TIMEOUT} s",
                ReasonCode.TIMEOUT,
            )

    alarm = _Alarm(
        time.monotonic() + _SAMPLE_INTERVAL_SECONDS, sample_stack, _SAMPLE_INTERVAL_SECONDS
    )
    _recursion_cap.acquire()
    try:
        _alarm_stack.push(alarm)
        yield
    finally:
        _recursion_cap.release()
        _alarm_stack.pop(alarm)


def _is_importing(frame: FrameType | None) -> bool:
    """Return whether `frame` or one of its callers belongs to the import system."""
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None
