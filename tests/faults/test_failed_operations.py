"""The Nth file operation fails, for every N."""

import errno

import pytest

from tests.faults import faulty_disk, scenarios
from tests.faults.faulty_disk import FaultInjector
from tests.faults.scenario_runner import IS_THOROUGH, ScenarioRunner


@pytest.mark.parametrize("scenario", scenarios.ALL_SCENARIOS)
def test_recovery_after_one_failed_operation(environment, scenario, record_property):
    runner = ScenarioRunner(environment, scenario)
    stride = 7 if scenario in scenarios.OVERLAPPING_SCENARIOS else 1
    runner.fail_each_operation(
        faulty_disk.ALL_OPERATIONS if IS_THOROUGH else faulty_disk.MODIFYING_OPERATIONS,
        stride=stride,
    )
    assert runner.fault_count, "no operation was seen"
    runner.assert_no_failures(record_property)


@pytest.mark.parametrize("scenario", scenarios.ALL_SCENARIOS)
def test_recovery_after_full_disk(environment, scenario, record_property):
    runner = ScenarioRunner(environment, scenario)
    runner.fail_each_operation(
        faulty_disk.ALLOCATING_OPERATIONS, errno.ENOSPC, persistent=True, stride=11
    )
    runner.assert_no_failures(record_property)


@pytest.mark.parametrize("scenario", [scenarios.Clean, scenarios.Hit, scenarios.FirstUpload])
def test_read_errors_do_not_discard_checkpoints(environment, scenario, record_property):
    runner = ScenarioRunner(environment, scenario)
    runner.fail_each_operation({"read"})
    runner.fail_each_operation(
        faulty_disk.OPEN_OPERATIONS, errno.EMFILE, persistent=True, stride=23
    )
    runner.assert_no_failures(record_property)


@pytest.mark.parametrize("scenario", [scenarios.ForcedSave, scenarios.Snapshots, scenarios.Upload])
def test_file_system_without_hard_links(environment, scenario):
    runner = ScenarioRunner(environment, scenario)
    expected_guarantees, _, _ = runner.run_scenario()
    guarantees, [injector], _ = runner.run_scenario(
        FaultInjector(1, {"link"}, errno.EPERM, persistent=True)
    )
    assert injector.failed_operation
    assert guarantees == expected_guarantees
    runner.scenario.check_recovery(environment, guarantees - {scenarios.DURABLE})
