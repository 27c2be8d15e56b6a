import weakref

import pytest

from nbcheckpoint.autosave.variables import (
    BindingSnapshot,
    VariableGraph,
    VariableSummary,
    find_alias_groups,
    find_changed_keys,
)
from nbcheckpoint.serialization.secrets import SecretRegistry


def build_graphs(notebook, source):
    notebook.execute(source)
    variables = notebook.variables
    return {
        name: VariableGraph(name, value, variables, SecretRegistry(variables))
        for name, value in variables.items()
        if not name.startswith("__")
    }


def find_groups(notebook, source):
    return sorted(find_alias_groups(build_graphs(notebook, source), notebook.variables))


def test_variables_that_share_objects_are_grouped_transitively(notebook):
    source = "a = []; c = []; b = [a, c]; separate = []"
    assert find_groups(notebook, source) == [["a", "b", "c"], ["separate"]]


def test_arrays_that_overlap_are_grouped(notebook):
    source = "from numpy import ones\na = ones(9); view = a[2:]; copy = a.copy(); del ones"
    assert find_groups(notebook, source) == [["a", "view"], ["copy"]]


def test_instances_are_separate_from_their_class(notebook):
    source = "class Base: pass\nclass Model(Base): pass\na = Model(); b = Model()"
    assert find_groups(notebook, source) == [["Base", "Model"], ["a"], ["b"]]


def test_summary_lists_what_a_function_reads_and_assigns(notebook):
    graphs = build_graphs(notebook, "def update():\n    global total\n    total = rate")
    references = VariableSummary.from_graph(graphs["update"]).list_references()
    assert {reference.path for reference in references} == {("total",), ("rate",)}


def test_unreadable_value_has_no_fingerprint(notebook):
    graphs = build_graphs(notebook, "items = (n for n in 'ab'); number = 1")
    summary = VariableSummary.from_graph(graphs["items"])
    assert summary.fingerprint is None and summary.is_mutable
    assert VariableSummary.from_graph(graphs["number"]).fingerprint


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ({"a": 1, "b": 2}, []),
        ({"a": 1, "b": 3, "c": 4}, ["b", "c"]),
        ({"b": 2}, ["a"]),
        ({"b": 2, "a": 0}, ["a"]),
    ],
)
def test_changed_keys(table, expected):
    assert find_changed_keys(list(table), list(table.values()), ["a", "b"], [1, 2]) == expected


def test_rebinding_to_an_equal_object_is_detected():
    old_value = [1]
    namespace = {"x": old_value, "y": [2], 3: "not a name"}
    earlier = BindingSnapshot(namespace)
    namespace["x"] = [1]
    namespace["y"].append(3)
    del namespace[3]
    assert BindingSnapshot(namespace).find_rebound_names(earlier) == {"x"}


def test_snapshot_finds_names_and_holds_no_reference():
    namespace = {"x": (value := set()), "y": [], "alias": value}
    snapshot = BindingSnapshot(namespace)
    assert snapshot.find_names([value]) == ["x", "alias"]
    reference = weakref.ref(value)
    del value, namespace
    assert reference() is None
