"""Invalidating, pinning, pausing, adopting, renaming and switching autosave."""

import json

import pytest

from nbcheckpoint.errors import CheckpointError, RemoteError
from nbcheckpoint.management.listing import RowAction
from nbcheckpoint.management.operations import (
    apply_action,
    check_checkpoints,
    is_notebook_switch_on,
    set_notebook_switch,
    trust_checkpoints,
)
from nbcheckpoint.storage.call_store import CallStore
from nbcheckpoint.storage.manifest import CheckpointKind, CheckpointStatus, Manifest
from nbcheckpoint.storage.store import make_series_name
from nbcheckpoint.storage.switches import Switch
from nbcheckpoint.storage.writer import CheckpointData, Destination
from tests.unit.storage.factories import open_store, save_snapshot

from .helpers import get_scope, save_version


def apply_to_fit(action):
    (result,) = apply_action(action, get_scope(), ["fit"])
    return result


def test_invalidation_covers_all_versions_and_can_be_undone(run_cli):
    save_version("fit")
    save_version("fit")
    assert apply_to_fit(RowAction.INVALIDATE) == {"name": "fit", "versions": 2}
    assert run_cli("invalidate fit") == "fit: was invalidated already\n"
    assert run_cli("pin fit") == "fit: nothing was pinned, as it is invalidated\n"
    assert apply_to_fit(RowAction.UNDO) == {"name": "fit", "versions": 2}
    assert get_scope().select_rows()[0].current.status is CheckpointStatus.COMPLETE


def test_pin_and_unpin_count_versions(run_cli):
    save_version("fit")
    assert apply_to_fit(RowAction.PIN) == {"name": "fit", "versions": 1, "status": "complete"}
    save_version("fit")
    assert run_cli("unpin fit") == "fit: unpinned 1 version\n"
    assert run_cli("unpin fit") == "fit: was not pinned\n"


def test_only_a_running_cell_can_be_paused(run_cli):
    save_version("fit")
    with pytest.raises(CheckpointError, match="fit is not running"):
        apply_to_fit(RowAction.PAUSE)
    snapshot = save_snapshot("fit", "a" * 10, 1, CheckpointStatus.RUNNING)
    assert run_cli("pause fit") == "fit: will pause at its next statement or item\n"
    assert snapshot.run_files.take_pause_request()


def test_pause_is_not_promised_to_a_run_that_cannot_save(run_cli):
    snapshot = save_snapshot("fit", "a" * 10, 1, CheckpointStatus.RUNNING)
    snapshot.run_files.write_heartbeat(snapshot.position, pause_obstacle="`x` cannot be saved")
    assert run_cli("pause fit").startswith("fit: cannot pause now, as `x` cannot be saved;")


def test_adoption_selects_the_furthest_run_and_can_be_cancelled(run_cli):
    furthest = save_snapshot("fit", "a" * 10, 9)
    save_snapshot("fit", "b" * 10, 2)
    assert f"reuses {furthest.id}, at item 1" in run_cli("adopt fit")
    assert apply_to_fit(RowAction.UNDO_ADOPT) == {"name": "fit", "withdrawn": True}
    assert run_cli("adopt fit --undo") == "fit: no adoption was pending\n"


def test_saved_values_cannot_be_adopted():
    save_version("fit", kind=CheckpointKind.VALUES)
    with pytest.raises(CheckpointError, match="fit cannot be adopted: no cell saved it"):
        apply_to_fit(RowAction.ADOPT)


def share_version(name="fit"):
    version = save_version(name)
    open_store().record_use("copy.ipynb", version.series, version.id)
    return version


def get_statuses():
    return {row.notebook: row.current.status for row in get_scope(None).select_rows()}


def test_invalidation_leaves_a_shared_version_valid_for_the_other_notebook(run_cli):
    version = share_version()
    run_cli("invalidate fit", "copy.ipynb")
    assert get_statuses() == {"a.ipynb": "complete", "copy.ipynb": "invalidated"}
    run_cli("clean")
    run_cli("clean --max-size 0", "copy.ipynb")
    assert version.is_present
    assert run_cli("invalidate fit --undo", "copy.ipynb") == "fit: valid again\n"
    assert set(get_statuses().values()) == {"complete"}
    for notebook in get_statuses():
        run_cli("invalidate fit", notebook)
    run_cli("clean")
    assert not version.is_present


def test_cleaning_a_name_keeps_what_another_notebook_needs(run_cli):
    version = share_version()
    assert "Kept 1 version that another notebook uses" in run_cli("clean fit", "copy.ipynb")
    assert version.is_present
    assert get_statuses() == {"a.ipynb": "complete", "copy.ipynb": "invalidated"}


def test_unpinning_a_row_keeps_the_pin_of_an_older_version(run_cli):
    pinned = save_version("fit")
    run_cli(f"pin {pinned.id}")
    save_version("fit")
    save_version("fit")
    run_cli("pin fit")
    assert run_cli("unpin fit") == "fit: unpinned 2 versions\n"
    versions = get_scope().select_rows()[0].versions
    assert [version.id for version in versions if version.is_pinned] == [pinned.id]
    assert run_cli("unpin fit") == "fit: unpinned 1 version\n"


def test_autosave_is_set_for_one_notebook():
    set_notebook_switch(get_scope(), Switch.AUTOSAVE, True)
    assert is_notebook_switch_on(get_scope(), Switch.AUTOSAVE)
    assert not is_notebook_switch_on(get_scope("b.ipynb"), Switch.AUTOSAVE)
    set_notebook_switch(get_scope(), Switch.AUTOSAVE, False)
    assert not is_notebook_switch_on(get_scope(), Switch.AUTOSAVE)
    with pytest.raises(CheckpointError, match="setting of one notebook"):
        is_notebook_switch_on(get_scope(None), Switch.AUTOSAVE)


def save_call(key=b"k" * 16, result=b"the result"):
    destination = Destination(open_store(), make_series_name("label"), "0" * 16, "a.ipynb")
    data = CheckpointData({"values.joblib": [result]})
    return CallStore(destination).add_call(key, Manifest("label", "key"), data)


def test_check_marks_corruption_and_clears_the_mark_after_a_repair(run_cli):
    path = save_version("fit").path / "values.joblib"
    content = path.read_bytes()
    path.write_bytes(content[::-1])
    with pytest.raises(CheckpointError, match="fit failed verification"):
        run_cli("check")
    assert "damaged: " in run_cli("list")
    path.write_bytes(content)
    assert run_cli("check").endswith("  ok\n")
    assert json.loads(run_cli("--json"))[0]["status"] == "complete"


def test_check_counts_corrupt_calls():
    version = save_call()
    save_call(b"l" * 16, b"a later result")  # A corrupt last record passes for a partial write.
    assert check_checkpoints(get_scope(), []) == [("label", version.id, None)]
    (pack_path,) = version.path.rglob("*.pack")
    pack_path.write_bytes(pack_path.read_bytes().replace(b"the result", b"THE RESULT"))
    (result,) = check_checkpoints(get_scope(), [])
    assert result.problem == "damaged: 1 of its calls will run again"


def test_trust_signs_only_intact_checkpoints(run_cli, monkeypatch):
    monkeypatch.setenv("NBCHECKPOINT_SECRET", "the secret of another team")
    save_version("intact")
    save_call()
    (save_version("corrupt").path / "values.joblib").write_bytes(b"")
    monkeypatch.setenv("NBCHECKPOINT_SECRET", "the secret of this team")
    results = trust_checkpoints(get_scope(), [])
    assert [result.name for result in results if result.problem] == ["corrupt"]
    rows = json.loads(run_cli("--json"))
    assert {row["name"] for row in rows if row["trusted"] and not row["problem"]} == {
        "intact",
        "label",
    }
    assert trust_checkpoints(get_scope(), ["intact", "label"]) == []


@pytest.mark.parametrize("command", ["push", "pull"])
def test_command_requires_a_remote(run_cli, command):
    with pytest.raises(RemoteError, match="NBCHECKPOINT_REMOTE"):
        run_cli(command)


def test_pushed_version_is_pulled_into_another_store(run_cli, tmp_path, monkeypatch):
    version = save_version("fit")
    monkeypatch.setenv("NBCHECKPOINT_REMOTE", str(tmp_path / "remote"))
    assert run_cli("push").startswith("fit: sent 1 version (")
    assert run_cli("push").endswith(" is up to date.\n")
    (tmp_path / "clone").mkdir()
    monkeypatch.chdir(tmp_path / "clone")
    assert run_cli("pull").startswith("fit: fetched 1 version (")
    assert run_cli("pull").startswith("Nothing new came from ")
    assert run_cli("check") == f"fit  {version.id}  ok\n"
