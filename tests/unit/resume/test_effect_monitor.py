"""Snapshots after requests, commits and subprocesses, and the rollback of memory maps."""

import os
import socket
import time

import numpy as np
import pytest

from nbcheckpoint.resume import memory_maps, schedule
from tests.unit.resume.harness import adopt_latest, run_cell

# The failure is not an input, so the second run has the same key.
FAIL_ONCE = """
import os, sqlite3, subprocess, sys
def fail_once(is_due):
    if is_due and sys.__dict__['pending_failures']:
        sys.__dict__['pending_failures'].clear()
        raise ConnectionError('429')
"""


@pytest.fixture(autouse=True)
def fail_first_run(monkeypatch):
    monkeypatch.setattr("sys.pending_failures", [1], raising=False)
    monkeypatch.setattr(schedule, "_MIN_UNSAVED_SECONDS", 3600)  # No snapshot is due by time.
    monkeypatch.setattr(schedule, "_FREE_SNAPSHOT_SECONDS", 3600)


def run_twice(notebook, setup, source, between_runs=lambda: None, **options):
    """Run `source` until it fails, and again after a restart; return the second outcome."""
    notebook.execute(FAIL_ONCE + setup)
    assert isinstance(run_cell(notebook, source, **options).error, ConnectionError)
    between_runs()
    notebook.restart()
    notebook.execute(FAIL_ONCE + setup)
    outcome = run_cell(notebook, source, **options)
    assert outcome.error is None
    return outcome


SQLITE_SETUP = "con = sqlite3.connect('d.db'); con.execute('create table if not exists t(a)')\n"
WRITES = {
    "sqlite3": ("", "con.execute('insert into t values (?)', (i,)); con.commit()"),
    "sqlite3 in a function": (
        "def insert(i):\n"
        "    with sqlite3.connect('d.db') as own: own.execute('insert into t values (?)', (i,))\n"
        "    own.close()",
        "insert(i)",
    ),
    "SQLAlchemy": (
        "import sqlalchemy; engine = sqlalchemy.create_engine('sqlite:///d.db')\n"
        "def insert(i):\n"
        "    with engine.begin() as own: own.exec_driver_sql(f'insert into t values ({i})')",
        "insert(i)",
    ),
}


@pytest.mark.parametrize(("setup", "statement"), WRITES.values(), ids=WRITES)
def test_commit_is_not_repeated(notebook, setup, statement):
    source = f"for i in range(4):\n    {statement}\n    fail_once(i == 2)"
    outcome = run_twice(notebook, SQLITE_SETUP + setup, source)
    rows = notebook.variables["con"].execute("select a from t").fetchall()
    assert (rows, outcome.warnings.get("effects")) == ([(0,), (1,), (2,), (3,)], None)


def test_duckdb_insert_is_not_repeated(notebook):
    setup = "import duckdb; con = duckdb.connect('d.db'); con.sql('create table if not exists t(a int)')"
    source = "for i in range(4):\n    con.execute('insert into t values (?)', [i])\n    fail_once(i == 2)"
    run_twice(notebook, setup, source)
    assert notebook.variables["con"].sql("select a from t").fetchall() == [(0,), (1,), (2,), (3,)]


def test_commit_of_an_unknown_driver_is_not_repeated(notebook, tmp_path):
    setup = (
        "class Connection:\n    def commit(self): os.write(descriptor, b'x')\ncon = Connection()\n"
    )
    with open(tmp_path / "commits", "wb") as file:
        source = "for i in range(4):\n    con.commit()\n    fail_once(i == 2)"
        run_twice(notebook, f"{setup}descriptor = {file.fileno()}", source)
    assert (tmp_path / "commits").read_bytes() == b"xxxx"


def test_subprocess_is_not_repeated(notebook, capfd):
    source = "for i in range(4):\n    os.system(f'echo {i}')\n    fail_once(i == 2)"
    run_twice(notebook, "", source)
    assert capfd.readouterr().out.split() == ["0", "1", "2", "3"]


def test_resume_names_the_writes_that_it_may_repeat(notebook):
    statement = "con.execute('insert into t values (1)'), con.commit(), os.system('exit 0')"
    # File times are coarser than the clock.
    source = f"for i in range(3):\n    time.sleep(0.03), {statement}, fail_once(i == 2)"
    outcome = run_twice(notebook, f"{SQLITE_SETUP}import time", source)
    expected = "a subprocess and a write to d.db after the snapshot may happen twice"
    assert outcome.warnings["effects"] == expected


REQUEST = "sender.sendto(b'%d' % i, address)"
REQUEST_LOOPS = {
    "loop": f"for i in range(12):\n    fail_once(i == 10) or {REQUEST}",
    "comprehension": f"out = [fail_once(i == 10) or {REQUEST} for i in range(12)]",
    "two requests in an item": (
        f"for n in range(6):\n    i = 2 * n\n    {REQUEST}\n    i += 1\n"
        f"    fail_once(i == 9) or {REQUEST}"
    ),
}


@pytest.mark.parametrize("source", REQUEST_LOOPS.values(), ids=REQUEST_LOOPS)
def test_answered_request_is_not_repeated(notebook, monkeypatch, source):
    monkeypatch.setattr(schedule, "_FREE_SNAPSHOT_SECONDS", 0)
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        server.settimeout(30)
        setup = f"import socket; sender = socket.socket(type=socket.SOCK_DGRAM); address = {server.getsockname()}"
        run_twice(notebook, setup, source)
        assert [int(server.recv(9)) for _ in range(12)] == list(range(12))


def test_item_that_reports_a_cost_is_not_repeated(notebook, capsys):
    source = "for i in range(4):\n    fail_once(i == 3) or print(i) or nbcheckpoint.spend(0.001)"
    run_twice(notebook, "import nbcheckpoint", source)
    assert capsys.readouterr().out.split() == ["0", "1", "2", "3"]


MAP_LOOPS = {
    "variable": "m = np.memmap('m.dat', 'u1', 'w+', shape=2)\nfor i in range(4):\n    m += 1",
    "view in a dict": (
        "maps = {'a': np.memmap('m.dat', 'u1', 'w+', shape=2)[:]}\n"
        "for i in range(4):\n    maps['a'] += 1"
    ),
    "mapped for each item": (
        "np.zeros(2, 'u1').tofile('m.dat')\n"
        "for i in range(4):\n    np.memmap('m.dat', 'u1', 'r+')[:] += 1"
    ),
}


@pytest.mark.parametrize("loop", MAP_LOOPS.values(), ids=MAP_LOOPS)
def test_memory_map_is_rolled_back(notebook, tmp_path, loop):
    outcome = run_twice(
        notebook, "import numpy as np", f"{loop}\n    fail_once(i == 2)", every_items=1
    )
    assert outcome.execution.resumed_position == "item 3 of 4"
    assert np.fromfile(tmp_path / "m.dat", "u1").tolist() == [4, 4]
    assert not any(map(outcome.warnings.get, ("effects", "files")))
    backups = notebook.store.get_user_path("tails").iterdir()
    assert [path.read_bytes() for path in backups] == [b"\3\3"]


@pytest.mark.parametrize("scenario", ["same kernel", "created again", "adopted"])
def test_memory_map_from_an_earlier_cell_is_rolled_back(notebook, tmp_path, scenario):
    setup = FAIL_ONCE + "import numpy as np; m = np.memmap('m.dat', 'u1', '{}', shape=2)"
    source = "for i in range(4):\n    m[:] += 1\n    fail_once(i == 2)"
    notebook.execute(setup.format("w+"))
    failed = run_cell(notebook, source, every_items=1)
    if scenario != "same kernel":
        notebook.restart()
        notebook.execute(setup.format("r+" if scenario == "adopted" else "w+"))
    if scenario == "adopted":
        adopt_latest(notebook, failed)
    outcome = run_cell(notebook, source)
    assert (outcome.error, outcome.execution.resumed_position) == (None, "item 3 of 4")
    assert np.fromfile(tmp_path / "m.dat", "u1").tolist() == [4, 4]
    assert not outcome.warnings.get("effects")


def test_memory_map_that_is_too_large_to_copy_is_named(notebook, monkeypatch):
    monkeypatch.setattr(memory_maps, "MAX_COPIED_MAP_BYTES", 1)
    source = f"{MAP_LOOPS['variable']}\n    fail_once(i == 2)"
    outcome = run_twice(notebook, "import numpy as np", source, every_items=1)
    assert outcome.warnings["effects"].startswith("a write to m.dat")


def test_mapped_file_that_was_modified_after_the_run_is_kept(notebook, tmp_path):
    def modify_file():
        (tmp_path / "m.dat").write_bytes(b"\x10\x10")
        os.utime(tmp_path / "m.dat", (time.time() + 60,) * 2)

    source = f"{MAP_LOOPS['mapped for each item']}\n    fail_once(i == 2)"
    outcome = run_twice(notebook, "import numpy as np", source, modify_file, every_items=1)
    assert outcome.warnings["effects"].startswith("a write to m.dat")
    assert (tmp_path / "m.dat").read_bytes() == b"\x12\x12"
