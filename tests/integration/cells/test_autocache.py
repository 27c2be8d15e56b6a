"""Autocache in real kernels: restarts, crashes, batch runners and autosave."""

import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from script_runner import ScriptRunner

STARTUP_DIRECTORY = Path(__file__).parents[3] / "ipython-startup"


@pytest.fixture
def nb(nb):
    nb.env["NBCHECKPOINT_AUTOCACHE_MIN_DURATION"] = "0.05"
    nb.start()
    nb.run("%checkpoints autocache on")
    return nb


def test_unmarked_cells_hit_resume_and_prompt_in_new_kernels(nb):
    awaiting = "import asyncio\nawait asyncio.sleep(0.06)\nwork()\nrows = [1, 2]"
    prompting = "work(seconds=0.06)\nname = input()"
    # A snapshot is due only after 0.1 s, and after 12 times its own duration.
    looping = "squares = []\nfor i in range(3):\n    work(i, 0.3)\n    squares.append(i * i)"
    assert nb.run(awaiting).work == ["ran"]
    assert "used typed input" in nb.try_run(prompting, answer="a").text
    nb.crash_at(2, looping)
    assert nb.run(awaiting).work == []
    assert nb.try_run(prompting, answer="b").work == ["ran"]
    assert "0" not in nb.run(looping).work
    assert nb.evaluate("(rows, name, squares)") == ([1, 2], "b", [0, 1, 4])


def test_autosave_refers_to_the_checkpoint_of_an_unmarked_cell(nb):
    nb.run("%checkpoints autosave on")
    assert "saved data" in nb.run("work(seconds=0.06)\ndata = bytes(range(256)) * 4000").text
    nb.start()
    assert "data" in nb.run("%checkpoints restore").text
    assert nb.evaluate("len(data)") == 1_024_000
    paths = (nb.directory / ".nbcheckpoint").rglob("*")
    assert sum(path.stat().st_size > 1_000_000 for path in paths) == 1


def test_environment_variable_caches_a_notebook_that_has_no_magic(tmp_path):
    (directory := tmp_path / "project").mkdir()
    script = ScriptRunner(directory, tmp_path)
    shutil.copytree(STARTUP_DIRECTORY, tmp_path / "ipython" / "profile_default" / "startup")
    environment = script.env | {
        "IPYTHONDIR": str(tmp_path / "ipython"),
        "NBCHECKPOINT_AUTOCACHE": "1",
        "NBCHECKPOINT_AUTOCACHE_MIN_DURATION": "0.05",
    }
    sources = ["from probe import work", "work('load', 0.06)\nrows = [1, 2]", "print(sum(rows))"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    notebook.metadata.language_info = {"name": "python"}
    nbformat.write(notebook, directory / "in.ipynb")
    for command in (
        "papermill in.ipynb out.ipynb --kernel python3",
        "nbconvert --to notebook --execute in.ipynb --output out",
    ):
        arguments = [sys.executable, "-m", *command.split()]
        subprocess.run(arguments, cwd=directory, env=environment, capture_output=True, check=True)
    assert script.read_work_log() == ["load"]
    outputs = nbformat.read(directory / "out.ipynb", 4).cells[-1].outputs
    assert "3\n" in [output.get("text") for output in outputs]
