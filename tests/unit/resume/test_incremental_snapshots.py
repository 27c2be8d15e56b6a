"""The bytes that a growing result costs, and resuming from a snapshot in a change log."""

import os
import statistics

import pytest

from nbcheckpoint.remote.backends.registry import resolve_remote_url
from nbcheckpoint.remote.connection import Connection, RemoteSession
from nbcheckpoint.remote.download import download_checkpoint, list_series, refresh_metadata
from nbcheckpoint.remote.metadata_cache import RemoteMetadataCache
from nbcheckpoint.remote.upload import upload_series
from nbcheckpoint.storage import filesystem, flushing, writer
from nbcheckpoint.storage.store import Store
from tests.unit.resume.harness import run_cell

SETUP = """
import base64, dataclasses, hashlib
import numpy as np
def make_text(seed, size=3000):
    return base64.b85encode(hashlib.shake_128(str(seed).encode()).digest(size * 4 // 5)).decode()
@dataclasses.dataclass
class Record:
    text: str
earlier = []
"""
GROWING_RESULTS = {
    "list": ("[]", "out.append(make_text(i))"),
    "dict with output": ("{}", "out[i] = make_text(i); print(i)"),
    "set": ("set()", "out.add(make_text(i))"),
    "string": ("''", "out += make_text(i)"),
    "nested records": (
        "{'a': [], 'b': []}",
        "out['a'].append({'x': make_text(i)}); out['b'].append({'y': Record(make_text(-1 - i))})",
    ),
    "small arrays": ("[]", "out.append(np.random.default_rng(i).random(400))"),
    "large arrays": ("[]", "i % 8 or out.append(np.random.default_rng(i).random(33_000))"),
    "input": ("None", "earlier.append(make_text(i))"),
}


@pytest.fixture(autouse=True)
def skip_fsync(monkeypatch):
    monkeypatch.setattr(filesystem, "fsync_paths", lambda *_: None)


@pytest.fixture
def written_directory(tmp_path_factory, monkeypatch):
    """A directory with a link to each file that a checkpoint has had, named by its inode."""
    directory = tmp_path_factory.mktemp("written")
    schedule_flush = writer.schedule_flush

    def link_files(store, paths, *arguments, **options):
        for path in filter(os.path.isfile, paths[-1].parent.rglob("*")):
            link = directory / str(path.stat().st_ino)
            if not link.exists():
                link.hardlink_to(path)
        schedule_flush(store, paths, *arguments, **options)

    monkeypatch.setattr(writer, "schedule_flush", link_files)
    return directory


@pytest.mark.parametrize(("initial", "statement"), GROWING_RESULTS.values(), ids=GROWING_RESULTS)
def test_growing_result_is_written_at_most_three_times(
    notebook, written_directory, initial, statement
):
    notebook.execute(SETUP)
    outcome = run_cell(notebook, f"out = {initial}\nfor i in range(40): {statement}", every_items=1)
    result_size = outcome.execution.latest_checkpoint.manifest.data_size
    written_size = sum(path.stat().st_size for path in written_directory.iterdir())
    assert 100_000 < result_size <= written_size <= 3 * result_size


def test_growing_local_variable_is_written_at_most_three_times(
    notebook, written_directory, tmp_path
):
    source = "def collect():\n    out = []\n    for i in range(40): out.append(make_text(i))\n    return out\n"
    path = tmp_path / "collect.py"
    path.write_text(source)
    notebook.execute(SETUP)
    notebook.execute(compile(source, str(path), "exec"))
    outcome = run_cell(notebook, "texts = collect()", every_items=1)
    result_size = outcome.execution.latest_checkpoint.manifest.data_size
    written_size = sum(path.stat().st_size for path in written_directory.iterdir())
    assert 1.5 * result_size < written_size <= 3 * result_size


def test_growth_of_one_list_does_not_rewrite_the_keys_of_the_next(notebook, monkeypatch):
    notebook.execute(SETUP)
    source = """
        first, second = [], list({'key': make_text(n, 10), 'kind': Record} for n in range(2000))
        for i in range(30): first.append(make_text(i, 10))
    """
    added_sizes = []
    monkeypatch.setattr(flushing, "record_added_size", lambda _, size: added_sizes.append(size))
    run_cell(notebook, source, every_items=1, pause_after=22)
    assert statistics.median(added_sizes[-3:]) < 800


LOOP = """
    out = []
    for i in range(24):
        out.append({'text': make_text(i), 'record': Record('constant')})
        out[i // 2]['seen'] = i
"""


def test_resume_finds_earlier_items_that_were_changed_in_place(notebook):
    notebook.execute(SETUP)
    snapshot = run_cell(notebook, LOOP, every_items=1, pause_after=20).execution.latest_checkpoint
    assert snapshot.is_incremental
    notebook.restart()
    notebook.execute(SETUP)
    assert run_cell(notebook, LOOP).execution.resumed_position == "item 21 of 24"
    resumed = notebook.variables["out"]
    notebook.execute(f"if True:{LOOP}")
    assert resumed == notebook.variables["out"]


def test_remote_receives_a_plain_snapshot(notebook, tmp_path):
    notebook.execute(SETUP)
    snapshot = run_cell(notebook, LOOP, every_items=1, pause_after=8).execution.latest_checkpoint
    assert snapshot.is_incremental
    connection = Connection(resolve_remote_url(str(tmp_path / "remote")))
    source, target = (
        RemoteSession(RemoteMetadataCache(store, "remote"), connection)
        for store in (notebook.store, Store(tmp_path / "other"))
    )
    try:
        assert upload_series(source, snapshot.series).byte_count == snapshot.manifest.data_size
        assert upload_series(source, snapshot.series, force=True).byte_count == 0
        for path in tmp_path.glob("remote/data/*/*"):
            path.unlink()
        assert upload_series(source, snapshot.series, force=True).byte_count > 0
        refresh_metadata(target, list_series(target, [snapshot.series]))
        (copy,) = target.cache.view.list_versions(snapshot.series)
        download_checkpoint(target, copy)
    finally:
        connection._pool.stop_workers()
    assert not copy.is_incremental
    assert copy.authenticate() == snapshot.manifest
    assert copy.read_file("values.joblib") == snapshot.read_file("values.joblib")
