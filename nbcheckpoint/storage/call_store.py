"""Finding the valid versions of a step, and adding calls to one of them."""

import json
import os
import platform
import threading
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from nbcheckpoint.background import register_fork_reset
from nbcheckpoint.errors import DamagedError, NewerFormatError
from nbcheckpoint.storage.call_index import (
    CALLS_DIRECTORY,
    CallContext,
    CallIndex,
    compute_context_id,
    get_call_index,
    join_files,
)
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.drafts import delete_checkpoint_directory
from nbcheckpoint.storage.filesystem import (
    fsync_paths,
    get_unique_time,
    list_directory,
    make_safe_name,
)
from nbcheckpoint.storage.flushing import record_pack_growth, run_after_flush
from nbcheckpoint.storage.manifest import MANIFEST_FILENAME, CheckpointKind, Manifest
from nbcheckpoint.storage.marks import CALLERS_NAME
from nbcheckpoint.storage.pack import NULL_ID, PACK_SUFFIX, PackRecord, encode_record
from nbcheckpoint.storage.signing import load_signers
from nbcheckpoint.storage.writer import (
    CheckpointData,
    Destination,
    check_free_space,
    write_checkpoint,
)

# A result from this size up is stored as a nested checkpoint, not in the pack.
_MIN_NESTED_RESULT_BYTES = 256 * 1024
# After a call that took no longer, the versions from its lookup are not checked again.
_SHORT_CALL_SECONDS = 0.001
# Reading other processes' calls takes about this fraction of the time, up to the interval below.
_REFRESH_TIME_FRACTION = 0.02
_MAX_REFRESH_INTERVAL_SECONDS = 0.1
# An empty list of file names denotes a nested checkpoint, so a call without files lists this one.
_PLACEHOLDER_FILENAME = "nothing"

type StepVersion = tuple[Checkpoint, CallIndex]

_versions_lock = threading.RLock()
# The id of the version in this process's last journal entry, by series directory and notebook.
_journaled_version_ids: dict[tuple[str, str], str] = {}


@register_fork_reset
def _reset_lock() -> None:
    global _versions_lock
    _versions_lock = threading.RLock()


class _WriteTarget(NamedTuple):
    """The version and pack to which this process appends calls."""

    version: Checkpoint
    call_index: CallIndex
    pack_name: str


class _EncodedContext(NamedTuple):
    """A call context in the forms that `CallStore.add_call` needs."""

    fields: dict[str, Any]
    text: bytes
    id: bytes


class CallStore:
    """The stored calls of one step: those in the versions with the code of `destination`."""

    def __init__(self, destination: Destination) -> None:
        self.destination = destination
        self.signers = load_signers()
        self._store = destination.store
        self._series_directory = str(self._store.get_user_path("checkpoints", destination.series))
        self._listed_names: list[str] | None = None
        self._versions: list[StepVersion] = []
        self._unusable_versions: list[StepVersion] | None = None
        self._write_target: _WriteTarget | None = None
        self._next_refresh_time = 0.0
        self._last_context = _EncodedContext({}, b"", b"")

    def list_versions(self) -> list[StepVersion]:
        """Return the versions that are valid now, each with its index.

        An invalidation takes effect immediately, because it adds a name to the series' directory.
        """
        try:
            self._update_versions()
        except OSError:  # The call will run, and saving it will report the error.
            self._listed_names = None
            self._versions = []
            self._write_target = None
        return self._versions

    def list_versions_of_any_code(self) -> list[Checkpoint]:
        """Return the valid versions of the step, including those with different code."""
        self._store.listener.fetch_step_calls(self._store, self.destination.series, "")
        return self._list_valid_versions()

    def open_versions_of_any_code(self) -> list[StepVersion]:
        """Return `list_versions_of_any_code()`, each with its refreshed index."""
        return _open_versions(self.list_versions_of_any_code())

    def list_unusable_versions(self) -> list[StepVersion]:
        """Return the local versions that are invalidated or have other code, with their indexes.

        Call `list_versions` first.
        """
        if self._unusable_versions is None:
            usable_ids = {version.id for version, _ in self._versions}
            versions = self._store.iter_versions(self.destination.series)
            self._unusable_versions = _open_versions(
                version for version in versions if version.id not in usable_ids
            )
        return self._unusable_versions

    def refresh_if_due(self) -> bool:
        """Read other processes' new calls, at a limited rate; return whether they were read."""
        start_time = time.perf_counter()
        if start_time < self._next_refresh_time:
            return False
        for _, index in self._versions:
            index.refresh()
        end_time = time.perf_counter()
        interval = (end_time - start_time) / _REFRESH_TIME_FRACTION
        self._next_refresh_time = end_time + min(_MAX_REFRESH_INTERVAL_SECONDS, interval)
        return True

    def record_use(self, version: Checkpoint) -> None:
        """Journal the use of `version`, unless this process last journaled the same version."""
        notebook = self.destination.notebook
        if _journaled_version_ids.get((self._series_directory, notebook)) != version.id:
            _journaled_version_ids[self._series_directory, notebook] = version.id
            with suppress(OSError):  # A read-only store still hits.
                self._store.record_use(notebook, version.series, version.id)

    def add_call(self, key: bytes, manifest: Manifest, data: CheckpointData) -> Checkpoint:
        """Store a call so that it survives the death of this process; return its step version.

        Args:
            key: The 16-byte digest of the arguments.
            manifest: The inputs and metadata of the call.
            data: The serialized result.

        Raises:
            OSError: The call could not be written.
        """
        if manifest.seconds > _SHORT_CALL_SECONDS:
            self.list_versions()  # The version may have been invalidated during the call.
        version, index, pack_name = self._ensure_write_target(manifest)
        signer = self.signers[0]
        is_nested = bool(data.arrays) or data.size >= _MIN_NESTED_RESULT_BYTES
        filenames = [] if is_nested else list(data.files) or [_PLACEHOLDER_FILENAME]
        _, context_text, context_id = self._encode_context(CallContext(manifest, filenames))
        metrics = self._get_next_time([key]), manifest.seconds, manifest.dollars
        replaced_record = None
        if is_nested:
            replaced_record = index.records.get(key, {}).get(context_id)
            payload = self._write_nested_call(version, manifest, data)
        else:
            payload = join_files([b"".join(data.files.get(name, ())) for name in filenames])
        records = [encode_record(key, context_id, metrics, payload, signer)]
        if not index.has_context(context_id):
            records.insert(0, encode_record(NULL_ID, context_id, metrics, context_text, signer))
        self._append_records(index, pack_name, records)
        if replaced_record:
            _remove_nested_call(version, index, replaced_record, pack_name)
        return version

    def write_tombstones(self, keys: Collection[bytes]) -> None:
        """Withdraw all calls that are stored under `keys` in the user's own versions."""
        for version, index in self.list_versions():
            if not self._store.is_owned(version):
                continue
            if stored_keys := [key for key in keys if index.records.get(key)]:
                records = [self._encode_tombstone(index, key) for key in stored_keys]
                self._append_records(index, get_pack_name(version), records)

    def invalidate_calls(self, keys: Collection[bytes]) -> None:
        """Withdraw the calls under `keys` from the versions of every code, user and machine.

        A mark then makes other processes read the tombstones, and the step's callers run again.

        Raises:
            OSError: The store could not be written.
        """
        if not keys:
            return
        store = self._store
        series = self.destination.series
        versions = self.open_versions_of_any_code()
        for version, index in versions:
            if not store.is_owned(version) and version.code_digest != self.destination.code_digest:
                continue
            tombstones = [
                self._encode_tombstone(index, key) for key in keys if index.records.get(key)
            ]
            if not tombstones:
                continue
            if store.is_owned(version):
                pack_name = get_pack_name(version)
            else:
                _, index, pack_name = self._ensure_write_target(version.summary)
            self._append_records(index, pack_name, tombstones)
            fsync_paths(Path(index.directory, pack_name))
        marks = store.read_marks(series)
        version_ids = [version.id for version, _ in versions]
        old_marks = set[str]().union(*map(marks.list_call_invalidations, version_ids))
        store.invalidate_versions(series, [], version_ids, [CALLERS_NAME])
        for name in old_marks:
            with suppress(OSError):  # It may be another user's.
                os.remove(marks.paths[name])

    def _encode_tombstone(self, index: CallIndex, key: bytes) -> bytes:
        """Return a tombstone for `key`, with the duration and cost of its call in `index`."""
        record = next(reversed(index.records[key].values()))
        created_at = max(self._get_next_time([key]), index.get_latest_time(key) + 1e-6)
        metrics = created_at, record.seconds, record.dollars
        return encode_record(key, NULL_ID, metrics, b"", self.signers[0])

    def _update_versions(self) -> None:
        store = self._store
        code_digest = self.destination.code_digest
        has_downloaded = store.listener.fetch_step_calls(
            store, self.destination.series, code_digest
        )
        names = list_directory(self._series_directory)
        if names == self._listed_names and not has_downloaded:
            return
        with _versions_lock:
            # Fill the indexes before publishing them, or another thread could miss a call.
            self._versions = _open_versions(self._list_valid_versions(code_digest))
            self._unusable_versions = None
            self._write_target = None
            self._next_refresh_time = 0
            self._listed_names = names

    def _list_valid_versions(self, code_digest: str = "") -> list[Checkpoint]:
        # An untrusted version is included, because each of its calls has its own signature.
        return [
            version
            for version in self._store.iter_versions(self.destination.series, code_digest)
            if not isinstance(version.load_error, DamagedError | NewerFormatError)
            and not version.is_invalidated_for(self.destination.notebook)
        ]

    def _ensure_write_target(self, manifest: Manifest) -> _WriteTarget:
        """Return where to append the call of `manifest`, and create a version if there is none."""
        with _versions_lock:
            while not self._write_target:
                for version, index in self.list_versions():
                    if self._can_append_to(version):
                        check_free_space(self._store, 0)
                        Path(index.directory).mkdir(exist_ok=True)
                        self._write_target = _WriteTarget(version, index, get_pack_name(version))
                        self.signers = version.signers
                        self.record_use(version)
                        break
                else:
                    self._create_version(manifest)
            return self._write_target

    def _can_append_to(self, version: Checkpoint) -> bool:
        return self._store.is_owned(version) and not version.load_error

    def _create_version(self, call_manifest: Manifest) -> None:
        """Create a step version that shows the code and inputs of its first call."""
        manifest = replace(
            call_manifest,
            kind=CheckpointKind.STEP,
            seconds=0.0,
            dollars=0.0,
            state={},
            variables=[],
            files={},
        )
        created = write_checkpoint(self.destination, manifest, CheckpointData())
        _journaled_version_ids[self._series_directory, self.destination.notebook] = created.id
        if all(version.id != created.id for version, _ in self.list_versions()):
            raise OSError("its directory was removed or invalidated immediately")

    def _encode_context(self, context: CallContext) -> _EncodedContext:
        """Return `context` encoded. Consecutive calls usually have the same, so one is cached."""
        fields = context.to_json()
        encoded = self._last_context
        if fields != encoded.fields:
            sorted_inputs = dict(sorted(context.manifest.inputs.items()))
            text = json.dumps(fields | {"inputs": sorted_inputs}).encode()
            self._last_context = encoded = _EncodedContext(fields, text, compute_context_id(text))
        return encoded

    def _get_next_time(self, keys: list[bytes]) -> float:
        """Return the current time, but later than all records of `keys`, despite clock skew."""
        latest_times = (index.get_latest_time(key) for _, index in self._versions for key in keys)
        return max(get_unique_time(), max(latest_times, default=0.0) + 1e-6)

    def _write_nested_call(
        self, version: Checkpoint, manifest: Manifest, data: CheckpointData
    ) -> bytes:
        """Write a large result inside `version`; return the payload that refers to it."""
        subdirectory = f"{version.directory_name}/{CALLS_DIRECTORY}"
        destination = replace(self.destination, subdirectory=subdirectory)
        nested = write_checkpoint(destination, replace(manifest, kind=CheckpointKind.CALL), data)
        return f"{nested.directory_name} {nested.manifest_digest}".encode()

    def _append_records(self, index: CallIndex, pack_name: str, records: list[bytes]) -> None:
        store = self._store
        index.append_records(pack_name, records)
        record_pack_growth(store, f"{index.directory}{os.sep}{pack_name}", sum(map(len, records)))
        store.listener.on_series_changed(store, self.destination.series, is_urgent=False)


def get_tombstone_time(versions: list[StepVersion], key: bytes) -> float:
    """Return the Unix time up to which the calls with `key` in `versions` are withdrawn."""
    return max((index.get_tombstone_time(key) for _, index in versions), default=0.0)


def _open_versions(versions: Iterable[Checkpoint]) -> list[StepVersion]:
    """Return each of `versions` with its refreshed index."""
    step_versions = [(version, get_call_index(version)) for version in versions]
    for _, index in step_versions:
        index.refresh()
    return step_versions


def _remove_nested_call(
    version: Checkpoint, index: CallIndex, record: PackRecord, pack_name: str
) -> None:
    """Remove the result of `record`, once the pack `pack_name` with its replacement is durable."""
    with suppress(DamagedError, OSError):
        directory = index.open_call(version, record, record.read_unverified_payload()).path
        run_after_flush(
            partial(_flush_pack_and_delete, Path(index.directory, pack_name), directory)
        )


def _flush_pack_and_delete(pack_path: Path, directory: Path) -> None:
    with suppress(FileNotFoundError):  # The whole step version has been removed.
        fsync_paths(pack_path)
        delete_checkpoint_directory(directory)


def get_pack_name(version: Checkpoint) -> str:
    """Return the name of the pack for this machine and this copy of the step `version`."""
    stat_result = os.stat(os.path.join(version.directory, MANIFEST_FILENAME))
    qualifiers = [platform.node(), str(stat_result.st_ino), str(stat_result.st_ctime_ns)]
    if os.name == "nt":  # On Windows, concurrent appends can overwrite each other.
        qualifiers.append(str(os.getpid()))
    return make_safe_name("calls", *qualifiers) + PACK_SUFFIX
