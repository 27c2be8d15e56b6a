"""Autosave: change detection, limits, secrets and restoring after a crash."""

import json
import os
import shutil
from pathlib import Path

import pytest
from live_files import read_files
from notebook_driver import Notebook

ENABLE_AUTOSAVE = "%checkpoints autosave on"
RESTORE = "%checkpoints restore"
FLUSH = "__import__('nbcheckpoint.storage.flushing', fromlist=['_']).wait_until_flushed()"
RESET = "%reset -f\nfrom probe import work"

# Each case is a list of cells followed by an expression, which must have the same value after
# `restore` in another kernel.
MUTATION_CASES = {
    "alias": ["a = [1]; b = a", "b.append(2)", "a, a is b"],
    "container": ["a = [1]", "d = {'k': (a,)}", "d['k'][0].append(2)", "a, d['k'][0] is a"],
    "shared nested object": [
        "a = [[1]]",
        "b = {'k': a[0]}",
        "b['k'].append(2)",
        "a, a[0] is b['k']",
    ],
    "one of many aliases rebound": [
        "c = [0]; globals().update({f'v{n}': [c] for n in range(50)})",
        "v7 = v8",
        "v7 is v8, v1[0] is c",
    ],
    "alias replaced by a copy": ["a = [1]; b = a", "b = list(a)", "a is b"],
    "view": [
        "import numpy as np; a = np.zeros(100_000)",
        "v = a[5::2]",
        "v[0] = 7",
        "a[7] = 8",
        "a[:9].tolist(), v[:2].tolist(), np.shares_memory(a, v)",
    ],
    "frame on an array": [
        "import numpy as np, pandas as pd; a = np.zeros((2, 2))",
        "df = pd.DataFrame(a, copy=False)",
        "a[0, 0] = 5",
        "df.values.tolist()",
    ],
    "frame": [
        "import pandas as pd; df = pd.DataFrame({'a': [1, 2], 's': ['x', 'y']})",
        "df.loc[0, 'a'] = 9; df.rename(columns={'s': 't'}, inplace=True)",
        "df.to_dict()",
    ],
    "buffer": [
        "import numpy as np; b = bytearray(4); a = np.frombuffer(b, 'u1')",
        "a[0] = 3",
        "b",
    ],
    "memoryview": ["b = bytearray(2); m = memoryview(b)", "m[0] = 1", "b"],
    "view of objects": ["import numpy as np; a = np.array([None] * 2); v = a[1:]", "v[0] = 1", "a"],
    "bound method": ["a = []; add = a.append", "add(1)", "a, add.__self__ is a"],
    "helper": ["a = []", "def g(): a.append(1)", "def f(): g()", "f()", "a"],
    "global": ["n = 0.5", "def f():\n global n\n n += 1\n n += 1", "f()", "n"],
    "closure": [
        "def make():\n s = []\n return lambda: s.append(1), lambda: s\nadd, get = make()",
        "add()",
        "add(), get()",
    ],
    "class attribute": [
        "class C:\n seen = []\n def note(self): self.seen.append(1); C.n = 2",
        "c = C(); seen = C.seen",
        "c.note()",
        "seen, C.n, C.seen is seen, type(c) is C",
    ],
    "redefined class": [
        "class C:\n def v(self): return 1",
        "a = C()",
        "b = C()",
        "class C:\n def v(self): return 2",
        "c = C()",
        "a.v(), c.v(), type(a) is type(b), type(a) is C, type(c) is C",
    ],
    "mutually referencing classes": [
        "class A: pass",
        "class B: a = A()",
        "A.b = B()",
        "type(A.b) is B, type(B.a) is A",
    ],
    "dataclass and enum": [
        "import dataclasses, enum\nclass E(enum.Enum): X = 1",
        "@dataclasses.dataclass\nclass P:\n e: E\n xs: list = dataclasses.field(default_factory=list)",
        "p = P(E.X)",
        "p.xs.append(1)",
        "p, p.e is E.X, p == P(E.X, [1])",
    ],
    "setstate with globals": [
        "class S:\n def __setstate__(self, s): self.v = math.floor(s['v']) + zero",
        "s = S(); s.v = 2",
        "import math; zero = 0",
        "s.v",
    ],
    "magic": ["a = []", "%time a.append(1)", "%timeit -q -n1 -r1 a.append(2)", "a"],
    "capture": ["a = []", "%%capture\na.append(1)", "a"],
    "shell escape": ["a = [1, 2]", "!echo {a.pop()}", "a"],
    "user-defined magic": [
        "a = []\nget_ipython().register_magic_function(lambda line: a.append(line), 'line', 'put')",
        "%put 1",
        "a",
    ],
    "exec": ["a = []; code = 'a.app' + 'end(1)'", "exec(code)", "a"],
    "globals": ["a = []; name = 'a'", "globals()[name].append(1); globals()['b'] = 2", "a, b"],
    "last result": ["a = [1, 2]", "a", "_.pop()", "a"],
    "generator": ["a = []", "g = (a.append(i) for i in range(3))", "next(g)", "a"],
    "writer": ["import csv, io; s = io.StringIO(); w = csv.writer(s)", "w.writerow([1])", "s.getvalue()"],
    "thread": [
        "import threading; a = []; go, done = threading.Event(), threading.Event()",
        "threading.Thread(target=lambda: (go.wait(), a.append(1), done.set())).start()",
        "go.set(); done.wait();",
        "a",
    ],
    "thread that assigns": [
        "import threading; go, done = threading.Semaphore(0), threading.Semaphore(0)",
        "def f():\n global n\n for i in range(2):\n  go.acquire(); n = None; n = i + 0.5; done.release()",
        "threading.Thread(target=f).start()",
        "go.release(); done.acquire();",
        "go.release(); done.acquire();",
        "n",
    ],
    "import of __main__": ["a = []\ndef f():\n import __main__\n __main__.a.append(1)", "f()", "a"],
    "script": ["a = []; open('s.py', 'w').write('a.append(1); b = 2')", "%run -i s.py", "a, b"],
    "log handler": [
        "import logging; a = []; log = logging.getLogger('x')",
        "class H(logging.Handler):\n def emit(self, record): a.append(1)\nlog.addHandler(H())",
        "log.error('')",
        "a",
    ],
    "pool": [
        "import threading; from concurrent.futures import ThreadPoolExecutor as Pool; p = Pool(1); a = []",
        "p.submit(int).result(); go, done = threading.Event(), threading.Event()",
        "p.submit(go.wait); p.submit(a.append, 1); p.submit(done.set);",
        "pass",
        "go.set(); done.wait();",
        "a",
    ],
    "task": [
        "import asyncio; a = []\nasync def f():\n await asyncio.sleep(0.2)\n a.append(1)",
        "asyncio.ensure_future(f());",
        "await asyncio.sleep(0.5)",
        "a",
    ],
    "widget": [
        "import ipywidgets; a = []; b = ipywidgets.Button(); b.on_click(lambda _: a.append(1))",
        "b.click()",
        "a",
    ],
    "imports": [
        "import xml.dom.minidom, os.path as p; from math import *; from sys import path",
        "xml.dom.minidom.__name__, p.__name__, floor(pi), path is __import__('sys').path",
    ],
    "local module": [
        "open('conf.py', 'w').write('RATE = 1\\nITEMS = []\\ndef add(): ITEMS.append(1)')",
        "import conf; from conf import ITEMS",
        "conf.RATE = 2",
        "conf.add()",
        "conf.RATE, ITEMS, ITEMS is conf.ITEMS",
    ],
    "dynamically created module": ["import types; m = types.ModuleType('m')", "m.v = 2", "m.v"],
    "frame with row-major data": [
        "import numpy as np, pandas as pd; df = pd.DataFrame(np.eye(3), copy=False)",
        "df.iloc[0, 1] = 5",
        "df.values.tolist()",
    ],
    "view of a dict": ["d = {}; keys = d.keys()", "d['a'] = 1", "list(keys)"],
    "open figure": [
        "import matplotlib.pyplot as plt; plt.switch_backend('agg'); line, = plt.plot([1])",
        "plt.plot([2]); plt.title('two');",
        "len(line.axes.lines), line.axes.get_title()",
    ],
    "deletion": ["a = [1]; b = a; c = 1", "del a", "%xdel c", "b, {'a', 'c'} & {*dir()}"],
    "failed cell": ["a = [1]", "a.append(2); b = 3; 1 / 0", "a, b"],
    "random state": [
        "import random, numpy as np; random.seed(1); np.random.seed(2); r = random.Random(3)",
        "random.random(), np.random.rand(), r.random()",
        "random.random(), np.random.rand(), r.random()",
    ],
    "environment": ["import os; os.environ['MODE'] = 'fast'", "os.environ['MODE']"],
    "hit": [
        "a = [1]; b = {'a': a}",
        "%%checkpoint grow\na.append(2)",
        "a.pop()",
        "%%checkpoint grow\na.append(2)",
        "b, b['a'] is a",
    ],
}  # fmt: skip


@pytest.fixture(scope="module")
def running_kernels(tmp_path_factory):
    """Yield a kernel with autosave enabled, and a kernel that only restores."""
    directory, home = tmp_path_factory.mktemp("étude"), tmp_path_factory.mktemp("home")
    saving, restoring = Notebook(directory, home), Notebook(directory, home)
    restoring.env["NBCHECKPOINT_DISABLE"] = "1"
    try:
        saving.start()
        restoring.start()
        saving.run(ENABLE_AUTOSAVE)
        yield saving, restoring
    finally:
        saving.kill()
        restoring.kill()


@pytest.fixture
def autosave_kernels(running_kernels):
    """Return the saving and the restoring kernel, with empty namespaces."""
    for kernel in running_kernels:
        kernel.run(RESET)
    return running_kernels


def read_store(nb, read):
    nb.run(FLUSH)
    return read_files(nb.directory / ".nbcheckpoint", read)


def get_store_size(nb):
    return sum(read_store(nb, os.path.getsize).values())


def find_files_larger_than(nb, threshold):
    sizes = read_store(nb, os.path.getsize)
    return {path for path in sizes if sizes[path] > threshold}


def find_files_containing(nb, text):
    return [path for path, data in read_store(nb, Path.read_bytes).items() if text.encode() in data]


def find_report_line(name, result):
    return next(line for line in result.text.splitlines() if f"`{name}`" in line)


@pytest.mark.parametrize("case", MUTATION_CASES)
def test_mutation_is_saved_and_restored(autosave_kernels, case):
    saving, restoring = autosave_kernels
    *cells, expression = MUTATION_CASES[case]
    for cell in cells:
        assert (saving.try_run(cell).error is None) == (case != "failed cell" or "/" not in cell)
    restoring.run(RESTORE)
    assert restoring.evaluate_repr(f"({expression})") == saving.evaluate_repr(f"({expression})")


def test_interrupted_cell_is_saved(autosave_kernels):
    saving, restoring = autosave_kernels
    cell = "a = [1]; print('now', flush=True); work(seconds=30)"
    assert "KeyboardInterrupt" in saving.try_run(cell, interrupt_on="now").error
    restoring.run(RESTORE)
    assert restoring.evaluate("a") == [1]


def test_unreachable_variables_are_neither_read_nor_written(autosave_kernels):
    nb = autosave_kernels[0]
    nb.run("class Spy:\n def __reduce__(self): work('read'); return Spy, ()")
    assert "read" in nb.run("import numpy as np; spy = Spy(); big = np.random.rand(500_000)").work
    before = find_files_larger_than(nb, 10**6)
    for cell in ("x = 1", "other = Spy; np.zeros(3)", "!echo 1", "%time x += 1", "big.sum()"):
        assert nb.run(cell).work == []
    assert before and before == find_files_larger_than(nb, 10**6)


def test_autosave_holds_no_references_and_consumes_no_cursors(autosave_kernels):
    nb = autosave_kernels[0]
    nb.run("import weakref, numpy as np; a = np.ones(9); b = np.ones(3); r = weakref.ref(a)")
    assert nb.run("del a; print(r())").text == "None\n"
    extra_references = "sys.getrefcount(b) - sys.getrefcount(c), weakref.getweakrefcount(b)"
    assert nb.run(f"import sys; c = np.ones(3); print({extra_references})").text == "0 0\n"
    nb.run("import sqlite3; db = sqlite3.connect(':memory:'); rows = db.execute('select 1')")
    assert nb.evaluate("rows.fetchall()") == [(1,)]


def test_unserializable_variable_is_reported_once_and_not_restored_stale(autosave_kernels):
    nb, restoring = autosave_kernels
    nb.run("import socket; rows = [1]; container = {}; valid = 1")
    result = nb.run("x = 0\nrows = (n for n in range(3))\ncontainer['s'] = socket.socket()")
    assert "`rows`" in result.text and "`container`" in result.text
    assert nb.run("next(rows); container['n'] = 1").text == ""
    report = restoring.run(RESTORE)
    assert "generator" in find_report_line("rows", report)
    assert "rows = (n for n in range(3))" in find_report_line("rows", report)
    assert "container['s'] = socket.socket()" in find_report_line("container", report)
    assert restoring.evaluate("(valid, 'rows' in dir(), 'container' in dir())") == (1, False, False)


@pytest.mark.parametrize("error", ["ValueError", "SystemExit", "GeneratorExit"])
def test_serialization_error_affects_only_its_variable(autosave_kernels, error):
    nb, restoring = autosave_kernels
    result = nb.try_run(
        f"class Bad:\n def __reduce__(self): raise {error}\nbad = Bad(); good = [1]", timeout=20
    )
    assert result.error is None and error in result.text
    assert error in find_report_line("bad", restoring.run(RESTORE)) and restoring.evaluate(
        "good"
    ) == [1]


def test_load_error_affects_only_its_variable(autosave_kernels):
    nb, restoring = autosave_kernels
    nb.run("class Bad:\n def __reduce__(self): return int, ('no',)\nbad = Bad(); good = [1]")
    assert "ValueError" in find_report_line("bad", restoring.run(RESTORE))
    assert restoring.evaluate("(good, Bad.__name__)") == ([1], "Bad")


def test_checkpoint_data_is_shared_and_follows_replacement_and_invalidation(autosave_kernels):
    nb, restoring = autosave_kernels
    before = get_store_size(nb)
    cell = "%%checkpoint big{}\nimport os; blob = os.urandom(3_000_000); n = [1]"
    nb.run(cell.format(""))
    nb.run("n.append(2)")
    assert get_store_size(nb) - before < 3_500_000
    nb.run(cell.format(" --force"))
    nb.run("n.append(3); first = blob[:9]")
    restoring.run(RESTORE)
    assert restoring.evaluate("(blob[:9] == first, n)") == (True, [1, 3])

    nb.run("%checkpoints invalidate big")
    restoring.run(RESET)
    assert "invalidated" in find_report_line("blob", restoring.run(RESTORE))
    assert restoring.evaluate("('blob' in dir(), n)") == (False, [1, 3])


def test_skipped_variable_is_not_saved(autosave_kernels):
    nb, restoring = autosave_kernels
    nb.run("%%checkpoint part --skip raw\nraw = [1]; total = sum(raw)")
    nb.run("raw.append(2)")
    assert "--skip" in find_report_line("raw", restoring.run(RESTORE))
    assert restoring.evaluate("(total, 'raw' in dir())") == (1, False)
    nb.run("raw = [3]")
    restoring.run(RESTORE)
    assert restoring.evaluate("raw") == [3]


def test_mutation_by_a_widget_between_cells_is_saved(autosave_kernels):
    nb, restoring = autosave_kernels
    nb.run("import ipywidgets; a = []; b = ipywidgets.Button(); b.on_click(lambda _: a.append(1))")
    click = {"method": "custom", "content": {"event": "click"}}
    content = {"comm_id": nb.evaluate("b.model_id"), "data": click}
    nb._client.shell_channel.send(nb._client.session.msg("comm_msg", content))
    nb.run("pass")
    restoring.run(RESTORE)
    assert restoring.evaluate("a") == [1]


def test_store_size_is_bounded_and_autosave_recovers_from_clean(autosave_kernels):
    nb, restoring = autosave_kernels
    before = get_store_size(nb)
    nb.run("import os; kept = [1]")
    for n in range(8):
        nb.run(f"blob = os.urandom(2_000_000); n{n} = {n}")
    assert get_store_size(nb) - before < 2_500_000
    rows = json.loads(nb.run("%checkpoints list --json").text)
    (row,) = [row for row in rows if row["kind"] == "autosave"]
    assert {"blob", "kept"} <= set(row["variables"]) and row["bytes"] > 2_000_000
    assert nb.evaluate("__import__('nbcheckpoint').load('autosave')['kept']") == [1]
    nb.run("%checkpoints clean autosave")
    restoring.run(RESTORE)
    assert restoring.evaluate("(kept, n7, len(blob))") == ([1], 7, 2_000_000)


def test_full_disk_warns_once_and_marks_variables_as_stale(autosave_kernels):
    nb, restoring = autosave_kernels
    nb.run("from nbcheckpoint.storage import writer; x = 1; same = 2")
    assert "not saved" in nb.run("writer.MIN_FREE_BYTES = 10**18; x = 5").text
    assert nb.run("y = x + 1; print(y)").text == "6\n"
    report = restoring.run(RESTORE)
    assert "older" in find_report_line("x", report) and "could not be restored" in find_report_line(
        "y", report
    )
    assert "`same`" not in report.text and restoring.evaluate("(x, same)") == (1, 2)

    nb.run("writer.MIN_FREE_BYTES = 10**9")
    assert "older" not in restoring.run(RESTORE).text
    assert restoring.evaluate("(x, y)") == (5, 6)


def test_slow_variable_is_reported_once_and_delays_no_later_cell(nb):
    nb.run(
        "from nbcheckpoint.autosave import time_budget\ntime_budget._INITIAL_BUDGET_SECONDS = 0.5"
    )
    nb.run(ENABLE_AUTOSAVE)
    nb.run("class Slow(list):\n def __getstate__(self): work('read', self.s); return vars(self)")
    nb.run("slow = Slow(); slow.s = 0.4")
    results = [nb.run(f"slow.n = last = {n}") for n in range(3)]
    assert [result.work for result in results] == [[]] * 3
    assert ["`slow`" in result.text for result in results] == [True, False, False]
    assert "too slow" in nb.run("stuck = Slow(); stuck.s = 3600").text
    nb.run("import os; os.environ['NBCHECKPOINT_MAX_SIZE'] = '1MB'; huge = 1")
    assert "too large" in nb.run("huge = bytes(600_000)").text
    nb.start()
    report = nb.run(RESTORE)
    assert "older" in find_report_line("slow", report) and "slow.n = last = 0" in find_report_line(
        "slow", report
    )
    assert nb.evaluate("(last, 'stuck' in dir(), 'huge' in dir())") == (2, False, False)


def test_restore_after_consecutive_crashes_with_intervening_cells(nb):
    nb.run(ENABLE_AUTOSAVE)
    nb.run(
        "import numpy as np; frames = np.random.randint(2**62, size=400_000); deleted = x = 1; g = (n for n in [1])"
    )
    nb.run("run = {'frames': frames}\ndef total(): return int(frames[:3].sum())")
    nb.run("frames[:3] = 2; del deleted")
    nb.run(FLUSH)  # After a kill before the flush, the older shard would remain for an hour.
    for n in range(3):
        nb.start()
        nb.run(f"scratch{n} = {n}")
    nb.run("x = 'new'")
    report = nb.run(RESTORE)
    state = "total(), run['frames'] is frames, 'deleted' in dir(), x, scratch0, scratch2"
    assert nb.evaluate(f"({state})") == (6, True, False, 1, 0, 2)
    assert "before restore" in find_report_line("x", report) and get_store_size(nb) < 3_500_000
    nb.run("frames += 1")
    nb.run(RESTORE)
    assert nb.evaluate("total()") == 9
    nb.start()
    assert "generator" in find_report_line("g", nb.run(RESTORE))
    assert nb.evaluate(f"({state})") == (9, True, False, 1, 0, 2)
    assert get_store_size(nb) < 3_500_000


TRAIN_CELL = """
    %%checkpoint train --every 1
    for epoch in range(5):
        work(epoch)
        assert epoch != 3 or count_calls(3) > 1
        model.append(epoch)
"""
# Fails after its last snapshot, having mutated a job and removed it from the input list.
DRAIN_CELL = """
    %%checkpoint drain --every 1
    for n in range(4):
        work(f"job {n}")
        job = todo.pop(0); job["runs"].append(n); done[0].append([n])
        assert n != 2 or count_calls("job 2") > 1
"""


def test_unfinished_runs_are_restored_last_and_resume_with_their_aliases(nb):
    nb.run(ENABLE_AUTOSAVE)
    nb.run("%%checkpoint setup\nrate = 1; dropped = 2")
    nb.run(
        "from probe import count_calls; rate = 5; del dropped; model = []; models = {'m': model}"
    )
    nb.crash_at(2, TRAIN_CELL)
    nb.run("%%checkpoint setup\nrate = 1; dropped = 2")
    nb.run("del dropped")
    assert "partial" in nb.run(RESTORE).text
    assert nb.evaluate("(rate, models, 'dropped' in dir())") == (5, {"m": [0, 1]}, False)
    assert nb.try_run(TRAIN_CELL).work == ["2", "3"]
    nb.run("todo = [{'runs': []} for _ in range(5)]; third = todo[2]; done = ([],); d = done[0]")
    assert nb.try_run(DRAIN_CELL).error
    nb.run("parts = [bytearray(1), bytearray(1)]; last = parts[1]")
    assert nb.try_run(
        "%%checkpoint fill --every 1\nfor n in (0, 1): parts[n][0] = 1; 1 / (1 - n)"
    ).error
    nb.start()
    assert "first run the cells" in find_report_line("parts", nb.run(RESTORE))
    assert nb.evaluate("(d, third)") == ([[0], [1], [2]], {"runs": [2]})
    assert nb.run(DRAIN_CELL).work == ["job 2", "job 3"]
    assert nb.evaluate("(d[2:], d is done[0], third)") == ([[2], [3]], True, {"runs": [2]})
    assert nb.run(TRAIN_CELL).work == ["3", "4"]
    assert nb.evaluate("(model, models['m'] is model)") == ([0, 1, 2, 3, 4], True)


def test_two_kernels_on_one_notebook(nb, tmp_path):
    other = Notebook(nb.directory, tmp_path / "home")
    nb.run(ENABLE_AUTOSAVE)
    nb.run("import os; blob = os.urandom(2_000_000); x = 'first'")
    try:
        other.start()
        other.run(RESTORE)
        other.run("del blob; x = 'second'; only_here = 1")
        other.run(FLUSH)
        assert get_store_size(other) > 2_000_000
        nb.run("x += '!'")
    finally:
        other.kill()
    nb.start()
    report = nb.run(RESTORE)
    assert nb.evaluate("(x, only_here, len(blob))") == ("first!", 1, 2_000_000)
    nb.run(find_report_line("x", report).split("`")[3])
    assert nb.evaluate("x") == "second"


def test_restore_by_name_or_from_another_notebook_keeps_later_changes(nb, tmp_path):
    nb.run(ENABLE_AUTOSAVE)
    nb.run("x = [1]")
    other = Notebook(nb.directory, tmp_path / "home", "other.ipynb")
    try:
        other.start()
        other.run(ENABLE_AUTOSAVE)
        other.run(f"{RESTORE} --notebook analysis\nx.append(2)\n{FLUSH}")
    finally:
        other.kill()
    nb.start()
    nb.run(f"{RESTORE} autosave\nx.append(3)")
    nb.run("%reload_ext nbcheckpoint")
    nb.run("x.append(4)")
    nb.run(RESTORE)
    assert nb.evaluate("x") == [1, 3, 4]


def test_idle_thread_causes_no_extra_reads(autosave_kernels):
    nb = autosave_kernels[0]
    # Autosave measures a short read in CPU time, so a sleep would not make `spy` slow.
    nb.run(
        "import time\nclass Spy(list):\n def __getstate__(self):\n"
        "  work('read'); end = time.process_time() + 0.02\n"
        "  while time.process_time() < end: pass\nspy = Spy()"
    )
    nb.run(
        "from concurrent.futures import ThreadPoolExecutor as P; P.p = P(1); P.p.submit(len, spy);"
    )
    nb.run("pass")
    assert [nb.run(cell).work for cell in ("len(spy)", "pass")] == [["read"], []]
    nb.run("P.p.shutdown()")


def test_no_secret_is_stored(nb):
    secret = "sk-4f9a8b7c6d5e4f3a2b1c"
    nb.run(ENABLE_AUTOSAVE)
    nb.run(f"import os; early = {{'auth': '{secret}'}}; plain = 1")
    nb.run(f"api_key = '{secret}'; rows = (api_key for _ in '{secret}')")
    nb.run("os.environ['SERVICE_TOKEN'] = api_key; url = f'https://example.org/?key={api_key}'")
    nb.run(f"client = (n for n in ['{secret[::-1]}'])")
    assert not find_files_containing(nb, secret[:-9:-1])
    assert not find_files_containing(nb, secret[:12])
    for _ in range(2):
        nb.start()
        assert "secret" in find_report_line("early", nb.run(RESTORE))
    assert nb.evaluate("(plain, 'url' in dir())") == (1, False)
    nb.run(f"api_key = '{secret}'; plain = 2")
    nb.run(RESTORE)
    assert nb.evaluate("(early, url[-4:], plain)") == ({"auth": secret}, secret[-4:], 2)


def test_secret_in_a_dict_or_attribute_is_not_stored(autosave_kernels):
    nb, restoring = autosave_kernels
    key = "Zq81kkPz0aa7Yt55mmQ1"
    non_secrets = {"prefix_token": "<|fim_prefix|>", "token": "0xA0b86991c6218b36"}
    settings = f"config = {{'headers': {{'Authorization': 'Bearer {key}'}}}}"
    nb.run(f"import types; client = types.SimpleNamespace(api_key='{key[::-1]}')")
    nb.run(f"{settings}; log = [str(config)]; non_secrets = {non_secrets}")
    for secret in (key, key[::-1]):
        assert not find_files_containing(nb, secret[:12])
    restoring.run(RESTORE)
    assert restoring.evaluate("(config['headers'], client.api_key)") == (
        {"Authorization": f"Bearer {key}"},
        key[::-1],
    )
    assert restoring.evaluate("(log == [str(config)], non_secrets)") == (True, non_secrets)


def test_autosave_command_enables_and_disables(nb):
    assert "on|off" in nb.run("%checkpoints autosave --help").text
    assert "maybe" in nb.try_run("%checkpoints autosave maybe").error
    assert "is off" in nb.run("%checkpoints autosave").text
    assert not (nb.directory / ".nbcheckpoint").exists()
    nb.run("import xml.dom.minidom; early = 1")
    nb.run("%checkpoints autosave ON")
    nb.run("%checkpoints autosave off")
    nb.run("early = 2")
    assert "early" in nb.start().text
    assert "older" in nb.run(RESTORE).text
    assert nb.evaluate("(early, xml.dom.minidom.__name__)") == (1, "xml.dom.minidom")


def test_sidebar_request_starts_autosave_without_the_extension_loaded(nb):
    request = json.dumps({"verb": "autosave", "file": str(nb.directory / nb.name)})
    send_request = (
        f"__import__('nbcheckpoint.notebook.frontend', fromlist=['_']).answer({request!r});"
    )
    nb.run(ENABLE_AUTOSAVE)
    nb.run("%unload_ext nbcheckpoint")
    nb.run(FLUSH)
    shutil.rmtree(next(nb.directory.glob(".nbcheckpoint/*/checkpoints")))
    nb.run("early = 1")
    nb.run(send_request)
    nb.run("late = 2")
    nb.start()
    nb.run(RESTORE)
    assert nb.evaluate("(early, late)") == (1, 2)


def test_corrupt_shard_is_reported_and_other_variables_are_restored(autosave_kernels):
    nb, restoring = autosave_kernels
    nb.run("blob = __import__('os').urandom(2_304_000); valid = 1")
    sizes = read_store(nb, os.path.getsize)
    (file,) = (path for path in sizes if 2_304_000 < sizes[path] < 2_305_000)
    file.write_bytes(file.read_bytes()[::-1])
    assert "damaged" in find_report_line("blob", restoring.run(RESTORE))
    assert restoring.evaluate("(valid, 'blob' in dir())") == (1, False)
    assert "autosave" in nb.try_run("%checkpoints check autosave").error
