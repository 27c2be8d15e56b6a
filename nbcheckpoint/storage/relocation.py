"""Transfers a notebook's checkpoints and settings to another name, or to another store."""

import os
import shutil
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from nbcheckpoint.storage import adoption, journal
from nbcheckpoint.storage.autosaves import get_checkpoint_address
from nbcheckpoint.storage.call_index import CALLS_DIRECTORY
from nbcheckpoint.storage.catalog import CatalogRow, list_rows
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.drafts import delete_checkpoint_directory
from nbcheckpoint.storage.filesystem import fsync_paths, get_unique_time, replace_file, walk_files
from nbcheckpoint.storage.garbage_collection import make_journal_filter
from nbcheckpoint.storage.limits import METADATA_LIMIT, FileLimitError, read_limited
from nbcheckpoint.storage.manifest import MANIFEST_FILENAME, CheckpointKind, CheckpointStatus
from nbcheckpoint.storage.marks import MarkSuffix
from nbcheckpoint.storage.processes import get_process_name
from nbcheckpoint.storage.restore_marks import copy_restore_mark
from nbcheckpoint.storage.store import Store
from nbcheckpoint.storage.switches import list_enabled_switches, set_switch

_STEP_DIRECTORIES = ("", CALLS_DIRECTORY)  # of a step version, with its manifest and its packs


class StoredNotebook(NamedTuple):
    """A notebook, as the `name` that it has in `store`."""

    store: Store
    name: str

    @property
    def has_data(self) -> bool:
        """Whether the store has a journal entry or a setting of the notebook."""
        return bool(list_enabled_switches(*self) or self.store.read_journal(self.name))


def move_notebook(
    source: StoredNotebook, target: StoredNotebook, *, keep_source: bool = False
) -> None:
    """Give `target` the rows, invalidations, adoptions and switches of `source`.

    Everything is copied before it is deleted, so an interrupted move can be repeated, and two
    processes may perform the same move at once. A run in progress stays in its store.

    Args:
        keep_source: Delete no checkpoint or journal entry, because a kernel may be using them.

    Raises:
        OSError: A file cannot be read or written. No journal entry or checkpoint has been lost.
    """
    is_same_store = source.store.root == target.store.root
    if is_same_store and source.name == target.name:
        return
    _ensure_readable_journal(source)
    if not source.has_data:
        return
    rows = list_rows(source.store, source.name)
    versions = [] if is_same_store else _list_used_checkpoints(source.store, rows)
    finished_versions = [version for version in versions if not _is_running(version)]
    for version in finished_versions:
        _copy_checkpoint(version, target.store)
    for series in {version.series for version in finished_versions}:
        _copy_marks(source.store, target.store, series)
        target.store.listener.on_checkpoint_committed(target.store, series, is_urgent=True)
    _copy_hidden_ids(source, target)
    for row in rows:
        _move_adoption(source, target, row)
        copy_restore_mark(source.store, row, *target)
    for switch in list_enabled_switches(*source):
        set_switch(*target, switch, True)
        set_switch(*source, switch, False)
    _copy_entries(source.store.read_journal(source.name), target)
    if is_same_store or not (keep_source or len(finished_versions) < len(versions)):
        _clear_journal(source, target)
        _remove_unused_checkpoints(source.store, finished_versions)


def _ensure_readable_journal(notebook: StoredNotebook) -> None:
    """Compact the journal of `notebook` if it exceeds its limit; raise `OSError` if unreadable."""
    store = notebook.store
    path = store.get_user_path("notebooks", journal.get_journal_filename(notebook.name))
    if not os.path.isfile(path):
        return
    try:
        read_limited(path, METADATA_LIMIT)
    except FileNotFoundError:  # Another process has moved it.
        return
    except FileLimitError:
        versions = chain.from_iterable(store.list_series().values())
        journal.rewrite_journal(path, make_journal_filter(versions))
        read_limited(path, METADATA_LIMIT)


def _is_running(version: Checkpoint) -> bool:
    return version.status is CheckpointStatus.RUNNING


def _list_used_checkpoints(store: Store, rows: list[CatalogRow]) -> list[Checkpoint]:
    """Return the versions of `rows`, after the checkpoints that their autosaves require."""
    versions = [version for row in rows for version in row.versions]
    addresses = {
        address for version in versions for address in version.summary.required_checkpoints
    }
    required = [
        checkpoint
        for series in store.list_series({name.partition("/")[0] for name in addresses}).values()
        for checkpoint in series
        if get_checkpoint_address(checkpoint) in addresses
    ]
    return list({version.id: version for version in (*required, *versions)}.values())


def _copy_checkpoint(version: Checkpoint, store: Store) -> None:
    """Add `version` to `store`. If it is there, add its new files, which a step's version gains."""
    destination = (
        store.ensure_user_directory("checkpoints", version.series) / version.directory_name
    )
    temporary = destination.with_name(f".{version.id}-{get_process_name()}.tmp")
    try:
        if not destination.exists():
            _copy_missing_files(version, temporary)
            temporary.rename(destination)
        _copy_missing_files(version, destination)
    except OSError:
        # Another process may have moved it first, or its notebook may have replaced it.
        if version.is_present and not (destination / MANIFEST_FILENAME).exists():
            raise
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _copy_missing_files(version: Checkpoint, directory: Path) -> None:
    """Add to `directory` the files of `version` that are missing or shorter there."""
    for path in map(Path, walk_files(version.path)):
        relative_path = path.relative_to(version.path)
        destination = directory / relative_path
        if destination.exists() and destination.stat().st_size >= path.stat().st_size:
            continue
        destination.parent.mkdir(parents=True, exist_ok=True)
        # Each store appends to packs of its own, which are named after the inode of the manifest.
        if version.kind is CheckpointKind.STEP and relative_path.parent.name in _STEP_DIRECTORIES:
            _copy_file(path, destination)
            continue
        try:
            os.link(path, destination)
        except OSError:  # The stores may be on different file systems.
            _copy_file(path, destination)
    (version.path / MANIFEST_FILENAME).stat()  # A deletion starts with it, so no file was missed.


def _copy_file(source: Path, destination: Path) -> None:
    """Atomically and durably replace `destination` by a copy of `source`."""
    temporary = destination.with_name(f".{get_process_name()}.tmp")
    try:
        shutil.copy2(source, temporary)
        fsync_paths(temporary)
        replace_file(temporary, destination)
    finally:
        temporary.unlink(missing_ok=True)


def _copy_marks(source: Store, target: Store, series: str) -> None:
    """Copy the marks and run files of `series`, except those that are newer in `target`."""
    directory = target.ensure_user_directory("checkpoints", series)
    for name, path in source.read_marks(series).paths.items():
        destination = directory / name
        with suppress(FileNotFoundError):
            is_outdated = not destination.exists() or (
                destination.stat().st_mtime_ns <= os.stat(path).st_mtime_ns
            )
            if is_outdated and os.path.isfile(path):
                _copy_file(Path(path), destination)


def _move_adoption(source: StoredNotebook, target: StoredNotebook, row: CatalogRow) -> None:
    """Give `target` the adoption request of `row`. That of a step applies to its whole store."""
    if adopted := adoption.take_adoption_request(*source, row.name):
        adoption.request_adoption(*target, row.name, adopted)
    series = row.current.series
    request = adoption.read_step_adoption(adoption.get_step_adoption_path(source.store, series))
    if request and not adoption.get_step_adoption_path(target.store, series).exists():
        adoption.write_step_adoption(target.store, series, request)


def _copy_hidden_ids(source: StoredNotebook, target: StoredNotebook) -> None:
    """Make the checkpoints that are invalid only for `source` invalid for `target`."""
    for series in {entry.series for entry in source.store.read_journal(source.name)}:
        hidden_ids = source.store.read_marks(series).get_hidden_ids(source.name)
        if hidden_ids := hidden_ids - target.store.read_marks(series).get_hidden_ids(target.name):
            target.store.invalidate_versions(series, [], sorted(hidden_ids), [target.name])


def _copy_entries(entries: list[journal.JournalEntry], target: StoredNotebook) -> None:
    present = set(target.store.read_journal(target.name))
    renamed = dict.fromkeys(entry._replace(notebook=target.name) for entry in entries)
    if new_entries := [entry for entry in renamed if entry not in present]:
        journal.append_entries(target.store.ensure_user_directory("notebooks"), new_entries)
        target.store.listener.on_journal_changed(target.store)


def _clear_journal(source: StoredNotebook, target: StoredNotebook) -> None:
    """Empty the journal of `source`, and give `target` the entries that were added meanwhile."""
    directory = source.store.ensure_user_directory("notebooks")
    taken = journal.take_entries(directory / journal.get_journal_filename(source.name))
    _copy_entries([entry for entry in taken if not entry.is_reset], target)
    if source.store.has_had_remote or source.store.read_journal(source.name):
        reset = journal.JournalEntry(get_unique_time(), source.name, "", "", "")
        journal.append_entries(directory, [reset])
    source.store.listener.on_journal_changed(source.store)


def _remove_unused_checkpoints(store: Store, versions: list[Checkpoint]) -> None:
    """Delete those of the copied `versions` that no other notebook in `store` uses."""
    if not versions:
        return
    notebooks = {entry.notebook for entry in store.read_journal()}
    rows = [row for row in list_rows(store) if row.notebook in notebooks]
    used_ids = {version.id for version in _list_used_checkpoints(store, rows)}
    for version in reversed(versions):
        if version.id not in used_ids and store.is_owned(version):
            with store.listener.lock_series(store, version.series):
                delete_checkpoint_directory(version.path)
            version.marks.remove_marks(version.id, *MarkSuffix)  # A move back would revive them.
