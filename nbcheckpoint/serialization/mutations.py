"""The shallow digest of one object, the detection of in-place changes, and their patches."""

import pickle
import sys
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import xxhash

from nbcheckpoint._cpython import UNSHARED_ITEM_REFERENCE_COUNT, count_item_references
from nbcheckpoint.serialization.adapter import (
    Adapter,
    ByValue,
    ChangeToken,
    DependencyKind,
    DependencyRef,
    Patch,
    RecordedState,
)
from nbcheckpoint.serialization.adapters.iterator_state import find_iterator_adapter
from nbcheckpoint.serialization.adapters.registry import get_adapter
from nbcheckpoint.serialization.adapters.resources import list_omitted_database_files
from nbcheckpoint.serialization.atom_reducers import AtomReducers
from nbcheckpoint.serialization.bulk_lists import are_identical, iter_types, select_strings
from nbcheckpoint.serialization.containers import (
    ATOMIC_TYPES,
    Columns,
    ContainerAccessor,
    get_accessor,
    iterate_rows,
)
from nbcheckpoint.serialization.nan_identity import PICKLED_NAN, describe_shared_nans
from nbcheckpoint.serialization.omitted_attributes import may_omit_attributes
from nbcheckpoint.serialization.pickle_protocol import PICKLE_PROTOCOL
from nbcheckpoint.serialization.raw_state import find_library_objects
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.serialization.substring_search import contains_substring

_INLINED_TYPES = (tuple, ByValue, DependencyRef, ChangeToken, RecordedState)
_REFERENCE_TOKEN = ("reference",)
_MAX_INLINED_ATOMS = 2000


class NodeDigest(NamedTuple):
    """The result of hashing the `ObjectDescription` of one object.

    Attributes:
        state: The digest of the description's state.
        arguments: The digest of its arguments.
        children: The objects that it refers to, starting with those in the arguments.
        argument_child_count: The number of `children` that are in the arguments.
        change_tokens: The value of each `ChangeToken` in it.
        memory_record: The record of its `RecordedState`, if it has one.
    """

    state: bytes
    arguments: bytes
    children: Sequence[Any] = ()
    argument_child_count: int = 0
    change_tokens: Sequence[Any] = ()
    memory_record: Any = None


class _SearchingFile:
    """A file for a pickler, which writes to `hasher` and searches each frame for NaN and `secrets`.

    Pickle never divides a string between two writes.
    """

    def __init__(self, hasher: xxhash.xxh3_128, secrets: list[str]) -> None:
        self.has_secret = False
        self.has_nan = False
        self._hasher = hasher
        self._needles = [secret.encode(errors="surrogatepass") for secret in secrets]

    def write(self, data: bytes) -> None:
        self._hasher.update(data)
        self.has_nan = self.has_nan or contains_substring(data, PICKLED_NAN)
        for needle in self._needles:
            self.has_secret = self.has_secret or contains_substring(data, needle)


class NodeHasher:
    """A hasher for atoms and single objects, which collects their dependencies and strings.

    Attributes:
        dependencies: The target of each `DependencyRef`, by kind.
        atom_lists: The hashed lists of atoms that may contain strings.
        masked_secrets: The external secrets that were left out of a digest.
        user_objects: The instances of the user's classes inside the atoms that were hashed last,
            such as the `tzinfo` of a `datetime`. The digest omits them.
    """

    def __init__(self, secrets: SecretRegistry) -> None:
        find_library_objects.cache_clear()
        self.dependencies: dict[DependencyKind, set[Any]] = {}
        self.atom_lists: list[list[Any]] = []
        self.masked_secrets: set[str] = set()
        self.user_objects: list[Any] = []
        self._secrets = secrets
        self._hasher = xxhash.xxh3_128()
        self._file = _SearchingFile(self._hasher, secrets.external_secrets)
        self._pickler = pickle.Pickler(self._file, PICKLE_PROTOCOL)
        self._pickler.fast = True  # With a memo, the digest would depend on string identity.
        self._pickler.dispatch_table = reducers = AtomReducers()
        reducers.user_objects = self.user_objects
        self._tokens: list[Any] = []
        self._children: list[Any] = []
        self._change_tokens: list[Any] = []

    def hash_atoms(self, atoms: list[Any]) -> bytes:
        """Return the digest of `atoms`, with the external secrets in their strings masked."""
        self._dump_atoms(atoms)
        if self._file.has_secret:
            self._dump_atoms(self._secrets.mask_atoms(atoms, self.masked_secrets))
        if self._file.has_nan:
            self._hasher.update(describe_shared_nans(atoms))
        return self._hasher.digest()

    def hash_node(self, obj: Any, adapter: Adapter) -> NodeDigest:
        """Return the shallow digest of `obj`, as `adapter` describes it."""
        if digests := adapter.compute_digests(obj):
            return NodeDigest(*digests)
        # No variable may keep the description, since `_add_items` counts references to its fields.
        state, arguments = ([field] for field in adapter.describe_object(obj))
        memory_record = state[0].record if type(state[0]) is RecordedState else None
        cls: type = type(obj)
        if "sqlite3" in sys.modules and may_omit_attributes(cls):
            for dependency in list_omitted_database_files(obj):
                self._add_by_value(dependency, is_temporary=True)
        self._children = []
        self._change_tokens = []
        arguments_digest = self._hash_items(arguments)
        argument_child_count = len(self._children)
        return NodeDigest(
            self._hash_items(state),
            arguments_digest,
            self._children,
            argument_child_count,
            self._change_tokens,
            memory_record,
        )

    def release_objects(self) -> None:
        """Drop the references to the parts of the object that was hashed last."""
        self.user_objects.clear()
        self._tokens = []
        self._children = []
        self._change_tokens = []

    def _dump_atoms(self, atoms: list[Any]) -> None:
        self.user_objects.clear()
        self._hasher.reset()
        self._file.has_secret = self._file.has_nan = False
        self._pickler.dump(atoms)

    def _hash_items(self, items: list[Any]) -> bytes:
        self._tokens = []
        self._add_items(items, 0)
        self.atom_lists.append(select_strings(self._tokens))
        digest = self.hash_atoms(self._tokens)
        self._children += self.user_objects
        return digest

    def _add_items(self, items: Sequence[Any], other_container_count: int) -> None:
        """Add tokens for `items`, a container that was created for the current description.

        Args:
            other_container_count: The number of other such containers that refer to each item.
        """
        if ATOMIC_TYPES.issuperset(iter_types(items)):
            if len(items) <= _MAX_INLINED_ATOMS:
                self._tokens += items
            else:
                self._add_atom_digest(items if type(items) is list else list(items))
            return
        for item, reference_count in zip(items, count_item_references(items), strict=True):
            if type(item) in ATOMIC_TYPES:
                self._tokens.append(item)
            elif reference_count <= UNSHARED_ITEM_REFERENCE_COUNT + other_container_count:
                # Nothing else refers to it, so it was created for this description too.
                self._add_by_value(item, is_temporary=True)
            elif type(item) in _INLINED_TYPES or not get_adapter(type(item)).has_identity(item):
                self._add_by_value(item, is_temporary=False)
            else:
                self._tokens.append(_REFERENCE_TOKEN)
                self._children.append(item)

    def _add_atom_digest(self, atoms: list[Any]) -> None:
        """Add one token for all `atoms`, which saves copying them."""
        self._tokens.append(("atoms", self.hash_atoms(atoms)))
        self._children += self.user_objects
        if str in iter_types(atoms):
            self.atom_lists.append(atoms)

    def _add_by_value(self, obj: Any, is_temporary: bool) -> None:
        """Add tokens for the content of `obj`.

        Args:
            is_temporary: Whether `obj` was created for the current description. If not, its items
                are counted in a copy, so that they do not appear to be temporary either.
        """
        cls = type(obj)
        if cls in ATOMIC_TYPES:
            self._tokens.append(obj)
        elif cls is DependencyRef:
            self.dependencies.setdefault(obj.kind, set()).add(obj.target)
        elif cls is ChangeToken:
            self._change_tokens.append(obj.value)
        elif cls is RecordedState:
            self._add_by_value(obj.state, is_temporary)
        elif cls is ByValue:
            self._add_by_value(obj.value, is_temporary=False)
        elif cls is dict:
            self._tokens.append(("dict", len(obj)))
            self._add_items(list(chain.from_iterable(obj.items())), 1 if is_temporary else 0)
        elif cls in (tuple, list):
            self._tokens.append((cls.__name__, len(obj)))
            self._add_items(obj if is_temporary else list(obj), 0)
        else:
            self._tokens.append(("object",))
            self._add_items(get_adapter(cls).describe_object(obj), 0)


class Mutation(NamedTuple):
    """A node whose state differs from the state that the traversal of its graph recorded.

    Attributes:
        node: The live object.
        arguments_changed: Whether the part of its state that a constructor sets has changed.
        previous_items: The recorded items, if `node` is a plain container.
        previous_tokens: The recorded change tokens, if `arguments_changed`.
        memory_records: The recorded and the current `NodeDigest.memory_record`, if it has them.
    """

    node: Any
    arguments_changed: bool = False
    previous_items: list[Any] | None = None
    previous_tokens: Sequence[Any] = ()
    memory_records: tuple[Any, Any] | None = None

    def make_patch(self, *, saves_iterators: bool = False, is_snapshot: bool = False) -> Patch:
        """Return a patch that repeats the mutation on an object in the recorded state.

        Args:
            saves_iterators: Whether to support the iterators that only a snapshot can save.
            is_snapshot: Whether the patch is for resuming, and not for a hit.

        Raises:
            UnsupportedObjectError: The node cannot be patched in place.
        """
        accessor = get_accessor(type(self.node))
        if accessor and accessor.fill:
            return accessor.fill, self.node, (accessor.read_items(self.node),)
        adapter = self._get_adapter(saves_iterators)
        make_patch = adapter.make_snapshot_patch if is_snapshot else adapter.make_patch
        return make_patch(self.node, self.arguments_changed)

    def make_old_memory_patches(self) -> list[Patch]:
        """Return patches that repeat the writes to memory that the node no longer uses."""
        if not self.previous_tokens:
            return []
        return get_adapter(type(self.node)).make_old_memory_patches(self.node, self.previous_tokens)

    def make_restore_patch(self) -> Patch:
        """Return a patch that returns the node to its current state after any later mutation."""
        if get_accessor(type(self.node)):
            return self.make_patch()
        adapter = self._get_adapter(saves_iterators=True)
        return adapter.make_restore_patch(self.node, self.arguments_changed)

    def make_undo_patch(self) -> Patch | None:
        """Return a patch that restores the recorded state, or None if only a digest was kept."""
        accessor = get_accessor(type(self.node))
        if accessor and accessor.fill and self.previous_items is not None:
            return accessor.fill, self.node, (self.previous_items,)
        return None

    def _get_adapter(self, saves_iterators: bool) -> Adapter:
        cls = type(self.node)
        return (find_iterator_adapter(cls) if saves_iterators else None) or get_adapter(cls)


class ChangedNode(NamedTuple):
    """The stored form of a `Mutation`, which refers to the node by its index in a graph."""

    node_index: int
    arguments_changed: bool


class ContainerBatch(NamedTuple):
    """Mutable plain containers of one type, and the table that a traversal read from them."""

    accessor: ContainerAccessor
    members: list[Any]
    counts: list[int]
    columns: Columns

    def iterate_mutations(self) -> Iterator[Mutation]:
        """Yield a mutation for each member whose items are not the recorded ones."""
        counts, columns = self.accessor.read_table(self.members)
        if counts == self.counts and all(map(are_identical, columns, self.columns, strict=False)):
            return
        current_rows = iterate_rows((counts, columns))
        previous_rows = iterate_rows((self.counts, self.columns))
        for member, items, previous in zip(self.members, current_rows, previous_rows, strict=True):
            if not are_identical(items, previous):
                yield Mutation(member, previous_items=previous)


def detect_mutation(node: Any, previous: NodeDigest, current: NodeDigest) -> Mutation | None:
    """Return the mutation of `node` between the digests `previous` and `current`, if any."""
    has_objects = previous.children or previous.change_tokens or current.children
    if not has_objects and current == previous:
        return None
    count = previous.argument_child_count
    if (
        current.arguments != previous.arguments
        or current.change_tokens != previous.change_tokens
        or not are_identical(current.children[:count], previous.children[:count])
    ):
        return Mutation(node, arguments_changed=True, previous_tokens=previous.change_tokens)
    if current.state == previous.state and are_identical(current.children, previous.children):
        return None
    if previous.memory_record:
        return Mutation(node, memory_records=(previous.memory_record, current.memory_record))
    return Mutation(node)
