"""Exceptions keep their traceback, cause and context."""

import json
import linecache
import runpy
import threading
from traceback import format_exception

import numpy as np
import pytest

from tests.unit.serialization.samples import (
    compute_fingerprint,
    dump_value,
    repeat_mutations,
    round_trip,
)

CELL = """
def parse(text):
    return 1 + int(
        text)
try: parse('x')
except ValueError as caught: error = caught
"""


class ConnectionLost(Exception):
    def __init__(self, host):
        self.host, self.lock = host, threading.Lock()

    def __str__(self):
        return f"{self.host} is locked: {self.lock.locked()}"


def catch_error(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return error


def raise_with_context():
    try:
        json.loads("{")
    except ValueError:
        {}["key"]


def raise_from(cause):
    try:
        raise cause or KeyError("hidden")
    except Exception:
        raise OSError(2, "gone", "a.txt") from cause


def raise_group():
    raise ExceptionGroup("failures", [catch_error(raise_with_context), catch_error(int, "x")])


ERRORS = {
    "context": lambda: catch_error(raise_with_context),
    "cause": lambda: catch_error(raise_from, KeyError([1])),
    "suppressed context": lambda: catch_error(raise_from, None),
    "unpicklable cause": lambda: catch_error(raise_from, ConnectionLost("db")),
    "group": lambda: catch_error(raise_group),
}


@pytest.mark.parametrize("create_error", ERRORS.values(), ids=ERRORS)
def test_restored_exception_is_formatted_and_keyed_like_the_original(create_error):
    error = create_error()
    for restored in (round_trip(error), round_trip(round_trip(error))):
        assert format_exception(restored) == format_exception(error)
        assert compute_fingerprint(restored) == compute_fingerprint(create_error())


def test_unpicklable_cause_keeps_its_other_attributes():
    restored = round_trip(ERRORS["unpicklable cause"]())
    assert isinstance(restored.__cause__, ConnectionLost)
    assert restored.__cause__.host == "db"
    assert restored.__context__ is restored.__cause__


def test_traceback_shows_the_source_of_a_cell_from_another_kernel(monkeypatch):
    filename = "/missing/cell.py"
    monkeypatch.setitem(linecache.cache, filename, (0, None, CELL.splitlines(True), filename))
    exec(compile(CELL, filename, "exec"), namespace := {})
    expected = format_exception(namespace["error"])
    compute_fingerprint(namespace["error"])  # This reads the lines.
    del linecache.cache[filename]
    assert format_exception(round_trip(namespace["error"])) == expected


def test_chain_is_part_of_the_fingerprint():
    errors = [OSError(2, "gone", "a.txt"), *(catch_error(raise_from, KeyError(n)) for n in (1, 2))]
    assert len(set(map(compute_fingerprint, errors))) == 3


def test_patch_repeats_a_raise():
    original, target = KeyError("k"), KeyError("k")
    repeat_mutations(lambda error: catch_error(raise_from, error), original, target)
    assert original.__traceback__
    assert format_exception(target) == format_exception(original)


def test_lines_of_a_module_are_shown_but_not_stored(tmp_path):
    path = tmp_path / "account.py"
    path.write_text("def connect(): int('user', 'plain words')\n")
    error = catch_error(runpy.run_path(str(path))["connect"])
    assert b"plain words" not in b"".join(dump_value(error).chunks)
    assert "plain words" in "".join(format_exception(round_trip(error)))


def test_slots_of_an_exception_are_saved():
    error = catch_error(np.zeros(2).sum, 3)
    assert format_exception(round_trip(error)) == format_exception(error)
