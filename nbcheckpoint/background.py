"""The owner of nbcheckpoint's threads, thread pools, timers, exit handlers and fork handlers.

A forked child has none of its parent's threads, and inherits each lock in the state that it had at
the fork. A module with process-wide state therefore calls `register_fork_reset` or
`register_fork_lock`.

The SIGALRM timer, which interrupts the main thread instead of starting one, belongs to `timeouts`.
"""

import atexit
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import override
from weakref import WeakSet

from nbcheckpoint._cpython import are_thread_pools_closed

# The name identifies our threads, because it is the only attribute that a pool sets on a thread
# before the thread starts.
_THREAD_NAME_PREFIX = "nbcheckpoint-"

# Windows has no fork.
_register_at_fork: Callable[..., None] = getattr(os, "register_at_fork", lambda **_: None)


def is_main_thread() -> bool:
    """Return whether the caller runs on the main thread, which alone handles signals."""
    return threading.current_thread() is threading.main_thread()


def is_background_thread(thread: threading.Thread | None = None) -> bool:
    """Return whether this module started `thread`, which defaults to the current thread."""
    return (thread or threading.current_thread()).name.startswith(_THREAD_NAME_PREFIX)


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """Call `target` on a new daemon thread named `nbcheckpoint-<name>`, and return the thread."""
    thread = threading.Thread(target=target, name=_THREAD_NAME_PREFIX + name, daemon=True)
    thread.start()
    return thread


class Timer:
    """A delayed call on its own thread. Create one with `start_timer`."""

    def __init__(self, name: str, delay: float, callback: Callable[[], object]) -> None:
        self._cancelled = threading.Event()
        self._thread: threading.Thread | None = None

        def call_after_delay() -> None:
            if not self._cancelled.wait(delay):
                callback()

        with suppress(RuntimeError):  # No thread can start while Python exits.
            self._thread = start_thread(name, call_after_delay)

    def cancel(self) -> None:
        """Prevent the call, or wait for it to return if it has started."""
        self._cancelled.set()
        if self._thread is not None:
            self._thread.join()


def start_timer(name: str, delay: float, callback: Callable[[], object]) -> Timer:
    """Call `callback` after `delay` seconds, on a daemon thread named `nbcheckpoint-<name>`.

    The call is dropped if Python exits first. Work that must be done needs an exit handler too.
    """
    return Timer(name, delay, callback)


@contextmanager
def call_periodically(name: str, interval: float, callback: Callable[[], object]) -> Iterator[None]:
    """Call `callback` every `interval` seconds, on a thread named `nbcheckpoint-<name>`.

    No call is in progress, and none starts, once the block has exited.
    """
    stopped = threading.Event()

    def call_until_stopped() -> None:
        while not stopped.wait(interval):
            callback()

    thread = start_thread(name, call_until_stopped)
    try:
        yield
    finally:
        stopped.set()
        thread.join()


class ThreadPool(ThreadPoolExecutor):
    """A thread pool that also works while Python exits, and in a forked child.

    Python waits for the queued tasks before it exits. A forked child drops its parent's tasks.

    Args:
        name: The threads' names start with `nbcheckpoint-<name>`.
        max_workers: The maximum number of threads.
    """

    def __init__(self, name: str, max_workers: int) -> None:
        self._name = name
        self._worker_limit = max_workers
        self._reset()
        _thread_pools.add(self)

    def _reset(self) -> None:
        super().__init__(self._worker_limit, _THREAD_NAME_PREFIX + self._name)

    @override
    def submit[**P, T](
        self, task: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]:
        """Schedule `task(*args, **kwargs)`, and return its future.

        No executor accepts a task from an exit handler, or from a thread that outlives the main
        thread. In that case, `task` runs on the caller's thread, after all earlier tasks.
        """
        try:
            return super().submit(task, *args, **kwargs)
        except RuntimeError:
            if not are_thread_pools_closed():
                raise
        self.shutdown()
        future = Future[T]()
        try:
            future.set_result(task(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


_thread_pools = WeakSet[ThreadPool]()


def register_exit_handler[F: Callable[[], object]](callback: F) -> F:
    """Call `callback` at exit, before the handlers that were registered earlier. Return it."""
    atexit.register(callback)
    return callback


def register_fork_reset[F: Callable[[], object]](callback: F) -> F:
    """Call `callback` in each forked child, directly after the fork. Return it."""
    _register_at_fork(after_in_child=callback)
    return callback


def register_fork_lock(lock: threading.Lock | threading.RLock) -> None:
    """Hold `lock` during each fork, so that the child inherits consistent state."""
    _register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )


@register_fork_reset
def _reset_thread_pools() -> None:
    for pool in list(_thread_pools):
        pool._reset()
