"""A call that missed: running it under tracking and storing it, or migrating an older result."""

import time
from contextlib import suppress
from types import TracebackType
from typing import Any, NamedTuple

from nbcheckpoint.background import is_main_thread
from nbcheckpoint.cache.load import CacheHit
from nbcheckpoint.cache.migration import (
    apply_migrations,
    can_migrate,
    has_same_data,
    select_migration_sources,
)
from nbcheckpoint.cache.occurrences import get_occurrence_registry
from nbcheckpoint.cache.save import (
    CapturedResult,
    capture_result,
    describe_save_error,
    hide_secrets,
)
from nbcheckpoint.cache.validation import read_unverified_state
from nbcheckpoint.errors import DamagedError, Reason, ReasonCode, UntrustedError, summarize_error
from nbcheckpoint.formatting import format_suggestion
from nbcheckpoint.serialization.capture import CaptureRequest
from nbcheckpoint.serialization.pickler import is_definition
from nbcheckpoint.serialization.reconstruction.definitions import get_cell_contents
from nbcheckpoint.serialization.saved_state import RESULT_NAME
from nbcheckpoint.serialization.scopes import FUNCTION_ARGUMENT, UNBOUND, format_variable_name
from nbcheckpoint.serialization.secret_inference import infer_result_secrets
from nbcheckpoint.serialization.syntax_trees import read_source_text
from nbcheckpoint.steps.adoption import AdoptionSearch, select_inherited_inputs
from nbcheckpoint.steps.argument_parts import describe_paths, get_parameter_paths
from nbcheckpoint.steps.context import get_step_context
from nbcheckpoint.steps.definition import CallArguments, StepFunction, logger
from nbcheckpoint.steps.enclosing_blocks import find_observed_warning_log
from nbcheckpoint.steps.execution import CallExecution, WorkerReport
from nbcheckpoint.steps.fast_path import CallTemplate, EncodedCall, FastPath
from nbcheckpoint.steps.lookup import CallCandidate, CallLookup, propagate_inputs
from nbcheckpoint.steps.occurrence import UNGROUPED_KEY, CallOccurrence, get_group
from nbcheckpoint.steps.resolver import ARGUMENT_PREFIX, FUNCTION_VARIABLE, is_keyed_argument
from nbcheckpoint.storage.adoption import read_step_adoption
from nbcheckpoint.storage.call_index import get_call_index
from nbcheckpoint.storage.checkpoint import StoredResult
from nbcheckpoint.storage.manifest import Manifest
from nbcheckpoint.storage.pack import PackRecord
from nbcheckpoint.tracking.hooks import suspend_tracking
from nbcheckpoint.tracking.inputs import (
    TRUE_DIGEST,
    InputKind,
    get_whole_key,
    make_variable_key,
    parse_keys,
)
from nbcheckpoint.tracking.providers import describe_inputs, is_ignored, is_variable_ignored
from nbcheckpoint.tracking.tracker import Dependencies, DependencyTracker

# A callable, with its positional and keyword arguments.
type PreparedCall = tuple[StepFunction, tuple[Any, ...], dict[str, Any]]


class StepCall:
    """One call of a step. An instance of this base class is a hit, or runs with caching disabled.

    If `result` is `UNBOUND`, the caller runs the function in a `with` block of this object, and
    assigns `result` inside the block.
    """

    def __init__(self, result: Any = UNBOUND) -> None:
        self.result = result

    def prepare_call(
        self, function: StepFunction, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> PreparedCall:
        """Return what to call inside the block in place of `function(*args, **kwargs)`."""
        return function, args, kwargs

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        error_class: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        pass


class _CapturedCall(NamedTuple):
    """A finished call, which is to be stored unless it has an `uncacheable_reason`."""

    encoded_call: EncodedCall
    has_mutated_inputs: bool
    uncacheable_reason: Reason | None


class _OldCall(NamedTuple):
    """A loaded call of an older version of a step."""

    hit: CacheHit[StoredResult]
    record: PackRecord


class TrackedCall(StepCall):
    """A call that is tracked during its `with` block, and stored unless it fails or is interrupted.

    The caller gets the result even if it cannot be stored; a warning then gives the reason.
    """

    def __init__(
        self, lookup: CallLookup, occurrence: CallOccurrence, arguments: CallArguments
    ) -> None:
        """Prepare the call with `arguments`, whose `occurrence` `lookup` did not find."""
        super().__init__()
        self._lookup = lookup
        self._occurrence = occurrence
        self._arguments = arguments
        self._migrated_record: PackRecord | None = None
        self._resumed_manifest: Manifest | None = None  # of the snapshot that the call continued
        self._was_numbered = False  # of the migrated call
        self._fast_path: FastPath | None = None
        self._warning_log = find_observed_warning_log()
        self._warning_count = len(self._warning_log or ())
        resolver = lookup.resolver
        with suspend_tracking():
            template = lookup.step_cache.template
            if template and template.is_applicable(resolver):
                self._fast_path = FastPath(template, resolver)
            is_lazy = self._fast_path is not None
            self._execution = CallExecution(lookup.request, resolver, is_lazy=is_lazy)

    def __enter__(self) -> None:
        self._execution.start()

    def __exit__(
        self,
        error_class: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        self._execution.stop()
        if error_class is None and not self._execution.is_interrupted:
            self._store_call(None)
            return None
        with suspend_tracking():
            self._occurrence.close()
        if self._lookup.shared_inputs:
            self._lookup.shared_inputs.discard_unverified_graphs()
        return None

    def store_worker_result(self, result: Any, report: WorkerReport) -> None:
        """Store the `result` and the `report` of a worker, in place of a `with` block."""
        self.result = result
        self._store_call(report)

    def migrate_old_result(self) -> bool:
        """Convert and store the result of an older version, in place of a `with` block.

        Returns:
            Whether there was a call to convert. If so, `result` is set.

        Raises:
            MigrationError: A migration failed.
        """
        with suspend_tracking():
            tracker = self._execution.tracker
            old_call = self._load_old_call(tracker)
        if old_call is None:
            return False
        old_hit = self._replace_old_call(old_call)
        with self:
            self.result = apply_migrations(
                self._lookup.request, old_hit.stored_result.manifest, old_hit.result_value, tracker
            )
            old_hit.apply()
        return True

    def adopt_old_result(self, search: AdoptionSearch, candidates: list[CallCandidate]) -> bool:
        """Restore and store the best of the `candidates` of `search`, in place of a `with` block.

        Returns:
            Whether one was suitable. If so, `result` is set.
        """
        with suspend_tracking():
            tracker = self._execution.tracker
            old_call = _load_first_call(self._lookup, search.rank_candidates(candidates, tracker))
            if old_call is None:
                return False
            with suppress(OSError):  # Storing the call reports it.
                search.bind_request(tracker)
            if old_call.record.key != self._occurrence.key:
                get_occurrence_registry().claim_labels([old_call.record.key.hex()])
        old_hit = self._replace_old_call(old_call)
        manifest = old_hit.stored_result.manifest
        with self:
            self.result = old_hit.result_value
            with suspend_tracking():
                tracker.merge_inputs(
                    select_inherited_inputs(manifest), manifest.untracked_resources
                )
                old_hit.apply()
            self._lookup.request.context.output_sink.replay_outputs(old_hit.outputs)
        return True

    def _replace_old_call(self, old_call: _OldCall) -> CacheHit[StoredResult]:
        """Take the cost and the numbering of `old_call`, and return its hit."""
        manifest = old_call.hit.stored_result.manifest
        self._migrated_record = old_call.record
        self._was_numbered = bool(get_group(manifest))
        self._occurrence.inherit_group(manifest)
        return old_call.hit

    def _store_call(self, report: WorkerReport | None) -> None:
        lookup = self._lookup
        version = None
        manifest = None
        has_mutated_inputs = True
        call_key = None
        with suspend_tracking():
            # If `cache_if` raises, the result is stored, and each lookup asks again.
            is_rejected = lookup.step.is_reusable(self.result) is False
            if len(self._warning_log or ()) != self._warning_count:
                is_rejected = True
                cause = "it issued a warning inside `catch_warnings(record=True)`"
                get_step_context().report_uncached(lookup.step, cause)
            try:
                (manifest, data), has_mutated_inputs, reason = self._encode_call(report)
                self._set_metrics(manifest, report)
                if reason is None and not is_rejected:
                    call_key = self._occurrence.assign_key(manifest)
                    version = lookup.call_store.add_call(call_key, manifest, data)
            except Exception as error:
                logger.debug("saving failed", exc_info=True)
                message = describe_save_error(error, lookup.request.context.store)
                reason = Reason(ReasonCode.EXCEPTION, message)
            self._occurrence.close()
            if lookup.shared_inputs:
                lookup.shared_inputs.record_call(
                    call_key or self._occurrence.key,
                    lookup.resolver.graphs.values(),
                    has_mutated_inputs=has_mutated_inputs,
                )
        if manifest:
            propagate_inputs(lookup.request, version, manifest, time.time())
        if differing_inputs := self._execution.inputs_differing_in_worker:
            lookup.step.warn_once(
                f"{describe_inputs(differing_inputs)} differed in the workers, which import each "
                "module from its file, so their results are not reused in this process. Reload a "
                "module that you have edited, and pass a value that you have set as an argument."
            )
        if reason and not is_rejected:
            lookup.step.warn_once(f"the call ran, but is not cached, because {reason}")

    def _encode_call(self, report: WorkerReport | None) -> _CapturedCall:
        """Encode the finished call by the fast path if possible, or else by a full capture."""
        has_run_locally = not (report or self._migrated_record or self._resumed_manifest)
        execution, fast_path = self._execution, self._fast_path
        if has_run_locally and fast_path and fast_path.matches_template(execution):
            if encoded_call := fast_path.encode_plain_call(self.result):
                return _CapturedCall(encoded_call, False, None)
            if dependencies := fast_path.derive_dependencies():
                return self._capture_call(dependencies, None, None)
        dependencies = self._collect_dependencies(report)
        captured_call = self._capture_call(dependencies, execution.tracker, report)
        if has_run_locally and not captured_call.uncacheable_reason:
            manifest = captured_call.encoded_call.manifest
            if template := CallTemplate.from_execution(execution, manifest, dependencies):
                self._lookup.step_cache.template = template
        return captured_call

    def _collect_dependencies(self, report: WorkerReport | None) -> Dependencies:
        """Return what the call has read and done, here or in the worker that sent `report`."""
        execution = self._execution
        if not report:
            return execution.collect_dependencies()
        dependencies = execution.merge_worker_report(report)
        dependencies.inputs = {  # The parts describe the variables of this process.
            key: digest
            for key, digest in dependencies.inputs.items()
            if key.kind is not InputKind.PART
            or get_whole_key(key) not in execution.inputs_differing_in_worker
        }
        return dependencies

    def _capture_call(
        self,
        dependencies: Dependencies,
        tracker: DependencyTracker | None,
        report: WorkerReport | None,
    ) -> _CapturedCall:
        """Capture the result and the effects of the call, as at the end of a cell.

        Args:
            tracker: The source of `dependencies`, or None if no variable has been rebound.
        """
        lookup = self._lookup
        execution = self._execution
        resolver = lookup.resolver
        if self._was_numbered:
            dependencies.inputs[UNGROUPED_KEY] = TRUE_DIGEST
        function = self._arguments.values[FUNCTION_ARGUMENT]
        dependencies.inputs |= describe_paths(get_parameter_paths(function))
        dependencies.ignored_inputs += self._arguments.ignored_inputs
        all_assigned_values = tracker.get_variables_assigned_by_call() if tracker else {}
        assigned_values = {
            variable_name: value
            for variable_name, value in all_assigned_values.items()
            if not self._is_ignored(variable_name)
        }
        resolver.secrets = resolver.collect_secrets()
        resolver.secrets.infer_from_variables(
            dependencies.narrowed_values
            | {name: resolver.original_arguments[name] for name in resolver.argument_parts}
        )
        resolver.secrets.inferred_secrets |= infer_result_secrets(lookup.request.name, self.result)
        capture_request = CaptureRequest(
            assigned_values | {RESULT_NAME: self.result},
            dependencies.variable_graphs,
            is_hit_only=True,
        )
        captured = capture_result(lookup.request, resolver, dependencies, capture_request)
        manifest, capture, _ = captured
        for key in dependencies.inputs:  # The call's key replaces the arguments.
            if key.kind is InputKind.VARIABLE and is_keyed_argument(key.name):
                del manifest.inputs[key.label]
        execution.mark_conflicts(capture.mutated_objects, list(assigned_values))
        rebound_inputs = tracker.list_rebound_inputs() if tracker else []
        reason = self._get_uncacheable_reason(captured, list(assigned_values), rebound_inputs)

        manifest.state = capture.state.to_call_json()
        if not lookup.versions:  # This call will create the step version that listings show.
            manifest.code = read_source_text(function)
            self._warn_of_unmatched_ignore(manifest)
        outputs = report.outputs if report else execution.recording.get_outputs()
        hide_secrets(manifest, capture.data, resolver.secrets, outputs)
        has_mutated_inputs = bool(capture.state.mutated_inputs)
        return _CapturedCall(EncodedCall(manifest, capture.data), has_mutated_inputs, reason)

    def _set_metrics(self, manifest: Manifest, report: WorkerReport | None) -> None:
        """Set the duration and the cost in `manifest` to those of the original computation."""
        if original_run := self._migrated_record or report:
            manifest.seconds = original_run.seconds
            manifest.dollars = original_run.dollars
        else:
            manifest.seconds = self._execution.elapsed_seconds
            manifest.dollars = self._execution.dollars
        if earlier := self._resumed_manifest:
            manifest.seconds += earlier.seconds
            manifest.dollars += earlier.dollars

    def _get_uncacheable_reason(
        self, captured: CapturedResult, assigned_variables: list[str], rebound_inputs: list[str]
    ) -> Reason | None:
        """Return why a hit could not reproduce the call, with the remedy; or None if it could."""
        _, capture, input_reason = captured
        state = capture.state
        result_errors = capture.internal_value_errors
        if (result_errors and not input_reason) or RESULT_NAME in state.unbound_variables:
            cause = result_errors[0] if result_errors else "it is a closed handle"
            return Reason(
                ReasonCode.UNSUPPORTED_OBJECT,
                f"its result cannot be saved ({cause}). Return plain data instead.",
            )
        if state.lost_variables:
            return Reason(
                ReasonCode.UNSUPPORTED_OBJECT,
                f"it assigns `{state.lost_variables[0]}`, which cannot be saved. "
                "Create that value before the call.",
            )
        for name, parts in self._lookup.resolver.argument_parts.items():
            columns = {id(part.value) for part in parts if part.is_extracted}
            if not columns.isdisjoint(map(id, capture.mutated_objects)):
                return Reason(
                    ReasonCode.CHANGED_INPUT,
                    f"it writes to the memory of a column of `{name}`. Assign with `loc` instead.",
                )
        if conflict := self._find_conflicting_input(
            state.mutated_inputs, assigned_variables, rebound_inputs
        ):
            return _describe_conflict(conflict)
        if input_reason := self._lookup.resolver.unreadable_reason or input_reason:
            return Reason(
                input_reason.code,
                f"{input_reason}. Name it in ignore=[...] if the result does not depend on it.",
            )
        return None

    def _find_conflicting_input(
        self, mutated_inputs: list[str], assigned_variables: list[str], rebound_inputs: list[str]
    ) -> str | None:
        """Return a variable whose change may have been made by another thread or task."""
        variable_names = [
            self._execution.conflicting_input,
            *(name for name in rebound_inputs if name not in assigned_variables),
        ]
        if not is_main_thread():
            changed_variables = (*mutated_inputs, *assigned_variables)
            variable_names += [name for name in changed_variables if not _is_argument(name)]
        return next((name for name in variable_names if name and not self._is_ignored(name)), None)

    def _is_ignored(self, variable_name: str) -> bool:
        return is_variable_ignored(variable_name, self._lookup.step.options.ignore)

    def _warn_of_unmatched_ignore(self, manifest: Manifest) -> None:
        """Warn of each `ignore` entry that matched nothing and resembles a parameter or input."""
        step = self._lookup.step
        known_names = [*step.parameter_names, *(key.name for key in parse_keys(manifest.inputs))]
        ignored_keys = parse_keys(manifest.ignored_inputs)
        for entry in step.options.ignore:
            if entry in (*step.parameter_names, "random"):
                continue
            suggestion = format_suggestion(entry, known_names)
            if suggestion and not any(is_ignored(key, [entry]) for key in ignored_keys):
                step.warn_once(f"ignore={entry!r} matched nothing.{suggestion}")

    def _load_old_call(self, tracker: DependencyTracker) -> _OldCall | None:
        """Load the newest call of the nearest older version that had the current data."""
        lookup = self._lookup
        request = lookup.request
        versions = lookup.call_store.list_versions_of_any_code()
        for version in select_migration_sources(request, versions, lookup.resolver):
            call_index = get_call_index(version)
            call_index.refresh()
            call_key = lookup.compute_key_in_version(version, self._occurrence.key)
            records = call_index.records.get(call_key, {}).values()
            for record in sorted(records, key=lambda record: -record.created_at):
                try:
                    payload = call_index.read_payload(record, lookup.call_store.signers)
                    context = call_index.get_context(record.context_id)
                    stored_call = call_index.describe_call(version, context)
                    is_linked = read_unverified_state(context.manifest).linked_inputs
                    if call_key != self._occurrence.key and is_linked:
                        continue  # It refers to the nodes of other parts of the arguments.
                    if has_same_data(request, stored_call, record.created_at, tracker):
                        old_hit = lookup.load_call(record, version, call_index, payload)
                        return _OldCall(old_hit, record)
                except DamagedError, UntrustedError:
                    continue
        return None


def migrate_call(
    lookup: CallLookup, occurrence: CallOccurrence, arguments: CallArguments
) -> StepCall | None:
    """Migrate or adopt an older result for the `occurrence` with `arguments` that `lookup` lacks.

    Returns:
        The finished call, or None if the function has to run.

    Raises:
        MigrationError: A migration failed.
    """
    # The old function's digest does not separate its closure's data from its code.
    if can_migrate(lookup.request) and not _has_closure_data(arguments.values[FUNCTION_ARGUMENT]):
        call = TrackedCall(lookup, occurrence, arguments)
        if call.migrate_old_result():
            return call
    with suspend_tracking():
        search = _create_adoption_search(lookup)
        candidates = search.list_candidates(occurrence.key) if search else []
    if not (search and candidates):
        return None
    call = TrackedCall(lookup, occurrence, arguments)
    return call if call.adopt_old_result(search, candidates) else None


def can_adopt_call(lookup: CallLookup, call_key: bytes, arguments: CallArguments) -> bool:
    """Return whether the current call of `lookup`, which has `call_key`, would be adopted."""
    search = _create_adoption_search(lookup)
    if not search:
        return False
    tracker = CallExecution(lookup.request, lookup.resolver).tracker
    candidates = search.rank_candidates(search.list_candidates(call_key), tracker)
    return _load_first_call(lookup, candidates) is not None


def _create_adoption_search(lookup: CallLookup) -> AdoptionSearch | None:
    """Return the search for an adopted call, or None if the step of `lookup` has no request."""
    adoption = read_step_adoption(lookup.step_cache.adoption_path)
    if not adoption or lookup.request.options.force or lookup.resolver.unreadable_reason:
        return None
    return AdoptionSearch(lookup, adoption)


def _load_first_call(lookup: CallLookup, candidates: list[CallCandidate]) -> _OldCall | None:
    """Return the first of the trusted `candidates` that loads and that `cache_if` accepts."""
    for candidate in candidates:
        record = candidate.record
        try:
            hit = lookup.load_call(
                record, candidate.version, candidate.call_index, candidate.payload or b""
            )
        except Exception as error:
            message = f"an adopted call cannot be loaded ({summarize_error(error)}), so it runs."
            lookup.step.warn_once(message, topic="adopt")
            continue
        if lookup.step.is_reusable(hit.result_value):
            return _OldCall(hit, record)
    return None


def _has_closure_data(function: StepFunction) -> bool:
    closure = getattr(function, "__closure__", None) or ()
    return not all(is_definition(value) for cell in closure for value in get_cell_contents(cell))


def _is_argument(variable_name: str) -> bool:
    return variable_name.startswith(ARGUMENT_PREFIX)


def _describe_conflict(variable_name: str) -> Reason:
    if variable_name == FUNCTION_VARIABLE:
        remedy = "If a decorator only counts or waits, put @step below it."
    else:
        ignore_entry = format_variable_name(variable_name)
        remedy = f'If it only counts or logs, add ignore=["{ignore_entry}"].'
    subject = describe_inputs([make_variable_key(variable_name)])
    return Reason(
        ReasonCode.CHANGED_INPUT,
        f"{subject} changed while other threads or tasks could use it too. {remedy}",
    )
