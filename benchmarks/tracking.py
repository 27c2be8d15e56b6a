"""The fixed cost of tracking, for checkpointed and plain cells: `python benchmarks/tracking.py`.

It reports the CPU time of the kernel's main thread. To compare two versions, run it with each.
"""

import itertools
import statistics
import sys
from collections import defaultdict

from kernel_timing import print_row, start_notebook
from notebook_driver import Notebook

KERNEL_PAIR_COUNT = int(sys.argv[1]) if len(sys.argv) > 1 else 8
ROUND_COUNT = 5  # in each pair of kernels
SETUP = """
import copy, json, os, time
import numpy as np, pandas as pd, yaml
records = [{'id': n, 'tags': ['a', 'b']} for n in range(3000)]
frame = pd.DataFrame({'key': np.arange(100) % 7, 'value': np.arange(100.0)})
os.mkdir('data')
for n in range(2000):
    with open(f'data/{n}', 'w') as file: file.write(str(n))
del file
def read_files():
    for n in range(2000):
        with open(f'data/{n}', 'rb') as file: file.read()
time.sleep(0.1)
"""
CHECKPOINTED_CELLS = {
    "One assignment": "x = 1",
    "pandas": "x = frame.groupby('key').value.sum()",
    "A library whose globals are compared": "x = yaml.safe_load('a: 1')",
    "20 statements": "\n".join(f"x{n} = np.sqrt({n})" for n in range(20)),
    "Reading 2,000 files": "read_files()",
}
PLAIN_CELLS = {
    "Arithmetic": "x = sum(n * n for n in range(500_000))",
    "pandas": "x = [frame.groupby('key').value.sum() for _ in range(100)]",
    "JSON": "x = [json.loads(json.dumps(records)) for _ in range(10)]",
    "Reading 2,000 files": "read_files()",
    "`deepcopy`": "x = copy.deepcopy(records)",
}
_names = itertools.count()


def measure_cell(nb: Notebook, cell: str) -> float:
    """Return the CPU seconds of `cell`, including those of the requests that read the clock."""
    start = nb.evaluate("time.thread_time()")
    nb.run(cell)
    return nb.evaluate("time.thread_time()") - start


def measure_milliseconds(nb: Notebook, cell: str) -> float:
    """Return the CPU milliseconds of `cell`, beyond those of an empty cell."""
    return 1000 * (measure_cell(nb, cell) - measure_cell(nb, "pass"))


def main() -> None:
    save_samples: dict[str, list[float]] = defaultdict(list)
    plain_samples: dict[str, list[tuple[float, float]]] = defaultdict(list)
    # The speed of one process depends on its hash seed and memory layout, by up to 10%.
    for _ in range(KERNEL_PAIR_COUNT):
        with start_notebook() as nb, start_notebook() as unused_nb:
            nb.run(SETUP)
            unused_nb.run(SETUP)
            for title, body in CHECKPOINTED_CELLS.items():
                cells = (f"%%checkpoint {next(_names)}\n{body}" for _ in range(ROUND_COUNT))
                save_samples[title] += [measure_milliseconds(nb, cell) for cell in cells]
            for title, body in PLAIN_CELLS.items():
                # The kernels alternate, so that a change in the machine's speed affects both.
                plain_samples[title] += [
                    (measure_milliseconds(unused_nb, body), measure_milliseconds(nb, body))
                    for _ in range(ROUND_COUNT)
                ]
    print_row("First save of a cell", "ms")
    for title, samples in save_samples.items():
        print_row(title, f"{statistics.median(samples):.1f}")
    print_row("Plain cell", "ms with no checkpointed cell", "After some")
    for title, pairs in plain_samples.items():
        baseline = statistics.median(before for before, _ in pairs)
        change = statistics.median(after / before for before, after in pairs) - 1
        print_row(title, f"{baseline:.1f}", f"{change:+.0%}")


if __name__ == "__main__":
    main()
