"""Creating and deleting a checkpoint's directory atomically.

A directory is a checkpoint only while it has a manifest. While it is written or deleted, it has
a draft manifest instead, whose name identifies the responsible process. Other processes use that
name to tell whether the directory is abandoned.
"""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nbcheckpoint.storage.filesystem import list_directory, replace_file
from nbcheckpoint.storage.manifest import MANIFEST_FILENAME
from nbcheckpoint.storage.processes import (
    PROCESS_NAME_PATTERN,
    get_process_name,
    is_named_process_alive,
)

_DRAFT_PATTERN = re.compile(rf"manifest\.(?P<writer>{PROCESS_NAME_PATTERN.pattern})\.draft")
# How long a directory must be unmodified if its writer cannot be checked from this host.
_UNKNOWN_WRITER_TIMEOUT_SECONDS = 24 * 3600
# How long it must be unmodified if the writer's PID exists, which may then have been reused.
_LIVE_WRITER_TIMEOUT_SECONDS = 7 * 24 * 3600


@contextmanager
def create_draft(directory: Path) -> Iterator[Callable[[bytes], None]]:
    """Create `directory` for a new checkpoint, and delete it again if the block raises.

    Yields:
        A function to call with the encoded manifest, after all other files are written.
    """
    draft_path = directory / _get_draft_name()

    def commit_manifest(data: bytes) -> None:
        # "r+b" fails if another process reclaimed the draft, so no incomplete checkpoint appears.
        with open(draft_path, "r+b") as file:
            file.write(data)
        replace_file(draft_path, directory / MANIFEST_FILENAME)

    directory.mkdir(parents=True)
    try:
        draft_path.touch()
        yield commit_manifest
    except BaseException:
        with suppress(OSError):
            delete_checkpoint_directory(directory)
        raise


def delete_checkpoint_directory(directory: Path) -> None:
    """Delete `directory`, manifest first, so that no checkpoint with missing data is visible."""
    if directory.is_symlink():  # Its target does not belong to the store.
        directory.unlink()
        return
    draft_name = _get_draft_name()
    try:
        replace_file(directory / MANIFEST_FILENAME, directory / draft_name)
    except OSError:  # Even a rename can fail on a full disk.
        (directory / MANIFEST_FILENAME).unlink(missing_ok=True)
    for name in sorted(list_directory(directory), key=draft_name.__eq__):  # The draft is last.
        shutil.rmtree(directory / name, ignore_errors=True)
        with suppress(OSError):
            os.remove(directory / name)
    with suppress(OSError):
        directory.rmdir()


def is_abandoned(directory: Path) -> bool:
    """Return whether `directory` has no manifest, and its writer has exited or timed out."""
    names = list_directory(directory)
    if MANIFEST_FILENAME in names or directory.is_symlink():
        return False
    # This also applies if a listing during the rename shows neither the draft nor the manifest.
    timeout = _UNKNOWN_WRITER_TIMEOUT_SECONDS
    for match in filter(None, map(_DRAFT_PATTERN.fullmatch, names)):
        is_alive = is_named_process_alive(match["writer"])
        if is_alive is not None:
            timeout = _LIVE_WRITER_TIMEOUT_SECONDS if is_alive else 0
    modification_times = (os.lstat(path).st_mtime for path in (directory, *directory.rglob("*")))
    if timeout and time.time() - max(modification_times) <= timeout:
        return False
    # The writer may have committed the manifest and exited since the listing.
    return not (directory / MANIFEST_FILENAME).exists()


def delete_abandoned_draft(directory: Path) -> None:
    """Delete the abandoned `directory`, unless its writer is alive after all and commits first.

    Both processes rename the draft, so only one of them succeeds.
    """
    for name in filter(_DRAFT_PATTERN.fullmatch, list_directory(directory)):
        (directory / name).rename(directory / _get_draft_name())
    if not (directory / MANIFEST_FILENAME).exists():
        delete_checkpoint_directory(directory)


def _get_draft_name() -> str:
    return f"manifest.{get_process_name()}.draft"
