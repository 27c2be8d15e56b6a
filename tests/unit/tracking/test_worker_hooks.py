import os
import pickle
from multiprocessing.pool import Pool
from pathlib import Path

from nbcheckpoint.tracking.files.tracker import FileTracker
from nbcheckpoint.tracking.inputs import format_keys
from nbcheckpoint.tracking.worker_hooks import create_worker_hooks
from nbcheckpoint.tracking.worker_log import WorkerEventLog


def read_text(path):
    return Path(path).read_text()


def get_task_rewriter(worker_log):
    hooks = create_worker_hooks(os.getcwd() + os.sep, worker_log)
    return next(hook.rewrite_arguments for hook in hooks if hook.name == "Pool.apply_async")


def test_pool_task_reports_its_reads(digests):
    Path("a").write_text("text")
    worker_log = WorkerEventLog()
    files = FileTracker(digests, lambda _: False, worker_log)
    _, task = get_task_rewriter(worker_log)((Pool, read_text))
    assert pickle.loads(pickle.dumps(task))("a") == "text"
    worker_log.read_events()
    worker_log.close()
    assert format_keys(files.inputs) == ["file:a"]


def test_task_that_is_passed_by_keyword_is_untracked():
    worker_log = WorkerEventLog()
    assert get_task_rewriter(worker_log)((Pool,)) == (Pool,)
    assert worker_log.untracked_worker == "a pool task that is passed by keyword"
