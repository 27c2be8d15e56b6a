"""Access to the attributes, slots and built-in items of an instance, bypassing all its methods."""

import sys
from abc import ABCMeta
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from types import GetSetDescriptorType, MemberDescriptorType, resolve_bases
from typing import Any

from nbcheckpoint._cpython import has_instance_dict, is_python_class
from nbcheckpoint.serialization.pickle_names import reconstructor
from nbcheckpoint.serialization.reconstruction.containers import EmptySlot, set_state

# The built-in types whose items are part of the raw state, with each subclass before its base.
ITEM_BASES = (OrderedDict, defaultdict, dict, list)

# The attributes to set; the names to keep, or None to keep all; the result of `read_raw_items`; and
# by attribute, the module or class that holds its value, its name there and the name of its type.
type StoredRawState = tuple[
    dict[str, Any], list[str] | None, list[Any] | None, dict[str, tuple[Any, str, str]]
]


@lru_cache(maxsize=4096)
def _get_slots(cls: type) -> dict[str, Any]:
    """Return the descriptor of each slot of `cls` by name, even if a subclass hides it."""
    return {
        name: member
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base) and is_python_class(base)
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType
    }


@lru_cache(maxsize=4096)
def has_hidden_dict(cls: type) -> bool:
    """Return whether a Python base of `cls` replaces `__dict__`, for example with a property."""
    return any(
        type(vars(base)["__dict__"]) is not GetSetDescriptorType
        for base in cls.__mro__
        if "__dict__" in vars(base) and is_python_class(base)
    )


def _get_instance_dict(obj: Any) -> dict[str, Any]:
    """Return the `__dict__` of `obj`. After `self.__dict__ = self`, return only that entry."""
    cls: type = type(obj)
    if has_hidden_dict(cls):  # The result is a copy.
        state: Any = object.__getstate__(obj)
        return dict((state[0] if type(state) is tuple else state) or {})
    attributes = object.__getattribute__(obj, "__dict__") if has_instance_dict(cls) else {}
    return {"__dict__": obj} if attributes is obj else attributes


def read_raw_attributes(obj: Any) -> dict[str, Any]:
    """Return the attributes of `obj`, and the slots that are set."""
    attributes = dict(_get_instance_dict(obj))
    cls: type = type(obj)
    for name, slot in _get_slots(cls).items():
        with suppress(AttributeError):
            attributes[name] = slot.__get__(obj)
    return attributes


def get_item_base(cls: type) -> Any:
    """Return the nearest of `ITEM_BASES` from which `cls` derives, or None."""
    return next((base for base in ITEM_BASES if issubclass(cls, base)), None)


def read_raw_items(obj: Any) -> list[Any] | None:
    """Return the items of a list, or the alternating keys and values of a dict. Otherwise None.

    The factory of a `defaultdict` follows its items.
    """
    base = get_item_base(type(obj))
    if base is None or base is list:
        return list.copy(obj) if base else None
    # The views of an `OrderedDict` call the `__getitem__` of a subclass.
    keys = list(base.__iter__(obj))
    values = dict.values(obj) if base is not OrderedDict else (dict.get(obj, key) for key in keys)
    items = list(chain.from_iterable(zip(keys, values, strict=True)))
    return [*items, obj.default_factory] if base is defaultdict else items


def _write_raw_items(target: Any, items: list[Any]) -> None:
    base = get_item_base(type(target))
    base.clear(target)
    if base is list:
        list.extend(target, items)
        return
    for key, value in zip(items[::2], items[1::2], strict=False):
        base.__setitem__(target, key, value)
    if base is defaultdict:
        base.__init__(target, items[-1])


@reconstructor
def set_raw_state(target: Any, state: StoredRawState) -> None:
    """Give `target` the raw `state`. An attribute whose value is `EmptySlot` is deleted."""
    attributes, kept_names, items, references = state
    attributes = dict(attributes)
    if "__dict__" in attributes:
        object.__setattr__(target, "__dict__", target)
    for name, (owner, member_name, type_name) in references.items():
        value = vars(owner).get(member_name)
        if type(value).__name__ == type_name:  # The library may not have assigned it yet.
            attributes[name] = value
    if kept_names is not None:
        extra_names = read_raw_attributes(target).keys() - {*attributes, *kept_names}
        attributes |= dict.fromkeys(extra_names, EmptySlot)
    cls: type = type(target)
    slots = _get_slots(cls)
    instance_dict = _get_instance_dict(target)
    for name, value in attributes.items():
        if name not in slots and has_hidden_dict(cls):
            object.__setattr__(target, name, value)
            if value is EmptySlot:
                object.__delattr__(target, name)
        elif name not in slots:
            instance_dict[name] = value
            if value is EmptySlot:
                del instance_dict[name]
        elif value is not EmptySlot:
            slots[name].__set__(target, value)
        else:
            with suppress(AttributeError):
                slots[name].__delete__(target)
    if items is not None:
        _write_raw_items(target, items)


@reconstructor
def patch_raw_state(
    target: Any,
    cls: type | None,
    state: StoredRawState,
    patch: tuple[Callable[..., None], tuple[Any, ...]] | None,
) -> None:
    """Call the function in `patch`, if any, on `target`. Then set its `cls` and its raw `state`."""
    if patch:
        patch[0](target, *patch[1])
    if cls is not None and cls is not type(target):
        object.__setattr__(target, "__class__", cls)
    set_raw_state(target, state)


@reconstructor
def set_pickled_state(target: Any, state: Any, state_setter: Any) -> None:
    """Apply the `state` of a `__reduce__` value to `target`, as unpickling would."""
    if state is not None:
        set_state(target, state, state_setter)


@reconstructor
def create_slotted_class(
    metaclass: type[type], name: str, bases: tuple[Any, ...], body: dict[str, Any]
) -> Any:
    """Create a class whose `metaclass` derives `__slots__` from fields that `body` lacks."""
    base: Any = ABCMeta if issubclass(metaclass, ABCMeta) else type
    return base.__new__(metaclass, name, resolve_bases(bases), body)


def get_class_version(cls: type) -> str:
    """Return the name of `cls`, and the `__version__` of each package that defines a base."""
    versions = [namespace.get("__version__") for namespace in _list_package_namespaces(cls)]
    return " ".join([cls.__name__, *[version for version in versions if type(version) is str]])


@lru_cache(maxsize=4096)
def _list_package_namespaces(cls: type) -> list[dict[str, Any]]:
    packages = dict.fromkeys(str(base.__module__).partition(".")[0] for base in cls.__mro__)
    return [getattr(sys.modules.get(name), "__dict__", {}) for name in packages]


@reconstructor
def correct_raw_state(target: Any, saved: tuple[None, StoredRawState, str, Any]) -> None:
    """Set a raw state on `target`, which the pickle methods of its class have just rebuilt.

    `saved` holds the result of `set_pickled_state`, the raw state, a result of `get_class_version`,
    and the constructor with its arguments if it may return an object that the library shares. Such
    an object stays as it is. So does one whose state another version may have migrated.
    """
    _, state, class_version, lookup = saved
    if get_class_version(type(target)) != class_version:
        return
    if lookup is None or lookup[0](*lookup[1]) is not target:
        set_raw_state(target, state)
