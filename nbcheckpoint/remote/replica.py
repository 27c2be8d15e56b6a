"""The per-process object that connects one store to its remote."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from nbcheckpoint.background import register_exit_handler, register_fork_reset
from nbcheckpoint.errors import DamagedError, RemoteError
from nbcheckpoint.remote import download, transfer
from nbcheckpoint.remote.backends.registry import resolve_remote_url
from nbcheckpoint.remote.connection import CircuitBreaker, Connection, RemoteSession
from nbcheckpoint.remote.metadata_cache import RemoteMetadataCache
from nbcheckpoint.remote.progress_bar import show_progress_bar
from nbcheckpoint.remote.timeouts import LOOKUP_TIMEOUT_SECONDS, PACK_TIMEOUT_SECONDS
from nbcheckpoint.remote.upload import upload_series
from nbcheckpoint.remote.upload_queue import Uploader
from nbcheckpoint.remote.warning_queue import emit_warnings
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.checksums import ProgressCallback
from nbcheckpoint.storage.manifest import CheckpointKind, CheckpointStatus
from nbcheckpoint.storage.store import Store

# A step polls the remote at this multiple of the last poll's duration, within the bounds below.
_STEP_POLL_FACTOR = 50
_MIN_STEP_POLL_INTERVAL_SECONDS = 10.0
_MAX_STEP_POLL_INTERVAL_SECONDS = 600.0


class Replica:
    """The remote of `store`, with the state that this process keeps for it.

    Use `get_replica`, which creates one instance for each store and remote.

    Attributes:
        url: The remote's URL, which has no credentials when it is formatted.
        cache: The local state of replication.
        circuit_breaker: Converts failures to warnings or errors.
        uploader: Uploads the store's changes.
    """

    def __init__(self, store: Store) -> None:
        try:
            self.url = resolve_remote_url(store.settings.remote, store.settings.remote_subdirectory)
        except RemoteError as error:
            raise RemoteError(f"REMOTE is not used, because {error}.") from None
        self.cache = RemoteMetadataCache(store, self.url.identifier)
        self.circuit_breaker = CircuitBreaker(self.url)
        # Uploads have their own connection, so that no cell's request queues behind them.
        self.uploader = Uploader(self.cache, Connection(self.url), self.circuit_breaker)
        self._step_poll_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._next_step_poll_times: dict[tuple[str, str], float] = {}

    def upload_metadata_changes(self) -> None:
        """Upload invalidations, pins and deletions now, without waiting for queued data."""
        for series in self.uploader.list_series_with_metadata_changes():
            upload_series(self._create_session(), series, include_data=False)

    def fetch_view(
        self,
        store: Store,
        notebook: str | None,
        series_names: Collection[str] | None = None,
        *,
        timeout: float = math.inf,
        code_digest: str = "",
    ) -> Store:
        """Download marks and manifests, and return a view of `store` that includes them.

        Args:
            store: The local store.
            notebook: The notebook whose journals to download.
            series_names: The series to refresh. By default, those of `notebook`, or else all.
            timeout: The limit in seconds for all requests together.
            code_digest: If not empty, download only the manifests of this code and a few others.

        Raises:
            RemoteError: A request failed or timed out.
        """
        session = self._create_session(timeout)
        if notebook or series_names is None:
            transfer.download_journals(session, notebook)
        if notebook and series_names is None:
            series_names = {entry.series for entry in store.read_journal(notebook)}
        download.refresh_metadata(session, download.list_series(session, series_names), code_digest)
        self.circuit_breaker.record_success()
        return self.cache.create_view(store)

    def download_checkpoint(
        self,
        checkpoint: Checkpoint,
        progress: ProgressCallback | None,
        timeout: float,
        filename: str | None,
    ) -> None:
        """Download `checkpoint` or one of its files, as `sync.download_checkpoint` documents."""
        session = self._create_session(timeout, progress)
        with self.circuit_breaker.wrap_errors(f"it could not be fetched from {self.url}"):
            is_stub = self.cache.is_stub(checkpoint)
            if is_stub and not self.circuit_breaker.is_available:
                raise RemoteError("it has stopped responding")
            if not filename:
                download.download_checkpoint(session, checkpoint)
            elif is_stub:
                download.download_stub_file(session, checkpoint, filename)

    def poll_step_calls(self, series: str, code_digest: str) -> bool:
        """Download the new versions and pack data of a step, unless that was done recently.

        Args:
            series: The step's series.
            code_digest: The code whose versions to download, or "" for any code.

        Returns:
            Whether the local files may have changed. A failure only queues a warning.
        """
        poll_key = (series, code_digest)
        if not self._is_step_poll_due(poll_key):
            return False
        # Other threads block here, since the running poll may download the calls that they need.
        with self._step_poll_locks[series]:
            if self._is_step_poll_due(poll_key):
                start_time = time.monotonic()
                with self.circuit_breaker.warn_on_failure():
                    try:
                        return self._download_step_calls(series, code_digest)
                    finally:
                        interval = _get_step_poll_interval(time.monotonic() - start_time)
                        self._next_step_poll_times[poll_key] = start_time + interval
        return True

    def download_call(self, step: Checkpoint, directory_name: str) -> int:
        """Download the nested checkpoint `directory_name` of `step`, and return the bytes."""
        return transfer.download_nested_checkpoint(
            self._create_session(), step, directory_name, use_timeout=True
        )

    def pull_checkpoint(self, checkpoint: Checkpoint, progress: ProgressCallback) -> int | None:
        """Download all that is missing of `checkpoint`, or repair it if it is corrupt locally.

        Args:
            checkpoint: A checkpoint from a view.
            progress: Receives the fraction that has been downloaded.

        Returns:
            The number of bytes downloaded, or `None` if `checkpoint` was already complete.

        Raises:
            DamagedError: The remote has no intact copy.
            RemoteError: A request failed.
        """
        session = self._create_session(progress=progress)
        was_stub = self.cache.is_stub(checkpoint)
        is_corrupt = isinstance(checkpoint.load_error, DamagedError)
        if is_corrupt and not was_stub and self.cache.store.is_owned(checkpoint):
            return download.repair_from_remote(session, checkpoint)
        byte_count = download.download_checkpoint(session, checkpoint)
        if checkpoint.kind is CheckpointKind.STEP and self.cache.store.is_owned(checkpoint):
            byte_count += transfer.download_calls(session, checkpoint, include_nested=True)
        return byte_count if byte_count or was_stub else None

    def wait_for_uploads(self) -> bool:
        """Finish the queued uploads with a progress bar, and return whether all succeeded."""
        with show_progress_bar(f"nbcheckpoint: uploading to {self.url}") as progress:
            return self.uploader.wait_for_uploads(progress)

    def finish_uploads(self) -> None:
        """Wait for the queued uploads at exit, unless an upload has just timed out."""
        with suppress(KeyboardInterrupt):
            if self.circuit_breaker.is_available or not self.uploader.queue.is_failing:
                self.wait_for_uploads()
        emit_warnings()

    @cached_property
    def _foreground_connection(self) -> Connection:
        return Connection(self.url)

    def _create_session(
        self, timeout: float = math.inf, progress: ProgressCallback | None = None
    ) -> RemoteSession:
        connection = self._foreground_connection
        return RemoteSession(self.cache, connection, time.monotonic() + timeout, progress)

    def _is_step_poll_due(self, poll_key: tuple[str, str]) -> bool:
        return time.monotonic() >= self._next_step_poll_times.get(poll_key, 0)

    def _download_step_calls(self, series: str, code_digest: str) -> bool:
        if not self.circuit_breaker.is_available:
            return False
        self.uploader.resume_pending_uploads()
        session = self._create_session(LOOKUP_TIMEOUT_SECONDS)
        listings = download.list_series(session, [series])
        has_changed = download.refresh_metadata(session, listings, code_digest)
        session = self._create_session(PACK_TIMEOUT_SECONDS)
        for version in self.cache.view.list_versions(series):
            if (
                f"{version.directory_name}.json" in listings[series]
                and self.cache.store.is_owned(version)
                and version.kind is CheckpointKind.STEP
                and code_digest in ("", version.code_digest)
                and version.status == CheckpointStatus.COMPLETE
            ):
                has_changed |= self.cache.is_stub(version)
                download.download_checkpoint(session, version)
                has_changed |= transfer.download_calls(session, version, include_nested=False) > 0
        return has_changed


def _get_step_poll_interval(poll_seconds: float) -> float:
    interval = max(_STEP_POLL_FACTOR * poll_seconds, _MIN_STEP_POLL_INTERVAL_SECONDS)
    return min(interval, _MAX_STEP_POLL_INTERVAL_SECONDS)


# By the store's root, the `REMOTE` setting and the subdirectory in the remote.
_replicas: dict[tuple[Path, str, str], Replica] = {}
_creation_lock = threading.Lock()


def get_replica(store: Store) -> Replica:
    """Return the replica for `store`'s remote, and create it at the first call.

    Raises:
        RemoteError: The `REMOTE` setting is invalid.
    """
    key = (store.root, store.settings.remote, store.settings.remote_subdirectory)
    if key not in _replicas:
        with _creation_lock:
            if key not in _replicas:
                _replicas[key] = Replica(store)
    return _replicas[key]


@register_exit_handler
def _finish_all_uploads() -> None:
    for replica in list(_replicas.values()):
        replica.finish_uploads()
    emit_warnings()


@register_fork_reset
def _discard_replicas() -> None:
    """Discard the replicas in a forked child, which has their sockets but not their threads."""
    global _creation_lock
    _creation_lock = threading.Lock()
    _replicas.clear()
