import sys

import pytest

from nbcheckpoint.tracking.files.library_source import LibraryFileSource
from nbcheckpoint.tracking.hooks import HookedCall


class EventCollector(list):
    def record(self, event):
        self.append((event.path, event.operation.name))

    def record_named_files(self, value):
        pass


def simulate_call(module, name, /, *arguments, **keywords):
    """Return the file events and the variable names that a library function's hook reports."""
    events, variable_names = EventCollector(), []
    hooks = LibraryFileSource(events, variable_names.append, lambda _: None).create_hooks()
    (hook,) = (hook for hook in hooks if (hook.module, hook.name) == (module, name))
    hook.observer(HookedCall(arguments, keywords, sys._getframe()))
    return events, variable_names


@pytest.mark.parametrize(
    ("arguments", "keywords", "expected"),
    [
        ((object(), "a.h5"), {}, [("a.h5", "UPDATE")]),
        ((object(), "a.h5", "w"), {}, [("a.h5", "WRITE")]),
        ((object(),), {"mode": "w", "name": "a.h5"}, [("a.h5", "WRITE")]),
        ((object(), "s3://bucket/a.h5"), {}, []),
    ],
)
def test_path_and_mode_are_found(arguments, keywords, expected):
    assert simulate_call("h5py", "File.__init__", *arguments, **keywords)[0] == expected


def test_sidecar_files_are_read_too():
    events, _ = simulate_call("SimpleITK", "ReadImage", "a.mhd")
    assert [path for path, _ in events] == ["a.mhd", "a.raw", "a.zraw"]


def test_sql_names_variables_and_files():
    query = "COPY (SELECT * FROM frame JOIN 'in.csv' WHERE x = 'text') TO 'out.csv'"
    events, variable_names = simulate_call("duckdb", "sql", query)
    assert events == [("in.csv", "READ_TREE"), ("out.csv", "WRITE")]
    assert "frame" in variable_names
