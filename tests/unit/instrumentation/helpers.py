import ast
from textwrap import dedent

from nbcheckpoint.instrumentation.safepoints import InstrumentedCode


def instrument(source):
    return InstrumentedCode(ast.parse(dedent(source)))


def parse_statement(source):
    return ast.parse(dedent(source)).body[0]


def find_safepoint(code, prefix):
    """Return the first safepoint of `code` whose next statement starts with `prefix`."""
    return next(
        safepoint
        for safepoint in code.safepoints
        if safepoint.next_statement and ast.unparse(safepoint.next_statement).startswith(prefix)
    )


def list_statements(safepoints):
    return [ast.unparse(safepoint.next_statement) for safepoint in safepoints]
