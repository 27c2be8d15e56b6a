"""Separates the files of one call from those of the concurrent calls of its step.

A file event does not name its thread or process. Each call of a step typically gets one of many
similar files, so a file that resembles this call's own is that of another call.
"""

import os
from collections.abc import Collection
from contextlib import suppress

_MAX_SEARCHED_BYTES = 1 << 20


def find_peer_paths(opened_paths: Collection[str], own_paths: Collection[str]) -> set[str]:
    """Return those of the real `opened_paths` that another call has opened.

    Such a path has the suffix and the depth of one of the absolute `own_paths`, which the call is
    known to use. It is not among them, and their contents do not name it.
    """
    if not opened_paths:
        return set()
    real_paths = set(map(os.path.realpath, own_paths))
    shapes = set(map(_get_shape, real_paths))
    peer_paths = {path for path in opened_paths if _get_shape(path) in shapes} - real_paths
    # A file that only Python has read cannot lead native code to another.
    for path in real_paths.intersection(opened_paths):
        if peer_paths and os.path.isfile(path):
            with suppress(OSError), open(path, "rb") as file:
                content = file.read(_MAX_SEARCHED_BYTES)
                peer_paths -= {
                    peer for peer in peer_paths if os.fsencode(os.path.basename(peer)) in content
                }
    return peer_paths


def _get_shape(path: str) -> tuple[str, int]:
    return os.path.splitext(path)[1], path.count("/")
