import os
from functools import partial

import numpy as np
import pytest

from nbcheckpoint.errors import DamagedError
from nbcheckpoint.storage import arrays, checksums
from nbcheckpoint.storage.retention import DiskUsage

from .factories import measure_store, save_arrays

MIB = 1 << 20


@pytest.mark.parametrize("algorithm", ["sha256", "xxh3"])
def test_read_verifies_the_bytes_beyond_the_buffer(tmp_path, algorithm):
    entry = checksums.write_with_checksum(str(tmp_path / "file"), [b"abc", b"def"], algorithm)
    assert entry == (6, checksums.compute_checksum([b"abcdef"], algorithm))
    buffer = bytearray(2)
    checksums.read_verified(str(tmp_path), "file", entry, buffer)
    assert buffer == b"ab"
    for content, message in [(b"abcdeX", "checksum"), (b"abc", "wrong size")]:
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(DamagedError, match=message):
            checksums.read_verified(str(tmp_path), "file", entry, buffer)


def test_sections_are_yielded_in_order_until_one_is_corrupt(tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "SECTION_BYTES", 4)
    content = bytes(range(202))
    sections = checksums.split_sections([content[:3], b"", content[3:]])
    expected = [checksums.compute_checksum(section, "sha256") for section in sections]
    (tmp_path / "file").write_bytes(content[:-1] + b"x")
    received = bytearray()
    with pytest.raises(DamagedError, match="checksum"):
        for section in checksums.read_sections(str(tmp_path), "file", expected):
            received += section
    assert received == content[:200]


def test_parallel_jobs_keep_their_order_and_propagate_errors():
    jobs = [partial(int, number) for number in range(50)]
    assert checksums.run_in_parallel(jobs, None) == list(range(50))
    with pytest.raises(ValueError, match="invalid literal"):
        checksums.run_in_parallel([*jobs, partial(int, "x")], None)


@pytest.fixture
def frames(monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", MIB // 4)
    return np.random.default_rng(0).random(MIB)


def test_unchanged_chunks_are_linked_to_the_previous_version(store, frames):
    first = save_arrays(frames)
    checksums._recent_paths.clear()
    frames[5] = 7
    second = save_arrays(frames)
    usage = DiskUsage([first, second])
    assert usage.total_size == measure_store(store) < frames.nbytes * 1.05
    assert MIB // 4 < usage.release_checkpoint(first) < MIB // 2
    assert np.array_equal(second.read_arrays([0], None)[0], frames)


@pytest.mark.parametrize("corruption", ["flip", "truncate", "extend", "remove"])
def test_a_save_does_not_link_to_an_undetected_corrupt_file(store, frames, corruption):
    chunk_path = save_arrays(frames).path / "0.zarr" / "c.3"
    data = chunk_path.read_bytes()
    stat_result = chunk_path.stat()
    corrupted = {"flip": data[:-1] + bytes([data[-1] ^ 1]), "truncate": data[:-1]}
    chunk_path.write_bytes(corrupted.get(corruption, data + b"x"))
    os.utime(chunk_path, ns=(stat_result.st_atime_ns, stat_result.st_mtime_ns))
    if corruption == "remove":
        chunk_path.unlink()
    save_arrays(frames).verify()
    assert measure_store(store) < frames.nbytes * 1.05
