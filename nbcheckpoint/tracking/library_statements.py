"""Recognizes the statements of a notebook that change the state of any library.

These are assignments to a library's attributes, and calls whose result is discarded and that are
known by their name, or seen in their code, to store a setting or to register a function. Magics
that configure the shell count too.
"""

import ast
import dis
import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import EXTENSION_SUFFIXES
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple
from warnings import catch_warnings

from nbcheckpoint.serialization import lazy_imports
from nbcheckpoint.serialization.bytecode import AttributePath, analyze_code
from nbcheckpoint.serialization.scopes import (
    UNBOUND,
    Namespace,
    is_library_module,
    is_local_module,
)
from nbcheckpoint.tracking.hooks import unwrap_hooked
from nbcheckpoint.tracking.library_baselines import is_watched_package, read_fields

# Their state is tracked in other ways, or is not an input.
UNTRACKED_PACKAGES = frozenset({"builtins", "os", "posix", "nt", "nbcheckpoint", "IPython"})

SEED_SETTER_PATTERN = re.compile(r"set\w*[sS]eed")

_SETTER_PATTERN = re.compile(
    r"(set|register|enable|disable|configure|patch|unpatch)\w*|(use|init)_\w+|use|config"
    r"|field_size_limit|pandas|add_type|addfont|umask"
)
_SQL_FUNCTION_PATTERN = re.compile(r"create_(function|aggregate|collation|window_function)")
# A dotted path that starts with the package, and whose state is read and written by value.
_TRACKED_BY_VALUE_PATTERN = re.compile(
    r"(warnings|_py_warnings|logging|_?decimal)\b(?!.*\.register)"
    r"|(matplotlib|seaborn|pylab)\b.*\.(rcParams\b|(set|use)\w*$)"
    r"|numpy\b.*\.(seterr|set_printoptions|set_bit_generator|set\w+1d)$"
    r"|sys\.|_?csv\.(field_size_limit|(un)?register_dialect)$"
    r"|_?locale\.setlocale$|_?socket\.setdefaulttimeout$"
    r"|pandas\b.*\.(options|set_option)\b|polars\b.*\bConfig\b|sklearn\b.*\.set_config$"
    r"|torch\b.*\.(set_(default_dtype|grad_enabled|detect_anomaly|float32_matmul_precision)"
    r"|use_deterministic_algorithms|cudnn\.(enabled|benchmark|deterministic))$"
    r"|.*\.\w*([sS]eed|_state|setstate)\w*$"
)
# Each has a group for the name of what the magic sets.
_MAGIC_PATTERN = re.compile(
    r"(config +[\w.]+) *=|(precision)|(load_ext +(?!nbcheckpoint)\S+)"
    r"|(xmode|autoreload|autocall|automagic|colors|pdb) +\S|((?:alias_magic|alias|aimport) +\S.*)"
)
_HARMLESS_CALL_PATTERN = re.compile(
    r"bool|int|float|str|list|tuple|dict|isinstance|callable|update|items|lower|\w+Error"
)
_PURE_FUNCTIONS = ("property", "classmethod", "staticmethod", "__import__")
_SCALAR_TYPES = (type(None), bool, int, float, str)
_IMPURE_NODES = (ast.Call, ast.Await, ast.NamedExpr, ast.comprehension)


class LibraryStatement(NamedTuple):
    """A statement that changes the state of `package`.

    Attributes:
        subject: What it sets. A later statement with the same subject replaces its effect.
        source: Code that repeats its effect.
        target: The attribute or item that it assigns; empty for a call.
        is_pure: Repeating it has no other effect, and needs only the variables `names`.
        names: The variables that it evaluates.
        paths: What it reads, and what its lambdas read when they are called.
        definition: The source of the function or class that it decorates, if it is a decorator.
        is_imported: Importing a local module runs it.
        is_conditional: It is inside a block, so it may not have run.
        is_opaque: Nothing shows what it does, so it is an input but is never repeated.
    """

    package: str
    subject: str
    source: str
    target: str
    is_pure: bool
    names: frozenset[str]
    paths: frozenset[AttributePath]
    definition: str = ""
    is_imported: bool = False
    is_conditional: bool = False
    is_opaque: bool = False


class _LibraryObject(NamedTuple):
    path: str  # dotted, starting with the package
    value: Any  # `UNBOUND` if only running code could find it


@lru_cache(maxsize=4)
def parse_cell(source: str) -> ast.Module:
    """Return the tree of the cell `source`, or an empty one if its syntax is invalid."""
    with suppress(SyntaxError, ValueError, RecursionError), catch_warnings(action="ignore"):
        return ast.parse(source)
    return ast.Module([], [])


def iter_candidates(node: ast.AST) -> Iterator[ast.stmt]:
    """Yield the statements in `node`, outside its definitions, that may change a library."""
    for child in ast.iter_child_nodes(node):
        match child:
            case (
                ast.Expr(ast.Call())
                | ast.Assign(targets=[ast.Attribute() | ast.Subscript()])
                | ast.AugAssign(target=ast.Attribute() | ast.Subscript())
            ):
                yield child
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                if child.decorator_list:
                    yield child
            case ast.stmt() | ast.ExceptHandler() | ast.match_case():
                yield from iter_candidates(child)


def classify_statement(node: ast.stmt, namespace: Namespace) -> LibraryStatement | None:
    """Return how `node` changes a library when it runs in `namespace`, or None if it does not."""
    match node:
        case ast.Assign(targets=[target]) | ast.AugAssign(target=target):
            return _classify_assignment(node, target, namespace)
        case ast.Expr(ast.Call() as call):
            return _classify_call(call, namespace)
        case ast.FunctionDef() | ast.ClassDef() if node.decorator_list:
            return _classify_registration(node, namespace)
    return None


def classify_native_call(node: ast.stmt, namespace: Namespace) -> LibraryStatement | None:
    """Return an opaque statement if `node` discards the result of a call that may set native state.

    That is a call, with plain arguments, of a function of a third-party package with native code.
    """
    if not (isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call)):
        return None
    function = _resolve_object(call.func, namespace)
    if not function or function.value is UNBOUND or issubclass(type(function.value), type):
        return None
    package = function.path.partition(".")[0].lstrip("_")
    names = _list_evaluated_names([*call.args, *(keyword.value for keyword in call.keywords)])
    if not (is_watched_package(package) and all(_is_configuration(n, namespace) for n in names)):
        return None
    if type(function.value) is not BuiltinFunctionType and not _has_extension_module(package):
        return None
    statement = describe_statement(function.path, ast.unparse(call), node)
    return statement._replace(is_pure=False, is_opaque=True)


def _has_extension_module(package: str) -> bool:
    """Return whether one of the imported modules of `package` is native."""
    return any(
        str(read_fields(module).get("__file__")).endswith(tuple(EXTENSION_SUFFIXES))
        for name, module in sys.modules.copy().items()
        if name.lstrip("_").startswith(package) and name.lstrip("_").partition(".")[0] == package
    )


def is_library_part(node: ast.expr, namespace: Namespace) -> bool:
    """Return whether `node` denotes a library, or one of its attributes, in `namespace`."""
    return _follow_path(node, namespace) is not None


def is_scalar(value: Any) -> bool:
    """Return whether `value` is None, a boolean, a number or a string."""
    return type(value) in _SCALAR_TYPES


def is_user_definition(value: Any) -> bool:
    """Return whether `value` is a function or class of the user's, or a local module."""
    if type(value) is FunctionType or issubclass(type(value), type):
        return not is_library_module(value.__module__)
    return is_local_module(value)


def is_plain_data(value: Any, max_depth: int = 3) -> bool:
    """Return whether `value` is a shallow tree of built-in containers and immutable values."""
    cls: Any = type(value)
    if cls not in (dict, list, tuple):
        is_hashed_by_value = cls.__hash__ not in (None, object.__hash__)  # as a path or a dtype is
        return is_scalar(value) or (is_hashed_by_value and not hasattr(cls, "__setitem__"))
    items = value.values() if type(value) is dict else value
    return max_depth > 0 and all(is_plain_data(item, max_depth - 1) for item in items)


def _classify_assignment(
    node: ast.Assign | ast.AugAssign, target: ast.expr, namespace: Namespace
) -> LibraryStatement | None:
    attribute = None if isinstance(target, ast.Name) else _resolve_object(target, namespace)
    if attribute is None:
        return None
    statement = describe_statement(attribute.path, attribute.path, node)
    is_pure = statement.is_pure and isinstance(node, ast.Assign)
    return statement._replace(target=ast.unparse(target), is_pure=is_pure)


def _classify_call(call: ast.Call, namespace: Namespace) -> LibraryStatement | None:
    function = _resolve_object(call.func, namespace)
    match call.func:
        case ast.Attribute(ast.Call(ast.Name("get_ipython")), "run_line_magic"):
            return _classify_magic(call)
        case ast.Attribute(ast.Name(name), method) if _SQL_FUNCTION_PATTERN.fullmatch(method):
            module = type(namespace.get(name)).__module__
            path = function.path if function else f"{module}.{name}.{method}"
            if not (function or is_library_module(module)) or path.startswith("builtins."):
                return None
        case _ if function and _is_setter(function):
            path = function.path
        case _:
            return None
    arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
    if not all(_is_configuration(name, namespace) for name in _list_evaluated_names(arguments)):
        return None  # It may change its argument, which is a variable and so is saved.
    # `set_option("a", 1)` and `set_options(a=1)` do not replace calls for other options.
    selectors = [ast.unparse(call.args[0])] if call.args and len(arguments) > 1 else []
    selectors += sorted(keyword.arg or "" for keyword in call.keywords)
    if "register" in path.rpartition(".")[2]:
        selectors = list(map(ast.unparse, call.args[:1]))
    statement = describe_statement(path, " ".join([path, *selectors]), ast.Expr(call))
    return statement._replace(is_pure=all(map(_is_pure, arguments)))


def _classify_magic(call: ast.Call) -> LibraryStatement | None:
    """Return the statement for the line magic that `call` runs, if that configures the shell."""
    line = " ".join(str(getattr(argument, "value", "")) for argument in call.args)
    if not (match := _MAGIC_PATTERN.match(line)):
        return None
    subject = f"%{match[match.lastindex or 0]}"
    package = "matplotlib" if "InlineBackend" in subject else "IPython"
    return describe_statement(package, subject, ast.Expr(call))._replace(is_pure=True)


def _classify_registration(
    node: ast.FunctionDef | ast.ClassDef, namespace: Namespace
) -> LibraryStatement | None:
    decorator = node.decorator_list[0]
    function = _resolve_object(getattr(decorator, "func", decorator), namespace)
    if function is None or not function.path.rpartition(".")[2].startswith("register"):
        return None
    call = ast.Expr(ast.Call(decorator, [ast.Name(node.name)]))
    statement = describe_statement(function.path, f"{function.path} {node.name}", call)
    is_pure = all(map(_is_pure, getattr(decorator, "args", ())))
    definition = describe_statement(function.path, "", node)
    return statement._replace(
        is_pure=is_pure,
        names=statement.names - {node.name},
        paths=statement.paths | definition.paths,
        definition=definition.source,
    )


def describe_statement(path: str, subject: str, node: ast.stmt) -> LibraryStatement:
    """Describe `node` as a statement that sets `subject` in the library at the dotted `path`."""
    source = ast.unparse(node)
    code = compile(source, "<statement>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    return LibraryStatement(
        package=path.partition(".")[0].lstrip("_"),
        subject=subject,
        source=source,
        target="",
        is_pure=_is_pure(node),
        names=frozenset(_list_evaluated_names([node])),
        paths=frozenset(analyze_code(code, is_top_level=True).reads),
    )


def _resolve_object(node: ast.expr, namespace: Namespace) -> _LibraryObject | None:
    """Return the part of a library that `node` denotes, unless it is tracked in another way."""
    resolved = _follow_path(node, namespace)
    if resolved is None or resolved.path.endswith(".umask"):
        return resolved
    if resolved.path.partition(".")[0] in UNTRACKED_PACKAGES:
        return None
    is_tracked = _TRACKED_BY_VALUE_PATTERN.match(resolved.path) and not _is_native_seed(resolved)
    return None if is_tracked else resolved


def _is_native_seed(function: _LibraryObject) -> bool:
    """Return whether `function` seeds a generator in native code, directly or as its wrapper."""
    name, value = function.path.rpartition(".")[2], function.value
    if not SEED_SETTER_PATTERN.fullmatch(name):
        return False
    if type(value) is FunctionType:
        owners = map(value.__globals__.get, value.__code__.co_names)
        return any(
            type(owner) is ModuleType and type(vars(owner).get(name)) is BuiltinFunctionType
            for owner in owners
        )
    return type(value) is BuiltinFunctionType


def _follow_path(node: ast.expr, namespace: Namespace) -> _LibraryObject | None:
    """Resolve a name and its attributes and constant items, without running any code."""
    match node:
        case ast.Name(name):
            value = unwrap_hooked(lazy_imports.get_loaded_target(namespace.get(name)))
            if issubclass(type(value), ModuleType):
                module = path = object.__getattribute__(value, "__dict__").get("__name__")
            elif issubclass(type(value), (type, FunctionType, type(len))):
                module = value.__module__
                path = f"{module}.{value.__name__}"
            else:
                return None
            return _LibraryObject(path, value) if is_library_module(module) else None
        case ast.Call(ast.Name("__import__"), [ast.Constant(str(name))], [_]):
            return _LibraryObject(name, sys.modules[name]) if is_library_module(name) else None
        case ast.Attribute(owner_node, name) if owner := _follow_path(owner_node, namespace):
            if name == "update" and type(owner.value) is dict:
                return _LibraryObject(f"{owner.path}.{name}", owner.value)
            value = unwrap_hooked(inspect.getattr_static(owner.value, name, UNBOUND))
            return _LibraryObject(f"{owner.path}.{name}", value)
        case ast.Subscript(owner_node, ast.Constant(key)) if owner := _follow_path(
            owner_node, namespace
        ):
            return _LibraryObject(f"{owner.path}.{key!s}", UNBOUND)
    return None


def _is_setter(function: _LibraryObject) -> bool:
    value = function.value
    if value is UNBOUND:
        return False
    if type(value) is dict or _SETTER_PATTERN.fullmatch(function.path.rpartition(".")[2]):
        return True
    if type(value) in (classmethod, staticmethod):
        value = value.__func__
    return type(value) is FunctionType and _only_stores_arguments(value.__code__)


@lru_cache(maxsize=4096)
def _only_stores_arguments(code: CodeType) -> bool:
    """Return whether `code` assigns to a global, or into one, and calls only built-in checks.

    A function that calls anything else may send its arguments out of the process.
    """
    has_store = False
    instructions = list(dis.get_instructions(code))
    for index, instruction in enumerate(instructions):
        opname, name = instruction.opname, instruction.argval
        is_called = opname in ("LOAD_GLOBAL", "LOAD_ATTR") and (instruction.arg or 0) & 1
        if opname == "PUSH_NULL" or (is_called and not _HARMLESS_CALL_PATTERN.fullmatch(name)):
            return False
        if instruction.argrepr == "+=":  # It counts or collects, and so is not idempotent.
            return False
        if opname == "STORE_GLOBAL":
            has_store = True
        elif opname in ("STORE_ATTR", "STORE_SUBSCR") or (is_called and name == "update"):
            owner = instructions[index - (2 if opname == "STORE_SUBSCR" else 1)]
            has_store |= owner.opname == "LOAD_GLOBAL" or "cls" in owner.argrepr.split(", ")
    return has_store


def _is_configuration(name: str, namespace: Namespace) -> bool:
    """Return whether the variable `name` is plain data, a definition or a module."""
    value = unwrap_hooked(namespace.get(name))
    is_definition = issubclass(type(value), (type, FunctionType, type(len), ModuleType))
    return is_definition or is_plain_data(value)


def _iter_evaluated_nodes(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    children = [node.args] if isinstance(node, ast.Lambda) else ast.iter_child_nodes(node)
    for child in children:
        yield from _iter_evaluated_nodes(child)


def _list_evaluated_names(nodes: list[ast.expr] | list[ast.stmt]) -> list[str]:
    evaluated = (child for node in nodes for child in _iter_evaluated_nodes(node))
    return [node.id for node in evaluated if isinstance(node, ast.Name)]


def _is_pure(node: ast.AST) -> bool:
    """Return whether `node` calls nothing but imports and the built-in decorators of methods."""
    return not any(
        isinstance(child, _IMPURE_NODES)
        and getattr(getattr(child, "func", None), "id", None) not in _PURE_FUNCTIONS
        for child in _iter_evaluated_nodes(node)
    )
