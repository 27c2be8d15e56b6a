"""The interface through which objects of one type are fingerprinted, pickled and patched.

The default implementation uses the pickle protocol. A subclass in `adapters` covers a type for
which that protocol is incorrect, unstable between processes, or slow.
"""

import copyreg
import io
import os
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from itertools import chain
from typing import Any, NamedTuple

import xxhash

from nbcheckpoint._cpython import get_slot_names
from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization import omitted_attributes, pickle_protocol, reconstructors

# `function(target, *arguments)` sets a saved state on the live `target`. A patch is pickled, so it
# is a plain tuple, and `function` is a built-in function or a member of `reconstructors`.
type Patch = tuple[Callable[..., None], Any, tuple[Any, ...]]

# Buffers of at least this size are stored in separate files.
MIN_OUT_OF_BAND_BYTES = 256 * 1024
MAX_COPIED_MAP_BYTES = 256 << 20  # of memory-mapped files in one snapshot


class ObjectDescription(NamedTuple):
    """Everything that the behavior of an object depends on.

    A container that only the description refers to is hashed by value. Any other mutable object
    in it becomes a node of the object graph. Stored checkpoints refer to nodes by index, so the
    order and nesting of a description are part of the stored format.
    """

    state: Any  # what a patch can change
    arguments: Any = None  # what only a constructor can set


@dataclass(slots=True)
class ByValue:
    """A part of a description whose identity does not matter."""

    value: Any


class DependencyKind(StrEnum):
    """The category of a `DependencyRef`, which determines the type of its target."""

    READ = auto()  # a `NameReference`
    ASSIGN = auto()  # a variable name
    IMPORT = auto()  # an `ImportReference`
    PACKAGE = auto()  # a module name
    FILE = auto()  # a path
    TEXT = auto()  # a string constant in code
    UNKNOWN_OPCODE = auto()  # an opcode name
    CLOCK = auto()  # a code object that may read the clock
    CACHE = auto()  # a function that `lru_cache` has wrapped
    AUTOGRAD = auto()  # None; the object holds an autograd graph
    NONE = auto()  # None; stands in for an absent dependency, which must not change a fingerprint


@dataclass(slots=True)
class DependencyRef:
    """A part of a description that names a separately tracked input, and is not hashed."""

    kind: DependencyKind
    target: Any


@dataclass(slots=True)
class ChangeToken:
    """A part of a description that reveals a mutation within this process, and is not hashed."""

    value: Any


@dataclass(slots=True)
class RecordedState:
    """The `state` of a description, with a `record` of the memory that the object uses.

    The record is not hashed. It lets a later patch find what was written to that memory.
    """

    state: Any
    record: Any


@dataclass(slots=True)
class ArrayCopy:
    """An array that is pickled as an independent copy, even if it shares memory with another."""

    array: Any


class HandleState(NamedTuple):
    """Access to the state of a handle that its fingerprint omits, such as that of a lock.

    Attributes:
        read: Returns the state of a handle as a JSON value.
        write: Gives a handle such a state, if a hit can.
    """

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], Any] | None = None


class OutOfBandArray(bytearray):
    """A marker that represents `array` among the out-of-band buffers of a pickle."""

    array: Any


class HashingFile(io.RawIOBase):
    """A write-only file that hashes its content, for libraries that write a canonical form."""

    def __init__(self) -> None:
        self._hasher = xxhash.xxh3_128()

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._hasher.update(data)
        return memoryview(data).nbytes

    def digest(self) -> bytes:
        """Return the digest of all data written so far."""
        return self._hasher.digest()


class Adapter:
    """The base class of adapters, and the adapter of every type that has no specific one.

    Attributes:
        cache_attributes: Attributes that the object computes on demand, which a patch clears.
        unkeyed_attributes: Attributes that are pickled, but left out of the fingerprint.
        tracks_mutations: Whether a mutation of the object is part of a cell's result.
        has_shallow_state: Whether `get_shallow_state` can prove that the object is unchanged.
        saves_omitted_attributes: Whether the user's attributes that pickle would omit are added.
        handle_state: The state of the object that a cell compares although it is not keyed.
    """

    cache_attributes: tuple[str, ...] = ()
    unkeyed_attributes: tuple[str, ...] = ()
    tracks_mutations = True
    has_shallow_state = False
    saves_omitted_attributes = True
    handle_state: HandleState | None = None

    def get_reduction(self, obj: Any) -> str | pickle_protocol.Reduction:
        """Return the reduction of `obj` from which its description and its patches are made."""
        return pickle_protocol.reduce_object(obj)

    # Fingerprints

    def has_identity(self, obj: Any) -> bool:
        """Return False if `obj` is an immutable value, which a copy can replace."""
        return True

    def describe_object(self, obj: Any) -> ObjectDescription:
        """Return the description from which the fingerprint of `obj` is computed.

        Raises:
            UnsupportedObjectError: The state of `obj` cannot be read.
        """
        reduction = self.get_reduction(obj)
        if isinstance(reduction, str):
            wrapped = getattr(obj, "__dict__", {}).get("__wrapped__")
            if omitted_attributes.has_user_callback(wrapped):  # A decorator may keep a cache.
                return ObjectDescription((type(obj), reduction, dict(sorted(vars(obj).items()))))
            return ObjectDescription((type(obj), reduction, wrapped))
        return self.describe_reduction(obj, reduction)

    def describe_reduction(
        self, obj: Any, reduction: pickle_protocol.Reduction
    ) -> ObjectDescription:
        """Return the description of `obj`, for which `get_reduction` has returned `reduction`."""
        constructor, arguments, state, list_items, dict_items, _ = reduction
        if state is None and pickle_protocol.get_builtin_base(type(obj)):
            state = dict(getattr(obj, "__dict__", {})) or None  # `Counter` and others omit it.
        if type(state) is dict and set(map(type, state)) <= {str}:
            # `__setstate__` may set attributes in a different order than `__init__` did.
            names = state.keys() - self.get_cached_attributes(type(obj))
            names.difference_update(self.unkeyed_attributes)
            state = {name: state[name] for name in sorted(names)} or None
        if omitted := self.find_omitted_attributes(obj, reduction):
            state = state, omitted
        return ObjectDescription((state, list_items, dict_items), (constructor, arguments))

    def find_omitted_attributes(
        self, obj: Any, reduction: pickle_protocol.Reduction
    ) -> dict[str, Any]:
        """Return the attributes of `obj` that are state although its `reduction` lacks them."""
        if not self.saves_omitted_attributes:
            return {}
        return omitted_attributes.find_omitted_attributes(obj, reduction)

    def compute_digests(self, obj: Any) -> tuple[bytes, bytes] | None:
        """Return digests of the state and the arguments of `obj`, or None to describe it instead.

        This fast path applies only to an object that refers to no other object.
        """
        return None

    def get_cached_attributes(self, cls: type) -> frozenset[str]:
        """Return `cache_attributes`, and the cached properties that libraries define for `cls`."""
        return pickle_protocol.get_cached_attributes(cls, self.cache_attributes)

    # Mutation detection

    def get_shallow_state(self, obj: Any) -> Iterable[Any]:
        """Return objects whose identities stay the same while the description of `obj` does."""
        return ()

    def get_change_detector(self) -> Adapter:
        """Return an adapter that detects every mutation, and may be faster than this one.

        Its descriptions may differ for equal values, so they are not used in fingerprints.
        """
        return self

    # Pickling

    def get_reducer(self, cls: Any) -> Callable[[Any], Any] | None:
        """Return the function that reduces instances of `cls`, or None to leave all to pickle."""
        if pickle_protocol.get_builtin_base(cls):
            return pickle_protocol.reduce_builtin_subclass
        if (
            pickle_protocol.has_user_reduce(cls)
            or pickle_protocol.may_be_sentinel(cls)
            or pickle_protocol.may_be_proxy(cls)
            or type(self).reduce_object is not Adapter.reduce_object
        ):
            return self.reduce_object
        return None

    def reduce_object(self, obj: Any) -> Any:
        """Return the `__reduce__` value of `obj`, or `NotImplemented` to leave `obj` to pickle.

        Raises:
            UnsupportedObjectError: `obj` cannot be saved.
        """
        cls: Any = type(obj)
        if not pickle_protocol.has_user_reduce(cls):
            return (
                pickle_protocol.reduce_proxy(obj)
                or pickle_protocol.reduce_sentinel(obj)
                or NotImplemented
            )
        # This bounds the number of items, whereas pickle would consume an infinite iterator.
        reduction = pickle_protocol.reduce_object(obj)
        return reduction if isinstance(reduction, str) else reduction.to_reduce_value()

    # Patches

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        """Return a patch that sets the current state of `obj` on an object in its earlier state.

        Args:
            arguments_changed: Whether the `arguments` of its description have changed too.

        Raises:
            UnsupportedObjectError: The mutation cannot be repeated in place.
        """
        if pickle_protocol.get_builtin_base(type(obj)):
            subclass_state = pickle_protocol.get_subclass_state(obj)
            return reconstructors.fill_subclass_instance, obj, (subclass_state,)
        reduction = self.get_reduction(obj)
        if isinstance(reduction, str) or arguments_changed:
            return _make_patch_from_attributes(obj)
        cls: type = type(obj)
        if pickle_protocol.has_computed_state(cls) and hasattr(obj, "__dict__"):
            return reconstructors.set_class_and_attributes, obj, (cls, dict(vars(obj)))
        omitted = self.find_omitted_attributes(obj, reduction)
        reduction = omitted_attributes.add_attributes(obj, reduction, omitted)
        attribute_names = list(getattr(obj, "__dict__", ()))
        return reconstructors.set_reduced_state, obj, (*reduction[2:], attribute_names)

    def make_old_memory_patches(self, obj: Any, tokens: Sequence[Any]) -> list[Patch]:
        """Return patches that repeat the writes to memory that `obj` no longer uses.

        Args:
            tokens: The value of each `ChangeToken` in the earlier description of `obj`.
        """
        return []

    def make_final_patches(self, obj: Any) -> list[Patch]:
        """Return the patches that follow all others if `obj` is part of a mutated input."""
        names = self.get_cached_attributes(type(obj))
        return [(reconstructors.clear_cached_attributes, obj, (sorted(names),))] if names else []

    def make_snapshot_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        """Return the patch of `obj` for a snapshot, which may do what a hit must not."""
        return self.make_patch(obj, arguments_changed)

    def make_restore_patch(self, obj: Any, arguments_changed: bool = False) -> Patch:
        """Return a patch that restores the current state of `obj` after later mutations."""
        function, target, arguments = self.make_patch(obj, arguments_changed)
        copies = (
            argument.array.copy() if type(argument) is ArrayCopy else argument
            for argument in arguments
        )
        return function, target, tuple(copies)

    # Shared memory

    def get_memory_view(self, obj: Any) -> Any:
        """Return a NumPy array on the memory of `obj`, or None if it cannot have views.

        `reconstructors.create_array_view` must support each type for which this returns an array.
        """
        return None

    def list_buffers(self, obj: Any) -> list[Any]:
        """Return the buffers that are saved as part of `obj`, but that other arrays may modify."""
        return []

    # Resuming

    def should_copy_at_loop_entry(self, is_variable: bool) -> bool:
        """Return whether to copy such an object before a loop that iterates over it may mutate it.

        Args:
            is_variable: Whether the object is the value of a variable, and not nested inside one.
        """
        return False

    def has_pending_backward(self, obj: Any) -> bool:
        """Return whether `obj` holds an unused autograd graph, which cannot be saved."""
        return False

    def is_stateless(self, obj: Any) -> bool:
        """Return whether running the statement that created `obj` yields an equivalent object."""
        return False

    def is_closed(self, obj: Any) -> bool:
        """Return whether `obj` is a closed or exhausted resource, which need not be saved."""
        return False


class ValueAdapter(Adapter):
    """An adapter for immutable objects."""

    has_shallow_state = True
    saves_omitted_attributes = False

    def has_identity(self, obj: Any) -> bool:
        return False


class DescribedValueAdapter(ValueAdapter):
    """An adapter for immutable objects, whose state is the result of `describe_value`."""

    def __init__(self, describe_value: Callable[[Any], Any]) -> None:
        self.describe_value = describe_value

    def describe_object(self, obj: Any) -> ObjectDescription:
        return ObjectDescription((type(obj), self.describe_value(obj)))


class ScalarAdapter(DescribedValueAdapter):
    """An adapter for small immutable objects, which are hashed in bulk at each occurrence."""


class RecordAdapter(Adapter):
    """An adapter for a class whose `__getstate__` returns only its attributes and slots."""

    saves_omitted_attributes = False


class AttributeAdapter(Adapter):
    """An adapter that bypasses a class's pickle methods, which fail or rebuild the attributes."""

    saves_omitted_attributes = False

    def get_attributes(self, obj: Any) -> dict[str, Any]:
        """Return the attributes of `obj` to key and to save."""
        return dict(vars(obj))

    def get_reduction(self, obj: Any) -> pickle_protocol.Reduction:
        constructor = copyreg.__newobj__  # type: ignore[attr-defined]
        state = self.get_attributes(obj)
        setter = reconstructors.update_attributes
        return pickle_protocol.Reduction(constructor, (type(obj),), state, None, None, setter)

    def reduce_object(self, obj: Any) -> Any:
        return self.get_reduction(obj).to_reduce_value()


class ShallowStateAdapter(Adapter):
    """An adapter for objects whose state is their attributes and the result of `get_fields`."""

    has_shallow_state = True

    def __init__(self, get_fields: Callable[[Any], Iterable[Any]]) -> None:
        self._get_fields = get_fields

    def get_shallow_state(self, obj: Any) -> Iterable[Any]:
        return (*self._get_fields(obj), *chain(*getattr(obj, "__dict__", {}).items()))


class CacheAttributesAdapter(Adapter):
    """The default adapter, with `names` as its `cache_attributes`."""

    def __init__(self, *names: str) -> None:
        self.cache_attributes = names


class UnkeyedAttributesAdapter(Adapter):
    """The default adapter, with `names` as its `unkeyed_attributes`."""

    def __init__(self, *names: str) -> None:
        self.unkeyed_attributes = names


class RandomGeneratorAdapter(Adapter):
    """An adapter for random number generators."""

    def should_copy_at_loop_entry(self, is_variable: bool) -> bool:
        return True


class HandleAdapter(Adapter):
    """An adapter for handles to external resources, which stay live instead of being restored.

    Args:
        get_key: Returns what identifies the resource of a handle in its fingerprint.
        is_closed: Returns a true value if a handle is closed.
        reducer: Returns the `__reduce__` value of a handle. By default, none can be saved.
        is_stateless: Whether the statement that created an open handle can recreate it.
        state: The `handle_state`. By default, that is whether a handle is closed.
    """

    tracks_mutations = False
    saves_omitted_attributes = False

    def __init__(
        self,
        get_key: Callable[[Any], Any] = lambda _: None,
        *,
        is_closed: Callable[[Any], Any] | None = None,
        reducer: Callable[[Any], Any] | None = None,
        is_stateless: bool = False,
        state: HandleState | None = None,
    ) -> None:
        self._get_key = get_key
        self._is_closed = is_closed
        self._reducer = reducer
        self._is_stateless = is_stateless
        if state or (is_closed and not self.tracks_mutations):
            self.handle_state = state or HandleState(self.is_closed)

    def describe_object(self, obj: Any) -> ObjectDescription:
        return ObjectDescription((type(obj), None if self.is_closed(obj) else self._get_key(obj)))

    def reduce_object(self, obj: Any) -> Any:
        if not self._reducer:
            raise UnsupportedObjectError(f"a {type(obj).__name__} cannot be serialized")
        return self._reducer(obj)

    def is_closed(self, obj: Any) -> bool:
        return bool(self._is_closed and self._is_closed(obj))

    def is_stateless(self, obj: Any) -> bool:
        return self._is_stateless and not self.is_closed(obj)


def apply_patches(patches: Iterable[Patch]) -> None:
    """Apply each of `patches` to its target, in order."""
    for function, target, arguments in patches:
        function(target, *arguments)


def make_portable_path(path: str) -> str:
    """Return `path` relative to the working directory if it is inside, so a project can move."""
    return path.removeprefix(os.getcwd() + os.sep)


def _make_patch_from_attributes(obj: Any) -> Patch:
    """Return a patch that sets the attributes and items of `obj` without the pickle protocol."""
    cls = type(obj)
    attributes = dict(vars(obj)) if hasattr(obj, "__dict__") else None
    if pickle_protocol.has_only_attributes(cls):
        return reconstructors.set_class_and_attributes, obj, (cls, attributes)
    base = pickle_protocol.get_native_base(cls)
    if base not in (set, dict, list, deque, bytearray) or get_slot_names(cls):
        raise UnsupportedObjectError(f"a {cls.__name__} cannot be changed in place")
    return reconstructors.refill_container, obj, (base, base(obj), attributes)
