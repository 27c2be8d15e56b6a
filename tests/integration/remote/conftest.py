import os
from contextlib import ExitStack
from functools import cache

import pytest
import servers

from nbcheckpoint.remote import replica, warning_queue
from tests.integration.remote.machines import SCHEMES, Machine


@pytest.fixture(autouse=True)
def clear_credentials(monkeypatch, tmp_path_factory):
    """Hide the variables, files and services through which a test could reach a real account."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "AZURE_", "PG", "NBCHECKPOINT_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture(scope="session")
def get_server():
    """A function that returns the loopback server for a URL scheme, started at its first use."""
    server_factories = {
        "s3": servers.run_minio,
        "az": servers.run_azurite,
        "postgresql": servers.run_postgresql,
        "redis": servers.run_redis,
        "redis-cluster": servers.run_redis_cluster,
        "dynamodb": servers.run_dynalite,
    }

    @cache
    def start_server(scheme):
        if scheme == "gs":
            return servers.make_gcs_server(start_server("s3"))
        return stack.enter_context(server_factories[scheme]())

    with ExitStack() as stack:
        yield start_server


@pytest.fixture(params=SCHEMES)
def any_remote(request, get_server, directory_remote):
    """The `REMOTE` setting for an empty remote of each backend."""
    return directory_remote if request.param == "file" else get_server(request.param).make_url()


@pytest.fixture
def directory_remote(tmp_path):
    """The `REMOTE` setting for a directory that does not exist yet."""
    return str(tmp_path / "drive é" / "remote")


@pytest.fixture
def create_proxy():
    """A function that starts a `TcpProxy` for a server, to simulate network faults."""
    with ExitStack() as stack:

        def start_proxy(server):
            proxy = servers.TcpProxy(server.port)
            stack.callback(proxy.close)
            return proxy

        yield start_proxy


@pytest.fixture
def create_machine(tmp_path, monkeypatch):
    """A function that creates a `Machine`. Machines share only a remote and the signing secret."""
    monkeypatch.setattr(warning_queue, "_last_warning_times", {})
    monkeypatch.setattr(replica, "_replicas", {})
    machines = []

    def add_machine(remote):
        machines.append(Machine(tmp_path / f"machine {len(machines)}", remote, monkeypatch))
        return machines[-1]

    yield add_machine
    for machine in machines:
        machine.close()
    warning_queue._pending_warnings.clear()


@pytest.fixture
def get_warnings(monkeypatch):
    """A function that returns all warnings about remotes since the start of the test."""
    messages = []
    warning_queue.emit_warnings()
    monkeypatch.setattr(warning_queue, "warning_handlers", [messages.append])

    def emit_and_list_warnings():
        warning_queue.emit_warnings()
        return messages

    return emit_and_list_warnings
