"""The process-wide state of libraries, as an input and as an effect of a cell."""

from typing import NamedTuple

import pytest
from kernel_pair import RerunCase, make_cell


class Setting(NamedTuple):
    imports: str
    assignment: str
    expression: str  # Its value depends on the setting.
    reason: str


PYPLOT = "import matplotlib.pyplot as plt"
SETTINGS = {
    "style": Setting(PYPLOT, "plt.style.use('ggplot')", "plt.plot([1])[0].get_color()", "matplotlib's style"),
    "style through pandas": Setting(
        "import pandas as pd, matplotlib", "matplotlib.rc('lines', linewidth=7)", "pd.Series([1]).plot().lines[0].get_lw()", "style"
    ),
    "pandas": Setting("import pandas as pd", "pd.options.future.infer_string = False", "str(pd.Series(['a']).dtype)", "pandas' options"),
    "pandas display": Setting(
        "import pandas as pd", "pd.set_option('display.float_format', lambda x: f'{x:.1f}')", "str(pd.Series([0.123]))", "display options"
    ),
    "polars": Setting("import polars as pl", "pl.Config.set_tbl_rows(2)", "str(pl.Series(range(9)))", "polars' options"),
    "NumPy errors": Setting("import numpy as np", "np.seterr(all='ignore')", "np.geterr()", "error handling"),
    "NumPy printing": Setting("import numpy as np", "np.set_printoptions(precision=2)", "str(np.ones(1) / 3)", "print options"),
    "scikit-learn": Setting(
        "import sklearn.preprocessing",
        "sklearn.set_config(transform_output='pandas')",
        "type(sklearn.preprocessing.StandardScaler().fit_transform([[1.0]])).__name__",
        "scikit-learn",
    ),
    "torch": Setting("import torch", "torch.set_default_dtype(torch.float64)", "str(torch.ones(1).dtype)", "torch"),
    "decimal": Setting("import decimal", "decimal.getcontext().prec = 3", "str(decimal.Decimal(1) / 3)", "decimal"),
    "warnings": Setting(
        "import warnings\ndef warn():\n try: warnings.warn('w')\n except UserWarning: return 1",
        "warnings.simplefilter('error', UserWarning)",
        "warn()",
        "warnings filters",
    ),
    "logging": Setting(
        "import logging", "logging.basicConfig(level=10, format='%(message)s!')",
        "[logging.root.level, *(handler.formatter._fmt for handler in logging.root.handlers)]", "logging",
    ),
}  # fmt: skip


@pytest.fixture(autouse=True)
def reset_kernels(kernels):
    """Leave the shared kernels with their default settings."""
    yield
    for kernel in (kernels.first, kernels.second):
        kernels.reset(kernel, kernels.directory)


@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
def test_changed_setting_causes_a_miss(kernels, setting):
    new_setup = f"{setting.imports}\n{setting.assignment}"
    body = f"y = {setting.expression}"
    kernels.assert_misses(RerunCase(setting.imports, body, "y", new_setup, reason=setting.reason))


@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
def test_hit_restores_a_setting(kernels, setting):
    kernels.assert_hits(RerunCase(setting.imports, setting.assignment, setting.expression))


@pytest.mark.parametrize(
    "body", ["y = datetime.datetime.fromtimestamp(0).hour", "y = arrow.get(0).to('local').hour"]
)
def test_time_zone_is_an_input_of_local_times(kernels, body):
    setup = "import arrow, datetime, os, time; os.environ['TZ'] = 'XXX{}'; time.tzset()"
    kernels.assert_misses(
        RerunCase(setup.format("+3"), body, "y", setup.format("-3"), reason="time zone")
    )


def test_unread_settings_are_no_inputs(kernels):
    setup = f"{PYPLOT}, numpy as np, pandas as pd, warnings\n"
    new_setup = setup + (
        "plt.style.use('ggplot'); pd.set_option('display.max_rows', 3)\n"
        "np.set_printoptions(precision=1); warnings.filterwarnings('ignore')"
    )
    kernels.assert_hits(RerunCase(setup, "y = int(pd.Series(np.ones(2)).sum())", "y", new_setup))


def test_cell_that_sets_a_style_first_hits_in_the_same_kernel(kernels):
    kernel = kernels.first
    kernels.reset(kernel, kernels.create_directory())
    cell = make_cell(f"{PYPLOT}\nplt.style.use('ggplot')\nplt.plot([1]);", "styled")
    assert [kernel.run(cell).work for _ in range(2)] == [["ran"], []]


def test_assignment_of_the_current_value_is_not_lost(kernels):
    assignment = "pd.set_option('display.max_rows', 3)"
    setup = "import pandas as pd\n"
    case = RerunCase(setup + assignment, assignment, "pd.options.display.max_rows", setup)
    kernels.assert_misses(case, same_value=True)


def test_step_depends_on_a_setting(kernels):
    kernel = kernels.first
    kernels.reset(kernel, kernels.create_directory())
    kernel.run(
        "import decimal, nbcheckpoint\n"
        "@nbcheckpoint.step\n"
        "def divide_one(n): return str(decimal.Decimal(1) / n)\n"
        "y = []\n"
        "for precision in (2, 2, 2, 3):\n"
        "    decimal.getcontext().prec = precision\n"
        "    y += [divide_one(3), divide_one(7)]"
    )
    assert kernel.evaluate("y[-4:]") == ["0.33", "0.14", "0.333", "0.143"]


KEEP_FIGURES = f"{PYPLOT}; plt.close('all'); plt.switch_backend('agg')\n"


def test_open_figures(nb):
    title_cell = make_cell("plt.title('added')", "title")
    plot_cell = make_cell("plt.figure(); plt.plot([1, 2]);", "plot")
    nb.run(KEEP_FIGURES)
    nb.run(title_cell)
    nb.run("plt.close()")
    assert [nb.run(plot_cell).work for _ in range(2)] == [["ran"], []]
    assert nb.evaluate("len(plt.get_fignums())") == 2
    for _ in range(2):
        result = nb.run(title_cell)
        assert result.work == ["ran"]
        assert "left open" in result.text
    assert nb.evaluate("(plt.gca().get_title(), len(plt.gca().lines))") == ("added", 1)


def test_resume_and_autosave_restore_settings(nb):
    cell = (
        "%%checkpoint thirds --every 1\n"
        "decimal.getcontext().prec = 2\n"
        "y = []\n"
        "with decimal.localcontext(prec=3):\n"
        "    decimal.getcontext().rounding = decimal.ROUND_UP\n"
        "    for index in range(3):\n"
        "        work(index)\n"
        "        y.append(str(decimal.Decimal(1) / 3))\n"
    )
    nb.run("import decimal")
    nb.crash_at("2", cell)
    nb.run("import decimal")
    assert nb.run(cell).work == ["2"]
    expression = "(y, str(decimal.Decimal(1) / 3))"
    assert nb.evaluate(expression) == (["0.334"] * 3, "0.33")
    nb.run("%checkpoints autosave on")
    nb.run("decimal.getcontext().prec = 4")
    nb.start()
    nb.run("%checkpoints restore")
    assert nb.evaluate(expression) == (["0.334"] * 3, "0.3333")
