"""`is_cached` and `invalidate`, the methods of a step that act on one of its calls."""

from collections.abc import Iterable
from functools import partial
from itertools import count
from typing import Any

from nbcheckpoint.cache.save import describe_save_error
from nbcheckpoint.errors import CheckpointError, UntrustedError
from nbcheckpoint.steps.call import can_adopt_call
from nbcheckpoint.steps.context import get_step_context
from nbcheckpoint.steps.definition import CallArguments, StepFunction, get_step
from nbcheckpoint.steps.lookup import CallLookup
from nbcheckpoint.steps.occurrence import get_group, make_item_key, make_occurrence_key
from nbcheckpoint.storage.call_index import CallIndex
from nbcheckpoint.tracking.hooks import suspend_tracking
from nbcheckpoint.tracking.inputs import UNDEFINED_DIGEST, StepVersionInput
from nbcheckpoint.tracking.tracker import report_call_inputs

# Calls that failed leave gaps in the numbering of equal calls. A search ends after this many.
_MAX_NUMBERING_GAP = 256


def _is_call_cached(wrapper: StepFunction, /, *args: Any, **kwargs: Any) -> bool:
    """Return whether a call with these arguments has a valid stored result. Nothing runs.

    For a method, pass the instance as the first argument.

    Raises:
        CheckpointError: The arguments do not match the step's signature.
    """
    with suspend_tracking():
        lookup, arguments = _create_lookup(wrapper, args, kwargs, "is_cached")
        call_key = lookup.resolver.compute_call_key()
        try:
            is_cached = get_step_context().can_cache(lookup.step) and (
                lookup.find_hit(call_key) is not None or can_adopt_call(lookup, call_key, arguments)
            )
        except UntrustedError:
            is_cached = False
    _report_store_access(lookup)
    return is_cached


def _invalidate_call(wrapper: StepFunction, /, *args: Any, **kwargs: Any) -> bool:
    """Make every stored call with these arguments invalid, and return whether there was any.

    For a method, pass the instance as the first argument.

    Raises:
        CheckpointError: The arguments do not match the step's signature, or the store cannot be
            written.
    """
    with suspend_tracking():
        lookup, _ = _create_lookup(wrapper, args, kwargs, "invalidate")
        call_store = lookup.call_store
        versions = call_store.open_versions_of_any_code()
        indexes = [index for _, index in versions]
        call_key = lookup.resolver.compute_call_key()
        first_keys = {lookup.compute_key_in_version(version, call_key) for version, _ in versions}
        call_keys = [key for first in first_keys for key in _list_equal_calls(indexes, first)]
        try:
            call_store.invalidate_calls(call_keys)
        except OSError as error:
            cause = describe_save_error(error, lookup.request.context.store)
            raise CheckpointError(
                f"{lookup.step.name}: the call was not invalidated: {cause}"
            ) from error
    _report_store_access(lookup)
    return bool(call_keys)


def _create_lookup(
    wrapper: StepFunction, args: tuple[Any, ...], kwargs: dict[str, Any], method_name: str
) -> tuple[CallLookup, CallArguments]:
    """Return a lookup whose current call is `wrapper(*args, **kwargs)`, and the arguments."""
    function, option_values = vars(wrapper)["__step__"]
    step = get_step(function, option_values)
    step.check_arguments(args, kwargs, method_name)
    lookup = CallLookup(step, get_step_context())
    arguments = step.bind_arguments(function, args, kwargs)
    lookup.resolver.set_arguments(arguments.values, arguments.varying_parameters)
    return lookup, arguments


def _report_store_access(lookup: CallLookup) -> None:
    """Give the enclosing cell and calls an input that never matches, so that they always run."""
    key = StepVersionInput(lookup.request.series, "any", lookup.step.name).to_key()
    report_call_inputs({key: UNDEFINED_DIGEST}, ())


def _list_equal_calls(indexes: list[CallIndex], arguments_key: bytes) -> list[bytes]:
    """Return the keys in `indexes` of all numbered calls and items that have `arguments_key`."""

    def list_stored(keys: Iterable[bytes]) -> list[bytes]:
        stored_keys = []
        gap_length = 0
        for key in keys:
            gap_length += 1
            if any(index.records.get(key) for index in indexes):
                stored_keys.append(key)
                gap_length = 0
            elif gap_length > _MAX_NUMBERING_GAP:
                break
        return stored_keys

    call_keys = list_stored(map(partial(make_item_key, arguments_key), count()))
    for item_key in call_keys.copy():
        groups = set()
        for index in indexes:
            for context_id in filter(index.has_context, list(index.records.get(item_key, ()))):
                groups.add(get_group(index.get_context(context_id).manifest))
        for group in groups - {""}:
            call_keys += list_stored(map(partial(make_occurrence_key, item_key, group), count(1)))
    return call_keys
