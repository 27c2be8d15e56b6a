import json
import time

import pytest

from nbcheckpoint.storage.manifest import CheckpointStatus
from nbcheckpoint.storage.run_state import RunFiles

from .factories import POSITION


@pytest.fixture
def run_files(tmp_path):
    return RunFiles(tmp_path, "a" * 10)


@pytest.mark.parametrize(
    ("changes", "age", "expected"),
    [
        ({}, 60, CheckpointStatus.RUNNING),
        ({}, 3700, CheckpointStatus.INTERRUPTED),
        ({"pid": 999_999_999}, 0, CheckpointStatus.INTERRUPTED),
        ({"host": "other host"}, 0, CheckpointStatus.RUNNING),
        ({"host": "other host"}, 60, CheckpointStatus.INTERRUPTED),
        ({"status": "paused"}, 0, CheckpointStatus.PAUSED),
        ({"position": None}, 0, CheckpointStatus.INTERRUPTED),
    ],
)
def test_status_follows_from_the_heartbeat(run_files, changes, age, expected):
    run_files.write_heartbeat(POSITION)
    (path,) = run_files.directory.glob("*.run")
    fields = json.loads(path.read_text())
    assert fields.keys() == {"status", "position", "time", "host", "pid"}
    path.write_text(json.dumps(fields | changes | {"time": time.time() - age}))
    assert run_files.read_state().status is expected


def test_a_pause_request_is_taken_once(run_files):
    run_files.request_pause()
    assert [run_files.take_pause_request(), run_files.take_pause_request()] == [True, False]


def test_logs_are_read_back_until_they_are_removed(run_files):
    for name in "xy":
        run_files.append_write_log([name, True])
        run_files.mark_suspect(name)
    assert run_files.read_write_log() == [["x", True], ["y", True]]
    assert run_files.read_suspect_ids() == ["x", "y"]
    run_files.remove_files()
    assert (run_files.read_write_log(), run_files.read_suspect_ids()) == ([], [])
