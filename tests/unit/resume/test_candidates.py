import pytest

from nbcheckpoint.errors import CheckpointError
from tests.unit.resume.harness import SUM_LOOP, adopt_latest, look_up_cell, run_cell

SOURCE = "for x in range(count):\n    results.append(x)"


@pytest.fixture
def snapshot(notebook):
    notebook.execute("count = 4; results = []")
    return run_cell(notebook, SOURCE, pause_after=2).execution.latest_checkpoint


def test_input_that_the_run_itself_mutated_still_matches(notebook, snapshot):
    (candidate,) = look_up_cell(notebook, SOURCE).resume_candidates
    assert candidate.checkpoint.id == snapshot.id
    run_cell(notebook, SOURCE)
    assert notebook.variables["results"] == [0, 1, 2, 3]


@pytest.mark.parametrize("change", ["count = 5", "results.append(9)"])
def test_snapshot_of_other_inputs_can_only_be_adopted(notebook, snapshot, change):
    notebook.execute(change)
    miss = look_up_cell(notebook, SOURCE)
    assert miss.resume_candidates == []
    assert "adopt cell" in miss.hint


def test_forced_run_ignores_the_snapshot_of_an_unforced_one(notebook, snapshot):
    assert look_up_cell(notebook, SOURCE, force=True).resume_candidates == []


def test_corrupt_resume_state_is_reported(notebook, snapshot):
    path = snapshot.path / "resume.json"
    path.unlink()
    path.write_text("{}")
    miss = look_up_cell(notebook, SOURCE)
    assert miss.resume_candidates == []
    assert miss.reason.message.startswith("it could not resume: its checkpoint is")


def test_finished_loop_continues_with_its_new_items(notebook, capsys):
    adopt_latest(notebook, run_cell(notebook, SUM_LOOP))
    notebook.restart()
    assert run_cell(notebook, SUM_LOOP.replace("range(4)", "range(6)")).error is None
    assert notebook.variables["total"] == 15
    assert capsys.readouterr().out.split() == list("012345")


def test_edited_loop_body_applies_to_the_remaining_items(notebook):
    adopt_latest(notebook, run_cell(notebook, SUM_LOOP, pause_after=2))
    assert run_cell(notebook, SUM_LOOP.replace("+= x", "+= 10 * x")).error is None
    assert notebook.variables["total"] == 51


def test_adoption_is_refused_if_the_loop_was_removed(notebook):
    adopt_latest(notebook, run_cell(notebook, SUM_LOOP, pause_after=2))
    error = run_cell(notebook, "total = -1").error
    assert isinstance(error, CheckpointError)
    assert "no longer exists" in str(error)
    assert notebook.variables["total"] == 1
