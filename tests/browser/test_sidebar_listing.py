"""Browser tests of how the panel displays checkpoints that are already in the store."""

import json
import os
import re

from lab_page import LabPage
from lab_server import run_server, write_notebook, write_settings
from playwright.sync_api import expect

from nbcheckpoint.storage.checkpoint import OUTPUTS_FILENAME
from nbcheckpoint.storage.manifest import CheckpointKind

# JupyterLab renames a new session before it listens to its kernel. This delays that request.
CONNECT_KERNEL_BEFORE_SESSION = """
    const { promise, resolve } = Promise.withResolvers();
    window.WebSocket = class extends WebSocket {
        constructor(url, ...options) {
            super(url, ...options);
            if (url.includes('/api/kernels/')) this.addEventListener('message', resolve);
        }
    };
    const sendRequest = window.fetch;
    window.fetch = async (request, options) => {
        if (request.method === 'PATCH') await promise;
        return sendRequest(request, options);
    };
"""
MARKUP = "<img src=x onerror=window.ran=1>"


def expect_rows(tree, *names):
    expect(tree.locator("[role=treeitem] .nbcheckpoint-name")).to_have_text(list(names))


def test_rows_are_in_cell_order_and_follow_the_active_notebook(lab, server, notebook_path):
    write_notebook(
        notebook_path, "%%checkpoint 'by name' --force\na = 1", "%%checkpoint\nb = 2", "pass"
    )
    other_notebook = write_notebook(notebook_path.with_name("other.ipynb"))
    server.write_checkpoint(notebook_path, "no cell")
    server.write_checkpoint(
        notebook_path,
        "by id",
        cell_id="cell-1",
        seconds=720.0,
        dollars=1.5,
        files={"data": bytes(2500)},
    )
    server.write_checkpoint(notebook_path, "by name")
    server.write_checkpoint(other_notebook, "other notebook")
    lab.open_notebook(notebook_path)
    own_tree = lab.panel.get_by_role("tree").first
    other_tree = lab.panel.get_by_role("tree").last
    expect_rows(own_tree, "by name", "by id", "no cell")
    expect_rows(other_tree, "other notebook")
    summary_fields = lab.get_row("by id").locator(".nbcheckpoint-summary span")
    expect(summary_fields).to_have_text(
        ["complete", "just now", "2.5 kB", "saves 12 min and $1.50"]
    )

    lab.get_row("by id").click()
    expect(lab.cells.nth(1)).to_have_class(re.compile("jp-mod-active"))

    lab.panel.get_by_placeholder("Filter checkpoints").last.fill("BY")
    expect_rows(lab.panel, "by name", "by id")
    lab.panel.get_by_placeholder("Filter checkpoints").last.fill("")

    lab.start_command("docmanager:open", path=server.get_api_path(other_notebook))
    expect_rows(own_tree, "other notebook")
    expect_rows(other_tree, "no cell", "by id", "by name")


def test_stored_markup_is_escaped_and_corruption_affects_one_row(lab, server, notebook_path):
    write_notebook(notebook_path)
    variable = {"name": MARKUP, "type": MARKUP, "shape": [2, 3], "bytes": 48, "preview": MARKUP}
    svg = '<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9" onload="top.ran=1"/>'
    outputs = json.dumps([{"data": {"text/html": MARKUP, "image/svg+xml": svg}}]).encode()
    server.write_checkpoint(
        notebook_path,
        MARKUP,
        variables=[variable],
        reason=MARKUP,
        files={OUTPUTS_FILENAME: outputs},
    )
    (server.write_checkpoint(notebook_path, "corrupt") / "manifest.json").write_text("{")
    lab.open_notebook(notebook_path)

    expect(lab.get_row("corrupt")).to_contain_text("damaged")
    expect(lab.get_button(lab.get_row("corrupt"), "Restore")).to_have_count(0)
    lab.get_row("corrupt").click()
    expect(lab.get_row("corrupt")).to_contain_text("Run the cell to save it again")

    lab.get_row(MARKUP).click()
    expect(lab.get_row(MARKUP)).to_contain_text(f"{MARKUP} {MARKUP}, 2 \u00d7 3, 48 B{MARKUP}")
    expect(lab.get_row(MARKUP)).to_contain_text(f"Ran because {MARKUP}")
    expect(lab.panel.locator("img")).to_have_js_property("naturalWidth", 9)
    assert lab.page.evaluate("window.ran") is None


def test_run_shows_its_position_and_applicable_buttons(lab, server, notebook_path):
    write_notebook(notebook_path, "%%checkpoint stopped\npass", "pass")
    server.write_unfinished_run(notebook_path, "stopped", "failed")
    server.write_unfinished_run(notebook_path, "magic removed", "interrupted", cell_id="cell-1")
    server.write_unfinished_run(
        notebook_path, "started", "running", kind=CheckpointKind.START, total=None
    )
    server.write_unfinished_run(
        notebook_path.with_name("other.ipynb"), "other notebook", "paused", cell_id="cell-0"
    )
    run_files = server.write_unfinished_run(notebook_path, "live", "running")
    server.write_checkpoint(notebook_path, "done")
    lab.open_notebook(notebook_path)
    for name, expected_labels in {
        "stopped": ["Restore", "Invalidate", "Pin", "Adopt", "Resume"],
        "magic removed": ["Restore", "Invalidate", "Pin", "Adopt"],
        "other notebook": ["Restore", "Invalidate", "Pin", "Adopt"],
        "started": ["Pause"],
        "live": ["Restore", "Pause"],
        "done": ["Restore", "Invalidate", "Pin"],
    }.items():
        expect(lab.get_row(name)).to_be_visible()
        buttons = lab.get_row(name).get_by_role("button").all()
        assert [button.get_attribute("aria-label") for button in buttons] == expected_labels, name
    expect(lab.get_row("started")).to_contain_text("nothing saved yet")
    assert lab.get_row("started").get_by_role("progressbar").get_attribute("aria-valuenow") is None
    expect(lab.get_row("done").get_by_role("progressbar")).to_have_count(0)

    progress_bar = lab.get_row("live").get_by_role("progressbar")
    lab.get_button(lab.get_row("live"), "Pause").focus()
    run_files.write_heartbeat({"text": MARKUP, "done": 7, "total": 10})
    expect(progress_bar).to_have_attribute("aria-valuenow", "7")
    expect(progress_bar).to_have_text(MARKUP)
    server.write_checkpoint(notebook_path, "live", run_id=run_files.run_id)
    expect(progress_bar).to_have_count(0)
    expect(lab.get_row("live")).to_be_focused()


def test_panel_is_keyboard_accessible(lab, server, notebook_path):
    for name in ("first", "second"):
        server.write_checkpoint(
            write_notebook(notebook_path, "pass", "pass"), name, cell_id="cell-1"
        )
    lab.open_notebook(notebook_path)
    lab.get_row("first").focus()
    press_key = lab.page.keyboard.press

    press_key("ArrowDown")
    press_key("Enter")
    expect(lab.get_row("second")).to_have_attribute("aria-expanded", "true")
    expect(lab.cells.nth(1)).to_have_class(re.compile("jp-mod-active"))
    press_key("ArrowLeft")
    expect(lab.get_row("second")).to_have_attribute("aria-expanded", "false")
    for key in ("Tab", "Tab", "Enter"):
        press_key(key)
    expect(lab.get_button(lab.get_row("second"), "Undo")).to_be_focused()
    press_key("Space")
    expect(lab.get_row("second")).to_contain_text("complete")
    for key in ("Tab", "Enter"):
        press_key(key)
    expect(lab.get_button(lab.get_row("second"), "Unpin")).to_be_focused()
    press_key("Home")
    expect(lab.get_row("first")).to_be_focused()

    lab.autosave_switch.focus()
    for key in ("Shift+Tab", "ArrowRight", "Enter"):
        press_key(key)
    lab.expect_notification("Nothing to clean")
    press_key("Tab")
    expect(lab.autosave_switch).to_be_focused()
    press_key("Space")
    expect(lab.autosave_switch).to_be_checked()


def test_pin_and_clean_need_no_kernel_and_errors_are_shown(lab, server, notebook_path):
    write_notebook(notebook_path)
    pinned, old, newest = (
        server.write_checkpoint(notebook_path, MARKUP, files={"data": os.urandom(10**6)})
        for _ in range(3)
    )
    write_settings(notebook_path, max_sise="2.5 MB")
    lab.page.add_init_script(CONNECT_KERNEL_BEFORE_SESSION)
    lab.open_notebook(notebook_path)
    expect(lab.warnings).to_contain_text("Checkpoints and autosave cannot be used: max_sise in")
    lab.warnings.get_by_title("Hide notification").click()
    expect(lab.panel).to_contain_text("is not a setting. Did you mean 'max_size'?")
    expect(lab.autosave_switch).to_be_disabled()
    write_settings(notebook_path, max_size="2.5 MB")
    lab.start_command("notebook:shutdown-kernel")
    meter = lab.panel.get_by_role("meter")
    row = lab.get_row(MARKUP)
    expect(meter).to_have_text("3.0 MB of 2.5 MB")
    row.click()
    oldest = row.locator(".nbcheckpoint-version").last
    lab.get_button(oldest, "Pin").click()
    expect(oldest).to_contain_text("pinned")

    lab.get_button(lab.panel, "Clean").click()
    expect(lab.dialog.get_by_role("cell")).to_have_text([MARKUP, "1 old version", "1.0 MB"])
    expect(lab.get_button(lab.dialog, "Cancel")).to_be_focused()
    lab.page.keyboard.press("Enter")
    expect(lab.dialog).to_have_count(0)
    lab.start_command("nbcheckpoint:clean")
    lab.get_button(lab.dialog, "Delete").click()
    lab.expect_notification("Deleted 1 version")
    expect(meter).to_have_text("2.0 MB of 2.5 MB")
    assert [directory.exists() for directory in (pinned, old, newest)] == [True, False, True]

    write_settings(notebook_path, remote="redsi://me:hunter2@127.0.0.1")
    lab.get_button(row, "Invalidate").click()
    expect(lab.warnings).to_contain_text("the scheme redsi:// is not supported")
    expect(row).to_contain_text("invalidated")
    assert "hunter2" not in lab.page.content()
    expect(lab.page.locator(".jp-Toolbar-kernelName")).to_have_text("No Kernel")


def test_long_list_is_paginated_and_the_filter_searches_all_rows(lab, server, notebook_path):
    for number in range(130):
        server.write_checkpoint(write_notebook(notebook_path), f"step {number}")
    lab.open_notebook(notebook_path)
    expect(lab.panel.get_by_role("treeitem")).to_have_count(100)
    lab.panel.get_by_placeholder("Filter checkpoints").last.fill("129")
    expect_rows(lab.panel, "step 129")
    lab.panel.get_by_placeholder("Filter checkpoints").last.fill("")
    lab.get_button(lab.panel, "Show more (30 left)").click()
    expect(lab.panel.get_by_role("treeitem")).to_have_count(130)


def test_hidden_panel_does_not_poll_and_palette_commands_work(lab, server, notebook_path):
    write_notebook(notebook_path, "pass", "pass")
    server.write_checkpoint(notebook_path, "first", cell_id="cell-0")
    server.write_checkpoint(notebook_path, "second", cell_id="cell-1")
    list_requests = []
    lab.page.on(
        "request",
        lambda request: "/nbcheckpoint/list" in request.url and list_requests.append(request),
    )
    lab.open_notebook(notebook_path, show_panel=False)
    lab.run_cells(1)
    assert not list_requests
    lab.page.get_by_role("tab", name="Cell Checkpoints").click()
    expect(lab.get_row("first")).to_be_visible()
    lab.page.get_by_role("tab", name="Cell Checkpoints").click()
    expect(lab.panel).to_be_hidden()
    list_requests.clear()
    lab.page.wait_for_timeout(2500)
    assert not list_requests

    lab.start_command("apputils:activate-command-palette")
    lab.page.locator(".lm-CommandPalette-input").fill("invalidate checkpoint")
    lab.page.get_by_text("Invalidate Checkpoint…").click()
    lab.get_button(lab.dialog, "Invalidate").click()
    undo_button = lab.get_button(lab.notifications, "Undo")
    expect(undo_button).to_be_visible()
    assert [row["status"] for row in server.list_rows(notebook_path)] == ["complete", "invalidated"]
    with lab.page.expect_response(re.compile("/nbcheckpoint/undo")):
        undo_button.click()
    assert [row["status"] for row in server.list_rows(notebook_path)] == ["complete", "complete"]


def test_non_python_kernel_shows_an_error(lab, notebook_path):
    lab.open_notebook(write_notebook(notebook_path, kernel="not-python"))
    expect(lab.panel).to_contain_text("Checkpoints need a Python kernel, and this one runs R")
    lab.start_command("nbcheckpoint:checkpoint-cell")
    expect(lab.dialog).to_contain_text("Kernel > Change Kernel")
    assert lab.get_cell_sources() == [""]


def test_kernel_without_nbcheckpoint_shows_an_error(lab, server, notebook_path):
    server.write_checkpoint(write_notebook(notebook_path, kernel="bare"), "model")
    lab.open_notebook(notebook_path)
    lab.get_button(lab.get_row("model"), "Restore").click()
    expect(lab.dialog).to_contain_text("nbcheckpoint is not installed in this kernel's environment")
    lab.start_command("nbcheckpoint:autosave")
    expect(lab.warnings).to_contain_text("are not autosaved. nbcheckpoint is not installed")


def test_missing_server_extension_shows_an_error(browser_context, tmp_path):
    config = tmp_path / "config.py"
    config.write_text("c.ServerApp.jpserver_extensions = {'nbcheckpoint': False}")
    with run_server(tmp_path, f"--config={config}") as server, browser_context.new_page() as page:
        lab = LabPage(page, server)
        lab.open_notebook(write_notebook(server.root / "analysis.ipynb"))
        expect(lab.panel).to_contain_text("jupyter server extension enable nbcheckpoint")
