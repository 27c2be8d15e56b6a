"""The warnings of a run whose progress cannot be saved, in its status line and its heartbeat."""

from collections.abc import Callable

from nbcheckpoint.resume.snapshot_history import SnapshotHistory

# Topics of warnings in the status line.
LONG_STATEMENT_TOPIC = "long statement"
UNRESUMABLE_TOPIC = "snapshot"
_SAVE_ERROR_TOPIC = "save error"
_PAUSE_TOPIC = "pause"

_LONG_STATEMENT_SECONDS = 5
_LONG_ITEM_SECONDS = 60  # The end of a loop's item is saved, so less work is at risk.
_LONG_STATEMENT_CAUSE = "the running statement has no point at which it could resume"
_REMEDY = "use a loop, `nbcheckpoint.map` or `@nbcheckpoint.step` for the slow part"
_UNRESUMABLE_REMEDY = "move the slow part into an `@nbcheckpoint.step` function to keep its results"


class ProgressWarnings:
    """Tells the user why the run of `history` saves no progress, through `set_warning`."""

    def __init__(self, history: SnapshotHistory, set_warning: Callable[[str, str], None]) -> None:
        self._history = history
        self._set_warning = set_warning
        self._snapshot_failure = ""  # why the last attempt left nothing to resume from
        self._has_reported_long_statement = False

    def record_tick(self, statement_seconds: float, *, is_in_loop: bool, is_pausing: bool) -> None:
        """Warn, once in a run, if the current statement is long.

        Args:
            statement_seconds: The time since the last safepoint.
            is_in_loop: Whether a resumable loop encloses the statement.
            is_pausing: Whether a pause has been requested.
        """
        limit = _LONG_ITEM_SECONDS if is_in_loop else _LONG_STATEMENT_SECONDS
        cause = _LONG_STATEMENT_CAUSE if statement_seconds > limit else ""
        self._history.pause_obstacle = self._snapshot_failure or cause
        if cause and not self._has_reported_long_statement:
            self._has_reported_long_statement = True
            warning = f"progress is not being saved, as {cause}: {_REMEDY}"
            self._set_warning(LONG_STATEMENT_TOPIC, warning)
        if cause and is_pausing:
            warning = "it cannot pause before this statement ends; an interrupt stops it now"
            self._set_warning(_PAUSE_TOPIC, warning)

    def record_resumable_snapshot(self) -> None:
        """Remove the warnings, which no longer apply."""
        self._snapshot_failure = self._history.pause_obstacle = ""
        for topic in (LONG_STATEMENT_TOPIC, UNRESUMABLE_TOPIC, _SAVE_ERROR_TOPIC, _PAUSE_TOPIC):
            self._set_warning(topic, "")

    def record_unresumable_snapshot(self, reason: str, *, is_pausing: bool) -> None:
        """Warn that a snapshot is unresumable for `reason`, and if `is_pausing` of no pause."""
        if is_pausing:
            self._set_warning(_PAUSE_TOPIC, "not paused, since that would lose its work")
        if not self._snapshot_failure:
            warning = f"it cannot resume from here, as {reason}: {_UNRESUMABLE_REMEDY}"
            self._set_warning(UNRESUMABLE_TOPIC, warning)
        self._snapshot_failure = self._history.pause_obstacle = reason

    def record_save_error(self, description: str) -> None:
        """Warn that a snapshot could not be written. `description` has the cause and remedy."""
        self._snapshot_failure = self._history.pause_obstacle = "a snapshot could not be written"
        self._set_warning(UNRESUMABLE_TOPIC, "")
        self._set_warning(_SAVE_ERROR_TOPIC, f"no snapshot: {description}")

    def record_result(self) -> None:
        """Remove the warning about snapshots, since the run has finished."""
        self._set_warning(UNRESUMABLE_TOPIC, "")
        self._set_warning(_SAVE_ERROR_TOPIC, "")
