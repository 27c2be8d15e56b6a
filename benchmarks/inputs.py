"""Times the tracking and validation of inputs: `python benchmarks/inputs.py [FILE_COUNT]`."""

import itertools
import statistics
import sys

from kernel_timing import format_milliseconds, print_row, start_notebook, time_cell
from notebook_driver import Notebook

ROUND_COUNT = 3
RESTART_COUNT = 2
DEFAULT_FILE_COUNT = 100_000
VARIABLE_COUNTS = (100, 1000)
FILES_SETUP = """
import os, xxhash
os.mkdir('data')
for n in range({}):
    with open(f'data/{{n}}', 'wb') as file: file.write(os.urandom(4000))
def read_all(count):
    for n in range(count):
        with open(f'data/{{n}}', 'rb') as file: file.read()
def hash_all(count):
    for n in range(count):
        with open(f'data/{{n}}', 'rb') as file: xxhash.xxh3_128_hexdigest(file.read())
__import__('time').sleep(0.1)
"""
READ_LOOP = """
for n in range({}):
    with open(f'data/{{n}}', 'rb') as file: file.read()
del file
"""
VALUES_SETUP = """
import numpy as np
x = 1; big = np.ones(10**8); many = [{} for _ in range(10**6)]
rows = [{'id': n, 'label': str(n), 'score': n / 7} for n in range(200_000)]
"""
RESNET_SETUP = """
import transformers
model = transformers.AutoModelForImageClassification.from_pretrained('microsoft/resnet-50').eval()
"""
_names = itertools.count()


def measure_overhead(
    nb: Notebook, title: str, plain_cell: str, tracked_body: str, round_count: int = ROUND_COUNT
) -> None:
    pairs = []
    for index in range(round_count):
        nb.run("from nbcheckpoint.tracking.files import digests; digests._digest_cache.clear()")
        pairs.append(
            (
                time_cell(nb, plain_cell),
                time_cell(nb, f"%%checkpoint run {index}\n{tracked_body}", "saved"),
            )
        )
    plain_times, tracked_times = zip(*pairs, strict=True)
    overhead = statistics.median(tracked_times) / statistics.median(plain_times) - 1
    print_row(
        title,
        format_milliseconds(tracked_times),
        f"{overhead:+.0%} on {format_milliseconds(plain_times)}",
    )


def measure_hits(nb: Notebook, setup: str, bodies: dict[str, str], restart_count: int) -> None:
    """Time the first hit of each of `bodies`, by title, in `restart_count` new kernels."""
    # With this name, a body that `measure_overhead` has saved does not run again.
    cells = {title: f"%%checkpoint run 0\n{body}" for title, body in bodies.items()}
    samples = {title: [] for title in cells}
    nb.run(setup)
    for cell in cells.values():
        nb.run(cell)
    for _ in range(restart_count):
        nb.start()
        nb.run(setup)
        for title, cell in cells.items():
            samples[title].append(time_cell(nb, cell, "restored"))
    for title, seconds in samples.items():
        print_row(title, format_milliseconds(seconds), "")


def measure_variable_growth(nb: Notebook, title: str, expression: str) -> None:
    """Time the save and the hit of cells that read many variables, each set to `expression`."""
    for count in VARIABLE_COUNTS:
        names = [f"variable_{index}" for index in range(count)]
        nb.run("\n".join(f"{name} = {expression}" for name in names))
        body = f"y = len([{', '.join(names)}])"
        cells = [f"%%checkpoint {next(_names)}\n{body}" for _ in range(ROUND_COUNT)]
        for action, status in (("save", "saved"), ("hit", "restored")):
            samples = [time_cell(nb, cell, status) for cell in cells]
            print_row(f"{action} with {count:,} input {title}", format_milliseconds(samples), "")


def main() -> None:
    file_count = int(sys.argv[1]) if sys.argv[1:] else DEFAULT_FILE_COUNT
    print_row("case", "ms", "compared with the plain cell")
    with start_notebook() as nb:
        nb.run("class Box: pass")
        measure_variable_growth(nb, "lists", "[1]")
        measure_variable_growth(nb, "instances of one class", "Box()")
    with start_notebook() as nb:
        nb.run("def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)")
        measure_overhead(nb, "pure Python in a function", "y = fib(35)", "y = fib(35)")
        nb.run(FILES_SETUP.format(file_count))
        read_call = f"read_all({file_count})"
        plain_cell = f"{read_call}; hash_all({file_count})"
        read_loop = READ_LOOP.format(file_count)
        for location, body in {"the cell": read_loop, "a function": read_call}.items():
            title = f"{file_count:,} files read by {location} (plain: read, and hashed once)"
            measure_overhead(nb, title, plain_cell, body, round_count=1)
        measure_hits(nb, "pass", {f"hit on {file_count:,} files": read_loop}, RESTART_COUNT)
    with start_notebook() as nb:
        bodies = {
            "hit with 800 MB and a million dicts that it does not read": "y = x",
            "hit on an 800 MB array": "y = big.sum()",
            "hit on 200,000 records": "y = len(rows)",
        }
        measure_hits(nb, VALUES_SETUP, bodies, RESTART_COUNT)
        measure_hits(nb, RESNET_SETUP, {"hit on ResNet-50": "y = model.num_parameters()"}, 1)


if __name__ == "__main__":
    main()
