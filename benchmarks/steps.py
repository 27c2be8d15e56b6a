"""Times `@step` and joblib.Memory, and `map` over many items. Each run is a new process."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernel_timing import print_row

TOOLS = ("nbcheckpoint", "joblib")
THRESHOLD = 0.5
# Each value is a title, the number of timed calls, and the number of calls stored beforehand.
CALLS = {
    "number": ("A number, returning a dict", 300, 0),
    "among many": ("The same among 10,000 stored calls", 300, 10_000),
    "dict": ("A dict, returning a tuple", 300, 0),
    "dataclass": ("A dataclass, returning another", 100, 0),
    "array": ("A small array, returning another", 100, 0),
    "frame": ("A small DataFrame, returning another", 50, 0),
    "large": ("A 100 MB array, returning another", 3, 0),
    "method": ("A method of an object with a fitted forest", 30, 0),
}
MAPS = [
    ("number", 10_000, "numbers"),
    ("number", 100_000, "numbers"),
    ("dict", 10_000, "dicts, returning tuples"),
    ("shared", 1000, "items that share an 800 MB array"),
]


@dataclass
class Point:
    x: int
    name: str


class Model:
    def __init__(self) -> None:
        import numpy as np
        from sklearn.ensemble import RandomForestClassifier

        data = np.random.default_rng(0).random((500, 5))
        self.forest = RandomForestClassifier(20, random_state=0).fit(data, data[:, 0] > THRESHOLD)

    def predict(self, x: float) -> Any:
        return self.forest.predict([[x] * 5])


def classify_frame(frame: int, model: str = "small") -> dict[str, Any]:
    return {"frame": frame, "label": "cat" if abs(frame) % 7 > THRESHOLD else "dog", "model": model}


def measure_review(review: dict[str, Any]) -> tuple[int, int]:
    return review["id"], len(review["text"])


def move_point(point: Point) -> Point:
    return Point(point.x + 1, point.name)


def double_values(data: Any) -> Any:
    return data * 2


def get_weight(index: int) -> float:
    return float(WEIGHTS[index])


def create_workload(workload_name: str) -> tuple[Callable[..., Any], Callable[[int], list[Any]]]:
    """Return the function to cache, and a function that returns the arguments of its nth call."""
    global WEIGHTS
    if workload_name in ("number", "among many"):
        return classify_frame, lambda n: [n]
    if workload_name == "dict":
        return measure_review, lambda n: [{"id": n, "text": f"review {n}"}]
    if workload_name == "dataclass":
        return move_point, lambda n: [Point(n, "a")]
    if workload_name == "method":
        model = Model()
        return Model.predict, lambda n: [model, n / 100]
    if workload_name == "frame":
        import pandas as pd

        return double_values, lambda n: [pd.DataFrame({"a": range(n, n + 100), "b": ["x"] * 100})]
    import numpy as np

    if workload_name == "shared":
        WEIGHTS = np.ones(100_000_000)
        return get_weight, lambda n: [n]
    size = 12_500_000 if workload_name == "large" else 100
    return double_values, lambda n: [np.random.default_rng(n).random(size)]


def time_calls(tool: str, workload_name: str, first: str, count: str) -> float:
    """Return the median duration of `count` calls, in seconds."""
    function, arguments = create_workload(workload_name)
    if tool == "joblib":
        import joblib

        function = joblib.Memory("joblib", verbose=0).cache(function)
    else:
        import nbcheckpoint

        function = nbcheckpoint.step(function)
    times = []
    for call_arguments in map(arguments, range(int(first), int(first) + int(count))):
        start = time.perf_counter()
        function(*call_arguments)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def time_map(workload_name: str, count: str) -> float:
    import nbcheckpoint

    function, arguments = create_workload(workload_name)
    map_ = nbcheckpoint.map  # Imports the implementation before the timer starts.
    items = [arguments(n)[0] for n in range(int(count))]
    start = time.perf_counter()
    results = map_(function, items)
    seconds = time.perf_counter() - start
    assert results == [function(item) for item in items]
    return seconds


def run_in_subprocess(directory: str, *arguments: object) -> Any:
    command = [sys.executable, __file__, *map(str, arguments)]
    env = {**os.environ, "JUPYTER_DATA_DIR": directory}
    process = subprocess.run(command, cwd=directory, env=env, capture_output=True, text=True)
    assert not process.returncode, process.stderr
    return json.loads(process.stdout)


def main() -> None:
    print_row("A call with", "Miss, µs", "joblib.Memory", "Hit, µs", "joblib.Memory")
    for workload_name, (title, count, stored_count) in CALLS.items():
        with tempfile.TemporaryDirectory() as directory:
            if stored_count:
                for tool in TOOLS:
                    run_in_subprocess(
                        directory, "time_calls", tool, workload_name, count, stored_count
                    )
            times = [
                run_in_subprocess(directory, "time_calls", tool, workload_name, 0, count)
                for tool in TOOLS * 2
            ]
        print_row(title, *(f"{1e6 * seconds:,.0f}" for seconds in times))
    print_row("map over", "All new, s", "All cached, s", "Files")
    for workload_name, count, title in MAPS:
        with tempfile.TemporaryDirectory() as directory:
            first, *later = (
                run_in_subprocess(directory, "time_map", workload_name, count) for _ in range(4)
            )
            files = sum(path.is_file() for path in Path(directory, ".nbcheckpoint").rglob("*"))
        print_row(f"{count:,} {title}", f"{first:.1f}", f"{statistics.median(later):.2f}", files)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
    else:
        main()
