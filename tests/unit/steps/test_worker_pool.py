"""The scheduler and the worker together, with a `Parallel` that runs tasks in this thread."""

import sys
from collections import deque

import pytest

from nbcheckpoint.errors import CheckpointError, WorkerTraceback
from nbcheckpoint.steps import worker, worker_pool
from nbcheckpoint.steps.execution import WORKER_ONLY_INPUTS
from nbcheckpoint.steps.invocation import BoundFunction
from nbcheckpoint.steps.worker_pool import (
    BatchScheduler,
    compute_digests_in_workers,
)
from nbcheckpoint.tracking.inputs import UNDEFINED_DIGEST, InputKey, InputKind


@pytest.fixture(autouse=True)
def reset_worker_state(monkeypatch):
    monkeypatch.setattr(worker, "_current_runner", None)
    monkeypatch.setattr(worker, "_initial_module_digests", {})
    monkeypatch.setattr(worker, "_process_file_inputs", {})


def run_inline(tasks):
    for function, args, kwargs in tasks:
        yield function(*args, **kwargs)


def run_items(function, items, parallel=run_inline):
    scheduler = BatchScheduler(BoundFunction.from_callable(function, "map"), items, 1)
    finished_items = list(scheduler.run_items(parallel, deque(range(len(items)))))
    assert scheduler.list_pending_indexes() == []
    return finished_items


def test_each_item_has_its_result_and_its_own_inputs(main):
    main.run("import os\ndef read(name): return os.environ.get(name, name)")
    first, second = run_items(main.namespace["read"], ["FIRST", "SECOND"])
    assert [first[:2], second[:2]] == [(0, "FIRST"), (1, "SECOND")]
    assert InputKey(InputKind.ENVIRONMENT, "FIRST") in first.report.inputs
    assert InputKey(InputKind.ENVIRONMENT, "FIRST") not in second.report.inputs


def test_mutation_in_a_worker_is_an_input(main):
    main.run("def clear(row): row.clear()")
    unchanged, mutated = run_items(main.namespace["clear"], [[], [1]])
    assert not WORKER_ONLY_INPUTS.keys() <= unchanged.report.inputs.keys()
    assert WORKER_ONLY_INPUTS.keys() <= mutated.report.inputs.keys()


def test_no_item_is_sent_after_a_failure(main):
    main.run("def invert(number): return 1 / number")
    _, failed = run_items(main.namespace["invert"], [1, 0, 2, 3])
    assert (type(failed.value), failed.report) == (ZeroDivisionError, None)
    assert isinstance(failed.value.__cause__, WorkerTraceback)


def test_unpicklable_result_is_an_error(main):
    main.run("def generate(text): return (letter for letter in text)")
    (failed,) = run_items(main.namespace["generate"], ["ab"])
    assert isinstance(failed.value, CheckpointError)
    assert "cannot serialize the result" in str(failed.value)


def test_large_function_is_sent_again_to_a_new_worker(main):
    def run_in_new_workers(tasks):
        for reply in run_inline(tasks):
            worker._current_runner = None
            yield reply

    main.run("table = bytes(100_000)\ndef add(number): return number + table[0]")
    finished_items = run_items(main.namespace["add"], list(range(8)), run_in_new_workers)
    assert [item.value for item in finished_items] == list(range(8))


def test_digests_are_computed_in_batches(main):
    keys = [InputKey(InputKind.ENVIRONMENT, f"UNSET_{index}") for index in range(1500)]
    assert compute_digests_in_workers(run_inline, keys) == dict.fromkeys(keys, UNDEFINED_DIGEST)


@pytest.fixture
def new_workers(monkeypatch):
    monkeypatch.setattr(worker_pool, "_inherited_state", None)
    monkeypatch.setattr(worker_pool, "_source_signatures", {})
    assert worker_pool.are_workers_stale()
    assert not worker_pool.are_workers_stale()


@pytest.mark.usefixtures("new_workers")
def test_changed_search_path_makes_workers_stale_once(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, "plugins"])
    assert [worker_pool.are_workers_stale(), worker_pool.are_workers_stale()] == [True, False]


@pytest.mark.usefixtures("new_workers")
def test_first_signature_of_a_file_is_kept(tmp_path):
    path = str(tmp_path / "tools.py")
    worker_pool.record_source_signatures({path: "before the edit"})
    worker_pool.record_source_signatures({path: worker.read_stat_signature(path)})
    assert worker_pool.are_workers_stale()
