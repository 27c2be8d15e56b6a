"""The signed metadata of a checkpoint. `docs/format.md` describes each stored field."""

import hashlib
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from operator import attrgetter, itemgetter
from typing import Any, Literal, NamedTuple, NotRequired, Self, TypedDict

from nbcheckpoint.errors import DamagedError, NewerFormatError
from nbcheckpoint.storage.checksums import FileEntry
from nbcheckpoint.storage.limits import MANIFEST_LIMIT, FileLimitError, check_content
from nbcheckpoint.storage.signing import Signer

FORMAT_VERSION = 4
OLDEST_FINGERPRINT_FORMAT = 4  # Earlier formats have different fingerprints for the same values.
MANIFEST_FILENAME = "manifest.json"
MAX_PLAUSIBLE_SECONDS = 1e11  # of a stored Unix time or duration

_HEADER_PATTERN = re.compile(rb'\{"sha256": "([0-9a-f]{64})", "signature": "([0-9a-f]{64})",\n')
# A relative path of one or two components that cannot leave its directory or name a manifest.
_STORED_PATH_PATTERN = re.compile(r"(?!manifest\.)\w[\w.-]*(/\w[\w.-]*)?", re.ASCII | re.IGNORECASE)
_VARIABLE_INPUT_PREFIX = "variable:"


class CheckpointKind(StrEnum):
    """What a checkpoint holds."""

    CELL = "cell"  # the result of a cell
    SNAPSHOT = "snapshot"  # the state of an unfinished run
    START = "start"  # no data: a run has started
    VALUES = "values"  # values passed to `save`
    BACKUP = "backup"  # values that a restore overwrote
    STEP = "step"  # one version of a step, with the packs of its calls
    CALL = "call"  # the result of one call of a step
    AUTOSAVE = "autosave"  # an autosave's index or one of its shards

    @property
    def is_unfinished(self) -> bool:
        """Whether the checkpoint was written while its run was in progress."""
        return self in _UNFINISHED_KINDS

    @property
    def is_intermediate(self) -> bool:
        """Whether the checkpoint holds data that its writer is expected to replace soon."""
        return self in (CheckpointKind.SNAPSHOT, CheckpointKind.AUTOSAVE)

    @property
    def is_journaled(self) -> bool:
        """Whether each checkpoint gets a journal entry. Other kinds have one entry per run."""
        return self in (
            CheckpointKind.CELL,
            CheckpointKind.VALUES,
            CheckpointKind.BACKUP,
            CheckpointKind.STEP,
        )

    @property
    def is_notebook_result(self) -> bool:
        """Whether the checkpoint holds the variables of a finished cell or of `save`."""
        return self in (CheckpointKind.CELL, CheckpointKind.VALUES)

    @property
    def is_restorable(self) -> bool:
        """Whether `restore` loads the checkpoint when no name is specified."""
        return self not in (CheckpointKind.BACKUP, CheckpointKind.START, CheckpointKind.STEP)

    @property
    def has_versions(self) -> bool:
        """Whether the other checkpoints of the series are versions of the same data."""
        return self not in (CheckpointKind.AUTOSAVE, CheckpointKind.CALL)


_UNFINISHED_KINDS = frozenset({CheckpointKind.SNAPSHOT, CheckpointKind.START})
_KINDS_BY_VALUE = {kind.value: kind for kind in CheckpointKind}  # faster than calling the enum


class CheckpointStatus(StrEnum):
    """The state of a checkpoint. An unfinished one has the state of its run: the last four."""

    COMPLETE = "complete"
    INVALIDATED = "invalidated"
    DAMAGED = "damaged"
    NEWER_FORMAT = "newer format"
    RUNNING = "running"
    PAUSED = "paused"
    FAILED = "failed"
    INTERRUPTED = "interrupted"


class VariableDescription(TypedDict):
    """What listings show of a saved variable."""

    name: str
    type: str
    shape: list[int] | None
    bytes: int | None
    preview: str


class EncodedVariables(list[VariableDescription]):
    """Variable descriptions, built from `pairs` of a description and its JSON text.

    Autosave lists thousands of variables after each cell, and encodes only those that changed.
    """

    def __init__(self, pairs: Sequence[tuple[VariableDescription, str]]) -> None:
        super().__init__(map(itemgetter(0), pairs))
        self.json_text = f"[{', '.join(map(itemgetter(1), pairs))}]"


class SnapshotPosition(TypedDict, total=False):
    """Where a run was when a snapshot was taken. It is empty for other kinds of checkpoint."""

    text: str  # such as "item 451 of 900"
    done: int | None  # finished items of the outermost loop
    total: int | None
    between_items: bool
    replayed: bool  # whether a loop's iterator must be replayed to resume


class ArrayLayout(TypedDict):
    """How one array is stored."""

    path: str  # the Zarr array's directory, relative to the checkpoint's
    dtype: str
    shape: Sequence[int]
    order: Literal["C", "F"]
    chunk: Sequence[int]  # the shape of a chunk, with the slowest axis first
    codec: NotRequired[str]


@dataclass
class Manifest:
    """The metadata of a checkpoint. `to_json` and `from_json` translate the field names."""

    name: str
    key: str  # empty only in the summary of a checkpoint whose manifest cannot be read
    kind: CheckpointKind = CheckpointKind.CELL
    created_at: float = 0.0  # Unix time
    seconds: float = 0.0  # the duration of the run
    dollars: float = 0.0  # the cost that the run reported
    run_id: str = ""
    writer_process: str = ""  # of an autosave shard, from `processes.get_process_name`
    position: SnapshotPosition = field(default_factory=SnapshotPosition)
    signer_key_id: str = ""
    code: str = ""
    version: int = 1  # the user's `--version` or `version=`
    reason: str = ""  # why the code ran
    uncacheable_reason: str = ""  # why no hit or resume would be correct; empty if one would
    untracked_resources: list[str] = field(default_factory=list)  # such as the network
    inputs: dict[str, str] = field(default_factory=dict)  # digests, by input key
    input_values: dict[str, str] = field(default_factory=dict)  # of a cell's short variables
    ignored_inputs: list[str] = field(default_factory=list)
    stat_signatures: dict[str, str] = field(default_factory=dict)  # of the input files
    variables: list[VariableDescription] = field(default_factory=list)
    unsaved: dict[str, str] = field(default_factory=dict)  # the reason, by variable name
    skipped: list[str] = field(default_factory=list)  # variables excluded with `--skip`
    packages: dict[str, str] = field(default_factory=dict)  # versions, by package name
    state: dict[str, Any] = field(default_factory=dict)  # JSON that `serialization` defines
    # The checkpoints that hold an autosave's values, each as `SERIES/DIRECTORY`.
    required_checkpoints: list[str] = field(default_factory=list)
    arrays: list[ArrayLayout] = field(default_factory=list)
    files: dict[str, FileEntry] = field(default_factory=dict)
    sections: dict[str, list[str]] = field(default_factory=dict)  # SHA-256s, by long file's name

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Build a manifest from its stored `fields`, without validating their values.

        Unknown fields are ignored, and those that an older format lacks get their defaults.

        Raises:
            KeyError: `name` or `key` is missing, or `kind` is unknown.
        """
        # A listing reads every manifest, and positional arguments are several times faster.
        manifest = cls(*_get_stored_values(_STORED_DEFAULTS | fields))
        manifest.kind = _KINDS_BY_VALUE[manifest.kind]
        return manifest

    def to_json(self) -> dict[str, Any]:
        """Return the fields under their stored names, in the order of their declaration."""
        return {
            "name": self.name,
            "key": self.key,
            "kind": self.kind,
            "created": self.created_at,
            "seconds": self.seconds,
            "dollars": self.dollars,
            "run": self.run_id,
            "writer": self.writer_process,
            "position": self.position,
            "signer": self.signer_key_id,
            "code": self.code,
            "version": self.version,
            "reason": self.reason,
            "never_hits": self.uncacheable_reason,
            "used": self.untracked_resources,
            "inputs": self.inputs,
            "input_values": self.input_values,
            "ignored": self.ignored_inputs,
            "stamps": self.stat_signatures,
            "variables": self.variables,
            "unsaved": self.unsaved,
            "skipped": self.skipped,
            "packages": self.packages,
            "state": self.state,
            "needs": self.required_checkpoints,
            "arrays": self.arrays,
            "files": self.files,
            "sections": self.sections,
        }

    @property
    def variables_read(self) -> list[str]:
        """The names of the variables among the inputs."""
        prefix = _VARIABLE_INPUT_PREFIX
        return [key.removeprefix(prefix) for key in self.inputs if key.startswith(prefix)]

    @property
    def is_unfinished(self) -> bool:
        """Whether the checkpoint was written while its run was in progress."""
        return self.kind in _UNFINISHED_KINDS

    @property
    def is_inside_item(self) -> bool:
        """Whether this is a snapshot that was taken in the middle of a loop iteration."""
        return self.position.get("done") is not None and not self.position.get("between_items")

    @property
    def data_size(self) -> int:
        """The total size in bytes of the checkpoint's files, excluding the manifest."""
        return sum([size for size, _ in self.files.values()])


class SignedManifest(NamedTuple):
    """A decoded manifest file, whose signature has not been verified."""

    manifest: Manifest
    sha256: str  # of all lines but the first
    signature: str  # of `sha256`
    size: int  # of the file, in bytes
    format_version: int
    log_size: int | None = None  # of an incremental snapshot's part of its change log


_EMPTY_MANIFEST = Manifest("", "")
STORED_FIELD_NAMES = tuple(_EMPTY_MANIFEST.to_json())
_STORED_DEFAULTS = {
    name: value for name, value in _EMPTY_MANIFEST.to_json().items() if name not in ("name", "key")
}
_get_stored_values = itemgetter(*STORED_FIELD_NAMES)
_get_field_values = attrgetter(*vars(_EMPTY_MANIFEST))
_FIELD_TYPES = [*map(type, _get_field_values(_EMPTY_MANIFEST))]


def encode_manifest(manifest: Manifest, signer: Signer) -> bytes:
    """Return `manifest` as JSON, whose first line has the others' digest, signed by `signer`."""
    fields = {"format": FORMAT_VERSION, **manifest.to_json(), "signer": signer.key_id}
    lines = (
        f'"{name}": {value.json_text if type(value) is EncodedVariables else json.dumps(value)}'
        for name, value in fields.items()
    )
    body = (",\n".join(lines) + "}\n").encode()
    digest = hashlib.sha256(body).hexdigest()
    header = f'{{"sha256": "{digest}", "signature": "{signer.sign(digest.encode())}",\n'
    return header.encode() + body


def decode_manifest(data: bytes, path: str = MANIFEST_FILENAME) -> SignedManifest:
    """Parse `data`, the content of the manifest file `path`. The caller must verify the signature.

    Raises:
        DamagedError: `data` exceeds its limit, cannot be parsed, does not match its checksum, or
            is malformed.
        NewerFormatError: A later release wrote it.
    """
    try:
        check_content(path, data, MANIFEST_LIMIT)
        fields = json.loads(data.decode())
        format_version = fields["format"]
        if format_version > FORMAT_VERSION:
            raise NewerFormatError(
                f"it has format {format_version}, "
                f"and this release reads up to format {FORMAT_VERSION}"
            )
        manifest = Manifest.from_json(fields)
        is_well_formed = _is_well_formed(manifest)
    except FileLimitError as error:
        raise DamagedError(str(error)) from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedError("its manifest cannot be read") from error
    header = _HEADER_PATTERN.match(data)
    if not header or hashlib.sha256(data[header.end() :]).hexdigest() != header[1].decode():
        raise DamagedError("its manifest does not match its checksum")
    if not is_well_formed:
        raise DamagedError("its manifest is malformed")
    return SignedManifest(
        manifest, header[1].decode(), header[2].decode(), len(data), format_version
    )


def _is_well_formed(manifest: Manifest) -> bool:
    """Return whether `manifest` is safe to list and to build paths from, whoever signed it."""
    strings = (*manifest.untracked_resources, *manifest.ignored_inputs, *manifest.skipped)
    return (
        [*map(type, _get_field_values(manifest))] == _FIELD_TYPES
        and 0 <= manifest.created_at < MAX_PLAUSIBLE_SECONDS
        and 0 <= manifest.seconds < MAX_PLAUSIBLE_SECONDS
        and math.isfinite(manifest.dollars)
        and not manifest.run_id.strip("0123456789abcdef")
        and all(map(_STORED_PATH_PATTERN.fullmatch, manifest.required_checkpoints))
        and all(type(string) is str for string in strings)
        and all(map(_is_variable_description, manifest.variables))
        and all(
            _STORED_PATH_PATTERN.fullmatch(name)
            and type(size) is int
            and 0 <= size < 2**63
            and type(checksum) is str
            for name, (size, checksum) in manifest.files.items()
        )
        and all(type(checksums) is list for checksums in manifest.sections.values())
        and all(layout["path"] == f"{index}.zarr" for index, layout in enumerate(manifest.arrays))
    )


def _is_variable_description(variable: VariableDescription) -> bool:
    return (
        len(variable) == len(VariableDescription.__required_keys__)
        and type(variable["name"]) is type(variable["type"]) is type(variable["preview"]) is str
        and (variable["shape"] is None or type(variable["shape"]) is list)
        and (variable["bytes"] is None or 0 <= variable["bytes"] < 1e30)
    )
