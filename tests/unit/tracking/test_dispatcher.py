import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context

from nbcheckpoint.tracking import dispatcher
from nbcheckpoint.tracking.hooks import Hook, HookedCallable


class RecordingCall(dispatcher.ContextSubscription):
    def __init__(self):
        super().__init__()
        self.events = []

    def get_subscriber(self):
        return self

    def create_audit_listeners(self):
        return {"test.event": lambda arguments, _: self.events.append(arguments[0])}

    def list_hook_factories(self):
        return [lambda: [Hook("os", "getcwd", lambda _: self.events.append("getcwd"))]]


@contextmanager
def run_call():
    call = RecordingCall()
    call.start()
    try:
        yield call
    finally:
        call.stop()


def test_event_reaches_all_enclosing_calls():
    with run_call() as outer:
        with run_call() as inner:
            sys.audit("test.event", "inside")
        os.getcwd()
    sys.audit("test.event", "after")
    assert outer.events == ["inside", "getcwd"]
    assert inner.events == ["inside"]
    assert inner.enclosing_calls == (outer,)
    assert not outer.is_concurrent


def test_concurrent_call_gets_only_its_own_events():
    def run_other_call():
        with run_call() as call:
            sys.audit("test.event", "other")
        return call

    with run_call() as first:
        second = Context().run(run_other_call)
    assert (first.events, second.events) == ([], ["other"])
    assert not first.has_events
    assert first.is_concurrent
    assert second.is_concurrent


def test_threads_and_pool_tasks_inherit_the_call():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # The pool's thread is older than the call.
        with run_call() as call:
            pool.submit(sys.audit, "test.event", "pool").result()
            thread = threading.Thread(target=sys.audit, args=("test.event", "thread"))
            thread.start()
            thread.join()
    assert call.events == ["pool", "thread"]


def test_hooks_stay_until_uninstalled_with_no_call_running():
    with run_call():
        dispatcher.uninstall_call_hooks()
    assert type(os.getcwd) is HookedCallable
    dispatcher.uninstall_call_hooks()
    assert type(os.getcwd) is not HookedCallable
