"""The user actions during which faults are injected, and the assertions that must hold afterwards.

`prepare_store` creates the initial state. `run_actions` yields a *guarantee* for each success that
is reported to the user. `check_recovery` uses the resulting files from new kernels, and receives the
guarantees that apply to them.
"""

import re

from tests.faults import cells
from tests.faults.environment import HIT, HIT_OR_RUN, RUN

DURABLE = "durable"  # The guarantee that everything has been flushed and uploaded.


def save_results(environment, *numbers, cells_after=(), **kernel_options):
    with environment.start_kernel(**kernel_options) as kernel:
        for n in numbers:
            kernel.check_result(n)
        for cell in cells_after:
            kernel.run(cell)
        assert kernel.wait_until_durable()


def assert_restores(kernel, *numbers):
    kernel.call_method("delete_variables", cells.RESULT_NAMES)
    reply = kernel.try_run("%checkpoints restore")
    # A power failure may occur between the flush of a checkpoint and that of its journal.
    if remedy := re.search(r"no journal records .* `(restore \w+)`", reply.text):
        reply = kernel.try_run(f"%checkpoints {remedy[1]}")
    assert not reply.error, reply.text
    assert any(map(kernel.has_result, numbers)), f"{numbers} not restored: {reply.text}"


class Scenario:
    flushes_synchronously = False

    def prepare_store(self, environment):
        pass

    def start_kernel(self, environment):
        return environment.start_kernel()


class FirstSave(Scenario):
    """A save that also creates the store and the signing secret."""

    def run_actions(self, kernel):
        if ": saved " in kernel.check_result(1, RUN).text:
            yield "saved"

    def check_recovery(self, environment, guarantees):
        with environment.start_kernel() as kernel:
            if "saved" in guarantees:
                assert_restores(kernel, 1)
            kernel.check_result_then_hit(1, HIT if "saved" in guarantees else HIT_OR_RUN)


class ForcedSave(Scenario):
    """A save that hard-links a checkpoint's files, and then replaces that checkpoint."""

    def prepare_store(self, environment):
        save_results(environment, 1, 2)

    def run_actions(self, kernel):
        kernel.check_result(2, RUN, "--force")
        yield from ()

    def check_recovery(self, environment, guarantees):
        with environment.start_kernel() as kernel:
            assert_restores(kernel, 2)
            kernel.check_result(2, HIT)
            kernel.check_result(1, HIT)


class Hit(ForcedSave):
    def run_actions(self, kernel):
        kernel.check_result(2)
        yield from ()


class Snapshots(Scenario):
    """A paused loop resumes, with a snapshot for each item."""

    options = "--pause-after 2"

    def prepare_store(self, environment):
        with environment.start_kernel() as kernel:
            kernel.run(cells.make_input_cell(items=4))
            assert (
                "resume at item 2" in kernel.try_run(cells.make_loop_cell("--pause-after 1")).text
            )
            assert kernel.wait_until_durable()

    def run_actions(self, kernel):
        kernel.run(cells.make_input_cell(items=4))
        reply = kernel.try_run(cells.make_loop_cell(self.options))
        failed_before_work = reply.error == "OSError" and not reply.work
        assert failed_before_work or reply.error in ("", "CheckpointPaused"), reply.text
        if item := re.search(r"again to resume at item (\d)", reply.text):
            yield int(item[1]) - 1
        if ": saved " in reply.text:
            yield 4

    def check_recovery(self, environment, guarantees):
        with environment.start_kernel() as kernel:
            kernel.check_loop(4, max({1, *guarantees} - {DURABLE}))


class IncrementalSnapshots(Snapshots):
    """The same loop starts a change log, and appends to it."""

    def start_kernel(self, environment):
        kernel = environment.start_kernel()
        kernel.run("from nbcheckpoint.storage import change_log; change_log._MAX_PLAIN_BYTES = 0")
        return kernel


class Invalidate(Scenario):
    flushes_synchronously = True

    def prepare_store(self, environment):
        save_results(environment, 1)
        with environment.start_kernel() as kernel:
            [self.id] = kernel.list_version_ids()
        save_results(environment, 2)

    def run_actions(self, kernel):
        if not kernel.try_run(f"%checkpoints invalidate {self.id}").error:
            yield "invalidated"

    def check_recovery(self, environment, guarantees):
        with environment.start_kernel() as kernel:
            kernel.check_result(2, HIT)
            kernel.check_result_then_hit(1, RUN if "invalidated" in guarantees else HIT_OR_RUN)


class Pin(Scenario):
    flushes_synchronously = True

    def prepare_store(self, environment):
        save_results(environment, 1)

    def run_actions(self, kernel):
        if not kernel.try_run("%checkpoints pin result").error:
            yield "pinned"

    def check_recovery(self, environment, guarantees):
        with environment.start_kernel() as kernel:
            kernel.check_result(1, HIT)
            kernel.run("%checkpoints clean result")
            kernel.check_result(1, HIT if "pinned" in guarantees else HIT_OR_RUN)


class Clean(Scenario):
    """1 is pinned, 2 invalidated, 3 another notebook's newest, 4 superseded, and 5 the newest."""

    def prepare_store(self, environment):
        save_results(environment, 1, cells_after=["%checkpoints pin result"])
        save_results(environment, 2, notebook="gone")
        save_results(environment, 3, notebook="other")
        save_results(environment, 4, 5)
        save_results(environment, cells_after=["%checkpoints invalidate result"], notebook="gone")

    def run_actions(self, kernel):
        if not kernel.try_run("%checkpoints clean --max-size 1kB").error:
            yield "cleaned"

    def check_recovery(self, environment, guarantees):
        with environment.start_kernel(notebook="checking") as kernel:
            for n, allowed in {1: HIT, 3: HIT, 5: HIT, 2: RUN}.items():
                kernel.check_result(n, allowed)
            assert "damaged" not in kernel.check_result(4).text


class Retention(Scenario):
    """A save makes the store exceed its limit, so the previous version is deleted."""

    def prepare_store(self, environment):
        save_results(environment, 1)

    def start_kernel(self, environment):
        return environment.start_kernel(MAX_SIZE="600kB")

    def run_actions(self, kernel):
        if ": saved " in kernel.check_result(2, RUN).text:
            yield "saved"

    def check_recovery(self, environment, guarantees):
        with environment.start_kernel() as kernel:
            older, newer = (
                kernel.check_result(1),
                kernel.check_result_then_hit(2, HIT if "saved" in guarantees else HIT_OR_RUN),
            )
            assert not (older.work and newer.work), "both versions are lost"


class Upload(Scenario):
    """A checkpoint replaces another in a remote."""

    def prepare_store(self, environment):
        environment.add_remote()
        save_results(environment, 1)

    def run_actions(self, kernel):
        kernel.check_result(1, RUN, "--force")
        yield from ()

    def check_recovery(self, environment, guarantees):
        with environment.start_kernel("machine2") as kernel:
            kernel.check_result(1, HIT)
        with environment.start_kernel() as kernel:
            kernel.check_result(1, HIT)


class FirstUpload(Scenario):
    """If a push is incomplete, the next kernel automatically uploads the remainder."""

    def prepare_store(self, environment):
        environment.add_remote()
        save_results(environment, 1, REMOTE="")

    def run_actions(self, kernel):
        if not kernel.try_run("%checkpoints push").error:
            yield "pushed"

    def check_recovery(self, environment, guarantees):
        if "pushed" not in guarantees:
            save_results(environment, 1)
        with environment.start_kernel("machine2") as kernel:
            assert_restores(kernel, 1)


class Download(Scenario):
    def prepare_store(self, environment):
        environment.add_remote()
        save_results(environment, 1, machine="machine2")

    def run_actions(self, kernel):
        kernel.check_result(1)
        yield from ()

    def check_recovery(self, environment, guarantees):
        with environment.start_kernel("machine3") as kernel:
            kernel.check_result(1, HIT)
        with environment.start_kernel() as kernel:
            kernel.check_result_then_hit(1)


class Autosave(Scenario):
    """One variable stays as an earlier kernel left it, and two others change together."""

    names = ("unchanged", "array", "small")
    unchanged_cell = "unchanged = np.arange(33_000.0)"
    cell = "array, small = np.random.default_rng(n).random(33_000), n"

    def prepare_store(self, environment):
        with environment.start_kernel() as kernel:
            kernel.run("%checkpoints autosave on")
            kernel.run(f"{cells.make_input_cell(n=1)}\n{self.unchanged_cell}\n{self.cell}")
            assert kernel.wait_until_durable()

    def start_kernel(self, environment):
        kernel = environment.start_kernel()
        kernel.run("%checkpoints restore")
        kernel.wait_until_durable()
        return kernel

    def compute_expected(self, n):
        return cells.compute_expected_digests(
            f"{self.unchanged_cell}\n{self.cell}", self.names, n=n
        )

    def run_actions(self, kernel):
        yield "warned" if kernel.run(f"n = 2\n{self.cell}").text else "saved"

    def check_recovery(self, environment, guarantees):
        with environment.start_kernel() as kernel:
            text = kernel.try_run("%checkpoints restore").text
            actual = kernel.compute_digests(self.names)
        older, newer = self.compute_expected(1), self.compute_expected(2)
        assert actual.get("unchanged") == older["unchanged"], text
        if "saved" in guarantees:
            assert actual == newer, text
        for name in self.names[1:]:
            assert actual.get(name) in (older[name], newer[name], None), text
            if actual.get(name) != newer[name] and (guarantees or name not in actual):
                assert f"`{name}`" in text or "older" in text, (
                    f"{name} is stale or missing without a warning: {text}"
                )
        assert "warned" in guarantees or actual in (older, newer), text


class Step(Scenario):
    """A step with one stored call gets a small result and a large one."""

    def prepare_store(self, environment):
        with environment.start_kernel() as kernel:
            kernel.run(cells.STEP_CELL)
            kernel.check_step_call(1)
            assert kernel.wait_until_durable()

    def run_actions(self, kernel):
        kernel.run(cells.STEP_CELL)
        warnings = ""  # Each warning is shown only once.
        for size in (2, 33_000):
            if not (warnings := warnings + kernel.check_step_call(size, RUN).text):
                yield size

    def check_recovery(self, environment, guarantees, stored_sizes=(1,)):
        with environment.start_kernel() as kernel:
            kernel.run(cells.STEP_CELL)
            for size in (1, 2, 33_000):
                kernel.check_step_call(
                    size, HIT if size in {*stored_sizes, *guarantees} else HIT_OR_RUN
                )
                kernel.check_step_call(size, HIT)


ALL_SCENARIOS = [
    FirstSave,
    ForcedSave,
    Hit,
    Snapshots,
    IncrementalSnapshots,
    Invalidate,
    Pin,
    Clean,
    Retention,
    FirstUpload,
    Upload,
    Download,
    Autosave,
    Step,
]
# These mostly repeat the operations of other scenarios, so a quick run fails only some of them.
OVERLAPPING_SCENARIOS = [FirstSave, IncrementalSnapshots, Retention, Upload, Download]
REPLACING_SCENARIOS = [ForcedSave, Snapshots, Retention, Upload, Autosave]
