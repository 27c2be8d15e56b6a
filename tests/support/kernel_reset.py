"""Resets the state of a running kernel that a restart would. The kernel imports this module."""

import os
import random
import sys
from importlib.machinery import SourceFileLoader

from nbcheckpoint.serialization import secrets
from nbcheckpoint.tracking import library_baselines, random_state, setting_tracker
from nbcheckpoint.tracking.assignment_log import assignment_log

_initial_environment = dict(os.environ)
_initial_path = list(sys.path)
_initial_settings = setting_tracker.read_settings()
_installed_modules = set()
_INSTALLATION_PREFIXES = (sys.prefix, sys.base_prefix)
_write_bytecode = SourceFileLoader.set_data


def _write_library_bytecode(loader, path, data, **options):
    """Skip the modules of a case, whose bytecode would hide an edit within the same second."""
    if path.startswith(_INSTALLATION_PREFIXES):
        _write_bytecode(loader, path, data, **options)


SourceFileLoader.set_data = _write_library_bytecode


def reset_kernel(shell, root, directory):
    """Reset `shell`, unload the modules below `root`, and change to `directory`."""
    shell.InteractiveTB.set_mode("Minimal")  # Highlighting a traceback is slow.
    if dict(os.environ) != _initial_environment:
        os.environ.clear()
        os.environ.update(_initial_environment)
    secrets.prompted_secrets.clear()
    sys.path[:] = _initial_path
    setting_tracker.restore_settings(_initial_settings)
    shell.user_ns["_ih"].clear()
    _unload_modules(root)
    os.chdir(directory)
    _reset_libraries()
    for name in list(shell.user_ns):
        is_variable = not name.startswith("__") and name not in shell.user_ns_hidden
        if is_variable or name.removeprefix("_i").isdigit():  # IPython adds one for each cell.
            del shell.user_ns[name]


def _unload_modules(root):
    for name in sys.modules.keys() - _installed_modules:
        attributes = vars(sys.modules[name])
        if root in str(attributes.get("__file__") or attributes.get("__path__")):
            del sys.modules[name]
        elif str(attributes.get("__file__")).startswith(_INSTALLATION_PREFIXES):
            _installed_modules.add(name)
    sys.path_importer_cache.clear()


def _reset_libraries():
    random.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.set_bit_generator(numpy_random.MT19937())
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")
    if torch := sys.modules.get("torch"):
        torch.seed()
    for package in library_baselines.list_baseline_packages():
        if baseline := library_baselines.get_baseline(package):
            baseline.accept_changes([])
            baseline.environment = dict(os.environ)
    assignment_log.clear_fields()
    for generator in random_state.GENERATORS.values():
        generator.was_seeded = False
