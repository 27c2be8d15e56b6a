"""Detects other programs that work in a directory, such as a second kernel, from Linux's /proc."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress


def read_io_counters(directory: str) -> dict[int, bytes]:
    """Return the I/O counters of each unrelated process that runs in or below `directory`, by id.

    This process, its descendants and its ancestors are left out. An item that is not in an earlier
    result belongs to a process that has started, read or written since.
    """
    own_id = os.getpid()
    own_lineage = set(_iter_lineage(own_id))
    counters = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):  # The process has ended, or belongs to another user.
            process_id = int(name)
            is_inside = f"{os.readlink(f'/proc/{name}/cwd')}/".startswith(directory)
            if is_inside and not (process_id in own_lineage or own_id in _iter_lineage(process_id)):
                with open(f"/proc/{name}/io", "rb") as file:
                    counters[process_id] = file.read()
    return counters


def list_open_paths(process_ids: Iterable[int]) -> set[str]:
    """Return the real paths of the files that the processes with `process_ids` have open."""
    paths = set()
    for process_id in process_ids:
        with suppress(OSError):  # The process has ended.
            for name in os.listdir(f"/proc/{process_id}/fd"):
                with suppress(OSError):  # The file has been closed.
                    paths.add(os.readlink(f"/proc/{process_id}/fd/{name}"))
    return paths


def _iter_lineage(process_id: int) -> Iterator[int]:
    """Yield `process_id` and the ids of its ancestors, as far as they can be read."""
    with suppress(OSError, IndexError):
        while process_id:
            yield process_id
            with open(f"/proc/{process_id}/stat", "rb") as file:
                process_id = int(file.read().rpartition(b")")[2].split()[1])
