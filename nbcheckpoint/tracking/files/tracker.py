"""Turns file events into inputs: what a run read, listed, tested for and wrote."""

import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any, NamedTuple

from nbcheckpoint._cpython import get_logging_handlers
from nbcheckpoint.serialization.adapter import make_portable_path
from nbcheckpoint.serialization.bytecode import (
    FILE_MODE_MARKER,
    FILE_STATUS_MARKER,
    FILE_TIMES_MARKER,
)
from nbcheckpoint.serialization.scopes import get_library_directories
from nbcheckpoint.tracking.files.digests import (
    DIRECTORY_DIGEST,
    MISSING_DIGEST,
    OVERWRITTEN_DIGEST,
    SPECIAL_FILE_DIGEST,
    FileDigests,
    GlobPattern,
    GlobSyntax,
    compute_names_digest,
    format_stat_signature,
    get_cached_digest,
)
from nbcheckpoint.tracking.files.events import FileEvent, FileOperation
from nbcheckpoint.tracking.files.rollback import WriteLog, compute_earlier_listing_digest
from nbcheckpoint.tracking.hooks import CallOrigin
from nbcheckpoint.tracking.inputs import InputKey, InputKind, Inputs
from nbcheckpoint.tracking.worker_log import WorkerEventLog

# Manifests store this string. A hit does not append again, so it says that its run did.
APPEND_RESOURCE = "a file in append mode"

# The last prefix is that of devices and pipes on Windows.
_VIRTUAL_PREFIXES = ("/proc/", "/sys/", "/dev/", "\\\\.\\")
_SHARED_MEMORY_PREFIX = "/dev/shm/"

# Libraries keep their code, settings and caches here. What they read there is not an input.
_SYSTEM_DIRECTORIES = (
    *("/etc", "/lib", "/bin", "/usr/bin", "/usr/lib", "/usr/share", "/usr/local/bin"),
    *("/usr/local/lib", "/usr/local/share", "/usr/local/cuda", "/run/user", "/System", "/Library"),
)
_HOME_ENTRIES = (
    *(".aws", ".azure", ".config", ".fonts", ".ipython", ".jupyter", ".kaggle"),
    ".keras/keras.json",
    *(".local/bin", ".local/share/fonts", ".local/share/jupyter", ".matplotlib", ".netrc", ".nv"),
    *(".ssh", ".triton", "Library/Caches", "Library/Fonts", "Library/Jupyter", "AppData/Roaming"),
)
_CACHE_ENTRIES = (
    *("fontconfig", "huggingface", "matplotlib", "numba", "pip", "torch", "jedi", "wandb"),
)
_PYTHON_PREFIX_ENTRIES = ("bin", "etc", "lib", "share", "Library", "Scripts")
_DIRECTORY_VARIABLES = (
    *("HF_HOME", "TORCH_HOME", "MPLCONFIGDIR", "IPYTHONDIR", "JUPYTER_DATA_DIR", "WINDIR"),
)


# Up to this many strings, testing each one is faster than listing a directory of unknown size.
_MAX_TESTED_STRINGS = 32
# A path that ends with an extension, or with a name after a separator. Read from its start, each
# string that is no path would be backtracked over in full.
_REVERSED_FILE_NAME_PATTERN = re.compile(r"(?:\w{1,10}+\.|[\w-]++[/\\])[^\n\0]{0,1000}+")
_GLOB_CHARACTERS = "*?["


class PathFilter:
    """Normalizes the paths of one run, and decides which of them are tracked.

    Attributes:
        working_directory: The current directory relative to the initial one; None if unchanged.
    """

    def __init__(self, digests: FileDigests) -> None:
        self.working_directory: str | None = None
        self._digests = digests
        self._temporary_prefixes: tuple[str, ...] = ()

    @cached_property
    def _library_prefixes(self) -> tuple[str, ...]:
        return _list_library_prefixes(self._digests.base_directory)

    def record_directory_change(self, directory: str) -> None:
        """Record that `os.chdir(directory)` is about to be called."""
        if os.path.isdir(directory):
            joined = os.path.join(self.working_directory or "", directory)
            self.working_directory = os.path.normpath(joined)

    def record_temporary(self, absolute_path: str, *, is_from_user: bool) -> None:
        """Record the creation of the temporary file or directory `absolute_path`.

        Unless `is_from_user`, a library created it, and no library's access to it is tracked.
        """
        self._temporary_prefixes += (absolute_path,)
        if not is_from_user:
            self._library_prefixes += (absolute_path,)

    def normalize_path(self, path: str) -> str:
        """Return `path` relative to the initial working directory. An absolute one stays so."""
        if self.working_directory:
            path = os.path.join(self.working_directory, path)
        return _simplify_path(path)

    def get_tracked_path(self, path: str, origin: CallOrigin) -> str | None:
        """Return the normalized `path`, or None if an access from `origin` is not tracked."""
        if origin is CallOrigin.INFRASTRUCTURE or origin is CallOrigin.GLOB:
            return None
        path = self.normalize_path(path)
        return path if self.is_tracked(self._digests.get_absolute_path(path), origin) else None

    def is_tracked(self, absolute_path: str, origin: CallOrigin) -> bool:
        """Return whether an access to `absolute_path` by the user or a library is tracked."""
        prefixes = _VIRTUAL_PREFIXES if origin is CallOrigin.USER else self._library_prefixes
        is_excluded = f"{absolute_path}{os.sep}".startswith(prefixes)
        if is_excluded and not absolute_path.startswith(_SHARED_MEMORY_PREFIX):
            return False
        return self._digests.is_trackable(absolute_path)

    def contains_libraries(self, absolute_path: str) -> bool:
        """Return whether a directory that libraries own is below `absolute_path`."""
        prefix = os.path.join(absolute_path, "")
        return any(library_prefix.startswith(prefix) for library_prefix in self._library_prefixes)

    def is_temporary(self, path: str) -> bool:
        """Return whether the normalized `path` is, or is inside, a temporary path of this run."""
        prefixes = self._temporary_prefixes
        return bool(prefixes) and self._digests.get_absolute_path(path).startswith(prefixes)


class FileInputs(NamedTuple):
    """The file `inputs` of a run, and the keys among them that were inferred from its strings."""

    inputs: Inputs
    named_files: list[InputKey]


class _StatRecord(NamedTuple):
    signature: str
    is_from_user: bool


class FileTracker:
    """The consumer of one run's file events. All stored paths are normalized by `paths`.

    Attributes:
        is_ignored: Returns whether the user has excluded an input.
        inputs: The inputs that have been observed so far.
        writing_lines: The lines of the cell that wrote a file.
        has_appended: Whether the run has appended to a file that it had not written before.
        updated_paths: The files, such as databases, whose writes are not reported.
    """

    def __init__(
        self,
        digests: FileDigests,
        is_ignored: Callable[[InputKey], bool],
        worker_log: WorkerEventLog,
    ) -> None:
        """Track files with `digests`. A file whose key `is_ignored` is not hashed."""
        self.paths = PathFilter(digests)
        self.write_log = WriteLog(digests)
        self.inputs: Inputs = {}
        self.writing_lines: set[int] = set()
        self.has_appended = False
        self.updated_paths: set[str] = set()
        self._digests = digests
        self._start_time_ns = time.time_ns()
        self.is_ignored = is_ignored
        self._worker_log = worker_log
        self._written: dict[str, bool] = {}  # path -> whether it existed before
        self._stat_records: dict[str, _StatRecord] = {}
        self._scanned_signatures: dict[str, str] = {}  # of entries that user code got from scandir
        self._read_after_write: set[str] = set()
        self._written_trees: set[str] = set()
        self._final_keys: set[InputKey] = set()  # inputs whose digest is that at the run's end
        self._inferred_keys: set[InputKey] = set()  # the same, from the latest report
        self._original_paths: dict[str, str] = {}  # of the files that were only renamed
        self._written_directories: set[str] = set()  # the parents of `_written`
        self._listed_after_write: set[str] = set()
        self._inherited_writes: set[str] = set()  # from before a resumed snapshot
        # A library may create a directory, list it and then fill it, as `save_pretrained` does.
        self._listed_new_directories: set[str] = set()
        self._named_directories: dict[str, str] = {}  # the listing of each, before the command
        # The mode of each file before the run could change it, or None if it does change it.
        self._earlier_modes: dict[str, str | None] = {}
        self._known_signatures: dict[str, str] = {}  # of the files hashed before the run
        self._possible_outputs: set[str] = set()  # missing when a library was given them
        # Completed accesses are attributed again at each report, so they are kept apart.
        self._completed_inputs: Inputs = {}
        self._completed_writes: dict[str, bool] = {}  # like `_written`
        self._first_completed_digests: Inputs = {}  # including those that were discarded
        self._report_read = worker_log.forward_to_parent(self._store_read)
        self._report_input = worker_log.forward_to_parent(self._store_input)
        self._report_stat = worker_log.forward_to_parent(self._store_stat)
        self._report_scanned_entry = worker_log.forward_to_parent(self._store_scanned_entry)
        self._report_worker_write = worker_log.forward_to_parent(self._store_worker_write)

    @property
    def is_in_worker(self) -> bool:
        """Whether this is a worker process, which reports to the process of the run."""
        return self._worker_log.is_in_worker

    def record(self, event: FileEvent) -> None:
        """Record `event`, before its operation takes place."""
        path, operation, origin, _, _, _ = event
        if operation is FileOperation.CHANGE_DIRECTORY:
            self.paths.record_directory_change(path)
        elif operation is FileOperation.CREATE_TEMPORARY:
            self.paths.record_temporary(path, is_from_user=origin is CallOrigin.USER)
        elif (tracked_path := self.paths.get_tracked_path(path, origin)) is not None:
            self._record_access(tracked_path, event)

    def record_known_signatures(self) -> None:
        """Keep the signatures that the lookup found, since an access may be reported too late."""
        self._known_signatures = self._digests.stat_signatures.copy()

    def was_known_file(self, path: str) -> bool:
        """Return whether `record_known_signatures` found a file at the normalized `path`."""
        return path in self._known_signatures

    def discard_completed_accesses(self) -> None:
        """Forget the calls of the `record_completed_*` methods, before they are repeated."""
        self._completed_inputs = {}
        self._completed_writes = {}
        self._inferred_keys = set()

    def record_final_state(self, key: InputKey) -> None:
        """Make the status or presence `key` an input, with the digest that it has at the end."""
        if not self.paths.is_temporary(key.name):
            self._inferred_keys.add(key)

    def has_accessed(self, path: str) -> bool:
        """Return whether `record` has made the normalized `path` an input or an output."""
        is_read = InputKey(InputKind.FILE, path) in self.inputs
        return is_read or path in self._written or path in self._stat_records

    def record_completed_read(self, path: str) -> None:
        """Record that the normalized `path` was read, and has not changed during the run."""
        key = InputKey(InputKind.FILE, path)
        if path in self._written:
            self._read_after_write.add(path)
        elif not self.paths.is_temporary(path):
            self._add_completed_input(key, lambda: self._compute_digest(key))

    def record_completed_write(self, path: str, *, did_exist: bool, was_read: bool) -> None:
        """Record that the normalized `path` has changed. If it `was_read` first, it is an input.

        Its earlier digest is known only if the lookup computed it. That is so from the second run
        on, so a run that leaves the file as it found it then hits.
        """
        if self.paths.is_temporary(path):
            return
        if was_read and path not in self._inherited_writes:
            digest = get_cached_digest(self._known_signatures.get(path, ""))
            key = InputKey(InputKind.FILE, path)
            self._add_completed_input(key, lambda: digest or OVERWRITTEN_DIGEST)
        self._completed_writes[path] = did_exist

    def record_completed_listing(self, directory: str, sizes_before: Mapping[str, int]) -> None:
        """Record that the normalized `directory` was listed before some entries changed.

        Args:
            sizes_before: See `compute_earlier_listing_digest`.
        """
        key = InputKey(InputKind.LISTING, directory)
        if not self.paths.is_temporary(directory):
            self._add_completed_input(
                key, lambda: compute_earlier_listing_digest(self._digests, key, sizes_before)
            )

    def list_read_paths(self) -> list[str]:
        """Return the absolute path of each file that has been read or inspected so far."""
        keys = self._completed_inputs | self.inputs
        paths = {*self._stat_records, *(key.name for key in keys if key.kind is InputKind.FILE)}
        return list(map(self._digests.get_absolute_path, paths))

    def list_accessed_paths(self) -> list[str]:
        """Return the absolute path of each file that `record` has made an input or an output."""
        read_paths = (key.name for key in self.inputs.copy() if key.kind is InputKind.FILE)
        paths = {*read_paths, *self._stat_records, *self._written, *self._possible_outputs}
        return list(map(self._digests.get_absolute_path, paths))

    def record_named_files(self, value: Any) -> None:
        """Record a read of each file that a string in `value` names.

        `value` is a command or the arguments of a task, whose reader cannot be observed.
        """
        for path in self._iter_named_files(set(iter_path_strings(value))):
            self._report_read(path)

    def add_declared_dependency(self, pattern: str) -> bool:
        """Record a read of each file that `pattern` denotes. Return whether any of them exists."""
        paths = self._expand_path(pattern)
        for path in paths:
            self._store_read(path)
        return any(os.path.exists(self._digests.get_absolute_path(path)) for path in paths)

    def select_file_names(self, strings: set[str]) -> set[str]:
        """Return those `strings` that might name a file."""
        if len(strings) <= _MAX_TESTED_STRINGS:
            return set(filter(self._digests.is_existing_path, strings))
        bare_names = strings.intersection(self._digests.list_entries(".") or ())
        match_reversed = _REVERSED_FILE_NAME_PATTERN.fullmatch
        return bare_names.union([string for string in strings if match_reversed(string[::-1])])

    def restore_from_snapshot(
        self, inputs: Inputs, working_directory: str | None, writing_lines: Iterable[int]
    ) -> None:
        """Continue from a snapshot with these file `inputs`, directory and writing lines."""
        self.paths.working_directory = working_directory
        self.writing_lines.update(writing_lines)
        for key, digest in inputs.items():
            if key.kind is InputKind.WRITTEN_FILE:
                self._written[key.name] = True
                self._inherited_writes.add(key.name)
                self._written_directories.add(os.path.dirname(key.name) or ".")
            elif digest:
                self.inputs[key] = digest
            else:
                self._final_keys.add(key)

    def merge_input(self, key: InputKey, digest: str) -> None:
        """Add a file input of a step's call that was cached, or that ran in another process."""
        if key.kind is InputKind.GLOB:
            pattern = GlobPattern.from_key(key).prepend_directory(self.paths.working_directory)
            self.inputs.setdefault(pattern.to_key(), digest)
            return
        path = self.paths.normalize_path(key.name)
        if key.kind is InputKind.WRITTEN_FILE:
            self._written.setdefault(path, True)
        elif path not in self._written and not self.paths.is_temporary(path):
            self.inputs.setdefault(InputKey(key.kind, path), digest)

    def collect_inputs(self, strings: set[str], *, is_partial: bool) -> FileInputs:
        """Return the initial digests of the files read, and the current ones of those written.

        Args:
            strings: The strings in the run's code and inputs. A file that one names is an input.
            is_partial: The run continues, so a file that it keeps writing gets an empty digest,
                as does each input that is keyed by its final state.
        """
        observed = self._completed_inputs | self.inputs
        inputs = dict(observed)
        written = dict.fromkeys(self._possible_outputs.copy(), False)
        written |= self._completed_writes | self._written
        if strings:
            for path in self._iter_named_files(strings - _list_log_files()):
                if path not in self._completed_writes:
                    self._add_file_input(inputs, path)
        if FILE_STATUS_MARKER in strings:
            for path, signature in list(self._scanned_signatures.items()):
                self._store_stat(path, signature, is_from_user=True)
        if FILE_TIMES_MARKER in strings:
            for path, record in list(self._stat_records.items()):
                if record.is_from_user and path not in written:
                    key = InputKey(InputKind.MODIFICATION_TIME, path)
                    inputs[key] = self._digests.compute_mtime_digest(path)
        named_files = [key for key in inputs if key not in observed]
        self._add_modes(inputs, reads_modes=FILE_MODE_MARKER in strings)
        for directory, digest in list(self._named_directories.items()):
            if self._digests.compute_listing_digest(directory) == digest:  # It is not an output.
                inputs.setdefault(InputKey(InputKind.LISTING, directory), digest)
        for directory in list(self._listed_new_directories):
            key = InputKey(InputKind.LISTING, directory)
            inputs.setdefault(key, self._digests.compute_listing_digest(directory))
        for key in self._final_keys | self._inferred_keys:
            if key not in inputs:
                is_deferred = is_partial or self.is_ignored(key)
                inputs[key] = "" if is_deferred else self._digests.compute_final_digest(key)
        for directory in list(self._written_trees):
            matches = self._digests.list_matches(GlobPattern.for_directory_tree(directory))
            written |= dict.fromkeys(map(_simplify_path, matches), True)
        self._resolve_stat_records(inputs, written)
        self._add_written_files(inputs, written, is_partial)
        inputs = {key: digest for key, digest in inputs.items() if digest != SPECIAL_FILE_DIGEST}
        return FileInputs(inputs, named_files)

    def _add_completed_input(self, key: InputKey, compute_digest: Callable[[], str]) -> None:
        """Add `key` with the digest that it had when it was first reported."""
        if key not in self.inputs:
            if key not in self._first_completed_digests:
                self._first_completed_digests[key] = compute_digest()
            self._completed_inputs[key] = self._first_completed_digests[key]

    def _add_modes(self, inputs: Inputs, *, reads_modes: bool) -> None:
        """Add the modes that the run changed and, if it `reads_modes`, those that `stat` gave."""
        compute_digest = self._digests.compute_mode_digest
        if reads_modes:
            for path, record in list(self._stat_records.items()):
                if record.is_from_user:
                    is_same = self._read_signature(path) == record.signature
                    digest = compute_digest(path) if is_same else OVERWRITTEN_DIGEST
                    if is_same or not (path in self._written or path in self._completed_writes):
                        inputs.setdefault(InputKey(InputKind.FILE_MODE, path), digest)
        for path, earlier_digest in list(self._earlier_modes.items()):
            digest = compute_digest(path)
            if digest not in (earlier_digest, MISSING_DIGEST):
                key = InputKey(InputKind.FILE_MODE, path)
                inputs[key] = digest if inputs.get(key, digest) == digest else OVERWRITTEN_DIGEST

    def _resolve_stat_records(self, inputs: Inputs, written: dict[str, bool]) -> None:
        """Add each path that was only tested to `inputs` or, if it has changed, to `written`."""
        for path, (signature, is_from_user) in list(self._stat_records.items()):
            key = InputKey(InputKind.FILE, path)
            if key in inputs:
                continue
            if path not in written and self._read_signature(path) == signature:
                inputs[key] = self._compute_digest(key)
                continue
            did_exist = signature != MISSING_DIGEST
            written.setdefault(path, did_exist)
            # A library tests a path before writing it, and so does code that creates a directory.
            if is_from_user and self._read_signature(path) != DIRECTORY_DIGEST:
                inputs[InputKey(InputKind.FILE_PRESENCE, path)] = str(did_exist)

    def _add_written_files(
        self, inputs: Inputs, written: dict[str, bool], is_partial: bool
    ) -> None:
        """Add to `inputs` the current digest of each path that is in `written` or has changed."""
        digests = self._digests
        for (kind, path), digest in inputs.items():
            # Native code or another process may have written a file that the run read.
            if digest and kind is InputKind.FILE and digests.compute_file_digest(path) != digest:
                written[path] = True
        growing_paths: set[str] = set()
        if is_partial:
            growing_paths = {*self.write_log.list_appended_paths(), *self.updated_paths}
        for path, did_exist in written.items():
            if did_exist or os.path.lexists(digests.get_absolute_path(path)):
                key = InputKey(InputKind.WRITTEN_FILE, path)
                inputs[key] = "" if path in growing_paths else self._compute_digest(key)

    def _record_access(self, path: str, event: FileEvent) -> None:
        """Record `event` for its tracked, normalized `path`."""
        match event.operation:
            case FileOperation.READ:
                self._report_read(path)
            case FileOperation.STAT:
                is_new = path not in self._stat_records and path not in self._written
                if is_new and not self.paths.is_temporary(path):
                    is_from_user = event.origin is CallOrigin.USER
                    self._report_stat(path, self._read_signature(path), is_from_user)
            case FileOperation.WRITE | FileOperation.WRITE_TREE | FileOperation.APPEND:
                is_append = event.operation is FileOperation.APPEND
                source = event.source and self.paths.normalize_path(event.source)
                self._record_write(path, is_append=is_append, source=source)
                if event.source is not None:
                    self._record_rename(event.source, path, event.origin)
                if event.line is not None:
                    self.writing_lines.add(event.line)
                if event.operation is FileOperation.WRITE_TREE:
                    self._written_trees.add(path)
            case FileOperation.READ_TREE:
                for file_path in self._expand_path(path):
                    self._report_read(file_path)
            case FileOperation.UPDATE | FileOperation.UPDATE_STREAM:
                self._record_update(path, is_database=event.operation is FileOperation.UPDATE)
            case FileOperation.TEST_PRESENCE:
                digest = self._digests.compute_presence_digest(path)
                self._report_input(path, InputKind.FILE_PRESENCE, path, digest)
            case FileOperation.READ_LINK:
                if path not in self._written:
                    digest = self._digests.compute_symlink_digest(path)
                    self._report_input(path, InputKind.SYMLINK, path, digest)
            case FileOperation.READ_MODE:
                if path not in self._written and path not in self._earlier_modes:
                    digest = self._digests.compute_mode_digest(path)
                    self._report_input(path, InputKind.FILE_MODE, path, digest)
            case FileOperation.CHANGE_MODE:
                self._earlier_modes[path] = None
            case FileOperation.CHANGE_TIMES:
                if not self.paths.is_temporary(path):
                    self._final_keys.add(InputKey(InputKind.MODIFICATION_TIME, path))
            case FileOperation.MAY_CHANGE_MODE:
                self._earlier_modes.setdefault(path, self._digests.compute_mode_digest(path))
            case _ if not path or self.paths.is_temporary(path):
                pass  # The cases below list a directory, and a temporary one is not an input.
            case FileOperation.CLEAR_TREE:  # Another run would delete any other entry.
                self._final_keys.add(GlobPattern.for_directory_tree(path).to_key())
            case FileOperation.MAY_CREATE:
                self._possible_outputs.add(path)
            case FileOperation.LIST:
                self._record_listing(path, event.origin)
            case FileOperation.NAME_DIRECTORY:
                if path not in self._named_directories:
                    self._named_directories[path] = self._digests.compute_listing_digest(path)
            case FileOperation.SCAN_ENTRIES | FileOperation.STAT_ENTRIES:
                self._record_entries(path, event.operation)
            case FileOperation.GLOB if event.pattern:
                self._record_matches(event.pattern._replace(path=path))

    def _record_write(
        self, path: str, *, is_append: bool = False, source: str | None = None
    ) -> None:
        if self.is_in_worker:
            self._report_worker_write(path)
            return
        directory = os.path.dirname(path) or "."
        # A run may name one file by both a relative and an absolute path.
        absolute_path = self._digests.get_absolute_path(path)
        names = {absolute_path, absolute_path.removeprefix(self._digests.base_directory)}
        was_inspected = directory in self._listed_after_write or any(
            map(self._was_inspected, names)
        )
        self._written_directories.add(directory)
        self._original_paths.pop(path, None)
        self.write_log.record_write(
            path, is_append=is_append, was_inspected=was_inspected, source=source
        )
        if path not in self._written:
            self.has_appended |= is_append
            self._written[path] = os.path.lexists(absolute_path)

    def _was_inspected(self, path: str) -> bool:
        """Return whether the run has read `path`, or the user's code has tested for it."""
        key, stat_record = InputKey(InputKind.FILE, path), self._stat_records.get(path)
        return (
            key in self.inputs
            or key in self._completed_inputs
            or (stat_record is not None and stat_record.is_from_user)
            or path in self._read_after_write
        )

    def _record_rename(self, source: str, destination: str, origin: CallOrigin) -> None:
        """Record that reading the normalized `destination` will read what `source` holds now."""
        path = self.paths.get_tracked_path(source, origin)
        if path is not None and path not in self._written:
            with suppress(OSError):  # The rename will fail.
                # Otherwise native code or a subprocess of this run has written it.
                if os.stat(source).st_ctime_ns < self._start_time_ns:
                    self._original_paths[destination] = path

    def _record_update(self, path: str, *, is_database: bool) -> None:
        """Record that `path` is opened to be read and written. A new file is not an input."""
        self.updated_paths.add(path)
        if os.path.exists(self._digests.get_absolute_path(path)):
            self._report_read(path)
            self.write_log.record_write(
                path, is_append=False, was_inspected=True, is_database=is_database
            )
        else:
            self._record_write(path)

    def _record_listing(self, directory: str, origin: CallOrigin) -> None:
        if origin is CallOrigin.USER and directory in self._written_directories:
            self._listed_after_write.add(directory)
        if origin is CallOrigin.LIBRARY and self._written.get(directory) is False:
            self._listed_new_directories.add(directory)
        elif InputKey(InputKind.LISTING, directory) not in self.inputs:
            digest = self._digests.compute_listing_digest(directory)
            self._report_input(directory, InputKind.LISTING, directory, digest)

    def _record_entries(self, directory: str, operation: FileOperation) -> None:
        """Record the stat signature of each entry of `directory`.

        With `SCAN_ENTRIES`, they become inputs only if the user's code refers to `stat`.
        """
        for name in self._digests.list_entries(directory) or ():
            path = _simplify_path(os.path.join(directory, name))
            if operation is FileOperation.SCAN_ENTRIES:
                self._report_scanned_entry(path, self._read_signature(path))
            else:
                is_from_user = False
                self._report_stat(path, self._read_signature(path), is_from_user)

    def _record_matches(self, pattern: GlobPattern) -> list[str]:
        """Record the matches of `pattern` as an input, and return them."""
        if (directory := os.path.dirname(pattern.text) or ".") in self._written_directories:
            self._listed_after_write.add(directory)
        matches = self._digests.list_matches(pattern)
        kind, name = pattern.to_key()
        self._report_input(pattern.text, kind, name, compute_names_digest(matches))
        return matches

    def _expand_path(self, path: str) -> list[str]:
        """Return the paths that a file, a directory or a glob pattern `path` denotes."""
        absolute_path = self._digests.get_absolute_path(path)
        if os.path.isdir(absolute_path):
            pattern = GlobPattern.for_directory_tree(path)
        elif os.path.exists(absolute_path) or set(_GLOB_CHARACTERS).isdisjoint(path):
            return [path]
        else:
            pattern = GlobPattern(GlobSyntax.RECURSIVE_WITH_HIDDEN, path)
        return list(map(_simplify_path, self._record_matches(pattern)))

    def _iter_named_files(self, strings: set[str]) -> Iterator[str]:
        """Yield the path of each tracked regular file that one of `strings` names."""
        for path in map(os.path.expanduser, self.select_file_names(strings)):
            absolute_path = self._digests.get_absolute_path(path)
            is_file = os.path.isfile(absolute_path)
            if is_file and self.paths.is_tracked(absolute_path, CallOrigin.LIBRARY):
                yield _simplify_path(path)

    def _add_file_input(self, inputs: Inputs, path: str) -> None:
        """Add the contents of `path` to `inputs`, unless the run created them itself."""
        if path in self._written:
            self._read_after_write.add(path)
            if inputs is self.inputs and (original_path := self._original_paths.pop(path, None)):
                digest = self._digests.compute_file_digest(path)
                inputs.setdefault(InputKey(InputKind.FILE, original_path), digest)
            return
        key = InputKey(InputKind.FILE, path)
        if key not in inputs and not self.paths.is_temporary(path):
            inputs[key] = self._compute_digest(key)

    def _store_read(self, path: str) -> None:
        self._add_file_input(self.inputs, path)

    def _store_input(self, path: str, kind: str, name: str, digest: str) -> None:
        if not self.paths.is_temporary(path):
            self.inputs.setdefault(InputKey(InputKind(kind), name), digest)

    def _store_stat(self, path: str, signature: str, is_from_user: bool) -> None:
        if path not in self._written and not self.paths.is_temporary(path):
            self._stat_records.setdefault(path, _StatRecord(signature, is_from_user))

    def _store_scanned_entry(self, path: str, signature: str) -> None:
        self._scanned_signatures.setdefault(path, signature)

    def _store_worker_write(self, path: str) -> None:
        self._written.setdefault(path, False)

    def _compute_digest(self, key: InputKey) -> str:
        return "" if self.is_ignored(key) else self._digests.compute_file_digest(key.name)

    def _read_signature(self, path: str) -> str:
        """Return the stat signature of `path`, `DIRECTORY_DIGEST` or `MISSING_DIGEST`."""
        absolute_path = self._digests.get_absolute_path(path)
        try:
            if os.path.isdir(absolute_path):
                return DIRECTORY_DIGEST
            return format_stat_signature(os.stat(absolute_path))
        except OSError, ValueError:
            return MISSING_DIGEST


def iter_path_strings(
    value: Any, max_depth: int = 8, max_items: int | None = None
) -> Iterator[str]:
    """Yield the strings and paths in `value`, down to `max_depth` levels of built-in containers.

    At most `max_items` items of each container are examined.
    """
    # `isinstance` and `==` on a class could run the user's code, which may raise.
    cls = type(value)
    if issubclass(cls, str) or any("__fspath__" in vars(base) for base in cls.__mro__[:-1]):
        yield os.fsdecode(value)
    elif max_depth and type(cls) is type and cls in (list, tuple, set, dict, frozendict):
        items = value.values() if cls in (dict, frozendict) else value
        for item in list(islice(items, max_items)):
            yield from iter_path_strings(item, max_depth - 1, max_items)


def _list_log_files() -> set[str]:
    """Return the files of logging handlers. They keep growing, and no result depends on them."""
    paths = [
        handler.baseFilename
        for handler in get_logging_handlers()
        if isinstance(handler, logging.FileHandler)
    ]
    return {*paths, *map(make_portable_path, paths)}


def _simplify_path(path: str) -> str:
    """Return `os.path.normpath(path)`, unless `path` has a `..` that might follow a symlink."""
    return path if ".." in path or not path else os.path.normpath(path)


def _list_library_prefixes(working_directory: str) -> tuple[str, ...]:
    """Return the prefixes that libraries own, except any that contains `working_directory`."""
    home = os.path.expanduser("~")
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")
    configured_directories = tuple(filter(None, map(os.environ.get, _DIRECTORY_VARIABLES)))
    return _combine_library_prefixes(
        working_directory, home, cache_home, configured_directories, get_library_directories()
    )


@lru_cache(maxsize=8)  # Each call of a step needs the result.
def _combine_library_prefixes(
    working_directory: str,
    home: str,
    cache_home: str,
    configured_directories: tuple[str, ...],
    package_prefixes: tuple[str, ...],
) -> tuple[str, ...]:
    directories = [*_SYSTEM_DIRECTORIES, *configured_directories]
    directories += [os.path.join(home, *name.split("/")) for name in _HOME_ENTRIES]
    directories += [os.path.join(cache_home, name) for name in _CACHE_ENTRIES]
    for python_prefix in {sys.prefix, sys.base_prefix}:
        directories += [os.path.join(python_prefix, name) for name in _PYTHON_PREFIX_ENTRIES]
    prefixes = [*package_prefixes, *(os.path.join(path, "") for path in directories)]
    outside = (prefix for prefix in prefixes if not working_directory.startswith(prefix))
    return (*_VIRTUAL_PREFIXES, *outside)
