import traceback
from textwrap import dedent

import pytest

from nbcheckpoint.errors import CheckpointPaused, RequirementFailed
from nbcheckpoint.resume.schedule import SnapshotSchedule
from nbcheckpoint.resume.snapshot_history import SnapshotHistory
from nbcheckpoint.storage.store import Store
from nbcheckpoint.tracking.setting_tracker import read_settings, restore_settings
from tests.unit.resume.function_cases import FUNCTION_CASES
from tests.unit.resume.harness import adopt_latest, look_up_cell, restart_with, run_cell

EVERY_SAFEPOINT = 1e-9  # seconds


@pytest.mark.parametrize("case", FUNCTION_CASES.values(), ids=FUNCTION_CASES)
def test_run_that_stops_at_each_safepoint_equals_a_plain_run(notebook, capsys, monkeypatch, case):
    restart_with(notebook, case.setup)
    notebook.execute(dedent(case.body))
    expected = repr(eval(case.check, notebook.variables)), capsys.readouterr().out
    for path in notebook.store.root.parent.glob("*.txt"):
        path.unlink()
    save_checkpoint = SnapshotHistory.save_checkpoint
    positions, stacks = [], []
    initial_settings = read_settings()

    def save_and_stop(history, manifest, capture, state, *arguments):
        save_checkpoint(history, manifest, capture, state, *arguments)
        # A resumed comprehension ends with an empty batch, and so reaches its safepoint again.
        if manifest.is_unfinished and state.frames not in stacks[-1:]:
            stacks.append(state.frames)
            positions.append(manifest.uncacheable_reason or manifest.position["text"])
            raise CheckpointPaused(positions[-1])

    monkeypatch.setattr(SnapshotHistory, "save_checkpoint", save_and_stop)
    while True:
        restore_settings(initial_settings)
        restart_with(notebook, case.setup)
        resumed_position = positions[-1] if positions else ""
        outcome = run_cell(notebook, case.body, every_seconds=EVERY_SAFEPOINT)
        assert outcome.execution.resumed_position == resumed_position, outcome.execution.miss
        if not isinstance(outcome.error, CheckpointPaused):
            break
    assert outcome.error is None
    assert (repr(eval(case.check, notebook.variables)), capsys.readouterr().out) == expected
    assert any(" in " in position for position in positions)


TRAIN = """
    def run_epoch(epoch):
        for batch in range(2):
            print(epoch, batch)
        return epoch * SCALE
    def train(epochs):
        history = []
        for epoch in range(epochs):
            loss = run_epoch(epoch)
            history.append(loss)
        return history
    SCALE = 1.0
"""
TRAIN_CELL = "history = train(3)"


def test_pause_counts_the_outermost_loop_and_names_its_function(notebook, capsys):
    restart_with(notebook, TRAIN)
    assert "item 3 of 3 in train." in str(run_cell(notebook, TRAIN_CELL, pause_after=2).error)
    capsys.readouterr()
    restart_with(notebook, TRAIN)
    assert run_cell(notebook, TRAIN_CELL).execution.resumed_position == "item 3 of 3 in train"
    assert capsys.readouterr().out == "2 0\n2 1\n"
    assert notebook.variables["history"] == [0, 1, 2]


def test_pause_ignores_the_loops_of_helpers_if_the_cell_has_a_loop(notebook):
    restart_with(notebook, TRAIN)
    outcome = run_cell(notebook, "run_epoch(0)\nfor n in range(5): run_epoch(n)", pause_after=2)
    assert "paused at item 3 of 5." in str(outcome.error)


def test_every_counts_the_items_of_the_innermost_function(notebook):
    restart_with(notebook, TRAIN.replace("print(epoch, batch)", "1 / (3 - 2 * epoch - batch)"))
    outcome = run_cell(notebook, TRAIN_CELL, every_items=1)
    assert isinstance(outcome.error, ZeroDivisionError)
    position = outcome.execution.resumable_snapshot.manifest.position
    assert position["text"] == "item 2 of 3 (2 of 2 within it) in train > run_epoch"
    assert (position["done"], position["total"]) == (1, 3)


def test_requirement_reads_the_variables_of_a_function(notebook):
    restart_with(notebook, TRAIN)
    outcome = run_cell(notebook, TRAIN_CELL, require="loss < 1")
    assert isinstance(outcome.error, RequirementFailed)
    assert not run_cell(notebook, TRAIN_CELL, require="loss < 9").warnings.get("require")


def test_requirement_may_be_false_until_a_call_has_made_it_true(notebook):
    restart_with(notebook, "def fill(rows):\n    for n in range(3): rows.append(n)")
    assert run_cell(notebook, "rows = []\nfill(rows)", require="len(rows) == 3").error is None


def test_nan_in_a_local_variable_keeps_the_snapshot_before_it(notebook):
    restart_with(notebook, TRAIN.replace("epoch * SCALE", "float('nan' if epoch else 0)"))
    outcome = run_cell(notebook, TRAIN_CELL, every_items=1)
    assert outcome.warnings["nan"].startswith("`loss` became NaN")


def test_edited_function_runs_from_the_start_unless_it_is_adopted(notebook, capsys):
    restart_with(notebook, TRAIN)
    paused = run_cell(notebook, TRAIN_CELL, pause_after=2)
    edited = TRAIN.replace("append(loss)", "append(loss + offset)").replace(
        "history = []", "history = []\n        offset = 10"
    )
    restart_with(notebook, edited)
    miss = look_up_cell(notebook, TRAIN_CELL)
    assert not miss.resume_candidates
    assert str(miss.reason) == "`train` changed"
    adopt_latest(notebook, paused)
    assert run_cell(notebook, "history = train(4)").error is None
    assert notebook.variables["history"] == [0, 1, 12, 13]


@pytest.mark.parametrize(("epochs", "expected_output"), [(3, ""), (4, "3 0\n3 1\n")])
def test_adopting_a_finished_call_runs_only_its_new_items(
    notebook, capsys, monkeypatch, epochs, expected_output
):
    monkeypatch.setattr(SnapshotSchedule, "has_budget_for_extra_snapshot", lambda _: True)
    restart_with(notebook, TRAIN)
    adopt_latest(notebook, run_cell(notebook, TRAIN_CELL, every_items=100))
    capsys.readouterr()
    assert run_cell(notebook, f"history = train({epochs})").error is None
    assert notebook.variables["history"] == list(range(epochs))
    assert capsys.readouterr().out == expected_output


def test_function_that_is_edited_but_ignored_is_not_resumed(notebook):
    restart_with(notebook, TRAIN)
    run_cell(notebook, TRAIN_CELL, pause_after=2, ignore=("train",))
    restart_with(notebook, TRAIN.replace("append(loss)", "append(-loss)"))
    outcome = run_cell(notebook, TRAIN_CELL, ignore=("train",))
    assert str(outcome.execution.miss.reason).endswith("`train` was edited")
    assert notebook.variables["history"] == [0, -1, -2]


def test_function_without_source_is_not_resumed(notebook):
    restart_with(notebook, TRAIN)
    run_cell(notebook, TRAIN_CELL, pause_after=2)
    notebook.restart()
    notebook.execute(dedent(TRAIN))
    outcome = run_cell(notebook, TRAIN_CELL)
    assert "the source of `train` is no longer available" in str(outcome.execution.miss.reason)
    assert notebook.variables["history"] == [0, 1, 2]


SOCKET_LOOP = """
    import socket
    def poll(count):
        connection = socket.socket()
        for n in range(count):
            connection.fileno()
        connection.close()
"""


def test_local_that_cannot_be_saved_prevents_a_pause_and_is_named(notebook):
    restart_with(notebook, SOCKET_LOOP)
    outcome = run_cell(notebook, "poll(2) or 1 / 0", pause_after=1)
    assert isinstance(outcome.error, ZeroDivisionError)
    assert "`connection` cannot be saved" in outcome.warnings["snapshot"]
    assert outcome.warnings["pause"].startswith("not paused")


def test_caller_takes_the_snapshot_that_its_callee_cannot(notebook):
    restart_with(notebook, SOCKET_LOOP)
    outcome = run_cell(notebook, "for n in range(3):\n    poll(2)\n    1 / (1 - n)", every_items=2)
    snapshot = outcome.execution.resumable_snapshot
    assert snapshot.manifest.position["text"] == "item 2 of 3"


def test_function_and_traceback_are_those_of_the_user(notebook):
    restart_with(notebook, TRAIN.replace("epoch * SCALE", "1 / (2 - epoch)"))
    code = notebook.variables["train"].__code__
    with pytest.raises(ZeroDivisionError) as plain:
        notebook.execute(TRAIN_CELL)
    errors = [run_cell(notebook, TRAIN_CELL, every_items=1).error for _ in range(2)]
    assert notebook.variables["train"].__code__ is code

    def describe_frames(error):
        frames = traceback.extract_tb(error.__traceback__)[-3:]
        return [
            (frame.name, frame.lineno, frame.colno, frame.end_colno, frame.line) for frame in frames
        ]

    for error in errors:
        assert describe_frames(error)[1:] == describe_frames(plain.value)[1:]
        assert describe_frames(error)[0][0] == "<module>"
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        assert frame.f_locals["epoch"] == 2


def test_values_are_released_when_a_call_returns(notebook):
    setup = """
        import weakref
        class Model: pass
        def use_model():
            model = Model()
            for part in [model]: return weakref.ref(part)
    """
    restart_with(notebook, setup)
    cell = """
        model = Model()
        references = [use_model(), weakref.ref(model)]
        del model
        freed = not any(reference() for reference in references)
    """
    run_cell(notebook, cell)
    assert notebook.variables["freed"] is True


FIRST_RUN_CASES = {
    "arguments_are_released_after_each_call": """
        class Model:
            def __del__(self): print("released")
        def fit(model): print("fit")
        def run(): return [fit(Model()), print("between"), fit(model=Model())]
    """,
    "generator_is_closed_before_its_enclosing_block": """
        def query():
            try: yield from range(3)
            finally: print("cursor closed")
        def find(divisor):
            try:
                for row in query(): return row / divisor
            finally: print("connection closed")
        def run():
            find(1)
            find(0)
    """,
    "dataframe_query_reads_a_comprehension_target": """
        import pandas as pd
        table, limit = pd.DataFrame({"a": range(4)}), 0
        def run():
            sizes = [len(table.query("a > @limit")) for limit in (1, 2)]
            print(sizes)
    """,
    "frame_has_no_internal_variables": """
        import inspect
        def list_names(a=1): print(dir())
        def list_values(a=1): print(dict(inspect.currentframe().f_locals))
        def run(): list_names(), list_values()
    """,
}


@pytest.mark.parametrize("setup", FIRST_RUN_CASES.values(), ids=FIRST_RUN_CASES)
def test_first_run_has_the_output_of_a_plain_run(notebook, capsys, monkeypatch, setup):
    monkeypatch.setenv("NBCHECKPOINT_CACHE_CALLS", "none")  # The cache has its own references.
    notebook.store = Store.for_directory(notebook.store.root.parent)
    restart_with(notebook, setup)
    cell = "try: run()\nexcept ZeroDivisionError: pass"
    notebook.execute(cell)
    expected = capsys.readouterr().out
    assert run_cell(notebook, cell).error is None
    assert capsys.readouterr().out == expected


def test_short_calls_stop_being_recorded(notebook):
    setup = """
        import sys
        def is_copy():
            for _ in range(1): pass
            return sys._getframe().f_code.co_freevars != ()
    """
    restart_with(notebook, setup)
    run_cell(notebook, "copies = []\nfor _ in range(5000): copies.append(is_copy())")
    assert notebook.variables["copies"][0]
    assert sum(notebook.variables["copies"]) < 1000


def test_secret_in_a_local_variable_is_not_stored_in_plain_text(notebook):
    setup = """
        def log_in():
            password = "Zx81Qw".swapcase() + "Lk55Vb7Ty".swapcase()
            for page in range(2):
                print(page)
            return password[-3:]
    """
    restart_with(notebook, setup)
    assert isinstance(run_cell(notebook, "end = log_in()", pause_after=1).error, CheckpointPaused)
    files = [path for path in notebook.store.root.rglob("*") if path.is_file()]
    assert not [path for path in files if b"zX81qWlK55vB7tY" in path.read_bytes()]
    restart_with(notebook, setup)
    assert run_cell(notebook, "end = log_in()").execution.resumed_position
    assert notebook.variables["end"] == "7tY"
