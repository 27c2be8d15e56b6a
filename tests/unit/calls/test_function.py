import gc
import random
import weakref

import pytest

from nbcheckpoint.calls import budget
from nbcheckpoint.calls.cache import call_cached
from nbcheckpoint.storage import call_store
from nbcheckpoint.storage.store import Store
from nbcheckpoint.tracking.random_state import GENERATORS

ASK = """
    def ask(text):
        work(text), pay()
        return text.upper()
"""


def test_equal_calls_keep_their_own_results(cells):
    cells.restart("def sample():\n    work(), pay()\n    return time.perf_counter_ns()")
    assert len(cells.run_cell("samples = [sample() for _ in range(3)]").work) == 3
    samples = cells.variables["samples"]
    assert len(cells.run_cell("samples = [sample() for _ in range(5)]").work) == 2
    assert cells.variables["samples"][:3] == samples
    assert len(set(cells.variables["samples"])) == 5


def test_repeated_arguments_among_many_plain_hits(cells):
    cells.restart("def sample(key):\n    work(), pay()\n    return key, time.perf_counter_ns()")
    source = "samples = list(map(sample, [1, 2, 3, 1, 4, 2, 5, 1]))"
    cells.run_cell(source)
    samples = cells.variables["samples"]
    assert (cells.run_cell(source).work, cells.variables["samples"]) == ([], samples)


def test_variable_that_changes_between_hits_is_noticed(cells):
    cells.restart("def scale(x):\n    work(x), pay()\n    return x * factors[0]\nfactors = [2]")
    cells.run_cell("list(map(scale, range(6)))")
    outcome = cells.run_cell("""
        results = list(map(scale, range(4)))
        factors[0] = 3
        results += map(scale, range(4, 6))
    """)
    assert (outcome.work, cells.variables["results"]) == (["4", "5"], [0, 2, 4, 6, 12, 15])


def test_slow_calls_are_stored_from_the_first(cells):
    setup = "def square(x):\n    work(x), time.sleep(0.011)\n    return x * x"
    assert cells.run_twice(setup, "squares = list(map(square, range(3)))").work == []
    assert cells.variables["squares"] == [0, 1, 4]


@pytest.mark.parametrize(("choice", "expected_work"), [("paid", ["slow"]), ("none", ["slow", "a"])])
def test_setting_limits_the_cached_calls(cells, monkeypatch, choice, expected_work):
    monkeypatch.setenv("NBCHECKPOINT_CACHE_CALLS", choice)
    cells.notebook.store = Store.for_directory(cells.notebook.store.root.parent)
    setup = ASK + "    def wait(): work('slow'), time.sleep(0.11); return 1"
    assert cells.run_twice(setup, "wait(), ask('a')").work == expected_work


def test_hit_has_all_effects_of_the_call(cells, capsys):
    setup = """
        import random
        from pathlib import Path
        random.seed(1)
        shared, totals, call_count = [0], {"tokens": 0}, 0
        def process(row):
            global call_count
            work(), pay(), print("row", row["id"])
            row["noise"] = random.random()
            totals["tokens"] += 5
            call_count += 1
            Path(f"{row['id']}.txt").write_text("done")
            return shared, row
    """
    source = "rows = [{'id': 1}, {'id': 2}]; results = list(map(process, rows))"
    expression = """state = (
        rows, totals, call_count, random.random(), results[0][0] is shared, results[1][1] is rows[1]
    )"""
    cells.restart(setup)
    GENERATORS["random"].was_seeded = True
    cells.run_cell(source)
    cells.execute(expression)
    expected = cells.variables["state"], capsys.readouterr().out
    cells.restart(setup)
    assert cells.run_cell(source).work == []
    cells.execute(expression)
    assert (cells.variables["state"], capsys.readouterr().out) == expected
    random.seed()


UNCACHED_BODIES = {
    "hidden_effect": "time.sleep(0.011)",
    "append": "time.sleep(0.011); print(1, file=open('log.txt', 'a'), flush=True); return 1",
    "large_mutation": "time.sleep(0.011); weights[:] = range(x, x + 20_000); return 1",
    "thread": "time.sleep(0.011); threading.Thread(target=gate.acquire).start(); return 1",
    "step": "pay(); return double(x)",
    "generator": "pay(); return (item for item in [x])",
}


@pytest.mark.parametrize("body", UNCACHED_BODIES.values(), ids=UNCACHED_BODIES)
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_call_that_a_hit_could_not_replace_runs_again(cells, body):
    setup = f"""
        import threading
        weights, gate = [], threading.Semaphore(0)
        double = nbcheckpoint.step(lambda x: 2 * x)
        def process(x):
            work(x); {body}
    """
    source = "list(map(process, range(2))); gate.release(2)"
    assert cells.run_twice(setup, source).work == ["0", "1"]


def test_call_inside_a_step_follows_the_step(cells, monkeypatch):
    cells.restart(ASK + "    label = nbcheckpoint.step(lambda text: ask(text))")
    cells.run_cell("label('a')")
    monkeypatch.setenv("NBCHECKPOINT_FORCE", "1")
    assert cells.run_cell("label('a')").work == ["a"]


def test_inner_calls_are_cached_where_the_outer_function_changes_shared_state(cells):
    setup = f"""{ASK}
    from concurrent.futures import ThreadPoolExecutor
    labels = {{}}
    def label(text):
        labels[text] = ask(text)
    """
    source = "with ThreadPoolExecutor(2) as pool: list(pool.map(label, 'abcd'))"
    outcome = cells.run_twice(setup, source)
    assert (outcome.work, outcome.warnings) == ([], [])
    assert cells.variables["labels"] == dict(zip("abcd", "ABCD", strict=True))


def test_change_by_another_task_is_not_replayed(cells):
    setup = """
        import asyncio
        events = []
        async def ask():
            pay(), await asyncio.sleep(0)
            return len(events)
        def run_both():
            loop = asyncio.new_event_loop()
            task = loop.create_task(ask())
            loop.call_soon(events.append, "other")
            yield loop.run_until_complete(task)
            loop.close()
    """
    cells.run_twice(setup, "list(run_both())")
    assert cells.variables["events"] == ["other"]


def test_overlapping_tasks_advance_a_seeded_generator(cells):
    setup = """
        import asyncio, random
        random.seed(1)
        async def draw():
            number = random.random()
            await asyncio.sleep(0.011)
            return number
        def draw_all():
            loop = asyncio.new_event_loop()
            yield loop.run_until_complete(asyncio.wait([loop.create_task(draw()) for _ in "abc"]))
            loop.close()
    """
    GENERATORS["random"].was_seeded = True
    cells.run_twice(setup, "list(draw_all())")
    next_number = random.random()
    random.seed()
    generator = random.Random(1)
    assert next_number == [generator.random() for _ in range(4)][-1]


def test_exception_is_not_cached(cells):
    cells.restart("def ask(text):\n    work(text), pay()\n    return int(text)")
    for expected_work in (["1", "x"], ["x"]):
        with pytest.raises(ValueError, match="invalid literal"):
            cells.run_cell("list(map(ask, '1x'))")
        assert cells.take_work() == expected_work


@pytest.mark.parametrize(
    ("argument", "result", "cause"),
    [
        ("x", "(item for item in [x])", "its result cannot be saved"),
        ("(item for item in [x])", "1", "the state of `value` cannot be read"),
    ],
)
def test_unsaved_value_gets_one_message(cells, argument, result, cause):
    cells.restart(f"def ask(value):\n    x = 1; pay()\n    return {result}")
    outcome = cells.run_cell(f"results = [ask({argument}) for x in range(3)]")
    [warning] = outcome.warnings
    assert warning.startswith(f"calls of `ask` are not cached, because {cause}")
    assert warning.endswith("plain data")
    assert len(cells.variables["results"]) == 3


def test_full_disk_gets_one_message_and_keeps_the_results(cells, monkeypatch):
    def raise_error(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(call_store, "check_free_space", raise_error)
    cells.restart(ASK)
    [warning] = cells.run_cell("labels = list(map(ask, 'abc'))").warnings
    assert ("No space left" in warning, cells.variables["labels"]) == (True, ["A", "B", "C"])


@pytest.mark.parametrize("options", [{"force": True}, {"expires": 0}, {"version": 2}])
def test_option_of_the_cell_covers_its_calls(cells, options):
    cells.restart(ASK)
    cells.run_cell("ask('a')")
    assert cells.run_cell("ask('a')", **options).work == ["a"]


def test_forced_run_continues_until_it_has_a_result(cells):
    cells.restart(ASK)
    assert cells.run_cell("x = ask('a')", force=True).work == ["a"]
    assert cells.run_cell("x = ask('a')", force=True).work == []
    cells.notebook.save("x = 1")
    assert cells.run_cell("x = ask('a')", force=True).work == ["a"]


def test_ignored_variable_of_the_cell_is_still_changed(cells):
    setup = "log = []\ndef ask(text):\n    pay(), log.append(text)\n    return text"
    for texts in ("ab", "ac"):
        cells.restart(setup)
        cells.run_cell(f"labels = list(map(ask, {texts!r}))", ignore=("log", "text"))
        assert cells.variables["log"] == cells.variables["labels"] == list(texts)


@pytest.mark.parametrize(("statement", "expected_work"), [("pass", []), ("port += 1", ["ran"])])
def test_ignored_constant_is_not_an_input_unless_it_is_assigned(cells, statement, expected_work):
    for port in (80, 81):
        cells.restart(f"""
            port = {port}
            def ask():
                global port
                work(), pay(); {statement}
                return bool(port)
        """)
        outcome = cells.run_cell("ask()", ignore=("port",))
    assert outcome.work == expected_work


def test_arguments_and_results_are_freed_at_once(cells):
    cells.restart("class Batch(list): pass\ndef copy(batch):\n    pay()\n    return Batch(batch)")
    cells.variables["ref"] = weakref.ref
    gc.disable()
    try:
        cells.run_cell("""
            batch = Batch(range(10_000)); result = copy(batch)
            references = ref(batch), ref(result)
            del batch, result
            survivors = [reference() for reference in references]
        """)
    finally:
        gc.enable()
    assert cells.variables["survivors"] == [None, None]


def test_any_function_is_cached_on_request(cells):
    cells.restart("def fit(x, verbose):\n    work(x), pay()\n    return -x")
    cells.variables["call_cached"] = call_cached
    source = "result = call_cached(globals()['fit'], [1, {}], ignore=['verbose'])"
    assert cells.run_cell(source.format(True)).work == ["1"]
    assert (cells.run_cell(source.format(False)).work, cells.variables["result"]) == ([], -1)


def test_cheap_function_stops_being_tracked_until_a_call_is_slow():
    call_budget = budget.CallBudget()
    tracked_count = 0
    while call_budget.allows_tracking(lambda: 0):
        call_budget.record_tracked_call(budget.CallOutcome.TOO_SHORT, 1e-6, 0.001)
        tracked_count += 1
    assert tracked_count < 10
    assert [call_budget.record_untracked_call(1e-6) for _ in range(100)].count(True) == 2
    call_budget.record_untracked_call(0.002)
    assert call_budget.allows_tracking(lambda: 0)


@pytest.mark.parametrize("outcome", [budget.CallOutcome.PAID, budget.CallOutcome.FAILED])
def test_only_repeated_overhead_stops_the_tracking_of_requests(outcome):
    call_budget = budget.CallBudget()
    for overhead in (0.5, 0.002, 0.5, 0.002, *[0.002] * 100, 0.5):
        call_budget.record_tracked_call(outcome, 0.05, overhead)
        assert call_budget.allows_tracking(lambda: 0)
    call_budget.record_tracked_call(outcome, 0.05, 0.5)
    assert not call_budget.allows_tracking(lambda: 0)


def test_large_inputs_are_hashed_only_for_long_calls():
    call_budget = budget.CallBudget()
    assert not call_budget.allows_tracking(lambda: 1.0)
    call_budget.record_untracked_call(2.0)
    assert not call_budget.allows_tracking(lambda: 1.0)
    call_budget.record_untracked_call(5.0)
    assert call_budget.allows_tracking(lambda: 1.0)


SINKS = {
    "file": ("sink = file", "print(x, file=sink)"),
    "bound_method": ("sink = file.write", "sink(f'{x}\\n')"),
    "csv_writer": ("sink = csv.writer(file)", "sink.writerow([x])"),
    "dict_writer": ("sink = csv.DictWriter(file, 'x')", "sink.writerow({'x': x})"),
}


@pytest.mark.parametrize(("creation", "statement"), SINKS.values(), ids=SINKS)
def test_writes_to_an_open_file_are_not_lost(cells, tmp_path, creation, statement):
    setup = (
        f"{ASK}\n    import csv\n    def save(x):\n        ask(x), {statement}\n        return 1"
    )
    source = f"with open('out.txt', 'w') as file:\n    {creation}\n    list(map(save, 'ab'))"
    assert cells.run_twice(setup, source).work == []
    assert (tmp_path / "out.txt").read_text().split() == ["a", "b"]


def test_call_that_answers_on_a_socket_runs_again(cells):
    setup = """
        import socket
        client, server = socket.socketpair()
        def answer(connection):
            pay()
            return connection.send(b"x")
    """
    source = "with client, server:\n    answer(server); server.close(); reply = client.recv(1)"
    assert cells.run_twice(setup, source).warnings == []
    assert cells.variables["reply"] == b"x"


def test_change_to_a_widget_is_not_lost(cells):
    setup = f"""{ASK}
    import ipywidgets
    label = ipywidgets.Label()
    def show(text):
        label.value = ask(text)
        return 1
    """
    assert cells.run_twice(setup, "show('a')").work == []
    assert cells.variables["label"].value == "A"


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_call_that_leaves_a_subprocess_running_runs_again(cells):
    setup = """
        import subprocess
        def start_server():
            work(), pay()
            return subprocess.Popen(["true"]).pid
    """
    outcome = cells.run_twice(setup, "start_server()")
    assert (outcome.work, "leaves a subprocess running" in outcome.warnings[0]) == (["ran"], True)


@pytest.mark.parametrize(
    ("expression", "expected_work"),
    [("row['text'] + config['suffix']", []), ("str(row)", ["ran"]), ("str(config)", ["ran"])],
)
def test_call_is_keyed_by_the_parts_that_it_reads(cells, expression, expected_work):
    for unread_value in (1, 2):
        cells.restart(f"""
            config = {{"suffix": "!", "title": {unread_value}}}
            def ask(row):
                work(), pay()
                return {expression}
        """)
        outcome = cells.run_cell(f"label = ask({{'text': 'a', 'score': {unread_value}}})")
    assert outcome.work == expected_work


def test_function_with_paid_calls_stays_tracked_among_cheap_calls():
    call_budget = budget.CallBudget()
    call_budget.record_tracked_call(budget.CallOutcome.PAID, 0.05, 0.001)
    tracked_count = 0
    while call_budget.allows_tracking(lambda: 0):
        call_budget.record_tracked_call(budget.CallOutcome.TOO_SHORT, 1e-6, 0.001)
        tracked_count += 1
    assert 900 < tracked_count < 1100


@pytest.mark.parametrize("expression", ["model.rate", "len(vars(model))"])
def test_small_argument_is_freed_after_a_miss_and_after_a_hit(cells, expression):
    setup = f"""
        import weakref
        class Model:
            def __init__(self): self.rate = 1
        def fit(model, index):
            work(index), pay()
            return {expression}
    """
    source = """
        survivors = []
        for index in range(3):
            model = Model(); reference = weakref.ref(model)
            fit(model, index)
            del model
            survivors.append(reference())
    """
    gc.disable()
    try:
        for expected_work in (["0", "1", "2"], []):
            cells.restart(setup)
            assert cells.run_cell(source).work == expected_work
            assert cells.variables["survivors"] == [None] * 3
    finally:
        gc.enable()


def test_call_inside_a_patch_of_a_library_runs(cells):
    cells.restart("""
        import base64; from unittest import mock
        def encode():
            work(), pay()
            return base64.b64encode(b"a")
    """)
    source = "with mock.patch({}, lambda *_, **__: b'fake'): text = encode()"
    cells.run_cell("text = encode()")
    assert cells.run_cell(source.format("'binascii.b2a_base64'")).work == ["ran"]
    assert cells.variables["text"] == b"fake"
