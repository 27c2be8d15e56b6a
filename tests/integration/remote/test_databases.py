"""Redis and PostgreSQL in the configurations in which their users run them."""

import os
import random

import psycopg
import pytest
import redis
import servers
from redis.crc import key_slot
from waiting import wait_until

import nbcheckpoint
from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.remote import replica
from nbcheckpoint.remote.backends.registry import resolve_remote_url
from nbcheckpoint.remote.eviction import invalidate_evicted_versions
from tests.integration.remote.machines import list_manifests, list_objects, open_backend


def connect_redis(port):
    return redis.Redis("127.0.0.1", port, password=servers.PASSWORD)


def evict_strings(server, url, pattern):
    """Delete the strings of the remote `url` that match `pattern`, as eviction does."""
    with connect_redis(server.port) as client:
        assert client.delete(*client.keys(f"{resolve_remote_url(url).key_prefix}:{pattern}"))


def test_redis_opens_the_layout_of_earlier_releases(get_server):
    server = get_server("redis")
    prefix = server.make_prefix()
    with connect_redis(server.port) as client:
        client.set(f"{prefix}:a/b", b"old")
        client.zadd(prefix, {"a/b": 0})
    backend = open_backend(server.make_url(prefix))
    assert (backend.list_objects("a"), backend.get_object("a/b", 3)) == ({"b": 3}, b"old")


def test_values_load_on_another_machine_through_any_node_of_a_cluster(create_machine, get_server):
    server = get_server("redis-cluster")
    prefix = server.make_prefix()
    first, second = (create_machine(server.make_url(prefix, port)) for port in server.node_ports)
    assert first.save_and_upload("x", a={1})
    assert second.load_values("x") == {"a": {1}}


def test_redis_cluster_is_usable_while_a_slot_migrates(get_server):
    server = get_server("redis-cluster")
    backend = open_backend(server.make_url(prefix := server.make_prefix()))
    random_state = random.getstate()
    backend.put_object("a/b", b"1")
    key = f"{prefix}:a/b"
    slot = key_slot(key.encode())
    nodes = [connect_redis(port) for port in server.node_ports]
    nodes.sort(key=lambda node: key.encode() not in node.keys(key))
    source, target = nodes
    source_id, target_id = (node.execute_command("CLUSTER", "MYID") for node in nodes)
    target.execute_command("CLUSTER", "SETSLOT", slot, "IMPORTING", source_id)
    source.execute_command("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
    keys = source.execute_command("CLUSTER", "GETKEYSINSLOT", slot, 1000)
    target_port = target.get_connection_kwargs()["port"]
    source.migrate("127.0.0.1", target_port, keys, 0, 60_000, auth=servers.PASSWORD)
    assert (backend.list_objects("a"), backend.get_object("a/b", 1)) == ({"b": 1}, b"1")
    backend.put_object("a/b", b"22")
    for node in (target, source):
        node.execute_command("CLUSTER", "SETSLOT", slot, "NODE", target_id)
        node.close()
    assert backend.get_object("a/b", 2) == b"22"
    assert random.getstate() == random_state


def test_full_redis_can_be_read_invalidated_and_cleaned(create_machine):
    with servers.run_redis_7() as server, connect_redis(server.port) as client:
        url = server.make_url()
        first, second, third = (create_machine(url) for _ in range(3))
        data = os.urandom(100_000)
        assert first.save_and_upload("x", data=data)
        assert first.save_and_upload("y", b=1)
        client.config_set("maxmemory", 1)
        with pytest.raises(redis.OutOfMemoryError):
            open_backend(url).put_object("a/b", b"1")
        assert second.load_values("x") == {"data": data}
        second.run_command("invalidate", "y")
        assert any(key.endswith(".invalidated") for key in list_objects(url, "checkpoints"))
        assert "1 version" in third.run_command("clean", "x")
        assert len(list_manifests(url)) == 1
        assert max(list_objects(url, "data").values()) < len(data)


def test_evicted_invalidation_still_applies(create_machine, get_server):
    server = get_server("redis")
    url = server.make_url()
    first, second, third = (create_machine(url) for _ in range(3))
    assert first.save_and_upload("x", a=1)
    second.run_command("invalidate", "x")
    evict_strings(server, url, "*.invalidated")
    assert len(list_manifests(url)) == 1
    for machine in (first, third):
        with pytest.raises(CheckpointError, match="invalidated"):
            machine.load_values("x")
    assert first.save_and_upload("x", a=2)
    assert third.load_values("x") == {"a": 2}


def delete_index(server, url):
    with connect_redis(server.port) as client:
        assert client.delete(resolve_remote_url(url).key_prefix)


@pytest.mark.parametrize("is_index_recreated", [False, True])
def test_evicted_index_gives_no_stale_hit(create_machine, get_server, is_index_recreated):
    server = get_server("redis")
    url = server.make_url()
    uploader, downloader, invalidator, newcomer = (create_machine(url) for _ in range(4))
    assert uploader.save_and_upload("x", a=1)
    assert downloader.load_values("x") == {"a": 1}
    invalidator.run_command("invalidate", "x")
    delete_index(server, url)
    if is_index_recreated:
        open_backend(url).put_object(f"checkpoints/x/{'0' * 16}.epoch", b"")
    with pytest.raises(CheckpointError, match="invalidated"):
        downloader.load_values("x")
    uploader.run_command("push")
    assert list_manifests(url) == []
    with pytest.raises(CheckpointError, match="invalidated"):
        uploader.load_values("x")
    assert uploader.save_and_upload("x", a=2)
    assert newcomer.load_values("x") == {"a": 2}


def test_emptied_redis_invalidates_only_if_it_can_evict(create_machine, get_warnings):
    with servers.run_redis() as server, connect_redis(server.port) as client:
        machine = create_machine(server.make_url())
        assert machine.save_and_upload("x", a=1)
        client.flushall()
        assert machine.load_values("x") == {"a": 1}
        machine.run_command("push")

        client.config_set("maxmemory-policy", "allkeys-lru")
        client.config_set("maxmemory", 1)
        wait_until(lambda: client.dbsize() == 0)
        client.config_set("maxmemory", 0)
        client.config_set("maxmemory-policy", "noeviction")
        with pytest.raises(CheckpointError, match="invalidated"):
            machine.load_values("x")
        machine.run_command("invalidate", "--undo", "x")
        assert machine.load_values("x") == {"a": 1}
        [warning] = get_warnings()
        assert "may have evicted invalidations of x" in warning


def test_evicted_epoch_invalidates_nothing(create_machine):
    with servers.run_redis("--maxmemory-policy", "allkeys-lru") as server:
        machine = create_machine(url := server.make_url())
        assert machine.save_and_upload("x", a=1)
        evict_strings(server, url, "*.epoch")
        assert machine.load_values("x") == {"a": 1}
        # A listing that precedes the first upload has no epoch either.
        session = replica.get_replica(machine.store)._create_session()
        assert not invalidate_evicted_versions(session, "x", {})


def test_evicted_index_gives_no_stale_call(create_machine, get_server):
    server = get_server("redis")
    machine = create_machine(url := server.make_url())
    machine.activate()

    @nbcheckpoint.step
    def square(n):
        return n * n

    square(2)
    assert machine.wait_for_uploads()
    assert square.is_cached(2)
    delete_index(server, url)
    replica.get_replica(machine.store)._next_step_poll_times.clear()
    assert not square.is_cached(2)


def test_evicted_data_is_uploaded_again(create_machine, get_server):
    server = get_server("redis")
    url = server.make_url()
    first, second = create_machine(url), create_machine(url)
    assert first.save_and_upload("x", a=1)
    evict_strings(server, url, "data/*")
    assert list_objects(url, "data") == {}
    first.run_command("push")
    assert second.load_values("x") == {"a": 1}


@pytest.mark.parametrize("is_invalidated", [False, True])
def test_evicted_tombstone_still_applies(create_machine, get_server, monkeypatch, is_invalidated):
    server = get_server("redis")
    url = server.make_url()
    first, second = create_machine(url), create_machine(url)

    def square(n):
        return n * n

    def create_step(machine):
        machine.activate()
        replica.get_replica(machine.store)._next_step_poll_times.clear()
        return nbcheckpoint.step(square)

    create_step(first)(2)
    assert first.wait_for_uploads()
    first_blocks = list_objects(url, "calls").keys()
    step = create_step(second)
    step(3)
    if is_invalidated:
        assert step.invalidate(2)
    assert second.wait_for_uploads()
    [second_block] = list_objects(url, "calls").keys() - first_blocks
    evict_strings(server, url, f"calls/{second_block}")
    assert create_step(second).is_cached(3)
    assert create_step(first).is_cached(2) != is_invalidated


def test_postgresql_with_sql_ascii_encoding(create_machine, get_server):
    server = get_server("postgresql")
    options = {"user": servers.USER, "password": servers.PASSWORD, "dbname": "postgres"}
    with psycopg.connect(host="127.0.0.1", port=server.port, autocommit=True, **options) as client:
        client.execute("CREATE DATABASE ascii ENCODING SQL_ASCII LOCALE 'C' TEMPLATE template0")
    url = server.make_url("études").replace("/postgres?", "/ascii?")
    assert create_machine(url).save_and_upload("x", a=1)
    assert create_machine(url).load_values("x") == {"a": 1}
