"""Finds the variables that code can reach from the names that it reads.

A name leads to a variable, a local module leads to its own variables, and a value leads to the
globals that its functions read. `Traversal` follows those edges for all of its users.
"""

import builtins
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from importlib.util import resolve_name
from typing import Any, NamedTuple, override

from nbcheckpoint.serialization import lazy_imports
from nbcheckpoint.serialization.bytecode import (
    ALL_NAMES,
    AttributePath,
    ImportStatement,
    NameReference,
)
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.scopes import (
    BUILTINS_SCOPE,
    NOTEBOOK_SCOPE,
    UNBOUND,
    Scopes,
    is_custom_builtin,
    is_local_module,
    is_managed_builtin,
    is_user_module,
    make_variable_name,
)
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.tracking.hooks import unwrap_hooked


class ReachedVariable(NamedTuple):
    """A variable that a traversal has reached.

    Attributes:
        name: Its name within `scope`.
        variable_name: Its name with the scope, as `make_variable_name` returns it.
        value: Its value or `UNBOUND`. For a lazy import that is loaded, the target.
        is_local_module: The value is a local module, which the traversal enters by itself.
    """

    scope: str
    name: str
    variable_name: str
    value: Any
    is_local_module: bool


class Traversal(ABC):
    """A breadth-first search over name references. A subclass decides what a value leads to."""

    def __init__(self, scopes: Scopes) -> None:
        self._scopes = scopes
        self._visited: set[NameReference] = set()

    def follow(self, references: Iterable[NameReference]) -> None:
        """Visit the variables that `references` lead to, skipping references followed before."""
        worklist = list(references)
        for reference in worklist:
            if reference not in self._visited:
                self._visited.add(reference)
                worklist += self._expand_reference(reference)

    @abstractmethod
    def _visit_variable(self, variable: ReachedVariable) -> Iterable[NameReference]:
        """Handle `variable`, and return the references that its value leads to."""

    def _list_scope_names(self, scope: str) -> Iterable[str]:
        """Return the names to visit when code can reach every variable of `scope`."""
        return self._scopes.list_names(scope)

    def _visit_lazy_import(self, variable_name: str, proxy: Any) -> None:  # noqa: B027
        """Handle a variable that holds the lazy import `proxy`, before `_visit_variable`."""

    def _await_import(self, module: str, reference: NameReference) -> None:  # noqa: B027
        """Handle a `reference` that can be followed further once `module` is imported."""

    def _expand_reference(self, reference: NameReference) -> list[NameReference]:
        """Visit what `reference` names, and return the references to follow next."""
        scope, path = reference
        name = path[0]
        if name == ALL_NAMES:
            return [NameReference(scope, (other,)) for other in self._list_scope_names(scope)]
        if scope == BUILTINS_SCOPE and is_managed_builtin(name):
            return []
        variable_name = make_variable_name(scope, name)
        value = self._scopes.get_value(variable_name)
        references = []
        if lazy_imports.is_proxy(value):
            self._visit_lazy_import(variable_name, value)
            references = self._expand_lazy_import(value, reference)
            value = lazy_imports.get_loaded_target(value)
        elif value is UNBOUND and scope != NOTEBOOK_SCOPE and _is_pending_submodule(variable_name):
            submodule_reference = NameReference(variable_name, path[1:] or (ALL_NAMES,))
            if variable_name in sys.modules:  # It has run, but is not yet bound in its package.
                return [submodule_reference]
            self._await_import(variable_name, submodule_reference)
            return []
        is_module = is_local_module(value)
        references += self._visit_variable(
            ReachedVariable(scope, name, variable_name, value, is_module)
        )
        if is_module or value is builtins:
            references.append(NameReference(value.__name__, path[1:] or (ALL_NAMES,)))
        elif value is UNBOUND and is_custom_builtin(name):
            references.append(NameReference(BUILTINS_SCOPE, path))
        return references

    def _expand_lazy_import(self, proxy: Any, reference: NameReference) -> list[NameReference]:
        """Return the local module's variable that `reference`, which found `proxy`, leads to."""
        if lazy_imports.is_proxy(pending := lazy_imports.get_loaded_target(proxy)):
            for candidate in lazy_imports.get_target(pending).list_candidate_modules():
                self._await_import(candidate, reference)
        module, attributes = lazy_imports.get_target(proxy)
        if attributes and is_local_module(sys.modules.get(module)):
            return [NameReference(module, (*attributes, *reference.path[1:]))]
        return []


class ReachableVariables(Traversal):
    """The variables that some code could have changed. No value is traversed to find them.

    Attributes:
        variable_names: The variables that have been reached so far.
    """

    def __init__(
        self,
        scopes: Scopes,
        get_references: Callable[[str], Iterable[NameReference]],
        await_import: Callable[[str, NameReference], None],
    ) -> None:
        """Search `scopes`.

        Args:
            get_references: Returns the references that the code in a named variable has.
            await_import: Takes a module and a reference. It must call `follow_again` with the
                reference when the module has been imported.
        """
        super().__init__(scopes)
        self.variable_names: set[str] = set()
        self._get_references = get_references
        self._on_pending_import = await_import

    def follow_again(self, reference: NameReference) -> None:
        """Follow `reference` into a module that was just imported."""
        self._visited.discard(reference)
        self.follow([reference])

    def clear_visited(self) -> None:
        """Make `follow` visit all references again, which may lead to new modules by now."""
        self._visited.clear()

    @override
    def _await_import(self, module: str, reference: NameReference) -> None:
        self._on_pending_import(module, reference)

    @override
    def _visit_variable(self, variable: ReachedVariable) -> Iterable[NameReference]:
        if variable.scope == NOTEBOOK_SCOPE and self._scopes.is_hidden(variable.name):
            # A variable of the shell, such as `_`, may hold the value of any other.
            is_data = variable.value is not UNBOUND and not callable(variable.value)
            return [NameReference(NOTEBOOK_SCOPE, (ALL_NAMES,))] if is_data else []
        if variable.is_local_module:
            return []
        self.variable_names.add(variable.variable_name)
        return self._get_references(variable.variable_name)


class _GraphCollector(Traversal):
    def __init__(
        self,
        scopes: Scopes,
        secrets: SecretRegistry,
        get_source_paths: Callable[[str], Iterable[AttributePath]],
    ) -> None:
        super().__init__(scopes)
        self.graphs: dict[str, ObjectGraph] = {}
        self._secrets = secrets
        self._get_source_paths = get_source_paths

    @override
    def _list_scope_names(self, scope: str) -> Iterable[str]:
        namespace = self._scopes.get_namespace(scope)
        names = self._scopes.list_names(scope)
        return [name for name in names if not is_local_module(namespace.get(name))]

    @override
    def _visit_variable(self, variable: ReachedVariable) -> Iterable[NameReference]:
        name = variable.variable_name
        if variable.is_local_module or name in self.graphs:
            return []
        # The root is what the variable is bound to, which for a lazy import is the proxy.
        value = unwrap_hooked(self._scopes.get_value(name))
        graph = self.graphs[name] = ObjectGraph(value, self._secrets)
        references = list(graph.read_references)
        if graph.unreadable_reason:
            references += make_notebook_references(self._get_source_paths(name))
        return references


def build_reachable_graphs(
    paths: Iterable[AttributePath],
    scopes: Scopes,
    secrets: SecretRegistry,
    get_source_paths: Callable[[str], Iterable[AttributePath]],
) -> dict[str, ObjectGraph]:
    """Return a new graph for each variable that reading `paths` in the notebook can reach.

    Args:
        get_source_paths: Takes a variable that cannot be read, such as a generator, and returns
            what the statements that create it read.
    """
    collector = _GraphCollector(scopes, secrets, get_source_paths)
    collector.follow(make_notebook_references(paths))
    return collector.graphs


def make_notebook_references(paths: Iterable[AttributePath]) -> list[NameReference]:
    """Return a reference in the notebook's scope for each of `paths`."""
    return [NameReference(NOTEBOOK_SCOPE, path) for path in paths]


def resolve_imported_module(statement: ImportStatement, package: str) -> str | None:
    """Return the module that `statement` imports in `package`; None if it is relative to none."""
    if statement.level and not package:
        return None
    return resolve_name("." * statement.level + statement.module, package)


def list_imported_references(
    statement: ImportStatement, package: str, default_names: tuple[str, ...]
) -> list[NameReference]:
    """Return the variables of the notebook or a loaded local module that `statement` imports.

    Args:
        package: The package of the code that contains the statement, or "".
        default_names: The names to use for a plain `import`, which lists none.
    """
    module = resolve_imported_module(statement, package)
    if module and is_user_module(module):
        return [NameReference(module, (name,)) for name in statement.names or default_names]
    return []


def _is_pending_submodule(module: str) -> bool:
    """Return whether `module`, which is not an attribute of its package, is about to become one."""
    return (
        module in sys.modules
        or module in sys.lazy_modules
        or bool(lazy_imports.list_pending_submodules(module))
    )
