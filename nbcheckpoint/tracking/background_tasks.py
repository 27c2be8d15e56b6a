"""Detects threads, futures and asyncio tasks of the user's code that are still running."""

import threading
import traceback
from collections.abc import Mapping
from types import FrameType
from typing import Any, NamedTuple, Protocol
lazy import asyncio

from nbcheckpoint._cpython import get_thread_frames, get_thread_target
from nbcheckpoint.background import is_background_thread
from nbcheckpoint.errors import Reason, ReasonCode
from nbcheckpoint.serialization.scopes import is_library_module
from nbcheckpoint.tracking.hooks import CallOrigin, Hook, HookedCall, get_call_origin

UNFINISHED_TASKS_REASON = Reason(
    ReasonCode.BACKGROUND_TASKS, "threads or tasks of the cell are still running"
)
QUEUED_WORK_REASON = Reason(
    ReasonCode.BACKGROUND_TASKS, "it fills a queue that a thread of an earlier cell may read"
)
_SUBMIT_METHODS = (
    ("concurrent.futures.thread", "ThreadPoolExecutor.submit"),
    ("concurrent.futures.process", "ProcessPoolExecutor.submit"),
)
# The threads of these packages never modify the user's variables.
_INFRASTRUCTURE_PACKAGES = ("ipykernel", "IPython", "tqdm", "debugpy")


class UnfinishedTaskMonitor:
    """Detects unfinished work that was started since its creation, which no snapshot can hold.

    Attributes:
        has_queued_work: The user's code has put an item in a queue while an earlier thread of the
            user was alive. What that thread does with the item is not tracked.
    """

    def __init__(self) -> None:
        self._preexisting = {*threading.enumerate(), *_list_user_tasks()}
        self._futures: dict[Any, bool] = {}  # future -> whether it runs the user's code
        self.has_queued_work = False

    def create_hooks(self) -> list[Hook]:
        """Return the hooks that observe the submission of tasks to executors and queues."""
        return [Hook("queue", "Queue.put", self._handle_put)] + [
            Hook(module, name, self._handle_submit, is_after=True)
            for module, name in _SUBMIT_METHODS
        ]

    def has_unfinished_tasks(self, *, only_user_code: bool = False) -> bool:
        """Return whether a future is pending, or a new thread or task runs the user's code.

        Args:
            only_user_code: Ignore the futures that run a library's function.
        """
        for future, is_user_code in self._futures.copy().items():
            if not future.done() and (is_user_code or not only_user_code):
                return True
        return not self._preexisting.issuperset([*_list_user_threads(), *_list_user_tasks()])

    def _handle_put(self, call: HookedCall) -> None:
        caller = call.caller
        if caller.f_globals.get("__name__") == "queue" and caller.f_back:  # as in `put_nowait`
            caller = caller.f_back
        if self.has_queued_work or get_call_origin(caller) is not CallOrigin.USER:
            return
        earlier_threads = self._preexisting.intersection(_list_user_threads())
        if earlier_threads and threading.current_thread() not in earlier_threads:
            self.has_queued_work = True

    def _handle_submit(self, call: HookedCall) -> None:
        self._futures[call.result] = _is_user_callable(call.arguments[1])
        call.result.add_done_callback(self._futures.pop)


class VariableTraits(Protocol):
    """The properties of a variable that decide whether it can pass work to a thread."""

    @property
    def is_mutable(self) -> bool:
        """Whether the value contains a mutable object."""

    @property
    def has_handle(self) -> bool:
        """Whether the value contains a handle, such as a pool or a queue."""


class BackgroundActivity(NamedTuple):
    """The variables that background work may have changed, and whether it is known to have run."""

    shared_variables: set[str]
    has_run: bool


class BackgroundMutationMonitor:
    """Monitors threads and tasks that outlive their cell, and may mutate variables between cells.

    Attributes:
        shared_variables: The variables that the running threads and tasks may have been given.
    """

    def __init__(self) -> None:
        self.shared_variables: set[str] = set()
        workers = _inspect_workers().items()
        self._kernel_workers = {worker for worker, is_busy in workers if not is_busy}
        self._live_workers: set[str] = set()
        self._was_busy = False

    @property
    def has_workers(self) -> bool:
        """Whether a thread or task that may change variables was alive at the last poll."""
        return bool(self._live_workers)

    def has_finished_work(self) -> bool:
        """Return whether, since the last poll, a worker has ended or all have become idle."""
        workers = _inspect_workers()
        is_any_busy = any(workers.values())
        self._was_busy |= is_any_busy
        return bool(self._live_workers - workers.keys()) or (self._was_busy and not is_any_busy)

    def poll(self, reached: Mapping[str, VariableTraits]) -> BackgroundActivity:
        """Return the activity since the last poll.

        Args:
            reached: The variables that the cells since then could reach.
        """
        workers = {
            worker: is_busy
            for worker, is_busy in _inspect_workers().items()
            if is_busy or worker not in self._kernel_workers
        }
        shared = self.shared_variables
        is_any_busy = any(workers.values())
        has_run = self._was_busy or is_any_busy or bool(self._live_workers - workers.keys())
        # An idle worker receives work only through a handle.
        was_given_work = bool(workers.keys() - self._live_workers) or any(
            reached[name].is_mutable if is_any_busy else reached[name].has_handle
            for name in shared & reached.keys()
        )
        self.shared_variables = set()
        if workers:
            self.shared_variables = shared.union(reached if was_given_work else ())
        self._live_workers = set(workers)
        self._was_busy = is_any_busy or was_given_work
        return BackgroundActivity(shared, has_run)


def _inspect_workers() -> dict[str, bool]:
    """Return an id for each other thread and task, and whether it is in the user's code."""
    frames = get_thread_frames()
    del frames[threading.get_ident()]
    workers = {}
    for thread in threading.enumerate():
        if is_background_thread(thread) or thread.ident not in frames:
            continue
        if not type(thread).__module__.startswith(_INFRASTRUCTURE_PACKAGES):
            stack = traceback.walk_stack(frames[thread.ident])
            is_busy = any(_is_user_frame(frame) for frame, _ in stack)
            workers[f"{thread.name} {thread.ident}"] = is_busy
    for task in _list_other_tasks():
        if any(map(_is_user_frame, task.get_stack())):
            workers[f"{task.get_name()} {id(task)}"] = True
    return workers


def _list_user_threads() -> list[threading.Thread]:
    """Return the live threads whose target or class is the user's."""
    return [
        thread
        for thread in threading.enumerate()
        if _is_user_callable(get_thread_target(thread) or type(thread))
    ]


def _list_other_tasks() -> list[asyncio.Task[Any]]:
    """Return the unfinished tasks of the running event loop, except the current one."""
    try:
        return list(asyncio.all_tasks() - {asyncio.current_task()})
    except RuntimeError:  # No event loop is running.
        return []


def _list_user_tasks() -> list[asyncio.Task[Any]]:
    """Return the other tasks whose coroutine is the user's."""
    frames = {task: getattr(task.get_coro(), "cr_frame", None) for task in _list_other_tasks()}
    return [task for task, frame in frames.items() if frame and _is_user_frame(frame)]


def _is_user_frame(frame: FrameType) -> bool:
    return not is_library_module(frame.f_globals.get("__name__"))


def _is_user_callable(function: Any) -> bool:
    function = getattr(function, "func", function)  # of a `functools.partial`
    return not is_library_module(getattr(function, "__module__", "threading"))
