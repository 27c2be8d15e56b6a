"""Adapters for pint, statsmodels, SQLAlchemy, jax, XGBoost, Optuna and Beautiful Soup.

Each test imports its library, so that collecting the tests stays fast.
"""

import numpy as np
import pytest

from nbcheckpoint.errors import UnsupportedObjectError
from tests.unit.serialization.samples import (
    build_graph,
    compute_fingerprint,
    dump_value,
    repeat_mutations,
    round_trip,
)


def test_quantity_keeps_its_registry_and_its_definitions():
    import pint

    registry = pint.UnitRegistry()
    fingerprint = compute_fingerprint(registry)
    length = 2 * registry.kilometer
    assert compute_fingerprint(registry) == fingerprint
    registry.define("lap = 400 * meter")
    assert compute_fingerprint(registry) != fingerprint
    restored_registry, restored = round_trip((registry, length))
    assert (restored + 1 * restored_registry.lap).to("lap").magnitude == 6


def test_fitted_formula_predicts_with_its_stateful_transform():
    import pandas as pd
    import statsmodels.formula.api as smf

    frame = pd.DataFrame({"x": np.arange(1.0, 7), "y": [2.0, 3, 7, 8, 12, 11]})
    result = smf.ols("y ~ center(x)", frame).fit()
    new_rows = pd.DataFrame({"x": [10.0]})
    assert round_trip(result).predict(new_rows).tolist() == result.predict(new_rows).tolist()


def test_engine_is_keyed_by_its_url_and_its_file(tmp_path):
    import sqlalchemy

    first, same, other = (
        sqlalchemy.create_engine(f"sqlite:///{tmp_path}/{name}.db") for name in "aab"
    )
    first.connect().close()
    first.dispose()
    assert compute_fingerprint(first) == compute_fingerprint(same) != compute_fingerprint(other)
    assert build_graph(first).file_paths == {f"{tmp_path}/a.db", f"{tmp_path}/a.db-wal"}


def test_jitted_function_is_keyed_and_saved_with_its_options():
    import jax

    def repeat_values(values, count):
        return values.repeat(count)

    static, same = (jax.jit(repeat_values, static_argnames="count") for _ in range(2))
    assert compute_fingerprint(static) == compute_fingerprint(same)
    assert compute_fingerprint(static) != compute_fingerprint(jax.jit(repeat_values))
    assert round_trip(static).eval_shape(np.ones(2), count=3).shape == (6,)


def test_large_float8_array_keeps_its_dtype():
    import ml_dtypes

    restored = round_trip(np.full(300_000, 2, ml_dtypes.float8_e5m2))
    assert (restored.dtype, float(restored[-1])) == (ml_dtypes.float8_e5m2, 2)


def test_xgboost_matrix_is_keyed_and_saved_with_its_labels():
    import xgboost

    features = np.arange(6.0).reshape(3, 2)
    matrix, other = (xgboost.DMatrix(features, [0, 1, last], nthread=1) for last in (1, 0))
    restored = round_trip(matrix)
    assert restored.get_label().tolist() == [0, 1, 1]
    assert (
        compute_fingerprint(restored) == compute_fingerprint(matrix) != compute_fingerprint(other)
    )
    with pytest.raises(UnsupportedObjectError):
        dump_value(xgboost.QuantileDMatrix(features, nthread=1))


def test_only_an_explicit_study_name_is_part_of_the_key():
    import optuna

    original, target = optuna.create_study(), optuna.create_study()
    assert compute_fingerprint(original) == compute_fingerprint(target)
    first, second = (optuna.create_study(study_name=name) for name in "ab")
    assert compute_fingerprint(first) != compute_fingerprint(second)
    name = target.study_name
    repeat_mutations(lambda study: study.optimize(lambda _: 3, n_trials=1), original, target)
    assert optuna.load_study(study_name=name, storage=target._storage).best_value == 3


def test_study_in_an_in_memory_database_is_not_saved(tmp_path):
    import optuna

    in_memory = optuna.create_study(storage="sqlite://")
    with pytest.raises(UnsupportedObjectError, match="in memory"):
        dump_value(in_memory)
    assert "in memory" in str(build_graph(in_memory).unreadable_reason)
    on_disk = optuna.create_study(storage=f"sqlite:///{tmp_path}/study.db")
    on_disk.optimize(lambda _: 3, n_trials=1)
    assert round_trip(on_disk).best_value == 3


def test_element_stays_part_of_its_document():
    from bs4 import BeautifulSoup

    document = BeautifulSoup("<a>x</a><a>y</a>", "html.parser")
    restored, link = round_trip((document, document.a))
    link.decompose()
    assert str(restored) == "<a>y</a>"
