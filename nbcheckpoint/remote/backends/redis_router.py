"""Sends single-key commands to a Redis server, or to the nodes of a cluster that own the keys.

A cluster is recognized by its redirections. redis-py's `RedisCluster` is not used, because it draws
from the `random` module, whose state belongs to the notebook.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import redis
from redis.backoff import NoBackoff
from redis.crc import key_slot
from redis.exceptions import AskError, MovedError, OutOfMemoryError
from redis.retry import Retry

from nbcheckpoint.errors import RemoteError
from nbcheckpoint.remote.backends.base import CONNECT_TIMEOUT_SECONDS, REQUEST_TIMEOUT_SECONDS
from nbcheckpoint.remote.url import RemoteURL

_MAX_REDIRECTION_COUNT = 16
_ALLOW_OOM_SCRIPT = "#!lua flags=allow-oom\nreturn redis.call(ARGV[1], KEYS[1], unpack(ARGV, 2))"


class Command(NamedTuple):
    """A Redis command whose first argument is its only key."""

    name: str
    key: str
    arguments: tuple[object, ...] = ()


class _Route(NamedTuple):
    """Where a command is sent."""

    address: str  # `HOST:PORT`
    is_importing: bool = False  # whether the node is still receiving the key's slot
    ignores_memory_limit: bool = False


class RedisRouter:
    """The clients of the server at `url`, and of the cluster nodes to which it redirects."""

    def __init__(self, url: RemoteURL) -> None:
        self._url = url
        self._clients: dict[str, Any] = {}
        self._slot_addresses: dict[int, str] = {}

    def execute_command(self, command: Command, *, ignore_memory_limit: bool = False) -> Any:
        """Return the reply to `command`. With `ignore_memory_limit`, a full server runs it too."""
        return self.execute_commands([command], ignore_memory_limit=ignore_memory_limit)[0]

    def execute_commands(
        self, commands: Sequence[Command], *, ignore_memory_limit: bool = False
    ) -> list[Any]:
        """Return the replies to `commands`, which run in any order, with one request per node."""
        replies: list[Any] = [None] * len(commands)
        routes = {index: self._get_route(command.key) for index, command in enumerate(commands)}
        for _ in range(_MAX_REDIRECTION_COUNT):
            indexes_by_route = defaultdict(list)
            for index, route in routes.items():
                indexes_by_route[route].append(index)
            routes = {}
            for route, indexes in indexes_by_route.items():
                node_replies = self._send_pipeline(route, [commands[index] for index in indexes])
                for index, reply in zip(indexes, node_replies, strict=True):
                    if isinstance(reply, AskError):  # `MovedError` is a subclass.
                        routes[index] = self._follow_redirection(route, reply)
                    elif isinstance(reply, OutOfMemoryError) and ignore_memory_limit:
                        routes[index] = route._replace(ignores_memory_limit=True)
                    elif isinstance(reply, Exception):
                        raise reply
                    else:
                        replies[index] = reply
            if not routes:
                return replies
        raise RemoteError(f"Redis did not accept a command in {_MAX_REDIRECTION_COUNT} attempts")

    def read_node_info(self, key: str) -> dict[str, Any]:
        """Return the reply to `INFO` of the node that owns `key`."""
        self.execute_command(Command("EXISTS", key))  # A redirection updates the route.
        return dict(self._get_client(self._get_route(key).address).info())

    def _get_route(self, key: str) -> _Route:
        return _Route(self._slot_addresses.get(key_slot(key.encode()), self._url.host))

    def _follow_redirection(self, route: _Route, redirection: AskError) -> _Route:
        # An empty host stands for that of the node that replied.
        host = redirection.host or self._get_client(route.address).get_connection_kwargs()["host"]
        address = f"[{host}]:{redirection.port}" if ":" in host else f"{host}:{redirection.port}"
        is_permanent = isinstance(redirection, MovedError)
        if is_permanent:
            self._slot_addresses[redirection.slot_id] = address
        return _Route(address, is_importing=not is_permanent)

    def _send_pipeline(self, route: _Route, commands: list[Command]) -> list[Any]:
        """Return the reply or the error for each of `commands`."""
        # A transaction cannot span a cluster's slots, and a full server rejects it.
        pipeline = self._get_client(route.address).pipeline(transaction=False)
        for name, key, arguments in commands:
            if route.is_importing:
                pipeline.execute_command("ASKING")
            if route.ignores_memory_limit:
                pipeline.eval(_ALLOW_OOM_SCRIPT, 1, key, name, *arguments)
            else:
                pipeline.execute_command(name, key, *arguments)
        replies: list[Any] = pipeline.execute(raise_on_error=False)
        return replies[1::2] if route.is_importing else replies

    def _get_client(self, address: str) -> Any:
        if address not in self._clients:
            client = redis.Redis.from_url(
                replace(self._url, host=address).format_with_credentials(self._url.client_options),
                socket_connect_timeout=CONNECT_TIMEOUT_SECONDS,
                socket_timeout=REQUEST_TIMEOUT_SECONDS,
                socket_keepalive=True,
                # Retry once, for a dropped connection. The default backoff has jitter, which would
                # change the state of the notebook's `random` module.
                retry=Retry(NoBackoff(), 1),
            )
            # Never replace another thread's client: its finalizer closes the sockets in use.
            self._clients.setdefault(address, client)
        return self._clients[address]
