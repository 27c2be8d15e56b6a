"""The overhead of autosave compared with a plain kernel: `python benchmarks/autosave.py`.

With `--kishu` it measures kishu instead, which must be installed and takes much longer.
"""

import json
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from kernel_timing import FLUSH_CELL, print_row, start_notebook
from notebook_driver import Notebook

TOOL = "kishu" if "--kishu" in sys.argv else "autosave"
SETUP_CELLS = {
    "plain": "%unload_ext nbcheckpoint",
    "autosave": "%checkpoints autosave on",
    # The two variables tell kishu that there is no server to ask for the notebook.
    "kishu": """
        %unload_ext nbcheckpoint
        import os, kishu
        os.environ.update(TEST_NOTEBOOK_PATH="analysis.ipynb", ENV_KISHU_TEST_MODE="1")
        kishu.init_kishu()
    """,
}
NAMESPACE_CELLS = [
    "import numpy as np, pandas as pd; rng = np.random.default_rng(0)",
    "big = rng.random(125_000_000); df = pd.DataFrame(rng.random((12_500_000, 10)))",
    "globals().update({f'v{n}': [n, str(n)] if n % 2 else np.arange(n) for n in range(1000)})",
    "x = 0",
]
# Each entry is a cell, its repeat count, and the target overhead in milliseconds.
CELLS = [("1 + 1", 40, 10), ("x += 1", 40, 10), ("df.head()", 7, 150)]

ANALYSIS_CELLS = """
import numpy as np, pandas as pd, matplotlib.pyplot as plt
from sklearn.cluster import KMeans
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import classification_report, roc_auc_score
from sklearn.model_selection import GridSearchCV, cross_val_score, train_test_split
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits
threadpool_limits(1)

rng, n = np.random.default_rng(0), 500_000
pd.DataFrame({
    **{f"f{k}": rng.normal(size=n).round(4) for k in range(16)},
    "city": rng.choice(["Oslo", "Lima", "Pune", "Graz"], n), "customer": rng.integers(0, 40_000, n),
    "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 700, n), "D"),
}).to_csv("orders.csv", index=False)

orders = pd.read_csv("orders.csv", parse_dates=["day"])

orders.head()

orders.describe()

orders["city"].value_counts()

orders["late"] = orders.f0 * orders.f1 + orders.f2 + rng.normal(size=n) > 0.5

orders["month"] = orders.day.dt.month

customers = orders.groupby("customer").agg(visits=("f0", "size"), spent=("f3", "sum"))

data = orders.merge(customers, on="customer")

fig, ax = plt.subplots()
data.groupby("month").late.mean().plot(ax=ax);

features = [name for name in data if name[0] == "f"] + ["visits", "spent", "month"]
data[features].corr()

X_train, X_test, y_train, y_test = train_test_split(data[features], data.late, random_state=0)

scaler = StandardScaler().fit(X_train)
linear = LogisticRegression().fit(scaler.transform(X_train), y_train)

def auc(model, X):
    return roc_auc_score(y_test, model.predict_proba(X)[:, 1])
scores = {"linear": auc(linear, scaler.transform(X_test))}

forest = RandomForestClassifier(50, max_depth=10, max_samples=0.25, random_state=0)
forest.fit(X_train, y_train);

scores["forest"] = auc(forest, X_test)

grid = {"learning_rate": [0.05, 0.2], "max_leaf_nodes": [15, 63]}
search = GridSearchCV(HistGradientBoostingClassifier(), grid, cv=2).fit(X_train, y_train)

scores["boosting"] = auc(search, X_test)
print(classification_report(y_test, search.predict(X_test)))

folds = cross_val_score(search.best_estimator_, X_train, y_train, cv=3)

customers["segment"] = KMeans(6, n_init=10, random_state=0).fit_predict(customers)

pd.Series(forest.feature_importances_, features).plot.barh();

scores
""".strip().split("\n\n")


@contextmanager
def start_kernel(tool: str) -> Iterator[Notebook]:
    with start_notebook() as nb:
        empty = {"cells": [], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}
        (nb.directory / nb.name).write_text(json.dumps(empty))
        nb.run(SETUP_CELLS[tool])
        yield nb


def time_cell_with_autosave(nb: Notebook, cell: str) -> float:
    start = time.perf_counter()
    text = nb.run(cell).text
    assert "autosave:" not in text or "saved" in text, text
    assert "not save" not in text, text
    return time.perf_counter() - start


def measure_single_cells() -> None:
    print_row("cell, with 2 GB and 1,000 variables", "plain, ms", f"{TOOL}, ms", "added", "target")
    with start_kernel("plain") as plain_kernel, start_kernel(TOOL) as tool_kernel:
        for cell in (*NAMESPACE_CELLS, FLUSH_CELL):
            plain_kernel.run(cell), tool_kernel.run(cell)
        for cell, repeat_count, target in CELLS:
            count = repeat_count if TOOL == "autosave" else 3
            samples = [
                [time_cell_with_autosave(nb, cell) for nb in (plain_kernel, tool_kernel)]
                for _ in range(count)
            ]
            plain_time, tool_time = (
                1000 * statistics.median(column) for column in zip(*samples, strict=True)
            )
            print_row(
                f"`{cell}`",
                f"{plain_time:.1f}",
                f"{tool_time:.1f}",
                f"{tool_time - plain_time:.1f}",
                f"under {target}",
            )


def measure_analysis() -> None:
    """Time the analysis. Both kernels run each cell concurrently, and so under the same load."""
    with (
        start_kernel("plain") as plain_kernel,
        start_kernel(TOOL) as tool_kernel,
        ThreadPoolExecutor(2) as pool,
    ):
        samples = [
            list(pool.map(time_cell_with_autosave, (plain_kernel, tool_kernel), [cell] * 2))
            for cell in ANALYSIS_CELLS
        ]
    plain_time, tool_time = map(sum, zip(*samples, strict=True))
    print_row("notebook", "plain, s", f"{TOOL}, s", "added", "target")
    print_row(
        f"{len(ANALYSIS_CELLS)} cells",
        f"{plain_time:.1f}",
        f"{tool_time:.1f}",
        f"{tool_time / plain_time - 1:.1%}",
        "under 2.5%",
    )


if __name__ == "__main__":
    measure_single_cells()
    measure_analysis()
