"""Sets keep their iteration order, which is part of the key if no hash seed affects it."""

import pickle
import random

import numpy as np
import pytest

from nbcheckpoint._cpython import SetTables
from nbcheckpoint.serialization.capture import CaptureRequest
from nbcheckpoint.serialization.set_order import (
    has_stable_order,
    read_set_layouts,
    restore_set_layouts,
)
from tests.unit.serialization.samples import (
    build_graph,
    compute_fingerprint,
    dump_value,
    round_trip,
)

MEMBER_FACTORIES = {"integers": int, "tuples": lambda n: (n % 7 - 3, n / 2), "NumPy": np.int64}


def create_set(seed, create_member=int, size=30):
    """Return a set that has grown and shrunk, so that it has collisions and deleted slots."""
    numbers = random.Random(seed).sample(range(-size, size * 30), size)
    members = set(map(create_member, numbers))
    members -= set(map(create_member, numbers[: seed % size]))
    members.pop()
    return members


@pytest.mark.parametrize("create_member", MEMBER_FACTORIES.values(), ids=MEMBER_FACTORIES)
def test_round_trip_keeps_the_order(create_member):
    sets = [create_set(seed, create_member) for seed in range(29)]
    assert any(list(members) != list(pickle.loads(pickle.dumps(members))) for members in sets)
    sets += [frozenset(members) for members in sets]
    restored = round_trip(sets)
    assert list(map(list, restored)) == list(map(list, sets))
    assert restored == sets
    assert compute_fingerprint(restored) == compute_fingerprint(sets)


def test_large_set_behaves_as_the_original_afterwards():
    original = create_set(2000, size=15_000)
    restored, nan = pickle.loads(b"".join(dump_value([original, np.nan]).chunks))
    assert nan is np.nan
    for members in (original, restored):
        members.pop()
        members.update(range(0, 90_000, 3))
    assert list(restored) == list(original)


def test_patch_keeps_the_order(load_request):
    original, target = set(range(100)), set(range(100))
    request = CaptureRequest({}, input_graphs={"members": build_graph(original)})
    original.difference_update(set(range(100)) - {3, 9, 16, 80})
    assert list(original) != list(pickle.loads(pickle.dumps(original)))
    load_request(request, {"members": target}).apply_to_scopes([])
    assert list(target) == list(original)


def test_order_is_part_of_the_fingerprint():
    assert list({0, 8}) != list({8, 0})
    assert compute_fingerprint({0, 8}) != compute_fingerprint({8, 0})


@pytest.mark.parametrize("member", ["a", (1, "a"), float("nan"), (1, (float("nan"),)), object()])
def test_order_that_differs_between_processes_is_not_stable(member):
    assert has_stable_order([{1, 2.5, (None, (True,))}])
    assert not has_stable_order([{1, member}])


def test_set_with_a_string_does_not_prevent_the_order_of_others():
    members = create_set(7)
    mixed = create_set(7)
    mixed.add((1, "a"))
    sets, _ = read_set_layouts([mixed, members, {"a", "b"}])
    assert list(map(id, sets)) == [id(members)]


def test_layouts_of_other_members_are_ignored():
    _, layouts = read_set_layouts([create_set(7)])
    for members in (create_set(8), {member + 1 for member in create_set(7)}):
        expected = list(members)
        restore_set_layouts([members], layouts)
        assert list(members) == expected


def test_tables_are_read_only_from_distinct_sets():
    members = {1, 2}
    for sets in ([object()], [members, members]):
        with pytest.raises(ValueError, match="distinct instances"):
            SetTables(sets)


@pytest.mark.parametrize("added_count", [1, 1000])
def test_table_of_a_set_that_changed_since_the_copy_is_not_replaced(added_count):
    members = set(range(6))
    tables = SetTables([members])
    members.remove(0)
    members.update(range(32, 32 + added_count))
    expected = list(members)
    tables.replace_slots(tables.slots.copy(), tables.slot_counts, tables.fingers)
    assert list(members) == expected
