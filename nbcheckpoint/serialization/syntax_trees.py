"""Reading source code, and copying syntax trees."""

import ast
import inspect
from typing import Any

_SHARED_NODE_TYPES = (ast.expr_context, ast.operator, ast.boolop, ast.unaryop, ast.cmpop)


def read_source_text(definition: Any) -> str:
    """Return the source of the function, code or module `definition`, or "" if it has none."""
    try:
        return inspect.getsource(definition)
    except OSError, TypeError, SyntaxError:
        return ""


def copy_syntax_tree[Node: ast.AST](tree: Node) -> Node:
    """Return a deep copy of `tree` that keeps the operator and context nodes.

    All parsed trees share those nodes. IPython's tracebacks give them a `parent` attribute, through
    which a plain deep copy would copy the tree of a whole source file.
    """
    duplicate: Node = _copy_field(tree)
    return duplicate


def _copy_field(value: Any) -> Any:
    """Copy the nodes and lists in `value`. `copy.deepcopy` takes several times as long."""
    if type(value) is list:
        return [_copy_field(item) for item in value]
    if not isinstance(value, ast.AST) or isinstance(value, _SHARED_NODE_TYPES):
        return value
    duplicate = ast.AST.__new__(type(value))
    for name, field in vars(value).items():
        setattr(duplicate, name, _copy_field(field) if name in value._fields else field)
    return duplicate
