import builtins

import pytest

from nbcheckpoint.errors import CheckpointPaused
from tests.unit.resume.harness import SUM_LOOP, run_cell

LOOP_FORMS = {
    "for": SUM_LOOP,
    "while": "total = x = 0\nwhile x < 4:\n    total += x\n    print(x)\n    x += 1",
    "generator": "total = 0\nfor x in (y for y in range(4)):\n    total += x\n    print(x)",
    "comprehension": "values = [print(x) or x for x in range(4)]\ntotal = sum(values)",
    "handler": """
        total = 0
        for x in range(4):
            try:
                total += x
                raise ValueError(x)
            except ValueError as error:
                print(error)
                continue
    """,
}


@pytest.mark.parametrize("source", LOOP_FORMS.values(), ids=LOOP_FORMS)
def test_paused_loop_resumes_without_repeating_items(notebook, capsys, source):
    assert isinstance(run_cell(notebook, source, pause_after=2).error, CheckpointPaused)
    notebook.restart()
    outcome = run_cell(notebook, source)
    assert outcome.error is None
    assert outcome.execution.resumed_position.startswith("item 3")
    assert notebook.variables["total"] == 6
    assert capsys.readouterr().out.split() == ["0", "1", "2", "3"]


def test_internal_names_are_removed(notebook):
    run_cell(notebook, SUM_LOOP, pause_after=1)
    run_cell(notebook, SUM_LOOP)
    assert not [name for name in (*notebook.variables, *vars(builtins)) if "nbcheckpoint" in name]


def test_cell_that_clears_its_namespace_is_uncacheable(notebook):
    outcome = run_cell(notebook, "globals().clear()\nx = 1")
    assert outcome.error is None
    assert (
        outcome.execution.latest_checkpoint.manifest.uncacheable_reason
        == "it deletes all variables"
    )
