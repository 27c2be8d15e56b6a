"""The loops of a frame: tracking their progress, and restoring their iterators on a resume.

An iterator over data is saved in the snapshot. Any other is replayed: the state at the loop's entry
is restored, the iterable is evaluated again, and the finished items are skipped and verified.
"""

import marshal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from operator import length_hint
from typing import Any, NamedTuple

import xxhash

from nbcheckpoint.errors import Reason, ReasonCode, get_failure_reason
from nbcheckpoint.instrumentation.ast_utils import get_read_names
from nbcheckpoint.instrumentation.safepoints import InstrumentedCode, LoopSite, Safepoint
from nbcheckpoint.resume.dataframe_memory import (
    SharedMemory,
    list_block_arrays,
    restore_shared_memory,
)
from nbcheckpoint.resume.entry_state import EntryState, VariableRollback, make_attribute_patch
from nbcheckpoint.resume.item_edits import ItemEdits, find_element
from nbcheckpoint.resume.schedule import SnapshotSchedule
from nbcheckpoint.resume.state import (
    ENTRY_ROLLBACKS_NAME,
    ITEM_EDITS_NAME,
    LoopState,
    make_iterator_value_name,
)
from nbcheckpoint.serialization.bytecode import AttributePath
from nbcheckpoint.serialization.iterators import (
    ItemCounter,
    can_pickle_iterator,
    get_first_items,
    get_source_data,
    has_persistent_workers,
    is_deterministic,
    is_pandas_generator,
    is_plain_data,
    list_leaf_iterators,
    skip_data_loading,
)
from nbcheckpoint.serialization.mutations import Mutation
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.pickle_protocol import has_only_attributes
from nbcheckpoint.serialization.pickler import is_definition
from nbcheckpoint.serialization.scopes import UNBOUND, Scopes, is_library_module
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.storage.run_state import RunPosition
from nbcheckpoint.tracking.figures import count_reachable_axes
from nbcheckpoint.tracking.hooks import suspend_tracking
from nbcheckpoint.tracking.outputs import discard_output
from nbcheckpoint.tracking.random_state import (
    RandomStates,
    get_random_states,
    select_changed_states,
)
from nbcheckpoint.tracking.resolver import InputResolver

# A loop that is entered more often than this between two timer ticks is too short to track.
_MAX_ENTRIES_PER_TICK = 50
_BATCH_GROWTH_FACTOR = 8
_MAX_BATCH_SIZE = 4096  # items of a comprehension between two safepoints
_SCALAR_TYPES = frozenset({int, float, str, bytes, bool, type(None)})
# The last version whose output does not depend on object identity or string interning.
_MARSHAL_VERSION = 2

ELEMENT_REASON = Reason(
    ReasonCode.UNCACHEABLE, "its loop may change XML elements that a parser holds"
)
_UNFINISHED_ELEMENT_REASON = Reason(
    ReasonCode.UNCACHEABLE, "its loop gets XML elements that a parser is still filling"
)


class LoopProgress(NamedTuple):
    """The position of a running loop among its items."""

    item_count: int  # the items taken, including the current one
    total: int | None


class ActiveLoop:
    """One execution of the loop at `site`, which has taken `item_count` items before `iterator`.

    Attributes:
        total: The number of items in all, if it is known.
        counter: The wrapper of `iterator` that counts its items.
        sources: The data that the items come from, where it can be determined.
        is_saved: Whether a snapshot saves the iterator. Otherwise it is replayed.
        has_persistent_workers: Whether the items come from workers that outlive the loop.
        entry_state: The state in which the iterable was evaluated, for a replayed loop.
        random_states: The states of the global generators at the loop's entry.
        unresumable_reason: Why the loop cannot be resumed, or None if it can.
        hasher: The hash of the items so far, if `sources` do not determine them.
        prefix_digests: The digests of `hasher` after 1, 2, 4, ... items.
        element_graph: The current item as it was taken, if it has an XML element of no variable.
            A replay would create that element again, without the body's changes.
        item_edits: What the body has changed in the hashed items.
        batch: For a comprehension, one reference to the iterator for each item of the current
            batch. Clearing the list ends the batch.
    """

    def __init__(
        self, site: LoopSite, iterator: Iterator[Any], total: int | None, item_count: int = 0
    ) -> None:
        self.site = site
        self.total = total
        self.counter = ItemCounter(iterator, item_count)
        self.sources: list[Any] = []
        self.is_saved = False
        self.has_persistent_workers = False
        self.entry_state: EntryState | None = None
        self.random_states: RandomStates = {}
        self.unresumable_reason: Reason | None = None
        self.hasher: xxhash.xxh3_128 | None = None
        self.prefix_digests: list[str] = []
        self.element_graph: ObjectGraph | None = None
        self.item_edits = ItemEdits()
        self.batch: list[Iterator[Any]] = []

    @property
    def item_count(self) -> int:
        """The number of items taken, including the current one."""
        return self.counter.count

    def check_element(self) -> None:
        """Mark the loop unresumable if the body has changed the item in `element_graph`."""
        with suspend_tracking():
            if self.element_graph and self.element_graph.find_mutations():
                self.unresumable_reason = ELEMENT_REASON
                self.element_graph = None

    def compute_prefix_digest(self, compute_fingerprint: Callable[[Any], str]) -> str:
        """Return a digest that another loop shares only if it starts with the items taken."""
        if self.hasher:
            return self.hasher.hexdigest()
        item_count = self.item_count
        return compute_fingerprint([get_first_items(source, item_count) for source in self.sources])

    def capture_state(self, compute_fingerprint: Callable[[Any], str]) -> LoopState:
        """Return the progress of the loop, as a snapshot stores it."""
        return LoopState(
            item_count=self.item_count,
            total=self.total,
            is_replayed=not self.is_saved,
            prefix_digest=self.compute_prefix_digest(compute_fingerprint),
            prefix_digests=list(self.prefix_digests),
            random_states=select_changed_states(self.random_states),
        )


class LoopTracker:
    """The loops of one execution of `code`, whose variables are in `scopes`.

    Instrumented code calls `prepare_for_loop`, `enter_for_loop` and `enter_while_loop`, and resets
    an element of `active_loops` when it leaves that loop.

    Attributes:
        active_loops: By loop index, the running loop; None if it is not running or not tracked.
    """

    def __init__(
        self,
        code: InstrumentedCode,
        scopes: Scopes,
        secrets: SecretRegistry,
        schedule: SnapshotSchedule,
    ) -> None:
        self.active_loops: list[ActiveLoop | None] = [None] * len(code.loops)
        self._sites = code.loops
        self._safepoints = code.safepoints
        self._scopes = scopes
        self._secrets = secrets
        self._schedule = schedule
        self._entry_counts = [0] * len(code.loops)  # since the last timer tick
        self._prepared_entry_state: EntryState | None = None
        self._saved_loop_indexes: set[int] = set()  # loops whose last iterator could be saved

    def prepare_for_loop(self, index: int) -> None:
        """Record the entry state of loop `index`, if evaluating its iterable may change it."""
        if not self._schedule.counts_items:
            self._entry_counts[index] += 1
        self._prepared_entry_state = None
        if self._entry_counts[index] > _MAX_ENTRIES_PER_TICK or index in self._saved_loop_indexes:
            return
        site = self._sites[index]
        values = map(self._scopes.get_value, get_read_names(site.header))
        with suppress(Exception):  # `start_loop` tries again if it needs the state.
            if not site.has_pure_iterable or not all(map(_is_safe_to_read, values)):
                self._prepared_entry_state = self._capture_loop_entry(site)

    def enter_for_loop(self, index: int, iterable: Any) -> Any:
        """Return the object that loop `index` iterates over in place of `iterable`."""
        __tracebackhide__ = True
        site = self._sites[index]
        if self._entry_counts[index] > _MAX_ENTRIES_PER_TICK:
            self.active_loops[index] = None
            return (iterable,) if site.is_comprehension else iterable
        loop, _ = self.start_loop(site, iterable, self._prepared_entry_state)
        self._prepared_entry_state = None
        return self.create_loop_iterator(loop)

    def enter_while_loop(self, index: int, item_count: int = 0) -> Callable[[], object]:
        """Start loop `index` after `item_count` items; return the function that counts an item."""
        loop = self.active_loops[index] = ActiveLoop(self._sites[index], iter(()), None, item_count)
        loop.is_saved = True
        return loop.counter.increment

    def start_loop(
        self, site: LoopSite, iterable: Any, entry_state: EntryState | None
    ) -> tuple[ActiveLoop, list[Any]]:
        """Start the `for` loop at `site`; return it, and the leaves of its iterator.

        Args:
            iterable: The value of the loop's iterable.
            entry_state: The state before `iterable` was evaluated, if it was recorded.
        """
        __tracebackhide__ = True
        iterator = iter(iterable)
        try:
            return self._analyze_loop(site, iterable, iterator, entry_state)
        except Exception as error:  # A fault in this package must not fail the user's loop.
            loop = self.active_loops[site.index] = ActiveLoop(site, iterator, None)
            loop.unresumable_reason = get_failure_reason(error)
            return loop, []

    def _analyze_loop(
        self, site: LoopSite, iterable: Any, iterator: Iterator[Any], entry_state: EntryState | None
    ) -> tuple[ActiveLoop, list[Any]]:
        """Return the result of `start_loop` for `iterator`, which comes from `iterable`."""
        with suspend_tracking():
            leaves = list_leaf_iterators(iterator)
            loop = ActiveLoop(site, iterator, _estimate_total(iterable, leaves))
            self.active_loops[site.index] = loop
            loop.has_persistent_workers = any(map(has_persistent_workers, leaves))
            # A saved iterator would not see what the body writes to the frame later.
            loop.is_saved = can_pickle_iterator(iterator, leaves) and not (
                entry_state and entry_state.is_frame_read_by(iterator)
            )
            is_data = is_plain_data(iterable)
            loop.sources = [iterable] if is_data else list(map(get_source_data, leaves))
            if loop.is_saved:
                self._saved_loop_indexes.add(site.index)
                loop.random_states = entry_state.random_states if entry_state else {}
                return loop, leaves
            self._saved_loop_indexes.discard(site.index)
            loop.entry_state = entry_state or self._capture_loop_entry(site)
            if not loop.entry_state:
                loop.unresumable_reason = Reason(
                    ReasonCode.TIMEOUT, "copying the state at its loop's entry would take too long"
                )
                return loop, leaves
            loop.random_states = loop.entry_state.random_states
            if not entry_state or not all(map(_is_reproducible, leaves)):
                loop.hasher = xxhash.xxh3_128()
        return loop, leaves

    def create_loop_iterator(self, loop: ActiveLoop) -> Iterator[Any]:
        """Return what the `for` statement of `loop` iterates over: its items, or their batches."""
        if loop.site.is_comprehension:
            return self._iter_batches(loop)
        return self.create_item_iterator(loop)

    def create_item_iterator(self, loop: ActiveLoop) -> Iterator[Any]:
        """Return an iterator that counts the items of `loop`, and hashes them if necessary."""
        return self._iter_hashed_items(loop, loop.hasher) if loop.hasher else iter(loop.counter)

    def capture_entry_state(self, paths: Iterable[AttributePath]) -> EntryState:
        """Return the state of the variables reachable from `paths`; charge the tracking budget."""
        with suspend_tracking(), self._schedule.measure_tracking():
            return EntryState(paths, self._scopes, self._secrets, self._get_source_paths)

    def get_enclosing_loops(self, safepoint: Safepoint) -> list[ActiveLoop] | None:
        """Return the loops around `safepoint`, outermost first; None if one is not tracked."""
        sites = safepoint.enclosing_loops
        loops = [loop for site in sites if (loop := self.active_loops[site.index])]
        return loops if len(loops) == len(sites) else None

    def get_position(self, safepoint: Safepoint | None = None) -> RunPosition:
        """Return the position at `safepoint`, or by default that of all running loops."""
        loops = (self.get_enclosing_loops(safepoint) or []) if safepoint else self.active_loops
        return compute_position(
            [LoopProgress(loop.item_count, loop.total) for loop in loops if loop],
            ends_item=safepoint.ends_item if safepoint else False,
            line=safepoint.node.lineno if safepoint else None,
        )

    def reset_entry_counts(self) -> None:
        """Track frequently entered loops again. The timer thread calls this on each tick."""
        self._entry_counts[:] = [0] * len(self._entry_counts)

    def end_batches(self) -> None:
        """Make each running comprehension reach its safepoint after the current item."""
        for loop in self.active_loops:
            if loop:
                loop.batch.clear()

    def _capture_loop_entry(self, site: LoopSite) -> EntryState | None:
        if not self._schedule.has_budget_for_tracking():
            return None
        # Traversing a figure takes as long as drawing it, and most such loops are short.
        values = map(self._scopes.get_value, get_read_names(site.header))
        if self._schedule.is_automatic and count_reachable_axes(values):
            return None
        return self.capture_entry_state(site.header.reads)

    def _get_source_paths(self, variable_name: str) -> set[AttributePath]:
        """Return what the statements that assign `variable_name` read."""
        return {
            path
            for safepoint in self._safepoints
            if variable_name in safepoint.upcoming.definite_assignments
            for path in safepoint.upcoming.reads
        }

    def _iter_batches(self, loop: ActiveLoop) -> Iterator[Iterator[Any]]:
        """Yield iterators over successive items of `loop`, with no Python call for each item."""
        exhausted: list[bool] = []
        items = chain(self.create_item_iterator(loop), iter(lambda: exhausted.append(True), None))
        batch_size = 1
        while not exhausted:
            loop.batch = [items] * batch_size
            yield map(next, loop.batch)
            if self._schedule.counts_items or not loop.batch:
                batch_size = 1
            else:
                batch_size = min(_BATCH_GROWTH_FACTOR * batch_size, _MAX_BATCH_SIZE)

    def _iter_hashed_items(self, loop: ActiveLoop, hasher: xxhash.xxh3_128) -> Iterator[Any]:
        __tracebackhide__ = True
        # These are local variables because the loop below runs for each item.
        update_hash = hasher.update
        dumps = marshal.dumps
        version = _MARSHAL_VERSION
        item_count = loop.item_count
        next_digest_count = 1 << len(loop.prefix_digests)
        item_edits = loop.item_edits
        item_edits.finish_item()  # of a resumed loop
        for item in loop.counter:
            if not loop.unresumable_reason:
                if type(item) in _SCALAR_TYPES:
                    update_hash(dumps(item, version))
                else:
                    update_hash(self._encode_item(item, loop))
                item_count += 1
                if item_count == next_digest_count:
                    loop.prefix_digests.append(hasher.hexdigest())
                    next_digest_count *= 2
            yield item
            if item_edits.current_lists:
                item_edits.finish_item()
            if loop.element_graph:
                loop.check_element()
                loop.element_graph = None

    def _encode_item(self, item: Any, loop: ActiveLoop) -> bytes:
        """Return bytes that identify `item`. If that fails or is slow, mark `loop` unresumable."""
        if type(item) in (tuple, list) and _SCALAR_TYPES.issuperset(map(type, item)):
            return marshal.dumps(item, _MARSHAL_VERSION)
        if not self._schedule.has_budget_for_tracking():
            loop.unresumable_reason = Reason(
                ReasonCode.TIMEOUT, "comparing its items would take too long"
            )
            return b""
        try:
            with suspend_tracking(), self._schedule.measure_tracking():
                loop.item_edits.start_item(loop.item_count, item)
                graph = ObjectGraph(item, self._secrets)
                if found := find_element(item):
                    element, is_unfinished = found
                    if is_unfinished:  # A variable would keep a copy, which gets no more children.
                        loop.unresumable_reason = _UNFINISHED_ELEMENT_REASON
                    elif not (loop.entry_state and loop.entry_state.has_object(element)):
                        loop.element_graph = graph
        except Exception as error:
            loop.unresumable_reason = get_failure_reason(error)
            return b""
        if reason := graph.unreadable_reason:
            loop.unresumable_reason = Reason(
                reason.code, f"its items cannot be compared ({reason})"
            )
        return graph.fingerprint.encode()


class ResumeAborted(BaseException):
    """Resuming from a checkpoint would give a wrong result.

    It is raised inside the user's code, whose `except Exception` must not catch it.
    """


class _StoredLoop(NamedTuple):
    """A loop to resume, with its stored state and its nesting depth."""

    site: LoopSite
    state: LoopState
    depth: int


class _PendingReplay(NamedTuple):
    """What `rewind_to_entry` passes to `replay_iterator`."""

    entry_state: EntryState
    # These two return from the loop's entry to the state of the snapshot.
    snapshot_rollback: VariableRollback
    snapshot_random_states: RandomStates
    shared_memory: list[tuple[SharedMemory, list[Any]]]  # with the arrays of the rewound frame
    fingerprints: dict[int, str]  # by identity, of the libraries' objects that were rewound


class LoopResumer:
    """The restorer of the loops around a safepoint. A resume path calls it with loop indexes.

    Args:
        loop_tracker: The tracker that receives the restored loops.
        resolver: The resolver of the run's inputs.
        sites: The loops around the safepoint, outermost first.
        states: The stored state of each of `sites`.
        saved_values: The values that were loaded from the checkpoint.
        is_adopted: Whether the checkpoint was taken from other code or other inputs.
        can_compare_items: Whether the stored digests of items are comparable with current ones.

    Attributes:
        is_replaying: Whether finished items are being skipped.
        has_unverified_items: Whether finished items were counted, but could not be compared.
    """

    def __init__(
        self,
        loop_tracker: LoopTracker,
        resolver: InputResolver,
        sites: Sequence[LoopSite],
        states: Sequence[LoopState],
        saved_values: dict[str, Any],
        *,
        is_adopted: bool,
        can_compare_items: bool,
    ) -> None:
        self.is_replaying = False
        self.has_unverified_items = False
        self._loop_tracker = loop_tracker
        self._resolver = resolver
        self._saved_values = saved_values
        self._is_adopted = is_adopted
        self._can_compare_items = can_compare_items
        self._stored_loops = {
            site.index: _StoredLoop(site, state, depth)
            for depth, (site, state) in enumerate(zip(sites, states, strict=False))
        }
        self._pending_replay: _PendingReplay | None = None

    def restore_iterator(self, index: int) -> Iterator[Any] | None:
        """Return the remaining items of loop `index`, or None if it must be replayed."""
        site, state, depth = self._stored_loops[index]
        value_name = make_iterator_value_name(depth)
        if value_name not in self._saved_values:
            return None
        iterator, sources = self._saved_values[value_name]
        # The outermost iterable of an adopted run may have grown, so it is evaluated again. A loop
        # that `convert_to_saved_loops` has left without sources cannot be replayed.
        if self._is_adopted and depth == 0 and sources:
            return None
        loop = ActiveLoop(site, iterator, state.total, state.item_count)
        loop.is_saved = True
        loop.sources = sources
        loop.random_states = state.random_states
        self._loop_tracker.active_loops[index] = loop
        return self._create_resumed_iterator(loop)

    def rewind_to_entry(self, index: int) -> None:
        """Restore the state in which the iterable of loop `index` was evaluated."""
        site, state, depth = self._stored_loops[index]
        scopes = self._resolver.scopes
        entry_rollbacks = self._saved_values.get(ENTRY_ROLLBACKS_NAME, {})
        entry_rollback = VariableRollback(*entry_rollbacks.get(depth, ([], {})))
        with suspend_tracking():
            targets = [target for _, target, _ in entry_rollback.patches]
            fingerprints = {
                id(target): self._resolver.compute_fingerprint(target)
                for target in targets
                if is_library_module(type(target).__module__)
                and has_only_attributes(type(target))
                and not list_block_arrays(target)
            }
            snapshot_rollback = VariableRollback(
                [
                    make_attribute_patch(target) or Mutation(target).make_restore_patch()
                    for target in targets
                ],
                {name: scopes.get_value(name) for name in entry_rollback.bindings},
            )
            random_states = get_random_states()
            entry_rollback.apply(scopes, state.random_states)
            entry_state = self._loop_tracker.capture_entry_state(site.header.reads)
            shared_memory = [
                (SharedMemory(*fields), list_block_arrays(fields[0]))
                for fields in entry_rollback.shared_memory
            ]
            self._pending_replay = _PendingReplay(
                entry_state, snapshot_rollback, random_states, shared_memory, fingerprints
            )

    def replay_iterator(self, index: int, iterable: Any) -> Iterator[Any]:
        """Skip the finished items of `iterable`, and return the remaining items of loop `index`.

        This also undoes `rewind_to_entry`, which must have been called first.

        Raises:
            ResumeAborted: The skipped items are not those that the snapshot's run had taken.
        """
        site, state, depth = self._stored_loops[index]
        replay = self._pending_replay
        assert replay
        try:
            self.is_replaying = True
            loop, leaves = self._loop_tracker.start_loop(site, iterable, replay.entry_state)
            edits_by_depth = self._saved_values.get(ITEM_EDITS_NAME, {})
            loop.item_edits.replayed_lists = dict(edits_by_depth.get(depth, {}))
            with discard_output(sys.stdout), skip_data_loading(leaves):
                self._skip_finished_items(loop, state)
            self.is_replaying = False
            with suspend_tracking():
                self._return_to_snapshot(replay)
                prefix_digest = loop.compute_prefix_digest(self._resolver.compute_fingerprint)
        except Exception as error:
            reason = get_failure_reason(error)
            raise ResumeAborted(f"replaying its finished items raised {reason}") from None
        has_other_digest = prefix_digest != state.prefix_digest
        if loop.item_count != state.item_count or (has_other_digest and self._can_compare_items):
            raise ResumeAborted(f"the loop at line {site.statement.lineno} yields other items now")
        self.has_unverified_items |= has_other_digest
        return self._create_resumed_iterator(loop)

    def resume_while_loop(self, index: int) -> Callable[[], object]:
        """Restart the `while` loop `index`; return the function that counts an item."""
        item_count = self._stored_loops[index].state.item_count
        return self._loop_tracker.enter_while_loop(index, item_count)

    def _return_to_snapshot(self, replay: _PendingReplay) -> None:
        """Undo `rewind_to_entry`, and the effects of skipping the finished items."""
        rollback = replay.snapshot_rollback
        # An object that the replay has brought to its saved state, such as a streaming data set,
        # keeps the parts that it shares with the new iterator.
        patches = [
            (function, target, arguments)
            for function, target, arguments in rollback.patches
            if id(target) not in replay.fingerprints
            or replay.fingerprints[id(target)] != self._resolver.compute_fingerprint(target)
        ]
        rollback._replace(patches=patches).apply(
            self._resolver.scopes, replay.snapshot_random_states
        )
        for memory, entry_arrays in replay.shared_memory:
            restore_shared_memory(memory, entry_arrays)

    def _skip_finished_items(self, loop: ActiveLoop, state: LoopState) -> None:
        """Advance `loop` to `state`, or until the digest of a prefix of its items differs."""
        for _ in islice(self._loop_tracker.create_item_iterator(loop), state.item_count):
            expected = state.prefix_digests[: len(loop.prefix_digests)][-1:]
            if loop.prefix_digests[-1:] != expected and self._can_compare_items:
                return

    def _create_resumed_iterator(self, loop: ActiveLoop) -> Iterator[Any]:
        """Return the items of `loop`, after the sentinel that resumes its current item."""
        return chain([self._loop_tracker], self._loop_tracker.create_loop_iterator(loop))


def compute_position(
    loops: Sequence[LoopProgress], *, ends_item: bool, line: int | None
) -> RunPosition:
    """Return the position of a run, with a text such as "item 3 of 9 (2 of 5 within it)".

    Args:
        loops: The progress of each running loop, outermost first.
        ends_item: Whether the current item of the innermost loop is finished.
        line: The current line, which is shown if there is no loop.
    """
    if not loops:
        return RunPosition(text=f"line {line}" if line else "its start", done=None, total=None)
    totals = [total if total and total >= item_count else None for item_count, total in loops]
    finished_counts = [loop.item_count - 1 for loop in loops]
    if ends_item:
        finished_counts[-1] += 1
    outermost, *inner = (
        f"{min(finished_count + 1, total)} of {total}" if total else f"{finished_count + 1}"
        for finished_count, total in zip(finished_counts, totals, strict=True)
    )
    text = f"item {outermost} ({', '.join(inner)} within it)" if inner else f"item {outermost}"
    return RunPosition(text=text, done=max(0, finished_counts[0]), total=totals[0])


def _is_safe_to_read(value: Any) -> bool:
    """Return whether an iterable that is computed from `value` runs none of the user's code."""
    if is_definition(value):
        return is_library_module(getattr(value, "__module__", value.__name__))
    return value is UNBOUND or is_plain_data(value)


def _is_reproducible(leaf: Any) -> bool:
    """Return whether the entry state determines the items of `leaf`, so they need no hash."""
    return is_deterministic(leaf) or can_pickle_iterator(None, [leaf])


def _estimate_total(iterable: Any, leaves: list[Any]) -> int | None:
    """Return the length of `iterable`, or None if only the user's code could determine it."""
    if type(iterable) is filter:
        return None
    sources = [iterable] if hasattr(type(iterable), "__len__") else leaves
    sources = [
        get_source_data(source) if is_pandas_generator(source) else source for source in sources
    ]
    if not sources or not all(is_library_module(type(source).__module__) for source in sources):
        return None
    try:
        total = min(length_hint(source, -1) for source in sources)
    except Exception:
        return None
    return total if total >= 0 else None
