"""Separates a cell from the code that a kernel runs concurrently in its other subshells."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from nbcheckpoint.errors import Reason, ReasonCode
from nbcheckpoint.serialization.scopes import NOTEBOOK_SCOPE
from nbcheckpoint.tracking.hooks import Arguments, AuditListener
from nbcheckpoint.tracking.variables import VariableTracker


def is_shell_thread(thread: threading.Thread) -> bool:
    """Return whether `thread` serves the kernel's requests, for the main shell or a subshell."""
    return thread is threading.main_thread() or type(thread).__module__.startswith("ipykernel.")


def is_other_shell_thread(cell_thread: threading.Thread) -> bool:
    """Return whether the current thread serves the kernel's requests, and is not `cell_thread`."""
    thread = threading.current_thread()
    return thread is not cell_thread and is_shell_thread(thread)


def exclude_other_shells(listener: AuditListener) -> AuditListener:
    """Return a version of `listener` that ignores all subshells but the current one."""
    cell_thread = threading.current_thread()

    def filter_event(arguments: Arguments, frame: FrameType) -> None:
        if not is_other_shell_thread(cell_thread):
            listener(arguments, frame)

    return filter_event


@dataclass
class ForeignAssignments:
    """The variables that cells in other subshells have assigned while a cell runs.

    Attributes:
        target_names: The variables that their code assigns, or whose parts it assigns.
        rebound_names: The variables that any code has rebound while they ran.
    """

    target_names: frozenset[str] = field(default_factory=frozenset)
    rebound_names: frozenset[str] = field(default_factory=frozenset)

    def add_names(self, target_names: set[str], rebound_names: set[str]) -> None:
        """Add to both attributes. They are replaced, since another thread may be reading them."""
        self.target_names |= target_names
        self.rebound_names |= rebound_names

    def remove_from(self, assigned_values: dict[str, Any], variables: VariableTracker) -> None:
        """Remove from `assigned_values` what the cell of `variables` cannot have assigned."""
        for name in self._find_foreign_names(variables):
            if not variables.may_assign(name):
                assigned_values.pop(name, None)

    def iter_conflicts(self, variables: VariableTracker) -> Iterator[Reason]:
        """Yield a reason for each variable that the cell that `variables` tracks uses too."""
        foreign_names = self._find_foreign_names(variables)
        if not foreign_names:
            return
        read_names = {
            reference.path[0]
            for reference in variables.followed_references.copy()
            if reference.scope == NOTEBOOK_SCOPE and reference.path
        }
        uses_all_names = NOTEBOOK_SCOPE in variables.enumerated_scopes
        for name in sorted(foreign_names):
            if uses_all_names or name in read_names or variables.may_assign(name):
                message = f"another subshell assigned `{name}` while it ran"
                yield Reason(ReasonCode.CHANGED_INPUT, message)

    def _find_foreign_names(self, variables: VariableTracker) -> frozenset[str]:
        return self.target_names.union(
            name for name in self.rebound_names if not variables.may_assign(name)
        )
