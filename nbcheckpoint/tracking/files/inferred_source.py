"""Infers the accesses of native code and subprocesses that no file event reports.

Those are the calls of `stat`, and all accesses outside the watched directories. They are inferred
from the directories that the run listed, and from the paths that its commands and files mention.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from nbcheckpoint.tracking.files.command_source import is_shared_directory
from nbcheckpoint.tracking.files.digests import MAX_TREE_ENTRIES, FileDigests
from nbcheckpoint.tracking.files.mentions import (
    Mentions,
    Vocabulary,
    find_mentions,
    is_script,
    parse_command,
    parse_file,
)
from nbcheckpoint.tracking.files.tracker import FileTracker
from nbcheckpoint.tracking.files.watcher import is_environment
from nbcheckpoint.tracking.hooks import CallOrigin
from nbcheckpoint.tracking.inputs import InputKey, InputKind

# Before a command runs, its scripts and the files that those name are read to this depth.
_MAX_REFERENCE_DEPTH = 3
# If a run uses more files with one suffix than this, they are data and not configuration.
_MAX_PARSED_FILES_PER_SUFFIX = 20
# Beyond these, unwatched files are keyed by their status, since they may never have been read.
_MAX_HASHED_FILES = 100
_MAX_HASHED_BYTES = 64 << 20
_PYTHON_COMMAND_PATTERN = r"\b(?:i?python[\d.]*|pytest|torchrun|accelerate|uv)\b|\.py\b"


class ObservedAccesses(NamedTuple):
    """The normalized paths that a run's native code and subprocesses have read, listed or changed.

    Attributes:
        is_observed: Returns whether every open in a directory would be among these.
    """

    reads: Collection[str]
    listings: Collection[str]
    changes: Collection[str]
    is_observed: Callable[[str], bool]


def has_python_command(commands: Iterable[str]) -> bool:
    """Return whether one of `commands` starts Python, which lists the directories of `sys.path`."""
    return any(re.search(_PYTHON_COMMAND_PATTERN, command) for command in commands)


class InferredFileSource:
    """The source of the inputs that stand for a run's unreported accesses."""

    def __init__(self, tracker: FileTracker, digests: FileDigests) -> None:
        self._tracker = tracker
        self._digests = digests
        self._vocabulary = Vocabulary()  # of the commands
        self._commands: set[str] = set()
        self._directories = {"."}
        self._named_scripts: set[str] = set()

    def record_command(self, command: str, directory: str) -> set[str]:
        """Record that `command` will run in the normalized `directory`.

        Returns:
            The normalized directories that it, or a file that it names, mentions.
        """
        vocabulary = parse_command(command)
        self._vocabulary.merge(vocabulary)
        self._commands.add(command)
        self._directories.add(directory)
        directories = {directory}
        parsed_paths: set[str] = set()
        for _ in range(_MAX_REFERENCE_DEPTH):
            mentions = self._find_mentions(vocabulary, directories)
            paths = _select_parsed_files(mentions.files) - parsed_paths
            if not paths:
                break
            parsed_paths |= paths
            self._add_files(paths, vocabulary, directories)
        else:
            mentions = self._find_mentions(vocabulary, directories)
        self._named_scripts.update(filter(is_script, parsed_paths))
        return {*map(_get_parent, mentions.files), *filter(self._is_private, mentions.directories)}

    def report_accesses(
        self, observed: ObservedAccesses | None, start_time_ns: int, *, is_call: bool
    ) -> list[str]:
        """Tell the tracker what the run may have used in addition to `observed`.

        Args:
            observed: None if the system reports no events.
            start_time_ns: A file that has changed since this time is an output.
            is_call: The run is a call of a step, whose outputs other calls may share.

        Returns:
            The unwatched directories that are too large to be keyed by their status.
        """
        accesses = observed or ObservedAccesses(self._named_scripts, (), (), lambda _: False)
        vocabulary, directories = Vocabulary(), self._directories.copy()
        vocabulary.merge(self._vocabulary)
        self._add_files(_select_parsed_files(accesses.reads), vocabulary, directories)
        self._report_listings(accesses, vocabulary, directories)
        mentions = self._find_mentions(vocabulary, directories)
        status_kind = InputKind.FILE_TIMES if vocabulary.uses_times else InputKind.FILE_STATUS
        opened_paths = {*accesses.reads, *accesses.changes}
        unwatched_files = []
        for path in mentions.files:
            is_known = path in opened_paths or self._tracker.has_accessed(path)
            if is_known:
                if vocabulary.uses_times and not (is_script(path) or path in accesses.changes):
                    self._report_status(status_kind, path)
            elif not accesses.is_observed(_get_parent(path)):
                unwatched_files.append(path)
            elif self._commands:
                self._report_status(status_kind, path)
        self._report_unwatched_files(unwatched_files, start_time_ns, is_call=is_call)
        if not self._commands:
            return []
        for path in mentions.missing:
            if not self._tracker.has_accessed(path):
                self._report_status(InputKind.FILE_STATUS, path)
        for path in mentions.directories:
            if os.path.basename(path) in vocabulary.tested_names:
                self._report_status(InputKind.FILE_PRESENCE, path)
        if not observed:  # A named directory may be shared with other runs, as their output.
            return []
        trees = filter(self._is_private, mentions.directories)
        return self._report_trees(path for path in trees if not observed.is_observed(path))

    def _report_listings(
        self, accesses: ObservedAccesses, vocabulary: Vocabulary, start_directories: set[str]
    ) -> None:
        """Key each listed directory by the status of its files, if that may be what was used."""
        data_paths = (path for path in (*accesses.reads, *accesses.changes) if not is_script(path))
        opened_directories = set(map(_get_parent, data_paths))
        has_python = has_python_command(self._commands)
        for directory in accesses.listings:
            # Patterns and imports list the working directory, which is full of unrelated files.
            is_start = directory in start_directories
            is_only_listed = directory not in opened_directories and not (is_start and has_python)
            if vocabulary.uses_times or (is_only_listed and self._commands and not is_start):
                self._report_status(InputKind.FILE_TIMES, directory)
            elif vocabulary.uses_sizes or is_only_listed:
                self._report_status(InputKind.FILE_STATUS, directory)

    def _report_unwatched_files(
        self, paths: list[str], start_time_ns: int, *, is_call: bool
    ) -> None:
        if len(paths) > _MAX_HASHED_FILES:
            for directory in set(map(_get_parent, paths)):
                self._report_status(InputKind.FILE_TIMES, directory)
            return
        for path in paths:
            with suppress(OSError):  # It has just been deleted.
                stat_result = os.stat(self._digests.get_absolute_path(path))
                if stat_result.st_ctime_ns >= start_time_ns:
                    if is_call:
                        self._report_status(InputKind.FILE_PRESENCE, path)
                    else:
                        self._tracker.record_completed_write(path, did_exist=False, was_read=False)
                elif stat_result.st_size > _MAX_HASHED_BYTES:
                    self._report_status(InputKind.FILE_TIMES, path)
                else:
                    self._tracker.record_completed_read(path)

    def _report_trees(self, directories: Iterable[str]) -> list[str]:
        """Key each of `directories` by the status of its tree. Return those that are too large."""
        large_directories = []
        for directory in sorted(directories):
            key = InputKey(InputKind.TREE_STATUS, directory)
            entries = self._digests.iter_status_entries(directory, is_recursive=True)
            if self._tracker.is_ignored(key) or not any(islice(entries, MAX_TREE_ENTRIES, None)):
                self._tracker.record_final_state(key)
            else:
                large_directories.append(directory)
        return large_directories

    def _report_status(self, kind: InputKind, path: str) -> None:
        self._tracker.record_final_state(InputKey(kind, path))

    def _add_files(
        self, paths: Iterable[str], vocabulary: Vocabulary, directories: set[str]
    ) -> None:
        """Add the text of `paths` to `vocabulary`, and each script's parent to `directories`."""
        for path in paths:
            file_vocabulary = parse_file(self._digests.get_absolute_path(path))
            vocabulary.merge(file_vocabulary)
            if file_vocabulary.names or file_vocabulary.paths:
                directories.add(_get_parent(path))

    def _find_mentions(self, vocabulary: Vocabulary, directories: set[str]) -> Mentions:
        base_directory = self._digests.base_directory
        return find_mentions(vocabulary, directories, base_directory, self._is_excluded)

    def _is_excluded(self, absolute_path: str) -> bool:
        paths = self._tracker.paths
        return (
            absolute_path.endswith(".ipynb")
            or not paths.is_tracked(absolute_path, CallOrigin.LIBRARY)
            or self._digests.is_in_store(absolute_path)
            or is_environment(absolute_path)
        )

    def _is_private(self, directory: str) -> bool:
        """Return whether `directory` is neither shared nor above the project or the libraries."""
        absolute_path = os.path.normpath(self._digests.get_absolute_path(directory))
        return not (
            is_shared_directory(absolute_path)
            or self._digests.base_directory.startswith(os.path.join(absolute_path, ""))
            or self._tracker.paths.contains_libraries(absolute_path)
        )


def _get_parent(path: str) -> str:
    return os.path.dirname(path) or "."


def _select_parsed_files(paths: Collection[str]) -> set[str]:
    """Return those `paths` that may be scripts or configuration files."""
    groups = defaultdict[str, list[str]](list)
    for path in paths:
        groups[os.path.splitext(path)[1]].append(path)
    return {
        path
        for group in groups.values()
        if len(group) <= _MAX_PARSED_FILES_PER_SUFFIX or is_script(group[0])
        for path in group
    }
