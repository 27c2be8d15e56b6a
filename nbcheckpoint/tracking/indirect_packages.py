"""Makes the state of each package that a run's libraries use an input of that run.

Few packages are ever configured. Each of those is tracked as if the code named it, and a single
input says that none of the others is.
"""

import sys
from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple, Self

from nbcheckpoint.serialization.scopes import Namespace
from nbcheckpoint.tracking.inputs import InputKey, InputKind, Inputs
from nbcheckpoint.tracking.library_baselines import is_watched_package, is_watching_imports
from nbcheckpoint.tracking.library_values import list_assigned_packages
from nbcheckpoint.tracking.package_usage import package_graph
from nbcheckpoint.tracking.setting_tracker import CodeReach
from nbcheckpoint.tracking.statement_tracker import list_statement_packages

_NONE_CONFIGURED_DIGEST = "none"
_CALL_FLAG = "<call>"
# The settings of these count for every library that uses them.
_SHARED_SETTING_PACKAGES = frozenset({"locale", "csv"})
# The settings of these count only for an unlisted library, since a `SettingGroup` names the others.
_LISTED_SETTING_PACKAGES = frozenset({"numpy", "pandas", "sklearn", "torch"})


class UnconfiguredInput(NamedTuple):
    """Whether nothing has configured `packages`. For a call, the running cell counts too."""

    packages: tuple[str, ...]
    is_call: bool

    @classmethod
    def from_key(cls, key: InputKey) -> Self:
        """Return the fields of a key of kind `UNCONFIGURED_PACKAGES`."""
        names = key.name.removesuffix(_CALL_FLAG)
        return cls(tuple(names.split()), names != key.name)

    def to_key(self) -> InputKey:
        """Return the key of this input."""
        names = [*self.packages, _CALL_FLAG] if self.is_call else self.packages
        return InputKey(InputKind.UNCONFIGURED_PACKAGES, " ".join(names))

    def list_configured(self, namespace: Namespace) -> list[str]:
        """Return those of `packages` that the code which ran in `namespace` has configured."""
        configured = _find_configured_packages(namespace, is_call=self.is_call)
        return sorted(configured.intersection(self.packages))

    def compute_digest(self, namespace: Namespace) -> str:
        """Return the digest that this input has after the code which ran in `namespace`."""
        return " ".join(self.list_configured(namespace)) or _NONE_CONFIGURED_DIGEST


def _find_configured_packages(namespace: Namespace, *, is_call: bool) -> set[str]:
    return list_assigned_packages() | list_statement_packages(namespace, is_call=is_call)


class IndirectPackageTracker:
    """Finds the packages that one run in `namespace` uses through its libraries.

    Attributes:
        is_call: The run is a call of a step. Set it before the first use of a method.
    """

    def __init__(self, namespace: Namespace) -> None:
        self.is_call = False
        self._namespace = namespace

    @cached_property
    def configured_packages(self) -> set[str]:
        """The packages that were configured at the start. This is first read before the run."""
        return _find_configured_packages(self._namespace, is_call=self.is_call)

    def add_configured_packages(self, reach: CodeReach) -> CodeReach:
        """Return `reach` with the configured packages that its libraries use."""
        if self.configured_packages <= reach.packages:
            return reach
        used_packages = package_graph.find_used_packages(reach.packages)
        return reach._replace(packages=reach.packages | (self.configured_packages & used_packages))

    def add_setting_packages(self, reach: CodeReach) -> CodeReach:
        """Return `reach` with the packages with a `SettingGroup` that its libraries use."""
        libraries = reach.packages - sys.stdlib_module_names
        unlisted_libraries = filter(is_watched_package, libraries)
        packages = package_graph.find_used_packages(libraries) & _SHARED_SETTING_PACKAGES
        packages |= package_graph.find_used_packages(unlisted_libraries) & _LISTED_SETTING_PACKAGES
        return reach._replace(packages=reach.packages | packages)

    def collect_inputs(self, reach: CodeReach, keyed_packages: Collection[str]) -> Inputs:
        """Return the input for the packages that `reach` leads to, other than `keyed_packages`."""
        packages = package_graph.find_used_packages(reach.packages).difference(keyed_packages)
        if not (is_watching_imports() and (packages := packages - self.configured_packages)):
            return {}
        key = UnconfiguredInput(tuple(sorted(packages)), self.is_call).to_key()
        return {key: _NONE_CONFIGURED_DIGEST}
