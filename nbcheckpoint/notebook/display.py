"""Output in an IPython shell: status lines, and the recording and replay of a cell's outputs."""

import html
import logging
import re
import secrets
import sys
import threading
import time
from functools import cached_property
from typing import Any, override

from IPython.core.interactiveshell import InteractiveShell

from nbcheckpoint.notebook.quiet import get_active_quiet_mode, has_live_viewer
from nbcheckpoint.serialization.scopes import UNBOUND
from nbcheckpoint.tracking.hooks import suspend_tracking
from nbcheckpoint.tracking.outputs import (
    Output,
    OutputInterception,
    OutputMethod,
    OutputRecording,
    OutputSink,
    intercept_outputs,
)
from nbcheckpoint.tracking.subshells import is_other_shell_thread

logger = logging.getLogger("nbcheckpoint")
logger.addHandler(logging.NullHandler())

_WARNING_COLOR = "var(--jp-warn-color0, #c60)"
_INFO_COLOR = "var(--jp-ui-font-color2, #777)"
# In a terminal, these methods of the display hook write the prompt and spacing around a result.
_RESULT_FRAMING_METHODS = ("write_output_prompt", "finish_displayhook")


def format_code_spans(escaped_text: str) -> str:
    """Convert the spans in backticks of the HTML `escaped_text` to `<code>` elements."""
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escaped_text)


class StatusLine:
    """A line of output that starts with `name` and is updated in place. Each update is logged.

    In quiet mode, a message that is no warning is displayed only if it describes work in progress,
    and only until its cell ends.
    """

    def __init__(self, shell: InteractiveShell, name: str) -> None:
        self._shell = shell
        self._name = name
        self._display_id: str | None = None
        self._message = ""
        self._is_warning = False
        self._warnings_by_topic: dict[str, str] = {}
        self._progress_text = ""
        self._created_at = time.time()
        self._is_provisional = False
        self._has_shown_activity = False
        self._is_final = False  # whether `finalize_display` has run
        self._keeps_message = False  # whether it found that the cell failed
        self._lock = threading.RLock()

    @property
    def is_displayed(self) -> bool:
        """Whether the line has been published, so that the next message updates it."""
        return self._display_id is not None

    def show_message(self, message: str, *, is_warning: bool = False) -> None:
        """Replace the line's message with `message`."""
        with self._lock:
            self._is_provisional = False
            self._update_message(message, is_warning=is_warning)

    def show_activity(self, message: str) -> None:
        """Show `message` about a cell that is running. The sidebar corrects it if it stays."""
        with self._lock:
            self._is_provisional = self._has_shown_activity = True
            self._update_message(message, is_warning=False)

    def show_transient_message(self, message: str) -> None:
        """Show `message`, in quiet mode only until the end of the running cell."""
        with self._lock:
            self._has_shown_activity = True
            self.show_message(message)

    def show_warning(self, message: str) -> None:
        """Replace the line's message with the warning `message`."""
        self.show_message(message, is_warning=True)

    def set_warning(self, topic: str, text: str) -> None:
        """Append the warning `text` to this and all later messages. An empty `text` removes it."""
        if self._warnings_by_topic.get(topic, "") != text:
            self._warnings_by_topic[topic] = text
            if self._message:
                self._update_message(self._message, is_warning=self._is_warning)

    def set_progress(self, text: str) -> None:
        """Append `text` to this and all later messages, from any thread. Empty removes it."""
        with self._lock:
            self._progress_text = text
            if self._message and self.is_displayed:
                self._update_message(self._message, is_warning=self._is_warning)

    def reset_display(self) -> None:
        """Publish the next message as a new output, because the previous one has been cleared."""
        self._display_id = None

    def finalize_display(self, *, has_cell_failed: bool) -> None:
        """Display what quiet mode leaves in the notebook: warnings, or how a failed run ended."""
        with self._lock:
            self._is_final = True
            self._keeps_message = has_cell_failed and self._has_shown_activity
            self._publish_final_text()

    @cached_property
    def _is_quiet(self) -> bool:
        """Whether quiet mode applies. Reading this registers the line with it."""
        quiet_mode = get_active_quiet_mode(self._shell)
        if quiet_mode:
            quiet_mode.add_line(self)
        return quiet_mode is not None

    def _list_warnings(self) -> list[str]:
        return list(filter(None, self._warnings_by_topic.values()))

    def _update_message(self, message: str, *, is_warning: bool) -> None:
        with self._lock, suspend_tracking():
            self._message = message
            self._is_warning = is_warning
            warnings = self._list_warnings()
            text = "; ".join(filter(None, [message, *warnings, self._progress_text]))
            has_warning = is_warning or bool(warnings)
            if self._is_final:
                self._publish_final_text()
            elif (
                not self._is_quiet
                or is_warning
                or self.is_displayed
                # A batch runner cannot remove an output, and nobody would see it.
                or (self._has_shown_activity and has_live_viewer(self._shell))
            ):
                self._publish_text(text, is_warning=has_warning)
            self._log_text(text, is_warning=has_warning)

    def _log_text(self, text: str, *, is_warning: bool) -> None:
        logger.log(logging.WARNING if is_warning else logging.INFO, "%s: %s", self._name, text)

    def _publish_final_text(self) -> None:
        warnings = self._list_warnings()
        messages = [self._message] if self._is_warning or self._keeps_message else []
        self._is_provisional = False
        if text := "; ".join([*messages, *warnings]):
            self._publish_text(text, is_warning=self._is_warning or bool(warnings))
        elif self.is_displayed:
            # The protocol cannot delete one output. The sidebar deletes those with this metadata.
            self._publish_bundle({}, {"is_removed": True})
            self.reset_display()

    def _publish_text(self, text: str, *, is_warning: bool) -> None:
        style = f"color: {_WARNING_COLOR if is_warning else _INFO_COLOR}; font-size: 0.9em"
        body = format_code_spans(_escape_html(text))
        bundle = {
            "text/plain": f"{self._name}: {text}",
            "text/html": f'<div style="{style}"><b>{_escape_html(self._name)}</b>: {body}</div>',
        }
        run = {"name": self._name, "started": self._created_at, "is_quiet": self._is_quiet}
        self._publish_bundle(bundle, run if self._is_provisional else None)

    def _publish_bundle(self, bundle: dict[str, str], fields: dict[str, Any] | None) -> None:
        """Display `bundle` in this line, with `fields` as the metadata for the sidebar."""
        is_update = self.is_displayed
        self._display_id = self._display_id or secrets.token_hex(8)
        with suspend_tracking():
            transient = {"display_id": self._display_id}
            metadata = {"nbcheckpoint": fields} if fields else None
            self._shell.display_pub.publish(bundle, metadata, transient=transient, update=is_update)


def _escape_html(text: str) -> str:
    # Front ends typeset the text between two dollar signs as math, unless each is in an element.
    return html.escape(text).replace("$", "<span>$</span>")


class ShellOutputSink(OutputSink):
    """The outputs of `shell`: its streams and its rich displays."""

    def __init__(self, shell: InteractiveShell) -> None:
        self._shell = shell

    @override
    def list_output_methods(self) -> list[OutputMethod]:
        publisher = self._shell.display_pub
        return [
            *super().list_output_methods(),
            OutputMethod(publisher, "publish", OutputRecording.record_display),
            OutputMethod(publisher, "clear_output", OutputRecording.record_clear),
        ]

    @override
    def show_display(self, output: Output) -> None:
        self._shell.display_pub.publish(output["data"], output["metadata"])

    @override
    def show_message(self, name: str, text: str) -> None:
        StatusLine(self._shell, name).show_transient_message(text)


class CellOutputRecorder(OutputRecording):
    """The outputs of a cell in `shell`, including the value of its last expression."""

    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__()
        self._shell = shell
        self._interception: OutputInterception | None = None
        self._thread = threading.current_thread()
        self._stream = sys.stdout
        self._request_header = self._get_request_header()

    def start_recording(self) -> None:
        """Intercept the shell's outputs until `stop_recording`."""
        display_hook = self._shell.displayhook
        methods = [
            *ShellOutputSink(self._shell).list_output_methods(),
            OutputMethod(display_hook, "write_format_data", OutputRecording.record_result),
            *(OutputMethod(display_hook, name, lambda _: None) for name in _RESULT_FRAMING_METHODS),
        ]
        self._interception = intercept_outputs(methods, self._list_recordings)

    def stop_recording(self) -> None:
        """Stop intercepting outputs, if the recording was started."""
        if self._interception:
            self._interception.close()

    def _list_recordings(self) -> list[OutputRecording]:
        """Return this recording, unless the caller serves another request to the kernel."""
        if is_other_shell_thread(self._thread):
            return []
        # While the cell awaits, its thread also handles comm messages and earlier cells' tasks.
        is_cell_thread = threading.current_thread() is self._thread
        if is_cell_thread and self._get_request_header() != self._request_header:
            return []
        return [self]

    def _get_request_header(self) -> object:
        """Return the header of the request that the current context serves, if in a kernel."""
        return getattr(self._stream, "parent_header", None)


def replay_cell_outputs(shell: InteractiveShell, outputs: list[Output], result: Any) -> None:
    """Show a cell's recorded `outputs` in `shell`, and set `_` to `result` unless `UNBOUND`."""
    result_outputs = [output for output in outputs if output["output_type"] == "execute_result"]
    sink = ShellOutputSink(shell)
    for output in outputs:
        if output["output_type"] == "execute_result":
            has_value = output is result_outputs[-1] and result is not UNBOUND
            _show_result(shell.displayhook, output, result if has_value else None)
        else:
            sink.replay_outputs([output])
    if not result_outputs and result is not UNBOUND:  # The result published its own display.
        shell.displayhook.update_user_ns(result)


def _show_result(display_hook: Any, output: Output, value: object) -> None:
    """Do what `display_hook` does for `value`, with the recorded `output` as its formatted form."""
    display_hook.start_displayhook()
    display_hook.write_output_prompt()
    display_hook.update_user_ns(value)
    display_hook.fill_exec_result(value)
    display_hook.write_format_data(output["data"], output["metadata"])
    display_hook.finish_displayhook()
