"""Detecting and deferring SIGINT."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from nbcheckpoint.interrupts import add_interrupt_listener, defer_interrupts


@pytest.fixture(autouse=True)
def default_handler():
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def test_listener_is_called_before_the_interrupt_is_raised():
    events = []
    remove_listener = add_interrupt_listener(lambda: events.append("interrupt"))
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    remove_listener()
    assert events == ["interrupt"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_deferred_interrupts_are_delivered_once_after_the_block():
    events = []
    signal.signal(signal.SIGINT, lambda *_: events.append("interrupt"))
    with defer_interrupts():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        events.append("end of block")
    assert events == ["end of block", "interrupt"]


def test_handler_installed_by_user_code_is_kept():
    remove_listener = add_interrupt_listener(lambda: None)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    remove_listener()
    assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN


def test_other_threads_install_no_handler():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(add_interrupt_listener, lambda: None).result()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
