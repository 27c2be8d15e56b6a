from types import SimpleNamespace

import pytest

from nbcheckpoint.autosave import time_budget
from nbcheckpoint.autosave.time_budget import BudgetExceeded, SavePhase, TimeBudget


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    fake_time = SimpleNamespace(monotonic=lambda: clock.now, process_time=lambda: clock.now)
    monkeypatch.setattr(time_budget, "time", fake_time)
    return clock


def spend_seconds(budget, clock, seconds, names=("x",), **options):
    with budget.limit_phase(SavePhase.PICKLE, names, **options):
        clock.now += seconds


def test_fast_phases_are_never_charged(clock):
    budget = TimeBudget()
    spend_seconds(budget, clock, 2, ["slow"])
    for _ in range(100):
        spend_seconds(budget, clock, 0.25)
    assert budget.has_budget_for("slow")


def test_slow_variable_is_refused_until_the_budget_is_refilled(clock):
    budget = TimeBudget()
    spend_seconds(budget, clock, 4)
    with pytest.raises(BudgetExceeded):
        spend_seconds(budget, clock, 4)
    assert clock.now == 4
    clock.now += 30
    budget.refill_budget(busy_seconds=0)
    assert budget.has_budget_for("x")


def test_busy_time_refills_more_slowly_than_idle_time(clock):
    budget = TimeBudget()
    spend_seconds(budget, clock, 4)
    clock.now += 30
    budget.refill_budget(busy_seconds=30)
    assert not budget.has_budget_for("x")


def test_new_value_is_tried_despite_the_estimate(clock):
    budget = TimeBudget()
    spend_seconds(budget, clock, 4)
    spend_seconds(budget, clock, 0.125, is_new_value=True)
    assert budget.estimate_seconds(["x"]) == 0.125


def test_duration_is_divided_among_the_variables(clock):
    budget = TimeBudget()
    spend_seconds(budget, clock, 1, ["x", "y"])
    budget.discard_durations("y")
    assert budget.estimate_seconds(["x", "y"]) == 0.5
    assert budget.estimate_seconds(["x"], SavePhase.TRAVERSE) == 0


def test_interrupted_phase_is_estimated_at_twice_its_timeout(clock):
    budget = TimeBudget()
    with pytest.raises(KeyboardInterrupt), budget.limit_phase(SavePhase.TRAVERSE, ["x"]):
        raise KeyboardInterrupt
    assert budget.estimate_seconds(["x"]) == 10


def test_short_preemption_is_not_part_of_an_estimate(clock, monkeypatch):
    monkeypatch.setattr(time_budget.time, "process_time", lambda: 0)
    budget = TimeBudget()
    with budget.limit_phase(SavePhase.TRAVERSE, ["small"]):
        clock.now += 0.01
    assert budget.estimate_seconds(["small"]) == 0
