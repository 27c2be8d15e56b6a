"""Keeps the bytes of unchanged objects equal in successive pickles, so that their delta is small.

Two things in a pickle change when an earlier container grows: the boundaries of its frames, and the
memo indexes by which it refers to shared objects, such as the keys of a list of dicts.
"""

import pickle
import re
from collections import Counter
from collections.abc import Sequence
from types import BuiltinFunctionType, ModuleType
from typing import Any

from nbcheckpoint.serialization.capture import Capture, CaptureRequest
from nbcheckpoint.serialization.pickle_protocol import PICKLE_PROTOCOL
from nbcheckpoint.serialization.pickler import (
    PicklerOptions,
    dump_variables,
    get_definition_name,
    get_import_name,
)
from nbcheckpoint.serialization.scopes import Namespace
from nbcheckpoint.serialization.secret_masking import is_masked
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.storage.checksums import BytesLike

CONSTANTS_NAME = "<constants>"  # the first value of a snapshot's pickles

_PROTOCOL_HEADER = pickle.PROTO + bytes([PICKLE_PROTOCOL])
_FRAME_HEADER_BYTES = 9
_MIN_UNFRAMED_BYTES = 64 << 10  # The pickler writes a string of this size as a chunk of its own.
# BINGET or LONG_BINGET. A match inside a string only adds a constant that was not necessary.
_REFERENCE_PATTERN = re.compile(rb"h.|j...\0", re.DOTALL)
_FIRST_SEARCH_COUNT = 16  # of snapshots. A search costs about as much as two snapshots.
_MIN_REFERENCE_COUNT = 3
_MAX_CONSTANT_LENGTH = 256


class ConstantPool:
    """The immutable objects that a run's values refer to repeatedly.

    Pickling them before those values gives each the same memo index in every snapshot.

    Args:
        namespace: The notebook's globals.
        secrets: The run's secrets.
    """

    def __init__(self, namespace: Namespace, secrets: SecretRegistry) -> None:
        self._namespace = namespace
        self._secrets = secrets
        self._capture_count = 0
        self._constants: dict[int, Any] = {}  # by identity, in order of discovery

    def get_leading_values(self) -> dict[str, Any]:
        """Return the internal values to pickle first."""
        constants = tuple(filter(self._is_constant, self._constants.values()))
        return {CONSTANTS_NAME: constants} if constants else {}

    def record_capture(self, request: CaptureRequest, capture: Capture) -> None:
        """Count the snapshot `capture` of `request`; at each power of 2, look for constants."""
        self._capture_count += 1
        if self._capture_count < _FIRST_SEARCH_COUNT or self._capture_count.bit_count() > 1:
            return
        graphs = request.input_graphs | request.ignored_graphs
        values = {name: graphs[name].root for name in capture.state.mutated_inputs}
        values |= {name: request.assigned_values[name] for name in capture.state.assigned_variables}
        for name in (CONSTANTS_NAME, *request.linked_only_variables, *capture.unsaved_reasons):
            values.pop(name, None)
        self._add_constants(values)

    def _add_constants(self, values: dict[str, Any]) -> None:
        """Pickle `values` to find the constants in them."""
        options = PicklerOptions(self._namespace, set())
        pickler, _ = dump_variables(values, options, self._secrets)
        counts = Counter[bytes]()
        for chunk in pickler.chunks:
            counts.update(_REFERENCE_PATTERN.findall(chunk))
        indexes = {
            int.from_bytes(reference[1:], "little")
            for reference, count in counts.items()
            if count >= _MIN_REFERENCE_COUNT
        }
        objects = {index: obj for index, obj in pickler.memo.copy().values() if index in indexes}
        for _, obj in sorted(objects.items()):
            if self._is_constant(obj):
                self._constants[id(obj)] = obj

    def _is_constant(self, obj: Any) -> bool:
        cls = type(obj)
        if cls is str:
            return len(obj) <= _MAX_CONSTANT_LENGTH
        if cls is BuiltinFunctionType:
            return type(obj.__self__) is ModuleType
        if cls.__module__ == "numpy.dtypes":
            return not obj.metadata
        return bool(get_import_name(obj) or get_definition_name(obj, self._namespace))


def remove_frames(chunks: Sequence[BytesLike]) -> Sequence[BytesLike]:
    """Return the pickle that a pickler wrote as `chunks`, without its optional frame headers."""
    if is_masked(chunks[0]):  # The masks are located by their offsets.
        return chunks
    parts: list[BytesLike] = []
    for previous, chunk in zip([b"", *chunks], chunks, strict=False):
        view = memoryview(chunk)
        if not _is_string_content(previous, view):
            if view[: len(_PROTOCOL_HEADER)] == _PROTOCOL_HEADER:
                parts.append(_PROTOCOL_HEADER)
                view = view[len(_PROTOCOL_HEADER) :]
            if bytes(view[:1]) == pickle.FRAME:
                view = view[_FRAME_HEADER_BYTES:]
        parts.append(view)
    return parts


def _is_string_content(previous: BytesLike, chunk: memoryview) -> bool:
    """Return whether `chunk` may be the content of a string whose length ends `previous`."""
    lengths = (int.from_bytes(previous[-width:], "little") for width in (4, 8))
    return len(chunk) >= _MIN_UNFRAMED_BYTES and len(chunk) in lengths
