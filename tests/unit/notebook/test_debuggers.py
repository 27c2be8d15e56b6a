"""Checkpointed cells that stop in a debugger."""

import io
import pdb
import re
from functools import partial

import pytest

SETUP = """import pdb
def double(number):
    return 2 * number
def compute():
    factor = 1
    pdb.set_trace()
    factor = double(factor)
    for _ in range(99):
        factor += 0
    return factor
"""
CELL = "%%checkpoint c\nresult = compute()"


@pytest.mark.parametrize("backend", ["settrace", "monitoring"])
def test_pdb_stops_in_user_code_and_its_run_is_not_reused(shell, run_cell, monkeypatch, backend):
    output = io.StringIO()
    commands = io.StringIO("!factor = 5\n" + "step\n" * 20 + "continue\ncontinue\n")
    debugger = pdb.Pdb(stdin=commands, stdout=output, nosigint=True, readrc=False, backend=backend)
    monkeypatch.setattr(pdb, "set_trace", partial(pdb.Pdb.set_trace, debugger))
    monkeypatch.setattr(pdb.Pdb, "_last_pdb_instance", None)
    run_cell(SETUP)
    assert "because it stopped in a debugger" in run_cell(CELL)
    assert shell.user_ns["result"] == 10
    assert set(re.findall(r"> .*\(\d+\)(\S+)\(\)", output.getvalue())) == {"compute", "double"}
    run_cell(CELL)
    assert shell.user_ns["result"] == 2
