"""The reconstructor for msgspec's `Struct` classes."""

from importlib import import_module
from types import new_class
from typing import Any

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization.pickle_names import reconstructor


@reconstructor
def create_struct_class(
    name: str,
    bases: tuple[Any, ...],
    fields: dict[str, dict[str, Any]],
    options: dict[str, Any],
    has_post_init: bool,
    field_order: tuple[Any, ...],
) -> Any:
    """Create a `Struct` class whose methods and annotations are set afterwards.

    Args:
        fields: The keyword arguments of `msgspec.field` for each field that the class declares.
        options: The keywords of its class statement.
        has_post_init: Whether it has a `__post_init__`, which msgspec looks up only once.
        field_order: The `__struct_fields__` and the `__match_args__` of the original.

    Raises:
        UnsupportedObjectError: The new class has another `field_order`.
    """
    create_field = import_module("msgspec").field
    body = {field_name: create_field(**keywords) for field_name, keywords in fields.items()}
    body["__annotate_func__"] = lambda _: dict.fromkeys(fields, Any)
    if has_post_init:
        body["__post_init__"] = lambda self: vars(cls)["__post_init__"](self)
    cls: Any = new_class(name, bases, options, lambda namespace: namespace.update(body))
    if (cls.__struct_fields__, cls.__match_args__) != field_order:
        raise UnsupportedObjectError(f"the fields of `{name}` cannot be declared in their order")
    return cls
