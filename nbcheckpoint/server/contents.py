"""Follows the files that Jupyter renames, deletes and saves, so that checkpoints stay with them."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from jupyter_events import EventLogger
from jupyter_server.serverapp import ServerApp

from nbcheckpoint.background import register_exit_handler
from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.management import notebooks

_NOTEBOOK_SUFFIX = ".ipynb"


class ContentsListener:
    """The listener for the contents manager of `app`.

    Attributes:
        lock: Held while checkpoints are reassigned, so that a request sees all of that or none.
    """

    def __init__(self, app: ServerApp) -> None:
        self.lock = asyncio.Lock()
        self._app = app
        self._root_directory = Path(app.contents_manager.root_dir)
        self._history_paths: set[Path] = set()

    def start_listening(self) -> None:
        """Register the listeners with the contents manager."""
        manager = self._app.contents_manager
        manager.event_logger.add_listener(
            schema_id=manager.event_schema_id, listener=self._handle_event
        )
        manager.register_pre_save_hook(self._handle_upcoming_save)
        register_exit_handler(self._remove_histories)

    # jupyter_events requires these parameter names.
    async def _handle_event(
        self, logger: EventLogger, schema_id: str, data: dict[str, Any]
    ) -> None:
        path = self._resolve_path(data["path"])
        action = data["action"]
        if action not in ("rename", "delete") and (action, path.suffix) != (
            "save",
            _NOTEBOOK_SUFFIX,
        ):
            return
        async with self.lock:
            if action == "rename":
                old_path = self._resolve_path(data["source_path"])
                is_in_use = await self._notify_kernels(old_path, path)
                operation = partial(notebooks.handle_rename, old_path, is_in_use=is_in_use)
            elif action == "delete":
                operation = partial(notebooks.handle_deletion)
            else:
                operation = partial(notebooks.identify_notebook)
            await asyncio.to_thread(self._run_operation, operation, path)

    def _handle_upcoming_save(self, path: str, **_: Any) -> None:
        if path.endswith(_NOTEBOOK_SUFFIX):
            self._run_operation(notebooks.handle_upcoming_save, self._resolve_path(path))

    async def _notify_kernels(self, old_path: Path, new_path: Path) -> bool:
        """Extend the path history of each moved notebook's kernel. Return whether one is busy."""
        is_any_busy = False
        for session in await self._app.session_manager.list_sessions():
            kernel = self._app.kernel_manager.get_kernel(session["kernel"]["id"])
            if not (connection_file := getattr(kernel, "connection_file", "")):
                continue  # It runs behind a gateway.
            history_path = notebooks.get_history_path(connection_file)
            history = notebooks.read_path_history(history_path)
            path = history[-1] if history else self._resolve_path(session["path"])
            # The front end may already have updated the session.
            for parent in filter(path.is_relative_to, (old_path, new_path)):
                paths = [base / path.relative_to(parent) for base in (old_path, new_path)]
                notebooks.extend_path_history(history_path, paths)
                self._history_paths.add(history_path)
                if session["kernel"]["execution_state"] != "busy":
                    continue
                is_any_busy = True
                if pid := getattr(kernel.provisioner, "pid", None):
                    with suppress(CheckpointError, OSError):  # The move itself logs the error.
                        history = notebooks.read_path_history(history_path)
                        notebooks.record_pending_move(history, pid)
        return is_any_busy

    def _run_operation(self, operation: Callable[[Path], None], path: Path) -> None:
        try:
            operation(path)
        except (CheckpointError, OSError) as error:
            self._app.log.warning("The checkpoints of %s were not reassigned: %s", path, error)

    def _resolve_path(self, api_path: str) -> Path:
        return self._root_directory / api_path.strip("/")

    def _remove_histories(self) -> None:
        for path in self._history_paths:
            path.unlink(missing_ok=True)
