"""A mapping from object identity to node index.

A dict of a million nodes takes longer to fill than the nodes take to read, and needs about 100
bytes for each. Large groups are therefore kept in sorted NumPy arrays.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any, NamedTuple

lazy import numpy as np

from nbcheckpoint._cpython import view_item_addresses
from nbcheckpoint.serialization.bulk_lists import is_bulk_list, select_items

# Distinguishes live objects as `id` does, but raises no audit event.
get_identity = object.__hash__

_BULK_THRESHOLD = 5000  # objects in one group
_MISSING_INDEX = -1

type _IntArray = np.ndarray[Any, np.dtype[np.int64]]


class _SortedTable(NamedTuple):
    """Identities in ascending order, and the node index of each."""

    identities: _IntArray
    indexes: _IntArray


class IdentityIndex:
    """Consecutive indexes for distinct objects, in the order in which they were first added.

    Attributes:
        nodes: The objects, by index.
    """

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self._indexes: dict[int, int] = {}  # of the objects from small groups
        self._tables: list[_SortedTable] = []  # one for each large group

    def get_index(self, obj: Any) -> int | None:
        """Return the index of `obj`, or None if it has not been added."""
        identity = get_identity(obj)
        index = self._indexes.get(identity)
        if index is None:
            for identities, indexes in self._tables:
                position = identities.searchsorted(identity)
                if position < len(identities) and identities[position] == identity:
                    return int(indexes[position])
        return index

    def add_objects(self, group: list[Any]) -> tuple[list[Any], bytes]:
        """Assign an index to each object in `group` that has none.

        Returns:
            The new objects, and the index of each item of `group` as packed 64-bit integers.
            The bytes are empty if all items are new and distinct.
        """
        if len(group) < _BULK_THRESHOLD:
            new_objects, packed_indexes = self._add_small_group(group)
        else:
            new_objects, packed_indexes = self._add_large_group(group)
        self.nodes += new_objects
        return new_objects, packed_indexes

    def find_common_indexes(self, other: IdentityIndex) -> list[tuple[int, int]]:
        """Return the index here and the index in `other` of each object that both contain."""
        pairs = [
            (self._indexes[identity], other._indexes[identity])
            for identity in self._indexes.keys() & other._indexes.keys()
        ]
        if self._tables:
            other_tables = other._build_all_tables()
            for identities, indexes in self._tables:
                pairs += _pair_matches(indexes, _look_up_indexes(identities, other_tables))
        if other._tables:
            identities, indexes = _build_table(self._indexes)
            pairs += _pair_matches(indexes, _look_up_indexes(identities, other._tables))
        return sorted(pairs)

    def may_contain_any(self, identities: set[int]) -> bool:
        """Return False only if no object with one of `identities` has been added."""
        return bool(self._tables) or not self._indexes.keys().isdisjoint(identities)

    def _add_small_group(self, group: list[Any]) -> tuple[list[Any], bytes]:
        identities = list(map(get_identity, group))
        new_objects = dict(zip(identities, group, strict=True))
        known_indexes = {
            identity: self._indexes[identity]
            for identity in new_objects.keys() & self._indexes.keys()
        }
        if self._tables:
            queries = _create_array(new_objects, len(new_objects))
            known_indexes.update(_pair_matches(queries, _look_up_indexes(queries, self._tables)))
        for identity in known_indexes:
            del new_objects[identity]
        new_indexes = dict(zip(new_objects, count(len(self.nodes))))
        self._indexes.update(new_indexes)
        if len(new_objects) == len(group):
            return group, b""
        indexes = array("q", map((known_indexes | new_indexes).__getitem__, identities))
        return list(new_objects.values()), indexes.tobytes()

    def _add_large_group(self, group: list[Any]) -> tuple[list[Any], bytes]:
        identities = _read_identities(group)
        order = identities.argsort()  # `np.unique` would use a stable sort, which is slower.
        identities = identities[order]
        is_run_start = np.concatenate([[True], identities[1:] != identities[:-1]])
        distinct, first_positions = identities, order
        if not is_run_start.all():
            run_starts = np.flatnonzero(is_run_start)
            distinct, first_positions = (
                identities[run_starts],
                np.minimum.reduceat(order, run_starts),
            )
        indexes = _look_up_indexes(distinct, self._build_all_tables())
        is_new = indexes == _MISSING_INDEX
        new_positions = first_positions[is_new]
        is_first_occurrence = np.zeros(len(group), bool)
        is_first_occurrence[new_positions] = True
        indexes[is_new] = is_first_occurrence.cumsum()[new_positions] + len(self.nodes) - 1
        if len(new_positions):
            self._tables.append(_SortedTable(distinct[is_new], indexes[is_new]))
        if len(new_positions) == len(group):
            return group, b""
        item_indexes = np.empty(len(group), np.int64)
        item_indexes[order] = indexes[is_run_start.cumsum() - 1]
        return select_items(group, is_first_occurrence), item_indexes.tobytes()

    def _build_all_tables(self) -> list[_SortedTable]:
        """Return tables that cover all objects, including those from small groups."""
        return [*self._tables, _build_table(self._indexes)] if self._indexes else self._tables


def find_repeated_objects(
    identity_indexes: Sequence[IdentityIndex],
) -> dict[tuple[int, int], list[tuple[int, int]]]:
    """Find each object of one of `identity_indexes` that an earlier one has too, in linear time.

    Returns:
        For the position of the later one and that of the first one with such an object, the index
        of each such object in both.
    """
    if any(identity_index._tables for identity_index in identity_indexes):
        mappings = _select_repeated_entries(identity_indexes)
    else:
        mappings = [identity_index._indexes for identity_index in identity_indexes]
    pairs = defaultdict(list)
    first_positions: dict[int, int] = {}  # by identity
    for position, indexes in enumerate(mappings):
        repeated_identities = indexes.keys() & first_positions.keys()
        for identity in repeated_identities:
            first_position = first_positions[identity]
            first_index = mappings[first_position][identity]
            pairs[position, first_position].append((indexes[identity], first_index))
        if position + 1 < len(mappings):
            first_positions |= dict.fromkeys(indexes.keys() - repeated_identities, position)
    return {positions: sorted(pairs[positions]) for positions in sorted(pairs)}


def _select_repeated_entries(identity_indexes: Sequence[IdentityIndex]) -> list[dict[int, int]]:
    """Return for each of `identity_indexes`, by identity, the indexes of its shared objects."""
    table_lists = [identity_index._build_all_tables() for identity_index in identity_indexes]
    identities = np.concatenate([table.identities for tables in table_lists for table in tables])
    identities.sort(kind="stable")  # This merges the sorted runs.
    repeated = identities[1:][identities[1:] == identities[:-1]]
    mappings: list[dict[int, int]] = [{} for _ in table_lists]
    if len(repeated):
        for mapping, tables in zip(mappings, table_lists, strict=True):
            for table in tables:
                positions = repeated.searchsorted(table.identities).clip(max=len(repeated) - 1)
                is_repeated = repeated[positions] == table.identities
                indexes = np.where(is_repeated, table.indexes, _MISSING_INDEX)
                mapping.update(_pair_matches(table.identities, indexes))
    return mappings


def _build_table(indexes: dict[int, int]) -> _SortedTable:
    identities = _create_array(indexes, len(indexes))
    order = identities.argsort()
    return _SortedTable(identities[order], _create_array(indexes.values(), len(indexes))[order])


def _look_up_indexes(queries: _IntArray, tables: list[_SortedTable]) -> _IntArray:
    """Return the index in `tables` of each identity in `queries`, or `_MISSING_INDEX`."""
    results = np.full_like(queries, _MISSING_INDEX)
    for identities, indexes in tables:
        positions = identities.searchsorted(queries).clip(max=len(identities) - 1)
        is_match = identities[positions] == queries
        results[is_match] = indexes[positions[is_match]]
    return results


def _pair_matches(keys: _IntArray, indexes: _IntArray) -> Iterable[tuple[int, int]]:
    """Pair `keys` with `indexes`, omitting the pairs whose index is missing."""
    is_match = indexes != _MISSING_INDEX
    return zip(keys[is_match].tolist(), indexes[is_match].tolist(), strict=True)


def _read_identities(items: list[Any]) -> _IntArray:
    """Return the result of `get_identity`, which is a rotated address, for each of `items`."""
    if not is_bulk_list(items):
        return _create_array(map(get_identity, items), len(items))
    addresses: _IntArray = view_item_addresses(items)
    return addresses >> 4 | addresses << 60


def _create_array(items: Iterable[int], length: int) -> _IntArray:
    return np.fromiter(items, np.int64, length)
