"""The versions of Python and of the packages that code and values come from."""

import sys
from collections.abc import Iterable, Mapping
from functools import cache
lazy from importlib.metadata import PackageNotFoundError, packages_distributions, version

from nbcheckpoint.serialization.scopes import is_library_module

PYTHON = "Python"
_NOT_INSTALLED = "not installed"


def get_package_versions(modules: Iterable[object]) -> dict[str, str]:
    """Return the versions of Python and of the third-party packages that contain `modules`.

    Args:
        modules: Module names. Other values, which a `__module__` attribute may have, are ignored.
    """
    packages = {module.partition(".")[0] for module in modules if isinstance(module, str)}
    libraries = filter(is_library_module, packages - sys.stdlib_module_names - {"nbcheckpoint"})
    # Cython puts its shared types into a module that cannot be imported.
    importable = sorted(name for name in libraries if vars(sys.modules[name]).get("__spec__"))
    return {name: get_package_version(name) for name in (PYTHON, *importable)}


def get_package_version(package: str) -> str:
    """Return the loaded version of `package`. After an upgrade, the installed one may differ."""
    if package == PYTHON:
        return f"{sys.version_info.major}.{sys.version_info.minor}"
    if package not in sys.modules:
        return _NOT_INSTALLED
    declared = vars(sys.modules[package]).get("__version__")
    return str(declared) if isinstance(declared, str) else _read_installed_version(package)


@cache
def _read_installed_version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        distributions = sorted(set(_read_distribution_names().get(package, ())))
        return " ".join(map(version, distributions))


@cache
def _read_distribution_names() -> Mapping[str, list[str]]:
    return packages_distributions()
