"""Finds what the user's code has put into a module that neither a file nor a baseline describes."""

import sys
from types import FunctionType, ModuleType
from typing import Any

from nbcheckpoint.serialization.scopes import NOTEBOOK_SCOPE, is_dunder, is_library_module

# `builtins` is a scope of variables. `sys` holds hooks, which do not affect a result.
_EXCLUDED_MODULES = ("builtins", "sys", NOTEBOOK_SCOPE)
_MOCK_MODULE = "unittest.mock"


def find_user_attributes(module: ModuleType) -> dict[str, Any]:
    """Return the user's functions and mocks in `module`, if it is part of the standard library.

    If it was created with `ModuleType(name)` and not imported, return all its variables.
    """
    attributes = object.__getattribute__(module, "__dict__")
    name = attributes.get("__name__")
    if type(name) is not str or name in _EXCLUDED_MODULES:
        return {}
    if name.partition(".")[0] in sys.stdlib_module_names:
        return {
            key: value
            for key, value in attributes.copy().items()
            if callable(value) and _is_replacement(value, attributes)
        }
    is_imported = attributes.get("__spec__") or "__file__" in attributes
    if is_imported or "." in name:  # Native code creates submodules in the same way.
        return {}
    return {key: value for key, value in attributes.items() if not is_dunder(key)}


def is_stub(module_name: str) -> bool:
    """Return whether the entry `module_name` of `sys.modules` was assigned, and not imported."""
    module = sys.modules.get(module_name)
    if module is None or module_name == NOTEBOOK_SCOPE:
        return False
    if not issubclass(type(module), ModuleType):
        return not (hasattr(module, "__spec__") or hasattr(module, "__file__"))
    attributes = object.__getattribute__(module, "__dict__")
    if attributes.get("__spec__") or "__file__" in attributes:
        return False
    package = module_name.partition(".")[0]  # Native code creates submodules in the same way.
    return package == module_name or package not in sys.modules or is_stub(package)


def _is_replacement(value: Any, module_globals: dict[str, Any]) -> bool:
    """Return whether the callable `value`, which is in `module_globals`, is the user's."""
    cls = type(value)
    if cls is FunctionType:
        if value.__globals__ is module_globals:
            return False
        name = value.__globals__.get("__name__")
        return name in sys.modules and not is_library_module(name)
    return cls.__module__ == _MOCK_MODULE != module_globals["__name__"]
