"""A working directory, a store and a notebook namespace for the tests of `tracking`."""

import importlib
import sys
from textwrap import dedent
from types import ModuleType

import pytest

from nbcheckpoint.serialization.scopes import Scopes
from nbcheckpoint.storage.store import Store
from nbcheckpoint.tracking.dispatcher import uninstall_call_hooks
from nbcheckpoint.tracking.files.digests import FileDigests
from nbcheckpoint.tracking.files.tracker import FileTracker
from nbcheckpoint.tracking.random_state import GENERATORS, make_random_rollback
from nbcheckpoint.tracking.resolver import InputResolver
from nbcheckpoint.tracking.worker_log import WorkerEventLog


@pytest.fixture(autouse=True)
def isolate_process(tmp_path, monkeypatch):
    """Run in `tmp_path` with unseeded generators, and leave no hook installed."""
    monkeypatch.chdir(tmp_path)
    roll_back = make_random_rollback()
    for generator in GENERATORS.values():
        generator.was_seeded = False
    yield
    uninstall_call_hooks()
    roll_back()


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture
def digests(store):
    return FileDigests(store)


@pytest.fixture
def file_tracker(digests):
    return FileTracker(digests, lambda _: False, WorkerEventLog())


@pytest.fixture
def namespace(monkeypatch):
    """Return the variables of a new `__main__` module."""
    module = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", module)
    return vars(module)


@pytest.fixture
def resolver(namespace, store, digests):
    return InputResolver(Scopes(namespace), store, digests)


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Return a function that writes an importable local module."""
    names = []

    def write(name, source):
        names.append(name)
        (tmp_path / f"{name}.py").write_text(dedent(source))
        importlib.invalidate_caches()

    monkeypatch.syspath_prepend(tmp_path)
    yield write
    for name in names:
        sys.modules.pop(name, None)
        sys.lazy_modules.discard(name)
