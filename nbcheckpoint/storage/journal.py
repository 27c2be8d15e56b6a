"""Journals: one append-only file per notebook, with a line for each save or hit."""

import heapq
import json
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

from nbcheckpoint.storage.filesystem import (
    SAFE_NAME_PATTERN,
    fsync_paths,
    make_safe_name,
    replace_file,
)
from nbcheckpoint.storage.limits import METADATA_LIMIT, FileLimitError, read_limited, read_metadata

JOURNAL_FILENAME_PATTERN = re.compile(rf"{SAFE_NAME_PATTERN.pattern}\.jsonl")
# From this size up, appending compacts a journal. `compact_journal` acts from 1/16 of it.
_COMPACTION_THRESHOLD_BYTES = 128 * 1024
_MAX_RETAINED_FRACTION = 0.75  # A compaction that would retain more entries is skipped.
_MAX_APPEND_ATTEMPTS = 3
_MAX_LINE_BYTES = 64 * 1024  # A longer line is malformed.
_VALUES_PER_ENTRY = 6  # as `FileLimit` counts them
_PARSE_ERRORS = (ValueError, TypeError, OverflowError, RecursionError)


class JournalEntry(NamedTuple):
    """One save or hit. Entries sort by time."""

    time: float
    notebook: str
    series: str
    id: str  # of the checkpoint; or of the run, for snapshots and autosaves
    cell_id: str  # empty if the front end sent none

    @property
    def is_reset(self) -> bool:
        """Whether this entry records that the notebook's name was vacated. It starts a journal."""
        return not self.series

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> Self:
        """Build an entry from the stored array `fields`; raise `ValueError` or `TypeError`."""
        time, notebook, series, checkpoint_id, cell_id = fields
        values = float(time), str(notebook), str(series), str(checkpoint_id), str(cell_id)
        return tuple.__new__(cls, values)  # The generated `__new__` is a Python function.

    def to_json(self) -> list[float | str]:
        """Return the array that is stored for this entry."""
        return [self.time, self.notebook, self.series, self.id, self.cell_id]


@dataclass
class _ParseCache:
    """The last content read from a journal, with its entries: one value, as threads share it."""

    content_and_entries: tuple[bytes, tuple[JournalEntry, ...]] = (b"", ())


def get_journal_filename(notebook: str) -> str:
    """Return the file name of the journal of `notebook`."""
    return f"{make_safe_name(notebook)}.jsonl"


def encode_entry(entry: JournalEntry) -> bytes:
    """Return the line for `entry`. The newline comes first, so a torn line corrupts no other."""
    return b"\n" + json.dumps(entry.to_json()).encode()


def parse_entries(data: bytes) -> tuple[JournalEntry, ...]:
    """Return the entries in the journal content `data`, skipping malformed lines."""
    lines = data.lstrip().splitlines()
    with suppress(*_PARSE_ERRORS):  # One parse of all lines is several times faster.
        return tuple(map(JournalEntry.from_json, json.loads(b"[%b]" % b",".join(lines))))
    entries = []
    for line in lines:
        with suppress(*_PARSE_ERRORS):
            entries.append(JournalEntry.from_json(json.loads(line)))
    return tuple(entries)


def read_entries(path: Path) -> tuple[JournalEntry, ...]:
    """Return the entries of the journal at `path`, or none if it cannot be read.

    Only the lines that were appended since the last call are parsed.
    """
    try:
        data = read_metadata(path)
    except OSError:
        return ()
    cache = _get_parse_cache(path)
    parsed_data, entries = cache.content_and_entries
    offset = len(parsed_data)
    if not data.startswith(parsed_data) or data[offset : offset + 1] not in (b"", b"\n"):
        offset = 0
        entries = ()
    entries += parse_entries(data[offset:])
    cache.content_and_entries = data, entries
    return entries


def merge_journals(
    local_journals: list[tuple[JournalEntry, ...]],
    downloaded_journals: list[tuple[JournalEntry, ...]],
) -> list[JournalEntry]:
    """Merge the non-empty journals of several users and machines, oldest entry first.

    A journal that starts with a reset hides the older entries of its notebook in the others. A
    reset in `downloaded_journals` does not apply to `local_journals`: stores that share a remote
    may have different notebooks of one name, and a notebook that moves between them keeps its name.
    """
    journals = [
        *_apply_resets(local_journals, local_journals),
        *_apply_resets(downloaded_journals, [*local_journals, *downloaded_journals]),
    ]
    # Unlike sorting, merging keeps the order within a journal if the clock was set back.
    return list(journals[0] if len(journals) == 1 else heapq.merge(*journals))


def _apply_resets(
    journals: list[tuple[JournalEntry, ...]], resetting_journals: list[tuple[JournalEntry, ...]]
) -> Iterator[Sequence[JournalEntry]]:
    """Yield the entries of each of `journals` that no reset in `resetting_journals` hides."""
    reset_times = {
        first.notebook: first.time
        for first in sorted(entries[0] for entries in resetting_journals)
        if first.is_reset
    }
    for entries in journals:
        reset_time = reset_times.get(entries[0].notebook)
        if reset_time is None:
            yield entries
        elif entries[0].is_reset and entries[0].time == reset_time:
            yield entries[1:]
        else:
            yield [entry for entry in entries if entry.time > reset_time]


def append_entries(directory: Path, entries: Iterable[JournalEntry]) -> None:
    """Append each of `entries` to its notebook's journal in `directory`."""
    for entry in entries:
        path = directory / get_journal_filename(entry.notebook)
        line = encode_entry(entry)
        size = _append_lines(path, line)
        # Compacting whenever the size doubles has a constant amortized cost per line.
        has_doubled = size.bit_length() > (size - len(line)).bit_length()
        if size >= _COMPACTION_THRESHOLD_BYTES and has_doubled:
            compact_journal(path, lambda _: True)


def take_entries(path: Path) -> tuple[JournalEntry, ...]:
    """Delete the journal at `path` and return its entries. A concurrent append starts a new one.

    Raises:
        OSError: The journal cannot be read. It has been renamed, but not deleted.
    """
    taken_path = path.with_suffix(f".{secrets.token_hex(4)}.taken")
    try:
        replace_file(path, taken_path)
    except FileNotFoundError:
        return ()
    entries = parse_entries(read_limited(taken_path, METADATA_LIMIT))
    taken_path.unlink()
    return entries


def compact_journal(path: Path, should_keep: Callable[[JournalEntry], bool]) -> None:
    """Rewrite the journal at `path` with only the last entry for each checkpoint and cell.

    Entries that `should_keep` rejects are dropped. Nothing happens if little would be saved, or
    if an `OSError` occurs.
    """
    with suppress(OSError):
        if path.stat().st_size < _COMPACTION_THRESHOLD_BYTES // 16:
            return
        entries = read_entries(path)
        if len(_select_last_entries(entries, should_keep)) < _MAX_RETAINED_FRACTION * len(entries):
            rewrite_journal(path, should_keep)


def rewrite_journal(path: Path, should_keep: Callable[[JournalEntry], bool]) -> None:
    """Compact the journal at `path` with `should_keep`, even if it is too large to be read whole.

    Raises:
        OSError: The journal is unchanged, because of an I/O error or a concurrent compaction, or
            because the result would exceed the limit too.
    """
    # Creating this file exclusively serves as a lock: one process compacts a journal at a time.
    temporary_path = path.with_name(f".{path.stem[-12:]}.tmp")
    last_line = b""

    def iter_entries() -> Iterator[JournalEntry]:
        nonlocal last_line
        while line := old_file.readline(_MAX_LINE_BYTES):
            last_line = line
            yield from parse_entries(line)
            if not line.endswith(b"\n") and len(line) < _MAX_LINE_BYTES:
                return  # The rest of this line may be appended at any time.

    with open(temporary_path, "xb") as new_file, ExitStack() as on_failure:
        on_failure.callback(temporary_path.unlink)
        with open(path, "rb") as old_file:
            retained = _select_last_entries(iter_entries(), should_keep)
            new_file.writelines(map(encode_entry, retained))
            new_file.close()
            fsync_paths(temporary_path)
            if os.name == "nt":  # Windows cannot replace an open file.
                old_file.close()
            temporary_path.replace(path)
            on_failure.pop_all()
            if not old_file.closed and (late_lines := old_file.read()):
                if not late_lines.startswith(b"\n"):  # The reading ended in the middle of a line.
                    late_lines = b"\n" + last_line.rpartition(b"\n")[2] + late_lines
                _append_lines(path, late_lines)


def _select_last_entries(
    entries: Iterable[JournalEntry], should_keep: Callable[[JournalEntry], bool]
) -> list[JournalEntry]:
    """Return the entries that a compaction keeps; raise `FileLimitError` if they are too many."""
    max_count = METADATA_LIMIT.max_value_count // _VALUES_PER_ENTRY
    last_entries: dict[tuple[str, str], JournalEntry] = {}
    for entry in entries:
        if entry.is_reset or should_keep(entry):
            last_entries.pop((entry.id, entry.cell_id), None)
            last_entries[entry.id, entry.cell_id] = entry
            if len(last_entries) > max_count:
                raise FileLimitError(
                    f"the journal of {entry.notebook} has more than {max_count:,} distinct entries"
                )
    return list(last_entries.values())


def _append_lines(path: Path, lines: bytes) -> int:
    """Append `lines` to `path`, again if it was replaced meanwhile; return its new size."""
    for _ in range(_MAX_APPEND_ATTEMPTS):
        with open(path, "ab") as file:
            file.write(lines)
            file.flush()
            stat_result = os.fstat(file.fileno())
        with suppress(FileNotFoundError):
            if os.stat(path).st_ino != stat_result.st_ino:
                continue
        break
    return stat_result.st_size


@lru_cache(maxsize=256)
def _get_parse_cache(path: Path) -> _ParseCache:
    return _ParseCache()
