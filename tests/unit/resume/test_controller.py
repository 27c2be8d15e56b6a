from nbcheckpoint.errors import CheckpointPaused, RequirementFailed
from tests.unit.resume.harness import SUM_LOOP, run_cell


def test_false_requirement_stops_the_run_and_keeps_the_last_snapshot(notebook):
    outcome = run_cell(notebook, SUM_LOOP, every_items=1, require="total < 3")
    snapshot = outcome.execution.resumable_snapshot
    assert isinstance(outcome.error, RequirementFailed)
    assert snapshot.id in str(outcome.error)
    assert snapshot.manifest.position["done"] == 2


def test_pause_is_raised_again_after_a_bare_except(notebook):
    source = "try:\n    for x in range(3): abs(x)\nexcept: pass\nis_finished = True"
    assert isinstance(run_cell(notebook, source, pause_after=1).error, CheckpointPaused)
    assert "is_finished" not in notebook.variables


def test_run_that_cannot_be_resumed_is_not_paused(notebook):
    source = """
        import os
        from contextlib import chdir
        os.makedirs("work", exist_ok=True)
        with chdir("work"):
            for x in range(2):
                abs(x)
    """
    outcome = run_cell(notebook, source, pause_after=1)
    assert outcome.error is None
    assert outcome.warnings["pause"].startswith("not paused")
