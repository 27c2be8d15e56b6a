"""Browser tests of Pause, Resume and Adopt, with a loop that runs in a real kernel."""

import os

import pytest
from lab_server import write_notebook, write_settings
from live_files import list_files
from playwright.sync_api import expect
from waiting import wait_until

from nbcheckpoint.storage.manifest import CheckpointStatus

# `process_item` blocks until `unblock_items` creates its file, then logs the item. These files are
# in Jupyter's own directory, so that they are not tracked as inputs or outputs of the checkpoint.
# It waits in its last statement, because a cell can pause between the statements of a function.
WORK_FUNCTION = """
import os

def process_item(item):
    log = f"test -e .ipynb_checkpoints/unblock-{item} && echo {item} >> .ipynb_checkpoints/log"
    return os.system(f"while kill -0 $PPID; do {log} && exit; sleep 0.05; done") or item
"""
LOAD_EXTENSION_CELL = "%load_ext nbcheckpoint"
SETUP_CELL = f"{WORK_FUNCTION}\nitems = list(range(6))"
LOOP_CELL = """%%checkpoint doubling --every 1
doubles = []
for item in items:
    doubles.append(2 * process_item(item))"""
EXPECTED_DOUBLES = "[0, 2, 4, 6, 8, 10]"

pytestmark = pytest.mark.skipif(os.name == "nt", reason="process_item requires a POSIX shell")


@pytest.fixture(autouse=True)
def disable_call_cache(notebook_path):
    """Run each call of `process_item`, which would otherwise be cached if it is slow."""
    notebook_path.parent.mkdir()
    write_settings(notebook_path, cache_calls="none")


def unblock_items(notebook_path, count):
    directory = notebook_path.parent / ".ipynb_checkpoints"
    directory.mkdir(exist_ok=True)
    for item in range(count):
        (directory / f"unblock-{item}").touch()


def read_processed_items(notebook_path):
    log_path = notebook_path.parent / ".ipynb_checkpoints" / "log"
    return [int(line) for line in log_path.read_text().split()]


def expect_progress(row, status, done_count):
    expect(row.locator(".nbcheckpoint-status").first).to_have_text(status)
    expect(row.get_by_role("progressbar")).to_have_attribute("aria-valuenow", str(done_count))


def wait_for_pause_acknowledgement(server, notebook_path):
    wait_until(
        lambda: all(
            file.suffix != ".pause" for file in list_files(server.get_store(notebook_path).root)
        )
    )


def run_three_items(lab, notebook_path):
    """Run the loop until it blocks in its fourth item, and return the kernel's PID."""
    lab.open_notebook(write_notebook(notebook_path, LOAD_EXTENSION_CELL, SETUP_CELL, LOOP_CELL))
    lab.run_cells(0, 1)
    kernel_pid = lab.get_kernel_pid()
    unblock_items(notebook_path, 3)
    lab.start_cell(2)
    expect_progress(lab.get_row("doubling"), "running", 3)
    return kernel_pid


def test_pause_and_resume_process_each_item_once(lab, server, notebook_path):
    run_three_items(lab, notebook_path)
    row = lab.get_row("doubling")
    expect(row.get_by_role("progressbar")).to_have_attribute("aria-valuemax", "6")
    lab.get_button(row, "Pause").click()
    lab.expect_notification("will pause")
    wait_for_pause_acknowledgement(server, notebook_path)
    unblock_items(notebook_path, 4)
    expect_progress(row, "paused", 4)
    expect(lab.get_output(2)).to_contain_text("CheckpointPaused")

    expect(lab.get_button(row, "Resume")).to_be_focused()
    for _ in range(2):
        lab.page.keyboard.press("Enter")
    expect_progress(row, "running", 4)
    unblock_items(notebook_path, 6)
    expect(row).to_contain_text("complete")
    assert lab.evaluate_repr("doubles, get_ipython().execution_count") == f"({EXPECTED_DOUBLES}, 5)"
    assert read_processed_items(notebook_path) == [0, 1, 2, 3, 4, 5]
    assert len(server.list_rows(notebook_path)) == 1


def test_restore_all_loads_partial_values_after_a_crash(lab, notebook_path):
    lab.kill_kernel(run_three_items(lab, notebook_path))
    expect_progress(lab.get_row("doubling"), "interrupted", 3)
    lab.expect_notification("1 checkpoint can be restored")
    lab.expect_notification("1 run is unfinished")
    lab.get_button(lab.notifications, "Restore All").click()
    expect(lab.page.locator(".jp-Notification-Toast-success")).to_contain_text("restored")
    assert lab.evaluate_repr("doubles") == "[0, 2, 4]"


def test_resume_in_a_new_kernel_offers_to_run_the_cells_above(lab, notebook_path):
    lab.kill_kernel(run_three_items(lab, notebook_path))
    lab.dialog.get_by_role("button").click()
    row = lab.get_row("doubling")
    lab.get_button(row, "Resume").click()
    expect(lab.dialog.locator("code")).to_contain_text(["items"])
    lab.get_button(lab.dialog, "Cancel").click()
    assert lab.evaluate_repr("'items' in globals()") == "False"

    unblock_items(notebook_path, 6)
    lab.get_button(row, "Resume").click()
    lab.get_button(lab.dialog, "Run Above and Resume").click()
    expect(row).to_contain_text("complete")
    expect(lab.notifications).to_have_count(0)
    assert lab.evaluate_repr("doubles") == EXPECTED_DOUBLES
    assert read_processed_items(notebook_path) == [0, 1, 2, 3, 4, 5]


def test_resume_loads_the_extension_for_a_cell_without_inputs(lab, notebook_path):
    cell = "%%checkpoint count --pause-after 2\nseen = []\nfor n in range(3):\n    seen.append(n)"
    lab.open_notebook(write_notebook(notebook_path, LOAD_EXTENSION_CELL, cell))
    lab.run_cells(0, 1)
    lab.kill_kernel()
    lab.dialog.get_by_role("button").click()
    lab.start_command("nbcheckpoint:resume")
    lab.get_button(lab.dialog, "Resume").click()
    expect(lab.get_row("count")).to_contain_text("complete")
    assert lab.evaluate_repr("seen") == "[0, 1, 2]"


def test_command_finds_a_new_row_while_a_later_list_request_is_pending(lab, server, notebook_path):
    lab.open_notebook(write_notebook(notebook_path))
    pending_routes = []
    lab.page.route("**/nbcheckpoint/list*", lambda route: pending_routes.append(route))

    def wait_for_requests(count):
        wait_until(lambda: lab.page.wait_for_timeout(50) or len(pending_routes) >= count)

    wait_for_requests(1)  # The panel's poll stays pending, so it never receives the new row.
    server.write_checkpoint(notebook_path, "model")
    for count in (2, 3):
        lab.start_command("nbcheckpoint:invalidate")
        wait_for_requests(count)
    pending_routes[1].continue_()
    expect(lab.dialog).to_contain_text("model")


def test_adopt_resumes_after_a_bug_is_fixed(lab, notebook_path):
    lab.open_notebook(
        write_notebook(
            notebook_path,
            LOAD_EXTENSION_CELL,
            SETUP_CELL,
            LOOP_CELL.replace("2 *", "2 // (item != 4) *"),
        )
    )
    unblock_items(notebook_path, 6)
    lab.run_cells(0, 1, 2)
    row = lab.get_row("doubling")
    expect_progress(row, "failed", 4)
    lab.set_cell_source(2, LOOP_CELL)
    lab.get_button(row, "Adopt").click()
    lab.expect_notification("resumes from item 5 of 6")
    lab.get_button(lab.notifications, "Run Cell").click()
    expect(row).to_contain_text("complete")
    assert lab.evaluate_repr("doubles") == EXPECTED_DOUBLES
    assert read_processed_items(notebook_path) == [0, 1, 2, 3, 4, 5]


def test_adopted_loop_processes_only_new_items_unless_undone(lab, notebook_path):
    lab.open_notebook(
        write_notebook(
            notebook_path,
            LOAD_EXTENSION_CELL,
            SETUP_CELL,
            "items = [0, 1]",
            LOOP_CELL,
            "items.append(len(items))",
        )
    )
    unblock_items(notebook_path, 6)
    lab.run_cells(0, 1, 2, 3, 4)
    row = lab.get_row("doubling")
    row.click()
    lab.get_button(row, "Adopt").click()
    with lab.page.expect_response(lambda response: "/undo-adopt" in response.url):
        lab.get_button(lab.notifications.filter(has_text="reuses this result"), "Undo").click()
    expect(row).not_to_contain_text("Adopted for")
    lab.get_button(row, "Adopt").click()
    expect(row).to_contain_text("Adopted for the next run")
    lab.get_button(row, "Undo Adoption").click()
    expect(row).not_to_contain_text("Adopted for")
    lab.run_cells(3, 4)
    assert read_processed_items(notebook_path) == [0, 1, 0, 1, 2]

    lab.start_command("nbcheckpoint:adopt")
    lab.get_button(lab.dialog, "Adopt").click()
    expect(row).to_contain_text("Adopted for the next run")
    lab.run_cells(3)
    assert lab.evaluate_repr("doubles") == "[0, 2, 4, 6]"
    assert read_processed_items(notebook_path) == [0, 1, 0, 1, 2, 3]


def test_widget_panel_shows_progress_and_adopts_a_run(lab, server, notebook_path):
    lab.open_notebook(
        write_notebook(
            notebook_path, LOAD_EXTENSION_CELL, SETUP_CELL, "%checkpoints panel", LOOP_CELL
        ),
        show_panel=False,
    )
    lab.run_cells(0, 1, 2)
    panel = lab.get_output(2)
    unblock_items(notebook_path, 3)
    lab.start_cell(3)
    expect(panel).to_contain_text("running at item 4 of 6")
    expect(panel.locator("progress")).to_have_js_property("position", 0.5)
    expect(panel).to_contain_text("nbcheckpoint pause NAME")
    expect(lab.get_button(panel, "Pause")).to_have_count(0)
    server.send_request("POST", "pause", notebook_path, name="doubling").raise_for_status()
    wait_for_pause_acknowledgement(server, notebook_path)
    unblock_items(notebook_path, 4)
    expect(panel).to_contain_text("run its cell to resume")

    lab.set_cell_source(3, LOOP_CELL.replace("2 *", "3 *"))
    lab.get_button(panel, "Adopt").click()
    expect(panel).to_contain_text("next run reuses")
    unblock_items(notebook_path, 6)
    lab.run_cells(3)
    expect(panel).to_contain_text("complete")
    assert lab.evaluate_repr("doubles") == "[0, 2, 4, 6, 12, 15]"
    lab.run_cells(3)  # Expect a hit: the panel's file reads are not tracked as inputs.
    expect(lab.get_output(3)).to_contain_text("restored")


def test_widget_panel_pauses_a_run_in_another_kernel(lab, server, notebook_path):
    run_files = server.write_unfinished_run(
        write_notebook(notebook_path, LOAD_EXTENSION_CELL, "%checkpoints panel"), "train", "running"
    )
    lab.open_notebook(notebook_path, show_panel=False)
    lab.run_cells(0, 1)
    lab.get_button(lab.get_output(1), "Pause").click()
    expect(lab.get_output(1)).to_contain_text("train: will pause")
    assert run_files.take_pause_request()
    run_files.write_heartbeat(
        {"text": "item 4 of 10", "done": 3, "total": 10}, CheckpointStatus.PAUSED
    )
    expect(lab.get_output(1)).to_contain_text("paused at")
