"""Inspection of objects and classes through the pickle protocol.

Pickle rebuilds a subclass of a built-in type through its own `__new__`, `__init__`, `append` or
`__setitem__`, which would convert or count its content a second time. `reduce_builtin_subclass`
uses only the methods of the built-in type.
"""

import copyreg
import dis
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sized
from functools import cached_property, lru_cache
from itertools import chain, islice
from types import FunctionType
from typing import Any, NamedTuple

import cloudpickle

from nbcheckpoint._cpython import get_slot_names, has_instance_dict, is_python_class
from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization import reconstructors
from nbcheckpoint.serialization.reconstruction.containers import CONTAINER_BASES, read_slots
from nbcheckpoint.serialization.scopes import is_dunder, is_library_module

PICKLE_PROTOCOL = 5
# The methods through which a class controls what is pickled of its instances.
REDUCE_METHODS = frozenset({"__reduce_ex__", "__reduce__", "__getstate__"})
# Those, and the method through which it controls how they are unpickled.
PICKLE_METHODS = REDUCE_METHODS | {"__setstate__"}

_CLOUDPICKLE_REDUCERS = cloudpickle.Pickler.dispatch_table.maps[0]
_IMMUTABLE_BASES = (int, float, str, bytes, tuple, frozendict)
# The methods that pickle may call to read or rebuild a list or a dict.
CONTAINER_METHODS = frozenset(
    {"__new__", "__init__", "__getattr__", "__iter__", "__setitem__"}
    | {"append", "extend", "items", "clear"}
)
# Computing this property of transformers' `TrainingArguments` again resets accelerate's state.
_STATEFUL_PROPERTIES = frozenset({"_setup_devices"})
_MAX_ITEMS_BEYOND_LENGTH = 1000
_MAX_UNSIZED_ITEMS = 1_000_000


class Reduction(NamedTuple):
    """All six fields of a `__reduce__` value, with lists in place of iterators."""

    constructor: Callable[..., Any]
    arguments: tuple[Any, ...]
    state: Any
    list_items: list[Any] | None
    dict_items: list[tuple[Any, Any]] | None
    state_setter: Callable[[Any, Any], Any] | None

    def to_reduce_value(self) -> tuple[Any, ...]:
        """Return the tuple that a pickler takes."""
        list_items = None if self.list_items is None else iter(self.list_items)
        dict_items = None if self.dict_items is None else iter(self.dict_items)
        return *self[:3], list_items, dict_items, self.state_setter


def get_dispatch_table() -> dict[type, Any]:
    """Return cloudpickle's reducers as a dict. Its `ChainMap` runs Python code for each object."""
    return {**copyreg.dispatch_table, **_CLOUDPICKLE_REDUCERS}


def get_native_base(cls: type) -> type:
    """Return the first class in the MRO of `cls` that is implemented in C."""
    return next(base for base in cls.__mro__ if not is_python_class(base))


def has_only_attributes(cls: type) -> bool:
    """Return whether instances of `cls` have no state outside their `__dict__`."""
    return get_native_base(cls) is object and not get_slot_names(cls)


@lru_cache(maxsize=4096)
def has_user_reduce(cls: type) -> bool:
    """Return whether user code defines `__reduce__` or `__reduce_ex__` for `cls`."""
    return any(
        "__reduce__" in vars(base) or "__reduce_ex__" in vars(base)
        for base in cls.__mro__
        if not is_library_module(base.__module__)
    )


@lru_cache(maxsize=4096)
def has_computed_state(cls: type) -> bool:
    """Return whether the `__setstate__` of `cls` assigns what `cls` makes a read-only property."""
    setter = getattr(cls, "__setstate__", None)
    if type(setter) is not FunctionType:
        return False
    descriptors = (
        getattr(cls, instruction.argval, None)
        for instruction in dis.get_instructions(setter)
        if instruction.opname == "STORE_ATTR"
    )
    return any(isinstance(member, property) and not member.fset for member in descriptors)


@lru_cache(maxsize=4096)
def get_cached_attributes(cls: type, known_names: tuple[str, ...]) -> frozenset[str]:
    """Return `known_names` and the cached properties that `cls` has from a library.

    A library is trusted to keep its cached properties consistent. The user's own are state.
    """
    return frozenset(known_names).union(
        name
        for base in cls.__mro__
        if is_library_module(base.__module__)
        for name, attribute in vars(base).items()
        if type(attribute) is cached_property and name not in _STATEFUL_PROPERTIES
    )


def reduce_object(obj: Any) -> str | Reduction:
    """Return the reduction of `obj`, or its name if it is pickled as a global.

    Raises:
        UnsupportedObjectError: The reduction has an infinite iterator of items.
    """
    cls: Any = type(obj)
    reducer = _CLOUDPICKLE_REDUCERS.get(cls)
    # Importing dask registers reducers that add the traceback and the chain of each exception.
    if not reducer and not issubclass(cls, BaseException):
        reducer = copyreg.dispatch_table.get(cls) or _find_proxied_reducer(obj)
    fields = reducer(obj) if reducer else cls.__reduce_ex__(obj, PICKLE_PROTOCOL)
    return parse_reduce_value(obj, fields)


def may_be_proxy(cls: type) -> bool:
    """Return whether `cls` may forward all attributes, even `__class__`, to another object."""
    return type(cls.__getattribute__) is FunctionType


def reduce_proxy(obj: Any) -> Any:
    """Return the `__reduce__` value of what `obj` wraps if `copyreg` has one, or else None.

    Pickle would forward `__reduce_ex__`, which a type such as `re.Pattern` does not support.
    """
    reducer = _find_proxied_reducer(obj)
    return reducer(obj) if reducer else None


def _find_proxied_reducer(obj: Any) -> Callable[[Any], Any] | None:
    is_proxy = may_be_proxy(type(obj)) and obj.__class__ is not type(obj)
    return copyreg.dispatch_table.get(obj.__class__) if is_proxy else None


def parse_reduce_value(obj: Any, fields: str | tuple[Any, ...]) -> str | Reduction:
    """Return the `__reduce__` value `fields` of `obj` in the form that `reduce_object` returns."""
    if isinstance(fields, str):
        return fields
    padded_fields: tuple[Any, ...] = (*fields, None, None, None, None)
    constructor, arguments, state, items, pairs, setter = padded_fields[:6]
    return Reduction(
        constructor,
        arguments,
        state,
        None if items is None else _collect_items(obj, items),
        None if pairs is None else _collect_items(obj, pairs),
        setter,
    )


@lru_cache(maxsize=4096)
def may_be_sentinel(cls: Any) -> bool:
    """Return whether an instance of `cls` may be a library's sentinel, such as `MISSING`."""
    return (
        cls.__reduce__ is object.__reduce__
        and cls.__reduce_ex__ is object.__reduce_ex__
        and is_library_module(cls.__module__)
        and has_only_attributes(cls)
    )


def reduce_sentinel(obj: Any) -> tuple[Any, ...] | None:
    """Return a `__reduce__` value that preserves the identity of a library's sentinel `obj`.

    Return None unless `obj` has no state and is a global of the module of its class.
    """
    cls: Any = type(obj)
    if may_be_sentinel(cls) and not getattr(obj, "__dict__", None):
        return reduce_module_attribute(cls.__module__, obj)
    return None


def reduce_module_attribute(module_name: str, obj: Any) -> tuple[Any, ...] | None:
    """Return a `__reduce__` value that gets `obj` from `module_name`, or None if it is absent."""
    module = sys.modules[module_name]
    for name, value in vars(module).items():
        if value is obj:
            return getattr, (module, name)
    return None


def get_class_dicts(cls: type) -> dict[int, tuple[type, str]]:
    """Return the owner and name of each dict that a library's base of `cls` holds, by its `id`."""
    if not has_instance_dict(cls):
        return {}
    return {
        id(value): (base, name)
        for base in cls.__mro__
        if is_library_module(base.__module__)
        for name, value in vars(base).items()
        if type(value) is dict and not is_dunder(name)
    }


def reduce_shared_state(
    class_dicts: dict[int, tuple[type, str]], reducer: Callable[[Any], Any] | None, obj: Any
) -> Any:
    """Return the `__reduce__` value of `obj`, whose `__dict__` may be one of `class_dicts`.

    All instances of such a class share their state, which a copy of `obj` would not. Any other
    `obj` is left to `reducer`, or to pickle if that is None.
    """
    attributes = object.__getattribute__(obj, "__dict__")
    if location := class_dicts.get(id(attributes)):
        state = (*location, dict(attributes))
        return object.__new__, (type(obj),), state, None, None, reconstructors.share_class_state
    return reducer(obj) if reducer else NotImplemented


def _find_builtin_base(cls: type) -> Any:
    """Return the built-in type that must rebuild instances of `cls`, or None if pickle can."""
    base = get_native_base(cls)
    # The pickle of a `defaultdict` omits its attributes, and passes its factory to `__init__`.
    if is_library_module(cls.__module__) and (base is not defaultdict or cls is defaultdict):
        return None
    builtin_identities = set(map(id, (*base.__mro__, Counter)))
    namespaces = [vars(owner) for owner in cls.__mro__ if id(owner) not in builtin_identities]
    if not all(map(PICKLE_METHODS.isdisjoint, namespaces)):
        return None
    if base in _IMMUTABLE_BASES:
        # A class that defines both methods, as a named tuple does, is pickled correctly.
        converts_arguments = any(
            "__new__" in namespace and "__getnewargs__" not in namespace for namespace in namespaces
        )
        return base if converts_arguments else None
    has_overrides = issubclass(cls, Counter) or not all(
        map(CONTAINER_METHODS.isdisjoint, namespaces)
    )
    if base in (list, dict) and not has_overrides:
        return None  # Pickle is correct, and faster.
    return base if base in CONTAINER_BASES else None


get_builtin_base: Callable[[type], Any] = lru_cache(maxsize=4096)(_find_builtin_base)


def reduce_builtin_subclass(obj: Any) -> tuple[Any, ...]:
    """Return the `__reduce__` value of `obj`, for whose class `get_builtin_base` has a result."""
    cls = type(obj)
    base = get_builtin_base(cls)
    arguments = base.__getnewargs__(obj) if base in _IMMUTABLE_BASES else ()
    return (
        reconstructors.create_subclass_instance,
        (base, cls, *arguments),
        get_subclass_state(obj),
        None,
        None,
        reconstructors.fill_subclass_instance,
    )


def get_subclass_state(obj: Any) -> tuple[Any, ...]:
    """Return the state of `obj` in the form that `reconstructors.fill_subclass_instance` takes.

    The fields are the built-in base, the class, the items, the `maxlen` or `default_factory`, the
    attributes and, if the class has any, the slots.
    """
    cls = type(obj)
    base = get_builtin_base(cls)
    items = None
    if issubclass(base, dict):  # A list of pairs would take three times as long to save.
        items = list(chain.from_iterable(base.items(obj)))
    elif base in CONTAINER_BASES:
        items = list(base.__iter__(obj))
    option = None
    if base is deque:
        option = obj.maxlen
    elif base is defaultdict:
        option = obj.default_factory
    attributes = vars(obj) if has_instance_dict(cls) else {}
    state = base, cls, items, option, obj if attributes is obj else dict(attributes)
    return (*state, read_slots(obj)) if get_slot_names(cls) else state


def _collect_items(obj: Any, iterator: Iterator[Any]) -> list[Any]:
    """Return the items of `iterator`, which comes from the `__reduce__` value of `obj`."""
    limit = len(obj) + _MAX_ITEMS_BEYOND_LENGTH if isinstance(obj, Sized) else _MAX_UNSIZED_ITEMS
    items = list(islice(iterator, limit))
    if len(items) == limit:
        raise UnsupportedObjectError(f"a {type(obj).__name__} yields an unbounded number of items")
    return items
