"""Detects results of `id` in a run's values. They denote no object after a hit or a resume."""

from collections.abc import Mapping
from typing import Any, override

from nbcheckpoint.errors import Reason, ReasonCode
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.scopes import format_variable_name
from nbcheckpoint.serialization.secrets import SecretRegistry


class _IntegerGraph(ObjectGraph):
    """The graph of `root`, which also collects the `integers` in its plain containers."""

    def __init__(self, root: Any, secrets: SecretRegistry) -> None:
        self.integers: set[int] = set()
        super().__init__(root, secrets)

    @override
    def _visit_atoms(self, atoms: list[Any], has_strings: bool) -> list[list[Any]]:
        self.integers.update(atom for atom in atoms if type(atom) is int)
        return super()._visit_atoms(atoms, has_strings)


def find_stored_identity(values: Mapping[str, Any], secrets: SecretRegistry) -> Reason | None:
    """Return a reason if one of `values`, by variable, has the `id` of an object in any of them."""
    graphs = {name: _IntegerGraph(value, secrets) for name, value in values.items()}
    identities = set[int]().union(*(map(id, graph.nodes) for graph in graphs.values()))
    for name, graph in graphs.items():
        if not graph.integers.isdisjoint(identities):
            message = f"`{format_variable_name(name)}` holds the `id` of an object"
            return Reason(ReasonCode.UNREADABLE_INPUT, message)
    return None
