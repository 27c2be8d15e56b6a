"""Observes the calls of Python functions through `sys.monitoring`, without wrapping them.

All observers share one tool id. They add no frame to a traceback or a warning, and an exception in
one is discarded, so that the call is unaffected.
"""

import importlib._bootstrap
import sys
import threading
from collections.abc import Callable, Mapping
from functools import partial
from types import CodeType, FrameType
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from nbcheckpoint._cpython import get_frame
from nbcheckpoint.background import register_fork_lock
from nbcheckpoint.errors import CheckpointError

# It executes each newly imported module, which its argument `spec` describes.
MODULE_LOAD_CODE: CodeType = importlib._bootstrap._load_unlocked.__code__  # type: ignore[attr-defined]

_TOOL_ID_COUNT = 6
_EVENTS = sys.monitoring.events
_END_EVENTS = (_EVENTS.PY_RETURN, _EVENTS.PY_UNWIND, _EVENTS.PY_YIELD)

type FrameHandler = Callable[[FrameType], object]
type CallSiteHandler = Callable[[CodeType, int, Any, Any], object]


class CallObserver(NamedTuple):
    """The functions that receive the local variables of a call at its start, and at its end."""

    handle_start: Callable[[Mapping[str, Any]], None] | None
    handle_end: Callable[[Mapping[str, Any]], None] | None = None


class _Registration(NamedTuple):
    """The handlers of the events of `code`. Holding `code` keeps its id unique."""

    code: CodeType
    handlers: dict[int, list[FrameHandler]]  # by event


def _find_free_tool_id() -> int:
    """Return the highest free id. Debuggers, coverage tools and profilers take the lowest ones."""
    names = [sys.monitoring.get_tool(tool_id) for tool_id in range(_TOOL_ID_COUNT)]
    if all(name is not None for name in names):
        raise CheckpointError(
            f"Other tools have all ids of `sys.monitoring` ({', '.join(map(str, names))}), so "
            "nbcheckpoint cannot track code. Stop one of them, or load nbcheckpoint before it."
        )
    return max(tool_id for tool_id, name in enumerate(names) if name is None)


class _Tool:
    """The owner of the tool id, which it holds while it has any handler."""

    def __init__(self) -> None:
        self._tool_id: int | None = None
        self._registrations: dict[int, _Registration] = {}  # by the id of the code
        self._start_handler: Callable[[CodeType, FrameType], bool] | None = None
        self._call_site_handler: CallSiteHandler | None = None
        self._calling_codes = WeakValueDictionary[int, CodeType]()  # by id; they report their calls
        self._lock = threading.RLock()
        register_fork_lock(self._lock)

    def add_handler(self, code: CodeType, events: tuple[int, ...], handler: FrameHandler) -> None:
        with self._lock:
            self.acquire_id()
            handlers = self._registrations.setdefault(id(code), _Registration(code, {})).handlers
            for event in events:
                handlers[event] = [*handlers.get(event, ()), handler]
            self._update_events(code)

    def add_calling_code(self, code: CodeType, handler: CallSiteHandler) -> bool:
        if id(code) in self._calling_codes:
            return False
        with self._lock:
            if handler is not self._call_site_handler:
                sys.monitoring.register_callback(self.acquire_id(), _EVENTS.CALL, handler)
                self._call_site_handler = handler
            self._calling_codes[id(code)] = code
            self._update_events(code)
        return True

    def remove_handler(self, code: CodeType, handler: FrameHandler) -> None:
        with self._lock:
            handlers = self._registrations[id(code)].handlers
            for event in list(handlers):
                handlers[event] = [other for other in handlers[event] if other is not handler]
                if not handlers[event]:
                    del handlers[event]
            self._update_events(code)
            if not handlers:
                del self._registrations[id(code)]
            self._release_unused_id()

    def set_start_handler(self, handler: Callable[[CodeType, FrameType], bool] | None) -> None:
        with self._lock:
            self._start_handler = handler
            sys.monitoring.set_events(self.acquire_id(), _EVENTS.PY_START if handler else 0)
            if not handler:  # Nothing is tracked any more, so the id can be released.
                self._call_site_handler = None
            self._release_unused_id()

    def acquire_id(self) -> int:
        monitoring = sys.monitoring
        if self._tool_id is None:
            self._tool_id = _find_free_tool_id()
            monitoring.use_tool_id(self._tool_id, "nbcheckpoint")
            monitoring.register_callback(self._tool_id, _EVENTS.PY_START, self._handle_start)
            for event in (*_END_EVENTS, _EVENTS.LINE):
                callback = partial(self._handle_event, event)
                monitoring.register_callback(self._tool_id, event, callback)
        return self._tool_id

    def _update_events(self, code: CodeType) -> None:
        events = sum(
            self._registrations[id(code)].handlers if id(code) in self._registrations else ()
        )
        if id(code) in self._calling_codes:
            events |= _EVENTS.CALL
        sys.monitoring.set_local_events(self.acquire_id(), code, events)

    def _release_unused_id(self) -> None:
        is_used = self._registrations or self._start_handler or self._call_site_handler
        if not is_used and self._tool_id is not None:
            sys.monitoring.free_tool_id(self._tool_id)
            self._calling_codes.clear()
            self._tool_id = None

    def _handle_start(self, code: CodeType, _offset: int) -> object:
        try:
            registration = self._registrations.get(id(code))
            if registration and _EVENTS.PY_START in registration.handlers:
                for handler in registration.handlers[_EVENTS.PY_START]:
                    handler(get_frame(1))
            elif not (self._start_handler and self._start_handler(code, get_frame(1))):
                return sys.monitoring.DISABLE
        except Exception:
            return None
        return None

    def _handle_event(self, event: int, code: CodeType, *_: object) -> None:
        try:
            for handler in self._registrations[id(code)].handlers[event]:
                handler(get_frame(1))
        except Exception:  # Near the recursion limit, `suppress` itself could raise.
            return


_tool = _Tool()


def reserve_tool_id() -> None:
    """Take the tool id now, so that no later function of this module can fail for lack of one.

    Raises:
        CheckpointError: Other tools have all of them.
    """
    _tool.acquire_id()


def observe_call_sites(code: CodeType, handler: CallSiteHandler) -> bool:
    """Make `handler` the only callback of `CALL` events, and enable them in `code`.

    Returns:
        False if they were enabled before.
    """
    return _tool.add_calling_code(code, handler)


def observe_calls(observers: Mapping[CodeType, CallObserver]) -> Callable[[], None]:
    """Report the calls of each code object to its observer, and return a function that stops that.

    This does not slow down any other code. Call it before `observe_first_calls`.
    """
    registrations = [
        (code, events, partial(_pass_variables, handler))
        for code, observer in observers.items()
        for events, handler in zip(((_EVENTS.PY_START,), _END_EVENTS), observer, strict=True)
        if handler
    ]
    for registration in registrations:
        _tool.add_handler(*registration)

    def stop_observing() -> None:
        for code, _, handler in registrations:
            _tool.remove_handler(code, handler)

    return stop_observing


def _pass_variables(handler: Callable[[Mapping[str, Any]], None], frame: FrameType) -> None:
    handler(frame.f_locals)


def observe_first_calls(handler: Callable[[CodeType, FrameType], bool]) -> Callable[[], None]:
    """Pass each starting call's code and frame to `handler`, and return a function that stops that.

    Once `handler` returns False for a code object, its calls are not reported, and cost nothing.
    """
    _tool.set_start_handler(handler)
    return partial(_tool.set_start_handler, None)


def observe_call_ends(code: CodeType, handler: FrameHandler) -> Callable[[], None]:
    """Pass each frame of `code` that returns, raises or yields to `handler`.

    Returns:
        A function that stops that.
    """
    _tool.add_handler(code, _END_EVENTS, handler)
    return partial(_tool.remove_handler, code, handler)


def observe_lines(code: CodeType, handler: FrameHandler) -> Callable[[], None]:
    """Pass the frame of `code` to `handler` before each line. Return a function that stops that."""
    _tool.add_handler(code, (_EVENTS.LINE,), handler)
    return partial(_tool.remove_handler, code, handler)
