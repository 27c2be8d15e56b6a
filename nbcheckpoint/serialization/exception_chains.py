"""The traceback, cause and context of an exception, which its pickle omits.

A restored traceback has the functions, lines and columns of the original, but no local variables.
"""

import ast
import dis
import io
import linecache
import os
from collections.abc import Callable
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any, NamedTuple

import cloudpickle

from nbcheckpoint import errors
from nbcheckpoint.errors import USER_CODE_ERRORS
from nbcheckpoint.serialization.pickle_names import reconstructor

# The filename, the function's name, the first and last line, their columns, and a cell's text.
type FrameEntry = tuple[str, str, int, int, int, int, tuple[str, ...]]
# The frames, the cause, the context and `__suppress_context__`.
type ExceptionChain = tuple[tuple[FrameEntry, ...], Any, Any, bool]

_OWN_DIRECTORY = os.path.dirname(errors.__file__) + os.sep
_CODE_UNIT_BYTES = 2
_NO_COLUMN = -1

_restored_sources: dict[str, list[str]] = {}  # the lines of each file that no longer exists


def has_chain(error: BaseException) -> bool:
    """Return whether `error` has a traceback, a cause or a context."""
    return error.__traceback__ is not None or not (error.__cause__ is error.__context__ is None)


def describe_chain(error: BaseException) -> list[Any]:
    """Return strings and numbers that cover what a formatted traceback of `error` shows."""
    tokens: list[Any] = []
    worklist = [error]
    for item in worklist:
        if item is not error:
            tokens += type(item).__qualname__, _format_message(item)
        for _, function_name, line_number, *_ in _list_frames(item):
            tokens += function_name, line_number  # The filename of a cell changes with each kernel.
        tokens.append(item.__suppress_context__)
        for link in (item.__cause__, item.__context__):
            tokens.append(link is None)
            if link is not None and all(link is not other for other in worklist):
                worklist.append(link)
    return tokens


def get_chain(error: BaseException) -> ExceptionChain:
    """Return the traceback, cause and context of `error` in the form that is pickled."""
    cause, context = map(_make_picklable, (error.__cause__, error.__context__))
    if error.__cause__ is error.__context__:
        context = cause
    return _list_frames(error), cause, context, error.__suppress_context__


def _list_frames(error: BaseException) -> tuple[FrameEntry, ...]:
    """Return the frames in the traceback of `error`, without those of nbcheckpoint's hooks."""
    entries = []
    traceback = error.__traceback__
    while traceback:
        code = traceback.tb_frame.f_code
        if not code.co_filename.startswith(_OWN_DIRECTORY):
            position = traceback.tb_lasti, traceback.tb_lineno
            entries.append(_read_frame_entry(code, code.co_filename, *position))
        traceback = traceback.tb_next
    return tuple(entries)


@lru_cache(maxsize=1024)
def _read_frame_entry(code: CodeType, filename: str, offset: int, line: int | None) -> FrameEntry:
    """Return the entry for the instruction at `offset` in `code`, which is on `line`."""
    positions = islice(code.co_positions(), max(offset, 0) // _CODE_UNIT_BYTES, None)
    start, end, start_column, end_column = next(positions)
    if offset < 0 or not (start and end) or start_column is None or end_column is None:
        start = end = line or code.co_firstlineno
        start_column = end_column = _NO_COLUMN
    # A module's lines may hold a secret, and `linecache` reads them from its file when needed.
    numbers = () if _is_module_file(filename) else range(start, end + 1)
    lines = tuple(linecache.getline(filename, number) for number in numbers)
    return filename, code.co_name, start, end, start_column, end_column, lines


def _is_module_file(filename: str) -> bool:
    """Return whether `filename` exists, and is not a debugger's temporary copy of a cell."""
    entry: Any = linecache.cache.get(filename, ())
    is_cell = len(entry) > 1 and entry[1] is None  # It has no modification time.
    return not is_cell and os.path.isfile(filename)


def _format_message(error: BaseException) -> str:
    try:
        return str(error)
    except USER_CODE_ERRORS:
        return "<exception str() failed>"


class _TrialPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that visits all attributes of an exception, as the one for checkpoints does."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, BaseException):
            return tuple, (), (obj.args, vars(obj))
        return super().reducer_override(obj)


def _can_pickle(value: Any) -> bool:
    try:
        _TrialPickler(io.BytesIO()).dump(value)
    except USER_CODE_ERRORS:
        return False
    return True


class _ExceptionSummary:
    """An object that is pickled as `error` without the attributes that prevent its pickling."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        error = self._error
        arguments = tuple(item if _can_pickle(item) else None for item in error.args)
        attributes = {name: value for name, value in vars(error).items() if _can_pickle(value)}
        return (
            create_exception_summary,
            (type(error), _format_message(error), arguments),
            (attributes, get_chain(error)),
            None,
            None,
            set_exception_state,
        )


def _make_picklable(error: BaseException | None) -> Any:
    """Return `error`, or a summary if it holds something like a connection or a generator."""
    if error is None or _can_pickle(error):
        return error
    return _ExceptionSummary(error)


@reconstructor
def create_exception_summary(cls: Any, message: str, arguments: tuple[Any, ...]) -> Any:
    """Create an exception with the name and base `cls` and with `arguments`, shown as `message`."""
    body = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    summary_class = type(cls)(
        cls.__name__, (cls,), body | {"__str__": staticmethod(message.__str__)}
    )
    builtin_base = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error = builtin_base.__new__(summary_class, *arguments)
    error.args = arguments
    return error


@reconstructor
def set_exception_state(error: BaseException, saved: tuple[Any, ExceptionChain]) -> None:
    """Set the state of a `__reduce__` value, and a result of `get_chain`, on `error`."""
    state, (entries, cause, context, suppresses_context) = saved
    if state is not None:
        error.__setstate__(state)
    traceback = None
    for entry in reversed(entries):
        frame, offset, line = _create_frame(entry)
        traceback = TracebackType(traceback, frame, offset, line)
    chain = {"__traceback__": traceback, "__cause__": cause, "__context__": context}
    for name, value in (chain | {"__suppress_context__": suppresses_context}).items():
        object.__setattr__(error, name, value)  # The class may be a frozen dataclass.


@reconstructor
def fill_exception(
    error: BaseException, fill: Callable[..., None], arguments: Any, chain: ExceptionChain
) -> None:
    """Call `fill(error, *arguments)`, and set the result `chain` of `get_chain` on `error`."""
    fill(error, *arguments)
    set_exception_state(error, (None, chain))


class _FramePosition(NamedTuple):
    """The last three arguments of `TracebackType`."""

    frame: FrameType
    offset: int
    line: int


@lru_cache(maxsize=1024)
def _create_frame(entry: FrameEntry) -> _FramePosition:
    """Return a frame that never ran, and its instruction that has the position of `entry`."""
    filename, function_name, start, end, start_column, end_column, lines = entry
    _register_source(filename, start, lines)
    tree: Any = ast.parse("def frame(): yield name")
    name = tree.body[0].body[0].value.value
    name.lineno, name.end_lineno = start, end
    name.col_offset, name.end_col_offset = start_column, end_column
    [code] = (item for item in compile(tree, filename, "exec").co_consts if type(item) is CodeType)
    code = code.replace(co_name=function_name, co_qualname=function_name)
    offset = next(item.offset for item in dis.get_instructions(code) if item.argval == "name")
    return _FramePosition(FunctionType(code, {})().gi_frame, offset, start)


def _register_source(filename: str, start: int, lines: tuple[str, ...]) -> None:
    """Make `linecache` return `lines` from the line `start` on, if it cannot read `filename`."""
    if filename not in _restored_sources and (not any(lines) or linecache.getlines(filename)):
        return
    source = _restored_sources.setdefault(filename, [])
    source += ["\n"] * (start - 1 + len(lines) - len(source))
    source[start - 1 : start - 1 + len(lines)] = lines
    linecache.cache[filename] = 0, None, source, filename
