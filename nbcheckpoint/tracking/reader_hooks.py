"""Hooks that record the history of video captures and of data loaders with workers.

Their state cannot be read, and any cell may create them, so the hooks outlive a checkpointed cell.
"""

from nbcheckpoint.serialization.reconstruction import video
from nbcheckpoint.tracking.dispatcher import ProcessSubscription, subscribe
from nbcheckpoint.tracking.hooks import Hook, HookedCall
lazy from nbcheckpoint.serialization.reconstruction import data_loader

_LOADER_MODULE = "torch.utils.data.dataloader"
_ITERATOR_CLASS = "_MultiProcessingDataLoaderIter"


def track_readers() -> ProcessSubscription:
    """Record what is needed to recreate each reader, until the result is closed."""
    return subscribe(
        [
            Hook("cv2", "VideoCapture.__init__", _record_video_open),
            Hook("cv2", "VideoCapture.open", _record_video_open),
            Hook("cv2", "VideoCapture.set", _record_video_set),
            Hook(_LOADER_MODULE, f"{_ITERATOR_CLASS}.__init__", _record_worker_start),
            Hook(_LOADER_MODULE, f"{_ITERATOR_CLASS}._reset", _record_epoch),
            Hook(_LOADER_MODULE, f"{_ITERATOR_CLASS}._next_index", _record_indexes, is_after=True),
            Hook(_LOADER_MODULE, f"{_ITERATOR_CLASS}.__next__", _record_batch, is_after=True),
        ]
    )


def _record_video_open(call: HookedCall) -> None:
    video.record_open(call.arguments[0], call.arguments[1:], call.keywords)


def _record_video_set(call: HookedCall) -> None:
    video.record_set(call.arguments[0], call.arguments[1:], call.keywords)


def _record_worker_start(call: HookedCall) -> None:
    data_loader.record_start(*call.arguments, **call.keywords)


def _record_epoch(call: HookedCall) -> None:
    data_loader.record_epoch(call.arguments[0])


def _record_indexes(call: HookedCall) -> None:
    data_loader.record_indexes(call.arguments[0], call.result)


def _record_batch(call: HookedCall) -> None:
    data_loader.record_batch(call.arguments[0], call.result)
