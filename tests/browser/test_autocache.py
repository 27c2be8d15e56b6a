"""A browser test of the Autocache switch, in a notebook that has no magic."""

from lab_server import write_notebook
from playwright.sync_api import expect

# A file descriptor's writes are not tracked, so the log counts the runs without being an input.
CELLS = (
    "import os, time\nos.dup2(os.open('.runs', os.O_WRONLY | os.O_APPEND | os.O_CREAT), 210)\n!true",
    "os.write(210, b'x')\ntime.sleep(1.1)\nrows = [1, 2, 3]\nprint('loaded', rows)",
    "rows.append(4)\nprint('total', sum(rows))",
)


def test_restart_and_run_all_skips_the_slow_cell(lab, notebook_path):
    write_notebook(notebook_path, *CELLS)
    lab.open_notebook(notebook_path)
    switch = lab.panel.get_by_role("switch", name="Autocache")
    switch.click()
    expect(switch).to_be_checked()
    lab.start_command("notebook:run-all-cells")
    expect(lab.get_output(2)).to_contain_text("total 10")
    expect(lab.get_row("rows").first).to_be_visible()

    lab.start_command("notebook:restart-run-all")
    lab.dialog.get_by_role("button", name="Confirm Kernel Restart").click()
    expect(lab.get_output(1)).to_contain_text("restored rows")
    expect(lab.get_output(1)).to_contain_text("loaded [1, 2, 3]")
    expect(lab.get_output(2)).to_contain_text("total 10")
    assert (notebook_path.parent / ".runs").read_text() == "x"
