"""The paths that user code passes to a library are inputs, without the system's file events."""

import importlib
import os
from contextlib import closing
from pathlib import Path

import pytest
from PIL import Image

from nbcheckpoint.tracking.dispatcher import subscribe
from nbcheckpoint.tracking.files.argument_source import PATH_ARGUMENT_EVENT, monitor_calls
from nbcheckpoint.tracking.files.command_source import CommandFileSource
from nbcheckpoint.tracking.inputs import format_keys

MODULE = """
import ctypes, json, os, pathlib
import xxhash
from pyarrow import fs

ROOT = "data"
files = fs.LocalFileSystem()
calls = []

def make_path():
    calls.append(1)
    return "data/07.bin"

def run(index):
    {}
"""


@pytest.fixture
def run_statement(file_tracker, write_module):
    def run_statement(statement):
        os.mkdir("data")
        Path("data/07.bin").write_text("1")
        write_module("caller", MODULE.format(statement))
        module = importlib.import_module("caller")
        monitor_calls([module.run])
        subscription = subscribe((), CommandFileSource(file_tracker).create_audit_listeners())
        try:
            module.run(7)
        finally:
            subscription.close()
        assert len(module.calls) == statement.count("make_path")
        return sorted(format_keys(file_tracker.collect_inputs(set(), is_partial=False).inputs))

    return run_statement


@pytest.mark.parametrize(
    "statement",
    [
        "ctypes.CDLL(None).access(make_path().encode(), 0)",
        "files.open_input_file(f'{ROOT}/{index:02}.bin').close()",
        "files.open_input_file(path=os.path.join(ROOT, '%02d.bin' % index)).close()",
        "root = pathlib.Path(ROOT); files.get_file_info(str(root / '07.bin'))",
        "[files.get_file_info(\n            path) for path in [make_path()]]",
    ],
)
def test_file_argument_is_an_input(run_statement, statement):
    assert run_statement(statement) == ["file:data/07.bin"]


def test_created_file_is_an_output(run_statement):
    assert run_statement("files.open_output_stream(f'{index}.bin').close()") == ["wrote:7.bin"]


def test_directory_argument_is_listed(run_statement):
    assert run_statement("fs.FileSelector(ROOT)") == ["listing:data"]


@pytest.mark.parametrize(
    "statement", ["json.dumps(make_path())", "xxhash.xxh32(b'example.org')", "fs.FileSelector('.')"]
)
def test_other_arguments_are_not_inputs(run_statement, statement):
    assert run_statement(statement) == []


def test_path_of_a_with_statement_is_reported_once(run_statement):
    Image.new("L", (1, 1)).save("a.png")
    paths = []
    listeners = {PATH_ARGUMENT_EVENT: lambda arguments, _: paths.extend(arguments)}
    with closing(subscribe((), listeners)):
        run_statement("from PIL import Image\n    with Image.open('a.png'): pass")
    assert paths == ["a.png"]
