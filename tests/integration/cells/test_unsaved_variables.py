"""A hit recreates a variable that could not be saved, or else the cell runs and says why."""

import pytest
from kernel_pair import RerunCase, make_cell

SETUP = "import os, sqlite3; from concurrent.futures import ThreadPoolExecutor"
CREATE_DATABASE = """
    import sqlite3
    connection = sqlite3.connect('data.db')
    connection.executescript('create table t(n); insert into t values (7)')
    connection.close()
"""
QUERY = "db.execute('select n from t').fetchall()"
ADVICE = "`--skip db` would use the existing checkpoint"

RECREATED_CASES = {
    "connection": (f"path = 'data.db'; db = sqlite3.connect(path); y = {QUERY}", f"(y, {QUERY})"),
    "executor": ("db = ThreadPoolExecutor(2); y = db.submit(abs, -1).result()", "db._max_workers"),
    "client": (
        "import httpx\ndb = httpx.Client(base_url=os.getenv('URL', 'http://127.0.0.1:1'))",
        "str(db.base_url)",
    ),
}
RERUN_CASES = {
    "generator": ("db = (n for n in range(3)); y = next(db)", "(y, list(db))"),
    "after a loop": ("db = (n for n in range(3))\nfor n in range(2): y = next(db)", "list(db)"),
    "data in memory": ("db = sqlite3.connect(':memory:'); db.execute('create table t(n)');", QUERY),
    "function of a connection": (
        "db = sqlite3.connect('data.db'); db.create_function('f', 1, abs)",
        "db.execute('select f(-1)').fetchall()",
    ),
    "setting of a connection": (
        "db = sqlite3.connect('data.db'); db.execute('pragma foreign_keys = on');",
        "db.execute('pragma foreign_keys').fetchall()",
    ),
    "reassigned argument": ("n = 2; db = ThreadPoolExecutor(n); n = 3", "db._max_workers"),
    "call in an argument": ("db = ThreadPoolExecutor(len('ab'))", "db._max_workers"),
    "user's factory": ("def connect(): return ThreadPoolExecutor(2)\ndb = connect()", "1"),
}


@pytest.mark.parametrize(("body", "expression"), RECREATED_CASES.values(), ids=RECREATED_CASES)
def test_hit_recreates_a_stateless_handle(kernels, body, expression):
    kernels.assert_hits(
        RerunCase(SETUP, body, expression, file_setup=CREATE_DATABASE, reason="recreated `db`")
    )
    assert "could not save" not in kernels.first_result.text


@pytest.mark.parametrize(("body", "expression"), RERUN_CASES.values(), ids=RERUN_CASES)
def test_cell_with_another_unsaved_variable_runs_again(kernels, body, expression):
    reason = f"running, because `db` cannot be saved ({ADVICE})"
    case = RerunCase(SETUP, body, expression, file_setup=CREATE_DATABASE, reason=reason)
    kernels.assert_misses(case, same_value=True)
    assert ADVICE in kernels.first_result.text


def test_skip_uses_the_existing_checkpoint(kernels):
    body = "db = (n for n in range(3)); y = next(db)"
    for kernel in (kernels.first, kernels.second):
        kernels.reset(kernel, kernels.directory)
    kernels.first.run(make_cell(body, "skipped-later"))
    kernels.second.run("db = 'older'")
    assert kernels.second.run(make_cell(body, "skipped-later --skip db")).work == []
    assert kernels.second.evaluate("(y, 'db' in dir())") == (0, False)


def test_cell_runs_if_a_recreated_value_differs(kernels):
    setup = "import openai, os; os.environ['OPENAI_BASE_URL'] = 'http://127.0.0.1:{}'"
    body = "db = openai.OpenAI(api_key='dummy')"
    kernels.assert_misses(RerunCase(setup.format(1), body, "str(db.base_url)", setup.format(2)))


CLOSED_HANDLES = {
    "connection": (
        "db = sqlite3.connect(':memory:'); cursor = db.execute('select 1'); db.close()",
        "(db.close(), type(db), type(cursor), cursor.connection.close())",
    ),
    "threads": (
        "import threading\nthreads = [threading.Thread(target=int, name='a')]\n"
        "threads[0].start(); threads[0].join()",
        "[(thread.name, thread.is_alive(), thread.join()) for thread in threads]",
    ),
    "archive": (
        "import zipfile\nwith zipfile.ZipFile('a.zip', 'w') as handle: handle.writestr('a', 'b')",
        "handle.namelist()",
    ),
    "temporary file": (
        "from tempfile import NamedTemporaryFile\n"
        "with NamedTemporaryFile(dir='.', delete=False) as handle: handle.write(b'a')",
        "(handle.close(), os.path.getsize(handle.name))",
    ),
    "progress bar": (
        "from tqdm import tqdm\nwith tqdm(total=3) as handle: handle.update(2)",
        "(handle.n, handle.total, handle.close())",
    ),
    "executor": ("with ThreadPoolExecutor(2) as handle: pass", "handle._max_workers"),
    "process": (
        "import subprocess\nwith subprocess.Popen(['false'], stdout=-1) as handle: pass",
        "(handle.wait(), handle.args, handle.stdout.closed)",
    ),
    "directory": (
        "import tempfile\nhandle = tempfile.TemporaryDirectory()\nhandle.cleanup()",
        "os.path.exists(handle.name)",
    ),
    "CSV writer": (
        "import csv\nwith open('a.csv', 'w') as file: handle = csv.DictWriter(file, ['a'])",
        "(handle.fieldnames, type(handle.writer))",
    ),
    "socket": (
        "import socket\nwith socket.socket(type=socket.SOCK_DGRAM) as handle: pass",
        "(handle, handle.fileno(), handle.close())",
    ),
    "HTTP client": (
        "import httpx\nwith httpx.Client(base_url='http://127.0.0.1:1') as handle: pass",
        "(handle.is_closed, handle.base_url, handle.timeout, handle.close())",
    ),
    "compressed file": (
        "import gzip\nwith gzip.open('a.gz', 'wb') as handle: handle.write(b'a')",
        "(handle.closed, handle.name, handle.close())",
    ),
    "NumPy archive": (
        "import numpy as np\nnp.savez('a', x=[1])\nwith np.load('a.npz') as handle: pass",
        "(handle.files, handle.close())",
    ),
    "tasks": (
        "import asyncio\nasync def invert(n): return 1 / n\n"
        "tasks = [asyncio.create_task(invert(n)) for n in (0, 1, 2)]; tasks[2].cancel()\n"
        "await asyncio.wait(tasks);",
        "(tasks[0].exception(), tasks[1].result(), tasks[2].cancelled(), type(tasks[1]))",
    ),
}


@pytest.mark.parametrize(("body", "expression"), CLOSED_HANDLES.values(), ids=CLOSED_HANDLES)
def test_hit_binds_a_closed_handle(kernels, body, expression):
    kernels.assert_hits(RerunCase(SETUP, body, expression))


LOOP = "out = []\nfor n in range(3):\n    run_step(); {}out.append(n)"
SOCKET = "db = socket.socket(); "


def fail_and_rerun(kernels, body, options=""):
    """Return the results of a run of `body` that fails in its third step, and of the next run."""
    directory = kernels.create_directory()
    results = []
    for kernel, failing_step, extra in ((kernels.first, 3, ""), (kernels.second, 0, options)):
        kernels.reset(kernel, directory)
        kernel.run(f"import socket; from probe import fail_at, run_step; fail_at({failing_step})")
        results.append(kernel.try_run(f"%%checkpoint {directory.name} --every 1 {extra}\n{body}"))
    return results


def test_resume_restores_a_generator_that_only_later_cells_use(kernels):
    body = f"db = (n for n in range(3)); first = next(db)\n{LOOP.format('')}"
    _, resumed = fail_and_rerun(kernels, body)
    assert len(resumed.work) == 1
    assert kernels.second.evaluate("(out, list(db))") == ([0, 1, 2], [1, 2])


@pytest.mark.parametrize(
    "body", [f"{SOCKET}\n{LOOP.format('')}", LOOP.format(f"\n    if not n: {SOCKET}\n    ")]
)
def test_run_starts_over_if_resuming_would_leave_a_variable_unbound(kernels, body):
    failed, rerun = fail_and_rerun(kernels, body)
    for result in (failed, rerun):
        assert "`db` cannot be saved; `--skip db` would resume the run" in result.text
    assert len(rerun.work) == 3
    assert kernels.second.evaluate("db.fileno() > 0")


def test_skip_resumes_without_the_variable(kernels):
    _, resumed = fail_and_rerun(kernels, f"{SOCKET}\n{LOOP.format('')}", "--skip db")
    assert len(resumed.work) == 1
    assert kernels.second.evaluate("(out, 'db' in dir())") == ([0, 1, 2], False)


def test_run_resumes_if_its_next_item_assigns_the_variable(kernels):
    _, resumed = fail_and_rerun(kernels, LOOP.format(SOCKET))
    assert len(resumed.work) == 1
    assert kernels.second.evaluate("db.fileno() > 0")
