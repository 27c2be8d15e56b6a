"""Collects Linux's inotify events for directory trees.

An event arrives after its operation, and does not name the process that caused it. Adding watches
takes longer than a short cell, so they are kept between runs.
"""

import errno
import os
import re
import struct
import sys
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice, repeat
from pathlib import Path
from typing import NamedTuple

lazy from inotify_simple import INotify, flags

from nbcheckpoint.background import register_fork_reset, start_thread

# These bound the time that watching one tree takes, which may be a whole home directory.
MAX_WATCHES_PER_TREE = 2000
_MAX_ENTRIES_PER_TREE = 50_000
_MAX_ENTRIES_PER_DIRECTORY = 10_000
# A subprocess may use any directory, so these larger limits apply before one starts.
MAX_TOTAL_WATCHES = 50_000
_MAX_TOTAL_ENTRIES = 2_000_000
_USER_WATCH_LIMIT_PATH = "/proc/sys/fs/inotify/max_user_watches"
_DEFAULT_USER_WATCH_LIMIT = 8192  # that of older systems
_WATCHES_PER_READ = 1000  # Scanning a directory, or removing its watch, queues events too.

_READ_BYTES = 1 << 16
_MAX_EVENTS_PER_READ = 1 << 20  # Another process may refill the queue as fast as it is read.
# The groups are an event's watch descriptor and mask, and its name, which is padded to 16 bytes.
# This is faster than `INotify.read`, and a cell may cause many thousands of events.
_EVENT_PATTERN = re.compile(rb"(?s)(.{8}).{4}(?:\0{4}|.{4}((?:[^\0]{16})*+.{16}))")
_EVENT_HEADER = struct.Struct("iI")

_CLOCK_REALTIME_COARSE = 5  # Linux takes the times of files from this clock.
_TOOL_DIRECTORY_NAMES = frozenset({"node_modules", "site-packages"})
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


class _ScanLimits(NamedTuple):
    watch_count: int
    entry_count: int
    entries_per_directory: int


@dataclass(slots=True)
class PathActivity:
    """The events of one path during a recording. An index is an event's position in it.

    Attributes:
        read_count: How often the path was closed after it had been opened only for reading.
        write_count: The same for writing, even if nothing was written.
        is_new: Its first change created it, or renamed something to it.
        is_entry_changed: It was created, deleted or renamed.
        is_read_first: It was read before any change.
    """

    is_directory: bool = False
    open_count: int = 0
    read_count: int = 0
    write_count: int = 0
    is_new: bool = False
    is_entry_changed: bool = False
    is_read_first: bool = False
    first_open_index: int = 0
    last_entry_change_index: int = 0


class Recording:
    """The events in all watched trees since `start_time_ns`.

    Attributes:
        activities: The activity of each real, absolute path.
        has_lost_events: The kernel's queue overflowed.
        earlier_changes: The paths that changed between the previous recording and this one.
        on_new_watch: Called before more directories are watched, with all events so far added.
    """

    def __init__(self, earlier_changes: set[str]) -> None:
        self.earlier_changes = earlier_changes
        self.start_time_ns = time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)
        self.activities: defaultdict[str, PathActivity] = defaultdict(PathActivity)
        self.has_lost_events = False
        self.on_new_watch: Callable[[], None] = lambda: None
        self._event_count = 0

    def add_event(self, path: str, mask: int, count: int) -> None:
        """Add `count` events with the inotify `mask` to the activity of `path`."""
        self._event_count += 1
        activity = self.activities[path]
        activity.is_directory = bool(mask & flags.ISDIR)
        is_unchanged = not (activity.is_entry_changed or activity.write_count)
        if mask & flags.OPEN:
            activity.open_count += count
            activity.first_open_index = activity.first_open_index or self._event_count
        elif mask & flags.CLOSE_NOWRITE:
            activity.read_count += count
            activity.is_read_first |= is_unchanged
        elif mask & flags.CLOSE_WRITE:
            activity.write_count += count
        else:
            activity.is_new |= is_unchanged and bool(mask & (flags.CREATE | flags.MOVED_TO))
            activity.is_entry_changed = True
            activity.last_entry_change_index = self._event_count


class DirectoryWatcher:
    """One inotify instance, which adds its events to each open `Recording`. It is thread-safe.

    Attributes:
        links: The real path of each symbolic link in the watched trees.
        unrecorded_changes: The paths that have changed since the last recording stopped.
    """

    def __init__(self) -> None:
        """Create the instance. Raise `OSError` if the user has no instance left."""
        self.links: dict[str, str] = {}
        self.unrecorded_changes: set[str] = set()
        self._inotify = INotify(nonblocking=True, closefd=False)  # It lasts until the process ends.
        self._lock = threading.Lock()
        self._paths: dict[int, str] = {}  # by watch descriptor
        self._watched_paths: set[str] = set()
        self._tree_roots: set[str] = set()
        self._postponed_paths: set[str] = set()  # those beyond the limits of their tree
        self._partly_scanned_paths: set[str] = set()  # watched, but their entries are too many
        self._watch_limit = _read_user_watch_limit() // 2  # All programs of a user share it.
        self._polling_lock = threading.Lock()
        self._poll_callbacks: dict[float, list[Callable[[], None]]] = {}  # by a thread's interval
        self._new_paths: set[str] = set()  # entries that appeared after their directory's scan
        self._is_outdated = False  # `_paths` may be wrong or incomplete
        self._recordings: list[Recording] = []
        self._read_mask = int(flags.OPEN | flags.CLOSE_NOWRITE)
        self._addition_mask = int(flags.CREATE | flags.MOVED_TO)
        self._removal_mask = int(flags.DELETE | flags.MOVED_FROM)
        self._mask = self._read_mask | self._addition_mask | self._removal_mask
        self._mask |= flags.CLOSE_WRITE | flags.MOVE_SELF

    def start_recording(self, root: str, is_excluded: Callable[[str], bool]) -> Recording:
        """Bring the watches up to date, and return a new recording. See `watch_tree`."""
        with self._lock:
            self._read_events()
            has_too_many = len(self._paths) > min(self._watch_limit, MAX_TOTAL_WATCHES) * 3 // 2
            if self._is_outdated or has_too_many or self._has_moved(root):
                self._remove_watches()
            self._watch_tree(root, is_excluded)
            self._add_watches(self._take_new_paths(), is_excluded)
            self._read_events()
            self._recordings.append(recording := Recording(self.unrecorded_changes))
            self.unrecorded_changes = set()
        return recording

    def watch_tree(self, root: str, is_excluded: Callable[[str], bool]) -> None:
        """Watch the real path `root`, and the directories below it, nearest first.

        Hidden directories, Python environments, and paths that `is_excluded` are left out.
        """
        with self._lock:
            self._watch_tree(root, is_excluded)

    def complete_trees(
        self, is_needed: Callable[[str], bool], is_excluded: Callable[[str], bool]
    ) -> None:
        """Watch each directory that `is_needed` and that was beyond the limits of its tree."""
        with self._lock:
            paths = sorted(filter(is_needed, self._list_incomplete_paths()), key=len)
            self._postponed_paths.difference_update(paths)
            watch_count = min(self._watch_limit, MAX_TOTAL_WATCHES) - len(self._paths)
            limits = _ScanLimits(watch_count, _MAX_TOTAL_ENTRIES, sys.maxsize)
            self._add_watches(paths, is_excluded, limits)

    def list_incomplete_paths(self) -> set[str]:
        """Return the real paths of the directories at which the watched trees are cut off."""
        with self._lock:
            return self._list_incomplete_paths()

    @contextmanager
    def poll_events(self, interval: float, callback: Callable[[], None]) -> Iterator[None]:
        """Read the events and call `callback` every `interval` seconds, within the block.

        Blocks share a thread, which ends after an idle interval: starting one for each call of a
        step would take longer than a small call.
        """
        with self._polling_lock:
            if interval not in self._poll_callbacks:
                start_thread("files", partial(self._poll_until_idle, interval))
            self._poll_callbacks.setdefault(interval, []).append(callback)
        try:
            yield
        finally:
            with self._polling_lock:
                self._poll_callbacks[interval].remove(callback)

    def is_watched(self, directory: str) -> bool:
        """Return whether the real path `directory` has a watch."""
        return directory in self._watched_paths

    def update_recordings(self) -> None:
        """Add the queued events to the open recordings."""
        with self._lock:
            self._read_events()

    def stop_recording(self, recording: Recording) -> None:
        """Add the queued events to `recording`, and no later ones."""
        with self._lock:
            self._read_events()
            self._recordings.remove(recording)

    def close(self) -> None:
        """Close this process's descriptor of the instance."""
        os.close(self._inotify.fileno())

    def _poll_until_idle(self, interval: float) -> None:
        while True:
            time.sleep(interval)
            with self._polling_lock:
                if not self._poll_callbacks[interval]:
                    del self._poll_callbacks[interval]
                    return
                self.update_recordings()
                for callback in self._poll_callbacks[interval]:
                    callback()

    def _list_incomplete_paths(self) -> set[str]:
        return (self._postponed_paths - self._watched_paths) | self._partly_scanned_paths

    def _take_events(self) -> Iterable[tuple[tuple[bytes, bytes], int]]:
        """Return the header and name of each queued event, with its number of repetitions."""
        events: list[tuple[bytes, bytes]] = []
        with suppress(BlockingIOError):  # The queue is empty.
            while len(events) < _MAX_EVENTS_PER_READ:
                events += _EVENT_PATTERN.findall(os.read(self._inotify.fileno(), _READ_BYTES))
        headers = {header for header, _ in events}
        if all(_EVENT_HEADER.unpack(header)[1] & self._read_mask for header in headers):
            return Counter(events).items()  # The order of reads does not matter.
        return zip(events, repeat(1))

    def _read_events(self) -> None:
        # These are the arguments of `os.fsdecode`, which is slow for thousands of events.
        encoding, errors = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()
        for (header, name), count in self._take_events():
            descriptor, mask = _EVENT_HEADER.unpack(header)
            path = self._paths.get(descriptor)
            if path is None:
                if mask & flags.Q_OVERFLOW:
                    self._is_outdated = True
                    for recording in self._recordings:
                        recording.has_lost_events = True
                continue
            if name:
                filename = name.rstrip(b"\0").decode(encoding, errors)
                path = f"{path.rstrip('/')}/{filename}"
                if not mask & self._read_mask:
                    self._record_entry_change(path, mask)
                elif mask & flags.ISDIR:
                    continue  # The directory's own watch reports this too.
            elif mask & (flags.IGNORED | flags.MOVE_SELF | flags.UNMOUNT):
                # The paths of a moved directory's subdirectories are wrong as well.
                self._is_outdated |= not mask & flags.IGNORED or path in self.links.values()
                self._watched_paths.discard(self._paths.pop(descriptor))
                continue
            for recording in self._recordings:
                recording.add_event(path, mask, count)

    def _record_entry_change(self, path: str, mask: int) -> None:
        self.links.pop(path, None)
        if not self._recordings:
            self.unrecorded_changes.add(path)
        if mask & self._addition_mask:
            self._new_paths.add(path)
        else:  # It is gone, or it was written and so is a regular file.
            self._new_paths.discard(path)

    def _take_new_paths(self) -> list[str]:
        """Return the directories and symbolic links among the new entries, and forget those."""
        paths, self._new_paths = self._new_paths, set()
        return [
            path
            for path in paths
            if _is_project_name(os.path.basename(path))
            and (os.path.isdir(path) or os.path.islink(path))
        ]

    def _remove_watches(self) -> None:
        if self._recordings:  # They still need them.
            return
        for index, descriptor in enumerate(self._paths, 1):
            with suppress(OSError):  # Its directory has been deleted.
                self._inotify.rm_watch(descriptor)
            if index % _WATCHES_PER_READ == 0:
                self._take_events()
        self._paths.clear()
        self._watched_paths.clear()
        self._tree_roots.clear()
        self._postponed_paths.clear()
        self._partly_scanned_paths.clear()
        self._new_paths.clear()
        self.links.clear()
        self._is_outdated = False

    def _has_moved(self, root: str) -> bool:
        """Return whether `root` is not the watched directory any more, because a parent moved."""
        if root not in self._watched_paths:
            return False
        try:
            return self._paths.setdefault(self._inotify.add_watch(root, self._mask), "") != root
        except OSError:
            return True

    def _watch_tree(self, root: str, is_excluded: Callable[[str], bool]) -> None:
        if root in self._tree_roots and root in self._watched_paths:
            return
        self._tree_roots.add(root)
        # A larger tree may have reached its limit inside this one.
        postponed = [path for path in self._postponed_paths if path.startswith(f"{root}/")]
        self._postponed_paths.difference_update(postponed)
        self._add_watches([root, *sorted(postponed, key=len)], is_excluded)

    def _add_watches(
        self,
        roots: list[str],
        is_excluded: Callable[[str], bool],
        limits: _ScanLimits | None = None,
    ) -> None:
        """Watch the trees of `roots`, and postpone what exceeds `limits`, or those of one tree."""
        worklist = deque(roots)
        is_first_watch = True
        remaining_watches, remaining_entries, max_entries = limits or _ScanLimits(
            MAX_WATCHES_PER_TREE, _MAX_ENTRIES_PER_TREE, _MAX_ENTRIES_PER_DIRECTORY
        )
        while worklist and remaining_watches > 0 and remaining_entries > 0:
            path = worklist.popleft()
            if limits and path in self._partly_scanned_paths:
                self._partly_scanned_paths.remove(path)
            elif path in self._watched_paths or is_excluded(path) or is_environment(path):
                continue
            remaining_watches -= 1
            if is_first_watch or remaining_watches % _WATCHES_PER_READ == 0:
                self._read_events()
            if is_first_watch:
                is_first_watch = False
                for recording in self._recordings:
                    recording.on_new_watch()
            if os.path.islink(path):
                self.links[path] = os.path.realpath(path)
                if not os.path.islink(self.links[path]):  # A cycle has no real path.
                    worklist.appendleft(self.links[path])
                continue
            try:
                descriptor = self._inotify.add_watch(path, self._mask)
                self._watched_paths.discard(self._paths.get(descriptor, ""))
                self._paths[descriptor] = path
                self._watched_paths.add(path)
                with os.scandir(path) as iterator:
                    for index, entry in enumerate(islice(iterator, max_entries), 1):
                        remaining_entries -= 1
                        if (entry.is_symlink() or entry.is_dir()) and _is_project_name(entry.name):
                            worklist.append(entry.path)
                        if index == max_entries:
                            self._partly_scanned_paths.add(path)
            except OSError as error:  # The path may be gone, unreadable, or a link's file.
                if error.errno == errno.ENOSPC:  # The user's watches are used up.
                    worklist.appendleft(path)
                    break
        self._postponed_paths.update(worklist)


def _read_user_watch_limit() -> int:
    """Return the kernel's limit on the watches of a user. Some containers hide it."""
    try:
        return int(Path(_USER_WATCH_LIMIT_PATH).read_bytes())
    except OSError:
        return _DEFAULT_USER_WATCH_LIMIT


def is_environment(directory: str) -> bool:
    """Return whether `directory` is a virtual environment or a conda environment."""
    return any(os.path.exists(f"{directory}/{marker}") for marker in _ENVIRONMENT_MARKERS)


def _is_project_name(name: str) -> bool:
    """Return whether a directory called `name` may hold the user's files, as `.git` does not."""
    return not name.startswith(".") and name not in _TOOL_DIRECTORY_NAMES


@cache
def get_watcher() -> DirectoryWatcher | None:
    """Return the watcher of this process, or None if the system provides none."""
    try:
        return DirectoryWatcher()
    except ImportError, OSError:  # The library is installed only on Linux.
        return None


@register_fork_reset
def _discard_inherited_watcher() -> None:
    """Prevent a forked child from reading the events of its parent."""
    if get_watcher.cache_info().currsize and (watcher := get_watcher()):
        watcher.close()
    get_watcher.cache_clear()
