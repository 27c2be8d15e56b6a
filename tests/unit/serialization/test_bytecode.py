"""The analysis and the digest of code objects."""

import ast

import pytest

from nbcheckpoint.serialization.bytecode import (
    ALL_NAMES,
    FILE_TIMES_MARKER,
    ImportStatement,
    analyze_code,
    compute_code_digest,
    find_unknown_nodes,
)


def analyze_source(source):
    return analyze_code(compile(source, "<cell>", "exec"), is_top_level=True)


def compute_source_digest(source):
    return compute_code_digest(compile(source, "<cell>", "exec"))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("helpers.model.fit(x)", {("helpers", "model", "fit"), ("x",)}),
        ("x = 1\ny = x", set()),
        ("if flag: x = 1\ny = x", {("flag",), ("x",)}),
        ("try: x = f()\nexcept: pass\ny = x", {("f",), ("x",)}),
        ("x = 1\ndef f(): return x + y", {("y",)}),
        ("class A:\n    x = 1\n    def f(self): return x", {("x",)}),
        ("y = globals()['x']", {("x",)}),
        ("y = 'x' in globals()", {("x",)}),
        ("y = globals().get('x')", {("x",)}),
        ("y = globals()[name]", {(ALL_NAMES,), ("name",)}),
    ],
)
def test_reads(source, expected):
    assert analyze_source(source).reads == expected


def test_conditional_assignment_is_possible_but_not_definite():
    analysis = analyze_source("x: int = 1\nif flag: y = 2")
    assert analysis.definite_assignments == {"x"}
    assert analysis.possible_assignments == {"x", "y"}


def test_imports_include_dynamic_ones():
    analysis = analyze_source("from ..a import b\n__import__('c')\n__import__(name)")
    assert analysis.imports == {
        ImportStatement("a", 2, ("b",)),
        ImportStatement("c", 0, ()),
        ImportStatement(ALL_NAMES, 0, ()),
    }


def test_strings_include_the_file_times_marker():
    assert analyze_source("os.path.getmtime('a.csv')").strings == {"a.csv", FILE_TIMES_MARKER}


def test_digest_ignores_layout_but_not_constants():
    digest = compute_source_digest("def f(a, b): return a + b + 1")
    assert digest == compute_source_digest("\n# comment\ndef f(a, b):\n    return (a +\n b + 1)")
    assert digest != compute_source_digest("def f(a, b): return a + b + 1.0")


def test_unknown_syntax_is_reported():
    tree = ast.parse("x = 1")
    assert find_unknown_nodes(tree) == set()
    tree.body.append(type("NewStatement", (ast.stmt,), {})())
    assert find_unknown_nodes(tree) == {"NewStatement"}
