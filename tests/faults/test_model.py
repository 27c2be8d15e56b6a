"""Compares random command sequences in real kernels with a list-based model of the store."""

import json
from contextlib import ExitStack
from dataclasses import dataclass

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.faults.environment import HIT, RUN
from tests.faults.scenario_runner import IS_THOROUGH

requires_versions = precondition(lambda self: self.versions)


@dataclass(eq=False)
class Version:
    id: str
    n: int
    pinned: bool = False
    damaged: bool = False


class StoreModel(RuleBasedStateMachine):
    def __init__(self, environment):
        super().__init__()
        environment.load_image({})
        self.environment = environment
        self.stack = ExitStack()
        # These lists are ordered oldest first.
        self.versions = []
        self.uses = []
        self.invalidations = []
        self.restart_kernel()

    def teardown(self):
        self.stack.close()

    @property
    def valid_versions(self):
        return [
            version
            for version in self.versions
            if not any(version in group for group in self.invalidations)
        ]

    def remove_versions(self, versions):
        self.versions = [
            version for version in self.versions if version.pinned or version not in versions
        ]

    @initialize(pinned=st.booleans())
    def hit_older_version(self, pinned):
        for n in (0, 1, 0):
            self.run_cell(n, force=False)
        self.set_pinned(pinned)
        self.clean_by_size()

    @rule()
    def restart_kernel(self):
        self.stack.close()
        self.kernel = self.stack.enter_context(self.environment.start_kernel())

    @rule(n=st.integers(0, 1), force=st.booleans())
    def run_cell(self, n, force):
        matching = [version for version in self.valid_versions if version.n == n]
        if matching and not matching[-1].damaged and not force:
            self.kernel.check_result(n, HIT)
            self.uses.append(matching[-1])
            return
        self.kernel.check_result(n, RUN, "--force" if force else "")
        assert self.kernel.wait_until_durable()
        self.remove_versions(
            [version for version in matching if not version.damaged]
            + ([] if force else matching[-1:])
        )
        self.versions.append(Version(self.kernel.list_version_ids()[0], n))
        self.uses.append(self.versions[-1])

    @requires_versions
    @rule(data=st.data(), by_name=st.booleans())
    def invalidate_versions(self, data, by_name):
        selected = data.draw(st.sampled_from(self.versions))
        self.kernel.run(f"%checkpoints invalidate {'result' if by_name else selected.id}")
        self.invalidations.append(
            [version for version in self.valid_versions if by_name or version is selected]
        )

    @requires_versions
    @rule()
    def undo_invalidation(self):
        self.kernel.run("%checkpoints invalidate --undo result")
        live = [
            group
            for group in self.invalidations
            if any(version in self.versions for version in group)
        ]
        self.invalidations = live[:-1]

    @requires_versions
    @rule(pin=st.booleans())
    def set_pinned(self, pin):
        self.kernel.run(f"%checkpoints {'pin' if pin else 'unpin'} result")
        for version in self.valid_versions if pin else self.versions:
            version.pinned = pin

    @requires_versions
    @rule()
    def clean_by_name(self):
        self.kernel.run("%checkpoints clean result")
        self.remove_versions(self.versions)

    @requires_versions
    @rule()
    def clean_by_size(self):
        self.kernel.run("%checkpoints clean --max-size 1kB")
        newest = [version for version in self.valid_versions if not version.damaged][-1:]
        current = [version for version in self.uses if version in self.versions][-1]
        needed = [version for version in self.valid_versions if version in (*newest, current)]
        self.remove_versions([version for version in self.versions if version not in needed])

    @requires_versions
    @rule(data=st.data())
    def corrupt_version(self, data):
        selected = data.draw(st.sampled_from(self.versions))
        next(self.environment.root.rglob(f"*-{selected.id}/outputs.json")).write_bytes(b"[]")
        assert self.kernel.try_run("%checkpoints check").error
        selected.damaged = True

    @invariant()
    def check_store_matches_model(self):
        reply = self.kernel.try_run("%checkpoints show result --json")
        shown = [] if reply.error else json.loads(reply.text)[0]["versions"]
        assert [(entry["id"], entry["pinned"], entry["status"]) for entry in reversed(shown)] == [
            (version.id, version.pinned, self.get_expected_status(version))
            for version in self.versions
        ]
        assert len([*self.environment.root.rglob("outputs.json")]) == len(self.versions)

    def get_expected_status(self, version):
        if version not in self.valid_versions:
            return "invalidated"
        return "damaged" if version.damaged else "complete"


def test_store_matches_model(environment):
    options = settings(
        max_examples=100 if IS_THOROUGH else 10,
        stateful_step_count=30 if IS_THOROUGH else 15,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: StoreModel(environment), settings=options)
