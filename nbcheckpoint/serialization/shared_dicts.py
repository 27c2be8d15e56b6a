"""Preserves the identity of an instance's `__dict__` that other objects refer to.

Pickle copies the items into a new dict, which would detach `vars(arguments)` from `arguments`.
"""

import copyreg
from collections.abc import Callable
from functools import partial
from typing import Any

from nbcheckpoint._cpython import has_instance_dict, is_instance_dict_shared
from nbcheckpoint.serialization.pickle_protocol import (
    PICKLE_METHODS,
    get_dispatch_table,
    has_only_attributes,
)

type _Reducer = Callable[[Any], Any]

# A class with one of these methods is not created and filled as a plain object is.
_SPECIAL_METHODS = PICKLE_METHODS | {"__new__", "__setattr__", "__getattribute__", "__getattr__"}
_create_instance = copyreg.__newobj__  # type: ignore[attr-defined]


def wrap_shared_dict_reducer(cls: type, reducer: _Reducer | None) -> _Reducer | None:
    """Return a reducer that keeps a shared `__dict__` where `reducer` leaves `cls` to pickle."""
    is_plain = all(_SPECIAL_METHODS.isdisjoint(vars(base)) for base in cls.__mro__[:-1])
    has_dict = has_instance_dict(cls) and has_only_attributes(cls)
    if is_plain and has_dict and cls not in get_dispatch_table():
        return partial(_reduce_unless_handled, reducer) if reducer else _reduce_instance
    return reducer


def _reduce_unless_handled(reducer: _Reducer, obj: Any) -> Any:
    reduction = reducer(obj)
    return _reduce_instance(obj) if reduction is NotImplemented else reduction


def _reduce_instance(obj: Any) -> Any:
    """Return the `__reduce__` value of the plain `obj`, faster than `object.__reduce_ex__` does."""
    if is_instance_dict_shared(obj):  # Pickle assigns the second item of a state with `setattr`.
        return _create_instance, (type(obj),), (None, {"__dict__": obj.__dict__})
    attributes = obj.__dict__
    if PICKLE_METHODS.isdisjoint(attributes):
        return _create_instance, (type(obj),), attributes or None
    return NotImplemented  # Pickle also finds its methods among the attributes.
