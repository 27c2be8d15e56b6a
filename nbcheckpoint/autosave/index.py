"""The autosave index, which locates each variable of one kernel, and the retention of indexes."""

import json
import os
import platform
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from nbcheckpoint.autosave.node_mapping import NodeMapping
from nbcheckpoint.cache.load import SETTINGS_LABEL, make_environment_label, make_random_state_label
from nbcheckpoint.errors import CheckpointError, Reason, ReasonCode
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.storage.autosaves import AUTOSAVE_SERIES, get_autosave_run_id, is_autosave_index
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.manifest import CheckpointStatus
from nbcheckpoint.storage.processes import is_process_alive
from nbcheckpoint.tracking.process import ProcessEffects
from nbcheckpoint.tracking.random_state import RandomStates
from nbcheckpoint.tracking.setting_tracker import merge_setting_changes

INDEX_FILENAME = "index.json"
INLINE_LOCATION = f"{AUTOSAVE_SERIES}/"  # of a value that is stored in the index itself

# Of the indexes of earlier kernels, the newest are always kept, and older ones are kept only if
# they have a variable that no newer one has.
_MIN_KEPT_INDEX_COUNT = 2
_MAX_KEPT_INDEX_COUNT = 8

# Formats 2 and 3 store only the message of a problem. These are its possible beginnings there.
_CODES_BY_STORED_PREFIX = {
    "its cell has --skip for it": ReasonCode.SKIPPED,
    "it holds a secret": ReasonCode.HOLDS_SECRET,
    "it is too slow to save": ReasonCode.BUDGET_EXCEEDED,
    "it is too large": ReasonCode.TOO_LARGE,
    "it is nested too deeply": ReasonCode.NESTED_TOO_DEEPLY,
    "the store could not be written to": ReasonCode.WRITE_FAILED,
    "it was cleaned": ReasonCode.REMOVED,
}


class IndexEntry(NamedTuple):
    """The stored state of one variable.

    Attributes:
        location: The address of the checkpoint that has the value; empty if it is not saved.
        digest: Of the variable's alias group.
        origin_run_id: The run of a checkpointed cell that produced the value, if one did.
        problem: Why the value is not saved, or why the saved value may be stale.
        unbound_since: The Unix time at which `restore` first failed to load the value, or 0.
        inline_json: The value, if `location` is `INLINE_LOCATION`.
    """

    location: str = ""
    digest: str = ""
    origin_run_id: str = ""
    problem: Reason | None = None
    unbound_since: float = 0
    inline_json: str = ""

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Self:
        """Build an entry from its stored `fields`."""
        location, digest, run_id, message, unbound_since, inline_json, *stored_code = fields
        problem = _parse_problem(message, *stored_code) if message else None
        return cls(location, digest, run_id, problem, unbound_since, inline_json)

    def to_json(self) -> list[Any]:
        """Return the fields in order. A problem is stored as its message, with its code last."""
        location, digest, run_id, problem, unbound_since, inline_json = self
        if problem is None:
            return [location, digest, run_id, "", unbound_since, inline_json]
        return [location, digest, run_id, problem.message, unbound_since, inline_json, problem.code]

    @property
    def is_skipped(self) -> bool:
        """Whether the cell that produced the value excludes it with `--skip`."""
        return self.problem is not None and self.problem.code is ReasonCode.SKIPPED


EMPTY_ENTRY = IndexEntry()


@dataclass
class AutosaveIndex:
    """The variables and the process state of one kernel.

    Attributes:
        deleted_names: The variables that the kernel had and deleted.
        modules: The submodules that it imported.
        lazy_modules: The submodules that it imported lazily and did not load.
        effects: Its changes to the process, including the states of seeded random generators.
        unseeded_states: The states of the other global random generators.
        restored_runs: By the run id of each kernel that this one has restored, the creation time
            of the index that was restored.
        node_mappings: By the id of each unfinished run, the locations of its input objects.
    """

    entries: dict[str, IndexEntry] = field(default_factory=dict)
    deleted_names: list[str] = field(default_factory=list)
    modules: list[str] = field(default_factory=list)
    lazy_modules: list[str] = field(default_factory=list)
    effects: ProcessEffects = field(default_factory=ProcessEffects)
    unseeded_states: RandomStates = field(default_factory=dict)
    restored_runs: dict[str, float] = field(default_factory=dict)
    node_mappings: dict[str, NodeMapping] = field(default_factory=dict)
    host: str = field(default_factory=platform.node)
    pid: int = field(default_factory=os.getpid)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        """Authenticate `checkpoint` and read its index.

        Raises:
            CheckpointError: `checkpoint` is corrupt, untrusted or of a newer format.
        """
        checkpoint.authenticate()
        return cls.from_json(checkpoint.read_json(INDEX_FILENAME, {}))

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Build an index from its stored `fields`. Those that an older format lacks are empty."""
        entries = fields.get("entries", {}).items()
        mappings = fields.get("left", {}).items()
        return cls(
            entries={name: IndexEntry.from_json(entry) for name, entry in entries},
            deleted_names=fields.get("deleted", []),
            modules=fields.get("modules", []),
            lazy_modules=fields.get("lazy_modules", []),
            effects=ProcessEffects.from_json(fields.get("effects", {})),
            unseeded_states=fields.get("unseeded", {}),
            restored_runs=fields.get("absorbed", {}),
            node_mappings={run_id: NodeMapping.from_json(mapping) for run_id, mapping in mappings},
            host=fields.get("host", platform.node()),
            pid=fields.get("pid", os.getpid()),
        )

    def encode_json(self, encoded_entries: Iterable[bytes], secrets: SecretRegistry) -> bytes:
        """Return the contents of the index file, with `secrets` replaced by placeholders.

        Args:
            encoded_entries: The result of `encode_entry` for each entry. The caller caches these,
                because few entries change from one cell to the next.
        """
        effects = replace(
            self.effects,
            environment=secrets.hide_in_json(self.effects.environment),
            statements=self.effects.statements and secrets.hide_in_json(self.effects.statements),
            library_values=self.effects.library_values
            and secrets.hide_in_json(self.effects.library_values),
        )
        other_fields = {
            "deleted": self.deleted_names,
            "modules": self.modules,
            "lazy_modules": self.lazy_modules,
            "effects": effects.to_json(),
            "unseeded": self.unseeded_states,
            "absorbed": self.restored_runs,
            "left": {run_id: mapping.to_json() for run_id, mapping in self.node_mappings.items()},
            "host": self.host,
            "pid": self.pid,
        }
        encoded_fields = json.dumps(other_fields).removeprefix("{").encode()
        return b'{"entries": {%b},\n%b' % (b",".join(encoded_entries), encoded_fields)

    def merge_newer(self, newer: AutosaveIndex) -> None:
        """Update this index with `newer`, whose entries, deletions and effects take precedence."""
        deleted_names = set(newer.deleted_names)
        entries = {name: entry for name, entry in self.entries.items() if name not in deleted_names}
        self.entries = entries | newer.entries
        self.deleted_names = sorted(deleted_names.union(self.deleted_names) - self.entries.keys())
        self.modules = [*self.modules, *newer.modules]
        self.lazy_modules = [*self.lazy_modules, *newer.lazy_modules]
        self.unseeded_states |= newer.unseeded_states
        self.node_mappings |= newer.node_mappings
        self.effects = ProcessEffects(
            environment=self.effects.environment | newer.effects.environment,
            working_directory=newer.effects.working_directory or self.effects.working_directory,
            sys_path=newer.effects.sys_path or self.effects.sys_path,
            random_states=self.effects.random_states | newer.effects.random_states,
            settings=merge_setting_changes(self.effects.settings, newer.effects.settings),
            statements=[*self.effects.statements, *newer.effects.statements],
            library_values=self.effects.library_values | newer.effects.library_values,
        )

    @property
    def is_other_kernel_alive(self) -> bool:
        """Whether another process wrote this index and is known to be running.

        If a running kernel is not detected and its shards are removed, it writes them again.
        """
        return self.pid != os.getpid() and bool(is_process_alive(self.host, self.pid))

    @property
    def covered_names(self) -> set[str]:
        """The variables, random generators and environment variables whose state is recorded."""
        return {
            *self.entries,
            *self.deleted_names,
            *map(make_random_state_label, self.effects.random_states),
            *map(make_environment_label, self.effects.environment),
            *([SETTINGS_LABEL] if self.effects.has_library_state else []),
        }


def encode_entry(variable_name: str, entry: IndexEntry) -> bytes:
    """Return the line of the index file that maps `variable_name` to `entry`."""
    return f"\n{json.dumps(variable_name)}: {json.dumps(entry.to_json())}".encode()


def read_indexes(versions: Iterable[Checkpoint]) -> dict[Checkpoint, AutosaveIndex]:
    """Return the valid indexes among `versions`. `restore` reports those that cannot be read."""
    indexes = {}
    for version in versions:
        with suppress(CheckpointError):
            if is_autosave_index(version) and version.status is CheckpointStatus.COMPLETE:
                indexes[version] = AutosaveIndex.from_checkpoint(version)
    return indexes


def is_index_covered(version: Checkpoint, restored_runs: Mapping[str, float]) -> bool:
    """Return whether `restored_runs` has the index `version`, or a later one of the same kernel."""
    return version.summary.created_at <= restored_runs.get(get_autosave_run_id(version), -1)


def select_obsolete_indexes(indexes: Mapping[Checkpoint, AutosaveIndex]) -> set[str]:
    """Return the ids of those `indexes`, given newest first, that need not be kept."""
    obsolete_ids = set()
    kept_count = 0
    covered_names: set[str] = set()
    seen_run_ids: set[str] = set()
    restored_runs: dict[str, float] = {}
    for version, index in indexes.items():
        is_restored = is_index_covered(version, restored_runs)
        adds_variables = not is_restored and not covered_names.issuperset(index.entries)
        max_count = _MAX_KEPT_INDEX_COUNT if adds_variables else _MIN_KEPT_INDEX_COUNT
        # A run has two indexes if its kernel died before it removed the older one.
        run_id = get_autosave_run_id(version)
        if run_id not in seen_run_ids and kept_count < max_count:
            kept_count += 1
            covered_names |= index.covered_names
        elif not index.is_other_kernel_alive:
            obsolete_ids.add(version.id)
        seen_run_ids.add(run_id)
        restored_runs = index.restored_runs | restored_runs
    return obsolete_ids


def _parse_problem(message: str, stored_code: str | None = None) -> Reason:
    """Return the problem with `message`. Without a `stored_code`, derive the code from it."""
    if stored_code is None:
        codes = _CODES_BY_STORED_PREFIX.items()
        matches = (code for prefix, code in codes if message.startswith(prefix))
        return Reason(next(matches, ReasonCode.OTHER), message)
    return Reason(
        ReasonCode(stored_code) if stored_code in ReasonCode else ReasonCode.OTHER, message
    )
