"""The dispatch table for hashing atoms, which finds the user's objects inside them.

A `datetime` is an atom, but its `tzinfo` may be an instance of the user's class. Pickle would hash
that class by name alone, without its code and the globals that it reads.
"""

import copyreg
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

from nbcheckpoint.serialization.pickle_protocol import PICKLE_PROTOCOL
from nbcheckpoint.serialization.scopes import is_library_module

_reduce_by_default = methodcaller("__reduce_ex__", PICKLE_PROTOCOL)


class AtomReducers(dict[type, Callable[[Any], Any]]):
    """A `dispatch_table` that appends each of the user's objects to the list `user_objects`.

    Such an object is pickled as a placeholder. Any other object has its usual pickle.
    """

    __slots__ = ("user_objects",)

    user_objects: list[Any]

    def __missing__(self, cls: type) -> Callable[[Any], Any]:
        if issubclass(cls, type):
            raise KeyError(cls)  # Pickle saves a class by name.
        if is_library_module(cls.__module__):
            self[cls] = copyreg.dispatch_table.get(cls, _reduce_by_default)
        else:
            self[cls] = partial(_reduce_to_placeholder, self.user_objects)
        return self[cls]


def _reduce_to_placeholder(user_objects: list[Any], obj: Any) -> tuple[Any, ...]:
    user_objects.append(obj)
    return object, ()
