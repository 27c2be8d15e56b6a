import math
import pickle
import pickletools

import pytest

from nbcheckpoint.serialization.pickler import PicklerOptions, dump_object
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.serialization.stable_pickles import remove_frames

VALUES = {
    "no frame": None,
    "many frames": [str(number) for number in range(30_000)],
    "bytes that start like a frame": [
        b"\x95" * 70_000,
        1,
        b"\x80\x05\x95" * 30_000,
        b"\x95" * 70_000,
    ],
    "long string and buffer": ["é" * 70_000, bytearray(b"\x95" * 70_000), "end"],
    "shared NaN": [0.5, math.nan],
}


@pytest.mark.parametrize("value", VALUES.values(), ids=VALUES)
def test_pickle_without_frames_has_the_same_value(value):
    chunks = dump_object(value, PicklerOptions({}, set()), SecretRegistry({})).chunks
    data = b"".join(remove_frames(chunks))
    assert pickle.loads(data) == value
    assert "FRAME" not in {opcode.name for opcode, _, _ in pickletools.genops(data)}
