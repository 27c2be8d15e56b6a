"""Choosing the stored call that `adopt` lets a step reuse after an edit or an upgrade.

The first call that is adopted binds the request to the step's code, variables and packages as they
are then. Each later call must have those too, or else the ones that it was stored with.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from nbcheckpoint.cache.occurrences import get_occurrence_registry
from nbcheckpoint.cache.validation import InputValidator, get_variable_digest, read_unverified_state
from nbcheckpoint.errors import DamagedError, UntrustedError
from nbcheckpoint.steps.lookup import CallCandidate, CallLookup
from nbcheckpoint.steps.resolver import is_keyed_argument
from nbcheckpoint.storage.adoption import StepAdoption, write_step_adoption
from nbcheckpoint.storage.call_store import get_tombstone_time
from nbcheckpoint.storage.manifest import Manifest
from nbcheckpoint.tracking.inputs import (
    InputKey,
    InputKind,
    Inputs,
    format_inputs,
    make_variable_key,
    parse_inputs,
)
from nbcheckpoint.tracking.packages import get_package_versions
from nbcheckpoint.tracking.resolver import InputResolver
from nbcheckpoint.tracking.tracker import DependencyTracker

# An edit or an upgrade changes these inputs. The others, such as files, must be unchanged.
_ADOPTED_KINDS = frozenset(
    {InputKind.VARIABLE, InputKind.LAZY_IMPORT, InputKind.FUNCTION_CACHE, InputKind.SCOPE_NAMES}
    | {InputKind.ALIASING, InputKind.PACKAGE, InputKind.SETTING, InputKind.LIBRARY_STATEMENTS}
    | {InputKind.MIGRATION, InputKind.SECRET, InputKind.STEP_VERSION}
    | {InputKind.PART, InputKind.ARGUMENT_PATH}
)


class AdoptionSearch(NamedTuple):
    """The search, under the request `adoption`, for the current call of `lookup`."""

    lookup: CallLookup
    adoption: StepAdoption

    def list_candidates(self, call_key: bytes) -> list[CallCandidate]:
        """Return the adopted calls with `call_key` whose files and process state are unchanged."""
        lookup = self.lookup
        if self.adoption.code_digest not in ("", lookup.request.code_digest):
            return []
        validator = InputValidator(lookup.resolver, lookup.step.options.ignore)
        return [
            candidate
            for candidate in self._iter_adopted_calls(call_key)
            if validator.has_same_inputs(
                candidate.call_index.describe_call(candidate.version, candidate.context),
                lambda key: key.kind in _ADOPTED_KINDS,
            )
            and self._can_link_inputs(candidate, call_key)
        ]

    def rank_candidates(
        self, candidates: list[CallCandidate], tracker: DependencyTracker
    ) -> list[CallCandidate]:
        """Return the `candidates` that suit what `tracker` can read, the most similar first."""
        current_inputs = _collect_code_inputs(tracker)
        bound_inputs = self.adoption.inputs

        def list_differences(candidate: CallCandidate) -> list[str]:
            stored_inputs = candidate.context.manifest.inputs
            return [
                label
                for label, digest in current_inputs.items()
                if stored_inputs.get(label) != digest
            ]

        suitable = [
            candidate
            for candidate in candidates
            if all(
                bound_inputs.get(label, current_inputs[label]) == current_inputs[label]
                for label in list_differences(candidate)
            )
        ]
        return sorted(
            suitable,
            key=lambda candidate: (len(list_differences(candidate)), -candidate.record.created_at),
        )

    def bind_request(self, tracker: DependencyTracker) -> None:
        """Limit the request to the current code, and to the inputs that `tracker` can read."""
        request = self.lookup.request
        bound_adoption = self.adoption._replace(
            code_digest=request.code_digest,
            inputs=_collect_code_inputs(tracker) | self.adoption.inputs,
        )
        if bound_adoption != self.adoption:
            write_step_adoption(request.context.store, request.series, bound_adoption)
        if not self.adoption.code_digest:
            message = "adopted its earlier calls, although its code or inputs differ"
            request.context.output_sink.show_message(request.name, message)

    def _iter_adopted_calls(self, call_key: bytes) -> Iterator[CallCandidate]:
        call_store = self.lookup.call_store
        versions = call_store.open_versions_of_any_code()
        for version, call_index in versions:
            if version.id not in self.adoption.version_ids:
                continue
            old_key = self.lookup.compute_key_in_version(version, call_key)
            if old_key != call_key and get_occurrence_registry().is_claimed(old_key.hex()):
                continue  # An equal call has adopted it.
            tombstone_time = get_tombstone_time(versions, old_key)
            for record in list(call_index.records.get(old_key, {}).values()):
                is_covered = tombstone_time < record.created_at <= self.adoption.requested_at
                if is_covered and not self.lookup.request.options.has_expired(record.created_at):
                    with suppress(DamagedError, UntrustedError):
                        payload = call_index.read_payload(record, call_store.signers)
                        context = call_index.get_context(record.context_id)
                        yield CallCandidate(record, version, call_index, context, payload)

    def _can_link_inputs(self, candidate: CallCandidate, call_key: bytes) -> bool:
        """Return whether the inputs that `candidate` changed or refers to have the same nodes."""
        manifest = candidate.context.manifest
        state = read_unverified_state(manifest)
        if not state.linked_inputs:
            return True
        resolver = self.lookup.resolver
        return (
            candidate.record.key == call_key
            and not candidate.version.has_older_fingerprints
            and all(
                is_keyed_argument(name)
                or get_variable_digest(manifest, name) == resolver.compute_variable_digest(name)
                for name in state.linked_inputs
            )
            and InputResolver.compute_aliasing_digest(resolver, state.linked_inputs)
            == state.aliasing_digest
        )


def select_inherited_inputs(manifest: Manifest) -> Inputs:
    """Return the inputs in `manifest` that an adopted call keeps."""
    inputs = parse_inputs(manifest.inputs)
    return {key: digest for key, digest in inputs.items() if key.kind not in _ADOPTED_KINDS}


def _collect_code_inputs(tracker: DependencyTracker) -> dict[str, str]:
    """Return, by label, the digests of the variables and packages that a call can reach."""
    graphs = tracker.narrow_graphs(tracker.read_graphs)
    keys = [make_variable_key(name) for name in graphs if not is_keyed_argument(name)]
    modules = set[str]().union(*(graph.package_modules for graph in graphs.values()))
    keys += (InputKey(InputKind.PACKAGE, name) for name in get_package_versions(modules))
    return format_inputs({key: tracker.resolver.compute_digest(key) for key in keys})
