"""Host memory that has the layout of an accelerator's memory.

Shared memory is detected and preserved through the addresses of NumPy arrays. A tensor on a GPU
is therefore represented by an array on the mirror of its storage, at the same offset and with the
same strides. The operating system allocates only the pages of a mirror that are written.
"""

import weakref
from typing import Any

import numpy as np


class StorageMirror:
    """Zeroed host memory with the size of the torch `storage`, which it does not keep alive.

    Attributes:
        get_storage: Returns the storage, or None if it has been freed.
        device: The name of the storage's device.
        memory: The bytes.
    """

    def __init__(self, storage: Any) -> None:
        self.get_storage = weakref.ref(storage)
        self.device = str(storage.device)
        self.memory = np.zeros(storage.nbytes(), np.uint8)
        self.__array_interface__ = self.memory.__array_interface__


# Each mirror lives as long as an array on it.
_mirrors: weakref.WeakKeyDictionary[Any, weakref.ref[StorageMirror]] = weakref.WeakKeyDictionary()


def get_mirror(storage: Any) -> StorageMirror:
    """Return the mirror of the torch `storage`, and create it if necessary."""
    mirror = _mirrors[storage]() if storage in _mirrors else None
    if mirror is None or len(mirror.memory) != storage.nbytes():
        mirror = StorageMirror(storage)
        _mirrors[storage] = weakref.ref(mirror)
    return mirror


def find_memory_owner(array: Any) -> Any:
    """Return the object at the end of the chain of bases of `array`, such as a `StorageMirror`."""
    while getattr(array, "base", None) is not None:
        array = array.base
    return array
