"""The limit on the time that autosave adds to a notebook: a token bucket of seconds.

Fast operations are always performed. Slow ones are charged to a budget that grows with time.
"""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from enum import StrEnum, auto

from nbcheckpoint.timeouts import raise_after

_UNCHARGED_SECONDS = 0.3  # An operation that takes no longer than this is not charged.
_INITIAL_BUDGET_SECONDS = 5.0  # also the timeout of an operation that is not known to be slow
_MAX_BUDGET_SECONDS = 30.0
# The seconds added to the budget for each second in which a cell runs, or the kernel is idle.
_BUSY_REFILL_RATE = 0.02
_IDLE_REFILL_RATE = 0.1


class SavePhase(StrEnum):
    """One of the operations that saving a variable consists of."""

    TRAVERSE = auto()
    PICKLE = auto()
    WRITE = auto()


_ALL_PHASES = tuple(SavePhase)


class BudgetExceeded(BaseException):
    """An operation is too slow. `except Exception` in a user's `__getstate__` does not catch it."""


class TimeBudget:
    """The seconds that autosave may spend, and the last duration of each phase of each variable."""

    def __init__(self) -> None:
        self._available_seconds = _INITIAL_BUDGET_SECONDS
        self._refilled_at = time.monotonic()
        self._durations: dict[tuple[SavePhase, str], float] = {}

    def refill_budget(self, busy_seconds: float) -> None:
        """Credit the time since the last refill, of which a cell ran for `busy_seconds`."""
        now = time.monotonic()
        idle_seconds = max(0, now - self._refilled_at - busy_seconds)
        credit = busy_seconds * _BUSY_REFILL_RATE + idle_seconds * _IDLE_REFILL_RATE
        self._available_seconds = min(_MAX_BUDGET_SECONDS, self._available_seconds + credit)
        self._refilled_at = now

    def charge_seconds(self, seconds: float) -> None:
        """Subtract `seconds` from the budget, down to zero."""
        self._available_seconds = max(0, self._available_seconds - seconds)

    def estimate_seconds(
        self, variable_names: Collection[str], phase: SavePhase | None = None
    ) -> float:
        """Return how long `phase`, by default all phases, last took for `variable_names`."""
        phases = (phase,) if phase else _ALL_PHASES
        return sum(
            self._durations.get((timed_phase, name), 0)
            for timed_phase in phases
            for name in variable_names
        )

    def has_budget_for(self, variable_name: str) -> bool:
        """Return whether the budget covers the estimated time to save `variable_name`."""
        return self.estimate_seconds([variable_name]) <= self._available_seconds

    def discard_durations(self, variable_name: str) -> None:
        """Delete the recorded durations of `variable_name`."""
        for phase in _ALL_PHASES:
            self._durations.pop((phase, variable_name), None)

    @contextmanager
    def limit_phase(
        self, phase: SavePhase, variable_names: Collection[str], *, is_new_value: bool = False
    ) -> Iterator[None]:
        """Time and charge the block, which performs `phase` for `variable_names`.

        Args:
            is_new_value: Run the block even if the variables' previous values were too slow.

        Raises:
            BudgetExceeded: The block is estimated to exceed the budget, or has timed out. A write
                is never interrupted.
        """
        estimate = self.estimate_seconds(variable_names, phase)
        is_known_slow = estimate > _UNCHARGED_SECONDS
        min_timeout = _UNCHARGED_SECONDS if is_known_slow else _INITIAL_BUDGET_SECONDS
        timeout = max(min_timeout, self._available_seconds)
        if phase is not SavePhase.TRAVERSE:  # Otherwise the finished traversal would be wasted.
            timeout = max(timeout, 2 * self.estimate_seconds(variable_names, SavePhase.TRAVERSE))
        if estimate > timeout and not is_new_value:
            raise BudgetExceeded
        start_time, start_cpu_time = time.monotonic(), time.process_time()
        min_duration = 0.0
        try:
            is_write = phase is SavePhase.WRITE
            with nullcontext() if is_write else raise_after(timeout, BudgetExceeded):
                yield
        except BudgetExceeded, KeyboardInterrupt:
            min_duration = max(estimate, 2 * timeout)
            raise
        finally:
            elapsed = time.monotonic() - start_time
            if elapsed > _UNCHARGED_SECONDS:
                self.charge_seconds(elapsed)
            else:  # Being preempted must not make a small variable count as a slow one.
                elapsed = min(elapsed, time.process_time() - start_cpu_time)
            for name in variable_names:
                self._durations[phase, name] = max(elapsed, min_duration) / len(variable_names)
