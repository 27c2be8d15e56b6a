"""The stored checkpoints of one run: writing them, pruning them, and the run's heartbeat."""

import json
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from nbcheckpoint.cache.context import CacheRequest
from nbcheckpoint.cache.save import save_checkpoint
from nbcheckpoint.remote import sync
from nbcheckpoint.resume.state import RESUME_FILENAME, ResumeState
from nbcheckpoint.serialization.capture import Capture
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.storage import flushing
from nbcheckpoint.storage.change_log import ChangeLog
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.manifest import CheckpointKind, CheckpointStatus, Manifest
from nbcheckpoint.storage.run_state import HEARTBEAT_INTERVAL_SECONDS, RunFiles, RunPosition
from nbcheckpoint.storage.writer import CheckpointData, write_checkpoint
from nbcheckpoint.tracking.outputs import Output

_MAX_REPEATED_SECONDS = 60  # of work, to avoid resuming from a suspect snapshot


class ResumePoint(NamedTuple):
    """The `snapshot` that a run resumed from, and the Unix `end_time` of the earlier process."""

    snapshot: Checkpoint
    end_time: float


class SnapshotHistory:
    """The snapshots, and finally the result, that one run of `request` writes.

    The timer thread calls `write_heartbeat` and `write_start_record` while the run continues.

    Attributes:
        request: The code that runs, and where its checkpoints are stored.
        run_id: The run's id. A resumed run keeps the id of the run that it continues.
        latest: The last snapshot, or the result once it is written.
        pre_nan_snapshot: The last snapshot before a variable became NaN.
        loop_end_snapshot: The snapshot at the end of the last outermost loop, for `adopt`.
        resume_point: What `continue_run` took over, if it was called.
        pause_obstacle: Why the run cannot pause now, for its heartbeat; empty if it can.
    """

    def __init__(self, request: CacheRequest) -> None:
        self.run_id = secrets.token_hex(5)
        self.latest: Checkpoint | None = None
        self.pre_nan_snapshot: Checkpoint | None = None
        self.loop_end_snapshot: Checkpoint | None = None
        self.resume_point: ResumePoint | None = None
        self.pause_obstacle = ""
        self.request = request
        self._destination = request.destination
        self._store = self._destination.store
        self._series = self._destination.series
        self._unfinished: list[Checkpoint] = []  # the stored snapshots and the start record
        self._change_log = ChangeLog()
        self._next_heartbeat_time = 0.0  # of `time.monotonic`
        self._had_nans = False
        self._is_registered = False  # whether the journal has an entry for the run
        self._lock = threading.RLock()

    @property
    def run_files(self) -> RunFiles:
        """The run's heartbeat, pause request and logs."""
        return RunFiles(self._store.get_user_path("checkpoints", self._series), self.run_id)

    def find_resumable_snapshot(self) -> Checkpoint | None:
        """Return the snapshot from which the next run would resume, if there is one."""
        suspect_ids = self.run_files.read_suspect_ids()
        return self._find_last_snapshot(lambda snapshot: snapshot.id not in suspect_ids)

    def list_snapshots(self) -> list[Checkpoint]:
        """Return the stored snapshots of this run."""
        return [
            checkpoint
            for checkpoint in self._unfinished
            if checkpoint.kind is CheckpointKind.SNAPSHOT
            and checkpoint.summary.run_id == self.run_id
        ]

    def mark_latest_suspect(self) -> None:
        """Prevent resuming from the latest snapshot, which may hold a value that caused an error.

        This does nothing if the snapshot is at the end of an item, or if resuming from the one
        before it would repeat more than `_MAX_REPEATED_SECONDS` of work.
        """
        if not self.latest or self.latest.manifest.position["between_items"]:
            return
        manifest = self.latest.manifest
        previous = self._find_last_snapshot(
            lambda snapshot: snapshot.manifest.created_at < manifest.created_at
        )
        repeated_seconds = manifest.seconds - (previous.manifest.seconds if previous else 0)
        if repeated_seconds <= _MAX_REPEATED_SECONDS:
            with suppress(OSError):
                self.run_files.mark_suspect(self.latest.id)

    def continue_run(self, snapshot: Checkpoint, state: ResumeState, *, is_adopted: bool) -> None:
        """Inherit the stored checkpoints of the run that wrote `snapshot`, with its `state`.

        If `is_adopted`, this run keeps its own id, and its first snapshot replaces them.
        """
        self.resume_point = ResumePoint(snapshot, snapshot.run_files.read_state().last_alive_at)
        run_id = snapshot.manifest.run_id
        versions = self._store.list_versions(snapshot.series)
        self._unfinished = [version for version in versions if version.summary.run_id == run_id]
        if is_adopted:
            return
        self.run_id = run_id
        self.latest = snapshot
        self.pre_nan_snapshot = next(
            (version for version in self._unfinished if version.id == state.pre_nan_snapshot_id),
            None,
        )
        self._had_nans = self.pre_nan_snapshot is not None
        self.run_files.take_pause_request()  # It was meant for the earlier process.

    def write_heartbeat(self, position: RunPosition) -> None:
        """Record that the run is alive at `position`. Saving reports a store that is unwritable."""
        with suppress(OSError), self._lock:
            if not self._is_registered:
                destination = self._destination
                self._store.ensure_user_directory("checkpoints", self._series)
                self._store.record_use(
                    destination.notebook, self._series, self.run_id, destination.cell_id
                )
                self._is_registered = True
            if time.monotonic() >= self._next_heartbeat_time:  # Snapshots may be more frequent.
                self.run_files.write_heartbeat(position, pause_obstacle=self.pause_obstacle)
                self._next_heartbeat_time = time.monotonic() + HEARTBEAT_INTERVAL_SECONDS / 2

    def write_start_record(self, reason: str) -> None:
        """Give a run that has no snapshot a row in listings, with the `reason` why it runs."""
        with suppress(OSError), self._lock:
            if not self._unfinished:
                manifest = Manifest(
                    self.request.name,
                    self.run_id,
                    CheckpointKind.START,
                    run_id=self.run_id,
                    reason=reason,
                )
                record = write_checkpoint(self._destination, manifest, CheckpointData())
                self._unfinished.append(record)

    def record_nans(self, *, has_nans: bool) -> None:
        """Keep the latest snapshot if the values that are about to be saved have the first NaN."""
        if has_nans and not self._had_nans and not self.pre_nan_snapshot:
            self.pre_nan_snapshot = self.latest
        self._had_nans = has_nans

    def save_checkpoint(
        self,
        manifest: Manifest,
        capture: Capture,
        state: ResumeState,
        outputs: Sequence[Output],
        secret_registry: SecretRegistry,
        replaces: Sequence[Checkpoint] = (),
    ) -> None:
        """Write a snapshot or the result, and remove the snapshots that are no longer needed.

        Args:
            manifest: The new checkpoint's manifest.
            capture: Its values.
            state: Its `resume.json`.
            outputs: The run's outputs so far.
            secret_registry: The secrets to hide in what is written.
            replaces: Checkpoints of other runs to remove too.
        """
        manifest.run_id = self.run_id
        state.pre_nan_snapshot_id = self.pre_nan_snapshot.id if self.pre_nan_snapshot else ""
        if fields := state.to_json():
            content = json.dumps(secret_registry.hide_in_json(fields)).encode()
            capture.data.files[RESUME_FILENAME] = [content]
        if manifest.is_unfinished:
            retained_ids = self._select_fallback_ids(manifest)
            if not self.latest:
                sync.delay_first_upload(self._store, self._series, capture.data.size)
        else:
            self._change_log.release()
            loop_end = self.loop_end_snapshot if state.loop_end_snapshot_id else None
            retained_ids = [kept.id for kept in (self.pre_nan_snapshot, loop_end) if kept]
        previous = self.latest if self.latest and not self.latest.load_error else None
        with self._lock:
            obsolete = [stored for stored in self._unfinished if stored.id not in retained_ids]
        # The previous snapshot is flushed by now. Removing the others first keeps at most three.
        if previous and manifest.is_unfinished and not flushing.has_failed_flush():
            for checkpoint in obsolete:
                if checkpoint.id != previous.id:
                    self._store.remove_checkpoint(checkpoint)
        written = save_checkpoint(
            self.request.context,
            self._destination,
            manifest,
            capture,
            secret_registry,
            outputs=outputs,
            replaces=[*obsolete, *replaces],
            link_source=previous,
            change_log=self._change_log if manifest.is_unfinished else None,
        )
        with self._lock:
            self._unfinished = [stored for stored in self._unfinished if stored not in obsolete]
            if manifest.is_unfinished:
                self._unfinished.append(written)
        self.latest = written
        if self.request.options.force and not manifest.uncacheable_reason:
            self._invalidate_in_remote(replaces)

    def remove_snapshots(self) -> None:
        """Remove all snapshots of the run, whose result is stored elsewhere."""
        with self._lock:
            while self._unfinished:
                self._store.remove_checkpoint(self._unfinished.pop())

    def close(self, status: CheckpointStatus, position: RunPosition) -> None:
        """End the run. If snapshots of it remain, record `status` and `position` for them."""
        self._change_log.release()
        if not self._is_registered:
            return
        with suppress(OSError):
            for checkpoint in self._unfinished:
                if checkpoint.kind is CheckpointKind.START:
                    self._store.remove_checkpoint(checkpoint)
            if any(checkpoint.kind is CheckpointKind.SNAPSHOT for checkpoint in self._unfinished):
                self.run_files.write_heartbeat(position, status)
                sync.schedule_upload(self._store, self._series, is_urgent=True)
            else:
                self.run_files.remove_files()

    def _invalidate_in_remote(self, replaced: Sequence[Checkpoint]) -> None:
        """Invalidate the results among `replaced` elsewhere, once their replacement is flushed."""
        store, series = self._store, self._series
        checkpoint_ids = [
            checkpoint.id
            for checkpoint in replaced
            if checkpoint.status is CheckpointStatus.COMPLETE and not checkpoint.is_pinned
        ]
        flushing.run_after_flush(lambda: sync.schedule_invalidation(store, series, checkpoint_ids))

    def _select_fallback_ids(self, manifest: Manifest) -> list[str]:
        """Return the ids of the snapshots to keep beside the new one, which has `manifest`.

        They are used if the new one has a NaN or a bad value, or if its loop fails to replay.
        """
        position = manifest.position
        fallbacks = [self.pre_nan_snapshot or self.loop_end_snapshot]
        if manifest.uncacheable_reason or not position["between_items"]:
            needs_item_end = position["done"] is not None and not manifest.uncacheable_reason
            fallbacks.append(
                self._find_last_snapshot(
                    lambda snapshot: not (needs_item_end and snapshot.manifest.is_inside_item)
                )
            )
        if position["replayed"]:
            fallbacks.append(
                self._find_last_snapshot(
                    lambda snapshot: not snapshot.manifest.position["replayed"]
                )
            )
        fallback_ids = list(dict.fromkeys(snapshot.id for snapshot in fallbacks if snapshot))
        # The latest snapshot remains until the new one is flushed, so it counts as one of the two.
        includes_latest = self.latest is not None and self.latest.id in fallback_ids[:2]
        return fallback_ids[: 2 if includes_latest else 1]

    def _find_last_snapshot(self, predicate: Callable[[Checkpoint], bool]) -> Checkpoint | None:
        """Return this run's last resumable snapshot that satisfies `predicate`."""
        snapshots = (
            checkpoint
            for checkpoint in self.list_snapshots()
            if not checkpoint.manifest.uncacheable_reason and predicate(checkpoint)
        )
        return max(snapshots, key=lambda snapshot: snapshot.manifest.created_at, default=None)
