import pytest

from nbcheckpoint.errors import RemoteError
from nbcheckpoint.remote import replica, sync
from nbcheckpoint.storage.catalog import list_rows
from tests.unit.remote.checkpoints import NOTEBOOK, SERIES, write_version


@pytest.fixture
def open_store(tmp_path, monkeypatch):
    """A function that opens the store of a new directory with the given `REMOTE` setting."""
    monkeypatch.setattr(replica, "_replicas", {})
    monkeypatch.delenv("NBCHECKPOINT_DIR", raising=False)

    def open_new_store(name, remote):
        monkeypatch.setenv("NBCHECKPOINT_REMOTE", str(remote))
        (tmp_path / name).mkdir()
        return sync.open_store(tmp_path / name)

    yield open_new_store
    for store_replica in replica._replicas.values():
        store_replica.wait_for_uploads()


@pytest.fixture
def remote_view(open_store, remote_path):
    """A view of an empty store whose remote has one version of `x`."""
    source = open_store("first", remote_path)
    write_version(source, b"data")
    assert sync.require_replica(source).wait_for_uploads()
    return sync.fetch_view_for_name(open_store("second", remote_path), NOTEBOOK, "x")


def test_store_without_a_remote_has_no_replica(open_store):
    store = open_store("first", "none")
    write_version(store)
    assert sync.fetch_view(store) is store
    assert sync.get_cached_view(store) is store
    assert replica._replicas == {}
    with pytest.raises(RemoteError, match="No remote is set"):
        sync.require_replica(store)


def test_invalid_setting_causes_one_warning(open_store, emitted_warnings):
    store = open_store("first", "redsi://cache")
    for _ in range(2):
        assert sync.fetch_view_for_lookup(store, SERIES, "0" * 16) is store
    (warning,) = emitted_warnings
    assert warning.startswith("REMOTE is not used, because the scheme redsi://")


def test_committed_checkpoint_can_be_downloaded_by_another_store(remote_view):
    (row,), errors = sync.download_rows(remote_view, list_rows(remote_view), None)
    assert (row.current.read_file("values.joblib"), errors) == (b"data", [])


def test_row_that_cannot_be_downloaded_is_reported(remote_view, remote_path):
    (segment_path,) = remote_path.glob("data/*/*")
    segment_path.unlink()
    rows, (error,) = sync.download_rows(remote_view, list_rows(remote_view), None)
    assert rows == []
    assert error == (
        f"x was not restored: it could not be fetched from {remote_path} "
        "(some of its data is missing from the remote)."
    )
