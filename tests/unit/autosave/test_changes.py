from types import SimpleNamespace

import pytest

from nbcheckpoint.autosave.changes import ChangeDetector, ExecutedCode
from nbcheckpoint.autosave.time_budget import TimeBudget
from nbcheckpoint.tracking.reachability import ReachableVariables


@pytest.fixture
def detector(notebook):
    detector = ChangeDetector(notebook.context.scopes, TimeBudget())
    detector.start_tracking(["import xml.dom", "import is invalid"])
    yield detector
    detector.stop_tracking()


@pytest.fixture
def run_cell(notebook, detector):
    def run_cell(source):
        notebook.execute(source)
        detector.end_observation()
        detector.update_secrets()
        return detector.detect_changes(set())

    return run_cell


def list_traversed_names(changes):
    return sorted(name for group in changes.groups for name in group.variable_names)


def test_only_reachable_variables_are_traversed(run_cell):
    run_cell("a = [1]; b = [2]; unrelated = [3]")
    changes = run_cell("a.append(len(b))")
    assert list_traversed_names(changes) == ["a", "b"]
    assert changes.modified == {"a"}


@pytest.mark.parametrize(
    "source",
    ["mutate()", "alias[0].append(1)", "exec('a' + '.append(1)')", "globals()['a'] += [1]"],
)
def test_indirect_mutation_is_detected(run_cell, source):
    run_cell("a = []; alias = [a]\ndef mutate(): a.append(1)")
    assert "a" in run_cell(source).modified


def test_deleted_variable_is_unbound(run_cell):
    run_cell("a = []; b = [a]")
    changes = run_cell("del a")
    assert changes.unbound == {"a"}
    assert list_traversed_names(changes) == ["b"]


def test_class_requires_its_own_shard(run_cell):
    changes = run_cell("a = [1]; b = {2: 3}\nclass Model: pass")
    keys = {group.variable_names[0]: group.batch_key for group in changes.groups}
    assert keys == {"a": frozenset(), "b": frozenset(), "Model": None}


def test_library_objects_and_submodules_are_recorded(run_cell, detector):
    import xml.dom  # noqa: F401  The history of `detector` imports it.

    run_cell("from os import environ\ncopy = dict(a=1)")
    assert detector.get_import_source("environ") == ("os", "environ")
    assert detector.get_import_source("copy") is None
    assert detector.imports.list_submodules() == ["xml.dom"]


def find_reached_names(notebook, source, caller_module):
    notebook.execute("a = []; b = []")
    reachable = ReachableVariables(notebook.context.scopes, lambda _: [], lambda *_: None)
    executed_code = ExecutedCode(reachable)
    frame = SimpleNamespace(f_globals={"__name__": caller_module})
    executed_code.record_exec((compile(source, "<cell>", "exec"),), frame)
    executed_code.resolve_references()
    return reachable.variable_names & {"a", "b"}


@pytest.mark.parametrize(
    ("source", "caller_module", "expected"),
    [
        ("a.append(1)", "IPython.core.interactiveshell", {"a"}),
        ("get_ipython().run_line_magic('store', 'b')", "IPython.core.interactiveshell", {"b"}),
        ("print('b')", "__main__", set()),
        ("a.b", "json", {"a", "b"}),
        ("a.append(1)", "dataclasses", set()),
    ],
)
def test_reached_names(notebook, source, caller_module, expected):
    assert find_reached_names(notebook, source, caller_module) == expected
