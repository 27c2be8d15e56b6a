import json
import pickle
import sys

import numpy as np
import pytest

from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.restore.export import main, write_variables
from nbcheckpoint.storage.autosaves import AUTOSAVE_SERIES, is_autosave_index, is_autosave_shard
from tests.unit.autosave.harness import autosaved  # noqa: F401  A fixture.
from tests.unit.cache.harness import corrupt_values

# ruff: noqa: F811  The parameters name the imported fixture.


@pytest.fixture
def export_autosave(autosaved, tmp_path, monkeypatch):
    """Autosave `x`, restart, and return a function that runs `main` and returns its response."""
    autosaved.run_cell("x = bytes(200)")
    notebook = autosaved.notebook
    (row,) = notebook.list_rows()
    request = {
        "store_directory": str(notebook.store.root),
        "notebook": row.notebook,
        "checkpoint_id": row.current.id,
        "output_directory": str(tmp_path / "output"),
        "allow_version_mismatch": False,
    }
    response_path = tmp_path / "response.json"
    monkeypatch.setattr(sys, "argv", ["-c", json.dumps(request), str(response_path)])
    autosaved.close()
    notebook.restart()

    def run_export():
        main()
        return json.loads(response_path.read_text())

    return run_export


def test_each_value_gets_the_most_portable_format(tmp_path):
    values = {"plain": [1], "array": np.arange(3), "empty": np.zeros(0), "pair": (1, 2)}
    assert write_variables(values, tmp_path)["files"] == {
        "plain": "plain.json",
        "array": "array.zarr",
        "empty": "empty.joblib",
        "pair": "pair.joblib",
    }
    assert json.loads((tmp_path / "plain.json").read_text()) == [1]
    assert pickle.loads((tmp_path / "pair.joblib").read_bytes()) == (1, 2)


def test_names_that_differ_only_in_case_get_distinct_files(tmp_path):
    assert write_variables({"X": 1, "x": 2}, tmp_path)["files"] == {"X": "X.json", "x": "x-2.json"}


def test_a_value_that_needs_nbcheckpoint_is_skipped(tmp_path):
    response = write_variables({"error_class": CheckpointError, "y": 1}, tmp_path)
    assert response["skipped"] == {"error_class": "it cannot be opened without nbcheckpoint"}
    assert [path.name for path in tmp_path.iterdir()] == ["y.json"]


@pytest.mark.parametrize(("name", "message"), [("y", "already"), ("../y", "not a variable's name")])
def test_nothing_is_overwritten_or_written_outside_the_directory(tmp_path, name, message):
    (tmp_path / "y.json").write_text("original")
    with pytest.raises(CheckpointError, match=message):
        write_variables({name: 1}, tmp_path)
    assert (tmp_path / "y.json").read_text() == "original"


@pytest.mark.parametrize("is_target", [is_autosave_index, is_autosave_shard])
def test_corrupt_autosave_fails_with_the_cause(notebook, export_autosave, tmp_path, is_target):
    (checkpoint,) = filter(is_target, notebook.store.list_versions(AUTOSAVE_SERIES))
    corrupt_values(checkpoint)
    with pytest.raises(SystemExit, match="does not match its checksum"):
        export_autosave()
    assert not (tmp_path / "output").exists()


def test_partially_restored_autosave_fails_with_the_cause(notebook, export_autosave, monkeypatch):
    def fail_backup(*_):
        raise CheckpointError("the disk is full")

    notebook.execute("x = 1")
    monkeypatch.setattr("nbcheckpoint.restore.cells.save_values", fail_backup)
    with pytest.raises(SystemExit, match="the disk is full"):
        export_autosave()


def test_stale_autosave_is_exported_with_a_warning(autosaved, export_autosave):
    autosaved.saver.stop_tracking()
    response = export_autosave()
    assert response["files"] == {"x": "x.joblib"}
    (note,) = response["notes"]
    assert "may be older than the latest" in note
