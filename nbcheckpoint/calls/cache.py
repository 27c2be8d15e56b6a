"""The cache of the calls that a running cell makes, and its entry for a library's function."""

import secrets
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from types import CodeType
from typing import Any, Self

from nbcheckpoint.cache.context import CacheRequest, compute_json_digest
from nbcheckpoint.calls.api_requests import create_request_hooks
from nbcheckpoint.calls.failures import record_failure, take_suspect_key
from nbcheckpoint.calls.function import CachedFunction
from nbcheckpoint.calls.interceptor import FunctionGroup, Interceptor
from nbcheckpoint.calls.run import CallRun, create_calls_request
from nbcheckpoint.settings import CallCaching
from nbcheckpoint.storage.manifest import CheckpointKind, Manifest
from nbcheckpoint.tracking.dispatcher import subscribe, uninstall_call_hooks
from nbcheckpoint.tracking.hooks import AuditListener, Hook, HookedCall, suspend_tracking

_RUN_ID_LENGTH = 10
# A smaller result of a cell's only call is kept beside the cell's own copy.
_MIN_DUPLICATE_BYTES = 64 * 1024

_active_caches: list[CallCache] = []


class CallCache:
    """Caches the slow and paid calls of the user's functions in `run`, from `start` to `stop`.

    It is also a context manager. It needs no tracker and no instrumented code.

    Attributes:
        run: The destination and the counts of the calls.
        interceptor: Finds and intercepts the functions.
    """

    def __init__(self, run: CallRun) -> None:
        self.run = run
        namespace = run.request.context.scopes.notebook
        self.interceptor = Interceptor(namespace, self._create_handler)
        self._exit_stack = ExitStack()
        self._library_functions: dict[tuple[Any, tuple[str, ...]], CachedFunction] = {}

    @classmethod
    def from_cell(cls, request: CacheRequest, show_warning: Callable[[str, str], None]) -> Self:
        """Return the cache for a run of the cell `request`.

        Args:
            show_warning: Receives a function's name, and the text that says why it is not cached.
        """
        run = CallRun(create_calls_request(request), _choose_run_id(request), show_warning)
        run.suspect_key = take_suspect_key(request)
        return cls(run)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.stop()

    def start(self) -> None:
        """Intercept the calls of all threads, unless the settings disable that."""
        if self.run.request.context.store.settings.cache_calls is CallCaching.NONE:
            return
        exit_stack = self._exit_stack
        exit_stack.callback(uninstall_call_hooks)
        exit_stack.callback(self.run.close)
        exit_stack.callback(subscribe(self._create_hooks(), self._create_audit_listeners()).close)
        exit_stack.callback(self.interceptor.stop)
        self.interceptor.start()
        _active_caches.append(self)
        exit_stack.callback(_active_caches.remove, self)

    def stop(self) -> None:
        """Remove all that `start` and the calls have installed. This is idempotent."""
        with suspend_tracking():
            self._exit_stack.close()
        self._library_functions.clear()

    def record_error(self, request: CacheRequest, error: BaseException) -> None:
        """Record that the cell `request` raised `error`, which a stored result may have caused."""
        last_hit = self.run.last_hit
        error_text = "".join(traceback.format_exception_only(error))
        if record_failure(request, error_text, last_hit) and last_hit:
            name = last_hit.function_name
            self.run.show_warning(
                name,
                f"it failed in the same way after a reused call of `{name}`, so the next run "
                "repeats that call",
            )

    def remove_duplicate_result(self, cell_manifest: Manifest) -> None:
        """Remove a large result of the run's only call, if the saved `cell_manifest` holds it."""
        if self.run.outermost_count != 1 or cell_manifest.uncacheable_reason:
            return
        for version, sizes in self.run.stored_sizes.values():
            if len(sizes) == 1 and sizes[0] >= _MIN_DUPLICATE_BYTES and not version.is_pinned:
                with suppress(OSError):
                    self.run.request.context.store.remove_checkpoint(version)

    def get_library_function(self, function: Any, ignore: tuple[str, ...]) -> CachedFunction:
        """Return the handler for `function`, whose parameters in `ignore` are not in the key."""
        if (function, ignore) not in self._library_functions:
            name = getattr(function, "__qualname__", type(function).__qualname__)
            handler = CachedFunction(self.run, name, ignore=ignore)
            self._library_functions.setdefault((function, ignore), handler)
        return self._library_functions[function, ignore]

    def _create_hooks(self) -> list[Hook]:
        process_hook = Hook("subprocess", "Popen.__init__", self._record_process, is_after=True)
        return [process_hook, *create_request_hooks(self.run)]

    def _create_audit_listeners(self) -> dict[str, AuditListener]:
        return {}

    def _create_handler(self, code: CodeType, group: FunctionGroup) -> CachedFunction:
        name = code.co_qualname.replace("<locals>.", "")
        return CachedFunction(self.run, name, group.release_briefly)

    def _record_process(self, call: HookedCall) -> None:
        for running_call in self.run.list_enclosing_calls():
            running_call.processes.append(call.arguments[0])


def get_active_cache() -> CallCache | None:
    """Return the cache of the running cell, if there is one."""
    return _active_caches[-1] if _active_caches else None


def call_cached(
    function: Callable[..., Any],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] = frozendict(),
    *,
    ignore: Iterable[str] = (),
) -> Any:
    """Return `function(*args, **kwargs)`, cached in the running cell as a user's function is.

    Args:
        function: Any hashable callable. Without a running cell, it is only called.
        ignore: The parameters that are not part of the key. A hit does not change them.
    """
    __tracebackhide__ = True
    cache = get_active_cache()
    if cache is None:
        return function(*args, **kwargs)
    handler = cache.get_library_function(function, tuple(ignore))
    return handler.call_function(function, function, tuple(args), dict(kwargs))


def _choose_run_id(request: CacheRequest) -> str:
    """Return the id with which a run of the cell `request` marks its calls.

    A forced run uses only its own calls. Until one finishes, they all have the same id, so that it
    continues after a crash.
    """
    if not request.options.force:
        return secrets.token_hex(_RUN_ID_LENGTH // 2)
    versions = request.context.store.list_versions(request.destination.series)
    result_ids = [version.id for version in versions if version.kind is CheckpointKind.CELL]
    return compute_json_digest([request.code_digest, result_ids[:1]])[:_RUN_ID_LENGTH]
