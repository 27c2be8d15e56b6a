import pytest

from nbcheckpoint.errors import DamagedError
from nbcheckpoint.restore.operations import load_row, restore_rows, select_latest_rows
from tests.unit.cache.harness import corrupt_values


def test_a_failure_does_not_stop_later_rows(notebook):
    corrupt_values(notebook.save("x = 12345", "first"))
    notebook.save("y = 2", "second")
    notebook.restart()
    report = restore_rows(notebook.context, notebook.list_rows(), is_explicit=False)
    assert [failure.name for failure in report.failures] == ["first"]
    assert notebook.variables["y"] == 2


def test_a_backup_is_not_part_of_the_latest_state(notebook):
    notebook.save("y = 1")
    notebook.execute("y = 2")
    restore_rows(notebook.context, notebook.list_rows(), is_explicit=False)
    assert len(notebook.list_rows()) == 2
    assert [row.name for row in select_latest_rows(notebook.list_rows())] == ["cell"]


def test_load_binds_nothing_and_names_a_corrupt_checkpoint(notebook):
    checkpoint = notebook.save("y = 12345")
    notebook.restart()
    assert load_row(notebook.context, notebook.list_rows()[0]) == {"y": 12345}
    assert "y" not in notebook.variables
    corrupt_values(checkpoint)
    with pytest.raises(DamagedError, match="cell was not loaded"):
        load_row(notebook.context, notebook.list_rows()[0])
