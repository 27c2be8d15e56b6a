"""Which checkpoints may be removed, in what order, and how much disk space that frees."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple, Self

from nbcheckpoint.errors import DamagedError, NewerFormatError
from nbcheckpoint.storage.adoption import list_requested_ids
from nbcheckpoint.storage.autosaves import (
    AUTOSAVE_SERIES,
    get_autosave_run_id,
    get_checkpoint_address,
    is_autosave_index,
    is_autosave_shard,
    remove_autosaves,
)
from nbcheckpoint.storage.catalog import (
    CatalogRow,
    add_call_rows,
    build_rows,
    list_all_versions,
    select_rows,
)
from nbcheckpoint.storage.cell_calls import (
    is_calls_version,
    list_used_call_ids,
    select_unfinished_calls,
)
from nbcheckpoint.storage.checkpoint import Checkpoint, filter_unfinished_runs
from nbcheckpoint.storage.checksums import MIN_SHARED_BYTES
from nbcheckpoint.storage.filesystem import fsync_paths, walk_files
from nbcheckpoint.storage.manifest import CheckpointKind, CheckpointStatus
from nbcheckpoint.storage.store import NO_NOTEBOOK, Store

type FileSizes = dict[Hashable, int]  # by the identity of a file, which its hard links share


@dataclass(frozen=True)
class RetentionLimits:
    """Limits beyond which old versions are removed. None means no limit."""

    max_size: int | None = None  # of the store, in bytes
    max_age: float | None = None  # seconds since a version was last saved or hit

    @classmethod
    def from_store(cls, store: Store) -> Self:
        """Return the limits in the settings of `store`."""
        return cls(store.settings.max_size, store.settings.max_age)


NO_LIMITS = RetentionLimits()


class RetentionReason(StrEnum):
    """Why a version is kept. The values appear in the JSON output of `clean`."""

    PINNED = "pinned"
    RUNNING = "running"
    OTHER_USER = "another user's"
    OTHER_NOTEBOOK = "another notebook's"
    AUTOSAVE_SHARD = "part of an autosave"
    USED_CALLS = "used by a kept version"
    NEWER_FORMAT = "newer format"
    NEWEST = "newest"  # a notebook needs it to hit, restore, resume or adopt
    WITHIN_LIMITS = "old"  # it could be removed, but no limit requires that


class Removal(NamedTuple):
    """A planned or completed removal of one version."""

    version: Checkpoint
    freed_size: int  # in bytes


class DiskUsage:
    """The disk space of some `checkpoints`, with each hard-linked file counted once."""

    def __init__(self, checkpoints: Iterable[Checkpoint]) -> None:
        self._sizes_by_directory = {
            checkpoint.directory: measure_checkpoint(checkpoint) for checkpoint in checkpoints
        }
        all_sizes = self._sizes_by_directory.values()
        self._link_counts = Counter(file_id for sizes in all_sizes for file_id in sizes)
        unique_sizes = {file_id: size for sizes in all_sizes for file_id, size in sizes.items()}
        self.total_size = sum(unique_sizes.values())

    def release_checkpoint(self, checkpoint: Checkpoint) -> int:
        """Stop counting `checkpoint`; return the size of the files that no other one shares."""
        sizes = self._sizes_by_directory.pop(checkpoint.directory, {})
        self._link_counts.subtract(sizes.keys())
        freed_size = sum(size for file_id, size in sizes.items() if not self._link_counts[file_id])
        self.total_size -= freed_size
        return freed_size


class RetentionPlan:
    """A scan of the whole `store`, and the removals that are planned on its basis.

    Call `add_removals`, then optionally `confirm_removals`, then `execute`.

    Attributes:
        versions_by_series: The checkpoints of each series, newest first.
        versions: The checkpoints of all series.
        usage: The disk space of the current user's checkpoints, less the planned removals.
        removals: The planned removals, by checkpoint id.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self.versions_by_series = list_all_versions(store)
        self.versions = [
            version for versions in self.versions_by_series.values() for version in versions
        ]
        self.usage = DiskUsage(filter(self._is_stored_locally, self.versions))
        self.removals: dict[str, Removal] = {}
        self._last_use_times = {entry.id: entry.time for entry in store.read_journal()}
        adopted_ids = list_requested_ids(store)
        self._snapshots_by_run_id = defaultdict[str, list[Checkpoint]](list)
        for version in self.versions:
            if version.summary.is_unfinished:
                self._snapshots_by_run_id[version.summary.run_id].append(version)
        self._notebooks_by_needed_id = defaultdict[str, set[str]](set)
        for row in build_rows(store, self.versions_by_series):
            for version in _select_needed_versions(row, adopted_ids):
                self._notebooks_by_needed_id[version.id].add(row.notebook)
        self._needed_ids = set(self._notebooks_by_needed_id)
        # The calls of a cell are kept while a version has used them, or its last run is unfinished.
        self._calls_by_id = {
            version.id: version for version in filter(is_calls_version, self.versions)
        }
        self._call_use_counts = Counter[str]()
        if self._calls_by_id:
            for version in self.versions:
                self._call_use_counts.update(list_used_call_ids(version))
            unfinished_calls = filter(_is_valid, select_unfinished_calls(self.versions))
            self._needed_ids |= {version.id for version in unfinished_calls}
        # An autosave index refers to its shards, and to cell checkpoints that hold its variables.
        indexes = list(filter(is_autosave_index, self.versions))
        self._by_address: dict[str, Checkpoint] = {}
        if indexes:
            self._by_address = {
                get_checkpoint_address(version): version for version in self.versions
            }
        self._reference_counts = Counter(
            address for index in indexes for address in set(index.summary.required_checkpoints)
        )
        for index in indexes:
            if _is_valid(index) or index.is_pinned:
                required = self._resolve_addresses(index.summary.required_checkpoints)
                self._needed_ids |= {
                    version.id for version in (index, *required) if _is_valid(version)
                }

    def get_retention_reason(
        self, version: Checkpoint, *, include_needed: bool = False
    ) -> RetentionReason | None:
        """Return why `version` must be kept, or None if it may be removed.

        Args:
            include_needed: Also allow the removal of versions that notebooks still need, and of
                those in a newer format.
        """
        if version.is_pinned:
            return RetentionReason.PINNED
        if version.summary.is_unfinished and version.run_files.is_running:
            return RetentionReason.RUNNING
        if not self.store.is_owned(version):
            return RetentionReason.OTHER_USER
        if is_autosave_shard(version):
            return RetentionReason.AUTOSAVE_SHARD
        if include_needed:
            return None
        if isinstance(version.load_error, NewerFormatError):
            return RetentionReason.NEWER_FORMAT
        if self._call_use_counts[version.id] and _is_valid(version):
            return RetentionReason.USED_CALLS
        return RetentionReason.NEWEST if version.id in self._needed_ids else None

    def is_needed_elsewhere(self, version: Checkpoint, notebook: str) -> bool:
        """Return whether a notebook other than `notebook` needs `version`."""
        return bool(self._notebooks_by_needed_id.get(version.id, set()) - {notebook, NO_NOTEBOOK})

    def list_unreferenced_shards(self) -> list[Checkpoint]:
        """Return the user's local autosave shards that no index requires after the removals."""
        return [
            shard
            for shard in filter(is_autosave_shard, self.versions_by_series.get(AUTOSAVE_SERIES, ()))
            if self._is_stored_locally(shard) and not self._is_referenced(shard)
        ]

    def add_removals(self, versions: Iterable[Checkpoint]) -> None:
        """Plan the removal of `versions`, with the snapshots and shards that depend on them."""
        for version in versions:
            if version.id in self.removals:
                continue
            # Without its result, a run would look unfinished and be resumed from a snapshot.
            if not version.summary.is_unfinished:
                snapshots = self._snapshots_by_run_id.get(version.summary.run_id, ())
                self.add_removals(filter(self._is_removable_snapshot, snapshots))
            addresses = set(version.summary.required_checkpoints)
            self._reference_counts.subtract(addresses)
            released_shards = [
                shard
                for shard in filter(is_autosave_shard, self._resolve_addresses(addresses))
                if not self._is_referenced(shard)
            ]
            freed_size = sum(map(self.usage.release_checkpoint, (version, *released_shards)))
            self.removals[version.id] = Removal(version, freed_size)
            self._release_calls(version)

    def select_excess(
        self, candidates: Iterable[Checkpoint], limits: RetentionLimits
    ) -> Iterator[Checkpoint]:
        """Yield those of `candidates` that must be removed to meet `limits`, least valuable first.

        Pass the iterator itself to `add_removals`: each item depends on the remaining `usage`.
        """
        ranked = sorted(candidates, key=self._get_rank)
        if limits.max_age is not None:
            for version in ranked:
                if time.time() - self._get_last_use_time(version) >= limits.max_age:
                    yield version
        if limits.max_size is not None:
            for version in ranked:
                if self.usage.total_size <= limits.max_size:
                    return
                yield version

    def confirm_removals(self) -> RetentionPlan:
        """Scan the store again; return a plan with the removals whose rank is the same in both.

        A transient failure to read a manifest, mark or journal makes a version look unneeded.
        """
        if not self.removals:
            return self
        new_plan = RetentionPlan(self.store)
        ranks = {version.id: self._get_rank(version) for version, _ in self.removals.values()}
        confirmed = {
            version.id: version
            for version in new_plan.versions
            if ranks.get(version.id) == new_plan._get_rank(version)
            and not (new_plan._call_use_counts[version.id] and _is_valid(version))
        }
        new_plan.add_removals(filter(None, map(confirmed.get, self.removals)))
        return new_plan

    def execute(self, *, in_remote: bool = False) -> list[Removal]:
        """Remove the planned versions; return the removals that took place.

        Args:
            in_remote: Also remove complete versions from the remote. By default the purpose is to
                free local space, and the remote keeps the versions that could still hit.
        """
        self._fsync_replacements()
        index_ids = [
            version.id for version, _ in self.removals.values() if is_autosave_index(version)
        ]
        if index_ids:
            remove_autosaves(self.store, index_ids, [])
        completed: dict[str, Removal] = {}
        for checkpoint_id, removal in self.removals.items():
            local_only = not in_remote and removal.version.status is CheckpointStatus.COMPLETE
            if self.store.remove_checkpoint(removal.version, local_only=local_only):
                completed[checkpoint_id] = removal
        remaining_run_ids = {
            version.summary.run_id for version in self.versions if version.id not in completed
        }
        for version, _ in completed.values():
            has_ended = version.summary.is_unfinished and not version.run_files.is_running
            if has_ended and version.summary.run_id not in remaining_run_ids:
                version.run_files.remove_files()
        return list(completed.values())

    def _fsync_replacements(self) -> None:
        """Make the versions that supersede the removed ones, and the journals, durable."""
        retained_ids = self._needed_ids - self.removals.keys()
        affected_series = {removal.version.series for removal in self.removals.values()}
        if not affected_series:
            return
        file_groups = [
            version.file_paths
            for series in affected_series
            for version in self.versions_by_series.get(series, ())
            if version.id in retained_ids and self.store.is_owned(version)
        ]
        journal_paths = self.store.get_user_path("notebooks").glob("*.jsonl")
        for paths in (*file_groups, journal_paths):
            with suppress(FileNotFoundError):
                fsync_paths(*paths)

    def _release_calls(self, version: Checkpoint) -> None:
        """Plan the removal of the calls that no version but the removed `version` has used."""
        call_ids = list_used_call_ids(version) if self._calls_by_id else []
        self._call_use_counts.subtract(call_ids)
        used_calls = filter(None, map(self._calls_by_id.get, call_ids))
        self.add_removals(calls for calls in used_calls if not self.get_retention_reason(calls))

    def _resolve_addresses(self, addresses: Iterable[str]) -> Iterator[Checkpoint]:
        return filter(None, map(self._by_address.get, addresses))

    def _is_stored_locally(self, version: Checkpoint) -> bool:
        return self.store.is_owned(version) and not self.store.is_remote_only(version)

    def _is_referenced(self, version: Checkpoint) -> bool:
        return bool(self._reference_counts[get_checkpoint_address(version)])

    def _is_removable_snapshot(self, snapshot: Checkpoint) -> bool:
        return not (
            self._is_referenced(snapshot)
            or self.get_retention_reason(snapshot, include_needed=True)
        )

    def _get_rank(self, version: Checkpoint) -> tuple[bool, bool, float]:
        """Return the sort key: invalidated versions first, then unneeded ones, then by last use."""
        return _is_valid(version), version.id in self._needed_ids, self._get_last_use_time(version)

    def _get_last_use_time(self, version: Checkpoint) -> float:
        use_times = (self._last_use_times.get(entry_id, 0) for entry_id in get_journal_ids(version))
        return max(version.summary.created_at, *use_times)


class RemovalResult(NamedTuple):
    """The result of `remove_versions`."""

    plan: RetentionPlan
    removals: list[Removal]
    kept_counts: dict[RetentionReason, int]  # of the selected versions that were not removed


def get_journal_ids(version: Checkpoint) -> tuple[str, str]:
    """Return the ids by which a journal entry can refer to `version`: its own and its run's."""
    run_id = get_autosave_run_id(version) if is_autosave_index(version) else version.summary.run_id
    return version.id, run_id


def remove_versions(
    store: Store,
    notebook: str | None,
    targets: Sequence[str],
    *,
    limits: RetentionLimits = NO_LIMITS,
    include_newest: bool = False,
    dry_run: bool = False,
    allowed_ids: Container[str] | None = None,
) -> RemovalResult:
    """Remove versions of `targets`, or if there are none, of all rows of `notebook`.

    With `limits`, old versions are removed until the limits are met. Without limits, all selected
    versions are removed if `targets` or `include_newest` is given, and otherwise the invalidated
    versions and those beyond the limits in the settings.

    Args:
        notebook: The notebook's name, or None for the whole store.
        targets: Names or ids, as for `select_rows`.
        include_newest: Also remove the versions that notebooks still need.
        dry_run: Only plan the removals.
        allowed_ids: Consider only these versions, such as those of an earlier dry run.

    Raises:
        CheckpointError: A target is unknown or ambiguous.
    """
    removes_all = limits == NO_LIMITS and (include_newest or bool(targets))
    # A size limit applies to the local disk, so it never removes a usable version from the remote.
    in_remote = removes_all or (limits.max_age is not None and limits.max_size is None)
    if in_remote:  # The view has all notebooks, as one on another machine may need a version.
        store = store.listener.fetch_view(store)
    rows = select_rows(store, notebook, targets)
    # The calls of a version that is selected by its id are removed once no other has used them.
    named_rows = [row for row in rows if row.current.id not in targets]
    selected_ids = {
        version.id
        for row in (*rows, *add_call_rows(store, notebook, named_rows))
        for version in row.versions
        if allowed_ids is None or version.id in allowed_ids
    }
    plan = RetentionPlan(store)
    versions = [version for version in plan.versions if version.id in selected_ids]
    reasons = {
        version.id: plan.get_retention_reason(version, include_needed=include_newest or removes_all)
        for version in versions
    }
    shared_versions = [
        version
        for version in versions
        if notebook and not reasons[version.id] and plan.is_needed_elsewhere(version, notebook)
    ]
    reasons |= {version.id: RetentionReason.OTHER_NOTEBOOK for version in shared_versions}
    if notebook and removes_all and not dry_run:
        for version in shared_versions:
            store.invalidate_versions(version.series, [], [version.id], [notebook])
    candidates = [version for version in versions if reasons[version.id] is None]
    if removes_all:
        plan.add_removals(candidates)
    elif limits == NO_LIMITS:
        plan.add_removals(version for version in candidates if not _is_valid(version))
        plan.add_removals(plan.select_excess(candidates, RetentionLimits.from_store(store)))
    else:
        plan.add_removals(plan.select_excess(candidates, limits))
    if dry_run:
        removals = list(plan.removals.values())
    elif removes_all:
        removals = _remove_permanently(plan, targets)
    else:
        plan = plan.confirm_removals()
        removals = plan.execute(in_remote=in_remote)
    if not dry_run:
        store.listener.send_pending_changes(store)
    kept_counts = Counter(
        reasons[version.id] or RetentionReason.WITHIN_LIMITS
        for version in versions
        if version.id not in plan.removals
    )
    return RemovalResult(plan, removals, dict(kept_counts))


def _remove_permanently(plan: RetentionPlan, targets: Sequence[str]) -> list[Removal]:
    """Execute `plan`, with invalidations so that an unreachable remote cannot restore copies."""
    if not plan.store.has_had_remote:
        return plan.execute()
    try:
        _invalidate_removals(plan, targets)
    except OSError:  # The disk may be full, so free the space first.
        removals = plan.execute(in_remote=True)
        _invalidate_removals(plan, targets)
        return removals
    return plan.execute(in_remote=True)


def _invalidate_removals(plan: RetentionPlan, targets: Sequence[str]) -> None:
    for series in {removal.version.series for removal in plan.removals.values()}:
        versions = plan.versions_by_series[series]
        removed_ids = [version.id for version in versions if version.id in plan.removals]
        retained_ids = [version.id for version in versions if version.id not in plan.removals]
        # A name, unlike an id, also covers the versions that only other machines have. That must
        # not apply to autosaves, whose later indexes still require older shards.
        covers_unseen = set(removed_ids).isdisjoint(targets) and series != AUTOSAVE_SERIES
        versions[0].marks.invalidate(removed_ids, retained_ids, [], covers_unseen=covers_unseen)


def _is_valid(version: Checkpoint) -> bool:
    return version.status is not CheckpointStatus.INVALIDATED


def _select_needed_versions(row: CatalogRow, adopted_ids: set[str]) -> list[Checkpoint]:
    """Return the versions of `row` that its notebook needs to hit, restore, resume or adopt."""
    if is_calls_version(row.current):  # The versions of their cell decide.
        return []
    valid = list(filter(_is_valid, row.versions))
    intact = [version for version in valid if not isinstance(version.load_error, DamagedError)]
    finished = [version for version in intact if not version.summary.is_unfinished]
    unfinished = [
        version for version in filter_unfinished_runs(intact) if version.summary.is_unfinished
    ]
    unfinished.sort(
        key=lambda version: (not version.summary.uncacheable_reason, version.summary.seconds)
    )
    needed = [
        *finished[:1],  # the newest result
        *unfinished[-1:],  # the resumable snapshot with the most work
        *(version for version in valid if version is row.current or version.id in adopted_ids),
    ]
    # All snapshots of a needed run are needed. So are all versions of a needed step with the same
    # code, because processes that start a step at the same time each create one.
    run_ids = {version.summary.run_id for version in needed} - {""}
    step_digests = {
        version.code_digest for version in needed if version.kind is CheckpointKind.STEP
    }
    return needed + [
        version
        for version in valid
        if version.summary.run_id in run_ids or version.code_digest in step_digests
    ]


def measure_checkpoint(checkpoint: Checkpoint) -> FileSizes:
    """Return the sizes of the files of `checkpoint`, in bytes."""
    summary = checkpoint.summary
    # No manifest lists these files.
    if not summary.key or summary.kind is CheckpointKind.STEP or checkpoint.is_incremental:
        return _measure_files(walk_files(checkpoint.directory))
    files = summary.files
    large_names = tuple(name for name, (size, _) in files.items() if size >= MIN_SHARED_BYTES)
    # Small files are never shared, so they count as one file and need no `stat`.
    small_size = sum(size for size, _ in files.values() if size < MIN_SHARED_BYTES)
    sizes: FileSizes = {checkpoint.directory: small_size + checkpoint.manifest_size}
    if large_names:
        sizes |= _measure_immutable_files(checkpoint.directory, large_names)
    return sizes


@lru_cache(maxsize=20_000)
def _measure_immutable_files(directory: str, names: tuple[str, ...]) -> FileSizes:
    return _measure_files(os.path.join(directory, name) for name in names)


def _measure_files(paths: Iterable[str]) -> FileSizes:
    sizes: FileSizes = {}
    for path in paths:
        with suppress(OSError):
            stat_result = os.lstat(path)
            # Some file systems have no inode numbers.
            file_id = (stat_result.st_dev, stat_result.st_ino) if stat_result.st_ino else path
            sizes[file_id] = stat_result.st_size
    return sizes
