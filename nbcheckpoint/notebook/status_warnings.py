"""Collects the warnings of status lines for a button, which has no cell to show them in."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import override

from nbcheckpoint.remote.warning_queue import emit_warnings

logger = logging.getLogger("nbcheckpoint")


class _WarningCollector(logging.Handler):
    """A logging handler that keeps the messages of warnings."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    @override
    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


@contextmanager
def collect_status_warnings() -> Iterator[list[str]]:
    """Yield a list that receives the warnings of all status lines within the block."""
    collector = _WarningCollector()
    logger.addHandler(collector)
    try:
        yield collector.messages
    finally:
        emit_warnings()
        logger.removeHandler(collector)
