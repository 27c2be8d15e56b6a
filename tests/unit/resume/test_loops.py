from types import SimpleNamespace

import pytest

from nbcheckpoint.resume.loops import LoopProgress, LoopTracker, compute_position
from nbcheckpoint.resume.schedule import SnapshotSchedule
from tests.unit.instrumentation.helpers import instrument


def create_loop_tracker(notebook, source="for x in items: f(x)"):
    execution = SimpleNamespace(request=notebook.make_request(source), elapsed_seconds=0.0)
    resolver = notebook.context.create_resolver()
    schedule = SnapshotSchedule(execution)
    return LoopTracker(instrument(source), resolver.scopes, resolver.secrets, schedule)


def enter_loop(tracker, iterable):
    tracker.prepare_for_loop(0)
    return tracker.enter_for_loop(0, iterable)


@pytest.mark.parametrize(
    ("loops", "ends_item", "expected"),
    [
        ([], False, ("line 7", None, None)),
        ([(3, 9)], False, ("item 3 of 9", 2, 9)),
        ([(3, 9)], True, ("item 4 of 9", 3, 9)),
        ([(9, 9)], True, ("item 9 of 9", 9, 9)),
        ([(10, 9)], False, ("item 10", 9, None)),
        ([(3, 9), (1, None)], True, ("item 3 of 9 (2 within it)", 2, 9)),
    ],
)
def test_position_names_the_next_item(loops, ends_item, expected):
    position = compute_position(
        [LoopProgress(*loop) for loop in loops], ends_item=ends_item, line=7
    )
    assert (position["text"], position["done"], position["total"]) == expected


def test_iterator_over_data_is_saved_and_counted(notebook):
    tracker = create_loop_tracker(notebook)
    assert next(enter_loop(tracker, enumerate("abc"))) == (0, "a")
    (loop,) = tracker.active_loops
    assert (loop.is_saved, loop.item_count, loop.total) == (True, 1, 3)


def test_generator_is_replayed_and_hashed_at_powers_of_two(notebook):
    tracker = create_loop_tracker(notebook)
    states = []
    for items in ([1, (2,), {3}, 4], [1, (2,), {0}, 4]):
        assert list(enter_loop(tracker, (item for item in items))) == items
        states.append(tracker.active_loops[0].capture_state(repr))
    first, second = states
    assert (first.is_replayed, first.item_count, len(first.prefix_digests)) == (True, 4, 3)
    assert first.prefix_digests[:2] == second.prefix_digests[:2]
    assert first.prefix_digest != second.prefix_digest


def test_frequently_entered_loop_is_not_tracked_until_the_next_tick(notebook):
    tracker = create_loop_tracker(notebook)
    items = [1]
    for _ in range(50):
        assert enter_loop(tracker, items) is not items
    assert enter_loop(tracker, items) is items
    assert tracker.active_loops == [None]
    tracker.reset_entry_counts()
    assert enter_loop(tracker, items) is not items


def test_batches_grow_and_restart_when_one_is_ended(notebook):
    tracker = create_loop_tracker(notebook, "y = [f(x) for x in items]")
    batches = enter_loop(tracker, range(100))
    assert [len(list(next(batches))) for _ in range(2)] == [1, 8]
    batch = next(batches)
    assert next(batch) == 9
    tracker.end_batches()
    assert (list(batch), list(next(batches))) == ([], [10])
