"""Lists the versions of a series, and skips the old results that cannot matter to a lookup.

A result's manifest is immutable, so an index can keep its key and its input digests under the name
of its directory. The index only excludes results. Each version that it does not exclude, or does
not have, is read and validated as usual, so it can cause neither a hit nor a deletion.
"""

import heapq
import os
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import TypedDict, cast

from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.filesystem import can_detect_new_entries, is_signature_reliable
from nbcheckpoint.storage.index_files import IndexFile
from nbcheckpoint.storage.marks import CHECKPOINT_ID_LENGTH
from nbcheckpoint.storage.signing import load_signers
from nbcheckpoint.storage.store import Store, open_versions
from nbcheckpoint.tracking.inputs import ALIASING_KEY, InputKey, parse_inputs, parse_keys
from nbcheckpoint.tracking.narrowing import remove_narrowed_variables
from nbcheckpoint.tracking.providers import get_required_module

MIN_SERIES_SIZE = 100  # in directory entries; a smaller series is read whole
RECENT_COUNT = 10  # This many of the newest entries are read before the index is.
MIN_NEW_RESULT_COUNT = 32  # The index is written when it lacks this many results.
_MAX_INDEXED_INPUTS = 64  # of each result; its further inputs exclude nothing

# The directory name of a result, and the digests of some of its inputs.
type InputDigests = tuple[str, tuple[str, ...]]
# Returns those results whose digests of the given inputs may equal the current ones.
type InputFilter = Callable[[list[InputKey], list[InputDigests]], list[InputDigests]]


class _Index(TypedDict):
    """The content of an index file."""

    results: dict[str, tuple[str, str]]  # the key and the run id, by directory name
    names_by_id: dict[str, str]  # by the ids that journals use: of the result, and of its run
    inputs: dict[str, dict[tuple[str, ...], list[InputDigests]]]  # by code digest and input labels


class SeriesListing:
    """One listing of `series` in `store`. All methods return versions newest first."""

    def __init__(self, store: Store, series: str) -> None:
        self._store = store
        self._series = series
        # A small series, which is never reused, is spared these system calls.
        was_large = any(listing._series == series for listing in _large_listing.copy())
        self._signatures = _read_signatures(store, series) if was_large else None
        self._marks = store.read_marks(series)
        self._signers = load_signers()
        if len(self._marks.paths) >= MIN_SERIES_SIZE:
            _large_listing.append(self)

    @staticmethod
    def reuse_or_create(store: Store, series: str) -> SeriesListing:
        """Return the last listing of `series` in `store` if that is current, or else a new one.

        This relies on the times of directories, so a search for a hit must not use it.
        """
        for listing in _large_listing.copy():
            if (
                (listing._store, listing._series) == (store, series)
                and listing._signatures
                and listing._signatures == _read_signatures(store, series)
                and can_detect_new_entries(store.get_user_path())
            ):
                return listing
        return SeriesListing(store, series)

    def iter_candidates(self, code_digest: str, filter_inputs: InputFilter) -> Iterator[Checkpoint]:
        """Yield the versions of `code_digest`, except old results that `filter_inputs` rejects."""
        recent_names = self._recent_names
        yield from self._open_versions(name for name in recent_names if code_digest in name)
        names = self._unindexed_names.copy()
        for labels, results in self._index["inputs"].get(code_digest, {}).items():
            names.update(name for name, _ in filter_inputs(parse_keys(labels), results))
        names.difference_update(recent_names)
        yield from self._open_versions(name for name in names if code_digest in name)

    def list_versions_for_miss(self, code_digest: str, notebook: str) -> list[Checkpoint]:
        """Return the versions that can explain a miss of `code_digest` in `notebook`, or resume it.

        Of the old results, these are the newest and the last used, of that code and of any, and
        those of the runs that have snapshots.
        """
        names = self._unindexed_names.union(self._recent_names)
        results = self._index["results"]
        if not results:
            return list(self._open_versions(names))
        summaries = (version.summary for version in self._open_versions(self._unindexed_names))
        if run_ids := {summary.run_id for summary in summaries if summary.is_unfinished}:
            names.update(name for name, (_, run_id) in results.items() if run_id in run_ids)
        same_code_names = {name for name in self._marks.paths if code_digest in name}
        names.add(max(same_code_names, default=""))
        entries = self._store.read_journal(notebook)
        for present_names in filter(None, (self._marks.paths, same_code_names)):
            used_names = (
                self._index["names_by_id"].get(entry.id, "") for entry in reversed(entries)
            )
            names.add(next(filter(present_names.__contains__, used_names), ""))
        return list(self._open_versions(names))

    def list_versions_for_key(self, key: str) -> list[Checkpoint]:
        """Return the versions except old results whose manifest has another key than `key`."""
        names = (name for name, result in self._index["results"].items() if result[0] == key)
        return list(self._open_versions(self._unindexed_names.union(names)))

    def update_index(self) -> None:
        """Add the trusted results to the index, if the series is large and enough are new."""
        present_names = self._marks.paths
        if len(present_names) < MIN_SERIES_SIZE:
            return
        new_results = [
            version
            for version in self._open_versions(self._unindexed_names)
            if not (version.load_error or version.summary.is_unfinished)
        ]
        if len(new_results) >= MIN_NEW_RESULT_COUNT:
            index = _extend_index(self._index, present_names, new_results)
            self._index_file.write_content(dict(index))

    @cached_property
    def _index_file(self) -> IndexFile:
        return IndexFile(self._store, "versions", self._series)

    @cached_property
    def _index(self) -> _Index:
        is_large = len(self._marks.paths) >= MIN_SERIES_SIZE
        if is_large and (content := self._index_file.read_content()):
            return cast("_Index", content)
        return _Index(results={}, names_by_id={}, inputs={})

    @cached_property
    def _recent_names(self) -> list[str]:
        return heapq.nlargest(RECENT_COUNT, self._marks.paths)

    @cached_property
    def _unindexed_names(self) -> set[str]:
        results = self._index["results"]
        return {name for name in self._marks.paths if name not in results}

    def _open_versions(self, names: Iterable[str]) -> Iterator[Checkpoint]:
        present_names = sorted(filter(self._marks.paths.__contains__, names), reverse=True)
        return open_versions(self._series, self._marks, self._signers, present_names)


_large_listing: deque[SeriesListing] = deque(maxlen=1)  # the last one, if there was any


def _read_signatures(store: Store, series: str) -> dict[str, tuple[int, int]] | None:
    """Return the inode and ctime of each directory of `series`, unless one has just changed."""
    signatures = {}
    for parent in store.list_series_parents():
        with suppress(OSError):
            stat_result = os.stat(os.path.join(parent, series))
            if not is_signature_reliable(stat_result):
                return None
            signatures[parent] = stat_result.st_ino, stat_result.st_ctime_ns
    return signatures


def _extend_index(
    index: _Index, present_names: Collection[str], new_results: list[Checkpoint]
) -> _Index:
    """Return `index` with only the results in `present_names`, and with `new_results` added."""
    results = {name: result for name, result in index["results"].items() if name in present_names}
    inputs: dict[str, dict[tuple[str, ...], list[InputDigests]]] = {}
    for code_digest, groups in index["inputs"].items():
        for labels, old_results in groups.items():
            if remaining := [result for result in old_results if result[0] in present_names]:
                inputs.setdefault(code_digest, {})[labels] = remaining
    for version in new_results:
        name, manifest = version.directory_name, version.manifest
        results[name] = manifest.key, manifest.run_id
        # The omitted inputs cannot be compared on their own, or not without an import.
        comparable_inputs = (
            (key.label, sys.intern(str(digest)))
            for key, digest in remove_narrowed_variables(parse_inputs(manifest.inputs)).items()
            if key != ALIASING_KEY and not get_required_module(key)
        )
        digests = dict(islice(comparable_inputs, _MAX_INDEXED_INPUTS))
        group = inputs.setdefault(version.code_digest, {}).setdefault(tuple(digests), [])
        group.append((name, tuple(digests.values())))
    names_by_id = {name[-CHECKPOINT_ID_LENGTH:]: name for name in results}
    names_by_id |= {run_id: name for name, (_, run_id) in results.items() if run_id}
    return _Index(results=results, names_by_id=names_by_id, inputs=inputs)
