"""Fingerprints distinguish values and are stable, and graphs index and compare their nodes."""

import copy
from collections import namedtuple
from fractions import Fraction
from pathlib import Path, PurePosixPath
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pydantic
import pytest

from nbcheckpoint.errors import ReasonCode
from nbcheckpoint.serialization.bytecode import ImportStatement, NameReference
from nbcheckpoint.serialization.mutations import ChangedNode
from nbcheckpoint.serialization.object_graph import (
    ObjectGraph,
    RestoredGraph,
    build_node_table,
    compute_aliasing_digest,
)
from nbcheckpoint.serialization.secrets import SecretRegistry
from tests.unit.serialization.samples import (
    SECRET,
    Hashed,
    Pair,
    Slotted,
    build_graph,
    compute_fingerprint,
)

SHARED = [0]
VALUES = {
    "records": [{"id": n, "tags": [str(n)]} for n in range(6000)],
    "aliases": [[n] for n in range(6000)] + [SHARED, [SHARED], SHARED],
    "mixed": {"a": [1, 2.5, None], "b": ({"x", "y"}, b"z"), "c": np.arange(3, dtype="<i4")},
    "scalars": [np.float32(1), np.datetime64(1, "s"), UUID(int=1), Fraction(1, 2), frozenset("ab")],
    "arrays": [np.arange(6, dtype=dtype).reshape(2, 3) for dtype in ("f4", ">i2", "c8", "u1")],
    "unusual arrays": [np.ones(()), np.ones(0), np.ones((3, 2)).T, np.ones(4)[::2], np.ones(2, bool), np.zeros(2, "i4,U2")],
}  # fmt: skip
EXPECTED_FINGERPRINTS = {
    "records": "0e7b970628f5af8a219969cbff8a126e",
    "aliases": "93b96469029a4ad640fc884a355ca967",
    "mixed": "126c0f5a243debddfa01de18af9df401",
    "scalars": "f00a7d2daf2b2ea84ad3bace2ffafacd",
    "arrays": "2976bde7731a3c7768cf9b764e8197d8",
    "unusual arrays": "b5e364d333c48d6d6ba6a1dec69aa4ba",
}

Couple = namedtuple("Couple", "a b")


class Model(pydantic.BaseModel):
    a: int = 1


def make_padded_array(padding_byte, last_value=1):
    array = np.full(24 * 20_000, padding_byte, "u1").view(np.dtype("u1,f8,(3,)u2", align=True))
    array["f0"], array["f1"], array["f2"] = 1, 1, 1
    array["f2"][-1, -1] = last_value
    return array


def make_large_array(last_value):
    array = np.zeros((1, 3, 1 << 20))
    array[-1, -1, -1] = last_value
    return array


def make_long_series(last_value):
    return pl.Series([*[None, "a"] * 150_000, last_value])


def make_similar_values():
    return [
        *(Slotted(), Slotted(a=None), Slotted(b=None), Slotted(a=1, b=2), Slotted(a=2, b=1)),
        *(Pair(1, 2), Pair(2, 1), Couple(1, 2), (1, 2), [(1, 2), ()], [(1,), (2,)]),
        *({1}, {True}, {1.0}, frozenset({1}), [{1, 2}, set()], [{1}, {2}], {1, "1"}, {(1, 2)}),
        *(Model(), Model(a=1), Model(a=2), Path("a"), PurePosixPath("a"), "a", UUID(int=1)),
        *(np.float64(0), np.float64(-0.0), np.int64(0), np.uint64(0), np.False_, np.str_("a")),
        *(np.timedelta64(1, "s"), np.timedelta64(1, "D"), np.datetime64(1, "s"), Fraction(1, 2)),
        *(pd.Timestamp(0), pd.Timestamp(0, tz="UTC"), pd.Timestamp(0, unit="s"), pd.Timedelta(0)),
        pd.Timestamp(0).replace(fold=1),
        *(np.zeros(4), np.zeros((2, 2)), np.zeros((2, 2), order="F"), np.zeros(4, "i8")),
        *(np.frombuffer(bytes(32)), make_padded_array(0), make_padded_array(0, last_value=2)),
        *(make_large_array(0), make_large_array(1)),
        *map(make_long_series, ("a", "b", None, "")),
        *(pl.Series([None, 0]), pl.Series([0, None]), pl.Series([0, 0])),
        *(pl.Series([[n]], dtype=pl.Object) for n in (1, 2)),
        *(pa.table({"a": range(n)}).select([]) for n in (1, 2)),
        *(pa.array([name]).dictionary_encode()[:0] for name in "ab"),
    ]


@pytest.mark.parametrize("name", VALUES)
def test_fingerprint_is_stable_across_releases(name):
    assert build_graph(VALUES[name]).fingerprint == EXPECTED_FINGERPRINTS[name]


def test_similar_values_have_distinct_repeatable_fingerprints():
    fingerprints = list(map(compute_fingerprint, make_similar_values()))
    assert len(set(fingerprints)) == len(fingerprints)
    assert list(map(compute_fingerprint, make_similar_values())) == fingerprints


def test_fingerprint_depends_on_the_position_of_items():
    values = [{"a": "b"}, {"b": "a"}, {"a": ("b",)}, {("a",): "b"}, {("b",): "a"}, ["a", "b"]]
    values += [[{"a": 1}, {}], [{}, {"a": 1}], Slotted(a=1, b=[2]), Slotted(a=[2], b=1)]
    values += [Slotted(a=1), Slotted(b=1), Hashed(a=1)]
    assert len(set(map(compute_fingerprint, values))) == len(values)


def test_fingerprint_ignores_unobservable_differences():
    dtype = np.dtype("f4")
    for first, second in [
        (make_padded_array(0), make_padded_array(255)),
        (np.ones(8)[::2], np.ones(4)),
        (make_large_array(0).repeat(2, axis=-1)[..., ::2], make_large_array(0)),
        ({"a", 0, 8}, {8, 0, "a"}),
        ([dtype, dtype], [dtype, copy.deepcopy(dtype)]),
    ]:
        assert compute_fingerprint(first) == compute_fingerprint(second)


def test_fingerprint_omits_environment_secrets(monkeypatch):
    fingerprints = set()
    for secret in (SECRET, "another-password"):
        monkeypatch.setenv("HF_TOKEN", secret)
        graph = ObjectGraph({"header": f"Bearer {secret}"}, SecretRegistry({}))
        assert graph.masked_secrets == {secret}
        fingerprints.add(graph.fingerprint)
    assert len(fingerprints) == 1


def test_nodes_are_indexed_by_level_and_then_by_type():
    inner, first, mapping, second = [], [1], {"key": None}, [2]
    mapping["key"] = inner
    root = [first, mapping, (3,), second, first]
    assert list(map(id, build_graph(root).nodes)) == list(
        map(id, [root, first, second, mapping, inner])
    )


def test_shared_named_tuples_are_visited_once():
    tree = 0
    for _ in range(100):
        tree = Pair(tree, tree)
    assert sum(type(node) is Pair for node in build_graph(tree).nodes) == 100


def test_container_after_many_atoms_in_a_column_is_traversed():
    last_list = [1]
    records = [{"id": n} for n in range(300)] + [{"id": last_list}]
    graph = build_graph(records)
    last_list.append(2)
    assert [mutation.node for mutation in graph.find_mutations()] == [last_list]
    assert compute_fingerprint(records) != graph.fingerprint


@pytest.mark.parametrize("row_count", [1, 6000])
def test_patches_repeat_mutations_on_an_equal_value(row_count):
    def make_rows():
        return [[Slotted(a=n), Model(), {n}, Pair([], 1)] for n in range(row_count)]

    value, other = make_rows(), make_rows()
    graph, other_graph = build_graph(value), build_graph(other)
    assert graph.find_mutations() == []
    slotted, model, members, pair = value[-1]
    del slotted.a
    slotted.b = "new"
    model.a = 5
    members.add("new")
    pair.a.append(1)
    for mutation in graph.find_mutations():
        function, target, arguments = mutation.make_patch()
        function(other_graph.nodes[graph.get_node_index(target)], *arguments)
    assert compute_fingerprint(other) == compute_fingerprint(value) != graph.fingerprint
    assert other[-1][1].model_fields_set == {"a"}


def test_unreadable_object_does_not_hide_other_mutations():
    class Unreadable(list):
        def __reduce_ex__(self, protocol):
            raise SystemExit

    items = []
    graph = build_graph([Unreadable(), items])
    items.append(1)
    assert graph.unreadable_reason.code is ReasonCode.EXCEPTION
    assert [mutation.node for mutation in graph.find_mutations()] == [items]


def test_dependencies_of_a_function_are_reported():
    def function():
        global counter
        import os.path

        counter = os.path.join("data.csv", Pair.a)

    graph = build_graph(function)
    assert graph.read_references == {NameReference(__name__, ("Pair", "a"))}
    assert graph.assigned_variables == {f"{__name__}.counter"}
    statements = [reference.statement for reference in graph.import_references]
    assert statements == [ImportStatement("os.path", 0, ())]
    assert "data.csv" in graph.code_strings
    assert not graph.has_autograd_graph


def test_shallow_state_detects_a_mutation():
    value = {"items": [1]}
    graph = build_graph(value)
    assert not graph.is_shallow_state_unchanged()
    assert graph.record_shallow_state()
    assert graph.is_shallow_state_unchanged()
    value["items"].append(2)
    assert not graph.is_shallow_state_unchanged()
    assert graph.find_mutations()
    assert not graph.copy_without_tracking().find_mutations()


@pytest.mark.parametrize(
    "value", [list(range(6000)), ["x" * 2**21], np.zeros(1)], ids=["long", "large", "array"]
)
def test_shallow_state_is_unavailable(value):
    assert not build_graph(value).record_shallow_state()


def test_structure_digest_ignores_content():
    first, second, third = (
        build_graph(value).compute_structure_digest() for value in ([[1]], [[2, 3]], [{}])
    )
    assert first == second != third


def test_aliasing_digest_covers_shared_nodes_and_memory():
    def compute_digest(first, second):
        return compute_aliasing_digest({"a": build_graph(first), "b": build_graph(second)})

    shared, array = [], np.zeros(4)
    assert compute_digest([[]], [[]]) == compute_digest(array, array.copy()) == ""
    digests = {
        compute_digest([shared], [shared]),
        compute_digest(array, array[:2]),
        compute_digest(array, array[2:]),
    }
    assert len(digests - {""}) == 3


def test_restored_graph_merges_stored_and_new_mutations():
    value = [[1], [2], [3]]
    table = build_node_table(build_graph(value))
    graph = RestoredGraph(table, "stored", [ChangedNode(1, False)], SecretRegistry({}))
    value[2].append(4)
    assert (graph.root, graph.fingerprint) == (value, "stored")
    assert {graph.get_node_index(mutation.node) for mutation in graph.find_mutations()} == {1, 3}
