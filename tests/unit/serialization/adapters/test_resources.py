"""Adapters for locks, databases, clients and thread-local storage."""

import asyncio
import io
import sqlite3
import threading
from contextlib import closing

import httpx
import ipywidgets
import pytest
import requests
from openai import OpenAI
from rich.console import Console

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization.adapters.registry import get_adapter
from tests.unit.serialization.samples import (
    SECRET,
    build_graph,
    compute_fingerprint,
    dump_value,
    repeat_mutations,
    round_trip,
)


@pytest.mark.parametrize(
    ("create_lock", "is_reentrant"), [(threading.Lock, False), (threading.RLock, True)]
)
def test_lock_is_restored_unlocked(create_lock, is_reentrant):
    with (lock := create_lock()):
        restored = round_trip(lock)
    assert (restored.acquire(False), restored.acquire(False)) == (True, is_reentrant)


def test_database_in_memory_is_keyed_by_content():
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("create table t (a)")
        fingerprint = compute_fingerprint(connection)
        connection.execute("insert into t values (1), (2)")
        assert compute_fingerprint(connection) != fingerprint
        reason = build_graph(connection.execute("select * from t")).unreadable_reason
        assert "not been fetched" in reason.message


def test_session_is_keyed_by_settings_but_not_by_credentials():
    session = requests.Session()
    fingerprint = compute_fingerprint(session)
    assert compute_fingerprint(round_trip(session)) == fingerprint
    session.headers["Authorization"] = SECRET
    assert compute_fingerprint(session) == fingerprint
    with pytest.raises(UnsupportedObjectError, match="credentials are never stored"):
        round_trip(session)
    session.verify = False
    assert compute_fingerprint(session) != fingerprint


def test_thread_local_patch_keeps_live_handles():
    saved = threading.local()
    saved.user = "a"
    function, _, arguments = get_adapter(threading.local).make_patch(saved, arguments_changed=False)
    target = threading.local()
    target.obsolete = 1
    target.session = session = requests.Session()
    function(target, *round_trip(arguments))
    assert vars(target) == {"session": session, "user": "a"}
    assert compute_fingerprint(target) == compute_fingerprint(saved)


def create_dropdown(last_option):
    return ipywidgets.Dropdown(options=["first", last_option])


def create_client(header):
    return OpenAI(base_url="http://127.0.0.1:9", api_key="dummy", default_headers={"Beta": header})


@pytest.mark.parametrize("create_value", [create_dropdown, create_client])
def test_settings_are_fingerprinted(create_value):
    first, same, other = (compute_fingerprint(create_value(setting)) for setting in "aab")
    assert first == same != other


def test_output_that_a_rich_console_keeps_is_a_mutation():
    original, target = (Console(file=io.StringIO(), record=True) for _ in range(2))
    repeat_mutations(lambda console: console.print("text"), original, target)
    assert target.export_text() == target.file.getvalue() == "text\n"


def test_closed_client_is_saved_without_its_credentials():
    url = "http://127.0.0.1:1"
    credential = "correct horse"  # No pattern recognizes this as a secret.
    clients = [
        OpenAI(api_key=credential, base_url=url),
        httpx.Client(headers={"Authorization": credential}, params={"api_key": credential}),
        httpx.Client(auth=("user", credential), cookies={"id": credential}),
    ]
    for client in clients:
        client.close()
        assert b"horse" not in b"".join(dump_value(client).chunks)
        assert compute_fingerprint(round_trip(client)) == compute_fingerprint(client)


def test_closed_client_is_restored_closed():
    with httpx.Client(base_url="http://127.0.0.1:1") as client:
        pass
    with pytest.raises(RuntimeError, match="closed"):
        round_trip(client).get("/")


@pytest.mark.h5py
def test_closed_hdf5_objects_are_restored_closed(tmp_path):
    import h5py

    with h5py.File(tmp_path / "data.h5", "w") as file:
        objects = [file, file.create_group("group"), file.create_dataset("values", data=[1])]
    assert repr(round_trip(objects)) == repr(objects)


def test_finished_task_is_keyed_by_its_result():
    async def create_tasks():
        tasks = [asyncio.create_task(asyncio.sleep(0, result)) for result in (1, 1, 2)]
        await asyncio.wait(tasks)
        return tasks

    first, equal, different = map(compute_fingerprint, asyncio.run(create_tasks()))
    assert first == equal != different
