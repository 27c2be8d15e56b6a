"""`map` in the calling thread, in threads, in worker processes and on a Dask cluster."""

import os
import re
import signal
import subprocess
import sys
import time

import pytest

BACKENDS = {
    "sequential": "n_jobs = 1",
    "threads": "import joblib\njoblib.parallel_config(backend='threading')\nn_jobs = 2",
    "processes": "n_jobs = 2",
}
parametrize_backends = pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)


@parametrize_backends
def test_only_new_items_and_items_with_changed_files_run(script, backend):
    code = """
        from dataclasses import dataclass
        suffix = "!"
        @dataclass
        class Text:
            value: str
            def shout(self): return self.value + suffix
        def read(n):
            nbcheckpoint.spend(0.5)
            return work(n) or Text(open("in" + str(n)).read())
        texts = nbcheckpoint.map(read, items, n_jobs=n_jobs)
        suffix = "?"
        y = [text.shout() for text in texts if type(text) is Text]
    """
    for n in range(4):
        script.write_file(f"in{n}", str(n))
    first = script(backend, "items = [0, 1, 2, 1]", code)
    assert (sorted(first.work), first.y) == (list("0112"), ["0?", "1?", "2?", "1?"])
    script.write_file("in2", "new")
    result = script(backend, "items = iter([3, 2, 1, 1, 1, 0])", code)
    assert (sorted(result.work), result.y) == (list("123"), ["3?", "new?", "1?", "1?", "1?", "0?"])
    assert re.search(r"read: restored 3 of 6 items, saving .* and \$1.50", result.stderr)
    assert script("n_jobs, items = 1, [3, 2]", code).work == []


@parametrize_backends
def test_failure_names_its_item_and_keeps_other_results(script, backend):
    code = """
        def check(x):
            if x == "d" and not os.getenv("FIXED"): raise ValueError("refused")
            return work(x, 0.02)
        try: nbcheckpoint.map(check, "abcdefghijklmnopqrst", n_jobs=n_jobs)
        except ValueError as error: y = str(error)
    """
    first = script(backend, code)
    assert first.y == "refused (in check, at item 4 of 20, 'd')"
    assert 3 <= len(first.work) < 15
    script.env["FIXED"] = "1"
    assert sorted(first.work + script(BACKENDS["sequential"], code).work) == list(
        "abcdefghijklmnopqrst"
    )


@pytest.mark.parametrize("backend", list(BACKENDS.values())[1:], ids=list(BACKENDS)[1:])
def test_killed_script_repeats_only_unfinished_items(script, backend):
    code = """
        def slow(x): return work(x, 100 * (x > 3 and not os.getenv("SKIP_DELAY"))) or x
        y = nbcheckpoint.map(slow, range(8), n_jobs=n_jobs)
    """
    process = script.start_script("os.setsid()", backend, code)
    while (
        sum(path.read_bytes().count(b'"<result>": ') for path in script.directory.rglob("*.pack"))
        < 4
    ):
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.05)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    script.env["SKIP_DELAY"] = "1"
    result = script(BACKENDS["sequential"], code)
    assert (result.work, result.y) == (list("4567"), list(range(8)))


def test_killed_worker_is_reported_and_completed_items_are_kept(script):
    code = "def slow(x): return work(x, 0.1) or x\ny = nbcheckpoint.map(slow, range(10), n_jobs=2)"
    assert "in progress" in script.try_script(code, kill_at=8).stderr
    assert not {"0", "1", "2", "3", "4"}.intersection(script(code.replace("=2", "=1")).work)


def test_direct_calls_and_map_share_a_cache(script):
    code = """
        from functools import partial
        class Model:
            @step(ignore="client")
            def predict(self, x, scale=1, client=None): return work(x) or x * scale
        model = Model()
        model.predict(1, scale=3)
        y = nbcheckpoint.map(partial(model.predict, scale=3, client=iter(())), [1, 2, 2]), model.predict(2, 3)
    """
    result = script(code)
    assert (result.work, result.y) == (list("122"), ([3, 6, 6], 6))


@parametrize_backends
def test_large_shared_input_is_not_traversed_per_item(script, backend):
    code = """
        import collections
        class Model(collections.deque):
            def __reduce_ex__(self, protocol):
                work("traversed", 0.05), sum(range(500_000))  # Size is estimated from CPU time.
                return Model, (), None, iter(self)
        model = Model([1])
        def predict(x): return x * model[0]
        y = nbcheckpoint.map(predict, range(200), n_jobs=n_jobs)
    """
    for _ in range(2):
        result = script(backend, code)
        assert (result.y, 0 < len(result.work) < 20) == (list(range(200)), True)
    assert script(BACKENDS["sequential"], code.replace("Model([1])", "Model([2])")).y[-1] == 398


@pytest.mark.parametrize("start", [0, 3])
def test_items_that_mutate_a_shared_input_match_plain_python(script, start):
    code = f"""
        import numpy as np, warnings
        warnings.simplefilter("ignore")
        weights = np.zeros(3_000_000)
        def train(x):
            if x >= {start}: weights[0] += 1
            return float(weights[0])
        y = nbcheckpoint.map(train, range(6)), float(weights[0])
    """
    expected = [max(0, n - start + 1) for n in range(6)], 6 - start
    assert [script(code).y for _ in range(3)] == [expected] * 3


def test_unpicklable_function_runs_in_threads(script):
    code = "import threading\nlock = threading.Lock()\ndef f(x):\n    with lock: return work(x) or os.getpid()"
    call = "y = set(nbcheckpoint.map(f, range(4), n_jobs=2)) == {os.getpid()}"
    assert script(code, call).y
    assert script(code, call).work == []


def test_file_that_a_worker_loads_once_is_an_input_of_all_its_items(script):
    script.write_file("models.py", """
        model = None
        def predict(x):
            global model
            model = model or int(open("weig" + "hts"[:]).read())
            return x * model
    """)  # fmt: skip
    code = "import models\ndef f(x): return work(x) or models.predict(x)\ny = nbcheckpoint.map(f, range(1, 9), n_jobs=2)"
    script.write_file("weights", "1")
    script(code)
    assert script(code).work == []
    script.write_file("weights", "2")
    assert script(code).y == list(range(2, 18, 2))


def test_item_that_mutated_its_argument_in_a_worker_runs_again_locally(script):
    result = script("""
        def mark(row): return work(row["n"]) or row.update(seen=True)
        y = [{"n": 0}, {"n": 1}]
        for n_jobs in (2, 2, 1): nbcheckpoint.map(mark, y, n_jobs)
    """)
    assert (sorted(result.work), result.y[1]) == (list("0011"), {"n": 1, "seen": True})


def test_items_are_migrated_instead_of_being_sent_to_workers(script):
    result = script("""
        @step
        def score(x): return work(x) or x
        nbcheckpoint.map(score, range(3))
        @step(version=2)
        def score(x): return work(x) or [x]
        nbcheckpoint.migration("score")(lambda old: [old])
        y = nbcheckpoint.map(score, range(4), n_jobs=2)
        nbcheckpoint.migration("score")(lambda old: [-old])
        y += nbcheckpoint.map(score, range(4))
    """)
    assert (result.work, result.y) == (list("0123"), [[n] for n in (0, 1, 2, 3, 0, -1, -2, 3)])


def test_result_may_alias_part_of_a_large_shared_input(script):
    code = """
        table = [[n] for n in range(5000)]
        def pick(n): return work(n) or ({n}, table[n] if n % 2 else list(table[n]))
        y = [row is table[n] for n, (_, row) in enumerate(nbcheckpoint.map(pick, range(4)))]
    """
    first, second = script(code), script(code)
    assert (first.y, second.y, second.work) == ([False, True] * 2, [False, True] * 2, [])


def test_many_items_are_stored_in_few_files(script):
    code = "def square(x): return x * x\ny = sum(nbcheckpoint.map(square, range(1200), n_jobs=2))"
    assert script(code).y == script(code).y == sum(x * x for x in range(1200))
    assert sum(path.is_file() for path in script.directory.rglob("*")) < 10


@pytest.fixture
def cluster(script, tmp_path):
    """Start a scheduler and two workers, which share no directory with the client."""
    worker_directory, scheduler_file = tmp_path / "worker", tmp_path / "scheduler.json"
    worker_directory.mkdir()
    dask = [sys.executable, "-m", "dask"]
    common_options = ["--scheduler-file", scheduler_file, "--host", "127.0.0.1", "--no-dashboard"]
    scheduler = [
        *dask,
        "scheduler",
        *common_options,
        "--port",
        "0",
        "--dashboard-address",
        "127.0.0.1:0",
    ]
    worker = [
        *dask,
        "worker",
        *common_options,
        "--no-nanny",
        "--nthreads",
        "1",
        "--dashboard-address",
        "127.0.0.1:0",
    ]
    env = script.env | {"HOME": str(worker_directory)}
    processes = [
        subprocess.Popen(command, cwd=worker_directory, env=env, stderr=subprocess.DEVNULL)
        for command in (scheduler, worker, worker)
    ]
    yield worker_directory, scheduler_file, processes[1:]
    for process in processes:
        process.kill()
        process.wait()


def test_dask_cluster_without_a_shared_filesystem(script, cluster):
    worker_directory, scheduler_file, workers = cluster
    for n in range(16):
        (worker_directory / f"in{n}").write_text(str(n))
    code = f"""
        import distributed, joblib
        client = distributed.Client(scheduler_file={str(scheduler_file)!r})
        client.wait_for_workers(1)
        table = bytes(range(256)) * 1000
        def read(n): return work(n, 0.2) or open("in" + str(n)).read() + str(table[1])
        with joblib.parallel_config(backend="dask"):
            y = nbcheckpoint.map(read, range(16))
    """
    client = script.start_script(code)
    for item_count, target_process in ((3, workers[0]), (9, client)):
        while len(script.read_work_log()) < item_count:
            assert client.poll() is None, client.communicate()[1]
            time.sleep(0.01)
        finished = script.read_work_log()
        target_process.kill()
    client.communicate()
    result = script(code)
    assert result.y == [f"{n}1" for n in range(16)]
    assert len(set(finished).intersection(result.work)) <= 2
    (worker_directory / "in5").write_text("new")
    result = script(code)
    assert (result.work, result.y[5]) == (["5"], "new1")
    assert not (worker_directory / ".nbcheckpoint").exists()
