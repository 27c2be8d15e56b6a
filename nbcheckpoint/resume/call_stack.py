"""The frames of a run, from its top-level code to the function that is executing.

A frame is added only when an instrumented call site calls an instrumented copy, so the stack has
no library's frame, and belongs to one thread or task.
"""

import operator
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import CellType, FunctionType
from typing import Any, Protocol, Self

from nbcheckpoint._cpython import get_frame
from nbcheckpoint.cache.call_routing import route_call, watch_code
from nbcheckpoint.instrumentation.ast_utils import (
    CALL_FLAGS_NAME,
    CALL_RECORDER_NAME,
    INTERNAL_NAME_PREFIX,
    LOOP_TRACKER_NAME,
    RUNTIME_NAME,
)
from nbcheckpoint.instrumentation.call_sites import CallTable
from nbcheckpoint.instrumentation.functions import InstrumentedFunction
from nbcheckpoint.instrumentation.safepoints import InstrumentedCode, Safepoint
from nbcheckpoint.resume.callees import (
    Callee,
    copy_function,
    find_instrumented_form,
    resolve_callee,
)
from nbcheckpoint.resume.frame import CodeProfile, LibraryLoop, PendingCall, RunningFrame
from nbcheckpoint.resume.loops import LoopProgress, ResumeAborted
from nbcheckpoint.resume.run_point import FramePoint, RunPoint, describe_position
from nbcheckpoint.resume.schedule import SnapshotSchedule
from nbcheckpoint.storage.run_state import RunPosition
from nbcheckpoint.tracking.files.argument_source import report_path_arguments
from nbcheckpoint.tracking.hooks import Arguments, suspend_tracking
from nbcheckpoint.tracking.resolver import InputResolver
from nbcheckpoint.tracking.variables import SAFEPOINT_FLAGS_NAME

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR


class StackListener(Protocol):
    """The run that a `CallStack` reports to."""

    @property
    def is_resuming(self) -> bool:
        """Whether an attempt is in progress, so that the user's own code has not continued yet."""

    def handle_safepoint(self, frame: RunningFrame, index: int) -> None:
        """Act on the safepoint `index` of `frame`."""

    def handle_loop_end(self, frame: RunningFrame, index: int) -> None:
        """Act on the end of the outermost loop `index` of `frame`."""

    def handle_library_item(self, frame: RunningFrame) -> None:
        """Act on the end of an item of the library's loop that `frame` is calling."""

    def resume_statement(self, frame: RunningFrame) -> None:
        """Prepare `frame`, which has reached the statement in which it resumes."""

    def resume_callee(self, frame: RunningFrame, callee: Callee | None) -> Callee | None:
        """Return what continues the pending call of `frame`; None if a library continues it."""

    def finish_attempt(self) -> None:
        """Commit the attempt."""

    def set_warning(self, topic: str, text: str) -> None:
        """Show the warning `text` about `topic`."""


class CallStack:
    """The stack of a run of `code`, whose call sites are `calls`.

    Args:
        resolver: The resolver of the run's inputs.

    Attributes:
        schedule: The run's schedule.
        listener: The run.
        root: The outermost frame.
        frames: The frames, outermost first. The timer thread reads this list.
    """

    def __init__(
        self,
        code: InstrumentedCode,
        calls: CallTable,
        resolver: InputResolver,
        schedule: SnapshotSchedule,
        listener: StackListener,
    ) -> None:
        self.listener = listener
        self.scopes = resolver.scopes
        self._resolver = resolver
        self.schedule = schedule
        self._profiles: dict[InstrumentedFunction, CodeProfile] = {}
        profile = CodeProfile(code, calls, counts_items=schedule.counts_items)
        self.root = RunningFrame(profile, resolver, schedule)
        self.frames = [self.root]

    def create_frame(self, function: InstrumentedFunction, caller: RunningFrame) -> RunningFrame:
        """Return a frame for a call of `function` by `caller`. It is pushed when it is entered."""
        if function not in self._profiles:
            self._profiles[function] = CodeProfile(
                function.code, function.calls, function, counts_items=self.schedule.counts_items
            )
            watch_code(function.compiled_code)
        caller.has_called_function = True
        return RunningFrame(self._profiles[function], self._resolver, self.schedule, caller)

    def locate_safepoint(self, frame: RunningFrame, safepoint: Safepoint) -> RunPoint | None:
        """Return the point at `safepoint` of `frame`; None if an enclosing loop is not tracked."""
        callers = self._locate_calls(frame.depth)
        loops = frame.loop_tracker.get_enclosing_loops(safepoint)
        if callers is None or loops is None:
            return None
        return RunPoint([*callers, FramePoint(frame, safepoint, loops)])

    def locate_library_item(self, frame: RunningFrame) -> RunPoint | None:
        """Return the point between two items of the library's loop that `frame` is calling."""
        points = self._locate_calls(frame.depth + 1)
        return RunPoint(points, _get_library_loop(frame)) if points else None

    def get_position(self) -> RunPosition:
        """Return the position of all running loops. Any thread may call this."""
        frames = self.frames.copy()
        loops = [
            LoopProgress(loop.item_count, loop.total)
            for frame in frames
            for loop in frame.loop_tracker.active_loops
            if loop
        ]
        if library_loop := _get_library_loop(frames[-1]):
            loops.append(LoopProgress(library_loop.finished_count + 1, library_loop.total))
        return describe_position(frames, loops, library_loop, ends_item=False, line=None)

    def enable_boundaries(self) -> None:
        """Make the run report the next safepoint that allows a snapshot, from any thread."""
        for frame in self.frames.copy():
            frame.enable_safepoints(frame.profile.boundary_indexes)
            frame.loop_tracker.end_batches()

    def enable_item_ends(self) -> None:
        """Make the run report the next boundary that is not inside an item, from any thread."""
        for frame in self.frames.copy():
            frame.enable_safepoints(frame.profile.item_end_indexes)
            if not frame.is_in_caller_loop:
                frame.enable_safepoints(frame.profile.outside_loops_indexes)
            frame.loop_tracker.end_batches()

    def enable_running_statement(self) -> None:
        """Record the calls of the running statement again, since it has turned out to be slow."""
        frame = self.frames[-1]
        if (python_frame := frame.python_frame) and not frame.pending_call:
            frame.profile.enable_calls(python_frame.f_lineno or 0)  # Some opcodes have no line.

    def reset_entry_counts(self) -> None:
        """Track frequently entered loops again. The timer thread calls this on each tick."""
        for frame in self.frames.copy():
            frame.loop_tracker.reset_entry_counts()

    def record_open(self, arguments: Arguments, _: object) -> None:
        """Record the line of each function that writes a file. This is an audit listener."""
        if len(self.frames) > 1 and type(arguments[2]) is int and arguments[2] & _WRITE_FLAGS:
            for frame in self.frames[1:]:
                if python_frame := frame.python_frame:
                    frame.writing_lines.add(python_frame.f_lineno or 0)

    def _locate_calls(self, frame_count: int) -> list[FramePoint] | None:
        """Return the point of the pending call of each of the first `frame_count` frames."""
        points = []
        for frame in self.frames[:frame_count]:
            if not frame.pending_call:
                return None
            site = frame.pending_call.site
            loops = frame.loop_tracker.get_enclosing_loops(site.statement.safepoint)
            if loops is None:
                return None
            points.append(FramePoint(frame, site.statement.safepoint, loops, site))
        return points


# The stacks of the runs in progress, in the order in which they started.
active_stacks: list[CallStack] = []


class CallRecorder:
    """The object that the instrumented code of `frame`, which belongs to `stack`, calls.

    Args:
        on_entry: Called when the function has been entered, before its first statement.

    Attributes:
        operands: The values that the running statement has computed, by number.
    """

    call = operator.call
    operators = operator

    def __init__(
        self, stack: CallStack, frame: RunningFrame, on_entry: Callable[[], None] | None = None
    ) -> None:
        self.operands = frame.operands
        self._stack = stack
        self._listener = stack.listener
        self._frame = frame
        self._profile = frame.profile
        self._on_entry = on_entry
        self._keywords: dict[str, Any] = {}
        self._statement_index: int | None = None
        self._statement_start = 0.0

    def get_bindings(self) -> dict[str, Any]:
        """Return the value of each internal name that the frame's code reads."""
        return {
            SAFEPOINT_FLAGS_NAME: self._frame.safepoint_flags,
            LOOP_TRACKER_NAME: self._frame.loop_tracker,
            CALL_FLAGS_NAME: self._profile.call_flags,
            CALL_RECORDER_NAME: self,
        }

    def create_cells(self) -> dict[str, CellType]:
        """Return the free variables of a function's instrumented code, by name."""
        bindings = self.get_bindings() | {RUNTIME_NAME: self}
        return {name: CellType(value) for name, value in bindings.items()}

    # The frame of a function

    def enter_frame(self, closure: FunctionType) -> Self:
        """Push the calling function's frame, whose cell variables `closure` refers to."""
        frame = self._frame
        frame.attach(get_frame(1), closure)
        self._stack.frames[frame.depth :] = [frame]
        if self._on_entry:
            with suspend_tracking():
                self._on_entry()
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        del self._stack.frames[self._frame.depth :]
        self._on_entry = None
        self._frame.release()

    def reach_safepoint(self, index: int) -> None:
        """Report the safepoint `index` of a function."""
        self._listener.handle_safepoint(self._frame, index)

    def finish_loop(self, index: int) -> None:
        """Report that the outermost loop `index` of a function has run out of items."""
        self._listener.handle_loop_end(self._frame, index)

    def finish_attempt(self) -> None:
        """Report that a function's resume path has reached its safepoint."""
        self._listener.finish_attempt()

    @staticmethod
    def remove_internal_names(variables: Mapping[str, Any]) -> dict[str, Any]:
        """Return `variables`, a result of `locals()`, as it would be in the original function."""
        return {
            name: value
            for name, value in variables.items()
            if not name.startswith(INTERNAL_NAME_PREFIX)
        }

    # Statements and calls

    def begin_statement(self, index: int) -> bool:
        """Return whether to run the variant of the statement `index` that records its calls."""
        frame = self._frame
        frame.clear_statement()
        if site := self._profile.calls.statements[index].batch_loop:
            loop = frame.loop_tracker.active_loops[site.index]
            if not loop or len(loop.batch) > 1:
                return False
        if self._listener.is_resuming:
            return False
        self._profile.charge_statement(index)
        self._start_statement(index)
        return True

    def resume_statement(self, index: int) -> None:
        """Begin the statement `index`, in one of whose calls the frame resumes."""
        self._start_statement(index)
        self._listener.resume_statement(self._frame)

    def end_statement[Value](self, value: Value) -> Value:
        """Release the operands of the running statement, and return its `value`."""
        self._frame.clear_statement()
        if self._statement_index is not None:
            seconds = time.perf_counter() - self._statement_start
            self._profile.record_duration(self._statement_index, seconds)
            self._statement_index = None
        return value

    def keep[Value](self, number: int, value: Value) -> Value:
        """Record `value` as the operand `number`, and return it."""
        self.operands[number] = value
        return value

    def begin_call(self, index: int, target: Any, /, *args: Any, **kwargs: Any) -> Arguments:
        """Return the callable and the positional arguments for the call at the site `index`."""
        frame = self._frame
        site = self._profile.calls.sites[index]
        frame.pending_call = PendingCall(site, target)
        report_path_arguments(target, (*args, *kwargs.values()))
        # A failure of the instrumentation must not fail the user's call.
        with suppress(Exception), suspend_tracking():
            callee = resolve_callee(target, args, kwargs)
            function = callee and find_instrumented_form(callee.function, self._stack.scopes)
            if callee and function and (site.is_awaited or not function.is_coroutine):
                recorder = CallRecorder(self._stack, self._stack.create_frame(function, frame))
                body = copy_function(
                    callee.function, function.compiled_code, recorder.create_cells()
                )
                target, args, kwargs = route_call(callee.function, body), callee.args, callee.kwargs
        self._keywords = kwargs
        return target, *args

    def resume_call(self, index: int, target: Any, /, *args: Any, **kwargs: Any) -> Arguments:
        """Like `begin_call`, for the call in which the frame resumes."""
        site = self._profile.calls.sites[index]
        self._frame.pending_call = PendingCall(site, target, is_resumed=True)
        with suspend_tracking():
            callee = self._listener.resume_callee(self._frame, resolve_callee(target, args, kwargs))
        if callee:
            target, args, kwargs = callee
        self._keywords = kwargs
        return target, *args

    def take_keywords(self) -> dict[str, Any]:
        """Return the keyword arguments for the call that has just begun."""
        keywords, self._keywords = self._keywords, {}
        return keywords

    def end_call[Value](self, result: Value) -> Value:
        """Release the arguments of the pending call, which has returned `result`; return that.

        Raises:
            ResumeAborted: The call was to be resumed, and did not reach its position.
        """
        call = self._frame.pending_call
        self._frame.pending_call = None
        for number in call.site.consumed_numbers if call else ():
            self.operands.pop(number, None)
        if call and call.is_resumed and self._listener.is_resuming:
            raise ResumeAborted(f"the call at line {call.site.node.lineno} did not continue")
        return result

    def _start_statement(self, index: int) -> None:
        self._statement_index = index
        self._statement_start = time.perf_counter()
        if not self._frame.function:  # The shell runs each top-level statement in a new frame.
            self._frame.python_frame = get_frame(2)


def _get_library_loop(frame: RunningFrame) -> LibraryLoop | None:
    call = frame.pending_call
    return call.library_loop if call else None
