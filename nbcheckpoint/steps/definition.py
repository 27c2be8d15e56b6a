"""The static description of a cached function: its name, code digest, options and parameters."""

import inspect
import logging
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from nbcheckpoint.cache.context import CacheOptions
from nbcheckpoint.errors import CheckpointError, summarize_error
from nbcheckpoint.serialization.annotations import get_signature
from nbcheckpoint.serialization.bytecode import compute_code_digest
from nbcheckpoint.serialization.containers import ATOMIC_TYPES, has_exact_type
from nbcheckpoint.serialization.retries import unwrap_retries
from nbcheckpoint.serialization.scopes import (
    CALL_SCOPE,
    FUNCTION_ARGUMENT,
    NOTEBOOK_SCOPE,
    Namespace,
    make_variable_name,
)
from nbcheckpoint.storage.catalog import normalize_name
from nbcheckpoint.tracking.inputs import InputKey, make_variable_key

logger = logging.getLogger("nbcheckpoint")
logger.addHandler(logging.NullHandler())

type StepFunction = Callable[..., Any]
# The fields of `StepOptions`. A step's wrapper is fingerprinted and pickled with a plain tuple, so
# that stored data does not name that class.
type StepOptionValues = tuple[Any, ...]

# The name in the call scope of the result of a step's `key` function.
_KEY_ARGUMENT = "<key>"


class StepOptions(NamedTuple):
    """The options of `@step`. Their order is stored, so a new one goes last and has a default."""

    version: int = 1
    expires: float | None = None  # seconds
    ignore: tuple[str, ...] = ()
    depends: tuple[str, ...] = ()
    deterministic: bool = False
    key: StepFunction | None = None
    cache_if: Callable[[Any], object] | None = None

    def to_values(self) -> StepOptionValues:
        """Return the fields as a plain tuple."""
        return (*self,)


@dataclass(slots=True)
class CallArguments:
    """The arguments of one call, in canonical form."""

    values: Namespace  # by parameter name; `FUNCTION_ARGUMENT` maps to the function itself
    ignored_inputs: list[InputKey]  # the arguments that `ignore` removed from `values`
    varying_parameters: Collection[str]  # those whose value may differ in the next call


class Step:
    """A function whose calls are cached.

    It has no reference to the function, so that `get_step` can cache it under a weak key.

    Attributes:
        name: The name that listings and messages show.
        module_name: The module that defines the function.
        code_digest: The digest of the undecorated function's bytecode, and of its `key`
            function's; empty for a native function.
        options: The options of `@step`, as the cache uses them.
        is_deterministic: Whether equal calls are always merged.
        parameter_names: All parameters of the function; empty if it has no signature.
    """

    def __init__(
        self, function: StepFunction, option_values: StepOptionValues, name: str | None = None
    ) -> None:
        """Describe `function`. The default `name` is its qualified name.

        Raises:
            CheckpointError: `function` is a generator function.
        """
        inner_function = inspect.unwrap(function)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise CheckpointError(
                f"{get_function_name(function)} is a generator function, which computes its items "
                "on demand, so its calls cannot be cached. Make it return a list instead."
            )
        options = StepOptions(*option_values)
        self.options = CacheOptions(
            ignore=options.ignore,
            depends=options.depends,
            expires=options.expires,
            version=options.version,
        )
        self.is_deterministic = options.deterministic
        self.name = normalize_name(name or get_function_name(function))
        self._key_function = options.key
        self._result_predicate = options.cache_if
        # Another `key` function may return the same key for other arguments.
        codes = (getattr(source, "__code__", None) for source in (inner_function, options.key))
        self.code_digest = "".join(map(compute_code_digest, filter(None, codes)))
        # `multiprocessing` renames the main module in child processes.
        module_name = str(getattr(function, "__module__", ""))
        self.module_name = module_name.replace("__mp_main__", NOTEBOOK_SCOPE)
        self._option_values = option_values
        # `%autoreload` replaces these attributes in place.
        self._code = getattr(function, "__code__", None)
        self._defaults = getattr(function, "__defaults__", None)
        self._keyword_defaults = getattr(function, "__kwdefaults__", None)
        self._emitted_warnings: set[str] = set()

        self._signature: inspect.Signature | None = None
        with suppress(TypeError, ValueError):  # Some native functions have no signature.
            self._signature = get_signature(function)
        parameters = list(self._signature.parameters.values()) if self._signature else []
        self.parameter_names = [parameter.name for parameter in parameters]
        self._positional_names = [
            parameter.name
            for parameter in parameters
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        ]
        self._var_keyword_name = next(
            (parameter.name for parameter in parameters if parameter.kind is parameter.VAR_KEYWORD),
            "",
        )
        # A decorator reports the signature of the inner function, but may have its own defaults.
        self._atomic_defaults = [
            (parameter.name, parameter.default)
            for parameter in parameters
            if inner_function is unwrap_retries(function).function
            and has_exact_type(parameter.default, ATOMIC_TYPES)
        ]

    @property
    def is_lambda(self) -> bool:
        """Whether the function is a lambda, whose name does not identify it."""
        return self.name.endswith("<lambda>")

    def is_current(self, function: StepFunction, option_values: StepOptionValues) -> bool:
        """Return whether this step still describes `function` with `option_values`."""
        return (
            self._option_values == option_values
            and self._code is getattr(function, "__code__", None)
            and self._defaults is getattr(function, "__defaults__", None)
            and self._keyword_defaults is getattr(function, "__kwdefaults__", None)
        )

    def bind_arguments(
        self, function: StepFunction, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> CallArguments:
        """Return the arguments of `function(*args, **kwargs)` by parameter name.

        Equivalent spellings of a call have the same result: an argument that equals its default is
        omitted. If the step has a `key` function, its result replaces all arguments.
        """
        if self._key_function:
            try:
                values = {_KEY_ARGUMENT: self._key_function(*args, **kwargs)}
            except Exception as error:
                self.warn_once(
                    f"`key` raised {summarize_error(error)}, so such calls are keyed by all their "
                    "arguments. Make it accept every call that the step accepts.",
                    topic="key",
                )
            else:
                values[FUNCTION_ARGUMENT] = function
                return CallArguments(values, [], values)
        if not kwargs and len(args) <= len(self._positional_names):
            values = dict(zip(self._positional_names, args, strict=False))
        else:
            values = {"args": args, "kwargs": dict(kwargs)}
            if self._signature:
                with suppress(TypeError):  # If the arguments are wrong, the function will raise.
                    values = self._signature.bind(*args, **kwargs).arguments
        ignored_inputs = []
        for name in self.options.ignore:
            for mapping in (values, values.get(self._var_keyword_name, {})):
                if name in mapping:
                    del mapping[name]
                    ignored_inputs.append(make_variable_key(make_variable_name(CALL_SCOPE, name)))
        for name, default in self._atomic_defaults:
            if name in values and _is_same_atom(values[name], default):
                del values[name]
        values[FUNCTION_ARGUMENT] = function
        return CallArguments(values, ignored_inputs, values)

    def bind_item(
        self, function: StepFunction, args: tuple[Any, ...], kwargs: dict[str, Any], item: Any
    ) -> CallArguments:
        """Return the arguments of `function(*args, item, **kwargs)` by parameter name."""
        arguments = self.bind_arguments(function, (*args, item), kwargs)
        is_by_name = not self._key_function and "kwargs" not in arguments.values
        if is_by_name and len(args) < len(self._positional_names):
            arguments.varying_parameters = [self._positional_names[len(args)]]
        return arguments

    def check_arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], method_name: str
    ) -> None:
        """Raise `CheckpointError` unless the step accepts what its `method_name` received."""
        try:
            if self._signature:
                self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise CheckpointError(
                f"{self.name}.{method_name} takes the arguments of a call ({error}), so it did "
                "nothing. For a method, pass the instance first."
            ) from None

    def is_reusable(self, result: Any) -> bool | None:
        """Return whether `cache_if` accepts `result`. If it raises, warn and return None."""
        try:
            return not self._result_predicate or bool(self._result_predicate(result))
        except Exception as error:
            self.warn_once(
                f"`cache_if` raised {summarize_error(error)}, so such results are stored but not "
                "reused. Fix it, and those that it accepts are restored.",
                topic="cache_if",
            )
            return None

    def warn_once(self, message: str, *, topic: str = "") -> None:
        """Log and emit the warning `message`, unless this step has emitted it or one on `topic`."""
        if (topic or message) not in self._emitted_warnings:
            self._emitted_warnings.add(topic or message)
            logger.warning("%s: %s", self.name, message)
            warnings.warn_explicit(f"{self.name}: {message}", UserWarning, "nbcheckpoint", 0)


_steps_by_function: WeakKeyDictionary[StepFunction, Step] = WeakKeyDictionary()
_module_by_step_name: dict[str, str] = {}


def get_step(function: StepFunction, option_values: StepOptionValues) -> Step:
    """Return the cached `Step` for `function` with `option_values`, or create it."""
    try:
        step = _steps_by_function.get(function)
    except TypeError:  # `function` does not support weak references.
        return Step(function, option_values)
    if step is None or not step.is_current(function, option_values):
        step = _steps_by_function[function] = Step(function, option_values)
    return step


def register_step_name(step: Step) -> None:
    """Record the name of `step`, and warn if a step in another module has the same name."""
    first_module_name = _module_by_step_name.setdefault(step.name, step.module_name)
    if first_module_name == step.module_name or step.is_lambda:
        return
    first_location, second_location = (
        "this notebook or script" if module_name == NOTEBOOK_SCOPE else module_name
        for module_name in (first_module_name, step.module_name)
    )
    step.warn_once(
        f"two steps have this name, in {first_location} and in {second_location}. Their calls are "
        "stored separately, but `invalidate`, `clean` and migrations act on both. Rename one."
    )


def get_function_name(function: StepFunction) -> str:
    """Return the qualified name of `function`, or of its class, without `<locals>` parts."""
    name = getattr(function, "__qualname__", None) or type(function).__qualname__
    return str(name).replace("<locals>.", "")


def _is_same_atom(value: object, default: object) -> bool:
    # `repr` distinguishes equal values, such as 0.0 and -0.0.
    return type(value) is type(default) and value == default and repr(value) == repr(default)
