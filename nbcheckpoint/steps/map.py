"""Running a `map`: its items' keys and hits, where and in which order they run, and failures."""

import reprlib
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

lazy import joblib

from nbcheckpoint._cpython import pause_garbage_collection
from nbcheckpoint.cache.execution import record_cost
from nbcheckpoint.errors import CheckpointError, DamagedError, summarize_error
from nbcheckpoint.formatting import format_list
from nbcheckpoint.serialization.scopes import UNBOUND
from nbcheckpoint.steps.call import TrackedCall, migrate_call
from nbcheckpoint.steps.context import get_step_context
from nbcheckpoint.steps.definition import CallArguments, get_step
from nbcheckpoint.steps.execution import WORKER_ONLY_INPUTS, WorkerReport
from nbcheckpoint.steps.invocation import BoundFunction
from nbcheckpoint.steps.lookup import CallHit, CallLookup
from nbcheckpoint.steps.occurrence import CallOccurrence, make_item_key
from nbcheckpoint.steps.progress import MapProgressBar, Savings
from nbcheckpoint.steps.resolver import SharedInputs
from nbcheckpoint.steps.worker import BatchReply
from nbcheckpoint.tracking.call_tracker import get_call_chain
from nbcheckpoint.tracking.dispatcher import run_in_call_chain
from nbcheckpoint.tracking.hooks import suspend_tracking
from nbcheckpoint.tracking.inputs import InputKey, InputKind, Inputs, parse_keys
from nbcheckpoint.tracking.providers import is_machine_specific
lazy from nbcheckpoint.steps.worker_pool import (
    BatchScheduler,
    MapParallel,
    ParallelRunner,
    compute_digests_in_workers,
)


class MapItems:
    """The calls of `function` for `items`, by index.

    They must be looked up in order, and may run in any order.

    Attributes:
        step: The step of `function`.
        shared_inputs: The large inputs that all items have in common.
        savings: The totals of the hits so far.
        digest_overrides: The digests of inputs as the workers have them. Update it in place.
    """

    def __init__(self, function: BoundFunction, items: Sequence[Any]) -> None:
        self._function = function
        self._items = items
        self.step = get_step(function.function, function.option_values)
        self.shared_inputs = SharedInputs()
        self.savings = Savings()
        self.digest_overrides: Inputs = {}
        self._count_by_call_key: dict[bytes, int] = {}
        self._earlier_equal_counts: dict[int, int] = {}  # by index; only those above zero
        self._next_uncounted_index = 0
        self._occurrences: dict[int, CallOccurrence] = {}  # by index; of items that have to run
        self._uncached_indexes: set[int] = set()  # of items whose hit could not be applied
        self._unchecked_hit_indexes: list[int] = []  # hits that relied on unchecked shared inputs
        # The first lookup reads all records of the step, which allocates many objects.
        with suspend_tracking(), pause_garbage_collection():
            self._is_disabled = not get_step_context().can_cache(self.step)
            # The lookup whose memoized inputs are still current, if there is one.
            self._lookup = None if self._is_disabled else self._create_lookup()

    def load_cached_result(self, index: int) -> Any:
        """Return the restored or migrated result of item `index`, or `UNBOUND` if it has to run."""
        if self._is_disabled:
            return UNBOUND
        hit = None
        with suspend_tracking():
            lookup = self._lookup = self._lookup or self._create_lookup()
            call_key, arguments = self._select_item(index, lookup)
            outcome = lookup.find_occurrence(call_key)
        if isinstance(outcome, CallHit):
            hit = outcome
            result = lookup.apply_hit(hit)
            if result is UNBOUND:
                self._uncached_indexes.add(index)
                return UNBOUND
            self.savings.add_hit(hit.candidate.record)
        elif migrated_call := migrate_call(lookup, outcome, arguments):
            result = migrated_call.result
        else:
            lookup.explain_miss(outcome.key)
            self._occurrences[index] = outcome
            return UNBOUND
        if not hit or hit.has_effects:
            self.shared_inputs.discard_unverified_graphs()
            self._lookup = None
        if self.shared_inputs.unchecked_call_keys:
            self._unchecked_hit_indexes.append(index)
        return result

    def run_item(self, index: int, *, reuse_lookup: bool = False) -> Any:
        """Run item `index` in this thread, store the call, and return its result.

        Args:
            reuse_lookup: Whether the item has just been looked up, so that the graphs of its
                inputs are current.
        """
        __tracebackhide__ = True
        lookup = self._lookup if reuse_lookup else None
        self._lookup = None
        if self._is_disabled or index in self._uncached_indexes:
            return self._function.invoke(self._items[index])
        call = self._create_call(index, lookup)
        with call:
            call.result = self._function.invoke(self._items[index])
        return call.result

    def store_worker_result(self, index: int, result: Any, report: WorkerReport) -> None:
        """Store the `result` and the `report` of item `index`, which ran in another process."""
        if not (self._is_disabled or index in self._uncached_indexes):
            self._create_call(index, None).store_worker_result(result, report)
        record_cost(report.dollars)

    def list_machine_specific_inputs(self) -> list[InputKey]:
        """Return the inputs of the stored items whose digests only a worker can compute."""
        if self._is_disabled:
            return []
        labeled_inputs: dict[str, str] = {}
        with suspend_tracking():
            lookup = self._create_lookup()
            call_keys = [self._select_item(index, lookup)[0] for index in range(len(self._items))]
            for _, call_index in lookup.versions:
                context_ids = {
                    context_id
                    for call_key in call_keys
                    for context_id in call_index.records.get(call_key, ())
                }
                for context_id in context_ids:
                    with suppress(DamagedError):
                        labeled_inputs |= call_index.get_context(context_id).manifest.inputs
        return [
            key
            for key in parse_keys(labeled_inputs)
            if is_machine_specific(key) or key.kind is InputKind.PACKAGE
        ]

    def check_shared_inputs(self) -> list[int]:
        """Check the shared inputs. If one was mutated, invalidate the calls since the last check.

        Returns:
            The indexes of the hits that are invalid because of the mutation.
        """
        with suspend_tracking():
            hit_indexes = self._unchecked_hit_indexes
            self._unchecked_hit_indexes = []
            call_keys = self.shared_inputs.find_invalid_calls()
            if not call_keys:
                return []
            self._lookup = None
            get_step_context().get_step_cache(self.step).call_store.write_tombstones(call_keys)
        self.step.warn_once(
            f"it changed a large input that all items share, so {len(call_keys)} of them are not "
            "cached. Make each item use a copy, or name that input in @step(ignore=[...])."
        )
        return hit_indexes

    def release_occurrences(self) -> None:
        """Free the occurrences of the items that were looked up, but have not finished."""
        with suspend_tracking():
            while self._occurrences:
                self._occurrences.popitem()[1].close()

    def _create_call(self, index: int, lookup: CallLookup | None) -> TrackedCall:
        with suspend_tracking():
            lookup = lookup or self._create_lookup()
            _, arguments = self._select_item(index, lookup)
            return TrackedCall(lookup, self._occurrences.pop(index), arguments)

    def _create_lookup(self) -> CallLookup:
        lookup = CallLookup(self.step, get_step_context(), self.shared_inputs)
        lookup.resolver.digest_overrides = self.digest_overrides
        return lookup

    def _select_item(self, index: int, lookup: CallLookup) -> tuple[bytes, CallArguments]:
        """Make item `index` the current call of `lookup`, and return its key and its arguments.

        Equal items get distinct keys, so that a model can be sampled several times.
        """
        function, _, args, kwargs = self._function
        arguments = self.step.bind_item(function, args, kwargs, self._items[index])
        lookup.resolver.set_arguments(arguments.values, arguments.varying_parameters)
        call_key = lookup.resolver.compute_call_key()
        if self.step.is_deterministic:
            return call_key, arguments
        if index == self._next_uncounted_index:
            self._next_uncounted_index += 1
            earlier_count = self._count_by_call_key.get(call_key, 0)
            if earlier_count:
                self._earlier_equal_counts[index] = earlier_count
            self._count_by_call_key[call_key] = earlier_count + 1
        if index in self._earlier_equal_counts:
            call_key = make_item_key(call_key, self._earlier_equal_counts[index])
        return call_key, arguments


class MapRunner:
    """One run of `map` that calls `function` for each of `items`."""

    def __init__(self, function: BoundFunction, items: Sequence[Any]) -> None:
        self._function = function
        self._items = items
        self._calls = MapItems(function, items)
        self._name = self._calls.step.name
        self._results: list[Any] = [None] * len(items)
        self._errors: dict[int, Exception] = {}  # by index
        self._progress_bar = MapProgressBar(self._name, len(items))

    def run(self, n_jobs: int | None) -> list[Any]:
        """Return the results in the order of the items. `n_jobs` is as in `joblib.Parallel`.

        Raises:
            Exception: The exception of the first item that failed, extended with that item.
        """
        __tracebackhide__ = True
        try:
            # No backend can be configured unless joblib has been imported.
            is_sequential = n_jobs in (None, 1) and "joblib" not in sys.modules
            if is_sequential:
                self._run_sequentially()
            else:
                self._run_with_active_backend(n_jobs)
        finally:
            self._progress_bar.close()
            self._calls.release_occurrences()
            self._calls.check_shared_inputs()
        if self._errors:
            raise self._annotate_item_error(min(self._errors))
        with suspend_tracking():
            self._calls.savings.report_totals(self._name, len(self._items), "items")
        return self._results

    def _run_sequentially(self) -> None:
        __tracebackhide__ = True
        queue = deque(range(len(self._items)))
        shared_inputs = self._calls.shared_inputs
        while queue and not self._errors:
            index = queue.popleft()
            if not self._restore_item(index):
                self._progress_bar.open()
                self._run_item(index, reuse_lookup=True)
            if shared_inputs.unchecked_call_keys and (not queue or shared_inputs.is_check_due()):
                queue.extendleft(reversed(self._calls.check_shared_inputs()))

    def _run_with_active_backend(self, requested_n_jobs: int | None) -> None:
        """Run the items as joblib is configured: in this thread, in threads or in processes."""
        __tracebackhide__ = True
        backend, configured_n_jobs = joblib.parallel.get_active_backend()
        n_jobs = requested_n_jobs or configured_n_jobs or 1
        worker_count = backend.effective_n_jobs(n_jobs)
        uses_threads = getattr(backend, "supports_sharedmem", False)
        uses_multiprocessing = isinstance(backend, joblib.parallel.MultiprocessingBackend)
        is_local = (
            uses_threads or uses_multiprocessing or isinstance(backend, joblib.parallel.LokyBackend)
        )
        if is_local and worker_count == 1:
            self._run_sequentially()
            return
        create_parallel = partial(
            MapParallel,
            n_jobs=n_jobs if is_local else -1,
            batch_size=1,
            return_as="generator_unordered",
        )
        if uses_multiprocessing:  # That backend returns no result before the last is finished.
            create_parallel = partial(create_parallel, backend="loky")

        if not is_local:
            keys = self._calls.list_machine_specific_inputs()
            self._calls.digest_overrides |= compute_digests_in_workers(create_parallel(), keys)
        if not uses_threads:
            self._calls.digest_overrides |= WORKER_ONLY_INPUTS
        queue = deque(index for index in range(len(self._items)) if not self._restore_item(index))
        if not queue:
            return
        self._progress_bar.open()
        scheduler = None if uses_threads else self._create_scheduler(worker_count, is_local)
        if scheduler:
            self._run_in_processes(scheduler, create_parallel(), queue)
        else:
            self._run_in_threads(create_parallel(backend="threading"), queue)

    def _create_scheduler(self, worker_count: int, is_local: bool) -> BatchScheduler | None:
        """Return the scheduler for `worker_count` processes, or None if threads must be used.

        Raises:
            CheckpointError: The function cannot be pickled, and `is_local` is false.
        """
        try:
            return BatchScheduler(self._function, self._items, worker_count)
        except Exception as error:
            if is_local:
                return None  # The function holds a client or a lock, which threads can share.
            raise CheckpointError(
                f"{self._name} cannot be sent to the workers ({summarize_error(error)}), so no "
                "item ran. Create clients and connections inside the function."
            ) from error

    def _run_in_threads(self, parallel: ParallelRunner[None], queue: deque[int]) -> None:
        create_task = joblib.delayed(partial(run_in_call_chain, get_call_chain(), self._run_item))
        for _ in parallel(create_task(index) for index in queue if not self._errors):
            if self._calls.shared_inputs.is_check_due():
                self._calls.check_shared_inputs()

    def _run_in_processes(
        self, scheduler: BatchScheduler, parallel: ParallelRunner[BatchReply], queue: deque[int]
    ) -> None:
        try:
            for index, value, report in scheduler.run_items(parallel, queue):
                if report:
                    self._calls.store_worker_result(index, value, report)
                    self._set_result(index, value)
                else:
                    self._errors[index] = value
        except Exception as error:
            item_numbers = format_list(str(index + 1) for index in scheduler.list_pending_indexes())
            _add_error_location(error, f"in {self._name}, with item {item_numbers} in progress")
            raise

    def _restore_item(self, index: int) -> bool:
        """Take the result of item `index` from the cache, and return whether it was there."""
        result = self._calls.load_cached_result(index)
        if result is UNBOUND:
            return False
        self._set_result(index, result)
        return True

    def _run_item(self, index: int, *, reuse_lookup: bool = False) -> None:
        """Run item `index` unless another has failed, and record its result or its exception."""
        __tracebackhide__ = True
        try:
            if not self._errors:
                self._set_result(index, self._calls.run_item(index, reuse_lookup=reuse_lookup))
        except Exception as error:
            self._errors[index] = error

    def _set_result(self, index: int, result: Any) -> None:
        self._results[index] = result
        self._progress_bar.count_item()

    def _annotate_item_error(self, index: int) -> Exception:
        """Add the number and the value of item `index` to its exception, and return that."""
        error = self._errors[index]
        with suspend_tracking():
            item_text = get_step_context().secrets.redact_secrets(reprlib.repr(self._items[index]))
        location = f"in {self._name}, at item {index + 1} of {len(self._items)}, {item_text}"
        _add_error_location(error, location)
        return error


def _add_error_location(error: BaseException, location: str) -> None:
    """Append `location` to the message of `error` if that is free text, or else add a note."""
    if len(error.args) == 1 and isinstance(error.args[0], str) and error.args[0] == str(error):
        error.args = (f"{error} ({location})",)
    else:
        error.add_note(f"{location[0].upper()}{location[1:]}.")
