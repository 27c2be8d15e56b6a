"""Detects effects of an unmarked cell that raise no tracked event, and that a hit would omit."""

import logging
import os
import stat
import threading
from contextlib import suppress
from traceback import walk_stack
from types import FrameType
from typing import Any
lazy import asyncio

from nbcheckpoint.serialization.scopes import is_library_module
from nbcheckpoint.tracking.files.tracker import APPEND_RESOURCE
from nbcheckpoint.tracking.hooks import (
    Arguments,
    AuditListener,
    CallOrigin,
    Hook,
    HookedCall,
    get_call_origin,
    resume_tracking,
)
from nbcheckpoint.tracking.library_settings import can_restore_handler
from nbcheckpoint.tracking.tracker import report_call_inputs

_UNIX_SOCKET_RESOURCE = "a Unix socket"
_SIGNAL_RESOURCE = "a signal"
_CHANNEL_RESOURCE = "a pipe or a socket"
# These transfer data through a channel that is already open, and may have no address.
_TRANSFER_FUNCTIONS = (
    *(("socket", f"socket.{name}") for name in ("sendmsg", "recv", "recv_into")),
    *(
        ("multiprocessing.connection", f"_ConnectionBase.{name}")
        for name in ("send", "send_bytes", "recv", "recv_bytes")
    ),
)
_EVENT_LOOP_MODULE = "asyncio.base_events"
_SHELL_PACKAGES = ("IPython", "ipykernel")


class HiddenEffectMonitor:
    """Observes one run's log files, logging handlers, threads, tasks, channels and signals."""

    def __init__(self) -> None:
        self._threads: list[threading.Thread] = []
        self._tasks: set[Any] = set()  # the unfinished ones
        self._timers: list[tuple[Any, Any]] = []  # an event loop, and its `TimerHandle`
        self._handlers: list[tuple[logging.Logger, logging.Handler]] = []

    def create_hooks(self) -> list[Hook]:
        """Return the hooks for the effects that raise no audit event."""
        return [
            Hook("logging", "FileHandler.emit", _handle_log_record),
            Hook("logging", "Logger.addHandler", self._handle_new_handler),
            Hook("threading", "Thread.start", self._handle_thread_start),
            Hook("socket", "socket.send", _handle_send),
            Hook("socket", "socket.sendall", _handle_send),
            *(Hook(module, name, _handle_transfer) for module, name in _TRANSFER_FUNCTIONS),
            *(Hook("os", name, _handle_descriptor_transfer) for name in ("read", "write")),
            Hook(_EVENT_LOOP_MODULE, "BaseEventLoop.create_task", self._handle_task, is_after=True),
            Hook(_EVENT_LOOP_MODULE, "BaseEventLoop.call_at", self._handle_timer, is_after=True),
        ]

    def create_audit_listeners(self) -> dict[str, AuditListener]:
        """Return the listeners for Unix sockets, signals and file times."""
        return {
            **dict.fromkeys(("socket.connect", "socket.sendto"), _handle_socket_event),
            **dict.fromkeys(("os.kill", "os.killpg"), _handle_signal),
            "os.utime": _handle_utime,
        }

    def find_remaining_effect(self) -> str:
        """Return what the finished run has left in the process that a hit would not, or ""."""
        if any(thread.is_alive() for thread in self._threads):
            return "it left a thread running"
        if not all(task.done() for task in self._tasks.copy()) or any(
            not timer.cancelled() and timer.when() > loop.time() for loop, timer in self._timers
        ):
            return "it left an asyncio task pending"
        for logger, handler in self._handlers:
            if handler in logger.handlers and not can_restore_handler(logger, handler):
                return "a hit would not restore its logging handler"
        return ""

    def _handle_thread_start(self, call: HookedCall) -> None:
        if _is_user_call(call.caller, "threading"):  # A library starts its workers on demand.
            self._threads.append(call.arguments[0])

    def _handle_task(self, call: HookedCall) -> None:
        """Record a task that the user's code has started, even through a library or a task."""
        loop = call.arguments[0]
        if asyncio.current_task(loop) in self._tasks or _has_user_caller(call.caller):
            self._tasks.add(call.result)
            call.result.add_done_callback(self._tasks.discard)

    def _handle_timer(self, call: HookedCall) -> None:
        if _is_user_call(call.caller, "asyncio"):
            self._timers.append((call.arguments[0], call.result))

    def _handle_new_handler(self, call: HookedCall) -> None:
        if _is_user_call(call.caller, "logging"):
            logger, handler = *call.arguments, *call.keywords.values()
            self._handlers.append((logger, handler))


def report_resource(resource: str) -> None:
    """From an observer, add `resource` to those of the cell and of the enclosing calls."""
    with resume_tracking():
        report_call_inputs({}, [resource])


def get_frame_package(frame: FrameType) -> str:
    """Return the top-level package of the module whose code `frame` runs."""
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_user_call(caller: FrameType, package: str) -> bool:
    """Return whether the innermost frame outside `package`, from `caller` on, is the user's."""
    frame: FrameType | None = caller
    while frame and get_frame_package(frame) in (package, "nbcheckpoint"):
        frame = frame.f_back
    return bool(frame and not is_library_module(frame.f_globals.get("__name__")))


def _has_user_caller(caller: FrameType) -> bool:
    """Return whether the user's code is on the stack between `caller` and the shell."""
    for frame, _ in walk_stack(caller):
        if get_frame_package(frame) in _SHELL_PACKAGES:
            break
        if not is_library_module(frame.f_globals.get("__name__")):
            return True
    return False


def _handle_utime(_: Arguments, frame: FrameType) -> None:
    """Report `os.utime` and `Path.touch`. A library only copies times, or marks its own cache."""
    if _is_user_call(frame, "pathlib"):
        report_resource("the modification time of a file")


def _handle_transfer(call: HookedCall) -> None:
    if _is_user_call(call.caller, "socket"):
        report_resource(_CHANNEL_RESOURCE)


def _handle_descriptor_transfer(call: HookedCall) -> None:
    with suppress(OSError):  # The call reports a closed descriptor.
        mode = os.fstat(call.arguments[0]).st_mode
        if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
            _handle_transfer(call)


def _handle_log_record(call: HookedCall) -> None:
    _, record = *call.arguments, *call.keywords.values()
    if str(record.name).partition(".")[0] != "nbcheckpoint":
        report_resource(APPEND_RESOURCE)


def _handle_send(call: HookedCall) -> None:
    with suppress(OSError):  # `send` reports a socket that is not connected.
        if address := call.arguments[0].getpeername():
            _report_unix_socket(address, call.caller)
        else:
            _handle_transfer(call)


def _handle_socket_event(arguments: Arguments, frame: FrameType) -> None:
    _report_unix_socket(arguments[1], frame)


def _report_unix_socket(address: object, caller: FrameType) -> None:
    """Report `address` if it is a path, unless `caller` connects a process pool to its workers."""
    if not (address and isinstance(address, str | bytes)):
        return
    if all(get_frame_package(frame) != "multiprocessing" for frame, _ in walk_stack(caller)):
        report_resource(_UNIX_SOCKET_RESOURCE)


def _handle_signal(_: Arguments, frame: FrameType) -> None:
    if get_call_origin(frame) is CallOrigin.USER:
        report_resource(_SIGNAL_RESOURCE)
