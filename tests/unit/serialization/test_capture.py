"""A capture selects the files, links and patches that reproduce a run."""

import json

import pytest

from nbcheckpoint.errors import ReasonCode
from nbcheckpoint.serialization.capture import Capture, CaptureRequest
from nbcheckpoint.serialization.mutations import ChangedNode
from nbcheckpoint.serialization.saved_state import ImportSource
from nbcheckpoint.serialization.scopes import UNBOUND
from nbcheckpoint.serialization.secrets import SecretRegistry
from tests.unit.serialization.samples import SECRET, Hashed, Slotted, build_graph


def capture_values(values, input_graphs=None, **options):
    request = CaptureRequest(values, input_graphs or {}, **options)
    return Capture(request, {}, SecretRegistry({"api_key": SECRET}))


def test_small_values_modules_and_deletions_need_no_pickle():
    capture = capture_values(
        {"a": [1], "module": json, "b": UNBOUND, "c": 2}, skipped_variables={"c"}
    )
    assert capture.data.files == {"values.json": [b'{"a": [1]}']}
    assert capture.state.imported_variables == {"module": ImportSource("json")}
    assert capture.state.unbound_variables == ["b"]
    assert [variable["name"] for variable in capture.variables] == ["a"]


@pytest.mark.parametrize("wrap", [lambda items: items, lambda items: Slotted(a=items)])
def test_aliased_containers_are_not_stored_as_json(wrap):
    shared = [1]
    assert list(capture_values({"a": shared, "b": wrap(shared)}).data.files) == ["values.joblib"]


def test_text_with_a_secret_is_not_stored_as_json():
    assert list(capture_values({"a": SECRET}).data.files) == ["values.joblib"]


def test_result_is_linked_only_if_it_holds_an_instance_from_an_input():
    items = [Slotted(a=1)]
    graphs = {"items": build_graph(items)}
    for result, file_count in ((Slotted(a=2), 1), (items[0], 2)):
        assert len(capture_values({"result": [result]}, graphs).data.files) == file_count


def test_mutated_nodes_are_recorded_by_index():
    items = [[], []]
    graphs = {"items": build_graph(items)}
    items[1].append(1)
    capture = capture_values({}, graphs, include_tables=True)
    assert capture.state.mutated_inputs == capture.state.linked_inputs == ["items"]
    assert capture.changed_nodes == {"items": [ChangedNode(2, False)]}


def test_unpicklable_variable_is_reported_but_allows_hits():
    capture = capture_values({"rows": (n for n in ()), "count": 1})
    assert list(capture.unsaved_messages) == capture.state.lost_variables == ["rows"]
    assert capture.uncacheable_reason is None


def test_frozenset_of_mutated_keys_is_uncacheable():
    keys = [Hashed(a=1)]
    graphs = {"<call>.keys": build_graph(keys)}
    keys[0].a = 2
    reason = capture_values({"result": frozenset(keys)}, graphs).uncacheable_reason
    assert reason.message == (
        "it changes `keys`, which cannot be saved (a frozenset has keys that are changed in place)"
    )


def test_value_with_an_irreplaceable_secret_is_uncacheable():
    capture = capture_values({"buffer": bytearray(SECRET.encode())})
    assert capture.uncacheable_reason.code is ReasonCode.HOLDS_SECRET
