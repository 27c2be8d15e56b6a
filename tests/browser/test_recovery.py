"""Browser tests of recovery: autosave's start, Resume after a crash, and missed outputs."""

import re

from lab_server import write_notebook
from playwright.sync_api import expect

# Jupyter's own directory is not tracked, so these files are not inputs.
WAIT_FUNCTION = """import os, time
def wait_for(name):
    while os.system(f"test -e .ipynb_checkpoints/{name}"):
        time.sleep(0.05)
"""


def unblock(notebook_path, *names):
    directory = notebook_path.parent / ".ipynb_checkpoints"
    directory.mkdir(exist_ok=True)
    for name in names:
        (directory / str(name)).touch()


def restore_after_crash(lab, pid):
    lab.kill_kernel(pid)
    lab.get_button(lab.notifications, "Restore All").click()
    lab.expect_notification("restored")


def read_printed_pid(lab, cell_index):
    expect(lab.get_output(cell_index)).to_contain_text(re.compile(r"pid \d+"))
    return int(lab.get_output(cell_index).inner_text().split()[-1])


def test_autosave_starts_before_the_next_queued_cell(lab, notebook_path):
    write_notebook(
        notebook_path,
        f"{WAIT_FUNCTION}\nprint('waiting')\nwait_for('first')\npid = os.getpid()",
        "print('pid', pid)\nwait_for('never')",
    )
    lab.open_notebook(notebook_path)
    lab.start_command("notebook:run-all-cells")
    expect(lab.get_output(0)).to_contain_text("waiting")
    lab.autosave_switch.click()
    expect(lab.panel).to_contain_text("Autosave has not started yet")
    unblock(notebook_path, "first")
    pid = read_printed_pid(lab, 1)
    expect(lab.panel).not_to_contain_text("Autosave has not started yet")
    restore_after_crash(lab, pid)
    assert lab.evaluate_repr("pid") == str(pid)

    # Queue the cells as soon as the next kernel exists, before it has connected.
    lab.page.evaluate(
        """async () => {
            const { commands, shell } = window.jupyterapp;
            await shell.currentWidget.sessionContext.changeKernel({ name: 'python3' });
            const { status, connectionStatus } = shell.currentWidget.sessionContext.session.kernel;
            if (connectionStatus === 'connected' && status === 'idle') throw new Error('too late');
            void commands.execute('notebook:run-all-cells');
        }"""
    )
    expect(lab.get_output(1)).not_to_contain_text(f"pid {pid}")
    next_pid = read_printed_pid(lab, 1)
    restore_after_crash(lab, next_pid)
    assert lab.evaluate_repr("pid") == str(next_pid)


def test_resume_restores_random_inputs_and_its_result_is_kept(lab, server, notebook_path):
    write_notebook(
        notebook_path,
        f"{WAIT_FUNCTION}\nfold = 1\nnoise = list(os.urandom(4))\nresults = []",
        "%%checkpoint fold{fold} --every 1\nfor index, value in enumerate(noise):\n"
        "    wait_for(index)\n    results.append((value, os.getpid()))",
    )
    server.send_request("POST", "autosave", notebook_path, {"on": True}).raise_for_status()
    lab.open_notebook(notebook_path)
    lab.run_cells(0)
    pid = lab.get_kernel_pid()
    unblock(notebook_path, 0, 1)
    lab.start_cell(1)
    row = lab.get_row("fold1")
    expect(row.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "2")
    expect(row).to_contain_text("saves")
    lab.start_command("docmanager:clone")
    expect(lab.page.locator(".jp-NotebookPanel")).to_have_count(2)
    lab.kill_kernel(pid)
    expect(lab.get_output(1)).to_contain_text("fold1: interrupted; run it again to resume at")
    expect(lab.get_button(lab.notifications, "Restore All")).to_have_count(1)
    lab.close_dialogs()

    unblock(notebook_path, 2, 3)
    lab.get_button(row, "Resume").click()
    expect(lab.dialog.locator("code").last).to_have_text("fold")
    expect(lab.get_button(lab.dialog, "Restore and Resume")).to_be_focused()
    lab.get_button(lab.dialog, "Restore and Resume").click()
    expect(row).to_contain_text("complete")
    expect(lab.get_button(lab.notifications, "Restore All")).to_have_count(0)
    assert (
        lab.evaluate_repr("[value for value, _ in results] == noise, results[0][1]")
        == f"(True, {pid})"
    )


def test_output_of_a_cell_that_ended_in_a_closed_tab_is_recovered(lab, notebook_path):
    write_notebook(
        notebook_path,
        f"%load_ext nbcheckpoint\n{WAIT_FUNCTION}",
        "%%checkpoint slow\nwait_for('end')\nprint('the answer')\nvalues = [1]\n6 * 7",
    )
    lab.open_notebook(notebook_path)
    lab.run_cells(0)
    lab.start_cell(1)
    expect(lab.get_output(1)).to_contain_text("running")
    lab.page.evaluate("window.jupyterapp.shell.currentWidget.context.save()")
    lab.page.evaluate("window.jupyterapp.shell.currentWidget.dispose()")
    unblock(notebook_path, "end")
    lab.open_document(notebook_path)
    expect(lab.get_output(1)).to_contain_text("the answer")
    expect(lab.get_output(1)).to_contain_text("42")
    expect(lab.get_output(1)).not_to_contain_text("running")
    assert lab.evaluate_repr("values, get_ipython().execution_count") == "([1], 3)"

    restore_after_crash(lab, lab.get_kernel_pid())
    lab.expect_notification("To continue, run cell 1 (")
    expect(lab.notifications.filter(has_text="`")).to_have_count(0)
