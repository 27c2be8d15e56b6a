"""Fixtures for a JupyterLab server."""

import json
import secrets
import sys
from pathlib import Path

import lab_server
import pytest


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with lab_server.run_server(tmp_path_factory.mktemp("lab")) as server:
        kernel_specs = {
            "bare": ("python", [str(Path(__file__).with_name("bare_kernel.py"))]),
            "not-python": ("R", ["-m", "ipykernel_launcher"]),
        }
        for name, (language, arguments) in kernel_specs.items():
            directory = Path(server.env["JUPYTER_DATA_DIR"], "kernels", name)
            directory.mkdir(parents=True)
            argv = [sys.executable, *arguments, "-f", "{connection_file}"]
            spec = {"argv": argv, "display_name": name, "language": language}
            (directory / "kernel.json").write_text(json.dumps(spec))
        yield server


@pytest.fixture
def notebook_path(server):
    """Return a notebook path in a unique directory whose name requires quoting in URLs and code."""
    return server.root / f"l'étude & {secrets.token_hex(3)}" / "analysis.ipynb"
