"""Pickling of linked instances whose chain of references is too long for recursion.

A first pass finds the instances, and stops at each. The second pass creates all of them empty,
fills each in turn, and only then pickles the payload, so that every reference is a memo lookup.
"""

from collections import Counter
from collections.abc import Callable
from operator import getitem
from typing import Any

from nbcheckpoint.serialization import reconstructors
from nbcheckpoint.serialization.containers import ContainerAccessor, get_accessor
from nbcheckpoint.serialization.identity_index import get_identity
from nbcheckpoint.serialization.pickle_protocol import PICKLE_METHODS
from nbcheckpoint.serialization.reconstruction.containers import has_user_hash
from nbcheckpoint.serialization.reduced import Reduced

type _Reducer = Callable[[Any], Any]

# A class with fewer instances is pickled normally, so a `__setstate__` never finds one empty.
_MIN_INSTANCE_COUNT = 50


class InstanceFlattener:
    """The instances of one payload whose state is pickled apart from their creation."""

    def __init__(self) -> None:
        self._instances: list[tuple[Any, list[Any]]] = []  # each with the items that fill it
        self._selected_identities: set[int] | None = None  # None during the first pass

    def wrap_reducer(self, cls: type, reducer: _Reducer | None) -> _Reducer | None:
        """Return the reducer for `cls` in either pass, given its normal `reducer`."""
        accessor = _get_instance_accessor(cls)
        if accessor is None:
            return reducer

        def reduce_instance(obj: Any) -> Any:
            if self._selected_identities is None:
                self._instances.append((obj, accessor.read_items(obj)))
            elif get_identity(obj) not in self._selected_identities:
                return reducer(obj) if reducer else NotImplemented
            return object.__new__, (cls,)

        return reduce_instance

    def flatten_payload(self, payload: Any, dump: Callable[[Any], None]) -> Any:
        """Run the first pass, and return the object to pickle in place of `payload`.

        Args:
            dump: The `dump` method of a pickler that uses `wrap_reducer`. Its output is useless.
        """
        dump(payload)
        for _, items in self._instances:  # The list grows.
            dump(items)
        counts = Counter(type(obj) for obj, _ in self._instances)
        selected = [
            (obj, items)
            for obj, items in reversed(self._instances)
            if counts[type(obj)] >= _MIN_INSTANCE_COUNT
        ]
        empty_instances = [obj for obj, _ in selected]
        self._selected_identities = set(map(get_identity, empty_instances))
        fills = [
            Reduced((getitem, ((obj,), 0), items, None, None, reconstructors.fill_instance))
            for obj, items in selected
        ]
        return Reduced((getitem, ((empty_instances, fills, payload), -1)))


def _get_instance_accessor(cls: type) -> ContainerAccessor | None:
    """Return the accessor of `cls` if an empty instance can be referred to, and filled later."""
    accessor = get_accessor(cls)
    if not accessor or accessor.fill is not reconstructors.fill_instance or has_user_hash(cls):
        return None
    has_pickle_method = any(not PICKLE_METHODS.isdisjoint(vars(base)) for base in cls.__mro__[:-1])
    return None if has_pickle_method else accessor
