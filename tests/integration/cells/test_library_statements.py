"""Statements that change the state of a library that has no table of settings."""

import pytest
from kernel_pair import RerunCase, make_cell

# This module is not a file of the project, so it counts as a library.
LIBRARY = """
import sys, types
sys.modules['meter'] = meter = types.ModuleType('meter')
vars(meter)['__file__'] = 'meter'
exec('''
UNIT, _digits, sent = 'm', 1, []
def precision(digits):
    global _digits
    _digits = digits
def send_metric(value): sent.append(value)
def register_format(function): Reading.format = function
class Reading:
    def format(self): return f'{1 / 3:.{_digits}f}{UNIT}'
''', vars(meter))
"""
FORMAT = "meter.Reading().format()"
STATEMENTS = {
    "attribute": "meter.UNIT = 'k' * @@",
    "call that stores its argument": "meter.precision(@@)",
    "patched method": "meter.Reading.format = lambda self: @@",
    "global of a registered function": "N = @@\ndef show(self): return N\nmeter.register_format(show)",
    "decorator": "@meter.register_format\ndef show(self): return @@",
}


def vary_setup(setup, body):
    return RerunCase(setup.replace("@@", "2"), body, "y", setup.replace("@@", "3"))


@pytest.mark.parametrize("statement", STATEMENTS.values(), ids=STATEMENTS)
def test_earlier_statement_is_an_input(kernels, statement):
    kernels.assert_misses(vary_setup(LIBRARY + statement, f"y = {FORMAT}"))


@pytest.mark.parametrize("name", [name for name in STATEMENTS if name != "decorator"])
def test_hit_repeats_a_statement(kernels, name):
    kernels.assert_hits(RerunCase(LIBRARY, STATEMENTS[name].replace("@@", "2"), FORMAT))


def test_statement_of_an_unused_library_is_no_input(kernels):
    kernels.assert_hits(vary_setup(LIBRARY + STATEMENTS["attribute"], "import json; y = 1"))


def test_hit_does_not_repeat_other_calls(kernels):
    result = kernels.run_twice(RerunCase(LIBRARY, "meter.send_metric(1); y = 1", "y"))
    assert (result.work, kernels.second.evaluate("meter.sent")) == ([], [])


COMPUTED_STATEMENTS = {
    "argument": "meter.precision(len('abc'))",
    "rebound variable": "n = 2\nmeter.precision(digits=n)\nn = 3",
    "loop": "for n in (3, 2): meter.precision(n)",
    "assigned object": "import fractions; meter.UNIT = fractions.Fraction(1, 2)",
}


@pytest.mark.parametrize("body", COMPUTED_STATEMENTS.values(), ids=COMPUTED_STATEMENTS)
def test_hit_repeats_a_statement_with_the_values_that_it_computed(kernels, body):
    kernels.assert_hits(RerunCase(LIBRARY, body, FORMAT))


def test_any_call_of_a_native_function_is_an_input(kernels):
    setup = f"{LIBRARY}meter.__dict__['mode'] = meter.sent.append\nmeter.mode(@@)"
    kernels.assert_misses(vary_setup(setup, "y = meter.__dict__['sent'][:]"))


def test_unrepeatable_statement_makes_the_cell_run(kernels):
    body = "meter.Reading.format = (digit for digit in '11').__next__"
    case = RerunCase(LIBRARY, body, FORMAT, reason="changes meter")
    kernels.assert_misses(case, same_value=True)


def test_cell_with_a_statement_hits_in_the_same_kernel(kernels):
    kernel = kernels.first
    kernels.reset(kernel, kernels.create_directory())
    kernel.run(LIBRARY)
    cell = make_cell(f"meter.precision(2)\ny = {FORMAT}", "repeated")
    assert [kernel.run(cell).work for _ in range(2)] == [["ran"], []]


def test_step_depends_on_a_statement(kernels):
    kernel = kernels.first
    kernels.reset(kernel, kernels.create_directory())
    kernel.run(f"{LIBRARY}import nbcheckpoint\n@nbcheckpoint.step\ndef read(n): return {FORMAT}")
    for digits, expected in ((1, "0.3m"), (2, "0.33m")):
        kernel.run(f"meter.precision({digits})\ny = [read(0), read(1), read(0)]")
        assert kernel.evaluate("y") == [expected] * 3


def test_failed_run_resumes_with_its_statements(kernels):
    cell = (
        "%%checkpoint readings --every 1\n"
        "y = []\n"
        "meter.precision(2)\n"
        "for index in range(3):\n"
        "    work(index)\n"
        "    if index == 2 and sys.should_fail: raise ValueError\n"
        f"    y.append({FORMAT})\n"
    )
    directory = kernels.create_directory()
    for kernel in (kernels.first, kernels.second):
        kernels.reset(kernel, directory)
        kernel.run(f"{LIBRARY}vars(sys)['should_fail'] = {kernel is kernels.first}")
        result = kernel.try_run(cell)
    assert result.work == ["2"]
    assert kernels.second.evaluate("y") == ["0.33m"] * 3
    kernels.reset(kernels.first, directory)
    kernels.first.run(LIBRARY)
    assert kernels.first.run(cell).work == []
    assert kernels.first.evaluate(FORMAT) == "0.33m"


HELD_CODE = {
    "SQL function": vary_setup(
        "import sqlite3\ncon = sqlite3.connect('a.db')\ndef f(): return @@\ncon.create_function('f', 0, f)",
        "y = con.execute('select f()').fetchall()",
    ),
    "subclass": vary_setup(
        "class Base:\n @classmethod\n def get(cls): return cls.__subclasses__()[0].n\nclass A(Base): n = @@",
        "y = Base.get()",
    ),
    "SQLite pragma": vary_setup(
        "import sqlite3\ncon = sqlite3.connect('a.db')\ncon.execute(f'pragma case_sensitive_like = {@@ % 2}')",
        "y = con.execute(\"select 'a' like 'A'\").fetchall()",
    ),
    "DuckDB variable": vary_setup(
        "import duckdb\ncon = duckdb.connect()\ncon.sql('set variable n = @@')",
        "y = con.sql(\"select getvariable('n')\").fetchall()",
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", HELD_CODE.values(), ids=HELD_CODE)
def test_what_a_library_holds_is_an_input(kernels, case):
    kernels.assert_misses(case)
