"""Rebuilding of stored functions and classes in the live notebook, from bytecode or from source.

A rebuilt function uses the notebook's globals, and a live definition is reused where one applies.
"""

import enum
import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib import import_module
from types import CellType, CodeType, FunctionType
from typing import Any
from weakref import WeakSet

from nbcheckpoint._cpython import get_enum_member_map, get_field_marker
from nbcheckpoint.errors import CheckpointError
from nbcheckpoint.formatting import format_names
from nbcheckpoint.serialization import annotations, function_source
from nbcheckpoint.serialization.function_source import Source, StoredCode
from nbcheckpoint.serialization.pickle_names import reconstructor
from nbcheckpoint.serialization.scopes import NOTEBOOK_SCOPE, UNBOUND, Namespace

_DATACLASS_METHOD_PREFIX = "__create_fn__.<locals>."
# The modules whose decorators wrap the generated `__repr__` of a dataclass.
_REPR_WRAPPER_MODULES = ("reprlib", "dataclasses")


@dataclass
class DefinitionResolver:
    """A resolver for the names of a notebook's functions and classes during one load.

    Attributes:
        get_live_definition: Returns the live definition to use for a name, or `UNBOUND`.
        load_stored_definition: Loads a definition that the cell used but did not define.
        import_overrides: The objects to use in place of importing `module:qualname`.
        created_definitions: The definitions that this load rebuilt.
        reused_definitions: The live definitions that this load used.
        deferred_patches: Patches to apply after those of the checkpoint.
        data_update_names: Reused definitions that take the stored data attributes.
        unusable_code: Bytecode of another Python version that loaded values still refer to.
    """

    get_live_definition: Callable[[str], Any]
    load_stored_definition: Callable[[str], Any]
    import_overrides: dict[str, Any] = field(default_factory=dict)
    created_definitions: dict[str, Any] = field(default_factory=dict)
    reused_definitions: dict[str, Any] = field(default_factory=dict)
    deferred_patches: list[tuple[Callable[..., None], Any, tuple[Any, ...]]] = field(
        default_factory=list
    )
    data_update_names: set[str] = field(default_factory=set)
    unusable_code: WeakSet[StoredCode] = field(default_factory=WeakSet)

    def resolve_definition(self, name: str, create: Callable[[], Any]) -> Any:
        """Return the rebuilt or live definition `name`, and call `create` if there is neither."""
        if name in self.created_definitions:
            return self.created_definitions[name]
        if (live := self.get_live_definition(name)) is not UNBOUND:
            self.reused_definitions[name] = live
            return live
        with self.discard_on_error():
            definition = self.created_definitions[name] = create()
        return definition

    @contextmanager
    def discard_on_error(self) -> Iterator[None]:
        """If the block raises, discard the definitions that it created, which may lack state."""
        earlier_definitions = dict(self.created_definitions)
        try:
            yield
        except Exception:
            self.created_definitions = earlier_definitions
            raise

    def list_missing_code(self) -> list[str]:
        """Return the qualified names of the loaded code that could not be recompiled."""
        if self.unusable_code:
            gc.collect()  # Discarded definitions are reference cycles.
        return sorted({code.qualified_name for code in self.unusable_code})


# Unset when plain `pickle` loads a checkpoint.
current_resolver: ContextVar[DefinitionResolver] = ContextVar("current_resolver")


@reconstructor
def get_used_definition(name: str) -> Any:
    """Return the notebook's function or class `name`, which the pickle refers to by name."""
    if resolver := current_resolver.get(None):
        return resolver.resolve_definition(name, lambda: resolver.load_stored_definition(name))
    return getattr(sys.modules[NOTEBOOK_SCOPE], name)


@reconstructor
def create_owned_definition(
    name: str | None, constructor: Callable[..., Any], arguments: tuple[Any, ...]
) -> Any:
    """Return `constructor(*arguments)`, unless the load already has a definition named `name`."""
    if name and (resolver := current_resolver.get(None)):
        return resolver.resolve_definition(name, lambda: constructor(*arguments))
    return constructor(*arguments)


@reconstructor
def fill_definition(definition: Any, saved: tuple[Any, ...]) -> None:
    """Set the state of a result of `create_owned_definition`, unless it is a live definition.

    `saved` holds a state setter, its argument, and the attributes of each enum member.
    """
    set_state, state, members = saved
    resolver = current_resolver.get(None)
    if resolver and any(definition is live for live in resolver.reused_definitions.values()):
        if definition.__name__ in resolver.data_update_names:
            resolver.deferred_patches.append((_update_data, definition, (state, members)))
        return
    set_state(definition, state)
    if isinstance(definition, enum.EnumType):
        for name, attributes in members.items():
            get_enum_member_map(definition)[name].__dict__.update(attributes)
    if isinstance(definition, type) and "__dataclass_fields__" in vars(definition):
        _regenerate_dataclass_methods(definition)


@reconstructor
def set_iterator_position(iterator: Any, position: int) -> None:
    """Set the `position` of a list `iterator`, now and again after the patches are applied.

    The position is clamped to the length of the list, which a patch may increase.
    """
    iterator.__setstate__(position)
    if resolver := current_resolver.get(None):
        resolver.deferred_patches.append((type(iterator).__setstate__, iterator, (position,)))


@reconstructor
def create_code(stored: StoredCode, source: Source | None) -> CodeType | StoredCode:
    """Return executable code for `stored`, or `stored` itself if there can be none.

    Bytecode of this Python version is used as it is. Otherwise `source` is compiled.
    """
    filename = function_source.register_source(source, stored.fields)
    if code := stored.create_code(filename):
        return code
    if source:
        with suppress(*function_source.COMPILE_ERRORS):
            return function_source.compile_source(source, stored.fields, filename)
    return record_unusable_code(stored)


def record_unusable_code(stored: StoredCode) -> StoredCode:
    """Report `stored` as missing code if the loaded values still refer to it, and return it."""
    if resolver := current_resolver.get(None):
        resolver.unusable_code.add(stored)
    return stored


@reconstructor
def create_function(
    stored: StoredCode,
    source: Source | None,
    scope: str | Namespace,
    closure: tuple[CellType, ...],
) -> FunctionType:
    """Create a function whose globals are those of the module `scope`, or the dict `scope`.

    If its code is unusable, return the live function of the same name, or else a placeholder.
    """
    namespace = vars(import_module(scope)) if isinstance(scope, str) else scope
    code = create_code(stored, source or _generate_namedtuple_source(stored, namespace))
    if isinstance(code, StoredCode):
        return _find_live_function(stored, namespace) or create_placeholder(stored)
    cells = dict(zip(stored.fields["co_freevars"], closure, strict=True))
    closure = tuple(cells[name] for name in code.co_freevars)
    return FunctionType(code, namespace, closure=closure or None)


@reconstructor
def fill_function(function: FunctionType, attributes: dict[str, Any]) -> None:
    """Set the `attributes` of `function`. Those under `__globals__` are added to its globals."""
    attributes = dict(attributes)
    annotate = attributes.pop("__annotate__", None)
    cached = attributes.pop("__annotations__")
    attributes.pop("<submodules>", None)  # Unpickling has imported them.
    referenced_globals = attributes.pop("__globals__", {})
    if not get_placeholder_target(function):
        function.__globals__.update(referenced_globals)
    if "__step__" in attributes.get("__dict__", ()):  # Format 3 has no methods of a step.
        attributes["__dict__"].update(vars(function) | attributes["__dict__"])
    for name, value in attributes.items():
        setattr(function, name, value)
    annotations.set_annotations(function, annotate, cached)


@reconstructor
def create_placeholder(target: StoredCode | FunctionType) -> FunctionType:
    """Create a function that calls `target`, or raises `CheckpointError` if that is stored code."""

    def call_missing_function(*arguments: Any, **keywords: Any) -> Any:
        if isinstance(target, StoredCode):
            raise CheckpointError(describe_missing_code([target.qualified_name]))
        return target(*arguments, **keywords)

    if isinstance(target, StoredCode):
        record_unusable_code(target)
    return call_missing_function  # type: ignore[return-value]


_PLACEHOLDER_CODE = create_placeholder(lambda: None).__code__  # type: ignore[arg-type]


def get_placeholder_target(value: Any) -> StoredCode | FunctionType | None:
    """Return what `value` stands for if it is a placeholder function, or else None."""
    if type(value) is FunctionType and value.__code__ is _PLACEHOLDER_CODE and value.__closure__:
        target: StoredCode | FunctionType = value.__closure__[0].cell_contents
        return target
    return None


def is_missing_code(value: Any) -> bool:
    """Return whether `value` stands for a function or code object that could not be rebuilt."""
    return type(get_placeholder_target(value) or value) is StoredCode


def describe_missing_code(names: list[str]) -> str:
    """Return the message for functions or variables `names` whose code could not be rebuilt."""
    return (
        f"{format_names(names)} cannot be rebuilt, because the checkpoint has only the bytecode "
        "of another Python version and no usable source. Run the defining code and load it again"
    )


def _update_data(definition: Any, state: Any, members: dict[str, dict[str, Any]]) -> None:
    """Copy to a live class or function the attributes in `state` that are not code."""
    attributes = state["__dict__"] if isinstance(state, dict) else state[0]
    targets = [(definition, attributes)]
    targets += [(definition[name], members[name]) for name in members if hasattr(definition, name)]
    for target, stored in targets:
        for name, value in stored.items():
            is_reserved = name == "_abc_impl" or name[:1] == name[-1:] == "_"
            if not (is_reserved or isinstance(value, type) or hasattr(type(value), "__get__")):
                setattr(target, name, value)


def _generate_namedtuple_source(stored: StoredCode, namespace: Namespace) -> Source | None:
    """Return the source of `stored` if it is the `__new__` that `namedtuple` generates."""
    is_generated = str(namespace.get("__name__")).startswith("namedtuple_")
    if not is_generated or stored.fields["co_names"] != ("_tuple_new",):
        return None
    names = "".join(f"{name}, " for name in stored.fields["co_varnames"][1:])
    return "function", f"lambda _cls, {names}: _tuple_new(_cls, ({names}))"


def _find_live_function(stored: StoredCode, namespace: Namespace) -> FunctionType | None:
    """Return the function that has the qualified name of `stored` in the module of `namespace`."""
    resolver = current_resolver.get(None)
    live: Any = sys.modules.get(namespace.get("__name__", ""))
    for name in stored.qualified_name.split("."):
        live = getattr(live, "__dict__", {}).get(name)
    live = inspect.unwrap(live)
    is_match = type(live) is FunctionType and live.__code__.co_qualname == stored.qualified_name
    if not resolver or not is_match:
        return None
    resolver.reused_definitions[f"{live.__module__}:{stored.qualified_name}"] = live
    return live  # type: ignore[no-any-return]


def _regenerate_dataclass_methods(cls: Any) -> None:
    """Replace placeholders for generated methods of `cls` by those that this Python generates."""
    for stored_field in cls.__dataclass_fields__.values():
        stored_field.doc = getattr(stored_field, "doc", None)  # Python 3.14 added it.
    template = None
    for name, method in list(vars(cls).items()):
        placeholder = inspect.unwrap(method) if type(method) is FunctionType else None
        target = get_placeholder_target(placeholder)
        if type(target) is not StoredCode:
            continue
        if not target.qualified_name.startswith(_DATACLASS_METHOD_PREFIX):
            continue
        template = template or _create_dataclass_template(cls)
        generated = vars(template)[target.fields["co_name"]]
        for function in filter(None, (generated, generated.__annotate__)):
            for variable, cell in zip(
                function.__code__.co_freevars, function.__closure__ or (), strict=True
            ):
                if variable == "__class__":
                    cell.cell_contents = cls
        # A decorator around the method keeps calling the placeholder.
        placeholder.__closure__[0].cell_contents = generated  # type: ignore[union-attr]
        if method is placeholder or method.__globals__.get("__name__") in _REPR_WRAPPER_MODULES:
            setattr(cls, name, generated)


def _create_dataclass_template(cls: Any) -> type:
    """Create a dataclass with the fields and options of `cls`, but without its bases."""
    namespace = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    namespace["__annotations__"] = {}
    if hasattr(cls, "__post_init__"):
        namespace["__post_init__"] = None
    for name, stored in cls.__dataclass_fields__.items():
        options = ("default", "default_factory", "init", "repr", "hash", "compare", "kw_only")
        namespace[name] = field(**{option: getattr(stored, option) for option in options})
        namespace["__annotations__"][name] = get_field_marker(stored) or object
    options = ("init", "repr", "eq", "order", "unsafe_hash", "frozen", "slots")
    parameters = {option: getattr(cls.__dataclass_params__, option, False) for option in options}
    return dataclass(**parameters)(type(cls.__name__, (), namespace))
