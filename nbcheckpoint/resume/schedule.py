"""The cadence of snapshots, and the budgets that limit their overhead."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from time import process_time

from nbcheckpoint.cache.context import CacheOptions
from nbcheckpoint.cache.execution import Execution

_MIN_UNSAVED_SECONDS = 0.1

# Snapshots may take a fixed time in any run, plus a fraction of the run's own time.
_FREE_SNAPSHOT_SECONDS = 0.5
_SNAPSHOT_OVERHEAD_FRACTION = 0.03
# In a long run, periodic snapshots leave this much of that time for calls and the final save.
_RESERVED_SECONDS = 0.25
_MIN_LONG_RUN_SECONDS = 5
# An unmarked cell that keeps the CPU busy has only this fraction, and no fixed time.
_AUTOMATIC_OVERHEAD_FRACTION = 0.015
_MIN_BUSY_SECONDS = 0.5  # of CPU time
_FIRST_SNAPSHOT_SECONDS = 0.04  # It also collects the inputs, which the estimate omits.
# The fraction is higher while this much time or money is unsaved.
_URGENT_OVERHEAD_FRACTION = 0.10
_URGENT_UNSAVED_SECONDS = 60
_URGENT_UNSAVED_DOLLARS = 0.10
# A snapshot must protect this multiple of its own duration. Otherwise a loop of one second would
# use up the fixed allowance.
_MIN_BENEFIT_RATIO = 12
_EMPTY_SNAPSHOT_SECONDS = 0.005
_MAX_RECENT_SNAPSHOT_SECONDS = 5

# Snapshots after a loop's requests may take this long, plus the time for which the run was idle.
_FREE_REQUEST_SNAPSHOT_SECONDS = 30
# After this many snapshots, requests that are as fast as those of a local cache get no such budget.
_FREE_REQUEST_SNAPSHOT_COUNT = 200
_MIN_SECONDS_PER_REQUEST = 0.002

# The budget for loops that must be replayed: copying their entry state, and hashing their items.
_FREE_TRACKING_SECONDS = 0.25
_TRACKING_OVERHEAD_FRACTION = 0.01


class SnapshotSchedule:
    """The policy that decides when `execution` takes a snapshot.

    Args:
        options: The options to follow. By default, those of `execution`.

    Attributes:
        is_explicit: Whether `--every` replaces the overhead budget.
        is_automatic: Whether the run is that of an unmarked cell.
        is_frequent: Whether the interval is too short for the timer, so that every safepoint must
            check the schedule.
        counts_items: Whether the end of every item must reach its safepoint.
        is_inside_item: Whether the last snapshot was taken in the middle of an item.
    """

    def __init__(self, execution: Execution, options: CacheOptions | None = None) -> None:
        options = options or execution.request.options
        self.is_explicit = bool(options.every_items or options.every_seconds)
        self.is_automatic = options.is_automatic
        self.is_frequent = 0 < options.every_seconds < _MIN_UNSAVED_SECONDS
        self.counts_items = self.is_frequent or bool(
            options.every_items or options.pause_after or options.require
        )
        self.is_inside_item = False
        self._execution = execution
        self._options = options
        # Values of `elapsed_seconds`.
        self._saved_at = self._error_at = execution.elapsed_seconds
        self._saved_dollars = 0.0
        self._unsaved_item_count = 0
        self._unsaved_request_count = 0
        self._has_unsaved_write = False
        # The arguments of `is_due` for the positions at which the last snapshot was useless.
        self._unresumable_positions: set[tuple[bool, bool]] = set()
        self._has_item_snapshot = False  # whether the last one is resumable and ends an item
        self._snapshot_count = 0
        self._initial_cpu_seconds = process_time()
        self._total_write_snapshot_seconds = 0.0
        self._total_snapshot_seconds = 0.0
        self._total_tracking_seconds = 0.0
        self._last_snapshot_seconds = 0.0
        self._next_snapshot_seconds = 0.0  # an estimate
        # Estimates from the size of the values alone: now, and at the last snapshot.
        self._size_estimate = 0.0
        self._last_size_estimate = 0.0

    @property
    def unsaved_seconds(self) -> float:
        """The time since the last snapshot, or since `restart` if there is none."""
        return self._execution.elapsed_seconds - self._saved_at

    @property
    def unsaved_seconds_at_error(self) -> float:
        """The unsaved time, without that of showing the traceback or of a debugger after it."""
        if self._error_at > self._saved_at:
            return self._error_at - self._saved_at
        return self.unsaved_seconds

    @property
    def has_unsaved_request(self) -> bool:
        """Whether the run has used the network, or reported a cost, since the last snapshot."""
        return self._unsaved_request_count > 0

    @property
    def has_unsaved_effect(self) -> bool:
        """Whether resuming from the last snapshot would repeat a request or an external write."""
        return self.has_unsaved_request or self._has_unsaved_write

    @property
    def has_recent_item_snapshot(self) -> bool:
        """Whether a loop could resume now with the loss of only a few seconds."""
        return self._has_item_snapshot and self.unsaved_seconds <= _MAX_RECENT_SNAPSHOT_SECONDS

    @property
    def overhead_seconds(self) -> float:
        """The total duration of the snapshots, and of the tracking of loops."""
        return self._total_snapshot_seconds + self._total_tracking_seconds

    def restart(self) -> None:
        """Count unsaved time from now, when the user's own code begins to run."""
        self._saved_at = self._error_at = self._execution.elapsed_seconds
        self._initial_cpu_seconds = process_time()

    def record_request(self) -> None:
        """Record that the run has used the network or reported a cost. Any thread may call this."""
        self._unsaved_request_count += 1

    def record_write(self) -> None:
        """Record a write that a resume cannot roll back, such as a commit or a subprocess."""
        self._has_unsaved_write = True

    def record_outcome(
        self, *, ends_item: bool, is_outside_loops: bool, is_resumable: bool
    ) -> None:
        """Record whether a snapshot `is_resumable`. If not, effects cause none at such a position.

        Args:
            ends_item, is_outside_loops: The position of the snapshot, as for `is_due`.
        """
        self._has_item_snapshot = is_resumable and ends_item
        if is_resumable:
            self._unresumable_positions.discard((ends_item, is_outside_loops))
        else:
            self._unresumable_positions.add((ends_item, is_outside_loops))

    def record_error(self) -> None:
        """Record that the shell is about to show a traceback."""
        self._error_at = self._execution.elapsed_seconds

    def record_item(self) -> None:
        """Count a finished item for `--every N`."""
        self._unsaved_item_count += 1

    def update_estimate(self, size_estimate: float) -> None:
        """Estimate the duration of the next snapshot.

        Args:
            size_estimate: Seconds predicted from the size of the values. Once a snapshot has been
                timed, only the growth of this number is used.
        """
        self._size_estimate = size_estimate
        if self._total_snapshot_seconds:
            previous = self._last_size_estimate + _EMPTY_SNAPSHOT_SECONDS
            growth = (size_estimate + _EMPTY_SNAPSHOT_SECONDS) / previous
            self._next_snapshot_seconds = self._last_snapshot_seconds * growth
        else:
            self._next_snapshot_seconds = size_estimate

    def is_due(self, *, ends_item: bool, is_outside_loops: bool = False) -> bool:
        """Return whether to take a snapshot now.

        Args:
            ends_item: Whether the run is at the end of an item.
            is_outside_loops: Whether no loop encloses the safepoint.
        """
        if self.is_inside_item and ends_item:
            return True
        # A snapshot inside an item is followed by another at the item's end.
        snapshot_seconds = self._next_snapshot_seconds * (1 if ends_item or is_outside_loops else 2)
        if (
            self.has_unsaved_effect
            and (ends_item, is_outside_loops) not in self._unresumable_positions
            and self._has_budget_for_effect_snapshot(snapshot_seconds, is_outside_loops)
        ):
            return True
        if self._options.every_items and not is_outside_loops:
            return ends_item and self._unsaved_item_count >= self._options.every_items
        unsaved_seconds = self.unsaved_seconds
        if self._options.every_seconds:
            return unsaved_seconds >= self._options.every_seconds
        if unsaved_seconds < _MIN_UNSAVED_SECONDS:
            return False
        unsaved_dollars = self._execution.dollars - self._saved_dollars
        if unsaved_dollars >= _URGENT_UNSAVED_DOLLARS or unsaved_seconds >= _URGENT_UNSAVED_SECONDS:
            return self._is_within_budget(snapshot_seconds, _URGENT_OVERHEAD_FRACTION)
        is_beneficial = unsaved_seconds >= _MIN_BENEFIT_RATIO * snapshot_seconds
        reserved_seconds = _RESERVED_SECONDS if self._work_seconds >= _MIN_LONG_RUN_SECONDS else 0.0
        return is_beneficial and self._has_budget_for_snapshot(snapshot_seconds, reserved_seconds)

    def has_budget_for_extra_snapshot(self) -> bool:
        """Return whether the whole run so far justifies a snapshot that is not due."""
        snapshot_seconds = self._next_snapshot_seconds
        if self._execution.elapsed_seconds < max(
            _MIN_UNSAVED_SECONDS, _MIN_BENEFIT_RATIO * snapshot_seconds
        ):
            return False
        return self.is_explicit or self._has_budget_for_snapshot(snapshot_seconds)

    @contextmanager
    def measure_snapshot(self, *, is_inside_item: bool) -> Iterator[None]:
        """Charge the duration of the block to the snapshot budget, and restart the interval."""
        start_time = time.perf_counter()
        is_first = not self._total_snapshot_seconds
        self.is_inside_item = False
        try:
            yield
            self.is_inside_item = is_inside_item
        finally:
            self._saved_at = self._execution.elapsed_seconds
            self._saved_dollars = self._execution.dollars
            self._unsaved_item_count = 0
            duration = time.perf_counter() - start_time
            self._total_snapshot_seconds += duration
            self._snapshot_count += 1
            if self._has_unsaved_write:
                self._total_write_snapshot_seconds += duration
            self._has_unsaved_write = False
            self._unsaved_request_count = 0
            # The first snapshot also imports modules and creates directories.
            self._last_snapshot_seconds = duration / 2 if is_first else duration
            self._next_snapshot_seconds = self._last_snapshot_seconds
            self._last_size_estimate = self._size_estimate

    def has_budget_for_tracking(self) -> bool:
        """Return whether the budget for tracking replayed loops has time left."""
        if self.is_explicit or self.counts_items:
            return True
        proportional_seconds = _TRACKING_OVERHEAD_FRACTION * self._execution.elapsed_seconds
        return self._total_tracking_seconds <= _FREE_TRACKING_SECONDS + proportional_seconds

    @contextmanager
    def measure_tracking(self) -> Iterator[None]:
        """Charge the duration of the block to the budget for tracking replayed loops."""
        start_time = time.perf_counter()
        yield
        self._total_tracking_seconds += time.perf_counter() - start_time

    def _has_budget_for_snapshot(
        self, snapshot_seconds: float, reserved_seconds: float = 0.0
    ) -> bool:
        """Return whether `snapshot_seconds` fit in the ordinary budget, less `reserved_seconds`."""
        work_seconds = self._work_seconds
        cpu_seconds = process_time() - self._initial_cpu_seconds
        if self.is_automatic and cpu_seconds > max(_MIN_BUSY_SECONDS, work_seconds / 2):
            total_seconds = self._total_snapshot_seconds + snapshot_seconds
            budget = _AUTOMATIC_OVERHEAD_FRACTION * work_seconds
            return max(total_seconds, _FIRST_SNAPSHOT_SECONDS) <= budget
        return self._is_within_budget(
            snapshot_seconds + reserved_seconds, _SNAPSHOT_OVERHEAD_FRACTION
        )

    def _has_budget_for_effect_snapshot(
        self, snapshot_seconds: float, is_outside_loops: bool
    ) -> bool:
        """Return whether the unsaved effects justify a snapshot that takes `snapshot_seconds`."""
        if self.is_explicit:  # The snapshots that `--every` requests are not charged.
            total_seconds = self._total_write_snapshot_seconds + snapshot_seconds
            return self._has_unsaved_write and (
                self._options.every_items == 1
                or total_seconds <= self._compute_budget(_URGENT_OVERHEAD_FRACTION)
            )
        if self._is_within_budget(snapshot_seconds, _URGENT_OVERHEAD_FRACTION):
            return True
        if is_outside_loops or not self.has_unsaved_request:
            return False
        is_slow = self.unsaved_seconds >= _MIN_SECONDS_PER_REQUEST * self._unsaved_request_count
        if not is_slow and self._snapshot_count >= _FREE_REQUEST_SNAPSHOT_COUNT:
            return False
        cpu_seconds = process_time() - self._initial_cpu_seconds
        idle_seconds = min(self._execution.elapsed_seconds - cpu_seconds, self._work_seconds)
        budget = _FREE_REQUEST_SNAPSHOT_SECONDS + max(0, idle_seconds)
        return self._total_snapshot_seconds + snapshot_seconds <= budget

    @property
    def _work_seconds(self) -> float:
        return self._execution.elapsed_seconds - self._total_snapshot_seconds

    def _compute_budget(self, overhead_fraction: float) -> float:
        return _FREE_SNAPSHOT_SECONDS + overhead_fraction * self._work_seconds

    def _is_within_budget(self, snapshot_seconds: float, overhead_fraction: float) -> bool:
        total_seconds = self._total_snapshot_seconds + snapshot_seconds
        return total_seconds <= self._compute_budget(overhead_fraction)
