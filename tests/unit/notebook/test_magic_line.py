import pytest

from nbcheckpoint.cache.context import CacheOptions
from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.notebook.magic_line import parse_arguments, split_arguments, split_cell


def parse_line(line):
    return parse_arguments(line, lambda word: word.format(size="a b"))


@pytest.mark.parametrize(
    ("line", "name", "options"),
    [
        ("", None, {}),
        ("Ann's fit {size}  # comment", "Ann's fit a b", {}),
        ("fit \u2014force", "fit", {"force": True}),
        ("--ignore a,b c --skip=x y", None, {"ignore": ("a", "b", "c"), "skip": ("x", "y")}),
        ("--depends {size} 'c d'", None, {"depends": ("a b", "c d")}),
        ("--every 50", None, {"every_items": 50}),
        ("--every 30 s -expires 1h", None, {"every_seconds": 30, "expires": 3600}),
        ("--require 'x in {1}'", None, {"require": "x in {1}"}),
    ],
)
def test_valid_line(line, name, options):
    assert parse_line(line) == (name, CacheOptions(**options))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--every 0", "--every 0 is invalid"),
        ("--ignore --force", "--ignore needs a value"),
        ("--forse", "--force"),
    ],
)
def test_invalid_line(line, message):
    with pytest.raises(CheckpointError, match=message):
        parse_line(line)


def test_cell_is_split_only_after_the_exact_magic():
    assert split_cell("\n%%checkpoint fit \nx = 1") == ("fit", "x = 1")
    assert split_cell("%%checkpoints\nx = 1") is None


def test_quoted_argument_is_one_word():
    assert split_arguments("show 'my fit' --json") == ["show", "my fit", "--json"]
