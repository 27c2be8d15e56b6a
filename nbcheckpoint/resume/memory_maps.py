"""Copies of the files that a run has mapped for writing, and their rollback on a resume."""

import json
import os
import time
from collections.abc import Collection
from pathlib import Path

from nbcheckpoint.errors import DamagedError
from nbcheckpoint.serialization.adapter import MAX_COPIED_MAP_BYTES
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.filesystem import format_timestamp, make_safe_name, write_atomic
from nbcheckpoint.storage.writer import CheckpointData
from nbcheckpoint.tracking.files.rollback import get_file_size
from nbcheckpoint.tracking.resolver import InputResolver

# By path, the name of the copy in the snapshot; empty if the file was not copied.
_INDEX_FILENAME = "maps.json"


def copy_mapped_files(
    paths: Collection[str], resolver: InputResolver, data: CheckpointData
) -> None:
    """Add to `data` a copy of each of `paths`, unless it is too large or contains a secret."""
    filenames = {}
    remaining_bytes = MAX_COPIED_MAP_BYTES
    for index, path in enumerate(sorted(paths)):
        absolute_path = resolver.files.get_absolute_path(path)
        size = get_file_size(absolute_path)
        if size < 0:
            continue
        filenames[path] = ""
        if size > remaining_bytes:
            continue
        content = Path(absolute_path).read_bytes()
        if not contains_secret(content, resolver.secrets):
            remaining_bytes -= size
            filenames[path] = f"{index}.map"
            data.files[filenames[path]] = [content]
    if filenames:
        data.files[_INDEX_FILENAME] = [json.dumps(filenames).encode()]


def contains_secret(content: bytes, secrets: SecretRegistry) -> bool:
    """Return whether the `content` of a file has one of `secrets`, and must not be copied."""
    return secrets.scan_buffer(content, include_utf32=True) or bool(
        secrets.find_inferred_secrets(content, include_utf32=True)
    )


def list_mapped_paths(snapshot: Checkpoint) -> list[str]:
    """Return the files that the run of `snapshot` had mapped for writing."""
    return list(snapshot.read_json(_INDEX_FILENAME, {}))


def roll_back_mapped_files(
    snapshot: Checkpoint, end_time: float, resolver: InputResolver
) -> dict[str, bool]:
    """Give each mapped file the content that it had at `snapshot`.

    Args:
        end_time: When the snapshot's run was last alive. A file that was modified later is kept.
        resolver: Provides the absolute paths, and the store for the overwritten content.

    Returns:
        By path, whether the file now has the snapshot's content.

    Raises:
        DamagedError: The list of the files is corrupt.
    """
    outcomes = {}
    for path, filename in snapshot.read_json(_INDEX_FILENAME, {}).items():
        try:
            outcomes[path] = bool(filename) and _overwrite_file(
                Path(resolver.files.get_absolute_path(path)),
                snapshot.read_file(filename),
                end_time,
                resolver.store.ensure_user_directory("tails"),
            )
        except OSError, DamagedError:
            outcomes[path] = False
    return outcomes


def _overwrite_file(path: Path, content: bytes, end_time: float, backup_directory: Path) -> bool:
    """Write `content` to `path` in place, so that live maps see it; return whether it has it."""
    if get_file_size(str(path)) != len(content):
        return False
    later_content = path.read_bytes()
    if later_content == content:
        return True
    if os.path.getmtime(path) > end_time:
        return False
    backup_name = f"{format_timestamp(time.time())}-{make_safe_name(path.name)}"
    write_atomic(backup_directory / backup_name, later_content, durable=True)
    with open(path, "r+b") as file:
        file.write(content)
    return True
