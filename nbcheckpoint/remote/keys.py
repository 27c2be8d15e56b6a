"""The keys of the objects in a remote, which `docs/remotes.md` lists.

An object is downloaded or deleted only if its name matches one of the patterns here. This protects
unrelated files in the remote, and prevents a listed name from escaping the local store.
"""

import re
from collections.abc import Iterable, Iterator

from nbcheckpoint.errors import DamagedError
from nbcheckpoint.remote.backends.base import Listing
from nbcheckpoint.storage import journal, marks
from nbcheckpoint.storage.checkpoint import DIRECTORY_NAME_PATTERN
from nbcheckpoint.storage.checksums import FileEntry
from nbcheckpoint.storage.limits import MANIFEST_LIMIT
from nbcheckpoint.storage.manifest import Manifest

# A file is transferred in segments. Their size bounds memory use and the cost of a retry.
SEGMENT_BYTES = 16 << 20
# A pack is transferred in blocks. When it grows, only the last block is uploaded again.
BLOCK_BYTES = 512 << 10
# The size limit for a manifest, a mark or a journal.
MAX_METADATA_BYTES = MANIFEST_LIMIT.max_bytes

CHECKPOINTS_PREFIX = "checkpoints"
DATA_PREFIX = "data"
CALLS_PREFIX = "calls"
JOURNALS_PREFIX = "notebooks"

# The first group of each pattern is the part that `match_names` returns.
SERIES_PATTERN = re.compile(r"(\w[\w.-]{0,99})", re.ASCII)
MANIFEST_PATTERN = re.compile(rf"({DIRECTORY_NAME_PATTERN.pattern})\.json", re.ASCII)
DRAFT_PATTERN = re.compile(rf"({DIRECTORY_NAME_PATTERN.pattern})\.draft", re.ASCII)
INVALIDATION_PATTERN = re.compile(f"({marks.INVALIDATION_PATTERN.pattern})", re.ASCII)
PIN_PATTERN = re.compile(r"([0-9a-f]{10}\.pinned)")
EPOCH_PATTERN = re.compile(r"([0-9a-f]{16}\.epoch)")
SEGMENT_PATTERN = re.compile(r"((?:sha256|xxh3)-[0-9a-f]{32,64}-\d+\.\d+)", re.ASCII)
PACK_PATTERN = re.compile(r"(\w[\w.-]{0,99}\.pack)", re.ASCII)
BLOCK_PATTERN = re.compile(rf"{PACK_PATTERN.pattern}\.\d+", re.ASCII)
JOURNAL_PATTERN = re.compile(f"({journal.JOURNAL_FILENAME_PATTERN.pattern})")
JOURNAL_COPY_PATTERN = re.compile(rf"{JOURNAL_PATTERN.pattern}/m-[0-9a-f]{{12}}", re.ASCII)


def match_names(pattern: re.Pattern[str], names: Iterable[str]) -> set[str]:
    """Return the first group of `pattern` for each of `names` that it matches in full."""
    return {match[1] for name in names if (match := pattern.fullmatch(name))}


def is_mark_key(key: str) -> bool:
    """Return whether `key` is that of an invalidation, its reversal, a pin or an epoch."""
    name = key.rpartition("/")[2]
    patterns = (INVALIDATION_PATTERN, PIN_PATTERN, EPOCH_PATTERN)
    return any(pattern.fullmatch(name) for pattern in patterns)


def can_hold_invalidation(key: str) -> bool:
    """Return whether `key` is that of an invalidation, or of a block that may hold a tombstone."""
    name = key.rpartition("/")[2]
    return bool(INVALIDATION_PATTERN.fullmatch(name) or BLOCK_PATTERN.fullmatch(name))


def is_listed_after_eviction(key: str) -> bool:
    """Return whether `key` can hold an invalidation, or is that of an epoch, which has no data."""
    return can_hold_invalidation(key) or bool(EPOCH_PATTERN.fullmatch(key.rpartition("/")[2]))


def get_series_prefix(series: str) -> str:
    """Return the key prefix of the manifests, drafts and marks of `series`."""
    return f"{CHECKPOINTS_PREFIX}/{series}"


def get_data_prefix(series: str) -> str:
    """Return the key prefix of the segments of `series`."""
    return f"{DATA_PREFIX}/{series}"


def get_calls_prefix(series: str, step_name: str) -> str:
    """Return the key prefix of the calls of the step version in the directory `step_name`."""
    return f"{CALLS_PREFIX}/{series}/{step_name}"


def get_epoch(series_listing: Listing) -> str:
    """Return the name of the epoch object in `series_listing`, or "" if there is none.

    The first upload of a series creates this object and nothing deletes it, so a new or missing
    epoch means that the remote lost the series. If two machines each create one, the name that
    sorts first is used.
    """
    return min(match_names(EPOCH_PATTERN, series_listing), default="")


def iter_segments(entry: FileEntry) -> Iterator[tuple[str, int]]:
    """Yield the name and length of each segment of the file that `entry` describes.

    The names depend only on the size and the checksum, so identical files share their segments.

    Raises:
        DamagedError: `entry` does not produce a valid segment name.
    """
    size, _ = entry
    content_id = _get_content_id(entry)
    if not SEGMENT_PATTERN.fullmatch(f"{content_id}.0"):
        raise DamagedError("its manifest is malformed")
    for index, offset in enumerate(range(0, size, SEGMENT_BYTES)):
        yield f"{content_id}.{index}", min(SEGMENT_BYTES, size - offset)


def has_all_segments(entry: FileEntry, listing: Listing) -> bool:
    """Return whether `listing` has every segment of `entry`, each with the expected length."""
    return all(listing.get(name) == length for name, length in iter_segments(entry))


def get_content_ids(manifest: Manifest) -> set[str]:
    """Return the part before the dot of the name of each segment that `manifest` references."""
    return set(map(_get_content_id, manifest.files.values()))


def _get_content_id(entry: FileEntry) -> str:
    size, checksum = entry
    return f"{checksum.replace(':', '-')}-{size}"
