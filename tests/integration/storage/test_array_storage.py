"""Deduplication and compression of array chunks, and validation of array layouts."""

import os
import tracemalloc

import numpy as np
import pytest
import zarr

import nbcheckpoint
from nbcheckpoint.errors import DamagedError
from nbcheckpoint.management.clean import clean_checkpoints, measure_store
from nbcheckpoint.management.operations import CommandScope
from nbcheckpoint.storage import arrays, catalog, checksums, flushing, manifest, signing
from nbcheckpoint.storage.store import Store

MB = 1 << 20


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    monkeypatch.setattr(arrays, "CHUNK_BYTES", MB // 4)
    return Store.for_directory(tmp_path)


@pytest.fixture
def frames():
    return np.random.default_rng(0).random(MB)


def save_values(store, name="demo", **values):
    nbcheckpoint.save(name, **values)
    flushing.wait_until_limits_enforced()
    return catalog.list_rows(store)[-1].current


def get_disk_usage(store):
    files = (path.stat() for path in store.root.glob("*/checkpoints/**/*") if path.is_file())
    return sum({stat_result.st_ino: stat_result.st_size for stat_result in files}.values())


def test_new_version_in_a_new_process_stores_only_changed_chunks(store, frames):
    first = save_values(store, frames=frames, text="é" * MB)
    before = get_disk_usage(store)
    checksums._recent_paths.clear()
    frames[5] = 7
    save_values(store, frames=frames, text="é" * MB)
    assert before < get_disk_usage(store) < before * 1.05
    assert measure_store(store)["bytes"] == get_disk_usage(store)
    assert clean_checkpoints(CommandScope(store), [first.id])["freed"] < before * 0.05
    assert np.array_equal(nbcheckpoint.load("demo")["frames"], frames)


def test_loaded_array_saved_under_another_name_is_deduplicated(store, frames):
    save_values(store, frames=frames)
    checksums._recent_paths.clear()
    save_values(store, "other", same=nbcheckpoint.load("demo")["frames"])
    assert get_disk_usage(store) < frames.nbytes * 1.01


def test_without_hard_links_each_version_is_complete_and_counted(store, frames, monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", raise_permission_error)
    save_values(store, frames=frames)
    save_values(store, frames=frames).verify()
    assert measure_store(store)["bytes"] == get_disk_usage(store) > 2 * frames.nbytes


@pytest.mark.parametrize("dtype", ["f4", ">i8", "?", "M8[s]", "U3", "S5"])
@pytest.mark.parametrize("apply_layout", [np.asarray, np.asfortranarray, lambda a: a[::-1]])
def test_sparse_array_is_compressed_and_readable_by_zarr(store, dtype, apply_layout):
    array = np.zeros((1531, 1009 if dtype != "?" else 2003), dtype)
    array[::97, ::89] = 1
    saved = save_values(store, array=(array := apply_layout(array)))
    assert saved.manifest.data_size < array.nbytes / 50
    assert np.array_equal(nbcheckpoint.load("demo")["array"], array)
    zarr_array = zarr.open(saved.path / "0.zarr", mode="r")[...]
    assert np.array_equal(zarr_array, array)


GIGABYTE_LAYOUT = {"shape": [1 << 27], "chunk": [1 << 27]}


@pytest.mark.parametrize(
    ("layout", "files"),
    [
        (GIGABYTE_LAYOUT, {}),
        (GIGABYTE_LAYOUT, {"0.zarr/c.0": (1 << 30, "xxh3:")}),
        ({"shape": [1 << 40], "chunk": [1 << 40], "codec": "zstd"}, {}),
        ({"shape": [1 << 60], "chunk": [1]}, {}),
        ({"shape": [2, 1 << 15], "chunk": [2, 1 << 14]}, {}),
        ({"shape": [-1]}, {}),
        ({"shape": "many"}, {}),
        ({"chunk": [0]}, {}),
        ({"dtype": "|O"}, {}),
        ({"dtype": "|V1000000"}, {}),
        ({"dtype": "(9,)f8"}, {}),
        ({"order": "Z"}, {}),
        ({"codec": "pickle"}, {}),
        ({"path": "../0.zarr"}, {}),
        ({}, {"values.joblib": (1 << 30, "sha256:")}),
        ({}, {"values.joblib": (-1, "sha256:")}),
        ({}, {"manifest.json": (1, "sha256:")}),
    ],
)
def test_invalid_layout_is_rejected_before_allocation(store, frames, layout, files):
    saved = save_values(store, frames=frames[: 1 << 15].copy())
    forged = manifest.decode_manifest(
        (saved.path / manifest.MANIFEST_FILENAME).read_bytes()
    ).manifest
    forged.arrays[0] |= layout
    forged.files |= files
    (saved.path / manifest.MANIFEST_FILENAME).write_bytes(
        manifest.encode_manifest(forged, signing.ensure_signer())
    )
    tracemalloc.start()
    try:
        with pytest.raises(DamagedError):
            catalog.list_rows(store)[-1].current.verify()
        with pytest.raises(DamagedError):
            nbcheckpoint.load(saved.id)
        assert tracemalloc.get_traced_memory()[1] < 20 * MB
    finally:
        tracemalloc.stop()
