"""Reading a list as addresses gives the same results as iterating over it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbcheckpoint.serialization import bulk_lists, identity_index
from tests.unit.serialization.samples import build_graph


class Label(str):
    pass


POOL = [
    None,
    1,
    2.5,
    "a",
    "b" * 2000,
    Label("c"),
    (1, "d"),
    [],
    [],
    {"e": [1]},
    {2},
    int,
    np.ones(2),
]


def read_in_bulk(patch):
    patch.setattr(bulk_lists, "_MIN_BULK_ITEMS", 1)
    patch.setattr(bulk_lists, "_BLOCK_ITEMS", 4)
    patch.setattr(bulk_lists, "_MAX_BULK_TYPES", 5)
    patch.setattr(identity_index, "_BULK_THRESHOLD", 2)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.lists(st.integers(0, len(POOL) - 1), max_size=8), max_size=4))
def test_a_graph_does_not_depend_on_how_lists_are_read(rows):
    value = [[POOL[index] for index in row] for row in rows]

    def describe_graph():
        graph = build_graph(value)
        assert (graph.unreadable_reason, graph.find_mutations()) == (None, [])
        indexes = list(map(graph.get_node_index, POOL))
        return graph.fingerprint, indexes, graph.list_strings(), graph.get_short_strings()

    expected = describe_graph()
    with pytest.MonkeyPatch.context() as patch:
        read_in_bulk(patch)
        assert describe_graph() == expected


@pytest.mark.parametrize("index", [0, 5, -1])
def test_an_equal_replacement_is_a_mutation(monkeypatch, index):
    read_in_bulk(monkeypatch)
    rows = [[] for _ in range(9)]
    graph = build_graph(rows)
    rows[index] = []
    [mutation] = graph.find_mutations()
    assert mutation.node is rows


@pytest.mark.parametrize("length", [3, 3000])
def test_released_items_are_found_in_each_group(length):
    items = [[index] for index in range(length)]
    owner = [items[1], items[-1]]
    released = bulk_lists.find_released_items([items, items[:2], []], owner.clear)
    assert released == [[[1], [length - 1]], [[1]], []]


def test_each_string_of_a_long_object_array_is_read():
    array = np.array([f"word {index}" for index in range(3000)], object)
    graph = build_graph(array)
    assert set(array) <= graph.get_short_strings()
    array[-1] = "other"
    assert build_graph(array).fingerprint != graph.fingerprint
    assert [mutation.node is array for mutation in graph.find_mutations()] == [True]


@pytest.mark.parametrize("convert", [list, lambda strings: np.array(strings, object)])
@pytest.mark.parametrize("prefix_length", [0, 100_000])
def test_a_secret_in_a_long_list_is_masked(monkeypatch, convert, prefix_length):
    fingerprints = set()
    for secret in ("first-secrét-1", "other-secrét-2"):
        monkeypatch.setenv("SERVICE_API_KEY", secret)
        strings = [f"word {index}" for index in range(20_000)]
        strings[9000] = "x" * prefix_length + secret
        graph = build_graph(convert(strings))
        assert graph.masked_secrets == {secret}
        fingerprints.add(graph.fingerprint)
    assert len(fingerprints) == 1
