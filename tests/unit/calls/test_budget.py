"""The overhead that `CallBudget` permits over many calls."""

import pytest

from nbcheckpoint.calls.budget import MIN_REPEATED_SECONDS, CallBudget, CallOutcome


def compute_overhead_fraction(durations, overhead, *, is_optional):
    """Simulate calls of `durations`, and return their total overhead as a fraction of those."""
    budget = CallBudget()
    total_overhead = 0.0
    for seconds in durations:
        if budget.allows_tracking(lambda: 0):
            is_slow = seconds >= MIN_REPEATED_SECONDS
            outcome = CallOutcome.STORED if is_slow else CallOutcome.TOO_SHORT
            budget.record_tracked_call(outcome, seconds, overhead, is_optional=is_optional)
            total_overhead += overhead
        else:
            budget.record_untracked_call(seconds)
    return total_overhead / sum(durations)


@pytest.mark.parametrize("durations", [[0.012] * 1000, [0.008, 0.012] * 500])
def test_optional_calls_with_costly_tracking_stay_within_a_few_percent(durations):
    assert compute_overhead_fraction(durations, 0.007, is_optional=True) < 0.025


@pytest.mark.parametrize(("seconds", "is_optional"), [(0.012, False), (0.5, True)])
def test_essential_or_long_calls_are_all_tracked(seconds, is_optional):
    fraction = compute_overhead_fraction([seconds] * 1000, 0.007, is_optional=is_optional)
    assert fraction == pytest.approx(0.007 / seconds)


def test_delays_that_lead_to_no_stored_call_do_not_keep_a_function_tracked():
    durations = [0.0004, 0.0004, 0.0004, 0.003] * 2000
    assert compute_overhead_fraction(durations, 0.001, is_optional=False) < 0.02


def test_timing_of_short_calls_pauses_sooner_until_a_call_is_long():
    budget = CallBudget()
    durations = [0.0021] * 60 + [0.05] + [0.0021] * 49
    pauses = map(budget.record_untracked_call, durations)
    assert [index for index, is_paused in enumerate(pauses, 1) if is_paused] == [50, 55, 60]
