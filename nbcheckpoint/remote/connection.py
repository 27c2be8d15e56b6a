"""Runs requests on worker threads with deadlines, and skips a remote that was slow to fail.

The workers are daemon threads that start in advance. A `ThreadPoolExecutor` would not do: at exit
Python joins its threads, even stuck ones, and it then rejects the final uploads.
"""

import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from queue import Empty, SimpleQueue
from typing import override

from nbcheckpoint.background import start_thread
from nbcheckpoint.errors import (
    CheckpointError,
    DeadlineExceededError,
    RemoteError,
    RemoteTimeoutError,
    summarize_error,
)
from nbcheckpoint.formatting import format_duration
from nbcheckpoint.remote import keys
from nbcheckpoint.remote.backends.base import REQUEST_TIMEOUT_SECONDS, Backend, Listing
from nbcheckpoint.remote.backends.registry import create_backend
from nbcheckpoint.remote.metadata_cache import RemoteMetadataCache
from nbcheckpoint.remote.url import RemoteURL
from nbcheckpoint.remote.warning_queue import add_warning
from nbcheckpoint.storage.checksums import BytesLike, ProgressCallback

WORKER_COUNT = 6
POLL_INTERVAL_SECONDS = 0.1
# After this long without a response, a small request tests whether the remote is still alive.
PROBE_DELAY_SECONDS = 3.0
PROBE_TIMEOUT_SECONDS = 4.0
# The probe's timeout during an upload of large objects, which may saturate the network.
BUSY_PROBE_TIMEOUT_SECONDS = 25.0
LARGE_OBJECT_BYTES = 1 << 20
# After a failure that took longer than this, foreground code skips the remote for the cooldown.
SLOW_FAILURE_SECONDS = 1.0
COOLDOWN_SECONDS = 120.0

# A function that runs on a worker thread and makes its requests to the backend that it receives.
type Job[T] = Callable[[Backend], T]
# The tasks for worker threads. `None` stops one thread.
type _TaskQueue = SimpleQueue[Callable[[], None] | None]


class Connection:
    """A pool of worker threads that send requests to the remote at `url`.

    Attributes:
        cpu_seconds: The total CPU time of the jobs that have succeeded.
    """

    def __init__(self, url: RemoteURL) -> None:
        self._url = url
        self._lock = threading.Lock()
        self._pool = _WorkerPool(url)
        self.cpu_seconds = 0.0

    def run_jobs[T](
        self,
        jobs: Sequence[Job[T]],
        deadline: float = math.inf,
        progress: ProgressCallback | None = None,
    ) -> list[T]:
        """Run `jobs` concurrently and return their results in order.

        The first exception of a job propagates, and cancels the other jobs.

        Args:
            jobs: The jobs to run.
            deadline: The value of `time.monotonic()` at which to stop waiting.
            progress: Called repeatedly with the fraction of the jobs that have finished.

        Raises:
            RemoteError: A request failed.
            RemoteTimeoutError: The remote stopped responding, or `deadline` passed.
        """
        with self._lock:
            pool = self._pool
            batch = _JobBatch[T](self._url, pool)
            for index, job in enumerate(jobs):
                pool.job_queue.put(partial(batch.run_job, index, job))
        results: dict[int, T] = {}
        try:
            while len(results) < len(jobs):
                results.update(batch.poll_results(deadline))
                if progress:
                    progress(len(results) / len(jobs))
        except RemoteTimeoutError:
            self._replace_pool(pool)
            raise
        finally:
            batch.is_closed = True
            self.cpu_seconds += sum(batch.cpu_times)
        return [results[index] for index in range(len(jobs))]

    def _replace_pool(self, blocked_pool: _WorkerPool) -> None:
        """Start new workers, so that later jobs do not queue behind `blocked_pool`'s requests."""
        with self._lock:
            if self._pool is blocked_pool:
                self._pool = _WorkerPool(self._url)
                blocked_pool.stop_workers()


@dataclass(frozen=True)
class RemoteSession:
    """The context of one operation on a remote. Each method raises as `Connection.run_jobs` does.

    Attributes:
        cache: The local store's state for this remote.
        connection: The workers that send the requests.
        deadline: The value of `time.monotonic()` at which the operation fails.
        progress: Receives the fraction of a checkpoint's bytes that have been transferred.
    """

    cache: RemoteMetadataCache
    connection: Connection
    deadline: float = math.inf
    progress: ProgressCallback | None = None

    def run_jobs[T](
        self, jobs: Sequence[Job[T]], progress: ProgressCallback | None = None
    ) -> list[T]:
        """Return the results of `jobs`, and report the fraction that has finished to `progress`."""
        return self.connection.run_jobs(jobs, self.deadline, progress)

    def list_objects(self, prefix: str) -> Listing:
        """Return the objects under `prefix`."""
        return self.list_prefixes([prefix])[0]

    def list_prefixes(self, prefixes: Iterable[str]) -> list[Listing]:
        """Return the objects under each of `prefixes`."""
        return self.run_jobs([methodcaller("list_objects", prefix) for prefix in prefixes])

    def read_objects(self, object_keys: Iterable[str]) -> list[bytes | None]:
        """Return the manifest, mark or journal at each of `object_keys`; `None` if missing."""
        return self.run_jobs([partial(read_metadata_object, key) for key in object_keys])

    def write_objects(self, objects: Mapping[str, bytes]) -> None:
        """Upload each value of `objects` under its key."""
        self.run_jobs([methodcaller("put_object", key, data) for key, data in objects.items()])

    def delete_objects(self, prefix: str, names: Iterable[str]) -> None:
        """Delete the objects called `names` under `prefix`."""
        self.run_jobs([methodcaller("delete_object", f"{prefix}/{name}") for name in sorted(names)])


class CircuitBreaker:
    """Tracks whether foreground code should send requests to the remote at `url`."""

    def __init__(self, url: RemoteURL) -> None:
        self._url = url
        self._cooldown_end_time = 0.0

    @property
    def is_available(self) -> bool:
        """Whether the cooldown after the last slow failure is over."""
        return time.monotonic() >= self._cooldown_end_time

    def record_success(self) -> None:
        """End the cooldown, because the remote has responded."""
        self._cooldown_end_time = 0.0

    def record_background_failure(self, error: Exception) -> None:
        """Queue a warning about an upload's `error`, and start the cooldown if it is a timeout."""
        if isinstance(error, RemoteTimeoutError):
            self._start_cooldown()
        self._add_failure_warning(error)

    @contextmanager
    def warn_on_failure(self, *, force: bool = False) -> Iterator[None]:
        """Suppress any exception in the block, and queue a warning instead.

        Args:
            force: Warn even if a warning about this remote was queued recently.
        """
        start_time = time.monotonic()
        try:
            yield
        except Exception as error:
            is_slow = time.monotonic() - start_time > SLOW_FAILURE_SECONDS
            if is_slow and isinstance(error, RemoteError):
                self._start_cooldown()
            self._add_failure_warning(error, force=force)

    @contextmanager
    def wrap_errors(self, message: str) -> Iterator[None]:
        """Convert a `CheckpointError` or `OSError` in the block to a `RemoteError`.

        Args:
            message: The start of the new error's message. The cause follows in parentheses.
        """
        try:
            yield
        except (CheckpointError, OSError) as error:
            # A missed deadline may only mean that the transfer was large.
            if isinstance(error, RemoteTimeoutError) and not isinstance(
                error, DeadlineExceededError
            ):
                self._start_cooldown()
            raise RemoteError(f"{message} ({_format_cause(error)})") from None

    def _start_cooldown(self) -> None:
        self._cooldown_end_time = time.monotonic() + COOLDOWN_SECONDS

    def _add_failure_warning(self, error: Exception, *, force: bool = False) -> None:
        message = (
            f"the remote {self._url} cannot be used ({_format_cause(error)}). Checkpoints are kept "
            "locally and uploaded later; until then, what other machines save or invalidate may "
            "not be seen."
        )
        add_warning(self._url.identifier, message, force=force)


def read_metadata_object(key: str, backend: Backend) -> bytes | None:
    """Return the manifest, mark or journal at `key`, or `None` if it is missing or too large."""
    data = backend.get_object(key, keys.MAX_METADATA_BYTES)
    return None if data is None else bytes(data)


class _WorkerPool:
    """Worker threads and the backend that they share. One more thread is reserved for probes."""

    def __init__(self, url: RemoteURL) -> None:
        self.job_queue: _TaskQueue = SimpleQueue()
        self.probe_queue: _TaskQueue = SimpleQueue()
        self._thread_queues = [self.probe_queue, *[self.job_queue] * WORKER_COUNT]
        self._url = url
        self._lock = threading.Lock()
        self._backend: Backend | None = None
        for queue in self._thread_queues:
            start_thread("remote", partial(_run_worker, queue))

    def get_backend(self) -> Backend:
        """Return the shared backend, and create it first if there is none."""
        with self._lock:
            backend = self._backend  # Read once, since `discard_backend` does not take the lock.
            if backend is None:
                backend = self._backend = create_backend(self._url)
            return backend

    def discard_backend(self) -> None:
        """Make the next request create a new backend, with the credentials that are set then."""
        self._backend = None

    def stop_workers(self) -> None:
        """Make each thread exit after the tasks that are already queued. This does not block."""
        for queue in self._thread_queues:
            queue.put(None)


class _JobBatch[T](Backend):
    """The jobs of one `Connection.run_jobs` call.

    The jobs receive this object as their backend. It forwards their requests, records when the
    remote last responded, redacts errors, and rejects requests once the caller has stopped waiting.
    """

    def __init__(self, url: RemoteURL, pool: _WorkerPool) -> None:
        self.is_closed = False
        self.cpu_times: list[float] = []
        self._url = url
        self._pool = pool
        # For each finished job: its result by its index, or its exception.
        self._outcomes: SimpleQueue[dict[int, T] | BaseException] = SimpleQueue()
        self._start_time = time.monotonic()
        self._last_response_time = self._start_time  # to a job's request
        self._last_alive_time = self._start_time  # response to a job's request or to a probe
        self._last_probe_time = -math.inf
        self._has_large_upload = False

    @override
    def put_object(self, key: str, data: BytesLike) -> None:
        if len(data) > LARGE_OBJECT_BYTES:
            self._has_large_upload = True
        self._send_request(lambda backend: backend.put_object(key, data))

    @override
    def get_object(self, key: str, max_bytes: int) -> BytesLike | None:
        return self._send_request(lambda backend: backend.get_object(key, max_bytes))

    @override
    def list_objects(self, prefix: str) -> Listing:
        return self._send_request(lambda backend: backend.list_objects(prefix))

    @override
    def delete_object(self, key: str) -> None:
        self._send_request(lambda backend: backend.delete_object(key))

    @override
    def is_eviction_possible(self, key: str) -> bool:
        return self._send_request(lambda backend: backend.is_eviction_possible(key))

    def run_job(self, index: int, job: Job[T]) -> None:
        """Run `job` on this thread unless the batch is closed, and queue its outcome."""
        if self.is_closed:
            return
        start_cpu_time = time.thread_time()
        try:
            result = job(self)
        except BaseException as error:
            self._outcomes.put(error)
        else:
            self.cpu_times.append(time.thread_time() - start_cpu_time)
            self._outcomes.put({index: result})

    def poll_results(self, deadline: float) -> dict[int, T]:
        """Return the next job's result by its index, or nothing after `POLL_INTERVAL_SECONDS`."""
        try:
            outcome = self._outcomes.get(timeout=POLL_INTERVAL_SECONDS)
        except Empty:
            outcome = {}
        if isinstance(outcome, BaseException):
            raise outcome
        self._check_timeouts(deadline)
        return outcome

    def _check_timeouts(self, deadline: float) -> None:
        """Raise if `deadline` has passed or a probe has timed out, and start a probe if due."""
        now = time.monotonic()
        if now > deadline or now - self._last_response_time > REQUEST_TIMEOUT_SECONDS:
            elapsed = format_duration(now - self._start_time)
            raise DeadlineExceededError(f"it timed out after {elapsed}")
        is_probe_pending = self._last_probe_time > self._last_alive_time
        if is_probe_pending:
            timeout = (
                BUSY_PROBE_TIMEOUT_SECONDS if self._has_large_upload else PROBE_TIMEOUT_SECONDS
            )
            if now - self._last_probe_time > timeout:
                elapsed = format_duration(now - self._last_alive_time)
                raise RemoteTimeoutError(f"it did not respond for {elapsed}")
        elif now - self._last_alive_time > PROBE_DELAY_SECONDS:
            self._last_probe_time = now
            self._pool.probe_queue.put(self._send_probe)

    def _send_probe(self) -> None:
        try:
            self._pool.get_backend().get_object("probe", 0)
        except Exception:
            return
        self._last_alive_time = time.monotonic()

    def _send_request[R](self, request: Job[R]) -> R:
        if self.is_closed:
            raise RemoteError("the request was cancelled")
        try:
            result = request(self._pool.get_backend())
        except BaseException as error:  # A Rust panic in obstore is not an `Exception`.
            message = self._url.format_redacted_error(error)
            self._pool.discard_backend()
        else:
            self._last_response_time = self._last_alive_time = time.monotonic()
            return result
        # Raise outside the handler, so that `__context__` holds no error that quotes a password.
        raise RemoteError(message)


def _run_worker(queue: _TaskQueue) -> None:
    while task := queue.get():
        task()
        del task  # Release the batch's results while this thread is idle.


def _format_cause(error: Exception) -> str:
    return getattr(error, "strerror", "") or summarize_error(error)
