"""Exception classes and failure reasons."""

import pickle

import pytest

from nbcheckpoint.errors import (
    CheckpointError,
    CheckpointPaused,
    DamagedError,
    Reason,
    ReasonCode,
    UnsupportedObjectError,
    get_failure_reason,
    summarize_error,
)


def with_cause(error, cause):
    error.__cause__ = cause
    return error


def test_unsupported_object_error_keeps_its_reason_through_pickle():
    error = pickle.loads(pickle.dumps(UnsupportedObjectError("a token", ReasonCode.HOLDS_SECRET)))
    assert error.reason == Reason(ReasonCode.HOLDS_SECRET, "a token")
    assert str(error) == f"{error.reason}" == "a token"


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [
        (UnsupportedObjectError("a lock"), ReasonCode.UNSUPPORTED_OBJECT, "a lock"),
        (RecursionError(), ReasonCode.NESTED_TOO_DEEPLY, "it is nested too deeply"),
        (
            with_cause(pickle.PicklingError(), RecursionError()),
            ReasonCode.NESTED_TOO_DEEPLY,
            "it is nested too deeply",
        ),
        (ValueError("first\nsecond"), ReasonCode.EXCEPTION, "ValueError: first"),
    ],
)
def test_get_failure_reason(error, code, message):
    assert get_failure_reason(error) == Reason(code, message)


def test_summarize_error_truncates_only_foreign_errors():
    assert summarize_error(CheckpointError("x" * 300)) == "x" * 300
    assert summarize_error(OSError("x" * 300)) == "OSError: " + "x" * 200
    assert summarize_error(KeyboardInterrupt()) == "KeyboardInterrupt"


@pytest.mark.parametrize(
    ("cause", "expected"),
    [(PermissionError(), True), (FileNotFoundError(), False), (ValueError(), False), (None, False)],
)
def test_only_an_io_error_is_transient(cause, expected):
    assert with_cause(DamagedError(), cause).is_transient is expected


def test_pause_bypasses_except_exception_and_has_no_traceback():
    assert not issubclass(CheckpointPaused, Exception)
    assert CheckpointPaused("at item 3")._render_traceback_() == ["CheckpointPaused: at item 3"]
