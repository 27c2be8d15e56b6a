"""Each stored file in turn has a bit flipped, is truncated, or is removed."""

import json
import re

import pytest

from nbcheckpoint.storage.marks import Marks
from tests.faults import cells, scenarios
from tests.faults.environment import HIT, RUN
from tests.faults.scenario_runner import IS_THOROUGH


def flip_bit(data, offset):
    return data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]


CORRUPTIONS = {
    "flipped": lambda data: flip_bit(data, len(data) // 2),
    "truncated": lambda data: data[: len(data) // 2],
    "removed": lambda _: None,
}
if IS_THOROUGH:
    CORRUPTIONS |= {
        "first byte flipped": lambda data: flip_bit(data, 0),
        "last byte flipped": lambda data: flip_bit(data, len(data) - 1),
        "emptied": lambda _: b"",
        "zeroed": lambda data: bytes(len(data)),
        "extended": lambda data: data + b"0",
    }


@pytest.fixture
def iter_corruptions(environment, record_property):
    """A generator function that corrupts each file under a prefix in each way, one at a time."""

    def corrupt_each_file(prefix="machine1"):
        original = environment.read_image()
        files = [path for path, data in original.items() if data and path.startswith(prefix)]
        assert files
        record_property("files", len(files))
        for path in files:
            for corruption, corrupt_data in CORRUPTIONS.items():
                print(path, "is", corruption)
                environment.load_image(original | {path: corrupt_data(original[path]) or b""})
                if corruption == "removed":
                    (environment.root / path).unlink()
                yield path, corruption

    return corrupt_each_file


def is_in_checkpoint(path, corruption):
    """Return whether `path` is part of a checkpoint. A directory without a manifest is not one."""
    is_present = not (corruption == "removed" and path.endswith("manifest.json"))
    return is_present and bool(re.search(r"/\d{8}T[\w-]+/", path))


def test_corrupt_checkpoint_is_reported_and_replaced(environment, iter_corruptions):
    scenarios.save_results(environment, 1)
    for path, corruption in iter_corruptions():
        with environment.start_kernel() as kernel:
            if path.endswith(".secret"):  # Only the user can confirm the signer.
                kernel.run(cells.make_input_cell(n=1))
                assert "`%checkpoints trust`" in kernel.try_run(cells.make_result_cell()).text
                kernel.run("%checkpoints trust")
                kernel.check_result(1, HIT)
            elif (reply := kernel.check_result_then_hit(1)).work:
                assert ("damaged" in reply.text) == is_in_checkpoint(path, corruption), reply.text
                kernel.wait_until_durable()
                kernel.run("%checkpoints check")
            elif is_in_checkpoint(path, corruption):  # A hit does not need this file.
                assert "damaged" in kernel.try_run("%checkpoints check").text
                kernel.check_result_then_hit(1, RUN)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupt_file_with_several_sections_is_a_miss(environment, corruption):
    cell = "%%checkpoint long\nwork('long')\nwords = [f'{n:0250}' for n in range(20_000)]"
    with environment.start_kernel() as kernel:
        kernel.run(cell)
        assert kernel.wait_until_durable()
        [path] = environment.root.rglob("values.joblib")
        assert json.loads(path.with_name("manifest.json").read_bytes())["sections"]
        data = CORRUPTIONS[corruption](path.read_bytes())
        path.unlink() if data is None else path.write_bytes(data)
        assert "damaged" in (reply := kernel.run(cell)).text
        assert (reply.work, kernel.run(cell).work) == (["long"], [])


def test_corrupt_snapshot_never_resumes_incorrectly(environment, iter_corruptions):
    scenarios.Snapshots().prepare_store(environment)
    for path, corruption in iter_corruptions("machine1/.nbcheckpoint"):
        with environment.start_kernel() as kernel:
            reply = kernel.check_loop(4, saved_count=0 if "T" in path else 1)
            if len(reply.work) == 4 and is_in_checkpoint(path, corruption):
                assert re.search("damaged|could not resume", reply.text), reply.text


def test_corrupt_step_calls_run_again(environment, iter_corruptions):
    with environment.start_kernel() as kernel:
        kernel.run(cells.STEP_CELL)
        for size in (1, 2, 33_000):
            kernel.check_step_call(size)
    for _ in iter_corruptions("machine1/.nbcheckpoint"):
        scenarios.Step().check_recovery(environment, (), stored_sizes=())


def test_corrupt_autosave_restores_no_wrong_value(environment, iter_corruptions):
    scenario = scenarios.Autosave()
    scenario.prepare_store(environment)
    expected = scenario.compute_expected(1)
    for path, corruption in iter_corruptions("machine1/.nbcheckpoint"):
        with environment.start_kernel() as kernel:
            text, error, _ = kernel.try_run("%checkpoints restore")
            actual = kernel.compute_digests(scenario.names)
            assert actual.items() <= expected.items(), text
            if actual != expected and is_in_checkpoint(path, corruption):
                assert "damaged" in text
            if actual == expected and not error:
                continue
            kernel.run(f"{cells.make_input_cell(n=2)}\n{scenario.unchanged_cell}\n{scenario.cell}")
            assert kernel.wait_until_durable()
        with environment.start_kernel() as kernel:
            kernel.run("%checkpoints restore")
            assert kernel.compute_digests(scenario.names) == scenario.compute_expected(2)


def test_corrupt_remote_is_repaired(environment, iter_corruptions):
    environment.add_remote()
    scenarios.save_results(environment, 1)
    for _ in iter_corruptions("remote"):
        with environment.start_kernel("machine2") as kernel:
            kernel.check_result_then_hit(1)
            assert kernel.wait_until_durable()
        with environment.start_kernel("machine3") as kernel:
            kernel.check_result(1, HIT)


def test_corrupt_invalidation_still_applies(tmp_path):
    checkpoint = "20200101T000000000000-0123456789abcdef-0123456789"
    Marks({}, lambda: tmp_path).invalidate([checkpoint[-10:]], [], ["main.ipynb"])
    [mark] = tmp_path.iterdir()
    original = mark.read_bytes()
    paths = {checkpoint: "", mark.name: str(mark)}
    for offset in range(len(original)):
        for data in (flip_bit(original, offset), original[:offset]):
            mark.write_bytes(data)
            assert checkpoint[-10:] in Marks(paths, lambda: tmp_path).invalidated_ids, data
