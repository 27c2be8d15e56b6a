import os
import sys
from pathlib import Path

import pytest

from nbcheckpoint.errors import ReasonCode
from nbcheckpoint.serialization.bytecode import analyze_code
from nbcheckpoint.serialization.scopes import UNBOUND
from nbcheckpoint.tracking.inputs import ExpiryInput, format_inputs, format_keys, parse_inputs
from nbcheckpoint.tracking.process import ProcessEffects
from nbcheckpoint.tracking.tracker import DependencyTracker, report_call_inputs
from nbcheckpoint.tracking.variables import StatementEffects

ALWAYS_PRESENT = {"package:Python", "sharing:"}


@pytest.fixture
def run_cell(resolver, namespace):
    """Return a function that runs source as one tracked statement, and returns the tracker."""

    def run(source, ignore=()):
        code = compile(source, "<cell>", "exec")
        tracker = DependencyTracker(resolver, ignore)
        tracker.record_statement(StatementEffects(upcoming=analyze_code(code, True)))
        tracker.start()
        try:
            exec(code, namespace)
        finally:
            tracker.stop()
        return tracker

    return run


def get_labels(tracker):
    return set(format_inputs(tracker.collect_dependencies().inputs)) - ALWAYS_PRESENT


def test_inputs_include_the_globals_of_called_functions(run_cell, namespace):
    exec("rate = 2; unused = old = 3\ndef scale(x): return rate * x", namespace)
    tracker = run_cell("y = scale(1); del old")
    assert {"variable:scale", "variable:rate"} <= get_labels(tracker)
    assert get_labels(tracker).isdisjoint({"variable:unused", "variable:y"})
    assert tracker.get_assigned_variables() == {"y": 2, "old": UNBOUND}


def test_ignored_variable_is_listed_separately(run_cell, namespace):
    namespace.update(a=1, b=2)
    dependencies = run_cell("c = a + b", ignore=["b"]).collect_dependencies()
    assert list(dependencies.variable_graphs) == ["a"]
    assert list(dependencies.ignored_graphs) == ["b"]
    assert format_keys(dependencies.ignored_inputs) == ["variable:b"]


def test_files_and_environment_are_tracked(run_cell, namespace, monkeypatch):
    Path("in.txt").write_text("text")
    monkeypatch.setenv("READ_NAME", "1")
    monkeypatch.setenv("SET_NAME", "1")
    namespace["os"] = os
    tracker = run_cell(
        "with open('in.txt') as source, open('out.txt', 'w') as target: target.write(source.read())\n"
        "os.environ['SET_NAME'] = os.environ['READ_NAME']; os.environ['SET_NAME']"
    )
    assert {"file:in.txt", "wrote:out.txt", "environment:READ_NAME"} <= get_labels(tracker)
    assert "environment:SET_NAME" not in get_labels(tracker)
    assert tracker.collect_dependencies().effects == ProcessEffects({"SET_NAME": "1"})
    assert tracker.list_writing_lines() == [1]


def test_unreadable_input_makes_the_run_uncacheable(run_cell, namespace):
    namespace["items"] = (number for number in range(3))
    reason = run_cell("next(items)").collect_dependencies().uncacheable_reason
    assert reason.code is ReasonCode.UNREADABLE_INPUT
    assert reason.message.startswith("the state of `items` cannot be read")


def test_inputs_of_a_call_are_merged(resolver, namespace):
    namespace["x"] = 1
    early, late = ExpiryInput(5, "a").to_key(), ExpiryInput(10, "b").to_key()
    stored = {"variable:x": "", "variable:<call>.y": "", "file:a": "", "random:numpy": "1"}
    tracker = DependencyTracker(resolver, ())
    tracker.start()
    report_call_inputs(parse_inputs(stored) | {early: "True", late: "True"}, ["a subprocess"])
    tracker.stop()
    assert get_labels(tracker) == {"variable:x", "file:a", early.label}
    assert tracker.collect_dependencies().untracked_resources == ["a subprocess"]


def test_declared_dependency_that_matches_nothing_is_returned(resolver):
    Path("a.csv").touch()
    tracker = DependencyTracker(resolver, ())
    assert tracker.add_declared_dependencies(["*.csv", "*.txt"]) == ["*.txt"]
    assert {"depends:*.csv", "depends:*.txt", "file:a.csv", "glob:R *.csv"} <= get_labels(tracker)


def test_snapshot_dependencies_are_restored(resolver, namespace):
    namespace.update(x=[1], total=0)
    effects = ProcessEffects(reloaded_modules=["helpers"])
    tracker = DependencyTracker(resolver, ())
    tracker.restore_from_snapshot(
        read_variables=["x"],
        statements=[],
        written_variables=["total"],
        inputs=parse_inputs({"variable:x": "stored", "file:a": "stored"}),
        effects=effects,
        untracked_resources=["typed input"],
        writing_lines=[4],
    )
    dependencies = tracker.collect_dependencies()
    inputs = format_inputs(dependencies.inputs)
    assert inputs["variable:x"] == inputs["file:a"] == "stored"
    assert dependencies.effects == effects
    assert tracker.get_assigned_variables() == {"total": 0}
    assert tracker.list_writing_lines() == [4]


def test_release_drops_the_initial_values(run_cell, namespace):
    namespace["x"] = value = [1]
    tracker = run_cell("x = x + [2]")
    tracker.release()
    unshared = [1]
    assert sys.getrefcount(value) == sys.getrefcount(unshared)
