"""One running call of a step, and the detection of mutations that concurrent calls could share."""

import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from nbcheckpoint.cache.context import CacheRequest
from nbcheckpoint.cache.execution import Execution
from nbcheckpoint.serialization.scopes import CALL_SCOPE, FUNCTION_ARGUMENT, split_variable_name
from nbcheckpoint.steps.occurrence import collect_occurrence_inputs
from nbcheckpoint.steps.resolver import CallInputResolver
from nbcheckpoint.tracking.call_tracker import CallTracker, get_active_calls, get_call_chain
from nbcheckpoint.tracking.hooks import suspend_tracking
from nbcheckpoint.tracking.inputs import TRUE_DIGEST, WORKER_KEY, InputKey, InputKind, Inputs
from nbcheckpoint.tracking.outputs import Output, OutputRecording, intercept_outputs
from nbcheckpoint.tracking.providers import is_machine_specific
from nbcheckpoint.tracking.tracker import Dependencies, DependencyTracker

# The input of an item whose mutations stayed in a worker process. It matches only when the item
# would run in a worker again, since a run in the caller's process would apply the mutations.
WORKER_ONLY_INPUTS = frozendict({WORKER_KEY: TRUE_DIGEST})

# Their digests depend on the cells that have run, which a worker does not know.
_NOTEBOOK_KINDS = (InputKind.LIBRARY_ENVIRONMENT, InputKind.NATIVE_SEEDS)


class WorkerReport(NamedTuple):
    """What a worker process tracked during one call, which it sends with the result."""

    inputs: Inputs
    ignored_inputs: list[InputKey]
    untracked_resources: list[str]
    stat_signatures: dict[str, str]
    outputs: list[Output]
    seconds: float
    dollars: float
    imported_definitions: Inputs  # the digests of definitions that the worker imported itself


class CallExecution(Execution):
    """The execution of one call. As a context manager, it tracks the code in its block.

    Attributes:
        resolver: The resolver, whose current arguments are those of the call.
        conflicting_input: The name of an input that changed while a concurrent call used it too.
        inputs_differing_in_worker: The variables for which a worker had other values.
        nested_occurrences: The labels of the numbered calls that this call has made.
    """

    def __init__(
        self,
        request: CacheRequest,
        resolver: CallInputResolver,
        *,
        is_lazy: bool = False,
        is_in_worker: bool = False,
    ) -> None:
        """Prepare to track a call.

        Args:
            is_lazy: Create the tracker only on the first tracked event. This requires that
                `resolver` already has the graphs of all variables that the call can reach.
            is_in_worker: The call is an item of a `map`, and runs in a worker process.
        """
        super().__init__(request)
        options = request.options
        self.resolver = resolver
        self.conflicting_input: str | None = None
        self.inputs_differing_in_worker: list[InputKey] = []
        self.nested_occurrences: set[str] = set()
        self._call_tracker = CallTracker(
            self, resolver, options.ignore, options.depends, is_lazy=is_lazy
        )
        self._call_tracker.is_in_worker = is_in_worker

    @property
    def tracker(self) -> DependencyTracker:
        """The tracker of the call, which is created on first use."""
        return self._call_tracker.tracker

    def start(self) -> None:
        """Start to track the current context and to record its outputs."""
        with suspend_tracking():
            self._call_tracker.start()
            methods = self.request.context.output_sink.list_output_methods()
            self._interception = intercept_outputs(methods, _list_current_recordings)
        super().start()

    def stop(self) -> None:
        """Stop tracking. Call this once, in the context that called `start`."""
        super().stop()
        with suspend_tracking():
            self._interception.close()
            self._call_tracker.stop()

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *exception_info: object) -> None:
        self.stop()

    def has_no_events(self) -> bool:
        """Return whether the call had no tracked event, output, conflict or process effect."""
        if self.conflicting_input or self.nested_occurrences or self.recording.get_outputs():
            return False
        return self._call_tracker.is_process_untouched()

    @property
    def is_concurrent(self) -> bool:
        """Whether the call has overlapped one that neither encloses it nor is nested in it."""
        return self._call_tracker.is_concurrent

    def has_new_figures(self) -> bool:
        """Return whether the call has left a pyplot figure open."""
        return self._call_tracker.has_events and bool(self.tracker.figures.list_new_figures())

    def release(self) -> None:
        """Drop the initial values of the inputs now, since reference cycles keep them alive."""
        self._call_tracker.release()

    def collect_dependencies(self) -> Dependencies:
        """Return the inputs and effects of the call, which ran in this process."""
        dependencies = self._call_tracker.collect_dependencies()
        dependencies.inputs |= collect_occurrence_inputs(
            dependencies,
            self.nested_occurrences,
            has_read_entropy=self._call_tracker.has_read_entropy,
        )
        return dependencies

    def merge_worker_report(self, report: WorkerReport) -> Dependencies:
        """Return the inputs and effects of the call, which ran in the worker that sent `report`.

        The notebook's variables come from this process. Files, environment variables and the
        contents of local modules come from the worker.
        """
        dependencies = self._call_tracker.collect_dependencies(include_named_files=False)
        local_inputs = {
            key: digest
            for key, digest in dependencies.inputs.items()
            if not is_machine_specific(key)
        }
        common_inputs = {
            key: digest for key, digest in report.inputs.items() if key in local_inputs
        }
        differing_inputs = {
            key: digest
            for key, digest in (common_inputs | report.imported_definitions).items()
            if key.kind is InputKind.VARIABLE and digest != self.resolver.compute_digest(key)
        }
        self.inputs_differing_in_worker = list(differing_inputs)
        worker_inputs = {
            key: self.resolver.compute_digest(key) if key.kind in _NOTEBOOK_KINDS else digest
            for key, digest in report.inputs.items()
            if key.kind is not InputKind.SETTING  # A lookup compares those of this process.
        }
        dependencies.inputs = local_inputs | worker_inputs | differing_inputs
        dependencies.untracked_resources = report.untracked_resources
        dependencies.ignored_inputs = sorted({*dependencies.ignored_inputs, *report.ignored_inputs})
        self.resolver.files.stat_signatures = report.stat_signatures
        self._call_tracker.replace_random_states_with_seeds(dependencies)
        dependencies.inputs |= collect_occurrence_inputs(
            dependencies, set(), has_read_entropy=False
        )
        return dependencies

    def mark_conflicts(self, mutated_objects: list[Any], assigned_variables: list[str]) -> None:
        """Mark this call and each concurrent one that uses what changed during this call.

        Any of them may have changed `mutated_objects` and `assigned_variables`.
        """
        enclosing_calls = self._call_tracker.enclosing_calls
        if conflict := _mark_active_calls(enclosing_calls, mutated_objects, assigned_variables):
            own_input = self.find_affected_input(mutated_objects, assigned_variables)
            self.conflicting_input = own_input or conflict

    def find_affected_input(self, objects: list[Any], variable_names: list[str]) -> str | None:
        """Return an input that contains one of `objects`, or is a global in `variable_names`."""
        for name, graph in self.resolver.graphs.copy().items():
            is_listed = name in variable_names and split_variable_name(name)[0] != CALL_SCOPE
            if is_listed or any(graph.get_node_index(obj) is not None for obj in objects):
                return name
        return None

    def _listen_for_interrupts(self) -> Callable[[], None]:
        # Coroutines finish in any order, whereas signal handlers must be removed in reverse order.
        if inspect.iscoroutinefunction(self.resolver.scopes.arguments[FUNCTION_ARGUMENT]):
            return _listen_for_cancellation(self.record_interrupt)
        return super()._listen_for_interrupts()


def mark_conflicts_with_hit(mutated_objects: list[Any], assigned_variables: list[str]) -> None:
    """Mark each concurrent call that uses a hit's `mutated_objects` or `assigned_variables`."""
    _mark_active_calls(get_call_chain(), mutated_objects, assigned_variables)


def _mark_active_calls(
    excluded_calls: Iterable[object], objects: list[Any], variable_names: list[str]
) -> str | None:
    """Set `conflicting_input` on the active calls that use `objects` or `variable_names`.

    Returns:
        The last input that was marked, or None if there is no conflict.
    """
    if not (objects or variable_names):
        return None
    last_conflict = None
    for call_tracker in get_active_calls().difference(excluded_calls):
        execution: CallExecution = call_tracker.owner
        if conflict := execution.find_affected_input(objects, variable_names):
            execution.conflicting_input = last_conflict = conflict
    return last_conflict


def _list_current_recordings() -> list[OutputRecording]:
    return [call_tracker.owner.recording for call_tracker in get_call_chain()]


def _listen_for_cancellation(listener: Callable[[], None]) -> Callable[[], None]:
    """Return a function that calls `listener` if the current task has been cancelled since now.

    A coroutine that catches `CancelledError` has still been interrupted.
    """
    try:
        task = sys.modules["asyncio"].current_task()
    except KeyError, RuntimeError:  # The event loop is not asyncio's.
        task = None
    initial_count = task.cancelling() if task else 0

    def notify_if_cancelled() -> None:
        if task and task.cancelling() > initial_count:
            listener()

    return notify_if_cancelled
