"""The stored form of autosave: the checkpoints with a notebook's variables.

The values are stored in *shards*. An *index* locates each variable of one kernel, and lists in
`required_checkpoints` the shards and cell checkpoints that hold them.
"""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.storage.checkpoint import DIRECTORY_NAME_PATTERN, Checkpoint
from nbcheckpoint.storage.filesystem import list_directory, make_safe_name
from nbcheckpoint.storage.limits import (
    MANIFEST_LIMIT,
    FileLimitError,
    parse_json,
    read_limited,
    read_metadata,
)
from nbcheckpoint.storage.manifest import MANIFEST_FILENAME, decode_manifest
from nbcheckpoint.storage.marks import Marks
from nbcheckpoint.storage.signing import get_user_data_directory
from nbcheckpoint.storage.store import Store

AUTOSAVE_NAME = "autosave"
# The qualifier distinguishes this series from that of a cell named `autosave`.
AUTOSAVE_SERIES = make_safe_name(AUTOSAVE_NAME, "of the namespace")
ANY_VARIABLE = "*"  # replaces the names of the stale variables when those are unknown


class AutosaveRole(StrEnum):
    """The role of an autosave checkpoint.

    The role and the kernel's run id replace the code digest in the name of the checkpoint's
    directory, so both are known without reading the manifest.
    """

    INDEX = "000000"
    SHARD = "111111"

    def make_code_digest(self, run_id: str) -> str:
        """Return the `code_digest` of a checkpoint with this role from the run `run_id`."""
        return self + run_id


def is_autosave_index(checkpoint: Checkpoint) -> bool:
    """Return whether `checkpoint` is the index of an autosave."""
    is_autosave = checkpoint.series == AUTOSAVE_SERIES
    return is_autosave and checkpoint.code_digest.startswith(AutosaveRole.INDEX)


def is_autosave_shard(checkpoint: Checkpoint) -> bool:
    """Return whether `checkpoint` is a shard of an autosave."""
    is_autosave = checkpoint.series == AUTOSAVE_SERIES
    return is_autosave and checkpoint.code_digest.startswith(AutosaveRole.SHARD)


def get_autosave_run_id(checkpoint: Checkpoint) -> str:
    """Return the run id of the kernel that wrote `checkpoint`, even if its manifest is corrupt."""
    return checkpoint.code_digest[len(AutosaveRole.INDEX) :]


def get_checkpoint_address(checkpoint: Checkpoint) -> str:
    """Return the string by which `Manifest.required_checkpoints` refers to `checkpoint`."""
    return f"{checkpoint.series}/{checkpoint.directory_name}"


def record_stale_variables(store: Store, index_id: str, names: set[str]) -> None:
    """Record that the variables `names` have changed since the index `index_id` was written.

    On a full disk the file is created but stays empty, which is read as `ANY_VARIABLE`.
    """
    recorded_names = read_stale_variables(store, index_id)
    if names <= recorded_names:
        return
    for path in _get_stale_list_paths(store, index_id):
        with suppress(OSError):
            path.write_text(json.dumps(sorted(names | recorded_names)))
            return


def read_stale_variables(store: Store, index_id: str) -> set[str]:
    """Return the variables that may have changed since the index `index_id` was written."""
    names = set[str]()
    for path in _get_stale_list_paths(store, index_id):
        try:
            names.update(map(str, parse_json(read_metadata(path))))
        except FileLimitError, ValueError, TypeError:
            names.add(ANY_VARIABLE)
        except OSError:
            continue
    return names


def remove_autosaves(
    store: Store,
    index_ids: Collection[str],
    shard_addresses: Collection[str],
    known_requirements: dict[str, list[str]] | None = None,
) -> None:
    """Remove the indexes `index_ids` with their shards, and the shards at `shard_addresses`.

    Pinned indexes are kept, and so are the shards that any remaining index requires.

    Args:
        known_requirements: By index id, the `required_checkpoints` of indexes whose manifests
            need not be read. The entries of removed indexes are deleted from it.

    Raises:
        OSError: An index cannot be read. No shard has been removed.
    """
    if known_requirements is None:
        known_requirements = {}
    directory = store.get_user_path("checkpoints", AUTOSAVE_SERIES)
    names = list_directory(directory)
    marks = Marks({name: f"{directory}/{name}" for name in names if "." in name}, lambda: directory)

    def iter_checkpoints(directory_names: Iterable[str]) -> Iterator[Checkpoint]:
        for match in filter(None, map(DIRECTORY_NAME_PATTERN.fullmatch, directory_names)):
            path = f"{directory}/{match[0]}"
            yield Checkpoint(path, match["id"], match["code"], AUTOSAVE_SERIES, marks, [])

    released = set(shard_addresses)
    required = set[str]()
    index_infix = f"-{AutosaveRole.INDEX}"
    index_names = (name for name in names if index_infix in name)
    for index in filter(is_autosave_index, iter_checkpoints(index_names)):
        requirements = known_requirements.get(index.id) or _read_requirements(index)
        if index.id in index_ids and store.remove_checkpoint(index):
            released.update(requirements)
            known_requirements.pop(index.id, None)
            for path in _get_stale_list_paths(store, index.id):
                path.unlink(missing_ok=True)
        else:
            required.update(requirements)
    released -= required
    released_names = (name for name in names if f"{AUTOSAVE_SERIES}/{name}" in released)
    for shard in filter(is_autosave_shard, iter_checkpoints(released_names)):
        store.remove_checkpoint(shard)


def _read_requirements(index: Checkpoint) -> list[str]:
    """Return the addresses that `index` requires. An I/O error propagates, to keep its shards."""
    if index.summary.key:
        return index.summary.required_checkpoints
    with suppress(FileNotFoundError, FileLimitError, CheckpointError):
        data = read_limited(index.path / MANIFEST_FILENAME, MANIFEST_LIMIT)
        return decode_manifest(data).manifest.required_checkpoints
    return []


def _get_stale_list_paths(store: Store, index_id: str) -> list[Path]:
    """Return the path of the list of stale variables, and a fallback for a read-only store."""
    directories = store.get_user_path("checkpoints", AUTOSAVE_SERIES), get_user_data_directory()
    return [directory / f"{index_id}.behind" for directory in directories]
