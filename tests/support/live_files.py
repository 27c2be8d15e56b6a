"""File access that tolerates concurrent deletion by a kernel's background threads."""

import os
from contextlib import suppress
from pathlib import Path


def list_files(directory):
    return [Path(parent, name) for parent, _, names in os.walk(directory) for name in names]


def read_files(directory, read=Path.read_bytes):
    """Map the path of each file under `directory` to `read(path)`, omitting deleted files."""
    results = {}
    for path in list_files(directory):
        with suppress(FileNotFoundError):
            results[path] = read(path)
    return results
