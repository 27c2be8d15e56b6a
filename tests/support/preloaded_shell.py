"""IPython sessions in processes that are forked from one which has imported slow libraries.

Each session starts from the state directly after the imports, as a new kernel would.
"""

import contextlib
import importlib
import io
import json
import os
import signal
import subprocess
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

from IPython.core.interactiveshell import InteractiveShell
from preloading import import_engine, index_modules
from traitlets.config import Config

_CONFIG = {"HistoryManager": {"enabled": False}, "InteractiveShell": {"colors": "nocolor"}}
_RESULTS_FILENAME = "results.jsonl"
_LOG_FILENAME = "work.log"
_KILL_LABEL_FILENAME = "kill_label"


@dataclass
class SessionResult:
    """The output of all cells, the names of their errors, and the labels passed to `probe.work`.

    `value` is the `repr` of the last cell's result, and None if the session was killed.
    """

    text: str
    errors: list[str]
    work: list[str]
    value: str | None


class PreloadedShell:
    """A client of a server process that has imported `modules`."""

    def __init__(self, modules, keras_backend="torch"):
        self._server = subprocess.Popen(
            [sys.executable, __file__, *modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"KERAS_BACKEND": keras_backend, "JAX_PLATFORMS": "cpu"},
        )

    def close(self):
        self._server.communicate()

    def send_request(self, request):
        """Run the session that `request` describes, and wait until its process has exited."""
        print(json.dumps(request), file=self._server.stdin, flush=True)
        assert self._server.stdout.readline(), "the server exited"

    def run_session(self, home, cells, kill_label=""):
        """Run `cells` in a new process, which is killed if it calls `work(kill_label)`.

        The working directory is `home / "project"`.
        """
        (home / "project").mkdir(parents=True, exist_ok=True)
        (home / _KILL_LABEL_FILENAME).write_text(str(kill_label))
        for filename in (_LOG_FILENAME, _RESULTS_FILENAME):
            (home / filename).write_text("")
        self.send_request({"home": str(home), "cells": list(map(dedent, cells))})
        results = list(map(json.loads, (home / _RESULTS_FILENAME).read_text().splitlines()))
        return SessionResult(
            text="".join(result["text"] for result in results),
            errors=[result["error"] for result in results if result["error"]],
            work=(home / _LOG_FILENAME).read_text().splitlines(),
            value=results[-1]["value"] if len(results) == len(cells) else None,
        )


def _run_cells(home, cells):
    """Run `cells` in this process, and append the result of each to a file in `home`."""
    for name in [name for name in os.environ if name.startswith(("NBCHECKPOINT_", "XDG_"))]:
        del os.environ[name]
    os.environ.update(
        HOME=str(home),
        JUPYTER_DATA_DIR=str(home / "jupyter"),
        PROBE_LOG=str(home / _LOG_FILENAME),
        PROBE_KILL_LABEL=str(home / _KILL_LABEL_FILENAME),
    )
    os.chdir(home / "project")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor in (1, 2):
        os.dup2(os.open(home / "native.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    shell = InteractiveShell.instance(config=Config(_CONFIG))
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        shell.run_cell("from probe import work\n%load_ext nbcheckpoint", store_history=True)
        for cell in cells:
            start = output.tell()
            result = shell.run_cell(cell, store_history=True)
            error = result.error_before_exec or result.error_in_exec
            fields = {
                "text": output.getvalue()[start:],
                "error": type(error).__name__ if error else "",
                "value": repr(result.result),
            }
            with open(home / _RESULTS_FILENAME, "a") as file:
                print(json.dumps(fields), file=file)


def serve_requests(modules):
    """Import `modules`, and fork a session for each line of the standard input."""
    for module in modules:
        importlib.import_module(module)
    import_engine()
    index_modules()
    for line in sys.stdin:
        request = json.loads(line)
        if process_id := os.fork():
            # Until the session is reaped, no other group can have its id.
            os.waitid(os.P_PID, process_id, os.WEXITED | os.WNOWAIT)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process_id, signal.SIGKILL)  # the workers that it has left
            os.waitpid(process_id, 0)
            print("done", flush=True)
            continue
        try:
            os.setsid()
            _run_cells(Path(request["home"]), request["cells"])
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)


if __name__ == "__main__":
    serve_requests(sys.argv[1:])
