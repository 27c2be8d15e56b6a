import gc
import importlib
import os
import pickle
import sys
from contextlib import closing

import pytest

from nbcheckpoint.steps import invocation
from nbcheckpoint.tracking.dispatcher import subscribe
from nbcheckpoint.tracking.hooks import (
    CallOrigin,
    Hook,
    get_call_origin,
    is_tracking,
    remove_audit_listeners,
    suspend_tracking,
    unwrap_hooked,
)


def test_observer_sees_calls_unless_tracking_is_suspended():
    results = []
    hook = Hook(
        "os", "getcwd", lambda call: results.append((call.result, is_tracking())), is_after=True
    )
    with closing(subscribe([hook])):
        directory = os.getcwd()
        with suspend_tracking():
            os.getcwd()
    os.getcwd()
    assert results == [(directory, False)]


def test_hook_sets_can_be_removed_in_any_order():
    original = os.getcwd
    first = subscribe([Hook("os", "getcwd", None)])
    second = subscribe([Hook("os", "getcwd", None)])
    first.close()
    assert os.getcwd is not original
    assert unwrap_hooked(os.getcwd) is original
    second.close()
    assert os.getcwd is original


def test_stacked_hooks_all_see_the_real_caller():
    calls = []
    hooks = [Hook("os", "getcwd", calls.append)]
    with closing(subscribe(hooks)), closing(subscribe(hooks)):
        os.getcwd()
    assert [call.caller for call in calls] == [sys._getframe()] * 2


def test_module_is_hooked_when_it_is_imported(write_module):
    write_module("late_module", "def double(x): return 2 * x")
    hooks = [
        Hook("late_module", "double", None, rewrite_arguments=lambda arguments: (10,)),
        Hook("late_module", "missing", None),
    ]
    finders = list(sys.meta_path)
    with closing(subscribe(hooks)):
        module = importlib.import_module("late_module")
        assert module.double(1) == 20
    assert module.double(1) == 2
    assert sys.meta_path == finders


def test_patched_namespace_is_restored():
    namespace = {"alias": os.getcwd}
    calls = []
    with closing(subscribe([Hook("os", "getcwd", calls.append)])) as subscription:
        subscription.patch_namespace(namespace)
        namespace["alias"]()
    assert len(calls) == 1
    assert namespace["alias"] is os.getcwd


def test_proxy_compares_and_pickles_as_the_original():
    with closing(subscribe([Hook("os", "stat", None)])):
        assert os.stat in os.supports_fd
        data = pickle.dumps(os.stat)
    assert b"nbcheckpoint" not in data
    assert pickle.loads(data) is os.stat


def test_audit_listener_stops_when_closed():
    events = []
    with closing(subscribe((), {"test.event": lambda arguments, _: events.append(arguments)})):
        sys.audit("test.event", 1)
    sys.audit("test.event", 2)
    assert events == [(1,)]


def test_audit_listener_outlives_an_unreferenced_subscription():
    events = []
    listeners = {"test.event": lambda arguments, _: events.append(arguments)}
    finders = list(sys.meta_path)
    subscribe((), listeners)
    sys.meta_path[:] = finders
    gc.collect()
    sys.audit("test.event", 1)
    remove_audit_listeners(listeners)
    assert events == [(1,)]


def get_origin_of_stack(*modules):
    """Return the origin of a stack whose frames belong to `modules`, outermost first."""
    namespace = {"__name__": modules[0], "sys": sys, "get_call_origin": get_call_origin}
    if len(modules) == 1:
        return eval("get_call_origin(sys._getframe())", namespace)
    inner = eval("lambda: get_call_origin(sys._getframe())", namespace | {"__name__": modules[1]})
    return eval("inner()", namespace | {"inner": inner})


@pytest.mark.parametrize(
    ("modules", "expected"),
    [
        (["__main__"], CallOrigin.USER),
        (["__main__", "pathlib"], CallOrigin.USER),
        (["__main__", "json"], CallOrigin.LIBRARY),
        (["__main__", "glob"], CallOrigin.GLOB),
        (["importlib.metadata", "json"], CallOrigin.INFRASTRUCTURE),
        (["nbcheckpoint.storage.store", "os"], CallOrigin.INFRASTRUCTURE),
        ([invocation.__name__, "json"], CallOrigin.LIBRARY),
        ([invocation.__name__, "os"], CallOrigin.USER),
    ],
)
def test_origin(modules, expected):
    assert get_origin_of_stack(*modules) is expected
