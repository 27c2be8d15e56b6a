"""Hits, resumes, steps and autosave with the language and standard library of Python 3.15."""

import ast
import asyncio
import dis
from textwrap import dedent

import pytest
from kernel_pair import RerunCase, make_cell
from script_runner import ScriptRunner

from nbcheckpoint.instrumentation.ast_utils import dump_syntax
from nbcheckpoint.serialization import bytecode


def write_files(**sources):
    """Return code that writes each of `sources` to a module, in which `__` separates packages."""
    lines = []
    for name, source in sources.items():
        path = name.replace("__", "/").replace("/init", "/__init__") + ".py"
        lines.append(f"Path({path!r}).parent.mkdir(exist_ok=True)")
        lines.append(f"Path({path!r}).write_text({dedent(source)!r})")
    return "\n".join(lines)


def write_data(text):
    return f"\nPath('data.txt').write_text({text!r})"


OLD_HELPERS = "def compute(): return 1\nitems = [1]\n"
NEW_HELPERS = "def compute(): return 222\nitems = [1]\n"
HELPERS = write_files(helpers=OLD_HELPERS)
MODULES = write_files(
    helpers=OLD_HELPERS,
    package__init="lazy from . import child",
    package__child=OLD_HELPERS,
    package__sibling=OLD_HELPERS,
    facade="lazy from helpers import compute\ndef call(): return compute()",
)
EDITED_MODULES = write_files(
    helpers=NEW_HELPERS, package__child=NEW_HELPERS, package__sibling=NEW_HELPERS
)
IS_LOADED = "'helpers' in __import__('sys').modules"
ANNOTATIONS = "__annotate__(1)"

# An import statement, and an expression that calls `compute` through it.
LAZY_IMPORTS = {
    "module": ("lazy import helpers", "helpers.compute()"),
    "name": ("lazy from helpers import compute as alias", "alias()"),
    "submodule": ("lazy import package.sibling", "package.sibling.compute()"),
    "submodule with alias": ("lazy import package.sibling as alias", "alias.compute()"),
    "submodule from package": ("lazy from package import sibling", "sibling.compute()"),
    "package's own lazy import": ("import package", "package.child.compute()"),
    "inside a local module": ("import facade", "facade.call()"),
    "re-exported": ("lazy from facade import compute", "compute()"),
    "through a function": ("lazy import helpers\ndef call(): return helpers.compute()", "call()"),
    "module as a value": ("lazy import package.sibling", "[package][0].sibling.compute()"),
    "__lazy_modules__": (
        "__lazy_modules__ = ['helpers']\nimport helpers\ndel __lazy_modules__",
        "helpers.compute()",
    ),
}

WORKER_MODULE = """
    import multiprocessing
    def read(_=None): return open('DATA.TXT'.lower()).read()
    def initialize():
        global text
        text = read()
    def get_text(): return text
    class Reader(multiprocessing.get_context(METHOD).Process):
        def run(self): self.queue.put(read())
    def read_in_subclass():
        reader = Reader()
        reader.queue = multiprocessing.get_context(METHOD).Queue()
        reader.start()
        text = reader.queue.get()
        reader.join()
        return text
"""
# Setup and body, in which `context` is a `multiprocessing` context.
WORKER_CASES = {
    "process subclass": ("", "y = tasks.read_in_subclass()"),
    "pool": ("", "with context.Pool(1) as pool: y = pool.map(tasks.read, [0])"),
    "pool of an earlier cell": ("pool = context.Pool(1)", "y = list(pool.imap(tasks.read, [0]))"),
    "apply in an earlier pool": ("pool = context.Pool(1)", "y = pool.apply(tasks.read)"),
    "executor's initializer": (
        "from concurrent.futures import ProcessPoolExecutor",
        "with ProcessPoolExecutor(1, context, tasks.initialize) as pool:\n"
        "    y = pool.submit(tasks.get_text).result()",
    ),
}

HIT_CASES = {
    "NewType as an input and as an output": RerunCase(
        "import typing\nUserId = typing.NewType('UserId', int)",
        "AdminId = typing.NewType('AdminId', UserId)\ny = [AdminId]",
        "(y, y[0] is AdminId, AdminId.__supertype__ is UserId, AdminId(1))",
    ),
    "qualified names of type aliases": RerunCase(
        "",
        "type Pair[T] = tuple[T, T]\nclass Box:\n    type Size = int",
        "(Pair[int], Box.Size.__qualname__)",
    ),
    "unused lazy import in the cell": RerunCase(
        "",
        "lazy import helpers\nlazy from helpers import compute\ny = 1",
        f"({IS_LOADED}, type(globals()['compute']).__name__, compute(), helpers.items)",
        file_setup=HELPERS,
    ),
    "lazy import on a branch that is not taken": RerunCase(
        "lazy import helpers",
        "y = helpers.compute() if len('a') > 1 else 0",
        f"(y, {IS_LOADED})",
        file_setup=HELPERS,
        new_file_setup=write_files(helpers=NEW_HELPERS),
    ),
    "lazy import of a missing module": RerunCase(
        "", "lazy import absent_module", "repr(globals()['absent_module'])"
    ),
    "unused lazy submodules": RerunCase(
        "",
        "lazy import package.sibling\nlazy import package.child\ny = package.child.compute()",
        "('package.sibling' in __import__('sys').modules, package.sibling.items)",
        file_setup=MODULES,
    ),
    "lazy import that a hit resolves": RerunCase(
        "lazy from helpers import items",
        "items.append(2)",
        "(type(globals()['items']).__name__, __import__('helpers').items)",
        file_setup=HELPERS,
    ),
    "lazy import resolved before the second run": RerunCase(
        "lazy from helpers import compute",
        "y = compute()",
        "y",
        new_setup="lazy from helpers import compute\ncompute",
        file_setup=HELPERS,
    ),
    "lazy import resolved before the first run": RerunCase(
        "lazy import package.sibling\npackage.sibling",
        "y = package.sibling.compute()",
        "y",
        new_setup="lazy import package.sibling",
        file_setup=MODULES,
    ),
    "annotated assignments": RerunCase(
        "early: bytes = b''",
        "y: int = 5\nif y:\n    z: list[int] = [abs(n) for n in (1, 2)]\nelse:\n    w: str",
        f"(y, z, {ANNOTATIONS})",
    ),
    "annotated assignment before a magic": RerunCase(
        "", "y: int = 5\nget_ipython().run_line_magic('time', 'z = y')", f"(z, {ANNOTATIONS})"
    ),
    "sentinel as an output": RerunCase(
        "",
        "EMPTY = sentinel('EMPTY', repr='<empty>'); y = [EMPTY, sentinel('EMPTY')]",
        "(y, y[0] is EMPTY, y[1] is EMPTY, EMPTY.__module__)",
    ),
    "sentinel as an input": RerunCase("EMPTY = sentinel('EMPTY')", "y = [EMPTY]", "y[0] is EMPTY"),
    "sentinels of modules": RerunCase(
        "import dataclasses, functools, markers",
        "y = [dataclasses.MISSING, functools.Placeholder, markers.EMPTY]",
        "(y[0] is dataclasses.MISSING, y[1] is functools.Placeholder, y[2] is markers.EMPTY)",
        file_setup=write_files(markers="EMPTY = sentinel('other name')"),
    ),
    "frozendict with a mutable value": RerunCase(
        "table = frozendict(a=[1])",
        "table['a'].append(2); y = frozendict(b=table['a'], c=table)",
        "(table, y, y['b'] is table['a'])",
    ),
    "views and iterators of a frozendict": RerunCase(
        "table = frozendict(a=[1], b=[2])",
        "values = table.values(); remaining = iter(table.items()); next(remaining)",
        "(list(values), values.mapping, next(remaining)[1] is table['b'])",
    ),
    "subclass of frozendict": RerunCase(
        "class Doubled(frozendict):\n"
        "    def __new__(cls, n): return super().__new__(cls, n=2 * n)\nold = Doubled(1)",
        "y = Doubled(2); old.note = 1",
        "(y, old.note)",
    ),
    "view of a dict with one other reference": RerunCase(
        "",
        "box = {'keys': None, 'd': {'a': 1}}; box['keys'] = box['d'].keys()",
        "(box['d'].update(b=2), list(box['keys']))",
    ),
    "slots of a tuple subclass": RerunCase(
        "class Row(tuple):\n    __slots__ = ('a', 'b')\n"
        "    def __new__(cls, n): return super().__new__(cls, [n])\nold = Row(1); old.b = 0",
        "old.a = [1]; del old.b; y = Row(2); y.a = old.a",
        "(old.a, hasattr(old, 'b'), y, y.a is old.a)",
    ),
    "template string": RerunCase(
        "items = [1]; old = t'{items}'",
        "y = t'a {items!r:>4} b' + old",
        "(y.strings, y.interpolations, y.values[0] is items)",
    ),
    "partial with a placeholder": RerunCase(
        "from functools import partial, Placeholder\nsquare = partial(pow, Placeholder, 2)",
        "y = square(3); cube = partial(pow, Placeholder, 3)",
        "(y, cube(2))",
    ),
    "union": RerunCase("Number = int | float", "y = Number | None", "(y, isinstance(None, y))"),
    "infinite iterators": RerunCase(
        "import itertools as it\nids, ones = it.count(5, 2), it.repeat([1], 9)\n"
        "colors, used = it.cycle('rgb'), it.cycle('xyz'); [next(used) for _ in range(4)]",
        "y = [(next(ids), next(ones), next(colors), next(used)) for _ in range(4)]\n"
        "new = it.cycle('ab'); next(new)",
        "(y, ids, ones, next(colors), next(used), next(new))",
    ),
    "Path.copy": RerunCase(
        "from pathlib import Path",
        "Path('data.txt').copy('copy.txt'); y = 1",
        "Path('copy.txt').read_text()",
        file_setup=write_data("old"),
    ),
    "scandir without stat": RerunCase(
        "import os",
        "y = [entry.name for entry in os.scandir()]",
        "y",
        file_setup=write_data("old"),
        new_file_setup=write_data("newer"),
    ),
}

MISS_CASES = {
    "supertype of a NewType": RerunCase(
        "import pydantic, typing\nUserId = typing.NewType('UserId', int)",
        "y = pydantic.TypeAdapter(UserId).validate_python('1')",
        "y",
        "import pydantic, typing\nUserId = typing.NewType('UserId', str)",
    ),
    "name in a string annotation of a pydantic model": RerunCase(
        "import pydantic\nNumber = int",
        "class Model(pydantic.BaseModel):\n    value: list['Number']\ny = Model(value=['1']).value",
        "y",
        "import pydantic\nNumber = str",
    ),
    "undefined name in a string annotation": RerunCase(
        "import typing\ndef scale(x: 'Number'): ...",
        "try: y = typing.get_type_hints(scale)\nexcept NameError: y = None",
        "y",
        "import typing\ndef scale(x: 'Number'): ...\nNumber = str",
    ),
    "name in a string annotation of a local module": RerunCase(
        "import typing, shapes",
        "y = typing.get_type_hints(shapes.Box)",
        "y",
        "import typing, shapes\nshapes.Number = str",
        file_setup=write_files(shapes="Number = int\nclass Box:\n    sizes: 'list[Number]'\n"),
    ),
    "eager value in place of a lazy import": RerunCase(
        "lazy from helpers import items", "y = len(items)", "y", "items = []", file_setup=HELPERS
    ),
    "lazy import that failed": RerunCase(
        "lazy import helpers",
        "try: y = helpers.compute()\nexcept ImportError: y = None",
        "y",
        new_file_setup=HELPERS + "\nimport importlib; importlib.invalidate_caches()",
        reason="the lazy import of `helpers` failed",
    ),
    "presence of an unresolved lazy import": RerunCase(
        "lazy import helpers", "y = 'helpers' in globals()", "y", "pass", file_setup=HELPERS
    ),
    "identity of sentinels": RerunCase(
        "a = b = sentinel('A')", "y = a is b", "y", "a, b = sentinel('A'), sentinel('A')"
    ),
    "value inside a frozendict": RerunCase(
        "table = frozendict(a=[1])", "y = sum(table['a'])", "y", "table = frozendict(a=[2])"
    ),
    "slot of a tuple subclass": RerunCase(
        "class Row(tuple): __slots__ = ('a',)\nrow = Row(); row.a = 1",
        "y = row.a",
        "y",
        "class Row(tuple): __slots__ = ('a',)\nrow = Row(); row.a = 2",
    ),
    "variable in a template string": RerunCase("n = 1", "y = t'{n}'.values", "y", "n = 2"),
    "exception types without parentheses": RerunCase(
        "Expected = KeyError",
        "try:\n    try: {}[0]\n    except OSError, Expected: y = 1\nexcept KeyError: y = 2",
        "y",
        "Expected = ValueError",
    ),
    "position of a count": RerunCase(
        "import itertools; ids = itertools.count()",
        "y = next(ids)",
        "y",
        "import itertools; ids = itertools.count(1)",
    ),
    "source of Path.copy": RerunCase(
        "from pathlib import Path",
        "y = Path('DATA.TXT'.lower()).copy('copy.txt').read_text()",
        "y",
        file_setup=write_data("old"),
        new_file_setup=write_data("newer"),
    ),
    "Path.info from an earlier cell": RerunCase(
        "from pathlib import Path; info = [Path('DATA.TXT'.lower())]; info[0].info.exists()",
        "y = info[0].info.exists()",
        "y",
        new_file_setup=write_data("new"),
    ),
    "interpreter pool": RerunCase(
        "from concurrent.futures import InterpreterPoolExecutor; from pathlib import Path",
        "with InterpreterPoolExecutor(1) as pool:\n"
        "    y = pool.submit(Path.read_text, Path('DATA.TXT'.lower())).result()",
        "y",
        file_setup=write_data("old"),
        new_file_setup=write_data("newer"),
        reason="what a subinterpreter reads cannot be observed",
    ),
    "interpreter of an earlier cell": RerunCase(
        "from concurrent import interpreters; from pathlib import Path\n"
        "worker = interpreters.create()",
        "y = worker.call(Path.read_text, Path('DATA.TXT'.lower())); worker.close()",
        "y",
        file_setup=write_data("old"),
        new_file_setup=write_data("newer"),
        reason="what a subinterpreter reads cannot be observed",
    ),
}

# Setup, a body that calls `run_step()` four times, and the expression to compare.
LOOP_CASES = {
    "unpacking in a list": ("", "y = [*(run_step() or [n, n]) for n in range(4)]", "y"),
    "unpacking in a set": ("", "y = {*(run_step() or [n, -n]) for n in range(4)}", "sorted(y)"),
    "unpacking in a dict": ("", "y = {**(run_step() or {n % 3: n}) for n in range(4)}", "y"),
    "frozendict": (
        "table = frozendict({n: [] for n in range(4)})",
        "for key, value in table.items():\n    run_step(); value.append(key)",
        "table",
    ),
    "itertools": (
        "import itertools",
        "y = []; ids = itertools.count()\n"
        "for n in itertools.chain('ab', 'cd'):\n    run_step(); y.append((n, next(ids)))",
        "y",
    ),
    "zstd file": (
        "from compression import zstd",
        "y = []\nwith zstd.open('lines.zst', 'rt') as file:\n"
        "    for line in file:\n        run_step(); y.append(line)",
        "y",
    ),
    "lazy imports and annotations": (
        "lazy from helpers import compute",
        "lazy import package.sibling\nlazy from facade import call\ny: list = []\n"
        "for n in range(4):\n    run_step(); last: int = compute(); y.append(last)",
        f"(y, {ANNOTATIONS}, 'package' in __import__('sys').modules, package.sibling.items, call())",
    ),
}
ZSTD_FILE = (
    "\nfrom compression import zstd\nPath('lines.zst').write_bytes(zstd.compress(b'a\\n' * 4))"
)


@pytest.fixture
def script(tmp_path):
    directory, home = tmp_path / "project", tmp_path / "home"
    directory.mkdir()
    home.mkdir()
    return ScriptRunner(directory, home)


@pytest.mark.parametrize("case", HIT_CASES.values(), ids=HIT_CASES)
def test_cell_is_restored(kernels, case):
    kernels.assert_hits(case)


@pytest.mark.parametrize("case", MISS_CASES.values(), ids=MISS_CASES)
def test_changed_input_causes_a_miss(kernels, case):
    kernels.assert_misses(case)


@pytest.mark.parametrize("in_cell", [False, True], ids=["earlier cell", "same cell"])
@pytest.mark.parametrize(("statement", "call"), LAZY_IMPORTS.values(), ids=LAZY_IMPORTS)
def test_lazily_imported_code_is_an_input(kernels, statement, call, in_cell):
    setup, body = ("", f"{statement}\ny = {call}") if in_cell else (statement, f"y = {call}")
    kernels.assert_hits(RerunCase(setup, body, f"(y, {call})", file_setup=MODULES))
    kernels.assert_misses(
        RerunCase(setup, body, "y", file_setup=MODULES, new_file_setup=EDITED_MODULES)
    )


def test_resolving_a_lazy_import_is_not_an_assignment(nb):
    (nb.directory / "helpers.py").write_text(OLD_HELPERS)
    nb.run("lazy from helpers import compute\nlazy import colorsys")
    cell = make_cell("y: float = compute() + colorsys.ONE_THIRD")
    nb.run(cell)
    assert nb.evaluate("list(__import__('nbcheckpoint').load('demo'))") == ["y"]
    assert nb.run(cell).work == []


def test_all_imports_lazy(nb):
    nb.kill()
    nb.env["PYTHON_LAZY_IMPORTS"] = "all"
    cell = make_cell("import colorsys\ny = helpers.compute()")
    for source, expected, expected_work in [
        (OLD_HELPERS, 1, ["ran"]),
        (OLD_HELPERS, 1, []),
        (NEW_HELPERS, 222, ["ran"]),
    ]:
        (nb.directory / "helpers.py").write_text(source)
        nb.start()
        nb.run("import helpers, sys; work")
        result = nb.run(cell)
        assert result.work == expected_work, result.text
        assert nb.evaluate("(y, sys.get_lazy_imports())") == (expected, "all")
        assert nb.evaluate("type(globals()['colorsys']).__name__") == "lazy_import"
        nb.kill()


def test_hit_repeats_string_annotations(nb):
    cell = make_cell("a: int = 1\nb: Missing = 2")
    for expected_work in (["ran"], []):
        nb.run("from __future__ import annotations")
        assert nb.run(cell).work == expected_work
        assert nb.evaluate("__annotations__") == {"a": "int", "b": "Missing"}
        nb.run("del __annotations__")


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
@pytest.mark.parametrize(("setup", "body"), WORKER_CASES.values(), ids=WORKER_CASES)
def test_file_read_by_worker_is_an_input(nb, setup, body, method):
    (nb.directory / "tasks.py").write_text(dedent(WORKER_MODULE).replace("METHOD", repr(method)))
    nb.run(f"import multiprocessing, tasks\ncontext = multiprocessing.get_context({method!r})")
    nb.run(setup or "pass")
    for text, expected_work in [("old", ["ran"]), ("old", []), ("newer", ["ran"])]:
        (nb.directory / "data.txt").write_text(text)
        result = nb.run(make_cell(body))
        assert result.work == expected_work, result.text
        assert nb.evaluate("y") in (text, [text])


def test_module_that_worker_imports_from_disk_is_an_input(nb):
    cell = make_cell("with multiprocessing.Pool(1) as pool: y = pool.apply(helpers.compute)")
    for source, expected in [(OLD_HELPERS, 1), (NEW_HELPERS, 222)]:
        (nb.directory / "helpers.py").write_text(source)
        nb.run("import multiprocessing, helpers")
        nb.run(cell)
        assert nb.evaluate("y") == expected


def test_lazy_import_that_only_a_forked_worker_resolves_is_an_input(kernels):
    setup = "import multiprocessing\nlazy from helpers import compute\ndef call(): return compute()"
    body = "with multiprocessing.get_context('fork').Pool(1) as pool: y = pool.apply(call)"
    kernels.assert_hits(RerunCase(setup, body, f"(y, {IS_LOADED})", file_setup=MODULES))
    kernels.assert_misses(
        RerunCase(setup, body, "y", file_setup=MODULES, new_file_setup=EDITED_MODULES)
    )
    kernels.assert_misses(
        RerunCase(
            setup,
            body,
            "y",
            new_setup=setup.replace("helpers", "other"),
            file_setup=write_files(helpers=OLD_HELPERS, other=NEW_HELPERS),
        )
    )


def test_shared_tuple_key_of_changed_object_runs_again(kernels):
    case = RerunCase(
        "import dataclasses\n@dataclasses.dataclass(unsafe_hash=True)\nclass P: n: int\np = P(0)",
        "p.n = 1; key = (p, 1); table = {key: 1}",
        "(key in table, (p, 1) in table)",
        reason="a tuple that is used as a key",
    )
    kernels.assert_misses(case, same_value=True)


@pytest.mark.parametrize("same_kernel", [False, True], ids=["new kernel", "same kernel"])
@pytest.mark.parametrize(("setup", "body", "expression"), LOOP_CASES.values(), ids=LOOP_CASES)
def test_loop_resumes(kernels, setup, body, expression, same_kernel):
    setup = f"from probe import fail_at, run_step\n{setup}\nfail_at(0)"
    expected = kernels.run_uncached(
        RerunCase(setup, body, expression, file_setup=MODULES + ZSTD_FILE)
    )
    directory = kernels.create_directory(MODULES + ZSTD_FILE)
    cell = f"%%checkpoint {directory.name} --every 0s\n{body}"
    kernel = kernels.first
    kernels.reset(kernel, directory)
    kernel.run(f"{setup}\nfail_at(3)")
    assert kernel.try_run(cell).error == "SystemError: injected failure"
    if not same_kernel:
        kernels.reset(kernel, directory)
        kernel = kernels.second
        kernels.reset(kernel, directory)
        kernel.run(setup)
    result = kernel.run(cell)
    assert len(result.work) == 2, result.text
    assert kernel.evaluate_repr(expression) == expected


def test_lazy_import_first_resolved_after_resume_is_an_input(nb):
    cell = make_cell(
        "lazy from helpers import compute\ny = []\n"
        "for n in range(3):\n    work(n); y.append(compute() if n == 2 else 0)",
        "demo --every 0s",
    )
    (nb.directory / "helpers.py").write_text(OLD_HELPERS)
    nb.crash_at(1, cell)
    nb.start()
    assert nb.run(cell).work == ["1", "2"]
    nb.kill()
    (nb.directory / "helpers.py").write_text(NEW_HELPERS)
    nb.start()
    nb.run(cell)
    assert nb.evaluate("y") == [0, 0, 222]


def test_restore_declares_lazy_import_that_a_function_uses(nb):
    (nb.directory / "helpers.py").write_text(OLD_HELPERS)
    nb.run("lazy import helpers")
    nb.run(make_cell("def call(): return helpers.compute()"))
    nb.kill()
    nb.start()
    nb.run("%checkpoints restore")
    assert nb.evaluate(f"({IS_LOADED}, call())") == (False, 1)


def test_annotations_under_time_magic_form_one_module(nb):
    cell = "%%checkpoint demo\n%%time\nwork()\na: int = 1\nb: str = ''"
    for expected_work in (["ran"], []):
        assert nb.run(cell).work == expected_work
        assert nb.evaluate(f"list({ANNOTATIONS})") == ["a", "b"]
        nb.run("del __annotate__")


def test_autosave_restores_lazy_imports_and_sentinels(nb):
    for name in ("helpers", "unused"):
        (nb.directory / f"{name}.py").write_text(OLD_HELPERS)
    nb.run("%checkpoints autosave on")
    cells = [
        "lazy import helpers, unused, xml.dom.minidom, xml.sax\nlazy from unused import compute",
        "helpers.items.append(2); xml.dom.minidom.parse;",
        "EMPTY = sentinel('EMPTY'); n: int = 1",
        "table = frozendict(a=[EMPTY])",
        "table['a'].append(1)",
    ]
    assert [nb.run(cell).text for cell in cells] == [""] * len(cells)
    assert not nb.evaluate("'unused' in __import__('sys').modules")
    nb.kill()
    nb.start()
    nb.run("%checkpoints restore")
    assert not nb.evaluate("'unused' in __import__('sys').modules")
    assert nb.evaluate("(helpers.items, compute(), unused.items)") == ([1, 2], 1, [1])
    assert nb.evaluate("(xml.dom.minidom.__name__, xml.sax.__name__)") == (
        "xml.dom.minidom",
        "xml.sax",
    )
    assert nb.evaluate("(table['a'][0] is EMPTY, table['a'][1])") == (True, 1)


@pytest.mark.parametrize("job_count", [1, 2])
def test_step_follows_lazy_imports_and_sentinels(script, job_count):
    source = f"""
        import sys
        lazy from helpers import compute
        lazy import unused
        EMPTY = sentinel("EMPTY")
        def add(n):
            work(n)
            return (compute() + n if n < 9 else unused.compute()), EMPTY, os.getpid()
        results = nbcheckpoint.map(add, [0, 1, 2], n_jobs={job_count})
        y = [n for n, marker, _ in results if marker is EMPTY], "unused" in sys.modules
        print("in workers:", all(pid != os.getpid() for *_, pid in results))
    """
    script.write_file("unused.py", OLD_HELPERS)
    for helpers, first, expected_calls in [
        (OLD_HELPERS, 1, 3),
        (OLD_HELPERS, 1, 0),
        (NEW_HELPERS, 222, 3),
    ]:
        script.write_file("helpers.py", helpers)
        result = script(source)
        # Sending a function to worker processes resolves the lazy imports that it names.
        uses_workers = job_count > 1
        assert result.y == ([first, first + 1, first + 2], uses_workers)
        assert not expected_calls or f"in workers: {uses_workers}" in result.stdout
        assert len(result.work) == expected_calls


def test_step_with_interpreter_pool_runs_again(script):
    source = """
        from concurrent.futures import InterpreterPoolExecutor
        @step
        def compute():
            with InterpreterPoolExecutor(1) as pool:
                return work() or pool.submit(abs, -1).result()
        y = compute(), compute()
    """
    result = script(source, warns="what a subinterpreter reads cannot be observed")
    assert (result.y, result.work) == ((1, 1), ["ran", "ran"])


@pytest.mark.parametrize(
    ("table", "construct", "body"),
    [
        ("NODE_TYPES", "TemplateStr", "y = t'{1}'.values"),
        ("NODE_FIELDS", "is_lazy", "lazy import json\ny = (1,)"),
        ("OPCODES", "BUILD_TEMPLATE", "y = t'{1}'.values"),
        ("OPCODES", "BUILD_TEMPLATE", "y = call()"),
    ],
)
def test_cell_with_unknown_construct_runs(nb, table, construct, body):
    nb.run(
        f"from nbcheckpoint.serialization import bytecode\nbytecode.{table} -= {{{construct!r}}}"
    )
    nb.run("def build(): return t'{1}'.values\ndef call(): return build()")
    for _ in range(2):
        result = nb.run(make_cell(body))
        assert (result.work, nb.evaluate("y")) == (["ran"], (1,))
        assert f"{construct}, which this version of nbcheckpoint cannot analyze" in result.text


def test_step_with_unknown_opcode_runs(script):
    source = """
        from nbcheckpoint.serialization import bytecode
        bytecode.OPCODES.remove("BUILD_TEMPLATE")
        @step
        def build(n): return work() or t'{n}'.values
        y = build(1), build(1), build(1)
    """
    result = script(source, warns="uses BUILD_TEMPLATE")
    assert (result.y, result.work) == (((1,),) * 3, ["ran"] * 3)


@pytest.mark.parametrize("module", [ast, dis, asyncio.taskgroups])
def test_standard_library_has_only_known_constructs(module):
    with open(module.__file__, encoding="utf-8") as file:
        tree = ast.parse(file.read())
    assert not bytecode.find_unknown_nodes(tree)
    assert not bytecode.analyze_code(compile(tree, "", "exec"), is_top_level=True).unknown_opcodes


def test_syntax_is_serialized_as_in_stored_digests():
    assert dump_syntax(ast.parse("import a\nf(None, [])")) == (
        "Module(body=[Import(names=[alias(name='a')]), Expr(value=Call(func=Name(id='f', "
        "ctx=Load()), args=[Constant(value=None), List(ctx=Load())]))])"
    )


def test_code_digest_ignores_line_breaks_but_not_constants():
    def get_digest(source):
        return bytecode.compute_code_digest(compile(source, "", "exec"))

    assert get_digest("def f(a, b): return a + b") == get_digest("def f(a, b): return (a +\nb)")
    results = ["0", "1", "-1", "None", "''", "True", "False", "'text'", "a[1:2]", "a[1:3]"]
    sources = [f"def f(a): return {result}" for result in results]
    sources += ["def f(a):\n 'text'\n return 'text'", "import a", "lazy import a"]
    assert len(set(map(get_digest, sources))) == len(sources)
