"""Limits on the files that are parsed in memory, which `docs/store.md` states.

A file's size does not bound the cost of parsing it: two bytes of JSON can become an object of 60
bytes. So the number of its values is limited too.
"""

import errno
import json
import os
import stat
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from nbcheckpoint.formatting import format_size
from nbcheckpoint.storage.filesystem import O_BINARY

_OPEN_FLAGS = os.O_RDONLY | O_BINARY | getattr(os, "O_NONBLOCK", 0)  # Opening a pipe would block.
# One of these precedes each JSON value and each line. Those inside strings are counted too.
_SEPARATORS = b"[{,\n\r"


class FileLimit(NamedTuple):
    """The largest accepted file of one kind."""

    max_bytes: int
    max_value_count: int


MANIFEST_LIMIT = FileLimit(384 << 20, 8_000_000)  # above the 1.4 million files of ImageNet
NOTEBOOK_LIMIT = FileLimit(256 << 20, 5_000_000)
RUN_LOG_LIMIT = FileLimit(512 << 20, 25_000_000)
# Binary signatures, so the number of separators is irrelevant.
COUNTERSIGNATURES_LIMIT = FileLimit(128 << 20, 128 << 20)
INDEX_LIMIT = FileLimit(512 << 20, 512 << 20)  # It is parsed only if the user has signed it.
# For journals, marks and the store's other bookkeeping.
METADATA_LIMIT = FileLimit(32 << 20, 1_000_000)


class FileLimitError(OSError):
    """A file was not read or written, because it exceeds its limit or is not a regular file."""

    def __init__(self, message: str) -> None:
        super().__init__(errno.EFBIG, message)

    def __str__(self) -> str:
        return str(self.strerror)


def check_file_status(path: Path | str, stat_result: os.stat_result, limit: FileLimit) -> None:
    """Raise `FileLimitError` unless `stat_result` shows `path` as regular and within `limit`."""
    if not stat.S_ISREG(stat_result.st_mode):
        raise FileLimitError(f"{path} is not a regular file")
    _check_size(path, stat_result.st_size, limit)


def check_content(path: Path | str, data: bytes, limit: FileLimit) -> None:
    """Raise `FileLimitError` if `data`, the content of `path`, exceeds `limit`."""
    _check_size(path, len(data), limit)
    max_count = limit.max_value_count
    if len(data) > max_count and sum(map(data.count, _SEPARATORS)) > max_count:
        raise FileLimitError(f"{path} has more than the limit of {max_count:,} values")


def read_limited(path: Path | str, limit: FileLimit) -> bytes:
    """Return the content of `path`.

    Raises:
        FileLimitError: The file exceeds `limit`.
        OSError: It cannot be read.
    """
    with open(path, "rb", opener=lambda name, _: os.open(name, _OPEN_FLAGS)) as file:
        check_file_status(path, os.fstat(file.fileno()), limit)
        data = file.read()
    check_content(path, data, limit)
    return data


def read_metadata(path: Path | str, limit: FileLimit = METADATA_LIMIT) -> bytes:
    """Call `read_limited` for a caller that continues without the file, and warn of a refusal."""
    try:
        return read_limited(path, limit)
    except FileLimitError as error:
        warnings.warn(f"nbcheckpoint: {error}, so it is treated as unreadable.", stacklevel=1)
        raise


def parse_json(data: bytes | str) -> Any:
    """Return the value of the JSON `data`; raise `ValueError` also if it is nested too deeply."""
    try:
        return json.loads(data)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def _check_size(path: Path | str, size: int, limit: FileLimit) -> None:
    if size > limit.max_bytes:
        raise FileLimitError(f"{path} is larger than the limit of {format_size(limit.max_bytes)}")
