"""Adapters for data types of the standard library."""

import csv
import io
import random
import re
import weakref
from collections import OrderedDict

import pytest

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization.adapters.stdlib import sort_set_members
from tests.unit.serialization.samples import build_graph, compute_fingerprint, round_trip


class ParseError(ValueError):
    def __init__(self, line, column):
        super().__init__(f"{line}:{column}")
        self.line = line


def test_members_are_sorted_within_each_set():
    assert sort_set_members([{"b", "a"}, {(2, "x"), (1, "y")}]) == ["a", "b", (1, "y"), (2, "x")]


@pytest.mark.parametrize("argument", ["text", object()])
def test_exception_keeps_its_state_and_its_cause(argument):
    error = ParseError(1, 2)
    error.__cause__ = KeyError(argument)
    restored = round_trip(error)
    assert (str(restored), restored.line) == ("1:2", 1)
    assert isinstance(restored.__cause__, KeyError)


@pytest.mark.parametrize("mapping_type", [dict, OrderedDict])
def test_dict_view_follows_its_dict(mapping_type):
    mapping = mapping_type(a=1)
    restored_mapping, keys = round_trip((mapping, mapping.keys()))
    restored_mapping["b"] = 2
    assert list(keys) == ["a", "b"]


def test_later_match_is_found_again():
    match = list(re.finditer(r"\d", "1 2 3"))[2]
    assert round_trip(match).span() == (4, 5)


def test_weak_reference_follows_its_target():
    target = {1}
    restored_target, reference, dead = round_trip((target, weakref.ref(target), weakref.ref({2})))
    assert (reference() is restored_target, dead()) == (True, None)


def test_global_generator_is_saved_by_reference():
    assert round_trip(random.random.__self__) is random.random.__self__


def test_csv_reader_is_saved_once_it_has_no_more_rows(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text("a;b\n1;2\n")
    with open(path) as file:
        reader = csv.DictReader(file, delimiter=";")
        assert reader.fieldnames == ["a", "b"]
        with pytest.raises(UnsupportedObjectError, match="may have more rows"):
            round_trip(reader)
        assert len(list(reader)) == 1
        restored = round_trip(reader)
        assert build_graph(restored).fingerprint == build_graph(reader).fingerprint
        assert (list(restored), restored.reader.line_num) == ([], 2)
    restored = round_trip(reader)
    assert (restored.fieldnames, restored.reader.dialect.delimiter) == (["a", "b"], ";")
    with pytest.raises(ValueError, match="closed file"):
        next(restored)


def test_only_a_closed_file_can_be_saved(tmp_path):
    path = tmp_path / "data"
    path.write_text("abc")
    with open(path) as file:
        assert build_graph(file).file_paths == {str(path)}
        with pytest.raises(UnsupportedObjectError, match="an open file cannot be saved"):
            round_trip(file)
    restored = round_trip(file)
    assert (restored.closed, restored.name) == (True, str(path))


@pytest.mark.parametrize("cls", [io.StringIO, io.BytesIO])
def test_fingerprinting_a_buffer_does_not_change_its_fingerprint(cls):
    buffer = cls()
    expected = compute_fingerprint(buffer)
    vars(buffer)
    assert compute_fingerprint(buffer) == expected
