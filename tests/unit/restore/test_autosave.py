from nbcheckpoint.autosave.trigger import AutosaveTrigger
from nbcheckpoint.management.listing import describe_panel_rows
from nbcheckpoint.restore.operations import load_row
from tests.unit.autosave.harness import autosaved  # noqa: F401  A fixture.

# ruff: noqa: F811  The parameters name the imported fixture.


def list_losses(report):
    return [line.text for line in report.lines if line.is_loss]


def test_aliases_and_classes_are_restored(autosaved):
    autosaved.run_cell("class Model: pass\nitems = [1]\nmodel = Model()\nmodel.items = items")
    autosaved.crash()
    report = autosaved.restore()
    variables = autosaved.variables
    assert report.autosaved_variables == {"Model", "items", "model"}
    assert variables["model"].items is variables["items"]
    assert type(variables["model"]) is variables["Model"]


def test_newest_kernel_takes_precedence_and_the_older_value_is_reported(autosaved):
    autosaved.run_cell("x = 1; older = 1")
    autosaved.crash()
    autosaved.run_cell("x = 2")
    autosaved.crash()
    report = autosaved.restore()
    assert (autosaved.variables["x"], autosaved.variables["older"]) == (2, 1)
    assert "an earlier kernel had a different value for `x`" in report.lines[-1].text


def test_unsaved_variable_is_reported_by_later_kernels_too(autosaved):
    autosaved.run_cell("items = (n for n in 'ab')")
    for _ in range(2):
        autosaved.crash()
        (loss,) = list_losses(autosaved.restore())
        assert loss.startswith("`items` could not be restored: a generator cannot be saved")


def test_stopped_autosave_is_reported_as_stale(autosaved):
    autosaved.run_cell("x = 1")
    autosaved.saver.stop_tracking()
    autosaved.crash()
    (loss,) = list_losses(autosaved.restore())
    assert "may be older than the latest" in loss
    assert autosaved.variables["x"] == 1


def test_load_binds_no_variable(autosaved):
    autosaved.run_cell("x = bytes(200); items = (n for n in 'ab')")
    autosaved.crash()
    (row,) = autosaved.notebook.list_rows()
    assert load_row(autosaved.notebook.context, row) == {"x": bytes(200)}
    assert "x" not in autosaved.variables


def test_later_work_of_plain_cells_is_kept_and_repeated_setup_is_replaced(autosaved):
    setup = "results = []; frame = [0]"
    autosaved.run_cell(setup)
    autosaved.run_cell("frame.append(1)")
    autosaved.crash()
    autosaved.run_cell(setup)
    autosaved.run_cell("results.extend(range(3))")
    report = autosaved.restore()
    assert (autosaved.variables["results"], autosaved.variables["frame"]) == ([0, 1, 2], [0, 1])
    assert any(line.text.startswith("kept `results`") for line in report.lines)


def test_later_result_of_a_checkpointed_cell_is_kept(autosaved):
    autosaved.run_cell("results = [0]; other = 1")
    autosaved.crash()
    autosaved.notebook.save("results = [1, 2]")
    autosaved.save(AutosaveTrigger())
    autosaved.restore()
    assert (autosaved.variables["results"], autosaved.variables["other"]) == ([1, 2], 1)


def test_the_row_lists_the_variables_of_kernels_that_were_not_restored(autosaved):
    autosaved.run_cell("x = 1")
    autosaved.crash()
    autosaved.run_cell("y = 1")
    (row,) = describe_panel_rows(autosaved.notebook.context.store, autosaved.notebook.list_rows())
    assert row["variables"] == ["y", "x"]
