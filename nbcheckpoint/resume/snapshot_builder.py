"""Capture of a snapshot: the values, the inputs and the resume state of a run at a safepoint."""

from collections.abc import Callable
from typing import Any, NamedTuple

from nbcheckpoint.cache.context import CacheRequest
from nbcheckpoint.cache.occurrences import get_occurrence_registry
from nbcheckpoint.cache.save import capture_tracked_variables
from nbcheckpoint.errors import Reason, UnsupportedObjectError
from nbcheckpoint.instrumentation.code_scope import remove_local_scope
from nbcheckpoint.instrumentation.module_annotations import CompileMode, get_annotation_sources
from nbcheckpoint.resume.frame import RunningFrame
from nbcheckpoint.resume.frame_capture import FrameCapture
from nbcheckpoint.resume.run_point import RunPoint
from nbcheckpoint.resume.saved_iterators import (
    convert_to_saved_loops,
    must_save_iterators,
    request_saved_iterators,
)
from nbcheckpoint.resume.state import FIGURES_NAME, LIBRARY_STATE_NAME, ResumeState
from nbcheckpoint.resume.unbound_variables import UNBOUND_TOPIC, describe_unbound_variables
from nbcheckpoint.serialization.capture import Capture, CaptureRequest
from nbcheckpoint.serialization.saved_state import RESULT_NAME
from nbcheckpoint.serialization.scopes import UNBOUND
from nbcheckpoint.storage.manifest import CheckpointKind, Manifest, SnapshotPosition
from nbcheckpoint.tracking.background_tasks import (
    QUEUED_WORK_REASON,
    UNFINISHED_TASKS_REASON,
    UnfinishedTaskMonitor,
)
from nbcheckpoint.tracking.figures import list_open_figures
from nbcheckpoint.tracking.inputs import InputKind, select_names
from nbcheckpoint.tracking.random_state import get_random_states
from nbcheckpoint.tracking.tracker import Dependencies, DependencyTracker
lazy from nbcheckpoint.resume.memory_maps import copy_mapped_files


class CapturedSnapshot(NamedTuple):
    """A snapshot that is ready to be written."""

    manifest: Manifest
    capture: Capture
    state: ResumeState


class _CaptureOutcome(NamedTuple):
    """A `snapshot`, and the variables that would be missing after resuming from it."""

    snapshot: CapturedSnapshot
    unbound_names: list[str]

    @property
    def rank(self) -> tuple[bool, int]:
        """A key that is lower for a better snapshot."""
        if self.snapshot.manifest.uncacheable_reason:
            return True, 0
        return False, len(self.unbound_names)


class SnapshotBuilder:
    """The capture of the snapshots and of the final result of one run.

    Args:
        request: The name, code and options of the run.
        tracker: The tracker of the run's dependencies.
        task_monitor: The monitor of the threads and tasks that the run has started.
        frame: The outermost frame of the run.
        compile_mode: How that code was compiled.
        set_warning: Sets the warning of a topic in the status line.
    """

    def __init__(
        self,
        request: CacheRequest,
        tracker: DependencyTracker,
        task_monitor: UnfinishedTaskMonitor,
        frame: RunningFrame,
        compile_mode: CompileMode,
        set_warning: Callable[[str, str], None],
    ) -> None:
        self._request = request
        self._tracker = tracker
        self._resolver = tracker.resolver
        self._task_monitor = task_monitor
        self._frame = frame
        self._compile_mode = compile_mode
        self._set_warning = set_warning
        self._unbound_names: list[str] = []  # of the last snapshot
        self._saves_iterators = False  # whether the last resumable snapshot did

    def create_state(self, point: RunPoint) -> ResumeState:
        """Return the position of the run at `point`, without values."""
        # Each `with` is entered again, starting from the settings before the outermost one.
        first_with = next(
            (part for part in point.frames if part.safepoint.enclosing_with_items), point.frames[0]
        )
        return ResumeState(
            frames=[part.frame.capture_state(part.safepoint, part.loops) for part in point.frames],
            library_loop=point.library_loop.name if point.library_loop else "",
            writing_lines=self._tracker.list_writing_lines(),
            is_forced=self._request.options.force,
            occurrences=get_occurrence_registry().list_labels(),
            outer_settings=first_with.frame.find_outer_settings(first_with.safepoint),
        )

    def capture_snapshot(self, point: RunPoint, library_state: Any = None) -> CapturedSnapshot:
        """Return a snapshot at `point`, with the `library_state` of its library loop, if any.

        If the run cannot be resumed from it, the `uncacheable_reason` of its manifest says why.
        Its values can still be restored.
        """
        loops = [loop for part in point.frames for loop in part.loops]
        is_forced = must_save_iterators(self._tracker.read_graphs.values(), loops)
        outcome = self._capture_snapshot(point, library_state, is_forced or self._saves_iterators)
        has_new_names = not {*outcome.unbound_names} <= {*self._unbound_names}
        if not is_forced and (outcome.snapshot.manifest.uncacheable_reason or has_new_names):
            alternative = self._capture_snapshot(point, library_state, not self._saves_iterators)
            if alternative.rank < outcome.rank:
                self._saves_iterators = not self._saves_iterators
                outcome = alternative
        self._report_unbound_variables(outcome.unbound_names)
        return outcome.snapshot

    def _report_unbound_variables(self, names: list[str]) -> None:
        """Warn that the variables `names` prevent resuming, or remove the warning if none does."""
        if names != self._unbound_names:
            self._unbound_names = names
            warning = f"it cannot resume from here, as {describe_unbound_variables(names)}"
            self._set_warning(UNBOUND_TOPIC, warning if names else "")

    def _capture_snapshot(
        self, point: RunPoint, library_state: Any, saves_iterators: bool
    ) -> _CaptureOutcome:
        if saves_iterators:
            point = convert_to_saved_loops(point)
        self._tracker.release_replaced_inputs()  # No snapshot may refer to what is freed later.
        state = self.create_state(point)
        frames = [FrameCapture(part, state, self._tracker) for part in point.frames]
        # The first of these reasons is reported.
        reasons: list[Reason | str | None] = [
            part.frame.get_unresumable_reason(part.safepoint, part.loops) for part in point.frames
        ]
        ignores_tasks = point.library_loop and point.library_loop.ignores_tasks
        if not ignores_tasks and self._task_monitor.has_unfinished_tasks():
            reasons.append(UNFINISHED_TASKS_REASON)
        if self._task_monitor.has_queued_work:
            reasons.append(QUEUED_WORK_REASON)

        extra = CaptureRequest({}, include_tables=True)
        if saves_iterators:
            request_saved_iterators(extra, self._tracker.read_graphs.values())
        for frame in frames:
            try:
                frame.add_values(extra)
            except UnsupportedObjectError as error:
                reasons.append(error.reason)
        if point.library_loop:
            extra.assigned_values[LIBRARY_STATE_NAME] = library_state
        if figures := list_open_figures():
            extra.assigned_values[FIGURES_NAME] = figures
            extra.linked_only_variables.add(FIGURES_NAME)

        dependencies = self._tracker.collect_dependencies(is_partial=True)
        manifest, capture = self._capture_variables(dependencies, extra)
        manifest.kind = CheckpointKind.SNAPSHOT
        manifest.position = SnapshotPosition(
            **point.get_position(),
            between_items=point.ends_item,
            replayed=state.has_replayed_loop,
        )
        self._record_files(state, dependencies)
        self._tracker.external_effects.record_memory_maps(capture.mutated_objects)
        if mapped_paths := self._tracker.external_effects.mapped_paths:
            copy_mapped_files(mapped_paths, self._resolver, capture.data)
        _record_inputs(state, dependencies, capture)

        lost_variables = {
            name: message
            for name, message in capture.unsaved_messages.items()
            if name in capture.state.lost_variables
        }
        unbound_names = []
        for frame in frames:
            try:
                unbound_names += frame.check_saved_values(
                    manifest.skipped, lost_variables, capture.lost_internal_values
                )
            except UnsupportedObjectError as error:
                reasons.append(error.reason)
        if not manifest.uncacheable_reason:
            manifest.uncacheable_reason = remove_local_scope(str(next(filter(None, reasons), "")))
        return _CaptureOutcome(CapturedSnapshot(manifest, capture, state), unbound_names)

    def capture_result(self, result: Any) -> tuple[Manifest, Capture]:
        """Capture the finished run, whose last expression is `result` or `UNBOUND`."""
        self._report_unbound_variables([])
        if self._task_monitor.has_unfinished_tasks(only_user_code=True):
            self._tracker.mark_uncacheable(UNFINISHED_TASKS_REASON)
        elif self._task_monitor.has_queued_work:
            self._tracker.mark_uncacheable(QUEUED_WORK_REASON)
        self._tracker.record_statement(self._frame.code.final_effects)
        extra = CaptureRequest({} if result is UNBOUND else {RESULT_NAME: result})
        if figures := self._tracker.figures.list_new_figures():  # A later cell may draw on them.
            extra.assigned_values[FIGURES_NAME] = figures
            extra.linked_only_variables.add(FIGURES_NAME)
        return self._capture_variables(self._tracker.collect_dependencies(), extra)

    def _capture_variables(
        self, dependencies: Dependencies, extra: CaptureRequest
    ) -> tuple[Manifest, Capture]:
        captured = capture_tracked_variables(self._request, self._tracker, dependencies, extra)
        captured.capture.state.annotation_sources = get_annotation_sources(
            self._frame.code, self._frame.passed_indexes, self._compile_mode
        )
        return captured.manifest, captured.capture

    def _record_files(self, state: ResumeState, dependencies: Dependencies) -> None:
        """Record in `state` what is needed to roll back the writes that follow the snapshot."""
        state.named_files = dependencies.named_files
        open_paths = list(map(self._tracker.normalize_path, state.writable_paths))
        state.file_prefixes = self._tracker.record_snapshot(open_paths)
        state.counted_paths = self._tracker.list_counted_paths()
        state.logged_write_count = self._tracker.logged_write_count
        if any(key.kind is InputKind.WRITTEN_FILE for key in dependencies.inputs):
            state.listings = {
                key: self._resolver.compute_digest(key)
                for key, digest in dependencies.inputs.items()
                if digest and key.kind in (InputKind.LISTING, InputKind.GLOB)
            }


def _record_inputs(state: ResumeState, dependencies: Dependencies, capture: Capture) -> None:
    """Record in `state` what the run has done to the global generators and to its variables."""
    used_generators = {
        *select_names(InputKind.RANDOM_STATE, dependencies.inputs),
        *dependencies.effects.random_states,
    }
    state.random_states = {
        name: random_state
        for name, random_state in get_random_states().items()
        if name in used_generators
    }
    state.changed_nodes = capture.changed_nodes
    state.node_counts = {
        name: len(graph.nodes)
        for name, graph in dependencies.variable_graphs.items()
        if name not in capture.copied_inputs
    }
