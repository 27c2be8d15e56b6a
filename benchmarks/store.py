"""Times a large store, deduplication and compression: `python benchmarks/store.py [hits|space]`."""

import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
from kernel_timing import format_milliseconds, print_row, start_notebook

import nbcheckpoint
from nbcheckpoint.management.clean import measure_store
from nbcheckpoint.remote.sync import open_store
from nbcheckpoint.storage import arrays, catalog, filesystem, flushing, manifest, signing
from nbcheckpoint.storage.store import Store, make_series_name

SECRET = os.environ["NBCHECKPOINT_SECRET"] = "benchmark"
CELL = "%%checkpoint demo\ny = [rate] * 3"
ROUND_COUNT = 15
# The number of other checkpoints in each store, and of their names. One name is the cell's own.
STORES = {
    "empty": (0, 1),
    "10,000 names": (10_000, 10_000),
    "1,000 names of 10 versions": (10_000, 1000),
    "1,000 versions of the name": (1000, 1),
    "10,000 versions of the name": (10_000, 1),
}
LIST_COMMAND = [sys.executable, "-c", "from nbcheckpoint.cli import main; main()", "list"]


def fill_store(store: Store, count: int, name_count: int) -> None:
    """Add `count` older copies of the store's only checkpoint, each with different inputs."""
    (catalog_row,) = catalog.list_rows(store)
    template = catalog_row.current
    signer = signing.ensure_signer()
    files = {name: (template.path / name).read_bytes() for name in template.manifest.files}
    for number in range(count):
        name = f"cell {number % name_count}" if number % name_count else "demo"
        new_id = secrets.token_hex(5)
        created = template.manifest.created_at - count + number
        inputs = template.manifest.inputs | {"variable:rate": new_id}
        copy = replace(template.manifest, name=name, key=new_id, created_at=created, inputs=inputs)
        parts = (
            make_series_name(name),
            f"{filesystem.format_timestamp(created)}-{template.code_digest}-{new_id}",
        )
        directory = store.ensure_user_directory("checkpoints", *parts)
        for file, data in (
            files | {manifest.MANIFEST_FILENAME: manifest.encode_manifest(copy, signer)}
        ).items():
            (directory / file).write_bytes(data)
        store.record_use(catalog_row.notebook, parts[0], new_id)


def measure_seconds(action: Callable[..., object], *arguments: object, **keywords: object) -> float:
    start = time.perf_counter()
    action(*arguments, **keywords)
    return time.perf_counter() - start


def measure_hits() -> None:
    with ExitStack() as stack:
        kernels = {label: stack.enter_context(start_notebook()) for label in STORES}
        for label, nb in kernels.items():
            nb.env["NBCHECKPOINT_SECRET"] = SECRET
            nb.start()
            nb.run("rate = 0")
            nb.run(CELL)
            fill_store(open_store(nb.directory), *STORES[label])
        os.sync()
        times = {label: ([], []) for label in STORES}
        for _ in range(ROUND_COUNT):  # Alternate the stores, so that noise affects them equally.
            for label, nb in kernels.items():
                times[label][0].append(measure_seconds(nb.run, CELL))
        for number in range(1, 9):
            for label, nb in kernels.items():
                assert ": restored" in nb.run(CELL).text
                nb.run(f"rate = {number}")
                times[label][1].append(measure_seconds(nb.run, CELL))
        # The first save and the first `list` read every manifest, and create an index.
        columns = "miss and save", "`list` in a new process", "the first save", "the first `list`"
        print_row("ms", "hit", "against empty", *columns)
        for label, nb in kernels.items():
            options = {"cwd": nb.directory, "env": nb.env, "check": True, "capture_output": True}
            lists = [measure_seconds(subprocess.run, LIST_COMMAND, **options) for _ in range(6)]
            hit, miss = times[label]
            ratio = statistics.median(hit) / statistics.median(times["empty"][0])
            print_row(
                label,
                format_milliseconds(hit),
                f"{ratio - 1:+.0%}",
                *map(format_milliseconds, (miss[1:], lists[1:], miss[:1], lists[:1])),
            )


def measure_round_trip(array: np.ndarray) -> tuple[float, float, int]:
    """Return the seconds to save and to load `array` in a new store, and the bytes stored."""
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.dict(os.environ, NBCHECKPOINT_DIR=directory),
    ):
        save = measure_seconds(nbcheckpoint.save, "demo", array=array)
        flushing.wait_until_limits_enforced()
        load = measure_seconds(nbcheckpoint.load, "demo")
        return save, load, measure_store(open_store(Path.cwd()))["bytes"]


def measure_space() -> None:
    rng = np.random.default_rng(0)
    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.dict(os.environ, NBCHECKPOINT_DIR=directory),
    ):
        array = rng.random(250_000_000, dtype="f4")
        previous_size = 0
        print_row("1 GB array", "save, ms", "MB added")
        for label in ("first version", "one element changed"):
            array[123_456_789] += 1
            seconds = measure_seconds(nbcheckpoint.save, "demo", array=array)
            flushing.wait_until_limits_enforced()
            size = measure_store(open_store(Path.cwd()))["bytes"]
            print_row(label, f"{seconds * 1000:.0f}", f"{(size - previous_size) / 1e6:.0f}")
            previous_size = size
    values = array[:50_000_000].copy()
    del array
    print_row("200 MB, ms", "save", "if raw", "load", "if raw", "MB stored")
    for label, array in {
        "1 in 1,000 not zero": values * (values < 0.001),
        "1 in 200 not zero": values * (values < 0.005),
        "runs of 64": np.repeat(values[::64], 64),
        "10 labels": (values * 10).astype("i4"),
    }.items():
        default_results = []
        raw_results = []
        for _ in range(2):
            default_results.append(measure_round_trip(array))
            with mock.patch.object(arrays, "_should_compress", lambda _: False):
                raw_results.append(measure_round_trip(array))
        times = (
            format_milliseconds([result[index] for result in results])
            for index in (0, 1)
            for results in (default_results, raw_results)
        )
        print_row(label, *times, f"{default_results[0][2] / 1e6:.1f}")


if __name__ == "__main__":
    for name, measure in {"hits": measure_hits, "space": measure_space}.items():
        if name in sys.argv[1:] or not sys.argv[1:]:
            measure()
