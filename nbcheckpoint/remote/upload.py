"""Decides which local checkpoints belong in the remote, and brings a series there up to date.

No lock protects the remote, so correctness depends on the order of writes (see `docs/remotes.md`):
marks, drafts, segments, manifests, and only then the deletion of what they replace.
"""

import secrets
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from nbcheckpoint.errors import DamagedError, NewerFormatError, RemoteError
from nbcheckpoint.remote import download, keys, transfer
from nbcheckpoint.remote.backends.base import ABANDONED_UPLOAD_SECONDS, Listing
from nbcheckpoint.remote.connection import RemoteSession
from nbcheckpoint.remote.metadata_cache import RemoteMetadataCache, SyncFlag
from nbcheckpoint.storage.autosaves import (
    get_autosave_run_id,
    get_checkpoint_address,
    is_autosave_index,
)
from nbcheckpoint.storage.catalog import list_all_versions
from nbcheckpoint.storage.change_log import expand_directory, list_stored_files, read_manifest_data
from nbcheckpoint.storage.checkpoint import (
    DIRECTORY_NAME_PATTERN,
    Checkpoint,
    filter_unfinished_runs,
)
from nbcheckpoint.storage.filesystem import format_timestamp, list_directory
from nbcheckpoint.storage.limits import MANIFEST_LIMIT, METADATA_LIMIT, FileLimitError, read_limited
from nbcheckpoint.storage.manifest import (
    MANIFEST_FILENAME,
    CheckpointKind,
    CheckpointStatus,
    decode_manifest,
)
from nbcheckpoint.storage.marks import CHECKPOINT_ID_LENGTH

_MAX_ATTEMPTS = 10


# Selection, which reads only local state


def _select_checkpoints_to_upload(
    cache: RemoteMetadataCache, versions: list[Checkpoint]
) -> list[Checkpoint]:
    """Return the local checkpoints among `versions` that belong in the remote, in upload order.

    These are each valid result, the newest snapshot or autosave index of each unfinished run, and
    the checkpoints that those require.

    Args:
        cache: The state of replication.
        versions: The versions of one series, newest first, including stubs.
    """
    intact_versions = [
        version for version in versions if not cache.is_stub(version) and not version.load_error
    ]
    valid_versions = [
        version for version in intact_versions if version.id not in version.marks.invalidated_ids
    ]
    unfinished_versions = set(filter_unfinished_runs(versions))
    states = [version for version in reversed(valid_versions) if version.kind.is_intermediate]
    # The last assignment for a run wins: its newest resumable state, or else its newest state.
    latest_states: dict[str, Checkpoint] = {}
    for state in sorted(states, key=_is_resumable):
        if is_autosave_index(state):
            latest_states[get_autosave_run_id(state)] = state
        elif state.kind is CheckpointKind.SNAPSHOT and state in unfinished_versions:
            latest_states[state.summary.run_id] = state
    required_addresses = {
        address
        for state in latest_states.values()
        for address in state.summary.required_checkpoints
    }
    results = {
        version
        for version in valid_versions
        if not version.kind.is_intermediate and version.kind is not CheckpointKind.START
    }
    roots = results.union(latest_states.values())
    selected = [
        version
        for version in intact_versions
        if version in roots or get_checkpoint_address(version) in required_addresses
    ]
    # A checkpoint is uploaded after those that it requires.
    return sorted(selected, key=lambda version: bool(version.summary.required_checkpoints))


def list_local_series(cache: RemoteMetadataCache) -> set[str]:
    """Return each series that has a directory in the store or replication flags in `cache`."""
    names = list_directory(cache.store.get_user_path("checkpoints"))
    return keys.match_names(keys.SERIES_PATTERN, [*names, *cache.list_series_with_state()])


def has_metadata_changes(cache: RemoteMetadataCache, series: str) -> bool:
    """Return whether `series` has a deletion, an invalidation or a pin that is not uploaded."""
    names = _list_names_not_uploaded(cache, series)
    state = cache.get_series_state(series)
    return bool(
        keys.match_names(keys.INVALIDATION_PATTERN, names)
        or keys.match_names(keys.PIN_PATTERN, names)
        or state.list_flagged(SyncFlag.PENDING_DELETION)
        or state.list_flagged(SyncFlag.PENDING_INVALIDATION)
    )


def has_pending_changes(cache: RemoteMetadataCache, series: str) -> bool:
    """Return whether `series` has any metadata, checkpoint or call that is not uploaded."""
    if has_metadata_changes(cache, series):
        return True
    names = _list_names_not_uploaded(cache, series)
    has_new_checkpoint = any(map(DIRECTORY_NAME_PATTERN.fullmatch, names))
    state = cache.get_series_state(series)
    if not has_new_checkpoint and not state.list_flagged(SyncFlag.CHANGE_TOKEN):
        return False  # The common case, which reads no manifest.
    return any(
        version.directory_name in names or _has_new_calls(cache, version)
        for version in _select_checkpoints_to_upload(cache, cache.view.list_versions(series))
    )


def _has_new_calls(cache: RemoteMetadataCache, checkpoint: Checkpoint) -> bool:
    """Return whether `checkpoint` is a step version whose calls changed after its last upload."""
    if checkpoint.kind is not CheckpointKind.STEP:
        return False
    state = cache.get_series_state(checkpoint.series)
    stored_token = state.read_flag(checkpoint.directory_name, SyncFlag.CHANGE_TOKEN)
    # The stored token ends with the epoch.
    return not stored_token.startswith(transfer.compute_change_token(checkpoint))


def _list_names_not_uploaded(cache: RemoteMetadataCache, series: str) -> set[str]:
    names = list_directory(cache.store.get_user_path("checkpoints", series))
    return set(names) - cache.get_series_state(series).list_flagged(SyncFlag.UPLOADED)


def _is_resumable(state: Checkpoint) -> bool:
    return (
        not state.summary.uncacheable_reason and state.id not in state.run_files.read_suspect_ids()
    )


# Upload


@dataclass
class UploadResult:
    """What the upload of one series did.

    Attributes:
        checkpoints: The checkpoints of which anything was uploaded.
        byte_count: The size of the uploaded data.
        rejected: The checkpoints that the remote lacks because they are corrupt or untrusted.
    """

    checkpoints: list[Checkpoint] = field(default_factory=list)
    byte_count: int = 0
    rejected: list[Checkpoint] = field(default_factory=list)


class _ConcurrentModificationError(Exception):
    """The series changed during an upload attempt, which must start again."""


def upload_series(
    session: RemoteSession, series: str, *, force: bool = False, include_data: bool = True
) -> UploadResult:
    """Upload the local changes to `series`, and delete from the remote what they replace.

    Args:
        session: The session for the requests.
        series: The name of the series.
        force: Also upload what was uploaded before and is now missing or corrupt in the remote.
        include_data: If false, upload only marks, and delete only if no checkpoint is pending.

    Raises:
        RemoteError: A request failed, or the series changed during each of `_MAX_ATTEMPTS`.
    """
    result = UploadResult()
    for _ in range(_MAX_ATTEMPTS):
        with (
            suppress(_ConcurrentModificationError, FileNotFoundError),
            session.cache.create_workspace() as workspace,
        ):
            attempt = _UploadAttempt(session, series, workspace, result, force=force)
            attempt.upload_changes(include_data=include_data)
            return result
    raise RemoteError(f"{series} kept changing during the upload")


class _UploadAttempt:
    """One pass over a series. It adds what it uploads to `result`."""

    def __init__(
        self,
        session: RemoteSession,
        series: str,
        workspace: Path,
        result: UploadResult,
        *,
        force: bool,
    ) -> None:
        self._session = session
        self._cache = session.cache
        self._series = series
        self._workspace = workspace
        self._result = result
        self._force = force
        self._series_prefix = keys.get_series_prefix(series)
        self._data_prefix = keys.get_data_prefix(series)
        self._state = session.cache.get_series_state(series)
        self._listing: Listing = {}  # of the series prefix
        self._data_listing: Listing | None = None
        self._has_found_corruption = False

    def upload_changes(self, *, include_data: bool) -> None:
        """Upload marks, then checkpoints if `include_data`, then invalidations and deletions."""
        # Read these first, so that their replacements are among the versions that are read below.
        deleted_names = self._state.list_flagged(SyncFlag.PENDING_DELETION)
        replaced_ids = self._state.list_flagged(SyncFlag.PENDING_INVALIDATION)
        self._listing = self._session.list_objects(self._series_prefix)
        self._upload_marks()
        download.refresh_metadata(self._session, {self._series: self._listing})
        remote_names = keys.match_names(keys.MANIFEST_PATTERN, self._listing)
        if self._force:
            remote_names -= self._find_corrupt_manifests()

        with self._cache.removal_locks[self._series]:
            versions = list_all_versions(self._cache.view, [self._series]).get(self._series, [])
            selected = _select_checkpoints_to_upload(self._cache, versions)
            new_checkpoints = [
                version
                for version in selected
                if version.directory_name not in remote_names
                and (
                    self._should_upload(version.directory_name)
                    or _has_new_calls(self._cache, version)
                )
            ]
            self._result.rejected = [
                version
                for version in versions
                if version.load_error
                and version.status != CheckpointStatus.INVALIDATED
                and version.directory_name not in remote_names
            ]
            if new_checkpoints and not include_data:
                return
            source_directories = {
                checkpoint: _stage_checkpoint(checkpoint, self._workspace)
                for checkpoint in new_checkpoints
            }

        if include_data and selected:
            published = [version for version in selected if version.directory_name in remote_names]
            self._upload_checkpoints(source_directories, published)
        if self._has_found_corruption:  # The next attempt may select an earlier snapshot.
            raise _ConcurrentModificationError
        newest = next((version for version in versions if not self._cache.is_stub(version)), None)
        if (
            newest
            and newest.status == CheckpointStatus.DAMAGED
            and newest.directory_name not in remote_names
        ):
            return  # The remote has the last intact copy of what this checkpoint replaced locally.
        self._invalidate_replaced(replaced_ids)
        self._delete_obsolete(deleted_names, versions, selected)

    def _find_corrupt_manifests(self) -> set[str]:
        """Return the checkpoints whose manifest in the remote differs from the local one."""
        versions = [
            version
            for version in self._cache.store.list_versions(self._series)
            if f"{version.directory_name}.json" in self._listing
        ]
        manifests = self._session.read_objects(
            self._get_key(version, "json") for version in versions
        )
        return {
            version.directory_name
            for version, data in zip(versions, manifests, strict=True)
            if data != _read_uploaded_manifest(version, version.path)
        }

    def _should_upload(self, name: str) -> bool:
        """Return whether the checkpoint or pin `name` belongs in the remote.

        One that was uploaded and is now missing was deleted on purpose by another machine, unless
        the epoch of its upload is missing too.
        """
        was_uploaded = self._state.read_flag(name, SyncFlag.UPLOADED) in self._listing
        return self._force or name in self._listing or not was_uploaded

    def _ensure_epoch(self) -> str:
        """Return the epoch of the series, and create one in the remote if there is none."""
        epoch = keys.get_epoch(self._listing)
        if not epoch:
            epoch = f"{secrets.token_hex(8)}.epoch"
            self._session.write_objects({f"{self._series_prefix}/{epoch}": b""})
            self._listing[epoch] = 0
        return epoch

    def _record_upload(self, name: str) -> None:
        epoch = self._ensure_epoch()
        if self._state.read_flag(name, SyncFlag.UPLOADED) != epoch:
            self._state.set_flag(name, SyncFlag.UPLOADED, epoch)

    def _get_key(self, checkpoint: Checkpoint, suffix: str) -> str:
        return f"{self._series_prefix}/{checkpoint.directory_name}.{suffix}"

    def _upload_marks(self) -> None:
        paths = self._cache.store.read_marks(self._series).paths
        invalidation_names = keys.match_names(keys.INVALIDATION_PATTERN, paths)
        pin_names = filter(self._should_upload, keys.match_names(keys.PIN_PATTERN, paths))
        # In reverse order, each `.undone` mark precedes the `.invalidated` mark that it cancels.
        for name in sorted([*invalidation_names, *pin_names], reverse=True):
            with suppress(FileNotFoundError):  # The mark was removed after the listing.
                if name not in self._listing:
                    data = _read_uploaded_mark(paths[name])
                    self._session.write_objects({f"{self._series_prefix}/{name}": data})
                    self._listing[name] = 0
                self._record_upload(name)

    def _upload_checkpoints(
        self, source_directories: dict[Checkpoint, Path], published: list[Checkpoint]
    ) -> None:
        """Upload new checkpoints, and the lost segments and new calls of `published` ones.

        Args:
            source_directories: For each new checkpoint, the directory from which to read it.
            published: The checkpoints whose manifests are already in the remote.
        """
        manifests = {
            checkpoint: _read_uploaded_manifest(checkpoint, directory)
            for checkpoint, directory in source_directories.items()
        }
        # A draft references its segments, so that no other machine deletes one that is listed next.
        self._session.write_objects(
            {self._get_key(checkpoint, "draft"): data for checkpoint, data in manifests.items()}
        )
        self._data_listing = self._session.list_objects(self._data_prefix)
        for checkpoint in (*source_directories, *published):
            is_new = checkpoint in source_directories
            directory = source_directories.get(checkpoint, checkpoint.path)
            byte_count = self._upload_files(checkpoint, directory, self._data_listing)
            if byte_count is None:
                continue
            if is_new:
                self._publish_manifest(checkpoint, manifests[checkpoint])
            self._record_upload(checkpoint.directory_name)
            if checkpoint.kind is CheckpointKind.STEP:
                byte_count += self._upload_calls(checkpoint)
            if is_new or byte_count:
                self._result.checkpoints.append(checkpoint)
            self._result.byte_count += byte_count
            # Another process may have handled its removal before the manifest was published.
            if is_new and not (checkpoint.path / MANIFEST_FILENAME).exists():
                self._state.set_flag(
                    checkpoint.directory_name, SyncFlag.PENDING_DELETION, checkpoint.kind
                )

    def _upload_files(
        self, checkpoint: Checkpoint, directory: Path, data_listing: Listing
    ) -> int | None:
        """Return the number of bytes uploaded, or `None` if the files are corrupt locally."""
        try:
            files = checkpoint.manifest.files
            if checkpoint.is_incremental:
                if directory == checkpoint.path:  # It is published, so only lost data is sent.
                    if all(keys.has_all_segments(entry, data_listing) for entry in files.values()):
                        return 0
                    directory = _stage_checkpoint(checkpoint, self._workspace)
                expand_directory(directory)
            return transfer.upload_files(
                self._session, directory, files, self._data_prefix, data_listing, self._workspace
            )
        except DamagedError as error:
            if error.is_transient:
                raise
            checkpoint.record_corruption(error)
            self._delete_draft(checkpoint)
            self._has_found_corruption = True
            return None

    def _publish_manifest(self, checkpoint: Checkpoint, data: bytes) -> None:
        self._session.write_objects({self._get_key(checkpoint, "json"): data})
        self._listing[f"{checkpoint.directory_name}.json"] = len(data)
        self._delete_draft(checkpoint)

    def _delete_draft(self, checkpoint: Checkpoint) -> None:
        self._session.delete_objects(self._series_prefix, [f"{checkpoint.directory_name}.draft"])

    def _upload_calls(self, step: Checkpoint) -> int:
        change_token = transfer.compute_change_token(step) + self._ensure_epoch()
        name = step.directory_name
        if not self._force and self._state.read_flag(name, SyncFlag.CHANGE_TOKEN) == change_token:
            return 0
        byte_count = transfer.upload_calls(self._session, step, self._workspace)
        self._state.set_flag(name, SyncFlag.CHANGE_TOKEN, change_token)
        return byte_count

    def _invalidate_replaced(self, replaced_ids: set[str]) -> None:
        """Write and upload a mark that invalidates other machines' copies of `replaced_ids`."""
        if not replaced_ids:
            return
        self._cache.view.read_marks(self._series).invalidate(sorted(replaced_ids), [], [])
        for checkpoint_id in replaced_ids:
            self._state.clear_flags(checkpoint_id, SyncFlag.PENDING_INVALIDATION)
        self._upload_marks()

    def _delete_obsolete(
        self, deleted_names: set[str], versions: list[Checkpoint], selected: list[Checkpoint]
    ) -> None:
        """Delete from the remote what was deleted locally, and superseded snapshots and autosaves.

        Args:
            deleted_names: The checkpoints and pins that were deleted locally.
            versions: All versions of the series, including stubs.
            selected: The versions that belong in the remote.
        """
        pin_names = keys.match_names(keys.PIN_PATTERN, self._listing)
        local_names = self._cache.store.read_marks(self._series).paths.keys()
        removed_pin_names = (pin_names & deleted_names) - local_names
        remaining_pin_names = pin_names - removed_pin_names
        candidate_names = (deleted_names - pin_names) | self._find_superseded(versions, selected)
        retained_versions = [
            version for version in versions if version.directory_name not in candidate_names
        ]
        required_addresses = {
            address
            for version in retained_versions
            for address in version.summary.required_checkpoints
        }
        obsolete_names = {
            name
            for name in candidate_names
            if f"{self._series}/{name}" not in required_addresses
            and f"{name[-CHECKPOINT_ID_LENGTH:]}.pinned" not in remaining_pin_names
        }
        object_names = (
            removed_pin_names
            | ({f"{name}.json" for name in obsolete_names} & self._listing.keys())
            | self._find_stale_drafts(
                obsolete_names, is_series_deleted=bool(deleted_names) and not retained_versions
            )
        )
        if object_names or deleted_names:
            data_listing = self._data_listing
            if data_listing is None:
                data_listing = self._session.list_objects(self._data_prefix)
            self._session.delete_objects(self._series_prefix, object_names)
            for name in deleted_names & obsolete_names:
                if self._state.read_flag(name, SyncFlag.PENDING_DELETION) == CheckpointKind.STEP:
                    transfer.delete_calls(self._session, self._series, name)
            self._delete_unreferenced_segments(data_listing, retained_versions)
        for name in obsolete_names | removed_pin_names:
            self._cache.remove_entry(self._series, name)
        for name in obsolete_names | deleted_names:
            self._state.clear_flags(
                name, SyncFlag.UPLOADED, SyncFlag.CHANGE_TOKEN, SyncFlag.PENDING_DELETION
            )

    def _find_superseded(self, versions: list[Checkpoint], selected: list[Checkpoint]) -> set[str]:
        """Return the snapshots and autosaves among `versions` that the remote no longer needs.

        One that is a stub or cannot be loaded is left for the machine that wrote it to replace,
        unless it is a snapshot of a run that has a result.
        """
        finished_versions = set(versions) - set(filter_unfinished_runs(versions))
        return {
            version.directory_name
            for version in set(versions) - set(selected)
            if version.kind.is_intermediate
            and (
                not (self._cache.is_stub(version) or version.load_error)
                or (version.kind is CheckpointKind.SNAPSHOT and version in finished_versions)
            )
        }

    def _find_stale_drafts(self, obsolete_names: set[str], *, is_series_deleted: bool) -> set[str]:
        """Return the drafts whose checkpoint is obsolete, abandoned or already published."""
        cutoff = format_timestamp(time.time() - ABANDONED_UPLOAD_SECONDS)
        return {
            f"{name}.draft"
            for name in keys.match_names(keys.DRAFT_PATTERN, self._listing)
            if is_series_deleted
            or name in obsolete_names
            or name < cutoff
            or f"{name}.json" in self._listing
        }

    def _delete_unreferenced_segments(
        self, data_listing: Listing, known_versions: list[Checkpoint]
    ) -> None:
        """Delete the segments in `data_listing` that no manifest or draft in the remote references.

        `data_listing` must predate this call, so that the draft or manifest of each segment in it
        is already visible. The manifests of `known_versions` are not downloaded again.
        """
        segment_names = keys.match_names(keys.SEGMENT_PATTERN, data_listing)
        if not segment_names:
            return
        listing = self._session.list_objects(self._series_prefix)
        manifest_names = {
            name
            for name in listing
            if keys.MANIFEST_PATTERN.fullmatch(name) or keys.DRAFT_PATTERN.fullmatch(name)
        }
        known_manifests = {
            f"{version.directory_name}.json": version.summary
            for version in known_versions
            if version.summary.key
        }
        manifests = [known_manifests[name] for name in manifest_names & known_manifests.keys()]
        unknown_names = manifest_names - known_manifests.keys()
        if any(listing[name] > keys.MAX_METADATA_BYTES for name in unknown_names):
            return  # It is not downloaded, and may reference any segment.
        for data in self._session.read_objects(
            f"{self._series_prefix}/{name}" for name in unknown_names
        ):
            if data is None:
                raise _ConcurrentModificationError
            try:
                manifests.append(decode_manifest(data).manifest)
            except DamagedError as error:
                if error.is_transient:  # It exceeds its limit, and may be intact.
                    return
            except NewerFormatError:  # It may reference any segment.
                return
        referenced_ids = set().union(*map(keys.get_content_ids, manifests))
        self._session.delete_objects(
            self._data_prefix,
            [name for name in segment_names if name.partition(".")[0] not in referenced_ids],
        )


def _read_uploaded_mark(path: str) -> bytes:
    """Return the mark at `path`. One that exceeds its limit is empty, which is read as corrupt."""
    try:
        return read_limited(path, METADATA_LIMIT)
    except FileLimitError:
        return b""


def _read_uploaded_manifest(checkpoint: Checkpoint, directory: Path) -> bytes:
    """Return the manifest of `checkpoint` in `directory`. A remote has only plain checkpoints."""
    if checkpoint.is_incremental:
        with suppress(DamagedError):  # Uploading its files reports that.
            return read_manifest_data(directory)
    return read_limited(directory / MANIFEST_FILENAME, MANIFEST_LIMIT)


def _stage_checkpoint(checkpoint: Checkpoint, workspace: Path) -> Path:
    """Return the directory from which to upload `checkpoint`.

    A snapshot or an autosave may be replaced during its upload, so it is linked into `workspace`.
    """
    if not checkpoint.kind.is_intermediate:
        return checkpoint.path
    directory = workspace / checkpoint.directory_name
    for name in list_stored_files(checkpoint.manifest, is_incremental=checkpoint.is_incremental):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            transfer.link_or_copy(checkpoint.path / name, directory / name)
        except FileNotFoundError:
            # A missing data file is reported as corruption when the upload reads it.
            if name == MANIFEST_FILENAME:
                raise
    return directory
