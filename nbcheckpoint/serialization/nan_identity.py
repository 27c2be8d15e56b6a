"""Preserves the identity of `np.nan` and `math.nan` in a pickle.

A NaN equals nothing, so `in`, `count` and dict lookups find it only by identity. Pickle writes each
float by value, and only `persistent_id` can intercept one. A persistent ID would make the stream
unreadable for other tools, so each one is then rewritten to a reference into the memo.
"""

import math
import pickle
import struct
import sys
from collections.abc import Callable, Iterable
from typing import Any

from nbcheckpoint.serialization.bulk_lists import flag_identical_items
from nbcheckpoint.serialization.substring_search import contains_substring

PICKLED_NAN = pickle.BINFLOAT + struct.pack(">d", math.nan)
# The persistent ID of the NaN of each module: an arbitrary integer of 8 bytes.
_TOKENS = {"numpy": 0x5D3A_91C7_E60B_48F2, "math": 0x6B84_27DE_19F5_A3C0}
# These opcodes have no effect. They pad a reference to the length of a persistent ID.
_PADDING = (pickle.DUP + pickle.POP) * 3
# The number of memo entries that a pickler must reserve for `replace_tokens`.
RESERVED_ENTRY_COUNT = len(_TOKENS)


def contains_nan(chunks: Iterable[Any]) -> bool:
    """Return False if the pickle in `chunks` contains no float that may be a shared NaN."""
    return any(type(chunk) is bytes and contains_substring(chunk, PICKLED_NAN) for chunk in chunks)


def describe_shared_nans(atoms: list[Any]) -> bytes:
    """Return bytes that tell which of `atoms` are `np.nan` or `math.nan`; empty if none is."""
    shared_nans = getattr(sys.modules.get("numpy"), "nan", object()), math.nan
    flags = b"".join(flag_identical_items(atoms, nan) for nan in shared_nans)
    return flags if 1 in flags else b""


def make_token_getter(get_other_id: Callable[[Any], Any] | None) -> Callable[[Any], Any]:
    """Return a `persistent_id` function for the shared NaNs, which extends `get_other_id`."""
    math_nan = math.nan
    numpy_nan = getattr(sys.modules.get("numpy"), "nan", math_nan)

    def get_token(obj: Any) -> Any:
        if obj is math_nan or obj is numpy_nan:
            return _TOKENS["math" if obj is math_nan else "numpy"]
        return get_other_id(obj) if get_other_id else None

    return get_token


def replace_tokens(chunks: list[Any], first_index: int) -> list[Any]:
    """Return the pickle in `chunks` with a reference to a shared NaN in place of each token.

    Args:
        chunks: The output of a pickler that used the result of `make_token_getter`.
        first_index: The first of the memo indexes that it reserved.
    """
    prefix = pickle.PROTO + bytes([pickle.HIGHEST_PROTOCOL])
    for index, (module, token) in enumerate(_TOKENS.items(), first_index):
        persistent_id = pickle.LONG1 + struct.pack("<Bq", 8, token) + pickle.BINPERSID
        reference = pickle.LONG_BINGET + struct.pack("<I", index) + _PADDING
        is_used = False
        for position, chunk in enumerate(chunks):
            if type(chunk) is bytes and contains_substring(chunk, persistent_id):
                chunks[position] = chunk.replace(persistent_id, reference)
                is_used = True
        prefix += pickle.GLOBAL + f"{module}\nnan\n".encode() if is_used else pickle.NONE
        prefix += pickle.MEMOIZE + pickle.POP
    return [prefix, *chunks]
