"""A real `jupyter lab` server on the loopback interface, with a temporary home directory."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import httpx

from nbcheckpoint.remote.sync import open_store
from nbcheckpoint.storage import writer
from nbcheckpoint.storage.manifest import (
    CheckpointKind,
    CheckpointStatus,
    Manifest,
    VariableDescription,
)
from nbcheckpoint.storage.run_state import RunFiles, RunPosition
from nbcheckpoint.storage.store import Store, make_series_name

_EXCLUDED_ENV_PREFIXES = ("NBCHECKPOINT_", "JUPYTER", "XDG_", "IPYTHONDIR")
_OFFLINE_OPTIONS = (
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
)


@dataclass
class LabServer:
    """A running server, with methods that call its REST API and write to its stores."""

    root: Path
    url: str
    token: str
    env: dict[str, str]
    http: httpx.Client  # Sends the authentication token with each request.

    def get_store(self, notebook: Path) -> Store:
        with mock.patch.dict(os.environ, self.env, clear=True):
            return open_store(notebook.parent)

    def get_api_path(self, notebook: Path) -> str:
        return notebook.relative_to(self.root).as_posix()

    def send_request(
        self, method: str, route: str, notebook: Path | str, body: object = None, **query: str
    ) -> httpx.Response:
        """Request `nbcheckpoint/{route}` for `notebook`. A string is sent as the API path."""
        path = notebook if isinstance(notebook, str) else self.get_api_path(notebook)
        query = {"notebook": path, **query}
        return self.http.request(method, f"nbcheckpoint/{route}", params=query, json=body)

    def list_rows(self, notebook: Path) -> list[dict[str, Any]]:
        return list(self.send_request("GET", "list", notebook).raise_for_status().json()["rows"])

    def write_checkpoint(
        self,
        notebook: Path,
        name: str,
        cell_id: str = "",
        files: dict[str, bytes] | None = None,
        **fields: Any,
    ) -> Path:
        """Write a checkpoint with the manifest `fields` and `files`, and return its directory."""
        store = self.get_store(notebook)
        series = make_series_name(name)
        variable = VariableDescription(name="x", type="int", shape=None, bytes=28, preview="1")
        manifest = Manifest(name, secrets.token_hex(8), **{"variables": [variable], **fields})
        checkpoint_data = writer.CheckpointData(
            {filename: [data] for filename, data in (files or {}).items()}
        )
        destination = writer.Destination(
            store, series, "0" * 16, store.get_notebook_name(notebook), cell_id
        )
        with mock.patch.dict(os.environ, NBCHECKPOINT_SECRET=self.env["NBCHECKPOINT_SECRET"]):
            writer.write_checkpoint(destination, manifest, checkpoint_data)
        return store.list_versions(series)[0].path

    def write_unfinished_run(
        self,
        notebook: Path,
        name: str,
        status: str,
        done: Any = 3,
        total: Any = 10,
        cell_id: str = "",
        kind: CheckpointKind = CheckpointKind.SNAPSHOT,
    ) -> RunFiles:
        """Write a run with `status`. The status "running" lasts until this process exits."""
        position = RunPosition(text=f"item {done} of {total}", done=done, total=total)
        run_id = secrets.token_hex(5)
        directory = self.write_checkpoint(
            notebook, name, kind=kind, run_id=run_id, position=position
        )
        run_files = RunFiles(directory.parent, run_id)
        store = self.get_store(notebook)
        run_files.write_heartbeat(position, CheckpointStatus(status))
        store.record_use(store.get_notebook_name(notebook), make_series_name(name), run_id, cell_id)
        return run_files

    def stop_kernels(self) -> None:
        for session in self.http.get("api/sessions").json():
            self.http.delete(f"api/sessions/{session['id']}")


def write_notebook(path: Path, *sources: str, kernel: str = "python3") -> Path:
    """Write a notebook to `path`, with one cell per source and IDs `cell-0`, `cell-1` and so on."""
    cell_defaults = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [
        {**cell_defaults, "id": f"cell-{index}", "source": source}
        for index, source in enumerate(sources or [""])
    ]
    metadata = {"kernelspec": {"name": kernel, "display_name": kernel}}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        json.dumps({"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5})
    )
    return path


def write_settings(notebook: Path, **settings: str) -> None:
    """Write `settings` to the `pyproject.toml` next to `notebook`."""
    lines = (f"{name} = {json.dumps(value)}" for name, value in settings.items())
    notebook.with_name("pyproject.toml").write_text("\n".join(["[tool.nbcheckpoint]", *lines]))


@contextmanager
def run_server(directory: Path, *options: str, **environment: str) -> Iterator[LabServer]:
    """Serve `directory/root` under a base URL, as JupyterHub does.

    Args:
        options: Additional command-line options.
        environment: Additional environment variables.
    """
    root = directory / "root"
    home = directory / "home"
    token = secrets.token_hex(16)
    root.mkdir(parents=True)
    settings_directory = home / ".jupyter/lab/user-settings/@jupyterlab/apputils-extension"
    settings_directory.mkdir(parents=True)
    (settings_directory / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    runtime_directory = tempfile.TemporaryDirectory()  # Unix socket paths must be short.
    env = {
        **{
            name: value
            for name, value in os.environ.items()
            if not name.startswith(_EXCLUDED_ENV_PREFIXES)
        },
        "HOME": str(home),
        "JUPYTER_DATA_DIR": str(home / "data"),
        "JUPYTER_RUNTIME_DIR": runtime_directory.name,
        "JUPYTER_TOKEN": token,
        "NBCHECKPOINT_SECRET": secrets.token_hex(16),
        **environment,
    }
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", *_OFFLINE_OPTIONS),
        *(
            "--ip=127.0.0.1",
            "--port=0",
            "--ServerApp.base_url=/user/me/",
            "--expose-app-in-browser",
        ),
        "--JupyterNotebookApp.expose_app_in_browser=True",
        "--KernelRestarter.time_to_dead=0.5",
        # With TCP, another process may take a kernel's port before the kernel binds it.
        "--KernelManager.transport=ipc",
        *options,
    ]
    log_path = directory / "server.log"
    with log_path.open("wb") as log_file:
        process = subprocess.Popen(command, cwd=root, env=env, stdout=log_file, stderr=log_file)
    try:
        url = _wait_for_server_url(process, Path(runtime_directory.name), log_path)
        headers = {"Authorization": f"token {token}"}
        with httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False) as http:
            yield LabServer(root, url, token, env, http)
    finally:
        process.terminate()
        try:
            process.wait(30)
        finally:
            process.kill()
            runtime_directory.cleanup()


def _wait_for_server_url(
    process: subprocess.Popen[bytes], runtime_directory: Path, log_path: Path
) -> str:
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(StopIteration, ValueError, httpx.TransportError):
            server_info_path = next(runtime_directory.glob("jpserver-*.json"))
            url: str = json.loads(server_info_path.read_text())["url"]
            httpx.get(f"{url}api", trust_env=False)
            return url
        time.sleep(0.1)
    raise RuntimeError(f"JupyterLab did not start:\n{log_path.read_text()}")
