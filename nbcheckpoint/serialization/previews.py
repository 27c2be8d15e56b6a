"""Descriptions of variables for listings, made in constant time and without running user code."""

import datetime
import numbers
import sys
from collections.abc import Callable
from itertools import islice
from pathlib import PurePath
from types import FunctionType, LazyImportType, ModuleType
from typing import Any

from nbcheckpoint.serialization.containers import has_exact_type
from nbcheckpoint.serialization.scopes import is_library_module
from nbcheckpoint.storage.manifest import VariableDescription

_MAX_PREVIEW_LENGTH = 80
_MAX_SHORT_VALUE_LENGTH = 60
_MAX_SCANNED_LENGTH = 30_000  # of a string, in which secrets are hidden
_MAX_DEPTH = 2
_MAX_ITEMS = 6
_MAX_COLUMNS = 12
_SCALAR_TYPES = (type(None), numbers.Number, datetime.date, datetime.timedelta, PurePath)
_BRACKETS: dict[type, str] = {
    list: "[]",
    tuple: "()",
    **dict.fromkeys((set, frozenset, dict, frozendict), "{}"),
}


def describe_variable(
    variable_name: str, value: Any, hide_secrets: Callable[[str], str]
) -> VariableDescription:
    """Return the type, shape, size and preview of `value`, with `hide_secrets` applied to text."""
    cls = type(value)
    description = VariableDescription(
        name=variable_name, type=cls.__name__, shape=None, bytes=None, preview=""
    )
    try:
        if has_exact_type(value, (*_BRACKETS, str, bytes)):
            description["shape"] = [len(value)]
            description["bytes"] = sys.getsizeof(value) if cls in (str, bytes) else None
        elif _is_array_like(cls):
            description["shape"] = [int(length) for length in value.shape]
            description["bytes"] = _get_array_size(value)
        preview = _format_preview(value, _MAX_DEPTH, hide_secrets)
    except Exception:
        preview = ""
    if len(preview) > _MAX_PREVIEW_LENGTH:
        preview = preview[: _MAX_PREVIEW_LENGTH - 1] + "…"
    description["preview"] = preview
    return description


def format_short_value(value: Any, hide_secrets: Callable[[str], str]) -> str | None:
    """Return the text of `value` if it is short plain data that has no secret, or else None."""
    try:
        if not _is_plain_value(value, _MAX_DEPTH):
            return None
        text = _format_preview(value, _MAX_DEPTH, str)
    except Exception:  # A metaclass can make even the class unhashable.
        return None
    return text if len(text) <= _MAX_SHORT_VALUE_LENGTH and hide_secrets(text) == text else None


def _is_plain_value(value: Any, depth: int) -> bool:
    """Return whether the preview of `value` with `depth` levels shows all of it."""
    cls = type(value)
    if has_exact_type(value, _BRACKETS):
        if not depth or len(value) > _MAX_ITEMS:
            return False
        items = [*value, *value.values()] if cls in (dict, frozendict) else value
        return all(_is_plain_value(item, depth - 1) for item in items)
    if issubclass(cls, int):  # Python refuses to format a huge one.
        return cls in (int, bool) and value.bit_length() < 4 * _MAX_SHORT_VALUE_LENGTH
    return cls is str or (issubclass(cls, _SCALAR_TYPES) and is_library_module(cls.__module__))


def _is_array_like(cls: type) -> bool:
    """Return whether `cls` is a library's array or table whose shape needs no computation."""
    return (
        is_library_module(cls.__module__) and hasattr(cls, "shape") and "Lazy" not in cls.__name__
    )


def _get_array_size(value: Any) -> int | None:
    """Return the size in bytes of the array or table `value`, if its library reports it."""
    cls = type(value)
    if hasattr(cls, "nbytes"):
        return int(value.nbytes)
    if hasattr(cls, "estimated_size"):  # Polars
        return int(value.estimated_size())
    if hasattr(cls, "_mgr") or "_mgr" in getattr(value, "__dict__", ()):  # pandas
        return sum(int(block.values.nbytes) for block in value._mgr.blocks)
    return None


def _format_preview(value: Any, depth: int, hide_secrets: Callable[[str], str]) -> str:
    """Return a short text for `value` that shows `depth` levels of nested containers."""
    cls = type(value)
    if cls is str or cls is bytes:
        # Hide secrets before truncating, or the start of a secret would be visible.
        prefix = value[:_MAX_SCANNED_LENGTH]
        text = prefix if cls is str else prefix.decode("latin-1")
        return repr(hide_secrets(text)[:_MAX_PREVIEW_LENGTH])
    if has_exact_type(value, _BRACKETS):
        return _format_container(value, depth, hide_secrets)
    if cls is sentinel or cls is LazyImportType:
        return hide_secrets(repr(value))
    if issubclass(cls, type | FunctionType | ModuleType):
        return str(value.__name__)
    if issubclass(cls, _SCALAR_TYPES) and is_library_module(cls.__module__):
        return hide_secrets(str(value))
    if _is_array_like(cls) and depth == _MAX_DEPTH:
        if hasattr(cls, "columns"):
            names = islice(value.columns, _MAX_COLUMNS)
            return ", ".join(_format_preview(name, 0, hide_secrets) for name in names)
        return str(getattr(value, "dtype", ""))
    return cls.__name__


def _format_container(container: Any, depth: int, hide_secrets: Callable[[str], str]) -> str:
    texts = []
    for item in islice(container, _MAX_ITEMS if depth else 0):
        text = _format_preview(item, depth - 1, hide_secrets)
        if has_exact_type(container, (dict, frozendict)):
            text += ": " + _format_preview(container[item], depth - 1, hide_secrets)
        texts.append(text)
    if len(container) > len(texts):
        texts.append("…")
    brackets = _BRACKETS[type(container)]
    return brackets[0] + ", ".join(texts) + brackets[1]
