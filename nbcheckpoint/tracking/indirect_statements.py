"""Finds the library statements inside the user's functions and modules that a statement runs.

Each is inlined: the caller's arguments replace its parameters, and imports replace its libraries.
It can then be classified, and repeated, as if it were a statement of the notebook.
"""

import ast
import inspect
import linecache
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from textwrap import dedent
from tokenize import TokenError
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from nbcheckpoint.serialization import lazy_imports
from nbcheckpoint.serialization.scopes import Namespace, is_library_module, is_local_module
from nbcheckpoint.serialization.syntax_trees import copy_syntax_tree
from nbcheckpoint.tracking.hooks import unwrap_hooked
from nbcheckpoint.tracking.library_statements import (
    LibraryStatement,
    classify_statement,
    describe_statement,
    is_library_part,
    is_scalar,
    is_user_definition,
    iter_candidates,
    parse_cell,
)

_DEFINITION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
_SIMPLE_STATEMENTS = (ast.Expr, ast.Assign, ast.AnnAssign, ast.Import, ast.ImportFrom, ast.Return)
# Stands for a value that is known only while the function runs. As a call, it is not pure.
_UNKNOWN_VALUE = ast.Call(ast.Constant(...))


class _Scope(NamedTuple):
    """Code that runs with the globals `namespace`.

    Attributes:
        local_values: For each local variable, an expression that is valid in the notebook.
        is_certain: The code runs whenever the notebook's statement does.
    """

    namespace: Namespace
    local_values: dict[str, ast.expr]
    is_certain: bool


class _Body(NamedTuple):
    """The parts of a function or module that inlining needs. Each has whether it always runs."""

    candidates: list[tuple[ast.stmt, bool]]
    callers: list[tuple[ast.AST, bool]]  # the calls and imports
    assigned_names: set[str]


def list_indirect_statements(node: ast.stmt, notebook: Namespace) -> list[LibraryStatement]:
    """Return the library statements in the functions and modules that `node` calls or imports.

    A method is not followed, nor is a function that is passed as an argument.
    """
    body = _analyze_body([node])
    inliner = _Inliner(notebook)
    statements = list(inliner.iter_called_statements(body, _Scope(notebook, {}, True)))
    if all(statement.is_pure for statement in statements):
        return statements
    caller = describe_statement("", "", node)  # Its arguments may decide what they do.
    return [
        statement
        if statement.is_pure
        else statement._replace(
            definition=statement.definition + caller.source, paths=statement.paths | caller.paths
        )
        for statement in statements
    ]


def has_library_statements(module: ModuleType) -> bool:
    """Return whether the top-level code of the local `module` changes a library."""
    return any(_Inliner({}).iter_module_statements(module))


class _Inliner:
    def __init__(self, notebook: Namespace) -> None:
        self._notebook = notebook
        self._visited: set[object] = set()

    def iter_called_statements(self, body: _Body, scope: _Scope) -> Iterator[LibraryStatement]:
        for node, is_certain in body.callers:
            if isinstance(node, ast.Call):
                function = self._find_function(node.func, scope)
                if function and function not in self._visited:
                    self._visited.add(function)
                    caller_scope = scope._replace(is_certain=scope.is_certain and is_certain)
                    yield from self._iter_function_statements(function, node, caller_scope)
            else:
                for module in filter(is_local_module, _list_imported_modules(node)):
                    yield from self.iter_module_statements(module)

    def iter_module_statements(self, module: ModuleType) -> Iterator[LibraryStatement]:
        if module not in self._visited:
            self._visited.add(module)
            body = _parse_module(module, id(vars(module).get("__spec__")))
            for statement in self._iter_statements(body, _Scope(vars(module), {}, True)):
                yield statement._replace(is_imported=True)

    def _iter_function_statements(
        self, function: FunctionType, call: ast.Call, caller: _Scope
    ) -> Iterator[LibraryStatement]:
        code = function.__code__
        body = _parse_function(code)
        names = (*code.co_varnames, *code.co_cellvars, *code.co_freevars, *body.assigned_names)
        local_values: dict[str, ast.expr] = dict.fromkeys(names, _UNKNOWN_VALUE)
        if not (body.candidates or body.callers):
            return
        keywords = {keyword.arg or "*": keyword.value for keyword in call.keywords}
        with suppress(TypeError):
            signature = inspect.signature(copy_parameters(function))
            bound = signature.bind(*call.args, **keywords)
            bound.apply_defaults()
            if not any(isinstance(argument, ast.Starred) for argument in call.args):
                for name, argument in bound.arguments.items():
                    if name in body.assigned_names:
                        continue
                    if isinstance(argument, ast.expr):
                        local_values[name] = self._inline(argument, caller)
                    else:
                        local_values[name] = _make_expression(argument)
        for node, _ in body.callers:
            for name, value in _iter_import_bindings(node):
                local_values[name] = _make_expression(value)
        scope = _Scope(function.__globals__, local_values, caller.is_certain)
        yield from self._iter_statements(body, scope)

    def _iter_statements(self, body: _Body, scope: _Scope) -> Iterator[LibraryStatement]:
        for node, is_certain in body.candidates:
            root = _get_root_name(node)
            root_value = scope.local_values.get(root) or self._inline(ast.Name(root), scope)
            if not is_library_part(root_value, self._notebook):  # Most statements end here.
                continue
            if statement := classify_statement(self._inline(node, scope), self._notebook):
                is_pure = statement.is_pure and is_certain and scope.is_certain
                yield statement._replace(is_pure=is_pure)
        yield from self.iter_called_statements(body, scope)

    def _find_function(self, node: ast.expr, scope: _Scope) -> FunctionType | None:
        """Return the user's function that `node` names, directly or through local modules."""
        value = _get_named_value(node, scope)
        is_function = type(value) is FunctionType and is_user_definition(value)
        return value if is_function else None

    def _inline[Node: ast.AST](self, node: Node, scope: _Scope) -> Node:
        """Return a copy of `node` that has the same meaning in the notebook as in `scope`."""
        inlined: Node = _NameReplacer(scope, self._notebook).visit(copy_syntax_tree(node))
        return inlined


class _NameReplacer(ast.NodeTransformer):
    def __init__(self, scope: _Scope, notebook: Namespace) -> None:
        self._scope = scope
        self._is_notebook = scope.namespace is notebook

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self._scope.local_values:
            return self._scope.local_values[node.id]
        if self._is_notebook or node.id not in self._scope.namespace:
            return node
        return _make_expression(self._scope.namespace[node.id])


def copy_parameters(function: FunctionType) -> FunctionType:
    """Return a copy of `function` whose signature depends only on its code and its defaults."""
    code, defaults, closure = function.__code__, function.__defaults__, function.__closure__
    return FunctionType(code, {}, None, defaults, closure, function.__kwdefaults__)


def _make_expression(value: Any) -> ast.expr:
    """Return an expression for `value` if it is a scalar, or a library's module or definition."""
    value = unwrap_hooked(lazy_imports.get_loaded_target(value))
    if is_scalar(value):
        return ast.Constant(value)
    if issubclass(type(value), ModuleType):
        module, name = object.__getattribute__(value, "__dict__").get("__name__"), ""
    elif issubclass(type(value), (type, FunctionType, BuiltinFunctionType)):
        module, name = value.__module__, value.__name__
    else:
        return _UNKNOWN_VALUE
    if not is_library_module(module):
        return _UNKNOWN_VALUE
    call = ast.parse(f"__import__({module!r}, fromlist='_')", mode="eval").body
    return ast.Attribute(call, name) if name else call


def _get_named_value(node: ast.expr, scope: _Scope) -> Any:
    match node:
        case ast.Name(name) if name not in scope.local_values:
            return lazy_imports.get_loaded_target(scope.namespace.get(name))
        case ast.Attribute(owner, name) if is_local_module(
            module := _get_named_value(owner, scope)
        ):
            return vars(module).get(name)
    return None


def _get_root_name(node: ast.AST) -> str:
    """Return the name at the start of what the statement `node` calls or assigns to, or ""."""
    match node:
        case ast.Name(name):
            return name
        case (
            ast.Assign([child])
            | ast.AugAssign(child)
            | ast.Expr(child)
            | ast.Call(child)
            | ast.Attribute(child)
            | ast.Subscript(child)
        ):
            return _get_root_name(child)
    return ""


def _list_imported_modules(node: ast.AST) -> list[Any]:
    """Return the modules that `node` imports, with None for one that is not loaded."""
    match node:
        case ast.Import(aliases):
            return [sys.modules.get(alias.name) for alias in aliases]
        case ast.ImportFrom(str(module), aliases, 0):
            names = [module, *(f"{module}.{alias.name}" for alias in aliases)]
            return list(map(sys.modules.get, names))
    return []


def _iter_import_bindings(node: ast.AST) -> Iterator[tuple[str, Any]]:
    """Yield each name that `node` binds to something that is loaded, if `node` is an import."""
    match node:
        case ast.Import(aliases):
            for alias in aliases:
                module_name = alias.name if alias.asname else alias.name.partition(".")[0]
                if module := sys.modules.get(module_name):
                    yield alias.asname or module_name, module
        case ast.ImportFrom(str(module_name), aliases, 0):
            variables = getattr(sys.modules.get(module_name), "__dict__", {})
            for alias in aliases:
                if alias.name in variables:
                    yield alias.asname or alias.name, variables[alias.name]


@lru_cache(maxsize=1024)
def _parse_function(code: CodeType) -> _Body:
    match parse_cell(dedent(_get_function_source(code))).body:
        case [ast.FunctionDef(code.co_name, body=statements)]:
            if code.co_flags & inspect.CO_GENERATOR:  # A call does not run its body yet.
                statements = [ast.If(_UNKNOWN_VALUE, statements)]
            return _analyze_body(statements)
    return _analyze_body([])


@lru_cache(maxsize=256)
def _parse_module(module: ModuleType, _load_id: int) -> _Body:
    """Parse `module`. `_load_id` changes when it is reloaded."""
    return _analyze_body(parse_cell(_get_module_source(module)).body)


def _get_function_source(code: CodeType) -> str:
    """Return the source of `code`, or an empty string.

    For a code object, `inspect.getsource` resolves the path of every imported module.
    """
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename)
    with suppress(SyntaxError, TokenError):
        return "".join(inspect.getblock(lines[code.co_firstlineno - 1 :]))
    return ""


def _get_module_source(module: ModuleType) -> str:
    with suppress(OSError, TypeError, SyntaxError):
        return inspect.getsource(module)
    return ""


def _analyze_body(statements: list[ast.stmt]) -> _Body:
    body = _Body([], [], set())
    is_reached = True
    for statement in statements:
        is_certain = is_reached and isinstance(statement, _SIMPLE_STATEMENTS)
        for candidate in iter_candidates(ast.Module([statement], [])):
            if not isinstance(candidate, _DEFINITION_NODES):
                body.candidates.append((candidate, is_certain))
        for node in _walk_outside_definitions(statement):
            if isinstance(node, ast.Call | ast.Import | ast.ImportFrom):
                is_outermost = node is statement or node is getattr(statement, "value", None)
                body.callers.append((node, is_certain and is_outermost))
            elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
                body.assigned_names.add(node.id)
            elif isinstance(node, ast.Return):
                is_reached = False
    return body


def _walk_outside_definitions(node: ast.AST) -> Iterator[ast.AST]:
    if not isinstance(node, _DEFINITION_NODES):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _walk_outside_definitions(child)
