"""Replication between machines that share only a remote and the signing secret."""

import json
import os
import secrets
import shutil
import time
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import nbcheckpoint
from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.remote import download, keys, sync, transfer, upload_queue
from nbcheckpoint.remote.backends.filesystem import FilesystemBackend
from nbcheckpoint.storage import arrays, flushing
from nbcheckpoint.storage.autosaves import (
    AUTOSAVE_SERIES,
    AutosaveRole,
    get_checkpoint_address,
    remove_autosaves,
)
from nbcheckpoint.storage.manifest import CheckpointKind, Manifest, encode_manifest
from nbcheckpoint.storage.signing import ensure_signer
from nbcheckpoint.storage.store import NO_NOTEBOOK, make_series_name
from nbcheckpoint.storage.writer import CheckpointData, Destination, write_checkpoint
from tests.integration.remote.machines import list_manifests, list_objects

SERIES = make_series_name("x")
AUTOSAVE_RUN_ID = "a" * 10


@pytest.fixture
def machines(create_machine, directory_remote):
    return create_machine(directory_remote), create_machine(directory_remote)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 256 << 10)


def make_random_array(mebibytes, seed=0):
    return np.random.default_rng(seed).integers(0, 255, mebibytes << 20, np.uint8)


def write_raw_checkpoint(
    machine, kind, data=b"", series=SERIES, code_digest="0" * 16, replaces=(), **manifest_fields
):
    """Write a checkpoint whose only file is `data`, without serializing any value."""
    destination = Destination(machine.store, series, code_digest, NO_NOTEBOOK)
    manifest = Manifest("x", "key", kind, **manifest_fields)
    files = {"values.joblib": [data]} if data else {}
    return write_checkpoint(destination, manifest, CheckpointData(files), replaces)


def write_snapshot(machine, data, **options):
    return write_raw_checkpoint(machine, CheckpointKind.SNAPSHOT, data, run_id="ab", **options)


def write_autosave(machine, role, data, *required_checkpoints):
    return write_raw_checkpoint(
        machine,
        CheckpointKind.AUTOSAVE,
        data,
        AUTOSAVE_SERIES,
        role.make_code_digest(AUTOSAVE_RUN_ID),
        required_checkpoints=list(map(get_checkpoint_address, required_checkpoints)),
    )


@contextmanager
def advance_clock(monkeypatch):
    """Set `time.time` one hour ahead in the block."""
    get_real_time = time.time
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: get_real_time() + 3600)
        yield


def generate_token():
    return secrets.token_hex()


def test_values_load_on_another_machine_and_can_be_cleaned_from_a_third(
    create_machine, any_remote, get_warnings
):
    first, second, third = (create_machine(any_remote) for _ in range(3))
    values = {
        "array": make_random_array(1),
        "equal_array": make_random_array(1),
        "words": {"é", "b"},
        "n": 1,
    }
    assert first.save_and_upload("x", **values)
    np.testing.assert_equal(second.load_values("x"), values)
    assert "ok" in second.run_command("check")
    assert "1 version" in third.run_command("clean", "x")
    assert list_objects(any_remote, "data") == {}
    assert list_manifests(any_remote) == []
    with pytest.raises(CheckpointError, match="invalidated"):
        first.load_values("x")
    assert get_warnings() == []


def test_invalidation_and_undo_apply_to_a_machine_that_has_a_copy(machines):
    first, second = machines
    first.save_and_upload("x", a=1)
    assert second.load_values("x") == {"a": 1}
    first.run_command("invalidate", "x")
    with pytest.raises(CheckpointError, match="invalidated"):
        second.load_values("x")
    assert "valid again" in second.run_command("invalidate", "x", "--undo")
    assert first.load_values("x") == second.load_values("x") == {"a": 1}


def test_invalidation_covers_a_version_that_was_not_yet_uploaded(machines, directory_remote):
    first, second = machines
    first.save_and_upload("x", a=1)
    second.environment["NBCHECKPOINT_REMOTE"] = "none"
    second.activate()
    nbcheckpoint.save("x", a=2)
    first.run_command("invalidate", "x")
    second.environment["NBCHECKPOINT_REMOTE"] = directory_remote
    with pytest.raises(CheckpointError, match="invalidated"):
        second.load_values("x")
    second.save_and_upload("x", a=3)
    assert first.load_values("x") == {"a": 3}


def test_invalidating_an_id_keeps_older_versions_valid(machines):
    first, second = machines
    for value in (1, 2):
        first.save_and_upload("x", a=value)
    second.run_command("invalidate", first.store.list_versions(SERIES)[0].id)
    assert first.load_values("x") == {"a": 1}


def test_chunks_shared_by_two_versions_are_transferred_once(
    create_machine, get_server, create_proxy, small_chunks
):
    server = get_server("s3")
    proxy = create_proxy(server)
    remote = server.make_url(port=proxy.port)
    first, second = create_machine(remote), create_machine(remote)
    array = make_random_array(16)
    first.save_and_upload("x", array=array)
    second.load_values("x")
    array[5] += 1
    for run_transfer in (
        lambda: first.save_and_upload("x", array=array),
        lambda: second.load_values("x"),
    ):
        initial_byte_count = proxy.byte_count
        run_transfer()
        assert arrays.CHUNK_BYTES < proxy.byte_count - initial_byte_count < array.nbytes / 20
    np.testing.assert_equal(second.load_values("x")["array"], array)
    first.run_command("clean", first.store.list_versions(SERIES)[1].id)
    assert sum(list_objects(remote, "data").values()) < 1.01 * array.nbytes
    np.testing.assert_equal(create_machine(remote).load_values("x")["array"], array)


def test_large_file_is_transferred_in_bounded_memory(machines, monkeypatch):
    first, second = machines
    monkeypatch.setattr(keys, "SEGMENT_BYTES", 1 << 20)
    data = make_random_array(40).tobytes()
    tracemalloc.start()
    try:
        write_raw_checkpoint(first, CheckpointKind.VALUES, data)
        assert first.wait_for_uploads()
        second.run_command("pull")
        _, peak_size = tracemalloc.get_traced_memory()
        assert peak_size < len(data) / 4
    finally:
        tracemalloc.stop()
    assert second.store.list_versions(SERIES)[0].read_file("values.joblib") == data


def test_push_and_pull_report_what_they_transferred(machines, directory_remote):
    first, second = machines
    first.environment["NBCHECKPOINT_REMOTE"] = "none"
    first.activate()
    for name in ("two words", "x", "x"):
        nbcheckpoint.save(name, a=1)
    with pytest.raises(CheckpointError, match="No remote is set"):
        first.run_command("push")
    first.environment["NBCHECKPOINT_REMOTE"] = directory_remote
    assert first.run_command("push", "two", "words").startswith("two words: sent 1 version (")
    assert first.run_command("push").startswith("x: sent 2 versions (")
    assert first.run_command("push") == f"{directory_remote} is up to date.\n"
    assert second.run_command("pull", "x").startswith("x: fetched 2 versions (")
    assert second.run_command("pull").startswith("two words: fetched 1 version (")
    assert second.run_command("pull") == f"Nothing new came from {directory_remote}.\n"
    first_rows, second_rows = (
        json.loads(machine.run_command("list", "--json")) for machine in machines
    )
    assert [row["id"] for row in first_rows] == [row["id"] for row in second_rows]


@pytest.mark.parametrize(
    "corrupt_file",
    [Path.unlink, lambda path: path.write_bytes(bytes(1 << 20))],
    ids=["delete", "overwrite"],
)
def test_corrupt_checkpoint_is_never_uploaded_and_pull_repairs_it(
    machines, directory_remote, corrupt_file
):
    first, second = machines
    first.save_and_upload("x", array=make_random_array(1))
    (chunk_path,) = first.directory.rglob("c.0")
    corrupt_file(chunk_path)
    remote_backup = Path(shutil.move(directory_remote, first.home))
    with pytest.raises(CheckpointError, match="was not sent"):
        first.run_command("push")
    assert list_manifests(directory_remote) == []
    assert first.store.list_versions(SERIES)[0].status == "damaged"
    shutil.rmtree(directory_remote)
    remote_backup.rename(directory_remote)
    assert "fetched 1 version" in first.run_command("pull")
    np.testing.assert_equal(first.load_values("x"), second.load_values("x"))


def test_erased_remote_is_refilled_and_causes_no_local_deletion(machines, directory_remote):
    first, second = machines
    first.save_and_upload("x", a=1)
    shutil.rmtree(directory_remote)
    assert first.load_values("x") == {"a": 1}
    first.save_and_upload("x", a=2)
    assert "2 versions" in second.run_command("pull")


def test_version_deleted_from_the_remote_is_uploaded_again_only_by_push(machines, directory_remote):
    first, second = machines
    for value in (1, 2):
        first.save_and_upload("x", a=value)
    second.run_command("clean", "--older-than", "0s")
    assert len(list_manifests(directory_remote)) == 1
    first.save_and_upload("x", a=3)
    assert len(list_manifests(directory_remote)) == 2
    first.run_command("push")
    assert len(list_manifests(directory_remote)) == 3


def test_clean_keeps_a_version_that_another_machines_notebook_uses(machines, directory_remote):
    first, second = machines
    first.save_and_upload("x", a=1)
    first.store.record_use("other.ipynb", SERIES, first.store.list_versions(SERIES)[0].id)
    first.save_and_upload("x", a=2)
    assert "`pull` fetches" in second.run_command("list")
    second.run_command("clean", "--older-than", "0s", "--notebook", NO_NOTEBOOK)
    assert len(list_manifests(directory_remote)) == 2


def test_forced_call_replaces_one_from_a_machine_whose_clock_is_ahead(machines, monkeypatch):
    first, second = machines
    generate_cached_token = nbcheckpoint.step(deterministic=True)(generate_token)
    with advance_clock(monkeypatch):
        first.activate()
        original_token = generate_cached_token()
        assert first.wait_for_uploads()
    second.activate()
    assert generate_cached_token() == original_token
    with monkeypatch.context() as patch:
        patch.setenv("NBCHECKPOINT_FORCE", "1")
        forced_token = generate_cached_token()
    assert generate_cached_token() == forced_token != original_token


def test_local_size_limit_does_not_delete_from_the_remote(machines):
    machine, _ = machines
    machine.save_and_upload("x", array=make_random_array(1))
    old_id = machine.store.list_versions(SERIES)[0].id
    machine.save_and_upload("x", array=make_random_array(1, seed=1))
    machine.run_command("clean", "--max-size", "1kB")
    assert machine.wait_for_uploads()
    assert len(machine.store.list_versions(SERIES)) == 1
    np.testing.assert_equal(machine.load_values(old_id)["array"], make_random_array(1))


def test_pin_prevents_deletion_by_other_machines_until_unpinned(machines, directory_remote):
    first, second = machines
    first.save_and_upload("x", a=1)
    first.run_command("pin", "x")
    assert first.wait_for_uploads()
    assert "pinned" in second.run_command("clean", "x")
    assert second.load_values("x") == {"a": 1}
    second.run_command("unpin", "x")
    assert second.wait_for_uploads()
    second.run_command("clean", "x")
    assert list_manifests(directory_remote) == []


def test_clean_during_an_outage_invalidates_remote_only_versions(machines, directory_remote):
    first, second = machines
    first.save_and_upload("x", a=1)
    second.save_and_upload("x", a=2)
    remote_backup = Path(shutil.move(directory_remote, first.home))
    Path(directory_remote).touch()
    first.run_command("clean", "x")
    Path(directory_remote).unlink()
    remote_backup.rename(directory_remote)
    assert first.wait_for_uploads()
    for machine in machines:
        with pytest.raises(CheckpointError, match="invalidated"):
            machine.load_values("x")


def test_remote_keeps_a_snapshot_that_is_untrusted_or_has_a_corrupt_successor(
    machines, directory_remote
):
    first, second = machines
    intact = write_snapshot(first, b"good")
    assert first.wait_for_uploads()
    second.environment["NBCHECKPOINT_SECRET"] = "another secret"
    second.run_command("pull")
    second.run_command("push")
    with sync.require_replica(first.store).uploader._series_locks[SERIES]:
        corrupt = write_snapshot(first, b"next", replaces=[intact])
        flushing.wait_until_flushed()
        (corrupt.path / "values.joblib").write_bytes(b"corrupt")
    assert first.wait_for_uploads()
    assert list_manifests(directory_remote) == [intact.path.name]


def test_clean_keeps_unrelated_files_in_the_remote(machines, directory_remote):
    machine, _ = machines
    machine.save_and_upload("x", a=1)
    unrelated_paths = [
        Path(directory_remote, prefix, SERIES, "notes.txt") for prefix in ("data", "checkpoints")
    ]
    for path in unrelated_paths:
        path.write_text("unrelated")
    machine.run_command("clean", "--all")
    assert all(path.exists() for path in unrelated_paths)
    assert list(list_objects(directory_remote, "data")) == [f"{SERIES}/notes.txt"]


def test_remote_always_has_a_complete_snapshot_when_snapshots_outpace_uploads(
    machines, directory_remote, monkeypatch
):
    first, second = machines
    snapshots = []
    manifest_counts = []
    put_object = FilesystemBackend.put_object

    def write_next_snapshot():
        data = b"state %d" % len(snapshots)
        snapshots.append(write_snapshot(first, data, replaces=snapshots[-1:], seconds=1.0))
        flushing.wait_until_flushed()

    def put_object_during_run(self, key, data):
        if key.endswith(".draft") and len(snapshots) < 7:
            write_next_snapshot()
            write_next_snapshot()
        put_object(self, key, data)
        if key.endswith(".json"):
            manifest_counts.append(len(list_manifests(directory_remote)))

    monkeypatch.setattr(FilesystemBackend, "put_object", put_object_during_run)
    write_next_snapshot()
    assert first.wait_for_uploads()
    assert manifest_counts == [1, 2, 2, 2]
    assert list_manifests(directory_remote) == [snapshots[-1].path.name]
    assert len(list_objects(directory_remote, "data")) == 1
    second.run_command("pull")
    assert second.store.list_versions(SERIES)[0].read_file("values.joblib") == b"state 6"


def test_earlier_snapshot_replaces_a_suspect_one_and_a_result_replaces_both(
    machines, directory_remote
):
    first, second = machines
    earlier = write_snapshot(first, b"good")
    suspect = write_snapshot(first, b"bad")
    assert first.wait_for_uploads()
    assert list_manifests(directory_remote) == [suspect.path.name]
    suspect.run_files.mark_suspect(suspect.id)
    first.run_command("push")
    assert list_manifests(directory_remote) == [earlier.path.name]
    result = write_raw_checkpoint(second, CheckpointKind.CELL, b"result", run_id="ab")
    assert second.wait_for_uploads()
    first.run_command("push")
    assert list_manifests(directory_remote) == [result.path.name]


def test_only_the_newest_autosave_index_and_its_requirements_are_transferred(
    machines, directory_remote
):
    first, second = machines
    first.environment["NBCHECKPOINT_REMOTE"] = "none"
    cell = write_raw_checkpoint(first, CheckpointKind.CELL, b"cell")
    old_shard = write_autosave(first, AutosaveRole.SHARD, b"old shard")
    new_shard = write_autosave(first, AutosaveRole.SHARD, b"new shard")
    write_autosave(first, AutosaveRole.INDEX, b"old index", old_shard)
    index = write_autosave(first, AutosaveRole.INDEX, b"new index", new_shard, cell)
    first.store.record_use(NO_NOTEBOOK, AUTOSAVE_SERIES, AUTOSAVE_RUN_ID)
    first.environment["NBCHECKPOINT_REMOTE"] = directory_remote
    first.run_command("push")
    expected = sorted(checkpoint.path.name for checkpoint in (cell, new_shard, index))
    assert list_manifests(directory_remote) == expected
    second.run_command("pull", index.id)
    assert second.list_local_manifests() == expected


@pytest.mark.parametrize(
    ("module", "function_name", "call_number"),
    [
        (download, "_plan_refresh", 1),
        (download, "_download_stub_data", 1),
        (download, "_download_stub_data", 2),
        (transfer, "download_files", 1),
        (transfer, "download_files", 2),
    ],
)
def test_pull_downloads_the_replacement_of_an_autosave_that_changes_concurrently(
    machines, monkeypatch, module, function_name, call_number
):
    first, second = machines
    original_function = getattr(module, function_name)
    calls = []
    autosaves = []

    def replace_autosave():
        shard = write_autosave(first, AutosaveRole.SHARD, secrets.token_bytes(9))
        index = write_autosave(first, AutosaveRole.INDEX, secrets.token_bytes(9), shard)
        first.store.record_use(NO_NOTEBOOK, AUTOSAVE_SERIES, AUTOSAVE_RUN_ID)
        remove_autosaves(first.store, [old_index.id for old_index, _ in autosaves], [])
        autosaves.append((index, shard))
        assert first.wait_for_uploads()

    def replace_autosave_and_call(*arguments):
        calls.append(arguments)
        if len(calls) == call_number:
            replace_autosave()
        return original_function(*arguments)

    replace_autosave()
    monkeypatch.setattr(module, function_name, replace_autosave_and_call)
    assert "fetched" in second.run_command("pull")
    assert len(autosaves) == 2
    local_ids = {version.id for version in second.store.list_versions(AUTOSAVE_SERIES)}
    assert {checkpoint.id for checkpoint in autosaves[-1]} <= local_ids


def test_remote_only_name_with_spaces_needs_no_quotes(machines, directory_remote):
    first, second = machines
    assert first.save_and_upload("my results", n=1)
    assert "1 version" in second.run_command("clean", "my", "results")
    assert list_manifests(directory_remote) == []


def test_growing_pack_is_transferred_incrementally(machines, directory_remote, monkeypatch):
    first, second = machines
    monkeypatch.setattr(keys, "BLOCK_BYTES", 100)
    step = write_raw_checkpoint(first, CheckpointKind.STEP)
    call = write_raw_checkpoint(first, CheckpointKind.CALL, b"large", make_series_name("other"))
    (step.path / "calls").mkdir()
    call.path.rename(step.path / "calls" / call.path.name)
    uploaded_keys = []
    put_object = FilesystemBackend.put_object

    def record_and_put_object(self, key, data):
        uploaded_keys.append(key)
        put_object(self, key, data)

    monkeypatch.setattr(FilesystemBackend, "put_object", record_and_put_object)
    content = b""
    for length in (150, 50, 1, 399):
        content += bytes([length % 256]) * length
        (step.path / "calls" / "one.pack").write_bytes(content)
        sync.schedule_upload(first.store, SERIES)
        assert first.wait_for_uploads()
        sync.require_replica(second.store)._next_step_poll_times.clear()
        assert second.store.listener.fetch_step_calls(second.store, SERIES, step.code_digest)
        (step_copy,) = second.store.list_versions(SERIES)
        assert (step_copy.path / "calls" / "one.pack").read_bytes() == content
    assert sum(key.endswith("one.pack.0") for key in uploaded_keys) == 1
    nested_path = step_copy.path / "calls" / call.path.name / "values.joblib"
    assert not nested_path.exists()
    assert sync.download_call(second.store, step_copy, call.path.name)
    assert nested_path.read_bytes() == b"large"
    second.run_command("clean", step_copy.id)
    assert list_objects(directory_remote, "calls") == {}


@pytest.mark.parametrize(
    "files",
    [
        {"../../../../../escaped": [1, "sha256:" + "0" * 64]},
        {"values.joblib": [1, "../../../escaped"]},
        {"values.joblib": [10**18, "sha256:" + "0" * 64]},
        {"values.joblib": [-1, "sha256:" + "0" * 64]},
    ],
)
def test_invalid_manifest_is_rejected_before_any_data_is_read(
    machines, directory_remote, monkeypatch, files
):
    first, second = machines
    first.save_and_upload("x", a={1})
    (manifest_path,) = Path(directory_remote).glob("checkpoints/*/*.json")
    manifest_path.write_bytes(encode_manifest(Manifest("x", "key", files=files), ensure_signer()))
    requested_keys = []
    get_object = FilesystemBackend.get_object

    def record_and_get_object(self, key, max_bytes):
        requested_keys.append(key)
        return get_object(self, key, max_bytes)

    monkeypatch.setattr(FilesystemBackend, "get_object", record_and_get_object)
    with pytest.raises(CheckpointError, match=r"malformed|missing from the remote"):
        second.run_command("pull")
    assert not [key for key in requested_keys if key.startswith("data")]
    assert second.store.list_versions(SERIES) == []


def test_names_from_a_remote_cannot_escape_the_store(
    machines, directory_remote, monkeypatch, tmp_path
):
    first, second = machines
    first.save_and_upload("x", a=1)
    (journal_path,) = Path(directory_remote).glob("notebooks/*/*")
    invalid_entry = json.dumps([1, NO_NOTEBOOK, "../../..", "a", ""]).encode()
    journal_path.write_bytes(journal_path.read_bytes() + b"\n" + invalid_entry)
    list_real_objects = FilesystemBackend.list_objects

    def list_with_invalid_names(self, prefix):
        assert ".." not in prefix
        listing = list_real_objects(self, prefix)
        for traversal in ("../", "../../../../", f"{tmp_path}/", "..\\"):
            listing |= {f"{traversal}{Path(name).name}": size for name, size in listing.items()}
            listing[f"{traversal}1.invalidated"] = 2
        return listing

    monkeypatch.setattr(FilesystemBackend, "list_objects", list_with_invalid_names)
    initial_paths = set(tmp_path.rglob("*"))
    second.run_command("pull", "--notebook", NO_NOTEBOOK)
    second.run_command("pull")
    assert second.load_values("x") == {"a": 1}
    user_directory = second.store.get_user_path()
    new_paths = set(tmp_path.rglob("*")) - initial_paths
    outside_paths = {path for path in new_paths if not path.is_relative_to(user_directory)}
    assert outside_paths == {user_directory.parent}
    assert not list(user_directory.rglob("*.invalidated"))


@pytest.mark.parametrize("corruption", ["flip_bit", "truncate", "delete"])
def test_each_corrupt_object_is_rejected_and_push_repairs_it(
    create_machine, directory_remote, corruption
):
    uploader = create_machine(directory_remote)
    values = {"array": make_random_array(1), "words": {"a"}, "n": 1}
    uploader.save_and_upload("x", **values)
    object_paths = [
        *Path(directory_remote).glob("data/*/*"),
        *Path(directory_remote).glob("checkpoints/*/*.json"),
    ]
    assert len(object_paths) == 5
    for path in object_paths:
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data if corruption == "flip_bit" else data[:-1])
        if corruption == "delete":
            path.unlink()
        downloader = create_machine(directory_remote)
        with pytest.raises(CheckpointError):
            downloader.load_values("x")
        assert downloader.store.list_versions(SERIES) == []
        uploader.run_command("push")
        np.testing.assert_equal(downloader.load_values("x"), values)


def test_upload_that_fails_at_any_request_leaves_the_old_or_the_new_snapshot(
    create_machine, tmp_path, monkeypatch
):
    remaining_requests = None  # no limit

    def limit_requests(method):
        def send_request(self, *arguments):
            nonlocal remaining_requests
            if remaining_requests is not None:
                remaining_requests -= 1
                if remaining_requests < 0:
                    raise OSError("connection lost")
            return method(self, *arguments)

        return send_request

    for name in ("put_object", "get_object", "list_objects", "delete_object"):
        method = getattr(FilesystemBackend, name)
        monkeypatch.setattr(FilesystemBackend, name, limit_requests(method))
    monkeypatch.setattr(upload_queue, "INITIAL_RETRY_DELAY_SECONDS", 60)
    for request_limit in range(100):
        remote = str(tmp_path / f"remote {request_limit}")
        first, second = create_machine(remote), create_machine(remote)
        old_snapshot = write_snapshot(first, b"old")
        assert first.wait_for_uploads()
        remaining_requests = request_limit
        new_snapshot = write_snapshot(first, b"new", replaces=[old_snapshot])
        has_succeeded = first.wait_for_uploads()
        remaining_requests = None
        second.run_command("pull")
        assert second.store.list_versions(SERIES)[0].read_file("values.joblib") in (b"old", b"new")
        assert first.wait_for_uploads()
        suffixes = sorted(Path(key).suffix for key in list_objects(remote, "checkpoints"))
        assert suffixes == [".epoch", ".json"]
        assert list_manifests(remote) == [new_snapshot.path.name]
        assert len(list_objects(remote, "data")) == 1
        if has_succeeded:
            break
    assert 8 < request_limit < 99


def test_clock_skew_does_not_reorder_versions_and_invalidations(machines, monkeypatch):
    first, second = machines
    with advance_clock(monkeypatch):
        first.save_and_upload("x", a=1)
    original_id = first.store.list_versions(SERIES)[0].id
    assert second.load_values("x") == {"a": 1}
    second.save_and_upload("x", a=2)
    assert second.store.list_versions(SERIES)[1].id == original_id
    second.run_command("clean", "--older-than", "0s")
    second.run_command("invalidate", "x")
    with pytest.raises(CheckpointError, match="invalidated"):
        first.load_values(original_id)

    with advance_clock(monkeypatch):
        first.save_and_upload("x", a=3)
        first.run_command("invalidate", "x")
    second.run_command("pull")
    second.save_and_upload("x", a=4)
    assert second.store.list_versions(SERIES)[0].status == "complete"


@pytest.mark.parametrize("scheme", ["file", "s3", "redis"])
def test_stores_of_one_project_are_isolated_in_its_remote(
    create_machine, get_server, directory_remote, scheme
):
    remote = directory_remote if scheme == "file" else get_server(scheme).make_url()

    def create_machine_in(subdirectory):
        machine = create_machine("")
        (machine.directory / "pyproject.toml").write_text(f"tool.nbcheckpoint.remote = '{remote}'")
        machine.directory /= subdirectory
        machine.directory.mkdir(parents=True, exist_ok=True)
        return machine

    machines = {name: create_machine_in(name) for name in ("", "notebooks", "study é/b")}
    for subdirectory, machine in machines.items():
        machine.save_and_upload("x", origin=subdirectory)
    machines.pop("").run_command("clean", "--all")
    for subdirectory, machine in machines.items():
        expected = {"origin": subdirectory}
        assert machine.load_values("x") == expected
        assert create_machine_in(subdirectory).load_values("x") == expected


def test_oversized_manifest_is_ignored_with_a_warning(
    create_machine, directory_remote, get_warnings
):
    first, second = create_machine(directory_remote), create_machine(directory_remote)
    assert first.save_and_upload("x", a=1)
    [path] = Path(directory_remote).glob("checkpoints/*/*.json")
    os.truncate(path, 3 * 10**9)
    assert second.save_and_upload("x", a=2)
    [warning] = get_warnings()
    assert f"{path.name} in the remote is larger than the limit" in warning
    assert create_machine(directory_remote).load_values("x") == {"a": 2}
