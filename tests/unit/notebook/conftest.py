import atexit
import builtins
import os
import sys

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from nbcheckpoint.notebook.session import get_session
from nbcheckpoint.storage import flushing


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """Yield an in-process shell for `analysis.ipynb`, with the extension loaded."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("NBCHECKPOINT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("JPY_SESSION_NAME", "analysis.ipynb")
    # The shell replaces these, and `monkeypatch` restores them.
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("__IPYTHON__", "display"):
        monkeypatch.setattr(builtins, name, None, raising=False)
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    atexit.unregister(shell.atexit_operations)
    shell.extension_manager.load_extension("nbcheckpoint")
    yield shell
    shell.extension_manager.unload_extension("nbcheckpoint")
    InteractiveShell.clear_instance()
    flushing.wait_until_limits_enforced()
    flushing.wait_until_flushed()


@pytest.fixture
def session(shell):
    return get_session(shell)


@pytest.fixture
def run_cell(shell, capsys):
    """Return a function that runs a cell and returns its text output."""

    def run_cell(source):
        shell.run_cell(source, store_history=True)
        return capsys.readouterr().out

    return run_cell
