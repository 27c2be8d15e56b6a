import json
import os
import random
import sys
import time
from types import SimpleNamespace

import pytest
from lab_server import write_notebook

from nbcheckpoint.cells import dry_run
from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.management.commands import CommandContext, run_command
from nbcheckpoint.notebook import explain as explain_module
from nbcheckpoint.notebook.frontend import answer
from nbcheckpoint.storage import flushing

FIT_CELL = "%%checkpoint fit\nscore = rate + 1"
LOOP_CELL = """%%checkpoint fit --every 1
total = 0
for item in range(4):
    assert item < limit
    total += item * rate"""
PAUSED_CELL = LOOP_CELL.replace("--every 1", "--pause-after 1")
STATUS_WORDS = {
    "hit": "fit: restored",
    "resume": "resuming at",
    "migrate": "as version 2",
    "run": "running, because",
    "error": "Error",
}
MIGRATION = """import nbcheckpoint
@nbcheckpoint.migration('fit', from_version=1)
def convert(values):
    return values"""


@pytest.fixture
def explain(run_cell):
    """Return a function that returns the parsed output of `explain --json` for some names."""
    return lambda names="": json.loads(run_cell(f"%checkpoints explain {names} --json"))


@pytest.fixture
def save_notebook(tmp_path):
    """Return a function that saves the notebook's file, later than any execution."""

    def save_notebook(*sources):
        path = write_notebook(tmp_path / "analysis.ipynb", *sources)
        os.utime(path, (time.time() + 60,) * 2)

    return save_notebook


def read_store(session):
    flushing.wait_until_limits_enforced()
    flushing.wait_until_flushed()
    directory = session.scope.store.root
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {
        path: path.read_bytes()
        for path in paths
        if "checkpoints" in path.parts or "journal" in str(path)
    }


def add_options(options):
    return FIT_CELL.replace("fit", f"fit {options}")


CASES = {
    "unchanged": ([FIT_CELL], FIT_CELL, "hit", ""),
    "comment": ([FIT_CELL], FIT_CELL + "  # comment", "hit", ""),
    "new": ([], FIT_CELL, "run", "no checkpoint"),
    "input": ([FIT_CELL, "rate = 2"], FIT_CELL, "run", "`rate` changed"),
    "older_version": ([FIT_CELL, "rate = 2", FIT_CELL, "rate = 1"], FIT_CELL, "hit", ""),
    "code": ([FIT_CELL], FIT_CELL + "0", "run", "its code changed"),
    "ignore": ([FIT_CELL, "rate = 2"], add_options("--ignore rate"), "hit", ""),
    "force": ([FIT_CELL], add_options("--force"), "run", "forced"),
    "expires": ([FIT_CELL], add_options("--expires 0s"), "run", "expired"),
    "skip": ([add_options("--skip score")], FIT_CELL, "run", "skipped `score`"),
    "invalidated": ([FIT_CELL, "%checkpoints invalidate fit"], FIT_CELL, "run", "invalidated"),
    "stacked": (
        ["%%checkpoint fit\n%%time\nx = 1;"],
        "%%checkpoint fit\n%%time\nx = 1;",
        "hit",
        "",
    ),
    "expanded": ([FIT_CELL, "t = 't'"], FIT_CELL.replace("fit", "fi{t}"), "hit", ""),
    "paused": ([PAUSED_CELL], PAUSED_CELL, "resume", ""),
    "paused_input": ([PAUSED_CELL, "rate = 2"], PAUSED_CELL, "run", "`rate` changed"),
    "adopted": (
        [PAUSED_CELL, "rate = 2", "%checkpoints adopt fit"],
        PAUSED_CELL,
        "resume",
        "adopted",
    ),
    "migration": ([FIT_CELL, MIGRATION], add_options("--version 2"), "migrate", "version 1"),
    "syntax": ([FIT_CELL], FIT_CELL + " +", "error", "SyntaxError"),
    "option": ([FIT_CELL], add_options("--forc"), "error", "Unknown option"),
}


@pytest.mark.parametrize(("history", "source", "outcome", "reason"), CASES.values(), ids=CASES)
def test_prediction_changes_nothing_and_agrees_with_the_run(
    shell, session, run_cell, explain, save_notebook, monkeypatch, history, source, outcome, reason
):
    monkeypatch.setattr("nbcheckpoint.tracking.migrations._migrations", {})
    for cell in ["rate, limit = 1, 9", *history]:
        run_cell(cell)
    save_notebook(source)
    state = read_store(session), random.getstate(), shell.user_ns.get("score")
    (explanation,) = explain("fit")
    assert (read_store(session), random.getstate(), shell.user_ns.get("score")) == state
    assert (explanation["outcome"], explanation["source"]) == (outcome, "file")
    assert reason in explanation["reason"]
    output = run_cell(source)
    assert STATUS_WORDS[outcome] in output
    assert outcome != "run" or explanation["reason"] in output


def test_text_has_values_and_costs(run_cell):
    run_cell("import nbcheckpoint\nrate = 1")
    run_cell(FIT_CELL + "\nnbcheckpoint.spend(3)")
    run_cell("%%checkpoint\nother = 1\nnbcheckpoint.spend(2)")
    run_cell("rate = 2")
    fit, change, other, total = run_cell("%checkpoints explain").splitlines()
    assert fit.startswith("fit: would run, because `rate` changed; takes about")
    assert fit.endswith("$3.00") and change == "  `rate` was 1, and is now 2"
    assert other.startswith("other: would hit; saves") and other.endswith("$2.00")
    assert total.startswith("2 cells; saves")


def test_local_module_is_not_imported(run_cell, explain, tmp_path):
    (tmp_path / "explained_module.py").write_text("def get_rate():\n    return 1")
    sys.path.insert(0, str(tmp_path))
    run_cell("%%checkpoint fit\nimport explained_module\nx = explained_module.get_rate()")
    run_cell("del explained_module")
    del sys.modules["explained_module"]
    (explanation,) = explain()
    assert "explained_module" not in sys.modules
    assert explanation["outcome"] == "hit"
    assert "`explained_module.get_rate`" in explanation["unchecked"]


def test_corruption_is_predicted_but_not_recorded(session, run_cell, explain):
    run_cell("%%checkpoint fit\nx = bytearray(10)")
    (row,) = session.scope.select_rows()
    row.current.file_paths[0].write_bytes(b"x")
    (explanation,) = explain()
    assert explanation["outcome"] == "run" and "damaged" in explanation["reason"]
    assert session.scope.select_rows()[0].current.status == "complete"


def test_call_in_the_name_is_not_evaluated(shell, run_cell, explain, save_notebook):
    run_cell("names = ['a']")
    save_notebook("%%checkpoint {names.pop()}\nx = 1")
    assert explain()[0]["outcome"] == "unknown"
    assert shell.user_ns["names"] == ["a"]


def test_cell_without_a_source_is_assumed_to_keep_its_options(shell, run_cell, explain):
    run_cell("rate = other = 1")
    run_cell("%%checkpoint fit --ignore rate --skip y --version 3\nx = y = rate + other")
    del shell.meta["nbcheckpoint_cell_sources"]
    run_cell("rate = 2")
    (explanation,) = explain()
    assert (explanation["outcome"], explanation["source"]) == ("hit", "checkpoint")
    run_cell("other = 2")
    assert explain()[0]["reason"].startswith("`other` changed")


def test_remote_checkpoint_is_not_downloaded(session, run_cell, explain, tmp_path, monkeypatch):
    monkeypatch.setenv("NBCHECKPOINT_REMOTE", str(tmp_path / "remote"))
    run_cell("%%checkpoint fit\nx = 1")
    run_cell("%checkpoints push")
    monkeypatch.setenv("NBCHECKPOINT_DIR", str(tmp_path / "second"))
    (explanation,) = explain()
    assert explanation["outcome"] == "hit"
    assert session.scope.store.list_versions(explanation["series"]) == []


def test_unknown_name_and_shell_are_errors(run_cell, tmp_path):
    run_cell("%%checkpoint fit\nx = 1")
    assert "Did you mean 'fit'?" in run_cell("%checkpoints explain fitt")
    with pytest.raises(CheckpointError, match="Run `%checkpoints explain` in that notebook"):
        run_command(["explain"], CommandContext(tmp_path), "nbcheckpoint")


def ask_as_sidebar(session, source):
    """Return the reason why the only row is outdated, or None if the request has timed out."""
    (row,) = session.scope.select_rows()
    reply = answer(json.dumps({"verb": "explain", "sources": {row.current.series: source}})).data
    assert not reply["problem"]
    return next((json.loads(line)["outdated"] for line in reply["report"]), None)


@pytest.mark.parametrize(
    ("source", "later_cell", "edit", "expected"),
    [
        (FIT_CELL, "rate = 2", "", "`rate` changed"),
        (FIT_CELL, "del rate", "", ""),
        ("%%checkpoint\nscore = rate", "", " + 1", "its code changed"),
        ("%%checkpoint fit\nrate += 1", "", "", ""),
        ("%%checkpoint fit\nx = random.random()", "", "", ""),
    ],
    ids=["input", "undefined", "unnamed", "own_change", "random_state"],
)
def test_row_is_outdated_only_by_other_code(
    shell, session, run_cell, monkeypatch, source, later_cell, edit, expected
):
    monkeypatch.setattr(explain_module, "SIDEBAR_TIMEOUT_SECONDS", 600)
    run_cell("import random\nrate = 1")
    shell.run_cell(source, cell_id="a")
    run_cell(later_cell)
    assert ask_as_sidebar(session, source + edit) == expected


def test_slow_input_is_skipped_after_a_timeout(shell, session, run_cell, monkeypatch):
    run_cell("class Big: pass\nbig, rate = Big(), 1")
    source = "%%checkpoint fit\nx = big, rate"
    run_cell(source)
    run_cell("rate = 2")
    build_graph = dry_run.DryRunResolver._build_graph

    def build_slow_graph(resolver, name):
        if name == "big":
            clock[0] += 600
            raise explain_module._RequestTimeout
        return build_graph(resolver, name)

    clock = [time.monotonic()]
    monkeypatch.setattr(explain_module, "SIDEBAR_TIMEOUT_SECONDS", 600)
    fake_time = SimpleNamespace(monotonic=lambda: clock[0], process_time=lambda: clock[0])
    monkeypatch.setattr(dry_run, "time", fake_time)
    monkeypatch.setattr(dry_run, "is_timer_available", lambda: True)  # pytest-timeout uses it.
    monkeypatch.setattr(dry_run.DryRunResolver, "_build_graph", build_slow_graph)
    assert ask_as_sidebar(session, source) is None
    assert ask_as_sidebar(session, source) == "`rate` changed"


@pytest.mark.parametrize(
    ("source", "later_cell", "outcome", "reason"),
    [
        ("y = compute(rate)", "", "hit", ""),
        ("y = compute(rate)", "rate = 2", "run", "`rate` changed"),
        ("y = compute(rate)", "%checkpoints autocache off", "run", "autocache is off"),
        ("y = compute(random.Random().random())", "", "run", "random numbers"),
    ],
    ids=["hit", "input", "off", "entropy"],
)
def test_prediction_agrees_for_an_unmarked_cell(
    run_cell, explain, monkeypatch, source, later_cell, outcome, reason
):
    monkeypatch.setenv("NBCHECKPOINT_AUTOCACHE_MIN_DURATION", "0s")
    monkeypatch.setenv("NBCHECKPOINT_CACHE_CALLS", "none")
    run_cell("import random, time\nrate = 1\ndef compute(x):\n    time.sleep(0.02)\n    return x")
    run_cell("%checkpoints autocache on")
    run_cell(source)
    run_cell(later_cell)
    (explanation,) = explain("y")
    assert explanation["outcome"] == outcome and reason in explanation["reason"]
    assert ("y: restored" in run_cell(source)) == (outcome == "hit")
