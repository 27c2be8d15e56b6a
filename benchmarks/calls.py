"""Times the calls that a checkpointed cell caches without a decorator, in CPU time.

An argument scales the numbers of calls, as in `python benchmarks/calls.py 0.1`.
"""

import statistics
import sys

from kernel_timing import Notebook, print_row, start_notebook

ROW_COUNT = 1_000_000
STORED_CALL_COUNT = 100_000
REPEAT_COUNT = 5
SETUP = """
import time, nbcheckpoint, pandas as pd

def describe(number):
    return len(f"{number:,}".replace(",", " ").title().split())

def classify(number):
    nbcheckpoint.spend(0.001)
    return {"number": number, "label": "cat" if number % 7 else "dog"}
"""


def time_statement(nb: Notebook, magic_line: str, statement: str) -> float:
    """Return the CPU seconds of `statement`, in a cell that starts with `magic_line`."""
    lines = [magic_line, "start = time.process_time()", statement]
    nb.run("\n".join([*lines, "seconds = time.process_time() - start"]))
    return float(nb.evaluate("seconds"))


def main(scale: float) -> None:
    row_count, call_count = int(scale * ROW_COUNT), int(scale * STORED_CALL_COUNT)
    with start_notebook() as nb:
        nb.run(SETUP)
        nb.run(f"rows = pd.Series(range({row_count})); items = pd.Series(range({call_count}))")
        print_row("`apply` of", "Plain, s", "Checkpointed, s", "Added to each call, µs")
        print_row(*["---"] * 4)

        def print_times(title: str, plain_seconds: float, seconds: float, count: int) -> None:
            added = 1e6 * (seconds - plain_seconds) / count
            print_row(title, f"{plain_seconds:.2f}", f"{seconds:.2f}", f"{added:.2f}")

        samples = [
            [time_statement(nb, line, "total = rows.apply(describe).sum()") for line in lines]
            for lines in [("", "%%checkpoint cheap --force")] * REPEAT_COUNT
        ]
        plain_seconds, seconds = map(statistics.median, zip(*samples, strict=True))
        print_times(f"A cheap function, {row_count:,} rows", plain_seconds, seconds, row_count)

        statement = "count = len(items.apply(classify))"
        plain_seconds = time_statement(nb, "", statement)
        for title, code in (("all new", statement), ("all reused", f"{statement} + 1")):
            seconds = time_statement(nb, "%%checkpoint paid", code)
            print_times(f"{call_count:,} paid calls, {title}", plain_seconds, seconds, call_count)


if __name__ == "__main__":
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 1.0)
