import os
from pathlib import Path

from nbcheckpoint.tracking.worker_log import WorkerEventLog


def test_worker_event_is_handled_once_in_the_parent():
    events = []
    parent = WorkerEventLog()
    parent.forward_to_parent(events.append)
    parent.ensure_directory()
    directory = parent.directory
    report = WorkerEventLog(directory).forward_to_parent([].append)
    report("a")
    report("a")
    Path(directory, "other").write_text('["append", "incompl')
    assert events == []
    parent.read_events()
    parent.read_events()
    assert events == ["a"]
    parent.close()
    report("b")  # The worker has outlived the run.
    assert not os.path.exists(directory)
