"""Tracks the variables that a run reads before it assigns them, and those that it assigns."""

import ast
import sys
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import filterfalse
from types import CodeType, FrameType
from typing import Any, override

from nbcheckpoint.errors import Reason, ReasonCode
from nbcheckpoint.serialization import lazy_imports
from nbcheckpoint.serialization.bytecode import (
    ALL_NAMES,
    AttributePath,
    CodeAnalysis,
    ImportReference,
    ImportStatement,
    NameReference,
    analyze_code,
    describe_unknown_syntax,
)
from nbcheckpoint.serialization.lazy_imports import is_proxy
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.saved_state import ImportSource
from nbcheckpoint.serialization.scopes import (
    BUILTINS_SCOPE,
    CALL_SCOPE,
    NOTEBOOK_SCOPE,
    UNBOUND,
    format_variable_name,
    is_dunder,
    is_library_module,
    is_local_module,
    is_managed_builtin,
    is_reserved_global,
    is_user_module,
    make_variable_name,
    split_variable_name,
)
from nbcheckpoint.tracking.dispatcher import Subscription
from nbcheckpoint.tracking.files.digests import compute_names_digest
from nbcheckpoint.tracking.files.events import FileEvent, FileOperation
from nbcheckpoint.tracking.files.tracker import FileTracker
from nbcheckpoint.tracking.hooks import Arguments, AuditListener, Hook, HookedCall, unwrap_hooked
from nbcheckpoint.tracking.reachability import (
    ReachedVariable,
    Traversal,
    make_notebook_references,
    resolve_imported_module,
)
from nbcheckpoint.tracking.resolver import InputResolver
lazy from nbcheckpoint.serialization.shared_memory import has_view_of

# Code that refers to this name is instrumented, and reports its statements to the tracker itself.
SAFEPOINT_FLAGS_NAME = "__nbcheckpoint_due__"
# These packages call `exec` only on a module's body or on nbcheckpoint's own code.
_IGNORED_EXEC_PACKAGES = ("importlib", "nbcheckpoint")
# These packages call `import_module` only to locate a module or its data.
_IGNORED_IMPORTER_PACKAGES = ("importlib.resources", "nbcheckpoint")
# These modules call `exec` only on generated methods.
_CODE_GENERATOR_MODULES = ("dataclasses", "collections")
# A smaller old value is kept, so that an interrupted run can resume from any of its snapshots.
_MIN_RELEASED_BYTES = 32 << 20
# These modules are not local, but hold variables of the user's.
_SHARED_SCOPES = (NOTEBOOK_SCOPE, BUILTINS_SCOPE)

# The bodies of the functions and classes that a cell has defined, by name.
type DeferredCode = Mapping[str, list[CodeAnalysis]]


@dataclass
class StatementEffects:
    """What happens to variables at a boundary between the statements of a cell.

    Attributes:
        assigned: The names that the preceding statement has bound.
        imported: Its imports, each with the names that a `from` import binds.
        deferred: The bodies of its definitions, which run when they are called.
        upcoming: The analysis of the statement that follows.
        statement: That statement, if there is one.
    """

    assigned: set[str] = field(default_factory=set)
    imported: list[tuple[ImportStatement, dict[str, ImportSource]]] = field(default_factory=list)
    deferred: dict[str, CodeAnalysis] = field(default_factory=dict)
    upcoming: CodeAnalysis = field(default_factory=CodeAnalysis)
    statement: ast.stmt | None = None


class VariableTracker:
    """Records one run's use of variables. Dicts whose values are None are ordered sets.

    Attributes:
        read_graphs: The graph that each input variable had at the start of the run.
        enumerated_scopes: For each scope that the code can enumerate, the digest of its names.
        imported_modules: The modules that the cell's own statements imported.
        declared_lazy_modules: The modules that the cell's own lazy imports name.
        importable_modules: The modules that its functions or lazy imports may import.
        reloaded_modules: The local modules that it reloaded.
        strings: The string constants of the code that has run.
        code_objects: The code of the statements and strings that have run.
        followed_references: All references that the code can follow.
        direct_references: Those among them that were found other than in a variable's value.
        uncacheable_reason: Why the inputs are not completely known, if they are not.
    """

    def __init__(
        self, resolver: InputResolver, subscription: Subscription, files: FileTracker
    ) -> None:
        """Read variables with `resolver`, and report the files that values refer to to `files`."""
        self.read_graphs: dict[str, ObjectGraph] = {}
        self.enumerated_scopes: dict[str, str] = {}
        self.imported_modules: dict[str, None] = {}
        self.declared_lazy_modules: dict[str, None] = {}
        self.importable_modules: set[str] = set()
        self.reloaded_modules: dict[str, None] = {}
        self.strings: set[str] = set()
        self.code_objects: set[CodeType] = set()
        self.followed_references: set[NameReference] = set()
        self.direct_references: set[NameReference] = set()
        self.uncacheable_reason: Reason | None = None
        self._resolver = resolver
        self._scopes = resolver.scopes
        self._subscription = subscription
        self._files = files
        self._initial_namespaces = {NOTEBOOK_SCOPE: dict(self._scopes.notebook)}
        self._written: dict[str, None] = {}
        self._possibly_written: set[str] = set()
        self._deferred_code: dict[str, list[CodeAnalysis]] = {}
        self._import_sources: dict[str, ImportSource] = {}
        self._is_running = False
        self._proxies: dict[str, Any] = {}  # the lazy import that each variable held when reached
        self._awaited_imports: set[tuple[str, NameReference]] = set()
        self._attempted_imports: set[str] = set()
        self._instrumented_filenames: set[str] = set()
        self._unfinished_modules: set[str] = set()
        self._replaced_inputs: set[str] = set()

    @property
    def is_read_only(self) -> bool:
        """Whether the code can neither assign a variable nor import a module."""
        return not (self._possibly_written or self.enumerated_scopes or self.importable_modules)

    def may_assign(self, variable_name: str) -> bool:
        """Return whether the code that has been reached so far can assign `variable_name`."""
        return variable_name in self._written or variable_name in self._possibly_written

    def create_audit_listeners(self) -> dict[str, AuditListener]:
        """Return the listeners for `exec`, for imports and for unpickling."""
        return {
            "exec": self._handle_exec,
            "import": lambda arguments, _: self._attempted_imports.add(arguments[0]),
            "pickle.find_class": self._handle_find_class,
        }

    def create_hooks(self) -> list[Hook]:
        """Return the hooks for dynamic imports, reloads and string annotations."""
        return [
            Hook("annotationlib", "ForwardRef.evaluate", self._handle_forward_reference),
            # `import_module` calls this, also under a name that a library has imported.
            Hook("importlib._bootstrap", "_gcd_import", self._handle_import_module, is_after=True),
            Hook("importlib", "reload", self._handle_reload, is_after=True),
        ]

    def prepare_inputs(self, plan: Iterable[tuple[StatementEffects, set[str]]]) -> None:
        """Build the graph of everything that `plan` may read, before the run can mutate it."""
        self._enter_scope(BUILTINS_SCOPE)
        deferred_code: dict[str, list[CodeAnalysis]] = {}
        for effects, definitely_written in plan:
            for name, body in effects.deferred.items():
                deferred_code.setdefault(name, []).append(body)
            search = _InputSearch(self, {*definitely_written, *self._written}, deferred_code)
            search.follow_code(effects.upcoming)

    def record_statement(self, effects: StatementEffects) -> None:
        """Record that the run has reached the boundary with these `effects`."""
        self._is_running = True
        self._record_finished_modules()
        for statement, _ in effects.imported:
            self._record_notebook_import(statement)
        for name in effects.assigned:
            self._record_write(name)
        for name, body in effects.deferred.items():
            self._deferred_code.setdefault(name, []).append(body)
        for statement, bindings in effects.imported:
            self._record_import(statement, bindings, effects.assigned)
        if effects.imported or effects.deferred:  # Earlier references may reach new variables.
            self._record_reads(self.followed_references)
        _InputRecorder(self).follow_code(effects.upcoming)

    def release_replaced_inputs(self, is_ignored: Callable[[str], bool]) -> None:
        """Free the old value of each large input that the run has deleted or rebound.

        Args:
            is_ignored: Returns True for a variable whose graph a hit compares by its structure.
        """
        for name in sorted(self.read_graphs.keys() - self._replaced_inputs):
            if not self._is_rebound(NOTEBOOK_SCOPE, name):
                continue
            self._replaced_inputs.add(name)
            graph = self.read_graphs[name]
            if is_ignored(name) or graph.estimate_size() < _MIN_RELEASED_BYTES:
                continue
            if not self._has_shared_memory(graph):
                self._written[name] = None
                self._initial_namespaces[NOTEBOOK_SCOPE].pop(name, None)
                graph.release_unused_nodes()

    def record_call(self) -> None:
        """Record that a step is about to be called with the arguments in the call scope."""
        self._record_reads(NameReference(CALL_SCOPE, (name,)) for name in self._scopes.arguments)
        self._is_running = True

    def record_name_lookup(self, name: str) -> None:
        """Record that a library is about to look `name` up in the notebook."""
        if name in self._initial_namespaces[NOTEBOOK_SCOPE]:
            self._record_reads([NameReference(NOTEBOOK_SCOPE, (name,))])

    def record_module_after_import(self, module: str) -> None:
        """Record that the run reads all variables of `module`, whose import is in progress."""
        self._unfinished_modules.add(module)

    def record_paths(self, paths: Iterable[AttributePath]) -> None:
        """Record that a library may use the notebook's variables and attributes at `paths`."""
        self._record_reads(make_notebook_references(paths))

    def merge_reference(self, reference: NameReference) -> None:
        """Record that a step followed `reference`, unless that names one of its arguments."""
        scope, path = reference
        if scope == CALL_SCOPE or reference in self.direct_references:
            return
        # What the step read from a local module is reported separately.
        if not is_local_module(self._scopes.get_namespace(scope).get(path[0])):
            self._record_reads([reference])

    def restore_from_snapshot(
        self,
        read_variables: Iterable[str],
        statements: Iterable[StatementEffects],
        written_variables: Iterable[str],
    ) -> None:
        """Record what the run had done before a snapshot. See `DependencyTracker`."""
        self._initial_namespaces[NOTEBOOK_SCOPE] = dict(self._scopes.notebook)
        for variable_name in read_variables:
            self._enter_scope(split_variable_name(variable_name)[0])
            self.read_graphs[variable_name] = self._resolver.get_graph(variable_name)
        for effects in statements:
            self.record_statement(effects)
        self._initial_namespaces[NOTEBOOK_SCOPE] = dict(self._scopes.notebook)
        for variable_name in written_variables:
            self._record_write(variable_name)

    def record_restored_imports(self, modules: list[str]) -> None:
        """Follow references into `modules`, whose lazy imports a snapshot has just bound again."""
        if modules:
            self.declared_lazy_modules |= dict.fromkeys(modules)
            self._record_reads(self.followed_references)

    def collect_input_graphs(self) -> dict[str, ObjectGraph]:
        """Return the initial graph of each variable that was read, or conditionally assigned.

        If a conditional assignment left the same object in a variable, it may not have run.
        """
        # An import while tracking was suspended, or outside a step's call, has run no callback.
        self._record_finished_modules()
        awaited = self._awaited_imports.copy()
        self._record_reads(reference for module, reference in awaited if module in sys.modules)
        search = _InputSearch(self, self._written, self._deferred_code)
        search.follow(
            NameReference(scope, (name,))
            for scope, name in sorted(map(split_variable_name, self._possibly_written))
            if name in self._initial_namespaces.get(scope, ())
        )
        return self.read_graphs | search.graphs

    def get_assigned_variables(self) -> dict[str, Any]:
        """Return the current value of each variable that the run assigned or deleted."""
        variable_names = dict(self._written)
        for scope, initial in self._initial_namespaces.items():
            namespace = self._scopes.get_namespace(scope)
            deleted = [name for name in initial if name not in namespace]
            is_excluded = is_managed_builtin if scope == BUILTINS_SCOPE else is_dunder
            changed = [
                name
                for name, value in namespace.copy().items()
                if initial.get(name, UNBOUND) is not value
            ]
            user_names = self._scopes.select_user_names(scope, changed)
            for name in (*user_names, *filterfalse(is_excluded, deleted)):
                if self._is_assigned(scope, name):
                    variable_names[make_variable_name(scope, name)] = None
        for variable_name in self._possibly_written:
            scope, name = split_variable_name(variable_name)
            if is_dunder(name) and not is_reserved_global(name) and self._is_assigned(scope, name):
                variable_names[variable_name] = None
        indexes = {name: index for index, name in enumerate(self._scopes.notebook)}
        return {
            name: unwrap_hooked(self._scopes.get_value(name))
            for name in sorted(variable_names, key=lambda name: indexes.get(name, len(indexes)))
        }

    def get_variables_assigned_by_call(self) -> dict[str, Any]:
        """Return the rebound variables that the called function's code is able to assign.

        Any other rebound variable was assigned by another thread or task.
        """
        enumerated = (
            make_variable_name(scope, name)
            for scope in self.enumerated_scopes
            for name in (*self._initial_namespaces[scope], *self._scopes.list_names(scope))
            if not is_dunder(name)
        )
        return {
            variable_name: unwrap_hooked(self._scopes.get_value(variable_name))
            for variable_name in sorted({*self._possibly_written, *enumerated})
            if self._is_assigned(*split_variable_name(variable_name))
        }

    def get_imported_variables(self) -> dict[str, ImportSource]:
        """Return the variables that still hold what a `from` import bound them to."""
        sources = {}
        for name, source in self._import_sources.items():
            value = self._scopes.get_value(name)
            if source.module in sys.modules and not is_proxy(value):
                attribute = vars(sys.modules[source.module]).get(source.attribute or "", object())
                if unwrap_hooked(value) is unwrap_hooked(attribute):
                    sources[name] = source
        return sources

    def list_rebound_inputs(self) -> list[str]:
        """Return the input variables that are now bound to another object."""
        return [
            name
            for name, graph in self.read_graphs.items()
            if self._resolver.get_value(name)
            is not unwrap_hooked(lazy_imports.get_loaded_target(graph.root))
        ]

    def list_unresolved_lazy_imports(self) -> list[str]:
        """Return the lazy imports that the code names but that are still not loaded."""
        return [
            name
            for name, graph in self.read_graphs.items()
            if is_proxy(graph.root) and self._scopes.get_value(name) is self._proxies.get(name)
        ]

    def list_resolved_lazy_imports(self) -> list[str]:
        """Return the variables that were lazy imports at the start and that the run resolved."""
        return [
            name
            for name in self._proxies
            if name in self.read_graphs and not is_proxy(self._scopes.get_value(name))
            if not self._is_rebound(*split_variable_name(name))
        ]

    def list_failed_imports(self) -> list[str]:
        """Return the modules whose lazy import the run tried to resolve, without success."""
        awaited = {module for module, _ in self._awaited_imports}
        return sorted(awaited.intersection(self._attempted_imports).difference(sys.modules))

    def release(self) -> None:
        """Drop all references to the values that variables had during the run."""
        self.read_graphs.clear()
        self._initial_namespaces.clear()
        self._proxies.clear()

    def _handle_exec(self, arguments: Arguments, frame: FrameType) -> None:
        """Record the reads of code from a string: `eval`, `%time`, the `{x}` in a `!command`."""
        code = arguments[0]
        module = str(frame.f_globals.get("__name__"))
        if type(code) is not CodeType or module.startswith(_IGNORED_EXEC_PACKAGES):
            return
        if SAFEPOINT_FLAGS_NAME in code.co_names:
            if frame.f_code.co_name == "run_code":  # IPython's method that runs a cell
                self._instrumented_filenames.add(code.co_filename)
            return
        if code.co_filename in self._instrumented_filenames or module in _CODE_GENERATOR_MODULES:
            return
        is_library = is_library_module(module) and not module.startswith("IPython.")
        if is_library and _is_in_library_import(frame):
            return
        analysis = analyze_code(code, is_top_level=True)
        if is_library:
            for statement in analysis.imports:
                self._record_notebook_import(statement)  # as in the `setup` of `timeit`
            for path in analysis.reads:
                self.record_name_lookup(path[0])
        else:
            _InputRecorder(self).follow_code(analysis)
            # The namespace that it runs in is not known.
            self._possibly_written |= analysis.possible_assignments

    def _handle_forward_reference(self, call: HookedCall) -> None:
        """Record the names in a string annotation, in each user module that may resolve them.

        `ForwardRef.evaluate` looks up a single name without `eval`, so it raises no audit event.
        """
        reference = call.arguments[0]
        owner = call.keywords.get("owner") or reference.__owner__
        # For a class, `get_type_hints` passes the module's namespace as `locals`.
        namespaces = *map(call.keywords.get, ("globals", "locals")), reference.__globals__
        scopes = [namespace.get("__name__") for namespace in namespaces if type(namespace) is dict]
        scopes += reference.__forward_module__, getattr(owner, "__module__", None)
        for scope in dict.fromkeys(scope for scope in scopes if type(scope) is str):
            if is_user_module(scope):
                with suppress(SyntaxError):  # `evaluate` reports it.
                    paths = analyze_code(reference.__forward_code__, is_top_level=True).reads
                    self._record_reads(NameReference(scope, path) for path in paths)

    def _handle_find_class(self, arguments: Arguments, _: FrameType) -> None:
        """Record a class or function that a pickle names, which may be the user's own."""
        module, qualified_name = arguments
        references = [NameReference(module, (qualified_name.partition(".")[0],))]
        if module == NOTEBOOK_SCOPE:
            self._record_reads(references)
        elif module in sys.modules:
            self._record_local_reads(references)
        else:
            self._record_reads_after_import(module, references)

    def _handle_import_module(self, call: HookedCall) -> None:
        """Record the variables of a user's module that `import_module` returns to any code."""
        module, importer = call.result, call.caller.f_back
        is_notebook = module is sys.modules.get(NOTEBOOK_SCOPE)
        if not (is_notebook or is_local_module(module)):
            return
        if importer is None or call.caller.f_globals.get("__name__") != "importlib":
            return  # The import system is loading a parent package.
        if str(importer.f_globals.get("__name__")).startswith(_IGNORED_IMPORTER_PACKAGES):
            return
        if not is_notebook:
            self._record_reads([NameReference(module.__name__, (ALL_NAMES,))])
            return
        # A library resolves a text such as `__main__:Model`, which is one of its local variables.
        for value in list(importer.f_locals.values()):
            if type(value) is str:
                for name in value.replace(":", ".").split("."):
                    self.record_name_lookup(name)

    def _handle_reload(self, call: HookedCall) -> None:
        """Make a reloaded local module an input as it is now, as if it had just been imported."""
        if not is_local_module(call.result):
            return
        scope = call.result.__name__
        self.reloaded_modules[scope] = None
        self.read_graphs = {
            name: graph
            for name, graph in self.read_graphs.items()
            if split_variable_name(name)[0] != scope
        }
        self._resolver.discard_modules({scope})
        self._initial_namespaces.pop(scope, None)
        self.enumerated_scopes.pop(scope, None)
        self._record_reads(self.followed_references)

    def _record_notebook_import(self, statement: ImportStatement) -> None:
        """Record the variables that `statement` reads, if it is a `from __main__ import`."""
        if statement.module == NOTEBOOK_SCOPE:
            self._record_reads(NameReference(NOTEBOOK_SCOPE, (name,)) for name in statement.names)

    def _record_finished_modules(self) -> None:
        while self._unfinished_modules:
            self._record_local_reads([NameReference(self._unfinished_modules.pop(), (ALL_NAMES,))])

    def _has_shared_memory(self, graph: ObjectGraph) -> bool:
        """Return whether an array in `graph` overlaps one in another variable that may be read."""
        others = (other for other in self._resolver.graphs.values() if other is not graph)
        views = [view for other in others for _, view in other.memory_views]
        return bool(views and graph.memory_views and has_view_of(views, graph.memory_views))

    def _record_write(self, variable_name: str) -> None:
        self._written[variable_name] = None
        if variable_name not in self.read_graphs:  # The old value is not needed, and may be large.
            self._resolver.graphs.pop(variable_name, None)
            self._initial_namespaces[NOTEBOOK_SCOPE].pop(variable_name, None)

    def _record_import(
        self, statement: ImportStatement, bindings: dict[str, ImportSource], assigned: set[str]
    ) -> None:
        """Record an import `statement` of the cell, which has bound the names `assigned`."""
        module_name, level, names = statement
        if level or module_name == NOTEBOOK_SCOPE:  # The latter only assigns variables.
            return
        # `__lazy_modules__` and `-X lazy_imports` make a statement lazy without the keyword.
        proxies = filter(is_proxy, map(self._scopes.get_value, assigned))
        if module_name in map(lazy_imports.get_declared_module, proxies):
            self.declared_lazy_modules[module_name] = None
            self._import_sources |= bindings
            names = tuple(
                source.attribute
                for name, source in bindings.items()
                if source.attribute and not is_proxy(self._scopes.get_value(name))
            )
            if not names:
                return
        if (module := sys.modules.get(module_name)) is None:
            return
        self.imported_modules[module_name] = None
        if names == (ALL_NAMES,):
            public_names = getattr(module, "__all__", None) or [
                name for name in vars(module) if not name.startswith("_")
            ]
            bindings = {name: ImportSource(module_name, name) for name in public_names}
            for name in bindings:
                self._record_write(name)
        self._import_sources |= bindings
        if is_local_module(module):
            self._record_reads(NameReference(module_name, (name,)) for name in names)

    def _record_reads(self, references: Iterable[NameReference]) -> None:
        _InputRecorder(self).follow(references)

    def _record_local_reads(self, references: list[NameReference]) -> None:
        self._record_reads(
            reference
            for reference in references
            if is_local_module(sys.modules.get(reference.scope))
        )

    def _record_reads_after_import(self, module: str, references: list[NameReference]) -> None:
        """Follow `references` once `module` is imported, if it turns out to be a local module."""
        self._subscription.call_after_import(module, partial(self._record_local_reads, references))

    def _record_input(self, variable_name: str) -> None:
        """Record that the run reads the value that `variable_name` had at the start."""
        if variable_name not in self.read_graphs or is_proxy(self.read_graphs[variable_name].root):
            graph = self.read_graphs[variable_name] = self._get_graph(variable_name)
            for path in graph.file_paths:
                self._files.record(FileEvent(path, FileOperation.READ_TREE))

    def _await_import(self, module: str, reference: NameReference) -> None:
        """Follow `reference` as soon as `module` has been imported, before any code can use it."""
        if module not in sys.modules and (module, reference) not in self._awaited_imports:
            self._awaited_imports.add((module, reference))
            self._subscription.call_after_import(module, partial(self._record_reads, [reference]))

    def _record_enumeration(self, scope: str) -> None:
        """Record that the code depends on the set of names in `scope`."""
        if scope not in self.enumerated_scopes:
            self.enumerated_scopes[scope] = self._resolver.get_names_digest(scope)
        for submodule in lazy_imports.list_pending_submodules(scope):
            self._await_import(submodule, NameReference(submodule, (ALL_NAMES,)))
            callback = partial(self._add_submodule_name, submodule)
            self._subscription.call_after_import(submodule, callback)

    def _add_submodule_name(self, submodule: str) -> None:
        """Count the lazily imported `submodule` among its package's names, as a lookup will."""
        package, name = split_variable_name(submodule)
        if package in self.enumerated_scopes:
            names = {*self._scopes.list_names(package), name}
            self.enumerated_scopes[package] = compute_names_digest(names)

    def _get_graph(self, variable_name: str) -> ObjectGraph:
        """Return the initial graph of `variable_name`.

        If it is built during the run, and shares an object that the run has already mutated, its
        initial state is unknown and the run becomes uncacheable.
        """
        self._resolver.discard_outdated_graph(variable_name)
        is_late = self._is_running and variable_name not in self._resolver.graphs
        earlier_graphs = list(self.read_graphs.values()) if is_late else []
        graph = self._resolver.get_graph(variable_name)
        for earlier in earlier_graphs:
            if graph.find_shared_nodes(earlier) and any(
                graph.get_node_index(mutation.node) is not None
                for mutation in earlier.find_mutations()
            ):
                self.uncacheable_reason = Reason(
                    ReasonCode.CHANGED_INPUT,
                    f"`{format_variable_name(variable_name)}` was found to be an input only after "
                    "it had been changed",
                )
        return graph

    def _enter_scope(self, scope: str) -> None:
        """Copy the namespace of `scope` when it is first reached, to detect later assignments."""
        if scope not in self._initial_namespaces:
            namespace = self._scopes.get_namespace(scope)
            self._initial_namespaces[scope] = dict(namespace)
            if scope not in (CALL_SCOPE, BUILTINS_SCOPE):
                self._subscription.patch_namespace(namespace)

    def _is_rebound(self, scope: str, name: str) -> bool:
        if scope not in self._initial_namespaces:
            return False
        value = self._scopes.get_namespace(scope).get(name, UNBOUND)
        initial = self._initial_namespaces[scope].get(name, UNBOUND)
        if value is initial:
            return False
        # Resolving a lazy import is not an assignment.
        return unwrap_hooked(value) is not unwrap_hooked(lazy_imports.get_loaded_target(initial))

    def _is_assigned(self, scope: str, name: str) -> bool:
        """Return whether `name` was rebound, other than by the import of a submodule."""
        if not self._is_rebound(scope, name):
            return False
        return scope == NOTEBOOK_SCOPE or make_variable_name(scope, name) not in sys.modules


class _InputSearch(Traversal):
    """Finds the variables whose initial values code can reach, without recording them as read.

    Attributes:
        graphs: The graph of each variable that was found.
    """

    def __init__(
        self, tracker: VariableTracker, written: Container[str], deferred_code: DeferredCode
    ) -> None:
        """Search as if the run had assigned `written` and had defined `deferred_code`."""
        super().__init__(tracker._scopes)
        self.graphs: dict[str, ObjectGraph] = {}
        self._tracker = tracker
        self._written = written
        self._deferred_code = deferred_code
        self._expanded_code_ids: set[int] = set()

    def follow_code(self, analysis: CodeAnalysis) -> None:
        """Follow the references of the notebook code that `analysis` describes."""
        self.follow(self._expand_code(analysis))

    @override
    def _visit_variable(self, variable: ReachedVariable) -> Iterable[NameReference]:
        scope, name, variable_name, value, is_module = variable
        tracker = self._tracker
        is_input = variable_name in tracker.read_graphs or not (
            variable_name in self._written or tracker._is_rebound(scope, name)
        )
        if is_input:
            self._visit_input(variable)
        references = []
        for body in self._deferred_code.get(variable_name, ()):
            if id(body) not in self._expanded_code_ids:
                self._expanded_code_ids.add(id(body))
                references += self._expand_code(body)
        if value is UNBOUND and "__getattr__" in self._scopes.get_namespace(scope):
            references.append(NameReference(scope, ("__getattr__",)))
        if is_input and not is_module and not is_proxy(value):
            references += self._expand_graph(tracker._get_graph(variable_name))
        return references

    def _visit_input(self, variable: ReachedVariable) -> None:
        """Handle a `variable` that still has its value from before the run."""
        self.graphs[variable.variable_name] = self._tracker._get_graph(variable.variable_name)

    def _visit_external_import(self, module: str, references: list[NameReference]) -> None:
        """Handle an import of `references` from a `module` that is a library, or is not loaded."""

    def _expand_code(self, analysis: CodeAnalysis) -> list[NameReference]:
        imports = (ImportReference("", statement) for statement in analysis.imports)
        return make_notebook_references(analysis.reads) + self._expand_imports(imports)

    def _expand_graph(self, graph: ObjectGraph) -> list[NameReference]:
        return [*graph.read_references, *self._expand_imports(graph.import_references)]

    def _expand_imports(self, imports: Iterable[ImportReference]) -> list[NameReference]:
        """Return the variables of local modules that `imports` inside functions make reachable."""
        references = []
        for package, statement in imports:
            is_dynamic = statement.module == ALL_NAMES
            module = ALL_NAMES if is_dynamic else resolve_imported_module(statement, package)
            if module is None:
                continue
            names = statement.names or (ALL_NAMES,)
            imported = [NameReference(module, (name,)) for name in names]
            if module in _SHARED_SCOPES or is_local_module(sys.modules.get(module)):
                references += imported
            else:
                self._visit_external_import(module, imported)
        return references


class _InputRecorder(_InputSearch):
    """A search for code that is about to run, which records all that it finds in the tracker."""

    def __init__(self, tracker: VariableTracker) -> None:
        super().__init__(tracker, tracker._written, tracker._deferred_code)

    @override
    def _expand_reference(self, reference: NameReference) -> list[NameReference]:
        self._tracker.followed_references.add(reference)
        self._tracker._enter_scope(reference.scope)
        references = super()._expand_reference(reference)
        if references:
            variable_name = make_variable_name(reference.scope, reference.path[0])
            graph = self._tracker.read_graphs.get(variable_name)
            new_references = set(references).difference(graph.read_references if graph else ())
            self._tracker.direct_references |= new_references
        return references

    @override
    def follow(self, references: Iterable[NameReference]) -> None:
        references = list(references)
        self._tracker.direct_references.update(references)
        super().follow(references)

    @override
    def _list_scope_names(self, scope: str) -> Iterable[str]:
        self._tracker._record_enumeration(scope)
        return super()._list_scope_names(scope)

    @override
    def _visit_lazy_import(self, variable_name: str, proxy: Any) -> None:
        self._tracker._proxies[variable_name] = proxy
        self._tracker.importable_modules.add(lazy_imports.get_target(proxy).module)

    @override
    def _await_import(self, module: str, reference: NameReference) -> None:
        self._tracker._await_import(module, reference)

    @override
    def _visit_input(self, variable: ReachedVariable) -> None:
        self._tracker._record_input(variable.variable_name)
        value = variable.value
        if variable.is_local_module and sys.modules.get(value.__name__) is not value:
            name = format_variable_name(variable.variable_name)
            self._mark_untracked(f"`{name}` is a module that is not in `sys.modules`")

    @override
    def _visit_external_import(self, module: str, references: list[NameReference]) -> None:
        if module == ALL_NAMES:  # The code calls `__import__`, which may import any module.
            self._mark_untracked("its `__import__` call cannot be tracked; use `import_module`")
            return
        self._tracker.importable_modules.add(module)
        if module not in sys.modules:
            self._tracker._record_reads_after_import(module, references)

    @override
    def _expand_code(self, analysis: CodeAnalysis) -> list[NameReference]:
        references = super()._expand_code(analysis)
        tracker = self._tracker
        tracker._possibly_written |= analysis.possible_assignments - analysis.definite_assignments
        tracker.strings |= analysis.strings
        if analysis.code:
            tracker.code_objects.add(analysis.code)
        if analysis.unknown_opcodes:
            self._mark_untracked(describe_unknown_syntax("it", analysis.unknown_opcodes))
        return references

    @override
    def _expand_graph(self, graph: ObjectGraph) -> list[NameReference]:
        references = super()._expand_graph(graph)
        for variable_name in graph.assigned_variables:
            self._tracker._enter_scope(split_variable_name(variable_name)[0])
            self._tracker._possibly_written.add(variable_name)
        return references

    def _mark_untracked(self, message: str) -> None:
        self._tracker.uncacheable_reason = Reason(ReasonCode.UNTRACKED_CODE, message)


def _is_in_library_import(frame: FrameType | None) -> bool:
    """Return whether `frame` is part of an import, with only libraries' frames in between."""
    while frame and is_library_module(module := frame.f_globals.get("__name__")):
        if module == "importlib._bootstrap":
            return True
        frame = frame.f_back
    return False
