import ast

import pytest

from nbcheckpoint.instrumentation.ast_utils import (
    analyze_header,
    analyze_statements,
    dump_syntax,
    get_bound_names,
    get_read_names,
    parse_template,
)
from tests.unit.instrumentation.helpers import parse_statement


def test_template_takes_the_location_and_replaces_placeholders():
    location = ast.parse("\n\nx").body[0]
    condition = parse_statement("a < b").value
    statement = parse_template(
        location, "if TEST: BODY\nelse: EMPTY", TEST=condition, BODY=[location], EMPTY=[]
    )
    assert ast.unparse(statement) == "if a < b:\n    x\nelse:\n    pass"
    assert (statement.lineno, statement.test.lineno) == (3, 1)


@pytest.mark.parametrize(
    ("source", "reads", "assignments"),
    [
        ("x = f(y)", {"f", "y"}, {"x"}),
        ("import os.path, json as j", set(), {"os", "j"}),
        ("for x in items: body(x)", {"items"}, set()),
        ("with manager() as x: body(x)", {"manager"}, set()),
        ("while (x := read()): body(x)", {"read"}, {"x"}),
        ("try: body()\nexcept Error: handle()", {"Error"}, set()),
        ("def f(x=default): return body(x)", {"default"}, {"f"}),
        ("@register\ndef f(): return body()", {"register", "body"}, {"f"}),
    ],
)
def test_header_excludes_inner_blocks(source, reads, assignments):
    header = analyze_header(parse_statement(source))
    assert (get_read_names(header), header.definite_assignments) == (reads, assignments)


def test_statement_that_does_not_compile_has_an_empty_analysis():
    assert not analyze_statements(parse_statement("return x")).reads


def test_bound_names_include_patterns_and_exclude_comprehension_targets():
    source = "match [i for i in x]:\n case [a, *b, {1: _, **c}]: d = 1"
    assert get_bound_names(parse_statement(source)) == {"a", "b", "c", "d"}


def test_syntax_dump_has_a_fixed_format_without_positions():
    expected = "Assign(targets=[Name(id='x', ctx=Store())], value=Constant(value=None))"
    assert dump_syntax(parse_statement("\nx  =  None  # comment")) == expected
