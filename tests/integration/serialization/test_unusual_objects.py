"""Objects that raise, recurse or hang when they are inspected never make a cell fail."""

import time

import pytest
from kernel_pair import make_cell

UNSERIALIZABLE_CASES = {
    "pickling raises": "class A:\n    def __reduce_ex__(self, _): raise SystemError\nmake = A",
    "pickling exits": "class A:\n    def __getstate__(self): raise SystemExit\nmake = A",
    "pickling recurses": "class A:\n    def __reduce__(self): return A, (A(),)\nmake = A",
    "pickling does not terminate": "class A:\n    def __getstate__(self):\n        while True: pass\nmake = A",
    "infinite list items": "import itertools\nclass A:\n    def __reduce__(self): return list, (), None, itertools.count()\nmake = A",
    "every attribute raises": "class A:\n    def __getattribute__(self, _): raise OSError\nmake = A",
    "unhashable class": "class M(type):\n    def __eq__(a, b): raise OSError\nclass A(metaclass=M): pass\nmake = A",
    "running generator": "def make(): yield",
}
TOLERATED_CASES = {
    "repr raises": "class A:\n    def __repr__(self): raise OSError\nmake = A",
    "infinite attribute chain": "class A:\n    def __getattr__(self, _): return A()\nmake = A",
    "mock": "from unittest.mock import MagicMock as make",
    "dead proxy": "import weakref\ndef make(): return weakref.proxy(set())",
    "cannot be loaded": "class A:\n    def __reduce__(self): return int, ('x',)\nmake = A",
    "deeply nested list": "import sys; sys.setrecursionlimit(10**6)\ndef make():\n    a = []\n    for _ in range(100_000): a = [a]\n    return a",
}


@pytest.fixture
def short_timeout_kernel(kernels):
    """Yield a kernel in which calls into user code time out after one second."""
    kernels.reset(kernels.first, kernels.directory)
    kernels.first.run("from nbcheckpoint import timeouts; timeouts.USER_CODE_TIMEOUT = 1")
    yield kernels.first
    kernels.first.run("timeouts.USER_CODE_TIMEOUT = 10; __import__('sys').setrecursionlimit(3000)")


@pytest.mark.parametrize("name", UNSERIALIZABLE_CASES)
def test_unreadable_input_is_reported_and_causes_a_miss(short_timeout_kernel, name):
    # For an object with only a `__dict__`, fingerprinting would not call its pickling methods.
    short_timeout_kernel.run(
        f"{UNSERIALIZABLE_CASES[name].replace('class A:', 'class A(dict):')}\nvalue = [make()]"
    )
    for _ in range(2):
        result = short_timeout_kernel.run(make_cell("y = len(value)", f"reads {name}"))
        assert (result.work, short_timeout_kernel.evaluate("y")) == (["ran"], 1)
        assert "`value` cannot be read" in result.text


@pytest.mark.parametrize("name", UNSERIALIZABLE_CASES)
def test_unserializable_output_is_reported_and_others_are_saved(short_timeout_kernel, name):
    short_timeout_kernel.run(UNSERIALIZABLE_CASES[name])
    text = short_timeout_kernel.run(
        make_cell("value = make(); y = {1}", f"makes {name} --ignore make")
    ).text
    assert "could not save `value`" in text
    assert short_timeout_kernel.evaluate(f"__import__('nbcheckpoint').load('makes {name}')") == {
        "y": {1}
    }


@pytest.mark.parametrize("name", TOLERATED_CASES)
def test_tolerated_object_does_not_prevent_saving(short_timeout_kernel, name):
    short_timeout_kernel.run(f"{TOLERATED_CASES[name]}\nvalue = [make()]")
    for _ in range(2):
        short_timeout_kernel.run("y = None")
        text = short_timeout_kernel.run(make_cell("other = make(); y = len(value)", name)).text
        assert short_timeout_kernel.evaluate("y") == 1
        assert "no checkpoint (" not in text
        assert "was not saved" not in text


def test_hashing_a_huge_file_shows_progress_and_is_interruptible(nb):
    with open(nb.directory / "huge", "wb") as file:
        file.truncate(100 * 10**9)
    cell = make_cell("y = open('huge', 'rb').read(1)")
    result = nb.try_run(cell, interrupt_on="reading huge, ")
    assert result.error.startswith("KeyboardInterrupt")
    assert nb.run(make_cell("y = open('huge', 'rb').read(1)", "demo --ignore huge")).work == ["ran"]


def test_large_file_is_hashed_once_across_cells_and_kernels(nb):
    with open(nb.directory / "large", "wb") as file:
        file.truncate(100 * 10**6)
    time.sleep(0.1)
    count_opens = "import sys; opens = []; sys.addaudithook(lambda e, a: e == 'open' and str(a[0]).endswith('large') and opens.append(1))"
    for name, expected in (("one", 2), ("other", 1)):
        nb.start()
        nb.run(count_opens)
        nb.run(make_cell("y = open('large', 'rb').read(1)", name))
        assert nb.evaluate("len(opens)") == expected
