"""A remote's overhead, transfer rate and transferred bytes: `python benchmarks/remotes.py`.

It starts an S3 server on loopback.
"""

import itertools
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path

import numpy as np
import obstore
import psutil
from kernel_timing import format_milliseconds, print_row, start_notebook, time_cell
from obstore.store import S3Store

import nbcheckpoint
from nbcheckpoint.management import operations
from nbcheckpoint.management.operations import CommandScope
from nbcheckpoint.remote.sync import open_store, require_replica
from nbcheckpoint.storage import flushing

import servers  # isort: skip (`kernel_timing` has put it on the path)

GIGABYTE = 10**9
SETUP = """
import time, numpy as np
from uploads import wait_until_uploaded
def spin(seconds):
    # Busy waiting, which takes longer when another thread holds the CPU or the GIL.
    end = time.thread_time() + seconds
    while time.thread_time() < end: pass
    return seconds
"""
# Each value is a cell, its repeat count, and whether its hit is timed instead of its run.
CELLS = {
    "a tiny cell": ("x = 1", 15, False),
    "its hit": ("x = 1", 15, True),
    "1 s of work, 100 MB saved": (
        "spin(1); x = np.random.default_rng().random(12_500_000)",
        3,
        False,
    ),
    "60 items of 50 ms": ("out = [spin(0.05) for n in range(60)]", 2, False),
    # Long enough for a snapshot or two to be uploaded while it runs.
    "180 items, changing 20 MB": (
        "x = np.random.default_rng().random(2_500_000)\nfor n in range(180):\n    x += spin(0.05)",
        2,
        False,
    ),
}


def measure_cells(server: servers.Server) -> None:
    print_row("cell", "no remote, ms", "with one, ms", "slower by")
    names = itertools.count()
    with start_notebook() as plain, start_notebook() as replicated:
        replicated.env["NBCHECKPOINT_REMOTE"] = server.make_url()
        replicated.start()
        for nb in (plain, replicated):
            nb.run(SETUP)
            nb.run("%%checkpoint warm\nx = np.ones(10**6)")
        for title, (body, rounds, is_hit) in CELLS.items():
            times: tuple[list[float], list[float]] = [], []
            for _ in range(rounds):
                for nb, samples in zip((plain, replicated), times, strict=True):
                    cell = f"%%checkpoint {next(names)}\n{body}"
                    if is_hit:
                        nb.run(cell)
                    assert replicated.evaluate("wait_until_uploaded()")
                    samples.append(time_cell(nb, cell, "restored" if is_hit else "saved"))
            overhead = statistics.median(times[1]) / statistics.median(times[0]) - 1
            print_row(title, *map(format_milliseconds, times), f"{overhead:.1%}")


def measure_action(action: Callable[[], object]) -> tuple[float, int]:
    """Return the seconds that `action` takes, and its peak increase in memory in bytes."""
    os.sync()
    process = psutil.Process()
    before = peak = process.memory_info().rss
    start = time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(lambda: (action(), time.perf_counter())[1])
        while not future.done():
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
    return future.result() - start, peak - before


def open_scope(directory: Path, remote: str) -> CommandScope:
    os.environ["NBCHECKPOINT_REMOTE"] = remote
    return CommandScope(open_store(directory))


def save_array(directory: Path, array: np.ndarray) -> None:
    open_scope(directory, "none")
    with chdir(directory):
        nbcheckpoint.save("large", array=array)
    flushing.wait_until_limits_enforced()


def measure_transfers(server: servers.Server, root: Path) -> None:
    """Compare push and pull with obstore's multipart upload and streamed download of a file."""
    array = np.random.default_rng(0).integers(0, 256, GIGABYTE, np.uint8)
    array.tofile(root / "raw")
    save_array(root, array)
    bucket = S3Store(
        "checkpoints",
        endpoint=f"http://127.0.0.1:{server.port}",
        access_key_id=servers.USER,
        secret_access_key=servers.PASSWORD,
        client_options={"allow_http": True, "timeout": "10m"},
    )

    def download_file() -> None:
        with open(root / "copy", "wb") as file:
            file.writelines(obstore.get(bucket, "raw").stream())

    results: dict[str, list[tuple[float, int]]] = {}
    for prefix in ("first", "second"):
        shutil.rmtree(root / "other", ignore_errors=True)
        (root / "copy").unlink(missing_ok=True)
        source, target = (
            open_scope(directory, server.make_url(prefix)) for directory in (root, root / "other")
        )
        for title, action in {
            "obstore up": lambda: obstore.put(bucket, "raw", root / "raw"),
            "up": lambda source=source: operations.push_checkpoints(source, []),
            "obstore down": download_file,
            "down": lambda target=target: operations.pull_checkpoints(target, []),
        }.items():
            results.setdefault(title, []).append(measure_action(action))
    print_row("1 GB", "obstore, MB/s", "nbcheckpoint, MB/s", "share", "memory added, MB")
    for direction in ("up", "down"):
        obstore_rate, nbcheckpoint_rate = (
            GIGABYTE / 1e6 / min(results[key])[0] for key in (f"obstore {direction}", direction)
        )
        memory = max(added for _, added in results[direction]) / 1e6
        print_row(
            direction,
            f"{obstore_rate:.0f}",
            f"{nbcheckpoint_rate:.0f}",
            f"{nbcheckpoint_rate / obstore_rate:.0%}",
            f"{memory:.0f}",
        )

    array[GIGABYTE // 2] += 1
    save_array(root, array)
    proxy = servers.TcpProxy(server.port)
    source, target = (
        open_scope(directory, server.make_url("second", proxy.port))
        for directory in (root, root / "other")
    )
    operations.push_checkpoints(source, [])
    uploaded_bytes = proxy.byte_count
    operations.pull_checkpoints(target, [])
    downloaded_bytes = proxy.byte_count - uploaded_bytes
    print(
        f"one element changed, transferred: {uploaded_bytes / GIGABYTE:.1%} up, "
        f"{downloaded_bytes / GIGABYTE:.1%} down"
    )
    assert require_replica(source.store).wait_for_uploads()


def main() -> None:
    with servers.run_minio() as server, tempfile.TemporaryDirectory() as directory:
        os.environ["JUPYTER_DATA_DIR"] = directory
        measure_cells(server)
        measure_transfers(server, Path(directory))


if __name__ == "__main__":
    main()
