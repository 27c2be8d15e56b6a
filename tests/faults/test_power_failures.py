"""The power fails, or the kernel is killed, before each file modification."""

import pytest

from tests.faults import power_failures, scenarios
from tests.faults.scenario_runner import IS_THOROUGH, ScenarioRunner


@pytest.mark.parametrize("scenario", scenarios.ALL_SCENARIOS)
def test_recovery_after_power_failure_before_each_modification(
    environment, scenario, record_property
):
    runner = ScenarioRunner(environment, scenario)
    guarantees, _, images = runner.run_scenario(
        failure_modes=(power_failures.KILL_MODE, *power_failures.POWER_FAILURE_MODES)
    )
    assert scenarios.DURABLE in guarantees
    if scenario in (scenarios.Upload, scenarios.Download) and not IS_THOROUGH:
        images = images[::-5]
    runner.fault_count = len(images)
    runner.check_recorded_images(images)
    runner.assert_no_failures(record_property)


@pytest.mark.parametrize("scenario", scenarios.REPLACING_SCENARIOS)
def test_recovery_after_failed_flush_and_power_failure(environment, scenario, record_property):
    runner = ScenarioRunner(environment, scenario)
    runner.fail_each_operation({"fsync"}, persistent=True, failure_modes=["deletions"], stride=30)
    runner.assert_no_failures(record_property)


def test_last_flushed_snapshot_is_kept_while_flushes_fail(nb):
    # A snapshot inside an item retains the previous one, until the next one supersedes it.
    loop = """
        %%checkpoint loop --every 0.001s --pause-after {}
        for n in range(9):
            time.sleep(0.01)
            work(n)
            time.sleep(0.01)
    """
    nb.run("import time")
    nb.try_run(loop.format(1))
    nb.run("""
        from nbcheckpoint.storage import flushing, filesystem
        flushing.wait_until_flushed()
        def fail_flush(*paths): raise OSError("no flush")
        filesystem.fsync_paths = fail_flush
    """)
    flushed = max(nb.directory.glob(".nbcheckpoint/*/checkpoints/*/*/manifest.json"))
    assert nb.try_run(loop.format(4)).work == ["1", "2", "3", "4"]
    assert flushed.exists()
