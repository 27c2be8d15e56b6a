"""The search for byte strings in large buffers, with the SIMD searches of `ahocorasick_rs`."""

from collections.abc import Buffer, Iterable, Iterator
from functools import cached_property, lru_cache

lazy from ahocorasick_rs import BytesAhoCorasick, MatchKind

_MIN_NEEDLE_BYTES = 3
_MAX_PREFIX_BYTES = 12  # of each needle in the automaton, whose size grows with it
_BLOCK_BYTES = 1 << 20  # It limits the length of a list of matches.
# Up to this many needles times bytes, `bytes.find` is faster than building an automaton.
_MAX_SEPARATE_SEARCH_COST = 500_000
_MAX_BUILTIN_SEARCH_BYTES = 32_000  # less than a frame of a pickle, which has many

type _Match = tuple[int, bytes]


class SubstringSearch:
    """An index of `needles`, each of which must have at least 3 bytes."""

    def __init__(self, needles: Iterable[bytes]) -> None:
        self._needles = set(needles)
        lengths = set(map(len, self._needles))
        self._max_length = max(lengths, default=0)
        self._key_length = min({_MAX_PREFIX_BYTES, *lengths})
        if self._key_length < _MIN_NEEDLE_BYTES:
            raise ValueError(f"needles must have {_MIN_NEEDLE_BYTES} bytes, got {min(lengths)}")

    def iter_matches(self, data: Buffer) -> Iterator[_Match]:
        """Yield the offset and the needle of each occurrence in `data`, in no particular order."""
        view = memoryview(data).cast("B")
        is_small = (
            len(view) <= _MAX_BUILTIN_SEARCH_BYTES
            and len(self._needles) * len(view) <= _MAX_SEPARATE_SEARCH_COST
        )
        search = self._search_separately if is_small else self._search_together
        for start in range(0, len(view), _BLOCK_BYTES):
            for offset, needle in search(view[start : start + _BLOCK_BYTES + self._max_length]):
                if offset < _BLOCK_BYTES:
                    yield start + offset, needle

    def _search_separately(self, view: memoryview) -> Iterator[_Match]:
        block = view.tobytes()
        for needle in self._needles:
            offset = -1
            while (offset := block.find(needle, offset + 1)) >= 0:
                yield offset, needle

    def _search_together(self, view: memoryview) -> Iterator[_Match]:
        """Test each offset within the automaton's matches, which omit overlapping occurrences."""
        lengths = self._lengths
        for _, start, end in self._automaton.find_matches_as_indexes(view):
            window = view[start : end + self._max_length].tobytes()
            for offset in range(end - start):
                for length in lengths.get(window[offset : offset + self._key_length], ()):
                    needle = window[offset : offset + length]
                    if len(needle) == length and needle in self._needles:
                        yield start + offset, needle

    @cached_property
    def _lengths(self) -> dict[bytes, set[int]]:
        """The lengths of the needles, by their first `_key_length` bytes."""
        lengths: dict[bytes, set[int]] = {}
        for needle in self._needles:
            lengths.setdefault(needle[: self._key_length], set()).add(len(needle))
        return lengths

    @cached_property
    def _automaton(self) -> BytesAhoCorasick:
        """A search for the needles' prefixes. Only a leftmost search uses SIMD instructions."""
        prefixes = sorted({needle[:_MAX_PREFIX_BYTES] for needle in self._needles})
        return BytesAhoCorasick(prefixes, MatchKind.LeftmostFirst)


def contains_substring(data: bytes | memoryview, needle: bytes) -> bool:
    """Return whether the bytes `data` contain `needle`, ten times as fast as `in` if large."""
    if len(data) <= _MAX_BUILTIN_SEARCH_BYTES:
        return needle in bytes(data)
    find_matches = _compile_needle(needle).find_matches_as_indexes
    view = memoryview(data)
    return any(
        find_matches(view[start : start + _BLOCK_BYTES + len(needle)])
        for start in range(0, len(view), _BLOCK_BYTES)
    )


@lru_cache(maxsize=256)
def _compile_needle(needle: bytes) -> BytesAhoCorasick:
    return BytesAhoCorasick([needle], MatchKind.LeftmostFirst)
