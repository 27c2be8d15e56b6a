"""Adapters for pyarrow."""

import pyarrow as pa
from pyarrow import dataset

from tests.unit.serialization.samples import build_graph, compute_fingerprint


def test_fingerprint_is_independent_of_chunks_and_slices():
    columns = [["a", "b"], pa.chunked_array([["a"], ["b"]]), pa.array(["x", "a", "b", "y"])[1:3]]
    assert len({compute_fingerprint(pa.table({"text": column})) for column in columns}) == 1


def test_fingerprint_covers_values_nulls_and_the_schema():
    tables = [
        pa.table({"a": [1, 0]}),
        pa.table({"a": [1, 2]}),
        pa.table({"a": [1, None]}),
        pa.table({"b": [1, 0]}),
        pa.table({"a": [1, 0]}, metadata={"unit": "m"}),
        pa.table({"a": [1, 0]}).select([]),
        pa.table({"a": [1]}).select([]),
    ]
    assert len(set(map(compute_fingerprint, tables))) == len(tables)


def test_dataset_depends_on_its_files(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("a\n1\n")
    assert build_graph(dataset.dataset(tmp_path, format="csv")).file_paths == {str(path)}
