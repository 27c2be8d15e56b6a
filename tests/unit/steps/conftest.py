import builtins
import sys
import textwrap
from types import ModuleType

import pytest

import nbcheckpoint
from nbcheckpoint.cache import context as cache_context
from nbcheckpoint.serialization import scopes
from nbcheckpoint.serialization.scopes import Scopes
from nbcheckpoint.steps import context, definition
from nbcheckpoint.storage import flushing
from nbcheckpoint.storage.store import NO_NOTEBOOK, Store
from nbcheckpoint.tracking import random_state


class InProcessScript:
    """A `__main__` module with its own store, in the test process.

    Its code logs with the builtin `work(label)`, which is not an input of any call.
    """

    def __init__(self, store):
        self.store = store
        self.module = ModuleType("__main__")
        self.namespace = vars(self.module)
        self.namespace.update(nbcheckpoint=nbcheckpoint, step=nbcheckpoint.step)
        self.work_log = []

    def run(self, code):
        """Execute `code`, and return the labels that it passed to `work`."""
        self.work_log.clear()
        exec(textwrap.dedent(code), self.namespace)
        return list(self.work_log)

    def evaluate(self, expression):
        return eval(expression, self.namespace)

    def create_context(self):
        return cache_context.ExecutionContext(self.store, NO_NOTEBOOK, Scopes(self.namespace))


@pytest.fixture
def main(tmp_path, monkeypatch):
    """Yield an `InProcessScript` that is the current context of steps."""
    script = InProcessScript(Store(tmp_path / "store"))
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    monkeypatch.setitem(sys.modules, "__main__", script.module)
    monkeypatch.setattr(builtins, "work", script.work_log.append, raising=False)
    monkeypatch.setattr(scopes, "_MANAGED_BUILTINS", scopes._MANAGED_BUILTINS | {"work"})
    monkeypatch.setattr(definition, "_module_by_step_name", {})
    for generator in random_state.GENERATORS.values():  # An earlier test may have seeded one.
        monkeypatch.setattr(generator, "was_seeded", False)
    cache_context.context_providers.append(script.create_context)
    context.clear_context()
    yield script
    context.clear_context()
    cache_context.context_providers.remove(script.create_context)
    flushing.flush_grown_packs()
    flushing.wait_until_flushed()
