from pathlib import Path

import pytest

from nbcheckpoint.management.commands import CommandContext, run_command
from nbcheckpoint.storage.garbage_collection import take_retention_messages


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    take_retention_messages()


@pytest.fixture
def run_cli(capsys):
    """A function that runs a command line as `notebook`, and returns its output."""

    def run_line(line, notebook=None):
        run_command(line.split(), CommandContext(Path.cwd(), notebook), "nbcheckpoint")
        return capsys.readouterr().out

    return run_line
