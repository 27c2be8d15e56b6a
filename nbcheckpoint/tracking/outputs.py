"""Intercepts the outputs of a cell or call, records them in nbformat's shape, and replays them."""

import base64
import html
import json
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from nbcheckpoint.background import register_fork_lock
from nbcheckpoint.tracking.hooks import is_tracking, suspend_tracking

# An output as nbformat stores it.
type Output = dict[str, Any]
type RecordingsGetter = Callable[[], Iterable[OutputRecording]]

_WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"
_CURSOR_UP = "\x1b[A"
_FIGURE_SPACE = "\u2007"


class OutputRecording:
    """The outputs of one cell or call.

    Attributes:
        was_cleared: The code cleared its outputs, and with them the status line.
    """

    def __init__(self) -> None:
        self.was_cleared = False
        self._outputs: list[Output] = []
        self._output_at_boundary: Output | None = None
        self._is_clear_pending = False

    def get_outputs(self) -> list[Output]:
        """Return the outputs so far, in the form in which they are stored."""
        return list(filter(None, map(_finalize_output, list(self._outputs))))

    def mark_boundary(self) -> int:
        """Make subsequent text start a new output, and return the number of outputs so far."""
        self._output_at_boundary = self._outputs[-1] if self._outputs else None
        return len(self.get_outputs())

    def record_stream(self, name: str, text: str) -> None:
        """Record that `text` was written to the stream `name`."""
        last = self._outputs[-1] if self._outputs and not self._is_clear_pending else {}
        if last.get("name") == name and last is not self._output_at_boundary:
            last["text"].append(text)
        elif text:
            self._append_output({"output_type": "stream", "name": name, "text": [text]})

    def record_display(
        self,
        data: Any,
        metadata: Any = None,
        *_: Any,
        transient: Any = None,
        update: bool = False,
        **__: Any,
    ) -> None:
        """Record a display or its update. The parameters are those of IPython's `publish`."""
        content = _make_content(data, metadata)
        display_id = (transient or {}).get("display_id")
        if display_id:
            for output in self._outputs:
                if output.get("display_id") == display_id:
                    output.update(content)
        if not update:
            self._append_output(
                {"output_type": "display_data", **content, "display_id": display_id}
            )

    def record_result(self, data: Any, metadata: Any = None) -> None:
        """Record the MIME bundle `data` and the `metadata` of a cell's result."""
        content = _make_content(data, metadata)
        self._append_output({"output_type": "execute_result", **content, "execution_count": None})

    def record_clear(self, wait: bool = False) -> None:
        """Discard the outputs now or, with `wait`, when the next one arrives."""
        self.was_cleared = True
        self._is_clear_pending = wait
        if not wait:
            self._outputs.clear()

    def _append_output(self, output: Output) -> None:
        if self._is_clear_pending:
            self.record_clear()
        self._outputs.append(output)


class OutputMethod(NamedTuple):
    """The method `name` of `owner`, through which outputs leave the process.

    Attributes:
        record: Takes an `OutputRecording`, followed by the method's arguments.
    """

    owner: Any
    name: str
    record: Callable[..., None]


def _record_stream(name: str, recording: OutputRecording, text: str) -> None:
    recording.record_stream(name, text)


_record_stdout = partial(_record_stream, "stdout")
_record_stderr = partial(_record_stream, "stderr")


class OutputSink:
    """The destination of outputs: a script's two streams. A notebook's subclass adds displays."""

    def list_output_methods(self) -> list[OutputMethod]:
        """Return the methods to intercept in order to record all outputs."""
        methods = [OutputMethod(sys.stdout, "write", _record_stdout)]
        if sys.stderr is not sys.stdout:
            methods.append(OutputMethod(sys.stderr, "write", _record_stderr))
        return methods

    def replay_outputs(self, outputs: Iterable[Output]) -> None:
        """Show the recorded `outputs` again."""
        for output in outputs:
            if output["output_type"] == "stream":
                print(output["text"], end="", file=getattr(sys, output["name"]), flush=True)
            else:
                self.show_display(output)

    def show_display(self, output: Output) -> None:
        """Show a recorded `output` that is not stream text."""
        print(output["data"].get("text/plain", ""))

    def show_message(self, name: str, text: str) -> None:
        """Show the status `text` of the cell or step `name`."""
        print(f"{name}: {text}", file=sys.stderr)


class _OutputInterceptor:
    """Replaces an output method on its owner, so code that holds the owner is recorded too."""

    def __init__(
        self, method: OutputMethod, get_recordings: RecordingsGetter, *, is_muted: bool = False
    ) -> None:
        self.user_count = 0
        self._method = method
        self._get_recordings = get_recordings
        self._is_muted = is_muted
        self._wrapped = getattr(method.owner, method.name)
        self._shadowed = vars(method.owner).get(method.name)
        setattr(method.owner, method.name, self)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self._is_muted:
            return len(arguments[0])
        if not is_tracking():
            return self._wrapped(*arguments, **keywords)
        if type(self._wrapped) is _OutputInterceptor:
            result = self._wrapped(*arguments, **keywords)
        else:
            with suspend_tracking():  # In a terminal, showing a display writes to a stream too.
                result = self._wrapped(*arguments, **keywords)
        for recording in self._get_recordings():
            self._method.record(recording, *arguments, **keywords)
        return result

    def remove(self) -> None:
        """Restore the method. If something else still refers to this object, only forward."""
        owner, name, _ = self._method
        self._get_recordings = tuple
        self._is_muted = False
        if vars(owner).get(name) is not self:  # IPython reassigns `write` around each cell.
            return
        if self._shadowed:
            setattr(owner, name, self._shadowed)
        else:
            delattr(owner, name)


# The id of the method's owner, the method's name, and the getter of the recordings.
type _InterceptorKey = tuple[int, str, RecordingsGetter]

_interceptors: dict[_InterceptorKey, _OutputInterceptor] = {}
_interceptors_lock = threading.Lock()
register_fork_lock(_interceptors_lock)


class OutputInterception:
    """A handle on the interceptors of one `intercept_outputs` call."""

    def __init__(self, keys: list[_InterceptorKey]) -> None:
        self._keys = keys

    def close(self) -> None:
        """Remove each interceptor that has no other user. A second call does nothing."""
        with _interceptors_lock:
            while self._keys:
                key = self._keys.pop()
                interceptor = _interceptors[key]
                interceptor.user_count -= 1
                if not interceptor.user_count:
                    del _interceptors[key]
                    interceptor.remove()


def intercept_outputs(
    methods: Iterable[OutputMethod], get_recordings: RecordingsGetter
) -> OutputInterception:
    """Record each call of `methods` in the current `get_recordings()`, until the result is closed.

    Callers that pass the same `get_recordings` share their interceptors, and may close in any
    order. A method whose owner has no `__dict__` cannot be replaced, and is skipped.
    """
    methods_by_key = {
        (id(method.owner), method.name, get_recordings): method
        for method in methods
        if hasattr(method.owner, "__dict__")
    }
    with _interceptors_lock:
        for key, method in methods_by_key.items():
            if key not in _interceptors:
                _interceptors[key] = _OutputInterceptor(method, get_recordings)
            _interceptors[key].user_count += 1
    return OutputInterception(list(methods_by_key))


@contextmanager
def discard_output(*streams: Any) -> Iterator[None]:
    """Discard what is written to `streams`, by default stdout and stderr, within the block.

    The streams are not replaced, since the code may keep one, as a new logging handler does.
    """
    with ExitStack() as exit_stack:
        for stream in streams or (sys.stdout, sys.stderr):
            method = OutputMethod(stream, "write", _record_stdout)
            exit_stack.callback(_OutputInterceptor(method, tuple, is_muted=True).remove)
        yield


def _finalize_output(output: Output) -> Output | None:
    """Return the stored form of a recorded `output`, or None if it is not to be stored."""
    if output["output_type"] == "stream":
        return output | {"text": _apply_cursor_movements("".join(output["text"]))}
    output = {name: value for name, value in output.items() if name != "display_id"}
    if _WIDGET_MIME_TYPE in output["data"]:  # A widget's model does not outlive the kernel.
        text = _render_widget(output["data"][_WIDGET_MIME_TYPE]["model_id"])
        if text is None:
            return None
        output["data"] = {"text/plain": text}
    return output


def _render_widget(model_id: str) -> str | None:
    """Return the text of a widget, or None if it is closed or is a running progress bar."""
    widget = sys.modules["ipywidgets.widgets.widget"]._instances.get(model_id)
    if widget is None:
        return None
    try:
        if getattr(getattr(widget, "pbar", None), "disable", True) is False:
            return None  # The bar is displayed again when its loop resumes.
        return repr(widget)
    except ReferenceError:  # The bar was collected, but its widget has the final text.
        values = (getattr(child, "value", "") for child in widget.children)
        text = " ".join(html.unescape(value) for value in values if isinstance(value, str))
        return text.replace(_FIGURE_SPACE, " ")


def _apply_cursor_movements(text: str) -> str:
    """Return what a terminal shows after `text`, such as the last state of a progress bar."""
    if "\r" not in text:
        return text
    lines = [""]
    row = column = 0
    for token in re.split(r"(\r|\n|\x1b\[A)", text):
        if token == "\n":
            row += 1
            column = 0
            if row == len(lines):
                lines.append("")
        elif token == "\r":
            column = 0
        elif token == _CURSOR_UP:
            row = max(0, row - 1)
        else:
            lines[row] = lines[row][:column] + token + lines[row][column + len(token) :]
            column += len(token)
    # A bar that continues after other output must still return to the start of its line.
    prefix = "\r" if text.startswith("\r") else ""
    suffix = "\r" if text.endswith("\r") else ""
    return prefix + "\n".join(lines) + suffix


def _make_content(data: Any, metadata: Any) -> dict[str, Any]:
    """Return the `data` and `metadata` fields of an output as JSON-serializable copies."""
    content = {"data": data, "metadata": metadata or {}}
    return dict(json.loads(json.dumps(content, default=_encode_value, skipkeys=True)))


def _encode_value(value: Any) -> Any:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.tolist() if hasattr(value, "tolist") else str(value)
