"""The series that holds the calls which a cell's functions made, and its relation to the cell."""

import re
from collections.abc import Sequence

from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.filesystem import make_safe_name
from nbcheckpoint.storage.manifest import CheckpointKind

CALLS_SUFFIX = ".calls"

# The label of the input by which a cell depends on a version of its calls.
_CALLS_INPUT_PATTERN = re.compile(rf"step:\S+{re.escape(CALLS_SUFFIX)} (?P<version_id>\S+) ")


def make_calls_series_name(cell_name: str) -> str:
    """Return the series of the calls of all cells that are called `cell_name`."""
    return make_safe_name(cell_name) + CALLS_SUFFIX


def is_calls_version(version: Checkpoint) -> bool:
    """Return whether `version` holds the calls that one run of a cell made to one function."""
    return version.series.endswith(CALLS_SUFFIX)


def list_used_call_ids(version: Checkpoint) -> list[str]:
    """Return the ids of the versions of calls that the result or snapshot `version` has used."""
    if version.kind not in (CheckpointKind.CELL, CheckpointKind.SNAPSHOT):
        return []
    matches = map(_CALLS_INPUT_PATTERN.match, version.summary.inputs)
    return [match["version_id"] for match in matches if match]


def select_unfinished_calls(versions: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Return the calls among `versions` that are newer than every result of their cell."""
    finish_times: dict[str, float] = {}
    for version in versions:
        if version.kind is CheckpointKind.CELL:
            series = make_calls_series_name(version.summary.name)
            finish_times[series] = max(version.summary.created_at, finish_times.get(series, 0))
    return [
        version
        for version in filter(is_calls_version, versions)
        if version.summary.created_at > finish_times.get(version.series, 0)
    ]
