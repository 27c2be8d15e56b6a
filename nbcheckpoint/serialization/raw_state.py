"""The raw state of a library's object: its attributes, slots and built-in items.

A library's pickle methods omit, convert or copy parts of that state. Each part counts anyway,
unless there is evidence that it is a cache or that it is valid only in this process.
"""

import gc
import re
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache, partial
from io import IOBase
from itertools import chain, islice
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodType,
    ModuleType,
    NoneType,
)
from typing import Any
from weakref import ReferenceType

from nbcheckpoint.errors import USER_CODE_ERRORS
from nbcheckpoint.serialization import pickle_protocol
from nbcheckpoint.serialization.adapter import Adapter, HandleAdapter
from nbcheckpoint.serialization.adapters.definitions import is_importable
from nbcheckpoint.serialization.adapters.resources import (
    DatabaseAdapter,
    DuckDBAdapter,
    SqliteConnectionAdapter,
)
from nbcheckpoint.serialization.attribute_analysis import AttributeAnalysis, analyze_attributes
from nbcheckpoint.serialization.pickle_protocol import REDUCE_METHODS, Reduction
from nbcheckpoint.serialization.reconstruction.containers import EmptySlot
from nbcheckpoint.serialization.reconstruction.raw_state import (
    StoredRawState,
    get_item_base,
    read_raw_attributes,
    read_raw_items,
)
from nbcheckpoint.serialization.scopes import UNBOUND, is_dunder, is_library_module
from nbcheckpoint.serialization.secret_words import may_name_secret
from nbcheckpoint.serialization.secrets import is_credential_name

SCALAR_TYPES = frozenset({NoneType, bool, int, float, complex, str, bytes})

_MAPPING_TYPES = frozenset({dict, OrderedDict, defaultdict})
_CONTAINER_TYPES = frozenset({list, tuple, set, frozenset, deque, *_MAPPING_TYPES})
_HANDLE_NAME_PATTERN = re.compile(r"(^|_)(id|uuid|pid|ident|fd|handle|ptr|pointer|address)$")
_TOKEN_PATTERN = re.compile(r"[0-9a-f]{32,}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_TIME_NAME_PATTERN = re.compile(r"time|stamp|start|last|created|_at$")
_HASH_NAME_PATTERN = re.compile(r"hash(_?val(ue)?)?_*$")
_WORD_PATTERN = re.compile(r"[a-z_]{1,24}")
_MIN_IDENTITY = 2**32  # a lower bound for almost all results of `id` and of `hash` of a string
_POINTER_RANGE = range(2**46, 2**48, 8)
# These bound only the search for a reason to leave an attribute to its library. The fingerprint
# and the pickle of an attribute cover all of it, or fail.
_MAX_PROBED_OBJECTS = 300
_MAX_PROBED_ITEMS = 16  # of one container
_MAX_TYPED_ITEMS = 1000  # Among these, one more item of each type is probed.
_MAX_REGISTRY_ITEMS = 1000

type _Location = tuple[Any, str]  # a module or class, and the name of its attribute


@dataclass
class RawState:
    """The raw state of one object. Each of its attributes is in one of the first three dicts.

    Attributes:
        attributes: The attributes to save.
        references: For each omitted attribute whose value a module or class holds, that location.
        local_attributes: The attributes that only the library's pickle methods can rebuild.
        keyed_attributes: What the fingerprint needs in addition to the library's pickle.
        items: The result of `read_raw_items`.
        has_credential: Whether one of `local_attributes` must stay off the disk.
    """

    attributes: dict[str, Any] = field(default_factory=dict)
    references: dict[str, tuple[Any, str, str]] = field(default_factory=dict)
    local_attributes: dict[str, Any] = field(default_factory=dict)
    keyed_attributes: dict[str, Any] = field(default_factory=dict)
    items: list[Any] | None = None
    has_credential: bool = False

    def to_stored(self) -> StoredRawState:
        """Return the form that `reconstructors.set_raw_state` takes."""
        kept_names = [*self.local_attributes, *self.references]
        return self.attributes, kept_names, self.items, self.references


class RawStateReader:
    """Divides the raw state of `obj`, whose class has pickled it as `reduction`.

    Args:
        get_adapter: Returns the adapter of a class.
        required_names: The attributes to save even if they seem to be local to this process.
        trusted_names: The attributes to leave to the library if `reduction` omits them.
    """

    def __init__(
        self,
        obj: Any,
        reduction: Reduction | None,
        get_adapter: Callable[[type], Adapter],
        required_names: Collection[str] = (),
        trusted_names: Collection[str] = (),
    ) -> None:
        self._obj = obj
        self._cls: type = type(obj)
        self._get_adapter = get_adapter
        self._required_names = required_names
        self._trusted_names = trusted_names
        self._attributes = read_raw_attributes(obj)
        self._pickled_attributes = _get_pickled_attributes(reduction) if reduction else {}
        self._reduction = reduction
        self._pickled_identities: set[int] | None = None
        self._handle_parts: set[int] = set()  # what the local attributes refer to

    def read_state(self) -> RawState:
        """Return the raw state."""
        state = RawState(items=read_raw_items(self._obj))
        omitted_names = []
        for name, value in self._attributes.items():
            if name in self._required_names or type(name) is not str:
                state.attributes[name] = value
            elif self._pickled_attributes.get(name, UNBOUND) is not value:
                omitted_names.append(name)
                self._add_omitted_attribute(state, name, value)
            elif id(value) in self._get_library_objects():  # `__setstate__` may look it up again.
                state.local_attributes[name] = value
            else:
                state.attributes[name] = value
        if state.local_attributes:
            self._remove_coupled_attributes(state, omitted_names)
        state.keyed_attributes = dict(sorted(state.keyed_attributes.items()))
        return state

    def read_caches(self) -> dict[str, Any]:
        """Return the value of each cache, or one that resets it. `EmptySlot` means it is unset."""
        analysis = self._analysis
        names = sorted(analysis.lazy_names | analysis.cached_properties)
        caches: dict[str, Any] = dict.fromkeys(names, EmptySlot)
        for name, value in self._attributes.items():
            if type(name) is not str or not (name in caches or analysis.is_named_cache(name)):
                continue
            if name in self._trusted_names or self._is_credential(name, value):
                caches.pop(name, None)
            elif not self._is_local_attribute(name, value):
                caches[name] = value
            elif name in analysis.initial_values and self._is_cache(name, value):
                caches[name] = analysis.initial_values[name]
            elif type(value) is dict:
                caches[name] = {}
            elif name not in analysis.cached_properties:
                caches.pop(name, None)
        return caches

    @property
    def _analysis(self) -> AttributeAnalysis:
        return analyze_attributes(self._cls)

    def _add_omitted_attribute(self, state: RawState, name: str, value: Any) -> None:
        is_keyed = not (
            value is None or self._is_cache(name, value) or self._is_clock_reading(name, value)
        )
        if name in self._trusted_names:
            state.local_attributes[name] = value
            return
        if _is_hash(name, value) and name in self._analysis.initial_values:
            state.attributes[name] = self._analysis.initial_values[name]
            return
        if location := self._get_library_objects().get(id(value)):
            state.references[name] = *location, type(value).__name__
            value = location[0].__name__, location[1]
        elif self._is_local_attribute(name, value):
            state.local_attributes[name] = value
            state.has_credential |= self._is_credential(name, value)
            is_keyed &= isinstance(self._get_adapter(type(value)), DatabaseAdapter)
        elif self._is_credential(name, value):
            state.local_attributes[name] = value
            state.has_credential = True
        else:
            state.attributes[name] = value
        if is_keyed:
            state.keyed_attributes[name] = value

    def _remove_coupled_attributes(self, state: RawState, omitted_names: list[str]) -> None:
        """Leave to the library the attributes that must be consistent with the local ones."""
        local_names = state.local_attributes.keys() & omitted_names
        coupled_names = self._analysis.find_coupled_names(local_names)
        for name, value in list(state.attributes.items()):
            is_coupled = name in coupled_names and name in omitted_names
            is_part = id(value) in self._handle_parts
            if (is_coupled or is_part) and name not in self._required_names:
                state.local_attributes[name] = state.attributes.pop(name)
        # A flag says whether a handle has been opened, which need not have happened yet.
        for name in omitted_names:
            if type(self._attributes[name]) is bool and name in state.local_attributes:
                state.keyed_attributes.pop(name, None)

    def _is_cache(self, name: str, value: Any) -> bool:
        analysis = self._analysis
        if analysis.is_named_cache(name) or _HASH_NAME_PATTERN.search(name):
            return True
        # An instance that is created on demand may be a view, or have a state of its own.
        cls: type = type(value)
        is_data = cls in SCALAR_TYPES or cls in _CONTAINER_TYPES or cls.__module__ == "numpy"
        return is_data and name in analysis.lazy_names

    def _is_credential(self, name: str, value: Any) -> bool:
        """Return whether the library may omit `value`, under `name`, to keep it off the disk."""
        if value is None or type(value) is bool:
            return False
        fields = [(name, value), (self._cls.__name__, value)]
        if isinstance(value, dict):  # It may hold the options or the headers of a connection.
            fields += islice(dict.items(value), _MAX_PROBED_ITEMS)
        return is_credential_name(name) or any(
            type(key) is str and _has_only_text(item) and may_name_secret(key)
            for key, item in fields
            if not _is_lookup_key(key, item)
        )

    def _is_clock_reading(self, name: str, value: Any) -> bool:
        is_time = type(value) in (float, datetime) and _TIME_NAME_PATTERN.search(name) is not None
        return is_time and self._analysis.reads_clock

    def _get_library_objects(self) -> dict[int, _Location | None]:
        return find_library_objects(self._cls, self._get_adapter)

    def _is_local_attribute(self, name: str, value: Any) -> bool:
        """Return whether a copy of the omitted `value` may be invalid in another process."""
        cls: type = type(value)
        if cls in SCALAR_TYPES and cls is not int and cls is not str:
            return False
        if self._pickled_identities is None:
            self._pickled_identities = _find_pickled_identities(self._reduction)
        if _is_hash(name, value) or (cls in (int, str) and _HANDLE_NAME_PATTERN.search(name)):
            return True
        if cls is str and _TOKEN_PATTERN.fullmatch(value):  # It may be random, or cover a PID.
            return True
        if cls is not int and cls is not str and self._analysis.has_hash_table:
            return id(value) not in self._pickled_identities
        return self._has_local_part(value, self._pickled_identities)

    def _has_local_part(self, value: Any, pickled_identities: set[int]) -> bool:
        library_objects = self._get_library_objects()
        uses_identities = self._analysis.uses_identities
        visited = {id(self._obj): self._obj}
        worklist = [value]
        for item in islice(worklist, _MAX_PROBED_OBJECTS):  # The list grows.
            cls: type = type(item)
            if id(item) in pickled_identities or id(item) in visited:
                continue
            if cls is int and (
                item in _POINTER_RANGE or (uses_identities and abs(item) >= _MIN_IDENTITY)
            ):
                break
            if cls in SCALAR_TYPES:
                continue
            visited[id(item)] = item
            parts = None if id(item) in library_objects else self._list_parts(item)
            if parts is None:
                # A native wrapper, such as a CSV writer, refers to a method of its buffer.
                referents = gc.get_referents(item)[:_MAX_PROBED_ITEMS]
                worklist += referents
                worklist += [part.__self__ for part in referents if _is_method(part)]
                break
            if pickle_protocol.get_native_base(cls) is object:
                analysis = analyze_attributes(cls)
                if analysis.has_hash_table and _has_default_reduce(cls):
                    break
                uses_identities |= analysis.uses_identities
            worklist += parts
        else:
            return False
        self._handle_parts.update(id(item) for item in worklist if type(item) not in SCALAR_TYPES)
        return True

    def _list_parts(self, item: Any) -> Iterable[Any] | None:
        """Return some of the objects that a pickle of `item` has, or None if `item` is local."""
        cls: type = type(item)
        if cls in _CONTAINER_TYPES:
            parts = chain.from_iterable(item.items()) if cls in _MAPPING_TYPES else item
            items = list(islice(parts, _MAX_TYPED_ITEMS))
            later_items = items[_MAX_PROBED_ITEMS:]
            items_by_type = dict(zip(map(id, map(type, later_items)), later_items, strict=True))
            return [*items[:_MAX_PROBED_ITEMS], *items_by_type.values()]
        if _is_method(item):
            return [item.__self__, getattr(item, "__func__", None)]
        if cls is partial:
            return [item.func, item.args, item.keywords]
        if cls is FunctionType or issubclass(cls, type):
            is_generated = is_library_module(_get_module_name(item)) and not is_importable(item)
            return None if is_generated and item is not NoneType else ()
        if issubclass(cls, ReferenceType):
            return None if item.__callback__ else [item()]
        adapter = self._get_adapter(cls)
        if isinstance(adapter, DatabaseAdapter):  # The library can open a file again.
            return () if _is_in_memory_database(item, adapter) else None
        is_file = issubclass(cls, IOBase) and not hasattr(cls, "getvalue")
        if is_file or cls is memoryview or isinstance(adapter, HandleAdapter):
            return None
        if (
            issubclass(cls, Iterator)
            or type(adapter).describe_object is not Adapter.describe_object
        ):
            return ()  # If the position of an iterator cannot be saved, the cell must run.
        try:
            reduction = adapter.get_reduction(item)
        except USER_CODE_ERRORS:
            return None
        if isinstance(reduction, str):
            return ()
        state = reduction.state
        fields = list(state.values()) if type(state) is dict else [state]
        return [*reduction.arguments, *fields, reduction.list_items, reduction.dict_items]


@lru_cache(maxsize=1024)
def find_library_objects(
    cls: type, get_adapter: Callable[[type], Adapter]
) -> dict[int, _Location | None]:
    """Return by `id` the location of each mutable object in the bases of `cls` and their modules.

    The location of an item of a dict or list there is None. Call `cache_clear` before each
    traversal, since the libraries may have assigned other objects.
    """
    bases = [base for base in cls.__mro__[:-1] if is_library_module(base.__module__)]
    modules = dict.fromkeys(sys.modules[base.__module__] for base in bases)
    objects: dict[int, _Location | None] = {}
    for owner in (*bases, *modules):
        for name, value in list(vars(owner).items()):
            if is_dunder(name) or not _is_copied_by_pickle(value, get_adapter):
                continue
            objects[id(value)] = objects.get(id(value)) or (owner, name)
            if type(value) in (dict, list) and len(value) <= _MAX_REGISTRY_ITEMS:
                for item in list(value.values() if type(value) is dict else value):
                    if _is_copied_by_pickle(item, get_adapter):
                        objects.setdefault(id(item), None)
    return objects


def _is_copied_by_pickle(value: Any, get_adapter: Callable[[type], Adapter]) -> bool:
    """Return whether `value` has an identity that pickling is not known to preserve."""
    cls: type = type(value)
    if issubclass(cls, (type, ModuleType, FunctionType, BuiltinFunctionType, tuple, frozenset)):
        return False
    if type(cls) is type and cls in SCALAR_TYPES:
        return False
    return cls.__hash__ in (None, object.__hash__) and get_adapter(cls).has_identity(value)


def has_all_raw_state(obj: Any, reduction: Reduction) -> bool:
    """Return whether `obj` has no built-in items, and `reduction` has each of its attributes."""
    pickled_attributes = _get_pickled_attributes(reduction)
    return not get_item_base(type(obj)) and all(
        pickled_attributes.get(name, UNBOUND) is value
        for name, value in read_raw_attributes(obj).items()
    )


def _get_pickled_attributes(reduction: Reduction) -> dict[str, Any]:
    """Return the attributes and slots that the state of `reduction` has by name."""
    state = reduction.state
    if type(state) is tuple and len(state) == 2 and type(state[1]) is dict:
        return (state[0] if type(state[0]) is dict else {}) | state[1]
    return state if type(state) is dict else {}


def _find_pickled_identities(reduction: Reduction | None) -> set[int]:
    """Return the `id` of the arguments and state of `reduction`, and of their first items."""
    level = [*reduction.arguments, reduction.state] if reduction else []
    identities = set(map(id, level))
    for _ in range(2):
        containers = (item for item in level if type(item) in (tuple, list, dict))
        groups = (item.values() if type(item) is dict else item for item in containers)
        level = list(islice(chain.from_iterable(groups), _MAX_PROBED_OBJECTS))
        identities.update(map(id, level))
    return identities


def _is_in_memory_database(connection: Any, adapter: DatabaseAdapter) -> bool:
    if isinstance(adapter, SqliteConnectionAdapter):
        return not adapter.list_files(connection)
    if not isinstance(adapter, DuckDBAdapter) or adapter.is_closed(connection):
        return False
    with connection.cursor() as cursor:  # A query on `connection` would end the user's own.
        return not cursor.sql("select count(path) from duckdb_databases()").fetchall()[0][0]


def _is_lookup_key(name: Any, value: Any) -> bool:
    """Return whether `value` is a plain word under a `name` such as `parent_key` or `sort_key`."""
    if type(name) is not str or type(value) is not str or not _WORD_PATTERN.fullmatch(value):
        return False
    qualifier = name.removesuffix("_key").strip("_")
    return bool(qualifier) and not may_name_secret(qualifier) and not is_credential_name(name)


def _has_only_text(value: Any) -> bool:
    """Return whether `value` is text, or a pair such as a user name and a password."""
    items = value if type(value) is tuple and len(value) == 2 else [value]
    return all(type(item) is str or type(item) is bytes for item in items)


def _is_hash(name: str, value: Any) -> bool:
    return type(value) is int and _HASH_NAME_PATTERN.search(name) is not None


def _is_method(value: Any) -> bool:
    return type(value) is MethodType or type(value) is BuiltinFunctionType


def _has_default_reduce(cls: type) -> bool:
    return all(REDUCE_METHODS.isdisjoint(vars(base)) for base in cls.__mro__[:-1])


def _get_module_name(definition: Any) -> Any:
    if type(definition) is FunctionType:
        return definition.__globals__.get("__name__", "builtins")
    return definition.__module__
