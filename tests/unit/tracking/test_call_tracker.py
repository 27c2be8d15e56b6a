import random
from contextlib import contextmanager
from pathlib import Path

from nbcheckpoint.tracking.call_tracker import CallTracker, get_active_calls, get_call_chain
from nbcheckpoint.tracking.hooks import suspend_tracking
from nbcheckpoint.tracking.inputs import format_inputs
from nbcheckpoint.tracking.random_state import GENERATORS


@contextmanager
def track_call(resolver):
    with suspend_tracking():
        call = CallTracker("owner", resolver, (), (), is_lazy=True)
        call.start()
    try:
        yield call
    finally:
        with suspend_tracking():
            call.stop()


def test_call_that_only_computes_leaves_the_process_untouched(resolver):
    with track_call(resolver) as call:
        owners = [running.owner for running in get_call_chain()]
    assert owners == ["owner"]
    assert call.is_process_untouched()
    assert not get_active_calls()


def test_append_depends_only_on_its_own_bytes(resolver):
    Path("log").write_text("abc")
    with track_call(resolver) as call, open("log", "a") as file:
        file.write("de")
    labels = format_inputs(call.collect_dependencies().inputs)
    assert "appended:3 5 log" in labels
    assert "wrote:log" not in labels
    assert not call.is_process_untouched()


def test_concurrent_call_depends_on_the_seed(resolver):
    GENERATORS["random"].was_seeded = True
    with track_call(resolver) as call:
        random.random()
    assert "random" in call.collect_dependencies().effects.random_states
    call.is_concurrent = True
    dependencies = call.collect_dependencies()
    assert format_inputs(dependencies.inputs).keys() & {"seed:random", "random:random"} == {
        "seed:random"
    }
    assert dependencies.effects.random_states == {}
