"""The stored form of a function's code: inert bytecode, and source that can be compiled again.

The qualified name, free variables and flags of the original code object determine the enclosing
scopes, so closures, `super()`, private names and `__future__` imports keep their meaning.
"""

import __future__

import annotationlib
import ast
import copy
import dis
import inspect
import linecache
import re
import tokenize
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import MAGIC_NUMBER
from types import CellType, CodeType, FunctionType
from typing import Any, Literal

import xxhash

from nbcheckpoint.serialization.pickle_names import reconstructor

# In the order of the parameters of `types.CodeType`.
CODE_FIELDS = (
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_nlocals", "co_stacksize"),
    *("co_flags", "co_code", "co_consts", "co_names", "co_varnames", "co_filename", "co_name"),
    *("co_qualname", "co_firstlineno", "co_linetable", "co_exceptiontable", "co_freevars"),
    "co_cellvars",
)

# ("function", the `def` or `lambda`), ("annotations", {name: expression}) for an `__annotate__`
# function, or ("expression", text) for the value of a type alias, bound or default. It is a
# plain tuple because it is pickled.
type Source = tuple[Literal["function", "annotations", "expression"], Any]
type FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

COMPILE_ERRORS = (SyntaxError, ValueError, RecursionError, tokenize.TokenError)
_CONDITIONS_VARIABLE = "__conditional_annotations__"
_CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}
# These depend on the layout of the source and on the imports of the enclosing module.
_IGNORED_INSTRUCTIONS = {"NOP", "EXTENDED_ARG", "NOT_TAKEN", "PUSH_NULL"}
# IPython compiles the body of `%%time` under this filename, and does not cache its lines.
_TIMED_FILENAMES = {"<timed exec>", "<timed eval>"}


@reconstructor
@dataclass(eq=False, repr=False)
class StoredCode:
    """The `co_*` attributes of a code object, with the magic number of its bytecode.

    Nested code objects in `co_consts` are `StoredCode` instances too. An empty `magic_number`
    means that the bytecode version was not recorded.
    """

    magic_number: bytes
    fields: dict[str, Any]

    @classmethod
    def from_code(cls, code: CodeType) -> StoredCode:
        """Describe `code`, omitting its filename, which differs between kernels."""
        fields = {name: getattr(code, name) for name in CODE_FIELDS if name != "co_filename"}
        fields["co_consts"] = tuple(
            cls.from_code(constant) if type(constant) is CodeType else constant
            for constant in code.co_consts
        )
        return cls(MAGIC_NUMBER, fields)

    @property
    def qualified_name(self) -> str:
        """The `co_qualname` of the code."""
        return str(self.fields["co_qualname"])

    def create_code(self, filename: str) -> CodeType | None:
        """Return the code object, or None if its bytecode is for another Python version."""
        if self.magic_number != MAGIC_NUMBER:
            return None
        constants = tuple(
            constant.create_code(filename) if type(constant) is StoredCode else constant
            for constant in self.fields["co_consts"]
        )
        fields: dict[str, Any] = self.fields | {"co_consts": constants, "co_filename": filename}
        return CodeType(*(fields[name] for name in CODE_FIELDS))

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredCode, (self.magic_number, self.fields)

    def __repr__(self) -> str:
        return f"<stored code object {self.qualified_name}>"


def get_source(function: FunctionType) -> Source | None:
    """Return the source from which `function` can be recompiled, or None if there is none."""
    if not _is_lazy_evaluator(function.__code__):
        return get_code_source(function.__code__, function.__code__.co_filename)
    # `annotationlib` first calls the function as it is, so it gets a copy that can resolve no name.
    code = function.__code__
    closure = tuple(CellType() for _ in code.co_freevars)
    with suppress(Exception):
        isolated = FunctionType(_inline_conditions(function), {"__builtins__": {}}, closure=closure)
        if code.co_name == "__annotate__":
            strings = annotationlib.call_annotate_function(isolated, annotationlib.Format.STRING)
            expressions = {name: _quote_literal(text, code) for name, text in strings.items()}
            return "annotations", expressions
        text = annotationlib.call_evaluate_function(isolated, annotationlib.Format.STRING)
        return "expression", _quote_literal(text, code)
    return None


@lru_cache(maxsize=4096)
def get_code_source(code: CodeType, filename: str) -> Source | None:
    """Return the `def` or `lambda` in `filename` that compiles to the instructions of `code`.

    The comparison rejects a file that was edited after it was imported.
    """
    fields = StoredCode.from_code(code).fields
    last_line = max((end or 0 for _, end, _, _ in code.co_positions()), default=0)
    for lines in _iterate_file_contents(filename):
        with suppress(*COMPILE_ERRORS, IndexError):
            if code.co_name == "<lambda>":
                texts = list(iterate_lambdas("".join(lines[code.co_firstlineno - 1 : last_line])))
            else:
                texts = ["".join(inspect.getblock(lines[code.co_firstlineno - 1 :]))]
            for text in texts:
                with suppress(*COMPILE_ERRORS):
                    candidate = compile_source(("function", text), fields, filename)
                    if _list_instructions(candidate) == _list_instructions(code):
                        return "function", text
    return None


def register_source(source: Source | None, fields: Mapping[str, Any]) -> str:
    """Add `source` to `linecache`, for tracebacks and later saves, and return its filename."""
    first_line = fields["co_firstlineno"]
    digest = xxhash.xxh3_64_hexdigest(ascii((source, first_line)).encode())
    filename = f"<restored {fields['co_name']} {digest}>"
    if source and source[0] == "function":
        lines = ["\n"] * (first_line - 1) + _split_lines(source[1])
        linecache.cache[filename] = len(source[1]), None, lines, filename
    return filename


def compile_source(source: Source, fields: Mapping[str, Any], filename: str) -> CodeType:
    """Compile `source` in the scopes that the `co_*` attributes in `fields` describe.

    Raises:
        SyntaxError: `source` is not valid in this Python version, or defines something else.
    """
    kind, content = source
    if kind == "function":
        return compile_function(parse_function(content, fields["co_firstlineno"]), fields, filename)
    statement: ast.stmt
    if kind == "annotations":
        parameters = [ast.arg(name, _parse_expression(text)) for name, text in content.items()]
        statement = ast.FunctionDef("<owner>", ast.arguments(args=parameters), [ast.Pass()])
    else:
        name = ast.Name(fields["co_name"], ast.Store())
        statement = ast.TypeAlias(name, [], _parse_expression(content))
    scopes = ["Scope"] if "__classdict__" in fields["co_freevars"] else []
    return _compile_in_scopes(statement, scopes, fields, filename)


def compile_function(node: FunctionNode, fields: Mapping[str, Any], filename: str) -> CodeType:
    """Compile `node` like `compile_source`. This removes the defaults and annotations of `node`."""
    if not isinstance(node, ast.Lambda):
        node.name = fields["co_name"]  # `torch.no_grad` and others rename a wrapper's code.
    scopes = fields["co_qualname"].split(".")[:-1]
    return _compile_in_scopes(_remove_header_expressions(node), scopes, fields, filename)


def _compile_in_scopes(
    statement: ast.stmt, scopes: list[str], fields: Mapping[str, Any], filename: str
) -> CodeType:
    """Return the code with `fields` that `statement` defines inside the named `scopes`."""
    free_variables = fields["co_freevars"]
    module = ast.fix_missing_locations(_nest_in_scopes(statement, scopes, free_variables))
    flags = fields["co_flags"] & __future__.annotations.compiler_flag
    with warnings.catch_warnings(action="ignore"):  # The original compilation reported them.
        code: CodeType = compile(module, filename, "exec", flags, dont_inherit=True)
    for _ in range(len(_list_scope_names(scopes)) + 1):
        code = next(_iterate_nested_code(code))
    for nested in _iterate_nested_code(code):
        if nested.co_name == fields["co_name"] and set(nested.co_freevars) <= set(free_variables):
            return nested.replace(co_qualname=fields["co_qualname"])
    raise SyntaxError(f"the source does not define {fields['co_qualname']}")


def parse_function(text: str, first_line: int) -> FunctionNode:
    """Parse one possibly indented `def` or `lambda` that starts on line number `first_line`."""
    node: ast.AST
    with warnings.catch_warnings(action="ignore"):
        if re.match(r"\s*lambda\b", text):
            node = ast.parse(f"(\n{text}\n)", mode="eval").body
        elif text[:1].isspace():
            node = ast.parse(f"if 1:\n{text}").body[0].body[0]  # type: ignore[attr-defined]
        else:
            node = next(iter(ast.parse(f"\n{text}").body), ast.Pass())
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        raise SyntaxError(f"expected a function, got {type(node).__name__}")
    return ast.increment_lineno(node, first_line - 2)


def iterate_lambdas(text: str) -> Iterator[str]:
    """Yield each `lambda` that starts on the first line of `text`, indented to its column.

    `text` need not be a complete statement.
    """
    for keyword in re.finditer(r"\blambda\b", text.partition("\n")[0]):
        padded = " " * len(text[: keyword.start()].encode()) + text[keyword.start() :]
        token_ends = [match.end() for match in re.finditer(r"\w+|\S", padded)]
        # A lambda extends as far to the right as the grammar allows.
        prefixes = (padded[:end] for end in reversed(token_ends))
        for candidate in (close_brackets(padded), *prefixes):
            with suppress(*COMPILE_ERRORS):
                parse_function(candidate, 1)
                yield candidate
                break


def close_brackets(text: str) -> str:
    """Return `text`, followed by a closing bracket for each bracket that it leaves open."""
    expected: list[str] = []
    with suppress(*COMPILE_ERRORS):
        for token in tokenize.generate_tokens(iter(_split_lines(text)).__next__):
            if token.type == tokenize.OP and token.string in _CLOSING_BRACKETS:
                expected.append(_CLOSING_BRACKETS[token.string])
            elif token.type == tokenize.OP and expected[-1:] == [token.string]:
                expected.pop()
    return text + "".join(reversed(expected))


def _split_lines(text: str) -> list[str]:
    """Split at newlines only; `str.splitlines` also splits at characters inside literals."""
    return [f"{line}\n" for line in text.removesuffix("\n").split("\n")]


def _iterate_file_contents(filename: str) -> Iterator[list[str]]:
    """Yield the lines of each text that may have been compiled under `filename`."""
    if filename not in _TIMED_FILENAMES:
        yield linecache.getlines(filename)
        return
    for entry in reversed(list(linecache.cache.values())):
        for line in entry[2] if len(entry) == 4 else ():
            if line.startswith("get_ipython().run_cell_magic("):
                with suppress(*COMPILE_ERRORS):
                    body = ast.literal_eval(line.removeprefix("get_ipython().run_cell_magic"))[-1]
                    yield _split_lines(body.lstrip("\n"))


@lru_cache(maxsize=4096)
def _is_lazy_evaluator(code: CodeType) -> bool:
    """Return whether the compiler generated `code` to evaluate annotations or a type expression."""
    return code.co_varnames[:1] in (("format",), (".format",)) and any(
        instruction.opname == "LOAD_COMMON_CONSTANT"
        and "NotImplementedError" in instruction.argrepr
        for instruction in dis.get_instructions(code)
    )


def _inline_conditions(function: FunctionType) -> CodeType:
    """Return the code of `function`, with its executed conditional annotations as a constant.

    `annotationlib` replaces every closure cell, which would select all branches of a class body.
    """
    code = function.__code__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    if (cell := cells.get(_CONDITIONS_VARIABLE)) is None:
        return code
    bytecode = bytearray(code.co_code)
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_DEREF" and instruction.argval == _CONDITIONS_VARIABLE:
            offset = instruction.offset
            bytecode[offset : offset + 2] = dis.opmap["LOAD_CONST"], len(code.co_consts)
    constants = *code.co_consts, frozenset(cell.cell_contents)
    return code.replace(co_code=bytes(bytecode), co_consts=constants)


def _quote_literal(text: str, code: CodeType) -> str:
    """Restore the quotes that `annotationlib` removes from an expression that is a string."""
    is_name = text in code.co_names or text in code.co_freevars
    return repr(text) if text in code.co_consts and not is_name else text


def _parse_expression(text: str) -> ast.expr:
    """Parse `text`, which may be a starred expression such as `*Ts`."""
    return ast.parse(f"[{text}]", mode="eval").body.elts[0]  # type: ignore[attr-defined,no-any-return]


def _remove_header_expressions(node: FunctionNode) -> ast.stmt:
    """Remove decorators, defaults and annotations, which belong to the enclosing scope."""
    node.args.defaults = []
    node.args.kw_defaults = [None] * len(node.args.kwonlyargs)
    if isinstance(node, ast.Lambda):
        return ast.Expr(node)
    for parameter in ast.walk(node.args):
        if isinstance(parameter, ast.arg):
            parameter.annotation = None
    # The first decorator determines `co_firstlineno`.
    node.decorator_list = [
        ast.copy_location(ast.Name("_"), decorator) for decorator in node.decorator_list[:1]
    ]
    return copy.replace(node, returns=None, type_params=[])


def _list_scope_names(scopes: list[str]) -> list[tuple[str, bool]]:
    """Return the name of each scope in a split qualified name, and whether it is a function."""
    return [
        (name, following == "<locals>")
        for name, following in zip(scopes, [*scopes[1:], ""], strict=False)
        if following == "<locals>" or not name.startswith("<")
    ]


def _nest_in_scopes(
    statement: ast.stmt, scopes: list[str], free_variables: tuple[str, ...]
) -> ast.Module:
    """Put `statement` inside the classes and functions in `scopes`, and one outer function."""

    def create_function(name: str, body: list[ast.stmt], excluded: str = "") -> ast.stmt:
        parameters = [ast.arg(variable) for variable in free_variables if variable != excluded]
        return ast.FunctionDef(name, ast.arguments(args=parameters), body)

    for name, is_function in reversed(_list_scope_names(scopes)):
        if is_function:
            statement = create_function(name, [statement])
        else:
            statement = ast.ClassDef(name, body=[statement])
    # A `global` declaration keeps the outer function out of all qualified names.
    outermost = statement.name if isinstance(statement, ast.TypeAlias) else statement
    name = getattr(outermost, "name", None) or getattr(outermost, "id", "<none>")
    return ast.Module([create_function("<scope>", [ast.Global([name]), statement], name)])


def _iterate_nested_code(code: CodeType) -> Iterator[CodeType]:
    return (constant for constant in code.co_consts if type(constant) is CodeType)


def _list_instructions(code: CodeType) -> list[Any]:
    """Return the parameters and instructions of `code`, without positions and jump offsets."""
    result: list[Any] = [code.co_argcount, code.co_kwonlyargcount, code.co_varnames]
    for instruction in dis.get_instructions(code):
        if instruction.opname not in _IGNORED_INSTRUCTIONS:
            operand = None if instruction.opcode in dis.hasjump else instruction.argval
            if type(operand) is CodeType:
                operand = _list_instructions(operand)
            result.append((instruction.opname, type(operand), operand))
    return result
