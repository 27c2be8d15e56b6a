from nbcheckpoint.remote import upload_queue
from nbcheckpoint.remote.upload_queue import UploadQueue


def test_throttled_task_runs_once_and_after_an_urgent_one():
    finished_tasks = []

    def run_task(task):
        finished_tasks.append(task)
        return 0.0

    queue = UploadQueue(run_task, on_error=finished_tasks.append)
    for task in ("throttled", "urgent"):
        queue.throttle_task(task, 10**12)
    queue.add_task("throttled")
    queue.add_task("throttled")
    queue.add_task("urgent", is_urgent=True)
    assert queue.wait_until_empty()
    assert finished_tasks == ["urgent", "throttled"]


def test_failed_task_ends_the_wait_and_is_retried(monkeypatch):
    monkeypatch.setattr(upload_queue, "INITIAL_RETRY_DELAY_SECONDS", 30)
    errors = []

    def fail_once(task):
        if not errors:
            raise OSError("connection lost")
        return 0.0

    queue = UploadQueue(fail_once, errors.append)
    queue.throttle_task("series", 10**12)
    queue.add_task("series")
    assert not queue.wait_until_empty()
    assert queue.is_failing
    assert queue.wait_until_empty()
    assert not queue.is_failing
    assert list(map(str, errors)) == ["connection lost"]
