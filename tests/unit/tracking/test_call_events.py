import sys
from contextlib import ExitStack
from importlib import import_module

import pytest

from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.tracking import call_events
from nbcheckpoint.tracking.call_events import MODULE_LOAD_CODE, CallObserver, observe_calls


def test_each_module_load_starts_and_ends(tmp_path, monkeypatch):
    (tmp_path / "observed_outer.py").write_text("import observed_inner")
    (tmp_path / "observed_inner.py").write_text("raise ValueError")
    monkeypatch.syspath_prepend(tmp_path)
    events = []
    observer = CallObserver(
        lambda variables: events.append(("start", variables["spec"].name)),
        lambda variables: events.append(("end", variables["spec"].name)),
    )
    stop_observing = observe_calls({MODULE_LOAD_CODE: observer})
    try:
        with pytest.raises(ValueError):
            import_module("observed_outer")
    finally:
        stop_observing()
    assert [event for event in events if event[1].startswith("observed_")] == [
        ("start", "observed_outer"),
        ("start", "observed_inner"),
        ("end", "observed_inner"),
        ("end", "observed_outer"),
    ]


def test_failing_observer_leaves_the_call_unaffected():
    def double(number):
        return 2 * number

    numbers = []
    tools = list(map(sys.monitoring.get_tool, range(6)))
    observer = CallObserver(lambda variables: numbers.append(variables["number"]) + 1)
    stop_observing = observe_calls({double.__code__: observer})
    assert double(1) == 2
    stop_observing()
    assert (double(2), numbers) == (4, [1])
    assert list(map(sys.monitoring.get_tool, range(6))) == tools


def test_all_events_need_only_one_tool_id(monkeypatch):
    def count(text):
        return len(text)

    events = []
    observer = CallObserver(lambda variables: events.append(variables["text"]))
    monkeypatch.setattr(call_events, "_tool", call_events._Tool())
    with ExitStack() as exit_stack:
        free_ids = [tool_id for tool_id in range(6) if sys.monitoring.get_tool(tool_id) is None]
        for tool_id in free_ids:
            sys.monitoring.use_tool_id(tool_id, "profiler")
            exit_stack.callback(sys.monitoring.free_tool_id, tool_id)
        with pytest.raises(CheckpointError, match="Other tools have all ids"):
            call_events.reserve_tool_id()
        sys.monitoring.free_tool_id(free_ids[0])
        call_events.observe_call_sites(count.__code__, lambda *event: events.append(event[2]))
        stop_observing = observe_calls({count.__code__: observer})
        count("a")
        stop_observing()
        sys.monitoring.restart_events()
        count("b")
    assert events == ["a", len, len]
