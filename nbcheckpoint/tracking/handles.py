"""Compares the handles among a cell's inputs before and after its run, and repeats the changes.

Their initial state is an input of a result. It is none of a snapshot, since the interrupted run
may have changed it.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from nbcheckpoint.errors import Reason, ReasonCode
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.tracking.files.digests import compute_names_digest
from nbcheckpoint.tracking.inputs import (
    InputKey,
    InputKind,
    Inputs,
    get_whole_key,
    make_variable_key,
)

# The `variable` and the node `index` of a handle, its `type`, and its `old` and `new` state.
# `is_repeatable` says whether a hit can set the new state.
type HandleChange = dict[str, Any]


def find_handle_changes(
    graphs: Mapping[str, ObjectGraph], resumed_changes: Iterable[HandleChange]
) -> list[HandleChange]:
    """Return how the handles in the variables with `graphs` have changed since the run began.

    Args:
        resumed_changes: The result of this function for the snapshot that the run has resumed.
    """
    old_states = {
        (change["variable"], change["index"]): change["old"] for change in resumed_changes
    }
    changes = []
    for name, graph in graphs.items():
        for handle, state, recorded_state in graph.handles:
            index = graph.get_node_index(handle)
            old, new = old_states.get((name, index), recorded_state), state.read(handle)
            if old != new and index is not None:
                changes.append(
                    {"variable": name, "index": index, "type": type(handle).__name__}
                    | {"old": old, "new": new, "is_repeatable": bool(state.write)}
                )
    return changes


def collect_handle_inputs(
    graphs: Mapping[str, ObjectGraph],
    read_graphs: Mapping[str, ObjectGraph],
    changes: list[HandleChange],
) -> Inputs:
    """Return an input for each variable in which a run has read or changed a handle.

    Args:
        graphs: The graphs of its whole input variables.
        read_graphs: The same, with the parts that it read in place of their variables.
        changes: The result of `find_handle_changes`.
    """
    names = {change["variable"] for change in changes}
    names.update(
        get_whole_key(make_variable_key(name)).name
        for name, graph in read_graphs.items()
        if graph.handles
    )
    inputs = {}
    for name in sorted(names.intersection(graphs)):
        old_states = {
            change["index"]: change["old"] for change in changes if change["variable"] == name
        }
        inputs[InputKey(InputKind.HANDLES, name)] = compute_handle_digest(graphs[name], old_states)
    return inputs


def compute_handle_digest(graph: ObjectGraph, states: Mapping[Any, Any] = frozendict()) -> str:
    """Return the digest of the handles in `graph`. `states` replace some, by node index."""
    recorded_states = {graph.get_node_index(handle): state for handle, _, state in graph.handles}
    recorded_states.pop(None, None)
    items = sorted({**recorded_states, **states}.items())
    return compute_names_digest([json.dumps(items, sort_keys=True)])


def iter_handle_reasons(changes: Iterable[HandleChange]) -> Iterator[Reason]:
    """Yield a reason for each of `changes` that a hit cannot repeat."""
    for change in changes:
        if not change["is_repeatable"]:
            subject = f"the state of the {change['type']} in `{change['variable']}`"
            yield Reason(
                ReasonCode.CHANGED_INPUT, f"it changes {subject}, which a hit cannot repeat"
            )


def bind_handle_changes(
    changes: Iterable[HandleChange], get_graph: Callable[[str], ObjectGraph]
) -> list[Callable[[], Any]]:
    """Return functions that repeat `changes` on the handles in the graphs from `get_graph`."""
    functions: list[Callable[[], Any]] = []
    for change in changes:
        graph = get_graph(change["variable"])
        for handle, state, _ in graph.handles:
            is_same_type = type(handle).__name__ == change["type"]
            if state.write and is_same_type and graph.get_node_index(handle) == change["index"]:
                functions.append(partial(state.write, handle, change["new"]))
    return functions
