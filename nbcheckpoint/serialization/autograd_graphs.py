"""Notices when later code backpropagates through a tensor that a checkpoint has without its graph.

Most saved tensors with a `grad_fn` are never differentiated, so their cells must hit. Only later
code can show that a graph is needed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_collected_nodes: ContextVar[set[Any] | None] = ContextVar("collected_nodes", default=None)


@contextmanager
def collect_graph_nodes() -> Iterator[set[Any]]:
    """Yield a set that receives the `grad_fn` of each tensor that the block saves or loads."""
    nodes: set[Any] = set()
    with _collected_nodes.set(nodes):
        yield nodes


def report_graph_node(node: Any) -> None:
    """Add the `grad_fn` `node` to the set of the enclosing `collect_graph_nodes`, if any."""
    if (nodes := _collected_nodes.get()) is not None:
        nodes.add(node)


def call_on_backward(nodes: set[Any], callback: Callable[[], None]) -> None:
    """Call `callback` whenever a backward pass reaches one of `nodes`."""
    for node in nodes:
        node.register_prehook(lambda _gradients: callback())
