"""Tensors on an accelerator keep their layout and their shared storage.

The cases run on CUDA where it is available, and always on CPU tensors that are treated as remote.
"""

import warnings
import weakref

import pytest
import torch

from nbcheckpoint.serialization.adapters import torch as adapters
from nbcheckpoint.serialization.capture import CaptureRequest
from nbcheckpoint.serialization.object_graph import compute_aliasing_digest
from nbcheckpoint.serialization.reconstruction import torch as reconstruction
from tests.unit.serialization.samples import build_graph

VIEWS = {
    "slice": lambda base: base[1:3],
    "column": lambda base: base[:, 2],
    "transposed": lambda base: base.T,
    "element": lambda base: base[2, 1],
    "expanded": lambda base: base[1].expand(3, -1),
    "bytes": lambda base: base.view(torch.uint8)[1, 3:9],
    "windows": lambda base: base.unfold(0, 2, 1),
}


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request, monkeypatch):
    if request.param == "cpu":
        for module in (adapters, reconstruction):
            monkeypatch.setattr(module, "is_on_host", lambda _: False)
    return request.param


@pytest.fixture
def run_and_restore(load_request):
    """Return a function that runs `body` after `setup`, and returns that and a hit's namespace."""

    def run_and_restore(setup, body):
        namespace = setup()
        graphs = {name: build_graph(value) for name, value in namespace.items()}
        assigned = body(**namespace) or {}
        restored = setup()
        load_request(CaptureRequest(assigned, graphs), restored).apply_to_scopes([])
        return namespace | assigned, restored

    return run_and_restore


def make_matrix(device, row_count=4, dtype=torch.float32):
    return torch.arange(row_count * 6, device=device).to(dtype).reshape(row_count, 6)


def assert_same_after_write(expected, restored):
    for namespace in (expected, restored):
        namespace["base"].mul_(3)
    for name, tensor in expected.items():
        assert torch.equal(restored[name], tensor), name
        assert restored[name].stride() == tensor.stride(), name
        assert restored[name].device == tensor.device, name


@pytest.mark.parametrize("row_count", [4, 40_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_results_share_their_storage(run_and_restore, device, row_count, dtype):
    def create_views():
        base = make_matrix(device, row_count, dtype)
        return {name: view(base) for name, view in VIEWS.items()} | {"base": base}

    assert_same_after_write(*run_and_restore(dict, create_views))


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_result_is_a_view_of_the_live_input(run_and_restore, device, view):
    namespaces = run_and_restore(
        lambda: {"base": make_matrix(device)}, lambda base: {"view": view(base.add_(1))}
    )
    assert_same_after_write(*namespaces)


def test_a_hit_changes_an_input_in_place(load_request, device):
    base, live = make_matrix(device), make_matrix(device)
    graphs = {"base": build_graph(base)}
    base[1] = -1
    row = live[1]
    load_request(CaptureRequest({}, graphs), {"base": live}).apply_to_scopes([])
    assert row.tolist() == [-1] * 6


def test_separate_results_have_separate_storages(run_and_restore, device):
    _, restored = run_and_restore(
        dict, lambda: {name: make_matrix(device, 20_000) for name in ("first", "second")}
    )
    assert restored["first"].untyped_storage() is not restored["second"].untyped_storage()
    assert restored["first"].untyped_storage().nbytes() == restored["first"].nbytes


def test_a_slice_is_saved_without_the_rest_of_its_storage(run_and_restore, device):
    _, restored = run_and_restore(dict, lambda: {"row": make_matrix(device, 1000)[7]})
    assert restored["row"].tolist() == list(range(42, 48))
    assert restored["row"].untyped_storage().nbytes() == 6 * 4


def test_sharing_between_inputs_is_part_of_the_key(device):
    base = make_matrix(device)
    digests = [
        compute_aliasing_digest({"base": build_graph(base), "row": build_graph(row)})
        for row in (base[1], base[1].clone())
    ]
    assert digests[0] != digests[1]


def test_memory_format_is_restored_and_part_of_the_key(run_and_restore, device):
    def create_images():
        return {"images": torch.arange(480_000.0, device=device).reshape(2, 3, 200, 400)}

    def convert_images(images):
        return {"converted": images.to(memory_format=torch.channels_last)}

    expected, restored = run_and_restore(create_images, convert_images)
    assert restored["converted"].is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(restored["converted"], expected["converted"])
    images, converted = (build_graph(restored[name]).fingerprint for name in expected)
    assert images != converted
    assert converted == build_graph(expected["converted"]).fingerprint


def test_adjacent_parts_of_a_storage_stay_in_one_block(run_and_restore, device):
    _, restored = run_and_restore(dict, lambda: {"rows": list(make_matrix(device))})
    assert len({row.untyped_storage().data_ptr() for row in restored["rows"]}) == 1
    assert torch.equal(torch.stack(restored["rows"]), make_matrix(device))


def test_a_recurrent_module_keeps_its_flat_weights(run_and_restore, device):
    expected, restored = run_and_restore(
        dict, lambda: {"model": torch.nn.LSTM(6, 5, num_layers=2).to(device)}
    )
    with warnings.catch_warnings(action="error"):
        output, _ = restored["model"](make_matrix(device))
    assert torch.equal(output, expected["model"](make_matrix(device))[0])


def test_a_graph_does_not_keep_replaced_memory_alive(device):
    parameter = torch.nn.Parameter(make_matrix(device))
    get_storage = weakref.ref(parameter.untyped_storage())
    graph = build_graph(parameter)
    parameter.data = parameter.data.double()
    assert get_storage() is None
    assert len(graph.find_mutations()) == 1


def test_an_input_is_hashed_without_a_copy_on_the_host(device, monkeypatch):
    for module in (adapters, reconstruction):
        monkeypatch.delattr(module, "convert_to_array")
    model = torch.nn.Linear(300, 200).to(device)
    graph = build_graph(model)
    assert (graph.unreadable_reason, graph.find_mutations()) == (None, [])
    model.weight.data[199, 299] += 1  # This does not change the tensor's version counter.
    assert [mutation.node for mutation in graph.find_mutations()] == [model.weight]
    assert build_graph(model).fingerprint != graph.fingerprint
