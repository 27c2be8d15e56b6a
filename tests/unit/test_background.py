"""Threads, timers and thread pools."""

import threading
from queue import SimpleQueue

import pytest

from nbcheckpoint import background


def test_started_thread_is_a_background_daemon():
    results = SimpleQueue()

    def report_identity():
        results.put((background.is_background_thread(), background.is_main_thread()))

    thread = background.start_thread("test", report_identity)
    assert results.get(timeout=30) == (True, False)
    assert thread.daemon
    assert background.is_background_thread(thread)


def test_other_threads_are_not_background_threads():
    assert not background.is_background_thread()
    assert not background.is_background_thread(threading.Thread())


def test_pool_runs_tasks_on_background_threads():
    with background.ThreadPool("test", 2) as pool:
        assert pool.submit(background.is_background_thread).result()


def test_closed_pool_rejects_tasks_unless_python_is_exiting():
    pool = background.ThreadPool("test", 1)
    pool.shutdown()
    with pytest.raises(RuntimeError):
        pool.submit(int)


def test_timer_fires():
    fired = threading.Event()
    background.start_timer("test", 0.001, fired.set)
    assert fired.wait(30)


def test_cancelled_timer_does_not_fire():
    calls = []
    background.start_timer("cancelled", 3600, lambda: calls.append(1)).cancel()
    assert calls == []
    assert "nbcheckpoint-cancelled" not in {thread.name for thread in threading.enumerate()}


def test_periodic_calls_end_with_the_block():
    threads = SimpleQueue()
    with background.call_periodically(
        "test", 0.001, lambda: threads.put(threading.current_thread())
    ):
        thread = threads.get(timeout=30)
        assert threads.get(timeout=30) is thread
    assert not thread.is_alive()
