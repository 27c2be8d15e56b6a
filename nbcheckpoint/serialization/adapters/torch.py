"""Adapters for torch tensors, modules and generators."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.nn.utils import parametrize

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization import reconstructors
from nbcheckpoint.serialization.adapter import (
    Adapter,
    ArrayCopy,
    ChangeToken,
    DependencyKind,
    DependencyRef,
    DescribedValueAdapter,
    ObjectDescription,
    Patch,
    RandomGeneratorAdapter,
    UnkeyedAttributesAdapter,
)
from nbcheckpoint.serialization.adapters.device_digest import compute_device_digest
from nbcheckpoint.serialization.adapters.numpy import describe_elements
from nbcheckpoint.serialization.autograd_graphs import report_graph_node
from nbcheckpoint.serialization.omitted_attributes import add_attributes
from nbcheckpoint.serialization.pickle_protocol import has_user_reduce
from nbcheckpoint.serialization.reconstruction.numpy import Array
from nbcheckpoint.serialization.reconstruction.torch import (
    RESTORED_NODE_NAME,
    TensorAttributes,
    TensorMemory,
    convert_to_array,
    get_memory_layout,
    is_on_host,
    read_shared_array,
)

_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


@dataclass
class _MemoryLocation:
    """The change token of a tensor. If it changes, views of the old memory keep the old data."""

    address: int
    strides: tuple[int, ...]
    memory: Array | None = field(compare=False)  # None unless it is on the CPU
    digest: Any = field(compare=False)


class _Elements(NamedTuple):
    """The `digest` of a dense tensor and, if it is on the CPU, an array on its `memory`."""

    memory: Array | None
    digest: Any


class TensorAdapter(Adapter):
    """An adapter for `Tensor` and its subclasses, such as `Parameter`."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        if not _is_dense(obj):
            return ObjectDescription((type(obj), _describe_non_dense(obj), _get_attributes(obj)))
        memory, digest = _read_elements(obj)
        location = ChangeToken(_MemoryLocation(obj.data_ptr(), obj.stride(), memory, digest))
        tensor_type = (
            type(obj),
            obj.dtype,
            tuple(obj.shape),
            str(obj.device),
            *_get_memory_format(obj),
        )
        hooks = [hook for name in _TENSOR_HOOKS for hook in (getattr(obj, name) or {}).values()]
        dependency_kind = DependencyKind.AUTOGRAD if obj.grad_fn else DependencyKind.NONE
        state = (digest, _get_attributes(obj), hooks, DependencyRef(dependency_kind, None))
        return ObjectDescription(state, (tensor_type, location))

    def reduce_object(self, obj: Any) -> Any:
        if not _is_dense(obj):
            return NotImplemented
        if not obj.is_leaf:
            report_graph_node(obj.grad_fn)
        return (
            reconstructors.create_tensor if obj.is_leaf else reconstructors.create_non_leaf_tensor,
            (type(obj), read_shared_array(obj), obj.dtype, str(obj.device)),
            _get_attributes(obj),
            None,
            None,
            reconstructors.set_tensor_attributes,
        )

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        if not _is_dense(obj):
            raise UnsupportedObjectError(f"a {obj.layout} tensor cannot be changed in place")
        array = read_shared_array(obj)
        state = (obj.dtype, str(obj.device), arguments_changed, _get_attributes(obj))
        if arguments_changed:
            return reconstructors.set_tensor_class_and_data, obj, (type(obj), array, *state)
        return reconstructors.fill_tensor, obj, (ArrayCopy(array), *state)

    def make_old_memory_patches(self, obj: Any, tokens: Sequence[Any]) -> list[Patch]:
        # The new data of `obj` may be a view of its old memory, and so may other tensors.
        location = tokens[0]
        owner = getattr(location.memory, "base", None)
        if not isinstance(owner, TensorMemory) or owner.tensor.data_ptr() != location.address:
            return []  # `resize_` frees the old memory.
        if describe_elements(location.memory) == location.digest:
            return []
        return [(reconstructors.fill_tensor_memory, obj, (ArrayCopy(location.memory),))]

    def get_memory_view(self, obj: Any) -> Array | None:
        return get_memory_layout(obj) if _is_dense(obj) else None

    def has_pending_backward(self, obj: Any) -> bool:
        worklist = [obj.grad_fn]
        visited = set()
        for node in worklist:
            if node is None or node in visited or _is_freed(node):
                continue
            if hasattr(node, "variable"):  # It accumulates the gradient of a leaf.
                return True
            visited.add(node)
            worklist += [next_node for next_node, _ in node.next_functions]
        return False


def _read_elements(tensor: Any) -> _Elements:
    """Hash the dense `tensor` on its own device."""
    if not is_on_host(tensor):
        return _Elements(None, compute_device_digest(tensor))
    array = convert_to_array(tensor)
    return _Elements(array, describe_elements(array))


def _is_dense(tensor: Any) -> bool:
    """Return whether the data of `tensor` is an ordinary strided block of memory."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return (
        not (tensor.is_quantized or tensor.is_meta or tensor.is_nested or is_wrapper)
        and tensor.layout == torch.strided
        and not torch.nn.parameter.is_lazy(tensor)
    )


def _get_memory_format(tensor: Any) -> tuple[str, ...]:
    """Return a marker if `tensor` is channels-last, which the results of operations inherit."""
    is_channels_last = (
        tensor.dim() in (4, 5) and not tensor.is_contiguous() and tensor.stride(1) == 1
    )
    return ("channels last",) if is_channels_last else ()


def _describe_non_dense(tensor: Any) -> Any:
    """Return a description of the data of a lazy, meta, quantized or sparse `tensor`."""
    if torch.nn.parameter.is_lazy(tensor):
        return "uninitialised"
    if tensor.is_meta:
        return tensor.dtype, tuple(tensor.shape)
    if tensor.is_quantized:
        digest = _read_elements(tensor.dequantize()).digest
        return tensor.dtype, tuple(tensor.shape), digest
    if tensor.layout == torch.strided:
        raise UnsupportedObjectError(f"a {type(tensor).__name__} cannot be read")
    coordinates = tensor.detach().to_sparse_coo().coalesce()
    digests = [
        (component.dtype, _read_elements(component).digest)
        for component in (coordinates.indices(), coordinates.values())
    ]
    return str(tensor.layout), tuple(tensor.shape), digests


def _get_attributes(tensor: Any) -> TensorAttributes:
    """Return the attributes of `tensor`, with the gradient and hooks that pickle omits."""
    grad = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
    attributes = tensor.requires_grad, grad, dict(vars(tensor))
    hook_table = {name: hooks for name in _TENSOR_HOOKS if (hooks := getattr(tensor, name))}
    return (*attributes, hook_table) if hook_table else attributes


def _is_freed(node: Any) -> bool:
    """Return whether the autograd `node` has released its saved tensors, or was restored."""
    try:
        for name in dir(node):
            if name.startswith("_saved_"):
                getattr(node, name)
    except RuntimeError:
        return True
    return type(node).__name__ == RESTORED_NODE_NAME


class HookOwnerAdapter(Adapter):
    """An adapter for modules and optimizers, whose hooks are keyed by a process-wide counter."""

    def make_final_patches(self, obj: Any) -> list[Patch]:
        last_id = _find_last_hook_id(obj)
        patches = super().make_final_patches(obj)
        if last_id is None:
            return patches
        return [*patches, (reconstructors.reserve_hook_ids, obj, (last_id,))]

    def reduce_object(self, obj: Any) -> Any:
        cls: type = type(obj)
        if (last_id := _find_last_hook_id(obj)) is None or has_user_reduce(cls):
            return super().reduce_object(obj)
        reduction: Any = self.get_reduction(obj)
        reduction = add_attributes(obj, reduction, self.find_omitted_attributes(obj, reduction))
        return (
            reconstructors.create_hook_owner,
            (type(obj), last_id),
            *reduction.to_reduce_value()[2:],
        )


def _find_last_hook_id(owner: Any) -> int | None:
    """Return the highest ID among the hooks of the module or optimizer `owner`, or None."""
    hook_ids = [
        hook_id
        for name, hooks in vars(owner).items()
        if type(hooks) is OrderedDict and hooks and name.endswith("_hooks")
        for hook_id in hooks
        if type(hook_id) is int
    ]
    return max(hook_ids, default=None)


class TorchModuleAdapter(HookOwnerAdapter):
    """An adapter for modules. Pickle rejects one with a parametrization, such as `weight_norm`."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        if not _is_parametrized(type(obj)):
            return super().describe_object(obj)
        base, state, names = _get_parametrized_state(obj)
        return ObjectDescription(dict(sorted(state.items())), (base, names))

    def get_reducer(self, cls: Any) -> Callable[[Any], Any] | None:
        return _reduce_parametrized_module if _is_parametrized(cls) else super().get_reducer(cls)

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        if not _is_parametrized(type(obj)):
            return super().make_patch(obj, arguments_changed)
        return reconstructors.fill_parametrized_module, obj, (_get_parametrized_state(obj),)


def _is_parametrized(cls: type) -> bool:
    return cls.__module__ == parametrize.__name__ and "__getstate__" in vars(cls)


def _get_parametrized_state(module: Any) -> tuple[Any, Any, list[str]]:
    """Return the original class of `module`, its state and the names of its parametrizations."""
    base: Any = type(module).__base__
    return base, base.__getstate__(module), list(module.parametrizations)


def _reduce_parametrized_module(module: Any) -> Any:
    state = _get_parametrized_state(module)
    return object.__new__, (state[0],), state, None, None, reconstructors.fill_parametrized_module


class TorchGeneratorAdapter(RandomGeneratorAdapter):
    """An adapter for generators. The default one is a separate input, and saved by reference."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        if obj is torch.default_generator:
            return ObjectDescription("global")
        return ObjectDescription((str(obj.device), obj.get_state()))

    def reduce_object(self, obj: Any) -> Any:
        if obj is torch.default_generator:
            return getattr, (torch, "default_generator")
        return NotImplemented

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        return reconstructors.set_torch_generator_state, obj, (obj.get_state(),)


_IMMUTABLE_TYPES = ("dtype", "device", "layout", "Size")

ADAPTERS: dict[str, Adapter] = {
    **{f"torch.{name}": DescribedValueAdapter(str) for name in _IMMUTABLE_TYPES},
    "torch.Tensor": TensorAdapter(),
    "torch.Optimizer": HookOwnerAdapter(),
    "torch.Module": TorchModuleAdapter(),
    "torch.DataLoader": UnkeyedAttributesAdapter("_iterator"),  # It holds persistent workers.
    "torch.Generator": TorchGeneratorAdapter(),
}
