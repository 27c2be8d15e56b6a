"""The lookup of the adapter for a class.

Each adapter module has a table `ADAPTERS`, keyed by `package.ClassName`. An entry applies to that
class and its subclasses.
"""

from collections.abc import Callable
from functools import lru_cache

from nbcheckpoint.serialization.adapter import Adapter, HandleAdapter
from nbcheckpoint.serialization.adapters import definitions, resources, stdlib, third_party
from nbcheckpoint.serialization.adapters.raw_state import RawStateAdapter, needs_raw_state
from nbcheckpoint.serialization.adapters.value_subclasses import (
    ValueSubclassAdapter,
    is_mutable_value_subclass,
)
from nbcheckpoint.serialization.omitted_attributes import get_subclass_attributes
from nbcheckpoint.serialization.pickle_names import list_type_keys
lazy from nbcheckpoint.serialization.adapters import (
    gradient_boosting,
    jinja2,
    keras,
    lxml,
    msgspec,
    numpy,
    openpyxl,
    pandas,
    pint,
    plotly,
    polars,
    psycopg,
    pyarrow,
    shapely,
    torch,
)

_DEFAULT_ADAPTER = Adapter()

# These modules import no optional library.
_COMMON_ADAPTERS = {
    **definitions.ADAPTERS,
    **stdlib.ADAPTERS,
    **resources.ADAPTERS,
    **third_party.ADAPTERS,
}

# Each of these may import its library, so it is loaded when a class of that package is first seen.
_LIBRARY_ADAPTERS: dict[str, Callable[[], dict[str, Adapter]]] = {
    "jinja2": lambda: jinja2.ADAPTERS,
    "keras": lambda: keras.ADAPTERS,
    "lightgbm": lambda: gradient_boosting.ADAPTERS,
    "lxml": lambda: lxml.ADAPTERS,
    "msgspec": lambda: msgspec.ADAPTERS,
    "numpy": lambda: numpy.ADAPTERS,
    "openpyxl": lambda: openpyxl.ADAPTERS,
    "pandas": lambda: pandas.ADAPTERS,
    "pint": lambda: pint.ADAPTERS,
    "plotly": lambda: plotly.ADAPTERS,
    "polars": lambda: polars.ADAPTERS,
    "psycopg": lambda: psycopg.ADAPTERS,
    "pyarrow": lambda: pyarrow.ADAPTERS,
    "shapely": lambda: shapely.ADAPTERS,
    "torch": lambda: torch.ADAPTERS,
    "xgboost": lambda: gradient_boosting.ADAPTERS,
}


_user_adapters: dict[int, tuple[type, Adapter]] = {}  # by the identity of the class


def set_user_adapter(cls: type, adapter: Adapter) -> None:
    """Use `adapter` for `cls` and its subclasses, in preference to a built-in adapter for `cls`."""
    _user_adapters[id(cls)] = cls, adapter
    _find_adapter.cache_clear()


@lru_cache(maxsize=4096)
def _find_adapter(cls: type) -> Adapter:
    """Return the adapter of the nearest base of `cls` that has one, or else the default adapter."""
    for base, key in zip(cls.__mro__, list_type_keys(cls), strict=True):
        if registration := _user_adapters.get(id(base)):
            return registration[1]
        load_adapters = _LIBRARY_ADAPTERS.get(key.partition(".")[0], dict)
        if adapter := load_adapters().get(key) or _COMMON_ADAPTERS.get(key):
            is_opaque = isinstance(adapter, HandleAdapter) and not adapter.tracks_mutations
            if is_opaque and get_subclass_attributes(cls):
                return resources.SubclassHandleAdapter(adapter)
            if is_mutable_value_subclass(cls, adapter):
                return ValueSubclassAdapter(adapter)
            return adapter
    return _RAW_STATE_ADAPTER if needs_raw_state(cls) else _DEFAULT_ADAPTER


# The annotation replaces that of `lru_cache`, for which a class is not hashable.
get_adapter: Callable[[type], Adapter] = _find_adapter

_RAW_STATE_ADAPTER = RawStateAdapter(get_adapter)
