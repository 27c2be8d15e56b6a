"""The object that instrumented code calls: it starts or resumes the run, and relays safepoints."""

import ast
import builtins
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

from nbcheckpoint.background import call_periodically
from nbcheckpoint.cache.execution import Execution
from nbcheckpoint.errors import (
    CheckpointError,
    DamagedError,
    Reason,
    ReasonCode,
    RequirementFailed,
    StopExecution,
    get_failure_reason,
)
from nbcheckpoint.formatting import format_list, format_names
from nbcheckpoint.instrumentation.ast_utils import (
    ATTEMPT_NAME,
    INTERNAL_NAME_PREFIX,
    RUNTIME_NAME,
)
from nbcheckpoint.instrumentation.call_sites import CallTable
from nbcheckpoint.instrumentation.code_scope import remove_local_scope
from nbcheckpoint.instrumentation.module_annotations import CompileMode
from nbcheckpoint.instrumentation.resume_tree import ResumePath, build_resume_tree
from nbcheckpoint.instrumentation.safepoints import InstrumentedCode
from nbcheckpoint.resume.attempt import ResumeAttempt
from nbcheckpoint.resume.call_stack import CallRecorder, CallStack, active_stacks
from nbcheckpoint.resume.callees import Callee
from nbcheckpoint.resume.candidates import ResumeCandidate, list_adoption_points
from nbcheckpoint.resume.controller import TICK_INTERVAL_SECONDS, RunDisplay, SnapshotController
from nbcheckpoint.resume.frame import RunningFrame
from nbcheckpoint.resume.incomplete_runs import discard_incomplete_run, record_incomplete_run
from nbcheckpoint.resume.later_files import NewFiles
from nbcheckpoint.resume.loops import ResumeAborted
from nbcheckpoint.resume.schedule import SnapshotSchedule
from nbcheckpoint.resume.snapshot_builder import SnapshotBuilder
from nbcheckpoint.resume.snapshot_history import SnapshotHistory
from nbcheckpoint.resume.state import ResumeState
from nbcheckpoint.resume.training.registry import create_training_hooks
from nbcheckpoint.serialization.capture import Capture
from nbcheckpoint.serialization.scopes import UNBOUND
from nbcheckpoint.storage.adoption import take_adoption_request
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.manifest import CheckpointStatus, Manifest
from nbcheckpoint.storage.run_state import RunPosition
from nbcheckpoint.tracking.background_tasks import UnfinishedTaskMonitor
from nbcheckpoint.tracking.dispatcher import subscribe
from nbcheckpoint.tracking.hooks import Hook, suspend_tracking
from nbcheckpoint.tracking.inputs import parse_inputs
from nbcheckpoint.tracking.log_collectors import COLLECTOR_HOOKS
from nbcheckpoint.tracking.resolver import InputResolver
from nbcheckpoint.tracking.subshells import ForeignAssignments
from nbcheckpoint.tracking.tracker import DependencyTracker
lazy from nbcheckpoint.resume.appends import WriteObserver

_MAX_LISTED_NAMES = 8


class ResumableMiss(Protocol):
    """The result of a lookup that found no hit. Its `str` is the reason, with the hint.

    A run updates `reason` and `hint` when it fails to resume.
    """

    reason: Reason
    hint: str
    resume_candidates: list[ResumeCandidate]


class RunContext(NamedTuple):
    """The components that each attempt, and a run from the start, needs new instances of."""

    stack: CallStack
    tracker: DependencyTracker
    task_monitor: UnfinishedTaskMonitor


class ResumableRun:
    """The runtime of instrumented code: it resumes from the first candidate that works, if any.

    The code calls `begin_attempt`, `finish_attempt`, `cancel_attempt`, `reach_safepoint` and
    `finish_loop`, and its stack calls the methods of `StackListener`.
    The owner calls `prepare_tree`; after the code has run, `stop`; then either
    `capture_result` and `save_result`, or `abort`; and finally `release`.

    Args:
        execution: The owner, whose `tracker` must be the `tracker` of this object.
        resolver: The resolver of the inputs for a run from the start.
        miss: Why the code runs, and the checkpoints to resume from.
        history: Stores the run's checkpoints.
        display: The front end.
        compile_mode: How the code will be compiled.
        foreign_assignments: What other subshells assign during the run.

    Attributes:
        resumed_position: The text of the position at which the run resumed; empty if it did not.
    """

    def __init__(
        self,
        execution: Execution,
        resolver: InputResolver,
        miss: ResumableMiss,
        history: SnapshotHistory,
        display: RunDisplay,
        compile_mode: CompileMode,
        foreign_assignments: ForeignAssignments,
    ) -> None:
        self.resumed_position = ""
        self._execution = execution
        self._request = history.request
        self._show_status = self._request.context.show_status
        self._namespace = resolver.scopes.notebook
        self._resolver = resolver
        self._miss = miss
        self._history = history
        self._display = display
        self._compile_mode = compile_mode
        self._foreign_assignments = foreign_assignments
        self._schedule = SnapshotSchedule(execution)
        self._cleanup = ExitStack()
        self._write_observer = WriteObserver(lambda: self.tracker, history)
        self._code: InstrumentedCode | None = None
        self._calls: CallTable | None = None
        self._queued_attempts: list[tuple[ResumeAttempt, RunContext]] = []
        self._attempt: ResumeAttempt | None = None  # the last one begun, until it is committed
        self._context: RunContext | None = None
        # These two exist from the moment that the user's own code starts.
        self._builder: SnapshotBuilder | None = None
        self._controller: SnapshotController | None = None
        self._restored_result: Any = UNBOUND
        self._new_files: NewFiles | None = None  # of the run that this one resumes

    @property
    def tracker(self) -> DependencyTracker:
        """The tracker of the current attempt or run. There is none before the first has begun."""
        assert self._context
        return self._context.tracker

    @property
    def has_started(self) -> bool:
        """Whether the user's own code has started, from its beginning or from a checkpoint."""
        return self._controller is not None

    @property
    def is_resuming(self) -> bool:
        """Whether an attempt is in progress, so that the user's own code has not continued yet."""
        return self._controller is None

    @property
    def overhead_seconds(self) -> float:
        """The time that snapshots and the tracking of loops have added to the run."""
        return self._schedule.overhead_seconds

    @property
    def has_checked_requirement(self) -> bool:
        """Whether the `--require` expression has been checked with a function's variables."""
        return bool(self._controller and self._controller.has_checked_local_requirement)

    @property
    def stop_exception(self) -> StopExecution | None:
        """The exception with which the run was paused or stopped, if it was."""
        return self._controller.stop_exception if self._controller else None

    def prepare_tree(self, tree: ast.Module) -> ast.Module:
        """Return the tree to execute in place of `tree`.

        Raises:
            CheckpointError: An adopted checkpoint cannot be resumed.
        """
        code = self._code = InstrumentedCode(tree)
        calls = self._calls = CallTable(code)
        self._cleanup.callback(self._remove_internal_names)
        self._bind_internal_names({RUNTIME_NAME: self})
        if paths := self._queue_attempts(code):
            return calls.instrument_calls(build_resume_tree(code, paths))
        self._start_from_beginning(code)
        return calls.instrument_calls(code.tree)

    def begin_attempt(self) -> bool:
        """Prepare the next resume path, or a run from the start; return whether to run it."""
        if self._controller:
            return False
        assert self._code
        with suspend_tracking():
            if not self._queued_attempts:
                self._start_from_beginning(self._code)
                return True
            attempt, context = self._queued_attempts.pop(0)
            self._attempt = attempt
            self._activate_context(context)
            self._bind_internal_names({ATTEMPT_NAME: next(iter(attempt.resumers), attempt)})
            try:
                self._announce_attempt(attempt)
                attempt.apply_checkpoint()
            except (Exception, RequirementFailed) as error:
                self.cancel_attempt(error)
                return False
            self._start_tracking(context)
            self._observe_writes()
        return True

    def finish_attempt(self) -> None:
        """Commit the current attempt, whose path has reached its safepoint."""
        attempt, context = self._attempt, self._context
        assert attempt
        assert context
        candidate, manifest, history = attempt.candidate, attempt.manifest, self._history
        with suspend_tracking():
            attempt.commit()
            for topic, warning in attempt.get_warnings().items():
                self._display.set_warning(topic, warning)
            if manifest.is_unfinished:
                history.continue_run(
                    candidate.checkpoint, attempt.state, is_adopted=candidate.is_adopted
                )
            if history.latest:
                run_files = history.run_files
                entry_count = len(run_files.read_write_log())
                context.tracker.set_write_log(run_files.append_write_log, entry_count)
                for path, byte_count in attempt.removed_byte_counts.items():
                    context.tracker.record_appended_bytes(path, -byte_count)
                position = manifest.position
                history.write_heartbeat(
                    RunPosition(
                        text=position["text"], done=position["done"], total=position["total"]
                    )
                )
            reason = str(self._miss.reason) if candidate.is_adopted else manifest.reason
            self._start_controller(context, reason, manifest)
        self.resumed_position = manifest.position.get("text", "")
        self._restored_result = attempt.result_value
        self._new_files = attempt.new_files
        self._display.replay_outputs(attempt.outputs, self._restored_result)
        self._attempt = None
        self._queued_attempts.clear()

    def cancel_attempt(self, error: BaseException) -> None:
        """Roll back the current attempt, which has failed with `error`.

        Raises:
            CheckpointError: The checkpoint was adopted, so the code must not run from its start.
        """
        assert self._attempt
        with suspend_tracking():
            self._attempt.roll_back()
            is_last = not self._queued_attempts
            self._report_failure(self._attempt.candidate, error, is_last=is_last)

    def resume_statement(self, frame: RunningFrame) -> None:
        """Restore the variables of `frame`, whose path has reached the statement of its call."""
        assert self._attempt
        with suspend_tracking():
            self._attempt.resumers[frame.depth].reconcile_variables()

    def resume_callee(self, frame: RunningFrame, callee: Callee | None) -> Callee | None:
        """Return what continues the pending call of `frame`; None if a library continues it."""
        assert self._attempt
        return self._attempt.resume_callee(frame, callee)

    def reach_safepoint(self, index: int) -> None:
        """Handle the safepoint `index` of the top-level code."""
        assert self._context
        self.handle_safepoint(self._context.stack.root, index)

    def handle_safepoint(self, frame: RunningFrame, index: int) -> None:
        """Disable the safepoint `index` of `frame`, record it, and let the controller act on it."""
        frame.safepoint_flags[index] = False
        if controller := self._controller:
            safepoint = frame.code.safepoints[index]
            try:
                with suspend_tracking():
                    frame.clear_statement()
                    frame.record_safepoint(safepoint, self.tracker.record_statement)
                    controller.handle_safepoint(frame, safepoint)
            except Exception as error:
                self._record_internal_error(error)

    def handle_library_item(self, frame: RunningFrame) -> None:
        """Let the controller act on the end of an item of the loop that `frame` is calling."""
        if controller := self._controller:
            try:
                with suspend_tracking():
                    controller.handle_library_item(frame)
            except Exception as error:
                self._record_internal_error(error)

    def set_warning(self, topic: str, text: str) -> None:
        """Show the warning `text` about `topic`."""
        self._display.set_warning(topic, text)

    def finish_loop(self, index: int) -> None:
        """Report that the outermost loop `index` of the top-level code has run out of items."""
        assert self._context
        self.handle_loop_end(self._context.stack.root, index)

    def handle_loop_end(self, frame: RunningFrame, index: int) -> None:
        """Let the controller act on the end of the outermost loop `index` of `frame`."""
        if controller := self._controller:
            try:
                with suspend_tracking():
                    controller.handle_loop_end(frame, index)
            except Exception as error:
                self._record_internal_error(error)

    def stop(self) -> None:
        """Stop tracking and the timer, and remove the internal names. This is idempotent."""
        if self._attempt and not self._controller:  # The code failed before it was resumed.
            self._attempt.roll_back()
        if self._context:
            self.tracker.stop()
        self._cleanup.close()

    def abort(self, status: CheckpointStatus) -> None:
        """Record that the run has ended with `status` and no result, so that it can be resumed."""
        if not self._controller:
            return
        self._controller.abort(status)
        if snapshot := self._history.latest:
            record_incomplete_run(
                snapshot,
                self.tracker.resolver.graphs,
                self.tracker.get_initial_random_states(),
                self._request.context.create_resolver(),
            )

    def discard(self) -> None:
        """End the run without a result, and remove its snapshots."""
        if self._controller:
            self._history.remove_snapshots()
            self._controller.close()

    def capture_result(self, result: Any) -> tuple[Manifest, Capture]:
        """Capture the finished run, whose last expression is `result` or `UNBOUND`."""
        assert self._builder
        manifest, capture = self._builder.capture_result(
            self._restored_result if result is UNBOUND else result
        )
        if self._new_files and (
            paths := format_list(self._new_files.list_leftovers(parse_inputs(manifest.inputs)))
        ):
            warning = f"the interrupted run left {paths}, which may duplicate some output"
            self.set_warning("leftovers", warning)
        return manifest, capture

    def save_result(
        self, manifest: Manifest, capture: Capture, replaces: Sequence[Checkpoint]
    ) -> None:
        """Write what `capture_result` returned. It replaces the run's snapshots and `replaces`."""
        assert self._controller
        self._controller.save_result(manifest, capture, replaces)

    def release(self) -> None:
        """Drop the references to old values of inputs, which reference cycles would keep alive."""
        if self._context:
            self._context.tracker.release()
            self._context.stack.root.release()
        self._resolver.graphs.clear()
        self._queued_attempts.clear()
        self._attempt = None
        self._context = None
        self._builder = None
        self._controller = None
        self._restored_result = UNBOUND

    def _queue_attempts(self, code: InstrumentedCode) -> list[ResumePath]:
        """Queue an attempt for each point from which `code` may resume; return their paths."""
        paths = []
        for candidate in self._miss.resume_candidates:
            try:
                points = [(candidate, ResumeState.from_checkpoint(candidate.checkpoint))]
                if candidate.is_adopted:
                    points = list_adoption_points(*points[0], code)
            except Exception as error:
                self._report_failure(candidate, error, is_last=True)
                continue
            for index, (chosen, state) in enumerate(points, 1):
                try:
                    paths.append(self._queue_attempt(code, chosen, state))
                except Exception as error:
                    self._report_failure(chosen, error, is_last=index == len(points) and not paths)
        return paths

    def _queue_attempt(
        self, code: InstrumentedCode, candidate: ResumeCandidate, state: ResumeState
    ) -> ResumePath:
        """Queue an attempt to resume `code` from `state` of `candidate`, and return its path."""
        context = self._create_context(code, candidate.resolver)
        attempt = ResumeAttempt(self._request, candidate, state, context.stack, context.tracker)
        _prepare_inputs(context.tracker, code)
        path = attempt.plan_path()
        self._queued_attempts.append((attempt, context))
        return path

    def _announce_attempt(self, attempt: ResumeAttempt) -> None:
        position = attempt.manifest.position.get("text") or "the end of its loop"
        status = f"resuming at {position}"
        if attempt.candidate.is_adopted:
            if names := attempt.list_overwritten_inputs():
                warning = f"adopting overwrote {format_names(names, _MAX_LISTED_NAMES)}"
                self._display.set_warning("adopt", warning)
            adoption = f"adopted {attempt.candidate.checkpoint.id}"
            status = f"{adoption}, {status}" if attempt.safepoint else adoption
        self._show_status(status)

    def _report_failure(
        self, candidate: ResumeCandidate, error: BaseException, *, is_last: bool
    ) -> None:
        """Make `error` the reason for the run.

        Raises:
            CheckpointError: `candidate` is adopted, and its attempt `is_last`.
        """
        checkpoint = candidate.checkpoint
        is_explained = isinstance(error, ResumeAborted | StopExecution)
        cause = str(error) if is_explained else str(get_failure_reason(error))
        cause = remove_local_scope(cause)
        if isinstance(error, DamagedError):
            checkpoint.record_corruption(error)
        if candidate.is_adopted and not is_last:
            return
        if candidate.is_adopted:
            request = self._request
            remedy = "Run the cells that it needs, and then this one."
            if not isinstance(error.__cause__ or error.__context__ or error, NameError):
                take_adoption_request(request.context.store, request.context.notebook, request.name)
                remedy = "Run the cell again to start over."
            raise CheckpointError(
                f"{request.name} cannot adopt {checkpoint.id}: {cause}. Nothing ran, and that "
                f"checkpoint is kept. {remedy}"
            ) from None
        message = f"it could not resume at {checkpoint.manifest.position['text']}: {cause}"
        self._miss.reason = Reason(ReasonCode.RESUME_FAILED, message)
        self._miss.hint = ""
        # A run from the start shows the reason in its status instead.
        self._display.set_warning("resume", message if self._queued_attempts else "")

    def _start_from_beginning(self, code: InstrumentedCode) -> None:
        context = self._create_context(code, self._resolver)
        self._activate_context(context)
        self._show_status(f"running, because {self._miss}")
        _prepare_inputs(context.tracker, code)
        self._start_tracking(context)
        self._start_controller(context, str(self._miss.reason))

    def _create_context(self, code: InstrumentedCode, resolver: InputResolver) -> RunContext:
        options = self._request.options
        tracker = DependencyTracker(resolver, options.ignore)
        tracker.foreign_assignments = self._foreign_assignments
        unmatched = tracker.add_declared_dependencies(options.depends)
        warning = f"--depends {format_list(unmatched)} matches no file" if unmatched else ""
        self._display.set_warning("depends", warning)
        assert self._calls
        stack = CallStack(code, self._calls, resolver, self._schedule, self)
        return RunContext(stack, tracker, UnfinishedTaskMonitor())

    def _activate_context(self, context: RunContext) -> None:
        self._context = context
        stack = context.stack
        active_stacks.append(stack)
        self._cleanup.callback(active_stacks.remove, stack)
        self._bind_internal_names(CallRecorder(stack, stack.root).get_bindings())

    def _start_tracking(self, context: RunContext) -> None:
        context.tracker.start(self._create_hooks(context))

    def _create_hooks(self, context: RunContext) -> list[Hook]:
        schedule = self._schedule
        error_hook = Hook(*self._display.traceback_function, lambda _: schedule.record_error())
        return [
            *context.task_monitor.create_hooks(),
            *COLLECTOR_HOOKS,
            *create_training_hooks(),
            error_hook,
        ]

    def _observe_writes(self) -> None:
        observer = self._write_observer
        self.tracker.set_write_listener(observer.record_write)
        self._cleanup.callback(self.tracker.set_write_listener, None)
        self._cleanup.callback(observer.close)
        self._cleanup.callback(subscribe(observer.create_hooks()).close)

    def _start_controller(
        self, context: RunContext, reason: str, resumed_manifest: Manifest | None = None
    ) -> None:
        """Start the clock and the snapshots. The user's own code runs next."""
        stack, tracker, task_monitor = context
        discard_incomplete_run(self._request.destination.series)
        self._execution.restart_timer()
        self._schedule.restart()
        self._builder = SnapshotBuilder(
            self._request, tracker, task_monitor, stack.root, self._compile_mode, self.set_warning
        )
        self._controller = SnapshotController(
            self._execution,
            stack,
            self._builder,
            self._history,
            self._schedule,
            self._display,
            reason=reason,
            resumed_manifest=resumed_manifest,
        )
        self._observe_writes()  # Ending an attempt has restored the original `open`.
        self._cleanup.callback(subscribe(audit_listeners={"open": stack.record_open}).close)
        for frame in stack.frames:
            frame.enable_all_safepoints()
        timer = call_periodically("timer", TICK_INTERVAL_SECONDS, self._controller.handle_tick)
        self._cleanup.enter_context(timer)

    def _record_internal_error(self, error: Exception) -> None:
        """Make the result uncacheable. An `error` in this package must not fail the user's code."""
        message = f"tracking it failed ({get_failure_reason(error)})"
        self.tracker.mark_uncacheable(Reason(ReasonCode.EXCEPTION, message))

    def _bind_internal_names(self, values: dict[str, Any]) -> None:
        """Bind `values` as globals, for fast lookup, and as builtins, which survive `%reset`."""
        self._namespace.update(values)
        vars(builtins).update(values)

    def _remove_internal_names(self) -> None:
        if self._context and RUNTIME_NAME not in self._namespace:
            self.tracker.mark_uncacheable(
                Reason(ReasonCode.UNCACHEABLE, "it deletes all variables")
            )
        for namespace in (self._namespace, vars(builtins)):
            for name in list(namespace):
                if type(name) is str and name.startswith(INTERNAL_NAME_PREFIX):
                    del namespace[name]


def _prepare_inputs(tracker: DependencyTracker, code: InstrumentedCode) -> None:
    """Have `tracker` traverse all variables that `code` may read, before it can change any."""
    tracker.prepare_inputs(
        (safepoint.effects, safepoint.definitely_assigned) for safepoint in code.safepoints
    )
