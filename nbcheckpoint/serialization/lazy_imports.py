"""Inspection and pickling of the proxies that `lazy import` binds, without importing anything.

Python resolves a proxy when it is loaded as a global or as a module attribute. Reading it from a
dict or holding it in a local variable does not resolve it.
"""

import sys
from collections.abc import Iterable
from types import LazyImportType
from typing import Any, NamedTuple

from nbcheckpoint._cpython import parse_lazy_import
from nbcheckpoint.serialization import reconstructors
from nbcheckpoint.serialization.scopes import UNBOUND, Scopes


class LazyTarget(NamedTuple):
    """What a proxy resolves to: `module`, followed by the lookup of each of `attributes`."""

    module: str
    attributes: tuple[str, ...]

    def list_candidate_modules(self) -> list[str]:
        """Return the modules that resolution may import, since an attribute may be a submodule."""
        path = self.module, *self.attributes
        return [".".join(path[:length]) for length in range(1, len(path) + 1)]

    def find_loaded(self) -> Any:
        """Return the target, which may be another proxy, or `UNBOUND` if it is not loaded."""
        value = sys.modules.get(self.module, UNBOUND)
        for name, submodule in zip(self.attributes, self.list_candidate_modules()[1:], strict=True):
            value = getattr(value, "__dict__", {}).get(name, UNBOUND)
            # A package may name its own submodule lazily.
            if value is UNBOUND or (is_proxy(value) and get_target(value) == self):
                value = sys.modules.get(submodule, UNBOUND)
        return value


def is_proxy(value: Any) -> bool:
    """Return whether `value` is the proxy of a lazy import."""
    return type(value) is LazyImportType


def get_target(proxy: Any) -> LazyTarget:
    """Return the module and attributes that `proxy` resolves to."""
    module, attributes, is_from_import = parse_lazy_import(proxy)
    return LazyTarget(module if is_from_import else module.partition(".")[0], attributes)


def get_declared_module(proxy: Any) -> str:
    """Return the full name of the module in the statement that created `proxy`."""
    return parse_lazy_import(proxy)[0]


def get_statement(proxy: Any) -> str:
    """Return a statement that binds one name to a proxy that is equivalent to `proxy`."""
    module, attributes, is_from_import = parse_lazy_import(proxy)
    if is_from_import:
        return f"lazy from {module} import {attributes[0]} as value"
    return f"lazy import {module} as value" if attributes else f"lazy import {module}"


def get_loaded_target(value: Any) -> Any:
    """Return what the proxy `value` resolves to, if that is already loaded.

    Otherwise return the proxy whose module must be imported next. A `value` that is not a proxy is
    returned unchanged.
    """
    if type(value) is not LazyImportType:
        return value
    visited: list[Any] = []
    while is_proxy(value) and value not in visited:  # Proxies may form a cycle.
        visited.append(value)
        target = get_target(value).find_loaded()
        if target is UNBOUND:
            break
        value = target
    return value


def bind_loaded_targets(scopes: Scopes, variable_names: Iterable[str]) -> None:
    """Replace each proxy among `variable_names` by its target, if that is already loaded."""
    for variable_name in variable_names:
        value = scopes.get_value(variable_name)
        target = get_loaded_target(value)
        if is_proxy(value) and not is_proxy(target):
            scopes.set_value(variable_name, target)


def list_pending_submodules(package: str) -> list[str]:
    """Return the names under `package` that Python will import on their first attribute access."""
    return sorted(
        name
        for name in sys.lazy_modules.copy()
        if name.startswith(f"{package}.") and name not in sys.modules
    )


def reduce_proxy(proxy: Any) -> tuple[Any, ...]:
    """Return the `__reduce__` value of `proxy`."""
    target = get_target(proxy)
    submodules = [] if target.attributes else list_pending_submodules(target.module)
    return reconstructors.create_lazy_proxy, (get_statement(proxy), submodules)
