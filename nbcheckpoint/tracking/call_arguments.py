"""Records the arguments with which a statement calls a library, so that a hit can repeat it."""

import ast
import inspect
from types import FrameType, FunctionType, MethodType
from typing import Any, Self

from nbcheckpoint.errors import USER_CODE_ERRORS
from nbcheckpoint.serialization.scopes import Namespace
from nbcheckpoint.tracking.call_events import observe_lines
from nbcheckpoint.tracking.indirect_statements import copy_parameters

_MAX_CALL_COUNT = 100


class ArgumentRecorder:
    """The `calls` of one Python function that one statement makes, until `stop` is called.

    Attributes:
        calls: The positional and the keyword arguments of each call.
    """

    def __init__(
        self, function: FunctionType, is_bound: bool, node: ast.stmt, namespace: Namespace
    ) -> None:
        """Record the calls by `node`, which runs in `namespace`. Omit `self` if `is_bound`."""
        self.calls: list[list[Any]] = []
        self._signature = inspect.signature(copy_parameters(function))
        self._is_bound = is_bound
        self._lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
        self._namespace = namespace
        self._last_frame: FrameType | None = None
        self.stop = observe_lines(function.__code__, self._handle_line)

    @classmethod
    def from_statement(cls, node: ast.stmt, namespace: Namespace) -> Self | None:
        """Return a recorder for `node`, or None unless it only calls a Python function or class."""
        if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)):
            return None
        try:
            callee = eval(ast.unparse(node.value.func), namespace)
        except USER_CODE_ERRORS:
            return None
        function = callee
        if type(callee) is MethodType:
            function = callee.__func__
        elif issubclass(type(callee), type):
            function = inspect.getattr_static(callee, "__init__")
        is_python = type(function) is FunctionType
        return cls(function, function is not callee, node, namespace) if is_python else None

    @property
    def is_complete(self) -> bool:
        """Whether `calls` has every call so far, and there was one."""
        return 0 < len(self.calls) <= _MAX_CALL_COUNT

    def name_arguments(self, arguments: list[Any], keywords: dict[str, Any]) -> dict[str, Any]:
        """Return the `arguments` and `keywords` of a call by the names of their parameters."""
        names = list(self._signature.parameters)[self._is_bound :]
        return dict(zip(names, arguments, strict=False)) | keywords

    def _handle_line(self, frame: FrameType) -> None:
        """Record the arguments before the first line of a call can rebind them."""
        caller = frame.f_back
        if frame is self._last_frame or len(self.calls) > _MAX_CALL_COUNT:
            return
        if caller and caller.f_globals is self._namespace and caller.f_lineno in self._lines:
            self._last_frame = frame
            arguments: Any = {
                name: frame.f_locals[name]
                for name, parameter in self._signature.parameters.items()
                if frame.f_locals[name] is not parameter.default
            }
            call = inspect.BoundArguments(self._signature, arguments)
            self.calls.append([list(call.args[self._is_bound :]), call.kwargs])
