"""Replacing an argument, in the key of a call, by the parts of it that the function reads.

The replacement, a *projection*, is a tuple of a description and the live parts. So a mutation of a
part, and a result that refers to one, are tracked as for any other argument.
"""

from collections.abc import Mapping
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from nbcheckpoint.serialization.bulk_lists import are_identical
from nbcheckpoint.serialization.bytecode import find_local_paths
from nbcheckpoint.serialization.parts import (
    MISSING,
    Part,
    make_part_name,
    split_part_name,
)
from nbcheckpoint.serialization.retries import unwrap_retries
from nbcheckpoint.serialization.selectors import Selectors
from nbcheckpoint.storage.manifest import Manifest
from nbcheckpoint.tracking.inputs import InputKey, InputKind, Inputs, parse_keys, select_names

# By parameter name, the selectors of each expression that uses it. Other parameters count in full.
type ParameterPaths = Mapping[str, frozenset[Selectors]]
type Projection = tuple[Any, ...]

NO_PATHS: ParameterPaths = frozendict()


def get_parameter_paths(function: Any) -> ParameterPaths:
    """Return the paths through which `function` reads the parameters that it only selects from."""
    if type(function) is not FunctionType:
        return NO_PATHS
    attributes = function.__dict__
    if "__wrapped__" in attributes or "__signature__" in attributes:
        retried, keyed_settings = unwrap_retries(function)
        if retried is not function and not keyed_settings:  # A callback receives the arguments.
            return get_parameter_paths(retried)
        return NO_PATHS  # The arguments are bound to other parameters than those of its code.
    return _find_parameter_paths(function.__code__)


@lru_cache(maxsize=1024)
def _find_parameter_paths(code: CodeType) -> ParameterPaths:
    # An unused parameter has no path. It may exist in order to distinguish calls.
    return find_local_paths(code, code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])


def create_projection(parts: list[Part], previous: Any, *, is_constant: bool = False) -> Projection:
    """Return the projection to `parts`, or `previous` if it is the same, so its graph is reused.

    Args:
        is_constant: `previous` is of the same argument, so that its extracted columns are current.
    """
    description = " ".join(
        make_part_name("-" if part.value is MISSING else "+", part.selectors) for part in parts
    )
    values = [None if part.value is MISSING else part.value for part in parts]
    if type(previous) is tuple and len(previous) == len(parts) + 1:
        is_same = type(previous[0]) is str and previous[0] == description
        kept_values = [
            old_value if is_constant and part.is_extracted else value
            for part, value, old_value in zip(parts, values, previous[1:], strict=True)
        ]
        if is_same and are_identical(kept_values, previous[1:]):
            return previous
    return description, *values


def describe_paths(paths: ParameterPaths) -> Inputs:
    """Return the inputs that record `paths`, so that other code can compute the same keys."""
    return {
        InputKey(InputKind.ARGUMENT_PATH, make_part_name(name, path)): ""
        for name in paths
        for path in sorted(paths[name])
    }


def read_stored_paths(manifest: Manifest) -> ParameterPaths:
    """Return the paths that `describe_paths` recorded in `manifest`."""
    paths: dict[str, frozenset[Selectors]] = {}
    for part_name in select_names(InputKind.ARGUMENT_PATH, parse_keys(manifest.inputs)):
        name, path = split_part_name(part_name)
        paths[name] = paths.get(name, frozenset()) | {path}
    return paths
