"""Trampolines: code that replaces a function's own, and passes each call to a handler.

Replacing the code is the only way to intercept a function that native code calls, or that a
library already holds. `function.__code__` keeps returning the original while `hide_trampolines`
is active, so that fingerprints, pickles, `inspect` and compilers see the user's function.
"""

import ast
import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, Protocol
from weakref import ref

from nbcheckpoint._cpython import (
    get_function_version,
    get_running_code,
    override_code_attribute,
    restore_function_code,
)
from nbcheckpoint.cache.call_routing import TRAMPOLINE_MARKER, is_routing_frame

_LINK_PLACEHOLDER = "<link>"
_SIGNATURE_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_COROUTINE
_TEMPLATE = """
def create_function({cells}):
    {keyword} call_handler({parameters}):
        {declaration}
        {link} = {placeholder!r}
        try:
            return {operator} {link}.forward_call(({args}), {{{kwargs}}})
        except:
            {link}.hide_frames()
            raise
"""


class CallHandler(Protocol):
    """The receiver of the calls of intercepted functions that have the same code.

    Both methods must return the result of `body(*args, **kwargs)`, which does the work of
    `function` without being intercepted. The second serves a coroutine function.
    """

    call_count: int

    @property
    def is_in_use(self) -> bool:
        """Whether the handler has stored or replayed a call."""

    def call_function(
        self, function: Any, body: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any: ...

    async def await_function(
        self, function: Any, body: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any: ...


class TrampolineLink:
    """The last constant of a trampoline, which connects `function` with `handler`.

    The garbage collector does not traverse code, so the function's own trampoline must refer to it
    weakly. If `body` is given, it runs in place of the function's code, from another trampoline.

    Attributes:
        code: The function's own code.
        handler: Receives the calls.
        version: The interpreter's version of the function with its own code.
    """

    __slots__ = ("_body", "_get_function", "code", "handler", "version")

    def __init__(
        self, function: FunctionType, handler: CallHandler, body: Callable[..., Any] | None = None
    ) -> None:
        self._get_function: Callable[[], Any] = (lambda: function) if body else ref(function)
        self._body = body
        self.code = _get_own_code(function)
        self.handler = handler
        self.version = 0 if body else get_function_version(function)

    def forward_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Pass the call with `args` and `kwargs`, which include the defaults, to the handler."""
        __tracebackhide__ = True
        function = self._get_function()
        code = self.code
        body = self._body or FunctionType(code, function.__globals__, closure=function.__closure__)
        if code.co_flags & inspect.CO_COROUTINE:
            return self.handler.await_function(function, body, args, kwargs)
        return self.handler.call_function(function, body, args, kwargs)

    @staticmethod
    def hide_frames() -> None:
        """Remove the frames of the interception from the traceback of the current exception."""
        error = sys.exception()
        assert error
        entry = error.__traceback__
        while entry and is_routing_frame(entry.tb_frame):
            entry = entry.tb_next
        BaseException.with_traceback(error, entry)  # The exception may be a frozen dataclass.


def get_link(function: FunctionType) -> TrampolineLink | None:
    """Return the link of the trampoline that `function` runs, or None if it runs its own code."""
    constants = get_running_code(function).co_consts
    return constants[-1] if constants and type(constants[-1]) is TrampolineLink else None


def install_trampoline(function: FunctionType, handler: CallHandler) -> None:
    """Pass the calls of `function` to `handler`, unless they are already intercepted."""
    if not get_link(function):
        function.__code__ = _create_trampoline(TrampolineLink(function, handler))


def route_to_body(function: FunctionType, body: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that is handled as `function` is, and that runs `body` for its work."""
    link = get_link(function)
    if link is None:
        return body
    return FunctionType(
        _create_trampoline(TrampolineLink(function, link.handler, body)),
        function.__globals__,
        argdefs=function.__defaults__,
        closure=function.__closure__,
        kwdefaults=function.__kwdefaults__,
    )


def remove_trampoline(function: FunctionType) -> None:
    """Make `function` run its own code again."""
    if link := get_link(function):
        restore_function_code(function, link.code, link.version)


def hide_trampolines() -> AbstractContextManager[None]:
    """Return a context manager in which `__code__` is the own code of an intercepted function."""
    return override_code_attribute(_get_own_code)


def _get_own_code(function: FunctionType) -> CodeType:
    code = get_running_code(function)
    constants = code.co_consts
    return constants[-1].code if constants and type(constants[-1]) is TrampolineLink else code


def _create_trampoline(link: TrampolineLink) -> CodeType:
    """Return code that has the signature and the name of the code of `link`, and calls `link`."""
    code = link.code
    flags = code.co_flags & _SIGNATURE_FLAGS
    parameter_count = code.co_argcount + code.co_kwonlyargcount
    parameter_count += (flags & ~inspect.CO_COROUTINE).bit_count()
    template = _compile_template(
        code.co_varnames[:parameter_count],
        (code.co_posonlyargcount, code.co_argcount, code.co_kwonlyargcount),
        flags,
        len(code.co_freevars),
    )
    constants = (link if value == _LINK_PLACEHOLDER else value for value in template.co_consts)
    return template.replace(
        co_consts=(*constants, link),
        co_name=code.co_name,
        co_qualname=code.co_qualname,
        co_filename=code.co_filename,
        co_firstlineno=code.co_firstlineno,
    )


@lru_cache(maxsize=1024)
def _compile_template(
    names: tuple[str, ...], counts: tuple[int, int, int], flags: int, cell_count: int
) -> CodeType:
    """Return a trampoline that has a placeholder for its link.

    Args:
        names: The parameters, in the order of `co_varnames`.
        counts: The numbers of positional-only, of all positional and of keyword-only parameters.
        flags: The function's `_SIGNATURE_FLAGS`.
        cell_count: The size of the function's closure.
    """
    positional_only_count, positional_count, keyword_count = counts
    args = list(names[:positional_count])
    keyword_names = names[positional_count : positional_count + keyword_count]
    kwargs = [f"{name!r}: {name}" for name in keyword_names]
    parameters = args.copy()
    if positional_only_count:
        parameters.insert(positional_only_count, "/")
    if flags & inspect.CO_VARARGS:
        args.append(f"*{names[positional_count + keyword_count]}")
        parameters.append(args[-1])
    elif keyword_names:
        parameters.append("*")
    parameters += keyword_names
    if flags & inspect.CO_VARKEYWORDS:
        kwargs.append(f"**{names[-1]}")
        parameters.append(kwargs[-1])
    cells = ", ".join(f"{TRAMPOLINE_MARKER}{index}" for index in range(cell_count))
    is_coroutine = flags & inspect.CO_COROUTINE
    source = _TEMPLATE.format(
        cells=cells,
        keyword="async def" if is_coroutine else "def",
        parameters=", ".join(parameters),
        declaration=f"nonlocal {cells}" if cells else "",
        link=TRAMPOLINE_MARKER,
        placeholder=_LINK_PLACEHOLDER,
        operator="await" if is_coroutine else "",
        args="".join(f"{argument}, " for argument in args),
        kwargs=", ".join(kwargs),
    )
    tree = ast.parse(source)
    for node in ast.walk(tree):  # A stack dump shows the first line of the function.
        vars(node).update(lineno=1, end_lineno=1, col_offset=0, end_col_offset=0)
    code = compile(tree, "<trampoline>", "exec")
    for _ in range(2):
        code = next(constant for constant in code.co_consts if type(constant) is CodeType)
    return code
