"""The setup and the timed cells of each compared tool, all with default settings.

Every cell reads `x` and the number `n`, which makes its key new, and assigns `y`. The value of `y`
is created beforehand and passed through `sys`, which no tool inspects, after a delay that makes it
worth caching. Cells wait for background writes.
"""

from typing import NamedTuple

COMPUTE = "getattr(__import__('sys'), 'get_result')"
FUNCTION = f"def compute(x, n): return {COMPUTE}(x, n)\n"


class Tool(NamedTuple):
    setup: str
    save: str
    restore: str = ""  # if it differs from `save`
    store: str = ""
    reset: str = ""  # forgets what would speed up the repetition of a workload


# The lower bound: on one thread, hash the input, and write or read the output with a checksum.
# Objects are serialized with the fastest general method, the C pickler.
_FLOOR = """
import gc, pickle, numpy as np, xxhash
def serialize_value(value):
    buffers = []
    stream = pickle.dumps(value, 5, buffer_callback=buffers.append)
    return [stream, *(buffer.raw() for buffer in buffers)]
def compute_checksums(parts): return [xxhash.xxh3_128(part).digest() for part in parts]
def write_result(x, y, name):
    compute_checksums(serialize_value(x)), compute_checksums(parts := serialize_value(y))
    with open(f"floor/{name}", "wb") as file:
        pickle.dump([len(part) for part in parts], file)
        file.writelines(parts)
def read_result(x, name):
    compute_checksums(serialize_value(x))
    with open(f"floor/{name}", "rb") as file:
        parts = [np.empty(size, "u1") for size in pickle.load(file)]
        for part in parts: file.readinto(part)
    compute_checksums(parts); gc.disable()
    try: return pickle.loads(parts[0], buffers=parts[1:])
    finally: gc.enable()
__import__("os").makedirs("floor", exist_ok=True)
"""

TOOLS = {
    "nbcheckpoint": Tool(
        "%load_ext nbcheckpoint",
        f"%%checkpoint demo\ny = {COMPUTE}(x, n)",
        store=".nbcheckpoint",
        reset="if module := sys.modules.get('nbcheckpoint.serialization.secret_inference'):\n"
        "    module._cached_excerpts.clear()",
    ),
    "joblib.Memory": Tool(
        f"import joblib\n{FUNCTION}compute.__module__ = 'workload'\n"
        "compute = joblib.Memory('joblib', verbose=0).cache(compute)",
        "y = compute(x, n)",
        store="joblib",
    ),
    "marimo": Tool(
        "import marimo\nfrom marimo._save.loaders.lazy import flush_active_caches\n"
        "__builtins__ = vars(__builtins__)\n"  # It expects a dict, as in its own notebooks.
        f"@marimo.persistent_cache\n{FUNCTION}",
        "y = compute(x, n); flush_active_caches()",
        store="__marimo__",
    ),
    "cash-lib": Tool(
        f"import cash\nfrom cash.backends._writes import all_pending_writes\n"
        f"@cash.cache(assume_safe=True)\n{FUNCTION}",  # Otherwise it rejects COMPUTE.
        "y = compute(x, n); [writes.wait_all() for writes in all_pending_writes()];",
        store=".cash",
    ),
    "floor": Tool(
        _FLOOR, f"write_result(x, y := {COMPUTE}(x, n), n)", "y = read_result(x, n)", "floor"
    ),
}
