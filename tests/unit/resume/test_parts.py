"""Resuming a run that has read only parts of a variable."""

import pytest

from nbcheckpoint.cache.load import CacheHit
from tests.unit.resume.harness import look_up_cell, run_cell

LOOP = "out = []\nfor x in items:\n    print(x)\n    out.append([config['tags'], x])\n"


def restart_with(notebook, **config):
    notebook.restart()
    notebook.variables.update(config=config, items=[0, 1, 2])


def test_run_resumes_after_another_key_changes(notebook, capsys):
    restart_with(notebook, tags=[1], title="a")
    run_cell(notebook, LOOP, pause_after=2)
    restart_with(notebook, title=["b"], tags=[1])
    assert run_cell(notebook, LOOP).execution.resumed_position.startswith("item 3")
    assert all(
        tags is notebook.variables["config"]["tags"] for tags, _ in notebook.variables["out"]
    )


@pytest.mark.parametrize(("title", "is_hit"), [("b", True), ("a", False)])
def test_use_after_the_resume_point_counts_the_current_object(notebook, title, is_hit):
    source = LOOP + "copy = dict(config)"
    restart_with(notebook, tags=[1], title="a")
    run_cell(notebook, source, pause_after=2)
    restart_with(notebook, tags=[1], title="b")
    assert run_cell(notebook, source).execution.resumed_position.startswith("item 3")
    restart_with(notebook, tags=[1], title=title)
    assert isinstance(look_up_cell(notebook, source), CacheHit) is is_hit


def test_part_that_was_first_mutated_after_the_snapshot_is_rolled_back(notebook):
    source = """
        for x in items:
            if x == 2:
                config["tags"].append(x)
                int(open("number").read())
    """
    restart_with(notebook, tags=[1])
    assert isinstance(run_cell(notebook, source, every_items=1).error, FileNotFoundError)
    with open("number", "w") as file:
        file.write("1")
    outcome = run_cell(notebook, source, every_items=1)
    assert outcome.execution.resumed_position.startswith("item 3")
    assert notebook.variables["config"] == {"tags": [1, 2]}
