import pytest

from nbcheckpoint.serialization.capture import Capture
from nbcheckpoint.serialization.loader import LoadedState
from nbcheckpoint.serialization.scopes import Scopes
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.storage.flushing import wait_until_flushed
from nbcheckpoint.storage.manifest import Manifest
from nbcheckpoint.storage.store import Store, make_series_name
from nbcheckpoint.storage.writer import Destination, write_checkpoint
from tests.unit.serialization.samples import build_graph


@pytest.fixture
def load_request(tmp_path, monkeypatch):
    """Yield a function that writes a checkpoint for a request, and loads it for a namespace."""
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "jupyter"))  # for the signing key

    def write_and_load(request, namespace, *, is_linked=True):
        capture = Capture(request, getattr(request, "namespace", {}), SecretRegistry({}))
        manifest = Manifest("demo", "0" * 32, state=capture.state.to_json())
        destination = Destination(
            Store(tmp_path / "store"), make_series_name("demo"), "0" * 16, "nb"
        )
        checkpoint = write_checkpoint(destination, manifest, capture.data)
        scopes = Scopes(namespace)
        loaded = LoadedState(checkpoint, scopes, str, scopes.get_value)
        loaded.load_values(
            (lambda name: build_graph(scopes.get_value(name))) if is_linked else None
        )
        return loaded

    yield write_and_load
    wait_until_flushed()
