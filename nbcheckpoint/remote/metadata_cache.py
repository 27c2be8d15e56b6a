"""The local state of replication: manifests copied from the remote, and a record of uploads.

Each piece of state is a separate file, so concurrent processes need no lock. Losing a file costs
an extra request.
"""

import platform
import secrets
import shutil
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.filesystem import (
    is_older_than,
    list_directory,
    make_safe_name,
    write_atomic,
)
from nbcheckpoint.storage.limits import METADATA_LIMIT, read_limited, read_metadata
from nbcheckpoint.storage.manifest import MANIFEST_FILENAME
from nbcheckpoint.storage.store import Store

_WORKSPACE_TIMEOUT_SECONDS = 600


class SyncFlag(StrEnum):
    """A fact recorded about a checkpoint, mark or journal. The value is the file's suffix."""

    # It has been in the remote. The file contains the series' epoch at that time.
    UPLOADED = "sent"
    # It must be deleted from the remote. The file contains the checkpoint's kind.
    PENDING_DELETION = "unwanted"
    # It must be invalidated once its replacement has been uploaded.
    PENDING_INVALIDATION = "replaced"
    # It grows over time. The file contains its change token as of the last upload.
    CHANGE_TOKEN = "stamp"


@dataclass(frozen=True)
class SyncState:
    """The flags of one series, or of the journals, as files named `NAME.FLAG`.

    Attributes:
        store: The local store.
        path_parts: The directory of the files, relative to the store's user directory.
    """

    store: Store
    path_parts: tuple[str, ...]

    def list_flagged(self, flag: SyncFlag) -> set[str]:
        """Return the names that have `flag`."""
        filenames = list_directory(self.store.get_user_path(*self.path_parts))
        split_names = (filename.rpartition(".") for filename in filenames)
        return {name for name, _, suffix in split_names if suffix == flag}

    def read_flag(self, name: str, flag: SyncFlag) -> str:
        """Return the value stored with `flag` for `name`, or "" if it cannot be read."""
        path = self.store.get_user_path(*self.path_parts, f"{name}.{flag}")
        try:
            return read_metadata(path).decode(errors="replace")
        except OSError:
            return ""

    def set_flag(self, name: str, flag: SyncFlag, value: str = "") -> None:
        """Set `flag` for `name`, and store `value` with it."""
        (self.store.ensure_user_directory(*self.path_parts) / f"{name}.{flag}").write_text(value)

    def clear_flags(self, name: str, *flags: SyncFlag) -> None:
        """Remove each of `flags` that `name` has."""
        for flag in flags:
            self.store.get_user_path(*self.path_parts, f"{name}.{flag}").unlink(missing_ok=True)


class RemoteMetadataCache:
    """What one store knows about one remote. It holds no checkpoint data.

    A *stub* is the cached manifest of a checkpoint whose data is only in the remote.

    Attributes:
        store: The local store, without stubs.
        view: The local store together with the stubs and the remote's pins.
        removal_locks: For each series, a lock that keeps a checkpoint from being removed while an
            upload selects and links checkpoints.
    """

    def __init__(self, store: Store, remote_identifier: str) -> None:
        self._path_parts = ("remote", remote_identifier)
        self._root = store.get_user_path(*self._path_parts)
        self.store = replace(store, remote_cache_directory="")
        self.view = self.create_view(store)
        self.removal_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def create_view(self, store: Store) -> Store:
        """Return a copy of `store` that also lists the stubs and pins in this cache."""
        return replace(store, remote_cache_directory=str(self._root))

    def get_series_state(self, series: str) -> SyncState:
        """Return the flags of the checkpoints and marks of `series`."""
        return SyncState(self.store, (*self._path_parts, "notes", series))

    def get_journal_state(self) -> SyncState:
        """Return the flags of the journals."""
        return SyncState(self.store, (*self._path_parts, "journals"))

    def list_series_with_state(self) -> list[str]:
        """Return the series for which a flag has been set."""
        return list_directory(self._root / "notes")

    def list_cached_series(self) -> list[str]:
        """Return the series for which a stub or a pin has been cached."""
        return list_directory(self._root / "checkpoints")

    def is_stub(self, checkpoint: Checkpoint) -> bool:
        """Return whether only the remote has the data of `checkpoint`."""
        return self.view.is_remote_only(checkpoint)

    def list_entries(self, series: str) -> list[str]:
        """Return the names of the stubs and pins cached for `series`."""
        return list_directory(self._root / "checkpoints" / series)

    def add_stub(self, series: str, name: str, manifest_data: bytes) -> None:
        """Cache `manifest_data` as the stub of the checkpoint `name` in `series`."""
        directory = self.store.ensure_user_directory(*self._path_parts, "checkpoints", series, name)
        write_atomic(directory / MANIFEST_FILENAME, manifest_data)

    def add_pin(self, series: str, name: str) -> None:
        """Cache the remote's pin `name` in `series`."""
        (self.store.ensure_user_directory(*self._path_parts, "checkpoints", series) / name).touch()

    def remove_entry(self, series: str, name: str) -> None:
        """Remove the stub or pin `name` from `series`, if it is cached."""
        path = self._root / "checkpoints" / series / name
        shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            path.unlink()

    def get_machine_id(self) -> str:
        """Return the name under which this store uploads its journals.

        The name depends on the host and the path, so a copy of the store has a different one.
        """
        path = self.store.ensure_user_directory("remote") / "machine"
        if not path.exists():
            write_atomic(path, secrets.token_hex(8).encode())
        token = read_limited(path, METADATA_LIMIT).decode(errors="replace")
        return make_safe_name("m", token, platform.node(), str(path))

    @contextmanager
    def create_workspace(self) -> Iterator[Path]:
        """Yield a temporary directory on the store's file system, and delete it on exit."""
        workspace = self.store.ensure_user_directory("remote", "work", secrets.token_hex(8))
        try:
            yield workspace
        finally:
            shutil.rmtree(workspace, ignore_errors=True)

    def remove_abandoned_workspaces(self) -> None:
        """Delete the workspaces of killed processes. A running transfer keeps touching its own."""
        parent = self.store.get_user_path("remote", "work")
        for name in list_directory(parent):
            if is_older_than(parent / name, _WORKSPACE_TIMEOUT_SECONDS):
                shutil.rmtree(parent / name, ignore_errors=True)
