"""Tracks the use of pyplot's open figures, which code can draw on without naming a variable."""

import sys
from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

from nbcheckpoint.errors import Reason, ReasonCode
from nbcheckpoint.serialization.containers import has_exact_type
from nbcheckpoint.tracking.hooks import Hook, HookedCall
from nbcheckpoint.tracking.inputs import TRUE_DIGEST, InputKey, InputKind, Inputs

# The condition that no figure is open.
NO_OPEN_FIGURE_KEY = InputKey(InputKind.OPEN_FIGURES, "")
_REGISTRY_MODULE = "matplotlib._pylab_helpers"


def list_open_figures() -> list[Any]:
    """Return pyplot's open figures, with the current one last. No variable needs to hold them."""
    registry = getattr(sys.modules.get(_REGISTRY_MODULE), "Gcf", None)
    if not registry:
        return []
    return [manager.canvas.figure for manager in registry.get_all_fig_managers()]


def count_reachable_axes(values: Iterable[Any]) -> int:
    """Return the number of axes in the figures of the artists, or arrays of them, in `values`."""
    artist_class = getattr(sys.modules.get("matplotlib.artist"), "Artist", None)
    if artist_class is None:
        return 0
    figures = set()
    for value in values:
        if type(value) is sys.modules["numpy"].ndarray and value.dtype.hasobject and value.size:
            value = value.flat[0]
        elif has_exact_type(value, (list, tuple)) and value:
            value = value[0]
        if issubclass(type(value), artist_class):
            figures.add(value.get_figure(root=True))
    return sum(len(figure.axes) for figure in figures if figure)


class FigureTracker:
    """Records whether a run depends on the figures that were open when it was created."""

    def __init__(self) -> None:
        self._earlier_figures = WeakSet(list_open_figures())
        self._requires_no_figure = False
        self._has_used_earlier_figure = False

    def create_hooks(self) -> list[Hook]:
        """Return the hooks for the functions through which pyplot reaches an open figure."""
        return [
            Hook(_REGISTRY_MODULE, "Gcf.get_active", self._handle_current_figure, is_after=True),
            Hook(_REGISTRY_MODULE, "Gcf.get_fig_manager", self._handle_lookup, is_after=True),
            Hook(_REGISTRY_MODULE, "Gcf.destroy_all", self._handle_close_all),
        ]

    def collect_inputs(self) -> Inputs:
        """Return the input of a run that would have used a figure, had one been open."""
        return {NO_OPEN_FIGURE_KEY: TRUE_DIGEST} if self._requires_no_figure else {}

    def list_new_figures(self) -> list[Any]:
        """Return the figures that the run has opened and not closed."""
        return [figure for figure in list_open_figures() if figure not in self._earlier_figures]

    def get_uncacheable_reason(self) -> Reason | None:
        """Return why the run cannot be replaced by a hit, if it has used an earlier figure."""
        if not self._has_used_earlier_figure:
            return None
        message = "it uses a figure that earlier code left open; close that with `plt.close()`"
        return Reason(ReasonCode.UNREADABLE_INPUT, message)

    def _handle_current_figure(self, call: HookedCall) -> None:
        self._requires_no_figure |= call.result is None
        self._handle_lookup(call)

    def _handle_lookup(self, call: HookedCall) -> None:
        if call.result is not None and call.result.canvas.figure in self._earlier_figures:
            self._has_used_earlier_figure = True

    def _handle_close_all(self, _: HookedCall) -> None:
        if any(map(self._earlier_figures.__contains__, list_open_figures())):
            self._has_used_earlier_figure = True
        else:
            self._requires_no_figure = True
