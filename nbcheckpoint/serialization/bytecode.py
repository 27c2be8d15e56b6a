"""Static analysis of code objects: their digest, and the globals that they read and assign.

The analysis knows the opcodes and AST nodes of Python 3.15. A later Python may read or bind a
variable in a new way, so code with any other opcode, node type or node field never gets a hit.
"""

import ast
import dis
import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

import xxhash

from nbcheckpoint.serialization.scopes import is_reserved_global
from nbcheckpoint.serialization.selectors import Selectors, read_selectors

_OPCODE_NAMES = """
    BINARY_OP BINARY_SLICE BUILD_INTERPOLATION BUILD_LIST BUILD_MAP BUILD_SET BUILD_SLICE
    BUILD_STRING BUILD_TEMPLATE BUILD_TUPLE CALL CALL_FUNCTION_EX CALL_INTRINSIC_1 CALL_INTRINSIC_2
    CALL_KW CHECK_EG_MATCH CHECK_EXC_MATCH CLEANUP_THROW COMPARE_OP CONTAINS_OP CONVERT_VALUE COPY
    COPY_FREE_VARS DELETE_ATTR DELETE_DEREF DELETE_FAST DELETE_GLOBAL DELETE_NAME DELETE_SUBSCR
    DICT_MERGE DICT_UPDATE END_ASYNC_FOR END_FOR END_SEND EXTENDED_ARG FORMAT_SIMPLE
    FORMAT_WITH_SPEC FOR_ITER GET_AITER GET_ANEXT GET_AWAITABLE GET_ITER GET_LEN IMPORT_FROM
    IMPORT_NAME IS_OP JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT JUMP_FORWARD LIST_APPEND LIST_EXTEND
    LOAD_ATTR LOAD_BUILD_CLASS LOAD_COMMON_CONSTANT LOAD_CONST LOAD_DEREF LOAD_FAST
    LOAD_FAST_AND_CLEAR LOAD_FAST_BORROW LOAD_FAST_BORROW_LOAD_FAST_BORROW LOAD_FAST_CHECK
    LOAD_FAST_LOAD_FAST LOAD_FROM_DICT_OR_DEREF LOAD_FROM_DICT_OR_GLOBALS LOAD_GLOBAL LOAD_LOCALS
    LOAD_NAME LOAD_SMALL_INT LOAD_SPECIAL LOAD_SUPER_ATTR MAKE_CELL MAKE_FUNCTION MAP_ADD
    MATCH_CLASS MATCH_KEYS MATCH_MAPPING MATCH_SEQUENCE NOP NOT_TAKEN POP_EXCEPT POP_ITER
    POP_JUMP_IF_FALSE POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE POP_JUMP_IF_TRUE POP_TOP PUSH_EXC_INFO
    PUSH_NULL RAISE_VARARGS RERAISE RESUME RETURN_GENERATOR RETURN_VALUE SEND SETUP_ANNOTATIONS
    SET_ADD SET_FUNCTION_ATTRIBUTE SET_UPDATE STORE_ATTR STORE_DEREF STORE_FAST STORE_FAST_LOAD_FAST
    STORE_FAST_STORE_FAST STORE_GLOBAL STORE_NAME STORE_SLICE STORE_SUBSCR SWAP TO_BOOL UNARY_INVERT
    UNARY_NEGATIVE UNARY_NOT UNPACK_EX UNPACK_SEQUENCE WITH_EXCEPT_START YIELD_VALUE
"""
_NODE_TYPE_NAMES = """
    Add And AnnAssign Assert Assign AsyncFor AsyncFunctionDef AsyncWith Attribute AugAssign Await
    BinOp BitAnd BitOr BitXor BoolOp Break Call ClassDef Compare Constant Continue Del Delete Dict
    DictComp Div Eq ExceptHandler Expr FloorDiv For FormattedValue FunctionDef GeneratorExp Global
    Gt GtE If IfExp Import ImportFrom In Interpolation Invert Is IsNot JoinedStr LShift Lambda List
    ListComp Load Lt LtE MatMult Match MatchAs MatchClass MatchMapping MatchOr MatchSequence
    MatchSingleton MatchStar MatchValue Mod Module Mult Name NamedExpr Nonlocal Not NotEq NotIn Or
    ParamSpec Pass Pow RShift Raise Return Set SetComp Slice Starred Store Sub Subscript TemplateStr
    Try TryStar Tuple TypeAlias TypeIgnore TypeVar TypeVarTuple UAdd USub UnaryOp While With Yield
    YieldFrom alias arg arguments comprehension keyword match_case withitem
"""
_NODE_FIELD_NAMES = """
    annotation arg args asname attr bases body bound cases cause cls comparators context_expr
    conversion ctx decorator_list default_value defaults elt elts exc finalbody format_spec func
    generators guard handlers id ifs is_async is_lazy items iter key keys keywords kind kw_defaults
    kwarg kwd_attrs kwd_patterns kwonlyargs left level lineno lower module msg name names op operand
    ops optional_vars orelse pattern patterns posonlyargs rest returns right simple slice step str
    subject tag target targets test type type_comment type_ignores type_params upper value values
    vararg
"""
OPCODES = set(_OPCODE_NAMES.split())
NODE_TYPES = set(_NODE_TYPE_NAMES.split())
NODE_FIELDS = set(_NODE_FIELD_NAMES.split())

# A global and the selectors that are applied to it: `helpers.fit` is ("helpers", "fit").
type AttributePath = tuple[str, ...]

# Replaces the name of a global or module that is computed at run time.
ALL_NAMES = "*"
# Added to the strings of code that reads the modification time of a file.
FILE_TIMES_MARKER = "\0file times"
# Added to the strings of code that reads the permissions of a file.
FILE_MODE_MARKER = "\0file mode"
# Added to the strings of code that may call `os.DirEntry.stat`, which cannot be hooked.
FILE_STATUS_MARKER = "\0file status"
# Added to the strings of code that may pass `os.environ` itself to other code.
ENVIRONMENT_MARKER = "\0environment"
# Added to the strings of a value that holds a function such as `datetime.now`.
DATE_MARKER = "\0date"
# Added to the strings of code that may convert between local time and UTC.
LOCAL_TIME_MARKER = "\0local time"
# Added to the strings of code that lists the subclasses of a class.
SUBCLASSES_MARKER = "\0subclasses"

_LOCAL_TIME_NAMES = {
    *("fromtimestamp", "timestamp", "astimezone"),
    *("localtime", "mktime", "ctime", "tzname", "tzset"),
    *("tzlocal", "get_localzone", "local_timezone", "to_system_tz"),
}
_LOCAL_ZONE_CONSTANTS = frozenset({"local", "tzlocal()"})  # Libraries accept these as a zone.
_FILE_TIME_NAMES = {"getmtime", "getctime", "st_mtime", "st_mtime_ns", "st_ctime"}
# The compiler binds these in a module that has an annotated assignment.
_ANNOTATION_GLOBALS = {"__annotate__", "__conditional_annotations__"}
_SIGNATURE_FLAGS = (
    inspect.CO_VARARGS
    | inspect.CO_VARKEYWORDS
    | inspect.CO_GENERATOR
    | inspect.CO_COROUTINE
    | inspect.CO_ITERABLE_COROUTINE
    | inspect.CO_ASYNC_GENERATOR
)

_NOTEBOOK_KEYS = ("__name__", "__main__")  # of `sys.modules`
# Code that calls one of these builtins or methods may read its local variables by name.
_INTROSPECTING_BUILTINS = {"locals", "vars", "eval", "exec", "super", "breakpoint"}
_INTROSPECTING_ATTRIBUTES = {
    *("f_locals", "_getframe", "currentframe"),
    *("query", "eval", "evaluate", "sql", "execute"),
}
_LOCAL_OPCODES = {*dis.haslocal, *dis.hasfree}

_LAYOUT_OPNAMES = {"NOP", "EXTENDED_ARG", "NOT_TAKEN"}
_LOAD_OPNAMES = {"LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
# Control never passes from one of these to the next instruction.
_TERMINATOR_OPNAMES = {
    *("RETURN_VALUE", "RAISE_VARARGS", "RERAISE"),
    *("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"),
}
# The operand of END_ASYNC_FOR points back to its loop, but control never goes there.
_JUMP_OPCODES = set(dis.hasjump) - {dis.opmap["END_ASYNC_FOR"]}
# Whether the compiler fuses two instructions, or borrows a reference, depends on line breaks.
_EXPANDED_OPNAMES = {
    "LOAD_FAST_BORROW": ("LOAD_FAST",),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}


class ImportStatement(NamedTuple):
    """An import of `module`, with its number of leading dots and the `names` after `import`."""

    module: str
    level: int
    names: tuple[str, ...]


class ImportReference(NamedTuple):
    """An import `statement`, and the `package` against which a relative import is resolved."""

    package: str
    statement: ImportStatement


class NameReference(NamedTuple):
    """A read of the global and attributes in `path`, by code whose globals are those of `scope`."""

    scope: str
    path: AttributePath


@dataclass
class CodeAnalysis:
    """The use of globals by a code object and by the code nested in it.

    Attributes:
        reads: The globals that the code may read before it assigns them.
        definite_assignments: The globals that it has assigned or deleted whenever it returns.
        possible_assignments: The globals that it may assign or delete.
        imports: Its import statements and `__import__` calls.
        strings: Its string constants, and the `*_MARKER` strings that apply.
        unknown_opcodes: Opcodes that the analysis does not know. If any, it is incomplete.
        code: The code object.
    """

    reads: set[AttributePath] = field(default_factory=set)
    definite_assignments: set[str] = field(default_factory=set)
    possible_assignments: set[str] = field(default_factory=set)
    imports: set[ImportStatement] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)
    unknown_opcodes: set[str] = field(default_factory=set)
    code: CodeType | None = field(default=None, compare=False)


@lru_cache(maxsize=4096)
def analyze_code(code: CodeType, is_top_level: bool = False) -> CodeAnalysis:
    """Return the analysis of `code`. The result is cached, so the caller must not modify it.

    Args:
        is_top_level: Whether `code` runs with its globals as its locals, as a cell does.
    """
    instructions = list_instructions(code)
    analysis = CodeAnalysis(code=code)
    analysis.unknown_opcodes = {instruction.opname for instruction in instructions} - OPCODES
    if _FILE_TIME_NAMES.intersection(code.co_names):
        analysis.strings.add(FILE_TIMES_MARKER)
    if "st_mode" in code.co_names or "ST_MODE" in code.co_names:
        analysis.strings.add(FILE_MODE_MARKER)
    if _LOCAL_TIME_NAMES.intersection(code.co_names):
        analysis.strings.add(LOCAL_TIME_MARKER)
    if "__subclasses__" in code.co_names:
        analysis.strings.add(SUBCLASSES_MARKER)
    if "stat" in code.co_names:
        analysis.strings.add(FILE_STATUS_MARKER)

    is_function = bool(code.co_flags & inspect.CO_NEWLOCALS)
    store_opnames = {"STORE_GLOBAL", "DELETE_GLOBAL"}
    if not is_function:
        store_opnames |= {"STORE_NAME", "DELETE_NAME"}
    assigned_at_returns = []
    for index, assigned in _find_assigned_names(code, instructions, store_opnames).items():
        instruction = instructions[index]
        opname, operand = instruction.opname, instruction.argval
        path: AttributePath | None = None
        if opname in _LOAD_OPNAMES and operand in ("__import__", "__lazy_import__"):
            analysis.imports.add(ImportStatement(_get_literal_argument(instructions, index), 0, ()))
        elif opname in _LOAD_OPNAMES:
            path = _get_attribute_path(instructions, index, is_top_level)
        elif opname in store_opnames and (is_top_level or opname.endswith("GLOBAL")):
            analysis.possible_assignments.add(operand)
        elif opname == "IMPORT_NAME":
            level = instructions[index - 2].argval
            names = instructions[index - 1].argval
            analysis.imports.add(ImportStatement(operand, level, names or ()))
        elif opname == "RETURN_VALUE":
            assigned_at_returns.append(assigned)
        elif opname == "LOAD_ATTR" and operand in ("user_ns", "f_globals"):
            path = (ALL_NAMES,)
        elif isinstance(operand, CodeType):
            # Functions in a class body do not see the names that the body assigned.
            visible_names = assigned if is_top_level or is_function else frozenset()
            _merge_nested_analysis(analysis, analyze_code(operand), visible_names)
        if opname.startswith("LOAD") and operand == "environ" and _may_escape(instructions, index):
            analysis.strings.add(ENVIRONMENT_MARKER)
        if instruction.opcode in dis.hasconst:
            constants = operand if isinstance(operand, tuple | frozenset) else [operand]
            strings = [value for value in constants if isinstance(value, str)]
            analysis.strings.update(strings)
            if not _LOCAL_ZONE_CONSTANTS.isdisjoint(strings):
                analysis.strings.add(LOCAL_TIME_MARKER)
        if path and path[0] not in assigned and not is_reserved_global(path[0]):
            analysis.reads.add(path)

    analysis.possible_assignments -= _ANNOTATION_GLOBALS
    if assigned_at_returns:
        analysis.definite_assignments = analysis.possible_assignments.intersection(
            *assigned_at_returns
        )
    return analysis


@lru_cache(maxsize=4096)
def compute_code_digest(code: CodeType) -> str:
    """Return a digest of `code` that ignores its layout, comments, filename and line numbers."""
    instructions = list_instructions(code)
    indexes = _map_offsets_to_indexes(code)
    successors = [*instructions[1:], instructions[0]]
    body = [
        (instruction.opname, _normalize_operand(instruction, indexes))
        for instruction, successor in zip(instructions, successors, strict=True)
        if successor.argval != "__firstlineno__"
    ]
    description = (
        code.co_name,
        code.co_flags & _SIGNATURE_FLAGS,
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_varnames),
        code.co_consts[0] if code.co_flags & inspect.CO_HAS_DOCSTRING else None,
        body,
        _list_exception_handlers(code),
    )
    return xxhash.xxh3_128_hexdigest(ascii(description).encode())


def find_local_paths(code: CodeType, names: Iterable[str]) -> dict[str, frozenset[Selectors]]:
    """Return the selectors of each use, for those local `names` that `code` only selects from."""
    paths_by_name = {name: frozenset(_iterate_local_paths(code, name)) for name in names}
    return {name: paths for name, paths in paths_by_name.items() if paths and () not in paths}


def _iterate_local_paths(code: CodeType, name: str) -> Iterator[Selectors]:
    """Yield the selectors of each use of the local or closure variable `name` in `code`."""
    instructions = list_instructions(code)
    is_cell = name in code.co_cellvars or name in code.co_freevars
    for index, instruction in enumerate(instructions):
        opname, operand = instruction.opname, instruction.argval
        if opname not in OPCODES:
            yield ()
        elif type(operand) is CodeType:
            if name in operand.co_freevars:  # A nested function could be saved with its closure.
                is_expression = operand.co_name == "<genexpr>"
                yield from _iterate_local_paths(operand, name) if is_expression else [()]
        elif instruction.opcode in _LOCAL_OPCODES and operand == name:
            if opname == ("LOAD_DEREF" if is_cell else "LOAD_FAST"):
                yield read_selectors(instructions, index)
            elif opname not in ("MAKE_CELL", "LOAD_FAST"):  # These only handle the cell.
                yield ()
        elif _may_read_by_name(instruction, name):
            yield ()


def _may_read_by_name(instruction: dis.Instruction, name: str) -> bool:
    """Return whether `instruction` may lead to a lookup of the local `name` in its frame."""
    operand = instruction.argval
    if type(operand) is not str:
        return False
    if instruction.opname == "LOAD_CONST":  # It may be a formula.
        return "~" in operand and name in operand
    if instruction.opname == "LOAD_GLOBAL" and operand in _INTROSPECTING_BUILTINS:
        return True
    return (
        instruction.opname in ("LOAD_ATTR", "LOAD_GLOBAL") and operand in _INTROSPECTING_ATTRIBUTES
    )


def find_unknown_nodes(tree: ast.AST) -> set[str]:
    """Return the unknown node types in `tree`, and its unknown fields that have a true value."""
    unknown = set()
    for node in ast.walk(tree):
        type_name = type(node).__name__
        if type_name not in NODE_TYPES:
            unknown.add(type_name)
            continue
        fields = (name for name, value in ast.iter_fields(node) if value)
        unknown.update(f"{type_name}.{name}" for name in fields if name not in NODE_FIELDS)
    return unknown


def describe_unknown_syntax(subject: str, constructs: set[str]) -> str:
    """Return the reason for running code, named by `subject`, that has unknown `constructs`."""
    return (
        f"{subject} uses {', '.join(sorted(constructs))}, which this version of nbcheckpoint "
        "cannot analyze; upgrade nbcheckpoint"
    )


def _merge_nested_analysis(
    analysis: CodeAnalysis, nested: CodeAnalysis, assigned_names: frozenset[str]
) -> None:
    """Add `nested` to `analysis`, except for its reads of `assigned_names`."""
    analysis.reads |= {path for path in nested.reads if path[0] not in assigned_names}
    analysis.possible_assignments |= nested.possible_assignments
    analysis.imports |= nested.imports
    analysis.strings |= nested.strings
    analysis.unknown_opcodes |= nested.unknown_opcodes


def _get_attribute_path(
    instructions: list[dis.Instruction], index: int, is_top_level: bool
) -> AttributePath:
    """Return the global that the instruction at `index` loads, and the attributes read from it."""
    name = instructions[index].argval
    if name == "globals" or (is_top_level and name in ("locals", "vars", "dir")):
        return (_get_namespace_key(instructions, index),)
    path = (name, *read_selectors(instructions, index))
    if path[:2] == ("sys", "modules") and instructions[index + 2].argval in _NOTEBOOK_KEYS:
        return (ALL_NAMES,)
    return path


def _may_escape(instructions: list[dis.Instruction], index: int) -> bool:
    """Return False if the mapping loaded at `index` is used in place, as in `mapping[key]`."""
    first, second, _ = _get_next_instructions(instructions, index)
    is_indexed = first.opname.startswith("LOAD") and (
        second.opname in ("STORE_SUBSCR", "DELETE_SUBSCR") or second.argrepr == "[]"
    )
    return not is_indexed and first.opname not in ("LOAD_ATTR", "CONTAINS_OP")


def _get_literal_argument(instructions: list[dis.Instruction], index: int) -> str:
    """Return the sole, constant argument of the function loaded at `index`, or `ALL_NAMES`."""
    argument, call, _ = _get_next_instructions(instructions, index)
    is_literal = argument.opname == "LOAD_CONST" and call.opname == "CALL" and call.arg == 1
    return str(argument.argval) if is_literal else ALL_NAMES


def _get_namespace_key(instructions: list[dis.Instruction], index: int) -> str:
    """Return the name that is read through `globals`, or a similar builtin, loaded at `index`.

    Return `ALL_NAMES` unless the key is a literal, as in `"x" in globals()`.
    """
    call, first, second = _get_next_instructions(instructions, index)
    if call.opname != "CALL" or call.arg:
        return str(instructions[index].argval)
    if first.opname == "CONTAINS_OP":
        preceding = reversed(instructions[:index])
        key = next((previous for previous in preceding if previous.opname != "PUSH_NULL"), call)
    elif (first.opname, first.argval) == ("LOAD_ATTR", "get"):
        key = second
    elif (second.opname, second.argrepr) == ("BINARY_OP", "[]"):
        key = first
    else:
        return ALL_NAMES
    if key.opname == "LOAD_CONST" and isinstance(key.argval, str) and key.argval.isidentifier():
        return key.argval
    return ALL_NAMES


def _get_next_instructions(
    instructions: list[dis.Instruction], index: int
) -> list[dis.Instruction]:
    """Return three instructions after `index`, skipping PUSH_NULL and padding with the last one."""
    window = instructions[index + 1 : index + 7]
    following = [instruction for instruction in window if instruction.opname != "PUSH_NULL"]
    return (following + following[-1:] * 2)[:3]


def _find_assigned_names(
    code: CodeType, instructions: list[dis.Instruction], store_opnames: set[str]
) -> dict[int, frozenset[str]]:
    """Map the index of each reachable instruction to the names that every path to it assigns."""
    if not any(instruction.opname in store_opnames for instruction in instructions):
        return dict.fromkeys(range(len(instructions)), frozenset())
    indexes = _map_offsets_to_indexes(code)
    handlers = _list_exception_handlers(code)
    assigned_by_index: dict[int, frozenset[str]] = {}
    worklist = [(0, frozenset[str]())]
    while worklist:
        index, assigned = worklist.pop()
        if index in assigned_by_index and assigned_by_index[index] <= assigned:
            continue
        assigned &= assigned_by_index.get(index, assigned)
        assigned_by_index[index] = assigned
        instruction = instructions[index]
        worklist += [(target, assigned) for start, end, target in handlers if start <= index < end]
        if instruction.opname in store_opnames:
            assigned |= {instruction.argval}
        if instruction.opcode in _JUMP_OPCODES:
            worklist.append((indexes[instruction.argval], assigned))
        if instruction.opname not in _TERMINATOR_OPNAMES and index + 1 < len(instructions):
            worklist.append((index + 1, assigned))
    return assigned_by_index


def _normalize_operand(instruction: dis.Instruction, indexes: dict[int, int]) -> Any:
    """Return the operand of `instruction` in a form that does not depend on the source layout."""
    if instruction.opcode in dis.hasjump:
        return indexes[instruction.argval]
    if instruction.opcode in dis.hasconst:
        return _normalize_constant(instruction.argval)
    return instruction.argval, instruction.argrepr


def _normalize_constant(value: Any) -> Any:
    """Return `value` in a form whose `ascii` representation is the same in every process."""
    if isinstance(value, CodeType):
        return compute_code_digest(value)
    if isinstance(value, tuple | frozenset):
        items = [ascii(_normalize_constant(item)) for item in value]
        return type(value).__name__, items if isinstance(value, tuple) else sorted(items)
    # `repr` rejects an integer that has too many digits.
    return hex(value).encode() + b"int" if type(value) is int else value


@lru_cache(maxsize=16)
def _disassemble_code(code: CodeType) -> list[dis.Instruction]:
    return [
        expanded
        for instruction in dis.get_instructions(code)
        for expanded in _expand_instruction(instruction)
    ]


def _expand_instruction(instruction: dis.Instruction) -> list[dis.Instruction]:
    """Return the unoptimized instructions that `instruction` stands for, all at its offset."""
    opnames = _EXPANDED_OPNAMES.get(instruction.opname)
    if not opnames:
        return [instruction]
    variables = instruction.argval if len(opnames) > 1 else [instruction.argval]
    return [
        instruction._replace(opname=opname, argval=variable, argrepr=variable)
        for opname, variable in zip(opnames, variables, strict=True)
    ]


def list_instructions(code: CodeType) -> list[dis.Instruction]:
    """Return the instructions of `code`, without those that only reflect the source layout."""
    return [
        instruction
        for instruction in _disassemble_code(code)
        if instruction.opname not in _LAYOUT_OPNAMES
    ]


def _map_offsets_to_indexes(code: CodeType) -> dict[int, int]:
    """Map each byte offset in `code` to an index into `list_instructions(code)`."""
    indexes: dict[int, int] = {}
    index = 0
    for instruction in _disassemble_code(code):
        indexes.setdefault(instruction.offset, index)
        if instruction.opname not in _LAYOUT_OPNAMES:
            index += 1
    return indexes | {len(code.co_code): index}


def _list_exception_handlers(code: CodeType) -> list[tuple[int, int, int]]:
    """Return the start, end and target index of each non-empty exception table entry of `code`."""
    indexes = _map_offsets_to_indexes(code)
    return [
        (indexes[entry.start], indexes[entry.end], indexes[entry.target])
        for entry in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        if indexes[entry.start] < indexes[entry.end]
    ]
