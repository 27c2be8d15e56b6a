import ast

import pytest

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.instrumentation.resume_tree import (
    UnsavedVariables,
    build_resume_path,
    build_resume_tree,
    find_edited_statements,
    get_live_names,
    plan_reexecution,
)
from tests.unit.instrumentation.helpers import find_safepoint, instrument, list_statements


def list_called_names(statements):
    """Return the functions that `statements` call by a bare name."""
    nodes = ast.walk(ast.Module(statements, []))
    calls = (node for node in nodes if isinstance(node, ast.Call))
    return {call.func.id for call in calls if isinstance(call.func, ast.Name)}


def test_path_omits_earlier_statements_and_enters_with_again():
    code = instrument("""
        before()
        if condition():
            with manager():
                first()
                here()
        else:
            other_branch()
        after()
    """)
    path = build_resume_path(find_safepoint(code, "here"), [])
    assert list_called_names(path) == {"manager", "here", "after"}


def test_path_includes_reexecuted_statements():
    code = instrument("client = connect()\nbefore()\nhere(client)")
    path = build_resume_path(find_safepoint(code, "here"), [find_safepoint(code, "client")])
    assert list_called_names(path) == {"connect", "here"}


def test_last_expression_stays_at_the_top_level():
    code = instrument("from __future__ import annotations\nfor x in items: f(x)\nresult")
    tree = build_resume_tree(code, [build_resume_path(code.loops[0].item_end, [])])
    assert tree.body[0].module == "__future__"
    assert ast.unparse(tree.body[-1]) == "result"


def plan_statements(source, unsaved_names, *, recreatable=(), writing_lines=()):
    """Return the statements that run again to resume `source` before the call of `here`."""
    code = instrument(source)
    safepoint = find_safepoint(code, "here")
    unsaved = UnsavedVariables(
        reasons=dict.fromkeys(unsaved_names, "no pickle"),
        recreatable=recreatable,
        writing_lines=writing_lines,
        passed_safepoints=code.safepoints[: safepoint.index + 1],
        read_by_functions=(),
    )
    return list_statements(plan_reexecution(safepoint, unsaved))


def test_recreatable_variable_is_recreated_with_its_dependencies():
    source = "file = open(p)\nwriter = wrap(file)\nx = f()\nhere(writer)"
    names = ["file", "writer"]
    assert plan_statements(source, names, recreatable=names) == [
        "file = open(p)",
        "writer = wrap(file)",
    ]


def test_iterator_of_an_enclosing_loop_is_recreated_and_advanced():
    source = "rows = generate()\nnext(rows)\nfor row in rows:\n    a()\n    here(row)"
    assert plan_statements(source, ["rows"]) == ["rows = generate()", "next(rows)"]


def test_unsaved_variable_that_is_not_read_again_needs_nothing():
    assert plan_statements("handle = f()\nhere()", ["handle"]) == []


def test_unsaved_variable_that_is_read_again_prevents_resuming():
    with pytest.raises(UnsupportedObjectError, match=r"`handle` cannot be saved \(no pickle\)"):
        plan_statements("handle = f()\nhere(handle)", ["handle"])


def test_with_that_wrote_a_file_is_entered_again_only_for_a_plain_file():
    source = "with create(p) as file:\n    a()\n    here(file)"
    assert plan_statements(source, ["file"], recreatable=["file"], writing_lines=[1]) == []
    with pytest.raises(UnsupportedObjectError, match="line 1 would overwrite its file"):
        plan_statements(source, [], writing_lines=[1])


def test_live_names_exclude_variables_that_are_assigned_first():
    code = instrument("a = before()\nhere(a)\nb = 1\nafter(b)")
    live_names = get_live_names(find_safepoint(code, "here"))
    assert live_names & {"a", "b", "before", "after"} == {"a", "after"}


def test_only_edits_that_cannot_overwrite_progress_are_executed():
    original = instrument("rate = 1\nresults = []\nhere()")
    edited = instrument("import os\nrate = -2\nresults = [0]\nnew = f()\nlog()\nhere()")
    digests = [safepoint.statement_digest for safepoint in original.safepoints]
    edits = find_edited_statements(
        find_safepoint(edited, "here"), edited, digests, {"rate", "results"}
    )
    assert list_statements(edits.to_execute) == ["import os", "rate = -2", "new = f()"]
    assert edits.skipped_lines == [3, 5]
