"""The types and identities of the items of a list, which a long list yields without iteration.

Iteration changes each reference count, and so costs a cache miss and 30 to 100 ns for each item.
A long list is therefore read as an array of addresses. Both ways give the same results.
No other thread may change a list while a function of this module reads it.
"""

import sys
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, count, repeat
from operator import is_, ne
from typing import Any, NamedTuple

lazy import numpy as np

from nbcheckpoint._cpython import (
    HAS_KNOWN_LAYOUTS,
    count_item_references,
    read_reference_words,
    read_type_addresses,
    take_items,
    view_item_addresses,
)

_MIN_BULK_ITEMS = 2000
_MIN_ITEMS_TO_IMPORT_NUMPY = 1_000_000
_BLOCK_ITEMS = 1 << 15  # A block's temporary arrays fit in the CPU cache.
_MAX_BULK_TYPES = 32  # Each distinct type costs one pass over the addresses.


class TypeGroups(NamedTuple):
    """The items of each group, by key, and the index of each item's group as packed integers."""

    groups: dict[Any, list[Any]]
    packed_indexes: bytes


def are_identical(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Return whether `first` and `second` contain the same objects in the same order."""
    if len(first) != len(second):
        return False
    if is_bulk_list(first) and is_bulk_list(second):
        return bool((view_item_addresses(first) == view_item_addresses(second)).all())
    return all(map(is_, first, second, strict=True))


def flag_identical_items(items: Sequence[Any], obj: Any) -> bytes:
    """Return one byte for each of `items`, which is 1 if that item is `obj` and otherwise 0."""
    if is_bulk_list(items):
        return bytes(view_item_addresses(items) == id(obj))
    return bytes(map(is_, items, repeat(obj)))


def iter_types(items: Sequence[Any]) -> Iterable[type]:
    """Return the types of `items` in order. A type that has occurred before may be omitted."""
    if not is_bulk_list(items):
        return map(type, items)
    classes: dict[int, type] = {}  # by address
    for start in range(0, len(items), _BLOCK_ITEMS):
        addresses = read_type_addresses(items, start, start + _BLOCK_ITEMS)
        is_known = np.zeros(len(addresses), bool)
        for address in classes:
            is_known |= addresses == address
        while not is_known[position := int(is_known.argmin())]:
            if len(classes) == _MAX_BULK_TYPES:
                return map(type, items)
            classes[int(addresses[position])] = type(items[start + position])
            is_known |= addresses == addresses[position]
    return classes.values()


def select_items(items: list[Any], mask: Any) -> list[Any]:
    """Return those of `items` for which the Boolean array `mask` is true."""
    if not is_bulk_list(items):
        return list(compress(items, mask.tobytes()))
    return take_items(items, np.flatnonzero(mask))


def select_strings(items: list[Any]) -> list[str]:
    """Return those of `items` whose type is exactly `str`."""
    return select_instances(items, str)


def select_instances[T](items: list[Any], cls: type[T]) -> list[T]:
    """Return those of `items` whose type is exactly `cls`."""
    if not is_bulk_list(items):
        return [item for item in items if type(item) is cls]
    is_instance = read_type_addresses(items, 0, len(items)) == id(cls)
    return items.copy() if is_instance.all() else select_items(items, is_instance)


def group_items(items: list[Any], keys_by_type: dict[type, Any]) -> TypeGroups:
    """Split `items` by the key of their type. The groups have the order of `keys_by_type`."""
    group_indexes = dict(zip(dict.fromkeys(keys_by_type.values()), count()))
    indexes_by_type = {cls: group_indexes[key] for cls, key in keys_by_type.items()}
    if not is_bulk_list(items) or len(keys_by_type) > _MAX_BULK_TYPES:
        groups: dict[Any, list[Any]] = {key: [] for key in group_indexes}
        order = list(map(indexes_by_type.__getitem__, map(type, items)))
        destinations = map(list(groups.values()).__getitem__, order)
        deque(map(list.append, destinations, items, strict=True), maxlen=0)  # a loop that runs in C
        return TypeGroups(groups, array("I", order).tobytes())
    addresses = read_type_addresses(items, 0, len(items))
    indexes = np.zeros(len(items), np.uintc)
    for cls, index in indexes_by_type.items():
        if index:
            indexes += (addresses == id(cls)) * np.uintc(index)
    groups = {key: select_items(items, indexes == index) for key, index in group_indexes.items()}
    return TypeGroups(groups, indexes.tobytes())


def find_released_items(groups: list[list[Any]], release: Callable[[], None]) -> list[list[Any]]:
    """Call `release`, and return the items of each of `groups` whose reference count it changed."""
    readers = [
        read_reference_words if is_bulk_list(group) else count_item_references for group in groups
    ]
    previous_counts = [read(group) for read, group in zip(readers, groups, strict=True)]
    release()
    # All counts are read before any is changed by a result, since groups may share items.
    counts = [read(group) for read, group in zip(readers, groups, strict=True)]
    return [
        list(compress(group, map(ne, old, new, strict=True)))
        if type(old) is list
        else select_items(group, old != new)
        for group, old, new in zip(groups, previous_counts, counts, strict=True)
    ]


def is_bulk_list(items: Sequence[Any]) -> bool:
    """Return whether `items` can be read as addresses, and is long enough to gain from it."""
    return (
        len(items) >= _MIN_BULK_ITEMS
        and type(items) is list
        and HAS_KNOWN_LAYOUTS
        and ("numpy" in sys.modules or len(items) >= _MIN_ITEMS_TO_IMPORT_NUMPY)
    )
