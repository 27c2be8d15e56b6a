"""Reconstructors that set the items and attributes of containers and instances in place."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from nbcheckpoint._cpython import get_slot_names, has_instance_dict, list_viewed_mappings
from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization.pickle_names import reconstructor
from nbcheckpoint.serialization.scopes import is_library_module

# The mutable built-in types whose subclasses `fill_subclass_instance` can fill.
CONTAINER_BASES = (list, deque, set, dict, OrderedDict, defaultdict)
# `bar` and `axvspan` increase this attribute of the path that matplotlib's rectangles share.
_RESOLUTION_NAME = "_interpolation_steps"


@reconstructor
class EmptySlot:
    """The stored value of a slot that is not set."""


def read_slot(obj: Any, name: str) -> Any:
    """Return the value of the slot `name` of `obj`, or `EmptySlot` if it is not set."""
    with suppress(AttributeError):
        return object.__getattribute__(obj, name)
    return EmptySlot


def read_slots(obj: Any) -> dict[str, Any]:
    """Return the value of each slot of `obj` that is set."""
    values = {}
    for name in get_slot_names(type(obj)):
        with suppress(AttributeError):
            values[name] = object.__getattribute__(obj, name)
    return values


def _write_slots(obj: Any, values: dict[str, Any]) -> None:
    """Set the slots of `obj` to `values`, and clear its other slots."""
    for name in read_slots(obj).keys() - values.keys():
        object.__delattr__(obj, name)
    for name, value in values.items():
        object.__setattr__(obj, name, value)


def _replace_attributes(obj: Any, attributes: dict[str, Any]) -> None:
    """Replace the contents of the `__dict__` of `obj`, which keeps its identity."""
    instance_dict = vars(obj)
    instance_dict.clear()
    instance_dict.update(attributes)


@reconstructor
def fill_list(target: list[Any], items: list[Any]) -> None:
    """Replace the contents of `target` by `items`."""
    target[:] = items


@reconstructor
def fill_buffer(target: Any, content: Any) -> None:
    """Replace the contents of the `bytearray` or `array.array` `target` by `content`."""
    target[:] = content


@reconstructor
def fill_set(target: set[Any], items: list[Any]) -> None:
    """Replace the members of `target` by `items`."""
    target.clear()
    target.update(items)


@reconstructor
def fill_dict(target: dict[Any, Any], items: list[Any]) -> None:
    """Replace the contents of `target` by `items`, in which keys and values alternate."""
    target.clear()
    for key, value in zip(items[::2], items[1::2], strict=True):
        target[key] = value


@reconstructor
def fill_special_dict(target: Any, items: list[Any]) -> None:
    """Fill the `defaultdict`, `OrderedDict` or `Counter` `target` as `fill_dict` does.

    The keys and values in `items` are preceded by its `default_factory` or its `__dict__`.
    """
    fill_dict(target, items[1:])
    if type(target) is defaultdict:
        target.default_factory = items[0]
    else:
        target.__dict__ = items[0] or {}


@reconstructor
def fill_mapping(target: Any, pairs: list[tuple[Any, Any]]) -> None:
    """Replace the contents of the mutable mapping `target` by `pairs`."""
    target.clear()
    target.update(pairs)


@reconstructor
def fill_proxied_dict(proxy: Any, pairs: list[tuple[Any, Any]]) -> None:
    """Replace the contents of the dict behind the `mappingproxy` `proxy` by `pairs`."""
    fill_mapping(list_viewed_mappings([proxy])[0], pairs)


@reconstructor
def fill_instance(target: Any, items: list[Any]) -> None:
    """Set the class, the `__dict__` and the slots of `target` to `items`, bypassing its hooks."""
    cls, attributes, *slot_values = items
    object.__setattr__(target, "__class__", cls)
    if attributes is not None:
        object.__setattr__(target, "__dict__", attributes)
    for name, value in zip(get_slot_names(cls), slot_values, strict=True):
        if value is not EmptySlot:
            object.__setattr__(target, name, value)
        elif read_slot(target, name) is not EmptySlot:
            object.__delattr__(target, name)


@reconstructor
def create_subclass_instance(base: Any, cls: type, *arguments: Any) -> Any:
    """Create an instance of `cls` with the `__new__` of its built-in `base`, not its own."""
    return base.__new__(cls, *arguments)


@reconstructor
def fill_subclass_instance(target: Any, state: tuple[Any, ...]) -> None:
    """Set the `state` from `get_subclass_state` on `target`, with methods of its built-in base."""
    base, cls, content, option, attributes, *slot_values = state
    object.__setattr__(target, "__class__", cls)
    if slot_values:
        _write_slots(target, *slot_values)
    if attributes is target:  # `self.__dict__ = self`
        object.__setattr__(target, "__dict__", target)
    elif has_instance_dict(type(target)):
        _replace_attributes(target, attributes)
    if issubclass(base, dict):
        base.clear(target)
        for key, value in zip(content[::2], content[1::2], strict=True):
            base.__setitem__(target, key, value)
        if base is defaultdict:
            base.__init__(target, option)
    elif base is deque:
        base.__init__(target, content, option)
    elif base in CONTAINER_BASES:
        base.__init__(target, content)


@reconstructor
def set_reduced_state(
    target: Any,
    state: Any,
    list_items: list[Any] | None,
    dict_items: list[tuple[Any, Any]] | None,
    state_setter: Callable[[Any, Any], object] | None,
    attribute_names: list[str],
) -> None:
    """Apply the last four fields of a `__reduce__` value to `target`, as unpickling would.

    Attributes that are not in `attribute_names` are deleted afterwards.
    """
    if list_items is not None or dict_items is not None:
        target.clear()
    for item in list_items or ():
        target.append(item)
    for key, value in dict_items or ():
        target[key] = value
        # `__setitem__` may store a copy, which other references to `value` would not follow.
        if issubclass(type(target), dict) and type(dict.get(target, key, EmptySlot)) is type(value):
            dict.__setitem__(target, key, value)
    set_state(target, state, state_setter)
    for name in set(getattr(target, "__dict__", ())).difference(attribute_names):
        del vars(target)[name]


def set_state(target: Any, state: Any, state_setter: Callable[[Any, Any], object] | None) -> None:
    """Apply the `state` of a `__reduce__` value to `target`, with its `state_setter` if any."""
    state_setter = state_setter or getattr(type(target), "__setstate__", None)
    if state is not None and state_setter:
        state_setter(target, state)
    else:
        attributes, slot_values = state if isinstance(state, tuple) else (state, None)
        if attributes:
            target.__dict__.update(attributes)
        for name in get_slot_names(type(target)):
            descriptor = getattr(type(target), name, None)
            if isinstance(descriptor, property) and not descriptor.fset:
                continue  # A subclass computes this value.
            if slot_values and name in slot_values:
                object.__setattr__(target, name, slot_values[name])
            elif hasattr(target, name):
                object.__delattr__(target, name)


@reconstructor
def update_attributes(target: Any, attributes: dict[str, Any]) -> None:
    """Add `attributes` to the `__dict__` of `target`, bypassing its hooks."""
    object.__getattribute__(target, "__dict__").update(attributes)


@reconstructor
def set_state_and_attributes(target: Any, saved: tuple[Any, Any, str, dict[str, Any]]) -> None:
    """Set the state of `target` as unpickling would, and then the attributes that it omits.

    `saved` holds the state, its setter or None, the name of the class and those attributes.
    """
    state, state_setter, class_name, attributes = saved
    if state is not None:
        set_state(target, state, state_setter)
    if type(target).__name__ == class_name:  # A proxy may be pickled as the object that it wraps.
        update_attributes(target, attributes)


@reconstructor
def share_class_state(target: Any, saved: tuple[type, str, dict[str, Any]]) -> None:
    """Make a dict that a class holds the `__dict__` of `target`, and fill that dict.

    `saved` holds that class, the name of the dict in it, and the contents of the dict.
    """
    owner, name, attributes = saved
    object.__setattr__(target, "__dict__", vars(owner)[name])
    _replace_attributes(target, attributes)


@reconstructor
def get_singleton(cls: type, owner: Any, name: str) -> Any:
    """Return the instance of `cls` in the attribute `name` of the module or class `owner`.

    If the library has not created that instance yet, store an uninitialized one there.
    """
    if type(vars(owner).get(name)) is not cls:
        setattr(owner, name, object.__new__(cls))
    return vars(owner)[name]


@reconstructor
def fill_singleton(target: Any, state: Any) -> None:
    """Set `state` on an uninitialized result of `get_singleton`. A live one keeps its state.

    Raises:
        UnsupportedObjectError: A scalar attribute of the live `target`, or the size of one of its
            containers, differs from `state`.
    """
    if not vars(target):
        set_state(target, state, None)
    elif type(state) is dict:
        if _summarize_state(state) != _summarize_state(target.__getstate__()):
            raise UnsupportedObjectError(
                f"it holds the {type(target).__name__} of a library, which is now in another state"
            )
        if _RESOLUTION_NAME in state:
            vars(target)[_RESOLUTION_NAME] = max(
                state[_RESOLUTION_NAME], vars(target)[_RESOLUTION_NAME]
            )


def _summarize_state(state: dict[str, Any]) -> dict[str, Any]:
    """Return the scalars in `state` and the sizes of its containers, other than caches."""
    return {
        name: len(value) if type(value) in CONTAINER_BASES else repr(value)
        for name, value in state.items()
        if type(value) in (*CONTAINER_BASES, bool, int, float, str)
        and "cache" not in name
        and name != _RESOLUTION_NAME
    }


@reconstructor
def refill_container(
    target: Any, base: type[Any], content: Any, attributes: dict[str, Any] | None
) -> None:
    """Replace the `content` and `attributes` of `target`, with methods of its built-in `base`."""
    if base is not object:
        base.clear(target)
        add_items = base.update if base in (set, dict) else base.extend
        add_items(target, content)
    if attributes is not None:
        _replace_attributes(target, attributes)


@reconstructor
def set_class_and_attributes(target: Any, cls: type, attributes: dict[str, Any] | None) -> None:
    """Set the class and `attributes` of `target`. A lazy torch module changes its own class."""
    object.__setattr__(target, "__class__", cls)
    if attributes is not None:
        _replace_attributes(target, attributes)


@reconstructor
def clear_cached_attributes(target: Any, names: Iterable[str]) -> None:
    """Discard the cache attributes `names` of `target`, which a patch has made outdated."""
    slot_names = get_slot_names(type(target))
    for name in names:
        cache = getattr(target, name, None) if name in slot_names else vars(target).get(name)
        if type(cache) is dict and not hasattr(type(target), name):
            cache.clear()
        elif name not in slot_names:
            vars(target).pop(name, None)


@reconstructor
def refill_with_new_tuples(target: Any, fill: Callable[..., None], items: list[Any]) -> None:
    """Call `fill(target, items)` with a copy of each tuple whose cached hash may be outdated."""
    fill(target, list(map(_copy_if_hash_cached, items)))


def _copy_if_hash_cached(value: Any) -> Any:
    if not has_cached_user_hash(value):
        return value
    return tuple.__new__(type(value), map(_copy_if_hash_cached, tuple.__iter__(value)))


def has_cached_user_hash(value: Any) -> bool:
    """Return whether `value` is a tuple whose hash depends on a user-defined `__hash__`."""
    return issubclass(type(value), tuple) and any(map(depends_on_user_hash, tuple.__iter__(value)))


def depends_on_user_hash(value: Any) -> bool:
    """Return whether hashing `value` calls a user-defined `__hash__`."""
    cls: type = type(value)
    return has_user_hash(cls) or has_cached_user_hash(value)


@lru_cache(maxsize=4096)
def has_user_hash(cls: type) -> bool:
    """Return whether the `__hash__` of `cls` is defined outside a library."""
    owner = next(base for base in cls.__mro__ if "__hash__" in vars(base))
    return vars(owner)["__hash__"] is not None and not is_library_module(owner.__module__)
