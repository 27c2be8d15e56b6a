"""Locates the objects that libraries keep in their globals, such as singletons and registries."""

import sys
import weakref
from collections import defaultdict
from collections.abc import Callable
from enum import Enum
from functools import cache
from itertools import compress
from types import ModuleType
from typing import Any

from nbcheckpoint.serialization.scopes import is_library_module
from nbcheckpoint.tracking.library_baselines import Slot, is_internal_field, read_fields

_HEAP_TYPE_FLAG = 1 << 9
# Their instances are numerous, and either constant or tracked in another way.
_CONSTANT_CLASS_MODULES = ("typing", "typing_extensions", "logging", "re", "functools", "builtins")
_MAX_PATH_LENGTH = 3
# An object with more fields is a table of constants, or a namespace of functions.
_MAX_SEARCHED_FIELD_COUNT = 50


type Reference = Callable[[], Any]


def create_reference(obj: Any) -> Reference:
    """Return a weak reference to `obj`, or a strong one if its class allows no other."""
    try:
        return weakref.ref(obj)
    except TypeError:
        return lambda: obj


class SharedObjectIndex:
    """The instances of libraries' classes that are globals, or are nested in such an instance."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Reference, Slot]] = {}  # by the id of the object
        self._class_names: set[tuple[str, str]] = set()  # a module and a qualified name
        self._modules: dict[str, Any] = {}  # those that are searched, or in `_module_names`
        self._module_names = defaultdict[str, list[str]](list)  # by package; not searched yet
        self._last_module: Any = None
        # By module, the classes of which one of its functions may assign an instance to a global.
        self._assigned_classes = defaultdict[str, set[tuple[str, str]]](set)
        self._searched_classes: set[tuple[str, str]] = set()  # since the last of those was added

    def has_instance(self, module_name: str, class_name: str) -> bool:
        """Return whether an instance of the class `class_name` of `module_name` is shared."""
        self._search_package(module_name)
        return (module_name, class_name) in self._class_names

    def find_slot(self, obj: Any) -> Slot | None:
        """Return the location of `obj`, or None unless the package of its class shares it."""
        cls: type = type(obj)
        if not _is_stateful_class(cls):
            return None
        self._search_package(cls.__module__)
        return self._get_slot(obj)

    def record_assigning_module(self, module_name: str, classes: list[type]) -> None:
        """Record that `module_name` may be about to keep an instance of one of `classes`."""
        if class_names := {(cls.__module__, cls.__qualname__) for cls in classes}:
            self._class_names |= class_names
            self._assigned_classes[module_name] |= class_names
            self._searched_classes.clear()

    def search_assigning_modules(self, cls: type) -> None:
        """Let `find_slot` locate the instances of `cls` that `record_assigning_module` announced.

        The modules that do not name `cls` or one of its bases are searched only once.
        """
        class_names = _list_class_names(cls)[:-1]
        is_first_search = class_names[0] not in self._searched_classes
        self._searched_classes.add(class_names[0])
        for module_name, assigned_names in self._assigned_classes.copy().items():
            can_have_instance = is_first_search or not assigned_names.isdisjoint(class_names)
            if can_have_instance and (module := sys.modules.get(module_name)):
                self._add_fields(module, Slot(module_name, ()))

    def search_all_packages(self) -> None:
        """Let `find_slot` also locate the objects that another package shares, and sentinels."""
        self._list_new_modules()
        for package in list(self._module_names):
            self._search_package(package)

    def _get_slot(self, obj: Any) -> Slot | None:
        entry = self._entries.get(id(obj))
        return entry[1] if entry and entry[0]() is obj else None

    def _search_package(self, module_name: str) -> None:
        self._list_new_modules()
        for name in self._module_names.pop(module_name.partition(".")[0], ()):
            module = self._modules[name]
            if issubclass(type(module), ModuleType) and _is_library(name, module):
                self._add_fields(module, Slot(name, ()))

    def _list_new_modules(self) -> None:
        # An import ends by moving its module to the end, so the defining module comes first.
        last_module = next(reversed(sys.modules.values()))
        if last_module is self._last_module:
            return
        self._last_module = last_module
        for name, module in sys.modules.copy().items():
            if self._modules.get(name) is not module and not _is_being_imported(module):
                self._modules[name] = module
                self._module_names[name.partition(".")[0]].append(name)

    def _add_fields(self, owner: Any, slot: Slot) -> None:
        fields = read_fields(owner)
        if slot.path and len(fields) > _MAX_SEARCHED_FIELD_COUNT:
            return
        is_stateful = map(_is_stateful_class, map(type, fields.values()))
        for name, value in compress(fields.items(), is_stateful):
            if self._get_slot(value) or type(name) is not str or is_internal_field(name):
                continue
            child_slot = Slot(slot.module, (*slot.path, name))
            self._entries[id(value)] = create_reference(value), child_slot
            cls: type = type(value)
            self._class_names.update(_list_class_names(cls))
            if len(child_slot.path) < _MAX_PATH_LENGTH and not issubclass(type(value), list | set):
                self._add_fields(value, child_slot)


shared_objects = SharedObjectIndex()


def _is_library(name: str, module: ModuleType) -> bool:
    """Return whether `module` is a library, and `name` is its own name and not an alias."""
    own_name = object.__getattribute__(module, "__dict__").get("__name__")
    return own_name == name and is_library_module(name)


def _is_being_imported(module: Any) -> bool:
    """Return whether the top-level code of `module` is running."""
    if not issubclass(type(module), ModuleType):
        return False
    spec = object.__getattribute__(module, "__dict__").get("__spec__")
    return getattr(spec, "_initializing", False) is True


@cache
def _is_stateful_class(cls: type) -> bool:
    """Return whether `cls` is a library's class whose instances may be configured."""
    if cls is object:  # It is a sentinel, which a pickle must not copy.
        return True
    if not cls.__flags__ & _HEAP_TYPE_FLAG or issubclass(cls, type | Enum | ModuleType | tuple):
        return False
    module_name = vars(cls).get("__module__")
    is_method = any("__get__" in vars(base) for base in cls.__mro__)
    is_constant = is_method or module_name in _CONSTANT_CLASS_MODULES
    return not is_constant and is_library_module(module_name)


@cache
def _list_class_names(cls: type) -> list[tuple[str, str]]:
    return [(base.__module__, base.__qualname__) for base in cls.__mro__]
