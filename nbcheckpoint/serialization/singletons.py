"""Instances that a library keeps in a module or class attribute, whose identity a pickle preserves.

The library continues to use its own instance, which a copy would not affect.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from nbcheckpoint.serialization import reconstructors
from nbcheckpoint.serialization.pickle_protocol import may_be_sentinel, reduce_object

type _Reducer = Callable[[Any], Any]
type _Location = tuple[Any, str]  # a module or class, and the name of its attribute


def wrap_singleton_reducer(cls: type, reducer: _Reducer | None) -> _Reducer | None:
    """Return a reducer that refers to the singletons of `cls`, and leaves others to `reducer`."""
    if not may_be_sentinel(cls) or not (locations := dict(_iterate_instances(cls))):
        return reducer

    def reduce_instance(obj: Any) -> Any:
        location = locations.get(id(obj))
        if location is None or not getattr(obj, "__dict__", None):
            return reducer(obj) if reducer else NotImplemented
        reduction: Any = reduce_object(obj)
        arguments = (cls, *location)
        setter = reconstructors.fill_singleton
        return reconstructors.get_singleton, arguments, reduction.state, None, None, setter

    return reduce_instance


def _iterate_instances(cls: type) -> Iterator[tuple[int, _Location]]:
    """Yield the `id` and location of each instance in a base of `cls`, its module or a package."""
    owners: list[Any] = [base for base in cls.__mro__ if base.__module__ != "builtins"]
    module_name = cls.__module__
    while module_name in sys.modules:
        owners.append(sys.modules[module_name])
        module_name = module_name.rpartition(".")[0]
    for owner in reversed(owners):
        for name, value in vars(owner).copy().items():
            if type(value) is cls:
                yield id(value), (owner, name)
