"""Adapters for polars."""

import sys
from types import ModuleType

import polars as pl
import pytest

from nbcheckpoint.errors import UnsupportedObjectError
from tests.unit.serialization.samples import (
    build_graph,
    compute_fingerprint,
    dump_value,
    load_value,
    repeat_mutations,
    round_trip,
)


def test_fingerprint_covers_values_nulls_names_and_dtypes():
    columns = [
        pl.Series("a", [1, 0]),
        pl.Series("a", [1, 2]),
        pl.Series("a", [1, None]),
        pl.Series("a", [None, 1]),
        pl.Series("^a$", [1, 0]),
        pl.Series("a", [1, 0], pl.UInt64),
    ]
    assert len(set(map(compute_fingerprint, columns))) == len(columns)


def test_fingerprint_is_independent_of_chunks_and_of_the_data_behind_nulls():
    chunked = pl.concat([pl.Series("a", [1]), pl.Series("a", [7]).scatter(0, None)], rechunk=False)
    assert compute_fingerprint(chunked) == compute_fingerprint(pl.Series("a", [1, None]))


def test_large_polars_frame_is_restored_exactly():
    numbers = pl.int_range(70_000, eager=True)
    frame = pl.DataFrame(
        {
            "sorted": numbers,
            "descending": numbers.cast(pl.Float32).sort(descending=True),
            "nan": numbers / numbers,
            "nulls": numbers.shift(),
            "datetime": numbers.cast(pl.Datetime("ms", "Europe/Oslo")),
            "date": numbers.cast(pl.Date),
            "duration": numbers.cast(pl.Duration("ns")),
            "text": numbers.cast(pl.String),
            "long text": numbers.cast(pl.String) + "x" * 30,
            "category": (numbers % 3).cast(pl.String).cast(pl.Categorical),
            "list": numbers.reshape((-1, 1)).arr.to_list(),
        }
    )
    frame = frame.with_columns(masked=pl.when(pl.col("sorted") % 2 == 0).then("long text"))
    value = [frame, pl.concat([frame, frame])[5:], numbers]
    pickler = dump_value(value)
    assert len(pickler.out_of_band_arrays) >= 13
    restored = load_value(pickler)
    assert compute_fingerprint(restored) == compute_fingerprint(value)
    assert restored[0].flags == frame.flags


@pytest.mark.parametrize("name", ["", "*", "^a.*$"])
def test_large_polars_frame_keeps_special_column_names(name):
    frames = [pl.DataFrame({name: [item] * 70_000}) for item in (1, "a")]
    assert compute_fingerprint(round_trip(frames)) == compute_fingerprint(frames)


def test_patch_repeats_an_insertion():
    original, target = (pl.DataFrame({"a": [1]}) for _ in range(2))
    repeat_mutations(lambda frame: frame.insert_column(1, pl.Series("b", [2])), original, target)
    assert target.to_dicts() == [{"a": 1, "b": 2}]


def test_lazy_frame_depends_on_the_file_that_it_scans(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("a\n1\n")
    assert str(path) in build_graph(pl.scan_csv(path)).file_paths


def test_fingerprint_of_long_numeric_columns_depends_only_on_their_values():
    numbers = pl.int_range(30_000, eager=True)
    columns = [numbers, numbers.clone().scatter(29_999, 0), numbers.shift(), numbers.shift(-1)]
    frames = [pl.DataFrame({"a": a, "b": b}) for a in columns for b in columns]
    fingerprints = list(map(compute_fingerprint, frames))
    assert len(set(fingerprints)) == len(frames)
    chunked = [pl.concat([frame[:7], frame[7:]], rechunk=False) for frame in frames]
    assert list(map(compute_fingerprint, chunked)) == fingerprints


@pytest.fixture
def variables(monkeypatch):
    """The globals of a notebook that has imported polars."""
    notebook = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    exec("import polars as pl\nrate = 2\ndef scale(data): return data * rate", vars(notebook))
    return vars(notebook)


@pytest.mark.parametrize(
    "expression",
    [
        "pl.col('a').map_batches(lambda series: scale(series))",
        "pl.LazyFrame({'a': [1]}).select(pl.col('a').map_batches(scale))",
    ],
)
def test_plan_whose_function_uses_a_variable_is_not_saved(variables, expression):
    with pytest.raises(UnsupportedObjectError, match=r"uses `(rate|scale)`"):
        dump_value(eval(expression, variables))


def test_expression_whose_function_uses_only_modules_is_saved(variables):
    source = "pl.col('a').map_batches(lambda series: pl.Series([len(series)]), pl.Int64)"
    assert pl.DataFrame({"a": [7]}).select(round_trip(eval(source, variables))).item() == 1


def test_function_that_a_plan_has_by_name_is_an_input(variables):
    graph = build_graph(pl.LazyFrame({"a": [1]}).map_batches(variables["scale"]))
    assert ("__main__", ("rate",)) in graph.read_references
