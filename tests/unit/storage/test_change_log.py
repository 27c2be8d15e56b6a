import errno
import os
import random

import numpy as np
import pytest

from nbcheckpoint.errors import DamagedError
from nbcheckpoint.storage import drafts, flushing
from nbcheckpoint.storage.change_log import LOG_FILENAME, ChangeLog
from nbcheckpoint.storage.manifest import CheckpointKind, Manifest
from nbcheckpoint.storage.retention import DiskUsage
from nbcheckpoint.storage.store import make_series_name
from nbcheckpoint.storage.writer import CheckpointData, Destination, write_checkpoint
from tests.unit.storage.factories import NOTEBOOK, measure_store, reload_checkpoint

CONTENT = random.Random(0).randbytes(50_000)


@pytest.fixture
def write_snapshot(store):
    """A function that writes the next snapshot of one run, with some content and arrays."""
    change_log = ChangeLog()
    destination = Destination(store, make_series_name("fit"), "0" * 16, NOTEBOOK)

    def write_content(content, *arrays):
        snapshot = write_checkpoint(
            destination,
            Manifest("fit", "key", CheckpointKind.SNAPSHOT, run_id="ab"),
            CheckpointData({"values.joblib": [content]}, list(arrays)),
            change_log=change_log if change_log.should_use(len(content)) else None,
        )
        flushing.wait_until_limits_enforced()
        return snapshot

    return write_content


@pytest.mark.parametrize("repeat_count", [1, 50], ids=["one section", "several sections"])
def test_each_snapshot_keeps_its_content_without_the_others(store, write_snapshot, repeat_count):
    contents = [CONTENT * repeat_count + b"x" * count for count in range(3)]
    snapshots = [write_snapshot(content) for content in contents]
    assert measure_store(store) == DiskUsage(snapshots).total_size < 1.1 * len(CONTENT)
    for snapshot, content in zip(snapshots, contents, strict=True):
        snapshot.verify()
        assert snapshot.read_file("values.joblib") == content
        store.remove_checkpoint(snapshot)


def test_arrays_are_linked_beside_the_log(store, write_snapshot):
    array = np.random.default_rng(0).random(40_000)
    write_snapshot(CONTENT, array)
    snapshot = write_snapshot(CONTENT, array, array + 1)
    snapshot.verify()
    assert all(path.exists() for path in snapshot.file_paths)
    np.testing.assert_array_equal(snapshot.read_arrays([0, 1], None), [array, array + 1])
    assert measure_store(store) < 1.1 * (len(CONTENT) + 2 * array.nbytes)


@pytest.mark.parametrize("filename", ["manifest.json", "manifest.base", LOG_FILENAME])
def test_corruption_is_detected_or_harmless(write_snapshot, filename):
    write_snapshot(CONTENT)
    snapshot = write_snapshot(CONTENT + b"appended")
    path = snapshot.path / filename
    original = path.read_bytes()
    offsets = {*range(0, min(len(original), 300), 3), *range(len(original) - 80, len(original))}
    detected_count = 0
    for offset in offsets:
        flipped = original[:offset] + bytes([original[offset] ^ 1]) + original[offset + 1 :]
        for data in (flipped, original[:offset]):
            path.write_bytes(data)
            os.utime(snapshot.path / "manifest.json", ns=(0, 2 * offset + (data is flipped)))
            reloaded = reload_checkpoint(snapshot)
            if isinstance(reloaded.load_error, Exception):
                detected_count += 1
                continue
            try:
                assert reloaded.read_file("values.joblib") == CONTENT + b"appended"
            except DamagedError:
                detected_count += 1
    assert detected_count > len(offsets)


def test_snapshot_after_a_failed_write_is_intact(write_snapshot, monkeypatch):
    def fail_rename(*_):
        raise OSError(errno.EIO, "no rename")

    first = write_snapshot(CONTENT)
    with monkeypatch.context() as patch:
        patch.setattr(drafts, "replace_file", fail_rename)
        with pytest.raises(OSError, match="no rename"):
            write_snapshot(b"lost" + CONTENT)
    assert write_snapshot(CONTENT + b"kept").read_file("values.joblib") == CONTENT + b"kept"
    assert first.read_file("values.joblib") == CONTENT


def test_file_system_without_links_gets_plain_snapshots(write_snapshot, monkeypatch):
    def fail_link(*_):
        raise OSError(errno.EPERM, "no links")

    monkeypatch.setattr(os, "link", fail_link)
    for count in range(4):
        snapshot = write_snapshot(CONTENT + b"x" * count)
        assert snapshot.read_file("values.joblib") == CONTENT + b"x" * count
    assert not snapshot.is_incremental


def test_log_is_replaced_when_most_of_it_is_obsolete(write_snapshot):
    rng = random.Random(0)
    for _ in range(20):
        snapshot = write_snapshot(CONTENT + rng.randbytes(20_000))
        assert (snapshot.path / LOG_FILENAME).stat().st_size < 240_000


def test_values_that_change_completely_get_plain_snapshots(write_snapshot):
    rng = random.Random(0)
    kinds = [write_snapshot(rng.randbytes(50_000)).is_incremental for _ in range(8)]
    assert kinds == [True] * 3 + [False] * 4 + [True]
