"""Names for the processes that write to a store, and the check whether one is still alive."""

import hashlib
import os
import platform
import re
from contextlib import suppress
from functools import cache

PROCESS_NAME_PATTERN = re.compile(r"(?P<machine>[0-9a-f]{12})-(?P<pid>[0-9]{1,9})")


def get_process_name() -> str:
    """Return `MACHINE-PID` for the current process."""
    return f"{_get_machine_id()}-{os.getpid()}"


def is_process_alive(host: str, pid: int) -> bool | None:
    """Return whether a process with `pid` exists on `host`. The PID may have been reused.

    Args:
        host: A host name from `platform.node`, or the `MACHINE` part of a process name.

    Returns:
        None if this cannot be checked: on another host, or on Windows, where signal 0 is Ctrl-C.
    """
    if os.name == "nt" or host not in (platform.node(), _get_machine_id()):
        return None
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:  # The process belongs to another user.
        pass
    return True


def is_named_process_alive(name: str) -> bool | None:
    """Return `is_process_alive` for a `name` from `get_process_name`; None if it is malformed."""
    match = PROCESS_NAME_PATTERN.fullmatch(name)
    return is_process_alive(match["machine"], int(match["pid"])) if match else None


@cache
def _get_machine_id() -> str:
    """Return a digest of the host name and PID namespace, as containers may share a host name."""
    identity = [platform.node()]
    with suppress(OSError):
        identity.append(os.readlink("/proc/self/ns/pid"))
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
