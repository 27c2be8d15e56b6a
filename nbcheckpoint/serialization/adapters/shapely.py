"""An adapter for shapely, whose pickles omit the precision grid of a geometry."""

import sys
from typing import Any

from nbcheckpoint.serialization.adapter import Adapter
from nbcheckpoint.serialization.pickle_protocol import Reduction


class GeometryAdapter(Adapter):
    """An adapter that keys and saves the grid size, to which later operations round."""

    def get_reduction(self, obj: Any) -> str | Reduction:
        fields = self.reduce_object(obj)
        if fields is NotImplemented:
            return super().get_reduction(obj)
        return Reduction(fields[0], fields[1], None, None, None, None)

    def reduce_object(self, obj: Any) -> Any:
        shapely = sys.modules["shapely"]
        if not (grid_size := float(shapely.get_precision(obj))):
            return NotImplemented
        create_geometry, arguments = obj.__reduce__()
        return shapely.set_precision, (create_geometry(*arguments), grid_size, "pointwise")


ADAPTERS: dict[str, Adapter] = {"shapely.BaseGeometry": GeometryAdapter()}
