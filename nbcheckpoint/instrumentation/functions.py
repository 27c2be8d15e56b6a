"""Instrumented copies of a function's code, which are compiled from its source.

A copy has the filename, lines, name and free variables of the original. The objects that
instrumented code calls are additional free variables, so each call can have its own.
"""

import ast
import inspect
from collections.abc import Iterable
from functools import cached_property, lru_cache
from types import CodeType
from typing import Any

from nbcheckpoint.instrumentation.ast_utils import (
    ATTEMPT_NAME,
    CALL_FLAGS_NAME,
    CALL_RECORDER_NAME,
    FUNCTION_NODES,
    INTERNAL_NAME_PREFIX,
    LOOP_TRACKER_NAME,
    RUNTIME_NAME,
    build_method_call,
    clone_node,
    transform_nodes,
)
from nbcheckpoint.instrumentation.call_sites import CallTable
from nbcheckpoint.instrumentation.code_scope import FunctionScope
from nbcheckpoint.instrumentation.resume_tree import ResumePath
from nbcheckpoint.instrumentation.safepoints import (
    InstrumentedCode,
    build_loop_release,
    compute_syntax_digest,
)
from nbcheckpoint.serialization.function_source import (
    COMPILE_ERRORS,
    StoredCode,
    compile_function,
    get_code_source,
    parse_function,
)
from nbcheckpoint.tracking.variables import SAFEPOINT_FLAGS_NAME

type _Definition = ast.FunctionDef | ast.AsyncFunctionDef

_RUNTIME_VARIABLES = (
    *(SAFEPOINT_FLAGS_NAME, LOOP_TRACKER_NAME, RUNTIME_NAME),
    *(CALL_FLAGS_NAME, CALL_RECORDER_NAME, ATTEMPT_NAME),
)
_NESTED_SCOPE_NODES = (*FUNCTION_NODES.__args__, ast.ClassDef, ast.Lambda)
_GENERATOR_FLAGS = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR


class InstrumentedFunction:
    """The instrumented form of the code `original`, whose `definition` is in `module_name`.

    Attributes:
        name: The qualified name, for messages.
        is_shown: Whether a position names it. A wrapper that only passes a call on is omitted.
        is_coroutine: Whether it is defined with `async def`.
        parameter_names: The parameters, including `*args` and `**kwargs`.
        keywords_name: The `**kwargs` parameter; empty if there is none.
        local_names: The variables that belong to a call, including its parameters.
        cell_names: Those of `local_names` that nested functions refer to.
        code: The safepoints and loops of the body.
        calls: The call sites of the body.
    """

    def __init__(self, original: CodeType, definition: _Definition, module_name: str) -> None:
        self.name = original.co_qualname.replace("<locals>.", "")
        self.is_shown = not _is_context_wrapper(definition.body)
        self.is_coroutine = isinstance(definition, ast.AsyncFunctionDef)
        self._original = original
        self._definition = definition
        self._fields = StoredCode.from_code(original).fields
        parameters = ast.iter_child_nodes(definition.args)
        parameter_count = sum(isinstance(node, ast.arg) for node in parameters)
        self.parameter_names = original.co_varnames[:parameter_count]
        self.keywords_name = definition.args.kwarg.arg if definition.args.kwarg else ""
        self.local_names = self._find_local_names()
        self.cell_names = [name for name in original.co_cellvars if name in self.local_names]
        self._declarations: list[ast.stmt] = []
        body = transform_nodes(definition.body, self._normalize_node, _NESTED_SCOPE_NODES)
        scope = FunctionScope(module_name, {*self.local_names, *original.co_freevars})
        self.code = InstrumentedCode(ast.Module(body), scope)
        self.calls = CallTable(self.code)
        self.compiled_code = self._compile_body(definition.args, self.code.tree.body, [])

    @cached_property
    def digest(self) -> str:
        """The digest of the body, which determines the indexes of its safepoints."""
        return compute_syntax_digest(self._definition.body)

    @cached_property
    def only_forwards_keywords(self) -> bool:
        """Whether the body only passes the items of `**kwargs` to other calls."""
        nodes = list(ast.walk(self._definition))
        unpacked = {node.value for node in nodes if isinstance(node, ast.keyword) and not node.arg}
        names = (node for node in nodes if isinstance(node, ast.Name))
        return all(node in unpacked for node in names if node.id == self.keywords_name)

    def compile_binder(self) -> CodeType:
        """Return code with the same parameters, which returns a tuple of their values."""
        values = ast.Tuple([ast.Name(name) for name in self.parameter_names])
        binder = ast.FunctionDef(self.name, self._definition.args, [ast.Return(values)])
        return self._compile_definition(ast.copy_location(binder, self._definition), ())

    def compile_resumed(self, path: ResumePath) -> CodeType:
        """Return code that runs `path` in place of the body.

        It takes the value of each parameter by position. The `cell_names` are free variables, so
        that the frame can share its cells with the closures that a snapshot has saved.
        """
        names = [
            f"{INTERNAL_NAME_PREFIX}_parameter_{name}__" if name in self.cell_names else name
            for name in self.parameter_names
        ]
        # An annotation keeps a variable local although `path` may not assign it.
        declarations: list[ast.stmt] = [
            ast.Nonlocal([name])
            if name in self.cell_names
            else ast.AnnAssign(ast.Name(name, ast.Store()), ast.Constant(None), None, 1)
            for name in self.local_names
        ]
        parameters = ast.arguments(args=[ast.arg(name) for name in names])
        return self._compile_body(parameters, path, declarations, self.cell_names)

    def _compile_body(
        self,
        parameters: ast.arguments,
        statements: list[ast.stmt],
        declarations: list[ast.stmt],
        free_names: Iterable[str] = (),
    ) -> CodeType:
        """Compile `statements` inside a block that reports the frame's entry and exit."""
        statements = transform_nodes(statements, self._release_loop_on_exit, _NESTED_SCOPE_NODES)
        location = statements[0]
        closure = _build_closure(self.cell_names)
        entry = build_method_call(location, CALL_RECORDER_NAME, "enter_frame", closure)
        block = ast.copy_location(ast.With([ast.withitem(entry)], statements), location)
        body = [*self._declarations, *declarations, self.calls.instrument_calls(block)]
        definition = clone_node(self._definition, args=parameters, body=body)
        return self._compile_definition(definition, (*_RUNTIME_VARIABLES, *free_names))

    def _release_loop_on_exit(self, _: Any, node: Any) -> Any:
        """Make the `for` statement `node` drop its iterator at a `return` or an exception too.

        An abandoned generator is then closed before an enclosing `with` or `finally` ends.
        """
        if not isinstance(node, ast.For):
            return node
        # The loop that a resume path builds has the position of the original.
        position = node.lineno, node.col_offset
        releases = [
            build_loop_release(site)
            for site in self.code.loops
            if (site.statement.lineno, site.statement.col_offset) == position
        ]
        return ast.copy_location(ast.Try([node], finalbody=releases), node)

    def _compile_definition(self, definition: _Definition, free_names: Iterable[str]) -> CodeType:
        fields = self._fields | {"co_freevars": (*self._original.co_freevars, *free_names)}
        return compile_function(definition, fields, self._original.co_filename)

    def _find_local_names(self) -> list[str]:
        """Return the variables of the code, without those that only a comprehension binds."""
        original = self._original
        names = list(dict.fromkeys(original.co_varnames + original.co_cellvars))
        if not any(isinstance(node, ast.comprehension) for node in ast.walk(self._definition)):
            return names
        # The compiler decides: a closure can capture exactly the variables of the function.
        body = [ast.Expr(_build_closure(names)), *self._definition.body]
        code = self._compile_definition(clone_node(self._definition, body=body), ())
        closure = next(constant for constant in code.co_consts if type(constant) is CodeType)
        return [name for name in names if name in closure.co_freevars]

    def _normalize_node(self, _: Any, node: Any) -> Any:
        """Return `node` in a form that is valid in any part of the body, and in any copy."""
        match node:
            case ast.Global() | ast.Nonlocal():
                self._declarations.append(node)
                return ast.copy_location(ast.Pass(), node)
            case ast.AnnAssign(ast.Name() as target, _, value):  # Its annotation is not evaluated.
                return ast.copy_location(ast.Assign([target], value) if value else ast.Pass(), node)
            case ast.Call(ast.Name("locals" | "vars"), [], []):
                return build_method_call(node, CALL_RECORDER_NAME, "remove_internal_names", node)
        return node


@lru_cache(maxsize=1024)
def instrument_function(
    code: CodeType, filename: str, module_name: str, *, is_wrapper: bool
) -> InstrumentedFunction | None:
    """Return the instrumented form of `code`, or None if it cannot or need not be resumed.

    Args:
        filename: The `co_filename` of `code`, which the comparison of code objects ignores.
        module_name: The module whose globals `code` runs with.
        is_wrapper: Accept only code that passes its arguments on inside `with` statements.
    """
    source = None if code.co_flags & _GENERATOR_FLAGS else get_code_source(code, filename)
    if not source:
        return None
    definition = parse_function(source[1], code.co_firstlineno)
    if isinstance(definition, ast.Lambda) or _has_private_variable(definition):
        return None
    if any(map(_lists_frame_variables, ast.walk(definition))):
        return None
    if is_wrapper and not _is_context_wrapper(definition.body):
        return None
    if not any(isinstance(node, ast.Call | ast.For | ast.While) for node in ast.walk(definition)):
        return None
    try:
        return InstrumentedFunction(code, definition, module_name)
    except COMPILE_ERRORS:  # The generated blocks may exceed the compiler's nesting limit.
        return None


def _build_closure(names: Iterable[str]) -> ast.Lambda:
    """Return a lambda whose closure has the cells of `names`."""
    return ast.Lambda(ast.arguments(), ast.Tuple([ast.Name(name) for name in names]))


def _has_private_variable(definition: _Definition) -> bool:
    """Return whether `definition` binds a name that a class would mangle."""
    names = (
        node.id if isinstance(node, ast.Name) else node.arg
        for node in ast.walk(definition)
        if isinstance(node, ast.arg) or (isinstance(node, ast.Name) and type(node.ctx) is ast.Store)
    )
    return any(name.startswith("__") and not name.endswith("__") for name in names)


def _lists_frame_variables(node: ast.AST) -> bool:
    """Return whether `node` would see the internal variables of an instrumented copy."""
    match node:
        case ast.Call(ast.Name("dir"), [], []) | ast.Attribute(attr="f_locals"):
            return True
    return False


def _is_context_wrapper(body: list[ast.stmt]) -> bool:
    """Return whether `body` is `return f(*args, **kwargs)`, inside any `with` statements."""
    match body:
        case [ast.With(body=inner) | ast.AsyncWith(body=inner)]:
            return _is_context_wrapper(inner)
        case [ast.Return(ast.Call() as call) | ast.Return(ast.Await(ast.Call() as call))]:
            return isinstance(call.func, ast.Name) and any(
                isinstance(argument, ast.Starred) for argument in call.args
            )
    return False
