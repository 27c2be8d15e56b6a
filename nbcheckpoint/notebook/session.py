"""The state of nbcheckpoint in one shell: its notebook, and the checkpointed cell that is running.

IPython itself runs a checkpointed body, so `await`, tracebacks, `_` and `%debug` work as usual. An
input transformer removes the magic's line, an AST transformer applies a hit or instruments the
code, and the `post_run_cell` event saves the result.
"""

import ast
import logging
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult, InteractiveShell
from IPython.utils.text import EvalFormatter

from nbcheckpoint.cache.context import ExecutionContext
from nbcheckpoint.cache.occurrences import restart_numbering
from nbcheckpoint.errors import CheckpointError, summarize_error
from nbcheckpoint.formatting import format_names
from nbcheckpoint.instrumentation.ast_utils import RUNTIME_NAME
from nbcheckpoint.management.operations import CommandScope
from nbcheckpoint.notebook import magic_line
from nbcheckpoint.notebook.autocache import AutocacheController
from nbcheckpoint.notebook.autosave import attach_controller, is_nested_cell
from nbcheckpoint.notebook.cell import CellPlan, CheckpointedCell
from nbcheckpoint.notebook.display import ShellOutputSink, StatusLine, logger
from nbcheckpoint.notebook.location import NotebookLocation
from nbcheckpoint.notebook.subshells import SubshellMonitor
from nbcheckpoint.remote.sync import download_rows
from nbcheckpoint.remote.warning_queue import emit_warnings
from nbcheckpoint.serialization.scopes import Scopes
from nbcheckpoint.settings import get_boolean_setting
from nbcheckpoint.storage.catalog import reject_ambiguous_rows
from nbcheckpoint.storage.flushing import take_flush_errors
from nbcheckpoint.storage.garbage_collection import take_retention_messages
from nbcheckpoint.storage.restore_marks import record_restore
from nbcheckpoint.storage.switches import Switch, list_enabled_switches, set_switch
from nbcheckpoint.tracking.hooks import suspend_tracking, unwrap_hooked
from nbcheckpoint.tracking.subshells import is_other_shell_thread
lazy from nbcheckpoint.management.render import format_empty_scope
lazy from nbcheckpoint.notebook.setup_cells import list_missing_inputs
lazy from nbcheckpoint.restore.operations import select_latest_rows

EXTENSION_NAME = "nbcheckpoint"  # also the key of the session in `shell.meta`

_SHELL_VARIABLE_PATTERN = re.compile(
    r"_+|_i+|_i?\d+|_[iod]h|_exit_code|In|Out|get_ipython|exit|quit"
)


class NotebookSession:
    """The loaded extension in `shell`. It is registered as an AST transformer."""

    def __init__(self, shell: InteractiveShell) -> None:
        self.shell = shell
        self._location = NotebookLocation(shell)
        # These describe the running checkpointed cell. `_cell` is created from its first tree.
        self._cell_info: ExecutionInfo | None = None
        self._cell: CheckpointedCell | None = None
        self._cell_thread: threading.Thread | None = None
        self._subshells = SubshellMonitor(shell.user_ns)
        self.autosave = attach_controller(shell, self.create_context)
        self.autocache = AutocacheController(shell, self.create_context)

    @property
    def directory(self) -> Path:
        """The notebook's directory, or else the directory in which the shell started."""
        return self._location.directory

    @property
    def scope(self) -> CommandScope:
        """The notebook's checkpoints, under the current settings."""
        return CommandScope(*self._location.open_notebook())

    def create_context(self) -> ExecutionContext:
        """Return a new context for code in this shell, under the current settings."""
        return ExecutionContext(
            *self._location.open_notebook(),
            Scopes(self.shell.user_ns, self._is_shell_variable),
            output_sink=ShellOutputSink(self.shell),
        )

    def show_notice(self, message: str, *, is_warning: bool = False) -> None:
        """Show `message`, which is not about a particular cell, in a new status line."""
        StatusLine(self.shell, EXTENSION_NAME).show_message(message, is_warning=is_warning)

    def restore_checkpoints(
        self,
        scope: CommandScope,
        targets: list[str],
        allow_version_mismatch: bool,
        show_line: Callable[[str], None] = print,
    ) -> list[str]:
        """Restore `targets` of `scope`, or with no targets, the last state of its notebook.

        Args:
            show_line: Receives each line of the report.

        Returns:
            The lines of the report, except the losses, which are logged as warnings.

        Raises:
            CheckpointError: A checkpoint was not restored. The others were.
        """
        with suspend_tracking():
            scope = scope.fetch_remote_view()
        rows = scope.select_rows(targets) if targets else select_latest_rows(scope.select_rows())
        context = self.create_context()
        context.show_status = StatusLine(self.shell, "restore").show_message
        with suspend_tracking():
            rows, ambiguity_errors = reject_ambiguous_rows(scope.store, rows)
            progress = context.create_progress_callback("downloading")
            download = download_rows(scope.store, rows, progress)
            report = self.autosave.restore_rows(
                context,
                download.rows,
                allow_version_mismatch=allow_version_mismatch,
                is_explicit=bool(targets),
            )
            restored_versions = set(report.checkpoint_by_variable.values())
            for row in download.rows:
                if row.current in restored_versions:
                    record_restore(scope.store, row)
        if not targets and (names := list_missing_inputs(download.rows, self.shell.user_ns)):
            report.add_line(f"to continue, run the cells that define {format_names(names)}")
        errors = [*map(str, report.failures), *ambiguity_errors, *download.errors]
        if not report.lines and not errors:
            has_rows = bool(scope.select_rows())
            report.add_line("Nothing to restore." if has_rows else format_empty_scope(scope))
        for line in report.lines:
            show_line(str(line))
            logger.log(logging.WARNING if line.is_loss else logging.INFO, "%s", line.text)
        if errors:
            raise CheckpointError("\n".join(errors))
        return [str(line) for line in report.lines if not line.is_loss]

    def restore_without_output(self, scope: CommandScope, targets: list[str]) -> list[str]:
        """Call `restore_checkpoints` for a button. An error also lists what was restored."""
        lines: list[str] = []
        try:
            return self.restore_checkpoints(
                scope, targets, allow_version_mismatch=False, show_line=lines.append
            )
        except CheckpointError as error:
            raise CheckpointError("\n".join([str(error), *lines])) from error

    def expand_variables(self, text: str) -> str:
        """Substitute each `{expression}` in `text`. Unlike other magics, report an error in one."""
        if "}" not in text.partition("{")[2]:
            return text
        try:
            return str(EvalFormatter().vformat(text, (), dict(self.shell.user_ns)))
        except Exception as error:
            raise CheckpointError(
                f"{text!r} cannot be expanded ({summarize_error(error)}), so the cell did not run. "
                "For braces as text, write {{ and }}."
            ) from None

    def set_switch(self, switch: Switch, is_enabled: bool | None) -> str:
        """Set `switch` to `is_enabled`, unless that is None, and describe its state."""
        if switch is Switch.AUTOSAVE:
            return self.autosave.switch_autosave(is_enabled)
        return self.autocache.switch_autocache(is_enabled)

    def handle_rename(self) -> None:
        """Keep the switches on under the notebook's new name. After Save As, both have them."""
        with suppress(CheckpointError, OSError):
            store, notebook = self._location.open_notebook()
            previous = self.autosave.current_context
            if previous and previous.notebook != notebook:
                for switch in list_enabled_switches(previous.store, previous.notebook):
                    set_switch(store, notebook, switch, True)
        self.autosave.apply_setting()
        self.autosave.save_now()  # In another store, the index that was moved is now the older one.

    def handle_cell_start(self, info: ExecutionInfo) -> None:
        """Handle the event `pre_run_cell` for the cell `info`, and show background messages."""
        if not self._cell_info:
            self._follow_moves()
        # A checkpointed cell that another one runs, as with `%run`, is a part of the outer cell.
        if not self._cell_info and magic_line.split_cell(info.raw_cell or ""):
            self._cell_info = info
            self._cell_thread = threading.current_thread()
        is_only_cell = not self._subshells.is_any_cell_running
        self._subshells.handle_cell_start(info)
        self.autosave.handle_cell_start(info)
        if is_only_cell and not self._cell_info:
            self.autocache.apply_setting(self.autosave.current_context)
            self.autocache.handle_cell_start(info)
        emit_warnings()
        for error in take_flush_errors():
            self.show_notice(
                f"a checkpoint was not flushed to disk ({summarize_error(error)}), "
                "so it may be lost in a power failure",
                is_warning=True,
            )
        for message in take_retention_messages():
            self.show_notice(message)

    def visit(self, tree: ast.Module) -> ast.Module:
        """Return the tree that the shell should run instead of `tree`.

        IPython calls this after all `pre_run_cell` handlers, including that of `%autoreload`.
        """
        self._subshells.record_tree(tree)
        if self._is_other_subshell():
            self._report_subshells()
            return tree
        try:
            with suspend_tracking():
                if not self._cell_info and (unmarked := self.autocache.create_cell(tree)):
                    self._cell_info, self._cell = unmarked
                    self._cell_thread = threading.current_thread()
                if self._cell:
                    plan = self._cell.plan_tree(tree)
                elif self._cell_info:
                    plan = self._begin_cell(self._cell_info, tree)
                else:
                    plan = tree
        except BaseException as error:  # IPython unregisters a transformer that raises.
            if self._cell:
                self._cell.stop_execution()
            cell_error = error
            return self._create_call_tree(f"raise {RUNTIME_NAME}()", lambda: cell_error)
        if isinstance(plan, ast.Module):
            return plan
        return self._create_call_tree(f"{RUNTIME_NAME}()", plan)

    def handle_cell_end(self, result: ExecutionResult | None) -> None:
        """Handle the event `post_run_cell`: save the checkpointed cell, and then autosave."""
        self._report_subshells()
        self._subshells.handle_cell_end(result)
        if self._is_other_subshell():
            if (cell := self._cell) and result and result.error_in_exec:
                cell.record_foreign_error(result.error_in_exec)
            return
        if is_nested_cell(result, self._cell_info):
            if self._cell and result and not result.success:
                self._cell.record_nested_failure()
            return
        cell = self._cell
        self._cell = self._cell_info = None
        if cell:
            with suspend_tracking():
                cell.finish_execution(result)
        with suspend_tracking():
            self.autocache.handle_cell_end(result)
        self.autosave.handle_cell_end(result, cell)
        self._follow_moves()
        if cell or self.autosave.is_active:
            with suspend_tracking():
                self._location.record_content()
        if not (self._subshells.is_any_cell_running or magic_line.is_inside_cell()):
            with suspend_tracking():
                restart_numbering()

    def _follow_moves(self) -> None:
        with suspend_tracking():
            if self._location.follow_moves():
                self.handle_rename()

    def _is_other_subshell(self) -> bool:
        """Return whether a checkpointed cell is running in another subshell than the caller's."""
        thread = self._cell_thread
        return bool(self._cell_info and thread and is_other_shell_thread(thread))

    def _report_subshells(self) -> None:
        if cell := self._cell:
            self._subshells.report_assignments(cell)

    def _is_shell_variable(self, name: str) -> bool:
        """Return whether the shell, and not the user, has bound `name`."""
        value = unwrap_hooked(self.shell.user_ns.get(name))
        hidden_values = self.shell.user_ns_hidden
        has_hidden_value = name in hidden_values and hidden_values[name] is value
        return has_hidden_value or bool(_SHELL_VARIABLE_PATTERN.fullmatch(name))

    def _begin_cell(self, info: ExecutionInfo, tree: ast.Module) -> CellPlan:
        """Parse the magic's line of the cell `info`, and plan the execution of its `tree`."""
        arguments, body = magic_line.split_cell(info.raw_cell or "") or ("", "")
        if {"-h", "--help"}.intersection(arguments.split()):
            return lambda: print(magic_line.format_help())
        if get_boolean_setting("DISABLE") or magic_line.is_exempt(arguments):
            self._cell_info = None
            return tree
        name, options = magic_line.parse_arguments(arguments, self.expand_variables)
        context = self.create_context()
        context.cell_id = info.cell_id or ""
        self._cell = CheckpointedCell(self.shell, context, name, options, body, tree)
        plan = self._cell.plan_tree(tree)
        self._report_subshells()
        return plan

    def _create_call_tree(self, statement: str, function: Callable[[], object]) -> ast.Module:
        """Parse `statement`, in which `RUNTIME_NAME` calls `function` and then is unbound."""

        def call_once() -> Any:
            del self.shell.user_ns[RUNTIME_NAME]
            return function()

        self.shell.user_ns[RUNTIME_NAME] = call_once
        return ast.parse(statement)


def get_session(shell: InteractiveShell) -> NotebookSession:
    """Return the session of `shell`, in which the extension must be loaded."""
    session: NotebookSession = shell.meta[EXTENSION_NAME]
    return session
