"""The adapter for a user's subclass of an immutable type, such as `tzinfo`, `Fraction` or `Path`.

Such a subclass can have attributes, which are mutable and which the base type's adapter omits.
"""

from collections.abc import Callable
from enum import Enum
from types import ModuleType
from typing import Any

from nbcheckpoint._cpython import get_slot_names, has_instance_dict
from nbcheckpoint.serialization import pickle_protocol, reconstructors
from nbcheckpoint.serialization.adapter import Adapter, ObjectDescription, Patch, ValueAdapter
from nbcheckpoint.serialization.pickle_names import list_type_keys
from nbcheckpoint.serialization.reconstruction.containers import read_slot
from nbcheckpoint.serialization.scopes import is_library_module


def is_mutable_value_subclass(cls: type, adapter: Adapter) -> bool:
    """Return whether the user's class `cls` adds attributes to the immutable type of `adapter`."""
    return (
        isinstance(adapter, ValueAdapter)
        and not is_library_module(cls.__module__)
        and not issubclass(cls, Enum | ModuleType)  # Their attributes are tracked separately.
        and (has_instance_dict(cls) or bool(_list_user_slots(cls)))
    )


class ValueSubclassAdapter(Adapter):
    """An adapter that adds the attributes and slots of a subclass to `base`, its type's adapter."""

    def __init__(self, base: Adapter) -> None:
        self._base = base

    def describe_object(self, obj: Any) -> ObjectDescription:
        attributes = dict(sorted(getattr(obj, "__dict__", {}).items()))
        slot_values = [read_slot(obj, name) for name in _list_user_slots(type(obj))]
        return ObjectDescription((tuple(self._base.describe_object(obj)), attributes, slot_values))

    def get_reducer(self, cls: Any) -> Callable[[Any], Any] | None:
        is_incomplete = _list_user_slots(cls) or "numpy.generic" in list_type_keys(cls)
        if is_incomplete and not pickle_protocol.has_user_reduce(cls):
            return self.reduce_object
        return self._base.get_reducer(cls)

    def reduce_object(self, obj: Any) -> Any:
        constructor, arguments, *_ = obj.__reduce_ex__(pickle_protocol.PICKLE_PROTOCOL)
        value = constructor(*arguments)
        if type(value) is not type(obj):  # NumPy pickles a subclass as its base.
            constructor = reconstructors.create_subclass_instance
            arguments = type(value), type(obj), value
        state_setter, _, (state,) = self.make_patch(obj, arguments_changed=False)
        return constructor, arguments, state, None, None, state_setter

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        cls = type(obj)
        attributes = dict(vars(obj)) if has_instance_dict(cls) else None
        slot_values = [read_slot(obj, name) for name in get_slot_names(cls)]
        return reconstructors.fill_instance, obj, ([cls, attributes, *slot_values],)


def _list_user_slots(cls: type) -> list[str]:
    """Return the slots of `cls` that no class of a library declares."""
    library_bases = [base for base in cls.__mro__ if is_library_module(base.__module__)]
    return [
        name
        for name in get_slot_names(cls)
        if not any(name in vars(base) for base in library_bases)
    ]
