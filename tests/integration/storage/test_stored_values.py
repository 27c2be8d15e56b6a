"""Values written by `nbcheckpoint.save`: readability by other tools, integrity and permissions."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import joblib
import numpy as np
import pytest

import nbcheckpoint
from nbcheckpoint.storage import catalog, checksums, flushing
from nbcheckpoint.storage.store import Store


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    yield Store.for_directory(tmp_path)
    flushing.wait_until_flushed()


def get_newest_checkpoint(store):
    return catalog.list_rows(store)[-1].current


def test_joblib_and_json_read_small_values(store):
    nbcheckpoint.save("demo", rate=0.5, config={"a": [1]}, pairs={(1, 2)}, small=np.arange(3))
    directory = get_newest_checkpoint(store).path
    assert json.loads((directory / "values.json").read_text()) == {
        "rate": 0.5,
        "config": {"a": [1]},
    }
    values = joblib.load(directory / "values.joblib")
    assert (values["pairs"], values["small"].tolist()) == ({(1, 2)}, [0, 1, 2])


def test_loaded_array_is_independent_of_its_checkpoint(store):
    nbcheckpoint.save("demo", frames=np.ones(10**6))
    frames = nbcheckpoint.load("demo")["frames"]
    store.remove_checkpoint(get_newest_checkpoint(store))
    frames += 1
    assert (frames.sum(), frames.flags.owndata) == (2e6, True)


@pytest.mark.parametrize("corruption", ["flip", "truncate", "remove"])
def test_corruption_of_any_file_is_detected(store, corruption):
    nbcheckpoint.save("demo", frames=np.ones(10**5), rate=1, pairs={1})
    flushing.wait_until_flushed()
    names = [*get_newest_checkpoint(store).manifest.files, "manifest.json"]
    for name in names:
        nbcheckpoint.save("demo", frames=np.ones(10**5), rate=1, pairs={1})
        flushing.wait_until_flushed()
        checkpoint = get_newest_checkpoint(store)
        data = bytearray((checkpoint.path / name).read_bytes())
        data[len(data) // 2] ^= 1
        (checkpoint.path / name).write_bytes(data if corruption == "flip" else data[:3])
        if corruption == "remove":
            (checkpoint.path / name).unlink()
        with pytest.raises(nbcheckpoint.CheckpointError):
            nbcheckpoint.load(checkpoint.id)
            get_newest_checkpoint(store).verify()  # Loading does not read `zarr.json`.


def test_forged_section_with_a_matching_xxh3_is_not_unpickled(store, monkeypatch):
    monkeypatch.setitem(
        checksums._HASHER_FACTORIES, "xxh3", lambda: Mock(hexdigest=lambda: "0" * 32)
    )
    nbcheckpoint.save("demo", words=[f"word {n:0250}" for n in range(20_000)])
    path = get_newest_checkpoint(store).path / "values.joblib"
    head, _, tail = path.read_bytes().rpartition(b"word")
    assert len(head) > 2 * checksums.SECTION_BYTES
    path.write_bytes(head + b"ward" + tail)
    with pytest.raises(nbcheckpoint.CheckpointError, match="does not match its checksum"):
        nbcheckpoint.load("demo")


def test_store_is_private_and_ignored_by_git(store):
    nbcheckpoint.save("demo", y=1)
    (user_directory,) = store.root.iterdir()
    assert user_directory.stat().st_mode & 0o777 == 0o700
    assert (user_directory / ".gitignore").read_text() == "*\n"
    (secret,) = Path("jupyter").rglob("*.secret")
    assert secret.stat().st_mode & 0o777 == 0o600


def test_small_arrays_do_not_alias_after_loading(store):
    layers = [np.full((300, 301), n, "f4", order="CF"[n % 2]) for n in range(120)]
    nbcheckpoint.save("demo", layers=layers)
    loaded = nbcheckpoint.load("demo")["layers"]
    loaded[0] += 1000
    assert [(layer.min(), layer.max(), layer.flags.fnc) for layer in loaded[1:]] == [
        (n, n, n % 2) for n in range(1, 120)
    ]


def test_store_of_format_1_opens(store, monkeypatch):
    shutil.copytree(Path(__file__).parents[2] / "data" / "format_1", store.root)
    monkeypatch.setenv("NBCHECKPOINT_SECRET", "format 1")
    loaded = nbcheckpoint.load("kept", allow_version_mismatch=True)
    assert (loaded["rate"], loaded["pairs"]) == (0.5, {(1, 2)})
    loaded["grid"][1, 0] = 7
    assert (loaded["grid"].shape, loaded["grid"].sum(), loaded["column"][:2].tolist()) == (
        (512, 512),
        8,
        [1, 7],
    )
