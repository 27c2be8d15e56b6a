"""The kernel's side of the sidebar. Each request is one expression in a silent execution.

The sidebar and the kernel may be of different releases, so the path of this module, `answer`, the
command names, the parameter names of the handlers and the fields of the reply must not change.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from IPython.core.interactiveshell import InteractiveShell
from IPython.display import JSON

from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.formatting import format_list
from nbcheckpoint.notebook.location import get_location
from nbcheckpoint.notebook.standby import (
    apply_switches,
    is_extension_loaded,
    load_extension,
    watch_switches,
)
from nbcheckpoint.notebook.status_warnings import collect_status_warnings
from nbcheckpoint.storage.store import Store
lazy from nbcheckpoint.management.operations import CommandScope
lazy from nbcheckpoint.notebook import setup_cells
lazy from nbcheckpoint.notebook.explain import explain_rows_quickly
lazy from nbcheckpoint.notebook.session import get_session
lazy from nbcheckpoint.restore.operations import select_latest_rows


def answer(request: str) -> JSON:
    """Execute `request`, a JSON object with the command in `verb` and its arguments by name.

    Returns:
        An object with the fields `report` (the result, a list of strings), `problem` (the error
        message, or an empty string) and `warnings`.
    """
    arguments = json.loads(request)
    report = None
    error_message = ""
    with collect_status_warnings() as warnings:
        try:
            report = _HANDLERS[arguments.pop("verb")](InteractiveShell.instance(), **arguments)
        except (CheckpointError, OSError) as error:
            error_message = str(error)
    return JSON({"report": report or [], "problem": error_message, "warnings": warnings})


def _set_notebook_path(shell: InteractiveShell, file: str) -> None:
    """Record that the notebook's absolute path is now `file`."""
    if get_location(shell).set_path(Path(file)) and is_extension_loaded(shell):
        get_session(shell).handle_rename()


def _restore_checkpoints(
    shell: InteractiveShell, file: str, store: str, owner: str, names: list[str]
) -> list[str]:
    """Restore the checkpoints `names`, or all, of the notebook `owner` in the directory `store`."""
    _set_notebook_path(shell, file)
    load_extension(shell)
    session = get_session(shell)
    scope = CommandScope(replace(session.scope.store, root=Path(store)), owner)
    return session.restore_without_output(scope, names)


def _follow_switches(shell: InteractiveShell, file: str = "") -> list[str]:
    """Apply the notebook's switches now and after each cell. Return those that are on.

    Args:
        file: The notebook's absolute path, if the sidebar knows it yet.
    """
    watch_switches(shell)
    if file:
        _set_notebook_path(shell, file)
    return list(apply_switches(shell))


def _list_missing_inputs(shell: InteractiveShell, store: str, owner: str, name: str) -> list[str]:
    """Return the variables that the run of the checkpoint `name` read, and that `shell` lacks."""
    rows = CommandScope(Store(Path(store)), owner).select_rows([name])
    return setup_cells.list_missing_inputs(rows[-1:], shell.user_ns)


def _list_missing_arguments(shell: InteractiveShell, source: str) -> list[str]:
    """Return the variables in the magic's line of the cell `source` that `shell` lacks."""
    return setup_cells.list_missing_arguments(source, shell.user_ns)


def _describe_setup_cells(
    shell: InteractiveShell, store: str, owner: str, sources: list[str]
) -> list[str]:
    """Describe the cells among `sources` that define what the restored cells of `owner` lack."""
    rows = select_latest_rows(CommandScope(Store(Path(store)), owner).select_rows())
    names = setup_cells.list_missing_inputs(rows, shell.user_ns)
    return [
        f"cell {index + 1} ({format_list(defined_names)})"
        for index, defined_names in setup_cells.find_defining_cells(names, sources).items()
    ]


def _explain_rows(shell: InteractiveShell, sources: dict[str, str]) -> list[str] | None:
    """Return the JSON of `explain_rows_quickly` for `sources`, which are cells' code by series."""
    if not is_extension_loaded(shell):
        raise CheckpointError("The kernel has not loaded nbcheckpoint.")
    return list(map(json.dumps, explain_rows_quickly(get_session(shell), sources)))


_HANDLERS: dict[str, Callable[..., list[str] | None]] = {
    "arguments": _list_missing_arguments,
    "autosave": _follow_switches,
    "explain": _explain_rows,
    "load": load_extension,
    "missing": _list_missing_inputs,
    "move": _set_notebook_path,
    "restore": _restore_checkpoints,
    "setup": _describe_setup_cells,
}
