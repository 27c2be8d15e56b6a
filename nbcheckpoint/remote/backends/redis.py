"""The backend for Redis."""

from typing import override

from redis.exceptions import ResponseError

from nbcheckpoint.remote import keys
from nbcheckpoint.remote.backends.base import Backend, Listing
from nbcheckpoint.remote.backends.redis_router import Command, RedisRouter
from nbcheckpoint.remote.url import RemoteURL
from nbcheckpoint.storage.checksums import BytesLike


class RedisBackend(Backend):
    """One Redis string for each object, and a sorted set of the keys, so that no listing scans.

    Redis may evict any string. An evicted object that could hold an invalidation is still listed,
    as empty, so its index entry is written after its string and deleted before it. For other
    objects the order is reversed, so that an interruption leaves no string that nothing lists.
    """

    def __init__(self, url: RemoteURL) -> None:
        self._index_key = url.key_prefix
        self._router = RedisRouter(url)

    @override
    def put_object(self, key: str, data: BytesLike) -> None:
        store_string = self._make_command("SET", key, memoryview(data))
        add_entry = Command("ZADD", self._index_key, (0, key))
        # A full server must still accept marks, since `clean` writes one before it deletes.
        is_mark = keys.is_mark_key(key)
        if keys.can_hold_invalidation(key):
            self._router.execute_command(store_string, ignore_memory_limit=is_mark)
            self._router.execute_command(add_entry, ignore_memory_limit=True)
        else:
            # `EXISTS` finds the string's cluster node, so that the data is sent only once.
            commands = [add_entry, self._make_command("EXISTS", key)]
            self._router.execute_commands(commands, ignore_memory_limit=is_mark)
            self._router.execute_command(store_string, ignore_memory_limit=is_mark)

    @override
    def get_object(self, key: str, max_bytes: int) -> BytesLike | None:
        # The range is inclusive, so an object that is too long returns one extra byte.
        data = self._router.execute_command(self._make_command("GETRANGE", key, 0, max_bytes))
        if not data:  # Only `GET` distinguishes a missing string from an empty one.
            data = self._router.execute_command(self._make_command("GET", key))
        return None if data is None or len(data) > max_bytes else data

    @override
    def list_objects(self, prefix: str) -> Listing:
        bounds = (f"[{prefix}/", f"({prefix}0")  # `0` is the character after `/`.
        members = self._router.execute_command(Command("ZRANGEBYLEX", self._index_key, bounds))
        sizes = self._query_strings("STRLEN", [name.decode(errors="replace") for name in members])
        empty_keys = [
            key for key in sizes if not sizes[key] and not keys.is_listed_after_eviction(key)
        ]
        presence = self._query_strings("EXISTS", empty_keys)
        return {key[len(prefix) + 1 :]: size for key, size in sizes.items() if presence.get(key, 1)}

    @override
    def delete_object(self, key: str) -> None:
        commands = [self._make_command("DEL", key), Command("ZREM", self._index_key, (key,))]
        for command in reversed(commands) if keys.can_hold_invalidation(key) else commands:
            self._router.execute_command(command)

    @override
    def is_eviction_possible(self, key: str) -> bool:
        if self._router.execute_command(self._make_command("EXISTS", key)):
            return True  # The string has outlived its index entry.
        try:
            info = self._router.read_node_info(self._index_key)
        except ResponseError:  # `INFO` is disabled or not permitted.
            return True
        # A restart resets the counter, and the policy may have changed since an eviction.
        policy = info.get("maxmemory_policy", "allkeys")
        return bool(info.get("evicted_keys")) or policy.startswith("allkeys")

    def _query_strings(self, command_name: str, object_keys: list[str]) -> dict[str, int]:
        """Return the reply to `command_name` for the string of each of `object_keys`."""
        commands = [self._make_command(command_name, key) for key in object_keys]
        return dict(zip(object_keys, self._router.execute_commands(commands), strict=True))

    def _make_command(self, name: str, key: str, *arguments: object) -> Command:
        return Command(name, f"{self._index_key}:{key}", arguments)
