"""Intercepts Python's file operations under a root directory, and reports them to observers.

An observer fails an operation by raising `OSError`. This module does not depend on nbcheckpoint.
"""

import builtins
import errno
import io
import os
import shutil  # noqa: F401  At import, it selects its rmtree by the identity of `os` functions.
import threading
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

# Each name is a function of `os`, except `create`, which is an `open` that may create the file.
OPEN_OPERATIONS = {"open", "create", "listdir", "scandir"}
ALLOCATING_OPERATIONS = {"mkdir", "write", "sendfile"}  # An empty file needs no space.
_DIRECTORY_OPERATIONS = {"create", "link", "rename", "replace", "unlink", "remove", "rmdir"}
MODIFYING_OPERATIONS = ALLOCATING_OPERATIONS | _DIRECTORY_OPERATIONS | {"fsync", "chmod"}
_OTHER_OPERATIONS = {"read", "stat", "lstat", "access", "utime"}
ALL_OPERATIONS = OPEN_OPERATIONS | MODIFYING_OPERATIONS | _OTHER_OPERATIONS

_original_open = io.open
_lock = threading.RLock()
_root = "\0"
_observers = []
_is_suspended = False


class Operation(NamedTuple):
    name: str
    path: str


class FaultInjector:
    """An observer that fails the Nth of the named operations, and if `persistent` all later ones."""

    def __init__(self, number, operation_names, error_code=errno.EIO, persistent=False):
        self.remaining_count = number
        self.operation_names = operation_names
        self.error_code = error_code
        self.persistent = persistent
        self.failed_operation = None

    def __call__(self, operation):
        if operation.name in self.operation_names:
            self.remaining_count -= 1
            if self.remaining_count == 0 or (self.remaining_count < 0 and self.persistent):
                self.failed_operation = self.failed_operation or operation
                raise OSError(self.error_code, os.strerror(self.error_code), operation.path)


def replace_observers(root, *observers):
    """Report the operations under `root` to `observers`, and return the previous observers."""
    global _root, _observers
    with _lock:
        previous_observers = _observers
        _root = str(root)
        _observers = observers
    return previous_observers


@contextmanager
def suspend_observers():
    """Block other threads' file operations, and do not report those of this thread."""
    global _is_suspended
    with _lock:
        was_suspended = _is_suspended
        _is_suspended = True
        try:
            yield
        finally:
            _is_suspended = was_suspended


def install_interceptors():
    os.fsync = int  # Only the observers need to see a flush, and a real one would be slow.
    for name in ALL_OPERATIONS - {"create"}:
        # A plain function in `os` would count as the user's patch, and so as a part of each cell.
        setattr(os, name, partial(_intercept_call, name, getattr(os, name)))
    builtins.open = io.open = _open_file


def _intercept_call(name, original, target=".", *arguments, **options):
    may_create = name == "open" and arguments[0] & os.O_CREAT
    path = _resolve_path(target, options.get("dir_fd"))
    operation = Operation("create" if may_create else name, path)
    if not operation.path or _is_certain_to_fail(operation):
        return original(target, *arguments, **options)
    try:
        return _perform_operation(operation, original, target, *arguments, **options)
    except OSError:
        if name == "access":
            return False
        raise


def _is_certain_to_fail(operation):
    """Return whether `operation` creates an existing directory, or removes a non-directory."""
    if operation.name not in ("mkdir", "rmdir"):
        return False
    with suspend_observers():
        return os.path.isdir(operation.path) == (operation.name == "mkdir")


def _perform_operation(operation, function, *arguments, **options):
    with _lock:
        if _is_suspended:
            return function(*arguments, **options)
        try:
            with suspend_observers():
                for observer in _observers:
                    observer(operation)
        except OSError:
            if operation.name == "write":  # A failed write has often written some of the data.
                function(arguments[0], arguments[1][: len(arguments[1]) // 2])
            raise
        return function(*arguments, **options)


def _resolve_path(target, directory_descriptor=None):
    """Return the absolute path of `target` if it is under the root, and "" otherwise."""
    if isinstance(target, int):
        path = os.readlink(f"/proc/self/fd/{target}")
    elif directory_descriptor is None:
        path = os.fsdecode(target)
    else:
        directory = os.readlink(f"/proc/self/fd/{directory_descriptor}")
        path = os.path.join(directory, os.fsdecode(target))
    return path if path.startswith(_root) else ""


def _open_file(file, mode="r", buffering=-1, encoding=None, errors=None, newline=None, **options):
    if not (path := _resolve_path(file)):
        return _original_open(file, mode, buffering, encoding, errors, newline, **options)
    operation = Operation("open" if "r" in mode else "create", path)
    stream = _perform_operation(operation, _ObservedFile, file, mode.replace("t", ""), **options)
    if buffering:
        one_way_class = io.BufferedReader if "r" in mode else io.BufferedWriter
        stream = (io.BufferedRandom if "+" in mode else one_way_class)(stream)
    return stream if "b" in mode else io.TextIOWrapper(stream, encoding, errors, newline)


class _ObservedFile(io.FileIO):
    def write(self, data):
        return self._perform_operation("write", io.FileIO.write, data)

    def read(self, size=-1):
        return self._perform_operation("read", io.FileIO.read, size)

    def readall(self):
        return self._perform_operation("read", io.FileIO.readall)

    def readinto(self, buffer):
        return self._perform_operation("read", io.FileIO.readinto, buffer)

    def _perform_operation(self, name, function, *arguments):
        return _perform_operation(Operation(name, os.fspath(self.name)), function, self, *arguments)
