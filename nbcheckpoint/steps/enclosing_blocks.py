"""Finds the `with` blocks around a call that change what it does, and that no variable shows."""

import sys
from inspect import CO_OPTIMIZED
from itertools import chain
from types import FrameType, ModuleType
from typing import Any

from nbcheckpoint._cpython import get_frame, get_warning_log, list_applied_patches
from nbcheckpoint.serialization.scopes import NOTEBOOK_SCOPE, is_library_module


def find_library_patch() -> str | None:
    """Return the name of something in a library that `unittest.mock` is replacing.

    Any library may use it without being seen to, and a hit would not call the mock.
    """
    for target, attribute in list_applied_patches():
        is_module = issubclass(type(target), ModuleType)
        cls = target if issubclass(type(target), type) else type(target)
        module_name = str(target.__name__ if is_module else cls.__module__)
        is_stream = target is sys and attribute in ("stdout", "stderr")  # Outputs are recorded.
        if is_library_module(module_name) and not is_stream:
            return f"{module_name if is_module else cls.__name__}.{attribute}"
    return None


def find_observed_warning_log() -> list[Any] | None:
    """Return the list that `catch_warnings(record=True)` is filling, if a caller can read it.

    A test runner records the warnings of all code, but keeps that list to itself.
    """
    log = get_warning_log()
    if log is None:
        return None
    scopes: list[Any] = [vars(sys.modules[NOTEBOOK_SCOPE])]
    frame: FrameType | None = get_frame(1)
    while frame:
        # `eval` accepts any mapping, whose methods may compute something.
        if frame.f_code.co_flags & CO_OPTIMIZED or type(frame.f_locals) is dict:
            scopes.append(frame.f_locals)
        frame = frame.f_back
    values = chain.from_iterable(list(scope.values()) for scope in scopes)
    return log if id(log) in map(id, values) else None
