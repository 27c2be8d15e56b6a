"""Makes a local module an input if importing it changes the process or a library.

A hit restores such an effect by value, so the top-level code that produced it must be unchanged.
"""

import ast
import os
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from types import FrameType
from typing import Any

from nbcheckpoint.serialization.adapter import make_portable_path
from nbcheckpoint.serialization.scopes import (
    NOTEBOOK_SCOPE,
    find_module,
    get_library_directories,
    is_library_module,
    is_local_module,
)
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.tracking.files.events import FileEvent, FileOperation
from nbcheckpoint.tracking.files.tracker import FileTracker
from nbcheckpoint.tracking.hooks import (
    STEP_INVOCATION_MODULE,
    Arguments,
    AuditListener,
    Hook,
    HookedCall,
)
from nbcheckpoint.tracking.indirect_statements import has_library_statements
from nbcheckpoint.tracking.inputs import TRUE_DIGEST, InputKey, InputKind, Inputs
from nbcheckpoint.tracking.library_settings import SETTING_GROUPS
from nbcheckpoint.tracking.library_values import read_override_digests
from nbcheckpoint.tracking.random_state import GENERATORS
from nbcheckpoint.tracking.setting_tracker import read_settings
from nbcheckpoint.tracking.variables import VariableTracker


class ImportEffectTracker:
    """Finds the local modules whose top-level code changes the process during one run."""

    def __init__(
        self, files: FileTracker, variables: VariableTracker, secrets: SecretRegistry
    ) -> None:
        """Report the source of each such module to `files`, and its globals to `variables`."""
        self._files = files
        self._variables = variables
        self._secrets = secrets
        self._seeding_modules: set[str] = set()
        self._state_before_import: tuple[set[str], object] | None = None

    def create_audit_listeners(self) -> dict[str, AuditListener]:
        """Return the listeners for changes of the environment."""
        return dict.fromkeys(("os.putenv", "os.unsetenv"), self._handle_environment_change)

    def create_hooks(self) -> list[Hook]:
        """Return the hooks for the functions that seed a generator."""
        return [
            Hook(generator.module, function, self._handle_seed)
            for generator in GENERATORS.values()
            for function in (*generator.seed_functions, *generator.state_setters)
        ]

    def collect_inputs(self) -> Inputs:
        """Return an input for each module that seeds a generator only on its first import."""
        self._record_imported_sources()  # A snapshot may precede the import, so it stays pending.
        names = sorted(self._seeding_modules.difference(self._variables.reloaded_modules))
        return {InputKey(InputKind.FIRST_IMPORT, name): TRUE_DIGEST for name in names}

    def record_statement(self, node: ast.stmt) -> bool:
        """Record that `node` is about to run. Return whether it imports a new local module."""
        self._record_imported_sources()
        self._state_before_import = None
        if _imports_local_module(node):
            self._state_before_import = set(sys.modules), self._read_library_state()
        return self._state_before_import is not None

    def _record_imported_sources(self) -> None:
        """Make the modules that the last statement loaded inputs, if they changed a library."""
        if self._state_before_import is None:
            return
        earlier_modules, earlier_state = self._state_before_import
        names = sorted(sys.modules.keys() - earlier_modules)
        modules = {name: sys.modules[name] for name in names if _is_local_source(sys.modules[name])}
        if modules and (
            self._read_library_state() != earlier_state
            or any(map(has_library_statements, modules.values()))
        ):
            for module_name in modules:
                self._record_source(module_name)

    def _read_library_state(self) -> object:
        groups = (name for name, group in SETTING_GROUPS.items() if not group.has_implicit_changes)
        return read_settings(groups), read_override_digests(self._secrets)

    def _handle_seed(self, call: HookedCall) -> None:
        for module_name in _iter_executing_modules(call.caller):
            self._seeding_modules.add(module_name)
            self._record_module(module_name)

    def _handle_environment_change(self, _: Arguments, frame: FrameType) -> None:
        for module_name in _iter_executing_modules(frame):
            self._record_module(module_name)

    def _record_module(self, module_name: str) -> None:
        self._record_source(module_name)
        self._variables.record_module_after_import(module_name)

    def _record_source(self, module_name: str) -> None:
        path = make_portable_path(os.path.abspath(sys.modules[module_name].__file__ or ""))
        self._files.record(FileEvent(path, FileOperation.READ))


def _iter_executing_modules(frame: FrameType | None) -> Iterator[str]:
    """Yield the local modules whose top-level code is running, from `frame` up to the run's own."""
    while frame and frame.f_globals.get("__name__") not in (NOTEBOOK_SCOPE, STEP_INVOCATION_MODULE):
        module = find_module(frame.f_globals)
        if module and is_local_module(module) and frame.f_code.co_name == "<module>":
            yield module.__name__
        frame = frame.f_back


def _imports_local_module(node: ast.stmt) -> bool:
    """Return whether `node` is the first import of a module that may be the user's own."""
    match node:
        case ast.Import(aliases):
            modules = [alias.name for alias in aliases]
        case ast.ImportFrom(str(module), aliases):
            modules = [f"{module}.{alias.name}" for alias in aliases]
        case _:
            return False
    packages = {module.partition(".")[0] for module in modules if module not in sys.modules}
    return any(map(_may_be_local, packages - sys.stdlib_module_names))


def _is_local_source(module: Any) -> bool:
    return is_local_module(module) and bool(vars(module).get("__file__"))


def _may_be_local(package: str) -> bool:
    if package in sys.modules:
        return not is_library_module(package)
    spec = find_spec(package)
    return not (spec and spec.origin and spec.origin.startswith(get_library_directories()))
