"""The mapping from an unfinished run's input objects to the objects that autosave restores.

A snapshot identifies the input objects that it patches by their node indexes at the start of the
run. To resume in another kernel and preserve the aliases of other variables, each index must
resolve to the restored object.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any, NamedTuple, Self

from nbcheckpoint.interrupts import defer_interrupts
from nbcheckpoint.resume.incomplete_runs import get_incomplete_run, record_restored_snapshot
from nbcheckpoint.resume.state import ResumeState
from nbcheckpoint.serialization.adapter import apply_patches
from nbcheckpoint.serialization.loader import LoadedState
from nbcheckpoint.serialization.mutations import Mutation
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.pickler import is_definition
from nbcheckpoint.serialization.saved_state import TABLES_NAME
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.tracking.resolver import InputResolver

# Every index repeats the mapping, so it must not have a range for each item of a shuffled list.
_MAX_MAPPING_SIZE = 5000


class NodeRange(NamedTuple):
    """Consecutive nodes of an input whose indexes all differ by `offset` in the current graph."""

    length: int
    offset: int | None  # None if the current graph does not have the nodes


@dataclass
class NodeMapping:
    """The current locations of the objects that a run's inputs had at its start.

    Attributes:
        owner_names: The variables that now contain the objects.
        fingerprint: Of the combined graph of those variables.
        ranges: For each input, its nodes in order.
        late_mutations: For each input, the indexes of the containers that the run first mutated
            after its snapshot.
    """

    owner_names: list[str]
    fingerprint: str
    ranges: dict[str, list[NodeRange]]
    late_mutations: dict[str, list[int]]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Build a mapping from its stored `fields`."""
        ranges = {
            name: [NodeRange(*pair) for pair in pairs]
            for name, pairs in fields["stretches"].items()
        }
        return cls(fields["holders"], fields["fingerprint"], ranges, fields["late"])

    def to_json(self) -> dict[str, Any]:
        """Return the fields in their stored spelling."""
        return {
            "holders": self.owner_names,
            "fingerprint": self.fingerprint,
            "stretches": self.ranges,
            "late": self.late_mutations,
        }


def map_input_nodes(
    snapshot: Checkpoint, saved_names: Iterable[str], resolver: InputResolver
) -> NodeMapping | None:
    """Locate the input objects of the run that saved `snapshot` and has just stopped.

    Args:
        saved_names: The variables to search for objects that the inputs no longer contain.

    Returns:
        None if the mutations after `snapshot` cannot be undone, or if the mapping is too large.
    """
    incomplete_run = get_incomplete_run(snapshot.series)
    if not incomplete_run or incomplete_run.run_id != snapshot.summary.run_id:
        return None
    changed_nodes = ResumeState.from_checkpoint(snapshot).changed_nodes
    initial_graphs = {
        name: graph
        for name, graph in incomplete_run.initial_graphs.items()
        if name in changed_nodes
    }
    patched_ids = {
        id(graph.nodes[changed_node.node_index])
        for name, graph in initial_graphs.items()
        for changed_node in changed_nodes[name]
    }
    late_mutations = {}
    for name, graph in initial_graphs.items():
        mutations = [
            mutation for mutation in graph.find_mutations() if id(mutation.node) not in patched_ids
        ]
        can_locate_root = graph.get_node_index(
            graph.root
        ) is not None or graph.root is resolver.scopes.get_value(name)
        if not can_locate_root or not all(map(Mutation.make_undo_patch, mutations)):
            return None
        late_mutations[name] = [graph.get_node_index(mutation.node) or 0 for mutation in mutations]

    owner_names = list(initial_graphs)
    current_graph = _build_combined_graph(owner_names, resolver)
    detached_ids = {
        id(node)
        for graph in initial_graphs.values()
        for node in graph.nodes
        if current_graph.get_node_index(node) is None
    }
    if detached_ids:
        owner_names += [
            name
            for name in saved_names
            if not detached_ids.isdisjoint(map(id, resolver.get_graph(name).nodes))
        ]
        current_graph = _build_combined_graph(owner_names, resolver)
    ranges = {name: _compute_ranges(graph, current_graph) for name, graph in initial_graphs.items()}
    size = sum(len(ranges[name]) + len(late_mutations[name]) for name in initial_graphs)
    if current_graph.unreadable_reason or size > _MAX_MAPPING_SIZE:
        return None
    return NodeMapping(owner_names, current_graph.fingerprint, ranges, late_mutations)


def link_restored_inputs(
    mapping: NodeMapping, snapshot: Checkpoint, loaded_state: LoadedState, resolver: InputResolver
) -> bool:
    """Register the live objects as the inputs of the run of `snapshot`, so that it can resume.

    Args:
        loaded_state: The contents of `snapshot`, with its own copies of the input objects.

    Returns:
        False, with nothing changed, if the live objects are not as `mapping` describes them.
    """
    node_tables = loaded_state.values.get(TABLES_NAME, {})
    current_graph = _build_combined_graph(mapping.owner_names, resolver)
    if (
        current_graph.fingerprint != mapping.fingerprint
        or node_tables.keys() != mapping.ranges.keys()
    ):
        return False

    live_objects: dict[int, Any] = {}  # by the id of the snapshot's copy
    for name, table in node_tables.items():
        live_objects[id(table[-1])] = resolver.scopes.get_value(name)  # The root is last.
        offsets = (offset for length, offset in mapping.ranges[name] for _ in range(length))
        for index, offset in enumerate(offsets):
            copy = table[index]
            live_objects[id(copy)] = copy if offset is None else current_graph.nodes[index + offset]

    def resolve_copy(copy: object) -> Any:
        return live_objects.get(id(copy), copy)

    # Each container with a late mutation, and the items that it had at the snapshot.
    snapshot_contents = [
        (resolve_copy(node_tables[name][index]), _read_items(node_tables[name][index]))
        for name, indexes in mapping.late_mutations.items()
        for index in indexes
    ]
    # An object that the run has dropped remains a copy, so it must not contain a replaced copy.
    copies = chain(*node_tables.values(), *(items for _, items in snapshot_contents))
    dropped = [copy for copy in copies if resolve_copy(copy) is copy and not is_definition(copy)]
    nested_nodes = ObjectGraph(dropped, resolver.secrets).nodes
    if any(resolve_copy(node) is not node and not is_definition(node) for node in nested_nodes):
        return False

    for name, table in node_tables.items():
        table[:] = map(resolve_copy, table)
        resolver.get_graph(name)  # Memoize the current graph before the containers are reverted.
    # The run's graphs can roll those containers back only if they are built from that state.
    redo_patches = [Mutation(container).make_restore_patch() for container, _ in snapshot_contents]
    undo_patches = (
        Mutation(container, previous_items=list(map(resolve_copy, items))).make_undo_patch()
        for container, items in snapshot_contents
    )
    with defer_interrupts():
        try:
            apply_patches(filter(None, undo_patches))
            record_restored_snapshot(snapshot, loaded_state, resolver, resolver)
        finally:
            apply_patches(redo_patches)
    return True


def _read_items(container: object) -> list[Any]:
    """Return the items of a builtin `container` or plain instance, as a patch would set them."""
    _, _, arguments = Mutation(container).make_patch()
    items: list[Any] = arguments[0]
    return items


def _build_combined_graph(variable_names: list[str], resolver: InputResolver) -> ObjectGraph:
    return ObjectGraph(list(map(resolver.scopes.get_value, variable_names)), resolver.secrets)


def _compute_ranges(initial_graph: ObjectGraph, current_graph: ObjectGraph) -> list[NodeRange]:
    """Run-length encode the offset of each node of `initial_graph` in `current_graph`."""
    offsets: list[int | None] = [None] * len(initial_graph.nodes)
    for initial_index, current_index in initial_graph.find_shared_nodes(current_graph):
        offsets[initial_index] = current_index - initial_index
    return [NodeRange(len(list(run)), offset) for offset, run in groupby(offsets)]
