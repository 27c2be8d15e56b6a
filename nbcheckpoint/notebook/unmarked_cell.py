"""One unmarked cell that autocache tracks. It has a status line only if it is or was slow."""

from collections.abc import Callable
from typing import override

from IPython.core.interactiveshell import ExecutionResult

from nbcheckpoint.cells.automatic import (
    AutomaticExecution,
    AutomaticLookup,
    ResultDeclined,
    executed_digests,
)
from nbcheckpoint.cells.execution import CellExecution
from nbcheckpoint.notebook.cell import CheckpointedCell
from nbcheckpoint.notebook.display import StatusLine, logger
from nbcheckpoint.notebook.status_messages import format_uncached_run
from nbcheckpoint.storage.manifest import CheckpointStatus


class DeferredStatusLine(StatusLine):
    """A status line that publishes nothing until `reveal` is called.

    It logs only if the package's logger has a level, so autocache adds nothing to the user's log.
    """

    _is_hidden = True

    def reveal(self) -> None:
        """Publish all later messages."""
        self._is_hidden = False

    @override
    def _update_message(self, message: str, *, is_warning: bool) -> None:
        if not self._is_hidden:
            super()._update_message(message, is_warning=is_warning)

    @override
    def _log_text(self, text: str, *, is_warning: bool) -> None:
        if logger.level:
            super()._log_text(text, is_warning=is_warning)


class UnmarkedCell(CheckpointedCell):
    """A cell without the magic, whose options have `is_automatic` set.

    Attributes:
        is_slow: Whether it hit, or ran for `autocache_min_duration`.
    """

    is_slow = False
    _lookup_class = AutomaticLookup
    _execution_class = AutomaticExecution
    _status_line_class = DeferredStatusLine
    _status_line: DeferredStatusLine

    @override
    def finish_execution(self, result: ExecutionResult | None) -> None:
        try:
            super().finish_execution(result)
        except Exception:  # The shell would add a traceback to the cell's outputs.
            logger.debug("ending the run failed", exc_info=True)

    @override
    def _look_up_result(self) -> Callable[[], None] | None:
        try:
            replacement = super()._look_up_result()
        finally:
            executed_digests.add(self._request.code_digest)
        self.is_slow = bool(replacement)
        if replacement or self.resume_snapshots or (self._execution and not self._is_first_run):
            self._status_line.reveal()
        return replacement

    @override
    def _save_or_abort(self, execution: CellExecution, result: ExecutionResult | None) -> None:
        assert isinstance(execution, AutomaticExecution)
        self.is_slow = execution.is_slow
        if self.is_slow:
            self._status_line.reveal()
        super()._save_or_abort(execution, result)

    @override
    def _handle_save_error(self, execution: CellExecution, error: BaseException) -> None:
        assert isinstance(execution, AutomaticExecution)
        if not isinstance(error, ResultDeclined):
            super()._handle_save_error(execution, error)
            return
        execution.discard()
        reason = str(error) or "it is faster than autocache_min_duration"
        message = format_uncached_run(execution.elapsed_seconds, reason, error.can_use_magic)
        self._status_line.show_message(message)

    @override
    def _abort_run(self, execution: CellExecution, status: CheckpointStatus) -> None:
        assert isinstance(execution, AutomaticExecution)
        if not self.is_slow:
            execution.discard()
        has_progress = execution.resumable_snapshot or execution.calls.run.finished_count
        if has_progress or self._status_line.is_displayed:
            super()._abort_run(execution, status)
        else:
            execution.abort(status)
