"""The latest source of each cell that a kernel can know: as it was executed, or as it was saved."""

import time
from pathlib import Path
from typing import NamedTuple

from IPython.core.interactiveshell import ExecutionInfo, InteractiveShell

from nbcheckpoint.management.explanation import SourceOrigin
from nbcheckpoint.storage.limits import NOTEBOOK_LIMIT, parse_json, read_metadata

_SHELL_META_KEY = "nbcheckpoint_cell_sources"


class CellSource(NamedTuple):
    """The `text` that the cell `cell_id` had at the Unix time `known_at`. The id may be empty."""

    text: str
    cell_id: str
    origin: SourceOrigin
    known_at: float = 0


class SourceHistory:
    """The last executed source of each cell."""

    def __init__(self) -> None:
        self._sources: dict[str, CellSource] = {}  # by cell id, or else by text

    def record_cell(self, info: ExecutionInfo) -> None:
        """Handle the event `pre_run_cell` for the cell `info`."""
        text, cell_id = info.raw_cell or "", info.cell_id or ""
        self._sources[cell_id or text] = CellSource(text, cell_id, SourceOrigin.KERNEL, time.time())

    def list_sources(self, notebook_path: Path | None) -> list[CellSource]:
        """Return the latest source of each executed or saved cell, in the order of `known_at`."""
        saved_sources = _read_saved_sources(notebook_path) if notebook_path else []
        sources = sorted([*self._sources.values(), *saved_sources], key=lambda cell: cell.known_at)
        latest_by_id = {source.cell_id: source for source in sources}
        return [
            source
            for source in sources
            if not source.cell_id or latest_by_id[source.cell_id] is source
        ]


def get_source_history(shell: InteractiveShell) -> SourceHistory:
    """Return the history of `shell`, which persists across `%reload_ext`."""
    history: SourceHistory = shell.meta.setdefault(_SHELL_META_KEY, SourceHistory())
    return history


def _read_saved_sources(path: Path) -> list[CellSource]:
    """Return the code cells of the notebook at `path`, or none if it cannot be read."""
    try:
        saved_at = path.stat().st_mtime
        return [
            CellSource("".join(cell["source"]), cell.get("id", ""), SourceOrigin.FILE, saved_at)
            for cell in parse_json(read_metadata(path, NOTEBOOK_LIMIT))["cells"]
            if cell["cell_type"] == "code"
        ]
    except OSError, ValueError, LookupError, TypeError:
        return []
