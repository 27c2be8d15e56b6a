import sys

import pytest

pytest.register_assert_rewrite("tests.faults.environment", "tests.faults.scenarios")
from tests.faults.environment import ForkServer, SimulatedEnvironment  # noqa: E402


@pytest.fixture(scope="session")
def fork_server(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("fault injection needs fork and /proc")
    server = ForkServer(tmp_path_factory.mktemp("fork_server"))
    yield server
    server.close()


@pytest.fixture
def environment(fork_server):
    return SimulatedEnvironment(fork_server)
