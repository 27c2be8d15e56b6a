"""Tracks the files of native code and subprocesses, from the operating system's file events.

Those events do not name their process. The opens that Python's audit events explain are subtracted,
since the audit source has classified them. The remainder is attributed to the run, unless there is
evidence that it belongs to an editor, to Jupyter or to another kernel.
"""

import os
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from os import getcwd as unhooked_getcwd
from pathlib import PurePath
from typing import NamedTuple

from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.tracking.files.command_source import (
    MAX_SCRIPT_CHARACTERS,
    Command,
    is_shared_directory,
    list_program_names,
)
from nbcheckpoint.tracking.files.digests import FileDigests
from nbcheckpoint.tracking.files.inferred_source import (
    InferredFileSource,
    ObservedAccesses,
    has_python_command,
)
from nbcheckpoint.tracking.files.other_processes import list_open_paths, read_io_counters
from nbcheckpoint.tracking.files.peers import find_peer_paths
from nbcheckpoint.tracking.files.rollback import ABSENT_SIZE, NON_FILE_SIZE
from nbcheckpoint.tracking.files.tracker import FileTracker, iter_path_strings
from nbcheckpoint.tracking.files.watcher import (
    DirectoryWatcher,
    PathActivity,
    Recording,
    get_watcher,
    is_environment,
)
from nbcheckpoint.tracking.hooks import Arguments, CallOrigin, observe_unfiltered
from nbcheckpoint.tracking.inputs import InputKey, InputKind

# Manifests store this string. A hit says that its run used it.
UNOBSERVED_FILES_RESOURCE = "possibly unobserved files that no command or script names"

_READ_INTERVAL_SECONDS = 0.025  # The kernel queues 16,384 events by default.
_PROCESS_SCAN_DELAY_SECONDS = 0.2  # A shorter run is cheaper to repeat than to attribute.
_MIN_OBSERVATION_SECONDS = 0.5  # Another process may do no I/O in a shorter interval.
_CONTROL_SECONDS = 1.0  # how long to wait after a run for another program to repeat a write
_BROWSER_REFRESH_SECONDS = 5  # Jupyter's file browser lists a directory at most this often.
_MAX_NAMED_TREES = 32

_AUDITED_MODULES = sys.stdlib_module_names - {"ctypes", "dbm", "shelve", "sqlite3"}
_OPEN_EVENTS = ("open", "os.listdir", "os.scandir")
# Jupyter saves notebooks, and a database has the other files whenever it is open.
_IGNORED_SUFFIXES = (".ipynb", "-journal", "-shm", "-wal", ".wal")
_EDITED_SUFFIXES = (".py", ".pyi", ".md", "~")
_SCRIPT_SUFFIXES = (".py", ".sh")
_BYTECODE_PATTERN = r"(.*)/__pycache__/([^/.]+)\.[^/]*\.pyc"
_LISTING_CALL_PATTERN = r"\b(?:listdir|scandir|iterdir|[ir]?glob|walk)\b"
_LISTING_COMMAND_PATTERN = r"(?<![\w.-])(?:ls|find|du|tree|\./?)(?![\w./-])|\s[\w.-]*\*"
_DISTANT_PATH_PATTERN = r"(?:\.|[^\0\n/]*/)[^\0\n]{0,1000}"  # not a bare, visible name
_QUOTED_PATH_PATTERN = r"""['"]([^'"\n]*/[^'"\n]*)['"]"""  # as in SQL
_HIDDEN_PATH_PATTERN = r"(?:^|/)\.[^./]"
_LOCAL_GLOB_PATTERN = r"(?!\*$)(?:\./)?[\w.-]*\*[\w.*/-]*"
# These denote the working directory, but are more often a separator or a decoration.
_AMBIGUOUS_STRINGS = frozenset({".", "./", "*"})
_FRAGMENT_SEPARATOR_PATTERN = r"""[/*?{}'"(),=\n]+"""
_NAME_BOUNDARY_PATTERN = r"[._\s-]|\d+"


class RunTraits(NamedTuple):
    """What is known about a run, for deciding which events are its own.

    Attributes:
        commands: The commands of its subprocesses.
        has_workers: It has used Python worker processes.
        modules: The installed modules that its code and its inputs use.
        strings: The strings in its code and its inputs.
    """

    commands: set[str]
    has_workers: bool
    modules: set[str]
    strings: set[str]

    @property
    def may_bypass_python(self) -> bool:
        """Whether the run has code that may open a file without an audit event."""
        return bool(self.commands or self.has_workers) or may_have_native_io(self.modules)


def may_have_native_io(modules: Iterable[str]) -> bool:
    """Return whether one of `modules` may open a file without an audit event."""
    # The module of a native function may be None, which counts as a library.
    packages = {str(module).partition(".")[0] for module in modules}
    return not packages <= _AUDITED_MODULES


@dataclass(slots=True)
class _Access:
    """The `activity` of `real_path` that Python does not explain, under its tracked `path`."""

    path: str
    real_path: str
    activity: PathActivity
    open_count: int
    is_changed: bool


class _ProcessScan(NamedTuple):
    """The I/O `counters` of the other programs in the working directory at a monotonic `time`."""

    counters: dict[int, bytes]
    time: float


class NativeFileSource:
    """The source of completed accesses to the working directory's tree and to named trees.

    Attributes:
        is_incomplete: Events were lost that may have been the only trace of the run's accesses.
        unwatched_paths: The directories that the run may have used, and that are too large to be
            watched or to be keyed by their status.
    """

    def __init__(self, tracker: FileTracker, digests: FileDigests) -> None:
        self.is_incomplete = False
        self.unwatched_paths: list[str] = []
        self._inferred_source = InferredFileSource(tracker, digests)
        self._commands: set[Command] = set()
        self._start_time_ns = 0  # of the first command
        self._tracker = tracker
        self._digests = digests
        self._watcher: DirectoryWatcher | None = None
        self._recording: Recording | None = None
        # The real path of each tree, and its path as the code wrote it. Each ends in a separator.
        self._roots = {digests.base_directory: ""}
        self._seen_strings: set[str] = set()
        self._python_opens: Counter[str] = Counter()  # by absolute path
        self._exit_stack = ExitStack()
        self._start_time = 0.0
        self._is_call = False
        self._process_scan: _ProcessScan | None = None

    def start(self, graphs: Iterable[ObjectGraph]) -> None:
        """Record events until `stop`, if the system provides them.

        Args:
            graphs: The variables that the run may read. The directories they name are watched too.
        """
        self._watcher = watcher = get_watcher()
        if not watcher:
            return
        self._tracker.record_known_signatures()
        self._start_time = time.monotonic()
        root = os.path.normpath(self._digests.base_directory)
        self._recording = watcher.start_recording(root, self._is_excluded)
        self._recording.on_new_watch = self._discard_unreported_opens
        with ExitStack() as stack:
            stack.enter_context(observe_unfiltered(_OPEN_EVENTS, self._count_python_open))
            stack.callback(watcher.stop_recording, self._recording)
            stack.enter_context(watcher.poll_events(_READ_INTERVAL_SECONDS, self._scan_processes))
            self._exit_stack = stack.pop_all()
        for graph in graphs:
            paths = iter_path_strings(graph.root, max_depth=1, max_items=_MAX_NAMED_TREES)
            self.watch_named_directories(graph.code_strings.union(paths))

    @property
    def has_unobserved_commands(self) -> bool:
        """Whether the run has started a subprocess, and the system reports no file events."""
        return bool(self._commands) and not self._watcher

    def start_for_call(self, graphs: Iterable[ObjectGraph]) -> None:
        """Record the accesses of a call with the input `graphs`, unless that has been started."""
        if not (self._is_call or self._tracker.is_in_worker):
            self._is_call = True
            self.start(graphs)

    def prepare_command(self, command: Command) -> None:
        """Watch the directories that `command` may use, before it runs."""
        if command in self._commands or self._tracker.is_in_worker:
            return
        self._commands.add(command)
        self._start_time_ns = self._start_time_ns or time.time_ns()
        for path in sorted(self._inferred_source.record_command(command.text, command.directory)):
            self._watch_tree(self._digests.get_absolute_path(path), path)
        if self._watcher and command.is_from_user and self._watcher.list_incomplete_paths():
            links = _group_links(self._watcher.links)
            self._watcher.complete_trees(
                lambda path: bool(self._list_needed_paths(path, links)), self._is_excluded
            )

    def stop(self) -> None:
        """Read the last events. This is idempotent."""
        if not self._tracker.is_in_worker:
            self._exit_stack.close()

    def watch_directory(self, directory: str) -> bool:
        """Also watch the tree of `directory`. Return whether accesses in it will be reported."""
        path = self._tracker.paths.normalize_path(directory)
        return self._watch_tree(directory, path) and not self._is_call

    def watch_named_directories(self, strings: Iterable[str]) -> None:
        """Watch each directory that one of `strings` names, or names a file or pattern in."""
        if not self._watcher:
            return
        for text in set(strings) - self._seen_strings:
            self._seen_strings.add(text)
            for word in (text, *re.findall(_QUOTED_PATH_PATTERN, text)):
                if re.fullmatch(_DISTANT_PATH_PATTERN, word):
                    path = os.path.expanduser(word.partition("*")[0])
                    directory = path if os.path.isdir(path) else os.path.dirname(path)
                    if os.path.isdir(directory):
                        self.watch_directory(directory)

    def report_accesses(
        self,
        get_traits: Callable[[], RunTraits],
        *,
        is_partial: bool = False,
        is_concurrent: bool = False,
    ) -> None:
        """Tell the tracker of each access so far that belongs to the run, replacing any report.

        Args:
            get_traits: Returns the run's traits. It is slow, so it is called only if needed.
            is_partial: The run continues, so a later report can decide an ambiguous write.
            is_concurrent: The run is a call, and other calls may have caused some of the events.
        """
        if self._tracker.is_in_worker or not (self._recording or self._commands):
            return
        self._tracker.discard_completed_accesses()
        if not (self._watcher and self._recording):
            self._inferred_source.report_accesses(None, self._start_time_ns, is_call=self._is_call)
            return
        self._watcher.update_recordings()
        accesses = list(self._iter_unexplained_accesses(self._watcher, self._recording))
        if not (accesses or self._commands or self._recording.has_lost_events):
            return
        traits = get_traits()
        self.is_incomplete = self._recording.has_lost_events and traits.may_bypass_python
        attribution = _Attribution(traits, accesses, time.monotonic() - self._start_time)
        accesses = list(filter(attribution.is_own, accesses))
        if self._is_call:
            accesses = self._select_call_accesses(accesses, attribution, is_concurrent)
        else:
            ambiguous_accesses = list(filter(attribution.is_ambiguous, accesses))
            foreign_paths = self._find_foreign_paths(ambiguous_accesses, is_partial=is_partial)
            accesses = [access for access in accesses if access.real_path not in foreign_paths]
        observed = self._record_accesses(accesses)
        large_paths = self._inferred_source.report_accesses(
            observed, self._recording.start_time_ns, is_call=self._is_call
        )
        self.unwatched_paths = sorted({*large_paths, *self._list_unwatched_paths(observed)})

    def _watch_tree(self, directory: str, normalized_path: str) -> bool:
        """Watch `directory`, which inputs call `normalized_path`. Return whether that succeeded."""
        if not self._watcher or self._tracker.is_in_worker:
            return False
        real_path = os.path.realpath(directory)
        prefix = os.path.join(real_path, "")
        is_new_root = not prefix.startswith(tuple(self._roots))
        if is_new_root and (is_shared_directory(real_path) or len(self._roots) > _MAX_NAMED_TREES):
            return False
        self._watcher.watch_tree(real_path, self._is_excluded)
        if not self._watcher.is_watched(real_path):
            return False
        if is_new_root:
            self._roots[prefix] = os.path.join(normalized_path, "")
        return True

    def _select_call_accesses(
        self, accesses: list[_Access], attribution: _Attribution, is_concurrent: bool
    ) -> list[_Access]:
        """Return those `accesses` of a call that other calls of its step do not invalidate.

        Calls often share an output directory, so the listing of one that has changed is left out.
        So are the outputs that it does not name, unless it has a command and runs alone. If it
        `is_concurrent` and has no command, files that resemble its own are those of other calls.
        """
        assert self._recording
        changed_directories = {
            os.path.dirname(real_path)
            for real_path, activity in self._recording.activities.copy().items()
            if activity.is_entry_changed or activity.write_count
        }
        selected = []
        for access in accesses:
            if access.is_changed:
                is_plausible = bool(self._commands) or attribution.is_named(access.path)
                is_selected = attribution.has_name(access.path) if is_concurrent else is_plausible
            elif access.activity.is_directory:
                is_own = not is_concurrent or self._commands or attribution.has_name(access.path)
                is_selected = bool(is_own) and access.real_path not in changed_directories
            else:
                is_selected = True
            if is_selected:
                selected.append(access)
        if not is_concurrent or self._commands:
            return selected
        peer_paths = find_peer_paths(
            [access.real_path for access in selected], self._tracker.list_accessed_paths()
        )
        return [access for access in selected if access.real_path not in peer_paths]

    def _record_accesses(self, accesses: list[_Access]) -> ObservedAccesses:
        """Tell the tracker of `accesses`, and return their paths."""
        reads, listings, changes = set[str](), set[str](), set[str]()
        for access in accesses:
            activity = access.activity
            if access.is_changed and self._is_call:
                # Other calls may append to it, so only its absence makes this one run again.
                changes.add(access.path)
                if os.path.exists(access.real_path):
                    self._tracker.record_final_state(InputKey(InputKind.FILE_PRESENCE, access.path))
            elif access.is_changed:
                changes.add(access.path)
                is_read = activity.is_read_first and access.open_count > activity.write_count
                self._tracker.record_completed_write(
                    access.path,
                    did_exist=not activity.is_new,
                    was_read=is_read and not activity.is_directory,
                )
            elif activity.is_directory:
                listings.add(access.path)
                self._tracker.record_completed_listing(
                    access.path, self._list_later_changes(access)
                )
            else:
                reads.add(access.path)
                self._tracker.record_completed_read(access.path)
        return ObservedAccesses(reads, listings, changes, cache(self._is_observed))

    def _is_observed(self, directory: str) -> bool:
        """Return whether the normalized `directory` is watched, or was created during the run."""
        assert self._watcher and self._recording
        real_path = os.path.realpath(self._digests.get_absolute_path(directory))
        if not any(self._iter_tracked_paths(real_path, _group_links(self._watcher.links))):
            return False
        activities = self._recording.activities
        return self._watcher.is_watched(real_path) or any(
            str(path) in activities and activities[str(path)].is_entry_changed
            for path in PurePath(real_path, "_").parents
        )

    def _list_needed_paths(self, real_path: str, links: dict[str, list[str]]) -> list[str]:
        """Return the normalized paths of the directory `real_path`, unless it is ignored."""
        paths = self._iter_tracked_paths(real_path, links)
        return [p for p in paths if not self._tracker.is_ignored(InputKey(InputKind.LISTING, p))]

    def _list_unwatched_paths(self, observed: ObservedAccesses) -> set[str]:
        """Return the top-level directories whose unwatched parts the run may have used.

        A command may use any. Native code is assumed to stay where it has listed the parent.
        """
        assert self._watcher
        has_command = any(command.is_from_user for command in self._commands)
        if not (has_command or observed.listings):
            return set()
        links = _group_links(self._watcher.links)
        return {
            self._get_top_level_path(path)
            for real_path in self._watcher.list_incomplete_paths()
            for path in self._list_needed_paths(real_path, links)
            if has_command or (os.path.dirname(path) or ".") in observed.listings
            if os.path.isdir(real_path) and not is_environment(real_path)
        }

    def _get_top_level_path(self, path: str) -> str:
        """Return the ancestor of the normalized `path` that is directly below its tree's root."""
        root = max(filter(path.startswith, self._roots.values()), key=len)
        return root + path.removeprefix(root).partition("/")[0]

    def _scan_processes(self) -> None:
        if self._is_call or not self._recording:
            return
        is_due = time.monotonic() - self._start_time >= _PROCESS_SCAN_DELAY_SECONDS
        if is_due and not self._process_scan and self._recording.activities:
            counters = read_io_counters(self._digests.base_directory)
            self._process_scan = _ProcessScan(counters, time.monotonic())

    def _find_foreign_paths(self, accesses: list[_Access], *, is_partial: bool) -> set[str]:
        """Return the real paths of those ambiguous `accesses` that another program has caused.

        A write needs evidence, unless the run `is_partial`: a wrong input would discard a snapshot.
        A listing is foreign if the directory has a foreign write.
        """
        writes = [access for access in accesses if access.is_changed]
        if not writes or not (process_ids := self._list_busy_processes(is_partial=is_partial)):
            return set()
        paths = {access.real_path for access in writes}
        if not is_partial:
            open_paths = list_open_paths(process_ids)
            paths &= open_paths | self._select_repeated_writes(
                [access for access in writes if access.real_path not in open_paths]
            )
        listed_paths = {access.real_path for access in accesses if not access.is_changed}
        return paths | listed_paths.intersection(map(os.path.dirname, paths))

    def _list_busy_processes(self, *, is_partial: bool) -> list[int]:
        """Return the other programs in the working directory that have done I/O during the run.

        If the run `is_partial`, include those that have not been observed for long enough.
        """
        scan = self._process_scan
        is_recent = not scan or time.monotonic() - scan.time < _MIN_OBSERVATION_SECONDS
        if is_partial and is_recent:
            return list(read_io_counters(self._digests.base_directory))
        if not scan:
            return []
        counters = read_io_counters(self._digests.base_directory)
        return [process_id for process_id, _ in counters.items() - scan.counters.items()]

    def _select_repeated_writes(self, writes: list[_Access]) -> set[str]:
        """Return the real paths of those `writes` that also occur before or after the run.

        Paths that differ only in their numbers count as one.
        """
        assert self._watcher and self._recording
        counts: Counter[str] = Counter()
        for access in writes:
            counts[_remove_numbers(access.real_path)] += access.activity.write_count
        frequent_patterns = {pattern for pattern, count in counts.items() if count > 1}
        patterns = set(map(_remove_numbers, self._recording.earlier_changes))
        deadline = time.monotonic() + _CONTROL_SECONDS
        while True:
            self._watcher.update_recordings()
            patterns.update(map(_remove_numbers, self._watcher.unrecorded_changes.copy()))
            if frequent_patterns <= patterns or time.monotonic() >= deadline:
                break
            time.sleep(_READ_INTERVAL_SECONDS)
        paths = (access.real_path for access in writes)
        return {path for path in paths if _remove_numbers(path) in patterns}

    def _count_python_open(self, arguments: Arguments) -> None:
        path = "." if arguments[0] is None else arguments[0]
        if type(path) is not str:
            if not isinstance(path, str | bytes | os.PathLike):
                return
            path = os.fsdecode(path)
        try:  # This runs for every open, and `suppress` would double its time.
            absolute_path = path if path[:1] == "/" else f"{unhooked_getcwd()}/{path}"
        except OSError:  # The working directory has been deleted.
            return
        self._python_opens[absolute_path] = self._python_opens.get(absolute_path, 0) + 1

    def _discard_unreported_opens(self) -> None:
        """Forget Python's opens in unwatched directories, which would cancel out later events."""
        assert self._watcher and self._recording
        activities = self._recording.activities
        counts = _resolve_paths(self._python_opens.copy(), self._watcher.links)
        self._python_opens = Counter(
            {
                path: min(count, activities[path].open_count)
                for path, count in counts.items()
                if path in activities
            }
        )

    def _is_excluded(self, real_path: str) -> bool:
        """Return whether `real_path` belongs to a library or the store. Bytecode is watched."""
        path = real_path.removesuffix("/__pycache__")
        is_tracked = self._tracker.paths.is_tracked(path, CallOrigin.LIBRARY)
        return not is_tracked or self._digests.is_in_store(path)

    def _iter_unexplained_accesses(
        self, watcher: DirectoryWatcher, recording: Recording
    ) -> Iterator[_Access]:
        activities = recording.activities.copy()
        if not activities:
            return
        for real_path, activity in list(activities.items()):
            # A directory has no watch during the run in which it appears.
            if activity.is_directory and activity.is_entry_changed and self._is_in_roots(real_path):
                for path in _iter_tree(real_path):
                    activities[path] = PathActivity(is_new=True, is_entry_changed=True)
        targets = watcher.links.copy()
        python_opens = _resolve_paths(self._python_opens.copy(), targets)
        links = _group_links(targets)
        for real_path, activity in activities.items():
            open_count = activity.open_count - python_opens[real_path]
            if open_count <= 0 and (real_path in python_opens or not activity.is_entry_changed):
                continue
            is_changed = _is_changed(real_path, activity, recording.start_time_ns)
            if bytecode := re.fullmatch(_BYTECODE_PATTERN, real_path):
                if is_changed:
                    continue
                real_path = "{}/{}.py".format(*bytecode.groups())  # Python only calls `stat` on it.
            for path in self._iter_tracked_paths(real_path, links):
                yield _Access(path, real_path, activity, open_count, is_changed)

    def _is_in_roots(self, real_path: str) -> bool:
        return f"{real_path}/".startswith(tuple(self._roots)) and not self._is_excluded(real_path)

    def _iter_tracked_paths(self, real_path: str, links: dict[str, list[str]]) -> Iterator[str]:
        """Yield `real_path` and its aliases, as inputs name them, if they are tracked.

        Args:
            links: The symbolic links to each real path.
        """
        if real_path.endswith(_IGNORED_SUFFIXES) or "/__pycache__" in real_path:
            return
        paths = [real_path]
        target = real_path
        while links and target:
            paths += [link + real_path.removeprefix(target) for link in links.get(target, ())]
            target = target.rpartition("/")[0]
        for path in filter(self._is_in_roots, paths):
            root = next(filter(f"{path}/".startswith, list(self._roots)))
            yield (self._roots[root] + f"{path}/".removeprefix(root)).removesuffix("/") or "."

    def _list_later_changes(self, listing: _Access) -> dict[str, int]:
        """Return the earlier size of each entry that changed after the directory was listed."""
        assert self._recording
        sizes = {}
        for real_path, activity in self._recording.activities.copy().items():
            if activity.last_entry_change_index > listing.activity.first_open_index:
                directory, name = os.path.split(real_path)
                if directory == listing.real_path and self._digests.is_listed(real_path):
                    path = os.path.normpath(os.path.join(listing.path, name))
                    if activity.is_new and not self._tracker.was_known_file(path):
                        sizes[path] = ABSENT_SIZE
                    else:
                        sizes[path] = NON_FILE_SIZE if activity.is_directory else 0
        return sizes


class _Attribution:
    """Decides which of `accesses` belong to a run that has `traits` and has lasted `seconds`."""

    def __init__(self, traits: RunTraits, accesses: list[_Access], seconds: float) -> None:
        self._traits = traits
        self._accesses = accesses
        self._seconds = seconds
        self._may_bypass_python = traits.may_bypass_python

    def is_own(self, access: _Access) -> bool:
        """Return whether the run may have caused `access`."""
        if access.activity.is_directory and not access.is_changed:
            return self._is_own_listing(access)
        return not self._is_probably_foreign(access) or self.is_named(access.path)

    def is_ambiguous(self, access: _Access) -> bool:
        """Return whether a busy program in the directory could explain the write or listing.

        A read always counts, since an unchanged input does not make the code run.
        """
        activity = access.activity
        if self._traits.commands:  # A command may use any file.
            is_suspect = access.is_changed and not activity.is_new
        else:
            is_suspect = access.is_changed or activity.is_directory
        return is_suspect and not self.is_named(access.path)

    def _is_probably_foreign(self, access: _Access) -> bool:
        if re.search(_HIDDEN_PATH_PATTERN, access.path):
            # A hidden directory keeps its watch after the run that named it.
            is_nested = re.search(_HIDDEN_PATH_PATTERN, os.path.dirname(access.path))
            return bool(is_nested) or access.is_changed or not self._traits.commands
        is_edited = access.path.endswith(_EDITED_SUFFIXES)
        return not self._traits.commands and (is_edited or not self._may_bypass_python)

    def _is_own_listing(self, access: _Access) -> bool:
        """Tell a listing from the scans of a file browser and of Python's import system."""
        traits = self._traits
        has_python = traits.has_workers or has_python_command(traits.commands)
        is_import_directory = access.path == "." or access.real_path in self._script_directories
        if has_python and is_import_directory:
            return self._has_listing_code
        is_frequent = access.open_count > self._seconds // _BROWSER_REFRESH_SECONDS
        if access.path == ".":
            if self._has_listing_code or any(
                map(re.compile(_LOCAL_GLOB_PATTERN).fullmatch, traits.strings)
            ):
                return True
            return is_frequent and bool(traits.commands or _AMBIGUOUS_STRINGS & traits.strings)
        if (traits.commands or is_frequent) and not self._is_probably_foreign(access):
            return True
        return self.is_named(access.path)

    def is_named(self, path: str) -> bool:
        """Return whether a directory of `path`, or a start or end of its name, is in a string."""
        *directories, name = path.split("/")
        parts = {*directories, name}
        for boundary in re.finditer(_NAME_BOUNDARY_PATTERN, name):
            for index in boundary.span():
                parts.update((name[:index], name[index:]))
        return not self._fragments.isdisjoint(parts - {"", "."})

    def has_name(self, path: str) -> bool:
        """Return whether the last component of `path`, or its stem, is in a string."""
        name = os.path.basename(path)
        return not self._fragments.isdisjoint({name, os.path.splitext(name)[0]})

    @cached_property
    def _fragments(self) -> set[str]:
        words = " ".join((*self._traits.commands, *self._scripts.values())).split()
        hidden_names = map(".{}".format, list_program_names(self._traits.commands))
        text = "\n".join((*self._traits.strings, *words, *hidden_names))
        return {*re.split(_FRAGMENT_SEPARATOR_PATTERN, text), *re.split(r"[/\n]", text)}

    @cached_property
    def _scripts(self) -> dict[str, str]:
        """The text of each script that a subprocess may have read, by its real path."""
        scripts = {}
        for access in self._accesses:
            is_script = access.path.endswith(_SCRIPT_SUFFIXES) and access.activity.read_count
            if is_script and self._traits.commands:
                with suppress(OSError), open(access.real_path, errors="replace") as file:
                    scripts[access.real_path] = file.read(MAX_SCRIPT_CHARACTERS)
        return scripts

    @cached_property
    def _script_directories(self) -> set[str]:
        return set(map(os.path.dirname, self._scripts))

    @cached_property
    def _has_listing_code(self) -> bool:
        """Whether a command or a script of the run asks for a listing."""
        scripts, commands = self._scripts, self._traits.commands
        shell_code = [*commands, *(text for path, text in scripts.items() if path.endswith(".sh"))]
        return any(
            re.search(_LISTING_CALL_PATTERN, text) for text in (*commands, *scripts.values())
        ) or any(re.search(_LISTING_COMMAND_PATTERN, text) for text in shell_code)


def _group_links(targets: dict[str, str]) -> dict[str, list[str]]:
    """Return the symbolic links to each real path, given the `targets` of the links."""
    links: dict[str, list[str]] = {}
    for link, target in targets.copy().items():
        links.setdefault(target, []).append(link)
    return links


def _remove_numbers(path: str) -> str:
    return re.sub(r"\d+", "", path)


def _is_changed(real_path: str, activity: PathActivity, start_time_ns: int) -> bool:
    """Return whether `real_path` has changed. A file that was opened for writing may not have."""
    if activity.is_entry_changed:
        return True
    if activity.is_directory or activity.open_count == activity.read_count:
        return False
    try:
        return os.stat(real_path).st_ctime_ns >= start_time_ns
    except OSError:
        return True


def _resolve_paths(counts: Counter[str], links: dict[str, str]) -> Counter[str]:
    """Return `counts` by real path. `links` has the real path of each known symbolic link."""
    resolve_directory = cache(os.path.realpath)
    real_counts: Counter[str] = Counter()
    for path, count in counts.items():
        directory, _, name = path.rpartition("/")
        if name in ("", ".", ".."):
            real_path = resolve_directory(path)
        else:
            real_path = f"{resolve_directory(directory or '/').rstrip('/')}/{name}"
        real_path = links.get(real_path, real_path)
        real_counts[real_path] = real_counts.get(real_path, 0) + count
    return real_counts


def _iter_tree(directory: str) -> Iterator[str]:
    """Yield each file and empty directory below `directory`, except in hidden directories."""
    if os.path.basename(directory).startswith("."):
        return
    for parent, subdirectories, filenames in os.walk(directory):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        if parent != directory and not (subdirectories or filenames):
            yield parent
        for filename in filenames:
            yield f"{parent}/{filename}"
