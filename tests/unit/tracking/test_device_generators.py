"""The states of an accelerator's generators, while its backend is not yet initialized."""

from contextlib import closing

import pytest
import torch

from nbcheckpoint.tracking import device_generators
from nbcheckpoint.tracking.device_generators import get_device_states, set_device_states
from nbcheckpoint.tracking.dispatcher import subscribe
from nbcheckpoint.tracking.random_state import GENERATORS, RandomStateTracker


@pytest.fixture(autouse=True)
def clear_cuda_queue(monkeypatch):
    monkeypatch.setattr(device_generators, "_get_backend", lambda _: torch.cuda)
    monkeypatch.setattr(torch.cuda, "_initialized", False)
    monkeypatch.setattr(torch.cuda, "_queued_calls", [])
    monkeypatch.setattr(torch.cuda, "_lazy_seed_tracker", type(torch.cuda._lazy_seed_tracker)())


def encode_state(seed, offset=0):
    return (seed.to_bytes(8, "little") + offset.to_bytes(8, "little")).hex()


def test_queued_seeds_are_predicted_in_torchs_order():
    assert get_device_states(is_seeded=False) == []
    state = torch.frombuffer(bytearray.fromhex(encode_state(3, 8)), dtype=torch.uint8)
    torch.cuda.set_rng_state(state, 1)
    assert get_device_states(is_seeded=True) == ["", encode_state(3, 8), ""]
    torch.cuda.manual_seed_all(1)
    assert get_device_states(is_seeded=True) == [encode_state(1)]
    torch.cuda.manual_seed(2**40)
    assert get_device_states(is_seeded=True) == [encode_state(2**40), encode_state(1)]


def test_setting_an_unused_state_does_not_initialize_the_backend():
    set_device_states([encode_state(7)])
    assert get_device_states(is_seeded=True) == [encode_state(7)]
    assert not torch.cuda.is_initialized()


def test_seeding_only_the_device_is_an_effect_of_the_run():
    tracker = RandomStateTracker()
    hooks = [*GENERATORS["torch.accelerator"].create_seeding_hooks(), *tracker.create_hooks()]
    with closing(subscribe(hooks)):
        torch.cuda.manual_seed_all(5)
    assert tracker.collect_usage() == ({}, {"torch.accelerator": [encode_state(5)]})
