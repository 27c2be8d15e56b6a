"""Snapshots between the fits of scikit-learn's searches and cross-validation.

These pass their fits to `joblib.Parallel`. A snapshot holds the results of the finished fits. A
resume makes the call again, with the generators as they were, and skips those fits.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any, TypedDict

from nbcheckpoint._cpython import get_frame
from nbcheckpoint.cache.context import get_current_context
from nbcheckpoint.resume.library_calls import LibraryCall, enter_library_call
from nbcheckpoint.resume.loops import ResumeAborted
from nbcheckpoint.resume.training.interception import (
    enter_method_call,
    intercept_method,
    replace_attributes,
)
from nbcheckpoint.resume.training.random_sources import (
    GeneratorStates,
    RandomSources,
    list_components,
    restore_generators,
)
from nbcheckpoint.tracking.hooks import suspend_tracking

type _Task = tuple[Any, tuple[Any, ...], dict[str, Any]]  # a function and its arguments

_VALIDATION_MODULE = "sklearn.model_selection._validation"
_SEARCH_MODULE = "sklearn.model_selection._search"
# The parameters of a task's function that differ between the fits of one call.
_TASK_PARAMETERS = ("train", "test", "parameters", "train_sizes")


class _Progress(TypedDict):
    """The stored state of a `_FitLoop`. The tasks of all its `Parallel` calls are numbered."""

    digests: list[str]  # of each task that was created
    results: dict[int, Any]  # by the index of the task
    # By the index of the next task, the states from which scikit-learn went on to draw.
    states_before_call: dict[int, GeneratorStates]
    states_before_task: dict[int, GeneratorStates]


def fit_search(fit: Callable[..., Any], search: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Call `fit` on `search` with snapshots, or resume that call."""
    __tracebackhide__ = True
    call = enter_method_call(f"{type(search).__name__}.fit", search)
    if not call:
        return fit(search, *arguments, **keywords)
    loop = _FitLoop(call, search, _SEARCH_MODULE)
    with intercept_method(sys.modules["joblib"].Parallel, "__call__", loop.run_tasks):
        return fit(search, *arguments, **keywords)


def run_parallel(run_tasks: Callable[..., Any], parallel: Any, tasks: Iterable[_Task]) -> Any:
    """Call `run_tasks`, with snapshots if the user's code called a cross-validation function."""
    __tracebackhide__ = True
    caller = _find_caller()
    if caller.f_globals["__name__"] != _VALIDATION_MODULE:
        return run_tasks(parallel, tasks)
    call = enter_library_call(caller.f_code.co_name)
    if not call or getattr(call.function, "__module__", None) != _VALIDATION_MODULE:
        return run_tasks(parallel, tasks)
    splitting = [caller.f_locals.get(name) for name in ("cv", "random_state")]
    loop = _FitLoop(call, splitting, _VALIDATION_MODULE)
    with intercept_method(sys.modules["joblib"].Parallel, "__call__", loop.run_tasks, parallel):
        return run_tasks(parallel, tasks)


def _find_caller() -> Any:
    """Return the innermost frame that is outside this package and scikit-learn's `Parallel`."""
    frame: Any = get_frame(1)
    while frame.f_globals.get("__name__", "").startswith(
        ("nbcheckpoint.", "sklearn.utils.parallel")
    ):
        frame = frame.f_back
    return frame


class _FitLoop:
    """The fits of one `call`.

    Args:
        splitting: Holds the generators that choose the candidates and the splits.
        module_name: The module whose calls of `Parallel` are the fits.
    """

    def __init__(self, call: LibraryCall, splitting: Any, module_name: str) -> None:
        self._call = call
        self._module_name = module_name
        self._sources = RandomSources(list_components(splitting))
        self._compute_fingerprint = get_current_context().create_resolver().compute_fingerprint
        self._thread = threading.current_thread()
        self._is_running = False
        self._task_count = 0
        self._resumed_states = self._sources.capture_states() if call.is_resuming else None
        self._progress: _Progress = call.resumed_state if call.is_resuming else _create_progress()
        self._synchronize_generators()

    def run_tasks(self, run_tasks: Any, tasks: Iterable[_Task]) -> Any:
        """Return the results of `tasks`, as the method `run_tasks` of a `Parallel` would."""
        __tracebackhide__ = True
        parallel, caller = run_tasks.__self__, _find_caller()
        if (
            self._is_running
            or threading.current_thread() is not self._thread
            or caller.f_globals["__name__"] != self._module_name
        ):
            return run_tasks(tasks)
        is_concurrent = parallel._effective_n_jobs() != 1
        backend = parallel._backend
        uses_threads = getattr(backend, "uses_threads", False)
        if is_concurrent and (uses_threads or not backend.supports_return_generator):
            self._call.warn(f"it uses joblib's {type(backend).__name__}; use the default backend")
            return run_tasks(tasks)

        first_index = self._task_count
        pending_tasks: Iterable[_Task] = self._iterate_pending_tasks(tasks)
        # A search has created the list of its tasks' parameters.
        pairs = caller.f_locals.get("candidate_split_pairs")
        total = first_index + len(pairs) if pairs else None
        if is_concurrent:  # joblib would take them on its own threads.
            pending_tasks = list(pending_tasks)
            total = self._task_count
        self._call.ignores_tasks = is_concurrent
        results = self._progress["results"]
        unordered = {"return_generator": True, "return_ordered": False}
        self._is_running = True
        try:
            with replace_attributes(parallel, unordered):
                for index, result in run_tasks(pending_tasks):
                    results[index] = result
                    self._call.reach_safepoint(
                        lambda: nullcontext(self._progress), done=len(results), total=total
                    )
        finally:
            self._is_running = False
        self._synchronize_generators()
        return [results[index] for index in range(first_index, self._task_count)]

    def _synchronize_generators(self) -> None:
        """Record the generators' states between `Parallel` calls, or restore the recorded ones."""
        states = self._progress["states_before_call"]
        if self._resumed_states:
            restore_generators(states[self._task_count])
        else:
            states[self._task_count] = self._sources.capture_states()

    def _iterate_pending_tasks(self, tasks: Iterable[_Task]) -> Iterator[_Task]:
        """Yield those of `tasks` that have no result, changed to return their index too."""

        # It is local, so it is pickled by value, and a worker does not need this package.
        def run_task(index: int, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
            return index, function(*arguments, **keywords)

        iterator = iter(tasks)
        while task := self._create_task(iterator):
            index = self._task_count - 1
            if index not in self._progress["results"]:
                function, arguments, keywords = task
                yield run_task, (index, function, *arguments), keywords

    def _create_task(self, tasks: Iterator[_Task]) -> _Task | None:
        """Return the next of `tasks`, or None at their end.

        Raises:
            ResumeAborted: The task differs from the one of the snapshot's run.
        """
        index, digests = self._task_count, self._progress["digests"]
        recorded_states = self._progress["states_before_task"]
        if self._resumed_states and index == len(digests):
            restore_generators(self._resumed_states)
            self._resumed_states = None
            self._call.finish_resume()
        if self._resumed_states and index in recorded_states:
            restore_generators(recorded_states[index])
        states = self._sources.capture_states()
        if (task := next(tasks, None)) is None:
            return None
        self._task_count += 1
        digest = self._compute_task_digest(task)
        if not self._resumed_states:
            digests.append(digest)
            if states[0] != self._sources.capture_states()[0]:  # The fits may draw from them too.
                recorded_states[index] = states
        elif digest != digests[index]:
            raise ResumeAborted("its splits or its candidates differ now")
        return task

    def _compute_task_digest(self, task: _Task) -> str:
        function, arguments, keywords = task
        values = inspect.signature(function).bind(*arguments, **keywords).arguments
        names = _TASK_PARAMETERS if "train" in values else ("y",)  # `y` is then a permutation.
        with suspend_tracking():
            return self._compute_fingerprint([values.get(name) for name in names])


def _create_progress() -> _Progress:
    return _Progress(digests=[], results={}, states_before_call={}, states_before_task={})
