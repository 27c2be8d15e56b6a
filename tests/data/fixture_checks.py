"""Helpers for the tests of stores that earlier releases wrote."""

import shutil
from pathlib import Path

from tests.data.fixture_cells import write_project_files

DATA_DIRECTORY = Path(__file__).parent


def open_store(notebook, fixture_name, notebook_name="analysis.ipynb"):
    """Copy a store into the notebook's directory, and start a kernel that trusts its signer."""
    shutil.copytree(DATA_DIRECTORY / fixture_name, notebook.directory / ".nbcheckpoint")
    write_project_files(notebook.directory)
    notebook.name = notebook_name
    notebook.env["NBCHECKPOINT_SECRET"] = "released"
    notebook.start()


def assert_expressions(notebook, expected):
    """Evaluate the keys of `expected` in order, and compare the `repr` of each with its value's."""
    actual = {}
    for expression in expected:
        result = notebook.try_run(f"print(repr(({expression})), end='')")
        assert not result.died, f"the kernel died in `{expression}`"
        streams = (message["content"] for message in result.messages)
        stdout = "".join(stream["text"] for stream in streams if stream.get("name") == "stdout")
        actual[expression] = result.error or stdout
    mismatches = [
        f"`{expression}` is {actual[expression]}, expected {value!r}"
        for expression, value in expected.items()
        if actual[expression] != repr(value)
    ]
    assert not mismatches, "\n".join(mismatches)
