"""Digests of files, listings and glob matches.

A file is hashed again only when its stat signature (size, times and inode) has changed.
"""

import glob
import json
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from enum import StrEnum
from itertools import islice
from os import access as unhooked_access
from os import stat as unhooked_stat
from pathlib import Path
from typing import NamedTuple, Self, cast

import xxhash

from nbcheckpoint.settings import STORE_DIRECTORY_NAME
from nbcheckpoint.storage.checksums import throttle_progress
from nbcheckpoint.storage.filesystem import (
    O_BINARY,
    is_signature_reliable,
    make_safe_name,
    write_atomic,
)
from nbcheckpoint.storage.limits import read_metadata
from nbcheckpoint.storage.manifest import Manifest
from nbcheckpoint.storage.store import Store
from nbcheckpoint.tracking.inputs import InputKey, InputKind, Inputs

# The digests of paths that have no contents to hash. Manifests store these strings.
MISSING_DIGEST = "missing"
DIRECTORY_DIGEST = "folder"
SPECIAL_FILE_DIGEST = "special"
UNREADABLE_DIGEST = "unreadable"
# The digest of an input that the run changed before it could be hashed. It matches nothing.
OVERWRITTEN_DIGEST = "overwritten"

# A larger tree is not keyed by the status of its files, since each lookup would take seconds.
MAX_TREE_ENTRIES = 200_000

_UNTRACKED_DIRECTORY_NAMES = {STORE_DIRECTORY_NAME, ".ipynb_checkpoints", "__pycache__"}
_CHUNK_BYTES = 1 << 20
# The digest of a file of this size is cached in the store, for all cells and kernels.
_MIN_STORED_DIGEST_BYTES = 64 << 20
_STORED_DIGESTS_DIRECTORY = "digests"
_DIGEST_LENGTH = 32
_MAX_PATH_LENGTH = 1000

_digest_cache: dict[str, str] = {}  # by stat signature


class GlobSyntax(StrEnum):
    """The function and options that match a pattern. Each value is stored in input labels."""

    PLAIN = "g"
    PLAIN_WITH_HIDDEN = "G"
    RECURSIVE = "r"
    RECURSIVE_WITH_HIDDEN = "R"
    PATHLIB = "p"

    @classmethod
    def from_options(cls, *, recursive: bool, include_hidden: bool) -> GlobSyntax:
        """Return the syntax of `glob.glob` with these options."""
        if recursive:
            return cls.RECURSIVE_WITH_HIDDEN if include_hidden else cls.RECURSIVE
        return cls.PLAIN_WITH_HIDDEN if include_hidden else cls.PLAIN


class GlobPattern(NamedTuple):
    """A pattern whose matches are an input.

    Attributes:
        path: The whole pattern or, for `PATHLIB`, the directory whose `glob` method was called.
        subpattern: The argument of that method.
    """

    syntax: GlobSyntax
    path: str
    subpattern: str = ""

    @classmethod
    def from_key(cls, key: InputKey) -> Self:
        """Return the pattern of a key of kind `GLOB`."""
        syntax, text = GlobSyntax(key.name[0]), key.name[2:]
        return cls(syntax, *json.loads(text)) if syntax is GlobSyntax.PATHLIB else cls(syntax, text)

    @classmethod
    def for_directory_tree(cls, directory: str) -> Self:
        """Return the pattern that matches everything below `directory`."""
        return cls(GlobSyntax.RECURSIVE_WITH_HIDDEN, os.path.join(glob.escape(directory), "**"))

    def to_key(self) -> InputKey:
        """Return the key of the input that stands for this pattern's matches."""
        is_pathlib = self.syntax is GlobSyntax.PATHLIB
        text = json.dumps([self.path, self.subpattern]) if is_pathlib else self.path
        return InputKey(InputKind.GLOB, f"{self.syntax} {text}")

    @property
    def text(self) -> str:
        """The pattern as a single path, as a user would write it."""
        if self.syntax is GlobSyntax.PATHLIB:
            return os.path.normpath(os.path.join(self.path, self.subpattern))
        return self.path

    def prepend_directory(self, directory: str | None) -> Self:
        """Return the equivalent of matching this pattern with `directory` as working directory."""
        if not directory:
            return self
        prefix = directory if self.syntax is GlobSyntax.PATHLIB else glob.escape(directory)
        return self._replace(path=os.path.join(prefix, self.path))


class FileDigests:
    """Computes the digests of paths that are relative to the working directory at its creation.

    Attributes:
        base_directory: That directory, with a trailing separator.
        stat_signatures: For each hashed path, a signature that identifies its contents.
    """

    def __init__(
        self, store: Store, show_progress: Callable[[str, float], None] | None = None
    ) -> None:
        """Use `store` as a cache. `show_progress` gets a slow file's path and fraction hashed."""
        self.base_directory = os.getcwd() + os.sep
        self.stat_signatures: dict[str, str] = {}
        self._store = store
        self._store_prefix = f"{store.root}{os.sep}"
        self._show_progress = show_progress

    def compute_file_digest(self, path: str) -> str:
        """Return the digest of the contents of `path`, or one of the `*_DIGEST` constants."""
        absolute_path = self.get_absolute_path(path)
        try:
            stat_result = unhooked_stat(absolute_path)
            if not stat.S_ISREG(stat_result.st_mode):
                is_directory = stat.S_ISDIR(stat_result.st_mode)
                return DIRECTORY_DIGEST if is_directory else SPECIAL_FILE_DIGEST
            size = stat_result.st_size
            if not size and path.endswith("-wal"):  # SQLite has one whenever a database is open.
                return MISSING_DIGEST
            signature = format_stat_signature(stat_result)
            if not (digest := _digest_cache.get(signature)):
                is_reliable = is_signature_reliable(stat_result)
                digest = _hash_small_file(absolute_path, size) or self._hash_large_file(
                    path, signature, size, is_reliable
                )
                if not is_reliable:
                    self.stat_signatures.pop(path, None)
                    return digest
                _digest_cache[signature] = digest
        except FileNotFoundError, NotADirectoryError, ValueError:
            return MISSING_DIGEST
        except OSError:
            return UNREADABLE_DIGEST
        self.stat_signatures[path] = signature
        return digest

    def compute_range_digest(self, path: str, start: int, end: int) -> str:
        """Return the digest of the bytes of `path` from offset `start` to offset `end`."""
        hasher = xxhash.xxh3_128()
        try:
            hash_file_range(hasher, self.get_absolute_path(path), start, end)
        except OSError:
            return MISSING_DIGEST
        return hasher.hexdigest()

    def compute_mtime_digest(self, path: str) -> str:
        """Return the modification time of `path` as a digest."""
        try:
            return str(os.stat(self.get_absolute_path(path)).st_mtime_ns)
        except OSError:
            return MISSING_DIGEST

    def compute_mode_digest(self, path: str) -> str:
        """Return the permission bits of `path` as a digest."""
        try:
            return f"{stat.S_IMODE(unhooked_stat(self.get_absolute_path(path)).st_mode):o}"
        except OSError, ValueError:
            return MISSING_DIGEST

    def compute_presence_digest(self, path: str) -> str:
        """Return whether `path` exists, as a digest."""
        return str(os.path.exists(self.get_absolute_path(path)))

    def compute_status_digest(self, key: InputKey) -> str:
        """Return the digest of a `key` of kind `FILE_STATUS`, `FILE_TIMES` or `TREE_STATUS`."""
        is_recursive = key.kind is InputKind.TREE_STATUS
        entries = self.iter_status_entries(key.name, is_recursive=is_recursive)
        has_times = key.kind is not InputKind.FILE_STATUS
        lines = [
            f"{name}/"
            if stat.S_ISDIR(result.st_mode)
            else f"{name} {result.st_size} {result.st_mode} {has_times and result.st_mtime_ns}"
            for name, result in (islice(entries, MAX_TREE_ENTRIES + 1) if is_recursive else entries)
        ]
        return compute_names_digest(lines) if lines else MISSING_DIGEST

    def iter_status_entries(
        self, path: str, *, is_recursive: bool
    ) -> Iterator[tuple[str, os.stat_result]]:
        """Yield the relative name and status of `path` and, for a directory, of its entries.

        Notebooks and hidden entries are left out, since Jupyter and other tools keep changing them.
        """
        root = self.get_absolute_path(path)
        with suppress(OSError, ValueError):
            yield "", unhooked_stat(root)
        worklist = [""]
        for directory in worklist:
            with suppress(OSError, ValueError), os.scandir(f"{root}/{directory}") as entries:
                for entry in entries:
                    is_skipped = entry.name.startswith(".") or entry.name.endswith(".ipynb")
                    if is_skipped or not self.is_listed(entry.path):
                        continue
                    if is_recursive and entry.is_dir(follow_symlinks=False):
                        worklist.append(f"{directory}{entry.name}/")
                    with suppress(OSError):  # It has been deleted, or is a broken link.
                        yield directory + entry.name, entry.stat()

    def compute_final_digest(self, key: InputKey) -> str:
        """Return the current digest of a `key` that `FileTracker.record_final_state` accepts."""
        match key.kind:
            case InputKind.GLOB:
                return compute_names_digest(self.list_matches(GlobPattern.from_key(key)))
            case InputKind.FILE_PRESENCE:
                return self.compute_presence_digest(key.name)
            case InputKind.MODIFICATION_TIME:
                return self.compute_mtime_digest(key.name)
            case _:
                return self.compute_status_digest(key)

    def compute_symlink_digest(self, path: str) -> str:
        """Return the digest of the target of the symbolic link `path`."""
        try:
            return compute_names_digest([os.readlink(self.get_absolute_path(path))])
        except OSError, ValueError:
            return MISSING_DIGEST

    def compute_listing_digest(self, directory: str) -> str:
        """Return the digest of the names in `directory`."""
        names = self.list_entries(directory)
        return MISSING_DIGEST if names is None else compute_names_digest(names)

    def list_entries(self, directory: str) -> list[str] | None:
        """Return the names in `directory`, with "/" after a subdirectory's; None on an error."""
        try:
            with os.scandir(self.get_absolute_path(directory)) as entries:
                return [
                    f"{entry.name}/" if entry.is_dir() else entry.name
                    for entry in entries
                    if self.is_listed(entry.path)
                ]
        except OSError:
            return None

    def list_matches(self, pattern: GlobPattern) -> list[str]:
        """Return the paths that `pattern` matches."""
        syntax = pattern.syntax
        if syntax is GlobSyntax.PATHLIB:
            directory = Path(self.get_absolute_path(pattern.path))
            paths = [
                os.path.join(pattern.path, match.relative_to(directory))
                for match in directory.glob(pattern.subpattern)
            ]
        else:
            paths = glob.glob(
                pattern.path,
                root_dir=self.base_directory,
                recursive=syntax in (GlobSyntax.RECURSIVE, GlobSyntax.RECURSIVE_WITH_HIDDEN),
                include_hidden=syntax
                in (GlobSyntax.PLAIN_WITH_HIDDEN, GlobSyntax.RECURSIVE_WITH_HIDDEN),
            )
        return [path for path in paths if self.is_listed(self.get_absolute_path(path))]

    def is_existing_path(self, text: str) -> bool:
        """Return whether `text`, which may be any string, is the path of something that exists."""
        try:
            path = os.path.expanduser(text) if text[:1] == "~" else text
            if not 0 < len(path) <= _MAX_PATH_LENGTH:
                return False
            return unhooked_access(self.get_absolute_path(path), os.F_OK)
        except ValueError:
            return False

    def get_absolute_path(self, path: str) -> str:
        """Return `path` joined to `base_directory`."""
        # This runs for every file that a cell opens, and `os.path.join` is slow.
        if os.name == "posix" and path[:1] != "/":
            return self.base_directory + path
        return os.path.join(self.base_directory, path)

    def is_trackable(self, absolute_path: str) -> bool:
        """Return whether `absolute_path` is outside the store and Python's and Jupyter's caches."""
        is_under_root = absolute_path.startswith(self._store_prefix)
        if is_under_root and self._store.contains_path(absolute_path):
            return False
        return _UNTRACKED_DIRECTORY_NAMES.isdisjoint(absolute_path.split(os.sep))

    def is_in_store(self, absolute_path: str) -> bool:
        """Return whether `absolute_path` is in a store's directory that holds no project."""
        prefix = self._store_prefix
        is_inside = f"{absolute_path}{os.sep}".startswith(prefix)
        return is_inside and not self.base_directory.startswith(prefix)

    def select_stat_signatures(self, inputs: Inputs) -> dict[str, str]:
        """Return the stat signatures of the files whose current digest is in `inputs`."""
        # A plain tuple equals a key, and is much faster to construct.
        digests = cast("dict[tuple[InputKind, str], str]", inputs)
        written_kind, read_kind = InputKind.WRITTEN_FILE, InputKind.FILE
        return {
            path: signature
            for path, signature in list(self.stat_signatures.items())
            # A file that is still being written has an empty digest.
            if digests.get((written_kind, path), (read_kind, path) in digests)
        }

    def is_listed(self, absolute_path: str) -> bool:
        """Return whether listings include `absolute_path`.

        They exclude the store's own directory, so that the first save changes no listing.
        """
        absolute_path = os.path.normpath(absolute_path)
        return absolute_path + os.sep != self._store_prefix and self.is_trackable(absolute_path)

    def _hash_large_file(self, path: str, signature: str, size: int, is_reliable: bool) -> str:
        if size < _MIN_STORED_DIGEST_BYTES:
            return self._hash_in_chunks(path, size)
        filename = make_safe_name(signature)
        cache_path = self._store.get_user_path(_STORED_DIGESTS_DIRECTORY, filename)
        with suppress(OSError):
            if len(digest := read_metadata(cache_path).decode(errors="replace")) == _DIGEST_LENGTH:
                return digest
        digest = self._hash_in_chunks(path, size)
        if is_reliable:
            with suppress(OSError):
                directory = self._store.ensure_user_directory(_STORED_DIGESTS_DIRECTORY)
                write_atomic(directory / cache_path.name, digest.encode())
        return digest

    def _hash_in_chunks(self, path: str, size: int) -> str:
        def show_progress(fraction: float) -> None:
            if self._show_progress:
                self._show_progress(path, fraction)

        hasher = xxhash.xxh3_128()
        buffer = memoryview(bytearray(_CHUNK_BYTES))
        report_progress = throttle_progress(show_progress)
        with open(self.get_absolute_path(path), "rb", buffering=0) as file:
            while byte_count := file.readinto(buffer):
                hasher.update(buffer[:byte_count])
                report_progress(file.tell() / max(size, 1))
        return hasher.hexdigest()


def hash_file_range(hasher: xxhash.xxh3_128, absolute_path: str, start: int, end: int) -> None:
    """Update `hasher` with the bytes of `absolute_path` from offset `start` to offset `end`."""
    with open(absolute_path, "rb") as file:
        file.seek(start)
        while chunk := file.read(min(_CHUNK_BYTES, end - file.tell())):
            hasher.update(chunk)


def cache_stored_digests(manifest: Manifest) -> None:
    """Cache the file digests in `manifest` by their stat signatures, to avoid hashing again."""
    inputs = manifest.inputs
    # A label ends with the name, so the keys of many files need not be constructed.
    written_prefix = InputKey(InputKind.WRITTEN_FILE, "").label
    read_prefix = InputKey(InputKind.FILE, "").label
    for path, signature in manifest.stat_signatures.items():
        if digest := inputs.get(written_prefix + path) or inputs.get(read_prefix + path):
            _digest_cache[signature] = digest


def get_cached_digest(signature: str) -> str | None:
    """Return the digest of the file that had the stat `signature`, if it was hashed."""
    return _digest_cache.get(signature)


def format_stat_signature(stat_result: os.stat_result) -> str:
    """Return the size, times and inode of `stat_result` as one string."""
    return (
        f"{stat_result.st_size} {stat_result.st_mtime_ns} "
        f"{stat_result.st_ctime_ns} {stat_result.st_ino}"
    )


def compute_names_digest(names: Iterable[str]) -> str:
    """Return a digest of `names` that does not depend on their order."""
    return xxhash.xxh3_128_hexdigest("\0".join(sorted(names)).encode(errors="surrogatepass"))


def _hash_small_file(absolute_path: str, size: int) -> str | None:
    """Hash a file with few system calls. Return None if it is large, or no longer has `size`."""
    if size >= _CHUNK_BYTES:
        return None
    descriptor = os.open(absolute_path, os.O_RDONLY | O_BINARY)
    try:
        data = os.read(descriptor, size + 1)
    finally:
        os.close(descriptor)
    return xxhash.xxh3_128_hexdigest(data) if len(data) == size else None
