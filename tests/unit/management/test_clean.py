"""The `clean` command, and how pins, invalidations and limits affect deletion."""

import json
from pathlib import Path

import pytest

from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.management.clean import clean_old_versions
from nbcheckpoint.storage import adoption, drafts, flushing, processes
from nbcheckpoint.storage.autosaves import AUTOSAVE_SERIES, AutosaveRole
from nbcheckpoint.storage.garbage_collection import take_retention_messages
from nbcheckpoint.storage.manifest import CheckpointKind, CheckpointStatus, Manifest
from nbcheckpoint.storage.writer import CheckpointData, Destination, write_checkpoint
from tests.unit.storage.factories import (
    DATA_SIZE,
    backdate_tree,
    get_presence,
    open_store,
    record_hit,
    save_snapshot,
)

from .helpers import get_scope, save_version


def test_size_limit_removes_invalidated_then_least_recently_used_versions(run_cli, monkeypatch):
    monkeypatch.setenv("NBCHECKPOINT_MAX_SIZE", "450 kb")
    first, second, third, invalidated = (save_version("fit") for _ in range(4))
    record_hit(first)
    run_cli(f"invalidate {invalidated.id}")
    save_version("fit")
    assert get_presence(first, second, third, invalidated) == [True, True, True, False]
    save_version("fit")
    assert get_presence(first, second, third) == [True, False, True]
    assert take_retention_messages()[-1].startswith("removed 1 old version of fit (100.")


def test_size_limit_keeps_required_versions(run_cli, monkeypatch):
    pinned = save_version("fit")
    run_cli("pin fit")
    old, adopted, used_by_b, last_hit, newest = (save_version("fit") for _ in range(5))
    adoption.request_adoption(open_store(), "a.ipynb", "fit", adopted)
    record_hit(used_by_b, "b.ipynb")
    record_hit(last_hit)
    shortest, furthest, latest = (
        save_snapshot("loop", "a" * 10, 1),
        save_snapshot("loop", "b" * 10, 9),
        save_snapshot("loop", "c" * 10, 2),
    )
    running = save_snapshot("busy", "d" * 10, 1, CheckpointStatus.RUNNING)
    save_snapshot("busy", "e" * 10, 5)
    old_step, *steps = (save_version("step", kind=CheckpointKind.STEP, code=code) for code in "011")
    monkeypatch.setenv("NBCHECKPOINT_MAX_SIZE", "0")
    save_version("other")
    assert all(
        get_presence(
            pinned, adopted, used_by_b, last_hit, newest, furthest, latest, running, *steps
        )
    )
    assert not any(get_presence(old, shortest, old_step))
    assert not list(open_store().root.rglob("aaaaaaaaaa.run"))


def test_clean_by_name_keeps_pinned_running_and_other_notebooks_versions(run_cli):
    pinned, unpinned, used_by_b = (
        save_version("fit"),
        save_version("fit"),
        save_version("fit", "b.ipynb"),
    )
    running = save_snapshot("fit", "a" * 10, 1, CheckpointStatus.RUNNING)
    run_cli(f"pin {pinned.id}")
    assert "Would free 100." in run_cli("clean fit --dry-run", "a.ipynb")
    assert unpinned.path.exists()
    assert "Kept 1 version pinned" in run_cli("clean fit", "a.ipynb")
    assert get_presence(pinned, unpinned, used_by_b, running) == [True, False, True, True]
    run_cli("unpin fit", "a.ipynb")
    run_cli("clean --all")
    assert get_presence(pinned, used_by_b, running) == [False, False, True]


@pytest.mark.parametrize("lines", [["clean {}"], ["invalidate {}", "clean"]])
def test_deleting_a_result_deletes_the_snapshots_of_its_run(run_cli, lines):
    """Otherwise the cell would resume from one, and produce the deleted values again."""
    same_run, other_run = save_snapshot("fit", "a" * 10, 1), save_snapshot("fit", "b" * 10, 2)
    result = save_version("fit", run_id="a" * 10)
    for line in lines:
        run_cli(line.format(result.id))
    assert get_presence(result, same_run, other_run) == [False, False, True]


def test_clean_parses_limits_with_units(run_cli):
    first, second, newest = (save_version("fit") for _ in range(3))
    assert "Nothing to remove" in run_cli("clean") and "Nothing" in run_cli(
        "clean --older-than 7 days"
    )
    run_cli("clean --max-size 0.25 MB fit")
    assert get_presence(first, second, newest) == [False, True, True]
    assert "Kept 1 version that notebooks still use" in run_cli("clean --older-than=0 s")
    assert get_presence(second, newest) == [False, True]
    assert json.loads(run_cli("clean --all --max-size 0 --json"))["bytes"] == 0
    for line, message in {
        "--max-size 20": "not a size",
        "--older-than 7": "not a duration",
        "fti": "No checkpoint",
    }.items():
        with pytest.raises(CheckpointError, match=message):
            run_cli(f"clean {line}")


def test_pinned_version_is_listed_as_pinned_and_survives_replacement(run_cli):
    first = save_version("fit")
    run_cli("pin fit")
    (row,) = json.loads(run_cli("list --json"))
    assert (row["pinned"], row["verbs"][-1]) == (True, "unpin")
    flushing.run_after_flush(lambda: open_store().remove_checkpoint(first))
    flushing.wait_until_flushed()
    assert "complete, pinned" in run_cli("list") and " of 10.0 GB" in run_cli("clean --dry-run")


def test_invalidation_is_kept_after_deletion_if_the_store_had_a_remote(run_cli, monkeypatch):
    local = save_version("local")
    run_cli("invalidate local")
    run_cli("clean")
    run_cli("clean")
    assert not open_store().read_marks(local.series).invalidated_ids
    with monkeypatch.context() as patch:
        patch.setenv("NBCHECKPOINT_REMOTE", "replica")
        invalidated, deleted = save_version("invalidated"), save_version("deleted")
    for line in ("invalidate invalidated", "clean", "clean deleted", "clean"):
        run_cli(line)
    for version in (invalidated, deleted):
        assert (
            not version.path.exists()
            and version.id in open_store().read_marks(version.series).invalidated_ids
        )


def test_draft_of_another_host_is_deleted_after_a_day_and_cannot_commit(run_cli, monkeypatch):
    directory = save_version("fit").path.with_name(f"20270101T000000000000-{'0' * 16}-{'1' * 10}")
    with pytest.raises(OSError), drafts.create_draft(directory) as commit_manifest:
        monkeypatch.setattr(processes, "_get_machine_id", lambda: "e" * 12)
        run_cli("clean")
        assert directory.exists()
        backdate_tree(directory, 2 * 86400)
        run_cli("clean")
        commit_manifest(b"{}")
    assert not directory.exists()


@pytest.mark.parametrize(
    "writer",
    [processes.get_process_name(), "e" * 12 + "-1", ""],
    ids=["live", "other host", "unknown"],
)
def test_shard_without_an_index_is_kept_for_an_hour(run_cli, writer):
    code_digest = AutosaveRole.SHARD.make_code_digest("a" * 10)
    destination = Destination(open_store(), AUTOSAVE_SERIES, code_digest, "a.ipynb")
    manifest = Manifest("autosave", "key", CheckpointKind.AUTOSAVE, writer_process=writer)
    shard = write_checkpoint(
        destination, manifest, CheckpointData({"values.joblib": [bytes(DATA_SIZE)]})
    )
    flushing.wait_until_limits_enforced()
    run_cli("clean --all")
    assert shard.is_present
    backdate_tree(shard.path, 3700)
    assert json.loads(run_cli("clean --dry-run --json"))["leftovers"] > DATA_SIZE
    assert shard.is_present
    assert json.loads(run_cli("clean --json"))["leftovers"] > DATA_SIZE
    assert not shard.path.exists()


def test_clean_removes_only_files_that_the_store_created(run_cli, monkeypatch):
    monkeypatch.setenv("NBCHECKPOINT_DIR", "my data")
    version = save_version("fit")
    lookalike = f"user-guide/checkpoints/{version.series}/{version.path.name}/x"
    user_paths = [Path("my data", name) for name in ("a.csv", ".12345678.tmp", lookalike)]
    user_paths += [
        version.path.with_name("notes.txt"),
        open_store().get_user_path("tails", "log"),
        Path("far/x"),
    ]
    for path in user_paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    (version.path / "link").symlink_to(Path("far").absolute())
    orphaned_paths = [
        version.path.with_name(name) for name in (".12345678.tmp", "0123456789.damaged")
    ]
    for path in orphaned_paths:
        path.touch()
    backdate_tree(Path("my data"), 100 * 86400)
    run_cli("clean --all")
    assert all(path.exists() for path in user_paths)
    assert not any(path.exists() for path in (version.path, *orphaned_paths))


def test_journal_size_is_bounded_under_repeated_hits(run_cli):
    first, second = save_version("fit"), save_version("fit")
    for _ in range(2000):
        record_hit(second)
        record_hit(first)
    assert len(open_store().read_journal()) < 1500
    (row,) = json.loads(run_cli("list --json"))
    assert (row["id"], row["version_count"]) == (first.id, 2)


def test_panel_deletes_only_the_versions_of_its_dry_run():
    confirmed, superseded_later = save_version("fit"), save_version("fit")
    plan = clean_old_versions(get_scope(), None, dry_run=True)
    assert plan["names"] == [{"name": "fit", "old": 1, "invalidated": 0, "freed": plan["freed"]}]
    assert plan["is_worth_asking"]
    save_version("fit")
    clean_old_versions(get_scope(), plan["ids"], dry_run=False)
    assert get_presence(confirmed, superseded_later) == [False, True]
