"""`%checkpoints panel` and the sidebar's requests, in a real kernel with no browser."""

import json

WIDGETS_EXPRESSION = "__import__('ipywidgets').widgets.widget._instances.values()"


def send_kernel_request(nb, **request):
    frontend = "__import__('nbcheckpoint.notebook.frontend', fromlist=['answer'])"
    return nb.evaluate(f"{frontend}.answer({json.dumps(request)!r}).data")


def test_panel_command_fails_outside_a_notebook(nb):
    result = nb.run_cli("panel")
    assert result.returncode == 1
    assert "Run `%checkpoints panel` in the notebook" in result.stderr


def test_restore_is_rejected_while_a_cell_runs(nb):
    nb.run("%%checkpoint\nx = 1")
    nb.run("%checkpoints panel")
    button_expression = (
        f"next(widget for widget in {WIDGETS_EXPRESSION}"
        " if getattr(widget, 'description', '') == 'Restore All')"
    )
    nb.run(f"x = 2\n{button_expression}.click()")
    assert nb.evaluate("x") == 2
    assert "A cell is running" in nb.evaluate(
        f"str([getattr(widget, 'value', '') for widget in {WIDGETS_EXPRESSION}])"
    )


def test_new_panel_replaces_the_previous_panel(nb):
    nb.run("%%checkpoint\nx = 1")
    counts_expression = (
        f"len({WIDGETS_EXPRESSION}), len(get_ipython().events.callbacks['post_run_cell'])"
    )
    nb.run("%checkpoints panel")
    counts_with_one_panel = nb.evaluate(f"({counts_expression})")
    nb.run("%checkpoints panel")
    assert nb.evaluate(f"({counts_expression})") == counts_with_one_panel


def test_restore_error_also_reports_restored_checkpoints(nb):
    nb.run("%%checkpoint good\nx = 1")
    nb.run("%%checkpoint bad\ny = 2")
    store = nb.directory / ".nbcheckpoint"
    next(store.glob("*/checkpoints/bad-*/*/manifest.json")).write_text("{")
    nb.start()
    arguments = {"file": str(nb.directory / nb.name), "store": str(store), "owner": nb.name}
    error_message = send_kernel_request(nb, verb="restore", names=[], **arguments)["problem"]
    assert "bad was not restored" in error_message
    assert "good: restored x" in error_message
    assert nb.evaluate("x") == 1


def test_save_as_keeps_separate_rows_for_both_notebooks(nb):
    (nb.directory / nb.name).touch()
    nb.run("%%checkpoint before\nx = 1")
    send_kernel_request(nb, verb="move", file=str(nb.directory / "copy.ipynb"))
    nb.run("%%checkpoint after\ny = 2")
    rows = json.loads(nb.run_cli("list", "--json").stdout)
    owners = {row["name"]: row["notebook"] for row in rows}
    assert owners == {"before": nb.name, "after": "copy.ipynb"}


def test_rename_applies_before_the_extension_is_loaded(nb):
    nb.run("%unload_ext nbcheckpoint")
    send_kernel_request(nb, verb="move", file=str(nb.directory / "final.ipynb"))
    nb.run("%load_ext nbcheckpoint")
    nb.run("%%checkpoint\nx = 1")
    assert [row["notebook"] for row in json.loads(nb.run_cli("--json").stdout)] == ["final.ipynb"]


def test_load_ext_is_silent_after_the_sidebar_loaded_the_extension(nb):
    count_expression = "len(get_ipython().events.callbacks['post_run_cell'])"
    initial_count = nb.evaluate(count_expression)
    nb.run("%unload_ext nbcheckpoint")
    send_kernel_request(nb, verb="load")
    assert nb.run("%load_ext nbcheckpoint").text == ""
    assert nb.evaluate(count_expression) == initial_count
