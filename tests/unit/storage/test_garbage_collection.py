import time

from nbcheckpoint.storage import garbage_collection
from nbcheckpoint.storage.garbage_collection import remove_orphaned_files, take_retention_messages
from nbcheckpoint.storage.retention import RetentionPlan

from .factories import backdate_tree, get_presence, record_hit, save_checkpoint


def test_a_superseded_version_is_removed_after_max_age(monkeypatch):
    monkeypatch.setenv("NBCHECKPOINT_MAX_AGE", "7 days")
    with monkeypatch.context() as past:
        past.setattr(time, "time", lambda get_time=time.time: get_time() - 8 * 86400)
        only, unused, used = map(save_checkpoint, ["only", "fit", "fit"])
    record_hit(used)
    save_checkpoint("fit")
    assert get_presence(only, unused, used) == [True, False, True]
    assert "unused for over 7 days" in take_retention_messages()[0]


def test_a_save_within_the_limits_does_not_scan_the_store(monkeypatch):
    save_checkpoint()
    scanned_stores = []
    monkeypatch.setattr(garbage_collection, "RetentionPlan", scanned_stores.append)
    save_checkpoint()
    assert scanned_stores == []


def test_passes_over_a_large_store_are_rate_limited_until_it_is_well_over_max_size(monkeypatch):
    monkeypatch.setattr(garbage_collection, "_SMALL_STORE_VERSION_COUNT", 0)
    monkeypatch.setattr(garbage_collection, "_PASS_INTERVAL_SECONDS_PER_VERSION", 1000)
    monkeypatch.setattr(garbage_collection, "_MAX_SIZE_LOG_LINES", 2)
    monkeypatch.setenv("NBCHECKPOINT_MAX_SIZE", "5 MB")
    versions = [save_checkpoint() for _ in range(50)]
    version_counts = []
    for _ in range(4):
        version_counts.append(sum(get_presence(*versions)))
        versions.append(save_checkpoint())
    assert version_counts == [49, 50, 51, 49]


def test_only_old_orphans_with_the_stores_own_names_are_removed(store):
    version = save_checkpoint()
    draft = version.path.with_name(f"20270101T000000000000-{'0' * 16}-{'1' * 10}")
    draft.mkdir()
    names = ".12345678.tmp", "0123456789.damaged", "0123456789.run"
    orphans = [draft / "values.joblib", *map(version.path.with_name, names)]
    user_file = version.path.with_name("notes.txt")
    for path in (*orphans, user_file):
        path.write_bytes(b"x")
    assert remove_orphaned_files(RetentionPlan(store)) == 0
    backdate_tree(store.root, 2 * 86400)
    assert remove_orphaned_files(RetentionPlan(store), dry_run=True) == len(orphans)
    assert remove_orphaned_files(RetentionPlan(store)) == len(orphans)
    assert set(version.path.parent.iterdir()) == {version.path, user_file}
