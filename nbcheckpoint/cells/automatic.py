"""The lookup and execution of an unmarked cell, which is saved only if that is safe and faster."""

import os
from contextlib import suppress
from traceback import walk_stack
from typing import Any, override

from nbcheckpoint.cache.restrictions import (
    ENTROPY_RESOURCE,
    find_restriction,
    has_drawn_entropy,
)
from nbcheckpoint.cells.execution import CellExecution
from nbcheckpoint.cells.hidden_effects import (
    HiddenEffectMonitor,
    get_frame_package,
    report_resource,
)
from nbcheckpoint.cells.lookup import CacheMiss, CellLookup
from nbcheckpoint.errors import Reason, ReasonCode, UntrustedError, get_failure_reason
from nbcheckpoint.formatting import format_names
from nbcheckpoint.resume.resources import estimate_save_seconds
from nbcheckpoint.serialization.capture import Capture
from nbcheckpoint.serialization.scopes import UNBOUND, is_library_module
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.manifest import Manifest
from nbcheckpoint.tracking.call_tracker import get_call_chain
from nbcheckpoint.tracking.dispatcher import ProcessSubscription, subscribe
from nbcheckpoint.tracking.files.tracker import APPEND_RESOURCE
from nbcheckpoint.tracking.hooks import Hook, HookedCall, observer_error_handlers
from nbcheckpoint.tracking.import_timer import import_timer
from nbcheckpoint.tracking.process import KEYBOARD_RESOURCE

_RESTORED_BYTES_PER_SECOND = 500e6
_MAX_STORE_FRACTION = 0.5  # of the store's size limit, for one result
_SLOW_RESTORE_REASON = "restoring it would take longer"
_WIDGET_METHODS = (
    ("comm.base_comm", "BaseComm.open"),
    ("comm.base_comm", "BaseComm.send"),
    ("ipywidgets.widgets.widget", "Widget._repr_mimebundle_"),
)

# The code digests of the unmarked cells that this process has looked up.
executed_digests: set[str] = set()


class ResultDeclined(Exception):
    """A finished run is not to be saved. Its message is the reason, or empty for a fast run.

    Attributes:
        can_use_magic: Whether the cell would hit if it had `%%checkpoint`.
    """

    def __init__(self, reason: str = "", *, can_use_magic: bool = False) -> None:
        super().__init__(reason)
        self.can_use_magic = can_use_magic


class AutomaticLookup(CellLookup):
    """A lookup that accepts no untrusted checkpoint, and repeats no unseeded random numbers."""

    @override
    def find_checkpoint(self) -> Checkpoint | CacheMiss:
        try:
            outcome = super().find_checkpoint()
        except UntrustedError:
            return CacheMiss(Reason(ReasonCode.OTHER, "someone else signed its checkpoint"))
        is_repeated = self._request.code_digest in executed_digests
        if is_repeated and isinstance(outcome, Checkpoint) and has_drawn_entropy(outcome.manifest):
            reason = Reason(ReasonCode.UNCACHEABLE, f"it draws {ENTROPY_RESOURCE}")
            return self._complete_miss(CacheMiss(reason))
        return outcome


class AutomaticExecution(CellExecution):
    """A run that stores nothing until it is slow, or once it has done what a hit would hide.

    If `save_result` raises `ResultDeclined`, the caller calls `discard` instead of `abort`.
    """

    _restriction = ""
    _process_id = 0
    _initial_import_seconds = 0.0
    _final_import_seconds: float | None = None
    _subscription: ProcessSubscription | None = None
    _effect_monitor: HiddenEffectMonitor

    @property
    def is_slow(self) -> bool:
        """Whether the run, without imports and overhead, took the minimum duration or resumed."""
        min_seconds = self.request.context.store.settings.autocache_min_duration
        return bool(self.resumed_position) or self._get_work_seconds() >= min_seconds

    @override
    def start(self) -> None:
        super().start()
        hooks = [Hook(*method, _handle_widget_use) for method in _WIDGET_METHODS]
        hooks.append(
            Hook("IPython.core.display_functions", "DisplayHandle.__init__", _handle_display_id)
        )
        self._process_id = os.getpid()
        self._effect_monitor = HiddenEffectMonitor()
        hooks += self._effect_monitor.create_hooks()
        listeners = self._effect_monitor.create_audit_listeners()
        listeners["builtins.input"] = lambda *_: report_resource(KEYBOARD_RESOURCE)
        self._subscription = subscribe(hooks, listeners)
        observer_error_handlers.append(self._handle_observer_error)

    @override
    def restart_timer(self) -> None:
        super().restart_timer()
        self._initial_import_seconds = import_timer.total_seconds

    @override
    def stop(self) -> None:
        super().stop()
        if self._subscription:
            self._final_import_seconds = import_timer.total_seconds
            observer_error_handlers.remove(self._handle_observer_error)
            self._subscription.close()
            self._subscription = None

    @override
    def can_take_snapshot(self) -> bool:
        return self.is_slow and not self._update_restriction()

    @override
    def save_result(self, result: Any) -> Manifest:
        """Save the run and return its manifest, or raise `ResultDeclined`."""
        if not (self.is_slow or self.miss.reason.code is ReasonCode.ADOPTED):
            raise ResultDeclined
        if restriction := self._update_restriction():
            raise ResultDeclined(restriction, can_use_magic=True)
        if effect := self._effect_monitor.find_remaining_effect():
            raise ResultDeclined(effect)
        values = self.tracker.get_assigned_variables().values()
        self._check_restore_time(estimate_save_seconds(values))
        return super().save_result(result)

    def discard(self) -> None:
        """End the run, and remove its snapshots and calls, and the results that it supersedes."""
        store = self.request.context.store
        obsolete = list(self.miss.replaces)
        with suppress(OSError):
            self._run.discard()
            calls = self.calls.run
            if calls.stored_count:
                versions = store.list_versions(calls.request.series)
                obsolete += (v for v in versions if v.summary.run_id == calls.run_id)
            if self.request.options.force:
                obsolete += store.list_versions(self.request.destination.series)
            for checkpoint in obsolete:
                if checkpoint.is_present:
                    store.remove_checkpoint(checkpoint)

    @override
    def _check_capture(self, manifest: Manifest, capture: Capture) -> None:
        if restriction := self._update_restriction():
            raise ResultDeclined(restriction, can_use_magic=True)
        if APPEND_RESOURCE in manifest.untracked_resources:
            raise ResultDeclined("it appended to a file", can_use_magic=True)
        if manifest.uncacheable_reason:
            raise ResultDeclined(manifest.uncacheable_reason)
        if names := capture.state.list_missing_variables(()):
            raise ResultDeclined(f"{format_names(names)} cannot be saved")
        unbound_names = capture.state.unbound_variables
        if names := [name for name in unbound_names if self._scopes.get_value(name) is not UNBOUND]:
            raise ResultDeclined(f"a hit would unbind {format_names(names)}", can_use_magic=True)
        size = capture.data.size
        if size > _MAX_STORE_FRACTION * self.request.context.store.settings.max_size:
            raise ResultDeclined("its results are larger than half of max_size", can_use_magic=True)
        self._check_restore_time(size / _RESTORED_BYTES_PER_SECOND)

    def _handle_observer_error(self, error: Exception) -> bool:
        """Store nothing more of the run, and return True, unless `error` must propagate."""
        calls = self.calls.run
        if os.getpid() != self._process_id:
            return False  # The run would not learn of the failure in this forked worker.
        if any(call.owner not in calls.running_calls for call in get_call_chain()):
            return False  # The step would be stored with incomplete inputs.
        calls.is_open = False
        self.tracker.mark_uncacheable(
            Reason(ReasonCode.EXCEPTION, f"tracking it failed ({get_failure_reason(error)})")
        )
        return True

    def _check_restore_time(self, restore_seconds: float) -> None:
        if not self.resumed_position and restore_seconds > self._get_work_seconds():
            raise ResultDeclined(_SLOW_RESTORE_REASON)

    def _get_work_seconds(self) -> float:
        final_seconds = self._final_import_seconds
        import_seconds = import_timer.total_seconds if final_seconds is None else final_seconds
        import_seconds -= self._initial_import_seconds
        return max(0.0, self.elapsed_seconds - import_seconds - self._run.overhead_seconds)

    def _update_restriction(self) -> str:
        """Add the run's entropy to its resources, and return its restriction."""
        if self.tracker.has_read_entropy:
            self.tracker.merge_inputs({}, [ENTROPY_RESOURCE])
        self._restriction = self._restriction or find_restriction(self.tracker)
        return self._restriction


def _handle_widget_use(call: HookedCall) -> None:
    """Report a widget, which a hit reduces to text, unless it is a progress bar of tqdm."""
    if not any(get_frame_package(frame) == "tqdm" for frame, _ in walk_stack(call.caller)):
        report_resource("a widget")


def _handle_display_id(call: HookedCall) -> None:
    """Report a display that the user's code can update, which a hit would replay without its id."""
    frames = (
        frame for frame, _ in walk_stack(call.caller) if get_frame_package(frame) != "IPython"
    )
    if (frame := next(frames, None)) and not is_library_module(frame.f_globals.get("__name__")):
        report_resource("an updatable display")
