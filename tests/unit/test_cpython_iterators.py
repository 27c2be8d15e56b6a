"""The assumptions of `_cpython` about the memory of generators, iterators and text files."""

import csv
import gc
import itertools
import operator
import weakref

import pytest

from nbcheckpoint import _cpython
from nbcheckpoint.errors import UnsupportedObjectError

ITERATOR_FACTORIES = {
    "accumulate": lambda: itertools.accumulate(range(9), operator.sub, initial=5),
    "batched": lambda: itertools.batched(range(19), 2, strict=False),
    "chain": lambda: itertools.chain("ab", "cdef", "gh"),
    "combinations": lambda: itertools.combinations("abcde", 2),
    "with replacement": lambda: itertools.combinations_with_replacement("abc", 3),
    "compress": lambda: itertools.compress(range(20), [1, 0] * 10),
    "count": lambda: itertools.count(0.5, 0.25),
    "cycle": lambda: itertools.cycle("abcde"),
    "dropwhile": lambda: itertools.dropwhile(bool, [1, 0, 2, 3, 4, 5, 6]),
    "filterfalse": lambda: itertools.filterfalse((4).__eq__, range(9)),
    "islice": lambda: itertools.islice(range(99), 2, 20, 3),
    "pairwise": lambda: itertools.pairwise(range(9)),
    "permutations": lambda: itertools.permutations("abcd", 2),
    "product": lambda: itertools.product("ab", "cde", "f"),
    "repeat": lambda: itertools.repeat("a", 6),
    "starmap": lambda: itertools.starmap(pow, enumerate(range(8))),
    "takewhile": lambda: itertools.takewhile((6).__gt__, range(9)),
    "zip_longest": lambda: itertools.zip_longest("a", "bcdefg", "hijkl", fillvalue=0),
    "tee": lambda: itertools.tee(range(200))[0],
    "csv": lambda: csv.reader(map(str, range(9))),
    "enumerate": lambda: enumerate("abcdefg", 2),
    "range": lambda: iter(range(1, 20, 2)),
    "list": lambda: iter(list(range(9))),
    "reversed": lambda: reversed(list(range(9))),
    "tuple": lambda: iter(tuple(range(9))),
    "ascii": lambda: iter("abcdefg"),
    "unicode": lambda: iter("äbcdefg"),
    "bytes": lambda: iter(b"abcdefg"),
}


class Item:
    pass


def take_items(iterator, count):
    return list(itertools.islice(iterator, count))


def generate_pairs(log, *letters):
    try:
        for letter in letters:
            for number in range(2):
                yield letter, number
    finally:
        log.append("closed")


def test_layouts_have_the_size_of_their_types():
    types = {type(factory()) for factory in ITERATOR_FACTORIES.values()}
    types |= {itertools.groupby, itertools._grouper, itertools._tee_dataobject}
    sizes = {_cpython.get_layout_key(cls): cls.__basicsize__ for cls in types}
    assert sizes == {key: 16 + 8 * len(layout) for key, layout in _cpython.NATIVE_LAYOUTS.items()}


@pytest.mark.parametrize("name", ITERATOR_FACTORIES)
def test_iterator_continues_from_the_fields_of_another(name):
    source, target, reference = (ITERATOR_FACTORIES[name]() for _ in range(3))
    assert take_items(source, 3) == take_items(reference, 3)
    _cpython.write_iterator_fields(target, _cpython.read_iterator_fields(source))
    del source
    gc.collect(0)
    assert take_items(target, 99) == take_items(reference, 99)


def test_fields_of_other_dimensions_are_rejected():
    fields = _cpython.read_iterator_fields(itertools.product("a", "b"))
    with pytest.raises(UnsupportedObjectError, match="other dimensions"):
        _cpython.write_iterator_fields(itertools.product("a"), fields)


@pytest.mark.parametrize("taken_count", range(5))
def test_generator_continues_from_the_fields_of_another(taken_count):
    log = []
    source, target = generate_pairs(log, "a", "b"), generate_pairs([], "x")
    next(target)
    taken = take_items(source, taken_count)
    _cpython.write_generator_fields(target, _cpython.read_generator_fields(source))
    assert _cpython.get_generator_function(target) is generate_pairs
    assert [*taken, *target] == [("a", 0), ("a", 1), ("b", 0), ("b", 1)]
    assert log == ["closed"]


def test_written_fields_keep_reference_counts_balanced():
    items = [Item(), Item()]
    references = list(map(weakref.ref, items))
    source, target = (generate_pairs([], item) for item in items)
    next(source), next(target)
    _cpython.write_generator_fields(target, _cpython.read_generator_fields(source))
    del items, source
    assert [reference() is None for reference in references] == [False, True]
    del target
    assert references[0]() is None


def test_generator_is_finished_without_its_finally_block():
    log = []
    generator = generate_pairs(log, "a")
    next(generator)
    _cpython.write_generator_fields(generator, [])
    assert (list(generator), log) == ([], [])


@pytest.mark.parametrize(
    ("create_iterator", "read_fields", "write_fields"),
    [
        (
            lambda: generate_pairs([], *"abcdefgh"),
            _cpython.read_generator_fields,
            _cpython.write_generator_fields,
        ),
        (
            lambda: itertools.pairwise(range(99)),
            _cpython.read_iterator_fields,
            _cpython.write_iterator_fields,
        ),
    ],
    ids=["generator", "pairwise"],
)
def test_iterator_that_advances_during_a_write_is_left_intact(
    monkeypatch, create_iterator, read_fields, write_fields
):
    source, target, reference = (create_iterator() for _ in range(3))
    next(source)
    add_reference = _cpython._add_reference

    def advance_and_add_reference(obj):  # Another thread could run at this point.
        monkeypatch.undo()
        assert next(target) == next(reference)
        return add_reference(obj)

    monkeypatch.setattr(_cpython, "_add_reference", advance_and_add_reference)
    with pytest.raises(UnsupportedObjectError, match="another thread"):
        write_fields(target, read_fields(source))
    assert list(target) == list(reference)


def test_running_generator_is_rejected():
    def read_own_fields():
        yield _cpython.read_generator_fields(generator)

    generator = read_own_fields()
    with pytest.raises(UnsupportedObjectError, match="is running"):
        next(generator)


def test_fields_of_other_bytecode_are_rejected():
    fields = _cpython.read_generator_fields(generate_pairs([]))
    with pytest.raises(UnsupportedObjectError, match="has other code now"):
        _cpython.write_generator_fields((item for item in "a"), fields)


@pytest.mark.parametrize("newline", [None, "", "\n"])
def test_text_buffer_counts_the_unread_characters(tmp_path, newline):
    (tmp_path / "text").write_bytes(b"a\nbcd\n")
    with open(tmp_path / "text", newline=newline) as file:
        assert _cpython.read_text_buffer(file) == (newline, 0)
        next(file)
        assert _cpython.read_text_buffer(file) == (newline, 4)
