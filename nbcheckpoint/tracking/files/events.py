"""The events that file sources report to the file tracker. They contain no Python frame."""

from enum import Enum, auto
from typing import NamedTuple

from nbcheckpoint.tracking.files.digests import GlobPattern
from nbcheckpoint.tracking.hooks import CallOrigin


class FileOperation(Enum):
    """What code is about to do with a path."""

    READ = auto()
    READ_TREE = auto()  # read a file, all files below a directory, or all matches of a pattern
    UPDATE = auto()  # open as a database, to read and write; the writes themselves are not reported
    UPDATE_STREAM = auto()  # the same, with Python's `open`
    WRITE = auto()  # create, overwrite, truncate or delete
    WRITE_TREE = auto()  # write a file or a whole directory tree
    CLEAR_TREE = auto()  # delete all that is below a directory, which may be missing
    APPEND = auto()
    STAT = auto()  # ask for the existence, size or times
    TEST_PRESENCE = auto()  # ask for the existence only
    READ_LINK = auto()
    READ_MODE = auto()
    CHANGE_MODE = auto()
    CHANGE_TIMES = auto()
    MAY_CHANGE_MODE = auto()  # pass a file to a command, which may be `chmod`
    MAY_CREATE = auto()  # pass a missing path, which may be any text, to a library
    LIST = auto()
    NAME_DIRECTORY = auto()  # pass a directory to a command, which may list it or write to it
    SCAN_ENTRIES = auto()  # obtain a directory's entries, on which user code may call `stat`
    STAT_ENTRIES = auto()  # call `stat` on a directory's entries, in a library
    GLOB = auto()
    CREATE_TEMPORARY = auto()
    CHANGE_DIRECTORY = auto()


class FileEvent(NamedTuple):
    """One access to the file system.

    Attributes:
        path: The path as the code gave it: absolute, or relative to the working directory.
        line: For a write, the line of the cell that caused it, if that is known.
        pattern: For `GLOB`, the pattern, whose `path` equals this event's.
        source: For the `WRITE_TREE` of a rename, the old path.
    """

    path: str
    operation: FileOperation
    origin: CallOrigin = CallOrigin.USER
    line: int | None = None
    pattern: GlobPattern | None = None
    source: str | None = None
