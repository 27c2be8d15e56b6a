"""Finding arrays that share memory, and restoring views."""

import numpy as np
import pytest

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization.shared_memory import (
    ArrayReducer,
    MemoryOwnerIndex,
    find_overlapping_groups,
    get_backing_memory,
    has_view_of,
)
from tests.unit.serialization.samples import round_trip


def reduce_view(view, owner):
    return ArrayReducer(MemoryOwnerIndex([(owner, owner)]), {}, True, []).reduce_array(view)


def test_groups_need_common_elements():
    array = np.arange(12)
    arrays = [array[:6:2], array[1:6:2], np.arange(3), array[6:10], array[8:], array[:0]]
    assert list(find_overlapping_groups(arrays)) == [[3, 4]]


def test_backing_array_spans_all_members():
    array = np.arange(10, dtype=np.uint8)
    assert get_backing_memory([array[2:], array])[0] is array
    assert get_backing_memory([array[5:1:-1], array[4:8]])[1].tolist() == [2, 3, 4, 5, 6, 7]


def test_view_is_attributed_to_its_owner():
    owner = np.arange(6)
    other = np.arange(6)
    assert (
        MemoryOwnerIndex([("other", other), ("owner", owner)]).find_owner(owner[2:])[0] == "owner"
    )
    assert has_view_of([owner[2:]], [(owner, owner)])
    assert not has_view_of([other[2:], owner.copy()], [(owner, owner)])


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("index", [np.s_[1], np.s_[:, 2], np.s_[1:, ::2]])
def test_slice_is_restored_on_an_owner_of_either_order(order, index):
    owner = np.arange(12).reshape(3, 4)
    create_view, (_, *arguments) = reduce_view(owner[index], owner)
    new_owner = np.array(owner + 100, order=order)
    view = create_view(new_owner, *arguments)
    assert view.tolist() == new_owner[index].tolist()
    assert np.shares_memory(view, new_owner)


def test_reinterpreted_view_needs_the_same_layout():
    owner = np.zeros((3, 4))
    create_view, (_, *arguments) = reduce_view(owner.view(np.uint8), owner)
    with pytest.raises(UnsupportedObjectError, match="laid out differently"):
        create_view(np.asfortranarray(owner), *arguments)


@pytest.mark.parametrize("length", [4, 60])
@pytest.mark.parametrize(
    "create_view",
    [
        lambda array: array.transpose(1, 2, 0),
        lambda array: array[::-1, ::2],
        lambda array: array.T[1:],
        lambda array: np.broadcast_to(array[:, :1], array.shape),
        lambda array: np.lib.stride_tricks.sliding_window_view(array, 2, axis=1),
    ],
)
def test_strides_of_a_lone_view_are_preserved(create_view, length):
    view = create_view(np.arange(length**3).reshape(length, length, length))
    restored = round_trip(view)
    assert (restored.strides, restored.flags.writeable) == (view.strides, view.flags.writeable)
    assert np.array_equal(restored, view)


def test_sparse_view_keeps_only_the_order_of_its_axes():
    view = np.arange(6000).reshape(2, 3, 1000).transpose(1, 2, 0)[:, :2]
    restored = round_trip(view)
    assert (restored.strides, restored.tolist()) == ((16, 8, 48), view.tolist())
