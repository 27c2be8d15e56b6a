"""Proxies of lazy imports are inspected and pickled without importing their modules."""

import json
import sys

import pytest

from nbcheckpoint.serialization import lazy_imports
from nbcheckpoint.serialization.lazy_imports import LazyTarget
from nbcheckpoint.serialization.scopes import Scopes
from tests.unit.serialization.samples import round_trip


def create_proxy(statement):
    namespace = {"__name__": "__main__"}
    exec(statement, namespace)
    return next(reversed(namespace.values()))


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("lazy import absent.child", LazyTarget("absent", ())),
        ("lazy import absent.child as value", LazyTarget("absent", ("child",))),
        ("lazy from absent.child import name as value", LazyTarget("absent.child", ("name",))),
    ],
)
def test_proxy_round_trips_without_an_import(statement, expected):
    proxy = round_trip(create_proxy(statement))
    assert lazy_imports.get_target(proxy) == expected
    assert lazy_imports.get_statement(proxy) == statement
    assert "absent" not in sys.modules


def test_only_loaded_targets_are_bound():
    namespace = {
        "loaded": create_proxy("lazy import json"),
        "pending": create_proxy("lazy import absent"),
    }
    lazy_imports.bind_loaded_targets(Scopes(namespace), list(namespace))
    assert namespace["loaded"] is json
    assert lazy_imports.is_proxy(namespace["pending"])
