"""Finds the packages that a library uses, and whose state it can therefore read."""

import sys
from collections import defaultdict
from collections.abc import Iterable
from itertools import compress
from types import FunctionType, ModuleType
from typing import Any

from nbcheckpoint.serialization.scopes import is_library_module
from nbcheckpoint.tracking.library_baselines import KERNEL_PACKAGES

_REFERENCE_TYPES = frozenset({ModuleType, FunctionType, type})


class PackageGraph:
    """The packages that each package names in its globals, or that its code imports or calls."""

    def __init__(self) -> None:
        self._used_packages = defaultdict[str, set[str]](set)
        self._module_names = defaultdict[str, list[str]](list)  # by package; not searched yet
        self._known_modules: set[str] = set()
        self._module_count = 0
        self._closures: dict[frozenset[str], frozenset[str]] = {}

    def record_call(self, calling_package: str, package: str, modules: Iterable[str]) -> None:
        """Record that `calling_package` has called code of `package` that may import `modules`."""
        # The standard library calls back whatever it is given.
        if calling_package != package and calling_package not in sys.stdlib_module_names:
            self._add_edges(calling_package, [package])
        if modules:
            self._add_edges(package, [name.partition(".")[0] for name in modules])

    def find_used_packages(self, packages: Iterable[str]) -> frozenset[str]:
        """Return the imported libraries among `packages`, and those that they use, transitively."""
        if self._module_count != len(sys.modules):
            self._module_count = len(sys.modules)
            self._closures.clear()
            for name in sys.modules.keys() - self._known_modules:
                self._known_modules.add(name)
                self._module_names[name.partition(".")[0]].append(name)
        roots = frozenset(packages)
        if (closure := self._closures.get(roots)) is None:
            reached = set(filter(_is_tracked_library, roots))
            worklist = list(reached)
            for package in worklist:
                self._search_modules(package)
                new_packages = set(
                    filter(_is_tracked_library, self._used_packages[package] - reached)
                )
                reached |= new_packages
                worklist += new_packages
            closure = self._closures[roots] = frozenset(reached)
        return closure

    def _add_edges(self, package: str, used_packages: Iterable[str]) -> None:
        edges = self._used_packages[package]
        edge_count = len(edges)
        edges.update(used_packages)
        if len(edges) != edge_count:
            self._closures.clear()

    def _search_modules(self, package: str) -> None:
        for module_name in self._module_names.pop(package, ()):
            module = sys.modules.get(module_name)
            if issubclass(type(module), ModuleType):
                values = list(object.__getattribute__(module, "__dict__").values())
                is_reference = map(_REFERENCE_TYPES.__contains__, map(type, values))
                names = set(map(_get_module_name, compress(values, is_reference)))
                self._used_packages[package].update(name.partition(".")[0] for name in names)


package_graph = PackageGraph()


def _get_module_name(value: Any) -> str:
    return str(vars(value).get("__name__") if type(value) is ModuleType else value.__module__)


def _is_tracked_library(package: str) -> bool:
    """Return whether `package` is an imported library other than the kernel's and native ones."""
    is_native = package in sys.builtin_module_names or (
        package.startswith("_") and package in sys.stdlib_module_names
    )
    return not is_native and package not in KERNEL_PACKAGES and is_library_module(package)
