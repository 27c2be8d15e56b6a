"""The interface through which a library's own loop takes snapshots, and continues from one.

A snapshot saves the operands of the user's call in their current state, and one extra value. A
resumed run makes that call again, and the hook in the library skips to the saved position.
"""

import threading
from collections.abc import Mapping
from types import FrameType
from typing import Any

from nbcheckpoint._cpython import get_frame
from nbcheckpoint.cache.call_routing import is_routing_frame
from nbcheckpoint.resume.call_stack import CallStack, active_stacks
from nbcheckpoint.resume.callees import is_user_namespace
from nbcheckpoint.resume.frame import LibraryLoop, PendingCall, RunningFrame, StateCapture
from nbcheckpoint.resume.loops import ResumeAborted

_WARNING_TOPIC = "library"


class LibraryCall:
    """The pending `call` of `frame`, in which the library's loop `name` runs.

    Attributes:
        function: The callable that the user's code called.
        resumed_state: The value that `capture` gave for the snapshot that is being resumed.
        ignores_tasks: Whether unfinished futures allow a snapshot.
    """

    def __init__(self, name: str, stack: CallStack, frame: RunningFrame, call: PendingCall) -> None:
        self.function = call.target
        self.resumed_state, call.library_state = call.library_state, None
        self.ignores_tasks = False
        self._listener = stack.listener
        self._frame = frame
        self._call = call
        self._loop = call.library_loop = LibraryLoop(name)
        self._thread = threading.current_thread()

    @property
    def is_resuming(self) -> bool:
        """Whether the loop must continue from `resumed_state`, and then call `finish_resume`."""
        return self._call.is_resumed and self._listener.is_resuming

    def finish_resume(self) -> None:
        """Report that the loop is at the snapshot's position again, if it was resuming."""
        if self.is_resuming:
            self._listener.finish_attempt()

    def reach_safepoint(
        self,
        capture: StateCapture,
        *,
        done: int,
        total: int | None,
        variables: Mapping[str, Any] = frozendict(),
    ) -> None:
        """Report that `done` of `total` items are finished, and take a snapshot if one is due.

        Args:
            capture: Returns a context manager that surrounds the snapshot, and gives the library's
                state. It raises `UnsupportedObjectError` if there can be no snapshot.
            variables: Values such as the loss, for `--require` and for the check for NaN.

        Raises:
            StopExecution: The run is paused, or its `--require` expression is false.
        """
        if threading.current_thread() is self._thread and self._frame.pending_call is self._call:
            loop = self._loop
            loop.finished_count, loop.total = done, total
            loop.capture, loop.variables = capture, variables
            loop.ignores_tasks = self.ignores_tasks
            self._listener.handle_library_item(self._frame)

    def warn(self, reason: str) -> None:
        """Tell the user that the loop's progress cannot be saved, for `reason`."""
        text = f"the progress of {self._loop.name} cannot be saved: {reason}"
        self._listener.set_warning(_WARNING_TOPIC, text)


def enter_library_call(name: str) -> LibraryCall | None:
    """Return the user's call in which the library's loop `name` is starting, if it can resume.

    That requires that the innermost frame of the user's is at a recorded call, and that no other
    loop has been entered during that call.

    Raises:
        ResumeAborted: The call is being resumed, but the snapshot was taken in another loop.
    """
    python_frame: FrameType | None = get_frame(1)
    stacks = active_stacks[::-1]
    while python_frame and stacks:
        is_user_frame = is_user_namespace(python_frame.f_globals, stacks[0].scopes)
        for stack in stacks:
            if stack.frames[-1].python_frame is python_frame:
                return _enter_pending_call(name, stack, python_frame.f_lineno)
        if is_user_frame and not is_routing_frame(python_frame):
            break
        python_frame = python_frame.f_back
    return None


def _enter_pending_call(name: str, stack: CallStack, line: int) -> LibraryCall | None:
    frame = stack.frames[-1]
    call = frame.pending_call
    if not call or call.library_loop:
        return None
    node = call.site.node
    if not node.lineno <= line <= (node.end_lineno or node.lineno):  # The call has failed.
        return None
    if call.is_resumed and call.library_name != name:
        raise ResumeAborted(f"it now calls {name}")
    return LibraryCall(name, stack, frame, call)
