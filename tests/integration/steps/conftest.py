import pytest
from script_runner import ScriptRunner


@pytest.fixture
def script(tmp_path):
    """Return a runner for scripts, with a non-ASCII working directory."""
    directory, home = tmp_path / "étude 3", tmp_path / "script home"
    directory.mkdir()
    home.mkdir()
    return ScriptRunner(directory, home)
