"""`%checkpoints panel`: the checkpoint list as ipywidgets, for front ends without the sidebar."""

import html
import math
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import ipywidgets as widgets
from IPython.display import display

from nbcheckpoint.background import start_thread
from nbcheckpoint.errors import CheckpointError, summarize_error
from nbcheckpoint.formatting import format_count, format_size
from nbcheckpoint.management import render
from nbcheckpoint.management.clean import (
    PanelCleanReport,
    StoreSize,
    clean_old_versions,
    measure_store,
)
from nbcheckpoint.management.listing import PanelRow, RowAction, describe_panel_rows
from nbcheckpoint.management.operations import (
    CommandScope,
    apply_action,
    is_notebook_switch_on,
    set_notebook_switch,
)
from nbcheckpoint.notebook.cell_order import read_cell_keys
from nbcheckpoint.notebook.display import format_code_spans
from nbcheckpoint.notebook.session import NotebookSession
from nbcheckpoint.notebook.status_warnings import collect_status_warnings
from nbcheckpoint.storage.manifest import CheckpointKind, CheckpointStatus
from nbcheckpoint.storage.store import NO_NOTEBOOK
from nbcheckpoint.storage.switches import Switch
from nbcheckpoint.tracking.hooks import suspend_tracking

_MAX_ROW_COUNT = 30
_MIN_POLL_INTERVAL_SECONDS = 1.0
_MAX_POLL_CPU_FRACTION = 0.02  # Polling competes with the running cell.
_PAUSE_HINT = (
    "Clicks wait for the running cell. To pause it, run `nbcheckpoint pause NAME` in a terminal, "
    "or interrupt the kernel."
)
# There is no Resume button, because a kernel cannot make its front end run a cell.
# An action and its inverse share a button, which therefore keeps the focus.
_BUTTON_ACTIONS = (
    (RowAction.PAUSE,),
    (RowAction.RESTORE,),
    (RowAction.INVALIDATE, RowAction.UNDO),
    (RowAction.PIN, RowAction.UNPIN),
    (RowAction.UNDO_ADOPT, RowAction.ADOPT),
)
_TIME_SAVING_KINDS = (CheckpointKind.CELL, CheckpointKind.SNAPSHOT, CheckpointKind.STEP)

# By scope. The key None is the session's own notebook, even after it is renamed.
_open_panels: dict[CommandScope | None, _WidgetPanel] = {}


def show_panel(session: NotebookSession, scope: CommandScope) -> None:
    """Display a panel for `scope` in `session`, and close any earlier panel of that scope."""
    fixed_scope = None if scope == session.scope else scope
    if earlier_panel := _open_panels.pop(fixed_scope, None):
        earlier_panel.close()
    panel = _open_panels[fixed_scope] = _WidgetPanel(session, fixed_scope)
    display(panel.root_widget)


class _WidgetPanel:
    """The widgets that list `fixed_scope`, or if that is None, the notebook of `session`."""

    def __init__(self, session: NotebookSession, fixed_scope: CommandScope | None) -> None:
        self._session = session
        self._fixed_scope = fixed_scope
        self._is_cell_running = True
        self._has_running_row = False
        self._is_meter_stale = True
        self._rows: list[PanelRow] = []  # at the last refresh
        self._stored_switches = dict.fromkeys(Switch, False)  # at the last refresh
        self._proposed_ids: set[str] = set()  # the versions that the Delete button deletes
        self._render_lock = threading.Lock()
        self._closed = threading.Event()

        self._row_widgets: dict[str, widgets.HBox] = {}  # by series
        self._row_list = widgets.VBox()
        self._filter_field = widgets.Text(placeholder="Filter by name or variable")
        self._filter_field.observe(lambda _: self._refresh_rows(), "value")
        self._checkboxes = {switch: self._create_checkbox(switch) for switch in Switch}
        self._size_meter = widgets.HTML()
        self._footer = widgets.HTML()
        self._report = widgets.HTML()
        delete_button = self._create_button("Delete", self._delete_proposed_versions)
        delete_button.button_style = "danger"
        self._confirmation_buttons = widgets.HBox(
            [delete_button, self._create_button("Cancel", lambda: None)], layout={"display": "none"}
        )
        tools = [
            self._create_button("Restore All", partial(self._restore_targets, [])),
            self._create_button("Clean", self._propose_cleanup),
            self._create_button("Refresh", lambda: None),
            *self._checkboxes.values(),
            self._filter_field,
            self._size_meter,
        ]
        toolbar = widgets.HBox(tools, layout={"flex_flow": "row wrap"})
        self.root_widget = widgets.VBox(
            [toolbar, self._report, self._confirmation_buttons, self._row_list, self._footer]
        )

        self._event_handlers = {
            "pre_run_cell": self._handle_cell_start,
            "post_run_cell": self._handle_cell_end,
        }
        for event, handler in self._event_handlers.items():
            session.shell.events.register(event, handler)
        self._refresh_rows()
        start_thread("panel", self._poll_store)

    def close(self) -> None:
        """Stop the updates, and close all widgets."""
        self._closed.set()
        for event, handler in self._event_handlers.items():
            self._session.shell.events.unregister(event, handler)
        with self._render_lock:
            _close_widget(self.root_widget)

    @property
    def _scope(self) -> CommandScope:
        return self._fixed_scope or self._session.scope

    def _handle_cell_start(self, _info: object) -> None:
        self._is_cell_running = True

    def _handle_cell_end(self, _result: object) -> None:
        self._is_cell_running = False
        self._refresh_rows()

    def _poll_store(self) -> None:
        """Update the panel until it is closed, since a cell or another process may change rows."""
        interval = _MIN_POLL_INTERVAL_SECONDS
        while not self._closed.wait(interval):
            start_time = time.thread_time()
            self._refresh_rows()
            if self._is_meter_stale:
                self._refresh_meter()
            cpu_seconds = time.thread_time() - start_time
            interval = max(_MIN_POLL_INTERVAL_SECONDS, cpu_seconds / _MAX_POLL_CPU_FRACTION)

    def _refresh_meter(self) -> None:
        """Update the size of the store. This reads the whole store, so no cell waits for it."""
        self._is_meter_stale = False
        with suspend_tracking(), suppress(CheckpointError, OSError):  # The footer reports these.
            self._size_meter.value = _render_meter(measure_store(self._scope.store))

    def _apply_row_action(self, action: RowAction, series: str) -> None:
        if action is RowAction.RESTORE:
            self._restore_targets([series])
            return
        results = apply_action(action, self._scope, [series])
        if action in (RowAction.PAUSE, RowAction.ADOPT):  # The row shows the other outcomes.
            self._show_report([render.format_action_results(action, results)])

    def _create_checkbox(self, switch: Switch) -> widgets.Checkbox:
        visibility = "none" if self._fixed_scope else None
        checkbox = widgets.Checkbox(
            description=switch.title(),
            indent=False,
            layout={"width": "auto", "margin": "2px 12px", "display": visibility},
        )
        checkbox.observe(lambda change: self._handle_toggle(switch, change["new"]), "value")
        return checkbox

    def _handle_toggle(self, switch: Switch, is_enabled: bool) -> None:
        if is_enabled != self._stored_switches[switch]:
            self._run_handler(partial(self._set_switch, switch, is_enabled))

    def _set_switch(self, switch: Switch, is_enabled: bool) -> None:
        if self._is_cell_running:  # Its variables are changing. The next cell applies the setting.
            set_notebook_switch(self._scope, switch, is_enabled)
        else:
            self._show_report([self._session.set_switch(switch, is_enabled)])

    def _propose_cleanup(self) -> None:
        plan = clean_old_versions(self._scope, None, dry_run=True)
        self._proposed_ids = set(plan["ids"])
        if plan["is_worth_asking"]:
            self._report.value = _render_cleanup_plan(plan)
            self._confirmation_buttons.layout.display = None
        else:
            self._show_report(["Nothing to clean: every version is in use or pinned."])

    def _delete_proposed_versions(self) -> None:
        report = clean_old_versions(self._scope, self._proposed_ids, dry_run=False)
        versions = format_count(len(report["ids"]), "version")
        self._show_report([f"Deleted {versions} and freed {format_size(report['freed'])}."])

    def _restore_targets(self, targets: list[str]) -> None:
        # Some front ends deliver clicks on another thread, even while a cell runs.
        if self._is_cell_running:
            raise CheckpointError(
                "A cell is running, so nothing was restored. Try again when it has finished."
            )
        self._show_report(["Restoring…"])
        self._show_report(self._session.restore_without_output(self._scope, targets))

    def _create_button(self, label: str, handler: Callable[[], object]) -> widgets.Button:
        button = widgets.Button(
            description=label, layout={"width": "auto", "min_width": "6em", "flex": "none"}
        )
        button.on_click(lambda _: self._run_handler(handler))
        return button

    def _run_handler(self, handler: Callable[[], object]) -> None:
        """Clear the report, call `handler`, show its error and warnings, and refresh the rows."""
        self._show_report([])
        with suspend_tracking(), collect_status_warnings() as warnings:
            try:
                handler()
            except Exception as error:  # A widget callback's traceback would reach only the log.
                self._show_report([summarize_error(error)])
        self._report.value += _render_paragraph("\n".join(warnings))
        self._refresh_rows()

    def _show_report(self, lines: Iterable[str]) -> None:
        self._report.value = _render_paragraph("\n".join(lines))
        self._confirmation_buttons.layout.display = "none"

    def _refresh_rows(self) -> None:
        # The files that the panel reads while a checkpointed cell runs are not the cell's inputs.
        with self._render_lock, suspend_tracking():
            if self._closed.is_set():
                return
            try:
                scope = self._scope
                rows = describe_panel_rows(scope.store, scope.select_rows())
                self._is_meter_stale |= rows != self._rows
                self._rows = rows
                self._show_rows(rows)
                for switch, checkbox in self._checkboxes.items():
                    self._stored_switches[switch] = is_notebook_switch_on(scope, switch)
                    checkbox.value = self._stored_switches[switch]
            except (CheckpointError, OSError) as error:
                self._footer.value = _render_paragraph(f"The store could not be listed: {error}")

    def _show_rows(self, rows: list[PanelRow]) -> None:
        self._has_running_row = any(row["status"] is CheckpointStatus.RUNNING for row in rows)
        query = self._filter_field.value.strip().casefold()
        matching_rows = [
            row
            for row in rows
            if any(query in name.casefold() for name in (row["name"], *row["variables"]))
        ]
        shown_rows = self._sort_rows(matching_rows[-_MAX_ROW_COUNT:])
        row_widgets = {row["series"]: self._update_row_widget(row) for row in shown_rows}
        self._row_list.children = list(row_widgets.values())
        for series in self._row_widgets.keys() - row_widgets.keys():
            _close_widget(self._row_widgets[series])
        self._row_widgets = row_widgets
        if not rows:
            footer = render.format_empty_scope(self._scope)
        elif len(row_widgets) < len(rows):
            footer = (
                f"{len(row_widgets)} of {len(rows)} are shown. Change the filter for the others."
            )
        else:
            footer = _PAUSE_HINT if self._has_running_row and self._is_cell_running else ""
        self._footer.value = _render_paragraph(footer)

    def _sort_rows(self, rows: list[PanelRow]) -> list[PanelRow]:
        """Return `rows` in the order of their cells. The others stay where they first appeared."""
        scope = self._scope
        cell_keys = read_cell_keys(scope.store.get_notebook_path(scope.notebook or NO_NOTEBOOK))
        indexes = {series: index for index, series in enumerate(self._row_widgets)}

        def get_sort_key(row: PanelRow) -> tuple[bool, float, float]:
            cell_index = cell_keys.get(row["cell"], cell_keys.get(row["name"], math.inf))
            is_autosave = row["kind"] is CheckpointKind.AUTOSAVE
            return not is_autosave, cell_index, indexes.get(row["series"], math.inf)

        return sorted(rows, key=get_sort_key)

    def _update_row_widget(self, row: PanelRow) -> widgets.HBox:
        """Return the updated widget of `row`. It is reused, since a new one costs many messages."""
        series = row["series"]
        row_widget = self._row_widgets.get(series) or self._create_row_widget(series)
        button_box, label = row_widget.children
        actions = set(row["verbs"])
        if self._is_cell_running:  # The kernel would receive the click only after the cell ends.
            actions.discard(RowAction.PAUSE)
        for alternatives, button in zip(_BUTTON_ACTIONS, button_box.children, strict=True):
            action = next(filter(actions.__contains__, alternatives), None)
            button.layout.display = None if action else "none"
            if action:
                button.description = _format_label(action)
        label.value = _render_row(row)
        return row_widget

    def _create_row_widget(self, series: str) -> widgets.HBox:
        def apply_shown_action(index: int) -> None:
            actions_by_label = {_format_label(action): action for action in _BUTTON_ACTIONS[index]}
            self._apply_row_action(actions_by_label[buttons[index].description], series)

        buttons = [
            self._create_button(_format_label(actions[0]), partial(apply_shown_action, index))
            for index, actions in enumerate(_BUTTON_ACTIONS)
        ]
        # This is the width of the most buttons that a row can show, so that the labels align.
        layout = {"min_width": "calc(26.5em + 16px)", "flex": "none"}
        return widgets.HBox([widgets.HBox(buttons, layout=layout), widgets.HTML()])


def _format_label(action: RowAction) -> str:
    return action.replace("-", " ").title()


def _close_widget(widget: widgets.Widget) -> None:
    """Close `widget` and its parts. ipywidgets keeps each of them alive until it is closed."""
    parts = [getattr(widget, name) for name in ("layout", "style") if hasattr(widget, name)]
    for part in (*getattr(widget, "children", ()), *parts):
        _close_widget(part)
    widget.close()


def _render_row(row: PanelRow) -> str:
    """Return the HTML of the name, progress and details of `row`, with all stored text escaped."""
    status, age, duration, size = render.format_version_columns(row)
    details = [status, age, size]
    if duration and row["kind"] in _TIME_SAVING_KINDS:
        details.append(f"saves {duration}")
    details.append(render.format_contents(row))
    if RowAction.UNDO_ADOPT in row["verbs"]:
        details.append("adopted for the next run")
    if RowAction.RESUME in row["verbs"]:
        details.append("run its cell to resume")
    progress_bar = ""
    if (position := row["position"]) and position["total"]:
        attributes = f'value="{position["done"] or 0}" max="{position["total"]}"'
        progress_bar = f" <progress {attributes}></progress>"
    return (
        f'<div style="line-height: 1.3"><b>{html.escape(row["name"])}</b>{progress_bar}<br>'
        f"<small>{html.escape(' · '.join(filter(None, details)))}</small></div>"
    )


def _render_meter(size: StoreSize) -> str:
    meter = f'<meter value="{size["bytes"]}" max="{size["limit"]}"></meter>'
    return (
        f'<span style="white-space: nowrap">{meter} Store: {render.format_store_size(size)}</span>'
    )


def _render_paragraph(text: str) -> str:
    """Return `text` as escaped HTML with its line breaks and code spans, or "" if it is empty."""
    if not text:
        return ""
    body = format_code_spans(html.escape(text))
    return f'<div style="white-space: pre-wrap; line-height: 1.5">{body}</div>'


def _render_cleanup_plan(plan: PanelCleanReport) -> str:
    lines = [f"Delete these versions to free {format_size(plan['freed'])}? This cannot be undone."]
    for totals in plan["names"]:
        counts = []
        if totals["old"]:
            counts.append(format_count(totals["old"], "old version"))
        if totals["invalidated"]:
            counts.append(f"{totals['invalidated']} invalidated")
        lines.append(f"  {totals['name']}: {', '.join(counts)} ({format_size(totals['freed'])})")
    if plan["leftovers"]:
        lines.append(f"  orphaned files ({format_size(plan['leftovers'])})")
    if plan["has_remote"]:
        lines.append(
            "Invalidated versions are also deleted from the remote. "
            "Old complete versions are kept there."
        )
    return _render_paragraph("\n".join(lines))
