"""Formatting and parsing of sizes, durations and lists, and suggestions for misspelled names."""

import math
import re
import time
from collections.abc import Iterable
lazy import difflib

lazy import humanfriendly
lazy import pytimeparse2

from nbcheckpoint.errors import CheckpointError

_SIZE_UNIT_PATTERN = re.compile(r"(?i)([kmgtp]i?)?b?|(kilo|mega|giga|tera|[kmgt][ie]bi)?bytes?")
_SIZE_UNITS = ("kB", "MB", "GB", "TB", "PB", "EB")
_SECONDS_PER_UNIT = {"days": 86400, "h": 3600, "min": 60}
_MIN_UNITLESS_SIZE = 1000  # bytes; a smaller number without a unit was not meant as bytes


def format_size(byte_count: int) -> str:
    """Format `byte_count` in decimal units, as in `512 B` or `1.5 MB`."""
    for exponent, unit in reversed(list(enumerate(_SIZE_UNITS, start=1))):
        if abs(round(byte_count / 1000 ** (exponent - 1), 1)) >= 1000:
            return f"{byte_count / 1000**exponent:.1f} {unit}"
    return f"{byte_count:.0f} B"


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit that fits twice, as in `0.25 s` or `90 min`."""
    for unit, unit_seconds in _SECONDS_PER_UNIT.items():
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    precision = 2 if seconds < 1 else 1 if seconds < 10 else 0
    return f"{seconds:.{precision}f} s"


def format_age(timestamp: float) -> str:
    """Format the time since the Unix `timestamp`, as in `just now` or `5 min ago`."""
    elapsed = time.time() - timestamp
    return "just now" if elapsed < 10 else f"{format_duration(elapsed)} ago"


def format_count(count: int, noun: str) -> str:
    """Format `count` with `noun` in the matching number, as in `1 file` or `1,200 files`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_list(items: Iterable[str], max_items: int | None = 4) -> str:
    """Join `items` as in `a, b and c`, or as in `a, b, c and 5 more` beyond `max_items`."""
    shown = list(items)
    if max_items is not None and len(shown) > max_items:
        shown[max_items - 1 :] = [f"{len(shown) - max_items + 1} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def format_names(names: Iterable[str], max_items: int | None = 4) -> str:
    """Join up to `max_items` of `names` as `format_list` does, with each name in backticks."""
    return format_list((f"`{name}`" for name in names), max_items)


def find_closest_match(word: str, choices: Iterable[str]) -> str | None:
    """Return the one of `choices` that `word` is probably a misspelling of, or None."""
    by_casefold = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(word.casefold(), by_casefold, n=1, cutoff=0.6)
    return by_casefold[matches[0]] if matches else None


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return ` Did you mean 'x'?` if `word` resembles one of `choices`, else an empty string."""
    match = find_closest_match(word, choices)
    return f" Did you mean {match!r}?" if match else ""


def parse_duration(text: str) -> float:
    """Return the seconds in `text`, such as `12h`, or raise `CheckpointError`."""
    # Require a letter: a bare number has no unit, and `1:30` could be hours or minutes.
    seconds = pytimeparse2.parse(text) if any(map(str.isalpha, text)) else None
    if seconds is None or not 0 <= seconds < math.inf:
        raise CheckpointError(
            f"{text!r} is not a duration. Specify a unit, as in 90s, 12h or 7 days."
        )
    return float(seconds)


def parse_size(text: str) -> int:
    """Return the bytes in `text`, such as `500MB`, or raise `CheckpointError`."""
    error = CheckpointError(f"{text!r} is not a size. Specify a unit, as in 500MB or 20 GiB.")
    try:
        byte_count = int(humanfriendly.parse_size(text))
    except humanfriendly.InvalidSize, OverflowError:
        raise error from None
    # humanfriendly reads only the start of the unit, so it parses `20 guesses` as 20 GB.
    unit = text.lstrip("0123456789. ").rstrip()
    if not _SIZE_UNIT_PATTERN.fullmatch(unit) or (not unit and 0 < byte_count < _MIN_UNITLESS_SIZE):
        raise error
    return byte_count
