"""Adapters for plotly, whose pickles detach a trace or a layout from its figure."""

from operator import getitem
from typing import Any

from nbcheckpoint.serialization.adapter import Adapter, Patch
from nbcheckpoint.serialization.pickle_protocol import Reduction


class PlotlyFigureAdapter(Adapter):
    """An adapter that patches a figure by initializing it again, which attaches its new parts."""

    def make_patch(self, obj: Any, arguments_changed: bool) -> Patch:
        reduction: Any = self.get_reduction(obj)
        base: Any = next(cls for cls in type(obj).__mro__ if cls.__module__.startswith("plotly."))
        return base.__init__, obj, reduction.arguments


class PlotlyPartAdapter(Adapter):
    """An adapter that keys and saves a part of a figure as its parent and its key in that."""

    def get_reduction(self, obj: Any) -> str | Reduction:
        if key := _find_key(obj):
            return Reduction(getitem, (obj.parent, key), None, None, None, None)
        return super().get_reduction(obj)

    def reduce_object(self, obj: Any) -> Any:
        return (getitem, (obj.parent, key)) if (key := _find_key(obj)) else NotImplemented


def _find_key(part: Any) -> tuple[Any, ...]:
    """Return the key of `part` in its parent, or an empty tuple if it has no parent."""
    if part.parent is None:
        return ()
    for name in (part.plotly_name, "data", "frames"):
        value = getattr(part.parent, name, None)
        if value is part:
            return (name,)
        if type(value) is tuple:
            for index, item in enumerate(value):
                if item is part:
                    return name, index
    return ()


ADAPTERS: dict[str, Adapter] = {
    "plotly.Figure": PlotlyFigureAdapter(),
    "plotly.BasePlotlyType": PlotlyPartAdapter(),
}
