"""Looking up a cell: its hit or migrated result, or else why it must run and where it resumes."""

import ast
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from nbcheckpoint.cache.context import PROCESS_ID, CacheRequest
from nbcheckpoint.cache.load import CacheHit, CheckpointLoader
from nbcheckpoint.cache.migration import (
    apply_migrations,
    can_migrate,
    has_same_data,
    select_migration_sources,
)
from nbcheckpoint.cache.save import capture_tracked_variables, describe_save_error, save_checkpoint
from nbcheckpoint.cache.validation import (
    CheckpointSource,
    Rejection,
    describe_load_error,
    find_match,
    get_variable_digest,
    read_unverified_state,
)
from nbcheckpoint.cells.recreation import recreate_variables
from nbcheckpoint.errors import (
    CheckpointError,
    DamagedError,
    MigrationError,
    Reason,
    ReasonCode,
    RemoteError,
    RequirementFailed,
    get_failure_reason,
)
from nbcheckpoint.formatting import format_names
from nbcheckpoint.resume.candidates import ResumeCandidate, find_resume_candidates
from nbcheckpoint.serialization.autograd_graphs import call_on_backward, collect_graph_nodes
from nbcheckpoint.serialization.bytecode import analyze_code
from nbcheckpoint.serialization.capture import CaptureRequest
from nbcheckpoint.serialization.containers import has_exact_type
from nbcheckpoint.serialization.pickler import is_definition
from nbcheckpoint.storage.adoption import find_adopted_checkpoint
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.manifest import CheckpointKind, CheckpointStatus, Manifest
from nbcheckpoint.tracking.inputs import InputKey, InputKind, select_names
from nbcheckpoint.tracking.providers import describe_inputs
from nbcheckpoint.tracking.resolver import InputResolver
from nbcheckpoint.tracking.tracker import DependencyTracker
from nbcheckpoint.tracking.variables import StatementEffects

# The variables that checkpointed cells have produced in this kernel. They get no hint about
# nondeterminism, because those cells report why they ran.
checkpointed_variables: set[str] = set()


@dataclass
class CacheMiss:
    """Why a cell must run.

    Attributes:
        hint: Advice on how to avoid the run, or an empty string.
        replaces: The checkpoints to delete once the run is saved.
        resume_candidates: The checkpoints that the run can continue from, best first.
    """

    reason: Reason
    hint: str = ""
    replaces: list[Checkpoint] = field(default_factory=list)
    resume_candidates: list[ResumeCandidate] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.reason} ({self.hint})" if self.hint else str(self.reason)


class CellLookup:
    """One lookup of the cell `request`, whose code is `tree`, against the inputs in `resolver`."""

    def __init__(self, request: CacheRequest, resolver: InputResolver, tree: ast.Module) -> None:
        self._tree = tree
        self._request = request
        self._resolver = resolver
        self._source = self._create_source()

    @property
    def has_versions(self) -> bool:
        """Whether the series had any checkpoint, of any code, when it was looked up."""
        return bool(self._source.versions)

    def find_hit(self) -> CacheHit[Checkpoint] | CacheMiss:
        """Return the cell's result, loaded but not yet applied, or else how to run the cell.

        Raises:
            CheckpointError: See `find_checkpoint`.
        """
        outcome = self.find_checkpoint()
        return self._load_checkpoint(outcome) if isinstance(outcome, Checkpoint) else outcome

    def apply_library_hit(self, hit: CacheHit[Checkpoint]) -> CacheHit[Checkpoint] | CacheMiss:
        """Apply and return `hit`, which has library state, or return how to run the cell instead.

        Raises:
            CheckpointError: See `CacheHit.apply_or_roll_back`.
        """
        if failure := hit.apply_or_roll_back():
            return self._reject_result(hit.stored_result, failure, "")
        return hit

    def find_checkpoint(self) -> Checkpoint | CacheMiss:
        """Return the checkpoint that `find_hit` would load, or else how to run the cell.

        Raises:
            UntrustedError: Only a checkpoint with an untrusted signer matches.
            CheckpointError: The checkpoint to adopt cannot be downloaded.
        """
        request = self._request
        adopted = find_adopted_checkpoint(
            self._source.store, request.context.notebook, request.name
        )
        if adopted:
            return self._adopt_checkpoint(adopted)
        if request.options.force:
            return self._complete_miss(CacheMiss(Reason(ReasonCode.FORCED, "it was forced")))
        outcome = find_match(self._source, self._source.iter_finished_candidates())
        if not isinstance(outcome, Checkpoint):
            return self._complete_miss(self._explain_miss(outcome))
        state = read_unverified_state(outcome.manifest)
        if names := state.list_missing_variables(request.options.skip):
            return self._explain_unsaved(outcome, names, f"{format_names(names)} cannot be saved")
        if outcome.marks.needs_autograd_graph(outcome.id):
            message = "later code calls `backward` through its result, whose graph cannot be saved"
            return self._reject_result(outcome, message, "")
        return outcome

    def find_last_used_version(self) -> Checkpoint | None:
        """Return the readable version, of any code, that the notebook last used, if any."""
        readable = [version for version in self._source.versions if version.summary.key]
        return self._find_last_used(readable) if readable else None

    def list_changed_inputs(self, checkpoint: Checkpoint) -> list[InputKey]:
        """Return the inputs of the readable `checkpoint` that differ now."""

        def is_still_being_written(key: InputKey) -> bool:
            return checkpoint.manifest.is_unfinished and key.kind is InputKind.WRITTEN_FILE

        return list(self._source.validator.iter_changed_inputs(checkpoint, is_still_being_written))

    def _create_source(self) -> CheckpointSource:
        return CheckpointSource(self._request, self._resolver)

    def _adopt_checkpoint(self, checkpoint: Checkpoint) -> CacheMiss:
        try:
            self._source.download_checkpoint(checkpoint)
        except RemoteError as error:
            raise CheckpointError(
                f"{self._request.name} cannot adopt {checkpoint.id}: {error}. Nothing ran. "
                "Run the cell again to retry, or use `%checkpoints adopt --undo` to start over."
            ) from None
        candidate = ResumeCandidate(checkpoint, self._resolver.with_graphs({}), is_adopted=True)
        reason = Reason(ReasonCode.ADOPTED, f"it adopted {checkpoint.id}")
        return CacheMiss(reason, resume_candidates=[candidate])

    def _load_checkpoint(self, checkpoint: Checkpoint) -> CacheHit[Checkpoint] | CacheMiss:
        request = self._request
        try:
            with collect_graph_nodes() as graph_nodes:
                loader = CheckpointLoader(request.context)
                hit = loader.load_hit(request, checkpoint, self._resolver)
            call_on_backward(graph_nodes, partial(checkpoint.marks.mark_backward, checkpoint.id))
            return self._recreate_variables(hit)
        except DamagedError as error:
            if not checkpoint.is_present:  # Another process has replaced it since the listing.
                self._source = self._create_source()
                return self.find_hit()
            checkpoint.record_corruption(error)
            miss = CacheMiss(describe_load_error(checkpoint), replaces=[checkpoint])
        except RequirementFailed as error:
            miss = CacheMiss(Reason(ReasonCode.REQUIREMENT_FAILED, f"for its checkpoint, {error}"))
        except Exception as error:
            message = f"its checkpoint cannot be loaded ({get_failure_reason(error)})"
            miss = CacheMiss(Reason(ReasonCode.LOAD_FAILED, message))
        return self._complete_miss(miss)

    def _recreate_variables(self, hit: CacheHit[Checkpoint]) -> CacheHit[Checkpoint] | CacheMiss:
        """Return `hit` with the variables that could not be saved, or else why the cell runs."""
        try:
            recreate_variables(hit, self._tree, self._resolver)
        except Exception as error:
            names = list(hit.loaded_state.state.recreated_variables)
            message = f"{format_names(names)} could not be recreated: {get_failure_reason(error)}"
            return self._explain_unsaved(hit.stored_result, names, message)
        return hit

    def _explain_unsaved(self, result: Checkpoint, names: list[str], message: str) -> CacheMiss:
        """Return the miss with `message` for a `result` that would leave `names` unbound."""
        return self._reject_result(result, message, format_skip_advice(names))

    def _reject_result(self, result: Checkpoint, message: str, hint: str) -> CacheMiss:
        """Return the miss with `message` and `hint` for a `result` that lacks part of a value."""
        miss = self._complete_miss(CacheMiss(Reason(ReasonCode.UNSAVED_VARIABLE, message), hint))
        miss.resume_candidates = [  # A snapshot at the end of the same run lacks it too.
            candidate
            for candidate in miss.resume_candidates
            if candidate.checkpoint.manifest.run_id != result.manifest.run_id
        ]
        return miss

    def _complete_miss(self, miss: CacheMiss) -> CacheMiss:
        """Add to `miss` what the run can resume from, and what it will make obsolete."""
        source = self._source
        miss.replaces += [version for version in self._list_unreadable() if version.is_corrupt]
        start_records = [
            version
            for version in source.all_versions
            if version.kind is CheckpointKind.START
            if version.status is not CheckpointStatus.RUNNING
        ]
        miss.replaces += start_records
        miss.resume_candidates, failure, adoptable = find_resume_candidates(source)
        if not miss.resume_candidates:
            self._report_lost_run(miss, start_records)
        if failure:
            miss.reason = Reason(ReasonCode.RESUME_FAILED, f"it could not resume: {failure}")
            miss.hint = ""
        elif adoptable:
            command = f"%checkpoints adopt {self._request.name}"
            position = adoptable.manifest.position["text"]
            suggestion = f"`{command}` would continue the run kept at {position}"
            miss.hint = f"{miss.hint}; {suggestion}" if miss.hint else suggestion
        return miss

    def _report_lost_run(self, miss: CacheMiss, start_records: list[Checkpoint]) -> None:
        """Tell in `miss` if one of `start_records` is all that a run of this code has left."""
        saved_run_ids = {version.summary.run_id for version in self._source.versions}
        if not any(
            record.code_digest == self._request.code_digest
            and record.summary.run_id not in saved_run_ids
            for record in start_records
        ):
            return
        message = "its last run was lost: the kernel died before any progress was saved"
        if miss.reason.code in (ReasonCode.NO_CHECKPOINT, ReasonCode.CODE_CHANGED):
            miss.reason = Reason(ReasonCode.RUN_LOST, message)
        else:
            miss.hint = f"{miss.hint}; {message}" if miss.hint else message

    def _list_same_code(self) -> list[Checkpoint]:
        code_digest = self._request.code_digest
        return [version for version in self._source.versions if version.code_digest == code_digest]

    def _list_unreadable(self) -> list[Checkpoint]:
        return [version for version in self._list_same_code() if not version.summary.key]

    def _explain_miss(self, rejection: Rejection[Checkpoint] | None) -> CacheMiss:
        """Return the most specific reason for a search that ended with `rejection`."""
        if rejection:
            is_corrupt = rejection.reason.code is ReasonCode.CORRUPT
            return CacheMiss(rejection.reason, replaces=[rejection.candidate] if is_corrupt else [])
        for version in self._list_unreadable():
            if version.is_present:  # One that another process has just deleted is not corrupt.
                return CacheMiss(describe_load_error(version))
        if readable := [version for version in self._list_same_code() if version.summary.key]:
            return self._explain_changes(readable)
        if self.has_versions:
            return CacheMiss(Reason(ReasonCode.CODE_CHANGED, "its code changed"))
        return CacheMiss(Reason(ReasonCode.NO_CHECKPOINT, "it had no checkpoint"))

    def _explain_changes(self, versions: list[Checkpoint]) -> CacheMiss:
        """Return what has changed since the notebook last used one of `versions`."""
        last_used = self._find_last_used(versions)
        manifest = last_used.manifest
        changed_keys = self.list_changed_inputs(last_used)
        if last_used.is_invalidated_for(self._request.context.notebook):
            # The cell's cached calls were invalidated with it, which is not a change of an input.
            changed_keys = [key for key in changed_keys if key.kind is not InputKind.STEP_VERSION]
        if not changed_keys:
            return CacheMiss(self._explain_unchanged_inputs(last_used))
        changed_variables = select_names(InputKind.VARIABLE, changed_keys)
        if changed_variables and last_used.has_older_fingerprints:
            message = "its checkpoint is from an older nbcheckpoint, which had other keys"
            return CacheMiss(Reason(ReasonCode.OLDER_FORMAT, message))
        reason = Reason(ReasonCode.INPUTS_CHANGED, f"{describe_inputs(changed_keys)} changed")
        return CacheMiss(reason, self._make_hint(changed_variables, manifest, versions))

    def _explain_unchanged_inputs(self, checkpoint: Checkpoint) -> Reason:
        """Return why `checkpoint` was no hit although its inputs match."""
        if reason := self._source.get_request_mismatch(checkpoint):
            return reason
        if checkpoint.manifest.uncacheable_reason:
            return Reason(ReasonCode.UNCACHEABLE, checkpoint.manifest.uncacheable_reason)
        return Reason(ReasonCode.NO_CHECKPOINT, f"its last run is {checkpoint.status}")

    def _find_last_used(self, versions: list[Checkpoint]) -> Checkpoint:
        """Return the one of `versions` that the journal names last, or else the newest."""
        context = self._request.context
        # A journal entry has the id of a checkpoint or of a run. A run maps to its newest version.
        versions_by_id = {
            entry_id: version
            for version in reversed(versions)
            for entry_id in (version.id, version.manifest.run_id)
        }
        for entry in reversed(context.store.read_journal(context.notebook)):
            if entry.id in versions_by_id:
                return versions_by_id[entry.id]
        return versions[0]

    def _make_hint(
        self, changed_variables: list[str], last_manifest: Manifest, versions: list[Checkpoint]
    ) -> str:
        """Return advice if `changed_variables` seem to change without an edit by the user."""
        state = read_unverified_state(last_manifest)
        if state.process_id == PROCESS_ID:
            written_variables = {*state.assigned_variables, *state.mutated_inputs}
            names = [name for name in changed_variables if name in written_variables]
            return f"this cell changes {format_names(names)} itself" if names else ""
        manifests = {version.manifest.run_id: version.manifest for version in versions}.values()
        for name in changed_variables:
            if not name.isidentifier() or name in checkpointed_variables:
                continue
            value = self._resolver.get_graph(name).root
            # A value that users edit by hand needs more evidence of being nondeterministic.
            is_editable = has_exact_type(value, (int, str, bool)) or is_definition(value)
            min_run_count = 2 if is_editable else 1
            digests = {get_variable_digest(manifest, name) for manifest in manifests}
            if len(digests) == len(manifests) >= min_run_count:
                return (
                    f"if `{name}` changes by itself at every start, "
                    "seed it or checkpoint the cell that creates it"
                )
        return ""


def format_skip_advice(variable_names: list[str]) -> str:
    """Return how to get a hit on a checkpoint that lacks `variable_names`."""
    return f"`--skip {' '.join(variable_names)}` would use the existing checkpoint"


def migrate_cell(
    request: CacheRequest, resolver: InputResolver, tree: ast.Module
) -> Checkpoint | None:
    """Migrate an older version's variables, bind them, and save them as the requested version.

    Args:
        request: The cell and its version.
        resolver: The current inputs.
        tree: The cell's code, which is analyzed and not run.

    Returns:
        The new checkpoint, or None if nothing can be migrated, so that the cell must run.

    Raises:
        MigrationError: A migration failed. No variable has changed.
        CheckpointError: The variables are bound, but could not be saved.
    """
    migration = find_migration(request, resolver, tree)
    if migration is None:
        return None
    source, tracker = migration

    hit = CheckpointLoader(request.context).load_hit(request, source, resolver)
    loaded_state = hit.loaded_state
    imported_values = {}
    old_values = {}
    for name, value in loaded_state.values.items():
        if name in loaded_state.state.imported_variables:
            imported_values[name] = value
        elif name.isidentifier():
            old_values[name] = value
    if any(map(is_definition, old_values.values())):  # They would keep their old code.
        return None

    tracker.add_declared_dependencies(request.options.depends)
    new_values = apply_migrations(request, source.manifest, old_values, tracker)
    if not isinstance(new_values, dict) or not all(str(name).isidentifier() for name in new_values):
        raise MigrationError(
            f"{request.name}: a cell's migration must return its variables as a dict, by name, so "
            f"nothing ran. Version {source.manifest.version} is kept."
        )
    loaded_state.values = imported_values | new_values
    hit.apply()
    return _save_migrated_values(request, tracker, source.manifest, loaded_state.values)


class PendingMigration(NamedTuple):
    """The checkpoint `source` to migrate, and a `tracker` that knows what the new code reads."""

    source: Checkpoint
    tracker: DependencyTracker


def find_migration(
    request: CacheRequest, resolver: InputResolver, tree: ast.Module
) -> PendingMigration | None:
    """Find the highest older version that is valid for the current data, without loading it.

    The arguments are those of `migrate_cell`.
    """
    if not can_migrate(request):
        return None
    tracker = DependencyTracker(resolver, request.options.ignore)
    code = compile(tree, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    tracker.record_statement(StatementEffects(upcoming=analyze_code(code, is_top_level=True)))
    context = request.context
    valid_versions = [
        version
        for version in context.store.list_versions(request.destination.series)
        if version.kind is CheckpointKind.CELL and not version.load_error
        if not version.is_invalidated_for(context.notebook)
    ]
    for source in select_migration_sources(request, valid_versions, tracker.resolver):
        if has_same_data(request, source, source.manifest.created_at, tracker):
            return PendingMigration(source, tracker)
    return None


def _save_migrated_values(
    request: CacheRequest,
    tracker: DependencyTracker,
    old_manifest: Manifest,
    values: dict[str, Any],
) -> Checkpoint:
    """Save `values` with the duration and the cost in `old_manifest`."""
    manifest, capture, _ = capture_tracked_variables(
        request, tracker, tracker.collect_dependencies(), CaptureRequest(values)
    )
    manifest.seconds = old_manifest.seconds
    manifest.dollars = old_manifest.dollars
    manifest.reason = f"it was migrated from version {old_manifest.version}"
    context = request.context
    try:
        return save_checkpoint(
            context, request.destination, manifest, capture, tracker.resolver.secrets
        )
    except OSError as error:  # Inputs may have been mutated, so the cell cannot run instead.
        cause = describe_save_error(error, context.store)
        raise CheckpointError(f"{request.name} was migrated, but not saved: {cause}") from error
