"""The graph of one part of a variable, and the parts of a function that reads from its closure."""

from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, override

from nbcheckpoint.serialization.adapter import Adapter, ObjectDescription
from nbcheckpoint.serialization.adapters.definitions import FunctionAdapter, get_function_scope
from nbcheckpoint.serialization.bytecode import find_local_paths
from nbcheckpoint.serialization.parts import (
    FUNCTION_SELECTOR,
    MISSING,
    make_closure_selector,
    select_part,
)
from nbcheckpoint.serialization.retries import InputGraph
from nbcheckpoint.serialization.scopes import is_library_module
from nbcheckpoint.serialization.secrets import SecretRegistry
from nbcheckpoint.serialization.selectors import Selectors


class PartGraph(InputGraph):
    """The graph of the part of `value` that `selectors` lead to.

    Its root is a tuple with the part, or an empty one for a missing key. If the selectors do not
    apply to `value`, the root is None, which no stored part has.
    """

    def __init__(self, value: Any, selectors: Selectors, secrets: SecretRegistry) -> None:
        part = select_part(value, selectors)
        self.parents = part.parents
        self._function = value if selectors == (FUNCTION_SELECTOR,) else None
        root = () if part.value is MISSING else (part.value,)
        super().__init__(root if part.selectors == selectors else None, secrets)

    @override
    def _get_adapter(self, cls: type) -> Adapter:
        if cls is FunctionType and self._function:
            return _PrunedFunctionAdapter(self._function)
        return super()._get_adapter(cls)


class _PrunedFunctionAdapter(FunctionAdapter):
    """An adapter that describes `function` without the closure variables that are parts."""

    def __init__(self, function: FunctionType) -> None:
        self._function = function

    @override
    def describe_object(self, obj: FunctionType) -> ObjectDescription:
        description = super().describe_object(obj)
        if obj is not self._function or not list_closure_paths(obj):
            return description
        names, defaults, (code_digest, _, dependencies) = description.arguments
        pruned_names = _find_closure_paths(obj.__code__)
        cells = zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True)
        closure = [cell for name, cell in cells if name not in pruned_names]
        arguments = names, defaults, code_digest, closure, dependencies
        return ObjectDescription(description.state, arguments)


def list_closure_paths(function: FunctionType) -> list[Selectors]:
    """Return the paths that cover all that `function` uses; none if it needs its whole closure."""
    if not function.__closure__:
        return []
    scope = get_function_scope(function)
    if not scope or is_library_module(scope) or "__classdict__" in function.__code__.co_freevars:
        return []
    paths = [
        (make_closure_selector(name), *path)
        for name, variable_paths in _find_closure_paths(function.__code__).items()
        for path in variable_paths
    ]
    return [(FUNCTION_SELECTOR,), *paths] if paths else []


@lru_cache(maxsize=1024)
def _find_closure_paths(code: CodeType) -> dict[str, frozenset[Selectors]]:
    return find_local_paths(code, code.co_freevars)
