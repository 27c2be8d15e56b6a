"""The public functions, for notebooks and scripts. The package `nbcheckpoint` exports them."""

import datetime
import inspect
import math
import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, cast, overload

from nbcheckpoint.cache.context import get_current_context
from nbcheckpoint.cache.execution import record_cost
from nbcheckpoint.cache.save import format_unsaved_variables, save_values
from nbcheckpoint.errors import CheckpointError, RemoteError
from nbcheckpoint.formatting import parse_duration
from nbcheckpoint.remote import sync
from nbcheckpoint.settings import get_boolean_setting
from nbcheckpoint.steps.definition import StepOptions, get_step, register_step_name
from nbcheckpoint.steps.invocation import BoundFunction, create_step_wrapper
from nbcheckpoint.storage.catalog import CatalogRow, list_rows, normalize_name, select_rows
from nbcheckpoint.storage.manifest import CheckpointKind, CheckpointStatus
from nbcheckpoint.storage.store import Store
from nbcheckpoint.tracking.hooks import suspend_tracking
from nbcheckpoint.tracking.migrations import register_migration
from nbcheckpoint.tracking.tracker import report_checkpoint_load
lazy from nbcheckpoint.restore.operations import load_row
lazy from nbcheckpoint.steps.map import MapRunner

type Patterns = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
type Duration = str | datetime.timedelta


def save(name: str, /, **variables: Any) -> None:
    """Save `variables` as a new version of the checkpoint `name`.

    A value that cannot be saved does not prevent saving the others: a warning names it. Nothing
    is saved if `NBCHECKPOINT_DISABLE` is set.

    Example:
        nbcheckpoint.save("run", labels=labels, model=model)
        labels = nbcheckpoint.load("run")["labels"]

    Args:
        name: The name for `load` and `%checkpoints restore`.
        **variables: The values, by variable name.

    Raises:
        CheckpointError: `name` is invalid, `variables` is empty or has a name that is not an
            identifier, none of the values can be saved, or the store cannot be written.
    """
    name = normalize_name(name)
    if not variables or not all(variable_name.isidentifier() for variable_name in variables):
        raise CheckpointError(
            "Nothing was saved. Name each value, as in save('run', labels=labels)."
        )
    if get_boolean_setting("DISABLE"):
        return
    with suspend_tracking():
        _, unsaved = save_values(get_current_context(), name, variables, CheckpointKind.VALUES)
    if unsaved:
        warnings.warn(f"{name}: not saved: {format_unsaved_variables(unsaved)}", stacklevel=2)


def load(name: str, *, allow_version_mismatch: bool = False) -> dict[str, Any]:
    """Return the variables of a checkpoint, without assigning them.

    The checkpoints of this notebook take precedence over those of other notebooks in the store. A
    checkpoint that only the remote has is downloaded. In a checkpointed cell or a step, the
    checkpoint becomes an input.

    Args:
        name: The name of a checkpoint, which selects its newest complete version, or the id of a
            version. A snapshot is selected by name only if no version is complete.
        allow_version_mismatch: Load the checkpoint even if it was saved with incompatible versions
            of the libraries that its values need.

    Returns:
        The values, by variable name.

    Raises:
        CheckpointError: There is no such checkpoint, or it is corrupt or untrusted, belongs to a
            step, needs other library versions, or cannot be downloaded.
    """
    normalized_name = normalize_name(name)
    report_checkpoint_load(normalized_name)
    with suspend_tracking():
        context = get_current_context()
        store = sync.fetch_view_for_name(context.store, context.notebook, normalized_name)
        row = _select_version(store, context.notebook, name)
        progress = context.create_progress_callback("downloading")
        if errors := sync.download_rows(store, [row], progress).errors:
            raise RemoteError(errors[0])
        return load_row(context, row, allow_version_mismatch=allow_version_mismatch)


def spend(dollars: float) -> None:
    """Add `dollars` to the cost of the running checkpointed cell and of each enclosing step call.

    A cell takes snapshots sooner while it has unsaved cost, and listings and hits report the cost
    that was recorded. Outside a checkpointed cell or a step, this has no effect.

    Raises:
        CheckpointError: `dollars` is negative, infinite or NaN.
    """
    cost = float(dollars)
    if not 0 <= cost < math.inf:
        raise CheckpointError(f"dollars must be finite and non-negative, got {dollars!r}.")
    record_cost(cost)


@overload
def step[Function: Callable[..., Any]](function: Function, /) -> Function: ...
@overload
def step[Function: Callable[..., Any]](
    *,
    version: int = 1,
    expires: Duration | None = None,
    ignore: Patterns = (),
    depends: Patterns = (),
    deterministic: bool = False,
    key: Callable[..., Any] | None = None,
    cache_if: Callable[[Any], object] | None = None,
) -> Callable[[Function], Function]: ...
def step(
    function: Any = None,
    /,
    *,
    version: int = 1,
    expires: Duration | None = None,
    ignore: Patterns = (),
    depends: Patterns = (),
    deterministic: bool = False,
    key: Callable[..., Any] | None = None,
    cache_if: Callable[[Any], object] | None = None,
) -> Any:
    """Cache each call of a function, a method or a coroutine function.

    A call is skipped while its arguments, its code and everything that it reads are unchanged,
    including variables, files and environment variables. A hit returns the result and repeats the
    call's other effects: mutations of arguments and variables, seeded random state, and output.

    An exception is never cached. A call that cannot be cached still returns its result, and one
    warning gives the cause.

    Example:
        @nbcheckpoint.step(ignore=["client"], expires="7d")
        def classify(client, text): ...

    Args:
        function: The function to cache. Put `@step` below `@classmethod` or `@property`.
        version: Part of the key. A `@migration` converts the results of an older version.
        expires: The age after which a result is a miss: a `timedelta`, or a string such as "7d".
        ignore: Parameters, variables, files, packages or "random" to leave out of the key. A hit
            does not repeat changes to them.
        depends: Files, directories or glob patterns to add to the key, for reads that cannot be
            tracked, such as those of a subprocess.
        deterministic: Merge all equal calls. By default, equal calls that draw unseeded random
            numbers, use the network, a subprocess or typed input, or append to a file are separate
            calls, which are numbered within a cell's execution or a script's run.
        key: A function with the signature of `function`, whose result replaces the arguments in
            the key.
        cache_if: A function that takes a result, and returns whether it may be cached.

    Returns:
        A wrapper with the signature of `function`, or a decorator if `function` is omitted. The
        wrapper's methods `is_cached` and `invalidate` take the arguments of one call.

    Raises:
        CheckpointError: An option is invalid, or `function` is not a function or is a generator
            function.
    """
    options = StepOptions(
        expires=None if expires is None else _convert_to_seconds(expires),
        version=_validate_version(version, parameter="version"),
        ignore=_normalize_patterns(ignore),
        depends=_normalize_patterns(depends),
        deterministic=bool(deterministic),
        key=_validate_callback(key, parameter="key"),
        cache_if=_validate_callback(cache_if, parameter="cache_if"),
    )
    if function is None:  # Unlike a closure, a partial can be saved if a variable holds it.
        return partial(
            step,
            version=version,
            expires=expires,
            ignore=options.ignore,
            depends=options.depends,
            deterministic=deterministic,
            key=key,
            cache_if=cache_if,
        )
    if not callable(function) or isinstance(function, type | staticmethod):
        raise CheckpointError(
            f"@step takes a function, not a {type(function).__name__}. Put it directly above "
            "`def`, below @classmethod or @property, and pass its options by keyword."
        )
    register_step_name(get_step(function, options))
    return create_step_wrapper(function, options.to_values())


def map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], n_jobs: int | None = None
) -> list[Result]:
    """Return `[function(item) for item in items]`, and cache each call as it finishes.

    The calls are cached as those of a `@step` are, so a later run computes only the items that are
    new or whose inputs have changed. Equal items are separate calls. A long run shows a progress
    bar.

    Example:
        labels = nbcheckpoint.map(partial(classify, model), texts, n_jobs=4)

    Args:
        function: A function, a partial or a bound method. If it is a step, its options apply, and
            it shares its cached calls with the map.
        items: The arguments. The iterable is exhausted before the first call.
        n_jobs: The number of worker processes, as in `joblib.Parallel`; -1 uses all cores. By
            default, items run one at a time in this thread. `joblib.parallel_config` can select
            threads or a Dask cluster. A function that cannot be pickled runs in threads.

    Returns:
        The results, in the order of `items`.

    Raises:
        CheckpointError: `n_jobs` is invalid, or `function` is not callable or is a coroutine
            function or a generator function.
        Exception: The exception of the first item that failed, with the item named in its message
            or in a note. All items that finished remain cached.
    """
    __tracebackhide__ = True
    if n_jobs is not None and (type(n_jobs) is not int or n_jobs == 0):
        raise CheckpointError(
            f"n_jobs is {n_jobs!r}, so nothing ran. Specify a number of workers, or -1 for all "
            "cores."
        )
    return MapRunner(BoundFunction.from_callable(function, "map"), list(items)).run(n_jobs)


def migration[Function: Callable[..., Any]](
    name: str, from_version: int = 1
) -> Callable[[Function], Function]:
    """Return a decorator that registers a function to convert results to the next version.

    After the version of a step or a cell is raised, an old result whose arguments, data and files
    are unchanged is converted instead of being computed again. Migrations are chained over several
    versions. If one raises, the call or cell fails, and the old version is kept.

    For a step, the function takes the old result and returns the new one. For a cell, it takes the
    old variables as a dict and returns the new ones as a dict.

    Example:
        @nbcheckpoint.migration("classify", from_version=1)
        def convert_to_label(old):
            return "long" if old["long"] else "short"

    Args:
        name: The name of the step or the cell.
        from_version: The version whose results the function takes.

    Raises:
        CheckpointError: `name` or `from_version` is invalid, or the decorated object is not
            callable or is a coroutine function.
    """
    if not isinstance(name, str):
        raise CheckpointError(
            'A migration needs the name of its cell or step, as in @migration("labels", 1).'
        )
    normalized_name = normalize_name(name)
    _validate_version(from_version, parameter="from_version")
    return partial(_register_migration_function, normalized_name, from_version)


def _register_migration_function[Function: Callable[..., Any]](
    name: str, from_version: int, function: Function
) -> Function:
    """Register and return `function`. A stored `migration(...)` decorator refers to this name."""
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise CheckpointError(f"The migration of {name} must be a plain function.")
    register_migration(name, from_version, function)
    return function


def _select_version(store: Store, notebook: str, name_or_id: str) -> CatalogRow:
    """Return a row of `store` whose current version is the one to load for `name_or_id`.

    Rows of `notebook` are preferred, and so are versions that have data and are not invalidated.
    """
    name = normalize_name(name_or_id)
    matching_rows = [
        row
        for row in list_rows(store)
        if row.name == name or any(version.id == name_or_id for version in row.versions)
    ]
    own_rows = [row for row in matching_rows if row.notebook == notebook]
    rows = own_rows or matching_rows or select_rows(store, None, [name_or_id])
    pairs = [(row, version) for row in rows for version in row.versions]
    pairs = [(row, version) for row, version in pairs if version.id == name_or_id] or pairs
    valid_pairs = [
        (row, version)
        for row, version in pairs
        if version.status is not CheckpointStatus.INVALIDATED
        and version.kind is not CheckpointKind.START
    ]
    complete_pairs = [pair for pair in valid_pairs if not pair[1].kind.is_unfinished]
    candidates = complete_pairs or valid_pairs or pairs
    row, newest_version = max(candidates, key=lambda pair: pair[1].path.name)
    return replace(row, current=newest_version)


def _validate_version(value: object, *, parameter: str) -> int:
    """Return `value` if it is a positive integer; otherwise raise `CheckpointError`."""
    if type(value) is not int or value < 1:
        raise CheckpointError(f"{parameter} must be a positive integer, got {value!r}.")
    return value


def _validate_callback(value: Any, *, parameter: str) -> Callable[..., Any] | None:
    """Return `value` if it is None or a synchronous function; otherwise raise `CheckpointError`."""
    if value is None or (callable(value) and not inspect.iscoroutinefunction(value)):
        return cast("Callable[..., Any] | None", value)
    raise CheckpointError(f"{parameter} must be a function that is not async, got {value!r}.")


def _convert_to_seconds(duration: Duration) -> float:
    """Return `duration` in seconds. Both forms are validated by `parse_duration`."""
    if isinstance(duration, datetime.timedelta):
        return parse_duration(f"{duration.total_seconds():f}s")
    return parse_duration(str(duration))


def _normalize_patterns(patterns: Patterns) -> tuple[str, ...]:
    """Return `patterns`, which is one name or path or an iterable of them, as strings."""
    if isinstance(patterns, str | os.PathLike):
        return (str(patterns),)
    return tuple(str(pattern) for pattern in patterns)
