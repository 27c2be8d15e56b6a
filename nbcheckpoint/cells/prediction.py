"""Describes the result of a cell's dry run: the outcome, the changed inputs and the cost."""

import ast
from typing import NamedTuple

from nbcheckpoint.cache.context import CacheRequest
from nbcheckpoint.cache.validation import read_unverified_state
from nbcheckpoint.cells.dry_run import (
    AutomaticDryRunLookup,
    DryRunLookup,
    DryRunResolver,
    SlowInputs,
)
from nbcheckpoint.cells.lookup import CacheMiss, find_migration
from nbcheckpoint.errors import CheckpointError, Reason, ReasonCode
from nbcheckpoint.management.explanation import ChangedInput, Explanation, Outcome, SourceOrigin
from nbcheckpoint.serialization.previews import format_short_value
from nbcheckpoint.serialization.scopes import UNBOUND
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.manifest import CheckpointKind, Manifest
from nbcheckpoint.tracking.inputs import (
    InputKey,
    InputKind,
    get_whole_key,
    is_variable_input,
    parse_keys,
)
from nbcheckpoint.tracking.library_environment import EnvironmentInput
from nbcheckpoint.tracking.process import ProcessEffects
from nbcheckpoint.tracking.providers import describe_input, describe_inputs

# These change whenever cells run, so they are no sign that a result is outdated.
_VOLATILE_KINDS = frozenset(
    {
        InputKind.ALIASING,
        InputKind.FIRST_IMPORT,
        InputKind.FUNCTION_CACHE,
        InputKind.HANDLES,
        InputKind.OPEN_FIGURES,
        InputKind.RANDOM_STATE,
        InputKind.SCOPE_NAMES,
    }
)
_OUTDATING_CODES = (ReasonCode.CODE_CHANGED, ReasonCode.EXPIRED, ReasonCode.OPTION_MISMATCH)
_CODE_CHANGED = Reason(ReasonCode.CODE_CHANGED, "its code changed")


class ExplainedCell(NamedTuple):
    """A cell to explain.

    Attributes:
        tree: Its code. It is empty if `origin` is `CHECKPOINT`.
        current: The version that the notebook last saved or hit for it, if there is one.
    """

    request: CacheRequest
    tree: ast.Module
    origin: SourceOrigin
    current: Checkpoint | None = None


def create_explanation(
    name: str, series: str, cell_id: str, origin: SourceOrigin, outcome: Outcome, reason: str = ""
) -> Explanation:
    """Return an explanation with these fields that involves no checkpoint."""
    return Explanation(
        name=name,
        series=series,
        cell=cell_id,
        source=origin,
        outcome=outcome,
        reason=reason,
        id=None,
        position=None,
        changed=[],
        unchecked=[],
        outdated="",
        saved_seconds=0,
        saved_dollars=0,
        run_seconds=None,
        run_dollars=None,
    )


class CellPrediction:
    """One dry run of `cell`, which skips `slow_inputs`."""

    def __init__(self, cell: ExplainedCell, slow_inputs: SlowInputs | None = None) -> None:
        request = cell.request
        self._cell = cell
        self._resolver = DryRunResolver(request.context, slow_inputs)
        has_options = cell.origin is not SourceOrigin.CHECKPOINT
        lookup_class = AutomaticDryRunLookup if request.options.is_automatic else DryRunLookup
        self._lookup = lookup_class(request, self._resolver, cell.tree, has_options=has_options)
        series = cell.current.series if cell.current else request.destination.series
        self._result = create_explanation(
            request.name, series, request.context.cell_id, cell.origin, Outcome.RUN
        )

    def explain_cell(self) -> Explanation:
        """Return what running the cell would do now."""
        result = self._result
        try:
            outcome = self._lookup.find_intact_checkpoint()
            previous = self._find_previous_version()
            miss = None
            if isinstance(outcome, CacheMiss):
                miss = outcome
                self._describe_miss(miss, previous)
            else:
                self._describe_use(Outcome.HIT, outcome)
            is_continued = result["outcome"] is Outcome.RESUME
            if previous and previous.id != result["id"] and not is_continued:
                self._describe_changes(previous, miss)
        except CheckpointError as error:
            result["outcome"] = Outcome.ERROR
            result["reason"] = str(error)
        finally:
            self._resolver.graphs.clear()  # Reference cycles would keep the values alive.
        return result

    def _find_previous_version(self) -> Checkpoint | None:
        """Return the version whose inputs and duration are those of the cell's last run or hit."""
        current = self._cell.current
        if current and current.summary.key and current.kind is not CheckpointKind.START:
            return current
        return self._lookup.find_last_used_version()

    def _describe_use(self, outcome: Outcome, checkpoint: Checkpoint) -> None:
        """Record that the cell would use `checkpoint`, with `outcome`."""
        result = self._result
        manifest = checkpoint.summary
        unchecked_keys = filter(
            self._resolver.unchecked_keys.__contains__, parse_keys(manifest.inputs)
        )
        result["outcome"] = outcome
        result["id"] = checkpoint.id
        result["saved_seconds"] = manifest.seconds
        result["saved_dollars"] = manifest.dollars
        result["run_seconds"] = result["run_dollars"] = 0
        result["unchecked"] = list(dict.fromkeys(map(describe_input, unchecked_keys)))
        if requirement := self._cell.request.options.require:
            result["unchecked"].append(f"--require {requirement}")

    def _describe_miss(self, miss: CacheMiss, previous: Checkpoint | None) -> None:
        result = self._result
        request, tree, origin, _ = self._cell
        # Each code of an unnamed cell has its own series, so only its row shows an edit.
        is_edited = previous and previous.series != request.destination.series
        if is_edited and miss.reason.code is ReasonCode.NO_CHECKPOINT:
            miss.reason = _CODE_CHANGED
        if miss.resume_candidates:
            candidate = miss.resume_candidates[0]
            manifest = candidate.checkpoint.summary
            self._describe_use(Outcome.RESUME, candidate.checkpoint)
            result["reason"] = str(miss.reason) if candidate.is_adopted else ""
            result["position"] = manifest.position.get("text") or "the end of its last run"
            seconds, dollars = _estimate_total_cost(manifest)
            result["run_seconds"] = None if seconds is None else seconds - manifest.seconds
            result["run_dollars"] = None if dollars is None else dollars - manifest.dollars
            return
        has_code = origin is not SourceOrigin.CHECKPOINT
        if has_code and (migration := find_migration(request, self._resolver, tree)):
            self._describe_use(Outcome.MIGRATE, migration.source)
            result["reason"] = f"its checkpoint has version {migration.source.manifest.version}"
            return
        result["reason"] = str(miss)
        if previous:
            result["run_seconds"], result["run_dollars"] = _estimate_total_cost(previous.manifest)

    def _describe_changes(self, previous: Checkpoint, miss: CacheMiss | None) -> None:
        """Record how the cell differs from `previous`, which it would not use."""
        result = self._result
        manifest = previous.manifest
        keys = self._lookup.list_changed_inputs(previous)
        result["changed"] = [self._describe_input(key, manifest) for key in keys]
        external_keys = [key for key in keys if not _is_changed_by_running(key, manifest)]
        if previous.code_digest != self._cell.request.code_digest:
            result["outdated"] = str(_CODE_CHANGED)
        elif miss and miss.reason.code in _OUTDATING_CODES:
            result["outdated"] = str(miss.reason)
        # A kernel that lacks an input has yet to run the cells that set up the others too.
        elif external_keys and all(change["is_defined"] for change in result["changed"]):
            result["outdated"] = f"{describe_inputs(external_keys)} changed"

    def _describe_input(self, key: InputKey, manifest: Manifest) -> ChangedInput:
        resolver = self._resolver
        is_variable = is_variable_input(key)
        is_defined = not is_variable or resolver.get_value(get_whole_key(key).name) is not UNBOUND
        # A value is stored only if the name of its variable does not suggest a secret.
        before = manifest.input_values.get(key.name) if is_variable else None
        now = None
        if before is not None and is_defined:
            graph = resolver.get_graph(key.name)
            if not graph.masked_secrets:
                now = format_short_value(graph.root, resolver.secrets.hide_secrets)
        return ChangedInput(
            input=key.label,
            description=describe_input(key),
            is_defined=is_defined,
            before=before,
            now=now,
        )


def _estimate_total_cost(manifest: Manifest) -> tuple[float | None, float | None]:
    """Return the seconds and dollars of the whole run that saved `manifest`; None if unknown."""
    if not manifest.is_unfinished:
        return manifest.seconds, manifest.dollars
    done, total = manifest.position.get("done"), manifest.position.get("total")
    if not done or not total:
        return None, None
    return manifest.seconds * total / done, manifest.dollars * total / done


def _is_changed_by_running(key: InputKey, manifest: Manifest) -> bool:
    """Return whether the run that saved `manifest` can itself have changed the input `key`."""
    if key.kind in _VOLATILE_KINDS:
        return True
    state = read_unverified_state(manifest)
    if is_variable_input(key):
        written_names = {*state.assigned_variables, *state.mutated_inputs, *state.unbound_variables}
        return not written_names.isdisjoint((key.name, get_whole_key(key).name))
    effects = ProcessEffects.from_json(state.effects)
    match key.kind:
        case InputKind.ENVIRONMENT:
            return key.name in effects.environment
        case InputKind.LIBRARY_ENVIRONMENT:
            return any(map(EnvironmentInput.from_key(key).matches_name, effects.environment))
        case InputKind.PROCESS:
            return bool(effects.sys_path or effects.working_directory)
        case InputKind.RANDOM_SEED:
            return key.name in effects.random_states
        case InputKind.SETTING | InputKind.LIBRARY_STATEMENTS | InputKind.LIBRARY_VALUES:
            return effects.has_library_state
        case _:
            return InputKey(InputKind.WRITTEN_FILE, key.name).label in manifest.inputs and (
                key.kind is not InputKind.WRITTEN_FILE
            )
