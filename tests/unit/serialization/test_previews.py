"""Descriptions of variables are short, contain no secret, and run no user code."""

import numpy as np
import pytest

from nbcheckpoint.serialization.previews import describe_variable
from nbcheckpoint.serialization.secrets import SecretRegistry
from tests.unit.serialization.samples import SECRET


class Unprintable:
    def __repr__(self):
        raise OSError


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (1.5, "1.5"),
        (list(range(9)), "[0, 1, 2, 3, 4, 5, …]"),
        ({"a": ([1],)}, "{'a': ([…])}"),
        ([Unprintable()], "[Unprintable]"),
        ("x" * 100, "'" + "x" * 78 + "…"),
    ],
)
def test_preview(value, expected):
    assert describe_variable("x", value, str)["preview"] == expected


def test_array_is_described_by_shape_size_and_dtype():
    expected = {"name": "x", "type": "ndarray", "shape": [2, 3], "bytes": 48, "preview": "float64"}
    assert describe_variable("x", np.zeros((2, 3)), str) == expected


def test_secret_is_hidden_before_truncation():
    hide_secrets = SecretRegistry({"api_key": SECRET}).hide_secrets
    assert SECRET[:5] not in describe_variable("x", "x" * 70 + SECRET, hide_secrets)["preview"]
