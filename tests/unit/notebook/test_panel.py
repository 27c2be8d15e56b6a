import pytest

from nbcheckpoint.notebook import panel as panel_module


@pytest.fixture
def panel(run_cell):
    run_cell("%%checkpoint <fit>\nx = 1")
    run_cell("%checkpoints panel")
    panel = panel_module._open_panels.pop(None)
    yield panel
    panel.close()


def get_visible_buttons(panel):
    (row,) = panel._row_list.children
    buttons = row.children[0].children
    return {button.description: button for button in buttons if button.layout.display != "none"}


def test_row_escapes_its_name_and_offers_the_applicable_actions(panel):
    assert "<b>&lt;fit&gt;</b>" in panel._row_list.children[0].children[1].value
    assert list(get_visible_buttons(panel)) == ["Restore", "Invalidate", "Pin", "Adopt"]
    get_visible_buttons(panel)["Invalidate"].click()
    assert list(get_visible_buttons(panel)) == ["Undo"]


def test_restore_button_binds_the_variables(panel, shell):
    del shell.user_ns["x"]
    get_visible_buttons(panel)["Restore"].click()
    assert shell.user_ns["x"] == 1
    assert "restored x" in panel._report.value
