import ast

import numpy as np
import pytest
from matplotlib.figure import Figure

from nbcheckpoint.cells.triage import CellTriage, Workload, estimate_workload
from nbcheckpoint.storage.speed_log import SpeedLog
from nbcheckpoint.storage.store import Store

LARGE_ARRAY = np.broadcast_to(0.0, 10**9)  # It has 8 bytes of memory.


@pytest.fixture
def namespace():
    return {
        "np": np,
        "large": LARGE_ARRAY,
        "rows": [1, 2],
        "count": 3,
        "helper": lambda: print(),
        "double": lambda x: 2 * x,
        "small": np.ones(9),
    }


@pytest.fixture
def create_triage(tmp_path, namespace):
    return lambda: CellTriage(namespace, SpeedLog(Store(tmp_path / "store")))


def forecast_cell(triage, source, cell_id=""):
    return triage.forecast_cell(ast.parse(source), source, cell_id)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch\nx = large.shape[0] + 1", Workload.TRIVIAL),
        ("print(len(large), sum(rows))\nrows.append(large[0])", Workload.TRIVIAL),
        ("def f(x):\n    while x: x = helper()", Workload.TRIVIAL),
        ("squares = [i * i for i in range(10)]", Workload.TRIVIAL),
        ("double(small[:3].mean())", Workload.TRIVIAL),
        ("large.mean()", Workload.UNKNOWN),
        ("sum(large)", Workload.UNKNOWN),
        ("large @ large", Workload.UNKNOWN),
        ("sum(i for i in range(100_000_000))", Workload.LIKELY_SLOW),
        ("[i + j for i in range(1000) for j in range(1000)]", Workload.LIKELY_SLOW),
        ("helper()", Workload.LIKELY_SLOW),
        ("def len(x): ...\nlen(rows)", Workload.LIKELY_SLOW),
        ("model.fit(large)", Workload.LIKELY_SLOW),
    ],
)
def test_workload_is_estimated_from_the_syntax(namespace, source, expected):
    assert estimate_workload(ast.parse(source), namespace) is expected


@pytest.mark.parametrize("source", ["np.sort(large)", "model.fit(large)", "large * 2"])
def test_large_input_is_fingerprinted_only_after_a_slow_run(create_triage, source):
    triage = create_triage()
    forecast = forecast_cell(triage, source)
    assert not forecast.is_tracked
    triage.record_run(forecast, 5, is_slow=True)
    assert forecast_cell(create_triage(), source).is_tracked


def test_edited_slow_cell_is_tracked_until_it_is_fast(create_triage):
    triage = create_triage()
    triage.record_run(forecast_cell(triage, "np.sort(large)", "id"), 5, is_slow=True)
    forecast = forecast_cell(triage, "np.argsort(large)", "id")
    assert forecast.is_tracked
    triage.record_run(forecast, 0, is_slow=False)
    assert not forecast_cell(triage, "np.cumsum(large)", "id").is_tracked


def test_fast_cell_is_tracked_again_when_an_input_changes(create_triage, namespace):
    triage = create_triage()
    for source in ("np.ones(count)", "helper(count)"):
        triage.record_run(forecast_cell(triage, source), 0, is_slow=False)
    triage = create_triage()
    assert not forecast_cell(triage, "np.ones(count)").is_tracked
    assert forecast_cell(triage, "helper(count)").is_tracked  # It may have a loop to resume.
    namespace["count"] = 10**9
    assert forecast_cell(triage, "np.ones(count)").is_tracked


def test_fingerprints_of_fast_cells_are_limited_by_a_budget(create_triage, namespace):
    namespace["medium"] = np.broadcast_to(0.0, 10**7)
    triage = create_triage()
    forecast = forecast_cell(triage, "medium.mean()")
    assert forecast.is_tracked
    triage.record_run(forecast, 0, is_slow=False)
    assert not forecast_cell(triage, "medium.std()").is_tracked
    triage.record_run(forecast_cell(triage, "helper()"), 10, is_slow=True)
    assert forecast_cell(triage, "medium.std()").is_tracked


@pytest.mark.parametrize(("column_count", "is_tracked"), [(1, True), (3, False)])
def test_axes_count_as_large_inputs(create_triage, namespace, column_count, is_tracked):
    namespace["axes"] = Figure().subplots(1, column_count, squeeze=False)
    assert forecast_cell(create_triage(), "axes[0, 0].plot(rows)").is_tracked == is_tracked
