"""Tracks one call of a step, apart from the calls that run concurrently with it."""

from collections.abc import Sequence
from typing import Any, cast, override

from nbcheckpoint.tracking import dispatcher
from nbcheckpoint.tracking.files.rollback import AppendedBytes, WriteLogEntry, get_file_size
from nbcheckpoint.tracking.inputs import AppendedRangeInput, InputKey, InputKind, select_names
from nbcheckpoint.tracking.process import InitialProcessState
from nbcheckpoint.tracking.providers import is_on_disk
from nbcheckpoint.tracking.resolver import InputResolver
from nbcheckpoint.tracking.tracker import Dependencies, DependencyTracker

# A variable with more paths than this is assumed to list the files of all calls, not of one call.
_MAX_NAMED_FILES = 100


class CallTracker[Owner](dispatcher.ContextSubscription):
    """The `DependencyTracker` of one call, and its subscription to the events of that call.

    Call `start` and `stop` in the call's context, with tracking suspended.
    """

    def __init__(
        self,
        owner: Owner,
        resolver: InputResolver,
        ignore: Sequence[str],
        depends: Sequence[str],
        *,
        is_lazy: bool = False,
    ) -> None:
        """Prepare to track a call whose arguments are in the call scope of `resolver`.

        Args:
            owner: Any object that represents the call. `get_call_chain` leads back to it.
            ignore, depends: The options of the step.
            is_lazy: `resolver` already has the graph of everything that the call can read, so the
                tracker is created only when it is needed. A call that only computes needs none.
        """
        super().__init__()
        self.owner = owner
        self.resolver = resolver
        self._ignore = ignore
        self._depends = depends
        self._initial_state = InitialProcessState.capture()
        self._writes: list[WriteLogEntry | AppendedBytes] = []
        self._is_lazy = is_lazy
        self._tracker = None if is_lazy else self._create_tracker()

    @property
    def tracker(self) -> DependencyTracker:
        """The tracker of the call, which is created on first use."""
        if not self._tracker:
            with dispatcher.setup_lock:
                self._tracker = self._tracker or self._create_tracker()
        return self._tracker

    @override
    def get_subscriber(self) -> DependencyTracker:
        return self.tracker

    @override
    def start(self) -> None:
        super().start()
        self.patch_namespace(self.resolver.scopes.notebook)
        self._initial_state.random_tracker.await_imports(self)
        if not self._is_lazy:  # Otherwise a similar call has shown that it uses no file.
            self.tracker.watch_reachable_libraries()

    @override
    def stop(self) -> None:
        super().stop()
        if self._tracker:
            self._tracker.stop()

    def release(self) -> None:
        """Drop the references to the values that the call has read."""
        if self._tracker:
            self._tracker.release()
        self.resolver.graphs.clear()

    def is_process_untouched(self) -> bool:
        """Return whether the call raised no event, and left the state of the process unchanged."""
        return not self.has_events and self._initial_state.is_unchanged()

    @property
    def has_read_entropy(self) -> bool:
        """Whether the call has taken random bytes from the system or a database, unless ignored."""
        return "random" not in self._ignore and (
            self._initial_state.random_tracker.has_read_entropy or self.tracker.has_random_sql()
        )

    def collect_dependencies(self, *, include_named_files: bool = True) -> Dependencies:
        """Return what the call has read and done.

        Args:
            include_named_files: Also treat a file as an input if a variable contains its path.
        """
        if not include_named_files:
            self.tracker.max_named_files = 0
        dependencies = self.tracker.collect_dependencies(is_partial=True)
        inputs = dependencies.inputs
        growing_files = [
            key
            for key, digest in inputs.items()
            if key.kind is InputKind.WRITTEN_FILE and not digest
        ]
        for file_key in growing_files:
            del inputs[file_key]
            key = self._make_appended_range_key(file_key.name) or file_key
            inputs[key] = self.resolver.compute_digest(key)
        for key in [key for key, digest in inputs.items() if not digest and is_on_disk(key)]:
            inputs[key] = self.resolver.compute_digest(key)  # It is keyed by its final state.
        if self.is_concurrent:
            dependencies.effects.settings = {}  # Another call may have changed them temporarily.
            dependencies.effects.library_values = {}
            self.replace_random_states_with_seeds(dependencies)
        return dependencies

    def replace_random_states_with_seeds(self, dependencies: Dependencies) -> None:
        """Replace each random state in `dependencies` with its seed, and drop the final states.

        Concurrent calls draw in a nondeterministic order, so only the seed is reproducible.
        """
        dependencies.effects.random_states = {}
        for name in select_names(InputKind.RANDOM_STATE, dependencies.inputs):
            del dependencies.inputs[InputKey(InputKind.RANDOM_STATE, name)]
            key = InputKey(InputKind.RANDOM_SEED, name)
            dependencies.inputs[key] = self.resolver.compute_digest(key)

    def _create_tracker(self) -> DependencyTracker:
        tracker = DependencyTracker(self.resolver, self._ignore, self, self._initial_state)
        if self._is_lazy:  # The call may have changed them by now.
            tracker.settings.set_initial_states(self.resolver.verified_settings)
            tracker.values.set_initial_overrides(self.resolver.verified_overrides)
        tracker.max_named_files = _MAX_NAMED_FILES
        tracker.set_write_log(self._writes.append)
        tracker.add_declared_dependencies(self._depends)
        tracker.record_call()
        return tracker

    def _make_appended_range_key(self, path: str) -> InputKey | None:
        """Return the input for the bytes that the call appended, if it only appended to `path`.

        Other calls append to the same file, so only those bytes must stay unchanged.
        """
        writes = [
            entry for entry in self._writes if type(entry) is WriteLogEntry and entry.path == path
        ]
        if not writes or not all(entry.is_append for entry in writes):
            return None
        end = get_file_size(self.resolver.files.get_absolute_path(path))
        return AppendedRangeInput(max(0, writes[0].size_before), max(0, end), path).to_key()


def get_call_chain() -> tuple[CallTracker[Any], ...]:
    """Return the running calls that the current code is part of, outermost first."""
    return cast("tuple[CallTracker[Any], ...]", dispatcher.get_subscription_chain())


def get_active_calls() -> set[CallTracker[Any]]:
    """Return the running calls of all threads and tasks. The caller must not modify the set."""
    return cast("set[CallTracker[Any]]", dispatcher.active_subscriptions)
