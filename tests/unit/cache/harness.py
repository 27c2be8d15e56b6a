"""A notebook without a kernel: a namespace, a store, and tracked execution of source code."""

import os
import sys
from types import ModuleType

import pytest

from nbcheckpoint.cache.context import CacheOptions, CacheRequest, ExecutionContext
from nbcheckpoint.cache.save import capture_tracked_variables, save_checkpoint
from nbcheckpoint.serialization.bytecode import analyze_code
from nbcheckpoint.serialization.capture import CaptureRequest
from nbcheckpoint.serialization.scopes import Scopes
from nbcheckpoint.storage import flushing
from nbcheckpoint.storage.catalog import list_rows
from nbcheckpoint.storage.store import Store
from nbcheckpoint.tracking.tracker import DependencyTracker
from nbcheckpoint.tracking.variables import StatementEffects


class InProcessNotebook:
    def __init__(self, directory, monkeypatch):
        self._monkeypatch = monkeypatch
        self.store = Store.for_directory(directory)
        self.restart()

    def restart(self):
        """Replace `__main__` with an empty module."""
        module = ModuleType("__main__")
        self._monkeypatch.setitem(sys.modules, "__main__", module)
        self.variables = vars(module)
        self.context = ExecutionContext(self.store, "notebook.ipynb", Scopes(self.variables))

    def execute(self, source):
        exec(source, self.variables)

    def make_request(self, source, name="cell", **options):
        return CacheRequest(
            self.context,
            name,
            source=source,
            normalized_code=source,
            options=CacheOptions(**options),
        )

    def capture(self, request):
        """Run the source of `request` under a tracker, and return its `CapturedResult`."""
        code = compile(request.source, "<cell>", "exec")
        analysis = analyze_code(code, is_top_level=True)
        tracker = DependencyTracker(self.context.create_resolver(), request.options.ignore)
        tracker.add_declared_dependencies(request.options.depends)
        tracker.record_statement(StatementEffects(upcoming=analysis))
        tracker.start()
        try:
            exec(code, self.variables)
        finally:
            tracker.stop()
        tracker.record_statement(StatementEffects(assigned=set(analysis.definite_assignments)))
        self.secrets = tracker.resolver.secrets
        dependencies = tracker.collect_dependencies()
        return capture_tracked_variables(request, tracker, dependencies, CaptureRequest({}))

    def save(self, source, name="cell", outputs=(), **options):
        """Run `source`, and return the checkpoint of its result."""
        request = self.make_request(source, name, **options)
        manifest, capture, _ = self.capture(request)
        checkpoint = save_checkpoint(
            self.context, request.destination, manifest, capture, self.secrets, outputs=outputs
        )
        flushing.wait_until_flushed()
        return checkpoint

    def list_rows(self):
        return list_rows(self.store, self.context.notebook)


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))
    for name in [name for name in os.environ if name.startswith("NBCHECKPOINT_")]:
        monkeypatch.delenv(name)
    yield InProcessNotebook(tmp_path, monkeypatch)
    flushing.wait_until_limits_enforced()
    flushing.wait_until_flushed()


def corrupt_values(checkpoint):
    """Flip one bit of the values of `checkpoint`."""
    path = checkpoint.path / next(iter(checkpoint.manifest.files))
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.unlink()
    path.write_bytes(data)
