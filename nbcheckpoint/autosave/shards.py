"""The checkpoints that hold autosaved values: writing new shards, and reusing existing ones.

A large alias group gets its own shard. Small groups with the same `batch_key` share one.
"""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import batched
from secrets import token_hex

from nbcheckpoint.autosave.changes import AliasGroup, ChangeDetector
from nbcheckpoint.autosave.index import AutosaveIndex
from nbcheckpoint.autosave.time_budget import BudgetExceeded, SavePhase, TimeBudget
from nbcheckpoint.cache.context import ExecutionContext
from nbcheckpoint.cache.save import save_checkpoint
from nbcheckpoint.errors import CheckpointError, Reason, ReasonCode, get_failure_reason
from nbcheckpoint.formatting import format_size
from nbcheckpoint.serialization.capture import Capture, CaptureRequest
from nbcheckpoint.serialization.saved_state import (
    DEFINITIONS_FILENAME,
    JSON_VALUES_FILENAME,
    VALUES_FILENAME,
    SavedState,
)
from nbcheckpoint.serialization.secret_masking import is_masked
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.storage.autosaves import (
    AUTOSAVE_NAME,
    AUTOSAVE_SERIES,
    AutosaveRole,
    get_checkpoint_address,
    is_autosave_shard,
)
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.filesystem import list_directory
from nbcheckpoint.storage.manifest import CheckpointKind, Manifest
from nbcheckpoint.storage.processes import get_process_name
from nbcheckpoint.storage.store import Store
from nbcheckpoint.storage.writer import Destination
from nbcheckpoint.tracking.packages import get_package_version

BUDGET_EXCEEDED_REASON = Reason(
    ReasonCode.BUDGET_EXCEEDED, "it is too slow to save after every cell"
)
_WRITE_FAILED_REASON = Reason(ReasonCode.WRITE_FAILED, "the store could not be written to")

# A shard is kept while any of its variables needs it, so one with several groups must be small.
_MAX_BATCH_BYTES = 1 << 20
# The values of a smaller cell checkpoint are copied, so that the index does not retain it.
_MIN_REFERENCED_CELL_BYTES = _MAX_BATCH_BYTES // 16
# Writing a larger variable after every cell can delay the notebook, so it is charged.
_MAX_UNCHARGED_WRITE_BYTES = 50 << 20
# JSON of this length takes no more space in the index than the address of a shard.
_MAX_INLINE_LENGTH = 100
_VALUE_FILENAMES = frozenset({JSON_VALUES_FILENAME, VALUES_FILENAME, DEFINITIONS_FILENAME})


def create_destination(context: ExecutionContext, role: AutosaveRole, run_id: str) -> Destination:
    """Return the destination of a checkpoint with `role` from the kernel `run_id`."""
    return Destination(
        context.store, AUTOSAVE_SERIES, role.make_code_digest(run_id), context.notebook
    )


def create_manifest(run_id: str) -> Manifest:
    """Return an empty manifest, with a unique key, for an index or shard of the kernel `run_id`."""
    return Manifest(AUTOSAVE_NAME, token_hex(16), CheckpointKind.AUTOSAVE, run_id=run_id)


def find_checkpoints(store: Store, addresses: Iterable[str]) -> dict[str, Checkpoint]:
    """Return, by address, all checkpoints of `store` in the series that `addresses` refer to."""
    series_names = {address.partition("/")[0] for address in addresses} - {""}
    return {
        get_checkpoint_address(checkpoint): checkpoint
        for series in series_names
        for checkpoint in store.list_versions(series)
    }


@dataclass
class SavedBatch:
    """Alias groups that were captured together. `capture` lists any variable that is not saved.

    Attributes:
        shard: None if the values are in `inline_values`, or if none could be captured.
        inline_values: By variable name, the JSON to store in the index.
    """

    groups: list[AliasGroup]
    capture: Capture
    shard: Checkpoint | None = None
    inline_values: dict[str, str] = field(default_factory=dict)


@dataclass
class FailedBatch:
    """Variables that were not saved, for `reason`. `store_error` is set if a write failed."""

    variable_names: list[str]
    reason: Reason
    store_error: OSError | None = None


@dataclass
class ShardWriter:
    """Writes the shards of one save.

    Attributes:
        rebound_names: The variables whose earlier durations may not apply to their new value.
        indexed_names: The variables that had an index entry before this save.
    """

    context: ExecutionContext
    run_id: str
    detector: ChangeDetector
    budget: TimeBudget
    rebound_names: set[str]
    indexed_names: set[str]

    def write_groups(self, groups: Iterable[AliasGroup]) -> Iterator[SavedBatch | FailedBatch]:
        """Save `groups` in batches, and yield the result of each. A failure affects one batch."""
        batches: dict[object, list[AliasGroup]] = {}
        for group in groups:
            key = id(group) if group.batch_key is None else group.batch_key
            batches.setdefault(key, []).append(group)
        worklist = list(batches.values())
        for batch in worklist:
            names = [name for group in batch for name in group.variable_names]
            try:
                capture = self._capture_variables(names)
                if len(batch) > 1 and capture.data.size > _MAX_BATCH_BYTES:
                    part_count = math.ceil(capture.data.size / _MAX_BATCH_BYTES)
                    part_length = max(1, len(batch) // part_count)
                    worklist += map(list, batched(batch, part_length, strict=False))
                    continue
                result = self._write_batch(batch, names, capture)
            except BudgetExceeded, KeyboardInterrupt:
                result = FailedBatch(names, BUDGET_EXCEEDED_REASON)
            except BaseException as error:  # A user's `__reduce__` may raise anything.
                result = FailedBatch(names, get_failure_reason(error))
            yield result

    def _capture_variables(self, names: list[str]) -> Capture:
        detector = self.detector
        request = CaptureRequest(
            {name: detector.get_value(name) for name in names},
            imported_variables={
                name: source for name in names if (source := detector.get_import_source(name))
            },
        )
        is_new_value = not self.rebound_names.isdisjoint(names)
        with self.budget.limit_phase(SavePhase.PICKLE, names, is_new_value=is_new_value):
            return Capture(request, self.context.scopes.notebook, detector.secrets)

    def _write_batch(
        self, groups: list[AliasGroup], names: list[str], capture: Capture
    ) -> SavedBatch | FailedBatch:
        size = capture.data.size
        max_size = self.context.store.settings.max_size
        if size > max_size / 2:
            sizes = f"{format_size(size)} is over half of MAX_SIZE, {format_size(max_size)}"
            return FailedBatch(names, Reason(ReasonCode.TOO_LARGE, f"it is too large: {sizes}"))
        if set(names) <= capture.unsaved_reasons.keys():
            return SavedBatch(groups, capture)
        if inline_values := _encode_inline_values(capture, names):
            return SavedBatch(groups, capture, inline_values=inline_values)
        destination = create_destination(self.context, AutosaveRole.SHARD, self.run_id)
        manifest = create_manifest(self.run_id)
        manifest.writer_process = get_process_name()
        is_charged = size > _MAX_UNCHARGED_WRITE_BYTES and not self.indexed_names.isdisjoint(names)
        try:
            with self.budget.limit_phase(SavePhase.WRITE, names) if is_charged else nullcontext():
                shard = save_checkpoint(
                    self.context, destination, manifest, capture, self.detector.secrets
                )
        except OSError as error:
            return FailedBatch(names, _WRITE_FAILED_REASON, error)
        return SavedBatch(groups, capture, shard)


def _may_contain_secret(data: bytes, secrets: SecretRegistry) -> bool:
    """Return whether the file `data` has one of `secrets`, or a mask that may stand for one."""
    return (
        is_masked(data)
        or secrets.scan_buffer(data, include_utf32=True)
        or bool(secrets.find_inferred_secrets(data, include_utf32=True))
    )


def _encode_inline_values(capture: Capture, names: list[str]) -> dict[str, str] | None:
    """Return each value of `capture` as JSON if all are short, which avoids writing a shard."""
    files = capture.data.files
    if files.keys() != {JSON_VALUES_FILENAME}:
        return None
    values = json.loads(b"".join(files[JSON_VALUES_FILENAME]))
    texts = {name: json.dumps(value) for name, value in values.items()}
    # A local module's variable needs a shard, whose manifest records where the module is.
    can_inline = all(
        name.isidentifier() and name in texts and len(texts[name]) <= _MAX_INLINE_LENGTH
        for name in names
    )
    return texts if can_inline else None


def find_common_checkpoint(
    variable_names: list[str], checkpoint_by_variable: Mapping[str, Checkpoint]
) -> Checkpoint | None:
    """Return the checkpoint that an index can refer to for all `variable_names`, if there is one.

    Args:
        checkpoint_by_variable: The checkpoints that have just saved or restored variables.
    """
    checkpoints = set(map(checkpoint_by_variable.get, variable_names))
    checkpoint = checkpoints.pop() if len(checkpoints) == 1 else None
    if checkpoint is None:
        return None
    manifest = checkpoint.manifest
    if manifest.is_unfinished or manifest.data_size < _MIN_REFERENCED_CELL_BYTES:
        return None
    if SavedState.from_json(manifest.state).ignored_links:
        return None
    saved_names = {variable["name"] for variable in manifest.variables}
    return checkpoint if saved_names.issuperset(variable_names) else None


class LocationRegistry:
    """The checkpoints that a kernel's index refers to, and earlier shards that it can reuse.

    Args:
        earlier_indexes: The indexes of earlier kernels in `store`. A notebook that is run again
            from the start produces many of their values again.
    """

    def __init__(self, store: Store, earlier_indexes: Iterable[AutosaveIndex]) -> None:
        self._checkpoints: dict[str, Checkpoint] = {}  # by address
        addresses_by_digest = {
            entry.digest: entry.location
            for index in earlier_indexes
            for entry in index.entries.values()
        }
        checkpoints = find_checkpoints(store, addresses_by_digest.values())
        self._earlier_checkpoints = {
            digest: checkpoints[address]
            for digest, address in addresses_by_digest.items()
            if digest and address in checkpoints
        }

    def add_checkpoint(self, checkpoint: Checkpoint) -> str:
        """Register `checkpoint`, and return its address."""
        address = get_checkpoint_address(checkpoint)
        self._checkpoints[address] = checkpoint
        return address

    def retain_addresses(self, addresses: Iterable[str]) -> None:
        """Unregister all checkpoints but those at `addresses`."""
        for address in self._checkpoints.keys() - addresses:
            del self._checkpoints[address]

    def find_removed_addresses(self) -> set[str]:
        """Return the addresses whose checkpoint was removed, as by `clean` or `--force`."""
        series_by_directory = {
            checkpoint.directory.rpartition(os.sep)[0]: checkpoint.series
            for checkpoint in self._checkpoints.values()
        }
        existing_addresses = {
            f"{series}/{name}"
            for directory, series in series_by_directory.items()
            for name in list_directory(directory)
        }
        return self._checkpoints.keys() - existing_addresses

    def find_shards_with_secrets(self, secrets: SecretRegistry) -> set[str]:
        """Return the addresses of the shards with text that has since become one of `secrets`."""
        addresses = set()
        for address, checkpoint in self._checkpoints.items():
            if not is_autosave_shard(checkpoint):
                continue
            contents = map(checkpoint.read_file, checkpoint.summary.files.keys() & _VALUE_FILENAMES)
            with suppress(CheckpointError):
                if any(_may_contain_secret(data, secrets) for data in contents):
                    addresses.add(address)
        return addresses

    def take_earlier_shard(self, group_digest: str) -> Checkpoint | None:
        """Return an earlier kernel's large, intact shard of the group `group_digest`, only once."""
        shard = self._earlier_checkpoints.pop(group_digest, None)
        if shard is None or shard.load_error or not is_autosave_shard(shard):
            return None
        if shard.summary.unsaved or shard.manifest.data_size <= _MAX_BATCH_BYTES:
            return None
        package_versions = shard.manifest.packages.items()
        if any(get_package_version(package) != version for package, version in package_versions):
            return None
        try:
            shard.verify()
        except CheckpointError:
            return None
        return shard
