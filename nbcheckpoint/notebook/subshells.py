"""The cells that run concurrently in a kernel's subshells, and the variables that they assign."""

import ast
import threading
from dataclasses import dataclass, field

from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult

from nbcheckpoint.instrumentation.ast_utils import INTERNAL_NAME_PREFIX
from nbcheckpoint.notebook.autosave import is_nested_cell
from nbcheckpoint.notebook.cell import NESTED_SCOPE_NODES, CheckpointedCell
from nbcheckpoint.serialization.scopes import UNBOUND, Namespace
from nbcheckpoint.tracking.hooks import unwrap_hooked


@dataclass
class _RunningCell:
    info: ExecutionInfo
    trees: list[ast.Module] = field(default_factory=list)
    # The variables when it began to overlap the checkpointed cell; None if it does not overlap it.
    initial_variables: Namespace | None = None


class SubshellMonitor:
    """The outermost running cell of each thread of a shell whose variables are `namespace`.

    It tells a checkpointed cell which variables the cells of other threads assign while it runs.
    """

    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace
        self._cells: dict[threading.Thread, _RunningCell] = {}

    @property
    def is_any_cell_running(self) -> bool:
        """Whether a cell is running in any subshell."""
        return any(thread.is_alive() for thread in self._cells.copy())

    def handle_cell_start(self, info: ExecutionInfo) -> None:
        """Record that the current thread starts the cell `info`."""
        self._cells.setdefault(threading.current_thread(), _RunningCell(info))

    def record_tree(self, tree: ast.Module) -> None:
        """Record that the current thread is about to run `tree`."""
        if running := self._cells.get(threading.current_thread()):
            running.trees.append(tree)

    def report_assignments(self, cell: CheckpointedCell) -> None:
        """Tell `cell` what the cells of other threads have assigned so far, or are about to."""
        for thread, running in self._cells.copy().items():
            if thread is cell.thread:
                continue
            current = self._namespace.copy()
            if running.initial_variables is None:
                running.initial_variables = current
            initial = running.initial_variables
            rebound_names = {
                name
                for name in initial.keys() | current.keys()
                if not str(name).startswith(INTERNAL_NAME_PREFIX)
                and unwrap_hooked(initial.get(name, UNBOUND))
                is not unwrap_hooked(current.get(name, UNBOUND))
            }
            target_names = set[str]().union(*map(find_target_names, running.trees))
            cell.record_foreign_assignments(target_names, rebound_names)

    def handle_cell_end(self, result: ExecutionResult | None) -> None:
        """Record that the current thread has finished the cell with `result`."""
        thread = threading.current_thread()
        if thread in self._cells and not is_nested_cell(result, self._cells[thread].info):
            del self._cells[thread]


def find_target_names(node: ast.AST) -> set[str]:
    """Return the global variables that `node` assigns or deletes, or whose parts it does."""
    if isinstance(node, ast.comprehension):
        return find_target_names(node.iter)
    if isinstance(node, NESTED_SCOPE_NODES):
        return set() if isinstance(node, ast.Lambda) else {node.name}
    if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
        while isinstance(node, ast.Attribute | ast.Subscript):
            node = node.value
        if isinstance(node, ast.Name):
            return {node.id}
    return set[str]().union(*map(find_target_names, ast.iter_child_nodes(node)))
