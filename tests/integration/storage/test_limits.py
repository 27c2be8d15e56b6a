"""Oversized and deeply nested files are refused, in a process with limited memory and CPU time."""

import json
import os
import subprocess
import sys

import pytest

# The limits apply from the end of the imports, and bound CPU time, which does not depend on load.
SCRIPT = r"""
import json, os, resource, shutil, struct, sys, time, warnings
from pathlib import Path

import nbcheckpoint
from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.management.notebooks import read_path_history
from nbcheckpoint.notebook.cell_order import read_cell_keys
from nbcheckpoint.remote.sync import open_store
from nbcheckpoint.storage import change_log, flushing, identity
from nbcheckpoint.storage.call_index import CallIndex
from nbcheckpoint.storage.relocation import StoredNotebook
from nbcheckpoint.storage.run_state import RunFiles
from nbcheckpoint.storage.speed_log import SpeedLog

def load_values():
    return nbcheckpoint.load("x")

def list_statuses():
    store = open_store(Path.cwd())
    store.read_journal()
    return [version.status for versions in store.list_series().values() for version in versions]

def identify_notebook():
    store = open_store(Path.cwd())
    notebook = StoredNotebook(store, store.read_journal()[0].notebook)
    identity.record_notebook(notebook, Path("a.ipynb"))
    return read_cell_keys(Path("a.ipynb").absolute())

def write_sparse_file(path, prefix=b""):
    path.write_bytes(prefix)
    os.truncate(path, 3 * 10**9)

CORRUPTIONS = {
    "large": write_sparse_file,
    "dense": lambda path: path.write_bytes(b"[" + b"[]," * 4_500_000 + b"[]]"),
    "nested": lambda path: path.write_bytes(b"[" * 900_000),
    "pipe": os.mkfifo,
}

nbcheckpoint.save("x", a=1)
flushing.wait_until_limits_enforced()
flushing.wait_until_flushed()
[manifest] = Path().rglob("manifest.json")
[journal] = Path().rglob("*.jsonl")
series = manifest.parent.parent
TARGETS = {
    "manifest": (manifest, load_values),
    "journal": (journal, list_statuses),
    "mark": (series / f"{4 * 10**18}.invalidated", list_statuses),
    "heartbeat": (series / "0.run", lambda: RunFiles(series, "0").read_state().status),
    "notebook": (Path("a.ipynb"), identify_notebook),
    "history": (Path("a.notebook"), lambda: read_path_history(Path("a.notebook"))),
    "speeds": (series.parent.parent / "cell-speeds.log", lambda: SpeedLog(open_store(Path.cwd())).is_slow("a")),
}

def run_case(path, write_file, action):
    original = path.read_bytes() if path.exists() else None
    path.unlink(missing_ok=True)
    write_file(path)
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            result = action()
        except CheckpointError as error:
            result = str(error)
    path.unlink()
    if original:
        path.write_bytes(original)
    return result, " ".join(str(warning.message) for warning in caught)

used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + (200 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 10,) * 2)
results = {
    f"{target} {corruption}": run_case(path, write_file, action)
    for target, (path, action) in TARGETS.items()
    for corruption, write_file in CORRUPTIONS.items()
    if (target, corruption) != ("manifest", "nested")  # This one marks the checkpoint as corrupt.
}
nested_settings = "[tool.nbcheckpoint]\ndir = " + "[" * 100_000
pyproject = Path("pyproject.toml")
results["pyproject large"] = run_case(pyproject, write_sparse_file, load_values)
results["pyproject nested"] = run_case(pyproject, lambda path: path.write_text(nested_settings), load_values)
results["log large"] = run_case(
    Path("changes.log"),
    lambda path: write_sparse_file(path, struct.pack("<I", 2 * 10**9)),
    lambda: change_log.replay_log(".", 3 * 10**9),
)
header = json.dumps({"a": [0, 10**6, 0] * 10_000}).encode()
deltas = [change_log.deltas.encode_delta({}, {"a": bytes(10**6)}), struct.pack("<I", len(header)) + header]
log = b"".join(struct.pack("<I", len(delta)) + delta for delta in deltas)
results["log overlapping"] = run_case(
    Path("changes.log"), lambda path: path.write_bytes(log), lambda: change_log.replay_log(".", len(log))
)
Path("calls").mkdir()
results["countersignatures large"] = run_case(
    Path("calls/a.vouched"), write_sparse_file, lambda: len(CallIndex(".")._read_countersignatures())
)
results["intact"] = load_values(), ""
results["manifest nested"] = run_case(manifest, CORRUPTIONS["nested"], load_values)
print(json.dumps(results))
"""
REFUSALS = {
    "large": "is larger than the limit of",
    "dense": "has more than the limit of",
    "pipe": "is not a regular file",
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The result or error message, and the warnings, of each case in `SCRIPT`."""
    if sys.platform != "linux":
        pytest.skip("the memory limit needs /proc and RLIMIT_AS")
    directory = tmp_path_factory.mktemp("limits")
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=directory,
        # Each thread's malloc arena would reserve 64 MB of the address space.
        env=os.environ | {"JUPYTER_DATA_DIR": str(directory), "MALLOC_ARENA_MAX": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize("corruption", REFUSALS)
def test_manifest_is_refused_by_name(results, corruption):
    assert f"/manifest.json {REFUSALS[corruption]}" in results[f"manifest {corruption}"][0]


@pytest.mark.parametrize(
    ("target", "suffix", "expected"),
    [
        ("journal", ".jsonl", ["complete"]),
        ("mark", ".invalidated", ["invalidated"]),
        ("heartbeat", "0.run", "interrupted"),
        ("notebook", "a.ipynb", {}),
        ("history", "a.notebook", []),
        ("speeds", "cell-speeds.log", False),
    ],
)
def test_other_files_count_as_unreadable_with_a_warning(results, target, suffix, expected):
    assert results[f"{target} nested"][0] == expected
    for corruption, refusal in REFUSALS.items():
        result, warning = results[f"{target} {corruption}"]
        assert result == expected
        assert f"{suffix} {refusal}" in warning


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("manifest nested", "its manifest cannot be read"),
        ("pyproject large", "pyproject.toml is larger than the limit of"),
        ("pyproject nested", "pyproject.toml cannot be read"),
        ("log large", "changes.log has a record above the limit of"),
        ("log overlapping", "its changes cannot be read"),
    ],
)
def test_refusal_is_a_checkpoint_error(results, case, message):
    assert message in results[case][0]


def test_oversized_countersignatures_are_ignored_with_a_warning(results):
    signature_count, warning = results["countersignatures large"]
    assert signature_count == 0
    assert f"a.vouched {REFUSALS['large']}" in warning


def test_refusals_do_not_mark_the_checkpoint_as_corrupt(results):
    assert results["intact"][0] == {"a": 1}
