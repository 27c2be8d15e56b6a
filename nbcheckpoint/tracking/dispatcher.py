"""Installs hooks and audit listeners, and routes their events to subscribers.

A cell, autosave and a worker process each have a `ProcessSubscription`, which receives the events
of all threads. A call of a step has a `ContextSubscription`. Installing hooks takes longer than a
small call, and calls in threads and tasks overlap. So all calls share one set of hooks, which stays
installed between calls, and a context variable identifies the calls that an event belongs to.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from functools import cached_property, partial
from types import FrameType
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from nbcheckpoint.background import register_fork_lock
from nbcheckpoint.serialization.scopes import Namespace
from nbcheckpoint.tracking.date_hooks import DATE_EVENT, DATE_HOOKS, observe_date_methods
from nbcheckpoint.tracking.hooks import (
    Arguments,
    AuditListener,
    Hook,
    HookedCall,
    HookSet,
    add_audit_listeners,
    is_instance_by_name,
    remove_audit_listeners,
)
from nbcheckpoint.tracking.log_collectors import COLLECTOR_HOOKS

type HookFactory = Callable[[], list[Hook]]
# Nested calls, from the outermost to the innermost.
type CallChain = tuple[ContextSubscription, ...]

# Guards the installation of the shared hooks, and the creation of a call's subscriber.
setup_lock = threading.RLock()
register_fork_lock(setup_lock)

_context_chain: ContextVar[CallChain | None] = ContextVar("nbcheckpoint calls", default=None)
_thread_chains: WeakKeyDictionary[threading.Thread, CallChain] = WeakKeyDictionary()
active_subscriptions: set[ContextSubscription] = set()
_exclusive_subscriptions: set[ContextSubscription] = set()  # active, and not yet concurrent


class EventSubscriber(Protocol):
    """The receiver of a call's events. All subscribers must return the same hooks and events."""

    def create_audit_listeners(self) -> dict[str, AuditListener]:
        """Return a listener for each audit event of interest."""

    def list_hook_factories(self) -> list[HookFactory]:
        """Return the hooks in groups, so that a call creates only the groups that it triggers."""


class Subscription(Protocol):
    """What a subscriber may request from the dispatcher while it runs."""

    def call_after_import(self, module: str, callback: Callable[[], None]) -> None:
        """Call `callback` as soon as `module` has been executed."""

    def patch_namespace(self, namespace: Namespace) -> None:
        """Replace the hooked functions that are already bound in `namespace` with their proxies."""


class ProcessSubscription:
    """Hooks and audit listeners that observe all threads, from `start` until `close`.

    They stay installed if the subscription is garbage-collected without being closed.
    """

    def __init__(self) -> None:
        self._hook_set = HookSet()
        self._exit_stack = ExitStack()

    def start(self, hooks: Sequence[Hook], audit_listeners: Mapping[str, AuditListener]) -> None:
        """Install `hooks`, and `audit_listeners`, which are keyed by event name."""
        self._exit_stack.callback(remove_audit_listeners, audit_listeners)
        add_audit_listeners(audit_listeners)
        if DATE_EVENT in audit_listeners:  # These raise it, only for the reads that matter.
            self._exit_stack.enter_context(observe_date_methods())
            hooks = [*hooks, *DATE_HOOKS]
        self._exit_stack.callback(self._hook_set.remove)
        self._hook_set.install(hooks)

    def close(self) -> None:
        """Remove the hooks and listeners, if they are installed."""
        self._exit_stack.close()

    def call_after_import(self, module: str, callback: Callable[[], None]) -> None:
        """Call `callback` as soon as `module` has been executed."""
        self._hook_set.call_after_import(module, callback)

    def patch_namespace(self, namespace: Namespace) -> None:
        """Replace the hooked functions that are already bound in `namespace` with their proxies."""
        self._hook_set.patch_namespace(namespace)


def subscribe(
    hooks: Sequence[Hook] = (), audit_listeners: Mapping[str, AuditListener] = frozendict()
) -> ProcessSubscription:
    """Install `hooks` and `audit_listeners` for all threads until the result is closed."""
    subscription = ProcessSubscription()
    subscription.start(hooks, audit_listeners)
    return subscription


class ContextSubscription(ABC):
    """The subscription of one call to the events of its own context and of the threads it starts.

    Attributes:
        enclosing_calls: The running calls that this call is nested in.
        is_concurrent: This call overlapped one that neither encloses it nor is nested in it.
        is_in_worker: This call is an item of a `map` in a worker process, beside other workers.
        has_events: An event was routed to this call.
    """

    def __init__(self) -> None:
        self.enclosing_calls = get_subscription_chain()
        self.is_concurrent = False
        self.is_in_worker = False
        self.has_events = False
        self._import_callbacks: dict[str, list[Callable[[], None]]] = {}
        self._hook_groups: dict[int, list[Hook]] = {}

    @abstractmethod
    def get_subscriber(self) -> EventSubscriber:
        """Return the receiver of the events, which may be created on first use."""

    def start(self) -> None:
        """Route the events of the current context to this call too."""
        _shared_hooks.install(self)
        active_subscriptions.add(self)
        _exclusive_subscriptions.add(self)
        if len(active_subscriptions) > len(self.enclosing_calls) + 1:
            for subscription in _exclusive_subscriptions.difference(self.enclosing_calls):
                subscription.is_concurrent = True
                _exclusive_subscriptions.discard(subscription)
        self._token = _context_chain.set((*self.enclosing_calls, self))

    def stop(self) -> None:
        """Stop routing events to this call. The shared hooks stay installed."""
        active_subscriptions.discard(self)
        _exclusive_subscriptions.discard(self)
        _context_chain.reset(self._token)

    def call_after_import(self, module: str, callback: Callable[[], None]) -> None:
        """Call `callback` as soon as `module` has been executed, if this call is still running."""
        self._import_callbacks.setdefault(module, []).append(callback)
        _shared_hooks.await_import(module)

    def patch_namespace(self, namespace: Namespace) -> None:
        """Replace the hooked functions that are already bound in `namespace` with their proxies."""
        _shared_hooks.patch_namespace(namespace)

    @cached_property
    def _audit_listeners(self) -> dict[str, AuditListener]:
        self.has_events = True
        return self.get_subscriber().create_audit_listeners()

    def _get_hook(self, group_index: int, hook_index: int) -> Hook:
        self.has_events = True
        if group_index not in self._hook_groups:
            create_hooks = self.get_subscriber().list_hook_factories()[group_index]
            self._hook_groups[group_index] = create_hooks()
        return self._hook_groups[group_index][hook_index]


def get_subscription_chain() -> CallChain:
    """Return the running calls that the current code is part of, outermost first."""
    if not active_subscriptions:
        return ()
    chain = _context_chain.get()
    if chain is None:
        chain = _thread_chains.get(threading.current_thread(), ())
    return tuple(filter(active_subscriptions.__contains__, chain))


def run_in_call_chain[Result](
    chain: CallChain, function: Callable[..., Result], /, *arguments: Any, **keywords: Any
) -> Result:
    """Call `function` on any thread, and route its events to the calls in `chain`."""
    token = _context_chain.set(chain)
    try:
        return function(*arguments, **keywords)
    finally:
        _context_chain.reset(token)


def uninstall_call_hooks() -> None:
    """Remove the shared hooks until the next call starts, unless a call is running."""
    _shared_hooks.uninstall()


class _SharedHooks:
    """The process-wide subscription that forwards events to the calls."""

    def __init__(self) -> None:
        self._subscription = ProcessSubscription()
        self._is_installed = False
        self._awaited_modules: set[str] = set()
        self._patched_namespace_ids: set[int] = set()  # `_subscription` keeps them alive
        self._forwarding_hooks: dict[type, list[Hook]] = {}  # by the class of the subscriber

    def install(self, first_call: ContextSubscription) -> None:
        """Install a forwarding version of each hook and listener that `first_call` has."""
        with setup_lock:
            if self._is_installed:
                return
            template = first_call.get_subscriber()
            listeners = {
                event: partial(_forward_audit_event, event)
                for event in template.create_audit_listeners()
            }
            if type(template) not in self._forwarding_hooks:
                self._forwarding_hooks[type(template)] = [
                    _make_forwarding_hook(hook, group_index, hook_index)
                    for group_index, create_hooks in enumerate(template.list_hook_factories())
                    for hook_index, hook in enumerate(create_hooks())
                ]
            hooks = self._forwarding_hooks[type(template)]
            self._is_installed = True
            self._subscription.start([*hooks, *_THREAD_HOOKS, *COLLECTOR_HOOKS], listeners)

    def uninstall(self) -> None:
        with setup_lock:
            if self._is_installed and not active_subscriptions:
                self._subscription.close()
                self._subscription = ProcessSubscription()
                self._is_installed = False
                self._awaited_modules.clear()
                self._patched_namespace_ids.clear()

    def await_import(self, module: str) -> None:
        if module not in self._awaited_modules:
            self._awaited_modules.add(module)
            self._subscription.call_after_import(module, partial(self._forward_import, module))

    def patch_namespace(self, namespace: Namespace) -> None:
        """Patch `namespace` only once, since a later import binds the proxy itself."""
        if id(namespace) not in self._patched_namespace_ids:
            with setup_lock:
                self._patched_namespace_ids.add(id(namespace))
                self._subscription.patch_namespace(namespace)

    def _forward_import(self, module: str) -> None:
        self._awaited_modules.discard(module)
        for subscription in list(active_subscriptions):
            for callback in subscription._import_callbacks.pop(module, ()):
                callback()


def _make_forwarding_hook(hook: Hook, group_index: int, hook_index: int) -> Hook:
    """Return a copy of `hook` that delegates to the hook at the same indexes of each call."""
    if hook.observer:
        hook = hook._replace(observer=partial(_forward_call, group_index, hook_index))
    if hook.rewrite_arguments:
        hook = hook._replace(rewrite_arguments=partial(_forward_rewrite, group_index, hook_index))
    return hook


def _forward_audit_event(event: str, arguments: Arguments, frame: FrameType) -> None:
    for subscription in get_subscription_chain():
        subscription._audit_listeners[event](arguments, frame)


def _forward_call(group_index: int, hook_index: int, call: HookedCall) -> None:
    for subscription in get_subscription_chain():
        if observer := subscription._get_hook(group_index, hook_index).observer:
            observer(call)


def _forward_rewrite(group_index: int, hook_index: int, arguments: Arguments) -> Arguments:
    for subscription in get_subscription_chain():
        if rewrite := subscription._get_hook(group_index, hook_index).rewrite_arguments:
            arguments = rewrite(arguments)
    return arguments


def _bind_thread_to_chain(call: HookedCall) -> None:
    if chain := get_subscription_chain():
        _thread_chains[call.arguments[0]] = chain


def _bind_task_to_chain(arguments: Arguments) -> Arguments:
    """Make the function in the `arguments` of `submit` run in the submitter's call chain."""
    if not active_subscriptions or len(arguments) < 2:
        return arguments
    pool, function, *function_arguments = arguments
    # An interpreter pool is a thread pool that pickles its tasks.
    if is_instance_by_name(pool, "concurrent.futures.interpreter", "InterpreterPoolExecutor"):
        return arguments
    task = partial(run_in_call_chain, get_subscription_chain(), function)
    return pool, task, *function_arguments


_THREAD_HOOKS = (
    Hook("threading", "Thread.start", _bind_thread_to_chain),
    Hook(
        "concurrent.futures.thread",
        "ThreadPoolExecutor.submit",
        None,
        rewrite_arguments=_bind_task_to_chain,
    ),
)
_shared_hooks = _SharedHooks()
