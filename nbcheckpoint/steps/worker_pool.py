"""The caller side of `map`: sending batches through `joblib.Parallel` to up-to-date workers."""

import itertools
import os
import secrets
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import joblib

from nbcheckpoint._cpython import get_environment_snapshot
from nbcheckpoint.errors import WorkerTraceback
from nbcheckpoint.steps import worker
from nbcheckpoint.steps.execution import WorkerReport
from nbcheckpoint.steps.invocation import BoundFunction
from nbcheckpoint.steps.worker import (
    BatchReply,
    BatchRequest,
    DefinitionTable,
    SourceSignatures,
    deserialize_message,
    read_source_signatures,
    read_stat_signature,
    serialize_message,
)
from nbcheckpoint.tracking.inputs import InputKey, Inputs

# Batches are sized to take this long. A slower item is sent alone, and is saved when it finishes.
_TARGET_BATCH_SECONDS = 0.02
_MAX_BATCH_SIZE = 1000
# A function up to this size is sent with every batch. A larger one is sent once to each worker.
_MAX_INLINE_FUNCTION_BYTES = 64 * 1024

# A `joblib.Parallel`: it runs delayed calls, and yields their results as they finish.
type ParallelRunner[Result] = Callable[[Iterable[Any]], Iterable[Result]]

_inherited_state: object = None  # what the workers took from this process when they started
_source_signatures: SourceSignatures = {}  # of the files that the workers may have imported


class FinishedItem(NamedTuple):
    """An item that a worker has run."""

    item_index: int
    value: Any  # the result, or the exception
    report: WorkerReport | None  # None if the item failed


class _PendingBatch(NamedTuple):
    item_indexes: list[int]
    definitions: DefinitionTable


class _UnscatteredTuple(tuple[Any, ...]):
    """A tuple that Dask does not scatter. A scattered argument is lost if its worker dies."""

    def __sizeof__(self) -> int:
        return 0


class MapParallel(joblib.Parallel):  # type: ignore[misc]
    """A `Parallel` that replaces stale local workers, and never runs tasks in the caller."""

    def _initialize_backend(self) -> int:
        worker_count = super()._initialize_backend()
        if isinstance(self._backend, joblib.parallel.LokyBackend) and are_workers_stale():
            self._backend.abort_everything(ensure_ready=False)
            worker_count = super()._initialize_backend()
        # If a cluster has one worker, joblib would run the items here, with another file system.
        return max(2, int(worker_count))


class BatchScheduler:
    """The sender of one map's items to the workers."""

    def __init__(self, function: BoundFunction, items: Sequence[Any], worker_count: int) -> None:
        """Prepare to call `function` for `items` in `worker_count` workers.

        Raises:
            Exception: `function` cannot be pickled.
        """
        self._serialized_function, self._definitions = serialize_message(function, [])
        self._items = items
        self._worker_count = worker_count
        self._map_id = secrets.token_hex(8)
        self._batch_ids = itertools.count()
        self._pending_batches: dict[int, _PendingBatch] = {}  # by batch id
        self._batch_size = 1
        self._function_copies_due = 2 * worker_count  # how many more batches include the function
        self._has_failed = False

    def run_items(
        self, parallel: ParallelRunner[BatchReply], queue: deque[int]
    ) -> Iterator[FinishedItem]:
        """Run the items whose indexes are in `queue` with `parallel`; yield them as they finish.

        After a failure, no more items are sent, and those in progress are awaited.
        """
        while queue and not self._has_failed:
            for reply in parallel(self._iter_tasks(queue)):
                item_indexes, definitions = self._pending_batches.pop(reply.batch_id)
                record_source_signatures(reply.source_signatures)
                results = reply.results or []
                queue.extendleft(reversed(item_indexes[len(results) :]))
                if reply.results is None:
                    self._function_copies_due += 1
                if results:
                    self._adjust_batch_size(len(results), reply.seconds)
                for index, result in zip(item_indexes, results, strict=False):
                    value = deserialize_message(result.serialized_value, definitions).value
                    if not result.report:
                        self._has_failed = True
                        value.__cause__ = WorkerTraceback(result.traceback_text)
                    yield FinishedItem(index, value, result.report)

    def list_pending_indexes(self) -> list[int]:
        """Return the sorted indexes of the items that were dispatched and have no reply yet."""
        batches = self._pending_batches.values()
        return sorted(index for batch in batches for index in batch.item_indexes)

    def _adjust_batch_size(self, item_count: int, seconds: float) -> None:
        """Choose the next batch size, given that `item_count` items took `seconds`."""
        target_size = int(_TARGET_BATCH_SECONDS * item_count / max(seconds, 1e-6))
        self._batch_size = max(1, min(target_size, 2 * self._batch_size, _MAX_BATCH_SIZE))

    def _iter_tasks(self, queue: deque[int]) -> Iterator[Any]:
        """Take batches from `queue`, and yield a delayed call for each."""
        while queue and not self._has_failed:
            size = max(1, min(self._batch_size, len(queue) // (2 * self._worker_count)))
            indexes = [queue.popleft() for _ in range(size)]
            batch_id = next(self._batch_ids)
            # The batch is pending from here, so that an error in pickling can name its items.
            self._pending_batches[batch_id] = _PendingBatch(indexes, self._definitions)
            items = [self._items[index] for index in indexes]
            serialized_items, definitions = serialize_message(items, self._definitions)
            self._pending_batches[batch_id] = _PendingBatch(indexes, definitions)
            includes_function = (
                self._function_copies_due > 0
                or len(self._serialized_function) <= _MAX_INLINE_FUNCTION_BYTES
            )
            self._function_copies_due = max(0, self._function_copies_due - 1)
            serialized_function = self._serialized_function if includes_function else None
            request = BatchRequest(self._map_id, serialized_function, batch_id, serialized_items)
            yield joblib.delayed(_run_batch)(_UnscatteredTuple(request))


def are_workers_stale() -> bool:
    """Return whether the workers must be replaced, and assume that the caller then does so.

    They are stale if the working directory, `sys.path`, the environment or a local module's file
    has changed since they started. The first call returns True, since their age is unknown.
    """
    global _inherited_state
    current_state = os.getcwd(), list(sys.path), get_environment_snapshot()
    is_stale = current_state != _inherited_state or any(
        read_stat_signature(path) != signature
        for path, signature in _source_signatures.copy().items()
    )
    if is_stale:
        _inherited_state = current_state
        _source_signatures.clear()
    record_source_signatures(read_source_signatures())
    return is_stale


def record_source_signatures(signatures: SourceSignatures) -> None:
    """Record `signatures` of files that workers have imported. A file keeps its first signature."""
    _source_signatures.update(signatures | _source_signatures)


def compute_digests_in_workers(parallel: ParallelRunner[Inputs], keys: list[InputKey]) -> Inputs:
    """Return the digests that the inputs `keys` have in the workers of `parallel`."""
    inputs: Inputs = {}
    if keys:
        batches = map(_UnscatteredTuple, itertools.batched(keys, _MAX_BATCH_SIZE, strict=False))
        for digests in parallel(map(joblib.delayed(worker.compute_digests), batches)):
            inputs |= digests
    return inputs


def _run_batch(request_fields: _UnscatteredTuple) -> BatchReply:
    return worker.run_batch(BatchRequest(*request_fields))
