"""Snapshots that save the unfinished iterators, instead of recreating and replaying them.

Recreating suits an iterator that only a `for` statement advances, and survives an edit. Saving
also covers `next`, an iterator from an earlier cell, and a `DataLoader` with persistent workers.
"""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.resume.loops import ActiveLoop
from nbcheckpoint.resume.run_point import RunPoint
from nbcheckpoint.serialization.adapters.iterator_state import (
    WORKER_RESTART_QUEUE,
    is_reopenable_file,
)
from nbcheckpoint.serialization.capture import CaptureRequest
from nbcheckpoint.serialization.iterator_graph import IteratorGraph
from nbcheckpoint.serialization.iterators import list_persistent_iterators
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.tracking.hooks import resume_tracking
lazy from nbcheckpoint.serialization.reconstruction import data_loader

# The internal value of every such snapshot: the queue of workers, and the persistent iterators.
SAVED_ITERATORS_NAME = "<workers>"


def must_save_iterators(input_graphs: Iterable[ObjectGraph], loops: Iterable[ActiveLoop]) -> bool:
    """Return whether an input or one of `loops` has an iterator that cannot be recreated."""
    return any(loop.has_persistent_workers for loop in loops) or any(
        type(graph) is IteratorGraph or list_persistent_iterators(graph.list_adapted_nodes())
        for graph in input_graphs
    )


def request_saved_iterators(request: CaptureRequest, input_graphs: Iterable[ObjectGraph]) -> None:
    """Make `request` save iterators, including those of the loaders in `input_graphs`."""
    nodes = (pair for graph in input_graphs for pair in graph.list_adapted_nodes())
    request.saves_iterators = True
    request.linked_only_variables.add(SAVED_ITERATORS_NAME)
    value = WORKER_RESTART_QUEUE, list_persistent_iterators(nodes)
    request.assigned_values[SAVED_ITERATORS_NAME] = value


def convert_to_saved_loops(point: RunPoint) -> RunPoint:
    """Return a copy of `point` in which each loop that cannot be replayed saves its iterator."""
    frames = [part._replace(loops=list(map(_convert_loop, part.loops))) for part in point.frames]
    return replace(point, frames=frames)


def restart_workers(saved_values: Mapping[str, Any]) -> None:
    """Start the workers of each `DataLoader` iterator that was loaded with `saved_values`.

    Raises:
        UnsupportedObjectError: The workers do not repeat their batches.
    """
    queue, _ = saved_values.get(SAVED_ITERATORS_NAME, ((), ()))
    with resume_tracking():  # The files that the workers read are inputs.
        for iterator, state in queue:
            data_loader.restart_workers(iterator, state)


def replace_with_target(name: str, value: Any, saved: Any, secrets: SecretRegistry) -> bool:
    """Let `saved` replace the file `value`, which entering a `with` again has bound to `name`.

    Saved readers may refer to `saved`, so leaving the block closes it instead. Return whether
    `value` is such a file.

    Raises:
        UnsupportedObjectError: `saved` has another iterator, which `value` cannot take over.
    """
    if is_reopenable_file(saved) and is_reopenable_file(value):
        value.close()
        value.close = saved.close
        return True
    if ObjectGraph(saved, secrets).unreadable_reason:
        raise UnsupportedObjectError(f"`{name}` starts again when its `with` is entered again")
    return False


def _convert_loop(loop: ActiveLoop) -> ActiveLoop:
    if loop.is_saved or _can_replay(loop):
        return loop
    saved_loop = copy.copy(loop)
    saved_loop.is_saved = True
    saved_loop.sources = []
    saved_loop.entry_state = None
    saved_loop.element_graph = None
    saved_loop.unresumable_reason = None
    return saved_loop


def _can_replay(loop: ActiveLoop) -> bool:
    """Return whether the iterable of `loop` can be evaluated again beside the saved iterators."""
    entry_state = loop.entry_state
    if not entry_state or loop.unresumable_reason or loop.has_persistent_workers:
        return False
    try:
        entry_state.make_rollback()
    except UnsupportedObjectError:
        return False
    return not entry_state.has_iterators()
