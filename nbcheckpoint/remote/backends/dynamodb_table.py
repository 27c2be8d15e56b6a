"""Requests to one DynamoDB table, with paging, batching and retries."""

import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import batched
from typing import Any, NamedTuple

from botocore import exceptions
from botocore.config import Config

from nbcheckpoint.errors import RemoteError
from nbcheckpoint.remote.backends.aws import create_session
from nbcheckpoint.remote.backends.base import CONNECT_TIMEOUT_SECONDS, REQUEST_TIMEOUT_SECONDS
from nbcheckpoint.remote.url import RemoteURL

# The most items that one request can write. So many full items also fit in a request's 16 MB.
_BATCH_ITEM_COUNT = 25
_MAX_THROTTLED_ATTEMPTS = 10
_MAX_FAILED_ATTEMPTS = 3
_INITIAL_BACKOFF_SECONDS = 0.025
_MAX_BACKOFF_SECONDS = 2.0
_THROTTLING_CODES = (
    "ProvisionedThroughputExceededException",
    "RequestLimitExceeded",
    "ThrottlingException",
)
_OPTION_NAMES = ("endpoint", "profile", "region")

# Attributes in DynamoDB's wire format, such as `{"size": {"N": "3"}}`.
type Item = dict[str, Any]


class ItemKey(NamedTuple):
    """The primary key of an item."""

    partition: str
    sort: str

    def to_item(self) -> Item:
        """Return the key's attributes."""
        return {"pk": {"S": self.partition}, "sk": {"S": self.sort}}


class Table:
    """The table that `url` names. It is read as empty until the first write creates it.

    All reads are strongly consistent, so a machine sees each invalidation that another uploaded.
    """

    def __init__(self, url: RemoteURL) -> None:
        if unknown_names := sorted(url.options.keys() - _OPTION_NAMES):
            raise RemoteError(
                f"{unknown_names[0]} is not an option of dynamodb://; "
                f"the options are {', '.join(_OPTION_NAMES)}"
            )
        self._name = url.host
        session = create_session(url.options.get("profile"), url.options.get("region"))
        self._client = session.create_client(
            "dynamodb",
            endpoint_url=url.options.get("endpoint"),
            aws_access_key_id=url.user or None,
            aws_secret_access_key=url.password or None,
            config=Config(
                connect_timeout=CONNECT_TIMEOUT_SECONDS,
                read_timeout=REQUEST_TIMEOUT_SECONDS,
                # The jitter of botocore's retries would change the notebook's `random` state.
                retries={"mode": "standard", "total_max_attempts": 1},
            ),
        )
        self._errors = self._client.exceptions

    def get_item(self, key: ItemKey) -> Item:
        """Return the item with `key`, or an empty dict if there is none."""
        with suppress(self._errors.ResourceNotFoundException):
            response = self._send_request(
                "get_item", TableName=self._name, Key=key.to_item(), ConsistentRead=True
            )
            return dict(response.get("Item", {}))
        return {}

    def query_items(self, partition: str, sort_prefix: str) -> Iterator[Item]:
        """Yield the items of `partition` whose sort key starts with `sort_prefix`."""
        page_arguments: dict[str, Item] = {}
        with suppress(self._errors.ResourceNotFoundException):
            while True:
                response = self._send_request(
                    "query",
                    TableName=self._name,
                    KeyConditionExpression="pk = :pk AND begins_with(sk, :sk)",
                    ExpressionAttributeValues={":pk": {"S": partition}, ":sk": {"S": sort_prefix}},
                    ConsistentRead=True,
                    **page_arguments,
                )
                yield from response["Items"]
                if "LastEvaluatedKey" not in response:
                    return
                page_arguments = {"ExclusiveStartKey": response["LastEvaluatedKey"]}

    def write_item(self, key: ItemKey, attributes: Item | None, **condition: Any) -> bool:
        """Store `attributes` under `key`, or delete the item if they are None.

        Args:
            condition: The request's `ConditionExpression` and `ExpressionAttributeValues`.

        Returns:
            Whether the condition held. If it did not, the item is unchanged.
        """
        arguments = {"TableName": self._name, **condition}
        try:
            if attributes is None:
                with suppress(self._errors.ResourceNotFoundException):
                    self._send_request("delete_item", Key=key.to_item(), **arguments)
                return True
            arguments["Item"] = key.to_item() | attributes
            try:
                self._send_request("put_item", **arguments)
            except self._errors.ResourceNotFoundException:
                self._create_table()
                self._send_request("put_item", **arguments)
        except self._errors.ConditionalCheckFailedException:
            return False
        return True

    def get_items(self, keys: Iterable[ItemKey]) -> Iterator[Item]:
        """Yield those of the items with `keys` that exist, in any order."""
        for batch in batched(keys, _BATCH_ITEM_COUNT, strict=False):
            pending = [key.to_item() for key in batch]
            stalled_count = 0
            while pending:
                request = {self._name: {"Keys": pending, "ConsistentRead": True}}
                response = self._send_request("batch_get_item", RequestItems=request)
                yield from response["Responses"].get(self._name, ())
                remaining = response.get("UnprocessedKeys", {}).get(self._name, {}).get("Keys", [])
                stalled_count = _wait_for_capacity(len(pending), len(remaining), stalled_count)
                pending = remaining

    def put_items(self, items: Iterable[Item]) -> None:
        """Store `items`, which include their keys, in the table, which must exist."""
        self._write_batches({"PutRequest": {"Item": item}} for item in items)

    def delete_items(self, keys: Iterable[ItemKey]) -> None:
        """Delete the items with `keys` from the table, which must exist."""
        self._write_batches({"DeleteRequest": {"Key": key.to_item()}} for key in keys)

    def _write_batches(self, requests: Iterable[dict[str, Any]]) -> None:
        for batch in batched(requests, _BATCH_ITEM_COUNT, strict=False):
            pending = list(batch)
            stalled_count = 0
            while pending:
                response = self._send_request(
                    "batch_write_item", RequestItems={self._name: pending}
                )
                remaining = response.get("UnprocessedItems", {}).get(self._name, [])
                stalled_count = _wait_for_capacity(len(pending), len(remaining), stalled_count)
                pending = remaining

    def _create_table(self) -> None:
        key_types = {"pk": "HASH", "sk": "RANGE"}
        with suppress(self._errors.ResourceInUseException):  # Another client is creating it.
            self._send_request(
                "create_table",
                TableName=self._name,
                KeySchema=[
                    {"AttributeName": name, "KeyType": key_type}
                    for name, key_type in key_types.items()
                ],
                AttributeDefinitions=[
                    {"AttributeName": name, "AttributeType": "S"} for name in key_types
                ],
                BillingMode="PAY_PER_REQUEST",
            )
        waiter = self._client.get_waiter("table_exists")
        waiter.wait(TableName=self._name, WaiterConfig={"Delay": 1, "MaxAttempts": 120})

    def _send_request(self, operation: str, **arguments: Any) -> Any:
        """Return the response to `operation`, retried if it is throttled or fails transiently."""
        attempt_count = 0
        while True:
            attempt_count += 1
            try:
                return getattr(self._client, operation)(**arguments)
            except Exception as error:
                if attempt_count >= _get_max_attempts(error):
                    raise
            _sleep_with_backoff(attempt_count)


def _get_max_attempts(error: Exception) -> int:
    """Return how often a request that fails with `error` is sent."""
    if isinstance(error, exceptions.ClientError):
        if error.response.get("Error", {}).get("Code") in _THROTTLING_CODES:
            return _MAX_THROTTLED_ATTEMPTS
        is_transient = error.response["ResponseMetadata"]["HTTPStatusCode"] >= 500
    else:
        is_transient = isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError)
    return _MAX_FAILED_ATTEMPTS if is_transient else 1


def _wait_for_capacity(sent_count: int, unprocessed_count: int, stalled_count: int) -> int:
    """Wait before unprocessed items are sent again, and return the updated `stalled_count`.

    Args:
        sent_count: The items in the last request.
        unprocessed_count: The items that its response returned as unprocessed.
        stalled_count: The consecutive requests before it that processed no item.

    Raises:
        RemoteError: `_MAX_THROTTLED_ATTEMPTS` consecutive requests processed no item.
    """
    stalled_count = stalled_count + 1 if unprocessed_count == sent_count else 0
    if stalled_count >= _MAX_THROTTLED_ATTEMPTS:
        raise RemoteError("DynamoDB keeps throttling the requests; raise the table's capacity")
    if unprocessed_count:
        _sleep_with_backoff(stalled_count)
    return stalled_count


def _sleep_with_backoff(attempt_count: int) -> None:
    delay = min(_INITIAL_BACKOFF_SECONDS * 2**attempt_count, _MAX_BACKOFF_SECONDS)
    time.sleep(secrets.SystemRandom().uniform(delay / 2, delay))
