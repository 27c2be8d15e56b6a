"""Selection of the snapshots from which a run can resume, and of the position in edited code."""

import ast
import os
import stat
from dataclasses import dataclass, replace
from operator import length_hint
from typing import NamedTuple

from nbcheckpoint.cache.validation import (
    CheckpointSource,
    InputValidator,
    describe_load_error,
    read_unverified_state,
)
from nbcheckpoint.errors import (
    DamagedError,
    Reason,
    ReasonCode,
    RemoteError,
    UnsupportedObjectError,
)
from nbcheckpoint.instrumentation.ast_utils import get_read_names
from nbcheckpoint.instrumentation.call_sites import CallSite, CallTable
from nbcheckpoint.instrumentation.safepoints import InstrumentedCode, LoopSite, Safepoint
from nbcheckpoint.resume.incomplete_runs import IncompleteRunState, get_incomplete_run
from nbcheckpoint.resume.state import RESUME_FILENAME, FrameState, ResumeState
from nbcheckpoint.serialization.scopes import Namespace
from nbcheckpoint.storage.checkpoint import Checkpoint, filter_unfinished_runs
from nbcheckpoint.storage.manifest import CheckpointStatus
from nbcheckpoint.storage.store import Store
from nbcheckpoint.tracking.files.digests import GlobPattern
from nbcheckpoint.tracking.files.rollback import compute_earlier_listing_digest
from nbcheckpoint.tracking.inputs import InputKey, InputKind, parse_inputs
from nbcheckpoint.tracking.outputs import discard_output
from nbcheckpoint.tracking.providers import is_on_disk
from nbcheckpoint.tracking.resolver import InputResolver


@dataclass(frozen=True)
class ResumeCandidate:
    """A checkpoint to resume from.

    Attributes:
        checkpoint: A snapshot, or any checkpoint that is adopted.
        resolver: The resolver of the inputs, as they count for this checkpoint.
        incomplete_run: What the checkpoint's run has left in this process, if anything.
        is_adopted: Whether the user has accepted it although its code or inputs differ.
        needs_more_items: Whether it is the end of a finished loop, which must be longer now.
    """

    checkpoint: Checkpoint
    resolver: InputResolver
    incomplete_run: IncompleteRunState | None = None
    is_adopted: bool = False
    needs_more_items: bool = False


class ResumeSelection(NamedTuple):
    """The result of `find_resume_candidates`. At most one of its fields is set."""

    candidates: list[ResumeCandidate]  # of one run, best first
    failure: Reason | None = None  # why a snapshot that may match could not be downloaded or read
    adoptable: Checkpoint | None = None  # the snapshot with the most work, which does not match


class _ExpectedChanges:
    """The inputs of a snapshot that may differ, because its own run changed them later.

    Args:
        candidate: The snapshot.
        state: Its resume state.
    """

    def __init__(self, candidate: ResumeCandidate, state: ResumeState) -> None:
        run_files = candidate.checkpoint.run_files
        incomplete_run = candidate.incomplete_run
        self._inputs = parse_inputs(candidate.checkpoint.manifest.inputs)
        self._state = state
        self._file_digests = candidate.resolver.files
        self._unchanged_inputs = incomplete_run.unchanged_inputs if incomplete_run else set()
        # For each path that was written after the snapshot, its size before the first such write.
        self._earlier_sizes = {
            entry.path: entry.size_before for entry in reversed(state.read_later_writes(run_files))
        }
        self._run_end_time = run_files.read_state().last_alive_at

    def is_expected(self, key: InputKey) -> bool:
        """Return whether the run itself accounts for any difference in the input `key`."""
        match key.kind:
            case InputKind.WRITTEN_FILE:
                return self._is_last_written_by_run(key)
            case _ if is_on_disk(key) and self._inputs.get(key) == "":  # keyed by its final state
                return self._is_unchanged_since_run(key)
            case InputKind.FILE | InputKind.FILE_PRESENCE:
                written_key = InputKey(InputKind.WRITTEN_FILE, key.name)
                return key.name in self._earlier_sizes or written_key in self._inputs
            case InputKind.LISTING | InputKind.GLOB:
                digest = compute_earlier_listing_digest(
                    self._file_digests, key, self._earlier_sizes
                )
                return digest == self._state.listings.get(key, self._inputs[key])
            case InputKind.DATE:  # The run continues with the date on which it began.
                return True
            case InputKind.FIRST_IMPORT:  # The snapshot has the state of the generators.
                return True
            case _:
                return key in self._unchanged_inputs

    def _is_unchanged_since_run(self, key: InputKey) -> bool:
        """Return whether no file or directory that `key` covers has changed since the run ended."""
        digests = self._file_digests
        if key.kind is InputKind.GLOB:
            paths = map(digests.get_absolute_path, digests.list_matches(GlobPattern.from_key(key)))
            return all(os.lstat(path).st_mtime <= self._run_end_time for path in paths)
        if key.kind is InputKind.FILE_PRESENCE:
            return os.path.exists(digests.get_absolute_path(key.name))
        is_recursive = key.kind is InputKind.TREE_STATUS
        return all(
            stat.S_ISDIR(result.st_mode) or result.st_mtime <= self._run_end_time
            for _, result in digests.iter_status_entries(key.name, is_recursive=is_recursive)
        )

    def _is_last_written_by_run(self, key: InputKey) -> bool:
        """Return whether the written file `key` is as the run left it, or can be rolled back."""
        # A run may name one file by both a relative and an absolute path.
        get_absolute_path = self._file_digests.get_absolute_path
        path = get_absolute_path(key.name)
        try:
            modified_at = os.path.getmtime(path)
        except OSError:
            return path in map(get_absolute_path, self._earlier_sizes)
        return (
            not self._inputs[key]
            or path in map(get_absolute_path, self._state.file_prefixes)
            or modified_at <= self._run_end_time
        )


def find_resume_candidates(source: CheckpointSource) -> ResumeSelection:
    """Return the snapshots in `source` that match its request, downloading the best if necessary.

    Raises:
        UntrustedError: A matching snapshot was signed by an untrusted signer.
    """
    snapshots = _list_abandoned_snapshots(source)
    candidates, read_failure = _select_matching_snapshots(source, snapshots)
    download_failure = None
    for index, best in enumerate(candidates):
        try:
            source.download_checkpoint(best.checkpoint)
        except RemoteError as error:
            download_failure = Reason(ReasonCode.DOWNLOAD_FAILED, str(error))
            continue
        # The run's other snapshots are fallbacks, and are not worth a download.
        return ResumeSelection(
            [
                candidate
                for candidate in candidates[index:]
                if candidate is best or not source.store.is_remote_only(candidate.checkpoint)
                if candidate.checkpoint.manifest.run_id == best.checkpoint.manifest.run_id
            ]
        )
    if failure := download_failure or read_failure:
        return ResumeSelection([], failure)
    resumable = (
        snapshot
        for snapshot in snapshots
        if not snapshot.load_error and not snapshot.summary.uncacheable_reason
    )
    adoptable = max(resumable, key=lambda snapshot: snapshot.manifest.seconds, default=None)
    return ResumeSelection([], adoptable=adoptable)


def _list_abandoned_snapshots(source: CheckpointSource) -> list[Checkpoint]:
    """Return the valid snapshots of the runs in `source` that have ended without a result."""
    # A run that is in progress in this store may have a snapshot that only the remote has.
    live_run_ids = {
        version.summary.run_id
        for version in source.all_versions
        if version.status is CheckpointStatus.RUNNING
    }
    return [
        snapshot
        for snapshot in filter_unfinished_runs(source.versions)
        if snapshot.summary.run_id not in live_run_ids
        and snapshot.status is not CheckpointStatus.INVALIDATED
    ]


def _select_matching_snapshots(
    source: CheckpointSource, snapshots: list[Checkpoint]
) -> tuple[list[ResumeCandidate], Reason | None]:
    """Return the `snapshots` that can be resumed, best first, and why one was corrupt, if any."""
    request = source.request
    incomplete_run = get_incomplete_run(request.destination.series)
    substituting_resolver = source.resolver
    if incomplete_run:
        substituting_resolver = incomplete_run.create_resolver(source.resolver)
    snapshots = [snapshot for snapshot in snapshots if snapshot.code_digest == request.code_digest]
    suspect_ids = {
        snapshot_id
        for run_files in {snapshot.run_files for snapshot in snapshots}
        for snapshot_id in run_files.read_suspect_ids()
    }
    candidates = []
    read_failure = None
    for snapshot in snapshots:
        if not snapshot.summary.key or snapshot.id in suspect_ids:
            continue
        if incomplete_run and incomplete_run.run_id == snapshot.manifest.run_id:
            candidate = ResumeCandidate(snapshot, substituting_resolver, incomplete_run)
        else:
            candidate = ResumeCandidate(snapshot, source.resolver)
        try:
            source.download_checkpoint(snapshot, filename=RESUME_FILENAME)
        except RemoteError:
            continue
        try:
            state = ResumeState.from_checkpoint(snapshot)
        except DamagedError as error:
            source.record_corruption(snapshot, error)
            read_failure = describe_load_error(snapshot)
            continue
        if _can_resume(source, candidate, state):
            # Each attempt adds graphs to its resolver, so it needs a copy.
            candidates.append(replace(candidate, resolver=candidate.resolver.with_graphs({})))

    restored_id = incomplete_run.restored_snapshot_id if incomplete_run else None

    def rank_candidate(candidate: ResumeCandidate) -> tuple[bool, float]:
        return candidate.checkpoint.id != restored_id, -candidate.checkpoint.manifest.seconds

    return sorted(candidates, key=rank_candidate), read_failure


def _can_resume(source: CheckpointSource, candidate: ResumeCandidate, state: ResumeState) -> bool:
    """Return whether `candidate`, which has `state`, matches the inputs and options of `source`."""
    options = source.request.options
    if options.force and not state.is_forced:
        return False
    if _needs_released_input(candidate):
        return False
    validator = InputValidator(candidate.resolver, options.ignore)
    expected_changes = _ExpectedChanges(candidate, state)
    return (
        validator.has_same_inputs(candidate.checkpoint, expected_changes.is_expected)
        and source.get_rejection(candidate.checkpoint) is None
    )


def _needs_released_input(candidate: ResumeCandidate) -> bool:
    """Return whether `candidate` still has an input that its run later freed in this process."""
    released = {name for name, graph in candidate.resolver.graphs.items() if graph.is_released}
    state = read_unverified_state(candidate.checkpoint.manifest)
    return not released <= {*state.assigned_variables, *state.unbound_variables}


def list_adoption_points(
    candidate: ResumeCandidate, state: ResumeState, code: InstrumentedCode
) -> list[tuple[ResumeCandidate, ResumeState]]:
    """Return the checkpoints and states from which `code` may continue `candidate`, best first.

    A finished run is resumed at the end of its loop if the loop may have more items now. Otherwise
    the state has no frame, and the result is only restored.

    Args:
        state: The resume state of `candidate`.

    Raises:
        UnsupportedObjectError: The values at the end of the loop were not kept.
    """
    adopted = candidate.checkpoint
    resolver = candidate.resolver
    points = []
    if adopted.manifest.is_unfinished:
        # An edit such as a new `try` removes the safepoints inside an item, but not the item's end.
        # Whether a function still has its safepoint is known only when it is called.
        is_in_call = bool(state.frames[0].call_key)
        has_match = not is_in_call and find_matching_safepoint(state.frames[0], code)
        if not adopted.manifest.is_inside_item or has_match:
            return [(candidate, state)]
        snapshot = _find_previous_item_end(adopted, resolver.store)
        if not snapshot:
            return [(candidate, state)]
        if is_in_call:
            points.append((candidate, state))
    elif not state.frames and (snapshot := _find_loop_end(adopted, state, resolver.store)):
        # Only the call of the function can tell whether its loop is longer now.
        extended = ResumeCandidate(
            snapshot, resolver.with_graphs({}), is_adopted=True, needs_more_items=True
        )
        return [(extended, ResumeState.from_checkpoint(snapshot)), (candidate, ResumeState())]
    elif not state.loops or not _can_have_more_items(
        state.frames[0], code, resolver.scopes.notebook
    ):
        return [(candidate, ResumeState())]
    elif state.loop_end_output_count is not None:
        return [(candidate, state)]
    else:
        snapshot = _find_loop_end(adopted, state, resolver.store)
        if not snapshot:
            raise UnsupportedObjectError("the statements after its loop changed the loop's results")
    earlier = replace(candidate, checkpoint=snapshot, resolver=resolver.with_graphs({}))
    return [*points, (earlier, ResumeState.from_checkpoint(snapshot))]


def find_matching_call(frame_state: FrameState, calls: CallTable) -> CallSite | None:
    """Return the site in `calls` that matches the pending call of `frame_state` in other code."""
    sites = [
        site
        for site in calls.sites
        if site.key == frame_state.call_key
        and len(site.statement.safepoint.enclosing_loops) == len(frame_state.loops)
    ]
    for anchor in reversed(frame_state.anchors):  # The statement's own anchor is the last.
        for site in sites:
            if anchor in site.statement.safepoint.anchors:
                return site
    return sites[0] if len(sites) == 1 else None


def find_matching_safepoint(frame_state: FrameState, code: InstrumentedCode) -> Safepoint | None:
    """Return the safepoint of `code` that matches `frame_state`, a position in other code."""
    for anchor in frame_state.anchors:
        for safepoint in code.safepoints:
            has_same_depth = len(safepoint.enclosing_loops) == len(frame_state.loops)
            if anchor in safepoint.anchors and safepoint.is_boundary and has_same_depth:
                return safepoint
    return None


def _find_loop_end(result: Checkpoint, state: ResumeState, store: Store) -> Checkpoint | None:
    """Return the snapshot that was kept from the end of the loop of `result`, which has `state`."""
    versions = store.list_versions(result.series) if state.loop_end_snapshot_id else []
    return next((version for version in versions if version.id == state.loop_end_snapshot_id), None)


def _find_previous_item_end(snapshot: Checkpoint, store: Store) -> Checkpoint | None:
    """Return the last resumable snapshot between items that the same run took before `snapshot`."""
    for version in store.list_versions(snapshot.series):
        summary = version.summary
        if (
            summary.run_id == snapshot.manifest.run_id
            and not version.load_error
            and summary.created_at < snapshot.manifest.created_at
            and not summary.uncacheable_reason
            and summary.position.get("between_items")
        ):
            return version
    return None


def _can_have_more_items(
    frame_state: FrameState, code: InstrumentedCode, namespace: Namespace
) -> bool:
    """Return whether the loop that ended at `frame_state` exists in `code`, and may be longer."""
    for site in code.loops:
        if site.item_end and frame_state.anchors[0] in site.item_end.anchors:
            length = _evaluate_length(site, code, namespace)
            return length is None or length > frame_state.loops[0].item_count
    return False


def _evaluate_length(site: LoopSite, code: InstrumentedCode, namespace: Namespace) -> int | None:
    """Return the number of items of the loop at `site`, or None if only running `code` can tell."""
    read_names = get_read_names(site.header)
    is_computed = any(point.upcoming.possible_assignments & read_names for point in code.safepoints)
    if not site.iterable or not site.has_pure_iterable or is_computed:
        return None
    try:
        with discard_output():
            expression = compile(ast.Expression(site.iterable), "<adopt>", "eval")
            length = length_hint(eval(expression, namespace), -1)
    except Exception:  # The iterable may need something that the code itself creates.
        return None
    return length if length >= 0 else None
