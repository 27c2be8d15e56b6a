from nbcheckpoint.storage.manifest import CheckpointKind
from tests.unit.resume.harness import SUM_LOOP, run_cell


def list_snapshots(notebook, outcome):
    versions = notebook.store.list_versions(outcome.execution.latest_checkpoint.series)
    return [version for version in versions if version.kind is CheckpointKind.SNAPSHOT]


def test_each_snapshot_replaces_the_previous_one_and_the_result_replaces_all(notebook):
    paused = run_cell(notebook, SUM_LOOP, every_items=1, pause_after=3)
    assert [
        snapshot.manifest.position["done"] for snapshot in list_snapshots(notebook, paused)
    ] == [3]
    finished = run_cell(notebook, SUM_LOOP)
    assert list_snapshots(notebook, finished) == []
    run_ids = {
        outcome.execution.latest_checkpoint.manifest.run_id for outcome in (paused, finished)
    }
    assert len(run_ids) == 1


def test_last_snapshot_before_a_nan_is_kept(notebook):
    source = "for text in ['1', '2', 'nan', 'nan']:\n    loss = float(text)"
    outcome = run_cell(notebook, source, every_items=1)
    (snapshot,) = list_snapshots(notebook, outcome)
    assert snapshot.manifest.position["done"] == 2
    assert snapshot.id in outcome.warnings["nan"]
