"""One kernel's autosave: after each cell, shards for the changed variables and then an index."""

import json
import os
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from secrets import token_hex
from types import ModuleType

from nbcheckpoint.autosave.changes import AliasGroup, ChangeDetector, VariableChanges
from nbcheckpoint.autosave.index import (
    EMPTY_ENTRY,
    INDEX_FILENAME,
    INLINE_LOCATION,
    AutosaveIndex,
    IndexEntry,
    encode_entry,
    read_indexes,
    select_obsolete_indexes,
)
from nbcheckpoint.autosave.node_mapping import map_input_nodes
from nbcheckpoint.autosave.shards import (
    BUDGET_EXCEEDED_REASON,
    FailedBatch,
    LocationRegistry,
    SavedBatch,
    ShardWriter,
    create_destination,
    create_manifest,
    find_common_checkpoint,
)
from nbcheckpoint.autosave.time_budget import TimeBudget
from nbcheckpoint.autosave.trigger import AutosaveTrigger
from nbcheckpoint.autosave.variables import find_changed_keys
from nbcheckpoint.cache.context import ExecutionContext
from nbcheckpoint.cache.save import describe_save_error
from nbcheckpoint.errors import CheckpointError, Reason, ReasonCode
from nbcheckpoint.serialization.previews import describe_variable
from nbcheckpoint.serialization.saved_state import ImportSource
from nbcheckpoint.serialization.scopes import NOTEBOOK_SCOPE
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.storage.autosaves import (
    ANY_VARIABLE,
    AUTOSAVE_SERIES,
    AutosaveRole,
    record_stale_variables,
    remove_autosaves,
)
from nbcheckpoint.storage.catalog import list_rows
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.flushing import run_after_flush
from nbcheckpoint.storage.manifest import EncodedVariables, Manifest, VariableDescription
from nbcheckpoint.storage.store import Store
from nbcheckpoint.storage.writer import CheckpointData, write_checkpoint
from nbcheckpoint.tracking.background_tasks import BackgroundMutationMonitor
from nbcheckpoint.tracking.library_values import read_stored_values
from nbcheckpoint.tracking.process import InitialProcessState, is_jupyter_variable
from nbcheckpoint.tracking.random_state import GENERATORS, get_random_states
from nbcheckpoint.tracking.setting_tracker import find_setting_changes, read_settings
from nbcheckpoint.tracking.statement_tracker import list_history_statements

# By variable name, a description and its JSON text.
type _EncodedDescriptions = dict[str, tuple[VariableDescription, str]]

_REMOVED_REASON = Reason(ReasonCode.REMOVED, "its checkpoint was removed")
# A save that failed for these reasons may succeed later with the same value.
_RETRIED_CODES = (ReasonCode.BUDGET_EXCEEDED, ReasonCode.WRITE_FAILED)


class _EntryCache:
    """Data derived from the entries of an index. An update recomputes only the changed entries."""

    def __init__(self) -> None:
        self.encoded_entries: dict[str, bytes] = {}
        self.location_counts = Counter[str]()
        self.unsaved_messages: dict[str, str] = {}
        self._entries: dict[str, IndexEntry] = {}

    def update_entries(self, entries: dict[str, IndexEntry]) -> None:
        """Make the attributes describe `entries`."""
        for name in _find_changed_entries(entries, self._entries):
            self.unsaved_messages.pop(name, None)
            if old_entry := self._entries.get(name):
                self.location_counts[old_entry.location] -= 1
                if not self.location_counts[old_entry.location]:
                    del self.location_counts[old_entry.location]
            if entry := entries.get(name):
                self.encoded_entries[name] = encode_entry(name, entry)
                self.location_counts[entry.location] += 1
                if not entry.location:
                    self.unsaved_messages[name] = str(entry.problem or "")
            else:
                del self.encoded_entries[name]
        self._entries = entries.copy()


class IndexWriter:
    """Writes the successive indexes of the kernel `run_id`.

    Args:
        earlier_indexes: The indexes of the notebook's other kernels, newest first.

    Attributes:
        obsolete_index_ids: Other kernels' indexes, to be removed once the next index is durable.
        new_shard_addresses: The shards written since the last index. They are removed at the same
            time, unless that index requires them.
    """

    def __init__(self, run_id: str, earlier_indexes: Mapping[Checkpoint, AutosaveIndex]) -> None:
        self.obsolete_index_ids = select_obsolete_indexes(earlier_indexes)
        self.new_shard_addresses: list[str] = []
        self._run_id = run_id
        self._earlier_versions = list(earlier_indexes)
        self._latest_version: Checkpoint | None = None
        self._latest_index = AutosaveIndex()
        self._journaled_notebook: str | None = None  # whose journal lists this run
        self._requirements_by_id: dict[str, list[str]] = {}  # of this kernel's indexes
        self._entry_cache = _EntryCache()
        self._is_marked_stale = False

    def write_index(
        self,
        context: ExecutionContext,
        index: AutosaveIndex,
        descriptions: _EncodedDescriptions,
        secrets: SecretRegistry,
    ) -> list[str] | None:
        """Write `index`, with the variables' `descriptions` in its manifest.

        Returns:
            The addresses of the checkpoints that `index` requires, or None if nothing was written
            because the store is up to date or there is nothing to record.
        """
        previous_version = self._latest_version
        is_removed = previous_version is not None and not os.path.exists(previous_version.directory)
        is_journaled = not is_removed and self._journaled_notebook == context.notebook
        if is_journaled and index == self._latest_index and not self._is_marked_stale:
            return None
        if previous_version is None and not index.covered_names:
            return None
        index.deleted_names = [
            name for name in dict.fromkeys(index.deleted_names) if name not in index.entries
        ]
        self._entry_cache.update_entries(index.entries)
        manifest = self._create_manifest(descriptions)
        if not is_journaled:
            context.store.record_use(context.notebook, AUTOSAVE_SERIES, self._run_id)
            self._journaled_notebook = context.notebook
        encoded_index = index.encode_json(self._entry_cache.encoded_entries.values(), secrets)
        destination = create_destination(context, AutosaveRole.INDEX, self._run_id)
        data = CheckpointData({INDEX_FILENAME: [encoded_index]})
        version = write_checkpoint(destination, manifest, data)

        self._requirements_by_id[version.id] = manifest.required_checkpoints
        self._schedule_removal(context.store)
        self._latest_version = version
        self._latest_index = replace(index, entries=dict(index.entries))
        self._is_marked_stale = False
        return manifest.required_checkpoints

    def find_unwritten_variables(self, index: AutosaveIndex) -> set[str]:
        """Return the variables whose entry in `index` differs from that last written."""
        return set(_find_changed_entries(index.entries, self._latest_index.entries))

    def mark_stale(self, store: Store, variable_names: set[str]) -> None:
        """Record that `variable_names` are newer than the indexes that `restore` would read."""
        self._is_marked_stale = True
        if self._latest_version is None:
            self._journaled_notebook = None
        for version in [self._latest_version] if self._latest_version else self._earlier_versions:
            record_stale_variables(store, version.id, variable_names)

    def _create_manifest(self, descriptions: _EncodedDescriptions) -> Manifest:
        manifest = create_manifest(self._run_id)
        locations = self._entry_cache.location_counts.keys()
        manifest.required_checkpoints = sorted(locations - {"", INLINE_LOCATION})
        manifest.unsaved = dict(self._entry_cache.unsaved_messages)
        saved_descriptions = descriptions.copy()
        for name in manifest.unsaved:
            saved_descriptions.pop(name, None)
        manifest.variables = EncodedVariables(list(saved_descriptions.values()))
        return manifest

    def _schedule_removal(self, store: Store) -> None:
        """Remove what the index that was just written replaces, once that index is durable."""
        index_ids = set(self.obsolete_index_ids)
        if self._latest_version:
            index_ids.add(self._latest_version.id)
        shard_addresses = self.new_shard_addresses
        run_after_flush(
            partial(remove_autosaves, store, index_ids, shard_addresses, self._requirements_by_id)
        )
        self.new_shard_addresses = []


class _WarningLog:
    """The warnings of the current save. Each condition is reported once while it lasts."""

    def __init__(self) -> None:
        self.messages: list[str] = []
        self._unsaved_names: set[str] = set()
        # Never cleared, because a slow variable alternates between saved and deferred.
        self._slow_names: set[str] = set()
        self._has_reported_store_error = False

    def report_variable(self, name: str, reason: Reason) -> None:
        """Report that the current value of the variable `name` is not saved, for `reason`."""
        if reason.code is ReasonCode.BUDGET_EXCEEDED:
            reported_names = self._slow_names
            message = f"`{name}` will be saved only occasionally: {reason}"
        else:
            reported_names = self._unsaved_names
            message = f"could not save `{name}` ({reason})"
        if name not in reported_names:
            reported_names.add(name)
            self.messages.append(message)

    def report_store_error(self, description: str) -> None:
        """Report that a write failed. `description` is one or more full sentences."""
        if not self._has_reported_store_error:
            self._has_reported_store_error = True
            self.messages.append(
                f"not saved: {description} "
                "Your variables are still in memory, and the last autosave is kept."
            )

    def reset_variable(self, name: str) -> None:
        """Report the next failure to save the variable `name`."""
        self._unsaved_names.discard(name)

    def reset_store_error(self) -> None:
        """Report the next failed write."""
        self._has_reported_store_error = False


class Autosaver:
    """Keeps the autosave of one kernel up to date.

    Args:
        initial_process: The process state that the saved effects are relative to.
        base_directory: The directory that the saved working directory is relative to.

    Attributes:
        run_id: Identifies this kernel's indexes and shards.
        index: The current index, which may be newer than the stored one.
        started_at: The Unix time at which this object was created.
        restored_at: The Unix time of the last restore of all earlier kernels, or 0.
        replaced_digests: The name and digest of each value in an earlier kernel's index that this
            kernel has had too, and has changed since.
    """

    def __init__(
        self, context: ExecutionContext, initial_process: InitialProcessState, base_directory: str
    ) -> None:
        self.run_id = token_hex(5)
        self.index = AutosaveIndex()
        self.started_at = time.time()
        self.restored_at = 0.0
        self._context = context
        self._trigger = AutosaveTrigger()
        self._initial_process = initial_process
        self._base_directory = base_directory
        self._budget = TimeBudget()
        self._detector = ChangeDetector(context.scopes, self._budget)
        self._descriptions: _EncodedDescriptions = {}
        self._deferred_names: set[str] = set()  # to be saved when the budget allows
        self._needs_full_scan = True  # because it is unknown which variables have changed
        self._warnings = _WarningLog()
        rows = list_rows(context.store, context.notebook)
        earlier_indexes = read_indexes(version for row in rows for version in row.versions)
        self.replaced_digests: set[tuple[str, str]] = set()
        self._earlier_digests = {
            (name, entry.digest)
            for index in earlier_indexes.values()
            for name, entry in index.entries.items()
            if entry.digest
        }
        self._index_writer = IndexWriter(self.run_id, earlier_indexes)
        self._locations = LocationRegistry(context.store, earlier_indexes.values())

    @property
    def obsolete_index_ids(self) -> set[str]:
        """The other kernels' indexes that the next save removes. A restore adds to this set."""
        return self._index_writer.obsolete_index_ids

    @property
    def background_monitor(self) -> BackgroundMutationMonitor:
        """The monitor of the threads and tasks that outlive their cell."""
        return self._detector.background_monitor

    @property
    def has_unsaved_code(self) -> bool:
        """Whether any code has run since the last save."""
        return self._detector.has_unsaved_code

    def start_tracking(self, earlier_sources: Iterable[str]) -> None:
        """Observe all code from now on. `earlier_sources` are the cells that have already run."""
        self._detector.start_tracking(earlier_sources)

    def stop_tracking(self) -> None:
        """Stop observing code, and mark the stored index as stale."""
        self._detector.stop_tracking()
        self._needs_full_scan = True
        self._index_writer.mark_stale(self._context.store, {ANY_VARIABLE})

    def save_changes(self, context: ExecutionContext, trigger: AutosaveTrigger) -> list[str]:
        """Save what has changed up to `trigger`, and return new warnings. This never raises."""
        self._context = context
        self._trigger = trigger
        self._warnings.messages = []
        is_full_scan = self._needs_full_scan
        self._needs_full_scan = True  # An exception would lose the changes detected so far.
        try:
            self._budget.refill_budget(trigger.seconds)
            self._save_variables(is_full_scan=is_full_scan)
            self._needs_full_scan = False
            self._save_index()
        except BaseException as error:  # If it propagated, the kernel would send no reply.
            if self._needs_full_scan:
                stale_names = {ANY_VARIABLE}
            else:
                stale_names = self._index_writer.find_unwritten_variables(self.index)
                stale_names |= self._deferred_names
            self._index_writer.mark_stale(context.store, stale_names)
            self._warnings.report_store_error(describe_save_error(error, context.store))
        return list(map(self._detector.secrets.redact_secrets, self._warnings.messages))

    def add_restored_entry(
        self, variable_name: str, entry: IndexEntry, checkpoint: Checkpoint | None
    ) -> None:
        """Copy an earlier kernel's `entry`, whose value is in `checkpoint`, into the index."""
        self.index.entries[variable_name] = entry
        if checkpoint:
            self._locations.add_checkpoint(checkpoint)

    def add_restored_imports(self, index: AutosaveIndex, sources: Iterable[ImportSource]) -> None:
        """Record the modules of the restored `index`, and the `sources` of its imported values."""
        self._detector.imports.record_restored_imports(index.modules, index.lazy_modules, sources)

    def _save_variables(self, *, is_full_scan: bool) -> None:
        start_time = time.monotonic()
        trigger = self._trigger
        entries = self.index.entries
        self._detector.record_access(trigger.callbacks, trigger.input_names)
        invalid_locations = self._locations.find_removed_addresses()
        self._detector.end_observation()
        if self._detector.update_secrets():
            invalid_locations |= self._redact_new_secrets()
        retried_names = set(filter(self._budget.has_budget_for, self._deferred_names))
        extra_names = {
            *self._clear_locations(invalid_locations),
            *retried_names,
            *trigger.checkpoint_by_variable,
            *trigger.restored_names,
        }
        if is_full_scan:
            extra_names.update(entries, self._context.scopes.list_names(NOTEBOOK_SCOPE))

        changes = self._detector.detect_changes(extra_names, trigger.unchanged_names)
        for name in changes.unbound:
            self._remove_variable(name)
        for name in changes.timed_out - trigger.restored_names:
            is_new_value = name in changes.rebound or name not in entries
            self._defer_variable(name, BUDGET_EXCEEDED_REASON, keep_old_value=not is_new_value)
        self._save_groups(changes)
        if retried_names & self._deferred_names:  # Failed retries must not repeat at no cost.
            self._budget.charge_seconds(time.monotonic() - start_time)
        if trigger.checkpoint_by_variable:
            self._update_node_mappings(changes.groups)

    def _redact_new_secrets(self) -> set[str]:
        """Redact the previews and problems, and return the locations that contain a secret."""
        secrets = self._detector.secrets
        entries = self.index.entries
        for name, (description, _) in self._descriptions.items():
            description["preview"] = secrets.redact_secrets(description["preview"])
            self._descriptions[name] = description, json.dumps(description)
        for name, entry in entries.items():
            if entry.problem:
                entries[name] = entry._replace(problem=self._redact_reason(entry.problem))
        locations = self._locations.find_shards_with_secrets(secrets)
        values = [json.loads(entry.inline_json) for entry in entries.values() if entry.inline_json]
        if secrets.hide_in_json(values) is not values:
            locations.add(INLINE_LOCATION)
        return locations

    def _redact_reason(self, reason: Reason) -> Reason:
        return replace(reason, message=self._detector.secrets.redact_secrets(reason.message))

    def _clear_locations(self, locations: set[str]) -> list[str]:
        """Mark the variables at `locations` as not saved, and return their names."""
        if not locations:
            return []
        entries = self.index.entries
        names = [name for name, entry in entries.items() if entry.location in locations]
        for name in names:
            entries[name] = entries[name]._replace(
                location="", digest="", problem=_REMOVED_REASON, inline_json=""
            )
        return names

    def _save_groups(self, changes: VariableChanges) -> None:
        """Update the entries of `changes.groups`, and write the groups that are not stored."""
        traversed_names = (name for group in changes.groups for name in group.variable_names)
        indexed_names = {name for name in traversed_names if name in self.index.entries}
        unstored_groups = []
        for group in changes.groups:
            is_unchanged = self._update_group_entries(group, changes)
            if not self._reuse_stored_group(group, is_unchanged=is_unchanged):
                unstored_groups.append(group)
        writer = ShardWriter(
            self._context, self.run_id, self._detector, self._budget, changes.rebound, indexed_names
        )
        for batch in writer.write_groups(unstored_groups):
            if isinstance(batch, SavedBatch):
                self._record_saved_batch(batch)
            else:
                self._record_failed_batch(batch)

    def _update_group_entries(self, group: AliasGroup, changes: VariableChanges) -> bool:
        """Update the entries and descriptions of `group`, and drop its skipped variables.

        Returns:
            Whether the entries already describe the current values.
        """
        entries = self.index.entries
        is_unchanged = bool(group.digest)
        for name in group.variable_names:
            old_entry = entries.get(name, EMPTY_ENTRY)
            if group.digest != old_entry.digest and not old_entry.unbound_since:
                self.replaced_digests |= {(name, old_entry.digest)} & self._earlier_digests
            entry = entries[name] = self._update_origin(name, old_entry, changes)
            is_unchanged &= entry.digest == group.digest and not old_entry.unbound_since
            # A cell's checkpoint can be invalidated, so it holds only the values of its own run.
            if entry.location and not entry.location.startswith(AUTOSAVE_SERIES):
                is_unchanged &= entry.origin_run_id == old_entry.origin_run_id
            self._update_description(name)
        self._deferred_names.difference_update(group.variable_names)
        group.variable_names = [
            name for name in group.variable_names if not entries[name].is_skipped
        ]
        return is_unchanged

    def _update_origin(self, name: str, entry: IndexEntry, changes: VariableChanges) -> IndexEntry:
        """Return `entry` with the run that produced the value, and without an outdated problem."""
        trigger = self._trigger
        if name in trigger.skipped_names:
            message = f"its cell has --skip for it; {self._describe_cell(name)} created it"
            return IndexEntry(problem=Reason(ReasonCode.SKIPPED, message))
        entry = entry._replace(unbound_since=0)
        if name not in trigger.restored_names:
            if name in changes.rebound and not entry.location:
                entry = EMPTY_ENTRY
            if name in changes.rebound or name in changes.modified:
                entry = entry._replace(origin_run_id=trigger.run_id)
        if checkpoint := trigger.checkpoint_by_variable.get(name):
            entry = entry._replace(origin_run_id=checkpoint.manifest.run_id)
        return entry

    def _update_description(self, name: str) -> None:
        """Describe the variable `name` for listings, unless it is a module or an imported value."""
        detector = self._detector
        value = detector.get_value(name)
        self._descriptions.pop(name, None)
        if not issubclass(type(value), ModuleType) and not detector.imports.get_source(value):
            description = describe_variable(name, value, detector.secrets.hide_secrets)
            self._descriptions[name] = description, json.dumps(description)

    def _reuse_stored_group(self, group: AliasGroup, *, is_unchanged: bool) -> bool:
        """Point the entries of `group` to existing data. Return False if it must be written."""
        entries = self.index.entries
        names = group.variable_names
        checkpoint = None
        # A background thread may have changed the values since their cell's checkpoint was saved.
        if self._detector.background_variables.isdisjoint(names):
            checkpoint = find_common_checkpoint(names, self._trigger.checkpoint_by_variable)
        if checkpoint is None and not is_unchanged:
            checkpoint = self._locations.take_earlier_shard(group.digest)
        for name in names:
            entry = entries[name]
            if checkpoint:
                location = self._locations.add_checkpoint(checkpoint)
                entries[name] = IndexEntry(location, group.digest, entry.origin_run_id)
            elif is_unchanged and entry.location and name not in self._trigger.restored_names:
                entries[name] = entry._replace(problem=None)
        return checkpoint is not None or is_unchanged or not names

    def _record_saved_batch(self, batch: SavedBatch) -> None:
        entries = self.index.entries
        capture = batch.capture
        shard_address = ""
        if batch.shard:
            shard_address = self._locations.add_checkpoint(batch.shard)
            self._index_writer.new_shard_addresses.append(shard_address)
        for group in batch.groups:
            for name in group.variable_names:
                if name in capture.unsaved_reasons:
                    self._mark_unsaved(name, capture.unsaved_reasons[name], group.digest)
                else:
                    inline_json = batch.inline_values.get(name, "")
                    entries[name] = IndexEntry(
                        location=INLINE_LOCATION if inline_json else shard_address,
                        digest=group.digest,
                        origin_run_id=entries[name].origin_run_id,
                        inline_json=inline_json,
                    )
                    self._warnings.reset_variable(name)

    def _record_failed_batch(self, batch: FailedBatch) -> None:
        if batch.store_error:
            description = describe_save_error(batch.store_error, self._context.store)
            self._warnings.report_store_error(description)
        for name in batch.variable_names:
            if batch.reason.code in _RETRIED_CODES:
                keep_old_value = batch.store_error is not None
                self._defer_variable(name, batch.reason, keep_old_value=keep_old_value)
            else:
                self._mark_unsaved(name, batch.reason)

    def _defer_variable(self, name: str, reason: Reason, *, keep_old_value: bool) -> None:
        """Retry the variable `name` later. With `keep_old_value`, its saved value stays listed."""
        self._deferred_names.add(name)
        entry = self.index.entries.setdefault(name, EMPTY_ENTRY)
        if not (keep_old_value and entry.location):
            self._mark_unsaved(name, reason)
        elif not entry.problem:
            message = f"{self._describe_cell(name)} used it later, and {reason}"
            self.index.entries[name] = entry._replace(problem=Reason(reason.code, message))
            self._report_variable(name, reason)

    def _mark_unsaved(self, name: str, reason: Reason, group_digest: str = "") -> None:
        """Record that the variable `name` has no saved value, for `reason`.

        With a `group_digest`, the save is not attempted again until the group changes.
        """
        entry = self.index.entries[name]
        reason = self._redact_reason(reason)
        problem = None if entry.location else entry.problem
        # If the same reason is already recorded, keep the cell that first produced the value.
        if problem is None or not problem.message.startswith(reason.message):
            problem = Reason(reason.code, f"{reason}; {self._describe_cell(name)} created it")
        self.index.entries[name] = IndexEntry("", group_digest, entry.origin_run_id, problem)
        self._report_variable(name, reason)

    def _report_variable(self, name: str, reason: Reason) -> None:
        # Omitting a secret is intended, and a failed write is reported once for all variables.
        if reason.code not in (ReasonCode.HOLDS_SECRET, ReasonCode.WRITE_FAILED):
            self._warnings.report_variable(name, reason)

    def _remove_variable(self, name: str) -> None:
        """Record that `name` is unbound. An entry that a restore failed to load is kept."""
        entry = self.index.entries.get(name)
        if entry and not entry.unbound_since:
            del self.index.entries[name]
            self.index.deleted_names.append(name)
        self._deferred_names.discard(name)
        self._warnings.reset_variable(name)
        self._descriptions.pop(name, None)

    def _describe_cell(self, variable_name: str) -> str:
        return self._trigger.describe_cell(variable_name, self._detector.secrets)

    def _update_node_mappings(self, groups: list[AliasGroup]) -> None:
        """Map the inputs of the runs that have just stopped, and drop the unused mappings."""
        entries = self.index.entries
        checkpoints = set(self._trigger.checkpoint_by_variable.values())
        kept_run_ids = {entry.origin_run_id for entry in entries.values()}
        kept_run_ids -= {checkpoint.summary.run_id for checkpoint in checkpoints}
        mappings = {
            run_id: mapping
            for run_id, mapping in self.index.node_mappings.items()
            if run_id in kept_run_ids
        }
        saved_names = [
            name
            for group in groups
            for name in group.variable_names
            if entries.get(name, EMPTY_ENTRY).location
        ]
        for checkpoint in checkpoints:
            if checkpoint.summary.is_unfinished:
                with suppress(CheckpointError):  # A run with an unreadable snapshot cannot resume.
                    resolver = self._context.create_resolver()
                    if mapping := map_input_nodes(checkpoint, saved_names, resolver):
                        mappings[checkpoint.summary.run_id] = mapping
        self.index.node_mappings = mappings

    def _save_index(self) -> None:
        self._update_process_state()
        required_addresses = self._index_writer.write_index(
            self._context, self.index, self._descriptions, self._detector.secrets
        )
        if required_addresses is not None:
            self._locations.retain_addresses(required_addresses)
        if not self._deferred_names:
            self._warnings.reset_store_error()

    def _update_process_state(self) -> None:
        """Copy the environment, paths, settings, random states and imports into the index."""
        working_directory = None
        with suppress(OSError, ValueError):  # It may have been deleted, or be on another drive.
            working_directory = os.path.relpath(os.getcwd(), self._base_directory)
        effects = self._initial_process.compute_effects(working_directory)
        effects.environment = {
            name: value
            for name, value in effects.environment.items()
            if not is_jupyter_variable(name)
        }
        states = get_random_states()
        seeded_names = sorted(name for name in states if GENERATORS[name].is_seeded())
        effects.random_states = {name: states.pop(name) for name in seeded_names}
        effects.settings = find_setting_changes({}, read_settings())
        namespace = self._context.scopes.notebook
        effects.statements = list_history_statements(namespace)
        self._detector.secrets.infer_from_json(effects.statements)
        effects.library_values = read_stored_values(namespace, self._detector.secrets)
        self.index.effects = effects
        self.index.unseeded_states = states
        self.index.modules = self._detector.imports.list_submodules()
        self.index.lazy_modules = self._detector.imports.list_lazy_submodules()


def _find_changed_entries(
    entries: dict[str, IndexEntry], old_entries: dict[str, IndexEntry]
) -> list[str]:
    return find_changed_keys(
        list(entries), list(entries.values()), list(old_entries), list(old_entries.values())
    )
