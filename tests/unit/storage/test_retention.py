from nbcheckpoint.storage.manifest import CheckpointStatus
from nbcheckpoint.storage.retention import (
    RetentionLimits,
    RetentionPlan,
    RetentionReason,
    remove_versions,
)

from .factories import DATA_SIZE, NOTEBOOK, get_presence, record_hit, save_checkpoint, save_snapshot


def test_a_size_limit_removes_invalidated_and_then_least_recently_used_versions(store):
    used, unused, newest, invalidated = (save_checkpoint() for _ in range(4))
    record_hit(used)
    record_hit(newest)
    store.invalidate_versions(invalidated.series, [invalidated.id])
    result = remove_versions(store, None, [], limits=RetentionLimits(max_size=3 * DATA_SIZE))
    assert [removal.version.id for removal in result.removals] == [invalidated.id, unused.id]
    assert result.kept_counts == {RetentionReason.NEWEST: 1, RetentionReason.WITHIN_LIMITS: 1}


def test_removal_by_name_keeps_pinned_and_running_versions(store):
    pinned, plain = save_checkpoint(), save_checkpoint()
    running = save_snapshot("fit", "a" * 10, 1, CheckpointStatus.RUNNING)
    store.pin_checkpoint(pinned)
    (removal,) = remove_versions(store, NOTEBOOK, ["fit"], dry_run=True).removals
    assert (removal.version.id, plain.is_present) == (plain.id, True)
    result = remove_versions(store, NOTEBOOK, ["fit"])
    assert result.kept_counts == {RetentionReason.PINNED: 1, RetentionReason.RUNNING: 1}
    assert get_presence(pinned, plain, running) == [True, False, True]


def test_confirmation_drops_a_version_that_was_used_since_the_scan(store):
    used, unused, _ = (save_checkpoint() for _ in range(3))
    plan = RetentionPlan(store)
    plan.add_removals(plan.versions[1:])
    record_hit(used)
    assert list(plan.confirm_removals().removals) == [unused.id]
