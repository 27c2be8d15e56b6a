"""A direct call of a step that missed, which takes snapshots and resumes from them."""

from types import TracebackType
from typing import Any, override

from nbcheckpoint.background import is_main_thread
from nbcheckpoint.serialization.scopes import UNBOUND
from nbcheckpoint.steps.call import PreparedCall, TrackedCall
from nbcheckpoint.steps.definition import StepFunction
from nbcheckpoint.tracking.call_tracker import get_call_chain
from nbcheckpoint.tracking.hooks import suspend_tracking
lazy from nbcheckpoint.steps.snapshots import CallSnapshots, can_resume_function

# After this many short calls in a row, the calls of a step run without safepoints until one of
# them is long again.
_MAX_SHORT_CALL_COUNT = 3
_MIN_LONG_CALL_SECONDS = 0.5

_short_call_counts: dict[str, int] = {}  # by series


class ResumableStepCall(TrackedCall):
    """A tracked call whose loops resume. If resuming fails, `result` stays `UNBOUND`."""

    _snapshots: CallSnapshots | None = None

    @override
    def prepare_call(
        self, function: StepFunction, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> PreparedCall:
        series = self._lookup.request.series
        short_call_count = _short_call_counts.get(series, 0)
        if short_call_count >= _MAX_SHORT_CALL_COUNT:
            return function, args, kwargs
        _short_call_counts[series] = short_call_count + 1
        with suspend_tracking():
            is_exclusive = is_main_thread() and not get_call_chain()[-1].is_concurrent
            if not is_exclusive or not can_resume_function(function, self._lookup.resolver.scopes):
                return function, args, kwargs
            self._snapshots = CallSnapshots(self._execution, self._occurrence.key)
        return self._snapshots.prepare_call(function, args, kwargs)

    @override
    def __exit__(
        self,
        error_class: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        if self._execution.elapsed_seconds >= _MIN_LONG_CALL_SECONDS:
            _short_call_counts.pop(self._lookup.request.series, None)
        if not (snapshots := self._snapshots):
            return super().__exit__(error_class, error, traceback)
        must_restart = snapshots.stop(error)
        if must_restart:
            self.result = UNBOUND
            _short_call_counts.pop(self._lookup.request.series, None)
        elif manifest := snapshots.resumed_manifest:
            self._resumed_manifest = manifest
            # Whether the earlier process drew unseeded random numbers is not known.
            self._was_numbered = not self._lookup.step.is_deterministic
        super().__exit__(error_class or (RuntimeError if must_restart else None), error, traceback)
        if error or must_restart or self._execution.is_interrupted:
            snapshots.keep(error)
        else:
            snapshots.remove()
        return must_restart
