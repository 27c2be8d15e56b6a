"""Restores the autosaved variables of earlier kernels, and merges them with cell checkpoints.

For each name, the newest state takes precedence. A variable of this kernel counts as newer if a
checkpointed cell computed it, or if it had the autosaved value and has changed since. Any other may
come from cells that only repeat the notebook's setup.
"""

import json
import math
import time
import warnings
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from nbcheckpoint.autosave.index import (
    EMPTY_ENTRY,
    INLINE_LOCATION,
    AutosaveIndex,
    is_index_covered,
)
from nbcheckpoint.autosave.node_mapping import link_restored_inputs
from nbcheckpoint.autosave.saver import Autosaver
from nbcheckpoint.autosave.shards import find_checkpoints
from nbcheckpoint.cache.context import ExecutionContext
from nbcheckpoint.cache.load import CheckpointLoader, explain_load_errors
from nbcheckpoint.cache.validation import read_unverified_state
from nbcheckpoint.errors import CheckpointError, Reason, ReasonCode
from nbcheckpoint.formatting import format_age, format_list, format_names
from nbcheckpoint.interrupts import defer_interrupts
from nbcheckpoint.restore.cells import RestoreReport, back_up_variables, keep_live_definitions
from nbcheckpoint.resume.incomplete_runs import record_restored_snapshot
from nbcheckpoint.serialization.pickler import is_definition
from nbcheckpoint.serialization.rebuild import describe_missing_code
from nbcheckpoint.serialization.reconstructors import declare_lazy_modules
from nbcheckpoint.serialization.saved_state import ImportSource, SavedState
from nbcheckpoint.serialization.scopes import NOTEBOOK_SCOPE, UNBOUND, split_variable_name
from nbcheckpoint.storage.autosaves import (
    ANY_VARIABLE,
    AUTOSAVE_NAME,
    get_autosave_run_id,
    is_autosave_index,
    read_stale_variables,
)
from nbcheckpoint.storage.catalog import CatalogRow, list_rows
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.manifest import CheckpointKind, CheckpointStatus
from nbcheckpoint.storage.store import Store
from nbcheckpoint.tracking.process import (
    ProcessEffects,
    apply_effects,
    apply_effects_temporarily,
    restore_library_effects,
)
from nbcheckpoint.tracking.random_state import GENERATORS, set_random_states

# How long later kernels keep the entry of a variable that could not be restored.
_UNRESTORED_ENTRY_LIFETIME_SECONDS = 7 * 24 * 3600
_MAX_LISTED_RESTORED_NAMES = 8
_MAX_LISTED_LOST_NAMES = 20
_STALE_REASON = Reason(
    ReasonCode.WRITE_FAILED, "a later cell changed it, and the store could not be written to"
)


def load_autosave(
    context: ExecutionContext, row: CatalogRow, loader: CheckpointLoader
) -> dict[str, Any]:
    """Return the variables of the index `row.current`, except those that cannot be loaded.

    Raises:
        CheckpointError: The index itself cannot be read.
    """
    with explain_load_errors(row.current):
        index = AutosaveIndex.from_checkpoint(row.current)
    index_loader = _IndexLoader(context, context.store, loader, index, should_bind=False)
    index_loader.load_values()
    if index_loader.missing_code:
        warnings.warn(
            f"{row.name}: {describe_missing_code(index_loader.missing_code)}", stacklevel=4
        )
    return index_loader.values


class _IndexLoader:
    """Loads the values that `index` locates in `store`. A failure affects one checkpoint's values.

    Args:
        should_bind: Bind each unbound name as soon as its value is loaded, because the
            `__setstate__` of another value may read it.

    Attributes:
        failure_messages: By variable name, why a value is not in `values`.
        import_sources: The sources of the variables that were restored by an import.
        bound_names: The variables that have been set in their scopes.
        missing_code: The functions inside the values that could not be rebuilt.
        checkpoints: By address, the existing checkpoints of the series that `index` refers to.
    """

    def __init__(
        self,
        context: ExecutionContext,
        store: Store,
        loader: CheckpointLoader,
        index: AutosaveIndex,
        *,
        should_bind: bool,
    ) -> None:
        self.values: dict[str, Any] = {}
        self.failure_messages: dict[str, str] = {}
        self.import_sources: dict[str, ImportSource] = {}
        self.bound_names: set[str] = set()
        self.missing_code: list[str] = []
        self._names_by_address: dict[str, list[str]] = {}
        for name, entry in index.entries.items():
            if entry.location:
                self._names_by_address.setdefault(entry.location, []).append(name)
            else:
                self.failure_messages[name] = str(entry.problem or "")
        self.checkpoints = find_checkpoints(store, self._names_by_address)
        self._context = context
        self._scopes = context.scopes
        self._loader = loader
        self._index = index
        self._should_bind = should_bind
        self._resolver = context.create_resolver()
        # Format 3 stored no ciphertext for a secret under a key or an attribute.
        self._resolver.secrets.infer_from_variables(self._scopes.notebook.copy())
        self._live_definitions = {
            name: value for name, value in self._scopes.notebook.items() if is_definition(value)
        }
        self._attempted_addresses: set[str] = set()
        self._unloaded_addresses: dict[str, None] = {}  # an ordered set of those that raised
        self._module_roots: set[str] = set()

    def load_values(self) -> None:
        """Fill `values`. While names are being bound, retry the failures until none succeeds."""
        addresses = list(self._names_by_address)
        with apply_effects_temporarily(self._select_effects()):
            while addresses:
                self._attempted_addresses.difference_update(addresses)
                for address in addresses:
                    self._load_address(address)
                failed_addresses = [
                    address
                    for address in addresses
                    if self._names_by_address[address][0] in self.failure_messages
                ]
                if not self._should_bind or len(failed_addresses) == len(addresses):
                    break
                addresses = failed_addresses
            # A value may fail only for lack of another variable, so values are omitted last.
            for address in list(self._unloaded_addresses):
                self._attempted_addresses.remove(address)
                self._load_address(address, may_omit_values=True)

    def apply_values(self) -> list[str]:
        """Back up and replace the live variables, and apply the process state of the index.

        Returns:
            Notes for the report.
        """
        new_values = {
            name: value for name, value in self.values.items() if name not in self.bound_names
        }
        restored_names = self._loader.restored_variables
        notes = keep_live_definitions(new_values, self._resolver, restored_names)
        notes += back_up_variables(self._context, new_values, self._resolver, restored_names)
        with defer_interrupts():
            apply_effects(self._select_effects())
            for name, value in new_values.items():
                self._bind_variable(name, value)
        declare_lazy_modules(self._index.lazy_modules)
        for module in self._index.modules:
            with suppress(Exception):  # Any variable that needs the module has been reported.
                import_module(module)
        restore_library_effects(self._select_effects(), self._scopes.notebook)
        for name, state in self._index.unseeded_states.items():
            generator = GENERATORS[name]
            if generator.is_imported and not generator.is_seeded():
                set_random_states({name: state})
        return notes

    def list_loaded_names(self) -> list[str]:
        """Return the names of `values`: data first, then definitions, then imports."""
        return sorted(
            self.values,
            key=lambda name: (name in self.import_sources, is_definition(self.values[name])),
        )

    def _select_effects(self) -> ProcessEffects:
        state = SavedState(
            module_roots=sorted(self._module_roots), effects=self._index.effects.to_json()
        )
        return self._loader.select_effects(state, self._resolver)

    def _load_address(self, address: str, *, may_omit_values: bool = False) -> None:
        if address in self._attempted_addresses:
            return
        self._attempted_addresses.add(address)
        names = self._names_by_address[address]
        if address == INLINE_LOCATION:
            for name in names:
                self._add_value(name, json.loads(self._index.entries[name].inline_json))
            return
        try:
            if address not in self.checkpoints:
                raise CheckpointError("the checkpoint that held it has been removed")
            loaded_state = self._loader.load_state(
                self.checkpoints[address],
                self._resolver,
                may_omit_values=may_omit_values,
                get_definition=partial(self._get_definition, address),
            )
        except CheckpointError as error:
            self.failure_messages |= dict.fromkeys(names, str(error))
            self._unloaded_addresses[address] = None
            return
        self._unloaded_addresses.pop(address, None)
        self._module_roots.update(loaded_state.state.module_roots)
        sources = loaded_state.state.imported_variables
        self.import_sources |= {name: sources[name] for name in names if name in sources}
        missing_code = loaded_state.remove_missing_code()
        removed_names = set()
        for name in names:
            if name in loaded_state.failure_messages:
                self.failure_messages[name] = loaded_state.failure_messages[name]
            elif name in missing_code and name not in loaded_state.values:
                removed_names.add(name)
                self.failure_messages[name] = describe_missing_code([name])
            else:
                self._add_value(name, loaded_state.values[name])
        self.missing_code += [name for name in missing_code if name not in removed_names]

    def _add_value(self, name: str, value: object) -> None:
        self.failure_messages.pop(name, None)
        self.values[name] = value
        is_in_notebook = split_variable_name(name)[0] == NOTEBOOK_SCOPE
        if self._should_bind and is_in_notebook and self._scopes.get_value(name) is UNBOUND:
            self._bind_variable(name, value)

    def _get_definition(self, referring_address: str, name: str) -> Any:
        """Return the function or class `name`, loading its shard if necessary, or `UNBOUND`."""
        if name in self._live_definitions:
            return self._live_definitions[name]
        address = self._index.entries.get(name, EMPTY_ENTRY).location
        if address and address != referring_address:
            self._load_address(address)
        value = self.values.get(name)
        return value if is_definition(value) else UNBOUND

    def _bind_variable(self, name: str, value: object) -> None:
        self._scopes.set_value(name, value)
        self.bound_names.add(name)
        self._loader.restored_variables.add(name)


class AutosaveRecovery:
    """The autosave part of one `restore` command.

    Args:
        report: Receives what was restored and what was lost.
        saver: This kernel's autosave, if it is on. Its index inherits the restored entries.
    """

    def __init__(
        self,
        context: ExecutionContext,
        loader: CheckpointLoader,
        report: RestoreReport,
        saver: Autosaver | None,
    ) -> None:
        self._context = context
        self._store = context.store
        self._loader = loader
        self._report = report
        self._saver = saver
        self._previous_restore_time = saver.restored_at if saver else 0
        self._last_use_times = self._read_last_use_times(context.notebook)
        self._is_single_version = False  # selected by its id, instead of the notebook's last state
        self._layers: dict[Checkpoint, AutosaveIndex] = {}  # the indexes to merge, oldest first
        # The layers, and the indexes that those kernels had restored. Newest first.
        self._earlier_indexes: dict[Checkpoint, AutosaveIndex] = {}
        self._merged_index = AutosaveIndex()
        self._version_by_variable: dict[str, Checkpoint] = {}  # the layer of each merged entry
        # For each index, its variables whose saved value is not the one that is restored.
        self._shadowed_names: dict[Checkpoint, list[str]] = {}
        self._kept_names: list[str] = []  # whose live values are newer than the autosaved ones

    def restore_row(self, row: CatalogRow) -> None:
        """Merge the indexes of the autosave `row`, and restore their variables.

        Raises:
            CheckpointError: The restore stopped, possibly after some variables were bound.
        """
        if not self._store.contains_path(row.current.directory):
            self._store = Store(row.current.path.parents[3])
        if (self._store, row.notebook) != (self._context.store, self._context.notebook):
            self._saver = None  # The values of another notebook are copied; its autosave is kept.
        notebook_rows = list_rows(self._store, row.notebook)
        self._is_single_version = len(row.versions) == 1 and self._has_other_kernels(
            row.current, notebook_rows
        )
        self._last_use_times = self._read_last_use_times(row.notebook)
        self._read_layers(row.versions)
        self._merge_layers()
        if not self._is_single_version:
            self._keep_newer_results(notebook_rows)
        if self._merged_index.covered_names or self._kept_names:
            self._restore_variables(notebook_rows)

    def find_superseded_names(self, row: CatalogRow) -> set[str]:
        """Return the names for which an autosave is newer than the checkpoint `row.current`."""
        manifest = row.current.summary
        use_time = max(
            self._last_use_times.get(key, 0) for key in (row.current.id, manifest.run_id)
        )
        names: set[str] = set()
        saver = self._saver
        # The checkpoint is covered by this kernel's index if this kernel used or restored it.
        if saver and not self._previous_restore_time < use_time < saver.started_at:
            names = saver.index.covered_names
            use_time = -math.inf
        if manifest.kind is CheckpointKind.VALUES:  # The values of `save` were never variables.
            use_time = -math.inf
        for version, index in self._layers.items():
            if version.manifest.created_at > use_time:
                names |= index.covered_names
        return names.union(self._kept_names)

    def enable_resume(self, snapshot: Checkpoint) -> None:
        """Let the cell of `snapshot` resume, if its inputs were restored as its run left them."""
        manifest = snapshot.summary
        entries = self._merged_index.entries
        state = SavedState.from_json(manifest.state)
        written_names = {*state.mutated_inputs, *state.assigned_variables}
        input_names = written_names.intersection(manifest.variables_read)
        origins = {entries.get(name, EMPTY_ENTRY).origin_run_id for name in input_names}
        if origins != {manifest.run_id}:
            return
        group_digests = {entries[name].digest for name in input_names}
        aliases = {name for name, entry in entries.items() if entry.digest in group_digests}
        mapping = self._merged_index.node_mappings.get(manifest.run_id)
        resolver = self._context.create_resolver()
        with suppress(CheckpointError):
            loaded_state = self._loader.load_state(snapshot, resolver)
            if mapping and link_restored_inputs(mapping, snapshot, loaded_state, resolver):
                return
            if aliases <= written_names:  # Resuming with the snapshot's copies breaks no alias.
                record_restored_snapshot(snapshot, loaded_state, resolver, resolver)
            else:
                self._report.add_line(
                    f"{manifest.name}: its run has changed {format_names(sorted(input_names))} "
                    "too much since its last snapshot. To resume it, first run the cells that "
                    "create its inputs"
                )

    def _read_last_use_times(self, notebook: str) -> dict[str, float]:
        """Return when `notebook` last saved or hit each checkpoint id or run id."""
        return {entry.id: entry.time for entry in self._store.read_journal(notebook)}

    def _has_other_kernels(self, version: Checkpoint, rows: list[CatalogRow]) -> bool:
        """Return whether `rows` have an index from another kernel than that of `version`.

        This kernel counts only if it has restored `version`.
        """
        indexes = filter(is_autosave_index, (other for row in rows for other in row.versions))
        run_ids = set(map(get_autosave_run_id, indexes)) - {get_autosave_run_id(version)}
        if self._saver and not is_index_covered(version, self._saver.index.restored_runs):
            run_ids.discard(self._saver.run_id)
        return bool(run_ids)

    def _read_layers(self, versions: list[Checkpoint]) -> None:
        """Select the newest readable index of each other kernel that no later kernel restored."""
        saver = self._saver
        covered_runs: dict[str, float] = {saver.run_id: math.inf} if saver else {}
        obsolete_ids: Container[str] = ()
        if saver and not self._is_single_version:
            covered_runs |= saver.index.restored_runs
            obsolete_ids = saver.obsolete_index_ids
        has_reported_invalidation = False
        has_unreadable_index = False
        for version in versions:
            if version.id in obsolete_ids:  # It may be removed at any time.
                continue
            run_id = get_autosave_run_id(version)
            is_needed = not is_index_covered(version, covered_runs)
            if version.status is CheckpointStatus.INVALIDATED:
                if is_needed and not has_reported_invalidation:
                    self._report.add_line(f"{AUTOSAVE_NAME}: left out, as it was invalidated")
                    has_reported_invalidation = True
                covered_runs[run_id] = math.inf
                continue
            try:
                with explain_load_errors(version):
                    index = AutosaveIndex.from_checkpoint(version)
            except CheckpointError as error:
                if is_needed:
                    self._report.add_failure(AUTOSAVE_NAME, error)
                    has_unreadable_index = True
                if saver and version.is_corrupt:  # Otherwise every later restore would fail too.
                    saver.obsolete_index_ids.add(version.id)
                continue
            if not saver or run_id != saver.run_id:
                self._earlier_indexes[version] = index
            if is_needed:
                self._mark_stale_entries(version, index, has_newer_index=has_unreadable_index)
                self._layers = {version: index} | self._layers
            covered_runs = index.restored_runs | covered_runs | {run_id: math.inf}

    def _mark_stale_entries(
        self, version: Checkpoint, index: AutosaveIndex, *, has_newer_index: bool
    ) -> None:
        """Mark the variables that changed after `index` was written, or report it as stale."""
        stale_names = read_stale_variables(self._store, version.id)
        for name in sorted(stale_names - {ANY_VARIABLE}):
            entry = index.entries.get(name, EMPTY_ENTRY)
            index.entries[name] = entry._replace(problem=_STALE_REASON)
        if ANY_VARIABLE in stale_names or has_newer_index:
            self._report.add_line(
                f"{AUTOSAVE_NAME}: it stopped saving {format_age(version.manifest.created_at)}, "
                "so its values may be older than the latest",
                is_loss=True,
            )

    def _merge_layers(self) -> None:
        merged = self._merged_index
        if self._saver and not self._is_single_version:  # Retry what an earlier restore failed on.
            entries = self._saver.index.entries.items()
            merged.entries = {name: entry for name, entry in entries if entry.unbound_since}
        for version, index in self._layers.items():
            for name in {*index.entries, *index.deleted_names} & self._version_by_variable.keys():
                older_entry = merged.entries.pop(name)
                older_version = self._version_by_variable.pop(name)
                digest = index.entries.get(name, EMPTY_ENTRY).digest
                if older_entry.location and older_entry.digest != digest:
                    self._shadowed_names.setdefault(older_version, []).append(name)
            merged.merge_newer(index)
            self._version_by_variable |= dict.fromkeys(index.entries, version)
        cutoff_time = time.time() - _UNRESTORED_ENTRY_LIFETIME_SECONDS
        merged.entries = {
            name: entry
            for name, entry in merged.entries.items()
            if not 0 < entry.unbound_since < cutoff_time
        }

    def _keep_newer_results(self, notebook_rows: list[CatalogRow]) -> None:
        """Leave out the bound variables whose value in this kernel is newer than the autosave."""
        if not (saver := self._saver):
            return
        result_times: dict[str, float] = {}
        for row in notebook_rows:
            manifest = row.current.summary
            is_result = manifest.kind in (CheckpointKind.CELL, CheckpointKind.SNAPSHOT)
            if is_result and manifest.created_at > saver.started_at:
                state = read_unverified_state(manifest)
                for name in (*state.assigned_variables, *state.mutated_inputs):
                    result_times[name] = max(manifest.created_at, result_times.get(name, 0))
        entries = self._merged_index.entries
        for name, version in list(self._version_by_variable.items()):
            is_newer = result_times.get(name, 0) > version.manifest.created_at or (
                (name, entries.get(name, EMPTY_ENTRY).digest) in saver.replaced_digests
            )
            if is_newer and self._context.scopes.get_value(name) is not UNBOUND:
                entries.pop(name, None)
                del self._version_by_variable[name]
                self._kept_names.append(name)

    def _restore_variables(self, notebook_rows: list[CatalogRow]) -> None:
        """Restore the merged index, except the values of runs that `notebook_rows` invalidate."""
        cell_by_invalidated_run = {
            version.summary.run_id: row.name
            for row in notebook_rows
            for version in row.versions
            if version.status is CheckpointStatus.INVALIDATED and version.summary.run_id
        }
        valid_entries = {}
        invalidation_messages = {}
        for name, entry in self._merged_index.entries.items():
            if entry.origin_run_id in cell_by_invalidated_run:
                cell_name = cell_by_invalidated_run[entry.origin_run_id]
                invalidation_messages[name] = f"{cell_name} created it, and was invalidated"
            else:
                valid_entries[name] = entry
        index = replace(self._merged_index, entries=valid_entries)
        index_loader = _IndexLoader(
            self._context, self._store, self._loader, index, should_bind=True
        )
        index_loader.load_values()
        notes = index_loader.apply_values()
        failure_messages = index_loader.failure_messages | invalidation_messages
        if self._saver:
            self._update_saver(self._saver, index_loader, failure_messages)
        self._report_result(index_loader, notes, failure_messages)

    def _report_result(
        self, index_loader: _IndexLoader, notes: list[str], failure_messages: Mapping[str, str]
    ) -> None:
        names = format_list(index_loader.list_loaded_names(), _MAX_LISTED_RESTORED_NAMES)
        line = f"{AUTOSAVE_NAME}: restored {names or 'no variables'}"
        if self._layers:
            line += f" (from {format_age(next(reversed(self._layers)).manifest.created_at)})"
        self._report.add_summary(line)
        for note in notes:
            self._report.add_note(note)
        if self._kept_names:
            names = format_names(sorted(self._kept_names))
            self._report.add_note(f"kept {names}, which this kernel has computed since")
        problems = {name: self._merged_index.entries[name].problem for name in index_loader.values}
        stale_messages = {name: problem.message for name, problem in problems.items() if problem}
        losses = _format_losses(stale_messages, "may be older than the latest")
        losses += _format_losses(failure_messages, "could not be restored")
        if index_loader.missing_code:
            losses.append(describe_missing_code(sorted(set(index_loader.missing_code))))
        for loss in losses:
            self._report.add_note(loss, is_loss=True)
        for version, shadowed_names in self._shadowed_names.items():
            self._report.add_note(
                f"an earlier kernel had a different value for {format_names(shadowed_names)}: "
                f"`%checkpoints restore {version.id}` restores it"
            )

    def _update_saver(
        self, saver: Autosaver, index_loader: _IndexLoader, failed_names: Container[str]
    ) -> None:
        """Copy the merged index into that of `saver`, including the entries of `failed_names`."""
        index = saver.index
        merged = self._merged_index
        for name, entry in merged.entries.items():
            has_failed = name in failed_names
            is_live = name in index.entries and not index.entries[name].unbound_since
            if has_failed and is_live:
                if entry.location and name in self._version_by_variable:
                    version = self._version_by_variable[name]
                    self._shadowed_names.setdefault(version, []).append(name)
            elif has_failed or name in index_loader.bound_names:
                unbound_since = (entry.unbound_since or time.time()) if has_failed else 0
                saver.add_restored_entry(
                    name,
                    entry._replace(unbound_since=unbound_since),
                    index_loader.checkpoints.get(entry.location),
                )
        deleted_names = {*index.deleted_names, *merged.deleted_names}
        index.deleted_names = sorted(deleted_names - index.entries.keys())
        index.node_mappings = index.node_mappings | merged.node_mappings
        self._report.autosaved_variables.update(index_loader.bound_names)
        saver.add_restored_imports(merged, index_loader.import_sources.values())
        if not self._is_single_version:
            self._supersede_earlier_indexes(saver)

    def _supersede_earlier_indexes(self, saver: Autosaver) -> None:
        """Record the earlier indexes as restored, and release those that hold nothing else."""
        index = saver.index
        versions = [
            version
            for version in self._earlier_indexes
            if not is_index_covered(version, index.restored_runs)
        ]
        # Assign a new dict: the writer detects a change by comparing with a shallow copy.
        index.restored_runs = index.restored_runs | {
            get_autosave_run_id(version): version.manifest.created_at
            for version in reversed(versions)
        }
        saver.obsolete_index_ids.update(
            version.id
            for version in versions
            if version not in self._shadowed_names
            and not self._earlier_indexes[version].is_other_kernel_alive
        )
        saver.restored_at = time.time()


def _format_losses(messages: Mapping[str, str], outcome: str) -> list[str]:
    """Return a line with `outcome` for each distinct value of `messages`, keyed by variable."""
    names_by_message: dict[str, list[str]] = {}
    for name, message in messages.items():
        names_by_message.setdefault(message, []).append(name)
    return [
        f"{format_names(names, _MAX_LISTED_LOST_NAMES)} {outcome}: {message}"
        for message, names in names_by_message.items()
    ]
