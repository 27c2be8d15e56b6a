"""Small and large groups are indexed identically."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbcheckpoint.serialization import identity_index
from tests.unit.serialization.samples import build_graph

ROWS = st.lists(st.lists(st.integers(0, 30), max_size=9), max_size=6)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(ROWS, ROWS)
def test_indexes_do_not_depend_on_the_bulk_threshold(first_rows, second_rows):
    pool = [[n] for n in range(31)]
    values = [[[pool[n] for n in row] for row in rows] for rows in (first_rows, second_rows)]

    def describe_graphs():
        first, second = map(build_graph, values)
        indexes = list(map(first.get_node_index, pool))
        return first.fingerprint, first.find_shared_nodes(second), indexes

    expected = describe_graphs()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(identity_index, "_BULK_THRESHOLD", 3)
        assert describe_graphs() == expected


@settings(derandomize=True, max_examples=60, deadline=None)
@given(ROWS, st.sampled_from([3, 5000]))
def test_repeated_objects_are_paired_with_their_first_index(rows, threshold):
    pool = [[n] for n in range(31)]
    rows = [list(dict.fromkeys(row)) for row in rows]
    indexes = [identity_index.IdentityIndex() for _ in rows]
    expected, first_locations = {}, {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(identity_index, "_BULK_THRESHOLD", threshold)
        for position, row in enumerate(rows):
            indexes[position].add_objects([pool[n] for n in row])
            for index, n in enumerate(row):
                first_position, first_index = first_locations.setdefault(n, (position, index))
                if first_position != position:
                    expected.setdefault((position, first_position), []).append((index, first_index))
    assert list(identity_index.find_repeated_objects(indexes).items()) == sorted(expected.items())


def test_equal_objects_get_distinct_indexes():
    first, second = [], []
    index = identity_index.IdentityIndex()
    new_objects, _ = index.add_objects([first, second, first])
    assert list(map(id, new_objects)) == [id(first), id(second)]
    assert list(map(index.get_index, (first, second, []))) == [0, 1, None]
