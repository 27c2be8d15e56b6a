"""The state that consecutive calls share because it is slow to compute: store, settings, graphs."""

import linecache
import os
import sys
import threading
import time
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from nbcheckpoint._cpython import get_environment_snapshot
from nbcheckpoint.cache.context import (
    CacheRequest,
    cell_end_callbacks,
    context_providers,
    get_current_context,
)
from nbcheckpoint.serialization.scopes import NOTEBOOK_SCOPE
from nbcheckpoint.serialization.secrets import SecretRegistry, prompted_secrets
from nbcheckpoint.settings import get_boolean_setting
from nbcheckpoint.steps.definition import Step
from nbcheckpoint.steps.enclosing_blocks import find_library_patch
from nbcheckpoint.steps.fast_path import CachedValidation, CallTemplate
from nbcheckpoint.steps.resolver import CallInputResolver, GraphCache, SharedInputs
from nbcheckpoint.storage.adoption import get_step_adoption_path
from nbcheckpoint.storage.call_store import CallStore
from nbcheckpoint.storage.filesystem import make_safe_name
from nbcheckpoint.tracking.dispatcher import uninstall_call_hooks
from nbcheckpoint.tracking.random_state import track_seeding

# A renamed notebook or an edited pyproject.toml takes effect within this time.
_CONTEXT_LIFETIME_SECONDS = 1.0


class StepCache:
    """The stored calls of one step, and the cached results of validating and tracking them.

    Attributes:
        request: The name, code and options of the step.
        call_store: The stored calls.
        adoption_path: The file that `adopt` writes for the step.
        validations: By the id of a stored context, the cached validation of its inputs.
        template: The last call that qualified for the fast path.
    """

    def __init__(self, request: CacheRequest) -> None:
        self.request = request
        self.call_store = CallStore(request.destination)
        self.adoption_path = get_step_adoption_path(request.context.store, request.series)
        self.validations: dict[bytes, CachedValidation | None] = {}
        self.template: CallTemplate | None = None


class StepContext:
    """The settings and caches of all steps. `get_step_context` returns the current one.

    Attributes:
        is_disabled: Whether `NBCHECKPOINT_DISABLE` is set.
        execution_context: The store, the notebook and its scopes.
        secrets: The secrets for fingerprints, which depend only on those from the environment
            and from prompts.
    """

    def __init__(self) -> None:
        self.is_disabled = get_boolean_setting("DISABLE")
        self._is_forced = get_boolean_setting("FORCE")
        self.execution_context = get_current_context()
        self.secrets = SecretRegistry(self.execution_context.scopes.notebook)
        self._graph_cache: GraphCache = {}
        self._step_caches: dict[Step, StepCache] = {}

    def can_cache(self, step: Step) -> bool:
        """Return whether a call of `step` may be looked up and stored now. If not, say why."""
        if self.is_disabled:
            return False
        if name := find_library_patch():
            self.report_uncached(step, f"`{name}` is patched with `unittest.mock`")
        return not name

    def report_uncached(self, step: Step, cause: str) -> None:
        """Show that a call of `step` is not cached for `cause`, without issuing a warning."""
        if claim_notice(step.name):
            message = f"the call is not cached, because {cause}"
            self.execution_context.output_sink.show_message(step.name, message)

    def create_request(self, step: Step) -> CacheRequest:
        """Return the cache request for the calls of `step`, without accessing the store."""
        # Functions with the same name, and a cell with that name, each get a separate series.
        qualifier = step.module_name + step.code_digest if step.is_lambda else step.module_name
        return CacheRequest(
            self.execution_context,
            step.name,
            normalized_code=step.code_digest,
            options=replace(step.options, force=self._is_forced),
            series=make_safe_name(step.name, "step", qualifier),
        )

    def create_resolver(
        self, ignore: tuple[str, ...] = (), shared_inputs: SharedInputs | None = None
    ) -> CallInputResolver:
        """Return a resolver that skips `ignore`, and reuses cached graphs and `shared_inputs`."""
        resolver = CallInputResolver(
            self.execution_context, self.secrets, self._graph_cache, ignore, shared_inputs
        )
        resolver.notebook = self.execution_context.notebook
        return resolver

    def get_step_cache(self, step: Step) -> StepCache:
        """Return the cache of `step`, which is created on first use."""
        if step not in self._step_caches:
            self._step_caches[step] = StepCache(self.create_request(step))
        return self._step_caches[step]


class _CachedContext(NamedTuple):
    context: StepContext
    process_state: object  # what the context was derived from
    expiry_time: float  # of `time.monotonic`


_cached_context: _CachedContext | None = None
_initialization_lock = threading.RLock()
_notice_tokens: dict[str, object] = {}  # by step name


def get_step_context() -> StepContext:
    """Return the current context.

    It is replaced when it expires, or when the environment, the working directory or the number of
    prompted secrets changes.
    """
    global _cached_context
    cached = _cached_context
    process_state = get_environment_snapshot(), os.getcwd(), len(prompted_secrets)
    if cached and cached.process_state == process_state and time.monotonic() < cached.expiry_time:
        return cached.context
    with _initialization_lock:
        if not context_providers:
            _initialize_process()
    context = StepContext()
    expiry_time = time.monotonic() + _CONTEXT_LIFETIME_SECONDS
    _cached_context = _CachedContext(context, process_state, expiry_time)
    return context


def claim_notice(step_name: str) -> bool:
    """Return whether a notice about `step_name` is still to be shown in this cell or script.

    Only one caller gets True, even among threads.
    """
    token = object()
    return _notice_tokens.setdefault(step_name, token) is token


def has_shown_notice(step_name: str) -> bool:
    """Return whether `claim_notice` has been called for `step_name` in this cell or script."""
    return step_name in _notice_tokens


def clear_context() -> None:
    """Release all references to the notebook's objects, and uninstall the hooks of calls."""
    global _cached_context
    _cached_context = None
    _notice_tokens.clear()
    uninstall_call_hooks()


cell_end_callbacks.append(clear_context)


def _initialize_process() -> None:
    """Load the extension in a notebook, so that it owns its steps. In a script, track seeding."""
    main_namespace = vars(sys.modules[NOTEBOOK_SCOPE])
    if shell := main_namespace.get("get_ipython", lambda: None)():
        shell.extension_manager.load_extension("nbcheckpoint")
    else:
        _track_seeding_once(main_namespace.get("__file__") or "")


@cache
def _track_seeding_once(script_path: str) -> None:
    track_seeding(["".join(linecache.getlines(script_path))])
