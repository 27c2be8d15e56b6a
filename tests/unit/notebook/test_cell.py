import ast

import pytest
from IPython.core.inputtransformer2 import TransformerManager

from nbcheckpoint.notebook.cell import derive_default_name, normalize_code, unwrap_magics


def test_hit_restores_variables_and_replays_outputs(shell, run_cell):
    source = "%%checkpoint fit\nx = [1]\nprint('fitting')\nx * 2"
    assert "fit: saved x" in run_cell(source)
    del shell.user_ns["x"]
    output = run_cell(source)
    assert "fit: restored x" in output and "fitting" in output and "[1, 1]" in output
    assert shell.user_ns["x"] == [1]


def test_miss_states_its_reason_except_on_the_first_run(run_cell):
    source = "%%checkpoint\nx = rate"
    run_cell("rate = 1")
    assert "ran because" not in run_cell(source)
    run_cell("rate = 2")
    assert "ran because `rate` changed" in run_cell(source)


@pytest.mark.parametrize(
    "source",
    [
        "%%checkpoint fit\nx = 1 / 0",
        "%%checkpoint fit\n%%capture\nx = 1 / 0",
        "%%checkpoint fit --require x > 1\nx = 1",
    ],
)
def test_failed_cell_is_not_saved(run_cell, source):
    for _ in range(2):
        assert "fit: failed after" in run_cell(source)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("_, model = fit(data)", "model"),
        ("def helper():\n    local = 1\nresult = helper()", "result"),
        ("print([row for row in table])", "table"),
        ("print(1)", "cell"),
    ],
)
def test_default_name(source, expected):
    assert derive_default_name(ast.parse(source)) == expected


def test_normalized_code_ignores_comments_layout_and_prefixes():
    expected = normalize_code(ast.parse("x = 'a'"))
    assert normalize_code(ast.parse('x=(u"a")  # comment')) == expected
    assert normalize_code(ast.parse("x = 'b'")) != expected


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("%%capture out\n%%time\nx = 1", ["capture out", "time"]),
        ("%%bash\nls", []),
        ("%%time\nx = = 1", []),
    ],
)
def test_only_transparent_magics_are_unwrapped(source, expected):
    transform_cell = TransformerManager().transform_cell
    magics, code = unwrap_magics(ast.parse(transform_cell(source)), transform_cell)
    assert magics == expected
    assert (ast.unparse(code) == "x = 1") == bool(expected)


def test_load_prefers_a_complete_checkpoint_unless_given_an_id(run_cell, shell, session):
    cell = "%%checkpoint scores --every 1\nscores = []\nfor i in range(n):\n    scores.append(1 / (3 - i))"
    for count in (2, 9):
        run_cell(f"import nbcheckpoint\nn = {count}")
        run_cell(cell)
    (row,) = session.scope.select_rows()
    snapshot = max(row.versions, key=lambda version: version.path.name)
    assert shell.ev("len(nbcheckpoint.load('scores')['scores'])") == 2
    assert shell.ev(f"len(nbcheckpoint.load({snapshot.id!r})['scores'])") == 3
