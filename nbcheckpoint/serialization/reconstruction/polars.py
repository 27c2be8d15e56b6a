"""Reconstructors for polars frames and series."""

from typing import Any

import polars as pl

from nbcheckpoint.serialization.pickle_names import reconstructor


@reconstructor
def create_polars_series(name: str, array: Any, dtype: Any, flags: dict[str, bool]) -> Any:
    """Create a series of `dtype` from the physical values in the NumPy `array`."""
    return _apply_sort_flags(pl.Series(name, array).cast(dtype), flags)


@reconstructor
def concatenate_polars_series(slices: list[Any], flags: dict[str, bool]) -> Any:
    """Create a series that has `slices` as its chunks, and the sort order in `flags`."""
    return _apply_sort_flags(pl.concat(slices, rechunk=False), flags)


def _apply_sort_flags(series: Any, flags: dict[str, bool]) -> Any:
    is_sorted = flags["SORTED_ASC"] or flags["SORTED_DESC"]
    return series.set_sorted(descending=flags["SORTED_DESC"]) if is_sorted else series


@reconstructor
def fill_polars_frame(target: Any, saved: Any) -> None:
    """Replace the data of the frame or series `target` by that of `saved`."""
    target.__dict__.update(saved.__dict__)
