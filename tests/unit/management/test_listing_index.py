import json
import os
import time
from pathlib import Path
from unittest.mock import Mock

import pytest

from nbcheckpoint.management import listing_index
from nbcheckpoint.management.listing import (
    JSON_FORMAT,
    PANEL_FORMAT,
    RowAction,
    describe_panel_rows,
    describe_row,
    encode_panel_rows,
)
from nbcheckpoint.management.listing_index import list_row_summaries
from nbcheckpoint.management.operations import apply_action
from nbcheckpoint.storage import filesystem, flushing
from nbcheckpoint.storage.call_index import CALLS_DIRECTORY
from nbcheckpoint.storage.catalog import list_rows
from nbcheckpoint.storage.index_files import INDEXES_DIRECTORY
from nbcheckpoint.storage.manifest import CheckpointKind, CheckpointStatus, Manifest
from nbcheckpoint.storage.store import make_series_name
from nbcheckpoint.storage.writer import CheckpointData, Destination, write_checkpoint
from tests.unit.management.helpers import get_scope, save_version
from tests.unit.storage.factories import NOTEBOOK, POSITION, open_store, record_hit, save_snapshot

FILES = {"values.json": [b"{}"]}


@pytest.fixture
def read_series(monkeypatch):
    """Index stores of any size. The value has the series that the last listings had to read."""
    series_names = set()
    read_catalog = listing_index.read_catalog

    def record_series(store, notebook, names, **options):
        series_names.update(names)
        return read_catalog(store, notebook, names, **options)

    monkeypatch.setattr(listing_index, "read_catalog", record_series)
    monkeypatch.setattr(listing_index, "MIN_NEW_RECORD_COUNT", 1)
    # Two probes in one clock tick would fail.
    monkeypatch.setattr(listing_index, "can_detect_new_entries", lambda _: True)
    return series_names


def wait_for_clock_tick():
    time.sleep(0.03)


def check_listings():
    """Assert that each kind of listing equals one that is read without an index."""
    store = open_store()
    for notebook in (None, NOTEBOOK):
        summaries = list_row_summaries(store, notebook, JSON_FORMAT)
        expected_rows = list(map(describe_row, list_rows(store, notebook)))
        assert [json.loads(row.text) for row in summaries] == expected_rows
    text = encode_panel_rows(store, list_row_summaries(store, None, PANEL_FORMAT))
    assert json.loads(text) == describe_panel_rows(store, list_rows(store))


def save_unnamed(code, cell_id):
    series = make_series_name("cell", code)
    destination = Destination(open_store(), series, code * 16, NOTEBOOK, cell_id)
    checkpoint = write_checkpoint(destination, Manifest("cell", "key"), CheckpointData(FILES))
    flushing.wait_until_limits_enforced()
    return checkpoint


def test_only_changed_series_are_read(read_series):
    save_version("first", files=FILES)
    save_version("second", files=FILES)
    wait_for_clock_tick()
    check_listings()
    read_series.clear()
    check_listings()
    assert not read_series
    changed = save_version("first", files=FILES)
    check_listings()
    assert read_series == {changed.series}


def test_each_change_is_listed(read_series):
    old = save_version("fit", files=FILES)
    new = save_version("fit", files=FILES)
    other = save_version("other", notebook="b.ipynb", files=FILES)
    step = save_version("step", files=FILES, kind=CheckpointKind.STEP)
    snapshot = save_snapshot("loop", "0123456789", 1)
    first_unnamed = save_unnamed("1", "cell-a")
    save_unnamed("2", "cell-b")
    store = open_store()
    manifest_path = new.path / "manifest.json"
    manifest_data = manifest_path.read_bytes()
    pack_path = step.path / CALLS_DIRECTORY / "machine.pack"
    changes = [
        lambda: record_hit(old),
        lambda: record_hit(new, "b.ipynb"),
        lambda: apply_action(RowAction.PIN, get_scope(), ["fit"]),
        lambda: apply_action(RowAction.ADOPT, get_scope(), ["fit", "step"]),
        lambda: apply_action(RowAction.INVALIDATE, get_scope(), ["fit"]),
        lambda: next(new.path.parent.glob("*.invalidated")).write_text("corrupt"),
        lambda: next(new.path.parent.glob("*.invalidated")).unlink(),
        lambda: manifest_path.write_bytes(manifest_data.replace(b"fit", b"fix")),
        lambda: manifest_path.unlink(),  # A deletion was killed after its first step.
        lambda: manifest_path.write_bytes(manifest_data),  # A draft is committed.
        lambda: (pack_path.parent.mkdir(), pack_path.touch()),
        lambda: snapshot.run_files.write_heartbeat(POSITION, CheckpointStatus.PAUSED),
        lambda: save_unnamed("3", "cell-a"),
        lambda: store.record_use(NOTEBOOK, first_unnamed.series, first_unnamed.id, "cell-b"),
        lambda: next(store.get_user_path("notebooks").glob("b_*")).unlink(),
        lambda: store.remove_checkpoint(other),
        lambda: next(Path("jupyter").rglob("*.secret")).write_text("another key"),
        lambda: store.get_user_path().rename(store.root / "user-other-0123456789ab"),
    ]
    for apply_change in changes:
        wait_for_clock_tick()
        check_listings()
        apply_change()
        check_listings()


def test_a_series_that_changes_while_it_is_read_is_read_again(read_series, monkeypatch):
    checkpoint = save_version("fit", files=FILES)
    wait_for_clock_tick()
    read_catalog = listing_index.read_catalog

    def read_and_pin(*arguments, **options):
        catalog = read_catalog(*arguments, **options)
        open_store().pin_checkpoint(checkpoint)
        wait_for_clock_tick()
        return catalog

    with monkeypatch.context() as race:
        race.setattr(listing_index, "read_catalog", read_and_pin)
        list_row_summaries(open_store(), None, JSON_FORMAT)
    check_listings()


@pytest.mark.parametrize(
    "corrupt_data",
    [lambda data: data[: len(data) // 2], lambda data: data.replace(b"fit", b"fix"), lambda _: b""],
)
def test_a_corrupt_index_is_replaced(read_series, corrupt_data):
    checkpoint = save_version("fit", files=FILES)
    wait_for_clock_tick()
    check_listings()
    for path in open_store().get_user_path(INDEXES_DIRECTORY).iterdir():
        corrupt_path = path.with_name("corrupt")
        corrupt_path.write_bytes(corrupt_data(path.read_bytes()))
        corrupt_path.replace(path)
    for expected_series in ({checkpoint.series}, set()):
        read_series.clear()
        check_listings()
        assert read_series == expected_series


def test_a_store_whose_index_cannot_be_written_is_listed(read_series):
    checkpoint = save_version("fit", files=FILES)
    open_store().get_user_path(INDEXES_DIRECTORY).touch()
    wait_for_clock_tick()
    check_listings()
    read_series.clear()
    check_listings()
    assert read_series == {checkpoint.series}


def test_the_table_is_the_same_with_an_index(read_series, run_cli, monkeypatch):
    monkeypatch.setattr("nbcheckpoint.management.render.format_age", lambda age: f"at {age:.0f}")
    save_version("fit\x1b", files=FILES, seconds=90.0, dollars=2.0)
    wait_for_clock_tick()
    table = run_cli("list")
    read_series.clear()
    assert run_cli("list") == table
    assert not read_series
    assert "fit\\x1b  complete  at " in table


def test_a_small_store_has_no_index(run_cli):
    save_version("fit", files=FILES)
    wait_for_clock_tick()
    run_cli("list")
    assert not open_store().get_user_path(INDEXES_DIRECTORY).exists()


def test_directories_without_times_are_detected(tmp_path, monkeypatch):
    wait_for_clock_tick()
    assert filesystem.can_detect_new_entries(tmp_path)
    assert not filesystem.can_detect_new_entries(tmp_path / "missing")
    wait_for_clock_tick()
    with monkeypatch.context() as mount:
        mount.setattr(os, "stat", Mock(return_value=os.stat(tmp_path)))
        assert not filesystem.can_detect_new_entries(tmp_path)
