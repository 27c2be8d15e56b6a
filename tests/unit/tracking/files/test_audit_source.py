import glob
import os
from contextlib import closing
from pathlib import Path

import pytest

from nbcheckpoint.tracking.dispatcher import subscribe
from nbcheckpoint.tracking.files.audit_source import AuditFileSource
from nbcheckpoint.tracking.files.tracker import FileTracker
from nbcheckpoint.tracking.inputs import format_keys
from nbcheckpoint.tracking.worker_log import WorkerEventLog


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("open(b'a').close()", {"file:a"}),
        ("open('b', 'w').close()", {"wrote:b"}),
        ("open('a', 'a+').close()", {"file:a", "wrote:a"}),
        ("os.path.exists('b')", {"file:b"}),
        ("os.path.isfile('b.ipynb')", {"present:b.ipynb"}),
        ("os.listdir()", {"listing:."}),
        ("glob.glob('*', include_hidden=True)", {"glob:G *"}),
        ("list(Path().rglob('a'))", {'glob:p [".", "**/a"]'}),
        ("os.rename('a', 'b')", {"wrote:a", "wrote:b"}),
        ("os.rename('a', 'b'); open('b').close()", {"file:a", "wrote:a", "wrote:b"}),
        ("os.utime('a', (0, 0))", {"modified:a"}),
        ("[os.stat('b', dir_fd=fd) for *_, fd in os.fwalk('data')]", {"file:data/b", "file:data"}),
        ("os.chdir('data'); open('../a').close()", {"file:data/../a"}),
    ],
)
def test_statement_yields_inputs(digests, namespace, statement, expected):
    Path("a").touch()
    Path("data").mkdir()
    Path("data/b").touch()
    file_tracker = FileTracker(digests, lambda _: False, WorkerEventLog())  # after their creation
    source = AuditFileSource(file_tracker)
    with closing(subscribe(source.create_hooks(), source.create_audit_listeners())):
        exec(statement, namespace | {"os": os, "glob": glob, "Path": Path})
    assert set(format_keys(file_tracker.collect_inputs(set(), is_partial=False).inputs)) == expected
