"""Adapters for NumPy."""

import numpy as np
import pytest

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization.adapters.numpy import describe_elements
from nbcheckpoint.serialization.adapters.registry import get_adapter
from tests.unit.serialization.samples import build_graph, round_trip


@pytest.mark.parametrize("length", [5, 100_000, 2_200_000])
def test_digest_covers_every_element_of_a_strided_array(length):
    array = np.zeros(2 * length)[::2]
    digest = describe_elements(array)
    assert describe_elements(array.copy()) == digest
    array[-1] = 1
    assert describe_elements(array) != digest


def test_digest_ignores_padding_between_fields():
    array = np.zeros(3, np.dtype("u1,u4", align=True))
    digest = describe_elements(array)
    array.view(np.uint8)[1] = 255
    assert describe_elements(array) == digest


def test_masked_array_keeps_its_mask_and_fill_value():
    restored = round_trip(np.ma.masked_array([1, 2], [True, False], fill_value=7))
    assert restored.filled().tolist() == [7, 2]


def test_memory_map_is_keyed_by_its_file_and_never_patched(tmp_path):
    np.arange(4).tofile(path := tmp_path / "array")
    array = np.memmap(path, int, "r")[2:]
    assert build_graph(array).file_paths == {str(path)}
    restored = round_trip(array)
    assert (type(restored), restored.tolist()) == (np.memmap, [2, 3])
    with pytest.raises(UnsupportedObjectError, match="never writes to a memory-mapped file"):
        get_adapter(np.memmap).make_patch(array, arguments_changed=False)
