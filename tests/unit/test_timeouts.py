"""Nested time limits and the recursion cap."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import pytest

from nbcheckpoint import timeouts
from nbcheckpoint.errors import ReasonCode, UnsupportedObjectError
from nbcheckpoint.timeouts import limit_time_and_recursion, raise_after

pytestmark = [
    pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="Windows has no SIGALRM"),
    # By default pytest-timeout occupies the timer under test.
    pytest.mark.timeout(60, method="thread"),
]


class OuterTimeout(BaseException):
    pass


class InnerTimeout(BaseException):
    pass


def is_library(module_name):
    return module_name != __name__


def loop_forever():
    while True:
        pass


@pytest.fixture(autouse=True)
def assert_timer_is_released(monkeypatch):
    monkeypatch.setattr(timeouts, "_SAMPLE_INTERVAL_SECONDS", 0.005)
    monkeypatch.setattr(timeouts, "USER_CODE_TIMEOUT", 0.02)
    handler = signal.getsignal(signal.SIGALRM)
    yield
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)
    assert signal.getsignal(signal.SIGALRM) is handler


@pytest.fixture
def high_recursion_limit():
    original_limit = sys.getrecursionlimit()
    sys.setrecursionlimit(10_000)
    yield
    sys.setrecursionlimit(original_limit)


def test_inner_limit_expires_first():
    with raise_after(3600, OuterTimeout):
        with pytest.raises(InnerTimeout), raise_after(0.01, InnerTimeout):
            loop_forever()
        assert signal.getitimer(signal.ITIMER_REAL)[0] > 3000


def test_outer_limit_expires_inside_an_inner_block():
    with (
        pytest.raises(OuterTimeout),
        raise_after(0.01, OuterTimeout),
        raise_after(3600, InnerTimeout),
    ):
        loop_forever()


def test_user_code_times_out_inside_another_limit():
    with (
        pytest.raises(UnsupportedObjectError, match="loop_forever did not end") as error_info,
        raise_after(3600, OuterTimeout),
        limit_time_and_recursion(is_library),
    ):
        loop_forever()
    assert error_info.value.reason.code is ReasonCode.TIMEOUT


def test_library_code_does_not_time_out():
    with (
        pytest.raises(OuterTimeout),
        raise_after(0.1, OuterTimeout),
        limit_time_and_recursion(lambda module_name: True),
    ):
        loop_forever()


def test_timer_of_the_user_is_not_replaced():
    signal.setitimer(signal.ITIMER_REAL, 3600)
    try:
        with raise_after(0, InnerTimeout):
            assert signal.getitimer(signal.ITIMER_REAL)[0] > 3000
        assert signal.getitimer(signal.ITIMER_REAL)[0] > 3000
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def test_other_threads_set_no_timer():
    def get_timer_inside_block():
        with raise_after(3600, InnerTimeout):
            return signal.getitimer(signal.ITIMER_REAL)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(get_timer_inside_block).result() == (0, 0)


def test_overlapping_blocks_restore_the_recursion_limit(high_recursion_limit):
    entered = threading.Event()
    may_exit = threading.Event()

    def hold_limit():
        with limit_time_and_recursion(is_library):
            entered.set()
            may_exit.wait()

    thread = threading.Thread(target=hold_limit, daemon=True)
    with limit_time_and_recursion(is_library):
        thread.start()
        entered.wait()
    limit_during_overlap = sys.getrecursionlimit()
    may_exit.set()
    thread.join()
    assert limit_during_overlap == 4000
    assert sys.getrecursionlimit() == 10_000


def test_recursion_limit_set_inside_the_block_is_kept(high_recursion_limit):
    with limit_time_and_recursion(is_library):
        sys.setrecursionlimit(5000)
    assert sys.getrecursionlimit() == 5000


def test_time_limit_waits_for_an_import_to_finish(tmp_path, monkeypatch):
    # The import continues after the signal of the expired limit has arrived.
    (tmp_path / "slow_module.py").write_text("import signal\nsignal.pause()\n")
    monkeypatch.syspath_prepend(tmp_path)

    def import_and_loop():
        import_module("slow_module")
        loop_forever()

    with pytest.raises(OuterTimeout), raise_after(0.1, OuterTimeout):
        import_and_loop()
    assert sys.modules.pop("slow_module", None) is not None
