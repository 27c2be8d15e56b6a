"""Adapters that describe, save and patch an unfinished iterator, which pickle rejects.

They replace the registry's adapters only for snapshots. A saved generator is valid only for the
same bytecode, and a file position only for the same file, which resuming a run has verified.
"""

import csv
import io
import os
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from functools import partial
from inspect import getattr_static
from itertools import groupby, pairwise
from types import BuiltinMethodType, FunctionType, GeneratorType, MethodDescriptorType, MethodType
from typing import Any

from nbcheckpoint._cpython import (
    NATIVE_LAYOUTS,
    get_generator_function,
    get_layout_key,
    read_generator_fields,
    read_iterator_fields,
    read_text_buffer,
)
from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization import iterators, reconstructors
from nbcheckpoint.serialization.adapter import (
    Adapter,
    AttributeAdapter,
    DependencyKind,
    DependencyRef,
    ObjectDescription,
    Patch,
)
from nbcheckpoint.serialization.adapters.registry import get_adapter
from nbcheckpoint.serialization.adapters.stdlib import get_dialect_options
from nbcheckpoint.serialization.reconstruction.native_iterators import (
    get_file_position,
    make_iterator_state,
)
lazy from nbcheckpoint.serialization.reconstruction import data_loader

# This stays empty. Its copy in a loaded snapshot receives each iterator whose workers must start.
WORKER_RESTART_QUEUE: list[Any] = []

_METHOD_TYPES = (FunctionType, MethodType, BuiltinMethodType, MethodDescriptorType)


class _GeneratorAdapter(Adapter):
    """An adapter that saves a generator as its function and the contents of its frame."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        if not obj.gi_frame:
            return ObjectDescription("spent generator")
        return ObjectDescription((get_generator_function(obj), read_generator_fields(obj)))

    def reduce_object(self, obj: Any) -> Any:
        if not obj.gi_frame:
            return reconstructors.create_generator, (None,)
        if reduction := iterators.reduce_progress_bar(obj) or iterators.reduce_running_bar(obj):
            return reduction
        arguments = (get_generator_function(obj),)
        return _make_reduction(reconstructors.create_generator, arguments, self.make_patch(obj))

    def make_patch(self, obj: Any, arguments_changed: bool = False) -> Patch:
        fields = read_generator_fields(obj) if obj.gi_frame else []
        _check_context_managers(obj, fields)
        return _make_fields_patch(obj, fields)


class _BuiltinIteratorAdapter(Adapter):
    """An adapter for iterators that pickle supports, but cannot move to any other position."""

    def reduce_object(self, obj: Any) -> Any:
        return get_adapter(type(obj)).reduce_object(obj)

    def make_patch(self, obj: Any, arguments_changed: bool = False) -> Patch:
        return _make_fields_patch(obj, read_iterator_fields(obj))


class _NativeIteratorAdapter(_BuiltinIteratorAdapter):
    """An adapter that saves an `itertools` object or a `csv` reader as its native fields."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        options = get_dialect_options(obj) if hasattr(obj, "dialect") else None
        return ObjectDescription((options, read_iterator_fields(obj)))

    def reduce_object(self, obj: Any) -> Any:
        return _make_reduction(*_get_blank_constructor(obj), self.make_patch(obj))


class _ReadOnlyFileAdapter(Adapter):
    """An adapter that saves a file that is open for reading as its path and its position."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        if not is_reopenable_file(obj):
            return get_adapter(type(obj)).describe_object(obj)
        dependency = DependencyRef(DependencyKind.FILE, obj.name)
        return ObjectDescription((_get_open_arguments(obj), *get_file_position(obj), dependency))

    def reduce_object(self, obj: Any) -> Any:
        if not is_reopenable_file(obj):
            return get_adapter(type(obj)).reduce_object(obj)
        return _make_reduction(io.open, _get_open_arguments(obj), self.make_patch(obj))

    def make_patch(self, obj: Any, arguments_changed: bool = False) -> Patch:
        if is_reopenable_file(obj):
            return reconstructors.set_file_position, obj, (tuple(get_file_position(obj)),)
        if obj.closed and getattr(obj, "mode", "") in ("r", "rt", "rb"):
            return reconstructors.close_resource, obj, ()
        return get_adapter(type(obj)).make_patch(obj, arguments_changed)


class _WorkerIteratorAdapter(Adapter):
    """An adapter that saves a `DataLoader` iterator with workers as the history of its workers."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        return ObjectDescription(None if obj._shutdown else data_loader.get_worker_state(obj))

    def reduce_object(self, obj: Any) -> Any:
        if obj._shutdown:
            return iter, ((),)
        return _make_reduction(reconstructors.create_worker_iterator, (), self.make_patch(obj))

    def make_patch(self, obj: Any, arguments_changed: bool = False) -> Patch:
        if obj._shutdown:
            return list, obj, ()  # type: ignore[return-value]  # This exhausts the iterator.
        saved = WORKER_RESTART_QUEUE, data_loader.get_worker_state(obj)
        return reconstructors.queue_worker_restart, obj, (saved,)

    def make_restore_patch(self, obj: Any, arguments_changed: bool = False) -> Patch:
        return reconstructors.update_attributes, obj, ({},)  # A queued restart changes nothing.


_ADAPTERS: dict[str, Adapter] = {
    **{
        key: _BuiltinIteratorAdapter() if key.startswith("builtins.") else _NativeIteratorAdapter()
        for key in NATIVE_LAYOUTS
    },
    get_layout_key(GeneratorType): _GeneratorAdapter(),
    **dict.fromkeys(("_io.TextIOWrapper", "_io.BufferedReader"), _ReadOnlyFileAdapter()),
    "torch.utils.data.dataloader._SingleProcessDataLoaderIter": AttributeAdapter(),
    "torch.utils.data.dataloader._MultiProcessingDataLoaderIter": _WorkerIteratorAdapter(),
}


def find_iterator_adapter(cls: type) -> Adapter | None:
    """Return the adapter that supports the unfinished iterators of exactly `cls`, if any does."""
    return _ADAPTERS.get(get_layout_key(cls))


def is_reopenable_file(value: Any) -> bool:
    """Return whether `value` is open for reading only, and its name is still a path to its file."""
    if type(value) not in (io.TextIOWrapper, io.BufferedReader) or value.closed:
        return False
    buffer = getattr(value, "buffer", value)
    return (
        type(buffer) is io.BufferedReader
        and type(buffer.raw) is io.FileIO
        and not isinstance(value.name, int)
        and os.path.isfile(value.name)
        and os.path.samestat(os.stat(value.name), os.fstat(value.fileno()))
    )


def _check_context_managers(generator: Any, fields: list[Any]) -> None:
    """Raise `UnsupportedObjectError` if `generator` is in a `with` that its `fields` do not hold.

    A loaded generator does not enter the block again, so it would not hold a lock, for example.
    """
    values = [field[0] if type(field) is tuple else None for field in fields]
    for method, receiver in pairwise(values):  # A `with` statement keeps these on the stack.
        if not issubclass(type(method), _METHOD_TYPES):
            continue
        cls = type(getattr(method, "__self__", receiver))
        exit_method = getattr_static(cls, "__exit__", None)
        is_exit = method is exit_method or getattr(method, "__name__", "") == "__exit__"
        if is_exit and not issubclass(cls, (io.IOBase, closing, nullcontext, suppress)):
            raise UnsupportedObjectError(
                f"the generator `{generator.__name__}` is inside a `with` of a {cls.__name__}"
            )


def _make_fields_patch(iterator: Any, fields: list[Any]) -> Patch:
    return reconstructors.set_iterator_fields, iterator, (make_iterator_state(iterator, fields),)


def _make_reduction(
    constructor: Callable[..., Any], arguments: tuple[Any, ...], patch: Patch
) -> tuple[Any, ...]:
    """Return the `__reduce__` value that calls `constructor`, and applies `patch` to the result."""
    state_setter, _, (state,) = patch
    return constructor, arguments, state, None, None, state_setter


def _get_open_arguments(file: Any) -> tuple[Any, ...]:
    if type(file) is io.BufferedReader:
        return file.name, "rb"
    return file.name, "r", -1, file.encoding, file.errors, read_text_buffer(file)[0]


def _get_blank_constructor(iterator: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """Return a call that creates an empty iterator with the type and dimensions of `iterator`."""
    cls = type(iterator)
    lengths = [len(field) for field in read_iterator_fields(iterator) if type(field) is list]
    match cls.__name__:
        case "reader":
            return partial(csv.reader, **get_dialect_options(iterator)), ((),)
        case "product":
            return cls, ((),) * lengths[0]
        case "permutations":
            return cls, (range(lengths[0]), lengths[1])
        case "combinations" | "combinations_with_replacement":
            return cls, ((), lengths[0])
        case "_tee_dataobject":
            return cls, (iter(()), [], None)
        case "_grouper":
            return cls, (groupby(()), None)
        case "count":
            return cls, ()
        case "batched" | "islice":
            return cls, ((), 1)
        case "compress" | "dropwhile" | "filterfalse" | "starmap" | "takewhile":
            return cls, ((), ())
    return cls, ((),)
