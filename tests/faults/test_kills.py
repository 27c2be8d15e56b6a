"""SIGKILL at random times during each scenario."""

import os
import random
import signal
import threading
import time
from contextlib import suppress

import pytest

from tests.faults import scenarios
from tests.faults.scenario_runner import ScenarioRunner

KILL_COUNTS = {
    scenarios.FirstSave: 25,
    scenarios.ForcedSave: 25,
    scenarios.Snapshots: 30,
    scenarios.Invalidate: 10,
    scenarios.Clean: 20,
    scenarios.Retention: 15,
    scenarios.Upload: 25,
    scenarios.Autosave: 25,
    scenarios.Step: 25,
}


@pytest.mark.parametrize("scenario", KILL_COUNTS)
def test_recovery_after_kill_at_random_time(environment, scenario, record_property):
    runner = ScenarioRunner(environment, scenario)
    rng = random.Random(0)
    max_delay = 60
    while runner.fault_count < KILL_COUNTS[scenario]:
        guarantees = set()
        delay = rng.uniform(0, max_delay)
        with runner.start_kernel() as kernel:
            kill_timer = threading.Timer(delay, os.kill, [kernel.pid, signal.SIGKILL])
            start_time = time.monotonic()
            kill_timer.start()
            try:
                with suppress(EOFError, ConnectionError):
                    guarantees.update(runner.iter_guarantees(kernel))
                    max_delay = time.monotonic() - start_time
            finally:
                kill_timer.cancel()
                kill_timer.join()
        runner.fault_count += scenarios.DURABLE not in guarantees  # Otherwise the kill was late.
        runner.check_image(
            environment.read_image(), frozenset(guarantees), f"killed after {delay:.3f} s"
        )
    runner.assert_no_failures(record_property)
