"""Tracks the log handlers that keep messages in memory, which code reaches without a variable."""

import io
import sys
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any

from nbcheckpoint.errors import Reason, ReasonCode
from nbcheckpoint.serialization.adapters.resources import is_collector
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.scopes import Namespace, is_library_module
from nbcheckpoint.tracking.hooks import Arguments, AuditListener, Hook, HookedCall, resume_tracking

_BUFFER_TYPES = (list, deque, io.StringIO)
_ADDITION_EVENT = "nbcheckpoint.add_collector"
_MESSAGE_EVENT = "nbcheckpoint.collect_message"


def is_user_collector(handler: Any) -> bool:
    """Return whether `handler` keeps messages in memory, and not for a library that defines it."""
    module = type(handler).__module__
    return is_collector(handler) and (module == "logging" or not is_library_module(module))


def _report_handler(event: str, handler: Any) -> None:
    if is_user_collector(handler):
        with resume_tracking():
            sys.audit(event, handler)


def _handle_addition(call: HookedCall) -> None:
    _report_handler(_ADDITION_EVENT, (*call.arguments, *call.keywords.values())[1])


def _handle_message(call: HookedCall) -> None:
    _report_handler(_MESSAGE_EVENT, call.arguments[0])


# They raise an event only for a collecting handler, so that a step that logs keeps its fast path.
COLLECTOR_HOOKS = (
    Hook("logging", "Logger.addHandler", _handle_addition),
    Hook("logging", "Handler.handle", _handle_message),
)


class LogCollectorMonitor:
    """Makes a collecting handler that a run logs to an input, through its variables.

    A hit then repeats the changes to the handler, to its buffer, or to the globals of its class.

    Args:
        namespace: The notebook's variables.
        read_variables: Makes some variables inputs, and returns the graphs of all inputs.
        mark_uncacheable: Records why the run cannot hit.
    """

    def __init__(
        self,
        namespace: Namespace,
        read_variables: Callable[[list[str]], list[ObjectGraph]],
        mark_uncacheable: Callable[[Reason], None],
    ) -> None:
        self._namespace = namespace
        self._read_variables = read_variables
        self._mark_uncacheable = mark_uncacheable
        self._seen_handlers: dict[int, Any] = {}  # by identity

    def create_audit_listeners(self) -> dict[str, AuditListener]:
        """Return the listeners for the events that `COLLECTOR_HOOKS` raise."""
        return {_ADDITION_EVENT: self._handle_addition, _MESSAGE_EVENT: self._handle_message}

    def _handle_addition(self, arguments: Arguments, _: FrameType) -> None:
        self._seen_handlers[id(arguments[0])] = arguments[0]  # The run has reached it by itself.

    def _handle_message(self, arguments: Arguments, _: FrameType) -> None:
        handler = arguments[0]
        if id(handler) in self._seen_handlers:
            return
        self._seen_handlers[id(handler)] = handler
        buffers = [
            value
            for name, value in vars(handler).items()
            if name != "filters" and issubclass(type(value), _BUFFER_TYPES)
        ]
        identities = set(map(id, (handler, type(handler), *buffers)))
        names = [
            name
            for name, value in self._namespace.copy().items()
            if id(value) in identities and name.lstrip("_0123456789")  # not the shell's `_3`
        ]
        graphs = self._read_variables(names)
        if not all(any(g.get_node_index(item) is not None for g in graphs) for item in buffers):
            name = type(handler).__name__
            message = f"it logs to a {name} that keeps messages; assign that handler to a variable"
            self._mark_uncacheable(Reason(ReasonCode.CHANGED_INPUT, message))
