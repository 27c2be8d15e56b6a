"""Synchronization of a cell with the background uploads."""

from nbcheckpoint.cache.context import get_current_context
from nbcheckpoint.remote.sync import require_replica
from nbcheckpoint.storage import flushing
from nbcheckpoint.tracking.hooks import suspend_tracking


def wait_until_uploaded():
    """Wait for the pending uploads, and return whether all of them succeeded."""
    with suspend_tracking():
        flushing.wait_until_flushed()
        return require_replica(get_current_context().store).wait_for_uploads()
