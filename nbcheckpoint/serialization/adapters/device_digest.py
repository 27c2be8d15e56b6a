"""The digest of every byte of a torch tensor, computed on the tensor's own device.

Each block of 32-bit words is reduced to four dot products with pseudo-random 64-bit keys, modulo
2**64, and only those are copied to the host. For two different blocks that were not derived from
the keys, one product is equal with a probability of at most 2**-33, and all four with 2**-132.
Integer sums do not depend on their order, so every device gives the same digest.
"""

import hashlib
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
import xxhash

_PRODUCT_COUNT = 4
_WORD_BYTES = 4
_KEY_BYTES = 8
_BLOCK_BYTES = 1 << 16
_CHUNK_BYTES = 1 << 23  # The temporary tensors of a chunk take up to ten times its size.


def compute_device_digest(tensor: Any) -> tuple[bytes, bool]:
    """Return the digest of the dense `tensor`'s elements, and whether they are in Fortran order."""
    tensor = torch.Tensor.detach(tensor).as_subclass(torch.Tensor)
    is_fortran = False
    if not tensor.is_contiguous():
        transposed = tensor.permute(*reversed(range(tensor.dim())))
        if is_fortran := transposed.is_contiguous():
            tensor = transposed
    chunks = list(_iter_chunks(tensor))
    try:
        products = [_compute_products(chunk) for chunk in chunks]
        products = [torch.cat(products)] if len(products) > 1 else products
    except torch.OutOfMemoryError:
        products = [_compute_products(chunk.cpu()) for chunk in chunks]
    hasher = xxhash.xxh3_128()
    for part in products:
        hasher.update(part.cpu().numpy().tobytes())
    return hasher.digest(), is_fortran


def _iter_chunks(tensor: Any) -> Iterator[Any]:
    """Yield views of at most `_CHUNK_BYTES` that cover `tensor`, whatever its strides."""
    size = tensor.numel() * tensor.element_size()
    if size <= _CHUNK_BYTES:
        yield from [tensor] if size else []
    elif len(tensor) == 1:
        yield from _iter_chunks(tensor[0])
    else:
        for rows in tensor.split(max(1, len(tensor) * _CHUNK_BYTES // size)):
            yield from _iter_chunks(rows)


def _compute_products(chunk: Any) -> Any:
    """Return a row of dot products for each block of `chunk`. The last is padded with zeros."""
    elements = chunk.resolve_conj().resolve_neg().contiguous()
    data = elements.as_strided((elements.numel(),), (1,)).view(torch.uint8)
    block_size = min(_BLOCK_BYTES, len(data) + -len(data) % _WORD_BYTES)
    if padding_size := -len(data) % block_size:
        data = torch.cat([data, data.new_zeros(padding_size)])
    elif data.storage_offset() % _WORD_BYTES or data.data_ptr() % _WORD_BYTES:
        data = data.clone()
    word_count = block_size // _WORD_BYTES
    words = data.view(torch.int32).view(-1, 1, word_count)
    return (words * _get_keys(chunk.device)[:, :word_count]).sum(dim=-1)


@cache
def _get_keys(device: Any) -> Any:
    """Return the keys on `device`: one row for each product, and one column for each word."""
    size = _PRODUCT_COUNT * _BLOCK_BYTES // _WORD_BYTES * _KEY_BYTES
    keys = np.frombuffer(hashlib.shake_128(b"nbcheckpoint").digest(size), "<i8")
    return torch.from_numpy(keys.astype(np.int64).reshape(_PRODUCT_COUNT, -1)).to(device)
