"""The entry point to replication. If no remote is configured, nothing here has an effect.

Only `download_checkpoint` and `require_replica` raise when the remote fails. The other functions
emit a rate-limited warning and continue with the local store.

A *view* is a `Store` that also lists the checkpoints that only the remote has. Pass such a
checkpoint to `download_checkpoint` before reading its files.
"""

import math
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nbcheckpoint.errors import RemoteError
from nbcheckpoint.remote.timeouts import LOOKUP_TIMEOUT_SECONDS, VIEW_TIMEOUT_SECONDS
from nbcheckpoint.remote.warning_queue import add_warning, emit_warnings
from nbcheckpoint.storage.autosaves import AUTOSAVE_SERIES
from nbcheckpoint.storage.catalog import CatalogRow
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.checksums import ProgressCallback
from nbcheckpoint.storage.manifest import CheckpointKind, CheckpointStatus
from nbcheckpoint.storage.store import Store, StoreListener, make_series_name

# A process without a remote never imports the rest of this package.
lazy from nbcheckpoint.remote.replica import Replica, get_replica


class ReplicationListener:
    """The `StoreListener` that replicates a store's changes to the remote in its settings."""

    def on_checkpoint_committed(self, store: Store, series: str, *, is_urgent: bool) -> None:
        schedule_upload(store, series, is_urgent=is_urgent)
        resume_pending_uploads(store)

    def on_series_changed(self, store: Store, series: str, *, is_urgent: bool) -> None:
        schedule_upload(store, series, is_urgent=is_urgent)

    def on_journal_changed(self, store: Store) -> None:
        if replica := _find_replica(store):
            replica.uploader.schedule_journal_upload()

    def on_entry_removed(
        self, store: Store, series: str, name: str, kind: CheckpointKind | None
    ) -> None:
        if replica := _find_replica(store):
            replica.uploader.schedule_deletion(series, name, kind or "")

    def lock_series(self, store: Store, series: str) -> AbstractContextManager[object]:
        replica = _find_replica(store)
        return replica.cache.removal_locks[series] if replica else nullcontext()

    def get_cached_view(self, store: Store) -> Store:
        return get_cached_view(store)

    def fetch_view(self, store: Store) -> Store:
        return fetch_view(store, force=True)

    def fetch_step_calls(self, store: Store, series: str, code_digest: str) -> bool:
        replica = _find_replica(store)
        has_changed = replica is not None and replica.poll_step_calls(series, code_digest)
        emit_warnings()
        return has_changed

    def send_pending_changes(self, store: Store) -> None:
        upload_metadata_changes(store)


_REPLICATION_LISTENER: StoreListener = ReplicationListener()


def open_store(directory: Path) -> Store:
    """Return the store of the notebooks and scripts in `directory`, connected to its remote."""
    return Store.for_directory(directory, _REPLICATION_LISTENER)


def require_replica(store: Store) -> Replica:
    """Return the replica of `store`.

    Raises:
        RemoteError: No remote is configured, or the `REMOTE` setting is invalid.
    """
    if not store.settings.remote:
        raise RemoteError(
            "No remote is set. Set NBCHECKPOINT_REMOTE, or `remote` under [tool.nbcheckpoint] in "
            "pyproject.toml, to a directory or a URL such as s3://bucket/project."
        )
    return get_replica(store)


def schedule_upload(store: Store, series: str, *, is_urgent: bool = False) -> None:
    """Upload `series` of `store` in the background.

    Unless `is_urgent`, the upload is throttled, so that frequent changes are uploaded together.
    """
    if replica := _find_replica(store):
        replica.uploader.queue.add_task(series, is_urgent=is_urgent)


def schedule_invalidation(store: Store, series: str, checkpoint_ids: Iterable[str]) -> None:
    """Invalidate `checkpoint_ids` of `series` on all machines, once `store` uploads the series."""
    if replica := _find_replica(store):
        for checkpoint_id in checkpoint_ids:
            replica.uploader.schedule_invalidation(series, checkpoint_id)


def delay_first_upload(store: Store, series: str, byte_count: int) -> None:
    """Throttle `series` of `store` before a run saves its first snapshot, of `byte_count` bytes.

    This gives the first upload the same limit on CPU use as the later ones.
    """
    if replica := _find_replica(store):
        replica.uploader.queue.throttle_task(series, byte_count)


def set_upload_progress_callback(
    store: Store, series: str, callback: Callable[[str], None]
) -> None:
    """Send the progress of slow uploads of `series` of `store` to `callback`.

    `callback` runs on a background thread. It receives a text to show, and "" when an upload ends.
    """
    if replica := _find_replica(store):
        replica.uploader.status_callbacks[series] = callback


def resume_pending_uploads(store: Store) -> None:
    """Upload in the background what earlier processes left in `store`, once for each process."""
    if replica := _find_replica(store):
        replica.uploader.resume_pending_uploads()


def upload_metadata_changes(store: Store) -> None:
    """Upload the invalidations, pins and deletions of `store` now, ahead of any queued data."""
    _try_request(store, lambda replica: replica.upload_metadata_changes())


def fetch_view(
    store: Store,
    notebook: str | None = None,
    series_names: Collection[str] | None = None,
    *,
    force: bool = False,
) -> Store:
    """Return an up-to-date view of `store`, or `store` itself if the remote is unavailable.

    Args:
        store: The local store.
        notebook: The notebook whose journals to download.
        series_names: The series to refresh. By default, those of `notebook`, or else all.
        force: Use no timeout, try a remote that recently timed out, and always warn on failure.
    """
    timeout = math.inf if force else VIEW_TIMEOUT_SECONDS
    view = _try_request(
        store,
        lambda replica: replica.fetch_view(store, notebook, series_names, timeout=timeout),
        force=force,
    )
    return view or store


def fetch_view_for_lookup(store: Store, series: str, code_digest: str) -> Store:
    """Return a view of `store` with the versions of `series` that `code_digest` may hit.

    This waits at most `LOOKUP_TIMEOUT_SECONDS`, and returns `store` if the remote is unavailable.
    """
    resume_pending_uploads(store)
    view = _try_request(
        store,
        lambda replica: replica.fetch_view(
            store, None, [series], timeout=LOOKUP_TIMEOUT_SECONDS, code_digest=code_digest
        ),
    )
    return view or store


def fetch_view_for_name(store: Store, notebook: str | None, name: str) -> Store:
    """Return a view of `store` with the versions of `name` and the journals of `notebook`.

    If no series has that name, as for a checkpoint id, all series are refreshed.
    """
    series = make_series_name(name)
    view = fetch_view(store, notebook, [series])
    if view.remote_cache_directory and not view.list_versions(series):
        return fetch_view(store)
    return view


def get_cached_view(store: Store) -> Store:
    """Return a view of `store` with the remote's last known state, without sending a request."""
    replica = _find_replica(store)
    return replica.cache.create_view(store) if replica else store


def download_checkpoint(
    store: Store,
    checkpoint: Checkpoint,
    *,
    progress: ProgressCallback | None = None,
    timeout: float = math.inf,
    filename: str | None = None,
) -> None:
    """Download `checkpoint` and the checkpoints that it requires, unless they are local.

    Args:
        store: The view that listed `checkpoint`. If it is not a view, nothing is downloaded.
        checkpoint: The checkpoint, whose `directory` is updated to the local copy.
        progress: Receives the fraction that has been downloaded.
        timeout: The limit in seconds for the whole download.
        filename: Download only this file, and leave the other files in the remote.

    Raises:
        RemoteError: The download failed or timed out, or the remote's copy is corrupt.
    """
    if store.remote_cache_directory:
        require_replica(store).download_checkpoint(checkpoint, progress, timeout, filename)


class RowDownloadResult(NamedTuple):
    """The result of `download_rows`.

    Attributes:
        rows: The rows that can be restored, without the versions that only the remote has.
        errors: A message for each other row.
    """

    rows: list[CatalogRow]
    errors: list[str]


def download_rows(
    store: Store, rows: Iterable[CatalogRow], progress: ProgressCallback | None
) -> RowDownloadResult:
    """Download what restoring `rows` of the view `store` reads, and report `progress`."""
    result = RowDownloadResult([], [])
    for row in rows:
        # A variable that one kernel's autosave lacks may be in an earlier kernel's.
        required = row.versions if row.current.series == AUTOSAVE_SERIES else [row.current]
        try:
            for version in required:
                if version.status != CheckpointStatus.INVALIDATED or version.is_pinned:
                    download_checkpoint(store, version, progress=progress)
        except RemoteError as error:
            result.errors.append(f"{row.name} was not restored: {error}.")
            continue
        local_versions = [
            version
            for version in row.versions
            if version is row.current or not store.is_remote_only(version)
        ]
        result.rows.append(replace(row, versions=local_versions))
    return result


def download_call(store: Store, step: Checkpoint, directory_name: str) -> bool:
    """Download the nested checkpoint `directory_name` of `step` into `store`; return success."""
    byte_count = _try_request(store, lambda replica: replica.download_call(step, directory_name))
    return byte_count is not None


def _try_request[T](
    store: Store, request: Callable[[Replica], T], *, force: bool = False
) -> T | None:
    """Return the result of `request`, or `None` if there is no remote or the request fails.

    A remote that recently timed out is skipped, and a repeated warning omitted, unless `force`.
    """
    result = None
    if replica := _find_replica(store, force_warning=force):
        with replica.circuit_breaker.warn_on_failure(force=force):
            if force or replica.circuit_breaker.is_available:
                result = request(replica)
    emit_warnings()
    return result


def _find_replica(store: Store, *, force_warning: bool = False) -> Replica | None:
    """Return the replica of `store`, or `None`. An invalid `REMOTE` setting queues a warning."""
    if not store.settings.remote:
        return None
    try:
        return get_replica(store)
    except RemoteError as error:
        add_warning(str(error), str(error), force=force_warning)
        return None
