"""Plain text for the results of commands."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NamedTuple

from nbcheckpoint.formatting import (
    format_age,
    format_count,
    format_duration,
    format_list,
    format_size,
)
from nbcheckpoint.management.clean import CleanReport, StoreSize
from nbcheckpoint.management.comparison import Comparison
from nbcheckpoint.management.explanation import ChangedInput, Explanation, Outcome, SourceOrigin
from nbcheckpoint.management.export import ExportReport
from nbcheckpoint.management.listing import (
    RowAction,
    RowDetails,
    RowSummary,
    VersionDetails,
    VersionFields,
    describe_row,
)
from nbcheckpoint.management.listing_index import RowFormat
from nbcheckpoint.management.operations import (
    ActionResult,
    CommandScope,
    TransferReport,
    VerificationResult,
)
from nbcheckpoint.storage.catalog import CatalogRow, format_pull_hint, list_rows
from nbcheckpoint.storage.manifest import CheckpointKind, VariableDescription
from nbcheckpoint.storage.retention import RetentionReason

_MAX_SHOWN_INPUTS = 20
_MAX_SHOWN_FILES = 8

# For each action, the message if it changed some versions, and the message if it changed none.
_ACTION_MESSAGES = {
    RowAction.INVALIDATE: ("invalidated; --undo reverts that", "was invalidated already"),
    RowAction.UNDO: ("valid again", "was not invalidated"),
    RowAction.PIN: ("pinned {versions}", "nothing was pinned, as it is {status}"),
    RowAction.UNPIN: ("unpinned {versions}", "was not pinned"),
}
_OUTCOME_MESSAGES = {
    Outcome.HIT: "would hit",
    Outcome.RESUME: "would resume at {position}",
    Outcome.MIGRATE: "would be migrated",
    Outcome.RUN: "would run",
    Outcome.ERROR: "would fail",
    Outcome.UNKNOWN: "cannot be predicted",
}
_RETENTION_MESSAGES = {
    RetentionReason.NEWEST: "that notebooks still use; `clean NAME` or --all removes those too",
    RetentionReason.WITHIN_LIMITS: (
        "superseded but within the limit; `clean --max-size 0` removes those too"
    ),
    RetentionReason.PINNED: "pinned; `unpin` removes the pin",
    RetentionReason.USED_CALLS: "with calls that a kept version has used",
    RetentionReason.RUNNING: "of a cell that is running",
    RetentionReason.OTHER_NOTEBOOK: "that another notebook uses",
    RetentionReason.OTHER_USER: "in another user's directory of the store",
    RetentionReason.NEWER_FORMAT: "in a newer format; `clean NAME` removes those too",
}


class VersionColumns(NamedTuple):
    """The table cells that describe a version. All but `status` are empty if it has no data."""

    status: str
    age: str = ""
    duration: str = ""  # with the cost, if there is one
    size: str = ""


class TableRow(NamedTuple):
    """The cells of a row of `list`, with the Unix time `created_at` in place of its age."""

    name: str
    status: str
    created_at: float | None
    duration: str
    size: str
    contents: str
    notebook: str


def _make_table_row(row: CatalogRow) -> TableRow:
    summary = describe_row(row)
    status, age, duration, size = format_version_columns(summary)
    created_at = row.current.summary.created_at if age else None
    contents = format_contents(summary)
    return TableRow(summary["name"], status, created_at, duration, size, contents, row.notebook)


TABLE_FORMAT = RowFormat("table", TableRow, _make_table_row)


def format_rows(rows: list[TableRow], *, show_notebook: bool) -> str:
    """Format `rows` as the table of `list`, with a notebook column if `show_notebook` is true."""
    header = ["NAME", "STATUS", "SAVED", "TOOK", "SIZE", "VARIABLES", "NOTEBOOK"]
    columns = [*zip(header, *rows, strict=True)]
    ages = ("" if row.created_at is None else format_age(row.created_at) for row in rows)
    columns[2] = (header[2], *ages)
    return _format_columns(columns if show_notebook else columns[:-1])


def format_empty_scope(scope: CommandScope) -> str:
    """Return the message for a `scope` without checkpoints, which says how to get some."""
    if scope.notebook and (notebooks := {row.notebook for row in list_rows(scope.store)}):
        other_notebooks = format_list(sorted(notebooks))
        return f"No checkpoints for this notebook. Add --notebook for those of {other_notebooks}."
    return (
        f"No checkpoints in {scope.store.root}. Start a cell with %%checkpoint to make one."
        f"{format_pull_hint(scope.store)}"
    )


def format_row_details(row: RowDetails) -> str:
    """Format `row` for `show`: all its versions, and the contents of the current one."""
    version_table = [
        [
            f"{version['id']} *" if version["id"] == row["id"] else version["id"],
            *format_version_columns(version),
            _format_version_note(version, is_restored=version["id"] == row["restored"]),
        ]
        for version in row["versions"]
    ]
    current = next(version for version in row["versions"] if version["id"] == row["id"])
    unsaved_table = [*current["unsaved"].items()]
    unsaved_table += [(name, "skipped") for name in current["skipped"]]
    sections = {
        "Versions (* is shown below)": _format_table(version_table),
        "Comparison (inputs, then results)": _format_comparison(row["comparison"]),
        "Never hits, because": current["never_hits"],
        "Variables": _format_table(list(map(_format_variable_columns, current["variables"]))),
        "Not saved": _format_table(unsaved_table),
        "Inputs": _format_inputs(current["inputs"]),
        "Used": format_list(current["used"]),
        "Code": _join_lines(current["code"].strip().splitlines()),
    }
    versions_by_diff = defaultdict[str, list[str]](list)
    for version in row["versions"]:
        versions_by_diff[version["code_diff"]].append(version["id"])
    for diff, ids in versions_by_diff.items():
        sections[f"Code of {format_list(ids)}, as changes"] = _join_lines(diff.splitlines())
    paragraphs = [_escape_control_characters(f"{row['name']} ({row['notebook']})")]
    paragraphs += [
        f"{title}\n{textwrap.indent(body, '  ')}" for title, body in sections.items() if body
    ]
    return "\n\n".join(paragraphs)


def format_version_columns(version: VersionFields) -> VersionColumns:
    """Format the status, age, duration and size of `version`, which may also be a row."""
    status = str(version["status"])
    if position := version["position"]:
        status += f" at {position['text']}"
        if "calls" in position:
            status += f", {format_count(position['calls'], 'call')} ({position['reused']:,} reused)"
    if not version["trusted"]:
        status += " (not trusted)"
    if version["pinned"]:
        status += ", pinned"
    if not version["created"] or version["kind"] == CheckpointKind.START:
        return VersionColumns(status)
    age = format_age(datetime.fromisoformat(version["created"]).timestamp())
    duration = format_duration(version["seconds"])
    if version["dollars"]:
        duration += f", ${version['dollars']:,.2f}"
    return VersionColumns(status, age, duration, format_size(version["bytes"]))


def format_contents(row: RowSummary) -> str:
    """Format the variable names of `row`, or its number of calls if it is a step."""
    if "calls" in row:
        return format_count(row["calls"], "call")
    return format_list(row["variables"])


def format_action_results(action: RowAction, results: list[ActionResult]) -> str:
    """Format the `results` of `action`, one line for each row."""
    return _join_lines(f"{result['name']}: {_format_outcome(action, result)}" for result in results)


def format_verification(results: list[VerificationResult], success_text: str) -> str:
    """Format `results` as a table, with `success_text` for each checkpoint that is intact."""
    return _format_table(
        [[result.name, result.id, result.problem or success_text] for result in results]
    )


def format_store_size(size: StoreSize) -> str:
    """Format `size` as in `1.2 GB of 10.0 GB`."""
    return f"{format_size(size['bytes'])} of {format_size(size['limit'])}"


def format_clean_report(report: CleanReport) -> str:
    """Format `report`: a line for each name with removals, a summary, and what was kept."""
    sizes_by_name = defaultdict[str, list[int]](list)
    for version in report["removed"]:
        sizes_by_name[version["name"]].append(version["freed"])
    table = [
        [name, format_count(len(sizes), "version"), format_size(sum(sizes))]
        for name, sizes in sizes_by_name.items()
    ]
    if report["leftovers"]:
        table.append(["(orphaned files)", "", format_size(report["leftovers"])])
    freed_text, size_text = (
        ("Would free", "would take") if report["dry_run"] else ("Freed", "takes")
    )
    outcome = f"{freed_text} {format_size(report['freed'])}" if table else "Nothing to remove"
    if sizes_by_name and report["in_remote"]:
        outcome += " here, and their copies in the remote"
    lines = [_format_table(table)] if table else []
    lines.append(f"{outcome}. The store {size_text} {format_store_size(report)}.")
    for reason, count in sorted(report["kept"].items()):
        lines.append(f"Kept {format_count(count, 'version')} {_RETENTION_MESSAGES[reason]}.")
    return "\n".join(lines)


def format_export_report(report: ExportReport) -> str:
    """Format `report`: the files written, the variables left out, and any notes."""
    response = report.response
    filenames = format_list(response["files"].values(), _MAX_SHOWN_FILES) or "nothing"
    lines = [f"{report.name}: wrote {filenames} to {report.output_directory}"]
    lines += [f"  left out `{name}`: {reason}" for name, reason in response["skipped"].items()]
    lines += [f"  {note}" for note in response["notes"]]
    return _join_lines(lines)


def format_transfer_report(report: TransferReport, transfer_text: str, empty_text: str) -> str:
    """Format `report`: a line with `transfer_text` for each name, or else `empty_text`."""
    lines = [
        f"{name}: {transfer_text} {format_count(version_count, 'version')} "
        f"({format_size(byte_count)})"
        for name, version_count, byte_count in report.transfers
    ]
    return _join_lines(lines or [empty_text])


def format_explanations(explanations: list[Explanation]) -> str:
    """Format `explanations`: a line for each cell, its details, and the totals of several cells."""
    lines = []
    for explanation in explanations:
        text = _OUTCOME_MESSAGES[explanation["outcome"]].format_map(explanation)
        if reason := explanation["reason"]:
            text += f", because {reason}"
        lines.append(f"{explanation['name']}: {text}{_format_costs([explanation])}")
        changes = list(dict.fromkeys(map(_format_change, explanation["changed"])))
        if len(changes) > _MAX_SHOWN_INPUTS:
            omitted_count = len(changes) - _MAX_SHOWN_INPUTS
            changes[_MAX_SHOWN_INPUTS:] = [f"{omitted_count} more; --json lists all"]
        lines += [f"  {change}" for change in changes]
        if unchecked := explanation["unchecked"]:
            lines.append(f"  only a run can check {format_list(unchecked)}")
        if explanation["source"] is SourceOrigin.CHECKPOINT:
            lines.append("  its cell was not found, so its code and options are assumed unchanged")
    if len(explanations) > 1:
        lines.append(f"{format_count(len(explanations), 'cell')}{_format_costs(explanations)}")
    return _join_lines(lines)


def _format_costs(explanations: list[Explanation]) -> str:
    """Format the total work that `explanations` would save and do, as clauses to append."""
    text = ""
    amounts: dict[str, list[tuple[float | None, float | None]]] = {
        "saves": [(item["saved_seconds"], item["saved_dollars"]) for item in explanations],
        "takes about": [(item["run_seconds"], item["run_dollars"]) for item in explanations],
    }
    for verb, pairs in amounts.items():
        total_seconds = sum(seconds or 0 for seconds, _ in pairs)
        total_dollars = sum(dollars or 0 for _, dollars in pairs)
        if total_seconds:
            text += f"; {verb} {format_duration(total_seconds)}"
            text += f" and ${total_dollars:,.2f}" if total_dollars else ""
    return text


def _format_change(change: ChangedInput) -> str:
    if not change["is_defined"]:
        return f"{change['description']} is not defined"
    if change["now"] is None or change["now"] == change["before"]:
        return f"{change['description']} changed"
    return f"{change['description']} was {change['before']}, and is now {change['now']}"


def _format_outcome(action: RowAction, result: ActionResult) -> str:
    if "position" in result:  # It is an `AdoptionResult`.
        if "calls" in result:
            return "the step keeps its calls across its next change; `adopt --undo` reverts that"
        position = result["position"]["text"] if result["position"] else "its end"
        return (
            f"the cell's next run reuses {result['id']}, at {position}; `adopt --undo` reverts that"
        )
    if obstacle := result.get("obstacle"):
        return f"cannot pause now, as {obstacle}; interrupt its kernel to stop it"
    if action is RowAction.PAUSE:
        return "will pause at its next statement or item"
    if action is RowAction.UNDO_ADOPT:
        return "no longer adopted" if result["withdrawn"] else "no adoption was pending"
    changed_message, unchanged_message = _ACTION_MESSAGES[action]
    if result["versions"]:
        return changed_message.format(versions=format_count(result["versions"], "version"))
    return unchanged_message.format_map(result)


def _format_version_note(version: VersionDetails, *, is_restored: bool) -> str:
    notes = ["last restored"] if is_restored else []
    if version["problem"]:
        notes.append(version["problem"])
    elif version["reason"]:
        notes.append(f"ran because {version['reason']}")
    return "; ".join(notes)


def _format_comparison(comparison: Comparison) -> str:
    table = [
        [
            version["id"],
            *(_format_value(name, version["inputs"]) for name in comparison["inputs"]),
            "->" if comparison["results"] else "",
            *(_format_value(name, version["results"]) for name in comparison["results"]),
        ]
        for version in comparison["versions"]
    ]
    return _format_table(table) if comparison["inputs"] or comparison["results"] else ""


def _format_value(name: str, values: dict[str, str]) -> str:
    return f"{name} = {values[name]}" if name in values else ""


def _format_variable_columns(variable: VariableDescription) -> list[str]:
    shape = "" if variable["shape"] is None else " x ".join(map(str, variable["shape"]))
    size = "" if variable["bytes"] is None else format_size(variable["bytes"])
    return [variable["name"], variable["type"], shape, size, variable["preview"]]


def _format_inputs(inputs: dict[str, str]) -> str:
    """Format `inputs`, which maps each stored `kind:name` key to its digest, as a table."""
    table = []
    for key, digest in inputs.items():
        kind, _, name = key.partition(":")
        # A builtin is an input only in that no variable shadows it.
        is_builtin = kind == "variable" and digest == "undefined"
        if not is_builtin and kind not in ("sharing", "unconfigured"):
            table.append([kind, name])
    if len(table) > _MAX_SHOWN_INPUTS:
        omitted_count = len(table) - _MAX_SHOWN_INPUTS
        table[_MAX_SHOWN_INPUTS:] = [["...", f"{omitted_count} more; --json lists all"]]
    return _format_table(table)


def _format_table(table: Sequence[Sequence[str]]) -> str:
    # `str` is needed because the values of an untrusted manifest may have any type.
    return _format_columns([list(map(str, column)) for column in zip(*table, strict=True)])


def _format_columns(columns: Sequence[Sequence[str]]) -> str:
    columns = [
        column if "".join(column).isprintable() else [*map(_escape_control_characters, column)]
        for column in columns
    ]
    template = "  ".join(f"%-{max(map(len, column))}s" for column in columns)
    return "\n".join([(template % cells).rstrip() for cells in zip(*columns, strict=True)])


def _join_lines(lines: Iterable[str]) -> str:
    return "\n".join(map(_escape_control_characters, lines))


def _escape_control_characters(text: str) -> str:
    """Escape what is not printable in `text`, so that stored text cannot control the terminal."""
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() or character == "\t" else repr(character)[1:-1]
        for character in text
    )
