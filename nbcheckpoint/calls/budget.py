"""Which calls of a function are tracked, so that tracking costs little where nothing is stored."""

from collections.abc import Callable
from enum import Enum, auto

# A call that cost nothing is stored if it took this long, and so did the previous or next one...
MIN_REPEATED_SECONDS = 0.01
# ...or if it took this long by itself.
MIN_SINGLE_SECONDS = 0.1

# The overhead that tracking may waste on a function, before and after a call has been stored.
_INITIAL_ALLOWANCE_SECONDS = 0.005
_PROVEN_ALLOWANCE_SECONDS = 0.1
_AUTOMATIC_ALLOWANCE_SECONDS = 0.03  # in place of the previous one, in an unmarked cell
_PAID_ALLOWANCE_SECONDS = 1.0  # An untracked call of such a function may repeat a request.
_ALLOWANCE_FRACTION = 0.01  # of the duration of the calls
# A call that is much longer than the tracked ones renews the allowance. Under load, any call may
# be that long, so the number of renewals is limited until one has led to a stored call.
_MAX_RENEWAL_COUNT = 5
# The overhead of a stored call is not wasted if it is below this fraction of the call's duration.
_MAX_OVERHEAD_FRACTION = 0.25
_MAX_OPTIONAL_OVERHEAD_FRACTION = 0.03
_MAX_INITIAL_HASH_SECONDS = 0.05
_MAX_CHEAP_SECONDS = 0.001
# Timing costs over 1% of a shorter call. It pauses after this many such calls in a row...
_MIN_TIMED_SECONDS = 0.003
_MAX_CHEAP_CALL_COUNT = 50
# ...and from then on also after they have taken this long.
_MAX_RECHECK_SECONDS = 0.01


class CallOutcome(Enum):
    """What became of a tracked call."""

    STORED = auto()  # or replayed
    PAID = auto()  # stored or replayed, and it used the network or cost money
    PENDING = auto()  # to be stored if the next call is slow too
    TOO_SHORT = auto()
    FAILED = auto()
    REJECTED = auto()  # a hit could not reproduce it, or is not worth storing


class CallBudget:
    """The time that tracking one function's calls has wasted, against the time that they took.

    Args:
        is_automatic: Whether the cell is unmarked, so that only slow calls can be stored.

    Attributes:
        is_proven: A call has been stored or replayed.
        has_been_slow: A call has taken at least `MIN_REPEATED_SECONDS`.
        has_been_paid: A paid call has been stored, in this run or an earlier one.
    """

    def __init__(self, *, is_automatic: bool = False) -> None:
        self._is_automatic = is_automatic
        self._renewal_count = 0
        self.is_proven = False
        self.has_been_slow = False
        self.has_been_paid = False
        self._is_measured = False
        self._wasted_seconds = 0.0
        self._last_seconds = 0.0
        self._last_overhead = 0.0
        self._hash_seconds: float | None = None
        self._retry_seconds: float | None = None  # a call this long is unlike the tracked ones
        self._cheap_call_count = 0  # in a row
        self._timed_seconds = 0.0  # of those calls, since timing last paused

    def allows_tracking(self, estimate_hash_seconds: Callable[[], float]) -> bool:
        """Return whether to track the next call, whose inputs take `estimate_hash_seconds()`."""
        if self._is_measured:
            allowance = _PROVEN_ALLOWANCE_SECONDS if self.is_proven else _INITIAL_ALLOWANCE_SECONDS
            if self._is_automatic:
                allowance = min(allowance, _AUTOMATIC_ALLOWANCE_SECONDS)
            if self.has_been_paid and self._retry_seconds is not None:  # The last call was cheap.
                allowance = _PAID_ALLOWANCE_SECONDS
            return self._wasted_seconds <= allowance
        if self._hash_seconds is None:
            self._hash_seconds = estimate_hash_seconds()
        max_seconds = max(_MAX_INITIAL_HASH_SECONDS, _MAX_OVERHEAD_FRACTION * self._last_seconds)
        return self._hash_seconds <= max_seconds

    def record_tracked_call(
        self, outcome: CallOutcome, seconds: float, overhead: float, *, is_optional: bool = False
    ) -> None:
        """Account for a call with `outcome` that took `seconds`, plus `overhead` for tracking.

        Args:
            is_optional: Snapshots also save the call's work, or the user has not marked its cell.
                Unless it is paid, it then justifies much less overhead.
        """
        self._is_measured = True
        # A single delay may be a garbage collection, an import or the installation of hooks.
        overhead, self._last_overhead = min(overhead, self._last_overhead), overhead
        self._record_duration(seconds)
        is_retried = outcome is CallOutcome.FAILED and seconds >= _MAX_CHEAP_SECONDS
        if outcome is CallOutcome.PENDING or (is_retried and overhead <= _PROVEN_ALLOWANCE_SECONDS):
            return
        max_overhead = -1.0
        if outcome is CallOutcome.PAID:
            self.has_been_paid = True
            max_overhead = max(seconds, _PROVEN_ALLOWANCE_SECONDS)
        elif outcome is CallOutcome.STORED and is_optional:
            max_overhead = _MAX_OPTIONAL_OVERHEAD_FRACTION * seconds
        elif outcome is CallOutcome.STORED:
            max_overhead = _MAX_OVERHEAD_FRACTION * seconds + _INITIAL_ALLOWANCE_SECONDS
        if max_overhead >= 0:
            self.is_proven = True
            self._renewal_count = 0
        self._wasted_seconds = 0.0 if overhead <= max_overhead else self._wasted_seconds + overhead
        self._retry_seconds = None
        if outcome in (CallOutcome.TOO_SHORT, CallOutcome.FAILED):
            self._retry_seconds = min(max(_MAX_CHEAP_SECONDS, 2 * seconds), MIN_REPEATED_SECONDS)
            # Calls of about `MIN_REPEATED_SECONDS` would otherwise renew the allowance forever.
            may_be_paid = self.has_been_paid or seconds < _MAX_CHEAP_SECONDS
            if is_optional and (self._is_automatic or not may_be_paid):
                worthwhile_seconds = overhead / _MAX_OPTIONAL_OVERHEAD_FRACTION
                self._retry_seconds = max(MIN_REPEATED_SECONDS, worthwhile_seconds)

    def record_untracked_call(self, seconds: float) -> bool:
        """Account for a call that took `seconds`. Return whether even timing is too costly."""
        self._record_duration(seconds)
        if self._retry_seconds is not None and seconds >= self._retry_seconds:
            self._renewal_count += 1
            is_valuable = self.has_been_paid or seconds >= MIN_SINGLE_SECONDS
            if is_valuable or self._renewal_count <= _MAX_RENEWAL_COUNT:
                self._wasted_seconds = 0.0
        if seconds >= MIN_REPEATED_SECONDS:
            self._hash_seconds = None
        if seconds >= (_MAX_CHEAP_SECONDS if self.has_been_paid else _MIN_TIMED_SECONDS):
            self._cheap_call_count = 0
            return False
        self._cheap_call_count += 1
        self._timed_seconds += seconds
        period_count, remainder = divmod(self._cheap_call_count, _MAX_CHEAP_CALL_COUNT)
        if remainder and not (period_count and self._timed_seconds >= _MAX_RECHECK_SECONDS):
            return False
        self._timed_seconds = 0.0
        return True

    def record_failure(self) -> None:
        """Account for a lookup that raised, so that the next calls are not tracked."""
        self._is_measured = True
        self._retry_seconds = None
        self._wasted_seconds += _PROVEN_ALLOWANCE_SECONDS

    def _record_duration(self, seconds: float) -> None:
        self._last_seconds = seconds
        self.has_been_slow |= seconds >= MIN_REPEATED_SECONDS
        self._wasted_seconds = max(0.0, self._wasted_seconds - _ALLOWANCE_FRACTION * seconds)
