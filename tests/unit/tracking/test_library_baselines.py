"""The bulk comparison of a package's state notices a change of each kind of holder."""

import sys
from types import ModuleType

import pytest

from nbcheckpoint.tracking.library_baselines import _MAX_MODULE_COUNT, PackageBaseline

SOURCE = """
import threading
class Plain:
    limit = 1
class Slotted:
    __slots__ = ('limit',)
plain, slotted, local = Plain(), Slotted(), threading.local()
plain.limit = slotted.limit = local.limit = limit = 1
table, items, members = {'a': 1}, [1], {1}
"""
CHANGES = [
    *(f"{owner}limit = 2" for owner in ("", "Plain.", "plain.", "slotted.", "local.")),
    *("Plain.other = 1", "del limit", "table['b'] = table.pop('a')"),
    *("items[0] = 2", "members.add(2)"),
]
COUNTER_SOURCE = """
_count = 0
def make_id():
    global _count
    _count += 1
    return _count
"""


@pytest.mark.parametrize("change", CHANGES)
def test_unchanged_check_notices_a_change(monkeypatch, change):
    module = ModuleType("sample_package")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(SOURCE, vars(module))
    baseline = PackageBaseline(module.__name__)
    baseline.add_modules([module.__name__])
    is_unchanged = baseline.make_unchanged_check()
    assert is_unchanged()
    exec(change, vars(module))
    assert not is_unchanged()


@pytest.mark.parametrize(
    ("source", "change", "expected"),
    [
        (COUNTER_SOURCE, "make_id()", [1]),
        ("STOP_WORDS = {'a'}", "STOP_WORDS.add('b')", [{"a", "b"}]),
        ("UNITS = {'m': 1}", "UNITS['km'] = 1000", [1000]),
        ("_TABLE, registry = {'m': 1}, {'m': 1}", "_TABLE['km'] = registry['km'] = 1000", []),
    ],
    ids=["counter", "set", "dict", "internal tables"],
)
def test_large_package_has_a_baseline_of_counters_and_tables(monkeypatch, source, change, expected):
    names = [f"sample_package.module{index}" for index in range(_MAX_MODULE_COUNT)]
    for name in [*names, last_name := "sample_package.nested.last"]:
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
    exec(source, variables := vars(sys.modules[last_name]))
    baseline = PackageBaseline("sample_package")
    baseline.add_modules([last_name, *names])
    exec(change, variables)
    assert [field.value for field in baseline.list_changes()] == expected
