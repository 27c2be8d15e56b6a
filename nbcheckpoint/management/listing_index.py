"""Lists the rows of a store, and reads only the series that have changed since an earlier listing.

The index has a record for each *group*: one series, or the series of the unnamed cells that share a
cell id. A record is used only if the group's journal entries are equal, and if each directory,
mark, manifest and pack has the same stat signature. So writers need not know of the index. Its rows
are only displayed: lookups, actions and cleaning read the store itself.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from nbcheckpoint.storage.call_index import CALLS_DIRECTORY
from nbcheckpoint.storage.catalog import Catalog, CatalogRow, read_catalog
from nbcheckpoint.storage.checkpoint import DIRECTORY_NAME_PATTERN, Checkpoint
from nbcheckpoint.storage.filesystem import (
    can_detect_new_entries,
    is_signature_reliable,
    list_directory,
)
from nbcheckpoint.storage.index_files import IndexFile
from nbcheckpoint.storage.journal import JournalEntry
from nbcheckpoint.storage.manifest import MANIFEST_FILENAME, CheckpointKind
from nbcheckpoint.storage.store import UNNAMED_SUFFIX, Store

# The index is written when this many records are new. Fewer groups are read faster than that.
MIN_NEW_RECORD_COUNT = 100
_SERIES_SEPARATOR = "/"  # No file name contains it.

_get_signature = attrgetter("st_dev", "st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")

# The journal entries of each group, by its series, which are joined with `_SERIES_SEPARATOR`.
type _Groups = dict[str, list[JournalEntry]]
# A row's last journal entry (empty if it has none), its series and its summary.
type _Row = tuple[tuple[Any, ...], str, Any]


class RowFormat[Summary: tuple[Any, ...]](NamedTuple):
    """One kind of summary of a row. Each has its own index, so none loads more than it needs.

    Attributes:
        name: The name of its index.
        summary_type: A named tuple whose fields hold only built-in types.
        summarize: Returns a row's summary. It must depend on neither the time nor other files.
        reads_old_manifests: Whether `summarize` reads the manifests of all versions of a row.
    """

    name: str
    summary_type: type[Summary]
    summarize: Callable[[CatalogRow], Summary]
    reads_old_manifests: bool = False


class _FileStates(NamedTuple):
    """The `signatures` of the `paths` that a group's rows depend on, and its `missing_paths`.

    `paths` in the last of the series' parent directories are relative to it, which is faster.
    """

    paths: list[str]
    signatures: list[tuple[int, ...]]
    missing_paths: list[str]


def list_row_summaries[Summary: tuple[Any, ...]](
    store: Store, notebook: str | None, row_format: RowFormat[Summary]
) -> list[Summary]:
    """Return `list_rows(store, notebook)` in `row_format`. The summaries must not be modified."""
    parents = store.list_series_parents()
    index_file = IndexFile(store, row_format.name, notebook or "", *parents)
    entries = store.read_journal(notebook)
    present_series = {name for parent in parents for name in list_directory(parent)}
    if notebook:
        present_series &= {entry.series for entry in entries}
    groups = _group_entries(present_series, entries)
    records = _select_valid_records(index_file.read_content(), groups, parents)
    rows: list[_Row] = [row for record in records.values() for row in record[-1]]
    if changed_groups := {key: groups[key] for key in groups.keys() - records.keys()}:
        # The signatures are taken first, so that a write during the reading makes a record stale.
        file_states = {}
        is_worth_indexing = len(changed_groups) >= MIN_NEW_RECORD_COUNT
        if is_worth_indexing and can_detect_new_entries(store.get_user_path()):
            file_states = {key: _read_file_states(parents, key) for key in changed_groups}
        series_names = {name for key in changed_groups for name in key.split(_SERIES_SEPARATOR)}
        catalog = read_catalog(
            store, notebook, series_names, defer_old_manifests=not row_format.reads_old_manifests
        )
        new_rows: list[_Row] = [
            (tuple(row.last_entry or ()), row.current.series, tuple(row_format.summarize(row)))
            for row in catalog.rows
        ]
        if file_states:
            new_groups = _group_entries(series_names, catalog.entries)
            new_records = _make_records(file_states, new_groups, catalog, new_rows)
            if len(new_records) >= MIN_NEW_RECORD_COUNT:
                index_file.write_content(records | new_records)
        rows += new_rows
        entries = catalog.entries
    make_summary = partial(tuple.__new__, row_format.summary_type)
    return list(map(make_summary, map(itemgetter(2), _sort_rows(rows, entries))))


def _group_entries(series_names: set[str], entries: list[JournalEntry]) -> _Groups:
    """Return the groups of `series_names`, each with those of `entries` that belong to it."""
    series_by_cell: dict[tuple[str, str], str] = {}
    members: dict[str, list[str]] = {}  # The unnamed series of one group share a list.
    for _, notebook, series, _, cell_id in entries:
        if cell_id and series.endswith(UNNAMED_SUFFIX) and series in series_names:
            joining = members.setdefault(series, [series])
            group = members[series_by_cell.setdefault((notebook, cell_id), series)]
            if joining is not group:
                group += joining
                members |= dict.fromkeys(joining, group)
    entries_by_series: _Groups = {series: [] for series in series_names.difference(members)}
    groups = entries_by_series.copy()
    for series, group in members.items():
        if series == group[0]:
            shared_entries = groups[_SERIES_SEPARATOR.join(group)] = []
            entries_by_series |= dict.fromkeys(group, shared_entries)
    for entry in entries:
        if (group_entries := entries_by_series.get(entry.series)) is not None:
            group_entries.append(entry)
    return groups


def _select_valid_records(
    records: dict[str, Any], groups: _Groups, parents: list[str]
) -> dict[str, Any]:
    """Return those `records` that match `groups`, and the files in the series' `parents`."""
    valid_records: dict[str, Any] = {}
    if not records:
        return valid_records
    try:
        descriptor = os.open(parents[-1], os.O_RDONLY)
    except OSError:
        return valid_records
    stat_path = partial(os.stat, dir_fd=descriptor)
    try:
        for key, record in records.items():
            entries, paths, signatures, missing_paths, _ = record
            try:  # `suppress` would add a tenth to the time.
                if (
                    entries == groups.get(key)
                    and signatures == [*map(_get_signature, map(stat_path, paths))]
                    and not (missing_paths and any(map(os.path.exists, missing_paths)))
                ):
                    valid_records[key] = record
            except OSError:
                continue
    finally:
        os.close(descriptor)
    return valid_records


def _read_file_states(parents: list[str], group_key: str) -> _FileStates | None:
    """Return the file states of `group_key` in `parents`; None if a change could be undetected."""
    states = _FileStates([], [], [])
    for parent in parents:
        for series in group_key.split(_SERIES_SEPARATOR):
            for path in _iter_dependencies(f"{parent}{os.sep}{series}"):
                try:
                    stat_result = os.stat(path)
                except OSError:
                    states.missing_paths.append(path)
                    continue
                if not is_signature_reliable(stat_result):
                    return None
                states.paths.append(path.removeprefix(parents[-1] + os.sep))
                states.signatures.append(_get_signature(stat_result))
    return states


def _iter_dependencies(series_directory: str) -> Iterator[str]:
    """Yield the paths that determine a series' rows. Each directory precedes its own listing."""
    yield series_directory
    for name in list_directory(series_directory):
        path = f"{series_directory}{os.sep}{name}"
        if not DIRECTORY_NAME_PATTERN.fullmatch(name):
            yield path
            continue
        yield f"{path}{os.sep}{MANIFEST_FILENAME}"
        if os.access(calls_directory := f"{path}{os.sep}{CALLS_DIRECTORY}", os.F_OK):
            yield calls_directory
            for parent, subdirectories, filenames in os.walk(calls_directory):
                yield from (f"{parent}{os.sep}{entry}" for entry in (*subdirectories, *filenames))


def _make_records(
    file_states: dict[str, _FileStates | None], groups: _Groups, catalog: Catalog, rows: list[_Row]
) -> dict[str, Any]:
    """Return a record for each of `groups` whose `rows` in `catalog` follow from its `file_states`.

    A record consists of the group's entries, the fields of its file states, and its rows.
    """
    rows_by_series = defaultdict[str, list[_Row]](list)
    for row in rows:
        rows_by_series[row[1]].append(row)
    records = {}
    for key, entries in groups.items():
        series_names = key.split(_SERIES_SEPARATOR)
        if (states := file_states.get(key)) and all(
            _is_indexable(version, states)
            for series in series_names
            for version in catalog.versions_by_series.get(series, ())
        ):
            group_rows = [row for series in series_names for row in rows_by_series[series]]
            # `marshal` stores an object only once, however many references it has.
            last_entries = {row[0]: row[0] for row in group_rows}
            stored_entries = [last_entries.get(entry) or tuple(entry) for entry in entries]
            records[key] = stored_entries, *states, group_rows
    return records


def _is_indexable(version: Checkpoint, states: _FileStates) -> bool:
    """Return whether `version` was read completely, and changes only if `states` do."""
    manifest = version.summary
    if not manifest.key or version.marks.has_read_error:
        return False
    if manifest.kind is CheckpointKind.STEP:  # It may not have had a directory for its calls yet.
        suffix = f"{version.directory_name}{os.sep}{CALLS_DIRECTORY}"
        return any(path.endswith(suffix) for path in states.paths)
    return not manifest.is_unfinished  # The status of a run depends on its process and the time.


def _sort_rows(rows: list[_Row], entries: list[JournalEntry]) -> list[_Row]:
    """Return `rows` in the order of `list_rows`, for a journal with `entries`."""
    rows_by_entry = {row[0]: row for row in rows}
    sorted_rows = [*filter(None, map(rows_by_entry.pop, reversed(entries), repeat(None)))]
    # Rows without an entry come first, as do those whose entry a compaction has just removed.
    if rows_by_entry:
        sorted_rows += sorted((row for row in rows if row[0] in rows_by_entry), key=itemgetter(1))
    return sorted_rows[::-1]
