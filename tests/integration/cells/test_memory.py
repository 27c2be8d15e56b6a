"""A large input is freed when the cell deletes or replaces it."""

import pytest
from kernel_pair import RerunCase, make_cell

SETUP = """
import numpy as np, sys, weakref
big = np.ones(5_000_000)
sys.big_reference = weakref.ref(big)
"""
CHECK = "freed = sys.big_reference() is None"


@pytest.mark.parametrize(
    ("setup", "body", "expression"),
    [
        ("", "y = big.sum()\ndel big", "y, 'big' in dir()"),
        ("", "big = big + 1", "big.sum()"),
        ("log = []; big = {'x': big, 'log': log}", "y = big['log']\ndel big\ny.append(1)", "log, y is log"),
        ("", "y = big[:2]\ndel big\ny += 1", "y.base[:3]"),
        ("alias = big", "big += 1\ndel big", "alias[0]"),
        ("alias = big; big = big[1:]", "y = big[:2]\ndel big", "np.shares_memory(y, alias)"),
    ],
    ids=["deleted", "replaced", "part survives", "view survives", "mutated", "base survives"],
)  # fmt: skip
def test_input_is_freed_as_in_a_plain_cell(kernels, setup, body, expression):
    expression = f"(freed, sys.big_reference() is None, {expression})"
    kernels.assert_hits(RerunCase(SETUP + setup, f"{body}\n{CHECK}", expression))


def test_resume_in_the_same_kernel_after_the_input_was_freed(kernels):
    nb = kernels.first
    kernels.reset(nb, kernels.create_directory())
    nb.run(SETUP + "from probe import fail_at, run_step; fail_at(3)")
    cell = make_cell(f"big = big + 1\n{CHECK}\nfor i in range(3): run_step()", "memory --every 1")
    assert nb.try_run(cell).error
    assert nb.run(cell).work == ["step"]
    assert nb.evaluate("(freed, float(big[0]))") == (True, 2.0)

    nb.run("fail_at(3)")
    cell = make_cell("for i in range(2): run_step()\nbig = big + 1\nrun_step()", "late --every 1")
    assert nb.try_run(cell).error
    nb.run(cell)
    assert nb.evaluate("type(big).__name__") == "ndarray"
