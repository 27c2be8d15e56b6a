import ast

import pytest

from nbcheckpoint.instrumentation.safepoints import (
    get_accumulated_values,
    get_loop_accumulators,
    split_comprehension,
)
from tests.unit.instrumentation.helpers import find_safepoint, instrument, parse_statement

LOOP = """
    total = 0
    for x in items:
        y = f(x)
        total += y
    total
"""


def test_safepoints_precede_statements_and_end_loop_bodies():
    code = instrument(LOOP)
    properties = [(point.is_boundary, point.ends_item) for point in code.safepoints]
    assert properties == [
        (False, False),
        (True, False),
        (False, False),
        (True, False),
        (True, True),
        (True, False),
    ]
    assert code.loops[0].item_end is code.safepoints[4]


def test_anchors_and_digests_match_those_that_format_3_stored():
    code = instrument(LOOP)
    assert code.safepoints[4].anchors == ["end of 425f189be62d body", "after b4434e2c9675"]
    assert code.safepoints[0].statement_digest == "890bc089e4d5"


def test_item_end_keeps_its_first_anchor_after_an_edit():
    edited = instrument("import os\nfor x in other_items:\n    total += g(x)")
    assert edited.loops[0].item_end.anchors[0] == instrument(LOOP).loops[0].item_end.anchors[0]


@pytest.mark.parametrize(
    ("source", "is_boundary"),
    [
        ("try: a(); here()\nfinally: b()", True),
        ("try: a()\nfinally: b(); here()", False),
        ("try: a()\nexcept Error: b(); here()", False),
        ("try: a(); here()\nexcept* Error: b()", False),
        ("async for x in items: a(); here()", False),
    ],
)
def test_boundaries_exclude_blocks_with_state_that_cannot_be_saved(source, is_boundary):
    assert find_safepoint(instrument(source), "here").is_boundary is is_boundary


def test_continue_in_a_handler_is_a_boundary():
    code = instrument("for x in items:\n try: a()\n except Error: continue")
    safepoint = find_safepoint(code, "continue")
    assert (safepoint.is_boundary, safepoint.ends_item) == (True, True)


def test_definite_assignment_requires_both_branches():
    code = instrument("if c: a = b = 1\nelse: a = 2\nhere()")
    assert find_safepoint(code, "here").definitely_assigned == {"a"}


def test_loop_sites_describe_nesting_and_iterables():
    code = instrument("for x in range(len(a)):\n    y = [f(z) for z in load(x)]")
    assert [
        (site.is_innermost, site.is_comprehension, site.has_pure_iterable) for site in code.loops
    ] == [(False, False, True), (True, True, False)]


def test_future_import_stays_first():
    code = instrument("from __future__ import annotations\nx = 1")
    assert code.tree.body[0].module == "__future__"
    assert len(code.safepoints) == 1


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("y = [abs(x) for x in items if x != -2]", [1, 3]),
        ("y: set = {abs(x) % 2 for x in items}", {0, 1}),
        ("y = {x: abs(x) for x in items}", {-1: 1, -2: 2, -3: 3}),
        ("y = [abs(z) for x in items for z in (x, 0)]", [1, 0, 2, 0, 3, 0]),
    ],
)
def test_batched_form_computes_the_same_value(source, expected):
    module = ast.Module(split_comprehension(parse_statement(source)), [])
    namespace = {"items": [[-1], [-2, -3]]}  # two batches
    exec(compile(ast.fix_missing_locations(module), "", "exec"), namespace)
    assert namespace["y"] == expected
    assert not get_accumulated_values(namespace)


@pytest.mark.parametrize(
    "source",
    [
        "y = [x + 1 for x in load()]",
        "y = [f(lambda: x) for x in items]",
        "y = [(f(x) for _ in items) for x in items]",
        "y = [f(x) async for x in items]",
        "y.attribute = [f(x) for x in items]",
    ],
)
def test_other_statements_are_unchanged(source):
    statement = parse_statement(source)
    assert split_comprehension(statement) == [statement]


def test_accumulator_keeps_its_stored_name():
    _, loop, *_ = split_comprehension(parse_statement("_y_ = [f(x) for x in items]"))
    assert get_loop_accumulators(loop) == {"__nbcheckpoint_part__y___": "_y_"}
    assert get_loop_accumulators(parse_statement("for x in items: y += x")) == {}
