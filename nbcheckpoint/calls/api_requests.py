"""The requests inside a call: their HTTP status, and caching those of an API client."""

import inspect
import logging
import threading
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import Any, override

from nbcheckpoint._cpython import get_frame
from nbcheckpoint.calls.budget import CallOutcome
from nbcheckpoint.calls.discovery import is_in_user_function
from nbcheckpoint.calls.function import CachedFunction, is_in_intercepted_call
from nbcheckpoint.calls.run import CallRun
from nbcheckpoint.tracking.hooks import Hook, HookedCall, suspend_tracking
lazy from nbcheckpoint.calls.call import AutomaticCall

logger = logging.getLogger("nbcheckpoint")

_SEND_METHODS = (
    ("http.client", "HTTPConnection.putrequest"),
    *(
        (f"{package}._client", f"{class_name}._send_single_request")
        for package in ("httpx", "httpx2")
        for class_name in ("Client", "AsyncClient")
    ),
)
# Each method has set the named status attribute of its response when it returns.
_RESPONSE_METHODS = (
    ("http.client", "HTTPResponse.begin", "status"),
    ("httpx._models", "Response.__init__", "status_code"),
    ("httpx2._models", "Response.__init__", "status_code"),
    ("aiohttp.client_reqrep", "ClientResponse.get_encoding", "status"),
    ("aiohttp.client_reqrep", "ClientResponse.release", "status"),
)
# A server error or one of these may not recur for the same request.
_TRANSIENT_STATUSES = (
    *(HTTPStatus.UNAUTHORIZED, HTTPStatus.PAYMENT_REQUIRED, HTTPStatus.FORBIDDEN),
    *(HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS),
)
_CLIENT_PACKAGES = ("openai", "anthropic")
_CLIENT_CLASSES = ("SyncAPIClient", "AsyncAPIClient")


def create_request_hooks(run: CallRun) -> list[Hook]:
    """Return the hooks that observe the responses, and cache the clients' requests, in `run`."""
    hooks = [
        Hook(module, method, partial(_record_status, run, attribute), is_after=True)
        for module, method, attribute in _RESPONSE_METHODS
    ]
    hooks += (Hook(*method, lambda _: _mark_calls(run, is_failed=True)) for method in _SEND_METHODS)
    handlers: dict[Callable[..., Any], CachedRequests] = {}
    for package in _CLIENT_PACKAGES:
        for class_name in _CLIENT_CLASSES:
            send_request = partial(_send_request, handlers, run, package)
            module = f"{package}._base_client"
            hooks.append(Hook(module, f"{class_name}.request", None, replacement=send_request))
    return hooks


def _send_request(
    handlers: dict[Callable[..., Any], CachedRequests],
    run: CallRun,
    package: str,
    function: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Pass a call of `function` to its member of `handlers`, which is created on first use."""
    __tracebackhide__ = True
    if function not in handlers:
        handlers.setdefault(function, CachedRequests(run, package))
    return handlers[function].send_request(function, *args, **kwargs)


def _record_status(run: CallRun, attribute: str, hooked_call: HookedCall) -> None:
    status = getattr(hooked_call.arguments[0], attribute)
    is_error = status in _TRANSIENT_STATUSES or status >= HTTPStatus.INTERNAL_SERVER_ERROR
    _mark_calls(run, is_failed=is_error)


def _mark_calls(run: CallRun, *, is_failed: bool) -> None:
    """Set `has_failed_request` on the calls of this thread. Another one may only send telemetry."""
    for call in run.list_enclosing_calls():
        if call.thread is threading.current_thread():
            call.has_failed_request = is_failed
    run.last_hit = None


class CachedRequests(CachedFunction):
    """The handler of an API client's `request` method.

    A request is stored only if the stored call of the user's function would not prevent its
    repetition. So inside a tracked call, it is left in `pending_requests` for that call to decide.
    """

    def send_request(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Return `function(*args, **kwargs)`, or the stored response to that request."""
        __tracebackhide__ = True
        if not self._can_cache_request(args, kwargs):
            return function(*args, **kwargs)
        is_async = inspect.iscoroutinefunction(function)
        call_function = self.await_function if is_async else self.call_function
        return call_function(function, function, args, kwargs)

    def _can_cache_request(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        # Other methods than POST read the state of the server, such as the status of a batch.
        if getattr(args[-1], "method", None) != "post" or kwargs.get("stream"):
            return False
        parent = self._run.find_enclosing_call()
        if parent is None:
            return is_in_intercepted_call() or is_in_user_function(get_frame(0))
        parent.request_count += 1
        with suspend_tracking():
            return parent.caches_requests or self._has_stored_calls()

    @override
    def _store_call(self, call: AutomaticCall, result: Any, seconds: float) -> CallOutcome:
        parent = self._run.find_enclosing_call()
        if parent is None:
            return super()._store_call(call, result, seconds)
        try:
            with suspend_tracking():
                decision = call.classify_result(result, stores_slow_calls=False, max_size=0)
                if not decision.call:
                    return decision.outcome
                parent.pending_requests.append(partial(self._add_call, decision.call.copy_data()))
        except Exception:
            logger.debug("encoding a response failed", exc_info=True)
            return CallOutcome.REJECTED
        return CallOutcome.PENDING

    @override
    def _report_rejection(self, *_: Any) -> None:
        """Show nothing, since the user cannot change the client's method."""
