import pytest

from nbcheckpoint.errors import RequirementFailed
from tests.unit.resume.harness import look_up_cell, run_cell


def test_saved_result_is_a_hit_and_has_the_reported_cost(notebook):
    source = "from nbcheckpoint import spend\nspend(0.25)\nx = 1"
    checkpoint = run_cell(notebook, source).execution.latest_checkpoint
    assert checkpoint.manifest.dollars == 0.25
    notebook.restart()
    look_up_cell(notebook, source).apply()
    assert notebook.variables["x"] == 1


def test_forced_run_replaces_the_result_of_the_same_inputs(notebook):
    run_cell(notebook, "x = 1")
    checkpoint = run_cell(notebook, "x = 1", force=True).execution.latest_checkpoint
    versions = notebook.store.list_versions(checkpoint.series)
    assert [version.id for version in versions] == [checkpoint.id]


def test_result_is_not_saved_if_the_requirement_is_false(notebook):
    with pytest.raises(RequirementFailed, match="cell was not saved"):
        run_cell(notebook, "x = 1", require="x > 1")
    assert notebook.list_rows() == []


def test_undefined_name_in_the_requirement_is_a_warning(notebook):
    outcome = run_cell(notebook, "loss = 1", require="losss < 2")
    assert "`losss` does not exist. Did you mean 'loss'?" in outcome.warnings["require"]
