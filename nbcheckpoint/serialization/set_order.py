"""Preserves the iteration order of sets whose members have the same hashes in every process.

The order depends on the history of a set, which inserting its members again does not repeat. Where
it would differ, the slots of the hash table are saved. The hash of a string changes with each
process, so for a set of strings any order is one that a run could have given.
"""

import pickle
import re
from collections.abc import Iterable, Sequence
from itertools import chain, compress
from operator import eq, ne
from typing import Any

lazy import numpy as np

from nbcheckpoint._cpython import (
    DELETED_SLOT_HASH,
    HAS_KNOWN_LAYOUTS,
    SetTables,
    list_native_fields,
    pause_garbage_collection,
)
from nbcheckpoint.serialization.bulk_lists import iter_types, select_instances
from nbcheckpoint.serialization.pickle_names import reconstructor
from nbcheckpoint.serialization.reduced import Reduced
from nbcheckpoint.serialization.substring_search import contains_substring

# Four packed arrays: the length of each hash table, the slot at which its `pop` starts, a bit for
# each slot that is used or deleted, and the hash in each of those.
type SetLayouts = list[bytes]

_SET_TYPES = frozenset({set, frozenset})
# The opcodes that create a set, and a pattern that excludes a set whose first member is a string.
_SET_PATTERNS = {
    pickle.EMPTY_SET + pickle.MEMOIZE + pickle.MARK: rb"(?s)\x8f\x94\((?!\x8c.(?!numpy))",
    pickle.FROZENSET + pickle.MEMOIZE: rb"\x91\x94",
}
_INTEGER_TYPES = frozenset({int, bool, type(None)})
_NUMPY_NUMBER_PREFIXES = ("int", "uint", "float")
_MIN_UNTESTED_LENGTH = 10_000  # Saving the layout of such a set is faster than testing its order.


def has_stable_order(sets: Sequence[Any]) -> bool:
    """Return whether `sets` are built-in sets of numbers, None and tuples of those, without NaN."""
    if not _SET_TYPES.issuperset(map(type, sets)):
        return False
    members = list(chain.from_iterable(sets))
    while classes := set(iter_types(members)) - _INTEGER_TYPES:
        if not all(map(_may_have_stable_hash, classes)):
            return False
        if classes != {tuple} and not all(map(eq, members, members, strict=True)):
            return False  # The hash of a NaN is its address.
        if tuple not in classes:
            break
        members = list(chain.from_iterable(select_instances(members, tuple)))
    return True


def _may_have_stable_hash(cls: type) -> bool:
    is_numpy_number = cls.__module__ == "numpy" and cls.__name__.startswith(_NUMPY_NUMBER_PREFIXES)
    return is_numpy_number or cls in (tuple, float, *_INTEGER_TYPES)


def read_set_layouts(sets: Iterable[Any]) -> tuple[list[Any], SetLayouts] | None:
    """Return the distinct `sets` whose order a copy may lack, and their layouts; None if none."""
    candidates = _select_candidates(sets) if HAS_KNOWN_LAYOUTS else []
    large_sets = [members for members in candidates if len(members) >= _MIN_UNTESTED_LENGTH]
    small_sets = [members for members in candidates if len(members) < _MIN_UNTESTED_LENGTH]
    copies = map(set, map(iter, small_sets))
    is_reordered = map(ne, map(list, small_sets), map(list, copies), strict=True)
    selected = [*large_sets, *compress(small_sets, is_reordered)]
    if not has_stable_order(selected):
        selected = [members for members in selected if has_stable_order([members])]
    if not selected:
        return None
    with pause_garbage_collection():
        tables = SetTables(selected)
    is_used = tables.slots[:, 0] != 0
    arrays = tables.slot_counts, tables.fingers, np.packbits(is_used), tables.slots[:, 1][is_used]
    return selected, [array.tobytes() for array in arrays]


def _select_candidates(sets: Iterable[Any]) -> list[Any]:
    """Return those of `sets` that have an order, and whose first member may have a stable hash."""
    ordered_sets = [members for members in sets if len(members) > 1]
    classes = list(map(type, map(next, map(iter, ordered_sets))))
    stable_classes = set(filter(_may_have_stable_hash, set(classes)))
    return list(compress(ordered_sets, map(stable_classes.__contains__, classes)))


@reconstructor
def restore_set_layouts(sets: list[Any], layouts: SetLayouts) -> None:
    """Give `sets` the hash tables `layouts`, unless their members now have other hashes."""
    if not HAS_KNOWN_LAYOUTS:
        return
    packed_counts, packed_fingers, packed_flags, packed_hashes = layouts
    slot_counts, fingers, hashes = (
        np.frombuffer(data, np.int64) for data in (packed_counts, packed_fingers, packed_hashes)
    )
    used_indexes = np.flatnonzero(np.unpackbits(np.frombuffer(packed_flags, np.uint8)))
    slots = np.zeros((slot_counts.sum(), 2), np.int64)
    slots[used_indexes, 1] = hashes
    with pause_garbage_collection():
        tables = SetTables(sets)
        sources, source_sets = _sort_members(
            tables.slots, np.flatnonzero(tables.slots[:, 0]), tables.slot_counts
        )
        targets, target_sets = _sort_members(slots, used_indexes, slot_counts)
        members = tables.slots.take(sources, axis=0)
        has_same_counts = np.array_equal(source_sets, target_sets)
        if has_same_counts and np.array_equal(members[:, 1], slots[:, 1][targets]):
            slots[:, 0][targets] = members[:, 0]
            tables.replace_slots(slots, slot_counts, fingers)


def _sort_members(slots: Any, used_indexes: Any, slot_counts: Any) -> tuple[Any, Any]:
    """Return the `used_indexes` of `slots` that are not deleted, and the index of each one's set.

    They are ordered by set and then by hash. `slot_counts` has the length of each set's table.
    """
    hashes = slots[:, 1][used_indexes]
    is_member = hashes != DELETED_SLOT_HASH
    indexes = used_indexes[is_member]
    set_indexes = slot_counts.cumsum().searchsorted(indexes, side="right")
    order = hashes[is_member].argsort()
    return indexes[order[set_indexes[order].argsort(kind="stable")]], set_indexes


def append_set_layouts(pickler: Any, node_table: list[Any]) -> None:
    """Extend the stream of the finished `StatePickler` `pickler`, so that sets keep their order.

    Pickle offers no hook for a built-in set, so they are found in the memo.

    Args:
        node_table: The live objects in the memo, which are not part of the stream.
    """
    frames = [chunk for chunk in pickler.chunks if type(chunk) is bytes]
    if not any(
        contains_substring(frame, opcodes) and re.search(pattern, frame)
        for frame in frames
        for opcodes, pattern in _SET_PATTERNS.items()
    ):
        return
    objects = list_native_fields(pickler)
    sets = select_instances(objects, set) + select_instances(objects, frozenset)
    live_identities = set(map(id, node_table)) if sets else set()
    if arguments := read_set_layouts([item for item in sets if id(item) not in live_identities]):
        # A second pickle with the same memo takes the place of STOP, and then removes its result.
        pickler.chunks[-1] = pickler.chunks[-1][:-1] + pickle.NONE
        pickler.dump(Reduced((restore_set_layouts, arguments)))
        pickler.chunks[-1] = pickler.chunks[-1][:-1] + pickle.POP
        pickler.chunks.append(pickle.POP + pickle.STOP)
