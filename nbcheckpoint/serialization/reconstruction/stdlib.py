"""Reconstructors for exceptions, files, locks and other objects of the standard library."""

import io
import os
import re
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from importlib import import_module
from itertools import islice
from typing import Any
lazy import csv

from nbcheckpoint._cpython import mark_thread_finished, set_future_state
from nbcheckpoint.serialization.pickle_names import list_type_keys, reconstructor


@reconstructor
def create_exception(cls: Any, builtin_base: Any, arguments: tuple[Any, ...]) -> Any:
    """Create an exception of class `cls` with the constructor of `builtin_base`, not its own."""
    error = builtin_base.__new__(cls, *arguments)
    builtin_base.__init__(error, *arguments)
    return error


@reconstructor
def create_weak_reference(cls: Any, target: Any) -> Any:
    """Create a weak reference of class `cls` to `target`, or a dead one if `target` is None."""
    return weakref.ref(set[None]()) if target is None else cls(target)


def iterate_matches(pattern: re.Pattern[Any], *search: Any) -> Iterator[re.Match[Any] | None]:
    """Yield the results of `match`, `fullmatch` and `finditer` for the arguments `search`."""
    yield pattern.match(*search)
    yield pattern.fullmatch(*search)
    yield from pattern.finditer(*search)


@reconstructor
def create_match(index: int, pattern: re.Pattern[Any], *search: Any) -> re.Match[Any] | None:
    """Repeat a search, and return the result at `index` in `iterate_matches`."""
    return next(islice(iterate_matches(pattern, *search), index, None))


@reconstructor
def create_closed_buffer(cls: Any) -> Any:
    """Create a closed instance of `cls`, which is `BytesIO`, `StringIO` or a subclass."""
    with cls() as buffer:
        return buffer


@reconstructor
def create_closed_file(name: Any, is_text: bool) -> Any:
    """Create a closed file object with the attribute `name`, without opening that file."""
    raw_file = io.FileIO(os.devnull)
    raw_file.name = name
    with io.TextIOWrapper(raw_file, "utf-8") if is_text else io.BufferedReader(raw_file) as file:
        return file


@reconstructor
def create_closed_database(module_name: str, is_cursor: bool) -> Any:
    """Create a closed connection of the driver `module_name`, or a cursor of one."""
    connection = import_module(module_name).connect(":memory:")
    handle = connection.cursor() if is_cursor else connection
    connection.close()
    return handle


@reconstructor
def create_finished_thread(cls: Any) -> Any:
    """Create an instance of the `Thread` class `cls` that has finished, without starting it."""
    thread = object.__new__(cls)
    threading.Thread.__init__(thread)
    mark_thread_finished(thread)
    return thread


@reconstructor
def close_resource(resource: Any) -> None:
    """Close the connection or client `resource`."""
    resource.close()


@reconstructor
def create_finished_future(state: str, result: Any, error: BaseException | None) -> Any:
    """Create a `Future` in the final `state`, with its `result` or `error`."""
    future: Any = Future()
    set_future_state(future, state, result, error)
    return future


@reconstructor
def create_finished_reader(options: dict[str, Any], line_count: int, is_closed: bool) -> Any:
    """Create a `csv.reader` with the dialect `options` that has read all its `line_count` lines."""
    file = io.TextIOWrapper(io.BytesIO(b"\n" * line_count), "ascii")
    reader = csv.reader(file, **options)
    deque(reader, maxlen=0)
    if is_closed:
        file.close()
    return reader


@reconstructor
def create_lock(is_reentrant: bool) -> Any:
    """Create an unlocked `RLock` if `is_reentrant`, or else an unlocked `Lock`."""
    return threading.RLock() if is_reentrant else threading.Lock()


def get_context_values(obj: Any, excluded_types: frozenset[str]) -> dict[str, Any]:
    """Return what the `threading.local` or `ContextVar` `obj` holds for this thread or task.

    Instances of the classes whose type keys are in `excluded_types` are omitted.
    """
    try:
        values = {"value": obj.get()} if isinstance(obj, ContextVar) else vars(obj)
    except LookupError:
        return {}
    return {
        name: value
        for name, value in values.items()
        if excluded_types.isdisjoint(list_type_keys(type(value)))
    }


@reconstructor
def set_context_values(target: Any, values: dict[str, Any], excluded_types: frozenset[str]) -> None:
    """Change `target` so that `get_context_values(target, excluded_types)` returns `values`."""
    if isinstance(target, ContextVar):
        target.set(values["value"])
        return
    for name in get_context_values(target, excluded_types).keys() - values.keys():
        delattr(target, name)
    target.__dict__.update(values)
