"""Recreation, on a hit, of the clients and connections that a cell created and could not save.

The expression that created the value is evaluated again. That is allowed only for a known
constructor, and only if it gives a value with the fingerprint that the run left.
"""

import ast
import os
import re
from contextlib import suppress
from typing import Any

from nbcheckpoint.cache.load import CacheHit
from nbcheckpoint.errors import USER_CODE_ERRORS, UnsupportedObjectError
from nbcheckpoint.instrumentation.ast_utils import get_bound_names
from nbcheckpoint.serialization.adapters.registry import get_adapter
from nbcheckpoint.serialization.adapters.resources import DatabaseAdapter
from nbcheckpoint.serialization.containers import ATOMIC_TYPES, has_exact_type
from nbcheckpoint.serialization.saved_state import SavedState
from nbcheckpoint.serialization.scopes import Namespace
from nbcheckpoint.tracking.hooks import unwrap_hooked
from nbcheckpoint.tracking.process import apply_effects_temporarily
from nbcheckpoint.tracking.resolver import InputResolver

# The packages whose constructors and `_FACTORY_NAMES` are cheap, and change nothing else.
_SAFE_PACKAGES = frozenset(
    {"anthropic", "boto3", "httpx", "httpx2", "openai"}
    | {"duckdb", "psycopg", "sqlite3", "h5py", "numpy", "zipfile"}
    | {"asyncio", "concurrent"}
)
_FACTORY_NAMES = frozenset({"client", "connect", "load", "resource"})
# Method calls and SQL statements that change settings which a fingerprint may omit.
_SETTER_NAME_PATTERN = re.compile(r"(create|enable|load|set)_|register|setlimit|setconfig")
_SESSION_STATEMENT_PATTERN = re.compile(r"(?i)(^|;)\s*(attach|begin|load|pragma|prepare|set|use)\s")


def select_recreatable_variables(
    tree: ast.Module, state: SavedState, resolver: InputResolver
) -> dict[str, str]:
    """Return the fingerprint of each lost variable of `state` that a hit can recreate.

    Args:
        tree: The code of the cell, which has just finished.
        state: What was saved of the run.
        resolver: Provides the variables as the run left them.
    """
    fingerprints = {}
    namespace = resolver.scopes.notebook
    for name in state.lost_variables:
        with suppress(*USER_CODE_ERRORS):
            if _is_safe_to_recreate(name, tree, state, namespace):
                fingerprint = resolver.compute_fingerprint(namespace[name])
                _recreate_value(name, fingerprint, tree, namespace.copy(), resolver)
                fingerprints[name] = fingerprint
    return fingerprints


def recreate_variables(hit: CacheHit[Any], tree: ast.Module, resolver: InputResolver) -> None:
    """Add to the values of `hit` those that `select_recreatable_variables` chose for `tree`.

    Raises:
        Exception: A constructor failed, or gave a value that differs from that of the run.
    """
    loaded_state = hit.loaded_state
    for name, fingerprint in loaded_state.state.recreated_variables.items():
        if name not in hit.request.options.skip:
            namespace = resolver.scopes.notebook | loaded_state.values
            with apply_effects_temporarily(hit.effects):
                value = _recreate_value(name, fingerprint, tree, namespace, resolver)
            loaded_state.values[name] = value


def _recreate_value(
    name: str, fingerprint: str, tree: ast.Module, namespace: Namespace, resolver: InputResolver
) -> Any:
    """Evaluate the call that `tree` assigns to `name`, and check the result's `fingerprint`."""
    _, call = _find_assignment(name, tree)
    value = _evaluate_expression(call, namespace)
    if resolver.compute_fingerprint(value) != fingerprint:
        raise UnsupportedObjectError(f"`{name}` had a different value when it was recreated")
    return value


def _find_assignment(name: str, tree: ast.Module) -> tuple[int, ast.Call]:
    """Return the index and the call of `name = call(...)`, the only binding of `name` in `tree`."""
    indexes = [index for index, node in enumerate(tree.body) if name in get_bound_names(node)]
    match [tree.body[index] for index in indexes]:
        case [ast.Assign([ast.Name()], ast.Call() as call)]:
            return indexes[0], call
    raise UnsupportedObjectError(f"`{name}` is not assigned by exactly one top-level call")


def _is_safe_to_recreate(
    name: str, tree: ast.Module, state: SavedState, namespace: Namespace
) -> bool:
    """Return whether the call that created `name` can be repeated after the cell, to no effect."""
    value = namespace[name]
    adapter = get_adapter(type(value))
    if not adapter.is_stateless(value) or _is_configured(name, tree):
        return False
    if isinstance(adapter, DatabaseAdapter) and _has_session_statement(tree):
        return False
    index, call = _find_assignment(name, tree)
    changed_names = get_bound_names(*tree.body[index:]).union(state.mutated_inputs)
    changed_names.update(
        assigned_name
        for assigned_name in state.assigned_variables
        if not has_exact_type(namespace.get(assigned_name), ATOMIC_TYPES)
    )
    nodes = list(ast.walk(call))
    if any(isinstance(node, ast.Name) and node.id in changed_names for node in nodes):
        return False
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    if any(isinstance(node, ast.Call) for outer in calls for node in ast.walk(outer.func)):
        return False
    constructor, *argument_functions = (
        unwrap_hooked(_evaluate_expression(node.func, namespace.copy())) for node in calls
    )
    package = constructor.__module__.partition(".")[0].lstrip("_")
    return (
        package in _SAFE_PACKAGES
        and (constructor is type(value) or constructor.__name__ in _FACTORY_NAMES)
        and all(function in (os.getenv, os.environ.get) for function in argument_functions)
    )


def _is_configured(name: str, tree: ast.Module) -> bool:
    """Return whether `tree` assigns to a part of the variable `name`, or calls a setter of it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.Subscript) and _get_root_name(node) == name:
            is_setter = isinstance(node, ast.Attribute) and _SETTER_NAME_PATTERN.match(node.attr)
            if is_setter or not isinstance(node.ctx, ast.Load):
                return True
    return False


def _get_root_name(node: ast.expr) -> str | None:
    """Return the variable at the start of the attributes and subscripts `node`, if any."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _has_session_statement(tree: ast.Module) -> bool:
    """Return whether a string in `tree` looks like SQL that configures a connection."""
    constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return any(type(text) is str and _SESSION_STATEMENT_PATTERN.search(text) for text in constants)


def _evaluate_expression(node: ast.expr, namespace: Namespace) -> Any:
    return eval(compile(ast.Expression(node), "<cell>", "eval", dont_inherit=True), namespace)
