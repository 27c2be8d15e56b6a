"""Prepares a process that forks, so that its children do not each repeat that work."""

import importlib
import pkgutil
import sys

lazy from nbcheckpoint.serialization.scopes import list_local_modules
lazy from nbcheckpoint.tracking.package_usage import package_graph
lazy from nbcheckpoint.tracking.shared_objects import shared_objects

_PACKAGES = (
    *("autosave", "cache", "calls", "cells", "instrumentation", "management", "notebook"),
    *("restore", "resume", "serialization", "steps", "storage", "tracking"),
)


def import_engine():
    """Import the modules that nbcheckpoint loads lazily, except those of optional libraries."""
    for name in _PACKAGES:
        package = importlib.import_module(f"nbcheckpoint.{name}")
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)


def index_modules():
    """Build the indexes of the imported modules, which nbcheckpoint builds on first use."""
    packages = {name.partition(".")[0] for name in sys.modules.copy()}
    package_graph.find_used_packages(packages)
    for package in packages:
        shared_objects.has_instance(package, "")
    list_local_modules()
