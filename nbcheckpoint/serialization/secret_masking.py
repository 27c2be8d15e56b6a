"""Masking of inferred secrets in a finished pickle, and the restoration of its exact bytes.

Each secret is overwritten by asterisks of the same length, wherever in the stream it is. A header
lists its encrypted placeholder and its offsets. The header is a string that is pushed and popped,
so any unpickler can load the masked values.
"""

import io
import json
import pickle
import struct
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, repeat, starmap
from typing import Any, NamedTuple

from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.storage.checksums import BytesLike

_HEADER_START = struct.Struct("<cI")  # the opcode, and the length of the JSON text
_MAX_MASKS_PER_CHUNK = 32  # More secrets share one mask, as encrypting each would be slow.


class _Mask(NamedTuple):
    """The `offsets`, counted from the end of the header, at which one text was overwritten.

    With `lengths`, the text is the concatenation of a part of that length for each offset.
    """

    placeholder: str
    codec: str
    offsets: list[int]
    lengths: list[int] | None = None


def mask_secrets(
    chunks: Sequence[BytesLike], secrets: SecretRegistry, *, include_utf32: bool
) -> list[BytesLike]:
    """Return the pickle `chunks` with the inferred `secrets` masked. No buffer is modified.

    Args:
        include_utf32: Also search in UTF-32, which is the encoding of NumPy's strings.
    """
    masks = []
    masked_chunks = []
    chunk_offset = 0
    for chunk in chunks:
        matches = secrets.find_inferred_secrets(chunk, include_utf32=include_utf32)
        masked_chunk: Any = bytearray(chunk) if matches else chunk
        shares_mask = len(matches) > _MAX_MASKS_PER_CHUNK
        shared_parts: list[bytes] = []
        shared_offsets = []
        for (text, codec), offsets in matches.items():
            encoded_text = text.encode(codec, "surrogatepass")
            asterisks = ("*" * len(encoded_text)).encode(codec)[: len(encoded_text)]
            for offset in offsets:
                masked_chunk[offset : offset + len(encoded_text)] = asterisks
            stream_offsets = [chunk_offset + offset for offset in offsets]
            if shares_mask:
                shared_parts += [encoded_text] * len(offsets)
                shared_offsets += stream_offsets
            else:
                masks.append(_Mask(secrets.encrypt_text(text), codec, stream_offsets))
        if shares_mask:
            placeholder = secrets.encrypt_text(b"".join(shared_parts).decode("latin-1"))
            masks.append(
                _Mask(placeholder, "latin-1", shared_offsets, list(map(len, shared_parts)))
            )
        masked_chunks.append(masked_chunk)
        chunk_offset += len(chunk)
    if not masks:
        return masked_chunks
    header = json.dumps(masks).encode()
    start = _HEADER_START.pack(pickle.BINUNICODE, len(header))
    return [start + header + pickle.POP, *masked_chunks]


def is_masked(data: BytesLike) -> bool:
    """Return whether the pickle that starts with `data` has masked secrets."""
    return data[:1] == pickle.BINUNICODE


def unmask_secrets(
    chunks: Iterable[BytesLike], reveal_secrets: Callable[[str], str]
) -> Iterable[BytesLike]:
    """Return the original of the pickle `chunks`. An unmasked pickle is still read on demand.

    Args:
        reveal_secrets: Returns the text of a placeholder, or the placeholder to keep its mask.
    """
    remaining_chunks = iter(chunks)
    first_chunk = next(remaining_chunks, b"")
    if not is_masked(first_chunk):
        return chain(iter([first_chunk]), remaining_chunks)
    data = bytearray(first_chunk)
    for chunk in remaining_chunks:
        data += chunk
    header_end = _HEADER_START.size + _HEADER_START.unpack_from(data)[1]
    masks = starmap(_Mask, json.loads(data[_HEADER_START.size : header_end]))
    stream = memoryview(data)[header_end + len(pickle.POP) :]
    for mask in masks:
        if (text := reveal_secrets(mask.placeholder)) != mask.placeholder:
            encoded_text = text.encode(mask.codec, "surrogatepass")
            parts = map(io.BytesIO(encoded_text).read, mask.lengths) if mask.lengths else None
            for offset, part in zip(mask.offsets, parts or repeat(encoded_text), strict=False):
                stream[offset : offset + len(part)] = part
    return [stream]
