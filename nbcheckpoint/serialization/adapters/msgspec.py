"""The adapter for msgspec's `Struct` classes."""

import sys
from itertools import takewhile
from types import get_original_bases
from typing import Any

from nbcheckpoint._cpython import list_native_fields
from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization import reconstructors
from nbcheckpoint.serialization.adapter import Adapter, ObjectDescription
from nbcheckpoint.serialization.adapters.definitions import ClassAdapter, FactoryCall


class StructClassAdapter(ClassAdapter):
    """An adapter that adds the defaults, names and options, which only the metaclass exposes."""

    def describe_object(self, obj: Any) -> ObjectDescription:
        if not self.has_identity(obj):
            return super().describe_object(obj)
        state, arguments = super().describe_object(obj)
        return ObjectDescription(state, (arguments, _get_declarations(obj)))

    def get_factory_call(self, cls: Any) -> FactoryCall | None:
        inherited: dict[str, Any] = {}
        for base in cls.__bases__[::-1]:
            inherited |= _get_fields(base) if isinstance(base, type(cls)) else {}
        fields = {
            name: keywords
            for name, keywords in _get_fields(cls).items()
            if keywords != inherited.get(name)
        }
        options = _get_options(cls) | {"kw_only": fields.keys().isdisjoint(cls.__match_args__)}
        # msgspec infers how to name the tag and the fields of a subclass from these options.
        options |= _get_naming_rules(cls)
        has_post_init = "__post_init__" in vars(cls)
        field_order = cls.__struct_fields__, cls.__match_args__
        arguments = cls.__name__, get_original_bases(cls), fields, options, has_post_init
        return reconstructors.create_struct_class, (*arguments, field_order)


def _get_declarations(cls: Any) -> tuple[Any, ...]:
    return _get_fields(cls), _get_options(cls), cls.__match_args__


def _get_options(cls: Any) -> dict[str, Any]:
    config = cls.__struct_config__
    return {name: getattr(config, name) for name in dir(config) if not name.startswith("_")}


def _get_fields(cls: Any) -> dict[str, dict[str, Any]]:
    """Return the keyword arguments of `msgspec.field` for each field of `cls`, in order."""
    names = zip(cls.__struct_fields__, cls.__struct_encode_fields__, strict=True)
    fields = {name: {"name": encoded_name} for name, encoded_name in names}
    defaults = reversed(cls.__struct_defaults__)
    for keywords, value in zip(reversed(fields.values()), defaults, strict=False):
        if type(value).__name__ == "Factory":
            keywords["default_factory"] = value.factory
        elif value is not sys.modules["msgspec"].NODEFAULT:
            keywords["default"] = value
    return fields


def _get_naming_rules(cls: Any) -> dict[str, Any]:
    """Return the options `tag` and `rename` as `cls` declared or inherited them."""
    post_init = getattr(cls, "__post_init__", None)

    def is_rule(value: Any) -> bool:
        is_namespace = type(value) is dict and "__module__" in value
        return not (value is post_init or is_namespace or type(value).__name__ == "StructInfo")

    # The metaclass holds three tuples about the fields, and then those rules that are set.
    rules = list(takewhile(is_rule, list_native_fields(cls)[3:]))
    names = ["rename"] if cls.__struct_config__.tag is None else ["tag", "rename"]
    is_ambiguous = len(rules) < len(names) - 1 or (names[0] == "rename" and rules[:1] == [False])
    if is_ambiguous or len(rules) > len(names):
        raise UnsupportedObjectError(f"the options of `{cls.__name__}` cannot be read")
    return dict(zip(names, rules, strict=False))


ADAPTERS: dict[str, Adapter] = {"msgspec.StructMeta": StructClassAdapter()}
