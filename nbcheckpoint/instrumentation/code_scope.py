"""The analysis of statements in the scope in which they run: the top level, or a function.

Results name variables as `Scopes` does. A local variable `x` is `<locals>.x`, and a global of the
function's module `helpers` is `helpers.x`, so neither can be confused with the notebook's `x`.
"""

import ast
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, ClassVar, override

from nbcheckpoint.instrumentation.ast_utils import (
    FUNCTION_NODES,
    INTERNAL_NAME_PREFIX,
    analyze_header,
    analyze_statements,
    get_bound_names,
    transform_nodes,
)
from nbcheckpoint.serialization.bytecode import ALL_NAMES, CodeAnalysis
from nbcheckpoint.serialization.scopes import make_variable_name

LOCAL_SCOPE = "<locals>"


class CodeScope:
    """The scope of top-level code, whose names are the notebook's variables."""

    is_function: ClassVar[bool] = False

    def qualify_name(self, name: str) -> str:
        """Return the variable that the identifier `name` refers to."""
        return name

    def analyze_statements(self, *statements: ast.stmt) -> CodeAnalysis:
        """Return the variables that `statements` read and assign."""
        return analyze_statements(*statements)

    def analyze_header(self, statement: ast.stmt) -> CodeAnalysis:
        """Return the analysis of the part of `statement` before any safepoint inside it."""
        return analyze_header(statement)

    def get_bound_names(self, *nodes: ast.AST) -> set[str]:
        """Return the variables that `nodes` bind."""
        return self.qualify_names(get_bound_names(*nodes))

    def qualify_names(self, names: Iterable[str]) -> set[str]:
        """Return the variables that the identifiers `names` refer to."""
        return set(map(self.qualify_name, names))


TOP_LEVEL = CodeScope()


class FunctionScope(CodeScope):
    """The scope of a function of `module_name`, whose local and free variables are `names`."""

    is_function = True

    def __init__(self, module_name: str, names: Collection[str]) -> None:
        self._module_name = module_name
        self._names = names

    @override
    def qualify_name(self, name: str) -> str:
        if name == ALL_NAMES:
            return name
        is_local = name in self._names or name.startswith(INTERNAL_NAME_PREFIX)
        return make_variable_name(LOCAL_SCOPE if is_local else self._module_name, name)

    @override
    def analyze_statements(self, *statements: ast.stmt) -> CodeAnalysis:
        return self._qualify_analysis(_analyze_function_body(*statements))

    @override
    def analyze_header(self, statement: ast.stmt) -> CodeAnalysis:
        return self._qualify_analysis(analyze_header(statement, _analyze_function_body))

    def _qualify_analysis(self, analysis: CodeAnalysis) -> CodeAnalysis:
        return replace(
            analysis,
            reads={(self.qualify_name(name), *attributes) for name, *attributes in analysis.reads},
            definite_assignments=self.qualify_names(analysis.definite_assignments),
            possible_assignments=self.qualify_names(analysis.possible_assignments),
        )


def remove_local_scope(text: str) -> str:
    """Return `text` with each local variable named as the user wrote it."""
    return text.replace(f"{LOCAL_SCOPE}.", "")


def _analyze_function_body(*statements: ast.stmt) -> CodeAnalysis:
    """Analyze `statements` of a function as top-level code with the same data flow."""

    def replace_return(_: Any, node: Any) -> Any:
        if isinstance(node, ast.Return):
            return ast.copy_location(ast.Raise(node.value), node)
        return node

    def replace_nonlocal(_: Any, node: Any) -> Any:
        if isinstance(node, ast.Nonlocal):
            return ast.copy_location(ast.Global(node.names), node)
        return node

    body = transform_nodes(list(statements), replace_return, FUNCTION_NODES.__args__)
    analysis = analyze_statements(*transform_nodes(body, replace_nonlocal))
    return analysis if analysis.code else CodeAnalysis(reads={(ALL_NAMES,)})
