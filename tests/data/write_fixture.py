"""Write a store with a released commit: `python tests/data/write_fixture.py format_3`.

The argument is a key of `fixture_cells.FIXTURES`; for a new release, first add an entry with its
commit and cells. Only the `nbcheckpoint` package comes from that commit. The kernel driver is that
of the working tree. Use a virtual environment with a Python version that the commit supports and
with its test libraries. The stores of formats 1 to 3 were written on Python 3.13.

Write a store once, when its format is released: it represents the data that users have.
"""

import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib import import_module
from pathlib import Path

from fixture_cells import FIXTURES, write_project_files

DATA_DIRECTORY = Path(__file__).parent
SET_HOST_NAME = "__import__('platform').node = lambda: 'example'"


def extract_package(commit, directory):
    command = ["git", "archive", commit, "nbcheckpoint"]
    archive = subprocess.check_output(command, cwd=DATA_DIRECTORY.parents[1])
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(directory, filter="data")


def write_store(name, directory):
    commit, notebooks = FIXTURES[name]
    release, project, home = directory / "release", directory / "project", directory / "home"
    extract_package(commit, release)
    project.mkdir()
    home.mkdir()
    write_project_files(project)
    # The store records the path of `probe`, so a copy keeps the clone's path out of it.
    sys.path.insert(
        0, str(shutil.copytree(DATA_DIRECTORY.parent / "support", directory / "support"))
    )
    os.environ.update(PYTHONPATH=str(release), LOGNAME="example")
    for notebook_name, cells in notebooks.items():
        notebook = import_module("notebook_driver").Notebook(project, home, notebook_name)
        notebook.env["NBCHECKPOINT_SECRET"] = "released"
        try:
            notebook.start(SET_HOST_NAME)
            for cell in cells:
                result = notebook.try_run(cell)
                if result.text:
                    print(result.text)
                is_paused = "--pause-after" in cell and "CheckpointPaused" in str(result.error)
                if result.died or (result.error and not is_paused):
                    sys.exit(f"This cell of {notebook_name} failed ({result.error}):\n{cell}")
            # Wait for the background threads that flush checkpoints and delete replaced ones.
            notebook.run("__import__('time').sleep(2)")
        finally:
            notebook.kill()
    shutil.rmtree(DATA_DIRECTORY / name, ignore_errors=True)
    ignore = shutil.ignore_patterns(".gitignore", "digests")
    shutil.copytree(project / ".nbcheckpoint", DATA_DIRECTORY / name, ignore=ignore)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_store(sys.argv[1], Path(temporary_directory))
