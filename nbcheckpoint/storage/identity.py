"""Tells a notebook from an earlier one that had the same path, without modifying the notebook.

The store keeps a description of each notebook's file. When the file at that path no longer matches
it, the rows move to a name of their own, from which they return if the old file does.
"""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Self

from nbcheckpoint.storage.filesystem import list_directory, make_safe_name, write_atomic
from nbcheckpoint.storage.limits import NOTEBOOK_LIMIT, FileLimitError, parse_json, read_metadata
from nbcheckpoint.storage.relocation import StoredNotebook, move_notebook

IDENTITIES_DIRECTORY = "identities"
_RETIRED_INFIX = " (deleted "
_DIGEST_LENGTH = 12
# Editors generate random ids. Other tools number the cells, so their ids recur in every notebook.
_RANDOM_ID_PATTERN = re.compile(r"[0-9a-f-]{8,}|(?=.*[A-Z])[\w-]{12}")
_COMMON_LINE_PATTERN = re.compile(r"^\s*(import |from \S+ import |[%!#]).*|\s+", re.MULTILINE)


@dataclass
class _Identity:
    """What was last seen of the file of `notebook`.

    Attributes:
        signature: The file's size and modification time.
        cell_tokens: The random ids of its cells, and the digests of their distinctive code.
    """

    notebook: str
    signature: list[int] = field(default_factory=list)
    cell_tokens: list[str] = field(default_factory=list)

    @classmethod
    def from_notebook(cls, notebook: str, path: Path) -> Self:
        """Describe the file `path`. Raise `OSError` or `ValueError` if it is not a notebook."""
        signature = _read_signature(path)
        tokens = set()
        try:
            for cell in json.loads(read_metadata(path, NOTEBOOK_LIMIT))["cells"]:
                source = "".join(cell["source"])
                if source.strip() and _RANDOM_ID_PATTERN.fullmatch(cell.get("id", "")):
                    tokens.add(cell["id"])
                if code := _COMMON_LINE_PATTERN.sub("", source):
                    digest = hashlib.sha256(code.encode(errors="replace"))
                    tokens.add(digest.hexdigest()[:_DIGEST_LENGTH])
        except (FileLimitError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"{path} is not a notebook") from error
        return cls(notebook, signature, sorted(tokens))

    def matches_file(self, current: _Identity) -> bool:
        """Return whether `current` is the same file, or shares a cell with it."""
        has_common_cell = not set(self.cell_tokens).isdisjoint(current.cell_tokens)
        return has_common_cell or self.signature == current.signature


def identify_notebook(notebook: StoredNotebook, path: Path) -> None:
    """Make sure that the rows of `notebook` are those of the file that is now at `path`."""
    recorded = _read_identity(_get_identity_path(notebook))
    with suppress(FileNotFoundError, ValueError):  # It may be absent, half written, or a script.
        if recorded and recorded.signature == _read_signature(path):
            return
        retired_identities = _list_retired_identities(notebook)
        if not (recorded or retired_identities or notebook.has_data):
            return
        current = _Identity.from_notebook(notebook.name, path)
        if recorded and recorded.cell_tokens and not recorded.matches_file(current):
            _retire_identity(notebook, recorded)
        if not notebook.has_data:
            for retired in filter(current.matches_file, retired_identities):
                move_identified_notebook(StoredNotebook(notebook.store, retired.notebook), notebook)
                break
        _write_identity(notebook, current)


def record_notebook(notebook: StoredNotebook, path: Path) -> None:
    """Record that the file at `path` is `notebook`, however much it has changed."""
    recorded = _read_identity(_get_identity_path(notebook))
    with suppress(FileNotFoundError, ValueError):
        if not (recorded and recorded.signature == _read_signature(path)) and notebook.has_data:
            _write_identity(notebook, _Identity.from_notebook(notebook.name, path))


def accept_next_content(notebook: StoredNotebook) -> None:
    """Let `notebook` keep its rows whatever its file contains next, since it is being saved."""
    _get_identity_path(notebook).unlink(missing_ok=True)


def retire_notebook(notebook: StoredNotebook) -> None:
    """Move the rows of the deleted `notebook` aside. Only the very same file regains them."""
    recorded = _read_identity(_get_identity_path(notebook))
    _retire_identity(notebook, _Identity(notebook.name, recorded.signature if recorded else []))


def is_retired(notebook: StoredNotebook) -> bool:
    """Return whether `notebook` holds the rows of a deleted or replaced notebook."""
    return _RETIRED_INFIX in notebook.name


def move_identified_notebook(
    source: StoredNotebook, target: StoredNotebook, *, keep_source: bool = False
) -> None:
    """Call `move_notebook`, and discard the description of `source`."""
    move_notebook(source, target, keep_source=keep_source)
    if not source.has_data:
        _get_identity_path(source).unlink(missing_ok=True)


def _retire_identity(notebook: StoredNotebook, identity: _Identity) -> None:
    if notebook.has_data:
        name = f"{notebook.name}{_RETIRED_INFIX}{datetime.now():%Y-%m-%d %H:%M:%S})"
        retired = StoredNotebook(notebook.store, name)
        _write_identity(retired, _Identity(name, identity.signature, identity.cell_tokens))
        move_identified_notebook(notebook, retired)


def _list_retired_identities(notebook: StoredNotebook) -> list[_Identity]:
    """Return the earlier notebooks that had the name of `notebook`, the latest first."""
    path = _get_identity_path(notebook)
    paths = (path.parent / name for name in list_directory(path.parent) if name != path.name)
    identities = filter(None, map(_read_identity, paths))
    return sorted(identities, key=lambda identity: identity.notebook, reverse=True)


def _get_identity_path(notebook: StoredNotebook) -> Path:
    directory_name = make_safe_name(notebook.name.partition(_RETIRED_INFIX)[0])
    filename = f"{make_safe_name(notebook.name)}.json"
    return notebook.store.get_user_path(IDENTITIES_DIRECTORY, directory_name, filename)


def _read_identity(path: Path) -> _Identity | None:
    try:
        return _Identity(**parse_json(read_metadata(path)))
    except OSError, ValueError, TypeError:
        return None


def _write_identity(notebook: StoredNotebook, identity: _Identity) -> None:
    path = _get_identity_path(notebook)
    notebook.store.ensure_user_directory(IDENTITIES_DIRECTORY, path.parent.name)
    write_atomic(path, json.dumps(asdict(identity)).encode())


def _read_signature(path: Path) -> list[int]:
    stat_result = path.stat()
    return [stat_result.st_size, stat_result.st_mtime_ns]
