"""Functions and classes that another Python version saved are rebuilt from their source.

Another version is simulated by the magic number that the saving kernel records.
"""

import pickle
from textwrap import dedent

import pytest
from notebook_driver import Notebook

# Records another magic number, with bytecode that would crash if it ran.
SIMULATE_OTHER_PYTHON = """
import nbcheckpoint
from nbcheckpoint.serialization.function_source import StoredCode
StoredCode.__reduce__ = lambda self: (StoredCode, (b"old", self.fields | {"co_code": b"\\xff"}))
"""
# Also records another Python version in the manifest.
DEFINE_CLASSES_WITHOUT_SOURCE = """
from nbcheckpoint.tracking import packages
packages.get_package_version = lambda package: "3.0"
exec("class Key:\\n def __hash__(self): return 1")
exec("class Stateful:\\n def __setstate__(self, state): pass")
"""
IMPORTS = """
import abc, collections, contextlib, dataclasses, enum, functools, typing, nbcheckpoint
"""
# The cell, an expression, and the value of that expression.
CASES = {
    "lambdas on one line": (
        """
        operations = {"é": lambda x: x + 2, "b": lambda x: x * 2, "c": lambda x: (
            x ** 2
        ), "d": lambda x: lambda x: -x}
        inner = operations.pop("d")(0)
        """,
        "[f(5) for f in operations.values()], inner(1)",
        ([7, 10, 25], -1),
    ),
    "shared closure": (
        """
        def counter(counter):
            def increment(step=lambda: 1):
                nonlocal counter
                counter += step()
            return increment, lambda: counter
        increment, get_count = counter(4)
        """,
        "increment(), get_count()",
        (None, 5),
    ),
    "recursion and closing bracket": (
        """
        def factorial(n):
            global result
            result = (
                n * (factorial(n - 1) or result) if n else 1
            )
        """,
        "factorial(4), result",
        (None, 24),
    ),
    "super and private names": (
        """
        class Base(abc.ABC):
            @abc.abstractmethod
            def get_size(self):
                "Return the size."
        class Box(Base):
            __size = 3
            def get_size(self):
                return super().get_size(), self.__size, (lambda: self.__double)()
            @property
            def __double(self): return self.__size * 2
        box = Box()
        """,
        "box.get_size(), isinstance(box, Base), Box.get_size.__qualname__",
        ((None, 3, 6), True, "Box.get_size"),
    ),
    "dataclass": (
        """
        @dataclasses.dataclass(frozen=True, order=True, slots=True)
        class Point:
            x: int
            parent: typing.Optional["Point"] = None
            tags: tuple = dataclasses.field(default_factory=tuple, repr=False)
        @dataclasses.dataclass
        class Scaled:
            value: int
            factor: dataclasses.InitVar[int] = 2
            unit: typing.ClassVar[str] = "m"
            def __post_init__(self, factor): self.value *= factor
        points = {Point(1), Point(2)}
        """,
        "repr(max(points)), Point(1) in points, Scaled(2, 3).value, "
        "dataclasses.asdict(dataclasses.replace(Point(1), x=3))",
        ("Point(x=2, parent=None)", True, 6, {"x": 3, "parent": None, "tags": ()}),
    ),
    "named tuples": (
        """
        Pair = collections.namedtuple("Pair", "a b", defaults=[0])
        class Row(typing.NamedTuple):
            size: int
            def get_double(self): return self.size * 2
        rows = [Pair(1), Row(2)]
        """,
        "repr(rows[0]._replace(b=3)), rows[1].get_double(), list(typing.get_type_hints(Row))",
        ("Pair(a=1, b=3)", 4, ["size"]),
    ),
    "enum": (
        """
        class Color(enum.Enum):
            RED = 1
            def describe(self): return self.name.lower()
        class Access(enum.IntFlag):
            READ = 1
            WRITE = 2
        members = [Color.RED, Access.READ | Access.WRITE]
        """,
        "members[0].describe(), members[0] is Color(1), Access.WRITE in members[1]",
        ("red", True, True),
    ),
    "library decorators": (
        """
        @contextlib.contextmanager
        def opened(): yield 7
        @functools.lru_cache
        def cached(x): return x + 1
        """,
        "contextlib.ExitStack().enter_context(opened()), cached(1)",
        (7, 2),
    ),
    "renamed code": (
        """
        def renamed(x): return x * 3
        renamed.__code__ = renamed.__code__.replace(co_name="label", co_qualname="label")
        """,
        "renamed(2), renamed.__code__.co_name",
        (6, "label"),
    ),
    "generics": (
        """
        class Stack[T: int]:
            Item = str
            def push(self, item: T, label: Item): return T.__bound__.__name__
        class Movie(typing.TypedDict):
            year: int
        """,
        "Stack[int]().push(1, ''), Stack.push.__annotations__['label'].__name__, "
        "list(typing.get_type_hints(Movie))",
        ("int", "str", ["year"]),
    ),
    "lazy type expressions": (
        """
        type Table[K: Number = bool] = dict[K, "Table"]
        def parse(text: "Number") -> Table: ...
        Number = int
        """,
        "repr(Table.__value__), Table.__type_params__[0].__bound__.__name__, "
        "parse.__annotations__['text']",
        ("dict[K, 'Table']", "int", "Number"),
    ),
    "conditional annotations": (
        """
        class Options:
            size: int
            if len("a"):
                present: str
            else:
                absent: str
        """,
        "list(Options.__annotations__)",
        ["size", "present"],
    ),
    "step": (
        """
        @nbcheckpoint.step(version=2)
        def triple(x): return x * 3
        @nbcheckpoint.step
        async def fetch(x): return x
        """,
        "triple(2), nbcheckpoint.map(triple, [3]), fetch.__code__.co_flags & 128",
        (6, [9], 128),
    ),
    "top-level await": (
        """
        async def get_offset(): return 2
        add_offset = lambda x, offset=await get_offset(): x + offset
        """,
        "add_offset(1)",
        3,
    ),
    "future import": (
        """
        from __future__ import annotations
        def create_function():
            def function(x: Undefined): ...
            return function
        """,
        "create_function().__annotations__",
        {"x": "Undefined"},
    ),
}


@pytest.fixture(scope="module", params=["%%checkpoint", "autosave"])
def upgraded_notebook(request, tmp_path_factory):
    """Yield a kernel that has restored all cases, as saved by another Python version."""
    notebook = Notebook(tmp_path_factory.mktemp("notebook"), tmp_path_factory.mktemp("home"))
    try:
        notebook.start(SIMULATE_OTHER_PYTHON + IMPORTS)
        if request.param == "autosave":
            notebook.run("%checkpoints autosave on")
        for index, (cell, _, _) in enumerate(CASES.values()):
            magic = "" if request.param == "autosave" else f"%%checkpoint case{index}"
            notebook.run(magic + dedent(cell))
        notebook.start(IMPORTS)
        assert "cannot be rebuilt" not in notebook.run("%checkpoints restore").text
        yield notebook
    finally:
        notebook.kill()


@pytest.mark.parametrize("name", CASES)
def test_definition_is_rebuilt(upgraded_notebook, name):
    _, expression, expected = CASES[name]
    assert upgraded_notebook.evaluate(f"({expression})") == expected


def test_function_without_source_is_reported_and_other_values_load(nb):
    nb.run(SIMULATE_OTHER_PYTHON)
    nb.run("""%%checkpoint demo
exec("def generated(): return 1\\ndef redefined(): return 2")
holder, numbers = [redefined, eval("lambda: 3")], {1, 2}""")
    nb.start("def redefined(): return 22")
    assert "`generated` and `<lambda>` cannot be rebuilt" in nb.run("%checkpoints restore").text
    assert nb.evaluate("(numbers, holder[0](), 'generated' in globals())") == ({1, 2}, 22, False)
    assert "cannot be rebuilt" in nb.try_run("holder[1]()").error
    loaded = nb.run("import nbcheckpoint; print(sorted(nbcheckpoint.load('demo')))").text
    assert "cannot be rebuilt" in loaded
    assert "['holder', 'numbers', 'redefined']" in loaded
    output = nb.run_cli("export", "demo", "exported")
    assert "cannot be rebuilt" in output.stdout + output.stderr
    assert [path.name for path in (nb.directory / "exported").iterdir()] == ["numbers.joblib"]


def test_object_that_fails_to_load_does_not_block_its_autosave_shard(nb):
    nb.run(SIMULATE_OTHER_PYTHON + DEFINE_CLASSES_WITHOUT_SOURCE)
    nb.run("%checkpoints autosave on")
    nb.run("shared = [(1, 2)]\ntable = {Key(): shared}")
    nb.run("pass")
    nb.start()
    report = nb.run("%checkpoints restore").text
    assert "`table` could not be restored: `Key.__hash__` cannot be rebuilt" in report
    assert nb.evaluate("(shared, 'table' in globals())") == ([(1, 2)], False)


def test_object_that_fails_to_load_does_not_block_other_variables(nb):
    nb.run(SIMULATE_OTHER_PYTHON + DEFINE_CLASSES_WITHOUT_SOURCE)
    nb.run("""
        %%checkpoint demo
        shared = [(1, 2)]
        cycle = [shared]
        child = [cycle]
        cycle += child, {Key(): shared}
        stateful = Stateful()
        stateful.value = 1
        def scale(x, options=stateful): return x
        key = Key()
        holder = (shared, lambda: 3, bytearray(300_000))
    """)
    nb.start()
    report = nb.run("%checkpoints restore").text
    assert "`child` could not be restored: `Key.__hash__` cannot be rebuilt" in report
    assert "`scale` could not be restored: `Stateful.__setstate__` cannot be rebuilt" in report
    assert nb.evaluate("{'cycle', 'child', 'stateful', 'scale'} & globals().keys() == set()")
    values = "(shared, holder[0] is shared, holder[1](), len(holder[2]), type(key) is Key)"
    assert nb.evaluate(values) == ([(1, 2)], True, 3, 300_000, True)
    nb.start("import nbcheckpoint")
    loaded = nb.run("print(sorted(nbcheckpoint.load('demo')))").text
    assert "`stateful` could not be loaded" in loaded
    assert "['holder', 'key', 'shared']" in loaded


def test_function_of_a_timed_cell_is_rebuilt(nb):
    nb.run(SIMULATE_OTHER_PYTHON)
    nb.run("%%checkpoint demo\n%%time\ndef double(x):\n    return x * 2")
    nb.start()
    nb.run("%checkpoints restore")
    assert nb.evaluate("double(2)") == 4


def test_rebuilt_function_survives_a_second_upgrade(nb):
    nb.run(SIMULATE_OTHER_PYTHON + "nbcheckpoint.save('a', f=[0, lambda x: lambda: x + 1][1])")
    nb.start(SIMULATE_OTHER_PYTHON + "nbcheckpoint.save('b', g=nbcheckpoint.load('a')['f'](1))")
    nb.start("import nbcheckpoint")
    assert nb.evaluate("nbcheckpoint.load('b')['g']()") == 2


def test_step_is_stored_without_the_code_of_its_wrapper(nb):
    nb.run(
        "%%checkpoint demo\nimport nbcheckpoint\n@nbcheckpoint.step\ndef double(x): return x * 2"
    )
    [path] = nb.directory.rglob("values.joblib")
    assert b"create_step" in path.read_bytes()
    assert b"look_up" not in path.read_bytes()
    assert pickle.loads(path.read_bytes())["double"].__wrapped__(2) == 4
