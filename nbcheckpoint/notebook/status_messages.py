"""The messages of a checkpointed cell's status line."""

from collections.abc import Container

from nbcheckpoint.cache.load import CacheHit
from nbcheckpoint.cache.save import format_unsaved_variables
from nbcheckpoint.cells.lookup import CacheMiss, format_skip_advice
from nbcheckpoint.errors import ReasonCode
from nbcheckpoint.formatting import (
    format_age,
    format_count,
    format_duration,
    format_list,
    format_names,
    format_size,
)
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.manifest import CheckpointStatus, Manifest
from nbcheckpoint.tracking.process import CLOCK_RESOURCE


def format_hit(hit: CacheHit[Checkpoint], seconds: float) -> str:
    """Describe `hit`, which took `seconds` to look up and apply."""
    manifest = hit.stored_result.manifest
    variables = _format_variables(manifest, hit.request.options.skip)
    text = f"restored {variables} in {format_duration(seconds)}"
    if manifest.seconds > seconds:
        text += f", saving {format_duration(manifest.seconds)}"
        if manifest.dollars:
            text += f" and ${manifest.dollars:,.2f}"
    text += f" (from {format_age(manifest.created_at)})"
    if resources := [name for name in manifest.untracked_resources if name != CLOCK_RESOURCE]:
        text += f"; that run used {format_list(resources)}"
    if CLOCK_RESOURCE in manifest.untracked_resources:
        text += "; that run read the clock"
    lost_names = hit.loaded_state.state.lost_variables
    if recreated_names := [name for name in lost_names if name not in hit.request.options.skip]:
        text += f"; recreated {format_names(recreated_names)}"
    return text


def format_save(
    manifest: Manifest,
    lost_names: list[str],
    miss: CacheMiss | None,
    resumed_position: str,
    reused_count: int = 0,
) -> str:
    """Describe the run that saved `manifest`.

    Args:
        lost_names: The variables that prevent a hit, because it could not restore them.
        miss: Why the cell ran, or None for its first run.
        resumed_position: Where the run resumed; empty if it ran from the start.
        reused_count: The number of calls whose stored result the run has used.
    """
    size = format_size(manifest.data_size)
    text = f"saved {_format_variables(manifest)} ({size}) after {format_duration(manifest.seconds)}"
    if reused_count:
        text += f", reusing {format_count(reused_count, 'call')}"
    if manifest.uncacheable_reason:
        return f"{text}, but it will run each time, because {manifest.uncacheable_reason}"
    if resumed_position:
        text += f"; resumed at {resumed_position}"
    elif miss is not None and not (lost_names and miss.reason.code is ReasonCode.UNSAVED_VARIABLE):
        text += f"; ran because {miss}"
    unsaved = {name: reason for name, reason in manifest.unsaved.items() if name in lost_names}
    if unsaved:
        text += f"; could not save {format_unsaved_variables(unsaved)}"
        text += f", so it will run each time; {format_skip_advice(lost_names)}"
    return text


def format_uncached_run(seconds: float, reason: str, can_use_magic: bool) -> str:
    """Describe a run of an unmarked cell that took `seconds`, and is not saved for `reason`."""
    text = f"ran in {format_duration(seconds)}, and is not cached, because {reason}"
    return f"{text}; add `%%checkpoint` to cache it" if can_use_magic else text


def format_migration(manifest: Manifest) -> str:
    """Describe the migration that saved `manifest`."""
    return f"saved {_format_variables(manifest)} as version {manifest.version}; {manifest.reason}"


def format_abort(
    status: CheckpointStatus, seconds: float, snapshot: Checkpoint | None, call_count: int = 0
) -> str:
    """Describe a run that ended with `status` after `seconds`.

    Args:
        snapshot: The snapshot from which it can resume, if there is one.
        call_count: The number of its calls that are stored.
    """
    text = f"{status} after {format_duration(seconds)}"
    if snapshot is None and call_count:
        return f"{text}; run it again to reuse {format_count(call_count, 'finished call')}"
    if snapshot is None:
        return f"{text}, with no snapshot to resume from"
    return f"{text}; run it again to resume at {snapshot.manifest.position['text']}"


def _format_variables(manifest: Manifest, skipped_names: Container[str] = ()) -> str:
    names = (variable["name"] for variable in manifest.variables)
    return format_list(name for name in names if name not in skipped_names) or "its output"
