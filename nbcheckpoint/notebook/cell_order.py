"""The order of the cells in a notebook's file, which a kernel cannot ask its front end for."""

from functools import lru_cache
from pathlib import Path

from nbcheckpoint.notebook.magic_line import get_literal_name, split_cell
from nbcheckpoint.storage.limits import NOTEBOOK_LIMIT, parse_json, read_metadata


def read_cell_keys(path: Path) -> dict[str, int]:
    """Map the id and the checkpoint name of each cell in `path` to its index, if it is readable."""
    try:
        return _parse_cell_keys(path, path.stat().st_mtime_ns)
    except OSError, ValueError, LookupError, TypeError:
        return {}


@lru_cache(maxsize=4)
def _parse_cell_keys(path: Path, _modification_time: int) -> dict[str, int]:
    indexes: dict[str, int] = {}
    for index, cell in enumerate(parse_json(read_metadata(path, NOTEBOOK_LIMIT))["cells"]):
        arguments, _ = split_cell("".join(cell["source"])) or ("", "")
        name = get_literal_name(arguments)
        indexes |= {key: index for key in (cell.get("id"), name) if key}
    return indexes
