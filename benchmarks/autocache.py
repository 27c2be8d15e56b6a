"""Run All with autocache, beside a plain kernel and cash: `python benchmarks/autocache.py`.

It needs the `benchmarks` extra. With `--quick`, it runs a small array and one example, once.
cash takes about a minute on that example, so it runs it only then.
"""

import json
import re
import statistics
import sys
import time
from pathlib import Path

from analyses import LARGE_IMPORTS, MODEL_COMPARISON, RECORD_MATCHING
from kernel_timing import FLUSH_CELL, print_row, start_notebook
from notebook_driver import Notebook

IS_QUICK = "--quick" in sys.argv
REPEAT_COUNT = 1 if IS_QUICK else 2  # cash is slow, and runs once.
EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "example_notebooks"
EXAMPLE_TITLE = "`classify_frames`"
SETUP_CELLS = {
    "plain": "pass",
    "autocache": "%load_ext nbcheckpoint\n%checkpoints autocache on",
    "cash": "%load_ext cash\n%cash_on",
}
CASH_FLUSH_CELL = (
    "from cash.backends._writes import all_pending_writes\n"
    "[writes.wait_all() for writes in all_pending_writes()];"
)
LARGE_ARRAY_CELL = f"import numpy as np\nlarge = np.ones({250_000_000 // (10 if IS_QUICK else 1)})"
TRIVIAL_CELLS = ["x = {}", "large.shape[0] + {}", "print(len(large), {})", "large[:{}].sum()"]
TRIVIAL_REPEAT_COUNT = 40
MAX_TRIVIAL_SECONDS = 1.5  # for the repetitions of one cell


def time_cells(nb: Notebook, cells: list[str]) -> float:
    """Return the seconds that `cells` take in the kernel of `nb`."""
    start_time = time.perf_counter()
    for cell in cells:
        nb.run(cell)
    return time.perf_counter() - start_time


def read_example(name: str) -> list[str]:
    """Return the cells of the example notebook `name` without nbcheckpoint's magics."""
    cells = json.loads((EXAMPLES_DIRECTORY / f"{name}.ipynb").read_bytes())["cells"]
    sources = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    return [re.sub(r"(?m)^%+(checkpoint|load_ext).*\n?", "", source) for source in sources]


def time_trivial_cell(nb: Notebook, template: str) -> float:
    """Return the median seconds of cells from `template`, each of which is new to the kernel."""
    samples: list[float] = []
    while len(samples) < TRIVIAL_REPEAT_COUNT and sum(samples) < MAX_TRIVIAL_SECONDS:
        samples.append(time_cells(nb, [template.format(len(samples))]))
    return statistics.median(samples)


def print_trivial_cell_table() -> None:
    print_row("Cell (ms)", *SETUP_CELLS)
    medians: dict[str, list[str]] = {cell: [] for cell in TRIVIAL_CELLS}
    for setup_cell in SETUP_CELLS.values():
        with start_notebook(load_extension=False) as nb:
            time_cells(nb, [LARGE_ARRAY_CELL, setup_cell])
            for cell in TRIVIAL_CELLS:
                medians[cell].append(f"{1000 * time_trivial_cell(nb, cell):.1f}")
    for cell, columns in medians.items():
        print_row(f"`{cell.format('n')}`", *columns)


def time_runs(tool: str, cells: list[str], run_count: int) -> list[float]:
    """Return the seconds of each of `run_count` Run Alls of `cells`, each in a new kernel."""
    durations = []
    with start_notebook(load_extension=False) as nb:
        for index in range(run_count):
            if index:
                nb.run(CASH_FLUSH_CELL if tool == "cash" else FLUSH_CELL)
                nb.start(load_extension=False)
            nb.run(SETUP_CELLS[tool])
            durations.append(time_cells(nb, cells))
    return durations


def measure_cash(cells: list[str]) -> list[str]:
    """Return the columns for a first and a second Run All of `cells` under cash."""
    try:
        return list(map(format_duration, time_runs("cash", cells, 2)))
    except AssertionError as error:  # A cell has failed.
        return ["failed", str(error).splitlines()[0]]


def print_run_all_table() -> None:
    notebooks = {EXAMPLE_TITLE: read_example("classify_frames")}
    if not IS_QUICK:
        notebooks["pandas, scikit-learn and matplotlib"] = MODEL_COMPARISON
        notebooks["Python loops over records"] = RECORD_MATCHING
        notebooks["large imports and a training loop"] = LARGE_IMPORTS
    print_row(
        *("Run All (ms, fastest)", "Plain", "Autocache, first", "slower by", "Autocache, second"),
        *("cash, first", "cash, second"),
    )
    for name, cells in notebooks.items():
        plain_samples, autocache_samples = [], []
        for index in range(REPEAT_COUNT):
            plain_samples += time_runs("plain", cells, 1)
            autocache_samples.append(time_runs("autocache", cells, 1 if index else 2))
        plain = min(plain_samples)
        first = min(durations[0] for durations in autocache_samples)
        cash_columns = measure_cash(cells) if IS_QUICK or name != EXAMPLE_TITLE else ["", ""]
        print_row(
            *(name, format_duration(plain), format_duration(first), f"{first / plain - 1:.1%}"),
            *(format_duration(autocache_samples[0][1]), *cash_columns),
        )


def format_duration(seconds: float) -> str:
    return f"{1000 * seconds:,.0f}"


if __name__ == "__main__":
    print_trivial_cell_table()
    print()
    print_run_all_table()
