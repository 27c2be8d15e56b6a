"""The decisions at a run's safepoints: take a snapshot, pause, or stop for `--require`.

The end of the last outermost loop is recorded too, so that `adopt` can resume a finished run there
if its loop has more items.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

from nbcheckpoint.cache.execution import Execution
from nbcheckpoint.cache.save import describe_save_error
from nbcheckpoint.cache.validation import check_requirement, compile_requirement
from nbcheckpoint.errors import (
    CheckpointPaused,
    RequirementFailed,
    StopExecution,
    UnsupportedObjectError,
)
from nbcheckpoint.formatting import format_names
from nbcheckpoint.instrumentation.ast_utils import get_read_names
from nbcheckpoint.instrumentation.code_scope import remove_local_scope
from nbcheckpoint.instrumentation.resume_tree import get_live_names
from nbcheckpoint.instrumentation.safepoints import (
    InstrumentedCode,
    Safepoint,
    get_accumulated_values,
    get_loop_accumulators,
)
from nbcheckpoint.resume.call_stack import CallStack, active_stacks
from nbcheckpoint.resume.effect_monitor import EffectMonitor
from nbcheckpoint.resume.entry_state import EntryState
from nbcheckpoint.resume.frame import RunningFrame
from nbcheckpoint.resume.loops import ActiveLoop
from nbcheckpoint.resume.progress_warnings import ProgressWarnings
from nbcheckpoint.resume.resources import (
    capture_resources,
    estimate_save_seconds,
    flush_file,
    has_pending_backward,
    is_in_transaction,
    is_nan,
)
from nbcheckpoint.resume.run_point import FramePoint, RunPoint
from nbcheckpoint.resume.schedule import SnapshotSchedule
from nbcheckpoint.resume.snapshot_builder import SnapshotBuilder
from nbcheckpoint.resume.snapshot_history import SnapshotHistory
from nbcheckpoint.resume.state import ResumeState
from nbcheckpoint.serialization.bytecode import CodeAnalysis, analyze_code
from nbcheckpoint.serialization.capture import Capture
from nbcheckpoint.serialization.scopes import Scopes
from nbcheckpoint.storage import flushing
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.manifest import CheckpointStatus, Manifest
from nbcheckpoint.storage.run_state import HEARTBEAT_INTERVAL_SECONDS
from nbcheckpoint.tracking.call_tracker import get_call_chain
from nbcheckpoint.tracking.outputs import Output, OutputRecording
from nbcheckpoint.tracking.tracker import DependencyTracker

TICK_INTERVAL_SECONDS = 0.05

# A short run does not record the end of a longer loop: hashing its items would be noticeable.
_MAX_SHORT_RUN_ITEM_COUNT = 10_000
_MAX_SHORT_RUN_SECONDS = 5

# After this many items, a function's loop inside a caller's loop counts only its slow items.
_FREE_NESTED_ITEM_COUNT = 100
_MIN_NESTED_ITEM_SECONDS = 0.001

# A shorter run takes no snapshot inside a call, unless an option or an external effect asks for it.
_MIN_SECONDS_BEFORE_CALL_SNAPSHOT = 1.0
_MAX_TAIL_SECONDS = 0.1  # from a snapshot in a function to the next safepoint of its caller
_MIN_SECONDS_BETWEEN_STATEMENTS = 1.0  # of unsaved work, for a snapshot outside a step's loops

_LISTING_DELAY_SECONDS = 1.0  # after which a run without a snapshot is listed as running
_ITEM_END_TIMEOUT_SECONDS = 0.1  # after which a snapshot inside the item is accepted
_PROBE_INTERVAL_SECONDS = 1.0  # between checks that a snapshot is still possible
_IMMEDIATE_FAILURE_SECONDS = 0.5  # between a snapshot and an error that it may have caused


@dataclass(frozen=True)
class RunDisplay:
    """The callbacks of the front end that shows a run.

    Attributes:
        replay_outputs: Shows stored outputs, with the result value that they display or `UNBOUND`.
        set_warning: Sets the warning of a topic in the status line. An empty text clears it.
        traceback_function: The module and the qualified name of the function that shows an error.
    """

    replay_outputs: Callable[[list[Output], Any], None]
    set_warning: Callable[[str, str], None]
    traceback_function: tuple[str, str]


class SnapshotController:
    """The part of a run that saves its progress, from the moment that the user's code starts.

    A timer thread calls `handle_tick`, which enables safepoints. The run's own thread calls
    `handle_safepoint` at those, and takes the snapshots.

    Args:
        execution: The run, with its request, tracker, outputs, duration and cost.
        stack: The frames of the run.
        builder: Captures the checkpoints.
        history: Stores them.
        schedule: Decides when a snapshot is due.
        display: Receives warnings.
        reason: Why the code runs, for the manifests.
        resumed_manifest: The manifest of the checkpoint that the run resumed from, if any.

    Attributes:
        stop_exception: The exception with which the run was paused or stopped, if it was.
        has_checked_local_requirement: Whether `--require` was checked with a function's variables.
    """

    def __init__(
        self,
        execution: Execution,
        stack: CallStack,
        builder: SnapshotBuilder,
        history: SnapshotHistory,
        schedule: SnapshotSchedule,
        display: RunDisplay,
        *,
        reason: str,
        resumed_manifest: Manifest | None = None,
    ) -> None:
        self.stop_exception: StopExecution | None = None
        self.has_checked_local_requirement = False
        self._execution = execution
        self._request = history.request
        self._options = self._request.options
        self._scopes = self._request.context.scopes
        self._tracker = execution.tracker
        self._secrets = self._tracker.resolver.secrets
        self._recording = execution.recording
        self._stack = stack
        self._builder = builder
        self._history = history
        self._schedule = schedule
        self._display = display
        self._reason = reason
        self._previous_seconds = resumed_manifest.seconds if resumed_manifest else 0.0
        self._previous_dollars = resumed_manifest.dollars if resumed_manifest else 0.0

        self._is_pause_requested = False
        self._outermost_item_count = 0  # for `--pause-after`
        self._nested_item_counts = Counter[Safepoint]()
        self._was_requirement_met = False
        self._possible_tail: FramePoint | None = None  # the last snapshot, if in a function
        self._failed_call_depth = 0  # of the last snapshot, if it was unresumable
        # Where the last snapshot in this process was taken.
        self._snapshot_origin: tuple[InstrumentedCode, Safepoint] | None = None
        self._loop_end: _LoopEnd | None = None
        self._initial_cpu_seconds = time.process_time()
        self._function_loop_seconds = 0.0  # of the longest outermost loop in a function
        # Values of `elapsed_seconds`.
        self._last_boundary_time = 0.0
        self._function_loop_end_time = 0.0
        self._due_since_time = 0.0
        self._next_heartbeat_time = 0.0
        self._next_probe_time = 0.0
        self._warnings = ProgressWarnings(history, display.set_warning)
        self._effects = EffectMonitor(execution, history, schedule, stack.enable_boundaries)
        if warning := self._effects.roll_back_effects():
            display.set_warning("effects", warning)

    def handle_tick(self) -> None:
        """Write the heartbeat, and enable safepoints if a snapshot or a probe is due."""
        now = self._execution.elapsed_seconds
        if active_stacks[-1:] != [self._stack]:  # A step is saving its own progress.
            self._last_boundary_time = now
        is_long_cell = self._execution.is_process_wide and now >= _LISTING_DELAY_SECONDS
        is_listed = is_long_cell or self._history.latest
        if is_listed and now >= self._next_heartbeat_time:
            self._next_heartbeat_time = now + HEARTBEAT_INTERVAL_SECONDS
            self._history.write_heartbeat(self._stack.get_position())
            self._history.write_start_record(self._reason)
            if self._history.run_files.take_pause_request():
                self._is_pause_requested = True
        is_snapshot_due = self._is_pause_requested or self._schedule.is_due(ends_item=True)
        if not is_snapshot_due:
            self._due_since_time = now
        is_probe_due = now >= self._next_probe_time
        self._stack.reset_entry_counts()
        self._effects.handle_tick()
        if is_snapshot_due or is_probe_due:
            wait_start = self._due_since_time if is_snapshot_due else self._last_boundary_time
            if self._is_pause_requested or now - wait_start > _ITEM_END_TIMEOUT_SECONDS:
                self._stack.enable_boundaries()
                self._stack.enable_running_statement()
            else:
                self._stack.enable_item_ends()
        if is_probe_due:
            self._next_probe_time = now + _PROBE_INTERVAL_SECONDS
            self._warnings.record_tick(
                now - self._last_boundary_time,
                is_in_loop=self._stack.get_position()["done"] is not None,
                is_pausing=self._is_pause_requested,
            )

    def handle_safepoint(self, frame: RunningFrame, safepoint: Safepoint) -> None:
        """Take a snapshot at `safepoint` of `frame` if one is due.

        Raises:
            StopExecution: The run is paused, or its `--require` expression is false.
        """
        flags = frame.safepoint_flags
        if self.stop_exception:  # A bare `except` has caught it.
            flags[safepoint.index] = True
            if safepoint.block.is_resumable:
                raise self.stop_exception
            return
        point = self._stack.locate_safepoint(frame, safepoint) if safepoint.is_boundary else None
        if point is None or self._execution.is_interrupted:
            return
        is_counted = point.ends_item and self._schedule.counts_items and self._is_counted(point)
        is_in_tail = safepoint.index >= frame.profile.tail_index and not point.frames[-1].loops
        is_useful = frame.has_own_progress() and (self._schedule.is_frequent or not is_in_tail)
        is_polled = self._effects.poll_effects(safepoint)
        if is_counted or is_polled or self._schedule.is_frequent:
            flags[safepoint.index] = True
        if is_useful:
            self._handle_point(point, is_counted=is_counted)

    def handle_library_item(self, frame: RunningFrame) -> None:
        """Like `handle_safepoint`, after an item of the library's loop that `frame` is calling."""
        if self.stop_exception:
            raise self.stop_exception
        point = self._stack.locate_library_item(frame)
        if point and not self._execution.is_interrupted:
            self._handle_point(point, is_counted=self._schedule.counts_items)

    def handle_loop_end(self, frame: RunningFrame, index: int) -> None:
        """Record that the outermost loop `index` of `frame` has run out of items, for `adopt`."""
        if frame.function:
            has_outer_loop = frame.is_in_caller_loop or self._stack.root.code.loops
            is_adoptable = self._execution.is_process_wide and not self._execution.is_interrupted
            if is_adoptable and not has_outer_loop:
                self._handle_function_loop_end(frame, index)
            return
        self._loop_end = None
        self._history.loop_end_snapshot = None
        safepoint = frame.code.loops[index].item_end
        loop = frame.loop_tracker.active_loops[index]
        if not safepoint or not safepoint.is_boundary or self._execution.is_interrupted:
            return
        if not loop or not _should_record_loop_end(loop, self._execution.elapsed_seconds):
            return
        if not self._execution.can_take_snapshot():
            return
        point = RunPoint([FramePoint(frame, safepoint, [loop])])
        state = self._builder.create_state(point)
        self._loop_end = _LoopEnd(
            state, safepoint, loop, frame, self._tracker, self._schedule, self._recording
        )
        self._update_estimate(point)
        if (
            self._loop_end.may_need_snapshot
            and self._schedule.has_budget_for_extra_snapshot()
            and self._take_snapshot(point, ignore_budget=True)
        ):
            self._history.loop_end_snapshot = self._history.latest

    def save_result(
        self, manifest: Manifest, capture: Capture, replaces: Sequence[Checkpoint]
    ) -> None:
        """Write the result of the finished run, which replaces its snapshots and `replaces`."""
        self._effects.close()
        self._add_metrics(manifest)
        self._warnings.record_result()
        self._record_nans(self._tracker.get_assigned_variables())
        snapshot = self._history.loop_end_snapshot
        state = ResumeState(loop_end_snapshot_id=snapshot.id if snapshot else "")
        if self._loop_end:
            state = self._loop_end.finalize_state(state.loop_end_snapshot_id)
        outputs = self._recording.get_outputs()
        self._history.save_checkpoint(manifest, capture, state, outputs, self._secrets, replaces)
        # The status applies only to the snapshots that are kept beside the result.
        self._history.close(CheckpointStatus.PAUSED, self._stack.get_position())

    def close(self) -> None:
        """End the run, which writes no result here and whose snapshots have been removed."""
        self._effects.close()
        self._history.close(CheckpointStatus.COMPLETE, self._stack.get_position())

    def abort(self, status: CheckpointStatus) -> None:
        """End the run without a result, and record `status` for its snapshots."""
        self._effects.close()
        for value in self._tracker.get_assigned_variables().values():
            flush_file(value)
        has_failed = status is CheckpointStatus.FAILED and not self.stop_exception
        if has_failed and self._is_latest_snapshot_suspect():
            self._history.mark_latest_suspect()
        self._history.close(status, self._stack.get_position())

    def _handle_point(self, point: RunPoint, *, is_counted: bool) -> None:
        """Take a snapshot at `point` if one is due, after counting its item if `is_counted`."""
        self._last_boundary_time = self._execution.elapsed_seconds
        if is_counted:
            self._check_requirement(point)
            self._count_item(point)
        # A caller may be resumable although the function that it called was not.
        is_retry = point.call_depth < self._failed_call_depth
        is_forced = self._is_pause_requested or is_retry or self._follows_tail(point)
        if not is_forced and not self._is_due(point):
            return
        if not self._take_snapshot(point, ignore_budget=is_forced):
            return
        if self._is_pause_requested:
            position = point.get_position()["text"]
            message = f"{self._request.name} is paused at {position}. Run the cell again to resume."
            self._stop_run(CheckpointPaused(message))
        if point.loop_count and not point.ends_item:
            self._stack.enable_item_ends()
        innermost = point.frames[-1]
        if innermost.frame.function and not (innermost.loops or point.library_loop):
            self._possible_tail = innermost
            self._stack.enable_boundaries()

    def _follows_tail(self, point: RunPoint) -> bool:
        """Return whether the last snapshot was near the end of a call that has returned at `point`.

        The caller's safepoint is then the better position, now and for later calls.
        """
        tail = self._possible_tail
        if not tail or point.call_depth >= tail.frame.depth:
            return False
        self._possible_tail = None
        if self._schedule.unsaved_seconds >= _MAX_TAIL_SECONDS:
            return False
        if not tail.frame.code.loops:
            tail.frame.profile.tail_index = tail.safepoint.index
        return True

    def _is_due(self, point: RunPoint) -> bool:
        """Return whether the schedule asks for a snapshot at `point`, and it is worth taking."""
        schedule = self._schedule
        if not self._execution.is_process_wide:
            if get_call_chain()[-1].is_concurrent:
                return False
            # The result of a step is about to be stored, and most steps make just one request.
            is_recent = schedule.unsaved_seconds < _MIN_SECONDS_BETWEEN_STATEMENTS
            if is_recent and not point.loop_count and not schedule.is_explicit:
                return False
        is_needed = schedule.has_unsaved_effect and point.loop_count
        if point.call_depth and not is_needed and not self._is_worth_call_snapshots():
            return False
        return schedule.is_due(ends_item=point.ends_item, is_outside_loops=not point.loop_count)

    def _is_worth_call_snapshots(self) -> bool:
        """Return whether the run is long enough for snapshots inside calls, or asks for them."""
        seconds = self._previous_seconds + self._execution.elapsed_seconds
        is_requested = self._schedule.is_explicit or self._schedule.counts_items
        # A run that mostly waits is probably waiting for work that is done elsewhere.
        is_waiting = time.process_time() - self._initial_cpu_seconds < seconds / 2
        return is_requested or is_waiting or seconds >= _MIN_SECONDS_BEFORE_CALL_SNAPSHOT

    def _handle_function_loop_end(self, frame: RunningFrame, index: int) -> None:
        """Keep a snapshot at the end of the loop `index` of `frame`, if it is the main loop."""
        now = self._execution.elapsed_seconds
        is_longest = now - self._function_loop_end_time >= self._function_loop_seconds
        if is_longest:
            self._function_loop_seconds = now - self._function_loop_end_time
        self._function_loop_end_time = now
        safepoint = frame.code.loops[index].item_end
        if not (is_longest and safepoint and safepoint.is_boundary):
            return
        point = self._stack.locate_safepoint(frame, safepoint)
        if not point or not _should_record_loop_end(point.frames[-1].loops[0], now):
            return
        self._update_estimate(point)
        # A run that was paused or resumed is valuable, however short its last part was.
        is_beneficial = bool(self._previous_seconds) or (
            (self._schedule.counts_items or now >= _MIN_SECONDS_BEFORE_CALL_SNAPSHOT)
            and self._schedule.has_budget_for_extra_snapshot()
        )
        if is_beneficial and self._take_snapshot(point, ignore_budget=True):
            self._history.loop_end_snapshot = self._history.latest

    def _is_latest_snapshot_suspect(self) -> bool:
        """Return whether the latest snapshot may hold the value that made the run fail.

        A response with status 503 is saved like any other value, and would fail on every resume.
        That is suspected if the run failed right after the snapshot, and either it had just resumed
        from there, or the next statement reads what the previous statement assigned.
        """
        if self._schedule.unsaved_seconds_at_error > _IMMEDIATE_FAILURE_SECONDS:
            return False
        if not self._snapshot_origin:
            return True
        code, safepoint = self._snapshot_origin
        if self._schedule.has_unsaved_request:  # The error is probably that request's.
            return False
        for earlier in reversed(code.safepoints[: safepoint.index]):
            if earlier.block is safepoint.block:
                assigned_names = earlier.upcoming.possible_assignments
                return not assigned_names.isdisjoint(get_read_names(safepoint.upcoming))
        return False

    def _is_counted(self, point: RunPoint) -> bool:
        """Return whether the options that count items apply to the one that ends at `point`."""
        frame, safepoint, _, _ = point.frames[-1]
        if not frame.is_in_caller_loop:
            return True
        self._nested_item_counts[safepoint] += 1
        return (
            self._nested_item_counts[safepoint] <= _FREE_NESTED_ITEM_COUNT
            or self._execution.elapsed_seconds - self._last_boundary_time
            >= _MIN_NESTED_ITEM_SECONDS
        )

    def _count_item(self, point: RunPoint) -> None:
        """Count the item that ends at `point` for `--every` and `--pause-after`."""
        frames = [frame_point.frame for frame_point in point.frames]
        is_innermost = is_main_loop = True
        if not point.library_loop:
            site = point.frames[-1].safepoint.enclosing_loops[-1]
            is_innermost = site.is_innermost
            # `--pause-after` ignores comprehensions in code that also has a loop statement.
            is_main_loop = not (frames.pop().profile.has_loop_statement and site.is_comprehension)
        if is_innermost:
            self._schedule.record_item()
        # It also ignores the functions that prepare or follow a loop of their caller.
        has_other_loop = any(
            frame.profile.has_loop_statement if frame.function else frame.code.loops
            for frame in frames
        )
        if point.loop_count == 1 and is_main_loop and not has_other_loop:
            self._outermost_item_count += 1
        if self._outermost_item_count == self._options.pause_after:
            self._is_pause_requested = True

    def _take_snapshot(self, point: RunPoint, *, ignore_budget: bool) -> bool:
        """Try to take a snapshot at `point`; return whether a resumable one was written."""
        if not self._execution.can_take_snapshot():
            return False
        schedule = self._schedule
        variables = {name: self._scopes.get_value(name) for name in self._tracker.read_graphs}
        variables |= self._tracker.get_assigned_variables()
        values = [*variables.values(), *_list_frame_values(point)]
        for value in values:
            flush_file(value)
        if self._has_open_transaction(values):
            frame, safepoint, _, _ = point.frames[-1]
            frame.safepoint_flags[safepoint.index] = True
            return False
        if self._has_pending_backward(point, variables) or not self._check_requirement(point):
            return False
        completes_item = schedule.is_inside_item and point.ends_item
        if not (ignore_budget or schedule.is_explicit or completes_item):
            self._update_estimate(point)
            must_wait = not (flushing.is_flushed() or schedule.has_unsaved_effect)
            if must_wait or not self._is_due(point):
                return False
        is_inside_item = bool(point.loop_count) and not point.ends_item
        self._failed_call_depth = 0
        self._possible_tail = None
        with schedule.measure_snapshot(is_inside_item=is_inside_item):
            try:
                reason = self._write_snapshot(point, _get_local_variables(point) | variables)
            except Exception as error:
                store = self._request.context.store
                self._warnings.record_save_error(describe_save_error(error, store))
                return False
            finally:
                self._last_boundary_time = self._execution.elapsed_seconds
        schedule.record_outcome(
            ends_item=point.ends_item,
            is_outside_loops=not point.loop_count,
            is_resumable=not reason,
        )
        if not reason:
            self._warnings.record_resumable_snapshot()
            return True
        is_in_caller_loop = any(caller.loops for caller in point.frames[: point.call_depth])
        if point.call_depth:
            self._failed_call_depth = point.call_depth
            self._stack.enable_item_ends()
        # The snapshot at the end of the item may still be resumable.
        if not is_inside_item and not is_in_caller_loop:
            self._warnings.record_unresumable_snapshot(reason, is_pausing=self._is_pause_requested)
            self._is_pause_requested = False
        return False

    def _write_snapshot(self, point: RunPoint, variables: dict[str, Any]) -> str:
        """Write a snapshot at `point`; return why it is not resumable, or an empty string."""
        flushing.wait_until_flushed()  # Older snapshots are removed only after a flush.
        self._record_nans(variables)
        is_first = not self._history.latest
        with ExitStack() as exit_stack:
            library_state = None
            if point.library_loop:
                try:
                    library_state = exit_stack.enter_context(point.library_loop.capture())
                except UnsupportedObjectError as error:
                    return str(error)
            manifest, capture, state = self._builder.capture_snapshot(point, library_state)
            if is_first:  # The stored log starts here. A step has counted entries in memory.
                state.logged_write_count = 0
            self._add_metrics(manifest)
            self._history.write_heartbeat(point.get_position())
            outputs = self._recording.get_outputs()
            self._history.save_checkpoint(manifest, capture, state, outputs, self._secrets)
        self._snapshot_origin = point.frames[-1].frame.code, point.frames[-1].safepoint
        self._tracker.set_write_log(
            self._history.run_files.append_write_log, 0 if is_first else None
        )
        return manifest.uncacheable_reason

    def _has_open_transaction(self, values: list[Any]) -> bool:
        """Return whether one of `values`, or a connection in an input, is in a transaction."""
        graphs = self._tracker.read_graphs.values()
        nodes = [node for graph in graphs for node, _ in graph.list_adapted_nodes()]
        return any(map(is_in_transaction, [*values, *nodes]))

    def _has_pending_backward(self, point: RunPoint, variables: dict[str, Any]) -> bool:
        """Return whether the code after `point` needs an autograd graph, which is not saved."""
        may_run_backward = (
            len(point.frames) > 1
            or self._tracker.has_run_backward
            or "backward" in self._request.normalized_code
        )
        if not may_run_backward or "torch" not in sys.modules:
            return False
        for frame, safepoint, _, _ in point.frames:
            visible = variables | frame.get_local_variables()
            live_names = get_live_names(safepoint).intersection(visible)
            values = [*map(visible.get, live_names), *frame.operands.values()]
            if any(map(has_pending_backward, values)):
                return True
        return False

    def _add_metrics(self, manifest: Manifest) -> None:
        """Add to `manifest` the run's reason, and its duration and cost across all resumes."""
        manifest.reason = self._reason
        manifest.seconds = self._previous_seconds + self._execution.elapsed_seconds
        manifest.dollars = self._previous_dollars + self._execution.dollars

    def _record_nans(self, variables: dict[str, Any]) -> None:
        """If one of `variables` is NaN, keep the last snapshot without one, and warn."""
        names = sorted(name for name, value in variables.items() if is_nan(value))
        self._history.record_nans(has_nans=bool(names))
        if names and (snapshot := self._history.pre_nan_snapshot):
            warning = f"{format_names(names)} became NaN; the snapshot from before is {snapshot.id}"
            self._display.set_warning("nan", warning)

    def _update_estimate(self, point: RunPoint) -> None:
        """Estimate the duration of the next snapshot from the size of the current values."""
        values = [
            *self._tracker.get_assigned_variables().values(),
            *get_accumulated_values(self._scopes.notebook).values(),
        ]
        for frame, _, _, _ in point.frames[1:]:
            values += frame.get_own_variables().values()
        self._schedule.update_estimate(estimate_save_seconds(values))

    def _check_requirement(self, point: RunPoint) -> bool:
        """Stop the run if its `--require` expression is false at `point`.

        Returns:
            False if the expression is about the notebook's variables, and a call in progress may
            still make it true.
        """
        expression = self._options.require
        if not expression:
            return True
        variables = self._scopes.notebook
        local_variables = {}
        if point.call_depth:
            names = get_read_names(analyze_code(compile_requirement(expression), is_top_level=True))
            # The cell's own variables take precedence over those of its functions.
            for safepoint in self._stack.root.code.safepoints:
                names -= safepoint.upcoming.possible_assignments
            all_locals = _get_local_variables(point)
            local_variables = {name: all_locals[name] for name in names & all_locals.keys()}
        try:
            scope = variables | local_variables if local_variables else variables
            if not check_requirement(expression, scope):
                self._was_requirement_met = True
                self.has_checked_local_requirement |= bool(local_variables)
        except RequirementFailed as error:
            if point.call_depth and not (local_variables or self._was_requirement_met):
                return False
            message = f"{self._request.name} stopped: {error}."
            if snapshot := self._history.latest:
                message += f" The last good snapshot, {snapshot.id}, is kept."
            self._stop_run(RequirementFailed(message))
        return True

    def _stop_run(self, exception: StopExecution) -> NoReturn:
        """Raise `exception`, now and at each later safepoint, in case user code catches it."""
        self.stop_exception = exception
        for frame in self._stack.frames:
            frame.enable_all_safepoints()
        raise exception from None


def _get_local_variables(point: RunPoint) -> dict[str, Any]:
    """Return the variables of the calls at `point` by identifier. An inner call's hide others."""
    variables = {
        remove_local_scope(name): value
        for frame_point in point.frames
        for name, value in frame_point.frame.get_local_variables().items()
    }
    return variables | dict(point.library_loop.variables if point.library_loop else {})


def _list_frame_values(point: RunPoint) -> list[Any]:
    """Return the local variables and the operands of all frames at `point`."""
    frames = [frame_point.frame for frame_point in point.frames]
    mappings = (part for frame in frames for part in (frame.get_local_variables(), frame.operands))
    return [value for mapping in mappings for value in mapping.values()]


class _LoopEnd:
    """The state of a run when the outermost `loop` has run out of items.

    If the statements after the loop only add variables, the run's result also holds the values at
    the loop's end, and no snapshot has to be kept for it.

    Args:
        state: The position of the run at `safepoint`.
        safepoint: The end of the loop's body.
        loop: The finished loop.
        frame: The frame that runs the loop.
        tracker: The tracker of the run's dependencies.
        schedule: The run's schedule.
        recording: The run's outputs.

    Attributes:
        may_need_snapshot: Whether the result may differ from the values at the loop's end.
    """

    def __init__(
        self,
        state: ResumeState,
        safepoint: Safepoint,
        loop: ActiveLoop,
        frame: RunningFrame,
        tracker: DependencyTracker,
        schedule: SnapshotSchedule,
        recording: OutputRecording,
    ) -> None:
        self._state = state
        # The state of what the statements after the loop read. None unless they only add variables.
        self._entry_state: EntryState | None = None
        later_statements = [
            point.upcoming for point in frame.code.safepoints[safepoint.index + 1 :]
        ]
        if _can_resume_from_result(safepoint, loop, later_statements, tracker) and (
            not later_statements or schedule.has_budget_for_tracking()
        ):
            paths = {path for statement in later_statements for path in statement.reads}
            with _bind_comprehension_target(tracker.resolver.scopes, loop):
                self._entry_state = frame.loop_tracker.capture_entry_state(paths)
            state.loop_end_output_count = recording.mark_boundary()
        self.may_need_snapshot = bool(later_statements) or not self._entry_state

    def finalize_state(self, snapshot_id: str) -> ResumeState:
        """Return the state to store with the run's result.

        Args:
            snapshot_id: The snapshot that was taken at the loop's end; empty if there is none.
        """
        entry_state = self._entry_state
        if (
            not entry_state
            or entry_state.has_changed_variables()
            or entry_state.has_changed_random_states()
        ):
            self._state.loop_end_output_count = None
            self._state.loop_end_snapshot_id = snapshot_id
        return self._state


def _should_record_loop_end(loop: ActiveLoop, elapsed_seconds: float) -> bool:
    """Return whether the finished `loop` is resumable, and cheap to record in this run."""
    return not loop.unresumable_reason and (
        loop.item_count <= _MAX_SHORT_RUN_ITEM_COUNT
        or loop.hasher is not None
        or elapsed_seconds >= _MAX_SHORT_RUN_SECONDS
    )


def _can_resume_from_result(
    safepoint: Safepoint,
    loop: ActiveLoop,
    later_statements: list[CodeAnalysis],
    tracker: DependencyTracker,
) -> bool:
    """Return whether `loop` can resume from the run's result, if no value is mutated after it.

    Args:
        safepoint: The end of the loop's body.
        later_statements: The statements after the loop.
    """
    is_top_level = len(safepoint.enclosing_blocks) == 2
    assigned = tracker.get_assigned_variables()
    if not is_top_level or capture_resources(assigned, tracker.resolver.compute_fingerprint):
        return False
    if loop.item_edits.has_edits:  # Only a snapshot saves them.
        return False
    used_names = {*assigned, *tracker.read_graphs}
    if any(statement.possible_assignments & used_names for statement in later_statements):
        return False
    # A comprehension's items are saved as its target, which only the next statement may assign.
    targets = set(get_loop_accumulators(loop.site.statement).values())
    if any(statement.possible_assignments & targets for statement in later_statements[1:]):
        return False
    return loop.is_saved or bool(loop.entry_state and not loop.entry_state.has_changed_variables())


@contextmanager
def _bind_comprehension_target(scopes: Scopes, loop: ActiveLoop) -> Iterator[None]:
    """Within the block, bind the target of the comprehension `loop`, if any, to its accumulator."""
    with ExitStack() as rollback:
        for accumulator, target in get_loop_accumulators(loop.site.statement).items():
            rollback.callback(scopes.set_value, target, scopes.get_value(target))
            scopes.set_value(target, scopes.get_value(accumulator))
        yield
