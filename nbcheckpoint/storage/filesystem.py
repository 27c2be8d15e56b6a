"""File names and file operations that behave the same on every supported file system."""

import errno
import hashlib
import os
import re
import secrets
import sys
import time
import unicodedata
from collections.abc import Buffer, Iterable, Iterator
from datetime import UTC, datetime
from functools import lru_cache
from itertools import count
from pathlib import Path
lazy import fcntl

SAFE_NAME_PATTERN = re.compile(r"[a-z0-9_]+-[0-9a-f]{12}")
TEMPORARY_NAME_PATTERN = re.compile(r"\.[0-9a-f]{8,12}\.tmp")
O_BINARY = getattr(os, "O_BINARY", 0)

# The directory belongs to another user, or its file system cannot fsync directories.
_IGNORED_FSYNC_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EINVAL, errno.ENOTSUP)
# The coarsest resolution of a file system's timestamps.
_CTIME_RESOLUTION_SECONDS = 2
_FINE_CLOCK_TICK_NS = 20_000_000
_COARSE_CLOCK_TICK_NS = 2_000_000_000  # assumed if a timestamp is a whole second
_REPLACE_RETRY_DELAYS_SECONDS = (0.01, 0.05, 0.25)


@lru_cache(maxsize=1024)
def make_safe_name(text: str, *qualifiers: str) -> str:
    """Return a file name that is unique to `text` and `qualifiers`.

    The name is valid and unique on case-insensitive file systems too, and is never a reserved
    name such as `CON`. It starts with a readable part of `text`.
    """
    ascii_text = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode().lower()
    prefix = re.sub(r"[^a-z0-9]+", "_", ascii_text)[:24].strip("_") or "x"
    identity = "\0".join((text, *qualifiers)).encode(errors="surrogatepass")
    return f"{prefix}-{hashlib.sha256(identity).hexdigest()[:12]}"


def get_unique_time() -> float:
    """Return the Unix time, plus 2 microseconds for each earlier call in the same clock tick.

    Checkpoints and marks are ordered by this time, and the Windows clock ticks only every 16 ms.
    """
    tick = time.time()
    return tick + 2e-6 * next(_get_tick_counter(tick))


@lru_cache(maxsize=4)
def _get_tick_counter(tick: float) -> Iterator[int]:
    return count()


def format_timestamp(unix_time: float) -> str:
    """Format `unix_time` as a file name prefix that sorts chronologically."""
    return datetime.fromtimestamp(unix_time, UTC).strftime("%Y%m%dT%H%M%S%f")


def parse_timestamp(name: str) -> float:
    """Return the Unix time of the `format_timestamp` prefix of `name`, or 0 if it has none."""
    try:
        return datetime.fromisoformat(f"{name[:15]}.{name[15:21]}Z").timestamp()
    except ValueError:
        return 0.0


def list_directory(directory: Path | str) -> list[str]:
    """Return the names in `directory`, or an empty list if it is missing or access is denied."""
    try:
        return os.listdir(directory)
    except FileNotFoundError, NotADirectoryError, PermissionError:
        return []


def walk_files(directory: Path | str) -> Iterator[str]:
    """Yield the path of each file in `directory` and its subdirectories."""
    return (os.path.join(parent, name) for parent, _, names in os.walk(directory) for name in names)


def is_older_than(path: Path | str, seconds: float) -> bool:
    """Return whether `path` exists and was last modified more than `seconds` ago."""
    try:
        return time.time() - os.lstat(path).st_mtime > seconds
    except OSError:
        return False


def is_signature_reliable(stat_result: os.stat_result) -> bool:
    """Return whether any later write must change the signature of `stat_result`.

    A write within the same tick of the file system's clock would leave its times unchanged.
    """
    if os.name == "nt":  # `st_ctime` is the creation time, so a copy can keep a signature.
        return False
    changed_ns = max(stat_result.st_ctime_ns, stat_result.st_mtime_ns)
    tick_ns = _FINE_CLOCK_TICK_NS if changed_ns % 1_000_000_000 else _COARSE_CLOCK_TICK_NS
    return bool(stat_result.st_ino) and abs(time.time_ns() - changed_ns) > tick_ns


def can_detect_new_entries(directory: Path) -> bool:
    """Return whether a file can be created in `directory`, and that changes its ctime.

    A mounted object store, for example, has no times for its directories.
    """
    path = _make_temporary_path(directory)
    try:
        earlier_ctime_ns = os.stat(directory).st_ctime_ns
        path.touch()
        path.unlink()
        return os.stat(directory).st_ctime_ns != earlier_ctime_ns
    except OSError:
        return False


def read_small_file(path: str, size: int) -> bytes:
    """Return the content of `path`; if it has `size` bytes, in half the time that `open` takes."""
    descriptor = os.open(path, os.O_RDONLY | O_BINARY)
    try:
        data = os.read(descriptor, size + 1)
        while len(data) != size and (chunk := os.read(descriptor, 1 << 20)):
            data += chunk
        return data
    finally:
        os.close(descriptor)


def read_range(path: Path | str, offset: int, length: int) -> bytes:
    """Return up to `length` bytes of `path`, starting at `offset`."""
    with open(path, "rb") as file:
        file.seek(offset)
        return file.read(length)


def write_atomic(path: Path, data: Buffer, *, durable: bool = False) -> None:
    """Write `data` to `path`, so that a reader sees all of it or none of it.

    Args:
        durable: Also fsync the file and its directories, so that it survives a power failure.
    """
    temporary_path = _make_temporary_path(path.parent)
    try:
        temporary_path.write_bytes(data)
        if durable:
            _fsync_path(temporary_path)
        replace_file(temporary_path, path)
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise
    if durable:
        _fsync_parents([path])


def replace_file(source: Path, target: Path) -> None:
    """Rename `source` to `target`, with retries: a Windows virus scanner may lock a new file."""
    for delay in _REPLACE_RETRY_DELAYS_SECONDS:
        try:
            source.replace(target)
            return
        except PermissionError:
            time.sleep(delay)
    source.replace(target)


def fsync_paths(*paths: Path) -> None:
    """Make the files at `paths` survive a power failure: fsync them and all their ancestors."""
    for path in paths:
        _fsync_path(path)
    _fsync_parents(paths)


def _make_temporary_path(directory: Path) -> Path:
    return directory / f".{secrets.token_hex(4)}.tmp"


def _fsync_parents(paths: Iterable[Path]) -> None:
    directories = {directory for path in paths for directory in path.absolute().parents}
    for directory in sorted(directories, reverse=True):
        stat_result = os.stat(directory)
        # An equal ctime proves that a directory is unchanged only once that clock tick is over.
        is_ctime_reliable = time.time() - stat_result.st_ctime > _CTIME_RESOLUTION_SECONDS
        try:
            if is_ctime_reliable:
                _fsync_once(directory, stat_result.st_ino, stat_result.st_ctime_ns)
            else:
                _fsync_path(directory)
        except OSError as error:
            if error.errno not in _IGNORED_FSYNC_ERRNOS:
                raise


@lru_cache(maxsize=256)
def _fsync_once(directory: Path, *stat_signature: int) -> None:
    _fsync_path(directory)


def _fsync_path(path: Path) -> None:
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin" and path.is_dir():
            # On macOS, fsync stops at the drive's cache. This flushes the cache, for all files.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)
