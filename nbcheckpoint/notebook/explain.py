"""`%checkpoints explain` and its form for the sidebar: pairs rows with cells, and dry-runs them."""

import ast
import math
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from IPython.utils.text import EvalFormatter

from nbcheckpoint.cache.context import CacheOptions, CacheRequest
from nbcheckpoint.cells.dry_run import SlowInputs
from nbcheckpoint.cells.prediction import CellPrediction, ExplainedCell, create_explanation
from nbcheckpoint.errors import CheckpointError, summarize_error
from nbcheckpoint.management.explanation import Explanation, Outcome, SourceOrigin
from nbcheckpoint.notebook import magic_line
from nbcheckpoint.notebook.cell import create_cell_request, unwrap_magics
from nbcheckpoint.notebook.cell_order import read_cell_keys
from nbcheckpoint.notebook.cell_sources import CellSource, get_source_history
from nbcheckpoint.notebook.location import get_location
from nbcheckpoint.notebook.session import NotebookSession
from nbcheckpoint.serialization.bytecode import describe_unknown_syntax, find_unknown_nodes
from nbcheckpoint.settings import get_boolean_setting
from nbcheckpoint.storage.catalog import CatalogRow, list_rows
from nbcheckpoint.storage.manifest import CheckpointKind
from nbcheckpoint.storage.store import UNNAMED_SUFFIX
from nbcheckpoint.timeouts import raise_after
from nbcheckpoint.tracking.hooks import suspend_tracking

# The longest that a request of the sidebar may delay a cell.
SIDEBAR_TIMEOUT_SECONDS = 0.1

_CELL_KINDS = (CheckpointKind.CELL, CheckpointKind.SNAPSHOT, CheckpointKind.START)
_IMPURE_NODES = (ast.Call, ast.NamedExpr, ast.comprehension, ast.Starred)
_NO_NAME = "(unnamed cell)"
_SLOW_INPUTS_META_KEY = "nbcheckpoint_slow_inputs"


class _RequestTimeout(BaseException):
    """The sidebar's time is over. `except Exception` in a `__getstate__` does not catch it."""


class _NoLookup(Exception):
    """The outcome of a cell is `outcome`, for the reason in `message`, whatever the store holds."""

    def __init__(self, outcome: Outcome, message: str) -> None:
        super().__init__(message)
        self.outcome = outcome


class _ParsedCell(NamedTuple):
    """A cell's `source`, and either its `request` and `tree`, or the `failure` to get them."""

    source: CellSource
    name: str
    request: CacheRequest | None = None
    tree: ast.Module | None = None
    failure: _NoLookup | None = None

    @property
    def series(self) -> str:
        """The series that the cell would look up, or an empty string."""
        return self.request.destination.series if self.request else ""


# A row without a cell has an unknown source, and a cell without a row has never run.
type _Pair = tuple[CatalogRow | None, _ParsedCell | None]


def explain_cells(session: NotebookSession, targets: Sequence[str]) -> list[Explanation]:
    """Explain the cells that `targets` name, or all checkpointed cells, in the saved order.

    Raises:
        CheckpointError: A target is unknown, or is not a cell.
    """
    scope = session.scope
    shell = session.shell
    path = get_location(shell).path
    sources = get_source_history(shell).list_sources(path)
    cells = [_parse_cell(session, source) for source in sources]
    rows = list(filter(_is_cell_row, scope.select_rows()))
    pairs: list[_Pair] = [(row, _find_cell(row, cells)) for row in rows]
    pairs += [
        (None, cell)
        for cell in _select_unpaired_cells(cells, pairs)
        if magic_line.split_cell(cell.source.text)
        or (cell.series and scope.store.list_versions(cell.series))
    ]
    if targets:
        pairs = _select_pairs(session, pairs, targets)
    indexes = read_cell_keys(path) if path else {}
    return sorted(
        (_explain_pair(session, row, cell) for row, cell in pairs),
        key=lambda item: indexes.get(item["cell"], indexes.get(item["name"], math.inf)),
    )


def explain_rows_quickly(session: NotebookSession, sources: Mapping[str, str]) -> list[Explanation]:
    """Explain as many rows as `SIDEBAR_TIMEOUT_SECONDS` allows. The caller asks again for the rest.

    An input that takes too long is not compared when the caller asks again.

    Args:
        sources: The current source of each row's cell, by the row's series.
    """
    slow_inputs = session.shell.meta.setdefault(_SLOW_INPUTS_META_KEY, SlowInputs())
    slow_inputs.clear_durations()
    explanations: list[Explanation] = []
    try:
        with suspend_tracking(), raise_after(SIDEBAR_TIMEOUT_SECONDS, _RequestTimeout):
            scope = session.scope
            rows = list_rows(scope.store, scope.notebook, defer_old_manifests=True)
            rows_by_series = {row.current.series: row for row in rows if _is_cell_row(row)}
            for series, text in sources.items():
                row = rows_by_series.get(series)
                source = CellSource(text, row.cell_id if row else "", SourceOrigin.EDITOR)
                if row:
                    cell = _parse_cell(session, source)
                    explanations.append(_explain_pair(session, row, cell, slow_inputs))
                else:
                    explanations.append(
                        create_explanation("", series, "", source.origin, Outcome.UNKNOWN)
                    )
    except _RequestTimeout:
        if not explanations:
            slow_inputs.skip_slowest()
    return explanations


def _is_cell_row(row: CatalogRow) -> bool:
    return row.current.kind in _CELL_KINDS


def _parse_cell(session: NotebookSession, source: CellSource) -> _ParsedCell:
    """Return the request that `source` would make: by its magic, or else under autocache."""
    shell = session.shell
    parts = magic_line.split_cell(source.text)
    arguments, body = parts or ("", source.text)
    name: str | None = magic_line.get_literal_name(arguments)
    try:
        if magic_line.is_exempt(arguments):
            raise _NoLookup(Outcome.RUN, "it has --off")
        name, options = magic_line.parse_arguments(
            arguments, lambda text: _expand_without_calls(session, text)
        )
        options = replace(options, is_automatic=not parts)
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(magic_line.transform_as_if_running(shell, source.text))
            transformers: list[Any] = shell.ast_transformers
            for transformer in transformers[: transformers.index(session)]:
                tree = transformer.visit(tree)
            magics, code = unwrap_magics(tree, shell.transform_cell)
    except _NoLookup as failure:
        return _ParsedCell(source, name or _NO_NAME, failure=failure)
    except Exception as error:
        invalid_source = _NoLookup(Outcome.ERROR, summarize_error(error))
        return _ParsedCell(source, name or _NO_NAME, failure=invalid_source)
    context = session.create_context()
    context.cell_id = source.cell_id
    request = create_cell_request(shell, context, name, options, body, magics, code)
    return _ParsedCell(source, request.name, request, code)


def _expand_without_calls(session: NotebookSession, text: str) -> str:
    """Substitute each `{expression}` in `text`, unless that could change a variable."""
    with suppress(ValueError, SyntaxError):  # The expansion reports it.
        for _, expression, _, _ in EvalFormatter().parse(text):
            nodes = ast.walk(ast.parse((expression or "").strip()))
            if any(isinstance(node, _IMPURE_NODES) for node in nodes):
                raise _NoLookup(Outcome.UNKNOWN, f"expanding `{text}` would run code")
    try:
        return session.expand_variables(text)
    except CheckpointError:
        raise _NoLookup(Outcome.ERROR, f"`{text}` cannot be expanded") from None


def _find_cell(row: CatalogRow, cells: list[_ParsedCell]) -> _ParsedCell | None:
    """Return the cell of `row` among `cells`, which are ordered oldest first."""
    for cell in reversed(cells):
        has_same_id = bool(row.cell_id) and cell.source.cell_id == row.cell_id
        if cell.failure:
            is_match = has_same_id or cell.name == row.name
        else:
            is_match = (
                _can_share_row(row, cell) if has_same_id else cell.series == row.current.series
            )
        if is_match:
            return cell
    renamed_cells = (cell for cell in cells if row.cell_id and cell.source.cell_id == row.cell_id)
    return next(renamed_cells, None)


def _can_share_row(row: CatalogRow, cell: _ParsedCell) -> bool:
    """Return whether a run of `cell` would stay in `row`, as an unnamed cell does after an edit."""
    series_names = {row.current.series, cell.series}
    return len(series_names) == 1 or all(name.endswith(UNNAMED_SUFFIX) for name in series_names)


def _select_unpaired_cells(cells: list[_ParsedCell], pairs: list[_Pair]) -> list[_ParsedCell]:
    """Return those `cells` that are in none of `pairs`, unless the notebook's file lacks them."""
    sources = (cell.source for cell in cells)
    saved_times = (source.known_at for source in sources if source.origin is SourceOrigin.FILE)
    saved_at = max(saved_times, default=0)
    unpaired = {
        cell.series or cell.name: cell for cell in cells if cell.source.known_at >= saved_at
    }
    for row, cell in pairs:
        if row and cell and (cell.failure or _can_share_row(row, cell)):
            unpaired.pop(cell.series or cell.name, None)
    return list(unpaired.values())


def _select_pairs(
    session: NotebookSession, pairs: list[_Pair], targets: Sequence[str]
) -> list[_Pair]:
    """Return the `pairs` that `targets` name. A cell that has never run has a name but no row."""
    new_names = {cell.name for row, cell in pairs if cell and not row}
    if " ".join(targets) in new_names:
        targets = [" ".join(targets)]
    row_targets = [target for target in targets if target not in new_names]
    rows = session.scope.select_rows(row_targets) if row_targets else []
    for row in rows:
        if not _is_cell_row(row):
            raise CheckpointError(
                f"{row.name!r} is not a cell, so it cannot be explained. For a call of a step, "
                "use the step's `is_cached` method."
            )
    series_names = {row.current.series for row in rows}
    return [
        (row, cell)
        for row, cell in pairs
        if (row and (row.current.series in series_names or row.name in targets))
        or (not row and cell and cell.name in targets)
    ]


def _explain_pair(
    session: NotebookSession,
    row: CatalogRow | None,
    cell: _ParsedCell | None,
    slow_inputs: SlowInputs | None = None,
) -> Explanation:
    """Explain `cell`, whose checkpoints are in `row`. At most one of the two may be None."""
    try:
        return CellPrediction(_prepare_cell(session, row, cell), slow_inputs).explain_cell()
    except _NoLookup as failure:
        name = row.name if row else cell.name if cell else ""
        series = row.current.series if row else ""
        source = cell.source if cell else CellSource("", "", SourceOrigin.CHECKPOINT)
        return create_explanation(
            name, series, source.cell_id, source.origin, failure.outcome, str(failure)
        )


def _prepare_cell(
    session: NotebookSession, row: CatalogRow | None, cell: _ParsedCell | None
) -> ExplainedCell:
    """Return what to look up for `cell` and its `row`, or raise `_NoLookup`."""
    if get_boolean_setting("DISABLE"):
        raise _NoLookup(Outcome.RUN, "NBCHECKPOINT_DISABLE is set")
    if row and not cell and not row.current.load_error:
        source = CellSource(row.current.manifest.code, row.cell_id, SourceOrigin.CHECKPOINT)
        stored_cell = _parse_cell(session, source)
        cell = stored_cell if stored_cell.series == row.current.series else None  # if unmarked
    if not cell:
        assert row
        request = _create_stored_request(session, row)
        return ExplainedCell(request, ast.Module([], []), SourceOrigin.CHECKPOINT, row.current)
    if cell.failure:
        raise cell.failure
    assert cell.request
    assert cell.tree
    is_automatic = cell.request.options.is_automatic
    if is_automatic and (
        reason := session.autocache.predict_bypass(cell.tree, cell.source.cell_id)
    ):
        raise _NoLookup(Outcome.RUN, reason)
    if row and not _can_share_row(row, cell):
        raise _NoLookup(Outcome.UNKNOWN, f"its cell now uses another row, `{cell.name}`")
    if unknown_nodes := find_unknown_nodes(cell.tree):
        raise _NoLookup(Outcome.RUN, describe_unknown_syntax("it", unknown_nodes))
    return ExplainedCell(cell.request, cell.tree, cell.source.origin, row.current if row else None)


def _create_stored_request(session: NotebookSession, row: CatalogRow) -> CacheRequest:
    """Return the request that saved the current version of `row`, as far as that records it."""
    manifest = row.current.summary
    options = CacheOptions(
        force=get_boolean_setting("FORCE"), skip=tuple(manifest.skipped), version=manifest.version
    )
    context = session.create_context()
    context.cell_id = row.cell_id
    request = CacheRequest(context, row.name, options=options, series=row.current.series)
    request.code_digest = row.current.code_digest  # The stored code has its secrets masked.
    return request
