"""Browser tests of notebooks that are moved, duplicated and deleted."""

import re

import pytest
from lab_server import write_notebook, write_settings
from playwright.sync_api import expect

LOAD_EXTENSION_CELL = "%load_ext nbcheckpoint"
# Each run generates a new `run_id`, which distinguishes a run from a cache hit.
RANDOM_ID_CELL = "%%checkpoint random\nimport secrets\nrun_id = secrets.token_hex(8)"


@pytest.fixture(autouse=True)
def configure_remote(notebook_path, tmp_path):
    notebook_path.parent.mkdir()
    write_settings(notebook_path, remote=tmp_path.as_uri())


def call_contents_api(lab, method, *paths):
    """Call `method` of JupyterLab's document manager, as the file browser does."""
    lab.page.evaluate(
        "([method, paths]) => window.jupyterapp.serviceManager.contents[method](...paths)",
        [method, list(map(lab.server.get_api_path, paths))],
    )


def get_own_rows(lab):
    return lab.panel.get_by_role("tree", name="this notebook").get_by_role("treeitem")


def test_checkpoints_follow_an_open_notebook_into_a_subdirectory(lab, notebook_path):
    cells = LOAD_EXTENSION_CELL, RANDOM_ID_CELL, "%%checkpoint later\ny = 2"
    lab.open_notebook(write_notebook(notebook_path, *cells))
    lab.run_cells(0, 1)
    run_id = lab.evaluate_repr("run_id")
    moved_path = notebook_path.parent / "sub" / notebook_path.name
    moved_path.parent.mkdir()
    call_contents_api(lab, "rename", notebook_path, moved_path)
    expect(lab.panel.get_by_role("meter")).to_have_attribute("title", re.compile("/sub/"))
    expect(get_own_rows(lab)).to_contain_text(["complete"])

    lab.restart_kernel()
    lab.run_cells(0, 1, 2)
    assert lab.evaluate_repr("run_id") == run_id
    expect(get_own_rows(lab)).to_have_count(2)
    lab.get_button(lab.get_row("random"), "Invalidate").click()
    expect(lab.get_row("random")).to_contain_text("invalidated")
    lab.run_cells(1)
    assert lab.evaluate_repr("run_id") != run_id
    assert not list(notebook_path.parent.glob(".nbcheckpoint/*/checkpoints/*/*/manifest.json"))


def test_a_copy_and_a_file_of_the_same_name_keep_the_original_rows(lab, server, notebook_path):
    lab.open_notebook(write_notebook(notebook_path, LOAD_EXTENSION_CELL, RANDOM_ID_CELL))
    lab.run_cells(0, 1)
    run_id = lab.evaluate_repr("run_id")
    call_contents_api(lab, "copy", notebook_path, notebook_path.parent)
    copy_path = notebook_path.with_name("analysis-Copy1.ipynb")
    lab.open_document(copy_path)
    lab.run_cells(0, 1)
    assert lab.evaluate_repr("run_id") == run_id
    lab.get_button(get_own_rows(lab), "Invalidate").click()
    expect(get_own_rows(lab)).to_contain_text("invalidated")
    lab.get_button(lab.panel, "Clean").click()
    lab.expect_notification("Nothing to clean")
    statuses = {row["notebook"]: row["status"] for row in server.list_rows(notebook_path)}
    assert statuses == {notebook_path.name: "complete", copy_path.name: "invalidated"}
    lab.run_cells(1)
    assert lab.evaluate_repr("run_id") != run_id

    lab.autosave_switch.click()
    expect(lab.get_row("autosave")).to_be_visible()
    lab.page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    lab.page.evaluate("window.jupyterapp.shell.currentWidget.dispose()")
    call_contents_api(lab, "delete", copy_path)
    lab.open_document(write_notebook(copy_path, LOAD_EXTENSION_CELL, "x = 1"))
    expect(lab.panel).to_contain_text("No checkpoints yet")
    expect(lab.autosave_switch).not_to_be_checked()
    expect(lab.panel).to_contain_text("analysis-Copy1.ipynb (deleted ")
