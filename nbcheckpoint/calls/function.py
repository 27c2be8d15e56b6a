"""The handler of one function's calls: it replays a call, or tracks it, or only times it."""

import logging
import time
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from types import FunctionType
from typing import Any, NamedTuple

from nbcheckpoint.cache.execution import exclude_from_timers
from nbcheckpoint.cache.save import describe_save_error
from nbcheckpoint.calls.budget import MIN_SINGLE_SECONDS, CallBudget, CallOutcome
from nbcheckpoint.calls.discovery import estimate_hash_seconds
from nbcheckpoint.calls.failures import ReplayedCall
from nbcheckpoint.calls.run import CallRun
from nbcheckpoint.errors import Reason, ReasonCode
from nbcheckpoint.serialization.scopes import UNBOUND
from nbcheckpoint.tracking.hooks import is_tracking, suspend_tracking
from nbcheckpoint.tracking.inputs import StepVersionInput
from nbcheckpoint.tracking.providers import compute_step_digest
from nbcheckpoint.tracking.tracker import report_call_inputs
lazy from nbcheckpoint.calls.call import AutomaticCall, CallDecision, FinishedCall, is_paid
lazy from nbcheckpoint.calls.lookup import StoredFunction
lazy from nbcheckpoint.steps.enclosing_blocks import (
    find_library_patch,
    find_observed_warning_log,
)
lazy from nbcheckpoint.steps.lookup import CallHit

logger = logging.getLogger("nbcheckpoint")

# Each intercepted call adds frames, so a function that recurses deeper than this is released.
_MAX_RECURSION_DEPTH = 3
# The reasons for which a slow call that cost nothing is reported as not cached.
_REPORTED_CODES = (ReasonCode.UNSUPPORTED_OBJECT, ReasonCode.UNREADABLE_INPUT, ReasonCode.EXCEPTION)

_enclosing_functions: ContextVar[tuple[CachedFunction, ...]] = ContextVar("functions", default=())


# A named tuple evaluates its annotations, which would import the steps' engine for every cell.
type _LazyCall = AutomaticCall


class _Tracking(NamedTuple):
    """A tracked call, the CPU time of its lookup, and the workers' count and the time before it."""

    call: _LazyCall
    lookup_seconds: float
    worker_call_count: int
    start_time: float


@cache
def _import_engine() -> tuple[type, ...]:
    """Resolve the lazy imports, which take as long as the work that justifies a snapshot."""
    with exclude_from_timers(), suspend_tracking():
        return AutomaticCall, StoredFunction, CallHit


def _is_in_untracked_block() -> bool:
    """Return whether a patch or a log of warnings could make a call differ from a stored one."""
    return bool(find_library_patch()) or find_observed_warning_log() is not None


def is_in_intercepted_call() -> bool:
    """Return whether the caller is part of a call that a `CachedFunction` handles."""
    return bool(_enclosing_functions.get())


class CachedFunction:
    """The `CallHandler` of the functions called `name` in `run`.

    Args:
        release: Stops the interception for a while.
        ignore: The parameters to leave out of the key.

    Attributes:
        budget: Decides which calls are tracked.
        call_count: The number of calls so far.
    """

    def __init__(
        self,
        run: CallRun,
        name: str,
        release: Callable[[], None] = lambda: None,
        ignore: tuple[str, ...] = (),
    ) -> None:
        _import_engine()
        self.budget = CallBudget(is_automatic=run.request.options.is_automatic)
        self.call_count = 0
        self._run = run
        self._name = name
        self._release = release
        self._ignore = ignore
        self._stored: StoredFunction | None = None
        self._pending_call: FinishedCall | None = None
        self._unreported_reason: Reason | None = None
        self._caches_requests = True  # unless the last call made them redundant

    @property
    def is_in_use(self) -> bool:
        """Whether a call has been stored or replayed."""
        return self.budget.is_proven

    def call_function(
        self, function: Any, body: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Return the stored result of calling `function`, or else `body(*args, **kwargs)`."""
        __tracebackhide__ = True
        result, tracked_call = self._begin_call(function, body, args, kwargs)
        if result is not UNBOUND:
            return result
        enclosing, start_time = self._enter_call(tracked_call)
        try:
            result = body(*args, **kwargs)
        finally:
            self._end_call(tracked_call, result, enclosing, start_time)
        return result

    async def await_function(
        self, function: Any, body: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Do as `call_function` does, for a coroutine function."""
        __tracebackhide__ = True
        result, tracked_call = self._begin_call(function, body, args, kwargs)
        if result is not UNBOUND:
            return result
        enclosing, start_time = self._enter_call(tracked_call)
        try:
            result = await body(*args, **kwargs)
        finally:
            self._end_call(tracked_call, result, enclosing, start_time)
        return result

    def _begin_call(
        self, function: Any, body: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, _Tracking | None]:
        """Return the result of a hit or else `UNBOUND`, and the tracking of the call, if any."""
        self.call_count += 1
        if not (is_tracking() and self._run.can_cache_here()):
            return UNBOUND, None
        with suspend_tracking():
            try:
                if self._run.has_workers and not self._run.check_worker():
                    return UNBOUND, None
                stored = self._stored
                if stored and not self._run.suspect_key:
                    if _is_in_untracked_block():
                        return UNBOUND, None
                    result, call_key = stored.replay_plain_call(function, args, kwargs)
                    if result is not UNBOUND:
                        self._count_hit(call_key)
                        return result, None
                begin_time = time.perf_counter()
                if not self.budget.allows_tracking(
                    partial(self._estimate_hash_seconds, function, body, args, kwargs)
                ):
                    return UNBOUND, None
                if _is_in_untracked_block():
                    return UNBOUND, None
                start_time = time.thread_time()
                stored = self._get_stored_function(function, body)
                lookup, arguments, call_key = stored.create_lookup(function, args, kwargs)
                lookup.is_forced = self._run.must_repeat_call(call_key)
                outcome = lookup.find_occurrence(call_key)
                if not isinstance(outcome, CallHit):
                    call = AutomaticCall(lookup, outcome, arguments)
                    call.is_forced = lookup.is_forced
                    if not (call.is_forced or self._run.has_reported_repetition):
                        call.repetition_cause = stored.describe_repetition(lookup, outcome.key)
                    call.caches_requests = self._caches_requests
                    lookup_seconds = time.thread_time() - start_time
                    worker_call_count = self._count_worker_calls()
                    return UNBOUND, _Tracking(call, lookup_seconds, worker_call_count, begin_time)
            except Exception:  # A fault in the cache must not fail the user's call.
                logger.debug("looking up a call failed", exc_info=True)
                self.budget.record_failure()
                return UNBOUND, None
        result = lookup.apply_hit(outcome)
        if result is UNBOUND:
            return UNBOUND, None
        record = outcome.candidate.record
        was_paid = is_paid(outcome.candidate.context.manifest, record.dollars)
        self.budget.record_tracked_call(
            CallOutcome.PAID if was_paid else CallOutcome.STORED,
            record.seconds,
            time.thread_time() - start_time,
        )
        stored.expect_similar_hits(lookup, outcome)
        self._count_hit(call_key)
        return result, None

    def _count_hit(self, call_key: bytes) -> None:
        self._run.count_call(is_hit=True)
        self._run.last_hit = ReplayedCall(self._name, call_key)

    def _enter_call(self, tracking: _Tracking | None) -> tuple[tuple[CachedFunction, ...], float]:
        """Start `tracking`. Return the functions that enclose the call, and the current time."""
        enclosing = _enclosing_functions.get()
        if enclosing.count(self) >= _MAX_RECURSION_DEPTH:
            self._release()
        _enclosing_functions.set((*enclosing, self))
        if tracking:
            self._run.running_calls[tracking.call.execution] = tracking.call
            tracking.call.start()
        return enclosing, time.perf_counter()

    def _end_call(
        self,
        tracking: _Tracking | None,
        result: Any,
        enclosing: tuple[CachedFunction, ...],
        start_time: float,
    ) -> None:
        """Account for the call, and store it if it qualifies. `UNBOUND` means it raised."""
        _enclosing_functions.set(enclosing)
        if tracking is None:
            seconds = time.perf_counter() - start_time
            if self.budget.record_untracked_call(seconds):
                self._release()
            if self._unreported_reason and seconds >= MIN_SINGLE_SECONDS:
                self._run.report_uncached(self._name, self._unreported_reason)
            return
        call = tracking.call
        cpu_start_time = time.thread_time()
        outcome = CallOutcome.FAILED if result is UNBOUND else CallOutcome.REJECTED
        with suspend_tracking():
            call.stop()
        seconds = call.seconds
        try:
            # A hit could not claim the numbers that workers have given to their equal calls.
            has_worker_calls = self._count_worker_calls() != tracking.worker_call_count
            if self._run.is_open and (call.has_failed_request or call.has_failed_child):
                outcome = CallOutcome.FAILED  # A result may be the error, or a placeholder.
                self._store_requests(call)
                if parent := self._run.find_enclosing_call():
                    parent.has_failed_child = True
            elif result is not UNBOUND and self._run.is_open and not has_worker_calls:
                outcome = self._store_call(call, result, seconds)
        finally:
            with suspend_tracking():
                del self._run.running_calls[call.execution]
                call.release()
        if outcome is CallOutcome.PAID and call.repetition_cause and not call.child_count:
            self._run.report_repetition(self._name, call.repetition_cause)
        is_stored = outcome in (CallOutcome.STORED, CallOutcome.PAID)
        self._run.count_call(is_hit=False, is_stored=is_stored, child_count=call.child_count)
        overhead = tracking.lookup_seconds + time.thread_time() - cpu_start_time
        is_optional = self._run.are_calls_optional()
        self.budget.record_tracked_call(outcome, seconds, overhead, is_optional=is_optional)
        if not self.budget.is_proven:
            self._run.wasted_seconds += overhead
        if (parent := self._run.find_enclosing_call()) and not call.execution.is_concurrent:
            parent.nested_overhead += time.perf_counter() - tracking.start_time - seconds

    def _store_call(self, call: AutomaticCall, result: Any, seconds: float) -> CallOutcome:
        """Store the finished `call` with `result`, unless it is not worth it or not safe."""
        run = self._run
        pending_call, self._pending_call = self._pending_call, None
        try:
            with suspend_tracking():
                decision = call.classify_result(
                    result, stores_slow_calls=run.stores_slow_calls, max_size=run.remaining_bytes
                )
                is_confirmed = (
                    decision.outcome is CallOutcome.PAID
                    or seconds >= MIN_SINGLE_SECONDS
                    or pending_call
                    or (decision.call and self._has_stored_calls())
                )
            if call.request_count:
                self._caches_requests = decision.has_changed_state or call.request_count > 1
            if decision.has_changed_state:
                self._store_requests(call)
            if not (finished_call := decision.call):
                with suspend_tracking():
                    self._report_rejection(decision, call, seconds)
                return decision.outcome
            if not is_confirmed:  # One short delay may be due to the machine's load.
                with suspend_tracking():
                    self._pending_call = finished_call.copy_data()
                return CallOutcome.PENDING
            if pending_call:
                self._add_call(pending_call)
                run.count_call(is_hit=False)
            self._add_call(finished_call)
        except Exception as error:
            self._report_save_error(error)
            return CallOutcome.REJECTED
        return decision.outcome

    def _add_call(self, finished_call: FinishedCall) -> None:
        """Write `finished_call`, and make its version an input of the enclosing executions."""
        assert self._stored
        with suspend_tracking():
            version = self._stored.call_store.add_call(*finished_call)
            self._run.record_stored_data(version, finished_call.data.size)
        key = StepVersionInput(version.series, version.id, self._run.request.name).to_key()
        report_call_inputs({key: compute_step_digest(version.marks, version.id)}, ())

    def _store_requests(self, call: AutomaticCall) -> None:
        """Store the `pending_requests` of `call`, and count them as its inner calls."""
        try:
            for store_request in call.pending_requests:
                store_request()
                self._run.count_call(is_hit=False, parent=call)
        except Exception as error:
            self._report_save_error(error)

    def _has_stored_calls(self) -> bool:
        return bool(self._stored and self._stored.call_store.list_versions())

    def _report_save_error(self, error: Exception) -> None:
        logger.debug("saving a call failed", exc_info=error)
        with suspend_tracking():
            message = describe_save_error(error, self._run.request.context.store)
            self._run.report_uncached(self._name, Reason(ReasonCode.EXCEPTION, message))

    def _count_worker_calls(self) -> int:
        if self._run.has_workers:
            self._run.read_worker_reports()
        return self._run.worker_call_count

    def _report_rejection(
        self, decision: CallDecision, call: AutomaticCall, seconds: float
    ) -> None:
        """Tell the user why `call` is not cached, if that may lose paid or repeated work."""
        reason = decision.reason
        if not reason or call.child_count:
            return
        if decision.is_paid:
            self._run.report_uncached(self._name, reason)
        elif reason.code in _REPORTED_CODES and seconds >= MIN_SINGLE_SECONDS:
            if self._unreported_reason:
                self._run.report_uncached(self._name, reason)
            self._unreported_reason = reason

    def _estimate_hash_seconds(
        self, function: Any, body: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> float:
        """Return the cost of tracking the first call, or 0 if earlier runs have paid for it."""
        call_store = self._get_stored_function(function, body).call_store
        if call_store.list_versions():
            self.budget.has_been_paid = call_store.has_paid_calls()
            return 0.0
        if not (self.budget.has_been_slow or self._run.has_budget_for_probe()):
            return float("inf")
        return estimate_hash_seconds([function, *args, *kwargs.values()])

    def _get_stored_function(self, function: Any, body: Any) -> StoredFunction:
        if not self._stored:
            if body is not function:  # The members of a group differ in defaults and wrappers.
                closure = function.__closure__
                function = FunctionType(function.__code__, function.__globals__, closure=closure)
            self._stored = self._run.open_function(function, self._ignore)
        return self._stored
