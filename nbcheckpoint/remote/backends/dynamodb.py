"""The backend for Amazon DynamoDB, whose items hold at most 400 KB.

Each object has a *head* item, which holds the data if that is short. Longer data is a *blob*: a
sequence of immutable part items, which are written before the head that refers to them. While no
head may refer to a blob, a *pending record* lists it, so that an interrupted write or deletion
leaves no permanently orphaned parts.
"""

import secrets
import time
from typing import NamedTuple, Self, override

from nbcheckpoint.remote.backends.base import ABANDONED_UPLOAD_SECONDS, Backend, Listing
from nbcheckpoint.remote.backends.dynamodb_table import Item, ItemKey, Table
from nbcheckpoint.remote.url import RemoteURL
from nbcheckpoint.storage.checksums import BytesLike

# This reserves space in an item for the longest possible keys.
PART_BYTES = 384 << 10
# A listing reads whole heads, and is billed by their size.
MAX_INLINE_BYTES = 4000


class _Blob(NamedTuple):
    """The parts of one version of an object."""

    id: str
    size: int

    @classmethod
    def from_item(cls, item: Item) -> Self | None:
        """Return the blob that the head or pending record `item` refers to, if there is one."""
        return cls(item["blob_id"]["S"], int(item["bytes"]["N"])) if "blob_id" in item else None

    def to_item(self) -> Item:
        """Return the attributes that refer to this blob."""
        return {"blob_id": {"S": self.id}, "bytes": {"N": str(self.size)}}


class DynamoDBBackend(Backend):
    """The items of a table whose partition keys start with the URL's path."""

    def __init__(self, url: RemoteURL) -> None:
        self._table = Table(url)
        self._prefix = url.path.strip("/")
        self._has_deleted_abandoned_blobs = False

    @override
    def put_object(self, key: str, data: BytesLike) -> None:
        if len(data) <= MAX_INLINE_BYTES:
            self._replace_head(key, _make_inline_head(bytes(data)))
            return
        self._delete_abandoned_blobs()
        blob = _Blob(secrets.token_hex(16), len(data))
        self._write_pending_record(key, blob)
        view = memoryview(data)
        self._table.put_items(
            part_key.to_item() | {"content": {"B": bytes(view[offset : offset + PART_BYTES])}}
            for offset, part_key in self._get_part_keys(blob).items()
        )
        self._replace_head(key, blob.to_item())
        self._table.write_item(self._get_pending_key(blob.id), None)

    @override
    def get_object(self, key: str, max_bytes: int) -> BytesLike | None:
        while head := self._table.get_item(self._get_head_key(key)):
            if int(head["bytes"]["N"]) > max_bytes:
                return None
            if not (blob := _Blob.from_item(head)):
                return bytes(head["content"]["B"])
            part_keys = self._get_part_keys(blob).values()
            parts = {
                item["pk"]["S"]: item["content"]["B"] for item in self._table.get_items(part_keys)
            }
            data = b"".join(parts.get(part_key.partition, b"") for part_key in part_keys)
            if len(data) == blob.size:
                return data
            # Unless the object was replaced meanwhile, it has lost a part. It is truncated, so
            # that its listed size makes a machine that has it upload it again.
            if blob == self._read_current_blob(key):
                self._write_pending_record(key, blob)
                self._try_replace_head(key, _make_inline_head(b""), blob)
                self._delete_blob(blob)
        return None

    @override
    def list_objects(self, prefix: str) -> Listing:
        heads = self._table.query_items(*self._get_head_key(f"{prefix}/"))
        return {head["sk"]["S"][len(prefix) + 1 :]: int(head["bytes"]["N"]) for head in heads}

    @override
    def delete_object(self, key: str) -> None:
        self._delete_abandoned_blobs()
        self._replace_head(key, None)

    def _replace_head(self, key: str, head: Item | None) -> None:
        """Store `head` for `key`, or delete the head if it is None. Delete the previous blob."""
        current_blob = None
        old_blobs = []
        while not self._try_replace_head(key, head, current_blob):
            if current_blob := self._read_current_blob(key):
                if head and current_blob == _Blob.from_item(head):
                    break  # The write succeeded, but its response was lost and it was retried.
                self._write_pending_record(key, current_blob)
                old_blobs.append(current_blob)
        for blob in old_blobs:
            self._delete_blob(blob)

    def _try_replace_head(self, key: str, head: Item | None, expected_blob: _Blob | None) -> bool:
        """Write `head` if the current head refers to `expected_blob`; return whether it does."""
        condition: Item = {"ConditionExpression": "attribute_not_exists(blob_id)"}
        if expected_blob:
            condition = {
                "ConditionExpression": "blob_id = :id",
                "ExpressionAttributeValues": {":id": {"S": expected_blob.id}},
            }
        return self._table.write_item(self._get_head_key(key), head, **condition)

    def _read_current_blob(self, key: str) -> _Blob | None:
        return _Blob.from_item(self._table.get_item(self._get_head_key(key)))

    def _write_pending_record(self, key: str, blob: _Blob) -> None:
        attributes = {"object_key": {"S": key}, "written_at": {"N": str(int(time.time()))}}
        self._table.write_item(self._get_pending_key(blob.id), blob.to_item() | attributes)

    def _delete_blob(self, blob: _Blob) -> None:
        self._table.delete_items(self._get_part_keys(blob).values())
        self._table.write_item(self._get_pending_key(blob.id), None)

    def _delete_abandoned_blobs(self) -> None:
        """Delete the blobs that interrupted operations left, once for each instance."""
        if self._has_deleted_abandoned_blobs:
            return
        self._has_deleted_abandoned_blobs = True
        for record in self._table.query_items(*self._get_pending_key("")):
            age = time.time() - int(record["written_at"]["N"])
            if age > ABANDONED_UPLOAD_SECONDS and (blob := _Blob.from_item(record)):
                if blob == self._read_current_blob(record["object_key"]["S"]):
                    self._table.write_item(self._get_pending_key(blob.id), None)
                else:
                    self._delete_blob(blob)

    def _get_head_key(self, key: str) -> ItemKey:
        return ItemKey(f"{self._prefix}#objects", key)

    def _get_pending_key(self, blob_id: str) -> ItemKey:
        return ItemKey(f"{self._prefix}#pending", f"blob/{blob_id}")

    def _get_part_keys(self, blob: _Blob) -> dict[int, ItemKey]:
        """Return the key of each part of `blob`, by its offset.

        Each part has its own partition key, because DynamoDB limits the throughput of each one.
        """
        offsets = range(0, blob.size, PART_BYTES)
        return {offset: ItemKey(f"{self._prefix}#{blob.id}.{offset}", "part") for offset in offsets}


def _make_inline_head(data: bytes) -> Item:
    return {"bytes": {"N": str(len(data))}, "content": {"B": data}}
