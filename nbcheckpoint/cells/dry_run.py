"""The lookup of a cell without its side effects: it imports, downloads and loads nothing."""

import ast
import sys
import time
from collections.abc import Collection
from typing import NamedTuple, override

from nbcheckpoint.cache.context import CacheRequest, ExecutionContext
from nbcheckpoint.cache.validation import CheckpointSource, PartialResolver, describe_load_error
from nbcheckpoint.cells.automatic import AutomaticLookup
from nbcheckpoint.cells.lookup import CacheMiss, CellLookup
from nbcheckpoint.errors import DamagedError, Reason, ReasonCode, RemoteError
from nbcheckpoint.remote import sync
from nbcheckpoint.serialization.containers import has_exact_type
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.store import Store
from nbcheckpoint.timeouts import is_timer_available
from nbcheckpoint.tracking.files.digests import FileDigests
from nbcheckpoint.tracking.inputs import InputKey, Inputs, get_whole_key, is_variable_input
from nbcheckpoint.tracking.providers import is_on_disk
from nbcheckpoint.tracking.resolver import InputResolver

# One of these is read in a single native call, which no timeout can interrupt.
_BULK_TYPES = (str, bytes, bytearray, list, tuple, dict, set, frozenset)
_MAX_BULK_BYTES = 2 << 20
_SCALAR_TYPES = (type(None), bool, int, float, complex, str)
_MIN_SLOW_SECONDS = 0.01
# A slow input is skipped for this multiple of the time that it took.
_RETRY_DELAY_FACTOR = 1000


class _SlowInput(NamedTuple):
    value_id: int  # the identity of the variable's value
    retry_at: float  # on the monotonic clock


class SlowInputs:
    """The inputs that a dry run with a timeout skips, because they have exhausted earlier ones."""

    def __init__(self) -> None:
        self._skipped: dict[InputKey, _SlowInput] = {}
        self._durations: dict[InputKey, tuple[float, int]] = {}  # with the value's identity

    def is_skipped(self, key: InputKey, value: object) -> bool:
        """Return whether the input `key` may take too long. `value` is that of its variable."""
        if has_exact_type(value, _BULK_TYPES) and sys.getsizeof(value) > _MAX_BULK_BYTES:
            return True
        if not is_timer_available():
            return is_on_disk(key) or not has_exact_type(value, _SCALAR_TYPES)
        entry = self._skipped.get(key)
        return bool(entry and entry.value_id == id(value) and time.monotonic() < entry.retry_at)

    def record_duration(self, key: InputKey, value: object, seconds: float) -> None:
        """Record that reading the input `key`, whose variable has `value`, took `seconds`."""
        self._durations[key] = max((seconds, id(value)), self._durations.get(key, (0, 0)))

    def clear_durations(self) -> None:
        """Discard the durations that were recorded so far."""
        self._durations.clear()

    def skip_slowest(self) -> None:
        """Skip the input with the longest recorded duration in later dry runs, if it was slow."""
        key = max(self._durations, key=self._durations.__getitem__, default=None)
        if key and self._durations[key][0] >= _MIN_SLOW_SECONDS:
            seconds, value_id = self._durations[key]
            retry_at = time.monotonic() + _RETRY_DELAY_FACTOR * seconds
            self._skipped[key] = _SlowInput(value_id, retry_at)


class DryRunResolver(PartialResolver):
    """A resolver for `context` that skips the inputs that need an import, and `slow_inputs`.

    Attributes:
        unchecked_keys: The inputs that have been skipped.
    """

    def __init__(self, context: ExecutionContext, slow_inputs: SlowInputs | None = None) -> None:
        super().__init__(context.scopes, context.store, FileDigests(context.store))
        self.slow_inputs = slow_inputs
        self.unchecked_keys: set[InputKey] = set()

    @override
    def select_unchecked_inputs(
        self, inputs: Inputs, pending_imports: Collection[InputKey]
    ) -> Collection[InputKey]:
        keys = set(super().select_unchecked_inputs(inputs, pending_imports))
        if slow_inputs := self.slow_inputs:
            keys.update(key for key in inputs if slow_inputs.is_skipped(key, self._get_root(key)))
        self.unchecked_keys.update(keys)
        return keys

    @override
    def compute_digest(self, key: InputKey) -> str:
        # A busy machine must not make a variable seem slow, but a slow disk counts.
        get_time = time.monotonic if is_on_disk(key) else time.process_time
        start_time = get_time()
        try:
            return super().compute_digest(key)
        finally:
            if self.slow_inputs:
                seconds = get_time() - start_time
                self.slow_inputs.record_duration(key, self._get_root(key), seconds)

    def _get_root(self, key: InputKey) -> object:
        """Return the value of the variable that the input `key` reads, or None if it reads none."""
        name = get_whole_key(key).name
        return self.scopes.notebook.get(name) if is_variable_input(key) else None


class _DryRunSource(CheckpointSource):
    """A source that reads only metadata. See `DryRunLookup` for the arguments."""

    def __init__(
        self, request: CacheRequest, resolver: InputResolver, *, is_quick: bool, has_options: bool
    ) -> None:
        self._is_quick = is_quick
        self._has_options = has_options
        super().__init__(request, resolver)

    @override
    def fetch_view(self) -> Store:
        store = self.request.context.store
        return sync.get_cached_view(store) if self._is_quick else super().fetch_view()

    @override
    def download_checkpoint(self, checkpoint: Checkpoint, *, filename: str | None = None) -> None:
        # A lookup asks for a single file only to read the position of a snapshot.
        if filename and self.store.is_remote_only(checkpoint):
            if self._is_quick:
                raise RemoteError("only the remote has it")
            super().download_checkpoint(checkpoint, filename=filename)

    @override
    def record_corruption(self, checkpoint: Checkpoint, error: DamagedError) -> None:
        checkpoint.load_error = error

    @override
    def get_request_mismatch(self, checkpoint: Checkpoint) -> Reason | None:
        reason = super().get_request_mismatch(checkpoint)
        is_assumed = reason and reason.code is ReasonCode.OPTION_MISMATCH and not self._has_options
        return None if is_assumed else reason


class DryRunLookup(CellLookup):
    """A `CellLookup` that stops before loading.

    With `slow_inputs` in `resolver`, it neither contacts the remote nor verifies checksums.

    Args:
        has_options: Whether `request` has the cell's options. If not, they are assumed to be those
            of each checkpoint.
    """

    def __init__(
        self,
        request: CacheRequest,
        resolver: DryRunResolver,
        tree: ast.Module,
        *,
        has_options: bool = True,
    ) -> None:
        self._is_quick = resolver.slow_inputs is not None
        self._has_options = has_options
        super().__init__(request, resolver, tree)

    def find_intact_checkpoint(self) -> Checkpoint | CacheMiss:
        """Return the result of `find_checkpoint`, or the miss that its corruption would cause."""
        outcome = self.find_checkpoint()
        source = self._source
        if isinstance(outcome, CacheMiss) or self._is_quick or source.store.is_remote_only(outcome):
            return outcome
        try:
            outcome.verify()
        except DamagedError as error:
            source.record_corruption(outcome, error)
            return self._complete_miss(CacheMiss(describe_load_error(outcome)))
        return outcome

    @override
    def _create_source(self) -> CheckpointSource:
        return _DryRunSource(
            self._request, self._resolver, is_quick=self._is_quick, has_options=self._has_options
        )


class AutomaticDryRunLookup(DryRunLookup, AutomaticLookup):
    """The dry run of an unmarked cell."""
