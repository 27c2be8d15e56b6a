"""The code of a user's `tzinfo` class is an input of whatever uses a `datetime` that has it."""

import pytest
from kernel_pair import RerunCase

SETUP = """
import datetime as dt, nbcheckpoint
HOURS = {}
class Zone(dt.tzinfo):
    def utcoffset(self, _): return dt.timedelta(hours=HOURS)
moment = dt.datetime(2020, 1, 1, tzinfo=Zone())
@nbcheckpoint.step
def format_moment(value): return value.isoformat()
"""


@pytest.mark.parametrize("body", ["text = moment.isoformat()", "text = format_moment(moment)"])
def test_cell_runs_if_a_global_of_the_time_zone_changes(kernels, body):
    kernels.assert_misses(RerunCase(SETUP.format(1), body, "text", SETUP.format(2)))


def test_hit_keeps_the_live_time_zone(kernels):
    body = "later = moment + dt.timedelta(1); moment.tzinfo.label = 'a'"
    expression = "(later.isoformat(), later.tzinfo is moment.tzinfo, moment.tzinfo.label)"
    kernels.assert_hits(RerunCase(SETUP.format(1), body, expression))
