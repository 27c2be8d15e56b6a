"""Construction of the syntax tree that resumes at a safepoint, with the statements that rerun.

The statements before the safepoint are omitted. Each enclosing `with` is entered again, each
enclosing loop finishes its current item and continues with the next, and each branch that the
original run took is taken without evaluating its condition.

Two kinds of earlier statements do run: those that recreate variables that the snapshot could not
save, and those that were added or edited since an adopted snapshot was taken.
"""

import ast
import copy
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.instrumentation.ast_utils import (
    ATTEMPT_NAME,
    FUNCTION_NODES,
    INTERNAL_NAME_PREFIX,
    LOOP_TRACKER_NAME,
    RUNTIME_NAME,
    get_read_names,
    is_future_import,
    parse_template,
)
from nbcheckpoint.instrumentation.safepoints import (
    Block,
    InstrumentedCode,
    LoopSite,
    Safepoint,
    get_target_variable,
)
from nbcheckpoint.serialization.bytecode import ALL_NAMES

_LOOP_RESUMER = f"{ATTEMPT_NAME}.loop_resumer"
_ERROR_NAME = f"{INTERNAL_NAME_PREFIX}_error__"
_RESULT_NAME = f"{INTERNAL_NAME_PREFIX}_result__"
_FINISH_ATTEMPT = f"{RUNTIME_NAME}.finish_attempt()"

# Statements that run in place of the instrumented code, from a safepoint to the end.
type ResumePath = list[ast.stmt]

# Methods of a progress bar that change its text and do not advance it.
_BAR_LABEL_METHODS = {"set_description", "set_description_str", "set_postfix", "set_postfix_str"}
_CONSTANT_EXPRESSION_NODES = (
    ast.Constant | ast.Tuple | ast.UnaryOp | ast.BinOp | ast.operator | ast.unaryop | ast.Load
)

_get_index = attrgetter("index")


@dataclass
class UnsavedVariables:
    """The variables that a snapshot lacks, with the facts that decide if they can be recreated."""

    reasons: dict[str, str]  # variable name -> why it was not saved
    recreatable: Collection[str]  # those for which a new object is equivalent, such as a client
    writing_lines: Collection[int]  # lines that wrote files, and so must not run again
    passed_safepoints: list[Safepoint]
    read_by_functions: Collection[str]  # variables that the functions in use may read


class EditedStatements(NamedTuple):
    """The statements before a safepoint that an adopted snapshot's code did not have."""

    to_execute: list[Safepoint]  # the safepoint before each statement that is safe to run
    skipped_lines: list[int]  # the first line of each other statement


def build_resume_path(
    safepoint: Safepoint, reexecuted: Collection[Safepoint], resumed: ResumePath | None = None
) -> ResumePath:
    """Return the statements that run the code from `safepoint` to its end.

    Args:
        reexecuted: Earlier safepoints in the enclosing blocks. The statement that follows each
            runs again before `safepoint` is reached.
        resumed: To resume inside a call, what runs in place of the statement after `safepoint`.
    """
    reexecuted_statements = {earlier.next_statement for earlier in reexecuted}
    path: ResumePath = resumed or [parse_template(safepoint.node, _FINISH_ATTEMPT)]
    current_node = (resumed and safepoint.next_statement) or safepoint.node
    for block in reversed(safepoint.enclosing_blocks):
        index = block.statements.index(current_node)
        prologue = [node for node in block.statements[:index] if node in reexecuted_statements]
        path = [*prologue, *path, *block.statements[index + 1 :]]
        if block.owner:
            path = _enter_block(block, path)
            current_node = block.owner
    return path


def build_empty_path(code: InstrumentedCode) -> ResumePath:
    """Return the path that resumes `code` after its last statement."""
    return [parse_template(code.tree.body[0], _FINISH_ATTEMPT)]


def build_resume_tree(code: InstrumentedCode, paths: Sequence[ResumePath]) -> ast.Module:
    """Return a tree that tries each of `paths` in turn, and runs all of `code` if they all fail.

    The statements that all paths end with stay at the top level, so that the shell displays the
    value of the last expression.
    """
    statements = code.tree.body
    suffix_length = min(_count_common_suffix(path, statements) for path in paths)
    endings = [path[-1] for path in (statements, *paths)]
    if not suffix_length and all(isinstance(ending, ast.Expr) for ending in endings):
        # A path resumes inside the last expression, so a variable passes its value on.
        result = parse_template(statements[-1], _RESULT_NAME)
        statements, *paths = (
            [*path[:-1], _assign_result(path[-1]), result] for path in (statements, *paths)
        )
        suffix_length = 1
    suffix_start = len(statements) - suffix_length
    attempt_source = (
        f"if {RUNTIME_NAME}.begin_attempt():\n"
        f"    try: PATH\n"
        f"    except {ATTEMPT_NAME}.cancelling_errors as {_ERROR_NAME}:\n"
        f"        {RUNTIME_NAME}.cancel_attempt({_ERROR_NAME})"
    )
    body = [statement for statement in statements if is_future_import(statement)]
    for path in paths:
        body.append(parse_template(path[0], attempt_source, PATH=path[: len(path) - suffix_length]))
    prefix = [node for node in statements[:suffix_start] if not is_future_import(node)]
    fallback_source = f"if {RUNTIME_NAME}.begin_attempt(): PATH"
    body.append(parse_template(statements[0], fallback_source, PATH=prefix))
    body += statements[suffix_start:]
    return ast.fix_missing_locations(ast.Module(body, []))


def plan_reexecution(safepoint: Safepoint, unsaved: UnsavedVariables) -> list[Safepoint]:
    """Return the safepoints whose statements recreate the `unsaved` variables, in source order.

    Raises:
        UnsupportedObjectError: The code cannot be resumed correctly at `safepoint`.
    """
    with_targets: set[str] = set()
    for item in safepoint.enclosing_with_items:
        targets = safepoint.scope.get_bound_names(item)
        with_targets |= targets
        _check_no_file_write(item.context_expr, targets, unsaved)
    if not unsaved.reasons:
        return []
    reexecuted: set[Safepoint] = set()
    recreated_names: set[str] = set()
    while True:
        live_names = get_live_names(safepoint, frozenset(reexecuted))
        live_names = live_names.union(unsaved.read_by_functions, with_targets)
        required_names = unsaved.reasons.keys() - recreated_names
        if ALL_NAMES not in live_names:
            required_names &= live_names
        if not required_names:
            break
        for name in sorted(required_names):
            is_with_target = name in with_targets
            reexecuted.update(_find_creators(name, safepoint, unsaved, is_with_target))
            recreated_names.add(name)
    # This code does not read the remaining ones, but later cells may.
    missing_names = unsaved.reasons.keys() - recreated_names
    for name in missing_names.intersection(unsaved.recreatable):
        with suppress(UnsupportedObjectError):
            creators = _find_creators(name, safepoint, unsaved, is_with_target=False)
            if missing_names.isdisjoint(
                get_read_names(*(creator.upcoming for creator in creators))
            ):
                reexecuted.update(creators)
    return sorted(reexecuted, key=_get_index)


@lru_cache(maxsize=64)
def get_live_names(
    safepoint: Safepoint, reexecuted: frozenset[Safepoint] = frozenset()
) -> frozenset[str]:
    """Return the variables that code resumed at `safepoint` may read before it assigns them.

    Args:
        reexecuted: The safepoints of the earlier statements that run again.
    """
    path = build_resume_path(safepoint, reexecuted)
    return frozenset(get_read_names(safepoint.scope.analyze_statements(*path)))


def find_edited_statements(
    safepoint: Safepoint,
    code: InstrumentedCode,
    known_digests: Collection[str],
    saved_variables: Collection[str],
) -> EditedStatements:
    """Return the new statements of `code` that precede `safepoint` and are outside any loop.

    Args:
        known_digests: The statement digests of the code that the snapshot was taken from.
        saved_variables: The variables that the snapshot assigns or mutates.
    """
    to_execute = []
    skipped_lines = set()
    for earlier in code.safepoints[: safepoint.index]:
        is_new = earlier.statement_digest and earlier.statement_digest not in known_digests
        if not earlier.next_statement or not is_new or earlier.enclosing_loops:
            continue
        is_on_path = earlier.block in safepoint.enclosing_blocks
        if is_on_path and _can_execute_edit(earlier, code, saved_variables):
            to_execute.append(earlier)
        else:
            skipped_lines.add(earlier.next_statement.lineno)
    return EditedStatements(to_execute, sorted(skipped_lines))


def _assign_result(statement: Any) -> ast.stmt:
    """Return an assignment of the value of the expression `statement` to `_RESULT_NAME`."""
    target = ast.Name(_RESULT_NAME, ast.Store())
    return ast.copy_location(ast.Assign([target], statement.value), statement)


def _enter_block(block: Block, remainder: ResumePath) -> ResumePath:
    """Return statements that run `remainder` inside the statement that owns `block`."""
    if block.loop:
        return _enter_loop(block.loop, remainder)
    if isinstance(block.owner, ast.With | ast.AsyncWith):
        statement = copy.copy(block.owner)
        statement.body = remainder
        return [statement]
    if isinstance(block.owner, ast.Try):
        return [_enter_try(block.owner, block, remainder)]
    return remainder


def _enter_try(original: ast.Try, block: Block, remainder: ResumePath) -> ast.Try:
    """Return a copy of `original` that runs `remainder`, the end of its `block`."""
    statement = copy.copy(original)
    if block.statements is original.body:
        statement.body = remainder
    else:
        # A handler is resumed only at its `continue`. Leaving it unbinds the exception's name.
        deletions = [
            parse_template(original, f"try: del {handler.name}\nexcept NameError: pass")
            for handler in original.handlers
            if handler.body is block.statements and handler.name
        ]
        statement.body = [ast.Pass()]
        statement.orelse = [*remainder[:-1], *deletions, *remainder[-1:]]
    # The user's handlers and `finally` must not run for an error before the safepoint is reached.
    bypassing_errors = f"{ATTEMPT_NAME}.bypassing_errors"
    guard = parse_template(original, f"try: pass\nexcept {bypassing_errors}: raise")
    statement.handlers = [*guard.handlers, *original.handlers]
    if finalbody := original.finalbody:
        source = f"if not {bypassing_errors}: FINALBODY"
        statement.finalbody = [parse_template(finalbody[0], source, FINALBODY=finalbody)]
    return statement


def _enter_loop(site: LoopSite, remainder: ResumePath) -> ResumePath:
    """Return a loop whose first iteration is `remainder`, so that `break` and `continue` work."""
    loop = site.statement
    if isinstance(loop, ast.While):
        is_first = f"{INTERNAL_NAME_PREFIX}_is_first{site.index}__"
        counter = f"{_LOOP_RESUMER}.resume_while_loop({site.index})"
        setup = [
            parse_template(loop, f"{is_first} = True"),
            parse_template(loop, f"{site.counter_name} = {counter}"),
        ]
        source = (
            f"while {is_first} or CONDITION:\n"
            f"    if {is_first}:\n"
            f"        {is_first} = False\n"
            f"        REMAINDER\n"
            f"    else: BODY"
        )
        resumed_loop = parse_template(
            loop, source, CONDITION=loop.test, REMAINDER=remainder, BODY=loop.body
        )
    else:
        assert site.iterable
        item = f"{INTERNAL_NAME_PREFIX}_item{site.index}__"
        saved = f"{_LOOP_RESUMER}.restore_iterator({site.index})"
        iterable = f"{_LOOP_RESUMER}.rewind_to_entry({site.index}) or ITERABLE"
        replayed = f"{_LOOP_RESUMER}.replay_iterator({site.index}, {iterable})"
        setup = []
        # Both iterators first yield the loop tracker, as a sentinel for the current item.
        source = (
            f"for {item} in {saved} or {replayed}:\n"
            f"    if {item} is {LOOP_TRACKER_NAME}: REMAINDER\n"
            f"    else:\n"
            f"        TARGET = {item}\n"
            f"        del {item}\n"
            f"        BODY"
        )
        resumed_loop = parse_template(
            loop,
            source,
            ITERABLE=site.iterable,
            TARGET=loop.target,
            REMAINDER=remainder,
            BODY=loop.body,
        )
    resumed_loop.orelse = loop.orelse
    return [*setup, resumed_loop]


def _count_common_suffix(path: ResumePath, statements: list[ast.stmt]) -> int:
    """Return the number of identical nodes at the ends of `path` and `statements`."""
    pairs = zip(reversed(path), reversed(statements), strict=False)
    return next((count for count, (left, right) in enumerate(pairs) if left is not right), 0)


def _can_execute_edit(
    safepoint: Safepoint, code: InstrumentedCode, saved_variables: Collection[str]
) -> bool:
    """Return whether the statement after `safepoint` cannot overwrite the snapshot's progress.

    That holds for an import, a definition, a new variable, and a constant that is assigned once.
    """
    statement = safepoint.next_statement
    names = safepoint.upcoming.definite_assignments
    if isinstance(statement, ast.Import | ast.ImportFrom | ast.ClassDef | FUNCTION_NODES):
        return True
    if not isinstance(statement, ast.Assign | ast.AnnAssign) or not names:
        return False
    if names.isdisjoint(saved_variables):
        return True
    is_assigned_once = all(
        other is safepoint or names.isdisjoint(other.upcoming.possible_assignments)
        for other in code.safepoints
    )
    value_nodes = ast.walk(statement.value or statement)
    return is_assigned_once and all(
        isinstance(node, _CONSTANT_EXPRESSION_NODES) for node in value_nodes
    )


def _find_creators(
    name: str, safepoint: Safepoint, unsaved: UnsavedVariables, is_with_target: bool
) -> list[Safepoint]:
    """Return the safepoints whose statements recreate the variable `name` at `safepoint`.

    Args:
        is_with_target: Whether an enclosing `with`, which is entered again, binds the variable.

    Raises:
        UnsupportedObjectError: Running statements again would not give an equivalent value.
    """
    message = f"`{name}` cannot be saved ({unsaved.reasons[name]})"
    enclosing_statements = {block.owner for block in safepoint.enclosing_blocks}
    candidates = [
        passed
        for passed in _list_passed_since_binding(name, safepoint, unsaved)
        if passed.next_statement not in enclosing_statements
    ]
    binders = [passed for passed in candidates if name in passed.upcoming.possible_assignments]
    if name in unsaved.recreatable:
        creators = binders
    elif _is_loop_source(name, safepoint, unsaved.passed_safepoints):
        # The replay of the loop verifies the items that the new iterator yields.
        creators = [
            passed for passed in candidates if passed in binders or _can_advance(passed, name)
        ]
    else:
        raise UnsupportedObjectError(message)

    if len(binders) + is_with_target != 1:
        raise UnsupportedObjectError(message)
    if is_with_target:
        blocks = safepoint.enclosing_blocks
        get_names = safepoint.scope.get_bound_names
        with_blocks = (block for block in blocks if name in get_names(*block.with_items))
        binding_block = next(with_blocks, None)
    else:
        binding_block = binders[0].block
    if binding_block not in safepoint.enclosing_blocks:
        raise UnsupportedObjectError(message)
    for creator in creators:
        statement = creator.next_statement
        is_on_path = creator.block is binding_block and creator.index < safepoint.index
        if not (is_on_path and statement and _is_repeatable(statement)):
            raise UnsupportedObjectError(message)
        _check_no_file_write(statement, creator.upcoming.definite_assignments, unsaved)
    return creators


def _list_passed_since_binding(
    name: str, safepoint: Safepoint, unsaved: UnsavedVariables
) -> list[Safepoint]:
    """Return the safepoints that may have been passed since `name` last got a new value.

    The result includes the safepoint of that assignment. If there is no such assignment on the
    path to `safepoint`, or an earlier value may be needed, it has all passed safepoints.
    """
    all_passed = unsaved.passed_safepoints
    preceding = [passed for passed in all_passed if passed.index < safepoint.index]
    bindings = (
        passed
        for passed in preceding
        if passed.block in safepoint.enclosing_blocks
        and name in passed.upcoming.definite_assignments - get_read_names(passed.upcoming)
    )
    last_binding = max(bindings, key=_get_index, default=None)
    if last_binding is None:
        return all_passed
    enclosing_statements = {block.owner for block in safepoint.enclosing_blocks}
    for passed in preceding:
        if passed.index < last_binding.index and name in get_read_names(passed.upcoming):
            assigns_unsaved = not passed.upcoming.possible_assignments.isdisjoint(unsaved.reasons)
            if assigns_unsaved or passed.next_statement in enclosing_statements:
                return all_passed  # That statement may run again, and needs the earlier value.
    inner_loops = set(safepoint.enclosing_loops).difference(last_binding.enclosing_loops)
    return [
        passed
        for passed in all_passed
        if last_binding.index <= passed.index < safepoint.index
        or inner_loops.intersection(passed.enclosing_loops)
    ]


def _can_advance(safepoint: Safepoint, name: str) -> bool:
    """Return whether the statement after `safepoint` may take items from the iterator `name`."""
    paths = (path for path in safepoint.upcoming.reads if path[0] == name)
    return not all(_BAR_LABEL_METHODS.intersection(path[1:2]) for path in paths)


def _is_loop_source(
    name: str, safepoint: Safepoint, passed_safepoints: Iterable[Safepoint]
) -> bool:
    """Return whether a loop around `safepoint` takes its items from `name`, directly or not."""
    sources = get_read_names(*(site.header for site in safepoint.enclosing_loops if site.iterable))
    for passed in sorted(passed_safepoints, key=_get_index, reverse=True):
        if sources & passed.upcoming.definite_assignments:
            sources |= get_read_names(passed.upcoming)
    return name in sources


def _is_repeatable(statement: ast.stmt) -> bool:
    """Return whether `statement` only binds variables, or only skips an item with `next`."""
    match statement:
        case ast.Expr(ast.Call(ast.Name("next"))):
            return True
        case ast.Assign(targets=targets, value=value):
            names = (node.id for node in ast.walk(value) if isinstance(node, ast.Name))
            if any(map(get_target_variable, names)):  # A comprehension's loop built the value.
                return False
            return not any(isinstance(target, ast.Attribute | ast.Subscript) for target in targets)
    return False


def _check_no_file_write(
    node: ast.stmt | ast.expr, bound_names: set[str], unsaved: UnsavedVariables
) -> None:
    """Raise `UnsupportedObjectError` if `node`, which binds `bound_names`, wrote a file.

    Opening a plain file is allowed, since it can be opened again without truncating it.
    """
    if bound_names and bound_names.issubset(unsaved.recreatable):
        return
    lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
    if any(line in unsaved.writing_lines for line in lines):
        raise UnsupportedObjectError(f"line {node.lineno} would overwrite its file")
