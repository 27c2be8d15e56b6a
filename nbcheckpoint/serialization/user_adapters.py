"""Adapters that users register for types which the pickle protocol cannot handle."""

from collections.abc import Callable
from typing import Any

from nbcheckpoint.errors import CheckpointError, UnsupportedObjectError
from nbcheckpoint.serialization.adapter import Adapter, ChangeToken, ObjectDescription, Patch
from nbcheckpoint.serialization.adapters.registry import set_user_adapter
from nbcheckpoint.serialization.containers import ATOMIC_TYPES, clear_accessor_cache
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.secrets import SecretRegistry

type Converter = Callable[[Any], Any]

# Picklers handle these by their exact type, and never consult an adapter.
_RESERVED_TYPE_NAMES = {
    "numpy.ndarray",
    *(f"{cls.__module__}.{cls.__name__}" for cls in ATOMIC_TYPES),
}
_RESERVED_MODULES = ("builtins", "collections")


class UserAdapter(Adapter):
    """An adapter that calls the functions which were passed to `register_adapter`."""

    saves_omitted_attributes = False

    def __init__(
        self, fingerprint: Converter, save: Converter | None, restore: Converter | None
    ) -> None:
        self._fingerprint = fingerprint
        self._save = save
        self._restore = restore

    def describe_object(self, obj: Any) -> ObjectDescription:
        # A change at any depth of the value is a mutation of `obj`, not only of a part of it.
        graph = ObjectGraph(self._fingerprint(obj), SecretRegistry({}))
        if reason := graph.unreadable_reason:
            raise UnsupportedObjectError(reason.message, reason.code)
        return ObjectDescription((type(obj), graph.root), ChangeToken(graph.fingerprint))

    def get_reducer(self, cls: Any) -> Converter | None:
        save = self._save
        if save is None:
            return super().get_reducer(cls)
        return lambda obj: (self._restore, (save(obj),))

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        raise UnsupportedObjectError(
            f"a {type(obj).__name__} has a registered adapter, and cannot be changed in place"
        )


def register_adapter(
    cls: type,
    *,
    fingerprint: Converter | None = None,
    save: Converter | None = None,
    restore: Converter | None = None,
) -> None:
    """Define how instances of `cls` and of its subclasses are keyed, saved and restored.

    A later call for the same class replaces this one. A cell that changes the fingerprint of such
    an input runs every time.

    Example:
        nbcheckpoint.register_adapter(Index, save=Index.to_bytes, restore=Index.from_bytes)

    Args:
        fingerprint: Takes an instance, and returns a value that determines its behavior. By
            default, the result of `save` is used.
        save: Takes an instance, and returns a value that can be pickled. By default, the instance
            itself is pickled.
        restore: Takes a result of `save`, and returns a new instance. It is stored with the value.

    Raises:
        CheckpointError: `cls` is not a class or is a built-in type, a function is not callable,
            only one of `save` and `restore` is given, or no function is given.
    """
    if not isinstance(cls, type):
        raise CheckpointError(f"cls must be a class, got {cls!r}")
    type_name = f"{cls.__module__}.{cls.__name__}"
    if cls.__module__ in _RESERVED_MODULES or type_name in _RESERVED_TYPE_NAMES:
        raise CheckpointError(f"The handling of {type_name} is fixed. Register a subclass instead.")
    for name, function in {"fingerprint": fingerprint, "save": save, "restore": restore}.items():
        if function is not None and not callable(function):
            raise CheckpointError(f"{name} must be a function or None, got {function!r}")
    get_key = fingerprint or save
    if get_key is None or (save is None) != (restore is None):
        raise CheckpointError("Pass fingerprint, both save and restore, or all three.")
    set_user_adapter(cls, UserAdapter(get_key, save, restore))
    clear_accessor_cache()
