"""The time that each thread has spent in imports, which a hit cannot save."""

import threading
import time


class ImportTimer(threading.local):
    """The current thread's timer. Nested imports count once.

    Attributes:
        total_seconds: The duration of the imports that have ended.
    """

    total_seconds = 0.0
    _depth = 0
    _start_time = 0.0

    def start_import(self) -> None:
        """Record that a module starts to load."""
        if not self._depth:
            self._start_time = time.perf_counter()
        self._depth += 1

    def end_import(self) -> None:
        """Record that the innermost module has loaded or failed."""
        if self._depth == 1:
            self.total_seconds += time.perf_counter() - self._start_time
        self._depth = max(0, self._depth - 1)


import_timer = ImportTimer()
