"""Searching stored results for one that is valid for the current inputs, options and `--require`.

`find_match` is the search loop of cells and steps. It takes a `CandidateSource`, which for cells is
`CheckpointSource`. Each source compares inputs with an `InputValidator`.
"""

import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from importlib import import_module, reload
from types import CodeType
from typing import Any, Protocol

from nbcheckpoint.cache.context import CacheOptions, CacheRequest
from nbcheckpoint.cache.version_index import InputDigests, SeriesListing
from nbcheckpoint.errors import (
    CheckpointError,
    DamagedError,
    NewerFormatError,
    Reason,
    ReasonCode,
    RemoteError,
    RequirementFailed,
    UntrustedError,
    summarize_error,
)
from nbcheckpoint.formatting import format_age, format_list, format_names
from nbcheckpoint.remote import sync
from nbcheckpoint.remote.timeouts import get_download_timeout
from nbcheckpoint.serialization.cached_results import list_cache_fingerprints
from nbcheckpoint.serialization.object_graph import RestoredGraph
from nbcheckpoint.serialization.reconstructors import declare_lazy_modules
from nbcheckpoint.serialization.saved_state import SavedState
from nbcheckpoint.serialization.scopes import UNBOUND, is_local_module
from nbcheckpoint.storage.checkpoint import Checkpoint, StoredResult
from nbcheckpoint.storage.manifest import CheckpointKind, Manifest
from nbcheckpoint.storage.store import Store
from nbcheckpoint.tracking.files.digests import cache_stored_digests
from nbcheckpoint.tracking.inputs import (
    ALIASING_KEY,
    InputKey,
    InputKind,
    Inputs,
    is_variable_input,
    make_variable_key,
    parse_inputs,
    parse_keys,
)
from nbcheckpoint.tracking.narrowing import list_graph_names, remove_narrowed_variables
from nbcheckpoint.tracking.outputs import discard_output
from nbcheckpoint.tracking.process import ProcessEffects, apply_effects_temporarily
from nbcheckpoint.tracking.providers import describe_inputs, get_required_module, is_ignored
from nbcheckpoint.tracking.random_state import make_random_rollback
from nbcheckpoint.tracking.resolver import InputResolver

type InputPredicate = Callable[[InputKey], bool]


@dataclass(frozen=True, slots=True)
class Rejection[Candidate]:
    """Why `candidate` cannot be used although its inputs match.

    Attributes:
        is_final: Whether older candidates must not be used either.
    """

    candidate: Candidate
    reason: Reason
    is_final: bool = False


class CandidateSource[Candidate, Match](Protocol):
    """The checks that `find_match` applies to one kind of stored result, in this order."""

    def is_trusted(self, candidate: Candidate) -> bool:
        """Return False if `candidate` has an untrusted signer."""

    def matches_inputs(self, candidate: Candidate) -> bool:
        """Return whether `candidate` was computed from the current inputs."""

    def accept_candidate(self, candidate: Candidate) -> Match | Rejection[Candidate]:
        """Return the match for `candidate`, whose inputs match, or why it cannot be used.

        Raises:
            UntrustedError: Only its untrusted signer prevents the use of `candidate`.
        """


def find_match[Candidate, Match](
    source: CandidateSource[Candidate, Match], candidates: Iterable[Candidate]
) -> Match | Rejection[Candidate] | None:
    """Search `candidates`, which are ordered newest first, for one that `source` accepts.

    Untrusted candidates are tried last, so they raise an error only if no trusted one is usable.
    No candidate after the accepted one is read.

    Returns:
        The first match. Without one: the final rejection that ended the search, or else the first
        rejection, or else None.
    """
    first_rejection = None
    for candidate in _defer_untrusted(source, candidates):
        if not source.matches_inputs(candidate):
            continue
        outcome = source.accept_candidate(candidate)
        if not isinstance(outcome, Rejection) or outcome.is_final:
            return outcome
        first_rejection = first_rejection or outcome
    return first_rejection


def _defer_untrusted[Candidate, Match](
    source: CandidateSource[Candidate, Match], candidates: Iterable[Candidate]
) -> Iterator[Candidate]:
    untrusted_candidates = []
    for candidate in candidates:
        if source.is_trusted(candidate):
            yield candidate
        else:
            untrusted_candidates.append(candidate)
    yield from untrusted_candidates


class PartialResolver(InputResolver):
    """A resolver with which a validator imports nothing, and compares only some inputs."""

    def select_unchecked_inputs(
        self, inputs: Inputs, pending_imports: Collection[InputKey]
    ) -> Collection[InputKey]:
        """Return the `inputs` to assume unchanged, which must include all `pending_imports`."""
        return pending_imports


class InputValidator:
    """Compares the inputs of stored results with the current ones, each of which it hashes once.

    Args:
        resolver: Computes the current digests.
        ignore: The user's names and patterns of inputs that are not compared.
    """

    def __init__(self, resolver: InputResolver, ignore: tuple[str, ...]) -> None:
        self._resolver = resolver
        self._partial_resolver = resolver if isinstance(resolver, PartialResolver) else None
        self._ignore = ignore
        self._current_digests: Inputs = {}

    def has_same_inputs(
        self, result: StoredResult, is_excluded: InputPredicate | None = None
    ) -> bool:
        """Return whether `iter_changed_inputs` yields nothing for `result` and `is_excluded`."""
        return next(self.iter_changed_inputs(result, is_excluded), None) is None

    def iter_changed_inputs(
        self, result: StoredResult, is_excluded: InputPredicate | None = None
    ) -> Iterator[InputKey]:
        """Yield the inputs of `result` whose current digest differs from the stored one.

        Inputs that belong to a module that is not loaded are compared only if all others match,
        since that imports the module.

        Args:
            result: It need not be authenticated.
            is_excluded: Returns True for an input that is not to be compared.
        """
        manifest = result.manifest
        if not result.load_error:
            cache_stored_digests(manifest)
        state = read_unverified_state(manifest)
        # The stored values refer into linked inputs, so those count even if they are ignored.
        linked_keys = set(map(make_variable_key, state.linked_inputs))
        inputs = remove_narrowed_variables(parse_inputs(manifest.inputs))
        if self._ignore or is_excluded:
            inputs = {
                key: digest
                for key, digest in inputs.items()
                if key in linked_keys or not is_ignored(key, self._ignore)
                if not (is_excluded and is_excluded(key))
            }
        effects = ProcessEffects.from_json(state.effects)
        pending_imports = self._find_pending_imports(inputs, effects)
        has_unchecked_variable = False
        if self._partial_resolver:
            unchecked_keys = self._partial_resolver.select_unchecked_inputs(inputs, pending_imports)
            inputs = {key: digest for key, digest in inputs.items() if key not in unchecked_keys}
            pending_imports = {}
            has_unchecked_variable = any(map(is_variable_input, unchecked_keys))
        has_changed_input = False
        for key, digest in inputs.items():
            if (
                key != ALIASING_KEY
                and key not in pending_imports
                and self._get_digest(key) != digest
            ):
                has_changed_input = True
                yield key
        if has_changed_input or has_unchecked_variable:  # Aliasing involves all variables.
            return
        if not pending_imports:
            if not self._has_same_aliasing(manifest, state, inputs):
                yield ALIASING_KEY
        elif not result.load_error:  # An import runs code, so an untrusted manifest causes none.
            yield from self._compare_after_import(manifest, state, inputs, effects, pending_imports)

    def select_possible_matches(
        self, keys: list[InputKey], results: list[InputDigests]
    ) -> list[InputDigests]:
        """Return `results` without some for which `iter_changed_inputs` would yield one of `keys`.

        Each of `results` has a digest for each of `keys`, none of which may require a module.
        """
        inputs = dict.fromkeys(keys, "")
        unchecked_keys: Collection[InputKey] = self._resolver.find_pending_imports(inputs)
        if self._partial_resolver:
            unchecked_keys = self._partial_resolver.select_unchecked_inputs(inputs, unchecked_keys)
        for index, key in enumerate(keys):
            if results and key not in unchecked_keys and not is_ignored(key, self._ignore):
                digest = self._get_digest(key)
                results = [result for result in results if result[1][index] == digest]
        return results

    def _find_pending_imports(self, inputs: Inputs, effects: ProcessEffects) -> dict[InputKey, str]:
        """Return the module to import or reload for each of `inputs` that needs one."""
        unloaded_modules = {}
        for key in inputs:
            module = get_required_module(key)
            if module and (module not in sys.modules or module in effects.reloaded_modules):
                unloaded_modules[key] = module
        return self._resolver.find_pending_imports(inputs) | unloaded_modules

    def _compare_after_import(
        self,
        manifest: Manifest,
        state: SavedState,
        inputs: Inputs,
        effects: ProcessEffects,
        pending_imports: dict[InputKey, str],
    ) -> list[InputKey]:
        """Import as the stored run did, and return the changed inputs among `pending_imports`.

        If any has changed, the imports of local modules are reverted.
        """
        resolver = self._resolver
        loaded_modules = set(sys.modules)
        lazy_modules = sys.lazy_modules.copy()
        roll_back_generators = make_random_rollback()
        with suppress(Exception), apply_effects_temporarily(effects), discard_output():
            for module in dict.fromkeys([*state.required_modules, *pending_imports.values()]):
                if module in loaded_modules and module in effects.reloaded_modules:
                    reload(sys.modules[module])
                    resolver.discard_modules({module})
                import_module(module)
            resolver.import_lazy_targets({key: inputs[key] for key in pending_imports})
        changed_keys = [
            key for key in pending_imports if resolver.compute_digest(key) != inputs[key]
        ]
        if not changed_keys and not self._has_same_aliasing(manifest, state, inputs):
            changed_keys.append(ALIASING_KEY)
        if changed_keys:
            new_modules = set(sys.modules) - loaded_modules
            if any(is_local_module(sys.modules[name]) for name in new_modules):
                roll_back_generators()  # The run imports them, and so seeds or draws, again.
            self._unload_local_modules(new_modules)
            declare_lazy_modules(lazy_modules - sys.lazy_modules - sys.modules.keys())
        return changed_keys

    def _has_same_aliasing(self, manifest: Manifest, state: SavedState, inputs: Inputs) -> bool:
        """Return whether the input variables share objects and memory as in the stored run."""
        resolver = self._resolver
        if any(isinstance(graph, RestoredGraph) for graph in resolver.graphs.values()):
            return True  # These variables were restored from a snapshot of the same run.
        variable_names = list_graph_names(parse_inputs(manifest.inputs))
        if all(make_variable_key(name) in inputs for name in variable_names):
            return resolver.compute_aliasing_digest(variable_names) == inputs.get(ALIASING_KEY, "")
        return resolver.compute_aliasing_digest(state.linked_inputs) == state.aliasing_digest

    def _unload_local_modules(self, module_names: set[str]) -> None:
        """Unload the local ones of `module_names`, so the run shows their output and errors."""
        for name in [name for name in module_names if is_local_module(sys.modules[name])]:
            package, _, submodule = name.rpartition(".")
            getattr(sys.modules.get(package), "__dict__", {}).pop(submodule, None)
            del sys.modules[name]
        self._resolver.discard_modules(module_names)

    def _get_digest(self, key: InputKey) -> str:
        if key not in self._current_digests:
            self._current_digests[key] = self._resolver.compute_digest(key)
        return self._current_digests[key]


def get_option_mismatch(manifest: Manifest, options: CacheOptions) -> Reason | None:
    """Return why the result with `manifest` does not satisfy `options`, or None if it does."""
    required_variables = [name for name in manifest.skipped if name not in options.skip]
    if required_variables:
        message = f"its checkpoint skipped {format_names(required_variables)}"
        return Reason(ReasonCode.OPTION_MISMATCH, message)
    required_inputs = [
        key for key in parse_keys(manifest.ignored_inputs) if not is_ignored(key, options.ignore)
    ]
    if required_inputs:
        message = f"its checkpoint ignored {describe_inputs(required_inputs)}"
        return Reason(ReasonCode.OPTION_MISMATCH, message)
    added_patterns = [
        pattern
        for pattern in options.depends
        if InputKey(InputKind.DECLARED_DEPENDENCY, pattern).label not in manifest.inputs
    ]
    if added_patterns:
        return Reason(
            ReasonCode.OPTION_MISMATCH, f"it now depends on {format_list(added_patterns)}"
        )
    return None


def read_unverified_state(manifest: Manifest) -> SavedState:
    """Return the state in `manifest`, or an empty one if it is malformed.

    This is for decisions before loading, which authenticates the manifest and reports any fault.
    """
    try:
        return SavedState.from_json(manifest.state)
    except AttributeError, TypeError, ValueError:
        return SavedState()


def get_variable_digest(manifest: Manifest, variable_name: str) -> str | None:
    """Return the digest of the input `variable_name` in `manifest`, or None if it was not read."""
    return manifest.inputs.get(make_variable_key(variable_name).label)


def can_link_inputs(result: StoredResult, resolver: InputResolver) -> bool:
    """Return whether the inputs that the values of `result` refer to are unchanged in `resolver`.

    If they are, the values can be loaded with references to the live objects instead of copies.
    """
    manifest = result.manifest
    state = SavedState.from_json(manifest.state)
    return (
        not manifest.uncacheable_reason
        and all(resolver.scopes.get_value(name) is not UNBOUND for name in state.ignored_links)
        and all(
            resolver.compute_variable_digest(name) == get_variable_digest(manifest, name)
            for name in state.linked_inputs
        )
        and all(
            list_cache_fingerprints(resolver.get_graph(name)) == fingerprints
            for name, fingerprints in state.cache_links.items()
        )
        and resolver.compute_aliasing_digest(state.linked_inputs) == state.aliasing_digest
    )


@lru_cache
def compile_requirement(expression: str) -> CodeType:
    """Return the code of `expression`; raise `CheckpointError` if its syntax is invalid."""
    try:
        return compile(expression.strip(), "<--require>", "eval")
    except SyntaxError as error:
        raise CheckpointError(
            f"--require {expression!r} is not a valid Python expression ({error.msg}). "
            'Write it as in --require "loss < 1e3".'
        ) from None


def check_requirement(expression: str, variables: dict[str, Any]) -> str | None:
    """Evaluate `expression`, if it is not empty, with `variables` as its globals.

    Returns:
        The undefined name that prevented the evaluation, or None.

    Raises:
        RequirementFailed: The expression is false, or raised anything but `NameError`.
    """
    try:
        if not expression or eval(compile_requirement(expression), variables):
            return None
        outcome = "is false"
    except NameError as error:
        return error.name
    except Exception as error:
        outcome = f"raised {summarize_error(error)}"
    raise RequirementFailed(f"--require {expression} {outcome}")


class CheckpointSource:
    """The `CandidateSource` for one lookup of `request` against the inputs in `resolver`.

    Attributes:
        store: The view of the store that includes the remote's versions of the series.
    """

    def __init__(self, request: CacheRequest, resolver: InputResolver) -> None:
        self.request = request
        self.resolver = resolver
        self.validator = InputValidator(resolver, request.options.ignore)
        self._series = request.destination.series
        self.store = self.fetch_view()
        self._download_seconds = 0.0

    def fetch_view(self) -> Store:
        """Return the value for `store`."""
        request = self.request
        return sync.fetch_view_for_lookup(request.context.store, self._series, request.code_digest)

    def record_corruption(self, checkpoint: Checkpoint, error: DamagedError) -> None:
        """Record that reading `checkpoint` has raised `error`."""
        checkpoint.record_corruption(error)

    # A hit uses neither of these lists, and so reads no manifest that is older than its own.
    @cached_property
    def all_versions(self) -> list[Checkpoint]:
        """The checkpoints of the series, newest first. A large one omits irrelevant results."""
        request = self.request
        listing = SeriesListing.reuse_or_create(self.store, self._series)
        return listing.list_versions_for_miss(request.code_digest, request.context.notebook)

    @cached_property
    def versions(self) -> list[Checkpoint]:
        """`all_versions` without the entries that only mark the start of a run."""
        return [
            version for version in self.all_versions if version.kind is not CheckpointKind.START
        ]

    def iter_finished_candidates(self) -> Iterator[Checkpoint]:
        """Yield the readable results of the requested code that may match, newest first."""
        filter_inputs = self.validator.select_possible_matches
        listing = SeriesListing(self.store, self._series)
        for version in listing.iter_candidates(self.request.code_digest, filter_inputs):
            if version.summary.key and not version.summary.is_unfinished:
                yield version

    def is_trusted(self, candidate: Checkpoint) -> bool:
        """Return False if `candidate` has an untrusted signer."""
        return not isinstance(candidate.load_error, UntrustedError)

    def matches_inputs(self, candidate: Checkpoint) -> bool:
        """Return whether `candidate` was computed from the current inputs."""
        return self.validator.has_same_inputs(candidate)

    def accept_candidate(self, candidate: Checkpoint) -> Checkpoint | Rejection[Checkpoint]:
        """Return `candidate`, downloaded if necessary, or why it cannot be used.

        Raises:
            UntrustedError: See `get_rejection`.
        """
        return self.get_rejection(candidate) or self._download_or_reject(candidate) or candidate

    def get_rejection(self, checkpoint: Checkpoint) -> Rejection[Checkpoint] | None:
        """Return why `checkpoint` cannot be used even if its inputs match, or None.

        Raises:
            UntrustedError: The checkpoint suits the request, but has an untrusted signer.
        """
        if reason := self.get_request_mismatch(checkpoint):
            return Rejection(checkpoint, reason)
        if not self.is_trusted(checkpoint):
            # `trust` applies only to checkpoints in the local store.
            if rejection := self._download_or_reject(checkpoint):
                return rejection
            raise UntrustedError(
                f"{self.request.name}: someone else signed this checkpoint, and loading it could "
                "run their code, so the cell was neither restored nor run. If you trust them, "
                "run `%checkpoints trust`; to compute it yourself, add --force."
            )
        if reason := self._get_invalidity_reason(checkpoint):
            return Rejection(checkpoint, reason, is_final=True)
        return None

    def get_request_mismatch(self, checkpoint: Checkpoint) -> Reason | None:
        """Return why `checkpoint` is invalidated or does not satisfy the options, or None."""
        if checkpoint.is_invalidated_for(self.request.context.notebook):
            return Reason(ReasonCode.INVALIDATED, "it was invalidated")
        return get_option_mismatch(checkpoint.manifest, self.request.options)

    def download_checkpoint(self, checkpoint: Checkpoint, *, filename: str | None = None) -> None:
        """Download `checkpoint` unless it is already in the local store.

        Time spent on earlier downloads of this lookup is subtracted from the timeout.

        Args:
            checkpoint: A version in `store`.
            filename: Download only this file. By default, download all files.

        Raises:
            RemoteError: The download failed or timed out.
        """
        timeout = get_download_timeout(checkpoint.summary) - self._download_seconds
        progress = self.request.context.create_progress_callback("downloading")
        start_time = time.monotonic()
        try:
            sync.download_checkpoint(
                self.store, checkpoint, progress=progress, timeout=timeout, filename=filename
            )
        finally:
            self._download_seconds += time.monotonic() - start_time

    def _download_or_reject(self, checkpoint: Checkpoint) -> Rejection[Checkpoint] | None:
        try:
            self.download_checkpoint(checkpoint)
        except RemoteError as error:
            # An older checkpoint may be the one that a forced run replaced with this one.
            reason = Reason(ReasonCode.DOWNLOAD_FAILED, str(error))
            return Rejection(checkpoint, reason, is_final=True)
        return None

    def _get_invalidity_reason(self, checkpoint: Checkpoint) -> Reason | None:
        manifest = checkpoint.manifest
        if checkpoint.load_error:
            return describe_load_error(checkpoint)
        if self.request.options.has_expired(manifest.created_at):
            age = format_age(manifest.created_at)
            return Reason(ReasonCode.EXPIRED, f"its checkpoint from {age} has expired")
        if manifest.uncacheable_reason:
            return Reason(ReasonCode.UNCACHEABLE, manifest.uncacheable_reason)
        return None


def describe_load_error(checkpoint: Checkpoint) -> Reason:
    """Return the reason for a miss on `checkpoint`, which is corrupt or in a newer format."""
    error = checkpoint.load_error
    if isinstance(error, NewerFormatError):
        message = f"its checkpoint needs a newer nbcheckpoint ({error})"
        return Reason(ReasonCode.NEWER_FORMAT, message)
    return Reason(ReasonCode.CORRUPT, f"its checkpoint is damaged ({error})")
