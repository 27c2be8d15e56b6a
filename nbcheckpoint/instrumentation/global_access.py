"""Speeds up top-level loops by declaring their variables global, to offset their safepoints.

Top-level code looks each name up in its locals, and the interpreter does not specialize that
instruction. Where the locals are the globals, a `global` statement changes only the speed.
"""

import ast

from nbcheckpoint.instrumentation.ast_utils import FUNCTION_NODES

_LOOP_NODES = (ast.For, ast.While)
_SCOPE_NODES = (
    *FUNCTION_NODES.__args__,
    *(ast.ClassDef, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
)


def declare_loop_globals(tree: ast.Module) -> ast.Module:
    """Return `tree`, with a declaration for each top-level statement that contains a loop.

    Each statement must be compiled by itself, as IPython does, since a name cannot be declared
    after its first use.
    """
    return ast.Module(list(map(_declare_globals, tree.body)), tree.type_ignores)


def _declare_globals(statement: ast.stmt) -> ast.stmt:
    """Return one statement that declares the names of `statement` and runs it, if it has a loop."""
    nodes: list[ast.AST] = [statement]
    for node in nodes:  # The list grows.
        if not isinstance(node, _SCOPE_NODES):
            nodes += ast.iter_child_nodes(node)
    if not any(isinstance(node, _LOOP_NODES) for node in nodes):
        return statement
    names = sorted({node.id for node in nodes if isinstance(node, ast.Name)})
    condition = ast.copy_location(ast.Constant(True), statement)
    declaration = ast.copy_location(ast.Global(names), statement)
    return ast.copy_location(ast.If(condition, [declaration, statement]), statement)
