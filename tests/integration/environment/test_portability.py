"""Behavior specific to Windows and macOS that can be simulated on Linux."""

import multiprocessing
import sqlite3
import time

import pytest
from script_runner import ScriptRunner

import nbcheckpoint
from nbcheckpoint.storage.store import Store
from nbcheckpoint.tracking.files.audit_source import AuditFileSource
from nbcheckpoint.tracking.files.digests import FileDigests
from nbcheckpoint.tracking.files.tracker import FileTracker
from nbcheckpoint.tracking.inputs import format_inputs
from nbcheckpoint.tracking.worker_log import WorkerEventLog

READER = "def read(stem):\n    return open(stem + '.txt').read()"
POOLS = {
    "a": "multiprocessing.Pool(1)",
    "b": "concurrent.futures.ProcessPoolExecutor(1)",
}
if "forkserver" in multiprocessing.get_all_start_methods():
    POOLS["c"] = "multiprocessing.get_context('forkserver').Pool(1)"


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "data"))
    return tmp_path


def test_files_that_spawned_workers_read_are_inputs(nb):
    (nb.directory / "helpers.py").write_text(READER)
    nb.run("import concurrent.futures, helpers, multiprocessing")
    nb.run("multiprocessing.set_start_method('spawn')")
    for stem, pool in POOLS.items():
        cell = (
            f"%%checkpoint {stem}\nwork()\nwith {pool} as p: [y] = p.map(helpers.read, ['{stem}'])"
        )
        (nb.directory / f"{stem}.txt").write_text("old")
        assert (nb.run(cell).work, nb.run(cell).work) == (["ran"], [])
        (nb.directory / f"{stem}.txt").write_text("new")
        assert f"{stem}.txt changed" in nb.run(cell).text
        assert nb.evaluate("y") == "new"


def test_saves_with_the_same_timestamp_keep_their_order(directory, monkeypatch):
    monkeypatch.setattr(time, "time", lambda tick=time.time(): tick)  # noqa: B008
    for count in range(6):
        nbcheckpoint.save("count", **{f"value_{count}": count})
        assert nbcheckpoint.load("count") == {f"value_{count}": count}


def test_native_windows_copy_records_its_source_and_destination(directory):
    (directory / "a").write_text("text")
    tracker = FileTracker(
        FileDigests(Store.for_directory(directory), print), lambda _: False, WorkerEventLog()
    )
    AuditFileSource(tracker).create_audit_listeners()["_winapi.CopyFile2"](("a", "b", 0), None)
    (directory / "b").write_text("text")
    inputs = tracker.collect_inputs(set(), is_partial=False).inputs
    assert set(format_inputs(inputs)) == {"file:a", "wrote:b"}


def test_sqlite_uri_is_tracked_as_a_path(directory):
    sqlite3.connect(path := directory / "a b.db").close()
    tracker = FileTracker(
        FileDigests(Store.for_directory(directory), print), lambda _: False, WorkerEventLog()
    )
    AuditFileSource(tracker).create_audit_listeners()["sqlite3.connect"](
        (f"{path.as_uri()}?mode=ro",), None
    )
    assert f"file:{path}" in format_inputs(tracker.inputs)


def test_name_outside_the_terminal_encoding_is_escaped(tmp_path):
    script = ScriptRunner(tmp_path, tmp_path)
    script("nbcheckpoint.save('数据', x=1)")
    script.env["PYTHONIOENCODING"] = "cp1252"
    assert r"\u6570\u636e" in script.run_cli("list").stdout
