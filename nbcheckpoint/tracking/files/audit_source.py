"""Creates file events from Python's audit events, and from hooks on functions that raise none."""

import glob
import linecache
import os
import sys
from functools import cache, partial
from pathlib import PurePath
from types import CodeType, FrameType
from typing import Any
from urllib.parse import urlsplit
lazy from urllib.request import url2pathname

from nbcheckpoint._cpython import get_path_info_path
from nbcheckpoint.serialization.adapter import make_portable_path
from nbcheckpoint.serialization.scopes import (
    NOTEBOOK_SCOPE,
    is_library_module,
    list_local_module_files,
)
from nbcheckpoint.tracking.files.digests import GlobPattern, GlobSyntax
from nbcheckpoint.tracking.files.events import FileEvent, FileOperation
from nbcheckpoint.tracking.files.tracker import FileTracker
from nbcheckpoint.tracking.hooks import (
    Arguments,
    AuditListener,
    CallOrigin,
    Hook,
    HookedCall,
    get_call_origin,
)

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR
_WRITE_OPERATIONS = (FileOperation.WRITE, FileOperation.WRITE_TREE, FileOperation.APPEND)
_PATH_INFO_METHODS = ("exists", "is_dir", "is_file", "is_symlink")
_PRESENCE_FUNCTIONS = ("exists", "isfile", "isdir", "is_file", "is_dir")
_NOTEBOOK_SUFFIX = ".ipynb"
_SQLITE_URI_SCHEME = "file"


def record_file_access(
    tracker: FileTracker,
    path: Any,
    operation: FileOperation,
    frame: FrameType | None,
    source: str | None = None,
) -> None:
    """Send `tracker` the event for an `operation` that `frame` performs.

    Args:
        path: Anything that `open` accepts. A file descriptor is ignored.
        frame: If None, the access is attributed to the user's code.
        source: See `FileEvent`.
    """
    if type(path) is not str:
        if not isinstance(path, str | bytes | os.PathLike):
            return
        path = os.fsdecode(path)
    origin = get_call_origin(frame) if frame else CallOrigin.USER
    line = _find_cell_line(frame) if operation in _WRITE_OPERATIONS else None
    tracker.record(FileEvent(path, operation, origin, line, None, source))


class AuditFileSource:
    """The source of events for the files that Python code accesses."""

    def __init__(self, tracker: FileTracker) -> None:
        self._tracker = tracker

    def create_audit_listeners(self) -> dict[str, AuditListener]:
        """Return a listener for each audit event that concerns a file."""
        write_first = partial(self._handle_path_argument, 0, FileOperation.WRITE)
        write_second = partial(self._handle_path_argument, 1, FileOperation.WRITE)
        return {
            "open": self._handle_open,
            "exec": self._handle_exec,
            "os.listdir": self._handle_listdir,
            "os.scandir": self._handle_scandir,
            "glob.glob/2": self._handle_glob,
            "pathlib.Path.glob": partial(self._handle_path_glob, ""),
            "pathlib.Path.rglob": partial(self._handle_path_glob, "**/"),
            "os.rename": self._handle_rename,
            "_winapi.CopyFile2": self._handle_copy,  # `shutil.copy2` on Windows opens no file.
            **dict.fromkeys(("os.link", "os.symlink"), write_second),
            "os.truncate": write_first,
            "shutil.rmtree": self._handle_rmtree,
            **dict.fromkeys(("os.remove", "os.rmdir", "os.mkdir"), self._handle_entry_change),
            **dict.fromkeys(("tempfile.mkdtemp", "tempfile.mkstemp"), self._handle_temporary),
            "os.chmod": partial(self._handle_status_change, FileOperation.CHANGE_MODE),
            "os.utime": partial(self._handle_status_change, FileOperation.CHANGE_TIMES),
            "sqlite3.connect": self._handle_sqlite_connect,
            "os.chdir": partial(self._handle_path_argument, 0, FileOperation.CHANGE_DIRECTORY),
        }

    def create_hooks(self) -> list[Hook]:
        """Return hooks for the functions that inspect a path without an audit event."""
        functions = [("os", name) for name in ("stat", "lstat", "statx")]
        if os.name == "nt":  # On Windows these are native, and do not call `stat`.
            functions += [("os.path", name) for name in ("exists", "lexists", "isfile", "isdir")]
        return [
            *(Hook(module, name, self._handle_stat) for module, name in functions),
            # `Path.info` answers from a cache that an earlier cell may have filled.
            *(
                Hook("pathlib", f"_Info.{name}", self._handle_path_info)
                for name in _PATH_INFO_METHODS
            ),
            Hook("os", "access", self._handle_access),
            Hook("os", "readlink", self._handle_readlink),
        ]

    def _handle_path_argument(
        self, index: int, operation: FileOperation, arguments: Arguments, frame: FrameType
    ) -> None:
        record_file_access(self._tracker, arguments[index], operation, frame)

    def _handle_open(self, arguments: Arguments, frame: FrameType) -> None:
        path, _, flags = arguments
        if not flags & _WRITE_FLAGS:
            operation = FileOperation.READ
            caller = frame.f_back
            if caller and caller.f_globals.get("__name__") == "pkgutil":
                # `pkgutil.get_data` reads through the import system, whose reads are not inputs.
                frame = _skip_module_frames("pkgutil", caller)
                path = make_portable_path(path) if type(path) is str else path
        elif flags & os.O_APPEND:
            operation = FileOperation.APPEND
            if flags & os.O_RDWR:
                record_file_access(self._tracker, path, FileOperation.READ_TREE, frame)
        elif flags & os.O_RDWR and not flags & os.O_TRUNC:
            operation = FileOperation.UPDATE_STREAM
            if not flags & os.O_CREAT:  # The call fails on a missing file, so that is an input.
                record_file_access(self._tracker, path, FileOperation.READ, frame)
        else:
            operation = FileOperation.WRITE
        record_file_access(self._tracker, path, operation, frame)

    def _handle_exec(self, arguments: Arguments, _: FrameType) -> None:
        """Record the source file of a local module that a worker process is importing.

        The process of the run may have an older version of that module, or none.
        """
        code = arguments[0]
        is_module = type(code) is CodeType and code.co_name == "<module>"
        is_worker_import = is_module and self._tracker.is_in_worker
        if is_worker_import and code.co_filename in list_local_module_files():
            path = make_portable_path(code.co_filename)
            self._tracker.record(FileEvent(path, FileOperation.READ_TREE))

    def _handle_stat(self, call: HookedCall) -> None:
        path = call.arguments[0] if call.arguments else call.keywords.get("path")
        if (descriptor := call.keywords.get("dir_fd")) is not None:
            if call.caller.f_globals.get("__name__") in sys.stdlib_module_names:
                return  # `rmtree` and `fwalk` only check what they have opened.
            try:
                directory = os.readlink(f"/proc/self/fd/{descriptor}")
                path = make_portable_path(os.path.join(directory, os.fsdecode(path or "")))
            except OSError, TypeError:
                return
        is_presence_test = _is_notebook_presence_test(path, call.caller)
        operation = FileOperation.TEST_PRESENCE if is_presence_test else FileOperation.STAT
        record_file_access(self._tracker, path, operation, call.caller)

    def _handle_access(self, call: HookedCall) -> None:
        self._handle_stat(call)
        arguments = dict(zip(("path", "mode"), call.arguments, strict=False)) | call.keywords
        is_permission_test = arguments.get("mode") != os.F_OK and arguments.get("dir_fd") is None
        if is_permission_test and get_call_origin(call.caller) is CallOrigin.USER:
            path = arguments.get("path")
            record_file_access(self._tracker, path, FileOperation.READ_MODE, call.caller)

    def _handle_status_change(
        self, operation: FileOperation, arguments: Arguments, frame: FrameType
    ) -> None:
        # Libraries copy modes and times, which differ between machines.
        is_direct = frame.f_globals.get("__name__") not in sys.stdlib_module_names
        is_copied_time = operation is FileOperation.CHANGE_TIMES and not is_direct
        if get_call_origin(frame) is CallOrigin.USER and not is_copied_time:
            self._handle_path_argument(0, operation, arguments, frame)

    def _handle_path_info(self, call: HookedCall) -> None:
        path = get_path_info_path(call.arguments[0])
        is_notebook = path.endswith(_NOTEBOOK_SUFFIX)
        operation = FileOperation.TEST_PRESENCE if is_notebook else FileOperation.STAT
        record_file_access(self._tracker, path, operation, call.caller)

    def _handle_readlink(self, call: HookedCall) -> None:
        if call.arguments and call.keywords.get("dir_fd") is None:
            path = call.arguments[0]
            record_file_access(self._tracker, path, FileOperation.READ_LINK, call.caller)

    def _handle_listdir(self, arguments: Arguments, frame: FrameType) -> None:
        record_file_access(self._tracker, _get_directory(arguments), FileOperation.LIST, frame)

    def _handle_scandir(self, arguments: Arguments, frame: FrameType) -> None:
        """Record a listing, and its entries if the caller may call `DirEntry.stat` on them."""
        self._handle_listdir(arguments, frame)
        module = str(frame.f_globals.get("__name__"))
        if module.partition(".")[0] in sys.stdlib_module_names:
            return  # These modules return the names, or open the files.
        if not is_library_module(module):
            operation = FileOperation.SCAN_ENTRIES
        elif _has_stat_call(frame.f_code.co_filename):
            operation = FileOperation.STAT_ENTRIES
        else:
            return
        record_file_access(self._tracker, _get_directory(arguments), operation, frame)

    def _handle_glob(self, arguments: Arguments, frame: FrameType) -> None:
        pattern, recursive, root_directory, _ = arguments
        prefix = glob.escape(os.fsdecode(root_directory or ""))
        include_hidden = frame.f_locals.get("include_hidden", False)
        syntax = GlobSyntax.from_options(recursive=recursive, include_hidden=include_hidden)
        path = os.path.join(prefix, os.fsdecode(pattern))
        self._record_glob(GlobPattern(syntax, path), _skip_module_frames("glob", frame))

    def _handle_path_glob(self, prefix: str, arguments: Arguments, frame: FrameType) -> None:
        directory, subpattern = os.fsdecode(arguments[0]), f"{prefix}{arguments[1]}"
        self._record_glob(GlobPattern(GlobSyntax.PATHLIB, directory, subpattern), frame.f_back)

    def _record_glob(self, pattern: GlobPattern, caller: FrameType | None) -> None:
        origin = get_call_origin(caller)
        self._tracker.record(FileEvent(pattern.path, FileOperation.GLOB, origin, pattern=pattern))

    def _handle_rename(self, arguments: Arguments, frame: FrameType) -> None:
        source = os.fsdecode(arguments[0])
        record_file_access(self._tracker, arguments[1], FileOperation.WRITE_TREE, frame, source)
        record_file_access(self._tracker, source, FileOperation.WRITE, frame)

    def _handle_rmtree(self, arguments: Arguments, frame: FrameType) -> None:
        for operation in (FileOperation.WRITE, FileOperation.CLEAR_TREE):
            record_file_access(self._tracker, arguments[0], operation, frame)

    def _handle_copy(self, arguments: Arguments, frame: FrameType) -> None:
        record_file_access(self._tracker, arguments[0], FileOperation.READ_TREE, frame)
        record_file_access(self._tracker, arguments[1], FileOperation.WRITE, frame)

    def _handle_entry_change(self, arguments: Arguments, frame: FrameType) -> None:
        if arguments[-1] in (-1, None):  # Otherwise the path is relative to this descriptor.
            record_file_access(self._tracker, arguments[0], FileOperation.WRITE, frame)

    def _handle_temporary(self, arguments: Arguments, frame: FrameType) -> None:
        caller = _skip_module_frames("tempfile", frame)
        record_file_access(self._tracker, arguments[0], FileOperation.CREATE_TEMPORARY, caller)

    def _handle_sqlite_connect(self, arguments: Arguments, frame: FrameType) -> None:
        path = os.fsdecode(arguments[0])
        if path.startswith(f"{_SQLITE_URI_SCHEME}:"):
            path = url2pathname(urlsplit(path).path)
        if path not in ("", ":memory:"):
            record_file_access(self._tracker, path, FileOperation.UPDATE, frame)
            record_file_access(self._tracker, f"{path}-wal", FileOperation.READ_TREE, frame)


def _get_directory(arguments: Arguments) -> Any:
    """Return the directory in the `arguments` of a listing event."""
    return "." if arguments[0] is None else arguments[0]


@cache
def _has_stat_call(source_path: str) -> bool:
    return ".stat(" in "".join(linecache.getlines(source_path))


def _is_notebook_presence_test(path: Any, caller: FrameType) -> bool:
    """Return whether `caller` only tests that the notebook `path` exists.

    Jupyter saves a notebook often, so its contents must not become an input of code that calls
    `is_file` on each entry of its directory.
    """
    if not isinstance(path, str | PurePath) or not str(path).endswith(_NOTEBOOK_SUFFIX):
        return False
    frames = filter(None, (caller, caller.f_back))
    return any(frame.f_code.co_name in _PRESENCE_FUNCTIONS for frame in frames)


def _skip_module_frames(module: str, frame: FrameType) -> FrameType:
    """Return the first frame, from `frame` outwards, that does not belong to `module`."""
    while frame.f_back and frame.f_globals.get("__name__") == module:
        frame = frame.f_back
    return frame


def _find_cell_line(frame: FrameType | None) -> int | None:
    """Return the line that the innermost top-level frame of the notebook is executing."""
    while frame:
        if frame.f_globals.get("__name__") == NOTEBOOK_SCOPE and frame.f_code.co_name == "<module>":
            return frame.f_lineno
        frame = frame.f_back
    return None
