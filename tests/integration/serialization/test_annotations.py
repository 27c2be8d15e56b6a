"""Deferred annotations, type aliases and type parameters are kept, and never evaluated."""

from textwrap import dedent

import pytest
from notebook_driver import Notebook

IMPORTS = "import abc, annotationlib, dataclasses, inspect, typing, pydantic, nbcheckpoint"
# The cell, an expression, and the value of that expression after a hit.
CASES = {
    "dataclass after the fact": (
        "class Config:\n    rate: float = 0.1",
        "[field.name for field in dataclasses.fields(dataclasses.dataclass(Config))]",
        ["rate"],
    ),
    "inherited TypedDict": (
        """
        class Movie(typing.TypedDict):
            year: int
        class Sequel(Movie, total=False):
            previous: Sequel
        """,
        "list(typing.get_type_hints(Sequel)), set(Sequel.__optional_keys__)",
        (["year", "previous"], {"previous"}),
    ),
    "NamedTuple": (
        "class Link(typing.NamedTuple):\n    following: Link | None",
        "typing.get_type_hints(Link) == {'following': Link | None}",
        True,
    ),
    "self-reference": (
        "@dataclasses.dataclass\nclass Node:\n    parent: Node | None = None",
        "dataclasses.fields(Node)[0].type.evaluate() == Node | None",
        True,
    ),
    "undefined name": (
        "def convert(x: Undefined) -> int: ...",
        "annotationlib.get_annotations(convert, format=annotationlib.Format.STRING)",
        {"x": "Undefined", "return": "int"},
    ),
    "class scope and condition": (
        """
        class Shape(abc.ABC):
            Unit = float
            size: Unit
            if len(""):
                absent: int
        """,
        "Shape.__annotations__ == {'size': float}",
        True,
    ),
    "pydantic": (
        "class Tree(pydantic.BaseModel):\n    size: int\n    children: list[Tree] = []",
        "Tree(size='1', children=[{'size': 2}]).children[0].size, list(Tree.__annotations__)",
        (2, ["size", "children"]),
    ),
    "type parameters": (
        "class Box[T: Box, U: (int, str) = int]:\n    item: T\n"
        "def call[*Ts = *tuple[int], **P = [int]](): ...",
        "[Box.__annotations__['item'].__bound__ is Box, repr(Box.__type_params__[1].__constraints__)]"
        " + [repr(parameter.__default__) for parameter in call.__type_params__]",
        [True, "(<class 'int'>, <class 'str'>)", "*tuple[int]", "[<class 'int'>]"],
    ),
    "recursive alias": (
        "type Nested[T: int = bool] = list[Nested[T]]",
        "Nested.__value__ == list[Nested[Nested.__type_params__[0]]]",
        True,
    ),
    "eager type variable": (
        "Item = typing.TypeVar('Item', bound=int, default=bool, covariant=True)",
        "Item.__bound__ is int, Item.__default__ is bool, repr(Item), Item.__module__",
        (True, True, "+Item", "__main__"),
    ),
    "only evaluated values are cached": (
        """
        Number = int
        def early(x: Number): ...
        def late(x: Number, *, y=0): ...
        type Early = Number
        type Late = Number
        def generic[A: Number = Number, B: Number = Number](): ...
        first, second = generic.__type_params__
        _ = early.__annotations__, Early.__value__, first.__bound__, second.__default__
        Number = str
        """,
        "[cls.__name__ for cls in (early.__annotations__['x'], late.__annotations__['x'], "
        "Early.__value__, Late.__value__, first.__bound__, first.__default__, second.__bound__, "
        "second.__default__)]",
        ["int", "str", "int", "str", "int", "str", "str", "int"],
    ),
}


def create_cell(name):
    return f"%%checkpoint case{list(CASES).index(name)}\nwork()\n{dedent(CASES[name][0])}"


@pytest.fixture(scope="module")
def restarted_notebook(tmp_path_factory):
    """Yield a restarted kernel of a notebook that has saved all cases."""
    notebook = Notebook(tmp_path_factory.mktemp("notebook"), tmp_path_factory.mktemp("home"))
    try:
        notebook.start(IMPORTS)
        for name in CASES:
            assert "not saved" not in notebook.run(create_cell(name)).text
        notebook.start(IMPORTS)
        yield notebook
    finally:
        notebook.kill()


@pytest.mark.parametrize("name", CASES)
def test_hit_restores_annotations(restarted_notebook, name):
    _, expression, expected = CASES[name]
    result = restarted_notebook.run(create_cell(name))
    assert result.work == [], result.text
    assert restarted_notebook.evaluate(f"({expression})") == expected


def test_restored_definitions_keep_their_fingerprints(nb):
    reader = "%%checkpoint reader\nwork()\ny = len([Config, Sequel, Link, Node, convert, Shape, Box, call, Nested, Item, early, Early, Late])"
    for expected_work in (["ran"], []):
        nb.start(IMPORTS)
        for name in CASES:
            nb.run(create_cell(name))
        result = nb.run(reader)
        assert result.work == expected_work, result.text


def test_fingerprinting_and_saving_evaluate_nothing(nb):
    nb.run("%checkpoints autosave on")
    nb.run("""
        import nbcheckpoint
        @nbcheckpoint.step
        def compute[T: work("bound")](x: work("function")): return x
        class Config:
            rate: work("class")
        type Alias = work("alias")
    """)
    assert nb.run("%%checkpoint demo\ny = compute(1), Config(), Alias").work == []
    assert nb.run("nbcheckpoint.save('all', values=[compute, Config, Alias])").work == []
    assert nb.run("compute.__annotations__, Alias.__value__").work == ["function", "alias"]


@pytest.mark.parametrize(
    ("definition", "expression"),
    [
        ("def f(x: Number): ...", "f.__annotations__['x']"),
        ("class Config:\n    x: Number", "Config.__annotations__['x']"),
        ("type Alias = Number", "Alias.__value__"),
        ("def f[T: Number](): ...", "f.__type_params__[0].__bound__"),
    ],
)
def test_evaluated_annotation_is_an_input_and_an_effect(nb, definition, expression):
    cell = f"%%checkpoint demo\nwork()\ny = {expression}.__name__"
    for number, expected_work in [("int", ["ran"]), ("str", ["ran"]), ("int", [])]:
        nb.run(f"Number = {number}\n{definition}")
        result = nb.run(cell)
        assert (result.work, nb.evaluate("y")) == (expected_work, number), result.text
        nb.run("Number = bytes")
        assert nb.evaluate(f"{expression}.__name__") == number


def test_step_with_a_forward_reference_runs_in_worker_processes(nb):
    nb.run("""
        import dataclasses, nbcheckpoint
        @dataclasses.dataclass
        class Node:
            parent: Node | None = None
        @nbcheckpoint.step
        def list_fields(x: Undefined): return list(Node.__annotations__)
    """)
    assert nb.evaluate("nbcheckpoint.map(list_fields, [1, 2], n_jobs=2)") == [["parent"]] * 2
