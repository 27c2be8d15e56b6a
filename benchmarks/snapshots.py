"""The bytes and the time of a snapshot after each item: `python benchmarks/snapshots.py [ITEMS]`.

The bytes are all that the kernel process writes, which Linux reports.
"""

import sys

from kernel_timing import FLUSH_CELL, print_row, start_notebook, time_cell

SETUP = """
import base64, hashlib, time, numpy as np, numpy.random
def make_text(seed, size):
    return base64.b85encode(hashlib.shake_128(str(seed).encode()).digest(size * 4 // 5)).decode()
def read_counters():
    with open("/proc/self/io") as file:
        return int(file.read().split()[3]), time.process_time()
"""
# The initial value, the statement that adds an item, and the item's size in bytes.
CASES = {
    "list of 10 kB strings": ("[]", "out.append(make_text(n, 10_000))", 10_000),
    "list of 1 kB strings": ("[]", "out.append(make_text(n, 1000))", 1000),
    "list of 100 B strings": ("[]", "out.append(make_text(n, 100))", 100),
    "set of 10 kB strings": ("set()", "out.add(make_text(n, 10_000))", 10_000),
    "one string": ("''", "out += make_text(n, 10_000)", 10_000),
    "dict of lists of records": (
        "{'a': [], 'b': []}",
        "for key in 'ab': out[key].append({key: make_text((key, n), 5000)})",
        10_000,
    ),
    "list of 8 kB arrays": ("[]", "out.append(np.random.default_rng(n).random(1000))", 8000),
    "list of 400 kB arrays": ("[]", "out.append(np.random.default_rng(n).random(50_000))", 400_000),
}


def main() -> None:
    item_count = int(sys.argv[1]) if len(sys.argv) > 1 else 300
    print_row("result", "size, MB", "written, MB", "ratio", "CPU for each item, ms")
    with start_notebook() as nb:
        nb.run(SETUP)
        nb.run("%%checkpoint warm_up --every 1\nfor n in range(2): out = make_text(n, 50_000)")
        for index, (title, (initial, statement, item_size)) in enumerate(CASES.items()):
            nb.run(FLUSH_CELL)
            initial_bytes, initial_seconds = nb.evaluate("read_counters()")
            body = f"out = {initial}\nfor n in range({item_count}):\n    {statement}"
            time_cell(nb, f"%%checkpoint {index} --every 1\n{body}", "saved")
            nb.run(FLUSH_CELL)
            final_bytes, final_seconds = nb.evaluate("read_counters()")
            size = item_count * item_size
            written_size = final_bytes - initial_bytes
            print_row(
                title,
                f"{size / 1e6:.2f}",
                f"{written_size / 1e6:.2f}",
                f"{written_size / size:.1f}",
                f"{1000 * (final_seconds - initial_seconds) / item_count:.1f}",
            )


if __name__ == "__main__":
    main()
