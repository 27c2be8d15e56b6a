"""Binding restored variables in the notebook, with a backup of live values and a report."""

import builtins
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from nbcheckpoint.cache.context import ExecutionContext
from nbcheckpoint.cache.load import (
    CheckpointLoader,
    is_from_other_python,
    make_environment_label,
    make_random_state_label,
)
from nbcheckpoint.cache.save import format_unsaved_variables, save_values
from nbcheckpoint.cache.validation import (
    can_link_inputs,
    get_variable_digest,
    read_unverified_state,
)
from nbcheckpoint.errors import CheckpointError, DamagedError, summarize_error
from nbcheckpoint.formatting import format_age, format_list, format_names
from nbcheckpoint.interrupts import defer_interrupts
from nbcheckpoint.resume.incomplete_runs import record_restored_snapshot
from nbcheckpoint.resume.state import get_comprehension_target
from nbcheckpoint.serialization.adapter import apply_patches
from nbcheckpoint.serialization.loader import LoadedState
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.pickler import is_definition
from nbcheckpoint.serialization.rebuild import describe_missing_code
from nbcheckpoint.serialization.scopes import NOTEBOOK_SCOPE, UNBOUND, is_internal_name
from nbcheckpoint.storage.catalog import CatalogRow
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.manifest import CheckpointKind, CheckpointStatus, Manifest
from nbcheckpoint.tracking.files.digests import cache_stored_digests
from nbcheckpoint.tracking.inputs import InputKey, parse_inputs
from nbcheckpoint.tracking.process import ProcessEffects, apply_effects, restore_library_effects
from nbcheckpoint.tracking.providers import describe_inputs, is_on_disk
from nbcheckpoint.tracking.resolver import InputResolver

BACKUP_NAME = "before restore"
_MAX_LISTED_VARIABLES = 8


class ReportLine(NamedTuple):
    """One line of a report.

    Attributes:
        is_note: Whether it adds detail to the previous line, and so is indented.
        is_loss: Whether it reports variables that are missing or out of date.
        lists_unsaved: Whether it lists the variables that the checkpoint could not save.
        is_summary: Whether it lists the variables that were restored.
    """

    text: str
    is_note: bool = False
    is_loss: bool = False
    lists_unsaved: bool = False
    is_summary: bool = False

    def __str__(self) -> str:
        return f"  {self.text}" if self.is_note else self.text


class RestoreFailure(NamedTuple):
    """Why the checkpoint `name` was not restored, or if `is_partial`, not completely."""

    name: str
    cause: str
    is_partial: bool = False

    def __str__(self) -> str:
        outcome = "not restored in full" if self.is_partial else "not restored"
        return f"{self.name} was {outcome}: {self.cause}"


@dataclass
class RestoreReport:
    """The outcome of restoring several checkpoints.

    Attributes:
        checkpoint_by_variable: The source of each variable that came from a cell's checkpoint.
        autosaved_variables: The variables that came from an autosave.
    """

    lines: list[ReportLine] = field(default_factory=list)
    failures: list[RestoreFailure] = field(default_factory=list)
    checkpoint_by_variable: dict[str, Checkpoint] = field(default_factory=dict)
    autosaved_variables: set[str] = field(default_factory=set)

    def add_line(self, text: str, *, is_loss: bool = False) -> None:
        """Append `text` as an unindented line; see `ReportLine` for `is_loss`."""
        self.lines.append(ReportLine(text, is_loss=is_loss))

    def add_summary(self, text: str) -> None:
        """Append `text` as the line that lists the restored variables of one checkpoint."""
        self.lines.append(ReportLine(text, is_summary=True))

    def add_note(self, text: str, *, is_loss: bool = False, lists_unsaved: bool = False) -> None:
        """Append `text` as a detail of the previous line; see `ReportLine` for the flags."""
        self.lines.append(ReportLine(text, True, is_loss, lists_unsaved))

    def add_failure(self, name: str, error: CheckpointError, *, is_partial: bool = False) -> None:
        """Record that `error` prevented restoring `name`, or if `is_partial`, a part of it."""
        self.failures.append(RestoreFailure(name, str(error), is_partial))


class CellRestorer:
    """The part of one restore that handles checkpoints other than autosaves.

    Args:
        context: The notebook to restore into.
        loader: The loader that the whole restore shares.
        report: Receives the outcome of each checkpoint.
    """

    def __init__(
        self, context: ExecutionContext, loader: CheckpointLoader, report: RestoreReport
    ) -> None:
        self._context = context
        self._scopes = context.scopes
        self._loader = loader
        self._restored_variables = loader.restored_variables
        self._report = report
        self._restored_definitions: list[Any] = []

    def restore_row(self, row: CatalogRow, superseded: set[str], *, is_explicit: bool) -> None:
        """Restore the current version of `row`, or report why that failed.

        Args:
            row: Its older versions are used if the current one depends on their changes.
            superseded: The variables and effects to leave out, because newer values are known.
            is_explicit: Whether the user named the row. If so, it is a failure if it is invalid.
        """
        manifest = row.current.summary
        names = {variable["name"] for variable in manifest.variables}
        names.update(manifest.unsaved, read_unverified_state(manifest).imported_variables)
        if superseded and names <= superseded and (names or not manifest.is_unfinished):
            return
        if row.current.status is CheckpointStatus.INVALIDATED and not is_explicit:
            self._report.add_line(f"{row.name}: left out, as it was invalidated")
            return
        try:
            self._restore_version(row, superseded)
        except CheckpointError as error:
            self._report.add_failure(row.name, error)

    def report_undefined_globals(self) -> None:
        """Report the globals that restored code reads and that are undefined.

        The store has only the digest of an input, so a restore cannot provide it.
        """
        if not self._restored_definitions:
            return
        graph = ObjectGraph(self._restored_definitions, self._context.create_resolver().secrets)
        global_names = {path[0] for scope, path in graph.read_references if scope == NOTEBOOK_SCOPE}
        undefined_names = [
            name
            for name in sorted(global_names - vars(builtins).keys())
            if self._scopes.get_value(name) is UNBOUND and name.isidentifier()
        ]
        if undefined_names:
            names = format_names(undefined_names)
            self._report.add_line(f"the restored code also uses {names}: run the defining cell")

    def _restore_version(self, row: CatalogRow, superseded: set[str]) -> None:
        """Load and bind the current version of `row`, without `superseded`, and report on it."""
        checkpoint = row.current
        if checkpoint.kind is CheckpointKind.START:
            raise CheckpointError("it is running, and has saved nothing yet.")
        self._restore_earlier_changes(row, superseded)
        may_link = superseded.isdisjoint(read_unverified_state(checkpoint.summary).mutated_inputs)
        resolver = self._replay_mutations(row) if may_link else self._context.create_resolver()
        loaded_state = self._loader.load_state(checkpoint, resolver, may_link=may_link)
        state = loaded_state.state
        manifest = checkpoint.manifest
        definition_notes = self._merge_definitions(checkpoint, loaded_state, resolver)
        _add_partial_comprehensions(loaded_state.values, manifest)
        _remove_superseded(loaded_state, superseded)

        bound_names = [name for name in loaded_state.values if not is_internal_name(name)]
        mutated_names = state.mutated_inputs if loaded_state.patches else []
        restored_names = dict.fromkeys([*bound_names, *mutated_names], checkpoint)
        unsaved = {
            name: cause
            for name, cause in manifest.unsaved.items()
            if name not in restored_names and name not in superseded
        }
        copied_inputs = self._list_copied_inputs(loaded_state)
        # An older value that this restore has bound must not be mistaken for the latest.
        outdated_names = (self._restored_variables & {*unsaved, *manifest.skipped}) - superseded
        backup_notes = back_up_variables(
            self._context,
            loaded_state.values,
            resolver,
            self._restored_variables,
            [*mutated_names, *state.unbound_variables],
        )
        with defer_interrupts():
            effects = self._loader.select_effects(state, resolver, superseded)
            apply_effects(effects)
            loaded_state.apply_to_scopes(outdated_names)
            restore_library_effects(effects, self._scopes.notebook)
        self._restored_variables.update(restored_names)
        self._report.checkpoint_by_variable |= restored_names
        if manifest.is_unfinished:
            current_resolver = self._context.create_resolver()
            record_restored_snapshot(checkpoint, loaded_state, resolver, current_resolver)

        self._report_summary(row.name, manifest, restored_names, bound_names)
        self._report.lines += definition_notes
        self._report_limitations(manifest, resolver, copied_inputs, unsaved)
        for note in backup_notes:
            self._report.add_note(note)

    def _list_copied_inputs(self, loaded_state: LoadedState) -> list[str]:
        """Return the restored variables that `loaded_state` holds copies of instead of aliases."""
        if loaded_state.is_linked:
            return []
        input_names = (*loaded_state.state.linked_inputs, *loaded_state.state.ignored_links)
        return [name for name in input_names if name in self._restored_variables]

    def _report_summary(
        self, name: str, manifest: Manifest, restored_names: Collection[str], bound_names: list[str]
    ) -> None:
        """Report the data among `restored_names`, or else the imports in `bound_names`."""
        data_names = [
            variable["name"]
            for variable in manifest.variables
            if variable["name"] in restored_names
        ]
        variables = format_list(data_names or bound_names, _MAX_LISTED_VARIABLES) or "no variables"
        age = format_age(manifest.created_at)
        self._report.add_summary(f"{name}: restored {variables} (from {age})")
        if manifest.is_unfinished:
            position = manifest.position["text"]
            self._report.add_note(f"these are partial: its run stopped at {position}")

    def _report_limitations(
        self,
        manifest: Manifest,
        resolver: InputResolver,
        copied_inputs: list[str],
        unsaved: dict[str, str],
    ) -> None:
        """Report how the restored state differs from what running the cell would produce."""
        report = self._report
        if copied_inputs:
            names = format_names(copied_inputs)
            report.add_note(f"its values hold copies from {names}, not the same objects")
        if unsaved:
            causes = format_unsaved_variables(unsaved)
            report.add_note(f"not saved: {causes}", is_loss=True, lists_unsaved=True)
        if changed_keys := _list_changed_files(manifest, resolver):
            inputs = describe_inputs(changed_keys)
            report.add_note(f"{inputs} changed since, so its cell would run again")

    def _restore_earlier_changes(self, row: CatalogRow, superseded: set[str]) -> None:
        """Restore inputs of the current version that only an earlier run of its cell changed.

        For example, the second run of `df["b"] = df.a * 2` changes nothing, and saves no `df`.
        """
        resolver = self._context.create_resolver()
        if not _is_loadable(row.current):
            return
        manifest = row.current.manifest
        read_only_names = (
            set(manifest.variables_read) - _get_written_names(row.current) - superseded
        )
        for version in row.versions:
            if not _is_earlier_result(version, row.current):
                continue
            written_names = read_only_names & _get_written_names(version)
            read_only_names -= written_names
            stale_names = {
                name
                for name in written_names
                if resolver.compute_variable_digest(name) != get_variable_digest(manifest, name)
            }
            if not stale_names:
                continue
            with suppress(CheckpointError):
                required_names = self._find_saved_inputs(version, stale_names, manifest, resolver)
                if required_names:
                    other_labels = _get_restorable_labels(version) - required_names
                    self._restore_version(replace(row, current=version), other_labels)

    def _find_saved_inputs(
        self, version: Checkpoint, names: set[str], manifest: Manifest, resolver: InputResolver
    ) -> set[str]:
        """Return those `names` whose value in `version` is the input that `manifest` recorded."""
        values = self._loader.load_state(version, resolver).values
        return {
            name
            for name in names.intersection(values)
            if resolver.compute_fingerprint(values[name]) == get_variable_digest(manifest, name)
        }

    def _replay_mutations(self, row: CatalogRow) -> InputResolver:
        """Apply the mutations of earlier runs until the inputs match the current version of `row`.

        A cell that mutates its inputs may have run several times in a row, as in training. With
        matching inputs, aliases are preserved. Only inputs that this restore has bound are changed.

        Returns:
            A resolver for the resulting inputs.
        """
        resolver = self._context.create_resolver()
        current = row.current
        if not _is_loadable(current):
            return resolver
        mutated_inputs = read_unverified_state(current.manifest).mutated_inputs
        if not mutated_inputs or not self._restored_variables.issuperset(mutated_inputs):
            return resolver
        for version in reversed(row.versions):
            if version is current or version.code_digest != current.code_digest:
                continue
            if can_link_inputs(current, resolver):
                break
            if _is_earlier_result(version, current) and can_link_inputs(version, resolver):
                apply_patches(self._loader.load_state(version, resolver, may_link=True).patches)
                resolver = self._context.create_resolver()
        return resolver

    def _merge_definitions(
        self, checkpoint: Checkpoint, loaded_state: LoadedState, resolver: InputResolver
    ) -> list[ReportLine]:
        """Make `loaded_state` bind the missing definitions and keep the live ones; return notes."""
        self._add_required_definitions(loaded_state)
        missing_code = loaded_state.remove_missing_code()
        self._restored_definitions += loaded_state.definitions.created_definitions.values()
        self._restored_definitions += filter(is_definition, loaded_state.values.values())
        records = loaded_state.state.definitions if _has_comparable_fingerprints(checkpoint) else {}
        differing_names = [
            name
            for name, definition in loaded_state.definitions.reused_definitions.items()
            if name in records
            if resolver.compute_fingerprint(definition) != records[name].fingerprint
        ]
        texts = keep_live_definitions(
            loaded_state.values, resolver, self._restored_variables, differing_names
        )
        notes = [ReportLine(text, is_note=True) for text in texts]
        for name, message in loaded_state.failure_messages.items():
            text = f"`{name}` could not be restored: {message}"
            notes.append(ReportLine(text, is_note=True, is_loss=True))
        if missing_code:
            notes.append(
                ReportLine(describe_missing_code(missing_code), is_note=True, is_loss=True)
            )
        return notes

    def _add_required_definitions(self, loaded_state: LoadedState) -> None:
        """Add to the values of `loaded_state` the unbound definitions that they use."""
        try:
            definitions = loaded_state.load_required_definitions()
        except DamagedError:
            raise
        except Exception as error:
            raise CheckpointError(f"{summarize_error(error)}. Run its cell instead.") from error
        for name, definition in definitions.items():
            if self._scopes.get_value(name) is UNBOUND:
                loaded_state.values[name] = definition


def keep_live_definitions(
    values: dict[str, Any],
    resolver: InputResolver,
    restored_variables: Collection[str],
    known_differences: Sequence[str] = (),
) -> list[str]:
    """Remove from `values` the functions, classes and modules that the notebook has defined.

    Args:
        values: The values that are about to be bound, by variable name.
        resolver: The live variables.
        restored_variables: Variables that this restore has bound, and so may replace.
        known_differences: The names of other live definitions that differ from the stored ones.

    Returns:
        Notes for the report: one if any live definition differs from the stored one.
    """
    differing_names = list(known_differences)
    for name, value in list(values.items()):
        live_value = resolver.scopes.get_value(name)
        if is_definition(value) and is_definition(live_value) and name not in restored_variables:
            del values[name]
            if live_value is not value and _differs_from_live(name, value, resolver):
                differing_names.append(name)
    if not differing_names:
        return []
    names = format_names(dict.fromkeys(differing_names))
    return [f"kept the live {names}, which the checkpoint defines differently"]


def back_up_variables(
    context: ExecutionContext,
    new_values: Mapping[str, Any],
    resolver: InputResolver,
    restored_variables: Collection[str],
    other_names: Sequence[str] = (),
) -> list[str]:
    """Save the live variables that a restore is about to change as a `BACKUP_NAME` checkpoint.

    Args:
        context: The store to save to.
        new_values: The values that are about to be bound, by variable name.
        resolver: The live variables.
        restored_variables: Variables that this restore has bound, and so need no backup.
        other_names: Variables that are about to be mutated or deleted.

    Returns:
        Notes for the report, on what was and was not backed up.

    Raises:
        CheckpointError: The backup could not be written.
    """
    live_values = {}
    for name in (*new_values, *other_names):
        live_value = resolver.scopes.get_value(name)
        if live_value is UNBOUND or name in restored_variables or not name.isidentifier():
            continue
        new_value = new_values.get(name, UNBOUND)
        is_unreadable = resolver.get_graph(name).unreadable_reason is not None
        if is_unreadable or _differs_from_live(name, new_value, resolver):
            live_values[name] = live_value
    if not live_values:
        return []
    backup_id, unsaved = save_values(context, BACKUP_NAME, live_values, CheckpointKind.BACKUP)
    notes = []
    if saved_names := [name for name in live_values if name not in unsaved]:
        notes.append(
            f"backed up the live {format_names(saved_names)} as {BACKUP_NAME!r}: "
            f"`%checkpoints restore {backup_id}` undoes this"
        )
    if unsaved:
        notes.append(f"replaced with no backup: {format_unsaved_variables(unsaved)}")
    return notes


def _differs_from_live(name: str, value: Any, resolver: InputResolver) -> bool:
    return resolver.get_graph(name).fingerprint != resolver.compute_fingerprint(value)


def _add_partial_comprehensions(values: dict[str, Any], manifest: Manifest) -> None:
    """Add to `values` the items of each unfinished comprehension, under its target's name."""
    for value_name, value in list(values.items()):
        target = get_comprehension_target(value_name)
        if target and target not in manifest.variables_read:
            values[target] = value


def _remove_superseded(loaded_state: LoadedState, superseded: set[str]) -> None:
    """Keep `loaded_state` from binding or deleting the variables in `superseded`."""
    loaded_state.values = {
        name: value for name, value in loaded_state.values.items() if name not in superseded
    }
    state = loaded_state.state
    state.unbound_variables = [name for name in state.unbound_variables if name not in superseded]


def _is_loadable(checkpoint: Checkpoint) -> bool:
    return not checkpoint.load_error and checkpoint.status is not CheckpointStatus.INVALIDATED


def _is_earlier_result(version: Checkpoint, current: Checkpoint) -> bool:
    """Return whether `version` is complete, loadable and older than `current`."""
    return (
        version.summary.created_at < current.summary.created_at
        and version.status is CheckpointStatus.COMPLETE
        and not version.load_error
    )


def _has_comparable_fingerprints(checkpoint: Checkpoint) -> bool:
    """Return whether unchanged code has the same fingerprint here as in `checkpoint`."""
    return not (is_from_other_python(checkpoint.manifest) or checkpoint.has_older_fingerprints)


def _get_written_names(checkpoint: Checkpoint) -> set[str]:
    """Return the variables that the run of `checkpoint` assigned, mutated or deleted."""
    state = read_unverified_state(checkpoint.summary)
    return {*state.assigned_variables, *state.mutated_inputs, *state.unbound_variables}


def _get_restorable_labels(checkpoint: Checkpoint) -> set[str]:
    """Return the labels of all variables and effects that restoring `checkpoint` may set."""
    manifest = checkpoint.manifest
    state = read_unverified_state(checkpoint.summary)
    effects = ProcessEffects.from_json(state.effects)
    return _get_written_names(checkpoint).union(
        manifest.unsaved,
        manifest.skipped,
        state.imported_variables,
        map(make_random_state_label, effects.random_states),
        map(make_environment_label, effects.environment),
    )


def _list_changed_files(manifest: Manifest, resolver: InputResolver) -> list[InputKey]:
    """Return the inputs on disk whose digest in `manifest` is known and is no longer current."""
    cache_stored_digests(manifest)
    return [
        key
        for key, digest in parse_inputs(manifest.inputs).items()
        if is_on_disk(key) and digest and resolver.compute_digest(key) != digest
    ]
