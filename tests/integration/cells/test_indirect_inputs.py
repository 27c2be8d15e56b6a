"""Inputs that a cell reads indirectly: symlink targets, random states and results of magics."""

import pytest
from kernel_pair import RerunCase, make_cell, vary_files


def vary_seed(setup, body):
    return RerunCase(f"{setup}(1)", body, "y", new_setup=f"{setup}(2)", reason="random state")


CREATE_SYMLINK = "os.makedirs('run@@'); Path('latest').unlink(True); os.symlink('run@@', 'latest')"
# Python resolves a symbolic link by its absolute path.
SYMLINK_REASON = "/latest changed"
CASES = {
    "state of random": vary_seed("import random; random.seed", "y = random.getstate()[1][1]"),
    "state of NumPy": vary_seed("import numpy as np; np.random.seed", "y = np.random.get_state()[1][0]"),
    "seed of torch": vary_seed("import torch; torch.manual_seed", "y = torch.initial_seed()"),
    "resolved link": vary_files(CREATE_SYMLINK, "from pathlib import Path", "y = Path('latest').resolve().name", SYMLINK_REASON),
    "%env": RerunCase("%env MODE=1", "y = %env MODE", "y", new_setup="%env MODE=2", reason="$MODE"),
    "linecache": vary_files(
        "Path('a0').write_text('@@')", "import linecache; linecache.clearcache()", "y = linecache.getline('a' + str(0), 1)", "a0"
    ),
    "__import__": vary_files(
        "Path('helpers.py').write_text('def f(): return @@')", "", "y = __import__('helpers').f()", "helpers"
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_changed_input_causes_a_miss(kernels, case):
    kernels.assert_misses(case)


@pytest.mark.parametrize("name", CASES)
def test_unchanged_input_hits(kernels, name):
    case = CASES[name]
    kernels.assert_hits(
        RerunCase(case.setup, case.body, case.expression, file_setup=case.file_setup)
    )


def test_dynamic_import_makes_the_cell_uncacheable(kernels):
    case = RerunCase("name = 'os'", "y = __import__(name).sep", "y", reason="import_module")
    kernels.assert_misses(case, same_value=True)


def test_step_that_reads_the_random_state_depends_on_it(nb):
    nb.run(
        "import random, nbcheckpoint\n@nbcheckpoint.step\ndef f(n): return random.getstate()[1][n]"
    )
    assert (
        nb.evaluate("len({random.seed(seed) or f(n) for n in (1, 2, 3) for seed in (1, 2)})") == 6
    )


def test_cell_that_resets_the_namespace_is_not_cached(nb):
    cell = make_cell("%reset -f\nout = []\nfor n in range(2): out.append(n)")
    assert "it deletes all variables" in nb.run(cell).text
    nb.run("from probe import work; later = 1")
    assert nb.run(cell).work == ["ran"]
    assert nb.evaluate("(out, 'later' in dir())") == ([0, 1], False)
