"""Detects a cell that keeps failing because of a stored result, such as a job's old status."""

from typing import NamedTuple

from nbcheckpoint.cache.context import CacheRequest


class ReplayedCall(NamedTuple):
    """A call of the function `function_name` whose stored result was used."""

    function_name: str
    arguments_key: bytes


class _Failure(NamedTuple):
    """A failed run, and the call that the next run must repeat, if any."""

    code_digest: str
    error_text: str
    suspect: ReplayedCall | None


_last_failures: dict[str, _Failure] = {}  # by the cell's name


def record_failure(request: CacheRequest, error_text: str, last_hit: ReplayedCall | None) -> bool:
    """Record that the cell `request` failed with `error_text`, and with no call after `last_hit`.

    Returns:
        Whether the next run repeats that call, because the previous run failed in the same way.
    """
    failure = _Failure(request.code_digest, error_text, None)
    is_repeated = last_hit is not None and _last_failures.get(request.name) == failure
    _last_failures[request.name] = failure._replace(suspect=last_hit if is_repeated else None)
    return is_repeated


def take_suspect_key(request: CacheRequest) -> bytes | None:
    """Return the `arguments_key` of the call that this run of the cell `request` must repeat."""
    failure = _last_failures.get(request.name)
    if not (failure and failure.suspect):
        return None
    _last_failures[request.name] = failure._replace(suspect=None)
    return failure.suspect.arguments_key if failure.code_digest == request.code_digest else None


def clear_failure(request: CacheRequest) -> None:
    """Forget the last failure of the cell `request`, which has finished."""
    _last_failures.pop(request.name, None)
