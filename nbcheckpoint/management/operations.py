"""The commands that change or verify a store, and the scope of checkpoints that they act on."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, NotRequired, TypedDict, final

from nbcheckpoint.errors import (
    CheckpointError,
    DamagedError,
    NewerFormatError,
    ReplacedError,
    UntrustedError,
)
from nbcheckpoint.management.listing import (
    RowAction,
    VersionSummary,
    describe_version,
    list_actions,
)
from nbcheckpoint.remote import sync
from nbcheckpoint.remote.progress_bar import show_progress_bar
from nbcheckpoint.storage import adoption, autosaves, catalog
from nbcheckpoint.storage.call_index import CallIndex, get_call_index
from nbcheckpoint.storage.catalog import CatalogRow
from nbcheckpoint.storage.checkpoint import Checkpoint, filter_unfinished_runs
from nbcheckpoint.storage.filesystem import get_unique_time
from nbcheckpoint.storage.manifest import CheckpointKind, CheckpointStatus
from nbcheckpoint.storage.marks import MarkSuffix
from nbcheckpoint.storage.pack import PackRecord
from nbcheckpoint.storage.signing import ensure_signer
from nbcheckpoint.storage.store import Store
from nbcheckpoint.storage.switches import Switch, is_switch_on, set_switch

# A running cell or autosave may replace a checkpoint during a pull, which then lists again.
_MAX_PULL_ATTEMPTS = 5


@dataclass(frozen=True)
class CommandScope:
    """The checkpoints of `notebook` in `store`, or those of all notebooks if it is None."""

    store: Store
    notebook: str | None = None

    def select_rows(self, targets: Sequence[str] = ()) -> list[CatalogRow]:
        """Return the rows for `targets` (names, series or ids), or all rows if there are none.

        Raises:
            CheckpointError: A target is unknown or ambiguous.
        """
        return catalog.select_rows(self.store, self.notebook, targets)

    def select_rows_with_calls(self, targets: Sequence[str] = ()) -> list[CatalogRow]:
        """Return `select_rows(targets)`, followed by the rows of the calls of those cells."""
        return catalog.add_call_rows(self.store, self.notebook, self.select_rows(targets))

    def fetch_remote_view(self) -> CommandScope:
        """Return this scope, extended by the remote's checkpoints if the remote is reachable."""
        return replace(self, store=sync.fetch_view(self.store, self.notebook, force=True))


# Switches


def is_notebook_switch_on(scope: CommandScope, switch: Switch) -> bool:
    """Return whether `switch` is on for the notebook of `scope`."""
    return is_switch_on(scope.store, _require_notebook(scope), switch)


def set_notebook_switch(scope: CommandScope, switch: Switch, is_enabled: bool) -> None:
    """Turn `switch` on or off for the notebook of `scope`. Its kernel checks before each cell."""
    set_switch(scope.store, _require_notebook(scope), switch, is_enabled)
    if is_enabled or switch is not Switch.AUTOSAVE:
        return
    # From now on, cells change variables without the existing autosaves recording it.
    for row in scope.select_rows():
        for index in filter(autosaves.is_autosave_index, row.versions):
            autosaves.record_stale_variables(scope.store, index.id, {autosaves.ANY_VARIABLE})


def _require_notebook(scope: CommandScope) -> str:
    if scope.notebook is None:
        raise CheckpointError("Autosave is a setting of one notebook. Switch it in that notebook.")
    return scope.notebook


# Actions on rows


@final
class ChangeResult(TypedDict):
    """The outcome, for one row, of any action but `adopt`. The REST API returns these keys."""

    name: str
    versions: NotRequired[int]  # the number that were changed; for `invalidate`, `pin` and inverses
    status: NotRequired[CheckpointStatus]  # of the current version; for `pin`
    withdrawn: NotRequired[bool]  # whether an adoption was pending; for `undo-adopt`
    obstacle: NotRequired[str]  # why the cell cannot pause now, if it cannot; for `pause`


@final
class AdoptionResult(VersionSummary):
    """The version that was adopted for `name`."""

    name: str


type ActionResult = ChangeResult | AdoptionResult


class _Operation(NamedTuple):
    """The implementation of an action, and its use of the remote."""

    execute: Callable[[CommandScope, Sequence[str]], list[ActionResult]]
    reads_remote: bool = False  # it also applies to versions that only the remote has
    writes_remote: bool = False  # its marks are uploaded before it returns


def apply_action(
    action: RowAction, scope: CommandScope, targets: Sequence[str]
) -> list[ActionResult]:
    """Apply `action` locally and in the remote, and return a result for each row.

    Args:
        action: One of `STORE_ACTIONS`.
        scope: The checkpoints among which `targets` are looked up.
        targets: Names, series or ids. If empty, all rows in `scope`.

    Raises:
        CheckpointError: A target is unknown, or cannot be paused or adopted.
    """
    operation = _OPERATIONS[action]
    if operation.reads_remote:
        scope = scope.fetch_remote_view()
    results = operation.execute(scope, targets)
    if operation.writes_remote:
        sync.upload_metadata_changes(scope.store)
    return results


def _invalidate_rows(scope: CommandScope, targets: Sequence[str]) -> list[ActionResult]:
    """Invalidate `targets`. A version that another notebook uses stays valid for that one."""
    results: list[ActionResult] = []
    rows = scope.select_rows_with_calls(targets)
    shared_ids: set[str] = set()
    if scope.notebook:
        versions = [version for row in rows for version in row.versions]
        view = scope.store
        if view.remote_cache_directory:  # Other machines' notebooks may use them too.
            view = sync.fetch_view(view, None, {version.series for version in versions})
        shared_ids = catalog.list_shared_ids(view, scope.notebook, versions)
    for row in rows:
        valid_versions = [
            version
            for version in row.versions
            if version.status is not CheckpointStatus.INVALIDATED
        ]
        hidden_ids = [version.id for version in row.other_versions]
        hidden_ids += [version.id for version in valid_versions if version.id in shared_ids]
        for series in dict.fromkeys(version.series for version in valid_versions):
            # A name, unlike an id, also covers the versions that only other machines have. That
            # does not hold for autosave, whose later states still use older shards.
            covers_unseen = (
                scope.store.has_had_remote
                and row.current.id not in targets
                and series != autosaves.AUTOSAVE_SERIES
            )
            ids = [
                version.id
                for version in valid_versions
                if version.series == series and version.id not in shared_ids
            ]
            scope.store.invalidate_versions(
                series, ids, hidden_ids, [row.notebook], covers_unseen=covers_unseen
            )
        results.append({"name": row.name, "versions": len(valid_versions)})
    return results


def _undo_invalidations(scope: CommandScope, targets: Sequence[str]) -> list[ActionResult]:
    results: list[ActionResult] = []
    for row in scope.select_rows_with_calls(targets):
        ids = {version.id for version in row.versions}
        version_count = 0
        for series in dict.fromkeys(version.series for version in row.versions):
            version_count += len(scope.store.undo_invalidation(series, ids, row.notebook))
        results.append({"name": row.name, "versions": version_count})
    return results


def _pin_rows(scope: CommandScope, targets: Sequence[str]) -> list[ActionResult]:
    """Exempt the existing versions of `targets` from cleaning."""
    # A running cell replaces its snapshots, and they are not cleaned while it runs.
    unpinnable_statuses = (CheckpointStatus.INVALIDATED, CheckpointStatus.RUNNING)
    results: list[ActionResult] = []
    for row in scope.select_rows(targets):
        versions = [
            version for version in row.versions if version.status not in unpinnable_statuses
        ]
        if not all(version.is_pinned for version in versions) or row.current.id in targets:
            for version in versions:
                # An earlier pin becomes individual, so that `unpin` reverts only this action.
                is_individual = version.is_pinned or version.id in targets
                scope.store.pin_checkpoint(version, is_individual=is_individual)
        results.append({"name": row.name, "versions": len(versions), "status": row.current.status})
    return results


def _unpin_rows(scope: CommandScope, targets: Sequence[str]) -> list[ActionResult]:
    """Remove the pins of `targets`. An older version's own pin goes only if it is the last one."""
    results: list[ActionResult] = []
    for row in scope.select_rows(targets):
        pinned_versions = [version for version in row.versions if version.is_pinned]
        versions = [
            version
            for version in pinned_versions
            if version is row.current or not version.marks.has_individual_pin(version.id)
        ] or pinned_versions
        for version in versions:
            scope.store.unpin_checkpoint(version)
        results.append({"name": row.name, "versions": len(versions)})
    return results


def _pause_runs(scope: CommandScope, targets: Sequence[str]) -> list[ActionResult]:
    """Request that the running cells of `targets` pause at their next safepoint."""
    results: list[ActionResult] = []
    for row in scope.select_rows(targets):
        versions = [
            version for version in row.versions if version.status is CheckpointStatus.RUNNING
        ]
        if not versions:
            raise CheckpointError(f"{row.name} is not running, so there is nothing to pause.")
        result: ChangeResult = {"name": row.name}
        for version in versions:
            version.run_files.request_pause()
            if obstacle := version.run_files.read_state().pause_obstacle:
                result["obstacle"] = obstacle
        results.append(result)
    return results


def _request_adoptions(scope: CommandScope, targets: Sequence[str]) -> list[ActionResult]:
    """Make each cell's next run adopt its furthest unfinished run, or else its last result.

    A step adopts the calls of all its valid versions.
    """
    rows = scope.select_rows(targets)
    results: list[ActionResult] = []
    for name in dict.fromkeys(row.name for row in rows):
        named_rows = [row for row in rows if row.name == name]  # Unnamed cells may share a name.
        latest_row = named_rows[-1]
        candidates = [
            version
            for row in reversed(named_rows)
            for version in (row.current, *row.versions)
            if RowAction.ADOPT in list_actions(version)
        ]
        step_results = _request_step_adoptions(scope, named_rows)
        results += step_results
        if not candidates:
            if step_results:
                continue
            reason = _explain_unadoptable(latest_row.current)
            raise CheckpointError(f"{name} cannot be adopted: {reason}.")
        adopted = max(filter_unfinished_runs(candidates), key=_rank_snapshot, default=candidates[0])
        adoption.request_adoption(scope.store, latest_row.notebook, name, adopted)
        results.append({"name": name, **describe_version(adopted)})
    return results


def _request_step_adoptions(scope: CommandScope, rows: list[CatalogRow]) -> list[ActionResult]:
    """Make each step among `rows` adopt the calls that it has now."""
    versions_by_series: dict[str, list[Checkpoint]] = {}
    for row in rows:
        for version in (*row.versions, *row.other_versions):
            if version.kind is CheckpointKind.STEP and version.status is CheckpointStatus.COMPLETE:
                versions_by_series.setdefault(version.series, []).append(version)
    results: list[ActionResult] = []
    for series, versions in versions_by_series.items():
        version_ids = [version.id for version in versions]
        request = adoption.StepAdoption(version_ids, get_unique_time(), "", {})
        adoption.write_step_adoption(scope.store, series, request)
        results.append({"name": rows[0].name, **describe_version(versions[0])})
    return results


def _cancel_adoptions(scope: CommandScope, targets: Sequence[str]) -> list[ActionResult]:
    """Remove the adoption requests for `targets` that no run has consumed."""
    results: list[ActionResult] = []
    rows = scope.select_rows(targets)
    for notebook, name in dict.fromkeys((row.notebook, row.name) for row in rows):
        request = adoption.take_adoption_request(scope.store, notebook, name)
        step_series = {row.current.series for row in rows if row.name == name}
        removals = [adoption.remove_step_adoption(scope.store, series) for series in step_series]
        results.append({"name": name, "withdrawn": request is not None or any(removals)})
    return results


def _rank_snapshot(snapshot: Checkpoint) -> tuple[bool, bool, float]:
    """Return a sort key that is highest for the best snapshot to adopt."""
    manifest = snapshot.summary
    # A snapshot from inside the item that failed may hold the bad value, and the fix may have
    # moved its safepoint.
    is_suspect = manifest.is_inside_item and snapshot.id in snapshot.run_files.read_suspect_ids()
    return not manifest.uncacheable_reason, not is_suspect, manifest.seconds


def _explain_unadoptable(version: Checkpoint) -> str:
    if version.load_error:
        return str(version.load_error)
    if version.status is not CheckpointStatus.COMPLETE:
        return f"it is {version.status}"
    return "no cell saved it"


_OPERATIONS = {
    RowAction.INVALIDATE: _Operation(_invalidate_rows, reads_remote=True, writes_remote=True),
    RowAction.UNDO: _Operation(_undo_invalidations, reads_remote=True, writes_remote=True),
    RowAction.PAUSE: _Operation(_pause_runs),
    RowAction.ADOPT: _Operation(_request_adoptions, reads_remote=True),
    RowAction.UNDO_ADOPT: _Operation(_cancel_adoptions),
    RowAction.PIN: _Operation(_pin_rows, writes_remote=True),
    RowAction.UNPIN: _Operation(_unpin_rows, reads_remote=True, writes_remote=True),
}

# The actions that need no kernel.
STORE_ACTIONS = tuple(_OPERATIONS)


# `check` and `trust`


class VerificationResult(NamedTuple):
    """The outcome of verifying one checkpoint. `problem` is None if the checkpoint is intact."""

    name: str
    id: str
    problem: str | None


def check_checkpoints(scope: CommandScope, targets: Sequence[str]) -> list[VerificationResult]:
    """Verify every byte of every version of `targets`, or of all in `scope` if there are none."""
    return [
        VerificationResult(name, checkpoint.id, _verify_checkpoint(checkpoint))
        for name, checkpoint in _list_checkpoints(scope, targets)
    ]


def trust_checkpoints(scope: CommandScope, targets: Sequence[str]) -> list[VerificationResult]:
    """Countersign the intact, untrusted versions of `targets`, or of all in `scope`.

    Returns:
        A result for each version that was untrusted or had untrusted calls.
    """
    results = []
    for name, checkpoint in _list_checkpoints(scope, targets):
        is_step = checkpoint.kind is CheckpointKind.STEP
        signed_call_count = _countersign_calls(checkpoint) if is_step else 0
        if signed_call_count or isinstance(checkpoint.load_error, UntrustedError):
            problem = _verify_checkpoint(checkpoint)
            if problem is None:
                checkpoint.countersign(ensure_signer())
            results.append(VerificationResult(name, checkpoint.id, problem))
    return results


def _list_checkpoints(scope: CommandScope, targets: Sequence[str]) -> list[tuple[str, Checkpoint]]:
    """Return each version and autosave shard of `targets` once, with the name of its row."""
    checkpoints_by_id = {
        checkpoint.id: (row.name, checkpoint)
        for row in scope.select_rows_with_calls(targets)
        for checkpoint in (*row.versions, *row.shards)
    }
    return list(checkpoints_by_id.values())


def _verify_checkpoint(checkpoint: Checkpoint) -> str | None:
    """Verify `checkpoint` and update its corruption mark. Return the problem found, or None."""
    problem = None
    try:
        checkpoint.verify()
        if checkpoint.kind is CheckpointKind.STEP and (count := _count_corrupt_calls(checkpoint)):
            problem = f"damaged: {count} of its calls will run again"
        # An earlier mark is obsolete if the data arrived late, as it can on a synced drive.
        marks = checkpoint.marks
        marks.remove_marks(checkpoint.id, MarkSuffix.DAMAGED)
        was_damaged = isinstance(checkpoint.load_error, DamagedError)
        if was_damaged and not marks.read_corruption_reason(checkpoint.id):
            del checkpoint.load_error
            checkpoint.authenticate()
    except DamagedError as error:
        checkpoint.record_corruption(error)
        problem = f"damaged: {error}"
    except NewerFormatError as error:
        problem = f"not checked: {error}"
    except UntrustedError:
        pass  # An untrusted checkpoint can be intact.
    return problem


def _count_corrupt_calls(version: Checkpoint) -> int:
    """Read every call of the step `version`, and count those that are corrupt or unreadable."""
    call_index = CallIndex(version.directory)  # The cached index would not read the packs again.
    corrupt_count = 0
    for record in call_index.iter_records():
        try:
            _verify_call(version, call_index, record)
        except DamagedError:
            corrupt_count += 1
    return corrupt_count + call_index.count_gaps()


def _verify_call(version: Checkpoint, call_index: CallIndex, record: PackRecord) -> None:
    try:
        payload = call_index.read_payload(record, version.signers)
    except UntrustedError:
        payload = record.read_unverified_payload()
    call = call_index.open_call(version, record, payload)
    if call.path.exists():  # A large result may exist only in the remote.
        call.authenticate()
        call.verify()


def _countersign_calls(version: Checkpoint) -> int:
    """Countersign the intact, untrusted calls of the step `version`, and return their number."""
    call_index = get_call_index(version)
    untrusted_records = []
    for record in call_index.iter_records():
        try:
            call_index.read_payload(record, version.signers)
        except UntrustedError:
            untrusted_records.append(record)
        except DamagedError:
            continue
    if untrusted_records:
        call_index.countersign(untrusted_records, ensure_signer())
    return len(untrusted_records)


# `push` and `pull`


class Transfer(NamedTuple):
    """The versions of one name that were uploaded or downloaded."""

    name: str
    version_count: int
    byte_count: int


@dataclass
class TransferReport:
    """The outcome of a push or a pull."""

    remote_url: str  # without credentials
    transfers: list[Transfer] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # a sentence for each version left out


def push_checkpoints(scope: CommandScope, targets: Sequence[str]) -> TransferReport:
    """Upload `targets`, or all in `scope` if there are none, and return a report.

    Raises:
        RemoteError: No remote is configured, or a request failed.
    """
    replica = sync.require_replica(scope.store)
    report = TransferReport(str(replica.url))
    names_by_series = {
        version.series: row.name
        for row in scope.select_rows_with_calls(targets)
        for version in row.versions
    }
    if not targets:  # A cleaned name has no row, but its deletion must reach the remote.
        changed_series = replica.uploader.list_series_with_metadata_changes()
        names_by_series = {series: series for series in changed_series} | names_by_series
    with replica.circuit_breaker.wrap_errors(f"Not everything could be sent to {replica.url}"):
        replica.uploader.push_journals()
        for series, name in names_by_series.items():
            with show_progress_bar(name) as progress:
                result = replica.uploader.push_series(series, progress)
            for version in result.rejected:
                report.problems.append(f"{name} {version.id} was not sent: {version.load_error}.")
            if result.checkpoints:
                shard_count = sum(map(autosaves.is_autosave_shard, result.checkpoints))
                version_count = len(result.checkpoints) - shard_count
                report.transfers.append(Transfer(name, version_count, result.byte_count))
    return report


def pull_checkpoints(scope: CommandScope, targets: Sequence[str]) -> TransferReport:
    """Download the valid versions of `targets`, or of all in `scope`, and return a report.

    Raises:
        RemoteError: No remote is configured, or a request failed.
    """
    replica = sync.require_replica(scope.store)
    wrap_errors = replica.circuit_breaker.wrap_errors
    sizes_by_name = defaultdict[str, list[int]](list)
    for _ in range(_MAX_PULL_ATTEMPTS):
        with wrap_errors(f"Nothing could be fetched from {replica.url}"):
            view = replica.fetch_view(scope.store, scope.notebook, timeout=math.inf)
        valid_versions = [
            (row.name, version)
            for row in replace(scope, store=view).select_rows_with_calls(targets)
            for version in row.versions
            if version.status is not CheckpointStatus.INVALIDATED
        ]
        errors: dict[str, CheckpointError] = {}
        with wrap_errors(f"Not everything could be fetched from {replica.url}"):
            for name, version in valid_versions:
                try:
                    with show_progress_bar(name) as progress:
                        size = replica.pull_checkpoint(version, progress)
                except (DamagedError, NewerFormatError) as error:
                    errors[f"{name} {version.id}"] = error
                else:
                    if size is not None:
                        sizes_by_name[name].append(size)
        if not any(isinstance(error, ReplacedError) for error in errors.values()):
            break
    return TransferReport(
        str(replica.url),
        [Transfer(name, len(sizes), sum(sizes)) for name, sizes in sizes_by_name.items()],
        [f"{label} was not fetched: {error}." for label, error in errors.items()],
    )
