"""The global state of a library that has no table of settings, whatever code changes it."""

import pytest
from kernel_pair import RerunCase, make_cell

LIBRARY_SOURCE = """
import contextvars, random, threading
_local = threading.local()
def translate(language):
    _local.language = language
def get_language(): return _local.language
UNIT, _scale, _next_id, _is_ready, _converters, _squares = 'm', 1, 0, False, {}, {}
generator = random.Random()
class Config:
    digits = 1
config = Config()
class Reading:
    def format(self): return f'{_scale / 3:.{config.digits}f}{UNIT}'
def rescale(factor):
    global _scale
    previous, _scale = _scale, float(factor)
def register(name, function): _converters[name] = function
def convert(name): return _converters[name]()
def make_id():
    global _next_id
    _next_id += 1
    return _next_id
_ticket_count = _label_count = 0
class Ticket:
    def __init__(self):
        global _ticket_count
        _ticket_count += 1
        self.number = _ticket_count
def _make_label():
    global _label_count
    _label_count = _label_count + 1
    return _label_count
def create_label(): return _make_label()
WORDS = []
def list_words():
    words = ['a']
    words.extend(WORDS)
    return words
PREFIXES = ['a']
def load_prefixes(path): PREFIXES.extend(open(path))
jobs, models, outbox = [], {}, []
class Job:
    def run_with(self, function):
        self.function = function
        jobs.append(self)
        return self
def run_jobs(): return [job.function() for job in jobs]
class Model:
    def __init__(self, size):
        self.size = size
        models['last'] = self
class Message: pass
def post(): outbox.append(Message())
def create_class(name, **attributes): globals()[name] = type(name, (), {**attributes})
def square(number):
    global _is_ready
    if not _is_ready:
        _is_ready = True
    if number not in _squares:
        _squares[number] = number * number
    return _squares[number]
def purge(): _squares.clear()
def _create_tuner(pitch=0):
    def tune(value):
        nonlocal pitch
        pitch = value
    return tune, lambda: pitch
tune, get_pitch = _create_tuner()
variables = {}
def bind(key, value):
    variables[key] = contextvars.ContextVar(key)
    variables[key].set(value)
class Shelf:
    def __init__(self): self.items = {}
    def put(self, key, value): self.items[key] = value
class Lab: pass
lab = Lab()
lab.shelf = Shelf()
import sys
theme = palette = None
def set_option(name, value):
    options = globals()
    options[name] = value
def set_attribute(name, value): setattr(sys.modules[__name__], name, value)
def swap_theme(new):
    previous = theme
    set_option('theme', new)
    return previous
class Catalog:
    def load(self):
        if not vars(self): self.entries = {'default': Lab()}
        return self
    def add_entry(self, key, value): self.entries[key] = value
catalog = Catalog()
class Failure(Exception):
    def __init__(self, code, text): super().__init__(f'{code} {text}')
class Reference:
    def __init__(self, target): self.target = target
    def __getattr__(self, name): return getattr(self.target, name)
"""
CLIENT_SOURCE = "import gauge\ndef show(): return gauge.Reading().format()"
# `KernelPair.reset` unloads the package, since it is below the notebook's directory.
SETUP = f"""
import os, sys
os.makedirs('site-packages', exist_ok=True)
with open('site-packages/gauge.py', 'w') as file: file.write({LIBRARY_SOURCE!r})
sys.path.append(os.path.abspath('site-packages'))
with open('site-packages/panel.py', 'w') as file: file.write({CLIENT_SOURCE!r})
import calendar, ftplib, gauge, csv
calendar.c.__dict__['_firstweekday'] = 0
ftplib.__dict__['MAXLINE'] = 8192
_ = csv.field_size_limit(131072)
del file
"""
FORMAT = "gauge.Reading().format()"
READ_DIALECT = "list(csv.reader(['a2b3c'], 'd'))"
# Code that changes a library inside a function, and an expression that depends on the change.
CHANGES = {
    "attribute": ("setattr(gauge, 'UNIT', 'k' * n)", FORMAT),
    "configuration object": ("gauge.config.digits = n", FORMAT),
    "private global": ("if n: gauge.rescale(n)", FORMAT),
    "thread-local": ("if n: gauge.translate(n)", "gauge.get_language()"),
    "counter": ("[gauge.make_id() for _ in range(n)]", "gauge.make_id()"),
    "counter of a constructor": ("[gauge.Ticket() for _ in range(n)]", "gauge.Ticket().number"),
    "private counter": ("[gauge.create_label() for _ in range(n)]", "gauge.create_label()"),
    "list that the library only reads": ("gauge.WORDS.append(n)", "gauge.list_words()"),
    "list that the library fills too": ("gauge.PREFIXES.append(n)", "list(gauge.PREFIXES)"),
    "instance with a callback": ("if n: gauge.Job().run_with(lambda: n)", "gauge.run_jobs()"),
    "instance with a library's callback": (
        "if n: gauge.Job().run_with(n.__abs__)",
        "gauge.run_jobs()",
    ),
    "instance in a registry": ("_ = gauge.Model(n)", "gauge.models['last'].size"),
    "seeded generator": ("gauge.generator.seed(n)", "gauge.generator.random()"),
    "registry": ("global f; f = lambda: n; gauge.register('f', f)", "gauge.convert('f')"),
    "anonymous function": ("if n: gauge.register('f', lambda: n)", "gauge.convert('f')"),
    "context variable": ("if n: gauge.bind('run', n)", "gauge.variables['run'].get()"),
    "closure": ("if n: gauge.tune(n)", "gauge.get_pitch()"),
    "nested singleton": ("if n: gauge.lab.shelf.put('a', n)", "gauge.lab.shelf.items"),
    "item of globals": ("_ = gauge.swap_theme(range(n))", "str(gauge.theme)"),
    "attribute of the own module": (
        "if n: gauge.set_attribute('palette', range(n))",
        "str(gauge.palette)",
    ),
    "forwarding object": (
        "if n: gauge.lab.shelf.put('a', gauge.Reference([n]))",
        "gauge.lab.shelf.items['a'].copy()",
    ),
    "standard singleton": (
        "import calendar; list(calendar.setfirstweekday(day) for day in [n])",
        "__import__('calendar').firstweekday()",
    ),
    "native registry": ("if n: csv.register_dialect('d', delimiter=str(n))", READ_DIALECT),
    "standard library": ("import ftplib; ftplib.MAXLINE = n", "ftplib.MAXLINE"),
    "native state": ("csv.field_size_limit(n)", "csv.field_size_limit()"),
}


def make_setup(change):
    return f"{SETUP}def prepare(n):\n    {change}\n"


@pytest.mark.parametrize(("change", "expression"), CHANGES.values(), ids=CHANGES)
def test_change_inside_a_function_is_an_input(kernels, change, expression):
    first, second = (f"{make_setup(change)}prepare({n})" for n in (2, 3))
    kernels.assert_misses(RerunCase(first, f"y = {expression}", "y", second))


@pytest.mark.parametrize(("change", "expression"), CHANGES.values(), ids=CHANGES)
def test_hit_restores_a_change_inside_a_function(kernels, change, expression):
    kernels.assert_hits(RerunCase(make_setup(change), "prepare(2)", expression))


def test_local_module_is_an_input_if_a_snapshot_precedes_its_import(kernels):
    first, second = (
        f"Path('local.py').write_text('import gauge; gauge.config.digits = {n}')" for n in (2, 3)
    )
    body = f"import time; time.sleep(0.1)\nimport local\ny = {FORMAT}"
    case = RerunCase(f"{SETUP}sys.path.append(os.getcwd())", body, "y", options="--every 0.01s")
    case.file_setup, case.new_file_setup = first, second
    kernels.assert_misses(case)


@pytest.mark.parametrize("change", ["if n: gauge.rescale(n)", "gauge.UNIT = 'k' * n"])
def test_library_that_another_library_uses_is_an_input(kernels, change):
    setup = f"{make_setup(change)}import panel\n"
    reason = "the configuration of gauge changed"
    case = RerunCase(setup, "y = panel.show()", "y", f"{setup}prepare(2)", reason=reason)
    kernels.assert_misses(case)


def test_repeated_statement_does_not_hide_another_change_that_is_lost(kernels):
    setup = make_setup("if n: gauge.register('f', (m for m in [n] * 2).__next__)")
    case = RerunCase(setup, "gauge.UNIT = 'k'\nprepare(2)", "gauge.convert('f')")
    kernels.assert_misses(case, same_value=True)


def test_hit_restores_a_patch_that_a_library_applies_to_another(kernels):
    source = (
        "import fractions\ndef decorate(): fractions.Fraction.unit = lambda self: SIZE\nSIZE = 3"
    )
    setup = f"{SETUP}open('site-packages/theme.py', 'w').write({source!r})\nimport fractions, theme"
    expression = "[fractions.Fraction().unit(), delattr(fractions.Fraction, 'unit')]"
    kernels.assert_hits(RerunCase(setup, "theme.decorate()", expression))


def test_draw_during_the_import_of_a_library_does_not_number_equal_calls(kernels):
    kernel = kernels.first
    kernels.reset(kernel, kernels.create_directory())
    kernel.run(f"""{SETUP}
import nbcheckpoint
open('site-packages/noisy.py', 'w').write('import random; ID = random.random()')
@nbcheckpoint.step
def compute(n):
    import noisy
    return work(n)""")
    assert kernel.run("compute(1), compute(1)").work == ["1"]


def test_change_by_a_finalizer_is_no_input(kernels):
    source = "class Item:\n def __del__(self):\n  global _freed; _freed = 1\ndef count(): return 1"
    setup = f"{SETUP}open('site-packages/items.py', 'w').write({source!r})\nimport items\n"
    kernels.assert_hits(
        RerunCase(setup, "y = items.count()", "y", f"{setup}_ = bool(items.Item())")
    )


def test_hit_restores_an_object_whose_getattr_needs_its_attributes(kernels):
    kernels.assert_hits(RerunCase(SETUP, "y = gauge.Reference([1, 1])", "y.count(1)"))


def test_library_cache_is_no_input(kernels):
    kernels.assert_hits(RerunCase(SETUP, "y = gauge.square(3)", "y", f"{SETUP}_ = gauge.square(4)"))


def test_global_of_a_registered_function_is_an_input(kernels):
    first, second = (f"{SETUP}N = {n}\n_ = gauge.register('f', lambda: N)" for n in (2, 3))
    kernels.assert_misses(RerunCase(first, "y = gauge.convert('f')", "y", second))


def test_global_of_a_callback_in_a_registered_instance_is_an_input(kernels):
    first, second = (f"{SETUP}N = {n}\n_ = gauge.Job().run_with(lambda: N)" for n in (2, 3))
    kernels.assert_misses(RerunCase(first, "y = gauge.run_jobs()", "y", second))


def test_hit_does_not_fill_a_queue_again(kernels):
    case = RerunCase(SETUP, "y = gauge.post()", "y")
    kernels.assert_hits(case)
    assert kernels.second.evaluate("len(gauge.outbox)") == 0


def test_generated_class_is_keyed_by_its_attributes(kernels):
    first, second = (f"{SETUP}_ = gauge.create_class('Scale', size={n})" for n in (2, 3))
    kernels.assert_hits(RerunCase(first, "y = gauge.Scale.size", "y"))
    kernels.assert_misses(RerunCase(first, "y = gauge.Scale.size", "y", second))


def test_cell_that_generates_a_class_in_a_library_runs(kernels):
    body = "_ = gauge.create_class('Scale', size=2)"
    case = RerunCase(SETUP, body, "gauge.Scale.size", reason="`gauge.Scale`")
    kernels.assert_misses(case, same_value=True)


def test_value_whose_pickle_cannot_be_loaded_makes_the_cell_run(kernels):
    setup = make_setup("if n: gauge.lab.shelf.put('a', gauge.Failure(n, 'text'))")
    case = RerunCase(setup, "prepare(2)", "str(gauge.lab.shelf.items)", reason="cannot be loaded")
    kernels.assert_misses(case, same_value=True)


@pytest.mark.parametrize("statement", ["", "ftplib.MAXLINE = 5"])
def test_change_of_a_lazily_created_table_makes_the_cell_run(kernels, statement):
    setup = make_setup("if n: gauge.catalog.load().add_entry('a', n)")
    reason = "`gauge.catalog.entries`, which does not exist yet"
    case = RerunCase(
        setup, f"prepare(2)\n{statement}", "list(gauge.catalog.load().entries)", reason=reason
    )
    kernels.assert_misses(case, same_value=True)


def test_value_that_cannot_be_restored_makes_the_cell_run(kernels):
    setup = make_setup("if n: gauge.register('f', (m for m in [n] * 2).__next__)")
    case = RerunCase(setup, "prepare(2)", "gauge.convert('f')", reason="`gauge._converters.f`")
    kernels.assert_misses(case, same_value=True)


@pytest.mark.parametrize("name", ["configuration object", "native state"])
@pytest.mark.parametrize("is_imported_by_cell", [False, True])
def test_change_by_a_local_module_is_an_input(kernels, name, is_imported_by_cell):
    change, expression = CHANGES[name]
    first, second = (
        f"Path('local.py').write_text('import csv, gauge; n = {n}; {change}')" for n in (2, 3)
    )
    setup = f"{SETUP}sys.path.append(os.getcwd())  # {name}\n"
    body = f"y = {expression}"
    if is_imported_by_cell:
        body = f"import local\n{body}"
    else:
        setup += "import local"
    kernels.assert_misses(RerunCase(setup, body, "y", file_setup=first, new_file_setup=second))


@pytest.mark.parametrize("name", ["private global", "native state"])
def test_cell_that_uses_and_then_changes_a_library_runs_again(kernels, name):
    change, expression = CHANGES[name]
    kernel = kernels.first
    kernels.reset(kernel, directory := kernels.create_directory())
    kernel.run(make_setup(change))
    cell = make_cell(f"y = {expression}\nprepare(2)", directory.name)
    assert [kernel.run(cell).work for _ in range(3)] == [["ran"], ["ran"], []]
    assert kernel.evaluate(f"y == {expression}")


def test_step_depends_on_a_change_within_one_cell(kernels):
    kernel = kernels.first
    kernels.reset(kernel, kernels.create_directory())
    kernel.run(f"{SETUP}import nbcheckpoint\n@nbcheckpoint.step\ndef measure(n): return {FORMAT}")
    kernel.run("y = [gauge.rescale(scale) or measure(n) for scale in (3, 6) for n in (0, 1, 0)]")
    assert kernel.evaluate("y") == ["1.0m"] * 3 + ["2.0m"] * 3


def test_credential_is_neither_an_input_nor_stored_as_text(kernels):
    token = "q7Zk2Lm9Xw4Rt6Yp"
    setup = make_setup(f"gauge.config.api_key = {token[::-1]!r}[::-1]")
    kernels.assert_hits(RerunCase(setup, "prepare(2)", "gauge.config.api_key"))
    files = [path for path in kernels.directory.rglob("*") if path.is_file()]
    assert not [path for path in files if token.encode() in path.read_bytes()]


@pytest.mark.parametrize("is_autosaved", [False, True])
def test_restore_brings_back_library_state(nb, is_autosaved):
    body = (
        "def prepare(): gauge.rescale(6)\nprepare()\nftplib.MAXLINE = 5\n__version__ = '2'\ny = 1"
    )
    nb.run(SETUP)
    if is_autosaved:
        nb.run("%checkpoints autosave on")
    nb.run(body if is_autosaved else make_cell(body))
    nb.kill()
    nb.start()
    nb.run(SETUP)
    nb.run("%checkpoints restore")
    assert nb.evaluate(f"[{FORMAT}, ftplib.MAXLINE, __version__]") == ["2.0m", 5, "2"]


def test_hit_restores_the_precision_of_a_shared_context(nb):
    cell = make_cell("mp.dps = 30\ny = mp.pi * 2")
    for expected_work in (["ran"], []):
        nb.run("from mpmath import mp")
        assert nb.run(cell).work == expected_work
        assert nb.evaluate("[len(str(y)), len(str(mp.sqrt(3)))]") == [31, 31]
        nb.kill()
        nb.start()
