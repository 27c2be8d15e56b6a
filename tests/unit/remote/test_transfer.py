from nbcheckpoint.remote import download, keys, transfer
from nbcheckpoint.remote.transfer import download_journals, upload_journals
from nbcheckpoint.remote.upload import upload_series
from nbcheckpoint.storage.manifest import CheckpointKind
from nbcheckpoint.storage.relocation import StoredNotebook, move_notebook
from tests.unit.remote.checkpoints import SERIES, write_version


def test_only_the_last_block_of_a_grown_pack_is_uploaded_again(session, other_session, monkeypatch):
    monkeypatch.setattr(keys, "BLOCK_BYTES", 4)
    step = write_version(session.cache.store, b"", CheckpointKind.STEP)
    pack_path = step.path / "calls" / "one.pack"
    pack_path.parent.mkdir()
    pack_path.write_bytes(b"012345")
    assert upload_series(session, SERIES).byte_count == 6
    download.refresh_metadata(other_session, download.list_series(other_session, [SERIES]))
    (step_copy,) = other_session.cache.view.list_versions(SERIES)
    download.download_checkpoint(other_session, step_copy)
    assert transfer.download_calls(other_session, step_copy, include_nested=False) == 6

    pack_path.write_bytes(b"012345678")
    assert upload_series(session, SERIES).byte_count == 5
    assert transfer.download_calls(other_session, step_copy, include_nested=False) == 3
    assert (step_copy.path / "calls" / "one.pack").read_bytes() == b"012345678"


def test_other_machine_reads_each_entry_once(session, other_session):
    session.cache.store.record_use("a.ipynb", SERIES, "0" * 10)
    upload_journals(session)
    for reader in (session, other_session, other_session):
        download_journals(reader, "a.ipynb")
        assert [entry.id for entry in reader.cache.store.read_journal()] == ["0" * 10]


def test_copy_of_a_renamed_journal_is_deleted(session, other_session):
    session.cache.store.record_use("old.ipynb", SERIES, "0" * 10)
    upload_journals(session)
    move_notebook(
        StoredNotebook(session.cache.store, "old.ipynb"),
        StoredNotebook(session.cache.store, "new.ipynb"),
    )
    upload_journals(session)
    download_journals(other_session, None)
    assert [entry.notebook for entry in other_session.cache.store.read_journal()] == ["new.ipynb"]
