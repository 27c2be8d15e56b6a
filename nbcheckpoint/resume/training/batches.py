"""The position within an epoch's batches, which a resume reaches by iterating over them again.

An iterator over batches cannot be saved. It is created again and advanced, with the generators in
the states that they had when it drew its order and when it loaded its latest batches.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypedDict

from nbcheckpoint.cache.context import get_current_context
from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.resume.entry_state import EntryState
from nbcheckpoint.resume.loops import ResumeAborted
from nbcheckpoint.resume.training.interception import intercept_method
from nbcheckpoint.resume.training.random_sources import (
    GeneratorStates,
    RandomSources,
    is_random_generator,
    list_components,
    restore_generators,
)
from nbcheckpoint.serialization.adapter import apply_patches
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.scopes import NOTEBOOK_SCOPE
from nbcheckpoint.tracking.hooks import is_instance_by_name, suspend_tracking
from nbcheckpoint.tracking.outputs import discard_output

# A loader may load one batch ahead of the one that it yields, and a library one more.
_RECENT_FETCH_COUNT = 3


class BatchPosition(TypedDict):
    """The stored state of an `EpochBatches`."""

    count: int  # the batches fetched
    digest: str  # of the last one
    start_states: GeneratorStates  # before the iterator was created
    fetch_states: dict[int, GeneratorStates]  # before the first and the recent fetches, by index


class EpochBatches(Iterator[Any]):
    """The batches of one epoch.

    Args:
        loader: The object that holds the data and determines its order.
        create_iterator: Returns a new iterator over the batches of `loader`.

    Attributes:
        count: The number of batches that were fetched.
    """

    def __init__(self, loader: Any, create_iterator: Callable[[], Iterator[Any]]) -> None:
        self.count = 0
        self._loader = loader
        self._create_iterator = create_iterator
        components = list_components(loader)
        self._sources = RandomSources(components)
        self._is_stream = any(_is_torch_data(part, "IterableDataset") for part in components)
        data_loaders = [part for part in components if _is_torch_data(part, "DataLoader")]
        self._can_skip_loading = bool(data_loaders) and not any(
            data_loader.num_workers or data_loader.batch_sampler is None
            for data_loader in data_loaders
        )
        self._first_states: dict[int, GeneratorStates] = {}
        self._recent_states: deque[tuple[int, GeneratorStates]] = deque(maxlen=_RECENT_FETCH_COUNT)
        self._has_random_stream = False
        self._batch: Any = None
        self._is_batch_pending = False

    def start_epoch(self) -> None:
        """Create the iterator."""
        self._start_states = self._sources.capture_states()
        self._iterator = self._create_iterator()

    def __next__(self) -> Any:
        __tracebackhide__ = True
        if self._is_batch_pending:
            self._is_batch_pending = False
            return self._batch
        states = self._sources.capture_states()
        self._batch = None  # The previous batch may be large.
        self._batch = next(self._iterator)
        if not self.count:
            self._first_states[0] = states
        elif self._is_stream and not self._has_random_stream:
            self._has_random_stream = states[0] != self._sources.capture_states()[0]
        self._recent_states.append((self.count, states))
        self.count += 1
        return self._batch

    def capture_position(self) -> BatchPosition:
        """Return the position directly after a fetch, before the batch is used.

        Raises:
            UnsupportedObjectError: The iterator could not be brought to this position.
        """
        if self._has_random_stream and self.count > _RECENT_FETCH_COUNT:
            raise UnsupportedObjectError(
                "its data set draws from a global random generator while it streams, so it can "
                "resume only at the start of an epoch; give the data set a generator of its own"
            )
        return BatchPosition(
            count=self.count,
            digest=self._compute_batch_digest(),
            start_states=self._start_states,
            fetch_states=self._first_states | dict(self._recent_states),
        )

    def resume_epoch(self, position: BatchPosition) -> None:
        """Create the iterator and advance it to `position`, whose last batch it yields again.

        Raises:
            ResumeAborted: That batch differs from the one of the snapshot's run.
        """
        fetch_states = position["fetch_states"]
        skipped_count = position["count"] - _RECENT_FETCH_COUNT
        with preserve_state(self._loader), discard_output(sys.stdout), ExitStack() as skipping:
            restore_generators(position["start_states"])
            self.start_epoch()
            if self._can_skip_loading:
                fetcher_class = sys.modules["torch.utils.data._utils.fetch"]._MapDatasetFetcher
                skipping.enter_context(intercept_method(fetcher_class, "fetch", lambda *_: None))
            for index in range(position["count"]):
                if index >= skipped_count:
                    skipping.close()
                if index in fetch_states:
                    restore_generators(fetch_states[index])
                next(self, None)
            digest = self._compute_batch_digest()
        if (self.count, digest) != (position["count"], position["digest"]):
            raise ResumeAborted("its data loader yields other batches now")
        self._is_batch_pending = True

    def _compute_batch_digest(self) -> str:
        with suspend_tracking():
            graph = ObjectGraph(self._batch, get_current_context().create_resolver().secrets)
        if reason := graph.unreadable_reason:
            raise UnsupportedObjectError(f"its batches cannot be compared ({reason})")
        return graph.fingerprint


@contextmanager
def preserve_state(root: Any) -> Iterator[None]:
    """Undo what the block changes in `root`, its generators, and the variables that its code uses.

    Raises:
        ResumeAborted: A change cannot be undone.
    """
    with suspend_tracking():
        resolver = get_current_context().create_resolver()
        graph = ObjectGraph(root, resolver.secrets)
        paths = [item.path for item in graph.read_references if item.scope == NOTEBOOK_SCOPE]
        paths += [(name,) for name in graph.assigned_variables]
        entry_state = EntryState(paths, resolver.scopes, resolver.secrets, lambda _: ())
        states = RandomSources(node for node, _ in graph.list_adapted_nodes()).capture_states()
    yield
    with suspend_tracking():
        restore_generators(states)
        for mutation in graph.find_mutations():
            if patch := mutation.make_undo_patch():
                apply_patches([patch])
            elif not is_random_generator(mutation.node):
                class_name = type(mutation.node).__name__
                raise ResumeAborted(f"loading its batches again changes a {class_name}")
        entry_state.make_rollback().apply(resolver.scopes, {})


def _is_torch_data(obj: Any, class_name: str) -> bool:
    return is_instance_by_name(obj, "torch.utils.data", class_name)
