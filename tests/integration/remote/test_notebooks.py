"""Remotes used from kernels and scripts, across crashes, exits and outages."""

from pathlib import Path

import pytest
from waiting import wait_until

from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.remote import connection, upload_queue
from nbcheckpoint.storage.store import make_series_name
from tests.integration.remote.machines import list_manifests

LOOP_CELL = """
%%checkpoint squares --every 1
squares = []
for i in range(8):
    if i == 5:
        wait_until_uploaded()
    work(i)
    squares.append(i * i)
"""
ANSWER_CELL = """
%%checkpoint answer
work()
answer = {6 * 7}
"""
STEP_SCRIPT = """
import numpy as np, nbcheckpoint
from probe import work
from uploads import wait_until_uploaded

@nbcheckpoint.step
def square(n):
    work(n)
    return np.full(100_000, n * n) if n < 2 else [n * n]

for n in {}:
    if n == 4:
        wait_until_uploaded()
    assert square(n)[0] == n * n
"""


def get_newest_version(machine, name):
    return machine.store.list_versions(make_series_name(name))[0]


def test_killed_loop_resumes_on_another_machine(create_machine, any_remote):
    first, second = create_machine(any_remote), create_machine(any_remote)
    (first.home / "analysis.ipynb.kill_label").write_text("5")
    assert first.nb.try_run(LOOP_CELL).died
    result = second.nb.run(LOOP_CELL)
    assert result.work == ["5", "6", "7"]
    assert "resuming at item 6 of 8" in result.text
    assert second.nb.evaluate("squares") == [i * i for i in range(8)]
    assert second.nb.evaluate("wait_until_uploaded()")
    assert len(list_manifests(any_remote)) == 1


def test_run_from_another_machine_can_be_adopted(create_machine, directory_remote):
    first, second = create_machine(directory_remote), create_machine(directory_remote)
    assert first.nb.try_run(LOOP_CELL.replace("--every 1", "--pause-after 3")).error
    assert first.nb.evaluate("wait_until_uploaded()")
    second.nb.run("%checkpoints adopt squares")
    assert second.nb.run(LOOP_CELL.replace("i * i", "-i")).work == ["3", "4", "5", "6", "7"]
    assert second.nb.evaluate("squares") == [0, 1, 4, -3, -4, -5, -6, -7]


def test_large_first_snapshot_is_throttled_until_its_run_stops(create_machine, directory_remote):
    machine = create_machine(directory_remote)
    machine.nb.run("""
        import glob, os, time
        from nbcheckpoint.remote import upload_queue
        upload_queue.ESTIMATED_BYTES_PER_CPU_SECOND = 1  # Every snapshot counts as large.
        manifest_pattern = os.environ["NBCHECKPOINT_REMOTE"] + "/checkpoints/*/*.json"
    """)
    result = machine.nb.try_run("""
        %%checkpoint loop --every 1 --pause-after 2
        for n in range(3):
            time.sleep(0.4 * n)
            work(len(glob.glob(manifest_pattern)))
    """)
    assert result.work == ["0", "0"]
    wait_until(lambda: list_manifests(directory_remote), timeout=15)


def test_hits_invalidations_and_restores_work_across_machines(create_machine, directory_remote):
    first, second, third = (create_machine(directory_remote) for _ in range(3))
    assert first.nb.run(ANSWER_CELL).work == ["ran"]
    first.nb.run(ANSWER_CELL.replace("6 * 7", "0"))
    first.nb.run("%%checkpoint other\nother = 1")
    assert first.nb.evaluate("wait_until_uploaded()")
    assert (second.nb.run(ANSWER_CELL).work, second.nb.evaluate("answer")) == ([], {42})
    assert len(second.list_local_manifests()) == 1

    first.nb.run("%checkpoints invalidate answer")
    result = second.nb.run(ANSWER_CELL)
    assert result.work == ["ran"]
    assert "it was invalidated" in result.text
    assert second.nb.evaluate("wait_until_uploaded()")
    third.nb.run("%checkpoints restore")
    assert "`%checkpoints restore` can load other and answer" in third.startup_output
    assert third.nb.evaluate("(answer, other)") == ({42}, 1)

    forced_cell = ANSWER_CELL.replace("answer\n", "answer --force\n", 1)
    assert third.nb.run(forced_cell).work == ["ran"]
    assert third.nb.evaluate("wait_until_uploaded()")
    assert second.nb.run(ANSWER_CELL).work == []
    assert get_newest_version(second, "answer").id == get_newest_version(third, "answer").id
    # Another machine's copy of a replaced version stays invalid when the replacement is deleted.
    assert second.nb.run(forced_cell).work == ["ran"]
    assert second.nb.evaluate("wait_until_uploaded()")
    second.run_command("clean", get_newest_version(second, "answer").id)
    assert third.nb.run(ANSWER_CELL).work == ["ran"]


def test_autosave_is_restored_on_another_machine_and_stays_bounded(
    create_machine, directory_remote
):
    first, second = create_machine(directory_remote), create_machine(directory_remote)
    first.nb.run("%checkpoints autosave on")
    first.nb.run(ANSWER_CELL)
    first.nb.run("import numpy as np; large = np.arange(100_000); deleted = 1")
    for fill_value in range(6):
        first.nb.run(f"rows = np.full(50_000, {fill_value})")
        assert first.nb.evaluate("wait_until_uploaded()")
    first.nb.run("del deleted")
    assert first.nb.evaluate("wait_until_uploaded()")
    assert set(list_manifests(directory_remote)) <= set(first.list_local_manifests())
    second.nb.run("%checkpoints restore")
    restored = second.nb.evaluate("(answer, int(large[-1]), int(rows[0]), 'deleted' in globals())")
    assert restored == ({42}, 99_999, 5, False)

    first.nb.run("%checkpoints invalidate autosave")
    first.nb.run("later = 1")
    assert first.nb.evaluate("wait_until_uploaded()")
    second.nb.start()
    second.nb.run("%checkpoints restore")
    assert second.nb.evaluate("(later, int(large[-1]))") == (1, 99_999)


def test_unknown_signer_needs_trust_and_partial_upload_is_a_miss(create_machine, directory_remote):
    first, second = create_machine(directory_remote), create_machine(directory_remote)
    second.environment["NBCHECKPOINT_SECRET"] = "another secret"
    first.nb.run(ANSWER_CELL)
    assert first.nb.evaluate("wait_until_uploaded()")
    assert "%checkpoints trust" in second.nb.try_run(ANSWER_CELL).error
    second.nb.run("%checkpoints trust")
    assert second.nb.run(ANSWER_CELL).work == []

    partial_cell = ANSWER_CELL.replace("answer\n", "partial\n", 1)
    second.nb.run(partial_cell)
    assert second.nb.evaluate("wait_until_uploaded()")
    next(Path(directory_remote).glob("data/partial*/*")).unlink()
    result = first.nb.run(partial_cell)
    assert result.work == ["ran"]
    assert "some of its data is missing from the remote" in result.text


@pytest.mark.parametrize("scheme", ["redis", "postgresql", "dynamodb"])
def test_uploads_are_not_tracked_as_part_of_a_cell(
    create_machine, get_server, create_proxy, scheme
):
    """Retries draw no random number, and the cell records none of their sockets and files."""
    server = get_server(scheme)
    proxy = create_proxy(server)
    machine = create_machine(server.make_url(port=proxy.port))
    machine.nb.run("import random; random.seed(1); initial_state = random.getstate()")
    proxy.drop_connections()
    initial_byte_count = proxy.byte_count
    machine.nb.run(LOOP_CELL)
    assert proxy.byte_count > initial_byte_count + 1000
    manifest = get_newest_version(machine, "squares").manifest
    assert manifest.untracked_resources == []
    input_kinds = {key.partition(":")[0] for key in manifest.inputs}
    assert input_kinds <= {"variable", "package", "library", "sharing", "unconfigured"}
    assert machine.nb.evaluate("random.getstate() == initial_state")
    assert b"hunter2" not in machine.read_stored_bytes()


def test_cells_run_during_an_outage_with_one_warning(create_machine, get_server, create_proxy):
    server = get_server("s3")
    proxy = create_proxy(server)
    remote = server.make_url(port=proxy.port)
    nb = create_machine(remote).nb
    proxy.state = "down"
    results = [nb.run(code) for code in (ANSWER_CELL, "wait_until_uploaded()", ANSWER_CELL, "1")]
    assert [result.work for result in results] == [["ran"], [], [], []]
    assert "".join(result.text for result in results).count("cannot be used") == 1
    nb.kill()
    proxy.state = "up"
    assert list_manifests(remote) == []
    nb.start()
    wait_until(lambda: list_manifests(remote))


def test_failed_upload_is_retried_until_it_succeeds(
    create_machine, get_server, create_proxy, monkeypatch, get_warnings
):
    monkeypatch.setattr(upload_queue, "INITIAL_RETRY_DELAY_SECONDS", 0.05)
    server = get_server("postgresql")
    proxy = create_proxy(server)
    remote = server.make_url(port=proxy.port)
    machine = create_machine(remote)
    proxy.state = "down"
    assert not machine.save_and_upload("x", a=1)
    proxy.state = "up"
    wait_until(lambda: list_manifests(remote))
    assert len(get_warnings()) == 1


@pytest.mark.parametrize("scheme", ["s3", "postgresql", "redis"])
def test_unresponsive_remote_is_skipped_after_one_timeout(
    create_machine, get_server, create_proxy, monkeypatch, get_warnings, scheme
):
    server = get_server(scheme)
    proxy = create_proxy(server)
    machine = create_machine(server.make_url(port=proxy.port))
    assert machine.save_and_upload("x", a=1)
    assert machine.load_values("x") == {"a": 1}
    proxy.state = "silent"
    monkeypatch.setattr(connection, "PROBE_DELAY_SECONDS", 0.1)
    monkeypatch.setattr(connection, "PROBE_TIMEOUT_SECONDS", 0.1)
    assert machine.load_values("x") == {"a": 1}
    (warning,) = get_warnings()
    assert "did not respond" in warning
    with pytest.raises(CheckpointError, match="did not respond"):
        machine.run_command("push")
    with monkeypatch.context() as patch:
        patch.setattr(
            connection.Connection, "run_jobs", lambda *_: pytest.fail("a request was sent")
        )
        assert machine.load_values("x") == {"a": 1}


def test_unresponsive_remote_blocks_neither_cells_nor_exit(
    create_machine, get_server, create_proxy
):
    server = get_server("s3")
    proxy = create_proxy(server)
    proxy.state = "silent"
    process = create_machine(server.make_url(port=proxy.port)).run_script("""
        from IPython import InteractiveShell
        shell = InteractiveShell.instance()
        shell.run_cell("%load_ext nbcheckpoint")
        for _ in range(3):
            shell.run_cell("%%checkpoint one\\nx = 1").raise_error()
    """)
    assert process.returncode == 0
    assert process.stdout.count("one: restored") == 2
    assert (process.stdout + process.stderr).count("cannot be used") == 1


def test_download_slower_than_recomputation_times_out(create_machine, directory_remote):
    first, second = create_machine(directory_remote), create_machine(directory_remote)
    first.nb.run(ANSWER_CELL)
    assert first.nb.evaluate("wait_until_uploaded()")
    second.nb.run("""
        import time
        from nbcheckpoint.remote import timeouts
        from nbcheckpoint.remote.backends.filesystem import FilesystemBackend
        timeouts.MIN_DOWNLOAD_TIMEOUT_SECONDS = 0.2
        get_object = FilesystemBackend.get_object
        def get_object_slowly(self, key, max_bytes):
            if "data" in key:
                time.sleep(600)
            return get_object(self, key, max_bytes)
        FilesystemBackend.get_object = get_object_slowly
    """)
    result = second.nb.run(ANSWER_CELL)
    assert result.work == ["ran"]
    assert "it could not be fetched" in result.text


def test_slow_upload_updates_its_own_status_line_and_not_the_next_cell(
    create_machine, directory_remote
):
    machine = create_machine(directory_remote)
    machine.nb.run("""
        import logging, threading
        from nbcheckpoint.remote.backends.filesystem import FilesystemBackend
        progress_shown = threading.Event()
        messages = []
        put_object = FilesystemBackend.put_object
        def record_message(record):
            messages.append(record.getMessage())
            if "uploading" in messages[-1]:
                progress_shown.set()
        def put_object_slowly(self, key, data):
            if "data/" in key:
                progress_shown.wait(20)
            put_object(self, key, data)
        logging.getLogger("nbcheckpoint").addFilter(record_message)
        logging.getLogger("nbcheckpoint").setLevel("INFO")
        FilesystemBackend.put_object = put_object_slowly
    """)
    machine.nb.run(ANSWER_CELL)
    machine.nb.run("%%checkpoint next\nis_uploaded = wait_until_uploaded()")
    *_, status_during_upload, final_status = (
        message
        for message in machine.nb.evaluate("messages")
        if message.startswith("answer: saved")
    )
    assert status_during_upload.startswith(f"{final_status}; uploading, ")
    assert "outputs.json" not in get_newest_version(machine, "next").manifest.files


def test_script_waits_for_its_uploads_at_exit(create_machine, any_remote):
    machine = create_machine(any_remote)
    process = machine.run_script("import nbcheckpoint; nbcheckpoint.save('x', a={1})")
    assert (process.returncode, process.stdout) == (0, "")
    assert "Error" not in process.stderr
    assert create_machine(any_remote).load_values("x") == {"a": {1}}


@pytest.mark.parametrize("statement", ["nbcheckpoint.save('x', a=1)", "nbcheckpoint.step(abs)(-1)"])
def test_script_warns_at_exit_about_a_failed_upload(create_machine, tmp_path, statement):
    (tmp_path / "a file").touch()
    machine = create_machine(str(tmp_path / "a file" / "remote"))
    process = machine.run_script(f"import nbcheckpoint; {statement}")
    assert (process.returncode, process.stderr.count("cannot be used")) == (0, 1)


def test_step_calls_of_a_killed_script_hit_on_another_machine(create_machine, get_server):
    remote = get_server("s3").make_url()
    first, second = create_machine(remote), create_machine(remote)

    def run_calls(machine, arguments):
        """Return those of `arguments` for which the step's body ran."""
        log_path = machine.home / "analysis.ipynb.log"
        log_path.write_text("")
        assert machine.run_script(STEP_SCRIPT.format(arguments)).stderr == ""
        return log_path.read_text().split()

    (first.home / "analysis.ipynb.kill_label").write_text("4")
    assert run_calls(first, range(6)) == ["0", "1", "2", "3"]
    assert run_calls(second, range(1, 6)) == ["4", "5"]
    assert len(list(second.directory.glob("*/*/checkpoints/*/*/calls/*/manifest.json"))) == 1
    assert run_calls(first, range(6)) == []
    assert run_calls(first, "[n for n in (1, 3) if not square.invalidate(n)]") == []
    assert run_calls(second, range(6)) == ["1", "3"]
    first.run_command("invalidate", "square")
    assert run_calls(second, [2]) == ["2"]
