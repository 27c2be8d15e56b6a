"""Versions can be told apart by their inputs, their results and their code."""

import json

import pytest

from nbcheckpoint.management.commands import CommandContext, run_command
from tests.unit.cache.harness import notebook  # noqa: F401  A fixture.

CODE = "rows = len(data)\nscore = alpha * rows"


@pytest.fixture
def show_cell(notebook, tmp_path, capsys):  # noqa: F811
    def show_cell(*options):
        run_command(["show", "cell", *options], CommandContext(tmp_path), "nbcheckpoint")
        return capsys.readouterr().out

    return show_cell


def test_differing_inputs_and_results_are_tabulated(notebook, show_cell):  # noqa: F811
    ids = []
    for alpha, length in ((0.25, 100), (0.5, 100), (0.25, 200)):
        notebook.execute(f"alpha = {alpha}; data = list(range({length}))")
        ids.append(notebook.save(CODE).id)
    comparison = json.loads(show_cell("--json"))[0]["comparison"]
    assert comparison["versions"] == [
        {"id": ids[2], "inputs": {"alpha": "0.25", "data": "#2"}, "results": {"rows": "200", "score": "50.0"}},
        {"id": ids[1], "inputs": {"alpha": "0.5", "data": "#1"}, "results": {"rows": "100", "score": "50.0"}},
        {"id": ids[0], "inputs": {"alpha": "0.25", "data": "#1"}, "results": {"rows": "100", "score": "25.0"}},
    ]  # fmt: skip
    assert "alpha = 0.5" in show_cell()


def test_code_of_another_version_is_shown_as_a_diff(notebook, show_cell):  # noqa: F811
    notebook.execute("alpha = 1; data = [1]")
    old_id = notebook.save(CODE).id
    notebook.save(CODE + " + 1")
    assert (
        f"Code of {old_id}, as changes\n   rows = len(data)\n"
        "  -score = alpha * rows + 1\n  +score = alpha * rows"
    ) in show_cell()


def test_only_short_unchanged_values_without_secrets_are_stored(notebook):  # noqa: F811
    token = "ghp_" + "a1B2c3" * 6
    notebook.execute(
        f"name = 'ridge'; grid = [1, (2, None)]; text = 'x' * 70; huge = 10**5000; log = [];"
        f"password = pwd = 'hunter2'; code = 'Wm47ttRx9bb3Kd21'; header = 'Bearer {token}'; login = dict(password='hunter2!x')"
    )
    checkpoint = notebook.save(
        "log.append(1); n = len([name, grid, text, huge, password, pwd, code, header, login])"
    )
    assert checkpoint.manifest.input_values == {"name": "'ridge'", "grid": "[1, (2, None)]"}
