"""The history of a `cv2.VideoCapture`, and its replay.

OpenCV reveals neither the file nor the earlier seeks of a capture, so hooks report them. A replay
decodes every frame again, because seeking is not exact for every codec.
"""

import os
from importlib import import_module
from typing import Any, NamedTuple

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization.pickle_names import reconstructor

_POSITION_PROPERTY = 1  # `cv2.CAP_PROP_POS_FRAMES`

type _Call = tuple[tuple[Any, ...], dict[str, Any]]  # positional and keyword arguments


class VideoState(NamedTuple):
    """The state of a capture of a video file. It is pickled as a plain tuple.

    Attributes:
        open_call: The arguments of `open` that follow `path`.
        set_calls: The frame index and the arguments of each call of `set`.
        frame_index: The index of the next frame.
    """

    path: str
    open_call: _Call
    set_calls: list[tuple[float, _Call]]
    frame_index: float = 0


# By the identity of the capture, which supports neither attributes nor weak references. Creating
# a capture replaces the entry of an earlier one at the same address.
_histories: dict[int, VideoState] = {}


def record_open(capture: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """Record that `capture` is created or opened with `arguments` and `keywords`."""
    keywords = dict(keywords)
    source = arguments[0] if arguments else keywords.pop("filename", None)
    _histories.pop(id(capture), None)
    if isinstance(source, str | os.PathLike) and os.path.isfile(source):
        _histories[id(capture)] = VideoState(os.path.abspath(source), (arguments[1:], keywords), [])


def record_set(capture: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """Record that `set` of `capture` is about to be called with `arguments` and `keywords`."""
    if history := _histories.get(id(capture)):
        history.set_calls.append((capture.get(_POSITION_PROPERTY), (arguments, keywords)))


def get_video_state(capture: Any) -> VideoState | None:
    """Return the state of `capture`, or None if it is released.

    Raises:
        UnsupportedObjectError: `capture` does not read a known file.
    """
    if not capture.isOpened():
        return None
    if not (history := _histories.get(id(capture))):
        raise UnsupportedObjectError(
            "a VideoCapture reads a camera or a stream, or was opened before `%load_ext`"
        )
    frame_index = capture.get(_POSITION_PROPERTY)
    return history._replace(set_calls=list(history.set_calls), frame_index=frame_index)


@reconstructor
def create_video_capture() -> Any:
    """Create a `cv2.VideoCapture` that is not open."""
    return import_module("cv2").VideoCapture()


@reconstructor
def set_video_state(capture: Any, state: tuple[Any, ...]) -> None:
    """Bring `capture` to `state`: the fields of a `VideoState`, or no fields to release it.

    Raises:
        UnsupportedObjectError: The video does not have the frames that `state` has passed.
    """
    capture.release()
    if not state:
        return
    path, (open_arguments, open_keywords), set_calls, frame_index = state
    if not capture.open(path, *open_arguments, **open_keywords):
        raise UnsupportedObjectError(f"the video {path} cannot be opened")
    for set_index, (arguments, keywords) in set_calls:
        _skip_frames(capture, set_index)
        capture.set(*arguments, **keywords)
    _skip_frames(capture, frame_index)
    open_call = open_arguments, open_keywords
    _histories[id(capture)] = VideoState(os.path.abspath(path), open_call, list(set_calls))


def _skip_frames(capture: Any, frame_index: float) -> None:
    while capture.get(_POSITION_PROPERTY) < frame_index and capture.grab():
        pass
    if capture.get(_POSITION_PROPERTY) != frame_index:
        raise UnsupportedObjectError(f"a video cannot be read up to frame {frame_index:.0f} again")
