"""Downloads marks and manifests, and a checkpoint's data when it is needed."""

from collections.abc import Collection
from contextlib import suppress
from functools import partial

from nbcheckpoint.errors import DamagedError, ReplacedError
from nbcheckpoint.formatting import format_size
from nbcheckpoint.remote import keys, transfer
from nbcheckpoint.remote.backends.base import Backend, Listing
from nbcheckpoint.remote.connection import Job, RemoteSession, read_metadata_object
from nbcheckpoint.remote.eviction import invalidate_evicted_versions
from nbcheckpoint.remote.metadata_cache import RemoteMetadataCache, SyncFlag
from nbcheckpoint.remote.warning_queue import add_warning
from nbcheckpoint.storage.autosaves import get_checkpoint_address
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.drafts import delete_checkpoint_directory
from nbcheckpoint.storage.filesystem import write_atomic
from nbcheckpoint.storage.limits import MANIFEST_LIMIT, read_limited
from nbcheckpoint.storage.manifest import MANIFEST_FILENAME, CheckpointKind, CheckpointStatus
from nbcheckpoint.storage.marks import MarkSuffix

# A lookup needs only the newest versions of other code, to explain a miss or to offer adoption.
_MAX_OTHER_CODE_VERSIONS = 8

_REPLACED_MESSAGE = "it was replaced or deleted in the remote during the download"


def list_series(session: RemoteSession, series_names: Collection[str] | None) -> dict[str, Listing]:
    """Return the manifests and marks in the remote for each of `series_names`.

    If `series_names` is `None`, list each series that is in the remote or in the cache.
    """
    if series_names is not None:
        series_listings = session.list_prefixes(map(keys.get_series_prefix, series_names))
        return dict(zip(series_names, series_listings, strict=True))
    listings: dict[str, Listing] = {series: {} for series in session.cache.list_cached_series()}
    for key, size in session.list_objects(keys.CHECKPOINTS_PREFIX).items():
        series, _, name = key.partition("/")
        if keys.SERIES_PATTERN.fullmatch(series):
            listings.setdefault(series, {})[name] = size
    return listings


def refresh_metadata(
    session: RemoteSession, listings: dict[str, Listing], code_digest: str = ""
) -> bool:
    """Make the cache match `listings`, and return whether any mark or manifest may be new.

    Args:
        session: The session for the requests.
        listings: A result of `list_series`.
        code_digest: If not empty, download only the manifests of this code and the newest others.
    """
    has_invalidated = False
    for series, listing in listings.items():
        has_invalidated |= invalidate_evicted_versions(session, series, listing)
    jobs = _plan_refresh(session.cache, listings, code_digest)
    # If a manifest has disappeared since the listing, its replacement is not in that listing.
    if outdated_series := set(filter(None, session.run_jobs(jobs))):
        new_listings = list_series(session, outdated_series)
        session.run_jobs(_plan_refresh(session.cache, new_listings, code_digest))
    return has_invalidated or bool(jobs)


def download_checkpoint(session: RemoteSession, checkpoint: Checkpoint) -> int:
    """Download `checkpoint` and the checkpoints that it requires, unless they are local.

    Returns:
        The number of bytes downloaded.

    Raises:
        ReplacedError: `checkpoint` is no longer in the remote.
        DamagedError: Its data in the remote is missing or corrupt.
    """
    cache = session.cache
    was_stub = cache.is_stub(checkpoint)
    byte_count = 0
    if was_stub:
        try:
            byte_count = _download_stub_data(session, checkpoint)
        except DamagedError:
            _check_still_listed(session, checkpoint)
            raise
    missing_addresses = set(checkpoint.summary.required_checkpoints)
    series_names = keys.match_names(
        keys.SERIES_PATTERN, (address.partition("/")[0] for address in missing_addresses)
    )
    for series in series_names:
        missing_addresses -= set(map(get_checkpoint_address, cache.store.list_versions(series)))
    if not missing_addresses:
        return byte_count
    refresh_metadata(session, list_series(session, series_names))
    for series in series_names:
        for version in cache.view.list_versions(series):
            address = get_checkpoint_address(version)
            if address in missing_addresses:
                with suppress(DamagedError):  # The restore reports the values that are missing.
                    byte_count += _download_stub_data(session, version)
                    missing_addresses.remove(address)
    if missing_addresses and was_stub:
        _check_still_listed(session, checkpoint)
    return byte_count


def download_stub_file(session: RemoteSession, stub: Checkpoint, filename: str) -> None:
    """Download the file `filename` of `stub` into the cache, if the manifest lists that file."""
    if filename not in stub.manifest.files or (stub.path / filename).exists():
        return
    size, checksum = stub.manifest.files[filename]
    prefix = keys.get_data_prefix(stub.series)
    with session.cache.create_workspace() as workspace:
        path = workspace / filename
        session.run_jobs([partial(transfer.download_file, prefix, path, (size, checksum))])
        path.replace(stub.path / filename)


def repair_from_remote(session: RemoteSession, checkpoint: Checkpoint) -> int:
    """Replace the corrupt local `checkpoint` once the remote's copy is downloaded and verified.

    Returns:
        The number of bytes downloaded.

    Raises:
        DamagedError: The remote has no intact copy.
    """
    key = f"{keys.get_series_prefix(checkpoint.series)}/{checkpoint.directory_name}.json"
    (manifest_data,) = session.read_objects([key])
    if manifest_data is None:
        raise DamagedError("it is corrupt locally and missing from the remote")
    prefix = keys.get_data_prefix(checkpoint.series)
    with session.cache.create_workspace() as workspace:
        intact_copy = workspace / "intact"
        byte_count = transfer.download_files(
            session, manifest_data, prefix, intact_copy, [checkpoint]
        )
        delete_checkpoint_directory(checkpoint.path)
        intact_copy.rename(checkpoint.path)
    checkpoint.marks.remove_marks(checkpoint.id, MarkSuffix.DAMAGED)
    return byte_count


def _plan_refresh(
    cache: RemoteMetadataCache, listings: dict[str, Listing], code_digest: str
) -> list[Job[str | None]]:
    """Update the cached pins, remove stale stubs, and return jobs that download what is new."""
    jobs: list[Job[str | None]] = []
    for series, listing in listings.items():
        versions = cache.view.list_versions(series) if listing else []
        jobs += [
            partial(_download_mark, cache, series, name, keys.get_epoch(listing))
            for name in _select_new_marks(cache, series, listing)
        ]
        local_names = {version.directory_name for version in versions if not cache.is_stub(version)}
        deleted_names = cache.get_series_state(series).list_flagged(SyncFlag.PENDING_DELETION)
        cached_names = set(cache.list_entries(series))
        stub_names = keys.match_names(keys.MANIFEST_PATTERN, listing) - local_names - deleted_names
        pin_names = keys.match_names(keys.PIN_PATTERN, listing) - deleted_names
        for name in cached_names - stub_names - pin_names:
            cache.remove_entry(series, name)
        for name in pin_names - cached_names:
            cache.add_pin(series, name)
        readable_names = {
            version.directory_name
            for version in versions
            if cache.is_stub(version) and version.summary.key
        }
        newest_names = sorted(stub_names)[-_MAX_OTHER_CODE_VERSIONS:]
        jobs += [
            partial(_download_manifest, cache, series, name)
            for name in stub_names - readable_names
            if (code_digest in name or name in newest_names)
            and _is_within_limit(f"{keys.get_series_prefix(series)}/{name}.json", listing)
        ]
    return jobs


def _is_within_limit(key: str, series_listing: Listing) -> bool:
    """Return whether the manifest at `key` may be downloaded, and queue a warning if not."""
    if series_listing[key.rpartition("/")[2]] <= keys.MAX_METADATA_BYTES:
        return True
    limit = format_size(keys.MAX_METADATA_BYTES)
    add_warning(key, f"{key} in the remote is larger than the limit of {limit}, and is ignored.")
    return False


def _select_new_marks(cache: RemoteMetadataCache, series: str, listing: Listing) -> list[str]:
    """Return the invalidation marks in `listing` that are not local and have not been undone."""
    remote_names = keys.match_names(keys.INVALIDATION_PATTERN, listing)
    if not remote_names:
        return []
    local_names = set(cache.store.read_marks(series).paths)
    all_names = remote_names | local_names
    return [
        name
        for name in remote_names - local_names
        if name.endswith(".undone") or name.replace(".invalidated", ".undone") not in all_names
    ]


def _download_mark(
    cache: RemoteMetadataCache, series: str, name: str, epoch: str, backend: Backend
) -> None:
    # An unreadable mark is stored empty, because a corrupt mark invalidates all older versions.
    data = read_metadata_object(f"{keys.get_series_prefix(series)}/{name}", backend) or b""
    path = cache.store.ensure_user_directory("checkpoints", series) / name
    write_atomic(path, data, durable=True)
    cache.get_series_state(series).set_flag(name, SyncFlag.UPLOADED, epoch)


def _download_manifest(
    cache: RemoteMetadataCache, series: str, name: str, backend: Backend
) -> str | None:
    """Cache the manifest `name` as a stub. Return `series` if the remote no longer has it."""
    data = read_metadata_object(f"{keys.get_series_prefix(series)}/{name}.json", backend)
    if data is None:
        return series
    cache.add_stub(series, name, data)
    return None


def _check_still_listed(session: RemoteSession, checkpoint: Checkpoint) -> Listing:
    """Return the listing of `checkpoint`'s series. Raise `ReplacedError` if it is not in it."""
    listing = session.list_objects(keys.get_series_prefix(checkpoint.series))
    if f"{checkpoint.directory_name}.json" not in listing:
        raise ReplacedError(_REPLACED_MESSAGE)
    return listing


def _download_stub_data(session: RemoteSession, stub: Checkpoint) -> int:
    """Download the files of `stub`, point it at its new directory, and return the bytes."""
    cache = session.cache
    series = stub.series
    name = stub.directory_name
    # An error that comes from a corruption mark is about an earlier local copy, not the stub.
    load_error = stub.load_error
    if isinstance(load_error, DamagedError) and not stub.marks.read_corruption_reason(stub.id):
        raise load_error
    destination = cache.store.ensure_user_directory("checkpoints", series) / name
    try:
        manifest_data = read_limited(stub.path / MANIFEST_FILENAME, MANIFEST_LIMIT)
    except FileNotFoundError:  # Another process downloaded it, or saw that the remote lacks it.
        manifest_data = b""
    byte_count = 0
    if not (destination / MANIFEST_FILENAME).exists():
        if not manifest_data:
            raise ReplacedError(_REPLACED_MESSAGE)
        epoch = keys.get_epoch(_check_still_listed(session, stub))
        cache.get_series_state(series).set_flag(name, SyncFlag.UPLOADED, epoch)
        local_versions = cache.store.list_versions(series)
        byte_count = transfer.download_files(
            session, manifest_data, keys.get_data_prefix(series), destination, local_versions
        )
        stub.marks.remove_marks(stub.id, MarkSuffix.DAMAGED)
    cache.remove_entry(series, name)
    stub.directory = str(destination)
    if stub.kind is CheckpointKind.SNAPSHOT:
        _remove_outdated_run_files(cache, stub)
    return byte_count


def _remove_outdated_run_files(cache: RemoteMetadataCache, snapshot: Checkpoint) -> None:
    """Remove the local heartbeat and logs of a run that `snapshot` continued on another machine.

    These files are not replicated, so they describe only the part of the run that was local.
    """
    run_id = snapshot.manifest.run_id
    manifests = (version.summary for version in cache.store.list_versions(snapshot.series))
    is_furthest = all(
        manifest.seconds <= snapshot.manifest.seconds
        for manifest in manifests
        if manifest.run_id == run_id
    )
    if is_furthest and snapshot.run_files.read_state().status != CheckpointStatus.RUNNING:
        snapshot.run_files.remove_files()
