"""Mutations are detected for each node, and can be undone."""

import numpy as np

from nbcheckpoint.serialization.adapter import apply_patches
from tests.unit.serialization.samples import Slotted, build_graph, compute_fingerprint


def test_undo_patches_restore_each_container_in_a_batch():
    value = [{}, {"a": 1, (2,): [3]}, {}, {"b": 4}, Slotted(a=5), Slotted(a=[6], b=7)]
    graph = build_graph(value)
    value[0]["new"], value[3]["b"], value[5].b = 0, 8, 9
    del value[1]["a"]
    mutations = graph.find_mutations()
    assert len(mutations) == 4
    apply_patches(mutation.make_undo_patch() for mutation in mutations)
    assert compute_fingerprint(value) == graph.fingerprint


def test_replacing_an_item_by_an_equal_one_is_a_mutation():
    value = [[1]]
    graph = build_graph(value)
    value[0] = [1]
    assert [id(mutation.node) for mutation in graph.find_mutations()] == [id(value)]


def test_restore_patch_of_an_array_survives_later_writes():
    array = np.zeros(3)
    graph = build_graph(array)
    array[0] = 1
    [mutation] = graph.find_mutations()
    assert not mutation.arguments_changed
    assert mutation.make_undo_patch() is None
    patch = mutation.make_restore_patch()
    array[:] = 2
    apply_patches([patch])
    assert array.tolist() == [1, 0, 0]
