"""Numbering of equal calls whose results may differ, such as random samples.

Such a call is stored with an `OCCURRENCE` input that names its *group*: a digest of the inputs of
the first of the equal calls. The first call is stored under the key of its arguments, and each
later one under a key that also covers the group and its index. A call also lists the occurrences
that its nested calls used, so that its hit can claim them.
"""

import threading
from dataclasses import dataclass
from functools import lru_cache

import xxhash

from nbcheckpoint.background import register_exit_handler, register_fork_lock, register_fork_reset
from nbcheckpoint.cache.context import compute_json_digest
from nbcheckpoint.cache.occurrences import (
    OccurrenceRegistry,
    format_occurrence,
    get_occurrence_registry,
    remove_worker_claims,
)
from nbcheckpoint.storage.manifest import Manifest
from nbcheckpoint.tracking.call_tracker import get_call_chain
from nbcheckpoint.tracking.inputs import TRUE_DIGEST, InputKey, InputKind, Inputs
from nbcheckpoint.tracking.process import KEYBOARD_RESOURCE, NETWORK_RESOURCE, SUBPROCESS_RESOURCE
from nbcheckpoint.tracking.random_state import UNSEEDED_DIGEST
from nbcheckpoint.tracking.tracker import Dependencies

# The input of a nondeterministic call until it is stored, when its group becomes known.
UNGROUPED_KEY = InputKey(InputKind.OCCURRENCE, "")

_NONDETERMINISTIC_RESOURCES = frozenset({NETWORK_RESOURCE, SUBPROCESS_RESOURCE, KEYBOARD_RESOURCE})
_GROUP_PREFIX = InputKey(InputKind.OCCURRENCE, "group ").label
_NESTED_PREFIX = InputKey(InputKind.OCCURRENCE, "nested ").label
# These inputs differ between equal calls.
_PER_CALL_PREFIXES = tuple(
    InputKey(kind, "").label
    for kind in (InputKind.OCCURRENCE, InputKind.APPENDED_RANGE, InputKind.EXPIRY)
)
_GROUP_LENGTH = 16  # hexadecimal digits


@dataclass(slots=True)
class _FirstCalls:
    """Equal calls that overlap, and that found no stored first call."""

    started_count: int = 0
    running_count: int = 0
    group: str = ""  # set by the first that is stored


# By registry, series and the key of the arguments.
_first_calls: dict[tuple[OccurrenceRegistry, str, bytes], _FirstCalls] = {}
_lock = threading.Lock()
register_fork_lock(_lock)
register_fork_reset(_first_calls.clear)
remove_worker_claims()  # A killed process may have had the same id.
register_exit_handler(remove_worker_claims)


class CallOccurrence:
    """The position of one call among the equal calls in the running cell or script.

    Call `record_use` if the call is restored. Otherwise call `assign_key` before storing it, and
    `close` whether or not it is stored.

    Args:
        series: The series of the step.
        arguments_key: The digest of the call's arguments.
        group: The group of the stored first call, or an empty string if there is none.
        is_numbered: False for a step whose equal calls are merged.
    """

    __slots__ = (
        *("_arguments_key", "_first_calls", "_group", "_has_claim", "_index", "_is_numbered"),
        *("_registry", "_series"),
    )

    def __init__(self, series: str, arguments_key: bytes, group: str, *, is_numbered: bool) -> None:
        self._series = series
        self._arguments_key = arguments_key
        self._group = group
        self._is_numbered = is_numbered
        self._registry = get_occurrence_registry()
        self._index = 0
        self._has_claim = False
        self._first_calls: _FirstCalls | None = None
        if is_numbered and group:
            self._claim_index()
        elif is_numbered:  # The order in which overlapping calls start determines their indexes.
            with _lock:
                calls = _first_calls.setdefault(
                    (self._registry, series, arguments_key), _FirstCalls()
                )
                self._index = calls.started_count
                calls.started_count += 1
                calls.running_count += 1
            self._first_calls = calls

    @property
    def key(self) -> bytes:
        """The key under which this occurrence is stored."""
        return make_occurrence_key(self._arguments_key, self._group, self._index)

    def can_reuse(self, manifest: Manifest) -> bool:
        """Return whether no other call has used the nested calls of the call with `manifest`."""
        labels = _list_nested_labels(manifest) if self._is_numbered else []
        return not any(map(self._registry.is_claimed, labels))

    def record_use(self, manifest: Manifest) -> None:
        """Keep the claim, claim the nested calls of `manifest`, and tell the enclosing calls."""
        self._has_claim = False
        labels = _list_nested_labels(manifest)
        self._registry.claim_labels(labels)
        if self._is_numbered:
            labels.append(format_occurrence(self._compute_sequence(), self._index))
            for call in get_call_chain():
                call.owner.nested_occurrences.update(labels)

    def inherit_group(self, old_manifest: Manifest) -> None:
        """Use the group of the call with `old_manifest`, which is being migrated to this one."""
        self._group = self._group or get_group(old_manifest)

    def assign_key(self, manifest: Manifest) -> bytes:
        """Return the key for the finished call, and add its group, if any, to `manifest`."""
        if UNGROUPED_KEY.label not in manifest.inputs:
            return self._arguments_key
        del manifest.inputs[UNGROUPED_KEY.label]
        self._group = self._group or _compute_group(manifest)
        if calls := self._first_calls:
            with _lock:
                self._group = calls.group = calls.group or self._group
            self._claim_index()
        manifest.inputs[_GROUP_PREFIX + self._group] = TRUE_DIGEST
        self.record_use(manifest)
        return self.key

    def close(self) -> None:
        """Free the index unless it has a result, so that a retry gets it. This is idempotent."""
        if self._has_claim:
            self._has_claim = False
            self._registry.release_index(self._compute_sequence(), self._index)
        if calls := self._first_calls:
            self._first_calls = None
            with _lock:
                calls.running_count -= 1
                if not calls.running_count:
                    _first_calls.pop((self._registry, self._series, self._arguments_key), None)

    def _claim_index(self) -> None:
        self._index = self._registry.claim_index(self._compute_sequence(), self._index)
        self._has_claim = True

    def _compute_sequence(self) -> str:
        return _compute_sequence(self._series, self._arguments_key, self._group)


def claim_first_occurrence(series: str, arguments_key: bytes, group: str) -> str | None:
    """Claim index 0 of the calls with `arguments_key`, and return its label, unless it is taken."""
    label = format_occurrence(_compute_sequence(series, arguments_key, group), 0)
    return label if get_occurrence_registry().claim_label(label) else None


def has_nested_occurrences(manifest: Manifest) -> bool:
    """Return whether the call with `manifest` has made numbered calls."""
    return bool(_list_nested_labels(manifest))


def _compute_sequence(series: str, arguments_key: bytes, group: str) -> str:
    return xxhash.xxh3_64_hexdigest(arguments_key + f" {group} {series}".encode())


def make_occurrence_key(arguments_key: bytes, group: str, index: int) -> bytes:
    """Return the key of the call at `index` among those with `arguments_key` in `group`."""
    if not index:
        return arguments_key
    return xxhash.xxh3_128_digest(arguments_key + f" {group} {index}".encode())


def make_item_key(arguments_key: bytes, index: int) -> bytes:
    """Return the key of the item at `index` among those of a `map` that have `arguments_key`."""
    return xxhash.xxh3_128_digest(b"%b%d" % (arguments_key, index)) if index else arguments_key


def get_group(manifest: Manifest) -> str:
    """Return the group of the call with `manifest`, which is empty if it is deterministic."""
    for label in manifest.inputs:
        if label.startswith(_GROUP_PREFIX):
            return label.removeprefix(_GROUP_PREFIX)
    return ""


def collect_occurrence_inputs(
    dependencies: Dependencies, nested_labels: set[str], *, has_read_entropy: bool
) -> Inputs:
    """Return the `OCCURRENCE` inputs of a call; there are none if it is deterministic.

    Args:
        dependencies: What the call has read and done.
        nested_labels: The occurrences that its nested calls have used.
        has_read_entropy: Whether it has taken random bytes from the operating system.
    """
    is_nondeterministic = (
        has_read_entropy
        or nested_labels
        or not _NONDETERMINISTIC_RESOURCES.isdisjoint(dependencies.untracked_resources)
        or any(
            key.kind in (InputKind.APPENDED_RANGE, InputKind.RANDOM_SEED)
            or (key.kind is InputKind.RANDOM_STATE and digest == UNSEEDED_DIGEST)
            for key, digest in dependencies.inputs.items()
        )
    )
    if not is_nondeterministic:
        return {}
    nested_keys = (InputKey.parse(_NESTED_PREFIX + label) for label in sorted(nested_labels))
    return dict.fromkeys([UNGROUPED_KEY, *nested_keys], TRUE_DIGEST)


def _list_nested_labels(manifest: Manifest) -> list[str]:
    return [
        label.removeprefix(_NESTED_PREFIX)
        for label in manifest.inputs
        if label.startswith(_NESTED_PREFIX)
    ]


def _compute_group(manifest: Manifest) -> str:
    return _hash_shared_inputs(tuple(manifest.inputs.items()))


@lru_cache(maxsize=16)  # Consecutive calls usually have the same inputs.
def _hash_shared_inputs(all_inputs: tuple[tuple[str, str], ...]) -> str:
    inputs = [item for item in all_inputs if not item[0].startswith(_PER_CALL_PREFIXES)]
    return compute_json_digest(sorted(inputs))[:_GROUP_LENGTH]
