"""Browser tests of the versions of a row: telling them apart, pinning, adopting, outdating."""

import json

from lab_server import write_notebook, write_settings
from playwright.sync_api import expect

LOAD_EXTENSION_CELL = "%load_ext nbcheckpoint"
FIT_CELL = """%%checkpoint fit
score = 1 / (3 + alpha)
display({"image/svg+xml": f'<svg xmlns="http://www.w3.org/2000/svg" width="{alpha * 80}" height="9"/>'}, raw=True)"""
SCORE_CELL = "%%checkpoint fit\nscore = threshold + 1\nprint('score', score)"
# A step's line follows other output, so it is not the first output of its cell.
LATER_LINE_CELL = """print('before')
from nbcheckpoint.cache.context import get_current_context
get_current_context().output_sink.show_message('ask', 'resuming')
print('after')"""


def test_versions_can_be_told_apart_and_pins_are_kept(lab, notebook_path):
    lab.open_notebook(write_notebook(notebook_path, LOAD_EXTENSION_CELL, "alpha = 0.25", FIT_CELL))
    lab.run_cells(0, 1, 2)
    lab.set_cell_source(1, "alpha = 1")
    lab.set_cell_source(2, FIT_CELL.replace("3 +", "4 +"))
    lab.run_cells(1, 2)
    row = lab.get_row("fit")
    row_header = row.locator(".nbcheckpoint-row")
    row_header.click()
    table = row.get_by_role("table")
    expect(table.get_by_role("row")).to_have_text(
        ["(code)alphascore", "#210.2current", "#10.250.30769"]
    )
    older = row.locator(".nbcheckpoint-version").filter(has_text="alpha = 0.25")
    older.locator("summary code").click()
    expect(older).to_contain_text("0.3076923")
    expect(older.get_by_role("img", name="Figure of fit")).to_have_js_property("naturalWidth", 20)
    expect(older.locator('[data-change="+"]')).to_have_text("+score = 1 / (3 + alpha)")

    lab.get_button(older, "Pin").click()
    expect(older).to_contain_text("pinned")
    lab.get_button(row_header, "Pin").click()
    lab.get_button(row_header, "Unpin").click()
    expect(row_header).not_to_contain_text("pinned")
    lab.get_button(row_header, "Invalidate").click()
    expect(older).to_contain_text("invalidatedpinned")
    lab.run_cells(2)
    lab.get_button(older, "Restore").click()
    expect(older).to_contain_text("Last restored")
    assert lab.evaluate_repr("round(score, 3)") == "0.308"
    lab.get_button(older, "Undo").click()
    expect(older).to_contain_text("completepinned")


def test_adoption_survives_a_run_before_the_imports(lab, notebook_path):
    loop = "%%checkpoint roots --pause-after 2\nroots = []\nfor n in range(3):\n    roots.append((math.sqrt(n), os.getpid()))"
    lab.open_notebook(write_notebook(notebook_path, LOAD_EXTENSION_CELL, "import math, os", loop))
    lab.run_cells(0, 1, 2)
    pid = lab.get_kernel_pid()
    row = lab.get_row("roots")
    lab.get_button(row, "Adopt").click()
    expect(row).to_contain_text("Adopted for the next run")
    lab.set_cell_source(2, loop.replace("math.sqrt", "math.exp"))
    lab.restart_kernel()
    lab.run_cells(0, 2)
    expect(lab.get_output(2)).to_contain_text("is not defined")
    lab.run_cells(1, 2)
    assert (
        lab.evaluate_repr("[root for root, _ in roots[:2]], roots[1][1]") == f"([0.0, 1.0], {pid})"
    )
    expect(row).to_contain_text("complete")
    expect(row).not_to_contain_text("Adopted for the next run")


def test_focus_order_and_the_cell_under_the_pointer(lab, server, notebook_path):
    write_notebook(
        notebook_path,
        "%%checkpoint first\na = 1",
        "%%checkpoint second\nb = 2",
        "total = 3",
        f"{LOAD_EXTENSION_CELL}\n%checkpoints panel",
    )
    lab.open_notebook(notebook_path, show_panel=False)
    lab.run_cells(3, 1, 0)
    widget_panel = lab.get_output(3)
    expect(widget_panel.locator("b")).to_have_text(["first", "second"])
    lab.get_button(widget_panel, "Pin").first.press("Enter")
    expect(lab.get_button(widget_panel, "Unpin")).to_be_focused()
    server.send_request("POST", "invalidate", notebook_path, name="second").raise_for_status()
    expect(widget_panel).to_contain_text("invalidated")
    expect(lab.get_button(widget_panel, "Unpin")).to_be_focused()

    lab.start_command("nbcheckpoint:list")
    expect(lab.get_row("first")).to_be_focused()

    lab.cells.nth(2).locator(".cm-content").click(button="right")
    lab.page.get_by_role("menuitem", name="Checkpoint This Cell").click()
    expect(lab.cells).to_have_count(5)
    sources = lab.get_cell_sources()
    assert (sources[0], sources[3]) == (LOAD_EXTENSION_CELL, "%%checkpoint\ntotal = 3")


def test_changes_mark_the_row_and_the_cell_and_no_status_line_is_saved(lab, notebook_path):
    write_notebook(notebook_path, LOAD_EXTENSION_CELL, "threshold = 1", SCORE_CELL, LATER_LINE_CELL)
    write_settings(notebook_path, status="quiet")
    lab.open_notebook(notebook_path)
    lab.run_cells(0, 1, 2, 3)
    row = lab.get_row("fit")
    marker = lab.cells.nth(2).locator(".nbcheckpoint-outdatedMarker")
    lab.set_cell_source(1, "threshold = 2")
    lab.run_cells(1)
    expect(row).to_contain_text("Outdated: threshold changed")
    expect(marker).to_have_attribute("title", "Outdated: threshold changed")
    expect(marker).to_be_visible()
    lab.set_cell_source(2, SCORE_CELL.replace("+ 1", "+ 2"))
    expect(row).to_contain_text("Outdated: its code changed")
    assert lab.evaluate_repr("score") == "2"
    lab.run_cells(2)
    expect(row).not_to_contain_text("Outdated")
    expect(marker).to_have_count(0)

    lab.page.evaluate("window.jupyterapp.shell.currentWidget.context.save()")
    cells = json.loads(notebook_path.read_text())["cells"]
    texts = [[output.get("text") for output in cell["outputs"]] for cell in cells]
    assert texts == [[], [], [["score 4\n"]], [["before\n", "after\n"]]]
