"""The names under which pickles refer to this project's code, independent of its module layout."""

import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any

PACKAGE_NAME = "nbcheckpoint"
RECONSTRUCTORS_MODULE = "nbcheckpoint.serialization.reconstructors"


def reconstructor[T: Callable[..., Any]](definition: T) -> T:
    """Make pickles refer to the function or class `definition` as a member of `reconstructors`.

    That module must import `definition`, whose name and parameters are part of the stored format.
    """
    definition.__module__ = RECONSTRUCTORS_MODULE
    return definition


@reconstructor
def get_public_object(name: str) -> Any:
    """Return the attribute of the top-level package at the dotted path `name`, such as "save"."""
    return attrgetter(name)(sys.modules[PACKAGE_NAME])


@reconstructor
def create_step(function: Callable[..., Any], options: Any) -> Any:
    """Return the `@step` wrapper of `function`, without validating the tuple `options`."""
    return get_public_object("_create_step_wrapper")(function, options)


def list_type_keys(cls: type) -> list[str]:
    """Return `package.ClassName` for each class in the method resolution order of `cls`.

    Such a key needs no import, and stays valid when a library moves a class between its modules.
    """
    return [f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in cls.__mro__]
