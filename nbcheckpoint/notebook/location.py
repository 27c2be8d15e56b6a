"""The path of a shell's notebook, which may change while the kernel runs."""

import os
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from IPython.core.interactiveshell import InteractiveShell

from nbcheckpoint.background import start_thread
from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.management import notebooks
from nbcheckpoint.remote.sync import open_store
from nbcheckpoint.storage import identity
from nbcheckpoint.storage.relocation import StoredNotebook
from nbcheckpoint.storage.store import NO_NOTEBOOK

_SHELL_META_KEY = "nbcheckpoint_location"


class NotebookLocation:
    """Where the notebook of `shell` is. `get_location` returns the latest instance.

    Attributes:
        path: The notebook's file, or None if it is unknown.
    """

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell
        self._history_path = _find_history_path(shell)
        self._history: list[Path] = []
        self._recorded_time = 0  # the modification time of the file when it was last recorded
        self.path = _find_initial_path(shell)
        shell.meta[_SHELL_META_KEY] = self
        if not self.follow_moves() and self.path:
            with suppress(CheckpointError):
                notebooks.identify_notebook(self.path)

    @property
    def directory(self) -> Path:
        """The notebook's directory, or else the directory in which the shell started."""
        return self.path.parent if self.path else Path(self._shell.starting_dir)

    def open_notebook(self) -> StoredNotebook:
        """Return the notebook's store and name, under the current settings."""
        if self.path:
            return notebooks.locate_notebook(self.path)
        return StoredNotebook(open_store(self.directory), NO_NOTEBOOK)

    def follow_moves(self) -> bool:
        """Apply the moves that the server has recorded. Return whether there was a new one."""
        history = notebooks.read_path_history(self._history_path) if self._history_path else []
        if history == self._history or not history:
            return False
        self._history = history
        self._move_checkpoints(history)
        return True

    def set_path(self, path: Path) -> bool:
        """Record that the notebook is now at `path`. Return whether that is a change."""
        has_moved = self.follow_moves()
        if self.path and self.path.resolve() == path.resolve():
            return has_moved
        paths = [self.path, path] if self.path else [path]
        if self._history_path:
            notebooks.extend_path_history(self._history_path, paths)
            return self.follow_moves()
        self._move_checkpoints(paths)
        return True

    def record_content(self) -> None:
        """Update the store's description of the file, which an editor may save at any time."""
        with suppress(OSError, CheckpointError):
            if (path := self.path) and (time := path.stat().st_mtime_ns) != self._recorded_time:
                self._recorded_time = time
                notebook = self.open_notebook()
                start_thread("identity", lambda: _record_notebook(notebook, path))

    def _move_checkpoints(self, paths: list[Path]) -> None:
        """Move what was saved under the earlier `paths` to the last one."""
        self.path = paths[-1]
        with suppress(OSError, CheckpointError):  # The next kernel tries again.
            notebooks.complete_move(paths)


def get_location(shell: InteractiveShell) -> NotebookLocation:
    """Return the location of `shell`, which exists whether or not the extension is loaded."""
    return shell.meta.get(_SHELL_META_KEY) or NotebookLocation(shell)


def _record_notebook(notebook: StoredNotebook, path: Path) -> None:
    with suppress(OSError):
        identity.record_notebook(notebook, path)


def _find_history_path(shell: InteractiveShell) -> Path | None:
    application = getattr(getattr(shell, "kernel", None), "parent", None)
    connection_file = getattr(application, "abs_connection_file", "")
    return notebooks.get_history_path(connection_file) if connection_file else None


def _find_initial_path(shell: InteractiveShell) -> Path | None:
    """Return the path of the notebook that VS Code or Jupyter Server started `shell` for."""
    if vs_code_path := shell.user_ns.get("__vsc_ipynb_file__"):
        if os.path.isfile(vs_code_path):
            return Path(vs_code_path)
        # The kernel is on another machine. `PureWindowsPath` splits at both kinds of separator.
        return Path(shell.starting_dir, PureWindowsPath(vs_code_path).name)
    # Under papermill, this may be inherited from a notebook in another directory.
    session_path = Path(os.environ.get("JPY_SESSION_NAME", ""))
    directory = Path(shell.starting_dir)
    if session_path.is_absolute() and session_path.parent.resolve() != directory.resolve():
        return None
    return directory / session_path.name if session_path.suffix else None
