import threading

import pytest

from nbcheckpoint.tracking import background_tasks


@pytest.fixture(autouse=True)
def hide_earlier_threads(monkeypatch):
    """Hide the threads of other tests, which would count as the notebook's background work."""
    earlier_threads = set(threading.enumerate())
    get_thread_frames = background_tasks.get_thread_frames

    def get_own_frames():
        hidden_ids = {thread.ident for thread in earlier_threads if thread.is_alive()}
        hidden_ids.discard(threading.get_ident())
        return {key: frame for key, frame in get_thread_frames().items() if key not in hidden_ids}

    monkeypatch.setattr(background_tasks, "get_thread_frames", get_own_frames)
