"""The `export` command, which runs `nbcheckpoint.restore.export` in a child process.

Exporting unpickles values, which this package must never do. A separate process also isolates them
from a kernel's variables, definitions and secrets.
"""

import json
import sys
from pathlib import Path
from typing import NamedTuple, TypedDict
lazy import subprocess
lazy import tempfile

from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.management.operations import CommandScope
from nbcheckpoint.storage.manifest import CheckpointKind

# This binds no name, because the values are restored into an empty `__main__`.
_CHILD_PROGRAM = "__import__('importlib').import_module('nbcheckpoint.restore.export').main()"


class ExportRequest(TypedDict):
    """The JSON that the child process receives as its first argument."""

    store_directory: str
    notebook: str
    checkpoint_id: str
    output_directory: str
    allow_version_mismatch: bool


class ExportResponse(TypedDict):
    """The JSON that the child process writes to the path in its second argument."""

    files: dict[str, str]  # the filename of each exported variable
    skipped: dict[str, str]  # the reason for each variable that was not exported
    notes: list[str]


class ExportReport(NamedTuple):
    """The outcome of exporting the checkpoint `name` to `output_directory`."""

    name: str
    output_directory: Path
    response: ExportResponse


def export_checkpoint(
    scope: CommandScope,
    target: str,
    output_directory: Path,
    *,
    allow_version_mismatch: bool = False,
) -> ExportReport:
    """Write each variable of a checkpoint to its own file, and return a report.

    Args:
        scope: The checkpoints among which `target` is looked up.
        target: A name, a series or an id.
        output_directory: The directory for the files. It is created if necessary.
        allow_version_mismatch: Load objects that another version of their package saved.

    Raises:
        CheckpointError: The checkpoint is unknown or cannot be loaded, or a file exists already.
    """
    row = scope.select_rows([target])[-1]
    if row.current.kind is CheckpointKind.STEP:
        raise CheckpointError(f"{row.name} is a step, and has no variables. Call it for a result.")
    notebook_directory = scope.store.get_notebook_path(row.notebook).parent
    request = ExportRequest(
        store_directory=str(scope.store.root),
        notebook=row.notebook,
        checkpoint_id=row.current.id,
        output_directory=str(output_directory.absolute()),
        allow_version_mismatch=allow_version_mismatch,
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        response_path = Path(temporary_directory, "response.json")
        process = subprocess.run(
            [sys.executable, "-c", _CHILD_PROGRAM, json.dumps(request), response_path],
            # Local modules are imported from the working directory.
            cwd=notebook_directory if notebook_directory.is_dir() else None,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if process.returncode:
            last_line = process.stderr.strip().rpartition("\n")[2]
            cause = last_line or f"exit status {process.returncode}"
            raise CheckpointError(f"{row.name} was not exported: {cause}")
        return ExportReport(row.name, output_directory, json.loads(response_path.read_bytes()))
