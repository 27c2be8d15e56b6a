"""Reconstructors for generators, native iterators and files that are open for reading."""

import codecs
import io
from types import CellType, FunctionType
from typing import Any, NamedTuple

from nbcheckpoint._cpython import (
    read_text_buffer,
    write_generator_fields,
    write_iterator_fields,
)
from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization.pickle_names import reconstructor

_READ_SIZE = 1 << 20  # bytes or characters
_UNCHECKED_TYPES = (list, tuple, dict, set, str, bytes, CellType)


class FilePosition(NamedTuple):
    """The position of a file. It is pickled as a plain tuple.

    Attributes:
        offset: The result of `tell`, or of the buffer's `tell` for a text file that is iterated.
        unread_count: For such a file, the characters before `offset` that it has not returned.
    """

    offset: int
    unread_count: int | None = None


@reconstructor
def create_generator(function: FunctionType | None) -> Any:
    """Call the generator `function` with placeholders, which `set_iterator_fields` replaces.

    If `function` is None, return a generator that has finished.
    """
    if function is None:
        generator = (item for item in "")
        generator.close()
        return generator
    code = function.__code__
    keywords = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    return function(*[iter(())] * code.co_argcount, **dict.fromkeys(keywords))


@reconstructor
def set_iterator_fields(iterator: Any, state: tuple[list[Any], str]) -> None:
    """Give the generator or built-in `iterator` a `state` from `make_iterator_state`.

    Raises:
        UnsupportedObjectError: `iterator` cannot take that state.
    """
    fields, signature = state
    if signature != _compute_type_signature(iterator, fields):
        name = type(iterator).__name__
        raise UnsupportedObjectError(f"a value inside a {name} was loaded with another type")
    if not hasattr(iterator, "gi_frame"):
        write_iterator_fields(iterator, fields)
    elif iterator.gi_frame:
        write_generator_fields(iterator, fields)
    elif fields:
        raise UnsupportedObjectError(f"the generator `{iterator.__name__}` has finished")


def make_iterator_state(iterator: Any, fields: list[Any]) -> tuple[list[Any], str]:
    """Return the argument of `set_iterator_fields` for the native `fields` of `iterator`."""
    return fields, _compute_type_signature(iterator, fields)


def _compute_type_signature(iterator: Any, fields: list[Any]) -> str:
    """Return what native code assumes, without a check, about `iterator` and its `fields`.

    Pickling need not preserve a type, and a value of another type would crash the process.
    """
    values = (field[0] if type(field) is tuple else None for field in fields)
    return " ".join([type(iterator).__name__, *map(_classify_value, values)])


def _classify_value(value: Any) -> str:
    cls = type(value)
    if any(cls is native_type for native_type in _UNCHECKED_TYPES):
        return f"tuple{len(value)}" if cls is tuple else cls.__name__
    if issubclass(cls, BaseException):
        return "exception"
    return "iterator" if hasattr(cls, "__next__") else "other"


def get_file_position(file: Any) -> FilePosition:
    """Return the position of the open `file`, even if iteration has disabled its `tell`."""
    try:
        return FilePosition(file.tell())
    except OSError:
        return FilePosition(file.buffer.tell(), read_text_buffer(file)[1])


@reconstructor
def set_file_position(file: Any, position: tuple[int, int | None]) -> None:
    """Move the open `file` to `position`, which has the fields of a `FilePosition`."""
    offset, unread_count = position
    if unread_count is None:
        file.seek(offset)
        return
    remaining_count = _count_characters(file, offset) - unread_count
    file.seek(0)
    while remaining_count and (text := file.read(min(remaining_count, _READ_SIZE))):
        remaining_count -= len(text)


def _count_characters(file: Any, byte_count: int) -> int:
    """Return the number of characters that the text `file` decodes from its first bytes."""
    decoder: Any = codecs.getincrementaldecoder(file.encoding)(file.errors)
    newline, _ = read_text_buffer(file)
    if not newline:
        decoder = io.IncrementalNewlineDecoder(decoder, translate=newline is None)
    file.seek(0)
    return sum(
        len(decoder.decode(file.buffer.read(min(_READ_SIZE, byte_count - start))))
        for start in range(0, byte_count, _READ_SIZE)
    )
