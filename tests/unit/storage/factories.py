"""Functions that fill the store of the current directory."""

import os
import time
from pathlib import Path

from nbcheckpoint.remote import sync
from nbcheckpoint.storage import flushing
from nbcheckpoint.storage.manifest import CheckpointKind, CheckpointStatus, Manifest
from nbcheckpoint.storage.run_state import RunFiles
from nbcheckpoint.storage.store import make_series_name
from nbcheckpoint.storage.writer import CheckpointData, Destination, write_checkpoint

DATA_SIZE = 100_000
NOTEBOOK = "a.ipynb"
POSITION = {"text": "item 1", "done": 1, "total": 2}


def open_store():
    """Return the store with the settings that apply now."""
    return sync.open_store(Path.cwd())


def save_checkpoint(name="fit", *, store=None, notebook=NOTEBOOK, code="0", data=None, **fields):
    """Write a checkpoint, by default of random bytes, and wait for the background work."""
    destination = Destination(store or open_store(), make_series_name(name), code * 16, notebook)
    data = data or CheckpointData({"values.joblib": [os.urandom(DATA_SIZE)]})
    checkpoint = write_checkpoint(destination, Manifest(name, "key", **fields), data)
    flushing.wait_until_limits_enforced()
    return checkpoint


def save_arrays(*arrays):
    return save_checkpoint(data=CheckpointData(arrays=list(arrays)))


def save_snapshot(name, run_id, seconds, status=CheckpointStatus.FAILED):
    store = open_store()
    series = make_series_name(name)
    store.record_use(NOTEBOOK, series, run_id)
    run_files = RunFiles(store.ensure_user_directory("checkpoints", series), run_id)
    run_files.write_heartbeat(POSITION, status)
    return save_checkpoint(
        name, kind=CheckpointKind.SNAPSHOT, run_id=run_id, seconds=float(seconds), position=POSITION
    )


def reload_checkpoint(checkpoint):
    """Return `checkpoint` from a new listing, with the current marks and no cached state."""
    versions = open_store().list_versions(checkpoint.series)
    return next(version for version in versions if version.id == checkpoint.id)


def record_hit(version, notebook=NOTEBOOK):
    open_store().record_use(notebook, version.series, version.id)


def get_presence(*versions):
    return [version.path.exists() for version in versions]


def backdate_tree(directory, seconds):
    for path in (directory, *directory.rglob("*")):
        os.utime(path, (time.time() - seconds,) * 2)


def measure_store(store):
    """Return the size of all checkpoint files, with hard links counted once."""
    paths = store.root.glob("*/checkpoints/**/*")
    stat_results = (path.stat() for path in paths if path.is_file())
    return sum({stat_result.st_ino: stat_result.st_size for stat_result in stat_results}.values())
