"""The snapshots of one call of a step, and the run that resumes from them and adds to them.

Each call has a series of its own, which exists only until the call has returned.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from nbcheckpoint.cache.context import CacheRequest
from nbcheckpoint.cache.occurrences import get_occurrence_registry
from nbcheckpoint.cache.validation import CheckpointSource
from nbcheckpoint.errors import CheckpointPaused, Reason, ReasonCode, UntrustedError
from nbcheckpoint.instrumentation.module_annotations import CompileMode
from nbcheckpoint.resume.call_runtime import ResumableCall
from nbcheckpoint.resume.callees import Callee, find_instrumented_form, resolve_callee
from nbcheckpoint.resume.candidates import ResumeCandidate, find_resume_candidates
from nbcheckpoint.resume.controller import RunDisplay
from nbcheckpoint.resume.loops import ResumeAborted
from nbcheckpoint.resume.snapshot_history import SnapshotHistory
from nbcheckpoint.serialization.scopes import Scopes
from nbcheckpoint.steps.execution import CallExecution
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.filesystem import make_safe_name
from nbcheckpoint.storage.manifest import CheckpointStatus, Manifest
from nbcheckpoint.tracking.hooks import suspend_tracking
from nbcheckpoint.tracking.subshells import ForeignAssignments

# The warnings that a call shows. The others advise to use a step, or concern a cell's options.
_SHOWN_TOPICS = frozenset({"effects", "files", "nan"})

# The snapshots that this process has failed to resume from.
_failed_snapshot_ids: set[str] = set()
# The series of the steps for which this process has searched the remote.
_searched_series: set[str] = set()


@dataclass
class _CallMiss:
    """The `ResumableMiss` of a call."""

    reason: Reason = field(default_factory=lambda: Reason(ReasonCode.NO_CHECKPOINT, "it is new"))
    hint: str = ""
    resume_candidates: list[ResumeCandidate] = field(default_factory=list)


def can_resume_function(function: Callable[..., Any], scopes: Scopes) -> bool:
    """Return whether a call of `function` can have safepoints."""
    callee = resolve_callee(function, (), {})
    return bool(callee and find_instrumented_form(callee.function, scopes))


class CallSnapshots:
    """The snapshots of the call with `call_key`, which `execution` has started to track."""

    def __init__(self, execution: CallExecution, call_key: bytes) -> None:
        step_request = execution.request
        self._execution = execution
        self._output_sink = step_request.context.output_sink
        self._earlier_labels: set[str] = set()
        resolver = execution.tracker.resolver
        self._fingerprint_secrets = resolver.secrets
        request = self._request = replace(
            step_request,
            context=replace(
                step_request.context, scopes=resolver.scopes, show_status=lambda _: None
            ),
            series=make_safe_name(step_request.name, "call", step_request.series, call_key.hex()),
        )
        self._stored: list[Checkpoint] = []
        self._miss = _CallMiss(resume_candidates=self._find_candidates(step_request)[:1])
        resolver.secrets = execution.resolver.collect_secrets()
        display = RunDisplay(self._replay_outputs, self._show_warning, ("traceback", "print_exc"))
        history = SnapshotHistory(request)
        self._run = ResumableCall(
            execution, resolver, self._miss, history, display, CompileMode(), ForeignAssignments()
        )

    @property
    def resumed_manifest(self) -> Manifest | None:
        """The manifest of the snapshot that the call has resumed from, if it has."""
        is_resumed = self._run.resumed_position
        return self._miss.resume_candidates[0].checkpoint.manifest if is_resumed else None

    def prepare_call(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callee:
        """Return the call to make in place of `function(*args, **kwargs)`."""
        if self._miss.resume_candidates:
            self._earlier_labels.update(get_occurrence_registry().list_labels())
        callee = self._run.prepare_call(function, args, kwargs)
        if self._run.has_started and self._miss.resume_candidates:
            self._show_message(f"running, because {self._miss.reason}")
        return callee

    def stop(self, error: BaseException | None) -> bool:
        """Stop taking snapshots after the call has raised `error`, or has returned.

        Returns:
            Whether resuming has failed and was rolled back, so that the call must start again.
        """
        run = self._run
        has_failed = not run.has_started and bool(self._miss.resume_candidates)
        has_failed &= error is None or isinstance(error, Exception | ResumeAborted)
        with suspend_tracking():
            if has_failed:
                _failed_snapshot_ids.add(self._miss.resume_candidates[0].checkpoint.id)
                if self._miss.reason.code is not ReasonCode.RESUME_FAILED:
                    run.cancel_attempt(error or ResumeAborted("the function returned early"))
                self._show_message(str(self._miss.reason))
            run.stop()
        self._execution.resolver.secrets = self._fingerprint_secrets
        return has_failed

    def keep(self, error: BaseException | None) -> None:
        """Keep the snapshots of the call, which has ended with `error` or was interrupted."""
        status = CheckpointStatus.FAILED
        if isinstance(error, CheckpointPaused):
            status = CheckpointStatus.PAUSED
        elif self._execution.is_interrupted or not isinstance(error, Exception):
            status = CheckpointStatus.INTERRUPTED
        with suspend_tracking():
            self._run.abort(status)

    def remove(self) -> None:
        """Remove the snapshots of the call, which has returned, and those of its earlier runs."""
        with suspend_tracking(), suppress(OSError):
            self._run.discard()
            for snapshot in self._stored:
                if snapshot.is_present and snapshot.status is not CheckpointStatus.RUNNING:
                    self._request.context.store.remove_checkpoint(snapshot)

    def _find_candidates(self, step_request: CacheRequest) -> list[ResumeCandidate]:
        """Return the snapshots that match the call, best first."""
        request = self._request
        directory = request.context.store.get_user_path("checkpoints", request.series)
        # The call that another machine left unfinished is the first one that misses here.
        if step_request.series in _searched_series and not os.path.exists(directory):
            return []
        _searched_series.add(step_request.series)
        resolver = self._execution.resolver
        with suppress(UntrustedError, OSError):
            source = CheckpointSource(request, resolver)
            self._stored = source.versions
            return [
                replace(candidate, resolver=resolver)
                for candidate in find_resume_candidates(source).candidates
                if candidate.checkpoint.id not in _failed_snapshot_ids
            ]
        return []

    def _replay_outputs(self, outputs: list[Any], _: Any) -> None:
        """Report that the call has resumed, and inherit its `outputs` and its nested calls."""
        labels = get_occurrence_registry().list_labels()
        self._execution.nested_occurrences.update(set(labels) - self._earlier_labels)
        self._show_message(f"resuming at {self._run.resumed_position}")
        self._output_sink.replay_outputs(outputs)

    def _show_warning(self, topic: str, text: str) -> None:
        if text and topic in _SHOWN_TOPICS:
            self._show_message(text)

    def _show_message(self, text: str) -> None:
        with suspend_tracking():
            self._output_sink.show_message(self._request.name, text)
