"""Reconstructors for class attributes, closure cells, cached functions, sentinels and imports."""

import enum
from collections.abc import Iterable
from functools import lru_cache
from types import CellType, MemberDescriptorType, new_class
from typing import Any

from nbcheckpoint._cpython import CacheEntry, get_enum_member_map, replace_result
from nbcheckpoint.serialization.pickle_names import reconstructor
from nbcheckpoint.serialization.scopes import UNBOUND, is_library_module

# Python and libraries derive these from the other attributes, and they differ between processes.
_DERIVED_ATTRIBUTES = {
    *("__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "__static_attributes__"),
    *("_abc_impl", "__orig_bases__", "__signature__", "__class_vars__", "__parameters__"),
    "__msgspec_cache__",
}
_PYDANTIC_DECLARATIONS = ("__pydantic_fields__", "__pydantic_decorators__")

type MemberAttributes = dict[tuple[str, str], Any]  # by member name and attribute name


def get_class_attributes(cls: type) -> dict[str, Any]:
    """Return the own attributes of `cls`, except those that are derived or equal to inherited."""
    is_enum = isinstance(cls, enum.EnumType)
    return {
        name: value
        for name, value in sorted(vars(cls).items())
        if name not in _DERIVED_ATTRIBUTES
        and not isinstance(value, MemberDescriptorType)
        and not (name.startswith("__pydantic_") and name not in _PYDANTIC_DECLARATIONS)
        and not (is_enum and name[0] == name[-1] == "_" != name[1:2] and not callable(value))
        and not any(vars(base).get(name, UNBOUND) is value for base in cls.__bases__)
        # A restored class has an equal string, but not the same object.
        and not (name == "__module__" and any(base.__module__ == value for base in cls.__bases__))
    }


def has_user_creation_hook(cls: type) -> bool:
    """Return whether creating `cls` runs user code: a metaclass or an `__init_subclass__`."""
    return not is_library_module(type(cls).__module__) or bool(_get_user_hooks(cls.__bases__))


def _get_user_hooks(bases: Iterable[type]) -> dict[type, Any]:
    """Return the `__init_subclass__` of each of the user's classes that `bases` derive from."""
    return {
        ancestor: vars(ancestor)["__init_subclass__"]
        for base in bases
        for ancestor in base.__mro__
        if "__init_subclass__" in vars(ancestor) and not is_library_module(ancestor.__module__)
    }


@reconstructor
def create_class(metaclass: type, name: str, bases: tuple[Any, ...], body: dict[str, Any]) -> Any:
    """Create a class with the attributes `body`, without running the user's creation hooks.

    Python does not record the keywords of a class statement, so the hooks cannot be called as they
    were. What they did to the class and to other variables is saved, and must not happen twice.
    """
    library_metaclass: Any = next(
        base
        for base in metaclass.__mro__
        if issubclass(base, type) and is_library_module(base.__module__)
    )

    def construct(name: str, resolved_bases: tuple[type, ...], namespace: dict[str, Any]) -> Any:
        hooks = _get_user_hooks(resolved_bases)
        try:
            for owner in hooks:
                type.__delattr__(owner, "__init_subclass__")
            cls = library_metaclass.__new__(metaclass, name, resolved_bases, namespace)
        finally:
            for owner, hook in hooks.items():
                type.__setattr__(owner, "__init_subclass__", hook)
        library_metaclass.__init__(cls, name, resolved_bases, namespace)
        return cls

    return new_class(
        name, bases, {"metaclass": construct}, lambda namespace: namespace.update(body)
    )


@reconstructor
def set_class_attributes(cls: type, attributes: dict[str, Any]) -> None:
    """Set and delete attributes of `cls` until `get_class_attributes` returns `attributes`."""
    current_attributes = get_class_attributes(cls)
    for name in current_attributes.keys() - attributes.keys():
        delattr(cls, name)
    for name, value in attributes.items():
        if current_attributes.get(name, UNBOUND) is not value:
            type.__setattr__(cls, name, value)


def get_enum_members(cls: type) -> dict[str, Any]:
    """Return the members of `cls` by name, or an empty dict if `cls` is not an enum."""
    return get_enum_member_map(cls) if isinstance(cls, enum.EnumType) else {}


def get_member_attributes(cls: type) -> MemberAttributes:
    """Return the attributes that user code has set on the enum members of `cls`."""
    return {
        (member_name, name): value
        for member_name, member in get_enum_members(cls).items()
        for name, value in sorted(vars(member).items())
        if not name[0] == name[-1] == "_"
    }


@reconstructor
def set_enum_attributes(
    cls: type, attributes: dict[str, Any], member_attributes: MemberAttributes
) -> None:
    """Replace the `attributes` of the enum `cls` and the `member_attributes` of its members."""
    set_class_attributes(cls, attributes)
    members = get_enum_members(cls)
    for member_name, name in get_member_attributes(cls):
        vars(members[member_name]).pop(name, None)
    for (member_name, name), value in member_attributes.items():
        vars(members[member_name])[name] = value


def get_cell_contents(cell: CellType) -> list[Any]:
    """Return a list of the value in the closure `cell`, which is empty if `cell` is."""
    try:
        return [cell.cell_contents]
    except ValueError:
        return []


@reconstructor
def create_cell() -> CellType:
    """Create an empty closure cell."""
    return CellType()


@reconstructor
def set_cell_contents(cell: CellType, contents: list[Any]) -> None:
    """Fill or empty `cell` so that `get_cell_contents` returns `contents`."""
    if contents:
        cell.cell_contents = contents[0]
    elif get_cell_contents(cell):
        del cell.cell_contents


@reconstructor
def create_cached_function(function: Any, parameters: dict[str, Any]) -> Any:
    """Wrap `function` in an empty `lru_cache` with the keyword arguments `parameters`."""
    return lru_cache(**parameters)(function)


@reconstructor
def add_cached_results(function: Any, entries: list[CacheEntry], should_clear: bool) -> None:
    """Add the absent `entries` to the `lru_cache` wrapper `function`, after clearing it or not."""
    if should_clear:
        function.cache_clear()
    with replace_result(function.__wrapped__, None) as set_result:
        for arguments, keywords, result in entries:
            set_result(result)
            function(*arguments, **keywords)


@reconstructor
def create_sentinel(name: str, representation: str, module_name: str) -> Any:
    """Create a sentinel with the given `__name__`, `repr` and `__module__`."""
    value = sentinel(name, repr=representation)
    value.__module__ = module_name
    return value


@reconstructor
def declare_lazy_modules(modules: Iterable[str]) -> None:
    """Declare each of `modules` as `lazy import` does, so that attribute access can import it."""
    for module in modules:
        if all(map(str.isidentifier, module.split("."))):
            create_lazy_proxy(f"lazy import {module}", ())


@reconstructor
def create_lazy_proxy(statement: str, submodules: Iterable[str]) -> Any:
    """Run the lazy import `statement`, declare `submodules`, and return the value that it binds."""
    declare_lazy_modules(submodules)
    namespace: dict[str, Any] = {"__name__": "__main__"}
    exec(statement, namespace)
    return next(reversed(namespace.values()))
