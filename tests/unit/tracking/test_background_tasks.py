import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import SimpleNamespace

from nbcheckpoint.tracking.background_tasks import BackgroundMutationMonitor, UnfinishedTaskMonitor
from nbcheckpoint.tracking.dispatcher import subscribe


@contextmanager
def run_user_thread():
    started, released = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (started.set(), released.wait()))
    thread.start()
    started.wait()
    try:
        yield
    finally:
        released.set()
        thread.join()


def test_only_a_new_thread_is_unfinished_work():
    with run_user_thread():
        monitor = UnfinishedTaskMonitor()
        assert not monitor.has_unfinished_tasks()
        with run_user_thread():
            assert monitor.has_unfinished_tasks()
        assert not monitor.has_unfinished_tasks()


def test_future_of_a_library_function_is_not_user_code():
    monitor, released = UnfinishedTaskMonitor(), threading.Event()
    with closing(subscribe(monitor.create_hooks())), ThreadPoolExecutor(1) as pool:
        pool.submit(released.wait)
        results = monitor.has_unfinished_tasks(), monitor.has_unfinished_tasks(only_user_code=True)
        released.set()
    assert results == (True, False)
    assert not monitor.has_unfinished_tasks()


def test_variables_stay_shared_for_one_poll_after_the_thread_ends():
    monitor = BackgroundMutationMonitor()
    with run_user_thread():
        monitor.poll({"rows": SimpleNamespace(is_mutable=True, has_handle=False)})
    assert monitor.poll({}) == ({"rows"}, True)
    assert monitor.shared_variables == set()
