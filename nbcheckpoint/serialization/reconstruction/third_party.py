"""Reconstructors for third-party objects that need no import of their library at load time."""

import io
from contextlib import suppress
from functools import reduce
from importlib import import_module
from typing import Any

from nbcheckpoint.serialization.pickle_names import reconstructor


@reconstructor
def create_figure(cls: Any) -> Any:
    """Create an uninitialized matplotlib figure of class `cls`.

    pyplot loads its backend first, because a notebook renders figures as images only after that.
    """
    import_module("matplotlib.pyplot").draw_if_interactive()
    return cls.__new__(cls)


@reconstructor
def fill_pandas_frame(target: Any, saved: Any, user_attributes: dict[str, Any]) -> None:
    """Set the state of `saved`, and `user_attributes`, on the pandas frame or series `target`."""
    target.__dict__.clear()
    target.__setstate__(saved.__getstate__() | user_attributes)


def get_frame_index(image: Any) -> int:
    """Return the index of the current frame of the Pillow `image`."""
    with suppress(AttributeError):  # An unpickled image has no position.
        return int(image.tell())
    return 0


@reconstructor
def fill_image(
    target: Any, frame_index: int, state: Any, attributes: dict[str, Any] | None = None
) -> None:
    """Move the Pillow image `target` to `frame_index`, and set its `state` and `attributes`."""
    if get_frame_index(target) != frame_index:
        target.seek(frame_index)
    target.load()
    old_pixels = target.im
    was_read_only = target.readonly
    target.__setstate__(state)
    target.__dict__.update(attributes or {})
    has_same_layout = (old_pixels.mode, old_pixels.size) == (target.mode, target.size)
    if has_same_layout and not was_read_only and not target.palette:
        # An existing `ImageDraw` keeps drawing into the old buffer.
        old_pixels.paste(target.im, (0, 0, *target.size))
        target.im = old_pixels


@reconstructor
def open_image(cls: Any, source: bytes | str) -> Any:
    """Open a Pillow image of `cls` from the content or path `source`.

    If the file is gone, return an uninitialized image, which gets only the saved frame.
    """
    try:
        return cls(io.BytesIO(source) if isinstance(source, bytes) else source)
    except FileNotFoundError:
        return object.__new__(cls)


@reconstructor
def set_image_state(target: Any, saved: tuple[int, Any, dict[str, Any]]) -> None:
    """Set the arguments `saved` of `fill_image` on a result of `open_image`."""
    frame_index, state, attributes = saved
    if vars(target):
        fill_image(target, frame_index, state, attributes)
    else:
        target.__setstate__(state)
        vars(target).update(attributes)


def get_pixel_identities(dataset: Any) -> Any:
    """Return the results of `id` by which pydicom validates the decoded pixels of `dataset`."""
    return import_module("pydicom.dataset").get_image_pixel_ids(dataset)


@reconstructor
def fill_dicom_dataset(target: Any, attributes: dict[str, Any]) -> None:
    """Set `attributes` on `target`. Their `_pixel_id` says whether its pixel array is valid."""
    vars(target).update(attributes)
    target._pixel_id = get_pixel_identities(target) if attributes["_pixel_id"] else {}


@reconstructor
def create_quantity(registry: Any, cls: str | type) -> Any:
    """Create an empty pint quantity or unit of `cls`, or of the class `cls` of `registry`."""
    return object.__new__(getattr(registry, cls) if isinstance(cls, str) else cls)


@reconstructor
def fill_quantity(target: Any, attributes: dict[str, Any]) -> None:
    """Set the `attributes` of the pint quantity or unit `target`."""
    vars(target).update(attributes)
    for name in target._units:  # A registry defines a prefixed unit when it first parses it.
        target._REGISTRY.parse_units(name)


@reconstructor
def get_application_unit_registry() -> Any:
    """Return the unit registry that `pint.Quantity` uses."""
    registry = import_module("pint").get_application_registry().get()
    registry.parse_units("")  # It is initialized on first use.
    return registry


@reconstructor
def create_unit_registry(
    cls: Any, non_int_type: type, definitions: list[Any], options: dict[str, Any]
) -> Any:
    """Create a pint registry that has `definitions`, and `options` by the path of an attribute."""
    registry = cls(non_int_type=non_int_type, on_redefinition="ignore")
    defaults = set(map(repr, (*registry._prefixes.values(), *registry._units.values())))
    for definition in definitions:
        if repr(definition) not in defaults:
            registry.define(definition)
    registry._on_redefinition = "warn"
    registry._build_cache()
    for path, value in options.items():
        *owners, name = path.split(".")
        setattr(reduce(getattr, owners, registry), name, value)
    return registry


@reconstructor
def create_jitted_function(function: Any, options: dict[str, Any]) -> Any:
    """Return `jax.jit` of `function`, with the keyword arguments `options`."""
    return import_module("jax").jit(function, **options)


@reconstructor
def create_keras_layer(
    custom_objects: dict[str, Any], load_archive: Any, arguments: tuple[Any, ...]
) -> Any:
    """Return `load_archive(*arguments)`, which finds the user's code in `custom_objects`."""
    with import_module("keras").saving.custom_object_scope(custom_objects):
        return load_archive(*arguments)


@reconstructor
def fill_keras_layer(target: Any, saved: tuple[dict[str, Any], Any]) -> None:
    """Build the Keras layer `target` if necessary, and set the state and history in `saved`."""
    state, history = saved
    if not target.built:
        target.build_from_config(state["build_config"])
    variables = list(target.variables)
    for variable, is_trainable in zip(variables, state["trainable"], strict=True):
        variable.trainable = is_trainable
    if state["optimizer_values"]:
        if state["is_optimizer_built"] and not target.optimizer.built:
            target.optimizer.build(target.trainable_variables)
        variables += target.optimizer.variables
    values = [*state["values"], *state["optimizer_values"]]
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
    for layer, attributes in zip(target._flatten_layers(), state["data"], strict=True):
        for name, value in attributes.items():
            setattr(layer, name, value)
    if history is not None:
        target.history = history
