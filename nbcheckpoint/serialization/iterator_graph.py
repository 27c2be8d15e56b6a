"""The graph of an input that is unreadable only because it contains unfinished iterators."""

from typing import Any, override

from nbcheckpoint.serialization.adapter import Adapter
from nbcheckpoint.serialization.adapters.iterator_state import find_iterator_adapter
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.retries import InputGraph
from nbcheckpoint.serialization.secrets import SecretRegistry


class IteratorGraph(InputGraph):
    """A graph that includes the state of generators and other unfinished iterators."""

    @override
    def _get_adapter(self, cls: type) -> Adapter:
        return find_iterator_adapter(cls) or super()._get_adapter(cls)


def build_input_graph(value: Any, secrets: SecretRegistry) -> ObjectGraph:
    """Return the graph of `value`, which is an `IteratorGraph` if only that can read all of it.

    Such a graph still has an `unreadable_reason`, since only a snapshot can use its fingerprint.
    """
    graph = InputGraph(value, secrets)
    if not graph.unreadable_reason:
        return graph
    iterator_graph = IteratorGraph(value, secrets)
    if iterator_graph.unreadable_reason:
        return graph
    iterator_graph.unreadable_reason = graph.unreadable_reason
    return iterator_graph
