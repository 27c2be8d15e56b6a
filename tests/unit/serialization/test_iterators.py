"""Finding, counting and pickling the iterators of a loop."""

import io
import itertools
from collections import OrderedDict

import pytest
from tqdm import tqdm

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization import iterators
from tests.unit.serialization.samples import round_trip


class Restarting:
    def __iter__(self):
        self.position = 0
        return self

    def __next__(self):
        self.position += 1
        return self.position


def test_counter_counts_items_without_restarting_the_iterator():
    iterator = iter(Restarting())
    next(iterator)
    counter = iterators.ItemCounter(iterator, initial_count=1)
    assert list(itertools.islice(counter, 2)) == [2, 3]
    counter.increment()
    assert counter.count == 4


def test_leaves_are_found_beneath_wrappers():
    leaves = [iter([1]), iter("a")]
    wrapper = enumerate(zip(map(str, leaves[0]), filter(None, leaves[1]), strict=True))
    assert iterators.list_leaf_iterators(wrapper) == leaves
    assert iterators.can_pickle_iterator(wrapper, leaves)


def test_user_iterator_can_be_pickled_only_without_a_wrapper():
    leaf = Restarting()
    assert iterators.can_pickle_iterator(leaf, [leaf])
    assert not iterators.can_pickle_iterator(enumerate(leaf), [leaf])


@pytest.mark.parametrize("leaf", [(x for x in [1]), iter(int, 1), iter(OrderedDict(a=1))])
def test_leaf_must_be_replayed(leaf):
    assert not iterators.can_pickle_leaf(leaf)
    assert iterators.get_source_data(leaf) is None


def test_source_data_is_in_iteration_order():
    source = iterators.get_source_data(reversed([1, 2, 3]))
    assert iterators.get_first_items(source, 2) == [3, 2]


@pytest.mark.parametrize("mapping_type", [dict, frozendict])
def test_dict_iterator_keeps_its_position_through_two_round_trips(mapping_type):
    iterator = iter(mapping_type(a=1, b=2, c=3).items())
    next(iterator)
    restored = round_trip(iterator)
    assert next(restored) == ("b", 2)
    assert list(round_trip(restored)) == [("c", 3)]


def test_dict_iterator_sees_values_that_are_assigned_after_loading():
    mapping = {"a": 1}
    restored_mapping, iterator = round_trip((mapping, iter(mapping.values())))
    restored_mapping["a"] = 2
    assert list(iterator) == [2]


def test_progress_bar_resumes_at_its_position(capsys):
    generator = iter(tqdm("abc", desc="letters", file=io.StringIO()))
    iterators.list_leaf_iterators(generator)
    next(generator)
    restored = round_trip(generator)
    assert next(restored) == "b"
    assert "letters:  33%" in capsys.readouterr().err
    assert list(round_trip(restored)) == ["c"]


@pytest.mark.parametrize(
    "create_iterator",
    [lambda: itertools.count(1, 2), lambda: itertools.repeat(1, 9), lambda: itertools.cycle("abc")],
)
def test_itertools_iterator_advances_to_a_saved_state(create_iterator):
    saved = create_iterator()
    list(itertools.islice(saved, 4))
    target = create_iterator()
    iterators.advance_iterator(target, iterators.get_constructor_arguments(saved))
    assert list(itertools.islice(target, 9)) == list(itertools.islice(saved, 9))


def test_itertools_iterator_cannot_move_backward():
    with pytest.raises(UnsupportedObjectError, match="cannot be moved backward"):
        iterators.advance_iterator(itertools.count(5), (1, 1))
