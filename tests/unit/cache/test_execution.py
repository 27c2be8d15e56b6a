import signal

import pytest

from nbcheckpoint.cache.execution import Execution, is_any_execution_running, record_cost
from nbcheckpoint.tracking.call_tracker import CallTracker
from nbcheckpoint.tracking.dispatcher import uninstall_call_hooks
from tests.unit.serialization.samples import build_graph


class UntrackedExecution(Execution):
    tracker = None


class ProcessWideExecution(UntrackedExecution):
    is_process_wide = True


def test_cost_is_added_to_each_enclosing_execution(notebook):
    request = notebook.make_request("")
    cell, call = ProcessWideExecution(request), UntrackedExecution(request)
    call_tracker = CallTracker(call, notebook.context.create_resolver(), (), (), is_lazy=True)
    cell.start()
    record_cost(1)
    call_tracker.start()
    record_cost(2)
    call_tracker.stop()
    uninstall_call_hooks()
    assert is_any_execution_running()
    cell.stop()
    record_cost(4)
    assert (cell.dollars, call.dollars) == (3, 2)
    assert not is_any_execution_running()


def test_stop_freezes_the_duration_and_is_idempotent(notebook):
    execution = ProcessWideExecution(notebook.make_request(""))
    assert execution.elapsed_seconds == 0
    execution.start()
    execution.stop()
    duration = execution.elapsed_seconds
    execution.stop()
    assert execution.elapsed_seconds == duration > 0


def test_a_caught_interrupt_is_recorded(notebook):
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    execution = UntrackedExecution(notebook.make_request(""))
    try:
        execution.start()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        execution.stop()
        assert execution.is_interrupted
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def test_graph_of_an_object_that_keeps_the_interrupt_handler_ends_at_the_execution(notebook):
    execution = UntrackedExecution(notebook.make_request(""))
    graph = build_graph({"handler": execution.stop})
    assert not any(node is execution.request for node in graph.nodes)
