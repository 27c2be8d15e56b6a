from itertools import chain, repeat
from unittest.mock import Mock, call

from nbcheckpoint.storage import filesystem, flushing

from .factories import save_checkpoint


def test_a_failed_pack_flush_is_reported_and_retried(store, monkeypatch):
    pack_path = store.ensure_user_directory() / "calls.pack"
    flushing.flush_grown_packs()  # Those of earlier tests.
    flushing.wait_until_limits_enforced()
    flushing.take_flush_errors()
    fsync_paths = Mock(side_effect=chain([OSError("fsync failed")], repeat(None)))
    monkeypatch.setattr(filesystem, "fsync_paths", fsync_paths)
    flushing.record_pack_growth(store, str(pack_path), 1)
    flushing.flush_grown_packs()
    flushing.run_after_flush(int)
    flushing.wait_until_limits_enforced()
    flushing.wait_until_flushed()
    assert [str(error) for error in flushing.take_flush_errors()] == ["fsync failed"]
    assert fsync_paths.call_args_list.count(call(pack_path)) == 2


def test_nothing_is_removed_while_a_flush_fails(store, monkeypatch):
    old = save_checkpoint()
    with monkeypatch.context() as failing_disk:
        failing_disk.setattr(filesystem, "fsync_paths", Mock(side_effect=OSError))
        save_checkpoint()
        flushing.run_after_flush(lambda: store.remove_checkpoint(old))
        flushing.wait_until_flushed()
        assert (flushing.has_failed_flush(), old.is_present) == (True, True)
    flushing.run_after_flush(lambda: store.remove_checkpoint(old))
    flushing.wait_until_flushed()
    assert (flushing.has_failed_flush(), old.is_present) == (False, False)
    flushing.take_flush_errors()
