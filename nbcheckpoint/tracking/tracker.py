"""Collects everything that one run of a cell or call depends on and does to its process."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import filterfalse
from types import CodeType, FrameType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet
lazy from multiprocessing import parent_process

from nbcheckpoint.errors import Reason, ReasonCode
from nbcheckpoint.formatting import format_list
from nbcheckpoint.serialization import lazy_imports
from nbcheckpoint.serialization.bytecode import (
    DATE_MARKER,
    ENVIRONMENT_MARKER,
    FILE_MODE_MARKER,
    FILE_STATUS_MARKER,
    FILE_TIMES_MARKER,
    LOCAL_TIME_MARKER,
    SUBCLASSES_MARKER,
    NameReference,
    describe_unknown_syntax,
)
from nbcheckpoint.serialization.clock import ClockUse, analyze_clock_use
from nbcheckpoint.serialization.iterator_graph import IteratorGraph
from nbcheckpoint.serialization.monkeypatches import is_stub
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.parts import split_part_name
from nbcheckpoint.serialization.saved_state import ImportSource
from nbcheckpoint.serialization.scopes import UNBOUND, make_variable_name
from nbcheckpoint.tracking.cookies import CookieTracker
from nbcheckpoint.tracking.dispatcher import (
    ContextSubscription,
    HookFactory,
    ProcessSubscription,
    Subscription,
)
from nbcheckpoint.tracking.external_clock import find_external_clock_use
from nbcheckpoint.tracking.external_effects import ExternalEffectTracker
from nbcheckpoint.tracking.figures import FigureTracker
from nbcheckpoint.tracking.files.argument_source import monitor_calls
from nbcheckpoint.tracking.files.audit_source import AuditFileSource
from nbcheckpoint.tracking.files.command_source import CommandFileSource, find_environment_names
from nbcheckpoint.tracking.files.library_source import LibraryFileSource
from nbcheckpoint.tracking.files.memory_filesystem import create_memory_filesystem_hooks
from nbcheckpoint.tracking.files.native_source import (
    UNOBSERVED_FILES_RESOURCE,
    NativeFileSource,
    RunTraits,
    may_have_native_io,
)
from nbcheckpoint.tracking.files.rollback import (
    AppendedBytes,
    FilePrefix,
    PendingWrite,
    WriteLogEntry,
)
from nbcheckpoint.tracking.files.tracker import APPEND_RESOURCE, FileTracker
from nbcheckpoint.tracking.hooks import Arguments, AuditListener, Hook, HookedCall
from nbcheckpoint.tracking.import_effects import ImportEffectTracker
from nbcheckpoint.tracking.indirect_packages import IndirectPackageTracker
from nbcheckpoint.tracking.inputs import (
    ALIASING_KEY,
    TRUE_DIGEST,
    InputKey,
    InputKind,
    Inputs,
    LazyImportInput,
    make_variable_key,
)
from nbcheckpoint.tracking.interpreter_state import InterpreterTracker, iter_lock_reasons
from nbcheckpoint.tracking.library_dates import find_library_clock_use
from nbcheckpoint.tracking.library_environment import ALL_ENVIRONMENT_NAMES, EnvironmentInput
from nbcheckpoint.tracking.library_values import ValueTracker, list_keyed_packages
from nbcheckpoint.tracking.log_collectors import LogCollectorMonitor
from nbcheckpoint.tracking.narrowing import (
    find_narrowed_keys,
    find_reached_variables,
    list_graph_names,
    list_references,
    remove_narrowed_variables,
    select_read_parts,
)
from nbcheckpoint.tracking.packages import get_package_versions
from nbcheckpoint.tracking.process import (
    CLOCK_RESOURCE,
    LOCAL_DATE_KEY,
    NETWORK_RESOURCE,
    UTC_DATE_KEY,
    InitialProcessState,
    ProcessEffects,
    ProcessTracker,
    format_date,
    get_environment_value,
    is_jupyter_variable,
)
from nbcheckpoint.tracking.providers import (
    describe_input,
    get_provider,
    is_ignored,
    is_on_disk,
    is_variable_ignored,
)
from nbcheckpoint.tracking.random_queries import has_random_fragment, has_random_query
from nbcheckpoint.tracking.random_state import RandomStates
from nbcheckpoint.tracking.resolver import InputResolver
from nbcheckpoint.tracking.setting_tracker import (
    CodeReach,
    SettingInput,
    SettingTracker,
    can_read_settings,
    merge_setting_changes,
)
from nbcheckpoint.tracking.statement_tracker import StatementTracker
from nbcheckpoint.tracking.subshells import ForeignAssignments, exclude_other_shells
from nbcheckpoint.tracking.variables import StatementEffects, VariableTracker
from nbcheckpoint.tracking.worker_hooks import CALL_EVENT, create_call_listener, create_worker_hooks
from nbcheckpoint.tracking.worker_log import WorkerEventLog
lazy from nbcheckpoint.tracking.debuggers import skip_internal_frames
lazy from nbcheckpoint.tracking.handles import (
    collect_handle_inputs,
    find_handle_changes,
    iter_handle_reasons,
)
lazy from nbcheckpoint.tracking.native_seeds import find_seeded_packages, select_seedable_packages
lazy from nbcheckpoint.tracking.object_identities import find_stored_identity

_LOAD_EVENT = "nbcheckpoint.load"
_FILE_MARKERS = frozenset({FILE_TIMES_MARKER, FILE_STATUS_MARKER, FILE_MODE_MARKER})
_LIBRARY_MARKERS = frozenset({LOCAL_TIME_MARKER, SUBCLASSES_MARKER})

# The calls of a step share their graphs, and so the possible file names in them.
_file_name_cache: WeakKeyDictionary[ObjectGraph, set[str]] = WeakKeyDictionary()
_monitored_graphs: WeakSet[ObjectGraph] = WeakSet()


@dataclass
class Dependencies:
    """What a run has read and done.

    Attributes:
        variable_graphs: The initial graph of each input variable, or of the parts that replace it.
        ignored_graphs: The same for the variables that were read but are ignored.
        narrowed_values: The variables that are replaced by parts, or omitted with other parts.
        inputs: The digest of each input that is not ignored.
        ignored_inputs: The inputs that the `ignore` patterns exclude.
        named_files: The file inputs that were inferred from strings, not observed.
        untracked_resources: What it used that cannot be an input, such as the network.
        uncacheable_reason: Why equal inputs do not imply an equal result, if they do not.
    """

    variable_graphs: dict[str, ObjectGraph]
    ignored_graphs: dict[str, ObjectGraph]
    narrowed_values: dict[str, Any] = field(default_factory=dict)
    inputs: Inputs = field(default_factory=dict)
    ignored_inputs: list[InputKey] = field(default_factory=list)
    named_files: list[InputKey] = field(default_factory=list)
    effects: ProcessEffects = field(default_factory=ProcessEffects)
    untracked_resources: list[str] = field(default_factory=list)
    uncacheable_reason: Reason | None = None


def report_checkpoint_load(name: str) -> None:
    """Make the checkpoint `name` an input of the running cell and calls."""
    sys.audit(_LOAD_EVENT, name)


def report_call_inputs(inputs: Inputs, untracked_resources: Iterable[str]) -> None:
    """Merge the `inputs` and `untracked_resources` of a call into the enclosing cell and calls."""
    sys.audit(CALL_EVENT, inputs, untracked_resources)


class DependencyTracker:
    """Tracks one run of a cell, or one call of a step.

    For a cell, call `prepare_inputs`, `start`, `record_statement` at each boundary, and `stop`.
    For a call, use `CallTracker`. `collect_dependencies` may be called during and after the run.

    Attributes:
        started_at: The Unix time at which this tracker was created.
        has_run_backward: The run has called `torch.autograd.backward`.
        max_named_files: If a variable names more files than this, they are not inputs.
        settings: The tracker of the libraries' settings.
        statements: The tracker of the statements that change other state of libraries.
        values: The tracker of the global state of third-party packages.
        figures: The tracker of pyplot's open figures.
        external_effects: The tracker of requests, commits, subprocesses and memory maps.
    """

    def __init__(
        self,
        resolver: InputResolver,
        ignore: Sequence[str],
        subscription: Subscription | None = None,
        initial_state: InitialProcessState | None = None,
    ) -> None:
        """Track the inputs that `resolver` reads, except those that match a pattern in `ignore`.

        Args:
            subscription: The subscription that delivers the events, in place of `start`.
            initial_state: The state of the process when the run began. By default, the current one.
        """
        initial_state = initial_state or InitialProcessState.capture()
        self.resolver = resolver
        self.has_run_backward = False
        self.foreign_assignments: ForeignAssignments | None = None  # by other subshells
        self.max_named_files: int | None = None
        self.settings = SettingTracker(resolver.compute_fingerprint)
        self.figures = FigureTracker()
        self._ignore = ignore
        self.started_at = time.time()
        self._subscription = subscription or ProcessSubscription()
        self._exit_stack = ExitStack()
        self._worker_log = WorkerEventLog()
        self._files = FileTracker(
            resolver.files, partial(is_ignored, ignore=ignore), self._worker_log
        )
        self._audit_source = AuditFileSource(self._files)
        self._native_source = NativeFileSource(self._files, resolver.files)
        self._command_source = CommandFileSource(
            self._files,
            self._native_source.watch_directory,
            self._handle_native_call,
            self._native_source.prepare_command,
        )
        self._process = ProcessTracker(
            initial_state, self._files.record_named_files, self._worker_log
        )
        self.external_effects = ExternalEffectTracker(self._files.paths.normalize_path)
        self._process.resource_listener = self.external_effects.record_resource_use
        self._random = initial_state.random_tracker
        self._variables = VariableTracker(resolver, self._subscription, self._files)
        self._imports = ImportEffectTracker(self._files, self._variables, resolver.secrets)
        self.statements = StatementTracker(
            resolver.scopes.notebook,
            resolver.secrets,
            self._variables.record_paths,
            lambda: len(self._files.writing_lines) + self._process.resource_use_count,
            ignore,
        )
        self.values = ValueTracker(
            resolver.scopes.notebook, resolver.secrets, self._variables.record_paths, ignore
        )
        self._interpreter: InterpreterTracker | None = None  # for a cell
        self._cookies = CookieTracker()
        self._log_collectors = LogCollectorMonitor(
            resolver.scopes.notebook, self._read_variables, self.mark_uncacheable
        )
        self._indirect = IndirectPackageTracker(resolver.scopes.notebook)
        self._reported_inputs: Inputs = {}  # those that none of the trackers above maintains
        self._date_inputs: Inputs = {}  # according to the code that has run so far
        self._snapshot_inputs: Inputs = {}
        self._snapshot_references: list[NameReference] = []
        self._snapshot_names: set[str] = set()  # of the parts and whole variables that it read
        self._snapshot_effects = ProcessEffects()
        self._file_names: dict[str, set[str]] = {}  # by variable
        self._names_assigned_before_commands: set[str] | None = None  # of environment variables
        self._initial_secrets = set(resolver.secrets.external_secrets)

    # Subscription to events

    def create_audit_listeners(self) -> dict[str, AuditListener]:
        """Return one listener for each audit event that a part of this tracker handles."""
        listeners: dict[str, AuditListener] = {
            "os.fork": lambda *_: self._worker_log.ensure_directory(),
            _LOAD_EVENT: self._handle_checkpoint_load,
            CALL_EVENT: create_call_listener(self._worker_log, self.merge_inputs),
        }
        for source in (
            self._audit_source,
            self._command_source,
            self._process,
            self._variables,
            self._imports,
            self._log_collectors,
        ):
            for event, listener in source.create_audit_listeners().items():
                if event in listeners:
                    listeners[event] = partial(_call_listeners, listeners[event], listener)
                else:
                    listeners[event] = listener
        return listeners

    def list_hook_factories(self) -> list[HookFactory]:
        """Return a function for each group of hooks. Most calls of a step need few groups."""
        library_source = LibraryFileSource(
            self._files, self._variables.record_name_lookup, self._record_input
        )
        return [
            self._audit_source.create_hooks,
            self._command_source.create_hooks,
            self._process.create_hooks,
            self._random.create_hooks,
            self._variables.create_hooks,
            self._imports.create_hooks,
            partial(create_worker_hooks, self.resolver.files.base_directory, self._worker_log),
            lambda: [Hook("torch.autograd", "backward", self._handle_backward)],
            library_source.create_hooks,
            self.settings.create_hooks,
            self.figures.create_hooks,
            self._cookies.create_hooks,
            partial(create_memory_filesystem_hooks, self.mark_uncacheable),
            self._create_debugger_hooks,
        ]

    def start(self, extra_hooks: Iterable[Hook] = ()) -> None:
        """Track all threads, with `extra_hooks` installed too, until `stop`."""
        subscription = self._subscription
        assert isinstance(subscription, ProcessSubscription)
        hooks = [hook for create_hooks in self.list_hook_factories() for hook in create_hooks()]
        hooks += self.external_effects.create_hooks()
        self._interpreter = InterpreterTracker(self.resolver.scopes.notebook, self.resolver.graphs)
        hooks += self._interpreter.create_hooks()
        self._exit_stack.callback(subscription.close)
        self._native_source.start(self.resolver.graphs.values())
        self._monitor_input_functions()
        self._random.await_imports(subscription)
        self.settings.await_imports(subscription)
        listeners = self.create_audit_listeners()
        listeners["exec"] = exclude_other_shells(listeners["exec"])
        subscription.start([*hooks, *extra_hooks], listeners)
        subscription.patch_namespace(self.resolver.scopes.notebook)

    def stop(self) -> None:
        """Read the last events of the workers, and remove the hooks that `start` installed."""
        try:
            self._worker_log.read_events()
        finally:
            self._worker_log.close()
            self._exit_stack.close()
            self.statements.stop()
            self._native_source.stop()

    def release(self) -> None:
        """Drop the inputs' initial values now, since reference cycles keep this object alive."""
        self._variables.release()
        self.resolver.graphs.clear()

    # Reports from the running code

    def add_declared_dependencies(self, patterns: Sequence[str]) -> list[str]:
        """Make the files that match `patterns` inputs. Return the patterns that match none."""
        for pattern in patterns:
            self._reported_inputs[InputKey(InputKind.DECLARED_DEPENDENCY, pattern)] = ""
        return [pattern for pattern in patterns if not self._files.add_declared_dependency(pattern)]

    def prepare_inputs(self, plan: Iterable[tuple[StatementEffects, set[str]]]) -> None:
        """Fingerprint everything that a cell may read, before it can change anything.

        Args:
            plan: For each boundary, its effects and the names assigned on every path to it.
        """
        self._variables.prepare_inputs(plan)

    def record_statement(self, effects: StatementEffects) -> None:
        """Record that the cell has reached the boundary with these `effects`."""
        self._variables.record_statement(effects)
        self._native_source.watch_named_directories(self._variables.strings)
        if statement := effects.statement:
            self.statements.record_statement(statement)
            self.values.record_statement(self.statements.current_packages)
            direct_reach = self.find_code_reach()
            reach = self._indirect.add_configured_packages(direct_reach)
            can_read = can_read_settings(statement, self.resolver.scopes.notebook)
            if self._imports.record_statement(statement):
                self.values.record_local_import()
            self.values.record_reach(
                reach.packages, can_read=can_read and not self.statements.is_at_setter
            )
            if can_read:
                self.settings.record_reach(direct_reach)
                self.statements.record_reach(reach)
        self.release_replaced_inputs()

    def release_replaced_inputs(self) -> None:
        """Free the large values that the cell has deleted or replaced, as a plain cell would."""
        self._variables.release_replaced_inputs(partial(is_variable_ignored, ignore=self._ignore))

    def record_call(self) -> None:
        """Record that a step is about to be called with the arguments in the resolver's scopes."""
        self._variables.record_call()
        self._monitor_input_functions()
        self.settings.record_call()
        self._indirect.is_call = True
        reach = self._indirect.add_configured_packages(self.find_code_reach())
        self.statements.record_call(reach)
        self.values.record_reach(reach.packages)

    def watch_reachable_libraries(self) -> None:
        """Observe the files that native code opens in a call, if the call can reach a library."""
        if may_have_native_io(self.find_code_reach().packages):
            self._handle_native_call()

    def mark_uncacheable(self, reason: Reason) -> None:
        """Record the `reason` why the tracked inputs may be incomplete."""
        self._variables.uncacheable_reason = reason

    def merge_inputs(self, inputs: Inputs, untracked_resources: Iterable[str]) -> None:
        """Add the `inputs` and `untracked_resources` of work that was cached or done elsewhere."""
        self._process.untracked_resources.update(untracked_resources)
        for reference in list_references(inputs):
            self._variables.merge_reference(reference)
        for key, digest in inputs.items():
            provider = get_provider(key.kind)
            if provider.is_on_disk:
                self._files.merge_input(key, digest)
            elif key.kind in (InputKind.VARIABLE, InputKind.PART):
                continue
            elif key.kind is InputKind.ENVIRONMENT:
                if key.name not in self._process.assigned_names:
                    self._process.read_names.add(key.name)
            elif key.kind is InputKind.LIBRARY_ENVIRONMENT:
                self._process.library_reads.merge_input(key, self._process.assigned_names)
            elif key.kind is InputKind.SETTING:
                self.settings.record_read(SettingInput.from_key(key).group)
            elif key.kind is InputKind.EXPIRY:
                self._merge_expiry(key, digest)
            elif provider.propagates_to_caller(digest):
                self._reported_inputs.setdefault(key, digest)

    # Snapshots

    def restore_from_snapshot(
        self,
        *,
        read_variables: Iterable[str],
        statements: Iterable[StatementEffects],
        written_variables: Iterable[str],
        inputs: Inputs,
        effects: ProcessEffects,
        untracked_resources: Iterable[str],
        writing_lines: Iterable[int],
    ) -> None:
        """Continue the tracking of the run that took a snapshot.

        Call this while the variables still have the values that they had at the start of that run.

        Args:
            read_variables: The variables that it had read, ignored ones included.
            statements: The boundaries that it had passed.
            written_variables: The variables that applying the snapshot binds or deletes.
            inputs, effects, untracked_resources: Its dependencies at the snapshot.
            writing_lines: What `list_writing_lines` returned then.
        """
        self._variables.restore_from_snapshot(read_variables, statements, written_variables)
        self._snapshot_references = list_references(inputs)
        self._snapshot_names = set(list_graph_names(inputs))
        self._snapshot_inputs = {  # The rest of a narrowed variable may have changed since.
            key: digest
            for key, digest in remove_narrowed_variables(inputs).items()
            if not is_on_disk(key) and key.kind is not InputKind.PART
        }
        self._snapshot_effects = effects
        file_inputs = {key: digest for key, digest in inputs.items() if is_on_disk(key)}
        self._files.restore_from_snapshot(file_inputs, effects.working_directory, writing_lines)
        self._random.record_initial_states()
        self._process.untracked_resources.update(untracked_resources)
        self._process.assigned_names.update(effects.environment)

    def record_restored_imports(self, modules: list[str]) -> None:
        """Record that applying a snapshot has bound the lazy imports of `modules` again."""
        self._variables.record_restored_imports(modules)

    def set_write_log(
        self,
        append_entry: Callable[[WriteLogEntry | AppendedBytes], None],
        entry_count: int | None = None,
    ) -> None:
        """Pass each write to `append_entry` first. `entry_count` is the length of a resumed log."""
        self._files.write_log.append_entry = append_entry
        if entry_count is not None:
            self._files.write_log.entry_count = entry_count

    def set_write_listener(self, listener: Callable[[PendingWrite], None] | None) -> None:
        """Pass each write to `listener`, once it has been logged."""
        self._files.write_log.listener = listener

    @property
    def logged_write_count(self) -> int:
        """The number of entries in the write log."""
        return self._files.write_log.entry_count

    @property
    def updated_paths(self) -> set[str]:
        """The files, such as databases, that the run has opened to read and write in place."""
        return self._files.updated_paths

    def record_snapshot(self, open_paths: Iterable[str]) -> dict[str, FilePrefix]:
        """Return the size and digest of each appended file, and of each of `open_paths`."""
        return self._files.write_log.record_snapshot(open_paths)

    def record_append(self, path: str) -> None:
        """Record that the run appends to the normalized `path`, without having opened it."""
        self._files.write_log.record_write(path, is_append=True)

    def record_appended_bytes(self, path: str, byte_count: int) -> None:
        """Log that the run is about to append `byte_count` bytes to the normalized `path`."""
        self._files.write_log.record_appended_bytes(path, byte_count)

    def list_counted_paths(self) -> list[str]:
        """Return the paths whose appended bytes are logged."""
        return sorted(self._files.write_log.counted_paths)

    def normalize_path(self, path: str) -> str:
        """Return `path` as inputs name it: a relative one starts at the run's initial directory."""
        return self._files.paths.normalize_path(path)

    def list_writing_lines(self) -> list[int]:
        """Return the lines of the cell that have written a file, in ascending order."""
        return sorted(self._files.writing_lines)

    def get_initial_random_states(self) -> RandomStates:
        """Return the states that the global generators had at the start."""
        return self._random.get_initial_states()

    # Results

    @property
    def read_graphs(self) -> dict[str, ObjectGraph]:
        """The initial graph of each variable that has been read so far."""
        return self._variables.read_graphs

    @property
    def is_read_only(self) -> bool:
        """Whether the code can neither assign a variable nor import a module."""
        return self._variables.is_read_only

    @property
    def has_read_entropy(self) -> bool:
        """Whether the run has created an unseeded generator, or read random bytes."""
        return self._random.has_read_entropy

    def has_random_sql(self) -> bool:
        """Return whether the code or a variable that it read has SQL that draws random numbers."""
        graphs = list(self.read_graphs.values())
        strings = self._variables.strings.union(*(graph.code_strings for graph in graphs))
        return has_random_fragment(strings) or has_random_query(graph.root for graph in graphs)

    @property
    def has_appended(self) -> bool:
        """Whether the run has appended to a file that it had not written before."""
        return self._files.has_appended

    def list_untracked_resources(self) -> set[str]:
        """Return what the run has used so far that cannot be an input, such as the network."""
        self._worker_log.read_events()
        self._record_clock_use(self.read_graphs.copy(), ClockUse(0))
        return self._process.untracked_resources.copy()

    def list_executed_code(self) -> list[CodeType]:
        """Return the code of the statements and strings that have run."""
        return list(self._variables.code_objects)

    def get_assigned_variables(self) -> dict[str, Any]:
        """Return the value of each variable that the cell assigned; `UNBOUND` if it deleted it."""
        variables = self._variables.get_assigned_variables()
        if self.foreign_assignments:
            self.foreign_assignments.remove_from(variables, self._variables)
        return variables

    def get_variables_assigned_by_call(self) -> dict[str, Any]:
        """Return the value of each rebound variable that the called function can assign."""
        return self._variables.get_variables_assigned_by_call()

    def get_imported_variables(self) -> dict[str, ImportSource]:
        """Return the variables that still hold what a `from` import of the cell bound them to."""
        return self._variables.get_imported_variables()

    def list_imported_modules(self) -> list[str]:
        """Return the modules that the cell's own statements imported."""
        return list(self._variables.imported_modules)

    def list_declared_lazy_modules(self) -> list[str]:
        """Return the modules that the cell's own lazy imports name."""
        return list(self._variables.declared_lazy_modules)

    def list_resolved_lazy_imports(self) -> list[str]:
        """Return the variables that were lazy imports at the start and that the run resolved."""
        return self._variables.list_resolved_lazy_imports()

    def list_rebound_inputs(self) -> list[str]:
        """Return the input variables that are now bound to another object."""
        return self._variables.list_rebound_inputs()

    def get_file_name_candidates(self, variable_names: Iterable[str]) -> set[str]:
        """Return the strings in these inputs that may name a file, after `collect_dependencies`."""
        selected = set(variable_names)
        return set[str]().union(
            *(
                names
                for key, names in self._file_names.items()
                if split_part_name(key)[0] in selected
            )
        )

    def narrow_graphs(self, graphs: Mapping[str, ObjectGraph]) -> dict[str, ObjectGraph]:
        """Return `graphs`, with its parts in place of each variable that was only selected from.

        A variable that only the other parts refer to, such as their class, is omitted.
        """
        variables = self._variables
        part_graphs = select_read_parts(
            {name: graph for name, graph in graphs.items() if not variables.may_assign(name)},
            [*variables.followed_references.copy(), *self._snapshot_references],
            self.resolver,
        )
        if not part_graphs:
            return dict(graphs)
        graphs_by_variable = {
            name: part_graphs.get(name) or {name: graph} for name, graph in graphs.items()
        }
        roots = [*variables.direct_references.copy(), *self._snapshot_references]
        for name in self.read_graphs.keys() - graphs:  # An ignored function still runs.
            roots += self.read_graphs[name].read_references
        reached_names = find_reached_variables(graphs_by_variable, roots)
        return {
            graph_name: graph
            for name, variable_graphs in graphs_by_variable.items()
            if name in reached_names or variables.may_assign(name) or name not in self.read_graphs
            for graph_name, graph in variable_graphs.items()
        }

    def collect_dependencies(self, *, is_partial: bool = False) -> Dependencies:
        """Return what the run has read and done so far.

        Args:
            is_partial: Files may still be written, so one that keeps growing gets an empty digest.
        """
        self._worker_log.read_events()
        all_graphs = self._variables.collect_input_graphs()
        lazy_import_inputs = self._extract_lazy_imports(all_graphs)
        dependencies = Dependencies({}, {})
        graphs = dependencies.variable_graphs
        for name, graph in all_graphs.items():
            if is_variable_ignored(name, self._ignore):
                dependencies.ignored_graphs[name] = graph
            else:
                graphs[name] = graph
        random_inputs, random_states = self._random.collect_usage()
        dependencies.effects = self._collect_effects(random_states)
        cookies = self._cookies.collect_changes(all_graphs, self.resolver.secrets)
        dependencies.effects.cookies = self._snapshot_effects.cookies + cookies

        self._native_source.report_accesses(
            partial(self._get_run_traits, all_graphs),
            is_partial=is_partial,
            is_concurrent=self._is_concurrent(),
        )
        if self.has_appended and not isinstance(self._subscription, ContextSubscription):
            self._process.untracked_resources.add(APPEND_RESOURCE)
        if self._native_source.has_unobserved_commands:
            self._process.untracked_resources.add(UNOBSERVED_FILES_RESOURCE)
        self._record_clock_use(graphs, self._find_external_clock_use(graphs))
        dependencies.untracked_resources = sorted(self._process.untracked_resources)
        inputs = self._collect_variable_inputs(all_graphs, graphs)
        inputs |= lazy_import_inputs
        inputs |= self._reported_inputs | self._date_inputs
        inputs |= self._imports.collect_inputs()
        inputs |= self._collect_process_inputs(graphs, dependencies.effects)
        inputs |= self._collect_package_inputs(graphs)
        for key, digest in random_inputs.items():
            if key.name not in self._snapshot_effects.random_states:
                inputs[key] = digest
        if packages := self._list_seedable_packages():
            key = InputKey(InputKind.NATIVE_SEEDS, " ".join(packages))
            inputs[key] = self.resolver.compute_digest(key)
        inputs |= self._collect_library_state(dependencies.effects)
        inputs |= self._snapshot_inputs
        whole_graphs = graphs
        graphs = dependencies.variable_graphs = self.narrow_graphs(whole_graphs)
        for name in graphs.keys() - whole_graphs:
            inputs[make_variable_key(name)] = self.resolver.compute_variable_digest(name)
        narrowed_keys = find_narrowed_keys(map(make_variable_key, graphs))
        for name in whole_graphs.keys() - graphs:
            dependencies.narrowed_values[name] = whole_graphs[name].root
            if make_variable_key(name) not in narrowed_keys:
                del inputs[make_variable_key(name)]
        if not isinstance(self._subscription, ContextSubscription):  # A call has its own registry.
            self.resolver.secrets.infer_from_variables(dependencies.narrowed_values)
        if self._interpreter and any(graph.handles for graph in whole_graphs.values()):
            changes = find_handle_changes(whole_graphs, self._snapshot_effects.handles)
            dependencies.effects.handles = changes
            if not is_partial:
                inputs |= collect_handle_inputs(whole_graphs, graphs, changes)
        inputs[ALIASING_KEY] = self._compute_aliasing_digest(graphs)
        if NETWORK_RESOURCE in dependencies.untracked_resources:
            # Replacing an expired API key must not repeat paid work.
            self.resolver.secrets.replaceable_secrets = self._initial_secrets
            inputs = {
                key: digest for key, digest in inputs.items() if key.kind is not InputKind.SECRET
            }
        strings = self._collect_strings(graphs)
        file_inputs, named_files = self._files.collect_inputs(strings, is_partial=is_partial)
        inputs |= file_inputs

        if self._ignore:
            dependencies.ignored_inputs = [key for key in inputs if is_ignored(key, self._ignore)]
            for key in dependencies.ignored_inputs:
                del inputs[key]
        dependencies.inputs = inputs
        dependencies.named_files = named_files
        reasons = self._iter_uncacheable_reasons(dependencies, is_partial)
        dependencies.uncacheable_reason = next(reasons, None)
        return dependencies

    def _read_variables(self, names: list[str]) -> list[ObjectGraph]:
        """Make the variables `names` inputs, and return the graphs of all input variables."""
        self.merge_inputs(dict.fromkeys(map(make_variable_key, names), ""), ())
        return list(self.read_graphs.values())

    def _create_debugger_hooks(self) -> list[Hook]:
        """Return the hooks for pdb and debugpy, at whose prompt any variable can be edited."""

        def handle_stop(_: HookedCall) -> None:
            self.mark_uncacheable(Reason(ReasonCode.UNTRACKED_CODE, "it stopped in a debugger"))

        return [
            Hook("pdb", "Pdb.reset", lambda call: skip_internal_frames(call.arguments[0])),
            Hook("pdb", "Pdb.preloop", handle_stop),
            Hook("pydevd", "PyDB.do_wait_suspend", handle_stop),
        ]

    def _handle_checkpoint_load(self, arguments: Arguments, _: FrameType) -> None:
        self._record_input(InputKey(InputKind.CHECKPOINT, arguments[0]))

    def _monitor_input_functions(self) -> None:
        """Observe the paths that the functions among the possible inputs pass to libraries."""
        for graph in self.resolver.graphs.values():
            if graph not in _monitored_graphs:
                _monitored_graphs.add(graph)
                monitor_calls(node for node, _ in graph.list_adapted_nodes())

    def _handle_native_call(self) -> None:
        if self._command_source.commands and self._names_assigned_before_commands is None:
            self._names_assigned_before_commands = self._process.assigned_names.copy()
        if isinstance(self._subscription, ContextSubscription):
            self._native_source.start_for_call(self.resolver.graphs.values())

    def _is_concurrent(self) -> bool:
        """Return whether this is a call that other calls could be mistaken for in file events."""
        subscription = self._subscription
        # The calls in other worker processes are concurrent too.
        return isinstance(subscription, ContextSubscription) and (
            subscription.is_concurrent
            or subscription.is_in_worker
            or bool("multiprocessing" in sys.modules and parent_process())
        )

    def _handle_backward(self, _: HookedCall) -> None:
        self.has_run_backward = True

    def _record_input(self, key: InputKey) -> None:
        """Make `key` an input with its current digest, unless it is one already."""
        if key not in self._reported_inputs:
            self._reported_inputs[key] = self.resolver.compute_digest(key)

    def _find_external_clock_use(self, graphs: Mapping[str, ObjectGraph]) -> ClockUse:
        """Return the use of the clock by the run's commands and scripts, and by SQL in `graphs`."""
        commands = self._command_source.commands.copy()
        paths = self._files.list_read_paths()
        return find_external_clock_use(commands, paths, (graph.root for graph in graphs.values()))

    def _record_clock_use(self, graphs: Mapping[str, ObjectGraph], external_use: ClockUse) -> None:
        """Record `external_use`, and the use of the clock by the run's code or code in `graphs`."""
        codes = self._variables.code_objects.union(*(graph.clock_code for graph in graphs.values()))
        use = analyze_clock_use(frozenset(codes)) | external_use | self._process.library_clock_use
        references = self._variables.followed_references.copy()
        use |= find_library_clock_use(references, self.resolver.scopes)
        if self._has_marker(DATE_MARKER, graphs):
            use |= ClockUse.READ | ClockUse.DATE
        self._date_inputs = {}  # A later statement may show that an earlier one only times it.
        if not use:
            return
        self._process.untracked_resources.add(CLOCK_RESOURCE)
        for flag, key in ((ClockUse.DATE, LOCAL_DATE_KEY), (ClockUse.UTC, UTC_DATE_KEY)):
            if flag in use:
                # A run that passes midnight never hits, since it may have read either date.
                self._date_inputs[key] = format_date(key, self.started_at)

    def _merge_expiry(self, key: InputKey, digest: str) -> None:
        """Keep only the earliest of `key` and the `EXPIRY` inputs so far."""
        earlier_keys = [other for other in self._reported_inputs if other.kind is InputKind.EXPIRY]
        for other in earlier_keys:
            del self._reported_inputs[other]
        self._reported_inputs[min([key, *earlier_keys])] = digest

    def _extract_lazy_imports(self, graphs: dict[str, ObjectGraph]) -> Inputs:
        """Remove the unresolved lazy imports from `graphs`, and return inputs for their targets."""
        inputs = {}
        for name in self._variables.list_unresolved_lazy_imports():
            module, attributes = lazy_imports.get_target(graphs.pop(name).root)
            inputs[LazyImportInput(name, module, attributes).to_key()] = TRUE_DIGEST
        return inputs

    def _collect_effects(self, random_states: RandomStates) -> ProcessEffects:
        """Return the effects of the run, including those from before a resumed snapshot."""
        earlier = self._snapshot_effects
        effects = self._process.initial_state.compute_effects(
            self._files.paths.working_directory, self._process.assigned_names
        )
        return ProcessEffects(
            effects.environment or earlier.environment,
            effects.working_directory or earlier.working_directory,
            effects.sys_path or earlier.sys_path,
            earlier.random_states | random_states,
            list(self._variables.reloaded_modules) or earlier.reloaded_modules,
        )

    def _collect_variable_inputs(
        self, read_variables: Iterable[str], tracked_variables: Iterable[str]
    ) -> Inputs:
        resolver = self.resolver
        inputs = {
            key: resolver.compute_digest(key) for key in map(make_variable_key, read_variables)
        }
        for scope, digest in self._variables.enumerated_scopes.items():
            inputs[InputKey(InputKind.SCOPE_NAMES, scope)] = digest
        for name in tracked_variables:
            if digest := resolver.cache_digests.get(name, ""):
                inputs[InputKey(InputKind.FUNCTION_CACHE, name)] = digest
        return inputs

    def _collect_process_inputs(
        self, graphs: Mapping[str, ObjectGraph], effects: ProcessEffects
    ) -> Inputs:
        """Return the inputs from the environment, from secrets and from the process."""
        resolver, process = self.resolver, self._process
        inputs = {}
        secrets_seen = {secret for graph in graphs.values() for secret in graph.masked_secrets}
        read_names = process.read_names
        if process.delegated_names and self._has_marker(ENVIRONMENT_MARKER, graphs):
            read_names = read_names | process.delegated_names
        if commands := self._command_source.commands.copy():
            names = find_environment_names(commands, self._files.list_read_paths())
            names -= self._names_assigned_before_commands or set()
            read_names = read_names.union(filterfalse(is_jupyter_variable, names))
        for name in sorted(read_names):
            value = get_environment_value(process.initial_state.environment, name)
            key = InputKey(InputKind.ENVIRONMENT, name)
            inputs[key] = resolver.compute_text_digest(value, secrets_seen)
        for item in self._list_environment_inputs():
            if item.pattern not in read_names - {ALL_ENVIRONMENT_NAMES}:
                value = item.format_values(
                    process.initial_state.environment, resolver.scopes.notebook
                )
                inputs[item.to_key()] = resolver.compute_text_digest(value, set())
        for source in sorted(resolver.secrets.sources[secret] for secret in secrets_seen):
            key = InputKey(InputKind.SECRET, source)
            inputs[key] = resolver.compute_digest(key)
        paths = {reference.path[:2] for reference in self._variables.followed_references}
        return inputs | process.collect_inputs(
            os.path.normpath(resolver.files.base_directory),
            # Code that read `sys.path` and added nothing may depend on an existing entry.
            reads_sys_path=not effects.sys_path and ("sys", "path") in paths,
            reads_sys_argv=("sys", "argv") in paths,
        )

    def _list_environment_inputs(self) -> list[EnvironmentInput]:
        """Return the environment variables that the run's libraries and programs may have read."""
        excluded_names = self._process.assigned_names.union(self._ignore)
        packages = self.find_code_reach().packages
        items = self._process.library_reads.list_inputs(packages, excluded_names)
        if (assigned_names := self._names_assigned_before_commands) is not None:
            item = EnvironmentInput(ALL_ENVIRONMENT_NAMES)
            items.append(item.exclude_names([*assigned_names, *self._ignore]))
        return items

    def _list_seedable_packages(self) -> list[str]:
        """Return the reachable packages from whose own generator the run may have drawn."""
        packages = select_seedable_packages(self.find_code_reach().packages)
        packages = self._random.select_drawing_packages(packages)
        return [package for package in packages if package not in self._ignore]

    def _collect_package_inputs(self, graphs: Mapping[str, ObjectGraph]) -> Inputs:
        modules = self._variables.importable_modules.intersection(sys.modules).union(
            self._variables.imported_modules, *(graph.package_modules for graph in graphs.values())
        )
        versions = get_package_versions(modules)
        return {InputKey(InputKind.PACKAGE, name): version for name, version in versions.items()}

    def _collect_library_state(self, effects: ProcessEffects) -> Inputs:
        """Return the inputs from the libraries' state, and add its changes to `effects`."""
        direct_reach, indirect = self.find_code_reach(), self._indirect
        reach = indirect.add_configured_packages(direct_reach)
        inputs, changes = self.settings.collect_usage(
            indirect.add_setting_packages(direct_reach), self._snapshot_inputs
        )
        effects.statements = self.statements.collect_effects()
        if self._interpreter:
            effects.statements += self._interpreter.collect_effects(reach.packages)
        effects.settings = merge_setting_changes(self._snapshot_effects.settings, changes)
        repeated_packages = self.statements.list_changed_packages()
        configured_packages = indirect.configured_packages.union(repeated_packages)
        value_inputs, values = self.values.collect_usage(
            reach.packages, configured_packages, self._snapshot_inputs
        )
        effects.library_values = self._snapshot_effects.library_values | values
        keyed_packages = list_keyed_packages(value_inputs | self._snapshot_inputs)
        inputs |= value_inputs | indirect.collect_inputs(direct_reach, keyed_packages)
        reach.packages.update(keyed_packages)
        return inputs | self.statements.collect_inputs(reach) | self.figures.collect_inputs()

    def find_code_reach(self) -> CodeReach:
        """Return what the code that has run so far, or is about to, can reach in libraries."""
        variables = self._variables
        graphs = list(variables.read_graphs.values())
        modules = variables.importable_modules.union(
            variables.imported_modules, *(graph.package_modules for graph in graphs)
        )
        modules.update(type(graph.root).__module__ for graph in graphs)  # A handle names none.
        names = {name for _, path in variables.followed_references.copy() for name in path}
        for strings in (variables.strings, *(graph.code_strings for graph in graphs)):
            names |= _LIBRARY_MARKERS & strings
        return CodeReach({str(module).partition(".")[0] for module in modules}, names)

    def _compute_aliasing_digest(self, graphs: Mapping[str, ObjectGraph]) -> str:
        """Return the aliasing digest of `graphs`, or that of a resumed snapshot if it applies.

        The snapshot's takes precedence, since `restore` may have loaded its inputs as copies.
        """
        digest = self.resolver.compute_aliasing_digest(graphs)
        if ALIASING_KEY in self._snapshot_inputs:
            earlier = self._snapshot_names.intersection(graphs)
            if digest == self.resolver.compute_aliasing_digest(earlier):
                return self._snapshot_inputs[ALIASING_KEY]
        return digest

    def _has_marker(self, marker: str, graphs: Mapping[str, ObjectGraph]) -> bool:
        """Return whether the strings of the run's code, or of code in `graphs`, have `marker`."""
        return marker in self._variables.strings or any(
            marker in graph.code_strings for graph in graphs.values()
        )

    def _collect_strings(self, graphs: Mapping[str, ObjectGraph]) -> set[str]:
        """Return the strings of the code and of `graphs` that decide which files are inputs."""
        strings = set(self._variables.strings)
        for name, graph in graphs.items():
            if name not in self._file_names:
                self._file_names[name] = self._find_file_names(graph)
            strings |= self._file_names[name]
            strings |= _FILE_MARKERS & graph.code_strings
        return strings

    def _get_run_traits(self, graphs: Mapping[str, ObjectGraph]) -> RunTraits:
        """Return the traits of the run, whose input variables have these `graphs`."""
        modules = self._variables.importable_modules.union(
            self._variables.imported_modules, *(graph.package_modules for graph in graphs.values())
        )
        strings = self._variables.strings.union(
            *(graph.code_strings | graph.get_short_strings() for graph in graphs.values())
        )
        commands = self._command_source.commands.copy()
        return RunTraits(commands, self._worker_log.has_had_workers, modules, strings)

    def _find_file_names(self, graph: ObjectGraph) -> set[str]:
        """Return the strings in `graph` that may name a file, within `max_named_files`."""
        limit = self.max_named_files
        if limit == 0:
            return set()
        if limit is not None and graph in _file_name_cache:
            return _file_name_cache[graph]
        strings = {*graph.code_strings, *graph.get_short_strings()}
        if limit is None:
            return self._files.select_file_names(strings)
        if len(strings) > limit:
            strings = self._files.select_file_names(strings)
        names = _file_name_cache[graph] = strings if len(strings) <= limit else set()
        return names

    def _iter_uncacheable_reasons(
        self, dependencies: Dependencies, is_partial: bool
    ) -> Iterator[Reason]:
        for name, graph in dependencies.variable_graphs.items():
            yield from self._iter_variable_reasons(name, graph, is_partial)
        for key, digest in self._reported_inputs.copy().items():
            is_database = key.kind is InputKind.DATABASE and key in dependencies.inputs
            if is_database and self.resolver.compute_digest(key) != digest:
                yield Reason(ReasonCode.CHANGED_INPUT, f"it changes {describe_input(key)}")
        for module in self._variables.list_failed_imports():
            yield Reason(ReasonCode.UNTRACKED_CODE, f"the lazy import of `{module}` failed")
        for module in (*self._variables.imported_modules, *self._variables.importable_modules):
            if module not in self._ignore and is_stub(module):
                message = f"it imports the stub `{module}`; import that in an earlier cell"
                yield Reason(ReasonCode.UNTRACKED_CODE, message)
        if worker := self._worker_log.untracked_worker:
            yield Reason(ReasonCode.UNTRACKED_CODE, f"what {worker} reads cannot be observed")
        if packages := self._list_seedable_packages():
            for package in sorted(find_seeded_packages(self.resolver.scopes.notebook, packages)):
                verb = "draws" if package in self._random.drawing_packages else "may draw"
                message = f"it {verb} from the seeded generator of {package}, which cannot be saved"
                yield Reason(ReasonCode.UNREADABLE_INPUT, message)
        if self._native_source.is_incomplete:
            message = "more files were accessed at once than the system can report"
            yield Reason(ReasonCode.UNTRACKED_CODE, message)
        if paths := format_list(self._native_source.unwatched_paths):
            message = f"the files below {paths} are too many to watch, and were not ignored"
            yield Reason(ReasonCode.UNTRACKED_CODE, message)
        if self.foreign_assignments:
            yield from self.foreign_assignments.iter_conflicts(self._variables)
        for part in (self.settings, self.statements, self.values, self.figures):
            if reason := part.get_uncacheable_reason():
                yield reason
        if self._variables.uncacheable_reason:
            yield self._variables.uncacheable_reason
        if self._interpreter:
            yield from self._iter_cell_reasons(self._interpreter, is_partial)
        if dependencies.effects.handles and not is_partial:
            yield from iter_handle_reasons(dependencies.effects.handles)

    def _iter_cell_reasons(
        self, interpreter: InterpreterTracker, is_partial: bool
    ) -> Iterator[Reason]:
        """Yield each reason why a cell's saved state would not work in another process."""
        scopes = self.resolver.scopes
        if not is_partial:  # A `with` block may have made a change that it will undo.
            packages = self.find_code_reach().packages.difference(self._ignore)
            repeated = [*self.statements.list_changed_packages(), *self._ignore]
            strings = self._variables.strings
            is_shell_ignored = "IPython" in self._ignore
            shell_subjects = None if is_shell_ignored else self.statements.list_subjects("IPython")
            yield from interpreter.iter_reasons(packages, strings, repeated, shell_subjects)
            yield from iter_lock_reasons(self.get_assigned_variables())
        if "id" not in self._ignore and any(
            path[0] == "id" and scopes.get_value(make_variable_name(scope, "id")) is UNBOUND
            for scope, path in self._variables.followed_references.copy()
        ):
            values = {name: graph.root for name, graph in self.read_graphs.items()}
            values |= self.get_assigned_variables()
            if reason := find_stored_identity(values, self.resolver.secrets):
                yield reason

    def _iter_variable_reasons(
        self, name: str, graph: ObjectGraph, is_partial: bool
    ) -> Iterator[Reason]:
        """Yield each reason why the fingerprint of the input variable `name` is not sufficient."""
        has_unread_autograd = self.has_run_backward and graph.has_autograd_graph
        if not (graph.unreadable_reason or graph.unknown_opcodes or has_unread_autograd):
            return
        subject = describe_input(make_variable_key(name))
        # A snapshot saves the iterators in an input, which a hit could not advance.
        if graph.unreadable_reason and not (is_partial and type(graph) is IteratorGraph):
            message = f"the state of {subject} cannot be read ({graph.unreadable_reason})"
            yield Reason(ReasonCode.UNREADABLE_INPUT, message)
        if graph.unknown_opcodes:
            message = describe_unknown_syntax(subject, graph.unknown_opcodes)
            yield Reason(ReasonCode.UNTRACKED_CODE, message)
        if has_unread_autograd:
            message = f"{subject} is part of an autograd graph, which cannot be read"
            yield Reason(ReasonCode.UNREADABLE_INPUT, message)


def _call_listeners(
    first: AuditListener, second: AuditListener, arguments: Arguments, frame: FrameType
) -> None:
    first(arguments, frame)
    second(arguments, frame)
