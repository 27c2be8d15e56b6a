"""The scenarios that use a remote, on a DynamoDB emulator."""

import base64
import errno
import itertools
import json
import os
import signal
from contextlib import suppress

import pytest
import servers
from dynamodb_proxy import make_error, run_proxy

from tests.faults import faulty_disk, scenarios
from tests.faults.environment import HIT, SimulatedEnvironment
from tests.faults.scenario_runner import IS_THOROUGH, ScenarioRunner
from tests.faults.test_corruption import CORRUPTIONS

TABLE = "checkpoints"
ITEM_PREFIX = "remote/"
WRITE_OPERATIONS = ("PutItem", "DeleteItem", "BatchWriteItem")
# The runner caches the initial image of each class.
SCENARIOS = [
    type(scenario.__name__, (scenario,), {})
    for scenario in (scenarios.Upload, scenarios.FirstUpload, scenarios.Download)
]


class DynamoDBEnvironment(SimulatedEnvironment):
    """An environment whose images also have each item of the remote's table, as JSON."""

    def __init__(self, fork_server, url, proxy):
        self._url = url
        self.proxy = proxy
        super().__init__(fork_server)

    def add_remote(self):
        super().add_remote()
        self.settings["REMOTE"] = self._url

    def read_image(self):
        return super().read_image() | self._scan_table()

    def load_image(self, image):
        items = {path: data for path, data in image.items() if path.startswith(ITEM_PREFIX)}
        super().load_image({path: image[path] for path in image if path not in items})
        current_items = self._scan_table()
        for path in current_items.keys() - items.keys():
            item = json.loads(current_items[path])
            self._send_request("DeleteItem", Key={"pk": item["pk"], "sk": item["sk"]})
        for _, data in items.items() - current_items.items():
            self._send_request("PutItem", Item=json.loads(data))

    def _scan_table(self):
        items = {}
        page_arguments = {}
        while True:
            response = self._send_request("Scan", **page_arguments)
            for item in response["Items"]:
                path = f"{ITEM_PREFIX}{item['pk']['S']}/{item['sk']['S']}"
                items[path] = json.dumps(item).encode()
            if "LastEvaluatedKey" not in response:
                return items
            page_arguments = {"ExclusiveStartKey": response["LastEvaluatedKey"]}

    def _send_request(self, operation, **arguments):
        response = self.proxy.forward_request(operation, {"TableName": TABLE, **arguments})
        assert "__type" not in response, response
        return response


@pytest.fixture(scope="module")
def dynalite():
    """The URL of a remote, and the proxy through which that URL leads."""
    with servers.run_dynalite() as server, run_proxy(server.port) as proxy:
        yield server.make_url(port=proxy.port), proxy


@pytest.fixture
def environment(fork_server, dynalite):
    return DynamoDBEnvironment(fork_server, *dynalite)


@pytest.mark.parametrize(
    ("scenario", "fault"),
    list((itertools.product if IS_THOROUGH else zip)(SCENARIOS[:2], ["kill", "error"])),
)
def test_recovery_after_fault_at_each_write(environment, scenario, fault, record_property):
    """The kernel is killed instead of the Nth write, or that write fails."""
    runner = ScenarioRunner(environment, scenario)
    proxy = environment.proxy
    for number in itertools.count(1, 1 if IS_THOROUGH else 5 if fault == "kill" else 11):
        write_numbers = itertools.count(1)
        guarantees = set()
        with runner.start_kernel() as kernel:

            def inject_fault(operation, arguments, numbers=write_numbers, pid=kernel.pid, n=number):
                if operation not in WRITE_OPERATIONS or next(numbers) != n:
                    return proxy.forward_request(operation, arguments)
                if fault == "kill":
                    os.kill(pid, signal.SIGKILL)
                return make_error("AccessDeniedException")

            proxy.handler = inject_fault
            with suppress(EOFError, ConnectionError):
                guarantees.update(runner.iter_guarantees(kernel))
            proxy.handler = proxy.forward_request
        runner.check_image(environment.read_image(), frozenset(guarantees), f"write {number}")
        if next(write_numbers) <= number:
            break
        runner.fault_count += 1
    assert runner.fault_count
    runner.assert_no_failures(record_property)


@pytest.mark.parametrize("scenario", SCENARIOS if IS_THOROUGH else SCENARIOS[2:])
def test_recovery_after_failed_file_operation(environment, scenario, record_property):
    runner = ScenarioRunner(environment, scenario)
    runner.fail_each_operation(faulty_disk.MODIFYING_OPERATIONS, errno.EIO, stride=37)
    assert runner.fault_count
    runner.assert_no_failures(record_property)


def test_corrupt_item_is_repaired(environment):
    environment.add_remote()
    scenarios.save_results(environment, 1)
    original = environment.read_image()
    items = {path: json.loads(original[path]) for path in original if path.startswith(ITEM_PREFIX)}
    paths = sorted(
        (path for path, item in items.items() if item.get("content", {}).get("B")),
        key=lambda path: len(original[path]),
    )
    cases = itertools.product(paths, CORRUPTIONS.values())
    for path, corrupt_data in cases if IS_THOROUGH else [(paths[-1], CORRUPTIONS["removed"])]:
        image = {name: data for name, data in original.items() if name != path}
        if (data := corrupt_data(base64.b64decode(items[path]["content"]["B"]))) is not None:
            content = {"content": {"B": base64.b64encode(data).decode()}}
            image[path] = json.dumps(items[path] | content).encode()
        environment.load_image(image)
        with environment.start_kernel("machine2") as kernel:
            kernel.check_result_then_hit(1)
            assert kernel.wait_until_durable()
        with environment.start_kernel("machine3") as kernel:
            kernel.check_result(1, HIT)
