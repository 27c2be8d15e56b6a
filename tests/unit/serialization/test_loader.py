"""Loading a checkpoint and applying it reproduces the captured run."""

import numpy as np
import pytest

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization.capture import CaptureRequest
from nbcheckpoint.serialization.scopes import UNBOUND
from tests.unit.serialization.samples import Hashed, build_graph


def make_mutation_request(role="input_graphs"):
    """Return the request of a run that appends to `rows[0]`, aliases it and deletes `old`."""
    rows = [[1]]
    graphs = {"rows": build_graph(rows)}
    rows[0].append(2)
    return CaptureRequest({"first": rows[0], "old": UNBOUND}, **{role: graphs})


@pytest.mark.parametrize("role", ["input_graphs", "ignored_graphs"])
def test_linked_values_patch_and_alias_the_live_input(load_request, role):
    row = [1]
    namespace = {"rows": [row], "old": 0}
    loaded = load_request(make_mutation_request(role), namespace)
    assert namespace == {"rows": [[1]], "old": 0}
    loaded.apply_to_scopes([])
    assert namespace == {"rows": [[1, 2]], "first": [1, 2]}
    assert namespace["first"] is namespace["rows"][0] is row


def test_standalone_values_need_no_input(load_request):
    namespace = {"stale": 0}
    load_request(make_mutation_request(), namespace, is_linked=False).apply_to_scopes(["stale"])
    assert namespace == {"rows": [[1, 2]], "first": [1, 2]}
    assert namespace["first"] is namespace["rows"][0]


def test_mutated_ignored_input_of_another_structure_is_overwritten_in_place(load_request):
    rows = [{}, {}]
    namespace = {"rows": rows}
    load_request(make_mutation_request("ignored_graphs"), namespace).apply_to_scopes([])
    assert namespace["rows"] is rows
    assert rows == [[1, 2]]


def test_aliased_ignored_input_of_another_structure_is_refused(load_request):
    rows = [[1]]
    request = CaptureRequest({"first": rows[0]}, ignored_graphs={"rows": build_graph(rows)})
    with pytest.raises(UnsupportedObjectError, match="the ignored `rows`"):
        load_request(request, {"rows": []})


def test_set_is_rehashed_after_its_keys_are_patched(load_request):
    key = Hashed(a=1)
    graphs = {"key": build_graph(key)}
    key.a = 2
    namespace = {"key": Hashed(a=1)}
    load_request(CaptureRequest({"keys": {key}}, graphs), namespace).apply_to_scopes([])
    assert namespace["key"].a == 2
    assert namespace["key"] in namespace["keys"]


def test_large_array_is_loaded_out_of_band(load_request):
    array = np.arange(100_000)
    loaded = load_request(CaptureRequest({"array": array}), {})
    assert loaded.state.array_indexes == {"values.joblib": [0]}
    assert np.array_equal(loaded.values["array"], array)
