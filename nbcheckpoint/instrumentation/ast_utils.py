"""Analysis of single statements, templates for generated ones, and a stable text form of trees."""

import ast
import copy
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nbcheckpoint.serialization.bytecode import CodeAnalysis, analyze_code

# The prefix of each name that generated code uses. These names are deleted when the run ends.
INTERNAL_NAME_PREFIX = "__nbcheckpoint"
RUNTIME_NAME = f"{INTERNAL_NAME_PREFIX}__"  # bound to the `ResumableRun`
LOOP_TRACKER_NAME = f"{INTERNAL_NAME_PREFIX}_loops__"  # bound to the frame's `LoopTracker`
CALL_RECORDER_NAME = f"{INTERNAL_NAME_PREFIX}_calls__"  # bound to the frame's `CallRecorder`
CALL_FLAGS_NAME = f"{INTERNAL_NAME_PREFIX}_call_flags__"  # by index of `CallStatement`
ATTEMPT_NAME = f"{INTERNAL_NAME_PREFIX}_attempt__"  # bound to the frame's `FrameResumer`

FUNCTION_NODES = ast.FunctionDef | ast.AsyncFunctionDef

# Takes an original node and its copy with transformed children. Returns the node to use.
type NodeTransform = Callable[[Any, Any], Any]


class _PlaceholderReplacer(ast.NodeTransformer):
    """A transformer that replaces the placeholder names of a template with nodes."""

    def __init__(self, replacements: dict[str, ast.expr | list[ast.stmt]]) -> None:
        self._replacements = replacements

    def visit_Expr(self, node: ast.Expr) -> ast.AST | list[ast.stmt]:
        if isinstance(node.value, ast.Name):
            statements = self._replacements.get(node.value.id)
            if isinstance(statements, list):
                return statements or [ast.Pass()]
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST | list[ast.stmt]:
        return self._replacements.get(node.id, node)


def parse_template(
    location: ast.AST, source: str, **replacements: ast.expr | list[ast.stmt]
) -> Any:
    """Return the statement in `source`, with the source position of the node `location`.

    Args:
        replacements: For each placeholder name in `source`, the expression or the list of
            statements to put there. They keep their own positions.
    """
    statement = ast.parse(source).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, location)
    return _PlaceholderReplacer(replacements).visit(statement) if replacements else statement


def transform_nodes(
    node: Any, transform: NodeTransform, opaque_types: tuple[type, ...] = ()
) -> Any:
    """Return the tree or list `node` with `transform` applied bottom-up, without modifying it.

    Unchanged subtrees are shared with `node`. The children of `opaque_types` are not visited.
    """
    if isinstance(node, list):
        items = [transform_nodes(item, transform, opaque_types) for item in node]
        return node if items == node else items
    if not isinstance(node, ast.AST):
        return node
    result = node
    if not isinstance(node, opaque_types):
        for name, child in ast.iter_fields(node):
            if (new_child := transform_nodes(child, transform, opaque_types)) is not child:
                result = clone_node(node) if result is node else result
                setattr(result, name, new_child)
    return transform(node, result)


def clone_node[Node: ast.AST](node: Node, **fields: Any) -> Node:
    """Return a shallow copy of `node` with the given `fields` replaced."""
    return type(node)(**(vars(node) | fields))


def build_method_call(location: ast.AST, owner: str, method: str, *arguments: Any) -> ast.Call:
    """Return `owner.method(*arguments)` at `location`. An argument is a node or a constant."""
    function = ast.Attribute(ast.Name(owner), method)
    nodes = [item if isinstance(item, ast.expr) else ast.Constant(item) for item in arguments]
    return ast.copy_location(ast.Call(function, nodes), location)


def analyze_statements(*statements: ast.stmt) -> CodeAnalysis:
    """Return what `statements` read and assign when they run at the top level of a module."""
    tree = ast.fix_missing_locations(ast.Module(list(statements), []))
    # The shell reports warnings and syntax errors when it compiles the cell itself.
    try:
        with warnings.catch_warnings(action="ignore"):
            code = compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except SyntaxError:
        return CodeAnalysis()
    return analyze_code(code, is_top_level=True)


def analyze_header(
    statement: ast.stmt, analyze: Callable[[ast.stmt], CodeAnalysis] = analyze_statements
) -> CodeAnalysis:
    """Return what `analyze` finds in the part of `statement` before any safepoint inside it."""
    header = _extract_header(statement)
    analysis = analyze(header)
    excluded = {
        name for name in analysis.possible_assignments if name.startswith(INTERNAL_NAME_PREFIX)
    }
    # The first safepoint in the block records what a loop, `with` or `case` binds.
    if isinstance(header, ast.For | ast.AsyncFor | ast.With | ast.AsyncWith | ast.Match):
        walruses = (node for node in ast.walk(header) if isinstance(node, ast.NamedExpr))
        excluded |= get_bound_names(header) - {walrus.target.id for walrus in walruses}
    return replace(
        analysis,
        definite_assignments=analysis.definite_assignments - excluded,
        possible_assignments=analysis.possible_assignments - excluded,
    )


def is_future_import(statement: ast.stmt) -> bool:
    """Return whether `statement` imports from `__future__`."""
    return isinstance(statement, ast.ImportFrom) and statement.module == "__future__"


def get_read_names(*analyses: CodeAnalysis) -> set[str]:
    """Return the variables that the code of `analyses` reads, without their attributes."""
    return {path[0] for analysis in analyses for path in analysis.reads}


def get_bound_names(*nodes: ast.AST) -> set[str]:
    """Return the names that `nodes` bind, except internal names and comprehension targets."""
    descendants = [descendant for node in nodes for descendant in ast.walk(node)]
    names: set[str | None] = set()
    for node in descendants:
        match node:
            case (
                ast.Name(id=name, ctx=ast.Store())
                | ast.MatchAs(name=name)
                | ast.MatchStar(name=name)
                | ast.MatchMapping(rest=name)
            ):
                names.add(name)
    if targets := [node.target for node in descendants if isinstance(node, ast.comprehension)]:
        names -= get_bound_names(*targets)
    return {name for name in names if name and not name.startswith(INTERNAL_NAME_PREFIX)}


def dump_syntax(node: object) -> str:
    """Return `node`, a syntax tree or a list of them, as text that excludes source positions.

    The output of `ast.dump` changes between Python releases. This format is fixed, so a checkpoint
    is still matched with its cell, and a snapshot with its statement, after a Python upgrade.
    """
    if isinstance(node, list):
        return f"[{', '.join(map(dump_syntax, node))}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    is_literal = isinstance(node, ast.Constant | ast.MatchSingleton)
    fields = [
        f"{name}={dump_syntax(value)}"
        for name, value in ast.iter_fields(node)
        if (is_literal and name == "value") or not _is_default_value(name, value)
    ]
    return f"{type(node).__name__}({', '.join(fields)})"


def _is_default_value(field_name: str, value: object) -> bool:
    return value is None or value == [] or (field_name == "is_lazy" and not value)


def _extract_header(statement: ast.stmt) -> ast.stmt:
    """Return a statement that reads and binds what `statement` does outside its blocks."""
    if isinstance(statement, ast.Import | ast.ImportFrom):
        names = (alias.asname or alias.name.partition(".")[0] for alias in statement.names)
        return ast.parse(" = ".join([*(name for name in names if name != "*"), "0"])).body[0]
    if isinstance(statement, ast.Break | ast.Continue):
        return ast.Pass()
    if isinstance(statement, FUNCTION_NODES | ast.ClassDef):
        return _extract_definition_header(statement)
    if isinstance(statement, ast.Try | ast.TryStar):
        # The compiler would drop the handlers of a `try` whose body is `pass`.
        exception_types = [handler.type for handler in statement.handlers if handler.type]
        return ast.Expr(ast.Tuple(exception_types, ast.Load()))
    if isinstance(statement, ast.While):
        return ast.If(statement.test, [ast.Pass()], [])
    header = copy.copy(statement)
    if isinstance(header, ast.Match):
        header.cases = [
            ast.match_case(case.pattern, case.guard, [ast.Pass()]) for case in header.cases
        ]
    elif isinstance(header, ast.If | ast.For | ast.AsyncFor):
        header.body = [ast.Pass()]
        header.orelse = []
    elif isinstance(header, ast.With | ast.AsyncWith):
        header.body = [ast.Pass()]
    return header


def _extract_definition_header(
    definition: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef,
) -> ast.stmt:
    """Return `definition` without the function bodies that executing it cannot run."""
    if definition.decorator_list:  # A decorator may call the function, or pass it to a caller.
        return definition
    header = copy.copy(definition)
    if isinstance(definition, ast.ClassDef):
        header.body = [
            _extract_definition_header(member) if isinstance(member, FUNCTION_NODES) else member
            for member in definition.body
        ]
    else:
        header.body = [ast.Pass()]
    return header
