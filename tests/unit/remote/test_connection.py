import threading

import pytest

from nbcheckpoint.errors import DeadlineExceededError, RemoteError, RemoteTimeoutError
from nbcheckpoint.remote import connection as connection_module
from nbcheckpoint.remote.backends.filesystem import FilesystemBackend
from nbcheckpoint.remote.connection import (
    WORKER_COUNT,
    CircuitBreaker,
)
from nbcheckpoint.remote.url import RemoteURL
from nbcheckpoint.remote.warning_queue import emit_warnings


@pytest.fixture
def release_event(monkeypatch):
    """An event that blocks requests to `get_object` until the end of the test."""
    event = threading.Event()
    monkeypatch.setattr(connection_module, "POLL_INTERVAL_SECONDS", 0.001)
    monkeypatch.setattr(FilesystemBackend, "get_object", lambda *_: event.wait())
    yield event
    event.set()


def test_results_are_returned_in_job_order(connection):
    fractions = []
    jobs = [lambda _, index=index: index for index in range(20)]
    assert connection.run_jobs(jobs, progress=fractions.append) == list(range(20))
    assert fractions[-1] == 1


def test_backend_error_has_no_context_that_could_contain_a_password(session, remote_path):
    remote_path.touch()
    with pytest.raises(RemoteError) as error_info:
        session.write_objects({"a/b": b""})
    assert error_info.value.__context__ is None


def test_workers_are_replaced_after_a_missed_deadline(connection, release_event):
    blocked_pool = connection._pool
    blocked_jobs = [lambda backend: backend.get_object("a", 1)] * WORKER_COUNT
    with pytest.raises(DeadlineExceededError, match="timed out"):
        connection.run_jobs(blocked_jobs, deadline=0)
    assert connection._pool is not blocked_pool
    assert connection.run_jobs([lambda backend: backend.list_objects("a")]) == [{}]


def test_unanswered_probe_raises_a_timeout(session, release_event, monkeypatch):
    monkeypatch.setattr(connection_module, "PROBE_DELAY_SECONDS", 0)
    monkeypatch.setattr(connection_module, "PROBE_TIMEOUT_SECONDS", 0)
    with pytest.raises(RemoteTimeoutError, match="did not respond"):
        session.read_objects(["a"])


@pytest.fixture
def breaker():
    return CircuitBreaker(RemoteURL("file", path="/remote"))


@pytest.mark.parametrize(("slow_threshold", "is_available"), [(3600, True), (-1, False)])
def test_failure_warns_and_starts_the_cooldown_only_if_slow(
    breaker, monkeypatch, emitted_warnings, slow_threshold, is_available
):
    monkeypatch.setattr(connection_module, "SLOW_FAILURE_SECONDS", slow_threshold)
    with breaker.warn_on_failure():
        raise RemoteError("refused")
    emit_warnings()
    (warning,) = emitted_warnings
    assert warning.startswith("the remote /remote cannot be used (refused).")
    assert breaker.is_available is is_available


def test_background_timeout_starts_the_cooldown_and_success_ends_it(breaker):
    breaker.record_background_failure(RemoteError("refused"))
    assert breaker.is_available
    breaker.record_background_failure(RemoteTimeoutError("no response"))
    assert not breaker.is_available
    breaker.record_success()
    assert breaker.is_available


@pytest.mark.parametrize(
    ("error", "is_available"),
    [
        (OSError(5, "cause"), True),
        (DeadlineExceededError("cause"), True),
        (RemoteTimeoutError("cause"), False),
    ],
)
def test_wrapped_error_names_its_cause(breaker, error, is_available):
    with pytest.raises(RemoteError, match=r"^failed \(cause\)$"), breaker.wrap_errors("failed"):
        raise error
    assert breaker.is_available is is_available
