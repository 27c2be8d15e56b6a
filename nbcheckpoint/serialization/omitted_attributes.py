"""Detection of the attributes that an object's `__getstate__` or `__reduce__` leaves out.

A library omits its own caches and handles on purpose, and rebuilds them. It cannot rebuild what it
does not know: the attributes of a user's subclass, attributes set from outside, and callbacks.
"""

from collections.abc import Iterator
from functools import lru_cache, partial
from types import FunctionType, MethodType
from typing import Any

from nbcheckpoint._cpython import has_instance_dict
from nbcheckpoint.serialization import reconstructors
from nbcheckpoint.serialization.pickle_names import list_type_keys
from nbcheckpoint.serialization.pickle_protocol import REDUCE_METHODS, Reduction
from nbcheckpoint.serialization.scopes import UNBOUND, is_library_module

_MAX_CALLBACK_DEPTH = 2  # containers around a callback, as in `{event: [callback]}`
_CONTAINER_TYPES = (dict, list, tuple)
_SCALAR_TYPE_IDENTITIES = frozenset(map(id, (bool, int, float, str, bytes)))
# By type key, an attribute that a library resets in its pickles and does not rebuild.
_RESET_ATTRIBUTES = {
    "lightning.LightningModule": "_trainer",
    "pytorch_lightning.LightningModule": "_trainer",
}


@lru_cache(maxsize=4096)
def may_omit_attributes(cls: type) -> bool:
    """Return whether instances of `cls` have a `__dict__` that their pickle may not cover."""
    methods = [
        vars(base)[name] for base in cls.__mro__[:-1] for name in REDUCE_METHODS & vars(base).keys()
    ]
    if is_library_module(cls.__module__):
        methods = [method for method in methods if type(method) is FunctionType]
    return bool(methods) and has_instance_dict(cls)


@lru_cache(maxsize=4096)
def has_user_reducer(cls: type) -> bool:
    """Return whether user code defines one of `REDUCE_METHODS` for `cls`."""
    return any(
        not REDUCE_METHODS.isdisjoint(vars(base))
        for base in cls.__mro__
        if not is_library_module(base.__module__)
    )


@lru_cache(maxsize=4096)
def get_subclass_attributes(cls: type) -> frozenset[str]:
    """Return the attributes that the user's methods of `cls` assign, and no library's do."""
    user_names: set[str] = set()
    library_names: set[str] = set()
    for base in cls.__mro__:
        names = library_names if is_library_module(base.__module__) else user_names
        names.update(vars(base).get("__static_attributes__", ()))
    return frozenset(user_names - library_names)


def find_omitted_attributes(obj: Any, reduction: Reduction) -> dict[str, Any]:
    """Return the attributes of `obj` that are state although `reduction` lacks them, by name."""
    cls: type = type(obj)
    if not may_omit_attributes(cls):
        return {}
    attributes = object.__getattribute__(obj, "__dict__")
    state = reduction.state
    if type(state) is tuple and state:  # The attributes precede the slots.
        state = state[0]
    if attributes is obj or attributes is state:
        return {}
    saved_attributes = state if type(state) is dict else {}
    omitted = {
        name: value
        for name, value in attributes.items()
        if saved_attributes.get(name, UNBOUND) is not value
        and type(name) is str
        and (_is_user_attribute(cls, name, name in saved_attributes) or has_user_callback(value))
    }
    return dict(sorted(omitted.items()))


def select_required_names(cls: type, attributes: dict[str, Any]) -> set[str]:
    """Return the names among the omitted `attributes` of a `cls` that a pickle must not lack."""
    subclass_names = get_subclass_attributes(cls)
    reset_names = set(map(_RESET_ATTRIBUTES.get, list_type_keys(cls))) if attributes else ()
    return {
        name
        for name, value in attributes.items()
        if name in subclass_names or name in reset_names or has_user_callback(value)
    }


def add_attributes(obj: Any, reduction: Reduction, attributes: dict[str, Any]) -> Reduction:
    """Return a reduction of `obj` that sets `attributes` after the state of `reduction`."""
    if not attributes:
        return reduction
    state = (reduction.state, reduction.state_setter, type(obj).__name__, attributes)
    return reduction._replace(state=state, state_setter=reconstructors.set_state_and_attributes)


def _is_user_attribute(cls: type, name: str, is_converted: bool) -> bool:
    """Return whether the attribute `name` of an instance of `cls` belongs to user code.

    Args:
        is_converted: Whether the pickled state has another object under `name`.
    """
    if is_converted and not has_user_reducer(cls):
        # The library knows of this attribute.
        return name in map(_RESET_ATTRIBUTES.get, list_type_keys(cls))
    if name in get_subclass_attributes(cls):
        return True
    may_be_foreign = has_user_reducer(cls) or not name.startswith("_")
    return may_be_foreign and name not in _get_library_names(cls)


@lru_cache(maxsize=1024)
def _get_library_names(cls: type) -> frozenset[str]:
    """Return the names that the library's bases of `cls` define or mention in their methods."""
    names: set[str] = set()
    for base in cls.__mro__:
        if is_library_module(base.__module__):
            names.update(iterate_mentioned_names(base))
    return frozenset(names)


def iterate_mentioned_names(cls: type) -> Iterator[str]:
    """Yield the names that `cls` itself defines, or mentions in its methods."""
    namespace = vars(cls)
    yield from namespace
    yield from namespace.get("__static_attributes__", ())
    for member in namespace.values():
        if type(member) is FunctionType:
            code = member.__code__
            yield from code.co_names
            yield from (constant for constant in code.co_consts if type(constant) is str)


def has_user_callback(value: Any, depth: int = _MAX_CALLBACK_DEPTH) -> bool:
    """Return whether `value` is a callable of the user's, or a container that holds one."""
    cls: type = type(value)
    if cls is FunctionType:
        return not is_library_module(value.__globals__.get("__name__"))
    if cls is MethodType:
        return has_user_callback(value.__func__)
    if cls is partial:
        return has_user_callback(value.func)
    if issubclass(cls, _CONTAINER_TYPES) and (
        cls in _CONTAINER_TYPES or is_library_module(cls.__module__)
    ):
        items = dict.values(value) if issubclass(cls, dict) else value
        if not depth or _SCALAR_TYPE_IDENTITIES.issuperset(map(id, map(type, items))):
            return False
        return any(
            has_user_callback(item, depth - 1)
            for item in items
            if callable(item) or issubclass(type(item), _CONTAINER_TYPES)
        )
    return callable(value) and not is_library_module(cls.__module__)
