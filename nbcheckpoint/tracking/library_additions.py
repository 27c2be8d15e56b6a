"""Recognizes the objects that a library creates from the user's arguments, and keeps in its state.

Most new objects in a library's globals are its own lazy attributes, or another library's plugins.
"""

from typing import Any

from nbcheckpoint._cpython import is_python_class
from nbcheckpoint.tracking.library_baselines import FieldChange, Slot, is_internal_field


def is_generated_class(slot: Slot, value: Any) -> bool:
    """Return whether `value` is a public class that a factory has made, and bound at `slot`."""
    return (
        issubclass(type(value), type)
        and slot == (vars(value).get("__module__"), (value.__name__,))
        and not value.__name__.startswith("_")
        and value.__name__.isidentifier()  # pydantic keeps a class such as `Page[int]` there.
        and is_python_class(value)
        and "__firstlineno__" not in vars(value)  # Only a `class` statement sets it.
    )


def describe_class(cls: type) -> list[Any]:
    """Return the bases and the attributes of the generated `cls`, which its name does not imply."""
    attributes = {name: item for name, item in vars(cls).items() if not is_internal_field(name)}
    return [cls.__bases__, dict(sorted(attributes.items()))]


def is_registered_instance(change: FieldChange, item: Any) -> bool:
    """Return whether `item` is the package's own object, and `change` is in a public container."""
    holder = change.holder
    package = holder.slot.module.partition(".")[0]
    return (
        not (holder.has_named_fields or issubclass(type(item), type))
        and str(type(item).__module__).partition(".")[0] == package
        and not any(name.startswith("_") for name in holder.names)
    )
