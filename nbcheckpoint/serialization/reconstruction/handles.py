"""Reconstructors for closed sockets, finished `asyncio` tasks and widgets."""

from typing import Any
lazy import asyncio
lazy import socket

from nbcheckpoint.serialization.pickle_names import reconstructor


@reconstructor
def create_closed_socket(cls: Any, family: int, socket_type: int, protocol: int) -> Any:
    """Create a closed socket of class `cls`, which has never been bound or connected."""
    handle = cls.__new__(cls)
    socket.socket.__init__(handle, family, socket_type, protocol)
    socket.socket.close(handle)
    return handle


@reconstructor
def create_finished_task(cls: Any, result: Any, error: BaseException | None) -> Any:
    """Create an `asyncio` future or task of class `cls` that has ended with `result` or `error`."""
    loop = asyncio.new_event_loop()
    task = cls.__new__(cls)
    asyncio.Future.__init__(task, loop=loop)
    loop.close()
    if isinstance(error, asyncio.CancelledError):
        asyncio.Future.cancel(task)
    elif error is not None:
        asyncio.Future.set_exception(task, error)
        task.exception()  # Otherwise its finalizer logs the error.
    else:
        asyncio.Future.set_result(task, result)
    return task


@reconstructor
def set_widget_traits(widget: Any, values: dict[str, Any]) -> None:
    """Set the traits and attributes `values` of `widget` and its views, and notify no observer."""
    for name, value in values.items():
        (widget._trait_values if widget.has_trait(name) else vars(widget))[name] = value
    widget.send_state()
