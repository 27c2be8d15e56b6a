import os
import sys
from pathlib import Path

import pytest

from nbcheckpoint.tracking.files.command_source import CommandFileSource
from nbcheckpoint.tracking.inputs import format_keys


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("sort <a.txt|head", ["file:a.txt"]),
        ("tool --input=a.txt 'data/b c.txt'", ["file:a.txt", "file:data/b c.txt"]),
        ("python -c \"open('a.txt'); os.path\"", ["file:a.txt"]),
        ("ls data", ["listing:data"]),
        ("cat data/*", ["file:data/b c.txt", "glob:g data/*"]),
        ("test -e done.flag", ["file:done.flag"]),
        ("echo 1 > a.txt 2>/dev/null", ["wrote:a.txt"]),
        ("curl --key=abc.def https://example.org/a.csv user@example.org / /tmp", []),
        ("psql -c 'select * from data'", []),
    ],
)
def test_paths_in_a_command_are_recorded(file_tracker, command, expected):
    os.mkdir("data")
    Path("a.txt").touch(), Path("data/b c.txt").touch()
    listener = CommandFileSource(file_tracker).create_audit_listeners()["os.system"]
    listener((command,), sys._getframe())
    inputs = file_tracker.collect_inputs(set(), is_partial=False).inputs
    assert sorted(format_keys(inputs)) == expected


def test_directory_that_a_command_writes_to_is_not_an_input(file_tracker):
    os.makedirs("job/out")
    listener = CommandFileSource(file_tracker).create_audit_listeners()["subprocess.Popen"]
    listener(("tool", ["tool", "out", "result.bin"], "job", None), sys._getframe())
    Path("job/out/part").touch(), Path("job/result.bin").touch()
    inputs = file_tracker.collect_inputs(set(), is_partial=False).inputs
    assert format_keys(inputs) == ["wrote:job/result.bin"]
