"""A seeded generator in native code, whose state can be neither read nor saved."""

import pytest
from kernel_pair import RerunCase

OPENCV_SETUP = "import cv2, numpy as np; cv2.setRNGSeed({})"
POLARS_SETUP = "import polars as pl; pl.set_random_seed(1); df = pl.DataFrame({'a': range(99)})"


@pytest.fixture(autouse=True, scope="module")
def randomize_seeds(kernels):
    """Leave the shared kernels with different generator states."""
    yield
    for kernel in (kernels.first, kernels.second):
        kernel.run("import cv2, os, polars\ncv2.setRNGSeed(os.getpid())")
        kernel.run("polars.set_random_seed(os.getpid())")
        kernels.reset(kernel, kernels.directory)


@pytest.mark.parametrize(
    ("setup", "draw"),
    [
        (OPENCV_SETUP.format(1), "cv2.randu(np.zeros(2), 0, 1).tolist()"),
        (POLARS_SETUP, "df.sample(3)['a'].to_list()"),
    ],
    ids=["OpenCV", "polars"],
)
def test_cell_that_draws_runs_every_time(kernels, setup, draw):
    case = RerunCase(setup, f"y = {draw}", f"(y, {draw})", reason="draws from the seeded generator")
    kernels.assert_misses(case, same_value=True)


def test_cell_with_its_own_seed_argument_hits(kernels):
    kernels.assert_hits(RerunCase(POLARS_SETUP, "y = df.sample(3, seed=0)['a'].to_list()", "y"))


def test_seed_is_an_input_of_code_that_reaches_the_library(kernels):
    first, second = map(OPENCV_SETUP.format, (1, 2))
    body = "y = cv2.mean(np.ones(2))"
    case = RerunCase(first, body, "y", new_setup=second, reason="the configuration of cv2")
    kernels.assert_misses(case, same_value=True)


LIBRARY_SETUP = """
    os.makedirs('libs/dice-1.dist-info')
    Path('libs/dice-1.dist-info/RECORD').write_text('dice/__init__.py,,')
    os.makedirs('libs/dice')
    Path('libs/dice/__init__.py').write_text('''
    import numpy as np
    __version__ = "1"
    _generator = np.random.RandomState(0)
    def seed(value): _generator.seed(value)
    def roll(): return _generator.randint(10**9)
    ''')
"""
IMPORT_LIBRARY = "import sys; sys.path.append('libs'); import dice\n"


@pytest.mark.parametrize(
    ("setup", "reason"),
    [("dice.seed(1)", "may draw from the seeded generator of dice"), ("", "the seed of dice")],
    ids=["seeded before both runs", "seeded before the second run"],
)
def test_cell_that_reaches_a_seeded_library_runs(kernels, setup, reason):
    case = RerunCase(
        IMPORT_LIBRARY + setup,
        "y = dice.roll()",
        "(y, dice.roll())",
        new_setup=IMPORT_LIBRARY + "dice.seed(1)",
        file_setup=LIBRARY_SETUP,
        reason=reason,
    )
    kernels.assert_misses(case, same_value=True)
