"""Detects what a cell changes in the interpreter and the shell, outside any library's baseline.

The state is compared before and after the run, so it does not matter which code changed it. A hit
repeats the assignment of plain data to `sys`. After any other change, the cell runs every time.
"""

import gc
import re
import signal
import sys
from _thread import LockType, RLock
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import chain
from operator import attrgetter
from types import MethodType, ModuleType
from typing import Any

from nbcheckpoint._cpython import get_signal_handler, list_active_patches, list_finalizers
from nbcheckpoint.errors import Reason, ReasonCode
from nbcheckpoint.serialization.containers import find_json_containers, has_exact_type
from nbcheckpoint.serialization.monkeypatches import find_user_attributes
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.omitted_attributes import has_user_callback
from nbcheckpoint.serialization.scopes import UNBOUND, Namespace, is_library_module
from nbcheckpoint.tracking.hooks import Hook, HookedCall
from nbcheckpoint.tracking.statement_tracker import StoredStatement

# The assignable attributes of `sys`, except `path` and the hooks that the shell sets for each cell.
_SYS_NAMES = (
    *("argv", "dont_write_bytecode", "pycache_prefix", "tracebacklimit", "stdin", "stdout"),
    *("stderr", "breakpointhook", "unraisablehook", "meta_path", "path_hooks"),
)
# By the attribute path of each setting of the shell, the magic or the option that assigns it.
_SHELL_SETTINGS = {
    **{name: name for name in ("ast_node_interactivity", "autoawait", "autocall", "automagic")},
    "InteractiveTB.mode": "xmode",
    "call_pdb": "pdb",
    "colors": "colors",
    "logger.log_active": "logstart",
    "magics_manager.auto_magic": "automagic",
}
# It matches the subject of a repeated statement that may register any callback.
_REGISTERING_SUBJECT_PATTERN = re.compile(r"[^%]|%load_ext|%config")
_ALIAS_TYPE_NAMES = ("Alias", "MagicAlias")  # of what `%alias` and `%alias_magic` register
_STORE_MODULE = "IPython.external.pickleshare"
_STORE_PREFIX = "autorestore/"  # of the keys that `%store` uses


class InterpreterTracker:
    """Compares the interpreter and the shell of `namespace` with their state at its creation.

    Args:
        graphs: The variables that the run may read, among which are the modules that it may patch.
    """

    def __init__(self, namespace: Namespace, graphs: Mapping[str, ObjectGraph]) -> None:
        self._namespace = namespace
        self._sys_attributes = _read_sys_attributes()
        self._argv = list(sys.argv)
        self._modules = sys.modules.copy()
        self._patches = list_active_patches()
        self._signal_handlers = _list_signal_handlers()
        self._callbacks = {id(callback): callback for _, callback in _iter_callbacks(namespace)}
        self._module_attributes = {
            graph.root: find_user_attributes(graph.root)
            for graph in graphs.values()
            if type(graph.root) is ModuleType
        }
        self._finalizers = list_finalizers()
        self._was_tracing_memory = _is_tracing_memory()
        self._shell_settings = _read_shell_settings(namespace)
        self._has_used_store = False

    def create_hooks(self) -> list[Hook]:
        """Return the hooks for the database in which `%store` keeps variables."""
        methods = ("__getitem__", "__setitem__", "__delitem__", "keys")
        return [Hook(_STORE_MODULE, f"PickleShareDB.{name}", self._handle_key) for name in methods]

    def collect_effects(self, packages: Collection[str]) -> list[StoredStatement]:
        """Return the assignments of plain data to `sys`, by code that can reach `packages`."""
        changes = self._find_sys_changes() if "sys" in packages else {}
        return [
            {"package": "sys", "subject": f"sys.{name}", "target": f"__import__('sys').{name}"}
            | {"value": list(value) if type(value) is list else value}
            for name, value in changes.items()
            if find_json_containers(value) is not None
        ]

    def iter_reasons(
        self,
        packages: Collection[str],
        strings: Collection[str],
        repeated: Collection[str],
        shell_subjects: Collection[str] | None,
    ) -> Iterator[Reason]:
        """Yield each reason why a hit would not reproduce the finished run.

        Args:
            packages: The packages that its code can reach.
            strings: The string constants of its code.
            repeated: The packages for which a hit repeats its statements.
            shell_subjects: The subjects of its repeated statements that configure the shell, or
                None to ignore the shell.
        """
        if self._has_used_store:
            yield Reason(ReasonCode.CHANGED_INPUT, "it uses `%store`; move that to another cell")
        subjects = list(self._iter_changes(packages, strings, repeated))
        if shell_subjects is not None:
            subjects += self._iter_shell_changes(shell_subjects)
        for subject in subjects:
            message = f"it changes {subject}, which a hit cannot repeat; move that to another cell"
            yield Reason(ReasonCode.CHANGED_INPUT, message)

    def _handle_key(self, call: HookedCall) -> None:
        keys = call.arguments[1:2]
        self._has_used_store |= any(str(key).startswith(_STORE_PREFIX) for key in keys)

    def _find_sys_changes(self) -> dict[str, Any]:
        """Return the attributes of `sys` that were assigned, and `argv` if it was edited."""
        changes = {
            name: value
            for name, value in _read_sys_attributes().items()
            if value is not self._sys_attributes[name]
        }
        return changes if sys.argv == self._argv else changes | {"argv": sys.argv}

    def _iter_changes(
        self, packages: Collection[str], strings: Collection[str], repeated: Collection[str]
    ) -> Iterator[str]:
        """Yield a phrase for each change. What a library changes for its own use is left out."""
        if "sys" in packages:
            for name, value in self._find_sys_changes().items():
                if find_json_containers(value) is None:
                    yield f"`sys.{name}`"
            for name in sys.modules.keys() & strings:
                module = sys.modules[name]
                is_imported = getattr(getattr(module, "__spec__", None), "name", None) == name
                if module is not self._modules.get(name, UNBOUND) and not is_imported:
                    yield "`sys.modules`"
        if "signal" in packages and _list_signal_handlers() != self._signal_handlers:
            yield "a signal handler"
        if "weakref" in packages and not set(list_finalizers()).issubset(self._finalizers):
            yield "the finalizers of `weakref`"
        if _is_tracing_memory() != self._was_tracing_memory:
            yield "whether `tracemalloc` is tracing"
        if list_active_patches() != self._patches:
            yield "the patches of `unittest.mock`"
        for module, attributes in self._module_attributes.items():
            is_repeated = module.__name__.partition(".")[0] in repeated
            if not is_repeated and not _is_same_mapping(find_user_attributes(module), attributes):
                yield f"the module `{module.__name__}`"

    def _iter_shell_changes(self, repeated_subjects: Collection[str]) -> Iterator[str]:
        """Yield a phrase for each callback or setting that no repeated statement accounts for."""
        if not any(map(_REGISTERING_SUBJECT_PATTERN.match, repeated_subjects)):
            repeats_alias = any(subject.startswith("%alias") for subject in repeated_subjects)
            for subject, callback in _iter_callbacks(self._namespace):
                if id(callback) in self._callbacks:
                    continue
                is_alias = type(callback).__name__ in _ALIAS_TYPE_NAMES
                if (is_alias and not repeats_alias) or _is_user_object(callback):
                    yield subject
        words = re.findall(r"\w+", " ".join(repeated_subjects))
        for name, value in _read_shell_settings(self._namespace).items():
            is_repeated = _SHELL_SETTINGS.get(name, name) in words
            if not is_repeated and self._shell_settings.get(name) != value:
                yield f"the shell's setting `{name}`"


def iter_lock_reasons(variables: Mapping[str, Any]) -> Iterator[Reason]:
    """Yield a reason for each of `variables` that is an acquired lock, which is saved released."""
    for name, value in variables.items():
        if has_exact_type(value, (LockType, RLock)) and value.locked():
            yield Reason(ReasonCode.CHANGED_INPUT, f"it leaves the lock `{name}` acquired")


def _read_sys_attributes() -> dict[str, Any]:
    return {name: getattr(sys, name, UNBOUND) for name in _SYS_NAMES}


def _is_tracing_memory() -> bool:
    return "_tracemalloc" in sys.modules and sys.modules["_tracemalloc"].is_tracing()


def _get_shell(namespace: Namespace) -> Any:
    return getattr(namespace.get("get_ipython"), "__self__", None)


def _read_shell_settings(namespace: Namespace) -> dict[str, Any]:
    """Return what magics configure in the shell of `namespace`, by attribute path."""
    shell = _get_shell(namespace)
    if not shell:
        return {}
    text_formatter = shell.display_formatter.formatters.get("text/plain")
    settings = {"pprint": getattr(text_formatter, "pprint", None)}
    for path in _SHELL_SETTINGS:
        with suppress(AttributeError):  # The user may have replaced that part of the shell.
            settings[path] = attrgetter(path)(shell)
    return settings


def _is_same_mapping(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    return first.keys() == second.keys() and all(first[name] is second[name] for name in first)


@cache
def _list_signals() -> list[int]:
    """Return the signals whose handler lasts beyond a cell. The kernel resets that of SIGINT."""
    return sorted(signal.valid_signals() - {signal.SIGINT})


def _list_signal_handlers() -> list[Any]:
    return list(map(get_signal_handler, _list_signals()))


def _is_user_object(callback: Any) -> bool:
    """Return whether `callback` is the user's function, or an instance of the user's class."""
    callback = callback.__self__ if type(callback) is MethodType else callback
    return has_user_callback(callback) or not is_library_module(type(callback).__module__)


def _iter_callbacks(namespace: Namespace) -> Iterator[tuple[str, Any]]:
    """Yield each object that the interpreter or the shell of `namespace` calls, after a phrase."""
    registries: dict[str, Any] = {
        "the import system": (*sys.meta_path, *sys.path_hooks),
        "`gc.callbacks`": gc.callbacks,
    }
    if shell := _get_shell(namespace):
        formatters = shell.display_formatter.formatters.values()
        registries |= {
            "the shell's magics": chain(*map(dict.values, shell.magics_manager.magics.values())),
            "the shell's events": chain(*shell.events.callbacks.values()),
            "the shell's transformers": shell.ast_transformers + shell.input_transformers_post,
            "the shell's formatters": chain(*(item.type_printers.values() for item in formatters)),
        }
    for subject, callbacks in registries.items():
        for callback in list(callbacks):
            yield subject, callback
