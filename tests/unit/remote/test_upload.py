import shutil

from nbcheckpoint.remote.metadata_cache import SyncFlag
from nbcheckpoint.remote.upload import has_pending_changes, upload_series
from nbcheckpoint.storage.manifest import CheckpointKind
from tests.unit.remote.checkpoints import SERIES, write_version


def list_manifests(remote_path):
    return sorted(path.stem for path in remote_path.glob("checkpoints/*/*.json"))


def test_equal_files_are_uploaded_once(session):
    for _ in range(2):
        write_version(session.cache.store, b"12345")
    assert has_pending_changes(session.cache, SERIES)
    result = upload_series(session, SERIES)
    assert (len(result.checkpoints), result.byte_count, result.rejected) == (2, 5, [])
    assert not has_pending_changes(session.cache, SERIES)
    assert upload_series(session, SERIES).checkpoints == []


def test_newest_snapshot_replaces_the_previous_one(session, remote_path):
    for data in (b"old", b"new"):
        snapshot = write_version(session.cache.store, data, CheckpointKind.SNAPSHOT, run_id="ab")
        upload_series(session, SERIES)
        assert list_manifests(remote_path) == [snapshot.directory_name]
        assert [path.read_bytes() for path in remote_path.glob("data/*/*")] == [data]


def test_corrupt_checkpoint_is_rejected(session, remote_path):
    checkpoint = write_version(session.cache.store, b"good")
    (checkpoint.path / "values.joblib").write_bytes(b"torn")
    assert [version.id for version in upload_series(session, SERIES).rejected] == [checkpoint.id]
    assert list_manifests(remote_path) == []


def test_deleted_manifest_is_uploaded_again_only_if_forced_or_the_epoch_is_lost(
    session, remote_path
):
    name = write_version(session.cache.store).directory_name
    upload_series(session, SERIES)
    (remote_path / "checkpoints" / SERIES / f"{name}.json").unlink()
    upload_series(session, SERIES)
    assert list_manifests(remote_path) == []
    upload_series(session, SERIES, force=True)
    assert list_manifests(remote_path) == [name]
    shutil.rmtree(remote_path)
    upload_series(session, SERIES)
    assert list_manifests(remote_path) == [name]


def test_deletion_waits_until_pending_checkpoints_are_uploaded(session, remote_path):
    old = write_version(session.cache.store, b"old")
    upload_series(session, SERIES)
    new = write_version(session.cache.store, b"new")
    session.cache.store.remove_checkpoint(old)
    session.cache.get_series_state(SERIES).set_flag(old.directory_name, SyncFlag.PENDING_DELETION)
    upload_series(session, SERIES, include_data=False)
    assert list_manifests(remote_path) == [old.directory_name]
    upload_series(session, SERIES)
    assert list_manifests(remote_path) == [new.directory_name]
