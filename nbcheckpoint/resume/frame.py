"""The live state of one execution of instrumented code, which snapshots store as `FrameState`."""

import ast
import copy
import operator
import os
import sys
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import CellType, FrameType, FunctionType
from typing import Any, NamedTuple, Self, override

from nbcheckpoint._cpython import get_environment_snapshot
from nbcheckpoint.errors import Reason, ReasonCode
from nbcheckpoint.instrumentation.ast_utils import get_read_names
from nbcheckpoint.instrumentation.call_sites import CallSite, CallTable
from nbcheckpoint.instrumentation.code_scope import LOCAL_SCOPE
from nbcheckpoint.instrumentation.functions import InstrumentedFunction
from nbcheckpoint.instrumentation.resume_tree import UnsavedVariables, plan_reexecution
from nbcheckpoint.instrumentation.safepoints import InstrumentedCode, Safepoint, get_target_variable
from nbcheckpoint.resume.entry_state import EntryState
from nbcheckpoint.resume.loops import ELEMENT_REASON, ActiveLoop, LoopTracker
from nbcheckpoint.resume.schedule import SnapshotSchedule
from nbcheckpoint.resume.state import FrameState, ResumeState, select_frame_values
from nbcheckpoint.serialization.bytecode import AttributePath
from nbcheckpoint.serialization.containers import has_exact_type
from nbcheckpoint.serialization.scopes import (
    UNBOUND,
    Namespace,
    Scopes,
    make_variable_name,
    split_variable_name,
)
from nbcheckpoint.tracking.resolver import InputResolver
from nbcheckpoint.tracking.setting_tracker import (
    SettingChanges,
    SettingStates,
    find_setting_changes,
    read_settings,
)
from nbcheckpoint.tracking.variables import StatementEffects

# A statement records its calls while it has credit. Each execution costs one unit, and so does
# each `_SECONDS_PER_CREDIT` of a short one. An execution that could hold a snapshot restores all.
_MAX_CALL_CREDIT = 32
_MAX_CALL_CREDIT_FOR_COUNTED_ITEMS = 200
_SECONDS_PER_CREDIT = 0.005
_MIN_LONG_STATEMENT_SECONDS = 0.1

# Returns a context manager that surrounds a snapshot, and gives the state of a library's loop.
type StateCapture = Callable[[], AbstractContextManager[Any]]


@dataclass
class LibraryLoop:
    """The library's loop `name`, as its last call of `LibraryCall.reach_safepoint` described it."""

    name: str
    finished_count: int = 0
    total: int | None = None
    capture: StateCapture = nullcontext
    variables: Mapping[str, Any] = frozendict()
    ignores_tasks: bool = False


@dataclass
class PendingCall:
    """The call of `target` at `site`, which has begun and not returned.

    Attributes:
        is_resumed: Whether it continues a call that a snapshot was taken in.
        library_name, library_state: The library's loop that this snapshot holds, if any.
        library_loop: The library's loop that has started during the call, if any.
    """

    site: CallSite
    target: Any
    is_resumed: bool = False
    library_name: str = ""
    library_state: Any = None
    library_loop: LibraryLoop | None = None


class CodeProfile:
    """What all frames of `code` share in one run. It is the body of `function`, if there is one.

    Args:
        calls: The call sites of `code`.
        counts_items: Whether an option counts items, so that timing should matter less.

    Attributes:
        call_flags: By index, whether a statement records its calls.
        tail_index: The first safepoint after which a function has been seen to return quickly.
        changes_state: By `with` statement, whether entering it changed any state.
    """

    def __init__(
        self,
        code: InstrumentedCode,
        calls: CallTable,
        function: InstrumentedFunction | None = None,
        *,
        counts_items: bool,
    ) -> None:
        self.code = code
        self.calls = calls
        self.function = function
        self.call_flags = [True] * len(calls.statements)
        self.tail_index = len(code.safepoints)
        self.changes_state: dict[ast.stmt, bool] = {}
        boundaries = [point for point in code.safepoints if point.is_boundary]
        self.boundary_indexes = [point.index for point in boundaries]
        self.item_end_indexes = [point.index for point in boundaries if point.ends_item]
        self.outside_loops_indexes = [
            point.index for point in boundaries if not point.enclosing_loops
        ]
        self.has_loop_statement = not all(site.is_comprehension for site in code.loops)
        self._counts_items = counts_items
        self._max_credit = _MAX_CALL_CREDIT_FOR_COUNTED_ITEMS if counts_items else _MAX_CALL_CREDIT
        self._credits = [float(self._max_credit)] * len(calls.statements)

    def charge_statement(self, index: int) -> None:
        """Record that the statement `index` begins to record its calls."""
        self._credits[index] -= 1
        self.call_flags[index] = self._credits[index] > 0

    def record_duration(self, index: int, seconds: float) -> None:
        """Record that the statement `index` has run for `seconds`."""
        if seconds >= _MIN_LONG_STATEMENT_SECONDS:
            self._credits[index] = self._max_credit
        elif not self._counts_items:
            self._credits[index] -= seconds / _SECONDS_PER_CREDIT
        self.call_flags[index] = self._credits[index] > 0

    def enable_calls(self, line: int) -> None:
        """Make the statements on `line` record their calls at least once more, from any thread."""
        for statement in self.calls.statements:
            node = statement.safepoint.node
            if node.lineno <= line <= (node.end_lineno or node.lineno):
                self.call_flags[statement.index] = True


class _FunctionScopes(Scopes):
    """The run's scopes, and `LOCAL_SCOPE` for the variables of one call of a function."""

    local_variables: Any = frozendict()  # the frame's `f_locals`, which writes through

    @override
    def get_namespace(self, scope: str) -> Namespace:
        if scope != LOCAL_SCOPE:
            return super().get_namespace(scope)
        namespace: Namespace = self.local_variables
        return namespace

    @override
    def set_value(self, variable_name: str, value: Any) -> None:
        # Only its own frame can unbind a local variable.
        if value is not UNBOUND or split_variable_name(variable_name)[0] != LOCAL_SCOPE:
            super().set_value(variable_name, value)


class _ProcessSettings(NamedTuple):
    """The state of the process that entering a `with` statement may change."""

    working_directory: str
    sys_path: list[str]
    environment: dict[str, str]

    @classmethod
    def capture(cls) -> Self:
        return cls(os.getcwd(), list(sys.path), get_environment_snapshot())


class _PendingEntry(NamedTuple):
    """A `with` statement that is being entered, and the state before it."""

    statement: ast.With | ast.AsyncWith
    entry_state: EntryState
    process_settings: _ProcessSettings

    def has_changed_state(self) -> bool:
        """Return whether entering the statement has changed a variable or the process."""
        # A manager with a target may use random numbers to create it, as a progress bar over a
        # shuffled loader does. Any other that changes a generator is taken to seed it.
        has_targets = all(item.optional_vars for item in self.statement.items)
        return (
            (not has_targets and self.entry_state.has_changed_random_states())
            or self.process_settings != _ProcessSettings.capture()
            or self.entry_state.has_changed_variables()
        )


class _ContextManagerTracker:
    """The `with` statements of one frame, each classified by the first time that it is entered.

    A statement that changes variables or process state on entry cannot be resumed: its context
    manager would apply the change twice, or would restore the changed value on exit.

    Args:
        capture_entry_state: Returns the state of the variables reachable from some paths.
        changes_state: The classification so far, which is updated in place.
    """

    def __init__(
        self,
        capture_entry_state: Callable[[Iterable[AttributePath]], EntryState],
        changes_state: dict[ast.stmt, bool],
    ) -> None:
        self._capture_entry_state = capture_entry_state
        self._changes_state = changes_state
        self._pending_entry: _PendingEntry | None = None

    def record_safepoint(self, safepoint: Safepoint) -> bool:
        """Record that the frame is at `safepoint`; return whether the next one must be recorded."""
        if entry := self._pending_entry:
            self._pending_entry = None
            if entry.statement is safepoint.block.owner:
                self._changes_state[entry.statement] = entry.has_changed_state()
        statement = safepoint.next_statement
        if isinstance(statement, ast.With | ast.AsyncWith) and statement not in self._changes_state:
            entry_state = self._capture_entry_state(safepoint.upcoming.reads)
            self._pending_entry = _PendingEntry(statement, entry_state, _ProcessSettings.capture())
        return self._pending_entry is not None

    def get_unresumable_reason(self, safepoint: Safepoint) -> Reason | None:
        """Return why a `with` around `safepoint` cannot be entered again, or None if all can."""
        for block in safepoint.enclosing_blocks:
            if block.owner and self._changes_state.get(block.owner):
                return Reason(
                    ReasonCode.UNCACHEABLE,
                    f"entering the `with` at line {block.owner.lineno} changes state, and cannot "
                    "be done twice",
                )
        return None


class RunningFrame:
    """One execution of code: the safepoints that it has passed, its loops and its `with` blocks.

    Args:
        profile: The code that the frame runs.
        resolver: The resolver of the run's inputs.
        schedule: The run's schedule, which limits the time for tracking loops.
        caller: The frame whose pending call runs this one; None for the outermost.

    Attributes:
        depth: The number of frames below this one.
        is_in_caller_loop: Whether a loop of one of those encloses the call.
        resolver, scopes: Those of the run. In a function, they also resolve its variables.
        safepoint_flags: By index, whether a safepoint calls the runtime when it is next reached.
        passed_indexes: The safepoints reached so far, as keys in order of first visit.
        loop_tracker: The frame's loops.
        operands: The values that the running statement has recorded, by number.
        pending_call: The call that this statement is making.
        has_called_function: Whether another frame has been called from this one.
        python_frame: The interpreter's frame.
        cells: The cells of a function's variables that closures share, by name.
        writing_lines: The lines of a function that have opened a file for writing.
    """

    def __init__(
        self,
        profile: CodeProfile,
        resolver: InputResolver,
        schedule: SnapshotSchedule,
        caller: RunningFrame | None = None,
    ) -> None:
        code = self.code = profile.code
        self.profile = profile
        self.function = profile.function
        self.depth: int = caller.depth + 1 if caller else 0
        self.is_in_caller_loop: bool = bool(caller and caller._is_calling_in_loop())
        if self.function:
            scopes = resolver.scopes
            resolver = copy.copy(resolver)
            resolver.scopes = _FunctionScopes(scopes.notebook, scopes.is_hidden, scopes.arguments)
        self.resolver = resolver
        self.scopes = resolver.scopes
        self.safepoint_flags = [True] * len(code.safepoints)
        self.passed_indexes: dict[int, None] = {}
        self.loop_tracker = LoopTracker(code, resolver.scopes, resolver.secrets, schedule)
        self.operands: dict[int, Any] = {}
        self.pending_call: PendingCall | None = None
        self.has_called_function = False
        self.python_frame: FrameType | None = None
        self.cells: dict[str, CellType] = {}
        self.writing_lines: set[int] = set()
        self._start_time = 0.0
        self._arguments: Namespace = {}  # the initial value of each parameter
        self._keyword_arguments: Namespace = {}  # the initial items of `**kwargs`
        self._outer_settings: dict[ast.stmt, SettingStates] = {}  # before each outermost `with`
        self._context_managers = _ContextManagerTracker(
            self.loop_tracker.capture_entry_state, profile.changes_state
        )

    def attach(self, python_frame: FrameType, closure: FunctionType) -> None:
        """Record that the function has been entered, and that `closure` refers to its cells."""
        assert isinstance(self.scopes, _FunctionScopes)
        self.python_frame = python_frame
        self._start_time = time.perf_counter()
        self.scopes.local_variables = python_frame.f_locals
        self.cells = dict(zip(closure.__code__.co_freevars, closure.__closure__ or (), strict=True))
        self.record_arguments()

    def has_own_progress(self) -> bool:
        """Return whether a snapshot in this frame may save more than one in its caller.

        A short helper without a loop has no progress. Its variables often hold a momentary state,
        such as a flag that it has just read, on which a resumed run must not act.
        """
        return (
            not self.function
            or bool(self.code.loops)
            or self.has_called_function
            or time.perf_counter() - self._start_time >= _MIN_LONG_STATEMENT_SECONDS
        )

    def record_arguments(self) -> None:
        """Take the current values of the function's parameters as the arguments of its call."""
        assert self.function
        variables = self.scopes.get_namespace(LOCAL_SCOPE)
        self._arguments = {name: variables.get(name) for name in self.function.parameter_names}
        if name := self.function.keywords_name:
            self._keyword_arguments = dict(self._arguments[name] or {})

    def clear_statement(self) -> None:
        """Release the operands and the call of the running statement."""
        self.operands.clear()
        self.pending_call = None

    def release(self) -> None:
        """Drop all references to the values of the frame, which has ended."""
        self.clear_statement()
        self.python_frame = None
        self.cells = {}
        self._arguments = self._keyword_arguments = {}
        self.loop_tracker.active_loops[:] = [None] * len(self.code.loops)
        if isinstance(self.scopes, _FunctionScopes):
            self.scopes.local_variables = frozendict()

    def get_local_variables(self) -> Namespace:
        """Return a function's bound variables and accumulators, by variable name."""
        if not self.function:
            return {}
        return {
            make_variable_name(LOCAL_SCOPE, name): value
            for name, value in self.scopes.get_namespace(LOCAL_SCOPE).items()
            if name in self.function.local_names or get_target_variable(name)
        }

    def get_own_variables(self) -> Namespace:
        """Return the local variables, except the parameters that a call would bind as they are."""
        assert self.function
        variables = self.scopes.get_namespace(LOCAL_SCOPE)
        names = {
            name for name, value in self._arguments.items() if variables.get(name, UNBOUND) is value
        }
        # Each call creates a new dict for `**kwargs`, so nothing else may refer to that dict.
        if (name := self.function.keywords_name) in names and not (
            self.function.only_forwards_keywords
            and has_same_items(variables[name], self._keyword_arguments)
        ):
            names.remove(name)
        unchanged = self.code.scope.qualify_names(names)
        local_variables = self.get_local_variables().items()
        return {name: value for name, value in local_variables if name not in unchanged}

    @property
    def passed_safepoints(self) -> list[Safepoint]:
        """The safepoints reached so far, in order of first visit."""
        return [self.code.safepoints[index] for index in self.passed_indexes]

    def enable_safepoints(self, indexes: Iterable[int]) -> None:
        """Make the safepoints with `indexes` call the runtime. Any thread may call this."""
        for index in indexes:
            self.safepoint_flags[index] = True

    def enable_all_safepoints(self) -> None:
        """Make every safepoint call the runtime."""
        self.safepoint_flags[:] = [True] * len(self.safepoint_flags)

    def mark_passed(self, indexes: Iterable[int]) -> None:
        """Count the safepoints with `indexes` as passed, because a resumed run skips them."""
        self.passed_indexes.update(dict.fromkeys(indexes))

    def record_safepoint(
        self, safepoint: Safepoint, record_effects: Callable[[StatementEffects], None]
    ) -> None:
        """Record that the frame is at `safepoint`. On a first visit, call `record_effects`."""
        if safepoint.index not in self.passed_indexes:
            self.passed_indexes[safepoint.index] = None
            if not self.function:
                record_effects(safepoint.effects)
        statement = safepoint.next_statement
        if isinstance(statement, ast.With | ast.AsyncWith) and not safepoint.enclosing_with_items:
            self._outer_settings[statement] = read_settings()
        if self._context_managers.record_safepoint(safepoint):
            self.safepoint_flags[safepoint.index + 1] = True

    def record_outer_settings(self, safepoint: Safepoint) -> None:
        """Take the current settings as those before the outermost `with` around `safepoint`."""
        if statement := _find_outermost_with(safepoint):
            self._outer_settings[statement] = read_settings()

    def find_outer_settings(self, safepoint: Safepoint) -> SettingChanges:
        """Return the changes back to the settings before the outermost `with` at `safepoint`."""
        statement = _find_outermost_with(safepoint)
        if statement is None or statement not in self._outer_settings:
            return {}
        return find_setting_changes(read_settings(), self._outer_settings[statement])

    def capture_state(self, safepoint: Safepoint, loops: Sequence[ActiveLoop]) -> FrameState:
        """Return the state of the frame at `safepoint`, which `loops` enclose."""
        digests = (point.statement_digest for point in self.code.safepoints)
        return FrameState(
            safepoint_index=safepoint.index,
            anchors=safepoint.anchors,
            statement_digests=sorted(set(filter(None, digests))),
            passed_indexes=list(self.passed_indexes),
            loops=[loop.capture_state(self.resolver.compute_fingerprint) for loop in loops],
            function_name=self.function.name if self.function else "",
            code_digest=self.function.digest if self.function else "",
            writing_lines=sorted(self.writing_lines),
        )

    def get_unresumable_reason(
        self, safepoint: Safepoint, loops: Sequence[ActiveLoop]
    ) -> Reason | None:
        """Return why one of `loops` or a `with` around `safepoint` cannot be resumed, if so."""
        for loop in loops:
            loop.check_element()
            if loop.unresumable_reason:
                return loop.unresumable_reason
            # The rest of the body would get a copy of the element.
            if loop.element_graph and not (safepoint.ends_item and loop is loops[-1]):
                return ELEMENT_REASON
        return self._context_managers.get_unresumable_reason(safepoint)

    def plan_reexecution(
        self,
        safepoint: Safepoint,
        state: ResumeState,
        skipped_variables: Collection[str],
        lost_variables: Mapping[str, str],
    ) -> list[Safepoint]:
        """Return the safepoints whose statements must run again to resume at `safepoint`.

        Args:
            state: The state of the snapshot at `safepoint`.
            skipped_variables: The variables that `--skip` excludes from the snapshot.
            lost_variables: The variables that could not be saved, each with the reason.

        Raises:
            UnsupportedObjectError: The frame cannot be resumed correctly at `safepoint`.
        """
        resources = select_frame_values(state.resources, self.depth)
        reasons = dict.fromkeys(resources, "it is a live resource")
        reasons |= dict.fromkeys(skipped_variables, "it is skipped")
        reasons |= lost_variables
        unsaved = UnsavedVariables(
            reasons=reasons,
            recreatable=resources,
            writing_lines=self.writing_lines if self.function else state.writing_lines,
            passed_safepoints=self.passed_safepoints,
            read_by_functions=self._find_names_read_by_functions(),
        )
        return plan_reexecution(safepoint, unsaved)

    def _find_names_read_by_functions(self) -> set[str]:
        """Return the frame's variables that code outside its own statements may read."""
        if self.function:
            return self.code.scope.qualify_names(self.function.cell_names)
        names = get_read_names(
            *(body for point in self.code.safepoints for body in point.effects.deferred.values())
        )
        for graph in self.resolver.graphs.values():
            names.update(reference.path[0] for reference in graph.read_references)
        return names

    def _is_calling_in_loop(self) -> bool:
        """Return whether a loop of this frame or of a caller encloses the pending call."""
        call = self.pending_call
        return self.is_in_caller_loop or bool(
            call and call.site.statement.safepoint.enclosing_loops
        )


def has_same_items(container: Any, recorded: tuple[Any, ...] | dict[Any, Any]) -> bool:
    """Return whether `container` is a built-in container with the very objects in `recorded`."""
    if isinstance(recorded, dict):
        return type(container) is dict and has_same_items(
            (*container, *container.values()), (*recorded, *recorded.values())
        )
    return (
        has_exact_type(container, (tuple, list))
        and len(container) == len(recorded)
        and all(map(operator.is_, container, recorded, strict=True))
    )


def _find_outermost_with(safepoint: Safepoint) -> ast.stmt | None:
    return next((block.owner for block in safepoint.enclosing_blocks if block.with_items), None)
