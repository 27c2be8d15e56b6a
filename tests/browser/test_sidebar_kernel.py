"""Browser tests of the sidebar with cells that run in a real kernel."""

import re

import pytest
from lab_server import write_notebook, write_settings
from playwright.sync_api import expect

LOAD_EXTENSION_CELL = "%load_ext nbcheckpoint"
# Each run generates a new `run_id`, which distinguishes a run from a cache hit.
RANDOM_ID_CELL = "%%checkpoint random\nimport secrets\nrun_id = secrets.token_hex(8)"
STEP_CELL = """
@nbcheckpoint.step
def call_api(index):
    nbcheckpoint.spend(0.002)

results = [call_api(index) for index in range(3)]"""
BLOCKING_CODE = (
    "import os, time\nprint('waiting')\nwhile not os.path.exists('unblock'): time.sleep(0.05)"
)


def delete_variables(lab, *names):
    lab.evaluate_repr(f"[globals().pop(name) for name in {names}]")


def expect_restored(lab):
    expect(lab.page.locator(".jp-Notification-Toast-success")).to_contain_text("restored")
    expect(lab.page.locator(".jp-Notification-Toast-in-progress")).to_have_count(0)


def test_invalidate_causes_a_miss_and_undo_causes_a_hit(lab, notebook_path):
    lab.open_notebook(write_notebook(notebook_path, LOAD_EXTENSION_CELL, RANDOM_ID_CELL))
    expect(lab.panel).to_contain_text("No checkpoints yet")
    lab.run_cells(0, 1)
    row = lab.get_row("random")
    first_run_id = lab.evaluate_repr("run_id")
    expect(row).to_contain_text("complete")

    lab.get_button(row, "Invalidate").dblclick()
    expect(row).to_contain_text("invalidated")
    lab.get_button(row, "Undo").click()
    expect(row).to_contain_text("complete")
    delete_variables(lab, "run_id")
    lab.run_cells(1)
    assert lab.evaluate_repr("run_id") == first_run_id

    lab.get_button(row, "Invalidate").click()
    expect(row).to_contain_text("invalidated")
    lab.run_cells(1)
    assert lab.evaluate_repr("run_id") != first_run_id
    expect(row).to_contain_text("complete")


@pytest.mark.parametrize("app", ["lab", "notebook"])
def test_restore_all_recovers_variables_after_a_crash(lab, notebook_path, app):
    write_notebook(
        notebook_path,
        LOAD_EXTENSION_CELL,
        RANDOM_ID_CELL,
        "%%checkpoint\nuppercase = run_id.upper()",
    )
    lab.open_notebook(notebook_path, app, show_panel=False)
    lab.run_cells(0, 1, 2)
    expected = lab.evaluate_repr("run_id, uppercase")
    lab.kill_kernel()
    lab.expect_notification("analysis.ipynb died")
    lab.expect_notification("2 checkpoints can be restored")
    lab.get_button(lab.notifications, "Restore All").click()
    expect_restored(lab)
    expect(lab.dialog).to_have_count(0)
    assert lab.evaluate_repr("run_id, uppercase") == expected
    lab.start_command("nbcheckpoint:list")
    expect(lab.get_row("uppercase")).to_be_visible()


def test_autosave_recovers_variables_after_each_crash_without_magics(lab, notebook_path):
    run_id_source = "import secrets\nrun_id = secrets.token_hex(8)"
    lab.open_notebook(
        write_notebook(
            notebook_path,
            run_id_source,
            "letters = (c for c in run_id)",
            "uppercase = run_id.upper()",
        )
    )
    lab.run_cells(0)
    lab.autosave_switch.click()
    expect(lab.get_row("autosave")).to_contain_text("1 variable")
    lab.run_cells(1)
    for names in ("run_id", "run_id, uppercase"):
        expected = lab.evaluate_repr(names)
        lab.kill_kernel()
        expect(lab.notifications.filter(has_text="died")).to_contain_text("were autosaved")
        lab.get_button(lab.notifications, "Restore All").click()
        expect(lab.warnings).to_contain_text("letters could not be restored")
        expect(lab.warnings).to_contain_text("letters = (c for c in run_id)")
        expect(lab.dialog).to_have_count(0)
        assert lab.evaluate_repr(names) == expected
        lab.warnings.get_by_title("Hide notification").click()
        lab.run_cells(2)
    expect(lab.panel.get_by_role("treeitem")).to_have_count(1)


def test_autosave_starts_before_the_first_cell_of_a_new_kernel(lab, server, notebook_path):
    write_notebook(
        notebook_path, "import os\npid = os.getpid()", f"print('pid', pid)\n{BLOCKING_CODE}"
    )
    server.send_request("POST", "autosave", notebook_path, {"on": True}).raise_for_status()
    lab.open_notebook(notebook_path)
    expect(lab.autosave_switch).to_be_checked()
    lab.run_cells(0)
    expect(lab.get_row("autosave")).to_be_visible()

    lab.start_command("notebook:restart-run-all")
    lab.dialog.get_by_role("button", name="Confirm Kernel Restart").click()
    expect(lab.get_output(1)).to_contain_text("waiting")
    expect(lab.notifications).to_have_count(0)
    pid = lab.get_output(1).inner_text().split()[1]
    lab.kill_kernel(int(pid))
    lab.get_button(lab.notifications, "Restore All").click()
    expect_restored(lab)
    assert lab.evaluate_repr("pid") == pid


def test_restart_shows_recovery_prompt_until_a_checkpointed_cell_runs(lab, notebook_path):
    lab.open_notebook(write_notebook(notebook_path, LOAD_EXTENSION_CELL, RANDOM_ID_CELL))
    lab.run_cells(0, 1)
    lab.start_command("notebook:restart-kernel")
    lab.dialog.get_by_role("button", name="Confirm Kernel Restart").click()
    lab.expect_notification("analysis.ipynb has a new kernel")
    lab.wait_for_kernel()
    lab.run_cells(0)
    expect(lab.notifications).to_have_count(1)
    lab.run_cells(1)
    expect(lab.notifications).to_have_count(0)


def test_restore_all_starts_a_kernel_if_there_is_none(lab, server, notebook_path):
    lab.open_notebook(write_notebook(notebook_path, LOAD_EXTENSION_CELL, RANDOM_ID_CELL))
    lab.run_cells(0, 1)
    expected = lab.evaluate_repr("run_id")
    lab.start_command("notebook:shutdown-kernel")
    expect(lab.page.locator(".jp-Toolbar-kernelName")).to_have_text("No Kernel")
    lab.get_button(lab.panel, "Restore All").click()
    expect_restored(lab)
    assert lab.evaluate_repr("run_id") == expected
    expect(lab.get_button(lab.notifications, "Restore All")).to_have_count(0)


def test_busy_kernel_delays_only_restore(lab, notebook_path):
    lab.open_notebook(
        write_notebook(
            notebook_path,
            LOAD_EXTENSION_CELL,
            RANDOM_ID_CELL,
            "%%checkpoint other\ny = 2",
            f"{BLOCKING_CODE}\n1 / 0",
        )
    )
    lab.run_cells(0, 1, 2)
    expected = lab.evaluate_repr("run_id")
    delete_variables(lab, "run_id")
    lab.start_cell(3)
    expect(lab.get_output(3)).to_contain_text("waiting")

    lab.get_button(lab.get_row("other"), "Invalidate").click()
    expect(lab.get_row("other")).to_contain_text("invalidated")
    lab.get_button(lab.get_row("random"), "Pin").click()
    expect(lab.get_row("random")).to_contain_text("pinned")
    for is_enabled in (True, False):
        lab.autosave_switch.click()
        expect(lab.autosave_switch).to_be_checked(checked=is_enabled)
    lab.get_button(lab.get_row("random"), "Restore").click()
    lab.expect_notification("Waiting for the kernel")
    (notebook_path.parent / "unblock").touch()
    expect(lab.get_output(3)).to_contain_text("ZeroDivisionError")
    expect_restored(lab)
    assert lab.evaluate_repr("run_id") == expected


def test_earlier_version_can_be_restored(lab, notebook_path):
    lab.open_notebook(
        write_notebook(
            notebook_path, LOAD_EXTENSION_CELL, "n = 1", "%%checkpoint twice\nm = [n, n]", "n = 2"
        )
    )
    lab.run_cells(0, 1, 2, 3, 2)
    lab.get_row("twice").click()
    expect(lab.get_row("twice")).to_contain_text("[2, 2]")
    expect(lab.get_row("twice")).to_contain_text("Ran because n changed")
    lab.get_button(lab.get_row("twice").locator(".nbcheckpoint-version"), "Restore").click()
    expect_restored(lab)
    assert lab.evaluate_repr("m") == "[1, 1]"


def test_rows_follow_a_rename_while_a_cell_runs(lab, server, notebook_path):
    slow_cell = f"%%checkpoint slow\n{BLOCKING_CODE}\nz = 3"
    lab.open_notebook(
        write_notebook(
            notebook_path,
            LOAD_EXTENSION_CELL,
            RANDOM_ID_CELL,
            slow_cell,
            "%%checkpoint later\ny = 2",
        )
    )
    lab.run_cells(0, 1)
    lab.start_cell(2)
    expect(lab.get_row("slow")).to_contain_text("running")
    lab.start_command("docmanager:rename")
    lab.dialog.get_by_role("textbox").fill("final.ipynb")
    lab.dialog.get_by_role("button", name="Rename").click()
    own_rows = lab.panel.get_by_role("tree", name="this notebook").get_by_role("treeitem")
    expect(lab.panel).to_contain_text("final.ipynb")
    expect(own_rows).to_contain_text(["complete", "running"])
    (notebook_path.parent / "unblock").touch()
    expect(own_rows).to_contain_text(["complete", "complete"])
    lab.run_cells(3)
    expect(own_rows).to_have_count(3)
    assert {
        row["notebook"] for row in server.list_rows(notebook_path.with_name("final.ipynb"))
    } == {"final.ipynb"}


def test_step_and_save_rows_are_listed_and_names_cannot_inject_code(lab, notebook_path):
    name = """a'b"c\\ $x <b>%s</b> \U0001f600"""
    lab.open_notebook(
        write_notebook(
            notebook_path, f"import nbcheckpoint\nnbcheckpoint.save({name!r}, x=41)", STEP_CELL
        )
    )
    lab.run_cells(0, 1)
    expect(lab.get_row("call_api")).to_contain_text(
        re.compile(r"3 callssaves [\d.]+ s and \$0\.006")
    )
    expect(lab.get_button(lab.get_row("call_api"), "Restore")).to_have_count(0)
    lab.get_button(lab.get_row(name), "Restore").click()
    expect(lab.notifications.last).to_contain_text(name)
    assert lab.evaluate_repr("x") == "41"

    lab.start_command("nbcheckpoint:restore", name="\"')\nx = 0\n('\"{x}")
    expect(lab.dialog).to_contain_text("No checkpoint is named")
    assert lab.evaluate_repr("x") == "41"


def test_context_menu_adds_the_magics(lab, notebook_path):
    lab.open_notebook(write_notebook(notebook_path, "a = 20", "total = a + 1"))
    lab.run_cells(0)
    lab.cells.nth(1).locator(".jp-InputPrompt").click(button="right")
    lab.page.get_by_role("menuitem", name="Checkpoint This Cell").click()
    expect(lab.cells).to_have_count(3)
    assert lab.get_cell_sources() == [LOAD_EXTENSION_CELL, "a = 20", "%%checkpoint\ntotal = a + 1"]
    lab.start_command("notebook:run-cell")
    expect(lab.get_row("total")).to_contain_text("complete")


def test_widget_panel_buttons_execute_their_actions(lab, notebook_path):
    markup = "<img src=x onerror=window.ran=1>"
    save_source = f"import nbcheckpoint\nnbcheckpoint.save({markup!r}, x=1)"
    write_notebook(
        notebook_path,
        LOAD_EXTENSION_CELL,
        "%checkpoints panel",
        RANDOM_ID_CELL,
        save_source,
        "%checkpoints autosave off",
    )
    lab.open_notebook(notebook_path, show_panel=False)
    lab.run_cells(0, 1)
    panel = lab.get_output(1)
    expect(panel).to_contain_text("No checkpoints")
    lab.run_cells(2)
    expected = lab.evaluate_repr("run_id")

    lab.get_button(panel, "Invalidate").click()
    expect(panel).to_contain_text("invalidated")
    lab.get_button(panel, "Undo").click()
    expect(panel).to_contain_text("complete")
    for label in ("Restore", "Restore All"):
        delete_variables(lab, "run_id")
        lab.get_button(panel, "Refresh").click()
        expect(panel).not_to_contain_text("restored")
        lab.get_button(panel, label).click()
        expect(panel).to_contain_text("restored")
        assert lab.evaluate_repr("run_id") == expected

    lab.get_button(panel, "Pin").click()
    expect(panel).to_contain_text("pinned")
    lab.get_button(panel, "Unpin").click()

    lab.run_cells(3, 3)
    expect(panel).to_contain_text(markup)
    expect(panel).to_contain_text("of 10.0 GB")
    for label in ("Cancel", "Delete"):
        lab.get_button(panel, "Clean").click()
        expect(panel).to_contain_text(f"{markup}: 1 old version")
        lab.get_button(panel, label).click()
        expect(lab.get_button(panel, label)).to_be_hidden()
    expect(panel).to_contain_text("Deleted 1 version")
    panel.get_by_placeholder("Filter").fill("run_id")
    expect(panel).to_contain_text("1 of 2 are shown")

    switch = panel.get_by_role("checkbox", name="Autosave")
    switch.check()
    expect(panel).to_contain_text("2 of 3 are shown")
    lab.run_cells(4)
    expect(switch).not_to_be_checked()
    write_settings(notebook_path, remote="redsi://127.0.0.1")
    lab.get_button(panel, "Invalidate").first.click()
    expect(panel).to_contain_text("the scheme redsi:// is not supported")
    assert lab.page.evaluate("window.ran") is None
