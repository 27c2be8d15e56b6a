"""Runs a scenario repeatedly from the same initial state, and collects the failed checks."""

import errno
import itertools
import os
import re
from contextlib import contextmanager

from tests.faults.faulty_disk import FaultInjector
from tests.faults.power_failures import KILL_MODE
from tests.faults.scenarios import DURABLE

IS_THOROUGH = bool(os.environ.get("FAULTS_THOROUGH"))
_ID_PATTERN = re.compile(r"[0-9a-fT]{8,}")
_CHECKPOINT_DIRECTORY_PATTERN = re.compile(r".*/\d{8}T[\w-]+(?=/)")
_TEMPORARY_PATTERN = re.compile(r"\.tmp$|/work/|/ledger$|/\.gitignore$")
_prepared_scenarios = {}


class ScenarioRunner:
    def __init__(self, environment, scenario_class):
        self.environment = environment
        self.failures = []
        self.fault_count = 0
        self._checked_states = set()
        if scenario_class not in _prepared_scenarios:
            scenario = scenario_class()
            scenario.prepare_store(environment)
            image = environment.read_image()
            _prepared_scenarios[scenario_class] = scenario, image, environment.settings
        self.scenario, self._initial_image, environment.settings = _prepared_scenarios[
            scenario_class
        ]
        self._initial_ids = {
            name for path in self._initial_image for name in _ID_PATTERN.findall(path)
        }

    def start_kernel(self):
        """Reset the files to the initial image, and start the scenario's kernel."""
        self.environment.load_image(self._initial_image)
        return self.scenario.start_kernel(self.environment)

    def run_scenario(self, *injectors, failure_modes=()):
        """Return the guarantees, the final `injectors`, and the images for `failure_modes`."""
        with self.start_kernel() as kernel:
            guarantees = frozenset()
            kernel.call_method("start_recording", guarantees, failure_modes, *injectors)
            for guarantee in self.iter_guarantees(kernel):
                guarantees |= {guarantee}
                kernel.call_method("set_guarantees", guarantees)
            *injectors, images = kernel.call_method("replace_observers")
        return guarantees, injectors, images

    def iter_guarantees(self, kernel):
        yield from self.scenario.run_actions(kernel)
        if kernel.wait_until_durable():
            yield DURABLE

    def fail_each_operation(
        self, operation_names, error_code=errno.EIO, persistent=False, failure_modes=(), stride=1
    ):
        """Fail the Nth of the named operations for every N, or by `stride` in a quick run."""
        for number in itertools.count(1, 1 if IS_THOROUGH else stride):
            with self._collect_failure(f"operation {number}"):
                injector = FaultInjector(number, operation_names, error_code, persistent)
                guarantees, [injector], images = self.run_scenario(
                    injector, failure_modes=failure_modes
                )
                description = f"{injector.failed_operation} failed"
                self.check_image(self.environment.read_image(), guarantees, description)
                self.check_recorded_images(images[-1:], f"{description}, and")
                if not injector.failed_operation:
                    assert DURABLE in guarantees
                    return
            self.fault_count += 1
            assert len(self.failures) < 100, "\n".join(self.failures)

    def check_recorded_images(self, images, prefix=""):
        for image, guarantees, mode, description in images:
            is_durable = DURABLE in guarantees or self.scenario.flushes_synchronously
            applicable = guarantees if mode == KILL_MODE or is_durable else frozenset()
            self.check_image(image, applicable, f"{prefix} {mode} reached the disk, {description}")

    def check_image(self, image, guarantees, description):
        """Check the scenario's recovery from `image`, unless an equivalent state was checked."""
        state = self._summarize_image(image), guarantees - {DURABLE}
        if state not in self._checked_states:
            self._checked_states.add(state)
            with self._collect_failure(f"{description}, with {set(guarantees)}"):
                self.environment.load_image(image)
                self.scenario.check_recovery(self.environment, guarantees - {DURABLE})

    def assert_no_failures(self, record_property):
        record_property("faults", self.fault_count)
        record_property("states", len(self._checked_states))
        assert not self.failures, "\n".join(self.failures)

    @contextmanager
    def _collect_failure(self, description):
        try:
            yield
        except AssertionError as error:
            description = description.replace(str(self.environment.root), "")
            self.failures.append(f"{description}: {str(error).splitlines()[:3]}")

    def _summarize_image(self, image):
        """Return a value that is equal for images that differ only in new ids and timestamps.

        A partially written file has half its size, so sizes are compared by their bit length.
        """
        entries = []
        for path, data in image.items():
            if IS_THOROUGH or _is_significant(path, image):
                initial_data = self._initial_image.get(path) or b""
                name = _ID_PATTERN.sub(self._remove_new_id, path)
                added_bits = len((data or b"").removeprefix(initial_data)).bit_length()
                entries.append((name, (data or b"").startswith(initial_data), added_bits))
        return tuple(sorted(entries))

    def _remove_new_id(self, match):
        return match[0] if match[0] in self._initial_ids else ""


def _is_significant(path, image):
    """Return False for directories, temporary files, and the data of uncommitted checkpoints."""
    directory = _CHECKPOINT_DIRECTORY_PATTERN.match(path)
    is_visible = (
        not directory or f"{directory[0]}/manifest.json" in image or path.endswith(".draft")
    )
    return is_visible and image[path] is not None and not _TEMPORARY_PATTERN.search(path)
