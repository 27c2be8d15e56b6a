"""Autocache in a shell: follows the notebook's setting, and selects the cells that are tracked."""

import ast
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult, InteractiveShell

from nbcheckpoint.cache.context import CacheOptions, ExecutionContext
from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.notebook.autosave import is_nested_cell
from nbcheckpoint.notebook.cell import CheckpointedCell, derive_default_name, normalize_code
from nbcheckpoint.notebook.display import logger
from nbcheckpoint.notebook.status_messages import format_uncached_run
from nbcheckpoint.settings import get_boolean_setting, get_string_setting
from nbcheckpoint.storage.switches import Switch, is_switch_on, set_switch
from nbcheckpoint.tracking.import_timer import import_timer
lazy from nbcheckpoint.cells.triage import (
    CellForecast,
    CellTriage,
    can_list_variables,
    iter_executed_nodes,
)
lazy from nbcheckpoint.notebook.unmarked_cell import DeferredStatusLine, UnmarkedCell
lazy from nbcheckpoint.storage.speed_log import SpeedLog

_LISTING_REASON = "it lists all variables"
# A cell that calls one of these without arguments is never tracked.
_UNTRACKED_CALLS = {
    "get_ipython": "it uses a magic or a shell command",
    "breakpoint": "it starts a debugger",
    **dict.fromkeys(("globals", "locals", "vars", "dir"), _LISTING_REASON),
}
# A slow cell with one of these magics gets no advice, since a checkpoint cannot replace it.
_SETUP_MAGIC_PATTERN = re.compile(
    r"(?m)^\s*(%+(checkpoints|\w*load_ext|matplotlib|debug|timeit|prun)|[%!](pip|uv|conda))\b"
)


class _RunningCell:  # As a dataclass, it would resolve the lazy imports in its annotations.
    """The unmarked cell `info`, which starts now under the settings of `context`."""

    def __init__(self, info: ExecutionInfo, context: ExecutionContext) -> None:
        self.info = info
        self.context = context
        self.thread = threading.current_thread()
        self.start_time = time.perf_counter()
        self.initial_import_seconds = import_timer.total_seconds
        self.tree: ast.Module | None = None
        self.untracked_reason = ""
        self.forecast: CellForecast | None = None
        self.cell: UnmarkedCell | None = None


class AutocacheController:
    """Selects, tracks and times the unmarked cells of `shell`, while autocache is on."""

    def __init__(
        self, shell: InteractiveShell, create_context: Callable[[], ExecutionContext]
    ) -> None:
        self._shell = shell
        self._create_context = create_context
        self._ignores_variable = False  # A command takes precedence over NBCHECKPOINT_AUTOCACHE.
        self._active_context: ExecutionContext | None = None  # at the last read, if it was on
        self._running: _RunningCell | None = None
        self._triage: CellTriage | None = None
        self._code_keys_by_name = defaultdict[str, list[str]](list)  # of cells without an id

    @property
    def is_active(self) -> bool:
        """Whether autocache was on when the setting was last read."""
        return self._active_context is not None

    def switch_autocache(self, is_enabled: bool | None) -> str:
        """Store and apply the setting `is_enabled`, unless it is None, and describe the state."""
        context = self._create_context()
        if get_boolean_setting("DISABLE"):
            return "Autocache is off, since NBCHECKPOINT_DISABLE is set."
        if is_enabled is not None:
            set_switch(context.store, context.notebook, Switch.AUTOCACHE, is_enabled)
            self._ignores_variable = True
        if self._read_setting(context):
            return "Autocache is on. Slow cells are saved, and restored while nothing changes."
        return "Autocache is off. `%checkpoints autocache on` caches slow cells with no magic."

    def apply_setting(self, context: ExecutionContext | None) -> None:
        """Read the setting of `context`, which is None if the settings are invalid."""
        self._active_context = None
        with suppress(CheckpointError, OSError):  # An invalid setting must not disturb a cell.
            if context and self._read_setting(context) and not get_boolean_setting("DISABLE"):
                self._active_context = context

    def handle_cell_start(self, info: ExecutionInfo) -> None:
        """Start to time the unmarked cell `info`, which is the only running cell."""
        context = self._active_context
        self._running = _RunningCell(info, context) if context else None

    def create_cell(self, tree: ast.Module) -> tuple[ExecutionInfo, CheckpointedCell] | None:
        """Return the running cell if `tree` is its own code and is to be tracked."""
        running = self._running
        if not running or running.tree or running.thread is not threading.current_thread():
            return None
        running.tree = tree
        try:
            running.cell = self._select_cell(running, tree)
        except Exception:
            logger.debug("the cell could not be analyzed", exc_info=True)
        return (running.info, running.cell) if running.cell else None

    def handle_cell_end(self, result: ExecutionResult | None) -> None:
        """Record the duration of the cell with `result`, and explain an untracked slow run."""
        running = self._running
        if not running or running.thread is not threading.current_thread():
            return
        if is_nested_cell(result, running.info):
            return
        self._running = None
        seconds = time.perf_counter() - running.start_time
        work_seconds = seconds - (import_timer.total_seconds - running.initial_import_seconds)
        is_slow = work_seconds >= running.context.store.settings.autocache_min_duration
        is_success = bool(result and result.success)
        if running.cell:
            is_slow = running.cell.is_slow
        if self._triage and running.forecast and (is_slow or is_success):
            self._triage.record_run(running.forecast, seconds, is_slow=is_slow)
        if running.tree and is_slow and is_success and not running.cell:
            self._report_untracked_run(running, derive_default_name(running.tree), seconds)

    def predict_bypass(self, tree: ast.Module, cell_id: str) -> str:
        """Return why the unmarked cell `cell_id` with `tree` would run with no lookup, or ""."""
        context = self._create_context()
        if not self._read_setting(context):
            return "autocache is off"
        if reason := _find_untracked_reason(tree):
            return reason
        if not self._forecast_cell(context, tree, cell_id).is_tracked:
            return "it is not expected to be slow"
        return _LISTING_REASON if can_list_variables(tree, self._shell.user_ns) else ""

    def _forecast_cell(
        self, context: ExecutionContext, tree: ast.Module, cell_id: str
    ) -> CellForecast:
        if not self._triage or self._triage.log.store != context.store:
            self._triage = CellTriage(self._shell.user_ns, SpeedLog(context.store))
        return self._triage.forecast_cell(tree, normalize_code(tree), cell_id)

    def _read_setting(self, context: ExecutionContext) -> bool:
        if not self._ignores_variable and get_string_setting("AUTOCACHE"):
            return get_boolean_setting("AUTOCACHE")
        return is_switch_on(context.store, context.notebook, Switch.AUTOCACHE)

    def _select_cell(self, running: _RunningCell, tree: ast.Module) -> UnmarkedCell | None:
        """Fill in the decision for `running`, whose code is `tree`; return its cell if tracked."""
        running.untracked_reason = _find_untracked_reason(tree)
        if running.untracked_reason:
            return None
        cell_id = running.info.cell_id or ""
        forecast = self._forecast_cell(running.context, tree, cell_id)
        if forecast.is_tracked and can_list_variables(tree, self._shell.user_ns):
            running.untracked_reason = _LISTING_REASON
            return None
        running.forecast = forecast
        if not forecast.is_tracked:
            return None
        context = self._create_context()
        context.cell_id = cell_id or self._derive_cell_id(tree, forecast.keys[0])
        options = CacheOptions(force=get_boolean_setting("FORCE"), is_automatic=True)
        return UnmarkedCell(self._shell, context, None, options, running.info.raw_cell or "", tree)

    def _derive_cell_id(self, tree: ast.Module, code_key: str) -> str:
        """Return an id that survives edits, for a front end such as papermill that sends none.

        It is the cell's name, with its index among this kernel's slow cells of that name.
        """
        assert self._triage
        name = derive_default_name(tree)
        keys = self._code_keys_by_name[name]
        keys[:] = filter(self._triage.log.is_slow, keys)
        if code_key not in keys:
            keys.append(code_key)
        return f"{name}#{keys.index(code_key)}"

    def _report_untracked_run(self, running: _RunningCell, name: str, seconds: float) -> None:
        if running.forecast:
            reason = "it was not expected to be slow; its next run will be"
        elif _SETUP_MAGIC_PATTERN.search(running.info.raw_cell or ""):
            return
        else:
            reason = running.untracked_reason or "it could not be analyzed"
        message = format_uncached_run(seconds, reason, bool(running.untracked_reason))
        status_line = DeferredStatusLine(self._shell, name)
        status_line.reveal()
        status_line.show_message(message)


def _find_untracked_reason(tree: ast.Module) -> str:
    """Return why tracking could change what the cell `tree` does, or an empty string."""
    for node in iter_executed_nodes(tree):
        match node:
            case ast.Call(ast.Name(name), []) if name in _UNTRACKED_CALLS:
                return _UNTRACKED_CALLS[name]
    return ""
