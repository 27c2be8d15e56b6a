import decimal
from pathlib import Path

import pytest

from nbcheckpoint.steps import call, context

SETUP = """
    import os
    log, factor = [], 2
    @step
    def compute(number, row):
        work(number)
        return {expression} if number == 2 else number * factor
    compute(0, [])
"""


@pytest.fixture
def captured_results(monkeypatch):
    """Return a list that grows with each call that takes the full capture."""
    results = []
    capture_result = call.capture_result

    def capture_and_log(*args):
        results.append(capture_result(*args))
        return results[-1]

    monkeypatch.setattr(call, "capture_result", capture_and_log)
    # A context that expired during the test would lose its template.
    monkeypatch.setattr("nbcheckpoint.steps.context._CONTEXT_LIFETIME_SECONDS", 3600)
    return results


@pytest.mark.parametrize("expression", ["{'a': [1]}", "(1, b'x')"])
def test_plain_calls_after_the_first_skip_the_capture(main, captured_results, expression):
    main.run(SETUP.format(expression=expression))
    assert main.run("compute(1, []), compute(2, [])") == [1, 2]
    assert len(captured_results) == 1
    assert main.run("result = compute(2, [])") == []
    assert main.namespace["result"] == eval(expression)


@pytest.mark.parametrize(
    "expression",
    ["log.append(1)", "row.append(1)", "row", "log", "print(1)", "os.environ.get('K')", "{1}"],
)
def test_call_that_does_more_is_captured(main, captured_results, expression):
    main.run(SETUP.format(expression=expression))
    main.run("compute(1, [])")
    assert len(captured_results) == 1
    main.run("compute(2, [])")
    assert len(captured_results) == 2


@pytest.mark.parametrize("change", ["factor = 3", "log.append(1)"])
def test_cached_validation_detects_a_changed_variable(main, change):
    main.run(SETUP.format(expression="log"))
    assert main.run("compute(0, []), compute(0, [])") == []
    assert main.run(f"{change}\ncompute(0, [])") == [0]


OBJECT_SETUP = """
    import dataclasses, decimal, numpy as np
    @dataclasses.dataclass
    class Point:
        x: object
    @dataclasses.dataclass
    class Scaled(Point):
        def __add__(self, other): return self.x * factor
    factor, shared = 2, [0]
    @step
    def compute(value):
        work(1)
        return {expression}
"""


@pytest.fixture
def tracked_calls(monkeypatch, captured_results):
    """Return a list that grows with each call whose dependencies come from a tracker."""
    calls = []
    collect_dependencies = call.TrackedCall._collect_dependencies

    def collect_and_log(self, report):
        calls.append(self)
        return collect_dependencies(self, report)

    monkeypatch.setattr(call.TrackedCall, "_collect_dependencies", collect_and_log)
    return calls


@pytest.mark.parametrize(
    ("expression", "first", "second"),
    [
        ("Point(value.x + 1)", "Point(1)", "Point(2)"),
        ("[value, shared]", "Point(1)", "Point(shared)"),
        ("[value, shared]", "Point(shared)", "Point(1)"),
        ("value * factor", "np.ones(3)", "np.zeros(4)"),
        ("value[1:]", "np.ones(3)", "np.zeros(4)"),
        ("value.fill(7)", "np.ones(3)", "np.zeros(4)"),
    ],
)
def test_derived_dependencies_equal_those_of_a_tracker(
    main, captured_results, tracked_calls, expression, first, second
):
    main.run(OBJECT_SETUP.format(expression=expression))
    assert main.run(f"compute({first}), compute({second})") == [1, 1]
    assert len(tracked_calls) == 1
    assert main.run(f"compute({first}), compute({second})") == []
    main.run(f"compute.invalidate({second})")
    context.clear_context()
    assert main.run(f"compute({second})") == [1]
    assert len(tracked_calls) == 2
    derived, tracked = (result.manifest for result in captured_results[1:])
    assert (derived.inputs, derived.state) == (tracked.inputs, tracked.state)


@pytest.mark.parametrize(
    ("first", "second", "change"),
    [
        ("[Point(1)]", "[Scaled(1)]", "factor = 3"),
        ("[lambda: 1]", "[lambda: factor]", "factor = 3"),
        ("[Point('a')]", "[Point('data.txt')]", "__import__('os').truncate('data.txt', 1)"),
        ("1", "decimal.Decimal(1)", "decimal.getcontext().prec = 5"),
    ],
)
def test_argument_that_leads_to_other_inputs_is_tracked(main, tracked_calls, first, second, change):
    Path("data.txt").write_text("content")
    main.run(OBJECT_SETUP.format(expression="type(value).__name__"))
    with decimal.localcontext():
        assert main.run(f"compute({first}), compute({second}), compute({second})") == [1, 1]
        assert len(tracked_calls) == 2
        assert main.run(f"{change}\ncompute({second})") == [1]


@pytest.mark.parametrize("row", ["[]", "__import__('array').array('b')"])
def test_argument_that_queries_the_date_is_tracked(main, captured_results, row):
    main.run(SETUP.format(expression="None"))
    main.run(f"compute('select 1', {row}), compute('select current_date', {row})")
    assert "date:UTC" in captured_results[-1].manifest.inputs


def test_cached_validation_detects_an_alias_in_an_object(main):
    main.run(OBJECT_SETUP.format(expression="any(point.x is shared for point in value)"))
    assert main.run("[compute([Point([0])]) for _ in range(3)]") == [1]
    assert main.evaluate("compute([Point(shared)])") is True
    assert main.evaluate("compute([Point([0])])") is False
