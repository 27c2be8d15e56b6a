"""Records which version of each checkpoint a notebook last restored."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from nbcheckpoint.storage.catalog import CatalogRow
from nbcheckpoint.storage.filesystem import make_safe_name
from nbcheckpoint.storage.limits import read_metadata
from nbcheckpoint.storage.store import Store

_RESTORED_DIRECTORY = "restored"


def record_restore(store: Store, row: CatalogRow) -> None:
    """Record that the version `row.current` was restored. A read-only `store` records nothing."""
    with suppress(OSError):
        store.ensure_user_directory(_RESTORED_DIRECTORY)
        _get_mark_path(store, row).write_text(row.current.id)


def read_restored_id(store: Store, row: CatalogRow) -> str:
    """Return the id of the version of `row` that was last restored, or an empty string."""
    try:
        return read_metadata(_get_mark_path(store, row)).decode(errors="replace")
    except OSError:
        return ""


def copy_restore_mark(store: Store, row: CatalogRow, target: Store, notebook: str) -> None:
    """Give `notebook` in `target` the record of which version of `row` of `store` was restored."""
    restored_id = read_restored_id(store, row)
    for version in row.versions:
        if version.id == restored_id:
            record_restore(target, replace(row, notebook=notebook, current=version))


def _get_mark_path(store: Store, row: CatalogRow) -> Path:
    return store.get_user_path(_RESTORED_DIRECTORY, make_safe_name(row.name, row.notebook))
