"""Adapters for functions, classes, modules, type expressions, lazy imports and sentinels.

A library's definitions are keyed by name, and the user's by their content as loaded in memory.
"""

import enum
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, reduce
from operator import attrgetter
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from nbcheckpoint._cpython import (
    get_cached_annotations,
    is_mutable_heap_type,
    list_native_fields,
    list_registered_classes,
)
from nbcheckpoint.serialization import annotations, lazy_imports, reconstructors, type_expressions
from nbcheckpoint.serialization.adapter import (
    Adapter,
    ByValue,
    DependencyKind,
    DependencyRef,
    DescribedValueAdapter,
    ObjectDescription,
    Patch,
    ValueAdapter,
)
from nbcheckpoint.serialization.bytecode import (
    ALL_NAMES,
    DATE_MARKER,
    ImportReference,
    ImportStatement,
    NameReference,
    analyze_code,
    compute_code_digest,
)
from nbcheckpoint.serialization.clock import DATE_FUNCTIONS, mentions_clock
from nbcheckpoint.serialization.monkeypatches import find_user_attributes
from nbcheckpoint.serialization.pickle_names import PACKAGE_NAME, RECONSTRUCTORS_MODULE
from nbcheckpoint.serialization.reconstruction.definitions import (
    get_cell_contents,
    get_class_attributes,
    get_enum_members,
    get_member_attributes,
)
from nbcheckpoint.serialization.scopes import (
    NOTEBOOK_SCOPE,
    find_module,
    is_library_module,
    is_local_module,
    make_variable_name,
)

type FactoryCall = tuple[Callable[..., Any], tuple[Any, ...]]

# `type("Point", ...)`, `make_dataclass` and similar calls put these modules in `__module__`.
_CLASS_FACTORY_MODULES = ("types", "abc", "builtins", "collections", "enum", "dataclasses")
_get_function_fields = attrgetter(
    "__code__", "__defaults__", "__dict__", "__name__", "__qualname__", "__module__", "__doc__"
)
# Keyed by the identity of a code object that lives as long as its module.
_factories: dict[int, Callable[[FunctionType], FactoryCall]] = {}


def register_factory(wrapper: CodeType, get_call: Callable[[FunctionType], FactoryCall]) -> None:
    """Save and fingerprint functions with the code `wrapper` as the call from `get_call`."""
    _factories[id(wrapper)] = get_call


def get_factory_call(function: FunctionType) -> FactoryCall | None:
    """Return the factory and the arguments that create `function`, if its code is registered."""
    get_call = _factories.get(id(function.__code__))
    return get_call(function) if get_call else None


def is_importable(obj: Any) -> bool:
    """Return whether the function or class `obj` is in its module under its qualified name."""
    try:
        return reduce(getattr, obj.__qualname__.split("."), sys.modules[obj.__module__]) is obj
    except Exception:
        return False


def reduce_public_object(obj: Any) -> tuple[Any, ...] | None:
    """Return a reference by public name if `obj` is an error class or public API of this project.

    Return None for any other importable function or class.
    """
    module_name = obj.__module__
    if module_name == RECONSTRUCTORS_MODULE or not module_name.startswith(f"{PACKAGE_NAME}."):
        return None
    for name in (obj.__qualname__, f"errors.{obj.__qualname__}"):
        try:
            if reconstructors.get_public_object(name) is obj:
                return reconstructors.get_public_object, (name,)
        except AttributeError:
            continue
    return None


def get_function_scope(function: FunctionType) -> str | None:
    """Return the name of the module whose globals `function` uses, or None if they are separate."""
    if function.__globals__ is getattr(sys.modules.get(NOTEBOOK_SCOPE), "__dict__", None):
        return NOTEBOOK_SCOPE
    module = find_module(function.__globals__)
    return module.__name__ if module else None


def _is_library_definition(obj: Any) -> bool:
    if isinstance(obj, type):
        return not is_mutable_heap_type(obj) or _is_library_class(obj)
    return is_library_module(obj.__module__) and is_importable(obj)


@lru_cache(maxsize=4096)
def _is_library_class(cls: type) -> bool:
    if not is_library_module(cls.__module__):
        return False
    # A library may create a named tuple class from the user's column names.
    may_be_generated = cls.__module__ in _CLASS_FACTORY_MODULES or "_fields" in vars(cls)
    return not may_be_generated or is_importable(cls)


def _describe_by_name(obj: Any) -> ObjectDescription:
    dependency = DependencyRef(DependencyKind.PACKAGE, obj.__module__)
    return ObjectDescription((obj.__module__, obj.__qualname__, dependency))


class FunctionAdapter(Adapter):
    """An adapter for Python functions. Only attributes and annotations can be patched."""

    has_shallow_state = True

    def has_identity(self, obj: Any) -> bool:
        return not _is_library_definition(obj)

    def describe_object(self, obj: FunctionType) -> ObjectDescription:
        if _is_library_definition(obj):
            return _describe_by_name(obj)
        names = (obj.__name__, obj.__qualname__, obj.__module__, obj.__doc__)
        defaults = (obj.__defaults__, dict(obj.__kwdefaults__ or {}), obj.__type_params__)
        factory_call = get_factory_call(obj)
        body = factory_call[1] if factory_call else _describe_body(obj)
        cached_annotations = dict(get_cached_annotations(obj) or {})
        state = (_get_function_attributes(obj), obj.__annotate__, cached_annotations)
        return ObjectDescription(state, (names, defaults, body))

    def make_patch(self, obj: FunctionType, arguments_changed: bool) -> Patch:
        if arguments_changed:
            return super().make_patch(obj, arguments_changed)
        attributes = {
            "__dict__": obj.__dict__,
            "__annotate__": obj.__annotate__,
            "__annotations__": get_cached_annotations(obj),
        }
        return reconstructors.fill_function, obj, (attributes,)

    def get_shallow_state(self, obj: FunctionType) -> Iterable[Any]:
        state = [*_get_function_fields(obj), obj.__annotate__]
        cached_annotations = get_cached_annotations(obj)
        for mapping in (obj.__kwdefaults__, cached_annotations, annotations.get_class_scope(obj)):
            if mapping:
                state += (*mapping, *mapping.values())
        if not get_function_scope(obj):
            state += map(obj.__globals__.get, _list_global_names(obj))
        return state


def _get_function_attributes(function: FunctionType) -> dict[str, Any]:
    """Return the attributes of `function`, without the call statistics that tenacity records."""
    attributes = function.__dict__
    if type(attributes.get("retry")).__module__.partition(".")[0] == "tenacity":
        return {name: value for name, value in attributes.items() if name != "statistics"}
    return attributes


def _describe_body(function: FunctionType) -> tuple[Any, ...]:
    """Return the code digest, the closure and the global dependencies of `function`."""
    digest = compute_code_digest(function.__code__)
    return digest, _describe_closure(function), list(_iterate_global_dependencies(function))


def _describe_closure(function: FunctionType) -> Any:
    """Return the cells of `function`, with a class namespace reduced to the attributes in use."""
    if (class_scope := annotations.get_class_scope(function)) is None:
        return function.__closure__
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return class_scope, [cell for name, cell in cells if name != "__classdict__"]


def _iterate_global_dependencies(function: FunctionType) -> Iterator[Any]:
    """Yield a `DependencyRef`, or a name and its value, for what `function` uses globally."""
    scope = get_function_scope(function)
    if scope and is_library_module(scope):
        yield DependencyRef(DependencyKind.PACKAGE, scope)
        return
    analysis = analyze_code(function.__code__)
    for text in analysis.strings:
        yield DependencyRef(DependencyKind.TEXT, text)
    for opcode in analysis.unknown_opcodes:
        yield DependencyRef(DependencyKind.UNKNOWN_OPCODE, opcode)
    if mentions_clock(function.__code__):
        yield DependencyRef(DependencyKind.CLOCK, function.__code__)
    package = function.__globals__.get("__package__") or ""
    for statement in analysis.imports:
        yield DependencyRef(DependencyKind.IMPORT, ImportReference(package, statement))
    if scope:
        for path in analysis.reads:
            yield DependencyRef(DependencyKind.READ, NameReference(scope, path))
        for name in analysis.possible_assignments:
            yield DependencyRef(DependencyKind.ASSIGN, make_variable_name(scope, name))
    else:  # `exec` or `%run` created it, so its globals are not variables of any scope.
        for name in _list_global_names(function):
            yield name, function.__globals__.get(name)


def _list_global_names(function: FunctionType) -> list[str]:
    analysis = analyze_code(function.__code__)
    return sorted({path[0] for path in analysis.reads} | analysis.possible_assignments)


class ClassAdapter(Adapter):
    """An adapter for classes, including enums and their members' attributes."""

    has_shallow_state = True

    def has_identity(self, obj: Any) -> bool:
        return not _is_library_definition(obj)

    def describe_object(self, obj: type) -> ObjectDescription:
        if _is_library_definition(obj):
            return _describe_by_name(obj)
        values = [(name, member._value_) for name, member in get_enum_members(obj).items()]
        state = _describe_class_attributes(obj) | get_member_attributes(obj)
        arguments = type(obj), obj.__qualname__, obj.__bases__, values
        return ObjectDescription(state, (*arguments, *_list_virtual_subclasses(obj)))

    def get_factory_call(self, cls: Any) -> FactoryCall | None:
        """Return the call that creates `cls` before its attributes are set; None for the usual."""
        return None

    def get_shallow_state(self, obj: type) -> Iterable[Any]:
        state = [obj.__bases__, obj.__qualname__, *_list_virtual_subclasses(obj)]
        for attributes in map(vars, (obj, *get_enum_members(obj).values())):
            state += (*attributes, *attributes.values())
        return state

    def make_patch(self, obj: type, arguments_changed: bool) -> Patch:
        if arguments_changed:
            return super().make_patch(obj, arguments_changed)
        attributes = get_class_attributes(obj)
        if isinstance(obj, enum.EnumType):
            return reconstructors.set_enum_attributes, obj, (attributes, get_member_attributes(obj))
        return reconstructors.set_class_attributes, obj, (attributes,)


def _list_virtual_subclasses(cls: type) -> list[type]:
    """Return the classes that were passed to `cls.register`, if `cls` is an abstract base class."""
    if "_abc_impl" not in vars(cls):
        return []
    return sorted(list_registered_classes(cls), key=attrgetter("__qualname__"))


def _describe_class_attributes(cls: type) -> dict[Any, Any]:
    """Return the attributes of `cls`, in a form that reading or restoring it does not change."""
    attributes = get_class_attributes(cls)
    annotate = attributes.pop("__annotate_func__", None)
    cached = attributes.pop("__annotations_cache__", None)
    assigned = attributes.pop("__annotations__", None)
    attributes["<annotations>"] = (annotate, assigned or cached or None)
    if "__dataclass_fields__" in attributes:  # Its docstring is generated on first access.
        docstring = attributes.get("__doc__")
        if type(docstring) is not str or re.fullmatch(rf"{cls.__name__}\(.*\)", docstring):
            attributes.pop("__doc__", None)
    return attributes


class TypeExpressionAdapter(Adapter):
    """An adapter for type aliases and type parameters. An evaluated lazy attribute is state."""

    has_shallow_state = True

    def has_identity(self, obj: Any) -> bool:
        return bool(type_expressions.get_evaluators(obj)) and not self._is_from_library(obj)

    def describe_object(self, obj: Any) -> ObjectDescription:
        if self._is_from_library(obj):
            dependency = DependencyRef(DependencyKind.PACKAGE, obj.__module__)
            return ObjectDescription((obj.__module__, obj.__name__, dependency))
        evaluators = [
            (name, *_describe_body(evaluator))
            for name, evaluator in type_expressions.get_evaluators(obj).items()
        ]
        arguments = type(obj), obj.__name__, type_expressions.get_eager_attributes(obj), evaluators
        return ObjectDescription(type_expressions.get_cached_values(obj), arguments)

    def get_shallow_state(self, obj: Any) -> Iterable[Any]:
        state = list_native_fields(obj)
        for evaluator in type_expressions.get_evaluators(obj).values():
            state += FunctionAdapter().get_shallow_state(evaluator)
        return state

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        if arguments_changed:
            return super().make_patch(obj, arguments_changed)
        return reconstructors.fill_cached_values, obj, (type_expressions.get_cached_values(obj),)

    @staticmethod
    def _is_from_library(obj: Any) -> bool:
        return is_library_module(obj.__module__) and type_expressions.is_importable(obj)


class NewTypeAdapter(Adapter):
    """An adapter for results of `typing.NewType`, which pickle describes only by name."""

    def has_identity(self, obj: Any) -> bool:
        return not is_library_module(obj.__module__)

    def describe_object(self, obj: Any) -> ObjectDescription:
        return ObjectDescription(None, (type(obj), dict(vars(obj))))

    def reduce_object(self, obj: Any) -> Any:
        return type_expressions.reduce_new_type(obj)


class ModuleAdapter(ValueAdapter):
    """An adapter that keys a library by its package, and a local module by all its variables.

    The result of `find_user_attributes` is part of the key too.
    """

    def describe_object(self, obj: ModuleType) -> ObjectDescription:
        name = object.__getattribute__(obj, "__dict__").get("__name__", "")
        if is_local_module(obj) or name == NOTEBOOK_SCOPE:
            dependency = DependencyRef(DependencyKind.READ, NameReference(name, (ALL_NAMES,)))
        else:
            dependency = DependencyRef(DependencyKind.PACKAGE, name)
        return ObjectDescription((name, dependency, *find_user_attributes(obj).items()))


class ClosureCellAdapter(Adapter):
    """An adapter for the cells of a closure."""

    has_shallow_state = True

    def describe_object(self, obj: CellType) -> ObjectDescription:
        return ObjectDescription(get_cell_contents(obj))

    def get_shallow_state(self, obj: CellType) -> Iterable[Any]:
        return get_cell_contents(obj)

    def make_patch(self, obj: CellType, arguments_changed: bool) -> Patch:
        return reconstructors.set_cell_contents, obj, (get_cell_contents(obj),)


class BuiltinFunctionAdapter(ValueAdapter):
    """An adapter that keys a built-in function by name, and a bound method by its object too."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        owner = obj.__self__
        if owner is None or isinstance(owner, ModuleType):
            return _describe_by_name(obj)
        if isinstance(owner, type) and obj.__name__ in DATE_FUNCTIONS:
            dependency = DependencyRef(DependencyKind.TEXT, DATE_MARKER)
            return ObjectDescription((owner, obj.__name__, dependency))
        return ObjectDescription((owner, obj.__name__))


class CachedFunctionAdapter(Adapter):
    """An adapter for results of `functools.lru_cache`, which pickle can save only by name."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        if _is_library_definition(obj):
            return _describe_by_name(obj)
        arguments = (obj.__wrapped__, obj.cache_parameters())
        return ObjectDescription(DependencyRef(DependencyKind.CACHE, obj), arguments)

    def reduce_object(self, obj: Any) -> Any:
        if obj.__module__ != NOTEBOOK_SCOPE and is_importable(obj):
            return NotImplemented
        return reconstructors.create_cached_function, (obj.__wrapped__, obj.cache_parameters())


class LazyImportAdapter(ValueAdapter):
    """An adapter that keys and saves a proxy as its import statement, without importing."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        module, attributes = lazy_imports.get_target(obj)
        reference = ImportReference("", ImportStatement(module, 0, attributes[:1]))
        dependency = DependencyRef(DependencyKind.IMPORT, reference)
        return ObjectDescription((type(obj), lazy_imports.get_statement(obj), dependency))

    def reduce_object(self, obj: Any) -> Any:
        return lazy_imports.reduce_proxy(obj)


class SentinelAdapter(Adapter):
    """An adapter that saves a module's sentinel by reference, and any other by value.

    Pickle saves every sentinel as a reference to a global, which a new kernel does not have yet.
    """

    has_shallow_state = True

    def has_identity(self, obj: Any) -> bool:
        return not (is_library_module(obj.__module__) and _find_global_name(obj))

    def describe_object(self, obj: Any) -> ObjectDescription:
        return ObjectDescription(None, (type(obj), obj.__module__, obj.__name__, repr(obj)))

    def reduce_object(self, obj: Any) -> Any:
        if name := _find_global_name(obj):
            return getattr, (sys.modules[obj.__module__], name)
        return reconstructors.create_sentinel, (obj.__name__, repr(obj), obj.__module__)


def _find_global_name(obj: Any) -> str | None:
    """Return the name of `obj` in the imported module that created it, if it has one."""
    module = sys.modules.get(obj.__module__) if obj.__module__ != NOTEBOOK_SCOPE else None
    variables = getattr(module, "__dict__", {}).copy()
    return next((name for name, value in variables.items() if value is obj), None)


ADAPTERS: dict[str, Adapter] = {
    "builtins.function": FunctionAdapter(),
    "builtins.type": ClassAdapter(),
    "builtins.module": ModuleAdapter(),
    "builtins.cell": ClosureCellAdapter(),
    "builtins.builtin_function_or_method": BuiltinFunctionAdapter(),
    "builtins.code": DescribedValueAdapter(compute_code_digest),
    "builtins.method": DescribedValueAdapter(attrgetter("__func__", "__self__")),
    "builtins.property": DescribedValueAdapter(attrgetter("fget", "fset", "fdel")),
    "builtins.classmethod": DescribedValueAdapter(attrgetter("__func__")),
    "builtins.staticmethod": DescribedValueAdapter(attrgetter("__func__")),
    "functools._lru_cache_wrapper": CachedFunctionAdapter(),
    "functools.cached_property": DescribedValueAdapter(attrgetter("func")),
    "enum.Enum": DescribedValueAdapter(lambda member: (member._name_, ByValue(member._value_))),
    **{f"typing.{cls.__name__}": TypeExpressionAdapter() for cls in type_expressions.LAZY_TYPES},
    "annotationlib.ForwardRef": DescribedValueAdapter(
        attrgetter("__forward_arg__", "__forward_module__", "__extra_names__")
    ),
    "typing.NewType": NewTypeAdapter(),
    "typing._Final": ValueAdapter(),
    "types.GenericAlias": ValueAdapter(),
    "typing.Union": ValueAdapter(),
    "builtins.lazy_import": LazyImportAdapter(),
    "builtins.sentinel": SentinelAdapter(),
}
