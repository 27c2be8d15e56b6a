"""Reading a checkpoint's directory, with every byte verified before it is returned."""

import hmac
import json
import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from nbcheckpoint.errors import DamagedError, NewerFormatError, UntrustedError
from nbcheckpoint.storage.change_log import (
    expand_manifest,
    is_logged_file,
    is_manifest_delta,
    list_stored_files,
    replay_log,
)
from nbcheckpoint.storage.checksums import (
    SECTION_BYTES,
    BytesLike,
    ProgressCallback,
    compute_checksum,
    read_sections,
    read_verified,
    record_link_candidates,
    run_in_parallel,
    split_sections,
)
from nbcheckpoint.storage.filesystem import read_small_file
from nbcheckpoint.storage.limits import MANIFEST_LIMIT, FileLimitError, check_file_status
from nbcheckpoint.storage.manifest import (
    MANIFEST_FILENAME,
    OLDEST_FINGERPRINT_FORMAT,
    ArrayLayout,
    CheckpointKind,
    CheckpointStatus,
    Manifest,
    SignedManifest,
    decode_manifest,
)
from nbcheckpoint.storage.marks import Marks
from nbcheckpoint.storage.run_state import CountedPosition, RunFiles, RunState
from nbcheckpoint.storage.signing import Signer
lazy from nbcheckpoint.storage import arrays

DIRECTORY_NAME_PATTERN = re.compile(r"\d{8}T\d{12}-(?P<code>[0-9a-f]{16})-(?P<id>[0-9a-f]{10})")
OUTPUTS_FILENAME = "outputs.json"
_LARGE_MANIFEST_BYTES = 16 * 1024

type LoadError = DamagedError | NewerFormatError | UntrustedError


class StoredResult(ABC):
    """What lookup and loading need of a result: a checkpoint, or a call in a step's pack.

    A call in a pack has the `id`, `path` and `format_version` of its step version.
    """

    id: str
    series: str
    code_digest: str

    @property
    @abstractmethod
    def path(self) -> Path:
        """The directory that holds the result."""

    @property
    @abstractmethod
    def manifest(self) -> Manifest:
        """The unauthenticated manifest, for display. Call `authenticate` before acting on it."""

    @property
    @abstractmethod
    def load_error(self) -> LoadError | None:
        """The reason not to load the result, as far as it is known without reading the data."""

    @property
    @abstractmethod
    def format_version(self) -> int:
        """The version of the store format, or 0 if the manifest cannot be read."""

    @abstractmethod
    def read_file_chunks(self, name: str) -> Iterable[BytesLike]:
        """Return the file `name` as chunks, each verified before it is yielded.

        Raises:
            DamagedError: The file is missing or corrupt.
        """

    @abstractmethod
    def read_arrays(self, indexes: Iterable[int], progress: ProgressCallback | None) -> list[Any]:
        """Return the NumPy arrays at `indexes` of `manifest.arrays`, reporting to `progress`.

        Raises:
            DamagedError: An array is missing or corrupt.
        """

    @abstractmethod
    def verify(self) -> None:
        """Read all data, and raise `DamagedError` if any of it is missing or corrupt."""

    @property
    def has_older_fingerprints(self) -> bool:
        """Whether the inputs were fingerprinted by a method that this release no longer uses."""
        return 0 < self.format_version < OLDEST_FINGERPRINT_FORMAT

    def authenticate(self) -> Manifest:
        """Return the manifest if it is intact and trusted; otherwise raise `load_error`."""
        if self.load_error:
            raise self.load_error
        return self.manifest

    def read_file(self, name: str) -> bytes:
        """Return the verified content of the file `name`."""
        return b"".join(self.read_file_chunks(name))

    def read_json(self, name: str, default: Any) -> Any:
        """Return the parsed JSON file `name`, or `default` if the manifest does not list it."""
        return json.loads(self.read_file(name)) if name in self.manifest.files else default

    def _get_array_layouts(self, indexes: Iterable[int]) -> list[ArrayLayout]:
        layouts = self.manifest.arrays
        indexes = list(indexes)
        if not all(type(index) is int and 0 <= index < len(layouts) for index in indexes):
            raise DamagedError("its manifest names an array that it does not have")
        return [layouts[index] for index in indexes]


@dataclass(eq=False)
class Checkpoint(StoredResult):
    """One checkpoint's directory. The manifest and the run's state are read once, on first use."""

    directory: str
    id: str
    code_digest: str
    series: str
    marks: Marks
    signers: list[Signer]  # the trusted keys
    is_hidden: bool = False  # invalid for the notebook in whose row it is listed, if not for all

    @property
    def path(self) -> Path:
        return Path(self.directory)

    @property
    def directory_name(self) -> str:
        """`TIME-CODE-ID`, by which a series is sorted."""
        return os.path.basename(self.directory)

    @property
    def file_paths(self) -> list[Path]:
        """The paths of all files, with the manifest last."""
        names = list_stored_files(self.summary, is_incremental=self.is_incremental)
        return [self.path / name for name in names]

    @property
    def is_incremental(self) -> bool:
        """Whether this is a snapshot whose files, except arrays' chunks, are in a change log."""
        signed = self._signed_manifest
        return not isinstance(signed, Exception) and signed.log_size is not None

    @property
    def manifest(self) -> Manifest:
        if isinstance(self._signed_manifest, Exception):
            raise self._signed_manifest
        return self._signed_manifest.manifest

    @property
    def summary(self) -> Manifest:
        """The manifest, or a placeholder whose `key` is empty if the manifest cannot be read."""
        if isinstance(self._signed_manifest, Exception):
            return Manifest(self.series.rpartition("-")[0], key="")
        return self._signed_manifest.manifest

    @property
    def kind(self) -> CheckpointKind:
        """The kind in the manifest, or `CELL` if that cannot be read."""
        return self.summary.kind

    @property
    def manifest_size(self) -> int:
        """The size of the manifest in bytes, or 0 if it cannot be read."""
        signed = self._signed_manifest
        return 0 if isinstance(signed, Exception) else signed.size

    @property
    def manifest_digest(self) -> str:
        """The SHA-256 of the manifest, or an empty string if it cannot be read."""
        signed = self._signed_manifest
        return "" if isinstance(signed, Exception) else signed.sha256

    @property
    def format_version(self) -> int:
        signed = self._signed_manifest
        return 0 if isinstance(signed, Exception) else signed.format_version

    @property
    def is_present(self) -> bool:
        """Whether the checkpoint exists now. Another process may remove it at any time."""
        return os.path.exists(self.path / MANIFEST_FILENAME)

    @property
    def is_corrupt(self) -> bool:
        """Whether the checkpoint is known to be permanently unreadable, and so safe to delete."""
        return isinstance(self.load_error, DamagedError) and not self.load_error.is_transient

    @property
    def is_pinned(self) -> bool:
        """Whether the checkpoint was exempt from removal when its series was listed."""
        return f"{self.id}.pinned" in self.marks.paths

    def is_invalidated_for(self, notebook: str) -> bool:
        """Return whether the checkpoint is invalid for `notebook`; it may be valid for others."""
        marks = self.marks
        return self.id in marks.invalidated_ids or self.id in marks.get_hidden_ids(notebook)

    @property
    def status(self) -> CheckpointStatus:
        """The status that listings show. An untrusted signer does not affect it."""
        if self.is_hidden or self.id in self.marks.invalidated_ids:
            return CheckpointStatus.INVALIDATED
        if isinstance(self.load_error, DamagedError):
            return CheckpointStatus.DAMAGED
        if isinstance(self.load_error, NewerFormatError):
            return CheckpointStatus.NEWER_FORMAT
        return self._run_state.status if self.summary.is_unfinished else CheckpointStatus.COMPLETE

    @property
    def position(self) -> CountedPosition | None:
        """The progress of an unfinished run: from its heartbeat while it runs, else as saved."""
        if not self.summary.is_unfinished:
            return None
        if self.status is CheckpointStatus.RUNNING:
            return self._run_state.position
        saved = self.summary.position
        return CountedPosition(
            text=saved.get("text", ""), done=saved.get("done"), total=saved.get("total")
        )

    @property
    def run_files(self) -> RunFiles:
        """The heartbeat and other files of the run that wrote this checkpoint."""
        return RunFiles(self.path.parent, self.summary.run_id)

    @cached_property
    def load_error(self) -> LoadError | None:
        signed = self._signed_manifest
        if isinstance(signed, Exception):
            return signed
        if reason := self.marks.read_corruption_reason(self.id):
            return DamagedError(reason)
        for signer in self.signers:
            expected = signer.sign(signed.sha256.encode())
            if signer.key_id == signed.manifest.signer_key_id:
                is_authentic = hmac.compare_digest(expected, signed.signature)
                return None if is_authentic else DamagedError("its signature is wrong")
            if hmac.compare_digest(expected.encode(), self.marks.read_countersignature(self.id)):
                return None
        return UntrustedError("someone else signed it")

    def countersign(self, signer: Signer) -> None:
        """Make the checkpoint, whose manifest must be readable, trusted wherever `signer` is."""
        assert isinstance(self._signed_manifest, SignedManifest)
        signature = signer.sign(self._signed_manifest.sha256.encode())
        self.marks.write_countersignature(self.id, signature)

    def record_corruption(self, error: DamagedError) -> None:
        """Set `load_error` to `error`, and store it as a mark unless it is transient."""
        self.load_error = error
        with suppress(OSError):  # In a read-only store, the corruption is detected again each time.
            if self.is_corrupt and self.is_present:
                self.marks.mark_corrupt(self.id, str(error))

    def read_file_chunks(self, name: str) -> Iterable[BytesLike]:
        if self.is_incremental and is_logged_file(name):
            content = self._small_logged_files.get(name)
            return [
                self._verify_logged_file(
                    name, self._replay_log().get(name) if content is None else content
                )
            ]
        self._check_file_sizes([name])
        if name in self.manifest.sections:
            return read_sections(self.directory, name, self.manifest.sections[name])
        entry = self.manifest.files[name]
        buffer = bytearray(entry[0])
        read_verified(self.directory, name, entry, buffer)
        return [buffer]

    def read_arrays(self, indexes: Iterable[int], progress: ProgressCallback | None) -> list[Any]:
        layouts = self._get_validated_layouts(indexes)
        if not layouts:
            return []
        loaded_arrays = arrays.allocate_arrays(layouts)
        jobs = [
            partial(arrays.read_chunk, self.directory, self.manifest.files, chunk, layout)
            for array, layout in zip(loaded_arrays, layouts, strict=True)
            for chunk in arrays.iter_chunks(array, layout)
        ]
        run_in_parallel(jobs, progress)
        record_link_candidates(self.directory, self.manifest.files)
        return loaded_arrays

    def verify(self) -> None:
        self._get_validated_layouts(range(len(self.manifest.arrays)))
        files = self.manifest.files
        if self.is_incremental:
            logged_files = self._replay_log()
            for name in filter(is_logged_file, files):
                self._verify_logged_file(name, logged_files.get(name))
            files = {name: entry for name, entry in files.items() if not is_logged_file(name)}
        self._check_file_sizes(files)
        jobs = [
            partial(read_verified, self.directory, name, entry) for name, entry in files.items()
        ]
        run_in_parallel(jobs, None)

    def _replay_log(self) -> dict[str, bytearray]:
        signed = self._signed_manifest
        assert isinstance(signed, SignedManifest)
        return replay_log(self.directory, signed.log_size or 0)

    @cached_property
    def _small_logged_files(self) -> dict[str, bytearray]:
        """The unverified files that are kept in memory, so that few reads replay the log."""
        files = self._replay_log()
        return {name: content for name, content in files.items() if len(content) <= SECTION_BYTES}

    def _verify_logged_file(self, name: str, content: bytearray | None) -> bytearray:
        """Return `content` if it is that of the file `name`; otherwise raise `DamagedError`."""
        manifest = self.manifest
        size, checksum = manifest.files.get(name, (0, ""))
        if content is None or len(content) != size:
            raise DamagedError(f"{name} has the wrong size")
        sections = (
            split_sections([content]) if name in manifest.sections else [[memoryview(content)]]
        )
        checksums = [compute_checksum(section, "sha256") for section in sections]
        if checksums != manifest.sections.get(name, [checksum]):
            raise DamagedError(f"{name} does not match its checksum")
        return content

    def _get_validated_layouts(self, indexes: Iterable[int]) -> list[ArrayLayout]:
        layouts = self._get_array_layouts(indexes)
        for layout in layouts:
            self._check_file_sizes(arrays.validate_layout(layout, self.manifest.files))
        return layouts

    def _check_file_sizes(self, names: Iterable[str]) -> None:
        """Compare the manifest's sizes with the files, before memory is allocated for them."""
        for name in names:
            try:
                stat_result = os.stat(f"{self.directory}/{name}")
                expected_size, _ = self.manifest.files[name]
            except (OSError, KeyError) as error:
                raise DamagedError(f"{name} cannot be read") from error
            # Reading a named pipe would block.
            if stat_result.st_size != expected_size or not stat.S_ISREG(stat_result.st_mode):
                raise DamagedError(f"{name} has the wrong size")

    @cached_property
    def _run_state(self) -> RunState:
        return self.run_files.read_state()

    @cached_property
    def _signed_manifest(self) -> SignedManifest | DamagedError | NewerFormatError:
        path = f"{self.directory}{os.sep}{MANIFEST_FILENAME}"
        try:
            stat_result = os.stat(path)
            check_file_status(path, stat_result, MANIFEST_LIMIT)
            size = stat_result.st_size
            key = path, size, stat_result.st_ctime_ns, stat_result.st_mtime_ns
            signed = _read_small_manifest(*key) if size < _LARGE_MANIFEST_BYTES else None
            result = signed or _read_large_manifest(*key)
            return result.create_error() if isinstance(result, _RejectedManifest) else result
        except OSError as cause:
            is_refused = isinstance(cause, FileLimitError)
            read_error = DamagedError(str(cause) if is_refused else "its manifest cannot be read")
            read_error.__cause__ = cause
            return read_error
        except (DamagedError, NewerFormatError) as error:
            return error


class _RejectedManifest(NamedTuple):
    """Why a manifest cannot be decoded. Unlike an exception, it retains no frames or content."""

    message: str
    exceeds_limit: bool

    def create_error(self) -> DamagedError:
        """Return a new error. A manifest that exceeds its limit may be intact, so it is kept."""
        error = DamagedError(self.message)
        error.__cause__ = FileLimitError(self.message) if self.exceeds_limit else None
        return error


def _read_manifest(
    path: str, size: int, *cache_key_times: int
) -> SignedManifest | _RejectedManifest:
    data, log_size = expand_manifest(
        path.removesuffix(MANIFEST_FILENAME), read_small_file(path, size)
    )
    try:
        signed = decode_manifest(data, path)
    except DamagedError as error:
        return _RejectedManifest(str(error), isinstance(error.__cause__, FileLimitError))
    return signed if log_size is None else signed._replace(log_size=log_size)


def _read_plain_manifest(path: str, size: int, *cache_key_times: int) -> SignedManifest | None:
    """Return the manifest at `path`; None if it is a delta, whose result may be large."""
    data = read_small_file(path, size)
    return None if is_manifest_delta(data) else decode_manifest(data)


# Large manifests have a smaller cache. Autosave writes one after most cells, and a server would
# otherwise retain thousands of them.
_read_small_manifest = lru_cache(20_000)(_read_plain_manifest)
_read_large_manifest = lru_cache(128)(_read_manifest)


def filter_unfinished_runs(versions: list[Checkpoint]) -> list[Checkpoint]:
    """Return those of `versions` whose run has no final result among `versions`."""
    finished_run_ids = {
        version.summary.run_id for version in versions if not version.summary.is_unfinished
    }
    return [version for version in versions if version.summary.run_id not in finished_run_ids]
