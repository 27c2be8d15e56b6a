"""Schedules uploads on a background thread, limits their CPU use, and retries those that fail."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto

from nbcheckpoint.background import start_thread
from nbcheckpoint.remote import upload
from nbcheckpoint.remote.connection import CircuitBreaker, Connection, RemoteSession
from nbcheckpoint.remote.metadata_cache import RemoteMetadataCache, SyncFlag
from nbcheckpoint.remote.transfer import upload_journals
from nbcheckpoint.remote.upload import UploadResult, upload_series
from nbcheckpoint.storage.checksums import ProgressCallback, throttle_progress

INITIAL_RETRY_DELAY_SECONDS = 1.0
MAX_RETRY_DELAY_SECONDS = 60.0
# A task runs again no sooner than this multiple of its last CPU time, within the bounds below.
THROTTLE_FACTOR = 40
MIN_THROTTLE_SECONDS = 0.1
MAX_THROTTLE_SECONDS = 30.0
ESTIMATED_BYTES_PER_CPU_SECOND = 200e6


class StoreTask(Enum):
    """A task that is not about a single series."""

    UPLOAD_JOURNALS = auto()
    # Queue each series that an earlier process did not finish uploading.
    FIND_PENDING_SERIES = auto()


# A string is the name of a series to upload.
type UploadTask = str | StoreTask


class UploadQueue:
    """A set of pending tasks, and the thread that runs them one at a time.

    Args:
        run_task: Runs a task and returns the CPU seconds that it took.
        on_error: Receives the exception of a task that failed. The task is retried.
    """

    def __init__(
        self, run_task: Callable[[UploadTask], float], on_error: Callable[[Exception], None]
    ) -> None:
        self._run_task = run_task
        self._on_error = on_error
        self._condition = threading.Condition()
        # All times are values of `time.monotonic()`. A due time of 0 means immediately.
        self._due_times: dict[UploadTask, float] = {}
        self._throttle_end_times: dict[UploadTask, float] = {}
        self._retry_time = 0.0
        self._retry_delay = INITIAL_RETRY_DELAY_SECONDS
        self._failure_count = 0
        self._waiter_count = 0
        self._is_task_running = False
        start_thread("remote", self._process_tasks)

    @property
    def is_failing(self) -> bool:
        """Whether the most recent task failed."""
        return self._retry_delay > INITIAL_RETRY_DELAY_SECONDS

    def add_task(self, task: UploadTask, *, is_urgent: bool = False) -> None:
        """Queue `task` unless it is pending. With `is_urgent`, it is not throttled."""
        if is_urgent or task not in self._due_times:
            with self._condition:
                due_time = 0.0 if is_urgent else self._throttle_end_times.get(task, 0.0)
                self._due_times[task] = due_time
                self._condition.notify_all()

    def throttle_task(self, task: UploadTask, byte_count: int) -> None:
        """Delay the next run of `task` as if it had just uploaded `byte_count` bytes."""
        delay = _get_throttle_delay(byte_count / ESTIMATED_BYTES_PER_CPU_SECOND)
        with self._condition:
            self._throttle_end_times[task] = time.monotonic() + delay

    def wait_until_empty(self) -> bool:
        """Run all pending tasks without throttling. Return `False` as soon as one fails."""
        with self._condition:
            initial_failure_count = self._failure_count

            def is_finished() -> bool:
                is_idle = not self._due_times and not self._is_task_running
                return is_idle or self._failure_count > initial_failure_count

            self._retry_time = 0.0
            self._waiter_count += 1
            self._condition.notify_all()
            try:
                self._condition.wait_for(is_finished)
            finally:
                self._waiter_count -= 1
            return self._failure_count == initial_failure_count

    def _process_tasks(self) -> None:
        while True:
            task = self._take_due_task()
            try:
                cpu_seconds = self._run_task(task)
            except Exception as error:
                self._on_error(error)
                self._finish_task(task, 0.0, has_failed=True)
            else:
                self._finish_task(task, cpu_seconds, has_failed=False)

    def _take_due_task(self) -> UploadTask:
        """Block until a task is due, and remove it from the queue."""
        with self._condition:
            while True:
                task = min(self._due_times, key=self._due_times.__getitem__, default=None)
                if task is None:
                    self._condition.wait()
                    continue
                due_time = 0.0 if self._waiter_count else self._due_times[task]
                delay = max(self._retry_time, due_time) - time.monotonic()
                if delay <= 0:
                    del self._due_times[task]
                    self._is_task_running = True
                    return task
                self._condition.wait(delay)

    def _finish_task(self, task: UploadTask, cpu_seconds: float, *, has_failed: bool) -> None:
        with self._condition:
            now = time.monotonic()
            self._is_task_running = False
            self._throttle_end_times[task] = now + _get_throttle_delay(cpu_seconds)
            # Throttle a task that was queued again while it ran, unless it is due immediately.
            # A failed task moves to the back of the queue, so that it blocks no other.
            if has_failed or self._due_times.get(task):
                self._due_times[task] = self._throttle_end_times[task]
            if has_failed:
                self._failure_count += 1
                self._retry_time = now + self._retry_delay
                self._retry_delay = min(2 * self._retry_delay, MAX_RETRY_DELAY_SECONDS)
            else:
                self._retry_delay = INITIAL_RETRY_DELAY_SECONDS
            self._condition.notify_all()


def _get_throttle_delay(cpu_seconds: float) -> float:
    return min(max(THROTTLE_FACTOR * cpu_seconds, MIN_THROTTLE_SECONDS), MAX_THROTTLE_SECONDS)


class Uploader:
    """Uploads a store's changes, in the background or on request, and reports the progress.

    Attributes:
        queue: The pending background uploads.
        status_callbacks: For a series, a function that shows the progress of its slow background
            uploads as text. It receives "" when such an upload ends.
    """

    def __init__(
        self, cache: RemoteMetadataCache, connection: Connection, circuit_breaker: CircuitBreaker
    ) -> None:
        self._cache = cache
        self._circuit_breaker = circuit_breaker
        self._session = RemoteSession(cache, connection, progress=self._broadcast_progress)
        self._has_resumed_uploads = False
        self._progress_callbacks: list[ProgressCallback] = []
        self._series_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self.status_callbacks: dict[str, Callable[[str], None]] = {}
        self.queue = UploadQueue(self._run_task, circuit_breaker.record_background_failure)

    def resume_pending_uploads(self) -> None:
        """Queue what earlier processes did not upload. Only the first call has an effect."""
        if not self._has_resumed_uploads:
            self._has_resumed_uploads = True
            self.queue.add_task(StoreTask.FIND_PENDING_SERIES)

    def schedule_journal_upload(self) -> None:
        """Queue the upload of the journals that have changed."""
        self.queue.add_task(StoreTask.UPLOAD_JOURNALS)

    def schedule_deletion(self, series: str, name: str, kind: str) -> None:
        """Queue the deletion of the pin or the checkpoint of `kind` called `name` in `series`."""
        self._schedule_change(series, name, SyncFlag.PENDING_DELETION, kind)

    def schedule_invalidation(self, series: str, checkpoint_id: str) -> None:
        """Queue the invalidation of other machines' copies of `checkpoint_id` in `series`."""
        self._schedule_change(series, checkpoint_id, SyncFlag.PENDING_INVALIDATION)

    def list_series_with_metadata_changes(self) -> list[str]:
        """Return each series that has a deletion, an invalidation or a pin to upload."""
        return [
            series
            for series in upload.list_local_series(self._cache)
            if upload.has_metadata_changes(self._cache, series)
        ]

    def push_series(self, series: str, progress: ProgressCallback) -> UploadResult:
        """Upload `series` now, even what was deleted from the remote, and report `progress`."""
        with self._report_progress_to(progress), self._series_locks[series]:
            return upload_series(self._session, series, force=True)

    def push_journals(self) -> None:
        """Upload all journals now, whether or not they have changed."""
        upload_journals(self._session, force=True)

    def wait_for_uploads(self, progress: ProgressCallback) -> bool:
        """Finish the queued uploads, report their `progress`, and return whether all succeeded."""
        with self._report_progress_to(progress):
            return self.queue.wait_until_empty()

    def _schedule_change(self, series: str, name: str, flag: SyncFlag, value: str = "") -> None:
        with self._circuit_breaker.warn_on_failure():
            self._cache.get_series_state(series).set_flag(name, flag, value)
        self.queue.add_task(series)

    def _run_task(self, task: UploadTask) -> float:
        """Run `task`, and return the CPU seconds of this thread and of the connection's workers."""
        connection = self._session.connection
        start_cpu_time = time.thread_time() + connection.cpu_seconds
        self._cache.remove_abandoned_workspaces()
        if task is StoreTask.FIND_PENDING_SERIES:
            for series in upload.list_local_series(self._cache):
                if upload.has_pending_changes(self._cache, series):
                    self.queue.add_task(series)
        upload_journals(self._session)
        if isinstance(task, str):
            with self._series_locks[task], self._show_upload_status(task):
                upload_series(self._session, task)
        return time.thread_time() + connection.cpu_seconds - start_cpu_time

    @contextmanager
    def _show_upload_status(self, series: str) -> Iterator[None]:
        """Send the progress in the block, if it is slow, to the status callback of `series`."""
        used_callbacks: set[Callable[[str], None]] = set()

        def show_progress(fraction: float) -> None:
            if callback := self.status_callbacks.get(series):
                used_callbacks.add(callback)
                callback(f"uploading, {fraction:.0%}")

        try:
            with self._report_progress_to(throttle_progress(show_progress)):
                yield
        finally:
            for callback in used_callbacks:
                callback("")

    @contextmanager
    def _report_progress_to(self, progress: ProgressCallback) -> Iterator[None]:
        self._progress_callbacks.append(progress)
        try:
            yield
        finally:
            self._progress_callbacks.remove(progress)

    def _broadcast_progress(self, fraction: float) -> None:
        for callback in self._progress_callbacks.copy():  # Other threads change the list.
            callback(fraction)
