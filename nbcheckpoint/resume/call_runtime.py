"""The runtime of one call of a function that is resumable by itself, as the call of a step is."""

import ast
from collections.abc import Callable
from typing import Any, override

from nbcheckpoint.cache.context import CacheOptions
from nbcheckpoint.instrumentation.call_sites import CallTable
from nbcheckpoint.instrumentation.safepoints import InstrumentedCode
from nbcheckpoint.resume.call_stack import CallRecorder, CallStack, active_stacks
from nbcheckpoint.resume.callees import Callee
from nbcheckpoint.resume.loops import ResumeAborted
from nbcheckpoint.resume.runtime import ResumableRun, RunContext
from nbcheckpoint.resume.schedule import SnapshotSchedule
from nbcheckpoint.storage.manifest import CheckpointStatus
from nbcheckpoint.tracking.background_tasks import UnfinishedTaskMonitor
from nbcheckpoint.tracking.dispatcher import subscribe
from nbcheckpoint.tracking.hooks import suspend_tracking
from nbcheckpoint.tracking.resolver import InputResolver

# The outermost frame. It is never compiled: `prepare_call` does what its one statement would.
_ROOT_CODE = InstrumentedCode(ast.parse("function()"))
_ROOT_CALLS = CallTable(_ROOT_CODE)


class ResumableCall(ResumableRun):
    """A run of one call, which the owner tracks itself, with at most one resume candidate.

    The owner calls `prepare_call`, makes that call, and calls `stop`; then `discard` or `abort`.
    If an attempt has failed, the tracker is unusable, and the owner must start again.
    """

    def prepare_call(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callee:
        """Return the call to make in place of `function(*args, **kwargs)`.

        Raises:
            ResumeAborted: The candidate could not be applied.
        """
        self._code, self._calls = _ROOT_CODE, _ROOT_CALLS
        self._inherit_interval()
        with suspend_tracking():
            is_resumed = bool(self._queue_attempts(_ROOT_CODE))
        if not self.begin_attempt():
            raise ResumeAborted(str(self._miss.reason))
        assert self._context
        recorder = CallRecorder(self._context.stack, self._context.stack.root)
        if is_resumed:
            recorder.resume_statement(0)
        begin_call = recorder.resume_call if is_resumed else recorder.begin_call
        target, *arguments = begin_call(0, function, *args, **kwargs)
        return Callee(target, tuple(arguments), recorder.take_keywords())

    @override
    def stop(self) -> None:
        if self._attempt and not self._controller:
            self._attempt.roll_back()
        self._cleanup.close()

    @override
    def abort(self, status: CheckpointStatus) -> None:
        if self._controller:
            self._controller.abort(status)
        self._release_frames()

    def discard(self) -> None:
        """Remove the snapshots of the call, which has returned."""
        self._history.remove_snapshots()
        if self._controller:
            self._controller.close()
        self._release_frames()

    def _inherit_interval(self) -> None:
        """Follow the `--every` of the running cell, unless it counts the cell's own loop."""
        for stack in active_stacks[:1]:
            if isinstance(run := stack.listener, ResumableRun) and not stack.root.code.loops:
                options = run._request.options
                interval = CacheOptions(
                    every_items=options.every_items, every_seconds=options.every_seconds
                )
                self._schedule = SnapshotSchedule(self._execution, interval)

    def _release_frames(self) -> None:
        if self._context:
            self._context.stack.root.release()
        self._context = self._attempt = self._builder = self._controller = None

    @override
    def _create_context(self, code: InstrumentedCode, resolver: InputResolver) -> RunContext:
        stack = CallStack(code, _ROOT_CALLS, resolver, self._schedule, self)
        return RunContext(stack, self._execution.tracker, UnfinishedTaskMonitor())

    @override
    def _start_tracking(self, context: RunContext) -> None:
        self._cleanup.callback(subscribe(self._create_hooks(context)).close)

    @override
    def _bind_internal_names(self, values: dict[str, Any]) -> None:
        """Bind nothing, since no top-level code runs."""

    @override
    def _record_internal_error(self, error: Exception) -> None:
        """Do nothing. The safepoints of a function track nothing, so the result is still valid."""
