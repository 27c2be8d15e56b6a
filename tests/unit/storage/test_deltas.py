import random

import pytest

from nbcheckpoint.errors import DamagedError
from nbcheckpoint.storage.deltas import apply_delta, encode_delta


def assert_round_trip(old_files, new_files):
    """Return the size of the delta, which must turn `old_files` into `new_files`."""
    delta = encode_delta(old_files, new_files)
    files = {name: bytearray(content) for name, content in old_files.items()}
    apply_delta(files, delta)
    assert files == new_files
    return len(delta)


@pytest.mark.parametrize("seed", range(20))
def test_scattered_edits_cost_about_their_own_size(seed):
    rng = random.Random(seed)
    old = rng.randbytes(300_000)
    new = bytearray(old)
    for _ in range(6):
        offset = rng.randrange(len(new))
        new[offset : offset + rng.choice([0, 1, 900])] = rng.randbytes(rng.choice([0, 1, 100]))
    assert assert_round_trip({"a": old}, {"a": bytes(new)}) < 1200


@pytest.mark.parametrize("seed", range(20))
def test_repetitive_data_round_trips(seed):
    rng = random.Random(seed)
    items = [bytes([rng.randrange(2)]) * rng.choice([1, 700, 5000]) for _ in range(60)]
    old = b"".join(items)
    rng.shuffle(items)
    assert_round_trip({"a": old}, {"a": b"".join(items[seed:])})


def test_moved_and_duplicated_data_is_not_stored_again():
    rng = random.Random(0)
    items = [rng.randbytes(1000) for _ in range(400)]
    old = b"".join(items)
    rng.shuffle(items)
    assert assert_round_trip({"a": old}, {"a": b"".join(items)}) < len(old) / 20
    assert assert_round_trip({}, {"a": old, "b": old}) < 1.05 * len(old)


def test_files_are_added_emptied_and_removed():
    assert_round_trip({"a": b"1", "b": b"2", "c": b"3"}, {"b": b"", "c": b"3", "d": b"", "e": b"4"})


def test_truncated_delta_is_rejected():
    delta = encode_delta({"a": b"old"}, {"a": b"new content"})
    for size in range(len(delta)):
        with pytest.raises(DamagedError):
            apply_delta({"a": bytearray(b"old")}, delta[:size])
