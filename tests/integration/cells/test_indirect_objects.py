"""Objects that a cell reaches only through a cache, a closure, a logger or another handle."""

import pytest
from kernel_pair import RerunCase, make_cell

CACHED_FUNCTION = """
import functools
@functools.lru_cache(maxsize=@@)
def get_config(name, *, level=0):
    return {'name': name}
"""
CACHE_SIZES = ["None", "2"]
LOGGER = """
import io, logging
logger = logging.Logger('collected')
class ListHandler(logging.Handler):
    def __init__(self):
        super().__init__()
        self.messages, self.count = [], 0
    def emit(self, record):
        self.messages.append(record.getMessage())
        self.count += 1
handler, buffer = ListHandler(), io.StringIO()
"""
# The pickle of this library's class has only its directory.
STORE_LIBRARY = """
import sqlite3, sys, threading, types
sys.modules['pantry'] = pantry = types.ModuleType('pantry')
pantry.sqlite3, pantry.threading = sqlite3, threading
exec('''
class Store:
    def __init__(self, directory):
        self.directory, self._local = directory, threading.local()
        self._local.connection = sqlite3.connect(directory + '/store.db')
    def __getstate__(self): return self.directory
    def get_version(self):
        return self._local.connection.execute('pragma user_version').fetchone()
''', vars(pantry))
store = pantry.Store('.')
"""
SET_VERSION = "import sqlite3; sqlite3.connect('store.db').execute('pragma user_version = {}')"


@pytest.mark.parametrize("size", CACHE_SIZES)
@pytest.mark.parametrize("is_defined_in_cell", [False, True])
def test_hit_makes_a_variable_the_cached_result_again(kernels, size, is_defined_in_cell):
    definition = CACHED_FUNCTION.replace("@@", size)
    body = "a = get_config('a'); b = get_config('b', level=1); a['n'] = 1"
    setup, body = ("", definition + body) if is_defined_in_cell else (definition, body)
    expression = "(get_config('a'), get_config('b', level=1) is b, get_config('c'))"
    kernels.assert_hits(RerunCase(setup, body, expression))


@pytest.mark.parametrize("size", CACHE_SIZES)
def test_cell_that_changes_a_cached_result_runs_again(kernels, size):
    setup = CACHED_FUNCTION.replace("@@", size) + "get_config('a');"
    case = RerunCase(setup, "get_config('a')['n'] = 1", "get_config('a')", reason="has cached")
    kernels.assert_misses(case, same_value=True)


@pytest.mark.parametrize("size", CACHE_SIZES)
def test_cell_that_adds_a_cached_result_hits(kernels, size):
    setup = CACHED_FUNCTION.replace("@@", size) + "get_config('a');"
    kernels.assert_hits(RerunCase(setup, "y = len(get_config('b'))", "y"))


COUNTED_FUNCTION = """
import functools
calls = []
@functools.lru_cache(typed=True)
def embed(text, *, size=1):
    calls.append(text)
    return [text] * size
embed('old');
"""
CACHE_CASES = {
    "new entries": RerunCase(
        COUNTED_FUNCTION,
        "y = len(embed(('a', 1), size=2) + embed(1))",
        "(embed(('a', 1), size=2), embed(1), embed(1.0), calls)",
    ),
    "existing entry": RerunCase(
        COUNTED_FUNCTION, "y = {'old': embed('old')}", "y['old'] is embed('old')"
    ),
    "cleared cache": RerunCase(
        COUNTED_FUNCTION, "embed.cache_clear(); embed(1);", "(embed('old'), embed(1), calls)"
    ),
    "entry that cannot be saved": RerunCase(
        COUNTED_FUNCTION,
        "y = embed(1); embed(2).append(n for n in y)",
        "y is embed(1)",
    ),
    "entries that are atoms": RerunCase(
        "import functools\n@functools.cache\ndef stem(word): return word[:2]",
        "class Text(list): pass\ny = Text(map(stem, ['abc', 'abd'])); z = [y]",
        "(y, z[0] is y, type(y) is Text, stem.cache_info().currsize)",
    ),
    "entries that are atoms, and an alias": RerunCase(
        "import functools\nitems = [1]\n@functools.cache\ndef stem(word): return word[:2]",
        "y = [stem('abc'), items]",
        "(y, y[1] is items, stem.cache_info().currsize)",
    ),
    "many entries that cannot be saved": RerunCase(
        "import functools\n@functools.cache\ndef read(n): return [n and (x for x in 'a')]",
        "y = read(0); size = len([read(n) for n in range(200)])",
        "y is read(0)",
    ),
    "cleared cache whose new entry cannot be saved": RerunCase(
        COUNTED_FUNCTION,
        "embed.cache_clear(); embed(2).append(n for n in 'a')",
        "(embed('old'), calls)",
    ),
}


@pytest.mark.parametrize("case", CACHE_CASES.values(), ids=CACHE_CASES)
def test_hit_leaves_a_cache_as_the_run_did(kernels, case):
    kernels.assert_hits(case)


@pytest.mark.parametrize(
    "setup",
    [
        "def add(item, items=[]):\n    items.append(item)\n    return items",
        "class Registry:\n    items = []\nadd = lambda x: Registry.items.append(x) or Registry.items",
    ],
    ids=["default", "class attribute"],
)
def test_variable_stays_the_object_that_a_definition_holds(kernels, setup):
    kernels.assert_hits(RerunCase(setup, "y = [1]; add(y);", "add(None)[0] is y"))


@pytest.mark.parametrize(
    ("setup", "expression"),
    [
        (f"{LOGGER}logger.addHandler(handler)", "(handler.messages, handler.count)"),
        (f"{LOGGER}logger.addHandler(logging.StreamHandler(buffer))", "buffer.getvalue()"),
        (
            "from loguru import logger\nmessages = []\nlogger.remove()\n"
            "logger.add(lambda text: messages.append(str(text)), format='{message}')",
            "messages",
        ),
    ],
    ids=["handler class", "buffer", "loguru"],
)
def test_hit_restores_the_messages_that_a_sink_collects(kernels, setup, expression):
    kernels.assert_hits(RerunCase(setup, "logger.warning('a')", expression))


@pytest.mark.parametrize(
    ("setup", "body"),
    [
        (f"{LOGGER}handler.messages.append(@@)", "y = list(handler.messages)"),
        ("with open('@@.txt', 'w') as file: pass", "y = str(file).split()[1]"),
    ],
    ids=["attribute of a subclass", "name of a closed file"],
)
def test_attribute_of_a_handle_is_an_input(kernels, setup, body):
    kernels.assert_misses(RerunCase(setup.replace("@@", "1"), body, "y", setup.replace("@@", "2")))


def test_database_that_a_pickle_omits_is_an_input(kernels):
    case = RerunCase(STORE_LIBRARY, "y = store.get_version()", "y", reason="store.db")
    case.file_setup, case.new_file_setup = map(SET_VERSION.format, (1, 2))
    kernels.assert_misses(case)


def test_hit_repeats_a_magic_that_configures_the_shell(kernels):
    cell = make_cell("%config InteractiveShell.history_length = 123", "magic")
    for kernel in (kernels.first, kernels.second):
        kernels.reset(kernel, kernels.directory)
        try:
            result = kernel.run(cell)
            assert kernel.evaluate("get_ipython().history_length") == 123
        finally:
            kernel.run("%config InteractiveShell.history_length = 10000")
    assert result.work == []


def test_hit_repeats_autoreload(nb):
    is_enabled = "get_ipython().magics_manager.registry['AutoreloadMagics']._reloader.enabled"
    nb.run("%load_ext autoreload")
    for expected_work in (["ran"], []):
        nb.run("%autoreload 0")
        assert nb.run(make_cell("%autoreload 2", "magic")).work == expected_work
        assert nb.evaluate(is_enabled)


def test_numpy_state_outside_the_table_is_an_input(kernels):
    setup = "import numpy as np, numpy.polynomial\nnp.polynomial.set_default_printstyle({!r})"
    body = "y = str(np.polynomial.Polynomial([1, 2, 3]))"
    kernels.assert_misses(RerunCase(setup.format("ascii"), body, "y", setup.format("unicode")))


def test_hit_restores_matplotlib_color_codes(kernels):
    body = "colors.get_named_colors_mapping()['r'] = (0.5, 0, 0)"
    kernels.assert_hits(RerunCase("from matplotlib import colors", body, "colors.to_hex('r')"))
