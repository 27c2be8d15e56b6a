"""Cells that advance iterators give the plain result when they are resumed after every item."""

import random
import sys
from collections import deque
from contextlib import closing
from pathlib import Path
from textwrap import dedent, indent
from typing import NamedTuple

import pytest

from nbcheckpoint.errors import CheckpointPaused
from nbcheckpoint.resume import incomplete_runs
from nbcheckpoint.tracking import random_state
from nbcheckpoint.tracking.reader_hooks import track_readers
from tests.unit.resume.harness import restart_with, run_cell


class Case(NamedTuple):
    setup: str
    body: str
    expression: str = "out"


def make_next_case(setup, creation, *, is_earlier):
    """Return a cell that calls `next` on `items`, which it or an earlier cell creates."""
    loop = "out = []\nfor _ in range(4): out.append(next(items))"
    creation = f"items = {creation}\n"
    cells = (f"{setup}\n{creation}", loop) if is_earlier else (setup, creation + loop)
    return Case(*cells, "(out, next(items, None))")


GENERATORS = """
import csv, itertools, random
random.seed(0)
def count_up(limit, *, step=1):
    for number in range(0, limit, step):
        yield number, random.random()
def delegate(*sources):
    for source in sources:
        yield from source
def read_lines(path):
    with open(path) as file:
        for line in file:
            yield line
"""
TORCH = """
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset
from tqdm import tqdm
class Noisy(Dataset):
    def __len__(self): return 6
    def __getitem__(self, index): return index + torch.rand(())
class Stream(IterableDataset):
    def __iter__(self):
        for index in range(3): yield index + torch.rand(())
torch.manual_seed(0)
"""
WORKERS = "num_workers=2, multiprocessing_context='fork'"
EPOCHS = """
out = []
for epoch in range(2):
    for batch in {}: out.append((batch + torch.rand(())).tolist())
"""
ITERATORS = {
    "generator": "count_up(20, step=2)",
    "generator expression": "(word * n for word in ['a', 'b'] for n in (1, 2, 3))",
    "delegating generator": "delegate(count_up(2), 'ab', count_up(3))",
    "generator over a file": "read_lines('rows.csv')",
    "chain": "itertools.chain(range(2), count_up(1), [7, 8, 9])",
    "islice of a cycle": "itertools.islice(itertools.cycle(count_up(2)), 1, None)",
    "tee": "zip(*itertools.tee(count_up(9)))",
    "groupby": "(key for key, _ in itertools.groupby('aabccdee'))",
    "open group": "(item for _, group in itertools.groupby('aaabbc') for item in group)",
    "product": "enumerate(itertools.product('ab', 'cde'))",
    "file": "open('rows.csv', encoding='utf-8')",
    "csv": "csv.DictReader(open('rows.csv', newline=''))",
}
VIDEO_LOOP = """
out = []
while True:
    ok, frame = capture.read()
    if not ok: break
    out.append(int(frame.sum()))
    if len(out) == 2: capture.set(cv2.CAP_PROP_POS_FRAMES, 13)
capture.release()
"""
FRAME = "import pandas as pd\ndf = pd.DataFrame({'a': [1] * 5, 'b': [2] * 5}, index=%s)"
CASES = {
    **{
        f"{name}, {'earlier' if is_earlier else 'own'}": make_next_case(
            GENERATORS, creation, is_earlier=is_earlier
        )
        for name, creation in ITERATORS.items()
        for is_earlier in (False, True)
    },
    "for and next on one generator": Case(
        GENERATORS,
        "out, items = [], count_up(8)\nfor first in items: out.append((first, next(items)))",
    ),
    "for over an earlier generator": Case(
        GENERATORS + "items = count_up(4); alias = [items]",
        "out = []\nfor item in items: out.append((item, random.random()))",
        "(out, list(alias[0]))",
    ),
    "finished generator": Case(
        GENERATORS,
        "out, items, finished = [], count_up(9), count_up(0)\nlist(finished)\n"
        "for _ in range(3): out.append((next(items), finished.close()))",
    ),
    "generator in an object": Case(
        GENERATORS,
        "out, state = [], {'items': count_up(9)}\n"
        "while len(out) < 3: out.append(next(state['items']))",
    ),
    "reader in a with block": Case(
        GENERATORS,
        "out = []\nwith open('rows.csv') as file:\n    rows = csv.reader(file)\n"
        "    for _ in range(3): out.append((next(rows), next(file), rows.line_num))",
        "(out, file.closed)",
    ),
    "restarted loader": Case(
        TORCH + "loader = DataLoader(Noisy(), batch_size=3, shuffle=True)",
        """
        out, batches = [], iter(loader)
        for step in range(5):
            try: batch = next(batches)
            except StopIteration:
                batches = iter(loader)
                batch = next(batches)
            out.append((batch + torch.rand(())).tolist())
        """,
    ),
    "earlier loader iterator": make_next_case(
        TORCH, "iter(DataLoader(Noisy(), shuffle=True))", is_earlier=True
    ),
    "streaming data set": Case(TORCH + "loader = DataLoader(Stream())", EPOCHS.format("loader")),
    "next on workers": make_next_case(
        TORCH, f"iter(DataLoader(Noisy(), shuffle=True, {WORKERS}))", is_earlier=False
    ),
    "persistent workers": Case(
        TORCH + f"loader = DataLoader(Noisy(), 3, True, persistent_workers=True, {WORKERS})",
        EPOCHS.format("tqdm(loader)"),
        "(out, [batch.tolist() for batch in loader])",
    ),
    "streaming persistent workers": Case(
        TORCH + f"loader = DataLoader(Stream(), 3, persistent_workers=True, {WORKERS})",
        EPOCHS.format("loader"),
    ),
    "data set that records its position": Case(
        """class Rows:
    def __getstate__(self): return vars(self)
    def __iter__(self):
        self.position = {'row': 0}
        with memoryview(b'abcd') as view:
            for byte in view:
                self.position['row'] += 1
                yield byte
rows = Rows()""",
        "out = []\nfor row in rows: out.append((row, rows.position['row']))",
    ),
    "gradient scaler between backward and step": Case(
        TORCH + "model = torch.nn.Linear(2, 1); scaler = torch.amp.GradScaler('cpu')\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.1)",
        "for _ in range(3): scaler.scale(model(torch.ones(2)).sum()).backward()\n"
        "scaler.step(optimizer); scaler.update()",
        "(model.weight.tolist(), scaler.get_scale())",
    ),
    "locals and arguments of a function": Case(
        GENERATORS
        + """
def combine(items):
    out, letters = [], itertools.chain('ab', 'cd')
    with open('rows.csv') as file:
        rows = csv.reader(file)
        for _ in range(4): out.append((next(items), next(letters), next(rows)))
    return out, file.closed
""",
        "out = combine(count_up(9))",
    ),
    "workers in a function": Case(
        TORCH
        + f"""
def train():
    out, loader = [], DataLoader(Noisy(), 3, True, persistent_workers=True, {WORKERS})
    for epoch in range(2):
        for batch in loader: out.append(batch.tolist())
    return out
""",
        "out = train()",
    ),
    "capture in a function": Case(
        "import cv2\ndef read(path):\n    capture = cv2.VideoCapture(path)"
        + indent(VIDEO_LOOP + "return out", "    "),
        "out = read('clip.mp4')",
    ),
    "own capture": Case("import cv2", "capture = cv2.VideoCapture('clip.mp4')" + VIDEO_LOOP),
    "earlier capture": Case(
        "import cv2; capture = cv2.VideoCapture('clip.mp4'); capture.read()",
        VIDEO_LOOP,
        "(out, capture.isOpened())",
    ),
    **{
        f"later rows of {iterable}, index {index}": Case(
            FRAME % index,
            f"out = []\nfor n, row in enumerate({iterable}):\n    out.append(str(row))\n"
            f"    df.iloc[min(n + 2, 4), 0] += n + 1\n    if n == 1: {statement}",
            "(out, df.to_dict())",
        )
        for iterable, index, statement in [
            ("df.itertuples()", None, "pass"),
            ("df.itertuples()", [5, 4, 3, 2, 1], "df['b'] = 0.5"),
            ("df.iterrows()", None, "df['a'] = 9"),
            ("df['a']", None, "df['c'] = 'text'"),
        ]
    },
}


@pytest.fixture(autouse=True)
def reader_hooks(notebook, monkeypatch):
    for generator in random_state.GENERATORS.values():  # Earlier tests have left their history.
        monkeypatch.setattr(generator, "was_seeded", True)
        monkeypatch.setattr(generator, "unseeded_digests", deque())
    Path("rows.csv").write_bytes("".join(f"é{n},{'x' * 3000}\r\n" for n in range(9)).encode())
    with closing(track_readers()):
        yield
    stop_workers()


def write_video(path):
    import cv2
    import numpy as np

    writer = cv2.VideoWriter(path, cv2.VideoWriter_fourcc(*"mp4v"), 10, (32, 32))
    for index in range(16):
        writer.write(np.eye(32, k=index, dtype=np.uint8)[..., None].repeat(3, 2) * 255)
    writer.release()


def stop_workers():
    """Stop the workers of each loader, which would wait for a timeout if they were collected."""
    if module := sys.modules.get("nbcheckpoint.serialization.reconstruction.data_loader"):
        for iterator in list(module._histories):
            iterator._shutdown_workers()


def restart_notebook(notebook, setup):
    stop_workers()
    incomplete_runs._incomplete_runs.clear()
    random.seed(0)
    restart_with(notebook, setup)


def resume_until_complete(notebook, case, **options):
    """Pause the cell of `case` after each item, and return the positions at which it resumed."""
    positions = []
    for _ in range(12):
        restart_notebook(notebook, case.setup)
        outcome = run_cell(notebook, case.body, pause_after=1, **options)
        assert not any(outcome.warnings.values())
        positions.append(outcome.execution.resumed_position)
        if not isinstance(outcome.error, CheckpointPaused):
            break
    assert outcome.error is None
    return positions[1:]


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore:This process", "ignore:This DataLoader"
)
@pytest.mark.parametrize("name", CASES)
def test_resumed_cell_has_the_plain_result(notebook, name):
    case = CASES[name]
    if "capture" in name:
        write_video("clip.mp4")
    restart_notebook(notebook, case.setup)
    notebook.execute(dedent(case.body))
    expected = repr(eval(case.expression, notebook.variables))

    positions = resume_until_complete(notebook, case)

    assert len(positions) >= 2
    assert all(positions)
    assert repr(eval(case.expression, notebook.variables)) == expected


def test_changed_iterator_of_an_earlier_cell_is_not_resumed(notebook):
    case = make_next_case(GENERATORS, "count_up(20)", is_earlier=True)
    restart_notebook(notebook, case.setup)
    run_cell(notebook, case.body, pause_after=2)
    restart_notebook(notebook, case.setup + "next(items)")
    assert not run_cell(notebook, case.body).execution.resumed_position
    assert [number for number, _ in notebook.variables["out"]] == [1, 2, 3, 4]


def test_iterator_of_an_earlier_cell_is_moved_back_in_the_same_process(notebook):
    restart_notebook(notebook, "items = (n for n in range(9)); failing_index = 2")
    body = """
        out = []
        for index in range(4):
            out.append(next(items))
            assert index != failing_index
    """
    options = {"every_items": 1, "ignore": ("failing_index",)}
    assert isinstance(run_cell(notebook, body, **options).error, AssertionError)
    notebook.execute("failing_index = None")
    assert run_cell(notebook, body, **options).execution.resumed_position
    assert notebook.variables["out"] == [0, 1, 2, 3]


UNSAFE_GENERATORS = {
    "holds a lock": """
        import threading
        lock = threading.Lock()
        def generate():
            with lock: yield from range(3)
    """,
    "has an iterator that is loaded as a list": """
        class Rows:
            def __init__(self): self.rows = [0, 1, 2]
            def __iter__(self): return self
            def __next__(self):
                if self.rows: return self.rows.pop(0)
                raise StopIteration
            def __reduce__(self): return list, (self.rows,)
        def generate():
            for row in Rows(): yield row
    """,
}


@pytest.mark.parametrize("setup", UNSAFE_GENERATORS.values(), ids=UNSAFE_GENERATORS)
def test_generator_that_cannot_continue_is_not_resumed(notebook, setup):
    body = """
        out, items = [], generate()
        while len(out) < 4: out.append(next(items, None)); 1 / (len(out) - failing_count)
    """
    restart_notebook(notebook, setup)
    options = {"every_items": 1, "ignore": ("failing_count",)}
    notebook.variables["failing_count"] = 2
    assert isinstance(run_cell(notebook, body, **options).error, ZeroDivisionError)
    restart_notebook(notebook, setup)
    notebook.variables["failing_count"] = 0
    outcome = run_cell(notebook, body, **options)
    assert outcome.error is None
    assert "item 2" not in outcome.execution.resumed_position
    assert notebook.variables["out"] == [0, 1, 2, None]


def test_generator_of_an_earlier_cell_names_the_block_that_prevents_a_pause(notebook):
    restart_notebook(notebook, dedent(UNSAFE_GENERATORS["holds a lock"]) + "items = generate()")
    outcome = run_cell(notebook, "for n in range(3): 1 / (2 - next(items))", pause_after=1)
    assert isinstance(outcome.error, ZeroDivisionError)
    assert "`generate` is inside a `with` of a lock" in outcome.warnings["snapshot"]


def test_capture_of_a_stream_is_not_saved(notebook):
    write_video("clip.mp4")
    restart_notebook(notebook, "import cv2")
    outcome = run_cell(
        notebook, "capture = cv2.VideoCapture('file:clip.mp4')" + VIDEO_LOOP, pause_after=1
    )
    assert (outcome.error, len(notebook.variables["out"])) == (None, 5)
    assert "not paused" in outcome.warnings["pause"]


def test_replaced_video_is_not_resumed(notebook):
    case = CASES["earlier capture"]
    write_video("clip.mp4")
    restart_notebook(notebook, case.setup)
    run_cell(notebook, case.body, pause_after=1)
    with open("clip.mp4", "ab") as file:
        file.write(bytes(8))
    restart_notebook(notebook, case.setup)
    assert not run_cell(notebook, case.body).execution.resumed_position
