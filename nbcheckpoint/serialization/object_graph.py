"""The objects reachable from a value: their fingerprint, their identities and their mutations.

The traversal is breadth-first, so depth needs no stack, and it reads each level's plain containers
in bulk. The objects that have an identity are the graph's nodes. Values with equal fingerprints
list their nodes in the same order. Checkpoints refer to nodes by index, so that order is part of
the storage format.
"""

import copy
import sys
from array import array
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import chain, compress
from operator import attrgetter, iadd, not_
from types import CodeType
from typing import Any, Self

import xxhash

from nbcheckpoint._cpython import (
    UNSHARED_ITEM_REFERENCE_COUNT,
    CacheEntry,
    count_item_references,
    pause_garbage_collection,
    promote_new_objects,
)
from nbcheckpoint.errors import USER_CODE_ERRORS, Reason, UnsupportedObjectError, get_failure_reason
from nbcheckpoint.serialization.adapter import Adapter, DependencyKind, HandleState, Patch
from nbcheckpoint.serialization.adapters.registry import get_adapter
from nbcheckpoint.serialization.bulk_lists import (
    are_identical,
    group_items,
    iter_types,
    select_strings,
)
from nbcheckpoint.serialization.bytecode import ImportReference, NameReference
from nbcheckpoint.serialization.containers import (
    ATOMIC_TYPES,
    ContainerAccessor,
    get_accessor,
    has_exact_type,
)
from nbcheckpoint.serialization.identity_index import (
    IdentityIndex,
    find_repeated_objects,
    get_identity,
)
from nbcheckpoint.serialization.mutations import (
    ChangedNode,
    ContainerBatch,
    Mutation,
    NodeDigest,
    NodeHasher,
    detect_mutation,
)
from nbcheckpoint.serialization.scopes import is_library_module
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.storage.manifest import OLDEST_FINGERPRINT_FORMAT
from nbcheckpoint.timeouts import limit_time_and_recursion
lazy from nbcheckpoint.serialization import shared_memory
lazy from nbcheckpoint.serialization.reconstruction.numpy import get_address

# Tuples are read at each occurrence, so nested tuples that share their items grow exponentially.
_MAX_LEVEL_ITEMS = 500_000_000
_MAX_PATH_LENGTH = 1000
_COLUMN_PREFIX_ITEMS = 100
_MAX_SHALLOW_STATE_ITEMS = 5000
_MAX_SHALLOW_STATE_BYTES = 1 << 20
_POINTER_BYTES = 8
# The reference count of an item of a temporary list that exactly one other object refers to.
_SINGLE_OWNER_COUNT = UNSHARED_ITEM_REFERENCE_COUNT + 1

_get_digests = attrgetter("state", "arguments")
_get_children = attrgetter("children")

# The lengths that delimit the nodes, and the objects that the nodes refer to directly.
type _ShallowState = tuple[list[int], list[Any]]


class ObjectGraph:
    """The state of all objects reachable from `root` at the time of construction.

    A subclass can prune or extend the traversal by overriding `_visit_group` or `_get_adapter`.

    Attributes:
        root: The value.
        nodes: The reachable objects that have an identity, in traversal order.
        fingerprint: A digest of the content and of the aliasing within the value.
        unreadable_reason: Why part of the value could not be read. If it is not None, the
            fingerprint is incomplete.
        memory_views: Each node that is an array or a tensor, and a NumPy view of its memory.
        memory_records: Each node that is a pandas object, and the record of its memory.
        handles: Each node that has a `HandleState`, that object, and the state that it read.
        is_released: `release_unused_nodes` has replaced the root or a node with a placeholder.
        parents: If the value is a part of a variable, the objects that contain it.
        cache_graphs: For an input, the contents of each of its `cached_functions` that has any.
        cache_entries: For an input, the entries that each of its `cached_functions` had.
        part_graphs: By name, the graphs of the parts of the value that have been needed.
    """

    is_released = False
    parents: Sequence[Any] = ()
    cache_graphs: Sequence[ObjectGraph] = ()
    cache_entries: Mapping[Any, list[CacheEntry]] = frozendict()

    def __init__(self, root: Any, secrets: SecretRegistry) -> None:
        self.root = root
        self.unreadable_reason: Reason | None = None
        self.part_graphs: dict[str, ObjectGraph] = {}
        self.handles: list[tuple[Any, HandleState, Any]] = []
        self._secrets = secrets
        self._node_hasher = NodeHasher(secrets)
        self._identity_index = IdentityIndex()
        self.nodes = self._identity_index.nodes
        self._batches: list[ContainerBatch] = []
        self._adapted_nodes: list[tuple[Any, Adapter, NodeDigest]] = []
        self._adapters: set[Adapter] = set()  # of all objects that are not plain containers
        self._hasher = xxhash.xxh3_128()
        self._shallow_state: _ShallowState | None = None
        level = self._visit_level([root]) if has_exact_type(root, ATOMIC_TYPES) else [root]
        if level:
            self._traverse_levels(level)
        self.fingerprint = self._hasher.hexdigest()
        self.memory_views: list[tuple[Any, Any]] = [
            (node, view)
            for node, adapter, _ in self._adapted_nodes
            if (view := adapter.get_memory_view(node)) is not None
        ]
        self.memory_records: list[tuple[Any, Any]] = [
            (node, digest.memory_record)
            for node, _, digest in self._adapted_nodes
            if digest.memory_record
        ]

    # Dependencies outside the value. The caller must not modify the sets.

    @property
    def read_references(self) -> set[NameReference]:
        """The globals that the user's code in the value may read."""
        return self._get_dependencies(DependencyKind.READ)

    @property
    def assigned_variables(self) -> set[str]:
        """The names of the variables that the user's code in the value may assign."""
        return self._get_dependencies(DependencyKind.ASSIGN)

    @property
    def import_references(self) -> set[ImportReference]:
        """The imports that the user's code or a lazy import in the value may perform."""
        return self._get_dependencies(DependencyKind.IMPORT)

    @property
    def package_modules(self) -> set[str]:
        """The library modules whose objects the fingerprint includes by name only."""
        return self._get_dependencies(DependencyKind.PACKAGE)

    @property
    def file_paths(self) -> set[str]:
        """The files from which objects in the value read their content."""
        return self._get_dependencies(DependencyKind.FILE)

    @property
    def code_strings(self) -> set[str]:
        """The `CodeAnalysis.strings` of the user's code in the value."""
        return self._get_dependencies(DependencyKind.TEXT)

    @property
    def unknown_opcodes(self) -> set[str]:
        """The opcodes in the user's code that the analysis does not know."""
        return self._get_dependencies(DependencyKind.UNKNOWN_OPCODE)

    @property
    def clock_code(self) -> set[CodeType]:
        """The code objects of the user's functions in the value that may read the clock."""
        return self._get_dependencies(DependencyKind.CLOCK)

    @property
    def cached_functions(self) -> set[Any]:
        """The user's `lru_cache` wrappers in the value."""
        return self._get_dependencies(DependencyKind.CACHE)

    @property
    def has_autograd_graph(self) -> bool:
        """Whether the value contains a tensor that has a `grad_fn`."""
        return DependencyKind.AUTOGRAD in self._node_hasher.dependencies

    @property
    def masked_secrets(self) -> set[str]:
        """The external secrets in the value, which the fingerprint omits."""
        return self._node_hasher.masked_secrets

    # Content and structure

    def list_strings(self) -> list[str]:
        """Return all strings in the value."""
        return list(chain.from_iterable(map(select_strings, self._node_hasher.atom_lists)))

    def get_short_strings(self) -> set[str]:
        """Return the strings short enough to be paths. Adding longer ones to a set is slow."""
        short_strings: set[str] = set()
        for strings in map(select_strings, self._node_hasher.atom_lists):
            if strings and max(map(len, strings)) > _MAX_PATH_LENGTH:
                strings = [string for string in strings if len(string) <= _MAX_PATH_LENGTH]
            short_strings.update(strings)
        return short_strings

    def compute_structure_digest(self) -> str:
        """Return a digest that is equal for graphs whose nodes correspond, whatever their state."""
        type_names = " ".join(type(node).__name__ for node in self.nodes).encode()
        arguments = b"".join(digest.arguments for _, _, digest in self._adapted_nodes)
        # A release with other fingerprints may list the same nodes in another order.
        return xxhash.xxh3_128_hexdigest(type_names + arguments, seed=OLDEST_FINGERPRINT_FORMAT)

    def list_adapted_nodes(self) -> list[tuple[Any, Adapter]]:
        """Return each tracked node that is not a plain container, and its adapter."""
        return [(node, adapter) for node, adapter, _ in self._adapted_nodes]

    def get_node_index(self, obj: Any) -> int | None:
        """Return the index of `obj` in `nodes`, or None if it is not a node."""
        return self._identity_index.get_index(obj)

    def find_shared_nodes(self, other: ObjectGraph) -> list[tuple[int, int]]:
        """Return the index here and the index in `other` of each node of both graphs."""
        return self._identity_index.find_common_indexes(other._identity_index)

    # Mutations

    def find_mutations(self) -> list[Mutation]:
        """Return a mutation for each node whose own state has changed since the traversal."""
        if not (self._batches or self._adapted_nodes) or self.is_shallow_state_unchanged():
            return []
        node_hasher = NodeHasher(self._secrets)
        with pause_garbage_collection(), limit_time_and_recursion(is_library_module):
            mutations = [
                mutation for batch in self._batches for mutation in batch.iterate_mutations()
            ]
            for node, adapter, previous in reversed(self._adapted_nodes):
                try:
                    mutation = detect_mutation(node, previous, node_hasher.hash_node(node, adapter))
                except USER_CODE_ERRORS:
                    mutation = Mutation(node, arguments_changed=True)
                if mutation:
                    mutations.append(mutation)
        return mutations

    def make_cache_patches(self) -> list[Patch]:
        """Return patches that clear the cached attributes of all nodes, and update counters."""
        return [
            patch
            for node, adapter, _ in self._adapted_nodes
            for patch in adapter.make_final_patches(node)
        ]

    def copy_without_tracking(self) -> Self:
        """Return a copy that reports no mutations, for a caller that checks the original itself."""
        duplicate = copy.copy(self)
        duplicate._batches = []
        duplicate._adapted_nodes = []
        duplicate._shallow_state = None
        return duplicate

    @property
    def has_shallow_state(self) -> bool:
        """Whether `record_shallow_state` has succeeded."""
        return self._shallow_state is not None

    def record_shallow_state(self) -> bool:
        """Prepare for `is_shallow_state_unchanged`. Call this before the value can change.

        Return whether the value supports it. A large value does not, because keeping its graph
        for reuse would keep it alive.
        """
        if (
            not self.unreadable_reason
            and all(adapter.has_shallow_state for adapter in self._adapters)
            and len(self.nodes) + self._count_items() <= _MAX_SHALLOW_STATE_ITEMS
        ):
            counts, items = self._read_shallow_state()
            if sum(map(sys.getsizeof, (self.root, *items))) <= _MAX_SHALLOW_STATE_BYTES:
                self._shallow_state = counts, items
        return self._shallow_state is not None

    def is_shallow_state_unchanged(self) -> bool:
        """Return True only if a new traversal would yield the same graph. This hashes nothing."""
        if self._shallow_state is None:
            return False
        counts, items = self._read_shallow_state()
        return counts == self._shallow_state[0] and are_identical(items, self._shallow_state[1])

    def _read_shallow_state(self) -> _ShallowState:
        counts: list[int] = []
        items: list[Any] = []
        for batch in self._batches:
            batch_counts, columns = batch.accessor.read_table(batch.members)
            counts += batch_counts
            items += chain.from_iterable(columns)
        for node, adapter, _ in self._adapted_nodes:
            items += adapter.get_shallow_state(node)
            counts.append(len(items))
        return counts, items

    # Memory

    def estimate_size(self) -> int:
        """Return a lower bound for the number of bytes that the value occupies."""
        item_count = self._count_items()
        view_size = sum(view.nbytes for _, view in self.memory_views)
        objects = [node for node, _, _ in self._adapted_nodes] or [self.root]
        return max(view_size, sum(map(_get_object_size, objects))) + item_count * _POINTER_BYTES

    def release_unused_nodes(self) -> None:
        """Replace the objects that only this graph keeps alive with placeholders.

        The fingerprint, the dependencies and the node indexes stay, and the remaining nodes are
        still tracked. Nothing is released if a hit would need the objects: to patch them, or to
        create a view of the memory that they share with another array.
        """
        if self.unreadable_reason or self._has_shared_base() or self.find_mutations():
            return
        node_start = 0 if self.nodes and self.nodes[0] is self.root else 1
        table = [self.root, *self.nodes] if node_start else self.nodes.copy()
        view_indexes = [self.get_node_index(node) for node, _ in self.memory_views]
        self.root = None
        self.nodes.clear()
        self.part_graphs.clear()
        self.cache_graphs = ()
        self.cache_entries = frozendict()
        self.memory_views = []
        self.memory_records = []
        self._batches = []
        self._adapted_nodes = []
        self._shallow_state = None
        self._node_hasher.release_objects()
        used_objects = _replace_unused_items(table)
        self.is_released = len(used_objects) < len(table)
        self.root = table[0]
        self._identity_index = IdentityIndex()
        self._identity_index.add_objects(table[node_start:])
        self.nodes = self._identity_index.nodes
        remainder = ObjectGraph(tuple(used_objects), self._secrets)
        self._batches = remainder._batches
        self._adapted_nodes = remainder._adapted_nodes
        views = {self.get_node_index(pair[0]): pair for pair in remainder.memory_views}
        self.memory_views = [views[index] for index in view_indexes if index in views]
        self.memory_records = remainder.memory_records

    def _has_shared_base(self) -> bool:
        """Return whether a NumPy array in the value is a view of one that has other references."""
        bases = [
            view.base for node, view in self.memory_views if node is view and view.base is not None
        ]
        return max(count_item_references(bases), default=0) > _SINGLE_OWNER_COUNT

    # Traversal

    def _traverse_levels(self, level: list[Any]) -> None:
        with pause_garbage_collection(), limit_time_and_recursion(is_library_module):
            try:
                while level:
                    level = self._visit_level(level)
            except USER_CODE_ERRORS as error:
                self.unreadable_reason = get_failure_reason(error)
            promote_new_objects(self._count_items())

    def _count_items(self) -> int:
        """Return the number of items in the mutable plain containers."""
        return sum(len(column) for batch in self._batches for column in batch.columns)

    def _visit_level(self, level: list[Any]) -> list[Any]:
        """Hash the objects in `level`, and return the next level."""
        classes = dict.fromkeys(iter_types(level))
        encoded_order, groups = _group_by_type(level, classes)
        self._hasher.update(encoded_order)
        child_lists = []
        if (atoms := groups.pop(None, None)) is not None:
            child_lists += self._visit_atoms(atoms, str in classes)
        for cls, group in groups.items():
            try:
                child_lists.append(self._visit_group(cls, group))
            except USER_CODE_ERRORS as error:  # The other groups can still be tracked and saved.
                self.unreadable_reason = self.unreadable_reason or get_failure_reason(error)
        return _concatenate_lists(child_lists)

    def _visit_atoms(self, atoms: list[Any], has_strings: bool) -> list[list[Any]]:
        """Hash `atoms`, and return the list of the user's objects in them, if there are any."""
        node_hasher = self._node_hasher
        self._hasher.update(node_hasher.hash_atoms(atoms))
        if has_strings:
            node_hasher.atom_lists.append(atoms)
        return [node_hasher.user_objects.copy()] if node_hasher.user_objects else []

    def _visit_group(self, cls: type, group: list[Any]) -> list[Any]:
        """Hash `group`, which is all instances of `cls` in one level, and return their children."""
        self._hasher.update(f"<{cls.__name__}>".encode())
        if accessor := get_accessor(cls):
            members = self._add_nodes(group) if accessor.has_identity else group
            return self._visit_containers(accessor, members)
        adapter = self._get_adapter(cls)
        self._adapters.add(adapter)
        identities = list(map(get_identity, group))
        value_digests = {
            identity: self._node_hasher.hash_node(obj, adapter)
            for identity, obj in dict(zip(identities, group, strict=True)).items()
            if not adapter.has_identity(obj)
        }
        # An object without identity is hashed at each occurrence, as its equal copies would be.
        digests = list(filter(None, map(value_digests.get, identities)))
        is_value = bytes(map(value_digests.__contains__, identities))
        self._hasher.update(is_value)
        for node in self._add_nodes(list(compress(group, map(not_, is_value)))):
            digest = self._node_hasher.hash_node(node, adapter)
            digests.append(digest)
            if adapter.tracks_mutations:
                self._adapted_nodes.append((node, adapter, digest))
            if state := adapter.handle_state:
                self.handles.append((node, state, state.read(node)))
        self._hasher.update(b"".join(chain.from_iterable(map(_get_digests, digests))))
        return list(chain.from_iterable(map(_get_children, digests)))

    def _visit_containers(self, accessor: ContainerAccessor, members: list[Any]) -> list[Any]:
        """Hash the plain containers `members`, and return the items that need a further level."""
        counts, columns = accessor.read_table(members)
        if sum(map(len, columns)) > _MAX_LEVEL_ITEMS:
            raise UnsupportedObjectError("its nested tuples have too many items")
        self._hasher.update(array("Q", counts))
        if accessor.fill:
            self._batches.append(ContainerBatch(accessor, members, counts, columns))
        child_lists = []
        for column in accessor.select_columns(members, columns):
            # A column that contains other objects than atoms usually has one in its first items.
            classes = set(map(type, column[:_COLUMN_PREFIX_ITEMS]))
            if classes <= ATOMIC_TYPES:
                classes = set(iter_types(column))
            if classes <= ATOMIC_TYPES:
                self._hasher.update(b"=")
                child_lists += self._visit_atoms(column, str in classes)
            else:
                self._hasher.update(b">")
                child_lists.append(column)
        return _concatenate_lists(child_lists)

    def _add_nodes(self, group: list[Any]) -> list[Any]:
        """Index and return the new objects in `group`, and hash the indexes of repeated ones."""
        new_nodes, packed_indexes = self._identity_index.add_objects(group)
        self._hasher.update(b"#" + packed_indexes)
        return new_nodes

    def _get_adapter(self, cls: type) -> Adapter:
        """Return the adapter with which to hash instances of `cls`."""
        return get_adapter(cls)

    def _get_dependencies(self, kind: DependencyKind) -> set[Any]:
        return self._node_hasher.dependencies.get(kind, set())

    def _add_dependency(self, kind: DependencyKind, target: Any) -> None:
        """Record `target` as if a description had contained `DependencyRef(kind, target)`."""
        self._node_hasher.dependencies.setdefault(kind, set()).add(target)


class RestoredGraph(ObjectGraph):
    """The graph of an input at the start of a run, rebuilt from a snapshot of that run.

    Args:
        table: The input's restored node table, as `build_node_table` arranges it.
        fingerprint: The input's fingerprint at the start of the run.
        changed_nodes: The nodes that the run had mutated when the snapshot was taken.
    """

    def __init__(
        self,
        table: list[Any],
        fingerprint: str,
        changed_nodes: list[ChangedNode],
        secrets: SecretRegistry,
    ) -> None:
        super().__init__(table, secrets)
        *self.nodes, self.root = table
        self.fingerprint = fingerprint
        self.unreadable_reason = None
        self._identity_index = IdentityIndex()
        self._identity_index.add_objects(self.nodes)
        # A tensor whose arguments have changed no longer uses the memory that it has at a hit.
        moved_indexes = {index for index, arguments_changed in changed_nodes if arguments_changed}
        self.memory_views = [
            (node, view)
            for node, view in self.memory_views
            if (index := self.get_node_index(node)) is not None and index not in moved_indexes
        ]
        changed_indexes = {index for index, _ in changed_nodes}
        self.memory_records = [
            (node, record)
            for node, record in self.memory_records
            if (index := self.get_node_index(node)) is not None and index not in changed_indexes
        ]
        self._stored_mutations = {
            id(self.nodes[index]): Mutation(self.nodes[index], bool(arguments_changed))
            for index, arguments_changed in changed_nodes
        }

    def find_mutations(self) -> list[Mutation]:
        """Return the mutations from before the snapshot, merged with those since its restore."""
        new_mutations = {
            id(mutation.node): mutation
            for mutation in super().find_mutations()
            if self.get_node_index(mutation.node) is not None
        }
        argument_mutations = {
            identity: mutation
            for identity, mutation in new_mutations.items()
            if mutation.arguments_changed
        }
        return list((new_mutations | self._stored_mutations | argument_mutations).values())


def build_node_table(*graphs: ObjectGraph) -> list[Any]:
    """Return the nodes and then the root of each of `graphs`, which a pickle refers to by index."""
    return list(chain.from_iterable(chain(graph.nodes, [graph.root]) for graph in graphs))


def compute_aliasing_digest(graphs: Mapping[str, ObjectGraph]) -> str:
    """Return a digest of the nodes and the memory that `graphs`, by variable name, share.

    The result is the empty string if they share nothing.
    """
    names = sorted(name for name, graph in graphs.items() if graph.nodes)
    repeated_nodes = find_repeated_objects([graphs[name]._identity_index for name in names])
    aliases: list[Any] = [
        (names[position], names[first_position], shared_nodes)
        for (position, first_position), shared_nodes in repeated_nodes.items()
    ]
    if parents := {get_identity(parent) for graph in graphs.values() for parent in graph.parents}:
        owners = {
            name: graphs[name]
            for name in names
            if graphs[name]._identity_index.may_contain_any(parents)
        }
        for name in sorted(graphs):
            aliases += locate_parents(name, graphs[name].parents, owners)
    entries_by_identity = {
        get_identity(node): (name, node, view)
        for name in names
        for node, view in graphs[name].memory_views
    }
    if len(entries_by_identity) > 1:
        entries = list(entries_by_identity.values())
        views = [view for _, _, view in entries]
        for group in sorted(shared_memory.find_overlapping_groups(views)):
            base_address = get_address(views[group[0]])
            layouts = []
            for name, node, view in map(entries.__getitem__, group):
                offset = get_address(view) - base_address
                layouts.append((name, graphs[name].get_node_index(node), offset, view.strides))
            aliases.append(layouts)
    if entries_by_identity:
        aliases += _list_frame_aliases(graphs, names, list(entries_by_identity.values()))
    return xxhash.xxh3_128_hexdigest(repr(aliases).encode()) if aliases else ""


def _list_frame_aliases(
    graphs: Mapping[str, ObjectGraph], names: list[str], arrays: list[tuple[str, Any, Any]]
) -> list[Any]:
    """Return the groups in which writeable `arrays` overlap the data frames of `graphs`.

    Args:
        names: The variable names, in order.
        arrays: The variable name, the node and the memory of each array and tensor.
    """
    entries = [entry for entry in arrays if entry[2].flags.writeable]
    array_count = len(entries)
    entries += [
        (name, frame, buffer)
        for name in names
        for frame, record in graphs[name].memory_records
        for buffer in record.list_buffers()
    ]
    if not 0 < array_count < len(entries):
        return []
    groups = shared_memory.find_overlapping_groups([view for _, _, view in entries])
    return sorted(
        sorted(
            {(entries[i][0], graphs[entries[i][0]].get_node_index(entries[i][1])) for i in group}
        )
        for group in groups
        if group[0] < array_count <= group[-1]
    )


def locate_parents(
    name: str, parents: Sequence[Any], graphs: Mapping[str, ObjectGraph]
) -> list[tuple[str, int, str, int]]:
    """Return where `graphs` contain the `parents` of the part `name`, and so could replace it."""
    return sorted(
        (name, depth, other_name, node_index)
        for other_name, graph in graphs.items()
        if graph.nodes
        for depth, parent in enumerate(parents)
        if (node_index := graph.get_node_index(parent)) is not None
    )


def _get_object_size(obj: Any) -> int:
    """Return the size that `obj` reports, or 0 if that would run the user's code or fails."""
    try:
        return sys.getsizeof(obj) if is_library_module(type(obj).__module__) else 0
    except USER_CODE_ERRORS:
        return 0


def _replace_unused_items(table: list[Any]) -> list[Any]:
    """Put a placeholder in place of each item that only `table` refers to, and return the others.

    A container precedes its items in `table`, so it is freed before they are counted.
    """
    used_objects = []
    for index in range(len(table)):
        if count_item_references([table[index]])[0] > _SINGLE_OWNER_COUNT:
            used_objects.append(table[index])
        else:
            table[index] = object()
    return used_objects


def _concatenate_lists(lists: list[list[Any]]) -> list[Any]:
    return lists[0] if len(lists) == 1 else reduce(iadd, lists, [])


def _group_by_type(level: list[Any], classes: Iterable[type]) -> tuple[bytes, dict[Any, list[Any]]]:
    """Split `level`, whose distinct types are `classes`, by type.

    Returns:
        Bytes that encode the group of each item, and the groups by class. All atoms form one
        group, whose key is None.
    """
    keys_by_type = {cls: None if cls in ATOMIC_TYPES else cls for cls in classes}
    keys = list(dict.fromkeys(keys_by_type.values()))
    if len(keys) == 1:
        return b"", {keys[0]: level}
    groups, packed_indexes = group_items(level, keys_by_type)
    return b"%r" % (keys.index(None) if None in groups else None,) + packed_indexes, groups
