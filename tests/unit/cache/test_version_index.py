import shutil
import time
from pathlib import Path

import pytest

from nbcheckpoint.cache import version_index
from nbcheckpoint.cache.version_index import SeriesListing
from nbcheckpoint.errors import ReasonCode
from nbcheckpoint.storage import flushing
from nbcheckpoint.storage.index_files import INDEXES_DIRECTORY
from nbcheckpoint.storage.manifest import CheckpointKind, Manifest
from nbcheckpoint.storage.store import open_versions
from nbcheckpoint.storage.writer import CheckpointData, write_checkpoint
from tests.unit.resume.harness import look_up_cell, run_cell

CELL = "y = rate * config['scale']"


@pytest.fixture
def versions(notebook, monkeypatch):
    """The versions of `CELL` for the rates 0 to 5. The index has all but the last."""
    monkeypatch.setattr(version_index, "MIN_SERIES_SIZE", 1)
    monkeypatch.setattr(version_index, "RECENT_COUNT", 1)
    monkeypatch.setattr(version_index, "MIN_NEW_RESULT_COUNT", 1)
    notebook.execute("config = {'scale': 2, 'unread': 0}")
    for rate in range(6):
        notebook.execute(f"rate = {rate}")
        run_cell(notebook, CELL)
    return list_versions(notebook)


def list_versions(notebook):
    return notebook.store.list_versions(notebook.make_request(CELL).destination.series)[::-1]


def test_a_miss_reads_no_old_manifest(notebook, versions, monkeypatch):
    opened_names = set()

    def record_names(series, marks, signers, names):
        opened_names.update(names)
        return open_versions(series, marks, signers, names)

    monkeypatch.setattr(version_index, "open_versions", record_names)
    notebook.execute("rate = 6")
    assert str(run_cell(notebook, CELL).execution.miss) == "`rate` changed"
    old_names = {version.directory_name for version in versions[:-2]}
    assert versions[-1].directory_name in opened_names
    assert opened_names.isdisjoint(old_names)


def test_each_old_version_hits_although_an_unread_key_changed(notebook, versions):
    notebook.execute("config['unread'] = 1")
    for rate, version in enumerate(versions):
        notebook.execute(f"rate = {rate}")
        assert look_up_cell(notebook, CELL).stored_result.id == version.id


def test_an_ignored_input_excludes_no_version(notebook, versions):
    series = versions[0].series
    notebook.store.invalidate_versions(series, [version.id for version in versions[1:]])
    notebook.execute("rate = 9")
    assert look_up_cell(notebook, CELL, ignore=("rate",)).stored_result.id == versions[0].id


def test_an_indexed_version_is_validated(notebook, versions):
    notebook.store.invalidate_versions(versions[0].series, [versions[0].id])
    shutil.rmtree(versions[1].path)
    (versions[2].path / "manifest.json").write_text("corrupt")
    reasons = []
    for rate in range(3):
        notebook.execute(f"rate = {rate}")
        reasons.append(look_up_cell(notebook, CELL).reason.code)
    assert reasons == [ReasonCode.INVALIDATED, *[ReasonCode.INPUTS_CHANGED] * 2]


def test_a_miss_is_compared_with_the_last_used_version(notebook, versions):
    notebook.store.record_use(notebook.context.notebook, versions[1].series, versions[1].id)
    notebook.execute("rate = 1; config['scale'] = 3")
    reason = str(look_up_cell(notebook, CELL))
    assert "config" in reason
    assert "rate" not in reason


def test_a_forced_run_replaces_only_the_version_with_its_key(notebook, versions):
    notebook.execute("rate = 1")
    run_cell(notebook, CELL, force=True)
    remaining_ids = {version.id for version in list_versions(notebook)}
    assert [version.id for version in versions if version.id not in remaining_ids] == [
        versions[1].id
    ]


def test_a_snapshot_of_an_indexed_result_is_not_offered(notebook, versions):
    run_id = versions[0].manifest.run_id
    manifest = Manifest(
        "cell", "key", CheckpointKind.SNAPSHOT, run_id=run_id, position={"text": "item 1"}
    )
    write_checkpoint(notebook.make_request("other = 1").destination, manifest, CheckpointData())
    notebook.execute("rate = 9")
    assert str(look_up_cell(notebook, CELL)) == "`rate` changed"


@pytest.mark.parametrize("damage_index", [Path.unlink, lambda path: path.write_text("corrupt")])
def test_an_old_version_hits_without_the_index(notebook, versions, damage_index):
    (path,) = notebook.store.get_user_path(INDEXES_DIRECTORY).iterdir()
    damage_index(path)
    notebook.execute("rate = 0")
    assert look_up_cell(notebook, CELL).stored_result.id == versions[0].id


def test_a_listing_is_reused_until_its_directory_changes(notebook, versions, monkeypatch):
    monkeypatch.setattr(version_index, "can_detect_new_entries", lambda _: True)
    store, series = notebook.store, versions[0].series
    flushing.wait_until_limits_enforced()
    time.sleep(0.03)  # The clock of the file system ticks.
    listing = SeriesListing(store, series)
    assert SeriesListing.reuse_or_create(store, series) is listing
    store.pin_checkpoint(versions[0])
    time.sleep(0.03)
    new_listing = SeriesListing.reuse_or_create(store, series)
    assert new_listing.list_versions_for_key(versions[0].manifest.key)[-1].is_pinned
