"""The history of a torch `DataLoader` iterator with workers, and its replay in new workers.

The state of a worker, such as its random generators, is in another process. It is determined by
the worker's seed and by the indexes that the worker was sent, so sending them again recreates it.
"""

import copy
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np
import torch
import xxhash
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization.pickle_names import reconstructor

# The pickled indexes of each batch that was requested, and a digest of each batch that was
# returned. Only batches 1, 2, 4, ... are hashed, and the others have an empty digest.
type _Epoch = tuple[list[bytes], list[str]]


@dataclass
class _History:
    """What the workers of one iterator were given.

    Attributes:
        loader: A copy of the loader at the start of the workers.
        owner: The loader itself, which holds the iterator if the workers are persistent.
        generator_state: The state of the generator that the workers' seed was drawn from.
    """

    loader: Any
    owner: ref[Any]
    generator_state: Any
    epochs: list[_Epoch] = field(default_factory=list)


_histories: WeakKeyDictionary[Any, _History] = WeakKeyDictionary()


def record_start(iterator: Any, loader: Any) -> None:
    """Record that `iterator` is about to start the workers of `loader`."""
    generator = loader.generator or torch.default_generator
    _histories[iterator] = _History(copy.copy(loader), ref(loader), generator.get_state())


def record_epoch(iterator: Any) -> None:
    """Record that `iterator` is about to start a pass over its data."""
    if history := _histories.get(iterator):
        history.epochs.append(([], []))


def record_indexes(iterator: Any, indexes: Any) -> None:
    """Record that `iterator` has drawn the `indexes` of a batch from its sampler."""
    if (history := _histories.get(iterator)) and not _is_streaming(history.loader):
        try:
            history.epochs[-1][0].append(pickle.dumps(indexes))
        except Exception:  # A sampler may yield any object.
            del _histories[iterator]


def record_batch(iterator: Any, batch: Any) -> None:
    """Record that `iterator` has returned `batch`."""
    if history := _histories.get(iterator):
        digests = history.epochs[-1][1]
        digests.append(_compute_digest(batch) if (len(digests) + 1).bit_count() == 1 else "")


def get_worker_state(iterator: Any) -> tuple[Any, ...]:
    """Return the state from which `restart_workers` recreates the workers of `iterator`.

    Raises:
        UnsupportedObjectError: The history of `iterator` does not determine its state.
    """
    history = _histories.get(iterator)
    if not history or len(history.epochs[-1][1]) != iterator._num_yielded:
        raise UnsupportedObjectError(
            "a DataLoader's workers started before nbcheckpoint was loaded"
        )
    if not history.loader.in_order:
        raise UnsupportedObjectError("a DataLoader with `in_order=False` cannot repeat its batches")
    owner = history.owner() if history.loader.persistent_workers else None
    epochs = [(list(indexes), list(digests)) for indexes, digests in history.epochs]
    return history.loader, owner, history.generator_state, epochs, iterator._sampler_iter


@reconstructor
def create_worker_iterator() -> Any:
    """Create a `DataLoader` iterator that has no workers until `restart_workers` is called."""
    iterator: Any = object.__new__(_MultiProcessingDataLoaderIter)
    iterator._shutdown = True
    return iterator


@reconstructor
def queue_worker_restart(iterator: Any, saved: tuple[list[Any], tuple[Any, ...]]) -> None:
    """Queue `iterator` for `restart_workers`. `saved` holds the queue and the worker state."""
    queue, state = saved
    queue.append((iterator, state))


def restart_workers(iterator: Any, state: tuple[Any, ...]) -> None:
    """Give `iterator` new workers, and bring them to `state` by loading its batches again.

    Raises:
        UnsupportedObjectError: A batch differs from the one that was recorded.
    """
    loader, owner, generator_state, epochs, sampler_iterator = state
    replaying_loader = copy.copy(loader)
    generator = torch.Generator()
    generator.set_state(generator_state)
    overrides: dict[str, Any] = {"generator": generator}
    if not _is_streaming(loader):
        sampler_name = "batch_sampler" if loader._auto_collation else "sampler"
        overrides[sampler_name] = _RecordedSampler(epochs)
    vars(replaying_loader).update(overrides)
    iterator._shutdown_workers()
    iterator.__init__(replaying_loader)
    for epoch_index, (_, digests) in enumerate(epochs):
        if epoch_index:
            iterator._reset(replaying_loader)
        for expected in digests:
            batch = next(iterator)
            if expected and _compute_digest(batch) != expected:
                raise UnsupportedObjectError("the workers of a DataLoader yield other batches now")
    iterator._index_sampler = loader._index_sampler
    iterator._sampler_iter = sampler_iterator
    owner_reference = ref(loader if owner is None else owner)
    _histories[iterator] = _History(loader, owner_reference, generator_state, epochs)
    if owner is not None:
        owner._iterator = iterator


class _RecordedSampler:
    """A sampler that yields the indexes of the next of `epochs` each time that it is advanced."""

    def __init__(self, epochs: list[_Epoch]) -> None:
        self._epochs = iter(epochs)

    def __iter__(self) -> Iterator[Any]:
        indexes, _ = next(self._epochs)  # torch also creates an iterator that it never starts.
        yield from map(pickle.loads, indexes)


def _is_streaming(loader: Any) -> bool:
    return isinstance(loader.dataset, torch.utils.data.IterableDataset)


def _compute_digest(value: Any) -> str:
    """Return a digest of the dense arrays, numbers and strings in the batch `value`."""
    data: Any
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        data = "".join(map(_compute_digest, items)).encode()
    elif type(value) is torch.Tensor and value.layout is torch.strided and not value.is_quantized:
        data = value.detach().cpu().resolve_conj().flatten().contiguous().view(torch.uint8).numpy()
    elif type(value) is np.ndarray and not value.dtype.hasobject:
        data = value.tobytes()
    else:
        data = ascii(value if isinstance(value, int | float | str | bytes) else None).encode()
    return xxhash.xxh3_64_hexdigest(data)
