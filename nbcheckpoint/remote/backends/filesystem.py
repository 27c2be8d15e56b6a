"""The backend for a directory, typically on a network drive."""

import os
from contextlib import suppress
from pathlib import Path
from typing import override

from nbcheckpoint.remote.backends.base import ABANDONED_UPLOAD_SECONDS, Backend, Listing
from nbcheckpoint.remote.url import RemoteURL
from nbcheckpoint.storage.checksums import BytesLike
from nbcheckpoint.storage.filesystem import (
    TEMPORARY_NAME_PATTERN,
    fsync_paths,
    is_older_than,
    write_atomic,
)


class FilesystemBackend(Backend):
    """A directory tree with one file for each object."""

    def __init__(self, url: RemoteURL) -> None:
        self._root = Path(url.path)

    @override
    def put_object(self, key: str, data: BytesLike) -> None:
        path = self._root / key
        if not path.parent.is_dir():
            for directory in (*reversed(self._root.parents), self._root):
                directory.mkdir(mode=0o700, exist_ok=True)
            path.parent.mkdir(parents=True, exist_ok=True)
        # The caller next deletes the objects that this one replaces, so it must be on disk.
        write_atomic(path, data, durable=True)

    @override
    def get_object(self, key: str, max_bytes: int) -> BytesLike | None:
        try:
            with open(self._root / key, "rb") as file:
                return file.read() if os.fstat(file.fileno()).st_size <= max_bytes else None
        except FileNotFoundError:
            return None

    @override
    def list_objects(self, prefix: str) -> Listing:
        listing: Listing = {}
        with suppress(FileNotFoundError), os.scandir(self._root / prefix) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # The entry was deleted during the listing.
                    if entry.is_dir(follow_symlinks=False):
                        nested = self.list_objects(f"{prefix}/{entry.name}")
                        listing |= {f"{entry.name}/{name}": size for name, size in nested.items()}
                    elif TEMPORARY_NAME_PATTERN.fullmatch(entry.name):
                        if is_older_than(entry.path, ABANDONED_UPLOAD_SECONDS):
                            os.remove(entry)
                    elif entry.is_file(follow_symlinks=False):
                        listing[entry.name] = entry.stat().st_size
        return listing

    @override
    def delete_object(self, key: str) -> None:
        with suppress(FileNotFoundError):
            # The object's replacement is in the same directory, whose last fsync may have failed.
            fsync_paths(self._root / key)
            (self._root / key).unlink()
