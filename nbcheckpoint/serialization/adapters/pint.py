"""Adapters for pint, whose own pickles move a quantity to the application's unit registry."""

from typing import Any

lazy import pint

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization import reconstructors
from nbcheckpoint.serialization.adapter import Adapter, ObjectDescription, Patch
from nbcheckpoint.serialization.omitted_attributes import has_user_callback
from nbcheckpoint.serialization.pickle_protocol import Reduction


class QuantityAdapter(Adapter):
    """An adapter for quantities and units, whose classes each registry generates."""

    cache_attributes = ("_dimensionality",)
    saves_omitted_attributes = False

    def get_reduction(self, obj: Any) -> Reduction:
        cls = type(obj)
        state = {name: value for name, value in vars(obj).items() if name != "_dimensionality"}
        is_generated = vars(obj._REGISTRY).get(cls.__name__) is cls
        arguments = (obj._REGISTRY, cls.__name__ if is_generated else cls)
        setter = reconstructors.fill_quantity
        return Reduction(reconstructors.create_quantity, arguments, state, None, None, setter)

    def reduce_object(self, obj: Any) -> Any:
        return self.get_reduction(obj).to_reduce_value()


class UnitRegistryAdapter(Adapter):
    """An adapter that keys and saves a registry as its definitions and options, without caches."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        definitions = repr(_list_definitions(obj))
        contexts = [(context.name, repr(context.defaults)) for context in obj._active_ctx.contexts]
        state = (definitions, _get_options(obj), contexts, _list_user_functions(obj))
        return ObjectDescription((*state, sorted(obj._contexts)), (type(obj), obj.non_int_type))

    def reduce_object(self, obj: Any) -> Any:
        if obj is pint.get_application_registry().get():
            return reconstructors.get_application_unit_registry, ()
        if obj._filename != "" or obj._active_ctx.contexts or _list_user_functions(obj):
            raise UnsupportedObjectError(
                "a unit registry with its own file, functions or active contexts cannot be saved"
            )
        arguments = (type(obj), obj.non_int_type, _list_definitions(obj), _get_options(obj))
        return reconstructors.create_unit_registry, arguments

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        raise UnsupportedObjectError("a hit cannot change a unit registry")


def _list_definitions(registry: Any) -> list[Any]:
    """Return the prefixes and units of `registry`, except the prefixed units that it caches."""
    names = sorted(name for group in registry._units_casei.values() for name in group)
    definitions = (*registry._prefixes.values(), *map(registry._units.__getitem__, names))
    return list({id(definition): definition for definition in definitions}.values())


def _get_options(registry: Any) -> dict[str, Any]:
    """Return the settings of `registry`, by the path of their attribute."""
    options = {
        name: value
        for name, value in vars(registry).items()
        if not name.startswith("_") and type(value) in (bool, str)
    }
    options["default_system"] = registry.default_system
    options["formatter.default_format"] = registry.formatter.default_format
    return dict(sorted(options.items()))


def _list_user_functions(registry: Any) -> list[Any]:
    """Return the user's preprocessors of `registry`, and the transformations of its contexts."""
    contexts = (*registry._contexts.values(), *registry._active_ctx.contexts)
    transformations = [function for context in contexts for function in context.funcs.values()]
    return list(filter(has_user_callback, [*registry.preprocessors, *transformations]))


ADAPTERS: dict[str, Adapter] = {
    "pint.PlainQuantity": QuantityAdapter(),
    "pint.PlainUnit": QuantityAdapter(),
    "pint.GenericPlainRegistry": UnitRegistryAdapter(),
}
