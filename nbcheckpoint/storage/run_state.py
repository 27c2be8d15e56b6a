"""The mutable files of an unfinished run: its heartbeat, pause request and logs."""

import json
import os
import platform
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, Self, TypedDict, cast

from nbcheckpoint.storage.filesystem import write_atomic
from nbcheckpoint.storage.limits import RUN_LOG_LIMIT, parse_json, read_limited, read_metadata
from nbcheckpoint.storage.manifest import CheckpointStatus
from nbcheckpoint.storage.processes import is_process_alive

HEARTBEAT_INTERVAL_SECONDS = 0.25
# A run whose process cannot be checked from this host is interrupted after this long.
_UNKNOWN_PROCESS_TIMEOUT_SECONDS = 15
# Native code can delay the heartbeat of a live process. After this, assume that the PID was reused.
_LIVE_PROCESS_TIMEOUT_SECONDS = 3600
_FINAL_STATUSES = (CheckpointStatus.PAUSED, CheckpointStatus.FAILED, CheckpointStatus.INTERRUPTED)


class RunFileSuffix(StrEnum):
    """The suffix of each file of a run, whose name is `RUN_ID.SUFFIX`."""

    HEARTBEAT = "run"
    PAUSE_REQUEST = "pause"
    WRITE_LOG = "writes"
    EFFECT_LOG = "effects"
    SIGNATURE_LOG = "rewrites"
    FILE_COPIES = "copies"  # a directory
    SUSPECT_SNAPSHOTS = "doubted"


class RunPosition(TypedDict):
    """The progress of a run."""

    text: str  # such as "item 451 of 900"
    done: int | None  # finished items of the outermost loop
    total: int | None


class CountedPosition(RunPosition):
    """The progress of a run, with the calls that it has finished if there are any."""

    calls: NotRequired[int]  # of functions, which the run has stored or reused
    reused: NotRequired[int]


class RunState(NamedTuple):
    """What the last heartbeat implies about a run."""

    status: CheckpointStatus
    position: CountedPosition | None  # None if the heartbeat cannot be read
    last_alive_at: float  # the Unix time after which the run did nothing
    pause_obstacle: str = ""  # why a live run cannot pause now; empty if it can


@dataclass
class _Heartbeat:
    """The content of a heartbeat file."""

    status: str
    position: CountedPosition
    written_at: float
    host: str
    pid: int
    pause_obstacle: str

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        stored = fields["position"]
        position = CountedPosition(text=stored["text"], done=stored["done"], total=stored["total"])
        if "calls" in stored:
            position.update({"calls": int(stored["calls"]), "reused": int(stored["reused"])})
        return cls(
            fields["status"],
            position,
            float(fields["time"]),
            fields["host"],
            fields["pid"],
            str(fields.get("obstacle", "")),
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "status": self.status,
            "position": self.position,
            "time": self.written_at,
            "host": self.host,
            "pid": self.pid,
            **({"obstacle": self.pause_obstacle} if self.pause_obstacle else {}),
        }

    def infer_state(self) -> RunState:
        if self.status in _FINAL_STATUSES:
            return RunState(CheckpointStatus(self.status), self.position, self.written_at)
        status = CheckpointStatus.RUNNING if self._is_alive() else CheckpointStatus.INTERRUPTED
        # A killed run may have continued for an interval or two after its last heartbeat.
        last_alive_at = self.written_at + 3 * HEARTBEAT_INTERVAL_SECONDS
        return RunState(status, self.position, last_alive_at, self.pause_obstacle)

    def _is_alive(self) -> bool:
        age = time.time() - self.written_at
        is_alive = is_process_alive(self.host, self.pid)
        if is_alive is None:
            return age < _UNKNOWN_PROCESS_TIMEOUT_SECONDS
        return is_alive and age < _LIVE_PROCESS_TIMEOUT_SECONDS


@dataclass(frozen=True)
class RunFiles:
    """The files of the run `run_id`, beside its snapshots in the series' `directory`."""

    directory: Path
    run_id: str

    def write_heartbeat(
        self,
        position: RunPosition,
        status: CheckpointStatus = CheckpointStatus.RUNNING,
        pause_obstacle: str = "",
    ) -> None:
        """Record that the run is at `position` now, with `status` and any `pause_obstacle`."""
        heartbeat = _Heartbeat(
            status,
            cast("CountedPosition", position),
            time.time(),
            platform.node(),
            os.getpid(),
            pause_obstacle,
        )
        data = json.dumps(heartbeat.to_json()).encode()
        write_atomic(self.get_path(RunFileSuffix.HEARTBEAT), data)

    def read_state(self) -> RunState:
        """Return the state of the run. Without a readable heartbeat, it counts as interrupted."""
        try:
            fields = parse_json(read_metadata(self.get_path(RunFileSuffix.HEARTBEAT)))
            return _Heartbeat.from_json(fields).infer_state()
        except OSError, ValueError, LookupError, TypeError, OverflowError:
            return RunState(CheckpointStatus.INTERRUPTED, None, 0.0)

    @property
    def is_running(self) -> bool:
        """Whether the run is in progress, according to its current heartbeat file."""
        return self.read_state().status is CheckpointStatus.RUNNING

    def request_pause(self) -> None:
        """Ask the run, which may be in another process, to pause."""
        self.get_path(RunFileSuffix.PAUSE_REQUEST).touch()

    def take_pause_request(self) -> bool:
        """Delete the pause request; return whether there was one."""
        try:
            self.get_path(RunFileSuffix.PAUSE_REQUEST).unlink()
        except OSError:
            return False
        return True

    def append_write_log(self, entry: Sequence[object]) -> None:
        """Log `entry`, a JSON array that describes an imminent write to a file of the user's."""
        self.append_log(RunFileSuffix.WRITE_LOG, entry)

    def read_write_log(self) -> list[list[Any]]:
        """Return the entries passed to `append_write_log`, without any that a crash truncated."""
        return self.read_log(RunFileSuffix.WRITE_LOG)

    def append_log(self, suffix: RunFileSuffix, entry: Sequence[object]) -> None:
        """Append the JSON array `entry` to the log with `suffix`."""
        with open(self.get_path(suffix), "ab") as file:
            file.write(b"\n" + json.dumps(entry).encode())

    def read_log(self, suffix: RunFileSuffix) -> list[list[Any]]:
        """Return the entries of the log with `suffix`, without any that a crash truncated."""
        entries = []
        with suppress(FileNotFoundError):
            for line in read_limited(self.get_path(suffix), RUN_LOG_LIMIT).splitlines():
                with suppress(ValueError):
                    entries.append(parse_json(line))
        return entries

    def mark_suspect(self, snapshot_id: str) -> None:
        """Record that the snapshot `snapshot_id` may hold the value that made the run fail."""
        data = " ".join([*self.read_suspect_ids(), snapshot_id]).encode()
        write_atomic(self.get_path(RunFileSuffix.SUSPECT_SNAPSHOTS), data)

    def read_suspect_ids(self) -> list[str]:
        """Return the snapshot ids passed to `mark_suspect`."""
        path = self.get_path(RunFileSuffix.SUSPECT_SNAPSHOTS)
        try:
            return read_metadata(path).decode(errors="replace").split()
        except OSError:
            return []

    def remove_files(self) -> None:
        """Delete all files of the run, but not its snapshots."""
        for suffix in RunFileSuffix:
            if suffix is RunFileSuffix.FILE_COPIES:
                shutil.rmtree(self.get_path(suffix), ignore_errors=True)
            else:
                self.get_path(suffix).unlink(missing_ok=True)

    def get_path(self, suffix: RunFileSuffix) -> Path:
        """Return the path of the run's file with `suffix`."""
        return self.directory / f"{self.run_id}.{suffix}"
