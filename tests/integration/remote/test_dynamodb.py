"""What DynamoDB adds to the contract of `Backend`: parts, paging, batches and throttling."""

import itertools
import random

import pytest
from botocore.exceptions import ClientError
from dynamodb_proxy import THROTTLING_ERROR, make_error, run_proxy

from nbcheckpoint.errors import RemoteError
from nbcheckpoint.remote.backends import dynamodb, dynamodb_table
from tests.integration.remote.machines import open_backend

DATA = random.Random(0).randbytes(2 * dynamodb.PART_BYTES + 1)
_table_numbers = itertools.count()


@pytest.fixture
def proxy(get_server, monkeypatch):
    monkeypatch.setattr(dynamodb_table, "_INITIAL_BACKOFF_SECONDS", 0)
    with run_proxy(get_server("dynamodb").port) as proxy:
        yield proxy


@pytest.fixture
def table():
    return f"table{next(_table_numbers)}"


@pytest.fixture
def url(get_server, proxy, table):
    """A remote behind `proxy`, in a table of its own."""
    return get_server("dynamodb").make_url(port=proxy.port).replace("@checkpoints/", f"@{table}/")


@pytest.fixture
def scan_table(proxy, table):
    """A function that returns the keys of all items in the table."""

    def list_keys():
        keys = []
        arguments = {"TableName": table, "ProjectionExpression": "pk, sk"}
        while True:
            response = proxy.forward_request("Scan", arguments)
            keys += response["Items"]
            if "LastEvaluatedKey" not in response:
                return keys
            arguments["ExclusiveStartKey"] = response["LastEvaluatedKey"]

    return list_keys


def test_only_a_write_creates_the_table_and_every_read_is_consistent(url, proxy, table):
    backend = open_backend(url)
    assert (backend.list_objects("a"), backend.get_object("a/b", 1)) == ({}, None)
    backend.delete_object("a/b")
    assert table not in proxy.forward_request("ListTables", {})["TableNames"]
    backend.put_object("a/b", DATA)
    assert backend.get_object("a/b", len(DATA)) == DATA
    flags = {
        (operation, arguments.get("RequestItems", {}).get(table, arguments).get("ConsistentRead"))
        for operation, arguments in proxy.requests
        if operation in ("GetItem", "BatchGetItem", "Query", "Scan")
    }
    assert flags == {("GetItem", True), ("BatchGetItem", True), ("Query", True)}


def test_sizes_around_the_item_limits_round_trip_and_leave_no_parts(url, scan_table):
    backend = open_backend(url)
    for limit, extra in itertools.product((dynamodb.PART_BYTES, dynamodb.MAX_INLINE_BYTES), (1, 0)):
        key = f"a/{'k' * 1000}"
        backend.put_object(key, DATA[: limit + extra])
        assert backend.get_object(key, len(DATA)) == DATA[: limit + extra]
    assert len(scan_table()) == 1
    backend.put_object(key, DATA)
    backend.delete_object(key)
    assert scan_table() == []


def test_listing_includes_all_pages(url, proxy):
    backend = open_backend(url)
    for index in range(7):
        backend.put_object(f"a/{index}", bytes(index))
    proxy.handler = lambda operation, arguments: proxy.forward_request(
        operation, arguments | {"Limit": 2}
    )
    assert backend.list_objects("a") == {str(index): index for index in range(7)}


def test_throttled_requests_and_unprocessed_items_are_sent_again(url, proxy, table, scan_table):
    request_numbers = itertools.count()

    def process_one_item(operation, arguments):
        if operation != "DescribeTable" and next(request_numbers) % 4:
            return make_error(THROTTLING_ERROR)
        request = arguments.get("RequestItems", {}).get(table)
        unprocessed = {}
        if operation == "BatchWriteItem" and len(request) > 1:
            unprocessed = {"UnprocessedItems": {table: request[1:]}}
            del request[1:]
        elif operation == "BatchGetItem" and len(request["Keys"]) > 1:
            unprocessed = {"UnprocessedKeys": {table: {"Keys": request["Keys"][:-1]}}}
            del request["Keys"][:-1]
        return proxy.forward_request(operation, arguments) | unprocessed

    proxy.handler = process_one_item
    random_state = random.getstate()
    backend = open_backend(url)
    backend.put_object("a/b", DATA)
    assert backend.get_object("a/b", len(DATA)) == DATA
    backend.delete_object("a/b")
    assert scan_table() == []
    assert random.getstate() == random_state


def test_permanent_throttling_is_an_error_and_keeps_the_old_object(url, proxy):
    backend = open_backend(url)
    backend.put_object("a/b", b"old")
    proxy.handler = lambda operation, arguments: (
        {"UnprocessedItems": arguments["RequestItems"]}
        if operation == "BatchWriteItem"
        else proxy.forward_request(operation, arguments)
    )
    with pytest.raises(RemoteError, match="raise the table's capacity"):
        backend.put_object("a/b", DATA[:5000])
    assert backend.get_object("a/b", 5000) == b"old"
    proxy.handler = lambda *_: make_error(THROTTLING_ERROR)
    with pytest.raises(ClientError, match=THROTTLING_ERROR):
        backend.list_objects("a")


def test_write_whose_response_is_lost_is_applied_once(url, proxy, scan_table):
    backend = open_backend(url)
    backend.put_object("a/b", DATA[:5000])
    request_numbers = itertools.count()

    def lose_first_response(operation, arguments):
        response = proxy.forward_request(operation, arguments)
        return response if next(request_numbers) % 2 else make_error("InternalServerError")

    proxy.handler = lose_first_response
    backend.put_object("a/b", DATA[:6000])
    assert backend.get_object("a/b", 6000) == DATA[:6000]
    assert len(scan_table()) == 2


def test_interrupted_replacement_is_atomic_and_its_parts_are_collected(
    url, proxy, scan_table, monkeypatch
):
    old, new = DATA[:5000], DATA[:6000]
    backend = open_backend(url)
    for request_count in itertools.count():
        backend.put_object("a/b", old)
        proxy.requests.clear()
        proxy.handler = lambda *request, limit=request_count: (
            proxy.forward_request(*request)
            if len(proxy.requests) <= limit
            else make_error("AccessDeniedException")
        )
        try:
            backend.put_object("a/b", new)
            break
        except ClientError:
            proxy.handler = proxy.forward_request
        assert backend.get_object("a/b", len(new)) in (old, new)
    proxy.handler = proxy.forward_request
    item_count = len(scan_table())
    open_backend(url).delete_object("a/other")
    assert len(scan_table()) == item_count > 2  # A recent upload may still be running.
    monkeypatch.setattr(dynamodb, "ABANDONED_UPLOAD_SECONDS", -60)
    open_backend(url).delete_object("a/other")
    assert len(scan_table()) == 2
    assert backend.get_object("a/b", len(new)) == new


def test_object_that_lost_a_part_is_listed_as_truncated(url, proxy, table, scan_table):
    backend = open_backend(url)
    backend.put_object("a/b", DATA)
    part_key = next(key for key in scan_table() if key["sk"]["S"] == "part")
    proxy.forward_request("DeleteItem", {"TableName": table, "Key": part_key})
    assert backend.get_object("a/b", len(DATA)) == b""
    assert backend.list_objects("a") == {"b": 0}
    assert len(scan_table()) == 1


def test_unknown_option_is_rejected(url):
    with pytest.raises(RemoteError, match="regoin is not an option"):
        open_backend(f"{url}&regoin=eu-west-1")
