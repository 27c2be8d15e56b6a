"""Finds the reads of the date that no hook observes, in the library code that a run names.

These are arithmetic on `time.time()`, a call through a reference that was taken earlier, such as a
`default_factory`, and a global that was set to the date at import.
"""

import inspect
import sys
from collections.abc import Iterable, Iterator
from datetime import date
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from nbcheckpoint.serialization.bytecode import NameReference
from nbcheckpoint.serialization.clock import DATE_FUNCTIONS, ClockUse, list_read_offsets
from nbcheckpoint.serialization.containers import has_exact_type
from nbcheckpoint.serialization.scopes import Scopes, is_library_module
from nbcheckpoint.tracking.library_baselines import is_watched_package
lazy from nbcheckpoint.serialization import date_flow

_MAX_CALL_DEPTH = 2  # below the function that the run names
_FIELD_TABLE_NAMES = ("__dataclass_fields__", "__pydantic_fields__")


def find_library_clock_use(references: Iterable[NameReference], scopes: Scopes) -> ClockUse:
    """Return the use of the clock by the third-party definitions that `references` denote."""
    for scope, (name, *attributes) in references:
        value = scopes.get_namespace(scope).get(name)
        if not _get_package(value):
            continue
        for attribute in attributes:
            value = inspect.getattr_static(value, attribute, None)
        if _reads_date(value, _MAX_CALL_DEPTH):
            return ClockUse.READ | ClockUse.DATE
    return ClockUse(0)


def _get_package(value: Any) -> str:
    """Return the third-party package of the module, definition or instance `value`, or ""."""
    if type(value) is ModuleType:
        module = vars(value).get("__name__")
    elif issubclass(type(value), (type, FunctionType)):
        module = value.__module__
    else:
        module = type(value).__module__
    package = str(module).partition(".")[0]
    return package if is_watched_package(package) and is_library_module(package) else ""


def _reads_date(value: Any, max_depth: int) -> bool:
    """Return whether `value` is today's date, or a definition whose result may depend on it."""
    cls = type(value)
    if has_exact_type(value, (classmethod, staticmethod, property)):
        return _reads_date(value.fget if cls is property else value.__func__, max_depth)
    if cls is date:
        return bool(value == date.today())
    if cls is BuiltinFunctionType:
        return value.__name__ in DATE_FUNCTIONS
    if cls is FunctionType and _get_package(value):
        # A cache of functions would keep the user's objects in their closures alive.
        module = str(value.__globals__.get("__name__"))
        return _code_reads_date(value.__code__, module, max_depth)
    if issubclass(cls, type) and _get_package(value):
        return any(_reads_date(factory, 0) for factory in _iter_default_factories(value))
    return False


@lru_cache(maxsize=4096)
def _code_reads_date(code: CodeType, module: str, max_depth: int) -> bool:
    """Return whether `code` of `module`, or code up to `max_depth` calls below, returns a date."""
    for offset in list_read_offsets(code):
        flow = date_flow.DateFlow(date_flow.DateUse.CALENDAR)
        if date_flow.trace_date(module, code, offset, flow).is_returned:
            return True
    values = map(getattr(sys.modules.get(module), "__dict__", {}).get, code.co_names)
    return max_depth > 0 and any(_reads_date(value, max_depth - 1) for value in values)


def _iter_default_factories(cls: type) -> Iterator[Any]:
    """Yield the `default_factory` of each field of the dataclass or pydantic model `cls`."""
    for name in _FIELD_TABLE_NAMES:
        if type(fields := vars(cls).get(name)) is dict:
            yield from (getattr(field, "default_factory", None) for field in fields.values())
