"""Finding a stored call, loading it, and replaying its effects."""

import json
import logging
import pickle
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, Never
from weakref import WeakKeyDictionary

from nbcheckpoint.cache.context import CacheRequest
from nbcheckpoint.cache.execution import is_any_execution_running
from nbcheckpoint.cache.load import CacheHit, CheckpointLoader
from nbcheckpoint.cache.validation import (
    InputValidator,
    Rejection,
    find_match,
    get_option_mismatch,
)
from nbcheckpoint.errors import DamagedError, Reason, ReasonCode, UntrustedError, get_failure_reason
from nbcheckpoint.remote.sync import download_call
from nbcheckpoint.serialization.loader import load_object
from nbcheckpoint.serialization.parts import select_parts
from nbcheckpoint.serialization.rebuild import DefinitionResolver
from nbcheckpoint.serialization.saved_state import (
    CALL_EFFECT_FIELDS,
    CALL_RESULT_FIELDS,
    JSON_VALUES_FILENAME,
    RESULT_NAME,
    VALUES_FILENAME,
)
from nbcheckpoint.serialization.scopes import FUNCTION_ARGUMENT, UNBOUND
from nbcheckpoint.serialization.secret_masking import is_masked
from nbcheckpoint.steps.argument_parts import get_parameter_paths, read_stored_paths
from nbcheckpoint.steps.context import StepContext, claim_notice, has_shown_notice
from nbcheckpoint.steps.definition import Step, logger
from nbcheckpoint.steps.execution import mark_conflicts_with_hit
from nbcheckpoint.steps.fast_path import CachedValidation
from nbcheckpoint.steps.occurrence import CallOccurrence, get_group
from nbcheckpoint.steps.progress import MIN_DISPLAYED_SECONDS
from nbcheckpoint.steps.resolver import SharedInputs
from nbcheckpoint.storage.call_index import CallContext, CallIndex
from nbcheckpoint.storage.call_store import get_tombstone_time
from nbcheckpoint.storage.checkpoint import Checkpoint, StoredResult
from nbcheckpoint.storage.manifest import Manifest
from nbcheckpoint.storage.pack import NULL_ID, PackRecord
from nbcheckpoint.tracking.hooks import suspend_tracking
from nbcheckpoint.tracking.inputs import (
    ALIASING_KEY,
    TRUE_DIGEST,
    ExpiryInput,
    InputKey,
    StepVersionInput,
    parse_inputs,
)
from nbcheckpoint.tracking.narrowing import remove_narrowed_variables
from nbcheckpoint.tracking.process import CLOCK_RESOURCE
from nbcheckpoint.tracking.providers import (
    compute_step_digest,
    describe_inputs,
    get_required_module,
    is_ignored,
)
from nbcheckpoint.tracking.tracker import report_call_inputs

# If more calls than this have the same arguments, they are indexed by their other inputs too.
_MAX_SCANNED_RECORDS = 8
# A pickle that contains neither of these opcodes refers to no class, function or secret.
_REFERENCE_OPCODE_PATTERN = re.compile(b"[%b]" % (pickle.STACK_GLOBAL + pickle.BINPERSID))
_decode_json = json.JSONDecoder().raw_decode

type _VersionedRecord = tuple[PackRecord, Checkpoint, CallIndex]


@dataclass(slots=True)
class CallCandidate:
    """A stored call that has the requested arguments."""

    record: PackRecord
    version: Checkpoint
    call_index: CallIndex
    context: CallContext
    payload: bytes | None  # verified; None if the record's signer is not trusted


@dataclass(slots=True)
class CallHit:
    """A call that is loaded and verified, but whose effects are not applied yet."""

    value: Any
    candidate: CallCandidate
    full_hit: CacheHit[StoredResult] | None  # None if the call only returned `value`

    @property
    def has_effects(self) -> bool:
        """Whether applying the hit may change the inputs of other calls."""
        if self.full_hit is None:
            return False
        return not CALL_EFFECT_FIELDS.isdisjoint(self.candidate.context.manifest.state)


class CallLookup:
    """The `CandidateSource` over the stored calls of a step.

    It memoizes the inputs, so it serves one call, or consecutive items of a `map` until one of
    them runs or has an effect.

    Attributes:
        step_cache: The stored calls of `step`, with their cached validations.
        resolver: The resolver. Set its arguments before each search.
        versions: The valid versions of `step`, each with its index.
    """

    def __init__(
        self, step: Step, context: StepContext, shared_inputs: SharedInputs | None = None
    ) -> None:
        self.step = step
        self.shared_inputs = shared_inputs
        self._context = context
        self.step_cache = context.get_step_cache(step)
        self.request = self.step_cache.request
        self.call_store = self.step_cache.call_store
        self.resolver = context.create_resolver(step.options.ignore, shared_inputs)
        self.versions = self.call_store.list_versions()
        self._validator = InputValidator(self.resolver, step.options.ignore)
        self._is_valid_by_context_id: dict[bytes, bool] = {}
        self._reported_context_ids: set[bytes] = set()
        self._rejection_reason: Reason | None = None  # of the last search

    def find_hit(self, call_key: bytes) -> CallHit | None:
        """Load the newest stored call with `call_key` whose inputs are current, if there is one.

        Raises:
            UntrustedError: The only such calls were signed by an untrusted signer.
        """
        if self.request.options.force or self.resolver.unreadable_reason:
            return None
        hit = self._search_records(call_key)
        if hit is None and self.call_store.refresh_if_due():
            return self._search_records(call_key)
        return hit

    def find_occurrence(self, arguments_key: bytes) -> CallHit | CallOccurrence:
        """Load the result for the next call with `arguments_key`, or return the occurrence to run.

        Raises:
            UntrustedError: As for `find_hit`.
        """
        hit = self.find_hit(arguments_key)
        group = get_group(hit.candidate.context.manifest) if hit else ""
        if hit and not group:
            return hit
        occurrence = CallOccurrence(
            self.request.series, arguments_key, group, is_numbered=not self.step.is_deterministic
        )
        if hit and (call_key := occurrence.key) != arguments_key:
            hit = self.find_hit(call_key)
        if not hit or not occurrence.can_reuse(hit.candidate.context.manifest):
            return occurrence
        occurrence.record_use(hit.candidate.context.manifest)
        return hit

    def apply_hit(self, hit: CallHit) -> Any:
        """Repeat the effects and outputs of `hit`, and return its value.

        Call this with tracking enabled, since the enclosing executions must track the hit.

        Returns:
            `UNBOUND` if its library state cannot be restored. The call must then run uncached.

        Raises:
            CheckpointError: See `CacheHit.apply_or_roll_back`.
        """
        candidate = hit.candidate
        record = candidate.record
        if record.context_id not in self._reported_context_ids:
            if self.request.options.expires is None:  # Otherwise each call has its own expiry time.
                self._reported_context_ids.add(record.context_id)
            manifest = candidate.context.manifest
            propagate_inputs(self.request, candidate.version, manifest, record.created_at)
            with suspend_tracking():
                self.call_store.record_use(candidate.version)
        if full_hit := hit.full_hit:
            with suspend_tracking():
                state = full_hit.loaded_state.state
                mark_conflicts_with_hit(
                    [target for _, target, _ in full_hit.loaded_state.patches],
                    [*state.assigned_variables, *state.unbound_variables],
                )
                if not full_hit.effects.has_library_state:
                    full_hit.apply()
                elif failure := full_hit.apply_or_roll_back():
                    self._context.report_uncached(self.step, failure)
                    return UNBOUND
            self.request.context.output_sink.replay_outputs(full_hit.outputs)
        return hit.value

    def explain_miss(self, call_key: bytes) -> None:
        """Log why the call with `call_key` runs, or display it if expensive work is repeated."""
        name = self.request.name
        is_logged = logger.isEnabledFor(logging.INFO)
        if not is_logged and has_shown_notice(name):
            return
        with suspend_tracking(), suppress(Exception):  # The call must run despite a corrupt store.
            earlier_call = self._find_earlier_call(call_key)
            if not earlier_call:
                logger.info("%s: running, because it is new", name)
                return
            record, version, call_index = earlier_call
            stored_call: StoredResult = version  # Its manifest describes its first call.
            if record.context_id != NULL_ID:
                context = call_index.get_context(record.context_id)
                stored_call = _describe_unverified(version, call_index, context)
            is_expensive = (
                record.dollars
                or record.seconds >= MIN_DISPLAYED_SECONDS
                or set(stored_call.manifest.untracked_resources) - {CLOCK_RESOURCE}
            )
            if is_expensive or is_logged:
                cause = self._describe_cause(record, version, stored_call)
                message = f"running again, because {cause}"
                if is_expensive and claim_notice(name):
                    self.request.context.output_sink.show_message(name, message)
                else:
                    logger.info("%s: %s", name, message)

    def compute_key_in_version(self, version: Checkpoint, call_key: bytes) -> bytes:
        """Return the current call's key in `version`, whose code may read other argument parts.

        If it reads the same parts, that is `call_key`, which may be numbered.
        """
        arguments = self.resolver.original_arguments
        paths = read_stored_paths(version.summary)
        if paths == get_parameter_paths(arguments[FUNCTION_ARGUMENT]):
            return call_key
        is_narrowed = self.resolver.argument_parts or any(
            select_parts(arguments.get(name), paths[name]) for name in paths
        )
        if not is_narrowed:
            return call_key
        resolver = self._context.create_resolver(self.step.options.ignore, self.shared_inputs)
        resolver.set_arguments(arguments, arguments, paths)
        return resolver.compute_call_key()

    def load_call(
        self, record: PackRecord, version: Checkpoint, call_index: CallIndex, payload: bytes
    ) -> CacheHit[StoredResult]:
        """Load the result, effects and outputs of `record` from its verified `payload`."""
        context = self.request.context
        stored_call = call_index.open_call(version, record, payload)
        if not stored_call.path.exists():
            download_call(context.store, version, stored_call.path.name)
        self.resolver.secrets = self.resolver.collect_secrets()
        return CheckpointLoader(context).load_hit(self.request, stored_call, self.resolver)

    def is_trusted(self, candidate: CallCandidate) -> bool:
        """Return whether a trusted signer has signed `candidate`."""
        return candidate.payload is not None

    def matches_inputs(self, candidate: CallCandidate) -> bool:
        """Return whether `candidate` has the current inputs and options. An error is logged."""
        context_id = candidate.record.context_id
        try:
            if candidate.payload is None:
                unverified_call = _describe_unverified(
                    candidate.version, candidate.call_index, candidate.context
                )
                return self._validator.has_same_inputs(unverified_call)
            # The items of a map share the outcome, unless their arguments can affect it.
            is_valid = self._is_valid_by_context_id.get(context_id)
            if is_valid is None or self.resolver.may_have_aliases():
                is_valid = self._validate_context(candidate)
                if not self.resolver.may_have_aliases():
                    self._is_valid_by_context_id[context_id] = is_valid
        except Exception as error:
            self._log_load_error(error)
            return False
        return is_valid

    def accept_candidate(self, candidate: CallCandidate) -> CallHit | Rejection[CallCandidate]:
        """Load `candidate`, or log the error and reject it.

        Raises:
            UntrustedError: `candidate` is not trusted.
        """
        if candidate.payload is None:
            raise UntrustedError(
                f"{self.request.name}: someone else signed this call's result, and loading it "
                "could run their code, so the call was neither restored nor run. If you trust "
                "them, run `nbcheckpoint trust`; to compute it yourself, set NBCHECKPOINT_FORCE=1."
            )
        try:
            hit = self._load_hit(candidate, candidate.payload)
        except Exception as error:
            return Rejection(candidate, self._log_load_error(error))
        if self.step.is_reusable(hit.value):
            return hit
        reason = Reason(ReasonCode.REQUIREMENT_FAILED, "`cache_if` did not accept its result")
        return Rejection(candidate, reason)

    def _search_records(self, call_key: bytes) -> CallHit | None:
        entries: list[_VersionedRecord] = []
        for version, call_index in self.versions:
            if records_by_context := call_index.records.get(call_key):
                if len(records_by_context) <= _MAX_SCANNED_RECORDS:
                    records = [*records_by_context.values()]
                else:
                    records = self._select_by_inputs(call_index, call_key)
                for record in records:
                    entries.append((record, version, call_index))
        if not entries:
            return None
        if len(self.versions) > 1:  # A tombstone also applies to the other versions.
            tombstone_time = get_tombstone_time(self.versions, call_key)
            entries = [entry for entry in entries if entry[0].created_at > tombstone_time]
        if len(entries) > 1:
            entries.sort(key=lambda entry: -entry[0].created_at)
        match = find_match(self, self._iter_candidates(entries))
        if isinstance(match, CallHit):
            return match
        self._rejection_reason = match.reason if match else None
        return None

    def _iter_candidates(self, entries: list[_VersionedRecord]) -> Iterator[CallCandidate]:
        """Yield a candidate for each record in `entries` that is readable and has not expired."""
        for record, version, call_index in entries:
            if self.request.options.has_expired(record.created_at):
                continue
            try:
                context = call_index.get_context(record.context_id)
                try:
                    payload = call_index.read_payload(record, self.call_store.signers)
                except UntrustedError:
                    payload = None
            except Exception as error:
                self._log_load_error(error)
            else:
                yield CallCandidate(record, version, call_index, context, payload)

    def _select_by_inputs(self, call_index: CallIndex, call_key: bytes) -> list[PackRecord]:
        """Return the records with `call_key` whose indexed inputs have their current digests."""
        ignore = self.step.options.ignore
        records = call_index.records[call_key]
        with call_index.lock:
            input_indexes = _input_indexes.setdefault(call_index, {})
            input_index = input_indexes.get((call_key, ignore))
            if input_index is None or input_index.records is not records:
                input_index = input_indexes[call_key, ignore] = _InputIndex(records, ignore)
            input_index.add_new_records(call_index)
            groups = list(input_index.context_ids.items())
        selected_records: list[PackRecord] = []
        for keys, context_ids_by_digests in groups:
            digests = tuple(map(self.resolver.compute_digest, keys))
            selected_records += map(records.__getitem__, context_ids_by_digests.get(digests, ()))
        return selected_records

    def _validate_context(self, candidate: CallCandidate) -> bool:
        context_id = candidate.record.context_id
        validations = self.step_cache.validations
        validation = validations.get(context_id)
        if validation and validation.revalidate(self.resolver):
            return True
        context = candidate.context
        if get_option_mismatch(context.manifest, self.request.options):
            return False
        stored_call = candidate.call_index.describe_call(candidate.version, context)
        is_valid = self._validator.has_same_inputs(stored_call)
        if is_valid and (validation or context_id not in validations):
            for variable_name in context.manifest.variables_read:  # It may be keyed by its parts.
                self.resolver.get_graph(variable_name)
        validations[context_id] = (
            CachedValidation.from_manifest(context.manifest, self.resolver) if is_valid else None
        )
        return is_valid

    def _load_hit(self, candidate: CallCandidate, payload: bytes) -> CallHit:
        context = candidate.context
        # If the call only returned a small value, the payload is the one file with that value.
        if context.manifest.state.keys() <= CALL_RESULT_FIELDS:
            if context.filenames == [JSON_VALUES_FILENAME]:
                return CallHit(_decode_json(payload.decode())[0][RESULT_NAME], candidate, None)
            if context.filenames == [VALUES_FILENAME]:
                return CallHit(self._unpickle_values(payload)[RESULT_NAME], candidate, None)
        full_hit = self.load_call(
            candidate.record, candidate.version, candidate.call_index, payload
        )
        return CallHit(full_hit.result_value, candidate, full_hit)

    def _unpickle_values(self, payload: bytes) -> Any:
        if not _REFERENCE_OPCODE_PATTERN.search(payload) and not is_masked(payload):
            return pickle.loads(payload)
        definitions = DefinitionResolver(self.resolver.scopes.get_value, _raise_missing_definition)
        return load_object([payload], [], [], definitions, self._reveal_secrets)

    def _reveal_secrets(self, text: str) -> str:
        return self.resolver.collect_secrets().reveal_secrets(text)

    def _find_earlier_call(self, call_key: bytes) -> _VersionedRecord | None:
        """Return the newest call or tombstone with `call_key`, preferably of the current code."""
        for versions in (self.versions, self.call_store.list_unusable_versions()):
            entries = []
            for version, call_index in versions:
                key = call_key
                if version.code_digest != self.request.code_digest:
                    key = self.compute_key_in_version(version, call_key)
                if key in call_index.records:
                    records = call_index.tombstones.get(key), *call_index.records[key].values()
                    entries += [(record, version, call_index) for record in records if record]
            if entries:
                return max(entries, key=lambda entry: entry[0].created_at)
        return None

    def _describe_cause(
        self, record: PackRecord, version: Checkpoint, stored_call: StoredResult
    ) -> str:
        """Return why `stored_call`, which is `record` in `version`, is not a hit."""
        request = self.request
        advice = f" (`adopt {request.name}` would keep its calls)"
        if request.options.force:
            return "it was forced"
        if record.context_id == NULL_ID or version.is_invalidated_for(request.context.notebook):
            return "it was invalidated"
        if version.has_older_fingerprints:
            return f"its calls are from an older nbcheckpoint{advice}"
        if stored_call.manifest.version != request.options.version:
            return "its version changed"
        if version.code_digest != request.code_digest:
            return f"its code changed{advice}"
        if changed_inputs := describe_inputs(self._validator.iter_changed_inputs(stored_call)):
            return f"{changed_inputs} changed"
        if request.options.has_expired(record.created_at):
            return "its result has expired"
        reason = self._rejection_reason or get_option_mismatch(
            stored_call.manifest, request.options
        )
        return str(reason or "its earlier result cannot be used")

    def _log_load_error(self, error: Exception) -> Reason:
        reason = get_failure_reason(error)
        logger.warning("%s: a call cannot be loaded (%s)", self.request.name, reason)
        return reason


class _InputIndex:
    """An index of calls with equal arguments, such as seeded random draws, by their other inputs.

    Attributes:
        records: The dict of a `CallIndex` with the records for those arguments. It only grows.
        context_ids: The context ids of the records, by input keys and then by their digests.
    """

    def __init__(self, records: dict[bytes, PackRecord], ignore: tuple[str, ...]) -> None:
        self.records = records
        self.context_ids: dict[tuple[InputKey, ...], dict[tuple[str, ...], list[bytes]]] = {}
        self._ignore = ignore
        self._indexed_count = 0

    def add_new_records(self, call_index: CallIndex) -> None:
        """Index the records that `call_index` has added since the last call."""
        new_count = len(self.records) - self._indexed_count
        for context_id in list(islice(reversed(self.records), new_count)):
            with suppress(DamagedError):
                manifest = call_index.get_context(context_id).manifest
                all_inputs = remove_narrowed_variables(parse_inputs(manifest.inputs))
                inputs = {key: all_inputs[key] for key in filter(self._is_indexable, all_inputs)}
                by_digests = self.context_ids.setdefault(tuple(inputs), {})
                by_digests.setdefault(tuple(inputs.values()), []).append(context_id)
        self._indexed_count = len(self.records)

    def _is_indexable(self, key: InputKey) -> bool:
        """Return whether `key` must match, and its digest can be computed without an import."""
        if key == ALIASING_KEY or is_ignored(key, self._ignore):
            return False
        module_name = get_required_module(key)
        return not module_name or module_name in sys.modules


# By call index, and then by call key and `ignore` option.
_input_indexes: WeakKeyDictionary[CallIndex, dict[tuple[bytes, tuple[str, ...]], _InputIndex]] = (
    WeakKeyDictionary()
)


def propagate_inputs(
    request: CacheRequest, version: Checkpoint | None, manifest: Manifest, created_at: float
) -> None:
    """Add the inputs of a call to those of the enclosing cell and calls.

    Args:
        request: The request of the call's step.
        version: The step version that stores the call, or None if it was not stored.
        manifest: The manifest of the call.
        created_at: The Unix time at which the result was computed.
    """
    if not is_any_execution_running():
        return
    inputs = parse_inputs(manifest.inputs)
    if version:
        version_key = StepVersionInput(version.series, version.id, request.name).to_key()
        inputs[version_key] = compute_step_digest(version.marks, version.id)
    if request.options.expires is not None:
        expires_at = created_at + request.options.expires
        inputs[ExpiryInput(expires_at, request.name).to_key()] = TRUE_DIGEST
    report_call_inputs(inputs, manifest.untracked_resources)


def _describe_unverified(
    version: Checkpoint, call_index: CallIndex, context: CallContext
) -> StoredResult:
    """Return a call with `context` that counts as untrusted, so validation imports nothing."""
    return call_index.describe_call(version, context, UntrustedError())


def _raise_missing_definition(name: str) -> Never:
    raise DamagedError(f"it needs `{name}`, which is not defined")
