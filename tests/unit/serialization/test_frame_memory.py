"""A hit leaves pandas objects and arrays sharing memory as the run did."""

import numpy as np
import pandas as pd
import pytest

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization.capture import Capture, CaptureRequest
from nbcheckpoint.serialization.object_graph import compute_aliasing_digest
from nbcheckpoint.serialization.secrets import SecretRegistry
from tests.unit.serialization.samples import build_graph

FRAME = "df = pd.DataFrame({'a': [1.0, 2.0], 'b': [3.0, 4.0]})"
ON_ARRAY = "array = np.arange(4.0).reshape(2, 2); df = pd.DataFrame(array, copy=False)"
OBJECTS = "items = np.array([1, 'a', None, 2.5], object)"
VALUES = "values = df.to_numpy()"
WRITE = "df.iloc[0, 0] = 9"
SERIES = {
    "NumPy": ("[1, 2]", "9"),
    "masked": ("[1, None], dtype='Int64'", "9"),
    "dates": ("pd.to_datetime(['2020', '2021'])", "pd.Timestamp('2000')"),
    "categories": ("['a', 'b'], dtype='category'", "'b'"),
    "Arrow": ("['a', 'b']", "'z'"),
    "objects": ("['a', 2], dtype=object", "'z'"),
}

# The setup, the cell, and the code that follows it.
CASES = {
    "both are outputs": ("", f"{FRAME}; {VALUES}", WRITE),
    "view of an input": (FRAME, VALUES, WRITE),
    "column of an input": (FRAME, "values = df['b'].to_numpy()", "df.iloc[0, 1] = 9"),
    "view of one column and frame of another": (
        FRAME,
        "y = df['b'].to_numpy(); X = df.drop(columns='b')",
        "df.iloc[0, 1] = 9",
    ),
    "frame on an output": ("", ON_ARRAY, f"array[1] = 7; {WRITE}"),
    "frame on an input": ("x = np.zeros(2)", "s = pd.Series(x, copy=False)", "x[0] = 1; s[1] = 2"),
    "two frames on one array": (
        "",
        f"{ON_ARRAY}; other = pd.DataFrame(array, copy=False); del array",
        WRITE,
    ),
    "write reaches an unread view": (f"{FRAME}; {VALUES}", WRITE, "df.iloc[1, 1] = 8"),
    "write reaches an unread base": (ON_ARRAY, WRITE, "array[1] = 7"),
    "write through the array": (ON_ARRAY, "array[0] = 9; total = df.sum()", "array[1] = 7"),
    "write to a read view": (f"{FRAME}; {VALUES}", f"{WRITE}; total = values.sum()", WRITE + "0"),
    "write and a new view": (FRAME, f"{WRITE}; {VALUES}", "df.iloc[1, 1] = 8"),
    "new column": (ON_ARRAY, "df['c'] = 1", "array[1] = 7; df.iloc[0, 0] = 5"),
    "view of a new column": (FRAME, "df['c'] = 1; c = df['c'].values", "df.iloc[0, 2] = 5"),
    "replaced column": (f"{FRAME}; {VALUES}", "df['a'] = 5.0", f"{WRITE}; df.iloc[0, 1] = 8"),
    "written and replaced": (f"{FRAME}; {VALUES}", f"{WRITE}; df['a'] = 5.0", WRITE + "0"),
    "viewed, written and replaced": (FRAME, f"{VALUES}; {WRITE}; df['a'] = 5.0", WRITE + "0"),
    "copy on write": (f"{FRAME}; {VALUES}; head = df.head()[:]; other = df[:]", WRITE, ""),
    "write that bypasses copying": (f"{FRAME}; a = df['a']", "a.array[0] = 9", ""),
    "slice of outputs": ("", f"{FRAME}; {VALUES}; a = df['a']", f"a[1] = 7; {WRITE}"),
    "slice of an input": (FRAME, f"{VALUES}; a = df['a']", f"{WRITE}; a[1] = 7"),
    "slice of a patched input": (
        f"{FRAME}; df['c'] = 0.0",
        "df['a'] = 5.0; b = df['b']; values = b.values",
        "df.iloc[0, 1] = 9; b[1] = 7",
    ),
    "slice protects an unread view": (f"{FRAME}; {VALUES}", "a = df['a']", WRITE),
    "index protects an unread view": (f"{FRAME}; {VALUES}", "index = pd.Index(df['a'])", WRITE),
    "index protects a new view": (FRAME, f"indexed = df.set_index('a'); {VALUES}", WRITE),
    "index of dates": (
        "s = pd.Series(pd.to_datetime(['2020', '2021'])); values = s.values",
        "index = pd.Index(s)",
        "s[0] = pd.Timestamp('2000')",
    ),
    "own index": (f"{FRAME}; {VALUES}", "df.index = pd.Index(df['a'])", WRITE),
    "view of a range index": (FRAME, "rows = df.index.values; df['c'] = 1", WRITE),
    "swapped columns": (f"{FRAME}; {VALUES}", "df['a'], df['b'] = df['b'], df['a']", WRITE),
    "series on a column": (FRAME, "s = pd.Series(df['a'].values, copy=False)", WRITE),
    "slice protects an unread series": (
        f"{FRAME}; s = pd.Series(df['a'].values, copy=False)",
        "a = df['a']",
        WRITE,
    ),
    "index of an input": (FRAME, "indexed = df.set_index('a')", WRITE),
    "object view of an input": (OBJECTS, "tail = items[::-2]", "items[1] = 'b'"),
    "object views": ("", f"{OBJECTS}; tail = items[1:]", "items[1] = 'b'"),
    "overlapping object views": (
        "",
        f"{OBJECTS}; a, b = items[:3], items[2:]; del items",
        "b[0] = 7",
    ),
    "view inside its base": ("", f"{OBJECTS}; items[0] = [items[1:]]", "items[1] = 'b'"),
    "field view": (
        "",
        "rows = np.zeros(2, 'O,i8'); a, b = rows['f0'], rows['f1']",
        "rows[0] = 1, 2",
    ),
}
for kind, (data, item) in SERIES.items():
    series = f"s = pd.Series({data})"
    CASES[f"{kind} outputs"] = "", f"{series}; a = s.array", f"a[0] = {item}"
    CASES[f"{kind} array of an input"] = series, "a = s.array", f"a[0] = {item}"
    CASES[f"{kind} write"] = f"{series}; a = s.array", f"s[0] = {item}", f"a[1] = {item}"


def create_namespace(setup):
    namespace = {}
    exec(setup, {"np": np, "pd": pd}, namespace)
    return namespace


def run_cell(setup, cell):
    """Run `cell` after `setup`, and return the request that captures it."""
    namespace = create_namespace(setup)
    code = compile(cell, "<cell>", "exec")
    graphs = {name: build_graph(namespace[name]) for name in code.co_names if name in namespace}
    old_names = set(namespace)
    exec(code, {"np": np, "pd": pd}, namespace)
    assigned = {name: value for name, value in namespace.items() if name not in old_names}
    request = CaptureRequest(assigned, input_graphs=graphs)
    request.namespace = namespace  # The variables that `cell` does not read stay alive too.
    return request


def describe_variables(namespace):
    return {name: repr(value) for name, value in namespace.items()}


@pytest.mark.parametrize(("setup", "cell", "later_code"), CASES.values(), ids=CASES)
def test_hit_equals_the_run(load_request, setup, cell, later_code):
    namespace = create_namespace(setup)
    load_request(run_cell(setup, cell), namespace).apply_to_scopes([])
    assert describe_variables(namespace) == describe_variables(create_namespace(f"{setup}\n{cell}"))
    exec(later_code, {"np": np, "pd": pd}, namespace)
    expected = create_namespace(f"{setup}\n{cell}\n{later_code}")
    assert describe_variables(namespace) == describe_variables(expected)


def test_hit_does_not_write_to_a_frame_that_the_run_lacked(load_request):
    namespace = create_namespace(f"{FRAME}; other = df[:]")
    load_request(run_cell(FRAME, f"{WRITE}; {VALUES}"), namespace).apply_to_scopes([])
    assert namespace["other"].iloc[0, 0] == 1
    assert namespace["df"].iloc[0, 0] == namespace["values"][0, 0] == 9


def test_other_block_layout(load_request):
    setup = "df = pd.DataFrame({'a': [1.0, 2.0]}); df['b'] = [3.0, 4.0]"
    namespace = create_namespace(setup)
    load_request(run_cell(FRAME, f"{WRITE}; b = df['b'].values"), namespace).apply_to_scopes([])
    assert namespace["df"].to_numpy().tolist() == [[9, 3], [2, 4]]
    assert namespace["b"].tolist() == [3, 4]
    with pytest.raises(UnsupportedObjectError, match="laid out differently"):
        load_request(run_cell(FRAME, "last = df.to_numpy()"), create_namespace(setup))


def test_copy_on_write_sharing_needs_no_link():
    request = run_cell(FRAME, "a = df['a']; renamed = df.rename(columns=str.upper)")
    assert Capture(request, request.namespace, SecretRegistry({})).state.linked_inputs == []


def test_aliasing_digest_covers_a_frame_on_an_array():
    def compute_digest(setup):
        namespace = create_namespace(setup)
        return compute_aliasing_digest({name: build_graph(namespace[name]) for name in namespace})

    assert compute_digest(ON_ARRAY) != compute_digest(ON_ARRAY.replace("False", "True")) == ""
    assert compute_digest(f"{FRAME}; a = df['a']") == ""
