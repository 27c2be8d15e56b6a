"""A sequence of cached steps, each of which is a function of the results before it."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from nbcheckpoint.errors import CheckpointError, summarize_error
from nbcheckpoint.formatting import format_list
from nbcheckpoint.serialization.scopes import UNBOUND
from nbcheckpoint.steps.context import get_step_context
from nbcheckpoint.steps.definition import Step, get_function_name
from nbcheckpoint.steps.invocation import BoundFunction, look_up_call
from nbcheckpoint.steps.progress import Savings
from nbcheckpoint.storage.catalog import normalize_name
from nbcheckpoint.storage.garbage_collection import remove_orphaned_files
from nbcheckpoint.storage.retention import remove_versions
from nbcheckpoint.tracking.hooks import suspend_tracking


class PipelineError(Exception):
    """A step of a `Pipeline` failed. The step's exception is the `__cause__`.

    Attributes:
        step: The name of the function that failed.
        results: The results of the steps before it, by function name.
    """

    def __init__(self, message: str, step: str, results: dict[str, Any]) -> None:
        super().__init__(message, step, results)
        self.step = step
        self.results = results

    def __str__(self) -> str:
        return str(self.args[0])


class _PipelineStage(NamedTuple):
    function: BoundFunction
    step: Step


class Pipeline:
    """A sequence of functions that run in order, each of them cached like a `@step`.

    Each function takes one argument: the results so far, as a dict by function name. It is skipped
    while those results, its code and everything else that it reads are unchanged. So a pipeline
    that failed or was killed continues at the step that did not finish.

    Example:
        def transcribe(results): ...
        def summarise(results): return results["transcribe"].split(". ")[0]

        nbcheckpoint.Pipeline("meeting", [transcribe, summarise]).run()

    Args:
        name: The name of the pipeline. Its steps are listed as `name/function`, and commands take
            `name` for all of them.
        steps: Functions, partials or bound methods, with distinct names. The options of a function
            that is decorated with `@step` apply.
        keep: If false, the checkpoints of the steps are deleted once all steps have succeeded.

    Raises:
        CheckpointError: `name` is invalid, two steps have the same name, or a step is not callable
            or is a coroutine function or a generator function.
    """

    def __init__(
        self, name: str, steps: Iterable[Callable[[dict[str, Any]], Any]], keep: bool = True
    ) -> None:
        self.name = normalize_name(name)
        self.steps = list(steps)
        self.keep = keep
        self._create_stages()  # This validates `steps`.

    def run(self) -> dict[str, Any]:
        """Restore or run each step in order, and return all results by function name.

        Raises:
            PipelineError: A step failed. The steps before it remain cached.
        """
        __tracebackhide__ = True
        stages = self._create_stages()
        results: dict[str, Any] = {}
        savings = Savings()
        for step_name, (function, step) in stages.items():
            try:
                args = (*function.args, results)
                call = look_up_call(step, function.function, args, function.kwargs, savings)
                if call.result is UNBOUND:
                    with call:
                        call.result = function.invoke(results)
                results[step_name] = call.result
            except Exception as error:
                message = self._describe_failure(step_name, error, results)
                raise PipelineError(message, step_name, dict(results)) from error
        with suspend_tracking():
            savings.report_totals(self.name, len(stages), "steps")
            if not self.keep:
                _delete_checkpoints(stage.step for stage in stages.values())
        return results

    def _create_stages(self) -> dict[str, _PipelineStage]:
        """Return the current `steps` by function name."""
        functions = [BoundFunction.from_callable(step, "A pipeline") for step in self.steps]
        names = [get_function_name(bound.function).rpartition(".")[2] for bound in functions]
        for name, count in Counter(names).items():
            if count > 1:
                raise CheckpointError(
                    f"{self.name}: two steps are named {name}, so one's result would replace the "
                    "other's, and nothing ran. Use functions with distinct names."
                )
        return {
            name: _PipelineStage(
                bound, Step(bound.function, bound.option_values, f"{self.name}/{name}")
            )
            for name, bound in zip(names, functions, strict=True)
        }

    def _describe_failure(self, step_name: str, error: Exception, results: dict[str, Any]) -> str:
        sentences = [
            f"{self.name}: {step_name} failed ({summarize_error(error)}).",
            *map(str, getattr(error, "__notes__", ())),  # A note may name the item of a map.
        ]
        if results:
            sentences.append(f"Running it again skips {format_list(results)}.")
        return " ".join(sentences)


def _delete_checkpoints(steps: Iterable[Step]) -> None:
    context = get_step_context()
    if context.is_disabled:
        return
    for step in steps:
        destination = context.create_request(step).destination
        with suppress(CheckpointError):  # The step has no checkpoint if no call could be stored.
            result = remove_versions(destination.store, destination.notebook, [destination.series])
            remove_orphaned_files(result.plan)
