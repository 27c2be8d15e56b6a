"""The cells that the fault tests run, and the values that they produce in plain Python."""

import pickle
from functools import cache

import xxhash

# One variable for each type of stored file: JSON, pickle, array, and an array that versions share.
RESULT_BODY = """work("result")
small = n * 2
record = {"n": n, "set": frozenset([n]), "pair": (n, 1.5)}
array = np.random.default_rng(n).random(33_000)
shared = np.arange(33_000.0)
print("made", n)
"""
RESULT_NAMES = ("small", "record", "array", "shared")

LOOP_BODY = """seen, shared = [], np.arange(33_000.0)
for item in range(items):
    work(item)
    seen.append((item, sum(previous for previous, _ in seen)))
"""
LOOP_NAMES = ("seen", "shared")

# Small results are stored in a pack, and a large one in its own directory.
DRAW_FUNCTION = """def draw(size):
    work(size)
    return np.random.default_rng(size).random(size)
"""
STEP_CELL = f"import numpy as np, nbcheckpoint\n@nbcheckpoint.step\n{DRAW_FUNCTION}"


def make_input_cell(**values):
    assignments = (f"{name} = {value!r}" for name, value in values.items())
    return "\n".join(["import numpy as np", *assignments])


def make_result_cell(options="", name="result"):
    # By default, the load of the machine would decide whether the cell takes a snapshot.
    return f"%%checkpoint {name} --every 1h {options}\n{RESULT_BODY}"


def make_loop_cell(options=""):
    return f"%%checkpoint loop --every 1 {options}\n{LOOP_BODY}"


def compute_digests(namespace, names):
    """Return a digest of each variable in `names` that `namespace` defines."""
    digests = {}
    for name in filter(namespace.__contains__, names):
        value = namespace[name]
        content = value.tobytes() if hasattr(value, "dtype") else repr(value)
        digests[name] = xxhash.xxh3_64_hexdigest(pickle.dumps(content))
    return digests


@cache
def compute_expected_digests(code, names, **inputs):
    """Run `code` in plain Python with `inputs`, and return the digests of the variables `names`."""
    namespace = {"work": str, "print": lambda *_: None}
    exec(f"{make_input_cell(**inputs)}\n{code}", namespace)
    return compute_digests(namespace, names)


WARM_UP_CELLS = [
    make_input_cell(n=1, items=2),
    make_result_cell(),
    make_result_cell(),
    make_loop_cell(),
    STEP_CELL,
    "draw(3), draw(3), draw(33_000), draw(33_000);",
    "%checkpoints show result",
    "%checkpoints autosave on",
    "x = [1]",
    "%checkpoints restore",
    "%checkpoints autosave off",
    "%checkpoints push",
    "%checkpoints clean --max-size 1MB",
]
