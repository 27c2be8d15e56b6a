from collections import deque
from dataclasses import replace

import pytest

from nbcheckpoint.remote import warning_queue
from nbcheckpoint.remote.backends.registry import resolve_remote_url
from nbcheckpoint.remote.connection import Connection, RemoteSession
from nbcheckpoint.remote.metadata_cache import RemoteMetadataCache
from nbcheckpoint.storage import flushing
from nbcheckpoint.storage.store import Store


@pytest.fixture(autouse=True)
def isolate_signing_key(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    monkeypatch.setenv("NBCHECKPOINT_SECRET", "shared among the stores")


@pytest.fixture(autouse=True)
def emitted_warnings(monkeypatch):
    """The warnings emitted during the test, which starts with an empty queue."""
    messages = []
    monkeypatch.setattr(warning_queue, "_last_warning_times", {})
    monkeypatch.setattr(warning_queue, "_pending_warnings", deque())
    monkeypatch.setattr(warning_queue, "warning_handlers", [messages.append])
    return messages


@pytest.fixture
def remote_path(tmp_path):
    return tmp_path / "remote"


@pytest.fixture
def connection(remote_path):
    connection = Connection(resolve_remote_url(str(remote_path)))
    yield connection
    connection._pool.stop_workers()


@pytest.fixture
def session(tmp_path, connection):
    """A session for a store without a listener, so that nothing uploads in the background."""
    yield RemoteSession(RemoteMetadataCache(Store(tmp_path / "first"), "remote"), connection)
    flushing.wait_until_limits_enforced()


@pytest.fixture
def other_session(tmp_path, session):
    """A session for a second store with the same remote."""
    return replace(session, cache=RemoteMetadataCache(Store(tmp_path / "second"), "remote"))
