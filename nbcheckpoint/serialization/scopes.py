"""Access to variables by name, and the classification of modules as local or library code.

A scope is the notebook, a local module, `builtins`, or the arguments of a step call. A variable
name is `x` in the notebook, and `helpers.x` in the scope `helpers`.
"""

import builtins
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from operator import is_
from types import BuiltinFunctionType, ModuleType
from typing import Any, NamedTuple

from nbcheckpoint.serialization.pickle_names import RECONSTRUCTORS_MODULE

type Namespace = dict[str, Any]

NOTEBOOK_SCOPE = "__main__"
BUILTINS_SCOPE = "builtins"
CALL_SCOPE = "<call>"
FUNCTION_ARGUMENT = "<function>"  # the name of the step's own function in `CALL_SCOPE`

# The globals that the interpreter, the import system or a front end binds, and not the user.
_RESERVED_NAMES = """
    __ ___ ____ __IPYTHON__ __annotate__ __annotations__ __build_class__ __builtin__ __builtins__
    __cached__ __classcell__ __classdict__ __conditional_annotations__ __debug__ __doc__ __file__
    __import__ __lazy_import__ __loader__ __module__ __name__ __package__ __path__ __qualname__
    __session__ __spec__ __type_params__ __vsc_ipynb_file__ __warningregistry__
"""
_RESERVED_GLOBALS = frozenset(_RESERVED_NAMES.split())
# `site`, the shell, the debugger or a hook binds these builtins, some only while a cell runs.
_MANAGED_BUILTINS = frozenset(
    {"_", "copyright", "credits", "display", "exit", "get_ipython", "help", "input", "license"}
    | {"open", "quit", "execfile", "runfile"}
)
_BUILTIN_ALIASES = dict.fromkeys(("EnvironmentError", "IOError", "WindowsError"), "OSError")


class _Unbound:
    """The type of `UNBOUND`.

    Unlike a `sentinel`, it is a node of an object graph, and stored node indexes count it.
    """

    __module__ = RECONSTRUCTORS_MODULE

    def __reduce__(self) -> str:
        return "UNBOUND"


# The value of a variable that does not exist.
UNBOUND: Any = _Unbound()


@dataclass(eq=False)
class Scopes:
    """The namespaces in which variable names are resolved.

    Attributes:
        notebook: The notebook's globals.
        is_hidden: Returns whether a name in `notebook` belongs to the shell, as `Out` does.
        arguments: The arguments of the current step call.
    """

    notebook: Namespace
    is_hidden: Callable[[str], bool] = lambda _: False
    arguments: Namespace = field(default_factory=dict)

    def list_names(self, scope: str) -> list[str]:
        """Return the unqualified names of the user's variables in `scope`."""
        return self.select_user_names(scope, list(self.get_namespace(scope)))

    def select_user_names(self, scope: str, names: Iterable[Any]) -> list[str]:
        """Return those of `names`, which are keys in `scope`, that are the user's variables."""
        return [
            name
            for name in names
            if type(name) is str
            and not is_dunder(name)
            and name.isidentifier()
            and not (scope == NOTEBOOK_SCOPE and self.is_hidden(name))
            and (scope != BUILTINS_SCOPE or is_custom_builtin(name))
        ]

    def get_namespace(self, scope: str) -> Namespace:
        """Return the live namespace of `scope`, or an empty dict if its module is not imported."""
        if scope == NOTEBOOK_SCOPE:
            return self.notebook
        if scope == CALL_SCOPE:
            return self.arguments
        return getattr(sys.modules.get(scope), "__dict__", {})

    def get_value(self, variable_name: str) -> Any:
        """Return the value of `variable_name`, or `UNBOUND` if it does not exist."""
        scope, name = split_variable_name(variable_name)
        return self.get_namespace(scope).get(name, UNBOUND)

    def set_value(self, variable_name: str, value: Any) -> None:
        """Assign `value` to `variable_name`, or delete the variable if `value` is `UNBOUND`."""
        scope, name = split_variable_name(variable_name)
        if value is UNBOUND:
            self.get_namespace(scope).pop(name, None)
        else:
            self.get_namespace(scope)[name] = value


def make_variable_name(scope: str, name: str) -> str:
    """Return the variable name of the global `name` in `scope`."""
    return name if scope == NOTEBOOK_SCOPE else f"{scope}.{name}"


def split_variable_name(variable_name: str) -> tuple[str, str]:
    """Return the scope and the unqualified name of `variable_name`."""
    scope, _, name = variable_name.rpartition(".")
    return scope or NOTEBOOK_SCOPE, name


def format_variable_name(variable_name: str) -> str:
    """Return `variable_name` for a message: an argument of a step call is shown without a scope."""
    return variable_name.removeprefix(f"{CALL_SCOPE}.")


def is_internal_name(variable_name: str) -> bool:
    """Return whether `variable_name`, such as `<result>`, cannot be a variable of the user's."""
    return variable_name.startswith("<")


def is_dunder(name: str) -> bool:
    """Return whether `name` starts and ends with two underscores."""
    return name.startswith("__") and name.endswith("__")


def is_reserved_global(name: str) -> bool:
    """Return whether the interpreter, a front end or this package owns the dunder `name`."""
    return name in _RESERVED_GLOBALS or (name.startswith("__nbcheckpoint") and is_dunder(name))


def is_managed_builtin(name: str) -> bool:
    """Return whether the builtin `name` belongs to the shell or the interpreter in any state."""
    return name in _MANAGED_BUILTINS or is_dunder(name)


def is_custom_builtin(name: str) -> bool:
    """Return whether code has added `name` to the module `builtins`, or has replaced its value."""
    value = vars(builtins).get(name, UNBOUND)
    if value is UNBOUND or is_managed_builtin(name):
        return False
    if type(value) is BuiltinFunctionType or type(value) is type:
        standard_name = _BUILTIN_ALIASES.get(name, name)
        return (value.__module__, value.__name__) != (BUILTINS_SCOPE, standard_name)
    return name not in ("None", "True", "False", "Ellipsis", "NotImplemented")


def find_module(namespace: Namespace) -> ModuleType | None:
    """Return the imported module, other than the notebook, whose globals are `namespace`."""
    name = namespace.get("__name__")
    module = sys.modules.get(name) if type(name) is str and name != NOTEBOOK_SCOPE else None
    return module if getattr(module, "__dict__", None) is namespace else None


def is_local_module(module: Any) -> bool:
    """Return whether `module` is the user's own code: not installed, or installed as editable."""
    path = _get_external_path(module)
    return path is not None and not _is_installed_in_target(path)


class _ModuleScan(NamedTuple):
    """The values of `sys.modules` at one time, and those among them that are local."""

    modules: list[Any]
    local_modules: list[ModuleType]


_last_scan = _ModuleScan([], [])


def list_local_modules() -> list[ModuleType]:
    """Return the imported modules that are the user's own code."""
    global _last_scan
    modules, scan = list(sys.modules.values()), _last_scan
    is_identical = map(is_, modules, scan.modules, strict=True)
    if len(modules) != len(scan.modules) or not all(is_identical):
        scan = _last_scan = _ModuleScan(modules, list(filter(is_local_module, modules)))
    return scan.local_modules


def list_local_module_files() -> list[str]:
    """Return the source files of `list_local_modules`, without loading a lazy module."""
    namespaces = (object.__getattribute__(module, "__dict__") for module in list_local_modules())
    return [path for namespace in namespaces if (path := namespace.get("__file__"))]


def _get_external_path(module: Any) -> str | None:
    """Return the file or directory of `module` if it is a module outside the environment."""
    if not issubclass(type(module), ModuleType):
        return None
    attributes = object.__getattribute__(module, "__dict__")  # This does not load a lazy module.
    path = attributes.get("__file__")
    if not path and type(module) is ModuleType:
        path = next(iter(attributes.get("__path__") or ()), None)
    if not isinstance(path, str) or attributes.get("__name__") == NOTEBOOK_SCOPE:
        return None
    return path if _is_outside_environment(path) else None


def is_library_module(module_name: object) -> bool:
    """Return whether `module_name` is imported, and is neither the notebook nor a local module."""
    module = sys.modules.get(module_name) if isinstance(module_name, str) else None
    return module is not None and module_name != NOTEBOOK_SCOPE and not is_local_module(module)


def is_user_module(module_name: object) -> bool:
    """Return whether `module_name` is the name of the notebook or of an imported local module."""
    if type(module_name) is not str:
        return False
    return module_name == NOTEBOOK_SCOPE or is_local_module(sys.modules.get(module_name))


def get_search_root(module_name: str) -> str | None:
    """Return the `sys.path` entry from which `module_name` was imported.

    The result is relative if it is below the working directory. It is None for the working
    directory itself, and for a module of the environment.
    """
    module = sys.modules.get(module_name)
    path = getattr(module, "__file__", None) if _get_external_path(module) else None
    if not path:
        return None
    depth = module_name.count(".") + (2 if hasattr(module, "__path__") else 1)
    for _ in range(depth):
        path = os.path.dirname(path)
    return f"{path}{os.sep}".removeprefix(os.getcwd() + os.sep).rstrip(os.sep) or None


@cache
def get_library_directories() -> tuple[str, ...]:
    """Return the directories of installed code and of this package, each with a final separator."""
    directories = [
        sysconfig.get_path("stdlib"),
        sysconfig.get_path("platstdlib"),
        # On Windows this list includes the environment's root, which may contain the project.
        *set(site.getsitepackages()).difference(site.PREFIXES),
        site.getusersitepackages(),
        os.path.join(sys.base_prefix, "DLLs"),
        os.path.dirname(os.path.dirname(__file__)),
    ]
    return tuple({path + os.sep for path in (*directories, *map(os.path.realpath, directories))})


@cache
def _is_outside_environment(path: str) -> bool:
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))
    return os.sep in path and not is_installed and not path.startswith(get_library_directories())


@cache
def _is_installed_in_target(path: str) -> bool:
    """Return whether an installer put `path` into one of its ancestors, as `pip --target` does."""
    directory, entry = os.path.split(os.path.abspath(path))
    while entry:
        with suppress(OSError):
            if entry in _read_installed_entries(directory, os.stat(directory).st_mtime_ns):
                return True
        directory, entry = os.path.split(directory)
    return False


@cache
def _read_installed_entries(directory: str, _modified_at: int) -> frozenset[str]:
    """Return the entries of `directory` that the `RECORD` files of its distributions list."""
    entries: set[str] = set()
    for name in os.listdir(directory):
        if name.endswith(".dist-info"):
            record_path = os.path.join(directory, name, "RECORD")
            with suppress(OSError), open(record_path, encoding="utf-8", errors="replace") as file:
                entries.update(line.partition(",")[0].partition("/")[0] for line in file)
    return frozenset(entries)
