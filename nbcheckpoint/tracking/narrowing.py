"""Keys a run by the parts of a variable that it read, if it did nothing else with the variable.

The run is tracked with whole variables. A manifest lists a narrowed variable and its parts, and
only the parts are compared. They also replace the variable for aliasing and for node indexes.
"""

from collections.abc import Iterable, Mapping
from types import FunctionType

from nbcheckpoint.serialization.bytecode import NameReference
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.part_graph import list_closure_paths
from nbcheckpoint.serialization.parts import (
    make_part_name,
    select_parts,
    split_part_name,
)
from nbcheckpoint.serialization.scopes import (
    CALL_SCOPE,
    FUNCTION_ARGUMENT,
    make_variable_name,
    split_variable_name,
)
from nbcheckpoint.serialization.selectors import Selectors
from nbcheckpoint.tracking.inputs import InputKey, InputKind, Inputs, get_whole_key
from nbcheckpoint.tracking.resolver import InputResolver

# In a worker process, the variables that these builtins read are not reported.
_EVALUATORS = ("eval", "exec")


def find_narrowed_keys(keys: Iterable[InputKey]) -> set[InputKey]:
    """Return the keys of the variables that have parts among `keys`."""
    return {get_whole_key(key) for key in keys if key.kind is InputKind.PART}


def remove_narrowed_variables(inputs: Inputs) -> Inputs:
    """Return `inputs` without the variables that have parts among them."""
    narrowed_keys = find_narrowed_keys(inputs)
    return {key: digest for key, digest in inputs.items() if key not in narrowed_keys}


def list_graph_names(inputs: Inputs) -> list[str]:
    """Return the names of the parts and of the whole variables that `inputs` are keyed by."""
    kinds = (InputKind.VARIABLE, InputKind.PART)
    return [key.name for key in remove_narrowed_variables(inputs) if key.kind in kinds]


def list_references(inputs: Inputs) -> list[NameReference]:
    """Return a reference for each part, and each whole variable, that `inputs` are keyed by."""
    references = []
    for variable_name, selectors in map(split_part_name, list_graph_names(inputs)):
        scope, name = split_variable_name(variable_name)
        references.append(NameReference(scope, (name, *selectors)))
    return references


def select_read_parts(
    graphs: Mapping[str, ObjectGraph], references: Iterable[NameReference], resolver: InputResolver
) -> dict[str, dict[str, ObjectGraph]]:
    """Return the graphs of the parts, by name, of each variable that can be narrowed to them.

    Args:
        graphs: The initial graphs of the variables that a run has read and cannot have assigned.
        references: All references that the run could follow.
        resolver: The resolver that built `graphs`.
    """
    paths_by_variable: dict[str, set[Selectors]] = {}
    for scope, path in references:
        if path[0] in _EVALUATORS:
            return {}
        if scope != CALL_SCOPE or path[0] == FUNCTION_ARGUMENT:  # The call's key covers the rest.
            paths_by_variable.setdefault(make_variable_name(scope, path[0]), set()).add(path[1:])
    part_graphs = {}
    for name, graph in graphs.items():
        if graph.unreadable_reason or graph.is_released or resolver.graphs.get(name) is not graph:
            continue
        paths: Iterable[Selectors] = paths_by_variable.get(name, ())
        if paths and type(graph.root) is FunctionType:
            paths = list_closure_paths(graph.root)
        parts = select_parts(graph.root, paths)
        if parts and resolver.get_value(name) is graph.root and not graph.find_mutations():
            part_names = (make_part_name(name, part.selectors) for part in parts)
            part_graphs[name] = {
                part_name: resolver.get_graph(part_name).copy_without_tracking()
                for part_name in part_names
            }
    return part_graphs


def find_reached_variables(
    graphs: Mapping[str, Mapping[str, ObjectGraph]], references: Iterable[NameReference]
) -> set[str]:
    """Return the variables that `references` lead to, given the `graphs` of each variable."""
    reached_names = set()
    worklist = list(references)
    for scope, path in worklist:
        name = make_variable_name(scope, path[0])
        if name not in reached_names:
            reached_names.add(name)
            for graph in graphs.get(name, {}).values():
                worklist += graph.read_references
    return reached_names
