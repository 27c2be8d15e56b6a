"""Thread pools and limits while Python exits, and in a forked child."""

import os
import subprocess
import sys
import textwrap

import pytest

requires_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows has no fork")


def run_script(source):
    """Run `source` in a new interpreter, and return the words that it printed."""
    command = [sys.executable, "-u", "-W", "ignore", "-c", textwrap.dedent(source)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert process.stderr == ""
    return process.stdout.split()


def test_pool_runs_tasks_in_order_from_an_exit_handler():
    output = run_script("""
        from nbcheckpoint import background

        pool = background.ThreadPool("test", 1)

        @background.register_exit_handler
        def submit_tasks():
            background.start_timer("test", 3600, print).cancel()
            pool.submit(print, "second").result()
            print(type(pool.submit(int, "x").exception()).__name__)

        pool.submit(print, "first")
    """)
    assert output == ["first", "second", "ValueError"]


@requires_fork
def test_forked_child_has_working_pools_and_locks():
    output = run_script("""
        import os, threading
        from nbcheckpoint import background

        pool = background.ThreadPool("test", 1)
        pool.submit(int).result()
        lock = threading.Lock()
        background.register_fork_lock(lock)
        background.register_fork_reset(lambda: print("reset"))
        if os.fork() == 0:
            print(pool.submit(int, "7").result(timeout=60), lock.locked())
            os._exit(0)
        os.wait()
        print(lock.locked())
    """)
    assert output == ["reset", "7", "False", "False"]


@requires_fork
def test_forked_child_inherits_no_alarm_and_no_recursion_cap_of_another_thread():
    output = run_script("""
        import os, signal, sys, threading
        from nbcheckpoint import background, timeouts

        sys.setrecursionlimit(10_000)
        entered = threading.Event()

        def hold_limit():
            with timeouts.limit_time_and_recursion(bool):
                entered.set()
                threading.Event().wait()

        background.start_thread("test", hold_limit)
        entered.wait()
        with timeouts.raise_after(3600, TimeoutError):
            if os.fork() == 0:
                print(sys.getrecursionlimit(), signal.getsignal(signal.SIGALRM).name)
                os._exit(0)
        os.wait()
        print(sys.getrecursionlimit())
    """)
    assert output == ["10000", "SIG_DFL", "4000"]
