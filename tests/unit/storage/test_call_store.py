import os

import pytest

from nbcheckpoint.errors import DamagedError
from nbcheckpoint.storage import flushing
from nbcheckpoint.storage.call_index import CallIndex
from nbcheckpoint.storage.call_store import CallStore
from nbcheckpoint.storage.manifest import Manifest
from nbcheckpoint.storage.store import make_series_name
from nbcheckpoint.storage.writer import CheckpointData, Destination

from .factories import NOTEBOOK

KEY = b"k" * 16


@pytest.fixture
def call_store(store):
    return CallStore(Destination(store, make_series_name("f"), "0" * 16, NOTEBOOK))


def add_call(call_store, **files):
    manifest = Manifest("f", "key", inputs={"variable:x": "digest"}, seconds=1.0)
    data = CheckpointData({name: [content] for name, content in files.items()})
    return call_store.add_call(KEY, manifest, data)


def read_calls(version):
    """Return the calls of `version` as another process would read them."""
    index = CallIndex(version.directory)
    return [
        index.open_call(version, record, index.read_payload(record, version.signers))
        for record in index.iter_records()
    ]


@pytest.mark.parametrize("size", [10, 300_000], ids=["packed", "nested"])
def test_packed_and_nested_calls_are_read_alike(call_store, size):
    content = os.urandom(size)
    version = add_call(call_store, values=content, outputs=b"[1]")
    (result,) = read_calls(version)
    result.verify()
    assert result.authenticate().variables_read == ["x"]
    assert (result.read_file("values"), result.read_json("outputs", None)) == (content, [1])
    assert (result.series, result.format_version) == (version.series, 4)
    assert result.read_arrays([], None) == []
    with pytest.raises(DamagedError):
        result.read_arrays([0], None)


def test_a_replaced_nested_result_is_removed(call_store):
    (old,) = read_calls(add_call(call_store, values=bytes(300_000)))
    (new,) = read_calls(add_call(call_store, values=bytes(300_001)))
    flushing.wait_until_flushed()
    assert (old.path.exists(), new.path.exists()) == (False, True)


def test_a_tombstone_withdraws_only_earlier_calls(call_store):
    version = add_call(call_store, values=b"old")
    call_store.write_tombstones([KEY])
    assert read_calls(version) == []
    add_call(call_store, values=b"new")
    assert [result.read_file("values") for result in read_calls(version)] == [b"new"]


def test_a_call_after_an_invalidation_goes_to_a_new_version(store, call_store):
    invalidated = add_call(call_store)
    store.invalidate_versions(invalidated.series, [invalidated.id])
    assert call_store.list_versions() == []
    assert add_call(call_store).id != invalidated.id
