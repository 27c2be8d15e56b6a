"""The interface between the cache of calls and code that runs a copy of a user's function.

An intercepted function reaches the cache whoever calls it. A copy of it does not, so its caller
must route it.
"""

from collections.abc import Callable
from types import CodeType, FrameType, FunctionType
from typing import Any, Protocol

# A local variable of each trampoline, which identifies its frames.
TRAMPOLINE_MARKER = "__nbcheckpoint_trampoline__"
_ROUTING_PACKAGE = "nbcheckpoint.calls."


class CallRouter(Protocol):
    """The interceptor of the running cell. The functions of this module document its methods."""

    def route_call(
        self, function: FunctionType, body: Callable[..., Any]
    ) -> Callable[..., Any]: ...

    def watch_code(self, code: CodeType) -> None: ...


# The interceptors that are installed. The last one is used.
routers: list[CallRouter] = []


def route_call(function: FunctionType, body: Callable[..., Any]) -> Callable[..., Any]:
    """Return a callable that is cached as `function` is, and that runs `body` on a miss.

    The result is `body` itself if `function` is not intercepted.
    """
    return routers[-1].route_call(function, body) if routers else body


def watch_code(code: CodeType) -> None:
    """Intercept the functions that `code` creates, until the running cell ends."""
    if routers:
        routers[-1].watch_code(code)


def is_routing_frame(frame: FrameType) -> bool:
    """Return whether `frame` only passes a call from its caller to the user's function."""
    module_name = str(frame.f_globals.get("__name__"))
    return module_name.startswith(_ROUTING_PACKAGE) or TRAMPOLINE_MARKER in frame.f_code.co_varnames
