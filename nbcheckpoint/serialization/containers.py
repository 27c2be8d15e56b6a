"""Fast paths for plain containers: bulk reads, in-place fills, and small trees of built-in values.

A plain container is a built-in collection, or an instance whose state is only its attributes and
slots. Any number of containers of one type can be read without running Python code for each.
An atom is an instance of one of `ATOMIC_TYPES`.
"""

import datetime
import decimal
import json
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Container, Iterator
from functools import lru_cache, partial, reduce
from itertools import chain, compress, repeat
from operator import iadd
from types import FunctionType, MemberDescriptorType
from typing import Any, NamedTuple

from nbcheckpoint._cpython import get_slot_names, has_instance_dict
from nbcheckpoint.serialization import reconstructors
from nbcheckpoint.serialization.adapter import Adapter, RecordAdapter, ScalarAdapter
from nbcheckpoint.serialization.adapters.raw_state import RawStateAdapter
from nbcheckpoint.serialization.adapters.registry import get_adapter
from nbcheckpoint.serialization.adapters.stdlib import sort_set_members
from nbcheckpoint.serialization.pickle_protocol import (
    PICKLE_METHODS,
    REDUCE_METHODS,
    get_dispatch_table,
    get_native_base,
)
from nbcheckpoint.serialization.reconstruction.containers import read_slot
from nbcheckpoint.serialization.scopes import is_library_module

# The items of several containers, by role: for dicts, all their keys and all their values.
type Columns = list[list[Any]]
# The number of items that each container has in each column, and the columns.
type ColumnTable = tuple[list[int], Columns]

# The immutable types whose instances are hashed by value and not traversed.
ATOMIC_TYPES = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, decimal.Decimal}
    | {datetime.date, datetime.datetime, datetime.time, datetime.timedelta}
)

_MAX_TREE_ITEMS = 1000
_MAX_JSON_CONTAINERS = 199
_MAX_JSON_STRING_LENGTH = 10_000
_MAX_JSON_TEXT_LENGTH = 32_000  # of all strings in one value. Pickle is several times as fast.
_NEW_ARGUMENT_METHODS = ("__getnewargs__", "__getnewargs_ex__")
_TREE_TAGS: dict[type, str] = {list: "[", tuple: "(", dict: "{"}

_concatenate = chain.from_iterable


def has_exact_type(value: object, types: Container[type]) -> bool:
    """Return whether the type of `value` is among the built-in `types`, and run no metaclass."""
    return type(type(value)) is type and type(value) in types


class ContainerAccessor(NamedTuple):
    """The functions that read and write plain containers of one type.

    Attributes:
        read_table: Reads a list of containers.
        fill: Replaces the content of a container by a list of items. None for an immutable type.
        select_columns: Takes containers and their columns, and returns the columns to traverse.
        has_identity: False if a container is read again at each occurrence, and is not a node.
    """

    read_table: Callable[[list[Any]], ColumnTable]
    fill: Callable[[Any, list[Any]], None] | None = None
    select_columns: Callable[[list[Any], Columns], Columns] = lambda _, columns: columns
    has_identity: bool = True

    def read_items(self, obj: Any) -> list[Any]:
        """Return the items of the container `obj`, in the form that `fill` takes."""
        return _interleave_columns(self.read_table([obj])[1])


@lru_cache(maxsize=4096)
def _create_accessor(cls: type) -> ContainerAccessor | None:
    """Return the accessor for instances of `cls`, or None if they are not plain containers."""
    if cls in _BUILTIN_ACCESSORS:
        return _BUILTIN_ACCESSORS[cls]
    adapter = get_adapter(cls)
    if isinstance(adapter, ScalarAdapter):
        return ContainerAccessor(partial(_read_scalars, adapter.describe_value), has_identity=False)
    if not _is_directly_readable(cls, adapter):
        return None
    has_dict = has_instance_dict(cls)
    slot_names = get_slot_names(cls)
    if not has_dict and not slot_names:
        return ContainerAccessor(_read_named_tuples) if get_native_base(cls) is tuple else None
    has_ordinary_slots = all(
        type(getattr(cls, name, None)) is MemberDescriptorType for name in slot_names
    )
    if get_native_base(cls) is object and has_ordinary_slots:
        return ContainerAccessor(
            partial(_read_instances, has_dict, slot_names),
            reconstructors.fill_instance,
            _select_instance_columns,
        )
    return None


get_accessor: Callable[[type], ContainerAccessor | None] = _create_accessor
clear_accessor_cache = _create_accessor.cache_clear


def get_instance_reducer(cls: type) -> Callable[[Any], Any] | None:
    """Return a reducer that bypasses the attribute hooks of `cls`.

    Pickle would call `__getattr__` or `__setattr__` on a partly built instance, or `__new__`
    without its arguments. Return None if `cls` has no such hook, or controls its own pickling.
    A library's class gets a reducer only if pickle could not load it because of `__getattr__`.
    """
    if is_library_module(cls.__module__) and not _has_failing_getattr(cls):
        return None
    names = set(_concatenate(map(vars, cls.__mro__[:-1])))
    has_hooks = "__getattr__" in names or ("__setattr__" in names and get_slot_names(cls))
    if type(cls.__new__) is FunctionType and names.isdisjoint(_NEW_ARGUMENT_METHODS):
        constructor: Any = cls.__new__
        required_count = constructor.__code__.co_argcount - len(constructor.__defaults__ or ())
        has_hooks = has_hooks or required_count > 1
    if not has_hooks or names & PICKLE_METHODS or get_native_base(cls) is not object:
        return None
    accessor = get_accessor(cls)
    if not accessor:
        return None
    fill = reconstructors.fill_instance
    return lambda obj: (object.__new__, (cls,), accessor.read_items(obj), None, None, fill)


def _has_failing_getattr(cls: Any) -> bool:
    """Return whether pickle's lookup of `__setstate__` raises on an empty instance of `cls`."""
    namespaces = list(map(vars, cls.__mro__))
    if not any("__getattr__" in namespace for namespace in namespaces):
        return False
    has_finalizer = any("__del__" in namespace for namespace in namespaces)
    if has_finalizer or cls in get_dispatch_table() or not get_accessor(cls):
        return False
    try:
        hasattr(object.__new__(cls), "__setstate__")
    except Exception:  # It is usually a `RecursionError`.
        return True
    return False


def copy_contents(target: Any, source: Any) -> bool:
    """Copy the items of `source` into `target`, if both are mutable plain containers of one type.

    Return whether they are.
    """
    accessor = get_accessor(type(target)) if type(target) is type(source) else None
    if not accessor or not accessor.fill:
        return False
    accessor.fill(target, accessor.read_items(source))
    return True


def iterate_rows(table: ColumnTable) -> Iterator[list[Any]]:
    """Yield the items of each container in `table`, in the form that `fill` takes."""
    counts, columns = table
    items = _interleave_columns(columns)
    start = 0
    for count in counts:
        end = start + count * len(columns)
        yield items[start:end]
        start = end


def flatten_tree(value: Any) -> tuple[list[Any], list[Any]] | None:
    """Describe a small tree of lists, tuples, dicts and atoms, faster than an `ObjectGraph` does.

    Returns:
        Tokens that determine `value`, and its mutable containers. None for any other `value`.
    """
    tokens = [value]
    mutable_containers = []
    for index, item in enumerate(tokens):
        cls = type(item)
        try:
            if cls in ATOMIC_TYPES:
                continue
        except TypeError:  # Its metaclass defines `__eq__`, so the class is unhashable.
            return None
        if cls not in _TREE_TAGS or len(tokens) + len(item) > _MAX_TREE_ITEMS:
            return None
        tokens[index] = _TREE_TAGS[cls], len(item)
        tokens += item
        if cls is dict:
            tokens += item.values()
        if cls is not tuple:
            mutable_containers.append(item)
    return tokens, mutable_containers


def find_json_containers(value: Any) -> list[Any] | None:
    """Return the lists and dicts in `value` if it is small and JSON preserves it, or else None."""
    worklist = [value]
    json_containers = []
    text_length = 0
    for item in worklist:
        cls = type(item)
        if cls is list or cls is dict:
            if len(worklist) + len(item) > _MAX_TREE_ITEMS:
                return None
            if cls is dict and not all(type(key) is str for key in item):
                return None
            json_containers.append(item)
            worklist += [*item, *item.values()] if cls is dict else item
        elif not _is_json_scalar(item):
            return None
        elif cls is str:
            text_length += len(item)
            if text_length > _MAX_JSON_TEXT_LENGTH:
                return None
    return json_containers if len(json_containers) <= _MAX_JSON_CONTAINERS else None


def encode_json_values(values: dict[str, Any]) -> bytes:
    """Return the content of the JSON file for `values`, which `find_json_containers` accepts."""
    return json.dumps(values).encode()


def _is_json_scalar(value: Any) -> bool:
    cls = type(value)
    if cls is str:
        return len(value) <= _MAX_JSON_STRING_LENGTH and (
            value.isascii() or json.loads(json.dumps(value)) == value
        )
    if cls is int:
        return bool(abs(value) < 2**63)
    return math.isfinite(value) if cls is float else cls is bool or value is None


def _interleave_columns(columns: Columns) -> list[Any]:
    return columns[0] if len(columns) == 1 else list(_concatenate(zip(*columns, strict=True)))


def _is_directly_readable(cls: type, adapter: Adapter) -> bool:
    """Return whether the state of an instance of `cls` is exactly its attributes, slots and items.

    A `__getstate__` of the user's is ignored, because what it omits still affects results.
    """
    library_reducer_count = sum(
        not REDUCE_METHODS.isdisjoint(vars(base))
        for base in cls.__mro__[:-1]
        if is_library_module(base.__module__)
    )
    return (
        (type(adapter), library_reducer_count)
        in ((Adapter, 0), (RawStateAdapter, 0), (RecordAdapter, 1))
        and not adapter.get_cached_attributes(cls)
        and cls.__getattribute__ is get_native_base(cls).__getattribute__
    )


def _read_sequences(group: list[Any]) -> ColumnTable:
    return list(map(len, group)), [reduce(iadd, group, [])]


def _read_named_tuples(group: list[Any]) -> ColumnTable:
    counts = list(map(tuple.__len__, group))
    return counts, [list(map(type, group[:1])), list(_concatenate(map(tuple.__iter__, group)))]


def _read_scalars(describe_value: Callable[[Any], Any], group: list[Any]) -> ColumnTable:
    return [len(group)], [[type(group[0])], list(map(describe_value, group))]


def _read_dicts(base: Any, group: list[Any]) -> ColumnTable:
    counts = list(map(len, group))
    nonempty = group if all(counts) else list(compress(group, counts))
    # One C call reads both columns, so that no other thread can run between them. Extending a list
    # by a dict or a view is faster than iterating over it.
    sources = nonempty, map(base.values, nonempty)
    return counts, list(map(reduce, (iadd, iadd), sources, ([], []), strict=True))


def _read_special_dicts(group: list[Any]) -> ColumnTable:
    """Read each `OrderedDict`, `defaultdict` or `Counter` as its extra state and its items."""
    return _read_sequences(
        [(_get_extra_state(mapping), *_concatenate(mapping.items())) for mapping in group]
    )


def _get_extra_state(mapping: Any) -> Any:
    return mapping.default_factory if type(mapping) is defaultdict else vars(mapping) or None


def _read_instances(has_dict: bool, slot_names: list[str], group: list[Any]) -> ColumnTable:
    """Read the class, the `__dict__` and each slot of the instances in `group` as columns."""
    columns: Columns = [list(map(type, group))]
    columns.append(list(map(vars, group)) if has_dict else [None] * len(group))
    for name in slot_names:
        try:
            columns.append(list(map(object.__getattribute__, group, repeat(name))))
        except AttributeError:
            columns.append(list(map(read_slot, group, repeat(name))))
    return [1] * len(group), columns


def _select_instance_columns(_group: list[Any], columns: Columns) -> Columns:
    """Return `columns` with the class, which all instances share, listed only once."""
    return [columns[0][:1], *columns[1:]]


def _select_set_columns(group: list[Any], _columns: Columns) -> Columns:
    """Return the members of the sets in `group`, in an order that does not depend on hashes."""
    return [sort_set_members(group)]


_BUILTIN_ACCESSORS: dict[type, ContainerAccessor] = {
    tuple: ContainerAccessor(_read_sequences, has_identity=False),
    list: ContainerAccessor(_read_sequences, reconstructors.fill_list),
    set: ContainerAccessor(_read_sequences, reconstructors.fill_set, _select_set_columns),
    dict: ContainerAccessor(partial(_read_dicts, dict), reconstructors.fill_dict),
    frozendict: ContainerAccessor(partial(_read_dicts, frozendict), has_identity=False),
    **dict.fromkeys(
        (OrderedDict, defaultdict, Counter),
        ContainerAccessor(_read_special_dicts, reconstructors.fill_special_dict),
    ),
}
