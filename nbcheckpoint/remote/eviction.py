"""Invalidates the local copies of checkpoints whose invalidations a remote may have evicted.

A missing epoch shows that the remote lost a series. If eviction can be the cause, another machine
may have invalidated any version of that epoch, so none of them may hit.
"""

from collections import defaultdict
from operator import methodcaller

from nbcheckpoint.remote import keys
from nbcheckpoint.remote.backends.base import Listing
from nbcheckpoint.remote.connection import RemoteSession
from nbcheckpoint.remote.metadata_cache import SyncFlag, SyncState
from nbcheckpoint.remote.warning_queue import add_warning
from nbcheckpoint.storage.autosaves import AUTOSAVE_SERIES
from nbcheckpoint.storage.checkpoint import DIRECTORY_NAME_PATTERN
from nbcheckpoint.storage.marks import CHECKPOINT_ID_LENGTH


def invalidate_evicted_versions(session: RemoteSession, series: str, listing: Listing) -> bool:
    """Invalidate the versions of `series` whose epoch is not in `listing` because of eviction.

    Returns:
        Whether any version was invalidated.
    """
    if series == AUTOSAVE_SERIES:  # An autosave never hits.
        return False
    state = session.cache.get_series_state(series)
    prefix = keys.get_series_prefix(series)
    evicted_names = []
    for epoch, names in _group_versions_by_epoch(state).items():
        if (
            epoch not in listing
            and session.run_jobs([methodcaller("is_eviction_possible", f"{prefix}/{epoch}")])[0]
            # An upload may have created the epoch after `listing` was read.
            and epoch not in session.list_objects(prefix)
        ):
            evicted_names += names
    if not evicted_names:
        return False
    marks = session.cache.store.read_marks(series)
    version_ids = {name[-CHECKPOINT_ID_LENGTH:] for name in evicted_names} - marks.invalidated_ids
    if version_ids:
        marks.invalidate(sorted(version_ids), [], [])
        add_warning(
            prefix,
            f"the remote may have evicted invalidations of {series}, so the versions that it had "
            "are now invalidated. If they are valid, use `invalidate --undo`. To prevent this, "
            "set `maxmemory-policy noeviction` in Redis.",
            force=True,
        )
    for name in evicted_names:  # Without an epoch, a version stays valid after `--undo`.
        state.set_flag(name, SyncFlag.UPLOADED)
    return bool(version_ids)


def _group_versions_by_epoch(state: SyncState) -> dict[str, list[str]]:
    """Return the directory names of the uploaded or downloaded versions in `state`, by epoch."""
    names_by_epoch = defaultdict(list)
    for name in filter(DIRECTORY_NAME_PATTERN.fullmatch, state.list_flagged(SyncFlag.UPLOADED)):
        epoch = state.read_flag(name, SyncFlag.UPLOADED)
        if keys.EPOCH_PATTERN.fullmatch(epoch):
            names_by_epoch[epoch].append(name)
    return names_by_epoch
