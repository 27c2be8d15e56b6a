"""Notebooks that share versions, move between stores, or share a remote."""

import os
import subprocess
import sys
from pathlib import Path

from nbcheckpoint.management import notebooks
from nbcheckpoint.management.listing import RowAction, describe_panel_rows, describe_run_outcome
from nbcheckpoint.management.operations import apply_action, push_checkpoints
from nbcheckpoint.storage import adoption
from nbcheckpoint.storage.call_index import CallIndex
from nbcheckpoint.storage.call_store import CallStore
from nbcheckpoint.storage.manifest import CheckpointKind, CheckpointStatus, Manifest
from nbcheckpoint.storage.restore_marks import read_restored_id, record_restore
from nbcheckpoint.storage.store import make_series_name
from nbcheckpoint.storage.writer import CheckpointData, Destination
from tests.unit.storage.factories import open_store, record_hit, save_snapshot

from .helpers import get_scope, save_version
from .test_notebooks import list_names, move_file, open_scope, write_notebook


def get_status(notebook):
    (row,) = get_scope(notebook).select_rows()
    return row.current.status


def list_verbs():
    (row,) = describe_panel_rows(open_store(), get_scope().select_rows())
    return row["verbs"]


def test_undo_reverts_only_the_invalidation_of_its_own_notebook():
    record_hit(save_version("fit"), "copy.ipynb")
    for notebook in ("a.ipynb", "copy.ipynb"):
        apply_action(RowAction.INVALIDATE, get_scope(notebook), ["fit"])
    apply_action(RowAction.UNDO, get_scope(), ["fit"])
    assert (get_status("a.ipynb"), get_status("copy.ipynb")) == ("complete", "invalidated")
    apply_action(RowAction.UNDO, get_scope("copy.ipynb"), ["fit"])
    assert (get_status("a.ipynb"), get_status("copy.ipynb")) == ("complete", "complete")


def test_rows_survive_moves_between_stores_with_one_remote(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("NBCHECKPOINT_REMOTE", tmp_path_factory.mktemp("remote").as_uri())
    path = write_notebook("a.ipynb", "model = fit(data)")
    save_version("fit")
    push_checkpoints(get_scope(), [])
    for name in ("sub/a.ipynb", "a.ipynb"):
        old_scope = open_scope(path)
        path = move_file(path, name)
        for scope in (open_scope(path), old_scope):
            push_checkpoints(scope, [])
        assert [row.name for row in open_scope(path).fetch_remote_view().select_rows()] == ["fit"]
        assert list_names(path) == ["fit"]
        assert old_scope.select_rows() == []


def test_a_move_is_completed_after_the_busy_kernel_exits():
    path = write_notebook("a.ipynb", "model = fit(data)")
    snapshot = save_snapshot("train", "a" * 10, 1, CheckpointStatus.RUNNING)
    new_path = move_file(path, "sub/a.ipynb", is_in_use=True)
    snapshot.run_files.write_heartbeat(snapshot.summary.position, CheckpointStatus.INTERRUPTED)
    notebooks.record_pending_move([path, new_path], os.getpid())
    assert list_names(new_path) == []
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as kernel:
        notebooks.record_pending_move([path, new_path], kernel.pid)
    assert list_names(new_path) == ["train"]
    assert not list(Path().glob("sub/.nbcheckpoint/*/moves/*"))


def test_a_step_row_offers_adoption():
    save_version("fetch", kind=CheckpointKind.STEP)
    assert list_verbs()[-1] is RowAction.ADOPT
    apply_action(RowAction.ADOPT, get_scope(), ["fetch"])
    assert list_verbs()[-1] is RowAction.UNDO_ADOPT
    apply_action(RowAction.UNDO_ADOPT, get_scope(), ["fetch"])
    assert RowAction.UNDO_ADOPT not in list_verbs()


def test_the_outcome_is_that_of_the_requested_run():
    save_snapshot("train", "a" * 10, 1)
    save_version("train", run_id="b" * 10)
    assert describe_run_outcome(get_scope().select_rows(), "train", 0)["status"] == "failed"
    apply_action(RowAction.INVALIDATE, get_scope(), ["train"])
    assert describe_run_outcome(get_scope().select_rows(), "train", 0)["position"] is None


def test_a_run_that_ends_after_the_move_has_its_final_status():
    path = write_notebook("a.ipynb", "model = fit(data)")
    save_version("train")
    snapshot = save_snapshot("train", "a" * 10, 1, CheckpointStatus.RUNNING)
    new_path = move_file(path, "sub/a.ipynb", is_in_use=True)
    snapshot.run_files.write_heartbeat(snapshot.summary.position, CheckpointStatus.PAUSED)
    notebooks.complete_move([path, new_path])
    assert open_scope(new_path).select_rows()[0].current.status == "paused"


def test_a_removed_pin_stays_removed_after_a_move_back():
    path = write_notebook("a.ipynb", "model = fit(data)")
    version = save_version("fit")
    apply_action(RowAction.PIN, get_scope(), ["fit"])
    record_restore(open_store(), get_scope().select_rows()[0])
    new_path = move_file(path, "sub/b.ipynb")
    scope = open_scope(new_path)
    assert read_restored_id(scope.store, scope.select_rows()[0]) == version.id
    apply_action(RowAction.UNPIN, scope, ["fit"])
    move_file(new_path, "a.ipynb")
    assert not get_scope().select_rows()[0].current.is_pinned


def test_calls_that_both_stores_add_to_one_step_version_survive_a_move_back():
    def add_call(scope, key):
        destination = Destination(scope.store, make_series_name("fetch"), "0" * 16, scope.notebook)
        return CallStore(destination).add_call(key * 16, Manifest("fetch", "key"), CheckpointData())

    path = write_notebook("a.ipynb", "model = fit(data)")
    version = add_call(get_scope(), b"a")
    record_hit(version, "copy.ipynb")
    apply_action(RowAction.ADOPT, get_scope(), ["fetch"])
    new_path = move_file(path, "sub/a.ipynb")
    scope = open_scope(new_path)
    assert adoption.get_step_adoption_path(scope.store, version.series).exists()
    add_call(scope, b"b")
    add_call(get_scope("copy.ipynb"), b"c")
    move_file(new_path, "a.ipynb")
    keys = {record.key[:1] for record in CallIndex(version.directory).iter_records()}
    assert keys == {b"a", b"b", b"c"}


def test_unpin_keeps_the_pin_that_the_row_got_before_its_latest_version():
    for _ in range(2):
        save_version("fit")
        apply_action(RowAction.PIN, get_scope(), ["fit"])
    apply_action(RowAction.UNPIN, get_scope(), ["fit"])
    (row,) = get_scope().select_rows()
    assert [version.is_pinned for version in row.versions] == [False, True]
