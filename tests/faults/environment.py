"""Simulated machines and their kernels, in one directory that can be saved and restored."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from multiprocessing import Pipe
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import NamedTuple

from tests.faults import cells, power_failures

# The outcomes that a test allows for a cell or a call.
HIT = {"hit"}
RUN = {"run"}
HIT_OR_RUN = HIT | RUN


class ForkServer:
    """The client of the process in `fork_server.py`."""

    def __init__(self, directory):
        self.root = directory / "machines"
        self.root.mkdir()
        self.log_paths = (directory / f"{number}.log" for number in itertools.count())
        empty_file = directory / "empty"
        empty_file.touch()
        tests_directory = Path(__file__).parents[1]
        search_path = [str(tests_directory / "support"), os.environ.get("PYTHONPATH")]
        variables = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("NBCHECKPOINT_", "AWS_"))
        }
        variables |= {
            "PROBE_LOG": str(empty_file),
            "PROBE_KILL_LABEL": str(empty_file),
            "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
            "HOME": str(directory),
            "AWS_EC2_METADATA_DISABLED": "true",
            "IPYTHONDIR": str(directory),
            "OPENBLAS_NUM_THREADS": "1",
        }
        self._requests, server_end = Pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tests.faults.fork_server", str(server_end.fileno())],
            cwd=tests_directory.parent,
            env=variables,
            pass_fds=[server_end.fileno()],
        )
        server_end.close()

    def fork_kernel(self):
        """Return the pid of a new kernel, and the connection to it."""
        client_end, kernel_end = Pipe()
        self._requests.send(0)
        send_handle(self._requests, kernel_end.fileno(), self._process.pid)
        kernel_end.close()
        return self._requests.recv(), client_end

    def kill_kernel(self, pid):
        self._requests.send(pid)
        self._requests.recv()

    def close(self):
        self._requests.send(None)
        self._process.wait()


class CellReply(NamedTuple):
    text: str
    error: str
    work: list[str]


class ForkedKernel:
    """A context manager for a kernel, which it kills with SIGKILL on exit."""

    def __init__(self, fork_server, log_path):
        self._fork_server = fork_server
        self._log_path = log_path
        self._read_line_count = 0
        self.pid, self.connection = fork_server.fork_kernel()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._fork_server.kill_kernel(self.pid)
        self.connection.close()

    def call_method(self, name, *arguments):
        """Call a method of `KernelService` in the kernel, and return its result."""
        self.connection.send((name, *arguments))
        return self.connection.recv()

    def wait_until_durable(self):
        return self.call_method("wait_until_durable")

    def compute_digests(self, names):
        return self.call_method("compute_digests", names)

    def try_run(self, cell):
        return CellReply(*self.call_method("run_cell", cell), self._read_new_work())

    def run(self, cell):
        reply = self.try_run(cell)
        assert not reply.error, reply.text
        return reply

    def has_result(self, n):
        expected = cells.compute_expected_digests(cells.RESULT_BODY, cells.RESULT_NAMES, n=n)
        return self.compute_digests(cells.RESULT_NAMES) == expected

    def check_result(self, n, allowed=HIT_OR_RUN, options="", name="result"):
        """Run the result cell with input `n`, and compare its effects with plain Python's."""
        self.call_method("delete_variables", cells.RESULT_NAMES)
        self.run(cells.make_input_cell(n=n))
        reply = self.run(cells.make_result_cell(options, name))
        assert self.has_result(n), f"wrong value: {reply.text}"
        assert f"made {n}\n" in reply.text, f"wrong output: {reply.text}"
        assert ("run" if reply.work else "hit") in allowed, f"{n} must {allowed}: {reply.text}"
        return reply

    def check_result_then_hit(self, n, allowed=HIT_OR_RUN):
        """Check the result cell, and if it had to run, that it says why and hits the next time."""
        if (reply := self.check_result(n, allowed)).work:
            assert "running, because" in reply.text, reply.text
            self.check_result(n, HIT)
        return reply

    def check_step_call(self, size, allowed=HIT_OR_RUN):
        """Call the step of `cells.STEP_CELL`, and compare its result with plain Python's."""
        reply = self.run(f"drawn = draw({size})")
        code = f"{cells.DRAW_FUNCTION}drawn = draw({size})"
        expected = cells.compute_expected_digests(code, ("drawn",))
        assert self.compute_digests(["drawn"]) == expected, f"wrong value: {reply.text}"
        assert ("run" if reply.work else "hit") in allowed, f"{size} must {allowed}: {reply.text}"
        return reply

    def check_loop(self, item_count, saved_count):
        """Check that the loop ends as in plain Python, without repeating `saved_count` items."""
        self.call_method("delete_variables", cells.LOOP_NAMES)
        self.run(cells.make_input_cell(items=item_count))
        reply = self.run(cells.make_loop_cell())
        expected = cells.compute_expected_digests(
            cells.LOOP_BODY, cells.LOOP_NAMES, items=item_count
        )
        assert self.compute_digests(cells.LOOP_NAMES) == expected, f"wrong value: {reply.text}"
        assert len(reply.work) <= item_count - saved_count, (
            f"lost work, {saved_count} items were saved: {reply.text}"
        )
        return reply

    def list_version_ids(self):
        """Return the ids of the result cell's versions, newest first."""
        rows = json.loads(self.run("%checkpoints show result --json").text)
        return [version["id"] for version in rows[0]["versions"]]

    def _read_new_work(self):
        lines = self._log_path.read_text().splitlines()
        new_lines = lines[self._read_line_count :]
        self._read_line_count = len(lines)
        return new_lines


class SimulatedEnvironment:
    """A directory with a subdirectory for each machine, and optionally a remote."""

    def __init__(self, fork_server):
        self.root = fork_server.root
        self.settings = {}
        self._fork_server = fork_server
        self.load_image({})

    def start_kernel(self, machine="machine1", notebook="main", **settings):
        directory = self.root / machine
        (directory / "jupyter").mkdir(parents=True, exist_ok=True)
        variables = {
            "JUPYTER_DATA_DIR": str(directory / "jupyter"),
            "JPY_SESSION_NAME": f"{notebook}.ipynb",
        }
        for name, value in (self.settings | settings).items():
            variables[f"NBCHECKPOINT_{name}"] = str(value)
        log_path = next(self._fork_server.log_paths)
        kernel = ForkedKernel(self._fork_server, log_path)
        kernel.call_method("start_shell", str(self.root), str(directory), str(log_path), variables)
        return kernel

    def add_remote(self):
        self.settings |= {"REMOTE": self.root / "remote", "SECRET": "known to all machines"}

    def read_image(self):
        return power_failures.read_image(self.root)

    def load_image(self, image):
        """Replace all files with those of `image`."""
        shutil.rmtree(self.root)
        self.root.mkdir()
        power_failures.write_image(image, self.root)
