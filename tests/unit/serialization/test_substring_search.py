"""The vectorized search finds what a search for each needle finds."""

import random

import pytest

from nbcheckpoint.serialization import substring_search
from nbcheckpoint.serialization.substring_search import SubstringSearch, contains_substring


@pytest.mark.parametrize("cost_limit", [0, 10**9])
@pytest.mark.parametrize("min_length", [3, 9, 14])
def test_each_occurrence_is_found_once(monkeypatch, cost_limit, min_length):
    monkeypatch.setattr(substring_search, "_MAX_SEPARATE_SEARCH_COST", cost_limit)
    monkeypatch.setattr(substring_search, "_BLOCK_BYTES", 64)
    generator = random.Random(0)
    data = bytes(generator.choices(b"ab\0\xff", k=501))
    needles = {data[start : start + min_length + start % 5] for start in range(0, 480, 7)}
    needles.add(data[-min_length:])
    expected = [
        (offset, needle)
        for offset in range(len(data))
        for needle in sorted(needles)
        if data.startswith(needle, offset)
    ]
    assert sorted(SubstringSearch(needles).iter_matches(data)) == expected


@pytest.mark.parametrize("size_limit", [0, 10**9])
@pytest.mark.parametrize("offset", range(58, 66))
def test_substring_is_found_across_blocks(monkeypatch, size_limit, offset):
    monkeypatch.setattr(substring_search, "_MAX_BUILTIN_SEARCH_BYTES", size_limit)
    monkeypatch.setattr(substring_search, "_BLOCK_BYTES", 64)
    data = memoryview(bytearray(offset) + b"needle")
    assert contains_substring(data, b"needle")
    assert not contains_substring(data[:-1], b"needle")


def test_short_needle_is_rejected():
    with pytest.raises(ValueError, match="got 2"):
        SubstringSearch([b"ab"])
