import math

import pytest

from nbcheckpoint.remote.timeouts import get_download_timeout
from nbcheckpoint.storage.manifest import Manifest


@pytest.mark.parametrize(
    ("seconds", "dollars", "expected"), [(1, 0, 10), (60, 0, 120), (1, 0.01, math.inf)]
)
def test_download_timeout_depends_on_the_cost_of_recomputation(seconds, dollars, expected):
    assert get_download_timeout(Manifest("x", "key", seconds=seconds, dollars=dollars)) == expected
