"""Checkpoints follow their notebook's file, and a new file at the same path starts empty."""

import json
import secrets
from pathlib import Path

import pytest

from nbcheckpoint.management import notebooks
from nbcheckpoint.management.listing import RowAction
from nbcheckpoint.management.operations import (
    CommandScope,
    apply_action,
    is_notebook_switch_on,
    set_notebook_switch,
)
from nbcheckpoint.storage import adoption, journal
from nbcheckpoint.storage.manifest import CheckpointStatus
from nbcheckpoint.storage.switches import Switch
from tests.unit.storage.factories import open_store, save_snapshot

from .helpers import get_scope, save_version


def write_notebook(path, *sources, has_random_ids=False):
    cells = [
        {"id": secrets.token_hex(4) if has_random_ids else str(index), "source": source}
        for index, source in enumerate(sources)
    ]
    path = Path(path).absolute()
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"cells": cells}))
    return path


def open_scope(path):
    notebooks.identify_notebook(path)
    return CommandScope(*notebooks.locate_notebook(path))


def list_names(path):
    return [row.name for row in open_scope(path).select_rows()]


def move_file(path, name, **options):
    new_path = Path(name).absolute()
    new_path.parent.mkdir(exist_ok=True)
    notebooks.handle_rename(path, path.rename(new_path), **options)
    return new_path


@pytest.fixture
def path():
    """Return a notebook that has the row `fit`, with autosave on."""
    path = write_notebook("a.ipynb", "%load_ext nbcheckpoint", "model = fit(data)", "plot(model)")
    save_version("fit")
    set_notebook_switch(get_scope(), Switch.AUTOSAVE, True)
    notebooks.identify_notebook(path)
    return path


@pytest.mark.parametrize("name", ["b.ipynb", "sub dir/a.ipynb"])
def test_rows_and_their_marks_follow_the_notebook(path, name):
    save_version("plot", "other.ipynb")
    invalidated = save_version("old")
    for action, target in (
        (RowAction.PIN, "fit"),
        (RowAction.ADOPT, "fit"),
        (RowAction.INVALIDATE, "old"),
    ):
        apply_action(action, get_scope(), [target])
    scope = open_scope(move_file(path, name))
    fit, old = scope.select_rows()
    fit.current.authenticate()
    fit.current.verify()
    assert fit.current.is_pinned
    assert adoption.has_adoption_request(scope.store, scope.notebook, "fit")
    assert (old.current.id, old.current.status) == (invalidated.id, "invalidated")
    assert is_notebook_switch_on(scope, Switch.AUTOSAVE)
    assert not is_notebook_switch_on(get_scope(), Switch.AUTOSAVE)
    assert get_scope().select_rows() == []
    remaining_names = [row.name for row in get_scope(None).select_rows()]
    assert remaining_names == (["plot"] if "/" in name else ["fit", "plot", "old"])


def test_a_version_that_another_notebook_uses_stays_in_the_old_store(path):
    (row,) = get_scope().select_rows()
    open_store().record_use("copy.ipynb", row.current.series, row.current.id)
    assert list_names(move_file(path, "sub/a.ipynb")) == ["fit"]
    get_scope("copy.ipynb").select_rows()[0].current.verify()


def test_a_running_cell_is_moved_after_it_ends(path):
    snapshot = save_snapshot("train", "a" * 10, 1, CheckpointStatus.RUNNING)
    new_path = move_file(path, "sub/a.ipynb", is_in_use=True)
    assert snapshot.is_present
    assert list_names(new_path) == ["fit"]
    snapshot.run_files.write_heartbeat(snapshot.summary.position, CheckpointStatus.PAUSED)
    notebooks.handle_rename(path, new_path)
    statuses = {row.name: row.current.status for row in open_scope(new_path).select_rows()}
    assert statuses == {"fit": "complete", "train": "paused"}
    assert len(open_scope(new_path).store.read_journal()) == 2
    assert get_scope(None).select_rows() == []


@pytest.mark.parametrize("sources", [(), ("%load_ext nbcheckpoint", "x = 1")])
def test_a_new_notebook_at_the_same_path_starts_empty(path, sources):
    old_content = path.read_text()
    scope = open_scope(write_notebook(path, *sources))
    assert (scope.select_rows(), is_notebook_switch_on(scope, Switch.AUTOSAVE)) == ([], False)
    (row,) = get_scope(None).select_rows()
    assert row.notebook.startswith("a.ipynb (deleted ")
    path.write_text(old_content)
    assert (list_names(path), is_notebook_switch_on(get_scope(), Switch.AUTOSAVE)) == (
        ["fit"],
        True,
    )


def test_an_edited_notebook_keeps_its_rows(path):
    assert list_names(write_notebook(path, "plot( model )  ", "y = 2", has_random_ids=True)) == [
        "fit"
    ]
    content = json.loads(path.read_text())
    for cell in content["cells"]:
        cell["source"] += " + 1"
    path.write_text(json.dumps(content))
    assert list_names(path) == ["fit"]
    notebooks.handle_upcoming_save(path)
    assert list_names(write_notebook(path, "entirely = 'different'")) == ["fit"]
    path.write_text('{"cells": [')
    assert list_names(path) == ["fit"]


def test_only_the_same_file_regains_the_rows_of_a_deleted_notebook(path):
    trashed = path.rename("trash")
    notebooks.handle_deletion(path)
    assert list_names(write_notebook(path, "model = fit(data)")) == []
    trashed.replace(path)
    assert list_names(path) == ["fit"]


def test_renaming_onto_the_name_of_a_deleted_notebook_does_not_merge_them(path):
    path.unlink()
    other_path = write_notebook("other.ipynb", "z = 3")
    save_version("plot", "other.ipynb")
    assert list_names(move_file(other_path, "a.ipynb")) == ["plot"]


def test_rows_from_before_identities_were_recorded_are_kept():
    save_version("fit")
    assert list_names(write_notebook("a.ipynb", "anything = 1")) == ["fit"]


def test_a_new_notebook_does_not_inherit_another_machines_entries(path):
    (entry,) = open_store().read_journal()
    directory = open_store().ensure_user_directory("remote", "notebooks")
    journal.append_entries(directory, [entry._replace(time=entry.time - 1)])
    assert list_names(write_notebook(path, "x = 1")) == []
    save_version("new")
    assert list_names(path) == ["new"]
