"""An adoption lasts until the cell has saved progress."""

import pytest

from nbcheckpoint.storage.adoption import has_adoption_request
from tests.unit.resume.harness import adopt_latest, run_cell

SETUP = "import math; items = list(range(5)); seen = []"
LOOP = """
    roots = []
    for x in items:
        roots.append(math.isqrt(x))
        print(x)
"""
EDITED_LOOP = LOOP.replace("print(x)", "print(x, end='\\n')")


def is_adoption_pending(notebook):
    return has_adoption_request(notebook.store, notebook.context.notebook, "cell")


@pytest.fixture(autouse=True)
def adopt_paused_run(notebook):
    notebook.execute(SETUP)
    adopt_latest(notebook, run_cell(notebook, LOOP, pause_after=2))
    notebook.restart()


@pytest.mark.parametrize("partial_setup", ["", "items = list(range(5))", "import math"])
def test_running_the_cell_before_its_setup_keeps_the_adoption(notebook, capsys, partial_setup):
    notebook.execute(partial_setup)
    assert "not defined" in str(run_cell(notebook, EDITED_LOOP).error)
    assert is_adoption_pending(notebook)
    notebook.execute(SETUP)
    notebook.execute("import math; math = type('Math', (), {'isqrt': lambda x: -x})")
    assert run_cell(notebook, EDITED_LOOP).error is None
    assert notebook.variables["roots"] == [0, 1, -2, -3, -4]
    assert not is_adoption_pending(notebook)


def test_a_later_snapshot_ends_the_adoption(notebook):
    notebook.execute(SETUP)
    run_cell(notebook, EDITED_LOOP, pause_after=1)
    assert not is_adoption_pending(notebook)


def test_a_refusal_ends_the_adoption(notebook):
    notebook.execute(SETUP)
    assert "cannot adopt" in str(run_cell(notebook, "roots = -1").error)
    assert run_cell(notebook, "roots = -1").error is None
