"""The contract of `Backend`, and the handling of credentials, on a real server for each backend."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis
import servers

import nbcheckpoint
from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.remote import keys
from tests.integration.remote.machines import SCHEMES, open_backend


@pytest.fixture(params=[*SCHEMES, "redis-cluster"])
def backend(request, get_server, directory_remote):
    is_directory = request.param == "file"
    return open_backend(directory_remote if is_directory else get_server(request.param).make_url())


def test_unused_remote_is_empty(backend):
    assert backend.list_objects("a") == {}
    assert backend.get_object("a/b", 10) is None
    backend.delete_object("a/b")


def test_objects_are_created_replaced_and_deleted(backend):
    for data in (bytes(range(256)), b"", bytearray(b"short"), memoryview(b"a view")[2:]):
        backend.put_object("a/b/c.json", data)
        assert backend.get_object("a/b/c.json", len(data)) == data
        assert backend.list_objects("a/b") == {"c.json": len(data)}
    backend.delete_object("a/b/c.json")
    assert backend.get_object("a/b/c.json", 10) is None
    assert backend.list_objects("a") == {}


def test_object_longer_than_max_bytes_is_not_returned(backend):
    backend.put_object("a/b", b"12345")
    assert backend.get_object("a/b", 4) is None
    assert backend.get_object("a/b", 0) is None


def test_listing_is_recursive_and_limited_to_its_prefix(backend):
    for key in ("d/a_b/x", "d/a_b/y/z", "d/a_b0/x", "d/a_b.unnamed/x", "d/aXb/x", "e/a_b/x"):
        backend.put_object(key, key.encode())
    assert backend.list_objects("d/a_b") == {"x": 7, "y/z": 9}
    assert len(backend.list_objects("d")) == 5


def test_full_size_segment_round_trips(backend):
    data = os.urandom(keys.SEGMENT_BYTES)
    backend.put_object("a/b", data)
    assert bytes(backend.get_object("a/b", len(data))) == data


def test_concurrent_writes_are_atomic(backend):
    def write_and_read(byte_value):
        backend.put_object("a/b", bytes([byte_value]) * 100_000)
        return bytes(backend.get_object("a/b", 100_000))

    with ThreadPoolExecutor(6) as pool:
        for data in pool.map(write_and_read, range(18)):
            assert data == data[:1] * 100_000


def test_concurrent_first_requests_keep_their_redis_connections(get_server, monkeypatch):
    backend = open_backend(get_server("redis").make_url())
    create_client = redis.Redis.from_url
    is_creating, is_first_request_done = threading.Event(), threading.Event()

    def create_client_late(*arguments, **options):
        monkeypatch.setattr(redis.Redis, "from_url", create_client)
        is_creating.set()
        is_first_request_done.wait()
        return create_client(*arguments, **options)

    def count_connections():
        return backend._router.read_node_info("a")["total_connections_received"]

    monkeypatch.setattr(redis.Redis, "from_url", create_client_late)
    with ThreadPoolExecutor(1) as pool:
        late_count = pool.submit(count_connections)
        is_creating.wait()
        try:
            first_count = count_connections()
        finally:
            is_first_request_done.set()
        assert late_count.result() == first_count


def test_listing_includes_all_pages(get_server):
    backend = open_backend(get_server("s3").make_url())
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda index: backend.put_object(f"a/{index}", b""), range(1010)))
    assert len(backend.list_objects("a")) == 1010


@pytest.mark.parametrize("scheme", ["s3", "az", "postgresql", "redis", "dynamodb"])
def test_remotes_on_one_server_are_isolated_and_reconnect(get_server, create_proxy, scheme):
    server = get_server(scheme)
    proxy = create_proxy(server)
    first, second = (open_backend(server.make_url(port=proxy.port)) for _ in range(2))
    first.put_object("a/b", b"1")
    proxy.drop_connections()
    assert (first.list_objects("a"), second.list_objects("a")) == ({"b": 1}, {})


@pytest.mark.parametrize(
    "setting",
    [
        "postgress://me:hunter2@127.0.0.1/lab",
        "postgresql:/me:hunter2@127.0.0.1/lab",
        "me:hunter2@127.0.0.1/lab",
        "host=127.0.0.1 password=hunter2",
        "file://elsewhere/hunter2",
    ],
)
def test_malformed_setting_is_rejected_without_being_quoted(create_machine, get_warnings, setting):
    machine = create_machine(setting)
    with pytest.raises(CheckpointError, match="REMOTE is not used") as error_info:
        machine.run_command("push")
    nbcheckpoint.save("x", a=1)
    assert machine.load_values("x") == {"a": 1}
    assert get_warnings() == [str(error_info.value)]
    assert b"hunter2" not in str(error_info.value).encode() + machine.read_stored_bytes()


def test_missing_library_error_names_the_extra(create_machine, get_server):
    # This needs a new process, because the backend's lazy import is resolved only once.
    process = create_machine(get_server("redis").make_url()).run_script(r"""
        import sys
        from pathlib import Path

        import pytest

        from nbcheckpoint.errors import CheckpointError
        from nbcheckpoint.management.commands import CommandContext, run_command

        sys.modules["redis"] = None
        with pytest.raises(CheckpointError, match=r"needs redis, .*nbcheckpoint\[redis\]"):
            run_command(["pull"], CommandContext(Path.cwd()), "nbcheckpoint")
    """)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("scheme", ["s3", "az", "postgresql", "redis"])
def test_rejected_credentials_cause_one_warning_and_are_redacted(
    create_machine, get_warnings, get_server, scheme, caplog
):
    caplog.set_level("DEBUG", "nbcheckpoint")
    wrong_password = servers.AZURE_KEY.replace("a", "b")
    machine = create_machine(get_server(scheme).make_url(password=wrong_password))
    assert not machine.save_and_upload("x", a=1)
    assert not machine.save_and_upload("x", a=2)
    assert machine.load_values("x") == {"a": 2}
    with pytest.raises(CheckpointError, match="Not everything could be sent") as error_info:
        machine.run_command("push")
    assert len(get_warnings()) == 1
    output = f"{get_warnings()} {error_info.getrepr(chain=True, style='native')} {caplog.text}"
    assert wrong_password[:12].encode() not in output.encode() + machine.read_stored_bytes()


def test_retry_uses_updated_credentials_from_the_environment(
    create_machine, get_server, monkeypatch
):
    server = get_server("s3")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.port}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", servers.USER)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "expired")
    machine = create_machine(f"s3://checkpoints/{server.make_prefix()} é")
    assert not machine.save_and_upload("x", a=1)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", servers.PASSWORD)
    assert machine.wait_for_uploads()
    assert create_machine(machine.store.settings.remote).load_values("x") == {"a": 1}
