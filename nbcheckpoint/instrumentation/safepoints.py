"""Insertion of safepoints: the checks between statements at which a run can take a snapshot.

Safepoint `i` is the statement `if FLAGS[i]: RUNTIME.reach_safepoint(i)`. The call clears the flag,
so the safepoint then costs one list lookup until a snapshot is due and the flag is set again.

Every safepoint reports progress to the dependency tracker. A boundary is a safepoint at which a
snapshot may also be taken. An anchor is a digest that locates a safepoint in edited code. Safepoint
indexes, anchors and statement digests are stored in snapshots, and must not change.

A comprehension that is assigned to a variable gets safepoints between its items. It keeps its own
scope and its speed, but takes the items in batches.
`labels = [classify(frame) for frame in frames]` becomes:

    accumulator = []
    for batch in frames:  # The loop tracker yields an iterator for each batch.
        accumulator += [classify(frame) for frame in batch]
    labels = accumulator
    del accumulator
"""

import ast
import copy
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nbcheckpoint.cache.context import compute_json_digest
from nbcheckpoint.instrumentation.ast_utils import (
    FUNCTION_NODES,
    INTERNAL_NAME_PREFIX,
    LOOP_TRACKER_NAME,
    RUNTIME_NAME,
    analyze_statements,
    dump_syntax,
    get_bound_names,
    get_read_names,
    is_future_import,
    parse_template,
)
from nbcheckpoint.instrumentation.code_scope import TOP_LEVEL, CodeScope
from nbcheckpoint.serialization.bytecode import CodeAnalysis, ImportStatement
from nbcheckpoint.serialization.saved_state import ImportSource
from nbcheckpoint.serialization.syntax_trees import copy_syntax_tree
from nbcheckpoint.tracking.variables import SAFEPOINT_FLAGS_NAME, StatementEffects

# Both spellings are stored: they enter the anchors and the names of a snapshot's values.
_BATCH_NAME = f"{INTERNAL_NAME_PREFIX}_piece__"
_ACCUMULATOR_PREFIX = f"{INTERNAL_NAME_PREFIX}_part_"
_ACCUMULATOR_SUFFIX = "__"

type _Comprehension = ast.ListComp | ast.SetComp | ast.DictComp

_DIGEST_LENGTH = 12  # hexadecimal digits of an anchor or a statement digest
# Functions and methods that have no side effects when they are called on plain data.
_PURE_FUNCTION_NAMES = {
    *("range", "enumerate", "zip", "len", "sorted", "reversed", "list", "min", "max", "int"),
    *("items", "keys", "values", "tqdm", "trange"),
}


@dataclass(eq=False)
class LoopSite:
    """A `for` or `while` statement of the instrumented code."""

    index: int
    statement: ast.For | ast.While
    iterable: ast.expr | None  # before instrumentation; None for a `while` loop
    header: CodeAnalysis  # of the iterable or the condition
    is_innermost: bool = True
    item_end: Safepoint | None = None  # the last safepoint of the body

    @property
    def counter_name(self) -> str:
        """The name of the function that a `while` loop calls to count an item."""
        return f"{INTERNAL_NAME_PREFIX}_count{self.index}__"

    @cached_property
    def is_comprehension(self) -> bool:
        """Whether the loop was generated from a comprehension, and so iterates over batches."""
        target = getattr(self.statement, "target", None)
        return isinstance(target, ast.Name) and target.id == _BATCH_NAME

    @cached_property
    def has_pure_iterable(self) -> bool:
        """Whether evaluating the iterable has no side effects if it reads only plain data."""
        nodes = ast.walk(self.iterable or ast.Pass())
        functions = (node.func for node in nodes if isinstance(node, ast.Call))
        return all(
            getattr(function, "id", getattr(function, "attr", "")) in _PURE_FUNCTION_NAMES
            for function in functions
        )


@dataclass(frozen=True, eq=False)
class Block:
    """A list of statements, with the compound statement that owns it."""

    owner: ast.stmt | None  # None for the outermost block
    statements: list[ast.stmt]
    loop: LoopSite | None = None  # if the block is the body of a loop
    is_resumable: bool = True
    anchor: str = ""

    @property
    def with_items(self) -> list[ast.withitem]:
        """The items of the `with` statement that owns the block; empty for any other block."""
        return self.owner.items if isinstance(self.owner, ast.With | ast.AsyncWith) else []


@dataclass(eq=False)
class Safepoint:
    """A position before a statement or at the end of a block."""

    index: int
    effects: StatementEffects
    definitely_assigned: set[str]  # on every path to this safepoint
    enclosing_blocks: tuple[Block, ...]  # outermost first
    node: ast.stmt  # the generated check
    next_statement: ast.stmt | None
    is_boundary: bool  # whether a snapshot may be taken here
    ends_item: bool  # whether an iteration of the innermost enclosing loop ends here
    anchors: list[str]  # identify this position in edited code, best first
    scope: CodeScope

    @cached_property
    def statement_digest(self) -> str:
        """The digest of the next statement; empty if there is none, or if it has safepoints."""
        statement = self.next_statement
        has_blocks = hasattr(statement, "body") or isinstance(statement, ast.Match)
        if statement and (isinstance(statement, ast.ClassDef | FUNCTION_NODES) or not has_blocks):
            return compute_syntax_digest(statement)
        return ""

    @property
    def block(self) -> Block:
        """The block that directly contains the safepoint."""
        return self.enclosing_blocks[-1]

    @cached_property
    def enclosing_loops(self) -> list[LoopSite]:
        """The loops whose bodies contain the safepoint, outermost first."""
        return [block.loop for block in self.enclosing_blocks if block.loop]

    @property
    def enclosing_with_items(self) -> list[ast.withitem]:
        """The items of the `with` statements that contain the safepoint, outermost first."""
        return [item for block in self.enclosing_blocks for item in block.with_items]

    @cached_property
    def upcoming(self) -> CodeAnalysis:
        """The analysis of the next statement, without the blocks inside it."""
        if self.scope.is_function and self.next_statement:
            return self.scope.analyze_header(self.next_statement)
        return self.effects.upcoming


class InstrumentedCode:
    """A copy of the syntax tree `tree`, with safepoints and with calls that track its loops.

    The body of a function is given with its `scope`. The tracker knows what a function can read
    from its bytecode, so its safepoints have no effects, and are analyzed only on demand.

    Attributes:
        tree: The instrumented tree.
        safepoints: The safepoints, by index.
        loops: The loops, by index.
        final_effects: The effects of the last statement. No safepoint follows it, since the shell
            would then not display its value.
    """

    def __init__(self, tree: ast.Module, scope: CodeScope = TOP_LEVEL) -> None:
        self.scope = scope
        self.safepoints: list[Safepoint] = []
        self.loops: list[LoopSite] = []
        self.tree = copy_syntax_tree(tree)
        self._anchor_counts: Counter[str] = Counter()
        outermost_block = Block(None, self.tree.body)
        self.final_effects = self._instrument_block((outermost_block,), StatementEffects(), set())
        ast.fix_missing_locations(self.tree)

    def _instrument_block(
        self, blocks: tuple[Block, ...], effects: StatementEffects, assigned: set[str]
    ) -> StatementEffects:
        """Instrument the last of `blocks` in place; return the effects of its last statement.

        Args:
            effects: What has happened just before the block.
            assigned: The variables that are definitely assigned. It is updated in place.
        """
        block = blocks[-1]
        statements = [part for node in block.statements for part in split_comprehension(node)]
        block.statements.clear()
        previous_anchor = None
        for statement in statements:
            if is_future_import(statement):
                block.statements.append(statement)
                continue
            assigned |= effects.assigned
            if not self.scope.is_function or isinstance(statement, ast.For | ast.While):
                effects.upcoming = self.scope.analyze_header(statement)
            effects.statement = statement
            anchor = self._create_anchor(block, statement)
            anchors = [f"before {anchor}"]
            if previous_anchor:
                anchors.insert(0, f"after {previous_anchor}")
            self._append_safepoint(
                blocks, effects, assigned, statement, anchors, is_boundary=bool(previous_anchor)
            )
            effects = self._append_statement(blocks, statement, anchor, effects.upcoming, assigned)
            previous_anchor = anchor
        if block.owner and (
            block.loop
            or (
                not self.scope.is_function
                and _has_effects_to_record(effects, assigned, statements[-1])
            )
        ):
            anchors = [f"after {previous_anchor}", f"end of {block.anchor}"]
            self._append_safepoint(blocks, effects, assigned, None, anchors, is_boundary=True)
        return effects

    def _append_statement(
        self,
        blocks: tuple[Block, ...],
        statement: ast.stmt,
        anchor: str,
        header: CodeAnalysis,
        assigned: set[str],
    ) -> StatementEffects:
        """Append `statement` to the last of `blocks`, and instrument the blocks inside it.

        Returns:
            What the statement has definitely done when it ends.
        """

        def instrument_inner_block(
            role: str,
            statements: list[ast.stmt],
            bound_names: set[str],
            *,
            assigned_before: set[str] = assigned,
            loop: LoopSite | None = None,
            is_resumable: bool = True,
        ) -> set[str]:
            """Instrument `statements`; return the variables definitely assigned after them."""
            assigned_after = set(assigned_before)
            if statements:
                is_resumable = is_resumable and blocks[-1].is_resumable
                block = Block(statement, statements, loop, is_resumable, f"{anchor} {role}")
                effects = StatementEffects(set(bound_names))
                last_effects = self._instrument_block((*blocks, block), effects, assigned_after)
                assigned_after |= last_effects.assigned
            return assigned_after

        header_names = header.definite_assignments
        blocks[-1].statements.append(statement)
        match statement:
            case ast.If():
                after_body = instrument_inner_block("body", statement.body, header_names)
                after_else = instrument_inner_block("else", statement.orelse, header_names)
                assigned |= after_body & after_else
            case ast.For() | ast.While():
                site = LoopSite(
                    len(self.loops), statement, getattr(statement, "iter", None), header
                )
                self.loops.append(site)
                target = getattr(statement, "target", None)
                item_names = get_bound_names(target) if target else header_names
                instrument_inner_block("body", statement.body, item_names, loop=site)
                site.item_end = self.safepoints[-1]
                site.is_innermost = self.loops[-1] is site
                instrument_inner_block("else", statement.orelse, header_names)
                _insert_loop_tracking(site, blocks)
            case ast.AsyncFor():
                item_names = get_bound_names(statement.target)
                instrument_inner_block("body", statement.body, item_names, is_resumable=False)
                instrument_inner_block("else", statement.orelse, set())
            case ast.With() | ast.AsyncWith():
                instrument_inner_block("body", statement.body, get_bound_names(*statement.items))
            case ast.Try() | ast.TryStar():
                is_plain = isinstance(statement, ast.Try)
                first_loop_index = len(self.loops)
                after_body = instrument_inner_block(
                    "body", statement.body, set(), is_resumable=is_plain
                )
                body_loops = self.loops[first_loop_index:]
                instrument_inner_block(
                    "else",
                    statement.orelse,
                    set(),
                    assigned_before=after_body,
                    is_resumable=is_plain,
                )
                # A snapshot cannot hold the exception that is being handled or propagated.
                for handler in statement.handlers:
                    error_names = {handler.name} if handler.name else set()
                    instrument_inner_block("except", handler.body, error_names, is_resumable=False)
                    handler.body[:0] = map(build_loop_release, body_loops)
                instrument_inner_block("finally", statement.finalbody, set(), is_resumable=False)
            case ast.Match():
                for index, case in enumerate(statement.cases):
                    instrument_inner_block(
                        f"case {index}", case.body, get_bound_names(case.pattern)
                    )
            case _ if self.scope.is_function:
                pass
            case ast.Import() | ast.ImportFrom():
                return StatementEffects(set(header_names), imported=_list_imports(statement))
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                bodies = {statement.name: analyze_statements(statement)}
                return StatementEffects({statement.name}, deferred=bodies)
        return StatementEffects(set(header_names))

    def _append_safepoint(
        self,
        blocks: tuple[Block, ...],
        effects: StatementEffects,
        assigned: set[str],
        next_statement: ast.stmt | None,
        anchors: list[str],
        *,
        is_boundary: bool,
    ) -> None:
        """Append a safepoint to the last of `blocks`."""
        index = len(self.safepoints)
        block = blocks[-1]
        source = f"if {SAFEPOINT_FLAGS_NAME}[{index}]: {RUNTIME_NAME}.reach_safepoint({index})"
        node = parse_template(next_statement or block.statements[-1], source)
        block.statements.append(node)
        is_end_of_body = next_statement is None and block.loop is not None
        ends_item = is_end_of_body or isinstance(next_statement, ast.Continue)
        # A `continue` in a handler discards the exception, so a snapshot does not need it.
        leaves_handler = ends_item and _is_handler(block) and blocks[-2].is_resumable
        safepoint = Safepoint(
            index=index,
            effects=effects,
            definitely_assigned=set(assigned),
            enclosing_blocks=blocks,
            node=node,
            next_statement=next_statement,
            is_boundary=(is_boundary or ends_item) and (block.is_resumable or leaves_handler),
            ends_item=ends_item,
            anchors=anchors[::-1] if ends_item else anchors,
            scope=self.scope,
        )
        self.safepoints.append(safepoint)

    def _create_anchor(self, block: Block, statement: ast.stmt) -> str:
        """Return an identifier of `statement` that survives edits around it and in its blocks."""
        if isinstance(statement, ast.For):
            outline = f"for {dump_syntax(statement.target)}"
        elif hasattr(statement, "body"):
            outline = type(statement).__name__
        else:
            outline = dump_syntax(statement)
        key = f"{block.anchor} {outline}"
        self._anchor_counts[key] += 1
        return compute_json_digest([key, self._anchor_counts[key]])[:_DIGEST_LENGTH]


def compute_syntax_digest(node: object) -> str:
    """Return a short digest of `node`, a syntax tree or a list of them, without its positions."""
    return compute_json_digest(dump_syntax(node))[:_DIGEST_LENGTH]


def split_comprehension(statement: ast.stmt) -> list[ast.stmt]:
    """Return the batched form of `statement`, or `[statement]` if the rewrite does not apply."""
    match statement:
        case (
            ast.Assign(targets=[ast.Name(variable_name)], value=value)
            | ast.AnnAssign(target=ast.Name(variable_name), value=value)
        ) if isinstance(value, ast.ListComp | ast.SetComp | ast.DictComp) and _can_split(value):
            pass
        case ast.Return(ast.ListComp() | ast.SetComp() | ast.DictComp() as value) if _can_split(
            value
        ):
            variable_name = "return"
        case _:
            return [statement]
    accumulator = f"{_ACCUMULATOR_PREFIX}{variable_name}{_ACCUMULATOR_SUFFIX}"
    empty_value, operator = ("{}", "|=") if isinstance(value, ast.DictComp) else ("[]", "+=")
    loop = parse_template(
        statement,
        f"for {_BATCH_NAME} in ITERABLE: {accumulator} {operator} COMPREHENSION",
        ITERABLE=value.generators[0].iter,
        COMPREHENSION=_build_batch_comprehension(value),
    )
    # A set is built from a list at the end, so that it has the order of the original's result.
    result = f"{{*{accumulator}}}" if isinstance(value, ast.SetComp) else accumulator
    assignment = copy.copy(statement)
    assignment.value = parse_template(value, result).value
    return [
        parse_template(statement, f"{accumulator} = {empty_value}"),
        loop,
        assignment,
        parse_template(statement, f"del {accumulator}"),
    ]


def get_target_variable(name: str) -> str | None:
    """Return the variable that the accumulator `name` is built for; None for any other name."""
    if not name.startswith(_ACCUMULATOR_PREFIX):
        return None
    return name.removeprefix(_ACCUMULATOR_PREFIX).removesuffix(_ACCUMULATOR_SUFFIX)


def get_loop_accumulators(loop: ast.For | ast.While) -> dict[str, str]:
    """Map the accumulator that `loop` fills to its target variable; empty for a user's loop."""
    targets = (statement.target for statement in loop.body if isinstance(statement, ast.AugAssign))
    names = (target.id for target in targets if isinstance(target, ast.Name))
    return {name: variable for name in names if (variable := get_target_variable(name))}


def get_accumulated_values(namespace: dict[str, Any]) -> dict[str, Any]:
    """Return the accumulators in `namespace`: the partial results of running comprehensions."""
    return {name: value for name, value in namespace.copy().items() if get_target_variable(name)}


def _build_batch_comprehension(original: _Comprehension) -> ast.expr:
    """Return a list or dict comprehension that computes the results of `original` for one batch."""
    outermost, *inner = original.generators
    batch = ast.Name(_BATCH_NAME, ast.Load())
    generators = [ast.comprehension(outermost.target, batch, outermost.ifs, 0), *inner]
    if isinstance(original, ast.DictComp):
        return ast.copy_location(ast.DictComp(original.key, original.value, generators), original)
    return ast.copy_location(ast.ListComp(original.elt, generators), original)


def _can_split(comprehension: _Comprehension) -> bool:
    """Return whether `comprehension` calls something, and is the same when run in batches.

    A closure would capture the variables of its own batch, not those of the whole comprehension.
    """
    outermost = comprehension.generators[0]
    iterable_nodes = set(ast.walk(outermost.iter))
    item_nodes = [node for node in ast.walk(comprehension) if node not in iterable_nodes]
    result = comprehension.value if isinstance(comprehension, ast.DictComp) else comprehension.elt
    return (
        any(isinstance(node, ast.Call | ast.Await) for node in item_nodes)
        and not any(isinstance(node, ast.Lambda) for node in item_nodes)
        and not isinstance(result, ast.GeneratorExp)
        and not outermost.is_async
    )


def _insert_loop_tracking(site: LoopSite, blocks: tuple[Block, ...]) -> None:
    """Add the calls that report the entry, the items and the exit of the loop at `site`.

    The loop must be the last statement of the last of `blocks`.
    """
    loop = site.statement
    statements = blocks[-1].statements
    if isinstance(loop, ast.While):
        source = f"{site.counter_name} = {LOOP_TRACKER_NAME}.enter_while_loop({site.index})"
        statements.insert(-1, parse_template(loop, source))
        loop.body.insert(0, parse_template(loop.test, f"{site.counter_name}()"))
    else:
        iterable = f"{LOOP_TRACKER_NAME}.prepare_for_loop({site.index}) or ITERABLE"
        source = f"{LOOP_TRACKER_NAME}.enter_for_loop({site.index}, {iterable})"
        loop.iter = parse_template(loop.iter, source, ITERABLE=loop.iter).value
    if not any(block.loop for block in blocks):
        loop.orelse.insert(0, parse_template(loop, f"{RUNTIME_NAME}.finish_loop({site.index})"))
    statements.append(build_loop_release(site))


def build_loop_release(site: LoopSite) -> ast.stmt:
    """Return a statement that drops the loop's iterator, which closes an abandoned generator."""
    source = f"{LOOP_TRACKER_NAME}.active_loops[{site.index}] = None"
    statement: ast.stmt = parse_template(site.statement, source)
    return statement


def _is_handler(block: Block) -> bool:
    """Return whether `block` is the body of an `except` clause, and not of an `except*`."""
    return isinstance(block.owner, ast.Try) and any(
        block.statements is handler.body for handler in block.owner.handlers
    )


def _has_effects_to_record(
    effects: StatementEffects, assigned: set[str], statement: ast.stmt
) -> bool:
    """Return whether the tracker needs a safepoint after `statement` to learn of its `effects`.

    A variable that an assignment also reads is an input, and the tracker detects its rebinding.
    """
    unrecorded_names = effects.assigned - assigned
    if isinstance(statement, ast.Assign | ast.AugAssign):
        unrecorded_names -= get_read_names(analyze_statements(statement))
    return bool(effects.imported or effects.deferred or unrecorded_names)


def _list_imports(
    statement: ast.Import | ast.ImportFrom,
) -> list[tuple[ImportStatement, dict[str, ImportSource]]]:
    """Return each import of `statement`, with the module attributes that it binds to names."""
    if isinstance(statement, ast.Import):
        return [(ImportStatement(alias.name, 0, ()), {}) for alias in statement.names]
    module = statement.module or ""
    names = tuple(alias.name for alias in statement.names)
    sources = {
        alias.asname or alias.name: ImportSource(module, alias.name) for alias in statement.names
    }
    return [(ImportStatement(module, statement.level, names), sources)]
