"""A page object for JupyterLab in Chromium."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from lab_server import LabServer
from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright
from programs import install_chromium

expect.set_options(timeout=30_000)

_ACTIVE_NOTEBOOK = "window.jupyterapp.shell.currentWidget"
# A closed notification stays in the DOM until its exit animation ends.
_NOT_CLOSING = ":not([class*=slide-exit])"


def create_launch_options() -> dict[str, Any]:
    return {"executable_path": install_chromium(), "args": ["--disable-gpu"]}


@contextmanager
def launch_chromium() -> Iterator[Browser]:
    options = create_launch_options()
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(**options)


class LabPage:
    """Locators and user actions for `page`, which displays a notebook of `server`."""

    def __init__(self, page: Page, server: LabServer) -> None:
        self.page = page
        self.server = server
        self.panel = page.locator("#nbcheckpoint-sidebar")
        self.dialog = page.locator(".jp-Dialog")
        self.notifications = page.locator(f".Toastify__toast{_NOT_CLOSING}")
        self.warnings = page.locator(f".jp-Notification-Toast-warning{_NOT_CLOSING}")
        self.autosave_switch = self.panel.get_by_role("switch", name="Autosave")
        self.cells = page.locator(".jp-NotebookPanel:visible .jp-CodeCell")

    def open_notebook(self, notebook: Path, app: str = "lab", show_panel: bool = True) -> None:
        """Open `notebook` in `app` ("lab" or "notebook"), and wait until its kernel is idle."""
        route = f"lab/workspaces/{secrets.token_hex(4)}/tree" if app == "lab" else "notebooks"
        path = quote(self.server.get_api_path(notebook))
        self.page.goto(f"{self.server.url}{route}/{path}?token={self.server.token}")
        self.wait_for_kernel()
        if show_panel:
            self.start_command("nbcheckpoint:list")
            expect(self.panel).to_be_visible()

    def open_document(self, notebook: Path) -> None:
        """Open `notebook` in another tab of this page, and wait until its kernel is idle."""
        self.page.evaluate(
            """async path => {
                const panel = await window.jupyterapp.commands.execute('docmanager:open', { path });
                await panel.sessionContext.ready;
            }""",
            self.server.get_api_path(notebook),
        )
        self.wait_for_kernel()

    def restart_kernel(self) -> None:
        self.page.evaluate(f"{_ACTIVE_NOTEBOOK}.sessionContext.restartKernel()")
        self.wait_for_kernel()

    def close_dialogs(self) -> None:
        """Close the dialog that reports a crash, once for each view of the notebook."""
        self.dialog.get_by_role("button").click()
        while self.dialog.count():
            self.page.keyboard.press("Escape")

    def wait_for_kernel(self) -> None:
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'"
            " && !document.querySelector('#jupyterlab-splash')",
            timeout=90_000,
        )

    def start_command(self, name: str, /, **arguments: Any) -> None:
        """Execute the JupyterLab command `name` with `arguments`, without waiting for it."""
        self.page.evaluate(
            "([name, args]) => void window.jupyterapp.commands.execute(name, args)",
            [name, arguments],
        )

    def start_cell(self, cell_index: int) -> None:
        """Run the cell at `cell_index`, without waiting for it to finish."""
        self.page.evaluate(
            f"index => {{ {_ACTIVE_NOTEBOOK}.content.activeCellIndex = index }}", cell_index
        )
        self.start_command("notebook:run-cell")

    def run_cells(self, *cell_indices: int) -> None:
        """Run the cells at `cell_indices` in order, and wait for each to finish."""
        for cell_index in cell_indices:
            self.page.evaluate(
                f"""async index => {{
                    {_ACTIVE_NOTEBOOK}.content.activeCellIndex = index;
                    await window.jupyterapp.commands.execute('notebook:run-cell');
                }}""",
                cell_index,
            )

    def evaluate_repr(self, expression: str) -> str:
        """Evaluate `expression` in the kernel, and return the `repr` of its value."""
        result = self.page.evaluate(
            f"""async value => {{
                const request = {{ code: '', silent: true, user_expressions: {{ value }} }};
                const kernel = {_ACTIVE_NOTEBOOK}.sessionContext.session.kernel;
                const future = kernel.requestExecute(request);
                return (await future.done).content.user_expressions.value;
            }}""",
            expression,
        )
        assert result["status"] == "ok", result["evalue"]
        return str(result["data"]["text/plain"])

    def get_kernel_pid(self) -> int:
        return int(self.evaluate_repr("__import__('os').getpid()"))

    def kill_kernel(self, pid: int | None = None) -> None:
        """Kill the kernel with signal 9. Pass `pid` if it is busy and cannot report its PID."""
        os.kill(pid or self.get_kernel_pid(), 9)

    def get_cell_sources(self) -> list[str]:
        cells = f"{_ACTIVE_NOTEBOOK}.content.widgets"
        return list(self.page.evaluate(f"{cells}.map(cell => cell.model.sharedModel.getSource())"))

    def set_cell_source(self, cell_index: int, source: str) -> None:
        model = f"{_ACTIVE_NOTEBOOK}.content.widgets[index].model.sharedModel"
        self.page.evaluate(f"([index, source]) => {model}.setSource(source)", [cell_index, source])

    def get_output(self, cell_index: int) -> Locator:
        return self.cells.nth(cell_index).locator(".jp-OutputArea")

    def expect_notification(self, text: str) -> None:
        """Assert that at least one visible notification contains `text`."""
        expect(self.notifications.filter(has_text=text).first).to_be_visible()

    def get_row(self, name: str) -> Locator:
        return self.panel.get_by_role("treeitem", name=name, exact=True)

    def get_button(self, parent: Locator, label: str) -> Locator:
        return parent.get_by_role("button", name=label, exact=True)
