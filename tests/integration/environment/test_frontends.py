"""Notebooks executed by papermill, `jupyter execute` and nbconvert, and terminal IPython."""

import subprocess
import sys
from contextlib import contextmanager

import nbformat
import pexpect
import pytest
from script_runner import ScriptRunner

RUNNERS = {
    "papermill": "papermill in.ipynb out.ipynb --kernel python3",
    "jupyter execute": "jupyter execute in.ipynb --output out",
    "nbconvert": "nbconvert --to notebook --execute in.ipynb --output out",
}
CELLS = [
    "%load_ext nbcheckpoint\nfrom probe import count_calls, work",
    "%%checkpoint first\nwork('first')\nprint('loaded')\nitems = [1, 2, 3]",
    """%%checkpoint second --every 1
total = 0
for item in items:
    work(item)
    assert count_calls(3) != 1, 'fails once'
    total += item""",
    "work('later')\nprint(f'total {total}')",
]


@pytest.fixture
def script(tmp_path):
    (directory := tmp_path / "étude 4").mkdir()
    return ScriptRunner(directory, tmp_path)


@pytest.mark.parametrize("runner", RUNNERS.values(), ids=RUNNERS)
def test_failing_cell_stops_the_notebook_and_the_next_run_resumes(script, runner):
    # The first run uses Windows line endings, which do not affect the keys.
    def run_notebook(line_ending):
        cells = [nbformat.v4.new_code_cell(cell.replace("\n", line_ending)) for cell in CELLS]
        notebook = nbformat.v4.new_notebook(cells=cells)
        notebook.metadata.language_info = {"name": "python"}
        nbformat.write(notebook, script.directory / "in.ipynb")
        command = [sys.executable, "-m", *runner.split()]
        return subprocess.run(command, cwd=script.directory, env=script.env, capture_output=True)

    failed = run_notebook("\r\n")
    assert failed.returncode and b"fails once" in failed.stderr
    assert script.read_work_log() == ["first", "1", "2", "3"]

    process = run_notebook("\n")
    assert not process.returncode, process.stderr
    assert script.read_work_log()[4:] == ["3", "later"]
    _, first, second, later = (
        str(cell.outputs) for cell in nbformat.read(script.directory / "out.ipynb", 4).cells
    )
    assert "first: restored items" in first and "loaded" in first
    assert "resumed at item 3 of 3" in second
    assert "total 6" in later


def test_quiet_status_leaves_only_the_outputs_of_the_code(script):
    sources = [*CELLS[:2], "del items", CELLS[1]]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    nbformat.write(notebook, script.directory / "in.ipynb")
    (script.directory / "pyproject.toml").write_text('[tool.nbcheckpoint]\nstatus = "quiet"')
    command = [sys.executable, "-m", *RUNNERS["nbconvert"].split()]
    subprocess.run(command, cwd=script.directory, env=script.env, check=True)
    assert script.read_work_log() == ["first"]
    printed = [{"output_type": "stream", "name": "stdout", "text": "loaded\n"}]
    cells = nbformat.read(script.directory / "out.ipynb", 4).cells
    assert [cell.outputs for cell in cells] == [[], printed, [], printed]


@contextmanager
def start_terminal(script):
    """Start terminal IPython, and yield a function that enters a cell and checks its output."""
    options = ["--no-banner", "--colors=nocolor", "--no-autoindent"]
    env = script.env | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    command = ["-m", "IPython", *options]
    child = pexpect.spawn(sys.executable, command, cwd=script.directory, env=env, encoding="utf-8")

    def enter_cell(cell, expected_text=""):
        child.send(f"\x1b[200~{cell}\x1b[201~\x1b\r")  # Bracketed paste, then Alt-Enter.
        child.expect_exact("\x1b[?2004l")  # The prompt has ended.
        wait_for_prompt()
        assert expected_text in child.before and "Error" not in child.before, child.before
        return child.before

    def wait_for_prompt():
        child.expect_exact("\x1b[?2004h", timeout=120)

    try:
        wait_for_prompt()
        yield enter_cell
    finally:
        child.kill(9)
        child.close()


def test_terminal_ipython(script):
    step = "import nbcheckpoint\n@nbcheckpoint.step\ndef double(n):\n    work('step')\n    return 2 * n\n"
    cell = "%%checkpoint cell\nwork('cell')\nx = 6\nx * 7"
    with start_terminal(script) as enter_cell:
        enter_cell(CELLS[0])
        enter_cell("%checkpoints autosave on")
        enter_cell(cell, "cell: saved x")
        enter_cell(step)
        enter_cell("doubled = double(111)")
    assert script.read_work_log() == ["cell", "step"]

    with start_terminal(script) as enter_cell:
        enter_cell(CELLS[0], "`%checkpoints restore` can load")
        assert enter_cell(cell, "42").count("Out[") == 1
        enter_cell("%checkpoints restore")
        enter_cell("doubled + double(111)", "444")
    assert script.read_work_log() == ["cell", "step"]
