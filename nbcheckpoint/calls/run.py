"""What the functions of one run of a cell share: the destination, the limits and the counts."""

import threading
import time
from collections.abc import Callable
from typing import Any

from nbcheckpoint.background import register_fork_lock
from nbcheckpoint.cache.context import CacheOptions, CacheRequest
from nbcheckpoint.calls.failures import ReplayedCall
from nbcheckpoint.errors import Reason, ReasonCode
from nbcheckpoint.resume.call_stack import active_stacks
from nbcheckpoint.serialization.annotations import get_signature
from nbcheckpoint.serialization.containers import ATOMIC_TYPES, has_exact_type
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.scopes import UNBOUND
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.settings import CallCaching
from nbcheckpoint.storage.cell_calls import make_calls_series_name
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.tracking.call_tracker import get_call_chain
lazy from nbcheckpoint.calls.call import AutomaticCall
lazy from nbcheckpoint.calls.lookup import StoredFunction

# The overhead that a run may spend on functions of which it has stored no call.
_PROBE_ALLOWANCE_SECONDS = 0.25
_PROBE_ALLOWANCE_FRACTION = 0.01
# The fraction of the store's size limit that one run may fill with calls that cost nothing.
_MAX_STORE_FRACTION = 0.1
_REMEDIES = {
    ReasonCode.CHANGED_INPUT: "move the request into a function that changes no shared variable",
    ReasonCode.UNSUPPORTED_OBJECT: "move the work into a function that returns plain data",
    ReasonCode.UNREADABLE_INPUT: "move the work into a function that takes plain data",
}

_lock = threading.Lock()
register_fork_lock(_lock)


def create_calls_request(cell_request: CacheRequest) -> CacheRequest:
    """Return the request under which the calls of the cell with `cell_request` are stored."""
    options = cell_request.options
    return CacheRequest(
        cell_request.context,
        f"{cell_request.name}/calls",
        options=CacheOptions(
            force=options.force,
            ignore=options.ignore,
            depends=options.depends,
            expires=options.expires,
            version=options.version,
            is_automatic=options.is_automatic,
        ),
        series=make_calls_series_name(cell_request.name),
    )


class CallRun:
    """The calls of the run `run_id`, which are stored under `request`.

    Args:
        show_warning: Receives a function's name, and the text that says why it is not cached.

    Attributes:
        is_open: Whether calls are still cached.
        running_calls: The tracked calls that are in progress, by their execution.
        stored_count, reused_count: The numbers of innermost calls that were stored and replayed.
        outermost_count: The number of both that are not part of another one.
        stored_sizes: For each version that has received calls, that version and their sizes.
        remaining_bytes: The size that the run's further unpaid calls may have in total.
        wasted_seconds: The overhead for the functions of which no call was stored.
        count_listener: Called for each innermost call, with whether it was replayed.
        last_hit: The last call that was replayed, unless a later one has run.
        suspect_key: The key of the arguments of the calls that must not be replayed.
        has_reported_repetition: Whether the user has been told why paid calls are repeated.
        has_workers: Whether a worker process has been given work, or this is one.
        worker_call_count: The number of calls that workers have stored or replayed.
        check_worker: Closes the run, and returns False, in a worker that has outlived it.
        read_worker_reports: Adds the workers' calls so far to the counts.
    """

    def __init__(
        self, request: CacheRequest, run_id: str, show_warning: Callable[[str, str], None]
    ) -> None:
        settings = request.context.store.settings
        self.request = request
        self.run_id = run_id
        self.is_open = True
        self.stores_slow_calls = settings.cache_calls is CallCaching.ALL
        self.running_calls: dict[Any, AutomaticCall] = {}
        self.stored_count = 0
        self.reused_count = 0
        self.outermost_count = 0
        self.stored_sizes: dict[str, tuple[Checkpoint, list[int]]] = {}
        self.remaining_bytes = int(settings.max_size * _MAX_STORE_FRACTION)
        self.wasted_seconds = 0.0
        self.count_listener: Callable[[bool], None] | None = None
        self.show_warning = show_warning
        self.last_hit: ReplayedCall | None = None
        self.suspect_key: bytes | None = None
        self.has_reported_repetition = False
        self.has_workers = False
        self.worker_call_count = 0
        self.check_worker: Callable[[], bool] = lambda: True
        self.read_worker_reports: Callable[[], None] = lambda: None
        self._functions: list[StoredFunction] = []
        self._reported_names: set[str] = set()
        self._start_time = time.perf_counter()

    @property
    def finished_count(self) -> int:
        """The number of innermost calls that were stored or replayed."""
        return self.stored_count + self.reused_count

    def can_cache_here(self) -> bool:
        """Return whether the run is open, and the caller is not part of a step or of a `map`."""
        for call in get_call_chain():
            if call.owner not in self.running_calls:
                return False
        return self.is_open

    def has_budget_for_probe(self) -> bool:
        """Return whether the first call of one more function may be tracked."""
        elapsed_seconds = time.perf_counter() - self._start_time
        allowance = _PROBE_ALLOWANCE_SECONDS + _PROBE_ALLOWANCE_FRACTION * elapsed_seconds
        return self.wasted_seconds <= allowance

    def are_calls_optional(self) -> bool:
        """Return whether the cell is unmarked, or snapshots are saving the progress of its loop."""
        return self.request.options.is_automatic or any(
            stack.schedule.has_recent_item_snapshot for stack in active_stacks
        )

    def open_function(self, function: Any, ignore: tuple[str, ...]) -> StoredFunction:
        """Return the stored calls of `function`, whose key omits the parameters in `ignore`."""
        ignore += tuple(self._select_ignored_inputs(function))
        stored_function = StoredFunction(function, self.request, self.run_id, ignore)
        self._functions.append(stored_function)
        return stored_function

    def find_enclosing_call(self) -> AutomaticCall | None:
        """Return the innermost tracked call that the caller is part of."""
        chain = get_call_chain()
        return self.running_calls.get(chain[-1].owner) if chain else None

    def list_enclosing_calls(self) -> list[AutomaticCall]:
        """Return the tracked calls that the caller is part of, outermost first."""
        return list(filter(None, (self.running_calls.get(call.owner) for call in get_call_chain())))

    def must_repeat_call(self, call_key: bytes) -> bool:
        """Return whether the call with `call_key` has `suspect_key`, or is part of such a call."""
        return self.suspect_key is not None and (
            call_key == self.suspect_key
            or any(call.is_forced for call in self.list_enclosing_calls())
        )

    def count_call(
        self,
        *,
        is_hit: bool,
        is_stored: bool = True,
        child_count: int = 0,
        parent: AutomaticCall | None = None,
    ) -> None:
        """Count a finished call, in which `child_count` calls were stored or replayed.

        Args:
            parent: The call that it was part of, if that is not the enclosing one.
        """
        parent = parent or self.find_enclosing_call()
        is_innermost = is_stored and not child_count
        with _lock:
            if parent:
                parent.child_count += 1 if is_stored else child_count
            if is_stored:
                self.outermost_count += 1 - child_count
            if is_innermost and is_hit:
                self.reused_count += 1
            elif is_innermost:
                self.stored_count += 1
                self.last_hit = None
        if is_innermost and self.count_listener:
            self.count_listener(is_hit)

    def count_worker_call(self, *, is_hit: bool) -> None:
        """Count a call that a worker process has stored or replayed."""
        with _lock:
            self.worker_call_count += 1
            self.outermost_count += 1
            self.reused_count += is_hit
            self.stored_count += not is_hit

    def record_stored_data(self, version: Checkpoint, size: int) -> None:
        """Record that a call of `size` bytes was added to `version`."""
        with _lock:
            self.remaining_bytes -= size
            _, sizes = self.stored_sizes.setdefault(version.id, (version, []))
            if len(sizes) < 2:  # Only a single call matters.
                sizes.append(size)

    def report_uncached(self, function_name: str, reason: Reason) -> None:
        """Show once that the calls of `function_name` are not cached, and the `reason`."""
        if function_name not in self._reported_names:
            self._reported_names.add(function_name)
            cause = str(reason).rstrip(".")
            if remedy := _REMEDIES.get(reason.code):  # The engine's own remedy is for `@step`.
                cause = f"{cause.rpartition('. ')[0] or cause}; {remedy}"
            text = f"calls of `{function_name}` are not cached, because {cause}"
            self.show_warning(function_name, text)

    def report_repetition(self, function_name: str, cause: str) -> None:
        """Show that the paid calls of `function_name` are repeated, and the `cause`."""
        self.has_reported_repetition = True
        text = f"paid calls of `{function_name}` are repeated, because {cause}"
        self.show_warning(function_name, text)

    def close(self) -> None:
        """Stop tracking the calls that outlive the run, and release the notebook's objects."""
        self.is_open = False
        for call in list(self.running_calls.values()):
            call.stop()
        for stored_function in self._functions:
            stored_function.release()

    def _select_ignored_inputs(self, function: Any) -> list[str]:
        """Return the cell's `--ignore` entries that apply to the calls of `function` too.

        A hit does not repeat a call's changes to what it ignores. So a variable is ignored only if
        it is immutable or unreadable, and a parameter that happens to have the name is not.
        """
        entries = self.request.options.ignore
        if not entries:
            return []
        scopes = self.request.context.scopes
        secrets = SecretRegistry(scopes.notebook)
        parameters = get_signature(function).parameters
        has_var_keyword = any(item.kind is item.VAR_KEYWORD for item in parameters.values())
        selected = []
        for entry in entries:
            value = scopes.get_value(entry)
            is_parameter = entry in parameters or (has_var_keyword and entry.isidentifier())
            if not is_parameter and (
                value is UNBOUND
                or has_exact_type(value, ATOMIC_TYPES)
                or entry in ("random", "date")
                or ObjectGraph(value, secrets).unreadable_reason
            ):
                selected.append(entry)
        return selected
