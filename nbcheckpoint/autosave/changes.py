"""Detection of the variables that changed since the last autosave.

Only the variables that the executed code could reach are traversed, so the cost of a save does not
grow with the size of the other variables.
"""

import re
import sys
from ast import PyCF_ALLOW_TOP_LEVEL_AWAIT
from collections.abc import Hashable, Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FrameType, ModuleType
from typing import Any

from nbcheckpoint.autosave.time_budget import SavePhase, TimeBudget
from nbcheckpoint.autosave.variables import (
    BindingSnapshot,
    VariableGraph,
    VariableSummary,
    find_alias_groups,
    iter_buffer_aliases,
)
from nbcheckpoint.background import is_main_thread
from nbcheckpoint.cache.context import compute_json_digest
from nbcheckpoint.serialization.bytecode import (
    ALL_NAMES,
    CodeAnalysis,
    ImportStatement,
    NameReference,
    analyze_code,
)
from nbcheckpoint.serialization.containers import ATOMIC_TYPES, has_exact_type
from nbcheckpoint.serialization.object_graph import compute_aliasing_digest
from nbcheckpoint.serialization.pickler import is_definition
from nbcheckpoint.serialization.saved_state import ImportSource
from nbcheckpoint.serialization.scopes import (
    NOTEBOOK_SCOPE,
    Scopes,
    is_library_module,
    is_reserved_global,
    make_variable_name,
    split_variable_name,
)
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.tracking import dispatcher
from nbcheckpoint.tracking.background_tasks import BackgroundMutationMonitor
from nbcheckpoint.tracking.hooks import Hook, unwrap_hooked
from nbcheckpoint.tracking.reachability import ReachableVariables, list_imported_references

# These execute only module bodies and generated methods, which cannot reach the notebook.
_IGNORED_CALLER_PREFIXES = ("importlib", "nbcheckpoint", "dataclasses", "collections")

_MAX_SPECULATIVE_SECONDS = 0.003  # to traverse all variables that are only suspected of a change
_MAX_BATCHED_SECONDS = 0.01  # to traverse a group that may share a shard with others
_MAX_PAIRWISE_GROUP_SIZE = 20
_GROUP_DIGEST_LENGTH = 24
_BUILTIN_CONTAINER_TYPES = frozenset({list, dict, tuple, set})
# Through these, `plt.plot` and the like change a figure that the code does not name.
_FIGURE_ACCESSORS = ("Gcf.get_active", "Gcf.get_fig_manager", "Gcf.destroy_all")

_UNBOUND_SUMMARY = VariableSummary()
_UNTRAVERSED_SUMMARY = VariableSummary(is_mutable=True)


class ExecutedCode:
    """The analyses of the code objects that were executed between two saves.

    Attributes:
        reachable: The variables that the code can reach.
        assigned_names: The names that the code may assign. Set by `resolve_references`.
        import_statements: The imports of the code. Set by `resolve_references`.
    """

    def __init__(self, reachable: ReachableVariables) -> None:
        self.reachable = reachable
        self.assigned_names: set[str] = set()
        self.import_statements: set[ImportStatement] = set()
        self._analyses: dict[Hashable, CodeAnalysis] = {}

    @property
    def is_empty(self) -> bool:
        """Whether no code has been recorded."""
        return not self._analyses

    def record_exec(self, arguments: tuple[Any, ...], frame: FrameType) -> None:
        """Record the audit event `exec`, raised by `frame` just before it runs `arguments[0]`.

        If the analysis fails, the code still runs and every variable counts as reachable.
        """
        code = arguments[0]
        caller_module = str(frame.f_globals.get("__name__"))
        if type(code) is not CodeType or caller_module.startswith(_IGNORED_CALLER_PREFIXES):
            return
        is_cell_code = caller_module.startswith("IPython.")
        # Strings that use the same names reach the same variables, unless they nest other code.
        is_keyed_by_names = not is_cell_code and CodeType not in map(type, code.co_consts)
        key = code.co_names if is_keyed_by_names else code
        if key in self._analyses:
            return
        try:
            if is_library_module(caller_module) and not is_cell_code:
                analysis = CodeAnalysis(reads={(name,) for name in code.co_names})
            else:
                analysis = analyze_code(code, is_top_level=True)
            if analysis.unknown_opcodes:
                self.record_unknown_code()
            self._analyses[key] = analysis
            # Fingerprint the variables of local modules now, before the code can change them.
            if is_main_thread():
                self.reachable.follow(_list_references(analysis))
        except Exception:
            self.record_unknown_code()

    def record_imports(self, code: CodeType) -> None:
        """Record only the import statements of the top-level `code`, which ran earlier."""
        analysis = CodeAnalysis(imports=analyze_code(code, is_top_level=True).imports)
        self._analyses[id(analysis)] = analysis

    def record_unknown_code(self) -> None:
        """Record that code has run that may have changed any variable."""
        self._analyses[ALL_NAMES] = CodeAnalysis(reads={(ALL_NAMES,)})

    def resolve_references(self) -> None:
        """Follow all references again, since one may lead to a module that was imported later."""
        self.reachable.clear_visited()
        for analysis in list(self._analyses.values()):
            self.reachable.follow(_list_references(analysis))
            if any(path[0] == "get_ipython" for path in analysis.reads):
                self.reachable.follow(_list_magic_arguments(analysis))
            self.assigned_names |= analysis.possible_assignments
            self.import_statements |= analysis.imports


@dataclass
class AliasGroup:
    """Variables that share objects or memory with each other, and with no other variable.

    Attributes:
        digest: Of the names, the values and their aliasing. Empty if a value is unreadable.
        batch_key: Equal for small groups that need the same types and modules, and so load or
            fail together. None for a group that requires its own shard.
    """

    variable_names: list[str]
    digest: str
    batch_key: Hashable | None = None


@dataclass
class VariableChanges:
    """What happened to the variables since the last save.

    Attributes:
        rebound: The names that were bound to another object, or that the code may assign.
        modified: The variables whose fingerprint is new or unknown.
        unbound: The names that need no entry: deleted, or reset by the reload of their module.
        timed_out: The variables that could not be traversed within the time budget.
        groups: The groups of the traversed variables, whether or not they changed.
    """

    rebound: set[str]
    modified: set[str] = field(default_factory=set)
    unbound: set[str] = field(default_factory=set)
    timed_out: set[str] = field(default_factory=set)
    groups: list[AliasGroup] = field(default_factory=list)


class ImportRegistry:
    """The modules and library objects that the notebook has imported."""

    def __init__(self) -> None:
        self._module_names: set[str] = set()
        self._pending_statements: set[ImportStatement] = set()  # lazy, and not loaded yet
        self._sources_by_id: dict[int, tuple[str, str]] = {}  # the module and the attribute

    def record_statements(self, statements: Iterable[ImportStatement]) -> None:
        """Record the executed `statements`, and the earlier lazy ones that have since loaded."""
        candidates = {*statements, *self._pending_statements}
        self._pending_statements = set()
        for statement in candidates:
            if statement.level:
                continue
            if statement.module in sys.modules:
                self._record_loaded_module(statement)
            elif statement.module in sys.lazy_modules:
                self._pending_statements.add(statement)

    def record_restored_imports(
        self, modules: Iterable[str], lazy_modules: Iterable[str], sources: Iterable[ImportSource]
    ) -> None:
        """Record the `modules`, `lazy_modules` and imported variables' `sources` of a restore."""
        self._module_names.update(modules)
        statements = [ImportStatement(module, 0, ()) for module in lazy_modules]
        statements += [
            ImportStatement(source.module, 0, (source.attribute,))
            for source in sources
            if source.attribute is not None
        ]
        self.record_statements(statements)

    def list_submodules(self) -> list[str]:
        """Return the imported submodules. `import xml.dom` binds no variable but `xml`."""
        return sorted(name for name in self._module_names if "." in name)

    def list_lazy_submodules(self) -> list[str]:
        """Return the submodules that lazy import statements have named and that are not loaded."""
        names = {statement.module for statement in self._pending_statements}
        return sorted(name for name in names if "." in name)

    def get_source(self, value: object) -> ImportSource | None:
        """Return the library attribute that `value` was imported from, unless it is a module.

        A library's own object, such as `rcParams`, is restored by importing it, not as a copy.
        """
        source = self._sources_by_id.get(id(value))
        if source is None or issubclass(type(value), ModuleType):
            return None
        module, attribute = source
        is_current = unwrap_hooked(vars(sys.modules[module]).get(attribute)) is value
        return ImportSource(module, attribute) if is_current else None

    def _record_loaded_module(self, statement: ImportStatement) -> None:
        module = statement.module
        self._module_names.add(module)
        if not is_library_module(module):
            return
        namespace = vars(sys.modules[module])
        for name in list(namespace) if ALL_NAMES in statement.names else statement.names:
            value = unwrap_hooked(namespace.get(name))
            if not has_exact_type(value, ATOMIC_TYPES):
                self._sources_by_id[id(value)] = module, name


class ChangeDetector:
    """Observes the code that runs in `scopes`, and finds the variables that it changed.

    Each save calls `record_access`, `end_observation`, `update_secrets` and `detect_changes`, in
    that order.

    Attributes:
        secrets: All secrets seen so far.
        imports: What the notebook has imported.
    """

    def __init__(self, scopes: Scopes, budget: TimeBudget) -> None:
        self.secrets = SecretRegistry(scopes.notebook)
        self.imports = ImportRegistry()
        self._scopes = scopes
        self._budget = budget
        self._subscription = dispatcher.ProcessSubscription()
        self.background_monitor = BackgroundMutationMonitor()
        self._executed_code = self._create_executed_code()
        self._has_accessed_figures = False
        self._awaited_references: dict[str, set[NameReference]] = {}  # by lazily imported module
        # The result of `end_observation`.
        self._reached_names: set[str] = set()
        self._rebound_names: set[str] = set()
        self._assigned_names: set[str] = set()
        # The state of the variables at the last save.
        self._bindings = {NOTEBOOK_SCOPE: BindingSnapshot({})}  # by scope
        self._summaries: dict[str, VariableSummary] = {}
        self._alias_groups: dict[str, list[str]] = {}  # by member
        # The variables outside its alias group that may change when a variable is used.
        self._linked_names: dict[str, set[str]] = {}
        self._referenced_definitions: set[str] = set()  # that any summary has named
        # The variables of local modules need no saving while they have their first fingerprint.
        self._initial_fingerprints: dict[str, str | None] = {}
        self._reloaded_names: set[str] = set()  # whose initial fingerprint must be taken again

    @property
    def background_variables(self) -> set[str]:
        """The variables that a running thread or task may hold."""
        return self.background_monitor.shared_variables

    @property
    def has_unsaved_code(self) -> bool:
        """Whether any code has run since the last `end_observation`."""
        return not self._executed_code.is_empty

    def start_tracking(self, earlier_sources: Iterable[str]) -> None:
        """Observe all code from now on, and record the imports in the cells `earlier_sources`."""
        for source in earlier_sources:
            if "import" in source:
                with suppress(SyntaxError, ValueError):
                    code = compile(source, "<history>", "exec", PyCF_ALLOW_TOP_LEVEL_AWAIT)
                    self._executed_code.record_imports(code)
        # A widget's callbacks run between cells.
        hooks = [Hook("comm.base_comm", "BaseComm.handle_msg", self._record_widget_message)]
        hooks += [
            Hook("matplotlib._pylab_helpers", name, self._record_figure_access)
            for name in _FIGURE_ACCESSORS
        ]
        self._awaited_references.clear()
        self._subscription = dispatcher.subscribe(hooks, {"exec": self._record_exec})

    def stop_tracking(self) -> None:
        """Remove the hooks of `start_tracking`."""
        self._subscription.close()

    def get_value(self, variable_name: str) -> Any:
        """Return the value of `variable_name`, without the proxy of a hook."""
        return unwrap_hooked(self._scopes.get_value(variable_name))

    def get_import_source(self, variable_name: str) -> ImportSource | None:
        """Return the library attribute that the value of `variable_name` was imported from."""
        return self.imports.get_source(self.get_value(variable_name))

    def record_access(self, callbacks: list[Any], variable_names: Iterable[str]) -> None:
        """Record accesses that no executed statement names.

        Args:
            callbacks: Functions that have run, and that need not be the value of any variable.
            variable_names: The inputs of a checkpointed cell, which a hit may have modified.
        """
        reachable = self._executed_code.reachable
        if callbacks:
            graph = self._build_graph("", callbacks)
            reachable.follow(VariableSummary.from_graph(graph).list_references())
            reachable.variable_names.update(self._find_variables_in_graph(graph))
        scoped_names = map(split_variable_name, variable_names)
        reachable.follow(NameReference(scope, (name,)) for scope, name in scoped_names)

    def end_observation(self) -> None:
        """Determine what the code since the last save reached and rebound, and start again."""
        executed_code = self._executed_code
        self._executed_code = self._create_executed_code()
        executed_code.resolve_references()
        self.imports.record_statements(executed_code.import_statements)
        self._assigned_names = executed_code.assigned_names
        self._reached_names = executed_code.reachable.variable_names
        if self._has_accessed_figures:
            self._has_accessed_figures = False
            self._reached_names.update(
                name for name, summary in self._summaries.items() if summary.has_open_figure
            )
        self._rebound_names = self._update_bindings()

    def update_secrets(self) -> bool:
        """Add the secrets in the reached variables to `secrets`. Return whether any is new."""
        previous = self.secrets
        secrets = SecretRegistry(self._scopes.notebook)
        names = self._reached_names | self._rebound_names
        secrets.infer_from_variables({name: self.get_value(name) for name in names})
        secrets.infer_from_assignments()
        # A secret whose variable was deleted may still be part of other values.
        secrets.sources = previous.sources | secrets.sources
        secrets.inferred_secrets |= previous.inferred_secrets
        self.secrets = secrets
        has_new_source = len(secrets.sources) > len(previous.sources)
        return has_new_source or secrets.inferred_secrets > previous.inferred_secrets

    def detect_changes(
        self, extra_names: set[str], unchanged_names: Set[str] = frozenset()
    ) -> VariableChanges:
        """Traverse the variables that may have changed, and the variables `extra_names`.

        Args:
            unchanged_names: Variables that are known to have their value of the last save.
        """
        rebound = self._rebound_names
        for linked_names in self._linked_names.values():
            if linked_names & rebound:  # The linked value may now have another name.
                linked_names |= rebound
        reached = self._expand_links(self._reached_names | rebound, include_handles=False)
        activity = self.background_monitor.poll(
            {name: self._summaries.get(name, _UNBOUND_SUMMARY) for name in reached}
        )
        suspected = activity.shared_variables | self._expand_links(reached, include_handles=True)
        required = reached | extra_names
        if unchanged_names := unchanged_names & self._summaries.keys():
            changed = (self._reached_names - unchanged_names) | rebound
            required = self._expand_links(changed, include_handles=False) | extra_names
            suspected -= unchanged_names
        if activity.has_run:
            required |= activity.shared_variables
        if redefined := rebound & self._referenced_definitions:
            required.update(
                name
                for name, summary in self._summaries.items()
                if summary.definition_names & redefined
            )
        required |= self._select_fast_variables(suspected - required)
        changes = VariableChanges(rebound | self._assigned_names)
        graphs = self._traverse_variables(required, changes)
        self._update_summaries(graphs, changes)
        self._update_links(graphs, reached)
        changes.groups = self._update_alias_groups(graphs)
        return changes

    # Observation of running code

    def _create_executed_code(self) -> ExecutedCode:
        reachable = ReachableVariables(self._scopes, self._list_references, self._await_import)
        return ExecutedCode(reachable)

    def _record_exec(self, arguments: tuple[Any, ...], frame: FrameType) -> None:
        self._executed_code.record_exec(arguments, frame)

    def _record_widget_message(self, _call: object) -> None:
        self._executed_code.record_unknown_code()

    def _record_figure_access(self, _call: object) -> None:
        self._has_accessed_figures = True

    def _await_import(self, module: str, reference: NameReference) -> None:
        """Follow `reference` when a lazy import loads `module`, before its variables change."""
        if module in sys.modules:
            return
        if module not in self._awaited_references:
            follow_references = partial(self._follow_awaited_references, module)
            self._subscription.call_after_import(module, follow_references)
        self._awaited_references.setdefault(module, set()).add(reference)

    def _follow_awaited_references(self, module: str) -> None:
        references = self._awaited_references.pop(module, ())
        if is_main_thread():
            for reference in references:
                self._executed_code.reachable.follow_again(reference)

    def _list_references(self, variable_name: str) -> list[NameReference]:
        """Return the names that the value of `variable_name` can reach.

        A local module's variable is summarized when code first reaches it.
        """
        scope, name = split_variable_name(variable_name)
        if scope not in self._bindings:
            self._bindings[scope] = BindingSnapshot(self._scopes.get_namespace(scope))
        summary = self._summaries.get(variable_name)
        if summary is None and scope != NOTEBOOK_SCOPE and self._is_variable(variable_name):
            graph = self._build_graph_within_budget(variable_name, is_new_value=False)
            summary = VariableSummary.from_graph(graph) if graph else _UNTRAVERSED_SUMMARY
            self._summaries[variable_name] = summary
            self._referenced_definitions |= summary.definition_names
            if name in self._bindings[scope].find_names([self._scopes.get_value(variable_name)]):
                self._initial_fingerprints[variable_name] = summary.fingerprint
        return summary.list_references() if summary else []

    # Selection of the variables to traverse

    def _update_bindings(self) -> set[str]:
        """Take a new snapshot of each scope, and return the variables that were rebound."""
        rebound: set[str] = set()
        for scope, earlier_bindings in self._bindings.items():
            self._bindings[scope] = BindingSnapshot(self._scopes.get_namespace(scope))
            names = self._bindings[scope].find_rebound_names(earlier_bindings)
            if scope != NOTEBOOK_SCOPE and "__spec__" in names:  # The module was reloaded.
                reloaded = {
                    name for name in self._summaries if split_variable_name(name)[0] == scope
                }
                self._reloaded_names |= reloaded
                rebound |= reloaded
            else:
                rebound.update(make_variable_name(scope, name) for name in names)
        return {name for name in rebound if name in self._summaries or self._is_variable(name)}

    def _expand_links(self, variable_names: set[str], *, include_handles: bool) -> set[str]:
        """Return `variable_names` with, transitively, their aliases and linked variables.

        Args:
            include_handles: Also follow the links of readable values that contain a handle.
        """
        expanded = set(variable_names)
        worklist = list(variable_names)
        for name in worklist:
            related = set(self._alias_groups.get(name, ()))
            summary = self._summaries.get(name, _UNTRAVERSED_SUMMARY)
            if include_handles or not (summary.has_handle and summary.fingerprint):
                related.update(self._linked_names.get(name, ()))
            worklist += related - expanded
            expanded |= related
        return expanded

    def _select_fast_variables(self, variable_names: set[str]) -> set[str]:
        """Return the fastest of `variable_names`, up to `_MAX_SPECULATIVE_SECONDS` in total."""
        durations = {
            name: self._budget.estimate_seconds(
                self._alias_groups.get(name, ()), SavePhase.TRAVERSE
            )
            for name in variable_names
        }
        selected = set()
        remaining_seconds = _MAX_SPECULATIVE_SECONDS
        for name in sorted(variable_names, key=durations.__getitem__):
            remaining_seconds -= durations[name]
            if remaining_seconds < 0:
                break
            selected.add(name)
        return selected

    def _is_variable(self, variable_name: str) -> bool:
        """Return whether `variable_name` is bound, and is neither Python's nor the shell's."""
        scope, name = split_variable_name(variable_name)
        is_hidden = is_reserved_global(name) or (
            scope == NOTEBOOK_SCOPE and self._scopes.is_hidden(name)
        )
        return name in self._scopes.get_namespace(scope) and name.isidentifier() and not is_hidden

    # Traversal

    def _traverse_variables(
        self, variable_names: set[str], changes: VariableChanges
    ) -> dict[str, VariableGraph]:
        """Return the graphs of `variable_names`, their former aliases and what they refer to.

        A name that gets no graph is added to `changes.unbound` or `changes.timed_out`.
        """
        graphs: dict[str, VariableGraph] = {}
        queued = set(variable_names)
        worklist = sorted(variable_names)
        for name in worklist:
            related = set(self._alias_groups.pop(name, ()))
            is_rebound = name in changes.rebound
            if not self._is_variable(name):
                changes.unbound.add(name)
                self._summaries.pop(name, None)
                self._linked_names.pop(name, None)
                self._budget.discard_durations(name)
            elif graph := self._build_graph_within_budget(name, is_new_value=is_rebound):
                graphs[name] = graph
                related.update(graph.definition_names, self._find_variables_in_graph(graph))
            else:
                changes.timed_out.add(name)
                self._summaries.setdefault(name, _UNTRAVERSED_SUMMARY)
                self._alias_groups[name] = sorted(related)
            worklist += related - queued
            queued |= related
        return graphs

    def _build_graph(self, variable_name: str, root: object) -> VariableGraph:
        return VariableGraph(variable_name, root, self._scopes.notebook, self.secrets)

    def _build_graph_within_budget(
        self, variable_name: str, *, is_new_value: bool
    ) -> VariableGraph | None:
        """Return the graph of `variable_name`, or None after a timeout or an interrupt."""
        try:
            with self._budget.limit_phase(
                SavePhase.TRAVERSE, [variable_name], is_new_value=is_new_value
            ):
                value = self.get_value(variable_name)
                source = self.imports.get_source(value)
                return self._build_graph(variable_name, tuple(source) if source else value)
        except BaseException:
            return None

    def _find_variables_in_graph(self, graph: VariableGraph) -> list[str]:
        """Return the variables whose value is a node of `graph`, as after `x = plt.gcf()`."""
        names = self._bindings[NOTEBOOK_SCOPE].find_names(graph.nodes)
        return [name for name in names if name in self._summaries]

    # The state after a traversal

    def _update_summaries(
        self, graphs: Mapping[str, VariableGraph], changes: VariableChanges
    ) -> None:
        """Replace the summaries of `graphs`, and record in `changes` how they differ."""
        for name, graph in graphs.items():
            previous_fingerprint = self._summaries.get(name, _UNBOUND_SUMMARY).fingerprint
            summary = self._summaries[name] = VariableSummary.from_graph(graph)
            self._referenced_definitions |= summary.definition_names
            if name in self._reloaded_names:
                self._reloaded_names.remove(name)
                self._initial_fingerprints[name] = summary.fingerprint
                changes.unbound.add(name)
            if summary.fingerprint is None or summary.fingerprint != previous_fingerprint:
                changes.modified.add(name)

    def _update_links(self, graphs: Mapping[str, VariableGraph], reached: set[str]) -> None:
        """Link each variable of `graphs` to the variables that using it may change."""
        for name in graphs:
            summary = self._summaries[name]
            linked_names = self._linked_names.pop(name, set())
            # The contents of a generator or a handle cannot be traversed. They may include any
            # variable that was ever reached together with it.
            if summary.has_handle or summary.fingerprint is None:
                self._linked_names[name] = linked_names.union(reached if name in reached else ())
        for first_name, second_name in iter_buffer_aliases(graphs):
            self._linked_names.setdefault(first_name, set()).add(second_name)
            self._linked_names.setdefault(second_name, set()).add(first_name)

    def _update_alias_groups(self, graphs: Mapping[str, VariableGraph]) -> list[AliasGroup]:
        """Regroup the variables of `graphs`, and return the groups that need to be stored."""
        groups = []
        for names in find_alias_groups(graphs, self._scopes.notebook):
            self._alias_groups |= dict.fromkeys(names, names)
            if stored_names := self._select_stored_variables(names):
                groups.append(self._create_group({name: graphs[name] for name in stored_names}))
        return groups

    def _select_stored_variables(self, group_names: list[str]) -> list[str]:
        """Return the members of an alias group that importing their module would not restore."""
        names = [
            name
            for name in group_names
            if name.isidentifier() or not is_definition(self.get_value(name))
        ]
        if all(map(self._has_initial_fingerprint, names)):
            return []
        for name in names:
            self._initial_fingerprints.pop(name, None)
        return names

    def _has_initial_fingerprint(self, variable_name: str) -> bool:
        return (
            variable_name in self._initial_fingerprints
            and self._initial_fingerprints[variable_name]
            == self._summaries[variable_name].fingerprint
        )

    def _create_group(self, graphs: dict[str, VariableGraph]) -> AliasGroup:
        names = list(graphs)
        fingerprints = [self._summaries[name].fingerprint for name in names]
        if not all(fingerprints):
            return AliasGroup(names, digest="")
        aliasing_digest = self._compute_aliasing_digest(graphs) if len(graphs) > 1 else ""
        digest = compute_json_digest([names, fingerprints, aliasing_digest])
        return AliasGroup(names, digest[:_GROUP_DIGEST_LENGTH], self._compute_batch_key(graphs))

    def _compute_aliasing_digest(self, graphs: dict[str, VariableGraph]) -> str:
        if len(graphs) <= _MAX_PAIRWISE_GROUP_SIZE:
            return compute_aliasing_digest(dict(graphs))
        # One more traversal is faster than comparing each pair of so many graphs.
        combined_graph = self._build_graph("", [graph.root for graph in graphs.values()])
        return combined_graph.fingerprint + compute_aliasing_digest({"": combined_graph})

    def _compute_batch_key(self, graphs: dict[str, VariableGraph]) -> Hashable | None:
        """Return what loading the group `graphs` depends on, or None if it needs its own shard."""
        has_class = any(
            issubclass(type(graph.root), type) and graph.nodes for graph in graphs.values()
        )
        is_slow = self._budget.estimate_seconds(graphs, SavePhase.TRAVERSE) > _MAX_BATCHED_SECONDS
        if has_class or is_slow or not all(map(str.isidentifier, graphs)):
            return None
        text = "\0".join(string for graph in graphs.values() for string in graph.list_strings())
        if self.secrets.hide_secrets(text) != text:
            return None
        requirements: set[Hashable] = set()
        for name, graph in graphs.items():
            requirements.update(
                graph.object_types - _BUILTIN_CONTAINER_TYPES,
                graph.package_modules,
                graph.definition_names,
            )
            if module := self._get_required_module(name):
                requirements.add(module)
        return frozenset(requirements)

    def _get_required_module(self, variable_name: str) -> str | None:
        """Return the module that `variable_name` is bound to, or was imported from."""
        value = self.get_value(variable_name)
        if issubclass(type(value), ModuleType):
            return str(value.__name__)
        source = self.imports.get_source(value)
        return source.module if source else None


def _list_references(analysis: CodeAnalysis) -> list[NameReference]:
    """Return the names that top-level code reads, may assign, or imports from a local module."""
    paths = [*analysis.reads, *((name,) for name in analysis.possible_assignments)]
    references = [NameReference(NOTEBOOK_SCOPE, path) for path in paths]
    for statement in analysis.imports:
        references += list_imported_references(statement, "", ())
    return references


def _list_magic_arguments(analysis: CodeAnalysis) -> list[NameReference]:
    """Return the words of the code's strings, since a magic receives variable names as text."""
    words = (word for text in analysis.strings for word in re.findall(r"\w+", text))
    return [NameReference(NOTEBOOK_SCOPE, (word,)) for word in words if word[0] != "_"]
