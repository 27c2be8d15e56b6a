"""Formatting and parsing of sizes, durations and lists."""

import time

import humanize
import pytest

from nbcheckpoint import formatting
from nbcheckpoint.errors import CheckpointError


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("20GB", 2e10),
        ("20 gib", 20 << 30),
        (" 1.5 g ", 1.5e9),
        ("2 Megabytes", 2e6),
        ("0", 0),
        ("5000", 5e3),
    ],
)
def test_parse_size(text, expected):
    assert formatting.parse_size(text) == expected


@pytest.mark.parametrize("text", ["", "20", "GB", "-1GB", "20 guesses", "1,5GB", "1e999", "1 2 GB"])
def test_parse_size_rejects_invalid_text(text):
    with pytest.raises(CheckpointError, match="is not a size"):
        formatting.parse_size(text)


def test_parse_duration():
    assert formatting.parse_duration("90s") == 90
    assert formatting.parse_duration("7 days") == 7 * 86400


@pytest.mark.parametrize("text", ["", "7", "1:30", "soon", "-5s"])
def test_parse_duration_rejects_invalid_text(text):
    with pytest.raises(CheckpointError, match="is not a duration"):
        formatting.parse_duration(text)


def test_format_size():
    assert list(map(formatting.format_size, [1, 512, 1_500_000])) == ["1 B", "512 B", "1.5 MB"]
    sizes = [0, 999, 1000, 999_949, 999_999, 10**21]
    expected = ["0 B", "999 B", "1.0 kB", "999.9 kB", "1.0 MB", "1000.0 EB"]
    assert list(map(formatting.format_size, sizes)) == expected


def test_size_is_not_translated_with_the_users_locale():
    humanize.activate("fr_FR")
    try:
        assert list(map(formatting.format_size, [512, 1500])) == ["512 B", "1.5 kB"]
    finally:
        humanize.deactivate()


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(0.25, "0.25 s"), (2.5, "2.5 s"), (119, "119 s"), (5400, "90 min"), (172800, "2 days")],
)
def test_format_duration(seconds, expected):
    assert formatting.format_duration(seconds) == expected


def test_format_age():
    assert formatting.format_age(time.time()) == "just now"
    assert formatting.format_age(time.time() - 3 * 3600) == "3 h ago"


def test_format_count():
    counts = [formatting.format_count(count, "file") for count in (0, 1, 1200)]
    assert counts == ["0 files", "1 file", "1,200 files"]


def test_format_list():
    assert formatting.format_list([]) == ""
    assert formatting.format_list("a") == "a"
    assert formatting.format_list("abcd") == "a, b, c and d"
    assert formatting.format_list("abcde") == "a, b, c and 2 more"
    assert formatting.format_list("abcde", max_items=None) == "a, b, c, d and e"
    assert formatting.format_names("ab") == "`a` and `b`"


def test_suggestion_ignores_case():
    assert formatting.format_suggestion("TRAN", ["Train", "plot"]) == " Did you mean 'Train'?"
    assert formatting.format_suggestion("xyz", ["Train"]) == ""
    assert formatting.find_closest_match("xyz", ["Train"]) is None
