"""The result of `explain`, which a kernel computes. `--json` prints these keys."""

from enum import StrEnum, auto
from typing import TypedDict


class Outcome(StrEnum):
    """What running a cell would do."""

    HIT = auto()
    RESUME = auto()
    MIGRATE = auto()
    RUN = auto()
    ERROR = auto()  # The cell would stop before its first statement.
    UNKNOWN = auto()


class SourceOrigin(StrEnum):
    """Where the code and options of a cell were found."""

    EDITOR = auto()  # the sidebar has sent them
    FILE = auto()  # the saved notebook
    KERNEL = auto()  # the cell's last execution
    CHECKPOINT = auto()  # nowhere, so they are assumed to be those of the checkpoint


class ChangedInput(TypedDict):
    """An input that differs from the one of the cell's last run or hit."""

    input: str  # the label in the manifest
    description: str
    is_defined: bool  # False for a variable that the kernel lacks
    before: str | None  # the text of a short value that is no secret
    now: str | None


class Explanation(TypedDict):
    """What running the cell `name` would do now."""

    name: str
    series: str
    cell: str  # the front end's id, or an empty string
    source: SourceOrigin
    outcome: Outcome
    reason: str  # why the outcome is not a hit
    id: str | None  # the checkpoint that would be used
    position: str | None  # where the run would resume
    changed: list[ChangedInput]
    unchecked: list[str]  # the conditions of the outcome that only a run can check
    outdated: str  # why the last result does not follow from the current code and inputs
    saved_seconds: float
    saved_dollars: float
    run_seconds: float | None  # an estimate of the work that would be done, if there is one
    run_dollars: float | None
