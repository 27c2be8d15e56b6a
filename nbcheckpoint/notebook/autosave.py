"""Autosave in a shell: follows the notebook's setting, and triggers a save after each cell."""

import re
import time
from collections.abc import Callable, Sequence
from typing import Any

from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult, InteractiveShell

from nbcheckpoint.cache.context import ExecutionContext
from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.management.operations import CommandScope, set_notebook_switch
from nbcheckpoint.notebook.cell import CheckpointedCell
from nbcheckpoint.notebook.display import StatusLine, logger
from nbcheckpoint.serialization.scopes import is_library_module
from nbcheckpoint.settings import get_boolean_setting
from nbcheckpoint.storage.autosaves import AUTOSAVE_NAME
from nbcheckpoint.storage.catalog import CatalogRow
from nbcheckpoint.storage.switches import Switch, is_switch_on
from nbcheckpoint.tracking.hooks import suspend_tracking
from nbcheckpoint.tracking.process import InitialProcessState
lazy from nbcheckpoint.autosave.saver import Autosaver
lazy from nbcheckpoint.autosave.trigger import AutosaveTrigger
lazy from nbcheckpoint.restore.cells import RestoreReport
lazy from nbcheckpoint.restore.operations import restore_rows

_SHELL_META_KEY = "nbcheckpoint_autosave"
_WORKER_POLL_INTERVAL_SECONDS = 0.5
_CELL_EVENTS = ("pre_execute", "pre_run_cell", "post_execute", "post_run_cell")


class AutosaveController:
    """Starts, stops and triggers the `Autosaver` of `shell`. Get it with `attach_controller`."""

    def __init__(
        self, shell: InteractiveShell, create_context: Callable[[], ExecutionContext]
    ) -> None:
        self._shell = shell
        self._create_context = create_context
        self._initial_process = InitialProcessState.capture()
        self._context: ExecutionContext | None = None  # at the last read of the setting
        self._saver: Autosaver | None = None  # It is kept while autosave is off.
        self._is_active = False
        self._has_valid_settings = False
        self._cell_info: ExecutionInfo | None = None  # of the outermost running cell
        self._cell_start_time = time.monotonic()
        self._last_save_time = self._cell_start_time
        self._is_poll_scheduled = False
        self._was_current = False  # whether no code ran between the last save and the cell's start

    @property
    def is_active(self) -> bool:
        """Whether this kernel saves its variables after each cell."""
        return self._is_active

    @property
    def current_context(self) -> ExecutionContext | None:
        """The context of the last read of the settings, or None if that read failed."""
        return self._context if self._has_valid_settings else None

    def attach_session(self, create_context: Callable[[], ExecutionContext]) -> None:
        """Get contexts from `create_context`, which belongs to a new session of the same shell."""
        self._create_context = create_context
        self._cell_info = None

    def switch_autosave(self, is_enabled: bool | None) -> str:
        """Store and apply the setting `is_enabled`, unless it is None, and describe the state."""
        context = self._create_context()
        if get_boolean_setting("DISABLE"):
            return "Autosave is off, since NBCHECKPOINT_DISABLE is set."
        if is_enabled is not None:
            scope = CommandScope(context.store, context.notebook)
            set_notebook_switch(scope, Switch.AUTOSAVE, is_enabled)
            self.apply_setting()
            self.save_now()
        if self._is_active:
            return "Autosave is on. After a crash, `%checkpoints restore` loads all variables."
        return "Autosave is off. `%checkpoints autosave on` saves all variables after each cell."

    def apply_setting(self) -> None:
        """Start or stop according to the stored setting, which the sidebar changes at any time."""
        self._has_valid_settings = False
        try:
            context = self._create_context()
            is_enabled = not get_boolean_setting("DISABLE") and is_switch_on(
                context.store, context.notebook, Switch.AUTOSAVE
            )
            if self._context and self._context.store.root != context.store.root:
                self.stop_saving()
                self._saver = None
            self._context = context
            self._has_valid_settings = True
            if not is_enabled:
                self.stop_saving()
            elif not self._is_active:
                self._start_saving(context)
        except CheckpointError, OSError:  # An invalid setting must not disturb a plain cell.
            logger.debug("the autosave setting could not be read", exc_info=True)

    def restore_rows(
        self,
        context: ExecutionContext,
        rows: Sequence[CatalogRow],
        *,
        allow_version_mismatch: bool,
        is_explicit: bool,
    ) -> RestoreReport:
        """Call `restore.operations.restore_rows`, and autosave the variables before and after."""
        self.apply_setting()
        self.save_now()  # The restore reads from the index which names are bound.
        report = restore_rows(
            context,
            rows,
            allow_version_mismatch=allow_version_mismatch,
            is_explicit=is_explicit,
            saver=self._saver if self._is_active else None,
        )
        trigger = AutosaveTrigger(
            checkpoint_by_variable=report.checkpoint_by_variable,
            restored_names=report.autosaved_variables - report.checkpoint_by_variable.keys(),
        )
        self._save_changes(trigger)
        return report

    def handle_cell_start(self, info: ExecutionInfo) -> None:
        """Apply the setting before the cell `info`, unless another cell is running it."""
        if not self._cell_info:
            self._cell_info = info
            self._cell_start_time = time.monotonic()
            self.apply_setting()
            self._was_current = bool(self._saver and not self._saver.has_unsaved_code)

    def handle_cell_end(
        self, result: ExecutionResult | None, cell: CheckpointedCell | None
    ) -> None:
        """Save after the outermost cell, given its `result`, and `cell` if it is checkpointed."""
        if is_nested_cell(result, self._cell_info):
            return
        self._cell_info = None
        if not self._is_active:
            return
        trigger = AutosaveTrigger("a cell", seconds=time.monotonic() - self._cell_start_time)
        if result and result.execution_count:
            trigger.title = f"cell {result.execution_count}"
        if result and result.info:
            trigger.source = result.info.raw_cell or ""
        if cell:
            trigger.record_checkpointed_cell(
                cell.resume_snapshots, cell.checkpoint, cell.options.skip
            )
            # No option of an unmarked cell hides a change, so its inputs need no second check.
            is_verified = cell.options.is_automatic and self._was_current
            if is_verified and cell.checkpoint and not self._list_user_callbacks(""):
                trigger.record_unchanged_inputs(cell.checkpoint)
        self._save_changes(trigger)

    def save_now(self) -> None:
        """Save the changed variables without waiting for the end of a cell, if autosave is on."""
        if self._is_active:
            self._save_changes(AutosaveTrigger())

    def stop_saving(self) -> None:
        """Stop autosave in this kernel, without changing the stored setting."""
        if self._is_active and self._saver:
            self._is_active = False
            self._saver.stop_tracking()

    def _start_saving(self, context: ExecutionContext) -> None:
        if self._saver is None:
            base_directory = self._shell.starting_dir
            if context.notebook.endswith(".ipynb"):
                base_directory = str(context.store.get_notebook_path(context.notebook).parent)
            self._saver = Autosaver(context, self._initial_process, base_directory)
        self._saver.start_tracking(self._shell.user_ns.get("_ih", ()))
        self._is_active = True

    def _save_changes(self, trigger: AutosaveTrigger) -> None:
        if not (self._is_active and self._saver and self._context):
            return
        status_line = StatusLine(self._shell, AUTOSAVE_NAME)
        self._context.show_status = status_line.show_message
        trigger.callbacks = self._list_user_callbacks(trigger.source)
        with suspend_tracking():
            warnings = self._saver.save_changes(self._context, trigger)
        if warnings:
            status_line.show_warning("; ".join(warnings))
        elif status_line.is_displayed:  # Replace the progress of a slow save.
            status_line.show_message("saved")
        self._last_save_time = time.monotonic()
        self._schedule_worker_poll()

    def _schedule_worker_poll(self) -> None:
        """Have the kernel's event loop call `_poll_workers`, if the user's threads are alive."""
        loop = getattr(getattr(self._shell, "kernel", None), "io_loop", None)
        has_workers = self._saver and self._saver.background_monitor.has_workers
        if loop and has_workers and not self._is_poll_scheduled:
            self._is_poll_scheduled = True
            # Only `add_callback` may be called from a subshell's thread.
            loop.add_callback(loop.call_later, _WORKER_POLL_INTERVAL_SECONDS, self._poll_workers)

    def _poll_workers(self) -> None:
        """Save if a thread or task has finished its work, and no cell is running."""
        self._is_poll_scheduled = False
        if not (self._is_active and self._saver) or self._cell_info:
            return  # The end of the cell saves, and schedules the next poll.
        if self._saver.background_monitor.has_finished_work():
            seconds = time.monotonic() - self._last_save_time
            self._save_changes(AutosaveTrigger("a thread or task", seconds=seconds))
        self._schedule_worker_poll()

    def _list_user_callbacks(self, source: str) -> list[Any]:
        """Return the user's magics that `source` names, and the user's cell event handlers."""
        words = set(re.findall(r"\w+", source))
        magic_tables = self._shell.magics_manager.magics.values()
        callbacks = [table[name] for table in magic_tables for name in words & table.keys()]
        for event in _CELL_EVENTS:
            callbacks += self._shell.events.callbacks[event]
        return [
            callback
            for callback in callbacks
            if not is_library_module(getattr(callback, "__module__", "builtins"))
        ]


def attach_controller(
    shell: InteractiveShell, create_context: Callable[[], ExecutionContext]
) -> AutosaveController:
    """Return the controller of `shell`, which persists across `%reload_ext`."""
    if _SHELL_META_KEY not in shell.meta:
        shell.meta[_SHELL_META_KEY] = AutosaveController(shell, create_context)
    controller: AutosaveController = shell.meta[_SHELL_META_KEY]
    controller.attach_session(create_context)
    return controller


def is_nested_cell(result: ExecutionResult | None, outer_info: ExecutionInfo | None) -> bool:
    """Return whether `result` is that of a cell that the running cell `outer_info` has run."""
    return bool(
        result and result.info and outer_info and result.info.raw_cell != outer_info.raw_cell
    )
