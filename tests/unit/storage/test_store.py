from dataclasses import replace
from unittest.mock import Mock, call

import pytest

from nbcheckpoint.storage import journal
from nbcheckpoint.storage.manifest import CheckpointKind
from nbcheckpoint.storage.relocation import StoredNotebook, move_notebook
from nbcheckpoint.storage.retention import remove_versions
from nbcheckpoint.storage.store import NULL_LISTENER, Store

from .factories import NOTEBOOK, reload_checkpoint, save_checkpoint


@pytest.fixture
def replicated_store(store, tmp_path):
    settings = replace(store.settings, remote=str(tmp_path / "remote"))
    return replace(store, settings=settings, listener=Mock(wraps=NULL_LISTENER))


def test_a_store_with_a_remote_requires_a_listener(tmp_path, monkeypatch):
    monkeypatch.setenv("NBCHECKPOINT_REMOTE", "remote")
    with pytest.raises(ValueError, match="no listener"):
        Store.for_directory(tmp_path)


def test_a_write_and_a_removal_are_reported_in_order(replicated_store):
    store = replicated_store
    checkpoint = save_checkpoint(store=store)
    store.remove_checkpoint(checkpoint)
    series = checkpoint.series
    assert store.listener.mock_calls == [
        call.get_cached_view(store),
        call.on_journal_changed(store),
        call.on_checkpoint_committed(store, series, is_urgent=True),
        call.lock_series(store, series),
        call.on_entry_removed(store, series, checkpoint.directory_name, CheckpointKind.CELL),
    ]


def test_start_checkpoints_and_local_removals_are_not_reported(replicated_store):
    store = replicated_store
    store.remove_checkpoint(save_checkpoint(store=store, kind=CheckpointKind.START))
    store.listener.on_checkpoint_committed.assert_not_called()
    store.remove_checkpoint(save_checkpoint(store=store), local_only=True)
    store.listener.on_entry_removed.assert_not_called()


def test_marks_are_reported(replicated_store):
    store = replicated_store
    checkpoint = save_checkpoint(store=store)
    series = checkpoint.series
    store.listener.reset_mock()
    store.invalidate_versions(series, [checkpoint.id])
    assert store.undo_invalidation(series, {checkpoint.id}) == [checkpoint.id]
    store.pin_checkpoint(checkpoint)
    assert not store.remove_checkpoint(checkpoint)
    store.unpin_checkpoint(reload_checkpoint(checkpoint))
    assert store.listener.mock_calls == [
        *[call.on_series_changed(store, series, is_urgent=True)] * 3,
        call.on_entry_removed(store, series, f"{checkpoint.id}.pinned", None),
    ]
    assert store.remove_checkpoint(checkpoint)


def test_removal_by_name_invalidates_remote_copies(replicated_store):
    store = replicated_store
    checkpoint = save_checkpoint(store=store)
    remove_versions(store, NOTEBOOK, ["fit"])
    assert store.read_marks(checkpoint.series).invalidated_ids == {checkpoint.id}
    store.listener.fetch_view.assert_called_once()
    assert store.listener.mock_calls[-1] == call.send_pending_changes(store)


def test_another_users_checkpoints_are_listed_but_not_removed(store):
    series = save_checkpoint().series
    store.get_user_path().rename(store.root / "user-other-0123456789ab")
    (checkpoint,) = store.list_versions(series)
    assert not store.remove_checkpoint(checkpoint)
    assert store.contains_path(checkpoint.directory)
    assert not store.contains_path(str(store.root / "data.csv"))


def test_a_rename_on_a_full_disk_keeps_the_journal(store, monkeypatch):
    store.record_use("old.ipynb", "series", "0123456789")
    with monkeypatch.context() as full_disk, pytest.raises(OSError, match="full"):
        full_disk.setattr(journal, "append_entries", Mock(side_effect=OSError("full")))
        move_notebook(StoredNotebook(store, "old.ipynb"), StoredNotebook(store, "new.ipynb"))
    assert [entry.notebook for entry in store.read_journal()] == ["old.ipynb"]
    move_notebook(StoredNotebook(store, "old.ipynb"), StoredNotebook(store, "new.ipynb"))
    assert [entry.notebook for entry in store.read_journal()] == ["new.ipynb"]
