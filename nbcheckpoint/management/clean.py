"""The `clean` command and the size of a store, as JSON values whose keys are public."""

from collections.abc import Container, Sequence
from operator import itemgetter
from typing import TypedDict

from nbcheckpoint.management.operations import CommandScope
from nbcheckpoint.storage.catalog import list_rows
from nbcheckpoint.storage.garbage_collection import remove_orphaned_files
from nbcheckpoint.storage.manifest import CheckpointStatus
from nbcheckpoint.storage.retention import (
    DiskUsage,
    RetentionLimits,
    RetentionReason,
    remove_versions,
)
from nbcheckpoint.storage.store import Store

# A panel does not offer to delete orphaned files up to this size. An undo alone leaves some.
_NEGLIGIBLE_BYTES = 10_000


class StoreSize(TypedDict):
    """The size of a store and its `max_size` setting, in bytes."""

    bytes: int
    limit: int


class RemovedVersion(TypedDict):
    """A version that was deleted, and the number of bytes that this freed."""

    name: str
    id: str
    series: str
    status: CheckpointStatus
    freed: int


class CleanReport(StoreSize):
    """What `clean` deleted, or would delete, and the size of the store afterwards."""

    dry_run: bool
    in_remote: bool  # whether the remote's copies are deleted too
    removed: list[RemovedVersion]
    kept: dict[RetentionReason, int]  # version counts
    leftovers: int  # bytes of orphaned files
    freed: int  # bytes, including `leftovers`


class RemovalTotals(TypedDict):
    """The numbers of old and invalidated versions removed from `name`, and the bytes freed."""

    name: str
    old: int
    invalidated: int
    freed: int


class PanelCleanReport(TypedDict):
    """What a panel's Clean button deleted, or would delete."""

    ids: list[str]
    names: list[RemovalTotals]  # largest first
    leftovers: int
    freed: int
    is_worth_asking: bool  # whether enough can be deleted to ask the user for confirmation
    has_remote: bool


def measure_store(store: Store) -> StoreSize:
    """Return the disk usage of all rows of `store`, and the store's limit."""
    rows = list_rows(store)
    checkpoints = (checkpoint for row in rows for checkpoint in (*row.versions, *row.shards))
    return {"bytes": DiskUsage(checkpoints).total_size, "limit": store.settings.max_size}


def clean_checkpoints(
    scope: CommandScope,
    targets: Sequence[str],
    *,
    older_than: float | None = None,
    max_size: int | None = None,
    include_newest: bool = False,
    dry_run: bool = False,
    allowed_ids: Container[str] | None = None,
) -> CleanReport:
    """Delete versions and orphaned files, and return a report.

    With a limit, delete old versions until it is met. With no limit, delete all versions if
    `targets` or `include_newest` is given, and otherwise those that are invalidated or exceed the
    limits in the settings.

    Args:
        scope: The checkpoints among which `targets` are looked up.
        targets: Names, series or ids. If empty, all rows in `scope`.
        older_than: The age limit, in seconds since a version's last use.
        max_size: The size limit of the store, in bytes.
        include_newest: Also delete the newest versions.
        dry_run: Delete nothing, and report what would be deleted.
        allowed_ids: Consider only the versions with these ids, such as those of a dry run.
    """
    plan, removals, kept_counts = remove_versions(
        scope.store,
        scope.notebook,
        targets,
        limits=RetentionLimits(max_size, older_than),
        include_newest=include_newest,
        dry_run=dry_run,
        allowed_ids=allowed_ids,
    )
    orphaned_size = remove_orphaned_files(plan, dry_run=dry_run)
    return {
        "dry_run": dry_run,
        "in_remote": bool(plan.store.remote_cache_directory),
        "removed": [
            {
                "name": version.summary.name,
                "id": version.id,
                "series": version.series,
                "status": version.status,
                "freed": freed_size,
            }
            for version, freed_size in removals
        ],
        "kept": kept_counts,
        "leftovers": orphaned_size,
        "freed": orphaned_size + sum(removal.freed_size for removal in removals),
        "bytes": plan.usage.total_size,
        "limit": scope.store.settings.max_size,
    }


def clean_old_versions(
    scope: CommandScope, allowed_ids: Container[str] | None, *, dry_run: bool
) -> PanelCleanReport:
    """Run `clean --max-size 0` on `scope`, and return a report by name.

    Args:
        scope: The checkpoints to clean.
        allowed_ids: The `ids` of a dry run, so that only confirmed versions are deleted, or None.
        dry_run: Delete nothing, and report what would be deleted.
    """
    report = clean_checkpoints(scope, [], max_size=0, dry_run=dry_run, allowed_ids=allowed_ids)
    totals_by_name: dict[str, RemovalTotals] = {}
    for version in report["removed"]:
        totals = totals_by_name.setdefault(
            version["name"], RemovalTotals(name=version["name"], old=0, invalidated=0, freed=0)
        )
        if version["status"] is CheckpointStatus.INVALIDATED:
            totals["invalidated"] += 1
        else:
            totals["old"] += 1
        totals["freed"] += version["freed"]
    return {
        "ids": [version["id"] for version in report["removed"]],
        "names": sorted(totals_by_name.values(), key=itemgetter("freed"), reverse=True),
        "leftovers": report["leftovers"],
        "freed": report["freed"],
        "is_worth_asking": bool(totals_by_name) or report["leftovers"] > _NEGLIGIBLE_BYTES,
        "has_remote": bool(scope.store.settings.remote),
    }
