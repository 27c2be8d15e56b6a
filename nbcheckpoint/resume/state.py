"""The content of `resume.json`, and the names of the internal values that a snapshot saves."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from nbcheckpoint.instrumentation.safepoints import get_target_variable
from nbcheckpoint.serialization.mutations import ChangedNode
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.run_state import RunFiles
from nbcheckpoint.tracking.files.rollback import AppendedBytes, FilePrefix, WriteLogEntry
from nbcheckpoint.tracking.inputs import (
    InputKey,
    Inputs,
    format_inputs,
    format_keys,
    parse_inputs,
    parse_keys,
)
from nbcheckpoint.tracking.random_state import RandomStates
from nbcheckpoint.tracking.setting_tracker import SettingChanges

RESUME_FILENAME = "resume.json"

# Names of internal values, which are saved beside the variables.
ENTRY_ROLLBACKS_NAME = "<ways back>"  # loop depth -> (patches, bindings) for the loop's entry
ITEM_EDITS_NAME = "<item edits>"  # loop depth -> the edited lists, by item number
FIGURES_NAME = "<figures>"  # pyplot's open figures
LIBRARY_STATE_NAME = "<library state>"  # of the library's loop that the last frame is calling
CELL_SCOPE = "<cells>"  # the cells of the variables that a function shares with its closures
_ACCUMULATOR_VALUE_PREFIX = "<part "
_FRAME_PREFIX = "<frame "


def add_frame_prefix[Value](values: Mapping[str, Value], depth: int) -> dict[str, Value]:
    """Return `values`, which belong to the frame at `depth`, under their stored names."""
    prefix = f"{_FRAME_PREFIX}{depth}>" if depth else ""
    return {prefix + name: value for name, value in values.items()}


def select_frame_values[Value](values: Mapping[str, Value], depth: int) -> dict[str, Value]:
    """Return those stored `values` that belong to the frame at `depth`, without their prefix."""
    if not depth:
        return {name: values[name] for name in values if not name.startswith(_FRAME_PREFIX)}
    prefix = f"{_FRAME_PREFIX}{depth}>"
    return {name.removeprefix(prefix): values[name] for name in values if name.startswith(prefix)}


def make_operand_value_name(key: str) -> str:
    """Return the name under which the operand `key` of a pending call is saved."""
    return f"<operand {key}>"


def make_iterator_value_name(depth: int) -> str:
    """Return the name of the saved iterator of the loop at nesting `depth`."""
    return f"<iterator {depth}>"


def make_accumulator_value_name(accumulator_name: str) -> str:
    """Return the name under which the accumulator `accumulator_name` is saved."""
    return f"{_ACCUMULATOR_VALUE_PREFIX}{accumulator_name}>"


def get_accumulator_name(value_name: str) -> str | None:
    """Return the accumulator that is saved as `value_name`; None for any other value."""
    if not value_name.startswith(_ACCUMULATOR_VALUE_PREFIX):
        return None
    return value_name.removeprefix(_ACCUMULATOR_VALUE_PREFIX).removesuffix(">")


def get_comprehension_target(value_name: str) -> str | None:
    """Return the variable whose partial result is saved as `value_name`; None for other values."""
    accumulator_name = get_accumulator_name(value_name)
    return get_target_variable(accumulator_name) if accumulator_name else None


class OpenFileState(NamedTuple):
    """A plain file, or a gzip file that is being written, that is opened again on resume."""

    path: str  # as passed to `open`
    offset: int
    is_writable: bool
    gzip_trailer: tuple[int, ...] = ()  # the CRC and length of the uncompressed data so far


class ProgressBarState(NamedTuple):
    """A progress bar that is created again on resume."""

    position: int | None  # None if a loop over the bar sets it


class StatelessObjectState(NamedTuple):
    """An object, such as a client, that is created again on resume and must then be equivalent."""

    fingerprint: str


# What to set or verify after a variable that was not saved has been recreated.
type ResourceState = OpenFileState | ProgressBarState | StatelessObjectState


@dataclass
class LoopState:
    """The progress of a loop that encloses a safepoint."""

    item_count: int  # the items taken from the iterator, including the current one
    total: int | None
    is_replayed: bool  # whether the iterator is recreated and advanced, because it was not saved
    prefix_digest: str  # of the items taken
    prefix_digests: list[str]  # after 1, 2, 4, ... items, to end a diverging replay early
    random_states: RandomStates  # at the loop's entry, for the generators that changed since

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Return the loop state that is stored as `fields`."""
        return cls(
            item_count=fields["count"],
            total=fields["total"],
            is_replayed=fields["replayed"],
            prefix_digest=fields["witness"],
            prefix_digests=fields["milestones"],
            random_states=fields["random"],
        )

    def to_json(self) -> dict[str, Any]:
        """Return the stored form of this state."""
        return {
            "count": self.item_count,
            "total": self.total,
            "replayed": self.is_replayed,
            "witness": self.prefix_digest,
            "milestones": self.prefix_digests,
            "random": self.random_states,
        }


@dataclass
class FrameState:
    """The position of one frame of a run."""

    safepoint_index: int
    anchors: list[str] = field(default_factory=list)  # locate the safepoint in edited code
    statement_digests: list[str] = field(default_factory=list)  # of the code's simple statements
    passed_indexes: list[int] = field(default_factory=list)  # safepoints, in order of first visit
    loops: list[LoopState] = field(default_factory=list)  # around the safepoint, outermost first
    function_name: str = ""  # empty for top-level code
    code_digest: str = ""  # of a function's body
    writing_lines: list[int] = field(default_factory=list)  # of a function; they wrote files
    call_key: str = ""  # the pending call of the next statement; empty in the innermost frame
    saved_operands: list[str] = field(default_factory=list)  # the keys of those with a value

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Return the frame state that is stored as `fields`."""
        return cls(
            safepoint_index=fields["marker"],
            anchors=fields.get("anchors", []),
            statement_digests=fields.get("statements", []),
            passed_indexes=fields.get("passed", []),
            loops=[LoopState.from_json(loop) for loop in fields.get("loops", [])],
            function_name=fields.get("function", ""),
            code_digest=fields.get("code", ""),
            writing_lines=fields.get("function_writes", []),
            call_key=fields.get("call", ""),
            saved_operands=fields.get("operands", []),
        )

    def to_json(self) -> dict[str, Any]:
        """Return the stored form of this state."""
        optional_fields = {
            "code": self.code_digest,
            "function_writes": self.writing_lines,
            "call": self.call_key,
            "operands": self.saved_operands,
        }
        return {name: value for name, value in optional_fields.items() if value} | {
            "function": self.function_name,
            "marker": self.safepoint_index,
            "anchors": self.anchors,
            "statements": self.statement_digests,
            "passed": self.passed_indexes,
            "loops": [loop.to_json() for loop in self.loops],
        }


@dataclass
class ResumeState:
    """The position of a run, and all that resuming there needs apart from the saved values.

    In a finished checkpoint, it describes the end of the last outermost loop, if there is one.

    Attributes:
        frames: The stack of frames, outermost first. It is empty at the end of the code.
        library_loop: The library's loop that the last frame is calling; empty if there is none.
        resources: The variables that are recreated, and not saved, by their stored names.
        writing_lines: The lines that have written files.
        random_states: The global generators that the run has used, whether seeded or not.
        outer_settings: The changes that return the libraries' settings to their state before the
            outermost enclosing `with`, which is entered again.
        is_forced: Whether the run had the option `--force`.
        named_files: The files that are inputs only because a string contains their path.
        listings: The digests of the directory listings and globs at the time of the snapshot.
        file_prefixes: The content of each file that is appended to or is open for writing.
        counted_paths: The files whose appended bytes the write log counts.
        logged_write_count: The length of the run's write log.
        node_counts: The size of each input's graph, unless the snapshot has a copy of the input.
        changed_nodes: The nodes of each input that the run has mutated.
        occurrences: The labels of the numbered calls of steps that the run has used.
        pre_nan_snapshot_id: The last snapshot before a variable became NaN; empty if none did.
        loop_end_output_count: In a finished checkpoint whose values are also those at the end of
            its loop, the number of outputs up to there. Otherwise None.
        loop_end_snapshot_id: In any other finished checkpoint, the snapshot that was kept from the
            end of its loop; empty if there is none.
    """

    frames: list[FrameState] = field(default_factory=list)
    resources: dict[str, ResourceState] = field(default_factory=dict)
    writing_lines: list[int] = field(default_factory=list)
    random_states: RandomStates = field(default_factory=dict)
    is_forced: bool = False
    named_files: list[InputKey] = field(default_factory=list)
    listings: Inputs = field(default_factory=dict)
    file_prefixes: dict[str, FilePrefix] = field(default_factory=dict)
    counted_paths: list[str] = field(default_factory=list)
    logged_write_count: int = 0
    node_counts: dict[str, int] = field(default_factory=dict)
    changed_nodes: dict[str, list[ChangedNode]] = field(default_factory=dict)
    occurrences: list[str] = field(default_factory=list)
    pre_nan_snapshot_id: str = ""
    loop_end_output_count: int | None = None
    loop_end_snapshot_id: str = ""
    outer_settings: SettingChanges = field(default_factory=dict)
    library_loop: str = ""

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        """Return the state stored in `checkpoint`, or an empty one if it has no `resume.json`.

        Raises:
            DamagedError: The file is corrupt or unreadable.
        """
        return cls.from_json(checkpoint.read_json(RESUME_FILENAME, {}))

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """Return the state that is stored as `fields`, in any format."""
        # Formats 1 to 3 store the fields of their only frame at the top level.
        frames = [fields] if "marker" in fields else fields.get("frames", [])
        return cls(
            frames=[FrameState.from_json(frame) for frame in frames],
            resources={
                name: _parse_resource(stored)
                for name, stored in fields.get("stateless", {}).items()
            },
            writing_lines=fields.get("writing_lines", []),
            random_states=fields.get("random", {}),
            outer_settings=fields.get("outer_settings", {}),
            library_loop=fields.get("library", ""),
            is_forced=fields.get("forced", False),
            named_files=parse_keys(fields.get("named", [])),
            listings=parse_inputs(fields.get("listings", {})),
            file_prefixes={
                path: FilePrefix(*stored) for path, stored in fields.get("appended", {}).items()
            },
            counted_paths=fields.get("counted", []),
            logged_write_count=fields.get("logged", 0),
            node_counts=fields.get("sizes", {}),
            changed_nodes={
                name: [ChangedNode(*pair) for pair in pairs]
                for name, pairs in fields.get("changes", {}).items()
            },
            occurrences=fields.get("occurrences", []),
            pre_nan_snapshot_id=fields.get("before_nan", ""),
            loop_end_output_count=fields.get("outputs"),
            loop_end_snapshot_id=fields.get("end_of_loop", ""),
        )

    def to_json(self) -> dict[str, Any]:
        """Return the stored form of this state, which omits fields with their default value."""
        defaults = ResumeState()._format_fields()
        return {
            name: value for name, value in self._format_fields().items() if value != defaults[name]
        }

    @property
    def loops(self) -> list[LoopState]:
        """The loops of all frames, outermost first."""
        return [loop for frame in self.frames for loop in frame.loops]

    @property
    def has_replayed_loop(self) -> bool:
        """Whether resuming must replay the iterator of some loop."""
        return any(loop.is_replayed for loop in self.loops)

    @property
    def writable_paths(self) -> list[str]:
        """The files that variables hold open for writing, with the paths passed to `open`."""
        return [
            resource.path
            for resource in self.resources.values()
            if isinstance(resource, OpenFileState) and resource.is_writable
        ]

    def read_later_writes(self, run_files: RunFiles) -> list[WriteLogEntry]:
        """Return the writes that the run of `run_files` logged after it was in this state."""
        return list(self.index_later_writes(run_files).values())

    def index_later_writes(self, run_files: RunFiles) -> dict[int, WriteLogEntry]:
        """Return the entries of `read_later_writes` by their index in the write log."""
        entries = run_files.read_write_log()[self.logged_write_count :]
        return {
            index: WriteLogEntry(*fields)
            for index, fields in enumerate(entries, self.logged_write_count)
            if not _is_byte_count(fields)
        }

    def count_later_bytes(self, run_files: RunFiles) -> dict[str, int]:
        """Return, by path, the bytes that the run of `run_files` appended after this state."""
        byte_counts = dict.fromkeys(self.counted_paths, 0)
        entries = run_files.read_write_log()[self.logged_write_count :]
        for path, byte_count in filter(_is_byte_count, entries):
            byte_counts[path] = byte_counts.get(path, 0) + byte_count
        return byte_counts

    def _format_fields(self) -> dict[str, Any]:
        return {
            "frames": [frame.to_json() for frame in self.frames],
            "stateless": {name: _format_resource(state) for name, state in self.resources.items()},
            "writing_lines": self.writing_lines,
            "random": self.random_states,
            "outer_settings": self.outer_settings,
            "library": self.library_loop,
            "forced": self.is_forced,
            "named": format_keys(self.named_files),
            "listings": format_inputs(self.listings),
            "appended": self.file_prefixes,
            "counted": self.counted_paths,
            "logged": self.logged_write_count,
            "sizes": self.node_counts,
            "changes": self.changed_nodes,
            "occurrences": self.occurrences,
            "before_nan": self.pre_nan_snapshot_id,
            "outputs": self.loop_end_output_count,
            "end_of_loop": self.loop_end_snapshot_id,
        }


def _is_byte_count(fields: list[Any]) -> bool:
    return len(fields) == len(AppendedBytes._fields)


def _parse_resource(fields: dict[str, Any]) -> ResourceState:
    if "path" in fields:
        trailer = tuple(fields.get("gzip", ()))
        return OpenFileState(fields["path"], fields["at"], fields.get("writes", False), trailer)
    if "bar" in fields:
        return ProgressBarState(fields["bar"])
    return StatelessObjectState(fields["fingerprint"])


def _format_resource(state: ResourceState) -> dict[str, Any]:
    match state:
        case OpenFileState():
            fields = {"path": state.path, "at": state.offset, "writes": state.is_writable}
            return fields | {"gzip": state.gzip_trailer} if state.gzip_trailer else fields
        case ProgressBarState():
            return {"bar": state.position}
        case StatelessObjectState():
            return {"fingerprint": state.fingerprint}
