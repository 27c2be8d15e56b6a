"""Attributes that a class's pickle leaves out are keyed, saved and patched."""

import datetime
import sqlite3

import pytest

from nbcheckpoint.errors import UnsupportedObjectError
from tests.unit.serialization.samples import (
    build_graph,
    compute_fingerprint,
    dump_value,
    repeat_mutations,
    round_trip,
)


class LabeledDate(datetime.date):
    def set_label(self, label):
        self._label = label
        return self


class Model:
    def __init__(self, **attributes):
        self.weight = 1
        vars(self).update(attributes)

    def __getstate__(self):
        return {"weight": self.weight, "history": []}


def clamp_gradient(gradient):
    return gradient.clamp(-1, 1)


def record_step(optimizer, *_):
    optimizer.steps.append(optimizer._scale)


def create_optimizer(scale):
    import torch

    class ScaledSGD(torch.optim.SGD):
        def __init__(self):
            super().__init__([torch.ones(1, requires_grad=True)], lr=0.1)
            self._scale = scale
            self.steps = []

    optimizer = ScaledSGD()
    optimizer.register_step_post_hook(record_step)
    return optimizer


def test_attribute_of_a_subclass_is_keyed_saved_and_patched():
    first, second = (LabeledDate(2020, 1, 1).set_label(label) for label in "ab")
    assert compute_fingerprint(first) != compute_fingerprint(second)
    assert round_trip(first)._label == "a"
    target = round_trip(first)
    repeat_mutations(lambda date: date.set_label("c"), first, target)
    assert target._label == "c"


def test_attributes_that_own_getstate_omits_or_resets_are_saved():
    assert vars(round_trip(Model(history=[3], cache=2))) == {
        "weight": 1,
        "history": [3],
        "cache": 2,
    }


def test_own_getstate_applies_if_an_omitted_attribute_cannot_be_pickled():
    connection = sqlite3.connect(":memory:")
    values = [Model(connection=connection, is_open=True), LabeledDate(2020, 1, 1).set_label("a")]
    model, date = round_trip(values)
    connection.close()
    assert (vars(model), date._label) == ({"weight": 1, "history": []}, "a")


def test_credential_that_own_getstate_omits_is_not_stored():
    assert b"hunter2" not in b"".join(dump_value(Model(password="hunter2")).chunks)


def test_optimizer_subclass_keeps_its_attributes_and_hooks():
    optimizer = round_trip(create_optimizer(5))
    optimizer.step()
    assert optimizer.steps == [5]
    fingerprint = compute_fingerprint(optimizer)
    optimizer._scale = 6
    assert compute_fingerprint(optimizer) != fingerprint


def test_attributes_of_the_library_add_no_nodes():
    import torch

    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1)
    node_count = len(build_graph(optimizer).nodes)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step()
    graph = build_graph(optimizer)
    assert len(graph.nodes) == node_count
    assert graph.get_node_index(optimizer._optimizer_step_pre_hooks) is None


def test_tensor_hook_is_saved_with_its_handle():
    import torch

    weight = torch.ones(1, requires_grad=True)
    weight, handle = round_trip((weight, weight.register_hook(clamp_gradient)))
    (weight * 50).sum().backward()
    assert weight.grad.item() == 1
    handle.remove()
    (weight * 50).sum().backward()
    assert weight.grad.item() == 51


def test_tensor_hook_is_patched():
    import torch

    original, target = (torch.ones(1, requires_grad=True) for _ in range(2))
    repeat_mutations(lambda tensor: tensor.register_hook(clamp_gradient), original, target)
    (target * 50).sum().backward()
    assert target.grad.item() == 1


def test_new_hook_does_not_replace_a_restored_one(monkeypatch):
    import torch
    from torch.utils.hooks import RemovableHandle

    module = torch.nn.Identity()
    hook_id = module.register_forward_hook(lambda _module, _inputs, output: output + 1).id
    monkeypatch.setattr(RemovableHandle, "next_id", hook_id)  # as in a new process
    restored = round_trip(module)
    restored.register_forward_hook(lambda _module, _inputs, output: output * 10)
    assert restored(1) == 20


def test_attribute_that_is_set_on_an_image_is_saved_and_patched():
    from PIL import Image

    original, target = (Image.new("L", (1, 1)) for _ in range(2))
    repeat_mutations(lambda image: setattr(image, "caption", "cat"), original, target)
    assert (round_trip(original).caption, target.caption) == ("cat", "cat")


def test_unpicklable_attribute_that_is_set_on_a_library_object_is_left_out():
    import torch

    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.1)
    optimizer.batches, optimizer.notes = (batch for batch in range(2)), [optimizer, "first"]
    restored = round_trip(optimizer)
    assert restored.notes == [restored, "first"]
    assert not hasattr(restored, "batches")


def test_unpicklable_attribute_of_a_subclass_is_not_left_out():
    optimizer = create_optimizer(5)
    optimizer._scale = (batch for batch in range(2))
    with pytest.raises(UnsupportedObjectError, match="generator"):
        dump_value(optimizer)
