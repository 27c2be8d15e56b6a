"""Tracks file and environment access in worker processes that were not forked from the run.

A process that the run starts with `spawn` or `forkserver` is tracked for its whole lifetime. In a
pool that may be older than the run, each task is tracked.
"""

from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from itertools import starmap
from pathlib import Path
from types import FrameType
from typing import Any
from weakref import WeakSet

from nbcheckpoint.remote.sync import open_store
from nbcheckpoint.tracking.dispatcher import ProcessSubscription, subscribe
from nbcheckpoint.tracking.files.audit_source import AuditFileSource
from nbcheckpoint.tracking.files.digests import FileDigests
from nbcheckpoint.tracking.files.library_source import LibraryFileSource
from nbcheckpoint.tracking.files.tracker import FileTracker
from nbcheckpoint.tracking.hooks import (
    Arguments,
    AuditListener,
    Hook,
    HookedCall,
    is_instance_by_name,
)
from nbcheckpoint.tracking.inputs import InputKey, InputKind, Inputs
from nbcheckpoint.tracking.process import InitialProcessState, ProcessTracker
from nbcheckpoint.tracking.providers import is_machine_specific
from nbcheckpoint.tracking.worker_log import WorkerEventLog

# The audit event by which a call reports its inputs and its untracked resources.
CALL_EVENT = "nbcheckpoint.step"
# The module and name of each method that takes a task, and the index of the task's function.
POOL_METHODS = (
    ("multiprocessing.pool", "Pool.apply_async", 1),
    (
        "multiprocessing.pool",
        "Pool._guarded_task_generation",
        2,
    ),  # for each variant of `map`
    ("concurrent.futures.process", "ProcessPoolExecutor.submit", 1),
    ("joblib.externals.loky.process_executor", "ProcessPoolExecutor.submit", 1),
)
# The parent knows the other inputs of a worker's call, or has its own values for them.
_FORWARDED_KINDS = (InputKind.STEP_VERSION, InputKind.EXPIRY, InputKind.LIBRARY_ENVIRONMENT)


def create_worker_hooks(working_directory: str, worker_log: WorkerEventLog) -> list[Hook]:
    """Return hooks that make the workers of a run report what they access to `worker_log`.

    Args:
        working_directory: The directory in which the run started. Paths are relative to it.
    """
    new_pools: WeakSet[Any] = WeakSet()

    def wrap_task(index: int, arguments: Arguments) -> Arguments:
        """Wrap the function at `index` of the arguments of a pool's method."""
        pool = arguments[0]
        if is_instance_by_name(pool, "multiprocessing.pool", "ThreadPool") or pool in new_pools:
            return arguments
        if len(arguments) <= index:
            worker_log.report_untracked_worker("a pool task that is passed by keyword")
            return arguments
        worker_log.ensure_directory()
        task = partial(_run_task, working_directory, worker_log.directory, arguments[index])
        return *arguments[:index], task, *arguments[index + 1 :]

    def wrap_process(arguments: Arguments) -> Arguments:
        """Wrap the process object that `multiprocessing` is about to send to a new process."""
        process = arguments[0]
        is_process = is_instance_by_name(process, "multiprocessing.process", "BaseProcess")
        if not (is_process or type(process) is _PickledCall):  # The latter is from an outer run.
            return arguments
        worker_log.ensure_directory()
        # A tuple is unpickled in order, so the hooks precede the import of the process's class.
        start = _PickledCall(_start_tracking, working_directory, worker_log.directory)
        return _PickledCall(_get_last_argument, start, process), *arguments[1:]

    def record_new_pool(call: HookedCall) -> None:
        new_pools.add(call.arguments[0])

    def record_interpreter(_: HookedCall) -> None:
        # The extension modules that tracking needs cannot be loaded in a subinterpreter.
        worker_log.report_untracked_worker("a subinterpreter")

    def make_task_hook(module: str, method: str, index: int) -> Hook:
        return Hook(module, method, None, rewrite_arguments=partial(wrap_task, index))

    return [
        Hook("multiprocessing.reduction", "dump", None, rewrite_arguments=wrap_process),
        Hook("multiprocessing.pool", "Pool.__init__", record_new_pool),
        *starmap(make_task_hook, POOL_METHODS),
        Hook(
            "concurrent.futures.interpreter", "InterpreterPoolExecutor.submit", record_interpreter
        ),
        *(
            Hook("concurrent.interpreters", f"Interpreter.{method}", record_interpreter)
            for method in ("exec", "call", "call_in_thread")
        ),
    ]


def create_call_listener(
    worker_log: WorkerEventLog, merge_inputs: Callable[[Inputs, Iterable[str]], None]
) -> AuditListener:
    """Return the listener for `CALL_EVENT`, which calls `merge_inputs` where `worker_log` is owned.

    A hit in a worker opens no file, so the parent learns of its inputs only in this way.
    """

    @worker_log.forward_to_parent
    def merge_call_input(label: str, digest: str) -> None:
        merge_inputs({InputKey.parse(label): digest}, ())

    @worker_log.forward_to_parent
    def merge_call_resource(resource: str) -> None:
        merge_inputs({}, [resource])

    def handle_call(arguments: Arguments, _: FrameType) -> None:
        inputs, resources = arguments
        if not worker_log.is_in_worker:
            merge_inputs(inputs, resources)
            return
        for key, digest in inputs.items():
            if key.kind in _FORWARDED_KINDS or is_machine_specific(key):
                merge_call_input(key.label, digest)
        for resource in resources:
            merge_call_resource(resource)

    return handle_call


def _run_task(
    working_directory: str,
    log_directory: str,
    function: Callable[..., Any],
    /,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    """Call `function` in a worker process, and log what it accesses in `log_directory`."""
    with closing(_start_tracking(working_directory, log_directory)):
        return function(*arguments, **keywords)


def _start_tracking(working_directory: str, log_directory: str) -> ProcessSubscription:
    """Log what this worker process accesses in `log_directory`, until the result is closed."""
    worker_log = WorkerEventLog(log_directory)
    digests = FileDigests(open_store(Path(working_directory)))
    files = FileTracker(digests, lambda _: True, worker_log)  # The parent hashes the files.
    if digests.base_directory != working_directory:
        files.paths.working_directory = digests.base_directory
        digests.base_directory = working_directory
    audit_source = AuditFileSource(files)
    process = ProcessTracker(InitialProcessState.capture(), files.record_named_files, worker_log)
    hooks = [
        *audit_source.create_hooks(),
        *process.create_hooks(),
        *LibraryFileSource(files, lambda _: None, lambda _: None).create_hooks(),
        *create_worker_hooks(working_directory, worker_log),
    ]
    listeners = audit_source.create_audit_listeners() | process.create_audit_listeners()
    listeners[CALL_EVENT] = create_call_listener(worker_log, lambda *_: None)
    return subscribe(hooks, listeners)


class _PickledCall:
    """An object that is unpickled as the result of `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _get_last_argument(*arguments: Any) -> Any:
    return arguments[-1]
