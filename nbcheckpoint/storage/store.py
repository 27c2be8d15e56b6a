"""The directory structure of a store, and the listener through which it is replicated.

A store has a private directory for each user. A user writes only to their own, and reads all that
are accessible. In each, `checkpoints/` has one directory, a *series*, for each checkpoint name.
"""

import getpass
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Protocol, Self

from nbcheckpoint.settings import DEFAULT_SETTINGS, Settings, read_settings
from nbcheckpoint.storage import journal
from nbcheckpoint.storage.checkpoint import DIRECTORY_NAME_PATTERN, Checkpoint
from nbcheckpoint.storage.drafts import delete_checkpoint_directory
from nbcheckpoint.storage.filesystem import (
    SAFE_NAME_PATTERN,
    get_unique_time,
    list_directory,
    make_safe_name,
)
from nbcheckpoint.storage.journal import JournalEntry
from nbcheckpoint.storage.manifest import MANIFEST_FILENAME, CheckpointKind
from nbcheckpoint.storage.marks import Marks, MarkSuffix
from nbcheckpoint.storage.signing import Signer, load_signers

# The notebook name for code that runs outside a notebook, or in one whose path is unknown.
NO_NOTEBOOK = "(no notebook)"
UNNAMED_SUFFIX = ".unnamed"
_USER_DIRECTORY_PATTERN = re.compile(f"user-{SAFE_NAME_PATTERN.pattern}")
_HAD_REMOTE_FILENAME = "had-remote"


class StoreListener(Protocol):
    """The interface through which a store reports local changes and queries its remote.

    Each method receives the calling `store`, and may be called from any thread. A failure of the
    remote must not propagate: the local store works without it.
    """

    def on_checkpoint_committed(self, store: Store, series: str, *, is_urgent: bool) -> None:
        """Handle a new checkpoint in `series`. Unless `is_urgent`, more are likely to follow."""

    def on_series_changed(self, store: Store, series: str, *, is_urgent: bool) -> None:
        """Handle a new pin or invalidation (`is_urgent`) or new pack records in `series`."""

    def on_journal_changed(self, store: Store) -> None:
        """Handle a new journal entry."""

    def on_entry_removed(
        self, store: Store, series: str, name: str, kind: CheckpointKind | None
    ) -> None:
        """Handle the removal of `name` from `series`: a checkpoint of `kind`, or a pin (None)."""

    def lock_series(self, store: Store, series: str) -> AbstractContextManager[object]:
        """Return the lock to hold while a checkpoint of `series` is deleted."""

    def get_cached_view(self, store: Store) -> Store:
        """Return `store` with the last known checkpoints of the remote, without a request."""

    def fetch_view(self, store: Store) -> Store:
        """Return `store` with all checkpoints of the remote, or alone if that is unreachable."""

    def fetch_step_calls(self, store: Store, series: str, code_digest: str) -> bool:
        """Download new calls of the step `series`, if that is due; return whether any arrived.

        Args:
            code_digest: Download only versions with this digest; if it is empty, all versions.
        """

    def send_pending_changes(self, store: Store) -> None:
        """Send the invalidations, pins and removals of `store` to the remote now."""


class NullListener:
    """The listener of a store that has no remote. See `StoreListener` for the methods."""

    def on_checkpoint_committed(self, store: Store, series: str, *, is_urgent: bool) -> None:
        pass

    def on_series_changed(self, store: Store, series: str, *, is_urgent: bool) -> None:
        pass

    def on_journal_changed(self, store: Store) -> None:
        pass

    def on_entry_removed(
        self, store: Store, series: str, name: str, kind: CheckpointKind | None
    ) -> None:
        pass

    def lock_series(self, store: Store, series: str) -> AbstractContextManager[object]:
        return nullcontext()

    def get_cached_view(self, store: Store) -> Store:
        return store

    def fetch_view(self, store: Store) -> Store:
        return store

    def fetch_step_calls(self, store: Store, series: str, code_digest: str) -> bool:
        return False

    def send_pending_changes(self, store: Store) -> None:
        pass


NULL_LISTENER: StoreListener = NullListener()


def make_series_name(name: str, unnamed_code: str = "") -> str:
    """Return the name of the directory that holds the versions of the checkpoint `name`.

    Args:
        unnamed_code: For an unnamed cell, its code digest. Cells with the same default name then
            get different series.
    """
    return make_safe_name(name, unnamed_code) + (UNNAMED_SUFFIX if unnamed_code else "")


@dataclass(frozen=True)
class Store:
    """A store's `root` directory with its `settings`. Open one with `remote.sync.open_store`.

    Raises:
        ValueError: `settings` has a remote, but there is no `listener` to replicate to it.
    """

    root: Path
    settings: Settings = DEFAULT_SETTINGS
    listener: StoreListener = field(default=NULL_LISTENER, compare=False, repr=False)
    # If set, this is a *view*: it also lists the remote's checkpoints, whose manifests are here.
    remote_cache_directory: str = ""

    def __post_init__(self) -> None:
        if self.settings.remote and type(self.listener) is NullListener:
            raise ValueError(
                f"The store {self.root} has a remote but no listener, so nothing would be "
                "uploaded. Open it with nbcheckpoint.remote.sync.open_store."
            )

    @classmethod
    def for_directory(cls, directory: Path, listener: StoreListener = NULL_LISTENER) -> Self:
        """Return the store of the notebooks and scripts in `directory`, with `listener`."""
        settings = read_settings(directory)
        return cls(settings.store_directory, settings, listener)

    # Paths

    def get_notebook_name(self, path: Path) -> str:
        """Return the name of the notebook at `path`: relative to the store, so both can move."""
        if path.parent == self.root.parent:  # the usual case, in which no link needs resolving
            return path.name
        path = Path(os.path.realpath(path.parent), path.name)
        base = self.root.parent.resolve()
        return Path(os.path.relpath(path, base) if path.drive == base.drive else path).as_posix()

    def get_notebook_path(self, name: str) -> Path:
        """Return the absolute path of the notebook whose `get_notebook_name` is `name`."""
        return Path(os.path.normpath(self.root.parent.resolve() / name))

    def get_user_path(self, *names: str) -> Path:
        """Return the path `names` in the current user's directory. It may not exist."""
        return self._user_directory.joinpath(*names)

    def ensure_user_directory(self, *names: str) -> Path:
        """Return the subdirectory `names` of the current user's directory, created if necessary."""
        user_directory = self._user_directory
        if not (user_directory / ".gitignore").exists():
            self.root.mkdir(parents=True, exist_ok=True)
            user_directory.mkdir(mode=0o700, exist_ok=True)
            (user_directory / ".gitignore").write_text("*\n")
        if self.settings.remote and not (user_directory / _HAD_REMOTE_FILENAME).exists():
            (user_directory / _HAD_REMOTE_FILENAME).touch()
        directory = user_directory.joinpath(*names)
        directory.mkdir(parents=True, exist_ok=True)
        return directory

    @cached_property
    def user_prefix(self) -> str:
        """The path of the current user's directory, with a trailing separator."""
        return f"{self._user_directory}{os.sep}"

    def contains_path(self, path: str) -> bool:
        """Return whether the absolute `path` is store data. `root` may have other files too."""
        path = os.path.normpath(path)
        relative_path = path.removeprefix(f"{self.root}{os.sep}")
        first_component = relative_path.partition(os.sep)[0]
        return relative_path != path and bool(_USER_DIRECTORY_PATTERN.fullmatch(first_component))

    def is_owned(self, checkpoint: Checkpoint) -> bool:
        """Return whether `checkpoint` is in the current user's directory."""
        return checkpoint.directory.startswith(self.user_prefix)

    def is_remote_only(self, checkpoint: Checkpoint) -> bool:
        """Return whether only the remote has the data of `checkpoint`."""
        cache_directory = self.remote_cache_directory
        return bool(cache_directory) and checkpoint.directory.startswith(cache_directory + os.sep)

    @cached_property
    def has_had_remote(self) -> bool:
        """Whether a remote may have copies of checkpoints, even if none is configured now."""
        return bool(self.settings.remote) or any(
            map(os.path.exists, self._list_search_paths(_HAD_REMOTE_FILENAME))
        )

    # Checkpoints

    def list_versions(self, series: str) -> list[Checkpoint]:
        """Return the checkpoints of `series`, newest first."""
        return list(self.iter_versions(series))

    def iter_versions(self, series: str, code_digest: str = "") -> Iterator[Checkpoint]:
        """Yield the checkpoints of `series`, newest first; only of `code_digest` if it is set."""
        search_paths = self._list_search_paths("checkpoints")
        return self._iter_versions(series, search_paths, load_signers(), code_digest)

    def list_series(self, names: Iterable[str] | None = None) -> dict[str, list[Checkpoint]]:
        """Return the checkpoints of each non-empty series in `names`, or of all if it is None."""
        search_paths = self._list_search_paths("checkpoints")
        signers = load_signers()
        present_names = {name for path in search_paths for name in list_directory(path)}
        if names is not None:
            present_names.intersection_update(names)
        return {
            name: versions
            for name in sorted(present_names)
            if (versions := [*self._iter_versions(name, search_paths, signers)])
        }

    def list_series_parents(self) -> list[str]:
        """Return the directories in which series are searched. They may not exist."""
        return self._list_search_paths("checkpoints")

    def remove_checkpoint(self, checkpoint: Checkpoint, *, local_only: bool = False) -> bool:
        """Delete `checkpoint` unless it is pinned or another user's; return whether it was deleted.

        Args:
            local_only: Keep the remote's copy.
        """
        pin_path = checkpoint.path.with_name(f"{checkpoint.id}.pinned")
        if not self.is_owned(checkpoint) or pin_path.exists():
            return False
        # Only a remote needs the kind, so a local store does not read the manifest for it.
        kind = checkpoint.kind if self.settings.remote else None
        with self.listener.lock_series(self, checkpoint.series):
            delete_checkpoint_directory(checkpoint.path)
        if kind not in (None, CheckpointKind.START) and not local_only:
            self.listener.on_entry_removed(self, checkpoint.series, checkpoint.directory_name, kind)
        suffixes = MarkSuffix.DAMAGED, MarkSuffix.TRUSTED, MarkSuffix.BACKWARD
        checkpoint.marks.remove_marks(checkpoint.id, *suffixes)
        return True

    # Marks

    def read_marks(self, series: str) -> Marks:
        """Return the current marks of `series`."""
        return self._read_marks(series, self._list_search_paths("checkpoints"))

    def pin_checkpoint(self, checkpoint: Checkpoint, *, is_individual: bool = False) -> None:
        """Exempt `checkpoint` from removal, and notify the listener.

        Args:
            is_individual: Whether the user selected this version, and not its whole row.
        """
        checkpoint.marks.pin(checkpoint.id, is_individual=is_individual)
        self.listener.on_series_changed(self, checkpoint.series, is_urgent=True)

    def unpin_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Remove the pin of `checkpoint`, and notify the listener."""
        checkpoint.marks.remove_marks(checkpoint.id, MarkSuffix.PINNED)
        self.listener.on_entry_removed(self, checkpoint.series, f"{checkpoint.id}.pinned", None)

    def invalidate_versions(
        self,
        series: str,
        ids: Collection[str],
        hidden_ids: Collection[str] = (),
        notebooks: Collection[str] = (),
        *,
        covers_unseen: bool = False,
    ) -> None:
        """Invalidate checkpoints of `series`, and notify the listener.

        Args:
            ids: The checkpoints that become invalid for every notebook.
            hidden_ids: The checkpoints that become invalid only for `notebooks`.
            covers_unseen: Also invalidate older versions that arrive later from a remote.
        """
        self.read_marks(series).invalidate(ids, hidden_ids, notebooks, covers_unseen=covers_unseen)
        self.listener.on_series_changed(self, series, is_urgent=True)

    def undo_invalidation(self, series: str, ids: set[str], notebook: str = "") -> list[str]:
        """Cancel the last invalidation in `series` of any of `ids`, and notify the listener.

        Args:
            notebook: Also consider the invalidations that apply only to this notebook.

        Returns:
            All ids that the invalidation covered; none if there was no such invalidation.
        """
        covered_ids = self.read_marks(series).undo_invalidation(ids, notebook)
        self.listener.on_series_changed(self, series, is_urgent=True)
        return covered_ids

    # Journals

    def read_journal(self, notebook: str | None = None) -> list[JournalEntry]:
        """Return the saves and hits of `notebook`, or of all if it is None, oldest first."""
        directories = self._list_search_paths("notebooks")
        download_directories = [str(self.get_user_path("remote", "notebooks"))]
        if self.remote_cache_directory:
            download_directories.append(directories.pop(0))
        return journal.merge_journals(
            _read_journals(directories, notebook), _read_journals(download_directories, notebook)
        )

    def record_use(self, notebook: str, series: str, checkpoint_id: str, cell_id: str = "") -> None:
        """Record that the cell `cell_id` of `notebook` saved or hit `checkpoint_id` of `series`."""
        entry = JournalEntry(get_unique_time(), notebook, series, checkpoint_id, cell_id)
        journal.append_entries(self.ensure_user_directory("notebooks"), [entry])
        self.listener.on_journal_changed(self)

    @cached_property
    def _user_directory(self) -> Path:
        return self.root / _get_user_directory_name()

    def _list_search_paths(self, name: str) -> list[str]:
        """Return the path `name` in the remote cache and each user directory, by rising priority.

        All users' directories are read, because a copied store has another user's name.
        """
        user_names = list(filter(_USER_DIRECTORY_PATTERN.fullmatch, list_directory(self.root)))
        user_names.sort(key=self._user_directory.name.__eq__)  # The current user's is last.
        paths = [os.path.join(self.root, user_name, name) for user_name in user_names]
        if self.remote_cache_directory:
            paths.insert(0, os.path.join(self.remote_cache_directory, name))
        return paths

    def _read_marks(self, series: str, search_paths: list[str]) -> Marks:
        paths: dict[str, str] = {}
        for search_path in search_paths:
            prefix = f"{search_path}{os.sep}{series}{os.sep}"
            paths |= {name: prefix + name for name in list_directory(prefix)}
        return Marks(paths, partial(self.ensure_user_directory, "checkpoints", series))

    def _iter_versions(
        self, series: str, search_paths: list[str], signers: list[Signer], code_digest: str = ""
    ) -> Iterator[Checkpoint]:
        marks = self._read_marks(series, search_paths)
        names = sorted(marks.paths, reverse=True)
        return open_versions(
            series, marks, signers, (name for name in names if code_digest in name)
        )


def open_versions(
    series: str, marks: Marks, signers: list[Signer], names: Iterable[str]
) -> Iterator[Checkpoint]:
    """Yield the checkpoints among `names`, which are entries in the `marks` of `series`."""
    paths = marks.paths
    return (
        Checkpoint(paths[name], match["id"], match["code"], series, marks, signers)
        for name in names
        if (match := DIRECTORY_NAME_PATTERN.fullmatch(name))
        and os.access(f"{paths[name]}{os.sep}{MANIFEST_FILENAME}", os.F_OK)
    )


def _read_journals(directories: list[str], notebook: str | None) -> list[tuple[JournalEntry, ...]]:
    """Return the non-empty journals of `notebook`, or of all if it is None, in `directories`."""
    paths = [
        Path(directory, name)
        for directory in directories
        for name in (
            [journal.get_journal_filename(notebook)] if notebook else list_directory(directory)
        )
    ]
    return [*filter(None, map(journal.read_entries, paths))]


def _get_user_directory_name() -> str:
    try:
        user = getpass.getuser()
    except OSError:  # A container may run under a user id that has no name.
        user = str(os.getuid())
    return f"user-{make_safe_name(user)}"
