"""Instrumentation of calls, so that a run can take a snapshot inside one and resume there.

A statement with calls gets a second variant, which is selected by a flag. `total = x + f(y)`
becomes, with `R` for the frame's `CallRecorder`:

    total = R.end_statement(
        R.keep(0, x)
        + R.end_call(R.call(*R.begin_call(0, R.keep(1, f), R.keep(2, y)), **R.take_keywords()))
    ) if FLAGS[0] and R.begin_statement(0) else x + f(y)

`R.call` is native, so the call still comes from the user's frame and adds none. An operand is a
value that a statement has computed, and still needs, when one of its calls begins.
"""

import ast
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from nbcheckpoint.instrumentation.ast_utils import (
    ATTEMPT_NAME,
    CALL_FLAGS_NAME,
    CALL_RECORDER_NAME,
    FUNCTION_NODES,
    build_method_call,
    clone_node,
    transform_nodes,
)
from nbcheckpoint.instrumentation.code_scope import LOCAL_SCOPE, CodeScope
from nbcheckpoint.instrumentation.safepoints import (
    InstrumentedCode,
    LoopSite,
    Safepoint,
    compute_syntax_digest,
)
from nbcheckpoint.serialization.bytecode import AttributePath
from nbcheckpoint.serialization.scopes import split_variable_name

# Calls of these builtins are never resumed, so they need no flag check.
_SIMPLE_BUILTINS = frozenset(
    {"super", "locals", "vars", "globals", "dir", "print", "isinstance", "len", "range", "zip"}
    | {"enumerate", "sorted", "min", "max", "sum", "abs", "round", "int", "float", "str", "bool"}
    | {"list", "dict", "tuple", "set"}
)
_INPLACE_OPERATORS = {
    ast.Add: "iadd",
    ast.Sub: "isub",
    ast.Mult: "imul",
    ast.MatMult: "imatmul",
    ast.Div: "itruediv",
    ast.FloorDiv: "ifloordiv",
    ast.Mod: "imod",
    ast.Pow: "ipow",
    ast.LShift: "ilshift",
    ast.RShift: "irshift",
    ast.BitAnd: "iand",
    ast.BitOr: "ior",
    ast.BitXor: "ixor",
}
_OPAQUE_NODES = (ast.expr, ast.ClassDef, *FUNCTION_NODES.__args__)


class Unpacking(Enum):
    """How the expression around an operand consumes it."""

    NONE = auto()
    ITERABLE = auto()  # `*value`; the operand is a tuple of its items
    MAPPING = auto()  # `**value`; the operand is a dict of its items


class _Child(NamedTuple):
    node: ast.expr
    unpacking: Unpacking = Unpacking.NONE


class Operand(NamedTuple):
    """An expression whose value a statement holds during a call.

    Attributes:
        number: Its index in the statement.
        key: Identifies it in a snapshot, also if other parts of the statement were edited.
        path: The variable and attributes that it consists of; empty for any other expression.
    """

    number: int
    key: str
    path: AttributePath
    unpacking: Unpacking


@dataclass(eq=False)
class CallSite:
    """A call in `statement`, with the `operands` that have been evaluated when it begins."""

    index: int
    key: str  # identifies it in a snapshot
    statement: CallStatement
    node: ast.Call
    ancestors: tuple[ast.expr, ...]
    operands: list[Operand]

    @property
    def is_awaited(self) -> bool:
        """Whether the call is the operand of `await`."""
        return any(isinstance(parent, ast.Await) for parent in self.ancestors[-1:])

    @cached_property
    def consumed_numbers(self) -> list[int]:
        """The operands inside the call, which the statement must not keep alive after it."""
        return self.statement.list_inner_operands(self.node)


class CallStatement:
    """The statement after `safepoint`, whose `expression` may contain call sites.

    Attributes:
        index: The index of its flag.
        sites: Its call sites.
        batch_loop: The comprehension whose batch it computes, if any. The instrumented variant
            is valid only for a batch of one item.
    """

    def __init__(self, index: int, safepoint: Safepoint, expression: ast.expr) -> None:
        self.index = index
        self.safepoint = safepoint
        self.sites: list[CallSite] = []
        loop = safepoint.block.loop
        self.batch_loop: LoopSite | None = loop if loop and loop.is_comprehension else None
        self._statement: Any = safepoint.next_statement
        self._operands: dict[ast.expr, Operand] = {}
        self._key_counts: Counter[str] = Counter()
        self._batch_comprehension: ast.expr | None = None
        if self.batch_loop and _can_resume_item(expression, safepoint.scope):
            expression = self._batch_comprehension = _materialize_batch(expression)
        if isinstance(self._statement, ast.AugAssign):
            expression = self._lower_augmented_assignment(expression)
        self._expression = expression
        self._find_sites(expression, (), [])

    def build_switch(self, statement: Any) -> ast.stmt:
        """Return `statement`, a copy of this one, with a flag that selects the recorded variant."""
        flag = ast.Subscript(ast.Name(CALL_FLAGS_NAME), ast.Constant(self.index))
        begin = build_method_call(statement, CALL_RECORDER_NAME, "begin_statement", self.index)
        condition = ast.BoolOp(ast.And(), [flag, begin])
        recorded = self._record_expression()
        if isinstance(statement, ast.AugAssign):
            switch = ast.If(condition, self._build_statements(recorded), [statement])
            return ast.copy_location(switch, statement)
        field = _get_expression_field(statement)
        plain = getattr(statement, field)
        recorded = build_method_call(plain, CALL_RECORDER_NAME, "end_statement", recorded)
        choice = ast.copy_location(ast.IfExp(condition, recorded, plain), plain)
        result: ast.stmt = clone_node(statement, **{field: choice})
        return result

    def build_resumed(self, site: CallSite, saved_keys: Collection[str]) -> list[ast.stmt]:
        """Return statements that continue this one in the call at `site`.

        Args:
            saved_keys: The operands that the snapshot has. The others are evaluated again.
        """
        call = build_method_call(
            self._statement, CALL_RECORDER_NAME, "resume_statement", self.index
        )
        begin = ast.copy_location(ast.Expr(call), self._statement)
        return [begin, *self._build_statements(self._record_expression(site, saved_keys))]

    def list_inner_operands(self, node: ast.expr) -> list[int]:
        """Return the number of each operand that is a proper subexpression of `node`."""
        inner_nodes = set(ast.walk(node)) - {node}
        return [self._operands[inner].number for inner in self._operands if inner in inner_nodes]

    def _build_statements(self, recorded: ast.expr) -> list[ast.stmt]:
        """Return the statement with `recorded` as its expression, and the call that ends it."""
        statement = self._statement
        if isinstance(statement, ast.AugAssign):
            end = build_method_call(statement, CALL_RECORDER_NAME, "end_statement", None)
            nodes = ast.Assign([self._build_target(ast.Store())], recorded), ast.Expr(end)
            return [ast.copy_location(node, statement) for node in nodes]
        value = build_method_call(recorded, CALL_RECORDER_NAME, "end_statement", recorded)
        return [clone_node(statement, **{_get_expression_field(statement): value})]

    def _record_expression(
        self, resumed_site: CallSite | None = None, saved_keys: Collection[str] = ()
    ) -> ast.expr:
        """Return the expression with its operands and calls recorded, and resumed if requested."""
        sites = {site.node: site for site in self.sites}
        ancestors = (*resumed_site.ancestors, resumed_site.node) if resumed_site else ()
        taken_children = dict(pairwise(ancestors))
        saved_operands = [
            operand
            for operand in (resumed_site.operands if resumed_site else ())
            if operand.key in saved_keys
        ]

        def record_node(original: Any, node: Any) -> Any:
            if original in taken_children:
                node = _skip_finished_conditions(original, node, taken_children[original])
            if site := sites.get(original):
                node = _build_recorded_call(site, node, is_resumed=site is resumed_site)
                if not site.is_awaited:
                    node = build_method_call(original, CALL_RECORDER_NAME, "end_call", node)
            elif isinstance(original, ast.Await) and original.value in sites:
                node = build_method_call(original, CALL_RECORDER_NAME, "end_call", node)
            if not (operand := self._operands.get(original)):
                return node
            if operand in saved_operands:
                node = build_method_call(original, ATTEMPT_NAME, "take_operand", operand.key)
            elif operand.unpacking is Unpacking.ITERABLE:
                node = ast.Tuple([ast.Starred(node)])
            elif operand.unpacking is Unpacking.MAPPING:
                node = ast.Dict([None], [node])
            return build_method_call(original, CALL_RECORDER_NAME, "keep", operand.number, node)

        recorded: ast.expr = transform_nodes(self._expression, record_node, (ast.Lambda,))
        return recorded

    def _find_sites(
        self, node: ast.expr, ancestors: tuple[ast.expr, ...], earlier: list[_Child]
    ) -> None:
        """Add the sites in `node`, which is evaluated while the `earlier` values are held."""
        held = list(earlier)
        is_conditional = isinstance(node, ast.BoolOp | ast.IfExp)
        for child in _iter_children(node, is_batch=node is self._batch_comprehension):
            self._find_sites(child.node, (*ancestors, node), held)
            if not is_conditional and not _is_constant(child.node):
                held.append(child)
        if isinstance(node, ast.Call) and not _is_simple_callee(node.func):
            operands = list(map(self._ensure_operand, held))
            key = self._create_key([node.func])
            self.sites.append(CallSite(-1, key, self, node, ancestors, operands))

    def _ensure_operand(self, child: _Child) -> Operand:
        node, unpacking = child
        if node not in self._operands:
            path = _get_attribute_path(node)
            if path:
                path = (self.safepoint.scope.qualify_name(path[0]), *path[1:])
            key = self._create_key(node)
            self._operands[node] = Operand(len(self._operands), key, path, unpacking)
        return self._operands[node]

    def _create_key(self, node: object) -> str:
        digest = compute_syntax_digest(node)
        self._key_counts[digest] += 1
        return f"{digest}-{self._key_counts[digest]}"

    def _lower_augmented_assignment(self, value: ast.expr) -> ast.expr:
        """Return an expression for the new value of the target, whose parts become operands."""
        statement = self._statement
        parts = [getattr(statement.target, name, None) for name in ("value", "slice")]
        target_parts = [part for part in parts if part]
        for part in target_parts:
            self._ensure_operand(_Child(part))
        operators = ast.Attribute(ast.Name(CALL_RECORDER_NAME), "operators")
        function = ast.Attribute(operators, _INPLACE_OPERATORS[type(statement.op)])
        arguments = [self._build_target(ast.Load()), value]
        result = ast.copy_location(ast.Call(function, arguments), statement)
        last_item = ast.Subscript(ast.Tuple([*target_parts, result]), ast.Constant(-1))
        return ast.copy_location(last_item, statement)

    def _build_target(self, context: ast.expr_context) -> Any:
        """Return the target of the augmented assignment, made of its recorded parts."""
        target = clone_node(self._statement.target, ctx=context)
        for number, name in enumerate(("value", "slice")):
            if hasattr(target, name):
                operands = ast.Attribute(ast.Name(CALL_RECORDER_NAME), "operands")
                setattr(target, name, ast.Subscript(operands, ast.Constant(number)))
        return target


class CallTable:
    """The call sites of `code`.

    Attributes:
        statements: The statements that have sites, by index.
        sites: The sites, by index.
    """

    def __init__(self, code: InstrumentedCode) -> None:
        self.statements: list[CallStatement] = []
        self.sites: list[CallSite] = []
        for safepoint in code.safepoints:
            expression = _get_expression(safepoint.next_statement)
            if expression and safepoint.block.is_resumable:
                statement = CallStatement(len(self.statements), safepoint, expression)
                if statement.sites:
                    self.statements.append(statement)
                for site in statement.sites:
                    site.index = len(self.sites)
                    self.sites.append(site)

    def instrument_calls[Node: ast.AST](self, tree: Node) -> Node:
        """Return a copy of `tree`, which has statements of the code, that records their calls."""
        statements = {
            _get_expression(statement.safepoint.next_statement): statement
            for statement in self.statements
        }

        def instrument_node(original: Any, node: Any) -> Any:
            if statement := statements.get(_get_expression(original)):
                return statement.build_switch(node)
            if isinstance(node, ast.ExceptHandler):  # The failed statement's operands are released.
                end = build_method_call(node, CALL_RECORDER_NAME, "end_statement", None)
                return clone_node(node, body=[ast.copy_location(ast.Expr(end), node), *node.body])
            return node

        if not statements:
            return tree
        result: Node = transform_nodes(tree, instrument_node, _OPAQUE_NODES)
        return ast.fix_missing_locations(result)


def _get_expression_field(statement: ast.stmt | None) -> str:
    """Return the field of `statement` that is evaluated first; empty if it cannot be resumed."""
    if isinstance(statement, ast.Expr | ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Return):
        return "value"
    return "test" if isinstance(statement, ast.If) else ""


def _get_expression(statement: ast.stmt | None) -> ast.expr | None:
    return getattr(statement, _get_expression_field(statement), None)


def _iter_children(node: ast.expr, *, is_batch: bool) -> Iterator[_Child]:
    """Yield the subexpressions of `node` in which it can be resumed, in order of evaluation."""
    items: list[ast.expr] = []
    pairs: list[tuple[ast.expr | str | None, ast.expr]] = []
    match node:
        case ast.Call():
            items = [node.func, *node.args]
            pairs = [(keyword.arg, keyword.value) for keyword in node.keywords]
        case ast.Dict():
            pairs = list(zip(node.keys, node.values, strict=True))
        case ast.BinOp(left, _, right) | ast.Compare(left, _, [right]) | ast.Subscript(left, right):
            items = [left, right]
        case (
            ast.UnaryOp(operand=value)
            | ast.Attribute(value)
            | ast.Await(value)
            | ast.NamedExpr(value=value)
            | ast.FormattedValue(value)
        ):
            items = [value]
        case (
            ast.Tuple(values) | ast.List(values) | ast.JoinedStr(values) | ast.BoolOp(values=values)
        ):
            items = values
        case ast.IfExp():
            items = [node.test, node.body, node.orelse]
        case ast.ListComp(value, [generator]) if is_batch and not isinstance(value, ast.Starred):
            items = [generator.iter, value]
        case ast.DictComp(key, ast.expr() as value, [generator]) if is_batch:
            items = [generator.iter, key, value]
    for item in items:
        yield _Child(item.value, Unpacking.ITERABLE) if type(item) is ast.Starred else _Child(item)
    for name, value in pairs:
        if isinstance(name, ast.expr):
            yield _Child(name)
        yield _Child(value, Unpacking.MAPPING if name is None else Unpacking.NONE)


def _can_resume_item(comprehension: Any, scope: CodeScope) -> bool:
    """Return whether a snapshot can be taken inside an item of `comprehension` in `scope`.

    A target must not shadow a function's variable, whose value the frame would then not expose.
    Renaming the target is not an option, since `eval` and `DataFrame.query` look it up by name.
    """
    first, *others = comprehension.generators
    names = scope.get_bound_names(first.target)
    return not others and all(split_variable_name(name)[0] != LOCAL_SCOPE for name in names)


def _materialize_batch(comprehension: Any) -> ast.expr:
    """Return `comprehension` over a tuple of its batch, which can be saved as an operand."""
    [generator] = comprehension.generators
    batch = ast.copy_location(ast.Tuple([ast.Starred(generator.iter)]), comprehension)
    result: ast.expr = clone_node(comprehension, generators=[clone_node(generator, iter=batch)])
    return result


def _skip_finished_conditions(original: Any, node: Any, taken: ast.expr) -> Any:
    """Return `node`, a copy of `original`, without the conditions that led to its child `taken`."""
    match original:
        case ast.IfExp() if taken is not original.test:
            return node.body if taken is original.body else node.orelse
        case ast.BoolOp():
            values = node.values[original.values.index(taken) :]
            return clone_node(node, values=values) if len(values) > 1 else values[0]
        case ast.ListComp() | ast.DictComp():
            return clone_node(node, generators=[clone_node(node.generators[0], ifs=[])])
    return node


def _build_recorded_call(site: CallSite, call: ast.Call, *, is_resumed: bool) -> ast.Call:
    method = "resume_call" if is_resumed else "begin_call"
    begin = build_method_call(call, CALL_RECORDER_NAME, method, site.index, call.func, *call.args)
    begin.keywords = call.keywords
    result = build_method_call(call, CALL_RECORDER_NAME, "call", ast.Starred(begin))
    keywords = build_method_call(call, CALL_RECORDER_NAME, "take_keywords")
    result.keywords = [ast.keyword(None, keywords)]
    return result


def _get_attribute_path(node: ast.expr) -> AttributePath:
    """Return the name and attributes that `node` consists of; empty for any other expression."""
    if isinstance(node, ast.Attribute):
        path = _get_attribute_path(node.value)
        return (*path, node.attr) if path else ()
    return (node.id,) if isinstance(node, ast.Name) else ()


def _is_constant(node: ast.expr) -> bool:
    """Return whether `node` has the same value whenever it is evaluated."""
    return isinstance(node, ast.Constant) or _get_attribute_path(node)[:1] == (CALL_RECORDER_NAME,)


def _is_simple_callee(node: ast.expr) -> bool:
    return _is_constant(node) or (isinstance(node, ast.Name) and node.id in _SIMPLE_BUILTINS)
