import os
from pathlib import Path

import pytest

from nbcheckpoint.tracking.files.events import FileEvent, FileOperation
from nbcheckpoint.tracking.files.tracker import PathFilter
from nbcheckpoint.tracking.hooks import CallOrigin
from nbcheckpoint.tracking.inputs import format_inputs, format_keys


def collect_digests(file_tracker, is_partial=False):
    return format_inputs(file_tracker.collect_inputs(set(), is_partial=is_partial).inputs)


def test_file_that_is_written_first_is_not_read_input(file_tracker):
    file_tracker.record(FileEvent("a", FileOperation.WRITE, line=3))
    Path("a").touch()
    file_tracker.record(FileEvent("a", FileOperation.READ))
    assert list(collect_digests(file_tracker)) == ["wrote:a"]
    assert file_tracker.writing_lines == {3}


def test_unreported_write_to_an_input_is_detected(file_tracker):
    Path("a").write_text("old")
    file_tracker.record(FileEvent("a", FileOperation.READ))
    Path("a").write_text("new")
    assert list(collect_digests(file_tracker)) == ["file:a", "wrote:a"]


@pytest.mark.parametrize(
    ("origin", "expected"),
    [(CallOrigin.USER, ["present:a", "wrote:a"]), (CallOrigin.LIBRARY, ["wrote:a"])],
)
def test_presence_before_a_write_counts_only_for_the_user(file_tracker, origin, expected):
    file_tracker.record(FileEvent("a", FileOperation.STAT, origin))
    Path("a").touch()
    assert list(collect_digests(file_tracker)) == expected


def test_appended_file_has_no_digest_while_the_run_continues(file_tracker):
    file_tracker.record(FileEvent("log", FileOperation.APPEND))
    Path("log").touch()
    assert collect_digests(file_tracker, is_partial=True) == {"wrote:log": ""}
    assert collect_digests(file_tracker)["wrote:log"]


def test_temporary_directory_has_no_inputs(file_tracker, tmp_path):
    file_tracker.record(FileEvent(str(tmp_path / "scratch"), FileOperation.CREATE_TEMPORARY))
    file_tracker.record(FileEvent("scratch", FileOperation.LIST))
    file_tracker.record(FileEvent("scratch/a", FileOperation.READ))
    assert collect_digests(file_tracker) == {}


def test_file_that_a_string_names_is_reported_as_named(file_tracker):
    Path("a.csv").touch()
    result = file_tracker.collect_inputs({"a.csv", "absent.csv"}, is_partial=False)
    assert format_keys(result.inputs) == format_keys(result.named_files) == ["file:a.csv"]
    assert file_tracker.inputs == {}


@pytest.mark.parametrize(
    ("path", "origin", "expected"),
    [
        ("./a", CallOrigin.USER, "a"),
        ("link/../a", CallOrigin.USER, "link/../a"),
        ("/etc/hosts", CallOrigin.USER, "/etc/hosts"),
        ("/etc/hosts", CallOrigin.LIBRARY, None),
        ("/proc/meminfo", CallOrigin.USER, None),
        ("/dev/shm/a", CallOrigin.LIBRARY, "/dev/shm/a"),
        ("a", CallOrigin.INFRASTRUCTURE, None),
    ],
)
def test_tracked_path(digests, path, origin, expected):
    assert PathFilter(digests).get_tracked_path(path, origin) == expected


def test_paths_stay_relative_to_the_initial_directory(digests):
    os.mkdir("data")
    paths = PathFilter(digests)
    paths.record_directory_change("absent")
    paths.record_directory_change("data")
    assert paths.normalize_path("a") == os.path.join("data", "a")
