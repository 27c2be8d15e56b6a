"""Marks: small files in a series' directory that record changes to its immutable checkpoints.

A checkpoint is pinned, trusted or found unusable through a file `ID.SUFFIX`. An invalidation is a
file `TIME.invalidated` that lists checkpoint ids, and `TIME.undone` cancels it.
"""

import hashlib
import json
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from nbcheckpoint.storage.filesystem import (
    format_timestamp,
    get_unique_time,
    parse_timestamp,
    write_atomic,
)
from nbcheckpoint.storage.limits import parse_json, read_metadata

INVALIDATION_PATTERN = re.compile(r"\d{1,20}\.(invalidated|undone)")
CHECKPOINT_ID_LENGTH = 10  # The name of a checkpoint's directory ends with its id.
_INDIVIDUAL_PIN_CONTENT = "version"
# The name for which an invalidation hides a step version if only some of its calls are invalid.
# No notebook has it, so the version stays valid.
CALLERS_NAME = "<callers>"


class MarkSuffix(StrEnum):
    """The file suffix of a mark on a single checkpoint."""

    DAMAGED = "damaged"  # contains the reason
    TRUSTED = "trusted"  # contains the user's signature of the manifest's digest
    PINNED = "pinned"
    BACKWARD = "backward"  # Later code has needed the autograd graph of one of its tensors.


@dataclass
class Invalidation:
    """The content of one invalidation mark."""

    ids: list[str]  # invalid for every notebook
    hidden_ids: list[str]  # checkpoints that other notebooks use; invalid only for `notebooks`
    notebooks: list[str]
    covers_unseen: bool = False  # also covers older versions that arrive later from a remote

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Build an invalidation from its stored `fields`. Older marks have no checksum.

        Raises:
            ValueError, LookupError, TypeError: `fields` is corrupt.
        """
        ids, hidden_ids, notebooks = ([*map(str, fields[key])] for key in ("ids", "hidden", "for"))
        content = {key: value for key, value in fields.items() if key != "checksum"}
        if "checksum" in fields and fields["checksum"] != _compute_checksum(content):
            raise ValueError("the invalidation does not match its checksum")
        return cls(ids, hidden_ids, notebooks, bool(fields.get("unseen")))

    def to_json(self) -> dict[str, Any]:
        """Return the fields under their stored names, with a checksum."""
        content = {
            "ids": self.ids,
            "hidden": self.hidden_ids,
            "for": self.notebooks,
            "unseen": self.covers_unseen,
        }
        return content | {"checksum": _compute_checksum(content)}


@dataclass
class Marks:
    """The marks of one series, as of one listing of its directories.

    Writing a mark does not update `paths`, and is not reported to the store's listener.
    """

    paths: dict[str, str]  # of all entries of the series, in every user directory, by name
    ensure_directory: Callable[[], Path]  # creates and returns the directory for new marks
    has_read_error: bool = False  # A mark has been treated as empty, because it was unreadable.

    @cached_property
    def invalidated_ids(self) -> set[str]:
        """The ids of the checkpoints that are invalid for every notebook."""
        return {
            checkpoint_id
            for invalidation in self._invalidations.values()
            for checkpoint_id in invalidation.ids
        }

    def get_hidden_ids(self, notebook: str) -> set[str]:
        """Return the ids of the checkpoints that are invalid only for `notebook`."""
        return {
            checkpoint_id
            for invalidation in self._invalidations.values()
            if notebook in invalidation.notebooks
            for checkpoint_id in invalidation.hidden_ids
        }

    def list_call_invalidations(self, version_id: str) -> list[str]:
        """Return the marks, oldest first, that record an invalidated call of `version_id`."""
        return sorted(
            name
            for name, invalidation in self._invalidations.items()
            if CALLERS_NAME in invalidation.notebooks and version_id in invalidation.hidden_ids
        )

    def invalidate(
        self,
        ids: Collection[str],
        hidden_ids: Collection[str],
        notebooks: Collection[str],
        *,
        covers_unseen: bool = False,
    ) -> None:
        """Durably write an invalidation. The parameters are the fields of `Invalidation`."""
        invalidation = Invalidation(list(ids), list(hidden_ids), list(notebooks), covers_unseen)
        name = f"{int(self.get_next_time() * 1e9)}.invalidated"
        self._write_mark(name, json.dumps(invalidation.to_json()), durable=True)

    def get_next_time(self) -> float:
        """Return the Unix time with which to name a new checkpoint or invalidation.

        It is later than every existing name, even one from a machine whose clock is ahead.
        """
        mark_times = (
            int(name.partition(".")[0]) / 1e9
            for name in self.paths
            if INVALIDATION_PATTERN.fullmatch(name)
        )
        newest_directory = max(self._list_checkpoint_directories(), default="")
        latest_time = max([parse_timestamp(newest_directory), *mark_times])
        return max(get_unique_time(), latest_time + 0.001)

    def undo_invalidation(self, ids: set[str], notebook: str = "") -> list[str]:
        """Cancel the last invalidation of any of `ids` for `notebook`; return its ids.

        One that `notebook` made takes precedence. What another notebook has invalidated since then
        stays invalid for that notebook only.
        """
        invalidations = sorted(
            self._invalidations.items(),
            key=lambda item: (notebook in item[1].notebooks, item[0]),
            reverse=True,
        )
        for name, invalidation in invalidations:
            hidden_ids = set[str]()
            if notebook in invalidation.notebooks:
                hidden_ids = ids.intersection(invalidation.hidden_ids)
            if hidden_ids or ids.intersection(invalidation.ids):
                self._narrow_invalidations(hidden_ids, notebook)
                self._cancel_invalidation(name)
                return invalidation.ids + sorted(hidden_ids)
        return []

    def list_obsolete_invalidations(self, present_ids: set[str]) -> list[str]:
        """Return the paths of invalidations that were undone or cover none of `present_ids`."""
        effective_times = {
            name.partition(".")[0]
            for name, invalidation in self._invalidations.items()
            if not present_ids.isdisjoint(invalidation.ids + invalidation.hidden_ids)
        }
        names = sorted(filter(INVALIDATION_PATTERN.fullmatch, self.paths))
        return [self.paths[name] for name in names if name.partition(".")[0] not in effective_times]

    def pin(self, checkpoint_id: str, *, is_individual: bool = False) -> None:
        """Durably exempt `checkpoint_id` from removal, by a pin that `is_individual` or not."""
        content = _INDIVIDUAL_PIN_CONTENT if is_individual else ""
        self._write_mark(f"{checkpoint_id}.pinned", content, durable=True)

    def has_individual_pin(self, checkpoint_id: str) -> bool:
        """Return whether `checkpoint_id` was pinned by its id, and not with its whole row."""
        return self._read_mark(f"{checkpoint_id}.pinned") == _INDIVIDUAL_PIN_CONTENT.encode()

    def read_corruption_reason(self, checkpoint_id: str) -> str | None:
        """Return why the checkpoint `checkpoint_id` was marked as corrupt; None if it was not."""
        return self._read_mark(f"{checkpoint_id}.damaged").decode(errors="replace") or None

    def mark_corrupt(self, checkpoint_id: str, reason: str) -> None:
        """Record that the checkpoint `checkpoint_id` is corrupt, and the `reason`."""
        self._write_mark(f"{checkpoint_id}.damaged", reason)

    def needs_autograd_graph(self, checkpoint_id: str) -> bool:
        """Return whether `mark_backward` has been called for the checkpoint `checkpoint_id`."""
        return f"{checkpoint_id}.backward" in self.paths

    def mark_backward(self, checkpoint_id: str) -> None:
        """Record that later code has backpropagated through a tensor of `checkpoint_id`."""
        with suppress(OSError):  # A read-only store must not make the backward pass fail.
            self._write_mark(f"{checkpoint_id}.backward", "")

    def read_countersignature(self, checkpoint_id: str) -> bytes:
        """Return the signature with which a user trusted `checkpoint_id`; empty if none did."""
        return self._read_mark(f"{checkpoint_id}.trusted")

    def write_countersignature(self, checkpoint_id: str, signature: str) -> None:
        """Store the user's `signature` of the manifest of the checkpoint `checkpoint_id`."""
        self._write_mark(f"{checkpoint_id}.trusted", signature)

    def remove_marks(self, checkpoint_id: str, *suffixes: MarkSuffix) -> None:
        """Delete the marks with `suffixes` on the checkpoint `checkpoint_id`, where they exist."""
        for suffix in suffixes:
            if path := self.paths.get(f"{checkpoint_id}.{suffix}"):
                Path(path).unlink(missing_ok=True)

    @cached_property
    def _invalidations(self) -> dict[str, Invalidation]:
        """The invalidations that have not been undone, by file name."""
        return {
            name: self._read_invalidation(name)
            for name in self.paths
            if name.endswith(".invalidated") and _get_undo_name(name) not in self.paths
        }

    def _narrow_invalidations(self, ids: set[str], notebook: str) -> None:
        """Limit to their own notebooks the invalidations of `ids` that `notebook` did not make."""
        for name, invalidation in self._invalidations.items():
            narrowed_ids = ids.intersection(invalidation.ids)
            if narrowed_ids and invalidation.notebooks and notebook not in invalidation.notebooks:
                self.invalidate(
                    sorted(set(invalidation.ids) - narrowed_ids),
                    sorted(narrowed_ids.union(invalidation.hidden_ids)),
                    invalidation.notebooks,
                )
                self._cancel_invalidation(name)

    def _cancel_invalidation(self, name: str) -> None:
        # Other machines may have a copy of the mark, and this file cancels it there.
        self._write_mark(_get_undo_name(name), "undone", durable=True)
        Path(self.paths[name]).unlink(missing_ok=True)  # A retention pass may have been faster.

    def _read_invalidation(self, name: str) -> Invalidation:
        try:
            invalidation = Invalidation.from_json(parse_json(self._read_mark(name)))
        except ValueError, LookupError, TypeError:
            # What a corrupt mark covered is unknown, so it covers every older checkpoint.
            return Invalidation(self._list_older_ids(name), [], [])
        if invalidation.covers_unseen:
            listed_ids = {*invalidation.ids, *invalidation.hidden_ids}
            invalidation.ids += sorted(set(self._list_older_ids(name)) - listed_ids)
        return invalidation

    def _list_older_ids(self, mark_name: str) -> list[str]:
        return [
            directory_name[-CHECKPOINT_ID_LENGTH:]
            for directory_name in self._list_checkpoint_directories()
            if _is_older_than_mark(directory_name, mark_name)
        ]

    def _list_checkpoint_directories(self) -> list[str]:
        # Only these names start with a timestamp, `YYYYMMDDT...`.
        return [name for name in self.paths if name[8:9] == "T"]

    def _read_mark(self, name: str) -> bytes:
        try:
            return read_metadata(self.paths[name]) if name in self.paths else b""
        except OSError:
            self.has_read_error = True
            return b""

    def _write_mark(self, name: str, text: str, *, durable: bool = False) -> None:
        write_atomic(self.ensure_directory() / name, text.encode(), durable=durable)


def _compute_checksum(content: Mapping[str, object]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _get_undo_name(mark_name: str) -> str:
    return mark_name.removesuffix(".invalidated") + ".undone"


def _is_older_than_mark(directory_name: str, mark_name: str) -> bool:
    nanoseconds = mark_name.partition(".")[0]
    return not nanoseconds.isdecimal() or directory_name < format_timestamp(int(nanoseconds) / 1e9)
