import pytest

from nbcheckpoint.errors import DamagedError, ReplacedError
from nbcheckpoint.remote import download
from nbcheckpoint.remote.upload import upload_series
from tests.unit.remote.checkpoints import SERIES, write_version


@pytest.fixture
def stub(session, other_session):
    """The stub in the second store of a checkpoint that the first store uploaded."""
    write_version(session.cache.store, b"data")
    upload_series(session, SERIES)
    assert download.refresh_metadata(other_session, download.list_series(other_session, None))
    (version,) = other_session.cache.view.list_versions(SERIES)
    assert other_session.cache.is_stub(version)
    return version


def test_download_makes_a_stub_local(other_session, stub):
    assert download.download_checkpoint(other_session, stub) == 4
    assert not other_session.cache.is_stub(stub)
    assert stub.read_file("values.joblib") == b"data"
    assert download.download_checkpoint(other_session, stub) == 0


def test_single_file_is_downloaded_into_the_stub(other_session, stub):
    download.download_stub_file(other_session, stub, "values.joblib")
    assert stub.read_file("values.joblib") == b"data"
    assert other_session.cache.store.list_versions(SERIES) == []


def test_corrupt_segment_is_rejected_and_deleted(other_session, stub, remote_path):
    (segment_path,) = remote_path.glob("data/*/*")
    segment_path.write_bytes(b"torn")
    with pytest.raises(DamagedError, match="does not match its checksum"):
        download.download_checkpoint(other_session, stub)
    assert not segment_path.exists()
    assert other_session.cache.store.list_versions(SERIES) == []


def test_checkpoint_deleted_after_the_listing_is_reported_as_replaced(
    other_session, stub, remote_path
):
    (manifest_path,) = remote_path.glob("checkpoints/*/*.json")
    manifest_path.unlink()
    with pytest.raises(ReplacedError):
        download.download_checkpoint(other_session, stub)


def test_corrupt_local_file_is_repaired(session, stub):
    (checkpoint,) = session.cache.store.list_versions(SERIES)
    (checkpoint.path / "values.joblib").write_bytes(b"torn")
    assert download.repair_from_remote(session, checkpoint) == 4
    assert checkpoint.read_file("values.joblib") == b"data"
