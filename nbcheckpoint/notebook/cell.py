"""One checkpointed cell in the shell: a hit, or a run whose outputs are recorded and saved."""

import __future__

import ast
import builtins
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile

from IPython.core.interactiveshell import ExecutionResult, InteractiveShell

from nbcheckpoint.cache.context import CacheOptions, CacheRequest, ExecutionContext
from nbcheckpoint.cache.load import CacheHit, record_use
from nbcheckpoint.cache.save import describe_save_error
from nbcheckpoint.cells.execution import CellExecution
from nbcheckpoint.cells.lookup import CellLookup, checkpointed_variables, migrate_cell
from nbcheckpoint.errors import (
    CheckpointError,
    CheckpointPaused,
    RequirementFailed,
    summarize_error,
)
from nbcheckpoint.instrumentation.ast_utils import dump_syntax, get_bound_names, is_future_import
from nbcheckpoint.instrumentation.global_access import declare_loop_globals
from nbcheckpoint.instrumentation.module_annotations import CompileMode
from nbcheckpoint.notebook import status_messages
from nbcheckpoint.notebook.display import (
    CellOutputRecorder,
    StatusLine,
    logger,
    replay_cell_outputs,
)
from nbcheckpoint.remote.sync import set_upload_progress_callback
from nbcheckpoint.resume.controller import RunDisplay
from nbcheckpoint.resume.progress_warnings import LONG_STATEMENT_TOPIC
from nbcheckpoint.serialization.bytecode import describe_unknown_syntax, find_unknown_nodes
from nbcheckpoint.serialization.saved_state import SavedState
from nbcheckpoint.serialization.scopes import UNBOUND
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.manifest import CheckpointStatus
from nbcheckpoint.tracking.resolver import InputResolver

# These cell magics run their body as plain Python in the notebook's namespace.
_TRANSPARENT_MAGICS = ("time", "capture")
NESTED_SCOPE_NODES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)

# The tree that the shell should run, or a function to call instead of running the cell.
type CellPlan = ast.Module | Callable[[], object]

# The module and the qualified name of the function through which the shell reports an exception.
_TRACEBACK_FUNCTION = InteractiveShell.__module__, "InteractiveShell.showtraceback"


class CheckpointedCell:
    """A cell with `%%checkpoint`, from its lookup to its status line.

    Args:
        name: The name on the magic's line, or None to derive one from the code.
        source: The cell's body as written.
        tree: The body as the shell has transformed and parsed it.

    Attributes:
        checkpoint: The checkpoint that the cell hit or last saved.
        resume_snapshots: The snapshots that the cell may have resumed from.
        thread: The thread of the shell or subshell that runs the cell.
    """

    _lookup_class = CellLookup
    _execution_class = CellExecution
    _status_line_class = StatusLine

    def __init__(
        self,
        shell: InteractiveShell,
        context: ExecutionContext,
        name: str | None,
        options: CacheOptions,
        source: str,
        tree: ast.Module,
    ) -> None:
        self._start_time = time.perf_counter()
        self.options = options
        self.checkpoint: Checkpoint | None = None
        self.resume_snapshots: list[Checkpoint] = []
        self.thread = threading.current_thread()
        self._shell = shell
        magics, code = unwrap_magics(tree, shell.transform_cell)
        self._code = code
        self._stacked_magics = magics
        # Compiling these sets the shell's flags, which a hit and a resumed run need too.
        if future_imports := list(takewhile(is_future_import, tree.body)):
            shell.compile(ast.Module(future_imports, []), "<future>", "exec")  # type: ignore[arg-type]
        self._compile_mode = CompileMode(
            as_one_module=bool(magics) and magics[-1].split()[0] == "time",
            string_annotations=bool(shell.compile.flags & __future__.annotations.compiler_flag),
        )
        self._request = create_cell_request(shell, context, name, options, source, magics, code)
        self._status_line = self._status_line_class(shell, self._request.name)
        context.show_status = self._status_line.show_activity
        self._recorder = CellOutputRecorder(shell)
        self._execution: CellExecution | None = None
        self._planned_tree_count = 0
        self._is_first_run = False
        self._has_nested_failure = False
        self._earlier_error = _get_last_shown_error()

    def plan_tree(self, tree: ast.Module) -> CellPlan:
        """Return what to execute for `tree`.

        The shell passes the cell's own tree first, and then each tree that it compiles while the
        cell runs. Each stacked magic compiles its body, so the user's code follows their trees.
        """
        tree_index = self._planned_tree_count
        self._planned_tree_count += 1
        try:
            if tree_index == 0 and (replacement := self._look_up_result()):
                return replacement
            if self._execution and tree_index == len(self._stacked_magics):
                return self._optimize_tree(self._execution.instrument_tree(tree))
            return tree
        except CheckpointError:
            raise
        except Exception as error:
            self.stop_execution()
            logger.debug("checkpointing failed", exc_info=True)
            self._status_line.show_warning(f"running with no checkpoint ({summarize_error(error)})")
            return tree

    def record_nested_failure(self) -> None:
        """Record that a cell run by this one has failed, which `%%capture` does not propagate."""
        self._has_nested_failure = True

    def record_foreign_assignments(self, target_names: set[str], rebound_names: set[str]) -> None:
        """Record what a cell in another subshell assigns, so that it is not saved with this one.

        Args:
            target_names: The variables that its code assigns, or whose parts it assigns.
            rebound_names: The variables that any code has rebound while both cells ran.
        """
        if execution := self._execution:
            execution.foreign_assignments.add_names(target_names, rebound_names)

    def record_foreign_error(self, error: BaseException) -> None:
        """Record that the shell has shown `error` for a cell in another subshell."""
        self._earlier_error = error

    def finish_execution(self, result: ExecutionResult | None) -> None:
        """Save the run, or record how it stopped, given the shell's `result` for the cell."""
        execution = self._execution
        self.stop_execution()
        if execution is None:
            return
        try:
            if execution.has_started:
                self._save_or_abort(execution, result)
            self.checkpoint = execution.latest_checkpoint
        finally:
            execution.release()

    def stop_execution(self) -> None:
        """Stop recording and tracking, without saving anything."""
        self._recorder.stop_recording()
        if self._execution:
            self._execution.stop()
        self._execution = None

    def _optimize_tree(self, tree: ast.Module) -> ast.Module:
        """Return `tree` with faster loops, unless the shell's way of running it prevents that."""
        namespace = self._shell.user_ns
        is_global = namespace is self._shell.user_global_ns and type(namespace) is dict
        can_declare = is_global and not self._compile_mode.as_one_module
        return declare_loop_globals(tree) if can_declare else tree

    def _look_up_result(self) -> Callable[[], None] | None:
        """Return the function that replaces the run, or else prepare the run and return None."""
        request = self._request
        if unknown_nodes := find_unknown_nodes(self._code):
            reason = describe_unknown_syntax("it", unknown_nodes)
            self._status_line.show_warning(f"running with no checkpoint, because {reason}")
            return None
        resolver = request.context.create_resolver()
        lookup = self._lookup_class(request, resolver, self._code)
        outcome = lookup.find_hit()
        if isinstance(outcome, CacheHit) and outcome.effects.has_library_state:
            outcome = lookup.apply_library_hit(outcome)  # If that fails, the cell can still run.
        if isinstance(outcome, CacheHit):
            return partial(self._apply_hit, outcome, resolver)
        if not outcome.resume_candidates:
            self.checkpoint = migrate_cell(request, resolver, self._code)
            if self.checkpoint:
                message = status_messages.format_migration(self.checkpoint.manifest)
                return partial(self._status_line.show_message, message)
        self.resume_snapshots = [candidate.checkpoint for candidate in outcome.resume_candidates]
        self._is_first_run = not lookup.has_versions
        display = RunDisplay(
            partial(replay_cell_outputs, self._shell),
            self._status_line.set_warning,
            _TRACEBACK_FUNCTION,
        )
        self._execution = self._execution_class(
            request, resolver, outcome, self._recorder, display, self._compile_mode
        )
        if hasattr(self._shell, "kernel"):  # A terminal cannot update a line after the cell ends.
            set_upload_progress_callback(
                request.context.store, request.destination.series, self._status_line.set_progress
            )
        self._recorder.start_recording()
        return None

    def _apply_hit(self, hit: CacheHit[Checkpoint], resolver: InputResolver) -> None:
        if not hit.is_applied:
            hit.apply()
        checkpoint = self.checkpoint = hit.stored_result
        checkpointed_variables.update(
            variable["name"] for variable in checkpoint.manifest.variables
        )
        record_use(self._request.context, checkpoint)
        seconds = time.perf_counter() - self._start_time
        self._status_line.show_message(status_messages.format_hit(hit, seconds))
        replay_cell_outputs(self._shell, hit.outputs, hit.result_value)
        # Reference cycles would keep these values alive after their variables are deleted.
        resolver.graphs.clear()
        hit.loaded_state.values.clear()
        hit.loaded_state.patches.clear()

    def _save_or_abort(self, execution: CellExecution, result: ExecutionResult | None) -> None:
        """Save `execution` if the cell succeeded, or else record why it ended without a result."""
        if self._recorder.was_cleared:
            self._status_line.reset_display()
        self._status_line.set_warning(LONG_STATEMENT_TOPIC, "")
        stop_exception = execution.stop_exception
        if isinstance(stop_exception, CheckpointPaused):
            self._abort_run(execution, CheckpointStatus.PAUSED)
        elif execution.is_interrupted:
            self._abort_run(execution, CheckpointStatus.INTERRUPTED)
        elif stop_exception or self._has_hidden_error() or not result or not result.success:
            if result and (cell_error := result.error_in_exec):
                execution.calls.record_error(self._request, cell_error)
            self._abort_run(execution, CheckpointStatus.FAILED)
        else:
            try:
                self._save_result(execution, result)
            except RequirementFailed as error:
                self._abort_run(execution, CheckpointStatus.FAILED)
                stop_exception = error
        if stop_exception and result and result.success:
            # Fail the cell, so that later cells do not run with its values.
            result.error_in_exec = stop_exception
            self._shell.showtraceback((type(stop_exception), stop_exception, None))

    def _has_hidden_error(self) -> bool:
        """Return whether a stacked magic such as `%%capture` caught an exception of the body."""
        return self._has_nested_failure or (
            bool(self._stacked_magics) and _get_last_shown_error() is not self._earlier_error
        )

    def _save_result(self, execution: CellExecution, result: ExecutionResult) -> None:
        """Save the finished run, and report the outcome. Only `RequirementFailed` propagates."""
        try:
            value = UNBOUND if result.result is None else result.result
            manifest = execution.save_result(value)
        except (Exception, KeyboardInterrupt) as error:
            self._handle_save_error(execution, error)
            return
        checkpointed_variables.update(variable["name"] for variable in manifest.variables)
        lost_names = SavedState.from_json(manifest.state).list_missing_variables(self.options.skip)
        miss = None if self._is_first_run else execution.miss
        message = status_messages.format_save(
            manifest, lost_names, miss, execution.resumed_position, execution.calls.run.reused_count
        )
        is_warning = bool(manifest.uncacheable_reason or lost_names)
        self._status_line.show_message(message, is_warning=is_warning)

    def _handle_save_error(self, execution: CellExecution, error: BaseException) -> None:
        logger.debug("saving failed", exc_info=error)
        execution.abort(CheckpointStatus.FAILED)
        description = describe_save_error(error, self._request.context.store)
        self._status_line.show_warning(
            f"ran, but was not saved: {description} Its results are still in memory."
        )

    def _abort_run(self, execution: CellExecution, status: CheckpointStatus) -> None:
        execution.abort(status)
        call_count = execution.calls.run.finished_count
        message = status_messages.format_abort(
            status, execution.elapsed_seconds, execution.resumable_snapshot, call_count
        )
        self._status_line.show_message(message)


def create_cell_request(
    shell: InteractiveShell,
    context: ExecutionContext,
    name: str | None,
    options: CacheOptions,
    source: str,
    stacked_magics: list[str],
    code: ast.Module,
) -> CacheRequest:
    """Return the request for a cell of `shell`, without changing any state.

    Args:
        name: The name on the magic's line, or None to derive one from `code`.
        source: The cell's body as written.
        stacked_magics: The first result of `unwrap_magics` for the body.
        code: Its second result.
    """
    is_result_hidden = ";" in source and shell.displayhook.semicolon_at_end_of_expression(
        shell.transform_cell(source)
    )
    return CacheRequest(
        context,
        name or derive_default_name(code),
        source=source,
        normalized_code=repr([stacked_magics, normalize_code(code), bool(is_result_hidden)]),
        literals=_list_string_literals(code),
        is_named=bool(name),
        options=options,
        loop_variables=_find_loop_variables(code),
    )


def unwrap_magics(
    tree: ast.Module, transform_cell: Callable[[str], str]
) -> tuple[list[str], ast.Module]:
    """Return the lines of the stacked magics of `tree`, outermost first, and the code under them.

    Args:
        transform_cell: Converts IPython syntax to Python source.
    """
    match tree.body:
        case [
            ast.Expr(
                ast.Call(
                    ast.Attribute(attr="run_cell_magic"),
                    [ast.Constant(str(name)), ast.Constant(str(line)), ast.Constant(str(body))],
                )
            )
        ] if name in _TRANSPARENT_MAGICS:
            try:
                inner_magics, code = unwrap_magics(ast.parse(transform_cell(body)), transform_cell)
            except SyntaxError:  # The magic reports it.
                return [], tree
            return [f"{name} {line}".strip(), *inner_magics], code
    return [], tree


def normalize_code(tree: ast.Module) -> str:
    """Return a text form of `tree` that is independent of comments, layout and `u` prefixes."""
    return dump_syntax(tree).replace(", kind='u'", "")


def _list_string_literals(tree: ast.Module) -> list[str]:
    """Return the values of all string literals in `tree`."""
    constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return [value for value in constants if isinstance(value, str)]


def _find_loop_variables(tree: ast.Module) -> set[str]:
    """Return the names that the `for` statements in `tree` bind."""
    return get_bound_names(*(node.target for node in ast.walk(tree) if isinstance(node, ast.For)))


def derive_default_name(tree: ast.Module) -> str:
    """Return the first variable that `tree` assigns, or else the first that it reads, or "cell"."""
    nodes = sorted(_iter_global_names(tree), key=lambda node: (node.lineno, node.col_offset))
    for node in nodes:
        if isinstance(node.ctx, ast.Store) and node.id != "_":
            return node.id
    stored_names = {
        node.id
        for node in ast.walk(tree)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    for node in nodes:
        if node.id not in stored_names and not hasattr(builtins, node.id):
            return node.id
    return "cell"


def _iter_global_names(node: ast.AST) -> Iterator[ast.Name]:
    """Yield the names in `node`, except in definitions and in the targets of comprehensions."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Name):
            yield child
        elif isinstance(child, ast.comprehension):
            yield from _iter_global_names(ast.Expr(child.iter))
        elif not isinstance(child, NESTED_SCOPE_NODES):
            yield from _iter_global_names(child)


def _get_last_shown_error() -> BaseException | None:
    return getattr(sys, "last_value", None)
