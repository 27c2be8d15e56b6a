"""Functions and classes that formats 1 and 2 stored on Python 3.13 are callable."""

import pytest

from tests.data import fixture_cells as cells
from tests.data.fixture_checks import assert_expressions, open_store

EXPECTED = {
    "square(3), add_two(1)": (9, 3),
    "model.describe(), type(model)(5).describe()": ("base:3", "base:5"),
}

pytestmark = pytest.mark.parametrize(
    "fixture_name", ["format_1_definitions", "format_2_definitions"]
)


@pytest.mark.parametrize("name", ["saved", "cell"])
@pytest.mark.parametrize(
    "statement",
    [
        "%checkpoints restore {}",
        "globals().update(__import__('nbcheckpoint').load('{}'))",
    ],
    ids=["restore", "load"],
)
def test_definitions_are_callable(nb, fixture_name, statement, name):
    open_store(nb, fixture_name)
    nb.run(statement.format(name))
    assert_expressions(nb, EXPECTED)


def test_adopted_cell_uses_the_live_class(nb, fixture_name):
    open_store(nb, fixture_name)
    nb.run(cells.SMALL_DEFINITIONS + "%checkpoints adopt cell")
    result = nb.run(cells.SMALL_DEFINITIONS_CELL)
    assert result.work == [], result.text
    assert_expressions(nb, EXPECTED | {"type(model) is Model": True})
