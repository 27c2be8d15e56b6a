"""The adapter for widgets, which stay live because a front end holds the other half of each."""

from collections.abc import Iterator
from types import MethodType
from typing import Any

from nbcheckpoint.errors import ReasonCode, UnsupportedObjectError
from nbcheckpoint.serialization import reconstructors
from nbcheckpoint.serialization.adapter import HandleAdapter, ObjectDescription, Patch
from nbcheckpoint.serialization.omitted_attributes import has_user_callback
from nbcheckpoint.serialization.pickle_names import list_type_keys

# These belong to the connection with the front end.
_TRANSPORT_TRAITS = ("comm", "keys", "log", "msg_id")
_PRIVATE_TRAITS = ("_options_labels", "_dom_classes")
_OPTION_NAMES = ("_options_full", "_options_values")
_DISPATCHER_KEY = "ipywidgets.CallbackDispatcher"
_PASSWORD_KEY = "ipywidgets.Password"
_LINK_KEYS = frozenset({"traitlets.link", "traitlets.directional_link"})


class WidgetAdapter(HandleAdapter):
    """An adapter that keys a widget by its traits, and by what a change of them would run.

    A patch sets the traits without notifying the observers, whose effects have their own patches.
    """

    tracks_mutations = True

    def describe_object(self, obj: Any) -> ObjectDescription:
        callbacks = list(_iter_callbacks(obj))
        return ObjectDescription(_read_traits(obj), (type(obj), callbacks))

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        if arguments_changed:
            raise UnsupportedObjectError("a hit cannot change a widget's callbacks")
        if _PASSWORD_KEY in list_type_keys(type(obj)) and obj.value:
            raise UnsupportedObjectError("a password is never stored", ReasonCode.HOLDS_SECRET)
        return reconstructors.set_widget_traits, obj, (_read_traits(obj),)


def _read_traits(widget: Any) -> dict[str, Any]:
    """Return the traits of `widget` that its user can set, and what it derives from `options`."""
    traits = {
        name: getattr(widget, name)
        for name in sorted(widget.trait_names())
        if name not in _TRANSPORT_TRAITS and (name[0] != "_" or name in _PRIVATE_TRAITS)
    }
    return traits | {name: vars(widget)[name] for name in _OPTION_NAMES if name in vars(widget)}


def _iter_callbacks(widget: Any) -> Iterator[Any]:
    """Yield the user's functions that `widget` may call, and the objects that it is linked to."""
    candidates = [
        observer
        for observers_by_event in widget._trait_notifiers.values()
        for observers in observers_by_event.values()
        for observer in observers
    ]
    for value in (*vars(widget).values(), *widget._trait_values.values()):
        if _DISPATCHER_KEY in list_type_keys(type(value)):
            candidates += value.callbacks
        elif callable(value):
            candidates.append(value)
    for candidate in candidates:
        owner: Any = candidate.__self__ if type(candidate) is MethodType else widget
        if has_user_callback(candidate):
            yield candidate
        elif not _LINK_KEYS.isdisjoint(list_type_keys(type(owner))):
            yield owner.source, owner.target, vars(owner).get("_transform")
        elif owner is not widget:  # `interactive` calls the user's function in this way.
            yield owner
