"""The recipe in `docs/format.md`, and the stored metadata, agree with NumPy and with zarr."""

import json
import re
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import zarr
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

import nbcheckpoint
from nbcheckpoint.serialization import shared_memory
from nbcheckpoint.storage import arrays
from nbcheckpoint.storage.catalog import list_rows

from .factories import save_arrays

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")

FORMAT_PAGE = (Path(__file__).parents[3] / "docs/format.md").read_text()
RECIPE = re.search(r"```python\n(import json\nimport pickle\n.*?)```", FORMAT_PAGE, re.DOTALL)[1]
SPECIAL_DTYPES = [
    *map(np.dtype, ["g", "G", ">g", "V3", "S3", ">U2", ">M8[ms]", ml_dtypes.bfloat16]),
    np.dtype(">i4", metadata={"unit": "m"}),
    np.dtype([("a", "<i4"), ("b", [("text", "S2"), ("time", "M8[s]")])]),
    np.dtype([("a", ">i4"), ("b", "<f8")]),
    np.dtype([("a", "u1"), ("b", "f8")], align=True),
    np.dtype([("a", "f4", (2,)), (("title", "b"), "g")]),
]
SCALAR_DTYPES = (
    numpy_strategies.scalar_dtypes()
    | numpy_strategies.byte_string_dtypes()
    | numpy_strategies.unicode_string_dtypes()
)
FIELD_DTYPES = st.lists(SCALAR_DTYPES, min_size=1, max_size=3)
DTYPES = (
    SCALAR_DTYPES
    | st.builds(
        lambda dtypes, align: np.dtype([("", dtype) for dtype in dtypes], align=align),
        FIELD_DTYPES,
        st.booleans(),
    )
    | st.sampled_from(SPECIAL_DTYPES)
)
LAYOUTS = {
    "C": lambda array: array,
    "F": lambda array: array.copy(order="F"),
    "reversed": lambda array: array[::-1] if array.ndim else array,
}


def create_array(dtype, shape):
    """Return an array whose elements are distinct where `dtype` allows."""
    numbers = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    array = np.zeros(shape, dtype)
    if dtype.names:
        for name in dtype.names:
            array[name] = create_array(dtype[name].base, array[name].shape)
    elif dtype.type is np.void:
        array.reshape(-1).view(np.uint8)[:: dtype.itemsize] = numbers.ravel()
    else:
        array[...] = numbers.astype(dtype)
    return array


def assert_identical(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.dtype.metadata == expected.dtype.metadata
    assert np.array_equal(actual, expected)


def test_recipe_returns_every_array(store, monkeypatch):
    monkeypatch.setattr(shared_memory, "MIN_OUT_OF_BAND_BYTES", 1)

    def check_recipe(dtype, shape, layout, chunk_bytes):
        monkeypatch.setattr(arrays, "CHUNK_BYTES", chunk_bytes)
        array = LAYOUTS[layout](create_array(dtype, shape))
        with warnings.catch_warnings(action="error"):
            nbcheckpoint.save("x", array=array)
        checkpoint = list_rows(store)[-1].current
        assert len(checkpoint.manifest.arrays) == 1
        namespace = {"directory": checkpoint.path}
        exec(RECIPE, namespace)
        assert_identical(namespace["values"]["array"], array)
        assert_identical(nbcheckpoint.load("x")["array"], array)

    for dtype in SPECIAL_DTYPES:
        check_recipe = example(dtype, (3, 5), "F", 40)(check_recipe)
    shapes = numpy_strategies.array_shapes(min_dims=0, max_dims=3, max_side=4)
    strategies = given(DTYPES, shapes, st.sampled_from(list(LAYOUTS)), st.integers(30, 400))
    settings(max_examples=40, derandomize=True, deadline=None, database=None)(
        strategies(check_recipe)
    )()


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(SCALAR_DTYPES | st.just(np.dtype("V3")))
def test_fast_path_names_the_same_data_type_as_zarr(dtype):
    array = np.zeros(2, dtype)
    metadata = json.loads(arrays.encode_metadata(array, arrays.choose_layout(array, "0.zarr")))
    assert metadata["data_type"] == zarr.dtype.parse_dtype(dtype, zarr_format=3).to_json(3)


@pytest.mark.parametrize("dtype", ["S3", "V3", "i4,f8", "S2,U2,M8[s]"])
def test_zarr_opens_an_array_with_its_dtype_and_shape(dtype):
    array = create_array(np.dtype(dtype), (3, 5))
    assert_identical(zarr.open(save_arrays(array).path / "0.zarr", mode="r")[...], array)


@pytest.mark.parametrize(
    ("order", "filenames"), [("C", ["c.0.0.0", "c.1.0.0"]), ("F", ["c.0.0.0", "c.0.0.1"])]
)
def test_layout_of_earlier_formats_with_an_axis_of_bytes_is_read(order, filenames):
    layout = {"path": "0.zarr", "dtype": "|S3", "shape": [2, 2], "order": order, "chunk": [1, 2, 3]}
    files = {f"0.zarr/{name}": (6, "") for name in filenames}
    assert arrays.validate_layout(layout, files) == list(files)
    [array] = arrays.allocate_arrays([layout])
    for chunk, content in zip(
        arrays.iter_chunks(array, layout), [b"aaabbb", b"cccddd"], strict=True
    ):
        chunk.view.reshape(-1)[:] = list(content)
    assert array.ravel(order).tolist() == [b"aaa", b"bbb", b"ccc", b"ddd"]
