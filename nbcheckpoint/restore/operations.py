"""The entry points of `restore` and `load`, for checkpoints of cells and for autosaves."""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from nbcheckpoint.cache.context import ExecutionContext
from nbcheckpoint.cache.load import CheckpointLoader
from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.restore.cells import CellRestorer, RestoreReport
from nbcheckpoint.serialization.rebuild import describe_missing_code
from nbcheckpoint.serialization.scopes import is_internal_name
from nbcheckpoint.storage.autosaves import is_autosave_index
from nbcheckpoint.storage.catalog import CatalogRow
lazy from nbcheckpoint.autosave.saver import Autosaver
lazy from nbcheckpoint.restore.autosave import AutosaveRecovery, load_autosave


def select_latest_rows(rows: Iterable[CatalogRow]) -> list[CatalogRow]:
    """Return the `rows` that make up the last state of their notebook."""
    return [row for row in rows if row.current.kind.is_restorable]


def restore_rows(
    context: ExecutionContext,
    rows: Sequence[CatalogRow],
    *,
    allow_version_mismatch: bool = False,
    is_explicit: bool,
    saver: Autosaver | None = None,
) -> RestoreReport:
    """Restore the autosaves among `rows`, then the others in order. A failure stops only its row.

    Args:
        context: The notebook to restore into.
        rows: Rows whose current versions are in the local store.
        allow_version_mismatch: Load objects that another version of their package saved.
        is_explicit: Whether the user named the rows. If not, a variable is left out where an
            autosave has a newer value.
        saver: This kernel's autosaver, if autosave is on. It inherits the restored autosaves.
    """
    loader = CheckpointLoader(context, allow_version_mismatch=allow_version_mismatch)
    report = RestoreReport()
    cell_restorer = CellRestorer(context, loader, report)
    recovery = AutosaveRecovery(context, loader, report, saver)
    autosave_rows = [row for row in rows if is_autosave_index(row.current)]
    cell_rows = [row for row in rows if not is_autosave_index(row.current)]
    for row in autosave_rows:
        try:
            recovery.restore_row(row)
        except CheckpointError as error:
            report.add_failure(row.name, error, is_partial=True)
    for row in cell_rows:
        superseded = set() if is_explicit else recovery.find_superseded_names(row)
        cell_restorer.restore_row(row, superseded, is_explicit=is_explicit)
        if row.current.summary.is_unfinished and superseded:
            recovery.enable_resume(row.current)
    cell_restorer.report_undefined_globals()
    return report


def load_row(
    context: ExecutionContext, row: CatalogRow, *, allow_version_mismatch: bool = False
) -> dict[str, Any]:
    """Return the variables of the current version of `row`, without binding any.

    Args:
        context: Provides live definitions and secrets.
        row: A row whose current version is in the local store.
        allow_version_mismatch: Load objects that another version of their package saved.

    Raises:
        CheckpointError: The checkpoint cannot be loaded.
    """
    loader = CheckpointLoader(context, allow_version_mismatch=allow_version_mismatch)
    try:
        if is_autosave_index(row.current):
            return load_autosave(context, row, loader)
        loaded_state = loader.load_state(row.current, context.create_resolver())
        loaded_state.load_required_definitions()
    except CheckpointError as error:
        raise type(error)(f"{row.name} was not loaded: {error}") from error
    for name, message in loaded_state.failure_messages.items():
        warnings.warn(f"{row.name}: `{name}` could not be loaded: {message}", stacklevel=3)
    if missing_code := loaded_state.remove_missing_code():
        warnings.warn(f"{row.name}: {describe_missing_code(missing_code)}", stacklevel=3)
    return {
        name: value for name, value in loaded_state.values.items() if not is_internal_name(name)
    }
