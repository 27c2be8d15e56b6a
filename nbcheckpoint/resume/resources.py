"""Inspection of live values for a snapshot: open files, clients, transactions, NaNs and sizes."""

import io
import math
import os
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from types import ModuleType
from typing import Any

from nbcheckpoint._cpython import get_wrapped_objects
from nbcheckpoint.errors import USER_CODE_ERRORS, UnsupportedObjectError
from nbcheckpoint.resume.state import (
    OpenFileState,
    ProgressBarState,
    ResourceState,
    StatelessObjectState,
)
from nbcheckpoint.serialization.adapters.iterator_state import is_reopenable_file
from nbcheckpoint.serialization.adapters.registry import get_adapter
from nbcheckpoint.serialization.containers import has_exact_type
from nbcheckpoint.serialization.iterators import is_progress_bar, set_bar_position
from nbcheckpoint.serialization.pickle_names import list_type_keys
from nbcheckpoint.serialization.scopes import is_library_module

_FILE_WRAPPER_TYPES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedReader, io.BufferedRandom)
_PSYCOPG_IN_TRANSACTION_STATUS = 2
_MAX_INSPECTED_ITEMS = 16  # from the end of each container, in the search for a loss tensor
# Approximate rates, for the duration of a snapshot before one has been timed.
_ARRAY_ELEMENTS_PER_SECOND = 2.5e8
_CONTAINER_ITEMS_PER_SECOND = 3e6


def capture_resources(
    variables: dict[str, Any],
    compute_fingerprint: Callable[[Any], str],
    *,
    saves_iterators: bool = False,
) -> dict[str, ResourceState]:
    """Return the state of those `variables` that running their statement again can recreate.

    Open files are flushed. If `saves_iterators`, files that are only read are left to be saved.
    """
    states: dict[str, ResourceState] = {}
    for name, value in variables.items():
        with suppress(*USER_CODE_ERRORS):
            if saves_iterators and is_reopenable_file(value):
                continue
            if is_open_file(value):
                flush_file(value)
                states[name] = _capture_open_file(_get_owned_file(value))
            elif is_progress_bar(value):
                # A bar over an iterator is not recreatable, since the iterator has state.
                if not hasattr(type(value.iterable), "__next__"):
                    states[name] = ProgressBarState(value.n if value.iterable is None else None)
            elif get_adapter(type(value)).is_stateless(value) and not _wraps_unnamed_file(
                value, variables
            ):
                states[name] = StatelessObjectState(compute_fingerprint(value))
    return states


def restore_resource(
    name: str, value: Any, state: ResourceState, compute_fingerprint: Callable[[Any], str]
) -> None:
    """Bring `value`, the recreated value of the variable `name`, to `state`.

    Raises:
        UnsupportedObjectError: `value` is not equivalent to the value that `state` describes.
    """
    file = _get_owned_file(value)
    match state:
        case OpenFileState() if is_open_file(value) and os.fspath(file.name) == state.path:
            _restore_open_file(name, file, state)
        case ProgressBarState() if is_progress_bar(value):
            if state.position is not None:
                set_bar_position(value, state.position)
        case StatelessObjectState() if _is_csv_writer(value):
            pass  # Its fingerprint is that of its file, whose state is restored separately.
        case StatelessObjectState() if compute_fingerprint(value) == state.fingerprint:
            pass
        case _:
            raise UnsupportedObjectError(f"`{name}` had a different value when it was recreated")


def is_open_file(value: Any) -> bool:
    """Return whether `value` is an open file from `open`, or a writer of gzip or jsonlines."""
    value = _get_owned_file(value)
    writer = _get_gzip_writer(value)
    stream = writer.myfileobj if writer else value
    while has_exact_type(stream, _FILE_WRAPPER_TYPES) and not stream.closed:
        stream = stream.buffer if type(stream) is io.TextIOWrapper else stream.raw
    return type(stream) is io.FileIO and not stream.closed and not isinstance(stream.name, int)


def is_read_only_stream(value: Any) -> bool:
    """Return whether `value` is an open stream that is not writable, such as an archive member."""
    with suppress(*USER_CODE_ERRORS):
        return issubclass(type(value), io.IOBase) and not value.closed and not value.writable()
    return False


def flush_file(value: Any) -> None:
    """Flush `value` if it is a file that `is_open_file`, for writing."""
    if is_open_file(value) and (file := _get_owned_file(value)).writable():
        file.flush()


def is_in_transaction(value: Any) -> bool:
    """Return whether `value` is a sqlite3, SQLAlchemy or psycopg object in a transaction."""
    cls = type(value)
    with suppress(*USER_CODE_ERRORS):
        if hasattr(cls, "in_transaction"):
            attribute = value.in_transaction
            return bool(attribute() if callable(attribute) else attribute)
        if cls.__module__.startswith("psycopg"):
            return bool(value.info.transaction_status == _PSYCOPG_IN_TRANSACTION_STATUS)
    return False


def has_pending_backward(value: Any, max_depth: int = 2) -> bool:
    """Return whether `value` is a tensor between a forward pass and its backward pass.

    The last items of containers and attributes of objects are searched, to `max_depth` levels.
    """
    if has_exact_type(value, (list, dict, frozendict)) or issubclass(
        type(value), OrderedDict | deque | tuple
    ):
        if not max_depth:
            return False
        items = reversed(value.values() if isinstance(value, dict | frozendict) else value)
        return any(
            has_pending_backward(item, max_depth - 1)
            for item in islice(items, _MAX_INSPECTED_ITEMS)
        )
    with suppress(*USER_CODE_ERRORS):
        if get_adapter(type(value)).has_pending_backward(value):
            return True
        # A model may keep a tensor that it computes again for each call, such as a pruned weight.
        if not callable(value) and not isinstance(value, ModuleType):
            return has_pending_backward(object.__getattribute__(value, "__dict__"), max_depth)
    return False


def is_nan(value: Any) -> bool:
    """Return whether `value` is a NaN float, or a NumPy or torch object whose one element is."""
    if issubclass(type(value), float):
        return math.isnan(value)
    if type(value).__module__.partition(".")[0] not in ("numpy", "torch"):
        return False
    with suppress(*USER_CODE_ERRORS):
        return math.prod(value.shape) == 1 and math.isnan(value.item())
    return False


def estimate_save_seconds(values: Iterable[Any]) -> float:
    """Return a rough estimate of the time that saving `values` takes, from their sizes alone."""
    seconds = 0.0
    for value in values:
        cls = type(value)
        with suppress(*USER_CODE_ERRORS):
            if has_exact_type(value, (list, dict, set, tuple)):
                seconds += len(value) / _CONTAINER_ITEMS_PER_SECOND
            elif (
                is_library_module(cls.__module__)
                and hasattr(cls, "shape")
                and "Lazy" not in cls.__name__
            ):
                seconds += math.prod(value.shape) / _ARRAY_ELEMENTS_PER_SECOND
    return seconds


def _get_owned_file(value: Any) -> Any:
    """Return the file of `value` if that is a writer from `jsonlines.open`, or else `value`.

    Such a writer has no other state than its file and the arguments that created it.
    """
    is_writer = type(value) is getattr(sys.modules.get("jsonlines"), "Writer", None)
    return value._fp if is_writer and value._should_close_fp else value


def _get_gzip_writer(value: Any) -> Any:
    """Return the open `GzipFile` through which `value` writes, or None."""
    if type(value) is io.TextIOWrapper and not value.closed:
        if "".encode(value.encoding):  # A new wrapper would write this byte order mark again.
            return None
        value = value.buffer
    gzip = sys.modules.get("gzip")
    return value if gzip and type(value) is gzip.GzipFile and value.writable() else None


def _capture_open_file(file: Any) -> OpenFileState:
    """Return the state of the flushed `file`."""
    if writer := _get_gzip_writer(file):
        offset = writer.myfileobj.tell()
        return OpenFileState(os.fspath(file.name), offset, True, (writer.crc, writer.size))
    return OpenFileState(os.fspath(file.name), file.tell(), file.writable())


def _restore_open_file(name: str, file: Any, state: OpenFileState) -> None:
    """Move `file`, the recreated value of the variable `name`, to the position in `state`.

    A flush has ended the last block of a gzip stream, so a new compressor can append to it.
    """
    writer = _get_gzip_writer(file)
    if not (writer or state.gzip_trailer):
        file.seek(state.offset)
        return
    if writer:
        writer.myfileobj.seek(state.offset)
        file.flush()  # The rollback of the file removes what this appends.
    if not (writer and state.gzip_trailer) or writer.size:
        raise UnsupportedObjectError(f"`{name}` had a different value when it was recreated")
    writer.myfileobj.seek(state.offset)
    writer.crc, writer.size = state.gzip_trailer
    writer.offset = writer.size


def _is_csv_writer(value: Any) -> bool:
    return not {"_csv.writer", "csv.DictWriter"}.isdisjoint(list_type_keys(type(value)))


def _wraps_unnamed_file(wrapper: Any, variables: dict[str, Any]) -> bool:
    """Return whether `wrapper`, such as a `csv` writer, writes to a file that is no variable.

    A snapshot could neither flush that file nor record its offset.
    """
    files = filter(is_open_file, get_wrapped_objects(getattr(wrapper, "writer", wrapper)))
    return any(
        file.writable() and all(file is not value for value in variables.values()) for file in files
    )
