"""Monkeypatches and audit listeners that observe other code, and the origin of each event.

Only `dispatcher` installs hooks and listeners. Other modules describe them with `Hook`.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from enum import Enum, auto
from functools import lru_cache, partial, reduce
from types import FrameType, MethodType, ModuleType
from typing import Any, NamedTuple

from nbcheckpoint._cpython import RemovableAuditHook, get_frame
from nbcheckpoint.background import is_background_thread, register_fork_lock
from nbcheckpoint.serialization.identity_index import get_identity
from nbcheckpoint.serialization.scopes import NOTEBOOK_SCOPE, Namespace, is_library_module

type Arguments = tuple[Any, ...]
# Takes the arguments of an audit event, and the frame that raised it.
type AuditListener = Callable[[Arguments, FrameType], None]

# Evaluated with the caller's variables, to call a function that inspects its caller's frame.
_FORWARDING_CALL = compile("__call()[0](*__call()[1], **__call()[2])", "<call>", "eval")

# This module calls a step's function on behalf of the user, so its frames count as user code.
STEP_INVOCATION_MODULE = "nbcheckpoint.steps.invocation"
# These modules act for their caller, so their frames do not decide the origin.
_TRANSPARENT_MODULES = {
    *("os", "posixpath", "ntpath", "genericpath", "pathlib", "collections.abc", "codecs", "io"),
    *("contextlib", "IPython.core.interactiveshell", __name__),
    *("nbcheckpoint.calls.cache", "nbcheckpoint.calls.function", "nbcheckpoint.calls.trampoline"),
    "nbcheckpoint.resume.loops",  # It calls `iter` and `next` for the user's loops.
}
_TRANSPARENT_PREFIXES = ("pathlib.", "nbcheckpoint.resume.training.")
_OS_MAGICS_MODULE = "IPython.core.magics.osm"
_USER_QUERY_MAGICS = ("env", "pwd")  # Their reads are on behalf of the user.
_GLOB_METHODS = ("glob", "rglob")
# These functions of `os` and `pathlib` call `stat` internally, which counts as a library's call.
_COMPOSITE_FILE_FUNCTIONS = ("makedirs", "mkdir", "touch", "copy", "move")
_INFRASTRUCTURE_PACKAGES = (
    *("importlib", "zipimport", "pkgutil", "linecache", "inspect", "warnings", "traceback"),
    *("platform", "sysconfig", "ctypes", "mimetypes", "zoneinfo", "gettext", "netrc", "ssl"),
    *("nbcheckpoint", "IPython.core.history", "IPython.core.ultratb", "IPython.core.completer"),
    *("debugpy", "pydevd", "multiprocessing.util", "multiprocessing.heap", "joblib.externals"),
    *("joblib._memmapping_reducer", "threadpoolctl", "matplotlib.font_manager", "huggingface_hub"),
    *("pkg_resources", "importlib_metadata", "psutil", "filelock", "torch._dynamo", "numba.core"),
)
# In these modules, `_get_next_version` lists the logs of all earlier runs to number a new one.
_RUN_LOGGER_MODULES = {
    f"{package}.loggers.{name}"
    for package in (
        "lightning.fabric",
        "lightning.pytorch",
        "lightning_fabric",
        "pytorch_lightning",
    )
    for name in ("csv_logs", "tensorboard")
}
_INFRASTRUCTURE_PREFIXES = tuple(f"{package}." for package in _INFRASTRUCTURE_PACKAGES)


class HookedCall(NamedTuple):
    """One call of a hooked function. `result` is set only for a hook that `is_after`."""

    arguments: Arguments
    keywords: dict[str, Any]
    caller: FrameType
    result: Any = None


class Hook(NamedTuple):
    """A request to observe a function or class of `module`, which need not be imported yet.

    Attributes:
        name: The attribute path within the module: `function` or `Class.method`.
        observer: Receives each call, with tracking suspended.
        is_after: Call `observer` after the function has returned, not before it is called.
        inspects_caller: The function reads its caller's variables, so the wrapper must imitate
            the caller's frame.
        rewrite_arguments: Returns the positional arguments to pass in place of the given ones.
        replacement: Is called in place of the function, with the function and then its arguments.
        includes_imports: Also observe the name in each third-party module that has imported it.
    """

    module: str
    name: str
    observer: Callable[[HookedCall], None] | None
    is_after: bool = False
    inspects_caller: bool = False
    rewrite_arguments: Callable[[Arguments], Arguments] | None = None
    replacement: Callable[..., Any] | None = None
    includes_imports: bool = False


class _ThreadState(threading.local):
    def __init__(self) -> None:
        # nbcheckpoint's background threads never run the user's code.
        self.suspension_depth = int(is_background_thread())


_thread_state = _ThreadState()


class _TrackingSuspension:
    """A reusable context manager. It is a class because `@contextmanager` is slower."""

    def __enter__(self) -> None:
        _thread_state.suspension_depth += 1

    def __exit__(self, *_: object) -> None:
        _thread_state.suspension_depth -= 1


_suspension = _TrackingSuspension()


def suspend_tracking() -> _TrackingSuspension:
    """Return a context manager in which hooks and audit listeners ignore the current thread."""
    return _suspension


@contextmanager
def resume_tracking() -> Iterator[None]:
    """Within the block, undo every `suspend_tracking` of the current thread."""
    depth = _thread_state.suspension_depth
    _thread_state.suspension_depth = 0
    try:
        yield
    finally:
        _thread_state.suspension_depth = depth


def is_tracking() -> bool:
    """Return whether hooks and audit listeners observe the current thread."""
    return not _thread_state.suspension_depth


# Each takes an exception of an observer, and returns whether the observed call may ignore it.
observer_error_handlers: list[Callable[[Exception], bool]] = []


def _notify_observer(observer: Callable[..., None], *arguments: Any) -> None:
    """Call `observer` with tracking suspended, unless tracking is already suspended."""
    if not _thread_state.suspension_depth:
        _thread_state.suspension_depth = 1
        try:
            observer(*arguments)
        except Exception as error:
            if not any(handle_error(error) for handle_error in observer_error_handlers.copy()):
                raise
        finally:
            _thread_state.suspension_depth = 0


class HookedCallable:
    """The proxy for a hooked function or class. Once its hook is removed, it only forwards."""

    def __init__(self, wrapped: Any, hook: Hook, shadowed: Any) -> None:
        """Wrap `wrapped`. `shadowed` is the owner's own attribute, or None if it inherited one."""
        self.__wrapped__ = wrapped
        self.__doc__ = wrapped.__doc__
        self._hook = hook
        self._is_active = True
        self._shadowed = shadowed

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        hook, wrapped = self._hook, self.__wrapped__
        if _thread_state.suspension_depth and not hook.inspects_caller:
            return wrapped(*arguments, **keywords)
        caller = get_frame(1)
        while caller.f_globals is globals() and caller.f_back:  # Another hook wraps this one.
            caller = caller.f_back
        if self._is_active and hook.observer and not hook.is_after:
            _notify_observer(hook.observer, HookedCall(arguments, keywords, caller))
        if self._is_active and hook.rewrite_arguments and is_tracking():
            with suspend_tracking():
                arguments = hook.rewrite_arguments(arguments)
        if hook.inspects_caller:
            call = {"__call": lambda: (wrapped, arguments, keywords)}
            return eval(_FORWARDING_CALL, caller.f_globals, {**caller.f_locals, **call})
        if self._is_active and hook.replacement:
            return hook.replacement(wrapped, *arguments, **keywords)
        result = wrapped(*arguments, **keywords)
        if self._is_active and hook.observer and hook.is_after:
            _notify_observer(hook.observer, HookedCall(arguments, keywords, caller, result))
        return result

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        wrapped = self.__wrapped__
        is_descriptor = hasattr(type(wrapped), "__get__") and not isinstance(wrapped, type)
        return MethodType(self, instance) if is_descriptor and instance is not None else self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, self.__wrapped__)

    def __mro_entries__(self, _: Any) -> tuple[Any, ...]:
        return (self.__wrapped__,)

    def __eq__(self, other: object) -> bool:
        return bool(self.__wrapped__ == getattr(other, "__wrapped__", other))

    def __hash__(self) -> int:
        return hash(self.__wrapped__)  # `os.stat in os.supports_fd` stays true.

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        # The pickle does not name this package, so a worker process does not need it.
        qualified_name = f"{self._hook.module}:{self._hook.name}"
        return eval, (f"__import__('pkgutil').resolve_name('{qualified_name}')",)


def unwrap_hooked(value: Any) -> Any:
    """Return the function or class inside any `HookedCallable`s, or else `value` itself."""
    while type(value) is HookedCallable:
        value = value.__wrapped__
    return value


def is_instance_by_name(value: Any, module: str, class_name: str) -> bool:
    """Return whether `value` is an instance of `class_name` of `module`, without importing it."""
    return isinstance(value, getattr(sys.modules.get(module), class_name, ()))


def _iter_wrapped(value: Any) -> Iterator[Any]:
    """Yield each layer inside the `HookedCallable` `value`, down to the original."""
    while type(value) is HookedCallable:
        value = value.__wrapped__
        yield value


def _is_inactive_proxy(value: Any) -> bool:
    return type(value) is HookedCallable and not value._is_active


@lru_cache(maxsize=1)
def _list_modules_with_global(attribute: str, *_modules_version: int) -> list[ModuleType]:
    """Return the third-party modules that define `attribute`. The rest only keys the cache."""
    return [
        module
        for name, module in sys.modules.copy().items()
        if type(module) is ModuleType
        and attribute in vars(module)
        and name.partition(".")[0] not in sys.stdlib_module_names
        and is_library_module(name)
    ]


class HookSet:
    """Hooks that are active from `install` until `remove`.

    The set is also an import finder, which hooks a module as soon as that has been executed.
    """

    def __init__(self) -> None:
        self._pending_hooks: dict[str, list[Hook]] = {}  # by module
        self._import_callbacks: dict[str, list[Callable[[], None]]] = {}
        self._installed: list[tuple[Any, str, HookedCallable]] = []  # owner, attribute, proxy
        self._namespaces: list[Namespace] = []

    def install(self, hooks: Sequence[Hook]) -> None:
        """Install each of `hooks` now, or when its module is imported."""
        for hook in hooks:
            self._pending_hooks.setdefault(hook.module, []).append(hook)
        for module in list(self._pending_hooks):
            if module in sys.modules:
                self._hook_module(module)
        sys.meta_path.insert(0, self)
        for namespace in self._namespaces:
            self._insert_proxies(namespace)

    def call_after_import(self, module: str, callback: Callable[[], None]) -> None:
        """Call `callback` as soon as `module` has been executed."""
        self._pending_hooks.setdefault(module, [])
        self._import_callbacks.setdefault(module, []).append(callback)

    def patch_namespace(self, namespace: Namespace) -> None:
        """Replace each hooked function in `namespace` with its proxy, until `remove`.

        This observes a name that was bound before `install`, as by `from cv2 import imread`.
        """
        self._namespaces.append(namespace)
        self._insert_proxies(namespace)

    def remove(self) -> None:
        """Remove all hooks. Sets that hook the same function may be removed in any order."""
        with suppress(ValueError):
            sys.meta_path.remove(self)
        for owner, attribute, proxy in reversed(self._installed):
            proxy._is_active = False
            if vars(owner).get(attribute) is proxy:
                shadowed = proxy._shadowed
                while _is_inactive_proxy(shadowed):
                    shadowed = shadowed._shadowed
                if shadowed is None:
                    delattr(owner, attribute)
                else:
                    setattr(owner, attribute, shadowed)
        for namespace in self._namespaces:
            for name, value in namespace.copy().items():
                if _is_inactive_proxy(value):
                    layers = _iter_wrapped(value)
                    namespace[name] = next(
                        layer for layer in layers if not _is_inactive_proxy(layer)
                    )
        self._installed.clear()
        self._pending_hooks.clear()

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> Any:
        """Return the spec that later finders give for `name`, with a loader that hooks it."""
        if name not in self._pending_hooks:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (
            finder.find_spec(name, path, target)
            for finder in later_finders
            if hasattr(finder, "find_spec")
        )
        spec: Any = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader = _NotifyingLoader(spec, partial(self._hook_module, name))
        return spec

    def _insert_proxies(self, namespace: Namespace) -> None:
        proxies = {
            get_identity(layer): proxy
            for _, _, proxy in self._installed
            for layer in _iter_wrapped(proxy)
        }
        variables = namespace.copy()
        identities = zip(variables, map(get_identity, variables.values()), strict=True)
        namespace.update(
            {name: proxies[identity] for name, identity in identities if identity in proxies}
        )

    def _hook_module(self, module: str) -> None:
        for hook in self._pending_hooks.pop(module, ()):
            *path, attribute = hook.name.split(".")
            # Attributes differ between library versions, and some native classes are immutable.
            try:
                owner = unwrap_hooked(reduce(getattr, path, sys.modules[module]))
                proxy = HookedCallable(getattr(owner, attribute), hook, vars(owner).get(attribute))
                setattr(owner, attribute, proxy)
            except AttributeError, TypeError:
                continue
            self._installed.append((owner, attribute, proxy))
            if hook.includes_imports:
                self._hook_imports(hook, unwrap_hooked(proxy))
        for callback in self._import_callbacks.pop(module, ()):
            _notify_observer(callback)

    def _hook_imports(self, hook: Hook, function: Any) -> None:
        """Install `hook` in each third-party module that holds `function` under the same name."""
        attribute = hook.name
        last_module = sys.modules.get(list(sys.modules)[-1])
        for module in _list_modules_with_global(attribute, len(sys.modules), id(last_module)):
            value = vars(module).get(attribute)
            if unwrap_hooked(value) is function:
                proxy = HookedCallable(value, hook, value)
                setattr(module, attribute, proxy)
                self._installed.append((module, attribute, proxy))


class _NotifyingLoader:
    """A proxy for the loader of `spec` that calls `callback` after executing the module."""

    def __init__(self, spec: Any, callback: Callable[[], None]) -> None:
        self._spec = spec
        self._loader = spec.loader
        self._callback = callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._callback()


# One audit hook serves all listeners. It is installed only while there are any.
_audit_listeners: dict[str, list[AuditListener]] = {}
# These also receive the events of nbcheckpoint's own code.
_unfiltered_listeners: dict[str, list[Callable[[Arguments], None]]] = {}
_audit_lock = threading.RLock()
register_fork_lock(_audit_lock)


def add_audit_listeners(listeners: Mapping[str, AuditListener]) -> None:
    """Pass audit events to `listeners`, which are keyed by event name."""
    with _audit_lock:
        if listeners:
            _audit_hook.install()
        for event, listener in listeners.items():
            _audit_listeners[event] = [*_audit_listeners.get(event, ()), listener]


def remove_audit_listeners(listeners: Mapping[str, AuditListener]) -> None:
    """Stop passing audit events to `listeners`."""
    with _audit_lock:
        for event, listener in listeners.items():
            others = [other for other in _audit_listeners.get(event, ()) if other is not listener]
            if others:
                _audit_listeners[event] = others
            else:
                _audit_listeners.pop(event, None)
        if not _audit_listeners:
            _audit_hook.remove()


@contextmanager
def observe_unfiltered(
    events: Sequence[str], listener: Callable[[Arguments], None]
) -> Iterator[None]:
    """Pass the arguments of `events` to `listener` in the block, even if tracking is suspended."""
    placeholders: dict[str, AuditListener] = dict.fromkeys(events, lambda *_: None)
    add_audit_listeners(placeholders)
    for event in events:
        _unfiltered_listeners[event] = [*_unfiltered_listeners.get(event, ()), listener]
    try:
        yield
    finally:
        remove_audit_listeners(placeholders)
        for event in events:
            listeners = _unfiltered_listeners[event]
            _unfiltered_listeners[event] = [other for other in listeners if other is not listener]


def _handle_audit_event(event: str, arguments: Arguments) -> None:
    if event in _audit_listeners:
        for unfiltered_listener in _unfiltered_listeners.get(event, ()):
            unfiltered_listener(arguments)
        if not _thread_state.suspension_depth:
            for listener in _audit_listeners.get(event, ()):
                _notify_observer(listener, arguments, get_frame(1))


_audit_hook = RemovableAuditHook(_handle_audit_event)


class CallOrigin(Enum):
    """The code on whose behalf an event happens."""

    USER = auto()
    LIBRARY = auto()
    INFRASTRUCTURE = auto()  # imports, tracebacks, debuggers and caches; never an input
    GLOB = auto()  # the expansion of a pattern, which is tracked by its matches alone


_module_origins: dict[str, CallOrigin | None] = {}


def get_call_origin(frame: FrameType | None) -> CallOrigin:
    """Return the origin of an event that `frame` raised, searching the stack outwards."""
    origin = CallOrigin.USER
    while frame:
        module = frame.f_globals.get("__name__", "")
        if module == NOTEBOOK_SCOPE:
            return origin
        if module not in _module_origins:
            _module_origins[module] = _classify_module(str(module))
        module_origin = _module_origins[module]
        if module_origin is CallOrigin.USER:
            return origin
        # Reading `f_code` raises an audit event, so the module is tested first.
        if module == _OS_MAGICS_MODULE and frame.f_code.co_name in _USER_QUERY_MAGICS:
            return origin
        if module in _RUN_LOGGER_MODULES and frame.f_code.co_name == "_get_next_version":
            return CallOrigin.INFRASTRUCTURE
        if module_origin is CallOrigin.LIBRARY:
            origin = module_origin
        elif module_origin:
            return module_origin
        elif module.startswith(("os", "pathlib")):
            function_name = frame.f_code.co_name
            if function_name in _GLOB_METHODS:
                return CallOrigin.GLOB
            if function_name in _COMPOSITE_FILE_FUNCTIONS:
                origin = CallOrigin.LIBRARY
        frame = frame.f_back
    return CallOrigin.LIBRARY


def _classify_module(module: str) -> CallOrigin | None:
    """Return the origin that a frame of `module` implies, or None if its caller decides."""
    if module in _TRANSPARENT_MODULES or module.startswith(_TRANSPARENT_PREFIXES):
        return None
    if module == STEP_INVOCATION_MODULE:
        return CallOrigin.USER
    if module.startswith("importlib.resources"):  # It reads a package's data, not its code.
        return CallOrigin.LIBRARY
    if module == "glob":
        return CallOrigin.GLOB
    if f"{module}.".startswith(_INFRASTRUCTURE_PREFIXES):
        return CallOrigin.INFRASTRUCTURE
    is_user_module = module in sys.modules and not is_library_module(module)
    return CallOrigin.USER if is_user_module else CallOrigin.LIBRARY
