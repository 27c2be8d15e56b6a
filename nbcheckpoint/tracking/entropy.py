"""Recognizes the reads of system entropy that cannot affect a result."""

import linecache
import re
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType

_ENTROPY_MODULES = ("random", "secrets", "uuid")  # They read entropy on behalf of their caller.
# These name a widget or a temporary resource, or create a generator whose state they then set.
_EXEMPT_MODULES = ("comm.base_comm", "joblib.parallel", "numpy.random._pickle")
_SEEDED_CALL_PATTERN = re.compile(r"[\w.]*\bRandomState\((?:seed=)?(\w+)\)")
_INSTRUCTION_BYTES = 2


def is_entropy_irrelevant(frame: FrameType) -> bool:
    """Return whether the entropy that `frame` reads is discarded, or only used as a unique name."""
    while frame.f_back and frame.f_globals.get("__name__") in _ENTROPY_MODULES:
        frame = frame.f_back
    if frame.f_globals.get("__name__") in _EXEMPT_MODULES:
        return True
    # NumPy's `RandomState` seeds itself from the system before it applies its argument.
    seed = _find_seed_argument(frame.f_code, frame.f_code.co_filename, frame.f_lasti)
    if not seed or seed.isdecimal():
        return bool(seed)
    namespace = frame.f_locals if seed in frame.f_locals else frame.f_globals
    return type(namespace.get(seed)) is int


@lru_cache(maxsize=256)
def _find_seed_argument(code: CodeType, filename: str, offset: int) -> str:
    """Return the argument, a number or a name, if `code` calls `RandomState` at `offset`."""
    positions = islice(code.co_positions(), offset // _INSTRUCTION_BYTES, None)
    line_number, end_line_number, start, end = next(positions)
    if line_number is None or line_number != end_line_number:
        return ""
    line = linecache.getline(filename, line_number).encode()
    match = _SEEDED_CALL_PATTERN.fullmatch(line[start:end].decode(errors="replace"))
    return match[1] if match else ""
