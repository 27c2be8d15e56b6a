"""Generated notebook histories produce the same state with and without checkpoints.

For a long search: `DIFFERENTIAL_EXAMPLES=5000 pytest tests/integration/cells/test_differential.py`.
"""

import os

from generated_notebooks import (
    DifferentialRunner,
    autosaved_histories,
    function_histories,
    histories,
)
from hypothesis import HealthCheck, given, settings

EXAMPLE_COUNT = int(os.environ.get("DIFFERENTIAL_EXAMPLES", "30"))


def compare_histories(directory, strategy, example_count, use_autocache=False):
    runner = DifferentialRunner(directory, use_autocache)

    @settings(
        max_examples=example_count,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(strategy)
    def check_history(history):
        runner.compare_history(history)

    try:
        check_history()
    finally:
        runner.close()
    print(f"{runner.hit_count} hits, {runner.resume_count} resumes")
    return runner


def test_checkpoints_produce_the_same_namespace_as_plain_python(tmp_path):
    runner = compare_histories(tmp_path, histories(), EXAMPLE_COUNT)
    assert runner.hit_count > EXAMPLE_COUNT, "too few hits were exercised"
    assert runner.resume_count > EXAMPLE_COUNT / 20, "too few resumes were exercised"


def test_autocache_produces_the_same_namespace_as_plain_python(tmp_path):
    runner = compare_histories(tmp_path, histories(), EXAMPLE_COUNT // 3, use_autocache=True)
    assert runner.hit_count > EXAMPLE_COUNT / 2, "too few hits were exercised"
    assert runner.resume_count, "no resume was exercised"


def test_loops_in_nested_functions_resume_like_plain_python(tmp_path):
    runner = compare_histories(tmp_path, function_histories(), EXAMPLE_COUNT // 2)
    assert runner.resume_count > EXAMPLE_COUNT / 4, "too few resumes were exercised"


def test_autosave_restores_the_namespace_after_a_crash_in_any_cell(tmp_path):
    runner = compare_histories(tmp_path, autosaved_histories(), EXAMPLE_COUNT // 3)
    assert runner.hit_count > EXAMPLE_COUNT / 2, "too few restores were exercised"
