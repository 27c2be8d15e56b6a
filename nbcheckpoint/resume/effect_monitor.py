"""Requests a snapshot after each external effect, and reports those that a resume may repeat."""

import ast
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from nbcheckpoint.cache.execution import Execution
from nbcheckpoint.formatting import format_list
from nbcheckpoint.instrumentation.safepoints import Safepoint
from nbcheckpoint.resume.schedule import SnapshotSchedule
from nbcheckpoint.resume.snapshot_history import ResumePoint, SnapshotHistory
from nbcheckpoint.storage.run_state import RunFileSuffix
from nbcheckpoint.tracking.external_effects import ExternalEffect
from nbcheckpoint.tracking.files.digests import format_stat_signature
lazy from nbcheckpoint.resume.memory_maps import roll_back_mapped_files

_WRITE_AHEAD_LOG_SUFFIXES = ("-wal", ".wal")  # of SQLite and of DuckDB
# These two limit the cost of polling to about 1% of the run's time.
_MAX_POLLS_PER_TICK = 5  # of one safepoint
_MAX_UPDATED_FILE_COUNT = 8
# A loop has safepoints of its own, and a definition does not run its body.
_UNSEARCHED_NODES = (ast.For, ast.While, ast.FunctionDef, ast.AsyncFunctionDef)


class _EffectLogEntry(NamedTuple):
    """A line of a run's effect log. It is stored as a JSON list.

    Attributes:
        logged_at: The Unix time just before the effect.
        name: The value of an `ExternalEffect`, or the path of a database.
        is_database: Whether the database's own modification time tells if there was a write.
    """

    logged_at: float
    name: str
    is_database: bool


class EffectMonitor:
    """The observer of the requests, commits and subprocesses of `execution`, until `close`.

    Most effects are reported by hooks. A commit to a local database is detected at the next
    safepoint by the change of its files, whichever driver or function made it.

    Args:
        history: The run's snapshots.
        schedule: Receives each effect.
        enable_safepoints: Makes the run report its next safepoint. Any thread may call it.
    """

    def __init__(
        self,
        execution: Execution,
        history: SnapshotHistory,
        schedule: SnapshotSchedule,
        enable_safepoints: Callable[[], None],
    ) -> None:
        self._execution = execution
        self._tracker = execution.tracker
        self._history = history
        self._schedule = schedule
        self._enable_safepoints = enable_safepoints
        self._thread = threading.current_thread()
        self._signatures: dict[str, list[str]] = {}  # of the files of each database, by its path
        self._source_counts = (0, 0)  # of the inputs and files that were searched for databases
        self._poll_counts = Counter[Safepoint]()  # since the last tick
        self._follows_commit: dict[Safepoint, bool] = {}
        self._has_commit_statement = False
        self._logged_after: dict[str, str] = {}  # by name, the id of the latest snapshot then
        self._logged_databases: set[str] = set()
        self._tracker.external_effects.listener = self._handle_effect
        execution.cost_listener = self._record_request

    def roll_back_effects(self) -> str:
        """Roll back the memory maps of a resumed run; return a warning about its other writes."""
        if not (point := self._history.resume_point):
            return ""
        outcomes = roll_back_mapped_files(point.snapshot, point.end_time, self._tracker.resolver)
        self._tracker.external_effects.mapped_paths.update(outcomes)
        paths = [path for path, is_restored in outcomes.items() if not is_restored]
        names = {*(f"a write to {path}" for path in paths), *self._list_later_writes(point)}
        if not names:
            return ""
        return f"{format_list(sorted(names))} after the snapshot may happen twice"

    def handle_tick(self) -> None:
        """Enable the safepoints that had used up their polls. The timer thread calls this."""
        self._poll_counts = Counter()
        if self._signatures or self._has_commit_statement:
            self._enable_safepoints()

    def poll_effects(self, safepoint: Safepoint) -> bool:
        """Detect a commit before `safepoint`; return whether that safepoint must stay enabled."""
        self._poll_databases()
        if safepoint not in self._follows_commit:
            self._follows_commit[safepoint] = _follows_commit(safepoint)
        # A remote database's driver may be native code that cannot be hooked.
        if self._follows_commit[safepoint] and not self._signatures:
            self._has_commit_statement = True
            self._log_effect(ExternalEffect.COMMIT)
            self._schedule.record_write()
        if not (self._signatures or self._follows_commit[safepoint]):
            return False
        self._poll_counts[safepoint] += 1
        return self._poll_counts[safepoint] < _MAX_POLLS_PER_TICK

    def close(self) -> None:
        """Stop observing, and drop the references that would keep the run's values alive."""
        self._tracker.external_effects.listener = None
        self._execution.cost_listener = None
        self._enable_safepoints = lambda: None

    def _handle_effect(self, effect: ExternalEffect) -> None:
        thread = threading.current_thread()
        if thread.daemon and thread is not self._thread:  # such as the uploader of a logger
            return
        if effect is ExternalEffect.REQUEST:
            self._record_request()
            return
        self._log_effect(effect)
        self._schedule.record_write()
        self._enable_safepoints()

    def _record_request(self) -> None:
        self._schedule.record_request()
        self._enable_safepoints()

    def _poll_databases(self) -> None:
        for path, signatures in self._signatures.items():
            if (current_signatures := self._read_signatures(path)) != signatures:
                self._signatures[path] = current_signatures
                self._schedule.record_write()
        source_counts = len(self._tracker.read_graphs), len(self._tracker.updated_paths)
        if source_counts != self._source_counts:
            self._source_counts = source_counts
            self._watch_new_databases()
        if self._history.latest:
            for path in self._signatures.keys() - self._logged_databases:
                self._logged_databases.add(path)
                self._append_entry(path, is_database=True)

    def _watch_new_databases(self) -> None:
        """Poll the databases of the inputs, and the files that the run has opened for updates."""
        tracker = self._tracker
        input_paths = {
            path.removesuffix(suffix)
            for graph in list(tracker.read_graphs.values())
            for path in graph.file_paths
            for suffix in _WRITE_AHEAD_LOG_SUFFIXES
            if path.endswith(suffix)
        }
        opened_paths = tracker.updated_paths - tracker.external_effects.mapped_paths
        if len(opened_paths) > _MAX_UPDATED_FILE_COUNT:
            opened_paths = set()
        for path in (input_paths | opened_paths) - self._signatures.keys():
            self._signatures[path] = self._read_signatures(path)
            if path not in input_paths:  # The statement that opened it may have written to it.
                self._schedule.record_write()
            self._enable_safepoints()

    def _read_signatures(self, path: str) -> list[str]:
        return list(map(format_stat_signature, self._stat_database_files(path)))

    def _stat_database_files(self, path: str) -> list[os.stat_result]:
        absolute_path = self._tracker.resolver.files.get_absolute_path(path)
        stat_results = []
        for suffix in ("", *_WRITE_AHEAD_LOG_SUFFIXES):
            with suppress(OSError):
                stat_results.append(os.stat(absolute_path + suffix))
        return stat_results

    def _log_effect(self, effect: ExternalEffect) -> None:
        """Log `effect`, if it is the first of its kind since the latest snapshot."""
        snapshot = self._history.latest
        if snapshot and self._logged_after.get(effect) != snapshot.id:
            self._logged_after[effect] = snapshot.id
            self._append_entry(effect, is_database=False)

    def _append_entry(self, name: str, *, is_database: bool) -> None:
        with suppress(OSError):  # Saving reports a store that is unwritable.
            entry = _EffectLogEntry(time.time(), name, is_database)
            self._history.run_files.append_log(RunFileSuffix.EFFECT_LOG, entry)

    def _list_later_writes(self, point: ResumePoint) -> set[str]:
        """Return a description of each external write that followed the snapshot of `point`."""
        created_at = point.snapshot.manifest.created_at
        log = point.snapshot.run_files.read_log(RunFileSuffix.EFFECT_LOG)
        entries = [_EffectLogEntry(*fields) for fields in log]
        names = {
            entry.name
            for entry in entries
            if not entry.is_database and entry.logged_at > created_at
        }
        for path in {entry.name for entry in entries if entry.is_database}:
            times = (stat_result.st_mtime for stat_result in self._stat_database_files(path))
            if any(created_at < modified_at <= point.end_time for modified_at in times):
                names.discard(ExternalEffect.COMMIT)
                names.add(f"a write to {path}")
        return names


def _follows_commit(safepoint: Safepoint) -> bool:
    """Return whether the statement before `safepoint` is no loop, and may call `commit`."""
    statements = safepoint.block.statements
    for statement in statements[: statements.index(safepoint.node)][-1:]:
        nodes = list(ast.walk(statement))
        if not any(isinstance(node, _UNSEARCHED_NODES) for node in nodes):
            return any(isinstance(node, ast.Attribute) and node.attr == "commit" for node in nodes)
    return False
