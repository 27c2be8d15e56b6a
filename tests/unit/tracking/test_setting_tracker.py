"""Reading, comparing and restoring the settings of libraries."""

import ast
import decimal
import json
import warnings

import pytest

from nbcheckpoint.tracking.setting_tracker import (
    CodeReach,
    SettingInput,
    SettingMonitor,
    SettingTracker,
    apply_setting_changes,
    can_read_settings,
    find_setting_changes,
    read_settings,
    restore_settings,
)

DECIMAL_REACH = CodeReach({"decimal"}, set())


@pytest.fixture(autouse=True)
def isolate_settings():
    with decimal.localcontext(decimal.DefaultContext), warnings.catch_warnings():
        yield


def list_decimal_inputs(tracker):
    inputs, _ = tracker.collect_usage(DECIMAL_REACH, {})
    return [setting for setting in map(SettingInput.from_key, inputs) if setting.group == "decimal"]


def test_changes_survive_json_and_can_be_reverted():
    initial = read_settings(["decimal", "warnings"])
    filters = list(warnings.filters)
    decimal.getcontext().traps[decimal.Inexact] = True
    warnings.filterwarnings("error", "first")
    warnings.filterwarnings("ignore", "last", append=True)
    changed_filters = list(warnings.filters)
    changes = json.loads(json.dumps(find_setting_changes(initial, read_settings(initial))))
    restore_settings(initial)
    assert (warnings.filters, decimal.getcontext().traps[decimal.Inexact]) == (filters, False)
    apply_setting_changes(changes)
    assert warnings.filters == changed_filters
    assert decimal.getcontext().traps[decimal.Inexact]


def test_filter_that_is_added_again_is_a_change():
    warnings.simplefilter("ignore")
    initial = read_settings(["warnings"])
    warnings.simplefilter("ignore")
    assert list(find_setting_changes(initial, read_settings(initial))) == ["warnings"]


def test_unknown_setting_is_reported():
    with pytest.warns(UserWarning, match="'absent' of decimal was not restored"):
        apply_setting_changes({"decimal": {"absent": 1}})


def test_setting_is_no_input_if_assigned_before_any_read():
    tracker = SettingTracker(repr)
    decimal.getcontext().prec = 3
    tracker.record_reach(DECIMAL_REACH)
    decimal.getcontext().Emax = 9
    assert list_decimal_inputs(tracker) == [SettingInput("decimal", ("prec",))]


def test_temporarily_assigned_setting_is_an_input():
    tracker = SettingTracker(repr)
    with decimal.localcontext(prec=3):
        tracker.record_reach(DECIMAL_REACH)
    assert list_decimal_inputs(tracker) == [SettingInput("decimal")]


def test_monitor_detects_a_change():
    monitor = SettingMonitor(["decimal", "warnings"])
    assert monitor.is_unchanged()
    decimal.getcontext().prec = 3
    assert not monitor.is_unchanged()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import os", False),
        ("decimal.getcontext().prec = 3", False),
        ("decimal.setcontext(decimal.BasicContext)", False),
        ("decimal.getcontext().prec += 1", True),
        ("decimal.getcontext().prec = decimal.getcontext().prec + 1", True),
        ("axes.set_title('a')", True),
    ],
)
def test_statements_that_can_read_settings(source, expected):
    assert can_read_settings(ast.parse(source).body[0], {"decimal": decimal}) is expected
