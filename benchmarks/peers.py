"""Compares save and restore times with other caches and a lower bound, in real kernels.

Each tool has a kernel that saves, and another that restores and has never held the value. The
first round measures every workload at 1 MB and at `--size`, and a few at ten times `--size`.
Further rounds repeat the first two sizes until `--minutes` have passed. Each result is written to
`peers.json` at once. At the end the tables are printed, and the plot is written to `--plot`.
"""

import argparse
import json
import pickle
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import product
from pathlib import Path

from kernel_timing import Notebook
from peers_report import (
    FLOOR,
    OWN_TOOL,
    PEERS,
    PHASES,
    Results,
    get_samples,
    select_peers,
    write_report,
)
from tools import TOOLS
from workloads import GROWTH_WORKLOADS, WORKLOADS

RESULTS_PATH = Path(__file__).with_name("peers.json")
PLOT_PATH = Path(__file__).parents[1] / "docs" / "speed.png"
GROWTH_FACTOR = 10
# A peer is omitted if it took this many times as long as the best one, to save and to restore.
MAX_SLOWDOWN_AT_SAME_SIZE = 2
MAX_SLOWDOWN_AT_ONE_MEGABYTE = 5
# A peer that takes longer to save and restore 1 MB is omitted too, unless it is the best at either.
MAX_SECONDS_AT_ONE_MEGABYTE = 0.4
MIN_DELETED_FILE_BYTES = 200_000
COMPUTE_SECONDS = 0.15
SETUP_CELL = f"""
import gc, pickle, sys, time
sys.path.append({str(Path(__file__).parent)!r})
def get_result(x, n):
    start = time.perf_counter(); time.sleep({COMPUTE_SECONDS})
    sys.paused = time.perf_counter() - start
    return sys.values.pop()
def load_pickle(path):
    with open(path, "rb") as file: return pickle.load(file)
def read_megabytes(field):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if field in line) / 1e3
sys.get_result, sys.values = get_result, []
"""
PREPARATION_CELL = """
n, x, sys.paused = {number}, load_pickle({path!r}), 0
sys.values[:] = [load_pickle({path!r})] if {saves} else []
gc.collect(); __import__("os").sync()
open("/proc/self/clear_refs", "w").write("5"); before = read_megabytes("VmRSS")
"""


class ToolKernels:
    """The saving and the restoring kernel of `tool`, which share a store in `directory`."""

    def __init__(self, tool: str, directory: Path) -> None:
        self._tool = TOOLS[tool]
        self._directory = directory / "work"
        self._measurement_count = 0
        self._directory.mkdir()
        (directory / "home").mkdir()
        self.saver, self.restorer = (
            Notebook(self._directory, directory / "home") for _ in range(2)
        )

    def start_kernels(self) -> None:
        for kernel in (self.saver, self.restorer):
            kernel.start(load_extension=False)
            kernel.run(SETUP_CELL)
            kernel.run(self._tool.setup)

    def measure_value(self, path: Path) -> dict[str, float]:
        """Return the metrics of the pickle at `path`; a restore that misses has none."""
        self._measurement_count += 1
        metrics: dict[str, float] = {}
        previous_files = set(self._list_files())
        with suppress(AssertionError):
            metrics["save"], metrics["save memory"] = self._time_cell(
                self.saver, self._tool.save, path
            )
            restore = self._time_cell(self.restorer, self._tool.restore or self._tool.save, path)
            assert self.restorer.evaluate("type(y) is type(x)")
            metrics["restore"], metrics["restore memory"] = restore
        cleanup_results = [kernel.try_run("x = y = None") for kernel in (self.saver, self.restorer)]
        sizes = {}
        for file in set(self._list_files()) - previous_files:
            with suppress(FileNotFoundError):  # A tool may delete files in the background.
                stat = file.stat()
                sizes[stat.st_ino] = stat.st_size
                if stat.st_size > MIN_DELETED_FILE_BYTES:  # No later save can link to it.
                    file.unlink()
        metrics["disk"] = sum(sizes.values()) / 1e6
        if any(result.died for result in cleanup_results):  # A tool has run out of memory.
            self.start_kernels()
        return metrics

    def _time_cell(self, kernel: Notebook, cell: str, path: Path) -> tuple[float, float]:
        """Return the seconds and the increase in peak MB. A restore that recomputes raises."""
        preparation = PREPARATION_CELL.format(
            number=self._measurement_count, path=str(path), saves=kernel is self.saver
        )
        kernel.run(self._tool.reset + preparation)
        start = time.perf_counter()
        kernel.run(cell)
        seconds = time.perf_counter() - start
        paused, memory = kernel.evaluate("(sys.paused, read_megabytes('VmHWM') - before)")
        return seconds - paused, memory

    def _list_files(self) -> list[Path]:
        return [path for path in (self._directory / self._tool.store).rglob("*") if path.is_file()]


@contextmanager
def start_tool(tool: str) -> Iterator[ToolKernels]:
    with tempfile.TemporaryDirectory() as directory:
        kernels = ToolKernels(tool, Path(directory))
        try:
            kernels.start_kernels()
            yield kernels
        finally:
            kernels.saver.kill()
            kernels.restorer.kill()


class Comparison:
    """The measurements of `tools`, whose input values are pickled in `directory`."""

    def __init__(self, tools: list[str], directory: Path) -> None:
        self.results: Results = {}
        self._tools = tools
        self._directory = directory
        self._kernels: dict[str, ToolKernels] = {}

    def measure_numbers(self) -> None:
        """Time the first two cells of new kernels, with a new home directory and store."""
        for tool in (tool for tool in self._tools if tool != FLOOR):
            with start_tool(tool) as kernels:
                for number, name in enumerate(("first number", "next number")):
                    (path := self._directory / name).write_bytes(pickle.dumps(number))
                    self._record_metrics(0, name, tool, kernels.measure_value(path))

    def start_tools(self, stack: ExitStack) -> None:
        """Start the kernels for `measure_workload`, and let each tool finish its own imports."""
        (path := self._directory / "warm-up").write_bytes(pickle.dumps([1.5]))
        for tool in self._tools:
            self._kernels[tool] = stack.enter_context(start_tool(tool))
            self._kernels[tool].measure_value(path)

    def measure_workload(self, name: str, size: int, peers: set[str]) -> None:
        """Time the workload `name` at `size` MB with nbcheckpoint, `peers` and, once, the floor."""
        path = self._directory / f"{name} {size}"
        if not path.exists():
            with path.open("wb") as file:
                pickle.dump(WORKLOADS[name](size * 10**6), file, 5)
        has_floor = get_samples(self.results.get(str(size), {}).get(name, {}), FLOOR, "save")
        selected = {OWN_TOOL, *peers, *([] if has_floor else [FLOOR])}.intersection(self._tools)
        # The order affects the cost of fresh memory, so it is random.
        for tool in random.sample(sorted(selected), len(selected)):
            self._record_metrics(size, name, tool, self._kernels[tool].measure_value(path))

    def select_peers(self, name: str, size: int, max_slowdown: float) -> set[str]:
        """Return the peers that were within `max_slowdown` of the best on `name` at `size` MB."""
        return select_peers(self.results[str(size)][name], max_slowdown)

    def select_scalable_peers(self, name: str) -> set[str]:
        """Return the peers that could be the best on `name` at a larger size than 1 MB."""
        rounds = self.results["1"][name]
        return select_peers(rounds, max_slowdown=1) | {
            peer
            for peer in select_peers(rounds, MAX_SLOWDOWN_AT_ONE_MEGABYTE)
            if sum(rounds[peer][0].get(phase, 0) for phase in PHASES) <= MAX_SECONDS_AT_ONE_MEGABYTE
        }

    def _record_metrics(self, size: int, name: str, tool: str, metrics: dict[str, float]) -> None:
        rounds = self.results.setdefault(str(size), {}).setdefault(name, {})
        rounds.setdefault(tool, []).append(metrics)
        RESULTS_PATH.write_text(json.dumps(self.results))
        rounded_metrics = {key: round(value, 3) for key, value in metrics.items()}
        print(size, name, tool, rounded_metrics, flush=True)


def run_comparison(arguments: argparse.Namespace) -> Results:
    deadline = time.monotonic() + 60 * arguments.minutes
    names = [name for name in WORKLOADS if any(word in name for word in arguments.only)]
    size = arguments.size
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        comparison = Comparison(arguments.tools, Path(directory))
        for _ in range(arguments.rounds):
            comparison.measure_numbers()
        comparison.start_tools(stack)
        for name in names:
            comparison.measure_workload(name, 1, set(PEERS))
            comparison.measure_workload(name, size, comparison.select_scalable_peers(name))
        for name in (name for name in names if name in GROWTH_WORKLOADS):
            peers = comparison.select_peers(name, size, max_slowdown=1)
            comparison.measure_workload(name, GROWTH_FACTOR * size, peers)
        for _, megabytes, name in product(range(1, arguments.rounds), (1, size), names):
            if time.monotonic() > deadline:
                break
            peers = comparison.select_peers(name, megabytes, MAX_SLOWDOWN_AT_SAME_SIZE)
            comparison.measure_workload(name, megabytes, peers)
    return comparison.results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=40, help="in MB, at least 2")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--minutes", type=float, default=8, help="limits the repetitions")
    parser.add_argument("--only", nargs="+", default=[""], help="words in the workloads' names")
    parser.add_argument("--tools", nargs="+", default=list(TOOLS), choices=TOOLS)
    parser.add_argument("--plot", type=Path, default=PLOT_PATH)
    parser.add_argument("--report", action="store_true", help="only report the stored results")
    arguments = parser.parse_args()
    if arguments.size < 2:
        parser.error(f"--size must be at least 2, got {arguments.size}")
    results = (
        json.loads(RESULTS_PATH.read_text()) if arguments.report else run_comparison(arguments)
    )
    write_report(results, arguments.plot)


if __name__ == "__main__":
    main()
