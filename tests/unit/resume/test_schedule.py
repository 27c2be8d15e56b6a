from types import SimpleNamespace

import pytest

from nbcheckpoint.cache.context import CacheOptions
from nbcheckpoint.resume import schedule as schedule_module
from nbcheckpoint.resume.schedule import SnapshotSchedule


class SimulatedRun:
    """The part of an `Execution` that a schedule reads, with a clock that the test advances."""

    def __init__(self):
        self.elapsed_seconds = 0.0
        self.dollars = 0.0

    def start(self, **options):
        self.request = SimpleNamespace(options=CacheOptions(**options))
        self.schedule = SnapshotSchedule(self)
        return self.schedule

    def take_snapshot(self, seconds, *, is_inside_item=False):
        with self.schedule.measure_snapshot(is_inside_item=is_inside_item):
            self.elapsed_seconds += seconds


@pytest.fixture
def run(monkeypatch):
    run = SimulatedRun()
    clock = SimpleNamespace(perf_counter=lambda: run.elapsed_seconds)
    monkeypatch.setattr(schedule_module, "time", clock)
    return run


def test_snapshot_must_protect_twelve_times_its_cost(run):
    schedule = run.start()
    schedule.update_estimate(0.1)
    run.elapsed_seconds = 1.1
    assert not schedule.is_due(ends_item=True)
    run.elapsed_seconds = 1.3
    assert schedule.is_due(ends_item=True)
    assert not schedule.is_due(ends_item=False)


def test_unsaved_cost_raises_the_overhead_limit(run):
    schedule = run.start()
    schedule.update_estimate(2.0)
    run.elapsed_seconds = 30
    assert not schedule.is_due(ends_item=True)
    run.dollars = 0.10
    assert schedule.is_due(ends_item=True)


def test_time_of_earlier_snapshots_uses_up_the_budget(run):
    schedule = run.start()
    run.take_snapshot(2.0)
    run.elapsed_seconds += 59
    assert not schedule.is_due(ends_item=True)
    run.elapsed_seconds += 2
    assert schedule.is_due(ends_item=True)


def test_every_counts_items_since_the_last_snapshot(run):
    schedule = run.start(every_items=2)
    decisions = []
    for _ in range(4):
        schedule.record_item()
        decisions.append(schedule.is_due(ends_item=True))
        if decisions[-1]:
            run.take_snapshot(1.0)
    assert decisions == [False, True, False, True]


def test_snapshot_inside_an_item_is_followed_by_one_at_its_end(run):
    schedule = run.start()
    run.take_snapshot(5.0, is_inside_item=True)
    assert (schedule.is_due(ends_item=False), schedule.is_due(ends_item=True)) == (False, True)


@pytest.mark.parametrize(("options", "expected"), [({}, False), ({"every_seconds": 9}, True)])
def test_tracking_budget_applies_only_to_the_automatic_cadence(run, options, expected):
    schedule = run.start(**options)
    with schedule.measure_tracking():
        run.elapsed_seconds += 0.3
    assert schedule.has_budget_for_tracking() is expected


def test_time_in_a_debugger_is_not_unsaved_work(run):
    schedule = run.start()
    run.elapsed_seconds = 0.2
    schedule.record_error()
    run.elapsed_seconds = 100
    assert schedule.unsaved_seconds_at_error == 0.2


def test_write_is_followed_by_a_snapshot_within_a_tenth_of_the_run(run):
    schedule = run.start()
    schedule.update_estimate(1.0)
    schedule.record_write()
    run.elapsed_seconds = 4
    assert not schedule.is_due(ends_item=True)
    run.elapsed_seconds = 6
    assert schedule.is_due(ends_item=True)
    run.take_snapshot(0.001)
    assert not schedule.is_due(ends_item=True)


def test_request_is_saved_at_once_beside_a_large_input(run):
    schedule = run.start()
    for _ in range(40):
        run.elapsed_seconds += 0.05
        schedule.record_request()
        assert schedule.is_due(ends_item=True)
        run.take_snapshot(0.5)


def test_requests_to_a_local_cache_get_the_ordinary_budget(run):
    schedule = run.start()
    snapshot_count = 0
    for _ in range(10_000):
        run.elapsed_seconds += 0.0001
        schedule.record_request()
        if schedule.is_due(ends_item=True):
            run.take_snapshot(0.005)
            snapshot_count += 1
    assert snapshot_count == 200


def test_every_replaces_the_snapshots_after_requests_but_not_after_writes(run):
    schedule = run.start(every_items=50)
    schedule.record_request()
    assert not schedule.is_due(ends_item=True)
    schedule.record_write()
    assert schedule.is_due(ends_item=False)


def test_effects_cause_no_snapshot_where_the_last_one_was_unresumable(run):
    schedule = run.start()
    schedule.record_outcome(ends_item=False, is_outside_loops=False, is_resumable=False)
    schedule.record_request()
    assert (schedule.is_due(ends_item=False), schedule.is_due(ends_item=True)) == (False, True)


@pytest.mark.parametrize(("cpu_fraction", "is_due"), [(1.0, False), (0.1, True)])
def test_unmarked_cell_has_a_smaller_budget_unless_it_waits(run, monkeypatch, cpu_fraction, is_due):
    monkeypatch.setattr(schedule_module, "process_time", lambda: cpu_fraction * run.elapsed_seconds)
    schedule = run.start(is_automatic=True)
    schedule.update_estimate(0.05)
    run.elapsed_seconds = 2
    assert schedule.is_due(ends_item=True) == is_due
    run.elapsed_seconds = 4
    assert schedule.is_due(ends_item=True)


def test_only_a_resumable_snapshot_after_an_item_protects_calls(run):
    schedule = run.start()
    schedule.record_outcome(ends_item=False, is_outside_loops=True, is_resumable=True)
    assert not schedule.has_recent_item_snapshot
    schedule.record_outcome(ends_item=True, is_outside_loops=False, is_resumable=True)
    assert schedule.has_recent_item_snapshot
    run.elapsed_seconds = 6
    assert not schedule.has_recent_item_snapshot


def test_long_run_reserves_a_part_of_the_budget_for_its_end(run):
    schedule = run.start()
    run.take_snapshot(0.4)
    schedule.update_estimate(0)
    run.elapsed_seconds = 4.4
    assert schedule.is_due(ends_item=True)
    run.elapsed_seconds = 6.4
    assert not schedule.is_due(ends_item=True)
    assert schedule.has_budget_for_extra_snapshot()
