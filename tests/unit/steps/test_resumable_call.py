"""Calls of a step that resume from a snapshot."""

import json
from functools import partial
from pathlib import Path
from textwrap import dedent

import pytest

from nbcheckpoint.cache.context import CacheOptions
from nbcheckpoint.resume.schedule import SnapshotSchedule
from tests.unit.resume.harness import register_source

SOURCE = """
    import json, sys
    from pathlib import Path
    @step
    def fill_files():
        for n in range(4):
            path = Path('items')
            path.write_text(json.dumps(json.loads(path.read_text()) + [n]))
            work(n)
            assert n < sys.__dict__['item_limit']
"""


def test_writes_after_the_first_snapshot_are_rolled_back(main, monkeypatch):
    create_schedule = partial(SnapshotSchedule, options=CacheOptions(every_items=1))
    monkeypatch.setattr("nbcheckpoint.resume.runtime.SnapshotSchedule", create_schedule)
    monkeypatch.setattr("sys.item_limit", 2, raising=False)
    Path("items").write_text("[]")
    source = dedent(SOURCE)
    exec(compile(source, register_source(source), "exec"), main.namespace)
    with pytest.raises(AssertionError):
        main.run("fill_files()")
    monkeypatch.setattr("sys.item_limit", 9)
    assert main.run("fill_files()") == [2, 3]
    assert json.loads(Path("items").read_text()) == [0, 1, 2, 3]
