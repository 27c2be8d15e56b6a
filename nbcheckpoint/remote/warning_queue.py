"""A rate-limited queue of warnings about remotes.

Any thread may add a warning. Only foreground code emits them, so that a warning from an upload
never appears in the output of an unrelated cell while that cell runs.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

_REPEAT_INTERVAL_SECONDS = 3600


def _log_warning(message: str) -> None:
    """Log `message`. It goes to stderr unless the program has configured logging."""
    logger = logging.getLogger("nbcheckpoint")
    # Steps add a `NullHandler` for their own messages, which must not hide a failed upload.
    handlers = [*logger.handlers, *logging.root.handlers]
    is_unconfigured = all(isinstance(handler, logging.NullHandler) for handler in handlers)
    if is_unconfigured and logger.isEnabledFor(logging.WARNING):
        logger = logging.root  # Without handlers, it writes to stderr.
    logger.warning("nbcheckpoint: %s", message)


# Only the last handler is called. The notebook extension appends its own.
warning_handlers: list[Callable[[str], None]] = [_log_warning]

_last_warning_times: dict[str, float] = {}
_pending_warnings: deque[str] = deque()
_collected_warnings: ContextVar[list[str]] = ContextVar("warnings")


def add_warning(topic: str, message: str, *, force: bool = False) -> None:
    """Queue `message`, unless a warning on the same `topic` was queued recently.

    Args:
        topic: The key for rate limiting.
        message: The text to show.
        force: Queue the message even within `_REPEAT_INTERVAL_SECONDS` of the previous one.
    """
    now = time.monotonic()
    if force or now - _last_warning_times.get(topic, -math.inf) > _REPEAT_INTERVAL_SECONDS:
        _last_warning_times[topic] = now
        _pending_warnings.append(message)


def emit_warnings() -> None:
    """Pass each queued warning to the last of `warning_handlers`."""
    while _pending_warnings:
        with suppress(IndexError):  # Another thread emptied the queue after the check.
            message = _pending_warnings.popleft()
            warning_handlers[-1](message)
            _collected_warnings.get([]).append(message)


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Yield a list that receives each warning emitted in this context.

    Warnings that are still queued on exit, such as those of background uploads, are emitted and
    collected too.
    """
    messages: list[str] = []
    token = _collected_warnings.set(messages)
    try:
        yield messages
    finally:
        emit_warnings()
        _collected_warnings.reset(token)
