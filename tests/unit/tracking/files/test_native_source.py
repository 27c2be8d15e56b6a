import ctypes
import math
import os
import sys
from pathlib import Path

import pytest

from nbcheckpoint.tracking.files import native_source, watcher
from nbcheckpoint.tracking.files.native_source import NativeFileSource, RunTraits
from nbcheckpoint.tracking.inputs import format_keys

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs inotify")


def open_natively(path, flags=os.O_RDONLY):
    libc = ctypes.CDLL(None)
    assert libc.close(libc.open(os.fsencode(path), flags, 0o600)) == 0


def create_files(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("1")


@pytest.fixture
def source(file_tracker, digests):
    source = NativeFileSource(file_tracker, digests)
    yield source
    source.stop()


@pytest.fixture
def list_labels(source, file_tracker):
    def list_labels(modules=("polars",), strings=()):
        source.stop()
        source.report_accesses(lambda: RunTraits(set(), False, set(modules), set(strings)))
        return sorted(format_keys(file_tracker.collect_inputs(set(), is_partial=False).inputs))

    return list_labels


def test_reads_writes_and_listings_are_reported(source, list_labels):
    create_files("data/read", "data/unused")
    source.start(())
    open_natively("data/read")
    open_natively("data")
    os.mkdir("new")
    open_natively("new/written", os.O_WRONLY | os.O_CREAT)
    assert list_labels() == ["file:data/read", "listing:data", "wrote:new", "wrote:new/written"]


def test_only_opens_that_python_does_not_explain_count(source, list_labels):
    create_files("python.txt", "both.txt")
    source.start(())
    Path("python.txt").read_text(), Path("both.txt").read_text(), os.listdir()
    open_natively("both.txt")
    assert list_labels() == ["file:both.txt"]


def test_files_of_tools_are_not_reported(source, list_labels):
    paths = (".git/index", "env/pyvenv.cfg", "env/lib/x", "a.ipynb", "store/x", "helpers.py")
    create_files(*paths)
    source.start(())
    for path in paths:
        open_natively(path)
    assert list_labels() == []


def test_run_without_native_code_gets_only_the_files_that_it_names(source, list_labels):
    create_files("frame_07.raw", "other.bin")
    source.start(())
    open_natively("frame_07.raw"), open_natively("other.bin")
    assert list_labels(["json"], ["frame_"]) == ["file:frame_07.raw"]


def test_directories_that_changed_between_runs_are_watched(source, list_labels):
    create_files("old/sub/a")
    source.start(())
    source.stop()
    os.rename("old", "moved")
    create_files("new/sub/b")
    source.start(())
    open_natively("moved/sub/a"), open_natively("new/sub/b")
    assert list_labels() == ["file:moved/sub/a", "file:new/sub/b"]


def test_project_that_replaced_a_moved_one_is_watched(tmp_path):
    create_files("parent/project/old")
    root, directory_watcher = f"{tmp_path}/parent/project", watcher.get_watcher()
    directory_watcher.stop_recording(directory_watcher.start_recording(root, lambda _: False))
    os.rename("parent", "moved")
    create_files("parent/project/new")
    recording = directory_watcher.start_recording(root, lambda _: False)
    open_natively("parent/project/new")
    directory_watcher.stop_recording(recording)
    assert list(recording.activities) == [f"{root}/new"]


def test_named_directory_is_watched_beyond_the_limit(source, list_labels, monkeypatch):
    monkeypatch.setattr(watcher, "MAX_WATCHES_PER_TREE", 2)
    create_files("a/b/c/named", "a/d/e/unnamed")
    source.start(())
    source.watch_named_directories(["a/b/c/*"])
    open_natively("a/b/c/named"), open_natively("a/d/e/unnamed")
    assert list_labels() == ["file:a/b/c/named"]


def test_overflow_makes_the_inputs_incomplete(source, list_labels, monkeypatch):
    monkeypatch.setattr(native_source, "_READ_INTERVAL_SECONDS", 1000)
    create_files("a")
    source.start(())
    libc = ctypes.CDLL(None)
    for _ in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) // 2 + 1):
        libc.close(libc.open(b"a", os.O_RDONLY))
    list_labels()
    assert source.is_incomplete


@pytest.fixture
def busy_neighbour(source, monkeypatch):
    """Simulate another program that does I/O in the directory, and return its open paths."""
    open_paths = set()
    source._process_scan = native_source._ProcessScan({1: b"before"}, time=-math.inf)
    monkeypatch.setattr(native_source, "read_io_counters", lambda _: {1: b"after"})
    monkeypatch.setattr(native_source, "list_open_paths", lambda _: open_paths)
    return open_paths


def write_natively(path):
    open_natively(path, os.O_WRONLY | os.O_CREAT)


def test_unnamed_accesses_count_although_a_neighbour_is_busy(source, list_labels, busy_neighbour):
    create_files("read")
    source.start(())
    open_natively("read"), write_natively("written")
    assert list_labels() == ["file:read", "wrote:written"]


def test_writes_that_a_neighbour_explains_do_not_count(source, list_labels, busy_neighbour):
    source.start(())
    source.stop()
    write_natively("epoch1")
    source.start(())
    for path in ("epoch2", "held", "later", "own"):
        write_natively(path)
    source.stop()
    write_natively("later")
    busy_neighbour.add(os.path.realpath("held"))
    assert list_labels() == ["wrote:own"]


def test_attribution_at_a_snapshot_is_revised(source, list_labels, busy_neighbour, file_tracker):
    source.start(())
    write_natively("held")
    source.report_accesses(lambda: RunTraits(set(), False, {"polars"}, {"held"}), is_partial=True)
    inputs = file_tracker.collect_inputs(set(), is_partial=True).inputs
    assert list(format_keys(inputs)) == ["wrote:held"]
    busy_neighbour.add(os.path.realpath("held"))
    assert list_labels() == []


@pytest.mark.parametrize("length", [1, 15, 16, 17, 32, 255])
def test_names_of_any_length_are_parsed(source, list_labels, length):
    create_files("n" * length, "z")
    source.start(())
    open_natively("n" * length), open_natively("z")
    assert list_labels() == ["file:" + "n" * length, "file:z"]


def test_run_without_a_watcher_reports_nothing(source, list_labels, monkeypatch):
    monkeypatch.setattr(native_source, "get_watcher", lambda: None)
    create_files("data/a")
    source.start(())
    open_natively("data/a")
    assert not source.watch_directory("data")
    assert list_labels() == []
