"""Simulated machines, and direct access to the objects in a remote."""

import io
import os
import subprocess
import sys
from contextlib import redirect_stdout
from functools import cached_property
from pathlib import Path
from textwrap import dedent

from live_files import read_files
from notebook_driver import Notebook

import nbcheckpoint
from nbcheckpoint.management.commands import CommandContext, run_command
from nbcheckpoint.remote import replica, sync
from nbcheckpoint.remote.backends.registry import create_backend, resolve_remote_url
from nbcheckpoint.storage import flushing

SCHEMES = ["file", "s3", "gs", "az", "postgresql", "redis", "dynamodb"]


def open_backend(remote):
    return create_backend(resolve_remote_url(remote))


def list_objects(remote, prefix):
    return open_backend(remote).list_objects(prefix)


def list_manifests(remote):
    """Return the sorted directory names of the checkpoints in `remote`."""
    listing = list_objects(remote, "checkpoints")
    return sorted(Path(key).stem for key in listing if key.endswith(".json"))


class Machine:
    """A home and a project directory, used from this process, a script or a kernel."""

    def __init__(self, root, remote, monkeypatch):
        self.directory = root / "project"
        self.home = root / "home"
        self.directory.mkdir(parents=True)
        self.home.mkdir()
        self.environment = {
            "NBCHECKPOINT_REMOTE": remote,
            "NBCHECKPOINT_SECRET": "shared among the machines",
            "JUPYTER_DATA_DIR": str(self.home),
        }
        self._monkeypatch = monkeypatch
        self._notebook = Notebook(self.directory, self.home)

    def activate(self):
        """Give this process the machine's working directory and environment variables."""
        self._monkeypatch.chdir(self.directory)
        for name, value in self.environment.items():
            self._monkeypatch.setenv(name, value)

    @property
    def store(self):
        """The machine's store. Reading this property activates the machine."""
        self.activate()
        return sync.open_store(self.directory)

    @cached_property
    def nb(self):
        """The machine's notebook. The first access starts its kernel."""
        self._notebook.env |= self.environment
        self.startup_output = self._notebook.start("from uploads import wait_until_uploaded").text
        return self._notebook

    def save_and_upload(self, name, **values):
        """Save `values` as `name`, and return whether the upload succeeded."""
        self.activate()
        nbcheckpoint.save(name, **values)
        return self.wait_for_uploads()

    def load_values(self, name):
        self.activate()
        return nbcheckpoint.load(name)

    def wait_for_uploads(self):
        """Return whether all queued uploads succeeded."""
        flushing.wait_until_limits_enforced()
        flushing.wait_until_flushed()
        return sync.require_replica(self.store).wait_for_uploads()

    def run_command(self, *arguments):
        """Run `nbcheckpoint ARGUMENTS` in this process, and return its standard output."""
        self.activate()
        with redirect_stdout(io.StringIO()) as output:
            run_command(arguments, CommandContext(self.directory), "nbcheckpoint")
        return output.getvalue()

    def run_script(self, code):
        return subprocess.run(
            [sys.executable, "-c", dedent(code)],
            cwd=self.directory,
            env=self._notebook.env | self.environment,
            capture_output=True,
            text=True,
            timeout=60,
        )

    def list_local_manifests(self):
        """Return the sorted directory names of the checkpoints whose data is on this machine."""
        paths = self.directory.glob("*/*/checkpoints/*/*/manifest.json")
        return sorted(path.parent.name for path in paths)

    def read_stored_bytes(self):
        """Return all paths and file contents on this machine, concatenated."""
        root = self.directory.parent
        directories = (os.fsencode(directory) for directory, *_ in os.walk(root))
        files = (bytes(path) + data for path, data in read_files(root).items())
        return b"".join([*directories, *files])

    def close(self):
        self._notebook.kill()
        flushing.wait_until_limits_enforced()
        # Keep retries, and the warning of an upload that is still running, out of later tests.
        for (store_root, *_), store_replica in replica._replicas.items():
            if store_root.is_relative_to(self.directory):
                store_replica.uploader.queue._run_task = lambda _: 0.0
                store_replica.circuit_breaker._add_failure_warning = lambda *_, **__: None
