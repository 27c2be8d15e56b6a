"""Decides which of the environment variables that third-party code reads are inputs.

A name that is not in the library's source came from the user's data, such as a configuration file,
and is an ordinary input. A name that the library hard-codes counts too, unless it configures a
client or describes the machine. Reads at import, in an earlier cell or in native code cannot be
observed, so their names come from the files of each package that the run can reach.
"""

import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import lru_cache
from types import FrameType
from typing import NamedTuple, Self

from nbcheckpoint.serialization.scopes import NOTEBOOK_SCOPE, Namespace, is_library_module
from nbcheckpoint.serialization.secrets import is_credential_name
from nbcheckpoint.tracking.hooks import Hook, HookedCall
from nbcheckpoint.tracking.inputs import InputKey, InputKind
from nbcheckpoint.tracking.library_baselines import get_baseline, is_watched_package
from nbcheckpoint.tracking.statement_tracker import list_cell_sources
from nbcheckpoint.tracking.worker_log import WorkerEventLog
lazy from nbcheckpoint.tracking import environment_names

# The name of the input of code that iterates over the environment.
ALL_ENVIRONMENT_NAMES = "*"

_MAPPING_MODULES = ("os", "collections", "collections.abc")
# Replacing a credential, tuning a client or changing the device must not repeat finished work.
_CLIENT_NAME_PATTERN = re.compile(
    r"(?i)retry|retries|attempts|timeout|proxy|secret|passw(or)?d|credential|apikey|ca_bundle|netrc"
    r"|_(pwd|pat)$|threads|parallelism|visible_devices|alloc_conf|verbos|progress|telemetry|warning"
    r"|(^|_)(log|logs|logging|loglevel|key|token|auth|ssl|certs?|cache|debug|gpu|tpu|nvml)(_|$)"
    r"|^tqdm_"
)
# These differ between kernels or machines, although nobody has chosen another value.
_MACHINE_NAME_PATTERN = re.compile(
    r"(?i)((python|ld_library_|dyld_library_|home)?path(ext)?|(\w+_)?home|home(drive|share)"
    r"|user(name|profile)?|logname|(host|computer)name|shell|shlvl|(old)?pwd|_|te?mp(dir)?|ci"
    r"|(local)?appdata|term(_\w+)?|columns|lines|(wayland_)?display|\w*(color|pager)\w*|colorterm"
    r"|editor|browser|virtual_env|mplbackend|mplconfigdir|node_?name|cuda_(path|module_loading)"
    r"|(xdg|ssh|dbus|qt|kmp|conda|uv|jupyter|jupyterhub|vscode|colab|pydevd|pytest|coverage|github"
    r"|slurm|pbs|lsb|sge|kubernetes)_\w+"
    r"|(\w+_)?(job|pid|port|addr|sock|socket|session|(job|run|task|pod)_?(id|name)|tmp_?dir))"
)


class EnvironmentInput(NamedTuple):
    """Environment variables that third-party code may read.

    Attributes:
        pattern: A name, a prefix with `*`, or `*` for the variables that the notebook sets.
        package: The package that may have read them at import. With `*`, only the names in its
            files count.
        overwritten: The names that do not count, because the run assigns or ignores them.
    """

    pattern: str
    package: str = ""
    overwritten: tuple[str, ...] = ()

    @classmethod
    def from_key(cls, key: InputKey) -> Self:
        """Return the fields of a key of kind `LIBRARY_ENVIRONMENT`."""
        pattern, package, *overwritten = f"{key.name},".split(",")
        return cls(pattern, package, tuple(filter(None, overwritten)))

    def to_key(self) -> InputKey:
        """Return the key of this input."""
        name = ",".join([self.pattern, self.package, *self.overwritten]).rstrip(",")
        return InputKey(InputKind.LIBRARY_ENVIRONMENT, name)

    def matches_name(self, name: str) -> bool:
        """Return whether the variable `name` has the pattern of this input."""
        if self.pattern.endswith(ALL_ENVIRONMENT_NAMES):
            return name.startswith(self.pattern[:-1])
        return name == self.pattern

    def exclude_names(self, names: Iterable[str]) -> Self:
        """Return this input without the variables `names`."""
        matches = {name for name in names if name.isidentifier() and self.matches_name(name)}
        return self._replace(overwritten=tuple(sorted(matches.union(self.overwritten))))

    def format_values(self, environment: Mapping[str, str], notebook: Namespace) -> str | None:
        """Return the variables of this input in `environment` as text, or None if it has none."""
        lines = self._list_variables(environment, notebook)
        baseline = get_baseline(self.package) if self.package else None
        if baseline and baseline.environment != environment:
            # A package that has read a variable at import does not see a later value.
            earlier_lines = self._list_variables(baseline.environment, notebook)
            if earlier_lines != lines:
                lines += ["", *earlier_lines, ""]
        return "\n".join(lines) or None

    def _list_variables(self, environment: Mapping[str, str], notebook: Namespace) -> list[str]:
        """Return `NAME=value` for each variable of this input that `environment` has."""
        sources = list_cell_sources(notebook)
        is_searched = self.package and self.pattern == ALL_ENVIRONMENT_NAMES
        names: Iterable[str] = [self.pattern]
        if self.pattern == ALL_ENVIRONMENT_NAMES:
            names = environment_names.find_notebook_names(sources)
        elif self.pattern.endswith(ALL_ENVIRONMENT_NAMES):
            names = filter(self.matches_name, environment)
        return [
            f"{name}={environment[name].replace(os.path.expanduser('~') + os.sep, '~/')}"
            for name in sorted(names)
            if name in environment and name not in self.overwritten and not _is_client_name(name)
            if not _is_machine_name(name) or name in environment_names.find_assigned_names(sources)
            if not is_searched or environment_names.is_named_in_package(self.package, name)
        ]


class LibraryReadTracker:
    """Classifies one run's reads of the environment by third-party libraries.

    Args:
        record_input: Makes the environment variable with the given name an ordinary input.
        worker_log: Carries the reads of a worker process to the run.
    """

    def __init__(self, record_input: Callable[[str], None], worker_log: WorkerEventLog) -> None:
        self._record_input = record_input
        self._report_pattern = worker_log.forward_to_parent(self._store_library_pattern)
        self._observed_patterns: set[str] = set()
        self._call_inputs: set[EnvironmentInput] = set()
        self._iterating_modules: set[str] = set()

    def create_hooks(self) -> list[Hook]:
        """Return a hook for pydantic-settings, which looks names up in a copy of `os.environ`."""
        method = "PydanticBaseEnvSettingsSource._extract_field_info"
        return [Hook("pydantic_settings.sources.base", method, self._handle_field, is_after=True)]

    def record_read(self, name: str, caller: FrameType) -> None:
        """Record that the library frame `caller` reads the variable `name`, or all variables."""
        if name in self._observed_patterns:
            return
        namespaces = list(_iter_library_namespaces(caller))
        modules = [namespace["__name__"] for namespace in namespaces]
        reader = next(filter(_is_third_party, modules), None)
        if reader is None:
            return
        if name == ALL_ENVIRONMENT_NAMES:
            self._iterating_modules.add(reader)
            if modules[0] == reader:  # Otherwise `urllib` searches for proxies, for example.
                self._report_pattern(_make_prefix_pattern(reader.partition(".")[0]))
            return
        is_iterating = reader in self._iterating_modules
        if is_iterating:  # It looks up every name, and uses only those that it knows.
            namespaces = [namespaces[modules.index(reader)]]
        paths = (namespace.get("__file__") or "" for namespace in namespaces)
        if any(environment_names.is_named_in_source(path, name) for path in paths):
            if not _is_client_name(name):
                self._report_pattern(name)
        elif not is_iterating:
            self._record_input(name)

    def merge_input(self, key: InputKey, assigned_names: Collection[str]) -> None:
        """Add the input `key` of a call, without the run's `assigned_names`."""
        self._call_inputs.add(EnvironmentInput.from_key(key).exclude_names(assigned_names))

    def list_inputs(
        self, packages: Iterable[str], excluded_names: Collection[str]
    ) -> list[EnvironmentInput]:
        """Return the observed inputs, and those that the reachable `packages` may have read.

        Args:
            excluded_names: The variables that count only where their read was observed.
        """
        observed_patterns = self._observed_patterns.copy()
        inputs = self._call_inputs.union(
            EnvironmentInput(pattern).exclude_names(excluded_names)
            if pattern.endswith(ALL_ENVIRONMENT_NAMES)
            else EnvironmentInput(pattern)
            for pattern in observed_patterns
        )
        for package in packages:
            if is_watched_package(package) and is_library_module(package):
                inputs.update(
                    EnvironmentInput(pattern, package).exclude_names(excluded_names)
                    for pattern in _iter_package_patterns(package)
                    if pattern not in observed_patterns
                )
        return sorted(item for item in inputs if item.pattern not in item.overwritten)

    def _store_library_pattern(self, pattern: str) -> None:
        self._observed_patterns.add(pattern)

    def _handle_field(self, call: HookedCall) -> None:
        for _, name, _ in call.result:
            self._record_input(name)
            self._record_input(name.upper())


def _iter_package_patterns(package: str) -> Iterator[str]:
    """Yield the patterns of the variables that `package` may have read without being observed."""
    prefix_pattern = _make_prefix_pattern(package)
    yield prefix_pattern
    yield ALL_ENVIRONMENT_NAMES
    for name in environment_names.find_package_names(package):
        is_exempt = _is_client_name(name) or _is_machine_name(name)
        if not (is_exempt or name.startswith(prefix_pattern[:-1])):
            yield name


def _make_prefix_pattern(package: str) -> str:
    return f"{package.upper()}_{ALL_ENVIRONMENT_NAMES}"


@lru_cache(maxsize=4096)
def _is_client_name(name: str) -> bool:
    return bool(_CLIENT_NAME_PATTERN.search(name)) or is_credential_name(name)


@lru_cache(maxsize=4096)
def _is_machine_name(name: str) -> bool:
    return bool(_MACHINE_NAME_PATTERN.fullmatch(name))


def _iter_library_namespaces(frame: FrameType | None) -> Iterator[Namespace]:
    """Yield the globals of `frame` and its callers, up to the innermost frame of user code."""
    while frame:
        module = frame.f_globals.get("__name__")
        if type(module) is str and module not in _MAPPING_MODULES:
            if module == NOTEBOOK_SCOPE or not is_library_module(module):
                return
            if not module.startswith("nbcheckpoint."):
                yield frame.f_globals
        frame = frame.f_back


def _is_third_party(module: str) -> bool:
    return module.partition(".")[0] not in sys.stdlib_module_names
