"""Adapters for data types of the standard library for which the pickle protocol is insufficient."""

import io
import os
import random
import stat
import sys
import weakref
from collections import OrderedDict, deque
from inspect import GEN_CLOSED, getgeneratorstate
from itertools import chain, islice
from operator import attrgetter
from types import FunctionType, MappingProxyType
from typing import Any

import xxhash

from nbcheckpoint._cpython import (
    get_viewed_dict,
    get_wrapped_objects,
    is_viewed_dict_shared,
    list_viewed_mappings,
    read_iterator_fields,
)
from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization import exception_chains, iterators, reconstructors, set_order
from nbcheckpoint.serialization.adapter import (
    Adapter,
    DependencyKind,
    DependencyRef,
    ObjectDescription,
    Patch,
    RandomGeneratorAdapter,
    ScalarAdapter,
    ShallowStateAdapter,
    ValueAdapter,
)
from nbcheckpoint.serialization.reconstruction.native_iterators import make_iterator_state
from nbcheckpoint.serialization.reconstruction.raw_state import read_raw_attributes
from nbcheckpoint.serialization.reconstruction.stdlib import iterate_matches
from nbcheckpoint.serialization.reduced import Reduced

_DIALECT_OPTIONS = (
    *("delimiter", "doublequote", "escapechar", "lineterminator", "quotechar", "quoting"),
    *("skipinitialspace", "strict"),
)
_STDERR_DESCRIPTOR = 2
_MAX_MATCH_INDEX = 1000
_MAX_SORT_KEY_DEPTH = 3
_MAX_SORT_KEY_ITEMS = 32
_SORTABLE_TYPE_SETS = ({str}, {int}, {bytes})
_GLOBAL_RANDOM = random.random.__self__  # type: ignore[attr-defined]


class SetAdapter(ShallowStateAdapter):
    """An adapter that sorts a set's members, since their order depends on the hash seed."""

    def has_identity(self, obj: Any) -> bool:
        return isinstance(obj, set)

    def describe_object(self, obj: Any) -> ObjectDescription:
        attributes = dict(getattr(obj, "__dict__", {}))
        return ObjectDescription((type(obj), sort_set_members([obj]), attributes))

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        return super().make_patch(obj, arguments_changed=True)


def sort_set_members(sets: list[Any]) -> list[Any]:
    """Return the members of all `sets` in one list, in an order that no hash seed affects.

    They are sorted within each set, unless its own order is such an order.
    """
    classes = set(map(type, chain.from_iterable(sets)))
    if str not in classes and set_order.has_stable_order(sets):
        return list(chain.from_iterable(sets))
    if classes in _SORTABLE_TYPE_SETS:
        return list(chain.from_iterable(map(sorted, sets)))
    if len(sets) == 1:
        return sorted(sets[0], key=_compute_sort_key)
    return [member for members in sets for member in sort_set_members([members])]


def _compute_sort_key(obj: Any, depth: int = _MAX_SORT_KEY_DEPTH) -> str:
    """Return a key for `obj` that is the same in every process. A tie can only cause a miss."""
    cls = type(obj)
    if type(cls) is type and cls in (str, int, float, bytes, bool, complex):
        return f"{cls.__name__} {obj!r}"
    if isinstance(obj, type) or cls is FunctionType:
        return obj.__qualname__  # type: ignore[no-any-return]
    if not depth or obj is None:
        return cls.__name__
    if isinstance(obj, set | frozenset):
        return str(sorted(_compute_sort_key(member, depth - 1) for member in obj))
    if cls is dict:
        items: Any = list(obj.values())
    else:
        try:
            items = obj if isinstance(obj, tuple | list) else _list_arguments_and_state(obj)
        except Exception:
            items = []
    keys = (_compute_sort_key(item, depth - 1) for item in islice(items, _MAX_SORT_KEY_ITEMS))
    return f"{cls.__name__}({','.join(keys)})"


def _list_arguments_and_state(obj: Any) -> list[Any]:
    _, arguments, *optional_fields = obj.__reduce_ex__(4)
    return [*arguments, *optional_fields[:1]]


class BufferAdapter(Adapter):
    """An adapter that keys an object with the buffer protocol by a digest of its bytes."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        view = memoryview(obj)
        digest = xxhash.xxh3_128_digest(view if view.c_contiguous else view.tobytes())
        return ObjectDescription((type(obj), view.format, view.shape, digest))

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        if isinstance(obj, memoryview):
            raise UnsupportedObjectError("a memoryview cannot be changed in place")
        return reconstructors.fill_buffer, obj, (obj[:],)

    def list_buffers(self, obj: Any) -> list[Any]:
        return [obj]

    def reduce_object(self, obj: Any) -> Any:
        if isinstance(obj, memoryview):
            raise UnsupportedObjectError("a memoryview cannot be saved")
        return NotImplemented


class FrozenDictAdapter(Adapter):
    """An adapter for `frozendict`, which is immutable unless a subclass adds attributes."""

    def has_identity(self, obj: Any) -> bool:
        return type(obj) is not frozendict


class DequeAdapter(Adapter):
    """An adapter that patches a deque with the methods of the built-in type."""

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        attributes = getattr(obj, "__dict__", None) and dict(vars(obj))
        return reconstructors.refill_container, obj, (deque, list(obj), attributes)


class ExceptionAdapter(Adapter):
    """An adapter that rebuilds an exception without its `__init__`, which may reject its `args`."""

    def describe_object(self, obj: BaseException) -> ObjectDescription:
        state, arguments = super().describe_object(obj)
        if exception_chains.has_chain(obj):
            state = state, exception_chains.describe_chain(obj)
        return ObjectDescription(state, arguments)

    def make_patch(self, obj: BaseException, arguments_changed: bool) -> Patch:
        fill, _, arguments = super().make_patch(obj, arguments_changed)
        chain = exception_chains.get_chain(obj)
        return reconstructors.fill_exception, obj, (fill, arguments, chain)

    def reduce_object(self, obj: BaseException) -> Any:
        fields = self._reduce_without_chain(obj)
        if isinstance(fields, str) or any(fields[3:]) or not exception_chains.has_chain(obj):
            return fields
        state = fields[2] if len(fields) > 2 else None, exception_chains.get_chain(obj)
        return *fields[:2], state, None, None, reconstructors.set_exception_state

    def _reduce_without_chain(self, obj: BaseException) -> Any:
        cls = type(obj)
        has_initializer = any("__init__" in vars(base) for base in cls.__mro__[:-2])
        builtin_base = next(base for base in cls.__mro__ if base.__module__ == "builtins")
        if builtin_base is cls or not has_initializer:
            return obj.__reduce_ex__(5)  # Bypasses `copyreg`, as `pickle_protocol` does.
        arguments = builtin_base.__reduce__(obj)[1]  # type: ignore[call-arg]
        state = read_raw_attributes(obj) or None
        return reconstructors.create_exception, (cls, builtin_base, arguments), state


class PythonRandomAdapter(RandomGeneratorAdapter):
    """An adapter for `Random`. The global one is a separate input, and saved by reference."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        if obj is _GLOBAL_RANDOM or isinstance(obj, random.SystemRandom):
            return ObjectDescription(type(obj))
        return super().describe_object(obj)

    def reduce_object(self, obj: Any) -> Any:
        if obj is _GLOBAL_RANDOM:
            return getattr, (random, "_inst")
        return (type(obj), ()) if isinstance(obj, random.SystemRandom) else NotImplemented


class GeneratorAdapter(Adapter):
    """An adapter that supports exhausted generators, and saving the generator of a progress bar."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        if not self.is_closed(obj):
            raise UnsupportedObjectError("a generator's state cannot be read")
        return ObjectDescription("spent generator")

    def reduce_object(self, obj: Any) -> Any:
        if self.is_closed(obj):
            return iter, ((),)
        if reduction := iterators.reduce_progress_bar(obj):
            return reduction
        raise UnsupportedObjectError("a generator cannot be saved")

    def is_closed(self, obj: Any) -> bool:
        return getgeneratorstate(obj) == GEN_CLOSED


class ListIteratorAdapter(Adapter):
    """An adapter that sets a list iterator's position again after its list is patched."""

    def reduce_object(self, obj: Any) -> Any:
        reduction = obj.__reduce__()
        if len(reduction) != 3:  # An exhausted iterator has no position.
            return reduction
        return *reduction, None, None, reconstructors.set_iterator_position


class CountingIteratorAdapter(Adapter):
    """An adapter that patches an `enumerate` or a range's iterator through its native fields.

    A snapshot patches these together with the other unfinished iterators.
    """

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        state = make_iterator_state(obj, read_iterator_fields(obj))
        return reconstructors.set_iterator_fields, obj, (state,)

    def make_snapshot_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        return super().make_patch(obj, arguments_changed)


class DictIteratorAdapter(Adapter):
    """An adapter that saves a dict iterator as its dict and its position."""

    def reduce_object(self, obj: Any) -> Any:
        return iterators.reduce_dict_iterator(obj)


class InfiniteIteratorAdapter(Adapter):
    """An adapter that keys and saves `count`, `repeat` or `cycle` as a constructor call.

    Their state cannot be set, so a patch advances the live iterator to the saved state.
    """

    def describe_object(self, obj: Any) -> ObjectDescription:
        return ObjectDescription(self.reduce_object(obj))

    def reduce_object(self, obj: Any) -> Any:
        return type(obj), iterators.get_constructor_arguments(obj)

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        return reconstructors.advance_iterator, obj, (iterators.get_constructor_arguments(obj),)


class DictViewAdapter(Adapter):
    """An adapter that saves a view of the original dict, where cloudpickle would copy the dict."""

    def reduce_object(self, obj: Any) -> Any:
        if not is_viewed_dict_shared(obj):
            return NotImplemented  # No other code can change the dict.
        mapping = get_viewed_dict(obj)
        base: Any = iterators.get_mapping_base(mapping)
        if base.__contains__(mapping, "__builtins__"):
            return NotImplemented  # The dict is a whole namespace.
        ordered_prefix, view_name = type(obj).__name__.split("dict_")
        return getattr(OrderedDict if ordered_prefix else base, view_name), (mapping,)


class MappingProxyAdapter(ShallowStateAdapter):
    """An adapter that saves and patches the dict behind a `mappingproxy`, and not a copy."""

    def reduce_object(self, obj: Any) -> Any:
        mapping = _get_proxied_dict(obj)
        return NotImplemented if mapping is None else (MappingProxyType, (mapping,))

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        if (mapping := _get_proxied_dict(obj)) is None:
            return super().make_patch(obj, arguments_changed)
        return reconstructors.fill_proxied_dict, obj, (list(mapping.items()),)


def _get_proxied_dict(proxy: Any) -> dict[Any, Any] | None:
    """Return the mapping behind `proxy` if it is a plain dict, and not a class's namespace."""
    (mapping,) = list_viewed_mappings([proxy])
    return mapping if type(mapping) is dict and "__doc__" not in mapping else None


class WeakMappingAdapter(Adapter):
    """An adapter that saves a weak mapping as its items, without its references and callbacks."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        return ObjectDescription(None, self.reduce_object(obj))

    def reduce_object(self, obj: Any) -> Any:
        return type(obj), (list(obj.items()),)

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        return reconstructors.fill_mapping, obj, (list(obj.items()),)


class WeakReferenceAdapter(ValueAdapter):
    """An adapter that describes and saves a weak reference as its target."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        return ObjectDescription((type(obj), obj()))

    def reduce_object(self, obj: Any) -> Any:
        return reconstructors.create_weak_reference, (type(obj), obj())


class WeakProxyAdapter(ValueAdapter):
    """An adapter that describes and saves a weak proxy as its target, which pickle would copy."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        return ObjectDescription((type(obj), _get_proxy_target(obj)))

    def reduce_object(self, obj: Any) -> Any:
        target = _get_proxy_target(obj)
        return weakref.proxy, (set() if target is None else target,)


def _get_proxy_target(proxy: Any) -> Any:
    """Return the object that the weak `proxy` refers to, or None if it no longer exists."""
    try:
        method: Any = proxy.mro if isinstance(proxy, type) else proxy.__getattribute__
    except ReferenceError:
        return None
    return method.__self__


class ArgumentParserAdapter(Adapter):
    """An adapter for the objects of `argparse`, which tests for the string `SUPPRESS` with `is`."""

    def reduce_object(self, obj: Any) -> Any:
        reduction = self.get_reduction(obj)
        if isinstance(reduction, str) or type(reduction.state) is not dict:
            return NotImplemented
        module = sys.modules["argparse"]
        reference = Reduced((getattr, (module, "SUPPRESS")))
        state = {
            name: reference if value is module.SUPPRESS else value
            for name, value in reduction.state.items()
        }
        return reduction._replace(state=state).to_reduce_value()


class MatchAdapter(ValueAdapter):
    """An adapter that saves an `re.Match`, which pickle rejects, as the search that produced it."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        return ObjectDescription((obj.re, obj.string, obj.pos, obj.endpos, obj.regs))

    def reduce_object(self, obj: Any) -> Any:
        search = (obj.re, obj.string, obj.pos, obj.endpos)
        for index, match in enumerate(islice(iterate_matches(*search), _MAX_MATCH_INDEX)):
            if match and (match.regs, match.lastindex) == (obj.regs, obj.lastindex):
                return reconstructors.create_match, (index, *search)
        raise UnsupportedObjectError(
            f"a match cannot be saved if it is not among the first {_MAX_MATCH_INDEX}"
        )


class InMemoryFileAdapter(Adapter):
    """An adapter that supports a closed `BytesIO` or `StringIO`, which pickle rejects."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        vars(obj)  # Its pickle has None in place of an empty `__dict__` until the first access.
        return ObjectDescription("closed") if obj.closed else super().describe_object(obj)

    def reduce_object(self, obj: Any) -> Any:
        return (reconstructors.create_closed_buffer, (type(obj),)) if obj.closed else NotImplemented


class FileAdapter(Adapter):
    """An adapter that keys an open file by its content and position, and saves a closed one."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        if obj.closed:
            name = getattr(obj, "name", None)  # Later code may open it again.
            return ObjectDescription(("closed file", name if type(name) is str else None))
        path = getattr(obj, "name", None)
        if not isinstance(path, str | os.PathLike) or not os.path.isfile(path):
            return _describe_stream(obj, str(path))
        try:
            position = obj.tell()
        except OSError as error:
            message = "a file's position cannot be read while it is iterated"
            raise UnsupportedObjectError(message) from error
        dependency = DependencyRef(DependencyKind.FILE, path) if obj.readable() else None
        return ObjectDescription((os.fspath(path), position, dependency))

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        raise UnsupportedObjectError("an open file cannot be read or written by a hit")

    def reduce_object(self, obj: Any) -> Any:
        if not obj.closed:
            raise UnsupportedObjectError("an open file cannot be saved")
        is_text = isinstance(obj, io.TextIOBase)
        return reconstructors.create_closed_file, (getattr(obj, "name", None), is_text)

    def is_closed(self, obj: Any) -> bool:
        return bool(obj.closed)


class CsvReaderAdapter(Adapter):
    """An adapter for a `csv.reader` whose file is closed, or has been read to its end."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        return ObjectDescription(None, self.reduce_object(obj)[1])

    def reduce_object(self, obj: Any) -> Any:
        match [file for file in get_wrapped_objects(obj) if type(file) is io.TextIOWrapper]:
            case [file] if file.closed or _is_at_end(file):
                arguments = get_dialect_options(obj), obj.line_num, file.closed
                return reconstructors.create_finished_reader, arguments
        raise UnsupportedObjectError("a CSV reader may have more rows")

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        raise UnsupportedObjectError("a hit cannot close the file of a CSV reader")


def get_dialect_options(reader: Any) -> dict[str, Any]:
    """Return the keyword arguments that give a `csv.reader` the dialect of `reader`."""
    return {name: getattr(reader.dialect, name) for name in _DIALECT_OPTIONS}


def _is_at_end(file: io.TextIOWrapper) -> bool:
    """Return whether an iteration has exhausted the open `file`, or it is empty."""
    try:
        position = file.tell()  # This fails until an iteration ends.
        if isinstance(file.buffer, io.BytesIO):
            return position == len(file.buffer.getvalue())
        is_plain = type(file.buffer) is io.BufferedReader
        return is_plain and position == os.fstat(file.fileno()).st_size
    except OSError:
        return False


def _describe_stream(stream: Any, name: str) -> ObjectDescription:
    """Return the description of an open `stream` that has no path.

    Raises:
        UnsupportedObjectError: It is a temporary file or a pipe, whose content no input can name.
    """
    source = getattr(stream, "buffer", stream)
    source = getattr(source, "raw", source)
    is_descriptor = isinstance(source, io.FileIO) and source.fileno() > _STDERR_DESCRIPTOR
    is_pipe = is_descriptor and stat.S_ISFIFO(os.fstat(source.fileno()).st_mode)
    if is_pipe and stream not in (sys.stdout, sys.stderr):
        raise UnsupportedObjectError("the data in a pipe cannot be read")
    if not stream.seekable() or stream in (sys.stdout, sys.stderr):
        return ObjectDescription(("stream", name))
    if not isinstance(source, io.FileIO):  # It decodes or buffers an object in memory.
        return ObjectDescription((stream.tell(), source))
    if type(source.name) is int and source.readable() and source.writable():
        raise UnsupportedObjectError("a temporary file has no path")
    return ObjectDescription(("stream", name))


_FILE_TYPES = ("TextIOWrapper", "BufferedReader", "BufferedWriter", "BufferedRandom", "FileIO")
_BUFFER_TYPES = ("builtins.bytearray", "builtins.memoryview", "array.array", "pickle.PickleBuffer")
_IMMUTABLE_TYPES = (
    *("re.Pattern", "builtins.slice", "builtins.ellipsis"),
    *("datetime.tzinfo", "builtins.NotImplementedType", "builtins.wrapper_descriptor"),
    *("builtins.method_descriptor", "builtins.getset_descriptor", "builtins.method-wrapper"),
)


class PartialAdapter(Adapter):
    """An adapter for `functools.partial`, whose pickle differs once `__dict__` has been read."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        vars(obj)
        return super().describe_object(obj)


ADAPTERS: dict[str, Adapter] = {
    "argparse.Action": ArgumentParserAdapter(),
    "argparse._ActionsContainer": ArgumentParserAdapter(),
    "functools.partial": PartialAdapter(),
    **dict.fromkeys(_IMMUTABLE_TYPES, ValueAdapter()),
    **dict.fromkeys(_BUFFER_TYPES, BufferAdapter()),
    **{f"_io.{name}": FileAdapter() for name in _FILE_TYPES},
    **{f"builtins.dict_{name}iterator": DictIteratorAdapter() for name in ("key", "value", "item")},
    **{f"builtins.dict_{name}": DictViewAdapter() for name in ("keys", "values", "items")},
    **{f"builtins.odict_{name}": DictViewAdapter() for name in ("keys", "values", "items")},
    **{f"itertools.{name}": InfiniteIteratorAdapter() for name in ("count", "repeat", "cycle")},
    "builtins.enumerate": CountingIteratorAdapter(),
    "builtins.range_iterator": CountingIteratorAdapter(),
    "builtins.list_iterator": ListIteratorAdapter(),
    "builtins.list_reverseiterator": ListIteratorAdapter(),
    "_csv.reader": CsvReaderAdapter(),
    "_io.BytesIO": InMemoryFileAdapter(),
    "_io.StringIO": InMemoryFileAdapter(),
    "builtins.set": SetAdapter(iter),
    "builtins.frozenset": SetAdapter(iter),
    "builtins.frozendict": FrozenDictAdapter(),
    # These two make the shallow state check work for dataclasses and named tuple classes.
    "builtins.mappingproxy": MappingProxyAdapter(lambda proxy: (*proxy, *proxy.values())),
    "collections._tuplegetter": ShallowStateAdapter(lambda getter: [getter.__doc__]),
    "collections.deque": DequeAdapter(),
    "builtins.BaseException": ExceptionAdapter(),
    "builtins.generator": GeneratorAdapter(),
    "random.Random": PythonRandomAdapter(),
    "weakref.ReferenceType": WeakReferenceAdapter(),
    "weakref.ProxyType": WeakProxyAdapter(),
    "weakref.CallableProxyType": WeakProxyAdapter(),
    "weakref.WeakValueDictionary": WeakMappingAdapter(),
    "weakref.WeakKeyDictionary": WeakMappingAdapter(),
    "pathlib.PurePath": ScalarAdapter(str),
    "uuid.UUID": ScalarAdapter(attrgetter("int", "is_safe.name")),
    "fractions.Fraction": ScalarAdapter(attrgetter("numerator", "denominator")),
    "re.Match": MatchAdapter(),
}
