"""Unmarked cells in an in-process shell. A minimum duration of 0 makes every cell slow."""

import errno
import os
import sys
import time

import pytest

import nbcheckpoint
from nbcheckpoint.autosave.changes import ChangeDetector
from nbcheckpoint.cache import save
from nbcheckpoint.cells import automatic, triage
from nbcheckpoint.storage import flushing
from nbcheckpoint.tracking.tracker import DependencyTracker

MIN_DURATION_VARIABLE = "NBCHECKPOINT_AUTOCACHE_MIN_DURATION"
LOOPBACK_CELL = """import socket
with socket.create_server(("127.0.0.1", 0)) as server:
    socket.create_connection(server.getsockname()).close()"""
SLOW_FUNCTION = "import time\ndef compute(x):\n    time.sleep(0.3)\n    return {}"


@pytest.fixture(autouse=True)
def enable_autocache(run_cell, monkeypatch):
    automatic.executed_digests.clear()
    monkeypatch.setenv(MIN_DURATION_VARIABLE, "0")
    assert "Autocache is on" in run_cell("%checkpoints autocache on")


def list_rows(session):
    flushing.wait_until_flushed()
    return [(row.name, len(row.versions)) for row in session.scope.select_rows()]


def test_slow_cell_hits_until_an_input_changes(shell, run_cell):
    shell.user_ns["rate"] = 2
    assert "score: saved score" in run_cell("score = rate * 10\nprint(score)")
    text = run_cell("score = rate * 10\nprint(score)")
    assert text.startswith("score: restored score") and text.endswith("\n20\n")
    shell.user_ns["rate"] = 3
    assert "ran because `rate` changed" in run_cell("score = rate * 10\nprint(score)")
    assert shell.user_ns["score"] == 30


def test_fast_cell_has_no_status_line_and_no_row(session, run_cell, monkeypatch, caplog):
    monkeypatch.setenv(MIN_DURATION_VARIABLE, "1h")
    monkeypatch.setenv("NBCHECKPOINT_CACHE_CALLS", "all")
    caplog.set_level("INFO", "nbcheckpoint")
    caplog.clear()
    assert run_cell(SLOW_FUNCTION.format("x") + "\nprint(compute(1))") == "1\n"
    assert (list_rows(session), caplog.messages) == ([], [])


@pytest.mark.parametrize(
    "disable_cell", ["%checkpoints autocache off", "%env NBCHECKPOINT_DISABLE=1"]
)
def test_no_cell_is_cached_while_autocache_is_off(session, run_cell, monkeypatch, disable_cell):
    monkeypatch.setenv("NBCHECKPOINT_DISABLE", "0")
    run_cell(disable_cell)
    assert (run_cell("x = 1"), list_rows(session)) == ("", [])


def test_cell_with_the_off_option_is_plain(session, run_cell):
    assert run_cell("%%checkpoint --off\nprint(1)") == "1\n"
    assert list_rows(session) == []


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import os\nos.system('true')", "used a subprocess"),
        (LOOPBACK_CELL, "the network"),
        ("import time\nstart = time.time()", "used the clock"),
        ("from time import perf_counter as timer\nstart = timer()", "used the clock"),
        ("def f():\n    import time\n    return time.monotonic()\nx = f()", "used the clock"),
        ("with open('log', 'a') as file: file.write('a')", "appended to a file"),
        ("handle = display(1, display_id=True)\ndel handle", "an updatable display"),
        ("import ipywidgets\ndisplay(ipywidgets.IntSlider())", "a widget"),
        ("import os\nos.umask(os.umask(0o22));", "settings of the process"),
        ("import sys\nsys.argv = sys.argv", "settings of the process"),
        ("import signal\nsignal.signal(10, signal.getsignal(10));", "settings of the process"),
        ("import os\npid = os.getpid()", "the state of the process"),
        ("!true", "a shell command"),
        ("%%time\nx = 1", "a magic"),
        ("names = dir()", "lists all variables"),
    ],
)
def test_cell_with_an_effect_always_runs(session, run_cell, source, reason):
    for _ in range(2):
        text = run_cell(source)
        assert reason in text and "add `%%checkpoint`" in text
    assert list_rows(session) == []


def test_cell_that_writes_to_a_database_always_runs(shell, run_cell):
    connect = "import sqlite3\ndb = sqlite3.connect('data.db')\n"
    create = f"{connect}db.executescript('create table t(x); insert into t values (1)')\ndel db"
    assert "wrote to a database" in run_cell(create)
    run_cell(f"%%checkpoint --off\n{connect}")
    assert "wrote to a database" in run_cell("db.execute('update t set x = 2'), db.commit();")
    os.utime("data.db", (0, 0))
    assert "saved rows" in run_cell("rows = db.execute('select * from t').fetchall()")
    shell.user_ns["db"].close()


def test_result_of_the_magic_is_not_used_after_its_removal(run_cell):
    source = "import os\nstatus = os.system('true')"
    assert "saved" in run_cell(f"%%checkpoint\n{source}")
    assert "used a subprocess" in run_cell(source)


@pytest.mark.parametrize("draw", ["random.random()", "random.Random().random()"])
def test_unseeded_draw_hits_only_at_its_first_execution(shell, run_cell, draw):
    run_cell("%%checkpoint --off\nimport random\nrandom.seed()")
    values = []
    for _ in range(2):
        assert "saved" in run_cell(f"x = {draw}")
        values.append(shell.user_ns.pop("x"))
    automatic.executed_digests.clear()  # as in a new kernel
    assert "restored" in run_cell(f"x = {draw}")
    assert values[0] != values[1] == shell.user_ns["x"]


@pytest.mark.parametrize(
    ("result", "is_reused"), [("x", True), ("os.system('true')", False), ("random.random()", False)]
)
def test_call_is_cached_only_without_effects(run_cell, monkeypatch, result, is_reused):
    monkeypatch.setenv("NBCHECKPOINT_CACHE_CALLS", "all")
    run_cell(
        "%%checkpoint --off\nimport os, random\nrandom.seed()\n" + SLOW_FUNCTION.format(result)
    )
    run_cell("y = compute(1)\n1 / 0")
    assert ("reusing 1 call" in run_cell("y = compute(1)")) is is_reused


@pytest.mark.parametrize(("seed", "is_hit"), [("0", True), ("seed", True), ("no_seed", False)])
def test_seeded_numpy_generator_hits_at_each_execution(run_cell, seed, is_hit):
    run_cell("%%checkpoint --off\nimport numpy.random\nseed, no_seed = 1, None")
    source = f"x = numpy.random.RandomState({seed}).rand()"
    assert "saved x" in run_cell(source)
    assert ("restored x" in run_cell(source)) is is_hit


def test_cell_that_saves_values_always_runs(run_cell):
    assert "used `nbcheckpoint.save`" in run_cell("from nbcheckpoint import save\nsave('v', a=1);")


def test_autosave_traverses_only_the_inputs_that_may_have_changed(shell, run_cell, monkeypatch):
    run_cell("%checkpoints autosave on\nread, changed = [1], [2]")
    traversed_names = []
    build_graph = ChangeDetector._build_graph

    def record_traversal(detector, name, root):
        traversed_names.append(name)
        return build_graph(detector, name, root)

    monkeypatch.setattr(ChangeDetector, "_build_graph", record_traversal)
    run_cell("total = sum(read)")
    assert traversed_names == ["total"]
    shell.run_cell("read.append(5)", silent=True)
    run_cell("changed.append(sum(read))")
    assert nbcheckpoint.load("autosave") == {"read": [1, 5], "changed": [2, 6], "total": 1}


def test_variable_that_cannot_be_saved_prevents_the_save(session, shell, run_cell):
    assert "`items` cannot be saved" in run_cell("items = (i for i in range(3))")
    assert (list(shell.user_ns["items"]), list_rows(session)) == ([0, 1, 2], [])


def test_result_that_restores_more_slowly_is_not_saved(session, run_cell, monkeypatch):
    monkeypatch.setattr(automatic, "_RESTORED_BYTES_PER_SECOND", 1e-3)
    assert "restoring it would take longer" in run_cell("x = [1]")
    assert list_rows(session) == []


def test_untracked_slow_cell_is_saved_by_its_next_run(shell, run_cell, monkeypatch):
    run_cell(
        "%%checkpoint --off\nimport time\n"
        "class Slow:\n    def __neg__(self): return time.sleep(0.02) or 5\nslow = Slow()"
    )
    monkeypatch.setenv(MIN_DURATION_VARIABLE, "0.01")
    assert "its next run will be" in run_cell("x = -slow")
    assert "saved x" in run_cell("x = -slow")
    assert "restored x" in run_cell("x = -slow")


def test_time_in_imports_does_not_make_a_cell_slow(run_cell, monkeypatch, tmp_path):
    (tmp_path / "slow_module.py").write_text("import time\ntime.perf_counter.offset = 7200")
    real_counter = time.perf_counter

    def read_counter():
        return real_counter() + read_counter.offset

    read_counter.offset = 0
    monkeypatch.setattr(time, "perf_counter", read_counter)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv(MIN_DURATION_VARIABLE, "1h")
    assert run_cell("import slow_module\nx = divmod(3, 2)") == ""
    assert sys.modules.pop("slow_module") and read_counter.offset


@pytest.mark.parametrize("cell_id", ["a1", None])
def test_row_follows_its_cell_through_edits(session, shell, cell_id):
    shell.run_cell("x = 1", cell_id=cell_id)
    session.autocache._code_keys_by_name.clear()  # as in a new kernel
    shell.run_cell("x = 2", cell_id=cell_id)
    shell.run_cell("x = 3", cell_id=cell_id and "b2")
    assert list_rows(session) == [("x", 2), ("x", 1)]


@pytest.mark.parametrize(
    ("owner", "attribute"),
    [
        (triage.CellTriage, "forecast_cell"),
        (automatic.AutomaticLookup, "find_hit"),
        (DependencyTracker, "prepare_inputs"),
        (DependencyTracker, "record_statement"),
        (DependencyTracker, "list_untracked_resources"),
        (save, "write_checkpoint"),
    ],
)
def test_internal_failure_does_not_change_the_cell(shell, monkeypatch, owner, attribute):
    def raise_error(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(owner, attribute, raise_error)
    result = shell.run_cell("rows = []\nfor i in range(3): rows.append(i)\nsum(rows)")
    assert (result.success, result.result, shell.user_ns["rows"]) == (True, 3, [0, 1, 2])
    assert not [name for name in shell.user_ns if "nbcheckpoint" in name]


def test_unusable_store_and_settings_do_not_change_a_cell(shell, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NBCHECKPOINT_DIR", str(tmp_path / "file" / "store"))
    monkeypatch.setenv("NBCHECKPOINT_AUTOCACHE", "1")
    monkeypatch.setattr(shell.meta["nbcheckpoint"].autocache, "_ignores_variable", False)
    assert shell.run_cell("divmod(7, 2)").result == (3, 1)
    monkeypatch.setenv(MIN_DURATION_VARIABLE, "soon")
    assert shell.run_cell("divmod(9, 2)").result == (4, 1)


@pytest.mark.parametrize(
    ("source", "error_class"),
    [
        ("x = (", SyntaxError),
        ("return len([])", SyntaxError),
        ("1 / 0", ZeroDivisionError),
        ("import signal\nsignal.raise_signal(signal.SIGINT)", KeyboardInterrupt),
    ],
)
def test_error_is_that_of_a_plain_cell(session, shell, run_cell, source, error_class):
    result = shell.run_cell(source)
    assert isinstance(result.error_before_exec or result.error_in_exec, error_class)
    assert list_rows(session) == []
    assert "saved x" in run_cell("x = 1")


def test_marked_cell_under_another_magic_is_still_checkpointed(session, run_cell):
    run_cell("%%capture\n%%checkpoint inner\nx = 1")
    assert list_rows(session) == [("inner", 1)]


def test_switch_follows_a_renamed_notebook(session, shell, run_cell, tmp_path):
    session._location.set_path(tmp_path / "renamed.ipynb")
    session.handle_rename()
    assert "Autocache is on" in run_cell("%checkpoints autocache")
    session._location.path = tmp_path / "analysis.ipynb"
    assert "Autocache is off" in run_cell("%checkpoints autocache")
