"""The calendar date as an input. Two time zones that are 24 hours apart stand for two days."""

import pytest
from kernel_pair import RerunCase, make_cell

# `putenv` bypasses `os.environ`, where `TZ` would be an input of its own.
SETUP = (
    "import os, time; from datetime import date, datetime; os.putenv('TZ', '{}'); time.tzset()\n"
)
FIRST_DAY, SECOND_DAY = SETUP.format("XXX+12"), SETUP.format("XXX-12")
RECORD_CLASS = """
from dataclasses import dataclass, field
@dataclass
class Record:
    day: date = field(default_factory=date.today)
"""
QUERY = """
import sqlite3; connection = sqlite3.connect(':memory:')
query = "select date('now', 'localtime')"
"""
STEP = "import nbcheckpoint\n@nbcheckpoint.step\ndef get_day(): return str(date.today())"
LIBRARY_IMPORT = "from babel import dates\n"
LIBRARY_STEP = f"""{LIBRARY_IMPORT}import nbcheckpoint
@nbcheckpoint.step
def format_day(index): return dates.format_date(None if index else date.min, locale='en_US')
"""


@pytest.fixture(autouse=True, scope="module")
def reset_time_zone(kernels):
    yield
    for kernel in (kernels.first, kernels.second):
        kernels.reset(kernel, kernels.directory)
        kernel.run("import os, time; os.unsetenv('TZ'); time.tzset()")


@pytest.mark.parametrize(
    ("definitions", "body"),
    [
        ("", "y = str(date.today())"),
        (RECORD_CLASS, "y = str(Record().day)"),
        (STEP, "y = get_day()"),
        ("", "y = os.popen('date +%F').read()"),
        (QUERY, "y = connection.execute(query).fetchall()"),
        (LIBRARY_IMPORT, "y = str(dates.format_date(locale='en_US'))"),
        (LIBRARY_STEP, "y = [format_day(index) for index in range(3)]"),
    ],
    ids=[
        "cell",
        "default factory",
        "step",
        "command",
        "query in a variable",
        "library",
        "library in a step",
    ],
)
def test_kept_date_is_an_input(kernels, definitions, body):
    setup, new_setup = FIRST_DAY + definitions, SECOND_DAY + definitions
    kernels.assert_misses(
        RerunCase(setup, body, "y", new_setup=new_setup, reason="the date changed")
    )


def test_kept_date_hits_on_the_same_day(kernels):
    kernels.assert_hits(RerunCase(FIRST_DAY, "y = date.today()", "y", reason="read the clock"))


def test_timing_code_hits_on_another_day(kernels):
    body = "start = datetime.now()\nprint(start)\ny = (datetime.now() - start).days"
    # A snapshot is taken before the subtraction, when `start` still looks like a result.
    case = RerunCase(
        FIRST_DAY, body, "y", new_setup=SECOND_DAY, reason="read the clock", options="--every 0s"
    )
    kernels.assert_hits(case)


def test_unfinished_run_resumes_on_another_day(kernels):
    nb = kernels.first
    kernels.reset(nb, kernels.create_directory())
    cell = make_cell("day = date.today()\nfor i in range(3): run_step()", "date --every 1")
    nb.run(FIRST_DAY + "from probe import fail_at, run_step; fail_at(3)")
    assert nb.try_run(cell).error
    nb.run(SECOND_DAY + "fail_at(0)")
    assert nb.run(cell).work == ["step"]
    assert nb.evaluate("(date.today() - day).days") == 1
