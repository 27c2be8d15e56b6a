"""Tracks and replays process state: the environment, `sys.path` and the working directory.

It also detects the use of the network, of subprocesses, of keyboard input and of the date.
"""

import os
import socket
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import filterfalse
from types import FrameType
from typing import Any, NamedTuple, Self

from nbcheckpoint._cpython import get_environment_snapshot
from nbcheckpoint.serialization.clock import ClockUse
from nbcheckpoint.serialization.scopes import Namespace, get_library_directories
from nbcheckpoint.tracking.cookies import StoredCookies
from nbcheckpoint.tracking.date_hooks import DATE_EVENT
from nbcheckpoint.tracking.files.digests import compute_names_digest
from nbcheckpoint.tracking.hooks import (
    Arguments,
    AuditListener,
    CallOrigin,
    Hook,
    HookedCall,
    get_call_origin,
)
from nbcheckpoint.tracking.inputs import InputKey, InputKind, Inputs
from nbcheckpoint.tracking.jitter import create_jitter_hooks
from nbcheckpoint.tracking.library_environment import ALL_ENVIRONMENT_NAMES, LibraryReadTracker
from nbcheckpoint.tracking.library_values import StoredValues, assign_values
from nbcheckpoint.tracking.random_state import RandomStates, RandomStateTracker, set_random_states
from nbcheckpoint.tracking.setting_tracker import (
    FailureReporter,
    SettingChanges,
    apply_setting_changes,
    warn_about_failure,
)
from nbcheckpoint.tracking.statement_tracker import (
    StoredStatement,
    record_restored_statements,
    repeat_statements,
)
from nbcheckpoint.tracking.worker_log import WorkerEventLog
lazy from nbcheckpoint.tracking.handles import HandleChange

SYS_PATH_KEY = InputKey(InputKind.PROCESS, "sys.path")
SYS_ARGV_KEY = InputKey(InputKind.PROCESS, "sys.argv")
WORKING_DIRECTORY_KEY = InputKey(InputKind.PROCESS, "the working folder")  # a stored label
LOCAL_DATE_KEY = InputKey(InputKind.DATE, "local")
UTC_DATE_KEY = InputKey(InputKind.DATE, "UTC")

# Resources whose responses cannot be tracked. Manifests store these strings.
NETWORK_RESOURCE = "the network"
SUBPROCESS_RESOURCE = "a subprocess"
KEYBOARD_RESOURCE = "typed input"
CLOCK_RESOURCE = "the clock"

_SPAWN_EVENTS = ("subprocess.Popen", "os.system", "os.posix_spawn", "os.spawn", "os.forkpty")
# A connection that is kept alive raises no audit event when it is used again.
_SEND_METHODS = (("socket", "socket.send"), ("socket", "socket.sendall"), ("ssl", "SSLSocket.send"))
# These send through a socket that native code owns.
_NATIVE_SEND_METHODS = (
    ("psycopg.connection", "Connection.wait"),
    ("psycopg.connection_async", "AsyncConnection.wait"),
)


@dataclass
class SysPathChange:
    """The entries that a run put `before` and `after` those of `sys.path`, and those `removed`."""

    before: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)


@dataclass
class ProcessEffects:
    """What a run did to its process, which a hit repeats.

    Attributes:
        environment: The new value of each variable that it set; None for one that it deleted.
        working_directory: The directory that it changed to, relative to the initial one.
        random_states: The final state of each seeded generator that it used.
        reloaded_modules: The local modules that it reloaded.
        settings: The library settings that it changed.
        statements: Its statements that changed a library.
        library_values: The other global state of libraries that it changed.
        cookies: The cookies that it set on HTTP clients.
        handles: Its changes to the pools, progress bars and other handles among its inputs.
    """

    environment: dict[str, str | None] = field(default_factory=dict)
    working_directory: str | None = None
    sys_path: SysPathChange | None = None
    random_states: RandomStates = field(default_factory=dict)
    reloaded_modules: list[str] = field(default_factory=list)
    settings: SettingChanges = field(default_factory=dict)
    statements: list[StoredStatement] = field(default_factory=list)
    library_values: StoredValues = field(default_factory=dict)
    cookies: list[StoredCookies] = field(default_factory=list)
    handles: list[HandleChange] = field(default_factory=list)

    @property
    def has_library_state(self) -> bool:
        """Whether the effects include a change of a library."""
        return bool(self.settings or self.statements or self.library_values)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """Return the effects that the stored `fields` describe."""
        path = fields.get("path")
        sys_path = SysPathChange(path["before"], path["after"], path["removed"]) if path else None
        return cls(
            dict(fields.get("environment", {})),
            fields.get("folder"),
            sys_path,
            dict(fields.get("random", {})),
            list(fields.get("reload", ())),
            settings=dict(fields.get("settings", {})),
            statements=list(fields.get("statements", ())),
            library_values=dict(fields.get("globals", {})),
            cookies=list(fields.get("cookies", ())),
            handles=list(fields.get("handles", ())),
        )

    def to_json(self) -> dict[str, Any]:
        """Return the stored form, which omits empty fields."""
        fields = {
            "environment": self.environment,
            "folder": self.working_directory,
            "path": self.sys_path and asdict(self.sys_path),
            "reload": self.reloaded_modules,
            "random": self.random_states,
            "settings": self.settings,
            "statements": self.statements,
            "globals": self.library_values,
            "cookies": self.cookies,
            "handles": self.handles,
        }
        return {name: value for name, value in fields.items() if value}


class InitialProcessState(NamedTuple):
    """The state of the process when a run began."""

    environment: dict[str, str]
    sys_path: list[str]
    random_tracker: RandomStateTracker

    @classmethod
    def capture(cls) -> Self:
        """Return the current state."""
        return cls(get_environment_snapshot(), list(sys.path), RandomStateTracker())

    def is_unchanged(self) -> bool:
        """Return whether the environment, `sys.path` and the generators still have this state."""
        if get_environment_snapshot() is not self.environment or sys.path != self.sys_path:
            return False
        return not any(self.random_tracker.collect_usage())

    def compute_effects(
        self, working_directory: str | None, assigned_names: Collection[str] = ()
    ) -> ProcessEffects:
        """Return how the environment, `sys.path` and the directory differ from this state.

        Args:
            working_directory: The current directory relative to the initial one, if known.
            assigned_names: Environment variables to include even if their value is unchanged.
        """
        initial, current = self.environment, get_environment_snapshot()
        names = set(assigned_names)
        if current is not initial:
            names.update(
                name
                for name in initial.keys() | current.keys()
                if initial.get(name) != current.get(name)
            )
        return ProcessEffects(
            {name: current.get(name) for name in sorted(names)},
            None if working_directory == "." else working_directory,
            None if sys.path == self.sys_path else _compare_sys_path(self.sys_path),
        )


def _compare_sys_path(initial: list[str]) -> SysPathChange:
    """Return the change that turns `initial` into the current `sys.path`."""
    kept = [entry for entry in initial if entry in sys.path]
    current = list(map(os.fspath, sys.path))
    removed = [entry for entry in initial if entry not in current]
    for start in range(len(current)):
        end = start + len(kept)
        if current[start:end] == kept:
            return SysPathChange(current[:start], current[end:], removed)
    return SysPathChange([entry for entry in current if entry not in kept], [], removed)


class ProcessTracker:
    """Records one run's accesses to its process.

    Attributes:
        read_names: The environment variables that the user's code read before setting them.
        delegated_names: The same for a library, through a reference to `os.environ` that it was
            given. They are inputs if the user's code may have provided that reference.
        library_reads: The tracker of the variables that third-party libraries read.
        library_clock_use: What libraries have done with the date on behalf of the run.
        assigned_names: The environment variables that were set or deleted.
        untracked_resources: Which of the `*_RESOURCE` constants were used.
        resource_use_count: The number of times that one of them was used.
        resource_listener: Called with the network's or a subprocess's constant before each use.
    """

    def __init__(
        self,
        initial_state: InitialProcessState,
        record_command: Callable[[Any], None],
        worker_log: WorkerEventLog,
    ) -> None:
        """Track changes from `initial_state`, and pass subprocess commands to `record_command`."""
        self.initial_state = initial_state
        self.read_names: set[str] = set()
        self.delegated_names: set[str] = set()
        self.library_reads = LibraryReadTracker(self._record_environment_input, worker_log)
        self.library_clock_use = ClockUse(0)
        self.assigned_names: set[str] = set()
        self.untracked_resources: set[str] = set()
        self.resource_use_count = 0
        self.resource_listener: Callable[[str], None] | None = None
        self._initial_argv = list(sys.argv)
        self._has_parsed_argv = False
        self._has_read_directory = False
        self._record_command = record_command
        self._report_environment_read = worker_log.forward_to_parent(self._store_environment_read)
        self._report_date_read = worker_log.forward_to_parent(self._store_date_read)
        self._report_resource = worker_log.forward_to_parent(self._store_resource)
        self._report_directory_read = worker_log.forward_to_parent(self._store_directory_read)

    def create_audit_listeners(self) -> dict[str, AuditListener]:
        """Return the listeners for sockets, subprocesses, the date and the environment."""
        return {
            **dict.fromkeys(("socket.connect", "socket.sendto"), self._handle_socket_event),
            **dict.fromkeys(_SPAWN_EVENTS, self._handle_spawn),
            **dict.fromkeys(("os.putenv", "os.unsetenv"), self._handle_environment_change),
            DATE_EVENT: lambda arguments, _: self._report_date_read(*arguments),
        }

    def create_hooks(self) -> list[Hook]:
        """Return hooks for the accesses that raise no audit event."""
        return [
            Hook("os", "_Environ.__getitem__", self._handle_environment_lookup),
            Hook("os", "_Environ.__iter__", self._handle_environment_iteration),
            Hook("os", "getcwd", self._handle_getcwd),
            Hook("argparse", "ArgumentParser.parse_known_args", self._handle_argument_parsing),
            Hook("ipykernel.kernelbase", "Kernel._input_request", self._handle_input_request),
            *(Hook(module, name, self._handle_send) for module, name in _SEND_METHODS),
            *(Hook(*method, self._handle_native_send) for method in _NATIVE_SEND_METHODS),
            *create_jitter_hooks(),
            *self.library_reads.create_hooks(),
        ]

    def collect_inputs(
        self, initial_directory: str, *, reads_sys_path: bool, reads_sys_argv: bool
    ) -> Inputs:
        """Return the `PROCESS` inputs of a run whose code reads these attributes of `sys`."""
        inputs = {}
        if reads_sys_path:
            sys_path = self.initial_state.sys_path
            inputs[SYS_PATH_KEY] = compute_sys_path_digest(sys_path, initial_directory)
        if reads_sys_argv or self._has_parsed_argv:
            inputs[SYS_ARGV_KEY] = compute_argv_digest(self._initial_argv)
        if self._has_read_directory:
            inputs[WORKING_DIRECTORY_KEY] = compute_names_digest([initial_directory])
        return inputs

    def _handle_environment_lookup(self, call: HookedCall) -> None:
        name = call.arguments[1]
        if type(name) is str:
            # Windows stores the names in upper case.
            self._record_environment_read(name.upper() if os.name == "nt" else name, call.caller)

    def _handle_environment_iteration(self, call: HookedCall) -> None:
        self._record_environment_read(ALL_ENVIRONMENT_NAMES, call.caller)

    def _record_environment_read(self, name: str, caller: FrameType) -> None:
        if name in self.assigned_names or is_jupyter_variable(name):
            return
        origin = get_call_origin(caller)
        if origin is CallOrigin.USER:
            self._report_environment_read(name)
        elif origin is CallOrigin.LIBRARY:
            self.library_reads.record_read(name, caller)
            if not _names_environment(caller):
                self.delegated_names.add(name)

    def _record_environment_input(self, name: str) -> None:
        if name not in self.assigned_names:
            self._report_environment_read(name)

    def _handle_environment_change(self, arguments: Arguments, frame: FrameType) -> None:
        """Record an assignment or a deletion, unless a library may only be hiding the variable.

        accelerate, for example, clears the environment and then restores it. A deletion that lasts
        is still found by the comparison with the initial state.
        """
        name, *new_value = map(os.fsdecode, arguments)
        is_restored = new_value == [self.initial_state.environment.get(name)]
        may_be_temporary = not new_value or (is_restored and name not in os.environ)
        if not may_be_temporary or get_call_origin(frame) is CallOrigin.USER:
            self.assigned_names.add(name)

    def _handle_getcwd(self, call: HookedCall) -> None:
        if get_call_origin(call.caller) is CallOrigin.USER:
            self._report_directory_read()

    def _handle_argument_parsing(self, call: HookedCall) -> None:
        explicit_argv = call.arguments[1] if len(call.arguments) > 1 else call.keywords.get("args")
        self._has_parsed_argv |= explicit_argv is None

    def _handle_input_request(self, _: HookedCall) -> None:
        self.untracked_resources.add(KEYBOARD_RESOURCE)

    def _handle_socket_event(self, arguments: Arguments, _: FrameType) -> None:
        if arguments[0].family in (socket.AF_INET, socket.AF_INET6):
            self._report_resource(NETWORK_RESOURCE)

    def _handle_send(self, call: HookedCall) -> None:
        self._handle_socket_event(call.arguments, call.caller)

    def _handle_native_send(self, _: HookedCall) -> None:
        self._report_resource(NETWORK_RESOURCE)

    def _handle_spawn(self, arguments: Arguments, frame: FrameType) -> None:
        if get_call_origin(frame) is not CallOrigin.INFRASTRUCTURE:
            self._report_resource(SUBPROCESS_RESOURCE)
            self._record_command(arguments[:2])

    def _store_environment_read(self, name: str) -> None:
        self.read_names.add(name)

    def _store_date_read(self, is_zoned: bool) -> None:
        self.library_clock_use |= ClockUse.READ | ClockUse.DATE
        if is_zoned:
            self.library_clock_use |= ClockUse.UTC

    def _store_resource(self, resource: str) -> None:
        self.untracked_resources.add(resource)
        self.resource_use_count += 1
        if self.resource_listener:
            self.resource_listener(resource)

    def _store_directory_read(self) -> None:
        self._has_read_directory = True


def _names_environment(frame: FrameType) -> bool:
    """Return whether the code that reads the environment through `frame` names `os.environ`."""
    while frame.f_back and frame.f_globals.get("__name__") == "collections.abc":
        frame = frame.f_back
    return not {"environ", "environb"}.isdisjoint(frame.f_code.co_names)


def get_environment_value(environment: Mapping[str, str], name: str) -> str | None:
    """Return the value that the `ENVIRONMENT` input `name` has in `environment`."""
    if name == ALL_ENVIRONMENT_NAMES:
        return " ".join(sorted(filterfalse(is_jupyter_variable, environment)))
    return environment.get(name)


def is_jupyter_variable(name: str) -> bool:
    """Return whether Jupyter gives each kernel its own value of the environment variable `name`."""
    return name.startswith("JPY_")


def format_date(key: InputKey, timestamp: float) -> str:
    """Return the digest that the `DATE` input `key` has at the Unix time `timestamp`."""
    convert = time.gmtime if key == UTC_DATE_KEY else time.localtime
    return time.strftime("%Y-%m-%d", convert(timestamp))


def compute_sys_path_digest(sys_path: list[str], working_directory: str) -> str:
    """Return the digest of the non-library entries of `sys_path`, relative to a directory."""
    return compute_names_digest(
        _make_relative_path(entry, working_directory)
        for entry in sys_path
        if not f"{entry}{os.sep}".startswith(get_library_directories())
    )


def _make_relative_path(path: str, directory: str) -> str:
    """Return `path` relative to `directory`, or absolute if it is on another Windows drive."""
    absolute_path = os.path.join(directory, path)
    try:
        return os.path.relpath(absolute_path, directory)
    except ValueError:
        return os.path.normpath(absolute_path)


def compute_argv_digest(argv: list[str]) -> str:
    """Return the digest of `argv` without a kernel's own arguments, which differ at each start."""
    kernel_arguments = sys.orig_argv if "ipykernel.kernelapp" in sys.modules else ()
    arguments = [argument for argument in argv[1:] if argument not in kernel_arguments]
    return compute_names_digest([repr(arguments)])


def apply_effects(
    effects: ProcessEffects, report_failure: FailureReporter = warn_about_failure
) -> None:
    """Apply the `effects` that need no variables. The generators that they set count as seeded."""
    _apply_import_state(effects)
    set_random_states(effects.random_states, mark_seeded=True)
    # A statement may define a setting, so `apply_library_effects` assigns the settings again.
    apply_setting_changes(
        effects.settings, (lambda _: None) if effects.statements else report_failure
    )


def apply_library_effects(
    effects: ProcessEffects, namespace: Namespace, report_failure: FailureReporter
) -> Callable[[], None]:
    """Apply the rest of `effects`, once `namespace` has the variables of their run.

    Returns:
        A function that undoes the assignment of `effects.library_values`.
    """
    if effects.statements:
        repeat_statements(effects.statements, namespace, report_failure)
        # They may have seeded a generator, or assigned a setting that the run then changed.
        set_random_states(effects.random_states)
        apply_setting_changes(effects.settings, report_failure)
    return assign_values(effects.library_values, namespace, report_failure)


def restore_library_effects(effects: ProcessEffects, namespace: Namespace) -> None:
    """Call `apply_library_effects` for a run whose code is not in the history of `namespace`."""
    apply_library_effects(effects, namespace, warn_about_failure)
    record_restored_statements(effects.statements, namespace)


def make_process_rollback(effects: ProcessEffects) -> Callable[[], None]:
    """Return a function that restores `sys.path`, the directory and the variables of `effects`."""
    environment = {name: os.environ.get(name) for name in effects.environment}
    inverse = ProcessEffects(environment, os.getcwd())
    sys_path = list(sys.path)

    def roll_back() -> None:
        _apply_import_state(inverse)
        sys.path[:] = sys_path

    return roll_back


@contextmanager
def apply_effects_temporarily(effects: ProcessEffects) -> Iterator[None]:
    """Apply `effects`, except random states, within the block, so imports work as in the run."""
    # With nothing to apply, restore nothing either: other threads may be changing the state.
    if not (effects.environment or effects.sys_path or effects.working_directory):
        yield
        return
    roll_back = make_process_rollback(effects)
    try:
        _apply_import_state(effects)
        yield
    finally:
        roll_back()


def _apply_import_state(effects: ProcessEffects) -> None:
    """Apply the `effects` that an import can depend on: environment, `sys.path` and directory."""
    for name, value in effects.environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if change := effects.sys_path:
        kept = [entry for entry in sys.path if entry not in change.removed]
        sys.path[:] = [*change.before, *kept, *change.after]
    if effects.working_directory:
        os.chdir(effects.working_directory)
