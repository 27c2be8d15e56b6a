"""A store that 0.2.0 wrote by running `CELLS` loads completely."""

import shutil
from pathlib import Path

import pytest

SETUP = """
import numpy as np, nbcheckpoint
items, seen = [0, 1, 2, 3], {"count": 0}
"""
FIT = """%%checkpoint fit
work()
seen["count"] += 1
mask = np.zeros((8192, 4096), "u1"); mask[3, 4] = 7
row, labels = mask[3], {("a", 1): {"x"}}
print("fitted")
"""
LOOP = """%%checkpoint loop --pause-after 3
out = []
for n in items: work(n); out.append(n * n)
"""
CELLS = [
    "%checkpoints autosave on",
    SETUP,
    FIT,
    "nbcheckpoint.map(abs, [-1, -2]); notes = {'best': labels, 'text': 'é' * 200}",
    LOOP,
]


@pytest.fixture
def upgraded_notebook(nb):
    shutil.copytree(Path(__file__).parents[2] / "data" / "format_2", nb.directory / ".nbcheckpoint")
    nb.env["NBCHECKPOINT_SECRET"] = "released"
    nb.start()
    return nb


def test_store_passes_check_and_restores(upgraded_notebook):
    assert upgraded_notebook.run_cli("check").returncode == 0
    assert "2 calls" in upgraded_notebook.run_cli("list").stdout
    upgraded_notebook.run("%checkpoints restore --allow-version-mismatch")
    upgraded_notebook.run("row[0] = 1")
    assert upgraded_notebook.evaluate(
        "(int(mask.sum()), seen, out, notes['best'] is labels, notes)"
    ) == (
        8,
        {"count": 1},
        [0, 1, 4],
        True,
        {"best": {("a", 1): {"x"}}, "text": "é" * 200},
    )


def test_result_and_paused_loop_are_adopted(upgraded_notebook):
    upgraded_notebook.run(SETUP)
    upgraded_notebook.run("%checkpoints adopt fit\n%checkpoints adopt loop")
    fit = upgraded_notebook.run(FIT)
    assert (fit.work, "fitted" in fit.text) == ([], True)
    assert upgraded_notebook.run(LOOP).work == ["3"]
    assert upgraded_notebook.evaluate("(int(row[4]), seen, out)") == (7, {"count": 1}, [0, 1, 4, 9])
