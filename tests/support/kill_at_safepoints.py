"""Run a cell in successive processes, each killed at the next safepoint, until it completes.

The processes are forked from one that has run the setup cells. The input is a JSON list of cells,
and the output is the number of kills and the final values of the plain and the resumed run.
"""

import itertools
import json
import os
import signal
import sys
from contextlib import redirect_stdout
from pathlib import Path

import torch
from IPython.core.interactiveshell import InteractiveShell
from preloading import import_engine, index_modules
from traitlets.config import Config

from nbcheckpoint.resume.controller import SnapshotController


def run_in_child(cell, expression, kill_at=0):
    """Return the `repr` of `expression` after `cell`, or None if the process was killed."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL), Path("log").read_text()
        return None if status else Path("state").read_text()
    sys.stdout = sys.stderr = open("log", "w", buffering=1)  # noqa: SIM115
    safepoint_numbers = itertools.count(1)
    handle_safepoint = SnapshotController.handle_safepoint

    def handle_safepoint_and_kill(controller, frame, safepoint):
        handle_safepoint(controller, frame, safepoint)
        if safepoint.is_boundary and next(safepoint_numbers) == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    SnapshotController.handle_safepoint = handle_safepoint_and_kill
    if shell.run_cell(cell).success:
        Path("state").write_text(repr(eval(expression, shell.user_ns)))
        os._exit(0)
    return os._exit(1)


def get_newest_snapshot():
    return max((path.parent.name for path in Path().rglob("manifest.json")), default=None)


if __name__ == "__main__":
    *setup, plain_cell, checkpointed_cell, expression = json.load(sys.stdin)
    stdout = sys.stdout
    torch.set_num_threads(1)
    import_engine()
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    with redirect_stdout(sys.stderr):
        assert all(shell.run_cell(cell).success for cell in setup)
    index_modules()
    expected = run_in_child(plain_cell, expression)
    actual = None
    kill_count = 0
    kill_at = 1
    while actual is None:
        previous_snapshot = get_newest_snapshot()
        actual = run_in_child(checkpointed_cell, expression, kill_at)
        assert not previous_snapshot or actual or "resuming at" in Path("log").read_text()
        # No snapshot is taken between forward and backward, so the next kill must come later.
        kill_count += actual is None
        kill_at = kill_at + 1 if get_newest_snapshot() == previous_snapshot else 1
    json.dump([kill_count, expected, actual], stdout)
