"""The base class of running code whose result will be cached, and the registry of executions."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ClassVar

from nbcheckpoint.cache.context import CacheRequest
from nbcheckpoint.interrupts import add_interrupt_listener
from nbcheckpoint.tracking.call_tracker import get_active_calls, get_call_chain
from nbcheckpoint.tracking.import_timer import import_timer
from nbcheckpoint.tracking.outputs import OutputRecording
from nbcheckpoint.tracking.tracker import DependencyTracker


class Execution(ABC):
    """One run of the code of `request`: its dependencies, outputs, duration and cost.

    A subclass starts tracking and output interception before it calls `start` of this class, and
    stops them after it calls `stop`, so that the duration covers only the user's code.

    Attributes:
        is_process_wide: Whether all code in the process is part of this execution, as for a cell.
            Otherwise it must be the `owner` of a `CallTracker`, and covers that call chain.
        recording: The outputs so far.
        dollars: The cost that the code has reported so far.
        cost_listener: Called after the code has reported a cost.
        is_interrupted: Whether an interrupt arrived, even if the code caught it.
    """

    is_process_wide: ClassVar[bool] = False

    def __init__(self, request: CacheRequest, recording: OutputRecording | None = None) -> None:
        self.request = request
        self.recording = OutputRecording() if recording is None else recording
        self.dollars = 0.0
        self.cost_listener: Callable[[], None] | None = None
        self.is_interrupted = False
        self._timer_start = 0.0
        self._timer_end: float | None = 0.0  # None while the timer runs
        self._remove_interrupt_listener: Callable[[], None] | None = None

    @property
    @abstractmethod
    def tracker(self) -> DependencyTracker:
        """The tracker that records what the code reads and changes."""

    @property
    def elapsed_seconds(self) -> float:
        """The time from the start of the timer until `stop`, or until now if it is running."""
        timer_end = time.perf_counter() if self._timer_end is None else self._timer_end
        return timer_end - self._timer_start

    def start(self) -> None:
        """Register this execution, listen for interrupts, and start the timer."""
        self._remove_interrupt_listener = self._listen_for_interrupts()
        if self.is_process_wide:
            _process_wide_executions.append(self)
        self.restart_timer()

    def stop(self) -> None:
        """Stop the timer and reverse `start`. Do nothing if the execution is not running."""
        if self._remove_interrupt_listener is None:
            return
        self._timer_end = time.perf_counter()
        if self in _process_wide_executions:
            _process_wide_executions.remove(self)
        self._remove_interrupt_listener()
        self._remove_interrupt_listener = None

    def restart_timer(self) -> None:
        """Measure `elapsed_seconds` from now."""
        self._timer_start = time.perf_counter()
        self._timer_end = None

    def can_take_snapshot(self) -> bool:
        """Return whether the progress so far may be stored."""
        return True

    def record_interrupt(self) -> None:
        """Set `is_interrupted`. This may be called from a signal handler."""
        self.is_interrupted = True

    def _listen_for_interrupts(self) -> Callable[[], None]:
        """Call `record_interrupt` on each interrupt. Return a function that stops listening."""
        return add_interrupt_listener(self.record_interrupt)


_process_wide_executions: list[Execution] = []


def _list_enclosing_executions() -> list[Execution]:
    """Return the executions that the calling code is part of, outermost first."""
    return [*_process_wide_executions, *(call.owner for call in get_call_chain())]


@contextmanager
def exclude_from_timers() -> Iterator[None]:
    """Do not count the block, which is nbcheckpoint's own work, as work of the running cell."""
    start_time, import_seconds = time.perf_counter(), import_timer.total_seconds
    try:
        yield
    finally:
        import_timer.total_seconds = import_seconds  # They would be subtracted a second time.
        for execution in _process_wide_executions:
            execution._timer_start += time.perf_counter() - start_time


def is_any_execution_running() -> bool:
    """Return whether an execution is in progress in any thread or task."""
    return bool(_process_wide_executions or get_active_calls())


def record_cost(dollars: float) -> None:
    """Add `dollars` to the cost of each execution that the calling code is part of."""
    for execution in _list_enclosing_executions():
        execution.dollars += dollars
        if listener := execution.cost_listener:
            listener()
