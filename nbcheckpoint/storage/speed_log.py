"""The log of which unmarked cells were slow. It only decides whether a cell is tracked."""

from contextlib import suppress

from nbcheckpoint.storage.filesystem import write_atomic
from nbcheckpoint.storage.limits import read_metadata
from nbcheckpoint.storage.store import Store

_FILENAME = "cell-speeds.log"
_MAX_LINE_COUNT = 20_000  # A longer log is reduced to its most recent keys when it is opened.
_SLOW_LABEL = "slow"
_FAST_LABEL = "fast"


class SpeedLog:
    """The log of `store`, read once. If the file is unwritable, entries are kept in memory."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._labels: dict[str, str] = {}  # by key, least recently written first
        with suppress(OSError):
            path = store.get_user_path(_FILENAME)
            lines = read_metadata(path).decode("ascii", "replace").splitlines()
            for key, _, label in (line.partition(" ") for line in lines):
                self._labels.pop(key, None)
                self._labels[key] = label
            if len(lines) > _MAX_LINE_COUNT:
                entries = list(self._labels.items())[-_MAX_LINE_COUNT // 2 :]
                write_atomic(path, b"".join(_encode_entry(*entry) for entry in entries))

    def is_slow(self, key: str) -> bool:
        """Return whether the last run with `key` was slow."""
        return self._labels.get(key) == _SLOW_LABEL

    def is_fast(self, key: str) -> bool:
        """Return whether the last run with `key` was fast."""
        return self._labels.get(key) == _FAST_LABEL

    def record_speed(self, key: str, *, is_slow: bool) -> None:
        """Record whether the run with the hexadecimal `key` `is_slow`."""
        label = _SLOW_LABEL if is_slow else _FAST_LABEL
        if self._labels.get(key) != label:
            self._labels[key] = label
            with (
                suppress(OSError),
                open(self.store.ensure_user_directory() / _FILENAME, "ab") as file,
            ):
                file.write(_encode_entry(key, label))


def _encode_entry(key: str, label: str) -> bytes:
    """Return a line of the log. The newline comes first, so a torn line corrupts no other."""
    return f"\n{key} {label}".encode()
