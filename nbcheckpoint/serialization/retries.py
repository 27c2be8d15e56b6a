"""Keys a function without its retry decorator, which only decides whether a call has a result."""

from collections.abc import Iterable, Iterator
from itertools import chain
from types import FunctionType
from typing import Any, NamedTuple, override

from nbcheckpoint._cpython import get_slot_names
from nbcheckpoint.serialization.adapter import Adapter, ChangeToken, ObjectDescription
from nbcheckpoint.serialization.object_graph import ObjectGraph
from nbcheckpoint.serialization.omitted_attributes import has_user_callback
from nbcheckpoint.serialization.reconstruction.definitions import get_cell_contents
from nbcheckpoint.serialization.scopes import is_library_module

_RETRY_PACKAGES = ("tenacity", "backoff", "stamina")
_DECORATOR_ATTRIBUTES = ("__wrapped__", "retry", "retry_with", "statistics")
# The conditions of tenacity that choose among results, and not among exceptions.
_RESULT_CONDITIONS = ("retry_if_result", "retry_if_not_result")
_MAX_SETTING_DEPTH = 6


class RetriedFunction(NamedTuple):
    """A `function`, and those settings of its retry decorators that can affect what a call does."""

    function: Any
    keyed_settings: list[Any]


def unwrap_retries(function: Any) -> RetriedFunction:
    """Return `function` without the retry decorators that are its outermost ones."""
    keyed_settings: list[Any] = []
    while type(function) is FunctionType and _is_retry_wrapper(function):
        closure = _read_closure(function)
        wrapped = function.__dict__["__wrapped__"]
        # These return a fallback after the last attempt, so the number of attempts matters.
        has_fallback = (
            "predicate" in closure
            or not closure.get("raise_on_giveup", True)
            or getattr(function.__dict__.get("retry"), "retry_error_callback", None)
        )
        if has_fallback:
            break
        for setting in closure.values():
            if setting is not wrapped and setting is not function:
                keyed_settings += _iterate_keyed_settings(setting, _MAX_SETTING_DEPTH)
        function = wrapped
    return RetriedFunction(function, keyed_settings)


def _is_retry_wrapper(function: FunctionType) -> bool:
    """Return whether a retry decorator created `function`, and nobody has set its attributes."""
    attributes = function.__dict__
    wrapped = attributes.get("__wrapped__")
    return (
        type(wrapped) is FunctionType
        and _get_package(function.__globals__.get("__name__")) in _RETRY_PACKAGES
        and all(
            name in _DECORATOR_ATTRIBUTES or wrapped.__dict__.get(name, wrapped) is value
            for name, value in attributes.items()
        )
    )


def _read_closure(function: FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: value for name, cell in cells for value in get_cell_contents(cell)}


def _get_package(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def _iterate_keyed_settings(setting: Any, depth: int) -> Iterator[Any]:
    """Yield the user's callbacks and objects in `setting`, and its conditions on the result."""
    cls: type = type(setting)
    children: Iterable[Any] = ()
    if depth and cls in (list, tuple, dict):
        children = setting.values() if cls is dict else setting
    elif (
        not depth
        or has_user_callback(setting)
        or not is_library_module(cls.__module__)
        or cls.__name__ in _RESULT_CONDITIONS
        # Its object, such as a list whose `append` is the callback, may change.
        or type(getattr(setting, "__self__", None)) in (list, set, dict)
    ):
        yield setting
    elif _get_package(cls.__module__) in _RETRY_PACKAGES:
        slots = (getattr(setting, name, None) for name in get_slot_names(cls))
        children = chain(getattr(setting, "__dict__", {}).values(), slots)
    for child in children:
        yield from _iterate_keyed_settings(child, depth - 1)


class _WrapperAdapter(Adapter):
    """An adapter that detects assignments to the attributes and settings of a retry wrapper."""

    def describe_object(self, obj: FunctionType) -> ObjectDescription:
        return ObjectDescription(None, ChangeToken(self.get_shallow_state(obj)))

    def get_shallow_state(self, obj: FunctionType) -> list[Any]:
        attributes = {name: value for name, value in obj.__dict__.items() if name != "statistics"}
        settings = getattr(attributes.get("retry"), "__dict__", {})
        return [*attributes, *attributes.values(), *settings.values()]


_WRAPPER_ADAPTER = _WrapperAdapter()


class InputGraph(ObjectGraph):
    """The graph of an input. It has the same fingerprint and nodes with any retry settings."""

    @override
    def _visit_group(self, cls: type, group: list[Any]) -> list[Any]:
        if cls is not FunctionType:
            return super()._visit_group(cls, group)
        functions = []
        settings = []
        for wrapper in group:
            function, keyed_settings = unwrap_retries(wrapper)
            functions.append(function)
            settings += keyed_settings
            if function is not wrapper:
                digest = self._node_hasher.hash_node(wrapper, _WRAPPER_ADAPTER)
                self._adapted_nodes.append((wrapper, _WRAPPER_ADAPTER, digest))
        return super()._visit_group(cls, functions) + settings
