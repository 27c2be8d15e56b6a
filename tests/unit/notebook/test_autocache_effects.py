"""Effects that keep an unmarked cell from being cached, in an in-process shell."""

import asyncio
import logging
import socket
import threading
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest

from nbcheckpoint.cells import automatic
from nbcheckpoint.resume import loops
from nbcheckpoint.tracking.files.tracker import FileTracker

LOGGER_NAME = "autocache_effects"
GET_LOGGER = f"logging.getLogger({LOGGER_NAME!r})"


@pytest.fixture(autouse=True)
def enable_autocache(run_cell, monkeypatch):
    automatic.executed_digests.clear()
    monkeypatch.setenv("NBCHECKPOINT_AUTOCACHE_MIN_DURATION", "0")
    run_cell("%checkpoints autocache on\nimport logging.handlers, os, socket, threading")


@pytest.fixture
def logger():
    logger = logging.getLogger(LOGGER_NAME)
    yield logger
    for handler in logger.handlers.copy():
        logger.removeHandler(handler)
        handler.close()


@pytest.fixture
def server(shell):
    """Yield a Unix socket that listens at `server.sock` in the working directory."""
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("server.sock")
        server.listen()
        yield server


def test_cell_that_logs_to_a_file_always_runs(run_cell, logger):
    logger.addHandler(logging.FileHandler("run.log"))
    for _ in range(2):
        assert "appended to a file" in run_cell(f"{GET_LOGGER}.warning('done')")
    assert Path("run.log").read_text() == "done\ndone\n"


def test_status_messages_in_a_log_file_do_not_prevent_a_hit(run_cell, caplog):
    caplog.set_level("INFO", "nbcheckpoint")
    with closing(logging.FileHandler("run.log")) as handler:
        logging.root.addHandler(handler)
        try:
            texts = [run_cell(f"rate = {rate}") + run_cell("x = rate * 2") for rate in (1, 2, 2)]
        finally:
            logging.root.removeHandler(handler)
    assert "running, because" in Path("run.log").read_text()
    assert "restored x" in texts[-1]


@pytest.mark.parametrize(
    ("handler", "expected"),
    [
        ("logging.handlers.BufferingHandler(9)", "would not restore its logging handler"),
        ("logging.StreamHandler()", "saved"),
    ],
)
def test_new_handler_prevents_a_save_unless_a_hit_restores_it(run_cell, logger, handler, expected):
    assert expected in run_cell(f"{GET_LOGGER}.addHandler({handler})")


def test_cell_that_leaves_a_thread_running_is_not_saved(run_cell):
    text = run_cell("threading.Timer(3600, print).start()")
    (timer,) = [thread for thread in threading.enumerate() if type(thread) is threading.Timer]
    timer.cancel()
    timer.join()
    assert "left a thread running" in text


def test_cell_that_joins_its_thread_is_saved(run_cell):
    assert "saved" in run_cell("t = threading.Thread(target=int)\nt.start()\nt.join()\ndel t")


def test_cell_that_connects_to_a_unix_socket_is_not_saved(run_cell, server):
    source = "with socket.socket(socket.AF_UNIX) as client: client.connect('server.sock')"
    assert "used a Unix socket" in run_cell(f"{source}\ndel client")


def test_cell_that_reuses_a_unix_socket_is_not_saved(shell, run_cell, server):
    with socket.socket(socket.AF_UNIX) as client:
        client.connect("server.sock")
        shell.user_ns["client"] = client
        assert "used a Unix socket" in run_cell("client.sendall(b'x')")


def test_cell_that_sends_a_signal_is_not_saved(run_cell):
    assert "a signal" in run_cell("os.kill(os.getpid(), 0)")


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("pathlib.Path('marker').touch()", "modification time"),
        ("os.utime('marker', (1, 1))", "modification time"),
        ("x = os.times()", "the clock"),
        ("x = read_times()", "the clock"),
        ("import resource\nx = resource.getrlimit(resource.RLIMIT_CPU)", "state of the process"),
        ("import psutil\nx = psutil.cpu_times().user", "state of the process"),
        ("x = os.getloadavg()", "state of the process"),
    ],
)
def test_cell_that_uses_times_or_counters_always_runs(run_cell, source, reason):
    Path("marker").touch()
    run_cell("import pathlib\nfrom os import times as read_times")
    assert reason in run_cell(source)


def test_cell_that_copies_a_file_with_its_times_is_saved(run_cell):
    Path("source").touch()
    assert "saved" in run_cell("import shutil\nx = shutil.copy2('source', 'target')")


@pytest.mark.parametrize(
    "source", ["sender.send(b'x')", "sender.sendmsg([b'x'])", "os.write(sender.fileno(), b'x')"]
)
def test_cell_that_writes_to_a_socket_pair_always_runs(shell, run_cell, source):
    sender, receiver = socket.socketpair()
    with sender, receiver:
        shell.user_ns["sender"] = sender
        assert "a pipe or a socket" in run_cell(source)
        run_cell(source)
        assert receiver.recv(9) == b"xx"


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("loop.create_task(asyncio.sleep(3600))", "left an asyncio task pending"),
        ("loop.call_later(3600, int)", "left an asyncio task pending"),
        ("loop.run_until_complete(asyncio.sleep(0.001))", "saved"),
    ],
)
def test_pending_task_prevents_a_save(run_cell, monkeypatch, statement, expected):
    with asyncio.Runner() as runner:
        monkeypatch.setattr(asyncio, "get_event_loop", runner.get_loop)
        run_cell("import asyncio")
        assert expected in run_cell(f"loop = asyncio.get_event_loop()\n{statement}\ndel loop")


def test_function_that_lists_the_variables_sees_no_internal_names(shell, run_cell):
    run_cell("def list_names(): return list(globals())")
    assert "lists all variables" in run_cell("names = [list_names() for _ in range(2)][0]")
    assert not [name for name in shell.user_ns["names"] if "nbcheckpoint" in name]


def test_status_lines_do_not_reach_the_root_logger(run_cell, caplog):
    caplog.set_level("INFO")
    assert "saved x" in run_cell("x = 1")
    assert "restored x" in run_cell("x = 1")
    assert "is not cached" in run_cell("dir()")
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("owner", "attribute"),
    [
        (FileTracker, "record"),
        (loops, "list_leaf_iterators"),
        (loops, "EntryState"),
        (loops, "ObjectGraph"),
        (automatic.AutomaticExecution, "release"),
    ],
)
def test_failure_during_the_run_does_not_change_the_cell(shell, capsys, owner, attribute):
    source = """rows = []
for row in ([[i]] for i in range(3)):
    with open('rows.txt', 'w') as file:
        rows.append(file.write(str(row)))
sum(rows)"""
    with mock.patch.object(owner, attribute, side_effect=OSError("injected")) as failure:
        assert shell.run_cell(source).result == 15
    assert failure.called
    assert "Traceback" not in "".join(capsys.readouterr())


def test_cell_whose_reads_were_not_recorded_is_not_saved(run_cell):
    Path("input.txt").write_text("1")
    with mock.patch.object(FileTracker, "record", side_effect=OSError("injected")):
        text = run_cell("import pathlib\nx = pathlib.Path('input.txt').read_text()")
    assert "is not cached, because tracking it failed" in text
