"""A stand-in that puts an arbitrary call into a pickle."""

from dataclasses import dataclass
from typing import Any


@dataclass(slots=True, eq=False)
class Reduced:
    """An object that is pickled as the `__reduce__` value `reduction`."""

    reduction: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduction
