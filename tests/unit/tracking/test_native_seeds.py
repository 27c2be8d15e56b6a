"""Which statements seed a generator whose state cannot be read."""

import sys
from types import ModuleType

import pytest

from nbcheckpoint.tracking.native_seeds import find_seeded_packages

LIBRARY_SOURCE = """
import random, time
import numpy as np

shared = random.Random()
_native_seed = srand = time.sleep  # Any native function will do.
def set_seed(seed): _native_seed(seed)
def set_random_seed(seed): set_seed(seed)
def manual_seed(seed):
    global _generator
    random.seed(seed)
    _generator = np.random.default_rng(seed)
LAST_SEED = 'last seed'
def seed_everything(seed):
    print(LAST_SEED)
    random.seed(seed)
    np.random.seed(seed)
def seed_all(seed):
    import torch
    torch.manual_seed(seed)
def get_seed(index): pass
class Sampler:
    @classmethod
    def seed(cls, seed): shared.seed(seed)
    def reseed(self, seed): _native_seed(seed)
def jit(function): return function
"""
SETUP = """
import ctypes, dice, duckdb, random, numpy as np
from dice import set_seed as seed
sampler, connection, libc = dice.Sampler(), duckdb.connect(), ctypes.pythonapi
"""


@pytest.fixture
def find_packages(monkeypatch):
    """Return a function that lists the packages that a cell seeds."""
    for name in ("dice", "numba"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        exec(LIBRARY_SOURCE, vars(sys.modules[name]))
    notebook = {}
    exec(SETUP, notebook)
    packages = ["dice", "duckdb", "ctypes", "numba", "numpy", "random"]
    return lambda source: find_seeded_packages(notebook | {"_ih": [source]}, packages)


@pytest.mark.parametrize(
    ("source", "package"),
    [
        ("dice.set_seed(1)", "dice"),
        ("dice.srand(1)", "dice"),
        ("seed(1)", "dice"),
        ("dice.set_random_seed(seed=1)", "dice"),
        ("dice.manual_seed(1)", "dice"),
        ("def prepare(n):\n import dice as d\n d.set_seed(n)", "dice"),
        ("libc.srand(1)", "ctypes"),
        ("connection.execute('SELECT setseed(0.5)').fetchall()", "duckdb"),
        ("duckdb.sql(f'select setseed({value})')", "duckdb"),
        ("from numba import jit\n@jit\ndef prepare(n): np.random.seed(n)", "numba"),
    ],
)
def test_unreadable_generator(find_packages, source, package):
    assert find_packages(source) == {package}


@pytest.mark.parametrize(
    "source",
    [
        "random.seed(1); np.random.seed(1)",
        "dice.seed_everything(1)",
        "dice.seed_all(1)",
        "dice.shared.seed(1)",
        "dice.Sampler.seed(1)",
        "sampler.reseed(1)",
        "dice.get_seed(1)",
        "dice.set_random_number_generator(random)",
        "def set_seed(n): random.seed(n)\nset_seed(1)",
        "connection.execute('select seed from plants')",
    ],
)
def test_tracked_generator(find_packages, source):
    assert find_packages(source) == set()
