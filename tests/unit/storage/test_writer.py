import errno
import os
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from nbcheckpoint.storage import flushing, writer
from nbcheckpoint.storage.checksums import SECTION_BYTES
from nbcheckpoint.storage.manifest import Manifest
from nbcheckpoint.storage.writer import CheckpointData, Destination

from .factories import NOTEBOOK, get_presence, save_checkpoint


def test_a_long_file_has_a_checksum_for_each_section():
    content = os.urandom(2 * SECTION_BYTES + 1)
    checkpoint = save_checkpoint(data=CheckpointData({"long": [content], "short": [b"x"]}))
    sections = checkpoint.manifest.sections
    assert {name: len(checksums) for name, checksums in sections.items()} == {"long": 3}
    assert checkpoint.read_file("long") == content


def test_a_write_is_journaled_and_removes_what_it_replaces(store):
    old = save_checkpoint()
    destination = Destination(store, old.series, old.code_digest, NOTEBOOK, "cell id")
    new = writer.write_checkpoint(destination, Manifest("fit", "key"), CheckpointData(), [old])
    flushing.wait_until_flushed()
    assert get_presence(old, new) == [False, True]
    assert store.read_journal()[-1][1:] == (NOTEBOOK, old.series, new.id, "cell id")


def test_a_write_must_leave_free_space(store, monkeypatch):
    monkeypatch.setattr(writer, "MIN_FREE_BYTES", 10**18)
    with pytest.raises(OSError) as raised:
        save_checkpoint()
    assert (raised.value.errno, store.list_series()) == (errno.ENOSPC, {})


@pytest.mark.parametrize(
    ("free_size", "size", "reserve"),
    [
        (890 * 10**6, 100, None),
        (890 * 10**6, 80 * 10**6, None),
        (890 * 10**6, 90 * 10**6, "900.0 MB"),
        (9 * 10**6, 100, "10.0 MB"),
        (6 * 10**9, 5 * 10**9, None),
        (6 * 10**9, 5 * 10**9 + 1, "1.0 GB"),
    ],
)
def test_the_reserve_grows_with_the_write(store, monkeypatch, free_size, size, reserve):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_size))
    with pytest.raises(OSError, match=f"less than {reserve} ") if reserve else nullcontext():
        writer.check_free_space(store, size)


def test_a_manifest_that_could_not_be_read_is_not_written(store):
    with pytest.raises(OSError, match="its manifest has more than the limit of 8,000,000 values"):
        save_checkpoint(skipped=["," * 8_000_000])
    assert (store.list_series(), store.read_journal()) == ({}, [])
