"""Observing the setters of a library neither misses a call nor keeps the user's objects alive."""

from kernel_pair import RerunCase, make_cell

LIBRARY_SOURCE = """
class Options:
    def set_value(self, value): self.value = value
options = Options()
options.value = 0
def compute():
    for index in range(3000): Options().set_value(index)
    return 1
class Session:
    def __init__(self, data): self.data = data
session = None
def set_session(value):
    global session
    session = value
"""
CLIENT_SOURCE = """
import threading
transport = None
class Transport:
    def __init__(self): self.lock = threading.Lock()
class Client:
    def __init__(self): self.pool = transport or Transport()
    @property
    def pool(self): return transport
    @pool.setter
    def pool(self, value):
        global transport
        transport = value
def ask(): return Client() and 1
"""
# A library with the name of a standard module has no baseline, so only its setters are observed.
SETUP = f"""
import os, sys, weakref
os.makedirs('site-packages', exist_ok=True)
with open('site-packages/turtle.py', 'w') as file: file.write({LIBRARY_SOURCE!r})
sys.path.insert(0, os.path.abspath('site-packages'))
import turtle as library
del file
"""


def test_setter_that_a_library_calls_often_stays_observed(kernels):
    first, second = (
        f"{SETUP}library.compute()\n_ = [getattr(library, 'options').set_value({value})]"
        for value in (1, 2)
    )
    kernels.assert_misses(RerunCase(first, "y = library.options.value", "y", second))


def test_connection_that_a_library_opens_on_first_use_prevents_no_hit(kernels):
    setup = f"{SETUP}open('site-packages/chat.py', 'w').write({CLIENT_SOURCE!r})\nimport chat"
    kernels.assert_hits(RerunCase(setup, "y = chat.ask()", "y"))


def test_object_that_a_library_has_released_is_freed(kernels):
    kernel = kernels.first
    kernels.reset(kernel, kernels.create_directory(""))
    kernel.run(f"{SETUP}data = set(); reference = weakref.ref(data)")
    kernel.run("_ = [library.set_session(library.Session(data)), library.Options().set_value(1)]")
    kernel.run(make_cell("y = library.options.value"))
    kernel.run("library.set_session(None); del data; import gc; gc.collect()")
    assert kernel.evaluate("reference() is None")


def test_pending_seed_of_a_device_does_not_depend_on_its_call_stack(kernels):
    source = "import torch\ndef set_seed(n): torch.cuda.manual_seed_all(n)"
    setup = f"{SETUP}open('site-packages/seeds.py', 'w').write({source!r})\nimport seeds, torch\n"
    first, second = (f"{setup}{prefix}seeds.set_seed(1)" for prefix in ("", "pass; "))
    kernels.assert_hits(RerunCase(first, "y = torch.ones(1).item()", "y", second))
