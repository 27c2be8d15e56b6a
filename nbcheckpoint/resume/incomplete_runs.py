"""The inputs that an incomplete run has changed in this process, or that `restore` has loaded.

They no longer have the digests that the run started with. Their initial graphs are kept, and
substitute for them if the code runs again while they are still as the run left them.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from nbcheckpoint.resume.state import ResumeState
from nbcheckpoint.serialization.loader import LoadedState
from nbcheckpoint.serialization.object_graph import ObjectGraph, RestoredGraph
from nbcheckpoint.serialization.saved_state import TABLES_NAME
from nbcheckpoint.serialization.scopes import UNBOUND
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.tracking.inputs import (
    UNDEFINED_DIGEST,
    InputKey,
    InputKind,
    Inputs,
    make_variable_key,
    parse_inputs,
    parse_keys,
    select_names,
)
from nbcheckpoint.tracking.random_state import GENERATORS, RandomStates, set_random_states
from nbcheckpoint.tracking.resolver import InputResolver


@dataclass
class IncompleteRunState:
    """The inputs that the run `run_id` changed, as they were at its start and at its end.

    Attributes:
        initial_graphs: The variables that the run rebound or mutated, at its start.
        initial_random_states: The global generators at its start.
        final_digests: The digests, at its end, of the inputs that it may have changed.
        final_values: The value, at its end, of each variable in `initial_graphs`.
        restored_snapshot_id: The snapshot that `restore` loaded; empty if the run was here.
        unchanged_inputs: The inputs, other than variables, that `create_resolver` last found to be
            as the run left them.
    """

    run_id: str
    initial_graphs: dict[str, ObjectGraph]
    initial_random_states: RandomStates
    final_digests: Inputs
    final_values: dict[str, Any]
    restored_snapshot_id: str = ""
    unchanged_inputs: set[InputKey] = field(default_factory=set)

    def create_resolver(self, resolver: InputResolver) -> InputResolver:
        """Return a copy of `resolver` with the initial graph of each variable unchanged since."""
        unchanged = {
            key
            for key, digest in self.final_digests.items()
            if resolver.compute_digest(key) == digest
        }
        graphs = {
            name: graph
            for name, graph in self.initial_graphs.items()
            if make_variable_key(name) in unchanged
            and resolver.get_graph(name).root is self.final_values[name]
        }
        self.unchanged_inputs = {key for key in unchanged if key.kind is not InputKind.VARIABLE}
        return resolver.with_graphs(graphs)

    def get_substituted_graphs(self, resolver: InputResolver) -> dict[str, ObjectGraph]:
        """Return the initial graphs that `resolver` uses."""
        return {
            name: graph
            for name, graph in self.initial_graphs.items()
            if resolver.graphs.get(name) is graph
        }

    def restore_initial_bindings(self, resolver: InputResolver) -> None:
        """Reset the generators, and the variables that `resolver` substitutes, to the start."""
        for name, graph in self.get_substituted_graphs(resolver).items():
            resolver.scopes.set_value(name, graph.root)
        names = select_names(InputKind.RANDOM_STATE, self.unchanged_inputs)
        states = self.initial_random_states
        set_random_states({name: state for name, state in states.items() if name in names})


_incomplete_runs: dict[str, IncompleteRunState] = {}  # by series


def get_incomplete_run(series: str) -> IncompleteRunState | None:
    """Return the state that the last run of `series` left in this process, if it was incomplete."""
    return _incomplete_runs.get(series)


def discard_incomplete_run(series: str) -> None:
    """Release the state that the last run of `series` left, if there is any."""
    _incomplete_runs.pop(series, None)


def record_incomplete_run(
    snapshot: Checkpoint,
    initial_graphs: dict[str, ObjectGraph],
    initial_random_states: RandomStates,
    resolver: InputResolver,
) -> IncompleteRunState:
    """Record, and return, the state in which the run that wrote `snapshot` has left its inputs.

    Args:
        initial_graphs: The variables that the run has read, as they were at its start.
        initial_random_states: The global generators at its start.
        resolver: A resolver that was created after the run's end.
    """
    changed_graphs = {
        name: graph
        for name, graph in initial_graphs.items()
        if resolver.scopes.get_value(name) is not graph.root or graph.find_mutations()
    }
    keys = [
        *map(make_variable_key, changed_graphs),
        *(InputKey(InputKind.RANDOM_STATE, name) for name in GENERATORS),
        *_select_process_inputs(parse_keys(snapshot.manifest.inputs)),
    ]
    state = _incomplete_runs[snapshot.series] = IncompleteRunState(
        run_id=snapshot.manifest.run_id,
        initial_graphs=changed_graphs,
        initial_random_states=initial_random_states,
        final_digests={key: resolver.compute_digest(key) for key in keys},
        final_values={name: resolver.get_graph(name).root for name in changed_graphs},
    )
    return state


def record_restored_snapshot(
    snapshot: Checkpoint,
    loaded_state: LoadedState,
    resolver_before: InputResolver,
    resolver_after: InputResolver,
) -> None:
    """Record that `snapshot` was restored, so that running its code again resumes from it.

    An input that was here in its initial state has a graph in `resolver_before`. The graph of any
    other is reconstructed from the snapshot.

    Args:
        loaded_state: The values of `snapshot`, which have been applied.
        resolver_before: The resolver with which they were loaded.
        resolver_after: A resolver for the variables as they are now.
    """
    manifest = snapshot.manifest
    inputs = parse_inputs(manifest.inputs)
    saved_state = loaded_state.state
    resume_state = ResumeState.from_checkpoint(snapshot)
    tables = loaded_state.values.get(TABLES_NAME, {})
    changed_names = {*saved_state.mutated_inputs, *saved_state.assigned_variables}
    graphs: dict[str, ObjectGraph] = {}
    for name in changed_names.intersection(manifest.variables_read):
        if loaded_state.is_linked and name in saved_state.linked_inputs:
            graphs[name] = resolver_before.get_graph(name)
        elif name in tables or name in resume_state.node_counts:
            digest = inputs[make_variable_key(name)]
            if digest == UNDEFINED_DIGEST:
                table = [UNBOUND]
            else:
                # The last element of a table is the root.
                table = tables.get(name) or _create_placeholders(resume_state.node_counts[name] + 1)
            changed_nodes = resume_state.changed_nodes.get(name, [])
            graphs[name] = RestoredGraph(table, digest, changed_nodes, resolver_after.secrets)
    record_incomplete_run(snapshot, graphs, {}, resolver_after).restored_snapshot_id = snapshot.id


def _select_process_inputs(keys: Iterable[InputKey]) -> list[InputKey]:
    """Return the `keys` that a run may change in its process, apart from variables."""
    kinds = (
        InputKind.ENVIRONMENT,
        InputKind.LIBRARY_ENVIRONMENT,
        InputKind.SCOPE_NAMES,
        InputKind.SETTING,
        InputKind.OPEN_FIGURES,
        InputKind.LIBRARY_STATEMENTS,
        InputKind.LIBRARY_VALUES,
    )
    return [key for key in keys if key.kind in kinds]


def _create_placeholders(count: int) -> list[Any]:
    return [object() for _ in range(count)]
