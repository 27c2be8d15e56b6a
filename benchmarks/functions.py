"""The overhead of resumable functions compared with a plain cell.

Run `python benchmarks/functions.py`. An optional argument, such as 0.01, scales the amount of work.
"""

import itertools
import statistics
import sys

from kernel_timing import format_milliseconds, print_row, start_notebook, time_cell

SETUP = """
import time
def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end: pass
    return seconds
def compute_item(n): return sum(range(100)) + n
def add_items(count):
    total = 0
    for n in range(count):
        total += compute_item(n)
    return total
def add_rows(count):
    total = 0
    for _ in range(count):
        total += add_items(10)
    return total
def spin_items(count, seconds):
    out = []
    for _ in range(count):
        out.append(spin(seconds))
    return out
def count_leaves(size):
    return 1 if size < 2 else count_leaves(size // 2) + count_leaves(size - size // 2)
"""
# The call, its number of items, and the number of rounds.
CASES = {
    "one call of 0.5 s, with items of 1 µs": ("add_items({})", 500_000, 5),
    "one call of 0.5 s, with items of 1 ms": ("spin_items({}, 0.001)", 500, 5),
    "eight million recursive calls": ("count_leaves({})", 4_000_000, 5),
    "100,000 calls with a loop of 10 items": ("add_rows({})", 100_000, 5),
    "ten million items of 1 µs": ("add_items({})", 10**7, 1),
    "10,000 items of 1 ms": ("spin_items({}, 0.001)", 10_000, 1),
    "200 items of 50 ms": ("spin_items({}, 0.05)", 200, 1),
}


def main(scale: float) -> None:
    names = itertools.count()
    print_row("function", "plain, ms", "checkpointed, ms", "slower by", "snapshot budget")
    with start_notebook() as nb:
        nb.run(SETUP)
        for title, (call, item_count, round_count) in CASES.items():
            body = f"out = {call.format(max(1, int(scale * item_count)))}"
            plain_times = []
            checkpointed_times = []
            for _ in range(round_count):
                plain_times.append(time_cell(nb, body))
                checkpointed_times.append(
                    time_cell(nb, f"%%checkpoint {next(names)}\n{body}", "saved")
                )
            baseline = statistics.median(plain_times)
            print_row(
                title,
                format_milliseconds(plain_times),
                format_milliseconds(checkpointed_times),
                f"{statistics.median(checkpointed_times) / baseline - 1:.1%}",
                f"{0.5 / baseline + 0.03:.1%}",
            )


if __name__ == "__main__":
    main(float(sys.argv[1]) if len(sys.argv) > 1 else 1.0)
