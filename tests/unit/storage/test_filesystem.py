import errno
import os
import time
from unittest.mock import Mock

import pytest

from nbcheckpoint.storage import filesystem


def test_safe_names_differ_where_a_file_system_would_fold_them():
    arguments = [("Fit",), ("fit",), ("fít",), ("fit", "qualifier"), ("CON",), ("../",), ("模型",)]
    names = {filesystem.make_safe_name(*argument) for argument in arguments}
    assert len(names) == len(arguments)
    assert all(map(filesystem.SAFE_NAME_PATTERN.fullmatch, names))


def test_safe_name_is_the_one_that_existing_stores_use():
    assert filesystem.make_safe_name("example") == "example-50d858e0985e"


def test_unique_time_increases_within_one_clock_tick(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1_800_000_000.0)
    timestamps = [filesystem.format_timestamp(filesystem.get_unique_time()) for _ in range(5)]
    assert timestamps == sorted(set(timestamps))


def test_timestamp_round_trip():
    assert filesystem.parse_timestamp(filesystem.format_timestamp(1e9 + 0.5) + "-x") == 1e9 + 0.5
    assert filesystem.parse_timestamp("notes.txt") == 0


@pytest.mark.parametrize("expected_size", [0, 3, 5, 9])
def test_read_small_file_returns_the_whole_file(tmp_path, expected_size):
    (tmp_path / "file").write_bytes(b"12345")
    assert filesystem.read_small_file(str(tmp_path / "file"), expected_size) == b"12345"


def test_failed_atomic_write_keeps_the_old_content(tmp_path, monkeypatch):
    path = tmp_path / "file"
    filesystem.write_atomic(path, b"old")
    monkeypatch.setattr(os, "fsync", Mock(side_effect=OSError(errno.EIO, "fsync failed")))
    with pytest.raises(OSError, match="fsync failed"):
        filesystem.write_atomic(path, b"new", durable=True)
    assert (path.read_bytes(), filesystem.list_directory(tmp_path)) == (b"old", ["file"])
