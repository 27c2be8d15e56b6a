"""Execution of scripts in new processes, with a notebook's directory, home and probe."""

import ast
import json
import subprocess
import sys
from dataclasses import dataclass
from textwrap import dedent

from notebook_driver import Notebook

PRELUDE = """import atexit, os, nbcheckpoint
from nbcheckpoint import step
from probe import work
atexit.register(lambda: "y" in globals() and print("y =", repr(globals()["y"])))
"""
_SEPARATOR = "(next program)"
_FORK_LOOP = f"""
import numpy.random
for index, code in enumerate(programs):
    if not os.fork():
        os.chdir(str(index)); __import__("sys").path.insert(0, os.getcwd())
        exec(code); raise SystemExit
    assert not os.wait()[1], code
    work({_SEPARATOR!r}); print({_SEPARATOR!r}, flush=True)
"""


@dataclass
class ScriptResult:
    """The exit status and output of a script, and the labels that it passed to `probe.work`."""

    returncode: int
    stdout: str
    stderr: str
    work: list[str]

    @property
    def y(self):
        """The final value of the script's variable `y`."""
        return ast.literal_eval(self.stdout.rpartition("y = ")[2])


class ScriptRunner(Notebook):
    """A runner that concatenates source fragments into a script and executes it."""

    def start_script(self, *parts):
        source = PRELUDE + "\n".join(map(dedent, parts))
        name = f"script_{abs(hash(source))}.py"
        if not (self._log_path.parent / name).exists():
            (self._log_path.parent / name).write_text(source, encoding="utf-8")
        env = self.env | {"PYTHONPATH": f"{self.directory}:{self.env['PYTHONPATH']}"}
        command = [sys.executable, "-B", self._log_path.parent / name]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.directory, env=env, **pipes)

    def read_work_log(self):
        return self._log_path.read_text().splitlines()

    def try_script(self, *parts, kill_at=""):
        """Run a script that may fail, and kill it when it reaches `work(kill_at)`."""
        log_offset = len(self.read_work_log())
        self._kill_label_path.write_text(str(kill_at))
        process = self.start_script(*parts)
        stdout, stderr = process.communicate(timeout=200)
        return ScriptResult(process.returncode, stdout, stderr, self.read_work_log()[log_offset:])

    def __call__(self, *parts, warns=""):
        """Run a script that must succeed, and may emit only a warning that contains `warns`."""
        result = self.try_script(*parts)
        assert not result.returncode, result.stderr
        assert warns in result.stderr if warns else "Warning" not in result.stderr, result.stderr
        return result

    def run_forked(self, programs, files=None):
        """Run each of `programs` in its own directory and forked process, to save startup time."""
        programs = ["\n".join(map(dedent, parts)) for parts in programs]
        for subdirectory in map(str, range(len(programs))):
            (self.directory / subdirectory).mkdir(exist_ok=True)
            for name, text in (files or {}).items():
                self.write_file(f"{subdirectory}/{name}", text)
        result = self(f"programs = {programs!r}", _FORK_LOOP)
        outputs, logs = (
            text.split(_SEPARATOR)[:-1] for text in (result.stdout, "\n".join(result.work))
        )
        return [
            ScriptResult(0, stdout, "", log.split())
            for stdout, log in zip(outputs, logs, strict=True)
        ]

    def write_file(self, name, text):
        (self.directory / name).write_text(dedent(text))

    def list_rows(self):
        return {row["name"]: row for row in json.loads(self.run_cli("list", "--json").stdout)}
