"""Writes small checkpoints without serializing any value."""

from nbcheckpoint.storage import flushing
from nbcheckpoint.storage.manifest import CheckpointKind, Manifest
from nbcheckpoint.storage.store import make_series_name
from nbcheckpoint.storage.writer import CheckpointData, Destination, write_checkpoint

SERIES = make_series_name("x")
NOTEBOOK = "analysis.ipynb"


def write_version(store, data=b"data", kind=CheckpointKind.VALUES, **manifest_fields):
    """Write a version of `SERIES` to `store` with `data` as its file `values.joblib`."""
    checkpoint = write_checkpoint(
        Destination(store, SERIES, "0" * 16, NOTEBOOK),
        Manifest("x", "key", kind, **manifest_fields),
        CheckpointData({"values.joblib": [data]}),
    )
    flushing.wait_until_flushed()
    return checkpoint
