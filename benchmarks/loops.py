"""The overhead of a resumable loop compared with a plain cell: `python benchmarks/loops.py`."""

import itertools
import statistics

from kernel_timing import format_milliseconds, print_row, start_notebook, time_cell

SETUP = """
import time, numpy as np
def spin(seconds):
    # Busy waiting, which takes longer when another thread holds the CPU or the GIL.
    end = time.thread_time() + seconds
    while time.thread_time() < end: pass
    return seconds
def compute_item(n): return sum(range(WIDTH)) + n
WIDTH = 100
big = np.ones(125_000_000)
"""
LOOP = "out = []\nfor n in range({}):\n    out.append({})"
CASES = {
    "a million items of 1 µs": (LOOP.format(10**6, "compute_item(n)"), 5),
    "the same as a comprehension": ("out = [compute_item(n) for n in range(10**6)]", 5),
    "ten million items of 1 µs": (LOOP.format(10**7, "compute_item(n)"), 1),
    "10,000 items of 1 ms": (LOOP.format(10_000, "spin(0.001)"), 1),
    "200 items of 50 ms": (LOOP.format(200, "spin(0.05)"), 1),
    "10 items of 1 s": (LOOP.format(10, "spin(1)"), 1),
    "200 items of 50 ms, reading 1 GB": (LOOP.format(200, "spin(0.05) + big[n]"), 1),
    "a million records of 10 µs": (LOOP.format(10**6, "{'id': n, 'took': spin(1e-5)}"), 1),
}


def main() -> None:
    names = itertools.count()
    print_row("loop", "plain, ms", "checkpointed, ms", "slower by", "snapshot budget")
    with start_notebook() as nb:
        nb.run(SETUP)
        for title, (body, round_count) in CASES.items():
            plain_times = []
            checkpointed_times = []
            for _ in range(round_count):
                nb.run("out = None")
                plain_times.append(time_cell(nb, body))
                nb.run("out = None")
                checkpointed_times.append(
                    time_cell(nb, f"%%checkpoint {next(names)}\n{body}", "saved")
                )
            baseline = statistics.median(plain_times)
            overhead = f"{statistics.median(checkpointed_times) / baseline - 1:.1%}"
            print_row(
                title,
                format_milliseconds(plain_times),
                format_milliseconds(checkpointed_times),
                overhead,
                f"{0.5 / baseline + 0.03:.1%}",
            )
        lost_seconds = []
        for crash_index in (41, 102, 153):
            cell = f"%%checkpoint {crash_index}\n" + LOOP.format(crash_index + 1, "work(n, 0.05)")
            nb.crash_at(crash_index, cell)
            lost_seconds.append(0.05 * (len(nb.run(cell).work) - 1))
        print(
            "finished work lost to a crash of the 50 ms loop, ms:",
            format_milliseconds(lost_seconds),
        )


if __name__ == "__main__":
    main()
