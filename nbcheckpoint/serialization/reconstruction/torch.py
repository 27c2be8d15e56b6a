"""Reconstructors for torch tensors, modules and generators.

A tensor's data is stored as a NumPy array, so shared memory is preserved as it is for arrays.
"""

from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray
from torch.nn.utils import parametrize
from torch.utils.hooks import RemovableHandle

from nbcheckpoint.serialization.autograd_graphs import report_graph_node
from nbcheckpoint.serialization.pickle_names import reconstructor
from nbcheckpoint.serialization.reconstruction.containers import set_class_and_attributes
from nbcheckpoint.serialization.reconstruction.device_memory import (
    StorageMirror,
    find_memory_owner,
    get_mirror,
)

# `requires_grad`, `grad`, `__dict__` and, only if there are any, the dicts of hooks by attribute
type TensorAttributes = tuple[bool, Any, dict[str, Any], *tuple[dict[str, Any], ...]]

# torch derives this name from that of `_RestoredResult`.
RESTORED_NODE_NAME = "_RestoredResultBackward"


class TensorMemory:
    """A tensor's memory in NumPy's array interface. `Tensor.numpy` would prevent later resizing."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        element_size = tensor.element_size()
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * element_size for stride in tensor.stride()),
            "typestr": _get_numpy_dtype(tensor.dtype).str,
        }


@cache
def _get_numpy_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        return np.dtype(str(torch.empty(0, dtype=dtype, device="cpu").numpy().dtype))
    except TypeError:  # NumPy has no bfloat16 or float8.
        return np.dtype(f"i{dtype.itemsize}")


def convert_to_array(tensor: Any) -> NDArray[Any]:
    """Return the data of the dense `tensor` as an array, which shares its memory on the CPU."""
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), _get_numpy_dtype(tensor.dtype))
    return np.asarray(TensorMemory(tensor.detach().cpu().resolve_conj().resolve_neg()))


def is_on_host(tensor: Any) -> bool:
    """Return whether NumPy can address the memory of `tensor`."""
    return bool(tensor.is_cpu)


def get_memory_layout(tensor: Any) -> NDArray[Any]:
    """Return an array that shares memory with others exactly as the dense `tensor` does.

    For a tensor on an accelerator, the array is on its storage's mirror, and lacks the data.
    """
    if is_on_host(tensor) or not tensor.numel() or tensor.is_conj() or tensor.is_neg():
        return convert_to_array(tensor)
    element_size = tensor.element_size()
    return np.ndarray(
        tuple(tensor.shape),
        _get_numpy_dtype(tensor.dtype),
        np.asarray(get_mirror(tensor.untyped_storage())),
        tensor.storage_offset() * element_size,
        tuple(stride * element_size for stride in tensor.stride()),
    )


def read_shared_array(tensor: Any) -> NDArray[Any]:
    """Return `get_memory_layout(tensor)`, with the data of `tensor`."""
    array = get_memory_layout(tensor)
    if isinstance(find_memory_owner(array), StorageMirror):
        # `copy_` rejects a target with an expanded axis.
        distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())
        target = torch.from_numpy(array[*distinct, ...]).view(tensor.dtype)
        target.copy_(torch.Tensor.detach(tensor)[*distinct, ...])
    return array


def _convert_to_tensor(array: NDArray[Any], dtype: Any, device: str) -> Any:
    """Return `array` as a tensor. If it is a view of a tensor, the result shares that storage."""
    if not array.size:
        return torch.empty(array.shape, dtype=dtype, device=device)
    owner = find_memory_owner(array)
    strides = [stride // array.itemsize for stride in array.strides]
    if isinstance(owner, TensorMemory):
        storage = owner.tensor.untyped_storage()
        start_address = storage.data_ptr()
    elif isinstance(owner, StorageMirror):
        storage = owner.get_storage()
        start_address = byte_bounds(owner.memory)[0]
    else:
        tensor = torch.from_numpy(np.require(array, requirements="W")).view(dtype)
        return _move_with_strides(tensor, device)
    offset = (byte_bounds(array)[0] - start_address) // array.itemsize
    tensor = torch.empty(0, dtype=dtype, device=storage.device)
    return tensor.set_(storage, offset, array.shape, strides).to(device)


def _move_with_strides(tensor: Any, device: str) -> Any:
    """Return `tensor` on `device`. `Tensor.to` would close its gaps and copy expanded axes."""
    if device == "cpu":
        return tensor
    shape, strides = tensor.shape, tensor.stride()
    span = 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    return tensor.as_strided((span,), (1,)).to(device).as_strided(shape, strides).detach()


@reconstructor
def create_device_memory(data: NDArray[np.uint8], device: str) -> Any:
    """Create a tensor of the bytes `data` on `device`, of which other tensors become views."""
    return torch.empty(len(data), dtype=torch.uint8, device=device).copy_(torch.from_numpy(data))


@reconstructor
def create_tensor(cls: Any, array: NDArray[Any], dtype: Any, device: str) -> Any:
    """Create a leaf tensor of class `cls` on `device` from the data in `array`."""
    tensor = _convert_to_tensor(array, dtype, device)
    return tensor if cls is torch.Tensor else torch.Tensor._make_subclass(cls, tensor)


class _RestoredResult(torch.autograd.Function):  # type: ignore[misc]
    """A replacement for an unsaved autograd graph, through which backpropagation raises."""

    @staticmethod
    def forward(context: Any, tensor: Any, _leaf: Any) -> Any:
        context.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(*_: Any) -> Any:
        raise RuntimeError(
            "This tensor was restored from a checkpoint, without its autograd graph. "
            "If a cell computed it, run that cell again: it no longer uses that checkpoint. "
            "Otherwise call backward in the step that computes it."
        )


@reconstructor
def create_non_leaf_tensor(cls: Any, array: NDArray[Any], dtype: Any, device: str) -> Any:
    """Create a tensor as `create_tensor` does, with a `grad_fn` that raises `RuntimeError`."""
    with torch.enable_grad():
        tensor = create_tensor(cls, array, dtype, device).detach()
        tensor = _RestoredResult.apply(tensor, torch.zeros((), requires_grad=True))
    if tensor.grad_fn:
        report_graph_node(tensor.grad_fn)
    return tensor


@reconstructor
def set_tensor_attributes(tensor: Any, attributes: TensorAttributes) -> None:
    """Set the `__dict__` of `tensor` and, if it is a leaf, `requires_grad`, `grad` and hooks."""
    requires_grad, grad, instance_dict, *hook_tables = attributes
    if tensor.is_leaf:
        tensor.requires_grad_(requires_grad)
        tensor.grad = grad
        for name, hooks in chain.from_iterable(map(dict.items, hook_tables)):
            if getattr(tensor, name) is not hooks:
                setattr(tensor, name, hooks)
            reserve_hook_ids(tensor, max(hooks, default=-1))
    tensor.__dict__ = instance_dict


@reconstructor
def reserve_hook_ids(_owner: Any, last_id: int) -> None:
    """Keep new hooks from replacing the restored ones, whose IDs are at most `last_id`."""
    RemovableHandle.next_id = max(RemovableHandle.next_id, last_id + 1)


@reconstructor
def create_hook_owner(cls: Any, last_id: int) -> Any:
    """Create an empty module or optimizer of class `cls`, which has hook IDs up to `last_id`."""
    reserve_hook_ids(None, last_id)
    return cls.__new__(cls)


@reconstructor
def fill_tensor(
    target: Any,
    array: NDArray[Any],
    dtype: Any,
    device: str,
    replaces_memory: bool,
    attributes: TensorAttributes,
) -> None:
    """Set the data of `target` to `array`: as new memory if `replaces_memory`, else in place."""
    saved = _convert_to_tensor(array, dtype, device if replaces_memory else "cpu")
    if replaces_memory:
        target.grad = None
        target.data = saved
    elif 0 not in target.stride() or target.numel() < 2:  # An expanded view follows its base.
        with torch.inference_mode(target.is_inference()):
            target.detach().copy_(saved)
    set_tensor_attributes(target, attributes)


@reconstructor
def fill_tensor_memory(target: Any, saved: NDArray[Any]) -> None:
    """Copy `saved` into the current memory of `target`, if it has the same shape and dtype."""
    memory = convert_to_array(target)
    if (memory.shape, memory.dtype) == (saved.shape, saved.dtype):  # An ignored input may differ.
        np.copyto(memory, saved)


@reconstructor
def set_tensor_class_and_data(target: Any, cls: type, *arguments: Any) -> None:
    """Set the class of `target` to `cls`, and call `fill_tensor(target, *arguments)`."""
    target.__class__ = cls  # A lazy module's parameter changes its class on first use.
    fill_tensor(target, *arguments)


@reconstructor
def fill_parametrized_module(module: Any, saved: tuple[Any, Any, list[str]]) -> None:
    """Restore `module` from `saved`: its original class, its state and its parametrized names."""
    base, state, names = saved
    set_class_and_attributes(module, base, {})
    base.__setstate__(module, state)
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)


@reconstructor
def set_torch_generator_state(generator: Any, state: Any) -> None:
    """Set the `state` of the random number `generator`."""
    generator.set_state(state)
