"""Patches for sets and dicts whose keys a run has mutated.

A hit builds such a container before it patches the keys, so the container would index them by
their old hashes. A tuple also caches its hash, so a key that is a tuple must be replaced by a copy.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from nbcheckpoint._cpython import get_slot_names, has_instance_dict
from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization import reconstructors
from nbcheckpoint.serialization.adapter import Patch
from nbcheckpoint.serialization.containers import ATOMIC_TYPES, get_accessor
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.reconstruction.containers import (
    depends_on_user_hash,
    has_cached_user_hash,
    has_user_hash,
)
from nbcheckpoint.serialization.secrets import SecretRegistry


class _HashedContainerGraph(ObjectGraph):
    """A graph that collects the sets and dicts with non-atomic keys.

    Attributes:
        hashed_containers: Those sets and dicts, once for each reference.
        tuple_reference_counts: By `id`, the references to each tuple that caches a user's hash.
    """

    def __init__(self, root: Any, secrets: SecretRegistry) -> None:
        self.hashed_containers: list[Any] = []
        self.tuple_reference_counts: Counter[int] = Counter()
        super().__init__(root, secrets)

    def _visit_group(self, cls: type, group: list[Any]) -> list[Any]:
        if issubclass(cls, tuple):
            self.tuple_reference_counts.update(map(id, filter(has_cached_user_hash, group)))
        if issubclass(cls, set | frozenset | dict | frozendict):
            self.hashed_containers += (
                container
                for container in group
                if not ATOMIC_TYPES.issuperset(map(type, container))
            )
        return super()._visit_group(cls, group)


def add_rehash_patches(
    patches: list[Patch],
    mutated_graphs: Iterable[ObjectGraph],
    values: list[Any],
    secrets: SecretRegistry,
) -> list[Patch]:
    """Return `patches`, followed by patches that refill each container whose keys they may mutate.

    Args:
        mutated_graphs: The graphs of the inputs that `patches` apply to.
        values: The assigned values, which may contain such containers too.

    Raises:
        UnsupportedObjectError: Such a container or its keys cannot be rebuilt.
    """
    keys: list[Any] = []
    for graph in mutated_graphs:
        if key_classes := set(filter(has_user_hash, set(map(type, graph.nodes)))):
            keys += (node for node in graph.nodes if type(node) in key_classes)
    if not keys:
        return patches
    key_graph = ObjectGraph(keys, secrets)
    targets = [target for _, target, _ in patches]
    if all(key_graph.get_node_index(target) is None for target in targets):
        return patches

    refills: dict[int, Patch] = {}
    for container in _HashedContainerGraph([values, patches], secrets).hashed_containers:
        accessor = get_accessor(type(container))
        if accessor and accessor.fill:
            arguments = accessor.fill, accessor.read_items(container)
            refills[id(container)] = reconstructors.refill_with_new_tuples, container, arguments
        elif any(map(depends_on_user_hash, container)):
            raise UnsupportedObjectError(
                f"a {type(container).__name__} has keys that are changed in place"
            )
    _check_tuple_keys(_HashedContainerGraph([values, targets], secrets))
    return [*(patch for patch in patches if id(patch[1]) not in refills), *refills.values()]


def _check_tuple_keys(graph: _HashedContainerGraph) -> None:
    """Raise `UnsupportedObjectError` if a tuple key in `graph` cannot be replaced by a copy."""
    containers = {id(container): container for container in graph.hashed_containers}.values()
    keys = [key for container in containers for key in container if has_cached_user_hash(key)]
    for key in keys:  # The list grows, to include nested tuples.
        keys += filter(has_cached_user_hash, key)
    key_counts = Counter(map(id, keys))
    for key in keys:
        has_attributes = has_instance_dict(type(key)) or get_slot_names(type(key))
        if has_attributes or graph.tuple_reference_counts[id(key)] > key_counts[id(key)]:
            raise UnsupportedObjectError(
                "a tuple that is used as a key contains an object that was changed in place"
            )
