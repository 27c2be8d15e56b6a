import shutil
from pathlib import Path

import pytest

from nbcheckpoint.errors import DamagedError, UntrustedError
from nbcheckpoint.storage.checkpoint import filter_unfinished_runs
from nbcheckpoint.storage.manifest import CheckpointStatus
from nbcheckpoint.storage.signing import ensure_signer
from nbcheckpoint.storage.writer import CheckpointData

from .factories import POSITION, reload_checkpoint, save_checkpoint, save_snapshot

FIXTURES_DIRECTORY = Path(__file__).parents[2] / "data"


def test_files_are_read_back():
    checkpoint = save_checkpoint(data=CheckpointData({"values.json": [b'{"x":', b" 1}"]}))
    assert checkpoint.read_json("values.json", None) == {"x": 1}
    assert checkpoint.read_json("outputs.json", []) == []
    with pytest.raises(DamagedError, match="does not have"):
        checkpoint.read_arrays([0], None)


@pytest.mark.parametrize("is_transient", [False, True])
def test_only_permanent_corruption_is_recorded(is_transient):
    checkpoint = save_checkpoint()
    error = DamagedError("it cannot be read")
    error.__cause__ = PermissionError() if is_transient else FileNotFoundError()
    checkpoint.record_corruption(error)
    assert checkpoint.status is CheckpointStatus.DAMAGED
    assert reload_checkpoint(checkpoint).is_corrupt is not is_transient


def test_another_signer_is_untrusted_until_countersigned(monkeypatch):
    with monkeypatch.context() as other_user:
        other_user.setenv("NBCHECKPOINT_SECRET", "other")
        checkpoint = save_checkpoint()
    signer = ensure_signer()
    with pytest.raises(UntrustedError):
        reload_checkpoint(checkpoint).authenticate()
    checkpoint.countersign(signer)
    assert reload_checkpoint(checkpoint).authenticate().name == "fit"


def test_a_snapshot_has_the_state_of_its_run():
    snapshot = save_snapshot("fit", "a" * 10, 1, CheckpointStatus.PAUSED)
    assert (snapshot.status, snapshot.position) == (CheckpointStatus.PAUSED, POSITION)
    assert filter_unfinished_runs([snapshot]) == [snapshot]
    assert filter_unfinished_runs([snapshot, save_checkpoint(run_id="a" * 10)]) == []


@pytest.mark.parametrize(
    ("format_version", "secret"), [(1, "format 1"), (2, "released"), (3, "released")]
)
def test_checkpoints_of_earlier_formats_verify(store, monkeypatch, format_version, secret):
    shutil.copytree(FIXTURES_DIRECTORY / f"format_{format_version}", store.root)
    monkeypatch.setenv("NBCHECKPOINT_SECRET", secret)
    versions = [version for series in store.list_series().values() for version in series]
    assert max(version.format_version for version in versions) == format_version
    for version in versions:
        version.authenticate()
        version.verify()
        arrays = version.read_arrays(range(len(version.manifest.arrays)), None)
        assert [[*array.shape] for array in arrays] == [
            layout["shape"] for layout in version.manifest.arrays
        ]
        assert version.has_older_fingerprints
