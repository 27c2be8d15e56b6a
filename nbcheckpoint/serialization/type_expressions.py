"""Inspection and pickling of type aliases, type parameters and forward references.

Values, bounds, constraints and defaults that Python evaluates lazily stay unevaluated.
"""

import re
import sys
from annotationlib import ForwardRef
from importlib import import_module
from types import CodeType, FunctionType
from typing import Any, ParamSpec, TypeAliasType, TypeVar, TypeVarTuple

from nbcheckpoint._cpython import get_evaluated_attributes
from nbcheckpoint.serialization import annotations, function_source, rebuild
from nbcheckpoint.serialization.function_source import StoredCode
from nbcheckpoint.serialization.pickle_names import reconstructor
from nbcheckpoint.serialization.scopes import NOTEBOOK_SCOPE

LAZY_TYPES = (TypeAliasType, TypeVar, ParamSpec, TypeVarTuple)
_PREFIXES = {"TypeVar": "", "TypeVarTuple": "*", "ParamSpec": "**"}
_LAZY_ATTRIBUTES = ("value", "bound", "constraints", "default")
_EAGER_OPTIONS = ("bound", "default", "covariant", "contravariant", "infer_variance")

# The type's name, the object's qualified name, and each evaluator's number of free variables.
type Declaration = tuple[str, str, dict[str, int]]


def get_evaluators(obj: Any) -> dict[str, FunctionType]:
    """Return the function behind each lazily evaluated attribute of an alias or type parameter."""
    candidates = {name: getattr(obj, f"evaluate_{name}", None) for name in _LAZY_ATTRIBUTES}
    return {name: value for name, value in candidates.items() if type(value) is FunctionType}


def get_cached_values(obj: Any) -> dict[str, Any]:
    """Return those lazily evaluated attributes of `obj` that have been evaluated."""
    return get_evaluated_attributes(obj, get_evaluators(obj))


def get_eager_attributes(obj: Any) -> dict[str, Any]:
    """Return the constructor arguments of `obj` that are not evaluated lazily."""
    lazy = get_evaluators(obj)
    names = (*_EAGER_OPTIONS, "constraints", "value", "type_params")
    return {
        name: getattr(obj, f"__{name}__")
        for name in names
        if name not in lazy and f"__{name}__" in vars(type(obj))
    }


def is_importable(obj: Any) -> bool:
    """Return whether a module other than the notebook has `obj` under its own name."""
    module = sys.modules.get(obj.__module__)
    return (
        obj.__module__ != NOTEBOOK_SCOPE
        and getattr(module, "__dict__", {}).get(obj.__name__) is obj
    )


def reduce_lazy_object(obj: Any, scope: str) -> tuple[Any, ...]:
    """Return the `__reduce__` value of `obj`, whose evaluators use the module `scope`."""
    declarations: list[Declaration] = []
    state = []
    for target in (obj, *getattr(obj, "__type_params__", ())):
        closure_sizes = {}
        stored_evaluators = {}
        for name, evaluator in get_evaluators(target).items():
            closure_sizes[name] = len(evaluator.__code__.co_freevars)
            stored_evaluators[name] = (
                StoredCode.from_code(evaluator.__code__),
                function_source.get_source(evaluator),
                annotations.get_closure(evaluator),
            )
        qualified_name = getattr(target, "__qualname__", target.__name__)
        declarations.append((type(target).__name__, qualified_name, closure_sizes))
        state.append((stored_evaluators, get_cached_values(target)))
    return create_lazy_object, (declarations, scope), state, None, None, fill_lazy_object


@reconstructor
def create_eager_object(cls: type, name: str, module: str, attributes: dict[str, Any]) -> Any:
    """Create an alias or type parameter by calling `cls` from the module named `module`."""
    keywords = {key: value for key, value in attributes.items() if value is not None}
    if cls is TypeAliasType:
        keywords["value"] = attributes["value"]
    elif "default" in attributes:
        keywords["default"] = attributes["default"]
    constraints = keywords.pop("constraints", ())
    # The constructor takes `__module__` from the globals of its caller.
    namespace = {"__name__": module, "cls": cls, "name": name}
    namespace |= {"constraints": constraints, "keywords": keywords}
    return eval("cls(name, *constraints, **keywords)", namespace)


@reconstructor
def create_lazy_object(declarations: list[Declaration], scope: str) -> Any:
    """Create a type parameter, or an alias with its parameters, for `fill_lazy_object` to fill.

    Only Python's syntax creates lazily evaluated objects, so this compiles a declaration in
    which each evaluator has a closure of the required size.
    """
    variables: list[str] = []

    def format_expression(size: int) -> str:
        names = [f"_free_variable_{len(variables) + index}" for index in range(size)]
        variables.extend(names)
        return f"[{', '.join(names)}]"

    def format_parameter(type_name: str, name: str, sizes: dict[str, int]) -> str:
        forms = {"bound": ": {}", "constraints": ": ({}, None)", "default": " = {}"}
        clauses = (forms[key].format(format_expression(size)) for key, size in sizes.items())
        return _PREFIXES[type_name] + name + "".join(clauses)

    def set_qualified_name(code: CodeType) -> CodeType:
        """Rename all functions in `code`. An alias takes its `__qualname__` from its evaluator."""
        constants = tuple(
            set_qualified_name(constant) if type(constant) is CodeType else constant
            for constant in code.co_consts
        )
        return code.replace(co_consts=constants, co_qualname=qualified_name)

    type_name, qualified_name, sizes = declarations[0]
    name = qualified_name.rpartition(".")[2]
    if type_name == "TypeAliasType":
        parameters = ", ".join(format_parameter(*parameter) for parameter in declarations[1:])
        header = f"{name}[{parameters}]" if parameters else name
        statement = f"type {header} = {format_expression(sizes['value'])}"
        result = name
    else:
        statement = f"type _owner[{format_parameter(type_name, name, sizes)}] = None"
        result = "_owner.__type_params__[0]"
    source = f"def create({', '.join(variables)}):\n {statement}\n return {result}"
    module_code = compile(source, "<type declaration>", "exec", dont_inherit=True)
    create = FunctionType(set_qualified_name(module_code.co_consts[0]), vars(import_module(scope)))
    return create(*[None] * len(variables))


@reconstructor
def fill_lazy_object(obj: Any, state: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
    """Give the evaluators of `obj` and of its type parameters their stored code and closures."""
    targets = obj, *getattr(obj, "__type_params__", ())
    for target, (stored_evaluators, cached) in zip(targets, state, strict=True):
        for name, evaluator in get_evaluators(target).items():
            stored, source, closure = stored_evaluators[name]
            code = rebuild.create_code(stored, source)
            if isinstance(code, StoredCode):
                message = rebuild.describe_missing_code([code.qualified_name])
                code = _raise_name_error.__code__.replace(co_freevars=code.fields["co_freevars"])
                evaluator.__defaults__ = 1, message, stored
            evaluator.__code__ = code
            for cell, stored_cell in zip(evaluator.__closure__ or (), closure, strict=True):
                try:
                    cell.cell_contents = stored_cell.cell_contents
                except ValueError:
                    del cell.cell_contents
        fill_cached_values(target, cached)


@reconstructor
def fill_cached_values(obj: Any, cached: dict[str, Any]) -> None:
    """Make `obj` behave as if its lazy attributes had been evaluated to the values in `cached`."""
    for name, value in cached.items():
        annotations.fill_lazy_attribute(obj, f"__{name}__", get_evaluators(obj)[name], value)


@reconstructor
def get_type_parameter(alias: TypeAliasType, index: int) -> Any:
    """Return the type parameter of `alias` at `index`."""
    return alias.__type_params__[index]


def reduce_new_type(obj: Any) -> str | tuple[Any, ...]:
    """Return the `__reduce__` value of a `NewType`: its name if it is importable, or its state."""
    return obj.__name__ if is_importable(obj) else (object.__new__, (type(obj),), vars(obj))


def reduce_forward_reference(reference: Any) -> tuple[Any, ...]:
    """Return a `__reduce__` value without the copy of all globals and the compiled expression."""
    names = set(re.findall(r"\w+", reference.__forward_arg__))
    cells = reference.__cell__
    if isinstance(cells, dict):
        cells = {name: cell for name, cell in cells.items() if name in names} or None
    slots = {"__owner__": reference.__owner__, "__cell__": cells}
    slots["__extra_names__"] = reference.__extra_names__
    arguments = reference.__forward_arg__, reference.__forward_module__
    flags = reference.__forward_is_argument__, reference.__forward_is_class__
    return create_forward_reference, (*arguments, *flags), (None, slots)


@reconstructor
def create_forward_reference(
    expression: str, module: str | None, is_argument: bool, is_class: bool
) -> ForwardRef:
    """Create an unevaluated reference to `expression`, with the given keyword arguments."""
    return ForwardRef(expression, module=module, is_argument=is_argument, is_class=is_class)


def _raise_name_error(_format: int, message: str, _stored: StoredCode) -> None:
    """Replace an evaluator that could not be rebuilt. `_stored` keeps it listed as missing."""
    raise NameError(message)
