"""The adapter for Keras layers and models, whose pickles are archives with a timestamp."""

import json
from typing import Any

lazy import keras

from nbcheckpoint.errors import UnsupportedObjectError
from nbcheckpoint.serialization import reconstructors
from nbcheckpoint.serialization.adapter import Adapter, ChangeToken, ObjectDescription, Patch
from nbcheckpoint.serialization.omitted_attributes import get_subclass_attributes, has_user_callback
from nbcheckpoint.serialization.scopes import is_library_module

# The entries of a configuration that building a model adds.
_BUILD_KEYS = ("build_config", "build_input_shape")
_SCALAR_TYPES = (bool, int, float, str, type(None))


class LayerAdapter(Adapter):
    """An adapter that keys a layer by its configuration, its user code and its variables.

    The parts of a layer are not nodes, because its pickle does not preserve their identities.
    """

    saves_omitted_attributes = False

    def describe_object(self, obj: Any) -> ObjectDescription:
        configuration = keras.saving.serialize_keras_object(obj)
        user_state = [
            (type(part), attributes)
            for part in _list_parts(obj)
            if (attributes := _get_user_attributes(part)) or _is_user_type(type(part))
        ]
        user_metrics = getattr(getattr(obj, "_compile_metrics", None), "_user_metrics", None)
        stable_configuration = json.dumps(_remove_trained_entries(configuration), default=repr)
        optimizer_token = ChangeToken(getattr(obj, "optimizer", None))  # `compile` replaces it.
        callbacks = _list_callbacks(user_metrics)
        arguments = (stable_configuration, user_state, callbacks, optimizer_token)
        state = (json.dumps(configuration, default=repr), _read_state(obj))
        return ObjectDescription(state, arguments)

    def reduce_object(self, obj: Any) -> Any:
        user_metrics = getattr(getattr(obj, "_compile_metrics", None), "_user_metrics", None)
        parts = _list_parts(obj)
        candidates = [
            *map(type, parts),
            *_list_callbacks([user_metrics, *(list(vars(part).values()) for part in parts)]),
        ]
        named = [item if hasattr(item, "__name__") else type(item) for item in candidates]
        custom_objects = {item.__name__: item for item in named if _is_user_type(item)}
        arguments = (custom_objects, *obj.__reduce__())
        state = (_read_state(obj), getattr(obj, "history", None))
        setter = reconstructors.fill_keras_layer
        return reconstructors.create_keras_layer, arguments, state, None, None, setter

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        if arguments_changed:
            raise UnsupportedObjectError("a hit cannot compile or configure a Keras model")
        state = (_read_state(obj), getattr(obj, "history", None))
        return reconstructors.fill_keras_layer, obj, (state,)


def read_values(variables: list[Any]) -> list[Any]:
    """Return a NumPy copy of each of the Keras `variables`."""
    return [keras.ops.convert_to_numpy(variable).copy() for variable in variables]


def _read_state(layer: Any) -> dict[str, Any]:
    """Return what `reconstructors.fill_keras_layer` sets on `layer`."""
    optimizer = getattr(layer, "optimizer", None)
    return {
        "build_config": layer.get_build_config(),
        "values": read_values(layer.variables),
        "trainable": [variable.trainable for variable in layer.variables],
        "is_optimizer_built": bool(optimizer and optimizer.built),
        "optimizer_values": read_values(optimizer.variables) if optimizer else [],
        "data": list(map(_get_user_data, layer._flatten_layers())),
    }


def _remove_trained_entries(configuration: Any) -> Any:
    """Return the nested `configuration` without what building or training the model changes."""
    if isinstance(configuration, list | tuple):
        return list(map(_remove_trained_entries, configuration))
    if not isinstance(configuration, dict):
        return configuration
    entries = {
        key: value
        for key, value in configuration.items()
        if key not in _BUILD_KEYS and not (key == "learning_rate" and type(value) is float)
    }
    if isinstance(layers := entries.get("layers"), list) and "input_layers" not in entries:
        # A `Sequential` model adds an input layer when it is built.
        entries["layers"] = [
            layer
            for layer in layers
            if not isinstance(layer, dict) or layer.get("class_name") != "InputLayer"
        ]
    return {key: _remove_trained_entries(value) for key, value in entries.items()}


def _list_parts(layer: Any) -> list[Any]:
    """Return `layer`, the layers inside it, and its optimizer."""
    return [*layer._flatten_layers(), *filter(None, [getattr(layer, "optimizer", None)])]


def _is_user_type(definition: Any) -> bool:
    return not is_library_module(definition.__module__)


def _get_user_data(layer: Any) -> dict[str, Any]:
    """Return copies of the plain values in the attributes that the user's subclass has added."""
    cls: type = type(layer)
    names = sorted(get_subclass_attributes(cls) & vars(layer).keys())
    return {name: _copy_data(vars(layer)[name]) for name in names if _is_data(vars(layer)[name])}


def _is_data(value: Any) -> bool:
    """Return whether `value` is a scalar, or a list or dict of such values."""
    if isinstance(value, dict):
        return all(map(_is_data, value.values()))
    return all(map(_is_data, value)) if isinstance(value, list) else type(value) in _SCALAR_TYPES


def _copy_data(value: Any) -> Any:
    """Return a copy of `value` with built-in containers in place of those that Keras tracks."""
    if isinstance(value, dict):
        return {key: _copy_data(item) for key, item in value.items()}
    return list(map(_copy_data, value)) if isinstance(value, list) else value


def _get_user_attributes(part: Any) -> dict[str, Any]:
    """Return the callbacks of `part`, and the attributes of the user's that a patch cannot set."""
    cls: type = type(part)
    names = get_subclass_attributes(cls)
    if isinstance(part, keras.Layer):
        names -= _get_user_data(part).keys()
    return {
        name: _replace_parts(value)
        for name, value in sorted(vars(part).items())
        if name in names or _list_callbacks(value)
    }


def _list_callbacks(value: Any) -> list[Any]:
    """Return the user's callables in the nested `value`, other than layers and their like."""
    leaves = [_replace_parts(value)]
    for leaf in leaves:  # The list grows.
        if type(leaf) is list:
            leaves += leaf
    return [leaf for leaf in leaves if type(leaf) is not list and has_user_callback(leaf)]


def _replace_parts(value: Any) -> Any:
    """Return the nested `value` as lists, with a name for each layer or other part."""
    if isinstance(value, keras.Layer | keras.Variable | keras.Metric | keras.Optimizer):
        return value.name
    if isinstance(value, dict):
        value = list(value.items())
    return list(map(_replace_parts, value)) if isinstance(value, list | tuple) else value


ADAPTERS: dict[str, Adapter] = {"keras.Layer": LayerAdapter()}
