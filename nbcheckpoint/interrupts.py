"""SIGINT handling: detect an interrupt that user code catches, or defer one.

Neither has any effect outside the main thread, or if SIGINT has no Python handler.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from signal import SIGINT
from types import FrameType

from nbcheckpoint._cpython import get_signal_handler, set_signal_handler
from nbcheckpoint.background import is_main_thread

# Passes an intercepted interrupt on to the previous handler.
type _Deliver = Callable[[], object]


def add_interrupt_listener(listener: Callable[[], None]) -> Callable[[], None]:
    """Call `listener` before each SIGINT is handled. Return a function that removes it."""

    def notify_and_deliver(deliver: _Deliver) -> None:
        __tracebackhide__ = True
        listener()
        deliver()

    return _intercept_interrupts(notify_and_deliver)


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Defer SIGINT during the block, and deliver the first one unless the block raises."""
    pending: list[_Deliver] = []
    restore_handler = _intercept_interrupts(pending.append)
    try:
        yield
    finally:
        restore_handler()
    if pending:
        pending[0]()


def _intercept_interrupts(interceptor: Callable[[_Deliver], None]) -> Callable[[], None]:
    """Route SIGINT to `interceptor`. Return a function that restores the previous handler."""
    previous_handler = get_signal_handler(SIGINT)
    if not is_main_thread() or not callable(previous_handler):
        return lambda: None

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        __tracebackhide__ = True
        interceptor(partial(previous_handler, signal_number, frame))

    def restore_handler() -> None:
        if get_signal_handler(SIGINT) is handle_signal:  # Keep a handler that user code installed.
            set_signal_handler(SIGINT, previous_handler)

    set_signal_handler(SIGINT, handle_signal)
    return restore_handler
