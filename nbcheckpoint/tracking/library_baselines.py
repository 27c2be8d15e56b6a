"""Copies the global state of each third-party package after its import, and finds what differs.

A baseline consists of shallow copies of module globals, of the containers and configuration
objects among them, and of class attributes. Nothing here runs a library's code, apart from `==` on
a value that has been replaced.
"""

import re
import sys
import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum
from functools import cache, lru_cache, reduce
from itertools import compress
from operator import not_
from random import Random
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple
from weakref import WeakSet

from nbcheckpoint._cpython import (
    get_environment_snapshot,
    has_instance_dict,
    list_field_values,
    list_viewed_mappings,
)
from nbcheckpoint.serialization.containers import has_exact_type
from nbcheckpoint.serialization.scopes import (
    UNBOUND,
    Namespace,
    get_library_directories,
    is_library_module,
)
from nbcheckpoint.tracking.call_events import MODULE_LOAD_CODE, CallObserver, observe_calls
from nbcheckpoint.tracking.import_timer import import_timer
from nbcheckpoint.tracking.library_writers import has_counter

CONFIGURATION_PATTERN = re.compile(
    r"(?i)(^|[._])(conf|cfg|\w*config\w*|\w*options|\w*settings|\w*params|flags|defaults)($|[._])"
)
_CACHE_PATTERN = re.compile(
    r"(?i)cached?s?$|^_*cached?_|memo($|_|iz)|(^|_)(pools?|seen|warned|instances|interned)($|_)"
    r"|^_own_"  # a copy-on-write flag
    r"|executor_id$"  # the serial number of a pool
)
KERNEL_PACKAGES = frozenset(
    {"nbcheckpoint", "IPython", "ipykernel", "ipywidgets", "comm", "traitlets", "zmq", "tornado"}
    | {"debugpy", "jupyter_client", "_pytest", "pluggy"}
)
# These are too large to compare for each cell. `setter_calls` records what the user assigns there.
_UNWATCHED_PACKAGES = sys.stdlib_module_names | {
    *("numpy", "pandas", "scipy", "sklearn", "matplotlib", "torch", "polars"),
    *("mpl_toolkits", "pylab"),
    "threadpoolctl",  # scikit-learn extends its lists in an order that differs between processes.
    *KERNEL_PACKAGES,
}
_SCALAR_TYPES = frozenset({type(None), bool, int, float, str, bytes})
_LEAF_TYPES = _SCALAR_TYPES | {
    *(FunctionType, BuiltinFunctionType, ModuleType, tuple, frozenset, re.Pattern),
    *(property, classmethod, staticmethod, GetSetDescriptorType, MemberDescriptorType),
}
_CONTAINER_MODULES = ("builtins", "collections")
_TABLE_TYPES = frozenset({dict, list, set})
# Of one package. Of each other module, only the constant tables are copied, unless it is named like
# a configuration or has a counter.
_MAX_MODULE_COUNT = 60
_MAX_CONTAINER_SIZE = 2000
_MAX_NESTING_TABLE_SIZE = 20  # The containers in a larger dict are assumed to be constant.
_MAX_PATH_LENGTH = 4
_CONTENTS_KEY = "<contents>"  # the only field of a list, set, context variable or generator

# A generator that the system has seeded has a state that no result is expected to depend on.
seeded_generators = WeakSet[Random]()


class Slot(NamedTuple):
    """A location in `module`. `path` has the name of a global, then attribute names and keys."""

    module: str
    path: tuple[Any, ...]


@dataclass(slots=True, eq=False)
class Holder:
    """An object whose fields are compared with their `baseline`.

    Attributes:
        slot: The first location at which `owner` was found.
        names: The names of globals and attributes in that location, without the keys of dicts.
        modules: The modules whose code may assign the last of `names`.
        live_fields: A mapping that always has the current fields, if `owner` has one.
    """

    owner: Any
    slot: Slot
    names: tuple[str, ...]
    modules: list[str]
    live_fields: Mapping[Any, Any] | None
    baseline: dict[Any, Any]

    @property
    def has_named_fields(self) -> bool:
        """Whether the fields are globals or attributes, as opposed to items."""
        return not issubclass(type(self.owner), (dict, list, set, ContextVar, Random))


class _Location(NamedTuple):
    """An object that is not a `Holder` yet. The fields are documented there."""

    owner: Any
    slot: Slot
    names: tuple[str, ...]
    modules: list[str]


class FieldChange(NamedTuple):
    """The field `key` of `holder` now has `value`, which is `UNBOUND` if it was deleted."""

    holder: Holder
    key: Any
    value: Any

    def add_to_baseline(self) -> None:
        """Make this value the baseline of the field."""
        if self.value is UNBOUND:
            self.holder.baseline.pop(self.key, None)
        else:
            self.holder.baseline[self.key] = self.value


class PackageBaseline:
    """The state in which its imports have left `package`, whose top level is `root_module`.

    Attributes:
        environment: The environment variables when the package was imported.
    """

    def __init__(self, package: str) -> None:
        self.root_module = sys.modules.get(package)
        self.environment = get_environment_snapshot()
        self._package = package
        self._holders: dict[int, Holder] = {}  # by the id of the owner
        self._module_count = 0

    def add_modules(self, module_names: Iterable[str]) -> None:
        """Copy the state of the modules `module_names`, starting with the least deeply nested."""
        interpreter_ids = set(map(id, vars(sys).values()))
        worklist: list[_Location] = []
        tables: list[_Location] = []
        for name in sorted(module_names, key=lambda name: (name.count("."), name)):
            if not issubclass(type(module := sys.modules.get(name)), ModuleType):
                continue
            variables = dict(_get_instance_dict(module) or {})
            can_add = self._module_count < _MAX_MODULE_COUNT or CONFIGURATION_PATTERN.search(name)
            if can_add or has_counter(variables, name):
                self._module_count += 1
                worklist.append(_Location(module, Slot(name, ()), (), [name]))
            else:
                tables += _iter_constant_tables(variables, name)
        for location in worklist:
            if known := self._holders.get(id(location.owner)):
                known.modules.append(location.slot.module)
            elif id(location.owner) not in interpreter_ids:
                worklist += self._add_holder(location)
        for owner, slot, names, modules in tables:
            if id(owner) not in self._holders and id(owner) not in interpreter_ids:
                fields = _get_live_fields(owner), read_fields(owner)
                self._holders[id(owner)] = Holder(owner, slot, names, modules, *fields)

    def make_unchanged_check(self) -> Callable[[], bool]:
        """Return a function that tests in bulk whether all fields are as they are now."""
        namespaces: list[Any] = []
        mappings: list[Any] = []
        slotted_owners, other_owners = [], []
        for holder in list(self._holders.values()):
            cls: Any = type(owner := holder.owner)
            if issubclass(cls, type):
                namespaces += list_viewed_mappings([vars(owner)])
            elif holder.live_fields is not None:
                is_module = issubclass(cls, ModuleType)
                (namespaces if is_module else mappings).append(holder.live_fields)
            elif holder.has_named_fields and _list_slot_names(cls) and not has_instance_dict(cls):
                slotted_owners.append(owner)
            else:
                other_owners.append(owner)

        def read_state() -> list[Any]:
            return [
                len(self._holders),
                id(sys.modules.get(self._package)),
                list(map(len, namespaces)),
                list_field_values([*namespaces, *slotted_owners]),
                list(map(read_fields, other_owners)),
            ]

        state = read_state()
        copies = [_copy_live_fields(mapping) for mapping in mappings]
        return lambda: is_equal(mappings, copies) and is_equal(read_state(), state)

    def list_changes(self) -> list[FieldChange]:
        """Return the fields that differ from their baseline."""
        changes: list[FieldChange] = []
        for holder in list(self._holders.values()):
            if holder.live_fields is None or not is_equal(holder.live_fields, holder.baseline):
                changes += _iter_changed_fields(holder, read_fields(holder.owner))
        return changes

    def accept_changes(self, earlier_changes: list[FieldChange]) -> None:
        """Add to the baseline all changes other than `earlier_changes`."""
        earlier_values = {(holder, key): value for holder, key, value in earlier_changes}
        for change in self.list_changes():
            location = change.holder, change.key
            if not is_equal([change.value], [earlier_values.get(location, object())]):
                change.add_to_baseline()

    def _add_holder(self, location: _Location) -> Iterator[_Location]:
        """Copy the fields of the object at `location`, and yield those that are holders too."""
        owner, slot, names, parent_modules = location
        cls = owner if issubclass(type(owner), type) else type(owner)
        baseline = read_fields(owner)
        modules = [*parent_modules, *(base.__module__ for base in cls.__mro__[:-1])]
        holder = Holder(owner, slot, names, modules, _get_live_fields(owner), baseline)
        self._holders[id(owner)] = holder
        if len(slot.path) == _MAX_PATH_LENGTH or _CONTENTS_KEY in baseline:
            return
        has_named_fields = holder.has_named_fields
        is_leaf = map(_LEAF_TYPES.__contains__, map(type, baseline.values()))
        for key, value in compress(baseline.items(), map(not_, is_leaf)):
            if type(key) is not str or key.startswith("__"):
                continue
            if self._is_holder(value, key, holder) and not is_internal_field(key):
                child_names = (*names, key) if has_named_fields else names
                yield _Location(value, Slot(slot.module, (*slot.path, key)), child_names, modules)

    def _is_holder(self, value: Any, name: str, parent: Holder) -> bool:
        """Return whether `value`, the field `name` of `parent`, may hold state of the package."""
        cls: Any = type(value)
        is_global = not parent.slot.path
        if issubclass(cls, type):
            return is_global and self._owns_class(value) and not issubclass(value, Enum)
        if issubclass(cls, (dict, list, set)):
            base = next(base for base in (dict, list, set) if issubclass(cls, base))
            is_table = not parent.has_named_fields and not is_configuration(parent.names)
            is_constant = is_table and len(parent.baseline) > _MAX_NESTING_TABLE_SIZE
            is_foreign = cls.__module__ not in _CONTAINER_MODULES and not self._owns_class(cls)
            return not (is_constant or is_foreign) and base.__len__(value) <= _MAX_CONTAINER_SIZE
        if issubclass(cls, (ModuleType, Enum)):
            return False
        if issubclass(cls, (SimpleNamespace, threading.local, ContextVar)):
            return True
        if cls is Random:
            return is_global
        is_owned = self._owns_class(cls)
        if not (is_global or is_owned) or hasattr(cls, "__get__"):
            return False
        is_mutable = cls.__hash__ is None or cls.__hash__ is object.__hash__
        return (is_global and is_owned and is_mutable) or is_configuration((*parent.names, name))

    def _owns_class(self, cls: type) -> bool:
        return str(vars(cls).get("__module__")).partition(".")[0] == self._package


def _iter_constant_tables(variables: Namespace, module_name: str) -> Iterator[_Location]:
    """Yield the non-empty containers among `variables` that have a public, uppercase name.

    By convention a library does not change these, but its users do, as with a set of stop words.
    """
    is_table = map(_TABLE_TYPES.__contains__, map(type, variables.values()))
    for name, table in compress(variables.items(), is_table):
        is_constant = type(name) is str and name.isupper() and not name.startswith("_")
        if is_constant and 0 < len(table) <= _MAX_CONTAINER_SIZE and not is_internal_field(name):
            yield _Location(table, Slot(module_name, (name,)), (name,), [module_name])


def is_configuration(names: Iterable[str]) -> bool:
    """Return whether one of the attribute `names` is a usual name for a set of settings."""
    return any(map(CONFIGURATION_PATTERN.search, names))


@lru_cache(maxsize=4096)
def is_internal_field(name: str) -> bool:
    """Return whether the field `name` belongs to the interpreter, or is named like a cache."""
    return name.startswith("__") or bool(_CACHE_PATTERN.search(name))


def read_fields(owner: Any) -> dict[Any, Any]:
    """Copy the globals, attributes, cells or items of `owner`, bypassing its class's methods."""
    cls: Any = type(owner)
    if issubclass(cls, type):
        return vars(owner).copy()  # type: ignore[no-any-return]
    if issubclass(cls, dict):
        return dict(dict.items(owner))
    if issubclass(cls, list):
        return {_CONTENTS_KEY: list.copy(owner)}
    if issubclass(cls, set):
        return {_CONTENTS_KEY: set.copy(owner)}
    if cls is tuple:
        return dict(enumerate(owner))
    if cls is FunctionType:
        return {name: cell.cell_contents for name, cell in _get_cells(owner).items()}
    if cls is ContextVar:
        return {_CONTENTS_KEY: owner.get(UNBOUND)}
    if cls is Random:
        return {_CONTENTS_KEY: owner.getstate() if owner in seeded_generators else None}
    if issubclass(cls, threading.local):
        return dict(threading.local.__getattribute__(owner, "__dict__"))
    slot_values = {}
    for name in _list_slot_names(cls):
        with suppress(AttributeError):
            slot_values[name] = object.__getattribute__(owner, name)
    return slot_values | (_get_instance_dict(owner) or {})


def read_slot(slot: Slot) -> Any:
    """Return the object at `slot`, without running any code.

    Raises:
        KeyError: Its module is not imported, or a field does not exist.
    """
    return reduce(lambda owner, key: read_fields(owner)[key], slot.path, sys.modules[slot.module])


def write_field(owner: Any, key: Any, value: Any) -> None:
    """Make `read_fields(owner)[key]` equal to `value`, or delete it if that is `UNBOUND`."""
    cls = type(owner)
    if issubclass(cls, list):
        owner[:] = value
    elif issubclass(cls, set):
        set.clear(owner)
        set.update(owner, value)
    elif cls is ContextVar:
        owner.set(value)
    elif cls is FunctionType:
        _get_cells(owner)[key].cell_contents = value
    elif cls is Random:
        owner.seed(value and 0)  # This records whether it is seeded.
        owner.setstate(value or owner.getstate())
    elif issubclass(cls, dict):
        # An `OrderedDict` keeps its order apart from the items that `dict` stores.
        base: Any = next(base for base in cls.__mro__ if base.__module__ in _CONTAINER_MODULES)
        if value is UNBOUND:
            base.pop(owner, key, None)
        else:
            base.__setitem__(owner, key, value)
    else:
        base = next(base for base in (type, threading.local, object) if issubclass(cls, base))
        if value is not UNBOUND:
            base.__setattr__(owner, key, value)
        elif key in read_fields(owner):
            base.__delattr__(owner, key)


def _get_cells(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _get_live_fields(owner: Any) -> Mapping[Any, Any] | None:
    cls: Any = type(owner)
    if cls in (dict, defaultdict, OrderedDict):
        return owner  # type: ignore[no-any-return]
    if cls in (list, set):
        return {_CONTENTS_KEY: owner}
    if issubclass(cls, type):
        return vars(owner)  # type: ignore[no-any-return]
    if issubclass(cls, ModuleType):
        return _get_instance_dict(owner)
    if issubclass(cls, (dict, list, set, threading.local, Random)) or _list_slot_names(cls):
        return None
    return _get_instance_dict(owner)


def _copy_live_fields(fields: Mapping[Any, Any]) -> dict[Any, Any]:
    """Copy `fields`, a result of `_get_live_fields`."""
    return read_fields(fields.get(_CONTENTS_KEY, fields))


@cache
def _list_slot_names(cls: type) -> list[str]:
    """Return the slots of `cls`. Unlike `copyreg`, this adds no attribute to the class."""
    bases = (base for base in cls.__mro__ if vars(base).get("__slots__"))
    members = (item for base in bases for item in vars(base).items())
    return [name for name, member in members if type(member) is MemberDescriptorType]


def _get_instance_dict(owner: Any) -> dict[str, Any] | None:
    with suppress(AttributeError, TypeError):
        if type(fields := object.__getattribute__(owner, "__dict__")) is dict:
            return fields
    return None


def is_equal(first: Any, second: Any) -> bool:
    """Return `first == second`, or False if that raises an exception."""
    try:
        return bool(first == second)
    except Exception:  # An array has replaced a value.
        return False


def _iter_changed_fields(holder: Holder, fields: dict[Any, Any]) -> Iterator[FieldChange]:
    baseline = holder.baseline
    for key, value in fields.items():
        old_value = baseline.get(key, UNBOUND)
        if value is not old_value and not is_equal([value], [old_value]):
            yield FieldChange(holder, key, value)
    for key in baseline.keys() - fields.keys():
        yield FieldChange(holder, key, UNBOUND)


class _LibraryImports(threading.local):
    def __init__(self) -> None:
        self.specs: list[Any] = []  # of the installed modules that are loading


_library_imports = _LibraryImports()
_baselines: dict[str, PackageBaseline] = {}  # by package
_is_watching = False


def is_watched_package(package: str) -> bool:
    """Return whether `package` is a third-party package, or is not imported yet."""
    return package not in _UNWATCHED_PACKAGES and (
        package not in sys.modules or is_library_module(package)
    )


def is_watching_imports() -> bool:
    """Return whether `watch_imports` has been called, without which no baseline is reliable."""
    return _is_watching


def is_importing_library() -> bool:
    """Return whether the current thread is running the import of an installed module."""
    return bool(_library_imports.specs)


def _is_installed_path(path: str) -> bool:
    return path.startswith(get_library_directories()) or "site-packages" in path


def list_baseline_packages() -> list[str]:
    """Return the packages that have a baseline."""
    return list(_baselines)


def list_bound_packages(namespace: Namespace) -> list[str]:
    """Return the watched packages of the modules, functions and classes in `namespace`."""
    modules = {
        vars(value).get("__name__") if type(value) is ModuleType else value.__module__
        for value in list(namespace.values())
        if has_exact_type(value, (ModuleType, type, FunctionType))
    }
    return sorted(filter(is_watched_package, {str(name).partition(".")[0] for name in modules}))


def get_baseline(package: str) -> PackageBaseline | None:
    """Return the baseline of `package`, or None unless it is imported and watched.

    If its import was not observed, its current state becomes the baseline.
    """
    module = sys.modules.get(package)
    if package in _baselines and _baselines[package].root_module is not module:
        del _baselines[package]
    if package not in _baselines and module is not None and is_watched_package(package):
        baseline = _baselines[package] = PackageBaseline(package)
        prefix = f"{package}."
        baseline.add_modules([package, *(n for n in sys.modules.copy() if n.startswith(prefix))])
    return _baselines.get(package)


class _ImportObserver:
    """Extends the baseline of a package whenever the outermost import of its modules ends."""

    def __init__(self) -> None:
        self._depths = Counter[str]()
        self._loaded_modules: dict[str, list[str]] = {}
        self._earlier_changes: dict[str, list[FieldChange]] = {}

    def handle_start(self, arguments: Mapping[str, Any]) -> None:
        import_timer.start_import()
        if _is_installed_path(str(arguments["spec"].origin)):
            _library_imports.specs.append(arguments["spec"])
        module_name = arguments["spec"].name
        package = module_name.partition(".")[0]
        if package not in _UNWATCHED_PACKAGES:
            self._depths[package] += 1
            if module_name == package:  # It may have been removed from `sys.modules`.
                _baselines.pop(package, None)
            elif self._depths[package] == 1 and (baseline := get_baseline(package)):
                self._earlier_changes[package] = baseline.list_changes()

    def handle_end(self, arguments: Mapping[str, Any]) -> None:
        import_timer.end_import()
        if is_importing_library() and _library_imports.specs[-1] is arguments["spec"]:
            _library_imports.specs.pop()
        module_name = arguments["spec"].name
        package = module_name.partition(".")[0]
        if not self._depths[package]:
            return
        self._depths[package] -= 1
        self._loaded_modules.setdefault(package, []).append(module_name)
        if self._depths[package]:
            return
        module_names = self._loaded_modules.pop(package)
        if package in self._earlier_changes:
            _baselines[package].accept_changes(self._earlier_changes.pop(package))
        elif is_library_module(package):
            _baselines[package] = PackageBaseline(package)
        else:
            return
        _baselines[package].add_modules(module_names)


def _handle_seed(arguments: Mapping[str, Any]) -> None:
    if arguments["a"] is None:
        seeded_generators.discard(arguments["self"])
    else:
        seeded_generators.add(arguments["self"])


def watch_imports() -> Callable[[], None]:
    """Take the baseline of each package that is imported from now on.

    Returns:
        A function that stops observing imports.
    """
    global _is_watching
    get_library_directories()  # Its first call fails while `sysconfig` imports its own data.
    _is_watching = True
    observer = _ImportObserver()
    return observe_calls(
        {
            MODULE_LOAD_CODE: CallObserver(observer.handle_start, observer.handle_end),
            Random.seed.__code__: CallObserver(_handle_seed),
        }
    )
