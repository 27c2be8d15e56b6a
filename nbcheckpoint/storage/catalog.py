"""The store as users see it: one row for each checkpoint name in each notebook."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter, itemgetter
from typing import NamedTuple

from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.formatting import format_list, format_suggestion
from nbcheckpoint.storage.autosaves import (
    AUTOSAVE_SERIES,
    get_autosave_run_id,
    get_checkpoint_address,
    is_autosave_index,
    is_autosave_shard,
)
from nbcheckpoint.storage.cell_calls import CALLS_SUFFIX, is_calls_version, make_calls_series_name
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.filesystem import SAFE_NAME_PATTERN
from nbcheckpoint.storage.journal import JournalEntry
from nbcheckpoint.storage.manifest import CheckpointKind, CheckpointStatus
from nbcheckpoint.storage.store import NO_NOTEBOOK, UNNAMED_SUFFIX, Store

_MAX_NAME_LENGTH = 500

type VersionsBySeries = dict[str, list[Checkpoint]]
type _RowKey = tuple[str, str]  # notebook, series


@dataclass
class CatalogRow:
    """The checkpoints of one name in one notebook."""

    notebook: str
    current: Checkpoint  # the version that the notebook last saved or hit
    versions: list[Checkpoint]  # this notebook's, newest first
    other_versions: list[Checkpoint] = field(default_factory=list)  # the rest of the series
    cell_id: str = ""
    shards: list[Checkpoint] = field(default_factory=list)  # that an autosave's versions require
    last_entry: JournalEntry | None = None  # None if no journal has the row's versions

    @property
    def name(self) -> str:
        """The checkpoint name, from the first readable manifest of the series."""
        versions = (self.current, *self.versions, *self.other_versions)
        summaries = (version.summary for version in versions)
        names = (summary.name for summary in summaries if summary.key)
        return next(names, self.current.summary.name)


class Catalog(NamedTuple):
    """Some `rows` of a store, with the journal `entries` and the checkpoints behind them."""

    rows: list[CatalogRow]
    entries: list[JournalEntry]
    versions_by_series: VersionsBySeries


def normalize_name(name: str) -> str:
    """Return the checkpoint name `name` with its whitespace and Unicode form normalized.

    Raises:
        CheckpointError: `name` is not a string of 1 to 500 printable characters.
    """
    if not isinstance(name, str):
        raise CheckpointError(f"A {type(name).__name__} cannot name a checkpoint. Use a string.")
    name = unicodedata.normalize("NFC", " ".join(name.split()))
    if not 0 < len(name) <= _MAX_NAME_LENGTH or any(
        unicodedata.category(character) in ("Cc", "Cs") for character in name
    ):
        raise CheckpointError(
            f"{name[:40]!r} cannot name a checkpoint. "
            f"Use 1 to {_MAX_NAME_LENGTH} printable characters."
        )
    return name


def list_all_versions(
    store: Store, series_names: Iterable[str] | None = None, deferred_ids: Container[str] = ()
) -> VersionsBySeries:
    """Return the checkpoints of `series_names`, or of all series, with their manifests read.

    Args:
        deferred_ids: The checkpoints whose manifests are not to be read yet.
    """
    versions_by_series = store.list_series(series_names)
    for series in versions_by_series:
        # A run in progress may replace its snapshots between the listing and the read.
        while any(
            _was_removed(version)
            for version in versions_by_series[series]
            if version.id not in deferred_ids
        ):
            versions_by_series[series] = store.list_versions(series)
    return versions_by_series


def list_rows(
    store: Store, notebook: str | None = None, *, defer_old_manifests: bool = False
) -> list[CatalogRow]:
    """Return the rows of `notebook`, or of all if it is None, least recently used first.

    Args:
        defer_old_manifests: Do not read the manifests of earlier versions yet. This is faster,
            but such a version may turn out to have been removed.
    """
    return read_catalog(store, notebook, defer_old_manifests=defer_old_manifests).rows


def read_catalog(
    store: Store,
    notebook: str | None,
    series_names: Collection[str] | None = None,
    *,
    defer_old_manifests: bool = False,
) -> Catalog:
    """Return the catalog of `series_names`, or of all series. See `list_rows` for the others."""
    while True:
        entries = store.read_journal(notebook)
        names = series_names
        if notebook and names is None:
            names = {entry.series for entry in entries}
        deferred_ids = {entry.id for entry in entries} if defer_old_manifests else set()
        versions_by_series = list_all_versions(store, names, deferred_ids)
        entries = store.read_journal(notebook)  # It now has the entry of each listed result.
        rows = _assemble_rows(entries, versions_by_series, notebook)
        if not any(_was_removed(row.current) for row in rows):
            return Catalog(rows, entries, versions_by_series)


def build_rows(
    store: Store, versions_by_series: VersionsBySeries, notebook: str | None = None
) -> list[CatalogRow]:
    """Group `versions_by_series` into the rows of `notebook`, according to the journals.

    If `notebook` is None, return all notebooks' rows, after rows for checkpoints in no journal.
    """
    return _assemble_rows(store.read_journal(notebook), versions_by_series, notebook)


def _assemble_rows(
    entries: list[JournalEntry], versions_by_series: VersionsBySeries, notebook: str | None
) -> list[CatalogRow]:
    autosave_versions = versions_by_series.get(AUTOSAVE_SERIES, [])
    indexes = list(filter(is_autosave_index, autosave_versions))
    versions_by_series = versions_by_series | {AUTOSAVE_SERIES: indexes}
    journaled_ids = {entry.id for entry in entries}
    rows = _replay_journal(entries, _group_by_journal_id(versions_by_series, journaled_ids))
    for row in rows:
        own_versions = set(row.versions)
        row.versions = sorted(own_versions, key=attrgetter("directory_name"), reverse=True)
        series_versions = versions_by_series[row.current.series]
        row.other_versions = [version for version in series_versions if version not in own_versions]
    if notebook is None:
        assigned = {version for row in rows for version in row.versions}
        for versions in versions_by_series.values():
            unassigned = [
                version
                for version in versions
                if version not in assigned and version.kind is not CheckpointKind.START
            ]
            if unassigned:
                rows.insert(0, CatalogRow(NO_NOTEBOOK, unassigned[0], unassigned))
    shards_by_address = {
        get_checkpoint_address(shard): shard
        for shard in filter(is_autosave_shard, autosave_versions)
    }
    for row in rows:
        _apply_scoped_invalidations(row)
        if row.current.series == AUTOSAVE_SERIES:
            addresses = dict.fromkeys(
                address for index in row.versions for address in index.summary.required_checkpoints
            )
            row.shards = [*filter(None, map(shards_by_address.get, addresses))]
    return rows


def select_rows(store: Store, notebook: str | None, targets: Sequence[str]) -> list[CatalogRow]:
    """Return the rows of `notebook` that match `targets`, in the order of `list_rows`.

    Args:
        notebook: The notebook's name, or None for the whole store.
        targets: Checkpoint names, series, pipeline names or checkpoint ids. An id selects a row
            with only that version. If there are no targets, all rows are returned.

    Raises:
        CheckpointError: A target matches no row, or rows of several notebooks.
    """
    if not targets:
        return list_rows(store, notebook)
    rows = _list_series_rows(store, notebook, targets) or list_rows(store, notebook)
    # `%%checkpoint` accepts an unquoted name with spaces, so a name may arrive as several targets.
    joined_targets = " ".join(targets)
    if len(targets) > 1 and any(row.name == joined_targets for row in rows):
        targets = [joined_targets]
    selected: list[tuple[int, CatalogRow]] = []
    for target in dict.fromkeys(targets):
        matches = _match_rows(rows, target)
        if not matches:
            raise _make_unknown_target_error(store, notebook, target, rows)
        notebooks = sorted({row.notebook for _, row in matches})
        if len(notebooks) == 1:
            selected += matches
        elif matches[0][1].current.id == target:  # Several notebooks use this one version.
            selected.append(matches[0])
        else:
            raise CheckpointError(
                f"{target!r} is a checkpoint of {format_list(notebooks, 10)}. "
                "Pick one with --notebook."
            )
    return [row for _, row in sorted(selected, key=itemgetter(0))]


def add_call_rows(store: Store, notebook: str | None, rows: list[CatalogRow]) -> list[CatalogRow]:
    """Return `rows` of `notebook`, followed by the rows of their cells' calls that they lack."""
    row_keys = {
        (row.notebook, make_calls_series_name(row.name))
        for row in rows
        if row.current.kind is not CheckpointKind.STEP
    } - {(row.notebook, row.current.series) for row in rows}
    series_names = {series for _, series in row_keys}
    call_rows = build_rows(store, list_all_versions(store, series_names), notebook)
    return rows + [row for row in call_rows if (row.notebook, row.current.series) in row_keys]


def reject_ambiguous_rows(
    store: Store, rows: list[CatalogRow]
) -> tuple[list[CatalogRow], list[str]]:
    """Exclude those of `rows` whose current version may be stale because a journal lost entries.

    A result's journal entry is written before its manifest, so a result that no journal lists
    shows that entries were lost.

    Returns:
        The rows that can be restored, and an error message for each other row.
    """
    entries = store.read_journal() if any(row.other_versions for row in rows) else []
    journaled_ids = {entry.id for entry in entries}
    last_use_times = {(entry.notebook, entry.series): entry.time for entry in entries}
    accepted_rows = []
    messages = []
    for row in rows:
        later_ids = [
            version.id
            for version in row.other_versions
            if version.id not in journaled_ids
            and not store.is_remote_only(version)  # Its journal may be in the remote too.
            and version.kind.is_notebook_result
            and version.status is CheckpointStatus.COMPLETE
            and version.summary.created_at > last_use_times.get((row.notebook, version.series), 0)
        ]
        if not later_ids:
            accepted_rows.append(row)
            continue
        messages.append(
            f"{row.name} was not restored: it has a later version, and no journal records which "
            f"notebook saved it. Run its cell; or use `restore {row.current.id}` for this "
            f'notebook\'s last known version, or `nbcheckpoint.load("{later_ids[0]}")` for the '
            "later one."
        )
    return accepted_rows, messages


def format_pull_hint(store: Store) -> str:
    """Return a sentence that suggests `pull` if `store` has an unlisted remote; otherwise ""."""
    has_unlisted_remote = store.settings.remote and not store.remote_cache_directory
    return " `pull` fetches what only the remote has." if has_unlisted_remote else ""


def list_shared_ids(store: Store, notebook: str, versions: Iterable[Checkpoint]) -> set[str]:
    """Return the ids of those `versions` that are valid in a row of another than `notebook`."""
    versions_by_series = list_all_versions(store, {version.series for version in versions})
    return {
        version.id
        for row in build_rows(store, versions_by_series)
        if row.notebook not in (notebook, NO_NOTEBOOK)
        for version in row.versions
        if version.status is not CheckpointStatus.INVALIDATED
    }


def _list_series_rows(
    store: Store, notebook: str | None, targets: Sequence[str]
) -> list[CatalogRow]:
    """Return the rows of `notebook` for `targets` if each is the series of one; otherwise none.

    Panels name a row by its series, so their actions need not read the whole store.
    """
    # The row of an unnamed cell may span several series.
    if not all(
        SAFE_NAME_PATTERN.fullmatch(target.removesuffix(CALLS_SUFFIX)) for target in targets
    ):
        return []
    rows = read_catalog(store, notebook, targets).rows
    return rows if {row.current.series for row in rows} == set(targets) else []


def _apply_scoped_invalidations(row: CatalogRow) -> None:
    """Replace the versions of `row` that are invalid only for its notebook by marked copies."""
    marks_by_series = {version.series: version.marks for version in row.versions}
    hidden_ids = set().union(
        *(marks.get_hidden_ids(row.notebook) for marks in marks_by_series.values())
    )
    if hidden_ids:
        copies = {
            version: replace(version, is_hidden=True)
            for version in row.versions
            if version.id in hidden_ids
        }
        row.versions = [copies.get(version, version) for version in row.versions]
        row.current = copies.get(row.current, row.current)


def _group_by_journal_id(
    versions_by_series: VersionsBySeries, journaled_ids: set[str]
) -> dict[str, list[Checkpoint]]:
    """Map each id that a journal can contain to its checkpoints, newest first.

    A result's id maps to the result and its run's snapshots, and a run id to its snapshots.
    """
    versions_by_id: dict[str, list[Checkpoint]] = {}
    for versions in versions_by_series.values():
        results = []
        by_run_id = defaultdict(list)
        for version in versions:
            if is_autosave_index(version):
                by_run_id[get_autosave_run_id(version)].append(version)
            # Only a result is journaled under its own id, so its manifest need not be read.
            elif version.id in journaled_ids or not version.summary.is_unfinished:
                results.append(version)
            elif (
                version.kind is CheckpointKind.SNAPSHOT
                or version.status is CheckpointStatus.RUNNING
            ):
                by_run_id[version.summary.run_id].append(version)
        for result in results:
            snapshots = by_run_id.pop(result.summary.run_id, ()) if by_run_id else ()
            versions_by_id[result.id] = [result, *snapshots]
        versions_by_id |= by_run_id
    return versions_by_id


def _replay_journal(
    entries: list[JournalEntry], versions_by_id: dict[str, list[Checkpoint]]
) -> list[CatalogRow]:
    """Return the rows for `entries`, least recently used first. A row may repeat a version."""
    rows: dict[_RowKey, CatalogRow] = {}
    unnamed_row_keys: dict[tuple[str, str], _RowKey] = {}  # by notebook and cell id
    for entry in entries:
        if entry.id not in versions_by_id:
            continue
        current = versions_by_id[entry.id][0]
        row_key = entry.notebook, current.series
        row = rows.pop(row_key, None) or CatalogRow(entry.notebook, current, [])
        if entry.cell_id and current.series.endswith(UNNAMED_SUFFIX):
            # Editing an unnamed cell changes its series, but not its cell id.
            previous_key = unnamed_row_keys.get((entry.notebook, entry.cell_id))
            if previous_key in rows and rows[previous_key].cell_id == entry.cell_id:
                row.versions += rows.pop(previous_key).versions
            unnamed_row_keys[entry.notebook, entry.cell_id] = row_key
        row.versions += versions_by_id[entry.id]
        row.current = current
        row.last_entry = entry
        row.cell_id = entry.cell_id or row.cell_id
        rows[row_key] = row
    return list(rows.values())


def _was_removed(version: Checkpoint) -> bool:
    """Return whether the manifest of `version` is unreadable because it was deleted."""
    return not (version.summary.key or version.is_present)


def _match_rows(rows: list[CatalogRow], target: str) -> list[tuple[int, CatalogRow]]:
    """Return those of `rows` that `target` matches by name, or else by id, with their indexes."""
    name = normalize_name(target)
    matches = [
        (index, row)
        for index, row in enumerate(rows)
        if name in (row.name, row.current.series, _get_pipeline_name(row))
    ]
    # The calls of a cell stand for it only if it has no row, as after a crash.
    own_matches = [match for match in matches if not is_calls_version(match[1].current)]
    return (
        own_matches
        or matches
        or [
            (index, replace(row, current=version, versions=[version], other_versions=[]))
            for index, row in enumerate(rows)
            for version in row.versions
            if version.id == target
        ]
    )


def _get_pipeline_name(row: CatalogRow) -> str | None:
    return row.name.rpartition("/")[0] if row.current.kind is CheckpointKind.STEP else None


def _make_unknown_target_error(
    store: Store, notebook: str | None, target: str, rows: list[CatalogRow]
) -> CheckpointError:
    if notebook and (matches := _match_rows(list_rows(store), target)):
        notebooks = format_list(sorted({row.notebook for _, row in matches}))
        return CheckpointError(
            f"{target!r} is a checkpoint of {notebooks}. Add --notebook to use it."
        )
    hint = format_suggestion(target, (row.name for row in rows)) or " `list` shows the names."
    return CheckpointError(f"No checkpoint is named {target!r}.{hint}{format_pull_hint(store)}")
