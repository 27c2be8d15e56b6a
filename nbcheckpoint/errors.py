"""Exception classes, and `Reason`, the typed explanation of why something cannot be done.

The message of an error that users see gives the cause, the consequence and the remedy. A variable
may hold an exception, so the names of the classes here are part of the stored format.
"""

from dataclasses import dataclass
from enum import StrEnum, auto

# What inspecting, pickling or unpickling a user's object may raise.
USER_CODE_ERRORS = (Exception, SystemExit)

_MAX_SUMMARY_LENGTH = 200  # characters


class ReasonCode(StrEnum):
    """The category of a `Reason`. Code branches on this, never on the message."""

    OTHER = auto()  # needs no code of its own, or was read from stored text
    EXCEPTION = auto()  # an unexpected exception
    UNSUPPORTED_OBJECT = auto()
    NESTED_TOO_DEEPLY = auto()
    TIMEOUT = auto()
    HOLDS_SECRET = auto()
    SKIPPED = auto()  # the variable is named by `--skip`
    # Why the inputs of a run are not known:
    UNREADABLE_INPUT = auto()
    CHANGED_INPUT = auto()  # the run changed an input in a way that a hit cannot repeat
    UNTRACKED_CODE = auto()  # what some of the code reads cannot be observed
    BACKGROUND_TASKS = auto()
    BUDGET_EXCEEDED = auto()  # saving the variable exceeds the time budget of autosave
    TOO_LARGE = auto()
    WRITE_FAILED = auto()
    REMOVED = auto()  # the checkpoint that held the value was removed
    # Why a lookup missed:
    FORCED = auto()
    ADOPTED = auto()
    NO_CHECKPOINT = auto()
    RUN_LOST = auto()
    CODE_CHANGED = auto()
    INPUTS_CHANGED = auto()
    OPTION_MISMATCH = auto()  # the result was stored with other `skip`, `ignore` or `depends`
    INVALIDATED = auto()
    EXPIRED = auto()
    CORRUPT = auto()
    NEWER_FORMAT = auto()
    OLDER_FORMAT = auto()
    DOWNLOAD_FAILED = auto()
    LOAD_FAILED = auto()
    REQUIREMENT_FAILED = auto()
    RESUME_FAILED = auto()
    UNSAVED_VARIABLE = auto()  # a hit would leave a variable of the cell unbound
    UNCACHEABLE = auto()  # the stored manifest says that no hit would be correct


@dataclass(frozen=True, slots=True)
class Reason:
    """Why something cannot be done: a `code` for the program and a `message` for the user."""

    code: ReasonCode
    message: str

    def __str__(self) -> str:
        return self.message


class _NoTracebackMixin:
    """A mixin that makes IPython show an exception as one line, without a traceback."""

    def _render_traceback_(self) -> list[str]:
        return [f"{type(self).__name__}: {self}"]


class CheckpointError(_NoTracebackMixin, Exception):
    """An operation of nbcheckpoint failed or was refused."""


class StopExecution(_NoTracebackMixin, BaseException):
    """The deliberate end of a cell. `except Exception` does not catch it."""


class CheckpointPaused(StopExecution):
    """The cell was paused, and later cells must not run on its partial values."""


class RequirementFailed(StopExecution):
    """The expression given with `--require` is false."""


class DamagedError(CheckpointError):
    """A checkpoint is corrupt, incomplete or unreadable."""

    @property
    def is_transient(self) -> bool:
        """Whether an I/O error prevented the read, so that the stored bytes may be intact."""
        cause = self.__cause__
        is_missing = isinstance(cause, FileNotFoundError | NotADirectoryError)
        return isinstance(cause, OSError) and not is_missing


class ReplacedError(DamagedError):
    """A checkpoint was removed from the remote between its listing and its download."""


class UntrustedError(CheckpointError):
    """A checkpoint was signed by an untrusted signer."""


class NewerFormatError(CheckpointError):
    """A checkpoint was written in the format of a later release."""


class RemoteError(CheckpointError):
    """The remote is unavailable, or lacks a requested object."""


class RemoteTimeoutError(RemoteError):
    """The remote did not respond in time, and later requests may time out too."""


class DeadlineExceededError(RemoteTimeoutError):
    """The caller's deadline passed, although the remote may still be responding."""


class MissingSecretError(CheckpointError):
    """A stored placeholder stands for a secret that this process does not have."""


class MissingKeyError(MissingSecretError):
    """A stored secret was encrypted with a key that this user does not have."""


class MigrationError(CheckpointError):
    """A migration raised an exception, or returned an invalid value."""


class WorkerTraceback(Exception):
    """The traceback of an item's exception in its worker, attached as the exception's cause."""


class UnsupportedObjectError(Exception):
    """An object cannot be fingerprinted, pickled or patched in place.

    Attributes:
        reason: The `code` and the `message` that the error was created with.
    """

    def __init__(self, message: str, code: ReasonCode = ReasonCode.UNSUPPORTED_OBJECT) -> None:
        super().__init__(message)
        self.reason = Reason(code, message)


def summarize_error(error: BaseException) -> str:
    """Return the message of a `CheckpointError`, or the class and first line of another `error`."""
    if isinstance(error, CheckpointError):
        return str(error)
    first_line = str(error).partition("\n")[0][:_MAX_SUMMARY_LENGTH]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def get_failure_reason(error: BaseException) -> Reason:
    """Return the reason to report for an object whose inspection or pickling raised `error`."""
    if isinstance(error.__cause__ or error, RecursionError):
        return Reason(ReasonCode.NESTED_TOO_DEEPLY, "it is nested too deeply")
    if isinstance(error, UnsupportedObjectError):
        return error.reason
    return Reason(ReasonCode.EXCEPTION, summarize_error(error))
