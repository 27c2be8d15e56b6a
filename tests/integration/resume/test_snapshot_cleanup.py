"""Snapshots of a completed run are removed with its result, so that no later run resumes them."""

CELL = """
    %%checkpoint fit --force --every 1
    for i in range(3):
        loss = work(i) or (float("nan") if i else 0.5)
"""
FLUSH = "from nbcheckpoint.storage import flushing\nflushing.wait_until_flushed()"


def test_forced_run_does_not_resume_a_completed_run(nb):
    """The snapshot from before the NaN is kept, as snapshots are after a kill before the flush."""
    for _ in range(3):
        assert nb.run(CELL).work == ["0", "1", "2"]
        nb.run(FLUSH)
