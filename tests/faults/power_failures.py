"""Computes what a directory could contain after a power failure, from what has been flushed.

An *image* maps each relative path to a file's bytes, or to None for a directory.
"""

import os
import stat
from pathlib import Path
from typing import NamedTuple

from tests.faults import faulty_disk

# A failure mode names the unflushed changes that reach the disk.
POWER_FAILURE_MODES = ("nothing", "directory entries", "deletions")
KILL_MODE = "everything"


class Inode(NamedTuple):
    number: int
    is_directory: bool


class ImageRecorder:
    """An observer that records an image for each failure mode before each modification.

    Files that exist when it is created count as flushed.
    """

    def __init__(self, root, guarantees, failure_modes):
        self.root = str(root)
        self.guarantees = guarantees
        self.failure_modes = failure_modes
        self.images = {}
        self._open_inode_numbers = set()
        self._flushed = self._scan_tree(self.root) if failure_modes else {}

    def __call__(self, operation):
        if not self.failure_modes:
            return
        if operation.name in faulty_disk.MODIFYING_OPERATIONS:
            self.record_images(f"before {operation.name} of {operation.path}")
        if operation.name == "fsync":
            inode = self._get_inode(operation.path)
            self._flushed[inode] = self._scan_tree(operation.path)[inode]

    def record_images(self, description):
        current = self._scan_tree(self.root) if self.failure_modes else {}
        for mode in self.failure_modes:
            image = tuple(self._iter_entries(self._get_inode(self.root), "", current, mode))
            self.images.setdefault((image, self.guarantees), (mode, description))

    def __reduce__(self):
        """Pickle as a list of (image, guarantees, failure mode, description)."""
        records = [
            (dict(image), guarantees, mode, description)
            for (image, guarantees), (mode, description) in self.images.items()
        ]
        return list, (records,)

    def _iter_entries(self, inode, path, current, mode):
        if not inode.is_directory:
            yield path, current[inode] if mode == KILL_MODE else self._flushed.get(inode, b"")
            return
        yield path, None
        flushed_entries = self._flushed.get(inode, {})
        entries = current.get(inode, {})
        if mode == "nothing":
            entries = flushed_entries
        elif mode == "deletions":
            entries = {name: child for name, child in entries.items() if name in flushed_entries}
        for name, child in sorted(entries.items()):
            yield from self._iter_entries(child, os.path.join(path, name), current, mode)

    def _scan_tree(self, path):
        """Map each inode under `path`, its own first, to its bytes or its directory entries."""
        inode = self._get_inode(path)
        if not inode.is_directory:
            with open(path, "rb") as file:
                return {inode: file.read()}
        contents = {inode: {}}
        for name in os.listdir(path):
            subtree = self._scan_tree(f"{path}/{name}")
            contents[inode][name] = next(iter(subtree))
            contents |= subtree
        return contents

    def _get_inode(self, path):
        stat_result = os.stat(path)
        # While a file is open, its inode number is not reused.
        if stat_result.st_ino not in self._open_inode_numbers:
            self._open_inode_numbers.add(stat_result.st_ino)
            os.open(path, os.O_RDONLY)
        return Inode(stat_result.st_ino, stat.S_ISDIR(stat_result.st_mode))


def read_image(root):
    return {
        str(path.relative_to(root)): None if path.is_dir() else path.read_bytes()
        for path in sorted(Path(root).rglob("*"))
    }


def write_image(image, root):
    for path, data in image.items():
        if data is None:
            os.makedirs(f"{root}/{path}", exist_ok=True)
        else:
            with open(f"{root}/{path}", "wb") as file:
                file.write(data)
