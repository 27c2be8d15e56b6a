"""Finds the packages whose own random generator the user's code seeds, and no hit can restore.

Such a generator is in native code, or private to its library. The statements are found in source
code, so those in plain cells and from before `%load_ext` count too, whether or not they have run.
"""

import ast
import inspect
import linecache
import random
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import lru_cache
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from nbcheckpoint.serialization import lazy_imports
from nbcheckpoint.serialization.bytecode import analyze_code
from nbcheckpoint.serialization.containers import has_exact_type
from nbcheckpoint.serialization.scopes import Namespace, is_library_module, list_local_modules
from nbcheckpoint.tracking.hooks import unwrap_hooked
from nbcheckpoint.tracking.library_baselines import is_watched_package
from nbcheckpoint.tracking.library_statements import parse_cell
from nbcheckpoint.tracking.statement_tracker import list_cell_sources

_SEED_FUNCTION_PATTERN = re.compile(
    r"(?i)(?!get)\w*seeds?(_(all|everything|rng|random\w*|generators?))?|srand(om|48)?"
    r"|set_(rng|random)(_\w+)?"
)
_SEED_TEXT_PATTERN = re.compile(r"(?i)seed|srand|set_r")
_SQL_SEED_PATTERN = re.compile(r"(?is)\s*(select\b.*\bsetseed\s*\(|set\s+seed\b)")
_TRACKED_PACKAGES = frozenset({"random", "numpy", "torch"})  # `random_state` reads their state.
_GENERATOR_FACTORIES = frozenset({"default_rng", "RandomState"})
_FOREIGN_FUNCTION_PACKAGE = "ctypes"
_MAX_CALL_DEPTH = 4  # below the function that the user's code calls


class _SeedStatements(NamedTuple):
    """The parts of one source that may seed a generator.

    Attributes:
        calls: The dotted name of each function that is named like a seed setter.
        query_names: The variables in the calls that run SQL with a seed.
        decorators: The decorators of the functions that contain one of `calls`.
        imports: The dotted name that each import binds, since it may be local to a function.
    """

    calls: list[list[str]]
    query_names: list[str]
    decorators: list[list[str]]
    imports: dict[str, list[str]]


def select_seedable_packages(packages: Iterable[str]) -> list[str]:
    """Return those of `packages` that may have a generator whose state cannot be read."""
    names = {package.lstrip("_") for package in packages if is_library_module(package)}
    return sorted(
        name for name in names if name == _FOREIGN_FUNCTION_PACKAGE or is_watched_package(name)
    )


def find_seeded_packages(notebook: Namespace, packages: Collection[str]) -> set[str]:
    """Return the `packages` whose unreadable generator `notebook` or a local module seeds."""
    scopes = [(source, notebook) for source in list_cell_sources(notebook)]
    for namespace in (notebook, *map(vars, list_local_modules())):
        if type(path := namespace.get("__file__")) is str and path.endswith(".py"):
            scopes.append((_read_source(path, id(namespace.get("__spec__"))), namespace))
    return {
        package
        for source, namespace in scopes
        if (statements := _find_statements(source))
        for package in _iter_seeded_packages(statements, namespace)
        if package in packages and package not in _TRACKED_PACKAGES
    }


@lru_cache(maxsize=1024)
def _read_source(path: str, _spec_id: int) -> str:
    linecache.checkcache(path)
    return "".join(linecache.getlines(path))


@lru_cache(maxsize=4096)
def _find_statements(source: str) -> _SeedStatements | None:
    """Return what may seed a generator in `source`, or None if nothing can."""
    if not _SEED_TEXT_PATTERN.search(source):
        return None
    statements = _SeedStatements([], [], [], {})
    for node in ast.walk(parse_cell(source)):
        match node:
            case ast.Import(aliases):
                for alias in filter(lambda alias: alias.asname, aliases):
                    statements.imports[str(alias.asname)] = alias.name.split(".")
            case ast.ImportFrom(str(module), aliases, 0):
                for alias in aliases:
                    statements.imports[alias.asname or alias.name] = [
                        *module.split("."),
                        alias.name,
                    ]
            case ast.FunctionDef() if any(map(_get_seed_call, ast.walk(node))):
                decorators = (getattr(item, "func", item) for item in node.decorator_list)
                statements.decorators.extend(ast.unparse(item).split(".") for item in decorators)
            case ast.Call() if any(map(_is_seed_query, ast.walk(node))):
                names = (child.id for child in ast.walk(node) if isinstance(child, ast.Name))
                statements.query_names.extend(names)
            case _ if call := _get_seed_call(node):
                statements.calls.append(call)
    return statements


def _get_seed_call(node: ast.AST) -> list[str]:
    """Return the dotted name that the statement `node` calls to set a seed, or an empty list."""
    match node:
        case ast.Expr(ast.Call(_, [ast.Name("random")])):  # It selects the generator of `random`.
            return []
        case ast.Expr(ast.Call(function, arguments, keywords)) if arguments or keywords:
            path = ast.unparse(function).split(".")
            return path if _SEED_FUNCTION_PATTERN.fullmatch(path[-1]) else []
    return []


def _is_seed_query(node: ast.AST) -> bool:
    text = node.value if isinstance(node, ast.Constant) else None
    return type(text) is str and bool(_SQL_SEED_PATTERN.match(text))


def _iter_seeded_packages(statements: _SeedStatements, namespace: Namespace) -> Iterator[str]:
    """Yield the packages that `statements` seed, if they run with the globals `namespace`."""

    def resolve_path(path: Sequence[str]) -> list[Any]:
        if path[0] in namespace:
            return _resolve_attributes(namespace[path[0]], path[1:])
        package, *attributes = *statements.imports.get(path[0], path[:1]), *path[1:]
        is_imported = path[0] in statements.imports or is_library_module(package)
        return _resolve_attributes(sys.modules.get(package) if is_imported else None, attributes)

    for path in statements.calls:
        values = resolve_path(path)
        if not _is_method_of_instance(values):
            yield from _iter_function_packages(values, _MAX_CALL_DEPTH)
        elif _get_package(values[0]) == _FOREIGN_FUNCTION_PACKAGE:
            yield _FOREIGN_FUNCTION_PACKAGE  # Any other variable holds its own state.
    for name in statements.query_names:
        yield from select_seedable_packages([_get_package(resolve_path([name])[0])])
    for path in statements.decorators:
        if _get_package(resolve_path(path)[0]) == "numba":  # It compiles `np.random` to its own.
            yield "numba"


def _iter_function_packages(values: list[Any], max_depth: int) -> Iterator[str]:
    """Yield the packages that the last of `values`, an attribute of the others, seeds."""
    package, function = _get_package(values[0]), values[-1]
    owners = [*values, function.__self__] if type(function) is MethodType else values
    if any(issubclass(type(owner), random.Random) for owner in owners):
        yield "random"  # The state of such a global is compared with that of its package.
        return
    if has_exact_type(function, (classmethod, staticmethod, MethodType)):
        function = function.__func__
    if package in _TRACKED_PACKAGES or type(function) is not FunctionType or not max_depth:
        yield package
        return
    if type(wrapped := inspect.unwrap(function)) is FunctionType:
        function = wrapped
    names = set(function.__code__.co_names)
    packages = {"random"} if "manual_seed" in names or {"random", "seed"} <= names else set()
    for name, *attributes in analyze_code(function.__code__, is_top_level=False).reads:
        if _SEED_FUNCTION_PATTERN.fullmatch((name, *attributes)[-1]):
            callee = _resolve_attributes(function.__globals__.get(name), attributes)
            if not (callable(callee[-1]) or type(callee[-1]) is classmethod):
                continue
            if _is_method_of_instance(callee) and not issubclass(type(callee[0]), random.Random):
                packages.add(package)
            else:
                callee_packages = set(_iter_function_packages(callee, max_depth - 1))
                packages |= callee_packages
                if type(callee[-1]) is not FunctionType and callee_packages - _TRACKED_PACKAGES:
                    packages.add(package)  # Its native part may be a package of another name.
    # Unless it only delegates, it keeps the seed in a way that is unknown.
    yield from packages - {""}
    if not any(packages) or names & _GENERATOR_FACTORIES:
        yield package


def _is_method_of_instance(values: list[Any]) -> bool:
    """Return whether `values`, a result of `_resolve_attributes`, start with an instance."""
    return len(values) > 1 and not issubclass(type(values[0]), (ModuleType, type))


def _resolve_attributes(root: Any, attributes: Iterable[str]) -> list[Any]:
    """Return `root` and the value of each of its nested `attributes`, without running any code."""
    values = [unwrap_hooked(lazy_imports.get_loaded_target(root))]
    for name in attributes:
        values.append(unwrap_hooked(inspect.getattr_static(values[-1], name, None)))
    return values


def _get_package(value: Any) -> str:
    """Return the library that the module, definition or instance `value` belongs to, or ""."""
    if issubclass(type(value), ModuleType):
        module = object.__getattribute__(value, "__dict__").get("__name__")
    elif issubclass(type(value), type) or inspect.isroutine(value):
        module = getattr(value, "__module__", None)
    else:
        module = type(value).__module__
    package = str(module).partition(".")[0]
    return package.lstrip("_") if is_library_module(package) and package != "builtins" else ""
