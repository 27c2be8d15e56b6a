"""Each form of loop, failed at every `run_step` and resumed, produces the uninterrupted result."""

import math
from dataclasses import dataclass
from textwrap import dedent

import pytest

from tests.faults.scenario_runner import IS_THOROUGH


@dataclass
class LoopCase:
    """A cell whose `expression` must have the same value after a failure and a second run."""

    body: str
    expression: str = "out"
    setup: str = ""
    is_resumable: bool = True  # whether the loop resumes without repeating a completed step
    expected_message: str = ""


IMPORT_NUMPY = "import numpy as np\n"
IMPORT_PANDAS = "import pandas as pd\n"
DEFINE_DATASET = """
import torch
from torch.utils.data import DataLoader, Dataset
class Noisy(Dataset):
    def __len__(self): return 4
    def __getitem__(self, n): run_step(); return n + torch.rand(())
torch.manual_seed(0)
"""

CASES = {
    "statements": LoopCase("run_step(); a = 1\nrun_step(); out = a + 1\nrun_step()"),
    "while, break, continue, else": LoopCase("""
        out, n = [], 0
        while n < 4:
            n += 1
            run_step()
            if n == 2: continue
            for k in range(3):
                run_step()
                if k == n - 2: break
                out.append((n, k))
            else:
                run_step(); out.append('else')
        else:
            run_step(); out.append('end')
    """),
    "if, try and with": LoopCase(
        """
        out = []
        if not out:
            try:
                with contextlib.suppress(KeyError), decimal.localcontext(prec=2):
                    for n in range(3):
                        run_step()
                        out.append(decimal.Decimal(n) / 3)
                    {}[0]
                1 / 0
            except ZeroDivisionError:
                out.append('caught')
            finally:
                last = len(out)
        """,
        "(out, last)",
        "import contextlib, decimal",
    ),
    "match": LoopCase(
        "out = []\nmatch 3:\n    case k:\n        for n in range(k): run_step(); out.append(n + k)"
    ),
    "await": LoopCase(
        """
        out = []
        async with asyncio.timeout(99):
            for n in range(3):
                run_step()
                out.append(await asyncio.sleep(0, n))
        """,
        setup="import asyncio",
    ),
    "comprehensions": LoopCase(
        """
        n = 'kept'
        a = [run_step() or n * k for n in range(3) if n for k in (1,)]
        b = {run_step() or n for n in a}
        out = {n: run_step() for n in reversed(a)}
        """,
        "(a, b, out, n)",
    ),
    "comprehension over its own variable": LoopCase(
        "out = [run_step() or n + 1 for n in out]", setup="out = [1, 2, 3]"
    ),
    "list that grows": LoopCase(
        "for n in out:\n    run_step()\n    if n < 3: out.append(n + 1)", setup="out = [0]"
    ),
    "dict whose later values change": LoopCase(
        "for k, v in out.items():\n    run_step()\n    out[min(k + 1, 2)] += v",
        setup="out = {0: 1, 1: 1, 2: 1}",
    ),
    "records changed in place": LoopCase(
        "for n, (r, k) in enumerate(zip(out, 'abc'), 1):\n    run_step()\n    r[k] = n",
        "(out, first)",
        "out = [{}, {}, {}]; first = out[0]",
    ),
    "set of strings": LoopCase(
        "out = []\nfor w in words: run_step(); out.append(w)",
        "sorted(out)",
        "words = set('abcdef')",
    ),
    "iterable derived from a mutated variable": LoopCase(
        "out = [5]\nfor n in tqdm(range(len(out), 4)): run_step(); out.append(n)",
        setup="from tqdm import tqdm",
    ),
    "progress bar in a variable": LoopCase(
        "out = []\nbar = tqdm([1, 2, 3])\nfor n in bar:\n    run_step(); out.append(n); bar.set_postfix(n=n)",
        setup="from tqdm.auto import tqdm",
    ),
    "progress bars that only later cells use": LoopCase(
        "with tqdm(total=2) as closed: closed.update(2)\nmanual = tqdm(total=5); manual.update(3)\n"
        "bar = tqdm(range(3))\nfor n in bar: run_step()",
        "(closed.n, manual.n, manual.total, bar.n)",
        "from tqdm import tqdm",
    ),
    "writes to a frame that an array shares": LoopCase(
        "for n in range(3): run_step(); df.loc[n, 'a'] = n + 1",
        "(df.iloc.__setitem__(0, 9), values.tolist())",
        "import pandas as pd; df = pd.DataFrame({'a': [0, 0, 0]}); values = df.to_numpy()",
    ),
    "manually updated progress bar": LoopCase(
        "out = []\nwith tqdm(total=3) as bar:\n    for n in range(3):\n        run_step(); bar.update(); out.append(bar.n)",
        setup="from tqdm import tqdm",
    ),
    "generator": LoopCase(
        "out = []\nfor n in squares(3): run_step(); out.append(n)",
        setup="def squares(k):\n    for n in range(k): yield [n * n]",
    ),
    "generator in a variable": LoopCase(
        "out = []\nsource = (n + 1 for n in range(3))\nfor n in source: run_step(); out.append(n)"
    ),
    "generator with side effects": LoopCase(
        "out = []\nfor n in counted(): run_step(); out.append((n, calls, len(log)))",
        "(out, calls, log)",
        "calls, log = 0, []\ndef counted():\n    global calls\n    for n in range(3):\n        calls += 1; log.append(n)\n        yield n",
    ),
    "generator with its own shuffle": LoopCase(
        "out = []\nfor epoch in range(2):\n    for n in batches(rng): run_step(); out.append((int(n), rng.random()))",
        setup=IMPORT_NUMPY
        + "rng = np.random.default_rng(0)\ndef batches(rng): yield from rng.permutation(3)",
    ),
    "generator with the global shuffle": LoopCase(
        "out = []\nfor n in picks(): run_step(); out.append((n, random.random()))",
        setup="import random; random.seed(0)\ndef picks(): yield from random.sample(range(9), 3)",
    ),
    "itertools": LoopCase(
        "out = []\nfor pair in product('ab', (1, 2)): run_step(); out.append(pair)",
        setup="from itertools import product",
    ),
    "user-defined iterator": LoopCase(
        "out = []\nfor n in Down(3): run_step(); out.append(n)",
        setup="class Down:\n    def __init__(self, n): self.n = n\n    def __iter__(self): return self\n"
        "    def __next__(self):\n        if not self.n: raise StopIteration\n        self.n -= 1\n        return self.n",
    ),
    "iterator that __iter__ resets": LoopCase(
        "out = []\nfor n in Up(): run_step(); out.append(n)\nfor k, n in enumerate(tqdm(Up())): run_step(); out.append(n)",
        setup="from tqdm import tqdm\nclass Up:\n    def __iter__(self): self.n = 0; return self\n"
        "    def __next__(self):\n        if self.n == 3: raise StopIteration\n        self.n += 1\n        return self.n",
    ),
    "garbage-collected progress bars": LoopCase(
        "out = []\nfor e in range(2):\n    for n in tqdm(range(2)): run_step(); out.append(n)\n    gc.collect(0); gc.collect(1)\ngc.collect()\nfor n in [1]: run_step()",
        setup="import gc; from tqdm.notebook import tqdm",
    ),
    "items that end in a handler": LoopCase(
        "out = []\nfor n in range(3):\n    run_step()\n    try: out.append(1 // (n - 1))\n    except ZeroDivisionError as e: continue\n    finally: out.append('f')",
        "(out, 'e' in globals())",
    ),
    "rows of a csv reader": LoopCase(
        "out = []\nwith open('in.csv') as f:\n    for row in csv.reader(f): run_step(); out.append(row)",
        setup="import csv; open('in.csv', 'w').write('1\\n2\\n3\\n')",
    ),
    "generator that writes files": LoopCase(
        "out = []\nfor n in pages(): run_step(); out.append(n)",
        "(out, open('raw').read(), open('state').read())",
        "def pages():\n    for n in (100, 10, 1):\n        with open('raw', 'a') as f: print(n, file=f)\n"
        "        with open('state', 'w') as f: print(n, file=f)\n        yield n",
    ),
    "files that mark items as done": LoopCase(
        "out = []\nfor n in 'abc':\n    if os.path.exists(n): continue\n    open(n, 'w').close() or run_step() or out.append(n)",
        setup="import os",
        is_resumable=False,
    ),
    "pending tasks in a thread pool": LoopCase(
        """
        out = []
        with ThreadPoolExecutor(1) as pool:
            try:
                for n in range(3): pool.submit(job, n); run_step()
            finally: out.append('submitted')
        """,
        setup="import time; from concurrent.futures import ThreadPoolExecutor\n"
        "def job(n):\n    while not out: time.sleep(0.01)\n    out.append(n)",
        is_resumable=False,
        expected_message="are still running",
    ),
    "tasks that are still running": LoopCase(
        "out, tasks = [], []\nfor n in range(3): asyncio.create_task(job(n, out)); run_step()\nawait asyncio.sleep(0.1)",
        setup="import asyncio\nasync def job(n, into): into.append(n)",
        is_resumable=False,
        expected_message="are still running",
    ),
    "futures from a comprehension": LoopCase(
        "out = []\nwith ThreadPoolExecutor(1) as pool:\n    fs = [pool.submit(job, n) for n in range(3)]\n    for f in as_completed(fs): run_step(); out.append(f.result())",
        "sorted(out)",
        "import time; from concurrent.futures import *\ndef job(n): time.sleep(0.1); return n",
        is_resumable=False,
    ),
    "`with` that cannot be entered again": LoopCase(
        "todo = ['other', 'o']\nwith open(todo.pop(), 'w') as f:\n    for n in range(3): run_step(); f.write(str(n))",
        "(open('o').read(), open('other').read())",
        "open('other', 'w').write('kept')",
        is_resumable=False,
    ),
    "writer on a file that no variable references": LoopCase(
        "w = csv.writer(open('o', 'w'))\nfor n in range(3): run_step(); w.writerow([n])\ndel w",
        "open('o').read()",
        "import csv",
        is_resumable=False,
    ),
    "rows of a frame that the loop writes to": LoopCase(
        "out = []\nfor n, row in tqdm(df.iterrows(), total=3):\n    run_step()\n    df.loc[n, 'new'] = row.a\n    out.append(row.to_dict())",
        "(out, df.to_dict())",
        IMPORT_PANDAS
        + "from tqdm import tqdm; df = pd.DataFrame({'a': [1, 2, 3], 's': list('xyz')})",
    ),
    "tuples and groups of a frame": LoopCase(
        "out = []\nfor row in df.itertuples(): run_step(); out.append(row.s)\nfor k, g in df.groupby('a'): run_step(); out.append(len(g))",
        setup=IMPORT_PANDAS + "df = pd.DataFrame({'a': [1, 2, 2], 's': list('xyz')})",
    ),
    "rows of an array": LoopCase(
        "for row in out: run_step(); row += 1", setup=IMPORT_NUMPY + "out = np.zeros((3, 2))"
    ),
    "shuffled loader": LoopCase(
        "out = []\nfor epoch in range(2):\n    for n, batch in enumerate(tqdm(loader)): out.append(batch + torch.rand(()))",
        setup=DEFINE_DATASET + "from tqdm import tqdm; loader = DataLoader(Noisy(), shuffle=True)",
    ),
    "loader with its own generator": LoopCase(
        "out = []\nfor epoch in range(2):\n    for n, batch in enumerate(loader): out.append(batch)",
        setup=DEFINE_DATASET
        + "loader = DataLoader(Noisy(), shuffle=True, generator=torch.Generator().manual_seed(1))",
    ),
    "two progress bars in one variable": LoopCase(
        """
        out = []
        for epoch in range(2):
            bar = tqdm(enumerate(k for k in 'ab'), total=2)
            for n, k in bar: run_step(); out.append(k); bar.set_postfix(n=n)
            bar = tqdm(k for k in 'c')
            for k in bar: bar.set_description(k); run_step(); out.append(k)
        """,
        setup="from tqdm import tqdm",
    ),
    "iterator in a variable whose creation has side effects": LoopCase(
        "out = []\npairs = begin()\nfor n, batch in pairs: out.append(batch)",
        "(out, call_count, torch.rand((), generator=loader.generator))",
        DEFINE_DATASET
        + "loader = DataLoader(Noisy(), shuffle=True, generator=torch.Generator().manual_seed(1))\n"
        "call_count = 0\ndef begin():\n    global call_count\n    call_count += 1\n    return enumerate(loader)",
    ),
    "two files in one variable": LoopCase(
        "with open('in') as f: words = f.read()\nwith open('o', 'w') as f:\n    for w in words: run_step(); f.write(w)",
        "open('o').read()",
        "open('in', 'w').write('abc')",
    ),
    "file whose name is bound again while a writer holds it": LoopCase(
        "a = f = open('a', 'w')\nw = csv.writer(f)\nf = open('b', 'w')\nfor n in range(3): run_step(); w.writerow([n]); f.write('b')\na.close(); f.close()",
        "(open('a').read(), open('b').read())",
        "import csv",
        is_resumable=False,
    ),
    "lines of a file": LoopCase(
        "out = []\nwith open('in.csv') as f:\n    rows = csv.reader(f)\n    head = next(rows)\n    for row in rows: run_step(); out.append(head + row)",
        setup="import csv; open('in.csv', 'w').write('h\\n1\\n2\\n3\\n')",
    ),
    "file written with a csv writer": LoopCase(
        "with open('o.csv', 'w', newline='') as f:\n    w = csv.writer(f)\n    w.writerow('h')\n    for n in range(3): w.writerow([n]) and run_step()",
        "open('o.csv').read()",
        "import csv",
    ),
    "file opened with no `with`": LoopCase(
        "f = open('o', 'wb')\nfor n in range(3): f.write(b'%d' % n) and run_step()\nf.close()",
        "open('o').read()",
    ),
    "file appended to by pandas, and one rewritten": LoopCase(
        "for n in range(3):\n    pd.DataFrame([n]).to_csv('o', mode='a', header=not n) or open('best', 'w').write(str(n)) and run_step()",
        "(open('o').read(), open('best').read())",
        IMPORT_PANDAS,
    ),
    "files written into the directory that is listed": LoopCase(
        "for name in sorted(os.listdir('d')): open(f'd/{name}.out', 'w').close() or run_step()",
        "sorted(os.listdir('d'))",
        "import os; os.makedirs('d', exist_ok=True); [open(f'd/{n}', 'w').close() for n in 'abc']",
    ),
    "database": LoopCase(
        """
        db = sqlite3.connect('t.db')
        db.execute('create table t (n)')
        for n in range(3):
            db.execute('insert into t values (?)', [n])
            run_step()
            db.commit()
        """,
        "db.execute('select * from t').fetchall()",
        "import sqlite3",
    ),
    "pool": LoopCase(
        "out = []\nwith ThreadPoolExecutor(1) as pool:\n    for n in range(3): run_step(); out.append(pool.submit(abs, -n).result())",
        setup="from concurrent.futures import ThreadPoolExecutor",
    ),
    "context manager that collects items": LoopCase(
        "with collect() as items:\n    for n in range(3): run_step(); items.append(n)",
        setup="import contextlib; out = []\n@contextlib.contextmanager\ndef collect():\n    items = []\n    yield items\n    out.extend(items)",
    ),
    "context manager that patches a variable": LoopCase(
        "out = []\nwith patch.dict(cfg, x=1):\n    for n in range(3): run_step(); out.append(cfg['x'])",
        "(out, cfg)",
        "from unittest.mock import patch; cfg = {'x': 0}",
        is_resumable=False,
        expected_message="cannot be done twice",
    ),
    "context manager that seeds temporarily": LoopCase(
        "out = []; random.seed(1)\nwith seeded():\n    for n in range(3): run_step(); out.append(random.random())",
        "(out, random.random())",
        "import contextlib, random\n@contextlib.contextmanager\ndef seeded():\n"
        "    old = random.getstate(); random.seed(0)\n    yield\n    random.setstate(old)",
        is_resumable=False,
    ),
    "figure drawn incrementally": LoopCase(
        "for n in range(3): run_step(); plt.plot([n, 1])\nout = len(plt.gca().lines)",
        setup="import matplotlib.pyplot as plt",
    ),
    "unserializable variable recreated in each iteration": LoopCase(
        "out = []\nfor n in range(3):\n    run_step()\n    connection = socket.socket()\n    out.append(connection.family.name)",
        setup="import socket",
    ),
    "open socket": LoopCase(
        "out = []\nconnection = socket.socket()\nfor n in range(3): run_step(); out.append(connection.fileno() > 0)",
        setup="import socket",
        is_resumable=False,
        expected_message="`connection` cannot be saved",
    ),
    "compressed file": LoopCase(
        "with gzip.open('o.gz', 'wt') as f:\n    for n in range(3): f.write(str(n)); run_step()",
        "gzip.open('o.gz').read()",
        "import gzip",
    ),
    "rows appended to a compressed file": LoopCase(
        "with gzip.open('o.gz', 'at') as f:\n    writer = csv.writer(f)\n"
        "    for n in range(3): writer.writerow([n] * 50); run_step()",
        "gzip.open('o.gz').read()",
        "import csv, gzip",
    ),
    "file in another compressed format": LoopCase(
        "with bz2.open('o.bz2', 'wt') as f:\n    for n in range(3): f.write(str(n)); run_step()",
        "bz2.open('o.bz2').read()",
        "import bz2",
        is_resumable=False,
        expected_message="cannot resume",
    ),
    "non-deterministic generator": LoopCase(
        "out = []\nfor n in stamps(): run_step(); out.append(n)",
        "(len(out), len(set(out)))",
        "import os\ndef stamps(): yield from [os.getpid()] * 3",
        is_resumable=False,
    ),
    "skipped variable": LoopCase(
        "big = [1]\nout = []\nfor n in range(3): run_step(); out.append(len(big))",
        is_resumable=False,
        expected_message="`big`",
    ),
}


def reset_and_run(kernels, kernel, case, directory, line=None, fail_at=0):
    kernels.reset(kernel, directory)
    kernel.run(f"from probe import fail_at, run_step\n{case.setup}")
    return run_case(kernel, case, line, fail_at)


def run_case(kernel, case, line, fail_at=0):
    kernel.run(f"fail_at({fail_at})")
    return kernel.try_run((f"%%checkpoint {line}\n" if line else "") + dedent(case.body))


@pytest.mark.parametrize("same_kernel", [False, True], ids=["another kernel", "same kernel"])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_resume_after_a_failure_at_every_step(kernels, case, same_kernel):
    first, second = kernels.first, kernels.first if same_kernel else kernels.second
    step_count = len(reset_and_run(kernels, first, case, kernels.create_directory()).work)
    expected = first.evaluate_repr(case.expression)
    assert step_count >= 3
    failing_steps = range(2, step_count + 1)
    if not IS_THOROUGH:  # Divide the steps between the values of `same_kernel`, at most 3 each.
        stride = 2 * math.ceil(len(failing_steps) / 6)
        failing_steps = failing_steps[same_kernel * stride // 2 :: stride]
    for failing_step in failing_steps:
        directory = kernels.create_directory()
        line = f"{directory.name} --every 0s" + (" --skip big" if "big" in case.body else "")
        failed_result = reset_and_run(kernels, first, case, directory, line, failing_step)
        assert failed_result.error == "SystemError: injected failure"
        assert case.expected_message in failed_result.text
        first.run("if 'db' in globals(): db.rollback()")
        if same_kernel:
            resumed_result = run_case(first, case, line)
        else:
            kernels.reset(first, directory)
            resumed_result = reset_and_run(kernels, second, case, directory, line)
        assert resumed_result.error is None
        assert second.evaluate_repr(case.expression) == expected, (
            f"failed at step {failing_step}: {resumed_result.text}"
        )
        if case.is_resumable:
            assert len(resumed_result.work) == step_count - failing_step + 1, (
                f"failed at step {failing_step}: {resumed_result.text}"
            )
