"""A call that missed: whether a hit could replace it, although no user has declared that."""

import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from types import FunctionType
from typing import Any, NamedTuple

from nbcheckpoint.background import is_background_thread, is_main_thread
from nbcheckpoint.cache.restrictions import (
    find_restriction,
    has_drawn_entropy,
)
from nbcheckpoint.calls.budget import MIN_REPEATED_SECONDS, CallOutcome
from nbcheckpoint.errors import Reason, ReasonCode
from nbcheckpoint.serialization.adapters.definitions import get_factory_call
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.saved_state import CALL_EFFECT_FIELDS, RESULT_NAME
from nbcheckpoint.serialization.scopes import FUNCTION_ARGUMENT, UNBOUND, format_variable_name
from nbcheckpoint.steps.call import TrackedCall
from nbcheckpoint.steps.execution import CallExecution
from nbcheckpoint.steps.fast_path import EncodedCall
from nbcheckpoint.steps.occurrence import UNGROUPED_KEY
from nbcheckpoint.steps.resolver import ARGUMENT_PREFIX
from nbcheckpoint.storage.cell_calls import CALLS_SUFFIX
from nbcheckpoint.storage.manifest import Manifest
from nbcheckpoint.storage.writer import CheckpointData
from nbcheckpoint.tracking.inputs import (
    TRUE_DIGEST,
    InputKind,
    StepVersionInput,
    parse_inputs,
    parse_keys,
)
from nbcheckpoint.tracking.process import KEYBOARD_RESOURCE, NETWORK_RESOURCE
from nbcheckpoint.tracking.random_state import UNSEEDED_DIGEST

# The module and name of each class whose instances keep what a call writes outside their state.
_OUTPUT_HANDLE_CLASSES = (
    ("_csv", "Writer"),
    ("csv", "DictWriter"),
    ("subprocess", "Popen"),
    ("ipywidgets", "Widget"),
    ("IPython.display", "DisplayHandle"),
)
# A call that takes one of these is a server's handler, or is being traced by a compiler.
_LIVE_ARGUMENT_CLASSES = (("socket", "socket"), ("jax.core", "Tracer"))
_WRITE_KINDS = (InputKind.WRITTEN_FILE, InputKind.APPENDED_RANGE)
# Limits for a call that cost nothing. Snapshots are the better way to save a changing model.
_MAX_BYTES_PER_SECOND = 50 * 10**6
_MAX_MUTATION_BYTES = 32 * 1024


class FinishedCall(NamedTuple):
    """A call that is encoded, and has its number among the equal calls."""

    key: bytes
    manifest: Manifest
    data: CheckpointData

    def copy_data(self) -> FinishedCall:
        """Return this call with data that no longer refers to the memory of its result."""
        files = {name: [b"".join(parts)] for name, parts in self.data.files.items()}
        arrays = [array.copy(order="K") for array in self.data.arrays]
        return self._replace(data=CheckpointData(dict(files), arrays))


class CallDecision(NamedTuple):
    """The `outcome` of a call, with the `call` to store or the `reason` not to."""

    outcome: CallOutcome
    call: FinishedCall | None = None
    reason: Reason | None = None
    is_paid: bool = False

    @property
    def has_changed_state(self) -> bool:
        """Whether the call changed its inputs, so that it hits only in the same order and state."""
        if self.call:
            return not CALL_EFFECT_FIELDS.isdisjoint(self.call.manifest.state)
        return self.reason is not None and self.reason.code is ReasonCode.CHANGED_INPUT


def is_paid(manifest: Manifest, dollars: float) -> bool:
    """Return whether the call with `manifest`, which reported `dollars`, may have been billed."""
    return bool(dollars) or NETWORK_RESOURCE in manifest.untracked_resources


class AutomaticCall(TrackedCall):
    """A tracked call whose owner decides whether to store it.

    Call `start`, run the function, and call `stop`. Then call `classify_result` if it returned, and
    `release` in any case.

    Attributes:
        child_count: The number of calls in this one that were stored or replayed, apart from
            those in another such call.
        nested_overhead: The seconds that tracking the calls in this one has taken.
        processes: The subprocesses that the call has started.
        thread: The thread that runs the call.
        has_failed_request: Its last HTTP request got no response, or an error that may not recur.
        has_failed_child: A call in this one has ended after such a request.
        is_forced: The calls in this one must not be replayed.
        repetition_cause: Why it runs although an equal paid call is stored, if one is.
        caches_requests: Whether the requests of API clients in the call are tracked too.
        request_count: The number of those requests, whether or not they are tracked.
        pending_requests: For each answered one that is tracked, the function that stores it.
    """

    is_forced = False
    repetition_cause = ""
    has_failed_request = False
    has_failed_child = False
    caches_requests = False
    request_count = 0
    child_count = 0
    nested_overhead = 0.0

    @property
    def execution(self) -> CallExecution:
        """The execution, which is the `owner` of this call in a call chain."""
        return self._execution

    @property
    def seconds(self) -> float:
        """The time that the call would have taken if the calls in it had not been tracked."""
        return max(0.0, self._execution.elapsed_seconds - self.nested_overhead)

    def start(self) -> None:
        """Start tracking the current context."""
        self.thread = threading.current_thread()
        self.processes: list[Any] = []
        self.pending_requests: list[Callable[[], None]] = []
        self._initial_threads = threading.enumerate()
        self._execution.start()

    def stop(self) -> None:
        """Stop tracking. In another context, this leaves only a variable of the call's set."""
        with suppress(ValueError):
            self._execution.stop()

    def classify_result(
        self, result: Any, *, stores_slow_calls: bool, max_size: int
    ) -> CallDecision:
        """Encode the call, which returned `result`, if it is worth storing.

        Args:
            stores_slow_calls: Whether a call that cost nothing can be stored.
            max_size: The most bytes that such a call may take.
        """
        execution = self._execution
        seconds = self.seconds
        is_slow = stores_slow_calls and seconds >= MIN_REPEATED_SECONDS
        if execution.is_interrupted:
            return CallDecision(CallOutcome.REJECTED)
        is_short = seconds < MIN_REPEATED_SECONDS
        unstored = CallOutcome.TOO_SHORT if is_short else CallOutcome.REJECTED
        if not (is_slow or execution.dollars) and execution.has_no_events():
            return CallDecision(unstored)
        self.result = result
        encoded_call, _, reason = self._encode_call(None)
        manifest, data = encoded_call
        manifest.seconds = seconds
        manifest.dollars = execution.dollars
        was_paid = is_paid(manifest, execution.dollars)
        if not (is_slow or was_paid):
            return CallDecision(unstored)
        is_interactive = KEYBOARD_RESOURCE in manifest.untracked_resources
        if is_interactive or self._takes_live_argument() or self._uses_steps(manifest):
            return CallDecision(CallOutcome.REJECTED)
        if self._lookup.request.options.is_automatic and self._is_restricted(manifest):
            return CallDecision(CallOutcome.REJECTED)
        if reason := reason or self._find_hidden_state(manifest):
            return CallDecision(CallOutcome.REJECTED, reason=reason, is_paid=was_paid)
        if not (was_paid or self._is_worth_storing(encoded_call, max_size)):
            return CallDecision(CallOutcome.REJECTED)
        # Nobody has declared the function deterministic, so equal calls are always numbered.
        manifest = replace(manifest, inputs=manifest.inputs | {UNGROUPED_KEY.label: TRUE_DIGEST})
        call = FinishedCall(self._occurrence.assign_key(manifest), manifest, data)
        return CallDecision(CallOutcome.PAID if was_paid else CallOutcome.STORED, call)

    def release(self) -> None:
        """Free the call's number unless it is used, and drop the references to its values."""
        self._occurrence.close()
        self._execution.release()
        self._lookup.resolver.release_arguments()
        self._arguments.values.clear()
        self._lookup.resolver.set_arguments({}, ())
        self._fast_path = None
        self.result = UNBOUND
        self.processes = []
        self.pending_requests = []

    def _takes_live_argument(self) -> bool:
        """Return whether an argument holds an instance of `_LIVE_ARGUMENT_CLASSES`."""
        resolver = self._lookup.resolver
        graphs = filter(None, map(resolver.graphs.get, resolver.varying_arguments))
        return any(_has_instance(graph, _LIVE_ARGUMENT_CLASSES) for graph in graphs)

    def _is_restricted(self, manifest: Manifest) -> bool:
        """Return whether the call with `manifest` must be repeated if its cell is unmarked."""
        tracker = self._execution.tracker
        return bool(
            manifest.untracked_resources
            or tracker.has_read_entropy
            or has_drawn_entropy(manifest)
            or find_restriction(tracker)
            or tracker.has_appended
        )

    def _uses_steps(self, manifest: Manifest) -> bool:
        """Return whether the call can reach a step, whose own options decide what is repeated."""
        for key in parse_keys(manifest.inputs):
            is_version = key.kind is InputKind.STEP_VERSION
            if is_version and not StepVersionInput.from_key(key).series.endswith(CALLS_SUFFIX):
                return True
        return any(
            type(node) is FunctionType and get_factory_call(node)
            for graph in self._lookup.resolver.graphs.values()
            for node, _ in graph.list_adapted_nodes()
        )

    def _find_hidden_state(self, manifest: Manifest) -> Reason | None:
        """Return what the call has left behind that a hit would lack, if anything."""
        resolver = self._lookup.resolver
        names = [*manifest.state.get("changed", ()), *manifest.state.get("assigned", ())]
        names = [name for name in names if name != RESULT_NAME]
        shared_names = [name for name in names if not name.startswith(ARGUMENT_PREFIX)]
        function = resolver.scopes.arguments[FUNCTION_ARGUMENT]
        if shared_names and inspect.iscoroutinefunction(function):
            message = f"`{shared_names[0]}` changed while other tasks could use it too"
            return Reason(ReasonCode.CHANGED_INPUT, message)
        if self._lookup.step.options.ignore:
            assigned_names = self._execution.tracker.get_variables_assigned_by_call()
            for name in filter(self._is_ignored, assigned_names):
                return Reason(ReasonCode.CHANGED_INPUT, f"it assigns `{name}`, which is ignored")
        for name, graph in resolver.graphs.copy().items():
            if _has_instance(graph, _OUTPUT_HANDLE_CLASSES):
                message = f"what it writes to `{format_variable_name(name)}` cannot be repeated"
                return Reason(ReasonCode.CHANGED_INPUT, message)
        if self._execution.has_new_figures():
            return Reason(ReasonCode.UNCACHEABLE, "it leaves a figure open")
        if any(process.returncode is None for process in self.processes):
            return Reason(ReasonCode.UNCACHEABLE, "it leaves a subprocess running")
        if "torch" in sys.modules:
            values = self.result, *map(resolver.get_value, names)
            if ObjectGraph(values, resolver.secrets).has_autograd_graph:
                return Reason(ReasonCode.UNCACHEABLE, "it leaves an autograd graph")
        return None

    def _is_worth_storing(self, encoded_call: EncodedCall, max_size: int) -> bool:
        """Return whether a call that cost nothing has a result that is safe and cheap to keep."""
        manifest, data = encoded_call
        written_kinds = [
            key.kind for key in parse_keys(manifest.inputs) if key.kind in _WRITE_KINDS
        ]
        if self.result is None and not (written_kinds or "changed" in manifest.state):
            return False  # It was called for an effect that is not tracked, as `sleep` is.
        if is_main_thread() and any(
            key.kind is InputKind.RANDOM_SEED and digest != UNSEEDED_DIGEST
            for key, digest in parse_inputs(manifest.inputs).items()
        ):
            return False  # The hit of an overlapping call would not advance the generator.
        if InputKind.APPENDED_RANGE in written_kinds or self._has_left_threads():
            return False
        if data.size > _MAX_MUTATION_BYTES and "changed" in manifest.state:
            return False
        return data.size <= min(max_size, _MAX_BYTES_PER_SECOND * manifest.seconds)

    def _has_left_threads(self) -> bool:
        """Return whether threads have started during the call, and no other call explains it."""
        new_threads = set(threading.enumerate()).difference(self._initial_threads)
        return not self._execution.is_concurrent and not all(map(is_background_thread, new_threads))


def _has_instance(graph: ObjectGraph, class_names: tuple[tuple[str, str], ...]) -> bool:
    """Return whether `graph` has an instance of a class whose module and name are listed."""
    classes = tuple(getattr(sys.modules.get(module), name, ()) for module, name in class_names)
    return any(issubclass(cls, classes) for cls in set(map(type, graph.nodes)))
