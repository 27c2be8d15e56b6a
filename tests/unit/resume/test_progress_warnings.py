import pytest

from nbcheckpoint.errors import ReasonCode
from nbcheckpoint.resume.progress_warnings import ProgressWarnings
from nbcheckpoint.resume.snapshot_history import SnapshotHistory
from nbcheckpoint.storage import flushing
from nbcheckpoint.storage.manifest import CheckpointStatus
from tests.unit.resume.harness import look_up_cell

POSITION = {"text": "its start", "done": None, "total": None}


@pytest.fixture
def history(notebook):
    return SnapshotHistory(notebook.make_request("fit()"))


@pytest.fixture
def messages():
    return []


@pytest.fixture
def warnings(history, messages):
    return ProgressWarnings(history, lambda _, text: text and messages.append(text))


def test_long_statement_is_reported_once_with_a_remedy(warnings, messages):
    warnings.record_tick(4, is_in_loop=False, is_pausing=False)
    warnings.record_tick(30, is_in_loop=True, is_pausing=False)
    assert messages == []
    for seconds in (6, 7, 0, 6):
        warnings.record_tick(seconds, is_in_loop=False, is_pausing=False)
    (message,) = messages
    assert message.startswith("progress is not being saved")
    assert "@nbcheckpoint.step" in message


def test_heartbeat_says_why_the_run_cannot_pause(warnings, history, messages):
    for _ in range(2):
        warnings.record_unresumable_snapshot("`sock` cannot be saved", is_pausing=False)
    history.write_heartbeat(POSITION)
    assert history.run_files.read_state().pause_obstacle == "`sock` cannot be saved"
    assert len(messages) == 1
    warnings.record_resumable_snapshot()
    assert not history.pause_obstacle


def test_run_that_died_without_a_snapshot_is_reported_as_lost(notebook, history):
    history.write_heartbeat(POSITION)
    history.write_start_record("it had no checkpoint")
    flushing.wait_until_flushed()
    assert look_up_cell(notebook, "fit()").reason.code is ReasonCode.NO_CHECKPOINT  # It still runs.
    history.run_files.write_heartbeat(POSITION, CheckpointStatus.INTERRUPTED)
    assert str(look_up_cell(notebook, "fit()")).startswith("its last run was lost")
    assert look_up_cell(notebook, "predict()").reason.code is ReasonCode.NO_CHECKPOINT
