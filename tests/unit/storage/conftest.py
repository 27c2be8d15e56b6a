import os
from collections import deque

import pytest

from nbcheckpoint.storage import flushing, garbage_collection
from nbcheckpoint.storage.store import Store


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """Run in an empty directory with default settings, and finish all background work after."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    for name in [name for name in os.environ if name.startswith("NBCHECKPOINT_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(garbage_collection, "_retention_messages", deque())
    yield
    flushing.flush_grown_packs()
    flushing.wait_until_limits_enforced()
    flushing.wait_until_flushed()


@pytest.fixture
def store(tmp_path):
    return Store.for_directory(tmp_path)
