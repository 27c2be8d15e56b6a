"""Keeps a notebook's checkpoints with it when its file is moved, deleted or replaced.

A kernel learns its notebook's path only when it starts. Later paths are appended to a *path
history* beside its connection file, which survives a restart and is not inherited by subprocesses.
A busy kernel completes a move itself. A *pending move* in the store lets another process do so if
that kernel exits first.
"""

import json
import platform
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from nbcheckpoint.remote.sync import open_store
from nbcheckpoint.storage import identity
from nbcheckpoint.storage.filesystem import make_safe_name, write_atomic
from nbcheckpoint.storage.limits import parse_json, read_metadata
from nbcheckpoint.storage.processes import is_process_alive
from nbcheckpoint.storage.relocation import StoredNotebook
from nbcheckpoint.storage.store import NO_NOTEBOOK

_MOVES_DIRECTORY = "moves"


def locate_notebook(path: Path) -> StoredNotebook:
    """Return the store of the notebook at `path`, and its name there."""
    store = open_store(path.parent)
    return StoredNotebook(store, store.get_notebook_name(path))


def identify_notebook(path: Path) -> None:
    """Detach the rows of an earlier notebook at `path`, and complete an abandoned move to it.

    Nothing happens if the store is read-only.
    """
    with suppress(OSError):
        notebook = locate_notebook(path)
        identity.identify_notebook(notebook, path)
        if earlier_paths := _read_abandoned_move(notebook):
            complete_move([*earlier_paths, path])


def record_pending_move(paths: Sequence[Path], kernel_pid: int) -> None:
    """Record that the busy kernel `kernel_pid` may still save under the earlier of `paths`."""
    notebook = locate_notebook(paths[-1])
    notebook.store.ensure_user_directory(_MOVES_DIRECTORY)
    content = [platform.node(), kernel_pid, list(map(str, paths[:-1]))]
    write_atomic(_get_pending_move_path(notebook), json.dumps(content).encode())


def complete_move(paths: Sequence[Path]) -> None:
    """Move what a notebook has saved under the earlier of `paths` to the last one."""
    *earlier_paths, path = paths
    notebook = locate_notebook(path)
    identity.identify_notebook(notebook, path)
    for earlier_path in earlier_paths:
        if not earlier_path.exists():  # After Save As, the old notebook keeps its checkpoints.
            handle_rename(earlier_path, path)
    _get_pending_move_path(notebook).unlink(missing_ok=True)


def handle_rename(old_path: Path, new_path: Path, *, is_in_use: bool = False) -> None:
    """Reassign checkpoints after a notebook or a directory moved from `old_path` to `new_path`.

    Args:
        is_in_use: Whether a kernel is running a cell of a moved notebook. That kernel then
            completes the move to another store.
    """
    if new_path.is_dir():
        moves = [
            (source, new_path / relative_path)
            for source, relative_path in _iter_notebooks_under(old_path, old_path, new_path)
        ]
    else:
        moves = [(locate_notebook(old_path), new_path)]
    for source, path in moves:
        target = locate_notebook(path)
        if source != target:
            identity.identify_notebook(target, path)
            identity.move_identified_notebook(source, target, keep_source=is_in_use)
            identity.record_notebook(target, path)


def handle_deletion(path: Path) -> None:
    """Detach the rows of the deleted notebook `path`, or of those in that directory."""
    identity.retire_notebook(locate_notebook(path))
    for notebook, _ in _iter_notebooks_under(path, path):
        if not identity.is_retired(notebook):
            identity.retire_notebook(notebook)


def handle_upcoming_save(path: Path) -> None:
    """Let the notebook at `path` keep its rows, even if the save replaces all of its cells."""
    if path.exists():
        identify_notebook(path)
        identity.accept_next_content(locate_notebook(path))


def _get_pending_move_path(notebook: StoredNotebook) -> Path:
    return notebook.store.get_user_path(_MOVES_DIRECTORY, make_safe_name(notebook.name))


def _read_abandoned_move(notebook: StoredNotebook) -> list[Path]:
    """Return the earlier paths in the pending move of `notebook`, if its kernel has exited."""
    with suppress(OSError, ValueError, TypeError, OverflowError):
        host, pid, paths = parse_json(read_metadata(_get_pending_move_path(notebook)))
        if is_process_alive(host, pid) is False:
            return list(map(Path, paths))
    return []


def _iter_notebooks_under(
    directory: Path, *store_directories: Path
) -> Iterator[tuple[StoredNotebook, Path]]:
    """Yield the notebooks under `directory` in the stores of `store_directories`, and their paths.

    Each path is relative to `directory`.
    """
    for store in dict.fromkeys(map(open_store, store_directories)):
        resolved_directory = store.get_notebook_path(store.get_notebook_name(directory))
        for name in {entry.notebook for entry in store.read_journal()} - {NO_NOTEBOOK}:
            path = store.get_notebook_path(name)
            if path.is_relative_to(resolved_directory):
                yield StoredNotebook(store, name), path.relative_to(resolved_directory)


def get_history_path(connection_file: str) -> Path:
    """Return the path history's file for the kernel that has `connection_file`."""
    return Path(f"{connection_file}.notebook")


def read_path_history(history_path: Path) -> list[Path]:
    """Return the paths that a kernel's notebook has had, ending with the current one."""
    try:
        return list(map(Path, parse_json(read_metadata(history_path))))
    except OSError, ValueError, TypeError:
        return []


def extend_path_history(history_path: Path, paths: Sequence[Path]) -> None:
    """Record that a kernel's notebook has had `paths`, and is now at the last of them."""
    history = [path for path in read_path_history(history_path) if path not in paths]
    names = list(map(str, [*history, *dict.fromkeys(paths)]))
    write_atomic(history_path, json.dumps(names).encode())
