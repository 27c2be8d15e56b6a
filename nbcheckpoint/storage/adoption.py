"""Adoption requests: the next run of a cell is to accept a given checkpoint as its own.

The first line of a request has a series and the ids to adopt. The second line is JSON.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.filesystem import (
    get_unique_time,
    list_directory,
    make_safe_name,
    write_atomic,
)
from nbcheckpoint.storage.limits import parse_json, read_metadata
from nbcheckpoint.storage.manifest import CheckpointKind
from nbcheckpoint.storage.store import Store

ADOPTIONS_DIRECTORY = "adoptions"


class StepAdoption(NamedTuple):
    """The request that a step reuse the calls that `version_ids` had at `requested_at`.

    Attributes:
        code_digest: The code that adopted the first call; empty until then.
        inputs: By label, the digests of the variables and packages that this code could reach.
    """

    version_ids: list[str]
    requested_at: float
    code_digest: str
    inputs: dict[str, str]


def write_step_adoption(store: Store, series: str, adoption: StepAdoption) -> None:
    """Store `adoption` as the request for the step `series`, in place of any earlier one."""
    text = f"{series} {' '.join(adoption.version_ids)}\n{json.dumps(adoption[1:])}"
    write_atomic(store.ensure_user_directory(ADOPTIONS_DIRECTORY) / series, text.encode())


def get_step_adoption_path(store: Store, series: str) -> Path:
    """Return the path that a request for the step `series` has if it exists."""
    return store.get_user_path(ADOPTIONS_DIRECTORY, series)


def read_step_adoption(path: Path) -> StepAdoption | None:
    """Return the request at `path`, or None if it is missing or corrupt."""
    if not os.access(path, os.R_OK):  # Each miss asks, and an exception would be slower.
        return None
    try:
        text = read_metadata(path).decode()
        requested_at, code_digest, inputs = parse_json(text.partition("\n")[2])
        return StepAdoption(_parse_ids(text), float(requested_at), str(code_digest), dict(inputs))
    except OSError, TypeError, ValueError:
        return None


def remove_step_adoption(store: Store, series: str) -> bool:
    """Delete the request for the step `series`, and return whether there was one."""
    try:
        get_step_adoption_path(store, series).unlink()
    except FileNotFoundError:
        return False
    return True


def _parse_ids(request_text: str) -> list[str]:
    return request_text.partition("\n")[0].split()[1:]


def request_adoption(store: Store, notebook: str, name: str, checkpoint: Checkpoint) -> None:
    """Request that the cell `name` in `notebook` adopt `checkpoint`, until it saves progress."""
    path = store.ensure_user_directory(ADOPTIONS_DIRECTORY) / make_safe_name(name, notebook)
    baseline = json.dumps([get_unique_time(), checkpoint.summary.position.get("text")])
    write_atomic(path, f"{checkpoint.series} {checkpoint.id}\n{baseline}".encode())


def has_adoption_request(store: Store, notebook: str, name: str) -> bool:
    """Return whether a request is pending for the cell `name` in `notebook`."""
    return find_adopted_checkpoint(store, notebook, name) is not None


def list_requested_ids(store: Store) -> set[str]:
    """Return the checkpoint ids of all pending requests in `store`."""
    checkpoint_ids = set()
    directory = store.get_user_path(ADOPTIONS_DIRECTORY)
    for name in list_directory(directory):
        with suppress(OSError):
            checkpoint_ids.update(
                _parse_ids(read_metadata(directory / name).decode(errors="replace"))
            )
    return checkpoint_ids


def find_adopted_checkpoint(store: Store, notebook: str, name: str) -> Checkpoint | None:
    """Return the checkpoint that the cell `name` in `notebook` is to adopt.

    Returns:
        None if there is no request, its checkpoint was removed or invalidated, or the cell has
        saved progress since. Such a request is deleted.
    """
    path = store.get_user_path(ADOPTIONS_DIRECTORY, make_safe_name(name, notebook))
    try:
        text = read_metadata(path).decode(errors="replace")
        requested_at, position_text = _parse_baseline(text) or (path.stat().st_mtime, None)
    except OSError:
        return None
    series = text.partition(" ")[0]
    recent_entries = [entry for entry in store.read_journal(notebook) if entry.time > requested_at]
    recent_ids = {entry.id for entry in recent_entries}
    versions_by_series = store.list_series({series, *(entry.series for entry in recent_entries)})
    later_versions = [
        version
        for versions in versions_by_series.values()
        for version in versions
        if version.summary.name == name
        and version.kind is not CheckpointKind.START
        and version.summary.created_at > requested_at
        and not recent_ids.isdisjoint((version.id, version.summary.run_id))
    ]
    has_progress = any(
        not version.summary.is_unfinished or version.summary.position.get("text") != position_text
        for version in later_versions
    )
    requested = [
        version for version in versions_by_series.get(series, ()) if version.id in _parse_ids(text)
    ]
    # A run that failed at once may have replaced the checkpoint with one at the same position.
    for version in [] if has_progress else [*requested, *later_versions]:
        if not version.is_invalidated_for(notebook):
            return version
    with suppress(OSError):
        path.unlink()
    return None


def take_adoption_request(store: Store, notebook: str, name: str) -> Checkpoint | None:
    """Delete the request for the cell `name` in `notebook`; return what it was to adopt, if any."""
    if checkpoint := find_adopted_checkpoint(store, notebook, name):
        path = store.get_user_path(ADOPTIONS_DIRECTORY, make_safe_name(name, notebook))
        path.unlink(missing_ok=True)
    return checkpoint


def _parse_baseline(request_text: str) -> tuple[float, str | None] | None:
    """Return a request's time and its checkpoint's position, which formats 1 to 3 lack."""
    try:
        requested_at, position_text = parse_json(request_text.partition("\n")[2])
        return float(requested_at), position_text
    except TypeError, ValueError:
        return None
