"""Caching the calls that a cell's process pools make.

Each task takes a description of the run to its worker, which writes to the same store. The worker
reports its counts and warnings through an event log, whose removal tells it that the run is over.
"""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple, override

from nbcheckpoint.cache.context import CacheOptions, CacheRequest, ExecutionContext
from nbcheckpoint.calls.cache import CallCache, get_active_cache
from nbcheckpoint.calls.run import CallRun
from nbcheckpoint.serialization.scopes import NOTEBOOK_SCOPE, Scopes
from nbcheckpoint.storage.store import NULL_LISTENER, Store
from nbcheckpoint.tracking.hooks import (
    Arguments,
    AuditListener,
    Hook,
    is_instance_by_name,
    suspend_tracking,
)
from nbcheckpoint.tracking.worker_hooks import POOL_METHODS
from nbcheckpoint.tracking.worker_log import WorkerEventLog


class _RunDescription(NamedTuple):
    """What a worker needs to add calls to a run."""

    store: Store
    notebook: str
    name: str
    options: CacheOptions
    series: str
    run_id: str
    log_directory: str


class PoolCallCache(CallCache):
    """A cache of the calls in `run` that also covers worker processes.

    Args:
        log_directory: In a worker, the directory of the parent's event log.
    """

    def __init__(self, run: CallRun, log_directory: str = "") -> None:
        super().__init__(run)
        self._log = WorkerEventLog(log_directory)
        self._log_lock = threading.Lock()
        self._call_numbers = count()
        self._show_warning = run.show_warning
        self._report_call = self._log.forward_to_parent(self._count_worker_call)
        run.show_warning = self._log.forward_to_parent(self._show_run_warning)
        run.count_listener = self._forward_count
        run.has_workers = bool(log_directory)
        run.check_worker = self._check_worker
        run.read_worker_reports = self._read_reports

    @property
    def log_directory(self) -> str:
        """The directory that identifies the run to its workers; empty before the first one."""
        return self._log.directory

    @override
    def stop(self) -> None:
        super().stop()
        if not self._log.is_in_worker:
            self._read_reports()
            with self._log_lock, suspend_tracking():
                self._log.close()

    @override
    def _create_hooks(self) -> list[Hook]:
        return super()._create_hooks() + [
            Hook(module, method, None, rewrite_arguments=partial(self._wrap_task, index))
            for module, method, index in POOL_METHODS
        ]

    @override
    def _create_audit_listeners(self) -> dict[str, AuditListener]:
        return {"os.fork": lambda *_: self._prepare_for_worker()}

    def _prepare_for_worker(self) -> None:
        self._log.ensure_directory()
        self.run.has_workers = True

    def _wrap_task(self, index: int, arguments: Arguments) -> Arguments:
        """Wrap the function at `index` of the arguments of a pool's method."""
        is_thread_pool = is_instance_by_name(arguments[0], "multiprocessing.pool", "ThreadPool")
        if is_thread_pool or len(arguments) <= index or not self.run.can_cache_here():
            return arguments
        request = self.run.request
        store = request.context.store
        if not self.run.has_workers:  # A worker has no connection to the remote.
            store.listener.fetch_step_calls(store, request.series, request.code_digest)
        self._prepare_for_worker()
        description = _RunDescription(
            replace(store, listener=NULL_LISTENER),
            request.context.notebook,
            request.name,
            request.options,
            request.series,
            self.run.run_id,
            self._log.directory,
        )
        task = partial(_run_task, description, arguments[index])
        return *arguments[:index], task, *arguments[index + 1 :]

    def _forward_count(self, is_hit: bool) -> None:
        if self._log.is_in_worker:
            with suspend_tracking():
                self._report_call(is_hit, next(self._call_numbers))  # The log merges equal events.

    def _count_worker_call(self, is_hit: bool, _number: int) -> None:
        self.run.count_worker_call(is_hit=is_hit)

    def _show_run_warning(self, function_name: str, text: str) -> None:
        self._show_warning(function_name, text)

    def _check_worker(self) -> bool:
        """Stop if this process is a worker that has outlived the run; return whether it is open."""
        if self._log.is_in_worker and not os.path.isdir(self._log.directory):
            self.stop()
        return self.run.is_open

    def _read_reports(self) -> None:
        run = self.run
        if self._log.is_in_worker:
            return
        with self._log_lock, suspend_tracking(), suppress(OSError):
            previous_count = run.stored_count
            self._log.read_events()
            if run.has_workers and run.stored_count != previous_count:
                store = run.request.context.store
                store.listener.on_series_changed(store, run.request.series, is_urgent=False)


def _run_task(
    description: _RunDescription, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call `function` in a worker, with its calls cached in the run of `description`."""
    __tracebackhide__ = True
    with suspend_tracking():
        cache = get_active_cache()
        log_directory = cache.log_directory if isinstance(cache, PoolCallCache) else None
        if cache is None or log_directory != description.log_directory:
            if cache:
                cache.stop()
            cache = _open_worker_cache(description)
            cache.start()
        cache.interceptor.intercept_reachable([function, *args, *kwargs.values()])
    return function(*args, **kwargs)


def _open_worker_cache(description: _RunDescription) -> PoolCallCache:
    scopes = Scopes(vars(sys.modules[NOTEBOOK_SCOPE]))
    context = ExecutionContext(description.store, description.notebook, scopes)
    request = CacheRequest(
        context, description.name, options=description.options, series=description.series
    )
    run = CallRun(request, description.run_id, lambda *_: None)
    return PoolCallCache(run, description.log_directory)
