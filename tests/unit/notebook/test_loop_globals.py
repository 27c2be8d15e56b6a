"""Top-level loops, whose variables are declared global, behave as in a plain cell."""

import ast
import dis

import pytest

from nbcheckpoint.instrumentation.global_access import declare_loop_globals

LOOPS = {
    "annotation": "for i in range(3):\n    x: int = i\nresult = x",
    "comprehension": "i = 9\nfor j in range(2):\n    x = [y := i for i in range(j + 1)], i, y\nresult = x",
    "class": "for i in range(2):\n    class A:\n        i = 7\n        j = i\nresult = A.j, i",
    "closure": (
        "for i in range(2):\n    def f():\n        i = 5\n        def g():\n"
        "            nonlocal i\n            i += 1\n        g()\n        return i\nresult = f(), i"
    ),
    "handler": (
        "for i in (0, 1):\n    try:\n        1 / i\n    except ArithmeticError as error:\n"
        "        result = str(error)\n    del i"
    ),
    "declaration": "for i in range(2):\n    global result\n    result = i",
}


@pytest.mark.parametrize("source", LOOPS.values(), ids=LOOPS)
def test_declarations_do_not_change_the_result(shell, run_cell, source):
    expected = {}
    exec(source, expected)
    assert "saved" in run_cell(f"%%checkpoint\n{source}")
    assert shell.user_ns["result"] == expected["result"]


def test_loop_reads_no_variable_by_name():
    tree = declare_loop_globals(ast.parse("for i in items: total += len(i)"))
    opnames = {item.opname for item in dis.get_instructions(compile(tree, "<cell>", "exec"))}
    assert "LOAD_GLOBAL" in opnames and "LOAD_NAME" not in opnames
