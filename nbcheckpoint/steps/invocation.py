"""The wrapper that `@step` creates, and the lookup that precedes each call.

Only this module calls a step's function. `get_call_origin` recognizes it by its name, and treats
its frames as user code.
"""

import functools
import inspect
import logging
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple, Self, cast

from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.serialization import reconstructors
from nbcheckpoint.serialization.adapters.definitions import get_factory_call, register_factory
from nbcheckpoint.serialization.containers import has_exact_type
from nbcheckpoint.serialization.scopes import UNBOUND
from nbcheckpoint.steps.call import StepCall, migrate_call
from nbcheckpoint.steps.context import get_step_context
from nbcheckpoint.steps.controls import _invalidate_call, _is_call_cached
from nbcheckpoint.steps.definition import (
    Step,
    StepFunction,
    StepOptions,
    StepOptionValues,
    get_function_name,
    get_step,
    logger,
)
from nbcheckpoint.steps.lookup import CallHit, CallLookup
from nbcheckpoint.steps.progress import Savings
from nbcheckpoint.steps.resumable_call import ResumableStepCall
from nbcheckpoint.tracking.hooks import suspend_tracking


class BoundFunction(NamedTuple):
    """A function with all of its arguments but one, which `map` or a pipeline supplies."""

    function: StepFunction
    option_values: StepOptionValues
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def from_callable(cls, function: Any, api_name: str) -> Self:
        """Unwrap `partial`, bound methods and `@step`, so that all ways to call share a cache.

        Args:
            function: The callable that the user passed.
            api_name: What the user passed it to, as the subject of an error message.

        Raises:
            CheckpointError: `function` is not callable, or is a coroutine function.
        """
        if not callable(function):
            raise CheckpointError(
                f"{api_name} takes functions, not a {type(function).__name__}, so nothing ran."
            )
        args: tuple[Any, ...] = ()
        kwargs: dict[str, Any] = {}
        while has_exact_type(function, (functools.partial, MethodType)):
            if type(function) is functools.partial:
                args = function.args + args
                kwargs = function.keywords | kwargs
                function = function.func
            else:
                args = (function.__self__, *args)
                function = function.__func__
        if inspect.iscoroutinefunction(function):
            raise CheckpointError(
                f"{api_name} cannot await the coroutine function {get_function_name(function)}, so "
                "nothing ran. Decorate it with @step and await its calls, with asyncio.gather to "
                "run many concurrently."
            )
        # The test is by code, because `functools.wraps` copies `__step__` to other wrappers.
        if inspect.isfunction(function) and get_factory_call(function):
            inner_function, option_values = vars(function)["__step__"]
            return cls(inner_function, option_values, args, kwargs)
        return cls(function, StepOptions(), args, kwargs)

    def invoke(self, argument: Any) -> Any:
        """Call the function, uncached, with `argument` as its last positional argument."""
        __tracebackhide__ = True
        return self.function(*self.args, argument, **self.kwargs)


def create_step_wrapper(function: StepFunction, option_values: StepOptionValues) -> StepFunction:
    """Return a wrapper that caches the calls of `function` with the options `option_values`.

    The wrapper keeps both arguments in its attribute `__step__`, because `%autoreload` does not
    update closures. It is pickled and fingerprinted by that attribute. Old pickles pass
    placeholders and set the attribute afterwards, so the arguments must not be validated here.
    """

    def call_cached(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        function, option_values = wrapper.__step__
        while True:
            call = look_up_call(get_step(function, option_values), function, args, kwargs)
            if call.result is not UNBOUND:
                return call.result
            with call:  # It suppresses the error of a failed resume.
                target, arguments, keywords = call.prepare_call(function, args, kwargs)
                call.result = target(*arguments, **keywords)
            if call.result is not UNBOUND:
                return call.result

    async def await_cached(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        function, option_values = wrapper.__step__
        while True:
            call = look_up_call(get_step(function, option_values), function, args, kwargs)
            if call.result is not UNBOUND:
                return call.result
            with call:  # It suppresses the error of a failed resume.
                target, arguments, keywords = call.prepare_call(function, args, kwargs)
                call.result = await target(*arguments, **keywords)
            if call.result is not UNBOUND:
                return call.result

    wrapper: Any = await_cached if inspect.iscoroutinefunction(function) else call_cached
    functools.update_wrapper(wrapper, function)
    wrapper.__step__ = function, option_values
    wrapper.is_cached = MethodType(_is_call_cached, wrapper)
    wrapper.invalidate = MethodType(_invalidate_call, wrapper)
    return cast(StepFunction, wrapper)


def look_up_call(
    step: Step,
    function: StepFunction,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    savings: Savings | None = None,
) -> StepCall:
    """Restore or migrate the call `function(*args, **kwargs)` of `step`, or prepare to run it.

    Args:
        savings: Where to count a hit. By default, a hit is logged.

    Returns:
        The call, whose `result` is `UNBOUND` if the function has to run.

    Raises:
        UntrustedError: The stored result was signed by an untrusted signer.
        MigrationError: A migration failed.
    """
    __tracebackhide__ = True
    with suspend_tracking():
        context = get_step_context()
        if not context.can_cache(step):
            return StepCall()
        lookup = CallLookup(step, context)
        arguments = step.bind_arguments(function, args, kwargs)
        lookup.resolver.set_arguments(arguments.values, arguments.varying_parameters)
        outcome = lookup.find_occurrence(lookup.resolver.compute_call_key())
    if isinstance(outcome, CallHit):
        result = lookup.apply_hit(outcome)
        if result is UNBOUND:
            return StepCall()
        record = outcome.candidate.record
        if savings:
            savings.add_hit(record)
        elif logger.isEnabledFor(logging.INFO):
            with suspend_tracking():
                call_savings = Savings(1, record.seconds, record.dollars)
                logger.info("%s: restored, %s", step.name, call_savings)
        return StepCall(result)
    if migrated_call := migrate_call(lookup, outcome, arguments):
        return migrated_call
    lookup.explain_miss(outcome.key)
    return ResumableStepCall(lookup, outcome, arguments)


def _describe_wrapper(wrapper: FunctionType) -> tuple[StepFunction, tuple[Any, ...]]:
    """Return the function and the arguments that recreate the step `wrapper`."""
    return reconstructors.create_step, vars(wrapper)["__step__"]


def _register_wrappers() -> None:
    """Register the code of both wrappers in `create_step_wrapper` with the function adapter."""
    for constant in create_step_wrapper.__code__.co_consts:
        if type(constant) is CodeType and constant.co_name != "__annotate__":
            register_factory(constant, _describe_wrapper)


_register_wrappers()
