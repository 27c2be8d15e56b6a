"""Where the calls of a cell's functions are stored, and how a stored call is found.

All of a cell's calls are in one series. Each run adds one step version for each function, so that
retention can remove the calls that only old versions of the cell used.
"""

import time
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, override

import xxhash

from nbcheckpoint.cache.context import CacheRequest
from nbcheckpoint.cache.validation import Rejection
from nbcheckpoint.calls.call import is_paid
from nbcheckpoint.errors import DamagedError, UntrustedError
from nbcheckpoint.serialization.containers import ATOMIC_TYPES
from nbcheckpoint.serialization.mutations import NodeHasher
from nbcheckpoint.serialization.scopes import FUNCTION_ARGUMENT, UNBOUND
from nbcheckpoint.steps.context import StepCache, StepContext, get_step_context
from nbcheckpoint.steps.definition import CallArguments, Step, StepFunction, StepOptions
from nbcheckpoint.steps.fast_path import CachedValidation
from nbcheckpoint.steps.lookup import CallCandidate, CallHit, CallLookup
from nbcheckpoint.steps.occurrence import (
    claim_first_occurrence,
    get_group,
    has_nested_occurrences,
)
from nbcheckpoint.storage.call_index import get_call_index
from nbcheckpoint.storage.call_store import CallStore
from nbcheckpoint.storage.checkpoint import Checkpoint
from nbcheckpoint.storage.manifest import Manifest
from nbcheckpoint.storage.pack import PackRecord
from nbcheckpoint.tracking.call_tracker import get_call_chain

# After this time a lookup is not reused, so that it notices new and invalidated versions.
_LOOKUP_LIFETIME_SECONDS = 0.1
_NAME_ID_BYTES = 8  # A function's id starts with a digest of its name.


class AutomaticStep(Step):
    """A function that the user has not decorated, and whose options the user has not written."""

    @override
    def warn_once(self, message: str, **_: Any) -> None:
        """Discard `message`, whose remedy is an option of `@step`."""


class RunCallStore(CallStore):
    """The stored calls of the function `function_id`, to which the run `run_id` adds.

    If `request` is forced, the calls of other runs are not used.

    Attributes:
        written_versions: The versions to which this object has added calls, by id.
    """

    def __init__(self, request: CacheRequest, function_id: str, run_id: str) -> None:
        super().__init__(request.destination)
        self.written_versions: dict[str, Checkpoint] = {}
        self._is_forced = request.options.force
        self._function_id = function_id
        self._run_id = run_id
        self._has_recorded_use = False

    @override
    def record_use(self, version: Checkpoint) -> None:
        if not self._has_recorded_use:  # Hits alternate between versions and functions.
            self._has_recorded_use = True
            super().record_use(version)

    @override
    def _list_valid_versions(self, code_digest: str = "") -> list[Checkpoint]:
        return [
            version
            for version in super()._list_valid_versions(code_digest)
            if version.summary.key == self._function_id
            and (not self._is_forced or version.summary.run_id == self._run_id)
        ]

    def has_paid_calls(self) -> bool:
        """Return whether a valid version starts with a paid call."""
        return any(_starts_with_paid_call(version) for version, _ in self.list_versions())

    def has_paid_calls_of_other_code(self) -> bool:
        """Return whether an earlier run stored paid calls of another function with this name."""
        name_id = self._function_id[: 2 * _NAME_ID_BYTES]
        return any(
            version.summary.key.startswith(name_id)
            and version.summary.run_id != self._run_id
            and _starts_with_paid_call(version)
            for version in super()._list_valid_versions()
        )

    @override
    def _can_append_to(self, version: Checkpoint) -> bool:
        if super()._can_append_to(version) and version.summary.run_id == self._run_id:
            self.written_versions[version.id] = version
            return True
        return False

    @override
    def _create_version(self, call_manifest: Manifest) -> None:
        super()._create_version(replace(call_manifest, key=self._function_id, run_id=self._run_id))


def _starts_with_paid_call(version: Checkpoint) -> bool:
    call_index = get_call_index(version)
    call_index.refresh()
    with call_index.lock:
        first_records = next(iter(call_index.records.values()), {})
        return is_paid(version.summary, sum(record.dollars for record in first_records.values()))


class FunctionContext(StepContext):
    """The context of the one step whose `request` and `call_store` it is given."""

    def __init__(self, request: CacheRequest, call_store: CallStore) -> None:
        self.base = get_step_context()
        vars(self).update(vars(self.base), execution_context=request.context)
        self._step_cache = StepCache(request)
        self._step_cache.call_store = call_store

    @override
    def get_step_cache(self, step: Step) -> StepCache:
        return self._step_cache


class AutomaticCallLookup(CallLookup):
    """A lookup that skips the calls of untrusted signers, where that of a step raises.

    Attributes:
        is_forced: The lookup finds no call.
    """

    is_forced = False

    @override
    def find_hit(self, call_key: bytes) -> CallHit | None:
        return None if self.is_forced else super().find_hit(call_key)

    def describe_changed_inputs(self, call_key: bytes) -> str:
        """Return why the stored paid call with `call_key` missed; empty if there is none."""
        for version, call_index in self.versions:
            for record in reversed(list(call_index.records.get(call_key, {}).values())):
                with suppress(DamagedError):
                    context = call_index.get_context(record.context_id)
                    if is_paid(context.manifest, record.dollars):
                        # As an untrusted call, its validation imports nothing.
                        stored_call = call_index.describe_call(version, context, UntrustedError())
                        return self._describe_cause(record, version, stored_call)
        return ""

    @cached_property
    def hasher(self) -> NodeHasher:
        """A hasher for this lookup alone, since threads cannot share one."""
        return NodeHasher(self.resolver.secrets)

    @override
    def accept_candidate(self, candidate: CallCandidate) -> CallHit | Rejection[CallCandidate]:
        try:
            return super().accept_candidate(candidate)
        except UntrustedError as error:
            return Rejection(candidate, self._log_load_error(error))

    def load_value(self, candidate: CallCandidate, record: PackRecord) -> Any:
        """Return the result in `record`, which has the context of `candidate` and no effects.

        Raises:
            Exception: The record is corrupt or untrusted, or its result cannot be loaded.
        """
        payload = candidate.call_index.read_payload(record, self.call_store.signers)
        return self._load_hit(candidate, payload).value


class StoredFunction:
    """The stored calls of `function`, which takes the options of the cell's `request`.

    Args:
        ignore: The parameters and inputs that are not part of the key.

    Attributes:
        call_store: The stored calls.
    """

    def __init__(
        self, function: StepFunction, request: CacheRequest, run_id: str, ignore: tuple[str, ...]
    ) -> None:
        options = replace(request.options, ignore=ignore)
        step_options = StepOptions(options.version, options.expires, ignore, options.depends)
        self._step = step = AutomaticStep(function, step_options.to_values())
        identity = f"{step.module_name} {step.name} {step.code_digest}"
        if options.is_automatic:  # It must not use the calls that only a marked cell may store.
            identity += " automatic"
        name_id = xxhash.xxh3_64_digest(f"{step.module_name} {step.name}".encode())
        self._function_id = name_id + xxhash.xxh3_128_digest(identity.encode())
        self.call_store = RunCallStore(request, self._function_id.hex(), run_id)
        self._request = replace(request, options=replace(options, force=False))
        self._context: FunctionContext | None = None
        self._can_report_edit = not (step.is_lambda or options.force)
        self._replays: list[_PlainReplay] = []  # A thread takes one out while it uses it.

    def create_lookup(
        self, function: StepFunction, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[AutomaticCallLookup, CallArguments, bytes]:
        """Return the lookup, the arguments, and the key of the arguments, of a call."""
        context = self._context
        if context is None or context.base is not get_step_context():
            context = self._context = FunctionContext(self._request, self.call_store)
        lookup = AutomaticCallLookup(self._step, context)
        arguments = self._step.bind_arguments(function, args, kwargs)
        general_key = self._select_call(lookup, arguments)
        return lookup, arguments, self._hash_atoms(lookup, args, kwargs) or general_key

    def describe_repetition(self, lookup: AutomaticCallLookup, call_key: bytes) -> str:
        """Return why the call with `call_key`, which `lookup` missed, repeats paid work, if so."""
        if lookup.versions:
            return lookup.describe_changed_inputs(call_key)
        self._can_report_edit = (
            self._can_report_edit and self.call_store.has_paid_calls_of_other_code()
        )
        return "its code changed" if self._can_report_edit else ""

    def expect_similar_hits(self, lookup: AutomaticCallLookup, hit: CallHit) -> None:
        """Prepare `replay_plain_call` for the calls that are like `hit`, which `lookup` applied."""
        validation = lookup.step_cache.validations.get(hit.candidate.record.context_id)
        is_plain = not (hit.full_hit or has_nested_occurrences(hit.candidate.context.manifest))
        lookup.resolver.release_arguments()
        if validation and is_plain and self._request.options.expires is None:
            self._replays = [_PlainReplay(lookup, hit.candidate, validation)]

    def replay_plain_call(
        self, function: StepFunction, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, bytes]:
        """Return the result of a call that is like the last hit, or else `UNBOUND`; and its key.

        This takes a third of the time of a lookup. Such a call has no effects, and its inputs have
        already been reported.
        """
        replays = self._replays
        try:
            replay = replays.pop()
        except IndexError:
            return UNBOUND, b""
        lookup = replay.lookup
        call_key = self._hash_atoms(lookup, args, kwargs)
        # Scalars alias nothing, so the resolver does not need them.
        if call_key and function is lookup.resolver.scopes.arguments[FUNCTION_ARGUMENT]:
            result = replay.load_result(call_key)
        else:
            arguments = self._step.bind_arguments(function, args, kwargs)
            general_key = self._select_call(lookup, arguments)
            call_key = call_key or general_key
            result = replay.load_result(call_key)
            lookup.resolver.release_arguments()
        if result is not UNBOUND:
            replays.append(replay)
        return result, call_key

    def release(self) -> None:
        """Drop the references to the notebook's objects."""
        self._context = None
        self._replays = []

    def _select_call(self, lookup: CallLookup, arguments: CallArguments) -> bytes:
        """Make `arguments` current in `lookup`, and return a key that also covers the function."""
        lookup.resolver.set_arguments(arguments.values, arguments.varying_parameters)
        return xxhash.xxh3_128_digest(lookup.resolver.compute_call_key() + self._function_id)

    def _hash_atoms(
        self, lookup: AutomaticCallLookup, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> bytes | None:
        """Return the key of a call whose `args` are all scalars, or None for any other call."""
        try:
            if kwargs or self._step.options.ignore or not ATOMIC_TYPES.issuperset(map(type, args)):
                return None
        except TypeError:  # The class of an argument is unhashable.
            return None
        digest = lookup.hasher.hash_atoms([*args]) + self._function_id
        return None if lookup.hasher.user_objects else xxhash.xxh3_128_digest(digest)


class _PlainReplay:
    """The search, with `lookup`, for calls with the context of `candidate` and its `validation`."""

    def __init__(
        self, lookup: AutomaticCallLookup, candidate: CallCandidate, validation: CachedValidation
    ) -> None:
        self.lookup = lookup
        self._candidate = candidate
        self._validation = validation
        self._group = get_group(candidate.context.manifest)
        self._other_records = [
            index.records for _, index in lookup.versions if index is not candidate.call_index
        ]
        self._call_chain = get_call_chain()
        self._expiry_time = time.monotonic() + _LOOKUP_LIFETIME_SECONDS

    def load_result(self, call_key: bytes) -> Any:
        """Claim and load the first call with `call_key` if it has one record; else `UNBOUND`."""
        lookup = self.lookup
        candidate = self._candidate
        records = candidate.call_index.records.get(call_key)
        if not records or len(records) != 1:
            return UNBOUND
        for other_records in self._other_records:
            if call_key in other_records:
                return UNBOUND
        record = records.get(candidate.record.context_id)
        if (
            record is None
            or time.monotonic() > self._expiry_time
            or get_call_chain() != self._call_chain
            or not self._validation.revalidate(lookup.resolver)
        ):
            return UNBOUND
        try:
            result = lookup.load_value(candidate, record)
        except Exception:  # A full lookup logs it.
            return UNBOUND
        label = claim_first_occurrence(lookup.request.series, call_key, self._group)
        if label is None:
            return UNBOUND
        for call in self._call_chain:
            call.owner.nested_occurrences.add(label)
        return result
