"""The reader of the pickles of formats 1 to 3: their global names, and their functions' source.

`_REPLACEMENTS` applies to every pickle, whatever the format of its checkpoint, because new calls
are appended to step versions of any format.

These formats do not record the version of their bytecode, so it is never turned into a code
object. A function comes with the lines of source that its instructions span, and its names,
constants and positions select and verify the definition in those lines.
"""

import annotationlib
import ast
import dis
import inspect
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

from nbcheckpoint.serialization import function_source, rebuild, reconstructors
from nbcheckpoint.serialization.adapters.resources import RESOURCE_TYPES
from nbcheckpoint.serialization.function_source import (
    CODE_FIELDS,
    COMPILE_ERRORS,
    Source,
    StoredCode,
)
from nbcheckpoint.serialization.pickle_names import PACKAGE_NAME, create_step, get_public_object
from nbcheckpoint.serialization.scopes import Namespace, is_dunder

type Position = tuple[int, int]  # line number and column in bytes

_INLINE_CONSTANTS = ("LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT")
_SIGNATURE_FLAGS = (
    inspect.CO_VARARGS
    | inspect.CO_VARKEYWORDS
    | inspect.CO_GENERATOR
    | inspect.CO_COROUTINE
    | inspect.CO_ASYNC_GENERATOR
)


class _PublicName(NamedTuple):
    """A reference to the attribute of the top-level package at the dotted `path`."""

    path: str


def find_replacement(module: str, name: str) -> Any:
    """Return what to use for the global `module.name` in a pickle, or None to import it."""
    names = _REPLACEMENTS.get(module)
    replacement = names.get(name) if names else None
    if type(replacement) is str:
        return getattr(reconstructors, replacement)
    if type(replacement) is _PublicName:
        return get_public_object(replacement.path)
    return replacement


def _get_builtin_type(name: str) -> Any:
    """Replace `cloudpickle._builtin_type`, through which pickles obtain `types.CodeType`."""
    return _create_stored_code if name == "CodeType" else getattr(types, name)


def _create_stored_code(*values: Any) -> StoredCode:
    """Replace `types.CodeType`, so that bytecode of an unknown version is never executed."""
    fields = dict(zip(CODE_FIELDS, values, strict=True))
    return rebuild.record_unusable_code(StoredCode(b"", fields))


def _create_module_function(
    stored: StoredCode, scope: str, closure: tuple[CellType, ...] | None, lines: str
) -> Any:
    """Replace `make_function`, which created a function with the globals of the module `scope`."""
    if scope.startswith(f"{PACKAGE_NAME}."):
        return _replace_internal_closure(stored, closure or ())
    source = find_source(stored, lines) if lines.strip() else None
    return rebuild.create_function(stored, source, scope, closure or ())


def _replace_internal_closure(stored: StoredCode, closure: tuple[CellType, ...]) -> Any:
    """Return a replacement for a nested function of this project, whose module no longer exists."""
    cells = dict(zip(stored.fields["co_freevars"], closure, strict=True))
    match stored.qualified_name:
        # The stored attributes, which are set next, include a step's function and options.
        case "wrap.<locals>.remembered" | "wrap.<locals>.remembered_coroutine":
            is_coroutine = stored.fields["co_flags"] & inspect.CO_COROUTINE
            return create_step(_await_nothing if is_coroutine else len, None)
        case "step.<locals>.decorate":
            return _create_decorator(partial(create_step, options=cells["declared"].cell_contents))
        case "migration.<locals>.register":
            return _create_decorator(get_public_object("migration")(*cells["place"].cell_contents))
    return rebuild.create_placeholder(stored)


async def _await_nothing() -> None:
    """Stand in for the coroutine function of a step until its attributes are set."""


def _create_decorator(decorator: Callable[[Any], Any]) -> Any:
    """Return a plain function that calls `decorator`, and refers to no module of this project."""
    return FunctionType(
        (lambda function: decorator(function)).__code__, {}, closure=(CellType(decorator),)
    )


def _create_standalone_function(
    stored: StoredCode, namespace: Namespace, _name: None, _defaults: None, closure: Any
) -> FunctionType:
    """Replace `cloudpickle._make_function`, whose functions were stored without source."""
    return rebuild.create_function(stored, None, namespace, closure or ())


def _fill_standalone_function(function: FunctionType, state: tuple[Any, Any]) -> None:
    """Replace `cloudpickle._function_setstate`. No function that it fills has its old closure."""
    attributes, slots = state
    ignored = ("__closure__", "_cloudpickle_submodules")
    slots = {name: value for name, value in slots.items() if name not in ignored}
    rebuild.fill_function(function, slots | {"__dict__": attributes})


class _OldForwardRef:
    """Becomes a `ForwardRef` from the state of Python 3.13 or older, which includes bytecode."""

    __slots__ = annotationlib.ForwardRef.__slots__

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        slots = state[1]
        reference: Any = self
        reference.__class__ = annotationlib.ForwardRef
        reference.__init__(
            slots["__forward_arg__"],
            module=slots["__forward_module__"],
            is_argument=slots["__forward_is_argument__"],
            is_class=slots["__forward_is_class__"],
        )


def _map_public_names(*names: str, prefix: str = "") -> dict[str, _PublicName]:
    return {name: _PublicName(prefix + name) for name in names}


# The replacement of each old name, by module. A string names a member of `reconstructors`, which
# imports optional libraries only on first use.
_REPLACEMENTS: dict[str, dict[str, Any]] = {
    "cloudpickle.cloudpickle": {
        "_builtin_type": _get_builtin_type,
        "_make_function": _create_standalone_function,
        "_function_setstate": _fill_standalone_function,
    },
    "typing": {"ForwardRef": _OldForwardRef},
    "nbcheckpoint.api": _map_public_names("load", "save", "spend"),
    "nbcheckpoint.functions": _map_public_names("map", "migration", "step"),
    "nbcheckpoint.notebook.extension": _map_public_names(
        "load_ipython_extension", "unload_ipython_extension"
    ),
    "nbcheckpoint.errors": {
        "Stop": _PublicName("errors.StopExecution"),
        **_map_public_names("CheckpointError", "CheckpointPaused", "RequirementFailed"),
        **_map_public_names("DamagedError", "ReplacedError", "UntrustedError", prefix="errors."),
        **_map_public_names("NewerFormatError", "RemoteError", prefix="errors."),
    },
    "nbcheckpoint.engine.migrating": _map_public_names("MigrationError", prefix="errors."),
    "nbcheckpoint.engine.steps.pipeline": _map_public_names(
        "Pipeline", "Pipeline.run", "PipelineError"
    ),
    "nbcheckpoint.state.secrets": {"MissingSecret": _PublicName("errors.MissingSecretError")},
    "nbcheckpoint.state.failures": {"Unsupported": _PublicName("errors.UnsupportedObjectError")},
    "nbcheckpoint.engine.steps.dispatch": _map_public_names("WorkerTraceback", prefix="errors."),
    "nbcheckpoint.store.remotes.connection": {
        "Unanswered": _PublicName("errors.RemoteTimeoutError"),
        "Overdue": _PublicName("errors.DeadlineExceededError"),
    },
    "nbcheckpoint.state.scopes": {"UNBOUND": "UNBOUND"},
    "nbcheckpoint.state.rebuild": {
        "used_definition": "get_used_definition",
        "own_definition": "create_owned_definition",
        "fill_definition": "fill_definition",
        "set_position": "set_iterator_position",
        "make_function": _create_module_function,
        "fill_function": "fill_function",
        "make_cell": "create_cell",
    },
    "nbcheckpoint.state.containers": {
        "fill_list": "fill_list",
        "fill_set": "fill_set",
        "fill_dict": "fill_dict",
        "fill_special_dict": "fill_special_dict",
        "fill_instance": "fill_instance",
        "EmptySlot": "EmptySlot",
    },
    "nbcheckpoint.state.adapter": {
        "set_reduced_state": "set_reduced_state",
        "refill": "refill_container",
        "recast": "set_class_and_attributes",
        "forget": "clear_cached_attributes",
        "Unsupported": _PublicName("errors.UnsupportedObjectError"),
    },
    "nbcheckpoint.state.memory": {"view": "create_array_view", "read_only": "make_read_only"},
    "nbcheckpoint.state.subclasses": {
        "new": "create_subclass_instance",
        "fill": "fill_subclass_instance",
    },
    "nbcheckpoint.state.iterators": {
        "continue_dict": "resume_dict_iterator",
        "continue_bar": "resume_progress_bar",
    },
    "nbcheckpoint.state.adapters.definitions": {
        "set_class_attributes": "set_class_attributes",
        "set_enum_attributes": "set_enum_attributes",
        "set_cell": "set_cell_contents",
        "with_cache": "create_cached_function",
    },
    "nbcheckpoint.state.adapters.standard": {
        "fill_buffer": "fill_buffer",
        "make_exception": "create_exception",
        "refill_mapping": "fill_mapping",
        "make_reference": "create_weak_reference",
        "match_again": "create_match",
        "closed": "create_closed_buffer",
        "closed_file": "create_closed_file",
    },
    "nbcheckpoint.state.adapters.handles": {
        "close": "close_resource",
        "finished_future": "create_finished_future",
        "set_per_thread": partial(reconstructors.set_context_values, excluded_types=RESOURCE_TYPES),
        "new_lock": "create_lock",
    },
    "nbcheckpoint.state.adapters.libraries": {
        "new_figure": "create_figure",
        "repaint": "fill_image",
    },
    "nbcheckpoint.state.adapters.for_numpy": {
        "fill": "fill_array",
        "as_subclass": "create_array_subclass",
        "map_again": "open_memory_map",
    },
    "nbcheckpoint.state.adapters.for_pandas": {"take_over": "fill_pandas_frame"},
    "nbcheckpoint.state.adapters.for_polars": {
        "take_over": "fill_polars_frame",
        "make_series": "create_polars_series",
        "join_series": "concatenate_polars_series",
    },
    "nbcheckpoint.state.adapters.for_torch": {
        "make_tensor": "create_tensor",
        "make_result": "create_non_leaf_tensor",
        "set_extras": "set_tensor_attributes",
        "fill": "fill_tensor",
        "fill_memory": "fill_tensor_memory",
        "become": "set_tensor_class_and_data",
        "parametrize_again": "fill_parametrized_module",
        "set_generator": "set_torch_generator_state",
    },
}


# The source of old functions


def find_source(stored: StoredCode, lines: str) -> Source | None:
    """Return the one definition in `lines` that agrees with `stored`, or None."""
    fields = stored.fields
    if fields["co_name"] == "<lambda>":
        candidates = list(function_source.iterate_lambdas(lines))
    else:
        candidates = _complete_definition(lines, stored)
    matches = {}
    for text in candidates:
        with suppress(*COMPILE_ERRORS):
            node = function_source.parse_function(text, fields["co_firstlineno"])
            code = function_source.compile_source(("function", text), fields, "<candidate>")
            if _contains_positions(node, stored) and _is_consistent(code, node, stored):
                matches[ast.dump(node)] = text
    return ("function", matches.popitem()[1]) if len(matches) == 1 else None


def _complete_definition(lines: str, stored: StoredCode) -> list[str]:
    """Return `lines` as a whole `def`, or nothing if that is impossible.

    The lines end with the last instruction, so closing brackets and dead code can be absent.
    """
    text = function_source.close_brackets(lines).rstrip() + "\n"
    last_line = text.splitlines()[-1]
    indent = last_line[: len(last_line) - len(last_line.lstrip())]
    is_generator = stored.fields["co_flags"] & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR)
    candidates = [text, f"{text}{indent}    {'yield' if is_generator else 'pass'}\n"]
    if is_generator and "yield" not in text:
        candidates[0] += f"{indent}yield\n"
    if not any(_decode_positions(stored)):
        candidates.append(_generate_empty_definition(stored))
    for candidate in candidates:
        with suppress(*COMPILE_ERRORS):
            function_source.parse_function(candidate, stored.fields["co_firstlineno"])
            return [candidate]
    return []


def _generate_empty_definition(stored: StoredCode) -> str:
    """Return a `def` for `stored`, whose body is only a docstring and so spans no source."""
    fields = stored.fields
    flags = fields["co_flags"]
    names = map(ast.arg, fields["co_varnames"])
    arguments = ast.arguments(
        posonlyargs=list(islice(names, fields["co_posonlyargcount"])),
        args=list(islice(names, fields["co_argcount"] - fields["co_posonlyargcount"])),
        kwonlyargs=list(islice(names, fields["co_kwonlyargcount"])),
        kw_defaults=[None] * fields["co_kwonlyargcount"],
        vararg=next(names) if flags & inspect.CO_VARARGS else None,
        kwarg=next(names) if flags & inspect.CO_VARKEYWORDS else None,
    )
    keyword = "async def" if flags & inspect.CO_COROUTINE else "def"
    return f"{keyword} {fields['co_name']}({ast.unparse(arguments)}): pass\n"


def _contains_positions(node: function_source.FunctionNode, stored: StoredCode) -> bool:
    """Return whether all instructions of `stored` lie inside `node`, if that is a lambda."""
    if not isinstance(node, ast.Lambda):
        return True
    start = (node.lineno, node.col_offset)
    end = (node.end_lineno or 0, node.end_col_offset or 0)
    return all(start <= first and last <= end for first, last in _decode_positions(stored))


def _decode_positions(stored: StoredCode) -> Iterator[tuple[Position, Position]]:
    """Yield the non-empty source ranges in the location table that Python 3.11 introduced."""
    table = iter(stored.fields["co_linetable"])
    line = stored.fields["co_firstlineno"]

    def read_unsigned() -> int:
        byte: int = next(table)
        return byte & 63 | (read_unsigned() << 6 if byte & 64 else 0)

    def read_signed() -> int:
        value = read_unsigned()
        return -(value >> 1) if value & 1 else value >> 1

    for header in table:
        form = header >> 3 & 15
        line_count = column = end_column = 0
        if form < 10:
            byte = next(table)
            column = form * 8 + (byte >> 4 & 7)
            end_column = column + (byte & 15)
        elif form < 13:
            line += form - 10
            column, end_column = next(table), next(table)
        elif form < 15:
            line += read_signed()
            if form == 14:
                line_count = read_unsigned()
                column, end_column = read_unsigned() - 1, read_unsigned() - 1
        if column >= 0 and (line_count or end_column > column):
            yield (line, column), (line + line_count, end_column)


def _is_consistent(code: CodeType, node: ast.AST, stored: StoredCode) -> bool:
    """Return whether `code`, compiled from `node`, has the signature and names of `stored`.

    Annotations are compiled into other scopes since Python 3.14, so names are compared across all
    nested scopes.
    """
    new = StoredCode.from_code(code)
    if _get_signature(new) != _get_signature(stored):
        return False
    names = _collect_names(new)
    old_names = _collect_names(stored)
    if not _collect_names(new, skipped_scope="__annotate__") <= old_names <= names:
        return False
    if _get_lambda_depth(new) != _get_lambda_depth(stored):
        return False
    literals = [child.value for child in ast.walk(node) if isinstance(child, ast.Constant)]
    operands = [
        instruction.argval
        for instruction in dis.get_instructions(code)
        if instruction.opname in _INLINE_CONSTANTS
    ]
    constants = [scope.fields["co_consts"] for scope in _iterate_scopes(new)]
    known = {*_flatten_constants((*literals, *operands, *constants)), *names}
    known |= {-value for value in literals if type(value) is int}
    old_constants = stored.fields["co_consts"]
    if old_constants and type(old_constants[0]) is str and stored.fields["co_name"] != "<lambda>":
        old_constants = old_constants[1:]  # Python versions indent a docstring differently.
    return known.issuperset(_flatten_constants(old_constants))


def _get_signature(code: StoredCode) -> tuple[Any, ...]:
    fields = code.fields
    counts = fields["co_posonlyargcount"], fields["co_argcount"], fields["co_kwonlyargcount"]
    return counts, fields["co_varnames"][: sum(counts[1:])], fields["co_flags"] & _SIGNATURE_FLAGS


def _iterate_scopes(code: StoredCode, skipped_scope: str = "") -> Iterator[StoredCode]:
    yield code
    for constant in code.fields["co_consts"]:
        if type(constant) is StoredCode and constant.fields["co_name"] != skipped_scope:
            yield from _iterate_scopes(constant, skipped_scope)


def _collect_names(code: StoredCode, skipped_scope: str = "") -> set[str]:
    """Return the variables and attributes that `code` and its nested scopes use."""
    return {
        name
        for scope in _iterate_scopes(code, skipped_scope)
        for key in ("co_names", "co_varnames", "co_cellvars")
        for name in scope.fields[key]
        if name.isidentifier() and not is_dunder(name)
    }


def _get_lambda_depth(code: StoredCode) -> int:
    """Return how deeply lambdas are nested in `code`, counting `code` itself."""
    nested = (constant for constant in code.fields["co_consts"] if type(constant) is StoredCode)
    nested_depth = max(map(_get_lambda_depth, nested), default=0)
    return nested_depth + int(code.fields["co_name"] == "<lambda>")


def _flatten_constants(constants: Any) -> Iterator[Any]:
    """Yield the numbers and strings in `constants`."""
    for constant in constants:
        if isinstance(constant, tuple | frozenset):
            yield from _flatten_constants(constant)
        elif isinstance(constant, slice):
            yield from _flatten_constants((constant.start, constant.stop, constant.step))
        elif type(constant) in (int, float, str, bytes):
            yield constant
