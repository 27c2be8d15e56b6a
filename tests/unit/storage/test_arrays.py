import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from nbcheckpoint.errors import DamagedError
from nbcheckpoint.storage import arrays
from nbcheckpoint.storage.catalog import list_rows
from nbcheckpoint.storage.manifest import Manifest
from nbcheckpoint.storage.writer import CheckpointData, Destination, write_checkpoint

from .factories import save_arrays

MIB = 1 << 20


def test_zarr_reads_every_array(store, monkeypatch):
    @settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @given(
        numpy_strategies.arrays(
            numpy_strategies.scalar_dtypes() | numpy_strategies.unicode_string_dtypes(),
            numpy_strategies.array_shapes(max_dims=3, max_side=7),
        ),
        st.sampled_from([lambda array: array, np.asfortranarray, lambda array: array[::-1]]),
        st.integers(1, 400),
    )
    def check_round_trip(array, change_layout, chunk_bytes):
        monkeypatch.setattr(arrays, "CHUNK_BYTES", chunk_bytes)
        destination = Destination(store, "series", "0" * 16, "notebook")
        data = CheckpointData({}, [change_layout(array)])
        write_checkpoint(destination, Manifest("x", "key"), data)
        checkpoint = list_rows(store)[-1].current
        for loaded in (
            zarr.open(checkpoint.path / "0.zarr", mode="r")[...],
            *checkpoint.read_arrays([0], None),
        ):
            np.testing.assert_array_equal(loaded, change_layout(array))
            assert loaded.dtype.newbyteorder("=") == array.dtype.newbyteorder("=")

    check_round_trip()


def test_compressed_and_padded_chunks_are_readable_here_and_by_zarr(monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", MIB)
    array = np.zeros((1531, 1009), "f4")
    array[::97, ::89] = 1
    checkpoint = save_arrays(array)
    assert checkpoint.manifest.arrays[0]["codec"] == "zstd"
    assert np.array_equal(checkpoint.read_arrays([0], None)[0], array)
    assert np.array_equal(zarr.open(checkpoint.path / "0.zarr", mode="r")[...], array)


def test_arrays_that_compress_slowly_stay_raw(monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", MIB // 4)
    frames = np.random.default_rng(0).random(MIB)
    half_empty = np.concatenate([np.zeros(MIB), frames])
    checkpoint = save_arrays(frames, (frames * 10).astype(int), half_empty)
    assert checkpoint.manifest.data_size > 4 * frames.nbytes


@pytest.mark.parametrize(
    ("compressed", "message"),
    [
        (b"not a frame", "cannot be decompressed"),
        (arrays._compress_parts([bytes(99)]), "wrong size"),
        (arrays._compress_parts([bytes(range(100))])[:-5], "wrong size"),
        (b"", "wrong size"),
    ],
    ids=["garbage", "short", "truncated", "empty"],
)
def test_a_frame_that_cannot_fill_its_chunk_is_rejected(compressed, message):
    with pytest.raises(DamagedError, match=message):
        arrays._decompress_into("c.0", compressed, memoryview(bytearray(100)))


@pytest.mark.parametrize(
    "changes",
    [{"shape": [1 << 27], "chunk": [1 << 27]}, {"dtype": "|O"}, {"chunk": [0]}, {"codec": "x"}],
)
def test_a_layout_that_does_not_match_its_files_is_rejected(changes):
    layout = arrays.choose_layout(np.zeros(10), "0.zarr")
    files = {"0.zarr/c.0": (80, "")}
    assert arrays.validate_layout(layout, files) == ["0.zarr/c.0"]
    with pytest.raises(DamagedError):
        arrays.validate_layout(layout | changes, files)
