"""The resumption of one frame: its position in the code, its variables and its loops."""

import ast
from collections.abc import Collection, Mapping
from functools import partial
from types import CellType, MethodType
from typing import Any, Protocol

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.instrumentation.ast_utils import ATTEMPT_NAME
from nbcheckpoint.instrumentation.call_sites import CallSite
from nbcheckpoint.instrumentation.code_scope import LOCAL_SCOPE
from nbcheckpoint.instrumentation.resume_tree import (
    EditedStatements,
    ResumePath,
    build_resume_path,
    find_edited_statements,
)
from nbcheckpoint.instrumentation.safepoints import Safepoint
from nbcheckpoint.resume.call_stack import CallRecorder, CallStack
from nbcheckpoint.resume.callees import Callee, copy_function
from nbcheckpoint.resume.candidates import find_matching_call, find_matching_safepoint
from nbcheckpoint.resume.entry_state import EntryState
from nbcheckpoint.resume.frame import RunningFrame
from nbcheckpoint.resume.loops import LoopResumer
from nbcheckpoint.resume.resources import restore_resource
from nbcheckpoint.resume.saved_iterators import SAVED_ITERATORS_NAME, replace_with_target
from nbcheckpoint.resume.state import (
    CELL_SCOPE,
    ResumeState,
    make_operand_value_name,
    select_frame_values,
)
from nbcheckpoint.serialization.containers import copy_contents
from nbcheckpoint.serialization.scopes import make_variable_name, split_variable_name
from nbcheckpoint.tracking.hooks import unwrap_hooked


class AttemptErrors(Protocol):
    """The exceptions that a resume path treats specially, as `ResumeAttempt` documents."""

    cancelling_errors: tuple[type[BaseException], ...]
    bypassing_errors: tuple[type[BaseException], ...]


class FrameResumer:
    """The resumption of `frame` from `state`. The frame's resume path calls this object.

    The calls are, in order: `plan_path`, `set_values`, `begin_path`, `reconcile_variables` when
    the path has reached the frame's position, and `restore_resources` when all frames have.

    Args:
        errors: The attempt that the frame is part of.
        is_adopted: Whether the snapshot may have been taken from other code or other inputs.

    Attributes:
        safepoint: Where the frame resumes.
        site: The call of the statement after `safepoint` in which it resumes, if any.
        reexecuted: The safepoints whose statements recreate unsaved variables.
        edits: The statements that were edited since an adopted snapshot was taken.
        loop_resumer: The object that the path calls for each loop.

    Raises:
        UnsupportedObjectError: The code has no position that matches `state`.
    """

    loop_resumer: LoopResumer
    _state_before_reexecution: EntryState | None

    def __init__(
        self, frame: RunningFrame, state: ResumeState, errors: AttemptErrors, *, is_adopted: bool
    ) -> None:
        self.frame = frame
        self.reexecuted: list[Safepoint] = []
        self.edits = EditedStatements([], [])
        self._state = state
        self._frame_state = state.frames[frame.depth]
        self._errors = errors
        self._is_adopted = is_adopted
        self._values: dict[str, Any] = {}
        self._has_saved_iterators = False
        self._resources = select_frame_values(state.resources, frame.depth)
        self.safepoint, self.site = self._find_position()

    @property
    def cancelling_errors(self) -> tuple[type[BaseException], ...]:
        """The exceptions that make the path cancel the attempt."""
        return self._errors.cancelling_errors

    @property
    def bypassing_errors(self) -> tuple[type[BaseException], ...]:
        """The exceptions that the user's `except` and `finally` must not handle."""
        return self._errors.bypassing_errors

    @property
    def with_items(self) -> list[ast.withitem]:
        """The items of the `with` statements that the path enters again."""
        return self.safepoint.enclosing_with_items

    def plan_path(
        self,
        skipped_variables: Collection[str],
        lost_variables: Mapping[str, str],
        saved_variables: Collection[str],
    ) -> ResumePath:
        """Return the statements to run in place of the frame's code.

        Args:
            skipped_variables, lost_variables: As for `RunningFrame.plan_reexecution`.
            saved_variables: The variables that the snapshot assigns or mutates.

        Raises:
            UnsupportedObjectError: The code cannot be resumed without those variables.
        """
        frame, safepoint, frame_state = self.frame, self.safepoint, self._frame_state
        is_adopted = self._is_adopted
        frame.mark_passed(range(safepoint.index + 1) if is_adopted else frame_state.passed_indexes)
        frame.writing_lines.update(frame_state.writing_lines)
        self.reexecuted = frame.plan_reexecution(
            safepoint, self._state, skipped_variables, lost_variables
        )
        self.edits = find_edited_statements(
            safepoint, frame.code, frame_state.statement_digests, saved_variables
        )
        site = self.site
        resumed = site.statement.build_resumed(site, frame_state.saved_operands) if site else None
        return build_resume_path(safepoint, [*self.reexecuted, *self.edits.to_execute], resumed)

    def set_values(self, values: dict[str, Any], *, can_compare_items: bool) -> None:
        """Take the frame's part of the snapshot's `values`, and create `loop_resumer`."""
        self._values = select_frame_values(values, self.frame.depth)
        self._has_saved_iterators = SAVED_ITERATORS_NAME in values
        self.loop_resumer = LoopResumer(
            self.frame.loop_tracker,
            self.frame.resolver,
            self.safepoint.enclosing_loops,
            self._frame_state.loops,
            self._values,
            is_adopted=self._is_adopted and not self.frame.is_in_caller_loop,
            can_compare_items=can_compare_items,
        )

    def prepare_call(
        self, stack: CallStack, callee: Callee, stored_names: Collection[str]
    ) -> Callee:
        """Return the call that resumes the function of `callee`, after `set_values`.

        Args:
            stored_names: The names of all values that the snapshot's run tried to save.

        Raises:
            UnsupportedObjectError: A variable that the function needs was not loaded.
        """
        function = self.frame.function
        assert function
        own_names = select_frame_values(dict.fromkeys(stored_names), self.frame.depth)
        saved_names = [name for name in own_names if split_variable_name(name)[0] == LOCAL_SCOPE]
        lost_variables = {
            name: "it refers to an input" for name in saved_names if name not in self._values
        }
        code = function.compile_resumed(self.plan_path((), lost_variables, saved_names))
        binder = copy_function(callee.function, function.compile_binder(), {})
        arguments = binder(*callee.args, **callee.kwargs)
        recorder = CallRecorder(stack, self.frame, partial(self._restore_locals, arguments))
        cells = recorder.create_cells() | {ATTEMPT_NAME: CellType(self)}
        for name in function.cell_names:
            cells[name] = self._values.get(make_variable_name(CELL_SCOPE, name), CellType())
        return Callee(copy_function(callee.function, code, cells), arguments, {})

    def begin_path(self) -> None:
        """Record the state that the statements which run again must leave unchanged."""
        self._state_before_reexecution = self.frame.loop_tracker.capture_entry_state(
            {path for safepoint in self.reexecuted for path in safepoint.upcoming.reads}
        )

    def take_operand(self, key: str) -> Any:
        """Return the saved value of the operand `key`.

        Raises:
            UnsupportedObjectError: It was not loaded.
        """
        name = make_operand_value_name(key)
        if name not in self._values:
            line = self.safepoint.node.lineno
            raise UnsupportedObjectError(f"a value in line {line} refers to an input that differs")
        return _restore_hook(self._values[name])

    def reconcile_variables(self) -> None:
        """Bring the variables that the path has bound or mutated to the checkpoint's state.

        Raises:
            UnsupportedObjectError: A recreated value is not equivalent to the original.
        """
        entry_state, self._state_before_reexecution = self._state_before_reexecution, None
        if not entry_state:
            return
        scopes = self.frame.scopes
        compute_fingerprint = self.frame.resolver.compute_fingerprint
        with_targets = self.safepoint.scope.get_bound_names(*self.with_items)
        recreated_names = self._list_recreated_names()
        # The checkpoint already includes the statements' side effects, such as a generator's draws.
        excluded_names = recreated_names.union(
            *(safepoint.upcoming.possible_assignments for safepoint in self.edits.to_execute)
        )
        entry_state.make_rollback(excluded_names).apply(scopes, {})
        for name in (recreated_names & self._values.keys()) - self._resources.keys():
            value = scopes.get_value(name)
            saved_value = self._values[name]
            if name not in with_targets or (
                self._has_saved_iterators
                and replace_with_target(name, value, saved_value, self.frame.resolver.secrets)
            ):
                scopes.set_value(name, saved_value)
                continue
            # The manager's `__exit__` will use the new object.
            is_equal = compute_fingerprint(value) == compute_fingerprint(saved_value)
            if not is_equal and not copy_contents(value, saved_value):
                raise UnsupportedObjectError(
                    f"`{name}` had a different value when its `with` was entered again"
                )

    def restore_resources(self) -> None:
        """Bring the recreated files and clients to their state, after all loops have replayed.

        Raises:
            UnsupportedObjectError: A recreated value is not equivalent to the original.
        """
        compute_fingerprint = self.frame.resolver.compute_fingerprint
        for name in self._list_recreated_names() & self._resources.keys():
            value = self.frame.scopes.get_value(name)
            restore_resource(name, value, self._resources[name], compute_fingerprint)

    def may_have_more_items(self) -> bool:
        """Return whether the innermost loop, which has been resumed, may yield another item."""
        loop = self.frame.loop_tracker.active_loops[self.safepoint.enclosing_loops[-1].index]
        return not loop or loop.total is None or loop.total > loop.item_count

    def release(self) -> None:
        """Drop the loaded values, since a function's frame refers to this object until it ends."""
        self._values.clear()

    def _list_recreated_names(self) -> set[str]:
        return self.safepoint.scope.get_bound_names(*self.with_items).union(
            *(safepoint.upcoming.definite_assignments for safepoint in self.reexecuted)
        )

    def _restore_locals(self, arguments: tuple[Any, ...]) -> None:
        """Bind the variables of the function, which has been entered with `arguments`."""
        frame = self.frame
        assert frame.function
        for name, value in zip(frame.function.parameter_names, arguments, strict=True):
            frame.scopes.set_value(make_variable_name(LOCAL_SCOPE, name), value)
        frame.record_arguments()
        for name, value in self._values.items():
            if split_variable_name(name)[0] == LOCAL_SCOPE:
                frame.scopes.set_value(name, value)
        self.begin_path()

    def _find_position(self) -> tuple[Safepoint, CallSite | None]:
        """Return the safepoint and the call of the current code at which the frame resumes."""
        frame, frame_state = self.frame, self._frame_state
        function = frame.function
        subject = f"`{frame_state.function_name}`" if function else "the cell"
        if function and function.name != frame_state.function_name:
            raise UnsupportedObjectError(f"it now calls `{function.name}` in place of {subject}")
        calls = frame.profile.calls
        if not self._is_adopted:
            if function and function.digest != frame_state.code_digest:
                raise UnsupportedObjectError(f"{subject} was edited")
            safepoint = frame.code.safepoints[frame_state.safepoint_index]
            sites = (site for site in calls.sites if site.statement.safepoint is safepoint)
            site = next((site for site in sites if site.key == frame_state.call_key), None)
            if site or not frame_state.call_key:
                return safepoint, site
        elif frame_state.call_key:
            if site := find_matching_call(frame_state, calls):
                return site.statement.safepoint, site
        elif match := find_matching_safepoint(frame_state, frame.code):
            return match, None
        raise UnsupportedObjectError(
            f"the position at which it stopped no longer exists in {subject}"
        )


def _restore_hook(operand: Any) -> Any:
    """Return `operand`, or its hooked version if it is a method that was loaded without hooks."""
    if type(operand) is MethodType:
        for base in type(operand.__self__).__mro__:
            member: Any = vars(base).get(getattr(operand, "__name__", ""))
            if unwrap_hooked(member) is operand.__func__:
                return MethodType(member, operand.__self__)
    return operand
