"""The execution of a checkpointed cell that had no hit."""

import ast
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, override

from nbcheckpoint.cache.context import CacheRequest
from nbcheckpoint.cache.execution import Execution
from nbcheckpoint.cache.save import describe_unmatched_options
from nbcheckpoint.cache.validation import check_requirement
from nbcheckpoint.cache.version_index import SeriesListing
from nbcheckpoint.cells.lookup import CacheMiss
from nbcheckpoint.cells.recreation import select_recreatable_variables
from nbcheckpoint.errors import RequirementFailed, StopExecution
from nbcheckpoint.formatting import format_suggestion
from nbcheckpoint.instrumentation.module_annotations import CompileMode
from nbcheckpoint.remote import sync
from nbcheckpoint.resume.controller import RunDisplay
from nbcheckpoint.resume.progress_warnings import LONG_STATEMENT_TOPIC, UNRESUMABLE_TOPIC
from nbcheckpoint.resume.runtime import ResumableRun
from nbcheckpoint.resume.snapshot_history import SnapshotHistory
from nbcheckpoint.serialization.autograd_graphs import call_on_backward, collect_graph_nodes
from nbcheckpoint.serialization.capture import Capture
from nbcheckpoint.serialization.loader import apply_annotations
from nbcheckpoint.serialization.scopes import NOTEBOOK_SCOPE
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.manifest import CheckpointStatus, Manifest
from nbcheckpoint.storage.run_state import CountedPosition, RunPosition
from nbcheckpoint.tracking.outputs import OutputRecording
from nbcheckpoint.tracking.resolver import InputResolver
from nbcheckpoint.tracking.subshells import ForeignAssignments
from nbcheckpoint.tracking.tracker import DependencyTracker
lazy from nbcheckpoint.calls.failures import clear_failure
lazy from nbcheckpoint.calls.run import CallRun
lazy from nbcheckpoint.calls.workers import PoolCallCache


class _CountingHistory(SnapshotHistory):
    """The history of a run of `request`, whose heartbeat also has the counts of `calls`."""

    def __init__(self, request: CacheRequest, calls: CallRun) -> None:
        super().__init__(request)
        self._calls = calls

    @override
    def write_heartbeat(self, position: RunPosition) -> None:
        calls = self._calls
        calls.read_worker_reports()
        if call_count := calls.finished_count:
            position = CountedPosition(**position, calls=call_count, reused=calls.reused_count)
        super().write_heartbeat(position)


class CellExecution(Execution):
    """A run of a cell, which is resumed if possible, takes snapshots, and is saved at its end.

    The caller executes the tree that `instrument_tree` returns, and calls `stop`. If `has_started`,
    it then calls `save_result` or `abort`. Finally it calls `release`.

    Args:
        request: The name, code and options of the cell.
        resolver: The resolver that the lookup used.
        miss: The result of the lookup. Its reason is updated if the run fails to resume.
        recording: The cell's outputs. The caller starts and stops their interception.
        display: The cell's status line and output area.
        compile_mode: How the shell compiles the cell.

    Attributes:
        foreign_assignments: What other subshells assign during the run. The caller adds to it.
        calls: The cache of the calls that the cell makes.
    """

    is_process_wide: ClassVar[bool] = True

    def __init__(
        self,
        request: CacheRequest,
        resolver: InputResolver,
        miss: CacheMiss,
        recording: OutputRecording,
        display: RunDisplay,
        compile_mode: CompileMode,
    ) -> None:
        super().__init__(request, recording)
        self.miss = miss
        self.foreign_assignments = ForeignAssignments()
        self._scopes = request.context.scopes
        self._display = display
        self._tree = ast.Module([], [])
        self.calls = PoolCallCache.from_cell(request, self._show_call_warning)
        self._history = _CountingHistory(request, self.calls.run)
        display = replace(display, set_warning=self._set_run_warning)
        self._run = ResumableRun(
            self, resolver, miss, self._history, display, compile_mode, self.foreign_assignments
        )

    @property
    @override
    def tracker(self) -> DependencyTracker:
        """The tracker of the current attempt or run."""
        return self._run.tracker

    @property
    def has_started(self) -> bool:
        """Whether the cell's own code has started, from its beginning or from a checkpoint."""
        return self._run.has_started

    @property
    def stop_exception(self) -> StopExecution | None:
        """The exception with which the run was paused or stopped, if it was."""
        return self._run.stop_exception

    @property
    def resumed_position(self) -> str:
        """The position at which the run resumed, such as "item 3 of 9"; empty if it did not."""
        return self._run.resumed_position

    @property
    def latest_checkpoint(self) -> Checkpoint | None:
        """The run's result if it was saved, or else its last snapshot."""
        return self._history.latest

    @property
    def resumable_snapshot(self) -> Checkpoint | None:
        """The snapshot from which running the cell again would resume."""
        return self._history.find_resumable_snapshot()

    def instrument_tree(self, tree: ast.Module) -> ast.Module:
        """Start the execution, and return the tree to run in place of the cell's `tree`.

        Raises:
            CheckpointError: An adopted checkpoint cannot be resumed.
        """
        self._tree = tree
        self.start()
        instrumented_tree = self._run.prepare_tree(tree)
        self.calls.start()
        return instrumented_tree

    @override
    def restart_timer(self) -> None:
        """Also intercept the functions that a snapshot has just restored."""
        super().restart_timer()
        self.calls.interceptor.search_again()

    @override
    def stop(self) -> None:
        """Stop tracking and taking snapshots. This is idempotent."""
        self.calls.stop()
        super().stop()
        self._run.stop()

    def abort(self, status: CheckpointStatus) -> None:
        """Record that the run has ended with `status` and no result, so that it can be resumed."""
        self._run.abort(status)

    def save_result(self, result: Any) -> Manifest:
        """Save the finished run, and return its manifest.

        Args:
            result: The value of the cell's last expression, or `UNBOUND`.

        Raises:
            RequirementFailed: The `--require` expression is false.
        """
        self._check_requirement()
        with collect_graph_nodes() as graph_nodes:
            manifest, capture = self._run.capture_result(result)
        capture.state.recreated_variables = select_recreatable_variables(
            self._tree, capture.state, self.tracker.resolver
        )
        self._check_capture(manifest, capture)
        if self.miss.resume_candidates:  # The resume tree has other top-level statements.
            apply_annotations(capture.state.annotation_sources, self._scopes.notebook)
        self._display.set_warning("names", describe_unmatched_options(self.request, manifest))
        self._run.save_result(manifest, capture, self._list_replaced_checkpoints(manifest))
        if checkpoint := self.latest_checkpoint:
            call_on_backward(graph_nodes, partial(checkpoint.marks.mark_backward, checkpoint.id))
        self.calls.remove_duplicate_result(manifest)
        clear_failure(self.request)
        return manifest

    def release(self) -> None:
        """Free the old values of the inputs now, without waiting for the garbage collector."""
        self._run.release()
        self.miss.resume_candidates.clear()

    def _check_capture(self, manifest: Manifest, capture: Capture) -> None:
        """Do nothing. A subclass raises to prevent the writing of `manifest` and `capture`."""

    def _show_call_warning(self, function_name: str, text: str) -> None:
        self._display.set_warning(f"calls of {function_name}", text)

    def _set_run_warning(self, topic: str, text: str) -> None:
        """Show a warning of the run, unless it says that a statement with cached calls is lost."""
        is_about_lost_work = topic in (LONG_STATEMENT_TOPIC, UNRESUMABLE_TOPIC)
        is_protected = is_about_lost_work and self.calls.run.finished_count
        self._display.set_warning(topic, "" if is_protected else text)

    def _check_requirement(self) -> None:
        try:
            undefined_name = check_requirement(self.request.options.require, self._scopes.notebook)
        except RequirementFailed as error:
            raise RequirementFailed(f"{self.request.name} was not saved: {error}.") from None
        if undefined_name and not self._run.has_checked_requirement:
            suggestion = format_suggestion(undefined_name, self._scopes.list_names(NOTEBOOK_SCOPE))
            warning = f"--require was not checked: `{undefined_name}` does not exist.{suggestion}"
            self._display.set_warning("require", warning)

    def _list_replaced_checkpoints(self, manifest: Manifest) -> list[Checkpoint]:
        """Return what the result with `manifest` makes obsolete, in the order of removal."""
        destination = self.request.destination
        view = sync.get_cached_view(destination.store)
        listing = SeriesListing.reuse_or_create(view, destination.series)
        versions = listing.list_versions_for_key(manifest.key)
        listing.update_index()  # The manifests that it lacks have just been read.
        previous_results = [
            version
            for version in versions
            if version.summary.key == manifest.key
            and version.status is CheckpointStatus.COMPLETE
            and not version.load_error
            and set(manifest.skipped) <= set(version.summary.skipped)
        ]
        # These are removed before their results, without which they would seem to be unfinished.
        run_ids = {result.summary.run_id for result in previous_results if not result.is_pinned}
        kept_snapshots = [
            version
            for version in versions
            if version.summary.is_unfinished and version.summary.run_id in run_ids
        ]
        unused_candidates = [
            candidate.checkpoint
            for candidate in self.miss.resume_candidates
            if not candidate.is_adopted
            and candidate.checkpoint.manifest.run_id != self._history.run_id
        ]
        return [*self.miss.replaces, *kept_snapshots, *previous_results, *unused_candidates]
