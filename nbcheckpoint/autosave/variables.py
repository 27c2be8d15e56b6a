"""What autosave records about variables: their bindings, their summaries and their aliasing."""

import sys
from collections.abc import (
    Hashable,
    ItemsView,
    Iterable,
    Iterator,
    KeysView,
    Mapping,
    Sequence,
    ValuesView,
)
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, repeat
from operator import ne
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any, Self, override

from nbcheckpoint._cpython import list_viewed_mappings
from nbcheckpoint.serialization.adapter import Adapter, HandleAdapter
from nbcheckpoint.serialization.adapters.definitions import is_importable
from nbcheckpoint.serialization.adapters.registry import get_adapter
from nbcheckpoint.serialization.adapters.resources import DatabaseAdapter
from nbcheckpoint.serialization.bytecode import ALL_NAMES, ImportReference, NameReference
from nbcheckpoint.serialization.identity_index import get_identity
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.pickler import get_definition_name
from nbcheckpoint.serialization.scopes import (
    NOTEBOOK_SCOPE,
    Namespace,
    is_library_module,
    make_variable_name,
    split_variable_name,
)
from nbcheckpoint.serialization.secrets import SecretRegistry, compute_secret_digest
from nbcheckpoint.tracking.figures import list_open_figures
from nbcheckpoint.tracking.packages import get_package_version
from nbcheckpoint.tracking.reachability import list_imported_references
lazy from nbcheckpoint.serialization.shared_memory import find_overlapping_groups

_DICT_VIEW_TYPES = (KeysView, ValuesView, ItemsView, MappingProxyType)

type _VariablePair = tuple[str, str]


class VariableGraph(ObjectGraph):
    """The graph of one variable. It ends at the functions and classes that are pickled by name.

    Therefore the instances of a class are saved separately from the class and from each other.

    Attributes:
        definition_names: The variable names of the functions and classes at which it ends.
        object_types: The types of its objects, other than atomic values.
    """

    def __init__(
        self, variable_name: str, root: Any, namespace: Namespace, secrets: SecretRegistry
    ) -> None:
        self.definition_names: set[str] = set()
        self.object_types: set[type] = set()
        self._variable_name = variable_name
        self._namespace = namespace
        super().__init__(root, secrets)

    @override
    def _visit_group(self, cls: type, group: list[Any]) -> list[Any]:
        self.object_types.add(cls)
        adapter = get_adapter(cls)
        if isinstance(adapter, DatabaseAdapter):  # Running a query would end the user's own query.
            return list(map(adapter.is_closed, group))
        if cls is memoryview:  # It is never saved, but a write to it changes its buffer.
            return [view.obj for view in group]
        # A dict view is saved as a copy, but changes with its dict.
        if cls.__module__ == "builtins" and issubclass(cls, _DICT_VIEW_TYPES):
            return list_viewed_mappings(group)
        if cls.__name__ == "memmap":  # Its data is in its file, which may be of any size.
            return [adapter.reduce_object(array)[1] for array in group]
        if cls is ModuleType:  # A module that was created without an import is saved by value.
            namespaces = [
                vars(module)
                for module in group
                if not module.__spec__ and module.__name__ != NOTEBOOK_SCOPE
            ]
            return [*namespaces, *super()._visit_group(cls, group)]
        if issubclass(cls, type | FunctionType):
            return self._visit_definitions(cls, group)
        return super()._visit_group(cls, group)

    @override
    def _get_adapter(self, cls: type) -> Adapter:
        return super()._get_adapter(cls).get_change_detector()

    def _visit_definitions(self, cls: type, definitions: list[Any]) -> list[Any]:
        """Replace each of `definitions` that has a name by that name, and visit the others."""
        by_id = {id(definition): definition for definition in definitions}
        names_by_id = {key: self._get_name(definition) for key, definition in by_id.items()}
        self.definition_names.update(filter(None, names_by_id.values()))
        names = [names_by_id[id(definition)] for definition in definitions]
        unnamed = [definition for definition in definitions if not names_by_id[id(definition)]]
        return names + super()._visit_group(cls, unnamed)

    def _get_name(self, definition: Any) -> str | None:
        """Return the name of the other variable by which a pickle refers to `definition`."""
        module = definition.__module__
        name = get_definition_name(definition, self._namespace)
        if module != NOTEBOOK_SCOPE and not is_library_module(module) and is_importable(definition):
            name = make_variable_name(module, definition.__qualname__.partition(".")[0])
        return None if name == self._variable_name else name


@dataclass(frozen=True)
class VariableSummary:
    """What is kept of a variable between cells. It holds no reference to the value."""

    fingerprint: str | None = None  # None if a part of the value is unreadable
    definition_names: frozenset[str] = frozenset()  # that the value refers to by name
    name_references: frozenset[NameReference] = frozenset()  # that its code may read or assign
    import_references: frozenset[ImportReference] = frozenset()
    is_mutable: bool = False
    has_handle: bool = False
    has_open_figure: bool = False

    @classmethod
    def from_graph(cls, graph: VariableGraph) -> Self:
        """Summarize `graph`. The fingerprint also changes with the secrets that it masks."""
        other_names = map(split_variable_name, (*graph.assigned_variables, *graph.definition_names))
        other_references = (NameReference(scope, (name,)) for scope, name in other_names)
        secret_digests = sorted(map(compute_secret_digest, graph.masked_secrets))
        is_readable = graph.unreadable_reason is None
        adapters = map(get_adapter, graph.object_types)
        figures = list_open_figures()
        return cls(
            fingerprint="".join([graph.fingerprint, *secret_digests]) if is_readable else None,
            definition_names=frozenset(graph.definition_names),
            name_references=frozenset({*graph.read_references, *other_references}),
            import_references=frozenset(graph.import_references),
            is_mutable=bool(graph.nodes) or not is_readable,
            has_handle=any(isinstance(adapter, HandleAdapter) for adapter in adapters),
            has_open_figure=any(graph.get_node_index(figure) is not None for figure in figures),
        )

    def list_references(self) -> list[NameReference]:
        """Return the names that the code in the value can reach, directly or by an import."""
        references = list(self.name_references)
        for package, statement in self.import_references:
            references += list_imported_references(statement, package, (ALL_NAMES,))
        return references


def find_alias_groups(graphs: Mapping[str, VariableGraph], namespace: Namespace) -> list[list[str]]:
    """Partition the variables of `graphs` into groups that must each be pickled as a whole.

    Variables that share objects or memory are in one group, so that they share them when loaded.
    """
    aliases = [*_iter_object_aliases(graphs), *_iter_memory_aliases(graphs, include_buffers=False)]
    groups = _find_connected_components(graphs, aliases)
    # A definition is grouped with those that it names. Otherwise two groups could each require the
    # other to be loaded first.
    pairs = [(group[0], name) for group in groups for name in group]
    for group in groups:
        if any(get_definition_name(graphs[name].root, namespace) == name for name in group):
            named = {definition for name in group for definition in graphs[name].definition_names}
            pairs += [(group[0], name) for name in named if name in graphs and name.isidentifier()]
    return _find_connected_components(graphs, pairs)


def iter_buffer_aliases(graphs: Mapping[str, VariableGraph]) -> Iterator[_VariablePair]:
    """Yield pairs of variables where a write to one may change the other, in any two groups."""
    return _iter_memory_aliases(graphs, include_buffers=True)


def _iter_object_aliases(graphs: Mapping[str, VariableGraph]) -> Iterator[_VariablePair]:
    """Yield pairs of variables that share an object, without iterating over the largest graph."""
    if not graphs:
        return
    *smaller_names, largest_name = sorted(graphs, key=lambda name: len(graphs[name].nodes))
    owners_by_id: dict[int, str] = {}
    for name in smaller_names:
        node_ids = list(map(id, graphs[name].nodes))
        yield from ((name, owner) for owner in set(map(owners_by_id.get, node_ids)) if owner)
        owners_by_id.update(zip(node_ids, repeat(name)))
        if graphs[name].find_shared_nodes(graphs[largest_name]):
            yield name, largest_name


def _iter_memory_aliases(
    graphs: Mapping[str, VariableGraph], *, include_buffers: bool
) -> Iterator[_VariablePair]:
    """Yield pairs of variables whose arrays overlap in memory.

    Args:
        include_buffers: Also compare arrays of `StringDType` and the buffers of data frames, whose
            memory is saved as a copy.
    """
    numpy = sys.modules.get("numpy")
    if not numpy:
        return
    views = [(name, view) for name, graph in graphs.items() for _, view in graph.memory_views]
    writable_count = len(views)
    if include_buffers:
        nodes = [
            (name, node, adapter)
            for name, graph in graphs.items()
            for node, adapter in graph.list_adapted_nodes()
        ]
        views += [
            (name, node)
            for name, node, _ in nodes
            if isinstance(node, numpy.ndarray) and node.dtype.kind == "T"
        ]
        buffers = [
            (name, numpy.asarray(buffer))
            for name, node, adapter in nodes
            for buffer in adapter.list_buffers(node)
        ]
        # Since pandas 3, frames that share memory only with each other copy it on write.
        is_copy_on_write = not get_package_version("pandas").startswith(("1.", "2."))
        writable_count = len(views) if is_copy_on_write else len(views) + len(buffers)
        views += buffers
    for first_index, *other_indexes in find_overlapping_groups([view for _, view in views]):
        if first_index < writable_count:
            yield from ((views[first_index][0], views[index][0]) for index in other_indexes)


def _find_connected_components(
    names: Iterable[str], pairs: Iterable[_VariablePair]
) -> list[list[str]]:
    """Partition `names` so that the members of each of `pairs` are in the same sorted list."""
    components = {name: [name] for name in names}
    for pair in pairs:
        smaller, larger = sorted((components[name] for name in pair), key=len)
        if smaller is not larger:
            larger += smaller
            components.update(dict.fromkeys(smaller, larger))
    distinct_components = {id(component): component for component in components.values()}
    return list(map(sorted, distinct_components.values()))


def find_changed_keys(
    keys: list[str], values: Sequence[Hashable], old_keys: list[str], old_values: Sequence[Hashable]
) -> list[str]:
    """Return the keys that only one of two tables has, or for which their values are unequal."""
    if keys[: len(old_keys)] == old_keys:  # No key was deleted, so the rows are aligned.
        is_changed = map(ne, values, old_values, strict=False)
        return [*compress(keys, is_changed), *keys[len(old_keys) :]]
    rows = set(zip(keys, values, strict=True))
    old_rows = set(zip(old_keys, old_values, strict=True))
    return sorted({key for key, _ in rows ^ old_rows}, key=str)


class BindingSnapshot:
    """The identity of the object that each name of `namespace` is bound to at one time.

    It holds no reference to the objects, so it does not prevent `del` from freeing them.
    """

    def __init__(self, namespace: Namespace) -> None:
        namespace = namespace.copy()  # Another thread may be adding names.
        self._names = list(namespace)
        self._ids = list(map(get_identity, namespace.values()))

    def find_rebound_names(self, earlier: BindingSnapshot) -> set[str]:
        """Return the names that were bound, rebound or deleted since the `earlier` snapshot."""
        names = find_changed_keys(self._names, self._ids, earlier._names, earlier._ids)
        return {name for name in names if type(name) is str}

    def find_names(self, objects: Sequence[object]) -> list[str]:
        """Return the names that are bound to any of `objects`."""
        if not objects:
            return []
        bound_ids = self._id_set.intersection(map(get_identity, objects))
        if not bound_ids:
            return []
        return list(compress(self._names, map(bound_ids.__contains__, self._ids)))

    @cached_property
    def _id_set(self) -> set[int]:
        return set(self._ids)
