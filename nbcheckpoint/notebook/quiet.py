"""The setting `status = "quiet"`, with which hits and saves leave no output in a notebook."""

import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from IPython.core.interactiveshell import ExecutionResult, InteractiveShell

from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.notebook.magic_line import is_inside_cell
from nbcheckpoint.settings import StatusMode, read_settings
from nbcheckpoint.tracking.subshells import is_shell_thread

_SHELL_META_KEY = "nbcheckpoint_quiet_mode"


class QuietLine(Protocol):
    """A status line that was written in quiet mode."""

    def finalize_display(self, *, has_cell_failed: bool) -> None:
        """Display what stays in the notebook, now that the line's cell has ended."""


class QuietMode:
    """The status lines that the running cells of `shell` have written in quiet mode.

    Args:
        get_directory: Returns the directory whose settings apply.
    """

    def __init__(self, shell: InteractiveShell, get_directory: Callable[[], Path]) -> None:
        self._shell = shell
        self._get_directory = get_directory
        self._lines: dict[QuietLine, threading.Thread] = {}  # with the thread that wrote each
        shell.meta[_SHELL_META_KEY] = self

    @property
    def is_enabled(self) -> bool:
        """Whether the setting is `quiet` now. The error about an invalid setting must be shown."""
        with suppress(CheckpointError, OSError):
            return read_settings(self._get_directory()).status is StatusMode.QUIET
        return False

    def add_line(self, line: QuietLine) -> None:
        """Finalize `line` when the cell that is writing it ends."""
        self._lines[line] = threading.current_thread()

    def handle_cell_end(self, result: ExecutionResult | None) -> None:
        """Handle the event `post_run_cell`: finalize the lines of the cell that has `result`."""
        if not self._lines or is_inside_cell():
            return
        for line, thread in self._lines.copy().items():
            is_own = thread is threading.current_thread() or not is_shell_thread(thread)
            if is_own and self._lines.pop(line, None) is not None:
                line.finalize_display(has_cell_failed=not (result and result.success))

    def detach_shell(self) -> None:
        """Stop applying to the shell's new status lines."""
        del self._shell.meta[_SHELL_META_KEY]


def get_active_quiet_mode(shell: InteractiveShell) -> QuietMode | None:
    """Return the `QuietMode` of `shell` if the extension is loaded and the setting is `quiet`."""
    quiet_mode: QuietMode | None = shell.meta.get(_SHELL_META_KEY)
    return quiet_mode if quiet_mode and quiet_mode.is_enabled else None


def has_live_viewer(shell: InteractiveShell) -> bool:
    """Return False if a client that allows no input, such as nbconvert, runs the current cell."""
    request = getattr(shell, "parent_header", None) or {}
    return bool(request.get("content", {}).get("allow_stdin", True))
