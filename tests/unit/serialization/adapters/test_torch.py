"""Adapters for torch."""

import pytest
import torch

from nbcheckpoint.serialization.adapters.registry import get_adapter
from tests.unit.serialization.samples import compute_fingerprint, repeat_mutations, round_trip


def test_fingerprint_covers_values_dtype_layout_and_gradient():
    with_gradient = torch.ones(2, requires_grad=True)
    with_gradient.sum().backward()
    tensors = [
        torch.ones(2),
        torch.zeros(2),
        torch.ones(2, dtype=torch.bfloat16),
        torch.ones(2).to_sparse(),
        torch.ones(2, requires_grad=True),
        with_gradient,
    ]
    assert len(set(map(compute_fingerprint, tensors))) == len(tensors)


def test_restored_view_shares_memory_with_its_base():
    tensor = torch.zeros(3)
    base, view = round_trip([tensor, tensor[1:]])
    base += 1
    assert view.tolist() == [1, 1]


def test_restored_result_raises_on_backward():
    result = torch.ones(2, requires_grad=True).sum()
    restored = round_trip(result)
    adapter = get_adapter(torch.Tensor)
    assert adapter.has_pending_backward(result)
    assert not adapter.has_pending_backward(restored)
    with pytest.raises(RuntimeError, match="without its autograd graph"):
        restored.backward()


def test_patch_writes_into_the_live_memory():
    target = torch.zeros(2)
    view = target[:1]
    repeat_mutations(lambda tensor: tensor.add_(5), torch.zeros(2), target)
    assert view.tolist() == [5]


def test_parametrized_module_is_restored():
    module = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2))
    assert round_trip(module).weight.equal(module.weight)
