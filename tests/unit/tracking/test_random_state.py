import random
from contextlib import closing

import numpy as np

from nbcheckpoint.tracking import random_state
from nbcheckpoint.tracking.dispatcher import subscribe
from nbcheckpoint.tracking.inputs import format_inputs
from nbcheckpoint.tracking.random_state import GENERATORS, RandomStateTracker

GENERATOR = GENERATORS["random"]


def test_seeding_is_observed():
    with closing(subscribe(GENERATOR.create_seeding_hooks())):
        random.setstate(random.getstate())
        assert not GENERATOR.is_seeded()
        random.seed(1)
        assert GENERATOR.is_seeded()
        random.seed()
        assert not GENERATOR.is_seeded()


def test_cached_state_follows_each_draw():
    for draw in (random.random, random.gauss, random.gauss):  # The last only takes the spare value.
        assert GENERATOR.get_state() is GENERATOR.get_state()
        draw()
        assert GENERATOR.get_state() == random.getstate()


def test_seeding_is_found_in_earlier_code():
    random_state.track_seeding(["random.seed(1)"]).close()
    assert GENERATOR.is_seeded()


def test_unseeded_draw_is_an_input_without_an_effect():
    tracker = RandomStateTracker()
    assert tracker.collect_usage() == ({}, {})
    random.random()
    usage = tracker.collect_usage()
    assert format_inputs(usage.inputs) == {"random:random": "unseeded"}
    assert usage.final_states == {}


def test_draw_after_seeding_is_an_effect_without_an_input():
    tracker = RandomStateTracker()
    with closing(subscribe([*GENERATOR.create_seeding_hooks(), *tracker.create_hooks()])):
        random.seed(1)
        random.random()
    assert tracker.collect_usage() == ({}, {"random": random.getstate()})


def test_numpy_state_includes_the_spare_normal_value():
    np.random.standard_normal()
    states = [random_state.get_random_states()]
    draws = []
    for _ in range(2):
        draws.append(np.random.standard_normal())
        assert "numpy" in random_state.select_changed_states(states[-1])
        states.append(random_state.get_random_states())
    random_state.set_random_states(states[0])
    assert [np.random.standard_normal() for _ in range(2)] == draws
