"""JSON descriptions of rows and versions, for `--json`, the REST API and the widget panel.

The keys of the `TypedDict`s are public.
"""

import json
from contextlib import suppress
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, NamedTuple, NotRequired, TypedDict
from urllib.parse import quote

from nbcheckpoint.errors import DamagedError, UntrustedError
from nbcheckpoint.management.comparison import Comparison, compare_versions, format_code_diff
from nbcheckpoint.management.listing_index import RowFormat
from nbcheckpoint.storage import adoption
from nbcheckpoint.storage.call_index import get_call_index
from nbcheckpoint.storage.catalog import CatalogRow
from nbcheckpoint.storage.cell_calls import CALLS_SUFFIX
from nbcheckpoint.storage.checkpoint import OUTPUTS_FILENAME, Checkpoint
from nbcheckpoint.storage.manifest import CheckpointKind, CheckpointStatus, VariableDescription
from nbcheckpoint.storage.restore_marks import read_restored_id
from nbcheckpoint.storage.retention import FileSizes, measure_checkpoint
from nbcheckpoint.storage.store import Store

_MAX_OUTPUTS_BYTES = 20 * 10**6
# The data URL encoding that matches how nbformat stores each type. An `<img>` runs no script, not
# even that of an SVG.
_IMAGE_ENCODINGS = {"image/png": ";base64", "image/jpeg": ";base64", "image/svg+xml": ""}


class RowAction(StrEnum):
    """An action that a panel may offer for a row or a version."""

    RESTORE = "restore"
    RESUME = "resume"
    INVALIDATE = "invalidate"
    UNDO = "undo"  # of an invalidation
    PAUSE = "pause"
    ADOPT = "adopt"
    UNDO_ADOPT = "undo-adopt"
    PIN = "pin"
    UNPIN = "unpin"


_KIND_SPECIFIC_ACTIONS = {
    CheckpointKind.CELL: [RowAction.ADOPT],
    CheckpointKind.SNAPSHOT: [RowAction.ADOPT, RowAction.RESUME],
}


class PositionSummary(TypedDict):
    """The progress of an unfinished run."""

    text: str
    done: int | None
    total: int | None
    calls: NotRequired[int]  # the finished calls of a running cell, if it has any
    reused: NotRequired[int]  # those of them that were not run again


class StepTotals(TypedDict):
    """The number of a step's cached calls, and their total duration, cost and size."""

    calls: int
    seconds: float
    dollars: float
    bytes: int


class VersionFields(TypedDict):
    """The fields that every description of a version or a row has."""

    id: str
    series: str
    key: str
    kind: CheckpointKind
    status: CheckpointStatus
    trusted: bool
    pinned: bool
    problem: str
    verbs: list[RowAction]
    position: PositionSummary | None
    dollars: float
    created: str | None  # ISO 8601; None if the manifest is unreadable
    seconds: float
    bytes: int
    path: str
    calls: NotRequired[int]  # only for a step


class VersionSummary(VersionFields):
    """A version, with the names of its variables."""

    variables: list[str]


class OtherVersionSummary(VersionSummary):
    """A version that is not the current one of its row, with the reason why it ran."""

    reason: str
    code_diff: str  # from the current version's code to this one's


class VersionDetails(VersionFields):
    """A version, with its variables, inputs and code."""

    variables: list[VariableDescription]
    unsaved: dict[str, str]
    skipped: list[str]
    inputs: dict[str, str]
    code: str
    code_diff: str
    reason: str
    never_hits: str
    used: list[str]


class RowSummary(VersionSummary):
    """A row, described by its current version."""

    name: str
    notebook: str
    cell: str
    version_count: int


class PanelRow(RowSummary):
    """A row as the sidebar and the widget panel show it."""

    pin_count: int


class RowDetails(RowSummary):
    """A row, with the details of all its versions."""

    versions: list[VersionDetails]
    comparison: Comparison
    restored: str  # the id of the version that was last restored, if any


class RowContents(TypedDict):
    """What an expanded row shows: the contents of its current version, and its other versions."""

    variables: list[VariableDescription]
    unsaved: dict[str, str]
    reason: str
    never_hits: str
    figure: str
    versions: list[OtherVersionSummary]
    comparison: Comparison
    restored: str


class RunOutcome(TypedDict):
    """How a cell's run ended, for a front end that missed its last messages."""

    status: CheckpointStatus | None  # None if the run has left no checkpoint
    position: PositionSummary | None
    outputs: list[Any] | None  # in nbformat's structure, if the run is complete and trusted


class EncodedRow(NamedTuple):
    """The JSON `text` of a `RowSummary`."""

    text: str


class EncodedPanelRow(NamedTuple):
    """The JSON `text` of a `PanelRow` without its adoption actions, and what a server needs of it.

    Attributes:
        file_sizes: The sizes of the files of all its versions.
    """

    text: str
    notebook: str
    version_ids: list[str]
    is_adoptable_step: bool
    file_sizes: FileSizes


def describe_version(version: Checkpoint) -> VersionSummary:
    """Return the summary of `version`."""
    manifest = version.summary
    created = datetime.fromtimestamp(manifest.created_at, UTC).isoformat() if manifest.key else None
    summary: VersionSummary = {
        "id": version.id,
        "series": version.series,
        "key": manifest.key,
        "kind": manifest.kind,
        "status": version.status,
        "trusted": not isinstance(version.load_error, UntrustedError),
        "pinned": version.is_pinned,
        "problem": str(version.load_error or ""),
        "verbs": list_actions(version),
        "position": _describe_position(version),
        "dollars": manifest.dollars,
        "created": created,
        "seconds": manifest.seconds,
        "bytes": manifest.data_size,
        "variables": [variable["name"] for variable in manifest.variables],
        "path": version.directory,
    }
    if manifest.kind is CheckpointKind.STEP:
        summary = {**summary, **_compute_step_totals([version])}
    return summary


def describe_row(row: CatalogRow) -> RowSummary:
    """Return the summary of `row`."""
    current = row.current
    summary: RowSummary = {
        "name": row.name,
        "notebook": row.notebook,
        "cell": row.cell_id,
        **describe_version(current),
        "version_count": len(row.versions),
        "bytes": sum(checkpoint.summary.data_size for checkpoint in (current, *row.shards)),
    }
    if summary["kind"] is CheckpointKind.STEP:
        # Processes that first called the step concurrently have each created a version.
        equivalent_versions = [
            version
            for version in row.versions
            if version.code_digest == current.code_digest and version.status == current.status
        ]
        summary = {**summary, **_compute_step_totals(equivalent_versions)}
    return summary


def describe_row_details(store: Store, row: CatalogRow) -> RowDetails:
    """Return the summary of `row` of `store`, and the details of each of its versions."""
    return {
        **describe_row(row),
        "versions": [_describe_version_details(version, row.current) for version in row.versions],
        "comparison": compare_versions(row.versions),
        "restored": read_restored_id(store, row),
    }


def describe_run_outcome(rows: list[CatalogRow], name: str, started_at: float) -> RunOutcome:
    """Return the outcome of the run of `name` among `rows` that began at the time `started_at`."""
    versions = [
        version
        for row in rows
        if row.name == name and row.current.kind is not CheckpointKind.STEP
        for version in row.versions
        if version.summary.created_at >= started_at
    ]
    if not versions:
        return {"status": None, "position": None, "outputs": None}
    versions.sort(key=lambda version: version.summary.created_at)
    run_id = versions[0].summary.run_id  # Another page or process may have run the cell again.
    version = [version for version in versions if version.summary.run_id == run_id][-1]
    outputs = None
    if version.status is CheckpointStatus.COMPLETE and not version.load_error:
        with suppress(DamagedError):
            outputs = version.read_json(OUTPUTS_FILENAME, [])
    has_position = version.status is not CheckpointStatus.INVALIDATED and not version.load_error
    position = _describe_position(version) if has_position else None
    return {"status": version.status, "position": position, "outputs": outputs}


def describe_row_contents(store: Store, row: CatalogRow) -> RowContents:
    """Return what a panel shows when `row` of `store` is expanded."""
    manifest = row.current.summary
    return {
        "variables": manifest.variables,
        "unsaved": manifest.unsaved,
        "reason": manifest.reason,
        "never_hits": manifest.uncacheable_reason,
        "figure": read_figure_url(row.current),
        # A running cell replaces its snapshots too quickly for a user to select one.
        "versions": [
            {
                **describe_version(version),
                "reason": version.summary.reason,
                "code_diff": format_code_diff(version, row.current),
            }
            for version in row.versions
            if version is not row.current and version.status is not CheckpointStatus.RUNNING
        ],
        "comparison": compare_versions(row.versions),
        "restored": read_restored_id(store, row),
    }


def describe_panel_rows(store: Store, rows: list[CatalogRow]) -> list[PanelRow]:
    """Return the summaries of `rows` of `store`, with their pins and pending adoptions."""
    adopted_ids = adoption.list_requested_ids(store)
    panel_rows = list(map(_describe_panel_row, rows))
    for row, panel_row in zip(rows, panel_rows, strict=True):
        has_adopted_version = not adopted_ids.isdisjoint(version.id for version in row.versions)
        if has_adopted_version or _is_adoptable_step(panel_row):
            _add_adoption_actions(store, panel_row)
    return panel_rows


def encode_panel_rows(store: Store, rows: list[EncodedPanelRow]) -> str:
    """Return the JSON of `describe_panel_rows` for the encoded `rows` of `store`."""
    adopted_ids = adoption.list_requested_ids(store)
    texts = []
    for text, _, version_ids, is_adoptable_step, _ in rows:
        if is_adoptable_step or not adopted_ids.isdisjoint(version_ids):
            panel_row = json.loads(text)
            _add_adoption_actions(store, panel_row)
            text = json.dumps(panel_row)
        texts.append(text)
    return f"[{', '.join(texts)}]"


def list_actions(version: Checkpoint) -> list[RowAction]:
    """Return the actions that apply to `version` in its current state."""
    status = version.status
    kind = version.summary.kind
    is_pinned = version.is_pinned
    if status is CheckpointStatus.INVALIDATED:
        if not is_pinned:
            return [RowAction.UNDO]
        has_variables = not version.load_error and kind is not CheckpointKind.STEP
        return [*([RowAction.RESTORE] if has_variables else []), RowAction.UNDO, RowAction.UNPIN]
    is_loadable = not version.load_error and kind is not CheckpointKind.START
    if status is CheckpointStatus.RUNNING:  # An invalidation would not cover its next snapshot.
        return [RowAction.PAUSE, RowAction.RESTORE] if is_loadable else [RowAction.PAUSE]
    if not is_loadable:
        return [RowAction.INVALIDATE, RowAction.UNPIN] if is_pinned else [RowAction.INVALIDATE]
    pin_action = RowAction.UNPIN if is_pinned else RowAction.PIN
    if kind is CheckpointKind.STEP:  # A step has no variables to restore.
        return [RowAction.INVALIDATE, pin_action]
    specific_actions = _KIND_SPECIFIC_ACTIONS.get(kind, ())
    return [RowAction.RESTORE, RowAction.INVALIDATE, *specific_actions, pin_action]


def read_figure_url(checkpoint: Checkpoint) -> str:
    """Return the last image in the outputs of `checkpoint` as a data URL, or an empty string."""
    size, _ = checkpoint.summary.files.get(OUTPUTS_FILENAME, (0, ""))
    if not 0 < size <= _MAX_OUTPUTS_BYTES:
        return ""
    try:
        images = [
            (mime_type, "".join(output["data"][mime_type]))
            for output in checkpoint.read_json(OUTPUTS_FILENAME, [])
            for mime_type in _IMAGE_ENCODINGS
            if mime_type in output.get("data", ())
        ]
        if not images:
            return ""
        mime_type, content = images[-1]
        return f"data:{mime_type}{_IMAGE_ENCODINGS[mime_type]},{quote(content, safe='/+=')}"
    except DamagedError, ValueError, TypeError, AttributeError:
        return ""  # The row can be shown without the image, and `check` reports corruption.


def _describe_panel_row(row: CatalogRow) -> PanelRow:
    pin_count = sum(version.is_pinned for version in row.versions)
    panel_row: PanelRow = {**describe_row(row), "pin_count": pin_count}
    if row.current.kind is CheckpointKind.AUTOSAVE:
        panel_row["variables"] = _list_autosaved_names(row)
    return panel_row


def _encode_panel_row(row: CatalogRow) -> EncodedPanelRow:
    panel_row = _describe_panel_row(row)
    file_sizes: FileSizes = {}
    for checkpoint in (*row.versions, *row.shards):
        file_sizes |= measure_checkpoint(checkpoint)
    version_ids = [version.id for version in row.versions]
    return EncodedPanelRow(
        json.dumps(panel_row), row.notebook, version_ids, _is_adoptable_step(panel_row), file_sizes
    )


JSON_FORMAT = RowFormat("json", EncodedRow, lambda row: EncodedRow(json.dumps(describe_row(row))))
PANEL_FORMAT = RowFormat("panel", EncodedPanelRow, _encode_panel_row, reads_old_manifests=True)


def _is_adoptable_step(row: RowSummary) -> bool:
    return (
        row["kind"] == CheckpointKind.STEP
        and row["status"] == CheckpointStatus.COMPLETE
        and not row["series"].endswith(CALLS_SUFFIX)
    )


def _add_adoption_actions(store: Store, row: PanelRow) -> None:
    """Add to `row` of `store` the actions that depend on the pending adoptions."""
    if _is_adoptable_step(row):
        row["verbs"].append(RowAction.ADOPT)
        request = adoption.read_step_adoption(adoption.get_step_adoption_path(store, row["series"]))
        is_pending = bool(request and not request.code_digest)
    else:
        is_pending = row["kind"] != CheckpointKind.STEP and adoption.has_adoption_request(
            store, row["notebook"], row["name"]
        )
    if is_pending:
        row["verbs"].append(RowAction.UNDO_ADOPT)


def _list_autosaved_names(row: CatalogRow) -> list[str]:
    """Return the variables of all kernels in the autosave `row`, since a restore merges them."""
    indexes = (
        version
        for version in row.versions
        if version is row.current or version.status is CheckpointStatus.COMPLETE
    )
    names = (variable["name"] for index in indexes for variable in index.summary.variables)
    return list(dict.fromkeys(names))


def _describe_version_details(version: Checkpoint, current: Checkpoint) -> VersionDetails:
    manifest = version.summary
    fields: VersionFields = describe_version(version)
    return {
        **fields,
        "variables": manifest.variables,
        "unsaved": manifest.unsaved,
        "skipped": manifest.skipped,
        "inputs": manifest.inputs,
        "code": manifest.code,
        "code_diff": format_code_diff(version, current),
        "reason": manifest.reason,
        "never_hits": manifest.uncacheable_reason,
        "used": manifest.untracked_resources,
    }


def _describe_position(version: Checkpoint) -> PositionSummary | None:
    position = version.position
    if position is None:
        return None
    # Check the types, because a heartbeat is unsigned and a manifest may be untrusted.
    summary: PositionSummary = {
        "text": str(position["text"] or "its start"),
        "done": position["done"] if type(position["done"]) is int else None,
        "total": position["total"] if type(position["total"]) is int else None,
    }
    if "calls" in position:
        summary.update({"calls": position["calls"], "reused": position["reused"]})
    return summary


def _compute_step_totals(versions: list[Checkpoint]) -> StepTotals:
    totals = [get_call_index(version).compute_totals() for version in versions]
    return {
        "calls": sum(total.call_count for total in totals),
        "seconds": sum(total.seconds for total in totals),
        "dollars": sum(total.dollars for total in totals),
        "bytes": sum(total.size for total in totals),
    }
